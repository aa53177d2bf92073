"""Pretrain a backbone on the digits 0 to 4, and fine-tune it with KF on 160 images of 5 to 9."""

import keras
import numpy as np
from keras import layers

import kf_keras as kf

LOSS = "sparse_categorical_crossentropy"


def load_five_digits(split: str, first_digit: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `size` images of five consecutive digits, with labels from 0 to 4."""
    images, digits = kf.data.load("mnist_sample", split, size=2 * size)
    is_selected = (first_digit <= digits) & (digits < first_digit + 5)
    return images[is_selected], digits[is_selected] - first_digit


def add_head(backbone: keras.Model) -> keras.Model:
    """Return a classifier of five classes that shares the weights of `backbone`."""
    inputs = keras.Input((28, 28, 1))
    features = layers.GlobalAveragePooling2D()(backbone(inputs))
    return keras.Model(inputs, layers.Dense(5, "softmax")(features))


def pretrain_backbone(epochs: int, size: int) -> keras.Model:
    """Train a CNN on `size` images, without KF. A model of `keras.applications` works too."""
    convolutions = [layers.Conv2D(count, 3, 2, activation="relu") for count in (16, 32, 64)]
    backbone = keras.Sequential([layers.Rescaling(1 / 255), *convolutions])
    model = add_head(backbone)
    model.compile("adam", LOSS)
    model.fit(*load_five_digits("train", first_digit=0, size=size), epochs=epochs, verbose=2)
    return backbone


def main(epochs: int = 10, pretraining_size: int = 5000) -> None:
    """Train each stage for `epochs`, and print the test accuracy."""
    backbone = pretrain_backbone(epochs, pretraining_size)
    x, y = load_five_digits("train", first_digit=5, size=160)

    # Train the new head first. KF cannot change a frozen backbone, so this stage does without it.
    backbone.trainable = False
    model = add_head(backbone)
    model.compile(keras.optimizers.Adam(0.01), LOSS)
    model.fit(x, y, epochs=epochs, verbose=2)

    backbone.trainable = True
    model = kf.regularize(model)  # KF acts on the pooled features.
    model.compile("adam", LOSS, metrics=["acc"])
    model.fit(x, y, epochs=epochs, verbose=2)

    x_test, y_test = load_five_digits("test", first_digit=5, size=1000)
    scores = model.evaluate(x_test, y_test, verbose=0, return_dict=True)
    print(f"Test accuracy: {scores['acc']:.3f}")


if __name__ == "__main__":
    main()
