"""Infinite shuffled streams of frames and of short windows, in bounded memory."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentcbf.data.episode import Episode, Loader

POOL_BYTES = 800 * 2**20


def iterate_pools(
    loaders: Sequence[Loader], frames_per_batch: int, rng: np.random.Generator, pool_bytes: int
) -> Iterator[list[Episode]]:
    """Yield the pool of loaded episodes, of about `pool_bytes`, once for each batch.

    If not all episodes fit, the oldest are replaced at a rate of `frames_per_batch` frames for each batch.
    """
    queue = cycle(loaders[i] for i in rng.permutation(len(loaders)))
    pool: list[Episode] = []
    while len(pool) < len(loaders) and pool_bytes > 0:
        pool.append(next(queue)())
        pool_bytes -= sum(array.nbytes for array in pool[-1].observations.values())
    unread_frame_count = 0
    while True:
        yield pool
        unread_frame_count += frames_per_batch
        while unread_frame_count > 0 and len(pool) < len(loaders):
            pool = [*pool[1:], next(queue)()]
            unread_frame_count -= len(pool[-1])


def stream_frames(
    loaders: Sequence[Loader],
    batch_size: int,
    rng: np.random.Generator,
    horizon: int = 1,
    device: torch.device | str = "cpu",
    pool_bytes: int = POOL_BYTES,
) -> Iterator[dict[str, Tensor]]:
    """Yield batches of observations (B, ...), with the `actions` (B, `horizon`, A) that follow, in the robot's units.

    At the end of an episode, its last action repeats.
    """
    for pool in iterate_pools(loaders, batch_size, rng, pool_bytes):
        lengths = np.array([*map(len, pool)])
        indices = rng.choice(len(pool), batch_size, p=lengths / lengths.sum())
        yield stack_samples(
            [
                {key: array[t] for key, array in pool[index].observations.items()}
                | {"actions": pool[index].actions.take(range(t, t + horizon), axis=0, mode="clip")}
                for index, t in zip(indices, rng.integers(lengths[indices]), strict=True)
            ],
            device,
        )


class Windows(NamedTuple):
    """B windows. Each starts at a step t, and has a gap k of at most H steps that stays within its episode."""

    observations: dict[str, Tensor]  # (B, 5, ...) at steps t − 1, t, t + 1, t + k − 1 and t + k
    gap: Tensor  # (B,) k
    remaining_steps: Tensor  # (B,) actions from t to the end of the episode; later entries below repeat the last
    actions: Tensor  # (B, H + 2, A) from step t − 1, in the robot's units; NaN before an episode's first
    proprio: Tensor  # (B, H + 1, P) from step t
    steps_to_failure: Tensor  # (B, H + 1) from step t; infinite if no failure follows, and NaN if unlabelled


def stream_windows(
    loaders: Sequence[Loader],
    batch_size: int,
    rng: np.random.Generator,
    horizon: int,
    device: torch.device | str = "cpu",
) -> Iterator[Windows]:
    """Yield windows, of which a quarter start within `horizon` steps before a failure."""
    for pool in iterate_pools(loaders, batch_size, rng, POOL_BYTES):
        lengths = np.array([*map(len, pool)]) - 1
        samples = []
        for position, indices in enumerate(rng.choice(len(pool), (batch_size, 8), p=lengths / lengths.sum())):
            candidates = [pool[index] for index in indices]
            failing_episode = (
                next((candidate for candidate in candidates if candidate.first_failure), None)
                if position % 4 == 0
                else None
            )
            episode = failing_episode or candidates[0]
            t = int(rng.integers(len(episode) - 1))
            if failing_episode and failing_episode.first_failure:
                t = max(failing_episode.first_failure - int(rng.integers(1, horizon + 1)), 0)
            elif episode.failure[max(t - 2, 0) : t + 1].all():  # resampling makes frames after a failure less frequent
                t = int(rng.integers(len(episode) - 1))
            samples.append(extract_window(episode, t, int(rng.integers(min(2, horizon), horizon + 1)), horizon))
        observations = stack_samples([sample.pop("observations") for sample in samples], device)
        yield Windows(observations, **stack_samples(samples, device))


def extract_window(episode: Episode, t: int, gap: int, horizon: int) -> dict[str, Any]:
    """Return the fields of `Windows`, with no batch axis, for the window of `episode` that starts at step `t`."""
    remaining_steps = len(episode) - 1 - t
    gap = min(gap, remaining_steps)
    frame_steps, steps = [max(t - 1, 0), t, t + 1, t + gap - 1, t + gap], np.arange(t, t + horizon + 1)
    actions = episode.actions.take(np.arange(t - 1, t + horizon + 1), axis=0, mode="clip")
    if t == 0:
        actions[0] = np.nan
    steps = steps.clip(max=len(episode) - 1)
    failure_steps = np.append(np.flatnonzero(episode.failure), np.inf if episode.labelled else np.nan)
    return {
        "observations": {key: array[frame_steps] for key, array in episode.observations.items()},
        "gap": gap,
        "remaining_steps": remaining_steps,
        "actions": actions,
        "proprio": episode.observations["proprio"][steps],
        "steps_to_failure": (failure_steps[failure_steps.searchsorted(steps)] - steps).astype(np.float32),
    }


def stack_samples(samples: list[dict[str, Any]], device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Stack the arrays of `samples` by key, along a new batch axis, on `device`."""
    return {key: torch.as_tensor(np.stack([sample[key] for sample in samples]), device=device) for key in samples[0]}
