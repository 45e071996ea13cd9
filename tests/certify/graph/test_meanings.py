"""Functions that torch computes otherwise than their formula says. The bounds hold for torch's, or there are none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import certlight
from certlight.certify.errors import UnsupportedError
from tests.certify.graph.zoo import Call, Doubled


@torch.no_grad()
def assert_bounds_hold(model, x):
    (lower, upper), y = certlight.bounds(model.eval(), x, x), model(x).flatten(1)
    assert ((lower <= y) & (y <= upper) & (upper - lower < 0.1 * (1 + y.abs()))).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_default_eps_of_rms_norm_is_that_of_the_type(dtype):
    assert_bounds_hold(nn.RMSNorm(2).to(dtype), torch.tensor([[1, 2], [2, 1], [1e-4, 1e-4]], dtype=dtype))


@pytest.mark.parametrize("power", [lambda base, x: base**x, torch.pow])
@pytest.mark.parametrize("base", [1.001, 1.0001, 0.999])
def test_a_base_is_rounded_before_it_is_raised(power, base):
    assert_bounds_hold(Call(lambda x: power(base, x)), torch.tensor([[0.0], [1], [5000], [-5000]]))


@pytest.mark.parametrize(("beta", "threshold"), [(100, 100), (1, 19), (0, 20)])
def test_a_softplus_that_overflows_or_jumps_is_refused(beta, threshold):
    with pytest.raises(UnsupportedError, match="threshold outside"):
        certlight.bounds(nn.Softplus(beta, threshold), torch.zeros(1, 1), torch.ones(1, 1))


def test_a_softplus_holds_up_to_its_highest_threshold():
    assert_bounds_hold(nn.Softplus(100, 80), torch.linspace(-1, 1, 41)[:, None])


class Gated(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return 1.001 * super()._ff_block(x)


def encoder(kind=nn.TransformerEncoderLayer, made_with=F.relu, **replaced):
    torch.manual_seed(0)
    layer = kind(4, 2, 8, activation=made_with, batch_first=True)
    for name, part in replaced.items():
        setattr(layer, name, part)
    return layer


UNLIKE_THE_KERNEL = {
    "mask": lambda: Call(lambda x, layer: layer.forward(x, torch.tensor([[0, -100.0], [-100, 0]])), encoder()),
    "approximate GELU": lambda: encoder(made_with=nn.GELU("tanh")),
    "later activation": lambda: encoder(activation=F.gelu),
    "own block": lambda: encoder(Gated),
    "own part": lambda: encoder(linear2=Doubled(8, 4)),
}


@pytest.mark.parametrize("name", UNLIKE_THE_KERNEL)
def test_an_encoder_layer_that_the_fused_kernel_would_change_needs_it_off(name):
    model, x = UNLIKE_THE_KERNEL[name](), 3 * torch.randn(4, 2, 4)
    with pytest.raises(UnsupportedError, match="set_fastpath_enabled"):
        certlight.bounds(model, x, x)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert_bounds_hold(model, x)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.parametrize("activation", ["gelu", nn.GELU(), nn.ReLU(), nn.SiLU()])
def test_other_encoder_layers_are_taken(activation):
    assert_bounds_hold(encoder(made_with=activation, dropout=nn.Identity()), 3 * torch.randn(4, 2, 4))
