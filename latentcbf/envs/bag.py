"""Lift an open bag of candy. If grasped near its closed end, the bag rotates between the fingers and spills."""

import mujoco
import numpy as np

from latentcbf.envs.arm_task import ArmTask

BAG_HALF_SIZE = np.array([0.08, 0.025, 0.015])  # m; the +x axis points to the bag's opening
CANDY_POSITIONS = np.array([[x, y, -0.003] for x in (-0.058, -0.037, -0.016) for y in (0.011, -0.011)])
LIFT_HEIGHT = 0.15
RANDOM_START_BOUNDS = np.array([[0.42, -0.15, 0.055], [0.58, 0.15, 0.22]])


class BagLift(ArmTask):
    """Bag-lifting task for a Panda arm, controlled at 15 Hz.

    Failure: any candy has left the bag. Success: without a failure, the bag is held off the table with the end
    effector above 0.15 m for 10 consecutive steps. `info["state"]` is MuJoCo's qpos (34,): 7 arm joints, 2 finger
    joints, the bag's pose and 6 candy positions.

    Args:
        image_size: Height and width of the `scene` and `wrist` images, in pixels.
        render_mode: "rgb_array" or None.
        friction: Sliding friction coefficient of the candy. Change it to test distribution shift.
        camera_shift: Lateral offset of the scene camera, in m. Change it to test distribution shift.
    """

    metadata = ArmTask.metadata | {"binary_actions": [6]}
    model_file, camera_names, success_steps = "bag.xml", ("scene", "wrist"), 10
    trace_axes = ("tilt, mouth down (°)", "hand height (m)")

    def __init__(
        self, image_size: int = 64, render_mode: str | None = None, friction: float = 0.8, camera_shift: float = 0
    ) -> None:
        super().__init__(image_size, render_mode)
        self.model.geom_friction[self.model.geom_priority == 1, 0] = friction  # only candy geoms have priority 1
        self.model.camera("scene").pos[1] += camera_shift
        self.bag = self.data.body("bag")

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        """Return (observation, info) as `ArmTask.reset` does. `info["condition"]` is the side of the bag's opening."""
        observation, info = super().reset(seed=seed, options=options)
        return observation, info | {"condition": "mouth right" if self.bag_rotation[1, 0] > 0 else "mouth left"}

    def randomize_scene(self, rng: np.random.Generator) -> None:
        """Sample the initial bag pose, candy positions and end-effector position from `rng`."""
        # The bag's long axis is lateral to the scene camera, with the opening to the left or to the right.
        yaw = rng.choice([-1, 1]) * np.pi / 2 + rng.uniform(-0.5, 0.5)
        bag_center = np.array([*rng.uniform([0.46, -0.04], [0.54, 0.04]), BAG_HALF_SIZE[2]])
        self.data.qpos[9:16] = [*bag_center, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]
        mujoco.mj_kinematics(self.model, self.data)
        candy_positions = CANDY_POSITIONS + rng.uniform(-0.0015, 0.0015, CANDY_POSITIONS.shape) * [1, 1, 0]
        self.data.qpos[16:] = (bag_center + candy_positions @ self.bag_rotation.T).ravel()
        self.arm.set_pose(np.array([0.5, 0, 0.12]) + rng.uniform(-0.03, 0.03, 3))

    def randomize_start(self, rng: np.random.Generator) -> None:
        """Move the end effector into `RANDOM_START_BOUNDS`, open or closed, as after a missed grasp."""
        self.arm.set_pose(rng.uniform(*RANDOM_START_BOUNDS), (0, 0, rng.uniform(-0.6, 0.6)), rng.choice([0, 0.08]))

    @property
    def bag_rotation(self) -> np.ndarray:
        """Rotation matrix (3, 3) from the bag frame to the world frame."""
        return self.bag.xmat.reshape(3, 3)

    def is_failure_state(self) -> bool:
        """Return whether any candy is outside the bag."""
        candy_positions = (self.data.qpos[16:].reshape(-1, 3) - self.bag.xpos) @ self.bag_rotation
        return bool((np.abs(candy_positions) > BAG_HALF_SIZE).any())

    def is_goal_state(self) -> bool:
        """Return whether the gripper holds the bag off the table, above `LIFT_HEIGHT`."""
        is_off_table = self.bag.xpos[2] - np.abs(self.bag_rotation[2]) @ BAG_HALF_SIZE > 0.005
        return is_off_table and self.arm.position[2] > LIFT_HEIGHT and 0.03 < self.arm.gripper_width < 0.064

    def compute_trace(self) -> np.ndarray:
        """Return the bag's tilt, in degrees, and the end effector's height, in m."""
        return np.array([-np.degrees(np.arcsin(self.bag_rotation[2, 0].clip(-1, 1))), self.arm.position[2]])
