"""The generated blocks of the README: one headline result for each use case."""

import itertools

from reproduce.common.provenance import RESULTS, read_result
from reproduce.common.report import (
    ReportTable,
    compute_mean_interval,
    describe_result_hardware,
    describe_run_hardware,
    get_scores,
)
from reproduce.common.results import StoredRun
from reproduce.pages import learned_kernels
from reproduce.pages.kernel_methods import find_solver_measurement
from reproduce.pages.regularizers import describe_gains
from reproduce.paper.claims import CLAIMS, compute_paired_differences, get_verdict
from reproduce.paper.table2 import TABLE
from reproduce.paper.tables import RunsBySettings, list_runs, select_runs

import numpy as np

_PAPER_PRESET_DESCRIPTIONS = {
    "cpu": "a small CNN, 10,000 images",
    "cpu-full": "a small CNN, 60,000 images",
    "paper": "the paper's CNN, 60,000 images",
}


def _describe_duration() -> str:
    record = read_result("benchmarks/readme_table")
    minutes = record["contenders"]["current"]["wall_seconds"] / 60
    restriction = ", restricted to AVX2" * (record["isa"] == "avx2")
    return (
        f"After installation, the first command takes {minutes:.1f} minutes "
        f"(one run; {describe_result_hardware(record)}{restriction}).\n"
    )


def _summarize_recipe(recipe: RunsBySettings) -> list[str]:
    """Return KF's effect without and with augmentation, then the pair count and the hardware."""
    summaries, pair_counts = [], []
    runs: list[StoredRun] = []
    for claim in CLAIMS[:2]:
        run_groups = [select_runs(recipe, method, claim.column) for method in ("bn", claim.method)]
        errors = (f"{np.mean(get_scores(group, 'test_error')):.2f}%" for group in run_groups)
        differences = compute_paired_differences(claim, recipe)
        verdict = get_verdict(compute_mean_interval(differences))
        summaries.append(f"{' → '.join(errors)}, {verdict}")
        runs += itertools.chain(*run_groups)
        pair_counts.append(len(differences))
    return [*summaries, str(min(pair_counts)), describe_run_hardware(runs)]


def _describe_paper_reproduction() -> str:
    recipes = TABLE.read_recipes(RESULTS / TABLE.name)
    table = ReportTable(
        "MNIST test error without → with KF, and the verdict on the claim that KF lowers it.",
        ["Preset", "Original images", "With augmentation", "Paired seeds", "Hardware"],
        [
            [f"{preset}: {description}", *_summarize_recipe(recipes[preset])]
            for preset, description in _PAPER_PRESET_DESCRIPTIONS.items()
        ],
    )
    cpu_runs = [
        run
        for recipe in recipes.values()
        for run in list_runs(recipe)
        if run.settings.preset == "cpu" and run.record["environment"]["backend"] == "tensorflow"
    ]
    hours = sum(get_scores(cpu_runs, "train_seconds")) / 3600
    return (
        f"{table}\nThe {len(cpu_runs)} runs of `cpu` train for {hours:.1f} core hours "
        f"({describe_run_hardware(cpu_runs)}, in bfloat16).\n"
    )


def _describe_tabular_benchmark() -> str:
    records = list(learned_kernels.read_table_results("small").values())
    error_ratios = learned_kernels.compute_score_ratios(records, "error")
    time_ratios = learned_kernels.compute_score_ratios(records, "seconds")
    return (
        f"With up to 3,000 rows, its error is lower than CatBoost's on {np.sum(error_ratios < 1)} "
        f"of {len(records)} real tables. The median ratio to CatBoost is "
        f"{np.median(error_ratios):.2f} for the error, and {np.median(time_ratios):.2f} for the "
        f"time (3 splits; {describe_result_hardware(*records)}).\n"
    )


def _describe_falkon_benchmark() -> str:
    record = read_result("kernel_methods/peers_waves")
    baselines = "scikit-learn, float32", "Falkon library"
    speedups = (find_solver_measurement(record, name)["times_ours"] for name in baselines)
    run_count = len(record["solvers"]["Falkon"]["all_seconds"])
    return (
        "On {:,} rows of {} features, it fits {:.1f} times as fast as scikit-learn's Nystroem + "
        "Ridge in float32, and {:.1f} times as fast as the Falkon library ({} runs; {}).\n"
    ).format(*record["shape"], *speedups, run_count, describe_result_hardware(record))


def _describe_nplm_power() -> str:
    record = read_result("nplm/power")
    powers = [list(power_by_test.values()) for power_by_test in record["power"].values()]
    nplm_power, *baseline_powers = np.mean(powers, axis=0)
    return (
        f"Over {len(powers)} types of distribution change, its mean power is {nplm_power:.0%} at a "
        f"false-positive rate of 5%. The best of {len(baseline_powers)} other tests reaches "
        f"{max(baseline_powers):.0%} ({record['references']} reference samples each; "
        f"{describe_result_hardware(record)}).\n"
    )


def make_blocks() -> dict[str, str]:
    """Return the content of each generated block of the README, by block name."""
    return {
        "duration": _describe_duration(),
        "regularize": describe_gains(),
        "paper": _describe_paper_reproduction(),
        "tables": _describe_tabular_benchmark(),
        "falkon": _describe_falkon_benchmark(),
        "nplm": _describe_nplm_power(),
    }
