import depute.dynamo
import pytest
import torch
from models import Counter, LinearSinLinear, Of, close
from torch import nn


@pytest.fixture
def lowerings(monkeypatch):
    made, to_backend = [], depute.dynamo.to_backend
    monkeypatch.setattr(depute.dynamo, "to_backend", lambda *args, **kwargs: made.append(1) or to_backend(*args, **kwargs))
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
    gradients = [torch.autograd.grad(own(x).sum(), model.a.weight) for own in (torch.compile(model, backend="depute"), model)]
    close(*gradients)
    square = torch.randn(4, 4)
    close(torch.compile(Of(torch.linalg.svdvals), backend="depute")(square), torch.linalg.svdvals(square))
    first, second = fallbacks(caplog)
    assert "needs gradients" in first and "svd" in second


def test_a_bad_index_raises_what_pytorch_raises():
    compiled = torch.compile(nn.Embedding(4, 2), backend="depute")
    with torch.no_grad(), pytest.raises(IndexError):
        compiled(torch.tensor([9]))
