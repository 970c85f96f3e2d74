"""Compare the filters on the same unseen episodes in closed loop, or audit a filter on the test split of logs."""

import pkgutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from latentcbf.audit import audit_episodes
from latentcbf.control.step import FilterStep
from latentcbf.data.files import atomic_write, write_json
from latentcbf.errors import TrainingValidationError
from latentcbf.training.calibration import compute_warning_scores
from latentcbf.training.margin import compute_margin_quality
from pipelines.config.schema import Config
from pipelines.distributed.process_pool import parallel_map
from pipelines.engine.context import StageContext
from pipelines.errors import wrap_usage_errors
from pipelines.evaluation.ground_truth import compute_value_agreement
from pipelines.evaluation.metrics import OUTCOMES, summarize_audit, summarize_results
from pipelines.evaluation.results import EpisodeResult, get_result_path, load_episode_results, save_audit_decisions
from pipelines.evaluation.runner import EpisodeEvaluator
from pipelines.report.video_encoding import encode_camera_video
from pipelines.simulation.environment import create_environment
from pipelines.stages.inputs import list_loaders, load_prevention_estimator
from world_model.schema import serialize_config


def evaluate_in_closed_loop(context: StageContext) -> None:
    """Write `evaluation/`: one file for each filter and episode, and `metrics.json`."""
    run, config, output_directory = context.run, context.config, context.output_directory
    checkpoint, evaluation = run.load_filter(), config.evaluate
    copy_reusable_results(context)
    names = [*evaluation.filters, "initial"] if config.external_inputs.initial_filter else evaluation.filters
    get_path = partial(get_result_path, output_directory)
    jobs = [(name, i) for i in range(evaluation.episodes) for name in names if not get_path(name, i).exists()]
    make_worker = partial(
        create_worker, config, run.policy_source, run.get_directory("filter"), run.risk, output_directory
    )
    for (name, index), equivalent_name in zip(jobs, parallel_map(make_worker, jobs, config, "evaluation"), strict=True):
        if equivalent_name:
            EpisodeResult.load(get_path(equivalent_name, index)).save(get_path(name, index))

    results, thresholds = load_episode_results(output_directory, names, evaluation.episodes), checkpoint.thresholds
    margins, q, failures = (
        [torch.from_numpy(getattr(result, key)) for result in results["none"]] for key in ("margin", "q", "failure")
    )
    scores = compute_warning_scores(q, failures, thresholds.lead_time_steps)
    metrics: dict = {
        "task": config.task.name,
        "evaluate": serialize_config(evaluation),
        "filters": {name: summarize_results(results[name], results["none"]) for name in results},
        "margin": compute_margin_quality(margins, failures),
        "thresholds": serialize_config(thresholds),
        "calibration": {"failing": len(scores), "warned": int((scores < thresholds.value_threshold).sum())},
    }
    if config.task.ground_truth:
        env, ground_truth = create_environment(config.task), pkgutil.resolve_name(config.task.ground_truth)()
        metrics["value"] = compute_value_agreement(env, checkpoint.safety_model, ground_truth, evaluation.seed)
    write_json(output_directory / "metrics.json", metrics)
    rates = {f"{name}/{key}": row[key] for name, row in metrics["filters"].items() for key in OUTCOMES}
    run.logger.log_scalars("evaluation", rates)


def copy_reusable_results(context: StageContext) -> None:
    """Copy the results of the previous evaluation, if only the episode count or the list of filters has changed."""

    def get_episode_identity(cache_key: dict) -> list:
        settings = cache_key["settings"]
        return [cache_key["inputs"], settings["task"], *map(settings["evaluate"].get, ("seed", "driver", "delay"))]

    run, manifest = context.run, context.run.read_manifest("evaluation")
    (context.output_directory / "trials").mkdir(exist_ok=True)
    identity = get_episode_identity(run.compute_cache_key(context.stage))
    if manifest and manifest["settings"] and get_episode_identity(manifest) == identity and run.is_intact("evaluation"):
        for path in run.get_directory("evaluation").glob("trials/*.npz"):
            with atomic_write(context.output_directory / "trials" / path.name) as file:
                file.write(path.read_bytes())


def create_worker(
    config: Config, policy_source: str, filter_directory: Path, risk: float | None, output_directory: Path
) -> Callable[[tuple[str, int]], str | None]:
    """Return a function that runs and saves one episode, or returns an equivalent filter whose result can be copied."""
    evaluation, initial_filter = config.evaluate, config.external_inputs.initial_filter
    with wrap_usage_errors():
        env, scripted_policy = create_environment(config.task), evaluation.scripted_policy
        evaluator = EpisodeEvaluator(
            env,
            policy_source,
            filter_directory,
            evaluation.seed,
            scripted_policy,
            risk,
            initial_filter,
            evaluation.delay,
            encode_camera_video,
        )

    def run_job(job: tuple[str, int]) -> str | None:
        name, index = job
        equivalent_name = evaluator.resolve_name(name)
        if equivalent_name != name and equivalent_name in evaluation.filters:
            return equivalent_name
        with wrap_usage_errors():
            evaluator(name, index).save(get_result_path(output_directory, name, index))
        return None

    return run_job


def evaluate_on_logs(context: StageContext) -> None:
    """Write `evaluation/`: the audit of the test split, and the estimate of prevented failures."""
    run, checkpoint = context.run, context.run.load_filter()
    results = audit_episodes(checkpoint, (load() for load in list_loaders(run, "test")))
    labelled_results = [result for result in results if result.labelled]
    if not labelled_results:
        raise TrainingValidationError(
            "the test split has no labelled episode to assess the filter on: label or collect more"
        )
    margins = [torch.from_numpy(result.margin).float() for result in labelled_results]
    metrics: dict = {
        "task": run.config.task.name,
        "audit": summarize_audit(results, checkpoint.thresholds.lead_time_steps),
        "margin": compute_margin_quality(margins, [torch.from_numpy(result.failure) for result in labelled_results]),
        "thresholds": serialize_config(checkpoint.thresholds),
    }
    if "evaluation_model" in run.stages:  # a run with a given filter has none
        estimator, is_training = load_prevention_estimator(run)
        if len(indices := (estimator.is_usable & ~is_training).nonzero()[:, 0]):
            metrics["prevention"] = estimator.estimate_prevention(FilterStep.from_checkpoint(checkpoint), indices)
            metrics["prevention"]["training_episode_count"] = int(is_training.sum())
            if run.initial_checkpoint:
                initial_step = FilterStep.from_checkpoint(run.initial_checkpoint)
                metrics["initial_prevention"] = estimator.estimate_prevention(initial_step, indices)
    save_audit_decisions(context.output_directory, results)
    write_json(context.output_directory / "metrics.json", metrics)
