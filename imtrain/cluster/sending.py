"""Send any value from rank 0 to all, whatever its size. Large tensors go as they are, and are never pickled."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CHUNK_BYTES = 2**28  # MPI and Gloo count bytes in 32 bits.
LARGE_BYTES = 2**16
Send = Callable[[Tensor], object]
"""Fills a CPU tensor with rank 0's."""


def _send_bytes(tensor: Tensor, send: Send) -> Tensor:
    for chunk in tensor.view(-1).view(torch.uint8).split(CHUNK_BYTES):
        send(chunk)
    return tensor


def send_value(value: Any, send: Send) -> None:
    large: dict[int, Tensor] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if type(item) is not Tensor or item.layout != torch.strided or item.nbytes < LARGE_BYTES:
                return None
            large[id(item)] = item
            return id(item), tuple(item.shape), item.dtype

    Pickler(text := io.BytesIO()).dump(value)
    send(torch.tensor([text.tell()]))
    _send_bytes(torch.frombuffer(text.getbuffer(), dtype=torch.uint8), send)
    for tensor in large.values():
        _send_bytes(tensor.detach().cpu().contiguous(), send)


def receive_value(send: Send) -> Any:
    large: dict[int, Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, about: Any) -> Tensor:
            key, shape, dtype = about
            if key not in large:
                large[key] = _send_bytes(torch.empty(shape, dtype=dtype), send)
            return large[key]

    send(size := torch.zeros(1, dtype=torch.int64))
    text = _send_bytes(torch.empty(int(size), dtype=torch.uint8), send)
    return Unpickler(io.BytesIO(text.numpy().data)).load()
