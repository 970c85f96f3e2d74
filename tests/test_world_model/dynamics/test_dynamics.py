"""The latent dynamics, with each predictor."""

from dataclasses import replace

import pytest
import torch

from world_model.dynamics.config import DynamicsConfig
from world_model.dynamics.model import PREDICTORS, Dynamics

DYNAMICS = DynamicsConfig(hidden_size=8, width=32, context=4, horizon=4, failure_weight=0)


def test_the_posterior_goes_from_the_prior_to_the_observation_as_emission_noise_falls():
    model = Dynamics(DYNAMICS, feature_size=2, action_size=1).requires_grad_(False)
    z, action, features = torch.randn(5, model.latent_size), torch.randn(5, 1), torch.randn(5, 2)
    for log_variance, expected in [(30, model.step(z, action)[:, :2]), (-30, features)]:
        model.log_emission.fill_(log_variance)
        assert torch.allclose(model.observe(z, action, features).posterior[:, :2], expected, atol=1e-5)


@pytest.mark.parametrize("kind", PREDICTORS)
def test_the_hidden_state_is_reset_at_the_start_of_an_episode(kind):
    model, features, actions = Dynamics(replace(DYNAMICS, kind=kind), 2, 1), torch.randn(1, 6, 2), torch.randn(1, 6, 1)
    is_first = (torch.arange(6) == 3)[None]
    concatenated, _ = model.observe_sequence(features, actions, is_first)
    separate, _ = model.observe_sequence(features[:, 3:], actions[:, 3:], is_first[:, 3:])
    assert torch.equal(concatenated[:, 3:], separate)


def test_the_transformer_attends_to_exactly_its_history():
    model, actions = Dynamics(replace(DYNAMICS, kind="transformer", history=2), 2, 1), torch.zeros(1, 4, 1)
    model.requires_grad_(False).log_emission.fill_(-60)  # so that each state is its observation
    features, all_false = torch.randn(1, 4, 2), torch.zeros(1, 4, dtype=torch.bool)

    def predict_next_state(perturbed_step):
        z = model.observe_sequence(features + (torch.arange(4) == perturbed_step)[:, None], actions, all_false)[0][
            :, -1
        ]
        return model.step(z, actions[:, 0])[:, :2]

    assert [torch.allclose(predict_next_state(t), predict_next_state(9), atol=1e-5) for t in range(4)] == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize("kind", PREDICTORS)
def test_the_dynamics_learn_to_predict_an_integrator_in_open_loop(kind):
    model = Dynamics(replace(DYNAMICS, kind=kind), feature_size=1, action_size=1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    schedule, all_false = (
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 250),
        torch.zeros(32, 8, dtype=torch.bool),
    )
    for _ in range(250):
        actions = 2 * torch.rand(32, 8, 1) - 1
        optimizer.zero_grad()
        model.compute_losses(0.1 * (actions.cumsum(dim=1) - actions), actions, all_false.float(), all_false)[
            "loss"
        ].backward()
        optimizer.step()
        schedule.step()
    path = model.imagine(model.create_initial_latent(torch.zeros(1, 1)), torch.full((1, 4, 1), 0.5))
    assert path[0, :, 0].tolist() == pytest.approx([0.05, 0.1, 0.15, 0.2], abs=0.015)
