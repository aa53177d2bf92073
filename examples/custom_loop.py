"""KF in a custom training loop. Set KERAS_BACKEND to tensorflow, jax or torch."""

from collections.abc import Iterable
from typing import Any

import keras

import kf_keras as kf

Batches = Iterable[tuple[Any, Any]]
compute_task_loss = keras.losses.SparseCategoricalCrossentropy()


def train_tensorflow(model: kf.KFModel, optimizer: keras.Optimizer, batches: Batches) -> None:
    """Train `model` on each (x, y) in `batches`, with a gradient tape."""
    import tensorflow as tf

    @tf.function
    def train_step(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape, model.kf_step(y):
            loss = compute_task_loss(y, model(x, training=True)) + sum(model.losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for x, y in batches:
        train_step(x, y)


def train_jax(model: kf.KFModel, optimizer: keras.Optimizer, batches: Batches) -> None:
    """Train `model` on each (x, y) in `batches`, with Keras's stateless API."""
    import jax

    def compute_loss(trainable_values: Any, non_trainable_values: Any, x: Any, y: Any) -> Any:
        with model.kf_step(y):
            predictions, non_trainable_values, losses = model.stateless_call(
                trainable_values, non_trainable_values, x, training=True, return_losses=True
            )
        return compute_task_loss(y, predictions) + sum(losses), non_trainable_values

    @jax.jit
    def train_step(state: Any, x: Any, y: Any) -> Any:
        trainable_values, non_trainable_values, optimizer_values = state
        gradients, non_trainable_values = jax.grad(compute_loss, has_aux=True)(
            trainable_values, non_trainable_values, x, y
        )
        trainable_values, optimizer_values = optimizer.stateless_apply(
            optimizer_values, gradients, trainable_values
        )
        return [trainable_values, non_trainable_values, optimizer_values]

    optimizer.build(model.trainable_variables)
    variables = model.trainable_variables, model.non_trainable_variables, optimizer.variables
    state = [[variable.value for variable in group] for group in variables]
    for x, y in batches:
        state = train_step(state, x, y)
    for variable, value in zip(*map(keras.tree.flatten, (variables, state)), strict=True):
        variable.assign(value)


def train_torch(model: kf.KFModel, optimizer: keras.Optimizer, batches: Batches) -> None:
    """Train `model` on each (x, y) in `batches`, with autograd."""
    import torch

    for x, y in batches:
        model.zero_grad()
        with model.kf_step(y):
            loss = compute_task_loss(y, model(x, training=True)) + sum(model.losses)
        loss.backward()
        gradients = [weight.value.grad for weight in model.trainable_weights]
        with torch.no_grad():
            optimizer.apply(gradients, model.trainable_weights)


TRAIN_FUNCTIONS = {"tensorflow": train_tensorflow, "jax": train_jax, "torch": train_torch}


def main() -> None:
    """Train an MLP for one epoch on the MNIST sample, and print its training accuracy."""
    images, labels = kf.data.load("mnist_sample", "train")
    x = images.reshape(-1, 784).astype("float32") / 255
    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
    model = kf.regularize(keras.Sequential([keras.Input((784,)), *layers]))
    batches = kf.data.BalancedBatches(x, labels, batch_size=100)
    TRAIN_FUNCTIONS[keras.config.backend()](model, keras.optimizers.Adam(), batches)
    print("Training accuracy:", (model.predict(x, verbose=0).argmax(1) == labels).mean())


if __name__ == "__main__":
    main()
