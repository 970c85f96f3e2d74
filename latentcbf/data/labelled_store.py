"""An episode store whose labels can be edited.

`episodes/labels.csv` holds the user's labels, which override those in the episode files. `episodes/model_labels.json`
holds the estimates, which only complete a label, so that the model never writes to the user's file.
"""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from latentcbf.data.episode import Episode
from latentcbf.data.files import write_json
from latentcbf.data.label_resolution import EpisodeMetadata, LabelEstimates, RecoveryReading, resolve_label
from latentcbf.data.labels import LabelFile, Labels, Notes, create_label_file, read_label_file
from latentcbf.data.store import EpisodeStore
from world_model.errors import wrap_artifact_errors
from world_model.schema import serialize_config


def create_store_lock(store_directory: Path) -> FileLock:
    """Return the lock that every writer of the store in `store_directory` holds."""
    return FileLock(store_directory.parents[1] / ".episodes.lock")


class LabelledEpisodeStore(EpisodeStore):
    """An `EpisodeStore` with consecutive indices. It reads each label file once, and again before changing it."""

    def __len__(self) -> int:
        return self.header["count"]

    @property
    def labels_path(self) -> Path:
        """The path of `labels.csv`, which need not exist."""
        return self.directory.with_name("labels.csv")

    @property
    def estimates_path(self) -> Path:
        """The path of `model_labels.json`, which need not exist."""
        return self.directory.with_name("model_labels.json")

    @cached_property
    def stored_metadata(self) -> list[EpisodeMetadata]:
        """The metadata in the episode files."""
        return [EpisodeMetadata.from_episode(self.load_stored(index, images=False)) for index in range(len(self))]

    @cached_property
    def labels(self) -> Labels:
        """The labels in `labels.csv`."""
        return self.read_label_file(self.labels_path, is_stored=True).labels if self.labels_path.exists() else {}

    @cached_property
    def estimates(self) -> LabelEstimates:
        """The estimates in `model_labels.json`."""
        if not self.estimates_path.exists():
            return LabelEstimates()
        with wrap_artifact_errors(self.estimates_path):
            fields = json.loads(self.estimates_path.read_text("utf-8"))
            onsets = {int(index): step for index, step in fields["onsets"].items()}
            return LabelEstimates(**fields | {"onsets": onsets, "recovery": RecoveryReading(**fields["recovery"])})

    def reload_labels(self) -> None:
        """Discard the cached content of both label files, which another process may have changed."""
        vars(self).pop("labels", None)
        vars(self).pop("estimates", None)

    def read_label_file(self, path: Path, is_stored: bool = False) -> LabelFile:
        """Return the CSV file at `path`, validated against this store's episodes."""
        episodes = self.stored_metadata
        return read_label_file(path, [x.name for x in episodes], lambda index: episodes[index].frame_count, is_stored)

    def load_stored(self, index: int, images: bool = True) -> Episode:
        """Return the episode at `index` with the label in its file."""
        return super().load(index, images)

    def load(self, index: int, images: bool = True) -> Episode:
        """Return the episode at `index` with its resolved label. Without `images`, only `proprio` is loaded."""
        episode = self.load_stored(index, images)
        return resolve_label(index, EpisodeMetadata.from_episode(episode), self.labels, self.estimates).apply_to(
            episode
        )

    def list_metadata(self) -> list[EpisodeMetadata]:
        """Return the metadata of every episode, with its resolved label."""
        return [resolve_label(index, x, self.labels, self.estimates) for index, x in enumerate(self.stored_metadata)]

    def list_label_changes(self) -> list[tuple]:
        """Return the index and the label of each episode that trains with another label than the one in its file."""
        return [
            (index, resolved.labelled, resolved.failure_ranges)
            for index, (resolved, stored) in enumerate(zip(self.list_metadata(), self.stored_metadata, strict=True))
            if (resolved.labelled, resolved.failure_ranges) != (stored.labelled, stored.failure_ranges)
        ]

    def update_labels(self, labels: Labels, removed_indices: Iterable[int] = (), notes: Notes | None = None) -> None:
        """Remove the labels of `removed_indices` from `labels.csv`, add `labels` and `notes`, and write the summary."""
        with create_store_lock(self.directory):
            label_file = create_label_file([metadata.name for metadata in self.stored_metadata])
            if self.labels_path.exists():
                label_file = self.read_label_file(self.labels_path, is_stored=True)
            label_file.update_rows(labels, removed_indices, notes or {})
            label_file.table.write(self.labels_path)
            self.reload_labels()
            self.write_summary()

    def write_estimates(self, estimates: LabelEstimates) -> None:
        """Replace `model_labels.json`, and update the summary."""
        with create_store_lock(self.directory):
            write_json(self.estimates_path, vars(estimates) | {"recovery": vars(estimates.recovery)})
            self.reload_labels()
            self.write_summary()

    def write_summary(self) -> dict:
        """Write `summary.json`, with the label, length and name of each episode, and return it without the spec."""
        episodes = self.list_metadata()
        summary = {
            "episodes": len(self),
            "first_failure": [episode.first_failure for episode in episodes],
            "labelled": [episode.labelled for episode in episodes],
            "model_labelled": [episode.labelled and bool(episode.estimated) for episode in episodes],
            "frames": [episode.frame_count for episode in episodes],
            "names": [episode.name for episode in episodes],
        }
        write_json(self.directory.with_name("summary.json"), summary | {"spaces": serialize_config(self.spec)})
        return summary
