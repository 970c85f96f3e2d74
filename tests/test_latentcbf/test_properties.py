"""Invariants under random and non-finite inputs, on random networks with every kind of action dimension."""

import numpy as np
import pytest
import torch

from latentcbf import SafetyFilter
from latentcbf.config import (
    FilterConfig,
    LookaheadConfig,
    Thresholds,
)
from latentcbf.control.modes import MODES
from latentcbf.data.episode import downscale_frames
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.models.critic import Critic, ValueNetwork
from latentcbf.models.margin import Margin
from latentcbf.models.safety_model import SafetyModel
from latentcbf.models.time_to_goal import TimeToGoal
from world_model.dynamics.config import DynamicsConfig
from world_model.encoder.model import EncoderConfig, ObservationEncoder
from world_model.model import WorldModel
from world_model.spec import RobotSpec

VELOCITY, TARGET, GRIPPER, LOCKED, CONSTANT = range(5)
LOW, HIGH = np.float32([[-0.2, 100, 0, -1, 3], [0.6, 400, 0.08, 1, 3]])
SPEC = RobotSpec({"cam": [45, 70]}, 2, LOW.tolist(), HIGH.tolist(), [GRIPPER], [TARGET], [20.0], [[50, 0, 250]], 32)


def make_random_filter(mode="cbf"):
    encoder = ObservationEncoder(EncoderConfig(16, 4, 3, 2, 5, 6, 8), SPEC)
    model = WorldModel.from_encoder(encoder, DynamicsConfig(8, 32, 4, 4, 0))
    margin, critic = Margin(model.feature_size, 16), Critic(model.latent_size, 16, SPEC.action_size)
    safety_model = (
        SafetyModel(model, margin, critic, ValueNetwork(model.latent_size, 16), TimeToGoal(model.feature_size, 8))
        .eval()
        .requires_grad_(False)
    )
    model.dynamics.predictor.embed[0].weight[:, -SPEC.action_size :] *= 30  # so that Q depends on the action
    threshold = (
        safety_model.compute_value(
            model.dynamics.create_initial_latent(model.encoder(stack_observations(sample_observations(99))))
        )
        .median()
        .item()
    )
    config = FilterConfig(mode, 0.7, 0.001, [1, 2, 1, 1, 1], [LOCKED])
    return SafetyFilter(
        FilterCheckpoint(safety_model, Thresholds(threshold, 0.05, 1, 19, 0), config, LookaheadConfig(1, 1, 1, 1, 1, 0))
    )


def sample_observations(count, rng=None):
    rng = rng or np.random.default_rng(0)
    frames, proprio = rng.integers(256, size=(count, 45, 70, 3), dtype=np.uint8), rng.normal(size=(count, 2))
    return [{"cam": frame, "proprio": row.astype(np.float32)} for frame, row in zip(frames, proprio, strict=True)]


def stack_observations(steps):
    return {key: torch.tensor(np.stack([step[key] for step in steps])) for key in steps[0]}


@pytest.mark.parametrize("mode", MODES)
def test_every_decision_satisfies_the_invariants(mode):
    safety_filter, rng, statuses = make_random_filter(mode), np.random.default_rng(1), set()
    step, previous_output = safety_filter.step, None
    for observation in sample_observations(500, rng):
        if rng.random() < 0.1:
            safety_filter.reset()
            previous_output = None
        action = rng.uniform(LOW - 0.02 * (HIGH - LOW), HIGH).astype(np.float32)
        action[TARGET] = (
            50 * observation["proprio"][0] + 250 if previous_output is None else previous_output[TARGET]
        ) + rng.normal(0, 12)
        if is_nonfinite := rng.random() < 0.15:
            observation["cam"] = observation["cam"].astype(np.float32)
            array = [action, observation["proprio"], observation["cam"]][rng.integers(3)]
            array.flat[rng.integers(array.size)] = rng.choice([np.nan, np.inf, -np.inf])
        decision = safety_filter(observation, action)
        output = decision.action
        statuses.add(decision.status)

        assert (decision.status == "fault") == is_nonfinite
        assert (output >= LOW).all() and (output <= HIGH).all() and np.isfinite([decision.value, decision.margin]).all()
        assert previous_output is None or abs(output[TARGET] - previous_output[TARGET]) <= 20.001
        assert output[LOCKED] == np.clip(action[LOCKED], -1, 1) or not np.isfinite(action[LOCKED])
        if not is_nonfinite:
            state = step.layout.split_array(torch.tensor(safety_filter.batch_filter.state))
            previous_action = step.normalizer.clip(state.previous_action.nan_to_num())
            nominal = step.normalizer.normalize(torch.tensor(action)[None], previous_action)
            problem, _ = step.build_problem(
                state,
                nominal,
                nominal,
                previous_action,
                torch.tensor(safety_filter.batch_filter.default_inputs["samples"]),
                step.get_settings(),
            )
            slack = problem.compute_slack(problem.nominal[:, None])
            is_within_limits = step.normalizer.is_within_limits(torch.tensor(action)[None], previous_action).item()
            assert (decision.status == "nominal") == (slack.item() >= 0 and is_within_limits) or abs(
                slack.item()
            ) < 1e-5
            if decision.status == "nominal":
                assert np.array_equal(output, action)
            else:
                assert output[GRIPPER] in (LOW[GRIPPER], HIGH[GRIPPER])
                output_slack = problem.compute_slack(
                    step.normalizer.normalize(torch.tensor(output), previous_action)[None]
                ).item()
                assert output_slack >= -1e-5 if decision.status == "corrected" else output_slack < 1e-5
        previous_output = output
    assert statuses == {"nominal", "corrected", "fallback", "fault"}


def test_a_fault_at_step_zero_holds_an_absolute_target_where_the_robot_is():
    safety_filter, (observation,) = make_random_filter(), sample_observations(1)
    decision = safety_filter(observation | {"proprio": np.float32([1e30, 0])}, [0.5, 300, 0.08, 0, 3])
    assert decision.status == "fault" and decision.action.tolist() == pytest.approx([0, 300, 0.08, 0, 3])
    safety_filter.reset()
    decision = safety_filter(observation | {"proprio": np.float32([1, 0])}, np.full(5, np.nan))
    assert decision.status == "fault" and abs(decision.action[TARGET] - 300) <= 20


def test_the_same_inputs_give_the_same_outputs():
    safety_filter = make_random_filter()
    first, second = (
        [duplicate(observation, HIGH).action for observation in sample_observations(50)]
        for duplicate in (safety_filter.copy(), safety_filter.copy())
    )
    assert np.array_equal(first, second)


def test_recorded_frames_are_resized_as_stored_ones_were():
    safety_filter, (observation,) = make_random_filter(), sample_observations(1)
    safety_filter(observation, HIGH)
    stored = stack_observations(
        [observation | {"cam": downscale_frames(observation["cam"][None], SPEC.longest_side)[0]}]
    )
    features = safety_filter.checkpoint.safety_model.world_model.encoder(stored)
    assert stored["cam"].shape == (1, 21, 32, 3)
    assert torch.allclose(
        safety_filter.step.layout.split_array(torch.tensor(safety_filter.batch_filter.state)).latent[
            :, : features.shape[1]
        ],
        features,
        atol=1e-3,
    )
