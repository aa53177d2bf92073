"""Data parallelism with a `tf.distribute` strategy or a JAX device mesh."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kf_keras.backend.config import NAME
from kf_keras.backend.tensors import Tensor

if NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "jax":
    import jax


def get_replica_count() -> int:
    """Return the number of replicas of the current `tf.distribute` strategy, or else 1."""
    return tf.distribute.get_strategy().num_replicas_in_sync if NAME == "tensorflow" else 1


def gather_global_batch(x: Tensor) -> Tensor:
    """Concatenate the rows of all replicas. JAX's sharded arrays are already global.

    Args:
        x: This replica's rows, of shape (local batch size, ...).

    Returns:
        A tensor of shape (global batch size, ...).
    """
    if get_replica_count() == 1:
        return x
    global_batch = tf.distribute.get_replica_context().all_gather(x, axis=0)
    # The default cross-device operations discard the static shape.
    return tf.ensure_shape(global_batch, (None, *x.shape[1:]))


def select_local_rows(indices: Tensor, values: Tensor, row_count: Tensor) -> tuple[Tensor, Tensor]:
    """Select the indices into the global batch that refer to this replica's rows.

    Args:
        indices: Indices (s,) into a result of `gather_global_batch`.
        values: One value (s,) for each index.
        row_count: The number of rows of this replica.

    Returns:
        Those indices, relative to this replica's first row, and their values.
    """
    if get_replica_count() == 1:
        return indices, values
    row_counts = gather_global_batch(tf.reshape(row_count, (1,)))
    replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
    local_indices = indices - tf.reduce_sum(row_counts[:replica_id])
    is_local = (local_indices >= 0) & (local_indices < row_count)
    return local_indices[is_local], values[is_local]


def sum_over_replicas(x: Tensor) -> Tensor:
    """Add the values of `x` on all replicas. JAX's sharded arrays are already global."""
    if get_replica_count() == 1:
        return x
    return tf.distribute.get_replica_context().all_reduce("sum", x)


def find_unscoped_variable_paths(model: keras.Model) -> list[str]:
    """Find the variables that were created outside the scope of the model's strategy.

    Args:
        model: A built model.

    Returns:
        The paths of those variables. The list is always empty on JAX and torch.
    """
    if NAME != "tensorflow":
        return []
    is_in_scope = model.distribute_strategy.extended.variable_created_in_scope
    return [variable.path for variable in model.variables if not is_in_scope(variable.value)]


class DeviceGroup:
    """The devices on which the kernel methods compute. This base class uses the default device.

    Attributes:
        device_count: The number of devices.
    """

    device_count = 1

    def replicate_array(self, array: np.ndarray) -> Any:
        """Copy an array to every device.

        Args:
            array: An array of any shape.

        Returns:
            A distributed value for `run_function`.
        """
        return ops.convert_to_tensor(array)

    def shard_rows(self, rows: np.ndarray) -> Any:
        """Divide the rows of an array equally among the devices.

        Args:
            rows: An array of shape (n, ...), where `device_count` divides n.

        Returns:
            A distributed value for `run_function`.
        """
        return self.replicate_array(rows)

    def run_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Dispatch a function to every device, asynchronously.

        Args:
            function: A function of tensors.
            *arguments: Distributed values.

        Returns:
            The result, as a distributed value.
        """
        return function(*arguments)

    def fetch_shards(self, result: Any) -> list[np.ndarray]:
        """Copy a result to the host.

        Args:
            result: A distributed value from `run_function`.

        Returns:
            One or more arrays. Concatenate them if the function returns one row for each input
            row, and add them if it sums over the rows.
        """
        return [ops.convert_to_numpy(result)]


class _JaxMeshGroup(DeviceGroup):
    """A JAX device mesh. The compiler partitions the computation and adds the partial sums."""

    def __init__(self, devices: np.ndarray) -> None:
        self.device_count = devices.size
        self._mesh = jax.sharding.Mesh(devices.ravel(), "rows")

    def _distribute_array(self, array: np.ndarray, *mesh_axes: str) -> Any:
        sharding = jax.sharding.NamedSharding(self._mesh, jax.sharding.PartitionSpec(*mesh_axes))
        return jax.device_put(array, sharding)

    def replicate_array(self, array: np.ndarray) -> Any:
        return self._distribute_array(array)

    def shard_rows(self, rows: np.ndarray) -> Any:
        return self._distribute_array(rows, "rows")


class _ReplicaGroup(DeviceGroup):
    """The replicas of a `tf.distribute` strategy."""

    def __init__(self, strategy: Any) -> None:
        self.device_count, self._strategy = strategy.num_replicas_in_sync, strategy

    def _distribute_arrays(self, arrays: list[np.ndarray]) -> Any:
        """Copy `arrays[i]` to the device of replica i."""

        def copy_to_replica(context: Any) -> Any:
            replica_id = context.replica_id_in_sync_group
            with tf.device(self._strategy.extended.worker_devices[replica_id]):
                return tf.identity(arrays[replica_id])

        return self._strategy.experimental_distribute_values_from_function(copy_to_replica)

    def replicate_array(self, array: np.ndarray) -> Any:
        return self._distribute_arrays([array] * self.device_count)

    def shard_rows(self, rows: np.ndarray) -> Any:
        return self._distribute_arrays(np.split(rows, self.device_count))

    def run_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._strategy.run(function, arguments)

    def fetch_shards(self, result: Any) -> list[np.ndarray]:
        return [shard.numpy() for shard in self._strategy.experimental_local_results(result)]


def get_active_devices() -> DeviceGroup:
    """Return the devices of the current strategy or Keras distribution, or the default device."""
    if NAME == "tensorflow" and tf.distribute.has_strategy():
        return _ReplicaGroup(tf.distribute.get_strategy())
    if NAME == "jax" and (distribution := keras.distribution.distribution()):
        return _JaxMeshGroup(distribution.device_mesh.backend_mesh.devices)
    return DeviceGroup()
