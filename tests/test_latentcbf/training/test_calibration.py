"""Calibrated quantities, and the validation of trained networks."""

import pytest
import torch

from latentcbf.config import (
    DriftLimits,
)
from latentcbf.errors import TrainingValidationError
from latentcbf.training.calibration import (
    compute_conformal_quantile,
    compute_min_conformal_count,
    compute_warning_scores,
    increase_alarm_level,
)
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.validation import check_critic, check_margin


def test_the_conformal_quantile_covers_a_new_score_at_the_stated_rate():
    scores = torch.randn(4000, 40)
    is_exceeded = torch.tensor([row[-1] > compute_conformal_quantile(row[:-1], risk=0.1) for row in scores])
    assert is_exceeded.float().mean() == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize(("risk", "min_count"), [(0.05, 19), (0.01, 99)])
def test_the_conformal_quantile_of_too_few_scores_is_the_largest(risk, min_count):
    assert compute_min_conformal_count(risk) == min_count
    for count in (1, min_count - 1, min_count):
        assert compute_conformal_quantile(torch.arange(count), risk) == count - 1
    assert compute_conformal_quantile(torch.arange(2 * min_count + 1), risk) == 2 * min_count - 1


def test_a_warning_score_is_the_lowest_value_until_the_lead_time():
    values = [torch.tensor([5.0, 3, 4, 1, 0])] * 3
    failures = [torch.arange(5) >= onset for onset in (4, 1, 9)]  # in time; too early; never
    assert compute_warning_scores(values, failures, lead_time_steps=2).tolist() == [3]


def test_the_error_for_an_uninformative_network_names_a_setting():
    failure = torch.arange(1000) < 300
    check_margin(0.5 - failure.float(), failure)
    with pytest.raises(TrainingValidationError, match=r"margin collapsed.*margin\.loss\.slope"):
        check_margin(torch.full((1000,), 0.3), failure)
    with pytest.raises(TrainingValidationError, match=r"balanced accuracy.*must be at least 75%"):
        check_margin(torch.randn(1000), failure)
    with pytest.raises(TrainingValidationError, match=r"critic collapsed.*discount"):
        check_critic(torch.full((1000,), torch.nan))


def test_the_alarm_level_covers_nominal_and_exploration_episodes():
    """300 episodes of 20 steps: in one of the policy's 20, or in ten of the rest, the error is e⁴."""
    time, zeros = torch.arange(20).repeat(300), torch.zeros(6000)
    episode = torch.arange(300).repeat_interleave(20)
    data = FeatureDataset(*[zeros] * 5, time, 19 - time, episode < 20)
    limits = DriftLimits(baseline_log_error=0.0, alarm_level=2.0, median_safe_value=1.0)
    assert increase_alarm_level(limits, data, zeros.exp()) == limits
    for has_high_error in (episode < 1, episode >= 290):
        assert increase_alarm_level(limits, data, (4.0 * has_high_error).exp()).alarm_level > 4
