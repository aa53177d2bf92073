"""Trains in one of two JAX processes.

Usage: python -m tests.programs.data_parallel COORDINATOR_PORT PROCESS_ID OUTPUT_PATH
"""

import sys

import keras
import numpy as np


def train_model(process_count=1, process_id=0):
    """Train on this process's rows, and return the weights and the logs as one vector."""
    import kf_keras as kf
    from kf_keras.data.sampler import IndexedBatches
    from tests.support import build_mlp, compile_model, fit_model, make_blobs, to_numpy

    # The features are small, so the bound on KF's gradient needs the norms of the global batch.
    initializer = keras.initializers.RandomNormal(stddev=0.05, seed=0)
    model = compile_model(kf.regularize(build_mlp(kernel_initializer=initializer), "hidden"))
    x, y = make_blobs(32)
    # The global batch is the concatenation of the processes' rows, in the order of their ids.
    batch_indices = np.arange(32).reshape(2, process_count, -1)[:, process_id]
    logs = fit_model(model, IndexedBatches((x, y), batch_indices), epochs=2)
    weights = [to_numpy(weight).ravel() for weight in model.weights]
    return np.concatenate([*weights, list(logs.values())])


def main():
    port, process_id, output_path = sys.argv[1:]
    keras.distribution.initialize(f"127.0.0.1:{port}", 2, int(process_id))
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    np.save(output_path, train_model(2, int(process_id)))


if __name__ == "__main__":
    main()
