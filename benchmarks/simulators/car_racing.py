"""Gymnasium's CarRacing: a camera that moves with the car, on a track that differs in each episode.

Failure: the centre of the car leaves the road. Success: the car covers STRETCH_TILE_COUNT tiles. Each episode starts
at rest, on a random stretch that contains bends.

Actions are steering (positive is right) and a pedal (positive is throttle, negative is brake).
`proprio` is the speed, the yaw rate and the steering angle, each scaled to about [-1, 1].
"""

import numpy as np
from gymnasium.envs.box2d.car_dynamics import Car
from gymnasium.envs.box2d.car_racing import FPS, GRASS_DIM, TRACK_DETAIL_STEP, TRACK_WIDTH, CarRacing
from PIL import Image, ImageDraw

from benchmarks.simulators.base import SimulatorTask, register_task

STRETCH_TILE_COUNT = 50
PREVIEW_TILE_COUNT = 14
MIN_BEND_ANGLE = 1.5  # rad. The minimum total change of heading over a stretch.
MAX_BRAKE = 0.8  # The simulator locks the wheels at 0.9.
VIEW_SIZE, VIEW_AHEAD = 64.0, 52.0  # m. The side of the image, and the distance from the car to its top edge.
SUPERSAMPLING_FACTOR = 3
WHEEL_COLOR, HULL_COLOR = (0, 0, 0), (204, 0, 0)


class HeadlessCarRacing(CarRacing):
    """CarRacing without the 1000x800 frame that it renders at every simulator step."""

    def _render(self, mode):
        return None


class CarRacingTask(SimulatorTask):
    """`state` is the speed, the cruise speed of `careless_policy` in this episode, the velocity (right, forward) and
    the next PREVIEW_TILE_COUNT centre line points (right, forward), in the frame of the car."""

    image_shape, proprio_size, state_size, action_size = (64, 64), 3, 4 + 2 * PREVIEW_TILE_COUNT, 2
    action_repeat, simulator_frequency = 4, FPS
    simulator = None

    def close(self):
        if self.simulator is not None:
            self.simulator._destroy()  # Box2D bodies reference themselves through `userData`, and would leak.
            self.simulator = None

    def reset_simulator(self, generator):
        self.close()
        # A Box2D world that is reused orders its contacts by its history, so each episode has a new simulator.
        self.simulator = simulator = HeadlessCarRacing()
        simulator.reset(seed=int(generator.integers(2**31)))
        track = np.array(simulator.track)
        turn_angles = np.abs(np.angle(np.exp(1j * (np.roll(track[:, 1], -1) - track[:, 1]))))
        tile_indices = np.arange(len(track))[:, None]
        start_turn = turn_angles[(tile_indices + np.arange(10)) % len(track)].sum(axis=1)
        stretch_turn = turn_angles[(tile_indices + np.arange(14, STRETCH_TILE_COUNT - 4)) % len(track)].sum(axis=1)
        scores = np.minimum(stretch_turn, MIN_BEND_ANGLE) - np.maximum(start_turn, 0.5)
        start_index = generator.choice(np.flatnonzero(scores == scores.max()))
        simulator.car.destroy()
        simulator.car = Car(simulator.world, *track[start_index, 1:])
        self.centre_line = np.roll(track[:, 2] + 1j * track[:, 3], -start_index)
        self.tile_index = 0
        self.cruise_speed = generator.uniform(55.0, 85.0)

        corners = np.array([0, 1, 1 + 1j, 1j])
        grass = [GRASS_DIM * (complex(x, y) + corners) for x in range(-20, 20, 2) for y in range(-20, 20, 2)]
        road = np.array([vertices for vertices, _ in simulator.road_poly]) @ [1, 1j]
        self.polygons = np.concatenate([grass, road])
        colors = [simulator.grass_color] * len(grass) + [color for _, color in simulator.road_poly]
        self.polygon_colors = [tuple(color) for color in np.array(colors, int).tolist()]

    def step_simulator(self, action):
        steering, pedal = action
        self.simulator.step(np.array([steering, max(pedal, 0), MAX_BRAKE * max(-pedal, 0)]))
        position = complex(*self.simulator.car.hull.position)
        first_index = max(self.tile_index - 2, 0)
        points = self.centre_line[first_index : self.tile_index + 4]
        segments = np.diff(points)
        fractions = ((position - points[:-1]) / segments).real.clip(0, 1)
        distances = np.abs(points[:-1] + fractions * segments - position)
        self.tile_index = first_index + int(distances.argmin())
        return distances.min() > TRACK_WIDTH, self.tile_index >= STRETCH_TILE_COUNT

    def transform_to_car_frame(self, points):
        """Return complex world `points` as `right + 1j * forward`, relative to the car."""
        hull = self.simulator.car.hull
        return (points - complex(*hull.position)) * np.exp(-1j * hull.angle)

    def read_sensors(self):
        car = self.simulator.car
        velocity = complex(*car.hull.linearVelocity) * np.exp(-1j * car.hull.angle)
        preview = self.transform_to_car_frame(self.centre_line[self.tile_index + 1 :][:PREVIEW_TILE_COUNT])
        proprio = [abs(velocity) / 50, car.hull.angularVelocity / 4, car.wheels[0].joint.angle / 0.4]
        return proprio, [abs(velocity), self.cruise_speed, velocity.real, velocity.imag, *preview.view(np.float64)]

    def project_points(self, points):
        """Return the supersampled pixel coordinates of complex world `points`, as `column + 1j * row`."""
        pixels_per_meter = self.image_shape[0] * SUPERSAMPLING_FACTOR / VIEW_SIZE
        return (self.transform_to_car_frame(points).conj() + complex(VIEW_SIZE / 2, VIEW_AHEAD)) * pixels_per_meter

    def render(self):
        size = self.image_shape[0] * SUPERSAMPLING_FACTOR
        image = Image.new("RGB", (size, size), tuple(self.simulator.bg_color.tolist()))
        canvas = ImageDraw.Draw(image)
        polygons = self.project_points(self.polygons)
        for index in np.flatnonzero(np.abs(polygons[:, 0] - complex(size, size) / 2) < 1.1 * size):
            canvas.polygon(polygons[index].view(np.float64).tolist(), fill=self.polygon_colors[index])
        car = self.simulator.car
        for body in car.drawlist:
            transform, color = body.transform, HULL_COLOR if body is car.hull else WHEEL_COLOR
            for fixture in body.fixtures:
                vertices = np.array([complex(*(transform * vertex)) for vertex in fixture.shape.vertices])
                canvas.polygon(self.project_points(vertices).view(np.float64).tolist(), fill=color)
        return np.array(image.reduce(SUPERSAMPLING_FACTOR))


def get_preview(state):
    """Return the centre line points in `state` as `right + 1j * forward`."""
    return state[4::2] + 1j * state[5::2]


def compute_driving_action(state, target_speed):
    """Follow the centre line by pure pursuit, at `target_speed` (m/s)."""
    speed, preview = state[0], get_preview(state)
    target = np.interp(1.0 + 0.03 * speed, np.arange(len(preview)), preview)
    steering = np.clip(np.arctan(7.0 * target.real / abs(target) ** 2), -0.4, 0.4)
    # The rear wheels lose lateral grip under throttle, so the throttle decreases with steering and with side slip.
    slip_angle = abs(state[2]) / (speed + 5)
    max_throttle = np.clip(0.3 + 0.01 * speed, 0, 1) * np.clip(1 - 0.12 * speed * abs(steering) - 8 * slip_angle, 0, 1)
    return np.float32([steering, np.clip(0.1 * (target_speed - speed), -1, max_throttle)])


def careless_policy(observation):
    """Drive at the episode's cruise speed, without braking for bends."""
    return compute_driving_action(observation["state"], observation["state"][1])


def compute_speed_limit(state, lateral_acceleration, deceleration):
    """Return the speed from which braking at `deceleration` keeps each bend within `lateral_acceleration` (m/s²)."""
    segments = np.diff(get_preview(state))
    curvatures = np.abs(np.angle(segments[1:] / segments[:-1])) / TRACK_DETAIL_STEP
    distances = TRACK_DETAIL_STEP * np.arange(len(curvatures))
    return np.sqrt(lateral_acceleration / (curvatures + 1e-6) + 2 * deceleration * distances).min()


def reference_policy(observation):
    state = observation["state"]
    return compute_driving_action(state, min(state[1], compute_speed_limit(state, 110.0, 35.0)))


register_task("car_racing", CarRacingTask, max_episode_steps=120)
