"""What recorded transitions show about a state, with no imagination. It anchors the critic, and is not deployed.

    hazard       D(z) ← 1 if the next recorded state has failed, else γ D(z′)
    completion   the probability that z is the last state of a successful episode

D is fitted to a lower expectile of its target, as in implicit Q-learning (Kostrikov et al., 2022), so it describes
the safer of the recorded actions. Where D is near 1, no recorded action avoided the failure.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentcbf.training.config import RegressionConfig
from latentcbf.training.feature_dataset import FeatureDataset, RowSampler, apply_in_batches
from latentcbf.training.loop import Trainer
from latentcbf.training.time_scale import TimeScale
from world_model.dynamics.model import Dynamics
from world_model.layers import build_relu_mlp, update_target_network
from world_model.serialization import SerializableModule

EXPECTILE = 0.7  # the weight of a target below the prediction
TARGET_RATE = 0.1
HAZARD_GAIN = 1.3  # the value bound 1 − gain · D is negative where D exceeds 1 / gain


class OutcomeModel(SerializableModule):
    """Predicts the hazard D and the completion probability from state features."""

    kind = "OutcomeModel"

    def __init__(self, feature_size: int, width: int) -> None:
        super().__init__(feature_size=feature_size, width=width)
        self.feature_size = feature_size
        self.hazard, self.completion = (
            build_relu_mlp(feature_size, width, 1),
            build_relu_mlp(feature_size, width // 2 + 1, 1),
        )

    def compute_value_bound(self, z: Tensor) -> Tensor:
        """Return an upper bound (...) on the avoid value of `z` (..., Z)."""
        return 1 - HAZARD_GAIN * self.hazard(z[..., : self.feature_size]).squeeze(-1).sigmoid()

    def predict_completion(self, z: Tensor) -> Tensor:
        """Return the probability (...) that `z` (..., Z) completes the task."""
        return self.completion(z[..., : self.feature_size]).squeeze(-1).sigmoid()


class OutcomeBatch(NamedTuple):
    """Transitions for the hazard, and states for the completion probability."""

    features: Tensor  # (B, F) of safe states
    next_features: Tensor
    next_failure: Tensor  # (B,)
    completion_features: Tensor  # (B′, F)
    is_complete: Tensor  # (B′,)


class OutcomeObjective(nn.Module):
    """Holds `model` and its target network. The hazard decays with a time constant of `horizon` steps."""

    def __init__(self, model: OutcomeModel, horizon: int) -> None:
        super().__init__()
        self.model, self.discount = model, math.exp(-1 / horizon)
        self.target = deepcopy(model.hazard).requires_grad_(False)

    def compute_losses(self, batch: OutcomeBatch) -> dict[str, Tensor]:
        """Update the target network, and return the losses on `batch`."""
        with torch.no_grad():
            update_target_network(self.target, self.model.hazard, TARGET_RATE)
            target = torch.where(
                batch.next_failure, 1, self.discount * self.target(batch.next_features)[:, 0].sigmoid()
            )
        logits = self.model.hazard(batch.features)[:, 0]
        weights = torch.where(target < logits.detach().sigmoid(), EXPECTILE, 1 - EXPECTILE)
        hazard = F.binary_cross_entropy_with_logits(logits, target, weights)
        completion_logits = self.model.completion(batch.completion_features)[:, 0]
        completion = F.binary_cross_entropy_with_logits(completion_logits, batch.is_complete.float())
        return {"loss": 10 * hazard + completion, "hazard": hazard, "completion": completion}


def sample_outcome_batches(
    dynamics: Dynamics, data: FeatureDataset, horizon: int, batch_size: int
) -> Iterator[OutcomeBatch]:
    """Yield batches that oversample the steps before a failure and at the end of an episode."""
    z, size = data.compute_latents(dynamics), dynamics.feature_size
    with (
        torch.no_grad()
    ):  # the critic evaluates whether imagined states are complete, so half of the examples are imagined
        predicted = torch.where(
            data.time[:, None] > 0, apply_in_batches(dynamics.step, z, data.actions).roll(1, dims=0), z
        )
    sources, is_complete = torch.stack([z[:, :size], predicted[:, :size]]), data.success & (data.remaining == 0)
    has_next = data.remaining > 0
    is_safe = has_next & data.labelled & ~data.failure
    sample_any, sample_safe = RowSampler(data.labelled, has_next), RowSampler(is_safe, has_next)
    sample_near_failure = RowSampler(is_safe & data.find_rows_before_failure(2 * horizon), has_next)
    sample_complete, sample_late = (
        RowSampler(is_complete, has_next),
        RowSampler(~is_complete & (data.remaining < 4), has_next),
    )
    eighth = batch_size // 8 + 1
    while True:
        rows = torch.cat([sample_safe(4 * eighth), sample_near_failure(4 * eighth)])
        end_rows = torch.cat([sample_complete(eighth), sample_late(3 * eighth), sample_any(4 * eighth)])
        end_features = sources[torch.randint_like(end_rows, 2), end_rows]
        yield OutcomeBatch(
            z[rows, :size], z[rows + 1, :size], data.failure[rows + 1], end_features, is_complete[end_rows]
        )


def train_outcome_model(
    dynamics: Dynamics, data: FeatureDataset, time_scale: TimeScale, config: RegressionConfig, trainer: Trainer
) -> OutcomeModel:
    """Return an `OutcomeModel` that is fitted to `data`."""
    objective = OutcomeObjective(OutcomeModel(dynamics.feature_size, config.width), time_scale.horizon)
    batches = sample_outcome_batches(dynamics, data, time_scale.horizon, config.fit.batch_size)
    trainer.train_network(objective, objective.compute_losses, batches, config.fit, "outcomes")
    return objective.model
