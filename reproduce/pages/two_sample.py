"""The generated blocks of docs/results/two-sample-tests.md."""

from typing import Any

from reproduce.common.provenance import read_result
from reproduce.common.report import ReportTable, describe_result_hardware
from reproduce.nplm.nulls import SIGNIFICANCE_LEVELS

import numpy as np
from scipy import stats

_PUBLISHED_DOF = 9.58
# Phrases in the keys of the result files, and the terms that the docs use for them.
# The replacements are applied in order.
_LABEL_REPLACEMENTS = {
    "median width": "median bandwidth",
    "four widths": "four bandwidths",
    "2% go missing": "2% missing values",
    "4% stick": "4% set to one value",
    "category shares": "category frequencies",
    "plain features": "features without KF",
    "KF features": "features with KF",
    "plain": "unweighted",
    "19 toys of its own": "19 toys per test",
}


def format_stored_label(label: str) -> str:
    """Convert a key of an NPLM result file to the terminology of the docs.

    Args:
        label: The name of a method, or of a dataset and signal.

    Returns:
        The text to display.
    """
    for stored_phrase, displayed_phrase in _LABEL_REPLACEMENTS.items():
        label = label.replace(stored_phrase, displayed_phrase)
    return label


def format_speedup(speedup: float) -> str:
    """Format a speedup factor.

    Args:
        speedup: A ratio of two times.

    Returns:
        The factor with two significant digits, such as "33,000×".
    """
    return f"{float(format(speedup, '.2g')):,.0f}×"


def read_toy_timings() -> dict[int, dict[str, Any]]:
    """Return the committed results of `benchmarks/nplm_peer.py`, by number of features."""
    return {n_features: read_result(f"nplm/peer_{n_features}d") for n_features in (1, 5, 28)}


def _format_rejection_rate(measurement: dict[str, Any]) -> str:
    percentages = 100 * np.r_[measurement["rate"], measurement["interval"]]
    return "{:.1f} ({:.1f} to {:.1f})".format(*percentages)


def _make_false_positive_table() -> ReportTable:
    result = read_result("nplm/calibration")
    header = ["Data", "Null", "Reference size, sample size", "References x samples", "Toys"]
    table = ReportTable("", [*header, "% rejected at 5%", "% rejected at 1%"])
    all_measurements = []
    for scenario in result["checks"]:
        measurements = [scenario[str(level)] for level in SIGNIFICANCE_LEVELS]
        all_measurements += measurements
        size_suffix = " (Poisson)" if scenario["is_poisson"] else ""
        table.rows.append(
            [
                scenario["data"],
                scenario["null"],
                "{reference_size:,}, {size:,}".format(**scenario) + size_suffix,
                "{repeats} x {samples}".format(**scenario),
                str(scenario["n_toys"]),
                *map(_format_rejection_rate, measurements),
            ]
        )
    rates = np.array([measurement["rate"] for measurement in all_measurements])
    lower, upper = np.transpose([measurement["interval"] for measurement in all_measurements])
    table.notes = [
        f"Of the {len(rates)} rates, {np.sum(rates > upper)} are above their expected range and "
        f"{np.sum(rates < lower)} are below it. {describe_result_hardware(result)}."
    ]
    return table


def _make_tail_table() -> ReportTable:
    result = read_result("nplm/tails")
    scenarios = result["checks"]
    thresholds = list(scenarios[0]["beyond"])
    sample_counts = [scenario["repeats"] * scenario["samples"] for scenario in scenarios]
    rows = [
        [scenario["data"], scenario["null"], f"{count:,}", *map(str, scenario["beyond"].values())]
        for scenario, count in zip(scenarios, sample_counts, strict=True)
    ]
    totals = [
        sum(scenario["beyond"][threshold] for scenario in scenarios) for threshold in thresholds
    ]
    expected_totals = sum(sample_counts) * stats.norm.sf(np.array(thresholds, float))
    rows.append(["total", "", f"{sum(sample_counts):,}", *map(str, totals)])
    expected_entries = (f"{total:.0f}" for total in expected_totals)
    rows.append(["expected for an exact test", "", "", *expected_entries])
    note = "Each row has {repeats} references, samples of {size} rows and {n_toys} toys."
    header = ["Data", "Null", "Samples", *(f"Z > {float(threshold):g}" for threshold in thresholds)]
    return ReportTable(
        "", header, rows, [f"{note.format(**scenarios[0])} {describe_result_hardware(result)}."]
    )


def _make_significance_table() -> ReportTable:
    result, benchmark = read_result("nplm/1d_significance"), read_result("nplm/1d_benchmark")
    chi2_fits, median_z_scores = result["published_null"], result["median_z"]
    rows = [
        [
            signal,
            f"{published_z:.2f}",
            *(
                f"{np.mean(z_scores):.2f} ± {stats.sem(z_scores):.2f}"
                for z_scores in median_z_scores[signal].values()
            ),
        ]
        for signal, published_z in result["published_z"].items()
    ]
    notes = [
        f"Each entry is the median Z, as the mean and standard error over {len(chi2_fits)} "
        f"references, each with {result['toys']:,} toys and {result['signal_samples']} samples of "
        f"each signal. The null distribution has {np.mean([fit['dof'] for fit in chi2_fits]):.2f} "
        f"degrees of freedom, compared with the published {_PUBLISHED_DOF}. Its χ² fit passes the "
        f"goodness-of-fit test for {sum(fit['passes'] for fit in chi2_fits)} of the references.",
        "The run in the figure, with 300 null toys and 100 samples of each signal, takes "
        f"{benchmark['seconds']:.1f} s. {describe_result_hardware(benchmark)}.",
    ]
    return ReportTable("", ["Signal", "published", *median_z_scores["tail"]], rows, notes)


def _make_dimuon_table() -> ReportTable:
    result = read_result("nplm/dimuon_study")
    rows = [
        [
            name,
            f"{summary['median_z']:z.1f}",
            f"{100 * summary['rejected_at_5%']:.0f}",
            f"{100 * summary['share_at_lower_bound']:.0f}",
        ]
        for name, summary in result["results"].items()
    ]
    note = "Each row has {samples} samples for each of {references} references, with {toys:,} toys."
    header = ["Sample", "Median Z", "% rejected at 5%", "% with Z as a lower bound"]
    return ReportTable(
        "", header, rows, [f"{note.format(**result)} {describe_result_hardware(result)}."]
    )


def _make_library_timing_table() -> ReportTable:
    results = read_toy_timings()
    header = [
        "Features",
        "Reference size, centers",
        "This package, ms",
        "Library, s",
        "Library iterations",
        "Speedup",
        "Ratio of t, library / this package",
    ]
    table = ReportTable("", header, notes=[f"{describe_result_hardware(*results.values())}."])
    for n_features, result in results.items():
        library_run = result["library"][-1]
        table.rows.append(
            [
                str(n_features),
                "{reference_size:,}, {n_centers:,}".format(**result),
                f"{1000 * result['seconds_per_toy']:.1f}",
                f"{library_run['seconds']:.1f}",
                str(library_run["iterations"]),
                format_speedup(library_run["speed_up"]),
                f"{library_run['t_ratio']:.3f}",
            ]
        )
    return table


def _make_network_timing_table() -> ReportTable:
    result_1d, dimuon_result = read_result("nplm/1d_benchmark"), read_result("nplm/dimuon_timing")
    timings = {"1D, published settings": result_1d["timing"], "CMS dimuon, defaults": dimuon_result}
    rows = [
        [
            problem,
            f"{1000 * timing['kernel']['seconds_per_toy']:.1f}",
            ", ".join(map(str, timing["network"]["hidden"])),
            f"{timing['network']['seconds_per_toy']:.0f}",
        ]
        for problem, timing in timings.items()
    ]
    header = ["Problem", "Kernel, ms", "Hidden units", "Network, s"]
    return ReportTable("", header, rows, [f"{describe_result_hardware(result_1d, dimuon_result)}."])


def _make_power_table() -> ReportTable:
    result = read_result("nplm/power")
    names = list(map(format_stored_label, result["power"]))
    methods = list(map(format_stored_label, next(iter(result["power"].values()))))
    # The shape is (n_signals, n_methods), and NPLM is the first method.
    power = np.array([list(rates.values()) for rates in result["power"].values()])
    percentages = np.round(100 * power).astype(int)
    rows = [[name, *map(str, row)] for name, row in zip(names, percentages, strict=True)]
    rows.append(["mean", *(f"{100 * mean:.0f}" for mean in power.mean(axis=0))])
    deficits = percentages.max(axis=1) - percentages[:, 0]
    best_baseline_mean = power[:, 1:].max(axis=1).mean()
    note = (
        f"The mean of the best baseline in each row is {100 * best_baseline_mean:.0f}. A baseline "
        f"has more power than NPLM in {np.count_nonzero(deficits)} of the {len(names)} rows. The "
        f"largest difference is for '{names[deficits.argmax()]}', at {deficits.max()} percentage "
        f"points. All methods use the same {result['references']} references, each with "
        f"{result['null_samples']} null samples for the threshold and {result['signal_samples']} "
        f"samples of each signal. {describe_result_hardware(result)}."
    )
    return ReportTable("", ["Data and signal", *methods], rows, [note])


def _make_csv_reading_table() -> ReportTable:
    result = read_result("benchmarks/csv_reading")
    readers = {"pandas": "pandas", "pandas_typed": "pandas, typed", "kf_keras": "This package"}
    rows = [
        [name.replace("_", " ")]
        + [
            "{seconds:.2f} s, {added_megabytes:.0f} MB".format_map(table["medians"][reader])
            for reader in readers
        ]
        for name, table in result["tables"].items()
    ]
    note = f"Medians of {result['repeat_count']} runs. {describe_result_hardware(result)}."
    return ReportTable("", ["Columns", *readers.values()], rows, [note])


def make_blocks() -> dict[str, ReportTable]:
    """Return the content of each generated block of the page, by block name."""
    return {
        "false-alarms": _make_false_positive_table(),
        "tails": _make_tail_table(),
        "significance": _make_significance_table(),
        "dimuon": _make_dimuon_table(),
        "peer": _make_library_timing_table(),
        "network": _make_network_timing_table(),
        "power": _make_power_table(),
        "csv-reading": _make_csv_reading_table(),
    }
