"""Adapts PyTorch's CPU kernels to the arguments, precision and seeds of its CUDA kernels."""

import re

MYPY = False
if MYPY:
    from typing import Any, Callable

    Op = Callable[..., Any]

__tracebackhide__ = True  # pytest omits this module's frames

# Ops whose 16-bit CPU kernels take up to 50 times as long as their float kernels.
PRODUCT_PATTERN = re.compile(r"((b?add)?b?mm|(add)?mv|_?convolution(_backward)?)_?$")
# Ops whose 16-bit CPU kernels round their sums to 16 bits.
SOFTMAX_PATTERN = re.compile(r"_(log_)?softmax(_backward_data)?$")
REDUCTION_PATTERN = re.compile(
    r"(native_(layer|group)_norm(_backward)?|nll_loss(2d)?_forward|embedding_dense_backward)"
    r"\.default$"
)
# Ops without a CPU kernel. PyTorch's reference implementations replace the second group.
WIDENING_PRODUCT_PATTERN = re.compile(r"(b?add)?b?mm\.dtype(_out)?$")
DECOMPOSED_OPS = ("_fused_rms_norm_backward",)


def map_nested(value, transform):
    # type: (Any, Callable[[Any], Any]) -> Any
    if isinstance(value, (list, tuple)):
        return type(value)([map_nested(item, transform) for item in value])
    return transform(value)


def get_next_seed(generator):
    # type: (Any) -> int
    """Advance the CUDA `generator` and return a CPU seed derived from its state."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return hash((generator.initial_seed(), offset))


def wrap_with_gpu_seed(torch, function):
    # type: (Any, Op) -> Op
    """Wrap a random op so that it uses torch.cuda's seed and preserves the CPU generator state."""

    def run_with_seed(*arguments, **kwargs):
        # type: (*Any, **Any) -> Any
        if kwargs.get("generator") is not None:
            return function(*arguments, **kwargs)
        torch.cuda.init()
        rng_state = torch.get_rng_state()
        torch.default_generator.manual_seed(get_next_seed(torch.cuda.default_generators[0]))
        try:
            return function(*arguments, **kwargs)
        finally:
            torch.set_rng_state(rng_state)

    return run_with_seed


def wrap_scalar_arguments(torch, function, tensor_indices):
    # type: (Any, Op, list[int]) -> Op
    """Wrap an op to convert its scalar arguments to tensors.

    A Python kernel receives the 5 in `x % 5` as a scalar, which most ops reject.
    """

    def run_with_tensors(*args, **kwargs):
        # type: (*Any, **Any) -> Any
        arguments = list(args)
        scalar_indices = [
            index for index in tensor_indices if isinstance(args[index], (int, float, complex))
        ]
        for index in scalar_indices:
            operand = next(
                (args[i] for i in tensor_indices if i not in scalar_indices), args[index]
            )
            dtype = torch.result_type(operand, args[index])
            arguments[index] = torch.tensor(args[index], dtype=dtype, device="cpu")
        return function(*arguments, **kwargs)

    return run_with_tensors


def store_result(result, output):
    # type: (Any, Any) -> Any
    """Return `result`, or the `out=` tensor `output` with a copy of it."""
    return result if output is None else output.resize_(result.shape).copy_(result)


def create_float_softmax(torch, name):
    # type: (Any, str) -> Op
    """Return a softmax that computes in float and converts for autocast, as a GPU does."""
    function = getattr(torch.ops.aten, name).default

    def widen_tensor(tensor):
        # type: (Any) -> Any
        return tensor.float() if tensor.dtype in (torch.half, torch.bfloat16) else tensor

    def run_forward(values, dim, half_to_float, out=None):
        # type: (Any, int, bool, Any) -> Any
        result = function(widen_tensor(values), dim, False)
        return store_result(result if half_to_float else result.to(values.dtype), out)

    def run_backward(gradient, output, dim, dtype, out=None, grad_input=None):
        # type: (Any, Any, int, Any, Any, Any) -> Any
        gradient = widen_tensor(gradient)
        result = function(gradient, widen_tensor(output), dim, gradient.dtype).to(dtype)
        return store_result(result, grad_input if out is None else out)

    return run_backward if name.endswith("_backward_data") else run_forward


def convert_floats(torch, values, dtype):
    # type: (Any, Any, Any) -> Any
    """Convert the floating-point tensors in `values` to `dtype`."""
    return map_nested(
        values,
        lambda item: item.to(dtype) if torch.is_tensor(item) and item.is_floating_point() else item,
    )


def wrap_product_in_float(torch, function, is_in_place):
    # type: (Any, Op, bool) -> Op
    """Wrap a product of 16-bit tensors so that it sums in float, as a GPU does."""

    def run_in_float(*arguments, **kwargs):
        # type: (*Any, **Any) -> Any
        values = arguments + tuple(kwargs.values())
        dtypes = {value.dtype for value in values if torch.is_tensor(value)}
        if dtypes not in ({torch.half}, {torch.bfloat16}):
            return function(*arguments, **kwargs)
        output = arguments[0] if is_in_place else kwargs.get("out")
        for key, value in kwargs.items():
            kwargs[key] = convert_floats(torch, value, torch.float)
        result = function(*convert_floats(torch, arguments, torch.float), **kwargs)
        if output is None:
            return convert_floats(torch, result, dtypes.pop())
        return store_result(result, output)

    return run_in_float


def create_widening_product(torch, name):
    # type: (Any, str) -> Op
    """Return the overloads of a product that have an `out_dtype`, which only a GPU implements."""
    function = getattr(torch, name)

    def run_in_float(*arguments, **kwargs):
        # type: (*Any, **Any) -> Any
        output, dtype = kwargs.pop("out", None), arguments[-1]
        sum_dtype = torch.promote_types(dtype, torch.float)
        result = function(*convert_floats(torch, arguments[:-1], sum_dtype), **kwargs).to(dtype)
        return store_result(result, output)

    return run_in_float


def wrap_reduction_in_float(torch, function, name):
    # type: (Any, Op, str) -> Op
    """Wrap a reduction of a 16-bit tensor so that it sums in float, as a GPU does."""

    def run_in_float(*arguments):
        # type: (*Any) -> Any
        dtype = arguments[0].dtype
        if dtype not in (torch.half, torch.bfloat16):
            return function(*arguments)
        results = function(*convert_floats(torch, arguments, torch.float))
        if name == "native_layer_norm":  # its mean and deviation remain float
            return (results[0].to(dtype),) + results[1:]
        return convert_floats(torch, results, dtype)

    return run_in_float


def has_replacement(full_name):
    # type: (str) -> bool
    """Return whether `adapt_op_for_cpu` implements the op `full_name`, which has no CPU kernel."""
    return full_name in DECOMPOSED_OPS or bool(WIDENING_PRODUCT_PATTERN.match(full_name))


def adapt_op_for_cpu(torch, op, name):
    # type: (Any, Any, str) -> Op
    """Return a CPU version of `op` that accepts the same arguments as its CUDA kernel."""
    function = op._op  # type: Op
    if WIDENING_PRODUCT_PATTERN.match(op.__name__):
        return create_widening_product(torch, name)
    if name in DECOMPOSED_OPS:
        function = torch._decomp.decomposition_table[op]
    if PRODUCT_PATTERN.match(name):
        function = wrap_product_in_float(torch, function, is_in_place=name.endswith("_"))
    if REDUCTION_PATTERN.match(op.__name__):
        function = wrap_reduction_in_float(torch, function, name)
    if SOFTMAX_PATTERN.match(name):
        function = create_float_softmax(torch, name)
    if torch.Tag.nondeterministic_seeded in op.tags:
        function = wrap_with_gpu_seed(torch, function)
    positional_arguments = [
        argument for argument in op._schema.arguments if not argument.kwarg_only
    ]
    tensor_indices = [
        index
        for index, argument in enumerate(positional_arguments)
        if str(argument.type) == "Tensor"
    ]
    if len(tensor_indices) > 1 and not torch._C._should_allow_numbers_as_tensors(name):
        function = wrap_scalar_arguments(torch, function, tensor_indices)
    return function
