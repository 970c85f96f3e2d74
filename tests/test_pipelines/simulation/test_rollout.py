"""The rollout loop and its seeds."""

from types import SimpleNamespace

import numpy as np

from pipelines.simulation.rollout import STREAMS, ScriptedPolicy, derive_episode_seed
from policies import DiffusionPolicy


def test_the_seed_determines_the_environment_and_the_policy(collect_episode, bag_env):
    policy = DiffusionPolicy.load("pretrained:bag")
    first, other, again = (collect_episode(bag_env, policy, seed, max_episode_steps=10) for seed in (1, 2, 1))
    assert np.array_equal(first.episode.actions, again.episode.actions)
    assert np.array_equal(first.infos[0]["state"], bag_env.reset(seed=1)[1]["state"])
    assert not np.array_equal(first.infos[0]["state"], other.infos[0]["state"])


def test_a_short_episode_is_kept(collect_episode, dubins_env):
    result = collect_episode(
        dubins_env,
        ScriptedPolicy(lambda *_: iter([np.zeros(1)] * 99), dubins_env, 0, 0),
        0,
        {"state": [-1.49, 0, np.pi]},
    )
    assert len(result.episode.actions) == 1 and result.outcome == "stall"


def test_seed_streams_are_disjoint():
    seeds = [
        derive_episode_seed(stream, seed, index) for stream in STREAMS for seed in range(3) for index in range(500)
    ]
    assert len(set(seeds)) == len(seeds)


def test_a_delayed_robot_holds_position_and_then_executes_each_command(collect_episode, dubins_env):
    commands = iter(np.float32([[0.5], [1], [-1], [0.25], [0.75]]))
    policy = SimpleNamespace(reset=lambda: None, act=lambda observation: next(commands))
    episode = collect_episode(dubins_env, policy, 0, {"state": [-1.4, 0, 0]}, 5, delay=2).episode
    assert episode.actions[:, 0].tolist() == [0, 0, 0.5, 1, -1]
    assert episode.delay_actions(2).actions[:, 0].tolist() == [0, 0, 0, 0, 0.5]
