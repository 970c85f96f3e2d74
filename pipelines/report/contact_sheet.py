"""Render labelled frames of imported episodes, for checking that frames and labels are aligned."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from latentcbf.data.episode import Episode
from latentcbf.data.imported_store import ImportedEpisodeStore
from pipelines.report.frames import convert_to_rgb

MAX_ROWS, COLUMN_COUNT = 16, 8
TILE_SIZE, CAPTION_HEIGHT, PADDING = 128, 18, 3  # pixels
LABEL_COLORS = {"failed": "#d1495b", "safe": "#00798c", "unlabelled": "#6b7480"}


def select_displayed_steps(episode: Episode) -> list[int]:
    """Return evenly spaced step indices, which include the first failed step and the step before it."""
    steps = np.linspace(0, len(episode) - 1, COLUMN_COUNT).round().astype(int)
    if first_failure := episode.first_failure:
        column = min(max(int(np.abs(steps - first_failure).argmin()), 1), COLUMN_COUNT - 1)
        steps[column - 1 : column + 1] = first_failure - 1, first_failure
    return sorted(set(steps.tolist()))


def render_contact_sheet(store: ImportedEpisodeStore) -> Image.Image:
    """Return an image with one row per episode. Up to two thirds of the rows are reserved for failed episodes."""
    episodes, cameras, font = store.list_metadata(), store.spec.stored.cameras, ImageFont.load_default(12)
    failed_indices = [index for index, metadata in enumerate(episodes) if metadata.first_failure is not None]
    candidates = [*failed_indices[: MAX_ROWS * 2 // 3], *range(min(len(episodes), MAX_ROWS))]
    episode_indices = sorted([*dict.fromkeys(candidates)][:MAX_ROWS])
    frame_heights = [round(TILE_SIZE * min(1, height / width)) for height, width in cameras.values()]
    y_offsets = np.cumsum([CAPTION_HEIGHT, *frame_heights])
    row_height = CAPTION_HEIGHT + y_offsets[-1] + PADDING
    sheet = Image.new("RGB", (COLUMN_COUNT * (TILE_SIZE + PADDING), len(episode_indices) * row_height), "white")
    draw = ImageDraw.Draw(sheet)
    for row, index in enumerate(episode_indices):
        episode, top = store.load(index), row * row_height + CAPTION_HEIGHT
        draw.text((2, top - CAPTION_HEIGHT + 3), f"episode {index}  {episode.name}", "black", font)
        steps = select_displayed_steps(episode)
        frames = {camera: convert_to_rgb(episode.observations[camera][steps]) for camera in cameras}
        for column, step in enumerate(steps):
            label = "failed" if episode.failure[step] else "safe" if episode.labelled else "unlabelled"
            left = column * (TILE_SIZE + PADDING)
            draw.rectangle((left, top, left + TILE_SIZE - 1, top + CAPTION_HEIGHT), LABEL_COLORS[label])
            draw.text((left + 4, top + 2), f"{step}: {label}", "white", font)
            for camera, y_offset in zip(cameras, y_offsets.tolist(), strict=False):
                frame = ImageOps.contain(Image.fromarray(frames[camera][column]), (TILE_SIZE, TILE_SIZE))
                sheet.paste(frame, (left, top + y_offset))
    return sheet
