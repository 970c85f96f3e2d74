"""State estimation: update the latent and the monitors with one observation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from latentcbf.config import CameraLimits, DriftLimits, Thresholds
from latentcbf.control.context import compute_statistics, get_gains, predict_motions, update_context
from latentcbf.control.state import FilterState
from latentcbf.decision import Cause
from latentcbf.models.safety_model import SafetyModel
from latentcbf.monitors.camera import check_cameras
from latentcbf.monitors.drift import update_drift_state
from world_model.dynamics.model import LatentUpdate
from world_model.tensor_ops import is_row_finite, replace_nonfinite

MAX_FEATURE_NORM = 1e4  # standard deviations; a larger input could overflow in a network with no NaN in its output
MIN_VALUE_SCALE_FRACTION = 0.1  # of the median safe value


def estimate_state(
    safety_model: SafetyModel,
    thresholds: Thresholds,
    threshold: Tensor,
    previous: FilterState,
    fault: Tensor,
    observations: Sequence[Tensor],
) -> tuple[FilterState, Tensor]:
    """Return the state that follows `previous`, and the negative log-likelihood (B,) of the observations.

    An invalid observation is replaced by the model's prediction. `observations` are each camera's frames (B, H, W, C),
    and then proprioception (B, P). `fault` (B,) is the `Cause` for which the caller rejects them, or 0.
    `threshold` is ε, and `thresholds` holds the monitors' limits.
    """
    world_model = safety_model.world_model
    encoder, normalizer, dynamics = world_model.encoder, world_model.action_normalizer, world_model.dynamics
    frames = encoder.resize_frames(dict(zip(world_model.spec.shapes, observations, strict=True)))
    features = frame_features = encoder.encode_frames(frames, observations[-1])
    if encoder.history_size:
        frame_age, previous_frame_features = previous.frame_history[:, :1] + 1, previous.frame_history[:, 1:]
        change = replace_nonfinite((frame_features - previous_frame_features) / frame_age, 0)
        features = encoder.encode_state(frame_features, change)
    features_finite, has_previous_latent = is_row_finite(features, MAX_FEATURE_NORM), is_row_finite(previous.latent)

    initial_action = normalizer.estimate_initial_action(torch.where(features_finite, observations[-1], torch.nan))
    action = replace_nonfinite(previous.executed_action, initial_action)
    finite_action = replace_nonfinite(action, 0)
    normalized_action = normalizer.normalize(finite_action, replace_nonfinite(previous.previous_action, finite_action))

    ood_distance, error_scale = replace_nonfinite(previous.ood_distance, 0), torch.ones_like(previous.ood_distance)
    if safety_model.ood_model:
        next_distance, error_scale = safety_model.ood_model(ood_distance, features, normalized_action)
        ood_distance = torch.where(features_finite & has_previous_latent, next_distance, ood_distance)

    proprio = encoder.standardize_proprio(observations[-1])
    cause, camera_state = torch.where(features_finite, fault[:, None], Cause.NONFINITE_OBSERVATION), previous.cameras
    is_valid = cause == Cause.NONE
    if thresholds.cameras:
        camera_fault, is_repeated, camera_state = _detect_camera_fault(
            thresholds.cameras, frames, proprio, ood_distance, previous
        )
        cause = torch.where(is_valid, camera_fault, cause)
        is_valid = (cause == Cause.NONE) & ~(is_repeated & has_previous_latent)

    if safety_model.context and thresholds.drift:
        is_measured = is_valid & has_previous_latent
        update, context = _observe_in_context(safety_model, previous, normalized_action, features, is_measured)
    else:
        update, context = dynamics.observe(previous.latent, normalized_action, features), previous.context
    posterior = torch.where(has_previous_latent, update.posterior, dynamics.create_initial_latent(features))
    latent = torch.where(is_valid, posterior, update.prior)

    drift_state = torch.zeros_like(previous.drift)
    if thresholds.drift:
        error = torch.where(is_valid & has_previous_latent, update.error[:, None] / error_scale, torch.nan)
        predicted_margin, margin = safety_model.margin(torch.stack([update.prior, latent], dim=1)).split(1, dim=1)
        value_scale = compute_value_scale(thresholds.drift, threshold)
        unpredicted_failure = (margin < 0) & (predicted_margin - margin > value_scale)
        drift_state = update_drift_state(thresholds.drift, previous.drift, error, unpredicted_failure)

    history = previous.frame_history
    if encoder.history_size:
        last_valid_features = torch.where(is_valid, frame_features, previous_frame_features)
        history = torch.cat([torch.where(is_valid, 0, frame_age), last_valid_features], dim=1)
    monitor_states = camera_state, ood_distance, cause.float(), context, drift_state
    return FilterState(
        action, action, normalized_action, latent, history, proprio, *monitor_states
    ), update.negative_log_likelihood


def _observe_in_context(
    safety_model: SafetyModel, previous: FilterState, action: Tensor, features: Tensor, is_measured: Tensor
) -> tuple[LatentUpdate, Tensor]:
    """Return the update and the next context. The motion that the gains explain is no error of the prediction."""
    model, dynamics = safety_model.context, safety_model.world_model.dynamics
    assert model
    predicted, motions = predict_motions(model, dynamics, previous.latent, action)
    context = update_context(
        model, previous.context, compute_statistics(model, motions, features - predicted), is_measured
    )
    explained = ((get_gains(context) - 1)[:, None] @ motions)[:, 0]
    update = dynamics.observe(previous.latent, action, features - explained)
    shift = dynamics.create_initial_latent(explained)  # it has a hidden state of 0
    return update._replace(prior=update.prior + shift, posterior=update.posterior + shift), context


def predict_state(safety_model: SafetyModel, state: FilterState, action: Tensor) -> FilterState:
    """Return `state` one step later, under `action` (B, A) in the robot's units. NaN stands for the hold action."""
    world_model = safety_model.world_model
    normalizer = world_model.action_normalizer
    action = replace_nonfinite(action, normalizer.compute_hold_action(state.previous_action))
    finite_action = replace_nonfinite(action, 0)
    normalized_action = normalizer.normalize(finite_action, replace_nonfinite(state.previous_action, finite_action))
    latent = safety_model.predict_next_latent(state.get_latent_in_context(), normalized_action)
    latent = latent[:, : world_model.latent_size]
    history = state.frame_history
    if world_model.encoder.history_size:
        history = torch.cat([history[:, :1] + 1, history[:, 1:]], dim=1)
    return state._replace(
        previous_action=action, normalized_previous_action=normalized_action, latent=latent, frame_history=history
    )


def compute_value_scale(limits: DriftLimits | None, threshold: Tensor) -> Tensor | float:
    """Return the median safe value minus `threshold`, or 1 for a filter that does not store that median."""
    if limits is None:
        return 1
    # The lower limit keeps the monitors and the action-rate cost in effect at any threshold.
    return (limits.median_safe_value - threshold).clamp(min=MIN_VALUE_SCALE_FRACTION * abs(limits.median_safe_value))


def _detect_camera_fault(
    limits: CameraLimits, frames: list[Tensor], proprio: Tensor, ood_distance: Tensor, previous: FilterState
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `Cause` (B, 1), whether a frame is a repeat (B, 1), and the camera monitor's next state."""
    check = check_cameras(limits, frames, proprio, previous.proprio, ood_distance, previous.cameras)
    cause = torch.where(check.frozen, Cause.CAMERA_FROZEN, Cause.NONE)
    return torch.where(check.exposure_fault, Cause.CAMERA_EXPOSURE, cause), check.repeated, check.state
