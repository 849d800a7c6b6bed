"""The convolutional and recurrent families as PyTorch modules, with their published layers.

The weights are random. `families.py` exports them.
"""

import itertools

import torch
from torch import nn
from torch.nn import functional


def unit(inputs, outputs, kernel, stride=1, padding=None, groups=1, activation=nn.ReLU):
    """A convolution, a batch norm and an activation. By default the padding keeps the size."""
    sides = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = [each // 2 for each in sides] if padding is None else padding
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def leaky(*arguments):
    return unit(*arguments, activation=lambda: nn.LeakyReLU(0.1))


def mish(*arguments):
    return unit(*arguments, activation=nn.Mish)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gated(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


class Joined(nn.ModuleList):
    """Branches whose results are concatenated along the channels."""

    def __init__(self, *branches):
        super().__init__(nn.Sequential(*x) if isinstance(x, list) else x for x in branches)

    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Summed(Joined):
    def forward(self, x):
        return self[0](x) + self[1](x)


def classifier(channels, classes=1000):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def densenet121():
    def preactivated(inputs, outputs, kernel):
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        return [nn.BatchNorm2d(inputs), nn.ReLU(), conv]

    layers, channels = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for block, depth in enumerate((6, 12, 24, 16)):
        for _ in range(depth):
            layers.append(Joined([], [*preactivated(channels, 128, 1), *preactivated(128, 32, 3)]))
            channels += 32
        if block < 3:
            layers += [*preactivated(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(), *classifier(channels))


def _inverted_residuals(rows, activation, is_gated):
    """`rows` has each stage's expansion, channels, blocks, stride and kernel."""
    layers, channels = [unit(3, 32, 3, 2, activation=activation)], 32
    for expansion, outputs, blocks, stride, kernel in rows:
        for step in [stride] + [1] * (blocks - 1):
            wide, narrow = channels * expansion, channels // 4
            block = [unit(channels, wide, 1, activation=activation)] if expansion > 1 else []
            block.append(unit(wide, wide, kernel, step, groups=wide, activation=activation))
            if is_gated:
                squeeze = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, narrow, 1), activation()]
                block.append(Gated(*squeeze, nn.Conv2d(narrow, wide, 1), nn.Sigmoid()))
            block.append(unit(wide, outputs, 1, activation=nn.Identity))
            layers.append((Residual if (step, channels) == (1, outputs) else nn.Sequential)(*block))
            channels = outputs
    return nn.Sequential(*layers, unit(channels, 1280, 1, activation=activation), *classifier(1280))


def mobilenet_v2():
    rows = [
        (1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 32, 3, 2, 3), (6, 64, 4, 2, 3), (6, 96, 3, 1, 3),
        (6, 160, 3, 2, 3), (6, 320, 1, 1, 3),
    ]  # fmt: skip
    return _inverted_residuals(rows, nn.ReLU6, is_gated=False)


def efficientnet_b0():
    rows = [
        (1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3), (6, 112, 3, 1, 5),
        (6, 192, 4, 2, 5), (6, 320, 1, 1, 3),
    ]  # fmt: skip
    return _inverted_residuals(rows, nn.SiLU, is_gated=True)


def _rectified(*arguments):
    return [nn.Conv2d(*arguments), nn.ReLU()]


def squeezenet():
    """Version 1.1."""
    layers, channels = _rectified(3, 64, 3, 2), 64
    for widths in ((16, 16), (32, 32), (48, 48, 64, 64)):
        layers.append(nn.MaxPool2d(3, 2, ceil_mode=True))
        for x in widths:
            expanded = Joined(_rectified(x, 4 * x, 1), _rectified(x, 4 * x, 3, 1, 1))
            layers += [*_rectified(channels, x, 1), expanded]
            channels = 8 * x
    return nn.Sequential(*layers, *_rectified(512, 1000, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def inception_v3():
    row, column = (1, 7), (7, 1)

    def chain(channels, *steps):
        """Each step is a width and a kernel. With a stride too, it is not padded."""
        layers = []
        for width, kernel, *stride in steps:
            layers.append(unit(channels, width, kernel, *stride, padding=0 if stride else None))
            channels = width
        return layers

    def block(channels, pooled, *branches):
        pool = [nn.AvgPool2d(3, 1, 1), unit(channels, pooled, 1)] if pooled else nn.MaxPool2d(3, 2)
        return Joined(*(chain(channels, *each) for each in branches), pool)

    def last(channels):
        forked = lambda: Joined(unit(384, 384, (1, 3)), unit(384, 384, (3, 1)))
        wide = [*chain(channels, (448, 1), (384, 3)), forked()]
        pool = [nn.AvgPool2d(3, 1, 1), unit(channels, 192, 1)]
        return Joined(unit(channels, 320, 1), [unit(channels, 384, 1), forked()], wide, pool)

    layers = [*chain(3, (32, 3, 2), (32, 3, 1), (64, 3)), nn.MaxPool2d(3, 2)]
    layers += [*chain(64, (80, 1), (192, 3, 1)), nn.MaxPool2d(3, 2)]
    for channels, pooled in ((192, 32), (256, 64), (288, 64)):
        layers.append(
            block(channels, pooled, [(64, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)])
        )
    layers.append(block(288, 0, [(384, 3, 2)], [(64, 1), (96, 3), (96, 3, 2)]))
    for x in (128, 160, 160, 192):
        double = [(x, 1), (x, column), (x, row), (x, column), (192, row)]
        layers.append(block(768, 192, [(192, 1)], [(x, 1), (x, row), (192, column)], double))
    factored = [(192, 1), (192, row), (192, column), (192, 3, 2)]
    layers += [block(768, 0, [(192, 1), (320, 3, 2)], factored), last(1280), last(2048)]
    return nn.Sequential(*layers, *classifier(2048))


def tiny_yolo_v2():
    layers = []
    for inputs, outputs in itertools.pairwise((3, 16, 32, 64, 128, 256)):
        layers += [leaky(inputs, outputs, 3), nn.MaxPool2d(2)]
    layers += [leaky(256, 512, 3), nn.ReplicationPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1)]
    return nn.Sequential(
        *layers, leaky(512, 1024, 3), leaky(1024, 1024, 3), nn.Conv2d(1024, 125, 1)
    )


class YoloV4(nn.Module):
    def __init__(self):
        super().__init__()

        def stage(inputs, outputs, depth):
            half = outputs if depth == 1 else outputs // 2
            blocks = [Residual(mish(half, inputs, 1), mish(inputs, half, 3)) for _ in range(depth)]
            both = Joined(
                [mish(outputs, half, 1), *blocks, mish(half, half, 1)], mish(outputs, half, 1)
            )
            return nn.Sequential(mish(inputs, outputs, 3, 2), both, mish(2 * half, outputs, 1))

        def alternating(inputs, x, count):
            pairs = ([leaky(x, 2 * x, 3), leaky(2 * x, x, 1)] for _ in range(count // 2))
            return nn.Sequential(leaky(inputs, x, 1), *itertools.chain(*pairs))

        pools = Joined([], *(nn.MaxPool2d(size, 1, size // 2) for size in (5, 9, 13)))
        first = nn.Sequential(
            mish(3, 32, 3), stage(32, 64, 1), stage(64, 128, 2), stage(128, 256, 8)
        )
        top = [stage(512, 1024, 4), alternating(1024, 512, 3), pools, alternating(2048, 512, 3)]
        self.backbone = nn.ModuleList([first, stage(256, 512, 8), nn.Sequential(*top)])
        each = lambda make, widths: nn.ModuleList(map(make, widths))
        self.narrow, self.beside = (
            each(lambda x: leaky(2 * x, x, 1), (128, 256)) for _ in range(2)
        )
        self.up = each(lambda x: alternating(2 * x, x, 5), (128, 256))
        self.stride = each(lambda x: leaky(x, 2 * x, 3, 2), (128, 256))
        self.down = each(lambda x: alternating(2 * x, x, 5), (256, 512))
        head = lambda x: nn.Sequential(leaky(x, 2 * x, 3), nn.Conv2d(2 * x, 255, 1))
        self.heads = each(head, (128, 256, 512))

    def forward(self, x):
        levels = [x := stage(x) for stage in self.backbone]
        for at in (1, 0):
            larger = functional.interpolate(self.narrow[at](levels[at + 1]), scale_factor=2.0)
            levels[at] = self.up[at](torch.cat([self.beside[at](levels[at]), larger], 1))
        for at in (0, 1):
            levels[at + 1] = self.down[at](
                torch.cat([self.stride[at](levels[at]), levels[at + 1]], 1)
            )
        return tuple(head(level) for head, level in zip(self.heads, levels, strict=True))


class Ssd(nn.Module):
    """SSD300 on VGG-16, for 21 classes. It gives boxes' offsets and classes' probabilities."""

    def __init__(self):
        super().__init__()

        def stack(*widths):
            pairs = itertools.pairwise(widths)
            return list(itertools.chain(*(_rectified(a, b, 3, 1, 1) for a, b in pairs)))

        pool = lambda: nn.MaxPool2d(2, ceil_mode=True)
        first = [
            *stack(3, 64, 64),
            pool(),
            *stack(64, 128, 128),
            pool(),
            *stack(128, 256, 256, 256),
        ]
        second = [pool(), *stack(512, 512, 512, 512), nn.MaxPool2d(3, 1, 1)]
        stages = [
            [*first, pool(), *stack(256, 512, 512, 512)],
            [*second, *_rectified(512, 1024, 3, 1, 6, 6), *_rectified(1024, 1024, 1)],
        ]
        for inputs, x, stride in ((1024, 256, 2), (512, 128, 2), (256, 128, 1), (256, 128, 1)):
            stages.append([*_rectified(inputs, x, 1), *_rectified(x, 2 * x, 3, stride, stride - 1)])
        self.stages = nn.ModuleList(nn.Sequential(*each) for each in stages)
        levels = ((512, 4), (1024, 6), (512, 6), (256, 6), (256, 4), (256, 4))
        self.heads = nn.ModuleList(
            nn.Conv2d(x, anchors * 25, 3, padding=1) for x, anchors in levels
        )

    def forward(self, x):
        levels = [x := stage(x) for stage in self.stages]
        levels[0] = 20 * functional.normalize(levels[0])
        pairs = zip(self.heads, levels, strict=True)
        rows = torch.cat([head(y).permute(0, 2, 3, 1).reshape(1, -1, 25) for head, y in pairs], 1)
        return rows[..., :4], rows[..., 4:].softmax(-1)


def resnet18_3d():
    def unit3d(inputs, outputs, kernel, stride, padding):
        conv = nn.Conv3d(inputs, outputs, kernel, stride, padding, bias=False)
        return [conv, nn.BatchNorm3d(outputs)]

    layers = [*unit3d(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3)), nn.ReLU()]
    for inputs, x in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        stride = x // inputs
        main = [*unit3d(inputs, x, 3, stride, 1), nn.ReLU(), *unit3d(x, x, 3, 1, 1)]
        layers += [Summed(main, unit3d(inputs, x, 1, 2, 0) if stride > 1 else []), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(512, 400))


class UnitLength(nn.Module):
    def forward(self, x):
        return functional.normalize(x)


def arcface():
    """On IResNet-50."""
    layers, channels = [unit(3, 64, 3, activation=lambda: nn.PReLU(64))], 64
    for x, depth in ((64, 3), (128, 4), (256, 14), (512, 3)):
        for stride in [2] + [1] * (depth - 1):
            main = [nn.BatchNorm2d(channels), unit(channels, x, 3, activation=lambda: nn.PReLU(x))]
            main.append(unit(x, x, 3, stride, activation=nn.Identity))
            shortcut = unit(channels, x, 1, 2, activation=nn.Identity) if stride > 1 else []
            layers.append(Summed(main, shortcut))
            channels = x
    embedding = [nn.BatchNorm2d(512), nn.Flatten(), nn.Linear(512 * 49, 512), nn.BatchNorm1d(512)]
    return nn.Sequential(*layers, *embedding, UnitLength())


def super_resolution():
    """Sub-pixel convolution, by a factor of 3."""
    layers = [
        *_rectified(1, 64, 5, 1, 2),
        *_rectified(64, 64, 3, 1, 1),
        *_rectified(64, 32, 3, 1, 1),
    ]
    return nn.Sequential(*layers, nn.Conv2d(32, 9, 3, 1, 1), nn.PixelShuffle(3))


class Lstm(nn.LSTM):
    def __init__(self):
        super().__init__(256, 256, num_layers=2)

    def forward(self, x):
        return super().forward(x)[0]
