"""Selection of the filter's setting by its outcomes in closed loop.

A higher threshold is not always safer: where it cannot be reached, the fallback drives all the time. So candidates
are compared by successive halving, and the best is then measured on episodes that did not select it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import ceil, inf, nextafter
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch

from latentcbf.config import OperatingPoint
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.models.safety_model import SafetyModel
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.statistics import compute_failure_bound, compute_required_episode_count
from latentcbf.training.time_scale import TimeScale

THRESHOLD_FRACTIONS = (0.0, 0.2, 0.4, 0.65, 1.0)  # of the range of thresholds
FAILURE_COST = 3  # of a failure, beside the success that it loses
INTERVENTION_COST = 0.02  # breaks ties, and ranks safe candidates where the task reports no success
NEIGHBOR_COST = 0.2  # of a failure at an adjacent threshold, which favours the centre of a safe range
# Few episodes cannot tell a failure rate of 2% from 0. So of settings with equal outcomes, a cautious one is preferred:
# a threshold up to this fraction of the range, and more than the shortest hold. Both count less than one success.
MAX_PREFERRED_FRACTION, THRESHOLD_BONUS, HOLD_BONUS = 0.65, 0.02, 0.005
UNTESTED_FAILURE_RATE = 0.2
# (fraction of the candidates that remain, episodes for each as a fraction of the validation episodes)
HALVING_ROUNDS = ((1.0, 0.025), (0.3, 0.07), (0.08, 0.15))
MIN_REMAINING = 3
MIN_DEVIATION_RATIO = 0.02  # between a normalised action dimension and the one that varies most
MIN_STEERING_GAIN = 0.04  # of the score: more than one success in the search episodes
# Steering is refined if it succeeds less often than this, in rounds of twice the search episodes.
REFINEMENT_SUCCESS_RATE, REFINEMENT_ROUND_COUNT = 0.8, 4
MAX_VALIDATIONS = 3
VALIDATION_BATCH_COUNT = 5
# λ and μ of `latentcbf.control.steering`. The clone overrides more of the policy, and needs no exploration data.
NO_STEERING, OFFSET_STEERING, CLONE_STEERING = (0.0, 0.0), (8.0, 0.0), (6.0, 3.0)


class Candidate(NamedTuple):
    """One setting of the filter."""

    uncorrected_dimensions: tuple[int, ...]
    hold_steps: int
    decay: float
    threshold: float
    steering_strengths: tuple[float, float] = NO_STEERING
    steering_round: int = 0  # how often the steering model was refined

    @property
    def family(self) -> "Candidate":
        """The settings other than the threshold."""
        return self._replace(threshold=0)

    def apply_to(self, checkpoint: FilterCheckpoint) -> FilterCheckpoint:
        """Return `checkpoint` with these settings."""
        thresholds = replace(
            checkpoint.thresholds,
            value_threshold=self.threshold,
            lead_time_steps=self.hold_steps,
            hold_steps=self.hold_steps,
            uncorrected_dimensions=self.uncorrected_dimensions,
            steering_strengths=self.steering_strengths,
        )
        return replace(checkpoint, thresholds=thresholds, config=replace(checkpoint.config, decay=self.decay))


STOP_BASELINE = 0  # as `hold_steps`: the candidate holds position while the margin is below its threshold
UNFILTERED = Candidate((), STOP_BASELINE, 0, -inf)


class EpisodeJob(NamedTuple):
    """One episode to run under a candidate."""

    candidate: Candidate
    episode_index: int
    stream: Literal["rehearsal", "refinement", "validation"]  # each has seeds of its own
    action_rate_penalty: float = 0.0


class EpisodeOutcome(NamedTuple):
    """The result of an `EpisodeJob`."""

    failed: bool
    succeeded: bool
    intervention_rate: float


@dataclass
class OutcomeTally:
    """The outcomes of one candidate."""

    outcomes: list[EpisodeOutcome] = field(default_factory=list)

    @property
    def failure_count(self) -> int:
        """The number of episodes that failed."""
        return sum(outcome.failed for outcome in self.outcomes)

    @property
    def success_rate(self) -> float:
        """The fraction of the episodes that succeeded."""
        return fmean(outcome.succeeded for outcome in self.outcomes)

    @property
    def score(self) -> float:
        """The success rate, less the costs of failures and of interventions."""
        return fmean(
            o.succeeded - FAILURE_COST * o.failed - INTERVENTION_COST * o.intervention_rate for o in self.outcomes
        )

    def to_operating_point(self, threshold: float) -> OperatingPoint:
        """Return the rates and the failure bound as a point of the calibration curve."""
        count, success_rate = len(self.outcomes), self.success_rate
        bound = compute_failure_bound(self.failure_count, count)
        return OperatingPoint(threshold, count, self.failure_count / count, success_rate, bound)


@torch.no_grad()
def rank_action_dimensions(
    safety_model: SafetyModel, data: FeatureDataset, time_scale: TimeScale, locked: Sequence[int] = ()
) -> list[int]:
    """Sort the continuous, unlocked dimensions by how much the fallback in each alone raises Q before failures."""
    spec = safety_model.world_model.spec
    dimensions = [index for index in range(spec.action_size) if index not in (*spec.binary_actions, *locked)]
    rows = data.find_rows_before_failure(time_scale.horizon).nonzero()[:2000, 0]
    if not len(rows):
        return dimensions
    z, actions = data.compute_latents(safety_model.world_model.dynamics)[rows], data.actions[rows, None]
    masks = torch.eye(actions.shape[2], device=data.device)[dimensions]
    gains = safety_model.compute_q(
        z, actions + masks * (safety_model.critic.compute_fallback(z)[:, None] - actions), time_scale.lead_time_steps
    )
    return [dimensions[index] for index in gains.mean(dim=0).argsort(descending=True)]


def find_unvaried_dimensions(data: FeatureDataset) -> tuple[int, ...]:
    """Return the action dimensions that `data` hardly varies. The model cannot predict a correction in those."""
    deviations = data.actions[data.remaining > 0].std(dim=0)
    return tuple((deviations < MIN_DEVIATION_RATIO * deviations.max()).nonzero()[:, 0].tolist())


def list_candidates(
    ranked_dimensions: Sequence[int],
    threshold_range: tuple[float, float],
    time_scale: TimeScale,
    lead_time_steps: int | None,
    decay: float | None,
) -> list[Candidate]:
    """Return the settings to compare. A given `lead_time_steps` or `decay` replaces those of the `time_scale`.

    A policy often controls some dimensions more precisely than the learned fallback can, such as a car's steering.
    Correcting only the others, such as its brake, is then safer. So two complementary subsets are tried too.
    """
    half, steps, (low, high) = ceil(len(ranked_dimensions) / 2), time_scale.lead_time_steps, threshold_range
    subsets = [[], ranked_dimensions[half:], ranked_dimensions[:half]] if len(ranked_dimensions) > 1 else [[]]
    # In descending order of caution. The low decay lets the value fall at once, as it does when a gripper closes.
    timings = [(2 * steps, time_scale.decay), (2 * steps, time_scale.decay**4), (steps, time_scale.decay)]
    if len(subsets) == 1:
        timings.append((ceil(steps / 2), time_scale.decay))
    candidates = (
        Candidate(
            tuple(sorted(subset)), lead_time_steps or k, alpha if decay is None else decay, low + x * (high - low)
        )
        for subset, (k, alpha), x in product(subsets, timings, THRESHOLD_FRACTIONS)
    )
    return [*dict.fromkeys(candidates)]


def reserve_risk(curve: Sequence[OperatingPoint], threshold: float, risk: float) -> tuple[OperatingPoint, ...]:
    """Raise the bound of every point but `threshold` above `risk`, so that `load(risk=risk)` selects no other.

    A lower threshold was rejected at `risk`, so it qualifies only from twice that.
    """

    def get_min_bound(point: OperatingPoint) -> float:
        if point.threshold == threshold:
            return 0
        return nextafter(risk, 1) if point.threshold > threshold else min(2 * risk, 1)

    return tuple(replace(point, risk=max(point.risk, get_min_bound(point))) for point in curve)


def order_episodes(unfiltered_outcomes: Sequence[EpisodeOutcome]) -> list[int]:
    """Order the episode indices so that every prefix has about the overall fraction of unfiltered successes.

    The first round has few episodes. If all of them failed unfiltered, it could not tell a stall from a success.
    """
    groups = [[i for i, outcome in enumerate(unfiltered_outcomes) if outcome.succeeded == x] for x in (True, False)]
    positions = {index: (rank + 0.5) / len(group) for group in groups for rank, index in enumerate(group)}
    return sorted(positions, key=positions.__getitem__)


class ThresholdSearch:
    """`run_episodes` returns the outcome of each job. Equal episode indices must give equal initial states.

    `refine_steering` runs a number of episodes under candidates, and trains the model of their next `steering_round`.
    It is None for a filter that cannot steer.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        run_episodes: Callable[[list[EpisodeJob]], list[EpisodeOutcome]],
        refine_steering: Callable[[Sequence[Candidate], int], None] | None = None,
    ) -> None:
        self.candidates, self.run_episodes, self.refine_steering = [*candidates], run_episodes, refine_steering
        self.episode_order: list[int] = []
        self.search_tallies: dict[Candidate, OutcomeTally] = defaultdict(OutcomeTally)
        self.validation_tallies: dict[Candidate, OutcomeTally] = defaultdict(OutcomeTally)

    def select_candidate(self, risk: float, episode_count: int) -> tuple[Candidate, tuple[OperatingPoint, ...]]:
        """Return the selected candidate, and the curve over the thresholds that share its other settings."""
        remaining, search_count = self.candidates, 0
        self.get_episode_order(episode_count)
        for round_index, (remaining_fraction, episode_fraction) in enumerate(HALVING_ROUNDS, 1):
            remaining = remaining[: max(round(remaining_fraction * len(self.candidates)), MIN_REMAINING)]
            if round_index == len(HALVING_ROUNDS):
                remaining = remaining + self._add_midpoints(remaining[0])
            search_count += ceil(episode_fraction * episode_count)
            self._extend_tallies(remaining, search_count, is_validation=False)
            remaining = sorted(remaining, key=self._compute_smoothed_score, reverse=True)

        validation_count = max(episode_count, compute_required_episode_count(0, risk))
        finalists = self._add_steering(remaining, search_count) if self.refine_steering else remaining
        best = self._validate_finalists(finalists[:MAX_VALIDATIONS], risk, validation_count)
        family = self._get_family(best)
        self._extend_tallies(family, ceil(search_count / 2), is_validation=False)
        # Selection biases the search episodes of a validated candidate, so its point has only validation episodes.
        tallies = self.search_tallies | self.validation_tallies
        points = [tallies[candidate].to_operating_point(candidate.threshold) for candidate in family]
        return best, reserve_risk(points, best.threshold, risk)

    def get_episode_order(self, episode_count: int) -> list[int]:
        """Return the indices of the search episodes. The first call runs them with no filter, to order them."""
        if not self.episode_order:
            indices = range(sum(ceil(fraction * episode_count) for _, fraction in HALVING_ROUNDS))
            self.episode_order = order_episodes(
                self.run_episodes([EpisodeJob(UNFILTERED, i, "rehearsal") for i in indices])
            )
        return self.episode_order

    def _add_midpoints(self, candidate: Candidate) -> list[Candidate]:
        """Add and return the candidates halfway to the adjacent thresholds; at the highest, also one above it."""
        family = self._get_family(candidate)
        index = family.index(candidate)
        intervals = [other.threshold - candidate.threshold for other in family[max(index - 1, 0) : index + 2]]
        intervals += [-intervals[0]] * (index == len(family) - 1)
        midpoints = [candidate._replace(threshold=candidate.threshold + x / 2) for x in intervals if x]
        self.candidates = self.candidates + midpoints
        return midpoints

    def _add_steering(self, finalists: list[Candidate], episode_count: int) -> list[Candidate]:
        """Return `finalists`, or the steered settings that replace them if steering clearly raises the score.

        The hard constraint was selected without steering, so it also protects a policy that steering does not help.
        Another threshold therefore precedes it only if that clearly raises the score too.
        """
        variants = [finalists[0]._replace(steering_strengths=x) for x in (OFFSET_STEERING, CLONE_STEERING)]
        steered = self._select_clearly_better(finalists[0], variants, episode_count)
        if steered == finalists[0]:
            return finalists
        if self.refine_steering and self.search_tallies[steered].success_rate < REFINEMENT_SUCCESS_RATE:
            # A lower threshold causes fewer stalls of its own, which would be attributed to the steering.
            low_threshold = [finalists[0], *self._list_lower_candidates(finalists[0])][-1].threshold
            for steering_round in range(1, REFINEMENT_ROUND_COUNT + 1):
                self.refine_steering([x._replace(threshold=low_threshold) for x in variants], 2 * episode_count)
                variants = [variant._replace(steering_round=steering_round) for variant in variants]
            steered = self._select_clearly_better(steered, variants, episode_count)
        steering: dict[str, Any] = {
            "steering_strengths": steered.steering_strengths,
            "steering_round": steered.steering_round,
        }
        self.candidates = [other._replace(**steering) for other in self.candidates]
        # With no steering, few episodes reach the end of the task, so they hardly show the cost of a high α.
        min_decay = min(other.decay for other in self.candidates if other.hold_steps == steered.hold_steps)
        steered = self._select_clearly_better(steered, [steered._replace(decay=min_decay)], episode_count)
        self.candidates = [*dict.fromkeys([*self.candidates, steered])]
        best = self._select_clearly_better(steered, self._list_lower_candidates(steered), episode_count)
        others = (other._replace(**steering) for other in finalists)
        return [*dict.fromkeys([best, *others])]

    def _list_lower_candidates(self, candidate: Candidate) -> list[Candidate]:
        """Return the candidates of its family with the next two lower thresholds, in descending order."""
        return [other for other in self._get_family(candidate) if other.threshold < candidate.threshold][:-3:-1]

    def _select_clearly_better(
        self, best: Candidate, alternatives: Sequence[Candidate], episode_count: int
    ) -> Candidate:
        """Measure `alternatives` in order. Each replaces `best` if its score is higher by `MIN_STEERING_GAIN`."""
        for alternative in alternatives:
            min_score = self.search_tallies[best].score + MIN_STEERING_GAIN
            if min_score >= 1:
                break
            self._extend_tallies([alternative], episode_count, is_validation=False)
            best = alternative if self.search_tallies[alternative].score > min_score else best
        return best

    def _validate_finalists(self, finalists: Sequence[Candidate], risk: float, episode_count: int) -> Candidate:
        """Return the best of `finalists`, by whether it meets `risk` and then by its score.

        They are measured in order until one never fails. A measurement stops once it cannot meet `risk`, or cannot
        have fewer failures than an earlier finalist that does.
        """
        tallies, accepted = self.validation_tallies, list[Candidate]()
        for candidate in finalists:
            failure_limit = min((tallies[other].failure_count for other in accepted), default=inf)
            for batch_index in range(1, VALIDATION_BATCH_COUNT + 1):
                self._extend_tallies([candidate], ceil(batch_index * episode_count / VALIDATION_BATCH_COUNT), True)
                failure_count = tallies[candidate].failure_count
                if failure_count >= failure_limit or compute_failure_bound(failure_count, episode_count) > risk:
                    break
            else:
                accepted.append(candidate)
                if not failure_count:
                    break
        return max(accepted or tallies, key=lambda candidate: tallies[candidate].score)

    def _extend_tallies(self, candidates: Sequence[Candidate], episode_count: int, is_validation: bool) -> None:
        tallies = self.validation_tallies if is_validation else self.search_tallies
        jobs = [
            EpisodeJob(candidate, index, "validation")
            if is_validation
            else EpisodeJob(candidate, self.episode_order[index], "rehearsal")
            for candidate in candidates
            for index in range(len(tallies[candidate].outcomes), episode_count)
        ]
        for job, outcome in zip(jobs, self.run_episodes(jobs), strict=True):
            tallies[job.candidate].outcomes.append(outcome)

    def _get_family(self, candidate: Candidate) -> list[Candidate]:
        """Return the candidates that differ from `candidate` at most in their threshold, sorted by it."""
        return sorted(other for other in self.candidates if other.family == candidate.family)

    def _compute_smoothed_score(self, candidate: Candidate) -> float:
        """Return the score with the bonus for caution, less a cost for failures at the adjacent thresholds."""
        family = self._get_family(candidate)
        failure_rates = [fmean(outcome.failed for outcome in self.search_tallies[other].outcomes) for other in family]
        index, padded_rates = family.index(candidate), [UNTESTED_FAILURE_RATE, *failure_rates, UNTESTED_FAILURE_RATE]
        neighbor_cost = NEIGHBOR_COST * (padded_rates[index] + padded_rates[index + 2])
        low, high = family[0].threshold, family[-1].threshold
        bonus = THRESHOLD_BONUS * min((candidate.threshold - low) / (high - low or 1), MAX_PREFERRED_FRACTION)
        bonus += HOLD_BONUS * (candidate.hold_steps > min(other.hold_steps for other in self.candidates))
        return self.search_tallies[candidate].score + bonus - neighbor_cost
