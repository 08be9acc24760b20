import sysconfig

import pytest
from support.corpora import documents_of
from support.step_contexts import attempt_context

from makelm.data.corpus.python_docs import write_python_docs

PROSE = "This sentence has enough plain words to count as prose"


def test_docstrings_are_read_without_running_or_including_tests(tmp_path, monkeypatch):
    files = {
        "a.py": f'raise SystemExit\ndef f():\n """{PROSE},\n twice.\n\n >>> f()\n """',
        "broken.py": "def",
        "pydoc_data/topics.py": f"topics = {{'if': '{PROSE} in a topic.'}}",
        "test/b.py": f'"""{PROSE} in a test."""',
        "site-packages/c.py": f'"""{PROSE} in a package."""',
    }
    for name, source in files.items():
        (tmp_path / "lib" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "lib" / name).write_text(source)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path / "lib")
    context = attempt_context(tmp_path, {}, {})
    assert write_python_docs(context)["documents"] == 2
    assert documents_of(*context.folder.iterdir()) == [f"{PROSE} in a topic.", f"{PROSE}, twice."]


@pytest.mark.slow
def test_this_python_has_over_a_megabyte_of_prose(tmp_path):
    assert write_python_docs(attempt_context(tmp_path, {}, {}))["bytes"] > 10**6
