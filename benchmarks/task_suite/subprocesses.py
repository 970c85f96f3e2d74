"""Run `latentcbf` and other Python programs as logged subprocesses."""

import os
import shlex
import subprocess
import sys

from task_suite.definitions import PUSHT_DIRECTORY, REPOSITORY_DIRECTORY
from task_suite.results import read_json


class CommandError(Exception):
    """A subprocess did not produce its output."""


def configure_environment(external_directory):
    """Make the task modules importable and headless, in this process and in its subprocesses."""
    directories = [REPOSITORY_DIRECTORY, PUSHT_DIRECTORY, *([external_directory] if external_directory else [])]
    paths = [str(directory.resolve()) for directory in directories]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


def run_python(arguments, log_path):
    """Run Python with `arguments`, append its output to `log_path`, and return `(exit_code, output)`."""
    command = [sys.executable, *map(str, arguments)]
    with log_path.open("ab", buffering=0) as log_file:
        log_file.write(f"\n$ {shlex.join(command)}\n".encode())
        offset = log_file.tell()
        exit_code = subprocess.run(command, stdout=log_file, stderr=subprocess.STDOUT, check=False).returncode
    return exit_code, log_path.read_bytes()[offset:].decode(errors="replace")


def format_exit(exit_code, output):
    """Return `exit_code` and the last line of `output` as one message."""
    lines = output.strip().splitlines()
    return f"exit code {exit_code}: {lines[-1]}" if lines else f"exit code {exit_code}"


def run_pipeline(arguments, result_path, log_path):
    """Run `latentcbf <arguments>` and return the JSON at `result_path`, which lies in the last stage's directory.

    A run that is not deployable exits non-zero after writing its result. A run that stops earlier also exits non-zero,
    and can leave the result of a previous run, which must not be reported.
    """

    def get_modification_time():
        return result_path.stat().st_mtime_ns if result_path.exists() else None

    previous_time = get_modification_time()
    exit_code, output = run_python(["-m", "pipelines.cli", *arguments], log_path)
    is_cached = f"{result_path.parent.name}: up to date" in output
    if not result_path.exists() or (exit_code and not is_cached and get_modification_time() == previous_time):
        raise CommandError(format_exit(exit_code, output))
    return read_json(result_path)
