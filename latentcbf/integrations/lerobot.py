"""The filter as a step of a LeRobot robot's `robot_action_processor`. This module requires lerobot."""

from collections.abc import Sequence
from math import inf
from typing import Any

from lerobot.processor import RobotActionProcessorStep, TransitionKey
from lerobot.utils.feature_utils import build_dataset_frame, hw_to_dataset_features

from latentcbf.decision import Decision
from latentcbf.runtime.filter import RuntimeFilter


class SafetyFilterStep(RobotActionProcessorStep):
    """Filters each action that passes through the pipeline. Resetting the pipeline starts an episode.

    Args:
        safety_filter: The filter. Each of its cameras is the robot's camera of the same name, and its
            proprioception is the vector `observation.state` that LeRobot records for `robot`.
        robot: A LeRobot `Robot`, whose `observation_features` and `action_features` are read.
        action_keys: The robot's key for each action dimension of the filter. By default these are the names that
            the filter stores, or else the robot's keys in order.
        episode_timeout: An interval between two actions, in seconds, after which a new episode starts.

    Attributes:
        decision: The filter's decision on the latest action, or None at the start of an episode.
    """

    def __init__(
        self,
        safety_filter: RuntimeFilter,
        robot: Any,
        action_keys: Sequence[str] | None = None,
        episode_timeout: float = inf,
    ) -> None:
        spec, robot_keys = safety_filter.spec, [*robot.action_features]
        self.action_keys = [*(action_keys or spec.action_names or robot_keys)]
        if len(robot_keys) != spec.action_size:
            raise ValueError(f"robot must have the filter's {spec.action_size} action dimensions, got {robot_keys}")
        if sorted(self.action_keys) != sorted(robot_keys):
            raise ValueError(f"action_keys must list {robot_keys} in the filter's order, got {self.action_keys}")
        if not episode_timeout > 0:
            raise ValueError(f"episode_timeout must be a positive number of seconds, got {episode_timeout}")
        self.safety_filter, self.episode_timeout = safety_filter, episode_timeout
        self.dataset_features = hw_to_dataset_features(robot.observation_features, "observation")
        self.reset()

    def reset(self) -> None:
        """Start a new episode."""
        self.safety_filter.reset()
        self.decision: Decision | None = None
        self._latest_action_time = inf

    def action(self, action: dict[str, Any]) -> dict[str, float]:
        """Return the filtered `action`, for the observation of the present transition."""
        observation = self.transition.get(TransitionKey.OBSERVATION)
        if not observation:
            raise ValueError("the pipeline must be called with (action, observation), got no observation")
        if action.keys() != {*self.action_keys}:
            raise ValueError(f"action must have the keys {self.action_keys}, got {[*action]}")
        try:
            frame = build_dataset_frame(self.dataset_features, observation, "observation")
        except KeyError as error:
            raise ValueError(f"observation must contain the key {error}, got {[*observation]}") from error
        if self.safety_filter.clock() - self._latest_action_time > self.episode_timeout:
            self.reset()
        inputs = observation | frame | {"proprio": frame.get("observation.state")}
        self.decision = self.safety_filter(inputs, [action[key] for key in self.action_keys])
        self._latest_action_time = self.safety_filter.clock()
        return dict(zip(self.action_keys, self.decision.action.tolist(), strict=True))

    def transform_features(self, features: dict) -> dict:
        """Return `features`: the step changes no key and no shape."""
        return features
