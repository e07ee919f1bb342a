"""The page, driven in headless Chromium."""

import importlib.util
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import data, explain, nn
from minidl.cli import main
from minidl.explain import stages
from tests.conftest import require
from tests.explain.networks import by_hand, jumbled, picture, plain

X = picture(12, 14, 3)
MARKUP = "</script><img src=x onerror=alert(1)><!-- $data &amp; \u2028é"


@pytest.fixture(scope="module")
def browser():
    require(importlib.util.find_spec("playwright"), "playwright")
    require(shutil.which("chromium"), "chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Open a file. The test fails on any console message, error, dialog or request."""
    context, trouble = browser.new_context(offline=True), []
    context.set_default_timeout(120_000)

    def open_page(path, width=1400):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 1100})
        for event in "console", "pageerror", "dialog":
            page.on(event, lambda happening: trouble.append(str(happening)))
        page.on("request", lambda r: r.url == path.as_uri() or trouble.append(r.url))
        page.goto(path.as_uri())
        page.locator("#inspector").wait_for()
        return page

    yield open_page
    context.close()
    assert trouble == []


def choose(page, layer, channel):
    page.get_by_title(f"{layer}, channel {channel}", exact=True).click()


def click(page, row, column, shape):
    frame = page.locator("#map")
    box = frame.bounding_box()
    x, y = (column + 0.5) / shape[1] * box["width"], (row + 0.5) / shape[0] * box["height"]
    frame.click(position={"x": x, "y": y})


def number(page, name):
    """The value that is shown, after checking that its text is a rounding of it."""
    element = page.locator(f"#{name}")
    value = float(element.get_attribute("value"))
    assert float(element.inner_text()) == pytest.approx(value, rel=5e-3)
    return value


def cells(page, name):
    titles = page.locator(f"#{name} span").evaluate_all("cells => cells.map(cell => cell.title)")
    return np.array([float(title or "nan") for title in titles])


def close(value):
    return pytest.approx(value, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("budget", [stages.BUDGET, 600], ids=["whole", "most active"])
def test_a_clicked_sum_is_the_engines(visit, tmp_path, monkeypatch, budget):
    monkeypatch.setattr(stages, "BUDGET", budget)
    model = nn.Sequential(
        nn.Conv2D(4, 3, padding=1, activation="relu"),
        nn.Conv2D(6, (3, 2), stride=2, dilation=(2, 1), padding="same", groups=2),
        nn.BatchNorm(),
        nn.Flatten(),
        nn.Dense(3),
        input_shape=X.shape,
    )
    jumbled(model).eval().freeze()
    page = visit(explain.write_page(model, X, tmp_path / "page.html"))
    sums, normalised = model[:2](X[None]).numpy()[0], model[:3](X[None]).numpy()[0]
    for channel, wanted in (0, (0, 0)), (4, (5, 6)), (5, (2, 3)):
        choose(page, 1, channel)
        click(page, *wanted, sums.shape)
        note = page.inner_text("#map-note")
        at = tuple(map(int, re.match(r"Row (\d+), column (\d+)", note).groups()))
        assert "only its most active" in note if budget == 600 else at == wanted
        assert number(page, "result-0") == close(sums[*at, channel])
        assert number(page, "sum") + number(page, "bias") == close(sums[*at, channel])
        assert number(page, "result-1") == close(normalised[*at, channel])
        field = explain.receptive_field(model, 1, at)
        shown = re.findall(r"\d+", page.inner_text("#field-note"))
        assert list(map(int, shown)) == [*field.size, field.top, field.left]


def test_the_grids_are_the_im2col_row_and_the_kernel(visit, tmp_path):
    model = plain()
    page = visit(explain.write_page(model, X, tmp_path / "page.html"))
    choose(page, 0, 2)
    click(page, 3, 4, (10, 12))
    page.keyboard.press("ArrowRight")
    assert "row 41 of 120" in page.inner_text("#working")
    row, seen = md.im2col(X[None], 3).numpy()[41].reshape(9, 3), []
    for rank in range(3):
        seen.append(int(re.search(r"input channel (\d)", page.inner_text("#working"))[1]))
        kernel = model[0].weight.numpy()[:, :, seen[-1], 2].ravel()
        assert cells(page, "patch").tolist() == row[:, seen[-1]].tolist()
        assert cells(page, "kernel").tolist() == kernel.tolist()
        assert cells(page, "products") == close(row[:, seen[-1]] * kernel)
        if rank < 2:
            page.get_by_label("Next input channel").click()
    assert sorted(seen) == [0, 1, 2]


def test_pooling_and_branches_in_a_hand_written_model(visit, tmp_path):
    model = by_hand()
    outputs, grads = explain.activations(model, X), explain.gradients(model, X)
    page = visit(explain.write_page(model, X, tmp_path / "page.html"))
    row, column, channel = np.unravel_index(outputs["max_pool2d"].argmax(), (5, 6, 4))
    choose(page, "max_pool2d", channel)
    click(page, row, column, (5, 6))
    under = np.s_[0, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2, channel]
    assert cells(page, "window") == close(outputs["relu"][under].ravel())
    winner = float(page.locator("#window .winner").get_attribute("title"))
    assert winner == number(page, "result-0") == close(outputs["max_pool2d"].max())
    assert cells(page, "routed") == close(grads["relu"][under].ravel())
    assert np.count_nonzero(cells(page, "routed")) == 1
    choose(page, "add", 1)
    click(page, 4, 2, (5, 6))
    for shown, layer in ("term-0", "twice#2"), ("term-1", "max_pool2d"), ("result-1", "relu#3"):
        assert number(page, shown) == close(outputs[layer][0, 4, 2, 1])


def test_the_command_shows_each_classs_heat_and_keeps_names_as_text(visit, tmp_path):
    model, image = plain(), tmp_path / "<img src=x onerror=alert(1)> $style.png"
    model.classes, model.preprocessing = [MARKUP, "b" * 300, "c"], data.Preprocessing((12, 14))
    md.save(model, tmp_path / "model.safetensors")
    Image.fromarray((X * 255).astype(np.uint8)).save(image)
    out = tmp_path / "new folder" / "page.html"
    assert main(["explain", str(tmp_path / "model.safetensors"), str(image), "-o", str(out)]) == 0
    assert str(tmp_path) not in out.read_text("utf-8")
    page, chances = visit(out, width=360), md.predict(model, image).probabilities[0]
    assert page.text_content("#title") == image.name
    order = np.argsort(-chances)
    assert page.locator(".name").all_text_contents() == [model.classes[i] for i in order]
    assert page.locator(".chance").all_text_contents() == [f"{chances[i]:.1%}" for i in order]
    read = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    for place, index in enumerate(order):
        page.locator("#classes button").nth(place).click()
        assert page.text_content("#heat-note b") == model.classes[index]
        red = np.array(page.locator("#heat canvas").evaluate(read))[::4]
        heat = explain.grad_cam(model, image, index).overlay.ravel()
        assert np.corrcoef(red, heat)[0, 1] > 0.9
    for layer in 0, 1, 2:
        choose(page, layer, 0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.slow
def test_resnet18_fits_in_15_mb_and_every_layer_opens(visit, tmp_path):
    model = md.models.resnet18()
    path = explain.write_page(model, picture(224, 224, 3), tmp_path / "page.html")
    assert path.stat().st_size < 15e6
    page = visit(path)
    assert "50 likeliest of 1,000" in page.inner_text("#classes-note")
    assert "most active channels" in page.inner_text("#layers-note")
    sums = page.evaluate("""() => [...document.querySelectorAll(".tile:last-child")].map((tile) => {
        tile.click();
        return ["sum", "result-0"].map((id) => document.getElementById(id)?.value);
    }).filter(([sum]) => sum)""")
    assert len(sums) == 20
    assert [float(ours) for ours, _ in sums] == close([float(engine) for _, engine in sums])


def test_a_network_without_convolutions_gets_saliency(visit, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Dense(1, activation="sigmoid"), input_shape=(6, 6, 1))
    page = visit(explain.write_page(model, picture(6, 6, 1) * 255, tmp_path / "page.html"))
    assert "Saliency" in page.inner_text("#heat-note")
    assert sorted(page.locator(".name").all_text_contents()) == ["class 0", "class 1"]


def test_bad_input_costs_one_line_and_no_file(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = plain()
    model.preprocessing = data.Preprocessing((12, 14))
    md.save(model, "good")
    model[5].bias.assign([np.nan] * 3)
    md.save(model, "diverged")
    Image.new("RGB", (20, 20)).save("x.png")
    (tmp_path / "page.html").write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments, cause in [
        ("good x.png -o good", "must end in .html"),
        ("good missing.png -o page.html", "missing.png"),
        ("good good -o page.html", "cannot read good"),
        ("x.png good -o page.html", "cannot load x.png"),
        ("diverged x.png -o page.html", "NaN"),
    ]:
        assert main(["explain", *arguments.split()]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_demo_ends_with_a_page_whose_heat_map_shows_something(visit, tmp_path):
    assert main(["demo", "--epochs", "1", "-o", str(tmp_path)]) == 0
    page = visit(tmp_path / "fashion.html")
    assert page.locator(".name").count() == 10
    assert page.inner_text("#heat-note").startswith("Bright parts matter most to")
