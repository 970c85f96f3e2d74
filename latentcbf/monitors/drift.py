"""Detect a distribution shift from the world model's prediction error, and make the constraint stricter.

    error      e = the one-step prediction error, divided by the error scale of the OOD model
    level      qₜ = qₜ₋₁ + clip(½ (log eₜ − qₜ₋₁), ±η)     a running median, which is robust to outliers
    forecast   qₜ + ½ relu(qₜ − q̄ₜ)                       q̄ is a low-pass of q, so the forecast extrapolates a rise
    alarm      s ∈ [0, 1] rises with the forecast's excess over a calibrated level, and falls slowly; s̄ follows it

α increases with s, because a slower approach to danger keeps passages open that a higher ε would close. ε increases
only with s − s̄, to recover the value that was lost before the alarm.

Two counts persist across episodes. The count of episodes with an alarm raises α. The count of episodes with a failure
that the model did not predict raises ε. One such episode can be chance, so each count has an effect only above 1.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from latentcbf.config import DriftLimits
from world_model.tensor_ops import is_row_finite, replace_nonfinite

MAX_LEVEL_CHANGE = 0.3  # η
FULL_ALARM_EXCESS = 0.5  # of the forecast over the alarm level, at which s reaches 1
COUNT_DECREMENTS = (1, 1 / 40)  # for an episode without an alarm, and for one without an unpredicted failure
MAX_COUNT = 3
FAILURE_THRESHOLD_INCREASE = 0.3  # of ε for each counted failure, as a fraction of the value scale
COLUMN_COUNTS = (1, 1, 1, 1, 2, 2)  # of the fields of `DriftState`
PERSISTENT_COLUMN_COUNT = 4  # the last columns, which `reset` keeps with drift="lasting"


class DriftState(NamedTuple):
    """The columns of the monitor's state (B, 8). NaN marks the start of an episode."""

    level: Tensor  # q
    smoothed_level: Tensor  # q̄
    alarm: Tensor  # s
    smoothed_alarm: Tensor  # s̄
    pending_counts: Tensor  # (B, 2) what the present episode will add to `counts`
    counts: Tensor  # (B, 2) of episodes with an alarm, and with an unpredicted failure

    @classmethod
    def from_columns(cls, columns: Tensor) -> Self:
        """Split `columns` (B, 8) into the fields."""
        return cls(*columns.split(COLUMN_COUNTS, dim=1))


class Tightening(NamedTuple):
    """The monitor's effect on the constraint. Each field is (B, 1), in [0, 1]."""

    decay_increase: Tensor  # as a fraction of the interval from α to its maximum
    threshold_increase: Tensor  # as a fraction of the value scale
    drift_level: Tensor  # the reported `Decision.drift`

    def increase_decay(self, decay: Tensor | float, max_decay: float) -> Tensor:
        """Return α (B, 1), between `decay` and `max_decay`. It is never below `decay`."""
        return decay + (self.decay_increase * (max_decay - decay)).relu()


def update_error_level(
    level: Tensor, smoothed_level: Tensor, error: Tensor, lag_steps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, q̄ and the forecast after one step. An `error` of NaN was not measured, and leaves q unchanged."""
    deviation = replace_nonfinite((error + 1e-9).log(), level) - level
    level = level + (deviation / 2).clamp(-MAX_LEVEL_CHANGE, MAX_LEVEL_CHANGE)
    smoothed_level = smoothed_level + (level - smoothed_level) / lag_steps
    return level, smoothed_level, level + (level - smoothed_level).relu() / 2


def update_drift_state(limits: DriftLimits, columns: Tensor, error: Tensor, unpredicted_failure: Tensor) -> Tensor:
    """Return the state (B, 8) that follows `columns`, given a step's `error` and `unpredicted_failure` (B, 1)."""
    is_first = ~is_row_finite(columns[:, :1])
    initial_columns = columns.new_tensor([limits.baseline_log_error] * 2 + [0] * 6)
    state = DriftState.from_columns(replace_nonfinite(columns, initial_columns))
    level, smoothed_level, forecast = update_error_level(state.level, state.smoothed_level, error, limits.lag_steps)
    alarm = ((forecast - limits.alarm_level) / FULL_ALARM_EXCESS).clamp(0, 1)
    alarm = torch.maximum(alarm, state.alarm - 1 / limits.release_steps)
    smoothed_alarm = torch.minimum(alarm, state.smoothed_alarm + 1 / limits.settle_steps)
    counts = torch.where(is_first, (state.counts + state.pending_counts).clamp(0, MAX_COUNT), state.counts)
    has_evidence = (state.pending_counts > 0) | torch.cat([alarm > 0, unpredicted_failure], dim=1)
    pending_counts = torch.where(is_first, 0, torch.where(has_evidence, 1, -columns.new_tensor(COUNT_DECREMENTS)))
    return torch.cat(DriftState(level, smoothed_level, alarm, smoothed_alarm, pending_counts, counts), dim=1)


def compute_tightening(columns: Tensor) -> Tightening:
    """Return the effect of the state `columns` (B, 8) on the constraint."""
    state = DriftState.from_columns(columns)
    expected_alarm, failure_count = (state.counts - 1).relu().split(1, dim=1)
    decay_increase = torch.maximum(state.alarm, expected_alarm).clamp(max=1)
    # If the alarm was expected, α was already high, and no value was lost before it.
    unexpected_alarm = state.alarm - torch.maximum(state.smoothed_alarm, expected_alarm)
    threshold_increase = torch.maximum(unexpected_alarm, FAILURE_THRESHOLD_INCREASE * failure_count)
    drift_level = torch.maximum(decay_increase, failure_count / (MAX_COUNT - 1))
    return Tightening(decay_increase, threshold_increase, drift_level)
