"""Probable causes of a filter's results, read from the evaluation metrics, and the data that addresses each.

A diagnosis never changes whether a filter is deployable.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pipelines.evaluation.criteria import MAX_INTERVENTION_RATE, Outcomes

MIN_MARGIN_ACCURACY = 0.95  # fraction of frames
MAX_ALARM_RATE = 0.05  # fraction of episodes, for drift alarms and for faults
MAX_ADDED_INCOMPLETE_RATE = 0.2  # fraction of episodes, above the unfiltered policy's


class Diagnosis(NamedTuple):
    """A probable cause and its remedy, each as a sentence for the user."""

    reason: str
    next_step: str


def diagnose_margin(metrics: dict[str, Any]) -> Iterator[Diagnosis]:
    """Yield a diagnosis if the margin's accuracy is below `MIN_MARGIN_ACCURACY`."""
    margin = metrics["margin"]
    if margin["accuracy"] < MIN_MARGIN_ACCURACY:
        yield Diagnosis(
            f"The margin classifies {margin['accuracy']:.1%} of unseen frames correctly, and "
            f"{margin['false_safe']:.1%} of all frames are failures that it classifies as safe.",
            "Check that a camera shows the failure and that each label starts at the first failed frame, then "
            "collect more episodes that start safe and fail.",
        )


def diagnose_failures(
    name: str, outcomes: Outcomes, unfiltered_failure_rate: float, risk: float
) -> Iterator[Diagnosis]:
    """Yield a diagnosis if the failure rate of the filter `name` exceeds `risk`."""
    if outcomes.failure_rate <= risk:
        return
    if outcomes.failure_rate < unfiltered_failure_rate:
        yield Diagnosis(
            f"{name} removes only {1 - outcomes.failure_rate / unfiltered_failure_rate:.0%} of the failures, so in "
            "the remaining episodes it intervenes too late or its correction is ineffective.",
            "Collect more episodes near the states in which the robot fails, with both failures and recoveries "
            "(stopping, reversing and steering away), and run again.",
        )
    else:
        yield Diagnosis(
            f"{name} does not reduce the failure rate ({outcomes.failure_rate:.1%} against "
            f"{unfiltered_failure_rate:.1%} unfiltered), which suggests that the world model mispredicts the effect "
            "of its corrections.",
            "Collect episodes with different actions from similar states near the failure, such as stopping, "
            "reversing and random actions, and run again.",
        )


def diagnose_incomplete_episodes(name: str, outcomes: Outcomes, unfiltered: Outcomes) -> Iterator[Diagnosis]:
    """Yield a diagnosis if the filter `name` causes episodes to end with neither failure nor success."""
    incomplete_rate, unfiltered_incomplete_rate = (
        max(1 - rates.failure_rate - rates.success_rate, 0) for rates in (outcomes, unfiltered)
    )
    added_rate = incomplete_rate - unfiltered_incomplete_rate
    if added_rate > MAX_ADDED_INCOMPLETE_RATE or (added_rate > 0 and outcomes.success_rate < unfiltered.success_rate):
        yield Diagnosis(
            f"{name} ends {incomplete_rate:.1%} of episodes with neither failure nor success (unfiltered: "
            f"{unfiltered_incomplete_rate:.1%}), and overrides {outcomes.intervention_rate:.1%} of steps: it blocks "
            "actions that the task needs, or the policy does not resume after an override.",
            "Collect successful episodes that pass close to the failure, including some that resume after a stop. "
            "If the task tolerates more failures, raise calibrate.risk.",
        )


def diagnose_interventions(name: str, outcomes: Outcomes) -> Iterator[Diagnosis]:
    """Yield a diagnosis if the filter `name` overrides more than `MAX_INTERVENTION_RATE` of the steps."""
    if outcomes.intervention_rate > MAX_INTERVENTION_RATE:
        yield Diagnosis(
            f"{name} classifies most of the policy's actions as unsafe, so the policy seldom controls the robot.",
            "Collect more safe episodes of the policy. If the task tolerates more failures, raise calibrate.risk.",
        )


def diagnose_monitors(name: str, row: dict[str, Any]) -> Iterator[Diagnosis]:
    """Yield a diagnosis for drift alarms and for faults, if their rate in `row` exceeds `MAX_ALARM_RATE`."""
    if row["drift_alarm"] > MAX_ALARM_RATE:
        yield Diagnosis(
            f"The drift monitor tightened {name} in {row['drift_alarm']:.1%} of episodes, so the world model "
            "predicts these episodes less accurately than its calibration episodes.",
            "Collect episodes under the filter in the evaluated conditions, and train on them with `latentcbf adapt`.",
        )
    if row["fault"] > MAX_ALARM_RATE:
        yield Diagnosis(
            f"{name} reported a fault in {row['fault']:.1%} of episodes, and holds position during a fault.",
            "Read decision.cause in the decision log (log=). If the cameras work, collect episodes with this "
            "lighting and these views, and calibrate again.",
        )


def diagnose_audit(audit: dict[str, Any]) -> Iterator[Diagnosis]:
    """Yield a diagnosis if `audit` lists failures that the filter did not detect."""
    if audit["missed"]:
        yield Diagnosis(
            f"In replay, the filter would not have intervened before {len(audit['missed'])} of the "
            f"{audit['failing']} recorded test failures.",
            "Check the labels of the episodes listed under audit.missed in report.json, and collect more failures "
            "of that kind.",
        )
