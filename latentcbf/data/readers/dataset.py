"""The types that every reader returns, and the functions that all readers share."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from latentcbf.errors import DataError
from world_model.spec import ActionKind

Columns = Mapping[str, Any]  # each value has `shape` (T, ...) and `dtype`, and a slice of its rows is an array

METADATA_PREFIX = "episode_metadata/"  # of a column that repeats one value for the whole episode
FLAG_BY_TEXT = {"success": True, "true": True, "failure": False, "false": False}
GIT_LFS_SIGNATURE = b"version https://git-lfs"


@dataclass(frozen=True)
class Dataset:
    """Episodes as named columns. Action row t follows row t of the other columns, which may have one more row."""

    format_name: str
    episode_names: list[str]
    read_columns: Callable[[int], Columns]  # takes an episode index
    proprio_keys: tuple[str, ...] = ()  # keys that the format defines as proprioception
    dimension_names: Mapping[str, list[str]] = field(default_factory=dict)  # for the vector columns that have them
    control_rate: float | None = None  # Hz
    action_keys: tuple[str, ...] = ()  # keys that the format defines as the parts of the action
    action_kinds: Mapping[str, tuple[ActionKind, ...]] = field(default_factory=dict)  # by key; repeated for each arm
    placeholder_keys: tuple[str, ...] = ()  # cameras that are blank or repeat another, and are not a default
    list_keys: Callable[[int], Iterable[str]] | None = None  # of one episode; None if all have the same keys
    has_partial_final_row: bool = False  # whether the final observation may be recorded for only some columns
    skipped: Mapping[str, str] = field(default_factory=dict)  # name of an absent episode, shard or camera → cause
    listed_names: Sequence[str] = ()  # with the skipped episodes; an index in a label file refers to these


@dataclass(frozen=True)
class LazyColumn:
    """A column of `shape` (T, ...) whose slices are read on access, by `read_rows(start, stop)`."""

    shape: tuple[int, ...]
    dtype: Any
    read_rows: Callable[[int, int], np.ndarray]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.read_rows(*rows.indices(self.shape[0])[:2])


@dataclass(frozen=True)
class FrameColumn:
    """A column of `shape` (T, H, W, C) whose frames are decoded one at a time, by `decode_frames(start, stop)`."""

    shape: tuple[int, ...]
    dtype: Any
    decode_frames: Callable[[int, int], Iterator[np.ndarray]]
    is_bgr: bool = False  # whether the recorder of this format stores the channels in reverse order

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.stack([*self.decode_frames(*rows.indices(self.shape[0])[:2])])


def create_metadata_columns(fields: Mapping[str, Any], row_count: int) -> dict[str, np.ndarray]:
    """Return a column (`row_count`,) for each of an episode's `fields` that is a number or a flag.

    A field whose text is `success` or `failure` becomes the flag `success`.
    """
    columns = {}
    for key, value in fields.items():
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if isinstance(value, str):
            text = value.strip().lower()
            key = "success" if text in ("success", "failure") else key
            value = FLAG_BY_TEXT.get(text)
        if isinstance(value, int | float | np.integer | np.floating | np.bool_):
            columns[METADATA_PREFIX + key.removeprefix(METADATA_PREFIX)] = np.full(row_count, value)
    return columns


def compute_natural_sort_key(name: str) -> list:
    """Return a key that sorts demo_2 before demo_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def name_episode_paths(source: Path, paths: Iterable[Path]) -> dict[str, Path]:
    """Return `paths` in natural order, by their path in `source` without a file's suffix. Hidden ones are omitted."""
    named_paths: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: compute_natural_sort_key(path.as_posix())):
        relative_path = Path(source.resolve().name) if path == source else path.relative_to(source)
        if path == source or not any(part.startswith(".") for part in relative_path.parts):
            name = (relative_path.with_suffix("") if path.is_file() else relative_path).as_posix()
            named_paths[relative_path.as_posix() if name in named_paths else name] = path
    return named_paths


def is_downloaded(path: Path) -> bool:
    """Return whether `path` is a file that is neither empty nor a Git LFS pointer."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(GIT_LFS_SIGNATURE)) not in (b"", GIT_LFS_SIGNATURE)


def create_warning_logger() -> Callable[[str], None]:
    """Return a function that logs each distinct warning once, because an episode is read more than once."""
    return cache(logging.getLogger(__package__).warning)


@contextmanager
def wrap_read_errors(location: Path | str) -> Iterator[None]:
    """Re-raise any error of a format's library as a one-line `DataError` that names `location`."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # the libraries have no common base class for errors in a damaged file
        cause = str(error).strip().partition("\n")[0][:200]
        raise DataError(f"cannot read {location}: {type(error).__name__}: {cause}") from error
