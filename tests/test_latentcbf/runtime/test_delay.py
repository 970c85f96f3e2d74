"""Compensation of the delay between a command and its execution, and its inference from `executed=`."""

from collections import deque

import numpy as np
import pytest

from latentcbf import SafetyFilter
from latentcbf.backends.onnx_export import export_onnx
from latentcbf.runtime.delay import CommandHistory
from latentcbf.runtime.onnx_session import OnnxSession


def infer_delay(commands, executed, initial_delay=0):
    history = CommandHistory(1, np.ones(commands.shape[1]), initial_delay)
    for command, action in zip(commands, executed, strict=True):
        history.append_commands(command[None], action[None])
    return history.delay


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize(("initial_delay", "delay"), [(0, 0), (0, 1), (0, 3), (0, 8), (4, 0), (2, 5)])
def test_the_delay_is_inferred_from_executed_actions(initial_delay, delay, noise):
    rng = np.random.default_rng(delay)
    commands = rng.normal(0, 0.2, (delay + (12 if noise else 5), 3)).cumsum(axis=0)
    executed = np.concatenate([np.zeros((delay, 3)), commands])[: len(commands)]
    assert infer_delay(commands, executed + rng.normal(0, noise, executed.shape), initial_delay) == delay


def test_constant_or_unrelated_executed_actions_keep_the_delay():
    rng = np.random.default_rng(0)
    assert infer_delay(np.ones((50, 2)), np.ones((50, 2)), initial_delay=2) == 2
    assert infer_delay(*rng.normal(size=(2, 500, 1)), initial_delay=2) == 2


def test_pending_commands_are_returned_oldest_first():
    history = CommandHistory(1, np.ones(1), 2)
    executed = [history.append_commands(np.float32([[command]]), None).item() for command in (1, 2, 3, 4)]
    np.testing.assert_array_equal(executed, [np.nan, np.nan, 1, 2])
    assert history.get_pending_commands().ravel().tolist() == [3, 4]


def count_failures(env, safety_filter, delay, reports_executed):
    """Drive straight at the upper obstacle from several distances."""
    failure_count = 0
    for offset in np.linspace(-0.1, 0.1, 4):
        observation, _ = env.reset(seed=0, options={"state": [-1.4, 0.55 + offset, 0]})
        safety_filter.reset()
        pending, executed = deque(np.zeros((delay, 1), np.float32)), None
        for _ in range(40):
            pending.append(safety_filter(observation, [0], executed if reports_executed else None).action)
            observation, _, terminated, truncated, info = env.step(executed := pending.popleft())
            if terminated or truncated or info["failure"]:
                break
        failure_count += info["failure"]
    return failure_count


def test_a_declared_or_inferred_delay_prevents_the_failures_of_an_unknown_one(dubins_env, load_pretrained):
    assert count_failures(dubins_env, load_pretrained("dubins"), 5, reports_executed=False) >= 2
    assert count_failures(dubins_env, load_pretrained("dubins", delay=5), 5, reports_executed=False) == 0
    safety_filter = load_pretrained("dubins")
    count_failures(dubins_env, safety_filter, 5, reports_executed=True)
    assert safety_filter.delay == 5 and count_failures(dubins_env, safety_filter, 5, reports_executed=True) == 0


def test_an_exported_filter_compensates_the_same_delay(dubins_env, load_pretrained):
    safety_filter = load_pretrained("dubins", delay=5)
    session = OnnxSession(export_onnx(safety_filter.step))
    state = np.full(session.session.get_inputs()[0].shape, np.nan, np.float32)
    observation, _ = dubins_env.reset(seed=0, options={"state": [-1.2, 0.55, 0]})
    pending, statuses = deque(np.zeros((5, 1), np.float32)), set()
    for _ in range(14):
        inputs = {"state": state, "action": np.float32([[0.1]]), "fault": np.zeros(1, np.int64)}
        inputs |= {key: array[None] for key, array in observation.items()}
        action, state = session.session.run(["safe_action", "next_state"], inputs)
        decision = safety_filter(observation, [0.1])
        assert action[0] == pytest.approx(decision.action, abs=1e-2)
        statuses.add(decision.status)
        pending.append(decision.action)
        observation, *_ = dubins_env.step(pending.popleft())
    assert statuses - {"nominal"}


@pytest.mark.parametrize("delay", [-1, 9, 0.1])
def test_an_invalid_delay_is_rejected(delay):
    with pytest.raises(ValueError, match=f"delay must be a whole number of steps from 0 to 8, got {delay}"):
        SafetyFilter.load("pretrained:dubins", delay=delay)
