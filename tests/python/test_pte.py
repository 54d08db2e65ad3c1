"""Our .pte files in ExecuTorch's own runtime, and our tables against its schemas."""

import re
import shutil
import sys
from pathlib import Path

import depute
import executorch.exir
import pytest
import torch
import torch.nn.functional as F
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime
from torch import nn
from torch.export import Dim, export

ROOT = Path(__file__).parents[2]
INSTALLED = Path(executorch.exir.__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/corpus"))
import check  # noqa: E402
import check_pte  # noqa: E402

ALIASES = {"uint64": "ulong", "uint32": "uint", "int64": "long"}
# docs/executorch.md has the causes, under "Arithmetic".
INEXACT = ("long-dot-product", "long-rows", "logarithms-and-angles")
INEXACT += ("tiny-8da4w-core", "tiny-dynamic-batch", "tiny-dynamic-core", "tiny-x86-dynamic")


def schema_of(*files):
    """Each table's fields with their types, and each union's members with their tables. An enum is its integer."""
    text = re.sub(r"//.*", "", "".join((INSTALLED / file).read_text() for file in files))
    aliases = ALIASES | dict(re.findall(r"enum (\w+)\s*:\s*(\w+)", text))
    found = {}
    for kind, name, body in re.findall(r"(table|union) (\w+)\s*{(.*?)}", text, re.S):
        if kind == "table":
            fields = re.findall(r"(\w+)\s*:\s*(\[?\w+\]?)[^;]*;", body)
            found[name] = [
                (field, re.sub(r"\w+", lambda own: aliases.get(own[0], own[0]), held)) for field, held in fields
            ]
        else:
            found[name] = [(member, held or member) for member, held in re.findall(r"(\w+)(?:\s*:\s*(\w+))?", body)]
    return found


@pytest.mark.parametrize(
    "snapshot, root, files",
    [
        ("program", "Program", ["schema/program.fbs", "schema/scalar_type.fbs"]),
        ("xnnpack", "XNNGraph", ["backends/xnnpack/serialization/schema.fbs"]),
    ],
)
def test_our_tables_are_the_installed_schemas(snapshot, root, files):
    theirs = schema_of(*files)
    lines = (ROOT / f"snapshots/pte_{snapshot}_tables.snap").read_text().split("---\n")[-1].splitlines()
    ours = {name: [part.split(":") for part in parts] for _, name, *parts in map(str.split, lines)}
    seen = set()

    def compare(own, other):
        assert own.startswith("[") == other.startswith("[")
        own, other = own.strip("[]"), other.strip("[]")
        if own not in ours:
            assert own == other
        seen.add(own)
        for position, part in enumerate(ours.get(own, ())):
            *number, name, held = part
            their_name, their_type = theirs[other][int(number[0]) - 1 if number else position]
            assert name == their_name
            if held != "unused":
                compare(held, their_type)

    compare(root, root)
    assert seen >= ours.keys()


@pytest.mark.parametrize("archive, least", [("shapes", 129), ("edges", 66), ("corners", 119), ("quantized", 84)])
def test_stored_cases_give_pytorchs_answers_or_are_refused(archive, least, tmp_path):
    shutil.unpack_archive(ROOT / f"tests/cases/{archive}.tar.xz", tmp_path)
    right = 0
    for case in check.find_cases([tmp_path], tmp_path):
        try:
            depute.to_backend(case / "model.pt2", "xnnpack").save(case / "out.pte")
        except depute.UnsupportedError:
            continue
        if not case.name.startswith(INEXACT):
            (case / "out").mkdir()
            file = (case / "out.pte").rename(case / "out/model.pte")
            check_pte.run(case, file)
            check_pte.compare(case, file)
            right += 1
    assert right >= least


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def loaded(exported, path):
    depute.to_backend(exported, "xnnpack").save(path)
    return Runtime.get().load_program(path)


def agrees(function, *args, tmp_path):
    method = loaded(export(Function(function), args), tmp_path / "model.pte").load_method("forward")
    torch.testing.assert_close(tuple(method.execute(args)), function(*args), equal_nan=True, rtol=2e-4, atol=1e-5)


def test_what_xnnpack_gets_wrong_is_kept_from_it(tmp_path):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -1, 1e-30, 88.5, 1e10, 3e38]).repeat(4)
    functions = [torch.sqrt, torch.rsqrt, torch.log, torch.exp, torch.sin, torch.cos, torch.relu, torch.tanh]
    agrees(lambda x: (*(own(x) for own in functions), torch.maximum(x, x.roll(1))), x, tmp_path=tmp_path)


def test_the_faults_of_the_portable_kernels_are_avoided(tmp_path):
    def function(a, b, none, one):
        reduced = none @ none.T, none.sum(1), one.sum(0), one.cumsum(0), (a > 0).max(0)[1]
        return a % b, a % -3, (a * 0) ** b, a.gather(0, b.abs().int()), a + 0.5, *reduced

    integers = torch.tensor([5, -5, 6, -7]), torch.tensor([-3, 3, -2, 1])
    agrees(function, *integers, torch.zeros(3, 0), torch.tensor(2.0), tmp_path=tmp_path)


def test_a_row_that_is_masked_whole_gives_zeros(tmp_path):
    query, key, value = torch.randn(3, 2, 4, 5, 8).unbind()
    mask = torch.rand(2, 1, 5, 5) > 0.3
    mask[0, 0, 2] = False

    def function(query, key, value, mask):
        grouped = F.scaled_dot_product_attention(query, key[:, :2], value[:, :2], is_causal=True, enable_gqa=True)
        return F.scaled_dot_product_attention(query, key, value, mask), grouped

    agrees(function, query, key, value, mask, tmp_path=tmp_path)


def test_inputs_that_the_export_rules_out_fail(tmp_path):
    length = 2 * Dim("half", min=2, max=8)
    exported = export(Function(lambda x: x.reshape(-1, 6).sum(1)), (torch.ones(4, 3),), dynamic_shapes=[({0: length},)])
    program = loaded(exported, tmp_path / "model.pte")
    assert program.load_method("forward").execute([torch.ones(6, 3)])[0].tolist() == [6, 6, 6]
    for shape in [(5, 3), (6, 2), (18, 3)]:
        with pytest.raises(RuntimeError):
            Runtime.get().load_program(tmp_path / "model.pte").load_method("forward").execute([torch.ones(shape)])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.full((2,), 5.0))

    def forward(self, x):
        return self.count.add_(x) * 2


def test_methods_state_and_written_inputs(tmp_path):
    x = torch.ones(2)
    methods = {"count": export(Counter(), (x,)), "write": export(Function(lambda x: x.mul_(3) + 1), (x.clone(),))}
    program = loaded(methods, tmp_path / "Model.PTE")
    count = program.load_method("count")
    assert [count.execute([x])[0].tolist() for _ in range(2)] == [[12, 12], [14, 14]]
    assert [own.tolist() for own in program.load_method("write").execute([x])] == [[3, 3], [4, 4]]


def test_executorchs_own_reader_opens_the_file(tmp_path):
    loaded(export(nn.Sequential(nn.Linear(2, 2), Counter()), (torch.ones(2),)), tmp_path / "model.pte")
    (plan,) = deserialize_pte_binary((tmp_path / "model.pte").read_bytes()).program.execution_plan
    assert [delegate.id for delegate in plan.delegates] == ["XnnpackBackend"]


def test_a_delegate_for_our_own_runtime_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(depute.UnsupportedError, match="`cpu`, which ExecuTorch cannot load"):
        depute.to_backend(export(nn.Linear(2, 2), (torch.ones(2),))).save(tmp_path / "model.pte")
    assert not list(tmp_path.iterdir())


def test_the_guides_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/executorch.md").read_text(), re.S)[0], {})
    assert (tmp_path / "model.pte").exists()
