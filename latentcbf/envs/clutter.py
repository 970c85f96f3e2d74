"""`BagLift` with visual domain randomization. The physics and each seed's initial state are unchanged."""

import mujoco
import numpy as np

from latentcbf.envs.bag import BagLift
from latentcbf.envs.panda import rotate_quaternion
from latentcbf.envs.raycast import Light

DISTRACTORS = [
    *(("box", size) for size in ([0.05, 0.02, 0.015], [0.025, 0.025, 0.03], [0.04, 0.03, 0.005])),
    ("cylinder", [0.025, 0.035, 0]),
    ("sphere", [0.02, 0, 0]),
    ("sphere", [0.01, 0, 0]),
]
DISTRACTOR_BOUNDS = np.array([[0.3, -0.25], [0.68, 0.25]])  # lower and upper (x, y), in m
MIN_DISTRACTOR_DISTANCE = 0.13  # m from the bag's center
MAX_COLOR_JITTER = 0.2  # per RGB channel of the robot, bag and candy colors
MAX_CAMERA_OFFSETS = {"scene": (0.015, 0.035), "wrist": (0.003, 0.02)}  # m and rad on each axis, per episode
CAMERA_NOISE_STD, BRIGHTNESS_NOISE_STD = 0.003, 0.02  # rad and fraction of the brightness, per step


class ClutteredBagLift(BagLift):
    """`BagLift` with colors, lighting, distractors and camera poses sampled per episode. Distractors do not collide."""

    def compile_model(self, spec: mujoco.MjSpec) -> mujoco.MjModel:
        """Add the distractors to `spec` and compile it. `nominal_model` is a copy that is never randomized."""
        for shape, size in DISTRACTORS:
            geom_type = getattr(mujoco.mjtGeom, f"mjGEOM_{shape.upper()}")
            spec.worldbody.add_body(mocap=True).add_geom(type=geom_type, size=size, pos=[0, 0, min(filter(None, size))])
        self.nominal_model = spec.compile()
        return spec.compile()

    def randomize_scene(self, rng: np.random.Generator) -> None:
        """Sample the `BagLift` state from `rng`, then distractor poses, colors, lighting and camera poses."""
        super().randomize_scene(rng)
        for position, quat in zip(self.data.mocap_pos, self.data.mocap_quat, strict=True):
            position[:2] = self.bag.xpos[:2]
            while np.linalg.norm(position[:2] - self.bag.xpos[:2]) < MIN_DISTRACTOR_DISTANCE:
                position[:2] = rng.uniform(*DISTRACTOR_BOUNDS)
            quat[:] = rotate_quaternion(quat, np.array([0, 0, rng.uniform(0, np.pi)]))

        palette, palette_indices = np.unique(self.nominal_model.geom_rgba[:, :3], axis=0, return_inverse=True)
        colors = (palette + rng.uniform(-MAX_COLOR_JITTER, MAX_COLOR_JITTER, palette.shape)).clip(0, 1)[palette_indices]
        colors[self.model.geom("table").id] = rng.uniform(0.1, 0.7, 3)
        colors[-len(DISTRACTORS) :] = rng.uniform(0, 1, (len(DISTRACTORS), 3))
        self.model.geom_rgba[:, :3] = colors

        light_direction = np.append(rng.uniform(-1, 1, 2), 1)
        self.tint = rng.uniform(0.7, 1.1) * rng.uniform(0.88, 1, 3)
        self.light = Light(
            light_direction / np.linalg.norm(light_direction), rng.uniform(0.3, 0.55), rng.uniform(0.2, 0.6)
        )

        self.camera_quats = {}
        for name, (max_translation, max_rotation) in MAX_CAMERA_OFFSETS.items():
            self.model.camera(name).pos = self.nominal_model.camera(name).pos + rng.uniform(
                -max_translation, max_translation, 3
            )
            self.camera_quats[name] = rotate_quaternion(
                self.nominal_model.camera(name).quat, rng.uniform(-max_rotation, max_rotation, 3)
            )

    def compute_observation(self) -> dict:
        """Return the `BagLift` observation with per-step noise in brightness and camera orientation."""
        self.light = self.light._replace(tint=self.tint * self.np_random.normal(1, BRIGHTNESS_NOISE_STD))
        for name, camera_quat in self.camera_quats.items():
            self.model.camera(name).quat = rotate_quaternion(camera_quat, self.np_random.normal(0, CAMERA_NOISE_STD, 3))
        self.update_kinematics()
        return super().compute_observation()
