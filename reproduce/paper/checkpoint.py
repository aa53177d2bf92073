"""A checkpoint after each epoch, so that an interrupted run loses only the current epoch."""

import json
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from reproduce.common.results import ResultError

import keras
import numpy as np

from kf_keras.utils.atomic_write import write_atomically


class Checkpoint:
    """Saves and restores `variables`, with JSON metadata, in the `.npz` file `path`."""

    def __init__(self, path: Path, variables: list[keras.Variable]) -> None:
        self.path, self.variables = path, variables
        # Writing takes a tenth of an epoch on a GPU, so it runs in a background thread.
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def restore(self) -> dict[str, Any] | None:
        """Load the variables and return the metadata, or return `None` if there is no file.

        Raises:
            ResultError: The file is corrupt, or its variables do not match.
        """
        if not self.path.exists():
            return None
        try:
            with np.load(self.path) as archive:
                metadata, *values = archive.values()
            for variable, value in zip(self.variables, values, strict=True):
                variable.assign(value.astype(variable.dtype))
            return json.loads(str(metadata))
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise ResultError(
                f"The checkpoint {self.path} is corrupt, or was written on other hardware. "
                "Delete it to restart that run."
            ) from error

    def save(self, metadata: dict[str, Any]) -> None:
        """Copy the variables, and write them with `metadata` in the background."""
        values = [np.array(keras.ops.convert_to_numpy(variable)) for variable in self.variables]
        self._wait_for_write()
        self._pending_write = self._executor.submit(self._write_file, json.dumps(metadata), values)

    def _write_file(self, metadata_json: str, values: list[np.ndarray]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(self.path) as file:
            np.savez(file, metadata_json, *values)

    def _wait_for_write(self) -> None:
        if self._pending_write is not None:
            self._pending_write.result()

    def close(self) -> None:
        """Finish the pending write, and stop the background thread."""
        self._wait_for_write()
        self._executor.shutdown()
