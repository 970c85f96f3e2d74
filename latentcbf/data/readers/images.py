"""Decode frames that are stored as JPEG or PNG bytes."""

import io
from collections.abc import Callable, Iterator

import numpy as np

from latentcbf.data.readers.dataset import FrameColumn, wrap_read_errors

IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def decode_image(content: bytes, mode: str | None = None) -> np.ndarray:
    """Return the frame (H, W, C) in `content`, which may be padded, in the Pillow `mode`.

    By default a grey image has one channel and keeps its values, and any other image is RGB.
    """
    from PIL import Image

    image = Image.open(io.BytesIO(content))
    mode = mode or ("F" if image.mode[0] in "IFL" else "RGB")
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def create_image_column(
    read_frame: Callable[[int], np.ndarray], frame_count: int, location: str, is_bgr: bool = False
) -> FrameColumn:
    """Return the column of the frames `read_frame(row)`, with the first one's shape. Errors name `location`."""

    def decode_frames(start: int, stop: int) -> Iterator[np.ndarray]:
        for row in range(start, stop):
            with wrap_read_errors(f"frame {row} of {location}"):
                frame = read_frame(row)
            yield frame

    first_frame = next(decode_frames(0, 1))
    return FrameColumn((frame_count, *first_frame.shape), first_frame.dtype, decode_frames, is_bgr)
