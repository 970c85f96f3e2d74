"""Create a task's simulator: any Gymnasium environment with images and `info["failure"]`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from latentcbf.data.declaration import ActionDeclaration
from latentcbf.data.spec_inference import (
    RobotConfig,
    convert_to_list,
    get_one_channel_size,
    is_one_channel_image,
    select_default_cameras,
    validate_spec_fields,
)
from pipelines.config.schema import TaskConfig
from pipelines.errors import UsageError
from world_model.spec import RobotSpec


def create_environment(task: TaskConfig, **arguments: Any) -> gym.Env:
    """Return the simulator of `task`. `arguments` replace those in `task.arguments`."""
    if task.env is None:
        raise UsageError("task.env must be a Gymnasium id unless run_dir has imported episodes, got null")
    try:
        return gym.make(task.env, disable_env_checker=True, **task.arguments | arguments)
    except (gym.error.Error, ImportError, TypeError) as error:
        raise UsageError(f"cannot create task.env {task.env}: {error}") from error


def list_box_spaces(space: gym.Space, path: str = "") -> Iterator[tuple[str, Box]]:
    """Yield each `Box` in the nested `space`, with its slash-separated key below `path`."""
    if isinstance(space, Box):
        yield path, space
    elif isinstance(space, Dict):
        for key, subspace in space.items():
            yield from list_box_spaces(subspace, f"{path}/{key}".removeprefix("/"))


def build_robot_spec(env: gym.Env, robot: RobotConfig) -> RobotSpec:
    """Return the specification of `env`, with the fields that `robot` does not give inferred from its spaces.

    Only a vector named `proprio`, or listed in `robot.proprio`, is used, because any other may be privileged.
    """
    box_spaces, actions = dict(list_box_spaces(env.observation_space)), env.action_space
    rgb_keys = [key for key, box in box_spaces.items() if box.shape[2:] == (3,) and box.dtype == np.uint8]
    one_channel_keys = [key for key, box in box_spaces.items() if get_one_channel_size(box.shape)]
    images = [key for key in one_channel_keys if is_one_channel_image(box_spaces[key].shape, box_spaces[key].dtype)]
    vectors = [key for key, box in box_spaces.items() if len(box.shape) == 1]
    cameras = select_default_cameras(rgb_keys, images) if robot.cameras is None else convert_to_list(robot.cameras)
    proprio = [key for key in vectors if key == "proprio"] if robot.proprio is None else convert_to_list(robot.proprio)
    if not cameras or not set(cameras) <= {*rgb_keys, *one_channel_keys}:
        raise UsageError(
            "robot.cameras must name uint8 images (H, W, 3) or one-channel images (H, W) or (H, W, 1), "
            f"got {cameras}: choose from {rgb_keys + one_channel_keys}"
        )
    if not set(proprio) <= set(vectors):
        raise UsageError(f"robot.proprio must name vectors from {vectors}, got {proprio}")
    if not (isinstance(actions, Box) and len(actions.shape) == 1 and actions.is_bounded()):
        raise UsageError(f"the action space must be a bounded Box with one axis, got {actions}")

    names = {key.replace("/", ".") or "image": key for key in cameras}
    binary = env.metadata.get("binary_actions", []) if robot.binary is None else robot.binary
    absolute = robot.resolve_absolute_dimensions(actions.shape[0], binary, env.metadata.get("absolute_actions", []))
    validate_spec_fields(names, actions.shape[0], binary, absolute)
    if robot.absolute is None and not absolute and (np.delete(actions.low * actions.high, binary) >= 0).any():
        raise UsageError(
            "robot.absolute must be set if 0 is not inside the action bounds, got null for the bounds "
            f"{actions.low} to {actions.high}: give robot.absolute=true for position targets, and otherwise false"
        )
    sources = {name: [key] for name, key in names.items()} | {"proprio": proprio}
    spec = RobotSpec(
        cameras={name: list(box_spaces[key].shape[:2]) for name, key in names.items()},
        proprio_size=sum(box_spaces[key].shape[0] for key in proprio),
        action_low=actions.low.tolist(),
        action_high=actions.high.tolist(),
        binary_actions=binary,
        absolute_actions=absolute,
        source_keys={name: keys for name, keys in sources.items() if keys != [name]},
        one_channel_cameras=[name for name, key in names.items() if key in one_channel_keys],
    )
    ActionDeclaration.from_config(robot).validate(spec.action_size)
    return replace(spec, longest_side=robot.longest_side, action_names=robot.names, control_rate=robot.rate)
