"""The Gymnasium interface, cameras and episode logic that the Panda's tasks share."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces
from PIL import Image

from latentcbf.envs.panda import CONTROL_RATE, Panda
from latentcbf.envs.raycast import Light, RayCamera

POST_FAILURE_STEPS = 8  # steps between a failure and termination, so that observations show the failure


def load_model_spec(file_name: str) -> mujoco.MjSpec:
    """Parse the MJCF file `file_name` in this package, which includes `panda.xml`."""
    directory = Path(__file__).parent
    includes = {"panda.xml": (directory / "panda.xml").read_bytes()}
    return mujoco.MjSpec.from_string((directory / file_name).read_text("utf-8"), include=includes)


class ArmTask(gym.Env, ABC):
    """A task for a Panda arm. A failure is permanent, and success is `success_steps` consecutive goal states.

    Args:
        image_size: Height and width of each camera's images, in pixels.
        render_mode: "rgb_array" or None.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": CONTROL_RATE}  # noqa: RUF012
    model_file: str
    camera_names: tuple[str, ...]
    success_steps: int
    trace_axes: tuple[str, str]  # the report's labels for `compute_trace`
    action_size = proprio_size = 7

    def __init__(self, image_size: int = 64, render_mode: str | None = None) -> None:
        self.render_mode, self.light = render_mode, Light()
        self.model = self.compile_model(load_model_spec(self.model_file))
        self.data = mujoco.MjData(self.model)
        self.arm = Panda(self.model, self.data)
        self.cameras = {name: RayCamera(self.model, name, image_size) for name in self.camera_names}
        self.action_space = spaces.Box(-1, 1, (self.action_size,), np.float32)
        images = {name: spaces.Box(0, 255, (image_size, image_size, 3), np.uint8) for name in self.cameras}
        proprio = spaces.Box(-4, 4, (self.proprio_size,), np.float32)
        self.observation_space: spaces.Dict = spaces.Dict({**images, "proprio": proprio})

    @abstractmethod
    def randomize_scene(self, rng: np.random.Generator) -> None:
        """Sample the task's initial state from `rng`."""

    @abstractmethod
    def randomize_start(self, rng: np.random.Generator) -> None:
        """Replace the initial state of `randomize_scene` with one from a wider distribution."""

    @abstractmethod
    def is_failure_state(self) -> bool:
        """Return whether the present state is a failure."""

    @abstractmethod
    def is_goal_state(self) -> bool:
        """Return whether the present state counts towards `success_steps`."""

    @abstractmethod
    def compute_trace(self) -> np.ndarray:
        """Return the two privileged coordinates (2,) that the report plots."""

    def compile_model(self, spec: mujoco.MjSpec) -> mujoco.MjModel:
        """Compile `spec` into the simulated model. Subclasses override this to add bodies."""
        return spec.compile()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        """Sample an initial state and return (observation, info).

        `options["anywhere"]` is the probability that the state comes from `randomize_start`.
        """
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.randomize_scene(rng := self.np_random)
        if options and rng.random() < options.get("anywhere", 0):
            self.randomize_start(rng)
        self.goal_step_count = self.failure_step_count = 0
        self.update_kinematics()
        return self.compute_observation(), self._compute_info()

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        """Apply `action`, clipped to [-1, 1]. The reward is success - failure."""
        self.simulate_step(np.clip(action, -1, 1).astype(float))
        self.failure_step_count += bool(self.failure_step_count or self.is_failure_state())
        self.goal_step_count = self.goal_step_count + 1 if self.is_goal_state() else 0
        info = self._compute_info()
        terminated = info["success"] or self.failure_step_count > POST_FAILURE_STEPS
        return self.compute_observation(), float(info["success"]) - info["failure"], terminated, False, info

    def render(self) -> Any:
        """Return a supersampled uint8 RGB image (256, 256, 3) of the whole arm. It is not an observation."""
        return np.asarray(Image.fromarray(self._overview_camera(self.data, self.light)).reduce(2))

    def simulate_step(self, action: np.ndarray) -> None:
        """Advance the simulation by one control step of `action` (7,), as in `Panda.apply_action`."""
        self.arm.apply_action(action)
        self.update_kinematics()

    def update_kinematics(self) -> None:
        """Compute the poses of bodies and cameras from the joint positions."""
        for update in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            update(self.model, self.data)

    def compute_observation(self) -> dict:
        """Return each camera's uint8 image (image_size, image_size, 3), and `proprio` (7,)."""
        images = {name: camera(self.data, self.light) for name, camera in self.cameras.items()}
        return {**images, "proprio": self.arm.compute_proprio()}

    def get_state(self) -> np.ndarray:
        """Return the privileged `info["state"]`: a copy of MuJoCo's qpos."""
        return self.data.qpos.copy()

    @cached_property
    def _overview_camera(self) -> RayCamera:
        return RayCamera(self.model, "wide", 512)

    def _compute_info(self) -> dict:
        return {
            "failure": self.failure_step_count > 0,
            "success": self.goal_step_count >= self.success_steps and not self.failure_step_count,
            "state": self.get_state(),
            "trace": self.compute_trace(),
        }
