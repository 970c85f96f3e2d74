"""Record a filter's decisions, and read them back as one table for each episode."""

import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from latentcbf.decision import Decision
from latentcbf.errors import DataError

logger = logging.getLogger("latentcbf")

ACTION_COLUMNS = ("proposed", "safe_action")
TEXT_COLUMNS = ("status", "cause", "active_constraint")
# `steered_value` is Q of the action that look-ahead gave to the step-wise filter instead of `proposed`.
NUMBER_COLUMNS = (
    "value",
    "margin",
    "drift",
    "threshold",
    "proposed_value",
    "steered_value",
    "action_value",
    "nominal_value",
)


class DecisionLog:
    """Appends each decision to `path` as a line of JSON. With no `path`, it logs a shadow filter's interventions.

    Copies share the episode counter, so the episodes of several robots have distinct indices in one file.
    """

    def __init__(self, path: str | Path | None, shadow: bool) -> None:
        self.path, self.shadow, self.episode_counter = Path(path) if path else None, shadow, itertools.count()
        self.episode_index = self.step_index = 0
        if self.path:
            self.path.touch()  # an unwritable path must raise before the robot moves

    def start_episode(self) -> None:
        """Make the next decision the first step of a new episode."""
        self.step_index = 0

    def record_decision(self, proposed_action: np.ndarray, decision: Decision) -> None:
        """Record one step. A write error is logged, and does not interrupt the control loop."""
        if self.step_index == 0:
            self.episode_index = next(self.episode_counter)
        if self.path:
            entry = {"episode": self.episode_index, "step": self.step_index} | build_entry(proposed_action, decision)
            line = json.dumps(entry, default=_serialize_action)
            try:
                with self.path.open("a", encoding="utf-8") as file:
                    print(line, file=file)
            except OSError as error:
                logger.error("cannot write to %s (%s): %s", self.path, error, line)
        elif self.shadow and decision.status != "nominal":
            message = "shadow mode, step %d: status %s, safe action %s, proposed action %s"
            logger.warning(message, self.step_index, decision.status, decision.safe_action, proposed_action)
        self.step_index += 1


def build_entry(proposed_action: np.ndarray, decision: Decision) -> dict[str, Any]:
    """Return the fields of one step in a log."""
    return {"proposed": proposed_action} | vars(decision)


def tabulate_decisions(entries: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Return a structured array (T,) of log `entries`. A field that 0.3.0 did not write is NaN or an empty string."""
    columns = {key: np.array([entry[key] for entry in entries], np.float32) for key in ACTION_COLUMNS}
    columns |= {key: np.array([entry.get(key) for entry in entries], np.float32) for key in NUMBER_COLUMNS}
    columns |= {key: np.array([entry.get(key) or "" for entry in entries], str) for key in TEXT_COLUMNS}
    columns["intervened"] = np.array([entry["intervened"] for entry in entries], bool)
    table = np.zeros(len(entries), [(key, column.dtype, column.shape[1:]) for key, column in columns.items()])
    for key, column in columns.items():
        table[key] = column
    return table


def read_decision_log(path: Path) -> list[np.ndarray]:
    """Return the table of each episode in the log at `path`, in the order of their first steps.

    Step 0 always starts an episode, because a restarted process appends with the same indices. A line that is not
    JSON, as a power failure leaves, is skipped with a warning.
    """
    episodes: list[list[dict]] = []
    entries_by_index: dict[int, list[dict]] = {}
    skipped_line_numbers = []
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for line_number, line in enumerate(file, 1):
                try:
                    entry = json.loads(line)
                except ValueError:
                    skipped_line_numbers += [line_number] if line.strip() else []
                    continue
                entries = entries_by_index.get(entry["episode"])
                if entries is None or entry["step"] <= entries[-1]["step"]:
                    episodes.append(entries := [])
                    entries_by_index[entry["episode"]] = entries
                entries.append(entry)
        tables = [*map(tabulate_decisions, episodes)]
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} must be a filter's decision log, got {type(error).__name__}: {error}") from error
    if not tables:
        raise DataError(f"{path} must have at least one decision, got none")
    if skipped_line_numbers:
        message = "%s: skipped %d lines that are not JSON, of which the first is line %d"
        logger.warning(message, path, len(skipped_line_numbers), skipped_line_numbers[0])
    return tables


def _serialize_action(action: np.ndarray) -> list[float | None]:
    return [x if np.isfinite(x) else None for x in action.tolist()]
