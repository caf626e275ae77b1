import pytest
import torch

from mate_plugin.reference.settings import Settings
from mate_plugin.reference.training.precision import mixed_precision


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("device", "options", "precision"),
    [
        ("cpu", {}, "bfloat16"),
        ("cuda", {}, "bfloat16"),
        ("cuda", {"recipe": "paper"}, "float32"),
        ("cuda", {"precision": "float32"}, "float32"),
        ("cuda", {"backbone": "conv4"}, "float32"),
    ],
)
def test_resnet12_trains_in_bfloat16_where_the_device_has_it(
    monkeypatch, native, device, options, precision
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    settings = Settings.for_device(torch.device(device), **options)
    assert settings.precision == (precision if native else "float32")


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (2, 2), (3, 3), (6, 1)])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (3, 4), (7, 2)])
def test_bfloat16_gradients_are_right_on_tiny_maps(size, kernel, stride):
    conv = torch.nn.Conv2d(32, 32, kernel, stride, kernel // 2).to(
        memory_format=torch.channels_last
    )
    x, gradients = torch.randn(8, 32, *size), []
    for dtype in (torch.float32, torch.bfloat16):
        with mixed_precision(x.device, dtype):
            gradients += torch.autograd.grad(conv(x).float().square().sum(), conv.weight)
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[0].norm()
