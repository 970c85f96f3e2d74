"""Errors in stored files. This module does not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class ArtifactError(ValueError):
    """A stored file is missing, damaged, or inconsistent with the files that it depends on."""


@contextmanager
def wrap_artifact_errors(path: Path) -> Iterator[None]:
    """Re-raise an error from parsing the content of `path` as an `ArtifactError` that names the file."""
    try:
        yield
    except ArtifactError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ArtifactError(f"{path} is damaged: {error!r}") from error


def check_format(directory: Path, stored_format: int, newest_format: int) -> None:
    """Raise `ArtifactError` if the `stored_format` of `directory` is newer than `newest_format`."""
    if stored_format > newest_format:
        raise ArtifactError(
            f"the format of {directory} must be at most {newest_format}, got {stored_format}: upgrade latentcbf"
        )
