"""The margin's loss and its training."""

import pytest
import torch

from latentcbf.models.margin import HAZARD_SCALE, Margin
from latentcbf.training.config import (
    MarginLossConfig,
    MarginTrainingConfig,
    OptimizationConfig,
)
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.loop import Trainer
from latentcbf.training.margin import (
    NO_GRADIENT_PENALTY_LOSS,
    compute_clearance,
    compute_margin_loss,
    compute_margin_quality,
    compute_predictability_metric,
    train_margin,
)
from latentcbf.training.time_scale import TimeScale


def test_margin_loss_of_a_linear_margin():
    safe, failed = torch.tensor([[1.0, 0], [0.05, 0]]), torch.tensor([[-1.0, 0], [0.25, 0]])
    weights = MarginLossConfig(0.1, 10, slope=0.5, sign=1, offset=0.2, hazard_offset=0)
    losses = compute_margin_loss(lambda z: 2 * z[:, :1], safe, failed, weights)
    assert losses["zero_sum"].item() == pytest.approx(-0.75 - 1.05)
    assert losses["penalty"].item() == pytest.approx(1.5**2)
    assert losses["sign"].item() == pytest.approx(0.7 / 2 + 0.1 / 2)
    assert losses["loss"].item() == pytest.approx(-0.18 + 22.5 + 0.4)


@pytest.mark.parametrize(("hazard", "expected"), [(0, 0.4), (0.5, 0.1), (1, 0)])
def test_a_safe_state_of_lower_hazard_needs_a_higher_margin(hazard, expected):
    safe, failed = torch.tensor([[0, HAZARD_SCALE * float(hazard)]]), torch.tensor([[-1, HAZARD_SCALE]])
    weights = MarginLossConfig(0, 0, slope=0, sign=1, offset=0, hazard_offset=0.4)
    assert compute_margin_loss(lambda z: z[:, :1], safe, failed, weights)["loss"].item() == pytest.approx(expected)


def test_the_penalty_gives_a_ramp_where_nogp_gives_a_step():
    line, jumps = torch.linspace(-1, 1, 101)[:, None], {}
    for name, weights in {"gp": MarginLossConfig(0.1, 10, 0.5, 1, 0, 0), "nogp": NO_GRADIENT_PENALTY_LOSS}.items():
        margin = Margin(feature_size=1, width=16)
        optimizer = torch.optim.Adam(margin.parameters(), 1e-2)
        for _ in range(300):
            optimizer.zero_grad()
            compute_margin_loss(margin.logit, torch.rand(64, 1), -torch.rand(64, 1), weights)["loss"].backward()
            optimizer.step()
        quality = compute_margin_quality([margin(line).detach()], [line[:, 0] < 0])
        assert quality["accuracy"] > 0.93
        jumps[name] = quality["max_jump"]
    assert jumps["gp"] < 0.02 and jumps["nogp"] > 0.2


def test_the_predictability_metric_scales_each_direction_by_its_squared_r2():
    r2, mixing = torch.tensor([1, 0.5, 0]), torch.tensor([[2, 1, 0], [0, 3, 1], [1, 0, 0.5]])
    sources, errors = torch.randn(20_000, 3), (1 - r2).sqrt() * torch.randn(20_000, 3)
    metric = compute_predictability_metric(sources @ mixing.T + 7, errors @ mixing.T + 1)  # offsets have no effect
    assert torch.allclose(mixing.inverse() @ metric @ mixing, r2.square().diag(), atol=0.05)


def test_a_prepended_transform_equals_transforming_the_features():
    margin, features, matrix = Margin(feature_size=3, width=8), torch.randn(10, 3), torch.randn(3, 3)
    expected = margin(features @ matrix.T)
    margin.prepend_transform(matrix)
    assert torch.allclose(margin(features), expected, atol=1e-5)


@pytest.mark.parametrize(("success", "expected"), [([True, False], 0.25), ([False, False], 1)])
def test_clearance_is_the_lowest_margin_of_a_success_over_the_median_safe_margin(success, expected):
    margins, time = torch.tensor([0.8, 0.2, 0.9, 0.9, 0.8, -0.1]), torch.arange(3).repeat(2)
    is_success, zeros = torch.tensor(success).repeat_interleave(3), torch.zeros(6, 1)
    data = FeatureDataset(zeros, zeros, margins < 0, time >= 0, is_success, time, 2 - time, time >= 0)
    assert compute_clearance(margins, data) == pytest.approx(expected)


def test_the_trained_margin_is_positive_in_safe_states_and_negative_in_failed_ones(make_known_model, make_dataset):
    """z′ = z + a / 10 with a = 1, and z > 0 has failed."""
    states = (torch.arange(20) / 10 - 0.9 - torch.rand(100, 1) / 5)[..., None]
    data = make_dataset(states, torch.ones_like(states), states[..., 0] > 0)
    loss_config = MarginLossConfig(0.3, 10, slope=0.5, sign=5, offset=0.02, hazard_offset=0.4)
    config = MarginTrainingConfig(16, True, loss_config, OptimizationConfig(150, 64, 1e-2))
    dynamics = make_known_model(lambda z, action: z + action / 10).dynamics
    margins = train_margin(dynamics, data, TimeScale(10), config, Trainer())(
        torch.tensor([[-0.8], [-0.1], [0.1], [0.8]])
    )
    assert margins.sign().tolist() == [1, 1, -1, -1] and (margins.diff() < 0).all()
