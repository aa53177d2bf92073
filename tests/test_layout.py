"""The layout of the repository: import layers, test directories, commands and the version."""

import ast
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import kf_keras
from tests.support import ROOT

COMMANDS = sorted(path.stem for path in (ROOT / "reproduce").glob("[!_]*.py"))


def test_import_contracts_hold():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_private_names_are_imported_only_inside_their_subpackage():
    """import-linter's graph has no imported names, and its patterns cannot match a prefix."""
    violations = []
    for package in ("benchmarks", "examples", "figures", "kf_keras", "reproduce"):
        for path in (ROOT / package).rglob("*.py"):
            importer = path.relative_to(ROOT).with_suffix("").parts
            for name in find_imported_names(path):
                parts = tuple(name.split("."))
                is_private = any(part.startswith("_") for part in parts[2:])
                if (
                    parts[0] in ("kf_keras", "reproduce")
                    and is_private
                    and parts[:2] != importer[:2]
                ):
                    violations.append(f"{path} imports {name}")
    assert not violations


def test_test_directories_mirror_packages():
    """Each directory of tests is named after a package, and each package of kf_keras has one."""
    test_directories = {
        path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/*/**/test_*.py")
    }
    for directory in test_directories:
        assert any(
            (root / directory / "__init__.py").exists() for root in (ROOT, ROOT / "kf_keras")
        )
    packages = {path.parent.name for path in ROOT.glob("kf_keras/*/__init__.py")}
    assert packages <= {directory.parts[0] for directory in test_directories}


def find_imported_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("name", COMMANDS)
def test_top_level_module_of_reproduce_is_command(name):
    text = (ROOT / "reproduce" / f"{name}.py").read_text("utf-8")
    assert text.endswith('if __name__ == "__main__":\n    main()\n')


@pytest.mark.parametrize(
    ("arguments", "directory"),
    [(["../reproduce/table2_mnist.py"], "figures"), (["-m", "reproduce.table2_mnist"], ".")],
    ids=["by path", "as a module"],
)
def test_script_imports_its_clone_before_installed_package(arguments, directory, tmp_path):
    shutil.copytree(ROOT / "reproduce", tmp_path / "reproduce")
    (tmp_path / "figures").mkdir()
    (tmp_path / "kf_keras.py").write_text(
        "import os; raise SystemExit('The clone, log level ' + os.environ['TF_CPP_MIN_LOG_LEVEL'])"
    )
    (tmp_path / "keras.py").write_text("import kf_keras")
    removed_variables = ("PYTHONPATH", "TF_CPP_MIN_LOG_LEVEL")
    environment = {
        name: value for name, value in os.environ.items() if name not in removed_variables
    }
    process = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path / directory, env=environment, capture_output=True
    )
    assert process.stderr.strip() == b"The clone, log level 3"


def test_version_matches_changelog_and_citation():
    releases = re.findall(r"^## (\d\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert kf_keras.__version__ == metadata.version("kf-keras") == releases[0]
    assert f"version: {releases[0]}" in (ROOT / "CITATION.cff").read_text("utf-8").splitlines()
