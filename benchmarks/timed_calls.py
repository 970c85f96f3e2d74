"""The worker of `interfaces.py compare`. It times the pretrained bag filter of the checkout on its `PYTHONPATH`.

Each input line names a measurement and a round, and each output line lists seconds. Except for `time_wide_step`,
it uses only the API of 0.3.0.
"""

import json
import sys
import time
from functools import cache

import gymnasium as gym
import numpy as np
import torch

from latentcbf import FilteredPolicy, SafetyFilter, VectorSafetyWrapper
from policies import DiffusionPolicy

SOURCE, FIRST_SEED = "pretrained:bag", 100
ROBOT_COUNT, REPLAYED_EPISODE_COUNT = 256, 8
WARM_UP_STEPS, STEPS_PER_ROUND = 30, 2  # of the batch
WIDE_CAMERAS, WIDE_ACTION_SIZE = {"first": "scene", "second": "wrist", "third": "scene"}, 26

load_filter, load_policy, create_env = cache(SafetyFilter.load), cache(DiffusionPolicy.load), cache(gym.make)


def time_call(durations, function, *arguments, clock=time.process_time):
    """Return `function(*arguments)`, and append its seconds to `durations`."""
    start_time = clock()
    result = function(*arguments)
    durations.append(clock() - start_time)
    return result


def run_episode(index, select_action):
    """Run one episode in closed loop, so that the simulator evicts CPU caches as a robot's other work would."""
    env, is_done = create_env("latentcbf/BagLift-v0"), False
    torch.manual_seed(index)
    observation, _ = env.reset(seed=FIRST_SEED + index)
    while not is_done:
        observation, _, terminated, truncated, _ = env.step(select_action(observation))
        is_done = terminated or truncated


@cache
def record_episode(index):
    """Return the observations and nominal actions of a filtered episode, and the durations of its filter steps."""
    policy, safety_filter, steps, durations = load_policy(SOURCE), load_filter(SOURCE), [], []

    def select_action(observation):
        steps.append((observation, policy.act(observation)))
        return time_call(durations, safety_filter, *steps[-1]).action

    policy.reset()
    safety_filter.reset()
    run_episode(index, select_action)
    return steps, durations


def time_load(index):
    time_call(durations := [], SafetyFilter.load, SOURCE)
    return durations


def time_step(index):
    return record_episode(index)[1]


def time_replan(index):
    """Time the calls of `FilteredPolicy.act` that sample from the policy."""
    policy, durations = FilteredPolicy(load_policy(SOURCE), load_filter(SOURCE)), []
    queue = policy.action_queue if hasattr(policy, "action_queue") else policy.queue  # the latter in 0.3.0
    policy.reset()
    run_episode(index, lambda observation: time_call([] if queue else durations, policy.act, observation))
    return durations


class ReplayEnv(gym.vector.VectorEnv):
    """Replays recorded episodes. Each robot's first is truncated at another step, so that their phases differ."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self):
        self.num_envs, self.step_indices = ROBOT_COUNT, np.zeros(ROBOT_COUNT, int)
        self.episodes = [record_episode(row % REPLAYED_EPISODE_COUNT)[0] for row in range(ROBOT_COUNT)]
        self.lengths = 1 + np.arange(ROBOT_COUNT) % WARM_UP_STEPS

    def reset(self, *, seed=None, options=None):
        observations, actions = zip(*(x[t] for x, t in zip(self.episodes, self.step_indices, strict=True)), strict=True)
        self.actions = np.stack(actions)
        return {key: np.stack([observation[key] for observation in observations]) for key in observations[0]}, {}

    def step(self, actions):
        start_time, episode_lengths = time.process_time(), [*map(len, self.episodes)]
        has_ended = self.step_indices + 1 >= np.minimum(self.lengths, episode_lengths)
        self.step_indices = np.where(has_ended, 0, self.step_indices + 1)
        self.lengths = np.where(has_ended, episode_lengths, self.lengths)
        observations, _ = self.reset()
        self.step_seconds = time.process_time() - start_time
        return observations, np.zeros(ROBOT_COUNT), has_ended, has_ended, {}


@cache
def create_vector_env():
    env = VectorSafetyWrapper(ReplayEnv(), load_filter(SOURCE))
    env.reset()
    for _ in range(WARM_UP_STEPS):
        env.step(env.env.actions)
    return env


def time_batch(index, clock=time.process_time):
    """Return the seconds for each robot in the vector wrapper, without those of the environment."""
    env, durations = create_vector_env(), []
    for _ in range(STEPS_PER_ROUND):
        time_call(durations, env.step, env.env.actions, clock=clock)
        durations[-1] = (durations[-1] - env.env.step_seconds) / ROBOT_COUNT
    return durations


def time_parallel_batch(index):
    """Return the wall-clock seconds for each robot, with two threads."""
    torch.set_num_threads(2)
    durations = time_batch(index, time.perf_counter)
    torch.set_num_threads(1)
    return durations


@cache
def create_wide_filter():
    from wide_filter import create_wide_checkpoint

    return SafetyFilter(create_wide_checkpoint(load_filter(SOURCE).checkpoint, WIDE_CAMERAS, WIDE_ACTION_SIZE))


def time_wide_step(index):
    """Replay an episode with its frames enlarged to 640×480, and with its actions repeated to 26 dimensions."""
    safety_filter, durations = create_wide_filter(), []
    safety_filter.reset()
    for observation, action in record_episode(index)[0]:
        frames = {name: observation[key].repeat(8, 0).repeat(10, 1)[16:-16] for name, key in WIDE_CAMERAS.items()}
        inputs = frames | {"proprio": observation["proprio"]}, np.resize(action, WIDE_ACTION_SIZE)
        decision = time_call(durations, safety_filter, *inputs)
        assert decision.status != "fault", decision.cause
    return durations


if __name__ == "__main__":
    torch.set_num_threads(1)
    for line in sys.stdin:
        name, index = line.split()
        print(json.dumps(globals()[f"time_{name}"](int(index))), flush=True)
