"""Small models, and what the tests do with them."""

import subprocess
import sys

import torch
from torch import nn


class Of(nn.Module):
    """A model that is one function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class LinearSinLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.b(torch.sin(self.a(x)))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


def exported(model, *args, **options):
    return torch.export.export(model if isinstance(model, nn.Module) else Of(model), args, **options)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-5)


def backends_of(program):
    return [delegate["backend"] for delegate in program.explain().data["delegates"]]


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def command(*arguments):
    done = python("-m", "depute", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def torchrun(processes, *arguments):
    return python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        processes,
        *arguments,
    )
