"""Large CPU tensors that are cheap to write for the first time."""

import ctypes
import math
import platform

import numpy as np
import torch

# From this size, numpy asks Linux for huge pages. Torch does not, and its page faults then cost a second a GiB.
HUGE_BYTES = 2**22
_ALIGNMENT = 64
_M_MMAP_THRESHOLD = -3


def return_freed_memory(from_bytes: int) -> None:
    """From now on. Left alone, glibc keeps the memory of freed tensors that lie between others."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, from_bytes)


def empty(*shape: int) -> torch.Tensor:
    """An fp32 tensor on the CPU."""
    size = 4 * math.prod(shape)
    if size < HUGE_BYTES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    block = np.empty(size + _ALIGNMENT, dtype=np.uint8)
    # Kernels round differently at other alignments, and a seed must give the same run.
    start = -block.ctypes.data % _ALIGNMENT
    return torch.from_numpy(block[start : start + size].view(np.float32).reshape(shape))
