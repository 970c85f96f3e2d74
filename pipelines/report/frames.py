"""Convert stored frames to RGB for display."""

import numpy as np

MIN_GREY_LEVEL = 48  # valid pixels stay distinguishable from invalid ones, which are black
MAX_SAMPLE_FRAMES = 64


def convert_to_rgb(frames: np.ndarray, reference_frames: np.ndarray | None = None) -> np.ndarray:
    """Return `frames` (T, H, W, C) as uint8 (T, H, W, 3).

    One channel is mapped to grey over the range of the nonzero pixels of `reference_frames`, by default `frames`.
    """
    if frames.shape[-1] == 3:
        return frames
    reference_frames = frames if reference_frames is None else reference_frames
    sample = reference_frames[:: -(-len(reference_frames) // MAX_SAMPLE_FRAMES)]
    pixels = sample[sample != 0] if sample.any() else np.ones(1)
    low, high = np.quantile(pixels, [0.001, 0.999]).tolist()
    if low == high:  # the objects cover less than the excluded fraction
        low, high = float(pixels.min()), float(pixels.max())
    fraction = ((frames - low) / (high - low)).clip(0, 1) if high > low else np.ones_like(frames)
    grey_levels = np.where(frames == 0, 0, MIN_GREY_LEVEL + (255 - MIN_GREY_LEVEL) * fraction)
    return grey_levels.round().astype(np.uint8).repeat(3, axis=-1)
