"""Estimate each episode's outcome and first failed step, from the labels that exist.

Several cues each give a step for every episode: where the outcome score rises through a fraction of its peak, where
the score from step labels does, and the episode's end. Without step labels the estimate is the default cue, less the
rise time. With them, each cue is shifted by its median error, and the estimate is their mean, weighted by
accuracy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from latentcbf.data.onset.features import EpisodeFeatures
from latentcbf.data.onset.scores import FrameScorer

PEAK_FRACTIONS = (0.5, 0.3, 0.7, 0.9)  # the first is the default, or the last if episodes end at their failure
MIN_FINAL_RISE = 0.05  # of the score in the last step; a score that still rises has not reached the failure before
MIN_PEAK_FRACTION = 0.25  # of the median failing episode's peak; an episode below it shows no failure
RISE_START_FRACTION = 0.1  # of the peak
MAX_RISE_TIME_FRACTION = 1 / 12  # of the median time to failure, as for the filter's lead time
PRIOR_LABEL_COUNT = 1.0  # the weight of the assumption that the default cue is correct, in step labels
MIN_CUE_ERROR = 0.1  # steps
WEIGHT_EXPONENT = 4
MIN_CLASS_COUNT = 4  # of safe and of failing episodes, for a confident proposal
MAX_ACCEPTED_UNCERTAINTY = 0.5  # of a proposal that is accepted without review


@dataclass(frozen=True)
class OnsetEstimate:
    """The first failed `step` of an episode, or None if it appears safe. `uncertainty` in [0, 1] ranks the reviews."""

    step: int | None
    uncertainty: float


def estimate_onsets(
    features: Sequence[EpisodeFeatures], safe_indices: list[int], onsets: dict[int, int | None]
) -> dict[int, OnsetEstimate]:
    """Return an estimate for each episode that is neither in `safe_indices` nor has a step in `onsets`.

    `onsets` has every failing episode, with None if its step is unknown. An episode in neither argument is unlabelled,
    and gets an estimate only if there are both safe and failing episodes.
    """
    if not onsets:
        return {}
    failing_indices = sorted(onsets, key=lambda index: (onsets[index] is None, index))  # balances the folds
    known_steps = {index: step for index, step in onsets.items() if step is not None}
    scorer = FrameScorer(features, safe_indices, failing_indices)
    score_sets = [scorer.fit_outcomes()]
    if len(known_steps) > 1:
        rows = {index: int(torch.searchsorted(features[index].steps, step)) for index, step in known_steps.items()}
        score_sets.append(scorer.fit_onsets(rows))
    last_steps = np.array([int(episode.steps[-1]) for episode in features])
    final_rise = np.median([float(score_sets[0][index][-2:].diff()) for index in failing_indices])
    cues = []
    for scores in score_sets:
        min_peak = MIN_PEAK_FRACTION * max(float(np.median([scores[index].max() for index in failing_indices])), 0)
        for fraction in PEAK_FRACTIONS[:: -1 if final_rise > MIN_FINAL_RISE else 1]:
            cues.append([int(x.steps[find_rise(scores[i], fraction, min_peak)]) for i, x in enumerate(features)])
    steps, spreads = combine_cues(np.array([*cues, last_steps]), failing_indices, known_steps)
    if not known_steps and final_rise <= MIN_FINAL_RISE:
        rise_time = estimate_rise_time([(features[index].steps, score_sets[0][index]) for index in failing_indices])
        steps -= rise_time * (steps < last_steps)
    steps = steps.round().clip(1, last_steps).astype(int).tolist()
    uncertainties = (spreads / (spreads + 0.1 * np.median(last_steps))).tolist()
    estimates = {i: OnsetEstimate(steps[i], uncertainties[i]) for i in failing_indices if i not in known_steps}
    if safe_indices:
        is_failing, ambiguities = predict_outcomes(score_sets, safe_indices, failing_indices)
        for index in sorted(set(range(len(features))) - {*safe_indices, *onsets}):
            uncertainty = max(float(ambiguities[index]), uncertainties[index] * bool(is_failing[index]))
            estimates[index] = OnsetEstimate(steps[index] if is_failing[index] else None, uncertainty)
    return estimates


def find_rise(scores: Tensor, fraction: float, min_peak: float) -> int:
    """Return the row from which `scores` (S,) best stay above `fraction` of their peak until the peak.

    It is the last row if no score exceeds `min_peak`.
    """
    values = scores.numpy()
    if (peak := values.max()) <= min_peak:
        return len(values) - 1
    excess = values[: values.argmax() + 1] - fraction * peak
    return int(excess[::-1].cumsum()[::-1].argmax())


def estimate_rise_time(episodes: list[tuple[Tensor, Tensor]]) -> float:
    """Return the steps from the start of the score's rise to the default cue, given each episode's steps and scores.

    A failure that develops gradually has begun before it looks half complete, and a late onset would train failed
    frames as safe. The result is bounded, because a longer rise shows the failure's cause.
    """
    starts, midpoints = (
        np.array([int(steps[find_rise(scores, fraction, 0)]) for steps, scores in episodes])
        for fraction in (RISE_START_FRACTION, PEAK_FRACTIONS[0])
    )
    return min(float(np.quantile(midpoints - starts, 0.75)), MAX_RISE_TIME_FRACTION * float(np.median(midpoints)))


def combine_cues(
    cues: np.ndarray, failing_indices: list[int], known_steps: dict[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the step and the disagreement of `cues` (cues, episodes) for each episode. `cues[0]` is the default."""

    def center_errors(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets = np.median(errors, axis=1, keepdims=True)
        return cues - offsets, np.abs(errors - offsets).mean(axis=1)

    shifted_cues, errors = center_errors((cues - cues[0])[:, failing_indices])
    steps = cues[0].astype(float)
    if known_steps:
        shifted_cues, label_errors = center_errors(cues[:, [*known_steps]] - [*known_steps.values()])
        label_count = len(known_steps) - 1  # one label only determines the offset
        errors = (label_count * label_errors + PRIOR_LABEL_COUNT * errors) / (label_count + PRIOR_LABEL_COUNT)
        steps = np.average(shifted_cues, axis=0, weights=(errors + MIN_CUE_ERROR) ** -WEIGHT_EXPONENT)
    return steps, np.average(np.abs(shifted_cues - steps), axis=0, weights=1 / (errors + 1))


def predict_outcomes(
    score_sets: list[list[Tensor]], safe_indices: list[int], failing_indices: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each episode fails, and the ambiguity in [0, 1], by linear discriminant analysis of peak scores.

    While one outcome has too few labels, no episode is confident, and those most likely to have it rank first.
    """
    peaks = np.mean([[float(values.max()) for values in scores] for scores in score_sets], axis=0)
    safe, failing = peaks[safe_indices], peaks[failing_indices]
    offsets, class_count = peaks - (failing.mean() + safe.mean()) / 2, min(len(safe), len(failing))
    if class_count < MIN_CLASS_COUNT:
        ranks = (peaks if len(failing) < len(safe) else -peaks).argsort().argsort() / len(peaks)
        return offsets >= 0, MAX_ACCEPTED_UNCERTAINTY + (1 - MAX_ACCEPTED_UNCERTAINTY) * ranks
    logits = max(failing.mean() - safe.mean(), 0.01) * offsets / ((safe.var() + failing.var()) / 2 + 0.01)
    return offsets >= 0, 1 - np.tanh(np.abs(logits) / 2) * (1 - 1 / class_count)
