"""Tests of the benchmark scheduler. None of them depends on elapsed time."""

from benchmarks.timing import Workload, run_benchmarks

import pytest


def test_run_benchmarks_rejects_workload_with_constant_loss():
    workloads = {"constant": Workload(lambda _: 1.0, step_count=1)}
    with pytest.raises(RuntimeError, match="loss of workload 'constant' must decrease"):
        run_benchmarks([lambda: workloads], round_count=2)


def test_run_benchmarks_interleaves_workloads():
    call_order = []

    def make_workload(name):
        def train_round(round_index):
            call_order.append(name)
            return 1 / (round_index + 1)

        return Workload(train_round, step_count=1)

    run_benchmarks([lambda: {name: make_workload(name) for name in "ab"}], round_count=2)
    assert "".join(call_order) == "ababab"
