"""Episode storage with one file per episode, which allows concurrent writers and streaming readers."""

import json
from pathlib import Path
from typing import Any, Self

from latentcbf.data.episode import Episode
from latentcbf.data.files import write_json
from world_model.errors import check_format, wrap_artifact_errors
from world_model.schema import deserialize_config, serialize_config
from world_model.spec import RobotSpec

FORMAT_VERSION = (
    2  # adds one-channel cameras, action names and the control rate; a store without them is written in format 1
)


class EpisodeStore:
    """A `directory` of indexed episode files. Its `store.json` is the `header`, which contains their common `spec`."""

    def __init__(self, directory: Path) -> None:
        path = directory / "store.json"
        with wrap_artifact_errors(path):
            self.header = json.loads(path.read_text("utf-8"))
            check_format(directory, self.header["format"], FORMAT_VERSION)
            self.directory, self.spec = directory, deserialize_config(RobotSpec, self.header["spaces"])

    @classmethod
    def create(cls, directory: Path, spec: RobotSpec, **header: Any) -> Self:
        """Write `store.json` in `directory` with `spec` and the additional keys in `header`, and open the store."""
        directory.mkdir(parents=True, exist_ok=True)
        stored_format, serialized_spec = FORMAT_VERSION, serialize_config(spec)
        # Format 1 lacks these keys.
        if not (spec.one_channel_cameras or spec.action_names or spec.control_rate or spec.proprio_names):
            stored_format = 1
            del serialized_spec["one_channel_cameras"]
        write_json(directory / "store.json", {"format": stored_format, **header, "spaces": serialized_spec})
        return cls(directory)

    def get_path(self, index: int) -> Path:
        """Return the path of the episode at `index`, which need not exist."""
        return self.directory / f"{index:06d}.npz"

    def load(self, index: int, images: bool = True) -> Episode:
        """Return the episode at `index`. Without `images`, its only observation is `proprio`."""
        return Episode.load(self.get_path(index), images)
