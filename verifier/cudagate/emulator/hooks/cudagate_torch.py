"""Run PyTorch's built-in ops on the CPU, so that the emulator runs only an extension's kernels.

PyPI's torch ships no PTX, and cuBLAS and cuDNN need a GPU. Each ATen op therefore gets a CUDA
kernel that calls its CPU kernel on the tensors' backing host memory. This also covers C++ callers.
"""

import ctypes
import re
import warnings

MYPY = False
if MYPY:
    from typing import Any, Callable

    from . import cudagate_torch_adapters as adapters
    from . import cudagate_trace as trace

    Op = Callable[..., Any]
else:
    import cudagate_torch_adapters as adapters
    import cudagate_trace as trace

__tracebackhide__ = True  # pytest omits this module's frames

# Ops that allocate, pin or describe memory and launch no kernel. They are not overridden.
MEMORY_OPS_PATTERN = re.compile(
    r"(_?empty\w*|resize_\w*|set_|is_set_to|record_stream|\w*pin(ned|_memory)|_local_scalar_dense"
    r"|_efficientzerotensor|_reshape_alias)$"
)
# Ops with a single kernel for all devices, which calls the GPU or cuDNN directly.
DEVICE_GENERIC_OPS = ("copy_", "convolution", "_convolution", "convolution_backward")
# Ops that, like all pointwise ops, reject a mix of CUDA and CPU tensors.
SAME_DEVICE_OPS = ("cat", "mm", "bmm", "addmm", "baddbmm", "gather", "scatter", "scatter_add")
CPU_DISPATCH_KEYS = ("CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
NO_CPU_KERNEL = re.compile(
    r"not implemented for '\w+'|with arguments from the 'CPU' backend|MKL FFT doesn't support.*"
)
MAX_CACHED_BUFFERS = 4096
REGISTERED_OPS = []  # type: list[HostOps]


class HostCall(object):
    """One op call, with each CUDA tensor replaced by a CPU view of the same memory."""

    def __init__(self, ops):
        # type: (HostOps) -> None
        self.ops, self.torch = ops, ops.torch
        self.originals = {}  # type: dict[int, tuple[Any, Any]]
        self.outputs = []  # type: list[tuple[Any, Any]]
        self.has_cpu_array = False
        self.device = None  # type: Any

    def convert_argument(self, value):
        # type: (Any) -> Any
        torch = self.torch
        if isinstance(value, torch.Tensor):
            view = value
            if value.is_cuda:
                view = self.ops.create_view(value)
                self.device = self.device or value.device
            elif value.dim() and value.numel():
                self.has_cpu_array = True
            self.originals[id(view)] = view, value
            return view
        if isinstance(value, (list, tuple)):
            return [self.convert_argument(item) for item in value]
        if isinstance(value, torch.device):
            self.device = value if value.type == "cuda" else self.device
            return self.ops.cpu
        if isinstance(value, torch._C.Generator) and value.device.type == "cuda":
            return torch.Generator().manual_seed(adapters.get_next_seed(value))
        return value

    def convert_output(self, value):
        # type: (Any) -> Any
        """Return a CPU copy of the `out=` tensor `value`, because the op may resize it."""
        if not (isinstance(value, self.torch.Tensor) and value.is_cuda):
            return self.convert_argument(value)
        self.device = self.device or value.device
        copy = self.ops.create_view(value).clone()
        self.originals[id(copy)] = copy, value
        self.outputs.append((copy, value))
        return copy

    def write_outputs(self):
        # type: () -> None
        for copy, value in self.outputs:
            if value.shape != copy.shape:
                value.resize_(copy.shape)
            self.ops.create_view(value).copy_(copy)

    def convert_result(self, value):
        # type: (Any) -> Any
        if not isinstance(value, self.torch.Tensor):
            return value
        if id(value) in self.originals:
            return self.originals[id(value)][1]
        if value.layout != self.torch.strided:
            return value.to(self.device or "cuda")
        cuda_tensor = self.torch.empty_like(value, device=self.device or "cuda")
        self.ops.create_view(cuda_tensor).copy_(value)
        return cuda_tensor


class HostOps(object):
    def __init__(self, torch):
        # type: (Any) -> None
        self.torch = torch
        self.cpu = torch.device("cpu")
        self.library = torch.library.Library("aten", "IMPL")  # keeps the kernels registered
        self.host_view = trace.find_library_function("cudagate_get_host_view")
        self.host_view.argtypes = ctypes.c_void_p, ctypes.c_size_t
        self.host_view.restype = ctypes.c_void_p
        self.is_fallback_reported = False
        self.buffers = {}  # type: dict[tuple[int, int, Any, bool], Any]

    def create_view(self, tensor):
        # type: (Any) -> Any
        """Wait for the device, and return a CPU tensor on the memory of the CUDA `tensor`."""
        torch, dtype = self.torch, tensor.dtype
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=dtype, device=self.cpu)
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        host_address = self.host_view(storage.data_ptr(), size)
        if not host_address:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        # Aliases share a buffer, so that overlap is still detected. A buffer owns no memory.
        key = host_address, size, dtype, torch.is_inference_mode_enabled()
        buffer = self.buffers.get(key)
        if buffer is None:
            memory = (ctypes.c_char * size).from_address(host_address)
            buffer = torch.frombuffer(memory, dtype=dtype, count=size // tensor.element_size())
            self.buffers[key] = buffer
        view = buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if tensor.is_conj():
            torch._C._set_conj(view, True)
        if tensor.is_neg():
            torch._C._set_neg(view, True)
        return view

    def register(self):
        # type: () -> None
        torch = self.torch
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        for qualified_name in torch._C._dispatch_get_all_op_names():
            namespace, _, full_name = qualified_name.partition("::")
            name, _, overload = full_name.partition(".")
            if namespace != "aten" or MEMORY_OPS_PATTERN.match(name):
                continue
            has_both_kernels = has_kernel(qualified_name, "CUDA") and any(
                has_kernel(qualified_name, key) for key in CPU_DISPATCH_KEYS
            )
            if (
                has_both_kernels
                or full_name in DEVICE_GENERIC_OPS
                or adapters.has_replacement(full_name)
            ):
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                aliases = [output.alias_info for output in op._schema.returns if output.alias_info]
                if all(alias.is_write for alias in aliases):  # otherwise it is a view op
                    self.library.impl(op, self.build_kernel(op, name), "CUDA")
        # Make batch norm, attention and similar ops use their generic implementations.
        torch.backends.cudnn.enabled = False
        for backend in ("flash", "mem_efficient", "cudnn"):
            getattr(torch.backends.cuda, "enable_%s_sdp" % backend, bool)(False)
        torch._TorchCompileInductorWrapper.__call__ = self.compile_without_inductor

    def compile_without_inductor(self, graph, inputs, **options):
        # type: (Any, Any, **Any) -> Any
        """Compile with aot_eager, because Inductor would generate GPU code for built-in ops."""
        trace.append_event(
            "host_ops", "torch.compile traced its graphs, which ran op by op without Inductor"
        )
        return self.torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def build_kernel(self, op, name):
        # type: (Any, str) -> Op
        function = adapters.adapt_op_for_cpu(self.torch, op, name)
        output_names = [
            arg.name for arg in op._schema.arguments if arg.kwarg_only and arg.alias_info
        ]
        requires_same_device = name.rstrip("_") in SAME_DEVICE_OPS or (
            self.torch.Tag.pointwise in op.tags and name not in DEVICE_GENERIC_OPS
        )

        def run_on_cpu(*arguments, **kwargs):
            # type: (*Any, **Any) -> Any
            if not self.is_fallback_reported:
                self.is_fallback_reported = True
                trace.append_event("host_ops", "PyTorch's own ops ran on the CPU")
            if len(self.buffers) > MAX_CACHED_BUFFERS:
                self.buffers.clear()
            call = HostCall(self)
            host_arguments = call.convert_argument(arguments)
            for key, value in kwargs.items():
                is_output = key in output_names
                kwargs[key] = adapters.map_nested(
                    value, call.convert_output if is_output else call.convert_argument
                )
            if requires_same_device and call.has_cpu_array:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    "devices, cuda:0 and cpu! (in %s)" % op
                )
            try:
                result = function(*host_arguments, **kwargs)
            except RuntimeError as error:
                match = NO_CPU_KERNEL.search(str(error))
                if match:
                    trace.append_event(
                        "unsupported", "PyTorch cannot run %s on the CPU: %s" % (op, match.group())
                    )
                raise
            call.write_outputs()
            return adapters.map_nested(result, call.convert_result)

        return run_on_cpu


def enable_cpu_fallback(torch):
    # type: (Any) -> None
    # An older torch keeps its CUDA kernels, and a test that launches one is reported as not run.
    is_supported = hasattr(getattr(torch, "Generator", None), "get_offset")  # 2.1
    defer_faults_on_free = trace.find_library_function("cudagate_defer_faults_on_free")
    if is_supported and torch.version.cuda and defer_faults_on_free:
        defer_faults_on_free()
        REGISTERED_OPS.append(HostOps(torch))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
            REGISTERED_OPS[-1].register()
