"""Sampling frames from episode files."""

from functools import partial

import numpy as np
import pytest
import torch

from latentcbf.data.episode import Episode
from latentcbf.training.frame_sampler import stream_frames


def make_episode(episode_index, length=6):
    """Return an episode whose values encode `episode_index` and the step index."""
    steps = np.arange(length + 1)
    observations = {
        "camera": np.broadcast_to(steps.astype(np.uint8)[:, None, None, None], (length + 1, 4, 4, 3)),
        "proprio": np.stack([np.full(length + 1, episode_index), steps], axis=1).astype(np.float32),
    }
    return Episode(observations, steps[:-1, None].astype(np.float32), (steps >= 4) & (episode_index % 2 == 0))


def make_loaders(paths):
    return [partial(Episode.load, path) for path in paths]


@pytest.fixture
def paths(tmp_path):
    for episode_index in range(20):
        make_episode(episode_index).save(tmp_path / f"{episode_index}.npz")
    return sorted(tmp_path.glob("*.npz"))


def test_frames_and_actions_stay_aligned(paths):
    batch = next(stream_frames(make_loaders(paths), 200, np.random.default_rng(0), horizon=3))
    t = batch["proprio"][:, 1]
    assert torch.equal(batch["camera"][:, 0, 0, 0].float(), t)
    assert torch.equal(batch["actions"][..., 0], (t[:, None] + torch.arange(3)).clamp(max=5))


def test_pool_bytes_limits_loaded_episodes_and_all_are_sampled(paths):
    stream = stream_frames(make_loaders(paths), 64, np.random.default_rng(0), pool_bytes=1000)
    sampled_episodes = [set(next(stream)["proprio"][:, 0].tolist()) for _ in range(25)]
    assert max(map(len, sampled_episodes)) == 3
    assert set.union(*sampled_episodes) == set(range(20))
