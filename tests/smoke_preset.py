"""In-process execution of a script with `--preset smoke`."""

import json


def run_smoke_preset(script, output_directory, *arguments):
    """Call `script.main`, and return the JSON files in `output_directory` by file stem."""
    script.main(["--preset", "smoke", "--out", str(output_directory), *map(str, arguments)])
    return {path.stem: json.loads(path.read_bytes()) for path in output_directory.glob("*.json")}
