"""A CUDA device that computes on the CPU: real values, CUDA's device rules, counted waits.

Tensors say `cuda:N`, so every `device.type == "cuda"` branch, CUDA's own autocast lists and
GradScaler run. It knows no CUDA kernel, stream or NCCL, and it uses private parts of
the CPU build of torch 2.13. `sitecustomize.py` installs it, and `gpu_kit.py` sets these:

    SIMULATED_GUARD       guard.cpp, built
    CUDA_VISIBLE_DEVICES  the GPUs that there are
    SIMULATED_CAPABILITY  theirs, like 7.5. Absent: 9.0
    SIMULATED_MEMORY      the bytes that each reports
    SIMULATED_CAP         the bytes that new tensors may take in all, each until it is freed
    SIMULATED_FAULT       an error that every kernel raises
    SIMULATED_LOG         a file that gets a JSON line for each wait of the host, and each hazard
"""

import json
import os
import sys
import threading
import time
import weakref
import zlib
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
_local = threading.local()
_process = SimpleNamespace(
    guard=None, broken=None, pinned=set(), held=weakref.WeakSet(), idle_at=0.0
)
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
COPIES = {aten.copy_, aten._to_copy, aten._foreach_copy_}
WAITING = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.bincount,
    aten.equal,
    aten._unique2,
    aten._coalesce,
    aten.is_nonzero,
    aten._linalg_check_errors,
}
UNSURE = (
    "upsample_bicubic2d_backward",
    "_adaptive_avg_pool2d_backward",
    "avg_pool3d_backward",
    "adaptive_max_pool2d_backward",
    "grid_sampler_2d_backward",
    "reflection_pad1d_backward",
)


def tree_map(change, tree):
    """torch's own takes most of the time of a small operation."""
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)([tree_map(change, x) for x in tree])
    if isinstance(tree, dict):
        return {key: tree_map(change, each) for key, each in tree.items()}
    return change(tree)


def tree_leaves(tree):
    leaves = []
    tree_map(leaves.append, tree)
    return leaves


def _count():
    return len([each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each])


def _properties(device=None):
    major, minor = map(int, os.environ.get("SIMULATED_CAPABILITY", "9.0").split("."))
    memory = int(os.environ.get("SIMULATED_MEMORY", 80 << 30))
    index = device if isinstance(device, int) else getattr(device, "index", None)
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = names[min(current().index if index is None else index, len(names) - 1)]
    machine = zlib.crc32(os.environ.get("SIMULATED_LOG", "").encode())  # each test has its own
    return SimpleNamespace(
        name="Simulated GPU",
        major=major,
        minor=minor,
        total_memory=memory,
        uuid=f"simulated-{machine}-{name}",
    )


def current():
    return torch.device("cuda", getattr(_local, "index", 0))


def launch(seconds):
    """Queue a kernel of this length and return at once. Events and waits come after it."""
    _process.idle_at = max(_process.idle_at, time.perf_counter()) + seconds


def note(kind, what, reached=None):
    """Log an event with the calls that led to it. At a wait, this thread's copies arrive."""
    if kind == "wait":
        time.sleep(max(0, (reached or _process.idle_at) - time.perf_counter()))
        _local.reached = reached or time.perf_counter()
        for target, values in vars(_local).pop("on_the_way", ()):
            target.copy_(values)
    if not (log := os.environ.get("SIMULATED_LOG")):
        return
    frame, calls = sys._getframe(1), []
    while frame:
        file = frame.f_code.co_filename
        if file != __file__ and "/torch/" not in file:
            calls.append(f"{frame.f_code.co_qualname} {Path(file).name}:{frame.f_lineno}")
        frame = frame.f_back
    with Path(log).open("a") as file:
        file.write(json.dumps({"kind": kind, "what": str(what), "calls": calls}) + "\n")


def _copy_later(target, source):
    """A copy to pinned memory that does not block. Read before a wait, it gives nonsense."""
    vars(_local).setdefault("on_the_way", []).append((target, source.real_.clone()))
    return target.fill_(torch.nan if target.is_floating_point() else 0)


def _allocate(tensor):
    if (cap := os.environ.get("SIMULATED_CAP")) and tensor.layout == torch.strided:
        held = {*_process.held, storage := tensor.untyped_storage()}
        if sum(each.nbytes() for each in held) > int(cap):
            told = f"CUDA out of memory. Tried to allocate {storage.nbytes() / 2**20:.2f} MiB."
            raise torch.OutOfMemoryError(told)
        _process.held.add(storage)


class OnGpu(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, real: Tensor, device: torch.device):
        _allocate(real)
        strides = (real.stride(), real.storage_offset()) if real.layout == torch.strided else ()
        self = Tensor._make_wrapper_subclass(
            cls, real.shape, *strides, dtype=real.dtype, layout=real.layout, device=device
        )
        self.real_ = real
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    def tolist(self):
        note("wait", "tolist")
        return self.real_.tolist()

    def resize_(self, *size):
        torch.utils.swap_tensors(self, OnGpu(self.real_.resize_(*size), self.device))
        return self

    def numpy(self, **options):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")

    def __repr__(self):
        return f"OnGpu({self.real_})"


def _same_memory(target, source):
    bare = isinstance(target, OnGpu) and type(source) is Tensor
    return bare and target.real_.data_ptr() == source.data_ptr()


def _raise_any_fault():
    if fault := _process.broken or os.environ.get("SIMULATED_FAULT"):
        raise torch.AcceleratorError(f"CUDA error: {fault}")


def _free_pinned():
    """torch records an event when it frees pinned memory that a copy used, in a destructor."""
    if _process.broken:
        os.abort()


def run(func, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    gpus = {each.device for each in tensors if isinstance(each, OnGpu)}
    asked, op = kwargs.get("device"), func.overloadpacket
    if func.namespace == "c10d" and not gpus and getattr(dist, "simulates_nccl", False):
        raise RuntimeError("No backend type associated with device type cpu")
    if op is aten.is_pinned:  # DDP asserts it
        return True
    if not gpus and not (asked and asked.type == "cuda"):
        out = func(*args, **kwargs)
        if "empty" in op.__name__ and out.layout == torch.strided:
            keep = _process.pinned.add if kwargs.get("pin_memory") else _process.pinned.discard
            keep(out.data_ptr())
            out.pinned = kwargs.get("pin_memory")
        return out
    _raise_any_fault()
    hosts = [each for each in tensors if not isinstance(each, OnGpu) and each.ndim]
    if op in INDEXING and isinstance(args[0], OnGpu):  # CUDA takes indices from the host
        indices = [each for each in args[1] if each is not None]
        hosts = [each for each in hosts if not any(each is index for index in indices)]
        masked = any(each.dtype == torch.bool for each in indices)
        fills = op is not aten.index and len(indices) == 1 and args[2].numel() == 1
        if (masked and not fills) or any(not isinstance(each, OnGpu) for each in indices):
            note("wait", func)
    if op not in COPIES and (hosts or len(gpus) > 1):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    home = asked or next(iter(gpus))
    home = current() if home.type == "cuda" and home.index is None else home
    if home.type == "cuda" and home != current():
        note("hazard", f"work on {home} in a thread whose device is {current()}")
    if op is aten.copy_ and _same_memory(*args[:2]):  # gloo gives DDP its bucket back unwrapped
        return args[0]
    if op in (aten.copy_, aten._to_copy):
        source, target = (args[1], args[0].device) if op is aten.copy_ else (args[0], home)
        if isinstance(source, Tensor) and source.device.type != target.type and source.numel():
            if not (kwargs.get("non_blocking") or args[2:] == (True,)):
                note("wait", f"copy to {target.type}")
            elif source.is_cpu and vars(source).get("pinned"):
                weakref.finalize(source, _free_pinned).atexit = False
            elif op is aten.copy_ and target.type == "cpu":
                if args[0].data_ptr() in _process.pinned:
                    return _copy_later(*args[:2])
                note("wait", "copy to memory that is not pinned")
    if op in WAITING or (func is aten.repeat_interleave.Tensor and not kwargs.get("output_size")):
        note("wait", func)
    if op is aten.bmm and args[0].shape[2] == 1:
        note("hazard", "bmm with inner size 1: a Triton kernel in torch 2.13")
    if op.__name__ in UNSURE and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{func} does not have a deterministic implementation")
    bare, named = tree_map(lambda x: x.real_ if isinstance(x, OnGpu) else x, (args, kwargs))
    if op in (aten._softmax, aten._log_softmax) and bare[2]:  # half to float is CUDA's alone
        bare = bare[0].float(), bare[1], False
    if op in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        bare = (*bare[:3], bare[0].dtype)
    if asked:
        named["device"] = torch.device("cpu")
    try:
        with torch._C._DisableAutocast():
            out = func(*bare, **named)
    except IndexError:  # on CUDA an index out of range ends the process's use of the device
        _process.broken = "device-side assert triggered"
        raise torch.AcceleratorError(f"CUDA error: {_process.broken}") from None
    if func.namespace == "c10d":
        return tree_map(lambda x: OnGpu(x, home) if isinstance(x, Tensor) else x, out)
    if home.type == "cuda":
        out = tree_map(lambda x: OnGpu(x, home) if isinstance(x, Tensor) else x, out)
    return out if out is None or home.type == "cpu" else _aliased(func, args, kwargs, out)


def _aliased(func, args, kwargs, out):
    if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
        first = func._schema.returns[0].alias_info
        return kwargs.get("out", args[0]) if len(func._schema.returns) == 1 and first else out
    if not (func.is_view or func._schema.is_mutable):
        return out
    return return_and_correct_aliasing(func, args, kwargs, out)


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def enter() -> None:
    """Modes belong to a thread."""
    if getattr(_local, "entered", False):
        return
    _local.entered = True
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    Mode().__enter__()


class Event:
    def __init__(self, **options): ...
    def record(self):
        self.time = max(_process.idle_at, time.perf_counter())

    def synchronize(self):
        """An earlier wait that has passed this event leaves nothing to wait for."""
        if self.time > getattr(_local, "reached", 0):
            note("wait", "event", self.time)

    def query(self):
        return self.time <= time.perf_counter()

    def elapsed_time(self, other):
        if not (self.query() and other.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (other.time - self.time)


class _Across(torch.autograd.Function):
    """A copy that counts as no wait, in either direction."""

    @staticmethod
    def forward(context, tensor, device, dtype):
        context.back = tensor.device, tensor.dtype
        return tensor.to(device, dtype, True)

    @staticmethod
    def backward(context, gradient):
        return gradient.to(*context.back, True), None, None


def _recurrent(name):
    """cuDNN's rules: contiguous states, and float16 under any autocast. Computed on the host."""
    real = getattr(torch._VF, name)

    def call(x, state, weights, *rest):
        if not x.is_cuda:
            return real(x, state, weights, *rest)
        if not all(each.is_contiguous() for each in tree_leaves(state)):
            raise RuntimeError("rnn: hx is not contiguous")
        kind = torch.float16 if torch.is_autocast_enabled("cuda") else x.dtype
        wide = torch.promote_types(kind, torch.float32)
        host = tree_map(lambda t: _Across.apply(t.to(kind), "cpu", wide), (x, state, weights))
        out = tree_map(lambda t: _Across.apply(t, x.device, kind), real(*host, *rest))
        return out

    setattr(torch._VF, name, call)


def _keeping_ties(to):
    def call(self, *args, **kwargs):
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            return to(self, *args, **kwargs)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)

    return call


def _set_generator(*_):
    if _process.broken:
        _raise_any_fault()


def _set_device(device) -> None:
    enter()  # this thread may be older than the import of torch
    _local.index = torch.device(device).index or 0
    _process.guard.set_device(_local.index)


def _enter_device(self):
    self.before = current()
    _set_device(torch.device("cuda", max(0, self.idx)))


def install(guard) -> None:
    cuda, _process.guard = torch.cuda, guard
    cuda._lazy_init = cuda.empty_cache = lambda *a: None
    cuda.synchronize = lambda *a: note("wait", "synchronize")
    cuda.is_available, cuda.device_count = lambda: _count() > 0, _count
    cuda.get_device_properties, cuda.get_arch_list = (
        _properties,
        lambda: ["sm_75", "sm_80", "sm_90"],
    )
    cuda.is_bf16_supported = lambda *a, **k: True
    cuda.is_current_stream_capturing = lambda: False
    cuda.current_device = lambda: current().index
    cuda.set_device = _set_device
    # Draws come from the CPU's generator. Setting a GPU's fails after a fault.
    cuda.manual_seed = cuda.manual_seed_all = cuda.set_rng_state = _set_generator
    cuda.get_rng_state = lambda *a: None
    cuda.max_memory_allocated, cuda.Event = lambda *a: 0, Event
    cuda.device_memory_used = lambda device: (1 + device.index) * 10**9
    cuda.utilization, cuda.power_draw = lambda device: 90 + device.index, lambda device: 250_000
    cuda.device.__enter__ = _enter_device
    cuda.device.__exit__ = lambda self, *error: _set_device(self.before)
    # As pinning does, this keeps the strides, and so refuses an expanded tensor.
    Tensor.pin_memory = lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).copy_(t)
    torch.nn.Module.to = _keeping_ties(torch.nn.Module.to)
    torch.nn.RNNBase.flatten_parameters = lambda self: None
    for module in ("torch.utils._foreach_utils", "torch.optim.optimizer"):
        sys.modules[module]._foreach_supported_types.append(OnGpu)
    for name in ("lstm", "gru", "rnn_tanh"):
        _recurrent(name)
    start, join = threading.Thread._bootstrap_inner, dist.init_process_group
    threading.Thread._bootstrap_inner = lambda self: (enter(), start(self))

    def init(backend, **options):  # gloo stands in, and refuses tensors on the host as NCCL does
        options.pop("device_id", None)
        join("gloo", **options)
        if backend == "nccl":
            dist.simulates_nccl = True
            dist.distributed_c10d._get_object_coll_device = lambda group=None: "cuda"

    dist.init_process_group = init
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP's timer is CUDA's own
    enter()
