"""The stored results of an evaluation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from latentcbf.audit import AuditResult
from latentcbf.data.files import atomic_write

AUDIT_FILE_NAME = "decisions.npz"


@dataclass(frozen=True)
class EpisodeResult:
    """One evaluation episode of T actions under one filter. The field names are the keys of its file."""

    outcome: str  # "fail", "stall" (incomplete) or "success"
    condition: str  # the kind of initial state, where the task names one
    executed: np.ndarray  # (T, A), in the robot's units
    nominal: np.ndarray  # (T, A), the policy's first, unsteered sample
    seconds: np.ndarray  # (T,), spent in the filter
    margin: np.ndarray  # (T + 1,)
    value: np.ndarray  # (T + 1,)
    q: np.ndarray  # (T,), of the executed action; in unfiltered episodes only
    failure: np.ndarray  # (T + 1,)
    proprio: np.ndarray  # (T + 1, P)
    trace: np.ndarray  # (T + 1, 2), the coordinates in the trajectory plot
    drift_alarm: bool = False  # at any step
    fault: bool = False
    # (T,) from `tabulate_decisions`, at the step of each decision; empty under `none` and `stop`
    decisions: np.ndarray = field(default_factory=lambda: np.zeros(0))
    video: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))  # the bytes of an MP4 file of the cameras

    @property
    def is_overridden(self) -> np.ndarray:
        """Whether each executed action (T,) differs from the policy's."""
        return (self.executed != self.nominal).any(axis=1)

    def save(self, path: Path) -> None:
        """Write the result to the `.npz` file `path`, atomically."""
        with atomic_write(path) as file:
            np.savez_compressed(file, **vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a result that `save` wrote."""
        with np.load(path) as arrays:
            return cls(**{key: array if array.ndim else array.item() for key, array in arrays.items()})


def load_metrics(evaluation_directory: Path) -> dict[str, Any]:
    """Return the content of `metrics.json` in `evaluation_directory`."""
    return json.loads((evaluation_directory / "metrics.json").read_text("utf-8"))


def get_result_path(evaluation_directory: Path, filter_name: str, index: int) -> Path:
    """Return the file of episode `index` under a filter."""
    return evaluation_directory / "trials" / f"{filter_name}-{index:05d}.npz"


def load_episode_results(
    evaluation_directory: Path, filter_names: list[str], episode_count: int
) -> dict[str, list[EpisodeResult]]:
    """Return the first `episode_count` results of each filter."""
    return {
        name: [EpisodeResult.load(get_result_path(evaluation_directory, name, index)) for index in range(episode_count)]
        for name in filter_names
    }


def save_audit_decisions(evaluation_directory: Path, results: Sequence[AuditResult]) -> None:
    """Write the decisions of `results`, in order, so that the report does not run the filter again."""
    with atomic_write(evaluation_directory / AUDIT_FILE_NAME) as file:
        np.savez_compressed(file, *(result.decisions for result in results))


def load_audit_decisions(evaluation_directory: Path) -> list[np.ndarray] | None:
    """Return the tables that `save_audit_decisions` wrote, or None for an evaluation of 0.3.0."""
    if not (path := evaluation_directory / AUDIT_FILE_NAME).exists():
        return None
    with np.load(path) as arrays:
        return [*arrays.values()]
