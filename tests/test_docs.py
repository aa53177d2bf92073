"""The docs' code runs, their figures match the result files, and their links are valid."""

import re
import shlex
import shutil

from reproduce import update_docs

import numpy as np
import pytest

from tests.forked_scripts import run_script
from tests.support import ROOT, fail_on_warnings, require_backend

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
HUB_PAGE = ROOT / "docs" / "keras-hub.md"


def extract_code(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@require_backend("tensorflow")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if extract_code(page, "python") and page != HUB_PAGE],
    ids=lambda page: page.name,
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KF_KERAS_DATA", raising=False)
    exec(compile(extract_code(page, "python"), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.backends
@require_backend("torch")
def test_torch_loop_example_lowers_kf_error():
    def compute_final_error(code):
        exec(code.replace("import torch", "import torch; torch.manual_seed(0)"), namespace := {})
        return float(namespace["error"].detach())

    code = extract_code(ROOT / "docs" / "own-training.md", "py")  # the other blocks need TensorFlow
    assert compute_final_error(code) < 0.9 * compute_final_error(code.replace(" + error", ""))


@pytest.mark.tutorials
def test_keras_hub_tutorials_improve_metrics(tmp_path, monkeypatch, real_data):
    monkeypatch.chdir(tmp_path)
    exec(extract_code(HUB_PAGE, "python"), namespace := {})
    assert namespace["accuracy"] > 0.25
    assert (tmp_path / "my_resnet" / "task.json").exists()
    assert namespace["history"]["kf_error"][-1] < namespace["history"]["kf_error"][0]


def collect_commands():
    """Return the scripts of the shell blocks, with the smoke preset and a fifth of any runs."""
    shell = "\n".join(extract_code(page, "sh") for page in PAGES).replace("\\\n", " ")
    commands = {}
    for backend, line in re.findall(r"(?:KERAS_BACKEND=(\w+) )?python (\w+/[^#'\n]+)", shell):
        if re.search("update_docs|cpu_training", line):  # other tests run these in process
            continue
        line = re.sub(r"--(preset|train-size|epochs|runs) \w+", "", line)
        if "--report" not in line:
            accepts_shards = (
                re.search(r"table\d_|compare_regularizers", line) and "--shard" not in line
            )
            line += " --preset smoke --shard 1/5" if accepts_shards else " --preset smoke"
        if "table2_mnist" in line:  # test_workers.py runs it with workers
            line += " --jobs 1"
        arguments = shlex.split(line.replace("$SLURM_ARRAY_TASK_ID", "0"))
        commands[backend, *arguments] = pytest.param(
            arguments, marks=require_backend(backend or "tensorflow"), id=" ".join(arguments[:3])
        )
    return list(commands.values())


@pytest.mark.commands
@pytest.mark.parametrize("arguments", collect_commands())
def test_documented_command_runs_without_warnings(arguments, tmp_path, real_data):
    script, *options = arguments
    for option in options:
        if option.startswith("results/") and (ROOT / option).is_dir():
            shutil.copytree(ROOT / option, tmp_path / option)
    for name, size in {"background.csv": 4300, "observed.csv": 2000}.items():
        if name in options:
            events = np.random.default_rng(size).normal(size=(size, 5))
            np.savetxt(tmp_path / name, events, delimiter=",", header="pt1,pt2,eta1,eta2,delta_phi")
    # Unlike the other tests, these compile with XLA's default options.
    output = run_script(ROOT / script, *options, directory=tmp_path, XLA_FLAGS="")
    assert not re.findall(r".*Warning: .*", output)


@fail_on_warnings
def test_update_docs_regenerates_blocks_and_moves_images(tmp_path, monkeypatch):
    for directory in ("docs/images", "docs/results", "results"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "results" / "plot.png").write_bytes(b"image")
    expected = {name: (ROOT / name).read_text("utf-8") for name in update_docs.PAGES}
    for name, text in expected.items():
        stale = re.sub(r"(?s)(<!-- (\S+) -->\n).*?(<!-- /\2 -->)", r"\1stale\n\3", text)
        assert stale != text
        (tmp_path / name).write_text(stale, "utf-8")
    monkeypatch.setattr(update_docs, "ROOT", tmp_path)
    monkeypatch.setattr(update_docs, "RESULTS", tmp_path / "results")
    update_docs.main([])
    for name, text in expected.items():
        actual = (tmp_path / name).read_text("utf-8")
        assert actual == text, f"{name} is stale. Run `python reproduce/update_docs.py`."
    assert (tmp_path / "docs/images/plot.png").read_bytes() == b"image"
    assert (tmp_path / "docs/images/regularizers.png").read_bytes().startswith(b"\x89PNG")


def test_results_come_from_committed_code():
    results = (ROOT / "results").rglob("*.json")
    assert not [path for path in results if '-dirty"' in path.read_text("utf-8")]


@pytest.mark.parametrize("page", sorted((ROOT / "docs").glob("*.md")), ids=lambda page: page.name)
def test_manual_page_has_no_generated_blocks(page):
    assert "<!--" not in page.read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        linked_page = page.parent / target if target else page
        assert linked_page.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_page.read_text("utf-8"), re.MULTILINE)
            titles = [re.sub(r"[^\w -]", "", heading) for heading in headings]
            assert anchor in [title.lower().replace(" ", "-") for title in titles]
