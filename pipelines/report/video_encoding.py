"""Encode frames as H.264 in MP4, which every browser plays."""

import io

import av
import numpy as np

from latentcbf.data.episode import Episode, downscale_frames
from pipelines.report.frames import convert_to_rgb

FRAME_RATE = 10  # of the file only: the page seeks to each frame, and plays at the robot's control rate
MAX_CAMERA_SIDE = 160  # pixels
ENCODER_OPTIONS = {"crf": "24", "preset": "veryfast", "g": "60", "threads": "1"}  # `g` bounds the time of a seek


def encode_video(frames: np.ndarray) -> bytes:
    """Return an MP4 file of uint8 `frames` (T, H, W, 3). An odd side is padded, as chroma subsampling requires."""
    frames = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)], "edge")
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream("libx264", FRAME_RATE, ENCODER_OPTIONS)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for frame in np.ascontiguousarray(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def tile_cameras(episode: Episode) -> np.ndarray:
    """Return the frames of all cameras of `episode` side by side, as uint8 (T + 1, H, W, 3)."""
    arrays = (array for array in episode.observations.values() if array.ndim == 4)
    cameras = [convert_to_rgb(downscale_frames(frames, MAX_CAMERA_SIDE)) for frames in arrays]
    height = max(frames.shape[1] for frames in cameras)
    return np.concatenate([np.pad(x, [(0, 0), (0, height - x.shape[1]), (0, 0), (0, 0)]) for x in cameras], axis=2)


def encode_camera_video(episode: Episode) -> bytes:
    """Return an MP4 file with one frame for each observation of `episode`."""
    return encode_video(tile_cameras(episode))
