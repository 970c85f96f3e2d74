"""Reuse traced graphs: within a process, from a filter's directory, and from the user's cache directory."""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from latentcbf.runtime.onnx_session import OnnxSession

CACHE_DIRECTORY_VARIABLE = "LATENTCBF_CACHE_DIR"
MAX_CACHE_BYTES = 512 * 2**20
MAX_SESSION_COUNT = 24  # that a process keeps after their filters are deleted
CHECKSUM_SIZE = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Return the user's directory of graphs."""
    return Path(os.environ.get(CACHE_DIRECTORY_VARIABLE) or user_cache_path("latentcbf", appauthor=False)) / "graphs"


def load_session(key: str | None, trace: Callable[[], bytes], stored_directory: Path | None = None) -> OnnxSession:
    """Return a session for the graph with `key`. `trace` is called if no valid copy exists, or if `key` is None.

    `stored_directory` holds the graphs that were stored with the filter. It is only read.
    """
    if key is None:
        return OnnxSession(trace())
    if not (sessions := get_loaded_sessions(key)):
        stored_session = _read_session(stored_directory, key) if stored_directory else None
        sessions.append(stored_session or _load_cached_session(key, trace))
    return sessions[0]


@lru_cache(MAX_SESSION_COUNT)
def get_loaded_sessions(key: str) -> list[OnnxSession]:
    """Return this process's list of sessions for `key`, which is empty until `load_session` appends one."""
    return []


def write_graph(directory: Path, key: str, graph: bytes) -> None:
    """Write `graph` atomically to `directory`, after a checksum that binds it to `key`."""
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = _get_path(directory, uuid.uuid4().hex)  # several processes may write one key
    try:
        temporary_path.write_bytes(_compute_checksum(key, graph) + graph)
        temporary_path.replace(_get_path(directory, key))
    finally:
        temporary_path.unlink(missing_ok=True)


def _load_cached_session(key: str, trace: Callable[[], bytes]) -> OnnxSession:
    directory = get_cache_directory()
    if session := _read_session(directory, key):
        with suppress(OSError):
            os.utime(_get_path(directory, key))  # eviction is in order of this time
        return session
    session = OnnxSession(trace())
    with suppress(OSError):  # the cache is optional, so its directory may be read-only or full
        write_graph(directory, key, session.model)
        _evict_graphs(directory)
    return session


def _read_session(directory: Path, key: str) -> OnnxSession | None:
    """Return None if the graph is missing, damaged, or rejected by `OnnxSession`."""
    with suppress(OSError, ValueError):
        content = _get_path(directory, key).read_bytes()
        if content[:CHECKSUM_SIZE] == _compute_checksum(key, graph := content[CHECKSUM_SIZE:]):
            return OnnxSession(graph)
    return None


def _evict_graphs(directory: Path) -> None:
    """Delete the least recently used graphs, until the others take at most `MAX_CACHE_BYTES`."""
    statuses, total_bytes = {path: path.stat() for path in directory.glob("*.graph")}, 0
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        if (total_bytes := total_bytes + statuses[path].st_size) > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


def _get_path(directory: Path, key: str) -> Path:
    return directory / f"{key[:32]}.graph"


def _compute_checksum(key: str, graph: bytes) -> bytes:
    return hashlib.sha256(key.encode() + graph).digest()
