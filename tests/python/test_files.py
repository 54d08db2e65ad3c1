"""Archives as PyTorch writes them for its users, and as it reads ours back."""

import io
import stat

import depute
import pytest
import torch
from models import LinearSinLinear, close, command, exported, python

EXTRAS = {
    "models/config.json": '{"layers": 2}',
    "models/model.json": "no program",
    "data/weights/weight_0": "no weight",
    "archive_format": "none",
    "byteorder": "big",
    "notes é.txt": "ünï",
    "empty": "",
}


def test_an_archive_of_any_name_opens(tmp_path):
    model, x = LinearSinLinear(), torch.randn(3, 8)
    program = exported(model, x)
    stems = ["n" * length for length in (*range(1, 40), 240)]
    stems += ["resnet50", "models", "data", "extra", "my model", "modèle", "模型", "v1.2", "._a"]
    for name in [*(f"{stem}.pt2" for stem in stems), "bare", "model.bin", "model.dpt"]:
        torch.export.save(program, tmp_path / name, extra_files=EXTRAS)
        close(depute.load(tmp_path / name)(x), model(x))
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    (tmp_path / "buffered").write_bytes(buffer.getvalue())
    close(depute.load(tmp_path / "buffered")(x), model(x))


def test_every_archive_that_is_written_keeps_the_extra_files(tmp_path):
    source = tmp_path / "model.pt2"
    torch.export.save(exported(LinearSinLinear(), torch.randn(4, 8)), source, extra_files=EXTRAS)
    assert python("-m", "depute", "show", source).stderr == ""
    command("decompose", source, "-o", tmp_path / "core.pt2")
    command("split", source, "--stages", 2, "-o", tmp_path / "split.pt2")
    command("shard", source, "--mesh", 2, "-o", tmp_path)
    command("explain", source, "--save-regions", tmp_path / "regions.pt2")
    depute.load(source).save_pt2(tmp_path / "loaded.pt2")
    depute.to_backend(source).save_pt2(tmp_path / "lowered.pt2")
    depute.split_module(source, lambda node: 0).save_pt2(tmp_path / "pieces.pt2")
    for name in ("core", "split", "rank-0", "rank-1", "regions", "loaded", "lowered", "pieces"):
        found = dict.fromkeys(EXTRAS)
        torch.export.load(tmp_path / f"{name}.pt2", extra_files=found)
        assert found == EXTRAS, name


@pytest.mark.parametrize("method", ["save", "save_pt2"])
def test_saving_goes_through_a_link_and_keeps_the_mode(tmp_path, method):
    model, x = LinearSinLinear(), torch.randn(3, 8)
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    getattr(depute.to_backend(exported(model, x)), method)(tmp_path / "link")
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o600
    close(depute.load(tmp_path / "real")(x), model(x))
