"""Time a step of `fit` without and with KF, on a tagger, a U-Net and the MLP 784-256-10."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import timing, workloads
from benchmarks.architectures import ARCHITECTURES
from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result

import kf_keras as kf
from kf_keras import backend


class _Case(NamedTuple):
    """A key of `ARCHITECTURES`, with the batch size and the number of steps in a round."""

    architecture: str
    batch_size: int
    step_count: int

    @property
    def name(self) -> str:
        return f"{self.architecture}, batch size {self.batch_size}"


_CASES = {
    "full": (
        _Case("Tagger", 32, 20),
        _Case("U-Net", 32, 8),
        _Case("MLP", 64, 75),
        _Case("MLP", 128, 75),
    ),
    "smoke": (_Case("Tagger", 32, 2),),
}


def _make_workloads(case: _Case) -> dict[str, timing.Workload]:
    """Create the workloads of `case`, without and with KF."""
    build_model, load_data = ARCHITECTURES[case.architecture]
    name, (x, y) = case.name, load_data(case.batch_size * case.step_count)
    models = {name: build_model(x), f"{name} with KF": kf.regularize(build_model(x), verbose=False)}
    return {
        model_name: workloads.make_fit_workload(model, x, y, case.batch_size, autotune=False)
        for model_name, model in models.items()
    }


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "benchmarks").parse_args(argv)
    round_count = 15 if arguments.preset == "full" else 2
    timings: timing.Timings = {}
    ratios = {}
    for case in _CASES[arguments.preset]:
        timings |= timing.run_benchmarks([partial(_make_workloads, case)], round_count)
        ratios[case.name] = timing.compute_time_ratio(timings, f"{case.name} with KF", case.name)
    record_result(arguments, f"kf_overhead_{backend.NAME}", timing.report_timings(timings, ratios))


if __name__ == "__main__":
    main()
