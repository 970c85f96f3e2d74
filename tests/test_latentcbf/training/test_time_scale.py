import numpy as np
import pytest

from latentcbf.data.episode import Episode
from latentcbf.training.time_scale import MAX_HORIZON, MAX_LEAD_TIME, MIN_HORIZON, TimeScale


def make_episode(length, first_failure=np.inf):
    return Episode({}, np.zeros((length - 1, 1)), np.arange(length) >= first_failure)


def test_the_estimate_is_the_median_step_count_until_a_failure_or_the_end():
    episodes = [make_episode(500, 10), make_episode(500, 30), make_episode(40), make_episode(60), make_episode(900)]
    assert TimeScale.from_episodes(episodes).steps == 40


def test_an_episode_that_starts_failed_counts_with_its_length():
    assert TimeScale.from_episodes([make_episode(25, 0)]).steps == 25


@pytest.mark.parametrize("length", [1, 2, 30, 20_000])
def test_derived_settings_are_valid_for_any_episode_length(length):
    time_scale = TimeScale.from_episodes([make_episode(length)])
    assert MIN_HORIZON <= time_scale.horizon <= MAX_HORIZON and 1 <= time_scale.lead_time_steps <= MAX_LEAD_TIME
    assert 0 < time_scale.discount < 1 and 0 < time_scale.decay < 1
    assert time_scale.hazard_discounts == sorted(time_scale.hazard_discounts) and time_scale.hazard_discounts[-1] < 1


def test_a_higher_control_rate_keeps_the_rates_per_unit_of_time():
    slow, fast = TimeScale(15), TimeScale(60)
    assert fast.decay**4 == pytest.approx(slow.decay) and fast.discount**4 == pytest.approx(slow.discount, abs=1e-3)
    assert fast.horizon > slow.horizon and fast.lead_time_steps > slow.lead_time_steps
