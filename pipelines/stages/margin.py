"""Train the failure margin on frozen latents."""

from latentcbf.training.feature_dataset import apply_in_batches
from latentcbf.training.margin import compute_margin_quality, train_margin
from latentcbf.training.validation import check_labels, check_margin
from pipelines.engine.context import StageContext
from pipelines.stages.inputs import load_features, load_time_scale, load_training_inputs


def fit_margin(context: StageContext) -> None:
    """Write `margin/`. `adapt` keeps its filter's margin, because the definition of a failure has not changed."""
    run, (model, data) = context.run, load_training_inputs(context)
    if run.initial_checkpoint:
        return run.initial_checkpoint.safety_model.margin.save(context.output_directory, model)
    held_out = load_features(run, "held_out").to(context.device)
    check_labels(data, "training")
    check_labels(held_out, "held-out")
    margin = train_margin(model.dynamics, data, load_time_scale(run), context.config.margin, context.trainer)

    margins = apply_in_batches(margin, held_out.compute_latents(model.dynamics))
    if context.config.calibrate.check:
        check_margin(margins, held_out.failure)
    quality = compute_margin_quality(held_out.split_by_episode(margins), held_out.split_by_episode(held_out.failure))
    context.trainer.log_scalars({key: quality[key] for key in ("accuracy", "false_safe", "max_jump")})
    margin.save(context.output_directory, model)
