"""The wire format of openpi: a msgpack map, in which a NumPy array or scalar is a map with its dtype and its data."""

from typing import Any

import msgpack
import numpy as np

ALLOWED_DTYPE_KINDS = "biufSU"  # an object dtype would interpret the sender's bytes as pointers


def encode_message(message: dict) -> bytes:
    """Return `message` as the payload of a binary frame."""
    return msgpack.packb(message, default=_encode_numpy_value)


def decode_message(payload: bytes | str, name: str) -> dict:
    """Return the map in `payload`. Raises `ValueError` with `name` if it is anything else."""
    if isinstance(payload, str):
        raise ValueError(f"{name} must be a binary frame, got the text {payload!r}")
    try:
        message = msgpack.unpackb(payload, object_hook=_decode_numpy_value)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise ValueError(f"{name} must be a msgpack map of NumPy arrays, got {error!r:.200}") from error
    if not isinstance(message, dict):
        raise ValueError(f"{name} must be a msgpack map, got {type(message).__name__}")
    return message


def _encode_numpy_value(value: Any) -> dict:
    if isinstance(value, np.ndarray):
        return {b"__ndarray__": True, b"dtype": value.dtype.str, b"shape": value.shape, b"data": value.tobytes()}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"dtype": value.dtype.str, b"data": value.item()}
    raise TypeError(f"a message must contain only msgpack types and NumPy values, got {type(value).__name__}")


def _decode_numpy_value(fields: dict) -> Any:
    if not fields.keys() & {b"__ndarray__", b"__npgeneric__"}:
        return fields
    dtype = np.dtype(fields[b"dtype"])
    if dtype.kind not in ALLOWED_DTYPE_KINDS:
        raise ValueError(f"unsupported dtype {dtype}")
    if b"__ndarray__" in fields:
        return np.frombuffer(fields[b"data"], dtype).reshape(fields[b"shape"])
    return dtype.type(fields[b"data"])
