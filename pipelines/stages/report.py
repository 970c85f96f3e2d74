"""Write `report/report.json` and `report/index.html`."""

import pkgutil
from dataclasses import replace
from typing import Any

from PIL import Image

from latentcbf.audit import AuditResult, audit_episodes
from latentcbf.models.checkpoint import FilterCheckpoint
from pipelines.engine.context import StageContext
from pipelines.evaluation.assessment import assess_metrics
from pipelines.evaluation.ground_truth import compute_learned_value
from pipelines.evaluation.results import EpisodeResult, load_audit_decisions, load_episode_results, load_metrics
from pipelines.evaluation.runner import get_stop_threshold
from pipelines.report import charts
from pipelines.report.curve import plot_calibration_curve
from pipelines.report.explorer.payload import build_explorer, record_videos, select_video_indices
from pipelines.report.explorer.recorded import build_audit_explorer
from pipelines.report.explorer.timeline import Timeline, convert_episode_result
from pipelines.report.page import write_report
from pipelines.report.tables import build_audit_rows
from pipelines.report.video_encoding import encode_video
from pipelines.report.videos import render_predictions, render_videos, replay_episode
from pipelines.simulation.environment import create_environment
from pipelines.simulation.rollout import derive_episode_seed
from pipelines.stages.inputs import list_loaders


def report_closed_loop(context: StageContext) -> None:
    """Report an evaluation in the simulator. It renders episodes that fail unfiltered, if there are any."""
    run, task, evaluation_directory = context.run, context.config.task, context.run.get_directory("evaluation")
    metrics, env, checkpoint = load_metrics(evaluation_directory), create_environment(task), run.load_filter()
    results = load_episode_results(evaluation_directory, [*metrics["filters"]], metrics["evaluate"]["episodes"])
    ground_truth = task.ground_truth and pkgutil.resolve_name(task.ground_truth)()

    order = sorted(range(len(results["none"])), key=lambda index: results["none"][index].outcome != "fail")
    seeds = {index: derive_episode_seed("evaluate", metrics["evaluate"]["seed"], index) for index in order}
    trace_axes = getattr(env.unwrapped, "trace_axes", ("step", "margin"))
    unfiltered_episode = replay_episode(env, checkpoint.spec, results["none"][order[0]], seeds[order[0]])
    figures = {
        "trajectories": charts.plot_trajectories(results, trace_axes, ground_truth),
        "predictions": render_predictions(checkpoint.safety_model.world_model, unfiltered_episode),
    }
    if ground_truth:
        slices = ground_truth.slices().items()
        values = {title: compute_learned_value(env, checkpoint.safety_model, states) for title, states in slices}
        figures["safe_set"] = charts.plot_safe_sets(ground_truth, values)
    if metrics["thresholds"].get("curve"):
        figures["curve"] = plot_calibration_curve(metrics)

    rendered_seeds = {index: seeds[index] for index in order[: context.config.report.videos]}
    episodes, assessment = build_timelines(context, checkpoint, results, rendered_seeds), assess_metrics(metrics)
    delay = metrics["evaluate"].get("delay")
    explorer = build_explorer(
        episodes,
        select_video_indices(episodes, context.config.report.video_megabytes) | rendered_seeds.keys(),
        spec=checkpoint.spec,
        control_rate=env.metadata.get("render_fps"),
        initial_filter=assessment.recommended_filter,
        delay=(checkpoint.config.delay or 0) if delay is None else delay,
    )
    content = {"explorer": explorer, "figures": figures, "decay": checkpoint.config.decay}
    write_report(context.output_directory, "report.html", assessment, metrics, **content)
    for name, figure in figures.items():
        run.logger.log_frames(name, [figure])


def build_timelines(
    context: StageContext,
    checkpoint: FilterCheckpoint,
    results: dict[str, list[EpisodeResult]],
    rendered_seeds: dict[int, int],
) -> list[dict[str, Timeline]]:
    """Return each episode's timelines. The episodes in `rendered_seeds` are replayed for the simulator's own view."""
    episodes, stop_threshold = [], get_stop_threshold(checkpoint.thresholds)
    for index in range(len(results["none"])):
        episode = {name: results[name][index] for name in results}
        timelines = {name: convert_episode_result(result, name, stop_threshold) for name, result in episode.items()}
        if index in rendered_seeds:
            videos = render_videos(context.config.task, checkpoint.spec, episode, rendered_seeds[index])
            for name, frames in videos.items():
                timelines[name] = replace(timelines[name], video=encode_video(frames))
                context.run.logger.log_frames(f"video_{index}_{name}", [*map(Image.fromarray, frames)])
        episodes.append(timelines)
    return episodes


def report_logs(context: StageContext) -> None:
    """Report an evaluation on logs."""
    run, megabytes, videos = context.run, context.config.report.video_megabytes, list[bytes]()
    metrics, checkpoint = load_metrics(run.get_directory("evaluation")), run.load_filter()
    loaders, tables = list_loaders(run, "test"), load_audit_decisions(run.get_directory("evaluation"))
    episodes = record_videos((load() for load in loaders), videos, megabytes)
    if tables is None:
        results = audit_episodes(checkpoint, episodes)
    else:
        results = [AuditResult(x.name, x.labelled, x.failure, table) for x, table in zip(episodes, tables, strict=True)]
    index = next((index for index, result in enumerate(results) if result.failure.any()), 0)
    figures = {"predictions": render_predictions(checkpoint.safety_model.world_model, loaders[index]())}
    if metrics["thresholds"].get("curve"):
        figures["curve"] = plot_calibration_curve(metrics)
    content: dict[str, Any] = {
        "rows": build_audit_rows(metrics["audit"]),
        "explorer": build_audit_explorer(checkpoint, results, videos, megabytes),
        "figures": figures,
        "decay": checkpoint.config.decay,
    }
    write_report(context.output_directory, "offline.html", assess_metrics(metrics), metrics, **content)
