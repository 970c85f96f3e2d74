"""One control step for a batch of robots, from frames to actions in the robots' units.

Each method is a pure function of tensors, so the same code serves one robot, a vector environment and an ONNX file.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from latentcbf.config import FilterConfig, Thresholds
from latentcbf.control.constraint import Constraint, build_constraint
from latentcbf.control.estimator import compute_value_scale, estimate_state, predict_state
from latentcbf.control.modes import MODES, check_mode, sampled
from latentcbf.control.solver import ProjectionProblem
from latentcbf.control.state import FilterState, StateLayout
from latentcbf.control.steering import Steering
from latentcbf.decision import ActiveConstraint, Cause, Status
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.models.conditional import select_where
from latentcbf.models.safety_model import SafetyModel
from latentcbf.monitors.drift import compute_tightening
from latentcbf.monitors.ood import compute_ood_threshold_increase
from world_model.tensor_ops import is_row_finite, replace_nonfinite

RESAMPLE_COUNT = 16  # policy samples for the mode `resample`
SWITCH_DECAY_FRACTION = 0.9 / 0.97  # of the highest α under drift. At that α itself, `switch` would always intervene


class StepSettings(NamedTuple):
    """The settings that are inputs of `decide`, so that they can change without compiling it again."""

    decay: Tensor  # α
    threshold: Tensor  # ε, before the monitors increase it
    is_uncorrected: Tensor  # (A,) bool
    steering_strengths: Tensor  # (2,) λ and μ


class StepOutput(NamedTuple):
    """The decisions for a batch of robots. The field names are the output names of exported graphs."""

    safe_action: Tensor  # (B, A), in the robot's units
    status: Tensor  # (B,) `Status`
    cause: Tensor  # (B,) `Cause`
    value: Tensor  # (B,)
    margin: Tensor  # (B,)
    drift: Tensor  # (B,) in [0, 1]
    active_threshold: Tensor  # (B,) ε, with the monitors' increases
    proposed_value: Tensor  # (B,) Q of the proposed action
    action_value: Tensor  # (B,) Q of `safe_action`
    nominal_value: Tensor  # (B,)
    active_constraint: Tensor  # (B,) `ActiveConstraint`


class FilterStep(nn.Module):
    """The filter as functions of the state array (B, S), whose columns `layout` describes."""

    weights: Tensor
    locked: Tensor
    is_uncorrected: Tensor

    def __init__(self, safety_model: SafetyModel, thresholds: Thresholds, config: FilterConfig) -> None:
        super().__init__()
        self.safety_model, self.thresholds, self.config = safety_model, thresholds, config
        self.spec, self.normalizer = safety_model.world_model.spec, safety_model.world_model.action_normalizer
        check_mode(config.mode)
        config.check_action_size(action_size := self.spec.action_size)
        if config.mode == "clf_cbf" and safety_model.time_to_goal is None:
            raise ValueError(
                "filter.mode=clf_cbf requires a time-to-goal network, and this filter has none: run "
                "`latentcbf run filter=clf_cbf` on episodes of which at least one succeeds"
            )
        if config.mode == "sampled":
            sampled.create_samples(action_size)  # fills its cache, because `torch.export` cannot read a tensor
        if config.decay is None or config.action_rate_penalty is None:
            raise ValueError(
                f"filter.decay and filter.jolt must be numbers, got {config.decay} and {config.action_rate_penalty}"
            )
        self.layout = StateLayout(safety_model)
        self.monitor_thresholds = replace(thresholds, drift=None) if config.drift == "none" else thresholds
        self.uses_context = config.drift != "none"
        weights = torch.ones(action_size) if config.weights is None else torch.tensor([*map(float, config.weights)])
        # Calibration selected the corrected dimensions. If the user locks all of those, the others are corrected.
        uncorrected = thresholds.uncorrected_dimensions
        if {*uncorrected, *config.locked, *self.spec.binary_actions} == set(range(action_size)):
            uncorrected = ()
        self.weight_values = (weights / weights.min()).tolist()
        self.is_movable = ~self.spec.create_mask([*config.locked, *self.spec.binary_actions])
        self.register_buffer("weights", weights / weights.min())
        self.register_buffer("locked", torch.tensor(self.spec.create_mask(config.locked)))
        self.register_buffer("is_uncorrected", torch.tensor(self.spec.create_mask(uncorrected)))
        self.steering = None
        if safety_model.steering and config.steering and config.mode != "switch" and any(thresholds.steering_strengths):
            self.steering = Steering(safety_model.steering, self.locked, self.weights)

    @classmethod
    def from_checkpoint(cls, checkpoint: FilterCheckpoint) -> Self:
        """Return the step for `checkpoint`. Raises `ValueError` if its settings do not suit its networks."""
        return cls(checkpoint.safety_model, checkpoint.thresholds, checkpoint.config)

    def get_settings(self) -> StepSettings:
        """Return the calibrated settings."""
        decay, threshold = (self.weights.new_tensor(x) for x in (self.config.decay, self.thresholds.value_threshold))
        strengths = self.weights.new_tensor(self.thresholds.steering_strengths)
        return StepSettings(decay, threshold, self.is_uncorrected, strengths)

    def forward(self, state: Tensor, action: Tensor, fault: Tensor, *observations: Tensor) -> tuple[Tensor, ...]:
        """Call `observe` and `decide`. Return the fields of `StepOutput`, then the state after its action."""
        state = self.observe(state, fault, *observations)[0]
        samples = action.new_full((len(action), RESAMPLE_COUNT, self.spec.action_size), torch.nan)
        output = self.decide(state, action, samples, *self.get_settings())
        return *output, self.layout.split_array(state)._replace(executed_action=output.safe_action).to_array()

    def observe(
        self, state: Tensor, fault: Tensor, *observations: Tensor, threshold: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the state array after `observations`, and their negative log-likelihood (B,). `threshold` is ε."""
        threshold = self.get_settings().threshold if threshold is None else threshold
        previous, limits = self.layout.split_array(state), self.monitor_thresholds
        next_state, loss = estimate_state(self.safety_model, limits, threshold, previous, fault, observations)
        return next_state.to_array(), loss

    def predict(self, state: Tensor, action: Tensor) -> Tensor:
        """Return the state array that is predicted after `action` (B, A); see `predict_state`."""
        return predict_state(self.safety_model, self.layout.split_array(state), action).to_array()

    def decide(self, state_array: Tensor, action: Tensor, samples: Tensor, *settings: Tensor) -> StepOutput:
        """Filter `action` (B, A) under the fields of `StepSettings`. After a fault, the hold action is filtered.

        `samples` (B, N, A) are other actions of the policy, or NaN. All actions are in the robot's units.
        """
        state, normalizer = self.layout.split_array(state_array), self.normalizer
        default_action = replace_nonfinite(action, torch.where(normalizer.binary, normalizer.low, normalizer.midpoint))
        previous = normalizer.clip(replace_nonfinite(state.previous_action, default_action))
        hold_action = normalizer.compute_hold_action(previous)
        fault_action = torch.where(self.locked, normalizer.clip(replace_nonfinite(action, hold_action)), hold_action)
        is_action_nonfinite = (state.cause == Cause.NONE) & ~is_row_finite(action)
        cause = torch.where(is_action_nonfinite, Cause.NONFINITE_ACTION, state.cause.long())
        unclipped_action = torch.where(cause == Cause.NONE, action, fault_action)
        requested_action = normalizer.clip(unclipped_action)

        step_settings, drift_level = StepSettings(*settings), compute_tightening(state.drift).drift_level
        nominal = proposed = normalizer.normalize(requested_action, previous)
        is_within_limits = normalizer.is_within_limits(unclipped_action, previous)
        active_constraint = torch.where(is_within_limits, ActiveConstraint.NONE, ActiveConstraint.ACTION_LIMITS)
        if self.steering:
            # After a distribution shift, the recorded outcomes no longer predict the policy's.
            is_steerable = (
                self.steering.has_deficit(state.latent, proposed) & (cause == Cause.NONE) & (drift_level == 0)
            )
            steered_action, is_steered = self.steering(state.latent, proposed, step_settings.steering_strengths)
            steered_action = normalizer.normalize(normalizer.denormalize(steered_action, previous), previous)
            nominal, active_constraint = select_where(
                is_steerable,
                (torch.where(is_steered, steered_action, proposed), proposed),
                (torch.where(is_steered, ActiveConstraint.NOMINAL, active_constraint), active_constraint),
            )
        problem, constraint = self.build_problem(state, nominal, proposed, previous, samples, step_settings)
        correction, is_admissible = MODES[self.config.mode](problem), constraint.nominal_slack >= 0
        corrected_slack = correction.slack[:, None]
        selected_action, action_q, status, active_constraint = select_where(
            ~is_admissible,
            (correction.action, nominal),
            (constraint.recover_q(correction.action[:, None], corrected_slack), constraint.nominal_q),
            (
                torch.where(corrected_slack >= 0, Status.CORRECTED, Status.FALLBACK),
                torch.full_like(cause, Status.CORRECTED),
            ),
            (ActiveConstraint.AVOID, active_constraint),
        )
        is_unmodified = active_constraint == ActiveConstraint.NONE
        safe_action = torch.where(is_unmodified, requested_action, normalizer.denormalize(selected_action, previous))
        safe_action = torch.where(self.locked, requested_action, safe_action)
        status = torch.where(is_unmodified, Status.NOMINAL, status)

        scalars = constraint.value, constraint.margin, constraint.nominal_slack
        outputs_finite = is_row_finite(torch.cat([state.latent, problem.fallback, selected_action, *scalars], dim=1))
        cause = torch.where((cause == Cause.NONE) & ~outputs_finite, Cause.NONFINITE_NETWORK, cause)
        nominal_value = self.safety_model.nominal_value(state.latent, constraint.margin[:, 0])[:, None]
        scores = torch.cat([constraint.value, constraint.margin, constraint.proposed_q, action_q, nominal_value], dim=1)
        scores = torch.where(outputs_finite, scores, -1).transpose(0, 1).flatten()
        value, margin, proposed_value, action_value, nominal_value = scores.split(len(action))
        return StepOutput(
            torch.where(outputs_finite, safe_action, fault_action),
            torch.where(cause == Cause.NONE, status, Status.FAULT)[:, 0],
            cause[:, 0],
            value,
            margin,
            drift_level[:, 0],
            self.increase_threshold(state, step_settings.threshold)[:, 0],
            proposed_value,
            action_value,
            nominal_value,
            torch.where(cause == Cause.NONE, active_constraint, ActiveConstraint.FAULT)[:, 0],
        )

    def get_latent(self, state: FilterState) -> Tensor:
        """Return the latent (B, Z) at which actions are evaluated."""
        return state.get_latent_in_context() if self.uses_context else state.latent

    def increase_threshold(self, state: FilterState, threshold: Tensor) -> Tensor:
        """Return ε (B, 1): `threshold`, plus the larger of the drift monitor's and the OOD monitor's increases."""
        increase = compute_tightening(state.drift).threshold_increase
        if distance_threshold := self.thresholds.ood_distance_threshold:
            increase = torch.maximum(increase, compute_ood_threshold_increase(state.ood_distance, distance_threshold))
        return threshold + compute_value_scale(self.thresholds.drift, threshold) * increase

    def increase_decay(self, state: FilterState, decay: Tensor) -> Tensor:
        """Return α (B, 1): `decay`, or 0 in the mode `switch`, plus the drift monitor's increase."""
        limits, tightening = self.monitor_thresholds.drift, compute_tightening(state.drift)
        max_decay = limits.max_decay**self.thresholds.hold_steps if limits else 0
        if self.config.mode == "switch":
            return tightening.increase_decay(0, SWITCH_DECAY_FRACTION * max_decay)
        return tightening.increase_decay(decay, max_decay)

    def build_problem(
        self,
        state: FilterState,
        nominal: Tensor,
        proposed: Tensor,
        previous: Tensor,
        samples: Tensor,
        settings: StepSettings,
    ) -> tuple[ProjectionProblem, Constraint]:
        """Return the problem for the normalised action `nominal` (B, A), which is `proposed` after steering."""
        safety_model, normalizer, z = self.safety_model, self.normalizer, self.get_latent(state)
        threshold, is_fixed = self.increase_threshold(state, settings.threshold), self.locked | settings.is_uncorrected
        bounds = normalizer.low.expand_as(previous), normalizer.high.expand_as(previous)
        actions = normalizer.compute_hold_action(previous), *bounds
        hold_action, low, high = (normalizer.normalize(x, previous) for x in actions)
        low, high = torch.where(is_fixed, nominal, low), torch.where(is_fixed, nominal, high)
        hold_action = torch.where(is_fixed | normalizer.binary, nominal, hold_action)
        fallback = normalizer.project_action(safety_model.compute_fallback(z, threshold)).maximum(low).minimum(high)
        samples = torch.where(samples.abs() < torch.inf, normalizer.normalize(samples, previous[:, None]), torch.nan)
        rate_penalty = 0 if self.config.mode == "switch" else self.config.action_rate_penalty or 0

        def compute_action_rate_cost(actions: Tensor) -> Tensor:
            """An abrupt command can move objects that no camera shows. Repeating an action and holding cost nothing."""
            origins = state.normalized_previous_action, hold_action
            change, magnitude = ((~normalizer.binary * (actions - origin[:, None])).norm(dim=-1) for origin in origins)
            value_scale = compute_value_scale(self.thresholds.drift, settings.threshold)
            return rate_penalty * value_scale * torch.minimum(change, magnitude)

        def compute_clf_increase(actions: Tensor) -> Tensor:
            assert safety_model.time_to_goal is not None
            next_time_to_goal = safety_model.evaluate_next_state(safety_model.time_to_goal, z, actions)
            return next_time_to_goal - safety_model.time_to_goal(z)[:, None]

        decay, cost = self.increase_decay(state, settings.decay), compute_action_rate_cost if rate_penalty else None
        constraint = build_constraint(
            safety_model,
            z,
            nominal,
            fallback,
            threshold,
            decay,
            cost,
            self.thresholds.hold_steps,
            proposed if self.steering else None,
        )
        problem = ProjectionProblem(
            constraint.compute_slack,
            nominal,
            hold_action,
            fallback,
            low,
            high,
            self.weight_values,
            normalizer.binary,
            samples,
            compute_clf_increase,
        )
        return problem, constraint
