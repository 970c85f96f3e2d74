"""Tests against checkpoints saved by the lerobot package. Skipped if lerobot is not installed."""

import json
import shutil

import numpy as np
import pytest
import torch

from latentcbf import FilteredPolicy
from policies import load_policy
from policies.lerobot_checkpoint import wrap_loading

pytest.importorskip("lerobot")
from huggingface_hub import is_offline_mode
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies import prepare_observation_for_inference
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.processor import AbsoluteActionsProcessorStep, RelativeActionsProcessorStep

CAMERAS = ("observation.images.wrist", "observation.images.scene")  # differs from the environment's order
SETTINGS = {
    "act": {"chunk_size": 16, "dim_model": 16, "n_heads": 2, "dim_feedforward": 16, "n_encoder_layers": 1},
    "diffusion": {"n_obs_steps": 2, "horizon": 16, "down_dims": (16, 32), "num_inference_steps": 3, "crop_shape": None},
}


def save_checkpoint(directory, policy_type, cameras, size, action_scale, rename_map=None, **settings):
    """Save random weights and statistics for `size` = (state, action); return (policy, preprocessor, postprocessor)."""
    inputs = {key: PolicyFeature(FeatureType.VISUAL, (3, 64, 64)) for key in cameras}
    config = make_policy_config(
        policy_type,
        input_features=inputs | {"observation.state": PolicyFeature(FeatureType.STATE, size[:1])},
        output_features={"action": PolicyFeature(FeatureType.ACTION, size[1:])},
        pretrained_backbone_weights=None,
        device="cpu",
        **{"n_action_steps": 5} | SETTINGS[policy_type] | settings,
    )
    stats = {key: {"mean": torch.rand(3, 1, 1), "std": 0.1 + torch.rand(3, 1, 1)} for key in cameras}
    for key, scale in (("observation.state", 1 + torch.rand(size[0])), ("action", torch.full(size[1:], action_scale))):
        stats[key] = {"min": -scale, "max": 1.2 * scale, "mean": 0.1 * scale, "std": scale}
    components = get_policy_class(policy_type)(config).eval(), *make_pre_post_processors(config, dataset_stats=stats)
    components[1].steps[0].rename_map = rename_map or {}
    config.pretrained_backbone_weights = "ResNet18_Weights.IMAGENET1K_V1"  # as in a trained checkpoint
    for component in components:
        component.save_pretrained(directory / "pretrained_model")
    return components


@pytest.fixture(scope="module")
def act_directory(tmp_path_factory):
    """An ACT checkpoint for Dubins that drives almost straight."""
    directory = tmp_path_factory.mktemp("act")
    save_checkpoint(directory, "act", ["observation.image"], (2, 1), 0.01)
    return directory


@pytest.mark.parametrize(
    ("policy_type", "settings", "can_plan"),
    [("diffusion", {}, True), ("act", {}, True), ("act", {"n_action_steps": 1, "temporal_ensemble_coeff": 0.1}, False)],
)
def test_actions_match_select_action_with_renamed_cameras(
    collect_episode, bag_env, tmp_path, policy_type, settings, can_plan
):
    rename_map = dict(zip(CAMERAS, ("observation.images.camera1", "observation.images.camera2"), strict=True))
    policy, preprocessor, postprocessor = save_checkpoint(
        tmp_path, policy_type, rename_map.values(), (7, 7), 0.5, rename_map, **settings
    )

    class ReferencePolicy:
        reset = policy.reset

        def act(self, observation):
            frame = {key: observation[key.split(".")[-1]] for key in CAMERAS}
            batch = prepare_observation_for_inference(frame | {"observation.state": observation["proprio"]}, "cpu")
            return postprocessor(policy.select_action(preprocessor(batch)))[0].numpy()

    loaded_policy = load_policy(tmp_path)
    assert hasattr(loaded_policy, "plan") == can_plan
    for seed in range(2):
        expected, actual = (
            collect_episode(bag_env, actor, seed, max_episode_steps=7).episode.actions
            for actor in (ReferencePolicy(), loaded_policy)
        )
        assert np.allclose(actual, expected, atol=1e-5)


def test_relative_actions_refer_to_the_state_that_their_chunk_was_planned_in(tmp_path):
    _, preprocessor, postprocessor = save_checkpoint(tmp_path, "act", ["observation.image"], (2, 2), 0.01)
    preprocessor.steps.insert(2, RelativeActionsProcessorStep(enabled=True))
    postprocessor.steps.insert(1, AbsoluteActionsProcessorStep(enabled=True))
    for processor in (preprocessor, postprocessor):
        processor.save_pretrained(tmp_path / "pretrained_model")
    policy = load_policy(tmp_path)
    first, second = ({"image": np.zeros((64, 64, 3), np.uint8), "proprio": np.full(2, x)} for x in (1.0, 2.0))
    chunks, first_action = policy.plan(first, 3), policy.act(first)
    assert chunks.shape == (3, 16, 2) and np.allclose(chunks, 1, atol=0.1)
    assert np.allclose(policy.plan(second, 1), 2, atol=0.1)
    assert np.allclose([first_action, policy.act(second)], chunks[0, :2])


def test_lookahead_updates_history_and_prevents_failure(collect_episode, dubins_env, dubins_filter, tmp_path):
    save_checkpoint(tmp_path, "diffusion", ["observation.image"], (2, 1), 0.1)
    policy, reset_options = load_policy(tmp_path), {"state": [-1.2, 0.6, 0]}
    assert collect_episode(dubins_env, policy, 0, reset_options).outcome == "fail"
    episode = collect_episode(
        dubins_env, FilteredPolicy(policy, dubins_filter), 0, reset_options, max_episode_steps=40
    ).episode
    assert not episode.failure.any()
    previous = policy._preprocess_observation({key: array[-3] for key, array in episode.observations.items()})
    assert torch.equal(policy.history[0]["observation.state"], previous["observation.state"])


def test_the_command_line_evaluates_an_act_checkpoint(act_directory, run_cli, tmp_path):
    settings = ["filter=pretrained:dubins", "task.ground_truth=null"]
    settings += ["evaluate.episodes=2", "evaluate.filters=[none,lookahead]"]
    run_cli("evaluate", "task=dubins", f"policy={act_directory}:drive to the goal", *settings, f"run_dir={tmp_path}")
    filters = json.loads((tmp_path / "evaluation" / "metrics.json").read_text())["filters"]
    assert filters["none"]["fail"] > 0 == filters["lookahead"]["fail"]


def test_invalid_observations_name_the_key(act_directory):
    policy, frame = load_policy(act_directory), np.zeros((64, 64, 3), np.uint8)
    for observation, message in (
        ({"image": frame}, "must contain the key 'proprio'"),
        ({"image": frame / 255, "proprio": np.zeros(2)}, r"observation\['image'\] must have dtype uint8"),
        ({"image": frame[:32], "proprio": np.zeros(2)}, r"must have shape \(64, 64, 3\), got \(32, 64, 3\)"),
    ):
        with pytest.raises(ValueError, match=message):
            policy.act(observation)


@pytest.mark.parametrize(("processor", "is_step_removed"), [("preprocessor", True), ("postprocessor", False)])
def test_missing_normalization_raises_value_error(act_directory, tmp_path, processor, is_step_removed):
    path = shutil.copytree(act_directory / "pretrained_model", tmp_path / "policy") / f"policy_{processor}.json"
    steps = json.loads(path.read_text())["steps"]
    steps = [step for step in steps if not (step.pop("state_file", None) and is_step_removed)]
    path.write_text(json.dumps({"steps": steps}))
    with pytest.raises(ValueError, match="must contain normalization statistics for"):
        load_policy(path.parent)


def test_the_hub_is_offline_during_loading(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    was_offline = is_offline_mode()
    with wrap_loading(tmp_path):
        assert is_offline_mode()
    assert is_offline_mode() == was_offline
