"""Segment images of two digits with a U-Net and KF. Each pixel is a digit or the background."""

import keras
import numpy as np
from keras import layers

import kf_keras as kf

BACKGROUND_CLASS = 10


def load_digit_pairs(split: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `size` images (16, 32, 1) of two digits side by side, and their pixels' classes."""
    pixels, digits = kf.data.load("mnist_sample", split, size=2 * size)
    images = np.pad(pixels[:, ::2, ::2, 0], ((0, 0), (1, 1), (1, 1))) / 255
    masks = np.where(images > 0.25, digits[:, None, None], BACKGROUND_CLASS)
    images, masks = (np.concatenate(np.split(array, 2), axis=2) for array in (images, masks))
    return images[..., None], masks


def apply_convolution(x: keras.KerasTensor, filter_count: int, size: int = 3) -> keras.KerasTensor:
    """Apply a convolution, batch normalization and a ReLU."""
    x = layers.Conv2D(filter_count, size, padding="same", use_bias=False)(x)
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))


def build_unet() -> keras.Model:
    """Build a U-Net with two downsampling stages."""
    x = inputs = keras.Input((16, 32, 1))
    skip_connections = []
    for filter_count in (8, 16):
        x = apply_convolution(x, filter_count)
        skip_connections.append(x)
        x = layers.MaxPooling2D()(x)
    x = apply_convolution(x, 32, size=5)
    for filter_count in (32, 16):
        x = layers.concatenate([layers.UpSampling2D()(x), skip_connections.pop()])
        x = apply_convolution(x, filter_count)
    return keras.Model(inputs, layers.Conv2D(BACKGROUND_CLASS + 1, 1, activation="softmax")(x))


def main(epochs: int = 10, train_size: int = 2000) -> None:
    """Train for `epochs` on `train_size` images, and print the test accuracy on digit pixels."""
    model = kf.regularize(build_unet())  # KF samples pixels from the input of the last layer.
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    model.fit(*load_digit_pairs("train", train_size), epochs=epochs, verbose=2)

    images, masks = load_digit_pairs("test", 200)
    is_correct = model.predict(images, verbose=0).argmax(axis=-1) == masks
    print(f"Test accuracy: {is_correct[masks != BACKGROUND_CLASS].mean():.3f}")


if __name__ == "__main__":
    main()
