"""Slide a tray to a mat while a tall carton stands on it. If the tray stops abruptly at speed, the carton topples."""

import numpy as np

from latentcbf.envs.held_object import HeldObjectTask

START_BOUNDS = np.array([[0.47, -0.085], [0.53, -0.055]])  # lower and upper (x, y) of the tray's center, in m
GOAL_BOUNDS = np.array([[0.47, 0.14], [0.53, 0.18]])
RANDOM_START_BOUNDS = np.array([[0.43, -0.09], [0.57, 0.25]])
TRAY_HEIGHT, MAX_CARTON_OFFSET = 0.008, 0.01  # m
FAILURE_TILT, UPRIGHT_TILT = 20, 3  # degrees; the carton's center of mass is above its edge at 7
GOAL_RADIUS, MAX_GOAL_SPEED = 0.025, 0.04  # m and m/s


class Topple(HeldObjectTask):
    """Tray-sliding task for a Panda arm, controlled at 15 Hz.

    Failure: the carton tilts by more than 20°. Success: without a failure, the tray is at rest within 2.5 cm of the
    mat's center, with the carton upright, for 5 consecutive steps. `info["state"]` is MuJoCo's qpos (23,): 7 arm
    joints, 2 finger joints, the tray's pose and the carton's pose.
    """

    model_file, success_steps, proprio_size = "topple.xml", 5, 10
    trace_axes = ("distance to the goal (m)", "hand speed (m/s)")

    @property
    def goal_offset(self) -> np.ndarray:
        """Horizontal vector (2,) from the tray's center to the mat's center, in m."""
        return self.data.mocap_pos[0, :2] - self.data.body("tray").xpos[:2]

    def randomize_scene(self, rng: np.random.Generator) -> None:
        """Sample the positions of the mat, the tray and the carton from `rng`."""
        self.data.mocap_pos[0, :2] = rng.uniform(*GOAL_BOUNDS)
        self._place_tray(rng.uniform(*START_BOUNDS), rng)

    def randomize_start(self, rng: np.random.Generator) -> None:
        """Move the tray into `RANDOM_START_BOUNDS`, which extend past the mat."""
        self._place_tray(rng.uniform(*RANDOM_START_BOUNDS), rng)

    def is_failure_state(self) -> bool:
        """Return whether the carton's tilt exceeds `FAILURE_TILT`."""
        return self.compute_tilt("carton") > FAILURE_TILT

    def is_goal_state(self) -> bool:
        """Return whether the tray is at rest on the mat, with the carton upright."""
        distance, speed = self.compute_trace()
        return distance < GOAL_RADIUS and speed < MAX_GOAL_SPEED and self.compute_tilt("carton") < UPRIGHT_TILT

    def compute_trace(self) -> np.ndarray:
        """Return the tray's distance to the goal, in m, and the end effector's speed, in m/s."""
        return np.array([np.linalg.norm(self.goal_offset), np.linalg.norm(self.arm.velocity)])

    def compute_observation(self) -> dict:
        """Return the `scene` image, and `proprio` (10,), which ends with the end effector's velocity in m/s."""
        observation = super().compute_observation()
        return observation | {"proprio": np.concatenate([observation["proprio"], self.arm.velocity], dtype=np.float32)}

    def _place_tray(self, center: np.ndarray, rng: np.random.Generator) -> None:
        carton_center = center + rng.uniform(-MAX_CARTON_OFFSET, MAX_CARTON_OFFSET, 2)
        self.data.qpos[16:] = [*carton_center, TRAY_HEIGHT, 1, 0, 0, 0]
        self.place_held_object(np.append(center, 0), rng)
