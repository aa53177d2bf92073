"""Training on several devices or processes. Each test starts a program from tests/programs."""

import socket

import numpy as np
import pytest

from tests.forked_scripts import run_pytest
from tests.programs import data_parallel
from tests.support import ROOT, require_backend, start_python, wait_for_output


@require_backend("tensorflow")
@pytest.mark.parametrize(
    ("replica_count", "keyword_expression"),
    [("2", "test"), ("4", "two_layers or empty or divides")],
)
def test_mirrored_strategy_suite_passes(replica_count, keyword_expression, tmp_path):
    path = ROOT / "tests/programs/mirrored.py"
    output = run_pytest(path, "-k", keyword_expression, directory=tmp_path, REPLICAS=replica_count)
    assert " passed" in output


@pytest.mark.backends
@require_backend("jax")
def test_data_parallel_on_two_processes_matches_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    output_paths = [tmp_path / f"{process_id}.npy" for process_id in (0, 1)]
    workers = [
        start_python(
            *("-m", "tests.programs.data_parallel", port, process_id, output_path),
            JAX_COORDINATOR_BIND_ADDRESS=f"127.0.0.1:{port}",
        )
        for process_id, output_path in enumerate(output_paths)
    ]
    expected = data_parallel.train_model()
    for worker, output_path in zip(workers, output_paths, strict=True):
        wait_for_output(worker)
        np.testing.assert_allclose(np.load(output_path), expected, atol=1e-5)
