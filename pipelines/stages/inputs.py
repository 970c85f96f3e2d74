"""Loaders for the inputs that stages share. Splits are by episode, and in a simulator by initial state."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentcbf.data.episode import Episode, Loader
from latentcbf.data.store import EpisodeStore
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.outcomes import OutcomeModel
from latentcbf.training.prevention import EvaluationModel, PreventionEstimator
from latentcbf.training.replay_sample import load_replay_sample, mix_with_replay
from latentcbf.training.time_scale import TimeScale
from pipelines.config.schema import CollectionConfig
from pipelines.engine.context import StageContext
from pipelines.engine.run import Run
from pipelines.errors import UsageError
from world_model.encoder.base import PATCHES_KEY
from world_model.model import WorldModel
from world_model.schema import deserialize_config
from world_model.spec import RobotSpec

UNFILTERED_SOURCES = ("demos", "play", "rollouts")
EPISODE_SOURCES = (*UNFILTERED_SOURCES, "filtered")
NETWORK_STAGES = ("world_model", "margin", "critic", "nominal_value", "progress", "competence", "steering", "context")
SPLITS = ("train", "held_out", "test")  # only imported episodes have a test split
HELD_OUT_INTERVAL = 5  # every fifth initial state is held out
TIME_SCALE_EPISODE_COUNT = 200


class StoredEpisode(NamedTuple):
    """An episode on disk."""

    load: Loader
    is_nominal: bool  # whether the nominal policy acted, unperturbed and unfiltered


def list_episodes(run: Run, split: str, sources: tuple[str, ...] = UNFILTERED_SOURCES) -> list[StoredEpisode]:
    """Return the imported episodes of `split`, or else its simulated episodes from the stages `sources`."""
    if run.imported_store:
        indices = json.loads((run.get_directory("split") / "split.json").read_text("utf-8"))[split]
        return [
            StoredEpisode(partial(_load_delayed, run.imported_store, index, run.config.robot.delay or 0), True)
            for index in indices
        ]
    episodes = []
    for source in (source for source in sources if source in run.stages):
        if (manifest := run.read_manifest(source)) is None:
            raise UsageError(f"{run.directory} has no {source}: give source=, or a run_dir with episodes")
        store = EpisodeStore(run.get_directory(source))
        collection = deserialize_config(CollectionConfig, manifest["settings"][source])
        for index in range(collection.episodes):
            is_held_out = source != "demos" and (index // collection.episodes_per_seed + 1) % HELD_OUT_INTERVAL == 0
            if split == ("held_out" if is_held_out else "train"):
                episodes.append(StoredEpisode(partial(store.load, index), source == "rollouts"))
    return episodes


def _load_delayed(store: EpisodeStore, index: int, delay: int, images: bool = True) -> Episode:
    return store.load(index, images).delay_actions(delay)


def list_loaders(run: Run, split: str, sources: tuple[str, ...] = UNFILTERED_SOURCES) -> list[Loader]:
    """Return the loader of each of `list_episodes`."""
    return [episode.load for episode in list_episodes(run, split, sources)]


def list_episodes_with_patches(run: Run, split: str) -> list[StoredEpisode]:
    """Return the episodes of `split`. If the run has a backbone, their observations include its cached patches."""
    episodes = list_episodes(run, split)
    if "patches" not in run.stages:
        return episodes
    paths = (run.get_directory("patches") / f"{split}-{index}.npz" for index in range(len(episodes)))
    pairs = zip(episodes, paths, strict=True)
    return [episode._replace(load=partial(_load_with_patches, episode.load, path)) for episode, path in pairs]


def _load_with_patches(load: Loader, patches_path: Path, images: bool = True) -> Episode:
    if not images:
        return load(images=False)
    with np.load(patches_path) as arrays:
        return replace(episode := load(), observations=episode.observations | {PATCHES_KEY: arrays["patches"]})


def load_robot_spec(run: Run, source: str = "play") -> RobotSpec:
    """Return the specification of the imported episodes, or else of those from the stage `source`."""
    return (run.imported_store or EpisodeStore(run.get_directory(source))).spec


def load_time_scale(run: Run) -> TimeScale:
    """Measure T on the policy's training episodes. `adapt` keeps its filter's, because filtered episodes can stall."""
    if run.initial_checkpoint and run.initial_checkpoint.thresholds.drift:
        return TimeScale(run.initial_checkpoint.thresholds.drift.time_scale)
    loaders = list_loaders(run, "train", ("rollouts",))[:TIME_SCALE_EPISODE_COUNT]
    return TimeScale.from_episodes(load(images=False) for load in loaders)


def load_world_model(run: Run) -> WorldModel:
    """Return the run's trained world model."""
    return WorldModel.load(run.get_directory("world_model"))


def load_features(run: Run, split: str, includes_filtered: bool = True) -> FeatureDataset:
    """Return the features that a network of the run is fitted to. `adapt` adds its initial filter's replay sample."""
    data, source = load_own_features(run, split, includes_filtered), run.config.external_inputs.initial_filter
    if not (source and run.initial_checkpoint and (replay := load_replay_sample(source, split))):
        return data
    return mix_with_replay(data, replay, run.initial_checkpoint.safety_model)


def load_own_features(run: Run, split: str, includes_filtered: bool = True) -> FeatureDataset:
    """Return the features of `split` with the current labels, and by default with those of the filtered episodes."""
    data = FeatureDataset.load(run.get_directory("features") / f"{split}.safetensors")
    if run.imported_store:
        return data.replace_labels(load(images=False) for load in list_loaders(run, split))
    path = run.get_directory("filtered_features") / f"{split}.safetensors"
    if includes_filtered and "filtered_features" in run.stages and path.exists():
        return FeatureDataset.concatenate([data, FeatureDataset.load(path)])
    return data


def load_training_inputs(context: StageContext, includes_filtered: bool = True) -> tuple[WorldModel, FeatureDataset]:
    """Return the world model and the features of the training split, on the stage's device."""
    data = load_features(context.run, "train", includes_filtered)
    return load_world_model(context.run).to(context.device), data.to(context.device)


def load_all_features(run: Run) -> tuple[FeatureDataset, Tensor]:
    """Return the features of every split, and whether each episode (episodes,) is in the training split."""
    splits = (split for split in SPLITS if (run.get_directory("features") / f"{split}.safetensors").exists())
    datasets = [load_own_features(run, split) for split in splits]
    data = FeatureDataset.concatenate(datasets)
    return data, (data.time == 0).nonzero()[:, 0] < len(datasets[0])


def load_prevention_estimator(run: Run) -> tuple[PreventionEstimator, Tensor]:
    """Return the estimator, and whether each of its episodes is in the training split."""
    data, is_training = load_all_features(run)
    episodes = (load(images=False) for split in SPLITS for load in list_loaders(run, split))
    first_actions = torch.from_numpy(np.stack([episode.actions[0] for episode in episodes]))
    model = EvaluationModel.load(run.get_directory("evaluation_model"))
    return PreventionEstimator(
        model, OutcomeModel.load(run.get_directory("outcomes")), data, first_actions
    ), is_training
