"""A hard barrier condition, and a soft condition that the learned time to goal P decreases:

argmin ‖a − a_nom‖² + p relu(P(z′) − P(z) + c)²  subject to  g(a) ≥ 0
"""

import torch

from latentcbf.control.modes.line_search import compute_line_endpoints
from latentcbf.control.solver import ProjectionProblem, Selection, gather_selection

CLF_PENALTY_WEIGHT = 1.0  # p
CLF_DECREASE_STEPS = 0.5  # c
LINE_POINT_COUNT = 12


def correct_action(problem: ProjectionProblem) -> Selection:
    """Select among the fallback action and points on the lines of `line_search`."""
    nominal, t = problem.nominal[:, None, None], torch.linspace(0, 1, LINE_POINT_COUNT + 1)[1:, None]
    lines = nominal + t.to(nominal) * (compute_line_endpoints(problem)[:, :, None] - nominal)
    candidates = torch.cat([lines.flatten(1, 2), problem.fallback[:, None]], dim=1)
    penalty = CLF_PENALTY_WEIGHT * (problem.compute_clf_increase(candidates) + CLF_DECREASE_STEPS).relu().square()
    slacks = problem.compute_slack(candidates)
    return gather_selection(candidates, slacks, problem.find_best_index(candidates, slacks, penalty))
