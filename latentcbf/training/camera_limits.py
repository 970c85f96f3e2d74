"""Fit the limits of the camera monitor to recorded episodes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentcbf.config import CameraLimits
from latentcbf.data.outliers import compute_inlier_range, count_suspect_episodes
from latentcbf.monitors.camera import MAX_REPEATED_FRAMES, MIN_SLACK, compute_frame_statistics, relax_lower_limit

RANGE_SLACK = 0.25  # added to each side of the data's exposure range, as a fraction of that range
ROUNDING_TOLERANCE = 1e-3  # relative differences below this are attributed to float32 rounding
STATIONARY_FRACTION = 0.1  # a change below this fraction of the median change counts as stationary
NEAR_REPEAT_FRACTION = 0.02  # of the median number of changed pixels
BLANK_FRACTION = 0.1  # a frame with less than this fraction of the median contrast is blank
MIN_MOTION_THRESHOLD = 0.05  # for a camera whose frames can repeat


class EpisodeStatistics(NamedTuple):
    """The statistics of each of an episode's T frames, for K cameras, in each camera's units."""

    exposure: Tensor  # (T, K, 2)
    pixel_range: Tensor  # (T, K, 2) minimum and maximum
    is_valid: Tensor  # (T, K)
    changed_pixel_count: Tensor  # (T, K) since the previous frame; 0 for the first
    proprio: Tensor  # (T, 1 + P)


def compute_episode_statistics(chunks: Iterable[tuple[list[Tensor], Tensor]]) -> EpisodeStatistics:
    """Return the statistics of one episode, given as consecutive `chunks` of `(frames, proprio)`, with time as B."""
    parts, previous_pixels = [], list[Tensor]()
    for frames, proprio in chunks:
        pixels = [camera_frames.flatten(1) for camera_frames in frames]
        pixel_range = torch.stack([torch.stack([x.amin(dim=1), x.amax(dim=1)], dim=1) for x in pixels], dim=1)
        # A one-channel frame without a finite pixel is stored as zeros.
        is_valid = (pixel_range != 0).any(dim=2) | proprio.new_tensor([x.shape[1] != 1 for x in frames]).bool()
        pairs = zip(pixels, previous_pixels or [x[:1] for x in pixels], strict=True)
        counts = torch.stack([x.diff(dim=0, prepend=previous).count_nonzero(dim=1) for x, previous in pairs], dim=1)
        parts.append((compute_frame_statistics(frames)[0], pixel_range, is_valid, counts, proprio))
        previous_pixels = [x[-1:] for x in pixels]
    return EpisodeStatistics(*map(torch.cat, zip(*parts, strict=True)))


def select_intact_episodes(episodes: list[EpisodeStatistics], camera: int) -> list[int]:
    """Return the indices of `episodes` without the few in which `camera` is covered, frozen or exposed unlike the rest.

    A defect that many episodes share is normal for the camera, and excludes none.
    """
    exposures = [episode.exposure[:, camera].cpu().numpy() for episode in episodes]  # each (T, 2)
    median_brightness, median_contrast = np.median(np.concatenate(exposures), axis=0)
    scale = np.median([episode.pixel_range[:, camera].diff().median().item() for episode in episodes])
    low, high = np.array([compute_inlier_range([x[:, k] for x in exposures], RANGE_SLACK * scale) for k in (0, 1)]).T
    defects = []
    for episode, exposure in zip(episodes, exposures, strict=True):
        is_blank = exposure[:, 1] < BLANK_FRACTION * median_contrast
        is_covered = is_blank & (np.abs(exposure[:, 0] - median_brightness) > abs(median_brightness) / 2)
        is_frozen = not episode.changed_pixel_count[:, camera].any()
        defects.append([is_blank.all() or is_covered.any(), is_frozen, ((exposure < low) | (exposure > high)).any()])
    is_rare = np.sum(defects, axis=0) <= count_suspect_episodes(len(episodes))
    return np.flatnonzero(~(np.array(defects) & is_rare).any(axis=1)).tolist() or [*range(len(episodes))]


def fit_exposure_limits(episodes: list[EpisodeStatistics], camera: int) -> tuple[list, list, float, float]:
    """Return `low`, `high`, `intensity_scale` and `black_level` for the camera at index `camera`."""
    has_valid_frame = any(episode.is_valid[:, camera].any() for episode in episodes)
    masks = [episode.is_valid[:, camera] | (not has_valid_frame) for episode in episodes]
    selected = [(episode, mask) for episode, mask in zip(episodes, masks, strict=True) if mask.any()]
    ranges = torch.stack([torch.stack(episode.pixel_range[mask, camera].aminmax()) for episode, mask in selected])
    scale = max(ranges.diff(dim=1).median().item(), ROUNDING_TOLERANCE * ranges.abs().median().item())
    min_pixel = ranges.min().item()
    black_level = max(min_pixel - scale, 0.0) if min_pixel >= 0 else min_pixel - scale

    low, high = torch.cat([episode.exposure[mask, camera] for episode, mask in selected]).aminmax(dim=0)
    slack = (RANGE_SLACK * (high - low)).clamp(min=MIN_SLACK * scale)
    (min_brightness, min_contrast), *_ = relax_lower_limit(low, slack, low.new_tensor(black_level)).tolist()
    if low[1] < ROUNDING_TOLERANCE * scale:  # the data contains uniform frames
        min_contrast = 0.0
    return [min_brightness, min_contrast], (high + slack).tolist(), scale, black_level


def fit_motion_threshold(changed_pixel_counts: list[np.ndarray], motions: list[np.ndarray]) -> float:
    """Return one camera's motion threshold. Both arguments have one array (T - 1,) for each episode."""
    counts, all_motions = np.concatenate(changed_pixel_counts), np.concatenate(motions)
    # Where almost no pixel changes, a slightly slower robot would produce an exact repeat.
    if counts.min() > STATIONARY_FRACTION * np.median(counts):
        # Frames are known to change without motion only if the data contains such steps.
        in_view_motions = np.zeros(1) if np.isnan(all_motions).all() else all_motions[~np.isnan(all_motions)]
        min_motion = in_view_motions.min()
        return float(min_motion / 2) if min_motion > STATIONARY_FRACTION * np.median(in_view_motions) else -1.0

    repeat_motions, fault_motions, median_count = [], [], np.median(counts)
    for episode_counts, motion in zip(changed_pixel_counts, map(np.nan_to_num, motions), strict=True):
        is_repeat = episode_counts == 0
        # A frame in which few pixels changed would have repeated at a slightly different position.
        repeat_motions.append(motion[episode_counts <= NEAR_REPEAT_FRACTION * median_count].max(initial=0))
        runs = np.split(np.where(is_repeat, motion, 0), np.flatnonzero(np.diff(is_repeat)) + 1)
        # The lowest threshold at which no run of repeated frames in this episode would be a fault.
        scores = (np.sort(run)[-MAX_REPEATED_FRAMES - 1] for run in runs if len(run) > MAX_REPEATED_FRAMES)
        fault_motions.append(max(scores, default=0))
    # Quantiles over episodes, because a recording can contain a camera that did freeze.
    motion_bound = max(np.quantile(repeat_motions, 0.95), np.quantile(fault_motions, 0.99))
    return float(2 * motion_bound + MIN_MOTION_THRESHOLD)


@torch.no_grad()
def fit_camera_limits(episodes: Iterable[Iterable[tuple[list[Tensor], Tensor]]]) -> CameraLimits:
    """Fit the limits to `episodes`. Each is a sequence of consecutive chunks `(frames, proprio)`, with time as B."""
    statistics = [compute_episode_statistics(chunks) for chunks in episodes]
    proprio = [episode.proprio.cpu().numpy() for episode in statistics]
    proprio_range = np.quantile(np.concatenate(proprio), [0.02, 0.98], axis=0) + np.array([[-0.2], [0.2]])
    motions = []  # NaN where the robot may be out of view
    for rows in proprio:
        is_in_view = ((proprio_range[0] <= rows) & (rows <= proprio_range[1])).all(axis=1)
        motions.append(np.where(is_in_view[1:], np.linalg.norm(np.diff(rows, axis=0), axis=1), np.nan))

    cameras = range(statistics[0].exposure.shape[1])
    intact = [select_intact_episodes(statistics, k) for k in cameras]
    exposure_limits = (fit_exposure_limits([statistics[i] for i in intact[k]], k) for k in cameras)
    low, high, scale, black_level = map(list, zip(*exposure_limits, strict=True))
    counts = [episode.changed_pixel_count[1:].cpu().numpy() for episode in statistics]
    thresholds = [
        fit_motion_threshold([counts[i][:, k] for i in intact[k]], [motions[i] for i in intact[k]]) for k in cameras
    ]
    return CameraLimits(low, high, thresholds, proprio_range.tolist(), scale, black_level)


def merge_camera_limits(limits: CameraLimits, other: CameraLimits) -> CameraLimits:
    """Return limits that accept the exposures and repeats of both, with the `proprio_range` of `other`."""
    return CameraLimits(
        np.minimum(limits.low, other.low).tolist(),
        np.maximum(limits.high, other.high).tolist(),
        np.maximum(limits.motion_threshold, other.motion_threshold).tolist(),
        other.proprio_range,
        np.maximum(limits.intensity_scale, other.intensity_scale).tolist(),
        np.minimum(limits.black_level, other.black_level).tolist(),
    )
