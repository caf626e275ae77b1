import pytest

from benchmarks.sweep import check


@pytest.mark.parametrize(
    "name",
    [
        "timm/resnet10t",
        "timm/mobilenetv3_small_050",
        "timm/convnext_atto",
        "timm/levit_128s",
        "timm/test_vit",
        "timm/mobilevit_xxs",
        "timm/test_byobnet",
        "torchvision/swin_t",
        "torchvision/shufflenet_v2_x0_5",
        "torchvision/r3d_18",
        "transformers/resnet",
        "transformers/vit",
        "easyfsl/resnet12",
        "torch/conv1d",
    ],
)
def test_promises_hold(name):
    assert check(name) == []
