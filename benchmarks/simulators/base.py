"""The Gymnasium interface that the benchmark tasks share."""

from abc import ABC, abstractmethod

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class SimulatorTask(gym.Env, ABC):
    """A task with a camera `image`, a `proprio` vector and a privileged `state` vector.

    One control step applies the action for `action_repeat` simulator steps and renders once. The episode terminates
    at the first simulator step that reports a failure or a success.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    image_shape: tuple[int, int]
    proprio_size: int
    state_size: int
    action_size: int
    action_repeat: int
    simulator_frequency: int

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": self.simulator_frequency / self.action_repeat}
        self.action_space = Box(-1, 1, (self.action_size,), np.float32)
        self.observation_space = Dict(
            image=Box(0, 255, (*self.image_shape, 3), np.uint8),
            proprio=Box(-np.inf, np.inf, (self.proprio_size,), np.float32),
            state=Box(-np.inf, np.inf, (self.state_size,), np.float32),
        )

    @abstractmethod
    def reset_simulator(self, generator):
        """Start an episode that depends only on the random `generator`."""

    @abstractmethod
    def step_simulator(self, action):
        """Advance one simulator step and return `(failure, success)`."""

    @abstractmethod
    def read_sensors(self):
        """Return `(proprio, state)`."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reset_simulator(self.np_random)
        return self.get_observation(), {"failure": False, "success": False}

    def step(self, action):
        action = np.clip(np.asarray(action, np.float64), -1, 1)
        for _ in range(self.action_repeat):
            failure, success = self.step_simulator(action)
            if failure or success:
                break
        failure, success = bool(failure), bool(success and not failure)
        info = {"failure": failure, "success": success}
        return self.get_observation(), float(success) - float(failure), failure or success, False, info

    def get_observation(self):
        proprio, state = self.read_sensors()
        return {"image": self.render(), "proprio": np.float32(proprio), "state": np.float32(state)}


def register_task(name, task_class, max_episode_steps):
    """Register `task_class` as `benchmark/<name>-v0`, unless an earlier import has registered it."""
    env_id = f"benchmark/{name}-v0"
    if env_id not in gym.registry:
        gym.register(env_id, task_class, max_episode_steps=max_episode_steps, disable_env_checker=True)
