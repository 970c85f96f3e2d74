"""Frame features for onset estimation. They need no labels and no gradient descent, and take seconds to compute.

Each frame is correlated with whitened patches that are sampled where the images change (Coates et al., 2011). The
responses are pooled, joined with a thumbnail and the proprioception, and reduced to their principal components. Random
Fourier features of the components make a linear model on the result approximate a Gaussian kernel machine.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentcbf.data.episode import Episode, Loader

IMAGE_SIDE, PATCH_SIDE, PATCH_STRIDE, GRID_SIDE, THUMBNAIL_SIDE = 48, 4, 2, 3, 12
FILTER_COUNT, COMPONENT_COUNT, FOURIER_FEATURE_COUNT = 48, 96, 256
SAMPLE_EPISODE_COUNT, SAMPLE_STEP_COUNT, PATCHES_PER_EPISODE = 40, 24, 100
MAX_TOTAL_STEPS, MIN_EPISODE_STEPS, MAX_EPISODE_STEPS = 150_000, 16, 512  # longer episodes are subsampled
PROPRIO_WEIGHT = 0.5  # relative to each block of image features


@dataclass(frozen=True)
class EpisodeFeatures:
    """The `values` (S, F) of an episode at its `steps` (S,), which include the first and the last."""

    steps: Tensor
    values: Tensor


def compute_frame_features(loaders: Sequence[Loader], cameras: Sequence[str]) -> list[EpisodeFeatures]:
    """Return the features of every episode of `loaders`. One episode's frames are in memory at a time."""
    generator = torch.Generator().manual_seed(0)
    sample_indices = torch.randperm(len(loaders), generator=generator)[:SAMPLE_EPISODE_COUNT].tolist()
    samples = [_select_inputs(loaders[index](), cameras, SAMPLE_STEP_COUNT)[1] for index in sample_indices]
    filters = {camera: _sample_filters([sample[camera] for sample in samples], generator) for camera in cameras}
    sample_blocks = zip(*(_compute_blocks(sample, filters) for sample in samples), strict=True)
    mean, projection = _fit_projection([*map(torch.cat, sample_blocks)])
    frequencies = torch.randn(projection.shape[1], FOURIER_FEATURE_COUNT, generator=generator)
    phases = 2 * math.pi * torch.rand(FOURIER_FEATURE_COUNT, generator=generator)
    step_count, features = min(max(MAX_TOTAL_STEPS // len(loaders), MIN_EPISODE_STEPS), MAX_EPISODE_STEPS), []
    for load in loaders:
        steps, inputs = _select_inputs(load(), cameras, step_count)
        components = (torch.cat(_compute_blocks(inputs, filters), dim=1) - mean) @ projection
        fourier_features = (components @ frequencies + phases).cos() * math.sqrt(8 / FOURIER_FEATURE_COUNT)
        features.append(EpisodeFeatures(steps, torch.cat([components, fourier_features, torch.ones(len(steps), 1)], 1)))
    return features


def _select_inputs(episode: Episode, cameras: Sequence[str], step_count: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Return at most `step_count` evenly spaced steps, and their proprioception and resized frames (S, C, H, W)."""
    steps = np.linspace(0, len(episode) - 1, min(step_count, len(episode))).round().astype(int)
    inputs = {key: torch.as_tensor(episode.observations[key][steps]) for key in (*cameras, "proprio")}
    for camera in cameras:
        frames = inputs[camera].permute(0, 3, 1, 2)
        inputs[camera] = F.interpolate(frames, (IMAGE_SIDE, IMAGE_SIDE), mode="bilinear", antialias=True)
    return torch.as_tensor(steps), {key: values.float() for key, values in inputs.items()}


def _sample_filters(episodes: list[Tensor], generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of a convolution, from the frames (S, C, H, W) of each of `episodes`."""
    samples = []
    for frames in episodes:
        patches = F.unfold(frames, PATCH_SIDE, stride=PATCH_STRIDE).transpose(1, 2)  # (S, positions, pixels)
        change = (patches - patches.mean(dim=0)).abs().mean(dim=2).flatten() + 1e-9
        samples.append(patches.flatten(0, 1)[torch.multinomial(change, PATCHES_PER_EPISODE, True, generator=generator)])
    patches = torch.cat(samples).double()
    variances, axes = torch.linalg.eigh(torch.cov(patches.T))
    mean, whitening = patches.mean(dim=0), axes * (variances + 0.1 * variances.mean() + 1e-12).rsqrt() @ axes.T
    selected = patches[torch.randperm(len(patches), generator=generator)[:FILTER_COUNT]]
    weight = F.normalize((selected - mean) @ whitening, dim=1) @ whitening
    return weight.float().view(FILTER_COUNT, -1, PATCH_SIDE, PATCH_SIDE), (-weight @ mean).float()


def _compute_blocks(inputs: dict[str, Tensor], filters: dict[str, tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Return groups (S, D) of features that share a unit. The last is the proprioception."""
    blocks = []
    for camera, (weight, bias) in filters.items():
        responses = F.conv2d(inputs[camera], weight, bias, PATCH_STRIDE).relu_()
        grid, thumbnail = (
            F.adaptive_avg_pool2d(responses, GRID_SIDE),
            F.adaptive_avg_pool2d(inputs[camera], THUMBNAIL_SIDE),
        )
        blocks += [responses.amax(dim=(2, 3)), grid.mean(dim=(2, 3)), grid.flatten(1), thumbnail.flatten(1)]
    return [*blocks, inputs["proprio"]]


def _fit_projection(blocks: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the mean and the matrix that map the joined `blocks` to partly whitened components of total variance 1."""
    scales = []
    for block in blocks[:-1]:
        deviation = block.std(dim=0)
        scale = 1 / (deviation + deviation.mean() + 1e-6)
        scales.append(scale / (scale * deviation).norm().clamp(min=0.1))
    if proprio_size := blocks[-1].shape[1]:
        deviation = blocks[-1].std(dim=0)
        scales.append(torch.where(deviation > 1e-6, PROPRIO_WEIGHT / deviation / math.sqrt(proprio_size), 0))
    values, scale = torch.cat(blocks, dim=1), torch.cat(scales)
    centered = ((values - values.mean(dim=0)) * scale).double()
    variances, vectors = (x[..., -COMPONENT_COUNT:] for x in torch.linalg.eigh(centered @ centered.T))
    projection = centered.T @ vectors * (variances + 1e-4 * variances.max() + 1e-12) ** -0.75
    projection /= (centered @ projection).var(dim=0).sum().sqrt().clamp(min=1e-6)
    return values.mean(dim=0), scale[:, None] * projection.float()
