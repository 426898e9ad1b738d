"""A hub on the loopback address, which serves folders as the commits of one repository. It has no listing."""

import contextlib
import hashlib
import http.server
import threading

REPO = "owner/model"


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # the folder of each
        self.branches = {}  # the commit of each
        self.is_mirror = False  # which sends no error codes
        self.refusals = {}  # the status and the error code for a file's name, or under "*" for all
        self.repo = REPO
        self.asked = []  # the names of files, whether for their content or not
        self.downloads = []

    def answer(self, path):
        """A status and an error code, or else the commit and the file."""
        repo, resolves, rest = path.lstrip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        self.asked.append(name)
        commit = self.branches.get(revision, revision)
        if refusal := self.refusals.get(name) or self.refusals.get("*"):
            return refusal
        if not resolves:
            return 404, None
        if repo != self.repo:
            return (404, None) if self.is_mirror else (401, "RepoNotFound")
        if commit not in self.commits:
            return 404, "RevisionNotFound"
        file = self.commits[commit] / name
        return (commit, file) if file.is_file() else (404, "EntryNotFound")


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        first, second = self.server.answer(self.path)
        failed = isinstance(first, int)
        body = b"" if failed else second.read_bytes()
        self.send_response(first if failed else 200)
        self.send_header("Content-Length", len(body))
        if not failed:
            self.send_header("X-Repo-Commit", first)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        elif second and not self.server.is_mirror:
            self.send_header("X-Error-Code", second)
        self.end_headers()
        if self.command == "GET" and not failed:
            self.server.downloads.append(second.name)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
