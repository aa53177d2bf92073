"""Measure the training throughput of the table scripts on all CPU cores, against torch.compile.

Requires torch.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import timing, workloads
from benchmarks.instruction_sets import add_isa_argument, limit_instruction_set
from reproduce.common import workers
from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.common.hardware import select_fastest_precision
from reproduce.paper import table2


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    parser = make_argument_parser(__doc__, "benchmarks")
    add_isa_argument(parser)
    arguments = parser.parse_args(argv)
    limit_instruction_set(arguments.isa)
    is_full = arguments.preset == "full"
    worker_counts = {"one for each core": workers.get_default_worker_count()}
    if is_full:
        worker_counts = {"one process": 1} | worker_counts
    settings = replace(
        table2.PRESETS["cpu" if is_full else "smoke"],
        dataset="mnist_sample",
        train_size=1000 if is_full else 400,
        test_size=100,
        epochs=20,
        precision=select_fastest_precision(is_wide=is_full),
    )
    kf_settings = table2.make_configuration(settings, "kf6", False)
    factories = {
        "ours": partial(workloads.make_table_workloads, {"": kf_settings}, None),
        "torch_compile": partial(workloads.make_torch_baseline, "", settings, None, is_full),
    }
    with timing.WorkerGroups() as worker_groups:
        group_workloads = {
            f"{trainer_name}, {process_label}": worker_groups.start_group(factory, worker_count)
            for trainer_name, factory in factories.items()
            for process_label, worker_count in worker_counts.items()
        }
        timings = timing.run_benchmarks([lambda: group_workloads], round_count=7 if is_full else 2)
    for summary in timings.values():
        del summary["compile_seconds"]  # `start_group` compiled before the measurement began.

    baselines = [name for name in timings if name.startswith("torch")]
    fastest_baseline = min(baselines, key=lambda name: timings[name]["ms_per_step"])
    ratios = {name: timing.compute_time_ratio(timings, fastest_baseline, name) for name in timings}
    result = {"precision": settings.precision} | timing.report_timings(timings, ratios)
    record_result(arguments, f"cpu_tables_{arguments.isa}", result)


if __name__ == "__main__":
    main()
