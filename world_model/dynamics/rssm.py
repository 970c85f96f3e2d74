"""The recurrent state-space model:   hₜ = GRU(hₜ₋₁, sₜ₋₁, aₜ₋₁)"""

import torch
from torch import Tensor, nn

from world_model.dynamics.config import DynamicsConfig
from world_model.layers import build_mlp


class RssmPredictor(nn.Module):
    """A predictor whose hidden state is that of a GRU."""

    def __init__(self, config: DynamicsConfig, feature_size: int, action_size: int) -> None:
        super().__init__()
        self.hidden_size = config.hidden_size
        self.embed = nn.Sequential(nn.Linear(feature_size + action_size, config.width), nn.SiLU())
        self.cell = nn.GRUCell(config.width, config.hidden_size)
        self.prior = build_mlp(config.hidden_size + config.width, config.width, 1, 2 * feature_size)

    def forward(self, state: Tensor, hidden_state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next hidden state (B, H), and the prior's μ and log σ² concatenated (B, 2F)."""
        embedded = self.embed(torch.cat([state, action], dim=-1))
        hidden_state = self.cell(embedded, hidden_state)
        return hidden_state, self.prior(torch.cat([hidden_state, embedded], dim=-1))
