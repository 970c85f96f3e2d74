"""The arguments of a command, and the checks that precede every command."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import DictConfig

from latentcbf.errors import DataError, TrainingValidationError
from pipelines.config.schema import Config, validate_config
from pipelines.distributed.devices import configure_allocator
from pipelines.distributed.launcher import get_rendezvous_path, get_slurm_rank, serve_requests
from pipelines.engine.runner import execute_worker_stage
from pipelines.errors import UsageError, require_extra
from world_model.errors import ArtifactError


@dataclass(frozen=True)
class Invocation:
    """A command with its validated settings."""

    command: str
    config: Config
    overrides: list[str]  # those on the command line
    effective_overrides: list[str]  # also the implied ones, and those that the run directory remembers

    @property
    def run_directory(self) -> Path:
        """The value of `run_dir`."""
        return Path(self.config.run_dir).expanduser()


def run_handler(
    handler: Callable[[Invocation], None],
    command: str,
    settings: DictConfig,
    overrides: list[str],
    effective_overrides: list[str],
) -> None:
    """Validate `settings` and call `handler`. A SLURM task other than the first only joins the training stages."""
    config = validate_config(settings)
    if command != "adapt" and any(override.lstrip("+").startswith("calibrate.risk=") for override in overrides):
        config = replace(config, external_inputs=replace(config.external_inputs, risk=config.calibrate.risk))
    if config.source and command not in ("run", "import", "audit", "adapt"):
        raise UsageError(f"{command} does not accept source=: run `latentcbf import` first")
    if config.parallel == "ray":
        require_extra("ray", "parallel=ray")
    if config.backbone.name:
        require_extra("dino", "world_model=dino", "transformers")
    configure_allocator()
    invocation = Invocation(command, config, overrides, effective_overrides)
    if rank := get_slurm_rank(config.trainer):
        serve_requests(config.trainer, rank, get_rendezvous_path(invocation.run_directory), execute_worker_stage)
        return
    try:
        handler(invocation)
    except (ArtifactError, DataError, TrainingValidationError) as error:
        raise UsageError(str(error)) from error
