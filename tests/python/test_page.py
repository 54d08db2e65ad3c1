"""The page of `explain`, in Chromium."""

import shutil

import depute
import pytest
import torch
from models import exported
from playwright.sync_api import expect, sync_playwright
from torch import nn

LAYERS = 80
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 250), nn.Linear(250, 4)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.up(x)))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(Block() for _ in range(LAYERS)), nn.Linear(4, 2)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    page, problems = browser.new_page(viewport={"width": 1300, "height": 800}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))

    def show(program):
        (tmp_path / "page.html").write_text(program.explain().html, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield show
    page.close()
    assert not problems


@pytest.fixture(scope="module")
def stack():
    return depute.to_backend(exported(Stack(), torch.randn(1, 4)), "cpu:except_op=aten.silu")


def box(page, name):
    return page.locator("#canvas").get_by_role("button", name=name, exact=True)


def test_it_opens_at_the_first_node_that_was_left_and_shows_equal_layers_once(show, stack):
    page = show(stack)
    expect(page.locator("#detail")).to_contain_text("not selected: except_op=aten.silu")
    expect(page.locator("#detail")).to_contain_text("nn.functional.silu(self.up(x))")
    expect(box(page, "layers.0")).to_contain_text(f"1 of {LAYERS} alike")
    expect(page.locator(".op.left")).to_have_count(1)
    assert page.locator(".bytes").all_text_contents().count("1 kB") == 2


def test_modules_fold_and_unfold_and_regions_differ_in_colour(show, stack):
    page = show(stack)
    for module in ("layers.0.up", "layers.0.down"):
        box(page, module).click()
    assert len({box(page, name).locator("rect").get_attribute("fill") for name in ("linear", "silu", "linear_1")}) == 3
    box(page, "linear_1").click()
    expect(page.locator("#detail")).to_contain_text("lowered_module_1 (cpu)")
    box(page, "next of layers.0").click()
    expect(box(page, "linear_3")).to_be_visible()
    box(page, "layers.1").click(position={"x": 10, "y": 10})
    expect(box(page, "silu_1")).to_have_count(0)


def test_search_leads_to_a_node_in_a_hidden_layer(show, stack):
    page = show(stack)
    page.get_by_label("Search").fill("SILU layers.57 left")
    expect(page.locator("#results h2")).to_have_text("1 found")
    page.get_by_label("Search").press("Enter")
    expect(box(page, "silu_57")).to_be_in_viewport()
    expect(page.locator("#detail h2")).to_have_text("silu_57")


def test_dragging_moves_the_graph_and_unfolds_nothing(show, stack):
    page = show(stack)
    before = box(page, "head").bounding_box()
    page.mouse.move(before["x"] + 9, before["y"] + 9)
    page.mouse.down()
    page.mouse.move(before["x"] + 59, before["y"] + 9, steps=5)
    page.mouse.up()
    assert box(page, "head").bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=1)
    expect(box(page, "head")).to_have_attribute("aria-expanded", "false")


def test_a_models_text_stays_text(show):
    name = "</script><img src=x onerror=alert(1)>/*SCRIPT*/"
    text = f'%x = input : f32[2]  %y = aten.sin.default(%x) module("{name}", "{name}", 0)  return (%y)'
    page = show(depute.to_backend(depute.parse(text), "cpu:except_op=sin"))
    expect(page.locator("#detail")).to_contain_text(name)
    expect(page.locator("img")).to_have_count(0)


def test_control_flow_and_artifacts_are_drawn_with_no_boxes_overlapping(show, tmp_path):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * x.cos(), lambda x: x.exp(), (x,)) + x.tanh()

    lowered = depute.to_backend(exported(model, torch.randn(3)), "cpu:except_op=cos")
    lowered.save(tmp_path / "model.dpt")
    for program in (lowered, depute.load(tmp_path / "model.dpt")):
        page = show(program)
        while (folded := page.locator("[aria-expanded=false]")).count():
            folded.first.press("Enter")
        places = [op.bounding_box() for op in page.locator(".op").all()]
        assert len(places) == len(program.explain().data["nodes"])
        for at, a in enumerate(places):
            for b in places[:at]:
                axes = (("x", "width"), ("y", "height"))
                assert any(a[to] + a[size] <= b[to] or b[to] + b[size] <= a[to] for to, size in axes)
