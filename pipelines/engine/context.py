"""What a stage's function receives."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar, cast

import torch

from latentcbf.training.loop import Trainer
from pipelines.config.schema import Config
from pipelines.distributed.devices import select_training_device, uses_mixed_precision
from pipelines.engine.run import Run
from pipelines.engine.stage import Stage

Network = TypeVar("Network", bound=torch.nn.Module)

RANK_SEED_OFFSET = 7919


@dataclass(frozen=True)
class StageContext:
    """The paths, seed, device and logger of `stage` on one rank."""

    run: Run
    stage: Stage
    output_directory: Path
    rank: int = 0

    @property
    def config(self) -> Config:
        """The run's settings."""
        return self.run.config

    @property
    def staging_directory(self) -> Path:
        """A directory for intermediate files. It survives an interruption, and is deleted once the stage completes."""
        return get_staging_directory(self.run, self.stage)

    @property
    def seed(self) -> int:
        """The random seed of this rank."""
        return self.config.seed + RANK_SEED_OFFSET * self.rank

    @property
    def device(self) -> torch.device:
        """The device that the stage runs on."""
        is_accelerated = self.stage.is_accelerated
        return select_training_device(self.config.trainer, self.rank) if is_accelerated else torch.device("cpu")

    @cached_property
    def trainer(self) -> Trainer:
        """A trainer that logs to this stage's log, and keeps its checkpoints in the staging directory."""
        config = self.config.trainer
        return Trainer(
            name=self.stage.name,
            config_key=self.stage.settings[-1],
            checkpoint_directory=self.staging_directory,
            log_scalars=partial(self.run.logger.log_scalars, self.stage.name),
            device=self.device,
            mixed_precision=uses_mixed_precision(config, self.device),
            rank=self.rank,
            device_count=config.devices if self.stage.is_distributed else 1,
            node_count=config.num_nodes if self.stage.is_distributed else 1,
        )

    def initialize_network(self, create_network: Callable[[], Network]) -> Network:
        """Return a trainable copy of the initial filter's network for this stage, or else `create_network()`.

        The result is on the stage's device.
        """
        checkpoint = self.run.initial_checkpoint
        if checkpoint is None or (network := checkpoint.safety_model.networks.get(self.stage.name)) is None:
            return create_network().to(self.device)
        return cast(Network, deepcopy(network).to(self.device).requires_grad_().train())


def get_staging_directory(run: Run, stage: Stage) -> Path:
    """Return the directory in which `stage` works before its output is published."""
    return run.directory / ".work" / stage.name
