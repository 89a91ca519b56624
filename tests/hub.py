"""A Hub on the loopback address, which serves the folders `org/name/revision` under a root."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def serve(root, monkeypatch):
    """Yield the name and the authorisation of each file that is sent."""
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            commits = {digest(folder.name.encode()): folder for folder in (root / repository).glob("*")}
            commit = revision if revision in commits else digest(revision.encode())
            is_file = commit in commits and (commits[commit] / name).is_file()
            data = (commits[commit] / name).read_bytes() if is_file else b""
            headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"', "Content-Length": len(data)}
            if not is_file:
                headers["X-Error-Code"] = "EntryNotFound" if commit in commits else "RepoNotFound"
            self.send_response(200 if is_file else 404)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET" and is_file:
                sent.append((name, self.headers["Authorization"]))
                self.wfile.write(data)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(root / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        try:
            yield sent
        finally:
            server.shutdown()
