"""Intervals and summary metrics."""

import numpy as np
import pytest

from pipelines.evaluation.metrics import compute_pooled_mean, compute_wilson_interval, summarize_results
from pipelines.evaluation.results import EpisodeResult


def build_result(outcome, executed, nominal):
    actions, zeros = np.array([executed, nominal], float)[..., None], np.zeros(1)
    return EpisodeResult(outcome, "", *actions, *[zeros] * 7)


def test_wilson_intervals_match_the_tables():
    assert compute_wilson_interval(0, 100) == pytest.approx([0, 0.037], abs=1e-3)
    assert compute_wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)


def test_the_interval_of_a_mean_covers_it_when_steps_are_correlated():
    rng = np.random.default_rng(0)
    intervals = [compute_pooled_mean([np.full(20, rng.normal(5)) for _ in range(100)])[1] for _ in range(300)]
    assert np.mean([low < 5 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.04)


def test_metrics_of_a_worked_example():
    results = [build_result("success", [0, 1, 1], [0, 0, 1]), build_result("stall", [2, 2], [-1, 2])]
    metrics = summarize_results(results, [build_result("success", [0], [0])] * 2)
    expected = {"fail": 0, "stall": 0.5, "success": 0.5, "successes_kept": 0.5, "override": 2, "override_all": 0.8}
    expected |= {"intervention_rate": 0.4, "action_change": 1 / 3, "episodes": 2}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
