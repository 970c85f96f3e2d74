"""The filter as a Gymnasium wrapper. Each step's `Decision` is in `info["safety"]`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from latentcbf.decision import Cause
from latentcbf.observations import parse_observation, parse_vector
from latentcbf.runtime.batch_filter import BatchFilter
from latentcbf.runtime.filter import RuntimeFilter


class SafetyWrapper(gym.Wrapper, RecordConstructorArgs):
    """Filters the actions of `env` with a copy of `safety_filter`. It works inside or outside an `Autoreset`."""

    def __init__(self, env: gym.Env, safety_filter: RuntimeFilter) -> None:
        RecordConstructorArgs.__init__(self, safety_filter=safety_filter, _disable_deepcopy=True)
        super().__init__(env)
        self.safety_filter, self._observation, self._has_ended = safety_filter.copy(), None, False

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._observation, info = self.env.reset(seed=seed, options=options)
        self.safety_filter.reset()
        self._has_ended = False
        return self._observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        if self._observation is None:
            raise gym.error.ResetNeeded("reset() must be called before step()")
        decision = self.safety_filter(self._observation, action)
        self._observation, reward, terminated, truncated, info = self.env.step(decision.action)
        if terminated or truncated or self._has_ended:  # after an end, an autoreset step ignores the action
            self.safety_filter.reset()
        self._has_ended = terminated or truncated
        return self._observation, reward, terminated, truncated, info | {"safety": decision}


class VectorSafetyWrapper(VectorWrapper, RecordConstructorArgs):
    """Filters the vector environment `env` in one batch, under any autoreset mode.

    `info["safety"]` has a decision for each environment, and `info["_safety"]` marks those whose action was used.
    """

    def __init__(self, env: VectorEnv, safety_filter: RuntimeFilter) -> None:
        RecordConstructorArgs.__init__(self, safety_filter=safety_filter, _disable_deepcopy=True)
        super().__init__(env)
        backend = safety_filter.backend.resize_batch(env.num_envs)
        self.robot_spec, self.batch_filter = backend.spec, BatchFilter(backend, safety_filter.shadow)
        self.autoreset_mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._observations, self._is_resetting = None, np.zeros(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        reset_mask = (options or {}).get("reset_mask", slice(None))  # the environment removes it from `options`
        self._observations, info = self.env.reset(seed=seed, options=options)
        self.batch_filter.reset(reset_mask)
        self._is_resetting[reset_mask] = False
        return self._observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if self._observations is None:
            raise gym.error.ResetNeeded("reset() must be called before step()")
        actions = parse_vector(actions, (self.num_envs, self.robot_spec.action_size), "actions")
        observations, has_nonfinite_frame = parse_observation(self._observations, self.robot_spec, (self.num_envs,))
        faults = np.where(has_nonfinite_frame, Cause.NONFINITE_OBSERVATION, Cause.NONE).astype(np.int64)
        decisions, is_used = self.batch_filter(observations, faults, actions), ~self._is_resetting
        safe_actions = np.stack([decision.action for decision in decisions])
        self._observations, rewards, terminated, truncated, info = self.env.step(safe_actions)
        has_ended = terminated | truncated
        self.batch_filter.reset(has_ended | self._is_resetting)
        self._is_resetting = has_ended & (self.autoreset_mode == AutoresetMode.NEXT_STEP)
        info = info | {"safety": np.where(is_used, np.array(decisions), np.array(None)), "_safety": is_used}
        return self._observations, rewards, terminated, truncated, info
