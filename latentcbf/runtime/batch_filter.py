"""The state of the filter for a batch of robots."""

import logging
from collections.abc import Collection
from functools import reduce
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from latentcbf.decision import CAUSE_NAMES, CONSTRAINT_NAMES, STATUS_NAMES, Cause, Decision, Status
from latentcbf.monitors.wiring import FrameReferences, diagnose_proprio
from latentcbf.runtime.backend import STEP_METHOD_NAMES, Arrays, Backend
from latentcbf.runtime.delay import CommandHistory
from latentcbf.runtime.wiring_check import PROPRIO_TOLERANCE, WiringCheck

logger = logging.getLogger("latentcbf")

# How far an action may lie outside its bounds, in ranges. An unclipped controller can saturate a velocity widely.
MAX_VELOCITY_EXCESS, MAX_TARGET_EXCESS = 5, 2


class BatchFilter:
    """Holds the state array (B, S) between calls of `backend`. Actions (B, A) are in the robots' units."""

    def __init__(self, backend: Backend, shadow: bool = False) -> None:
        self.backend, self.shadow, self.default_inputs = backend, shadow, backend.create_default_inputs()
        self.state, self.columns, spec = self.default_inputs.pop("state"), backend.state_columns, backend.spec
        # In shadow mode the robot is unfiltered, so its failures are no evidence of a distribution shift.
        is_persistent = backend.config.drift == "lasting" and not shadow
        self.persistent_columns = backend.persistent_columns if is_persistent else []
        low, high = np.array([spec.action_low, spec.action_high])
        action_range = np.where(high > low, high - low, np.maximum(abs(high), 1))
        excess = action_range * np.where(
            spec.create_mask(spec.absolute_actions), MAX_TARGET_EXCESS, MAX_VELOCITY_EXCESS
        )
        self.min_action, self.max_action = low - excess, high + excess
        self.history = CommandHistory(len(self.state), action_range, backend.config.delay or 0)
        frame_references = [FrameReferences(camera, spec, backend.mean_thumbnails) for camera in spec.cameras]
        (single_backend := backend.resize_batch(1)).compile_method("observe")
        self.wiring_checks = [WiringCheck(single_backend, frame_references) for _ in self.state]
        self.input_errors: dict[int, str] = {}  # by row, for the present observation
        self.has_skipped_steps = False  # since the last observation
        self.logged_errors: set[str] = set()
        for name in STEP_METHOD_NAMES:  # compiling can take a second, so it precedes the first step
            backend.compile_method(name)

    def copy(self) -> Self:
        """Return a filter with the same back end and settings, and with an initial state."""
        duplicate = type(self)(self.backend, self.shadow)
        duplicate.default_inputs = self.default_inputs
        return duplicate

    def override_settings(
        self,
        threshold: float,
        decay: float,
        uncorrected_dimensions: Collection[int],
        steering_strengths: tuple[float, float],
    ) -> None:
        """Replace the calibrated settings in later calls of `decide`. Calibration compares settings in this way."""
        self.default_inputs = self.default_inputs | {
            "threshold": np.array(threshold, np.float32),
            "decay": np.array(decay, np.float32),
            "is_uncorrected": self.backend.spec.create_mask(uncorrected_dimensions),
            "steering_strengths": np.array(steering_strengths, np.float32),
        }

    def reset(self, rows: np.ndarray | slice = slice(None)) -> None:
        """Start a new episode for the robots at `rows`."""
        persistent_state = self.state[:, self.persistent_columns]
        self.state[rows] = np.nan
        self.state[:, self.persistent_columns] = persistent_state
        self.history.reset(rows)
        for row in np.arange(len(self.state))[rows]:
            self.wiring_checks[row].reset()

    def set_commands(self, actions: np.ndarray) -> None:
        """Record the `actions` that the robots receive at this step."""
        self.state[:, self.columns["executed_action"]] = actions

    def __call__(self, observations: Arrays, faults: np.ndarray, actions: np.ndarray) -> list[Decision]:
        """Call `observe` and then `decide`."""
        self.observe(observations, faults)
        return self.decide(actions)

    def skip_step(self) -> None:
        """Advance the state by a step that has no observation, under the command that is due."""
        executed = self.history.append_commands(self.state[:, self.columns["executed_action"]], None)
        self.state, self.has_skipped_steps = self.predict_next_state(self.state, executed), True

    def observe(self, observations: Arrays, faults: np.ndarray, executed: np.ndarray | None = None) -> None:
        """Update the state with parsed `observations`. `faults` (B,) is the `Cause` for rejecting each, or 0.

        `executed` are the actions that led to them, if the robots report those.
        """
        executed = self.history.append_commands(self.state[:, self.columns["executed_action"]], executed)
        self.state[:, self.columns["executed_action"]] = executed
        monitor_columns = slice(self.columns["context"].start, None)  # the context and the drift monitor
        monitor_state = self.state[:, monitor_columns]
        self.state, losses = self.backend.compile_method("observe")(
            self.default_inputs | {"state": self.state, "fault": faults, **observations}
        )
        if self.has_skipped_steps:  # the monitors' limits hold for the error of a one-step prediction
            self.state[:, monitor_columns], losses = monitor_state, np.full_like(losses, np.nan)
        self.has_skipped_steps = False
        self._check_wiring(observations, executed, losses)

    def predict_next_state(self, state: np.ndarray, commands: np.ndarray) -> np.ndarray:
        """Return the state array that is predicted after `commands` (B, A) are executed in `state`."""
        return self.backend.compile_method("predict")({"state": state, "action": np.ascontiguousarray(commands)})[0]

    def predict_state(self) -> np.ndarray:
        """Return the state array at the step that executes the next command. With no delay it is the present one."""
        if not self.history.delay:
            return self.state
        return reduce(self.predict_next_state, self.history.get_pending_commands(), self.state)

    def select_chunk(self, samples: np.ndarray) -> np.ndarray:
        """Return the chunk (T, A) for a single robot to execute, given the policy's `samples` (N, T, A)."""
        config = self.backend.lookahead
        samples = samples[: config.sample_count, : config.horizon]
        sample_count, step_count, _ = samples.shape
        if (sample_count, step_count) != (config.sample_count, config.horizon):
            padding = (0, config.sample_count - sample_count), (0, config.horizon - step_count), (0, 0)
            samples = np.pad(samples, padding, mode="edge")
        inputs = {"samples": samples, "step_count": np.array([step_count], np.int64)}
        inputs = self.default_inputs | inputs | {"state": self.predict_state()}
        return self.backend.compile_method("select_chunk")(inputs)[0][:step_count]

    def set_fault(self, cause: Cause) -> None:
        """Make every decision a fault with `cause`, until the next observation."""
        self.state[:, self.columns["cause"]] = cause

    def decide(self, actions: np.ndarray, **settings: ArrayLike | None) -> list[Decision]:
        """Filter `actions`, and record the results as this step's commands. See `decide_in_state` for `settings`."""
        decisions = self.decide_in_state(self.predict_state(), actions, **settings)
        self.set_commands(np.array([decision.action for decision in decisions]))
        return decisions

    def decide_in_state(self, state: np.ndarray, actions: np.ndarray, **settings: ArrayLike | None) -> list[Decision]:
        """Filter `actions` in `state`. `settings` that are not None replace the inputs of the back end's `decide`."""
        valid_actions, is_outlier = actions, (actions < self.min_action) | (actions > self.max_action)
        if np.count_nonzero(is_outlier):
            is_outlier &= np.isfinite(actions)
            valid_actions = np.where(is_outlier.any(axis=1, keepdims=True), np.nan, actions)
        arguments = {"state": state, "action": valid_actions, **settings}
        inputs = {name: np.asarray(value, np.float32) for name, value in arguments.items() if value is not None}
        safe_actions, *columns = self.backend.compile_method("decide")(self.default_inputs | inputs)
        output_actions, decisions = actions if self.shadow else safe_actions, []
        for row, fields in enumerate(zip(*(x.tolist() for x in columns), strict=True)):
            status, code, value, margin, drift, threshold, proposed_q, action_q, nominal_value, constraint = fields
            description = CAUSE_NAMES[code]
            if code == Cause.UNFAMILIAR_INPUT:
                description = self._report_error(Cause.UNFAMILIAR_INPUT, self.input_errors.get(row, ""))
            elif code == Cause.NONFINITE_ACTION and is_outlier[row].any():
                description = self._report_action_error(actions[row], int(is_outlier[row].argmax()))
            intervened = status != Status.NOMINAL and not self.shadow
            details = STATUS_NAMES[status], description, drift, safe_actions[row]
            reasons = threshold, proposed_q, action_q, nominal_value, CONSTRAINT_NAMES[constraint]
            decisions.append(Decision(output_actions[row], value, margin, intervened, *details, *reasons))
        return decisions

    def _check_wiring(self, observations: Arrays, executed: np.ndarray, losses: np.ndarray) -> None:
        """Make the step a fault for each robot with a wiring error. Its latent is discarded, so that it holds."""
        limits, causes, self.input_errors = self.backend.input_limits, self.state[:, self.columns["cause"].start], {}
        for row, check in enumerate(self.wiring_checks):
            if check.is_testing:
                observation = {key: array[row] for key, array in observations.items()}
                check.check_observation(observation, executed[row], float(losses[row]), int(causes[row]))
            diagnosis, proprio = check.diagnosis, observations["proprio"][row]
            # A value far outside the data is very unlikely under the model, so most steps skip this test.
            if limits and not diagnosis and not losses[row] < 0 and np.isfinite(proprio).all():
                diagnosis = diagnose_proprio(proprio, limits, PROPRIO_TOLERANCE)
            if diagnosis:
                self.input_errors[row], causes[row] = diagnosis, Cause.UNFAMILIAR_INPUT
                self.state[row, self.columns["latent"]] = self.state[row, self.columns["frame_history"]] = np.nan

    def _report_action_error(self, action: np.ndarray, index: int) -> str:
        low, high = self.backend.spec.action_low[index], self.backend.spec.action_high[index]
        details = f"action[{index}] is {action[index]:.4g}, and its bounds are {low:.4g} to {high:.4g}"
        return self._report_error(Cause.ACTION_OUT_OF_RANGE, f"{details}: its units or its order may differ")

    def _report_error(self, cause: Cause, details: str) -> str:
        """Return the `Decision.cause`. The first error of each kind is also logged, because it stops the robot."""
        description = f"{CAUSE_NAMES[cause]}: {details}"
        if cause.name not in self.logged_errors:
            self.logged_errors.add(cause.name)
            logger.error(description)
        return description
