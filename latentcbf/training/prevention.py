"""An estimate of the failures that a filter prevents, from logs alone.

Replaying a log shows whether the filter warns, and not whether its correction works. So each recorded episode is run
again in closed loop inside a second world model, whose dynamics are fitted separately and to partly other episodes.
A cloned policy proposes the actions, and the real filter step corrects them. The two models share the encoder, so
the estimate cannot detect a cause of failure that the encoder misses.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from latentcbf.config import OperatingPoint
from latentcbf.control.context import create_initial_context
from latentcbf.control.step import RESAMPLE_COUNT, FilterStep
from latentcbf.decision import Status
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.training.config import DynamicsTrainingConfig
from latentcbf.training.dynamics import train_dynamics
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.loop import Trainer
from latentcbf.training.outcomes import OutcomeModel
from latentcbf.training.threshold_search import MIN_STEERING_GAIN, Candidate, EpisodeOutcome, OutcomeTally, reserve_risk
from latentcbf.training.time_scale import TimeScale
from world_model.dynamics.config import DynamicsConfig
from world_model.dynamics.model import Dynamics
from world_model.layers import build_mlp
from world_model.serialization import SerializableModule
from world_model.tensor_ops import replace_nonfinite

STYLE_SIZE = 4
MAX_STEPS_FACTOR = 2  # of the median successful episode; longer episodes are outside the data
MIN_SUCCESS_FRACTION = 0.9
MAX_OVERRIDE_EXCESS = 0.1  # of the actions of safe episodes, over the setting that rejects the fewest
MAX_HOLD_FAILURE_RATE = 0.15
MIN_AGREEMENT = 0.8  # of imagined and recorded outcomes, with no filter


class EvaluationModel(SerializableModule):
    """Dynamics with a failure head, and a clone of the logged policy.

    The clone has a learned style vector for each episode, which holds what the state does not show, such as the
    speed that the policy chose.
    """

    kind = "EvaluationModel"

    def __init__(self, dynamics: DynamicsConfig, feature_size: int, action_size: int, episode_count: int) -> None:
        super().__init__(
            dynamics=dynamics, feature_size=feature_size, action_size=action_size, episode_count=episode_count
        )
        self.dynamics = Dynamics(dynamics, feature_size, action_size)
        self.policy = build_mlp(feature_size + STYLE_SIZE, 128, 2, action_size)
        self.styles = nn.Parameter(torch.zeros(episode_count, STYLE_SIZE))

    def predict_action(self, features: Tensor, episode_indices: Tensor) -> Tensor:
        """Return the normalised action (B, A) of the cloned policy, in the style of each episode."""
        return self.policy(torch.cat([features, 3 * self.styles[episode_indices]], dim=1))

    def compute_policy_loss(self, features: Tensor, episode_indices: Tensor, actions: Tensor) -> Tensor:
        """Return the mean absolute error of the clone at `features` (B, F) from the normalised `actions` (B, A).

        This loss is robust to the minority of steps at which an operator stopped or perturbed the policy.
        """
        return (self.predict_action(features, episode_indices) - actions).abs().mean()


def train_evaluation_model(
    data: FeatureDataset, is_training: Tensor, time_scale: TimeScale, config: DynamicsTrainingConfig, trainer: Trainer
) -> EvaluationModel:
    """Return a model whose dynamics learn from the episodes outside `is_training` (episodes,), and half of the rest."""
    dynamics_config = replace(config.network, failure_weight=1)
    model = EvaluationModel(dynamics_config, data.features.shape[1], data.actions.shape[1], len(is_training))
    model.to(data.device)
    subset = data.select_episodes(~is_training | (torch.rand(len(is_training), device=data.device) < 0.5))
    train_dynamics(model.dynamics, subset, time_scale, config.fit, trainer)
    batches = sample_policy_batches(data, 4 * config.fit.batch_size)
    trainer.train_network(model, lambda x: {"loss": model.compute_policy_loss(*x)}, batches, config.fit, "policy")
    return model


def sample_policy_batches(data: FeatureDataset, batch_size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield features, episode indices and actions. Noise on the features extends the clone to corrected states."""
    episode_indices = (data.time == 0).cumsum(dim=0) - 1
    rows = (data.nominal & (data.remaining > 0) & ~data.failure).nonzero()[:, 0]
    noise_scale = 0.5 * (data.features[rows + 1] - data.features[rows]).std(dim=0)
    while True:
        selected = rows[torch.randint(len(rows), (batch_size,), device=data.device)]
        features = data.features[selected]
        yield features + noise_scale * torch.randn_like(features), episode_indices[selected], data.actions[selected]


class PreventionEstimator:
    """Runs recorded episodes again under a filter, in `model`.

    `data` holds the episodes that `model` has styles for, and `first_actions` (episodes, A) their first actions in
    the robot's units.
    """

    def __init__(
        self, model: EvaluationModel, outcomes: OutcomeModel, data: FeatureDataset, first_actions: Tensor
    ) -> None:
        self.model, self.outcomes, self.first_actions = model, outcomes, first_actions
        is_first = data.time == 0
        self.first_features, self.succeeded = data.features[is_first], data.success[is_first]
        self.failed = torch.stack([failure.any() for failure in data.split_by_episode(data.failure)])
        self.is_usable = (data.labelled & data.nominal & ~data.failure)[is_first]
        self.low, self.high = data.compute_latents(model.dynamics).aminmax(dim=0)
        lengths = data.remaining[is_first]
        self.max_episode_steps = round(
            MAX_STEPS_FACTOR * int(lengths[self.succeeded if self.succeeded.any() else ...].median())
        )

    @torch.no_grad()
    def imagine_episodes(
        self,
        step: FilterStep,
        episode_indices: Tensor,
        thresholds: Tensor | None,
        holds_after_intervention: bool = False,
    ) -> list[EpisodeOutcome]:
        """Run each episode under `step` at its entry of `thresholds`, or with no filter if that is None.

        With `holds_after_intervention`, the robot holds position from the filter's first intervention on.
        """
        dynamics, normalizer, count = self.model.dynamics, step.normalizer, len(episode_indices)
        failed, succeeded, interventions, step_counts = torch.zeros(4, count)
        active_rows, z = torch.arange(count), dynamics.create_initial_latent(self.first_features[episode_indices])
        initial_action = normalizer.compute_hold_action(self.first_actions[episode_indices])
        state = step.layout.split_array(torch.zeros(count, step.layout.size))
        state = state._replace(
            previous_action=initial_action,
            latent=step.safety_model.world_model.dynamics.create_initial_latent(z[:, : dynamics.feature_size]),
        )
        step, context_model = copy(step), step.safety_model.context
        step.uses_context &= bool(context_model and context_model.initial_statistics.any())  # the gains stay constant
        if context_model:
            state = state._replace(context=create_initial_context(context_model).expand(count, -1))
        for _ in range(self.max_episode_steps):
            nominal = normalizer.project_action(
                self.model.predict_action(z[:, : dynamics.feature_size], episode_indices[active_rows])
            )
            action = normalizer.denormalize(nominal, state.previous_action)
            if thresholds is not None:
                samples = torch.full((len(active_rows), RESAMPLE_COUNT, action.shape[1]), torch.nan)
                settings = step.get_settings()._replace(threshold=thresholds[active_rows, None])
                decision = step.decide(state.to_array(), action, samples, *settings)
                action = decision.safe_action
                interventions[active_rows] += decision.status != Status.NOMINAL
                if holds_after_intervention:
                    action = torch.where(
                        interventions[active_rows, None] > 0,
                        normalizer.compute_hold_action(state.previous_action),
                        action,
                    )
            normalized_action = normalizer.normalize(action, state.previous_action)
            z = dynamics.step(z, normalized_action).maximum(self.low).minimum(self.high)
            features = z[:, : dynamics.feature_size]
            latent = step.safety_model.world_model.dynamics.observe(state.latent, normalized_action, features).posterior
            state = state._replace(previous_action=action, normalized_previous_action=normalized_action, latent=latent)
            if step.safety_model.ood_model:
                state = state._replace(
                    ood_distance=step.safety_model.ood_model(state.ood_distance, features, normalized_action)[0]
                )
            has_failed = replace_nonfinite(dynamics.failure(z)[:, 0], 1) > 0
            is_complete = ~has_failed & (self.outcomes.predict_completion(z) > 0.5)
            failed[active_rows], succeeded[active_rows] = has_failed.float(), is_complete.float()
            step_counts[active_rows] += 1
            is_running = ~(has_failed | is_complete)
            if not is_running.any():
                break
            active_rows, z, state = (
                active_rows[is_running],
                z[is_running],
                type(state)(*(columns[is_running] for columns in state)),
            )
        rows = zip(
            failed.bool().tolist(), succeeded.bool().tolist(), (interventions / step_counts).tolist(), strict=True
        )
        return [EpisodeOutcome(*row) for row in rows]

    def estimate_curve(
        self, step: FilterStep, episode_indices: Tensor, thresholds: Sequence[float]
    ) -> list[OperatingPoint]:
        """Return the imagined outcome rates of the episodes at `episode_indices` (N,), for each of `thresholds`."""
        count = len(episode_indices)
        outcomes = self.imagine_episodes(
            step, episode_indices.repeat(len(thresholds)), torch.tensor(thresholds).repeat_interleave(count)
        )
        tallies = [OutcomeTally(outcomes[index * count : (index + 1) * count]) for index in range(len(thresholds))]
        return [tally.to_operating_point(threshold) for threshold, tally in zip(thresholds, tallies, strict=True)]

    def select_variant(
        self, checkpoint: FilterCheckpoint, variants: Sequence[Candidate], episode_indices: Tensor
    ) -> Candidate:
        """Return the one of `variants` whose imagined episodes score best. Each must exceed the first by a margin."""

        def compute_score(variant: Candidate) -> float:
            step, thresholds = (
                FilterStep.from_checkpoint(variant.apply_to(checkpoint)),
                torch.full(episode_indices.shape, variant.threshold),
            )
            return OutcomeTally(self.imagine_episodes(step, episode_indices, thresholds)).score + MIN_STEERING_GAIN * (
                variant == variants[0]
            )

        return max(variants, key=compute_score)

    def estimate_prevention(self, step: FilterStep, episode_indices: Tensor) -> dict[str, Any]:
        """Return the estimate for `step` at its own threshold, with failed validity checks under `problems`."""
        thresholds = torch.full(episode_indices.shape, float(step.thresholds.value_threshold))
        point = OutcomeTally(self.imagine_episodes(step, episode_indices, thresholds)).to_operating_point(0)
        unfiltered, recorded = self.imagine_episodes(step, episode_indices, None), self.failed[episode_indices].tolist()
        pairs = [*zip(unfiltered, recorded, strict=True)]
        agreement = fmean(outcome.failed == has_failed for outcome, has_failed in pairs)
        failure_recall = fmean([outcome.failed for outcome, has_failed in pairs if has_failed] or [0])
        problems = []
        if min(agreement, failure_recall) < MIN_AGREEMENT:
            problems.append(
                f"With no filter, the second world model reproduces the outcome of {agreement:.0%} of the recorded "
                f"episodes and {failure_recall:.0%} of their {sum(recorded)} failures; "
                f"both must be at least {MIN_AGREEMENT:.0%}."
            )
        hold_outcomes = self.imagine_episodes(step, episode_indices, thresholds, holds_after_intervention=True)
        if (hold_failure_rate := fmean(outcome.failed for outcome in hold_outcomes)) > MAX_HOLD_FAILURE_RATE:
            problems.append(
                f"Holding position from the filter's first intervention still fails in {hold_failure_rate:.0%} of the "
                "imagined episodes. The filter therefore relies on active control, for which the estimate is too "
                "optimistic: evaluate it in closed loop."
            )
        return {
            "episode_count": point.episode_count,
            "failing_episode_count": sum(recorded),
            "failure_rate": point.failure_rate,
            "failure_bound": point.risk,
            "success_rate": point.success_rate,
            "unfiltered_failure_rate": fmean(recorded),
            "unfiltered_success_rate": self.succeeded[episode_indices].float().mean().item(),
            "imagined_unfiltered_failure_rate": fmean(outcome.failed for outcome in unfiltered),
            "problems": problems,
        }


def select_from_curves(
    curves: dict[Candidate, list[OperatingPoint]], risk: float, compute_override_rate: Callable[[Candidate], float]
) -> tuple[Candidate, tuple[OperatingPoint, ...]]:
    """Return the setting to use, and its curve. The keys of `curves` are in descending order of conservatism.

    The second model can miss failures in states that no episode recorded. So this takes the most conservative setting
    that keeps most of the best estimated success, and whose estimated failure rate is within `risk` of their lowest.
    Where steering removes most failures, that model also understates the stalls. A setting is then excluded if it
    rejects many actions of the recorded safe episodes.
    """
    entries = [(candidate, point) for candidate, curve in curves.items() for point in reversed(curve)]
    if any(entries[0][0].steering_strengths):
        rates = [compute_override_rate(candidate._replace(threshold=point.threshold)) for candidate, point in entries]
        entries = [
            entry for entry, rate in zip(entries, rates, strict=True) if rate <= min(rates) + MAX_OVERRIDE_EXCESS
        ]
    min_success_rate = MIN_SUCCESS_FRACTION * max(point.success_rate for _, point in entries)
    entries = [(candidate, point) for candidate, point in entries if point.success_rate >= min_success_rate]
    max_failure_rate = min(point.failure_rate for _, point in entries) + risk
    candidate, point = next(entry for entry in entries if entry[1].failure_rate <= max_failure_rate)
    return candidate._replace(threshold=point.threshold), reserve_risk(curves[candidate], point.threshold, risk)
