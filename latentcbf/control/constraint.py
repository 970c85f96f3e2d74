"""The control barrier condition in one state:   g(a) = Q(z, a) − c(a) − ε − α relu(V(z) − ε) ≥ 0

c is the action-rate cost. V(z) is the lower of the margin and the fallback action's Q.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from latentcbf.models.safety_model import SafetyModel

OOD_CONSTRAINT_WEIGHT = 0.01  # of an ensemble critic's condition, so that avoiding failure has priority over it


class Constraint(NamedTuple):
    """The barrier condition, with the quantities that were computed to build it."""

    compute_slack: Callable[[Tensor], Tensor]  # g: normalised actions (B, N, A) → (B, N)
    recover_q: Callable[[Tensor, Tensor], Tensor]  # from actions (B, N, A) and their g (B, N), to their Q (B, N)
    margin: Tensor  # (B, 1) ℓ(z)
    value: Tensor  # (B, 1) V(z)
    nominal_q: Tensor  # (B, 1) Q of the nominal action
    proposed_q: Tensor  # (B, 1) Q of that action before it was steered
    nominal_slack: Tensor  # (B, 1) g of the nominal action


def compute_q_lower_bound(value: Tensor, threshold: Tensor | float, decay: Tensor | float) -> Tensor:
    """Return ε + α relu(V − ε). The relu makes a state whose `value` is below ε return to ε."""
    return threshold + decay * (value - threshold).relu()


def build_constraint(
    safety_model: SafetyModel,
    z: Tensor,
    nominal: Tensor,
    fallback: Tensor,
    threshold: Tensor | float,
    decay: Tensor | float,
    compute_action_rate_cost: Callable[[Tensor], Tensor] | None = None,
    hold_steps: int = 1,
    proposed: Tensor | None = None,
) -> Constraint:
    """Return the condition at the latents `z` (B, Z), given the `nominal` and `fallback` actions (B, A).

    `proposed` is the policy's action, if steering may have replaced it by `nominal`.
    """
    reference_actions = torch.stack([fallback, nominal, *([] if proposed is None else [proposed])], dim=1)
    margin, reference_q = safety_model.margin(z)[:, None], safety_model.compute_q(z, reference_actions, hold_steps)
    fallback_q, nominal_q, proposed_q = reference_q[:, :1], reference_q[:, 1:2], reference_q[:, -1:]
    value = torch.minimum(margin, fallback_q)
    q_lower_bound = compute_q_lower_bound(value, threshold, decay)

    def convert_to_slack(q: Tensor, actions: Tensor) -> Tensor:
        slack = (q - compute_action_rate_cost(actions) if compute_action_rate_cost else q) - q_lower_bound
        if safety_model.ensemble_critic:
            ensemble_q = safety_model.evaluate_next_state(safety_model.compute_ensemble_value, z, actions)
            slack = torch.minimum(slack, OOD_CONSTRAINT_WEIGHT * (ensemble_q - threshold))
        return slack

    def compute_slack(actions: Tensor) -> Tensor:
        return convert_to_slack(safety_model.compute_q(z, actions, hold_steps), actions)

    def recover_q(actions: Tensor, slack: Tensor) -> Tensor:
        if safety_model.ensemble_critic:  # its slack is a minimum, which has no inverse
            return safety_model.compute_q(z, actions, hold_steps)
        return slack - convert_to_slack(0 * q_lower_bound, actions)

    nominal_slack = convert_to_slack(nominal_q, nominal[:, None])
    return Constraint(compute_slack, recover_q, margin, value, nominal_q, proposed_q, nominal_slack)
