"""The generated blocks of docs/results/training-speed.md."""

import re
from collections import defaultdict

from reproduce.common.provenance import RESULTS, read_result
from reproduce.common.report import (
    NOT_RUN,
    ReportTable,
    describe_result_hardware,
    describe_run_hardware,
    format_mean_and_std,
    get_scores,
)
from reproduce.common.results import read_runs_by_settings
from reproduce.paper import table2
from reproduce.paper.settings import Settings

import numpy as np

_BACKEND_TITLES = {"tensorflow": "TensorFlow", "jax": "JAX"}
RATIO_TITLES = {
    "gpu_training": {
        "torch_compile / kf6": "GPU: paper CNN with KF 6 vs. torch.compile without KF",
        "torch_compile_padded / kf6": "GPU: the same vs. torch with filters also padded to 160/320",
        "stock_keras / kf6": "GPU: the same vs. Keras fit with its defaults in float32",
        "kf6 / bn": "GPU: KF on one layer of the paper CNN",
        "kf36 / bn": "GPU: KF on two layers",
        "wrn_kf / wrn_bn": "GPU: KF on four blocks of WRN-16-8",
        "kf6_augmented / kf6_shuffled": "GPU: augmentation and balanced sampling",
    },
    "cpu_training_tensorflow": {
        "quick_kf6 / quick_bn": "CPU, TensorFlow: KF on the quick CNN",
        "authors_way / paper_kf6": "CPU, TensorFlow: augmented step vs. the authors' procedure",
    },
    "cpu_training_jax": {"quick_kf6 / quick_bn": "CPU, JAX: KF on the quick CNN"},
}
"""The title of each time ratio, by result file. One with "vs." is a speedup, else an overhead."""


def _make_ratio_table() -> ReportTable:
    records = {file_name: read_result(f"benchmarks/{file_name}") for file_name in RATIO_TITLES}
    header = ["Comparison", "Result", "ms per step", "Rounds"]
    table = ReportTable("", header, notes=[f"{describe_result_hardware(*records.values())}."])
    for file_name, record in records.items():
        for ratio_name, title in RATIO_TITLES[file_name].items():
            ratio = record["ratios"][ratio_name]
            timings = [record["contenders"][name] for name in ratio_name.split(" / ")]
            table.rows.append(
                [
                    title,
                    f"{ratio:.2f} times as fast" if "vs." in title else f"{ratio - 1:.1%} overhead",
                    " / ".join(f"{timing['ms_per_step']:.2f}" for timing in timings),
                    str(len(timings[0]["rounds_ms"])),
                ]
            )
    return table


def _make_mlp_table() -> ReportTable:
    table = ReportTable("", ["MLP", "Backend", "Batch size 32", "Batch size 64", "Batch size 128"])
    for backend, backend_title in _BACKEND_TITLES.items():
        record = read_result(f"benchmarks/cpu_training_{backend}")
        entries_by_widths = defaultdict(list)
        for name, timing in record["contenders"].items():
            if match := re.fullmatch(r"mlp_(.*)_at_\d+", name):
                ratio = record["ratios"][f"{name}_kf / {name}"]
                entry = f"{ratio:.2f} ({timing['ms_per_step']:.1f} ms)"
                entries_by_widths[match[1].replace("_", "-")].append(entry)
                round_count = len(timing["rounds_ms"])
        for widths, entries in entries_by_widths.items():
            table.rows.append([f"784-{widths}-10", backend_title, *entries])
        table.notes.append(f"{describe_result_hardware(record)}, {round_count} rounds.")
    return table


def _make_step_ratio_table() -> ReportTable:
    """Return a table of the stored results of `kf_overhead.py`."""
    table = ReportTable("", ["Model", "Backend", "Step time ratio"])
    for path in sorted(RESULTS.glob("benchmarks/kf_overhead_*.json")):
        record = read_result(f"benchmarks/{path.stem}")
        backend = record["environment"]["backend"]
        backend_title = _BACKEND_TITLES.get(backend, backend)
        for name, ratio in record["ratios"].items():
            timing = record["contenders"][name]
            entry = f"{ratio:.2f} ({timing['ms_per_step']:.1f} ms)"
            table.rows.append([name, backend_title, entry])
        round_count = len(timing["rounds_ms"])
        table.notes.append(f"{describe_result_hardware(record)}, {round_count} rounds.")
    return table


def _make_effect_table() -> ReportTable:
    record = read_result("benchmarks/kf_effect_tensorflow")
    header = ["Architecture", "mean(D)", "Gradient ratio", "Change of the update"]
    note = (
        f"{record['steps']} steps at batch size {record['batch_size']}, one run each, on "
        f"{describe_result_hardware(record)}."
    )
    table = ReportTable("", header, notes=[note])
    for name, effect in record["architectures"].items():
        table.rows.append(
            [
                name,
                f"{effect['mean_squared_distance']:.3g}",
                f"{effect['gradient_ratio']:.2f}",
                f"{effect['update_change']:.0%}",
            ]
        )
    return table


def _make_cpu_throughput_table() -> ReportTable:
    header = ["CPU", "Implementation", "Processes", "Steps per second"]
    table = ReportTable("", [*header, "Speed relative to the fastest torch.compile"])
    titles = {"ours": "This package, with KF 6", "torch_compile": "torch.compile, without KF"}
    for isa, cpu_title in {"avx2": "AVX2", "native": "AVX-512 BF16"}.items():
        record = read_result(f"benchmarks/cpu_tables_{isa}")
        for name, timing in record["contenders"].items():
            implementation, process_label = name.split(", ")
            table.rows.append(
                [
                    cpu_title,
                    titles[implementation],
                    process_label,
                    f"{1000 / timing['ms_per_step']:.1f}",
                    f"{record['ratios'][name]:.2f}",
                ]
            )
        round_count = len(timing["rounds_ms"])
        hardware = describe_result_hardware(record)
        table.notes.append(f"{cpu_title}: {hardware}, {record['precision']}, {round_count} rounds.")
    return table


def _make_quick_preset_table() -> ReportTable:
    record = read_result("benchmarks/readme_table")
    usages = record["contenders"]
    header = ["Version", "Wall-clock seconds", "CPU seconds", "Current time as a fraction"]
    table = ReportTable("", header, notes=[f"{describe_result_hardware(record)}, one run each."])
    for name, usage in usages.items():
        ratio = usages["current"]["wall_seconds"] / usage["wall_seconds"]
        seconds = (f"{usage[key]:,.0f}" for key in ("wall_seconds", "cpu_seconds"))
        table.rows.append([name, *seconds, f"{ratio:.2f}"])
    return table


def _make_fast_preset_block() -> ReportTable | str:
    """Return a table of the runs of the preset "fast", or a sentence if there are none."""
    stored_runs = read_runs_by_settings(RESULTS / table2.TABLE.name, Settings)
    configurations = [settings for settings in stored_runs if settings.preset == "fast"]
    if not configurations:
        return f"Test error and training time: {NOT_RUN}.\n"
    configurations.sort(key=lambda settings: (not settings.validation, settings.epochs))
    table = ReportTable("", ["Evaluated on", "Epochs", "Error, %", "Training seconds", "Hardware"])
    for settings in configurations:
        runs = list(stored_runs[settings].values())
        errors, seconds = get_scores(runs, "test_error"), get_scores(runs, "train_seconds")
        table.rows.append(
            [
                "validation set" if settings.validation else "test set",
                str(settings.epochs),
                format_mean_and_std(errors),
                "not timed in isolation" if settings.validation else f"{np.mean(seconds):.1f}",
                describe_run_hardware(runs),
            ]
        )
    return table


def _describe_gpu_profile() -> str:
    record = read_result("benchmarks/gpu_profile")
    category_times = ", ".join(
        f"{category} {microseconds:.0f}" for category, microseconds in record["us_per_step"].items()
    ).replace("factorisation", "factorization")  # The stored key has British spelling.
    return (
        f"Time per step in µs, averaged over {record['steps']} steps on "
        f"{describe_result_hardware(record)}: {category_times}. The arithmetic lower bound is "
        f"{record['floor_us']:.0f} µs, at the throughput of a large bfloat16 matrix product.\n"
    )


def _make_overhead_table() -> ReportTable:
    records = {
        backend_title: read_result(f"benchmarks/entry_points_{backend}")
        for backend, backend_title in _BACKEND_TITLES.items()
    }
    table = ReportTable(
        "", ["Batch size", "Features", "Classes", *(f"{title}, ms" for title in records)]
    )
    for measurements in zip(*(record["steps"] for record in records.values()), strict=True):
        sizes = [f"{measurements[0][key]:,}" for key in ("batch", "features", "classes")]
        overheads = [f"{measurement['kf_ms']:.2f}" for measurement in measurements]
        table.rows.append([*sizes, *overheads])
    for backend_title, record in records.items():
        few_classes_mb, many_classes_mb = record["peak_megabytes_at_batch_1024"].values()
        compile_seconds = np.median([step["kf_compile_seconds"] for step in record["steps"]])
        table.notes.append(
            f"{backend_title} ({record['environment']['hardware']}): KF adds "
            f"{compile_seconds:.1f} s of compilation to the first step. At batch size 1,024, the "
            f"peak memory of the process is {few_classes_mb:,} MB with 10 classes, and "
            f"{many_classes_mb:,} MB with 20,000."
        )
    return table


def make_blocks() -> dict[str, ReportTable | str]:
    """Return the content of each generated block of the page, by block name."""
    return {
        "ratios": _make_ratio_table(),
        "mlps": _make_mlp_table(),
        "step-ratios": _make_step_ratio_table(),
        "effect": _make_effect_table(),
        "steps": _make_overhead_table(),
        "cpu-tables": _make_cpu_throughput_table(),
        "quick": _make_quick_preset_table(),
        "fast": _make_fast_preset_block(),
        "profile": _describe_gpu_profile(),
    }
