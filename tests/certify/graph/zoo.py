"""Small networks that cover every supported operation and option, and seeded random compositions of them."""

import random
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

SHAPE = (4, 7, 6)  # unequal sides, so that a swap of axes shows
SIZE = 4 * 7 * 6


class Call(nn.Module):
    """`function(x, *parts)` as a module. A tuple among the parts stands for a random constant of that shape."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.count = function, len(parts)
        for i, part in enumerate(parts):
            setattr(self, f"part{i}", nn.Parameter(torch.randn(part)) if isinstance(part, tuple) else part)

    def forward(self, x):
        return self.function(x, *(getattr(self, f"part{i}") for i in range(self.count)))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x) + 1


class NotReLU(nn.ReLU):
    def forward(self, x):
        return -x


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def batch_norm(kind, channels, **options):
    layer = kind(channels, **options)
    for tensor in (layer.running_mean, *layer.parameters()):
        nn.init.normal_(tensor)  # some factors are negative
    nn.init.uniform_(layer.running_var, 0.5, 2)
    return layer


def conv(**options):
    return nn.Conv2d(4, 4, **{"kernel_size": 3, "padding": 1} | options)


def sloped(slopes):
    layer = nn.PReLU(slopes)
    layer.weight.data = torch.tensor([-0.5, 0.25, 1.5, 0.0])[:slopes]
    return nn.Sequential(Call(lambda x: x - 0.3), layer)


def hooked():
    layer = conv()
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] - 0.25)
    layer.register_forward_hook(lambda _, inputs, output: output.relu() + inputs[0])
    return layer


def patched():
    layer = nn.Identity()
    layer.forward = lambda x: 3 - x
    return layer


def stale_pruning():
    layer = prune.l1_unstructured(conv(), "weight", 0.5)
    nn.init.normal_(layer.weight_orig, std=0.2)  # as after loading a checkpoint: `weight` is out of date
    return layer


def in_place(x, layer):
    y = layer(x)
    y += x
    y *= 2
    y -= 0.5
    y /= 3
    return y.relu_().neg_().add_(x, alpha=2)


def overwritten(x, first, second):
    y = first(x)
    skip = y
    F.relu(y, inplace=True)  # changes `skip` too
    return second(y) + skip


def assigned(x):
    y = torch.zeros_like(x)
    y[:, 0] = x[:, 1].relu()
    y[:, 1:, ::2] = x[:, :1, ::2]
    y[..., -1] = 0.5
    return y


def recurrent(layer):
    return Call(lambda x, layer: layer(x[:, 0, :2])[0], layer)


def halves(x):
    a, b = x.chunk(2, 1)
    return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1)


def split_halves(x):
    a, b = x.split(x.size(1) // 2, 1)
    return torch.cat((torch.min(b, a), torch.max(a, b)), dim=1)


def interleaved(x):
    a, b = x[:, ::2], x[:, 1::2]
    return torch.stack([a.max(b), a.min(b)], 2).flatten(1, 2)


def reduced_pairs(x):
    pairs = x.reshape(len(x), -1, 2)
    return torch.cat([pairs.max(-1)[0], pairs.min(dim=-1).values], 1)


MAXMIN = {
    "maxmin of halves": lambda: Call(halves),
    "maxmin by split": lambda: Call(split_halves),
    "maxmin interleaved": lambda: Call(interleaved),
    "maxmin by reduction": lambda: Call(reduced_pairs),
    "maxmin flat": lambda: Call(lambda x: halves(x.flatten(1))),
    "groupsort": lambda: Call(lambda x: x.reshape(len(x), -1, 2).sort(-1)[0].reshape_as(x)),
    "groupsort descending": lambda: Call(lambda x: torch.sort(x.unflatten(1, (2, 2)), 2, descending=True).values),
}

LAYERS: dict[str, Callable[[], nn.Module]] = MAXMIN | {
    "dense": lambda: nn.Sequential(nn.Flatten(), nn.Linear(SIZE, 9)),
    "dense without bias": lambda: nn.Sequential(nn.Flatten(), nn.Linear(SIZE, 9, bias=False)),
    "dense on the last axis": lambda: nn.Linear(6, 5),
    "dense to one": lambda: nn.Linear(6, 1),
    "functional dense": lambda: Call(lambda x, w, b: F.linear(x.reshape(x.size(0), -1), w, bias=b), (3, SIZE), (3,)),
    "matmul": lambda: Call(lambda x, w: x @ w, (6, 5)),
    "matmul from the left": lambda: Call(lambda x, w: w @ x, (3, 7)),
    "matmul and a shift": lambda: Call(lambda x, w, a, b: (x @ w + a) * 2 + (x @ w + b), (6, 7), (7,), (7, 1)),
    "conv and a shift": lambda: Call(
        lambda x, w, a, b: (y := F.conv2d(x, w)) + (y + a).relu() + (y + b).relu() + (y - 0.1).relu(),
        (4, 4, 4, 3),
        (4, 1, 1),
        (4,),
    ),
    "addmm": lambda: Call(lambda x, w, b: torch.addmm(b, x.flatten(1), w), (SIZE, 3), (3,)),
    "conv": lambda: conv(padding=0),
    "conv 1x1": lambda: conv(kernel_size=1, padding=0, bias=False),
    "conv over everything": lambda: conv(kernel_size=(7, 6), padding=0),
    "conv strided": lambda: conv(kernel_size=(2, 3), stride=(2, 3), padding=(0, 2)),
    "conv that skips inputs": lambda: conv(kernel_size=1, stride=3, padding=0),
    "conv padded past its kernel": lambda: conv(kernel_size=2, padding=3),
    "conv dilated": lambda: conv(dilation=(2, 1), padding=(1, 2)),
    "conv grouped": lambda: nn.Conv2d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
    "conv depthwise": lambda: nn.Conv2d(4, 8, 3, groups=4),
    "conv same": lambda: conv(kernel_size=(4, 2), padding="same"),
    "conv valid": lambda: conv(padding="valid"),
    "conv reflect": lambda: conv(padding_mode="reflect"),
    "conv replicate": lambda: conv(padding_mode="replicate"),
    "conv circular": lambda: conv(padding_mode="circular"),
    "conv 1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 3, stride=2, padding=2, dilation=3, groups=2)),
    "functional conv": lambda: Call(lambda x, w: F.conv2d(x, w, stride=2, padding=[1, 0]), (3, 4, 2, 2)),
    "batch norm": lambda: batch_norm(nn.BatchNorm2d, 4, eps=0.1),
    "batch norm without weights": lambda: batch_norm(nn.BatchNorm2d, 4, affine=False),
    "batch norm 1d": lambda: nn.Sequential(nn.Flatten(), batch_norm(nn.BatchNorm1d, SIZE)),
    "dropout": lambda: nn.Sequential(nn.Dropout(), nn.Dropout2d(inplace=True), nn.AlphaDropout()),
    "relu": nn.ReLU,
    "relu in place": lambda: nn.ReLU(inplace=True),
    "functional relu": lambda: Call(lambda x: torch.relu(F.relu(x) - 0.2).relu()),
    "leaky relu": lambda: nn.LeakyReLU(0.3),
    "leaky relu in place": lambda: Call(lambda x: F.leaky_relu_(x, 0.2)),
    "clamp": lambda: Call(lambda x: x.clamp(-0.2, 0.3) + x.clamp(min=0) + torch.clamp(x, max=0.1)),
    "relu6": lambda: Call(lambda x, a, b: a(20 * x) + b(3 * x) + F.relu6(x), nn.ReLU6(), nn.Hardtanh()),
    "maximum with a constant": lambda: Call(lambda x, c: torch.maximum(c / 4, x) + x.min(c / 3), (4, 1, 6)),
    "max pool": lambda: nn.MaxPool2d(2),
    "max pool overlapping": lambda: nn.MaxPool2d(3, 2, 1),
    "max pool dilated": lambda: nn.MaxPool2d((2, 3), 1, dilation=2),
    "max pool ceil": lambda: nn.MaxPool2d(3, 2, ceil_mode=True),
    "max pool of one": lambda: nn.MaxPool2d(1, 2),
    "max pool after relu": lambda: nn.Sequential(nn.LeakyReLU(0.1), nn.MaxPool2d(3, 2, 1)),
    "max pool beside relu": lambda: Call(lambda x: F.max_pool2d(y := x.relu(), 3, 1, 1) - y),
    "max pool after zero padding": lambda: nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(2)),
    "adaptive max pool": lambda: nn.AdaptiveMaxPool2d((1, 2)),
    "amax and amin": lambda: Call(lambda x: x.amax((2, 3)) + x.amin(dim=(-1, -2)) / 2),
    "max over channels": lambda: Call(lambda x: x.max(1, keepdim=True)[0]),
    "average pool": lambda: nn.AvgPool2d(2),
    "average pool padded": lambda: nn.AvgPool2d(3, 2, 1),
    "average pool without the padding": lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "average pool ceil": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "average pool divisor": lambda: nn.AvgPool2d(2, 1, divisor_override=3),
    "adaptive average pool": lambda: nn.AdaptiveAvgPool2d((1, 3)),
    "global average pool": lambda: nn.AdaptiveAvgPool2d(1),
    "mean": lambda: Call(lambda x: x.mean((2, 3))),
    "sum": lambda: Call(lambda x: x - x.sum(axis=1, keepdims=True)),
    "constant padding": lambda: nn.ConstantPad2d((1, 2, 0, 1), -0.7),
    "padding twice": lambda: Call(lambda x: F.pad(F.pad(F.pad(x, (1, 0)), (0, 1), value=2.0), (0, 0, 1, 0)).flip(2)),
    "channel padding": lambda: Call(lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 1, 1))),
    "cropping": lambda: Call(lambda x: F.pad(x, (-1, 1, 0, -2))),
    "transpose": lambda: Call(lambda x: x.transpose(1, 3).contiguous().view(len(x), 6, -1)),
    "permute": lambda: Call(lambda x: torch.permute(x, (0, 2, 3, 1)).flip(1)),
    "squeeze": lambda: Call(lambda x: x.unsqueeze(2).squeeze(2)[..., None].squeeze(-1)),
    "roll and repeat": lambda: Call(lambda x: x.roll(2, 3).narrow(2, 1, 2).repeat(1, 1, 2, 1).movedim(1, 3)),
    "unbind": lambda: Call(lambda x: torch.stack(x.unbind(1)[1:], -1) - x.select(1, 0)[..., None]),
    "indexing": lambda: Call(lambda x: x[:, [3, 3, 0], 1:-1]),
    "concatenation": lambda: Call(lambda x, layer: torch.cat([x, layer(x).relu(), x[:, :1]], 1), conv()),
    "concatenation with a constant": lambda: Call(lambda x, c: torch.cat([c.expand(len(x), 1, 7, 6), x], 1), (7, 6)),
    "prelu": lambda: sloped(4),
    "prelu of one slope": lambda: sloped(1),
    "abs": lambda: Call(lambda x: (x - 0.3).abs()),
    "transposed conv": lambda: nn.ConvTranspose2d(4, 2, (3, 2), (2, 1), (1, 0), (1, 0), groups=2, dilation=(1, 2)),
    "transposed conv 1d": lambda: nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(4, 1, 3, 2, 3)),
    "max pool 1d": lambda: nn.Sequential(nn.Flatten(2), nn.MaxPool1d(3, 2, 1)),
    "average pool 1d": lambda: nn.Sequential(nn.Flatten(2), nn.AvgPool1d(3, 2, 1), nn.AdaptiveAvgPool1d(1)),
    "upsample nearest": lambda: nn.Upsample(scale_factor=(2, 1)),
    "upsample bilinear": lambda: nn.Upsample(size=(9, 10), mode="bilinear"),
    "upsample by corners": lambda: nn.Upsample(scale_factor=(1, 2), mode="bilinear", align_corners=True),
    "normalisation": lambda: Call(lambda x, m, s: (x - m.to(x)) / (s.type_as(x) + 4), (1, 4, 1, 1), (4, 1, 1)),
    "scalars": lambda: Call(lambda x: 1 - (-x * 3 + 0.5) / -2),
    "constants of every rank": lambda: Call(lambda x, a, b, c: b - a * x + c, (6,), (7, 1), (1, 4, 7, 6)),
    "broadcast to a constant": lambda: Call(lambda x, c: x[:, :1] * c + x.new_ones(6), (4, 1, 1)),
    "residual": lambda: Call(lambda x, a, b: b(a(x).relu()) + x, conv(), conv()),
    "residual strided": lambda: Call(lambda x, a, b: a(x.relu()) - b(x), conv(stride=2), nn.Conv2d(4, 4, 1, 2)),
    "residual with itself": lambda: Call(lambda x: sum([x, x, torch.sub(x, x.relu(), alpha=3)])),
    "shared layer": lambda: Call(lambda x, layer: layer(layer(x).relu()), conv()),
    "unused branch": lambda: Call(lambda x, layer: (layer(x), x)[1], conv()),
    "in place": lambda: Call(in_place, conv()),
    "in place under another name": lambda: Call(overwritten, conv(), conv()),
    "pruned": lambda: prune.l1_unstructured(conv(), "weight", 0.5),
    "pruned and reloaded": stale_pruning,
    "weight norm": lambda: parametrizations.weight_norm(conv()),
    "spectral norm": lambda: parametrizations.spectral_norm(conv()),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(6, 6)),
    "hooks": hooked,
    "patched forward": patched,
    "subclasses": lambda: nn.Sequential(Doubled(6, 6), NotReLU()),
    "autograd function": lambda: Call(Halved.apply),
}
SMOOTH = {
    "sigmoid": nn.Sigmoid,
    "tanh in place": lambda: Call(lambda x: (3 * x).tanh_()),
    "erf": lambda: Call(torch.erf),
    "gelu": nn.GELU,
    "gelu by tanh": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "elu": lambda: nn.Sequential(nn.ELU(), nn.ELU(1.5)),
    "selu": nn.SELU,
    "softplus": lambda: nn.Sequential(nn.Softplus(), nn.Softplus(2), nn.LogSigmoid()),
    "mish": nn.Mish,
    "hardswish": lambda: Call(lambda x: F.hardswish(4 * x) + F.hardsigmoid(4 * x)),
    "exp and log": lambda: Call(lambda x: (x.tanh().exp() + 0.5).log()),
    "roots": lambda: Call(lambda x: (x.sigmoid() + 0.1).sqrt() + (x.sigmoid() + 0.1).rsqrt() + (x.tanh() + 2) ** 1.3),
    "powers": lambda: Call(lambda x: x * x + (x / 4) ** 3 + 1.5 ** x.tanh()),
    "quotients": lambda: Call(lambda x: x / (x[:, :1].sigmoid() + 0.5) + 2 / (x.tanh() - 3)),
    "waves": lambda: Call(lambda x: (4 * x).sin() + (9 * x).cos()),
    "tangents": lambda: Call(lambda x: (3 * x).atan() + (x.tanh() + 3).tan()),
    "product": lambda: Call(lambda x, layer: x * layer(x), conv()),
    "gate": lambda: Call(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
    "matmul of two": lambda: Call(lambda x: x[:, :1] @ x.transpose(2, 3)[..., :2] / 4),
    "softmax": lambda: Call(lambda x: x.softmax(1) + (x / 64).log_softmax(-1)),
    "layer norm": lambda: nn.Sequential(Call(lambda x, c: x + 3 * c, (6,)), nn.LayerNorm(6)),
    "rms norm": lambda: Call(lambda x, c: F.rms_norm(x + 3 * c, (7, 6), eps=1e-3), (7, 6)),
    "attention": lambda: Call(lambda x, mask: F.scaled_dot_product_attention(x, x.flip(1), x, mask.detach()), (7, 7)),
    "multi-head attention": lambda: Call(
        lambda x, layer: layer(*[x.flatten(2).transpose(1, 2)[:, :5]] * 3)[0],
        nn.MultiheadAttention(4, 2, batch_first=True),
    ),
    "transformer": lambda: Call(
        lambda x, layer, c: layer(x[:, 0] + 3 * c), nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), (7, 6)
    ),
}
LAYERS |= SMOOTH
DECOMPOSED = {
    "lstm": lambda: recurrent(nn.LSTM(6, 3, batch_first=True)),
    "gru": lambda: recurrent(nn.GRU(6, 2, batch_first=True)),
    "rnn": lambda: recurrent(nn.RNN(6, 3, 2, nonlinearity="relu", batch_first=True, bidirectional=True)),
    "einsum": lambda: Call(lambda x, a, b: torch.einsum("bchw,wk,ckj->bhj", x, a, b), (6, 2), (4, 2, 3)),
    "vector norms": lambda: Call(lambda x: F.normalize(x.tanh() + 2) + x.norm(1, 1, keepdim=True)),
    "lengths around zero": lambda: Call(lambda x: (x - 0.2).relu().norm(dim=1)),
    "cumsum": lambda: Call(lambda x: x.cumsum(2)),
    "constant condition": lambda: Call(
        lambda x, c: torch.where(c > 0, x, x.flip(1)).masked_fill(c[0] > 0.5, 0.3), (7, 6)
    ),
    "assignment": lambda: Call(assigned),
    "group norm": lambda: nn.Sequential(Call(lambda x, c: x[:, :, :2] + 3 * c, (6,)), nn.GroupNorm(2, 4)),
    "causal attention": lambda: Call(lambda x: F.scaled_dot_product_attention(x, x.flip(1), x, is_causal=True)),
}
LAYERS |= DECOMPOSED


def _finished(layers):
    body = nn.Sequential(*layers, nn.Flatten()).eval()
    return body.append(nn.Linear(body(torch.zeros(1, *SHAPE)).shape[1], 3)).eval()


def network(name):
    """The layer between others, so that it sees inputs of both signs and has bounds to pass on."""
    torch.manual_seed(0)
    return _finished([conv(), Call(lambda x: 2 * x), LAYERS[name](), nn.LeakyReLU(0.1)])


def _random_layer(rng, shape):
    channels, height, width = shape

    def pair(low, high):
        return rng.randint(low, high), rng.randint(low, high)

    def convolution():
        groups = rng.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
        return nn.Conv2d(channels, groups * rng.randint(1, 3), pair(1, 3), pair(1, 2), pair(0, 2), pair(1, 2), groups)

    def pool():
        kernel = pair(1, 3)
        layout = kernel, pair(1, 2), tuple(rng.randint(0, k // 2) for k in kernel)
        if rng.random() < 0.5:
            return nn.MaxPool2d(*layout, ceil_mode=rng.random() < 0.5)
        return nn.AvgPool2d(*layout, ceil_mode=rng.random() < 0.5, count_include_pad=rng.random() < 0.5)

    def residual():
        stride, dilation = rng.randint(1, 2), pair(1, 2)
        long = nn.Sequential(
            nn.Conv2d(channels, 2, 3, stride, 1), nn.ReLU(), nn.Conv2d(2, channels, 3, 1, dilation, dilation)
        )
        return Call(
            lambda x, a, b: a(x) + b(x), long, nn.Conv2d(channels, channels, 1, stride) if stride > 1 else nn.Identity()
        )

    return rng.choice(
        [convolution] * 4
        + [nn.ReLU, nn.ReLU, pool, pool, residual, residual]
        + [
            lambda: nn.LeakyReLU(rng.random()),
            lambda: batch_norm(nn.BatchNorm2d, channels),
            lambda: Call(lambda x, a, b: x * a + b, (height, 1), (channels, 1, width)),
            lambda: nn.ConstantPad2d((*pair(0, 1), *pair(0, 1)), rng.choice([0, 0.5])),
            lambda: Call(lambda x: x.transpose(2, 3)),
            lambda: nn.Linear(width, rng.randint(1, 4)),
            lambda: Call(halves) if channels % 2 == 0 else nn.ReLU(),
        ]
    )()


def random_network(seed):
    torch.manual_seed(seed)
    rng, layers, x = random.Random(seed), [conv(), nn.ReLU()], torch.zeros(1, *SHAPE)
    while len(layers) < 9:
        layer = _random_layer(rng, x.shape[1:]).eval()
        try:
            x = layer(x)
        except RuntimeError:  # the window is larger than the image
            continue
        layers.append(layer)
    return _finished([*layers, nn.ReLU()])


@cache
def images(count=3):
    return torch.rand(count, *SHAPE, generator=torch.Generator().manual_seed(1))


def wide(count=16):
    """Inputs far beyond [0, 1], so that every unit is seen both on and off."""
    return 3 * torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(2))
