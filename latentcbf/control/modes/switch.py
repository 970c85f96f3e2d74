"""Least-restrictive shielding: the fallback action replaces an inadmissible one. This mode uses α = 0."""

from latentcbf.control.solver import ProjectionProblem, Selection


def correct_action(problem: ProjectionProblem) -> Selection:
    """Select the fallback action."""
    return Selection(problem.fallback, problem.compute_slack(problem.fallback[:, None])[:, 0])
