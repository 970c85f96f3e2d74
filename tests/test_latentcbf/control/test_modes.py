"""The filter modes and their solver, on Q-functions with known solutions."""

from dataclasses import replace

import pytest
import torch

from latentcbf.control.constraint import compute_q_lower_bound
from latentcbf.control.modes import MODES
from latentcbf.control.solver import ProjectionProblem


def make_problem(compute_slack, nominal, fallback, binary=(), weights=None):
    size, ones = nominal.shape[1], torch.ones_like(nominal)
    binary = torch.tensor([dimension in binary for dimension in range(size)])
    weights = weights or [1.0] * size
    samples = torch.full((len(nominal), 16, size), torch.nan)
    return ProjectionProblem(
        compute_slack,
        nominal,
        nominal * binary,
        fallback,
        -ones,
        ones,
        weights,
        binary,
        samples,
        lambda a: -1 + 0 * a[..., 0],
    )


def make_ball_problem(dimensions, count=300, **settings):
    """Each admissible set is a random ball, with the fallback at its centre."""
    centre, nominal = 2 * torch.rand(2, count, dimensions) - 1
    squared_radius = 2 * torch.rand(count, 1) + 0.01
    return make_problem(
        lambda a: squared_radius - (a - centre[:, None]).square().sum(dim=-1), nominal, centre, **settings
    )


def solve_by_grid_search(problem, points=201):
    axes = [torch.linspace(-1, 1, points)] * problem.nominal.shape[1]
    grid = torch.cartesian_prod(*axes).reshape(1, -1, len(axes)).expand(len(problem.nominal), -1, -1)
    return problem.select_best(grid).action


@pytest.mark.parametrize(
    ("mode", "tolerance"), [("cbf", 0.03), ("gradient", 0.03), ("qp", 0.03), ("line_search", 0.03), ("clf_cbf", 0.17)]
)
def test_in_one_dimension_a_mode_finds_the_brute_force_optimum(mode, tolerance):
    problem = make_ball_problem(1)
    error = (MODES[mode](problem).action - solve_by_grid_search(problem, 2001))[
        problem.compute_slack(problem.nominal[:, None]) < 0
    ]
    assert error.abs().quantile(0.95) < tolerance


@pytest.mark.parametrize(("mode", "ratio"), [("qp", 1.001), ("gradient", 1.03), ("line_search", 1.15), ("cbf", 1.5)])
def test_on_half_planes_the_distance_is_near_the_brute_force_one(mode, ratio):
    normal, nominal = torch.randn(60, 1, 2), 2 * torch.rand(60, 2) - 1
    fallback = normal[:, 0].sign()
    level = (normal * nominal.lerp(fallback, 0.05 + 0.8 * torch.rand(60, 1))[:, None]).sum(dim=-1)
    problem = make_problem(lambda a: (normal * a).sum(dim=-1) - level, nominal, fallback, weights=[1.0, 2])
    distance, best = (
        problem.compute_cost(a[:, None]).sqrt() for a in (MODES[mode](problem).action, solve_by_grid_search(problem))
    )
    assert 0.97 < distance.sum() / best.sum() < ratio


def test_resample_takes_the_first_admissible_sample_and_else_the_fallback():
    problem = make_problem(lambda a: -a[..., 0], torch.ones(2, 1), -torch.ones(2, 1))
    samples = torch.tensor([[0.5, -0.7, -0.1], [0.5, 0.2, 0.9]])[..., None]
    assert MODES["resample"](replace(problem, policy_samples=samples)).action[:, 0].tolist() == pytest.approx(
        [-0.7, -1]
    )


def test_clf_cbf_minimizes_the_sum_of_distance_and_clf_penalty():
    problem = make_problem(lambda a: a[..., 0].abs() - 0.5, torch.tensor([[0.1]]), torch.ones(1, 1))
    problem = replace(
        problem, compute_clf_increase=lambda a: a[..., 0]
    )  # the time to goal decreases on the farther side
    grid = torch.linspace(-1, 1, 2001)[None, :, None]
    objective = problem.compute_cost(grid) + (grid[..., 0] + 0.5).relu().square()
    best = grid[0, objective.masked_fill(problem.compute_slack(grid) < 0, torch.inf).argmin()].item()
    assert best < 0 < MODES["cbf"](problem).action.item()
    assert MODES["clf_cbf"](problem).action.item() == pytest.approx(best, abs=0.1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dimensions", [1, 3, 7])
def test_outputs_are_in_bounds_and_admissible(mode, dimensions):
    problem = make_ball_problem(dimensions)
    action, slack = MODES[mode](problem)
    assert (slack >= 0).all() and action.abs().max() <= 1
    assert torch.allclose(problem.compute_slack(action[:, None])[:, 0], slack, atol=1e-5)


def test_the_correction_is_continuous_in_the_q_lower_bound():
    q_lower_bound, nominal = torch.linspace(-0.9, 0.9, 500)[:, None], torch.ones(500, 1)
    action, _ = MODES["cbf"](make_problem(lambda a: -a[..., 0] - q_lower_bound, nominal, -nominal))
    assert action == pytest.approx(-q_lower_bound, abs=1e-3)


@pytest.mark.parametrize("weights", [[1.0, 1], [1.0, 4], [3.0, 1]])
def test_weights_distribute_the_correction_as_in_the_optimum(weights):
    problem = make_problem(lambda a: 1.3 - a.sum(dim=-1), torch.ones(1, 2), -torch.ones(1, 2), weights=weights)
    assert torch.allclose(MODES["cbf"](problem).action, solve_by_grid_search(problem), atol=0.02)


@pytest.mark.parametrize("mode", MODES)
def test_a_binary_dimension_is_never_interpolated(mode):
    problem = make_ball_problem(3, binary=[2])
    problem.nominal[:, 2], problem.hold_action[:, 2], problem.fallback[:, 2] = 1, 1, problem.fallback[:, 2].sign()
    assert set(MODES[mode](problem).action[:, 2].tolist()) == {-1, 1}


@pytest.mark.parametrize("mode", MODES)
def test_when_every_q_is_negative_the_safest_action_is_taken(mode):
    """Admitting by Q / max Q > α would pass the nominal action here."""
    nominal, q_lower_bound = (
        torch.tensor([[1.0]]),
        compute_q_lower_bound(torch.tensor([[-0.1]]), threshold=0, decay=0.9),
    )
    action, slack = MODES[mode](make_problem(lambda a: -0.2 - 0.1 * a[..., 0] - q_lower_bound, nominal, -nominal))
    assert action.item() == -1 and slack.item() < 0


def test_a_nonfinite_q_is_never_selected():
    candidates, slack = torch.tensor([[[0.0], [0.5], [1.0]]]), torch.tensor([[torch.nan, torch.inf, -1]])
    assert replace(make_ball_problem(1, 1), nominal=torch.zeros(1, 1)).find_best_index(candidates, slack).item() == 2
