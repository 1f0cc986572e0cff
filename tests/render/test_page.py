"""The page in a real browser, and the files that can be exported from it."""

import html
import json
import os
import re
import shutil

import pytest

from mpibench import api
from tests.support.needs import lacking
from tests.support.runs import planted, save
from tests.support.showcase import showcase

AWKWARD = "<img src=x onerror=alert(1)> $\\frac{a}$ 50% _b_ | & =c"
PROBE = """<script>addEventListener("load", () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const spills = svg => { const box = svg.getBoundingClientRect();
    return [...svg.querySelectorAll("text")].filter(text => { const own = text.getBoundingClientRect();
      return own.left < box.left - 6 || own.right > box.right + 6 || own.bottom > box.bottom + 6; }); };
  document.title = JSON.stringify({
    headings: all("h2").map(each => each.textContent),
    heights: all("figure svg").map(each => each.getBoundingClientRect().height),
    spilled: all("figure svg").flatMap(spills).map(each => each.textContent),
    fetched: performance.getEntriesByType("resource").map(each => each.name),
    active: all("img, script").length - 1,
    hidden: all(".scroll table").filter(each => each.offsetWidth > each.parentNode.clientWidth + 1)
      .map(each => each.rows[0].innerText),
    wider: document.documentElement.scrollWidth - innerWidth,
    code: all("code").map(each => [each.textContent, each.getClientRects().length]),
    text: document.body.innerText,
  });
})</script>"""


def chromium(shell, *arguments):
    lacking(not shutil.which("chromium") and "Chromium is not installed")
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    own = f"--disable-component-update --user-data-dir=profile {'--no-sandbox' * (os.geteuid() == 0)}"
    return shell.run("chromium --headless", quiet, own, *arguments, timeout=120).ok().out


@pytest.mark.parametrize(("ranks", "width"), [(2, 520), (512, 1280)])
def test_the_page_renders_offline_in_order_and_names_stay_text(shell, ranks, width):
    page = shell.folder / "page.html"
    page.write_text(api.report(save(shell.folder / "results", *showcase(ranks, AWKWARD))).html() + PROBE)
    dom = chromium(shell, f"--window-size={width},900 --dump-dom", [page.as_uri()])
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom, re.DOTALL)[1]))
    assert seen["headings"][0] == "Findings"
    assert seen["headings"][-2:] == ["Failed and flagged launches", "Repeating it"]
    assert (len(seen["heights"]) >= 11, min(seen["heights"]) > 80) == (True, True)
    assert (seen["spilled"], seen["fetched"], seen["active"], seen["wider"] <= 0) == ([], [], 0, True)
    assert width < 1280 or seen["hidden"] == []
    assert f"{AWKWARD}, weak scaling" in seen["text"]
    assert "`" not in seen["text"]
    assert {lines for _, lines in seen["code"]} == {1}
    assert ranks == 2 or {"--compression", "mpibench comm"} <= dict(seen["code"]).keys()


def test_every_axis_of_every_figure_names_its_unit(tmp_path):
    figures = api.report(save(tmp_path, *showcase(4))).figures()
    counts = {"ranks", "rank", "step", "link", "jobs at once", "message size", "ranks and step time"}
    labels = {
        label for _, f in figures for axes in f.axes for label in (axes.get_xlabel(), axes.get_ylabel())
    }
    assert len(figures) >= 11
    assert {label for label in labels - counts - {""} if not re.search(r"\(.+\)$|^steps to", label)} == set()


def test_figures_and_tables_are_exported_and_names_stay_text(shell):
    save(shell.folder / "results", *(planted(n, model=AWKWARD) for n in (1, 2)))
    shell.mpibench("report results --export out").ok()
    out = shell.folder / "out"
    starts = {"png": b"\x89PNG", "pdf": b"%PDF", "svg": b"<?xml"}
    assert all(min(out.glob(f"scaling-*.{k}")).read_bytes().startswith(start) for k, start in starts.items())
    assert (
        r"\$\textbackslash{}frac\{a\}\$ 50\% \_b\_ \textbar{} \&"
        in min(out.glob("scaling-*.tex")).read_text()
    )
    assert (
        r"\<img src=x onerror=alert(1)\> \$\\frac{a}\$ 50% \_b\_ \|"
        in min(out.glob("scaling-*.md")).read_text()
    )
    assert "Did you mean 'tex'" in shell.mpibench("report results --export out --formats latex").refusal()
