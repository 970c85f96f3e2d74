"""Run a filter on recorded episodes, with no simulator.

The recorded robot did not execute the filter's actions. An audit therefore shows whether the filter warns, and not
whether its corrections prevent the failure.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from latentcbf.backends.compiled_step import CompiledStep
from latentcbf.control.step import FilterStep
from latentcbf.data.episode import Episode, downscale_frames
from latentcbf.errors import DataError
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.runtime.batch_filter import BatchFilter
from latentcbf.runtime.decision_log import build_entry, tabulate_decisions


@dataclass(frozen=True)
class AuditResult:
    """The filter's decisions in one episode of T actions."""

    name: str
    labelled: bool
    failure: np.ndarray  # (T + 1,)
    decisions: np.ndarray  # (T + 1,) from `tabulate_decisions`; the last observation is judged with the last action

    @property
    def first_failure(self) -> int | None:
        """The index of the first failed observation, or None."""
        return int(self.failure.argmax()) if self.failure.any() else None

    @property
    def alarm(self) -> np.ndarray:
        """Whether the filter would have intervened (T,)."""
        return self.decisions["status"][:-1] != "nominal"

    @property
    def override(self) -> np.ndarray:
        """The norm of the filter's correction (T,), in the robot's units."""
        return np.linalg.norm(self.decisions["safe_action"] - self.decisions["proposed"], axis=1)[:-1]

    @property
    def value(self) -> np.ndarray:
        """The avoid value (T + 1,)."""
        return self.decisions["value"].copy()

    @property
    def margin(self) -> np.ndarray:
        """The margin (T + 1,)."""
        return self.decisions["margin"].copy()

    def count_warning_steps(self, lead_time_steps: int) -> int:
        """Return the steps from the start of the last alarm to the failure; 0 if none is within `lead_time_steps`."""
        reversed_alarms = self.alarm[: self.first_failure][::-1]
        if not reversed_alarms[:lead_time_steps].any():
            return 0
        steps_since_alarm = int(reversed_alarms.argmax())
        return steps_since_alarm + int(np.append(reversed_alarms[steps_since_alarm:], False).argmin())


def audit_episodes(checkpoint: FilterCheckpoint, episodes: Iterable[Episode]) -> list[AuditResult]:
    """Run `checkpoint` in shadow mode on `episodes`. Raises `DataError` if they are from another kind of robot."""
    step = FilterStep.from_checkpoint(checkpoint.override_keys({"delay": 0}))  # episodes hold the executed actions
    step.spec = spec = checkpoint.spec.stored  # the encoder accepts frames at the recorded and at the storage size
    batch_filter = BatchFilter(CompiledStep(step, checkpoint.lookahead), shadow=True)
    results, no_fault = [], np.zeros(1, np.int64)
    for episode in episodes:
        observations = {
            key: downscale_frames(array, spec.longest_side) if array.ndim == 4 else array
            for key, array in episode.observations.items()
        }
        shapes = {key: observations[key].shape[1:] for key in spec.shapes if key in observations}
        if shapes != spec.shapes or episode.actions.shape[1] != spec.action_size:
            shapes = {key: array.shape[1:] for key, array in episode.observations.items()}
            raise DataError(
                f"the episodes must have the filter's observation shapes {checkpoint.spec.shapes} and "
                f"{spec.action_size} action dimensions, got {shapes} and {episode.actions.shape[1]}"
            )
        batch_filter.reset()
        entries = []
        for t, action in enumerate([*episode.actions, episode.actions[-1]]):  # the last observation has a label too
            observation = {key: observations[key][t : t + 1] for key in spec.shapes}
            entries.append(build_entry(action, *batch_filter(observation, no_fault, action[None])))
        results.append(AuditResult(episode.name, episode.labelled, episode.failure, tabulate_decisions(entries)))
    return results
