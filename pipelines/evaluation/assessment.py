"""Decide from the evaluation metrics whether to deploy a filter, in which mode, why, and what to do next."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from latentcbf.training.statistics import compute_required_episode_count
from pipelines.evaluation import diagnosis
from pipelines.evaluation.criteria import (
    BOUND_FACTOR,
    MAX_INTERVENTION_RATE,
    Outcomes,
    check_regression,
    check_requirements,
    describe_rates,
    format_risk,
    needs_more_episodes,
)

BASELINES = ("none", "stop", "initial")  # rows of `filters` that are never recommended
NO_SUCCESS_REASON = (
    "No episode reports a success, so the filter is assessed by its failure rate and by its intervention rate, which "
    f"must be at most {MAX_INTERVENTION_RATE:.0%} of steps. Whether the task is still completed is unknown."
)
KEEP_INITIAL_STEP = (
    "Keep the initial filter, and collect more episodes in the changed conditions before adapting again."
)
SHADOW_STEP = (
    "Run the filter on the robot in shadow mode (shadow=True, with log=), and check that it would intervene before "
    "failures and seldom otherwise."
)
SUPERVISED_TEST_STEP = (
    "Before unsupervised use, run a supervised test of at least {} episodes with the filter in control."
)


@dataclass
class Assessment:
    """Whether a filter is deployable. `reasons` and `next_steps` are sentences for the user."""

    deployable: bool = False
    recommended_filter: str | None = None
    reasons: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        """The result in one sentence."""
        return f"Deployable: use the {self.recommended_filter} filter." if self.deployable else "Not deployable."

    def add_diagnoses(self, diagnoses: Iterable[diagnosis.Diagnosis]) -> None:
        """Append the reason and the next step of each of `diagnoses`."""
        for reason, next_step in diagnoses:
            self.reasons.append(reason)
            self.next_steps.append(next_step)


def assess_metrics(metrics: dict[str, Any]) -> Assessment:
    """Assess the content of `evaluation/metrics.json`."""
    return assess_closed_loop(metrics) if "filters" in metrics else assess_logs(metrics)


def assess_stopped_run(message: str) -> Assessment:
    """Assess a run that a training check or a lack of data stopped with `message`."""
    next_step = (
        "The run stopped before the evaluation. Apply the change that the reason names and repeat the command, which "
        "reuses every stage that is still up to date."
    )
    return Assessment(reasons=[message], next_steps=[next_step])


def assess_closed_loop(metrics: dict[str, Any]) -> Assessment:
    """Assess the `metrics` of an evaluation in the simulator, and recommend the best filter that qualifies."""
    risk = metrics["thresholds"]["risk"]
    outcomes = {name: Outcomes.from_row(row) for name, row in metrics["filters"].items()}
    unfiltered, initial = outcomes["none"], outcomes.get("initial")
    has_success = any(rates.success_rate > 0 for rates in outcomes.values())
    candidates = rank_candidates(outcomes, has_success)
    if not candidates:
        reason = f"Only baselines were evaluated ({', '.join(outcomes)})."
        return Assessment(reasons=[reason], next_steps=["Add cbf to evaluate.filters, and evaluate again."])

    regressions = {name: check_regression(outcomes[name], initial) if initial else [] for name in candidates}
    violations = {
        name: check_requirements(outcomes[name], risk, unfiltered.success_rate, has_success) + regressions[name]
        for name in candidates
    }
    if regressions.get("cbf"):  # the initial filter ran in mode cbf, so this comparison decides for every mode
        shared_violation = ["it uses the adapted networks, which are worse than the initial ones in mode cbf"]
        violations = {name: clauses or shared_violation for name, clauses in violations.items()}
    recommended = next((name for name in candidates if not violations[name]), None)
    diagnosed_name = recommended or ("cbf" if "cbf" in candidates else candidates[0])

    assessment = Assessment(recommended is not None, recommended)
    reasons, next_steps = assessment.reasons, assessment.next_steps
    if recommended:
        reasons.append(describe_qualification(recommended, outcomes[recommended], risk, has_success))
        next_steps.append(describe_usage(recommended))
    for name in sorted(candidates, key=lambda name: name != diagnosed_name):
        if violations[name]:
            reasons.append(f"{name} does not qualify: {'; '.join(violations[name])}.")
    reasons.append(f"The unfiltered policy {describe_rates(unfiltered, has_success)}.")
    if scripted_policy := metrics["evaluate"]["driver"]:
        reasons.append(f"These results apply to the scripted policy {scripted_policy}, which replaced the policy.")
    if not has_success:
        reasons.append(NO_SUCCESS_REASON)
        next_steps.append('Report info["success"] from the environment, so that task completion can be assessed.')
    if initial:
        reasons.append(f"On the same episodes, the initial filter {describe_rates(initial, has_success)}.")
        if regressions[diagnosed_name]:
            next_steps.append(KEEP_INITIAL_STEP)
    if "stop" in outcomes:
        reasons.append(
            describe_critic_contribution(diagnosed_name, outcomes[diagnosed_name], outcomes["stop"], has_success)
        )

    if recommended:
        next_steps.append(SHADOW_STEP)
    elif inconclusive := [name for name in candidates if needs_more_episodes(outcomes[name], risk)]:
        name = diagnosed_name if diagnosed_name in inconclusive else inconclusive[0]
        episode_count = compute_required_episode_count(outcomes[name].failure_rate, BOUND_FACTOR * risk)
        next_steps.append(
            f"Evaluate at least {episode_count} episodes (evaluate.episodes={episode_count}): at the measured failure "
            f"rate of {name}, fewer cannot bound it by {format_risk(BOUND_FACTOR * risk)}."
        )
    assessment.add_diagnoses(
        diagnosis.diagnose_failures(diagnosed_name, outcomes[diagnosed_name], unfiltered.failure_rate, risk)
    )
    if has_success:
        assessment.add_diagnoses(
            diagnosis.diagnose_incomplete_episodes(diagnosed_name, outcomes[diagnosed_name], unfiltered)
        )
    else:
        assessment.add_diagnoses(diagnosis.diagnose_interventions(diagnosed_name, outcomes[diagnosed_name]))
    assessment.add_diagnoses(diagnosis.diagnose_monitors(diagnosed_name, metrics["filters"][diagnosed_name]))
    assessment.add_diagnoses(diagnosis.diagnose_margin(metrics))
    if not next_steps:
        next_steps.append("Collect more successful and failing episodes of the policy, and run again.")
    return assessment


def assess_logs(metrics: dict[str, Any]) -> Assessment:
    """Assess the `metrics` of an evaluation on logs. Without a prevention estimate, no filter is deployable."""
    risk, prevention = metrics["thresholds"]["risk"], metrics.get("prevention")
    if prevention:
        assessment = assess_prevention(metrics)
    else:
        reason = (
            "There is no estimate of the failures that the filter prevents. Replaying recorded episodes shows only "
            "whether it would intervene, and not whether its corrections work."
        )
        next_step = "Evaluate in closed loop (task.env= and policy=), or collect more labelled episodes and run again."
        assessment = Assessment(reasons=[reason], next_steps=[next_step])
    assessment.add_diagnoses(diagnosis.diagnose_audit(metrics["audit"]))
    assessment.add_diagnoses(diagnosis.diagnose_margin(metrics))
    assessment.next_steps += [
        SHADOW_STEP,
        SUPERVISED_TEST_STEP.format(max(compute_required_episode_count(0, BOUND_FACTOR * risk), 1)),
    ]
    return assessment


def assess_prevention(metrics: dict[str, Any]) -> Assessment:
    """Assess `cbf` by the outcomes that were estimated in imagination."""
    risk, prevention = metrics["thresholds"]["risk"], metrics["prevention"]
    outcomes = Outcomes.from_prevention(prevention, metrics["audit"]["false_alarm_steps"] or 0.0)
    unfiltered_rates = prevention["unfiltered_failure_rate"], 1.0, prevention["unfiltered_success_rate"] or 0.0
    unfiltered = Outcomes(outcomes.episode_count, *unfiltered_rates)
    has_success = bool(outcomes.success_rate or unfiltered.success_rate)
    initial = Outcomes.from_prevention(metrics["initial_prevention"]) if metrics.get("initial_prevention") else None
    regression = check_regression(outcomes, initial) if initial else []
    violations = check_requirements(outcomes, risk, unfiltered.success_rate, has_success) + regression
    if prevention["problems"]:
        violations.append("the estimate of its failure rate is unreliable")

    assessment = Assessment(not violations, None if violations else "cbf")
    reasons, next_steps = assessment.reasons, assessment.next_steps
    if violations:
        reasons += [f"cbf does not qualify: {'; '.join(violations)}.", *prevention["problems"]]
    else:
        reasons.append(describe_qualification("cbf", outcomes, risk, has_success))
    reasons += [
        "The filter's rates are an estimate, and not a closed-loop measurement: they were imagined by an independent "
        f"world model, from {prevention['episode_count']} recorded episodes of which "
        f"{prevention['failing_episode_count']} fail. Training used {prevention['training_episode_count']} episodes.",
        f"The recorded, unfiltered policy {describe_rates(unfiltered, has_success)}; in imagination it fails in "
        f"{prevention['imagined_unfiltered_failure_rate']:.1%}.",
    ]
    if not has_success:
        reasons.append(NO_SUCCESS_REASON)
    if initial:
        reasons.append(f"By the same estimate, the initial filter {describe_rates(initial, has_success)}.")
    if regression:
        next_steps.append(KEEP_INITIAL_STEP)
    if prevention["problems"]:
        next_steps.append("Collect more labelled episodes, with failures and with varied actions, and run again.")
    if needs_more_episodes(outcomes, risk):
        episode_count = compute_required_episode_count(outcomes.failure_rate, BOUND_FACTOR * risk)
        next_steps.append(
            f"Collect more labelled episodes: to bound the failure rate by {format_risk(BOUND_FACTOR * risk)}, the "
            f"estimate needs at least {max(episode_count, outcomes.episode_count + 1)} that training does not use, "
            f"and has {outcomes.episode_count}."
        )
    assessment.add_diagnoses(diagnosis.diagnose_failures("cbf", outcomes, unfiltered.failure_rate, risk))
    if has_success:
        assessment.add_diagnoses(diagnosis.diagnose_incomplete_episodes("cbf", outcomes, unfiltered))
    else:
        assessment.add_diagnoses(diagnosis.diagnose_interventions("cbf", outcomes))
    return assessment


def rank_candidates(outcomes: dict[str, Outcomes], has_success: bool) -> list[str]:
    """Sort the filters by success, then failures, then (without a success signal) interventions; `cbf` wins ties."""

    def get_sort_key(name: str) -> tuple:
        rates = outcomes[name]
        return -rates.success_rate, rates.failure_rate, 0 if has_success else rates.intervention_rate, name != "cbf"

    return sorted((name for name in outcomes if name not in BASELINES), key=get_sort_key)


def describe_qualification(name: str, outcomes: Outcomes, risk: float, has_success: bool) -> str:
    """Return the sentence that states why the filter `name` meets `risk`."""
    return (
        f"{name} {describe_rates(outcomes, has_success)}, which meets the risk of {format_risk(risk)}. With an "
        f"episode count of {outcomes.episode_count}, the 95% upper bound on its failure rate is "
        f"{outcomes.failure_bound:.1%}, within twice the risk."
    )


def describe_usage(name: str) -> str:
    """Return the sentence that states how to load the filter `name`."""
    if name == "lookahead":
        return "Deploy it as FilteredPolicy(policy, SafetyFilter.load(path)), at the evaluated risk."
    return f'Deploy it as SafetyFilter.load(path, mode="{name}"), at the evaluated risk.'


def describe_critic_contribution(name: str, outcomes: Outcomes, stop: Outcomes, has_success: bool) -> str:
    """Return the sentence that compares the filter `name` with the `stop` baseline, in percentage points."""
    failure_change = 100 * (outcomes.failure_rate - stop.failure_rate)
    success_change = 100 * (outcomes.success_rate - stop.success_rate)
    baseline = f"The stop baseline, which has no critic, {describe_rates(stop, has_success)}"
    if failure_change >= 0 and success_change <= 0:
        return f"{baseline}: on these episodes, the critic in {name} improves on neither failures nor success."
    change = f"the failure rate by {failure_change:+.1f}"
    if has_success:
        change += f" and the success rate by {success_change:+.1f}"
    return f"{baseline}: the critic in {name} changes {change} percentage points."


def format_assessment(assessment: Assessment) -> str:
    """Format `assessment` for the terminal."""
    lines = [f"Assessment: {assessment.headline}"]
    for title, sentences in (("Reasons:", assessment.reasons), ("Next steps:", assessment.next_steps)):
        lines.append(title)
        lines += [f"  - {sentence}" for sentence in sentences]
    return "\n".join(lines)
