"""Read Diffusion Policy's replay buffer: zarr arrays in which the episodes are concatenated."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from latentcbf.data.readers.dataset import Columns, Dataset, LazyColumn, create_metadata_columns
from latentcbf.data.spec_inference import RobotConfig
from latentcbf.errors import DataError


def detect_format(path: Path) -> bool:
    """Return whether `path` is a zip archive, or the directory of a zarr group of version 2 or 3."""
    return path.suffix.lower() == ".zip" or any((path / name).exists() for name in (".zgroup", "zarr.json"))


@contextmanager
def read_dataset(path: Path, config: RobotConfig) -> Iterator[Dataset]:
    """Open the group at `path`. The arrays in `data/` are the columns, split at `meta/episode_ends`."""
    import zarr
    from zarr.storage import LocalStore, ZipStore

    with LocalStore(path, read_only=True) if path.is_dir() else ZipStore(path, mode="r") as store:
        group: Any = zarr.open_group(store, mode="r")
        if missing_keys := [key for key in ("data", "meta/episode_ends") if key not in group]:
            raise DataError(f"{path} must contain data and meta/episode_ends, got a group without {missing_keys}")
        arrays, boundaries = _open_arrays(group["data"], path), [0, *group["meta/episode_ends"][:].tolist()]
        for start, stop in pairwise(boundaries):
            if stop < start:
                raise DataError(f"{path}: meta/episode_ends must be non-decreasing, got {stop} after {start}")
        for key, array in arrays.items():
            if array.shape[0] != boundaries[-1]:
                raise DataError(
                    f"{path}: data/{key} must have {boundaries[-1]} rows (meta/episode_ends), got {array.shape[0]}"
                )

        metadata = {
            key: array[:]
            for key, array in sorted(group["meta"].arrays())
            if key != "episode_ends" and array.shape == (len(boundaries) - 1,)
        }

        @cache
        def check_chunks(key: str) -> None:
            """zarr omits a chunk that equals the fill value, so an absent chunk is valid but may also be lost."""
            array = arrays[key]
            if (array.ndim < 3 and key != "action") or (count := array.nchunks_initialized) == array.nchunks:
                return
            if array.ndim >= 3 and count == 0:
                raise DataError(f"{path}: data/{key} must have at least 1 of its {array.nchunks} chunks, got 0")
            logging.getLogger(__name__).warning(
                f"{path}: data/{key} stores {count} of {array.nchunks} chunks, and the others are read as "
                f"{array.fill_value or 0}. If that value was not recorded, the copy is incomplete."
            )

        def read_rows(key: str, offset: int, start: int, stop: int) -> np.ndarray:
            check_chunks(key)  # on access, so that an unused column cannot fail the import
            return arrays[key][offset + start : offset + stop]

        def read_columns(index: int) -> Columns:
            offset, row_count = boundaries[index], boundaries[index + 1] - boundaries[index]
            return {
                key: LazyColumn((row_count, *array.shape[1:]), array.dtype, partial(read_rows, key, offset))
                for key, array in arrays.items()
            } | create_metadata_columns({key: values[index] for key, values in metadata.items()}, row_count)

        episode_names = [f"episode_{index}" for index in range(len(boundaries) - 1)]
        yield Dataset("Diffusion Policy zarr", episode_names, read_columns)


def _open_arrays(group: Any, path: Path) -> dict[str, Any]:
    """Return the arrays of `group` sorted by key. JPEG XL and JPEG 2000 arrays require the `codecs` extra."""
    if has_codecs := find_spec("imagecodecs") is not None:
        from imagecodecs.numcodecs import register_codecs

        register_codecs(verbose=False)
    try:
        arrays = dict(group.arrays())
    except ValueError as error:
        if has_codecs or "imagecodecs" not in str(error):
            raise
        raise DataError(
            f"{path} has JPEG XL or JPEG 2000 arrays ({error}), so the codecs extra must be installed: "
            'pip install ".[codecs]", or pip install imagecodecs'
        ) from error
    return dict(sorted(arrays.items()))
