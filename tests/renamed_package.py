"""Simulates a refactoring, to check that stored files do not depend on Python names."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_with_renamed_package(program, name_pattern, directory):
    """Run `program` on a copy of kf_keras in which each match of `name_pattern` has a suffix.

    File names are renamed too. The migration module is copied unchanged, because its strings are
    the names of a release.
    """

    def rename_matches(text):
        return re.sub(name_pattern, r"\g<0>_renamed", text)

    for source_path in [*ROOT.glob("kf_keras/**/*.py"), *ROOT.glob("kf_keras/**/*.pyi")]:
        text = source_path.read_text("utf-8")
        target_path = directory / rename_matches(source_path.relative_to(ROOT).as_posix())
        target_path.parent.mkdir(parents=True, exist_ok=True)
        is_migration_module = source_path.stem == "released_pickles"
        target_path.write_text(text if is_migration_module else rename_matches(text), "utf-8")
    command = [sys.executable, "-c", f"import sys; sys.path.insert(1, {str(ROOT)!r})\n{program}"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
