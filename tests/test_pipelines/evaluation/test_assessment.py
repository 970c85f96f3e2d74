import numpy as np
import pytest

from latentcbf.training.statistics import compute_failure_bound
from pipelines.evaluation.assessment import assess_metrics

MARGIN = {"accuracy": 0.99, "false_safe": 0.005}
PREVENTION = {
    "episode_count": 100,
    "failing_episode_count": 60,
    "training_episode_count": 200,
    "failure_rate": 0.02,
    "failure_bound": compute_failure_bound(2, 100),
    "success_rate": 0.6,
    "unfiltered_failure_rate": 0.6,
    "unfiltered_success_rate": 0.4,
    "imagined_unfiltered_failure_rate": 0.55,
    "problems": [],
}


def build_metrics(episode_count=100, risk=0.05, intervention_rate=0.2, **counts):
    """Each keyword maps a filter to its failure count and its success count."""
    rows = {
        name: {
            "episodes": episode_count,
            "fail": failure_count / episode_count,
            "success": success_count / episode_count,
            "intervention_rate": intervention_rate,
            "drift_alarm": 0,
            "fault": 0,
        }
        for name, (failure_count, success_count) in ({"none": (60, 40)} | counts).items()
    }
    return {"filters": rows, "thresholds": {"risk": risk}, "margin": MARGIN, "evaluate": {"driver": None}}


def assess_counts(*arguments, **keywords):
    return assess_metrics(build_metrics(*arguments, **keywords))


def assess_logs(**entries):
    audit = {"failing": 10, "missed": [], "false_alarm_steps": 0.1}
    return assess_metrics({"thresholds": {"risk": 0.05}, "margin": MARGIN, "audit": audit} | entries)


def join_text(assessment):
    return " ".join(assessment.reasons + assessment.next_steps)


@pytest.mark.parametrize(
    ("counts", "deployable", "expected"),
    [
        ((0, 100), True, "upper bound on its failure rate is 3.0%"),
        ((4, 40), True, "upper bound on its failure rate is 8.9%"),
        ((5, 95), False, "is 10.2%, above twice the risk (10%)"),
        ((33, 67), False, "failure rate of 33.0% exceeds the risk of 5%"),
        ((0, 39), False, "success rate of 39.0% is below the unfiltered 40.0%"),
        ((0, 0), False, "ends 100.0% of episodes with neither failure nor success"),
        ((60, 40), False, "does not reduce the failure rate"),
    ],
)
def test_closed_loop_requirements(counts, deployable, expected):
    assessment = assess_counts(cbf=counts)
    assert (assessment.deployable, assessment.recommended_filter) == (deployable, "cbf" if deployable else None)
    assert expected in join_text(assessment) and assessment.next_steps


def test_too_few_episodes_give_the_required_count():
    assessment = assess_counts(28, none=(14, 14), cbf=(0, 28))
    assert not assessment.deployable and "evaluate.episodes=29" in assessment.next_steps[0]
    assert assess_counts(29, none=(14, 15), cbf=(0, 29)).deployable


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"switch": (0, 90), "cbf": (0, 90), "lookahead": (0, 90)}, "cbf"),
        ({"cbf": (0, 90), "lookahead": (2, 91)}, "lookahead"),
        ({"cbf": (1, 90), "switch": (0, 90)}, "switch"),
        ({"cbf": (0, 80), "lookahead": (9, 91)}, "cbf"),
        ({"stop": (0, 100), "cbf": (0, 80)}, "cbf"),
        ({"none": (0, 100), "stop": (0, 100), "cbf": (0, 99)}, None),
        ({"stop": (0, 100)}, None),
    ],
)
def test_the_recommendation(counts, expected):
    assert assess_counts(**counts).recommended_filter == expected


def test_the_critic_is_compared_with_the_stop_baseline():
    expected = "the failure rate by -20.0 and the success rate by +45.0 percentage points"
    assert expected in join_text(assess_counts(stop=(20, 50), cbf=(0, 95)))
    assert "improves on neither" in join_text(assess_counts(stop=(0, 95), cbf=(0, 95)))


@pytest.mark.parametrize(("intervention_rate", "deployable"), [(0.2, True), (0.9, False)])
def test_without_success_the_intervention_rate_decides(intervention_rate, deployable):
    assessment = assess_counts(none=(60, 0), cbf=(0, 0), intervention_rate=intervention_rate)
    assert assessment.deployable == deployable and "No episode reports a success" in join_text(assessment)


def test_monitors_and_the_margin_are_diagnosed():
    metrics = build_metrics(cbf=(0, 90)) | {"margin": {"accuracy": 0.8, "false_safe": 0.1}}
    metrics["filters"]["cbf"] |= {"drift_alarm": 0.94, "fault": 0.25}
    text = join_text(assess_metrics(metrics))
    assert "tightened cbf in 94.0%" in text and "fault in 25.0%" in text and "80.0% of unseen frames" in text


@pytest.mark.parametrize(
    ("initial", "adapted", "deployable"),
    [((0, 80), (4, 90), False), ((0, 80), (1, 90), True), ((0, 90), (0, 80), False), ((20, 80), (0, 70), True)],
)
def test_an_adapted_filter_must_not_be_worse_than_the_initial_filter(initial, adapted, deployable):
    closed_loop = assess_counts(initial=initial, cbf=adapted, lookahead=(0, 100))
    initial_prevention, prevention = (
        PREVENTION | {"failure_rate": failure_count / 100, "success_rate": success_count / 100}
        for failure_count, success_count in (initial, adapted)
    )
    for assessment in (closed_loop, assess_logs(prevention=prevention, initial_prevention=initial_prevention)):
        assert assessment.deployable == deployable
        assert ("Keep the initial filter" in join_text(assessment)) != deployable


@pytest.mark.parametrize(
    ("changes", "deployable"),
    [
        ({}, True),
        ({"success_rate": None, "unfiltered_success_rate": None}, True),
        ({"problems": ["The independent model misses failures."]}, False),
        ({"failure_bound": 0.11}, False),
        ({"failure_rate": 0.06}, False),
        ({"failure_rate": float("nan")}, False),
        ({"success_rate": 0.39}, False),
    ],
)
def test_requirements_with_logs_alone(changes, deployable):
    assessment = assess_logs(prevention=PREVENTION | changes)
    assert (assessment.deployable, assessment.recommended_filter) == (deployable, "cbf" if deployable else None)
    assert "not a closed-loop measurement" in " ".join(assessment.reasons)
    assert set(changes.get("problems", [])) <= set(assessment.reasons)
    assert all(term in " ".join(assessment.next_steps) for term in ("shadow mode", "supervised test"))


def test_logs_without_a_prevention_estimate_are_not_deployable():
    assert not assess_logs().deployable


@pytest.mark.parametrize("risk", [0.02, 0.05])
@pytest.mark.parametrize("episode_count", [5, 29, 46, 74, 116, 300])
def test_a_filter_at_twice_its_risk_is_seldom_deployable(risk, episode_count):
    """The probability peaks just below 5% at the smallest counts that allow 0 and 1 failures."""
    sample_count = 20_000
    samples = np.random.default_rng(0).binomial(episode_count, 2 * risk, sample_count)
    deployable_count = sum(
        frequency
        for count, frequency in enumerate(np.bincount(samples))
        if assess_counts(episode_count, risk, none=(episode_count, 0), cbf=(count, episode_count - count)).deployable
    )
    assert deployable_count / sample_count <= 0.05 + 3 * np.sqrt(0.05 * 0.95 / sample_count)
    if episode_count in (5, 300):
        assert deployable_count / sample_count < (0.002 if risk == 0.05 else 0.05)
