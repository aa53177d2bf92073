from .augmentation import MnistAugmentation, ShiftAndFlip
from .catalog import full_size, num_classes
from .corruptions import CORRUPTIONS, corrupt
from .errors import DataError, DataMissing
from .images import Images, load
from .sampler import BalancedBatches, balanced_dataset, balanced_indices
from .tables import Table, load_columns, load_table
from .texts import TaggedSentences, Texts, load_tagged_sentences, load_texts

__all__ = [
    "CORRUPTIONS",
    "BalancedBatches",
    "DataError",
    "DataMissing",
    "Images",
    "MnistAugmentation",
    "ShiftAndFlip",
    "Table",
    "TaggedSentences",
    "Texts",
    "balanced_dataset",
    "balanced_indices",
    "corrupt",
    "full_size",
    "load",
    "load_columns",
    "load_table",
    "load_tagged_sentences",
    "load_texts",
    "num_classes",
]
