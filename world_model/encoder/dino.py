"""Frozen DINOv2 patch features (Oquab et al., 2023). A filter stores the weights, and loads offline."""

import os
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor

from world_model.errors import ArtifactError
from world_model.serialization import SerializableModule

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # for pixel values from 0 to 255


@dataclass(frozen=True)
class DinoArchitecture:
    """The fields of `Dinov2Config` that a stored file may set. Other fields could cause remote code to be loaded."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    mlp_ratio: int
    use_swiglu_ffn: bool
    patch_size: int
    image_size: int  # in pretraining, in pixels


def import_transformers() -> Any:
    """Return the optional package `transformers`. Raises `ArtifactError` if it is not installed."""
    try:
        import transformers
    except ImportError as error:
        raise ArtifactError(
            'transformers must be installed for DINOv2: pip install ".[dino]", or pip install transformers'
        ) from error
    return transformers


class Dino(SerializableModule):
    """A frozen DINOv2, whose patch tokens are projected to their leading `channels` principal components."""

    kind = "Dino"

    centre: Tensor
    components: Tensor

    def __init__(self, architecture: DinoArchitecture, channels: int) -> None:
        super().__init__(architecture=architecture, channels=channels)
        self.patch_size, self.channels, library = architecture.patch_size, channels, import_transformers()
        self.vit = library.Dinov2Model(library.Dinov2Config(**asdict(architecture))).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(architecture.hidden_size))
        self.register_buffer("components", torch.zeros(architecture.hidden_size, channels))

    @classmethod
    def from_pretrained(cls, source: str, layer_count: int, channels: int) -> Self:
        """Load the first `layer_count` layers of `source`, which is a Hugging Face model id or a directory."""
        source = os.path.expanduser(source)  # noqa: PTH111 (Path would normalise ./a/b to the hub id a/b)
        full_model = import_transformers().AutoModel.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False
        )
        if (config := full_model.config).model_type != "dinov2":
            raise ValueError(f"backbone.name must be a dinov2 model, got the {config.model_type} model {source}")
        if layer_count > config.num_hidden_layers:
            raise ValueError(
                f"backbone.layers must be at most {config.num_hidden_layers} for {source}, got {layer_count}"
            )
        if channels > config.hidden_size:
            raise ValueError(f"backbone.channels must be at most {config.hidden_size} for {source}, got {channels}")
        architecture = DinoArchitecture(*(getattr(config, field.name) for field in fields(DinoArchitecture)))
        dino = cls(replace(architecture, num_hidden_layers=layer_count), channels)
        dino.vit.load_state_dict({key: full_model.state_dict()[key] for key in dino.vit.state_dict()})
        return dino.eval()

    def forward(self, frames: Tensor) -> Tensor:
        """Return the patch features (B, `channels`, S / 14, S / 14) of `frames` (B, 3, S, S), from 0 to 255."""
        patches = (self.compute_tokens(frames) - self.centre) @ self.components
        side = int(frames.shape[-1]) // self.patch_size
        return patches.transpose(1, 2).reshape(-1, self.channels, side, side)

    def compute_tokens(self, frames: Tensor) -> Tensor:
        """Return the patch tokens (B, (S / 14)², hidden size) of `frames` (B, 3, S, S), from 0 to 255."""
        if int(frames.shape[-1]) % self.patch_size:  # the last rows and columns would be cropped
            raise ValueError(f"backbone.image_size must be a multiple of {self.patch_size}, got {frames.shape[-1]}")
        mean, std = frames.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        return self.vit((frames - mean) / std).last_hidden_state[:, 1:]

    @torch.no_grad()
    def fit_components(self, frames: Tensor) -> None:
        """Fit the principal components to sample `frames` (N, 3, S, S).

        Each is divided by the root of its standard deviation, so that the background colour does not dominate.
        """
        tokens = rearrange(torch.cat([*map(self.compute_tokens, frames.split(32))]), "b n c -> (b n) c")
        variances, axes = (part[..., -self.channels :] for part in torch.linalg.eigh(tokens.T.cov()))
        variances = variances.clamp(min=1e-8)
        self.centre.copy_(tokens.mean(dim=0))
        self.components.copy_(axes / (variances * variances.mean()) ** 0.25)
