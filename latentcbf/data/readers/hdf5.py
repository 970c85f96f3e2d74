"""Read HDF5 files in the layout of robomimic, of LIBERO, or of the original LatentCBF code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcbf.data.readers.dataset import Columns, Dataset, LazyColumn, compute_natural_sort_key, wrap_read_errors
from latentcbf.data.readers.hdf5_columns import read_arrays, read_episode_metadata
from latentcbf.data.readers.robosuite import parse_environment_arguments
from latentcbf.data.spec_inference import RobotConfig
from latentcbf.errors import DataError

if TYPE_CHECKING:
    import h5py

LIBERO_ATTRIBUTES = {"bddl_file_name", "problem_info"}
LIBERO_KEYS = ("obs/agentview_rgb", "obs/ee_pos")


def detect_format(path: Path) -> bool:
    """Return whether `path` is a file with the HDF5 signature."""
    import h5py

    return path.is_file() and h5py.is_hdf5(path)


@contextmanager
def read_dataset(path: Path, config: RobotConfig) -> Iterator[Dataset]:
    """Open the file at `path`. Each subgroup of `trajectories/` or `data/` is an episode, in natural sort order."""
    import h5py

    with wrap_read_errors(path):
        file = h5py.File(path, "r")
    with file:
        if isinstance(parent_group := file.get("trajectories"), h5py.Group):
            format_name, read_group = "LatentCBF HDF5", _read_latentcbf_group
        elif not isinstance(parent_group := file.get("data"), h5py.Group):
            raise DataError(
                f"{path} must have the group data/ (robomimic), observations/ (ALOHA) or trajectories/ (LatentCBF), "
                f"got {[*file][:10]}"
            )
        elif _is_libero_recording(parent_group):
            format_name, read_group = "LIBERO HDF5", _read_libero_group
        else:
            format_name, read_group = "robomimic HDF5", _read_robomimic_group
        names = [name for name in parent_group if isinstance(parent_group[name], h5py.Group)]
        names.sort(key=compute_natural_sort_key)

        def read_columns(index: int) -> Columns:
            with wrap_read_errors(f"{names[index]} in {path}"):
                columns = read_group(group := parent_group[names[index]])
                return columns | read_episode_metadata(group, max((x.shape[0] for x in columns.values()), default=0))

        kinds, rate = parse_environment_arguments(parent_group.attrs.get("env_args", ""))
        yield Dataset(
            format_name,
            names,
            read_columns,
            ("heading",),
            control_rate=rate,
            action_kinds={"actions": (*kinds,)},
            list_keys=read_columns,
            has_partial_final_row=bool(names) and "next_obs" in parent_group[names[0]],
        )


def _is_libero_recording(data_group: "h5py.Group") -> bool:
    """Return whether LIBERO's own script wrote the observations. Other tools record them before the action."""
    if not LIBERO_ATTRIBUTES & data_group.attrs.keys() or not len(data_group):
        return False
    demo = data_group[next(iter(data_group))]
    return "next_obs" not in demo and any(key in demo for key in LIBERO_KEYS)


def _read_latentcbf_group(group: "h5py.Group") -> dict[str, Any]:
    columns = read_arrays(group)
    if "failures" in columns:  # failures[t] describes observation t + 1
        columns["failures"] = np.append(False, columns["failures"])
    if "states" in columns:  # the position is privileged; the original model receives only the heading
        heading = columns["states"][:, 2]
        columns["heading"] = np.stack([np.cos(heading), np.sin(heading)], axis=1)
    return columns


def _read_robomimic_group(group: "h5py.Group") -> dict[str, Any]:
    observations, next_observations = (read_arrays(group.get(key, {}), True) for key in ("obs", "next_obs"))
    for key, next_column in next_observations.items():  # only next_obs contains the final observation
        if key in observations and observations[key].shape == next_column.shape:
            observations[key] = _append_final_row(observations[key], next_column)
    return read_arrays(group) | {f"obs/{key}": column for key, column in observations.items()}


def _read_libero_group(group: "h5py.Group") -> dict[str, Any]:
    """LIBERO records observation t after action t, and the simulator's state t before it."""
    columns = _read_robomimic_group(group)
    return columns | {key: x[1:] for key, x in columns.items() if key == "states" or key.startswith("action")}


def _append_final_row(column: Any, next_column: Any) -> LazyColumn:
    row_count = column.shape[0]

    def read_rows(start: int, stop: int) -> np.ndarray:
        if stop <= row_count:
            return column[start:stop]
        return np.concatenate([column[start:], next_column[-1:]]) if start < row_count else next_column[-1:]

    return LazyColumn((row_count + 1, *column.shape[1:]), column.dtype, read_rows)
