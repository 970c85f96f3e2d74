"""The OOD model, and the OOD bound on the critic's targets."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from latentcbf.training.config import (
    OptimizationConfig,
    ReachabilityConfig,
    RegressionConfig,
)
from latentcbf.training.loop import Trainer
from latentcbf.training.nominal_actions import NominalActions
from latentcbf.training.ood import MIN_OOD_BOUND, fit_ood_bound, train_ood_model
from latentcbf.training.reachability import ReachabilityObjective
from latentcbf.training.time_scale import TimeScale
from world_model.spec import RobotSpec


def test_the_error_scale_is_high_where_the_model_is_inaccurate_or_the_robot_is_ood(make_dataset):
    """The features are an image feature and proprioception. The error is tenfold where the first exceeds 0.5."""

    def observe_features(z, action, features):
        return SimpleNamespace(posterior=features, error=(0.5 + torch.rand(len(z))) * (1 + 9 * (features[:, 0] > 0.5)))

    dynamics = SimpleNamespace(create_initial_latent=torch.clone, observe=observe_features)
    world_model = SimpleNamespace(spec=RobotSpec({}, 1, [-1.0], [1.0], []), feature_size=2, dynamics=dynamics)
    data = make_dataset(2 * torch.rand(500, 8, 2) - 1, 2 * torch.rand(500, 8, 1) - 1, torch.zeros(500, 8).bool())
    config = RegressionConfig(32, OptimizationConfig(300, 512, 2e-2))
    model = train_ood_model(world_model, data, TimeScale(25), config, Trainer())
    features, zeros = torch.tensor([[0, 0], [0.8, 0], [0, 4], [-3, 0]]), torch.zeros(4, 1)
    distance, error_scale = model(zeros, features, zeros)
    assert distance[:, 0].tolist() == pytest.approx([0, 0, 9, 0], rel=0.05, abs=0.02)
    assert error_scale[0] < 1.2 and 7 < error_scale[1] < 20 and error_scale[2] >= 10
    assert model(distance, 0 * features, zeros)[0][2] == pytest.approx(np.exp(-1.25 / 25) * distance[2].item())


def test_the_ood_bound_is_linear_in_the_distance_to_the_nearest_training_state():
    """The state (10, 0) occurs once in 5,000. The held-out distances are uniform in [0, 1], so τ is 0.8."""
    training_features = torch.zeros(5000, 2)
    training_features[1234, 0] = 10
    bound = fit_ood_bound(training_features, torch.linspace(0, 1, 101)[:, None] * torch.tensor([0, 1]), risk=0.2)
    assert bound.distance_threshold.item() == pytest.approx(0.8)
    z = torch.tensor([[0, 0, 7], [10, 0.8, 7], [0, -1.6, 7], [5, 0, 7]])  # the last column is the hidden state
    assert bound(z).tolist() == pytest.approx([2, 1, 0, MIN_OOD_BOUND], abs=1e-3)


@pytest.mark.parametrize("uses_bound", [False, True])
def test_the_ood_bound_lowers_the_critic_target_only_outside_the_data(make_known_model, make_dataset, uses_bound):
    """z′ = z + a / 10, the fallback is 0, and the margin is 0.5 everywhere. The data has 0.5 ≤ |z| ≤ 1."""
    states = torch.cat([torch.linspace(-1, -0.5, 51), torch.linspace(0.5, 1, 51)])[:, None]
    data = make_dataset(states[:, None].expand(-1, 10, -1), torch.zeros(102, 10, 1), torch.zeros(102, 10).bool())
    objective = ReachabilityObjective(
        ReachabilityConfig(None, None, 0.3, "actor", 0, 0.4, 0.3, 0),
        0.99,
        make_known_model(lambda z, action: z + action / 10),
        lambda z: torch.full_like(z[..., 0], 0.5),
        SimpleNamespace(compute_value_bound=lambda z: 1 + 0 * z[..., 0], predict_completion=lambda z: 0 * z[..., 0]),
        SimpleNamespace(value=lambda z, margin: margin, compute_fallback=torch.zeros_like),
        NominalActions(data, horizon=8),
        fit_ood_bound(states, torch.tensor([[1.05]]), risk=0.1) if uses_bound else None,
    )
    examples = objective.imagine_examples(1000)
    magnitudes = examples.latents[:, 0].abs()
    inside_targets, outside_targets = examples.returns[magnitudes > 0.46], examples.returns[magnitudes < 0.35]
    assert len(inside_targets) and len(outside_targets)
    assert torch.allclose(inside_targets, torch.tensor(0.5))
    assert torch.allclose(outside_targets, torch.tensor(0.5 * MIN_OOD_BOUND if uses_bound else 0.5))
