"""Train the diffusion policy on the demonstrations."""

import numpy as np

from latentcbf.training.frame_sampler import stream_frames
from pipelines.engine.context import StageContext
from pipelines.stages.inputs import list_loaders, load_robot_spec
from policies import DiffusionPolicy


def train_policy(context: StageContext) -> None:
    """Write `policy/`."""
    config, trainer, rng = context.config.policy, context.trainer, np.random.default_rng(context.seed)
    spec, loaders = load_robot_spec(context.run, "demos"), list_loaders(context.run, "train", ("demos",))
    policy, horizon = DiffusionPolicy(config.network, spec.shapes, spec.action_size), config.network.horizon
    policy.fit_normalization(next(stream_frames(loaders, 1024, rng, horizon)))
    batches = stream_frames(
        trainer.select_shard(loaders), trainer.get_local_batch_size(config.fit), rng, horizon, context.device
    )
    trainer.train_network(policy, policy.loss, batches, config.fit, reads_images=True)
    policy.save(context.output_directory)
