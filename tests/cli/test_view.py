import os
import stat

import pytest
import torch
from torch import nn

import torchcask
from tests.cases.scripts import CASES
from tests.support.browser import chromium
from tests.support.forging import renamed
from tests.support.processes import command
from tests.support.small import export, mlp

pytestmark = pytest.mark.tools
X = torch.ones(2, 4)


@pytest.fixture(scope="module")
def page(program_named):
    with chromium(program_named("chromium", "chromium-browser", "google-chrome")) as opened:
        yield opened


def show(page, path):
    html = path.with_suffix(".html")
    assert command("view", path, "--output", html).returncode == 0
    page.requests.clear()
    page.goto(html.as_uri())
    assert (page.errors, page.requests) == ([], [html.as_uri()])


def box(page, text):
    return page.locator("#scene g", has_text=text).locator("rect").first


def test_modules_open_on_click_and_search_finds_a_node(page, path):
    blocks = [
        nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.Linear(width, 4)) for width in (8, 16, 24)
    ]
    torchcask.save(torch.export.export(nn.Sequential(*blocks), (X,)), path)
    show(page, path)
    assert (
        page.locator(".group").count(),
        page.locator(".edge").count(),
        page.locator(".node").count(),
    ) == (3, 4, 0)
    box(page, "▸ 1").click()
    assert page.locator(".node").count() == 3
    box(page, "gelu").click()
    assert "aten.gelu(linear_2)" in page.inner_text("#details")
    assert "float32[2, 16]" in page.inner_text("#details")
    page.fill("#search", "2.2.weight")
    assert page.inner_text("#results h2") == "1 found"
    page.click("#results button")
    assert page.inner_text("#details h2") == "linear_5"
    assert page.locator(".chosen").count() == 1
    page.click("#fold")
    assert page.locator(".node").count() == 0
    areas = {
        tile.get_attribute("title").split()[0]: tile.bounding_box()
        for tile in page.locator("#bytes div").all()
    }
    small, large = (
        sum(tile["width"] * tile["height"] for name, tile in areas.items() if name[0] == block)
        for block in "02"
    )
    assert large / small == pytest.approx(220 / 76, rel=0.02)  # their numbers of weights
    assert page.errors == []


def test_a_long_graph_without_modules_draws_only_what_is_open(page, path):
    def forward(self, x):
        for _ in range(2400):
            x = x.sin()
        return x

    torchcask.save(export(forward, X), path)
    show(page, path)
    page.fill("#search", "sin_2399")
    page.press("#search", "Enter")
    assert page.inner_text("#details h2") == "sin_2399"
    assert page.locator("#scene g").count() < 150


def test_a_script_is_drawn_with_its_shapes(page, path):
    torchcask.save(CASES["traced_conv_net"]()[0], path)
    show(page, path)
    assert "float32[2, 4, 4, 4]" in page.locator("#scene g", has_text="max_pool2d").text_content()


def test_text_from_the_file_stays_text(page, path):
    attack = "</script><img src=x onerror=document['title']='ran'>{{script}}<!--"
    path.write_bytes(
        renamed(renamed(mlp(), "0.weight", attack).getvalue(), "relu", attack).getvalue()
    )
    show(page, path)
    page.fill("#search", "onerror")
    page.press("#search", "Enter")
    assert attack in page.inner_text("#details")
    assert (page.title(), page.locator("img").count(), page.errors) == ("model.cask", 0, [])


def test_without_an_output_the_browser_is_opened_and_no_model_is_overwritten(
    path, tmp_path, monkeypatch
):
    torchcask.save(mlp(), path)
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    browser.chmod(stat.S_IRWXU)
    monkeypatch.setenv("BROWSER", str(browser))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    written = command("view", path).stdout.removeprefix("wrote ").strip()
    assert (tmp_path / "opened").read_text().strip() == f"file://{written}"
    assert os.path.getsize(written) > 50_000
    assert command("view", path, "--output", path).returncode == 2
    torchcask.open(path).verify()
