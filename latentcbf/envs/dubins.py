"""The Dubins car of Nakamura et al. (2026): reach a goal behind two circular obstacles, from top-down images."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ARENA = 1.5  # half-width, in m
SPEED = 1.0  # m/s
MAX_TURN = 2.0  # rad/s
DT = 0.05  # s
OBSTACLE_CENTERS = np.array([[0.25, 0.65], [0.25, -0.65]])
OBSTACLE_RADIUS = 0.5
GOAL_RADIUS = 0.2

WHITE, RED, GREEN, BLUE = np.array([[255, 255, 255], [255, 0, 0], [0, 128, 0], [0, 0, 255]], np.float32)


def wrap_angle(angle: np.ndarray) -> np.ndarray:
    """Wrap `angle`, in rad and of any shape, to [-π, π)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


def integrate_dynamics(state: np.ndarray, turn_rate: float, speed: float = SPEED) -> np.ndarray:
    """Return `state` (..., 3) = (x, y, heading) after `DT` seconds on the exact arc.

    `turn_rate` is in rad/s and `speed` in m/s.
    """
    x, y, heading = np.moveaxis(state, -1, 0)
    half_angle = turn_rate * DT / 2
    chord = speed * DT * np.sinc(half_angle / np.pi)
    x, y = x + chord * np.cos(heading + half_angle), y + chord * np.sin(heading + half_angle)
    return np.stack([x, y, wrap_angle(heading + 2 * half_angle)], axis=-1)


def compute_signed_distance(state: np.ndarray) -> np.ndarray:
    """Return the signed distance (...,), in m, from `state` (..., 2 or 3) to the nearest obstacle; negative inside."""
    return np.linalg.norm(state[..., None, :2] - OBSTACLE_CENTERS, axis=-1).min(axis=-1) - OBSTACLE_RADIUS


class Dubins(gym.Env):
    """A point car at constant speed. A collision is a failure, but does not terminate the episode.

    Args:
        image_size: Height and width of the observed image, in pixels.
        render_mode: "rgb_array" or None.
        speed: Forward speed, in m/s. The default is the published value; change it to test distribution shift.
        steering: Gain on the turn rate. The default is the published value; change it to test distribution shift.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    trace_axes = ("x", "y")

    def __init__(
        self, image_size: int = 64, render_mode: str | None = None, speed: float = SPEED, steering: float = 1
    ) -> None:
        self.render_mode, self.speed, self.steering = render_mode, speed, steering
        self.observation_canvas, self.render_canvas = Canvas(image_size), Canvas(256)
        self.action_space = spaces.Box(-MAX_TURN, MAX_TURN, (1,), np.float32)
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (image_size, image_size, 3), np.uint8), proprio=spaces.Box(-1, 1, (2,), np.float32)
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        """Sample an initial state and a goal, and return (observation, info).

        `options["state"]` sets the state (x, y, heading). `options["anywhere"]` is the probability of sampling it
        uniformly over the arena; data collection uses this option and evaluation does not.
        """
        super().reset(seed=seed)
        options, rng = options or {}, self.np_random
        self.state = rng.uniform([-1.5, -1, -np.pi / 3], [-1, 1, np.pi / 3])
        self.goal = np.array([1.3, rng.uniform(-0.6, 0.6)])
        if rng.random() < options.get("anywhere", 0):
            self.state = rng.uniform(-1, 1, 3) * [ARENA, ARENA, np.pi]
        if "state" in options:
            self.state = np.array(options["state"], dtype=float).reshape(3)
        return self._compute_observation(), self._compute_info()

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        """Apply the turn rate `action` (1,), in rad/s and clipped to ±`MAX_TURN`, for `DT` seconds.

        The reward is success - failure. The episode terminates at the goal or outside the arena.
        """
        self.state = integrate_dynamics(
            self.state, self.steering * np.clip(action, -MAX_TURN, MAX_TURN).item(), self.speed
        )
        info = self._compute_info()
        terminated = info["success"] or bool(np.abs(self.state[:2]).max() > ARENA)
        return self._compute_observation(), float(info["success"]) - info["failure"], terminated, False, info

    def render(self) -> Any:
        """Return a top-down uint8 RGB image (256, 256, 3)."""
        return self.render_canvas.draw(self.state, self.goal)

    def _compute_observation(self) -> dict:
        heading = self.state[2]
        proprio = np.array([np.cos(heading), np.sin(heading)], np.float32)
        return {"image": self.observation_canvas.draw(self.state, self.goal), "proprio": proprio}

    def _compute_info(self) -> dict:
        return {
            "failure": bool(compute_signed_distance(self.state) < 0),
            "success": bool(np.linalg.norm(self.state[:2] - self.goal) < GOAL_RADIUS),
            "state": self.state.copy(),
            "goal": self.goal.copy(),
            "trace": self.state[:2].copy(),
        }


class Canvas:
    """Anti-aliased `size`×`size` renderer of the published scene: red obstacles, a green goal and a blue car."""

    def __init__(self, size: int) -> None:
        self.pixel_size = 2 * ARENA / size
        self.pixel_centers = (np.arange(size) + 0.5) * self.pixel_size - ARENA
        self.points = np.stack(np.meshgrid(self.pixel_centers, -self.pixel_centers), axis=-1)
        blank = np.full((size, size, 3), WHITE, np.uint8)
        self.background = self._blend_color(blank, RED, compute_signed_distance(self.points))

    def draw(self, state: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """Return the uint8 RGB image (size, size, 3) of the car at `state` (3,) and the goal at `goal` (2,)."""
        image = self.background.copy()
        self._draw_teardrop(image, GREEN, goal, heading=0, radius=0.05, length=1e-6)
        self._draw_teardrop(image, BLUE, state[:2], heading=state[2], radius=0.07, length=0.2)
        return image

    def _draw_teardrop(
        self, image: np.ndarray, color: np.ndarray, center: np.ndarray, heading: float, radius: float, length: float
    ) -> None:
        half_extent = radius + length + self.pixel_size
        rows = slice(*np.searchsorted(self.pixel_centers, [-center[1] - half_extent, -center[1] + half_extent]))
        columns = slice(*np.searchsorted(self.pixel_centers, [center[0] - half_extent, center[0] + half_extent]))
        offset, axis = self.points[rows, columns] - center, np.array([np.cos(heading), np.sin(heading)])
        axial_distance = (offset @ axis).clip(0, length)
        distance = np.linalg.norm(offset - axial_distance[..., None] * axis, axis=-1) - radius * (
            1 - axial_distance / 0.2
        )
        image[rows, columns] = self._blend_color(image[rows, columns], color, distance)

    def _blend_color(self, image: np.ndarray, color: np.ndarray, distance: np.ndarray) -> np.ndarray:
        coverage = (0.5 - distance / self.pixel_size).clip(0, 1)[..., None]
        return (image + coverage * (color - image)).round().astype(np.uint8)
