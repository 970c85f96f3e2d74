"""Alternate real episodes under the filter with updates in the world model."""

import math
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from latentcbf import SafetyFilter
from latentcbf.config import DriftLimits
from latentcbf.control.step import FilterStep
from latentcbf.improved_policy import ImprovedPolicy
from latentcbf.training.experience import Experience, sample_improvement_batches
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.improvement import ImprovementObjective
from latentcbf.training.loop import Trainer
from latentcbf.training.time_scale import TimeScale
from pipelines.commands.improve.history import EpisodeRecord
from pipelines.config.schema import Config
from pipelines.simulation.rollout import derive_episode_seed, run_episode

# Normalised, and only from scratch: it takes a precise policy out of the filter's data. It falls as successes rise.
INITIAL_NOISE = 0.3
RESIDUAL_ROUND_COUNT, SCRATCH_ROUND_COUNT = 4, 20


class ExploringPolicy:
    """Runs `policy` with correlated noise under `safety_filter`, and records what an `Experience` holds."""

    def __init__(self, policy: ImprovedPolicy, safety_filter: SafetyFilter, time_scale: TimeScale) -> None:
        self.policy, self.safety_filter, self.correlation = policy, safety_filter, math.exp(-4 / time_scale.steps)
        self.noise_scale = 0.0

    def reset(self) -> None:
        """Start an episode."""
        self.policy.reset()
        self.safety_filter.reset()
        self.noise, self.intervention_count = torch.randn(self.safety_filter.spec.action_size), 0
        self.steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def act(self, observation: Any) -> np.ndarray:
        """Return the filtered command (A,)."""
        self.noise = self.correlation * self.noise + math.sqrt(1 - self.correlation**2) * torch.randn_like(self.noise)
        policy, tracker, batch_filter = self.policy, self.policy.tracker, self.safety_filter.batch_filter
        decision = imitated = self.safety_filter(observation, policy.act(observation, self.noise_scale * self.noise))
        tracker.previous_command = torch.tensor(decision.action)
        if policy.base_policy:  # corrections of the residual's own actions would accumulate, until the policy stalls
            base_command = tracker.normalizer.denormalize(policy.base_action, policy.action_origin).numpy()
            (imitated,) = batch_filter.decide_in_state(batch_filter.predict_state(), base_command[None])
        filtered_action = tracker.normalizer.normalize(torch.tensor(imitated.action), policy.action_origin)
        self.steps.append((tracker.background[0], policy.base_action, filtered_action))
        self.intervention_count += decision.intervened
        return decision.action


def find_corrected_dimensions(step: FilterStep) -> Tensor:
    """Return the mask (A,) of the continuous dimensions that `step` corrects or steers."""
    is_corrected = ~(step.is_uncorrected | step.normalizer.binary | step.locked)
    return is_corrected | step.steering.is_movable.bool() if step.steering else is_corrected


def train_policy(
    policy: ImprovedPolicy, safety_filter: SafetyFilter, env: gym.Env, replay: FeatureDataset | None, config: Config
) -> list[EpisodeRecord]:
    """Train the actor of `policy` in place, and return its real episodes. `replay` is the filter's stored sample."""
    settings, checkpoint, is_residual = config.improve, safety_filter.checkpoint, policy.base_policy is not None
    drift_limits, records, actor = checkpoint.thresholds.drift, list[EpisodeRecord](), policy.actor
    time_scale = TimeScale(drift_limits.time_scale if drift_limits else DriftLimits.time_scale)
    objective = ImprovementObjective(actor, checkpoint, time_scale, settings)
    if is_residual:  # in the other dimensions, it would only exploit errors of the model
        actor.is_movable = find_corrected_dimensions(safety_filter.step)
    trainable_parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    explorer, success_rate, parts = ExploringPolicy(policy, safety_filter, time_scale), 0.0, list[Experience]()
    round_count = settings.rounds or (RESIDUAL_ROUND_COUNT if is_residual else SCRATCH_ROUND_COUNT)
    for round_index in tqdm(range(round_count), "improve", leave=False):
        explorer.noise_scale = 0 if is_residual else INITIAL_NOISE * (1 - success_rate)
        for _ in range(settings.episodes):
            seed = derive_episode_seed("improve", config.seed, len(records))
            rollout = run_episode(env, checkpoint.spec, explorer, seed, delay=safety_filter.delay)
            data = FeatureDataset.encode_episode(policy.world_model.encoder, rollout.episode, nominal=False)
            parts.append(Experience(data, *map(torch.stack, zip(*explorer.steps, explorer.steps[-1], strict=True))))
            outcome = rollout.outcome == "fail", bool(data.success[0])
            records.append(EpisodeRecord(len(data) - 1, *outcome, explorer.intervention_count / (len(data) - 1)))
        success_rate = np.mean([record.succeeded for record in records[-settings.episodes :]]).item()
        parts = [experience := Experience.concatenate(parts)]
        if round_index == 0:
            actor.fit_scene_projection(experience.backgrounds[experience.data.remaining == 0])
        for parameter in trainable_parameters:  # each round of training ends by freezing them
            parameter.requires_grad_()
        batches = sample_improvement_batches(
            experience, replay, actor, policy.world_model.dynamics, time_scale, settings.fit.batch_size
        )
        fit = replace(
            settings.fit, learning_rate=settings.fit.learning_rate * min(2 * (1 - round_index / round_count), 1)
        )
        Trainer("updates", "improve").train_network(objective, objective.compute_losses, batches, fit)
    return records
