"""Random ops have PyTorch's distributions, though not its stream."""

import depute
import pytest
import torch
import torch.nn.functional as F
from models import exported

COUNT = 20_000
# Kolmogorov and Smirnov: two samples of one distribution lie further apart than this once in a million.
GREATEST_DISTANCE = 2.7 * (2 / COUNT) ** 0.5
DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn_like(x),
    "normal": lambda x: torch.normal(x * 10, x * 4),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "log_normal_": lambda x: x.clone().log_normal_(0.5, 0.3),
    "exponential_": lambda x: x.clone().exponential_(3),
    "geometric_": lambda x: x.clone().geometric_(0.2),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "poisson": lambda x: torch.poisson(x * 20),
    "bernoulli": lambda x: torch.bernoulli(x),
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randperm": lambda x: torch.randperm(COUNT).diff(),
    "multinomial": lambda x: torch.multinomial(x[:4].cumsum(0), COUNT, True),
    "multinomial without replacement": lambda x: torch.multinomial(x[:4].cumsum(0).expand(COUNT, 4), 2)[:, 1],
    "dropout": lambda x: F.dropout(x, 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True).round(decimals=3),
    "gumbel_softmax": lambda x: F.gumbel_softmax(torch.stack([x, x * 3], 1))[:, 0],
}


def distance(ours, theirs):
    ours, theirs = ours.double().sort().values, theirs.double().sort().values
    points = torch.cat([ours, theirs])
    gaps = torch.searchsorted(ours, points, right=True) - torch.searchsorted(theirs, points, right=True)
    return gaps.abs().max() / len(ours)


@pytest.mark.parametrize("name", DRAWS)
def test_the_distribution_is_pytorchs(name):
    torch.manual_seed(0)
    x = torch.full((COUNT,), 0.25)
    ours, theirs = depute.to_backend(exported(DRAWS[name], x), "cpu")(x), DRAWS[name](x)
    assert ours.dtype == theirs.dtype and distance(ours, theirs) < GREATEST_DISTANCE


def test_a_seed_repeats_the_stream():
    x = torch.zeros(8)
    session = depute.to_backend(exported(torch.randn_like, x), "cpu").session()
    session.set_seed(5)
    first, second = session(x), session(x)
    session.set_seed(5)
    assert torch.equal(session(x), first) and not torch.equal(first, second)


@pytest.mark.parametrize("layer", [torch.nn.Dropout, torch.nn.Dropout2d, torch.nn.RReLU])
def test_an_in_place_random_layer_is_fixed_at_inference(layer):
    model, x = torch.nn.Sequential(torch.nn.Tanh(), layer(inplace=True)).eval(), torch.randn(2, 8, 4, 4)
    lowered = depute.to_backend(exported(model, x), require_full=True)
    torch.testing.assert_close(lowered(x), model(x))


def test_an_opaque_dropout_outside_training_drops_nothing():
    call = 'opaque "aten.dropout.default"("self" = %x, "p" = 0.5, "train" = False) : f32[64]'
    x = torch.randn(64)
    assert torch.equal(depute.parse(f"%x = input : f32[64]  %y = {call}  return (%y)")(x)[0], x)
