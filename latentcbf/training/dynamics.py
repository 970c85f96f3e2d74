"""Train the latent dynamics on windows of encoded episodes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from latentcbf.training.config import OptimizationConfig
from latentcbf.training.feature_dataset import FeatureDataset, RowSampler
from latentcbf.training.loop import Trainer
from latentcbf.training.time_scale import TimeScale
from world_model.dynamics.model import Dynamics


def sample_feature_windows(data: FeatureDataset, length: int, batch_size: int) -> Iterator[tuple[Tensor, ...]]:
    """Yield batches of windows of `length` steps. A quarter of them start shortly before a failure."""
    all_rows, near_failure_count = data.time >= 0, batch_size // 4
    sample_any, sample_near_failure = RowSampler(all_rows), RowSampler(data.find_rows_before_failure(length), all_rows)
    while True:
        rows = torch.cat([sample_any(batch_size - near_failure_count), sample_near_failure(near_failure_count)])
        yield data.get_windows(rows, length)


def train_dynamics(
    dynamics: Dynamics, data: FeatureDataset, time_scale: TimeScale, config: OptimizationConfig, trainer: Trainer
) -> None:
    """Train `dynamics` in place, on this rank's episodes of `data`."""
    shard = data.select_rows(torch.cat([*trainer.select_shard(data.split_by_episode(data.list_rows()))]))
    length = dynamics.config.context + (dynamics.config.horizon or time_scale.horizon)
    batches = sample_feature_windows(shard, length, trainer.get_local_batch_size(config))
    dynamics.failure.requires_grad_(bool(dynamics.config.failure_weight))  # DDP rejects an unused parameter
    trainer.train_network(dynamics, lambda windows: dynamics.compute_losses(*windows), batches, config, "dynamics")
