"""The published solver: the nearest admissible action of a fixed set of samples, with no refinement."""

from functools import cache

import torch
from torch.quasirandom import SobolEngine

from latentcbf.control.solver import ProjectionProblem, Selection

SAMPLES_PER_DIMENSION = 32
LINE_POINT_COUNT = 25


@cache
def create_samples(action_size: int) -> list[list[float]]:
    """Return quasi-random normalised actions (N, A), as lists, which any device can read."""
    return (2 * SobolEngine(action_size).draw(SAMPLES_PER_DIMENSION * action_size) - 1).tolist()


def correct_action(problem: ProjectionProblem) -> Selection:
    """Search samples of the whole action space, of each axis, and of the line to the fallback action."""
    nominal, size = problem.nominal[:, None], len(problem.weights)
    points = nominal.new_tensor(create_samples(size))
    axes = torch.eye(size).repeat_interleave(SAMPLES_PER_DIMENSION, dim=0).to(nominal)
    candidates = torch.cat([0 * nominal + points, nominal + axes * (points - nominal)], dim=1)
    fractions = torch.linspace(0, 1, LINE_POINT_COUNT)[:, None].to(nominal)
    line = nominal + fractions * (problem.fallback[:, None] - nominal)
    candidates = problem.clip_continuous_actions(torch.cat([candidates, line], dim=1))
    return problem.select_best(torch.cat([candidates, problem.fallback[:, None]], dim=1))
