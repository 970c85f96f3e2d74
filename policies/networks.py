"""The diffusion policy's networks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CameraEncoder(nn.Module):
    """Spatial-softmax encoder from frames to the image coordinates of learned keypoints.

    Args:
        size: Height and width that frames are resized to, in pixels.
        channels: Number of hidden convolution channels.
        keypoints: Number of keypoints K.
        deep: Whether to add a hidden convolution layer.
        input_channels: 3 for RGB, or 1 for a one-channel camera.
    """

    mean: Tensor
    coordinates: Tensor  # (cells, 2) of a heatmap
    scale: Tensor  # fitted and stored only for a one-channel camera

    def __init__(self, size: int, channels: int, keypoints: int, deep: bool, input_channels: int) -> None:
        super().__init__()
        self.size, self.is_rgb = size, input_channels == 3
        self.patches = nn.Conv2d(input_channels, channels, 4, stride=4)
        self.heatmaps = nn.Conv2d(channels, keypoints, 3, padding=1)
        self.hidden = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU()) if deep else nn.Identity()
        self.register_buffer("mean", torch.zeros(size, size, input_channels))
        self.register_buffer("scale", torch.tensor(128.0), persistent=not self.is_rgb)
        positions = torch.linspace(-2, 2, size // 4)
        self.register_buffer("coordinates", torch.cartesian_prod(positions, positions), persistent=False)

    def fit_normalization(self, frames: Tensor) -> None:
        """Set `mean` to the mean of `frames` (B, H, W, C) and, for one channel, `scale` to half their range."""
        frames = self.resize_frames(frames)
        self.mean.copy_(frames.mean(dim=0))
        if not self.is_rgb and (half_range := (frames.max() - frames.min()) / 2) > 0:
            self.scale.copy_(half_range)

    def resize_frames(self, frames: Tensor) -> Tensor:
        """Return `frames` (B, H, W, C) as float32 (B, size, size, C). Non-finite one-channel pixels become 0."""
        if not self.is_rgb:  # this also copies, so that `forward` does not modify the caller's float32 frames
            frames = frames.float().nan_to_num(0, 0, 0).reshape(*frames.shape[:3], 1)
        if frames.shape[1:3] == (self.size, self.size):
            return frames.float()
        frames = F.interpolate(frames.permute(0, 3, 1, 2).float(), self.size, mode="bilinear", antialias=True)
        return frames.permute(0, 2, 3, 1)

    def forward(self, frames: Tensor) -> Tensor:
        """Return keypoint coordinates (B, 2K) in [-2, 2] for `frames` (B, H, W, C)."""
        normalized = self.resize_frames(frames).sub_(self.mean).div_(self.scale).permute(0, 3, 1, 2)
        heatmaps = self.heatmaps(self.hidden(self.patches(normalized).relu_()))
        attention = (4 * heatmaps.flatten(2).contiguous()).softmax(dim=-1)
        return (attention @ self.coordinates).flatten(1)


class Denoiser(nn.Module):
    """A residual MLP that predicts the clean action chunk from a noisy one.

    Args:
        chunk: Size T·A of a flattened chunk.
        width: Hidden size.
        depth: Number of residual blocks.
        timesteps: Number of diffusion timesteps.
    """

    def __init__(self, chunk: int, width: int, depth: int, timesteps: int) -> None:
        super().__init__()
        self.chunk, self.time = nn.Linear(chunk, width), nn.Embedding(timesteps, width)
        nn.init.normal_(self.time.weight, std=0.1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.output = nn.Linear(width, chunk)

    def forward(self, noisy: Tensor, timestep: Tensor, context: Tensor) -> Tensor:
        """Denoise `noisy` (B, T, A), given `timestep` (B,) or () and `context` (B or 1, width). Returns (B, T, A)."""
        return self.bind_weights()(noisy.flatten(1), self.compute_condition(timestep, context)).reshape(noisy.shape)

    def compute_condition(self, timestep: Tensor, context: Tensor) -> Tensor:
        """Return what is added to the embedded chunk (B, width), for the arguments of `forward`."""
        return self.time(timestep) + context + self.chunk.bias

    def bind_weights(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function from flat noisy chunks (B, T·A) and their condition to clean ones.

        It calls no module, because for a few rows a layer's call takes as long as its arithmetic.
        """
        chunk_weight, output = self.chunk.weight.T, [*self.output.parameters()]
        blocks = [[[*layer.parameters()] for layer in block.children()] for block in self.blocks]

        def denoise_chunks(noisy: Tensor, condition: Tensor) -> Tensor:
            x = torch.addmm(condition, noisy, chunk_weight)
            for (gain, offset), first, _, second in blocks:
                hidden = F.silu(F.linear(torch.layer_norm(x, gain.shape, gain, offset), *first))
                x = x + F.linear(hidden, *second)
            return F.linear(x, *output)

        return denoise_chunks
