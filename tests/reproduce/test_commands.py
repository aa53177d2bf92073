"""The error handling that all scripts share."""

import importlib

import pytest


@pytest.mark.parametrize(
    "script",
    [
        "benchmarks.kernel_peers --cases kin40k",
        "reproduce.compare_regularizers",
        "reproduce.kernel_bridge",
        "reproduce.kernel_flows",
        "reproduce.nplm_calibration",
        "reproduce.nplm_dimuon",
        "reproduce.nplm_power",
        "reproduce.table4_wrn",
    ],
)
def test_missing_data_file_exits_with_its_path(script, tmp_path):
    module, *options = script.split()
    with pytest.raises(SystemExit, match=rf"^Error: {tmp_path}\S+ is missing\. [^\n]*--data-dir"):
        importlib.import_module(module).main(
            [*options, "--data-dir", str(tmp_path), "--out", str(tmp_path / "out")]
        )
