"""Render the README's animation: each arm task's pretrained policy, unfiltered above and under `cbf` below.

    python benchmarks/render_demo.py docs/demo.webp

Each column is the first evaluation episode in which the unfiltered policy fails, whatever the filter's outcome is.
"""

import sys

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config
from pipelines.evaluation.runner import EpisodeEvaluator
from pipelines.report.charts import OUTCOME_COLORS
from pipelines.report.videos import render_video
from pipelines.simulation.environment import create_environment
from pipelines.simulation.rollout import derive_episode_seed

TASK_NAMES = ("bag", "topple", "heat")
FILTER_TITLES = {"none": "unfiltered", "cbf": "cbf"}
OUTCOME_TITLES = {"fail": "failure", "stall": "incomplete", "success": "success"}
FRAME_MILLISECONDS, FINAL_FRAME_COUNT = 80, 15
CAPTION_HEIGHT, CAPTION_COLOR = 26, "#22262e"


def add_captions(frames, title, result):
    """Return `frames` under `title`. The outcome of `result` is added from its first failure or its last frame."""
    font, captioned_frames = ImageFont.load_default(15), []
    for step, frame in enumerate(frames):
        shows_outcome = step == len(frames) - 1 or result.failure[step]
        color = OUTCOME_COLORS[result.outcome] if shows_outcome else CAPTION_COLOR
        caption = Image.new("RGB", (frame.shape[1], CAPTION_HEIGHT), color)
        text = f"{title}: {OUTCOME_TITLES[result.outcome]}" if shows_outcome else title
        ImageDraw.Draw(caption).text((8, 4), text, "white", font)
        captioned_frames.append(np.pad(np.vstack([caption, frame]), ((0, 0), (1, 1), (0, 0))))
    return captioned_frames


def concatenate_videos(videos, axis):
    """Join the frames (H, W, 3) of `videos` along `axis`. A shorter video repeats its last frame."""
    frame_count = max(map(len, videos))
    return [np.concatenate([video[min(step, len(video) - 1)] for video in videos], axis) for step in range(frame_count)]


def render_task_column(task_name):
    """Return the frames (H, W, 3) of the task `task_name`, with the unfiltered panel above the filtered one."""
    config, source = validate_config(compose_config([f"task={task_name}"])), f"pretrained:{task_name}"
    evaluate = EpisodeEvaluator(create_environment(config.task), source, source, config.evaluate.seed)
    index = next(index for index in range(config.evaluate.episodes) if evaluate("none", index).outcome == "fail")
    seed, spec = derive_episode_seed("evaluate", config.evaluate.seed, index), evaluate.load_filter().spec
    panels = []
    for filter_name, title in FILTER_TITLES.items():
        result = evaluate(filter_name, index)
        print(f"{task_name}, episode {index}, {title}: {result.outcome}")
        panels.append(add_captions(render_video(config.task, spec, result, seed), f"{task_name}, {title}", result))
    return concatenate_videos(panels, axis=0)


def write_animation(output_path):
    """Write an animated WebP to `output_path`."""
    frames = concatenate_videos([render_task_column(task_name) for task_name in TASK_NAMES], axis=1)
    first_frame, *other_frames = map(Image.fromarray, frames + frames[-1:] * FINAL_FRAME_COUNT)
    first_frame.save(output_path, save_all=True, append_images=other_frames, duration=FRAME_MILLISECONDS, quality=70)


if __name__ == "__main__":
    write_animation(sys.argv[1])
