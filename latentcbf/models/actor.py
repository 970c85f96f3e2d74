"""The policy network that `latentcbf improve` trains."""

import torch
from torch import Tensor

from world_model.layers import build_mlp
from world_model.serialization import SerializableModule

MAX_RESIDUAL = 2  # the range of a normalised action
SCENE_SIZE = 3
SCENE_GAIN = 3  # the scene has few dimensions beside the features, and would otherwise be learned last
MAX_SCENE_FEATURE = 2.5  # standard deviations. At the start of an episode the background still shows the robot


class Actor(SerializableModule):
    """Adds a residual, initially 0, to a base policy's normalised action. From scratch, that action is 0.

    The state features can omit what the task needs and safety does not, such as the position of a goal. The actor
    therefore also reads scene features: the principal components of the static background's frame features.
    """

    kind = "Actor"

    background_mean: Tensor
    scene_projection: Tensor
    is_movable: Tensor  # (A,) bool: the dimensions that have a residual

    def __init__(self, feature_size: int, background_size: int, action_size: int, width: int) -> None:
        super().__init__(
            feature_size=feature_size, background_size=background_size, action_size=action_size, width=width
        )
        self.feature_size, self.state_size = feature_size, feature_size + SCENE_SIZE
        self.residual = build_mlp(self.state_size + action_size, width, 2, action_size)
        for parameter in self.residual[-1].parameters():
            parameter.detach().zero_()
        self.register_buffer("background_mean", torch.zeros(background_size))
        self.register_buffer("scene_projection", torch.zeros(background_size, SCENE_SIZE))
        self.register_buffer("is_movable", torch.ones(action_size, dtype=torch.bool))

    def fit_scene_projection(self, backgrounds: Tensor) -> None:
        """Fit the scene features to `backgrounds` (episodes, H). The first has a standard deviation of 1."""
        self.background_mean = backgrounds.mean(dim=0)
        _, singular_values, directions = torch.linalg.svd(backgrounds - self.background_mean, full_matrices=False)
        components = directions[:SCENE_SIZE].T * len(backgrounds) ** 0.5 / singular_values[0].clamp(min=1e-3)
        self.scene_projection[:, : components.shape[1]] = components

    def create_state(self, z: Tensor, background: Tensor) -> Tensor:
        """Return the learner's state (..., `state_size`), for latents `z` (..., Z) and their `background` (..., H)."""
        scene = ((background - self.background_mean) @ self.scene_projection).clamp(
            -MAX_SCENE_FEATURE, MAX_SCENE_FEATURE
        )
        return torch.cat([z[..., : self.feature_size], SCENE_GAIN * scene.expand(*z.shape[:-1], -1)], dim=-1)

    def forward(self, state: Tensor, base_action: Tensor) -> Tensor:
        """Return the action (B, A) in `state` (B, `state_size`), before it is clipped to [-1, 1]."""
        residual = self.residual(torch.cat([state, base_action], dim=1)).tanh()
        return base_action + MAX_RESIDUAL * self.is_movable * residual
