"""Measures memory for the tests of `memory_gb`."""

import tracemalloc


def measure_peak_gb(function, *arguments):
    """Call `function(*arguments)`, and return the peak of its allocations in gigabytes."""
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1] / 1e9
    finally:
        tracemalloc.stop()
