"""Classify the columns of a dataset, and select those that hold the cameras, proprioception, actions and labels."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentcbf.data.readers.dataset import Dataset
from latentcbf.data.spec_inference import (
    RobotConfig,
    convert_to_list,
    get_one_channel_size,
    is_one_channel_image,
    select_default_cameras,
)
from latentcbf.errors import DataError
from world_model.spec import RobotSpec

# Other vectors may be a simulator's privileged state, and are imported only if robot.proprio names them.
PROPRIO_KEY = re.compile(r"(obs/)?(proprio|agent_pos|(robot\d*_)?(eef_pos|eef_quat|eef_pose|gripper_qpos|gripper_pos))")
# If no key matches, the first observation with one of these names is the robot's state; or else all of its parts are.
STATE_NAMES = ("proprio", "state", "qpos", "robot_state", "robot_obs")
STATE_PART_KEY = re.compile(
    r"(obs/|observations?[/.])(states?\.|present/|clip_function_input/)?"
    r"((joints?|gripper)([_.](states?|pos|positions?|closed))?|(ee|eef|tcp|cartesian|effector|end_effector(_cartesian)?)"
    r"[_.](pos|pose|position|ori|orientation|translation)|base_pose_tool_reached)"
)
FAILURE_KEY = re.compile(r"(obs/|episode_metadata/|observations?[/.]|/(.*/)?)?(is_)?(failures?|failed)", re.IGNORECASE)
ACTION_KEY = re.compile(r"actions?")
OBSERVATION_PREFIX = re.compile(r"^(obs/|observations?/(images/)?|observation\.(images\.)?|/)")
MAX_KEY_COUNT = 98  # for each of robot.cameras, robot.proprio and robot.action


@dataclass(frozen=True)
class ColumnSelection:
    """The dataset keys that are imported for each `robot.*` setting, and the remaining keys."""

    cameras: dict[str, str]  # camera name → dataset key
    proprio: list[str]
    actions: list[str]  # concatenated
    failure: str | None
    unused: list[str]


def is_rgb_column(column: Any) -> bool:
    """Return whether `column` has shape (T, H, W, 3) or (T, 3, H, W)."""
    return len(column.shape) == 4 and 3 in (column.shape[1], column.shape[3])


def is_one_channel_column(column: Any) -> bool:
    """Return whether `column` is numeric, with shape (T, H, W), (T, H, W, 1) or (T, 1, H, W)."""
    has_frame_shape = get_one_channel_size(column.shape[1:], channels_first=True) is not None
    return has_frame_shape and column.dtype.kind in "iuf" and not is_rgb_column(column)


def is_vector_column(column: Any) -> bool:
    """Return whether `column` is numeric or boolean, with shape (T,) or (T, D)."""
    return len(column.shape) <= 2 and column.dtype.kind in "biuf"


def get_camera_name(key: str) -> str:
    """Return the camera name for a dataset `key`: `front` for `observation.images.front`, `obs/front` or `/front`."""
    name = OBSERVATION_PREFIX.sub("", key).replace("observations", "image")
    return name.removesuffix("/compressed").replace("/", "_")


def get_observation_key(key: str) -> str:
    """Return the path that the dataset's `key` has in the robot's observation: `front` for `obs/front`."""
    return re.sub(r"^(obs|observations?)/", "", key)


def select_columns(dataset: Dataset, config: RobotConfig, existing_spec: RobotSpec | None = None) -> ColumnSelection:
    """Return the keys that `config` names, and infer the others from the first episode of `dataset`.

    `existing_spec` belongs to a store or filter. Its cameras and proprioception are the default, and set the order.
    """
    label_columns = _find_label_columns(dataset, config.failure)
    columns = dict(dataset.read_columns(0))
    columns |= {key: column for key, column in label_columns.items() if key not in columns}
    rgb_keys, one_channel_keys, vector_keys = (
        [key for key in columns if predicate(columns[key])]
        for predicate in (is_rgb_column, is_one_channel_column, is_vector_column)
    )
    image_keys = [
        key
        for key in one_channel_keys
        if is_one_channel_image(columns[key].shape[1:], columns[key].dtype, channels_first=True)
    ]
    distinct_keys = [key for key in rgb_keys if key not in dataset.placeholder_keys] or rgb_keys
    default_cameras = select_default_cameras(distinct_keys, image_keys)
    default_proprio = [key for key in vector_keys if key in dataset.proprio_keys or PROPRIO_KEY.fullmatch(key)]
    default_proprio, existing_proprio = default_proprio or _select_state_keys(vector_keys), None
    default_actions = [*dataset.action_keys] or [*filter(ACTION_KEY.fullmatch, vector_keys)]
    if existing_spec:
        keys_by_name = {get_camera_name(key): key for key in [*one_channel_keys, *rgb_keys, *distinct_keys]}
        if existing_spec.cameras.keys() <= keys_by_name.keys():
            default_cameras = [keys_by_name[name] for name in existing_spec.cameras]
        existing_proprio = _find_proprio_keys(existing_spec, vector_keys)

    def select_keys(setting: str, defaults: list[str], options: list[str], min_count: int, max_count: int) -> list[str]:
        configured_keys = getattr(config, setting)
        keys = defaults if configured_keys is None else convert_to_list(configured_keys)
        if min_count <= len(keys) <= max_count and {key.partition(":")[0] for key in keys} <= set(options):
            return keys
        if configured_keys is not None:
            problem = f"must name usable columns of the dataset, got {configured_keys}"
        else:
            problem = f"must be set, because {f'the columns {keys} all match' if keys else 'no column matches'}"
        choices = ", ".join(f"{key} {columns[key].shape[1:]}" for key in options) or "nothing in this dataset"
        raise DataError(f"robot.{setting} {problem}: choose from {choices}")

    camera_keys = select_keys("cameras", default_cameras, rgb_keys + one_channel_keys, 1, MAX_KEY_COUNT)
    default_proprio = default_proprio if existing_proprio is None else existing_proprio
    proprio_keys = select_keys("proprio", default_proprio, vector_keys, 0, MAX_KEY_COUNT)
    if existing_proprio and sorted(proprio_keys) == sorted(existing_proprio):
        proprio_keys = existing_proprio
    max_action_count = MAX_KEY_COUNT if config.action or dataset.action_keys else 1
    action_keys = select_keys("action", default_actions, vector_keys, 1, max_action_count)
    failure_keys = select_keys("failure", [*filter(FAILURE_KEY.fullmatch, vector_keys)], vector_keys, 0, 1)
    cameras = {get_camera_name(key): key for key in camera_keys}
    if len(cameras) < len(camera_keys):
        raise DataError(f"robot.cameras must have distinct names after their prefixes are removed, got {camera_keys}")
    unused_keys = [key for key in columns if key not in (*camera_keys, *proprio_keys, *action_keys, *failure_keys)]
    return ColumnSelection(cameras, proprio_keys, action_keys, next(iter(failure_keys), None), unused_keys)


def _select_state_keys(vector_keys: list[str]) -> list[str]:
    """Return the observations that hold the robot's state under a common name."""
    keys_by_name = {OBSERVATION_PREFIX.sub("", key): key for key in vector_keys if key != "state"}
    state_keys = [keys_by_name[name] for name in STATE_NAMES if name in keys_by_name]
    return state_keys[:1] or [*filter(STATE_PART_KEY.fullmatch, vector_keys)]


def _find_proprio_keys(spec: RobotSpec, vector_keys: list[str]) -> list[str] | None:
    """Return the dataset's keys for the proprioception of `spec`, with their ranges, or None if it lacks one."""
    prefixes = {get_observation_key(key): key.removesuffix(get_observation_key(key)) for key in vector_keys}
    keys = spec.source_keys.get("proprio")
    if keys is None or not all(key.partition(":")[0] in prefixes for key in keys):
        return None
    return [prefixes[key.partition(":")[0]] + key for key in keys]


def _find_label_columns(dataset: Dataset, failure_key: str | None) -> dict[str, Any]:
    """Return the label columns of the first episode that has any, because earlier episodes may be unlabelled."""
    if dataset.list_keys is None:
        return {}
    for index in range(len(dataset.episode_names)):
        keys = dataset.list_keys(index)
        if label_keys := [
            key for key in keys if key == failure_key or (not failure_key and FAILURE_KEY.fullmatch(key))
        ]:
            columns = dataset.read_columns(index)
            if found := {key: np.asarray(columns[key][:]) for key in label_keys if key in columns}:
                return found
    return {}
