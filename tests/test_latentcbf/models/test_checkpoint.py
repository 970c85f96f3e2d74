"""Files of every released format load, and the error for a damaged file names it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from latentcbf import SafetyFilter
from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.data.store import EpisodeStore
from latentcbf.models.checkpoint import FilterCheckpoint
from policies import DiffusionPolicy
from world_model.errors import ArtifactError

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format-1"
FILES = sorted(str(path.relative_to(FORMAT_1 / "filter")) for path in (FORMAT_1 / "filter").rglob("*.*"))


@pytest.fixture
def filter_directory(tmp_path):
    return shutil.copytree(FORMAT_1 / "filter", tmp_path / "filter")


def compute_decisions(directory):
    episode, safety_filter = EpisodeStore(FORMAT_1 / "simulated").load(0), SafetyFilter.load(directory)
    observations = [{key: a[t] for key, a in episode.observations.items()} for t in range(3)]
    return [safety_filter(observation, [0.5], executed=[0.5]) for observation in observations]


def compute_format_4_decisions():
    """Return the decisions of the format-4 filter on a recorded episode, as a list for each field."""
    episode = EpisodeStore(FORMAT_1.with_name("format-3") / "run/episodes/play").load(2)
    safety_filter, decisions = SafetyFilter.load(FORMAT_1.with_name("format-4") / "filter"), []
    for t, action in enumerate(episode.actions[:24]):
        observation = {key: array[t] for key, array in episode.observations.items()}
        if t == 8:
            observation["image"] = observation["image"] * np.nan
        decisions.append(safety_filter(observation, action, episode.actions[t - 1] if t else None))
    fields = "status", "action", "value", "margin", "drift"
    return {field: np.array([getattr(decision, field) for decision in decisions]).ravel().tolist() for field in fields}


def test_format_1_gives_the_stored_decisions():
    expected, episode = (
        json.loads((FORMAT_1 / "expected.json").read_text()),
        EpisodeStore(FORMAT_1 / "simulated").load(0),
    )
    safety_filter, first = (
        SafetyFilter.load(FORMAT_1 / "filter"),
        {key: a[0] for key, a in episode.observations.items()},
    )
    assert safety_filter(first, episode.actions[0]).value == pytest.approx(expected["value"], abs=1e-4)
    assert DiffusionPolicy.load(FORMAT_1 / "policy").plan(first, 2).shape == (2, 16, 1)
    assert np.allclose(episode.actions[:3, 0], expected["actions"])
    entries = ImportedEpisodeStore.find_in(FORMAT_1 / "imported").list_metadata()
    assert [(entry.labelled, entry.first_failure) for entry in entries] == [(True, 2), (False, None), (True, 1)]


def test_format_2_gives_the_stored_decisions():
    """It has a backbone, a transformer, a hidden keypoint layer, and both critics."""
    directory = FORMAT_1.with_name("format-2")
    values = [decision.value for decision in compute_decisions(directory / "filter")]
    assert values == pytest.approx(json.loads((directory / "expected.json").read_text())["values"], abs=1e-4)


def test_format_3_gives_the_stored_decisions(filter_directory):
    """It adds the monitors, and their network, to the networks of format 1."""
    added = FORMAT_1.with_name("format-3")
    shutil.copytree(added / "filter", filter_directory, dirs_exist_ok=True)
    alarms = [decision.drift for decision in compute_decisions(filter_directory)]
    assert alarms == pytest.approx(json.loads((added / "expected.json").read_text())["drift"], abs=1e-3)


def test_format_4_gives_the_stored_decisions():
    """It has the encoder with velocities, a Q that holds actions for 2 steps, and a calibration curve."""
    directory = FORMAT_1.with_name("format-4")
    actual, expected = compute_format_4_decisions(), json.loads((directory / "expected.json").read_text())
    assert actual["status"] == expected["status"]
    for field, tolerance in {"action": 1e-2, "value": 1e-4, "margin": 1e-4, "drift": 5e-3}.items():
        assert actual[field] == pytest.approx(expected[field], abs=tolerance), field
    thresholds = FilterCheckpoint.load(directory / "filter").thresholds
    assert (thresholds.hold_steps, thresholds.curve_source) == (2, "closed_loop") and thresholds.curve


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["truncate", "delete", "empty object"])
def test_the_error_names_a_damaged_file(filter_directory, name, damage):
    path = filter_directory / name
    if damage == "delete":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-9] if damage == "truncate" else b"{}")
    with pytest.raises(ArtifactError) as error_info:
        FilterCheckpoint.load(filter_directory)
    assert str(path.parent) in str(error_info.value)


@pytest.mark.parametrize("network_name", ["world_model", "margin", "critic", "nominal_value"])
def test_a_network_of_another_run_is_rejected(filter_directory, network_name):
    other = FilterCheckpoint.load("pretrained:dubins")
    other.save(filter_directory.with_name("other"))
    shutil.copytree(
        filter_directory.with_name("other") / network_name, filter_directory / network_name, dirs_exist_ok=True
    )
    with pytest.raises(ArtifactError, match="Input fingerprint mismatch"):
        FilterCheckpoint.load(filter_directory)


@pytest.mark.parametrize(
    ("header", "load"),
    [
        ("filter/config.json", FilterCheckpoint.load),
        ("policy/config.json", DiffusionPolicy.load),
        ("simulated/store.json", EpisodeStore),
    ],
)
def test_a_newer_format_is_rejected(tmp_path, header, load):
    path = shutil.copytree(FORMAT_1, tmp_path / "copy") / header
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="upgrade latentcbf"):
        load(path.parent)


def test_the_error_for_an_unknown_name_lists_the_pretrained_filters():
    with pytest.raises(ArtifactError, match="one of \\[bag, dubins, heat, topple\\], got 'cart'"):
        SafetyFilter.load("pretrained:cart")
