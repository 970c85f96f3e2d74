"""Train the observation encoder."""

import numpy as np

from latentcbf.data.action_limits import fit_target_scales
from latentcbf.training.encoder import train_encoder
from pipelines.engine.context import StageContext
from pipelines.stages.inputs import list_episodes_with_patches, load_robot_spec, load_time_scale
from world_model.encoder.dino import Dino
from world_model.encoder.model import ObservationEncoder


def fit_encoder(context: StageContext) -> None:
    """Write `vision/`. `adapt` keeps its filter's encoder, because its margin reads those features."""
    run, config = context.run, context.config.encoder
    if run.initial_checkpoint:
        return run.initial_checkpoint.safety_model.world_model.encoder.save(context.output_directory)
    loaders = [episode.load for episode in list_episodes_with_patches(run, "train")]
    spec = run.imported_store.fit_training_spec() if run.imported_store else load_robot_spec(run)
    spec = fit_target_scales(spec.include_zero_velocity(), (load(images=False) for load in loaders))
    backbone = Dino.load(run.get_directory("patches")) if "patches" in run.stages else None
    encoder, rng = ObservationEncoder(config.network, spec, backbone), np.random.default_rng(context.seed)
    train_encoder(encoder, loaders, load_time_scale(run), config.fit, context.trainer, rng)
    encoder.save(context.output_directory)
