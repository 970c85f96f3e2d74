"""The state is (x, goal), x′ = x + a / 10, and x > 1 fails. The policy's action is always 1.

Half of the episodes complete at x = 0.72. The others have no goal, and fail. A filter keeps x ≤ 1 − ε.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from latentcbf.config import FilterConfig, OperatingPoint, Thresholds, select_operating_point
from latentcbf.control.step import FilterStep
from latentcbf.training.prevention import PreventionEstimator, select_from_curves
from latentcbf.training.statistics import compute_failure_bound
from latentcbf.training.threshold_search import Candidate

EPISODE_COUNT, LENGTH = 20, 12
EPISODE_INDICES = torch.arange(EPISODE_COUNT)


def integrate(z, action):
    return z + F.pad(action / 10, (0, 1))


@pytest.fixture
def make_step(make_known_model, make_known_safety_model):
    safety_model = make_known_safety_model(make_known_model(integrate, state_size=2), lambda z: 1 - z[..., 0])
    return lambda threshold: FilterStep(safety_model, Thresholds(threshold, 0.05, 1, 0, 0), FilterConfig("cbf", 0.0, 0))


@pytest.fixture
def estimator(make_known_model, make_dataset):
    dynamics, has_goal = make_known_model(integrate, state_size=2).dynamics, EPISODE_INDICES % 2 == 0
    del dynamics.failure
    dynamics.failure = lambda z: z[:, :1] - 1
    starts = torch.where(has_goal[:, None], torch.tensor([-0.35, 0.72]), torch.tensor([0.35, 9]))
    states = starts[:, None] + F.pad(torch.arange(LENGTH)[:, None] / 10, (0, 1))
    data = make_dataset(states, torch.ones(EPISODE_COUNT, LENGTH, 1), states[..., 0] > 1, success=has_goal)
    model = SimpleNamespace(dynamics=dynamics, predict_action=lambda features, indices: torch.ones(len(features), 1))
    outcomes = SimpleNamespace(predict_completion=lambda z: (z[:, 0] > z[:, 1]).float())
    return PreventionEstimator(model, outcomes, data, torch.ones(EPISODE_COUNT, 1))


def test_the_curve_has_the_known_rates_and_bounds(estimator, make_step):
    thresholds = [-0.3, 0.05, 0.2, 0.5]
    curve = estimator.estimate_curve(make_step(0), EPISODE_INDICES, thresholds)
    assert [(point.threshold, point.episode_count) for point in curve] == [(x, EPISODE_COUNT) for x in thresholds]
    assert [point.failure_rate for point in curve] == [0.5, 0, 0, 0]
    assert [point.success_rate for point in curve] == [0.5, 0.5, 0.5, 0]
    assert [point.risk for point in curve] == [compute_failure_bound(count, EPISODE_COUNT) for count in (10, 0, 0, 0)]


def test_the_summary_reports_a_model_that_misses_recorded_failures(estimator, make_step):
    summary = estimator.estimate_prevention(make_step(0.1), EPISODE_INDICES)
    assert (summary["failure_rate"], summary["success_rate"], summary["problems"]) == (0, 0.5, [])
    assert summary["unfiltered_failure_rate"] == summary["imagined_unfiltered_failure_rate"] == 0.5
    estimator.model.dynamics.failure = lambda z: z[:, :1] - 99
    (problem,) = estimator.estimate_prevention(make_step(0.1), EPISODE_INDICES)["problems"]
    assert "0% of their 10 failures" in problem


def test_the_estimate_is_rejected_where_holding_position_does_not_prevent_failure(estimator, make_step):
    estimator.model.dynamics.step = lambda z, action: z + F.pad((action + 0.5) / 15, (0, 1))  # a constant drift
    problems = estimator.estimate_prevention(make_step(0.1), EPISODE_INDICES)["problems"]
    assert any("relies on active control" in problem for problem in problems)


def make_curves(*rates):
    """Each of `rates` lists (failure rate, success rate) at the thresholds 0, 1, …, for hold_steps 4 and then 2."""
    return {
        Candidate((), hold_steps, 0.8, 0): [
            OperatingPoint(threshold, 100, failure, success, compute_failure_bound(100 * failure, 100))
            for threshold, (failure, success) in enumerate(points)
        ]
        for hold_steps, points in zip((4, 2), rates, strict=True)
    }


@pytest.mark.parametrize(
    ("conservative", "other", "expected"),
    [
        ([(0, 1), (0, 0.9), (0, 0.5)], [(0, 1), (0, 0.91)], (4, 1)),  # the highest threshold that keeps the success
        ([(0.5, 0.5), (0, 1), (0.1, 0.9)], [(0.5, 0.5)] * 2, (4, 1)),  # but not one that fails more often
        ([(0, 0.2)] * 2, [(0, 0.9)] * 2, (2, 1)),  # the conservative setting loses too much success
    ],
)
def test_the_setting_that_is_selected_from_curves_is_loaded_at_the_same_risk(conservative, other, expected):
    selected, curve = select_from_curves(make_curves(conservative, other), 0.05, lambda candidate: 1)
    assert (selected.hold_steps, selected.threshold) == expected
    assert select_operating_point(curve, 0.05).threshold == selected.threshold


def test_the_best_setting_is_selected_if_none_meets_the_risk():
    selected, curve = select_from_curves(
        make_curves([(0.6, 0.4)] * 2, [(0.1, 0.8)] * 2 + [(0.1, 0.2)]), 0.05, lambda candidate: 1
    )
    assert (selected.hold_steps, selected.threshold) == (2, 1) and all(point.risk > 0.05 for point in curve)


def test_with_steering_a_setting_that_rejects_many_safe_actions_is_excluded():
    curves = make_curves([(0, 1)] * 3, [(0, 1)] * 3)
    curves = {candidate._replace(steering_strengths=(1, 1)): curve for candidate, curve in curves.items()}
    selected, _ = select_from_curves(curves, 0.05, lambda candidate: 0.2 + 0.08 * candidate.threshold)
    assert (selected.hold_steps, selected.threshold) == (4, 1)
