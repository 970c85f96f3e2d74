"""Resize frames without cropping. The importer, training and exported filters use the same operations."""

from collections.abc import Iterable, Mapping
from math import gcd

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from world_model.spec import compute_storage_size

MAX_INTERLEAVED_COLUMNS = 32  # in a block of the pooling matrix. For more, separating the channels is faster


def resize_images(images: Tensor, height: int, width: int) -> Tensor:
    """Return `images` (B, C, H, W) at the size (B, C, `height`, `width`), by adaptive average pooling."""
    channels, rows, columns = map(int, images.shape[-3:])
    if (rows, columns) == (height, width):
        return images
    if (rows, columns) == (2 * height, 2 * width):  # two additions are faster than matrix products
        row_sums = images[..., ::2, :] + images[..., 1::2, :]
        return (row_sums[..., ::2] + row_sums[..., 1::2]) / 4
    if images.device != torch.device("cpu"):  # the matrices would be copied from the host in every call
        return F.adaptive_avg_pool2d(images, (height, width))
    row_matrix = _build_pooling_matrix(rows, height).to(images)
    pixels = images.permute(0, 2, 3, 1)  # the memory layout of stored frames
    pixels = row_matrix @ pixels.reshape(-1, int(row_matrix.shape[1]), channels * columns)
    if columns // gcd(columns, width) > MAX_INTERLEAVED_COLUMNS:
        planes = pixels.reshape(-1, height, columns, channels).permute(0, 3, 1, 2)
        column_matrix = _build_pooling_matrix(columns, width).to(images)
        planes = planes.reshape(-1, column_matrix.shape[1]) @ column_matrix.T
        return planes.reshape(-1, channels, height, width).contiguous(memory_format=torch.channels_last)
    column_matrix = _build_pooling_matrix(columns, width, channels).to(images)
    pixels = pixels.reshape(-1, int(column_matrix.shape[1])) @ column_matrix.T
    return pixels.reshape(-1, height, width, channels).permute(0, 3, 1, 2)


def resize_to_storage_size(frames: Tensor, longest_side: int | None) -> Tensor:
    """Return `frames` (B, H, W, C) as floats (B, C, h, w), downscaled to at most `longest_side` pixels.

    Only integer frames are rounded. The result can share memory with float32 `frames`.
    """
    images, size = frames.permute(0, 3, 1, 2).float(), tuple(map(int, frames.shape[1:3]))
    storage_size = compute_storage_size(size[0], size[1], longest_side)
    if storage_size == size:
        return images
    images = resize_images(images, *storage_size)
    return images if frames.is_floating_point() else images.round()


def resize_to_square(
    observation: Mapping[str, Tensor], cameras: Iterable[str], longest_side: int | None, side: int
) -> list[Tensor]:
    """Return the frames (B, H, W, C) of each of `cameras` as floats (B, C, `side`, `side`), via the storage size."""
    return [resize_images(resize_to_storage_size(observation[name], longest_side), side, side) for name in cameras]


def _build_pooling_matrix(input_size: int, output_size: int, channels: int = 1) -> Tensor:
    """Return adaptive average pooling of interleaved `channels` as a matrix, which ONNX can express.

    The full matrix is block diagonal, and this is one block: pooling 224 pixels to 128 repeats pooling 7 to 4.
    """
    input_size, output_size = (size // gcd(input_size, output_size) for size in (input_size, output_size))
    input_index, output_index = np.arange(input_size), np.arange(output_size)[:, None]
    ends_after_start = (input_index + 1) * output_size > output_index * input_size
    is_covered = ends_after_start & (input_index * output_size < (output_index + 1) * input_size)
    weights = is_covered / is_covered.sum(axis=1, keepdims=True)
    return torch.tensor(np.kron(weights, np.eye(channels)), dtype=torch.float32)
