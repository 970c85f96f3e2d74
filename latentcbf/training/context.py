"""Create the context model from a trained critic, and calibrate the estimate of its gains."""

import torch
from torch import Tensor

from latentcbf.control.context import compute_statistics, predict_motions, solve_gain_changes
from latentcbf.models.context import ContextModel
from latentcbf.models.critic import Critic
from latentcbf.training.calibration import FALSE_ALARM_RATE, compute_conformal_quantile
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.time_scale import TimeScale
from world_model.dynamics.model import Dynamics
from world_model.model import WorldModel

MEMORY_TIME_SCALES = 2
# The upper limit applies if the data itself has varied dynamics, which the filter should then follow.
MIN_DEADBAND, MAX_DEADBAND = 0.04, 0.25
MIN_MOTION_FRACTION = 0.1  # of the mean square of a step. The gain of a smaller part would mostly fit noise
GAIN_RANGE_MARGIN = 1.2


@torch.no_grad()
def create_context_model(
    critic: Critic, world_model: WorldModel, held_out: FeatureDataset, time_scale: TimeScale
) -> ContextModel:
    """Return a model that equals `critic` in every context, with its estimate calibrated on `held_out`."""
    width, depth, normalizer = critic.arguments["width"], critic.arguments["depth"], world_model.action_normalizer
    forgetting_factor = 1 - 1 / (MEMORY_TIME_SCALES * time_scale.steps)
    model = ContextModel(critic.value.input_size, width, world_model.spec.action_size, depth, forgetting_factor)
    model.to(held_out.device)
    for name, parameter in model.named_parameters():
        source = critic.get_parameter(name).to(held_out.device)
        parameter.zero_()[..., : source.shape[-1]] = source
    model.hold_action = normalizer.normalize(normalizer.compute_hold_action(normalizer.midpoint), normalizer.midpoint)
    model.is_scaled = ~normalizer.binary

    row_motions, residuals = predict_transitions(model, world_model.dynamics, held_out)
    motions = row_motions[held_out.time > 0]
    total = motions.sum(dim=1).square().sum(dim=1).mean().clamp(min=1e-12)
    parts = motions.square().sum(dim=2).mean(dim=0).maximum(MIN_MOTION_FRACTION * total)
    model.squared_scales = torch.cat([parts, total[None]])
    statistics = compute_statistics(model, row_motions, residuals)
    for rows in held_out.group_rows_by_time()[1:]:
        statistics[rows] += forgetting_factor * statistics[rows - 1]
    changes = solve_gain_changes(model, statistics)
    changes = torch.stack([changes[:, 0], changes[:, 1].abs()], dim=1)  # g below 1 is not used
    peaks = torch.stack([episode.amax(dim=0) for episode in held_out.split_by_episode(changes)])
    quantiles = peaks.new_tensor([compute_conformal_quantile(column, FALSE_ALARM_RATE) for column in peaks.T])
    model.deadband = quantiles.clamp(MIN_DEADBAND, MAX_DEADBAND)
    return model


@torch.no_grad()
def predict_transitions(model: ContextModel, dynamics: Dynamics, data: FeatureDataset) -> tuple[Tensor, Tensor]:
    """Return the regressors (N, 2, F) and the residual (N, F) of the transition that leads to each row of `data`."""
    predicted, motions = predict_motions(model, dynamics, data.compute_latents(dynamics), data.actions)
    return motions.roll(1, dims=0) * (data.time > 0)[:, None, None], data.features - predicted.roll(1, dims=0)


def compute_transition_statistics(model: ContextModel, dynamics: Dynamics, data: FeatureDataset) -> Tensor:
    """Return the statistics (N, 6) of the transition that leads to each row. They are 0 at an episode's first row."""
    return compute_statistics(model, *predict_transitions(model, dynamics, data))


def estimate_gains(model: ContextModel, dynamics: Dynamics, data: FeatureDataset) -> Tensor:
    """Return g and b (2,) over all of `data`, with no deadband and no limit to their range."""
    return solve_total_gains(model, compute_transition_statistics(model, dynamics, data))


def solve_total_gains(model: ContextModel, statistics: Tensor) -> Tensor:
    """Return g and b (2,) for the sum of the transitions' `statistics` (N, 6)."""
    return (1 + solve_gain_changes(model, statistics.sum(dim=0, keepdim=True))[0]).clamp(min=0.1)


def assume_gains(model: ContextModel, dynamics: Dynamics, data: FeatureDataset) -> None:
    """Make the estimate of `model` start from the gains of `data`, and widen its range to include them."""
    statistics = compute_transition_statistics(model, dynamics, data)
    gains = solve_total_gains(model, statistics)
    model.initial_statistics = statistics.mean(dim=0) / (1 - model.forgetting_factor)
    model.max_gains = model.max_gains.maximum(GAIN_RANGE_MARGIN * gains)
    model.min_gains[1] = model.min_gains[1].minimum(gains[1] / GAIN_RANGE_MARGIN)
