"""Safe reinforcement learning in the world model, by one actor-critic with three objectives.

Real episodes are gathered under the filter, and the updates use unfiltered imagined rollouts, so the filter does not
bias the values (Cohen and Belta, 2023). G is the discounted probability of success, and the barrier's violation is

    c = relu(min(V(z), ε + α relu(V(z) − ε)) − V(z′))

| Objective    | The actor maximises                                                                     |
|--------------|-----------------------------------------------------------------------------------------|
| `lagrangian` | log G − λ(z) c, where the network λ ascends on c                                        |
| `lyapunov`   | log G − λ₁ c − λ₂ relu(L(z′) − L(z)), with scalar multipliers and the critic L = −log G |
| `shaping`    | log G − w c, for a fixed w                                                              |
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentcbf.control.constraint import compute_q_lower_bound
from latentcbf.control.estimator import compute_value_scale
from latentcbf.models.actor import Actor
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.training.config import ImprovementConfig
from latentcbf.training.experience import ImprovementBatch
from latentcbf.training.time_scale import TimeScale
from world_model.layers import build_mlp, call_frozen, compute_masked_mean

TRACE_DECAY = 0.9  # λ of the imagined returns
MIN_RETURN = 0.02  # bounds the gradient of log G where no success is expected
IMAGINED_ACTION_NOISE = 0.1
IMITATION_WEIGHT = 0.5
OUTCOME_LOGIT_OFFSET = 2  # the ends of episodes are oversampled, which raises their logits
RESIDUAL_WEIGHT = 0.02
MAX_MULTIPLIER, SHAPING_WEIGHT, VIOLATION_TOLERANCE = 25, 5, 0.005
FAILURE_SHARPNESS = 10  # of the probability of failure, for each value scale of the margin


class ImprovementObjective(nn.Module):
    """Holds `actor` and the networks that train it. Those of `checkpoint` are frozen."""

    def __init__(
        self, actor: Actor, checkpoint: FilterCheckpoint, time_scale: TimeScale, config: ImprovementConfig
    ) -> None:
        super().__init__()
        self.actor, self.safety_model, self.objective = actor, checkpoint.safety_model, config.objective
        self.threshold, self.decay = checkpoint.thresholds.value_threshold, checkpoint.config.decay or 0
        self.value_scale = float(compute_value_scale(checkpoint.thresholds.drift, torch.tensor(self.threshold)))
        self.discount = time_scale.discount
        self.value, self.outcome, self.multiplier = (build_mlp(actor.state_size, config.width, 2, n) for n in (1, 2, 1))
        self.multiplier_logits = nn.Parameter(torch.zeros(2))

    def compute_losses(self, batch: ImprovementBatch) -> dict[str, Tensor]:
        """Return the losses of all networks on `batch`."""
        latents, action_cost = self._imagine_rollouts(batch)
        states, margins = (
            self.actor.create_state(latents, batch.backgrounds[:, None]),
            self.safety_model.margin(latents),
        )
        success, other_end = (call_frozen(self.outcome, states[:, 1:]) - OUTCOME_LOGIT_OFFSET).sigmoid().unbind(dim=2)
        survival = (FAILURE_SHARPNESS * margins[:, 1:] / self.value_scale).sigmoid()
        values, continuation = call_frozen(self.value, states)[..., 0].sigmoid(), survival * (1 - other_end)
        returns = compute_reach_returns(survival * success, self.discount * continuation, values[:, 1:])
        weights = F.pad((continuation * (1 - success)).detach().cumprod(dim=1)[:, :-1], (1, 0), value=1)

        avoid_values = self.safety_model.compute_value(latents, margins)
        present_values = avoid_values[:, :-1].detach()
        lower_bounds = compute_q_lower_bound(present_values, self.threshold, self.decay).minimum(present_values)
        violation = (lower_bounds - avoid_values[:, 1:]).relu() / self.value_scale
        constraint = self._compute_constraint_loss(states[:, :-1].detach(), violation, -(values + MIN_RETURN).log())
        actor = compute_masked_mean(constraint - (returns + MIN_RETURN).log(), weights) + action_cost

        # Imitating the filtered successes teaches the filter's corrections, so that its interventions fade.
        errors = self.actor(batch.successful_states, batch.successful_base_actions) - batch.successful_actions
        imitation = compute_masked_mean(errors.square().sum(dim=1), batch.successful_returns > 0)
        logits = self.value(states[:, :-1].detach())[..., 0]
        value = F.binary_cross_entropy_with_logits(logits, returns.detach(), weights)
        recorded_values = self.value(batch.successful_states)[:, 0].sigmoid()
        value = value + (batch.successful_returns - recorded_values).relu().square().mean()
        outcome = F.binary_cross_entropy_with_logits(self.outcome(batch.outcome_states), batch.outcome_labels)
        losses = {
            "actor": actor,
            "imitation": IMITATION_WEIGHT * imitation,
            "value": value,
            "outcome": outcome,
        }
        return {"loss": torch.stack([*losses.values()]).sum(), "violation": violation.mean(), **losses}

    def _imagine_rollouts(self, batch: ImprovementBatch) -> tuple[Tensor, Tensor]:
        """Return the latents (B, T + 1, Z) under the actor with no filter, and the cost of its residuals."""
        world_model, latents, residuals = self.safety_model.world_model, [z := batch.start_latents], []
        for base_action in batch.base_actions.unbind(1):
            action = self.actor(self.actor.create_state(z.detach(), batch.backgrounds), base_action)
            residuals.append(action - base_action)
            action = action + IMAGINED_ACTION_NOISE * torch.randn_like(action)
            action = action + (world_model.action_normalizer.project_action(action) - action).detach()
            latents.append(z := world_model.dynamics.step(z, action, 1))
        return torch.stack(latents, dim=1), RESIDUAL_WEIGHT * torch.stack(residuals).square().sum(dim=2).mean()

    def _compute_constraint_loss(self, states: Tensor, violation: Tensor, lyapunov_values: Tensor) -> Tensor:
        """Return the loss (B, T) that the actor descends on its violations, and the multipliers ascend on them."""
        if self.objective == "shaping":
            return SHAPING_WEIGHT * violation
        if self.objective == "lagrangian":
            logits, violations = self.multiplier(states), violation[..., None]
        else:
            logits, violations = self.multiplier_logits, torch.stack([violation, lyapunov_values.diff().relu()], dim=2)
        multipliers = MAX_MULTIPLIER * (logits - 2).sigmoid()
        ascent = (multipliers - multipliers.detach()) * (violations.detach() - VIOLATION_TOLERANCE)
        return (multipliers.detach() * violations - ascent).sum(dim=2)


def compute_reach_returns(successes: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """Return the λ-returns (B, T), given each step's probability of success, discount and next value (B, T).

    A return is the highest discounted probability along a rollout. A sum would reward loitering where it is small.
    """
    returns = [next_values[:, -1]]
    for t in reversed(range(successes.shape[1])):
        future = discounts[:, t] * torch.lerp(next_values[:, t], returns[-1], TRACE_DECAY)
        returns.append(torch.maximum(successes[:, t], future))
    return torch.stack(returns[:0:-1], dim=1)
