"""`latentcbf sweep`: a whole run for each seed, in parallel."""

from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.errors import TrainingValidationError
from pipelines.commands.invocation import Invocation
from pipelines.commands.run import update_stages
from pipelines.config.schema import Config
from pipelines.distributed.process_pool import parallel_map
from pipelines.errors import UsageError
from pipelines.evaluation.assessment import assess_metrics, assess_stopped_run, format_assessment
from pipelines.evaluation.results import load_metrics
from pipelines.report.tables import format_metrics_table
from pipelines.stages.registry import create_run


def run_sweep(invocation: Invocation) -> None:
    """Run each of `sweep.seeds` in `seed-<n>/`, and print its results. It fails if any filter is not deployable."""
    config, sweep_directory = invocation.config, invocation.run_directory
    if ImportedEpisodeStore.find_in(sweep_directory):
        raise UsageError("sweep collects episodes for each seed, so run_dir must have no imported episodes")
    seeds, rejected_seeds = [*dict.fromkeys(config.sweep.seeds)], []
    make_worker = partial(create_seed_runner, config, sweep_directory)
    results = parallel_map(make_worker, seeds, config, "seeds", min_jobs_per_process=1)
    for seed, (directory, error_message) in zip(seeds, results, strict=True):
        print(f"\n{directory}")
        if error_message is None:
            metrics = load_metrics(directory / "evaluation")
            print(format_metrics_table(metrics))
            assessment = assess_metrics(metrics)
        else:
            assessment = assess_stopped_run(error_message)
        print(format_assessment(assessment), flush=True)
        if error_message is not None or (config.calibrate.check and not assessment.deployable):
            rejected_seeds.append(seed)
    if rejected_seeds:
        raise UsageError(
            f"the filter is not deployable for the seeds {rejected_seeds}: see their reports in {sweep_directory}"
        )


def create_seed_runner(config: Config, sweep_directory: Path) -> Callable[[int], tuple[Path, str | None]]:
    """Return a function from a seed to its run directory, and to the error message if a check stopped its run."""

    def run_seed(seed: int) -> tuple[Path, str | None]:
        trainer = replace(config.trainer, devices=1, num_nodes=1)
        seed_config = replace(config, seed=seed, workers=1, parallel="local", trainer=trainer)
        (directory := sweep_directory / f"seed-{seed}").mkdir(parents=True, exist_ok=True)
        with (directory / "output.txt").open("a", encoding="utf-8") as log, redirect_stdout(log), redirect_stderr(log):
            try:
                with update_stages(create_run(seed_config, directory)):
                    return directory, None
            except TrainingValidationError as error:
                return directory, str(error)

    return run_seed
