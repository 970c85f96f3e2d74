"""Regress the time to goal on the nominal policy's successful episodes."""

from itertools import count

from torch import Tensor

from latentcbf.models.time_to_goal import OUTPUT_SCALE, TimeToGoal
from latentcbf.training.config import OptimizationConfig
from latentcbf.training.feature_dataset import FeatureDataset, RowSampler
from latentcbf.training.loop import Trainer


def train_time_to_goal(network: TimeToGoal, data: FeatureDataset, config: OptimizationConfig, trainer: Trainer) -> None:
    """Train `network` in place. `data` must contain a successful episode of the nominal policy."""
    sample_rows = RowSampler(data.nominal & data.success)

    def compute_losses(rows: Tensor) -> dict[str, Tensor]:
        return {"loss": ((network(data.features[rows]) - data.remaining[rows]) / OUTPUT_SCALE).square().mean()}

    trainer.train_network(network, compute_losses, (sample_rows(config.batch_size) for _ in count()), config)
