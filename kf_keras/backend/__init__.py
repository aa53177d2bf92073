"""Operations whose implementation differs between TensorFlow, JAX and torch."""

from kf_keras.backend.autodiff import (
    attach_gradient,
    compute_value_and_gradient,
    define_custom_gradient,
    register_backward_hook,
    take_permuted_rows,
    unwatch_frozen_weights,
)
from kf_keras.backend.compilation import (
    disable_torch_compile,
    jit_compile,
    jit_compile_in_tf_graph,
    jit_compile_on_jax,
    jit_compile_with_cholesky,
)
from kf_keras.backend.config import NAME
from kf_keras.backend.datasets import make_untuned_dataset, make_untuned_stream
from kf_keras.backend.devices import get_gpu_capability, has_gpu, limit_threads
from kf_keras.backend.distribution import (
    find_unscoped_variable_paths,
    gather_global_batch,
    get_active_devices,
    get_replica_count,
    select_local_rows,
    sum_over_replicas,
)
from kf_keras.backend.forks import BackwardAccumulator, fork_with_gradient
from kf_keras.backend.linalg import (
    compute_cholesky,
    compute_half_squared_norm,
    get_diagonal,
    is_valid_cholesky,
    make_identity,
    matmul,
    solve_cholesky,
    solve_positive_definite,
)
from kf_keras.backend.optimizers import apply_adam
from kf_keras.backend.tensors import (
    Tensor,
    assert_at_run_time,
    convert_to_float32,
    get_static_value,
    is_dense_float,
    is_in_symbolic_scope,
    lexsort,
    take_rows,
)

__all__ = [
    "NAME",
    "BackwardAccumulator",
    "Tensor",
    "apply_adam",
    "assert_at_run_time",
    "attach_gradient",
    "compute_cholesky",
    "compute_half_squared_norm",
    "compute_value_and_gradient",
    "convert_to_float32",
    "define_custom_gradient",
    "disable_torch_compile",
    "find_unscoped_variable_paths",
    "fork_with_gradient",
    "gather_global_batch",
    "get_active_devices",
    "get_diagonal",
    "get_gpu_capability",
    "get_replica_count",
    "get_static_value",
    "has_gpu",
    "is_dense_float",
    "is_in_symbolic_scope",
    "is_valid_cholesky",
    "jit_compile",
    "jit_compile_in_tf_graph",
    "jit_compile_on_jax",
    "jit_compile_with_cholesky",
    "lexsort",
    "limit_threads",
    "make_identity",
    "make_untuned_dataset",
    "make_untuned_stream",
    "matmul",
    "register_backward_hook",
    "select_local_rows",
    "solve_cholesky",
    "solve_positive_definite",
    "sum_over_replicas",
    "take_permuted_rows",
    "take_rows",
    "unwatch_frozen_weights",
]
