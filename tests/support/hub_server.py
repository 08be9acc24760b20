"""A stand-in for the Hugging Face hub, which the real clients reach through HF_ENDPOINT.

The clients read that variable when imported, so run them in a process of their own:

    with HubServer() as hub:
        hub.add_model("acme/tiny", folder)
        hub.add_corpus("acme/wiki", ["one document", "another"])
        hub.add_glue("nyu-mll/glue", {"sst2": {"validation": [("a fine film", 1)]}})
        subprocess.run(command, env=os.environ | hub.environment(tmp_path / "hf"))
"""

import hashlib
import io
import json
import re
from functools import lru_cache
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs

import pyarrow
import pyarrow.parquet
import yaml
from support.loopback import FileServer

from makelm.benchmarks.glue.tasks import ALL_TASKS

_REPO = r"(?P<repo>[^/]+/[^/]+)"
_ROUTES = (
    rf"/api/(?P<type>model|dataset|space)s/{_REPO}"
    r"(?:/(?P<verb>revision|tree|paths-info|auth-check))?(?:/(?P<revision>[^/]+))?/?(?P<path>.*)",
    rf"/(?:(?P<type>dataset|space)s/)?{_REPO}/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<path>.+)",
)


def parquet_bytes(columns, label_names=None, row_group_size=None):
    """A Parquet file as the hub has them, with the names of its label ids in the metadata."""
    table = pyarrow.table(columns)
    if label_names:
        features = {"label": {"names": list(label_names), "_type": "ClassLabel"}}
        about = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": about})
    pyarrow.parquet.write_table(table, content := io.BytesIO(), row_group_size=row_group_size)
    return content.getvalue()


def glue_parquet(task, rows, label_names=None):
    """`rows` of (text, [text,] label) in the hub's schema: float32 scores, -1 for no label."""
    task = ALL_TASKS[task]
    *texts, labels = zip(*rows, strict=True)
    columns = dict(zip(task.text_columns, texts, strict=True))
    columns["label"] = pyarrow.array(labels, "int64" if task.labels else "float32")
    columns["idx"] = pyarrow.array(range(len(rows)), "int32")
    return parquet_bytes(columns, label_names or task.labels)


class HubServer(FileServer):
    """`gated` holds repositories that refuse their files; `broken`, file names that fail."""

    def __init__(self):
        super().__init__()
        self.revisions, self.gated, self.broken = {}, set(), set()

    def environment(self, cache):
        """The variables that point the clients at this server, and at an empty cache."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
            "HF_DATASETS_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def commit(self, repo_type, repo, files, branch="main"):
        """Make `files`, a mapping of names to bytes, the branch's head. Returns the commit."""
        listing = sorted((name, _oid(content)) for name, content in files.items())
        commit = hashlib.sha1(repr(listing).encode()).hexdigest()
        history = self.revisions.setdefault((repo_type, repo), {})
        history[branch] = history[commit] = (commit, files)
        return commit

    def add_model(self, repo, files, branch="main"):
        """`files` is a folder, or a mapping of names to bytes."""
        if isinstance(files, Path):
            files = {path.name: path.read_bytes() for path in files.iterdir() if path.is_file()}
        return self.commit("model", repo, files, branch)

    def add_dataset(self, repo, subsets, **card):
        """`subsets` maps a subset to its splits, and each split to the bytes of its shards.

        `card` has further settings for each subset in the dataset's card.
        """
        files, configs = {}, []
        for subset, splits in subsets.items():
            patterns = [{"split": split, "path": f"{subset}/{split}-*"} for split in splits]
            configs.append({"config_name": subset, "data_files": patterns, **card})
            for split, shards in splits.items():
                for index, shard in enumerate(shards):
                    files[f"{subset}/{split}-{index:05}-of-{len(shards):05}.parquet"] = shard
        files["README.md"] = f"---\n{yaml.safe_dump({'configs': configs})}---\n".encode()
        return self.commit("dataset", repo, files)

    def add_corpus(self, repo, documents, *, subset="default", column="text", num_shards=1):
        size = -(-len(documents) // num_shards)
        pieces = [documents[start : start + size] for start in range(0, len(documents), size)]
        shards = [parquet_bytes({"id": range(len(piece)), column: piece}) for piece in pieces]
        return self.add_dataset(repo, {subset: {"train": shards}})

    def add_glue(self, repo, tasks):
        """`tasks` maps a task to its splits, and each split to rows as for `glue_parquet`."""
        subsets = {
            task: {split: [glue_parquet(task, rows)] for split, rows in splits.items()}
            for task, splits in tasks.items()
        }
        return self.add_dataset(repo, subsets)

    def answer(self, path, query, body):
        route = next(filter(None, (re.fullmatch(pattern, path) for pattern in _ROUTES)), None)
        if route is None:
            return super().answer(path, query, body)
        repo, verb, name = route["repo"], route["verb"], route["path"] or ""
        history = self.revisions.get((route["type"] or "model", repo))
        if history is None:
            return _error(401, "RepoNotFound")
        if (revision := route["revision"] or "main") not in history:
            return _error(404, "RevisionNotFound")
        commit, files = history[revision]
        if verb in ("resolve", "auth-check") and repo in self.gated:
            return _error(401, "GatedRepo")
        if verb == "resolve":
            if name in self.broken:
                return 400, {}, b""
            if name not in files:
                return _error(404, "EntryNotFound", {"X-Repo-Commit": commit})
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[name])}"'}, files[name]
        if verb == "paths-info":
            asked = parse_qs(body.decode())["paths"]
            return _json([entry for entry in _tree(files) if entry["path"] in asked])
        if verb == "tree":
            prefix = f"{name}/" if name else ""
            below = [entry for entry in _tree(files) if entry["path"].startswith(prefix)]
            if "recursive=true" not in query.lower():
                below = [entry for entry in below if "/" not in entry["path"][len(prefix) :]]
            return _json(below) if below else _error(404, "EntryNotFound")
        return _json({"id": repo, "sha": commit, "siblings": [{"rfilename": n} for n in files]})


@lru_cache(maxsize=32)
def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _tree(files):
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
    return [{"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(folders)] + [
        {"type": "file", "path": name, "size": len(content), "oid": _oid(content)}
        for name, content in sorted(files.items())
    ]


def _json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


def _error(status, code, headers=None):
    return status, {"X-Error-Code": code, **(headers or {})}, b""
