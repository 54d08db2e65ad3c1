import re
import sys
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import depute
import numpy as np
import pytest
import torch
from depute._arrays import to_array
from models import Counter, LinearSinLinear, backends_of, close, command, exported, python
from torch import nn
from torch.export import Dim


def test_the_readme_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    exec(re.search(r"```python\n(.*?import depute.*?)```", readme, re.S)[1], {})
    assert backends_of(depute.load("model.dpt")) == ["cpu"]


@pytest.mark.parametrize(("position", "artifact"), [(0, "cnn.dpt"), (1, "mlp.dpt")])
def test_the_quantization_examples_run(position, artifact, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/quantization.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[position], {})
    assert backends_of(depute.load(artifact)) == ["cpu"]


def test_it_takes_an_export_a_path_or_an_earlier_result(tmp_path):
    model, x = LinearSinLinear(), torch.randn(3, 8)
    torch.export.save(exported(model, x), tmp_path / "model.pt2")
    for source in (exported(model, x), tmp_path / "model.pt2", str(tmp_path / "model.pt2")):
        linears = depute.to_backend(source, "cpu:source_fn=torch.nn.Linear")
        rest = depute.to_backend(linears, "cpu")
        assert (len(backends_of(linears)), len(backends_of(rest))) == (2, 3)
        close(rest(x), model(x))
        rest.verify(x)
    assert "call_delegate" in str(rest) and "aten.sin" in repr(linears.explain())
    assert linears._repr_html_().startswith("<iframe")


def test_verify_allows_the_loss_that_an_option_promises():
    model, x = nn.Linear(64, 32), torch.randn(3, 64)
    lossy = depute.to_backend(exported(model, x), "cpu:option=weights=int4")
    assert not torch.allclose(lossy(x), model(x), atol=1e-3)
    lossy.verify(x)


def test_masked_scatter_takes_a_source_that_turns_out_empty():
    class Scatter(nn.Module):
        def forward(self, x, y):
            return x.masked_scatter(x > 0, y[y > 0])

    ones = torch.ones(3)
    lowered = depute.to_backend(exported(Scatter(), ones, ones * 2))
    for x, y in [(-ones, -ones), (torch.tensor([1.0, -1, 1]), torch.tensor([-4.0, 5, 6]))]:
        close(lowered(x, y), Scatter()(x, y))
    with pytest.raises(depute.RunError, match="too short"):
        lowered(ones, -ones)


Pair = namedtuple("Pair", ["low", "high"])
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test_calls.Pair")


@dataclass
class Scores:
    best: torch.Tensor
    missing: torch.Tensor | None = None


torch.export.register_dataclass(Scores, serialized_type_name="test_calls.Scores")


class Nested(nn.Module):
    def forward(self, pair, table, scale, *, shift, flip=False):
        y = (pair.low - pair.high) * scale + table["b"][1] - table["a"] + shift
        return {"y": -y if flip else y, "rest": [Pair(y.min(), y.max()), None, 3], "scores": Scores(y.sum())}


def test_arguments_and_results_nest_as_the_model_has_them():
    a, b, c, d, e = torch.randn(5, 4)
    args, kwargs = (Pair(a, b), {"a": c, "b": [a, d]}, 2.5), {"shift": e, "flip": True}
    lowered, expected = depute.to_backend(torch.export.export(Nested(), args, kwargs)), Nested()(*args, **kwargs)
    for actual in (
        lowered(*args, **kwargs),
        lowered(args[0], flip=True, scale=2.5, shift=e, table={"b": [a, d], "a": c}),
    ):
        assert torch.utils._pytree.tree_structure(actual) == torch.utils._pytree.tree_structure(expected)
        close(torch.utils._pytree.tree_leaves(actual), torch.utils._pytree.tree_leaves(expected))
    for wrong, message in [
        (lambda: lowered(*args, shift=e, flip=False), "fixed to True"),
        (lambda: lowered(*args, shift=e), "the model takes"),
        (lambda: lowered(args[0], {"a": c}, 2.5, **kwargs), "must have the keys"),
        (lambda: lowered(*args, shift=e.double(), flip=True), "float64"),
        (lambda: lowered(*args, shift=[1.0], flip=True), "not list"),
    ]:
        with pytest.raises(depute.InputError, match=message):
            wrong()


def test_any_layout_is_read_rightly_and_a_plain_one_is_not_copied():
    model, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 6, 6)
    lowered = depute.to_backend(exported(model, x))
    wide = torch.randn(2, 3, 6, 13)
    for form in (
        x.to(memory_format=torch.channels_last),
        x.mT,
        wide[..., 1::2],
        x[:1].expand_as(x),
        x.clone().requires_grad_(),
        x._neg_view(),
    ):
        close(lowered(form), model(form))
    unaligned = np.frombuffer(b"\0" + x.numpy().tobytes(), np.float32, offset=1).reshape(x.shape)
    for array in (np.asfortranarray(x.numpy()), x.numpy()[::-1], x.numpy().astype(">f4"), unaligned):
        close(torch.from_numpy(lowered(array)), model(torch.tensor(array.tolist())))
    assert to_array(x).ctypes.data == x.data_ptr()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(), (0, 2), (5,)])
def test_dtypes_cross(dtype, shape):
    x = (torch.rand(shape) * 9).to(dtype)
    close(depute.to_backend(exported(lambda x: x + x, x))(x), x + x)


def test_results_outlive_later_calls_and_sizes_are_checked():
    lowered = depute.to_backend(exported(torch.sin, torch.ones(4), dynamic_shapes=(({0: Dim("n", max=9)},),)))
    results = [lowered(torch.full([n], float(n))) for n in (9, 3, 5)]
    close(results, [torch.full([n], float(n)).sin() for n in (9, 3, 5)])
    with pytest.raises(depute.InputError, match="dim 0.*10"):
        lowered(torch.ones(10))


def test_state_belongs_to_a_session_and_a_written_input_changes():
    lowered, x = depute.to_backend(exported(Counter(), torch.ones(3))), torch.ones(3)
    other = lowered.session()
    assert [lowered(x)[0], lowered(x)[0], other(x)[0]] == [2, 4, 2]
    assert other.state()["total"].tolist() == [1, 1, 1]
    lowered.verify(x)
    lowered.reset()
    assert lowered(x)[0] == 2
    depute.to_backend(exported(lambda x: x.mul_(3) + 1, x.clone()))(x)
    assert x.tolist() == [3, 3, 3]


def test_a_written_input_must_be_writable_and_apart_from_the_others():
    lowered, both = depute.to_backend(exported(lambda x, y: x.add_(1) * y, torch.ones(2), torch.ones(2))), torch.ones(4)
    assert lowered(both[::2], both[1::2]).tolist() == [2, 2] and both.tolist() == [2, 1, 2, 1]
    for x, y in [(both[:2], both[1:3]), (torch.ones(1).expand(2), both[:2]), (np.frombuffer(bytes(8), "f4"), both[:2])]:
        with pytest.raises(depute.InputError, match="writes to input 0"):
            lowered(x, y)


def test_threads_share_a_program_and_a_call_releases_the_gil():
    model, inputs = nn.Sequential(*[nn.Linear(512, 512) for _ in range(8)]), torch.randn(8, 512, 512)
    lowered = depute.to_backend(exported(model, inputs[0]), threads=1)
    with ThreadPoolExecutor(4) as pool:
        close(torch.stack(list(pool.map(lowered, inputs))), model(inputs))

    # No thread is made to give the GIL up, so the other one gets it only if a call lets go of it.
    interval, ticks, array = sys.getswitchinterval(), [], inputs[0].numpy()
    sys.setswitchinterval(1000)
    try:
        other = threading.Thread(target=lambda: (time.sleep(0.001), ticks.append(1)))
        other.start()
        assert any(lowered(array) is not None and ticks for _ in range(100))
    finally:
        sys.setswitchinterval(interval)


def test_an_artifact_runs_with_numpy_alone(tmp_path):
    model, x = LinearSinLinear(), torch.randn(3, 8)
    depute.to_backend(exported(model, x)).save(tmp_path / "model.dpt")
    done = python(
        "-c",
        f"""
import sys, numpy, depute
print(depute.load({str(tmp_path / "model.dpt")!r})(x=numpy.float32({x.tolist()})).tolist())
assert "torch" not in sys.modules""",
    )
    assert done.returncode == 0, done.stderr
    close(torch.tensor(eval(done.stdout)), model(x))
    assert "call_delegate" in command("show", tmp_path / "model.dpt")


def test_pytorch_decomposes_what_has_no_kernel(tmp_path):
    library = torch.library.Library("calls", "DEF")
    library.define("twice_sin(Tensor x) -> Tensor")
    library.impl("twice_sin", lambda x: x.sin() * 2, "CompositeImplicitAutograd")
    x = torch.randn(5)
    program = exported(torch.ops.calls.twice_sin, x)
    torch.export.save(program, tmp_path / "model.pt2")
    with pytest.raises(depute.UnsupportedError, match="twice_sin"):
        depute.load(tmp_path / "model.pt2")(x)
    close(depute.to_backend(program, require_full=True)(x), x.sin() * 2)


def test_each_failure_has_its_class(tmp_path):
    program, index = exported(lambda x, at: x[at], torch.ones(3), torch.tensor([1])), torch.tensor([7])
    (tmp_path / "junk").write_text("junk")
    for failing, kind in [
        (lambda: depute.to_backend(program, "tpu"), depute.UsageError),
        (lambda: depute.to_backend(LinearSinLinear()), depute.UsageError),
        (lambda: depute.to_backend(program, 3), depute.UsageError),
        (lambda: depute.load(tmp_path / "junk"), depute.FormatError),
        (lambda: depute.load(tmp_path / "absent"), FileNotFoundError),
        (lambda: depute.to_backend(program, "cpu:min_nodes=9", require_full=True), depute.CheckError),
        (lambda: depute.to_backend(program)(torch.ones(3), index), depute.RunError),
        (lambda: depute.to_backend(program)(torch.ones(3, dtype=torch.cfloat), index), depute.InputError),
    ]:
        with pytest.raises(kind):
            failing()
    with pytest.warns(UserWarning, match="aten.cos"):
        depute.to_backend(program, "cpu:op=aten.cos")


def test_pytorch_opens_the_regions_with_their_backends():
    model, x = LinearSinLinear(), torch.randn(3, 8)
    opened = depute.to_backend(exported(model, x), "cuda:source_fn=torch.nn.Linear", "cpu").to_exported_program()
    calls = opened.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)
    assert [call.meta["custom"]["backend"] for call in calls] == ["cuda", "cpu", "cuda"]
    with torch.no_grad():
        close(opened.module()(x), model(x))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, torch.uint16, torch.uint32, torch.uint64])
def test_complex_and_wide_unsigned_tensors_go_in_and_out(dtype):
    def function(x):
        return torch.cat([x[1:], x[:1]]), x * 0.5

    x = (torch.arange(6.0).view(2, 3) * (1000 + 2j if dtype.is_complex else 10_000)).to(dtype)
    program = depute.to_backend(exported(function, x), "cpu")
    close(list(program(x)), list(function(x)))
    close([torch.from_numpy(own) for own in program(x.numpy())], list(function(x)))


def test_a_result_that_is_kept_outlasts_later_calls():
    x = torch.randn(256, 1024)
    program = depute.to_backend(exported(torch.neg, x), "cpu")
    kept = program(x)[3:]
    for scale in range(2, 6):
        close(program(x * scale), -x * scale)
    close(kept, -x[3:])
