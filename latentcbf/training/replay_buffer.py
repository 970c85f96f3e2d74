"""Imagined rollouts for the critic. Each starts with a prefix of other actions, and then follows the fallback.

| Rollouts           | Start                                            | Prefix                                  |
|--------------------|--------------------------------------------------|-----------------------------------------|
| `nominal_fraction` | A recorded state                                 | The policy's actions from that state    |
| Half of the rest   | A recorded state                                 | One random action, held                 |
| The others         | A state that an earlier imagined rollout reached | None                                    |
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from latentcbf.models.context import ContextModel, append_context
from latentcbf.training.feature_dataset import RowSampler
from latentcbf.training.nominal_actions import NominalActions
from world_model.model import WorldModel

HOLD_PROBABILITY = 0.2  # that a random prefix commands no motion


class Rollouts(NamedTuple):
    """B imagined rollouts of H steps."""

    latents: Tensor  # (B, H + 1, Z)
    prefix_steps: Tensor  # (B,)
    first_action: Tensor  # (B, A)
    is_nominal: Tensor  # (B,)


class MixedRolloutSampler:
    """`disturbance` scales the process noise of each imagined step, in the model's own standard deviations.

    With a `context` model the latents are in context: each recorded state has a random action gain of at most 1.
    """

    def __init__(
        self,
        model: WorldModel,
        nominal: NominalActions,
        nominal_fraction: float,
        disturbance: float,
        context: ContextModel | None = None,
    ) -> None:
        data, self.horizon = nominal.data, len(nominal.steps)
        self.action_normalizer, self.nominal = model.action_normalizer, nominal
        self.nominal_fraction, self.disturbance = nominal_fraction if len(nominal.rows) else 0, disturbance
        self.z, self.step = data.compute_latents(model.dynamics), model.dynamics.step
        if context:
            gains = self.z.new_ones(len(data), 2)
            gains[:, 1].uniform_(context.min_gains[1].item(), 1)
            self.z, self.step = append_context(self.z, gains), partial(context.step, model.dynamics)
        self.low, self.high = self.z.aminmax(dim=0)
        # Half of the starts lie shortly before a failure, where the value changes sign.
        is_near, is_start = data.find_rows_before_failure(2 * self.horizon), ~(data.failure & data.failure.roll(1))
        self.row_samplers = RowSampler(is_start, data.time >= 0), RowSampler(is_near, data.time >= 0)
        masks = is_start[nominal.rows], is_near[nominal.rows]
        self.nominal_samplers = [RowSampler(mask, torch.ones_like(mask)) for mask in masks]
        self.reached = self.z[self.row_samplers[0](1)]

    @torch.no_grad()
    def sample_rollouts(self, count: int, fallback: Callable[[Tensor], Tensor], max_nominal_steps: int) -> Rollouts:
        """Return `count` rollouts. A prefix of nominal actions has at most `max_nominal_steps` steps."""
        nominal_count, device = round(count * self.nominal_fraction), self.z.device
        random_count = (count - nominal_count) // 2
        continued_count, action_size = count - nominal_count - random_count, len(self.action_normalizer.low)
        nominal_indices = sample_halves(self.nominal_samplers, nominal_count)
        rows = torch.cat([self.nominal.rows[nominal_indices], sample_halves(self.row_samplers, random_count)])
        z = torch.cat([self.z[rows], self.reached[torch.randint(len(self.reached), (continued_count,), device=device)]])

        held = 2.4 * torch.rand(count - nominal_count, 1, action_size, device=device) - 1.2
        held = torch.where(
            (torch.rand_like(held[..., :1]) < HOLD_PROBABILITY) & ~self.action_normalizer.binary, 0, held
        )
        prefix = torch.cat([self.nominal[nominal_indices], held.expand(-1, self.horizon, -1)])
        prefix_steps = torch.cat(
            [
                torch.randint(max_nominal_steps + 1, (nominal_count,), device=device),
                torch.randint(1, self.horizon + 1, (random_count,), device=device),
                rows.new_zeros(continued_count),
            ]
        )
        latents, actions = [z], []
        for t in range(self.horizon):
            actions.append(
                self.action_normalizer.project_action(torch.where(t < prefix_steps[:, None], prefix[:, t], fallback(z)))
            )
            latents.append(z := self.predict_next_latent(z, actions[-1], self.disturbance))
        path = torch.stack(latents, dim=1)
        # Later rollouts start where a prefix ended, or, less often, where the fallback arrived.
        indices, has_arrived = torch.arange(count, device=device), torch.rand(count, device=device) < 0.25
        reached_steps = torch.where(has_arrived, self.horizon, prefix_steps.clamp(max=self.horizon // 2))
        self.reached = path[indices, reached_steps][: max(count - continued_count // 2, 1)]
        return Rollouts(path, prefix_steps, actions[0], indices < nominal_count)

    def predict_next_latent(self, z: Tensor, action: Tensor, disturbance: float = 0) -> Tensor:
        """Return the next latent, clipped to the range of the data, outside which the networks are unconstrained."""
        return self.step(z, action, disturbance).maximum(self.low).minimum(self.high)


def sample_halves(samplers: Sequence[RowSampler], count: int) -> Tensor:
    """Return `count` indices, half from each of two `samplers`."""
    first, second = samplers
    return torch.cat([first(count // 2), second(count - count // 2)]) if count else first.rows[:0]
