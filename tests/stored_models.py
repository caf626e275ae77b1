"""Models that both today's code and an earlier release can build."""

from torch import nn

CASES = {
    "default": {},
    "frozen": {"freeze_backbone": True},
    "paper": {"preset": "paper"},
    "concat": {"fusion": "concat"},
    "every norm": {"include": "*"},
    "an ignored select": {"select": "0"},
}


class Nested(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(4, affine=False)
        self.inner = nn.BatchNorm2d(4)

    def forward(self, x):
        return super().forward(self.inner(x).tanh())


def backbone_for():
    from timm.layers import BatchNormAct2d

    norms = [nn.BatchNorm2d(4), BatchNormAct2d(4), Nested(), nn.GroupNorm(2, 4)]
    nn.init.zeros_(norms[0].weight[:1])
    return nn.Sequential(nn.Conv2d(3, 4, 3), *norms, nn.Flatten()).eval()
