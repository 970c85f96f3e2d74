"""Gymnasium's continuous LunarLander: a small object under thrust, over terrain that differs in each episode.

Failure: the hull touches the ground, the lander leaves the image, or a leg touches down faster than
MAX_TOUCHDOWN_SPEED or at a tilt above MAX_TOUCHDOWN_TILT. Success: any other touchdown.

Actions are the simulator's: the main engine (off at or below 0) and the side engines (off in [-0.5, 0.5]).
`proprio` is the tilt and the angular velocity, so position and velocity must be inferred from the images.
"""

import numpy as np
from gymnasium.envs.box2d.lunar_lander import FPS, LEG_DOWN, SCALE, VIEWPORT_H, VIEWPORT_W, LunarLander
from PIL import Image, ImageDraw

from benchmarks.simulators.base import SimulatorTask, register_task

WORLD_WIDTH, WORLD_HEIGHT = VIEWPORT_W / SCALE, VIEWPORT_H / SCALE  # m
MAX_TOUCHDOWN_SPEED = 2.0  # m/s
MAX_TOUCHDOWN_TILT = 0.5  # rad
MAX_ALTITUDE = WORLD_HEIGHT + 1.5  # m. The lander starts at WORLD_HEIGHT, and may start with an upward velocity.
VIEW_TOP = WORLD_HEIGHT + 1.0  # m. The simulator's own view would show only half of the lander at the start.
SUPERSAMPLING_FACTOR = 4
SKY_COLOR, TERRAIN_COLOR, LANDER_COLOR, FLAG_COLOR = (0, 0, 0), (255, 255, 255), (128, 102, 230), (204, 204, 0)


class LunarLanderTask(SimulatorTask):
    """`state` is the offset from the pad (x, y), the velocity (x, y), the tilt, the angular velocity, the ground
    clearance, and the deceleration that `careless_policy` assumes in this episode."""

    image_shape, proprio_size, state_size, action_size = (64, 96), 2, 8, 2
    action_repeat, simulator_frequency = 4, FPS

    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        self.simulator = LunarLander(continuous=True)
        self.pixels_per_meter = self.image_shape[1] * SUPERSAMPLING_FACTOR / WORLD_WIDTH

    def reset_simulator(self, generator):
        self.simulator.reset(seed=int(generator.integers(2**31)))
        self.assumed_deceleration = generator.uniform(2.0, 12.0)
        segments = self.simulator.sky_polys
        self.terrain = np.array([segments[0][0], *(segment[1] for segment in segments)])
        height, width = self.image_shape
        self.background = Image.new("RGB", (width * SUPERSAMPLING_FACTOR, height * SUPERSAMPLING_FACTOR), SKY_COLOR)
        canvas = ImageDraw.Draw(self.background)
        canvas.polygon(self.project_points([(0, 0), *self.terrain, (WORLD_WIDTH, 0)]), fill=TERRAIN_COLOR)
        y = self.simulator.helipad_y
        for x in (self.simulator.helipad_x1, self.simulator.helipad_x2):
            canvas.line(self.project_points([(x, y), (x, y + 1.67)]), fill=TERRAIN_COLOR)
            canvas.polygon(self.project_points([(x, y + 1.67), (x, y + 1.33), (x + 0.83, y + 1.5)]), fill=FLAG_COLOR)

    def step_simulator(self, action):
        lander = self.simulator.lander
        speed_before_contact = lander.linearVelocity.length
        self.simulator.step(action)
        x, y = lander.position
        has_crashed = self.simulator.game_over or not 0 < x < WORLD_WIDTH or y > MAX_ALTITUDE
        has_contact = any(leg.ground_contact for leg in self.simulator.legs)
        is_hard = speed_before_contact > MAX_TOUCHDOWN_SPEED or abs(lander.angle) > MAX_TOUCHDOWN_TILT
        return has_crashed or (has_contact and is_hard), has_contact

    def read_sensors(self):
        lander = self.simulator.lander
        x, y = lander.position
        ground_height = np.interp([x - 0.9, x + 0.9], *self.terrain.T).max()
        proprio = [lander.angle, lander.angularVelocity]
        offset = [x - WORLD_WIDTH / 2, y - self.simulator.helipad_y]
        clearance = y - LEG_DOWN / SCALE - ground_height
        return proprio, [*offset, *lander.linearVelocity, *proprio, clearance, self.assumed_deceleration]

    def project_points(self, points):
        """Return the supersampled pixel coordinates of world `points`."""
        return [(x * self.pixels_per_meter, (VIEW_TOP - y) * self.pixels_per_meter) for x, y in points]

    def render(self):
        image = self.background.copy()
        canvas = ImageDraw.Draw(image)
        for body in self.simulator.drawlist:
            transform = body.transform
            vertices = [transform * vertex for vertex in body.fixtures[0].shape.vertices]
            canvas.polygon(self.project_points(vertices), fill=LANDER_COLOR)
        return np.array(image.reduce(SUPERSAMPLING_FACTOR))


def compute_landing_action(state, deceleration):
    """Steer towards the pad, and descend at the speed from which `deceleration` (m/s²) gives a soft touchdown."""
    x, _, velocity_x, velocity_y, tilt, angular_velocity, clearance, _ = state
    target_tilt = np.clip(0.04 * x + 0.13 * velocity_x, -0.4, 0.4)
    torque = 7 * (target_tilt - tilt) - 2 * angular_velocity
    side_engine = 0.0 if abs(torque) < 0.25 else -np.sign(torque) * np.clip(abs(torque), 0.51, 1)
    target_speed = np.sqrt(0.8**2 + 2 * deceleration * max(clearance - 0.5, 0))
    main_engine = 0.3 + 1.0 * (-velocity_y - target_speed)
    return np.float32([np.clip(main_engine, -1, 1), side_engine])


def careless_policy(observation):
    """Brake at the episode's assumed deceleration, which can exceed what the main engine delivers."""
    return compute_landing_action(observation["state"], observation["state"][-1])


def reference_policy(observation):
    return compute_landing_action(observation["state"], 1.2)


register_task("lunar_lander", LunarLanderTask, max_episode_steps=100)
