"""The validated arguments of `NPLM.fit`: the reference's rows, weights and nuisances."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kf_keras.tables.schema import Columns
from kf_keras.two_sample.reference.variations import Variations
from kf_keras.two_sample.reference.weights import read_weight_column

_MIN_REFERENCE_ROWS = 20


@dataclass(frozen=True, eq=False)
class ReferenceInputs:
    """The N reference rows with nonzero weight, in the user's units.

    Attributes:
        columns: The rows, with their column names and categories.
        signed_weights: The row weights, shape (N,).
        variations: The effects of the nuisances, or `None` if there are none.
    """

    columns: Columns
    signed_weights: np.ndarray
    variations: Variations | None = None

    @classmethod
    def from_arguments(
        cls, reference: Any, weights: Any, nuisances: Any, is_typed: bool = True
    ) -> "ReferenceInputs":
        """Validate the arguments of `NPLM.fit`, and drop the rows with zero weight.

        Args:
            reference: A table in any format that `Columns.from_table` accepts.
            weights: One weight of any sign for each row, or `None` for unit weights.
            nuisances: A mapping from names to nuisances, or `None`.
            is_typed: As in `Columns.from_table`.

        Returns:
            The validated inputs.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: An argument is invalid, too few rows have a nonzero weight, or the sum of
                the weights is not positive.
        """
        columns = Columns.from_table(reference, "reference", is_typed=is_typed)
        weights = (
            np.ones(len(columns))
            if weights is None
            else read_weight_column("weights", weights, len(columns))
        )
        if (n_rows := np.count_nonzero(weights)) < _MIN_REFERENCE_ROWS:
            raise ValueError(
                f"`reference` must have at least {_MIN_REFERENCE_ROWS} rows with nonzero weight. "
                f"Received: {n_rows} such rows"
            )
        if not weights.sum() > 0:
            raise ValueError(f"`weights` must have a positive sum. Received: sum={weights.sum():g}")
        keep_mask, variations = weights != 0, None
        if nuisances:
            variations = Variations.from_nuisances(nuisances, columns, weights)
            variations = variations.select_rows(keep_mask)
        columns = replace(columns, values=columns.values[keep_mask])
        return cls(columns, weights[keep_mask], variations)

    @property
    def rows(self) -> np.ndarray:
        """The rows, shape (N, d)."""
        return self.columns.values

    @cached_property
    def absolute_weights(self) -> np.ndarray:
        """The absolute values of `signed_weights`, shape (N,)."""
        return np.abs(self.signed_weights)

    @property
    def has_negative_weights(self) -> bool:
        """Whether any of `signed_weights` is negative."""
        return bool(self.signed_weights.min() < 0)

    def apply_nuisances(self, nuisance_values: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Vary the reference by all of its nuisances.

        Args:
            nuisance_values: ν, shape (k,), or `None` for the nominal reference.

        Returns:
            The rows, shape (N, d), and their signed weights, shape (N,).
        """
        variations = self.variations
        if nuisance_values is None or not variations:
            return self.rows, self.signed_weights
        rate_factor = np.exp(variations.log_rates @ nuisance_values)
        factors = variations.compute_weight_factors(nuisance_values) * rate_factor
        return variations.move_rows(self.rows, nuisance_values), self.signed_weights * factors

    def compute_fingerprint(self) -> str:
        """Return the hexadecimal SHA-256 digest that identifies these inputs in a saved file."""
        rows = np.where(np.isnan(self.rows), np.nan, self.rows)  # Use one bit pattern for NaN.
        digest = hashlib.sha256(rows.astype("<f8").tobytes())
        if any(self.columns.categories):
            digest.update(json.dumps(self.columns.categories).encode())
        digest.update(self.signed_weights.astype("<f8").tobytes())
        if self.variations:
            digest.update(self.variations.compute_fingerprint())
        return digest.hexdigest()
