"""A Hugging Face hub on loopback, with the quirks of mirrors, and a process that uses it."""

import hashlib
import json
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlparse

NAME = "team/tiny"
UNKNOWN_COMMIT = "f" * 40


class Hub(ThreadingHTTPServer):
    """It holds one repository, as a model and as a dataset.

    Each of `quirks` is named where it takes effect, and is in `shown` once it has.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.released = threading.Event()
        self.reset()

    def reset(self):
        self.commits, self.refs, self.quirks, self.shown, self.requests, self.sent = {}, {}, set(), set(), [], []

    def push(self, folder, ref="main"):
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        self.refs[ref] = commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def has(self, quirk):
        if quirk in self.quirks:
            self.shown.add(quirk)
        return quirk in self.quirks

    def commit_of(self, revision):
        if revision in self.refs:
            return self.refs[revision]
        if self.has("answers any commit with main") or (revision == UNKNOWN_COMMIT and self.has("API is out of step")):
            return self.refs["main"]
        return revision if revision in self.commits and not self.has("knows only branches") else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        hub.requests.append(path)
        path = path.replace("/api/datasets/", "/api/models/").removeprefix("/datasets")
        if hub.has("hangs"):
            hub.released.wait()
        elif hub.has("hangs up"):
            pass
        elif hub.has("is down"):
            self.answer(503)
        elif hub.has("is gated"):
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif path.startswith(f"/api/models/{NAME}"):
            self.api(*map(unquote, path.removeprefix(f"/api/models/{NAME}").split("/", 3)[1:]))
        elif path.startswith(f"/{NAME}/resolve/"):
            self.file(*map(unquote, path.removeprefix(f"/{NAME}/resolve/").split("/", 1)))
        else:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        """Answers which of some paths exist."""
        files = self.server.commits[self.server.commit_of(unquote(self.path.rpartition("/")[2]))]
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        found = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in asked if n in files]
        self.answer(200, body=json.dumps(found).encode())

    def api(self, what="revision", revision="main", folder=""):
        hub = self.server
        if hub.has("has no API") or (what == "tree" and hub.has("lists nothing")):
            return self.answer(404)
        if not (commit := hub.commit_of(revision)):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if what == "revision":
            sha = UNKNOWN_COMMIT if hub.has("API is out of step") else commit
            return self.answer(200, body=json.dumps({"id": NAME, "sha": sha}).encode())
        names = list(hub.commits[commit])
        if hub.has("lists other files"):
            names = [name for name in names if name != "generation_config.json"] + ["gone.json"]
        if not (names := [name for name in names if name.startswith(folder)]):
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        if "recursive=true" not in self.path.lower() and not folder:
            names = {name.partition("/")[0] for name in names}
        is_folder = {name.partition("/")[0] for name in hub.commits[commit] if "/" in name}.__contains__
        sizes = {name: len(body) for name, body in hub.commits[commit].items()}
        entries = [
            {"type": "directory" if is_folder(n) else "file", "path": n, "size": sizes.get(n, 1), "oid": "0"}
            for n in names
        ]
        return self.answer(200, body=json.dumps(entries).encode())

    def file(self, revision, name):
        hub = self.server
        if not (commit := hub.commit_of(revision)):
            return self.answer(404, {} if hub.has("sends bare errors") else {"X-Error-Code": "RevisionNotFound"})
        if hub.has(f"fails on {name}"):
            return self.answer(500)
        if (body := hub.commits[commit].get(name)) is None:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return self.answer(404, {} if hub.has("sends bare errors") else headers)
        if self.command == "GET":
            hub.sent.append(name)
            if "next" in hub.refs and hub.has("moves on midway"):
                hub.refs["main"] = hub.refs["next"]
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body)

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.released.set()
        hub.shutdown()


def client_process(hub):
    """The hub's client reads HF_ENDPOINT when it is imported, so it gets a process of its own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _point_at, (hub.url,))


def _point_at(url):
    os.environ.update(HF_ENDPOINT=url, HF_HUB_DISABLE_IMPLICIT_TOKEN="1", DISABLE_SAFETENSORS_CONVERSION="1")
    from huggingface_hub import constants

    assert url == constants.ENDPOINT


def in_client(settings, function, *args):
    """With `settings` for the client's variables, and no pause between its retries."""
    with mock.patch.multiple("huggingface_hub.constants", **settings), mock.patch("time.sleep"):
        return function(*args)


def load(name, revision=None):
    """All that transformers makes of a hub id or a folder."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, revision=revision)
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    weights = hashlib.sha1(b"".join(each.numpy().tobytes() for each in model.state_dict().values())).hexdigest()
    return weights, model.generation_config.eos_token_id, tokenizer.chat_template, tokenizer.encode("It is 42.")
