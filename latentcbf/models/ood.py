"""The out-of-distribution (OOD) model: how far a state lies from the training data, and the error to expect there.

    OOD distance    dₜ = max(minₖ ‖(pₜ, aₜ₋₁) − cₖ‖², λ dₜ₋₁)    p is proprioception, and the cₖ are training steps
    error excess    w(featuresₜ, aₜ₋₁)                          an upper quantile of the log error, less its median
    error scale     (1 + d) exp(relu(w))                        the expected prediction error, relative to the median

d reads no camera, so that a moved camera remains a distribution shift.
"""

import torch
from torch import Tensor

from world_model.layers import build_mlp
from world_model.serialization import SerializableModule

REFERENCE_POINT_COUNT = 512
MAX_OOD_DISTANCE = 100  # bounds the time for which one outlier has an effect


def compute_nearest_squared_distance(queries: Tensor, points: Tensor) -> Tensor:
    """Return the squared distance (..., 1) from each of `queries` (..., D) to the nearest of `points` (K, D)."""
    partial_distances = points.square().sum(dim=1) - 2 * queries @ points.T
    return partial_distances.amin(dim=-1, keepdim=True) + queries.square().sum(dim=-1, keepdim=True)


class OodModel(SerializableModule):
    """`decay` is λ. The distance decays slowly, because the hidden state and the scene still reflect an excursion."""

    kind = "Competence"
    stored_tensor_names = {"median_log_error": "usual"}  # noqa: RUF012

    points: Tensor  # c
    median_log_error: Tensor

    def __init__(self, feature_size: int, proprio_size: int, action_size: int, width: int, decay: float = 0.95) -> None:
        super().__init__(
            feature_size=feature_size, proprio_size=proprio_size, action_size=action_size, width=width, decay=decay
        )
        self.decay, self.image_feature_size = decay, feature_size - proprio_size
        self.log_error = build_mlp(feature_size + action_size, width, 2, 1)
        self.register_buffer("points", torch.zeros(REFERENCE_POINT_COUNT, proprio_size + action_size))
        self.register_buffer("median_log_error", torch.tensor(0.0))

    def forward(self, previous_distance: Tensor, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return d and the error scale (B, 1), after the normalised `action` (B, A) led to `features` (B, F)."""
        inputs = torch.cat([features, action], dim=1)
        distance = compute_nearest_squared_distance(inputs[:, self.image_feature_size :], self.points)
        distance = torch.maximum(distance.clamp(max=MAX_OOD_DISTANCE), self.decay * previous_distance)
        return distance, (1 + distance) * (self.log_error(inputs) - self.median_log_error).relu().exp()
