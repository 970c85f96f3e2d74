"""Filters, policies and episodes stored by 0.3.0 give the outputs that 0.3.0 gave, and stored keys are kept."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from latentcbf.data.store import EpisodeStore
from latentcbf.models.checkpoint import FilterCheckpoint
from pipelines.engine.fingerprints import compute_digest, compute_fingerprint
from pipelines.simulation.rollout import derive_episode_seed

golden_scenarios = runpy.run_path(Path(__file__).parents[1] / "fixtures" / "golden_scenarios.py")
FIXTURES, GOLDEN = golden_scenarios["FIXTURES"], golden_scenarios["GOLDEN"]
FORMATS = json.loads((GOLDEN / "formats.json").read_text())
# Absolute tolerances, for float32 kernels that differ between CPUs. The solvers amplify differences in the value.
TOLERANCES = {"action": 1e-2, "safe_action": 1e-2, "value": 1e-3, "margin": 1e-3, "drift": 5e-3, "plans": 1e-3}
# Format 4 writes a world model's encoder under `arguments.legacy_encoder`, and its tensors under `encoder.`.
REPLACED_ENCODER_KEYS = ("arguments.vision", "arguments.spaces", "arguments.backbone", "vision.")


def load_expected(task, scenario):
    with np.load(GOLDEN / f"{task}.npz") as arrays:
        return {key.partition("/")[2]: arrays[key] for key in arrays if key.startswith(f"{scenario}/")}


def assert_outputs_match(actual, expected):
    assert expected
    for key, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(actual[key], array, rtol=0, atol=TOLERANCES[key], err_msg=key)
        else:
            np.testing.assert_array_equal(actual[key], array, err_msg=key)


def assert_contains(actual, expected, path=""):
    """A dict may have additional keys, and a list of strings additional trailing entries."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}/{key}"
            assert_contains(actual[key], value, f"{path}/{key}")
    elif isinstance(expected, list) and expected and all(isinstance(entry, str) for entry in expected):
        assert actual[: len(expected)] == expected, path
    else:
        assert actual == expected, path


@pytest.mark.parametrize("task", golden_scenarios["TASKS"])
@pytest.mark.parametrize("scenario", [name for name in golden_scenarios["SCENARIOS"] if name != "onnx"])
def test_decisions_match(task, scenario):
    assert_outputs_match(golden_scenarios["run_scenario"](task, scenario), load_expected(task, scenario))


@pytest.mark.parametrize(("task", "camera_count"), [("bag", 2), ("dubins", 1)])
def test_onnx_signature_outputs_and_states_match(task, camera_count):
    actual, expected = golden_scenarios["run_scenario"](task, "onnx"), load_expected(task, "onnx")
    signature, expected_signature = (json.loads(outputs.pop("signature").item()) for outputs in (actual, expected))
    assert [*signature["inputs"]] == [*expected_signature["inputs"]]
    assert [*signature["outputs"]][: len(expected_signature["outputs"])] == [*expected_signature["outputs"]]
    expected_state = expected.pop("next_state")
    column_count = expected_state.shape[1]
    signature["inputs"]["state"][1][1] = column_count  # columns may be appended
    assert_contains(signature, expected_signature)
    assert_outputs_match(actual, expected)

    # A frame checksum depends on the summation order. Ten monitor columns follow the checksums and repeat counts.
    tolerance = np.full(column_count, 1e-2)
    tolerance[-10 - 2 * camera_count : -10 - camera_count] = 2
    assert np.isclose(actual["next_state"][:, :column_count], expected_state, 1e-3, tolerance, equal_nan=True).all()


def test_stored_run_filter_and_policy_match():
    assert_outputs_match(golden_scenarios["run_stored_run"](), dict(np.load(GOLDEN / "run.npz")))


@pytest.mark.parametrize(("stream", "episode_count"), [("demos", 2), ("play", 20), ("rollouts", 5)])
def test_stored_run_episodes_are_read(stream, episode_count):
    directory = FIXTURES / "run" / "episodes" / stream
    store = EpisodeStore(directory)
    assert store.spec.shapes == {"image": (32, 32, 3), "proprio": (2,)}
    for index in range(episode_count):
        episode, arrays = store.load(index), dict(np.load(store.get_path(index)))
        np.testing.assert_array_equal(episode.actions, arrays["actions"], strict=True)
        np.testing.assert_array_equal(episode.failure, arrays["failure"], strict=True)
        for key in store.spec.shapes:
            np.testing.assert_array_equal(episode.observations[key], arrays[f"observations/{key}"], strict=True)
    assert (
        compute_fingerprint(directory, episode_count)
        == json.loads((directory / "stage.json").read_text())["fingerprint"]
    )


def test_written_files_keep_their_keys(tmp_path):
    actual = golden_scenarios["collect_written_keys"](tmp_path)
    for file_name, keys in FORMATS["written_keys"].items():
        if "/world_model/" in file_name:
            keys = [key for key in keys if not key.startswith(REPLACED_ENCODER_KEYS)]
        assert not set(keys) - set(actual[file_name]), file_name


@pytest.mark.parametrize("name", ["bag", "run/filter"])
def test_a_filter_is_unchanged_after_it_is_written_in_the_current_format(tmp_path, name):
    original = FilterCheckpoint.load(FIXTURES / name)
    original.save(tmp_path)
    written = FilterCheckpoint.load(tmp_path)
    assert (written.thresholds, written.config, written.spec) == (
        original.thresholds,
        original.config,
        original.spec,
    )
    assert written.safety_model.world_model.encoder.config == original.safety_model.world_model.encoder.config
    torch.testing.assert_close(written.safety_model.state_dict(), original.safety_model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stream", golden_scenarios["STREAMS"])
def test_episode_seeds_match(stream):
    assert [derive_episode_seed(stream, 0, 0), derive_episode_seed(stream, 3, 7)] == FORMATS["episode_seeds"][stream]


def test_cache_key_digest_matches():
    assert compute_digest(golden_scenarios["CACHE_KEY"]) == FORMATS["recipe_digest"]
