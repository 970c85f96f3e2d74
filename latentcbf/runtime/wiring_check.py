"""Check the first observations of an episode for wiring errors."""

from collections.abc import Sequence

import numpy as np

from latentcbf.decision import Cause
from latentcbf.monitors.wiring import (
    WARM_UP_STEPS,
    WINDOW_STEPS,
    FrameReferences,
    compute_thumbnail,
    diagnose_proprio,
    list_hypotheses,
)
from latentcbf.runtime.backend import Arrays, Backend

WINDOW_COUNT = 8  # the world model tests this many consecutive windows
MIN_LOSS_EXCESS = 0.7  # over the median, in nats for each feature
MIN_LOSS_REDUCTION = 0.7  # by a correction, as a fraction of the excess of the loss over its median
INITIAL_PROPRIO_TOLERANCE, PROPRIO_TOLERANCE = 0.5, 5  # in ranges of the training data, at the first step and later
MAX_FRAME_DISTANCE_EXCESS = 0.5  # over the largest distance to the mean frame in the training data


class WiringCheck:
    """The check for one robot, whose `backend` has a batch size of 1.

    A single observation is compared with the statistics of the training data. An error that leaves each observation
    plausible, such as the flip of a symmetric scene, shows only in the world model's predictions.
    """

    def __init__(self, backend: Backend, frame_references: Sequence[FrameReferences]) -> None:
        self.backend, self.frame_references, spec = backend, frame_references, backend.spec
        self.observations = {key: np.empty((2 * WINDOW_STEPS, *x), spec.dtypes[key]) for key, x in spec.shapes.items()}
        self.actions = np.empty((2 * WINDOW_STEPS, spec.action_size), np.float32)
        self.reset()

    def reset(self) -> None:
        """Start a new episode."""
        self.step_count, self.has_checked_frames = 0, False
        self.losses: list[float] = []  # of the present window
        self.window_start = 0  # its row in `observations` and `actions`, which keep the earliest window before it
        self.window_diagnosis: str | None = None  # of the latest window
        self.diagnosis: str | None = None  # once set, it holds until the end of the episode

    @property
    def is_testing(self) -> bool:
        """Whether the check still reads frames."""
        return self.diagnosis is None and self.step_count < WINDOW_STEPS * WINDOW_COUNT

    def check_observation(self, observation: Arrays, action: np.ndarray, loss: float, cause: int) -> None:
        """Update `diagnosis`, given an `observation`, the `action` that led to it, and the filter's result for it."""
        limits, proprio = self.backend.input_limits, observation["proprio"]
        if limits and self.step_count == 0 and np.isfinite(proprio).all():
            self.diagnosis = diagnose_proprio(proprio, limits, INITIAL_PROPRIO_TOLERANCE)
        if not (self.diagnosis or self.has_checked_frames):
            self.diagnosis, self.has_checked_frames = self._diagnose_frames(observation, cause), cause == Cause.NONE
        self.step_count += 1
        if cause != Cause.NONE:
            self.losses.clear()
            return
        for key, array in observation.items():
            self.observations[key][self.window_start + len(self.losses)] = array
        self.actions[self.window_start + len(self.losses)] = action
        self.losses.append(loss)
        if len(self.losses) == WINDOW_STEPS:
            # After a normal first window, a contact can mimic an error once. A real one recurs in the next window.
            is_first, previous_diagnosis = self.step_count == WINDOW_STEPS, self.window_diagnosis
            self.window_diagnosis = self._test_hypotheses(is_first)
            if is_first or self.window_diagnosis == previous_diagnosis:
                self.diagnosis = self.diagnosis or self.window_diagnosis
            self.window_start = WINDOW_STEPS
            self.losses.clear()

    def _diagnose_frames(self, observation: Arrays, cause: int) -> str | None:
        limits = self.backend.input_limits if cause == Cause.NONE else None  # they do not hold for a covered camera
        distances = {}
        for references in self.frame_references:
            distance, gains = references.compute_gains(compute_thumbnail(observation[references.camera]))
            if diagnosis := references.diagnose_frame(distance, gains, limits):
                return diagnosis
            distances[references.camera] = distance
        for camera, max_distance in (limits.max_frame_distance if limits else {}).items():
            if distances[camera] > max_distance + MAX_FRAME_DISTANCE_EXCESS:
                return f"observation[{camera!r}] resembles no training frame: it may come from another camera"
        return None

    def _test_hypotheses(self, is_first_window: bool) -> str | None:
        losses, limits, start = self.losses[WARM_UP_STEPS:], self.backend.input_limits, self.window_start
        if not limits or not (loss_limits := limits.initial_loss_limits if is_first_window else limits.loss_limits):
            return None
        median_loss, max_loss = loss_limits[0], max(loss_limits[1], loss_limits[0] + MIN_LOSS_EXCESS)
        if max(losses) <= max_loss or not np.median(losses) > max_loss:
            return None
        arrays = {key: array[: start + WINDOW_STEPS] for key, array in self.observations.items()}
        hypotheses = [*list_hypotheses(arrays, self.backend.spec, self.backend.mean_thumbnails, limits)]
        results = [(self._replay_window(corrected, start), index) for index, (_, corrected) in enumerate(hypotheses)]
        if not results or not min(results)[0] < max_loss:
            return None
        (best_loss, index), loss = min(results), self._replay_window(arrays, start)
        if not (loss > max_loss and loss - best_loss > max(MIN_LOSS_REDUCTION * (loss - median_loss), MIN_LOSS_EXCESS)):
            return None
        # A wiring error exists from the start, so its correction must not make the earliest window less likely.
        description, corrected = hypotheses[index]
        is_refuted = start and self._replay_window(corrected, 0) > self._replay_window(arrays, 0) + MIN_LOSS_EXCESS
        return None if is_refuted else description

    def _replay_window(self, observations: Arrays, start: int) -> float:
        """Return the median negative log-likelihood of the window of `observations` at `start`, from no state."""
        observe, losses = self.backend.compile_method("observe"), []
        state = (defaults := self.backend.create_default_inputs())["state"]
        for t, action in enumerate(self.actions[start : start + WINDOW_STEPS], start):
            state[:, self.backend.state_columns["executed_action"]] = action
            inputs = {key: np.ascontiguousarray(array[t : t + 1]) for key, array in observations.items()}
            state, loss = observe(defaults | {"state": state, "fault": np.zeros(1, np.int64), **inputs})
            losses.append(float(np.nan_to_num(loss[0], nan=np.inf)))
        return float(np.median(losses[WARM_UP_STEPS:]))
