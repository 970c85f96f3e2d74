"""Cartesian control of the Panda: an end-effector target tracked by damped least-squares inverse kinematics."""

import mujoco
import numpy as np
from numpy.typing import ArrayLike

MAX_TRANSLATION, MAX_ROTATION = 0.015, 0.15  # m and rad per control step, on each axis
WORKSPACE = np.array([[0.35, -0.2, 0.012], [0.65, 0.2, 0.25]])
MAX_ORIENTATION_OFFSET = np.array([1.2, 1.2, 1.5])  # rad from DOWNWARD_QUAT, about each world axis
MAX_TRACKING_ERROR = 0.035  # m per axis between the target and a blocked end effector
DOWNWARD_QUAT = np.array([0, 1, 1, 0]) / np.sqrt(2)  # gripper points along -z, fingers separate along x
HOME_JOINT_POSITIONS = np.array([0, 0.1, 0, -2.3, 0, 2.4, 0.785])
SUBSTEPS, RAMP_SEGMENTS = 16, 4
CONTROL_RATE = 15  # Hz
RAMP_INDICES = np.arange(1.0, RAMP_SEGMENTS + 1)[:, None]
IK_DAMPING = 0.03**2 * np.eye(6)
CONJUGATE_SIGNS = np.array([1.0, -1, -1, -1])


def rotate_quaternion(quat: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Return the wxyz quaternion `quat` (4,) rotated by the world-frame rotation vector `rotation` (3,), in rad."""
    delta_quat, result = np.array([1.0, 0, 0, 0]), np.empty(4)
    mujoco.mju_quatIntegrate(delta_quat, rotation, 1)
    mujoco.mju_mulQuat(result, delta_quat, quat)
    return result


def compute_relative_rotation(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the world-frame rotation vector (3,), in rad, from `start` to `end`, both wxyz quaternions (4,)."""
    delta_quat, rotation = np.empty(4), np.empty(3)
    mujoco.mju_mulQuat(delta_quat, end, start * CONJUGATE_SIGNS)
    mujoco.mju_quat2Vel(rotation, delta_quat, 1)
    return rotation


class Panda:
    """Controller for the first seven joints of `model` and its two finger joints. It writes to `data` in place."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self.model, self.data, self.ik_data = model, data, mujoco.MjData(model)
        self.site_id, self.hand_id = model.site("tcp").id, model.body("hand").id
        self.joint_limits = tuple(model.jnt_range[:7].T)

    @property
    def position(self) -> np.ndarray:
        """World-frame position (3,) of the tool center point, in m."""
        return self.data.site_xpos[self.site_id]

    @property
    def velocity(self) -> np.ndarray:
        """World-frame linear velocity (3,) of the tool center point, in m/s, from the joint velocities."""
        jacobian = np.empty((3, self.model.nv))
        mujoco.mj_jacSite(self.model, self.data, jacobian, None, self.site_id)
        return jacobian @ self.data.qvel

    @property
    def gripper_width(self) -> float:
        """Distance between the fingers, in m."""
        return float(self.data.qpos[7:9].sum())

    def compute_proprio(self) -> np.ndarray:
        """Return (7,): position (m), rotation vector from `DOWNWARD_QUAT` (rad) and gripper width (m)."""
        orientation_offset = compute_relative_rotation(DOWNWARD_QUAT, self.data.xquat[self.hand_id])
        return np.concatenate([self.position, orientation_offset, [self.gripper_width]], dtype=np.float32)

    def set_pose(self, position: np.ndarray, rotation: ArrayLike = (0, 0, 0), gripper_width: float = 0.08) -> None:
        """Set the target and the joint positions to a pose, without simulating.

        Args:
            position: World-frame position (3,) of the tool center point, in m.
            rotation: World-frame rotation vector (3,) from `DOWNWARD_QUAT`, in rad.
            gripper_width: Distance between the fingers, in m.
        """
        self.target_position, self.target_quat = position, rotate_quaternion(DOWNWARD_QUAT, np.array(rotation, float))
        self.joint_targets = self._solve_inverse_kinematics(HOME_JOINT_POSITIONS, iterations=20)
        self.data.qpos[:9] = [*self.joint_targets, gripper_width / 2, gripper_width / 2]

    def apply_action(self, action: np.ndarray) -> None:
        """Simulate one control step of `action` (7,) = (dx, dy, dz, rx, ry, rz, grip), each in [-1, 1].

        Translation is in units of `MAX_TRANSLATION` and rotation in units of `MAX_ROTATION`, both in the world frame.
        The gripper closes if grip > 0 and opens otherwise.
        """
        position = np.clip(self.target_position + MAX_TRANSLATION * action[:3], *WORKSPACE)
        self.target_position = position.clip(self.position - MAX_TRACKING_ERROR, self.position + MAX_TRACKING_ERROR)
        orientation_offset = compute_relative_rotation(
            DOWNWARD_QUAT, rotate_quaternion(self.target_quat, MAX_ROTATION * action[3:6])
        )
        self.target_quat = rotate_quaternion(
            DOWNWARD_QUAT, orientation_offset.clip(-MAX_ORIENTATION_OFFSET, MAX_ORIENTATION_OFFSET)
        )
        start, self.joint_targets = self.joint_targets, self._solve_inverse_kinematics(self.joint_targets, iterations=2)
        self.data.ctrl[7] = 1 if action[6] > 0 else -1
        # A step change in the target would eject the candy.
        for joint_targets in start + (self.joint_targets - start) * RAMP_INDICES / RAMP_SEGMENTS:
            self.data.ctrl[:7] = joint_targets
            mujoco.mj_step(self.model, self.data, SUBSTEPS // RAMP_SEGMENTS)

    def _solve_inverse_kinematics(self, joint_targets: np.ndarray, iterations: int) -> np.ndarray:
        model, data, jacobian = self.model, self.ik_data, np.empty((6, self.model.nv))
        for _ in range(iterations):
            data.qpos[:7] = joint_targets
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            mujoco.mj_jacSite(model, data, jacobian[:3], jacobian[3:], self.site_id)
            position_error = self.target_position - data.site_xpos[self.site_id]
            error = np.concatenate(
                [position_error, compute_relative_rotation(data.xquat[self.hand_id], self.target_quat)]
            )
            J, posture_step = jacobian[:, :7], 0.02 * (HOME_JOINT_POSITIONS - joint_targets)
            joint_step = posture_step + J.T @ np.linalg.solve(J @ J.T + IK_DAMPING, error - J @ posture_step)
            joint_targets = (joint_targets + joint_step.clip(-0.3, 0.3)).clip(*self.joint_limits)
        return joint_targets
