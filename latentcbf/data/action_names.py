"""Read the kind of an action or state dimension from its name."""

import re

from world_model.spec import ActionKind

VELOCITY_WORD = re.compile(r"q?vel\d*|(lin|ang)vel|velocit(y|ies)|speeds?|twist|omega|[vw][xyz]")
INCREMENT_WORD = re.compile(r"deltas?|rel|relative|dr?[xyz]|d(roll|pitch|yaw)")
POSITION_WORD = re.compile(r"q?pos\d*|positions?|pose|quat|angles?|abs|absolute")
JOINT_WORD = re.compile(r"joints?\d*|shoulder|elbow|wrist|hand|finger|thumb|gripper|waist|hip|knee|ankle")
FORCE_WORD = re.compile(r"efforts?|torques?|forces?|currents?|load|wrench")
GRIPPER_WORD = re.compile(r"grip(per)?\d*|grasp|suction")
KIND_BY_SUFFIX: dict[str, ActionKind] = {".vel": "velocity", ".pos": "target"}


def contains_word(name: str, pattern: re.Pattern) -> bool:
    """Return whether a word of `name`, in snake, camel or dotted case, matches `pattern`."""
    words = re.split(r"[^a-z\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return any(map(pattern.fullmatch, words))


def parse_suffix_kind(name: str) -> ActionKind | None:
    """Return the kind that the LeRobot suffix of `name` defines, or None if it has none."""
    return KIND_BY_SUFFIX.get(name[-4:].lower())


def parse_action_kind(name: str) -> ActionKind | None:
    """Return the kind that a word of the action's `name` suggests, or None."""
    if contains_word(name, VELOCITY_WORD) or contains_word(name, INCREMENT_WORD):
        return "velocity"
    return "target" if contains_word(name, POSITION_WORD) else None


def is_velocity_state(name: str) -> bool:
    """Return whether the state column `name` measures a velocity."""
    return parse_action_kind(name) == "velocity"


def is_position_state(name: str) -> bool:
    """Return whether the state column `name` measures a position."""
    names_position = contains_word(name, POSITION_WORD) or contains_word(name, JOINT_WORD)
    return names_position and not (is_velocity_state(name) or contains_word(name, FORCE_WORD))
