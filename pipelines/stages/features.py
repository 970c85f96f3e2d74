"""Encode every episode once, so that no later training stage reads an image."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from latentcbf.errors import TrainingValidationError
from latentcbf.training.feature_dataset import FeatureDataset
from pipelines.console import track_progress
from pipelines.distributed.process_pool import parallel_map
from pipelines.engine.context import StageContext
from pipelines.stages.inputs import HELD_OUT_INTERVAL, SPLITS, StoredEpisode, list_episodes, list_episodes_with_patches
from world_model.model import load_encoder

MIN_EPISODES_PER_PROCESS = 100


def encode_unfiltered(context: StageContext) -> None:
    """Write `features/`, for the imported episodes or the first round of collection."""
    episodes = {split: list_episodes_with_patches(context.run, split) for split in ("held_out", "train")}
    if not episodes["held_out"]:
        raise TrainingValidationError(f"no episode is held out: raise play.episodes to {HELD_OUT_INTERVAL} or more")
    save_features(episodes | {"test": list_episodes(context.run, "test")}, context)


def encode_filtered(context: StageContext) -> None:
    """Write `filtered_features/`, for the episodes under the pilot filter."""
    save_features({split: list_episodes(context.run, split, ("filtered",)) for split in SPLITS}, context)


def save_features(episodes_by_split: dict[str, list[StoredEpisode]], context: StageContext) -> None:
    """Write one file for each split that has episodes."""
    episodes = [episode for split_episodes in episodes_by_split.values() for episode in split_episodes]
    make_worker = partial(create_worker, context.run.get_directory("vision"), episodes, context.device)
    indices = range(len(episodes))
    if context.device == torch.device("cpu"):
        datasets = iter(parallel_map(make_worker, indices, context.config, "features", MIN_EPISODES_PER_PROCESS))
    else:
        datasets = map(make_worker(), track_progress(indices, "features"))
    for split, split_episodes in episodes_by_split.items():
        if split_episodes:
            data = FeatureDataset.concatenate(islice(datasets, len(split_episodes)))
            data.save(context.output_directory / f"{split}.safetensors")


def create_worker(
    encoder_directory: Path, episodes: list[StoredEpisode], device: torch.device
) -> Callable[[int], FeatureDataset]:
    """Return a function that encodes the episode at an index of `episodes`, on `device`."""
    encoder = load_encoder(encoder_directory).to(device)
    return lambda index: FeatureDataset.encode_episode(encoder, episodes[index].load(), episodes[index].is_nominal)
