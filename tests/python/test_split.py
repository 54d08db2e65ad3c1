import re
from pathlib import Path

import depute
import pytest
import torch
from models import LinearSinLinear, close, command, exported, torchrun
from torch import nn
from torch._dynamo.backends.distributed import DDPOptimizer
from torch.export import Dim


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def transformer(width=256):
    return nn.Sequential(nn.Embedding(1000, width), *(Block(width) for _ in range(4)), nn.Linear(width, 1000))


class Branching(nn.Module):
    def __init__(self, yes=torch.sin):
        super().__init__()
        self.yes, (self.first, self.second, self.middle, self.last) = yes, (nn.Linear(512, 512) for _ in range(4))

    def forward(self, x):
        x = self.second(self.first(x))
        x = torch.cond(x.sum() > 0, lambda x: self.yes(x), lambda x: x.cos(), (x,))
        return self.last(self.middle(x).relu())


def split(program, folder, *rule):
    torch.export.save(program, folder / "whole.pt2")
    printed = command("split", folder / "whole.pt2", "-o", folder / "split.pt2", *rule)
    return torch.export.load(folder / "split.pt2"), printed


def pieces(program):
    return program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)


def parameters_by_piece(program):
    names = program.graph_signature.inputs_to_parameters
    return [
        sorted(names[node.name] for node in piece.all_input_nodes if node.name in names) for piece in pieces(program)
    ]


@pytest.mark.parametrize("mebibytes", [1, 2, 5])
@pytest.mark.parametrize(("make", "x"), [(transformer, torch.randint(1000, (2, 6))), (Branching, torch.randn(2, 512))])
def test_buckets_equal_ddp_optimizers(make, x, mebibytes, tmp_path):
    model, optimizer = make(), DDPOptimizer(mebibytes << 20, lambda graph, _: graph)
    names = {}

    def backend(graph, examples):
        by_id = {id(parameter): name for name, parameter in model.named_parameters()}
        placeholders = graph.graph.find_nodes(op="placeholder")
        names.update({node.target: by_id.get(id(example)) for node, example in zip(placeholders, examples)})
        return optimizer.compile_fn(graph, examples)

    torch.compile(model, backend=backend, fullgraph=True)(x)
    expected = [sorted(names[name] for name in bucket.params) for bucket in optimizer.buckets]
    program, _ = split(exported(model, x), tmp_path, "--bucket-mb", mebibytes)
    assert len(expected) > 1 and parameters_by_piece(program) == expected
    with torch.no_grad():
        close(program.module()(x), model(x))


def test_parameters_in_a_body_count_toward_its_bucket(tmp_path):
    program, _ = split(exported(Branching(nn.Linear(512, 512)), torch.randn(2, 512)), tmp_path, "--bucket-mb", 2)
    owners = [{name.split(".")[0] for name in names} for names in parameters_by_piece(program)]
    assert owners == [{"first", "second"}, {"yes", "middle"}, {"last"}]


def test_ddp_gives_a_split_model_the_gradients_of_the_whole(tmp_path):
    model, batches = transformer(32), torch.randint(1000, (2, 3, 6))
    split(exported(model, batches[0]), tmp_path, "--bucket-mb", 0.05)
    torch.save(batches, tmp_path / "batches.pt")
    done = torchrun(2, Path(__file__).with_name("ddp_rank.py"), tmp_path)
    assert done.returncode == 0, done.stderr
    model(batches.flatten(0, 1)).square().mean().backward()
    close(torch.load(tmp_path / "gradients.pt"), {name: own.grad for name, own in model.named_parameters()})


def test_stages_are_balanced_and_sizes_survive_a_cut(tmp_path):
    model, shape = transformer(), ({0: Dim("batch", max=8), 1: Dim("length", max=64)},)
    whole, x = exported(model, torch.randint(1000, (2, 6)), dynamic_shapes=shape), torch.randint(1000, (3, 11))
    program, printed = split(whole, tmp_path, "--stages", 4)
    times = [float(time) for time in re.findall(r"predicted ([\d.]+) ms", printed)]
    assert len(pieces(program)) == len(times) == 4 and max(times) < 1.3 * sum(times) / 4
    before, _ = split(whole, tmp_path, "--before", "2", "4.mlp")
    assert [names[0] for names in parameters_by_piece(before)] == ["0.weight", "2.mlp.0.bias", "4.mlp.0.bias"]
    with torch.no_grad():
        close([program.module()(x), before.module()(x)], [model(x)] * 2)


class Scoped(LinearSinLinear):
    def forward(self, x):
        def body(x):
            return self.a(x).cos()

        for _ in range(2):
            x = torch.cond(x.sum() > 0, body, torch.sin, (x,))
        with torch.autocast("cpu", torch.bfloat16):
            return self.b(self.a(x)).reshape(x.shape[0] * 2, 2)


def test_bodies_and_autocast_survive_a_cut_at_every_call():
    model, x = Scoped(), torch.rand(5, 8)
    whole = exported(model, torch.randn(3, 8), dynamic_shapes=({0: Dim("n", max=9)},))
    split = depute.split_module(whole, lambda node: node.id)
    program = split.to_exported_program()
    assert all(source.op != "get_attr" for piece in pieces(program) for source in piece.all_input_nodes[1:])
    with torch.no_grad():
        for inputs in (x, -x):
            close(program.module()(inputs), model(inputs))
            split.verify(inputs)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.bag = nn.InstanceNorm1d(3, track_running_stats=True), nn.EmbeddingBag(5, 3)

    def forward(self, x, indices):
        return self.norm(x), self.norm.running_mean + 1, self.bag(indices[None]), torch.tensor_split(x, indices, 2)


def test_ops_that_we_model_in_our_own_way_reach_pytorch_in_parts():
    model, inputs = Unusual(), (torch.randn(2, 3, 8), torch.tensor([1, 4]))
    program = depute.split_module(exported(model, *inputs), lambda _: 0).to_exported_program()
    with torch.no_grad():
        close(program.module()(*inputs), model(*inputs))


def test_a_model_that_returns_its_input_splits_into_nothing_and_a_cycle_is_refused(tmp_path):
    x = torch.randn(3, 8)
    program, printed = split(exported(lambda x: x, x), tmp_path, "--bucket-mb", 1)
    assert "0 pieces" in printed and program.module()(x).equal(x)
    with pytest.raises(depute.UsageError, match="cycle"):
        depute.split_module(exported(LinearSinLinear(), x), lambda node: node.op == "aten.sin.default")
