"""Finds the memory of other libraries' arrays, without copying it."""

import math
import sys
from typing import Any

from ._errors import Error, invalid
from ._native import Element, Span

LEGACY_STREAM = 1  # cudaStreamLegacy: the array protocols do not allow 0
DLPACK_HOST = (1, 3)  # kDLCPU, kDLCUDAHost
DLPACK_CUDA = (2, 13)  # kDLCUDA, kDLCUDAManaged
KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def stream_handle(stream: Any) -> int:
    """The `cudaStream_t` of a stream of CuPy, PyTorch, Numba or cuda-python, or of a number."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", None)
    handle = getattr(stream, "ptr", stream) if handle is None else handle
    if not isinstance(handle, int):
        raise invalid(f"{stream!r} is not a CUDA stream")
    return handle or LEGACY_STREAM


def is_opencl(array: Any) -> bool:
    arrays = sys.modules.get("pyopencl.array")
    return arrays is not None and isinstance(array, arrays.Array)


def span(array: Any, stream: int | None, queue: Any) -> Span:
    """A CUDA array goes on `stream` if there is one, and a pyopencl array on `queue`."""
    if is_opencl(array):
        return _opencl(array, queue)
    try:
        return _export(_plain_tensor(array), stream)
    except Error:
        raise
    except (BufferError, RuntimeError, ValueError) as refusal:
        raise invalid(f"the {type(array).__name__} does not give out its memory: {refusal}") from refusal


def _plain_tensor(array: Any) -> Any:
    """Of PyTorch's tensors, takes the memory without its gradient, as `torch.distributed` does."""
    if not hasattr(array, "is_neg"):
        return array
    if array.is_neg() or array.is_conj():
        raise invalid("the tensor is a negated or conjugated view; pass a copy, as from clone")
    return array.detach() if array.requires_grad else array


def _export(array: Any, stream: int | None) -> Span:
    cuda = _cuda_interface(array)
    if cuda is not None and cuda.get("stream") is not None and stream is None:
        return _interface(array, cuda).on_stream(cuda["stream"])
    if hasattr(array, "__array_interface__") and cuda is None:
        return _interface(array, array.__array_interface__)
    if hasattr(array, "__dlpack__"):
        return _dlpack(array, stream or LEGACY_STREAM)
    if cuda is not None:
        return _interface(array, cuda).on_stream(stream or LEGACY_STREAM)
    try:
        view = memoryview(array)
    except TypeError:
        raise invalid(
            f"a {type(array).__name__} is not an array: it has no buffer, __dlpack__ or CUDA interface"
        ) from None
    # The view fills in the strides that some buffers, such as those of ctypes, leave out.
    if found := Span.of_buffer(view):
        return found
    raise invalid(f"the type {view.format!r} is not supported") if view.c_contiguous else _not_contiguous()


def _cuda_interface(array: Any) -> dict[str, Any] | None:
    try:
        return dict(array.__cuda_array_interface__)
    except (AttributeError, KeyError, TypeError):
        # PyTorch raises the latter two for types that only DLPack can name.
        return None


def _storage(array: Any) -> Any:
    """What holds the memory now. The array itself may be given other memory while a call runs."""
    if hasattr(array, "untyped_storage"):
        return array.untyped_storage()
    # A wrapper holds it in one of its attributes.
    return getattr(array, "base", None), getattr(array, "__dict__", {}).copy()


def _not_contiguous() -> Exception:
    return invalid("the array is not C-contiguous; pass a contiguous copy, as from ascontiguousarray")


def _interface(array: Any, interface: dict[str, Any]) -> Span:
    shape, typestr, data = interface["shape"], interface["typestr"], interface.get("data")
    if typestr[0] == ">" or interface.get("mask") is not None or not isinstance(data, tuple):
        raise invalid("big-endian and masked arrays, and those without an address, are not supported")
    # The interface has no names for the types of ml_dtypes, but the array has.
    name = getattr(getattr(array, "dtype", None), "name", None)
    if not isinstance(name, str):
        kind = KINDS.get(typestr[1])
        name = f"{kind}{8 * int(typestr[2:])}" if kind else typestr.replace("|b1", "bool")
    element, count = Element(name), math.prod(shape)
    expected = int(typestr[2:])
    for length, stride in zip(reversed(shape), reversed(interface.get("strides") or ()), strict=False):
        if count > 0 and length > 1 and stride != expected:
            raise _not_contiguous()
        expected *= length
    return Span(data[0], count, element, (array, interface, _storage(array)), not data[1])


def _dlpack(array: Any, stream: int) -> Span:
    device = int(array.__dlpack_device__()[0])
    if device not in DLPACK_HOST + DLPACK_CUDA:
        raise invalid(f"the array is on a device of DLPack type {device}, neither the host nor a CUDA GPU")
    # Given a stream, the array's library makes it wait for the array.
    on = {"stream": stream} if device in DLPACK_CUDA else {}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **on)
    except TypeError:
        capsule = array.__dlpack__(**on)
    found = Span.of_dlpack(capsule, _storage(array))
    return found.on_stream(stream) if on else found


def _opencl(array: Any, queue: Any) -> Span:
    import pyopencl

    memory = array.base_data
    if queue is None:
        raise invalid("the pyopencl array has no queue; give it one by with_queue")
    if array.size > 0 and not isinstance(memory, pyopencl.MemoryObjectHolder):
        raise invalid("the pyopencl array lies in shared virtual memory, not in a buffer")
    if not array.flags.c_contiguous:
        raise _not_contiguous()
    writable = array.size == 0 or not memory.flags & pyopencl.mem_flags.READ_ONLY
    found = Span(array.offset, array.size, Element(array.dtype.name), (array, memory, queue), writable)
    return found.on_opencl(queue.int_ptr, memory.int_ptr if array.size > 0 else 0)


class OpenClArrays:
    """The pyopencl arrays of one call, which runs on the queue of the first that has one."""

    def __init__(self, *arrays: Any) -> None:
        self.arrays = [array for array in arrays if is_opencl(array)]
        self.queue: Any = next((array.queue for array in self.arrays if array.queue is not None), None)

    def before(self) -> None:
        """Has the call wait for what other queues are doing to the arrays."""
        import pyopencl

        if events := [event for array in self.arrays for event in array.events]:
            pyopencl.enqueue_barrier(self.queue, wait_for=events)

    def after(self) -> None:
        """Has later work on the arrays wait for the call, on any queue."""
        import pyopencl

        event = pyopencl.enqueue_marker(self.queue)
        self.queue.flush()
        complete = pyopencl.command_execution_status.COMPLETE
        for array in self.arrays:
            # `add_event` would wait for older events once there are a dozen, as may dropping a running one.
            running = [it for it in array.events if it.command_execution_status > complete]
            array.events[:] = [*running, event]
