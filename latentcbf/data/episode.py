"""A recorded episode, and its `.npz` file format."""

import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

import numpy as np
import torch

from latentcbf.data.files import atomic_write
from world_model.errors import ArtifactError
from world_model.images import resize_to_storage_size
from world_model.spec import compute_storage_size

MAX_EPISODE_STEPS = 20_000  # observations
# Downscaling factors whose block sums fit uint16, and whose means round as `resize_to_storage_size` rounds them.
EXACT_FACTORS = {2, 4, 8, 16, *range(3, 16, 2)}
PROPRIO_KEY = "observations/proprio"
METADATA_KEYS = ("labelled", "success", "name", "onset_unknown")


def downscale_frames(frames: np.ndarray, longest_side: int | None) -> np.ndarray:
    """Resize uint8 or float32 `frames` (T, H, W, C) to their size in a store, keeping the dtype."""
    if max(frames.shape[1:3]) <= (longest_side or np.inf):
        return frames
    height, width = compute_storage_size(frames.shape[1], frames.shape[2], longest_side)
    factor = frames.shape[1] // height
    if frames.dtype == np.uint8 and factor in EXACT_FACTORS and frames.shape[1:3] == (factor * height, factor * width):
        return np.stack([_average_blocks(frame, factor) for frame in frames])
    batches = (torch.from_numpy(frames[t : t + 4].copy()) for t in range(0, len(frames), 4))  # fit the CPU cache
    resized = [resize_to_storage_size(batch, longest_side).to(batch.dtype).permute(0, 2, 3, 1) for batch in batches]
    return torch.cat(resized).contiguous().numpy()


def _average_blocks(frame: np.ndarray, factor: int) -> np.ndarray:
    """Return the rounded mean of each `factor` × `factor` block of a uint8 `frame` (H, W, C), from exact sums."""
    height, width, channels = frame.shape[0] // factor, frame.shape[1] // factor, frame.shape[2]
    row_sums = frame.reshape(height, factor, -1).sum(axis=1, dtype=np.uint16).astype(np.float32)
    means = row_sums.reshape(-1, factor * channels) @ np.eye(channels, dtype=np.float32)[[*range(channels)] * factor]
    means /= factor**2
    return np.rint(means, out=means).astype(np.uint8).reshape(height, width, channels)


@dataclass(frozen=True)
class Episode:
    """T actions and T + 1 observations. Action t follows observation t, and label t describes observation t."""

    observations: dict[str, np.ndarray]  # each (T + 1, ...)
    actions: np.ndarray  # (T, A), as executed, in the robot's units
    failure: np.ndarray  # (T + 1,) bool
    labelled: bool = True  # if False, `failure` is undefined
    success: bool | None = None  # whether the task was completed; None if unknown
    name: str = ""  # in the source dataset
    onset_unknown: bool | None = None  # if True, the episode fails, and the first step of `failure` is an estimate

    def __len__(self) -> int:
        return len(self.failure)

    @property
    def first_failure(self) -> int | None:
        """The index of the first failed observation, or None."""
        return int(self.failure.argmax()) if self.failure.any() else None

    def split_observations(self, batch_size: int = 128) -> list[dict[str, torch.Tensor]]:
        """Return the observations as consecutive batches of tensors, each of at most `batch_size` steps."""
        return [
            {key: torch.as_tensor(array[start : start + batch_size]) for key, array in self.observations.items()}
            for start in range(0, len(self), batch_size)
        ]

    def delay_actions(self, steps: int) -> Self:
        """Return the episode that executed each recorded command `steps` later. It repeats the first until then."""
        return replace(self, actions=self.actions[(np.arange(len(self.actions)) - steps).clip(0)])

    def save(self, path: Path) -> None:
        """Write the episode atomically to the `.npz` file at `path`."""
        arrays = {f"observations/{key}": value for key, value in self.observations.items()}
        arrays |= {key: value for key, value in vars(self).items() if key != "observations" and value is not None}
        # Level 1 is three times as fast as numpy.savez_compressed. Incompressible data is stored uncompressed.
        sample = b"".join(array[len(array) // 2].tobytes() for array in self.observations.values())
        method = zipfile.ZIP_DEFLATED if len(zlib.compress(sample, 1)) < 0.7 * len(sample) else zipfile.ZIP_STORED
        with atomic_write(path) as file, zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    @classmethod
    def load(cls, path: Path, images: bool = True) -> Self:
        """Return the episode in the file at `path`. Without `images`, its only observation is `proprio`."""
        try:
            with np.load(path) as arrays:
                keys = [key for key in arrays if key.startswith("observations/")] if images else [PROPRIO_KEY]
                observations = {key.partition("/")[2]: arrays[key] for key in keys}
                metadata = {key: arrays[key].item() for key in METADATA_KEYS if key in arrays}
                return cls(observations, arrays["actions"], arrays["failure"], **metadata)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError) as error:
            raise ArtifactError(f"{path} is damaged ({error}): restore it, or delete it to collect it again") from error


class Loader(Protocol):
    """A function that reads one episode from disk. Without `images`, its only observation is `proprio`."""

    def __call__(self, images: bool = True) -> Episode: ...
