"""Filter a whole chunk of actions from one observation.

The step-wise filter runs along the chunk in the world model. Its corrections are then smoothed over time, and the
smoothed chunk passes the hard constraint again.
"""

from dataclasses import replace

import numpy as np

from latentcbf.decision import ChunkDecision, Decision
from latentcbf.runtime.batch_filter import BatchFilter

SMOOTHING_KERNEL = np.array([1, 4, 6, 4, 1], np.float32) / 16


def smooth_corrections(corrections: np.ndarray) -> np.ndarray:
    """Return `corrections` (T, A) after a low-pass filter over time, which keeps the sum of each dimension."""
    padded = np.pad(corrections, [(len(SMOOTHING_KERNEL) // 2,), (0,)], mode="symmetric")
    return np.lib.stride_tricks.sliding_window_view(padded, len(SMOOTHING_KERNEL), axis=0) @ SMOOTHING_KERNEL


def decide_along_chunk(batch_filter: BatchFilter, chunk: np.ndarray, **settings: np.ndarray) -> list[Decision]:
    """Return the decision for each action of `chunk` (T, A), in the state that is predicted after the earlier ones."""
    state, decisions = batch_filter.predict_state(), list[Decision]()
    for action in chunk:
        if decisions:
            state = batch_filter.predict_next_state(state, decisions[-1].action[None])
        decisions += batch_filter.decide_in_state(state, action[None], **settings)
    return decisions


def decide_chunk(batch_filter: BatchFilter, chunk: np.ndarray) -> ChunkDecision:
    """Filter `chunk` (T, A) for the one robot of `batch_filter`, whose state is unchanged."""
    decisions = decide_along_chunk(batch_filter, chunk)
    first_pass, spec = ChunkDecision(tuple(decisions)), batch_filter.backend.spec
    if not first_pass.intervened or first_pass.status == "fault" or first_pass.active_constraint == "action_limits":
        return first_pass
    clipped_chunk = chunk.clip(spec.action_low, spec.action_high)
    smoothed_chunk = clipped_chunk + smooth_corrections(first_pass.actions - clipped_chunk)
    smoothed_chunk = np.where(spec.create_mask(spec.binary_actions), first_pass.actions, smoothed_chunk)
    final_decisions = decide_along_chunk(batch_filter, smoothed_chunk, steering_strengths=np.zeros(2, np.float32))
    for t, (first, final) in enumerate(zip(decisions, final_decisions, strict=True)):
        if not final.intervened and not np.array_equal(final.action, chunk[t]):
            constraint = first.active_constraint or first_pass.active_constraint
            final = replace(final, intervened=True, status="corrected", active_constraint=constraint)
        final_decisions[t] = replace(final, proposed_value=first.proposed_value)
    return ChunkDecision(tuple(final_decisions))
