"""The description of one stage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stage:
    """A cached unit of work. Its `name` is that of its output directory."""

    name: str
    command: str  # the command that updates it
    function: Callable[[Any], None]  # receives a `StageContext`
    dependencies: tuple[str, ...]  # earlier stages and external inputs; those that a run lacks are ignored
    settings: tuple[str, ...]  # the top-level keys that its output depends on
    writes_episodes: bool = False  # episodes are written in place, and are never deleted
    is_accelerated: bool = False  # it runs on the GPU, if there is one
    is_distributed: bool = False  # every rank runs it
    is_enabled: bool = True  # whether the present run includes it

    @property
    def relative_directory(self) -> str:
        """Its output directory, relative to the run directory."""
        return f"episodes/{self.name}" if self.writes_episodes else self.name
