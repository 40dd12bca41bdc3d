"""torchvision's Faster R-CNN as a peer: how it is built, fed and trained."""

import time
from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from common.data.dataset import Sample


def create_resnet_fpn(
    name: str,
    num_classes: int,
    pretrained: bool = True,
    kind: type[FasterRCNN] = FasterRCNN,
    **settings: Any,
) -> FasterRCNN:
    """A detector on the ImageNet weights of timm's `name`: frozen BN, layers 2-4 trained."""
    backbone = resnet_fpn_backbone(
        backbone_name=name.split(".")[0], weights=None, norm_layer=FrozenBatchNorm2d
    )
    if pretrained:
        weights = timm.create_model(name, pretrained=True, num_classes=0).state_dict()
        backbone.body.load_state_dict(weights)
    return kind(backbone, num_classes=num_classes + 1, **settings)


def read_example(sample: Sample, flip: bool = False) -> tuple[Tensor, dict[str, Tensor]]:
    image = decode_image(str(sample.path), ImageReadMode.RGB) / 255
    boxes = torch.tensor(sample.boxes, dtype=torch.float32)
    if flip:
        image = image.flip(-1)
        boxes[:, [0, 2]] = image.shape[-1] - boxes[:, [2, 0]]
    return image, {"boxes": boxes, "labels": torch.tensor(sample.labels) + 1}


def train_detector(model: FasterRCNN, samples: Sequence[Sample], epochs: int) -> float:
    """Train with batch 2, flips and SGD. Returns the seconds."""
    start = time.perf_counter()
    batches = [pair for _ in range(epochs) for pair in torch.randperm(len(samples)).split(2)]
    optimizer = create_sgd_optimizer(model, 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(1, (step + 1) / 100) * (0.1 if step >= 0.75 * len(batches) else 1),
    )
    model.train()
    for batch in batches:
        flips = [bool(torch.rand(()) < 0.5) for _ in batch]
        run_step(model, optimizer, [samples[index] for index in batch.tolist()], flips)
        schedule.step()
    model.eval()
    return time.perf_counter() - start


def create_sgd_optimizer(model: FasterRCNN, rate: float) -> torch.optim.SGD:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.SGD(trained, lr=rate, momentum=0.9, weight_decay=1e-4)


def run_step(
    model: FasterRCNN,
    optimizer: torch.optim.SGD,
    samples: Sequence[Sample],
    flips: Sequence[bool],
    bfloat16: bool = False,
) -> None:
    run_step_on_batch(model, optimizer, *load_batch(model, samples, flips), bfloat16)


def load_batch(
    model: FasterRCNN, samples: Sequence[Sample], flips: Sequence[bool]
) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    device = next(model.parameters()).device
    examples = list(map(read_example, samples, flips))
    images = [image.to(device) for image, _ in examples]
    targets = [{name: value.to(device) for name, value in target.items()} for _, target in examples]
    return images, targets


def run_step_on_batch(
    model: FasterRCNN,
    optimizer: torch.optim.SGD,
    images: list[Tensor],
    targets: list[dict[str, Tensor]],
    bfloat16: bool,
) -> None:
    with torch.autocast(images[0].device.type, torch.bfloat16, bfloat16):
        losses = model(images, targets)
    optimizer.zero_grad()
    torch.stack(list(losses.values())).sum().backward()
    optimizer.step()
