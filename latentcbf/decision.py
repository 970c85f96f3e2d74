"""The results of filtering one action, and one chunk of actions."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class Status(IntEnum):
    """What the filter did. The numbers are outputs of exported graphs, so members are only appended."""

    NOMINAL = 0
    CORRECTED = 1
    FALLBACK = 2
    FAULT = 3


class Cause(IntEnum):
    """The cause of a fault. The numbers are outputs of exported graphs, so members are only appended."""

    NONE = 0
    STALE_FRAME = 1
    MISSED_DEADLINE = 2
    NONFINITE_OBSERVATION = 3
    NONFINITE_ACTION = 4
    NONFINITE_NETWORK = 5
    CAMERA_EXPOSURE = 6
    CAMERA_FROZEN = 7
    UNFAMILIAR_INPUT = 8
    ACTION_OUT_OF_RANGE = 9


class ActiveConstraint(IntEnum):
    """The condition that changed the action. The numbers are outputs of exported graphs, like those of `Cause`."""

    NONE = 0
    AVOID = 1  # the hard barrier on the avoid value
    NOMINAL = 2  # the soft barrier on the nominal value
    ACTION_LIMITS = 3
    FAULT = 4


CONSTRAINT_NAMES = (None, *(constraint.name.lower() for constraint in [*ActiveConstraint][1:]))
STATUS_NAMES = tuple(status.name.lower() for status in Status)
CAUSE_NAMES = (  # in the order of `Cause`
    "",
    "stale frame",
    "missed deadline",
    "non-finite observation",
    "non-finite action",
    "non-finite network",
    "camera covered or badly lit",
    "camera frozen",
    "input unlike the training data",
    "action far outside its bounds",
)


@dataclass(frozen=True)
class Decision:
    """The filter's output for one robot at one control step. Actions (A,) are in the robot's units."""

    action: np.ndarray  # the action to execute
    value: float  # the avoid value of the present state; positive is safe
    margin: float  # positive if nothing has failed yet
    intervened: bool  # whether `status` is not "nominal"; always false in shadow mode
    status: str  # one of STATUS_NAMES
    cause: str  # one of CAUSE_NAMES, the last two followed by a diagnosis; empty unless `status` is "fault"
    drift: float  # in [0, 1]; positive if a distribution shift has made the constraint stricter
    safe_action: np.ndarray  # the filter's selection; it differs from `action` only in shadow mode
    threshold: float  # ε at this step, with the monitors' increases
    proposed_value: float  # Q of the proposed action; after a fault, of the hold action
    action_value: float  # Q of `safe_action`
    nominal_value: float  # the lowest future margin if the policy continues unfiltered from the present state
    active_constraint: str | None  # one of CONSTRAINT_NAMES; None if `status` is "nominal"


@dataclass(frozen=True)
class ChunkDecision:
    """The filter's output for a chunk. Each of `decisions` after the first is made in a predicted state."""

    decisions: tuple[Decision, ...]

    @property
    def actions(self) -> np.ndarray:
        """The actions (T, A) to execute."""
        return np.stack([decision.action for decision in self.decisions])

    @property
    def intervened(self) -> bool:
        """Whether any action was replaced."""
        return any(decision.intervened for decision in self.decisions)

    @property
    def status(self) -> str:
        """The most severe status of any action."""
        return max((decision.status for decision in self.decisions), key=STATUS_NAMES.index)

    @property
    def cause(self) -> str:
        """The cause of the first fault, or an empty string."""
        return next((decision.cause for decision in self.decisions if decision.cause), "")

    @property
    def active_constraint(self) -> str | None:
        """The most severe condition that changed an action, or None."""
        constraints = {decision.active_constraint for decision in self.decisions}
        return next((name for name in ("fault", "avoid", "nominal", "action_limits") if name in constraints), None)
