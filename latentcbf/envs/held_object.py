"""Tasks that start with an object's handle in the gripper, which stays closed."""

import numpy as np

from latentcbf.envs.arm_task import ArmTask

HANDLE_THICKNESS = 0.012  # m, along the object's x axis
MAX_WRIST_OFFSET = 0.2  # rad about each world axis, at the start of an episode
SETTLE_STEPS = 2  # control steps before an episode, in which the grasp's contact forces converge


class HeldObjectTask(ArmTask):
    """The action is (dx, dy, dz, rx, ry, rz). The object is held by friction alone, so it can slip.

    The model's first free body is the object, and has a site `grasp` at the centre of the handle.
    """

    action_size = 6
    camera_names = ("scene",)

    def place_held_object(self, position: np.ndarray, rng: np.random.Generator) -> None:
        """Set the object upright at `position` (3,), in m, and the gripper on its handle with a random orientation."""
        self.data.qpos[9:16], self.data.qvel[:] = [*position, 1, 0, 0, 0], 0
        self.update_kinematics()
        wrist_offset = rng.uniform(-MAX_WRIST_OFFSET, MAX_WRIST_OFFSET, 3)
        self.arm.set_pose(self.data.site("grasp").xpos.copy(), wrist_offset, HANDLE_THICKNESS)
        self.update_kinematics()
        for _ in range(SETTLE_STEPS):
            HeldObjectTask.simulate_step(self, np.zeros(self.action_size))

    def simulate_step(self, action: np.ndarray) -> None:
        """Advance the simulation by one control step of `action` (6,), with the gripper closed."""
        super().simulate_step(np.append(action, 1))

    def compute_tilt(self, body_name: str) -> float:
        """Return the angle between the z axis of the body `body_name` and the vertical, in degrees."""
        return float(np.degrees(np.arccos(self.data.body(body_name).xmat[8].clip(-1, 1))))
