"""Read a camera's column in the dtype and size of the store, in batches of bounded size."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from latentcbf.data.columns import is_rgb_column
from latentcbf.data.episode import downscale_frames
from latentcbf.data.readers.dataset import FrameColumn
from latentcbf.errors import DataError
from latentcbf.observations import parse_one_channel_frames
from world_model.spec import RobotSpec

READ_BATCH_BYTES = 2**27  # of float32 frames from an array, whose compressed chunks may span many rows
DECODE_BATCH_BYTES = 2**21  # of float32 frames from a decoder, so that a batch stays in the CPU cache
MAX_UNIT_INTENSITY, MIN_BYTE_INTENSITY = 1.01, 2  # of the brightest pixel of floats in [0, 1], and in [0, 255]


def convert_to_channels_last(frames: np.ndarray) -> np.ndarray:
    """Return `frames` (T, H, W), (T, H, W, C) or (T, C, H, W) as (T, H, W, C)."""
    if frames.ndim == 3:
        return frames[..., None]
    return frames if frames.shape[3] == (3 if is_rgb_column(frames) else 1) else frames.transpose(0, 2, 3, 1)


def read_frames(column: Any, key: str, camera: str, spec: RobotSpec) -> np.ndarray:
    """Return the frames (T, H, W, C) of `column`, which is the dataset's `key` for `camera` of `spec`.

    RGB floats are in [0, 1] or in [0, 255], which is decided for each episode.
    """
    shape, batches = spec.shapes[camera], list[np.ndarray]()
    if camera in spec.one_channel_cameras:
        parsed_batches = (parse_one_channel_frames(frames)[0] for frames in _read_batches(column, key, shape))
        return np.concatenate([downscale_frames(frames, spec.longest_side) for frames in parsed_batches])
    if column.dtype.kind == "f":
        for frames in _read_batches(column, key, shape):
            if not 0 <= frames.min() <= frames.max() <= MAX_UNIT_INTENSITY:
                break
            batches.append(downscale_frames((255 * frames.clip(max=1)).round().astype(np.uint8), spec.longest_side))
        else:
            return np.concatenate(batches)
    batches, brightest = [], 0.0
    for frames in _read_batches(column, key, shape):
        if frames.dtype != np.uint8:
            if not 0 <= frames.min() <= (high := frames.max()) <= 255:
                raise DataError(f"{key} must be in [0, 1] or [0, 255], got [{frames.min()}, {frames.max()}]")
            frames, brightest = frames.round().astype(np.uint8), max(brightest, high)
        batches.append(downscale_frames(frames, spec.longest_side))
    if column.dtype.kind == "f" and brightest < MIN_BYTE_INTENSITY:
        raise DataError(f"{key} must be in [0, 1] or [0, 255], got a maximum of {brightest:.3g}")
    return np.concatenate(batches)


def _read_batches(column: Any, key: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield consecutive batches (B, H, W, C) of `column`, whose frames must have `shape`."""
    frame_count, is_decoded = column.shape[0], isinstance(column, FrameColumn)
    batch_size = max(1, (DECODE_BATCH_BYTES if is_decoded else READ_BATCH_BYTES) // (4 * int(np.prod(shape))))
    decoded_frames = column.decode_frames(0, frame_count) if is_decoded else iter(())
    for start in range(0, frame_count, batch_size):
        if is_decoded:
            rows = [*islice(decoded_frames, batch_size)]
            frames = convert_to_channels_last(rows[0][None] if len(rows) == 1 else np.stack(rows))
        else:
            frames = convert_to_channels_last(column[start : start + batch_size])
        if frames.shape[1:] != shape:
            raise DataError(f"{key} must have the first episode's shape {shape}, got {frames.shape[1:]}")
        yield frames
