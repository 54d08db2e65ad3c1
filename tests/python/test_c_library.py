"""The C library as it is installed, from programs that are built outside the checkout, and plugins in libraries."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import depute
import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[2]
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
VALGRIND = ["valgrind", "--error-exitcode=9", "--leak-check=full"]
SQUARES = """%x = input : f32[3]  %a = aten.mul.Tensor(%x, %x)  %b = aten.add.Tensor(%a, %x)
    %c = aten.relu.default(%b)  return (%c)"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if missing := [tool for tool in ("cmake", "pkg-config", "valgrind") if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    folder = tmp_path_factory.mktemp("prefix")
    call("cargo", "build", "--release", "--package", "depute-c", cwd=ROOT)
    call(ROOT / "toolchain/c/install", folder)
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    library = tmp_path_factory.mktemp("plugin") / "libplain.so"
    call(
        "cc", "-shared", "-fPIC", "-I", ROOT / "toolchain/c/include", ROOT / "backends/example/c/plain.c", "-o", library
    )
    return library


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return x + self.total.add_(x.sum())


class Double(torch.nn.Module):
    def forward(self, x):
        return x.mul_(2).sum()


def test_the_library_does_not_grow_unnoticed_and_exports_only_the_header(prefix, tmp_path):
    call("strip", prefix / "lib/libdepute.so", "-o", tmp_path / "stripped")
    assert (tmp_path / "stripped").stat().st_size < 8_000_000
    exported = call("nm", "--dynamic", "--defined-only", "--just-symbols", tmp_path / "stripped").stdout.split()
    declared = re.findall(r"^[^/\n]*\b(depute_\w+)\(", (prefix / "include/depute.h").read_text(), re.MULTILINE)
    assert sorted(exported) == sorted(declared)


@pytest.mark.parametrize("compiler", [["cc", "-std=c11"], ["c++", "-std=c++17", "-xc++"]])
def test_every_function_works_and_refuses_what_is_wrong(prefix, plain, tmp_path, compiler):
    methods = {
        "forward": torch.export.export(Total(), (torch.ones(3),), dynamic_shapes=[{0: torch.export.Dim("n")}]),
        "double": torch.export.export(Double(), (torch.ones(3),)),
    }
    depute.to_backend(methods).save(tmp_path / "total.dpt")
    depute.to_backend(depute.parse(SQUARES), depute.Library(plain)).save(tmp_path / "squares.dpt")
    found = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    flags = call("pkg-config", "--cflags", "--libs", "depute", env=os.environ | found).stdout.split()
    call(*compiler, *STRICT, "-g", ROOT / "tests/c/library.c", *flags, "-o", tmp_path / "library")
    call(*VALGRIND, "./library", "total.dpt", plain, "squares.dpt", cwd=tmp_path, env=os.environ | found)


def test_the_example_gives_pytorchs_answer_and_a_steady_call_allocates_nothing(prefix, tmp_path):
    shutil.copytree(ROOT / "toolchain/c/example", tmp_path, dirs_exist_ok=True)
    call("cmake", ".", f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={' '.join(STRICT)}", cwd=tmp_path)
    call("cmake", "--build", ".", cwd=tmp_path)
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(16 * 36, 5)
    model, images = torch.nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)
    depute.to_backend(torch.export.export(model, (images,))).save(tmp_path / "model.dpt")
    images.numpy().tofile(tmp_path / "in")
    expected = model(images).detach().numpy()

    allocations = set()
    for program, calls in [("./run_model", "2"), ("./run_model", "9"), ("./run_model_static", "1")]:
        report = call(*VALGRIND, program, "model.dpt", "in", "out", calls, cwd=tmp_path).stderr
        np.testing.assert_allclose(np.fromfile(tmp_path / "out", expected.dtype), expected.ravel(), atol=1e-5)
        allocations |= set(re.findall(r"total heap usage: ([\d,]+)", report) if program == "./run_model" else ())
    assert len(allocations) == 1


def test_python_and_its_command_load_a_library(plain, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2)).eval()
    x = torch.randn(3, 4)
    exported = torch.export.export(model, (x,))
    lowered = depute.to_backend(exported, depute.Library(plain), "cpu")
    assert "there is no such instruction" in str(lowered.explain())
    torch.testing.assert_close(pickle.loads(pickle.dumps(lowered))(x), model(x))

    lowered.save(tmp_path / "model.dpt")
    torch.testing.assert_close(depute.load(tmp_path / "model.dpt", backends=[depute.Library(plain)])(x), model(x))
    with pytest.raises(depute.DeputeError, match="needs the backend `plain`"):
        depute.load(tmp_path / "model.dpt")(x)
    with pytest.raises(depute.FormatError, match="model.dpt"):
        depute.Library(tmp_path / "model.dpt")

    torch.export.save(exported, tmp_path / "model.pt2")
    command = [sys.executable, "-m", "depute"]
    before = call(*command, "--plugin", plain, "verify", tmp_path / "model.pt2", "--to", "plain")
    after = call(*command, "verify", tmp_path / "model.pt2", "--plugin", plain.name, "--to", "plain", cwd=plain.parent)
    assert before.stdout == after.stdout and before.stdout.startswith("2 delegates compared")
