import pytest
import torch

from latentcbf.models.steering import SteeringModel
from latentcbf.training.config import OptimizationConfig
from latentcbf.training.loop import Trainer
from latentcbf.training.steering import has_both_outcomes, select_dimensions, train_steering_model


def test_the_dimension_that_decides_the_outcome_is_found(make_dataset):
    """Episodes fail at their end if dimension 1 is positive. Dimension 0 is noise, and the binary one is like 1."""
    is_failing = torch.arange(80) % 2 == 0
    actions = torch.where(is_failing, 0.6, -0.4)[:, None, None] + 0.05 * torch.randn(80, 10, 3)
    actions[..., 0] = 2 * torch.rand(80, 10) - 1
    failure = is_failing[:, None] & (torch.arange(10) == 9)
    data, model = make_dataset(torch.randn(80, 10, 2), actions, failure, success=~is_failing), SteeringModel(2, 3, 16)
    train_steering_model(model, data, torch.tensor([False, False, True]), OptimizationConfig(150, 64, 1e-2), Trainer())

    assert model.is_steered.tolist() == [False, True, False]
    failing_q, successful_q = model.compute_q(torch.zeros(1, 2), torch.tensor([[[0, 0.6, 0.6], [0, -0.4, -0.4]]]))[0]
    assert failing_q < 0.1 < model.threshold < successful_q
    assert model.predict_successful_action(torch.zeros(1, 2))[0, 1] == pytest.approx(-0.4, abs=0.08)
    assert has_both_outcomes(data) and not has_both_outcomes(data.select_episodes(is_failing))


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([0.02, 0.6, -0.3, 0.38], [False, True, False, True]), ([1, 1, 1], [True] * 3), ([0, -1], [False, False])],
)
def test_the_fewest_dimensions_that_explain_the_gain_are_selected(gains, expected):
    assert select_dimensions(torch.tensor(gains).float()).tolist() == expected
