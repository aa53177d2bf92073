"""The layout of Tables 2 and 4, and the grouping of stored runs into them.

A recipe is a group of configurations that can appear in one table. They differ only in what the
rows and columns vary: the method, the augmentation and, in Table 4, the dataset.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from reproduce.common.method import OUTDATED_LOSS_MARK
from reproduce.common.results import StoredRun, read_runs_by_settings
from reproduce.paper.settings import PaperMethod, Settings

RunsBySettings = Mapping[Settings, Mapping[int, StoredRun]]


class Column(NamedTuple):
    """One column of a table: the error on `test_set` of the configurations that it `includes`."""

    title: str
    includes: Callable[[Settings], bool]
    test_set: str = "test"


@dataclass(frozen=True)
class PaperTable:
    """The rows, columns and published values of one of the paper's tables."""

    name: str
    script: str
    title: str
    columns: Sequence[Column]
    datasets: Sequence[str]
    """The datasets that `columns` and `published` describe."""
    other_columns: Sequence[Column]
    """The columns for any other dataset."""
    layers: Sequence[str]
    """The names of the network's layers 1, 2, ..., as the paper numbers them."""
    row_titles: Mapping[str, str]
    """The title for each `PaperMethod.key`."""
    published: Mapping[str, Sequence[str]]
    """The paper's value in each column, for each method that it reports."""
    uses_median: bool = False

    def adapt_to(self, configurations: Collection[Settings]) -> Self:
        """Return a copy with a row for each overridden method of one recipe's `configurations`.

        On a dataset that the paper does not use, the copy has no published values.
        """
        row_titles = dict(self.row_titles)
        for method in sorted({settings.method for settings in configurations}, key=_get_sort_key):
            if method.overrides and method.name in self.row_titles:
                title = self.row_titles[method.name]
                if method.has_layer_override:  # "BN+KF 6" would name the wrong layer
                    title = re.sub(r" [\d,]+\b", "", title)
                row_titles[method.key] = f"{title} ({', '.join(method.overrides)})"
        if all(settings.dataset in self.datasets for settings in configurations):
            return replace(self, row_titles=row_titles)
        return replace(self, row_titles=row_titles, columns=self.other_columns, published={})

    def group_into_recipes(self, runs_by_settings: RunsBySettings) -> list[RunsBySettings]:
        """Partition the runs into recipes, with at most one configuration for each table cell."""
        recipes_by_key: dict[Settings, list[dict[Settings, Any]]] = defaultdict(list)
        # Runs with the latest loss are assigned first, so they form the first recipe.
        for settings in sorted(runs_by_settings, key=_get_loss_sort_key):
            table = self.adapt_to([settings])
            positions = table._get_positions(settings)
            if settings.method.key not in table.row_titles or not positions:
                continue
            recipe_key = replace(settings, method=PaperMethod(""), augment=False)
            if settings.network == "wrn" and table.published:
                # Table 4's columns are datasets of different sizes; 0 denotes a full set.
                train_size = settings.train_size % settings.get_full_size("train")
                recipe_key = replace(recipe_key, dataset="", train_size=train_size, balanced=True)
            for recipe in recipes_by_key[recipe_key]:
                if not any(positions & table._get_positions(other) for other in recipe):
                    recipe[settings] = runs_by_settings[settings]
                    break
            else:
                recipes_by_key[recipe_key].append({settings: runs_by_settings[settings]})
        return [recipe for recipes in recipes_by_key.values() for recipe in recipes]

    def read_recipes(self, directory: Path) -> dict[str, RunsBySettings]:
        """Read the recipes in `directory` that were evaluated on a test set, by preset name.

        Several recipes of one preset are numbered: "cpu/1", "cpu/2", ... If all but the first
        have only runs with an outdated KF loss, the first keeps the preset's name.
        """
        recipes_by_preset = defaultdict(list)
        for recipe in self.group_into_recipes(read_runs_by_settings(directory, Settings)):
            if not (settings := next(iter(recipe))).validation:
                recipes_by_preset[settings.preset].append(recipe)
        recipes_by_name = {}
        for preset, (first, *others) in recipes_by_preset.items():
            is_ambiguous = not all(
                settings.method.has_outdated_loss for recipe in others for settings in recipe
            )
            recipes_by_name[f"{preset}/1" if is_ambiguous else preset] = first
            for number, recipe in enumerate(others, start=2):
                recipes_by_name[f"{preset}/{number}"] = recipe
        return recipes_by_name

    def _get_positions(self, settings: Settings) -> set[tuple[str, str]]:
        """Return the pairs of method key and column title at which `settings` appears."""
        columns = (column for column in self.columns if column.includes(settings))
        return {(settings.method.key, column.title) for column in columns}

    def get_row_title(self, recipe: RunsBySettings, method_key: str) -> str:
        """Return a row's title, with a mark if any of its runs used an outdated KF loss."""
        is_outdated = any(
            settings.method.key == method_key and settings.method.has_outdated_loss
            for settings in recipe
        )
        return self.row_titles[method_key] + f" {OUTDATED_LOSS_MARK}" * is_outdated

    def list_method_keys(self, recipe: RunsBySettings) -> list[str]:
        """Return the rows to show: the trained methods and, without overrides, the paper's."""
        method_keys = {settings.method.key for settings in recipe}
        if not any(settings.method.overrides for settings in recipe):
            method_keys |= self.published.keys()
        return [key for key in self.row_titles if key in method_keys]

    def iterate_trained(
        self, recipe: RunsBySettings
    ) -> Iterator[tuple[str, Column, list[StoredRun]]]:
        """Yield the method key, column and runs of each configuration in `recipe`."""
        for column in (column for column in self.columns if column.test_set == "test"):
            for method_key in self.row_titles:
                if runs := select_runs(recipe, method_key, column):
                    yield method_key, column, runs


def select_runs(recipe: RunsBySettings, method_key: str, column: Column) -> list[StoredRun]:
    """Return the runs of one row and `column` of `recipe`. The list is empty if there are none."""
    for settings, runs_by_seed in recipe.items():
        if settings.method.key == method_key and column.includes(settings):
            return list(runs_by_seed.values())
    return []


def list_runs(recipe: RunsBySettings) -> list[StoredRun]:
    """Return the runs of all configurations and seeds in `recipe`."""
    return [run for runs_by_seed in recipe.values() for run in runs_by_seed.values()]


def _get_loss_sort_key(settings: Settings) -> tuple[bool, int]:
    """Sort the current KF loss first, then earlier revisions, then losses without a revision."""
    method = settings.method
    revision = dict(method.loss_constants).get("revision", 0)
    return method.has_outdated_loss, -revision * method.has_outdated_loss


def _get_sort_key(method: PaperMethod) -> tuple[Any, ...]:
    return method.name, method.kf_weights, method.kernel, method.nugget
