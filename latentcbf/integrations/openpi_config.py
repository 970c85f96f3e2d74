"""The settings of the openpi proxy."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt


@dataclass(frozen=True)
class ProxyConfig:
    """The `serve.*` keys. Their defaults are in conf/config.yaml."""

    upstream: str | None  # the policy server's URL
    host: Annotated[str, Field(min_length=1)]  # an empty string would select every interface
    port: Annotated[int, Field(ge=0, le=65535)]  # 0 selects a free port
    observation_keys: dict[str, str | list[str]] | None  # a camera or proprio → its keys in the client's observation
    executed_steps: PositiveInt | None  # of each chunk; None is all
    episode_key: str | None  # a change of this entry of the observation starts an episode
    episode_timeout: PositiveFloat | None  # seconds from a reply to the next request that start an episode
    upstream_timeout: PositiveFloat  # seconds
    max_message_megabytes: PositiveFloat
    log: str | None
