"""The records of an evaluation episode."""

from types import SimpleNamespace

import numpy as np

from latentcbf import FilteredPolicy
from pipelines.evaluation.runner import InstrumentedPolicy


def test_lookahead_records_the_value_of_the_unsteered_action_and_changes_no_action(
    collect_episode, dubins_env, dubins_filter
):
    options, policy = {"state": [-1.2, 0.65, 0]}, SimpleNamespace(reset=lambda: None)
    policy.plan = lambda observation, count: np.zeros((count, 16, 1))  # straight at the upper obstacle
    instrumented_policy = InstrumentedPolicy(policy, dubins_filter.copy(), "lookahead")
    episode = collect_episode(dubins_env, instrumented_policy, 0, options, 12).episode
    expected = collect_episode(dubins_env, FilteredPolicy(policy, dubins_filter.copy()), 0, options, 12).episode
    np.testing.assert_array_equal(episode.actions, expected.actions)

    steered_count = 0
    for t, entry in enumerate(instrumented_policy.entries):
        observation = {key: array[t] for key, array in episode.observations.items()}
        decision = dubins_filter(observation, [0], executed=episode.actions[t - 1] if t else None)
        assert entry["proposed"] == 0 and entry["proposed_value"] == decision.proposed_value
        steered_count += "steered_value" in entry
    assert steered_count
