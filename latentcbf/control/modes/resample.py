"""Rejection sampling from the policy, as in Conservative Safety Critics.

A policy that gives no samples is modelled as Gaussian around its action, with a deviation that grows with each draw.
"""

import numpy as np
import torch

from latentcbf.control.solver import ProjectionProblem, Selection, gather_selection
from world_model.tensor_ops import replace_nonfinite


def correct_action(problem: ProjectionProblem) -> Selection:
    """Select the first admissible of the samples and the fallback action, or the safest if none is admissible."""
    _, sample_count, action_size = map(int, problem.policy_samples.shape)
    deviations = np.linspace(0.2, 1.2, sample_count)[:, None]
    noise = problem.nominal.new_tensor(np.random.default_rng(0).normal(size=(sample_count, action_size)) * deviations)
    gaussian_samples = problem.clip_continuous_actions(problem.nominal[:, None] + noise / problem.weights.sqrt())
    samples = problem.clip(replace_nonfinite(problem.policy_samples, gaussian_samples))
    candidates = torch.cat([samples, problem.fallback[:, None]], dim=1)
    slacks = problem.compute_slack(candidates)
    priorities = torch.arange(sample_count + 1, 0, -1).to(slacks)
    scores = torch.where(slacks >= 0, priorities, replace_nonfinite(slacks, -torch.inf))
    return gather_selection(candidates, slacks, scores.argmax(dim=1, keepdim=True))
