"""A transformer over a short history, as in DINO-WM (Zhou et al., 2024). Each step is one token."""

import torch
from torch import Tensor, nn

from world_model.dynamics.config import DynamicsConfig
from world_model.layers import build_mlp

HEAD_COUNT = 4


class TransformerBlock(nn.Module):
    """Self-attention and a feed-forward layer, each with layer normalisation and a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.query, self.key, self.value = nn.LayerNorm(width), *(nn.Linear(width, width) for _ in "qkv")
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), build_mlp(width, 2 * width, 1, width))

    def forward(self, tokens: Tensor, output_count: int) -> Tensor:
        """Return the last `output_count` of `tokens` (B, T, W), after each has attended to all tokens."""
        normalized, head_size = self.norm(tokens), int(tokens.shape[2]) // HEAD_COUNT
        projections = self.query(normalized[:, -output_count:]), self.key(normalized), self.value(normalized)
        q, k, v = (x.reshape(len(x), -1, HEAD_COUNT, head_size) for x in projections)
        # With so few tokens, broadcasting is faster than a batch of small matrix products.
        attention = ((q[:, :, None] * k[:, None]).sum(dim=-1, keepdim=True) / head_size**0.5).softmax(dim=2)
        tokens = tokens[:, -output_count:] + self.merge((attention * v[:, None]).sum(dim=2).flatten(2))
        return tokens + self.feed(tokens)


class TransformerPredictor(nn.Module):
    """A predictor whose hidden state is the states and actions of the previous `config.history` steps."""

    def __init__(self, config: DynamicsConfig, feature_size: int, action_size: int) -> None:
        super().__init__()
        self.token_count, self.token_size = config.history + 1, feature_size + action_size
        self.hidden_size, width = config.history * self.token_size, HEAD_COUNT * -(-config.width // HEAD_COUNT)
        self.embed, self.position = nn.Linear(self.token_size, width), nn.Embedding(self.token_count, width)
        nn.init.normal_(self.position.weight, std=0.3)
        self.first, self.second = TransformerBlock(width), TransformerBlock(width)
        self.prior = build_mlp(width, width, 1, 2 * feature_size)

    def forward(self, state: Tensor, hidden_state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next hidden state (B, H), and the prior's μ and log σ² concatenated (B, 2F)."""
        history = torch.cat([hidden_state, state, action], dim=1)
        tokens = self.embed(history.reshape(-1, self.token_count, self.token_size)) + self.position.weight
        return history[:, self.token_size :], self.prior(self.second(self.first(tokens, self.token_count), 1)[:, 0])
