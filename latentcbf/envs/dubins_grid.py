"""Ground truth for Dubins: the Hamilton-Jacobi avoid value, by dynamic programming on a grid."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentcbf.envs.dubins import ARENA, DT, MAX_TURN, compute_signed_distance, integrate_dynamics, wrap_angle

GRID_HALF_WIDTH = 2.0  # m; exceeds ARENA, so that boundary effects do not change the value inside the arena


class GridValue:
    """The fixed point of V(s) = min(ℓ(s), maxₐ V(f(s, a))), where ℓ is the signed distance to the obstacles."""

    margin = staticmethod(compute_signed_distance)

    def __init__(self, cells: int = 101, headings: int = 73, horizon: float = 1.5, binary: bool = False) -> None:
        """Compute the value table. See `solve_value_table` for the arguments."""
        self.table = solve_value_table(cells, headings, horizon, binary)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """Return the trilinearly interpolated value (...,) at `states` (..., 3)."""
        points = _compute_grid_coordinates(states.reshape(1, 1, 1, -1, 3))
        return _interpolate_table(self.table, points).numpy().reshape(states.shape[:-1])

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` states (count, 3), sampled from `rng` uniformly over the arena and all headings."""
        return rng.uniform(-1, 1, (count, 3)) * [ARENA, ARENA, np.pi]

    def compute_smoothness(self) -> dict[str, float]:
        """Return smoothness statistics of the value over 20,000 sampled states.

        `max_jump` is the largest one-step change under a saturated turn. `flat` is the fraction of safe states at
        which the values after the two saturated turns differ by less than 1e-4.
        """
        states = self.sample(np.random.default_rng(0), 20000)
        value, q = (
            self(states),
            np.stack([self(integrate_dynamics(states, turn_rate)) for turn_rate in (-MAX_TURN, MAX_TURN)]),
        )
        is_flat = np.abs(q[0] - q[1])[value > 0] < 1e-4
        return {"max_jump": float(np.abs(q - value).max()), "flat": float(is_flat.mean())}

    def slices(self) -> dict[str, np.ndarray]:
        """Return constant-heading state grids (41, 41, 3) for the report, keyed by plot title."""
        x, y = np.meshgrid(*2 * [np.linspace(-ARENA, ARENA, 41)])
        return {f"heading {angle}°": np.dstack([x, y, np.full_like(x, np.radians(angle))]) for angle in (0, 45, 90)}


@cache
def solve_value_table(cells: int, headings: int, horizon: float, binary: bool) -> Tensor:
    """Return the avoid value (cells, cells, headings), indexed by (x, y, heading), by value iteration.

    Args:
        cells: Number of grid points along each of x and y.
        headings: Number of grid points over [-π, π].
        horizon: Time horizon, in s.
        binary: Replace the margin ℓ with its sign, to model a saturated classifier.
    """
    axis_coordinates = np.linspace(-GRID_HALF_WIDTH, GRID_HALF_WIDTH, cells)
    states = np.stack(
        np.meshgrid(axis_coordinates, axis_coordinates, np.linspace(-np.pi, np.pi, headings), indexing="ij"), axis=-1
    )
    margin = torch.from_numpy(compute_signed_distance(states)).float()
    table = margin = margin.sign() if binary else margin
    # The dynamics are affine in the turn rate, so the optimal rate is saturated, or zero on a singular arc.
    successors = _compute_grid_coordinates(
        np.stack([integrate_dynamics(states, turn_rate) for turn_rate in (-MAX_TURN, 0, MAX_TURN)])
    )
    for _ in range(round(horizon / DT)):
        table = torch.minimum(margin, _interpolate_table(table, successors).amax(dim=0))
    return table


def _interpolate_table(table: Tensor, points: Tensor) -> Tensor:
    tables = table.expand(len(points), 1, -1, -1, -1)
    return F.grid_sample(tables, points, padding_mode="border", align_corners=True)[:, 0]


def _compute_grid_coordinates(states: np.ndarray) -> Tensor:
    """Convert `states` (..., 3) to `grid_sample` coordinates: (heading, y, x), scaled to [-1, 1]."""
    x, y, heading = np.moveaxis(states, -1, 0)
    return torch.from_numpy(
        np.stack([wrap_angle(heading) / np.pi, y / GRID_HALF_WIDTH, x / GRID_HALF_WIDTH], axis=-1)
    ).float()
