"""The generated blocks of docs/results/searches.md."""

from typing import Any

from reproduce.common.provenance import read_result
from reproduce.common.report import ReportTable, describe_result_hardware
from reproduce.nplm.nulls import SIGNIFICANCE_LEVELS, NullScenario, compute_allowed_rejection_counts
from reproduce.pages.two_sample import format_speedup, format_stored_label, read_toy_timings


def _describe_expected_rates(result: dict[str, Any]) -> str:
    """Describe the sizes of the first table row, and its rejection rates under an exact test."""
    first_row = next(iter(result["rejected"].values()))
    n_samples = next(iter(first_row.values()))["samples"]
    n_references, n_toys = result["references"], result["n_toys"]
    scenario = NullScenario("", "resample", 0, 0, n_references, n_samples, n_toys)
    intervals = []
    for level in SIGNIFICANCE_LEVELS:
        counts = compute_allowed_rejection_counts(scenario, level, 0.01)
        lower, upper = (100 * count / (n_references * n_samples) for count in counts)
        intervals.append(f"{lower:.1f} to {upper:.1f}")
    return (
        f"{n_references} references, each with {n_toys} toys, and with {n_samples} samples in the "
        f"first row. In that row, an exact test gives {' and '.join(intervals)}, with 99% "
        "probability."
    )


def _make_rejection_table(part: str) -> ReportTable:
    result = read_result(f"nplm/search_{part}")
    rates_by_sample, ideal_power = result["rejected"], result.get("ideal")
    methods = list(dict.fromkeys(method for rates in rates_by_sample.values() for method in rates))
    header = ["Sample", *map(format_stored_label, methods), *(["ideal"] if ideal_power else [])]
    table = ReportTable(
        "",
        header,
        notes=[f"{_describe_expected_rates(result)} {describe_result_hardware(result)}."],
    )
    for name, rates in rates_by_sample.items():
        levels = SIGNIFICANCE_LEVELS[:1] if "signal" in name else SIGNIFICANCE_LEVELS
        entries = [
            " / ".join(f"{100 * rates[method][str(level)]:.1f}" for level in levels)
            if method in rates
            else ""
            for method in methods
        ]
        if ideal_power:
            entries.append(f"{100 * ideal_power[name]:.1f}" if name in ideal_power else "")
        table.rows.append([name, *entries])
    return table


def _make_nuisance_cost_table() -> ReportTable:
    results = read_toy_timings()
    header = [
        "Features",
        "Null",
        "No nuisances, ms",
        "Ten nuisances, ms",
        "Ratio",
        "Speedup over the library's refit",
        "Setup without and with nuisances, s",
    ]
    table = ReportTable("", header, notes=[f"{describe_result_hardware(*results.values())}."])
    for n_features, result in results.items():
        for null_type, seconds in result["further_seconds"].items():
            nominal_seconds, nuisance_seconds = seconds["toy"]
            table.rows.append(
                [
                    str(n_features),
                    null_type,
                    f"{1000 * nominal_seconds:.1f}",
                    f"{1000 * nuisance_seconds:.1f}",
                    f"{nuisance_seconds / nominal_seconds:.2f}",
                    format_speedup(result["library"][-1]["seconds"] / nuisance_seconds),
                    "{:.1f}, {:.1f}".format(*seconds["setup"]),
                ]
            )
    return table


def make_blocks() -> dict[str, ReportTable]:
    """Return the content of each generated block of the page, by block name."""
    tables = {part: _make_rejection_table(part) for part in ("1d", "dimuon", "weights", "sizes")}
    return tables | {"cost": _make_nuisance_cost_table()}
