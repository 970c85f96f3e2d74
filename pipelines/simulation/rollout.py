"""The rollout loop, for both collection and evaluation."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from latentcbf.data.episode import MAX_EPISODE_STEPS, Episode, downscale_frames
from latentcbf.observations import parse_observation, parse_vector
from pipelines.errors import UsageError, wrap_usage_errors
from world_model.spec import RobotSpec

# Each use of the simulator has its own stream of seeds, so their episodes are disjoint. The order sets the seeds.
STREAMS = (
    "demos",
    "play",
    "rollouts",
    "evaluate",
    "rehearsal",
    "filtered",
    "validation",
    "probe",
    "improve",
    "refinement",
)

# From the unwrapped environment, a random generator and the episode's index, to the episode's actions.
ActionScript = Callable[[Any, np.random.Generator, int], Iterator[np.ndarray]]


def derive_episode_seed(stream: str, seed: int, index: int) -> int:
    """Return the 63-bit seed of episode `index` in `stream`, which is one of `STREAMS`, for the run's `seed`."""
    return int(np.random.SeedSequence([STREAMS.index(stream), seed, index]).generate_state(1, np.uint64)[0] >> 1)


class ScriptedPolicy:
    """Adapts `script` to the policy interface. The episode ends when the script is exhausted."""

    def __init__(self, script: ActionScript, env: gym.Env, seed: int, index: int) -> None:
        self.create_actions = lambda: script(env.unwrapped, np.random.default_rng([seed, index]), index)

    def reset(self) -> None:
        """Restart the script."""
        self.actions = self.create_actions()

    def act(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        """Return the script's next action (A,). Raises `StopIteration` after the last."""
        return next(self.actions)


@dataclass(frozen=True)
class Rollout:
    """A simulated episode, with the environment's `info` for each observation."""

    episode: Episode
    infos: list[dict]  # privileged: for evaluation only

    @property
    def outcome(self) -> str:
        """One of "fail", "success" and "stall", which is an incomplete episode. A failure takes precedence."""
        return "fail" if self.episode.failure.any() else "success" if self.episode.success else "stall"


def run_episode(
    env: gym.Env,
    spec: RobotSpec,
    policy: Any,
    seed: int,
    options: dict | None = None,
    max_episode_steps: int | None = None,
    delay: int = 0,
) -> Rollout:
    """Run `policy` in `env` for one episode, of at most `max_episode_steps` actions.

    `seed` seeds the environment and torch, and `options` is passed to `env.reset`. The policy receives the
    environment's observation with the keys of `spec` added, and its actions are clipped to the action space. Each
    is executed `delay` steps later; until then the robot holds position. The episode records the executed actions.
    """
    assert isinstance(env.action_space, gym.spaces.Box)
    observation, info = env.reset(seed=seed, options=options)
    torch.manual_seed(seed)
    policy.reset()
    observations, infos, actions = [], [{"failure": False} | info], list[np.ndarray]()

    def record_observation() -> Any:
        with wrap_usage_errors():
            parsed_observation, _ = parse_observation(observation, spec)
        frames = {
            key: downscale_frames(parsed_observation[key][None], spec.longest_side)[0].copy() for key in spec.cameras
        }
        observations.append(parsed_observation | frames)
        if not isinstance(observation, Mapping):
            return observation
        # The policy expects one-channel frames in the environment's shape and dtype.
        unparsed_frames = {key: observation[key] for key in spec.one_channel_cameras if key in observation}
        return {**observation, **parsed_observation, **unparsed_frames}

    policy_observation, done, pending_actions = record_observation(), False, deque[np.ndarray]()
    while not done and len(actions) != max_episode_steps:
        try:
            action = policy.act(policy_observation)
        except StopIteration:
            break
        with wrap_usage_errors():
            action = parse_vector(action, (spec.action_size,), "the policy's action")
        if not np.isfinite(action).all():
            raise UsageError(f"the policy's action must be finite, got {action}")
        if delay and not actions:
            pending_actions.extend([action * spec.create_mask(spec.absolute_actions + spec.binary_actions)] * delay)
        pending_actions.append(action)
        actions.append(pending_actions.popleft().clip(env.action_space.low, env.action_space.high).astype(np.float32))
        observation, _, terminated, truncated, info = env.step(actions[-1].copy())
        if "failure" not in info:
            raise UsageError(f'the environment must report info["failure"] at every step, got the keys {[*info]}')
        if len(actions) == MAX_EPISODE_STEPS:
            raise UsageError(
                f"an episode must have fewer than {MAX_EPISODE_STEPS:,} steps, got {len(actions):,}: "
                "give task.arguments.max_episode_steps"
            )
        policy_observation, done = record_observation(), terminated or truncated
        infos.append(dict(info))
    stacked = {key: np.stack([step[key] for step in observations]) for key in spec.shapes}
    failure = np.array([bool(info["failure"]) for info in infos])
    success = [bool(info[key]) for info in infos for key in ("success", "is_success") if key in info]
    return Rollout(Episode(stacked, np.stack(actions), failure, success=any(success) if success else None), infos)
