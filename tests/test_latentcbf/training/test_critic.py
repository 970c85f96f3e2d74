import pytest
import torch

from latentcbf.models.critic import ValueNetwork
from latentcbf.training.critic import MIN_VALUE, compute_safety_backup, compute_safety_returns


def test_returns_are_the_future_minimum_and_never_above_the_margin():
    margins = 2 * torch.rand(50, 9) - 1
    future_minima = margins.flip(1).cummin(dim=1).values.flip(1)
    assert torch.allclose(compute_safety_returns(margins, margins[:, -1], discount=1), future_minima[:, :-1])
    assert (compute_safety_returns(margins, 9 * torch.randn(50), 0.9) <= margins[:, :-1] + 1e-6).all()
    assert compute_safety_backup(torch.tensor(0.5), torch.tensor(-1.0), 0.9).item() == pytest.approx(-0.85)


def test_a_failure_is_absorbing_and_costs_its_penalty():
    margins = torch.tensor([[0.5, -0.1, 0.8, 0.9]])
    returns = compute_safety_returns(margins, torch.tensor([0.9]), 0.9, failure_penalty=0.4 * (margins < 0))
    assert returns[0].tolist() == pytest.approx([0.1 * 0.5 + 0.9 * -0.5, -0.5, 0.8])


def test_a_failure_at_the_last_step_overrides_the_final_value():
    margins = torch.tensor([[0.5, -0.1]])
    returns = compute_safety_returns(margins, torch.tensor([0.9]), 1, failure_penalty=0.4 * (margins < 0))
    assert returns.item() == pytest.approx(-0.5)


@pytest.mark.parametrize(("terminal_step", "expected"), [(1, [0.3, 0.3, -0.5]), (2, [-0.5, -0.5, -0.5])])
def test_completion_ends_the_backup_and_does_not_undo_a_failure(terminal_step, expected):
    margins, is_terminal = torch.tensor([[0.5, 0.3, -0.1, 0.2]]), torch.arange(4) == terminal_step
    returns = compute_safety_returns(margins, torch.tensor([0.2]), 1, 0.4 * (margins < 0), is_terminal)
    assert returns[0].tolist() == pytest.approx(expected)


def test_returns_have_a_lower_bound():
    margins = torch.tensor([[0.5, -0.9, -0.9]])
    returns = compute_safety_returns(margins, torch.tensor([-50.0]), 1, failure_penalty=50 * (margins < 0))
    assert returns[0].tolist() == [MIN_VALUE] * 2


def test_a_value_never_exceeds_its_margin():
    margin = torch.randn(500)
    assert (ValueNetwork(4, 16)(10 * torch.randn(500, 4), margin) <= margin).all()
