"""The backbones of the few-shot literature."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Of the last block's length. On CIFAR-FS's validation classes 0.5 to 0.7 do equally well.
_THIRD_BLOCK_LENGTH = 0.6


class Conv4(nn.Sequential):
    """Four blocks of 3×3 convolution, BatchNorm, ReLU and 2×2 max-pooling, flattened.

    It gives 256 features at 32 px and 1600 at 84 px.

    Examples:
        >>> Conv4()(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 256])
    """

    def __init__(self, width: int = 64) -> None:
        blocks = (conv_block(inputs, width) for inputs in (3, width, width, width))
        super().__init__(*blocks, nn.Flatten())


def conv_block(inputs: int, outputs: int) -> nn.Module:
    # ReLU and max-pooling commute, and this order leaves the ReLU a quarter of the work.
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU())


class ResNet12(nn.Module):
    """MetaOptNet's ResNet-12, with its `state_dict` keys, so that its checkpoints load.

    It gives 2560 features at 32 px and 16000 at 84 px.

    Args:
        dropblock_size: 2 for 32 px images and 5 for 84 px.
        drop_rate: Of the dropout after blocks 1 and 2, and of DropBlock after 3 and 4.
        pooled: Average over the positions, for 640 features at any size. MetaOptNet does not.
        third_block: Append the third block's output, averaged over 2×2 squares and scaled to 0.6
            of the other features' length. That gives half as many features again.

    Examples:
        >>> ResNet12()(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 2560])
    """

    def __init__(
        self,
        dropblock_size: int = 2,
        drop_rate: float = 0.1,
        pooled: bool = False,
        third_block: bool = False,
    ) -> None:
        super().__init__()
        self.pooled, self.third_block = pooled, third_block
        self.layer1 = nn.Sequential(_Block(3, 64, nn.Dropout(drop_rate)))
        self.layer2 = nn.Sequential(_Block(64, 160, nn.Dropout(drop_rate)))
        self.layer3 = nn.Sequential(_Block(160, 320, DropBlock(dropblock_size, drop_rate)))
        self.layer4 = nn.Sequential(_Block(320, 640, DropBlock(dropblock_size, drop_rate)))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="leaky_relu")

    def forward(self, images: Tensor, *, last_block_only: bool = False) -> Tensor:
        """The features. `last_block_only` leaves out what `third_block` appends."""
        maps = self.layer3(self.layer2(self.layer1(images)))
        last = self._as_features(self.layer4(maps))
        if last_block_only or not self.third_block:
            return last
        direction = F.normalize(self._as_features(F.avg_pool2d(maps, 2)).float())
        third = _THIRD_BLOCK_LENGTH * last.norm(dim=1, keepdim=True) * direction
        return torch.cat([last, third.to(last.dtype)], 1)

    def _as_features(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3)) if self.pooled else maps.flatten(1)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, drop: nn.Module) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv3 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(
            nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        )
        self.drop = drop

    def forward(self, x: Tensor) -> Tensor:
        y = F.leaky_relu_(self.bn1(self.conv1(x)), 0.1)
        y = F.leaky_relu_(self.bn2(self.conv2(y)), 0.1)
        y = self.bn3(self.conv3(y)).add_(self.downsample(x))
        return self.drop(F.leaky_relu(F.max_pool2d(y, 2), 0.1))


class DropBlock(nn.Module):
    """Drops square patches (Ghiasi et al., NeurIPS 2018), at a rate that rises from 0.

    `calls` counts training calls. It is a buffer outside `state_dict`, whose keys are MetaOptNet's.
    """

    calls: Tensor

    def __init__(self, size: int, rate: float, ramp_calls: int = 40_000) -> None:
        super().__init__()
        self.size, self.rate, self.ramp_calls = size, rate, ramp_calls
        self.register_buffer("calls", torch.tensor(0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        self.calls.add_(1)
        rate = self.rate * (self.calls / self.ramp_calls).clamp(max=1)
        height, width = x.shape[2:]
        size = min(self.size, height, width)
        rows, columns = height - size + 1, width - size + 1
        chance = rate * height * width / (size**2 * rows * columns)
        corners = torch.rand(*x.shape[:2], rows, columns, device=x.device) < chance
        kept = 1 - F.max_pool2d(F.pad(corners.float(), [size - 1] * 4), size, stride=1)
        return x * (kept / kept.mean().clamp(min=1e-6)).to(x.dtype)
