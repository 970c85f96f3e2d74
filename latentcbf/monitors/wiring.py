"""Diagnose an observation that is wired differently from the training data. This module does not import torch.

A wiring error is distinguished from a change of the scene by its remedy: reversing it, for example by flipping the
image back, makes the observation match the training data much better than it does as given.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import combinations, permutations

import numpy as np

from latentcbf.config import InputLimits
from world_model.spec import RobotSpec

Arrays = dict[str, np.ndarray]

WINDOW_STEPS = 6  # that the world model tests at once
WARM_UP_STEPS = 2  # of a window. The first has no prediction, and the second is predicted with no velocity
THUMBNAIL_SIZE = 16  # pixels
MIN_GAIN = 0.01  # in units of 1 − correlation
# Of the distance to the mean frame: the least gain of a correction, with and without calibrated limits.
MIN_GAIN_FRACTION, UNCALIBRATED_GAIN_FRACTION = 0.1, 0.67
MAX_DISTANCE_INCREASE = 0.3  # by a correction that the world model then tests, as a fraction
MAX_EXHAUSTIVE_COLUMN_COUNT = 4  # of more proprio columns, only adjacent ones are swapped
UNIT_FACTORS = (10, 180 / np.pi, 100, 1000)
FRAME_ERRORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {  # each function corrects frames (..., H, W, C)
    "upside down": lambda frames: frames[..., ::-1, :, :],
    "mirrored left to right": lambda frames: frames[..., ::-1, :],
    "rotated by 180°": lambda frames: frames[..., ::-1, ::-1, :],
}
SQUARE_FRAME_ERRORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "rotated clockwise by 90°": lambda frames: np.rot90(frames, 1, (-3, -2)),
    "rotated anticlockwise by 90°": lambda frames: np.rot90(frames, -1, (-3, -2)),
    "transposed": lambda frames: frames.swapaxes(-3, -2),
}
CHANNEL_ERRORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    f"in {''.join(order)} channel order, and not RGB": partial(np.take, indices=[*map(order.index, "RGB")], axis=-1)
    for order in ["".join(letters) for letters in permutations("RGB")][:0:-1]
} | {"inverted": lambda frames: 255 - frames}


def compute_thumbnail(frame: np.ndarray) -> np.ndarray:
    """Return the area means (S, S, C) of `frame` (H, W, C). They commute with flips, whatever the frame's size."""
    stride = max(min(frame.shape[:2]) // (4 * THUMBNAIL_SIZE), 1)  # a large frame is subsampled, for speed
    frame = frame[stride // 2 :: stride, stride // 2 :: stride].astype(np.float32)
    row_weights, column_weights = map(_compute_area_weights, frame.shape[:2])
    return column_weights @ (row_weights @ frame.reshape(len(frame), -1)).reshape(-1, *frame.shape[1:])


@cache
def _compute_area_weights(size: int) -> np.ndarray:
    edges, pixels = np.linspace(0, size, THUMBNAIL_SIZE + 1, dtype=np.float32)[:, None], np.arange(size, dtype="f4")
    return (np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)).clip(0) * (THUMBNAIL_SIZE / size)


def compute_frame_distance(thumbnail: np.ndarray, reference: np.ndarray) -> float:
    """Return 1 − the correlation of two thumbnails, which brightness and contrast do not change; 1 if one is flat."""
    return 1 - float(_standardize_pixels(thumbnail) @ _standardize_pixels(reference))


def _standardize_pixels(thumbnail: np.ndarray) -> np.ndarray:
    """Return `thumbnail` as a vector with a mean of 0 and a norm of 1, or as zeros if it is flat."""
    pixels = thumbnail.ravel()
    centered = pixels - (mean := float(pixels.sum()) / len(pixels))
    norm = float(centered @ centered) ** 0.5
    return centered * (1 / norm if norm > 1e-4 * len(pixels) ** 0.5 * (abs(mean) + 1e-9) else 0)


def get_frame_errors(spec: RobotSpec, camera: str) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    """Return the errors that keep the shape of the frames of `camera`, with their corrections."""
    height, width, channel_count = spec.shapes[camera]
    square_errors = SQUARE_FRAME_ERRORS if height == width else {}
    return FRAME_ERRORS | square_errors | (CHANNEL_ERRORS if channel_count == 3 else {})


class FrameReferences:
    """The mean frame of `camera`, as it appears with correct wiring and under each error in `descriptions`."""

    def __init__(self, camera: str, spec: RobotSpec, mean_thumbnails: Arrays) -> None:
        self.camera, mean = camera, _standardize_pixels(mean_thumbnails[camera])
        positions, references = np.arange(1, len(mean) + 1).reshape(mean_thumbnails[camera].shape), {}
        for error, correct_frames in get_frame_errors(spec, camera).items():
            # A correction is a signed permutation of the pixels, so its inverse can be applied to the mean instead.
            signed_positions = (correct_frames(positions) - correct_frames(0 * positions)).ravel()
            references[f"appears to be {error}"] = (np.sign(signed_positions) * mean)[abs(signed_positions).argsort()]
        for other, thumbnail in mean_thumbnails.items():
            if other != camera and spec.shapes[other] == spec.shapes[camera]:
                description = f"resembles the camera {other!r}, so the cameras may be swapped"
                references[description] = _standardize_pixels(thumbnail)
        self.descriptions, self.references = [*references], np.array([mean, *references.values()], np.float32)

    def compute_gains(self, thumbnail: np.ndarray) -> tuple[float, list[float]]:
        """Return the distance of `thumbnail` to the mean frame, and its reduction by each error's correction."""
        correlation, *corrected_correlations = (self.references @ _standardize_pixels(thumbnail)).tolist()
        return 1 - correlation, [x - correlation for x in corrected_correlations]

    def diagnose_frame(self, distance: float, gains: list[float], limits: InputLimits | None) -> str | None:
        """Describe the error that explains the result of `compute_gains`, if one does.

        Its correction must remove most of the `distance`, or else more of it than for any training frame.
        """
        calibrated_gains = limits.min_correction_gains.get(self.camera) if limits else None
        min_gain = max(MIN_GAIN, (MIN_GAIN_FRACTION if calibrated_gains else UNCALIBRATED_GAIN_FRACTION) * distance)
        rows = zip(self.descriptions, gains, calibrated_gains or [0] * len(gains), strict=True)
        significant_gains = {error: gain for error, gain, limit in rows if gain > max(limit, min_gain)}
        # Of nearly equal corrections the first is reported, because a symmetric scene cannot distinguish them.
        errors = (error for error, gain in significant_gains.items() if gain > 0.95 * max(significant_gains.values()))
        return next((f"observation[{self.camera!r}] {error}" for error in errors), None)


def diagnose_proprio(proprio: np.ndarray, limits: InputLimits, tolerance: float) -> str | None:
    """Describe a column of `proprio` (P,) that is more than `tolerance` times its range outside the training data."""
    bounds = zip(limits.proprio_low, proprio.tolist(), limits.proprio_high, strict=True)
    if all(low <= value <= high for low, value, high in bounds):
        return None
    low, high = np.array([limits.proprio_low, limits.proprio_high])
    slack = tolerance * np.maximum(high - low, 0.1 * np.maximum(abs(low), abs(high)) + 1e-3)

    def find_outliers(values: np.ndarray) -> np.ndarray:
        return np.flatnonzero((values < low - slack) | (values > high + slack))

    if not len(outliers := find_outliers(proprio)):
        return None
    index = outliers[0]
    # Sorting pairs each value with a column in the best possible way.
    reordered = np.sort(proprio)[(low + high).argsort().argsort()]
    likely_cause = "its units may differ" if len(find_outliers(reordered)) else "the order or the units may differ"
    return (
        f"observation['proprio'][{index}] is {proprio[index]:.4g}, and the training data ranges from "
        f"{low[index]:.4g} to {high[index]:.4g}: {likely_cause}"
    )


def list_hypotheses(
    observations: Arrays, spec: RobotSpec, mean_thumbnails: Arrays, limits: InputLimits
) -> Iterator[tuple[str, Arrays]]:
    """Yield each wiring error that `observations` (T, ...) alone do not refute, and the corrected observations."""
    thumbnails = {camera: compute_thumbnail(observations[camera][-1]) for camera in spec.cameras}

    def is_plausible(thumbnail: np.ndarray, camera: str) -> bool:
        distance, given_distance = (
            compute_frame_distance(x, mean_thumbnails[camera]) for x in (thumbnail, thumbnails[camera])
        )
        return distance <= (1 + MAX_DISTANCE_INCREASE) * given_distance

    for camera, thumbnail in thumbnails.items():
        for error, correct_frames in get_frame_errors(spec, camera).items():
            if is_plausible(correct_frames(thumbnail), camera):
                corrected = observations | {camera: correct_frames(observations[camera])}
                yield f"observation[{camera!r}] appears to be {error}", corrected
    for first, second in combinations(spec.cameras, 2):
        is_same_shape = spec.shapes[first] == spec.shapes[second]
        if is_same_shape and is_plausible(thumbnails[first], second) and is_plausible(thumbnails[second], first):
            corrected = observations | {first: observations[second], second: observations[first]}
            yield f"the cameras {first!r} and {second!r} appear to be swapped", corrected
    for error, proprio in list_proprio_corrections(observations["proprio"], limits):
        if not diagnose_proprio(proprio[-1], limits, tolerance=0.1):
            yield f"observation['proprio'] appears to be {error}", observations | {"proprio": proprio}


def list_proprio_corrections(proprio: np.ndarray, limits: InputLimits) -> Iterator[tuple[str, np.ndarray]]:
    """Yield errors of order and of units, each with the corrected `proprio` (T, P)."""
    columns = np.arange(proprio.shape[1])
    for first, second in combinations(columns, 2):
        if len(columns) <= MAX_EXHAUSTIVE_COLUMN_COUNT or second == first + 1:
            order = np.where(columns == first, second, np.where(columns == second, first, columns))
            yield f"in another order, with the columns {first} and {second} swapped", proprio[:, order]
    if len(columns) > 2:
        yield "in reverse order", proprio[:, ::-1]
        yield "shifted by one column", np.roll(proprio, 1, axis=1)
        yield "shifted by one column", np.roll(proprio, -1, axis=1)
    for factor in UNIT_FACTORS if len(columns) else ():
        yield f"in other units, {factor:.4g} times too small", proprio * np.float32(factor)
        if diagnose_proprio(proprio[-1], limits, tolerance=0):  # values near 0 can be likely whatever the images show
            yield f"in other units, {factor:.4g} times too large", proprio / np.float32(factor)
