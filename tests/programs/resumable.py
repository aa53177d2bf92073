"""Train with BackupAndRestore in the directory argv[1], and exit abruptly in epoch argv[2]."""

import os
import sys

import keras

import kf_keras as kf
from tests.support import SPARSE_LOSS, build_mlp, fit_model, make_blobs


def train(directory, fatal_epoch=None):
    def exit_at_fatal_epoch(epoch, logs):
        if epoch == fatal_epoch:
            os._exit(9)

    model = kf.regularize(build_mlp(), "hidden", warmup=7)
    model.compile(keras.optimizers.Adam(0.05), SPARSE_LOSS)
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=exit_at_fatal_epoch),
        keras.callbacks.BackupAndRestore(f"{directory}/backup"),
    ]
    fit_model(model, *make_blobs(48), batch_size=16, epochs=4, callbacks=callbacks)
    return model


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
