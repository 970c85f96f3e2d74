"""Hamilton-Jacobi reachability by actor-critic, in imagination.

    V(z) ← (1 − γ) ℓ̃(z) + γ min(ℓ̃(z), V(f(z, π(z)) + noise))        π maximises V(f(z, π(z)))

Four mechanisms keep V from relying on errors of the model f. The noise has the model's own predicted variance.
ℓ̃ is the margin, capped by what recorded transitions show (see `outcomes`). A failure is absorbing, and costs a
penalty. Imagined latents stay within the range of the data.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from latentcbf.models.context import ContextModel
from latentcbf.models.critic import Critic
from latentcbf.training.action_critic import train_action_critic
from latentcbf.training.config import CriticTrainingConfig, ReachabilityConfig
from latentcbf.training.critic import compute_safety_returns, compute_value_loss
from latentcbf.training.feature_dataset import FeatureDataset, apply_in_batches
from latentcbf.training.loop import Trainer
from latentcbf.training.nominal_actions import NominalActions, NominalChunks
from latentcbf.training.ood import OodBound
from latentcbf.training.outcomes import OutcomeModel
from latentcbf.training.replay_buffer import MixedRolloutSampler
from latentcbf.training.time_scale import TimeScale
from world_model.layers import call_frozen
from world_model.model import WorldModel

UPDATES_PER_REFILL = 12
ROLLOUTS_PER_SAMPLE = 2.4  # imagined at each refill, for each sample of a batch
ACTOR_FRACTION = 0.3  # of a batch
ACTOR_STEPS = 2  # for which the actor's action is held; the effect of one step is near the critic's error
IMITATION_WEIGHT, MIN_ADVANTAGE = 0.5, 0.05


class CriticBatch(NamedTuple):
    """Imagined states with their returns, and prefixes of rollouts for the fallback to imitate."""

    latents: Tensor  # (B, Z)
    margins: Tensor  # (B,)
    returns: Tensor  # (B,)
    prefix_latents: Tensor  # (B′, Z) where a rollout's prefix began
    prefix_actions: Tensor  # (B′, A)
    advantages: Tensor  # (B′,) of that rollout's return over the value; 0 if it was not clearly higher


class ReachabilityObjective(nn.Module):
    """Imagines the training examples of `critic`, and computes its losses. The other networks are frozen."""

    def __init__(
        self,
        config: ReachabilityConfig,
        discount: float,
        model: WorldModel,
        margin: nn.Module,
        outcomes: OutcomeModel,
        critic: Critic,
        nominal: NominalActions,
        ood_bound: OodBound | None = None,
    ) -> None:
        super().__init__()
        self.config, self.discount, self.critic = config, discount, critic
        self.action_normalizer, self.margin = model.action_normalizer, margin
        self.outcomes, self.ood_bound = outcomes, ood_bound
        context = critic if isinstance(critic, ContextModel) else None
        self.sampler = MixedRolloutSampler(model, nominal, config.nominal_fraction, config.disturbance, context)
        self.margin_scale = max(apply_in_batches(margin, self.sampler.z[~nominal.data.failure]).median().item(), 0.01)

    def compute_bounded_margin(self, z: Tensor, margins: Tensor) -> Tensor:
        """Return ℓ̃ (...): the `margins` of `z` (..., Z), capped by the outcome model and by the OOD bound."""
        bounds = torch.minimum(margins, self.outcomes.compute_value_bound(z))
        return torch.minimum(bounds, self.margin_scale * self.ood_bound(z)) if self.ood_bound else bounds

    def sample_batches(self, batch_size: int) -> Iterator[CriticBatch]:
        """Yield batches. New rollouts are imagined under the present fallback every `UPDATES_PER_REFILL` batches."""
        device = self.sampler.z.device
        while True:
            examples = self.imagine_examples(round(ROLLOUTS_PER_SAMPLE * batch_size))
            for _ in range(UPDATES_PER_REFILL):
                rows = torch.randint(len(examples.latents), (batch_size,), device=device)
                prefix_rows = torch.randint(len(examples.advantages), (batch_size // 4 + 1,), device=device)
                yield CriticBatch(*(x[rows] for x in examples[:3]), *(x[prefix_rows] for x in examples[3:]))

    @torch.no_grad()
    def imagine_examples(self, rollout_count: int) -> CriticBatch:
        """Return the examples in `rollout_count` new rollouts."""
        horizon, follows_policy = self.sampler.horizon, self.config.next_action == "policy"
        target_steps = horizon // 2 + 1  # later states have too few imagined steps after them
        rollouts = self.sampler.sample_rollouts(
            rollout_count, self.critic.compute_fallback, horizon if follows_policy else horizon // 4
        )
        z, margins = rollouts.latents, self.margin(rollouts.latents)
        bounds = self.compute_bounded_margin(z, margins)
        first_value, final_value = self.critic.value(z[:, [0, -1]], bounds[:, [0, -1]]).unbind(1)
        penalty = self.config.failure_penalty * self.margin_scale * (margins < 0)
        is_complete = torch.rand_like(margins) < self.outcomes.predict_completion(z)
        returns = compute_safety_returns(bounds, final_value, self.discount, penalty, is_complete)

        # A return is a target from the step at which the fallback takes over, until two steps after a failure.
        first_step = torch.where(rollouts.is_nominal & follows_policy, 0, rollouts.prefix_steps)
        is_target = torch.arange(target_steps, device=z.device) >= first_step[:, None]
        is_target[:, 2:] &= (margins[:, : max(target_steps - 2, 0)] < 0).cumsum(dim=1) == 0
        advantages = ((returns[:, 0] - first_value) / self.margin_scale - MIN_ADVANTAGE).relu()
        examples = [x[:, :target_steps][is_target] for x in (z, margins, returns)]
        return CriticBatch._make([*examples, z[:, 0], rollouts.first_action, advantages * (rollouts.prefix_steps > 0)])

    def compute_losses(self, batch: CriticBatch) -> dict[str, Tensor]:
        """Return the losses of the value and of the fallback on `batch`."""
        boundary_scale = self.config.boundary_scale * self.margin_scale
        critic, weights = compute_value_loss(self.critic.value, *batch[:3], boundary_scale)
        count = int(ACTOR_FRACTION * len(weights)) + 1
        actor = self._compute_actor_loss(batch.latents[:count], weights[:count])
        # The gradient of V finds only a local optimum. Imitating a better prefix finds, for example, a narrow passage.
        distances = (self.critic.compute_fallback(batch.prefix_latents) - batch.prefix_actions).square().mean(dim=1)
        imitation = (batch.advantages * distances).mean()
        return {"loss": critic + actor + IMITATION_WEIGHT * imitation, "critic": critic, "actor": actor}

    def _compute_actor_loss(self, z: Tensor, weights: Tensor) -> Tensor:
        logits = self.critic.compute_logits(z)
        action = logits.tanh()
        action = (
            action + (self.action_normalizer.project_action(action) - action).detach()
        )  # straight through a binary dimension
        for _ in range(ACTOR_STEPS):
            z = self.sampler.predict_next_latent(z, action)
        q = call_frozen(self.critic.value, z, self.compute_bounded_margin(z, self.margin(z)))
        return (
            self.config.logit_penalty * logits.square().sum(dim=1).mean()
            - (weights * q).sum() / weights.sum() / self.margin_scale
        )


def train_reachability_critic(
    critic: Critic,
    model: WorldModel,
    margin: nn.Module,
    outcomes: OutcomeModel,
    data: FeatureDataset,
    time_scale: TimeScale,
    config: CriticTrainingConfig,
    trainer: Trainer,
    nominal_chunks: NominalChunks | None = None,
    ood_bound: OodBound | None = None,
) -> None:
    """Train `critic` in place, on rollouts that `model` imagines from the states in `data`."""
    reachability = config.reachability
    nominal = NominalActions(data, reachability.horizon or time_scale.horizon, nominal_chunks)
    discount = reachability.discount or time_scale.discount
    if critic.q:
        train_action_critic(critic, model, margin, nominal, discount, config, trainer)
        return
    objective = ReachabilityObjective(reachability, discount, model, margin, outcomes, critic, nominal, ood_bound)
    batches = objective.sample_batches(config.fit.batch_size)
    trainer.train_network(objective, objective.compute_losses, batches, config.fit, "critic")
