"""Evaluate the original Kernel Flows algorithms on the swiss roll and on kin40k."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.kernels.flows import (
    PRESETS,
    SUMMARY_FORMATS,
    evaluate_kin40k,
    evaluate_swiss_roll,
    summarize_runs,
)

import numpy as np
from tqdm import tqdm

from kf_keras.data import load_table


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiments with the command-line arguments `argv`."""
    parser = make_argument_parser(__doc__, "kernel_flows", PRESETS, reads_data=True)
    parser.add_argument(
        "--only", choices=SUMMARY_FORMATS, help="run one experiment; swiss_roll reads no data file"
    )
    arguments = parser.parse_args(argv)
    preset = PRESETS[arguments.preset]

    def run_experiment(name: str, evaluate_seed: Callable[..., Any], *arrays: np.ndarray) -> None:
        seeds = tqdm(range(preset.runs), desc=name, disable=None, leave=False)
        runs = [evaluate_seed(preset, seed, *arrays) for seed in seeds]
        summarize_runs(name, runs).show()
        result = {"settings": asdict(preset), "runs_by_seed": runs}
        record_result(arguments, f"{name}_{arguments.preset}", result)

    if arguments.only != "swiss_roll":
        run_experiment("kin40k", evaluate_kin40k, load_table("kin40k", arguments.data_dir).values)
    if arguments.only != "kin40k":
        run_experiment("swiss_roll", evaluate_swiss_roll)


if __name__ == "__main__":
    main()
