"""Step-wise steering: a soft barrier on the nominal Q, which needs no samples from the policy.

    argmin ‖a − a_nom‖ + λ d(a) + μ d(a_nom) ‖a − a_clone‖        d(a) = relu(threshold − Q(z, a))

The term in λ takes a small offset that restores Q. Where one step cannot, the term in μ leads to the action of the
successful episodes. An action whose Q is above the threshold costs nothing, and is kept.
"""

import numpy as np
import torch
from torch import Tensor

from latentcbf.models.steering import SteeringModel

OFFSET_MAGNITUDES = (0.15, 0.4, 0.8, 1.3)  # in normalised actions, which span 2
CLONE_FRACTIONS = (0.25, 0.5, 0.75, 1.0)


def create_offsets(is_movable: np.ndarray, magnitudes: Tensor) -> Tensor:
    """Return offsets (N, A): each of `magnitudes`, in both directions of each dimension in `is_movable` (A,)."""
    axes = magnitudes.new_tensor(np.eye(len(is_movable))[is_movable])
    return (magnitudes[:, None, None] * torch.cat([axes, -axes])).flatten(0, 1)


def compute_steering_cost(distance: Tensor, nominal_slack: Tensor, weight: Tensor | float) -> Tensor:
    """Return the cost of candidates at `distance` from the proposal, whose nominal value has `nominal_slack`."""
    return distance + weight * (-nominal_slack).relu()


class Steering(torch.nn.Module):
    """Steers the dimensions that `model` selected, except those in `locked` (A,). `weights` (A,) are their costs."""

    is_movable: Tensor
    offsets: Tensor
    weights: Tensor

    def __init__(self, model: SteeringModel, locked: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.model, is_movable = model, model.is_steered & ~locked
        offsets = create_offsets(is_movable.numpy(force=True), weights.new_tensor(OFFSET_MAGNITUDES))
        self.register_buffer("is_movable", is_movable.float())
        self.register_buffer("offsets", torch.cat([weights.new_zeros(1, len(weights)), offsets]))
        self.register_buffer("weights", weights)

    def has_deficit(self, z: Tensor, nominal: Tensor) -> Tensor:
        """Return (B, 1): whether d(`nominal`) is positive. Elsewhere `forward` keeps the action."""
        return self.model.compute_q(z, nominal[:, None]) < self.model.threshold

    def forward(self, z: Tensor, nominal: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalised action (B, A) to prefer to `nominal` (B, A), and whether it differs (B, 1).

        `strengths` (2,) are λ and μ.
        """
        nominal = nominal[:, None]
        clone_offset = self.is_movable * (self.model.predict_successful_action(z).clamp(-1, 1)[:, None] - nominal)
        clone_path = nominal + nominal.new_tensor(CLONE_FRACTIONS)[:, None] * clone_offset
        candidates = torch.cat([(nominal + self.offsets).clamp(-1, 1), clone_path], dim=1)
        slacks = self.model.compute_q(z, candidates) - self.model.threshold
        costs = compute_steering_cost(self._compute_distance(candidates - nominal), slacks, strengths[0])
        clone_weight = strengths[1] * self._compute_distance(candidates - nominal - clone_offset)
        index = compute_steering_cost(costs, slacks[:, :1], clone_weight).argmin(dim=1, keepdim=True)
        action = candidates.gather(1, index[..., None].expand(-1, 1, candidates.shape[2])).squeeze(1)
        return action, (action - nominal[:, 0]).abs().sum(dim=1, keepdim=True) > 0

    def _compute_distance(self, offsets: Tensor) -> Tensor:
        return (self.weights * offsets.square()).sum(dim=2).sqrt()
