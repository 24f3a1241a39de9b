"""The device: choosing it, timing it, and its peak memory (on a Linux CPU, the process's)."""

import contextlib
import ctypes
import gc
import os
import re
import time
from pathlib import Path

import torch


def pick(name: str | None) -> torch.device:
    """Under torchrun, each rank takes its own GPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % max(torch.cuda.device_count(), 1)}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from error


def clock(device: torch.device) -> float:
    """Seconds, read once the device has done all that it was asked to."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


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
