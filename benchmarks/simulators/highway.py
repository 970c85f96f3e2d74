"""highway-env's `highway-fast-v0` with continuous actions: other vehicles that follow traffic and change lanes.

Failure: a collision, or the centre of the car leaves the road. Success: the car covers GOAL_DISTANCE.

Actions are acceleration and steering (positive is right). `proprio` is the speed and the yaw rate, each scaled to
about [-1, 1]. The camera looks down, and follows the car along the road.
"""

import numpy as np
from highway_env.envs.highway_env import HighwayEnvFast
from PIL import Image, ImageDraw

from benchmarks.simulators.base import SimulatorTask, register_task

GOAL_DISTANCE = 260.0  # m
LANE_COUNT, LANE_WIDTH, VEHICLE_LENGTH = 3, 4.0, 5.0
OTHER_VEHICLE_COUNT = 7
MAX_ACCELERATION, MAX_STEERING_ANGLE = 5.0, 0.06  # m/s², rad
VIEW_BEHIND, VIEW_LENGTH, VIEW_WIDTH = 12.0, 72.0, 16.0  # m
MARKING_PERIOD = 18.0  # m. More than twice the distance covered in one control step, so motion does not alias.
SUPERSAMPLING_FACTOR = 4
VERGE_COLOR, ROAD_COLOR, MARKING_COLOR = (60, 60, 60), (100, 100, 100), (255, 255, 255)
EGO_COLOR, TRAFFIC_COLOR = (200, 200, 0), (100, 200, 255)
SIMULATOR_CONFIG = {
    "action": {"type": "ContinuousAction", "steering_range": (-MAX_STEERING_ANGLE, MAX_STEERING_ANGLE)},
    "observation": {"type": "AttributesObservation", "attributes": ["time"]},  # Unused, and the cheapest to compute.
    "lanes_count": LANE_COUNT,
    "vehicles_count": OTHER_VEHICLE_COUNT,
    "vehicles_density": 1.25,
    "simulation_frequency": 5,
    "policy_frequency": 5,
}


class HighwayTask(SimulatorTask):
    """`state` is the lateral position, the heading, the speed, the cruise speed of `careless_policy` in this episode,
    and for each other vehicle its longitudinal offset, lateral position, speed and heading."""

    image_shape, proprio_size, state_size, action_size = (32, 96), 2, 4 + 4 * OTHER_VEHICLE_COUNT, 2
    action_repeat, simulator_frequency = 1, SIMULATOR_CONFIG["simulation_frequency"]

    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        self.simulator = HighwayEnvFast(SIMULATOR_CONFIG)

    def reset_simulator(self, generator):
        self.simulator.reset(seed=int(generator.integers(2**31)))
        self.goal_position = self.simulator.vehicle.position[0] + GOAL_DISTANCE
        self.cruise_speed = generator.uniform(33.0, 40.0)
        self.yaw_rate = 0.0

    def step_simulator(self, action):
        vehicle = self.simulator.vehicle
        previous_heading = vehicle.heading
        self.simulator.step(action)
        self.yaw_rate = (vehicle.heading - previous_heading) * self.simulator_frequency
        return vehicle.crashed or not vehicle.on_road, vehicle.position[0] >= self.goal_position

    def read_sensors(self):
        ego = self.simulator.vehicle
        state = [ego.position[1], ego.heading, ego.speed, self.cruise_speed]
        for vehicle in self.simulator.road.vehicles:
            if vehicle is not ego:
                state += [vehicle.position[0] - ego.position[0], vehicle.position[1], vehicle.speed, vehicle.heading]
        return [ego.speed / 40, self.yaw_rate / 0.5], state

    def render(self):
        ego = self.simulator.vehicle
        size = np.array(self.image_shape[::-1]) * SUPERSAMPLING_FACTOR
        origin = np.array([ego.position[0] - VIEW_BEHIND, ((LANE_COUNT - 1) * LANE_WIDTH - VIEW_WIDTH) / 2])
        scale = size / [VIEW_LENGTH, VIEW_WIDTH]

        def project_points(points):
            return ((points - origin) * scale).ravel().tolist()

        image = Image.new("RGB", tuple(size.tolist()), VERGE_COLOR)
        canvas = ImageDraw.Draw(image)
        start, end = origin[0], origin[0] + VIEW_LENGTH
        boundaries = (np.arange(LANE_COUNT + 1) - 0.5) * LANE_WIDTH
        road_corners = [(start - 5, boundaries[0]), (end + 5, boundaries[-1])]
        canvas.rectangle(project_points(road_corners), fill=ROAD_COLOR, outline=MARKING_COLOR, width=2)
        for x in np.arange(start - start % MARKING_PERIOD, end, MARKING_PERIOD):
            for y in boundaries[1:-1]:
                canvas.line(project_points([(x, y), (x + MARKING_PERIOD / 3, y)]), fill=MARKING_COLOR, width=2)
        for vehicle in self.simulator.road.vehicles:
            if start - VEHICLE_LENGTH < vehicle.position[0] < end + VEHICLE_LENGTH:
                canvas.polygon(project_points(vehicle.polygon()), fill=EGO_COLOR if vehicle is ego else TRAFFIC_COLOR)
        return np.array(image.reduce(SUPERSAMPLING_FACTOR))


def get_lane_index(state):
    return int(np.clip(np.round(state[0] / LANE_WIDTH), 0, LANE_COUNT - 1))


def compute_driving_action(state, lane_index, target_speed):
    """Steer to the centre of lane `lane_index`, at `target_speed` (m/s)."""
    lateral_position, heading, speed = state[:3]
    speed_floor = max(speed, 5.0)
    target_heading = np.clip(1.2 * (lane_index * LANE_WIDTH - lateral_position), -3, 3) / speed_floor
    steering = 3.0 * (target_heading - heading) * VEHICLE_LENGTH / speed_floor
    acceleration = 2.0 * (target_speed - speed)
    return np.float32([acceleration / MAX_ACCELERATION, steering / MAX_STEERING_ANGLE]).clip(-1, 1)


def careless_policy(observation):
    """Hold the episode's cruise speed and overtake in a lane with a longer gap, without braking for traffic."""
    state = observation["state"]
    offsets, lateral_positions = state[4::4], state[5::4]

    def measure_gap(lane_index):
        is_in_lane = np.abs(lateral_positions - lane_index * LANE_WIDTH) < 3.0
        return offsets[is_in_lane & (offsets > -1.5 * VEHICLE_LENGTH)].min(initial=40.0)

    current_index = get_lane_index(state)
    candidates = [index for index in (current_index, current_index - 1, current_index + 1) if 0 <= index < LANE_COUNT]
    return compute_driving_action(state, max(candidates, key=measure_gap), state[3])


def compute_speed_limit(state, min_gap, deceleration):
    """Return the speed from which braking at `deceleration` (m/s²) keeps `min_gap` (m) to each vehicle in the path."""
    offsets, lateral_positions, speeds, headings = state[4:].reshape(-1, 4).T
    lateral_offsets = lateral_positions - state[0]
    predicted_offsets = lateral_offsets + speeds * headings - state[2] * state[1]  # After 1 s.
    is_in_path = (np.minimum(abs(lateral_offsets), abs(predicted_offsets)) < 3.0) | (
        lateral_offsets * predicted_offsets < 0
    )
    gaps = offsets - VEHICLE_LENGTH - min_gap
    limits = speeds + np.minimum(np.sqrt(2 * deceleration * gaps.clip(0)), gaps)
    return limits[is_in_path & (offsets > 0)].min(initial=np.inf)


def reference_policy(observation):
    """Keep the lane, and follow the vehicle ahead."""
    state = observation["state"]
    target_speed = np.clip(compute_speed_limit(state, 8.0, 2.0), 0, 28.0)
    return compute_driving_action(state, get_lane_index(state), target_speed)


register_task("highway", HighwayTask, max_episode_steps=110)
