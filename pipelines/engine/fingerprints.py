"""Short digests of settings and of directories, by which a stage detects a change of its inputs."""

import hashlib
import json
from pathlib import Path
from typing import Any

MANIFEST_NAME = "stage.json"


def compute_digest(content: Any) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the JSON value `content`."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def compute_file_checksum(path: Path) -> str:
    """Return the SHA-256 of a file. Of an `.npz` archive only the end is read, which holds its members' checksums."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 1024, 0) if path.suffix == ".npz" else 0)
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(path: Path, episode_count: int | None = None) -> str:
    """Return a digest of the file names and contents at `path`. Episodes from `episode_count` on are ignored."""
    if path.is_file():
        return compute_file_checksum(path)
    files = (file for file in path.rglob("[!.]*") if file.is_file() and file.name != MANIFEST_NAME)
    used_files = (f for f in files if episode_count is None or not f.stem.isdigit() or int(f.stem) < episode_count)
    return compute_digest({file.relative_to(path).as_posix(): compute_file_checksum(file) for file in used_files})
