"""A CSV file as a spreadsheet saves it. Rewriting it keeps its delimiter, its title rows and every cell."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from charset_normalizer import from_bytes

from latentcbf.data.files import atomic_write
from latentcbf.errors import DataError

MAX_FILE_BYTES = 100 * 2**20
ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


def normalize_text(text: str) -> str:
    """Return `text` in lower case, with underscores between its words: `failure_step` for `Failure Step`."""
    return re.sub(r"[\s_-]+", "_", text.strip().casefold())


@dataclass
class CsvTable:
    """The `header` and the non-empty `rows` of a file. `rows` maps a line number to one cell for each column."""

    header: list[str]
    rows: dict[int, list[str]] = field(default_factory=dict)
    title_rows: list[list[str]] = field(default_factory=list)
    delimiter: str = ","
    encoding: str = "utf_8"

    def find_column(self, *names: str) -> int | None:
        """Return the index of the first of the normalised `names` that the header has, or None."""
        columns = [*map(normalize_text, self.header)]
        return next((columns.index(name) for name in names if name in columns), None)

    def ensure_column(self, name: str) -> int:
        """Return the index of the column `name`, which is appended with empty cells if it is missing."""
        if (index := self.find_column(normalize_text(name))) is not None:
            return index
        self.header.append(name)
        for row in self.rows.values():
            row.append("")
        return len(self.header) - 1

    def write(self, path: Path) -> None:
        """Write the table atomically to `path`, in its own encoding if that has every character."""
        buffer = io.StringIO()
        writer = csv.writer(buffer, delimiter=self.delimiter, lineterminator="\n")
        writer.writerows([*self.title_rows, self.header, *self.rows.values()])
        text = buffer.getvalue()
        keeps_encoding = self.encoding != "utf_8" and text.encode(self.encoding, "ignore").decode(self.encoding) == text
        with atomic_write(path) as file:  # Excel reads UTF-8 only with a byte order mark
            file.write(text.encode(self.encoding if keeps_encoding else "utf_8" if text.isascii() else "utf_8_sig"))


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> CsvTable | None:
    """Return the table below the first row whose normalised cells satisfy `is_header`, or None if no row does."""
    if (byte_count := path.stat().st_size) > MAX_FILE_BYTES:
        raise DataError(f"{path} must have at most {MAX_FILE_BYTES:,} bytes, got {byte_count:,}")
    if (decoded := from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=10).best()) is None:
        return None
    for delimiter in ",;\t|":
        lines = io.StringIO(str(decoded), newline=None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        table, title_rows = None, list[list[str]]()
        try:
            for row in reader:
                if is_header([*map(normalize_text, row)]):  # concatenated files repeat the header
                    table = table or CsvTable(row, {}, title_rows, delimiter, decoded.encoding)
                    if [*map(normalize_text, row)] != [*map(normalize_text, table.header)]:
                        raise csv.Error(f"a repeated header must equal the first, {table.header}, got {row}")
                elif table is None:
                    title_rows.append(row)
                elif any(cell.strip() for cell in row):
                    if any(cell.strip() for cell in row[len(table.header) :]):
                        raise csv.Error(f"a row must have at most {len(table.header)} cells, got {len(row)}")
                    table.rows[reader.line_num] = (row + [""] * len(table.header))[: len(table.header)]
        except csv.Error as error:
            if table:
                raise DataError(f"{path}, line {reader.line_num}: {error}") from error
        if table:
            return table
    return None
