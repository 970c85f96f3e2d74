"""A run directory: where each stage's output is, and whether it is up to date.

The manifest `stage.json` of a stage records its cache key, which is its settings and its inputs' fingerprints, and
the fingerprint of its output.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.models.checkpoint import FilterCheckpoint, resolve_filter_directory
from pipelines.config.schema import Config
from pipelines.engine.fingerprints import MANIFEST_NAME, compute_digest, compute_fingerprint
from pipelines.engine.logger import MetricsLogger
from pipelines.engine.stage import Stage
from pipelines.errors import UsageError, wrap_usage_errors
from policies.loading import resolve_policy_path
from world_model.schema import serialize_config


class Run:
    """The `stages` of one configuration in `directory`.

    Attributes:
        stages: The enabled stages by name, in order.
        reused_stage_directories: Outputs that were computed elsewhere, by stage name. They are only read.
    """

    def __init__(self, config: Config, directory: Path, stages: Sequence[Stage]) -> None:
        self.config, self.directory, self.imported_store = config, directory, ImportedEpisodeStore.find_in(directory)
        self.all_stages = {stage.name: stage for stage in stages}
        self.stages = {stage.name: stage for stage in stages if stage.is_enabled}
        filter_source = config.external_inputs.filter
        self.reused_stage_directories = {"filter": resolve_filter_directory(filter_source)} if filter_source else {}
        self.logger = MetricsLogger(config, directory / "logs")

    def get_directory(self, stage_name: str) -> Path:
        """Return the directory of a stage's published output."""
        own_directory = self.directory / self.all_stages[stage_name].relative_directory
        return self.reused_stage_directories.get(stage_name, own_directory)

    @property
    def policy_source(self) -> str:
        """The argument of `load_policy` for this run's policy."""
        return self.config.external_inputs.policy or str(self.get_directory("policy"))

    @property
    def risk(self) -> float | None:
        """The risk at which an external filter reads its calibration curve. A run's own filter is calibrated."""
        return self.config.external_inputs.risk if self.config.external_inputs.filter else None

    def load_filter(self) -> FilterCheckpoint:
        """Load the filter that this run evaluates."""
        checkpoint = FilterCheckpoint.load(self.get_directory("filter"))
        with wrap_usage_errors():
            return checkpoint.select_risk(self.risk)

    @cached_property
    def initial_checkpoint(self) -> FilterCheckpoint | None:
        """The filter that `adapt` fine-tunes."""
        source = self.config.external_inputs.initial_filter
        return FilterCheckpoint.load(source) if source else None

    @cached_property
    def external_fingerprints(self) -> dict[str, str]:
        """The fingerprints of the inputs that no stage computes, by their keys in a manifest."""
        fingerprints, inputs = {}, self.config.external_inputs
        if inputs.policy:
            with wrap_usage_errors():
                file_fingerprint = compute_fingerprint(resolve_policy_path(inputs.policy))
            fingerprints["policy"] = compute_digest([inputs.policy.partition(":")[2], file_fingerprint])
        if inputs.filter:
            fingerprints["filter"] = compute_fingerprint(self.get_directory("filter"))
        if self.risk is not None:
            fingerprints["filter"] = compute_digest([fingerprints["filter"], self.risk])
        if inputs.initial_filter:
            fingerprints["start"] = compute_fingerprint(resolve_filter_directory(inputs.initial_filter))
        if store := self.imported_store:
            fingerprints["imported"] = compute_fingerprint(store.directory, len(store))
            if delay := self.config.robot.delay:
                fingerprints["imported"] = compute_digest([fingerprints["imported"], delay])
            if label_changes := store.list_label_changes():
                fingerprints["imported"] = compute_digest([fingerprints["imported"], label_changes])
            fingerprints["labels"] = compute_digest([(x.labelled, x.failure_ranges) for x in store.list_metadata()])
        return fingerprints

    def read_manifest(self, stage_name: str) -> dict[str, Any] | None:
        """Return the manifest of a stage, or None if it has no published output."""
        path = self.get_directory(stage_name) / MANIFEST_NAME
        try:
            return json.loads(path.read_text("utf-8")) if path.exists() else None
        except ValueError as error:
            raise UsageError(f"{path} is damaged: move {path.parent} elsewhere, and run again") from error

    def compute_cache_key(self, stage: Stage) -> dict[str, Any]:
        """Return the present settings of `stage`, and the fingerprints of its inputs."""
        settings, external = serialize_config(self.config), self.external_fingerprints
        inputs = (name for name in stage.dependencies if name in self.stages or name in external)
        return {
            "settings": {key: settings[key] for key in stage.settings},
            "inputs": {x: external.get(x) or (self.read_manifest(x) or {}).get("fingerprint") for x in inputs},
        }

    def is_intact(self, stage_name: str) -> bool:
        """Return whether the output of a stage exists, and has the fingerprint in its manifest."""
        if (manifest := self.read_manifest(stage_name)) is None:
            return False
        count = manifest["settings"][stage_name]["episodes"] if self.all_stages[stage_name].writes_episodes else None
        return manifest["fingerprint"] == compute_fingerprint(self.get_directory(stage_name), count)

    def is_current(self, stage: Stage) -> bool:
        """Return whether the output of `stage` is intact, and was computed for its present cache key."""
        manifest = self.read_manifest(stage.name)
        return bool(manifest and manifest | self.compute_cache_key(stage) == manifest and self.is_intact(stage.name))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory and start the logger. Raises `UsageError` if it is locked, or holds another task."""
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.directory / ".lock").acquire(blocking=False)
        except Timeout:
            raise UsageError(f"another latentcbf is using {self.directory}: wait, or give another run_dir") from None
        with lock, self.logger:
            for name in self.all_stages.keys() - self.reused_stage_directories.keys():
                task = (self.read_manifest(name) or {}).get("task", self.config.task.name)
                if task != self.config.task.name and not self.imported_store:
                    raise UsageError(f"{self.directory} holds a {task} run: add task={task}, or give another run_dir")
            yield
