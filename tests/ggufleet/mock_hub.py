"""As much of Hugging Face's HTTP interface as a download needs, on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # OWNER/REPO -> file name -> bytes
        self.answers = {}  # the start of a path -> (status, headers, body), in place of the usual
        self.tags = {}  # a revision's name -> file name -> bytes, in every repository
        self.requests = []
        self.downloads = []

    def commit(self, repository):
        return commit_of(self.repositories[repository])


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        status, headers, body = self._answer(path)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _answer(self, path):
        hub = self.server
        for start, answer in hub.answers.items():
            if path.startswith(start):
                return answer
        repository, _, rest = path.removeprefix("/api/models").strip("/").partition("/resolve/")
        repository, _, revision = repository.partition("/revision/")
        if repository not in hub.repositories:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revisions = {"main": hub.repositories[repository], **hub.tags}
        revisions |= {commit_of(files): files for files in revisions.values()}
        if rest:
            revision, _, name = rest.partition("/")
        if (files := revisions.get(revision or "main")) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit = commit_of(files)
        if not rest:
            siblings = [{"rfilename": name} for name in files]
            return (
                200,
                {},
                json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode(),
            )
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if self.command == "GET":
            hub.downloads.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}
        return 200, headers, files[name]
