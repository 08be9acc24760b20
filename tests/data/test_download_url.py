"""URL downloads resume, retry, check their checksum and unpack within their folder."""

import gzip
import hashlib
import io
import random
import tarfile
import zipfile
from types import SimpleNamespace

import pytest
import zstandard
from support.loopback import FileServer
from support.step_contexts import attempt_context, folder_bytes

from makelm.data.download import archives, rate_limits, url
from makelm.errors import UserError

CONTENT = random.Random(0).randbytes(5000)
TREE = {"data/a.txt": b"one", "data/deep/\N{LATIN SMALL LETTER E WITH ACUTE} b.txt": b"two"}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(url, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with FileServer() as server:
        yield server


@pytest.fixture
def download(server, tmp_path):
    def download(content=CONTENT, name="a.bin", sha256=None):
        server.files["/a.bin"] = server.files["/my corpus.jsonl.gz"] = content
        checksum = sha256 or hashlib.sha256(content).hexdigest().upper()
        settings = {"url": f"{server.url}/{name}", "sha256": checksum}
        context = attempt_context(tmp_path / "step", settings)
        url.download_url(context)
        return folder_bytes(context.folder)

    return download


def ranges(server):
    return [asked for _, _, asked in server.requests]


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files, compression=""):
    """A value is a file's bytes, or the type and target of a special entry."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (entry.type, entry.linkname), data = data, b""
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


def test_a_file_that_is_no_archive_keeps_its_name_and_bytes(download):
    content = gzip.compress(b'{"text": "a"}\n' * 100)
    assert download(content, "my%20corpus.jsonl.gz?token=1") == {"my corpus.jsonl.gz": content}


def test_a_dropped_download_continues_for_as_long_as_it_advances(server, download):
    server.faults = [("drop", 1000), 503, ("drop", 1000), ("drop", 1000), ("drop", 1000)]
    assert download() == {"a.bin": CONTENT}
    assert ranges(server) == [None, *(f"bytes={n}000-" for n in (1, 1, 2, 3, 4))]


def test_a_server_that_ignores_ranges_is_read_from_the_start(server, download):
    server.honours_range, server.faults = False, [("drop", 1000)]
    assert download() == {"a.bin": CONTENT}
    assert len(server.requests) == 2


def test_retries_wait_longer_each_time_and_the_next_run_continues(server, download, monkeypatch):
    monkeypatch.setattr(url, "RETRY_DELAYS_SECONDS", (1, 2))
    monkeypatch.setattr("time.sleep", (waits := []).append)
    server.faults = [("drop", 1000), 503, 503]
    with pytest.raises(UserError, match=r"HTTP 503.*1,000 bytes so far are kept"):
        download()
    assert waits == [1, 2]
    assert download() == {"a.bin": CONTENT}
    assert ranges(server)[-1] == "bytes=1000-"


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Retry-After": "90"}, [91] * 4),
        ({"Retry-After": "Thu, 01 Jan 1970 00:02:00 GMT"}, [21] * 4),
        ({"ratelimit": '"api";r=0;t=55', "Retry-After": "2"}, [56] * 4),
        ({"RateLimit": '"api";r=40;t=55'}, [1, 2, 4, 8]),
        ({"Retry-After": "soon"}, [1, 2, 4, 8]),
    ],
)
def test_a_rate_limit_is_waited_out(server, download, monkeypatch, caplog, headers, expected):
    clock = SimpleNamespace(sleep=(waits := []).append, time=lambda: 100)
    monkeypatch.setattr(rate_limits, "time", clock)
    server.rate_limit, server.refusals = headers, 4
    assert download() == {"a.bin": CONTENT}
    assert waits == expected
    assert f"limits the rate of requests. Waiting {expected[0]} s" in caplog.messages[0]


def test_a_rate_limit_is_waited_for_an_hour_at_most(server, download, monkeypatch):
    monkeypatch.setattr(rate_limits, "time", SimpleNamespace(sleep=(waits := []).append))
    server.rate_limit, server.refusals = {"Retry-After": "299"}, 100
    with pytest.raises(UserError, match="over 60 minutes"):
        download()
    assert sum(waits) <= 3600 < sum(waits) + 300


@pytest.mark.parametrize(("left", "requests"), [(b"stale", 2), (CONTENT * 2, 2), (CONTENT, 0)])
def test_what_an_earlier_attempt_left_counts_only_if_right(
    server, download, tmp_path, left, requests
):
    (attempt_context(tmp_path / "step", {}).scratch / "download.part").write_bytes(left)
    assert download() == {"a.bin": CONTENT}
    assert len(server.requests) == requests


def test_a_wrong_checksum_names_both_and_keeps_nothing(download, tmp_path):
    with pytest.raises(UserError, match=f"{hashlib.sha256(CONTENT).hexdigest()}.*{'0' * 64}"):
        download(sha256="0" * 64)
    assert folder_bytes(tmp_path) == {}


def test_a_missing_file_is_not_retried_and_its_query_is_not_shown(server, download):
    with pytest.raises(UserError, match="/absent answers HTTP 404"):
        download(name="absent?token=secret")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "content",
    [
        zipped(TREE | {"data/": b"", "__MACOSX/data/._a.txt": b"junk"}),
        zipped({name.replace("/", "\\"): data for name, data in TREE.items()}),
        *(tarred(TREE, compression) for compression in ("", "gz", "bz2", "xz")),
        zstandard.compress(tarred(TREE)),
        gzip.compress(tarred(TREE)[:1024]) + gzip.compress(tarred(TREE)[1024:]),
        zstandard.compress(tarred(TREE)[:1024]) + zstandard.compress(tarred(TREE)[1024:]),
    ],
    ids=["zip", "windows-zip", "tar", "gz", "bz2", "xz", "zst", "two-member-gz", "two-frame-zst"],
)
def test_archives_are_unpacked(download, content):
    assert download(content) == TREE


def test_links_within_an_archive_become_copies(download):
    links = {"data/soft": (tarfile.SYMTYPE, "../hard"), "hard": (tarfile.LNKTYPE, "data/a.txt")}
    assert download(tarred(TREE | links)) == TREE | {"data/soft": b"one", "hard": b"one"}


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..\\escaped", "{}/escaped"])
def test_no_entry_is_written_outside_the_folder(download, tmp_path, pack, name):
    with pytest.raises(UserError, match="leads outside its folder"):
        download(pack({name.format(tmp_path): b"x"}))
    assert not list(tmp_path.rglob("*escaped"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"up": (tarfile.SYMTYPE, ".."), "up/escaped": b"x"}, "leads outside its folder"),
        ({"loop": (tarfile.SYMTYPE, "loop")}, "leads to none of its files"),
        ({"pipe": (tarfile.FIFOTYPE, "")}, "a device or a pipe"),
        ({"a": b"file", "a/b": b"beneath a file"}, "can't be unpacked"),
    ],
)
def test_odd_entries_are_refused(download, tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        download(tarred(files))
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("pack", [zipped, lambda files: tarred(files, "gz")])
def test_expansion_is_limited_before_it_fills_the_disk(download, tmp_path, monkeypatch, pack):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    with pytest.raises(UserError, match="limit of 200 times its size"):
        download(pack({"zeros": bytes(1_000_000)}))
    assert folder_bytes(tmp_path / "step/out") == {}
    monkeypatch.setattr(archives, "MAX_ENTRIES", 1)
    with pytest.raises(UserError, match="more than 1 entries"):
        download(pack(TREE))


def test_a_cut_off_archive_is_refused(download):
    with pytest.raises(UserError, match="can't be unpacked"):
        download(zipped(TREE)[:-30])
