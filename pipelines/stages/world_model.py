"""Train latent dynamics on the cached features."""

import torch

from latentcbf.training.dynamics import train_dynamics
from latentcbf.training.prevention import train_evaluation_model
from latentcbf.training.validation import check_action_effect, compute_action_effect
from pipelines.engine.context import StageContext
from pipelines.stages.inputs import load_all_features, load_features, load_time_scale
from world_model.model import WorldModel, load_encoder

EVALUATION_SEED_OFFSET = 104_729  # so that the two models have different initial weights


def fit_world_model(context: StageContext) -> None:
    """Write `world_model/`. The dynamics are initialised from the pilot filter's, if the run has one."""
    run, config = context.run, context.config.world_model
    model = context.initialize_network(
        lambda: WorldModel.from_encoder(load_encoder(run.get_directory("vision")), config.network)
    )
    if "pilot" in run.stages:
        pilot_model = WorldModel.load(run.get_directory("pilot") / "world_model")
        model.dynamics.load_state_dict(pilot_model.dynamics.state_dict())
    data, held_out = (load_features(run, split).to(context.device) for split in ("train", "held_out"))
    train_dynamics(model.dynamics, data, load_time_scale(run), config.fit, context.trainer)
    action_effect = compute_action_effect(model.dynamics, held_out)
    context.trainer.log_scalars({"action_effect": action_effect})
    if context.config.calibrate.check:
        check_action_effect(action_effect)
    model.save(context.output_directory)


def fit_evaluation_model(context: StageContext) -> None:
    """Write `evaluation_model/`: the second world model, in which a filter from logs is calibrated and assessed."""
    torch.manual_seed(context.seed + EVALUATION_SEED_OFFSET)
    (data, is_training), time_scale = load_all_features(context.run), load_time_scale(context.run)
    data, is_training = data.to(context.device), is_training.to(context.device)
    model = train_evaluation_model(data, is_training, time_scale, context.config.world_model, context.trainer)
    model.save(context.output_directory)
