"""Fit the out-of-distribution model of the monitors, and the optional bound for the critic."""

from latentcbf.training.ood import fit_ood_bound, train_ood_model
from pipelines.engine.context import StageContext
from pipelines.stages.inputs import load_features, load_time_scale, load_training_inputs


def fit_ood_model(context: StageContext) -> None:
    """Write `competence/`."""
    (model, data), time_scale = load_training_inputs(context), load_time_scale(context.run)
    ood_model = train_ood_model(model, data, time_scale, context.config.ood_model, context.trainer)
    ood_model.save(context.output_directory, model)


def fit_value_bound(context: StageContext) -> None:
    """Write `familiarity/`."""
    (model, data), held_out = load_training_inputs(context), load_features(context.run, "held_out").to(context.device)
    bound = fit_ood_bound(data.features, held_out.features, context.config.ood_avoidance.risk)
    bound.save(context.output_directory, model)
