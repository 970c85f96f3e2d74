"""Keep the model's labels of an imported store consistent with the labels that they are estimated from."""

import hashlib
from dataclasses import replace
from functools import partial

from latentcbf.data.episode import Loader
from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.data.label_resolution import LabelEstimates, RecoveryReading
from latentcbf.data.onset.estimator import OnsetEstimate, estimate_onsets
from latentcbf.data.onset.features import EpisodeFeatures, compute_frame_features
from latentcbf.data.onset.recovery import decide_recovery


class LabelEstimator:
    """Estimates the labels of one store. It keeps the frame features, so that only its first estimate reads images."""

    def __init__(self) -> None:
        self._features: list[EpisodeFeatures] = []
        self._inputs: tuple | None = None
        self._proposals: dict[int, OnsetEstimate] = {}

    def propose_labels(self, store: ImportedEpisodeStore) -> dict[int, OnsetEstimate]:
        """Return an estimate for the episodes that are unlabelled or model-labelled, as far as the labels allow."""
        known = {i: x for i, x in enumerate(store.list_metadata()) if x.labelled and x.estimated != "outcome"}
        onsets = {i: None if x.estimated else x.first_failure for i, x in known.items() if x.failure_ranges}
        if not onsets or (len(known) == len(store) and None not in onsets.values()):
            return {}
        if len(self._features) != len(store):  # episodes are only appended
            self._features = compute_frame_features(_list_loaders(store), [*store.spec.cameras])
        safe_indices = [index for index in known if index not in onsets]
        if (inputs := (len(store), safe_indices, onsets)) != self._inputs:
            self._proposals, self._inputs = estimate_onsets(self._features, safe_indices, onsets), inputs
        return self._proposals

    def update_store(self, store: ImportedEpisodeStore, recovery: bool | None = None) -> bool:
        """Estimate what is out of date in `model_labels.json`, and return whether that file changed.

        `recovery` declares whether a frame that the source labels safe after a failure is safe. The store keeps it.
        """
        estimates, episodes = _update_recovery(store, recovery), store.list_metadata()
        digest = _compute_digest([(x.estimated,) if x.estimated else (x.labelled, x.first_failure) for x in episodes])
        if not any(episode.estimated for episode in episodes):
            estimates = replace(estimates, onsets={}, onsets_digest="")
        elif digest != estimates.onsets_digest:
            onsets = {index: x.step for index, x in self.propose_labels(store).items() if episodes[index].estimated}
            estimates = replace(estimates, onsets=onsets, onsets_digest=digest)
        if has_changed := estimates != store.estimates:
            store.write_estimates(estimates)
        return has_changed


def describe_estimates(store: ImportedEpisodeStore) -> str:
    """Return one line about the model-labelled episodes of `store` and one about its recoveries, where it has them."""
    lines = []
    if estimated_count := sum(bool(episode.estimated) for episode in store.list_metadata()):
        lines.append(
            f"{estimated_count} episodes are model-labelled: the first failed step is an estimate, and every later "
            "frame trains as failed. Review them with `latentcbf label`."
        )
    return "\n".join(filter(None, [*lines, describe_recovery(store)]))


def describe_recovery(store: ImportedEpisodeStore) -> str:
    """Return how the frames that are labelled safe after a failure are read, or "" if `store` has none."""
    reading = store.estimates.recovery
    if not (recovering_count := sum(episode.has_recovery for episode in store.stored_metadata)):
        return ""
    return (
        f"{recovering_count} episodes have frames that are labelled safe after a failure. These frames train as "
        f"{'safe' if reading.accepted else 'failed'}, because {reading.reason}. "
        f"label.recovery={str(not reading.accepted).lower()} takes the other reading."
    )


def _update_recovery(store: ImportedEpisodeStore, recovery: bool | None) -> LabelEstimates:
    estimates, episodes = store.estimates, store.stored_metadata
    if recovery is not None:
        reading = RecoveryReading(recovery, f"label.recovery={str(recovery).lower()} was given", declared=True)
        return replace(estimates, recovery=reading)
    if estimates.recovery.declared or not any(episode.has_recovery for episode in episodes):
        return estimates
    if (digest := _compute_digest([(x.labelled, x.failure_ranges) for x in episodes])) == estimates.recovery_digest:
        return estimates
    reading = decide_recovery(episodes, _list_loaders(store), [*store.spec.cameras])
    return replace(estimates, recovery=reading, recovery_digest=digest)


def _list_loaders(store: ImportedEpisodeStore) -> list[Loader]:
    return [partial(store.load_stored, index) for index in range(len(store))]


def _compute_digest(labels: list) -> str:
    return hashlib.sha256(repr(labels).encode()).hexdigest()[:16]
