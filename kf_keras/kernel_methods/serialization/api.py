"""Saving, loading and pickling of the estimators."""

import os
from pathlib import Path
from typing import Any, SupportsIndex

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from kf_keras.kernel_methods.serialization import stored_state
from kf_keras.kernel_methods.serialization.estimator_file import read_estimator, write_estimator
from kf_keras.kernel_methods.serialization.released_pickles import migrate_state

_PICKLE_STATE_KEY = "kf_keras_state"


class StorableEstimator(BaseEstimator):
    """Base class whose estimator file and pickle contain no private name of this package."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters and the fitted state to one file, which `load_estimator` reads.

        The file holds arrays and JSON, and no pickle. It is written atomically: after an error, an
        existing file at `path` is unchanged.

        Args:
            path: The file to write, by convention with the suffix `.npz`.

        Raises:
            NotFittedError: The estimator is not fitted.
            TypeError: The estimator is an instance of a subclass, or a parameter is an object that
                only pickle can store.
            ValueError: The kernel is not one of `kf_keras.kernels`.
            OSError: The file cannot be written.
        """
        if stored_state.list_missing_fields(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call `fit` first.")
        write_estimator(self, Path(path))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if class_name := stored_state.find_exact_class_name(self):
            # The default would store the path of the module that defines the class.
            return create_estimator, (class_name,), self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        fitted_state, attributes = stored_state.extract_state(self)
        versioned_state = {"version": stored_state.FORMAT_VERSION, "fitted": fitted_state}
        return attributes | {_PICKLE_STATE_KEY: versioned_state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        if versioned_state := attributes.pop(_PICKLE_STATE_KEY, None):
            stored_state.check_version(versioned_state["version"], "The pickled estimator")
            fitted_state = versioned_state["fitted"]
        else:
            fitted_state, attributes = migrate_state(stored_state.find_class_name(self), state)
        self.__dict__.update(attributes)
        stored_state.restore_state(self, fitted_state)


def load_estimator(path: str | os.PathLike[str]) -> Any:
    """Read an estimator from the file that its `save` method wrote.

    Nothing is unpickled, and the file cannot make this function import or call other code.

    Args:
        path: The estimator file.

    Returns:
        The fitted estimator, with the class and the parameters that were saved.

    Raises:
        ValueError: The file is truncated or corrupted, is not an estimator file, or has a newer
            format version. The message states the cause.
        OSError: The file cannot be opened.

    Example:
        >>> import pathlib, tempfile
        >>> from kf_keras.kernel_methods import KernelRidge, load_estimator
        >>> model = KernelRidge(penalty=1e-6).fit([[0.0], [1.0], [2.0]], [0.0, 1.0, 4.0])
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     model.save(pathlib.Path(directory, "model.npz"))
        ...     loaded = load_estimator(pathlib.Path(directory, "model.npz"))
        >>> loaded.predict([[2.0]]).round(1)
        array([4.])
    """
    return read_estimator(Path(path))


def create_estimator(class_name: str) -> Any:
    """Create an estimator with default parameters. Pickles call this function by its public path.

    Args:
        class_name: The name of an estimator class of `kf_keras.kernel_methods`.

    Returns:
        An unfitted instance of that class.

    Raises:
        ValueError: No estimator class has that name.
    """
    return stored_state.get_estimator_class(class_name)()


create_estimator.__module__ = stored_state.PUBLIC_MODULE
