"""Snapshots of variables, with which one compiled model is trained on many seeds."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np


class VariableSnapshot:
    """A copy of the variables of a model and its optimizer. Calling it restores them.

    Args:
        model: A compiled model, before its first training step.

    Attributes:
        variables: All those variables, including the states of the seed generators, which Keras's
            checkpoints omit.
    """

    def __init__(self, model: keras.Model) -> None:
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        self.variables = [*model.variables, *model.optimizer.variables]
        self._values = [np.array(variable.numpy()) for variable in self.variables]

    def __call__(self, overrides: Iterable[tuple[keras.Variable, Any]] = ()) -> None:
        """Restore the saved values.

        Args:
            overrides: Pairs of a variable and a value to assign afterward, such as the initial
                weights for a seed.
        """
        for variable, value in (*zip(self.variables, self._values, strict=True), *overrides):
            variable.assign(value)
