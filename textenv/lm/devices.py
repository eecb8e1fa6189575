"""Picks a device, copies to and from it, and allocates on the CPU."""

import ctypes
import functools
import math
import os
import platform

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from textenv.errors import InputError, require

# From this size, numpy asks Linux for huge pages. Torch does not, and its page faults then cost a second a GiB.
HUGE_BYTES = 2**22
_ALIGNMENT = 64
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def pick_device(device: str | torch.device = "auto") -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device == "auto":
        # Several processes can share neither Apple's one GPU nor its tensors.
        is_shared_mps = accelerator == torch.device("mps") and int(os.environ.get("WORLD_SIZE", "1")) > 1
        device = "cpu" if accelerator is None or is_shared_mps else accelerator
    try:
        picked = torch.device(device)
    except RuntimeError as error:
        raise InputError(
            f"Unknown device {device!r}. Use 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'."
        ) from error
    is_seen = picked.type in ("cpu", "meta", accelerator and accelerator.type)
    require(is_seen, f"device={device!r}, but torch sees no GPU of that kind.")
    if picked == torch.device("cuda") and "LOCAL_RANK" in os.environ:
        # Under a launcher, each process has a GPU of its own, which NCCL expects to be the current one.
        picked = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(picked)
    return picked


def device_for_reading(model: nn.Module, device: str | torch.device) -> torch.device:
    """Picks the device for a model that is only read. With "auto", one that is on a GPU stays there."""
    own = next(model.parameters()).device
    return own if device == "auto" and own.type != "cpu" else pick_device(device)


def capacity(device: torch.device) -> int | None:
    """Returns all the memory that `device` has, or None if that cannot be asked."""
    try:
        if device.type == "cpu":
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return torch.accelerator.get_memory_info(device)[1]
    except (AttributeError, ValueError, RuntimeError):
        return None


def multiplies_bf16(device: torch.device) -> bool:
    """Says whether bf16 is the faster arithmetic on `device`. It is not on a CPU, on MPS, or before Ampere."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type not in ("cpu", "mps")


def upload(values: ArrayLike | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies to `device` without waiting. A plain copy to a GPU would wait for all the work queued there."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(**tensors: torch.Tensor) -> dict[str, np.ndarray]:
    """Copies all the tensors to the host with a single wait."""
    if all(tensor.is_cpu for tensor in tensors.values()):
        return {name: tensor.numpy() for name, tensor in tensors.items()}
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors.values()]
    received = torch.cat(parts).cpu().split([len(part) for part in parts])
    return {
        # The copy aligns the bytes for their type.
        name: part.clone().view(tensor.dtype).view(tensor.shape).numpy()
        for (name, tensor), part in zip(tensors.items(), received, strict=True)
    }


def as_bits(marks: torch.Tensor) -> torch.Tensor:
    """Packs booleans [rows, columns] into an eighth of their size, as `np.packbits` does."""
    octets = torch.nn.functional.pad(marks, (0, -marks.shape[1] % 8)).unflatten(1, (-1, 8))
    values = upload(2 ** np.arange(7, -1, -1, dtype=np.uint8), marks.device)
    return (octets * values).sum(2, dtype=torch.uint8)


@functools.cache
def keep_freed_memory() -> None:
    """Makes glibc keep a pass's activations for the next pass, since new pages can cost more than the arithmetic."""
    _set_malloc_option(_M_TRIM_THRESHOLD, -1)
    _set_malloc_option(_M_MMAP_THRESHOLD, 2**25)


def return_freed_memory(from_bytes: int) -> None:
    """Makes glibc return freed blocks of this size or more to the system, from now on."""
    keep_freed_memory()  # It acts only once, so it cannot undo this later.
    _set_malloc_option(_M_MMAP_THRESHOLD, from_bytes)


def _set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def empty_on_cpu(*shape: int) -> torch.Tensor:
    """Allocates an fp32 tensor that is cheap to write for the first time."""
    size = 4 * math.prod(shape)
    if size < HUGE_BYTES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    block = np.empty(size + _ALIGNMENT, dtype=np.uint8)
    # Kernels round differently at other alignments, and a seed must give the same run.
    start = -block.ctypes.data % _ALIGNMENT
    return torch.from_numpy(block[start : start + size].view(np.float32).reshape(shape))
