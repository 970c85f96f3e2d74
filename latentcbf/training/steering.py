"""Train the steering model on the nominal policy's episodes.

Every action and its successor come from that policy, so the target of Q is the episode's own outcome.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from latentcbf.models.steering import SteeringModel
from latentcbf.training.config import OptimizationConfig
from latentcbf.training.feature_dataset import FeatureDataset, RowSampler, apply_in_batches
from latentcbf.training.loop import Trainer

# Without noise, Q identifies a training episode by its features, and ignores the action.
FEATURE_NOISE = 0.3  # of each feature's deviation, in addition to the deviation of its change in one step
ACTION_NOISE = 0.03
LABEL_SMOOTHING = 0.02
THRESHOLD_FRACTION = 0.85  # of the median Q in successful episodes
EXPLAINED_GAIN_FRACTION = 0.9
NEIGHBOR_COUNT, MAX_QUERY_ROWS, MAX_REFERENCE_ROWS = 8, 2000, 10000


def find_outcome_rows(data: FeatureDataset) -> tuple[Tensor, Tensor, Tensor]:
    """Return masks (N,) of the policy's actions before any failure: all, in failing episodes, and in successes."""
    has_failed = data.count_failures(data.time, 0) > 0
    is_usable = data.nominal & data.labelled & (data.remaining > 0) & ~has_failed
    return is_usable, is_usable & data.find_failing_episode_rows(), is_usable & data.success


def has_both_outcomes(data: FeatureDataset) -> bool:
    """Return whether the policy fails in one episode of `data` and succeeds in another."""
    return all(mask.any() for mask in find_outcome_rows(data))


def sample_batches(data: FeatureDataset, batch_size: int) -> Iterator[tuple[Tensor, ...]]:
    """Yield noisy features, actions and outcomes for Q, and then noisy features and actions for the clone."""
    is_usable, is_failing, is_successful = find_outcome_rows(data)
    sample_rows, sample_successful_rows = RowSampler(is_usable), RowSampler(is_successful)
    usable_rows = sample_rows.rows
    step_noise = (data.features[usable_rows + 1] - data.features[usable_rows]).std(dim=0)
    q_noise = step_noise + FEATURE_NOISE * data.features[usable_rows].std(dim=0)
    targets = torch.where(is_failing, LABEL_SMOOTHING, 1 - LABEL_SMOOTHING)

    def add_noise(values: Tensor, scale: Tensor | float) -> Tensor:
        return values + scale * torch.randn_like(values)

    while True:
        rows, successful_rows = sample_rows(batch_size), sample_successful_rows(batch_size)
        yield (
            add_noise(data.features[rows], q_noise),
            add_noise(data.actions[rows], ACTION_NOISE),
            targets[rows],
            add_noise(data.features[successful_rows], step_noise),
            data.actions[successful_rows],
        )


def compute_dimension_gains(model: SteeringModel, data: FeatureDataset) -> Tensor:
    """Return the mean rise of Q (A,) when one dimension of a failing action is that of a nearby successful action."""
    _, is_failing, is_successful = find_outcome_rows(data)
    rows, references = RowSampler(is_failing)(MAX_QUERY_ROWS), RowSampler(is_successful)(MAX_REFERENCE_ROWS).unique()
    z, actions = data.features[rows], data.actions[rows, None]
    neighbors = torch.cdist(z, data.features[references]).topk(min(NEIGHBOR_COUNT, len(references)), largest=False)
    differences, q = data.actions[references[neighbors.indices]] - actions, model.compute_q(z, actions)
    axes = torch.eye(actions.shape[2], device=data.device)
    return torch.stack([(model.compute_q(z, actions + axis * differences) - q).mean() for axis in axes])


def select_dimensions(gains: Tensor) -> Tensor:
    """Return the mask (A,) of the fewest dimensions that have `EXPLAINED_GAIN_FRACTION` of the positive `gains`."""
    sorted_gains, order = gains.relu().sort(descending=True)
    preceding_gains = sorted_gains.cumsum(dim=0) - sorted_gains
    return (preceding_gains < EXPLAINED_GAIN_FRACTION * sorted_gains.sum())[order.argsort()]


def train_steering_model(
    model: SteeringModel, data: FeatureDataset, is_binary: Tensor, config: OptimizationConfig, trainer: Trainer
) -> None:
    """Train `model` in place on `data`, which `has_both_outcomes`. No dimension in `is_binary` (A,) is steered."""

    def compute_losses(batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
        features, actions, targets, successful_features, successful_actions = batch
        q = F.binary_cross_entropy_with_logits(model.compute_logits(features, actions[:, None])[:, 0], targets)
        clone = F.smooth_l1_loss(model.predict_successful_action(successful_features), successful_actions, beta=0.1)
        return {"loss": q + clone, "q": q, "clone": clone}

    trainer.train_network(model, compute_losses, sample_batches(data, config.batch_size), config)
    is_successful = find_outcome_rows(data)[2]
    successful_q = apply_in_batches(model.compute_q, data.features[is_successful], data.actions[is_successful, None])
    model.threshold.copy_(THRESHOLD_FRACTION * successful_q.median())
    model.is_steered.copy_(select_dimensions(compute_dimension_gains(model, data) * ~is_binary))
