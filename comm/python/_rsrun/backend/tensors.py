"""Tensors as the library needs them: one element after another, in one of its types."""

from __future__ import annotations

from typing import Sequence

import torch

Tensors = Sequence[torch.Tensor]

# In the order of ncclDataType_t. An old torch lacks some.
NAMES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3fn float8_e5m2".split()
DATA_TYPES = {getattr(torch, name): code for code, name in enumerate(NAMES) if hasattr(torch, name)}
BYTES = DATA_TYPES[torch.uint8]


def check(tensors: Tensors, layout: torch.layout = torch.strided) -> None:
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout is not layout:
            raise ValueError(
                f"rsrun's CPU backend takes dense CPU tensors, not {tensor.layout} on {tensor.device}\n"
                'hint: ask for "gloo", without --comm bundled'
            )


def check_blocks(whole: torch.Tensor, block: torch.Tensor, blocks: int) -> None:
    check([whole, block])
    if whole.dtype != block.dtype or whole.numel() != blocks * block.numel():
        raise ValueError(f"{describe(whole)} are not {blocks} blocks of {describe(block)}")


def check_list(parts: Tensors, block: torch.Tensor, blocks: int) -> None:
    check([*parts, block])
    if len(parts) != blocks:
        raise ValueError(f"a list of {len(parts)} tensors does not have one for each of {blocks} ranks")
    for part in parts:
        if part.dtype != block.dtype or part.numel() != block.numel():
            raise ValueError(f"a tensor in the list has {describe(part)}, not {describe(block)}")


def describe(tensor: torch.Tensor) -> str:
    return f"{tensor.numel()} elements of {tensor.dtype}"


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if its memory is just its values in order, and else a copy."""
    if type(tensor) is not torch.Tensor:
        # The result of a functional collective wraps the tensor that has the memory.
        tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
        if tensor.numel() and not tensor.data_ptr():
            raise ValueError(f"a {type(tensor).__name__} has no memory of its own to communicate")
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def unpack(data: torch.Tensor, tensor: torch.Tensor) -> None:
    """Stores what was written to `packed(tensor)`."""
    if data is not tensor:
        # This mode may write to parameters and to inference tensors alike.
        with torch.inference_mode():
            # The elements along an expanded dimension share their memory. As with gloo, it gets the first one's value.
            for dimension, stride in enumerate(tensor.stride()):
                if stride == 0 and tensor.shape[dimension] > 1:
                    tensor, data = tensor.narrow(dimension, 0, 1), data.narrow(dimension, 0, 1)
            tensor.copy_(data)


def joined(parts: Tensors) -> torch.Tensor:
    return torch.cat([packed(part).detach().view(-1) for part in parts])


def unjoin(data: torch.Tensor, parts: Tensors) -> None:
    for piece, part in zip(data.split([part.numel() for part in parts]), parts):
        unpack(piece.view(part.shape), part)


def extent(tensor: torch.Tensor, elements: int) -> tuple[int, int]:
    """The count and the type for moving that many elements. A type that the library lacks goes as bytes."""
    code = DATA_TYPES.get(tensor.dtype)
    return (elements * tensor.element_size(), BYTES) if code is None else (elements, code)
