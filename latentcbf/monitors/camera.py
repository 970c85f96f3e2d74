"""Detect a camera that is covered, badly exposed or frozen, with limits fitted to recorded episodes.

`frames` is a list with one float tensor (B, C, h, w) for each of K cameras, in that camera's units and at its size.
Proprioception is standardised, and motion is the norm of its change in one step.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentcbf.config import CameraLimits
from latentcbf.monitors.wiring import compute_thumbnail
from world_model.encoder.base import Encoder

# Fractions of a camera's intensity scale. The robot changes its own view, so the slack grows with the OOD distance.
MIN_SLACK, OOD_SLACK, MAX_OOD_SLACK = 10 / 255, 3 / 255, 30 / 255
MAX_REPEATED_FRAMES = 2  # repeats during motion that are not yet a fault


class CameraCheck(NamedTuple):
    """The camera monitor's next state, and its flags. A flag is set if it holds for any camera."""

    state: Tensor  # (B, 2K): each camera's frame checksum, then its count of repeats during motion
    exposure_fault: Tensor  # (B, 1) bool, like the next two
    repeated: Tensor  # a frame has repeated during motion
    frozen: Tensor  # more than MAX_REPEATED_FRAMES times


def compute_frame_statistics(frames: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the brightness and contrast (B, K, 2), which are the pixel mean and deviation, and checksums (B, K)."""
    exposures, checksums = [], []
    for camera_frames in frames:
        pixels = camera_frames.flatten(1)
        pixel_count = int(pixels.shape[1])
        brightness = pixels.mean(dim=1, keepdim=True)
        contrast = (pixels - brightness).norm(dim=1, keepdim=True) / pixel_count**0.5
        exposures.append(torch.cat([brightness, contrast], dim=1))
        checksums.append((pixels * (torch.arange(pixel_count) * 0.618034 % 1 - 0.5).to(pixels)).sum(dim=1))
    return torch.stack(exposures, dim=1), torch.stack(checksums, dim=1)


def compute_motion(proprio: Tensor, previous_proprio: Tensor, proprio_range: list[list[float]]) -> Tensor:
    """Return the motion (B, 1), or 0 where `proprio` is outside `proprio_range`."""
    low, high = proprio.new_tensor(proprio_range)
    is_in_view = (proprio - proprio.maximum(low).minimum(high)).abs().sum(dim=1, keepdim=True) == 0
    return torch.where(is_in_view, (proprio - previous_proprio).norm(dim=1, keepdim=True), 0)


def relax_lower_limit(low: Tensor, slack: Tensor, black_level: Tensor) -> Tensor:
    """Subtract `slack` from `low` (K, 2), but at most half of its distance to a blank frame, which stays a fault."""
    blank_exposure = black_level.reshape(-1, 1) * low.new_tensor([1, 0])
    return torch.maximum(low - slack, (low + blank_exposure) / 2)


def check_cameras(
    limits: CameraLimits,
    frames: list[Tensor],
    proprio: Tensor,
    previous_proprio: Tensor,
    ood_distance: Tensor,
    state: Tensor,
) -> CameraCheck:
    """Compare each camera's exposure with `limits`, and count the frames that repeat during motion.

    Args:
        limits: The result of `fit_camera_limits`.
        frames: One tensor (B, C, h, w) for each of K cameras.
        proprio: The standardised proprioception (B, 1 + P).
        previous_proprio: Its value at the previous step.
        ood_distance: The OOD distance (B, 1), which widens the exposure limits.
        state: The previous `CameraCheck.state` (B, 2K), or NaN at the start of an episode.
    """
    exposure, checksum = compute_frame_statistics(frames)
    intensity_scale = exposure.new_tensor(limits.intensity_scale).reshape(-1, 1)
    slack = (OOD_SLACK * ood_distance).clamp(max=MAX_OOD_SLACK)[..., None] * intensity_scale
    low = relax_lower_limit(exposure.new_tensor(limits.low), slack, exposure.new_tensor(limits.black_level))
    is_out_of_range = (exposure < low) | (exposure > exposure.new_tensor(limits.high) + slack)
    exposure_fault = is_out_of_range.flatten(1).float().amax(dim=1, keepdim=True) > 0

    previous_checksum, repeat_count = state.split(len(frames), dim=1)
    motion = compute_motion(proprio, previous_proprio, limits.proprio_range)
    is_moving = motion > motion.new_tensor(limits.motion_threshold)
    repeat_count = torch.where(checksum == previous_checksum, repeat_count + is_moving.float(), 0)
    max_repeat_count = repeat_count.amax(dim=1, keepdim=True)
    state = torch.cat([checksum, repeat_count], dim=1)
    return CameraCheck(state, exposure_fault, max_repeat_count > 0, max_repeat_count > MAX_REPEATED_FRAMES)


def compute_mean_thumbnails(encoder: Encoder) -> dict[str, np.ndarray]:
    """Return the thumbnail (S, S, C) of each camera's mean training frame, for the wiring check."""
    frames = zip(encoder.spec.cameras, encoder.get_mean_frames(), strict=True)
    return {camera: compute_thumbnail(frame.cpu().numpy()) for camera, frame in frames}
