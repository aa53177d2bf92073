"""The optimizers and their learning rates, each scaled to the length of the run."""

from collections.abc import Callable
from typing import Any

from keras import ops, optimizers
from keras.optimizers import schedules

from kf_keras import backend
from kf_keras.backend import Tensor


class _ReferenceCodeSchedule(schedules.LearningRateSchedule):
    """The schedule of the authors' code: 1e-7 + 1e-3 exp(-step / 1000) if `steps` is 12,000."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def __call__(self, step: Tensor) -> Tensor:
        return 1e-7 + 1e-3 * ops.exp(-12 * ops.cast(step, "float32") / self.steps)

    def get_config(self) -> dict[str, int]:
        return {"steps": self.steps}


class FusedAdam(optimizers.Adam):
    """Adam with one fused op for each variable, on one TensorFlow device, without AMSGrad."""

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        backend.apply_adam(
            variable,
            (self._momentums[index].value, self._velocities[index].value),
            step=ops.cast(self.iterations + 1, "float32"),
            grad=gradient,
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
        )


def _make_cosine_schedule(peak_rate: float, steps: int) -> schedules.LearningRateSchedule:
    """Return a cosine decay from `peak_rate`, after a linear warmup for 10% of the `steps`."""
    warmup_steps = steps // 10 + 1
    return schedules.CosineDecay(
        peak_rate / 20, steps - warmup_steps + 1, warmup_target=peak_rate, warmup_steps=warmup_steps
    )


def _make_piecewise_schedule(steps: int) -> schedules.LearningRateSchedule:
    """Return a rate of 0.1 that is multiplied by 0.2 after 30%, 60% and 80% of the `steps`."""
    boundaries = [int(fraction * steps) for fraction in (0.3, 0.6, 0.8)]
    return schedules.PiecewiseConstantDecay(boundaries, [0.1, 0.02, 0.004, 0.0008])


_ADAM_SCHEDULES: dict[str, Callable[[int], schedules.LearningRateSchedule]] = {
    "text": lambda steps: schedules.ExponentialDecay(1e-2, steps, 1e-4),
    "code": _ReferenceCodeSchedule,
    "cosine": lambda steps: _make_cosine_schedule(1e-2, steps),
}


def make_optimizer(schedule: str, steps: int, uses_fused_ops: bool = False) -> optimizers.Optimizer:
    """Return SGD for the schedule "stepped", and Adam for "cosine", "text" and "code".

    "text" and "code" are the MNIST learning rates of the paper's text and of its authors' code.
    `uses_fused_ops` is the attribute of `Hardware`.
    """
    if schedule == "stepped":
        return optimizers.SGD(_make_piecewise_schedule(steps), momentum=0.9)
    return (FusedAdam if uses_fused_ops else optimizers.Adam)(_ADAM_SCHEDULES[schedule](steps))
