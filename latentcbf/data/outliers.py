"""Find values that a few corrupt samples or episodes put far outside the range of all others."""

from collections.abc import Sequence

import numpy as np

MAX_ISOLATED_SAMPLES = 2  # of an otherwise constant signal; more are taken to be its real use


def count_suspect_episodes(episode_count: int) -> int:
    """Return how many of `episode_count` episodes may be corrupt: 10% or 3, but always a minority."""
    return min(max(3, episode_count // 10), (episode_count - 1) // 2)


def compute_inlier_range(episodes: Sequence[np.ndarray], min_gap: float = 0.0) -> tuple[float, float]:
    """Return the minimum and maximum of a signal without its outliers. Each of `episodes` has its values (T,).

    The core range is that of all but the most extreme episodes. A value is an outlier if an empty interval wider than
    both the core range and `min_gap` separates it from the core.
    """
    episodes = [values for values in episodes if len(values)]
    suspect_count, values = count_suspect_episodes(len(episodes)), np.sort(np.concatenate(episodes))
    core_low = sorted(episode.min() for episode in episodes)[suspect_count]
    core_high = sorted(episode.max() for episode in episodes)[-1 - suspect_count]
    max_gap = max(core_high - core_low, min_gap)
    if max_gap == 0 and np.count_nonzero(values != core_low) > MAX_ISOLATED_SAMPLES:
        return float(values[0]), float(values[-1])
    clusters = np.split(values, np.flatnonzero(np.diff(values) > max_gap) + 1)
    inliers = [cluster for cluster in clusters if cluster[-1] >= core_low and cluster[0] <= core_high]
    return float(inliers[0][0]), float(inliers[-1][-1])


def compute_inlier_ranges(episodes: Sequence[np.ndarray]) -> np.ndarray:
    """Return (2, D): `compute_inlier_range` of each column of `episodes`, which have shape (T, D)."""
    columns = range(episodes[0].shape[1])
    return np.array([compute_inlier_range([episode[:, column] for episode in episodes]) for column in columns]).T
