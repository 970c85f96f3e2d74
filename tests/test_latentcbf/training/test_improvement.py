"""A point on a line, x′ = x + a / 10. The goal is x > 0.5, and x > 1 is a failure."""

import numpy as np
import pytest
import torch

from latentcbf.config import FilterConfig, Thresholds
from latentcbf.improved_policy import FeatureTracker
from latentcbf.models.actor import Actor
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.training.config import ImprovementConfig, OptimizationConfig
from latentcbf.training.experience import Experience, sample_improvement_batches
from latentcbf.training.improvement import ImprovementObjective, compute_reach_returns
from latentcbf.training.loop import Trainer
from latentcbf.training.time_scale import TimeScale


@pytest.mark.parametrize("name", ["lagrangian", "lyapunov", "shaping"])
def test_the_actor_reaches_the_goal_within_the_barrier(make_known_model, make_known_safety_model, make_dataset, name):
    """With α = 0.9, the barrier limits the action to 1 − x. The data's actions are random, and are not imitated."""
    safety_model = make_known_safety_model(make_known_model(lambda z, action: z + action / 10), lambda z: 1 - z[..., 0])
    checkpoint = FilterCheckpoint(safety_model, Thresholds(0, 0.05), FilterConfig("cbf", 0.9, 0), None)
    states = torch.cat([torch.rand(200, 5, 1) - 0.5, 0.5 + 0.2 * torch.rand(200, 1, 1)], dim=1)
    data = make_dataset(states, 2 * torch.rand_like(states) - 1, states[..., 0] > 1, success=True)
    config = ImprovementConfig(name, False, 1, 1, 16, OptimizationConfig(200, 64, 1e-2), [], None)
    objective = ImprovementObjective(actor := Actor(1, 1, 1, 16), checkpoint, TimeScale(8), config)
    experience = Experience(data, 0 * data.actions, 0 * data.actions, data.actions)
    batches = sample_improvement_batches(experience, None, actor, safety_model.world_model.dynamics, TimeScale(8), 64)
    batches = (batch._replace(successful_returns=0 * batch.successful_returns) for batch in batches)
    Trainer().train_network(objective, objective.compute_losses, batches, config.fit)

    far_action, near_action = actor(
        actor.create_state(torch.tensor([[-0.4], [0.4]]), torch.zeros(2, 1)), torch.zeros(2, 1)
    )[:, 0]
    assert far_action > 0.7 and 0.1 < near_action < 0.8


def test_a_return_is_the_highest_discounted_success_and_bootstraps_from_the_last_value():
    successes, discounts = torch.tensor([[0.0, 1.0], [0.3, 0.1]]), torch.full((2, 2), 0.5)
    returns = compute_reach_returns(successes, discounts, torch.tensor([[0.2, 0.4]] * 2))
    torch.testing.assert_close(returns, torch.tensor([[0.5 * (0.1 * 0.2 + 0.9), 1], [0.3, 0.2]]))


def test_the_scene_features_hold_the_position_of_the_dubins_goal(dubins_filter, dubins_env):
    world_model, backgrounds, goals = dubins_filter.checkpoint.safety_model.world_model, [], []
    tracker, actor = (
        FeatureTracker(world_model),
        Actor(world_model.feature_size, world_model.encoder.history_size, 1, 4),
    )
    for seed in range(12):
        observation, info = dubins_env.reset(seed=seed, options={"state": (-1.2, seed / 12 - 0.5, 0)})
        tracker.reset()
        for _ in range(18):
            z, observation = tracker.encode_observation(observation), dubins_env.step(np.zeros(1))[0]
        backgrounds.append(tracker.background[0])
        goals.append(info["goal"][1])
    actor.fit_scene_projection(torch.stack(backgrounds))
    first_features = actor.create_state(z.expand(12, -1), torch.stack(backgrounds))[:, world_model.feature_size]
    assert abs(np.corrcoef(first_features, goals)[0, 1]) > 0.9
