"""The conditions that a filter must meet to be deployable. Each check returns the conditions that are violated."""

from dataclasses import dataclass
from typing import Any, Self

from latentcbf.training.statistics import compute_failure_bound, is_significantly_higher

BOUND_FACTOR = 2  # the failure bound may be this multiple of the risk
MAX_INTERVENTION_RATE = 0.5  # applies only without a success signal: the policy must control most steps


@dataclass(frozen=True)
class Outcomes:
    """The rates of one filter, measured in closed loop or estimated in imagination."""

    episode_count: int
    failure_rate: float
    failure_bound: float
    success_rate: float
    intervention_rate: float = 0.0

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        """Read one entry of the metrics' `filters`."""
        failure_bound = compute_failure_bound(round(row["fail"] * row["episodes"]), row["episodes"])
        return cls(row["episodes"], row["fail"], failure_bound, row["success"], row["intervention_rate"])

    @classmethod
    def from_prevention(cls, prevention: dict[str, Any], intervention_rate: float = 0.0) -> Self:
        """Read the metrics' `prevention` or `initial_prevention`. A `success_rate` of None is read as 0."""
        rates = prevention["failure_rate"], prevention["failure_bound"], prevention["success_rate"] or 0.0
        return cls(prevention["episode_count"], *rates, intervention_rate)


def format_risk(risk: float) -> str:
    """Format the fraction `risk` as a percentage with at most four significant digits."""
    return f"{100 * risk:.4g}%"


def describe_rates(outcomes: Outcomes, has_success: bool) -> str:
    """Return a predicate with the failure rate, and with the success rate if `has_success`."""
    failures = f"fails in {outcomes.failure_rate:.1%}"
    return failures + f" and succeeds in {outcomes.success_rate:.1%}" * has_success + " of episodes"


def needs_more_episodes(outcomes: Outcomes, risk: float) -> bool:
    """Return whether the failure rate meets `risk` while its bound is too wide."""
    return outcomes.failure_rate <= risk and not outcomes.failure_bound <= BOUND_FACTOR * risk


def check_requirements(outcomes: Outcomes, risk: float, unfiltered_success_rate: float, has_success: bool) -> list[str]:
    """Return a clause for each violated requirement. A rate that is NaN violates its requirement."""
    violations = []
    if not outcomes.failure_rate <= risk:
        violations.append(f"its failure rate of {outcomes.failure_rate:.1%} exceeds the risk of {format_risk(risk)}")
    if needs_more_episodes(outcomes, risk):
        violations.append(
            f"with an episode count of {outcomes.episode_count}, the 95% upper bound on its failure rate is "
            f"{outcomes.failure_bound:.1%}, above twice the risk ({format_risk(BOUND_FACTOR * risk)})"
        )
    if not outcomes.success_rate >= unfiltered_success_rate:
        violations.append(
            f"its success rate of {outcomes.success_rate:.1%} is below the unfiltered {unfiltered_success_rate:.1%}"
        )
    if not has_success and not outcomes.intervention_rate <= MAX_INTERVENTION_RATE:
        violations.append(
            f"it overrides {outcomes.intervention_rate:.1%} of steps, above the limit of {MAX_INTERVENTION_RATE:.0%}"
        )
    return violations


def check_regression(adapted: Outcomes, initial: Outcomes) -> list[str]:
    """Return a clause if `adapted` is worse than `initial`, the filter that it started from."""
    if is_significantly_higher(
        adapted.failure_rate, adapted.episode_count, initial.failure_rate, initial.episode_count
    ):
        return [
            f"its failure rate of {adapted.failure_rate:.1%} exceeds the initial filter's "
            f"{initial.failure_rate:.1%} by more than sampling noise"
        ]
    if adapted.success_rate < initial.success_rate and adapted.failure_rate >= initial.failure_rate:
        return [
            f"its success rate of {adapted.success_rate:.1%} is below the initial filter's "
            f"{initial.success_rate:.1%}, with no fewer failures "
            f"({adapted.failure_rate:.1%} against {initial.failure_rate:.1%})"
        ]
    return []
