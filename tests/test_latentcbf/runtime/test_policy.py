"""`FilteredPolicy`, with policies whose actions are constant."""

from collections import Counter

import numpy as np
import pytest

from latentcbf import FilteredPolicy
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.runtime.filter import RuntimeFilter
from policies import DiffusionPolicy


class ConstantChunkPolicy:
    def __init__(self, *turn_rates):
        self.turn_rates, self.call_count = turn_rates, 0

    def reset(self):
        pass

    def plan(self, observation, n):
        self.call_count += 1
        return np.stack([np.full((16, 1), turn, np.float32) for turn in np.resize(self.turn_rates, n)])


def test_resample_draws_from_the_policy(dubins_env, load_pretrained):
    chunk_policy = ConstantChunkPolicy(-2.0, 1.9375)
    chunk_policy.act = lambda observation: np.float32([-2])
    policy = FilteredPolicy(chunk_policy, load_pretrained("dubins", mode="resample"), lookahead=False)
    assert policy.act(dubins_env.reset(seed=0, options={"state": [-0.7, 1.0, -0.1]})[0]) == 1.9375


def test_a_safe_first_sample_is_followed_exactly(dubins_env, dubins_filter):
    chunk_policy = ConstantChunkPolicy(0.01, 2.0)
    policy, (observation, _) = (
        FilteredPolicy(chunk_policy, dubins_filter),
        dubins_env.reset(seed=0, options={"state": [0.3, 0, 0]}),
    )
    for _ in range(dubins_filter.checkpoint.lookahead.replan_interval):
        action = policy.act(observation)
        assert action == np.float32(0.01)
        observation, *_ = dubins_env.step(action)
    assert chunk_policy.call_count == 1


def test_an_intervention_discards_the_queued_actions(dubins_env, dubins_filter):
    chunk_policy = ConstantChunkPolicy(0.0)
    policy, (observation, _) = (
        FilteredPolicy(chunk_policy, dubins_filter),
        dubins_env.reset(seed=0, options={"state": [0, 0.65, 0]}),
    )
    for _ in range(3):
        observation, *_ = dubins_env.step(policy.act(observation))
        assert policy.decision.intervened
    assert chunk_policy.call_count == 3


def test_a_policy_without_plan_is_filtered_step_by_step(dubins_env, dubins_filter):
    class StraightPolicy:
        def reset(self):
            pass

        def act(self, observation):
            return np.zeros(1)

    policy, (observation, _) = (
        FilteredPolicy(StraightPolicy(), dubins_filter),
        dubins_env.reset(options={"state": [-1.2, 0.4, 0]}),
    )
    failures = Counter()
    for _ in range(40):
        observation, *_, info = dubins_env.step(policy.act(observation))
        failures[info["failure"]] += 1
    assert failures == {False: 40}


def test_shadow_mode_never_steers_a_policy(collect_episode, dubins_env, dubins_filter, caplog):
    caplog.set_level("WARNING", "latentcbf")
    policy = DiffusionPolicy.load("pretrained:dubins")
    shadowed = FilteredPolicy(policy, RuntimeFilter(dubins_filter.backend, shadow=True))
    unfiltered_episode, shadow_episode = (
        collect_episode(dubins_env, acting_policy, 0, {"state": [-1.2, 0.7, 0]}).episode
        for acting_policy in (policy, shadowed)
    )
    assert np.array_equal(unfiltered_episode.actions, shadow_episode.actions) and "shadow mode, step" in caplog.text


class HistoryPolicy:
    """Records each observation, and raises once if `has_error` is set."""

    def __init__(self, observes_in_act=False):
        self.observes_in_act, self.observations, self.has_error = observes_in_act, [], False

    def reset(self):
        self.observations.clear()

    def observe(self, observation):
        self.observations.append(observation)

    def act(self, observation):
        if self.observes_in_act:
            self.observe(observation)
        return self.plan(observation, 1)[0, 0]

    def plan(self, observation, sample_count):
        if self.has_error:
            self.has_error = False
            raise TimeoutError
        return np.zeros((sample_count, 16, 1), np.float32)


@pytest.mark.parametrize("observes_in_act", [False, True])
@pytest.mark.parametrize(("shadow", "lookahead"), [(False, True), (False, False), (True, True)])
def test_the_policy_observes_each_frame_once(dubins_env, dubins_filter, shadow, lookahead, observes_in_act):
    policy, (observation, _) = HistoryPolicy(observes_in_act), dubins_env.reset(seed=0)
    filtered_policy = FilteredPolicy(policy, RuntimeFilter(dubins_filter.backend, shadow=shadow), lookahead)
    for _ in range(5):
        observation, *_ = dubins_env.step(filtered_policy.act(observation))
    assert len(policy.observations) == 5 and "observe" not in vars(policy)


@pytest.mark.parametrize("lookahead", [False, True])
def test_a_retry_after_a_policy_error_equals_an_uninterrupted_step(dubins_env, dubins_filter, lookahead):
    observation, _ = dubins_env.reset(seed=0)
    safety_filter = RuntimeFilter(dubins_filter.backend, clock=lambda: 0)
    reference, retried = (FilteredPolicy(HistoryPolicy(), safety_filter.copy(), lookahead) for _ in range(2))
    retried.policy.has_error = True
    with pytest.raises(TimeoutError):
        retried.act(observation, timestamp=0)
    for filtered_policy in (reference, retried):
        filtered_policy.act(dict(observation), timestamp=0)
    assert retried.decision == reference.decision and len(retried.policy.observations) == 1


def test_a_decay_given_to_load_applies_under_lookahead():
    checkpoint = FilterCheckpoint.load("pretrained:dubins").override_keys({"decay": 0.99})
    assert checkpoint.config.decay == checkpoint.lookahead.decay == 0.99
