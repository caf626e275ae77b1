"""What refinement is compared with: simple heads on frozen features, and fine-tuning."""

import copy

import torch
from torch.nn import functional as F

from mate_plugin._torch.precision import fast_precision
from mate_plugin.augment import jiggle

STEPS = 20  # of fine-tuning
FEW_STEPS = 3  # of refinement: the fewest that match fine-tuning in the `steps` row
ALL_WEIGHTS, LORA = "all weights 3e-4", "LoRA 3e-3"  # the best in the `rates` row


def centred(support, query):
    support, query = F.normalize(support), F.normalize(query)
    return F.normalize(support - support.mean(0)), F.normalize(query - support.mean(0))


def ridge(support, labels, query, strength=0.3):
    support, query = centred(support, query)
    gram = support @ support.T + strength * torch.eye(len(support), device=support.device)
    return query @ support.T @ torch.linalg.solve(gram, F.one_hot(labels).float())


def class_means(support, labels, query):
    support, query = centred(support, query)
    return query @ F.normalize(F.one_hot(labels).T.float() @ support).T


def with_lora(backbone):
    """Rank 8, on every linear layer and convolution."""
    from peft import LoraConfig, inject_adapter_in_model

    kinds = (torch.nn.Linear, torch.nn.Conv2d)
    names = [name for name, module in backbone.named_modules() if isinstance(module, kinds)]
    return inject_adapter_in_model(LoraConfig(r=8, lora_alpha=8, target_modules=names), backbone)


def fine_tuned(method, backbone, support, labels):
    """Adam on augmented images against the class means, with refinement's views and precision."""
    torch.manual_seed(0)
    rate, lora = float(method.split()[-1]), method.startswith("LoRA")
    model, generator = copy.deepcopy(backbone).requires_grad_(), torch.Generator().manual_seed(0)
    model = (with_lora(model) if lora else model).eval()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for _ in range(STEPS):
        with fast_precision(support, True):
            features = model(torch.cat([support, jiggle(support, generator)]))
        clean, views = features.float().chunk(2)
        optimizer.zero_grad()
        F.cross_entropy(10 * class_means(clean, labels, views), labels).backward()
        optimizer.step()
    return model
