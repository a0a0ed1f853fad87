"""Checks that every operator makes. They run on each eager call, so the passing path does little."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _native

FP8 = torch.float8_e4m3fn
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
HALVES = {torch.bfloat16: "bf16", torch.float16: "f16"}
FLOATS = {**HALVES, torch.float32: "f32"}
E8M0 = (torch.uint8, torch.float8_e8m0fnu)
BLOCK = _native.BLOCK
MX_GROUP = _native.MX_GROUP
GPU_ALIGNMENT = _native.GPU_ALIGNMENT
_ON_AMD = torch.version.hip is not None


def needs_dispatcher(x: Tensor, *others: Tensor | None) -> bool:
    """Whether something must see the call as a custom operator: a compiler, a tracer, a subclass or autograd.

    `others` are all the other operands that could have a gradient. Calls that nothing watches skip torch's dispatcher,
    which would take longer than all the rest.
    """
    if forward_ad._current_level >= 0:
        _refuse_tangents(x, *others)
    if is_compiling():
        return True
    if type(x) is not Tensor:
        return isinstance(x, Tensor)
    if is_grad_enabled():
        for operand in (x, *others):
            if getattr(operand, "requires_grad", False):
                return True
    return x.is_meta or _len_torch_dispatch_stack() > 0 or _is_tracing()


def _refuse_tangents(*operands: Tensor | None) -> None:
    """Torch raises on a backward pass through a custom operator, but would take its forward derivative to be zero."""
    unpack: Any = forward_ad.unpack_dual
    if any(isinstance(operand, Tensor) and unpack(operand).tangent is not None for operand in operands):
        raise RuntimeError("an operand has a forward-mode tangent, but tilehone's operators have no derivative")


def refusal(name: str, problem: str) -> ValueError:
    return ValueError(f"operand `{name}`: {problem}")


def blocks(size: int, block: int = BLOCK) -> int:
    return (size + block - 1) // block


def ordinal_of(name: str, tensor: Tensor) -> int:
    """The ordinal of the tensor's GPU, or -1 for the CPU."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"operand `{name}`: is {type(tensor).__name__}, but must be a torch tensor")
    if tensor.is_cuda:
        if _ON_AMD:
            raise refusal(name, "is on an AMD GPU, but tilehone runs on NVIDIA GPUs and CPUs")
        return tensor.get_device()
    if tensor.is_cpu:
        return -1
    raise refusal(name, f"is on {tensor.device}, but tilehone runs on cuda and cpu")


def check(name: str, tensor: Tensor, ordinal: int, dtypes: Collection[torch.dtype]) -> None:
    """Refuses a tensor on another device than the call's, or of another type."""
    if (
        isinstance(tensor, Tensor)
        and tensor.dtype in dtypes
        and (tensor.is_cpu if ordinal < 0 else tensor.is_cuda and tensor.get_device() == ordinal)
    ):
        return
    if ordinal_of(name, tensor) != ordinal:
        place = "cpu" if ordinal < 0 else f"cuda:{ordinal}"
        raise refusal(name, f"is on {tensor.device}, but the operator runs on {place}")
    raise wrong_dtype(name, tensor.dtype, dtypes)


def wrong_dtype(name: str, dtype: torch.dtype, dtypes: Collection[torch.dtype]) -> ValueError:
    problem = f"is {dtype}, but must be {' or '.join(map(str, dtypes))}"
    if dtype == torch.float8_e4m3fnuz and FP8 in dtypes:
        problem += "; FNUZ is the FP8 of AMD's gfx942, which tilehone does not run, so quantise again to e4m3fn"
    return refusal(name, problem)


def wrong_shape(name: str, tensor: Tensor, *needed: int | str) -> ValueError:
    return refusal(name, f"has shape {list(tensor.shape)}, but needs [{', '.join(map(str, needed))}]")


def check_shape(name: str, tensor: Tensor, *needed: int) -> None:
    if tensor.shape != needed:
        raise wrong_shape(name, tensor, *needed)


def check_out(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, place: torch.device, name: str = "out") -> None:
    """Refuses an `out` argument that cannot hold the result."""
    if not isinstance(out, Tensor):
        raise TypeError(f"operand `{name}`: is {type(out).__name__}, but must be a torch tensor")
    if out.device != place:
        raise refusal(name, f"is on {out.device}, but the operator runs on {place}")
    if out.dtype != dtype:
        raise wrong_dtype(name, out.dtype, (dtype,))
    check_shape(name, out, *shape)


def copy_to(out: Tensor | None, result: Tensor) -> Tensor:
    """What a call returns, once it has its result: `out` if there is one, and otherwise the result itself."""
    if out is None:
        return result
    if out is result:
        return written(out)
    check_out(out, result.shape, result.dtype, result.device)
    return out.copy_(result)


def written(out: Tensor) -> Tensor:
    """Autograd must learn of a kernel's write, or a backward pass that saved `out` would use the new values."""
    torch.autograd.graph.increment_version(out)
    return out


def constant(tensor: Tensor) -> Tensor:
    """Tells Inductor's CUDA graphs that a packed weight stays put, or they would copy it before every replay."""
    # What `torch._dynamo.mark_static_address` does, without the seconds that importing it takes.
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return tensor


def is_dense(tensor: Tensor, ordinal: int) -> bool:
    """Whether a kernel can read or write the tensor where it is."""
    return tensor.is_contiguous() and not tensor.is_neg() and (ordinal < 0 or not tensor.data_ptr() % GPU_ALIGNMENT)


def dense(tensor: Tensor, ordinal: int) -> Tensor:
    """The tensor, or a copy if it is lazily negated, is strided, or starts where a GPU kernel cannot read."""
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.is_contiguous() and (ordinal < 0 or not tensor.data_ptr() % GPU_ALIGNMENT):
        return tensor
    # Torch has no strided copy for some of its one-byte types.
    source = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return source.clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def f32_scales(name: str, scales: Tensor, ordinal: int, floats: Collection[torch.dtype] = (torch.float32,)) -> Tensor:
    """Block scales as f32, from one of `floats` or from E8M0."""
    if ordinal_of(name, scales) == ordinal and scales.dtype is torch.float32:
        return scales.resolve_neg() if scales.is_neg() else scales
    check(name, scales, ordinal, (*floats, *E8M0))
    scales = scales.resolve_neg()
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype in E8M0 else scales).float()


def stream_of(ordinal: int) -> int:
    return 0 if ordinal < 0 else torch._C._cuda_getCurrentRawStream(ordinal)


def is_capturing(ordinal: int) -> bool:
    if ordinal < 0:
        return False
    with torch.cuda.device(ordinal):
        return torch.cuda.is_current_stream_capturing()


def refuse_capture(function: str, ordinal: int, advice: str = "call it before the capture") -> None:
    if is_capturing(ordinal):
        raise RuntimeError(f"{function} must wait for the GPU to pack weights, which a CUDA graph cannot; {advice}")


def workspace(like: Tensor, size: int) -> Tensor | None:
    """Scratch memory for one call. Torch reuses it only in the order of this stream, or within this graph's pool."""
    return like.new_empty(size, dtype=torch.uint8) if size else None
