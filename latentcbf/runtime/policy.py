"""A policy and a filter, combined into one policy."""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentcbf.decision import Decision
from latentcbf.observations import Observation
from latentcbf.runtime.filter import RuntimeFilter, Timestamp


class FilteredPolicy:
    """Filters every action of `policy`, which has `reset()` and `act(observation)`.

    With `lookahead`, a policy that has `plan(observation, n)`, returning chunks (n, T, A), is also steered towards its
    safe chunks. If the policy has `observe(observation)`, that is called once for each observation, before `act` or
    `plan`. An exception from the policy propagates, and `act` may then be called again with the same observation.

    Attributes:
        decision: The step-wise filter's decision in the last call of `act`.
        nominal: The action for that step in the policy's first, unsteered sample.
    """

    decision: Decision
    nominal: np.ndarray

    def __init__(self, policy: Any, safety_filter: RuntimeFilter, lookahead: bool = True) -> None:
        self.policy, self.safety_filter, self.backend = policy, safety_filter, safety_filter.backend
        self.uses_lookahead = lookahead and hasattr(policy, "plan") and not safety_filter.shadow
        self.action_queue: deque[tuple[np.ndarray, np.ndarray]] = deque()  # of nominal and steered actions
        self._interrupted_observation: Any = None  # the filter has observed it, and the policy then raised
        if self.uses_lookahead:
            self.backend.compile_method("select_chunk")  # before the first step

    def reset(self) -> None:
        """Start a new episode for the policy and the filter."""
        self.policy.reset()
        self.safety_filter.reset()
        self.action_queue.clear()
        self._interrupted_observation = None

    def act(
        self, observation: Observation, executed: ArrayLike | None = None, timestamp: Timestamp = None
    ) -> np.ndarray:
        """Return the filtered action (A,). The arguments are those of a call of the filter."""
        interrupted_observation, self._interrupted_observation = self._interrupted_observation, None
        is_retry = interrupted_observation is not None and _is_equal(observation, interrupted_observation)
        if not is_retry:
            self.safety_filter.observe(observation, executed, timestamp)
            self._has_policy_observed = False
        try:
            return self._filter_next_action(observation)
        except Exception:
            self._interrupted_observation = deepcopy(observation)
            self.action_queue.clear()
            raise

    def _filter_next_action(self, observation: Observation) -> np.ndarray:
        if hasattr(self.policy, "observe") and not self._has_policy_observed:
            self.policy.observe(observation)
        self._has_policy_observed = True
        if self.uses_lookahead:
            if not self.action_queue:
                self._queue_next_chunk(observation)
            self.nominal, action = self.action_queue.popleft()
        else:
            with _disable_observe(self.policy):
                self.nominal = action = self.policy.act(observation)
        sample_actions = (lambda n: self.policy.plan(observation, n)[:, 0]) if hasattr(self.policy, "plan") else None
        decay = self.backend.lookahead.decay if self.uses_lookahead else None
        self.decision = self.safety_filter.decide(action, decay, sample_actions)
        if self.decision.intervened:
            self.action_queue.clear()  # the remaining actions assume that this one was executed
        return self.decision.action

    def _queue_next_chunk(self, observation: Observation) -> None:
        config, action_size = self.backend.lookahead, self.backend.spec.action_size
        samples = np.array(self.policy.plan(observation, config.sample_count), np.float32)
        if samples.ndim != 3 or samples.shape[2] != action_size or not samples.size:
            raise ValueError(f"policy.plan() must return shape (n, horizon, {action_size}), got {samples.shape}")
        chunk = self.safety_filter.batch_filter.select_chunk(samples)
        self.action_queue.extend(zip(samples[0, : config.replan_interval], chunk, strict=False))


def _is_equal(first: Any, second: Any) -> bool:
    """Return whether two observations, which may be nested dicts of arrays, have the same content."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_equal(first[key], second[key]) for key in first)
    return np.array_equal(first, second)


@contextmanager
def _disable_observe(policy: Any) -> Iterator[None]:
    """Make `self.observe` do nothing in the block. A policy's `act` often calls it, which would repeat a frame."""
    method = inspect.unwrap(policy.observe) if hasattr(policy, "observe") else None
    attributes = getattr(getattr(method, "__self__", None), "__dict__", {})
    if "observe" in attributes:
        attributes = {}
    attributes["observe"] = lambda observation: None
    try:
        yield
    finally:
        del attributes["observe"]
