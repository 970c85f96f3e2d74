"""The label that training uses for an episode: the user's, else the imported one, with any unknown part estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from latentcbf.data.episode import Episode
from latentcbf.data.labels import Label, LabelStatus

Ranges = tuple[tuple[int, int], ...]  # (start, stop) of each run of failed steps; stop is exclusive


@dataclass(frozen=True)
class EpisodeMetadata:
    """The name, length and label of an episode.

    `origin` says who gave the label, and is None if the episode is unlabelled. `estimated` names the part of the label
    that comes from the model: only the onset, or the outcome as well.
    """

    name: str
    frame_count: int
    failure_ranges: Ranges = ()
    origin: Literal["imported", "user"] | None = None
    estimated: Literal["onset", "outcome"] | None = None

    @classmethod
    def from_episode(cls, episode: Episode) -> Self:
        """Return the metadata of `episode` as it is stored."""
        if not episode.labelled:
            return cls(episode.name, len(episode))
        edges = np.flatnonzero(np.diff(episode.failure, prepend=False, append=False)).tolist()
        ranges = tuple(zip(edges[::2], edges[1::2], strict=True))
        return cls(episode.name, len(episode), ranges, "imported", "onset" if episode.onset_unknown else None)

    @property
    def labelled(self) -> bool:
        """Whether the episode has a label."""
        return self.origin is not None

    @property
    def first_failure(self) -> int | None:
        """The index of the first failed step, or None."""
        return self.failure_ranges[0][0] if self.failure_ranges else None

    @property
    def has_recovery(self) -> bool:
        """Whether a safe step follows a failed one."""
        return bool(self.failure_ranges) and self.failure_ranges[0][1] < self.frame_count

    def fail_from(self, step: int | None) -> Self:
        """Return a copy that is failed from `step` to its end, or safe if `step` is None."""
        return replace(self, failure_ranges=() if step is None else ((step, self.frame_count),))

    def apply_to(self, episode: Episode) -> Episode:
        """Return `episode` with this label."""
        failure = np.zeros(len(episode), bool)
        for start, stop in self.failure_ranges:
            failure[start:stop] = True
        onset_unknown = True if self.estimated and self.failure_ranges else None
        return replace(episode, failure=failure, labelled=self.labelled, onset_unknown=onset_unknown)


@dataclass(frozen=True)
class RecoveryReading:
    """Whether frames that the source labels safe after a failure are `accepted` as safe, and the `reason`."""

    accepted: bool = True
    reason: str = "the source labels every frame"
    declared: bool = False  # by the user


@dataclass(frozen=True)
class LabelEstimates:
    """The content of `model_labels.json`. Each digest identifies the labels from which its estimate was computed."""

    onsets: dict[int, int | None] = field(default_factory=dict)  # by episode index; None is safe
    onsets_digest: str = ""
    recovery: RecoveryReading = field(default_factory=RecoveryReading)
    recovery_digest: str = ""


def apply_user_label(stored: EpisodeMetadata, label: Label) -> EpisodeMetadata:
    """Return `stored` with the user's `label`. A step moves the onset, and keeps a recovery that the source labels."""
    if label is LabelStatus.UNLABELLED:
        return EpisodeMetadata(stored.name, stored.frame_count)
    metadata = replace(stored, origin="user", estimated=None)
    if label is LabelStatus.MODEL:
        return replace(metadata.fail_from(None), estimated="outcome")
    if label is LabelStatus.FAILURE:
        return (
            stored if stored.failure_ranges else replace(metadata.fail_from(stored.frame_count - 1), estimated="onset")
        )
    if label is not None and (later := [(start, stop) for start, stop in stored.failure_ranges if stop > label]):
        return replace(metadata, failure_ranges=((label, later[0][1]), *later[1:]))
    return metadata.fail_from(label)


def resolve_label(
    index: int, stored: EpisodeMetadata, user_labels: Mapping[int, Label], estimates: LabelEstimates
) -> EpisodeMetadata:
    """Return the metadata of the episode at `index`. Until it is estimated, an unknown onset is the last step."""
    if not estimates.recovery.accepted:
        stored = stored.fail_from(stored.first_failure)
    metadata = apply_user_label(stored, user_labels[index]) if index in user_labels else stored
    if metadata.estimated == "outcome":
        return (
            metadata.fail_from(estimates.onsets[index]) if index in estimates.onsets else replace(metadata, origin=None)
        )
    if metadata.estimated == "onset" and (onset := estimates.onsets.get(index)) is not None:
        return metadata.fail_from(onset)
    return metadata
