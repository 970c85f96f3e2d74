"""Variants of a run. Each has its own directory, and reuses every stage that another run has already computed."""

from dataclasses import replace

from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config
from pipelines.engine.run import Run
from pipelines.engine.runner import run_stage_if_stale
from pipelines.engine.stage import Stage
from pipelines.stages.registry import create_run


def run_variants(base: Run, overrides: list[str]) -> dict[str, Run]:
    """Run the variants of `base`, in `variants/<name>/`, and return them by name."""
    reproduction, runs = base.config.reproduce, dict[str, Run]()
    shared_overrides = [*overrides, f"evaluate.episodes={reproduction.episodes}"]
    for name in reproduction.only or reproduction.variants:
        variant = reproduction.variants[name]
        print(f"\n{variant.title}")
        config = validate_config(compose_config([*shared_overrides, *reproduction.list_overrides(name)]))
        config = replace(config, logger=replace(config.logger, wandb=False))
        run = create_run(config, base.directory / "variants" / name)
        run.reused_stage_directories |= {stage_name: base.get_directory(stage_name) for stage_name in variant.keep}
        with run.acquire_lock():
            for stage in run.stages.values():
                if stage.name not in (*variant.keep, "report") and not reuse_stage(run, stage, [base, *runs.values()]):
                    run_stage_if_stale(run, stage)
        runs[name] = run
    return runs


def reuse_stage(run: Run, stage: Stage, source_runs: list[Run]) -> bool:
    """Make `run` read `stage` from the first of `source_runs` in which it is current, and return whether one is."""
    for source_run in source_runs:
        run.reused_stage_directories[stage.name] = source_run.get_directory(stage.name)
        if run.is_current(stage):
            return True
    del run.reused_stage_directories[stage.name]
    return False
