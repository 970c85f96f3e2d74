"""Repeat a command until it completes. Each attempt exits, or finds the disk full, at a random write."""

import errno
import os
import random
import sys
from itertools import count

from forked_process import run_cli_with_frequent_checkpoints

from pipelines.config.loader import compose_config

KILLED_STATUS = 9


def install_failure(run_directory, remaining_writes, is_disk_full):
    def inject_failure(event, details):
        nonlocal remaining_writes
        opens_for_writing = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens_for_writing or event in ("os.rename", "os.remove", "os.rmdir")) and run_directory in str(details[0]):
            remaining_writes -= 1
            if remaining_writes < 0 and not is_disk_full:
                os._exit(KILLED_STATUS)
            if remaining_writes < 0 and opens_for_writing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(inject_failure)


def repeat_with_crashes(run_directory, arguments, output_path):
    """Write the attempts' output to `output_path`, and then their count. Attempts are forks of this process."""
    with output_path.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    compose_config(arguments[1:])  # every attempt inherits the cached config groups
    rng = random.Random(int(os.environ.get("CRASH_SEED", 0)))
    for attempt_count in count(1):
        write_count, is_disk_full = rng.randint(2, 15 + attempt_count), attempt_count % 3 == 0
        if not (child_pid := os.fork()):  # multiprocessing ends the child too, with the status of its SystemExit
            install_failure(str(run_directory), write_count, is_disk_full)
            run_cli_with_frequent_checkpoints([*arguments, f"run_dir={run_directory}"], {})
        if (exit_status := os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])) == 0:
            break
        assert exit_status == (1 if is_disk_full else KILLED_STATUS) and attempt_count < 200
    print(f"\n{attempt_count}")
