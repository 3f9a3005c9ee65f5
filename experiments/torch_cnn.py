"""LeNet-5, AlexNet, VGG16 and ResNets in PyTorch, as the peers of Pullback's presets."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn


def lenet5(classes: int) -> nn.Sequential:
    def act() -> nn.Module:
        return nn.LeakyReLU(0.01, inplace=True)

    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), act(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), act(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), act(), nn.Linear(120, 84), act()),
        nn.Linear(84, classes),
    )


def alexnet(classes: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 11, 4, 2), nn.ReLU(True), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(64, 192, 5, 1, 2), nn.ReLU(True), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(192, 384, 3, 1, 1), nn.ReLU(True)),
        *(nn.Conv2d(384, 256, 3, 1, 1), nn.ReLU(True)),
        *(nn.Conv2d(256, 256, 3, 1, 1), nn.ReLU(True), nn.MaxPool2d(3, 2), nn.Flatten()),
        *(nn.Dropout(), nn.Linear(256 * 6 * 6, 4096), nn.ReLU(True)),
        *(nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(True)),
        nn.Linear(4096, classes),
    )


def vgg16(classes: int) -> nn.Sequential:
    features, before = [], 3
    for channels, depth in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(depth):
            features += [nn.Conv2d(before, channels, 3, padding=1), nn.ReLU(True)]
            before = channels
        features.append(nn.MaxPool2d(2))
    return nn.Sequential(
        *features,
        *(nn.Flatten(), nn.Linear(512 * 7 * 7, 4096), nn.ReLU(True), nn.Dropout()),
        *(nn.Linear(4096, 4096), nn.ReLU(True), nn.Dropout()),
        nn.Linear(4096, classes),
    )


def normalised(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        inner = outputs // 4
        windows = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        if bottleneck:
            windows = [(inputs, inner, 1, 1), (inner, inner, 3, stride), (inner, outputs, 1, 1)]
        layers = [layer for window in windows for layer in (*normalised(*window), nn.ReLU(True))]
        self.branch = nn.Sequential(*layers[:-1])
        same = stride == 1 and inputs == outputs
        self.shortcut = nn.Sequential(*([] if same else normalised(inputs, outputs, 1, stride)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet(depths: tuple[int, ...], bottleneck: bool, classes: int) -> nn.Sequential:
    layers, before = [*normalised(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        channels = (256 if bottleneck else 64) << stage
        for index in range(depth):
            layers.append(Block(before, channels, 2 if stage and not index else 1, bottleneck))
            before = channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, classes))


NETWORKS = {
    "lenet5": lenet5,
    "alexnet": alexnet,
    "vgg16": vgg16,
    "resnet18": partial(resnet, (2, 2, 2, 2), False),
    "resnet50": partial(resnet, (3, 4, 6, 3), True),
}


def training_step(
    name: str,
    shape: tuple[int, ...],
    classes: int,
    *,
    channels_last: bool,
    compiled: bool | str,
    threads: int,
    device: str = "cpu",
    bfloat16: bool = False,
) -> Callable[[int], None]:
    """A contender that repeats forward, backward and the fused update of the config's optimiser.

    The batch is already float32 and in the network's layout. `compiled` may name a mode.
    """
    layout = torch.channels_last if channels_last else torch.contiguous_format
    net = NETWORKS[name](classes).to(device, memory_format=layout)
    for weight in net.parameters():
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight)
    # With one channel, only `empty` gives strides that tell the two layouts apart.
    images = torch.empty(shape, device=device, memory_format=layout).normal_()
    labels = torch.randint(classes, shape[:1], device=device)
    # A rate near zero: a batch learnt by heart gives subnormal gradients, which slow PyTorch.
    optimizer = (
        torch.optim.SGD(net.parameters(), 1e-9, momentum=0.9, weight_decay=5e-4, fused=True)
        if name.startswith(("vgg", "resnet"))
        else torch.optim.AdamW(net.parameters(), 1e-9, weight_decay=0.05, fused=True)
    )

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            return nn.functional.cross_entropy(net(images), labels)

    torch.set_num_threads(threads)
    mode = compiled if isinstance(compiled, str) else None
    forward = torch.compile(loss, dynamic=False, mode=mode) if compiled else loss

    def contender(repeats: int) -> None:
        torch.set_num_threads(threads)
        for _ in range(repeats):
            optimizer.zero_grad()
            forward().backward()
            optimizer.step()
        if images.is_cuda:
            torch.cuda.synchronize()

    return contender
