"""The failure margin ℓ(z). A positive margin means that nothing has failed."""

import torch
from torch import Tensor

from world_model.layers import build_relu_mlp
from world_model.serialization import SerializableModule

HAZARD_SCALE = 1.5  # the distance between hazards of 0 and 1, where a state feature has a deviation of about 1


class Margin(SerializableModule):
    """Reads the state features of z. The hidden state holds past actions, which could raise the margin with no effect
    on safety, so it is not read.

    A margin of bounded slope cannot separate nearby states, such as a soft and a hard landing. With a `hazard_width`,
    its input has one more coordinate that can: a learned short-range hazard.
    """

    kind = "Margin"
    stored_tensor_names = {"logit": "raw"}  # noqa: RUF012

    def __init__(self, feature_size: int, width: int, hazard_width: int = 0) -> None:
        super().__init__(feature_size=feature_size, width=width, hazard_width=hazard_width)
        self.feature_size, self.logit = feature_size, build_relu_mlp(feature_size + bool(hazard_width), width, 1)
        self.hazard = build_relu_mlp(feature_size, hazard_width, 1) if hazard_width else None

    def forward(self, z: Tensor) -> Tensor:
        """Return the margin (...) of the latents `z` (..., Z), in (-1, 1)."""
        return self.logit(self.compute_inputs(z)).squeeze(-1).tanh()

    def compute_inputs(self, z: Tensor) -> Tensor:
        """Return the state features of `z`, followed by the hazard if this margin has one."""
        features = z[..., : self.feature_size]
        if self.hazard is None:
            return features
        return torch.cat([features, HAZARD_SCALE * self.hazard(features).sigmoid()], dim=-1)

    @torch.no_grad()
    def prepend_transform(self, matrix: Tensor) -> None:
        """Make a network that was trained on `inputs @ matrix.T` read the inputs themselves."""
        weight = self.logit.get_parameter("1.weight")
        weight.copy_(weight @ matrix)
