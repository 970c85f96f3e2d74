"""Pass every frame through the frozen backbone once, and cache its patches."""

import numpy as np
import torch

from latentcbf.data.files import atomic_write
from latentcbf.training.frame_sampler import stream_frames
from pipelines.console import track_progress
from pipelines.engine.context import StageContext
from pipelines.errors import wrap_usage_errors
from pipelines.stages.inputs import list_loaders, load_robot_spec
from world_model.encoder.dino import Dino
from world_model.images import resize_to_square


@torch.no_grad()
def cache_patches(context: StageContext) -> None:
    """Write `patches/`: the backbone with its principal components, and one file for each episode."""
    run, config, output_directory = context.run, context.config.backbone, context.output_directory
    cameras = load_robot_spec(run).cameras

    def resize_frames(observations: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        frames = {name: observations[name].to(context.device) for name in cameras}
        return resize_to_square(frames, cameras, None, config.image_size)

    if not (output_directory / "config.json").exists():  # a resumed stage keeps its components
        sample = next(stream_frames(list_loaders(run, "train"), 256, np.random.default_rng(context.seed)))
        with wrap_usage_errors():
            backbone = Dino.from_pretrained(str(config.name), config.layers, config.channels).to(context.device)
            backbone.fit_components(torch.cat(resize_frames(sample)))
        backbone.save(output_directory)
    backbone = Dino.load(output_directory).to(context.device)
    jobs = [
        (output_directory / f"{split}-{index}.npz", load)
        for split in ("train", "held_out")
        for index, load in enumerate(list_loaders(run, split))
    ]
    for path, load in track_progress(jobs, "patches"):
        if not path.exists():
            patches = [
                torch.stack([*map(backbone, resize_frames(chunk))], dim=1) for chunk in load().split_observations(32)
            ]
            with atomic_write(path) as file:
                np.savez(file, patches=torch.cat(patches).half().cpu().numpy())
