"""The safety filter for one robot, on NumPy arrays in the robot's units."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from latentcbf.config import FILTER_KEYS
from latentcbf.decision import Cause, ChunkDecision, Decision
from latentcbf.observations import Observation, parse_chunk, parse_observation, parse_vector
from latentcbf.runtime.backend import Arrays, Backend
from latentcbf.runtime.batch_filter import BatchFilter
from latentcbf.runtime.chunk_filter import decide_chunk
from latentcbf.runtime.decision_log import DecisionLog

Timestamp = float | Mapping[str, float] | None

DEFAULT_MAX_FRAME_AGE = 1.0  # seconds, where no budget is given


class RuntimeFilter:
    """Call it at every control step, and call `reset` at the start of every episode.

    Args:
        backend: The compiled filter step, for one robot.
        budget: The deadline in seconds, from a frame's timestamp to the decision. A later decision is a fault.
            With no budget, only a frame that is over a second old is a fault.
        clock: Returns the time in seconds, on the same clock as the timestamps.
        shadow: Whether to return each action unchanged, and only report the filter's selection.
        log: A file to which every decision is appended as a line of JSON.
    """

    def __init__(
        self,
        backend: Backend,
        budget: float | None = None,
        clock: Callable[[], float] = time.monotonic,
        shadow: bool = False,
        log: str | Path | None = None,
    ) -> None:
        if budget is not None and not budget > 0:
            raise ValueError(f"budget must be a positive number of seconds, got {budget}")
        self.backend, self.spec, self.shadow = backend, backend.spec, shadow
        self.deadline_seconds, self.max_frame_age, self.clock = budget or np.inf, budget or DEFAULT_MAX_FRAME_AGE, clock
        self.batch_filter, self.decision_log = BatchFilter(backend, shadow), DecisionLog(log, shadow)
        self.reset()

    @staticmethod
    def load_onnx(path: str | Path, *, risk: float | None = None, **settings: Any) -> "RuntimeFilter":
        """Load the file that `latentcbf export` wrote. It decides as the `SafetyFilter` that was exported.

        Args:
            path: The ONNX file.
            risk: Sets ε to the lowest threshold on the calibration curve whose failure bound is at most `risk`.
            settings: `decay` and `delay` replace the exported settings, and `drift` selects "lasting" or "episode".
                `budget`, `clock`, `shadow` and `log` are passed to the constructor.
        """
        from latentcbf.runtime.exported_backend import ExportedBackend  # it imports ONNX Runtime

        overrides = {key: settings.pop(key) for key in FILTER_KEYS if key in settings}
        return RuntimeFilter(ExportedBackend(Path(path).expanduser(), risk, overrides), **settings)

    @property
    def delay(self) -> int:
        """The steps between a command and its execution that the filter compensates for."""
        return self.batch_filter.history.delay

    @property
    def dynamics_gains(self) -> tuple[float, float]:
        """The estimated gains on the passive motion and on the action's effect. Both are 1 with no known change."""
        columns = self.batch_filter.state[0, self.batch_filter.columns["context"]]
        drift_gain, action_gain = 1 + np.nan_to_num(columns[-2:]) if len(columns) else (1, 1)
        return float(drift_gain), float(action_gain)

    def copy(self) -> Self:
        """Return a filter for another robot. It shares the networks, and has its own state."""
        duplicate = copy(self)
        duplicate.batch_filter, duplicate.decision_log = self.batch_filter.copy(), copy(self.decision_log)
        duplicate.reset()
        return duplicate

    def reset(self) -> None:
        """Start a new episode."""
        self.batch_filter.reset()
        self.decision_log.start_episode()
        self._latest_timestamps: dict[str, float] = {}
        self._chunk_commands: deque[np.ndarray] = deque()  # the actions of the last chunk that no step has taken
        self._has_observed_chunk = False  # whether `observe` was called since that chunk

    def __call__(
        self,
        observation: Observation,
        action: ArrayLike,
        executed: ArrayLike | None = None,
        timestamp: Timestamp = None,
    ) -> Decision:
        """Update the state with `observation`, and filter `action`.

        Args:
            observation: Each camera's frame (H, W, C), and `proprio` (P,).
            action: The policy's action (A,).
            executed: The action (A,) that the robot executed since the last call. It also reveals a delay.
            timestamp: The capture time in seconds, as one number or as one for each camera.

        Raises:
            ValueError: A key is missing or a shape is wrong. The filter's state is then unchanged.
        """
        action = parse_vector(action, (self.spec.action_size,))
        self.observe(observation, executed, timestamp)
        return self.decide(action)

    def observe(self, observation: Observation, executed: ArrayLike | None = None, timestamp: Timestamp = None) -> None:
        """Update the state with `observation`. This is the first half of a call."""
        inputs = self._parse_inputs(observation, executed, timestamp)
        self._take_chunk_command()
        self.batch_filter.observe(*inputs)
        self._has_observed_chunk = True

    def decide(
        self, action: ArrayLike, decay: float | None = None, sample_actions: Callable[[int], ArrayLike] | None = None
    ) -> Decision:
        """Filter `action` in the present state. This is the second half of a call.

        `decay` replaces α. `sample_actions(n)` returns n actions (n, A) of the policy; only the mode `resample` calls
        it, and only if `action` is inadmissible.
        """
        proposed_actions = parse_vector(action, (self.spec.action_size,))[None]
        (decision,) = self.batch_filter.decide(proposed_actions, decay=decay)
        if sample_actions and self.backend.config.mode == "resample" and decision.status in ("corrected", "fallback"):
            shape = self.batch_filter.default_inputs["samples"].shape[1:]
            samples = parse_vector(sample_actions(shape[0]), shape, "the policy's samples")
            (decision,) = self.batch_filter.decide(proposed_actions, decay=decay, samples=samples[None])
        if decision.status != "fault" and self.clock() > self._deadline:
            self.batch_filter.set_fault(Cause.MISSED_DEADLINE)
            (decision,) = self.batch_filter.decide(proposed_actions, decay=decay)
        self._chunk_commands.clear()
        self.decision_log.record_decision(proposed_actions[0], decision)
        return decision

    def filter_chunk(
        self, observation: Observation, chunk: ArrayLike, executed: ArrayLike | None = None, timestamp: Timestamp = None
    ) -> ChunkDecision:
        """Update the state with `observation`, and filter the whole `chunk` (T, A) that the policy predicted from it.

        Args:
            observation: As in a call of the filter, like `timestamp`.
            chunk: The actions that the robot would execute before the next call, or more.
            executed: The actions (K, A) that the robot took since the last observation. By default they are the whole
                last result, or its next action if `observe` has been called at each step.

        Raises:
            ValueError: A key is missing or a shape is wrong. The filter's state is then unchanged.
        """
        proposed_chunk = parse_chunk(chunk, self.spec.action_size, "chunk")
        commands = None if executed is None else parse_chunk(executed, self.spec.action_size, "executed", min_length=0)
        arrays, causes, _ = self._parse_inputs(observation, None, timestamp)
        if commands is not None:
            causes = causes if np.isfinite(commands).all() else np.full_like(causes, Cause.NONFINITE_ACTION)
            self._chunk_commands = deque(commands)
        while len(self._chunk_commands) > 1 and (commands is not None or not self._has_observed_chunk):
            self._take_chunk_command()
            self.batch_filter.skip_step()
        self._take_chunk_command()
        self.batch_filter.observe(arrays, causes)
        result = decide_chunk(self.batch_filter, proposed_chunk)
        if result.decisions[0].status != "fault" and self.clock() > self._deadline:
            self.batch_filter.set_fault(Cause.MISSED_DEADLINE)
            result = decide_chunk(self.batch_filter, proposed_chunk)
        self._chunk_commands, self._has_observed_chunk = deque(result.actions), False
        for action, decision in zip(proposed_chunk, result.decisions, strict=True):
            self.decision_log.record_decision(action, decision)
        return result

    def _take_chunk_command(self) -> None:
        """Make the next action of the last chunk, if one remains, the command of the step that has just ended."""
        if self._chunk_commands:
            self.batch_filter.set_commands(self._chunk_commands.popleft()[None])

    def _parse_inputs(
        self, observation: Observation, executed: ArrayLike | None, timestamp: Timestamp
    ) -> tuple[Arrays, np.ndarray, np.ndarray | None]:
        """Return the observation as a batch of one, the `Cause` (1,) for rejecting it, and a finite `executed`."""
        now, (arrays, has_nonfinite_frame) = self.clock(), parse_observation(observation, self.spec)
        timestamps = {} if timestamp is None else timestamp if isinstance(timestamp, Mapping) else {"": timestamp}
        recent_timestamps = {key: t for key, t in timestamps.items() if abs(now - t) < self.max_frame_age}
        is_fresh = all(
            key in recent_timestamps and t > self._latest_timestamps.get(key, -np.inf) for key, t in timestamps.items()
        )
        cause = Cause.NONFINITE_OBSERVATION if has_nonfinite_frame else Cause.NONE if is_fresh else Cause.STALE_FRAME
        executed_actions = (
            None if executed is None else parse_vector(executed, (self.spec.action_size,), "executed")[None]
        )
        if executed_actions is not None and not np.isfinite(executed_actions).all():
            cause, executed_actions = Cause.NONFINITE_ACTION, None
        self._latest_timestamps |= recent_timestamps
        self._deadline = min([now, *timestamps.values()]) + self.deadline_seconds
        return {key: array[None] for key, array in arrays.items()}, np.array([cause], np.int64), executed_actions
