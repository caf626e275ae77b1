"""Wrap many architectures and check the wrapper's promises on each.

python -m benchmarks.sweep [NAME ...]
"""

import sys
import warnings
from collections import Counter

import timm
import torch
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves

from mate_plugin import Task, wrap_backbone

from . import measure

TIMM = """
resnet10t resnet18 resnet26d resnext26ts seresnet18 ecaresnet26t res2net50_26w_4s resnest14d
skresnet18 resnetv2_18 resnetv2_50d_gn resnetv2_50d_evos resnet50_gn densenet121 dla34 dpn48b
efficientnet_b0 tf_efficientnetv2_b0 efficientnet_lite0 mixnet_s mnasnet_small mobilenetv2_050
mobilenetv3_small_050 mobilenetv4_conv_small lcnet_035 tinynet_e ghostnet_050 ghostnetv2_100
regnetx_002 regnety_002 regnetz_005 repvgg_a0 mobileone_s0 rexnet_100 hrnet_w18_small
cs3darknet_s ese_vovnet19b_dw selecsls42 tresnet_m hgnetv2_b0 hardcorenas_a repghostnet_050
starnet_s050 fasternet_t0 inception_v3 legacy_xception inception_next_atto convmixer_768_32
convnext_atto convnextv2_atto convnext_zepto_rms focalnet_tiny_srf rdnet_tiny mambaout_femto
vit_tiny_patch16_224 vit_tiny_r_s16_p8_224 deit_tiny_distilled_patch16_224 deit3_small_patch16_224
eva02_tiny_patch14_224 cait_xxs24_224 convit_tiny crossvit_tiny_240 pit_ti_224 xcit_nano_12_p16_224
tnt_s_patch16_224 swin_tiny_patch4_window7_224 swinv2_cr_tiny_224 twins_svt_small pvt_v2_b0
coat_lite_tiny davit_tiny gcvit_xxtiny nest_tiny hiera_tiny_224 mvitv2_tiny visformer_tiny
levit_128s levit_conv_128s efficientformer_l1 efficientformerv2_s0 efficientvit_b0 efficientvit_m0
mobilevit_xxs mobilevitv2_050 edgenext_xx_small fastvit_t8 repvit_m0_9 tiny_vit_5m_224
coatnet_pico_rw_224 maxvit_pico_rw_256 poolformer_s12 caformer_s18 mixer_s32_224 gmlp_ti16_224
sequencer2d_s botnet26t_256 halonet26t lambda_resnet26t nf_resnet26 resmlp_12_224
""".split()  # noqa: SIM905
TORCHVISION = """
resnet18 resnext50_32x4d densenet121 googlenet mobilenet_v2 mobilenet_v3_small mnasnet0_5
shufflenet_v2_x0_5 efficientnet_b0 regnet_y_400mf convnext_tiny swin_t swin_v2_t vit_b_32 maxvit_t
squeezenet1_1 r3d_18 r2plus1d_18
""".split()  # noqa: SIM905
OTHERS = ["transformers/resnet", "transformers/vit", "easyfsl/resnet12", "torch/conv1d"]
NAMES = [f"timm/{n}" for n in TIMM] + [f"torchvision/{n}" for n in TORCHVISION] + OTHERS


def build(name):
    """A backbone with random weights, the shape of one input, and the options that it needs."""
    library, model = name.split("/")
    if library == "timm":
        backbone = timm.create_model(model, num_classes=0)
        config = backbone.pretrained_cfg
        fixed = config.get("fixed_input_size") or "min_input_size" in config
        return backbone, config["input_size"] if fixed else (3, 96, 96), {}
    if library == "torchvision":
        size = 224 if "vit" in model else 64
        shape = (3, 4, 32, 32) if model.startswith(("r3d", "r2plus1d")) else (3, size, size)
        return torchvision.models.get_model(model), shape, {}
    if library == "transformers":
        import transformers as hf

        vit = hf.ViTConfig(hidden_size=96, num_hidden_layers=3, intermediate_size=96, image_size=64)
        resnet = hf.ResNetConfig(depths=[1, 1, 1, 1])
        backbone = hf.ViTModel(vit) if model == "vit" else hf.ResNetModel(resnet)
        return backbone, (3, 64, 64), {"select": "pooler_output"}
    if library == "easyfsl":
        from easyfsl.modules import resnet12

        return resnet12(), (3, 32, 32), {}
    return nn.Sequential(nn.Conv1d(2, 8, 5), nn.BatchNorm1d(8), nn.ReLU()), (2, 50), {}


def unsettle(backbone, images):
    """Make random weights behave like trained ones: no zeroed branch, and fitting statistics."""
    with torch.no_grad():
        for parameter in backbone.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(std=0.1)
        for module in backbone.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.momentum = 1.0
        backbone.train()(images)
    backbone.eval()


def distance(found, expected):
    return measure.distance(*(tree_leaves(output)[-1].flatten() for output in (found, expected)))


def check(name):
    """The promises that `name` breaks. A refusal to wrap it is raised."""
    torch.manual_seed(0)
    backbone, shape, options = build(name)
    images, labels = torch.randn(2, 2, *shape), torch.tensor([[0, 1], [0, 1]])
    unsettle(backbone, torch.randn(6, *shape))
    keys = set(backbone.state_dict())
    with torch.no_grad():
        expected = backbone(images.flatten(0, 1))
        net = wrap_backbone(backbone, images[0], **options)
        task = net.embed_task(images, labels)
        kept = {
            "same output": distance(net(images, task=None), expected) == 0,
            "same conditioned output": distance(net(images, task=task), expected) < 1e-4,
            "keys kept": keys <= set(net.state_dict()),
        }
        generators = net.mate.film.generators
        for group in generators.groups:
            group.output_weight.normal_(std=0.02)
        task = Task(torch.randn_like(task.embedding))

    backbone.requires_grad_(False)
    together = tree_leaves(net(images, task=task))[-1]
    (together * torch.randn_like(together)).sum().backward()
    with torch.no_grad():
        alone = [net(images[t], task=task[t]) for t in range(2)]
        effect = distance(alone[1], net(images[1], task=task[0]))
        tolerance = min(1e-3, effect / 20)
        kept["gradient at every layer"] = all(
            group.output_bias.grad.flatten(1).any(1).all() for group in generators.groups
        )
        kept["batch equals one by one"] = max(map(distance, together, alone)) < tolerance
        kept["specializes"] = distance(net.specialize(task[1])(images[1]), alone[1]) < tolerance
    return [promise for promise, held in kept.items() if not held]


def main():
    warnings.simplefilter("ignore")
    outcomes = Counter()
    for name in sys.argv[1:] or NAMES:
        try:
            broken = check(name)
            outcome, detail = "WRONG" if broken else "passed", ", ".join(broken)
        except (ValueError, RuntimeError) as error:
            outcome, detail = "refused", str(error)
        outcomes[outcome] += 1
        print(f"{outcome:8}{name:42}{detail}", flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["WRONG"]))


if __name__ == "__main__":
    main()
