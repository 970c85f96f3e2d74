"""Labels in a CSV file, with one row for each episode: its first failed step, or only its outcome."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from latentcbf.data.csv_table import CsvTable, normalize_text, read_table
from latentcbf.errors import DataError


class LabelStatus(StrEnum):
    """A label that is neither a step nor safe. The values are those of the column `label_status`."""

    FAILURE = "failure"  # the episode fails at an unknown step
    MODEL = "model"  # the outcome and the step are both estimated
    UNLABELLED = "unlabelled"  # the imported label is ignored


Label = int | LabelStatus | None  # an integer is the first failed step, and None is safe
Labels = dict[int, Label]  # by episode index
Notes = dict[int, dict[str, str]]  # episode index → column name → text

INDEX_COLUMN, STEP_COLUMN, STATUS_COLUMN = "episode_index", "failure_step", "label_status"
EPISODE_COLUMNS = (INDEX_COLUMN, "episode", "episode_name", "episode_id")
FAILURE_COLUMNS = ("failure", "failed", "is_failure")
SUCCESS_COLUMNS = ("success", "is_success", "successful", "succeeded")
OUTCOME_COLUMNS = (*FAILURE_COLUMNS, "outcome", "result", *SUCCESS_COLUMNS, "label", "status")
VALUE_COLUMNS = (STEP_COLUMN, STATUS_COLUMN, *OUTCOME_COLUMNS)
IS_FAILURE_BY_WORD = {
    **dict.fromkeys(("failure", "failed", "fail", "unsafe"), True),
    **dict.fromkeys(("success", "successful", "succeeded", "safe", "ok", "pass", "passed"), False),
}
BOOLEAN_BY_WORD = dict.fromkeys(("true", "yes", "y"), True) | dict.fromkeys(("false", "no", "n"), False)
SAFE_STATUS, IMPORTED_STATUS = "safe", "imported"  # a row with the latter holds only notes
INTEGER_PATTERN = re.compile(r"\+?([0-9]{1,12})(?:[.,](?!000$)0*)?")  # 1.000 is 1 or 1000, depending on the locale
EXPONENT_PATTERN = re.compile(r"[0-9](\.[0-9]+)?[eE]\+0[0-9]")  # as numpy.savetxt writes an integer


@dataclass(frozen=True)
class LabelFile:
    """The `labels` in `table`, and the episode of each of its rows."""

    table: CsvTable
    labels: Labels
    index_by_line: dict[int, int]

    def list_notes(self) -> Notes:
        """Return the non-empty cells of the columns that hold neither an episode nor its label."""
        value_columns = (STEP_COLUMN,) if self.table.find_column(STEP_COLUMN) is not None else OUTCOME_COLUMNS
        excluded = {self.table.find_column(*names) for names in (EPISODE_COLUMNS, value_columns, [STATUS_COLUMN])}
        names = [name.strip() or f"column {column + 1}" for column, name in enumerate(self.table.header)]
        notes: Notes = {}
        for line_number, row in self.table.rows.items():
            for column, text in enumerate(row):
                if column not in excluded and text.strip():
                    notes.setdefault(self.index_by_line[line_number], {})[names[column]] = text
        return notes

    def update_rows(self, labels: Labels, removed_indices: Iterable[int], notes: Notes) -> None:
        """Remove the labels of `removed_indices`, and add `labels` and `notes`. Rows with other cells are kept."""
        table, removed = self.table, set(removed_indices)
        labels = {index: label for index, label in self.labels.items() if index not in removed} | labels
        episode_column, step_column = table.find_column(*EPISODE_COLUMNS) or 0, table.ensure_column(STEP_COLUMN)
        lines_by_index = {index: line_number for line_number, index in self.index_by_line.items()}
        new_indices = sorted({*labels, *notes} - lines_by_index.keys())
        for line_number, index in enumerate(new_indices, max(table.rows, default=0) + 1):
            lines_by_index[index], self.index_by_line[line_number] = line_number, index
            table.rows[line_number] = [str(index) * (column == episode_column) for column in range(len(table.header))]
        for index, cells in notes.items():
            for name, text in cells.items():
                column = table.ensure_column(_escape_formula(name))
                table.rows[lines_by_index[index]][column] = _escape_formula(text)
        label_columns = {episode_column, step_column, table.find_column(STATUS_COLUMN)}
        for line_number, row in [*table.rows.items()]:
            label = labels.get(index := self.index_by_line[line_number], IMPORTED_STATUS)
            if index not in labels and not any(cell for x, cell in enumerate(row) if x not in label_columns):
                del table.rows[line_number]
                continue
            row[step_column] = str(label) if isinstance(label, int) else ""
            is_explicit = isinstance(label, str) or (label is None and table.find_column(*OUTCOME_COLUMNS) is not None)
            if is_explicit or table.find_column(STATUS_COLUMN) is not None:
                row[table.ensure_column(STATUS_COLUMN)] = str(label or SAFE_STATUS) if is_explicit else ""


def create_label_file(episode_names: Sequence[str] = ()) -> LabelFile:
    """Return a file without rows. Its rows will hold indices, which the header states if they resemble names."""
    return LabelFile(CsvTable([INDEX_COLUMN if _has_numeric_names(episode_names) else "episode", STEP_COLUMN]), {}, {})


def write_labels(path: Path, labels: Mapping[int, Label]) -> None:
    """Write a new CSV file with `labels` atomically to `path`."""
    label_file = create_label_file()
    label_file.update_rows(dict(labels), (), {})
    label_file.table.write(path)


def read_label_file(
    path: Path, episode_names: Sequence[str], count_frames: Callable[[int], int], is_stored: bool = False
) -> LabelFile:
    """Parse the CSV file at `path`. Raises `DataError` with the line number of an invalid row.

    A step must be less than `count_frames(index)`. `is_stored` marks the `labels.csv` of a run directory, in which an
    integer is always an index, and the columns beside `failure_step` are notes.
    """
    table = read_table(path, lambda cells: bool({*cells} & {*EPISODE_COLUMNS} and {*cells} & {*VALUE_COLUMNS}))
    if table is None:
        raise DataError(
            f"labels must be a CSV file with the columns episode and either failure_step, outcome, success or failed, "
            f"got {path}"
        )
    columns = [*map(normalize_text, table.header)]
    if any(columns.count(name) > 1 for name in (*EPISODE_COLUMNS, STEP_COLUMN, STATUS_COLUMN)):
        raise DataError(f"{path}: the header must name each column once, got {table.header}")
    episode_column = next(name for name in EPISODE_COLUMNS if name in columns)
    find_index = _create_index_lookup(episode_names, is_stored or episode_column == INDEX_COLUMN)
    labels, index_by_line = Labels(), {}
    for line_number, row in table.rows.items():
        cells = {name: cell.strip() for name, cell in reversed([*zip(columns, row, strict=True)])}
        try:
            index = index_by_line[line_number] = find_index(cells[episode_column])
            for label in _parse_label(cells, lambda index=index: count_frames(index), is_stored):  # type: ignore[misc]
                if labels.setdefault(index, label) != label:
                    raise DataError(
                        f"episode {cells[episode_column]} must have one label, got {labels[index]} and {label}"
                    )
        except DataError as error:
            raise DataError(f"{path}, line {line_number}: {error}") from error
    return LabelFile(table, labels, index_by_line)


def _parse_integer(text: str) -> int | None:
    if EXPONENT_PATTERN.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return int(match[1]) if (match := INTEGER_PATTERN.fullmatch(text)) else None


def _escape_formula(text: str) -> str:
    """Return `text` so that a spreadsheet does not evaluate it."""
    return f"'{text}" if re.match(r"\s*[=+@-]", text) and not re.fullmatch(r"\s*[+-][\d.,eE+-]*", text) else text


def _has_numeric_names(episode_names: Sequence[str]) -> bool:
    """Return whether a name is an integer other than its episode's index."""
    return any(_parse_integer(name) not in (None, index) for index, name in enumerate(episode_names))


def _create_index_lookup(episode_names: Sequence[str], prefers_indices: bool) -> Callable[[str], int]:
    """Return a function from a cell to its episode. Unless `prefers_indices`, numeric names exclude indices."""

    def get_key(text: str) -> int | str:
        return text.casefold() if (number := _parse_integer(text)) is None else number  # a spreadsheet saves 007 as 7

    accepts_indices = prefers_indices or not _has_numeric_names(episode_names)
    indices_by_key: dict[int | str, list[int]] = {}
    for index, name in enumerate(episode_names):
        indices_by_key.setdefault(get_key(name), []).append(index)
    expected = f"an index in [0, {len(episode_names) - 1}] or a unique episode name"
    if accepts_indices:
        indices_by_key = {key: indices for key, indices in indices_by_key.items() if isinstance(key, str)}
        indices_by_key.update({index: [index] for index in range(len(episode_names))})
    else:
        expected = f"a unique episode name, because the names are numbers (a column {INDEX_COLUMN} takes indices)"

    def find_index(text: str) -> int:
        if not text or len(matches := indices_by_key.get(get_key(text), [])) != 1:
            raise DataError(f"episode must be {expected}, got {text!r}")
        return matches[0]

    return find_index


def _parse_label(cells: dict[str, str], count_frames: Callable[[], int], is_stored: bool) -> list[Label]:
    """Return the label in one row's `cells` as a list, which is empty if the row gives none."""
    if step_text := cells.get(STEP_COLUMN):
        if (step := _parse_integer(step_text)) is None or step >= count_frames():
            expected = f"an integer in [0, {count_frames() - 1}], or empty for a safe episode"
            raise DataError(f"{STEP_COLUMN} must be {expected}, got {step_text!r}")
        return [step]
    if status := cells.get(STATUS_COLUMN, "").casefold():
        if status not in (options := [*map(str, LabelStatus), SAFE_STATUS, IMPORTED_STATUS]):
            raise DataError(f"{STATUS_COLUMN} must be empty or one of {options}, got {status!r}")
        return [] if status == IMPORTED_STATUS else [None if status == SAFE_STATUS else LabelStatus(status)]
    column = next((name for name in OUTCOME_COLUMNS if name in cells), None)
    if STEP_COLUMN not in cells:
        if column is None or not cells[column]:
            return []
        if (is_failure := _parse_outcome(column, cells[column])) is None:
            raise DataError(
                f"{column} must be success or failure, or true/false or 1/0 in a column named success or failed, "
                f"got {cells[column]!r}"
            )
        return [LabelStatus.FAILURE if is_failure else None]
    if is_stored or column is None or not _parse_outcome(column, cells[column]):
        return [None]
    if column in SUCCESS_COLUMNS:
        raise DataError(
            f"a row with {column}={cells[column]} and no {STEP_COLUMN} must say whether the episode is safe or fails "
            "at an unknown step: add a column outcome with safe or failure"
        )
    return [LabelStatus.FAILURE]


def _parse_outcome(column: str, text: str) -> bool | None:
    """Return whether `text` in `column` denotes a failure, or None if it is unknown or ambiguous."""
    if (word := text.casefold()) in IS_FAILURE_BY_WORD:
        return IS_FAILURE_BY_WORD[word]
    value = BOOLEAN_BY_WORD.get(word)
    if column in (*FAILURE_COLUMNS, *SUCCESS_COLUMNS) and (number := _parse_integer(text)) in (0, 1):
        value = bool(number)
    if value is None or column in ("label", "status"):
        return None
    return value == (column in FAILURE_COLUMNS)
