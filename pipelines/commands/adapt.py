"""`latentcbf adapt`: a short run in `adapted/`, whose networks are initialised from an existing filter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pipelines.commands.conclusion import print_results, report_early_stop, require_deployable
from pipelines.commands.filter_source import load_checkpoint, resolve_filter_source
from pipelines.commands.import_dataset import import_dataset
from pipelines.commands.invocation import Invocation
from pipelines.config.schema import Config, ExternalInputs
from pipelines.engine.runner import open_run
from pipelines.engine.scheduler import run_stale_stages
from pipelines.errors import UsageError
from pipelines.stages.inputs import list_loaders
from pipelines.stages.registry import create_run

FINE_TUNED_SECTIONS = ("world_model", "critic", "nominal_value", "time_to_goal")
SEED_OFFSET = 1_000_003  # so that no initial state of the first run repeats


def adapt_filter(invocation: Invocation) -> None:
    """Fine-tune the filter on imported or newly collected episodes, and assess it against the initial filter."""
    config, run_directory = invocation.config, invocation.run_directory
    source, initial = resolve_filter_source(invocation), load_checkpoint(invocation)
    output_directory = run_directory / "adapted"
    while Path(source).resolve().is_relative_to(output_directory.resolve()):  # the initial filter is never replaced
        output_directory /= "adapted"
    policy = config.external_inputs.policy
    if not policy and not config.source:
        run_policy = str(run_directory / "policy") if (run_directory / "policy").exists() else None
        policy = source if source.startswith("pretrained:") else run_policy
    # Calibration selects these two settings again, unless the command line gives them.
    recalibrated = {"decay": config.filter.decay, "action_rate_penalty": config.filter.action_rate_penalty}
    avoids_ood = initial.safety_model.ensemble is not None or (run_directory / "familiarity").exists()
    config = replace(
        shorten_run(config),
        run_dir=str(output_directory),
        external_inputs=ExternalInputs(policy, None, source),
        filter=replace(initial.config, **recalibrated),  # type: ignore[arg-type]
        lookahead=initial.lookahead,
        ood_avoidance=replace(config.ood_avoidance, enabled=config.ood_avoidance.enabled or avoids_ood),
    )
    if config.source or config.labels:
        import_dataset(replace(invocation, config=config))
    run = create_run(config, output_directory)
    if run.imported_store and (spec := run.imported_store.spec).stored.shapes != initial.spec.stored.shapes:
        raise UsageError(
            f"the episodes in {output_directory} must have the filter's shapes {initial.spec.shapes}, got {spec.shapes}"
        )
    if not (run.imported_store or (config.task.env and policy)):
        raise UsageError("adapt requires new episodes: give source=PATH, or a task and a policy= to collect them with")
    with open_run(run), report_early_stop(run):
        run_stale_stages(run, [*run.stages.values()])
    loaders = list_loaders(run, "train") + list_loaders(run, "held_out")
    failure_count = sum(load(images=False).failure.any() for load in loaders)
    print(f"\nLearned from {len(loaders)} episodes, of which {failure_count} failed.")
    print(f"New filter: {run.get_directory('filter')}")
    require_deployable(print_results(run), run)


def shorten_run(config: Config) -> Config:
    """Return `config` with the episode counts and the fraction of updates that the `adapt.*` keys give."""
    adapt = config.adapt
    changes: dict[str, Any] = {"seed": config.seed + SEED_OFFSET}
    changes["calibrate"] = replace(config.calibrate, episodes=max(adapt.threshold_tuning_episodes, 1))
    for name in ("exploration", "rollouts"):  # the options of a first run can start an episode in a failure
        changes[name] = replace(getattr(config, name), episodes=adapt.episodes // 2, options={})
    for name in FINE_TUNED_SECTIONS:
        fit = getattr(config, name).fit.scale_steps(adapt.step_fraction)
        changes[name] = replace(getattr(config, name), fit=replace(fit, learning_rate=fit.learning_rate / 3))
    return replace(config, **changes)
