"""The number of steps until success. It is the control Lyapunov function of the mode `clf_cbf`."""

from torch import Tensor

from world_model.layers import build_mlp
from world_model.serialization import SerializableModule

OUTPUT_SCALE = 50  # steps


class TimeToGoal(SerializableModule):
    """Predicts the steps that the nominal policy needs to complete its task."""

    kind = "Progress"

    def __init__(self, feature_size: int, width: int) -> None:
        super().__init__(feature_size=feature_size, width=width)
        self.feature_size, self.steps = feature_size, build_mlp(feature_size, width, 2, 1)

    def forward(self, z: Tensor) -> Tensor:
        """Return the remaining steps (...) from the latents `z` (..., Z)."""
        return OUTPUT_SCALE * self.steps(z[..., : self.feature_size]).squeeze(-1)
