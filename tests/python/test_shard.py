import json

import depute
import pytest
import torch
import transformers
from depute.distributed import read_plan
from models import close, command, exported, python, torchrun
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export.experimental import _export_forward_backward


def mlp():
    return nn.Sequential(nn.Linear(64, 131), nn.GELU(), nn.Linear(131, 64))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, input):
        return self.model(input, use_cache=False).logits


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return Logits(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=255, num_hidden_layers=2, **sizes)))


def shard(program, folder, *options):
    torch.export.save(program, folder / "model.pt2")
    command("shard", folder / "model.pt2", "-o", folder / "ranks", *options)
    return json.loads((folder / "ranks/plan.json").read_text())


def run(folder, processes, **inputs):
    save_file(inputs, folder / "in")
    return torchrun(processes, "-m", "depute.distributed", folder / "ranks", "-i", folder / "in", "-o", folder / "out")


def outputs(folder, processes, **inputs):
    done = run(folder, processes, **inputs)
    assert done.returncode == 0, done.stderr
    return [tensor for _, tensor in sorted(load_file(folder / "out").items(), key=lambda item: int(item[0]))]


@pytest.mark.parametrize(("mesh", "ranks", "share"), [("2", 2, 0.55), ("2x2", 4, 0.3)])
@pytest.mark.parametrize(("make", "x"), [(mlp, torch.randn(7, 64)), (llama, torch.randint(255, (3, 10)))])
def test_ranks_give_eagers_outputs_within_their_share(make, x, mesh, ranks, share, tmp_path):
    model = make()
    plan = shard(exported(model, x), tmp_path, "--mesh", mesh, "--max-weight-share", share)
    assert plan["collectives"]
    close(outputs(tmp_path, ranks, input=x), [model(x)])
    for rank in range(ranks):
        program = torch.export.load(tmp_path / f"ranks/rank-{rank}.pt2")
        assert sum(own.numel() for own in program.parameters()) <= share * sum(
            own.numel() for own in model.parameters()
        )
        for node in program.graph.find_nodes(op="placeholder"):
            if name := program.graph_signature.inputs_to_parameters.get(node.name):
                assert node.meta["val"].shape == program.state_dict[name].shape
                assert program.state_dict[name].requires_grad


class Statistics(nn.Module):
    def forward(self, x, y, z):
        mean = (x + y).mean((0, 1))
        return z / (x - mean).square().mean((0, 1)), z.tanh(), y.mean((0, 1))


def test_ranks_with_uneven_shards_run_their_collectives_in_one_order(tmp_path):
    inputs = {"x": torch.randn(3, 40000, 8), "y": torch.randn(3, 40000, 8) + 3, "z": torch.randn(60000, 8)}
    shard(exported(Statistics(), *inputs.values()), tmp_path, "--mesh", 2, "--pin", "x=S0", "--pin", "y=S0")
    close(outputs(tmp_path, 2, **inputs), Statistics()(**inputs))


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp()

    def forward(self, input):
        return self.mlp(input).square().mean()


@pytest.mark.parametrize("options", [["--max-weight-share", 0.55], ["--pin", "input=S0", "--pin", "mlp.*=R"]])
def test_gradients_equal_eagers_and_are_placed_like_their_parameters(options, tmp_path):
    model, x = Loss(), torch.randn(7, 64)
    plan = shard(_export_forward_backward(exported(model, x)), tmp_path, "--mesh", 2, *options)
    placed = {weight["name"]: weight["placements"] for weight in plan["weights"]}
    assert [output["placements"] for output in plan["outputs"][1:]] == [
        placed[name] for name, _ in model.named_parameters()
    ]
    close(outputs(tmp_path, 2, input=x), [model(x), *torch.autograd.grad(model(x), list(model.parameters()))])


def test_the_wrong_number_of_processes_and_a_dead_rank_end_the_run(tmp_path):
    x = torch.randn(7, 64)
    shard(exported(mlp(), x), tmp_path, "--mesh", 2, "--max-weight-share", 0.6)
    again = python("-m", "depute", "shard", tmp_path / "ranks/rank-0.pt2", "--mesh", 2, "-o", tmp_path / "again")
    assert again.returncode == 1 and "sharded already" in again.stderr
    alone = run(tmp_path, 1, input=x)
    assert alone.returncode != 0 and "needs 2 processes, not 1" in alone.stderr
    (tmp_path / "ranks/rank-1.pt2").write_bytes(b"")
    halved = run(tmp_path, 2, input=x)
    assert halved.returncode != 0 and "rank-1.pt2" in halved.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("placements", [["P"], ["S"], ["R", "R"], [], [0], None])
def test_a_plan_with_impossible_placements_is_refused(placements, tmp_path):
    plan = shard(exported(mlp(), torch.randn(7, 64)), tmp_path, "--mesh", 2)
    assert read_plan(tmp_path / "ranks", 2) == plan
    plan["outputs"][0]["placements"] = placements
    (tmp_path / "ranks/plan.json").write_text(json.dumps(plan))
    with pytest.raises(depute.FormatError, match="is no plan"):
        read_plan(tmp_path / "ranks", 2)
