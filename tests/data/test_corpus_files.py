import logging
from pathlib import Path

import pytest

from makelm.errors import UserError
from makelm.planning.corpus_files import corpus_format, list_corpus_files


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_a_folder_gives_its_corpus_files_in_name_order_and_logs_the_rest(tmp_path, caplog):
    wanted = [
        "AA/wiki_00",
        "B.TXT",
        "a b/\u00e9t\u00e9.jsonl.zst",
        "c.parquet",
        "readme_of_ai.text",
    ]
    stray = [".DS_Store", ".git/x.txt", "README.md", "a b/LICENSE", "cover.png", "__MACOSX/a.txt"]
    touch(tmp_path, [*stray, *reversed(wanted)])
    (tmp_path / "AA/loop").symlink_to(tmp_path)
    with caplog.at_level(logging.INFO):
        assert list_corpus_files(tmp_path) == [tmp_path / name for name in wanted]
    assert "README.md" in caplog.text and "cover.png" in caplog.text


def test_what_is_no_corpus_is_refused(tmp_path):
    touch(tmp_path, ["README.md", "data.csv"])
    with pytest.raises(UserError, match=r"no corpus file, only README\.md, data\.csv"):
        list_corpus_files(tmp_path)
    with pytest.raises(UserError, match="Convert it"):
        list_corpus_files(tmp_path / "data.csv")
    with pytest.raises(UserError, match="no file or folder"):
        list_corpus_files(tmp_path / "absent")
    (tmp_path / "a.txt").symlink_to("gone")
    with pytest.raises(UserError, match=r"a\.txt is a broken link"):
        list_corpus_files(tmp_path)


def test_format_tags_stay_as_they_are_since_they_enter_keys():
    tags = {
        "a.txt": "text",
        "b.RAW": "text",
        "a.ndjson": "json",
        "a.json.gz": "json+gzip",
        "a.parquet": "parquet",
        "wiki_00": "detect",
        "wiki_00.zst": "detect+zstd",
    }
    assert {name: corpus_format(Path(name)) for name in tags} == tags
