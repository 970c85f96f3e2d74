"""Decide whether a failure is over where a source's per-frame labels return to safe."""

from collections.abc import Sequence

import numpy as np

from latentcbf.data.episode import Loader
from latentcbf.data.label_resolution import EpisodeMetadata, RecoveryReading
from latentcbf.data.onset.features import compute_frame_features
from latentcbf.data.onset.scores import FrameScorer

MIN_EVENT_FRACTION = 0.9  # of the failures that end; if so many last one frame, the label marks an event
MAX_RECOVERED_SCORE = 0.4  # relative to the score of the frames that are labelled failed
MIN_VISIBLE_SCORE = 0.25  # below it, the frames show no failure, and cannot contradict the labels
SAMPLE_EPISODE_COUNT = 24  # of each class


def decide_recovery(
    episodes: Sequence[EpisodeMetadata], loaders: Sequence[Loader], cameras: Sequence[str]
) -> RecoveryReading:
    """Return the reading for the stored `episodes`, of which at least one has a safe frame after a failed one."""
    recovering = [index for index, episode in enumerate(episodes) if episode.has_recovery]
    lengths = [stop - start for index in recovering for start, stop in episodes[index].failure_ranges[:1]]
    if np.mean(np.equal(lengths, 1)) >= MIN_EVENT_FRACTION:
        return RecoveryReading(False, "the source marks only the frame at which a failure starts")
    safe = [index for index, episode in enumerate(episodes) if episode.labelled and not episode.failure_ranges]
    recovering, safe = (indices[:: len(indices) // SAMPLE_EPISODE_COUNT + 1] for indices in (recovering, safe))
    features = compute_frame_features([loaders[index] for index in recovering + safe], cameras)
    failed_rows, recovered_rows = {}, {}
    for position, index in enumerate(recovering):
        steps, ranges = features[position].steps.numpy(), episodes[index].failure_ranges
        is_failed = np.any([(start <= steps) & (steps < stop) for start, stop in ranges], axis=0)
        if is_failed.any() and (is_recovered := ~is_failed & (steps > ranges[0][0])).any():
            failed_rows[position], recovered_rows[position] = np.flatnonzero(is_failed), np.flatnonzero(is_recovered)
    if failed_rows:
        scorer = FrameScorer(features, [*range(len(recovering), len(features))], [*failed_rows])
        scores = scorer.fit_failed_rows(failed_rows)
        failed_score = np.median([scores[position][rows].mean() for position, rows in failed_rows.items()])
        recovered_score = np.median([scores[position][rows[-1]] for position, rows in recovered_rows.items()])
        if recovered_score > max(MAX_RECOVERED_SCORE * failed_score, MIN_VISIBLE_SCORE):
            return RecoveryReading(False, "they still resemble the failed frames")
    return RecoveryReading(True, "the source labels every frame, and they do not resemble the failed frames")
