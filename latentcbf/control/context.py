"""Estimate the gains of `latentcbf.models.context` from recent transitions, by recursive least squares.

    e′ − f(z, a) ≈ (g − 1) (f(z, h) − z) + (b − 1) (f(z, a) − f(z, h))        e′ are the observed features

A transition with a large residual, such as a collision, has a lower weight. An estimate within the deadband counts as
1, so that a filter behaves as calibrated while the dynamics are unchanged.
"""

import torch
from torch import Tensor

from latentcbf.models.context import STATISTIC_COUNT, ContextModel
from world_model.dynamics.model import Dynamics
from world_model.tensor_ops import replace_nonfinite

COLUMN_COUNT = STATISTIC_COUNT + 2  # the statistics, then g − 1 and b − 1
PRIOR_STEP_COUNT = 2  # the evidence for gains of 1, in typical steps


def predict_motions(model: ContextModel, dynamics: Dynamics, z: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features f(z, a) (B, F), and the regressors (B, 2, F): the passive motion and the action's effect."""
    actions, size = torch.cat([action, model.scale_action(action, -1)]), dynamics.feature_size
    predicted, passive = dynamics.step(torch.cat([z, z]), actions)[:, :size].split(len(z))
    return predicted, torch.stack([passive - z[:, :size], predicted - passive], dim=1)


def compute_statistics(model: ContextModel, motions: Tensor, residual: Tensor) -> Tensor:
    """Return the weighted normal equations (B, 6) of one transition, with `motions` (B, 2, F) and `residual` (B, F)."""
    products = motions @ torch.cat([motions, residual[:, None]], dim=1).transpose(1, 2)
    return products.flatten(1) / (1 + residual.square().sum(dim=1, keepdim=True) / model.squared_scales[2])


def solve_gain_changes(model: ContextModel, statistics: Tensor) -> Tensor:
    """Return g − 1 and b − 1 (B, 2), for accumulated `statistics` (B, 6)."""
    drift_energy, covariance, drift_target, _, action_energy, action_target = statistics.split(1, dim=1)
    drift_energy = drift_energy + PRIOR_STEP_COUNT * model.squared_scales[0]
    action_energy = action_energy + PRIOR_STEP_COUNT * model.squared_scales[1]
    numerators = (
        action_energy * drift_target - covariance * action_target,
        drift_energy * action_target - covariance * drift_target,
    )
    return torch.cat(numerators, dim=1) / (drift_energy * action_energy - covariance.square())


def update_context(model: ContextModel, columns: Tensor, statistics: Tensor, is_measured: Tensor) -> Tensor:
    """Return the state (B, `COLUMN_COUNT`) that follows `columns`, with the `statistics` where `is_measured` (B, 1)."""
    previous = replace_nonfinite(columns[:, :STATISTIC_COUNT], model.initial_statistics)
    statistics = torch.where(is_measured, model.forgetting_factor * previous + statistics, previous)
    changes = replace_nonfinite(solve_gain_changes(model, statistics), 0)
    gains = 1 + changes * (2 * changes.abs() / model.deadband - 2).clamp(0, 1)
    return torch.cat([statistics, gains.maximum(model.min_gains).minimum(model.max_gains) - 1], dim=1)


def create_initial_context(model: ContextModel) -> Tensor:
    """Return the state (1, `COLUMN_COUNT`) at the first observation."""
    statistics = model.initial_statistics[None]
    return update_context(model, statistics, statistics, torch.zeros_like(statistics[:, :1], dtype=torch.bool))


def get_gains(columns: Tensor) -> Tensor:
    """Return g and b (B, 2) from the state `columns`. They are 1 before the first observation."""
    return 1 + replace_nonfinite(columns[:, STATISTIC_COUNT:], 0)
