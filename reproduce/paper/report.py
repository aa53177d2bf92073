"""The report of a result directory: each table with its paired intervals, as Markdown and CSV."""

from collections.abc import Sequence
from pathlib import Path

from reproduce.common.report import write_csv
from reproduce.common.results import ResultError, read_runs_by_settings
from reproduce.paper.claims import make_paired_table
from reproduce.paper.error_tables import make_error_table, make_shift_table
from reproduce.paper.settings import Settings
from reproduce.paper.tables import PaperTable


def write_report(
    paper_table: PaperTable, output_directory: Path, printed_configurations: Sequence[Settings] = ()
) -> None:
    """Write the Markdown and CSV reports of all runs in `output_directory`.

    It also prints the tables that have one of `printed_configurations`, or all if that is empty.

    Raises:
        ResultError: The directory has no run of `paper_table`.
    """
    sections, records = [], []
    for recipe in paper_table.group_into_recipes(read_runs_by_settings(output_directory, Settings)):
        adapted_table = paper_table.adapt_to(recipe)
        error_table, recipe_records = make_error_table(adapted_table, recipe)
        paired_table = make_paired_table(adapted_table, recipe)
        shift_table = make_shift_table(adapted_table, recipe)
        sections += [str(table) for table in (error_table, paired_table, shift_table) if table.rows]
        records += recipe_records
        if not printed_configurations or set(printed_configurations) & set(recipe):
            error_table.show()
            if paired_table.rows:
                paired_table.show()
            else:
                print("For intervals, train `bn` and another method with --runs 2 or more.")
    if not records:
        raise ResultError(f"{output_directory} has no runs of this table.")
    path = output_directory / f"{paper_table.name}.md"
    path.write_text("\n".join(sections), encoding="utf-8")
    write_csv(path.with_suffix(".csv"), records)
    print(f"\nWrote {path}, which includes any shifted test sets, and {path.with_suffix('.csv')}.")
