"""Selection of cameras from a simulator's observation space."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

from latentcbf.data.spec_inference import RobotConfig
from pipelines.errors import UsageError
from pipelines.simulation.environment import build_robot_spec
from world_model.spec import RobotSpec

SIZE = (20, 24)
SPEC = RobotSpec({"depth": [*SIZE]}, 0, [-1], [1], [], one_channel_cameras=["depth"])


def test_a_simulator_uses_one_channel_cameras_if_named_or_without_rgb():
    def get_shapes(boxes, **robot):
        env = SimpleNamespace(observation_space=Dict(boxes), action_space=Box(-1, 1, (1,)), metadata={})
        return build_robot_spec(env, RobotConfig(**robot)).shapes

    boxes = {"depth": Box(0, 65535, SIZE, np.uint16), "pose": Box(0, 1, (4, 4)), "state": Box(0, 1, (16, 16))}
    with_rgb = boxes | {"front": Box(0, 255, (*SIZE, 3), np.uint8)}
    assert get_shapes(boxes) == get_shapes(with_rgb, cameras="depth") == SPEC.shapes
    assert [*get_shapes(with_rgb)] == ["front", "proprio"]
    with pytest.raises(UsageError, match=r"robot\.cameras must name"):
        get_shapes({"pose": boxes["pose"]})
