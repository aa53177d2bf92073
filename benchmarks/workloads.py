"""The training workloads of this package, and the baselines that they are timed against."""

import math
from collections.abc import Mapping
from typing import Any

from benchmarks.timing import Workload
from reproduce.common import hardware
from reproduce.paper.datasets import load_run_data
from reproduce.paper.settings import Settings
from reproduce.paper.training import PaperExperiment

import joblib
import keras
import numpy as np
from scipy import ndimage

from kf_keras import backend, networks

_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
_AFFINE_TRANSFORM, _ELASTIC_TRANSFORM = 1, 2  # Transform 0 is the identity.


def make_table_workloads(
    configurations: Mapping[str, Settings],
    data_directory: str | None,
    step_count: int | None = None,
) -> dict[str, Workload]:
    """Create workloads that call `model.fit` as the table scripts do, including batch sampling.

    Args:
        configurations: The training settings, by workload name.
        data_directory: The directory of the data files, or None for the default.
        step_count: The number of steps in a round, or None for one epoch.

    Returns:
        The workloads, by name.
    """

    def make_workload(settings: Settings) -> Workload:
        experiment = PaperExperiment(
            settings, hardware.detect_hardware(settings.batch_size), data_directory
        )
        round_step_count = step_count or settings.steps_per_epoch
        return Workload(
            lambda epoch: experiment.fit_epoch(0, epoch, steps=round_step_count)["loss"],
            round_step_count,
        )

    return {name: make_workload(settings) for name, settings in configurations.items()}


def make_fit_workload(
    model: keras.Model, x: np.ndarray, y: np.ndarray, batch_size: int, autotune: bool = True
) -> Workload:
    """Compile a classifier with Adam and the defaults of Keras, for training on arrays.

    Args:
        model: A model that outputs logits.
        x: Inputs of shape (n_rows, ...).
        y: Integer labels of shape (n_rows,).
        batch_size: The number of rows in a batch.
        autotune: Whether TensorFlow autotunes the input pipeline, as it does for arrays. An epoch
            may then end with a wait for the autotuner that is as long as its steps.

    Returns:
        A workload whose round is one epoch of `model.fit`.
    """
    model.compile("adam", _LOSS)
    data: dict[str, Any] = {"x": x, "y": y, "batch_size": batch_size}
    if not autotune and backend.NAME == "tensorflow":
        data = {"x": backend.make_untuned_dataset((x, y), batch_size), "shuffle": False}
    return Workload(lambda _: model.fit(**data, verbose=0).history["loss"][0], len(x) // batch_size)


def _build_default_cnn(settings: Settings) -> keras.Model:
    first_filters, second_filters, first_units, second_units = settings.size
    return networks.paper_cnn((first_filters, second_filters), (first_units, second_units))


def make_default_keras_baseline(
    settings: Settings, data_directory: str | None
) -> dict[str, Workload]:
    """Create a baseline that trains the paper's CNN without KF, with the defaults of Keras.

    Args:
        settings: The network size, dataset and batch size.
        data_directory: The directory of the data files, or None for the default.

    Returns:
        One workload, named "stock_keras".
    """
    images, labels = load_run_data(settings, data_directory).train
    model = _build_default_cnn(settings)
    return {"stock_keras": make_fit_workload(model, images, labels, settings.batch_size)}


def _augment_image(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random identity, affine or elastic transform to a square 2D `image`, with SciPy."""
    transform, size = rng.integers(3), len(image)
    if transform == _AFFINE_TRANSFORM:
        angle, shear = np.radians(rng.uniform(-10, 10, 2))
        matrix = rng.uniform(0.97, 1.03, 2) * np.array(
            [
                [math.cos(angle), -math.sin(angle + shear)],
                [math.sin(angle), math.cos(angle + shear)],
            ]
        )
        center = np.full(2, (size - 1) / 2)
        offset = center - matrix @ center + rng.uniform(-2, 2, 2)
        return ndimage.affine_transform(image, matrix, offset, order=1)
    if transform == _ELASTIC_TRANSFORM:
        noise = rng.uniform(-1, 1, (2, size, size))
        displacements = 150 * ndimage.gaussian_filter(noise, 10, mode="constant", axes=(1, 2))
        return ndimage.map_coordinates(image, np.indices(image.shape) + displacements, order=1)
    return image


def make_authors_baseline(
    settings: Settings, data_directory: str | None, step_count: int
) -> dict[str, Workload]:
    """Create a baseline with the training procedure of the paper's authors.

    It runs on TensorFlow in float32, augments one image at a time in Python, and updates the batch
    normalization statistics in a second forward pass. It omits KF, which favors the baseline.

    Args:
        settings: The network size, dataset and batch size.
        data_directory: The directory of the data files, or None for the default.
        step_count: The number of steps in a round.

    Returns:
        One workload, named "authors_way".
    """
    import tensorflow as tf

    images, labels = load_run_data(settings, data_directory).train
    model, rng = _build_default_cnn(settings), np.random.default_rng(0)
    model.compile("adam", _LOSS)
    update_statistics = tf.function(lambda x: model(x, training=True))

    def train_round(_: int) -> float:
        model.reset_metrics()
        for batch_indices in rng.integers(len(images), size=(step_count, settings.batch_size)):
            augmented_images = [
                _augment_image(image[..., 0].astype("float32"), rng)
                for image in images[batch_indices]
            ]
            x = np.stack(augmented_images)[..., None]
            loss = model.train_on_batch(x, labels[batch_indices])
            update_statistics(x)
        return float(loss)

    return {"authors_way": Workload(train_round, step_count)}


def build_torch_cnn(layer_widths: tuple[int, ...]) -> Any:
    """Build the CNN of the paper's Table 1 in torch, without Keras.

    Args:
        layer_widths: The filter counts of the two convolutional blocks, followed by the unit
            counts of the two hidden dense layers.

    Returns:
        A `torch.nn.Sequential` that maps images of shape (batch_size, 1, height, width) to logits
        of shape (batch_size, 10).
    """
    from torch import nn

    first_filters, second_filters, first_units, second_units = layer_widths
    modules: list[Any] = []
    for block_channels, filters in ((1, first_filters), (first_filters, second_filters)):
        convolutions = (block_channels, 3, 0), (filters, 3, 0), (filters, 5, 2)
        for channels, kernel_size, padding in convolutions:
            convolution = nn.Conv2d(channels, filters, kernel_size, padding=padding, bias=False)
            modules += [convolution, nn.BatchNorm2d(filters), nn.ReLU()]
        modules.append(nn.MaxPool2d(2))
    modules += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    for input_units, units in ((second_filters, first_units), (first_units, second_units)):
        modules += [nn.Linear(input_units, units, bias=False), nn.BatchNorm1d(units), nn.ReLU()]
    return nn.Sequential(*modules, nn.Linear(second_units, 10))


def make_torch_baseline(
    name: str, settings: Settings, data_directory: str | None, should_compile: bool
) -> dict[str, Workload]:
    """Create a baseline that trains the paper's CNN without KF in torch.

    It uses CUDA graphs, bfloat16 and the channels-last layout, and keeps the data on the device.

    Args:
        name: The name of the workload.
        settings: The network size, dataset and batch size.
        data_directory: The directory of the data files, or None for the default.
        should_compile: Whether to enable `torch.compile`.

    Returns:
        One workload, named `name`, whose round is one epoch.
    """
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Emulated bfloat16 would make the baseline slower than float32.
    has_bfloat16 = device == "cuda" or hardware.has_cpu_bfloat16()
    torch.set_num_threads(joblib.cpu_count())
    torch.backends.cudnn.benchmark = True
    arrays = load_run_data(settings, data_directory).train
    images, labels = (torch.tensor(array, device=device) for array in arrays)
    images, labels = images.permute(0, 3, 1, 2) / 255, labels.long()
    network = build_torch_cnn(settings.size).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    @torch.compile(mode="reduce-overhead", disable=not should_compile)
    def compute_loss(x: Any, y: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, has_bfloat16):
            return torch.nn.functional.cross_entropy(network(x), y)

    def train_round(_: int) -> float:
        total_loss = torch.zeros((), device=device)
        for batch_indices in torch.randperm(len(images), device=device).split(settings.batch_size):
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            loss = compute_loss(images[batch_indices], labels[batch_indices])
            loss.backward()
            optimizer.step()
            total_loss += loss.detach()
        return total_loss.item() / settings.steps_per_epoch

    return {name: Workload(train_round, settings.steps_per_epoch)}
