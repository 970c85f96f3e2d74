"""Normalised gradient ascent on g until the constraint holds, as in the Unrolling Safety Layer."""

import torch

from latentcbf.control.solver import ProjectionProblem, Selection

STEP_SIZES = (0.1, 0.2, 0.3, 0.5, 0.9)  # their sum spans the action range


def correct_action(problem: ProjectionProblem) -> Selection:
    """Select among the iterates and the fallback action."""
    action, iterates = problem.nominal, []
    for step_size in STEP_SIZES:
        slack, gradient = problem.compute_gradient(action)
        direction = gradient / problem.weights
        next_action = action + step_size * direction / (direction.norm(dim=1, keepdim=True) + 1e-12)
        iterates.append(action := torch.where(slack >= 0, action, problem.clip(next_action[:, None])[:, 0]))
    return problem.select_and_refine(torch.stack(iterates, dim=1))
