"""The step on device tensors."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from latentcbf import SafetyFilter
from latentcbf.decision import STATUS_NAMES


class DeviceRecorder(TorchDispatchMode):
    """Records the device of each tensor that an operator reads or creates, except for Python scalars."""

    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        self.devices |= {x.device.type for x in tree_leaves([arguments, result]) if isinstance(x, torch.Tensor)}
        return result


def test_tensors_are_filtered_as_arrays_are(load_pretrained, dubins_env):
    safety_filter = load_pretrained("dubins", delay=1)
    tensor_filter, statuses = safety_filter.create_tensor_filter(1, "cpu"), set()
    state, (observation, _) = tensor_filter.create_initial_state(), dubins_env.reset(options={"state": [-1.3, 0.6, 0]})
    for _ in range(15):
        tensors = {key: torch.tensor(array[None]) for key, array in observation.items()}
        output, state = tensor_filter(state, tensors, torch.zeros(1, 1))
        expected = safety_filter(observation, [0])
        assert STATUS_NAMES[output.status] == expected.status
        np.testing.assert_allclose(output.safe_action[0], expected.action, atol=0.01)
        observation, *_ = dubins_env.step(expected.action)
        statuses.add(expected.status)
    assert len(statuses) > 1
    with pytest.raises(
        ValueError, match=r"action must be a torch.float32 tensor of shape \(1, 1\) on cpu, got ndarray"
    ):
        tensor_filter(state, tensors, np.zeros((1, 1)))


def test_a_step_uses_only_its_device_and_reads_no_value_on_the_host(bag_filter):
    """A meta tensor has no values, so a host read or a data-dependent shape raises."""
    tensor_filter = bag_filter.create_tensor_filter(3, "meta")
    state, inputs = tensor_filter.create_initial_state(), tensor_filter.examples
    with DeviceRecorder() as recorder:
        output, next_state = tensor_filter(state, inputs, inputs["action"])
    assert recorder.devices == {"meta"}
    assert output.safe_action.shape == (3, 7) and next_state.shape == state.shape


def test_the_default_device_of_torch_is_ignored(dubins_filter, dubins_env):
    observation, _ = dubins_env.reset(seed=0)
    with torch.device("meta"):
        decision = SafetyFilter.load("pretrained:dubins", jolt=0.0123)(observation, [0])
    assert decision.value == pytest.approx(dubins_filter(observation, [0]).value)
