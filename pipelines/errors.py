"""Errors that the command line reports without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class UsageError(Exception):
    """An error that the user can correct. The message states how."""


def require_extra(extra: str, feature: str, package: str = "") -> None:
    """Raise `UsageError` unless `package` is installed. It defaults to the name of the `extra` that `feature` needs."""
    module_spec = find_spec(package := package or extra)
    if module_spec is None or module_spec.origin is None:  # a directory of that name, such as wandb's logs, has none
        raise UsageError(f'{feature} requires the {extra} extra: pip install ".[{extra}]", or pip install {package}')


@contextmanager
def wrap_usage_errors() -> Iterator[None]:
    """Re-raise a `ValueError` as a `UsageError`. Use it around code that validates the user's input."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from error
