"""The safety backup, and the regression of a value on its returns."""

import torch
from torch import Tensor

from latentcbf.models.critic import ValueNetwork

MIN_VALUE = -1.0


def compute_safety_backup(margin: Tensor, next_value: Tensor, discount: float) -> Tensor:
    """Return (1 − γ) ℓ + γ min(ℓ, V′). It never exceeds the margin, so a failed state stays unsafe."""
    return (1 - discount) * margin + discount * torch.minimum(margin, next_value)


def compute_safety_returns(
    margins: Tensor,
    final_value: Tensor,
    discount: float,
    failure_penalty: Tensor | float = 0,
    is_terminal: Tensor | bool = False,
) -> Tensor:
    """Return the backup (B, T) along rollouts, at least `MIN_VALUE`. A failure is absorbing: no later state undoes it.

    Args:
        margins: ℓ (B, T + 1) at each step.
        final_value: V (B,) at the last step.
        discount: γ.
        failure_penalty: (B, T + 1), subtracted from the margin; 0 where a state has not failed.
        is_terminal: (B, T + 1), whether the task is complete, so that later states are ignored.
    """
    upper_bounds, is_terminal = margins - failure_penalty, torch.zeros_like(margins).bool() | is_terminal
    returns = [torch.minimum(final_value, upper_bounds[:, -1])]
    for t in reversed(range(margins.shape[1] - 1)):
        backup = torch.where(
            is_terminal[:, t], margins[:, t], compute_safety_backup(margins[:, t], returns[-1], discount)
        )
        returns.append(torch.minimum(backup, upper_bounds[:, t]).clamp(min=MIN_VALUE))
    return torch.stack(returns[:0:-1], dim=1)


def compute_value_loss(
    value: ValueNetwork, z: Tensor, margin: Tensor, target: Tensor, boundary_scale: Tensor | float = torch.inf
) -> tuple[Tensor, Tensor]:
    """Return the weighted squared error of `value` at `z` (B, Z) from `target` (B,), and the weights (B,).

    The weights are largest within `boundary_scale` of zero. The loss regresses g before the relu, whose gradient
    would otherwise vanish: in most states the value equals `margin` (B,).
    """
    error = value.predict_margin_gap(z) - (margin - target)
    is_removed_by_relu = (error < 0) & (margin - target < 1e-3)
    boundary_distance = torch.minimum(target.abs(), (target - error.detach()).abs())
    weights = torch.where(is_removed_by_relu, 0.05, 1) / (1 + (boundary_distance / boundary_scale).square())
    return 10 * (weights * error.square()).sum() / weights.sum(), weights
