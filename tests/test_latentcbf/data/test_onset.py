"""The onset estimator, on episodes in which a cause is visible long before the failure."""

from functools import partial

import numpy as np
import pytest

from latentcbf.data.episode import Episode
from latentcbf.data.onset.estimator import MAX_ACCEPTED_UNCERTAINTY, estimate_onsets
from latentcbf.data.onset.features import compute_frame_features

EPISODE_COUNT = 24
ONSETS = {index: 8 + index % 7 for index in range(1, EPISODE_COUNT, 2)}
SAFE_INDICES = [*range(0, EPISODE_COUNT, 2)]


def create_episode(index, failure_steps, has_cause, images=True):
    """Return an episode with its own depth offset, whose length is independent of its onset."""
    rng = np.random.default_rng(index)
    frames = rng.normal(1000 + 20 * rng.random(), 2, (rng.integers(20, 28), 24, 24, 1)).astype(np.float32)
    if index in ONSETS:
        frames[3:, 2:6, 2:6] -= 100 * has_cause
        frames[ONSETS[index] : ONSETS[index] + failure_steps, 10:20, 10:20] += 300
    observations = {"depth": frames, "proprio": rng.normal(size=(len(frames), 2)).astype(np.float32)}
    return Episode(observations, np.zeros((len(frames) - 1, 1)), np.zeros(len(frames), bool))


def compute_features(failure_steps=100, has_cause=True):
    loaders = [partial(create_episode, index, failure_steps, has_cause) for index in range(EPISODE_COUNT)]
    return compute_frame_features(loaders, ["depth"])


@pytest.fixture(scope="module")
def features():
    return compute_features()


def get_steps(estimates):
    return {index: estimate.step for index, estimate in estimates.items()}


@pytest.mark.parametrize("safe_indices", [SAFE_INDICES, []])
def test_onset_is_the_failure_and_not_its_cause(features, safe_indices):
    steps = get_steps(estimate_onsets(features, safe_indices, dict.fromkeys(ONSETS)))
    assert {steps[index] - onset for index, onset in ONSETS.items()} <= {-1, 0}


def test_failure_that_is_over_before_the_end_is_found():
    features = compute_features(failure_steps=3, has_cause=False)
    assert get_steps(estimate_onsets(features, SAFE_INDICES, dict.fromkeys(ONSETS))) == ONSETS


def test_unlabelled_episodes_get_an_outcome_and_an_onset(features):
    estimates = estimate_onsets(features, SAFE_INDICES[:4], {index: ONSETS[index] for index in (1, 3, 5, 7)})
    assert get_steps(estimates) == {index: ONSETS.get(index) for index in range(8, EPISODE_COUNT)}


def test_episodes_of_the_scarce_outcome_are_proposed_first(features):
    estimates = estimate_onsets(features, [0], {index: ONSETS[index] for index in (1, 3, 5, 7, 9)})
    assert max(estimates, key=lambda index: estimates[index].uncertainty) in SAFE_INDICES
    assert min(estimate.uncertainty for estimate in estimates.values()) >= MAX_ACCEPTED_UNCERTAINTY


def test_episode_that_shows_no_failure_fails_at_its_last_step(features):
    estimates = estimate_onsets(features, SAFE_INDICES[1:], dict.fromkeys([0, *ONSETS]))
    assert estimates[0].step == features[0].steps[-1]


def test_gradual_failure_is_estimated_in_the_first_two_of_its_five_steps():
    def create_gradual_episode(index, images=True):
        frames = np.random.default_rng(index).normal(1000, 2, (50, 16, 16, 1)).astype(np.float32)
        if index in ONSETS:
            frames[:, 4:12, 4:12] += 60 * (np.arange(50) - ONSETS[index] - 19).clip(0, 5)[:, None, None, None]
        return Episode({"depth": frames, "proprio": np.zeros((50, 0))}, np.zeros((49, 1)), np.zeros(50, bool))

    features = compute_frame_features([partial(create_gradual_episode, i) for i in range(EPISODE_COUNT)], ["depth"])
    steps = get_steps(estimate_onsets(features, SAFE_INDICES, dict.fromkeys(ONSETS)))
    assert {steps[index] - (onset + 20) for index, onset in ONSETS.items()} <= {0, 1}
