"""The state of one openpi client: its filter, the actions that it executed, and where its episodes start."""

import time
from collections.abc import Mapping
from math import inf
from typing import Any

import numpy as np

from latentcbf.integrations.openpi_config import ProxyConfig
from latentcbf.observations import get_by_path
from latentcbf.runtime.filter import RuntimeFilter


class ClientSession:
    """Filters the policy server's replies to one client, with `safety_filter`, which no other client uses."""

    def __init__(self, safety_filter: RuntimeFilter, config: ProxyConfig) -> None:
        self.safety_filter, self.config, self.spec = safety_filter, config, safety_filter.spec
        self._executed_actions: np.ndarray | None = None  # (k, A); None at the start of an episode
        self._episode_identifier: Any = None
        self._reply_time = inf

    def filter_reply(self, request: dict, reply: dict, request_time: float) -> dict:
        """Return `reply` with filtered `actions`, and with `safety`. `request_time` is on `time.monotonic`."""
        chunk, step_count = np.asarray(reply.get("actions", ())), self.config.executed_steps
        if chunk.ndim != 2 or chunk.shape[1] != self.spec.action_size or chunk.dtype.kind not in "iuf":
            actual = f"{chunk.dtype} of shape {chunk.shape}" if "actions" in reply else f"the keys {[*reply]}"
            raise ValueError(f"the reply must have actions of shape (horizon, {self.spec.action_size}), got {actual}")
        if step_count and step_count > len(chunk):
            raise ValueError(f"serve.executed_steps must be at most the horizon, {len(chunk)}, got {step_count}")
        observation = {
            key: self._read_filter_input(request, key) for key, shape in self.spec.shapes.items() if shape[0]
        }
        self._detect_new_episode(request, request_time)
        start_time = time.monotonic()
        decision = self.safety_filter.filter_chunk(observation, chunk, executed=self._executed_actions)
        self._executed_actions, self._reply_time = decision.actions[:step_count], time.monotonic()
        safety = {"status": decision.status, "cause": decision.cause, "intervened": bool(decision.intervened)}
        actions = decision.actions.astype(np.promote_types(chunk.dtype, np.float32))
        return reply | {"actions": actions, "safety": safety | {"filter_ms": 1000 * (self._reply_time - start_time)}}

    def _detect_new_episode(self, request: dict, request_time: float) -> None:
        """Reset the filter after a pause of `episode_timeout`, or if the entry at `episode_key` has changed."""
        identifier = get_request_entry(request, self.config.episode_key) if self.config.episode_key else ""
        has_timed_out = request_time - self._reply_time > (self.config.episode_timeout or inf)
        has_changed = not np.array_equal(identifier, self._episode_identifier)
        if self._executed_actions is not None and (has_timed_out or has_changed):
            self.safety_filter.reset()
            self._executed_actions = None
        self._episode_identifier = identifier

    def _read_filter_input(self, request: dict, key: str) -> np.ndarray:
        """Return the camera or the proprioception `key`. A channels-first frame is transposed."""
        default_paths = [key] if key in request else self.spec.source_keys.get(key, [key])
        paths, shape = (self.config.observation_keys or {}).get(key, default_paths), self.spec.shapes[key]
        parts = [get_request_entry(request, path) for path in ([paths] if isinstance(paths, str) else paths)]
        array = np.concatenate([np.atleast_1d(part) for part in parts], axis=-1)
        is_channels_first = array.ndim == 3 and array.shape != shape and array.shape == (shape[-1], *shape[:-1])
        return array.transpose(1, 2, 0) if is_channels_first else array


def get_request_entry(request: Mapping, path: str) -> Any:
    """Return `request[path]`, or else `request["a"]["b"]` for the path `a/b`. Raises `ValueError` if it is absent."""
    entry = request.get(path, get_by_path(request, path))
    if entry is None:
        raise ValueError(
            f"the observation must contain {path!r}, got the keys {[*request]}: "
            "check serve.observation_keys and serve.episode_key"
        )
    return entry
