"""Train a filter from Python.

Training runs in a child process, through the same function as `latentcbf run`. The caller therefore imports no
training framework, needs no `__main__` guard for the worker processes, and may have its own `pipelines` or `policies`.
"""

import codecs
import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from latentcbf.filter import SafetyFilter

ERROR_PREFIX = "latentcbf: "  # of the line in which the command reports an error in the user's input
OUTPUT_TAIL_LENGTH = 8192  # characters that are kept to find that line


def train_filter(
    source: str | os.PathLike[str] | None, output_directory: str | os.PathLike[str], **settings: Any
) -> SafetyFilter:
    """Train, calibrate and assess a filter, and return it. Progress bars and results are written to `sys.stdout`.

    Calling it again resumes an interrupted run, and repeats only the stages whose settings or inputs have changed.

    Args:
        source: A dataset, a run directory or the directory of an `EpisodeWriter`. It may be `output_directory`
            itself. None uses the episodes that `output_directory` has, or collects them in the simulator of `task`.
        output_directory: The run directory, which receives `filter/` and `report/`.
        settings: Keys of the command line. A dict sets the keys of a section, as in `calibrate={"risk": 0.02}`.

    Raises:
        ValueError: A setting or the data is invalid, or the filter is not deployable and `calibrate.check` is true.
        RuntimeError: The training process failed for another reason.
    """
    if "run_dir" in settings:
        raise ValueError(f"run_dir must be given as output_directory, got run_dir={settings['run_dir']!r}")
    run_directory = Path(output_directory).expanduser()
    if source is not None and Path(source).expanduser().resolve() != run_directory.resolve():
        settings = {"source": source} | settings
    _run_training_process([f"run_dir={run_directory}", *format_overrides(settings)])
    return SafetyFilter.load(run_directory / "filter")


def format_overrides(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield each value of the nested `settings` as a `key=value` argument of the command line."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from format_overrides(value, f"{prefix}{key}.")
        elif isinstance(value, str | os.PathLike):
            yield f"{prefix}{key}={os.fspath(value)}"
        else:
            try:
                yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False, default=_convert_numpy_value)}"
            except TypeError:
                raise ValueError(
                    f"{prefix}{key} must be a number, string, path, list, dict or None, got {type(value).__name__}"
                ) from None


def _convert_numpy_value(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(type(value).__name__)
    return value.tolist()


def _run_training_process(overrides: list[str]) -> None:
    """Run `latentcbf run` with `overrides`. The caller's modules are importable, but cannot shadow this project's."""
    import_paths = [sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), *sys.path]
    python_path = os.pathsep.join(str(Path(path).absolute()) for path in import_paths)
    environment = os.environ | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-P", "-m", "pipelines.cli", "run", *overrides]
    with subprocess.Popen(command, 0, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment) as process:
        assert process.stdout
        try:
            output_tail = _relay_output(process.stdout)
            process.wait()
        finally:
            process.kill()  # releases the run directory's lock after an interrupt; stages write atomically
            process.wait()
    if process.returncode:
        last_line = ["", *output_tail.strip().splitlines()][-1]
        if last_line.startswith(ERROR_PREFIX):
            raise ValueError(last_line.removeprefix(ERROR_PREFIX))
        raise RuntimeError(f"the training process exited with status {process.returncode}: {last_line}")


def _relay_output(stream: IO[bytes]) -> str:
    """Copy `stream` to `sys.stdout`, which a notebook displays, and return its end."""
    decoder, output_tail = codecs.getincrementaldecoder("utf-8")("replace"), ""
    while data := stream.read(OUTPUT_TAIL_LENGTH):
        text, encoding = decoder.decode(data), getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
        output_tail = (output_tail + text)[-OUTPUT_TAIL_LENGTH:]
    return output_tail
