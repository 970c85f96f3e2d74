"""Fit the out-of-distribution (OOD) model, and bound the critic's targets by the same nearest-neighbour distance."""

import math
from itertools import count

import torch
from torch import Tensor

from latentcbf.models.ood import REFERENCE_POINT_COUNT, OodModel, compute_nearest_squared_distance
from latentcbf.training.config import RegressionConfig
from latentcbf.training.feature_dataset import FeatureDataset, RowSampler, apply_in_batches
from latentcbf.training.loop import Trainer
from latentcbf.training.time_scale import TimeScale
from world_model.model import WorldModel
from world_model.serialization import SerializableModule

ERROR_QUANTILE = 0.9
DISTANCE_THRESHOLD_FACTOR = 2.5  # of the same quantile of 1 + d in held-out episodes
STATE_POINT_COUNT = 1024
MIN_OOD_BOUND = -0.35  # of the median safe margin: below every threshold, and above the penalty for a failure


def train_ood_model(
    world_model: WorldModel, data: FeatureDataset, time_scale: TimeScale, config: RegressionConfig, trainer: Trainer
) -> OodModel:
    """Return an `OodModel` whose error network is a quantile regression on the prediction errors in `data`."""
    spec, decay = world_model.spec, math.exp(-1.25 / time_scale.steps)
    model = OodModel(world_model.feature_size, spec.proprio_size, spec.action_size, config.width, decay)
    log_errors = data.compute_posteriors(world_model.dynamics)[1].clamp(min=1e-6).log()
    inputs, sample_rows = torch.cat([data.features, data.actions.roll(1, dims=0)], dim=1), RowSampler(data.time > 0)

    def compute_losses(rows: Tensor) -> dict[str, Tensor]:
        residuals = log_errors[rows] - model.log_error(inputs[rows])[:, 0]
        return {"loss": torch.maximum(ERROR_QUANTILE * residuals, (ERROR_QUANTILE - 1) * residuals).mean()}

    trainer.train_network(model, compute_losses, (sample_rows(config.fit.batch_size) for _ in count()), config.fit)
    reference_inputs = inputs[sample_rows(REFERENCE_POINT_COUNT)]
    model.points.copy_(reference_inputs[:, model.image_feature_size :])
    model.median_log_error.copy_(model.log_error(reference_inputs).median())
    return model


def compute_ood_statistics(model: OodModel, data: FeatureDataset) -> tuple[Tensor, Tensor]:
    """Return the OOD distance and the error scale (N,) at every step of `data`."""
    distances, error_scales = torch.zeros(len(data), 1), torch.ones(len(data), 1)
    for rows in data.group_rows_by_time()[1:]:
        distances[rows], error_scales[rows] = model(distances[rows - 1], data.features[rows], data.actions[rows - 1])
    return distances[:, 0], error_scales[:, 0]


def fit_ood_distance_threshold(distances: Tensor) -> float:
    """Return the threshold of the OOD monitor, given the `distances` (N,) in held-out episodes."""
    return DISTANCE_THRESHOLD_FACTOR * (1 + distances.quantile(ERROR_QUANTILE).item())


class OodBound(SerializableModule):
    """An upper bound on the value, by the distance u from the state features to the nearest training state.

    In units of the median safe margin it is 2 − u / τ. The critic is trained under it, and it is not deployed.
    """

    kind = "OodBound"

    points: Tensor
    distance_threshold: Tensor  # τ

    def __init__(self, feature_size: int) -> None:
        super().__init__(feature_size=feature_size)
        self.register_buffer("points", torch.zeros(STATE_POINT_COUNT, feature_size))
        self.register_buffer("distance_threshold", torch.tensor(1.0))

    def forward(self, z: Tensor) -> Tensor:
        """Return the bound (...) for the latents `z` (..., Z)."""
        return (2 - self.compute_distance(z) / self.distance_threshold).clamp(min=MIN_OOD_BOUND)

    def compute_distance(self, z: Tensor) -> Tensor:
        """Return u (...) for the latents `z` (..., Z)."""
        squared_distance = compute_nearest_squared_distance(z[..., : self.points.shape[1]], self.points)
        return squared_distance.squeeze(-1).clamp(min=1e-8).sqrt()


def fit_ood_bound(training_features: Tensor, held_out_features: Tensor, risk: float) -> OodBound:
    """Return a bound whose τ is exceeded by a fraction `risk` of `held_out_features` (M, F).

    Farthest-point sampling spreads the reference points over `training_features` (N, F), so rare states have one too.
    """
    bound = OodBound(training_features.shape[1]).to(training_features.device)
    squared_distances = torch.full_like(training_features[:, 0], torch.inf)
    for point in bound.points:
        point.copy_(training_features[squared_distances.argmax()])
        squared_distances = torch.minimum(squared_distances, (training_features - point).square().sum(dim=1))
    bound.distance_threshold.copy_(apply_in_batches(bound.compute_distance, held_out_features).quantile(1 - risk))
    return bound
