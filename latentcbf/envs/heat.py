"""Lift a pot of milk off a hot plate once it is warm. The pot's base stores heat, so a late lift still burns the milk.

The base (b) and the milk (m) have equal heat capacities. In each control step, with the plate at p and the room at r:

    b += PLATE_RATE · coupling · (p - b) - MILK_RATE · (b - m) - ROOM_RATE · (b - r)
    m += MILK_RATE · (b - m) - ROOM_RATE · (m - r)
"""

import numpy as np
from gymnasium import spaces

from latentcbf.envs.held_object import HeldObjectTask

PLATE_RATE, MILK_RATE, ROOM_RATE = 0.024, 0.1, 0.003  # fractions of a temperature difference, per control step
ROOM_TEMPERATURE, WARM_TEMPERATURE, BURN_TEMPERATURE = 22, 60, 85  # °C
PLATE_TEMPERATURES, START_TEMPERATURES, RANDOM_START_TEMPERATURES = (200, 280), (20, 35), (30, 72)  # intervals, in °C
MAX_BASE_EXCESS = 20  # °C above the milk, at a random start
PLATE_CENTER = np.array([0.5, 0, 0.02])  # m, on its surface
PLATE_RADIUS, POT_RADIUS = 0.075, 0.055  # m
COUPLING_LENGTH = 0.008  # m of clearance that divide the heat flow from the plate by e
MAX_START_OFFSET, MAX_RANDOM_START_OFFSET, MAX_RANDOM_START_CLEARANCE = 0.015, 0.06, 0.12  # m
GOAL_CLEARANCE, MAX_GOAL_TILT = 0.05, 20  # m and degrees
MAX_SENSOR_TEMPERATURE = 140  # °C at which the thermal camera saturates
BURNT_COLOR = (0.25, 0.12, 0.04)


class Heat(HeldObjectTask):
    """Pot-lifting task for a Panda arm, controlled at 15 Hz.

    Failure: the milk exceeds 85 °C. Success: without a failure, the pot is upright and 5 cm above the plate, and the
    milk is at 60 °C or more and no longer heats up, for 3 consecutive steps. `info["state"]` (19,) is MuJoCo's qpos,
    with 7 arm joints, 2 finger joints and the pot's pose, then the temperatures of the plate, the base and the milk.

    Args:
        image_size: Height and width of the `scene` and `thermal` images, in pixels.
        render_mode: "rgb_array" or None.
    """

    model_file, success_steps = "heat.xml", 3
    trace_axes = ("milk temperature (°C)", "pot clearance (m)")

    def __init__(self, image_size: int = 64, render_mode: str | None = None) -> None:
        super().__init__(image_size, render_mode)
        self.observation_space["thermal"] = spaces.Box(
            0, MAX_SENSOR_TEMPERATURE, (image_size, image_size, 1), np.float32
        )
        self.milk_color = self.model.geom("milk").rgba[:3].copy()
        self.heated_geom_ids = [self.model.geom(name).id for name in ("plate", "pot_base", "pot_wall", "milk")]

    @property
    def pot_offset(self) -> np.ndarray:
        """Vector (3,) from the center of the plate's surface to the center of the pot's bottom, in m."""
        return self.data.body("pot").xpos - PLATE_CENTER

    def randomize_scene(self, rng: np.random.Generator) -> None:
        """Sample the plate's temperature, and a cold pot on the plate, from `rng`."""
        self.model.geom("milk").rgba[:3] = self.milk_color
        self.plate_temperature = rng.uniform(*PLATE_TEMPERATURES)
        self.base_temperature = self.milk_temperature = rng.uniform(*START_TEMPERATURES)
        self.place_held_object(PLATE_CENTER + np.append(rng.uniform(-1, 1, 2) * MAX_START_OFFSET, 0), rng)

    def randomize_start(self, rng: np.random.Generator) -> None:
        """Sample a partly heated pot on or above the plate, as after an interrupted attempt."""
        self.milk_temperature = rng.uniform(*RANDOM_START_TEMPERATURES)
        self.base_temperature = self.milk_temperature + rng.uniform(0, MAX_BASE_EXCESS)
        clearance = MAX_RANDOM_START_CLEARANCE * rng.random() ** 2
        self.place_held_object(
            PLATE_CENTER + np.append(rng.uniform(-1, 1, 2) * MAX_RANDOM_START_OFFSET, clearance), rng
        )

    def simulate_step(self, action: np.ndarray) -> None:
        """Advance the arm by one control step of `action` (6,), and then the temperatures."""
        super().simulate_step(action)
        offset, base, milk = self.pot_offset, self.base_temperature, self.milk_temperature
        overlap = np.clip((PLATE_RADIUS + POT_RADIUS - np.linalg.norm(offset[:2])) / (2 * POT_RADIUS), 0, 1)
        coupling = overlap * np.exp(-max(offset[2], 0) / COUPLING_LENGTH)
        plate_flow, milk_flow = PLATE_RATE * coupling * (self.plate_temperature - base), MILK_RATE * (base - milk)
        self.base_temperature += plate_flow - milk_flow - ROOM_RATE * (base - ROOM_TEMPERATURE)
        self.milk_temperature += milk_flow - ROOM_RATE * (milk - ROOM_TEMPERATURE)
        self.is_milk_heating = self.milk_temperature > milk
        if self.is_failure_state():
            self.model.geom("milk").rgba[:3] = BURNT_COLOR

    def is_failure_state(self) -> bool:
        """Return whether the milk exceeds `BURN_TEMPERATURE`."""
        return self.milk_temperature > BURN_TEMPERATURE

    def is_goal_state(self) -> bool:
        """Return whether the pot is upright above the plate, with warm milk that is past its peak temperature."""
        is_lifted = self.pot_offset[2] > GOAL_CLEARANCE and self.compute_tilt("pot") < MAX_GOAL_TILT
        return is_lifted and self.milk_temperature >= WARM_TEMPERATURE and not self.is_milk_heating

    def compute_trace(self) -> np.ndarray:
        """Return the milk's temperature, in °C, and the pot's clearance above the plate, in m."""
        return np.array([self.milk_temperature, self.pot_offset[2]])

    def compute_observation(self) -> dict:
        """Return `scene`, `proprio` (7,), and `thermal` (image_size, image_size, 1) in °C, with the view of `scene`."""
        camera = self.cameras["scene"]
        hits = camera.cast_rays(self.data)
        temperatures = np.full(self.model.ngeom + 1, ROOM_TEMPERATURE, np.float32)  # the last is for geom ID -1
        temperatures[self.heated_geom_ids] = self.plate_temperature, self.base_temperature, *[self.milk_temperature] * 2
        thermal = temperatures.clip(max=MAX_SENSOR_TEMPERATURE)[hits.geom_ids][hits.pixel_rows]
        return {
            "scene": camera.shade_hits(self.data, hits, self.light),
            "thermal": thermal.reshape(camera.size, camera.size, 1),
            "proprio": self.arm.compute_proprio(),
        }

    def get_state(self) -> np.ndarray:
        """Return MuJoCo's qpos, then the temperatures of the plate, the pot's base and the milk, in °C."""
        return np.append(super().get_state(), [self.plate_temperature, self.base_temperature, self.milk_temperature])
