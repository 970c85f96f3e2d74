"""The dynamics ensemble and its critic in filters of formats 2 and 3, for inference only.

The disagreement u of the ensemble caps the margin, as in UNISafe (Seo et al., 2025):   min(ℓ(z), 1 − u(z) / τ)
"""

import torch
from torch import Tensor, nn

from latentcbf.models.critic import Critic
from world_model.serialization import SerializableModule

PRIOR_WIDTH = 16


class EnsembleLinear(nn.Module):
    """Independent linear layers, from (E, B, I) or (B, I) to (E, B, O)."""

    def __init__(self, member_count: int, input_size: int, output_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(member_count, input_size, output_size))
        self.bias = nn.Parameter(torch.zeros(member_count, 1, output_size))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight + self.bias


class DynamicsEnsemble(SerializableModule):
    """Predictors of the next state features, each with a fixed random prior function."""

    kind = "Familiarity"
    stored_tensor_names = {"head": "rest", "prior_input": "waves"}  # noqa: RUF012

    threshold: Tensor  # τ

    def __init__(self, feature_size: int, action_size: int, member_count: int, width: int, prior_scale: float) -> None:
        sizes = {"feature_size": feature_size, "action_size": action_size, "member_count": member_count}
        super().__init__(**sizes, width=width, prior_scale=prior_scale)
        self.feature_size = feature_size
        self.state, self.action = (EnsembleLinear(member_count, size, width) for size in (feature_size, action_size))
        hidden_layer, output_layer = (EnsembleLinear(member_count, width, size) for size in (width, feature_size))
        self.head = nn.Sequential(nn.SiLU(), hidden_layer, nn.SiLU(), output_layer)
        self.prior_input = EnsembleLinear(member_count, feature_size, PRIOR_WIDTH)
        self.prior = EnsembleLinear(member_count, PRIOR_WIDTH, feature_size)
        self.register_buffer("threshold", torch.tensor(1.0))

    def forward(self, z: Tensor) -> Tensor:
        """Return max(1 − u / τ, −1) (B,) for the latents `z` (B, Z), with u measured at the zero action."""
        features = z[:, : self.feature_size]
        predictions = self.head(self.state(features) + self.action.bias) + self.prior(self.prior_input(features).sin())
        variance = (predictions - predictions.mean(dim=0)).square().mean(dim=(0, 2))
        return (1 - (variance + 1e-12).sqrt() / self.threshold).clamp(min=-1)


class UncertaintyAwareCritic(Critic):
    """The avoid value and the fallback policy for the capped margin."""

    kind = "CautiousCritic"
