"""The context: two gains that describe how the robot's present dynamics differ from the model f.

    z′ = z + g (f(z, h + (b / g) (a − h)) − z)        h is the hold action

g scales the motion that needs no action, such as a car's speed, and b the effect of an action, such as its steering.
A latent *in context* has `CONTEXT_SIZE` more columns, so that each imagined state keeps the gains of its robot.
"""

import torch
from torch import Tensor

from latentcbf.models.critic import Critic, ValueNetwork
from world_model.dynamics.model import Dynamics

CONTEXT_SIZE = 3  # g − 1, b / g − 1, and the loss of control authority
STATISTIC_COUNT = 6  # of the estimate: the products of its two regressors with each other and with the residual
MIN_GAINS, MAX_GAINS = (1.0, 0.5), (1.5, 1.5)  # g and b. A slower drift is not relied on


def append_context(z: Tensor, gains: Tensor) -> Tensor:
    """Return the latents `z` (B, Z) in the context of `gains` (B, 2).

    A stronger action adds no control authority. A braking distance grows with the square of the speed, and so of g.
    """
    drift_gain, action_gain = gains.split(1, dim=1)
    authority_loss = 1 - action_gain.clamp(max=1) / drift_gain.square()
    return torch.cat([z, drift_gain - 1, action_gain / drift_gain - 1, authority_loss], dim=1)


class ContextValueNetwork(ValueNetwork):
    """Reads the leading columns of a latent in context, and its loss of control authority."""

    def select_inputs(self, z: Tensor) -> Tensor:
        return torch.cat([z[..., : self.input_size - 1], z[..., -1:]], dim=-1)


class ContextModel(Critic):
    """The avoid value and the fallback policy under a loss of control authority, and the constants of the estimate."""

    kind = "Context"

    hold_action: Tensor  # (A,) normalised
    is_scaled: Tensor  # (A,) bool: false for a binary dimension
    squared_scales: Tensor  # (3,) the mean square of a step's passive motion, of its action's effect, and of both
    deadband: Tensor  # (2,) the deviation from 1 that each gain's estimate reaches with unchanged dynamics
    initial_statistics: Tensor  # of the estimate, before any transition; `adapt` sets those of its episodes
    min_gains: Tensor  # (2,)
    max_gains: Tensor

    def __init__(self, input_size: int, width: int, action_size: int, depth: int, forgetting_factor: float) -> None:
        super().__init__(input_size + 1, width, action_size, depth)
        self.arguments = {"input_size": input_size, "width": width, "action_size": action_size, "depth": depth}
        self.arguments["forgetting_factor"] = self.forgetting_factor = forgetting_factor
        self.value = ContextValueNetwork(input_size + 1, width, depth)
        self.register_buffer("hold_action", torch.zeros(action_size))
        self.register_buffer("is_scaled", torch.ones(action_size, dtype=torch.bool))
        self.register_buffer("squared_scales", torch.ones(3))
        self.register_buffer("deadband", torch.ones(2))
        self.register_buffer("initial_statistics", torch.zeros(STATISTIC_COUNT))
        self.register_buffer("min_gains", torch.tensor(MIN_GAINS))
        self.register_buffer("max_gains", torch.tensor(MAX_GAINS))

    def scale_action(self, action: Tensor, scale_change: Tensor | float) -> Tensor:
        """Return the normalised `action` (B, A), with its distance from the hold action times 1 + `scale_change`."""
        return action + scale_change * self.is_scaled * (action - self.hold_action)

    def step(self, dynamics: Dynamics, z: Tensor, action: Tensor, noise_scale: float = 0) -> Tensor:
        """Return the latent in context that follows `z` (B, Z + `CONTEXT_SIZE`) under `action` (B, A)."""
        z, context = z.split([dynamics.latent_size, CONTEXT_SIZE], dim=1)
        next_z = dynamics.step(z, self.scale_action(action, context[:, 1:2]), noise_scale)
        return torch.cat([next_z + context[:, :1] * (next_z - z), context], dim=1)
