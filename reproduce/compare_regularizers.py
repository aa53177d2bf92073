"""Compare KF with label smoothing and dropout, using the paired training runs of `kf.compare`.

The ResNet task requires the `hub` extra, and the MLP tasks require pandas.
"""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common import runner
from reproduce.common.command import exit_on_input_error
from reproduce.common.results import read_runs_by_settings
from reproduce.regularizers import report
from reproduce.regularizers.experiment import RegularizerExperiment
from reproduce.regularizers.methods import StudyConfiguration, list_configurations
from reproduce.regularizers.study import Study, combine_kf_with_best_baseline
from reproduce.regularizers.tasks import PRESETS, TASK_PREFIXES, load_splits

_DEFAULT_SEED_COUNTS = {"cpu": 5, "gpu": 5, "smoke": 2}


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Train the missing runs and write the report, with the command-line arguments `argv`."""
    parser = runner.make_argument_parser(__doc__, list(PRESETS))
    parser.add_argument("--networks", nargs="+", choices=TASK_PREFIXES, help="default: all")
    parser.add_argument(
        "--methods",
        nargs="+",
        metavar="TITLE",
        help='train only these single methods, such as none KF "smoothing 0.1" (default: all)',
    )
    arguments = parser.parse_args(argv)
    task_prefixes = tuple(arguments.networks or TASK_PREFIXES)
    tasks = [task for task in PRESETS[arguments.preset] if task.name.startswith(task_prefixes)]
    if not tasks:
        parser.error(
            f"--networks must match a task of --preset {arguments.preset}. "
            f"Received: --networks {' '.join(task_prefixes)}"
        )
    titles = {configuration.title for task in tasks for configuration in list_configurations(task)}
    if not titles.issuperset(arguments.methods or ()):
        parser.error(
            f"--methods must be among {sorted(titles)}. Received: --methods {arguments.methods}"
        )
    selected_titles = set(arguments.methods or titles)
    output_directory = arguments.out or Path("runs/regularizers") / arguments.preset
    seed_count = arguments.runs or _DEFAULT_SEED_COUNTS[arguments.preset]
    seeds = range(arguments.seed, arguments.seed + seed_count)

    def train_configurations(configurations: Sequence[StudyConfiguration]) -> None:
        """Train the missing runs of `configurations`, and exit if the deadline passes first."""
        is_complete = runner.train_missing_runs(
            configurations,
            seeds,
            output_directory,
            functools.partial(RegularizerExperiment, data_directory=arguments.data_dir),
            arguments.shard,
            arguments.jobs,
            arguments.deadline,
        )
        if not is_complete:
            sys.exit()

    if not arguments.report:
        for task in tasks:  # Report an invalid data file before any training starts.
            load_splits(task, arguments.data_dir)
        train_configurations(
            [
                configuration
                for task in tasks
                for configuration in list_configurations(task)
                if configuration.title in selected_titles
            ]
        )
    if not (arguments.report or arguments.methods):
        stored_runs = read_runs_by_settings(output_directory, StudyConfiguration)
        combined_configurations = [
            configuration
            for task in tasks
            if (configuration := combine_kf_with_best_baseline(task, stored_runs, seeds))
        ]
        if len(combined_configurations) < len(tasks):
            print(
                "To train KF combined with the best baseline, copy the runs of all shards into "
                f"{output_directory} and run this command again."
            )
            return
        train_configurations(combined_configurations)
    study = Study(output_directory)
    table = report.make_table(study)
    table.show()
    (output_directory / "report.md").write_text(str(table), encoding="utf-8")
    report.draw_panels(study, output_directory / "regularizers.png", arguments.preset)


if __name__ == "__main__":
    main()
