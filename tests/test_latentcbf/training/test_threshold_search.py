"""The threshold search, on outcomes with known rates."""

from collections import Counter

import numpy as np
import pytest

from latentcbf.config import (
    OperatingPoint,
    select_operating_point,
)
from latentcbf.training.statistics import compute_failure_bound
from latentcbf.training.threshold_search import (
    CLONE_STEERING,
    NO_STEERING,
    OFFSET_STEERING,
    Candidate,
    EpisodeOutcome,
    ThresholdSearch,
    list_candidates,
    reserve_risk,
)
from latentcbf.training.time_scale import TimeScale

RISK, EPISODE_COUNT = 0.05, 150
THRESHOLDS = [index / 10 for index in range(7)]
CANDIDATES = [Candidate((), hold_steps, 0.8, threshold) for hold_steps in (4, 2, 1) for threshold in THRESHOLDS]


def run_search(
    get_failure_rate, get_success_rate=lambda job: 1, seed=0, episode_count=EPISODE_COUNT, refine_steering=None
):
    """Return the selected candidate, its curve and all jobs. An episode has the same random draws for any candidate."""
    draws, jobs = np.random.default_rng(seed).random((2, 1000, 2)), []

    def run_episode(job):
        jobs.append(job)
        failure_draw, success_draw = draws[int(job.stream == "validation"), job.episode_index]
        failed = bool(failure_draw < get_failure_rate(job))
        return EpisodeOutcome(failed, not failed and success_draw < get_success_rate(job), job.candidate.threshold)

    search = ThresholdSearch(CANDIDATES, lambda batch: [*map(run_episode, batch)], refine_steering)
    return *search.select_candidate(RISK, episode_count), jobs


@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_safe_range_is_found(seed):
    def get_failure_rate(job):
        return 0 if job.candidate.hold_steps == 2 and 0.27 < job.candidate.threshold < 0.33 else 0.7

    selected, curve, jobs = run_search(get_failure_rate, seed=seed)
    assert selected == Candidate((), 2, 0.8, 0.3)
    assert [point.threshold for point in curve if point.risk <= RISK] == [0.3]
    assert len(jobs) < 0.25 * len(CANDIDATES) * EPISODE_COUNT


@pytest.mark.parametrize("seed", range(3))
def test_high_thresholds_that_fail_or_block_the_task_are_not_selected(seed):
    selected, curve, _ = run_search(
        lambda job: 0 if 0.07 < job.candidate.threshold < 0.47 else 0.6,
        lambda job: job.candidate.threshold < 0.27,
        seed,
    )
    assert 0.07 < selected.threshold < 0.27
    assert curve[-1].threshold == THRESHOLDS[-1] and curve[-1].risk > RISK


@pytest.mark.parametrize("episode_count", [5, EPISODE_COUNT, 600])
def test_loading_at_the_calibrated_risk_gives_the_selected_point(episode_count):
    """Every threshold is safe, and the lower ones block the task, although their failure bounds qualify."""
    selected, curve, _ = run_search(lambda job: 0, lambda job: job.candidate.threshold > 0.25, 0, episode_count)
    assert [*curve] == sorted(curve, key=lambda point: point.threshold)
    assert select_operating_point(curve, RISK).threshold == selected.threshold > 0.25


def test_the_selected_point_is_measured_on_validation_episodes_alone():
    selected, curve, jobs = run_search(lambda job: 0.2 * (job.stream != "validation"))
    point = select_operating_point(curve, RISK)
    assert (point.episode_count, point.failure_rate) == (EPISODE_COUNT, 0)
    assert point.risk == compute_failure_bound(0, EPISODE_COUNT)
    assert {job.candidate for job in jobs if job.stream == "validation"} == {selected}
    assert max(Counter(jobs).values()) == 1


def test_no_point_meets_the_risk_if_validation_fails():
    _, curve, _ = run_search(lambda job: 0.3 * (job.stream == "validation"))
    with pytest.raises(ValueError, match="risk must be at least"):
        select_operating_point(curve, RISK)


def test_candidates_span_the_threshold_range_and_keep_given_settings():
    candidates = list_candidates([2, 0, 1], (-0.1, 0.5), TimeScale(50), lead_time_steps=3, decay=0.0)
    thresholds = [candidate.threshold for candidate in candidates]
    assert (min(thresholds), max(thresholds)) == pytest.approx((-0.1, 0.5))
    assert {(candidate.hold_steps, candidate.decay) for candidate in candidates} == {(3, 0)}
    assert len(set(candidates)) == len(candidates)
    subsets = {candidate.uncorrected_dimensions for candidate in candidates}
    assert () in subsets and len(subsets) > 1 and all(len(subset) < 3 for subset in subsets)
    assert not any(c.uncorrected_dimensions for c in list_candidates([0], (0, 1), TimeScale(50), None, None))


def test_a_lower_threshold_than_the_selected_one_qualifies_only_at_twice_the_risk():
    curve = reserve_risk([OperatingPoint(threshold, 300, 0, 1, 0.01) for threshold in (0, 1, 2)], 1, RISK)
    assert [select_operating_point(curve, factor * RISK).threshold for factor in (1, 1.9, 2)] == [1, 1, 0]
    assert curve[1].risk == 0.01 and curve[2].risk > RISK


def test_of_settings_with_equal_outcomes_a_cautious_one_is_selected():
    def run_episodes(jobs):
        return [
            EpisodeOutcome(False, True, 0.1 * job.candidate.hold_steps**0.5 + job.candidate.threshold / 2)
            for job in jobs
        ]

    selected, _ = ThresholdSearch(CANDIDATES, run_episodes).select_candidate(RISK, EPISODE_COUNT)
    assert selected.hold_steps == 2 and selected.threshold == pytest.approx(0.4, abs=0.06)


@pytest.mark.parametrize("expected", [NO_STEERING, OFFSET_STEERING, CLONE_STEERING])
def test_steering_with_the_most_successes_is_selected(expected):
    def get_success_rate(job):
        return 0.9 if job.candidate.steering_strengths == expected else 0.4

    selected, curve, jobs = run_search(lambda job: 0, get_success_rate, refine_steering=lambda *arguments: None)
    assert selected.steering_strengths == expected and max(point.success_rate for point in curve) > 0.8
    assert {job.candidate.steering_strengths for job in jobs if job.stream == "validation"} == {expected}


def test_steering_is_not_selected_if_it_changes_no_outcome():
    assert (
        run_search(lambda job: 0, lambda job: 0.6, refine_steering=lambda *arguments: None)[0].steering_strengths
        == NO_STEERING
    )


@pytest.mark.parametrize(("success_rates", "expected_round"), [((0.6, 1), 4), ((0.6, 0), 0), ((1, 1), None)])
def test_steering_is_refined_only_if_it_often_stalls_and_kept_only_if_it_improves(success_rates, expected_round):
    def get_success_rate(job):
        return success_rates[job.candidate.steering_round > 0] * any(job.candidate.steering_strengths)

    rounds = []
    selected, _, _ = run_search(
        lambda job: 0,
        get_success_rate,
        refine_steering=lambda candidates, _: rounds.append(candidates[0].steering_round),
    )
    assert rounds == ([] if expected_round is None else [0, 1, 2, 3]) and selected.steering_round == (
        expected_round or 0
    )


def test_a_lower_decay_is_selected_if_only_steering_shows_its_benefit():
    def run_episode(job):
        is_steered, has_low_decay = any(job.candidate.steering_strengths), job.candidate.decay == 0.3
        stall_interval = (1000 if has_low_decay else 8) if is_steered else 2
        return EpisodeOutcome(False, (job.episode_index + 1) % stall_interval > 0, has_low_decay and not is_steered)

    candidates = [Candidate((), 1, decay, threshold) for decay in (0.8, 0.3) for threshold in (0, 0.1, 0.2)]
    search = ThresholdSearch(candidates, lambda jobs: [*map(run_episode, jobs)], lambda *arguments: None)
    assert search.select_candidate(0.05, 150)[0].decay == 0.3
