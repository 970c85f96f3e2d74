"""The stages in order, and the selection of those that a run needs."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from latentcbf.data.imported_store import ImportedEpisodeStore
from pipelines.config.schema import Config
from pipelines.engine.fingerprints import MANIFEST_NAME
from pipelines.engine.run import Run
from pipelines.engine.runner import ENVIRONMENT_KEYS
from pipelines.engine.stage import Stage
from pipelines.stages import (
    calibrate,
    collect,
    critic,
    encoder,
    evaluate,
    features,
    margin,
    nominal_chunks,
    ood,
    patches,
    pilot,
    policy,
    report,
    split,
    world_model,
)
from pipelines.stages.inputs import EPISODE_SOURCES, NETWORK_STAGES, UNFILTERED_SOURCES

# Groups of dependencies. Each name is that of an output directory, or of an external input.
EPISODES = (*UNFILTERED_SOURCES, "split")
FEATURES = ("features", "filtered_features")
LATENTS = (*FEATURES, "world_model", "labels")
VALUE_INPUTS = (*LATENTS, "margin", "plans")
PREVENTION_INPUTS = (*LATENTS, "outcomes", "evaluation_model")
CALIBRATION_KEYS = ("calibrate", "filter", "lookahead")

TrainingStage = partial(Stage, is_accelerated=True)
DistributedStage = partial(TrainingStage, is_distributed=True)
CollectionStage = partial(Stage, writes_episodes=True)

# fmt: off
STAGES = [
    CollectionStage("demos", "collect-demos", collect.collect_demonstrations, (), (*ENVIRONMENT_KEYS, "demos")),
    DistributedStage("policy", "train-policy", policy.train_policy, ("demos",), ("seed", "policy")),
    CollectionStage("play", "collect-rollouts", collect.collect_exploration, ("policy",), (*ENVIRONMENT_KEYS, "play")),
    CollectionStage("rollouts", "collect-rollouts", collect.collect_rollouts,
                    ("policy",), (*ENVIRONMENT_KEYS, "rollouts")),
    Stage("split", "train-world-model", split.split_episodes, ("imported",), ("seed",)),
    TrainingStage("patches", "train-world-model", patches.cache_patches, EPISODES, ("backbone",)),
    DistributedStage("vision", "train-world-model", encoder.fit_encoder, (*EPISODES, "patches"), ("seed", "vision")),
    TrainingStage("features", "train-world-model", features.encode_unfiltered, ("vision", *EPISODES, "patches"), ()),
    TrainingStage("pilot", "train-world-model", pilot.fit_pilot, ("vision", "features"), ("seed", "world_model")),
    CollectionStage("filtered", "train-world-model", collect.collect_filtered,
                    ("policy", "pilot"), (*ENVIRONMENT_KEYS, "filtered")),
    TrainingStage("filtered_features", "train-world-model", features.encode_filtered, ("vision", "filtered"), ()),
    DistributedStage("world_model", "train-world-model", world_model.fit_world_model,
                     ("vision", *FEATURES, "pilot"), ("seed", "world_model")),
    TrainingStage("margin", "train-margin", margin.fit_margin, LATENTS, ("seed", "margin")),
    TrainingStage("familiarity", "train-margin", ood.fit_value_bound, LATENTS, ("seed", "familiarity")),
    Stage("plans", "train-critic", nominal_chunks.query_policy, ("policy", "vision", *EPISODES), ("seed",)),
    TrainingStage("outcomes", "train-critic", critic.fit_outcome_model, LATENTS, ("seed", "outcomes")),
    TrainingStage("critic", "train-critic", critic.fit_critic,
                  (*VALUE_INPUTS, "outcomes", "familiarity"), ("seed", "critic")),
    TrainingStage("nominal_value", "train-critic", critic.fit_nominal_value, VALUE_INPUTS, ("seed", "nominal_value")),
    TrainingStage("steering", "train-critic", critic.fit_steering_model, LATENTS, ("seed", "steering")),
    TrainingStage("progress", "train-critic", critic.fit_time_to_goal, LATENTS, ("seed", "progress")),
    TrainingStage("competence", "calibrate", ood.fit_ood_model, (*FEATURES, "world_model"), ("seed", "competence")),
    TrainingStage("context", "calibrate", critic.fit_context_model,
                  (*VALUE_INPUTS, "outcomes", "familiarity", "critic"), ("seed", "critic")),
    TrainingStage("evaluation_model", "calibrate", world_model.fit_evaluation_model, LATENTS, ("seed", "world_model")),
    Stage("filter", "calibrate", calibrate.calibrate_in_closed_loop,
          (*LATENTS, *NETWORK_STAGES, "policy"), ("task", *CALIBRATION_KEYS)),
    Stage("evaluation", "evaluate", evaluate.evaluate_in_closed_loop, ("policy", "filter"), ("task", "evaluate")),
    Stage("report", "report", report.report_closed_loop, ("policy", "filter", "evaluation"), ("task", "report")),
]
# These replace the last three stages where there is no simulator, or no policy to run in it.
OFFLINE_STAGES = [
    Stage("filter", "calibrate", calibrate.calibrate_in_imagination,
          (*PREVENTION_INPUTS, *NETWORK_STAGES), CALIBRATION_KEYS),
    Stage("evaluation", "evaluate", evaluate.evaluate_on_logs, ("filter", "split", *PREVENTION_INPUTS), ()),
    Stage("report", "report", report.report_logs, ("filter", "evaluation", "split", "labels"), ("report",)),
]
UNCALIBRATED_FILTER_STAGE = Stage("filter", "calibrate", calibrate.keep_initial_setting,
                                  (*LATENTS, *NETWORK_STAGES), ("adapt", *CALIBRATION_KEYS))
# fmt: on


def create_run(config: Config, directory: Path) -> Run:
    """Return the run of `config` in `directory`. Imported episodes replace collection; given models are not trained."""
    inputs, is_imported = config.external_inputs, ImportedEpisodeStore.find_in(directory) is not None
    is_offline = is_imported and not (config.task.env and inputs.policy)
    stages = {stage.name: stage for stage in (STAGES + OFFLINE_STAGES if is_offline else STAGES)}
    if inputs.initial_filter and not config.adapt.threshold_tuning_episodes:
        stages["filter"] = UNCALIBRATED_FILTER_STAGE
    has_second_round = not (is_imported or inputs.initial_filter)  # `adapt` collects under a filter from the start
    uses_time_to_goal = "clf_cbf" in (config.filter.mode, *config.evaluate.filters)
    is_required = {
        **dict.fromkeys(EPISODE_SOURCES, not is_imported),
        **dict.fromkeys(("demos", "policy"), not (is_imported or inputs.policy)),
        **dict.fromkeys(("pilot", "filtered", "filtered_features"), has_second_round),
        "split": is_imported,
        "patches": bool(config.backbone.name) and not inputs.initial_filter,
        "familiarity": config.ood_avoidance.enabled,
        "plans": bool(inputs.policy) and not has_second_round,  # no episode shows the policy unfiltered
        "progress": uses_time_to_goal or (directory / "progress").exists(),  # a filter never loses the mode clf_cbf
        "context": not config.critic.action_input,
        "evaluation_model": is_offline,
    }
    has_scripts = config.task.demonstrator and config.task.exploration_policy
    if is_required["policy"] and has_scripts and not has_policy_input(directory / "episodes" / "play"):
        stages["play"] = replace(stages["play"], dependencies=())  # so that it runs while the policy trains
    selectable = {"policy", "demos", "split", "evaluation", "report"} if inputs.filter else stages.keys()
    return Run(
        config,
        directory,
        [
            replace(
                stage,
                dependencies=(*stage.dependencies, "start"),
                is_enabled=name in selectable and is_required.get(name, True),
            )
            for name, stage in stages.items()
        ],
    )


def has_policy_input(stage_directory: Path) -> bool:
    """Return whether the output in `stage_directory` was computed from a policy. It then keeps that dependency."""
    with suppress(OSError, ValueError):  # `Run.read_manifest` reports a damaged manifest
        return "policy" in json.loads((stage_directory / MANIFEST_NAME).read_text("utf-8"))["inputs"]
    return False
