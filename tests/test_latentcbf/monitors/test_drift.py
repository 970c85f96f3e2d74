"""The drift monitor, on synthetic errors and under shifts of the simulators."""

from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from latentcbf import FilteredPolicy, SafetyFilter
from latentcbf.config import (
    DriftLimits,
)
from latentcbf.monitors import drift
from latentcbf.runtime.filter import RuntimeFilter
from policies import DiffusionPolicy

LIMITS = DriftLimits(baseline_log_error=0, alarm_level=2, median_safe_value=0.5)
NORMAL_ERRORS, HIGH_ERRORS = torch.ones(30), torch.full((30,), 100.0)
FORMAT_3 = Path(__file__).parents[2] / "fixtures" / "format-3"


def run_drift_monitor(errors, previous_states=None, unpredicted_failure=False):
    """Return the monitor's state at each step of an episode, which may follow the episode with `previous_states`."""
    state = torch.full((1, sum(drift.COLUMN_COUNTS)), torch.nan)
    if previous_states is not None:
        state[:, -drift.PERSISTENT_COLUMN_COUNT :] = previous_states[-1, -drift.PERSISTENT_COLUMN_COUNT :]
    failure = torch.tensor([[unpredicted_failure]])
    return torch.cat([state := drift.update_drift_state(LIMITS, state, error[None, None], failure) for error in errors])


def compute_initial_tightenings(episodes):
    state = None
    return drift.compute_tightening(
        torch.stack([(state := run_drift_monitor(e, state, failed))[0] for e, failed in episodes])
    )


def test_the_level_converges_to_the_median_error_and_ignores_outliers():
    errors = (0.5 + 0.3 * torch.randn(2000)).exp()
    errors[::50], errors[7::25] = 1e6, torch.nan
    state = drift.DriftState.from_columns(run_drift_monitor(errors)[200:])
    assert state.level.mean() == pytest.approx(0.5, abs=0.05) and state.alarm.max() == 0


def test_a_rising_error_raises_an_early_alarm_that_then_decays():
    rising = torch.linspace(0, 3, 100)
    tightening = drift.compute_tightening(run_drift_monitor(torch.cat([rising, torch.zeros(300)]).exp()))
    assert rising[(tightening.drift_level > 0).int().argmax()] < LIMITS.alarm_level - 0.2
    assert tightening.increase_decay(0.5, 0.9)[[0, 100, -1], 0].tolist() == pytest.approx([0.5, 0.9, 0.5])
    assert tightening.increase_decay(0.95, 0.9).eq(0.95).all()


def test_only_an_unexpected_alarm_increases_the_threshold():
    first = run_drift_monitor(HIGH_ERRORS)
    increase = drift.compute_tightening(first).threshold_increase
    assert increase.max() > 0.8 and increase[-1] == 0
    assert (
        drift.compute_tightening(
            run_drift_monitor(HIGH_ERRORS, run_drift_monitor(HIGH_ERRORS, first))
        ).threshold_increase.max()
        == 0
    )


def test_two_episodes_with_alarms_persist_until_two_without():
    episodes = [
        HIGH_ERRORS,
        NORMAL_ERRORS,
        HIGH_ERRORS,
        HIGH_ERRORS,
        HIGH_ERRORS,
        NORMAL_ERRORS,
        NORMAL_ERRORS,
        NORMAL_ERRORS,
    ]
    decay_increase = compute_initial_tightenings((errors, False) for errors in episodes).decay_increase
    assert decay_increase[:, 0].tolist() == [0, 0, 0, 0, 1, 1, 1, 0]


def test_unpredicted_failures_increase_the_threshold_and_decay_slowly():
    tightening = compute_initial_tightenings((NORMAL_ERRORS[:2], index < 5) for index in range(90))
    assert tightening.threshold_increase[:6, 0].tolist() == pytest.approx([0, 0, 0.3, 0.6, 0.6, 0.6])
    assert tightening.threshold_increase[45] == pytest.approx(0.3, abs=1e-3) and tightening.drift_level[-1] == 0


def test_unpredicted_spills_tighten_later_episodes_except_in_shadow_mode(collect_episode):
    """The monitor requires a margin that detects these spills, as that of the stored filter does."""
    env, safety_filter = gym.make("latentcbf/BagLift-v0", friction=0.35), SafetyFilter.load(FORMAT_3 / "bag")
    filtered = FilteredPolicy(DiffusionPolicy.load("pretrained:bag"), safety_filter, lookahead=False)
    episodes = [collect_episode(env, filtered, seed, None, 45).episode for seed in range(12)]
    shadow = RuntimeFilter(safety_filter.backend, shadow=True)
    for episode in episodes:
        shadow.reset()
        for t, action in enumerate(episode.actions):
            shadow({key: array[t] for key, array in episode.observations.items()}, action)
    for tested_filter in (safety_filter, shadow):
        tested_filter.reset()
        assert (tested_filter(env.reset(seed=0)[0], np.zeros(7)).drift > 0) == (tested_filter is safety_filter)


@pytest.fixture
def count_outcomes(collect_episode):
    """Return a function that gives the outcome counts under a shift, and whether drift is reported after `reset`."""

    def run_episodes(safety_filter, **shift):
        env = gym.make("latentcbf/Dubins-v0", **shift)
        filtered = FilteredPolicy(DiffusionPolicy.load("pretrained:dubins"), safety_filter, lookahead=False)
        counts = Counter(collect_episode(env, filtered, seed, None, 100).outcome for seed in range(24))
        filtered.reset()
        filtered.act(env.reset()[0])
        return counts, filtered.decision.drift > 0

    return run_episodes


def test_the_monitor_halves_the_failures_under_a_speed_shift(count_outcomes):
    baseline, is_persistent = count_outcomes(SafetyFilter.load(FORMAT_3 / "dubins", drift="none"), speed=1.25)
    assert baseline["fail"] >= 4 and not is_persistent
    for setting in ("episode", "lasting"):
        counts, is_persistent = count_outcomes(SafetyFilter.load(FORMAT_3 / "dubins", drift=setting), speed=1.25)
        assert counts["fail"] <= baseline["fail"] / 2 and counts["success"] >= 12
        assert is_persistent == (setting == "lasting")


def test_the_pretrained_filter_adapts_to_a_steering_shift_with_no_alarm(count_outcomes, load_pretrained):
    fixed_filter, adaptive_filter = load_pretrained("dubins", drift="none"), load_pretrained("dubins")
    baseline, _ = count_outcomes(fixed_filter, steering=0.7)
    counts, is_persistent = count_outcomes(adaptive_filter, steering=0.7)
    assert baseline["fail"] >= 3 and fixed_filter.dynamics_gains == (1, 1)
    assert counts["fail"] <= 1 and counts["success"] >= 20 and not is_persistent
    assert adaptive_filter.dynamics_gains == pytest.approx((1, 0.7), abs=0.1)
    count_outcomes(adaptive_filter)
    assert adaptive_filter.dynamics_gains == (1, 1)


def test_a_shift_outside_the_range_of_the_gains_raises_an_alarm(count_outcomes, load_pretrained):
    assert count_outcomes(load_pretrained("dubins"), steering=0.15)[1]
