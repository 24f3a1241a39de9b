"""Peak memory since a chosen moment: the GPU's allocations, or on Linux the process's size."""

import contextlib
import ctypes
import gc
import re
from pathlib import Path

import torch


def reset_peak(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or what earlier runs freed would count
        Path("/proc/self/clear_refs").write_text("5")


def peak(device: torch.device) -> int:
    """In bytes; 0 where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    status = Path("/proc/self/status")
    match = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return 1024 * int(match[1]) if match else 0
