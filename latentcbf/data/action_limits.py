"""Fit the action bounds and the target scales of a `RobotSpec` to episodes, ignoring outliers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from latentcbf.data.declaration import ActionDeclaration
from latentcbf.data.episode import Episode
from latentcbf.data.outliers import compute_inlier_ranges
from world_model.spec import RobotSpec


def fit_action_bounds(spec: RobotSpec, declaration: ActionDeclaration, actions: Sequence[np.ndarray]) -> RobotSpec:
    """Return `spec` with the declared bounds, or else the range of `actions` without outliers. Each is (T, A).

    A bound of `spec` that no action reaches was not derived from `actions`, and is kept. Velocity bounds include 0.
    """
    all_actions, (low, high) = np.concatenate(actions), compute_inlier_ranges(actions)
    low = np.where(np.less(spec.action_low, all_actions.min(axis=0)), spec.action_low, low)
    high = np.where(np.greater(spec.action_high, all_actions.max(axis=0)), spec.action_high, high)
    low, high = np.minimum(low, declaration.high or low), np.maximum(high, declaration.low or high)
    spec = replace(spec, action_low=declaration.low or low.tolist(), action_high=declaration.high or high.tolist())
    return spec.include_zero_velocity()


def fit_target_scales(spec: RobotSpec, episodes: Iterable[Episode]) -> RobotSpec:
    """Return `spec` with `max_target_delta` and `proprio_to_target` fitted to the absolute actions of `episodes`.

    `proprio_to_target` is a least-squares fit of the last target. It is empty if the residual exceeds one step's delta.
    """
    if not (absolute := spec.absolute_actions):
        return spec
    targets, proprio = zip(
        *((episode.actions[:, absolute], episode.observations["proprio"][1:]) for episode in episodes), strict=True
    )
    episode_deltas = [np.abs(np.diff(values, axis=0, prepend=values[:1])) for values in targets]
    deltas, y = np.concatenate(episode_deltas), np.concatenate(targets)
    low, high = compute_inlier_ranges(targets)
    is_inlier = (low <= y) & (y <= high) & (deltas <= compute_inlier_ranges(episode_deltas)[1])
    has_predecessor = np.concatenate([np.arange(len(values)) > 0 for values in targets])
    max_delta = np.nanquantile(np.where(is_inlier & has_predecessor[:, None], deltas, np.nan), 0.999, axis=0)
    x = np.pad(np.concatenate(proprio), ((0, 0), (0, 1)), constant_values=1).astype(float)
    x, y = x[is_inlier.all(axis=1)], y[is_inlier.all(axis=1)]
    weights = np.linalg.lstsq(x, y, rcond=1e-6)[0]
    is_accurate = ((x @ weights - y).std(axis=0) <= max_delta + 1e-6).all()
    proprio_to_target = weights.T.tolist() if is_accurate else []
    return replace(spec, max_target_delta=max_delta.tolist(), proprio_to_target=proprio_to_target)
