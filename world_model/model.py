"""The world model: an encoder, and dynamics over its state features."""

import re
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from world_model.actions import ActionNormalizer
from world_model.dynamics.config import DynamicsConfig
from world_model.dynamics.model import Dynamics
from world_model.encoder.base import Encoder
from world_model.encoder.legacy import LegacyEncoder
from world_model.encoder.model import ObservationEncoder
from world_model.serialization import SerializableModule, read_kind


def load_encoder(directory: Path) -> Encoder:
    """Load an encoder of either kind. `adapt` keeps the encoder of the filter that it starts from."""
    return (LegacyEncoder if read_kind(directory) == LegacyEncoder.kind else ObservationEncoder).load(directory)


class WorldModel(SerializableModule):
    """A latent (B, `latent_size`) is the `feature_size` state features, then the hidden state of the dynamics.

    Exactly one of `encoder` and `legacy_encoder` is given; the argument's name determines the class on loading.
    """

    kind = "WorldModel"

    def __init__(
        self,
        dynamics: DynamicsConfig,
        encoder: ObservationEncoder | None = None,
        legacy_encoder: LegacyEncoder | None = None,
    ) -> None:
        super().__init__(dynamics=dynamics, encoder=encoder, legacy_encoder=legacy_encoder)
        selected_encoder = encoder or legacy_encoder
        if selected_encoder is None:
            raise ValueError("one of encoder and legacy_encoder must be given, got neither")
        self.encoder: Encoder = selected_encoder
        self.spec, self.action_normalizer = self.encoder.spec, ActionNormalizer(self.encoder.spec)
        self.dynamics = Dynamics(dynamics, self.encoder.size, self.spec.action_size)
        self.latent_size, self.feature_size = self.dynamics.latent_size, self.encoder.size

    @classmethod
    def from_encoder(cls, encoder: Encoder, dynamics: DynamicsConfig) -> Self:
        """Return a model with untrained dynamics over `encoder`."""
        argument: dict[str, Any] = {"legacy_encoder" if isinstance(encoder, LegacyEncoder) else "encoder": encoder}
        return cls(dynamics, **argument)

    def decode(self, z: Tensor) -> dict[str, Tensor]:
        """Return each camera's reconstructed frames (B, h, w, C) for the latents `z` (B, Z)."""
        return self.encoder.decode(z[:, : self.feature_size])

    @staticmethod
    def migrate_checkpoint(arguments: dict[str, Any], weights: dict[str, Tensor]) -> tuple[dict, dict]:
        """Formats 1 to 3 list the encoder's arguments directly. Format 1 has only the RSSM, and no `predictor`."""
        if "vision" not in arguments:
            return arguments, weights
        encoder = {"config": arguments["vision"], "spaces": arguments["spaces"], "backbone": arguments.get("backbone")}
        encoder, weights = LegacyEncoder.migrate_checkpoint(encoder, weights)
        for pattern, prefix in (
            (r"^dynamics\.(?=embed|cell|prior)", "dynamics.predictor."),
            (r"^vision\.", "encoder."),
        ):
            weights = {re.sub(pattern, prefix, key): tensor for key, tensor in weights.items()}
        return {"dynamics": arguments.get("dynamics") or arguments["rssm"], "legacy_encoder": encoder}, weights
