"""One episode under one filter, as the explorer shows it. Evaluations, audits and decision logs convert to it."""

from dataclasses import dataclass, field

import numpy as np

from latentcbf.audit import AuditResult
from latentcbf.runtime.decision_log import NUMBER_COLUMNS
from pipelines.evaluation.results import EpisodeResult


@dataclass(frozen=True)
class Timeline:
    """T decisions, and the observation after the last. Actions are in the robot's units."""

    outcome: str  # "fail", "stall" or "success"; for recorded episodes "fail", "safe" or "unlabelled"
    first_failure: int | None
    proposed: np.ndarray  # (T, A)
    selected: np.ndarray  # (T, A)
    reasons: np.ndarray  # (T,) keys of REASONS in `data.js`; empty where the action is unchanged
    numbers: dict[str, np.ndarray]  # each (T,) or (T + 1,), by the names in NUMBER_COLUMNS
    causes: dict[int, str] = field(default_factory=dict)  # of the faults, by step
    is_shadow: bool = False  # whether the robot executed `proposed`
    video: bytes = b""


def list_reasons(decisions: np.ndarray) -> np.ndarray:
    """Return why each action (T,) in the table `decisions` was overridden. Logs of 0.3.0 name no constraint."""
    status, constraint = decisions["status"], decisions["active_constraint"]
    conditions_by_reason = {
        "fault": status == "fault",
        "fallback": status == "fallback",
        **{name: constraint == name for name in ("avoid", "nominal", "action_limits")},
        "unrecorded": status != "nominal",
        "lookahead": np.isfinite(decisions["steered_value"]),
    }
    return np.select([*conditions_by_reason.values()], [*conditions_by_reason], "")


def convert_decisions(
    decisions: np.ndarray, outcome: str, first_failure: int | None, video: bytes = b"", is_shadow: bool = False
) -> Timeline:
    """Return the timeline of the table `decisions` (T,)."""
    numbers = {key: decisions[key] for key in NUMBER_COLUMNS}
    causes = {step: cause for step, cause in enumerate(decisions["cause"].tolist()) if cause}
    is_shadow |= bool(((decisions["status"] != "nominal") & ~decisions["intervened"]).any())
    actions = decisions["proposed"], decisions["safe_action"]
    return Timeline(outcome, first_failure, *actions, list_reasons(decisions), numbers, causes, is_shadow, video)


def get_recorded_outcome(labelled: bool, first_failure: int | None) -> str:
    """Return the outcome of an episode that has only a failure label."""
    return "unlabelled" if not labelled else "safe" if first_failure is None else "fail"


def convert_audit_result(result: AuditResult, video: bytes) -> Timeline:
    """Return the timeline of an audited episode."""
    outcome = get_recorded_outcome(result.labelled, result.first_failure)
    timeline = convert_decisions(result.decisions[:-1], outcome, result.first_failure, video, is_shadow=True)
    timeline.numbers.update(margin=result.margin, value=result.value)
    return timeline


def convert_episode_result(result: EpisodeResult, filter_name: str, stop_threshold: float) -> Timeline:
    """Return the timeline of an evaluation episode. `none`, `stop` and evaluations of 0.3.0 have no decisions."""
    first_failure, video = int(result.failure.argmax()) if result.failure.any() else None, result.video.tobytes()
    if len(result.decisions):
        return convert_decisions(result.decisions, result.outcome, first_failure, video)
    reasons = np.where(result.is_overridden, "stop" if filter_name == "stop" else "unrecorded", "")
    numbers = {"margin": result.margin, "value": result.value, "action_value": result.q}
    if filter_name == "stop":
        numbers["threshold"] = np.full(len(reasons), stop_threshold)
    return Timeline(result.outcome, first_failure, result.nominal, result.executed, reasons, numbers, video=video)
