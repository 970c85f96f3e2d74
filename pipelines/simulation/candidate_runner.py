"""Episodes under a filter whose setting varies, for the second round of collection and for calibration."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from latentcbf import FilteredPolicy, SafetyFilter
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.threshold_search import STOP_BASELINE, Candidate, EpisodeJob, EpisodeOutcome
from pipelines.config.schema import Config
from pipelines.errors import wrap_usage_errors
from pipelines.simulation.environment import create_environment
from pipelines.simulation.rollout import derive_episode_seed, run_episode
from pipelines.simulation.steering_refinement import load_refined_filter
from pipelines.simulation.stop_policy import StopPolicy
from policies import load_policy


class RecordingPolicy:
    """Records each action of the wrapped, filtered policy with its nominal action."""

    def __init__(self, policy: FilteredPolicy | StopPolicy) -> None:
        self.policy, self.action_pairs = policy, list[tuple[np.ndarray, np.ndarray]]()

    def reset(self) -> None:
        """Reset the wrapped policy. The records are kept."""
        self.policy.reset()

    def act(self, observation: Any) -> np.ndarray:
        """Return the wrapped policy's action (A,)."""
        action = self.policy.act(observation)
        self.action_pairs.append((np.array(action, ndmin=1), np.array(self.policy.nominal, ndmin=1)))
        return action

    def compute_intervention_rate(self) -> float:
        """Return the fraction of steps at which the action differs from the nominal action."""
        actions, nominal_actions = np.stack(self.action_pairs, axis=1)
        return float(np.any(~np.isclose(actions, nominal_actions), axis=1).mean())


class CandidateRunner:
    """Runs episodes at candidate settings. The drift monitor is off, because its level is fitted to them."""

    def __init__(self, config: Config, policy_source: str, filter_directory: Path) -> None:
        with wrap_usage_errors():
            self.env, self.policy = create_environment(config.task), load_policy(policy_source)
        checkpoint, self.seed = FilterCheckpoint.load(filter_directory), config.seed
        self.checkpoint = replace(checkpoint, config=replace(checkpoint.config, drift="none"))
        self.filter_directory, self.compile_filter = filter_directory, cache(self._compile_filter)

    def make_policy(self, candidate: Candidate, action_rate_penalty: float = 0.0) -> FilteredPolicy | StopPolicy:
        """Return the policy under a new copy of the filter, with the setting `candidate`."""
        safety_filter = self.compile_filter(
            candidate.hold_steps or 1, action_rate_penalty, candidate.steering_round
        ).copy()
        if candidate.hold_steps == STOP_BASELINE:
            return StopPolicy(self.policy, safety_filter, candidate.threshold)
        safety_filter.batch_filter.override_settings(
            candidate.threshold, candidate.decay, candidate.uncorrected_dimensions, candidate.steering_strengths
        )
        return FilteredPolicy(self.policy, safety_filter, lookahead=False)

    def __call__(self, job: EpisodeJob) -> tuple[EpisodeOutcome, FeatureDataset | None]:
        """Return the episode's outcome, and its features unless it is a rehearsal."""
        seed = derive_episode_seed(job.stream, self.seed, job.episode_index)
        policy = RecordingPolicy(self.make_policy(job.candidate, job.action_rate_penalty))
        result = run_episode(self.env, self.checkpoint.spec, policy, seed, delay=self.checkpoint.config.delay or 0)
        intervention_rate = policy.compute_intervention_rate()
        outcome = EpisodeOutcome(result.outcome == "fail", result.outcome == "success", intervention_rate)
        encoder = self.checkpoint.safety_model.world_model.encoder
        features = (
            FeatureDataset.encode_episode(encoder, result.episode, nominal=False) if job.stream != "rehearsal" else None
        )
        return outcome, features

    def _compile_filter(self, hold_steps: int, action_rate_penalty: float, steering_round: int) -> SafetyFilter:
        checkpoint = load_refined_filter(self.filter_directory, steering_round) if steering_round else self.checkpoint
        thresholds = replace(self.checkpoint.thresholds, hold_steps=hold_steps)
        settings = replace(self.checkpoint.config, action_rate_penalty=action_rate_penalty)
        return SafetyFilter(replace(checkpoint, thresholds=thresholds, config=settings), device="cpu")
