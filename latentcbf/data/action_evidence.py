"""Measure what recorded episodes show about the kind of each action dimension.

A state follows a target, s[t + k] ≈ c·a[t] + offset, and integrates a velocity, s[t + 1] - s[t] ≈ c·a[t]. A measured
velocity follows its command too, so following identifies a target only if the state is known to be a position.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentcbf.data.action_names import is_position_state, is_velocity_state
from latentcbf.data.outliers import compute_inlier_ranges
from world_model.spec import ActionKind

MAX_SAMPLE_EPISODES = 64
MAX_SAMPLE_STEPS = 1000  # of each episode
LEAD_STEPS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 26, 30)  # by which a target may lead its state
RESPONSE_DELAYS = (0, 1, 2, 3, 4, 5)  # steps between a velocity and the state change that it causes
MIN_FOLLOWING, MIN_INTEGRATION, CONCLUSIVE_CORRELATION = 0.9, 0.8, 0.97
MAX_MATCH_ERROR = 0.35  # root mean square of action minus state, in standard deviations of the action
MAX_NOISE_AUTOCORRELATION = 0.8  # a trajectory of targets is smoother
MAX_VELOCITY = 10.0  # m/s or rad/s that a robot could sustain throughout a dataset


@dataclass(frozen=True)
class ActionSample:
    """The actions (T, A) and the states (T or T + 1, S) of some episodes. Action t follows state t."""

    actions: Sequence[np.ndarray]
    states: Sequence[np.ndarray]
    state_names: Sequence[str]

    @property
    def step_count(self) -> int:
        """The number of actions in all episodes."""
        return sum(map(len, self.actions))


class Evidence(NamedTuple):
    """The finding for one action dimension."""

    kind: ActionKind  # the most likely one
    is_conclusive: bool
    description: str
    has_two_levels: bool = False
    is_always_zero: bool = False


class _Relations(NamedTuple):
    """Statistics (S,) of one action dimension with each state column, each at its best time shift."""

    following: np.ndarray  # correlation with the later state, within episodes
    immediate_following: np.ndarray  # the same with the next state, which is low for a velocity
    integration: np.ndarray  # absolute correlation with the state's change
    mismatch: np.ndarray  # root mean square of the difference from the later state


def select_sample_indices(episode_count: int) -> range:
    """Return evenly spaced indices of at most `MAX_SAMPLE_EPISODES` episodes."""
    return range(0, episode_count, -(-episode_count // MAX_SAMPLE_EPISODES))


def collect_evidence(sample: ActionSample) -> list[Evidence]:
    """Return the evidence for each action dimension of `sample`."""
    actions, states = [], []
    for action, state in zip(sample.actions, sample.states, strict=True):
        if (length := min(len(action), len(state) - 1, MAX_SAMPLE_STEPS)) > 0:
            actions.append(np.nan_to_num(action[:length].astype(float), posinf=0, neginf=0))
            states.append(np.nan_to_num(state[: length + 1].astype(float), posinf=0, neginf=0))
    if sum(len(action) - 1 for action in actions) < 2:
        return [Evidence("velocity", False, "too few steps")] * sample.actions[0].shape[1]
    low, high = compute_inlier_ranges(actions)
    actions = [action.clip(low, high) for action in actions]
    states, names = _append_angles(states, sample.state_names)
    relations, has_two_levels = _measure_relations(actions, states), _detect_two_levels(actions)
    evidence = []
    for dimension in range(len(low)):
        signal, relation = [x[:, dimension] for x in actions], _Relations(*(x[dimension] for x in relations))
        if has_two_levels[dimension]:
            finding = _classify_two_levels(signal, relation, names)
        else:
            finding = _classify_continuous(signal, states, relation, names)
        description = f"range [{low[dimension]:.3g}, {high[dimension]:.3g}], {finding.description}"
        evidence.append(finding._replace(description=description))
    return evidence


def _append_angles(states: list[np.ndarray], names: Sequence[str]) -> tuple[list[np.ndarray], list[str]]:
    """Append the unwrapped angle of each pair of adjacent columns that are a cosine and a sine."""
    rows = np.concatenate(states)
    pairs = np.flatnonzero((np.abs(np.hypot(rows[:, :-1], rows[:, 1:]) - 1) < 0.01).all(axis=0))
    states = [np.hstack([x, np.unwrap(np.arctan2(x[:, pairs + 1], x[:, pairs]), axis=0)]) for x in states]
    return states, [*names, *(f"the angle of {names[column]}" for column in pairs.tolist())]


def _correlate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the Pearson correlations (A, S) of `x` (N, A) with `y` (N, S), and 0 for a constant column."""
    x, y = ((array - array.mean(axis=0)) / (array.std(axis=0) + 1e-9) for array in (x, y))
    return x.T @ y / len(x)


def _center_episodes(episodes: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate `episodes` after subtracting the mean of each."""
    return np.concatenate([values - values.mean(axis=0) for values in episodes if len(values)])


def _measure_relations(actions: list[np.ndarray], states: list[np.ndarray]) -> _Relations:
    """Return the statistics (A, S) of `actions` (T, A) with `states` (T + 1, S)."""
    max_shift, following, integration, mismatch = max(1, np.median([*map(len, actions)]) // 2), [], [], []
    for lead in (lead for lead in LEAD_STEPS if lead <= max_shift):
        later = [state[lead:] for state in states]
        earlier = [action[: len(state)] for action, state in zip(actions, later, strict=True)]
        following.append(_correlate(_center_episodes(earlier), _center_episodes(later)))
        x, y = np.concatenate(earlier), np.concatenate(later)
        squared_error = np.square(x).sum(axis=0)[:, None] + np.square(y).sum(axis=0) - 2 * x.T @ y
        mismatch.append(np.sqrt(squared_error.clip(0) / len(x)))
    for delay in (delay for delay in RESPONSE_DELAYS if delay < max_shift):
        changes = [np.diff(state[delay:], axis=0) for state in states]
        x = np.concatenate([action[: len(change)] for action, change in zip(actions, changes, strict=True)])
        y = np.concatenate(changes)
        if y.size:
            y = y.clip(*np.quantile(y, [0.02, 0.98], axis=0))  # an angle that wraps makes a large change
        integration.append(np.abs(_correlate(x, y)))
    return _Relations(np.max(following, axis=0), following[0], np.max(integration, axis=0), np.min(mismatch, axis=0))


def _detect_two_levels(actions: list[np.ndarray]) -> np.ndarray:
    """Return (A,): whether a dimension stays near its bounds and rarely switches. None does if all would."""
    rows = np.concatenate(actions)
    low, span = rows.min(axis=0), np.ptp(rows, axis=0)
    is_saturated = (np.abs(rows - low - span / 2) > 0.4 * span).mean(axis=0) > 0.95
    switch_rate = np.concatenate([np.abs(np.diff(episode, axis=0)) > span / 2 for episode in actions]).mean(axis=0)
    has_two_levels = is_saturated & (switch_rate < 0.2)
    return has_two_levels & ~has_two_levels.all()  # all do for a bang-bang controller


def _select_best(scores: np.ndarray, names: list[str], mask: np.ndarray) -> tuple[float, str]:
    """Return the highest of `scores` (S,) within `mask`, and the name of its column."""
    return max(((float(scores[column]), names[column]) for column in np.flatnonzero(mask)), default=(0.0, ""))


def _classify_two_levels(signal: list[np.ndarray], relations: _Relations, names: list[str]) -> Evidence:
    """Distinguish a gripper from a velocity that is switched on and off. `signal` has (T,) for each episode."""
    values, is_velocity = np.concatenate(signal), np.array([*map(is_velocity_state, names)], bool)
    score, name = max(
        _select_best(relations.integration, names, ~is_velocity), _select_best(relations.following, names, is_velocity)
    )
    if score >= MIN_INTEGRATION:
        return Evidence("velocity", True, f"two levels that set the speed of {name} (r={score:.2f})")
    is_unit_switch = np.isclose(values.max(), 1, atol=0.05) and np.isclose(values.min(), [-1, 0], atol=0.05).any()
    following, name = _select_best(relations.following, names, np.array([*map(is_position_state, names)], bool))
    if following >= MIN_FOLLOWING:
        return Evidence("binary", True, f"two levels that {name} follows (r={following:.2f})", True)
    return Evidence("binary", bool(is_unit_switch), "two levels with rare switches", True)


def _has_restoring_term(signal: list[np.ndarray], state: list[np.ndarray]) -> bool:
    """Return whether `state` (T + 1,) approaches `signal` (T,) as a lagging servo does: a = c·s + d·Δs + e·Δ²s."""
    y = _center_episodes([values[1:] for values in signal])
    x = _center_episodes([np.stack([np.diff(s)[1:], np.diff(s)[:-1], s[1:-1]], axis=1) for s in state])
    rate_error = np.var(y - x[:, :2] @ np.linalg.lstsq(x[:, :2], y)[0])
    weights = np.linalg.lstsq(x, y)[0]
    is_restoring = weights[2] * weights[:2].sum() > 0
    return bool(is_restoring and rate_error > 1e-3 * y.var() and np.var(y - x @ weights) < rate_error / 2)


def _classify_continuous(
    signal: list[np.ndarray], states: list[np.ndarray], relations: _Relations, names: list[str]
) -> Evidence:
    """Distinguish a target from a velocity. `signal` has (T,) and `states` has (T + 1, S) for each episode."""
    values = np.concatenate(signal)
    is_velocity = np.array([*map(is_velocity_state, names)], bool)
    is_position = np.array([*map(is_position_state, names)], bool)
    if not values.any():
        return Evidence("velocity", True, "always 0", is_always_zero=True)
    is_too_large = np.abs(np.median(values)) > MAX_VELOCITY and (values.min() > 0 or values.max() < 0)
    can_identify_target = is_position | (is_too_large & ~is_velocity)
    is_match = relations.mismatch <= MAX_MATCH_ERROR * values.std() + 1e-3 * np.abs(values.mean())
    if (is_match & can_identify_target).any():
        name = _select_best(-relations.mismatch, names, is_match & can_identify_target)[1]
        return Evidence("target", True, f"{name} reaches the same values")
    if not np.ptp(values):
        return Evidence("target", False, "constant")

    following, followed_name = _select_best(relations.following, names, ~is_velocity)
    integration, integrated_name = _select_best(relations.integration, names, ~is_velocity)
    position_following = _select_best(relations.following, names, is_position)[0]
    speed_following, speed_name = _select_best(relations.following, names, is_velocity)
    autocorrelation = 1 - np.square(np.concatenate([*map(np.diff, signal)])).mean() / (2 * values.var())
    description = f"autocorrelation {autocorrelation:.2f}, no position in the state"
    if followed_name:
        description = (
            f"correlates with {followed_name} (r={following:.2f}) "
            f"and with the change of {integrated_name} (r={integration:.2f})"
        )
    columns = np.flatnonzero(~is_velocity & (relations.integration >= max(0.3, 0.9 * integration)))
    if any(_has_restoring_term(signal, [state[:, column] for state in states]) for column in columns):
        return Evidence("target", False, description)
    if following >= MIN_FOLLOWING or (is_match & ~is_velocity).any():
        is_follower = (relations.following >= CONCLUSIVE_CORRELATION) & (relations.immediate_following >= MIN_FOLLOWING)
        if (is_follower & is_position).any() and integration < MIN_INTEGRATION:
            return Evidence("target", True, description)
        # The state has a position and its velocity. A slow circular motion would relate two positions in that way.
        is_derivative = integration >= CONCLUSIVE_CORRELATION and (relations.following[columns] < MIN_FOLLOWING).all()
        if is_derivative and position_following < MIN_FOLLOWING:
            return Evidence("velocity", bool(autocorrelation < 0.95), description)
        return Evidence("target", False, f"{description}; a measured velocity would also follow its command")
    if speed_following >= MIN_FOLLOWING:
        return Evidence("velocity", True, f"{speed_name} follows it (r={speed_following:.2f})")
    if integration >= MIN_INTEGRATION:
        return Evidence("velocity", True, description)
    has_zero_mean = abs(values.mean()) < values.std() * (0.5 + 1 / np.sqrt(len(values)))
    if has_zero_mean and autocorrelation < MAX_NOISE_AUTOCORRELATION:
        return Evidence("velocity", True, f"zero mean, and autocorrelation {autocorrelation:.2f}")
    return Evidence("velocity" if has_zero_mean else "target", False, description)
