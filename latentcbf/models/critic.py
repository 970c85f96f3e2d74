"""The learned values and the fallback policy. A positive value means safe."""

import torch
from torch import Tensor

from world_model.layers import build_relu_mlp
from world_model.serialization import SerializableModule


class ValueNetwork(SerializableModule):
    """Computes ℓ(z) − relu(g(z)), which never exceeds the margin. g reads the first `input_size` columns of z."""

    kind = "Value"

    def __init__(self, input_size: int, width: int, depth: int = 2) -> None:
        super().__init__(input_size=input_size, width=width, depth=depth)
        self.input_size, self.g = input_size, build_relu_mlp(input_size, width, 1, depth)

    def forward(self, z: Tensor, margin: Tensor) -> Tensor:
        """Return the value (...) of the latents `z` (..., Z), given their `margin` (...)."""
        return margin - self.predict_margin_gap(z).relu()

    def predict_margin_gap(self, z: Tensor) -> Tensor:
        """Return g(z) (...): the margin minus the value, before the relu."""
        return 0.2 * self.g(self.select_inputs(z)).squeeze(-1)

    def select_inputs(self, z: Tensor) -> Tensor:
        """Return the columns (..., `input_size`) of `z` that g reads."""
        return z[..., : self.input_size]


class Critic(SerializableModule):
    """The avoid value V, and the fallback policy π that attains it. Both read the first `input_size` columns of z.

    With `action_input` it also has the published Q(z, a), which the filter uses instead of V(f(z, a)).
    """

    kind = "Critic"

    def __init__(
        self, input_size: int, width: int, action_size: int, depth: int = 2, action_input: bool = False
    ) -> None:
        super().__init__(
            input_size=input_size, width=width, action_size=action_size, depth=depth, action_input=action_input
        )
        self.value = ValueNetwork(input_size, width, depth)
        self.logits = build_relu_mlp(input_size, width, action_size, depth)
        self.q = ValueNetwork(input_size + action_size, width, depth) if action_input else None

    def append_actions(self, z: Tensor, actions: Tensor) -> Tensor:
        """Return the input (B, N, F + A) of `q`, for `z` (B, Z) and normalised `actions` (B, N, A)."""
        return torch.cat([z[:, None, : self.value.input_size].expand(-1, int(actions.shape[1]), -1), actions], dim=2)

    def compute_q(self, z: Tensor, actions: Tensor, margin: Tensor) -> Tensor:
        """Return the published Q (B, N), given the `margin` (B,) of `z`."""
        assert self.q
        return self.q(self.append_actions(z, actions), margin[:, None])

    def compute_logits(self, z: Tensor) -> Tensor:
        """Return the fallback action (..., A) before its tanh."""
        return self.logits(self.value.select_inputs(z))

    def compute_fallback(self, z: Tensor) -> Tensor:
        """Return the normalised fallback action π(z) (..., A)."""
        return self.compute_logits(z).tanh()
