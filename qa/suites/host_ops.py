"""Tests that PyTorch ops redirected to the CPU behave as they do on a GPU.

They require a CUDA build of torch. tests/testing/test_torch.py also runs them.
"""

from importlib import import_module

import pytest

torch = import_module("torch")


def test_op_accepts_scalar_for_tensor_argument() -> None:
    values = torch.arange(4, device="cuda", dtype=torch.int32)
    assert ((values % 3).tolist(), (values % 3).dtype) == ([0, 1, 2, 0], torch.int32)
    assert (values % 1.5).tolist() == [0, 1, 0.5, 0]


def test_op_writes_through_view_and_resizes_output() -> None:
    base, output = torch.zeros(2, 3, device="cuda"), torch.empty(0, device="cuda")
    base.t()[1:].add_(2)
    torch.sum(base, 0, out=output)
    assert output.tolist() == [0, 4, 4]


def test_overlapping_memory_and_mixed_devices_raise() -> None:
    values = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="single memory location"):
        values[1:].add_(values[:-1])
    with pytest.raises(RuntimeError, match="same device"):
        values.add(torch.ones(4))


def test_random_ops_use_only_cuda_seed() -> None:
    state, samples = torch.get_rng_state(), []
    for seed in (1, 1, 2):
        torch.cuda.manual_seed(seed)
        samples.append([torch.rand(3, device="cuda").tolist() for _ in range(2)])
    assert samples[0] == samples[1] != samples[2]
    assert samples[0][0] != samples[0][1]
    assert torch.equal(state, torch.get_rng_state())


def test_softmax_converts_half_to_float_under_autocast() -> None:
    values = torch.zeros(2, device="cuda", dtype=torch.half, requires_grad=True)
    with torch.autocast("cuda"):
        probabilities = values.softmax(0)
    probabilities[0].backward()
    assert (probabilities.dtype, values.grad.tolist()) == (torch.float, [0.25, -0.25])


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_16_bit_product_keeps_dtype_and_writes_to_output(dtype: object) -> None:
    values = torch.ones(2, 2, device="cuda", dtype=dtype)
    output = values.new_empty(0)
    assert torch.mm(values, values, out=output) is output
    assert (output.addmm_(values, values).tolist(), output.dtype) == ([[4, 4], [4, 4]], dtype)
    assert (values @ values).dtype == dtype
    with pytest.raises(RuntimeError, match="dtype"):
        values @ values.float()


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_fused_rms_norm_backward"), reason="torch < 2.9")
def test_ops_without_cpu_kernel_are_replaced() -> None:
    values = torch.ones(1, 257, device="cuda", dtype=torch.bfloat16)
    assert torch.mm(values, values.t(), out_dtype=torch.float).item() == 257
    weight = torch.ones(2, device="cuda", requires_grad=True)
    inputs = torch.tensor([2.0, -2.0], device="cuda")
    torch.nn.functional.rms_norm(inputs, [2], weight, eps=0).sum().backward()
    assert weight.grad.tolist() == [1, -1]


def test_16_bit_layer_norm_sums_in_float() -> None:
    layer = torch.nn.LayerNorm(2, device="cuda", dtype=torch.bfloat16)
    layer(torch.ones(8192, 2, device="cuda", dtype=torch.bfloat16)).sum().backward()
    assert (layer.bias.grad.tolist(), layer.bias.grad.dtype) == ([8192, 8192], torch.bfloat16)


def test_16_bit_log_softmax_is_rounded_once() -> None:
    values = torch.linspace(-3, 3, 64, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(values.log_softmax(0), values.float().log_softmax(0).bfloat16())


def test_attention_and_optimizer_launch_no_torch_kernel() -> None:
    values = torch.ones(1, 1, 8, 64, device="cuda", requires_grad=True)
    torch.nn.functional.scaled_dot_product_attention(values, values, values).sum().backward()
    torch.optim.SGD([values], lr=0.5, foreach=True).step()
    assert values.unique().tolist() == [0.5]


def test_compiled_graph_launches_extension_kernel() -> None:
    scatter = import_module("torch_scatter")
    values, index = torch.arange(3.0, device="cuda"), torch.tensor([0, 0, 1], device="cuda")
    scatter_max = torch.compiler.disable(scatter.scatter_max)  # it cannot be traced
    compiled_function = torch.compile(lambda tensor: scatter_max(tensor * 2, index)[0] + 1)
    assert compiled_function(values).tolist() == [3, 5]


def test_each_tensor_has_separate_allocation() -> None:
    first_tensor, second_tensor = (torch.empty(1, device="cuda") for _ in range(2))
    assert abs(first_tensor.data_ptr() - second_tensor.data_ptr()) > 2**32
