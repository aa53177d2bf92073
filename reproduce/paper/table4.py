"""Table 4 as data: its methods, presets and columns, and the paper's values."""

from dataclasses import replace
from pathlib import Path

from reproduce.paper.overrides import select_dataset
from reproduce.paper.settings import PaperMethod, Settings
from reproduce.paper.tables import Column, PaperTable

DATASETS = ("fashion_mnist", "cifar10", "cifar100")
_KF_WEIGHTS = (("block1", 0.009), ("block2", 0.027), ("block3", 0.09), ("block4", 0.27))
_KF_METHOD = PaperMethod("kf", kf_weights=_KF_WEIGHTS, nugget=1e-4, warmup=500)
METHODS = {
    "bn": PaperMethod("bn"),
    "kf": _KF_METHOD,
    "do": PaperMethod("do", dropout=((0, 0.3),)),
    "do-kf": replace(_KF_METHOD, name="do-kf", dropout=((0, 0.3),)),
}

_PAPER = Settings("paper", "", "wrn", (16, 8), 200, "stepped", 0, 10_000, augment=True)
PRESETS = {
    "quick": replace(
        _PAPER, preset="quick", size=(10, 1), epochs=4, train_size=2000, test_size=1000
    ),
    "cpu": replace(_PAPER, preset="cpu", size=(10, 1), epochs=150, train_size=1000),
    "short": replace(_PAPER, preset="short", epochs=30),
    "paper": _PAPER,
    "smoke": replace(_PAPER, preset="smoke", size=(10, 1), epochs=1, train_size=200, test_size=200),
}
"""A `train_size` of 0 denotes the full training set."""
DEFAULT_RUN_COUNTS = {"quick": 1, "cpu": 5, "short": 5, "paper": 5, "smoke": 1}

TABLE = PaperTable(
    name="table4",
    script="table4_wrn.py",
    title="Table 4: median test error in %",
    columns=[
        Column("Fashion-MNIST", lambda settings: settings.dataset == "fashion_mnist"),
        Column("CIFAR-10", lambda settings: settings.dataset == "cifar10"),
        Column("CIFAR-10.1", lambda settings: settings.dataset == "cifar10", "cifar10_1_v6"),
        Column("CIFAR-100", lambda settings: settings.dataset == "cifar100"),
    ],
    datasets=DATASETS,
    other_columns=[Column("Data augmented", lambda settings: settings.network == "wrn")],
    layers=tuple(dict(_KF_WEIGHTS)),
    row_titles={"bn": "BN", "kf": "BN+KF", "do": "BN+DO", "do-kf": "BN+DO+KF"},
    published={
        "bn": ["4.95", "4.68", "10.85", "20.39"],
        "kf": ["4.90", "4.53", "10.55", "20.27"],
        "do": ["4.82", "4.43", "10.50", "19.50"],
        "do-kf": ["4.73", "4.22", "10.30", "19.20"],
    },
    uses_median=True,
)


def make_configuration(
    settings: Settings, method_name: str, dataset: str | Path, uses_code_weights: bool = False
) -> Settings:
    """Return the preset `settings` with one of the `METHODS`, on `dataset`.

    With `uses_code_weights`, CIFAR-100 has the smaller KF weights of the authors' code.
    """
    method = METHODS[method_name]
    if dataset == "cifar100" and method.kf_weights:
        divisor = 30 if uses_code_weights else 1
        weights = tuple((layer, weight / divisor) for layer, weight in method.kf_weights)
        method = replace(method, kf_weights=weights, bandwidth=3.5)
    if settings.preset in ("quick", "smoke"):
        method = replace(method, warmup=0)  # the warmup would be longer than the run
    return replace(select_dataset(settings, dataset), method=method)
