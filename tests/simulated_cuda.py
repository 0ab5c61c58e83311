"""Simulated GPUs, so that the CUDA branches run on any machine, with real numbers.

`simulate(count)` changes torch for the rest of the process, so the tests call it in a process of its own. Tensors stay
in host memory, and each storage is marked with the GPU that it is supposed to be on. As real GPUs would, this refuses:

- an operation on tensors of several devices, and `.numpy()` on a GPU's tensor;
- an event that is recorded on the streams of two GPUs.

It also refuses what a real GPU would get wrong in silence: reading a tensor before the stream that reads it has waited
for the stream that copies it. It says nothing about kernels, CUDA graphs, NCCL or speed.
"""

import collections
import contextlib
import dataclasses
import threading
import types

import torch
import torch._dynamo  # These two must see the real torch.cuda when they are imported.
import torchvision  # noqa: F401
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

READS_ON_HOST = ("item", "tolist", "__bool__", "__int__", "__float__")
ONLY_DESCRIBES = ("_parse_to", "__set__", "_has_compatible_shallow_copy_type", "device", "untyped_storage")


@dataclasses.dataclass
class Machine:
    count: int
    capability: tuple[int, int] = (9, 0)
    memory: int = 2**33
    has_kernels: bool = True
    can_pin: bool = True
    allocated: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    """Bytes by GPU. Nothing is ever freed, so a GPU that has been used has less free memory than the others."""
    host_waits: int = 0
    """How often the host has waited for a GPU's results."""


class Current(threading.local):
    """As in CUDA, each thread starts with GPU 0 and the default streams."""

    def __init__(self):
        self.gpu, self.streams = 0, {}


machine, current = Machine(0), Current()


def gpu_number(device):
    """None for the CPU."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    if device.type != "cuda":
        return None
    return current.gpu if device.index is None else device.index


def gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def put_on(gpu, result):
    """Mark the new tensors in an operation's result."""
    if gpu is None:
        return result
    for tensor in tensors_in(result):
        if gpu_of(tensor) is None:
            if tensor.nbytes > machine.memory:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {tensor.nbytes} bytes.")
            tensor.untyped_storage().gpu = gpu
            machine.allocated[gpu] += tensor.nbytes
    return result


# Streams and events


class Stream:
    def __init__(self, device=None):
        self.gpu, self.copies = gpu_number(device), 0
        self.has_waited_for = {}
        """For each other stream, how many of its copies."""

    def wait_stream(self, other):
        self.has_waited_for[other] = other.copies

    def synchronize(self):
        current_stream(self.gpu).wait_stream(self)


DEFAULT_STREAMS = {}


def current_stream(device=None):
    gpu = gpu_number(device)
    return current.streams.get(gpu) or DEFAULT_STREAMS.setdefault(gpu, Stream(gpu))


@contextlib.contextmanager
def on_gpu(device):
    before, current.gpu = current.gpu, gpu_number(device)
    try:
        yield
    finally:
        current.gpu = before


@contextlib.contextmanager
def on_stream(stream):
    before, current.streams = current.streams, current.streams | {stream.gpu: stream}
    try:
        with on_gpu(stream.gpu):
            yield
    finally:
        current.streams = before


class Event:
    def __init__(self, **settings):
        self.gpu = None

    def record(self, stream=None):
        gpu = (stream or current_stream()).gpu
        if self.gpu not in (None, gpu):
            raise RuntimeError(f"Event device {self.gpu} does not match the recording stream's device {gpu}")
        self.gpu = gpu

    def synchronize(self):
        pass

    def query(self):
        return True

    def elapsed_time(self, other):
        assert self.gpu == other.gpu is not None
        return 0.001


# Operations


def check_has_arrived(tensor, operation):
    copier, copy_number = getattr(tensor.untyped_storage(), "copied_by", (None, 0))
    reader = copier and current_stream(copier.gpu)
    if reader is not copier and reader.has_waited_for.get(copier, 0) < copy_number:
        raise RuntimeError(f"{operation} reads a tensor on cuda:{copier.gpu} before its copy has arrived")


def common_gpu(operation, args, inputs):
    """The device on which the operation runs."""
    if operation in ("copy_", "backward"):
        return gpu_of(inputs[0])
    gpus = {gpu_of(tensor) for tensor in inputs if tensor.ndim or gpu_of(tensor) is not None}  # CPU scalars fit any.
    is_indexing = operation in ("__getitem__", "__setitem__") and gpu_of(args[0]) is not None
    is_in_backward = torch._C._current_graph_task_id() != -1  # Autograd's C++ makes tensors that nothing has marked.
    if len(gpus) > 1 and (is_indexing or is_in_backward):
        gpus.discard(None)
    if len(gpus) > 1:
        names = sorted("cpu" if gpu is None else f"cuda:{gpu}" for gpu in gpus)
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} found {names}")
    return next(iter(gpus), None)


def read_attribute(getter, tensor):
    name, gpu = getattr(getter.__self__, "__name__", ""), gpu_of(tensor)
    if gpu is not None and name in ("device", "is_cuda", "is_cpu"):
        return {"device": torch.device("cuda", gpu), "is_cuda": True, "is_cpu": False}[name]
    return put_on(gpu if name == "grad" else None, getter(tensor))


def move(tensor, *target, copy=False, **settings):
    """`Tensor.to`."""
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*target, **settings)
    if target and isinstance(target[0], Tensor):
        gpu = gpu_of(target[0])
    else:
        gpu = gpu_number(device) if device else gpu_of(tensor)
    check_has_arrived(tensor, "to")
    changes_device = gpu != gpu_of(tensor)
    result = tensor.to(
        dtype or tensor.dtype, copy=copy or changes_device, memory_format=layout or torch.preserve_format
    )
    if changes_device and non_blocking and gpu is not None:
        stream = current_stream(gpu)
        stream.copies += 1
        result.untyped_storage().copied_by = stream, stream.copies
    elif changes_device and not non_blocking:
        machine.host_waits += 1
    return put_on(gpu, result)


def compute(function, operation, args, kwargs):
    inputs = tensors_in((args, kwargs))
    for tensor in inputs:
        check_has_arrived(tensor, operation)
    gpu = common_gpu(operation, args, inputs)
    if gpu is not None and operation in ("numpy", "__array__"):
        raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy")
    machine.host_waits += gpu is not None and operation in READS_ON_HOST
    kwargs.pop("pin_memory", None)
    if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
        gpu, kwargs["device"] = gpu_number(kwargs["device"]), "cpu"
    if gpu is not None and not machine.has_kernels:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    return put_on(gpu, function(*args, **kwargs))


class SimulatedOperations(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        operation, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if operation in ONLY_DESCRIBES:
            return function(*args, **kwargs)
        if operation == "__get__":
            return read_attribute(function, *args)
        if operation == "__deepcopy__":
            return put_on(gpu_of(args[0]), function(*args))
        if operation == "to":
            return move(*args, **kwargs)
        if operation == "cpu":
            return move(args[0], "cpu", **kwargs)
        if operation == "cuda":
            return move(args[0], torch.device("cuda", gpu_number(args[1] if args[1:] else None)))
        return compute(function, operation, args, kwargs)


def group_by_simulated_device(lists, with_indices=False, group=torch._C._group_tensors_by_device_and_dtype):
    """Optimizers sort their tensors by this function of torch's C++, which sees the real device."""
    return {(members[0][0][0].device, dtype): members for (_, dtype), members in group(lists, with_indices).items()}


def register_host_memory(*arguments):
    if not machine.can_pin:
        raise RuntimeError("operation not supported")


def do_nothing(*args, **kwargs):
    pass


def simulate(count, **properties):
    """From here on, this process has that many GPUs. The `properties` are those of `Machine`."""
    vars(machine).update(count=count, **properties)
    runtime = types.SimpleNamespace(cudaHostRegister=register_host_memory, cudaHostUnregister=do_nothing)
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: machine.count,
        current_device=lambda: current.gpu,
        set_device=lambda device: setattr(current, "gpu", gpu_number(device)),
        device=on_gpu,
        get_device_name=lambda device: "simulated GPU",
        get_device_capability=lambda device: machine.capability,
        # With one name for all, several ranks take Gloo, as there is no NCCL here.
        get_device_properties=lambda device: types.SimpleNamespace(uuid="simulated", L2_cache_size=2**25),
        is_bf16_supported=lambda including_emulation=True: including_emulation or machine.capability >= (8, 0),
        mem_get_info=lambda device: (2**33 - machine.allocated[gpu_number(device)], 2**33),
        reset_peak_memory_stats=machine.allocated.clear,
        max_memory_allocated=machine.allocated.total,
        Stream=Stream,
        current_stream=current_stream,
        stream=on_stream,
        is_current_stream_capturing=lambda: False,
        Event=Event,
        cudart=lambda: runtime,
        check_error=do_nothing,
        get_rng_state=lambda device=None: torch.zeros(1),
        set_rng_state=do_nothing,
        manual_seed=do_nothing,
        manual_seed_all=do_nothing,
    )
    Tensor.record_stream = do_nothing
    torch.accelerator.is_available, torch.accelerator.current_accelerator = lambda: False, do_nothing

    torch._C._group_tensors_by_device_and_dtype = group_by_simulated_device

    # The arithmetic and the random numbers are really the CPU's.
    autocast = torch.autocast
    torch.autocast = lambda device_type, *args, **kwargs: autocast("cpu", *args, **kwargs)

    run = threading.Thread.run

    def run_with_gpus(thread):  # A mode holds only in the thread that has entered it.
        with SimulatedOperations():
            run(thread)

    threading.Thread.run = run_with_gpus
    SimulatedOperations().__enter__()
