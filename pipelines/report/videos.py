"""Render the report's videos, and the world model's predicted frames."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import torch
from PIL import Image, ImageOps

from latentcbf.data.episode import Episode
from latentcbf.training.feature_dataset import FeatureDataset
from pipelines.config.schema import TaskConfig
from pipelines.evaluation.results import EpisodeResult
from pipelines.report.frames import convert_to_rgb
from pipelines.report.video_encoding import tile_cameras
from pipelines.simulation.environment import create_environment
from pipelines.simulation.rollout import ScriptedPolicy, run_episode
from world_model.model import WorldModel
from world_model.spec import RobotSpec

PANEL_SIZE = 256  # pixels
PREDICTION_COLUMN_COUNT, PREDICTION_STRIDE = 9, 2


def replay_episode(env: gym.Env, spec: RobotSpec, result: EpisodeResult, seed: int) -> Episode:
    """Execute the actions of `result` in `env` from `seed`, and return the episode with its frames."""
    return run_episode(env, spec, ScriptedPolicy(lambda *_: iter(result.executed), env, seed, 0), seed).episode


def render_video(task: TaskConfig, spec: RobotSpec, result: EpisodeResult, seed: int) -> np.ndarray:
    """Return the frames (T + 1, H, W, 3) of `result`: from `env.render`, or else from the cameras."""
    env = create_environment(task)
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        return tile_cameras(replay_episode(env, spec, result, seed))
    env = gym.wrappers.RenderCollection(create_environment(task, render_mode="rgb_array"))
    env.reset(seed=seed)
    for action in result.executed:
        env.step(action)
    frames = map(Image.fromarray, np.asarray(env.render()))
    return np.stack([np.asarray(ImageOps.contain(frame, (PANEL_SIZE, PANEL_SIZE))) for frame in frames])


def render_videos(
    task: TaskConfig, spec: RobotSpec, results: dict[str, EpisodeResult], seed: int
) -> dict[str, np.ndarray]:
    """Return `render_video` of one episode under each filter."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # the renderers release the GIL
        videos = pool.map(lambda result: render_video(task, spec, result, seed), results.values())
        return dict(zip(results, videos, strict=True))


@torch.no_grad()
def render_predictions(model: WorldModel, episode: Episode) -> Image.Image:
    """Return two rows for each camera: recorded frames, and their open-loop prediction from the actions."""
    data = FeatureDataset.encode_episode(model.encoder, episode, nominal=True)
    horizon = (PREDICTION_COLUMN_COUNT - 1) * PREDICTION_STRIDE
    end = min((episode.first_failure or len(data)) + 2, len(data) - 1)
    start = max(end - horizon, 0)
    z = data.compute_latents(model.dynamics)[start : start + 1]
    future = torch.cat([z, model.dynamics.imagine(z, data.actions[None, start:end])[0]])
    rows = []
    for camera, imagined in model.decode(future[::PREDICTION_STRIDE]).items():
        observed = episode.observations[camera][start : end + 1 : PREDICTION_STRIDE]
        for frames in (convert_to_rgb(observed), convert_to_rgb(imagined.numpy(), observed)):
            rows.append(np.hstack([np.asarray(Image.fromarray(frame).resize((128, 128))) for frame in frames]))
    return Image.fromarray(np.vstack(rows))
