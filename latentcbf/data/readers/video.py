"""Match the frames of a video file to the rows of an episode, and decode them with av."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latentcbf.data.readers.dataset import wrap_read_errors
from latentcbf.errors import DataError

CONTAINER_FORMATS = "mov,mp4,matroska,webm,avi"  # none of these refers to other files or to the network


class VideoIndex(NamedTuple):
    """The frames of a video, in presentation order."""

    timestamps: np.ndarray  # (N,), in the stream's time base
    seconds: np.ndarray  # (N,)


def read_video_index(path: Path) -> VideoIndex:
    """Return the time of every frame in the video at `path`, without decoding it."""
    with wrap_read_errors(path), _open_container(path) as container:
        stream = container.streams.video[0]
        packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        timestamps = np.sort([packet.dts if packet.pts is None else packet.pts for packet in packets])
        return VideoIndex(timestamps, timestamps * float(stream.time_base))


def match_frames(index: VideoIndex, row_seconds: np.ndarray, interval: tuple[float, float], path: Path) -> np.ndarray:
    """Return the timestamp of the frame for each row of an episode that occupies `interval` of the video, in seconds.

    If there are as many frames as rows, frame t belongs to row t, whatever the lead or jitter of `row_seconds`.
    Otherwise each row has the frame nearest to its time from the start of the interval.
    """
    period = float(np.median(np.diff(index.seconds))) if len(index.seconds) > 1 else 1.0
    start, stop = np.searchsorted(index.seconds, np.array(interval) - period / 2)
    timestamps, seconds = index.timestamps[start:stop], index.seconds[start:stop]
    if len(timestamps) == len(row_seconds):
        return timestamps
    if len(timestamps):
        seconds = seconds - seconds[0]
        nearest = np.searchsorted((seconds[1:] + seconds[:-1]) / 2, row_seconds)
        if (np.abs(seconds[nearest] - row_seconds) <= 0.51 * period).all() and (np.diff(nearest) >= 0).all():
            return timestamps[nearest]
    raise DataError(
        f"{path} must have a frame for each of {len(row_seconds)} rows, with timestamps from {row_seconds[0]:.3f} to "
        f"{row_seconds[-1]:.3f} s, got {len(timestamps)} frames from {interval[0]:.3f} s"
    )


def decode_video(path: Path, timestamps: np.ndarray, is_one_channel: bool) -> Iterator[np.ndarray]:
    """Yield the frame at each of the sorted `timestamps`: RGB (H, W, 3), or (H, W) with the video's bit depth."""
    from av.video.reformatter import VideoReformatter

    pending, reformatter = timestamps[::-1].tolist(), VideoReformatter()  # each frame would otherwise create one
    with wrap_read_errors(path), _open_container(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        container.seek(pending[-1], stream=stream)  # to the preceding keyframe
        for frame in container.decode(stream):
            if frame.pts > pending[-1]:
                break
            gray_format = frame.format.name if frame.format.name.startswith("gray") else "gray"
            while frame.pts == pending[-1]:
                yield reformatter.reformat(frame, format=gray_format if is_one_channel else "rgb24").to_ndarray()
                pending.pop()
                if not pending:
                    return
        raise DataError(f"{path} is damaged: the frame at {float(pending[-1] * stream.time_base):.3f} s is undecodable")


def _open_container(path: Path) -> Any:
    import av

    return av.open(str(path.resolve()), options={"format_whitelist": CONTAINER_FORMATS})
