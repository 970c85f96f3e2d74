"""Readers of external dataset formats.

To add a format, write a module in this package that implements `Reader`, and list it in `READERS`. Import a format's
libraries inside the module's functions, because every reader is imported to detect the format.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from latentcbf.data.readers import aloha, hdf5, lerobot, rlds, rosbag, zarr
from latentcbf.data.readers.dataset import Dataset
from latentcbf.data.spec_inference import RobotConfig
from latentcbf.errors import DataError


class Reader(Protocol):
    """The functions of a reader module."""

    def detect_format(self, path: Path) -> bool:
        """Return whether the existing file or directory `path` has this reader's format."""

    def read_dataset(self, path: Path, config: RobotConfig) -> AbstractContextManager[Dataset]:
        """Open `path` read-only. An episode's columns are readable until those of another episode are requested.

        `config` tells a reader which topics or cameras an episode requires, and the rate to resample to.
        """


# Description for error messages → reader. The first reader that detects its format is used.
READERS: dict[str, Reader] = {
    "a LeRobot dataset (meta/info.json)": lerobot,
    "a zarr group": zarr,
    "an RLDS dataset (features.json)": rlds,
    "ALOHA episodes (episode_N.hdf5)": aloha,
    "an HDF5 file": hdf5,
    "ROS or MCAP recordings": rosbag,
}


@contextmanager
def open_dataset(source: Path, config: RobotConfig | None = None) -> Iterator[Dataset]:
    """Open `source` with the reader of its format. Raises `DataError` if there is none, or if it has no episodes."""
    if not source.exists():
        raise DataError(f"source must be an existing file or directory, got {source}")
    reader = next((reader for reader in READERS.values() if reader.detect_format(source)), None)
    if reader is None:
        names = sorted(path.name for path in source.glob("*") if path.suffix.lower() in (".h5", ".hdf5", ".zarr"))
        hint = f": give one of {', '.join(names)}" if names else ""
        raise DataError(f"source must be {' or '.join(READERS)}, got {source}{hint}")
    with reader.read_dataset(source, config or RobotConfig()) as dataset:
        if not dataset.episode_names:
            cause = "".join(f": {cause}" for cause in [*dataset.skipped.values()][:1])
            raise DataError(f"source must contain at least 1 complete episode, got 0 in {source}{cause}")
        yield dataset
