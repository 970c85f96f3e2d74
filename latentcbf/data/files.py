"""Atomic file writes, and tensors in safetensors files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors.torch import load_file, save


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block succeeds, and is deleted otherwise."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, data: dict) -> None:
    """Write `data` atomically to `path` as indented JSON."""
    with atomic_write(path) as file:
        file.write(json.dumps(data, indent=2).encode() + b"\n")


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """Write `tensors`, from any device, to the safetensors file at `path`."""
    path.write_bytes(save({name: tensor.cpu() for name, tensor in tensors.items()}))


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Return the tensors in the safetensors file at `path`, on the CPU."""
    return load_file(path)
