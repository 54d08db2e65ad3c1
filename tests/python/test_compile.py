import depute.dynamo
import pytest
import torch
import transformers
from models import Counter, LinearSinLinear, Of, close
from torch import nn


@pytest.fixture
def lowerings(monkeypatch):
    made, to_backend = [], depute.dynamo.to_backend
    monkeypatch.setattr(
        depute.dynamo, "to_backend", lambda *args, **kwargs: made.append(1) or to_backend(*args, **kwargs)
    )
    return made


def fallbacks(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "depute"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_new_batch_sizes_work_and_weights_are_packed_once_for_them_all(mode, lowerings, caplog):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(72, 5)).eval()
    compiled = torch.compile(model, backend="depute")
    with mode():
        for batch in (2, 2, 3, 7, 12, 3):
            x = torch.randn(batch, 3, 5, 5)
            close(compiled(x), model(x))
    assert len(lowerings) == 2 and not fallbacks(caplog)


def test_a_changed_weight_is_never_served_stale(lowerings, caplog):
    x = torch.randn(3, 8)
    for change in [
        lambda model: model.a.weight.mul_(2),
        lambda model: model.a.weight.data.mul_(2),
        lambda model: model.a.weight.data[1].zero_(),
        lambda model: model.a.weight.detach().numpy().fill(0.5),
        lambda model: setattr(model.a.weight, "data", torch.randn(8, 8)),
        lambda model: setattr(model.a, "weight", nn.Parameter(torch.randn(8, 8))),
        lambda model: model.load_state_dict(LinearSinLinear().state_dict()),
    ]:
        torch.compiler.reset()
        model = LinearSinLinear()
        compiled = torch.compile(model, backend="depute")
        with torch.no_grad():
            for _ in range(2):
                close(compiled(x), model(x))
                change(model)
            close(compiled(x), model(x))
    assert lowerings and not fallbacks(caplog)


def test_a_write_through_an_earlier_numpy_view_is_seen_and_stops_repacking(lowerings, caplog):
    model, x = LinearSinLinear(), torch.randn(3, 8)
    view, compiled = model.a.weight.detach().numpy(), torch.compile(model, backend="depute")
    with torch.no_grad():
        for _ in range(10):
            close(compiled(x), model(x))
            view *= 1.5
    assert len(lowerings) == depute.dynamo.MOST_REPACKS + 2 and not fallbacks(caplog)


def test_two_models_of_one_class_keep_their_own_weights(caplog):
    models, x = [LinearSinLinear(), LinearSinLinear()], torch.randn(3, 8)
    compiled = [torch.compile(model, backend="depute") for model in models]
    with torch.no_grad():
        for at in [0, 1] * 4:
            close(compiled[at](x), models[at](x))
    assert not fallbacks(caplog)


def test_a_written_buffer_reaches_the_model(caplog):
    model = Counter()
    compiled = torch.compile(model, backend="depute")
    assert [compiled(torch.ones(3))[0] for _ in range(3)] == [2, 4, 6]
    assert model.total.tolist() == [3, 3, 3] and not fallbacks(caplog)


def test_gradients_and_unknown_ops_run_in_pytorch_with_a_reason(caplog):
    model, x = LinearSinLinear(), torch.randn(3, 8)
    gradients = [
        torch.autograd.grad(own(x).sum(), model.a.weight) for own in (torch.compile(model, backend="depute"), model)
    ]
    close(*gradients)
    square = torch.randn(4, 4)
    close(torch.compile(Of(torch.special.airy_ai), backend="depute")(square), torch.special.airy_ai(square))
    first, second = fallbacks(caplog)
    assert "needs gradients" in first and "airy_ai" in second and "depute/dynamo.py" not in second


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_pytorchs_strides_and_share_memory_as_they_do_there(dynamic, caplog):
    def function(x):
        y = x.t() * 2
        return y, y[1], y[:, 1:].expand(2, -1, -1), x[1:, ::2], x.sin().t()

    compiled = torch.compile(function, backend="depute", dynamic=dynamic)
    for rows in (3, 6):
        inputs = torch.randn(1, rows + 1, 4).repeat(2, 1, 1)[:, 1:]
        ours, theirs = compiled(inputs[0]), function(inputs[1])
        assert [own.stride() for own in ours] == [own.stride() for own in theirs]
        for results in (ours, theirs):
            results[1].add_(1), results[3].mul_(3)
        close([*ours, inputs[0]], [*theirs, inputs[1]])
    assert not fallbacks(caplog)


def test_a_write_to_inputs_that_share_memory_runs_in_pytorch(caplog):
    def function(x, y):
        return x.add_(1) * y

    a, b = torch.ones(2, 2), torch.ones(2, 2)
    close(torch.compile(function, backend="depute")(a, a.t()), function(b, b.t()))
    assert "shares memory" in fallbacks(caplog)[0]


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_torch_nn_are_lowered(norm_first, lowerings, caplog):
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, 0, "gelu" if norm_first else "relu", batch_first=True, norm_first=norm_first
    ).eval()
    x, padding = torch.randn(3, 5, 16), torch.arange(5) > torch.tensor([[4], [2], [0]])

    @torch.no_grad()
    def function(x):
        causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
        attended = [
            layer.self_attn(x, x, x, padding, need, average_attn_weights=mean)
            for need, mean in [(True, True), (True, False), (False, True)]
        ]
        return layer(x), layer(x, causal), layer(x, None, padding), layer(x, causal, padding), attended

    close(torch.compile(function, backend="depute", fullgraph=True)(x), function(x))
    assert lowerings and not fallbacks(caplog)


def test_a_bad_index_raises_what_pytorch_raises():
    compiled = torch.compile(nn.Embedding(4, 2), backend="depute")
    with torch.no_grad(), pytest.raises(IndexError):
        compiled(torch.tensor([9]))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "mamba"])
def test_experts_and_state_space_models_are_lowered_whole(kind, use_cache, lowerings, caplog):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2} if kind == "mixtral" else {}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **heads))
    compiled, tokens = torch.compile(model.eval(), backend="depute"), torch.randint(64, (2, 7))
    with torch.no_grad():
        close(compiled(tokens, use_cache=use_cache).logits, model(tokens, use_cache=use_cache).logits)
    assert lowerings and not fallbacks(caplog)


def test_random_numbers_come_from_pytorchs_generator(caplog):
    def draw(function):
        torch.manual_seed(1)
        return function(torch.ones(8))

    close(draw(torch.compile(Of(torch.rand_like), backend="depute")), draw(torch.rand_like))
    assert "random" in fallbacks(caplog)[0]
