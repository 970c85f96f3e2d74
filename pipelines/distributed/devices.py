"""Select the device, the precision and the thread count of a stage."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipelines.config.schema import TrainerConfig
from pipelines.errors import UsageError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def select_training_device(config: TrainerConfig, rank: int = 0) -> torch.device:
    """Return the device of `rank`. Raises `UsageError` if there are fewer GPUs than `config.devices`."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if config.accelerator == "cpu" or (config.accelerator == "auto" and not gpu_count):
        return torch.device("cpu")
    if gpu_count < config.devices:
        raise UsageError(
            f"trainer.devices must be at most the number of GPUs, {gpu_count}, got {config.devices}: "
            "lower it, or give trainer.accelerator=cpu"
        )
    return torch.device("cuda", rank % config.devices)


def uses_mixed_precision(config: TrainerConfig, device: torch.device) -> bool:
    """Return whether the image networks train in bfloat16. Values never do: ε is as small as its rounding error."""
    is_supported = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return is_supported if config.precision == "auto" else config.precision == "mixed"


@contextmanager
def use_thread_count(thread_count: int) -> Iterator[None]:
    """Make torch use `thread_count` threads in the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def configure_allocator() -> None:
    """Make glibc keep freed memory. It otherwise unmaps each large tensor, and page faults dominate an update."""
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(M_TRIM_THRESHOLD, 2**28)
        # Setting any option stops glibc from adapting this threshold, and versions up to 2.34 reject one above 32 MiB.
        if not set_option(M_MMAP_THRESHOLD, 2**28):
            set_option(M_MMAP_THRESHOLD, 2**25)
