"""A double integrator (x, v) with |a| ≤ 1 and a wall at x = 1. It can stop in time iff x + relu(v)² / 2 < 1."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from latentcbf.models.critic import Critic
from latentcbf.training.config import (
    OptimizationConfig,
    ReachabilityConfig,
    RegressionConfig,
)
from latentcbf.training.loop import Trainer
from latentcbf.training.nominal_actions import NominalActions
from latentcbf.training.outcomes import train_outcome_model
from latentcbf.training.reachability import ReachabilityObjective, train_reachability_critic
from latentcbf.training.time_scale import TimeScale
from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config

TIME_STEP, HORIZON = 0.15, 10


def integrate(z, action):
    position, velocity = z.split(1, dim=-1)
    acceleration = TIME_STEP * action
    return torch.cat([position + TIME_STEP * (velocity + acceleration / 2), velocity + acceleration], dim=-1)


def compute_margin(z):
    return (1 - z[..., 0]).tanh()


@pytest.mark.parametrize("action_input", [False, True])
def test_the_trained_critic_matches_the_analytic_value_and_brakes(make_known_model, make_dataset, action_input):
    model, time_scale = make_known_model(integrate, state_size=2), TimeScale(3 * HORIZON)
    starts = torch.rand(400, 2) * torch.tensor([1.5, 2]) - 0.5
    actions = (2.6 * torch.rand(400, 1, 1) - 1.6).clamp(min=-1).expand(-1, 12, -1)
    states = torch.cat([starts[:, None], model.dynamics.imagine(starts, actions[:, :-1])], dim=1)
    data = make_dataset(states, actions, states[..., 0] > 1)

    outcome_config = RegressionConfig(32, OptimizationConfig(200, 256, 1e-2))
    outcomes = train_outcome_model(model.dynamics, data, time_scale, outcome_config, Trainer())
    config, critic = validate_config(compose_config([])).critic, Critic(2, 32, 1, action_input=action_input)
    reachability = replace(config.reachability, discount=0.995)
    config = replace(config, reachability=reachability, fit=OptimizationConfig(600 if action_input else 300, 256, 1e-2))
    train_reachability_critic(critic, model, compute_margin, outcomes, data, time_scale, config, Trainer())

    z = torch.cartesian_prod(torch.linspace(-0.4, 0.95, 30), torch.linspace(-0.4, 1.4, 30))
    values, clearance = critic.value(z, compute_margin(z)), 1 - z[:, 0] - z[:, 1].relu().square() / 2
    assert (values[clearance < -0.1] < 0).all() and (values[clearance > 0.25] > 0).all()
    assert (values - clearance.tanh())[clearance > 0.25].abs().mean() < 0.05  # the value is tanh(clearance)
    assert (critic.compute_fallback(z)[(clearance.abs() < 0.2) & (z[:, 1] > 0.5)] < -0.8).all()


def test_a_failure_lowers_the_target_by_its_penalty_even_if_the_margin_recovers(make_known_model, make_dataset):
    """z′ = z + 1 under any action. The margin is −0.1 at z = 3, and 0.5 elsewhere."""
    states = torch.arange(12.0)[None, :, None]
    objective = ReachabilityObjective(
        ReachabilityConfig(None, None, 0, "actor", 0, 0.4, 0.3, 0),
        1,
        make_known_model(lambda z, action: z + 1),
        lambda z: torch.where((z[..., 0] - 3).abs() < 0.5, -0.1, 0.5),
        SimpleNamespace(compute_value_bound=lambda z: 1 + 0 * z[..., 0], predict_completion=lambda z: 0 * z[..., 0]),
        SimpleNamespace(value=lambda z, margin: margin, compute_fallback=torch.zeros_like),
        NominalActions(make_dataset(states, torch.zeros_like(states), states[..., 0] == 3), horizon=6),
    )
    examples = objective.imagine_examples(400)
    precedes_failure = examples.latents[:, 0] < 3.5
    assert precedes_failure.any()
    assert torch.allclose(examples.returns, torch.where(precedes_failure, -0.1 - 0.4 * 0.5, 0.5))
