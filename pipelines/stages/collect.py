"""Record demonstrations, exploration episodes, and rollouts of the policy with and without a filter."""

import json
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from latentcbf import FilteredPolicy, SafetyFilter
from latentcbf.data.store import EpisodeStore
from latentcbf.training.threshold_search import Candidate
from pipelines.config.schema import CollectionConfig, Config
from pipelines.distributed.process_pool import parallel_map
from pipelines.engine.context import StageContext
from pipelines.engine.fingerprints import compute_digest
from pipelines.errors import UsageError, wrap_usage_errors
from pipelines.simulation.candidate_runner import CandidateRunner
from pipelines.simulation.environment import build_robot_spec, create_environment
from pipelines.simulation.exploration import PerturbedPolicy, PolicyProfile
from pipelines.simulation.rollout import ScriptedPolicy, derive_episode_seed, run_episode
from policies import load_policy

Recorder = Callable[[int], None]  # records and stores the episode with that index


def collect_demonstrations(context: StageContext) -> None:
    """Write `episodes/demos/`, with `task.demonstrator`."""
    task = context.config.task
    create_environment(task)  # a missing simulator is reported before a missing demonstrator
    if task.demonstrator is None:
        raise UsageError(f"the task {task.name} has no demonstrator to train a policy on: give policy=")
    collect_unfiltered(context, context.config.demos, task.demonstrator)


def collect_exploration(context: StageContext) -> None:
    """Write `episodes/play/`, with `task.player` or else with a perturbation of the policy."""
    scripted_policy = None if context.run.initial_checkpoint else context.config.task.exploration_policy
    collect_unfiltered(context, context.config.exploration, scripted_policy)


def collect_rollouts(context: StageContext) -> None:
    """Write `episodes/rollouts/`, with the policy."""
    collect_unfiltered(context, context.config.rollouts, None)


def collect_filtered(context: StageContext) -> None:
    """Write `episodes/filtered/`: the policy under the pilot filter, at a random candidate setting in each episode."""
    run = context.run
    make_recorder = partial(create_filtered_recorder, run.config, run.policy_source, run.get_directory("pilot"))
    record_missing_episodes(context, run.config.filtered, make_recorder)


def collect_unfiltered(context: StageContext, collection: CollectionConfig, scripted_policy: str | None) -> None:
    """Record `collection` with the function at the dotted path `scripted_policy`, or else with the run's policy."""
    policy_source = context.run.policy_source if "policy" in context.stage.dependencies else None
    arguments = context.config, collection, scripted_policy, policy_source, context.stage.name
    record_missing_episodes(context, collection, partial(create_recorder, *arguments))


def record_missing_episodes(
    context: StageContext, collection: CollectionConfig, make_recorder: Callable[[EpisodeStore], Recorder]
) -> None:
    """Record the episodes of `collection` that the stage's store does not have yet, in parallel."""
    store = open_store(context)
    missing_indices = [index for index in range(collection.episodes) if not store.get_path(index).exists()]
    # The filter of `adapt` carries its evidence of the shift from one episode to the next, so one process runs them.
    config = replace(context.config, workers=1, parallel="local") if context.run.initial_checkpoint else context.config
    parallel_map(partial(make_recorder, store), missing_indices, config, context.stage.name)


def create_recorder(
    config: Config,
    collection: CollectionConfig,
    scripted_policy: str | None,
    policy_source: str | None,
    stream: str,
    store: EpisodeStore,
) -> Recorder:
    """`adapt` runs only the unperturbed policy, under its initial filter with every monitor."""
    with wrap_usage_errors():
        env, nominal_policy = create_environment(config.task), load_policy(policy_source) if policy_source else None
    initial_filter, max_steps, profile = config.external_inputs.initial_filter, collection.max_episode_steps, None
    safety_filter = SafetyFilter.load(initial_filter, drift="lasting", device="cpu") if initial_filter else None
    if stream == "play" and not (safety_filter or (scripted_policy and max_steps)):
        # A stage that does not wait for the policy measures the demonstrator, which the policy imitates.
        probe_policy = nominal_policy if policy_source else pkgutil.resolve_name(str(config.task.demonstrator))
        profile = PolicyProfile.from_policy(env, store.spec, probe_policy, config.seed, max_steps)
        max_steps = profile.step_limit

    def record_episode(index: int) -> None:
        seed = derive_episode_seed(stream, config.seed, index // collection.episodes_per_seed)
        policy: Any = nominal_policy
        if scripted_policy:
            policy = ScriptedPolicy(pkgutil.resolve_name(scripted_policy), env, seed, index)
        elif profile:
            policy = PerturbedPolicy(nominal_policy, store.spec, profile, seed + index)
        if safety_filter:
            policy = FilteredPolicy(policy, safety_filter, lookahead=False)
        run_episode(env, store.spec, policy, seed, collection.options, max_steps).episode.save(store.get_path(index))

    return record_episode


def create_filtered_recorder(
    config: Config, policy_source: str, pilot_directory: Path, store: EpisodeStore
) -> Recorder:
    """Return the recorder of the second round."""
    runner, collection = CandidateRunner(config, policy_source, pilot_directory), config.filtered
    candidates = [Candidate(*fields) for fields in json.loads((pilot_directory / "candidates.json").read_text("utf-8"))]
    profile = PolicyProfile.from_policy(
        runner.env, store.spec, runner.policy, config.seed, collection.max_episode_steps
    )

    def record_episode(index: int) -> None:
        seed = derive_episode_seed("filtered", config.seed, index // collection.episodes_per_seed)
        policy = runner.make_policy(candidates[(seed + index) % len(candidates)])
        rollout = run_episode(runner.env, store.spec, policy, seed, collection.options, profile.step_limit)
        rollout.episode.save(store.get_path(index))

    return record_episode


def open_store(context: StageContext) -> EpisodeStore:
    """Return the store for the stage's cache key. A store for another key is renamed, and is restored with that key."""
    name, directory = context.stage.name, context.output_directory
    cache_key = context.run.compute_cache_key(context.stage)
    del cache_key["settings"][name]["episodes"]  # a higher count only adds episodes
    digest = compute_digest(cache_key)
    if (directory / "store.json").exists() and (stored_digest := EpisodeStore(directory).header["recipe"]) != digest:
        archive_paths = (directory.with_name(f"{directory.name}.{stored_digest}" + "+" * n) for n in count())
        archive_path = directory.rename(next(path for path in archive_paths if not path.exists()))
        print(f"{name}: the settings or the policy changed; the earlier episodes are kept in {archive_path}")
    if not directory.exists() and (archive_path := directory.with_name(f"{directory.name}.{digest}")).exists():
        archive_path.rename(directory)
    if (directory / "store.json").exists():
        return EpisodeStore(directory)
    if any(directory.glob("[!.]*")):
        raise UsageError(f"{directory} is not an episode store: move it, or give another run_dir")
    spec = build_robot_spec(create_environment(context.config.task), context.config.robot)
    return EpisodeStore.create(directory, spec, recipe=digest)
