"""Copies between the host and a device. A GPU is idle while its host waits, so each copy waits once at most."""

import numpy as np
import torch
from numpy.typing import ArrayLike


def upload(values: ArrayLike | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain copy to a GPU would wait for all the work that is queued there."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(**tensors: torch.Tensor) -> dict[str, np.ndarray]:
    """All of them in one copy."""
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
    """Booleans [rows, columns] in an eighth of their size, as `np.packbits` gives them."""
    octets = torch.nn.functional.pad(marks, (0, -marks.shape[1] % 8)).unflatten(1, (-1, 8))
    values = upload(2 ** np.arange(7, -1, -1, dtype=np.uint8), marks.device)
    return (octets * values).sum(2, dtype=torch.uint8)
