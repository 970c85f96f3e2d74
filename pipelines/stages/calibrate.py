"""Select the filter's setting by its outcomes, and write everything that a robot needs to `filter/`."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import ceil

import torch

from latentcbf.config import OperatingPoint
from latentcbf.control.step import FilterStep
from latentcbf.filter import store_graphs
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.models.safety_model import SafetyModel
from latentcbf.training.calibration import ValueStatistics, compute_drift_errors, fit_monitors, increase_alarm_level
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.prevention import select_from_curves
from latentcbf.training.replay_sample import REPLAY_ROW_COUNTS, save_replay_sample
from latentcbf.training.threshold_search import (
    CLONE_STEERING,
    NO_STEERING,
    STOP_BASELINE,
    THRESHOLD_FRACTIONS,
    Candidate,
    EpisodeJob,
    EpisodeOutcome,
    OutcomeTally,
    ThresholdSearch,
    find_unvaried_dimensions,
    list_candidates,
    rank_action_dimensions,
)
from latentcbf.training.validation import check_critic
from pipelines.distributed.process_pool import open_worker_pool
from pipelines.engine.context import StageContext
from pipelines.errors import wrap_usage_errors
from pipelines.simulation.candidate_runner import CandidateRunner
from pipelines.simulation.steering_refinement import SteeringRefiner, load_refined_filter
from pipelines.stages.inputs import (
    EPISODE_SOURCES,
    NETWORK_STAGES,
    list_loaders,
    load_features,
    load_prevention_estimator,
    load_time_scale,
)

MONITOR_FIELDS = ("cameras", "drift", "ood_distance_threshold", "inputs")  # of `Thresholds`
CAMERA_EPISODE_COUNT = 400
STOP_THRESHOLD_FRACTIONS = (0.2, 0.45, 0.7, 0.9)  # of the median margin in safe episodes
STOP_EPISODE_FRACTION = 0.06  # of calibrate.episodes, for each of those thresholds
QUASI_STATIC_RATE_PENALTY = 0.35  # κ for a task in which holding position prevents every failure


def calibrate_in_closed_loop(context: StageContext) -> None:
    """Compare the candidate settings in the simulator."""
    run, config = context.run, context.config
    checkpoint, statistics, candidates = prepare_calibration(context, compares_dimensions=True)
    episode_count, uncalibrated_directory = config.calibrate.episodes, context.staging_directory / "uncalibrated"
    checkpoint.save(uncalibrated_directory)
    make_runner = partial(CandidateRunner, config, run.policy_source, uncalibrated_directory)
    validation_features: dict[Candidate, list[FeatureDataset]] = defaultdict(list)
    rate_penalty = config.filter.action_rate_penalty or 0.0
    with open_worker_pool(make_runner, 4 * episode_count, config, "calibration") as run_jobs:

        def run_with_penalty(jobs: list[EpisodeJob]) -> list[tuple[EpisodeOutcome, FeatureDataset | None]]:
            return run_jobs([job._replace(action_rate_penalty=rate_penalty) for job in jobs])

        def run_episodes(jobs: list[EpisodeJob]) -> list[EpisodeOutcome]:
            results = run_with_penalty(jobs)
            for job, (_, features) in zip(jobs, results, strict=True):
                validation_features[job.candidate] += [] if features is None else [features]
            return [outcome for outcome, _ in results]

        refiner, stop_tallies = None, {}
        if any(checkpoint.thresholds.steering_strengths):
            model, data = checkpoint.safety_model.world_model, load_features(run, "train", includes_filtered=False)
            refiner = SteeringRefiner(
                run_with_penalty,
                model,
                data,
                load_time_scale(run),
                config.steering,
                context.trainer,
                uncalibrated_directory,
            )
        search = ThresholdSearch(candidates, run_episodes, refiner)
        indices = search.get_episode_order(episode_count)[: ceil(STOP_EPISODE_FRACTION * episode_count)]
        for threshold in (fraction * statistics.median_safe_margin for fraction in STOP_THRESHOLD_FRACTIONS):
            jobs = [EpisodeJob(Candidate((), STOP_BASELINE, 0, threshold), index, "rehearsal") for index in indices]
            stop_tallies[threshold] = OutcomeTally(run_episodes(jobs))
        # An abrupt command can move objects that no camera shows. Where stopping is sufficient, none is needed.
        if config.filter.action_rate_penalty is None and any(
            not tally.failure_count for tally in stop_tallies.values()
        ):
            rate_penalty = QUASI_STATIC_RATE_PENALTY
        selected, curve = search.select_candidate(config.calibrate.risk, episode_count)
    for candidate, tally in search.search_tallies.items():
        run.logger.log_scalars("filter", candidate._asdict() | vars(tally.to_operating_point(candidate.threshold)))
    if selected.steering_round:
        checkpoint = load_refined_filter(uncalibrated_directory, selected.steering_round)

    # A filter leads the robot to other states than the unfiltered episodes show, so the alarm must cover those too.
    filtered_data, thresholds = FeatureDataset.concatenate(validation_features[selected]), checkpoint.thresholds
    assert thresholds.drift
    errors = compute_drift_errors(checkpoint.safety_model, filtered_data)
    thresholds = replace(
        thresholds,
        drift=increase_alarm_level(thresholds.drift, filtered_data, errors),
        stop_threshold=max(stop_tallies, key=lambda threshold: stop_tallies[threshold].score),
        curve_source="closed_loop",
    )
    filter_config = replace(checkpoint.config, action_rate_penalty=rate_penalty)
    save_filter(replace(checkpoint, thresholds=thresholds, config=filter_config), selected, curve, statistics, context)


def calibrate_in_imagination(context: StageContext) -> None:
    """Compare them in the second world model, from the training episodes' initial states. The others assess it."""
    config = context.config.calibrate
    checkpoint, statistics, candidates = prepare_calibration(context, compares_dimensions=False)
    estimator, is_training = load_prevention_estimator(context.run)
    episode_indices = (estimator.is_usable & is_training).nonzero()[:, 0]
    episode_indices = episode_indices[torch.randperm(len(episode_indices))[: config.episodes]]
    unvaried_dimensions, curves = find_unvaried_dimensions(statistics.data), {}
    candidates = [candidate._replace(uncorrected_dimensions=unvaried_dimensions) for candidate in candidates]
    if any(checkpoint.thresholds.steering_strengths):  # offsets alone leave the logged actions, so they are not tried
        variants = [
            candidates[len(THRESHOLD_FRACTIONS) // 2]._replace(steering_strengths=x)
            for x in (NO_STEERING, CLONE_STEERING)
        ]
        strengths = estimator.select_variant(checkpoint, variants, episode_indices).steering_strengths
        candidates = [candidate._replace(steering_strengths=strengths) for candidate in candidates]
    for _, (first, *others) in groupby(candidates, key=lambda candidate: candidate.family):
        thresholds = [candidate.threshold for candidate in (first, *others)]
        thresholds.append(thresholds[-1] + (thresholds[-1] - thresholds[-2]) * 0.4)  # the estimate is optimistic
        step = FilterStep.from_checkpoint(first.apply_to(checkpoint))
        curves[first] = estimator.estimate_curve(step, episode_indices, thresholds)
        for point in curves[first]:
            context.run.logger.log_scalars("filter", first._asdict() | vars(point))
    selected, curve = select_from_curves(curves, config.risk, statistics.compute_override_rate)
    stop_threshold = statistics.compute_stop_threshold(selected.hold_steps, config.risk)
    calibrated = replace(checkpoint.thresholds, stop_threshold=stop_threshold, curve_source="imagination")
    save_filter(replace(checkpoint, thresholds=calibrated), selected, curve, statistics, context)


def keep_initial_setting(context: StageContext) -> None:
    """Run no episodes: `adapt` keeps its initial filter's setting, and fits only the monitors. It has no curve."""
    initial, (checkpoint, statistics, _) = context.run.initial_checkpoint, prepare_calibration(context, False)
    assert initial
    monitors = {name: getattr(checkpoint.thresholds, name) for name in MONITOR_FIELDS}
    false_alarm_rate = statistics.compute_false_alarm_rate(initial.thresholds.value_threshold)
    thresholds = replace(initial.thresholds, **monitors, false_alarm_rate=false_alarm_rate, curve=(), curve_source=None)
    given = {name: getattr(context.config.filter, name) for name in ("decay", "action_rate_penalty")}
    filter_config = replace(initial.config, **{name: value for name, value in given.items() if value is not None})
    write_filter_directory(replace(checkpoint, thresholds=thresholds, config=filter_config), context)


def prepare_calibration(
    context: StageContext, compares_dimensions: bool
) -> tuple[FilterCheckpoint, ValueStatistics, list[Candidate]]:
    """Return the filter with its monitors fitted, its values on held-out episodes, and the settings to compare."""
    run, config, time_scale = context.run, context.config, load_time_scale(context.run)
    directories = {name: run.get_directory(name) for name in NETWORK_STAGES if name in run.stages}
    safety_model = SafetyModel.load(
        {name: path for name, path in directories.items() if (path / "config.json").exists()}
    )
    statistics = ValueStatistics(safety_model, load_features(run, "held_out"))
    if config.calibrate.check:
        check_critic(statistics.values)
    loaders = list_loaders(run, "held_out", EPISODE_SOURCES)
    loaders += list_loaders(run, "train")[: max(CAMERA_EPISODE_COUNT - len(loaders), 0)]
    episodes = (load() for load in loaders[:: ceil(len(loaders) / CAMERA_EPISODE_COUNT)])
    initial_thresholds = run.initial_checkpoint.thresholds if run.initial_checkpoint else None
    thresholds = fit_monitors(safety_model, statistics, episodes, time_scale, config.calibrate.risk, initial_thresholds)
    if safety_model.steering and config.filter.steering:
        thresholds = replace(thresholds, steering_strengths=CLONE_STEERING)
    rate_penalty = config.filter.action_rate_penalty or 0.0
    filter_config = replace(config.filter, decay=time_scale.decay, action_rate_penalty=rate_penalty)
    checkpoint = FilterCheckpoint(safety_model, thresholds, filter_config, config.lookahead)
    with wrap_usage_errors():
        FilterStep.from_checkpoint(checkpoint)  # validates the settings against the networks, before a worker starts
    dimensions = rank_action_dimensions(safety_model, statistics.data, time_scale, config.filter.locked)
    candidates = list_candidates(
        dimensions if compares_dimensions else [],
        statistics.compute_threshold_range(),
        time_scale,
        config.calibrate.lead_time_steps,
        config.filter.decay,
    )
    # Few episodes cannot distinguish many settings. The first candidates are the most cautious.
    return checkpoint, statistics, candidates[: max(config.calibrate.episodes, len(THRESHOLD_FRACTIONS))]


def save_filter(
    checkpoint: FilterCheckpoint,
    selected: Candidate,
    curve: tuple[OperatingPoint, ...],
    statistics: ValueStatistics,
    context: StageContext,
) -> None:
    """Write `checkpoint` with the `selected` setting and its calibration `curve`."""
    false_alarm_rate = statistics.compute_false_alarm_rate(selected.threshold)
    thresholds = replace(checkpoint.thresholds, curve=curve, false_alarm_rate=false_alarm_rate)
    write_filter_directory(selected.apply_to(replace(checkpoint, thresholds=thresholds)), context)


def write_filter_directory(checkpoint: FilterCheckpoint, context: StageContext) -> None:
    """Write `checkpoint`, its graphs, and the sample of its episodes that `adapt` replays."""
    checkpoint.save(context.output_directory)
    for split in REPLAY_ROW_COUNTS:
        save_replay_sample(load_features(context.run, split), context.output_directory, split)
    store_graphs(context.output_directory)
