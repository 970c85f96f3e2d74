"""The observation encoder, for any set of cameras.

    frame features   fₜ = (W · whiten(keypoints of each camera), standardised proprioception pₜ)
    latent           yₜ = (MLP(fₜ, fₜ − fₜ₋₁), pₜ)
    state features   the principal components of the part of yₜ that pₜ does not explain, then pₜ

The difference of consecutive frame features gives the state its velocities.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from world_model.encoder.base import Encoder
from world_model.encoder.dino import Dino
from world_model.encoder.keypoints import KeypointNetwork, build_patch_trunk, build_pixel_trunk
from world_model.encoder.whitening import Whitening
from world_model.images import resize_images, resize_to_storage_size
from world_model.layers import build_mlp
from world_model.spec import RobotSpec

DECODER_SIZE = 16  # pixels
MIN_IMAGE_SIDE = 4  # the trunk's total stride
MAX_ASPECT_RATIO = 2  # a more elongated frame is downscaled to the pixel component_count of a frame with this ratio
INPUT_GAIN = 4  # the input's value for a deviation of one intensity range from the mean frame
MIN_COMPONENT_SCALE = 0.03  # relative to the first principal component; smaller components are dropped
FIRST_COMPONENT_SCALE = 1.4  # its standard deviation, where that of a proprioception column is 1


@dataclass(frozen=True)
class EncoderConfig:
    """The architecture of an `ObservationEncoder`: the `vision.network.*` keys. Each is a count or a size."""

    image_size: int  # the shorter side that larger frames are downscaled to; with a backbone, the side of a square
    channels: int  # of the trunk's hidden layer
    keypoints: int  # for each camera
    grid_features: int  # for each camera
    features: int  # frame features of all cameras together
    latent: int  # the maximum number of state features, without proprioception
    width: int  # of the perceptrons' hidden layers

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise ValueError(f"{name} must be at least 1, got {value}")


def compute_input_size(height: int, width: int, image_size: int) -> tuple[int, int]:
    """Return the size at which the encoder reads a stored frame. The aspect ratio is preserved."""
    factor = min(1, image_size / min(height, width), image_size * (MAX_ASPECT_RATIO / (height * width)) ** 0.5)
    return max(round(factor * height), MIN_IMAGE_SIDE), max(round(factor * width), MIN_IMAGE_SIDE)


class FrameNormalizer(nn.Module):
    """Subtracts one camera's mean frame, which removes a static background, and divides by its intensity range."""

    mean: Tensor  # (h, w, C)
    gain: Tensor

    def __init__(self, height: int, width: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(height, width, channels))
        self.register_buffer("gain", torch.tensor(INPUT_GAIN / 255))

    def forward(self, frames: Tensor) -> Tensor:
        """Return the normalised `frames` (B, C, h, w), which are given in the camera's units."""
        return (frames - self.mean.permute(2, 0, 1)).mul_(self.gain)

    def fit_statistics(self, frames: Tensor) -> None:
        """Set the mean frame and the gain from sample `frames` (N, C, h, w), in the camera's units."""
        self.mean.copy_(frames.mean(dim=0).permute(1, 2, 0))
        intensity_range = (frames.amax(dim=(1, 2, 3)) - frames.amin(dim=(1, 2, 3))).quantile(0.9)
        self.gain.copy_(torch.where(intensity_range > 0, INPUT_GAIN / intensity_range, 1))


class ObservationEncoder(Encoder):
    """Encodes the observations of the robot `spec` by the equations of this module.

    With a `backbone`, the keypoint networks read its patch features instead of pixels. `component_count` is the
    number of principal components, which `fit_projection` sets after training.
    """

    kind = "ObservationEncoder"

    proprio_mean: Tensor
    proprio_scale: Tensor
    change_scale: Tensor  # the root mean square of each frame feature's change in one step
    projection: Tensor  # from (latent, 1) to the principal components
    inverse_projection: Tensor  # from (state features, 1) to the latent
    decoder_offset: Tensor
    decoder_scale: Tensor

    def __init__(
        self, config: EncoderConfig, spec: RobotSpec, backbone: Dino | None = None, component_count: int | None = None
    ) -> None:
        super().__init__(config=config, spec=spec, backbone=backbone, component_count=component_count)
        self.config, self.spec, self.backbone = config, spec, backbone
        self.input_shapes: dict[str, tuple[int, int, int]] = {}
        self.normalizers, self.keypoints = nn.ModuleList(), nn.ModuleList()
        for name in spec.cameras:
            height, width, channels = spec.stored.shapes[name]
            if backbone:
                height = width = config.image_size
                side = config.image_size // backbone.patch_size
                shape, build_trunk = (backbone.channels, side, side), build_patch_trunk
            else:
                height, width = compute_input_size(height, width, config.image_size)
                shape, build_trunk = (channels, height, width), build_pixel_trunk
            self.input_shapes[name] = height, width, channels
            self.normalizers.append(FrameNormalizer(height, width, channels))
            trunk = build_trunk(shape[0], config.channels, config.keypoints)
            self.keypoints.append(KeypointNetwork(trunk, shape, config.grid_features))

        keypoint_size = len(spec.cameras) * (3 * config.keypoints + config.grid_features)
        self.whitening, self.project = Whitening(keypoint_size), nn.Linear(keypoint_size, config.features, bias=False)
        self.history_size, self.latent_size = config.features + spec.proprio_size, config.latent + spec.proprio_size
        self.state_mlp = build_mlp(2 * self.history_size, config.width, 2, config.latent)
        self.state_linear = nn.Linear(2 * self.history_size, config.latent, bias=False)
        self.channel_counts = [channels for *_, channels in self.input_shapes.values()]
        self.decoder = build_mlp(self.latent_size, config.width, 2, sum(self.channel_counts) * DECODER_SIZE**2)

        component_count = component_count or config.latent
        self.size = component_count + spec.proprio_size
        self.register_buffer("proprio_mean", torch.zeros(spec.proprio_size))
        self.register_buffer("proprio_scale", torch.ones(spec.proprio_size))
        self.register_buffer("change_scale", torch.ones(self.history_size))
        self.register_buffer("projection", torch.eye(self.latent_size + 1, component_count))
        self.register_buffer("inverse_projection", torch.eye(self.size + 1, self.latent_size))
        self.register_buffer("decoder_offset", torch.zeros(sum(self.channel_counts), DECODER_SIZE, DECODER_SIZE))
        self.register_buffer("decoder_scale", torch.ones(sum(self.channel_counts), 1, 1))

    def resize_frames(self, observation: Mapping[str, Tensor]) -> list[Tensor]:
        """Return each camera's frames (B, H, W, C) as floats (B, C, h, w), at the size in `input_shapes`."""
        longest_side, shapes = self.spec.longest_side, self.input_shapes.items()
        return [
            resize_images(resize_to_storage_size(observation[name], longest_side), *shape[:2]) for name, shape in shapes
        ]

    def prepare_inputs(self, frames: list[Tensor], patches: Tensor | None) -> list[Tensor]:
        """Return each trunk's input (B, C, h, w): the normalised `frames`, or with a backbone their `patches`."""
        if self.backbone:
            return [0.3 * camera_patches for camera_patches in self._compute_patches(frames, patches)]
        return [normalizer(x) for normalizer, x in zip(self.normalizers, frames, strict=True)]

    def encode_frames(self, frames: list[Tensor], proprio: Tensor, patches: Tensor | None = None) -> Tensor:
        """Return f (B, `history_size`) for resized `frames` and `proprio` (B, P), in the robot's units."""
        inputs = zip(self.keypoints, self.prepare_inputs(frames, patches), strict=True)
        return self.project_keypoints([network(x) for network, x in inputs], proprio)

    def project_keypoints(self, keypoints: list[Tensor], proprio: Tensor) -> Tensor:
        """Return f (B, `history_size`) for each camera's `keypoints` (B, K) and `proprio` (B, P)."""
        features = self.project(self.whitening(torch.cat(keypoints, dim=1)))
        return torch.cat([features, self.normalize_proprio(proprio)], dim=1) if self.spec.proprio_size else features

    def normalize_proprio(self, proprio: Tensor) -> Tensor:
        """Return p (..., P): `proprio` with zero mean and unit variance in the training data."""
        return (proprio - self.proprio_mean) / self.proprio_scale

    def standardize_proprio(self, proprio: Tensor) -> Tensor:
        """Return the camera monitor's input (B, 1 + P): a zero column, then `proprio` over its deviation."""
        return torch.cat([proprio.new_zeros(len(proprio), 1), proprio / self.proprio_scale], dim=1)

    def get_mean_frames(self) -> list[Tensor]:
        return [normalizer.get_buffer("mean") for normalizer in self.normalizers]

    def encode_latent(self, frame_features: Tensor, change: Tensor) -> Tensor:
        """Return y (..., `latent_size`) for `frame_features` (..., `history_size`) and their `change` in one step."""
        inputs = torch.cat([frame_features, 0.5 * change / self.change_scale], dim=-1)
        latent = self.state_mlp(inputs) + self.state_linear(inputs)
        return torch.cat([latent, frame_features[..., self.config.features :]], dim=-1)

    def encode_state(self, frame_features: Tensor, change: Tensor) -> Tensor:
        """Return the state features (B, `size`) for `frame_features` and their `change` in one step."""
        return self.project_latent(self.encode_latent(frame_features, change))

    def project_latent(self, latent: Tensor) -> Tensor:
        """Return the state features (B, `size`) of `latent` (B, `latent_size`)."""
        components = latent @ self.projection[:-1] + self.projection[-1]
        return torch.cat([components, latent[:, self.config.latent :]], dim=1)

    def decode_latent(self, latent: Tensor) -> Tensor:
        """Return all cameras' channels (B, ΣC, 16, 16). Training determines them only up to a constant image."""
        pixels = rearrange(self.decoder(latent), "b (c h w) -> b c h w", h=DECODER_SIZE, w=DECODER_SIZE)
        return pixels * self.decoder_scale

    def decode(self, features: Tensor) -> dict[str, Tensor]:
        """Return each camera's reconstructed frames (B, 16, 16, C) for the state `features` (B, `size`)."""
        pixels = self.decode_latent(F.pad(features, (0, 1), value=1) @ self.inverse_projection) + self.decoder_offset
        frames = zip(self.spec.cameras, pixels.permute(0, 2, 3, 1).split(self.channel_counts, dim=3), strict=True)
        return {name: x if name in self.spec.one_channel_cameras else x.clamp(0, 255).byte() for name, x in frames}

    @torch.no_grad()
    def fit_projection(self, latents: Tensor) -> None:
        """Fit the projection to trained `latents` (N, `latent_size`).

        The latent repeats a few state variables in many dimensions. Imagined states would drift along the unused
        directions, where the margin and the critic have no data, so those directions are dropped.
        """
        learned, proprio = latents.split([self.config.latent, self.spec.proprio_size], dim=1)
        regressors = F.pad(proprio, (0, 1), value=1)
        coefficients = solve_ridge(regressors, learned, 1e-2)
        residuals = learned - regressors @ coefficients
        variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
        largest_variance = variances[-1].clamp(min=1e-12)
        component_count = max(int((variances > MIN_COMPONENT_SCALE**2 * largest_variance).sum()), 1)
        axes = axes[:, -component_count:] * FIRST_COMPONENT_SCALE / largest_variance.sqrt()
        self.projection = torch.cat([axes, -coefficients @ axes])
        self.arguments["component_count"], self.size = component_count, component_count + self.spec.proprio_size
        self.inverse_projection = solve_ridge(F.pad(self.project_latent(latents), (0, 1), value=1), latents, 1e-5)


def solve_ridge(inputs: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Return the W (I, O) that minimises mean ‖`inputs` W − `targets`‖² + `penalty` ‖W‖², over N rows."""
    gram = inputs.T @ inputs / len(inputs) + penalty * torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve(gram, inputs.T @ targets / len(inputs))
