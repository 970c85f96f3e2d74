"""The learner's real episodes, and the batches that `latentcbf.training.improvement` trains on."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from latentcbf.models.actor import Actor
from latentcbf.training.feature_dataset import FeatureDataset, RowSampler
from latentcbf.training.time_scale import TimeScale
from world_model.dynamics.model import Dynamics

REPLAY_FRACTION = 0.2  # of the start states. The filter keeps the learner away from the states near a failure


class Experience(NamedTuple):
    """Recorded episodes, with one row for each observation."""

    data: FeatureDataset
    backgrounds: Tensor  # (N, H)
    base_actions: Tensor  # (N, A) normalised; 0 with no base policy
    # (N, A) the filter's result for the base action, or with no base policy the executed action
    filtered_actions: Tensor

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        """Return the episodes of all `parts`, in order."""
        datasets, *columns = zip(*parts, strict=True)
        return cls(FeatureDataset.concatenate(datasets), *map(torch.cat, columns))


class ImprovementBatch(NamedTuple):
    """B start states for imagination, B steps of the learner's successes, and B′ examples of how episodes end."""

    start_latents: Tensor  # (B, Z)
    backgrounds: Tensor  # (B, H)
    base_actions: Tensor  # (B, T, A) as recorded after each start
    successful_states: Tensor  # (B, S)
    successful_base_actions: Tensor  # (B, A)
    successful_actions: Tensor  # (B, A) filtered
    successful_returns: Tensor  # (B,) 0 if the learner has no success yet
    outcome_states: Tensor  # (B′, S)
    outcome_labels: Tensor  # (B′, 2) whether the episode ends there: in a success, and in any other way


@torch.no_grad()
def imagine_recorded_states(dynamics: Dynamics, data: FeatureDataset, z: Tensor, horizon: int) -> Tensor:
    """Return each row's latent (`horizon` + 1, N, Z) as it is imagined from 0 to `horizon` steps earlier in `z`."""
    latents = [z]
    for _ in range(horizon):
        predicted = dynamics.step(latents[-1], data.actions, 1).roll(1, dims=0)
        latents.append(torch.where(data.time[:, None] > 0, predicted, z))
    return torch.stack(latents)


def sample_improvement_batches(
    experience: Experience,
    replay: FeatureDataset | None,
    actor: Actor,
    dynamics: Dynamics,
    time_scale: TimeScale,
    batch_size: int,
) -> Iterator[ImprovementBatch]:
    """Yield batches of `experience`. The filter's `replay` sample adds start states, in the learner's scenes."""
    data, backgrounds, base_actions, filtered_actions = experience
    start_data, start_actions, is_residual = data, base_actions, bool(base_actions.any())
    if replay:  # only the policy's own episodes show its actions, which a residual needs
        start_data = FeatureDataset.concatenate([data, replay.select_rows(replay.nominal | (not is_residual))])
        start_actions = torch.cat([base_actions, is_residual * start_data.actions[len(data) :]])
    z, has_next = start_data.compute_latents(dynamics), data.remaining > 0
    is_start, is_own = (start_data.remaining > 0) & ~start_data.failure, start_data.list_rows() < len(data)
    sample_own_rows, sample_replay_rows = RowSampler(is_start & is_own, is_own), RowSampler(is_start & ~is_own, is_own)
    replay_count, offsets = int(REPLAY_FRACTION * batch_size), torch.arange(time_scale.horizon, device=data.device)

    # The outcome network evaluates imagined states, so it must not rely on what the dynamics cannot predict.
    states = actor.create_state(imagine_recorded_states(dynamics, data, z[is_own], time_scale.horizon), backgrounds)
    sample_successful_rows = RowSampler(has_next & data.success, has_next)
    returns = data.success * time_scale.discount**data.remaining
    labels = torch.stack([~has_next & data.success, ~has_next & ~data.success], dim=1)
    outcome_masks = *labels.T, has_next & (data.remaining < 4), has_next, has_next
    outcome_samplers = [RowSampler(mask, has_next) for mask in outcome_masks]
    while True:
        own_rows, rows = sample_own_rows(batch_size), sample_successful_rows(batch_size)
        starts = torch.cat([sample_replay_rows(replay_count), own_rows[replay_count:]])
        steps = starts[:, None] + offsets.minimum((start_data.remaining[starts, None] - 1).relu())
        outcome_rows = torch.cat([sample_rows(batch_size // 2 + 1) for sample_rows in outcome_samplers])
        outcomes = states[torch.randint_like(outcome_rows, len(states)), outcome_rows], labels[outcome_rows].float()
        successes = states[0, rows], base_actions[rows], filtered_actions[rows], returns[rows]
        yield ImprovementBatch(z[starts], backgrounds[own_rows], start_actions[steps], *successes, *outcomes)
