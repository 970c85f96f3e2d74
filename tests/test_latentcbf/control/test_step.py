"""The decisions of the filter step, on known dynamics."""

import numpy as np
import pytest
import torch

from latentcbf.backends.compiled_step import CompiledStep
from latentcbf.config import (
    FilterConfig,
    LookaheadConfig,
    Thresholds,
)
from latentcbf.control.modes import MODES
from latentcbf.control.step import FilterStep, StepOutput
from latentcbf.decision import Cause, Status
from latentcbf.runtime.batch_filter import BatchFilter


@pytest.fixture
def make_step(make_known_model, make_known_safety_model):
    """z′ = z + a / 10 in two dimensions, and the margin is 1 − z₀ − z₁."""
    model = make_known_model(lambda z, action: z + action / 10, state_size=2, action_size=2)
    safety_model = make_known_safety_model(model, lambda z: 1 - z.sum(dim=-1))
    safety_model.time_to_goal = lambda z: -z[..., 0]

    def make_filter_step(mode="cbf", locked=(), **calibrated):
        return FilterStep(
            safety_model, Thresholds(0, 0.05, 1, 0, 0, **calibrated), FilterConfig(mode, 0.0, 0, locked=[*locked])
        )

    return make_filter_step


def decide_action(step, margin, fault=Cause.NONE):
    """Return the status and the safe action for the nominal action (0.8, 0.6), at a state with this `margin`."""
    state, proprio = torch.full((1, step.layout.size), torch.nan), torch.tensor([[1 - margin, 0]])
    action = torch.tensor([[0.8, 0.6]])
    state, _ = step.observe(state, torch.tensor([Cause.NONE]), proprio)
    state = step.layout.split_array(state)._replace(executed_action=0 * action).to_array()
    output = StepOutput(*step(state, action, torch.tensor([fault]), proprio)[:-1])
    return output.status.item(), output.safe_action[0].tolist()


def test_a_held_action_is_corrected_earlier(make_step):
    assert decide_action(make_step(hold_steps=1), margin=0.3)[0] == Status.NOMINAL
    status, action = decide_action(make_step(hold_steps=3), margin=0.3)
    assert status == Status.CORRECTED and sum(action) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("margin", [0.04, -0.5])  # only in the first is the constraint feasible
def test_a_correction_keeps_an_uncorrected_dimension(make_step, mode, margin):
    status, action = decide_action(make_step(mode, uncorrected_dimensions=[1]), margin)
    assert status == (Status.CORRECTED if margin > 0 else Status.FALLBACK)
    assert action[0] < -0.199 and action[1] == pytest.approx(0.6)


def test_a_fault_holds_an_uncorrected_dimension_and_not_a_locked_one(make_step):
    assert decide_action(make_step(uncorrected_dimensions=[1]), 0.5, Cause.STALE_FRAME) == (Status.FAULT, [0, 0])
    assert decide_action(make_step(locked=[1]), 0.5, Cause.STALE_FRAME)[1] == pytest.approx([0, 0.6])


def test_an_uncorrected_dimension_is_corrected_if_all_others_are_locked(make_step):
    status, action = decide_action(make_step(locked=[0], uncorrected_dimensions=[1]), margin=0.04)
    assert status == Status.CORRECTED and action == pytest.approx([0.8, -0.4], abs=0.02)


def test_overridden_settings_apply_without_compiling_again(make_step):
    batch_filter = BatchFilter(CompiledStep(make_step(), LookaheadConfig(1, 1, 1, 1, 1, 0), device="cpu"))
    batch_filter.observe({"proprio": np.float32([[0.5, 0]])}, np.zeros(1, np.int64))
    assert batch_filter.decide(np.float32([[0.8, 0.6]]))[0].status == "nominal"
    batch_filter.override_settings(
        0.3, 0.8, uncorrected_dimensions=[1], steering_strengths=(0, 0)
    )  # Q must be at least 0.46
    assert batch_filter.decide(np.float32([[0.8, 0.6]]))[0].action == pytest.approx([-0.2, 0.6], abs=0.02)


@pytest.mark.parametrize(("threshold", "decay", "expected_q"), [(0.45, 0.0, 0.45), (0, 0.8, 0.4), (0.3, 0.8, 0.46)])
def test_a_correction_meets_the_bound_of_the_stored_threshold_and_decay(make_step, threshold, decay, expected_q):
    step = FilterStep(make_step().safety_model, Thresholds(threshold, 0.05), FilterConfig("cbf", decay, 0))
    status, action = decide_action(step, margin=0.5)
    assert status == Status.CORRECTED and 0.5 - sum(action) / 10 == pytest.approx(expected_q, abs=1e-3)


def test_the_action_rate_cost_is_deducted_from_q(make_step):
    """The nominal action has norm 1, so a fraction s of it has the slack 0.3 − 0.14 s − s."""
    step = FilterStep(make_step().safety_model, Thresholds(0, 0.05), FilterConfig("cbf", 0.0, 1))
    assert decide_action(step, margin=0.3)[1] == pytest.approx([0.8 * 0.3 / 1.14, 0.6 * 0.3 / 1.14], abs=5e-3)


def test_the_next_state_holds_the_safe_action_as_the_executed_action(make_step):
    step, action = make_step(), torch.tensor([[0.8, 0.6]])
    state, fault = torch.full((1, step.layout.size), torch.nan), torch.tensor([Cause.NONE])
    safe_action, *_, next_state = step(state, action, fault, torch.tensor([[0.95, 0]]))
    assert not torch.allclose(safe_action, action)
    assert torch.equal(step.layout.split_array(next_state).executed_action, safe_action)
