"""Derive the kind of an action dimension from a dataset's metadata, where its name alone does not give it."""

from collections.abc import Sequence

import numpy as np

from latentcbf.data.action_evidence import ActionSample
from latentcbf.data.action_kinds import KindHint
from latentcbf.data.action_names import is_position_state, is_velocity_state, parse_action_kind
from world_model.spec import ActionKind

MAX_TRACKING_ERROR = 0.25  # root mean square of action minus state, relative to that of the state


def list_column_hints(key: str, size: int, kinds: Sequence[ActionKind], sample: ActionSample) -> list[KindHint | None]:
    """Return a hint for each of the `size` dimensions of the column `key`: from one arm's `kinds`, or from the key."""
    # A robomimic file that was converted to absolute actions can keep its settings, but increments lie in [-1, 1].
    if key == "actions" and "velocity" in kinds:
        kinds = () if (np.abs(np.concatenate(sample.actions)) > 1.01).any(axis=1).mean() > 0.5 else kinds
    if kinds and size % len(kinds) == 0:
        return [KindHint(kind, "the controller settings") for kind in [*kinds] * (size // len(kinds))]
    kind = parse_action_kind(key)
    return [KindHint(kind, f"the key {key}") if kind else None] * size


def list_tracking_hints(names: Sequence[str], sample: ActionSample) -> list[KindHint | None]:
    """Return the hint `target` for each action whose namesake in the state is a joint position that stays near it.

    A joint that barely moves shows no correlation with its target, so the evidence alone is inconclusive for it.
    """
    hints: list[KindHint | None] = [None] * len(names)
    if 2 * sum(map(is_position_state, names)) < len(names):  # a measured velocity also stays near its command
        return hints
    pairs = [(a[: len(s)], s[: len(a)]) for a, s in zip(sample.actions, sample.states, strict=True)]
    actions, states = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))
    for dimension, name in enumerate(names):
        for column, state_name in enumerate(sample.state_names):
            if state_name.endswith(f"[{name}]") and not is_velocity_state(state_name):
                error = np.linalg.norm(actions[:, dimension] - states[:, column])
                if error < MAX_TRACKING_ERROR * np.linalg.norm(states[:, column]):
                    hints[dimension] = KindHint("target", f"{state_name}, which stays near it")
    return hints
