"""`world_model=dino`, with no download."""

import json
import shutil

import gymnasium as gym
import pytest
import torch
from transformers import Dinov2Model

from latentcbf import SafetyFilter
from latentcbf.data.store import EpisodeStore
from latentcbf.training.feature_dataset import FeatureDataset
from world_model.encoder.dino import IMAGENET_MEAN, IMAGENET_STD, Dino

TINY = ["task=dubins", "size=tiny", "world_model=dino"]


def test_tokens_match_the_reference_model_and_no_edge_is_cropped(dino_directory):
    frames = 255 * torch.rand(2, 3, 42, 42)
    reference = Dinov2Model.from_pretrained(dino_directory)
    dino = Dino.from_pretrained(dino_directory, 2, 4)
    pixels = (frames - torch.tensor(IMAGENET_MEAN)[:, None, None]) / torch.tensor(IMAGENET_STD)[:, None, None]
    expected = reference.layernorm(reference(pixels, output_hidden_states=True).hidden_states[2])[:, 1:]
    assert torch.allclose(dino.compute_tokens(frames), expected, atol=1e-5)
    dino.fit_components(frames)
    corner = frames.clone()
    corner[..., -1, -1] = 255 - corner[..., -1, -1]
    assert (dino(corner) - dino(frames)).abs().sum(dim=1).flatten(1).argmax(dim=1).tolist() == [8, 8]
    with pytest.raises(ValueError, match="multiple of 14"):
        dino(frames[..., :40, :40])


def test_a_dino_run_completes_and_its_filter_loads_without_the_backbone_directory(
    run_cli, run_directory, dino_directory
):
    arguments = (
        "run",
        *TINY,
        f"backbone.name={dino_directory}",
        "report.videos=0",
        "filter.jolt=0",
        "evaluate.filters=[none,lookahead]",
        f"run_dir={run_directory}",
    )
    assert "rollouts: up to date\npatches: done" in run_cli(*arguments)
    shutil.rmtree(dino_directory)
    assert json.loads((run_directory / "report" / "report.json").read_text())["filters"]["lookahead"]["episodes"] == 2
    safety_filter = SafetyFilter.load(run_directory / "filter")
    safety_model = safety_filter.checkpoint.safety_model
    episode = EpisodeStore(run_directory / "episodes" / "play").load(4)
    live = FeatureDataset.encode_episode(safety_model.world_model.encoder, episode, False).features
    cached = FeatureDataset.load(run_directory / "features" / "held_out.safetensors").features[: len(live)]
    assert (live - cached).abs().max() < 0.05 * cached.std()
    observation, _ = gym.make("latentcbf/Dubins-v0", image_size=32).reset(seed=0)
    features = safety_model.world_model.encoder({key: torch.tensor(x)[None] for key, x in observation.items()})
    assert safety_filter(observation, [0]).margin == pytest.approx(safety_model.margin(features).item(), abs=1e-3)
    assert "patches: up to date\nvision: changed vision.fit.steps from 20 to 2\nvision: done" in run_cli(
        "train-world-model", *arguments[1:], "vision.fit.steps=2"
    )


def test_a_missing_extra_or_directory_is_named(run_cli, run_directory, monkeypatch):
    arguments = "train-world-model", *TINY, "backbone.name=./no/such", f"run_dir={run_directory}"
    assert "./no/such" in run_cli(*arguments, fails=True)
    monkeypatch.setattr("pipelines.errors.find_spec", lambda module: None)
    assert 'pip install ".[dino]"' in run_cli(*arguments, fails=True)
