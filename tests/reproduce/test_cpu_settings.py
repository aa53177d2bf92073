"""The scripts' CPU settings change only the speed, and environment variables override them."""

import os
import runpy

from reproduce.common import hardware
from reproduce.common.schedules import make_optimizer

import numpy as np
import pytest

from tests.support import (
    ROOT,
    SPARSE_LOSS,
    build_mlp,
    fit_model,
    flatten_weights,
    make_blobs,
    require_backend,
)


@pytest.mark.parametrize(
    ("machine", "user_value", "expected"),
    [("x86_64", None, "1"), ("AMD64", "0", "0"), ("arm64", None, None)],
)
def test_onednn_is_enabled_on_x86_unless_user_sets_it(machine, user_value, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"TF_ENABLE_ONEDNN_OPTS": user_value} if user_value else {})
    monkeypatch.setattr("platform.machine", lambda: machine)
    runpy.run_path(ROOT / "reproduce" / "__init__.py")
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == expected


@require_backend("tensorflow")
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "mixed_bfloat16"),
        ({"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_AMX"}, "mixed_bfloat16"),
        ({"ONEDNN_MAX_CPU_ISA": "avx2"}, "float32"),
        ({"TF_ENABLE_ONEDNN_OPTS": "0"}, "float32"),
    ],
)
def test_bfloat16_needs_onednn_to_use_its_instructions(variables, expected, monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text("flags : avx2 avx512f avx512_bf16")
    monkeypatch.setattr(hardware, "Path", lambda _: tmp_path / "cpuinfo")
    monkeypatch.setattr(hardware.backend, "has_gpu", lambda: False)
    monkeypatch.setattr(os, "environ", variables)
    assert hardware.select_fastest_precision(is_wide=True) == expected


@require_backend("tensorflow")
def test_fused_adam_matches_keras_adam():
    updates = []
    for uses_fused_ops in (False, True):
        model = build_mlp()
        initial_weights = flatten_weights(model)
        model.compile(make_optimizer("text", 6, uses_fused_ops), SPARSE_LOSS)
        fit_model(model, *make_blobs(), batch_size=4)
        updates.append(flatten_weights(model) - initial_weights)
    np.testing.assert_allclose(*updates, atol=1e-6)
