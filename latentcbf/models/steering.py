"""The networks of step-wise steering, which are learned from the outcomes of the nominal policy's episodes."""

import torch
from torch import Tensor

from world_model.layers import build_mlp
from world_model.serialization import SerializableModule

ACTION_GAIN = 3  # an action has few dimensions beside the features, and would otherwise be learned last


class SteeringModel(SerializableModule):
    """The nominal Q, and a clone of the policy's successful episodes. Both read the first `feature_size` columns of z.

    Q has its own action input. Through the dynamics, an action's effect on the outcome is smaller than the model's
    error, whereas a recorded action shows directly which of its modes the policy is in.
    """

    kind = "Steering"

    is_steered: Tensor  # (A,) bool: the dimensions in which successful episodes differ from failing ones
    threshold: Tensor  # the Q below which an action is steered

    def __init__(self, feature_size: int, action_size: int, width: int) -> None:
        super().__init__(feature_size=feature_size, action_size=action_size, width=width)
        self.feature_size = feature_size
        self.q = build_mlp(feature_size + action_size, width, 2, 1)
        self.clone = build_mlp(feature_size, width, 2, action_size)
        self.register_buffer("is_steered", torch.zeros(action_size, dtype=torch.bool))
        self.register_buffer("threshold", torch.zeros(()))

    def compute_logits(self, z: Tensor, actions: Tensor) -> Tensor:
        """Return the logit of Q (B, N), for `z` (B, Z) and normalised `actions` (B, N, A)."""
        features = z[:, None, : self.feature_size].expand(-1, int(actions.shape[1]), -1)
        return self.q(torch.cat([features, ACTION_GAIN * actions], dim=2))[..., 0]

    def compute_q(self, z: Tensor, actions: Tensor) -> Tensor:
        """Return Q (B, N): the probability of no failure if the policy takes each action and continues unfiltered."""
        return self.compute_logits(z, actions).sigmoid()

    def predict_successful_action(self, z: Tensor) -> Tensor:
        """Return the normalised action (B, A) that a successful episode would take at `z` (B, Z)."""
        return self.clone(z[:, : self.feature_size])
