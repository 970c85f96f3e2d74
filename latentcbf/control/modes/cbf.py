"""The nearest admissible action on the path from the nominal action, through the hold action, to the fallback.

Slowing down keeps the robot on its policy's trajectory, where the model has the most data. A search of the whole
action space exploits errors of the model, such as a wrist angle that occludes a spill.
"""

from collections.abc import Sequence

import numpy as np
import torch

from latentcbf.control.solver import ProjectionProblem, Selection

PATH_POINT_COUNT = 17


def compute_path_positions(weights: Sequence[float]) -> np.ndarray:
    """Return each dimension's position (N, A) on the path, in [0, 2]. Its rate is the inverse of its weight."""
    weighted_positions = np.unique(np.outer(weights, np.linspace(0, 2, PATH_POINT_COUNT)))
    return np.minimum(weighted_positions[:, None] / np.array(weights), 2)


def correct_action(problem: ProjectionProblem) -> Selection:
    """Search the path. Only its last point, the fallback action, can change a binary dimension."""
    nominal, hold_action, fallback = problem.nominal[:, None], problem.hold_action[:, None], problem.fallback[:, None]
    t = nominal.new_tensor(compute_path_positions(problem.weight_values)) * ~problem.binary
    path = nominal + t.clamp(max=1) * (hold_action - nominal) + (t - 1).relu() * (fallback - hold_action)
    return problem.search_path(torch.cat([path, fallback], dim=1))
