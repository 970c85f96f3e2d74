"""Read the topics of one recording, and resample them: each tick takes the last message at or before it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from latentcbf.data.readers.bag_messages import FrameDecoder, extract_vectors, get_fields, is_image
from latentcbf.data.readers.bag_storage import Decoder, create_decoder, open_bag
from latentcbf.data.readers.dataset import FrameColumn, wrap_read_errors
from latentcbf.errors import DataError

IGNORED_TYPE = re.compile(
    r"(tf2?_msgs|rcl_interfaces|rosgraph_msgs|diagnostic_msgs|visualization_msgs|rosbag2_interfaces)/.*"
    r"|.*[/.](CameraInfo|CameraCalibration|PointCloud2?|LaserScan|OccupancyGrid|Path|FrameTransforms?|SceneUpdate|Log)"
)
TICK_TOLERANCE = 1000  # nanoseconds, for times that were rounded


@dataclass
class VectorSeries:
    """The messages of one column. Publishers on one topic may name different dimensions, in any order."""

    type_name: str
    is_field: bool  # whether the column is a part of its topic's messages
    times: list[int] = field(default_factory=list)  # nanoseconds
    rows_by_names: dict[tuple[str, ...], tuple[list[int], list[tuple]]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The name of every dimension, in the order of first occurrence."""
        return [*dict.fromkeys(name for names in self.rows_by_names for name in names)]

    @property
    def start_time(self) -> int:
        """The time from which every dimension has a value."""
        return max(int(self._collect_dimension(name)[0][0]) for name in self.names)

    def append_message(self, time: int, values: dict[str, float]) -> None:
        """Add the `values` that were received at `time`."""
        times, rows = self.rows_by_names.setdefault((*values,), ([], []))
        self.times.append(time)
        times.append(time)
        rows.append((*values.values(),))

    def resample_values(self, ticks: np.ndarray, names: list[str]) -> np.ndarray:
        """Return the dimensions `names` at `ticks`, as (T, D). Before its first message, a dimension is NaN."""
        dimensions = map(self._collect_dimension, names)
        return np.stack([np.append(values, np.nan)[find_latest(times, ticks)] for times, values in dimensions], axis=1)

    def resample_flag(self, ticks: np.ndarray) -> np.ndarray:
        """Return a flag (T,) at `ticks`. It starts at 0, and one that is set between or after the ticks is kept."""
        times, values = self._collect_dimension(self.names[0])
        flags = np.append(values, 0)[find_latest(times, ticks)]
        np.maximum.at(flags, np.searchsorted(ticks + TICK_TOLERANCE, times).clip(max=len(ticks) - 1), values)
        return flags

    def _collect_dimension(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted times (N,) and the values (N,) of the dimension `name`."""
        times, values = list[int](), list[float]()
        for names, (group_times, rows) in self.rows_by_names.items():
            if name in names:
                position = names.index(name)
                times += group_times
                values += [row[position] for row in rows]
        order = np.argsort(times, kind="stable")
        return np.array(times, np.int64)[order], np.array(values, float)[order]


@dataclass
class FrameSeries:
    """The times of the messages of one camera, from its first decodable frame."""

    shape: tuple[int, ...]  # (H, W, C)
    dtype: Any
    undecodable_count: int  # of the video packets before the first keyframe
    times: list[int] = field(default_factory=list)  # nanoseconds

    @property
    def start_time(self) -> int:
        """The time of the first frame."""
        return self.times[0]


@dataclass(frozen=True)
class Recording:
    """The columns of the bag at `path` before resampling, and the cause for each topic that is `unreadable`."""

    path: Path
    cameras: dict[str, FrameSeries]
    vectors: dict[str, VectorSeries]
    unreadable: dict[str, str]

    def resample_frames(self, topic: str, ticks: np.ndarray) -> FrameColumn:
        """Return the frames of the camera `topic` at `ticks`. They are read from the bag on access."""
        series = self.cameras[topic]
        # The running maximum keeps the order of the file, also where a clock was set back.
        positions = find_latest(np.maximum.accumulate(series.times), ticks).clip(0) + series.undecodable_count

        def decode_frames(start: int, stop: int) -> Iterator[np.ndarray]:
            pending, decoder, frame = positions[start:stop][::-1].tolist(), FrameDecoder(), None
            with wrap_read_errors(f"{topic} in {self.path}"), open_bag(self.path) as bag:
                deserialize = create_decoder(bag.channels[topic]) or bytes
                for position, (_, _, content) in enumerate(bag.read_messages([topic])):
                    if position in (0, pending[-1]) or decoder.is_video:
                        decoded_frame = decoder.decode_frame(get_fields(deserialize(content)))
                        if decoded_frame is None and position == pending[-1]:
                            raise DataError(f"{self.path} is damaged: packet {position} of {topic} is undecodable")
                        frame = decoded_frame
                    while frame is not None and position == pending[-1]:
                        yield frame
                        pending.pop()
                        if not pending:
                            return

        return FrameColumn((len(ticks), *series.shape), series.dtype, decode_frames)


def find_latest(times: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    """Return the index of the last of the sorted `times` at or before each of `ticks`, or -1 if there is none."""
    return np.searchsorted(times, ticks + TICK_TOLERANCE, side="right") - 1


def read_recording(path: Path) -> Recording:
    """Read the numbers of every topic in the bag at `path`, and the times of its frames."""
    recording, decoders = Recording(path, {}, {}, {}), dict[str, Decoder]()
    frame_decoders, undecodable_counts = dict[str, FrameDecoder](), dict[str, int]()
    with wrap_read_errors(path), open_bag(path) as bag:
        for topic, channel in bag.channels.items():
            if IGNORED_TYPE.fullmatch(channel.type_name):
                continue
            if decoder := create_decoder(channel):
                decoders[topic] = decoder
            else:
                recording.unreadable[topic] = f"{path} has no usable definition of its type {channel.type_name}"
        for topic, time, content in bag.read_messages([*decoders]):
            if topic in recording.cameras:
                recording.cameras[topic].times.append(time)
            elif topic in recording.unreadable:
                continue
            elif is_image(fields := get_fields(decoders[topic](content))):
                try:
                    frame = frame_decoders.setdefault(topic, FrameDecoder()).decode_frame(fields)
                except (ValueError, OSError) as error:  # an unused camera must not prevent the import
                    recording.unreadable[topic] = f"its first image in {path} is undecodable: {error}"
                    continue
                if frame is None:
                    undecodable_counts[topic] = undecodable_counts.get(topic, 0) + 1
                else:
                    count = undecodable_counts.get(topic, 0)
                    recording.cameras[topic] = FrameSeries(frame.shape, frame.dtype, count, [time])
            else:
                for suffix, values in extract_vectors(fields).items():
                    if topic + suffix not in bag.channels or not suffix:  # a topic takes precedence over a field
                        series = VectorSeries(bag.channels[topic].type_name, bool(suffix))
                        recording.vectors.setdefault(topic + suffix, series).append_message(time, values)
    return recording
