"""Track the commands that a robot has received and has not executed yet."""

import logging

import numpy as np

from latentcbf.config import MAX_DELAY

logger = logging.getLogger("latentcbf")

EVIDENCE_DECAY = 0.9  # of the squared errors, at each step
MAX_ERROR_RATIO = 0.1  # between a new delay's error and the present one's
# Pairs of a number of steps at which the executed action changed, and the fraction of those squared changes that a
# delay may leave unexplained. A constant action is consistent with every delay, and a few steps can match by chance.
EVIDENCE_LEVELS = ((3, 0.01), (10, 0.1))


class CommandHistory:
    """The recent commands of B robots, which share one `delay`: the command of step t is executed at step t + delay.

    `action_scale` (A,) is the size of each action dimension, in the robot's units.
    """

    def __init__(self, batch_size: int, action_scale: np.ndarray, delay: int) -> None:
        self.action_scale, self.delay = action_scale, delay
        self.commands = np.full((batch_size, MAX_DELAY + 1, len(action_scale)), np.nan, np.float32)  # newest first
        self.previous_executed = self.commands[:, 0].copy()
        self.squared_errors, self.squared_changes = np.zeros((2, MAX_DELAY + 1))  # for each possible delay
        self.change_counts = np.zeros(MAX_DELAY + 1, int)

    def reset(self, rows: np.ndarray | slice) -> None:
        """Forget the commands of the robots at `rows`. The delay is a property of the robot, and is kept."""
        self.commands[rows] = self.previous_executed[rows] = np.nan

    def append_commands(self, commands: np.ndarray, executed: np.ndarray | None) -> np.ndarray:
        """Record the last step's `commands` (B, A), and return the actions that it executed; NaN where none was due.

        If the robots report those actions as `executed`, they are returned, and they update the delay.
        """
        self.commands = np.concatenate([commands[:, None], self.commands[:, :-1]], axis=1)
        if executed is None:
            return self.commands[:, self.delay]
        self._infer_delay(executed)
        return executed

    def get_pending_commands(self) -> np.ndarray:
        """Return the commands (delay, B, A) that execute before the next one, oldest first; NaN before the first."""
        return self.commands[:, : self.delay][:, ::-1].swapaxes(0, 1)

    def _infer_delay(self, executed: np.ndarray) -> None:
        errors = np.square((self.commands - executed[:, None]) / self.action_scale).sum(axis=(0, 2))
        change = np.square((executed - self.previous_executed) / self.action_scale).sum()
        self.previous_executed, is_measured = executed.copy(), np.isfinite(errors + change)
        decay = np.where(is_measured, EVIDENCE_DECAY, 1)
        self.squared_errors = decay * self.squared_errors + np.where(is_measured, errors, 0)
        self.squared_changes = decay * self.squared_changes + np.where(is_measured, change, 0)
        self.change_counts += is_measured & (change > 1e-8)
        is_plausible = np.zeros(MAX_DELAY + 1, bool)
        for change_count, fraction in EVIDENCE_LEVELS:
            is_plausible |= (self.change_counts >= change_count) & (
                self.squared_errors < fraction * self.squared_changes
            )
        is_plausible &= self.squared_errors < MAX_ERROR_RATIO * self.squared_errors[self.delay] - 1e-6
        if is_plausible.any():
            delay = int(np.where(is_plausible, self.squared_errors, np.inf).argmin())
            logger.warning("executed= shows a delay of %d steps, and not %d: compensating for it", delay, self.delay)
            self.delay = delay
