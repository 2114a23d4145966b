import contextlib
import copy

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.training.cpu_kernels import CpuKernels


def gradients(network, images, shortcuts, half=False):
    network, images = copy.deepcopy(network), images.clone().requires_grad_()
    with torch.autocast("cpu", enabled=half), CpuKernels() if shortcuts else contextlib.nullcontext():
        output = network(images)
    output.backward(torch.rand(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype))
    return [output.detach(), images.grad, *(parameter.grad for parameter in network.parameters())]


@given(
    kernel=st.sampled_from([3, 4, 5, 7, 9]),
    stride=st.integers(1, 3),
    padded=st.booleans(),
    spare=st.tuples(st.integers(0, 8), st.integers(0, 8)),
    bias=st.booleans(),
    half=st.booleans(),
)
def test_depthwise_gradients_are_torchs_own(kernel, stride, padded, spare, bias, half):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(6, 6, kernel, stride, kernel // 2 * padded, groups=6, bias=bias)
    sides = [more + (max(1, kernel // 2 - 1) if padded else kernel) for more in spare]
    images = torch.randn(2, 6, *sides).contiguous(memory_format=torch.channels_last)
    with CpuKernels():
        assert "Depthwise" in str(layer(images).grad_fn.next_functions if bias else layer(images).grad_fn)
    for ours, exact in zip(
        gradients(layer, images, True, half), gradients(layer, images, False), strict=True
    ):
        assert (ours - exact).abs().max() <= (0.03 if half else 1e-5) * exact.abs().max()


@pytest.mark.parametrize(
    "model",
    ["mobilenetv2_035", "test_efficientnet", "tf_mobilenetv3_small_075", "test_convnext", "test_resnet"],
)
def test_whole_networks_get_the_same_gradients(model):
    torch.manual_seed(0)
    network = timm.create_model(model, num_classes=3).double().to(memory_format=torch.channels_last)
    images = 3 * torch.randn(4, 3, 64, 64).double()
    torch.testing.assert_close(gradients(network, images, True), gradients(network, images, False))
