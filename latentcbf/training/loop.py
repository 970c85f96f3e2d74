"""The optimisation loop that trains every network, on Lightning Fabric."""

import logging
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from latentcbf.errors import TrainingValidationError
from latentcbf.training.config import OptimizationConfig

if TYPE_CHECKING:
    from lightning.fabric import Fabric

Item = TypeVar("Item")
LossFunction = Callable[[Any], dict[str, Tensor]]  # from a batch to named losses; "loss" is minimised

LOG_INTERVAL_STEPS = 50
CHECKPOINT_INTERVAL_SECONDS = 15.0


class LossModule(nn.Module):
    """Calls `compute_losses` as its forward pass, which is the call that DDP and autocast wrap."""

    def __init__(self, network: nn.Module, compute_losses: LossFunction) -> None:
        super().__init__()
        self.network, self.compute_losses = network, compute_losses

    def forward(self, batch: Any) -> dict[str, Tensor]:
        return self.compute_losses(batch)


@dataclass(frozen=True)
class Trainer:
    """Where networks are trained, and where their metrics and checkpoints go.

    With more than one rank, the caller must have initialised the process group.
    """

    name: str = "training"  # shown in the progress bar and in errors
    config_key: str = "<section>"  # the section of the settings that errors refer to
    checkpoint_directory: Path | None = None  # training resumes from a checkpoint there; None writes no checkpoint
    log_scalars: Callable[[dict[str, float]], None] = lambda values: None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    mixed_precision: bool = False  # bfloat16, for networks that read images
    rank: int = 0
    device_count: int = 1  # on each node
    node_count: int = 1

    @property
    def rank_count(self) -> int:
        """The number of processes that train together."""
        return self.device_count * self.node_count

    def select_shard(self, episodes: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's part of `episodes`."""
        if len(episodes) < self.rank_count:
            raise TrainingValidationError(
                f"{self.name} must have at least one episode for each of {self.rank_count} ranks, got {len(episodes)}"
            )
        return episodes[self.rank :: self.rank_count]

    def get_local_batch_size(self, config: OptimizationConfig) -> int:
        """Return this rank's part of `config.batch_size`."""
        return -(-config.batch_size // self.rank_count)

    def train_network(
        self,
        network: nn.Module,
        compute_losses: LossFunction,
        batches: Iterator,
        config: OptimizationConfig,
        checkpoint_name: str = "network",
        reads_images: bool = False,
    ) -> None:
        """Train the unfrozen parameters of `network` with AdamW on `batches`, and then freeze it."""
        fabric, thread_count = self._launch_fabric(reads_images), torch.get_num_threads()
        parameters = [parameter for parameter in network.to(self.device).parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, config.learning_rate, betas=(0.9, 0.99), fused=True)
        module = fabric.setup_module(LossModule(network, compute_losses))
        state: dict[str, Any] = {"module": module, "optimizer": optimizer, "step": 0}
        path = self.checkpoint_directory and self.checkpoint_directory / f"{checkpoint_name}.ckpt"
        if path and path.exists():
            if zipfile.is_zipfile(path):
                fabric.load(path, state, weights_only=True)
            else:
                logging.getLogger("latentcbf").warning("%s is damaged: training from the first update", path)
        warmup_steps, checkpoint_time = config.steps // 20 + 1, time.monotonic()
        is_finite = torch.ones((), dtype=torch.bool, device=self.device)
        bar_options: dict[str, Any] = {"disable": True} if self.rank else {}
        torch.set_num_threads(max(thread_count // self.device_count, 1))
        try:
            for step in tqdm(range(state["step"], config.steps), self.name, leave=False, **bar_options):
                learning_rate_factor = min((step + 1) / warmup_steps, 1 - step / config.steps)
                optimizer.param_groups[0]["lr"] = learning_rate_factor * config.learning_rate
                losses = module(next(batches))
                is_finite &= losses["loss"].isfinite()
                optimizer.zero_grad()
                fabric.backward(losses["loss"])
                nn.utils.clip_grad_norm_(parameters, 1, foreach=True)
                optimizer.step()
                is_logged = step % LOG_INTERVAL_STEPS == 0
                is_saved = path and fabric.broadcast(time.monotonic() - checkpoint_time > CHECKPOINT_INTERVAL_SECONDS)
                # Reading `is_finite` synchronises with the device, so most updates do not.
                if (is_logged or is_saved or step == config.steps - 1) and not is_finite:
                    raise TrainingValidationError(
                        f"{self.name} diverged by update {step}: lower {self.config_key}.fit.learning_rate"
                    )
                if is_logged:
                    self.log_scalars({"step": step} | {key: loss.item() for key, loss in losses.items()})
                if path and is_saved:
                    fabric.save(path.with_suffix(".partial"), state | {"step": step + 1})
                    if fabric.is_global_zero:
                        path.with_suffix(".partial").replace(path)
                    checkpoint_time = time.monotonic()
        finally:
            torch.set_num_threads(thread_count)
        network.eval().requires_grad_(False)

    def _launch_fabric(self, reads_images: bool) -> "Fabric":
        # Importing Lightning takes seconds, and commands that train nothing import this module too.
        from lightning.fabric import Fabric
        from lightning.fabric.plugins.environments import LightningEnvironment

        node_rank, local_rank = divmod(self.rank, self.device_count)

        class ExistingProcessGroup(LightningEnvironment):
            creates_processes_externally = True

            def local_rank(self) -> int:
                return local_rank

            def node_rank(self) -> int:
                return node_rank

        logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
        fabric = Fabric(
            accelerator=self.device.type,
            strategy="ddp" if self.rank_count > 1 else "auto",
            devices=self.device_count,
            num_nodes=self.node_count,
            precision="bf16-mixed" if reads_images and self.mixed_precision else "32-true",
            plugins=ExistingProcessGroup(),
        )
        fabric.launch()
        return fabric
