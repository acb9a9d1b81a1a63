"""The names in torch.tpu that scripts for CUDA and for TorchTPU expect."""

import pytest
import torch

from tests.support import counted, run_python

tpu = torch.tpu


def test_eager_mode_is_a_value_and_a_block():
    x, usual = torch.ones(3).to("tpu"), tpu.eager_mode
    assert usual is tpu.EagerMode.DEFER_AND_FUSE
    try:
        tpu.eager_mode = tpu.EagerMode.DEFER_NEVER
        with counted() as counts:
            _results = x.sin(), x.cos()
        assert (tpu.eager_mode, counts["executions"]) == (tpu.get_eager_mode(), 2)
        with tpu.eager_mode(usual):
            assert tpu.eager_mode is usual
        with pytest.raises(TypeError, match=r"EagerMode.*'never'"):
            tpu.eager_mode = "never"
        assert tpu.eager_mode is tpu.EagerMode.DEFER_NEVER
    finally:
        tpu.eager_mode = usual


def test_generators_and_device_of_go_by_device():
    run_python(
        """
        import torch
        first, second = torch.tpu.default_generators
        assert not torch.tpu.is_initialized() and second.device == torch.device("tpu:1")
        second.manual_seed(3)
        x = torch.rand(4, device="tpu:1")
        assert x.tolist() == torch.rand(4, device="tpu:1", generator=torch.Generator("tpu").manual_seed(3)).tolist()
        assert first.initial_seed() != 3
        for holder, index in [(x, 1), (x.untyped_storage(), 1), (x.cpu(), 0)]:
            with torch.tpu.device_of(holder):
                assert torch.tpu.FloatTensor(2).device.index == index
            assert torch.tpu.current_device() == 0
        from torch.tpu.amp import autocast
        from torch.tpu.optimizers import AdamW
        assert AdamW is torch.tpu.optimizers.AdamW
        """,
        TORCH_TPU_PLATFORM="cpu",
        TORCH_TPU_CPU_DEVICES="2",
    )


@pytest.mark.parametrize("name", [name for name in tpu.__all__ if name.endswith("Tensor")])
def test_a_tensor_type_makes_converts_and_recognises_as_the_cpus_does(name):
    ours, theirs = getattr(tpu, name), getattr(torch, name)
    made, converted = ours([[1, 0]]), torch.tensor([[1.0, 0.0]]).type(ours)
    for x in (made, converted):
        assert type(x) is torch.Tensor and x.type() == f"torch.tpu.{name}" and ours.dtype == theirs.dtype
        torch.testing.assert_close(x.cpu(), theirs([[1, 0]]))
    assert (ours(2, 3).shape, ours().shape) == (theirs(2, 3).shape, theirs().shape)
    assert [isinstance(x, ours) for x in (made, made.cpu(), made.cfloat(), 1)] == [True, False, False, False]


def test_amp_casts_scales_and_serves_custom_functions():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        @tpu.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(context, x):
            seen.append(x.dtype)
            return x * 2

        @staticmethod
        @tpu.amp.custom_bwd
        def backward(context, grad):
            return grad * 2

    weight = torch.eye(2).to("tpu").requires_grad_()
    optimizer, scaler = torch.optim.SGD([weight], lr=0.25), tpu.amp.GradScaler(4.0)
    with tpu.amp.autocast():
        square = weight @ weight
        loss = Double.apply(square).trace()
        with tpu.amp.autocast(False):
            seen.append((weight @ weight).dtype)
    scaler.scale(loss).backward()
    assert (square.dtype, seen, weight.grad.tolist()) == (torch.bfloat16, [torch.float32] * 2, [[16, 0], [0, 16]])
    scaler.step(optimizer)
    assert weight.count_nonzero().item() == 0


def test_the_cpu_plugin_is_not_described_as_a_tpu():
    properties = tpu.get_device_properties()
    assert (properties.version, properties.devices_per_chip) == (None, 1)
    assert properties.hbm_bytes_per_chip == properties.hbm_bytes_per_device == tpu.mem_get_info()[1]
    with pytest.raises(AttributeError, match="no peak flops are known for the device 'cpu'"):
        _ = properties.bf16_flops_per_chip
    with pytest.raises(RuntimeError, match="'cpu' is no TPU"):
        properties.topology()


def test_what_needs_hardware_says_so():
    with pytest.raises(AttributeError, match="does not use SparseCores"):
        _ = tpu.get_device_properties().sparse_core_simd_width
    with pytest.raises(AttributeError, match="'LayoutContext': layouts are left to XLA"):
        _ = tpu.LayoutContext


def test_the_mesh_function_has_two_names():
    assert tpu.topology_aware_mesh is tpu.distributed.topology_aware_mesh


def test_excess_precision_skips_a_rounding_only_while_it_is_allowed():
    x, one = torch.tensor([[256.0] * 40, [1] * 40], dtype=torch.bfloat16).to("tpu")
    assert torch.tpu.allow_excess_precision is False
    before = (x + one).float()
    torch.tpu.allow_excess_precision = True
    try:
        assert ((x + one).float().cpu()[0].item(), before[0].item()) == (257, 256)
    finally:
        torch.tpu.allow_excess_precision = False
    assert (x + one).float().cpu()[0].item() == 256
    with pytest.raises(TypeError, match="'yes'"):
        torch.tpu.allow_excess_precision = "yes"
