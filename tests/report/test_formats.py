"""Names stay text in every format."""

import base64
import csv
import hashlib
from xml.etree import ElementTree

from markdown_it import MarkdownIt
from support.hostile_names import NAMES
from support.pages import Page

from makelm.report.latex import latex_text


def test_html(hostile):
    page = Page.of(hostile)
    assert not {"iframe", "link", "object"} & {tag.name for tag in page.tags}
    (script,) = page.named("script")
    digest = base64.b64encode(hashlib.sha256(script.text.encode()).digest()).decode()
    policy = page.named("meta")[1].attributes["content"]
    assert policy.startswith("default-src 'none';")
    assert policy.endswith(f"; script-src 'sha256-{digest}'")
    assert "alert" not in script.text
    assert not [name for tag in page.tags for name in tag.attributes if name.startswith("on")]
    assert set(NAMES) <= {tag.text for tag in page.named("th")}
    assert page.named("h1")[0].text == " ".join(NAMES)


def test_plots(hostile):
    image = Page.of(hostile).named("img")[0]
    svg = ElementTree.fromstring(base64.b64decode(image.attributes["src"].partition(",")[2]))
    assert {f"arm={name}" for name in NAMES} <= set(svg.itertext())


def test_csv(hostile):
    for name in ("runs", "bert", "my_glue"):
        with (hostile.workdir / "results" / f"{name}.csv").open(newline="") as handle:
            arms = {row["arm"] for row in csv.DictReader(handle)}
        assert arms == {f"'{name}" if name == "=1+1" else name for name in NAMES}


def test_markdown(hostile):
    text = (hostile.workdir / "results" / "my_glue.md").read_text()
    page = Page(MarkdownIt("gfm-like", {"linkify": False}).render(text))
    assert set(NAMES) <= {tag.text for tag in page.named("td")}
    assert " ".join(NAMES) in "".join(tag.text for tag in page.named("li"))
    assert not {"script", "img", "a", "em"} & {tag.name for tag in page.tags}


def test_latex(hostile):
    assert latex_text("a_b & 50%") == r"a\_b \& 50\%"
    assert latex_text("[-1.5, 2e-3]") == "{[}$-$1.5, 2e-3]"
    text = (hostile.workdir / "results" / "my_glue.tex").read_text()
    assert r"bert & a\_b \& 50\% & " in text
    assert r"\caption{my\_glue: SST-2 acc of bert, by arm}" in text
    assert r"\input{" not in text
