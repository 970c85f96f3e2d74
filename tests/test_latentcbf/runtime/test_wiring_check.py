"""Wiring errors are faults that name their cause, within the first steps of an episode."""

from pathlib import Path

import numpy as np
import pytest

from latentcbf import FilteredPolicy, SafetyFilter
from latentcbf.monitors.wiring import list_hypotheses
from pipelines.simulation.rollout import derive_episode_seed
from policies import load_policy

FORMAT_3 = Path(__file__).parents[2] / "fixtures" / "format-3"
PREFIX = "input unlike the training data: "


def find_first_fault(env, safety_filter, transform, action, step_count=12, options=None):
    """Return the step and the decision of the first fault. Only the filter receives the transformed observation."""
    observation, _ = env.reset(seed=0, options=options)
    safety_filter.reset()
    for step in range(step_count):
        decision = safety_filter(observation | transform(observation), action, executed=action if step else None)
        if decision.status == "fault":
            return step, decision
        observation, *_ = env.step(np.float32(action))
    return None, None


@pytest.mark.parametrize(
    ("transform", "diagnosis"),
    [
        (lambda o: {"scene": o["wrist"], "wrist": o["scene"]}, "['scene'] resembles the camera 'wrist'"),
        (lambda o: {"wrist": o["scene"]}, "['wrist'] resembles the camera 'scene'"),
        (lambda o: {"scene": o["scene"][..., ::-1]}, "['scene'] appears to be in BGR"),
        (lambda o: {"wrist": o["wrist"][..., [1, 2, 0]]}, "['wrist'] appears to be in GBR"),
        (lambda o: {"scene": o["scene"][::-1]}, "['scene'] appears to be upside down"),
        (lambda o: {"scene": np.rot90(o["scene"])}, "['scene'] appears to be rotated anticlockwise"),
        (lambda o: {"proprio": o["proprio"] * np.float32([1e3, 1e3, 1e3, 1, 1, 1, 1e3])}, "['proprio'][0] is"),
        (lambda o: {"proprio": o["proprio"][::-1]}, "['proprio']["),
    ],
)
def test_a_wiring_error_is_named_at_the_first_step(bag_env, bag_filter, transform, diagnosis):
    step, decision = find_first_fault(bag_env, bag_filter, transform, [0.5, 0, 0, 0, 0, 0, -1])
    assert step == 0 and decision.cause.startswith(f"{PREFIX}observation{diagnosis}")
    assert not decision.action[:6].any()


@pytest.mark.parametrize(
    ("transform", "diagnosis"),
    [
        (lambda o: {"image": o["image"][::-1]}, "upside down"),
        (lambda o: {"proprio": o["proprio"][::-1]}, "columns 0 and 1 swapped"),
    ],
)
def test_the_world_model_detects_an_error_that_leaves_each_observation_plausible(
    dubins_env, dubins_filter, transform, diagnosis
):
    options = {"state": [-1.2, -0.8, 1.4]}
    step, decision = find_first_fault(dubins_env, dubins_filter, transform, [0.3], options=options)
    assert step == 5 and diagnosis in decision.cause
    assert find_first_fault(dubins_env, dubins_filter, lambda o: {}, [0.3], options=options) == (None, None)


def test_a_wiring_fault_lasts_until_reset(dubins_env, dubins_filter, caplog):
    observation, _ = dubins_env.reset(seed=0)
    dubins_filter(observation | {"image": observation["image"][..., ::-1]}, [1])
    assert "BGR" in caplog.text
    decision = dubins_filter(dubins_env.step(np.zeros(1))[0], [1])
    assert "BGR" in decision.cause and decision.action == 0
    dubins_filter.reset()
    assert dubins_filter(observation, [0]).status != "fault"


def test_an_implausible_reading_later_in_an_episode_is_a_fault_for_one_step(dubins_env, dubins_filter):
    dubins_env.reset(seed=0, options={"state": [-1.4, 0, 0]})
    for step in range(5):
        observation, *_ = dubins_env.step(np.zeros(1))
        decision = dubins_filter(observation | {"proprio": observation["proprio"] * (1000 if step == 2 else 1)}, [0])
        assert decision.cause.startswith(PREFIX) == (step == 2) == (decision.status == "fault")


def test_a_filter_of_format_3_detects_wiring_errors(dubins_env):
    safety_filter = SafetyFilter.load(FORMAT_3 / "dubins")
    for transform in (lambda o: {"image": o["image"][..., ::-1]}, lambda o: {"proprio": 57.3 * o["proprio"]}):
        assert find_first_fault(dubins_env, safety_filter, transform, [0])[0] == 0


def test_an_action_far_outside_its_bounds_is_a_fault_and_a_saturated_one_is_clipped(bag_env, bag_filter):
    observation, _ = bag_env.reset(seed=0)
    decision = bag_filter(observation, [0, 20, 0, 0, 0, 0, -1])
    assert decision.cause.startswith("action far outside its bounds: action[1] is 20, and its bounds are -1 to 1")
    assert not decision.action[:6].any()
    decision = bag_filter(bag_env.step(decision.action)[0], [0, 3, 0, 0, 0, 0, -1])
    assert decision.status == "corrected" and 0 < decision.action[1] <= 1


@pytest.mark.parametrize("is_swapped", [False, True])
def test_swapped_cameras_are_a_hypothesis_only_if_their_frames_allow_it(bag_env, bag_filter, is_swapped):
    """Where the model predicts badly, any unrelated input can have a lower loss than the correct one."""
    observation, backend = bag_env.reset(seed=0)[0], bag_filter.backend
    if is_swapped:
        observation |= {"scene": observation["wrist"], "wrist": observation["scene"]}
    arrays = {key: array[None] for key, array in observation.items()}
    hypotheses = list_hypotheses(arrays, backend.spec, backend.mean_thumbnails, backend.input_limits)
    assert any("cameras" in description for description, _ in hypotheses) == is_swapped


def test_a_correction_that_the_first_window_refutes_is_no_diagnosis(dubins_env, dubins_filter):
    steps = iter(range(24))

    def flip_after_the_first_window(observation):
        return {"image": observation["image"][::-1]} if next(steps) >= 6 else {}

    arguments = flip_after_the_first_window, [0.3], 24, {"state": [-1.2, -0.8, 1.4]}
    assert find_first_fault(dubins_env, dubins_filter, *arguments) == (None, None)


def test_a_slightly_more_likely_flip_is_no_diagnosis(dubins_env, dubins_filter, collect_episode):
    """In this episode's first window, the flipped frames have a loss that is lower by 0.6."""
    policy = FilteredPolicy(load_policy("pretrained:dubins"), dubins_filter, lookahead=False)
    collect_episode(dubins_env, policy, derive_episode_seed("evaluate", 101, 137), None, 7)
    assert policy.decision.status != "fault"
