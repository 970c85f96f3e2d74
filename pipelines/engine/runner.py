"""Run a stage that is out of date, and publish its output atomically.

A stage writes to its staging directory, where it can resume, and its output is then renamed into the run directory.
Episodes are written in place, one file at a time.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from latentcbf.data.files import write_json
from latentcbf.data.onset.updater import LabelEstimator, describe_estimates
from pipelines.config.schema import Config
from pipelines.distributed.devices import configure_allocator
from pipelines.distributed.launcher import broadcast_object, launch_process_group
from pipelines.engine.context import StageContext, get_staging_directory
from pipelines.engine.fingerprints import MANIFEST_NAME, compute_digest, compute_fingerprint
from pipelines.engine.logger import MetricsLogger
from pipelines.engine.run import Run
from pipelines.engine.stage import Stage
from pipelines.errors import UsageError
from world_model.schema import serialize_config

MANIFEST_FORMAT = 4
ENVIRONMENT_KEYS = ("task", "robot", "seed")  # a command may give these although only earlier stages read them


class StageRequest(NamedTuple):
    """What another process requires to run a stage: a rank of a distributed stage, or the background process."""

    config: Config
    run_directory: Path
    stages: list[Stage]
    reused_stage_directories: dict[str, Path]
    stage_name: str

    @classmethod
    def from_run(cls, run: Run, stage: Stage) -> "StageRequest":
        """Return the request for `stage` of `run`."""
        return cls(run.config, run.directory, [*run.all_stages.values()], run.reused_stage_directories, stage.name)

    def create_run(self) -> Run:
        """Return a copy of the sender's run, without its lock."""
        run = Run(self.config, self.run_directory, self.stages)
        run.reused_stage_directories = self.reused_stage_directories
        return run


@contextmanager
def open_run(run: Run) -> Iterator[None]:
    """Lock `run`, update its model-labelled episodes, and start the other ranks for the duration of the block."""
    with run.acquire_lock(), launch_process_group(run.config.trainer, run.directory, execute_worker_stage):
        if (store := run.imported_store) and LabelEstimator().update_store(store, run.config.label.recovery):
            vars(run).pop("external_fingerprints", None)
            print(describe_estimates(store) or "No episode is model-labelled.", flush=True)
        yield


def run_stage_if_stale(run: Run, stage: Stage) -> None:
    """Run `stage` and publish its output, unless it is up to date."""
    _check_dependencies(run, stage)
    if run.is_current(stage):
        print(f"{stage.name}: up to date", flush=True)
        return
    cache_key, start_time = run.compute_cache_key(stage), time.monotonic()
    previous_settings = (run.read_manifest(stage.name) or {}).get("settings", {})
    if changes := [*describe_changes(previous_settings, cache_key["settings"])]:
        print(f"{stage.name}: changed {', '.join(changes)}", flush=True)
    if stage.writes_episodes:
        output_directory = run.get_directory(stage.name)
    else:
        output_directory = _prepare_staging_directory(run, stage, compute_digest(cache_key))
    if stage.is_distributed and run.config.trainer.rank_count > 1:
        broadcast_object(StageRequest.from_run(run, stage))
    execute_stage(StageContext(run, stage, output_directory))

    seconds = round(time.monotonic() - start_time, 1)
    recorded_keys = {key for other_stage in run.all_stages.values() for key in other_stage.settings}
    settings = {key: value for key, value in serialize_config(run.config).items() if key in recorded_keys}
    _publish_output(run, stage, output_directory, cache_key | {"seconds": seconds, "config": settings})
    print(f"{stage.name}: done in {seconds:.0f} s", flush=True)


def describe_changes(previous: Any, current: Any, key: str = "") -> Iterator[str]:
    """Yield a description of each value that differs between two nested dicts of settings, and that both have."""
    if isinstance(previous, dict) and isinstance(current, dict):
        for name in filter(previous.__contains__, current):
            yield from describe_changes(previous[name], current[name], f"{key}.{name}".lstrip("."))
    elif previous != current:
        yield f"{key} from {previous} to {current}"


def publish_placeholder(run: Run, stage: Stage, write_output: Callable[[Path], None]) -> None:
    """Replace the output of `stage` with what `write_output` writes. The stage remains out of date."""
    output_directory = _prepare_staging_directory(run, stage, "placeholder")
    write_output(output_directory)
    _publish_output(run, stage, output_directory, {"settings": {}, "inputs": {}})


def execute_stage(context: StageContext) -> None:
    """Call the stage's function, with its seed."""
    torch.manual_seed(context.seed)
    configure_allocator()
    if context.device.type == "cuda":
        torch.cuda.set_device(context.device)  # NCCL communicates on the current device
    context.stage.function(context)


def execute_worker_stage(request: StageRequest, rank: int) -> None:
    """Run a distributed stage on a `rank` other than 0. Its outputs and logs are discarded."""
    run = request.create_run()
    with TemporaryDirectory() as directory:
        run.logger = MetricsLogger(request.config, Path(directory))
        execute_stage(StageContext(run, run.stages[request.stage_name], Path(directory), rank))


def check_overrides_apply(run: Run, first_stage: Stage, keys: set[str]) -> None:
    """Raise `UsageError` if one of `keys` changes a stage before `first_stage`, because it would have no effect."""
    for stage in takewhile(lambda stage: stage.name != first_stage.name, run.stages.values()):
        manifest, settings = run.read_manifest(stage.name), run.compute_cache_key(stage)["settings"]
        for key in keys & set(stage.settings) - set(ENVIRONMENT_KEYS):
            if manifest and manifest["settings"].get(key) != settings[key]:
                raise UsageError(f"{key} belongs to the earlier command {stage.command}: give it to `latentcbf run`")


def _check_dependencies(run: Run, stage: Stage) -> None:
    """Earlier stages may have other settings than this command gives, but must be consistent with each other."""
    for name in stage.dependencies:
        if name not in run.stages or name in run.reused_stage_directories:
            continue
        manifest, directory = run.read_manifest(name), run.get_directory(name)
        remedy = f"run `latentcbf {run.stages[name].command}` first, or `latentcbf run`"
        if manifest is None:
            raise UsageError(f"{stage.command} requires {directory}: {remedy}")
        inputs = run.compute_cache_key(run.stages[name])["inputs"]  # it omits an input that this command lacks
        if manifest["format"] < MANIFEST_FORMAT:  # earlier formats record fewer inputs
            inputs = {key: inputs[key] for key in inputs.keys() & manifest["inputs"].keys()}
        if manifest["inputs"] | inputs != manifest["inputs"] or not run.is_intact(name):
            raise UsageError(f"{directory} is out of date or damaged: {remedy}")
        image_size = manifest["config"]["task"]["image_size"]
        if image_size != run.config.task.image_size and not run.imported_store:
            raise UsageError(f"{run.directory} has {image_size}-pixel images: give the size= that it was created with")


def _prepare_staging_directory(run: Run, stage: Stage, cache_digest: str) -> Path:
    """Return the directory for the output. Unfinished work is kept only if it has the same `cache_digest`."""
    target, staging_directory = run.get_directory(stage.name), get_staging_directory(run, stage)
    if target.exists() and any(target.iterdir()) and run.read_manifest(stage.name) is None:
        raise UsageError(f"{target} was not written by a latentcbf run: move it, or give another run_dir")
    if staging_directory.exists() and not (staging_directory / cache_digest).exists():
        shutil.rmtree(staging_directory)
    (staging_directory / "output").mkdir(parents=True, exist_ok=True)
    (staging_directory / cache_digest).touch()
    return staging_directory / "output"


def _publish_output(run: Run, stage: Stage, output_directory: Path, manifest_fields: dict[str, Any]) -> None:
    """Write the manifest and move the output into the run. The output that it replaces moves to `.previous/`."""
    episode_count = manifest_fields["settings"][stage.name]["episodes"] if stage.writes_episodes else None
    fingerprint = compute_fingerprint(output_directory, episode_count)
    header = {"format": MANIFEST_FORMAT, "task": run.config.task.name, "fingerprint": fingerprint}
    write_json(output_directory / MANIFEST_NAME, header | manifest_fields)
    if stage.writes_episodes:
        return
    target, backup = run.get_directory(stage.name), run.directory / ".previous" / stage.name
    if target.exists():
        shutil.rmtree(backup, ignore_errors=True)
        backup.parent.mkdir(exist_ok=True)
        target.rename(backup)
    output_directory.rename(target)
    shutil.rmtree(get_staging_directory(run, stage))
