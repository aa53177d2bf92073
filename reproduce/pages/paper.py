"""The generated blocks of docs/results/paper.md."""

from reproduce.common.damping import read_distance_measurements
from reproduce.common.provenance import RESULTS, read_result
from reproduce.common.report import NOT_RUN, ReportTable, describe_result_hardware
from reproduce.common.results import read_run
from reproduce.paper import table2, table4
from reproduce.paper.claims import make_claims_table, make_overhead_row, make_paired_table
from reproduce.paper.error_tables import make_error_table, make_shift_table
from reproduce.paper.learning_rate import make_learning_rate_table
from reproduce.paper.settings import Settings

_TABLES_AND_PRESETS = (
    (table2.TABLE, ("cpu", "cpu-full", "paper")),
    (table4.TABLE, ("cpu", "short")),
)
_RUN_DIRECTORIES = ("table2", "learning_rate", "table4")


def _make_distance_table() -> ReportTable:
    """Return the minimum of mean(D) in each measured configuration of the paper's networks."""
    rows, records = set(), []
    for name, measurement in read_distance_measurements().items():
        for directory in _RUN_DIRECTORIES:
            if (path := RESULTS / directory / f"{name}-seed0.json").exists():
                settings = read_run(path, Settings).settings
                table = table2.TABLE if settings.network == "cnn" else table4.TABLE
                minima = measurement["epoch_minima"].items()
                rows.add(
                    (
                        f"{settings.dataset}, {settings.preset}, {settings.schedule} rate",
                        table.row_titles[settings.method.key] + ", augmented" * settings.augment,
                        ", ".join(f"{layer}: {min(values):.2f}" for layer, values in minima),
                        "{measured_steps:,} of {total_steps:,}".format(**measurement),
                    )
                )
                records.append(read_result(f"damping/{name}"))
    return ReportTable(
        f"Seed 0, in training mode; {describe_result_hardware(*records)}.",
        ["Runs", "Method", "Minimum of mean(D)", "Steps measured"],
        [list(row) for row in sorted(rows)],
    )


def make_blocks() -> dict[str, ReportTable | str]:
    """Return the page's blocks by name."""
    blocks: dict[str, ReportTable | str] = {}
    recipes_by_table = {}
    for table, presets in _TABLES_AND_PRESETS:
        recipes = recipes_by_table[table.name] = table.read_recipes(RESULTS / table.name)
        for preset in presets:
            blocks[f"{table.name}-{preset}"] = (
                make_error_table(table, recipes[preset])[0]
                if preset in recipes
                else f"With `--preset {preset}`: {NOT_RUN}.\n"
            )
    mnist_recipes = recipes_by_table[table2.TABLE.name]
    paper_claims = make_claims_table({table2.TABLE.name: mnist_recipes["paper"]})
    paper_claims.rows.append(
        make_overhead_row(read_result("benchmarks/gpu_training")["contenders"])
    )
    rate_recipes = table2.TABLE.read_recipes(RESULTS / "learning_rate")
    return blocks | {
        "claims-paper": paper_claims,
        "claims": make_claims_table(
            {name: recipes["cpu"] for name, recipes in recipes_by_table.items()}
        ),
        "claims-cpu-full": make_paired_table(table2.TABLE, mnist_recipes["cpu-full"]),
        "learning-rate": make_learning_rate_table(rate_recipes.values()),
        "shift": make_shift_table(table2.TABLE, mnist_recipes["cpu"]),
        "distances": _make_distance_table(),
    }
