"""Log metrics to `logs/<stage>.jsonl`, and also to Weights & Biases with `logger=wandb`."""

import json
import os
from pathlib import Path
from typing import Any

from pipelines.config.schema import Config
from pipelines.errors import require_extra
from world_model.schema import serialize_config


class MetricsLogger:
    """Writes to `directory`. As a context manager, it starts and finishes the Weights & Biases run."""

    def __init__(self, config: Config, directory: Path) -> None:
        self.config, self.directory = config, directory
        self.wandb_run: Any = None

    def __enter__(self) -> None:
        self.directory.mkdir(exist_ok=True)
        settings: Any = self.config.logger
        if not settings.wandb:
            return
        require_extra("wandb", "logger=wandb")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.wandb_run = wandb.init(
            project=settings.project, mode=settings.mode, dir=self.directory, config=serialize_config(self.config)
        )

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self.wandb_run:
            self.wandb_run.finish(exit_code=int(error_type is not None))

    def log_scalars(self, stage_name: str, values: dict[str, float]) -> None:
        """Append `values` to the log of a stage."""
        with (self.directory / f"{stage_name}.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(values), file=file)
        if self.wandb_run:
            self.wandb_run.log({f"{stage_name}/{key}": value for key, value in values.items()})

    def log_frames(self, name: str, frames: list) -> None:
        """Send Pillow `frames` to Weights & Biases, if it is enabled: one as an image, and more as a video."""
        if not self.wandb_run:
            return
        import wandb

        if len(frames) == 1:
            self.wandb_run.log({f"report/{name}": wandb.Image(frames[0])})
        else:
            path = self.directory / f"{name}.gif"
            frames[0].save(path, save_all=True, append_images=frames[1:], duration=70, loop=0)
            self.wandb_run.log({f"report/{name}": wandb.Video(str(path), format="gif")})
