"""Table 2 as data: its methods, presets and columns, and the paper's values."""

from dataclasses import replace

from reproduce.paper.settings import PaperMethod, Settings
from reproduce.paper.tables import Column, PaperTable

METHODS = {
    "bn": PaperMethod("bn"),
    "do25": PaperMethod("do25", dropout=tuple((layer, 0.25) for layer in range(1, 9))),
    "do40": PaperMethod("do40", dropout=((3, 0.4), (6, 0.4), (8, 0.2))),
    "kf6": PaperMethod("kf6", kf_weights=(("layer6", 100.0),), bandwidth=1.0, nugget=1e-4),
    "kf36": PaperMethod(
        "kf36", kf_weights=(("layer3", 1.0), ("layer6", 10.0)), bandwidth=2.0, nugget=1e-4
    ),
    "kf6-literal": PaperMethod(
        "kf6-literal",
        kf_weights=(("layer6", 1.0),),
        bandwidth=1.0,
        nugget=1e-4,
        objective="literal",
    ),
}

_PAPER = Settings("paper", "mnist", "cnn", (150, 300, 1200, 300), 20, "text", 60_000, 10_000)
_CPU_FULL = replace(_PAPER, preset="cpu-full", size=(32, 64, 256, 64))
PRESETS = {
    "quick": Settings("quick", "mnist_sample", "cnn", (8, 16, 128, 64), 5, "cosine", 10_000, 2000),
    "cpu": replace(_CPU_FULL, preset="cpu", train_size=10_000),
    "cpu-full": _CPU_FULL,
    "paper": _PAPER,
    "fast": replace(
        _PAPER, preset="fast", size=(64, 128, 512, 128), schedule="cosine", batch_size=250
    ),
    "smoke": Settings("smoke", "mnist_sample", "cnn", (4, 8, 16, 16), 1, "cosine", 400, 200),
}
DEFAULT_RUN_COUNTS = {"quick": 1, "cpu": 8, "cpu-full": 8, "paper": 20, "fast": 5, "smoke": 1}

_ORIGINAL = Column(
    "Original MNIST", lambda settings: settings.network == "cnn" and not settings.augment
)
_AUGMENTED = Column(
    "Data augmented", lambda settings: settings.network == "cnn" and settings.augment
)
TABLE = PaperTable(
    name="table2",
    script="table2_mnist.py",
    title="Table 2: test error in %, mean ± standard deviation",
    columns=[_ORIGINAL, _AUGMENTED, Column("QMNIST", _AUGMENTED.includes, "qmnist")],
    datasets=("mnist", "mnist_sample"),
    other_columns=[_ORIGINAL._replace(title="Original"), _AUGMENTED],
    layers=("relu1", "relu2", "layer3", "relu4", "relu5", "layer6", "relu7", "relu8"),
    row_titles={
        "bn": "BN only",
        "do25": "BN+DO 0.25/0.25",
        "do40": "BN+DO 0.4/0.2",
        "kf6": "BN+KF 6",
        "kf36": "BN+KF 3,6",
        "kf6-literal": "BN+KF 6, literal",
    },
    published={
        "bn": ["0.500 ± 0.054", "0.357 ± 0.029", "0.453 ± 0.025"],
        "do25": ["0.403 ± 0.048", "0.315 ± 0.033", "0.429 ± 0.012"],
        "do40": ["0.395 ± 0.036", "0.331 ± 0.031", "0.443 ± 0.018"],
        "kf6": ["0.305 ± 0.028", "0.281 ± 0.026", "0.343 ± 0.012"],
        "kf36": ["0.307 ± 0.027", "0.276 ± 0.027", "0.356 ± 0.012"],
    },
)


def make_configuration(settings: Settings, method_name: str, augment: bool) -> Settings:
    """Return the preset `settings` with one of the `METHODS`, for one column of the table."""
    method = METHODS[method_name]
    # The authors' KF weights are too large for the smallest networks.
    if settings.preset in ("quick", "smoke"):
        method = method.apply_library_defaults()
    return replace(settings, method=method, augment=augment)
