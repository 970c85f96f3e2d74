"""The encoder of filter formats 1 to 3, for inference only. It reads one frame at a time, and is never trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from einops import rearrange
from torch import Tensor, nn

from world_model.encoder.base import Encoder
from world_model.encoder.dino import Dino
from world_model.images import resize_images, resize_to_square
from world_model.layers import build_mlp
from world_model.schema import stored_as
from world_model.spec import RobotSpec

PATCH_SIZE = 4  # pixels
CELLS_PER_PATCH = 3  # along the side of a backbone's patch
TRAINING_FIELDS = ("noise", "hazard_weight", "hazard_discount", "jitter_weight")


@dataclass(frozen=True)
class LegacyEncoderConfig:
    """The stored architecture of a `LegacyEncoder`. `image_size` and `decoder_size` are in pixels."""

    image_size: int
    channels: int
    keypoints: int
    keypoint_activation_weight: Annotated[float, stored_as("strength")]
    features: int
    decoder_size: int
    decoder_width: int
    hazard_scale: float
    has_hidden_layer: Annotated[bool, stored_as("varied")] = False  # in the keypoint network


class PixelCells(nn.Conv2d):
    """Maps each square of `PATCH_SIZE` pixels of an RGB image to a cell of `channels` features."""

    def __init__(self, channels: int) -> None:
        super().__init__(3, channels, PATCH_SIZE, PATCH_SIZE)

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:  # type: ignore[override]
        """Return the cells (B, C, h, w) of `images` (B, 3, S, S), and their row and column centres in [0, 1]."""
        cells = super().forward(images)
        return cells, [PATCH_SIZE * torch.arange(0.5, int(n)) / int(images.shape[2]) for n in cells.shape[2:]]


class PatchCells(nn.Conv2d):
    """Maps each backbone patch to `CELLS_PER_PATCH`² cells of `channels` features."""

    def __init__(self, input_channels: int, channels: int) -> None:
        super().__init__(input_channels, channels * CELLS_PER_PATCH**2, 1)

    def forward(self, patches: Tensor) -> tuple[Tensor, list[Tensor]]:  # type: ignore[override]
        """Return the cells (B, C, 3h, 3w) of `patches` (B, C′, h, w), and their row and column centres in [0, 1]."""
        cells = nn.functional.pixel_shuffle(super().forward(0.3 * patches), CELLS_PER_PATCH)
        return cells, [torch.arange(0.5, int(n)) / int(n) for n in cells.shape[2:]]


class SoftmaxKeypoints(nn.Module):
    """A spatial softmax: images (B, C, S, S) to each keypoint's position and peak activation (B, 3K)."""

    def __init__(self, patches: nn.Module, config: LegacyEncoderConfig) -> None:
        super().__init__()
        channels, self.activation_weight = config.channels, config.keypoint_activation_weight
        self.patches, self.heatmaps = patches, nn.Conv2d(channels, config.keypoints, 3, padding=1)
        self.hidden = (
            nn.Sequential(nn.Conv2d(channels, channels, 1), nn.ReLU()) if config.has_hidden_layer else nn.Identity()
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return the positions in [-1, 1], then the weighted peak activations (B, 3K), for `images` (B, C, S, S)."""
        cells, centres = self.patches(images)
        logits = (4 * self.heatmaps(self.hidden(cells.relu_()))).flatten(2).contiguous()
        grid = torch.stack(torch.meshgrid(centres, indexing="ij"), dim=-1).flatten(0, 1).to(images)
        positions = logits.softmax(dim=-1) @ (2 * grid - 1)
        return torch.cat([positions.flatten(1), self.activation_weight * logits.amax(dim=-1)], dim=1)


class LegacyEncoder(Encoder):
    """Its state features are image features, one hazard feature, and the standardised proprioception."""

    kind = "Vision"
    history_size = 0

    mean_frame: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, config: LegacyEncoderConfig, spec: RobotSpec, backbone: Dino | None = None) -> None:
        super().__init__(config=config, spec=spec, backbone=backbone)
        self.config, self.spec, self.backbone = config, spec, backbone
        self.size, camera_count = config.features + 1 + spec.proprio_size, len(spec.cameras)
        build_cells = partial(PatchCells, backbone.channels) if backbone else PixelCells
        self.keypoints = nn.ModuleList(SoftmaxKeypoints(build_cells(config.channels), config) for _ in spec.cameras)
        self.project = nn.Linear(3 * config.keypoints * camera_count, config.features)
        self.decoder = nn.Sequential(
            build_mlp(config.features, 256, 2, config.decoder_width),
            nn.SiLU(),
            nn.Linear(config.decoder_width, camera_count * 3 * config.decoder_size**2),
        )
        self.hazard = build_mlp(config.features, 128, 2, 1)
        self.register_buffer("mean_frame", torch.zeros(camera_count, config.image_size, config.image_size, 3))
        self.register_buffer("centre", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(self.size))

    @staticmethod
    def migrate_checkpoint(arguments: dict, weights: dict[str, Tensor]) -> tuple[dict, dict]:
        """Drop the settings and the auxiliary head that only training used."""
        config = {key: value for key, value in arguments["config"].items() if key not in TRAINING_FIELDS}
        return arguments | {"config": config}, {key: x for key, x in weights.items() if "foresight." not in key}

    def resize_frames(self, observation: Mapping[str, Tensor]) -> list[Tensor]:
        """Return each camera's frames (B, H, W, 3) as floats (B, 3, S, S), where S is `config.image_size`."""
        return resize_to_square(observation, self.spec.cameras, self.spec.longest_side, self.config.image_size)

    def encode_frames(self, frames: list[Tensor], proprio: Tensor, patches: Tensor | None = None) -> Tensor:
        """Return the state features (B, `size`) for resized `frames` and `proprio` (B, P), in the robot's units."""
        if self.backbone:
            inputs = self._compute_patches(frames, patches)
        else:
            means = self.mean_frame.permute(0, 3, 1, 2)
            inputs = [(frame - mean).mul_(1 / 128) for frame, mean in zip(frames, means, strict=True)]
        keypoints = [network(x) for network, x in zip(self.keypoints, inputs, strict=True)]
        features, scale = 4 * self.project(torch.cat(keypoints, dim=1)), self.config.hazard_scale
        hazard = scale * self.hazard(features).sigmoid() if scale else features.new_zeros(len(features), 1)
        return (torch.cat([features, hazard, proprio], dim=1) - self.centre) / self.scale

    def encode_state(self, frame_features: Tensor, change: Tensor) -> Tensor:
        """Return `frame_features` (B, `size`) unchanged. This encoder does not read their `change`."""
        return frame_features

    def standardize_proprio(self, proprio: Tensor) -> Tensor:
        """Return the camera monitor's input (B, 1 + P): a zero column, then `proprio` over its deviation."""
        return torch.cat([proprio.new_zeros(len(proprio), 1), proprio / self.scale[self.config.features + 1 :]], dim=1)

    def get_mean_frames(self) -> list[Tensor]:
        return [*self.mean_frame]

    def decode(self, features: Tensor) -> dict[str, Tensor]:
        """Return each camera's reconstructed uint8 frames (B, h, w, 3) for the state `features` (B, `size`)."""
        side, pixels = self.config.decoder_size, (features * self.scale + self.centre)[:, : self.config.features]
        frames = 12.8 * rearrange(self.decoder(pixels), "b (n h w c) -> b n c h w", c=3, h=side, w=side)
        frames = frames + resize_images(rearrange(self.mean_frame, "n h w c -> n c h w"), side, side)
        return dict(
            zip(self.spec.cameras, rearrange(frames, "b n c h w -> n b h w c").clamp(0, 255).byte(), strict=True)
        )
