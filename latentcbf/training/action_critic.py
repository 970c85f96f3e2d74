"""The published critic, as a baseline: Q has its own action input, and is trained by one-step backups.

    Q(z, a) ← (1 − γ) ℓ + γ min(ℓ, Q′(z′, π(z′)))        π maximises Q

The replay holds imagined rollouts of the nominal policy and of the noisy fallback, so Q is accurate only near the
actions of those two. This is where mixing them matters.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from latentcbf.models.critic import Critic
from latentcbf.training.config import CriticTrainingConfig
from latentcbf.training.critic import MIN_VALUE, compute_safety_backup, compute_value_loss
from latentcbf.training.loop import Trainer
from latentcbf.training.nominal_actions import NominalActions
from latentcbf.training.replay_buffer import MixedRolloutSampler, sample_halves
from world_model.layers import update_target_network
from world_model.model import WorldModel

EXPLORATION_NOISE = 0.1  # of the fallback's normalised actions
TARGET_RATE = 0.05  # ten times the published rate, because there are far fewer updates
UPDATES_PER_REFILL = 8


class Transitions(NamedTuple):
    """B imagined steps."""

    latents: Tensor  # (B, Z)
    margins: Tensor  # (B,)
    actions: Tensor  # (B, A)
    next_latents: Tensor
    next_margins: Tensor


class ActionCriticObjective(nn.Module):
    """Holds `critic`, which has an action input, and its target network."""

    def __init__(self, critic: Critic, discount: float, logit_penalty: float) -> None:
        super().__init__()
        self.critic, self.discount, self.logit_penalty = critic, discount, logit_penalty
        self.target = deepcopy(critic).requires_grad_(False)

    def compute_losses(self, batch: Transitions) -> dict[str, Tensor]:
        """Update the target network, and return the losses on `batch`. V is fitted to Q of the fallback action."""
        critic, target, (z, margins, actions, next_z, next_margins) = self.critic, self.target, batch
        assert critic.q and target.q
        with torch.no_grad():
            update_target_network(target, critic, TARGET_RATE)
            next_value = target.compute_q(next_z, target.compute_fallback(next_z)[:, None], next_margins)[:, 0]
            returns = compute_safety_backup(margins, next_value, self.discount).clamp(min=MIN_VALUE)
        q_loss = compute_value_loss(critic.q, critic.append_actions(z, actions[:, None])[:, 0], margins, returns)[0]
        logits = critic.compute_logits(z)
        gap = target.q.predict_margin_gap(critic.append_actions(z, logits.tanh()[:, None])[:, 0])
        actor = gap.mean() + self.logit_penalty * logits.square().sum(dim=1).mean()
        value = compute_value_loss(critic.value, z, margins, margins - gap.detach().relu())[0]
        return {"loss": q_loss + actor + value, "critic": q_loss, "actor": actor}


@torch.no_grad()
def sample_transitions(
    sampler: MixedRolloutSampler, margin: nn.Module, critic: Critic, batch_size: int
) -> Iterator[Transitions]:
    """Yield batches from rollouts that follow the nominal policy or the fallback for their whole length."""
    nominal_count = round(batch_size * sampler.nominal_fraction)
    while True:
        indices = sample_halves(sampler.nominal_samplers, nominal_count)
        rows = torch.cat(
            [sampler.nominal.rows[indices], sample_halves(sampler.row_samplers, batch_size - nominal_count)]
        )
        z, steps = sampler.z[rows], []
        for nominal_actions in sampler.nominal[indices].unbind(1):
            fallback = critic.compute_fallback(z[nominal_count:])
            actions = torch.cat([nominal_actions, fallback + EXPLORATION_NOISE * torch.randn_like(fallback)])
            next_z = sampler.predict_next_latent(z, actions := sampler.action_normalizer.project_action(actions))
            steps.append((z, margin(z), actions, next_z, margin(next_z)))
            z = next_z
        columns = [torch.cat(column) for column in zip(*steps, strict=True)]
        for batch_rows in torch.randint(len(columns[0]), (UPDATES_PER_REFILL, batch_size), device=z.device):
            yield Transitions(*(column[batch_rows] for column in columns))


def train_action_critic(
    critic: Critic,
    model: WorldModel,
    margin: nn.Module,
    nominal: NominalActions,
    discount: float,
    config: CriticTrainingConfig,
    trainer: Trainer,
) -> None:
    """Train `critic` in place."""
    sampler = MixedRolloutSampler(model, nominal, config.reachability.nominal_fraction, 0)
    objective = ActionCriticObjective(critic, discount, config.reachability.logit_penalty)
    batches = sample_transitions(sampler, margin, critic, config.fit.batch_size)
    trainer.train_network(objective, objective.compute_losses, batches, config.fit, "critic")
