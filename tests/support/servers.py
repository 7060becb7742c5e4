"""Real servers on loopback."""

import contextlib
import http.client
import http.server
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Files(http.server.ThreadingHTTPServer):
    """Serves `content(request number)`, and logs each request's method and bytes.

    `answer(request)` may give a status and headers to send in its place.
    """

    request_queue_size = 64

    def __init__(self, content, ranges=True, drop_after=None, answer=lambda _: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.content, self.ranges, self.drop_after, self.log = content, ranges, drop_after, []
        self.url = f"http://127.0.0.1:{self.server_port}/model.cask"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if answer := server.answer(self):
            self.send_response(answer[0])
            for header in {**answer[1], "Content-Length": 0}.items():
                self.send_header(*header)
            return self.end_headers()
        if "/model.cask" not in self.path:
            return self.send_error(403 if "private" in self.path else 404)
        data = memoryview(server.content(len(server.log)))
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        part = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        server.log.append((self.command, len(part) * (self.command == "GET")))
        self.send_response(206 if wanted else 200)
        if wanted:
            self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{len(data)}")
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        if self.command == "GET":
            drop = server.drop_after
            self.wfile.write(part[: drop(len(server.log)) if callable(drop) else drop])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def s3_server():
    """The storage options for an S3 server with the bucket `models`."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(urllib.request.Request(f"{url}/models", method="PUT"))
                    break
                time.sleep(0.1)
            yield {
                "endpoint_url": url,
                "key": "test",
                "secret": "test",
                "client_kwargs": {"region_name": "us-east-1"},
            }
        finally:
            server.kill()


@contextlib.contextmanager
def minio_server(program, folder):
    """As `s3_server`, from a real store: it checks signatures and the sizes of parts."""
    (folder / "models").mkdir()
    address = f"127.0.0.1:{free_port()}"
    key, secret = "test", "not a secret"
    settings = {
        "MINIO_ROOT_USER": key,
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "HOME": str(folder.parent),
    }
    line = [program, "server", "--quiet", "--address", address, folder]
    with subprocess.Popen(line, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://{address}/minio/health/cluster")
                    break
                time.sleep(0.1)
            yield {"endpoint_url": f"http://{address}", "key": key, "secret": secret}
        finally:
            server.kill()


@contextlib.contextmanager
def ftp_server(folder):
    """The URL of a folder that anyone may write to."""
    port = free_port()
    line = [
        sys.executable,
        "-m",
        "pyftpdlib",
        "-i",
        "127.0.0.1",
        "-p",
        str(port),
        "-w",
        "-d",
        folder,
    ]
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"ftp://anonymous:x@127.0.0.1:{port}"
        finally:
            server.kill()


@contextlib.contextmanager
def counting_proxy(target):
    """Passes requests on to a server of ours, and logs each one's method and bytes."""

    class Handler(_Handler):
        def do_GET(self):
            with contextlib.closing(
                http.client.HTTPConnection(target.removeprefix("http://"))
            ) as link:
                link.request(self.command, self.path, headers=dict(self.headers))
                answer = link.getresponse()
                body = answer.read()
            self.server.log.append((self.command, len(body)))
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_GET

    with Files(None) as proxy:
        proxy.RequestHandlerClass, proxy.url = Handler, proxy.url.rpartition("/")[0]
        yield proxy
