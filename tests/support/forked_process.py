"""Run a command in a process of its own, without importing its libraries again.

The imports take about 10 s, so processes are forks of a server that has made them once.
"""

import multiprocessing
import os
import sys

from latentcbf.training import loop
from pipelines import cli
from pipelines.distributed.fork_server import PRELOADED_MODULES

CONTEXT = multiprocessing.get_context("forkserver")
# Worker pools use the same server.
PRELOADED_MODULES.extend(["pipelines.commands.run", "lightning.fabric", "torch._dynamo", __name__])
CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


def run_cli_with_frequent_checkpoints(arguments, environment):
    os.environ.update(environment)
    loop.CHECKPOINT_INTERVAL_SECONDS = 0.05
    sys.exit(cli.main(arguments))


def start_process(function, *arguments):
    """Return a running `multiprocessing.Process` that calls `function`."""
    process = CONTEXT.Process(target=function, args=arguments)
    process.start()
    return process


def start_cli(*arguments, **environment):
    """Return a process that runs the command `arguments`, with the additional `environment` variables."""
    return start_process(run_cli_with_frequent_checkpoints, arguments, environment)


def wait_for_exit(process):
    """Return the exit status of `process`."""
    process.join()
    return process.exitcode


def wait_until(condition, process):
    """Poll `condition`, and fail if `process` exits first."""
    while not condition():
        assert process.is_alive()
        process.join(0.02)
