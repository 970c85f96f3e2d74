"""Progress bars and tables in the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def track_progress(items: Iterable, description: str, total: int | None = None) -> Any:
    """Return an iterator over `items` with a progress bar. As a context manager, it removes the bar on an error."""
    return tqdm(items, description, total, leave=False)


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as lines with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
