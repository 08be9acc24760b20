"""Reads an HTML page into a flat list of its tags."""

from dataclasses import dataclass
from html.parser import HTMLParser


@dataclass
class Tag:
    name: str
    attributes: dict
    text: str = ""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self._open = [], []
        self.feed(html)

    @classmethod
    def of(cls, project):
        return cls((project.workdir / "results" / "report.html").read_text())

    def named(self, name):
        return [tag for tag in self.tags if tag.name == name]

    def by_id(self, wanted):
        (found,) = [tag for tag in self.tags if tag.attributes.get("id") == wanted]
        return found

    def handle_starttag(self, tag, attrs):
        self.tags.append(Tag(tag, dict(attrs)))
        if tag not in ("img", "meta"):
            self._open.append(self.tags[-1])

    def handle_endtag(self, tag):
        assert self._open.pop().name == tag

    def handle_data(self, data):
        for tag in self._open:
            if tag.name not in ("html", "body"):
                tag.text += data
