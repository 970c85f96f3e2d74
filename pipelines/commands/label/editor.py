"""The state behind the labelling page: the present labels of a store, their edits, and the model's proposals."""

from copy import copy
from dataclasses import asdict
from functools import lru_cache
from threading import Lock, RLock, Thread

import numpy as np

from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.data.labels import LabelStatus
from latentcbf.data.onset.estimator import MAX_ACCEPTED_UNCERTAINTY, OnsetEstimate
from latentcbf.data.onset.updater import LabelEstimator, describe_recovery
from pipelines.report.frames import convert_to_rgb

CLOSE_TIMEOUT_SECONDS = 5


class LabelEditor:
    """Edits the labels of `store`, which other processes may change too. Proposals are computed in a thread.

    Each edit returns a notice for the page, which is empty if the new label explains itself. `recovery` is the value
    of `label.recovery`.
    """

    def __init__(self, store: ImportedEpisodeStore, recovery: bool | None = None) -> None:
        self.store, self._recovery = store, recovery
        self._lock, self._frame_lock = RLock(), Lock()
        self._store_version = self._read_store_version()
        self._load_frames = lru_cache(2)(self._read_frames)
        self._estimator, self._proposals, self._estimate_error = LabelEstimator(), dict[int, OnsetEstimate](), ""
        self._estimated_inputs: tuple | None = None
        self._thread: Thread | None = None

    def get_state(self) -> dict:
        """Return what the page displays, and start an estimate if the labels have changed since the last one."""
        with self._lock:
            store = self._reload_store()
            inputs = self._store_version, store.labels, store.estimates.recovery
            is_estimating = self._thread is not None and self._thread.is_alive()
            if not is_estimating and inputs != self._estimated_inputs:
                self._estimated_inputs, is_estimating = inputs, True
                self._thread = Thread(target=self._estimate_labels, args=(copy(store),), daemon=True)
                self._thread.start()
            episodes = []
            for index, metadata in enumerate(store.list_metadata()):
                proposal = self._proposals.get(index) if metadata.estimated or not metadata.labelled else None
                fields = {"labelled": metadata.labelled, "first_failure": metadata.first_failure}
                episodes.append(vars(metadata) | fields | {"proposal": proposal and asdict(proposal)})
            return {
                "cameras": [*store.spec.cameras],
                "rate": store.spec.control_rate,
                "episodes": episodes,
                "confident_count": len(self._list_confident_indices()),
                "is_estimating": is_estimating,
                "remark": self._estimate_error or describe_recovery(store),
            }

    def set_label(self, index: int, step: int | None) -> str:
        """Label the episode at `index` as failing at `step`, or as safe if it is None."""
        with self._lock:
            store = self._reload_store()
            metadata = store.list_metadata()[index]
            if step is not None and step >= metadata.frame_count:
                raise IndexError(step)
            if metadata.labelled and not metadata.estimated and metadata.first_failure == step:
                return "The episode already has this label."
            store.update_labels({index: step})
            return ""

    def remove_label(self, index: int) -> str:
        """Remove the user's label of the episode at `index`, or else its imported one, or restore the imported one."""
        with self._lock:
            store = self._reload_store()
            has_imported_label = store.stored_metadata[index].labelled
            if index in store.labels:
                store.update_labels({}, removed_indices=[index])
                return "The imported label applies again. Press U to remove it." if has_imported_label else ""
            if not has_imported_label:
                return "The episode has no label to remove."
            store.update_labels({index: LabelStatus.UNLABELLED})
            return "The imported label was removed. Press U to restore it."

    def accept_proposals(self) -> str:
        """Mark the unlabelled episodes that have a confident proposal as model-labelled."""
        with self._lock:
            store, indices = self._reload_store(), self._list_confident_indices()
            store.update_labels(dict.fromkeys(indices, LabelStatus.MODEL))
            return f"{len(indices)} episodes are now model-labelled."

    def get_frame(self, index: int, camera: int, step: int) -> np.ndarray:
        """Return one RGB frame. Raises `IndexError` if the store has no such frame."""
        if index >= len(self.store):
            raise IndexError(index)
        with self._frame_lock:
            return self._load_frames(index)[camera][step]

    def close(self) -> None:
        """Wait for a running estimate. If it times out, the next command repeats it."""
        if self._thread:
            self._thread.join(CLOSE_TIMEOUT_SECONDS)

    def _list_confident_indices(self) -> list[int]:
        episodes = self.store.list_metadata()
        return [
            index
            for index, proposal in self._proposals.items()
            if not episodes[index].labelled and proposal.uncertainty < MAX_ACCEPTED_UNCERTAINTY
        ]

    def _read_store_version(self) -> tuple[int, int]:
        """Return the identity of `store.json`, which every import replaces."""
        status = (self.store.directory / "store.json").stat()
        return status.st_ino, status.st_mtime_ns

    def _reload_store(self) -> ImportedEpisodeStore:
        if (version := self._read_store_version()) != self._store_version:
            self.store, self._store_version = ImportedEpisodeStore(self.store.directory), version
        self.store.reload_labels()
        return self.store

    def _read_frames(self, index: int) -> list[np.ndarray]:
        observations = self.store.load_stored(index).observations
        return [convert_to_rgb(observations[name]) for name in self.store.spec.cameras]

    def _estimate_labels(self, store: ImportedEpisodeStore) -> None:
        try:
            self._estimator.update_store(store, self._recovery)
            self._proposals, self._estimate_error = self._estimator.propose_labels(store), ""
        except (OSError, ValueError, RuntimeError) as error:
            self._estimate_error = f"The proposals were not updated: {error}"
