"""The kind of each action dimension is right, or is reported as ambiguous."""

import numpy as np
import pytest

from latentcbf.data.action_evidence import ActionSample
from latentcbf.data.action_kinds import AmbiguousActionError, KindHint, resolve_action_kinds
from latentcbf.data.declaration import ActionDeclaration
from latentcbf.errors import DataError
from world_model.spec import RobotSpec

RNG = np.random.default_rng(0)
WAVE = np.sin(0.15 * np.arange(60) + RNG.uniform(0, 2 * np.pi, (16, 1)))  # (episodes, steps)
NOISE, OFFSETS = RNG.uniform(-1, 1, (16, 40)), RNG.uniform(-1, 1, (16, 1))
SWITCH = np.tile(np.arange(40) > 20, (16, 1)).astype(float)


def simulate_response(commands, gain, decay):
    """Return s with s[t + 1] = decay·s[t] + gain·commands[t]."""
    states = np.zeros_like(commands)
    for t in range(commands.shape[1] - 1):
        states[:, t + 1] = decay * states[:, t] + gain * commands[:, t]
    return states


SMOOTH = simulate_response(RNG.normal(size=(16, 80)), 0.3, 0.9)[:, 40:]
HEADING = simulate_response(SMOOTH, 0.1, 1) + 3 * OFFSETS


def resolve_kinds(actions, states, names=None, hints=(), previous_kinds=(), **declared):
    state_array = np.stack([NOISE, *states.values()], axis=2)[:, :, 1:]
    sample = ActionSample([*np.stack(actions, axis=2)], [*state_array], [*states])
    spec = RobotSpec({}, 0, [np.nan] * len(actions), [np.nan] * len(actions), [], action_names=names)
    return resolve_action_kinds(spec, ActionDeclaration(**declared), sample, hints, previous_kinds).action_kinds


@pytest.mark.parametrize(
    ("action", "states", "expected"),
    [
        (NOISE, {}, "velocity"),
        (0.7 + 0.3 * NOISE, {"x": simulate_response(0.7 + 0.3 * NOISE, 0.1, 1)}, "velocity"),
        (SMOOTH, {"cos": np.cos(HEADING), "sin": np.sin(HEADING)}, "velocity"),
        (NOISE, {"x": simulate_response(NOISE, 0.1, 1), "y": simulate_response(NOISE, 1, 0)}, "velocity"),
        (WAVE[:, 1:41], {"base_vel": WAVE[:, :40]}, "velocity"),
        (WAVE[:, 6:46], {"joint_pos": WAVE[:, :40]}, "target"),
        (WAVE[:, 10:50], {"kLeftElbow": WAVE[:, :40]}, "target"),
        (40 * WAVE[:, 1:41], {"qpos": 0.7 * WAVE[:, :40] + OFFSETS}, "target"),
        (250 + 200 * WAVE[:, 2:42], {"state": 250 + 200 * WAVE[:, :40]}, "target"),
        (45 + 0 * NOISE, {"proprio": 45 + 0 * NOISE}, "target"),
    ],
)
def test_conclusive_evidence_decides(action, states, expected):
    assert resolve_kinds([action], states) == [expected]


@pytest.mark.parametrize(
    ("action", "states"),
    [
        (WAVE[:, :40], {}),
        (0.7 + 0.3 * NOISE, {}),
        (0.3 + 0 * NOISE, {}),
        (0.7 + 0.3 * WAVE[:, 1:41], {"proprio": 0.7 + 0.3 * WAVE[:, :40]}),  # a measured velocity, or a position
        (40 * WAVE[:, 10:50], {"qpos": WAVE[:, :40] + OFFSETS}),  # leads by a quarter period, as a derivative does
        (NOISE, {"proprio": simulate_response(NOISE, 0.1, 0.9)}),  # a slow servo
    ],
)
def test_inconclusive_evidence_stops_with_a_declaration(action, states):
    pattern = r"(?s)\[0\] of ambiguous.*0: AMBIGUOUS.*\nrobot.absolute=\[0?\] robot.binary=\[\]$"
    with pytest.raises(AmbiguousActionError, match=pattern):
        resolve_kinds([action], states)
    assert resolve_kinds([action], states, absolute=True) == ["target"]
    assert resolve_kinds([action], states, absolute=False) == ["velocity"]


def test_two_levels_are_binary_only_if_they_are_not_a_velocity():
    assert resolve_kinds([NOISE, SWITCH], {}) == ["velocity", "binary"]
    assert resolve_kinds([NOISE, SWITCH], {"x": simulate_response(SWITCH, 0.1, 1)}) == ["velocity"] * 2
    assert resolve_kinds([NOISE, SWITCH], {}, ["x.vel", "y.vel"]) == ["velocity"] * 2
    assert resolve_kinds([NOISE, 40 * SWITCH], {}, ["x.vel", "gripper.pos"]) == ["velocity", "binary"]
    with pytest.raises(AmbiguousActionError):
        resolve_kinds([NOISE, 0.25 * SWITCH], {}, absolute=False)


def test_the_declaration_precedes_names_which_precede_evidence():
    actions, states, names = [WAVE[:, 1:41]] * 2, {"qpos": WAVE[:, :40]}, ["shoulder_pan.pos", "x.vel"]
    assert resolve_kinds(actions, states, names) == ["target", "velocity"]
    assert resolve_kinds(actions, states, names, absolute=[1]) == ["velocity", "target"]


@pytest.mark.parametrize("context", [{"hints": [KindHint("velocity", "settings")]}, {"previous_kinds": ["velocity"]}])
def test_contradicted_controller_settings_and_stored_kinds_are_ambiguous(context):
    assert resolve_kinds([WAVE[:, 1:41]], {}, **context) == ["velocity"]
    with pytest.raises(AmbiguousActionError):
        resolve_kinds([WAVE[:, 1:41]], {"eef_pos": WAVE[:, :40]}, **context)


@pytest.mark.parametrize("declared", [{"absolute": [1]}, {"low": [0, 0]}, {"low": [2], "high": [1]}, {"rate": 0}])
def test_an_invalid_declaration_names_its_key(declared):
    with pytest.raises(DataError, match=rf"robot\.{next(iter(declared))} must"):
        resolve_kinds([NOISE], {}, **declared)
