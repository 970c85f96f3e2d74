"""Fit the limits of the wiring check to recorded episodes."""

import numpy as np
import torch
from torch import Tensor

from latentcbf.config import InputLimits
from latentcbf.data.episode import Episode
from latentcbf.monitors.camera import compute_mean_thumbnails
from latentcbf.monitors.wiring import (
    WARM_UP_STEPS,
    WINDOW_STEPS,
    FrameReferences,
    compute_thumbnail,
)
from latentcbf.training.feature_dataset import FeatureDataset
from world_model.dynamics.model import Dynamics
from world_model.encoder.base import Encoder

FRAMES_PER_EPISODE = 4  # the wiring check reads the first frame, but a deployment can start anywhere in the task
EPISODE_QUANTILE = 0.99  # so that one corrupt episode does not widen a limit
LOSS_QUANTILE = 0.99  # of windows


class InputStatistics:
    """Collects the extremes of each episode. The limits are at least as wide as the `initial` ones."""

    def __init__(self, encoder: Encoder, initial: InputLimits | None = None) -> None:
        mean_thumbnails, self.initial = compute_mean_thumbnails(encoder), initial
        self.references = [FrameReferences(camera, encoder.spec, mean_thumbnails) for camera in mean_thumbnails]
        self.proprio_ranges: list[tuple[np.ndarray, np.ndarray]] = []
        self.frame_distances: dict[str, list[float]] = {camera: [] for camera in mean_thumbnails}
        self.correction_gains: dict[str, list[list[float]]] = {camera: [] for camera in mean_thumbnails}

    def add_episode(self, episode: Episode) -> Episode:
        """Record the extremes of `episode`, and return it."""
        proprio, stride = episode.observations["proprio"], -(-len(episode) // FRAMES_PER_EPISODE)
        self.proprio_ranges.append((proprio.min(axis=0), proprio.max(axis=0)))
        for references in self.references:
            thumbnails = map(compute_thumbnail, episode.observations[references.camera][::stride])
            distances, gains = zip(*map(references.compute_gains, thumbnails), strict=True)
            self.frame_distances[references.camera].append(max(distances))
            self.correction_gains[references.camera] += gains
        return episode

    def compute_limits(self, dynamics: Dynamics, held_out: FeatureDataset) -> InputLimits:
        """Return the limits for the episodes that were added, and for the likelihood of `held_out` under `dynamics`."""
        minima, maxima = map(np.stack, zip(*self.proprio_ranges, strict=True))
        low = np.quantile(minima, 1 - EPISODE_QUANTILE, axis=0, method="higher")
        high = np.quantile(maxima, EPISODE_QUANTILE, axis=0, method="lower")
        distances = {
            key: float(np.quantile(x, EPISODE_QUANTILE, method="lower")) for key, x in self.frame_distances.items()
        }
        min_gains = {camera: fit_min_gains(np.array(gains)) for camera, gains in self.correction_gains.items()}
        if self.initial:
            low, high = np.minimum(low, self.initial.proprio_low), np.maximum(high, self.initial.proprio_high)
            distances = {key: max(x, self.initial.max_frame_distance[key]) for key, x in distances.items()}
            min_gains = {key: np.maximum(x, self.initial.min_correction_gains[key]) for key, x in min_gains.items()}
        gains = {key: x.tolist() for key, x in min_gains.items()}
        loss_limits = (fit_loss_limits(dynamics, held_out, mask) for mask in (held_out.time == 0, ~held_out.failure))
        return InputLimits(low.tolist(), high.tolist(), distances, gains, *loss_limits)


def fit_min_gains(gains: np.ndarray) -> np.ndarray:
    """Return a threshold (H,) for each error, given its `gains` (N, H) on correctly wired frames.

    Those gains are mostly negative, and the error reverses their sign. The threshold lies between the two.
    """
    median, highest = np.quantile(gains, [0.5, 0.999], axis=0)
    return np.maximum(highest + 0.5 * (highest - median), -0.3 * median)


@torch.no_grad()
def fit_loss_limits(dynamics: Dynamics, data: FeatureDataset, is_start: Tensor) -> tuple[float, float] | None:
    """Return the median and a high quantile of the loss of the windows that start where `is_start` (N,) holds."""
    rows = ((data.remaining >= WINDOW_STEPS - 1) & is_start).nonzero()[:, 0]
    if not len(rows):
        return None
    features, actions, _, is_first = data.get_windows(rows[:: len(rows) // 8000 + 1], WINDOW_STEPS)
    losses = dynamics.observe_sequence(features, actions, is_first)[1][:, WARM_UP_STEPS - 1 :].quantile(0.5, dim=1)
    return losses.median().item(), losses.quantile(LOSS_QUANTILE).item()
