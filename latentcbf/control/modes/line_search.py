"""Bisection along several directions, as in the Implicit Safe Set Algorithm."""

import torch
from torch import Tensor

from latentcbf.control.solver import ProjectionProblem, Selection

BISECTION_COUNT = 4


def compute_line_endpoints(problem: ProjectionProblem) -> Tensor:
    """Return the ends (B, N, A) of the lines: both bounds of each dimension, the hold action and the fallback."""
    axes = 2 * torch.eye(len(problem.weights)).to(problem.nominal)
    axis_endpoints = problem.nominal[:, None] + torch.cat([axes, -axes])
    endpoints = torch.cat([axis_endpoints, problem.hold_action[:, None], problem.fallback[:, None]], dim=1)
    return problem.clip_continuous_actions(endpoints)


def correct_action(problem: ProjectionProblem) -> Selection:
    """Bisect each line from the nominal action, and select among the results and the fallback action."""
    far_ends = compute_line_endpoints(problem)
    near_ends = problem.nominal[:, None].expand_as(far_ends)
    for _ in range(BISECTION_COUNT):
        midpoints = (far_ends + near_ends) / 2
        is_admissible = (problem.compute_slack(midpoints) >= 0)[..., None]
        far_ends = torch.where(is_admissible, midpoints, far_ends)
        near_ends = torch.where(is_admissible, near_ends, midpoints)
    return problem.select_and_refine(far_ends)
