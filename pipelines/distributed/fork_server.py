"""The start method of worker processes. This module does not import torch.

Importing the libraries takes seconds, so on Linux each worker is a fork of a server that has imported them once. The
command's own process is never forked, because it may hold threads, a GPU or a simulator's graphics context.
"""

import multiprocessing
import sys
from multiprocessing.context import BaseContext

PRELOADED_MODULES = ["pipelines.stages.evaluate"]


def get_process_context() -> BaseContext:
    """Return the context that starts workers. The first call starts the server, and does not wait for its imports."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(PRELOADED_MODULES)
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")
