"""Step-wise steering and `filter_chunk`, on known dynamics and a known nominal Q."""

import numpy as np
import pytest
import torch

from latentcbf import SafetyFilter
from latentcbf.config import FilterConfig, LookaheadConfig, Thresholds
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.models.steering import SteeringModel
from latentcbf.runtime.chunk_filter import smooth_corrections
from latentcbf.training.threshold_search import CLONE_STEERING, OFFSET_STEERING


class KnownSteeringModel(SteeringModel):
    """Q is 1 for a₁ ≤ 0, and falls to 0 at a₁ = 0.5 `slope`⁻¹. Successful episodes take (0.1, −0.3)."""

    def __init__(self, slope):
        super().__init__(2, 2, 1)
        self.slope, self.threshold, self.is_steered = slope, torch.tensor(0.8), torch.tensor([False, True])

    def compute_q(self, z, actions):
        return (1 - 2 * self.slope * actions[..., 1]).clamp(0, 1) if self.slope else 0 * actions[..., 1]

    def predict_successful_action(self, z):
        return 0 * z + torch.tensor([0.1, -0.3])


@pytest.fixture
def make_filter(make_known_model, make_known_safety_model):
    """z′ = z + a / 10 in two dimensions, and the margin is 1 − z₀."""

    def make_safety_filter(strengths=OFFSET_STEERING, slope=1, mode="cbf", decay=0.0, **settings):
        model = make_known_model(lambda z, action: z + action / 10, state_size=2, action_size=2)
        safety_model = make_known_safety_model(model, lambda z: 1 - z[..., 0])
        safety_model.steering = KnownSteeringModel(slope)
        thresholds, config = Thresholds(0, 0.05, steering_strengths=strengths), FilterConfig(mode, decay, 0, **settings)
        return SafetyFilter(
            FilterCheckpoint(safety_model, thresholds, config, LookaheadConfig(1, 1, 1, 1, 1, 0)), "cpu"
        )

    return make_safety_filter


def observe_position(x=0.0, y=0.0):
    return {"proprio": np.float32([x, y])}


def test_steering_takes_the_smallest_offset_that_restores_q_and_yields_to_the_hard_constraint(make_filter):
    safety_filter = make_filter()
    kept, steered = (safety_filter(observe_position(), [0.8, y]) for y in (0.05, 0.45))
    assert (kept.status, kept.active_constraint, kept.action.tolist()) == ("nominal", None, pytest.approx([0.8, 0.05]))
    assert (steered.status, steered.active_constraint) == ("corrected", "nominal")
    assert steered.action == pytest.approx([0.8, 0.075])  # halfway to the clone

    both = safety_filter(observe_position(0.96), [0.8, 0.45])
    assert both.active_constraint == "avoid" and both.action == pytest.approx([0.4, 0.0375], abs=0.01)
    assert (both.threshold, both.proposed_value, both.action_value) == pytest.approx((0, -0.04, 0), abs=1e-3)

    fault = safety_filter(observe_position(np.nan), [0.8, 0.45])
    assert fault.active_constraint == "fault" and fault.action.tolist() == [0, 0]
    safety_filter.reset()
    assert safety_filter(observe_position(), [1.5, 0]).active_constraint == "action_limits"


@pytest.mark.parametrize(("strengths", "expected"), [(OFFSET_STEERING, 0.6), (CLONE_STEERING, -0.3)])
def test_only_the_clone_helps_where_no_offset_raises_q(make_filter, strengths, expected):
    assert make_filter(strengths, slope=0)(observe_position(), [0.8, 0.6]).action == pytest.approx([0.8, expected])


@pytest.mark.parametrize("settings", [{"steering": False}, {"locked": [1]}, {"mode": "switch"}])
def test_settings_that_exclude_steering(make_filter, settings):
    assert make_filter(CLONE_STEERING, **settings)(observe_position(), [0.8, 0.45]).status == "nominal"


def test_a_chunk_is_changed_only_as_far_as_the_barrier_requires(make_filter):
    safety_filter, chunk = make_filter(), np.tile(np.float32([0.8, 0]), (12, 1))
    safe = safety_filter.filter_chunk(observe_position(), chunk)
    assert not safe.intervened and safe.status == "nominal" and np.array_equal(safe.actions, chunk)

    safety_filter.reset()
    result = safety_filter.filter_chunk(observe_position(0.5), chunk)
    assert result.actions.shape == chunk.shape and (result.status, result.active_constraint) == ("corrected", "avoid")
    assert 0.5 + result.actions[:, 0].sum() / 10 == pytest.approx(1, abs=0.01)
    assert (0.5 + result.actions[:, 0].cumsum() / 10).max() <= 1 + 1e-5
    assert np.array_equal(result.actions[:3], chunk[:3])
    assert abs(np.diff(result.actions[:, 0])).max() < 0.4  # the step-wise filter brakes from 0.8 to 0.2 at once

    safety_filter.reset()
    steered = safety_filter.filter_chunk(observe_position(-1), chunk + np.float32([0, 0.45]))
    assert steered.active_constraint == "nominal" and steered.actions[:, 1] == pytest.approx(0.075, abs=1e-5)


def test_the_state_follows_the_executed_part_of_a_chunk(make_filter):
    """An invalid observation is replaced by the prediction, whose margin shows which actions were counted."""
    safety_filter, chunk, invalid = make_filter(), np.tile(np.float32([0.5, 0]), (6, 1)), observe_position(np.nan)

    def predict_margin(observed_step_count=0, **arguments):
        safety_filter.reset()
        safety_filter.filter_chunk(observe_position(), chunk)
        for _ in range(observed_step_count):
            safety_filter.observe(invalid)
        result = safety_filter.filter_chunk(invalid, chunk, **arguments)
        assert (result.status, result.cause) == ("fault", "non-finite observation") and not result.actions.any()
        return result.decisions[0].margin

    assert predict_margin() == pytest.approx(0.7)
    assert predict_margin(executed=chunk[:2]) == pytest.approx(0.9)
    assert predict_margin(observed_step_count=2) == pytest.approx(0.85)
    for invalid_chunk in (chunk[0], chunk[:0], chunk.T):
        with pytest.raises(ValueError, match=r"chunk must have shape \(horizon, 2\)"):
            safety_filter.filter_chunk(observe_position(), invalid_chunk)


@pytest.mark.parametrize("length", [1, 2, 3, 16])
def test_smoothing_keeps_the_total_correction(length):
    corrections = np.random.default_rng(length).normal(size=(length, 3))
    assert smooth_corrections(corrections).sum(axis=0) == pytest.approx(corrections.sum(axis=0))
