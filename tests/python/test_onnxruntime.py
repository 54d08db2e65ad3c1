import shutil
import sys
from pathlib import Path

import depute
import pytest
import torch
from depute import testing
from models import LinearSinLinear, backends_of, close, exported

sys.path.append(str(Path(__file__).parents[1] / "corpus"))
import check  # noqa: E402


def test_it_passes_the_kit():
    coverage = testing.check("onnxruntime")
    coverage.assert_passed()
    assert len(coverage.ops) > 400 and "bottleneck block" in coverage.quantized


@pytest.mark.parametrize("archive", ["shapes", "edges", "quantized"])
def test_it_gives_pytorchs_answers(archive, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / f"cases/{archive}.tar.xz", tmp_path)
    taken = 0
    for model in sorted(tmp_path.rglob("model.pt2")):
        lowered = depute.to_backend(model, "onnxruntime", "cpu")
        taken += "onnxruntime" in backends_of(lowered)
        lowered.save(tmp_path / "model.dpt")
        inputs = sorted(model.parent.glob("input-*.safetensors"))
        files = [
            word
            for path in inputs
            for word in ("-i", str(path), "-o", str(path.with_stem(path.stem.replace("input", "actual"))))
        ]
        assert depute._native.command_line(["depute", "run", str(tmp_path / "model.dpt"), *files]) == 0, model
        for call in range(len(inputs)):
            expected, actual = (
                check.read_tensors(model.parent / f"{role}-{call}.safetensors") for role in ("expected", "actual")
            )
            try:
                check.compare(expected, actual, check.least_decibels(model.parent))
            except check.Failure as failure:
                pytest.fail(f"{model.parent.name}: {failure}")
    assert taken > 40


def test_sizes_vary_in_one_delegate():
    def model(x):
        return (x.reshape(-1, 2) * x.shape[0] + torch.arange(x.shape[0] * 3)[:, None]).softmax(0)

    program = exported(model, torch.randn(4, 6), dynamic_shapes=(({0: torch.export.Dim("batch")},),))
    lowered = depute.to_backend(program, "onnxruntime", require_full=True)
    assert backends_of(lowered) == ["onnxruntime"]
    for batch in (4, 2, 9):
        x = torch.randn(batch, 6)
        close(lowered(x), model(x))


def test_a_provider_is_chosen_and_never_replaced_in_silence():
    model, x = LinearSinLinear(), torch.randn(3, 8)
    program = exported(model, x)
    for name in ("cpu", "CPUExecutionProvider"):
        close(depute.to_backend(program, f"onnxruntime:option=provider={name}")(x), model(x))
    with pytest.raises(depute.PluginError, match="has no CUDAExecutionProvider"):
        depute.to_backend(program, "onnxruntime:option=provider=cuda")(x)
    for option, message in (("provider=abacus", "no provider `abacus`"), ("speed=high", "no option `speed`")):
        with pytest.raises(depute.PluginError, match=message):
            depute.to_backend(program, f"onnxruntime:option={option}")


def test_a_negative_index_is_refused_as_in_pytorch():
    lowered = depute.to_backend(exported(torch.nn.Embedding(5, 2), torch.tensor([1])), "onnxruntime", require_full=True)
    with pytest.raises(depute.PluginError, match="out of"):
        lowered(torch.tensor([-1]))
