"""The description of one difference between the data and the reference."""

from typing import NamedTuple


class Finding(NamedTuple):
    """The region in which a column differs most from the reference.

    Attributes:
        column: The column's name, or its index in an array. `None` for a finding about whole rows.
        where: The region as text, such as "from 88.1 to 93.4", "= 'Oslo'" or "missing".
        observed: The number of data rows in the region.
        expected: The number of rows that the reference predicts in the region.
        interval: The bounds of the region if it is a numeric range. The upper bound is exclusive.
        p_value: The p-value that the whole test would have if this were its only evidence. It is
            therefore corrected for all the columns and regions that were tested.
    """

    column: str | int | None
    where: str
    observed: int
    expected: float
    interval: tuple[float, float] | None = None
    p_value: float = 1.0

    def __str__(self) -> str:
        column = "" if self.column is None else f"column {self.column!r} "
        row_count = "1 row" if self.observed == 1 else f"{self.observed:,} rows"
        return f"{column}{self.where}: {row_count}, {self.expected:,.1f} expected"
