"""Convert ROS, protobuf and JSON messages to frames and named numbers. A message is recognized by its fields."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from latentcbf.data.readers.images import decode_image

MAX_VECTOR_SIZE = 256  # a longer array is a scan, a map or a point cloud
IGNORED_FIELD = re.compile(r"header|layout|(time_?)?stamp|time_from_start|.*covariance|__.*|[A-Z][A-Z_\d]+")
JOINT_FIELDS = ("position", "positions", "velocity", "velocities", "effort")
VIDEO_CODECS = {"h264": "h264", "h265": "hevc", "hevc": "hevc", "vp9": "vp9", "av1": "libdav1d"}
ONE_CHANNEL_DTYPES = {"mono8": "u1", "8uc1": "u1", "mono16": "u2", "16uc1": "u2", "32fc1": "f4"}
PIXEL_FORMATS = {  # image encoding → pixel format of FFmpeg, and bytes per pixel
    **{f"{order}8": (f"{order}24", 3) for order in ("rgb", "bgr")},
    **{f"{order}8": (order, 4) for order in ("rgba", "bgra")},
    **{f"bayer_{order}8": (f"bayer_{order}8", 1) for order in ("rggb", "bggr", "gbrg", "grbg")},
    **dict.fromkeys(["yuv422", "uyvy"], ("uyvy422", 2)),
    **dict.fromkeys(["yuv422_yuy2", "yuyv"], ("yuyv422", 2)),
    "8uc3": ("bgr24", 3),  # an OpenCV matrix
}
DEPTH_HEADER_BYTES = 12  # of compressedDepth: the format, and two quantization parameters

Vectors = dict[str, dict[str, float]]  # suffix of the column key → dimension name → value


def get_fields(message: Any) -> Mapping[str, Any]:
    """Return the fields of a deserialized `message` by name, or nothing if it is not a structure."""
    if hasattr(message, "DESCRIPTOR"):
        return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return message if isinstance(message, Mapping) else getattr(message, "__dict__", {})


def is_image(fields: Mapping[str, Any]) -> bool:
    """Return whether `fields` are those of a raw image, a compressed image or a video packet."""
    return "data" in fields and ("format" in fields or {"encoding", "height", "width"} <= fields.keys())


def extract_vectors(fields: Mapping[str, Any]) -> Vectors:
    """Return the numbers of a message: all under the suffix "", and each field under "/field" if it has several.

    For joint states and trajectories, "" is the first field that is filled, and the dimensions are the joint names.
    """
    if "joint_names" in fields and "points" in fields:  # a streaming controller sends one point
        fields = {"name": fields["joint_names"], **(get_fields(fields["points"][0]) if len(fields["points"]) else {})}
    joint_names = fields.get("name", fields.get("joint_names"))
    if isinstance(joint_names, Sequence) and not isinstance(joint_names, str) and fields.keys() & JOINT_FIELDS:
        parts = {}
        for key in (key for key in JOINT_FIELDS if len(fields.get(key, ()))):
            names = joint_names if len({*joint_names}) == len(fields[key]) else map(str, range(len(fields[key])))
            parts[f"/{key}"] = dict(zip(names, fields[key], strict=True))
        return {"": next(iter(parts.values()))} | parts if parts else {}
    parts = {f"/{key}": part for key, value in fields.items() if (part := dict(_flatten_field(key, value)))}
    combined = {name: value for part in parts.values() for name, value in part.items()}
    return {"": combined} | (parts if len(parts) > 1 else {}) if 0 < len(combined) <= MAX_VECTOR_SIZE else {}


def _flatten_field(key: str, value: Any, depth: int = 0) -> Iterator[tuple[str, float]]:
    """Yield the dotted name and the value of each number in the field `key`."""
    if IGNORED_FIELD.fullmatch(key.rpartition(".")[2]) or isinstance(value, str | bytes) or depth > 6:
        return
    if isinstance(value, int | float | np.generic):
        yield key, float(value)
    elif isinstance(value, np.ndarray | Sequence):
        for index, entry in enumerate(value if len(value) <= MAX_VECTOR_SIZE else ()):
            yield from _flatten_field(f"{key}.{index}", entry, depth + 1)
    else:
        for name, entry in get_fields(value).items():
            yield from _flatten_field(f"{key}.{name}", entry, depth + 1)


class FrameDecoder:
    """Decodes the images of one topic. The packets of a video must all be given, in order."""

    def __init__(self) -> None:
        self._codec: Any = None

    @property
    def is_video(self) -> bool:
        """Whether the messages so far were video packets."""
        return self._codec is not None

    def decode_frame(self, fields: Mapping[str, Any]) -> np.ndarray | None:
        """Return the frame (H, W, C) of a message, or None for a video packet that has none, as before a keyframe."""
        content = base64.b64decode(fields["data"]) if isinstance(fields["data"], str) else bytes(fields["data"])
        if "format" not in fields:
            return _decode_raw_image(fields, content)
        if codec_name := VIDEO_CODECS.get(fields["format"].lower()):
            return self._decode_packet(codec_name, content)
        if "compressedDepth" not in fields["format"]:
            return decode_image(content)
        codes = decode_image(content[DEPTH_HEADER_BYTES:])
        if not fields["format"].startswith("32F"):
            return codes
        scale, offset = np.frombuffer(content[4:DEPTH_HEADER_BYTES], "<f4")  # the codes are inverse depths
        return np.divide(scale, codes - offset, out=np.zeros_like(codes), where=codes > 0)

    def _decode_packet(self, codec_name: str, content: bytes) -> np.ndarray | None:
        import av

        if self._codec is None:
            self._codec = av.CodecContext.create(codec_name, "r")
            self._codec.thread_count = 1  # more threads would delay the output
        try:
            frames = self._codec.decode(av.Packet(content))
        except av.InvalidDataError:
            return None
        return frames[-1].to_ndarray(format="rgb24") if frames else None


def _decode_raw_image(fields: Mapping[str, Any], content: bytes) -> np.ndarray:
    import av

    encoding, height, width = fields["encoding"].lower(), fields["height"], fields["width"]
    rows = np.frombuffer(content, np.uint8).reshape(height, -1)  # a row may be padded
    if encoding in ONE_CHANNEL_DTYPES:
        dtype = np.dtype((">" if fields.get("is_bigendian") else "<") + ONE_CHANNEL_DTYPES[encoding])
        return rows[:, : width * dtype.itemsize].view(dtype).astype(np.float32)[..., None]
    if encoding not in PIXEL_FORMATS:
        raise ValueError(f"encoding must be one of {', '.join([*PIXEL_FORMATS, *ONE_CHANNEL_DTYPES])}, got {encoding}")
    pixel_format, pixel_bytes = PIXEL_FORMATS[encoding]
    if pixel_format == "rgb24":
        return rows[:, : width * 3].reshape(height, width, 3)
    frame: Any = av.VideoFrame(width, height, pixel_format)
    plane = np.frombuffer(frame.planes[0], np.uint8).reshape(height, -1)
    plane[:, : width * pixel_bytes] = rows[:, : width * pixel_bytes]
    return frame.to_ndarray(format="rgb24")
