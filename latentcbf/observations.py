"""Validate a robot's observations and actions. A wrong key or shape raises; a non-finite value is only a fault."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from world_model.spec import RobotSpec

Observation = Mapping[str, np.ndarray]

MAX_CHUNK_LENGTH = 1000  # steps


def parse_vector(vector: ArrayLike, shape: tuple[int, ...], name: str = "action") -> np.ndarray:
    """Return a float32 copy of `vector`. Raises `ValueError` with `name` unless it has `shape`."""
    array = np.array(vector, np.float32, ndmin=1)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def parse_chunk(chunk: ArrayLike, action_size: int, name: str, min_length: int = 1) -> np.ndarray:
    """Return a float32 copy (T, A) of `chunk`. Raises `ValueError` with `name` for another shape or length."""
    array = np.array(chunk, np.float32)
    if array.shape[1:] != (action_size,) or not min_length <= len(array) <= MAX_CHUNK_LENGTH:
        raise ValueError(
            f"{name} must have shape (horizon, {action_size}) with a horizon from {min_length} to {MAX_CHUNK_LENGTH}, "
            f"got {array.shape}"
        )
    return array


def get_by_path(observation: Any, path: str) -> Any:
    """Return `observation["a"]["b"]` for the path `a/b`, `observation` for an empty path, or None if it is absent."""
    for key in filter(None, path.split("/")):
        observation = observation.get(key) if isinstance(observation, Mapping) else None
    return None if isinstance(observation, Mapping) else observation


def get_observation_entry(observation: Any, key: str, spec: RobotSpec) -> Any:
    """Return `observation[key]`, or else the concatenated entries at its `spec.source_keys`."""
    if isinstance(observation, Mapping) and key in observation:
        return observation[key]
    parts = [get_by_path(observation, path) for path in spec.source_keys.get(key, ())]
    if not parts or any(part is None for part in parts):
        actual = f"the keys {[*observation]}" if isinstance(observation, Mapping) else type(observation).__name__
        raise ValueError(f"observation[{key!r}] is missing: expected a dict with {[*spec.shapes]}, got {actual}")
    return parts[0] if len(parts) == 1 else np.concatenate([np.atleast_1d(part) for part in parts], axis=-1)


def parse_observation(
    observation: Any, spec: RobotSpec, batch_shape: tuple[int, ...] = ()
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return arrays with `spec.shapes` and `spec.dtypes`, and for each robot whether a frame is not finite.

    An RGB frame is not finite if any pixel is not; a one-channel frame only if no pixel is finite.
    """
    arrays, has_nonfinite_frame = {}, np.zeros(batch_shape, bool)
    for key, size in spec.cameras.items():
        frame, name = np.asarray(get_observation_entry(observation, key, spec)), f"observation[{key!r}]"
        shape = (*batch_shape, *size)
        if key in spec.one_channel_cameras:
            if frame.shape not in (shape, (*shape, 1)) or frame.dtype.kind not in "iuf":
                raise ValueError(
                    f"{name} must be a numeric array of shape {shape} or {(*shape, 1)}, "
                    f"got {frame.dtype} of shape {frame.shape}"
                )
            arrays[key], has_finite_pixel = parse_one_channel_frames(frame.reshape(*shape, 1))
            has_nonfinite_frame |= ~has_finite_pixel
            continue
        if frame.shape != (*shape, 3):
            raise ValueError(f"{name} must have shape {(*shape, 3)}, got {frame.shape}")
        if frame.dtype != np.uint8:
            has_nonfinite_frame |= ~np.isfinite(frame).all(axis=(-3, -2, -1))
            frame = convert_to_uint8(np.nan_to_num(frame, posinf=0, neginf=0), name)
        arrays[key] = frame
    proprio = get_observation_entry(observation, "proprio", spec) if spec.proprio_size else np.zeros((*batch_shape, 0))
    arrays["proprio"] = parse_vector(proprio, (*batch_shape, spec.proprio_size), "observation['proprio']")
    return arrays, has_nonfinite_frame


def parse_one_channel_frames(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a float32 copy of `frames` (..., H, W, 1) with non-finite pixels at 0, and which had a finite pixel."""
    with np.errstate(over="ignore"):
        frames = frames.astype(np.float32, order="C")
    is_finite = np.isfinite(frames)
    frames[~is_finite] = 0
    return frames, np.asarray(is_finite.any(axis=(-3, -2, -1)))


def convert_to_uint8(frame: np.ndarray, name: str) -> np.ndarray:
    """Round an RGB `frame` to uint8. Raises `ValueError` with `name` if its values have another range than 0 to 255."""
    low, high = frame.min(), frame.max()
    if low < 0 or high > 255 or 0 < high <= 1:
        raise ValueError(f"{name} must be uint8, from 0 to 255, got {frame.dtype} from {low:.3g} to {high:.3g}")
    return frame.round().astype(np.uint8)
