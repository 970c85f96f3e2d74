"""Select a chunk of actions by imagining its outcome.

A chunk is safe if the avoid value stays above ε along it, and the nominal value is above its own threshold. The
functions have static shapes and no data-dependent branch, so that they export to ONNX.
"""

import torch
from torch import Tensor

from latentcbf.config import LookaheadConfig
from latentcbf.control.steering import compute_steering_cost, create_offsets
from latentcbf.control.step import FilterStep
from latentcbf.decision import Cause
from latentcbf.models.conditional import select_where
from world_model.tensor_ops import is_row_finite, replace_nonfinite

MAX_OFFSET = 1.5
TOTAL_OFFSET_COUNT = 24  # correction magnitudes, summed over the action dimensions
INVALID_VALUE = -1e9  # replaces a value that is not finite


def select_candidate_index(avoid_slack: Tensor, nominal_slack: Tensor, offset: Tensor, nominal_weight: float) -> Tensor:
    """Return the index (1,) of a candidate, from its two values less their thresholds (N,) and its `offset` (N,).

    The offset of a policy sample is 0. In order of preference: the first sample; the safest sample; the cheapest
    candidate with a safe avoid value; the candidate with the highest avoid value.
    """
    sample_slack = torch.where(offset > 0, -torch.inf, torch.minimum(avoid_slack, nominal_slack))
    cost = torch.where(avoid_slack < 0, torch.inf, compute_steering_cost(offset, nominal_slack, nominal_weight))
    score = torch.where(avoid_slack.amax() < 0, avoid_slack, -cost)
    score = torch.where(sample_slack.amax() >= 0, sample_slack, score)
    return torch.where(sample_slack[:1] >= 0, 0, score.argmax(dim=0, keepdim=True))


def score_chunks(
    step: FilterStep, z: Tensor, chunks: Tensor, step_count: Tensor, threshold: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the avoid value and the nominal value (N,) of normalised `chunks` (N, T, A), less their thresholds.

    They start at the latent `z` (1, Z). Only their first `step_count` (1,) steps are scored.
    """
    safety_model, (chunk_count, horizon, _) = step.safety_model, map(int, chunks.shape)
    z = z.expand(chunk_count, -1)
    latents = torch.stack([z := safety_model.predict_next_latent(z, action) for action in chunks.unbind(1)], dim=1)
    rows, steps = latents.flatten(0, 1), torch.arange(1, horizon + 1)
    margins = safety_model.margin(rows)
    values = replace_nonfinite(safety_model.compute_value(rows, margins), INVALID_VALUE).reshape(chunk_count, horizon)
    avoid_slack = torch.where(steps <= step_count, values, torch.inf).amin(dim=1) - threshold
    if step.thresholds.nominal_threshold is None:
        nominal_slack = safety_model.compute_nominal_value(latents.index_select(1, step_count - 1)[:, 0]) - threshold
    else:  # the maximum over candidates exploits model errors less for a mean over steps than for a single step
        is_averaged = (5 * steps > step_count) & (steps <= step_count)  # the last four fifths
        values = torch.where(is_averaged, safety_model.nominal_value(rows, margins).reshape(chunk_count, horizon), 0)
        mean_value = values.sum(dim=1) / is_averaged.float().sum()
        nominal_slack = mean_value - threshold.clamp(min=step.thresholds.nominal_threshold)
    return avoid_slack, replace_nonfinite(nominal_slack, INVALID_VALUE)


def select_chunk(
    step: FilterStep,
    config: LookaheadConfig,
    state_array: Tensor,
    samples: Tensor,
    step_count: Tensor,
    threshold: Tensor,
) -> Tensor:
    """Return the chunk (T, A) for one robot to execute, given the policy's `samples` (N, T, A) in the robot's units.

    The steps after the first `step_count` (1,) are padding. `threshold` is ε, before the monitors increase it.
    """
    state, normalizer = step.layout.split_array(state_array), step.normalizer
    (sample_count, horizon, _), previous = map(int, samples.shape), state.previous_action[0]
    samples = torch.where(step.locked, samples[0], samples)
    normalized_samples, is_finite = normalizer.normalize_sequence(samples, previous), is_row_finite(samples.flatten(1))
    magnitude_count = config.offset_count or max(TOTAL_OFFSET_COUNT // max(int(step.is_movable.sum()), 1), 2)
    offsets = create_offsets(
        step.is_movable, MAX_OFFSET * (torch.arange(1, magnitude_count + 1) / magnitude_count) ** 2
    )
    # The offset decays to 0, because the policy would counteract a constant one.
    envelope = (1 - torch.arange(horizon)[:, None] / (step_count.float() - 1).clamp(min=1)).relu() ** 2
    candidates = torch.cat([normalized_samples, (normalized_samples[0] + envelope * offsets[:, None]).clamp(-1, 1)])
    distances = torch.cat([offsets.new_zeros(sample_count), (step.weights * offsets.square()).sum(dim=1).sqrt()])
    threshold = step.increase_threshold(state, threshold)[0]
    avoid_slack, nominal_slack = score_chunks(step, step.get_latent(state), candidates, step_count, threshold)
    avoid_slack = avoid_slack + torch.cat([torch.where(is_finite[:, 0], 0, INVALID_VALUE), 0 * offsets[:, 0]])
    index = select_candidate_index(avoid_slack, nominal_slack, distances, config.nominal_value_weight)
    previous = replace_nonfinite(previous, samples[0, 0])
    steered_chunk = normalizer.denormalize_sequence(candidates.index_select(0, index)[0], previous)
    sample = samples.index_select(0, index.clamp(max=sample_count - 1))[0]
    chunk = torch.where(index < sample_count, sample, torch.where(step.locked, samples[0], steered_chunk))
    # The first sample is scored on its own too, so that a graph skips the other candidates if it is safe.
    is_first_unsafe = (
        torch.minimum(*score_chunks(step, state.latent, normalized_samples[:1], step_count, threshold)) < 0
    )
    is_valid = (state.cause == Cause.NONE) & is_row_finite(state.latent) & is_finite[:1]  # or the step reports a fault
    return select_where(is_valid & is_first_unsafe, (chunk, samples[0]))[0]
