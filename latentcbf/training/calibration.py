"""Quantities that are calibrated on held-out episodes: the monitors' limits, and the range of thresholds."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from latentcbf.config import DriftLimits, Thresholds
from latentcbf.control.constraint import compute_q_lower_bound
from latentcbf.data.episode import Episode
from latentcbf.models.safety_model import SafetyModel
from latentcbf.monitors.drift import update_error_level
from latentcbf.training.camera_limits import fit_camera_limits, merge_camera_limits
from latentcbf.training.feature_dataset import FeatureDataset, apply_in_batches
from latentcbf.training.input_limits import InputStatistics
from latentcbf.training.ood import compute_ood_statistics, fit_ood_distance_threshold
from latentcbf.training.threshold_search import Candidate
from latentcbf.training.time_scale import TimeScale

FALSE_ALARM_RATE = 0.01  # of held-out episodes
MIN_ALARM_EXCESS = 2.2  # over the median log error. A policy that is not in the data comes near this with no shift
MIN_VALUE_SCALE = 0.1  # of the median safe margin
MAX_NEGATIVE_THRESHOLD = 0.3  # of the median safe margin; less than the critic's penalty for a failure
MAX_THRESHOLD = 0.75  # of the median safe value; near that value the robot would not move


def compute_min_conformal_count(risk: float) -> int:
    """Return the fewest scores that have a finite conformal quantile at `risk`."""
    return math.ceil(1 / risk - 1 - 1e-9)


def compute_conformal_quantile(scores: Tensor, risk: float) -> float:
    """Return the ⌈(n + 1)(1 − `risk`)⌉-th smallest of `scores` (n,), or the largest if there are too few.

    With enough scores, a new exchangeable score exceeds it with a probability of at most `risk`.
    """
    rank = math.ceil((len(scores) + 1) * (1 - risk) - 1e-9)
    return scores.kthvalue(min(rank, len(scores))).values.item()


def compute_warning_scores(values: Sequence[Tensor], failures: Sequence[Tensor], lead_time_steps: int) -> Tensor:
    """Return the lowest value until `lead_time_steps` before the failure, for each episode that fails that late."""
    onsets = (int(failure.int().argmax()) for failure in failures)
    pairs = zip(values, onsets, strict=True)
    return torch.tensor([value[: t - lead_time_steps + 1].min() for value, t in pairs if t >= lead_time_steps])


def find_safe_rows(data: FeatureDataset) -> Tensor:
    """Return the mask of the policy's safe episodes; without any, of all safe episodes, or else of all safe steps."""
    is_safe = ~data.find_failing_episode_rows() & data.labelled
    return next((mask for mask in (is_safe & data.nominal, is_safe, ~data.failure) if mask.any()), data.time >= 0)


class ValueStatistics:
    """The margins and values (N,) of `safety_model` on the held-out `data`."""

    @torch.no_grad()
    def __init__(self, safety_model: SafetyModel, data: FeatureDataset) -> None:
        z = data.compute_latents(safety_model.world_model.dynamics)
        self.data, self.is_safe, self.safety_model, self.latents = data, find_safe_rows(data), safety_model, z
        self.margins, self.values = (apply_in_batches(f, z) for f in (safety_model.margin, safety_model.compute_value))
        self.median_safe_margin = self.margins[self.is_safe].median().item()
        min_value_scale = MIN_VALUE_SCALE * abs(self.median_safe_margin)
        self.median_safe_value = max(self.values[self.is_safe].median().item(), min_value_scale)

    def compute_threshold_range(self) -> tuple[float, float]:
        """Return the lowest and the highest ε to compare.

        The value is pessimistic. Where a task ends beside a failure, as a soft landing does, most safe episodes pass
        through slightly negative values, and the range must include those.
        """
        episode_values = self.data.split_by_episode(torch.where(self.is_safe, self.values, torch.inf))
        minima = torch.stack([values.min() for values in episode_values])
        lower_limit = -MAX_NEGATIVE_THRESHOLD * abs(self.median_safe_margin)
        low = min(max(minima[minima.isfinite()].quantile(0.2).item(), lower_limit), 0)
        return low, MAX_THRESHOLD * self.median_safe_value

    def compute_false_alarm_rate(self, threshold: float) -> float:
        """Return the fraction of the steps of safe episodes whose value is below `threshold`."""
        return (self.values[self.is_safe] < threshold).float().mean().item()

    def compute_override_rate(self, candidate: Candidate) -> float:
        """Return the fraction of the actions of safe episodes that the hard constraint of `candidate` rejects."""
        rows = self.is_safe & (self.data.remaining > 0)
        compute_q = partial(self.safety_model.compute_q, hold_steps=candidate.hold_steps)
        q = apply_in_batches(compute_q, self.latents[rows], self.data.actions[rows, None])[:, 0]
        return (
            (q < compute_q_lower_bound(self.values[rows], candidate.threshold, candidate.decay)).float().mean().item()
        )

    def compute_stop_threshold(self, lead_time_steps: int, risk: float) -> float:
        """Return the margin below which all but a fraction `risk` of failures fell, `lead_time_steps` before them."""
        margins, failures = map(self.data.split_by_episode, (self.margins, self.data.failure))
        scores = compute_warning_scores(margins, failures, lead_time_steps)
        return scores.quantile(1 - risk).item() if len(scores) else 0.0


@torch.no_grad()
def compute_drift_errors(safety_model: SafetyModel, data: FeatureDataset) -> Tensor:
    """Return each step's prediction error (N,), divided by the OOD model's error scale."""
    assert safety_model.ood_model
    errors = data.compute_posteriors(safety_model.world_model.dynamics)[1]
    return errors / compute_ood_statistics(safety_model.ood_model, data)[1]


def increase_alarm_level(limits: DriftLimits, data: FeatureDataset, errors: Tensor) -> DriftLimits:
    """Return `limits` with an alarm level of at least the conformal quantile of each episode's highest forecast.

    The quantile holds for all episodes of `data`, and for the nominal policy's among them.
    """
    levels, smoothed_levels, forecasts = torch.full((3, len(data)), limits.baseline_log_error)
    for rows in data.group_rows_by_time()[1:]:
        levels[rows], smoothed_levels[rows], forecasts[rows] = update_error_level(
            levels[rows - 1], smoothed_levels[rows - 1], errors[rows], limits.lag_steps
        )
    peaks = torch.stack([episode.max() for episode in data.split_by_episode(forecasts)])
    groups = filter(len, (peaks, peaks[data.nominal[data.time == 0]]))
    quantiles = (compute_conformal_quantile(group, FALSE_ALARM_RATE) for group in groups)
    return replace(limits, alarm_level=max(limits.alarm_level, *quantiles))


@torch.no_grad()
def fit_monitors(
    safety_model: SafetyModel,
    statistics: ValueStatistics,
    camera_episodes: Iterable[Episode],
    time_scale: TimeScale,
    risk: float,
    initial: Thresholds | None,
) -> Thresholds:
    """Return thresholds with the monitors' limits, and ε = 0. The limits are at least as wide as the `initial` ones."""
    assert safety_model.ood_model
    encoder, data = safety_model.world_model.encoder, statistics.data
    input_statistics = InputStatistics(encoder, initial.inputs if initial else None)
    cameras = fit_camera_limits(
        (
            (encoder.resize_frames(chunk), encoder.standardize_proprio(chunk["proprio"]))
            for chunk in episode.split_observations()
        )
        for episode in map(input_statistics.add_episode, camera_episodes)
    )
    errors = compute_drift_errors(safety_model, data)
    baseline, excess = errors.nanmedian().clamp(min=1e-6).log().item(), MIN_ALARM_EXCESS
    if initial and initial.cameras and initial.drift:  # a few new episodes cover less than the initial data did
        cameras = merge_camera_limits(cameras, initial.cameras)
        excess = max(excess, initial.drift.alarm_level - initial.drift.baseline_log_error)
    drift = DriftLimits(baseline, baseline + excess, statistics.median_safe_value, time_scale.steps)
    return Thresholds(
        value_threshold=0,
        risk=risk,
        failing_episode_count=sum(bool(failure.any()) for failure in data.split_by_episode(data.failure)),
        cameras=cameras,
        drift=increase_alarm_level(drift, data, errors),
        ood_distance_threshold=fit_ood_distance_threshold(compute_ood_statistics(safety_model.ood_model, data)[0]),
        nominal_threshold=statistics.median_safe_value / 2,
        inputs=input_statistics.compute_limits(safety_model.world_model.dynamics, data),
    )
