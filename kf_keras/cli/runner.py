"""The implementation of `kf-keras test`."""

import argparse
import sys
from typing import Any

from kf_keras.cli import report
from kf_keras.cli.exit_status import EXIT_CHANGED, EXIT_FAILED, EXIT_UNCHANGED, INPUT_ERRORS
from kf_keras.cli.samples import FileSample, SampleLoader
from kf_keras.two_sample import NPLM, Result

# Reference rows per data row. Below this ratio, an unweighted reference without nuisances uses the
# permutation null.
_MIN_RESAMPLING_SIZE_RATIO = 3


def _load_or_calibrate(
    options: argparse.Namespace,
    reference: FileSample,
    nuisances: dict[str, Any],
    samples: list[FileSample],
) -> NPLM:
    """Load `--calibration` if it exists. Otherwise calibrate for `samples`, and save the result."""
    if options.calibration and options.calibration.exists():
        return NPLM.load(options.calibration, *reference, nuisances)
    nplm = NPLM(independent=options.independent, random_state=options.seed)
    nplm.fit(*reference, nuisances)
    if options.expected is not None:
        nplm.calibrate(expected=options.expected, n_toys=options.toys)
    else:
        sizes = options.sizes or [sample.size for sample in samples if sample.size] or [1]
        can_permute = reference.weights is None and not nuisances
        is_reference_small = reference.size < _MIN_RESAMPLING_SIZE_RATIO * max(sizes)
        null_type = "permutation" if can_permute and is_reference_small else "resample"
        nplm.calibrate(size=(min(sizes), max(sizes)), n_toys=options.toys, null=null_type)
    if options.calibration:
        nplm.save(options.calibration)
    return nplm


def run_tests(options: argparse.Namespace) -> int:
    """Test each data file, print one line for it, and write the requested reports.

    Args:
        options: The parsed and validated arguments of `kf-keras test`.

    Returns:
        The exit status.

    Raises:
        ValueError: The reference or the calibration is invalid. An invalid data file is reported
            without stopping the others.
        OSError: The reference cannot be read, or an output cannot be written.
    """
    loader = SampleLoader(options)
    samples: dict[str, FileSample] = {}
    errors: dict[str, str] = {}
    for path in dict.fromkeys(options.data):
        try:
            samples[str(path)] = loader.read_data(path)
        except INPUT_ERRORS as error:
            errors[str(path)] = str(error)
    nuisances = loader.read_nuisances()
    for file_name, notes in loader.notes.items():
        for note in notes:
            print(f"{file_name}: note: {note}", file=sys.stderr)
    nplm = NPLM()
    if samples:
        nplm = _load_or_calibrate(options, loader.reference, nuisances, list(samples.values()))
    if samples and nplm.expects_count and options.expected is None:
        raise ValueError(
            f"--expected is required, because the calibration {options.calibration} also tests "
            "the event count."
        )
    results: dict[str, Result] = {}
    for file_name in dict.fromkeys(map(str, options.data)):
        try:
            if file_name in samples:
                results[file_name] = nplm.test(*samples[file_name], expected=options.expected)
        except INPUT_ERRORS as error:
            errors[file_name] = str(error)
        if file_name in errors:
            print(f"{file_name}: ERROR; {' '.join(errors[file_name].split())}", file=sys.stderr)
        else:
            print(report.format_summary(file_name, results[file_name], options.level), flush=True)

    if results and options.json:
        outcomes: dict[str, Result | str] = {**results, **errors}
        report.write_json(options.json, outcomes, options.level, nplm.column_types_, loader.notes)
    if results and options.plots:
        report.write_plots(options.plots, results, loader.columns)
    if errors:
        return EXIT_FAILED
    has_changed = any(report.is_significant(result, options.level) for result in results.values())
    return EXIT_CHANGED if has_changed else EXIT_UNCHANGED
