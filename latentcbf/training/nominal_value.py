"""Train the nominal value: the lowest future margin if the policy continues unfiltered.

The avoid value does not distinguish a grasp that will spill, because the fallback can decline to lift. The nominal
value does.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from latentcbf.models.critic import ValueNetwork
from latentcbf.models.margin import Margin
from latentcbf.training.config import NominalValueTrainingConfig
from latentcbf.training.critic import compute_safety_backup, compute_safety_returns, compute_value_loss
from latentcbf.training.feature_dataset import FeatureDataset, RowSampler, apply_in_batches
from latentcbf.training.loop import Trainer
from latentcbf.training.nominal_actions import NominalActions, NominalChunks
from latentcbf.training.time_scale import TimeScale
from world_model.dynamics.model import Dynamics

ValueBatch = tuple[Tensor, Tensor, Tensor]  # latents (B, Z), their margins (B,) and their targets (B,)


def compute_realized_values(data: FeatureDataset, margins: Tensor, discount: float) -> Tensor:
    """Return the discounted minimum (N,) of `margins` (N,) over the remainder of each recorded episode."""
    values = margins.clone()
    for rows in reversed(data.group_rows_by_time()[1:]):
        values[rows - 1] = compute_safety_backup(margins[rows - 1], values[rows], discount)
    return values


def shuffle_into_batches(count: int, batch_size: int, device: torch.device) -> Tensor:
    """Return a permutation of `count` indices as rows of `batch_size`. It wraps around to fill the last row."""
    positions = torch.arange(-(-count // batch_size) * batch_size, device=device) % count
    return torch.randperm(count, device=device)[positions].reshape(-1, batch_size)


def sample_recorded_examples(
    dynamics: Dynamics, margin: Margin, data: FeatureDataset, horizon: int, discount: float, batch_size: int
) -> Iterator[ValueBatch]:
    """Yield batches with realised values as targets. Look-ahead evaluates imagined latents, so most are imagined."""
    z, sample_rows = data.compute_latents(dynamics), RowSampler(data.nominal)
    offsets = torch.arange(horizon + 1, device=z.device)
    values = compute_realized_values(data, apply_in_batches(margin, z), discount)
    while True:
        starts = sample_rows(batch_size)[:, None]
        rows, is_recorded = (starts + offsets).clamp(max=len(data) - 1), offsets <= data.remaining[starts]
        latents = torch.cat([z[starts], dynamics.imagine(z[starts[:, 0]], data.actions[rows[:, :-1]])], dim=1)
        latents, targets = latents[is_recorded], values[rows][is_recorded]
        for indices in shuffle_into_batches(len(latents), batch_size, z.device):
            yield latents[indices], margin(latents[indices]), targets[indices]


@torch.no_grad()
def sample_planned_examples(
    dynamics: Dynamics, margin: Margin, value: ValueNetwork, nominal: NominalActions, discount: float, batch_size: int
) -> Iterator[ValueBatch]:
    """Yield batches for a policy with no recorded episode. Its chunks are imagined, and bootstrap from `value`."""
    z = nominal.data.compute_latents(dynamics)[nominal.rows]
    while True:
        starts = torch.randint(len(z), (batch_size,), device=z.device)
        latents = torch.cat([z[starts, None], dynamics.imagine(z[starts], nominal[starts])], dim=1)
        margins = margin(latents)
        targets = compute_safety_returns(margins, value(latents[:, -1], margins[:, -1]), discount)
        latents, margins, targets = (x.flatten(0, 1) for x in (latents[:, :-1], margins[:, :-1], targets))
        for indices in shuffle_into_batches(len(latents), batch_size, z.device):
            yield latents[indices], margins[indices], targets[indices]


def train_nominal_value(
    value: ValueNetwork,
    dynamics: Dynamics,
    margin: Margin,
    data: FeatureDataset,
    chunks: NominalChunks | None,
    time_scale: TimeScale,
    config: NominalValueTrainingConfig,
    trainer: Trainer,
) -> None:
    """Train `value` in place: on the policy's `chunks` if there are any, and otherwise on its episodes in `data`."""
    discount, batch_size = config.discount or time_scale.episode_discount, config.fit.batch_size
    if chunks:
        nominal = NominalActions(data, config.horizon, chunks)
        batches = sample_planned_examples(dynamics, margin, value, nominal, discount, batch_size)
    else:
        batches = sample_recorded_examples(dynamics, margin, data, config.horizon, discount, batch_size)
    trainer.train_network(value, lambda batch: {"loss": compute_value_loss(value, *batch)[0]}, batches, config.fit)
