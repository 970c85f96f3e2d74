"""The CBF-QP: linearise g at the nominal action, and project onto that half-space within the bounds.

By the KKT conditions the solution is clip(a_nom + λ ∇g / w), for the least λ ≥ 0 that meets the linear constraint.
g is not linear, so multiples of λ are evaluated too.
"""

import torch
from torch import Tensor

from latentcbf.control.solver import ProjectionProblem, Selection

MULTIPLIER_FACTORS = (1.0, 1.1, 1.3, 1.6, 2.0, 3.0, 5.0, 10.0)


def compute_multiplier(problem: ProjectionProblem, slack: Tensor, gradient: Tensor) -> Tensor:
    """Return the exact λ (B, 1). The linearised gain in g is concave in λ, so it is the minimum of its tangents."""
    distance_to_bound = torch.where(gradient > 0, problem.high, problem.low) - problem.nominal
    rate, max_gain = gradient.square() / problem.weights, gradient * distance_to_bound
    breakpoints = max_gain / (rate + 1e-20)  # the λ at which each dimension saturates
    is_saturated = (breakpoints[:, None] < breakpoints[..., None]).float()
    intercepts, slopes = (is_saturated * max_gain[:, None]).sum(dim=2), ((1 - is_saturated) * rate[:, None]).sum(dim=2)
    return ((-slack - intercepts) / (slopes + 1e-20)).amax(dim=1, keepdim=True).clamp(0, 1e12)


def correct_action(problem: ProjectionProblem) -> Selection:
    """Select among the solutions for each multiple of λ and the fallback action."""
    slack, gradient = problem.compute_gradient(problem.nominal)
    multipliers = compute_multiplier(problem, slack, gradient) * slack.new_tensor(MULTIPLIER_FACTORS)
    steps = multipliers[..., None] * (gradient / problem.weights)[:, None]
    return problem.select_and_refine(problem.clip(problem.nominal[:, None] + steps))
