"""Puts the page together. The file's text goes in as JSON, and the script sets it as text."""

import base64
import hashlib
import json
import os
import pathlib
import re
import tempfile
import webbrowser

from torchcask.archive.store import Store
from torchcask.cli.report import program_lines
from torchcask.cli.summary import summarize
from torchcask.errors import UsageError
from torchcask.records.destinations import open_sink


def _asset(name: str) -> str:
    return pathlib.Path(__file__).with_name(name).read_text(encoding="utf-8")


def render(store: Store) -> bytes:
    summary = summarize(store)
    signature = [line for each in summary["programs"].values() for line in program_lines(each)]
    if summary["state"]:
        signature = [f"{key}: {preview}" for key, preview in summary["state"]["entries"]]
    data = {
        "title": os.path.basename(store.name.rstrip("/")),
        "about": "{layout}, saved with torch {torch_version}".format(**summary),
        "signature": signature,
        "weights": [
            [each["name"], each["stored_bytes"], f"{each['dtype']}{each['shape']}", each["tied_to"]]
            for each in summary["weights"]
        ],
        "graphs": [
            drawing._asdict()
            for name in summary["programs"]
            for drawing in store.kind(name).drawings.get()(store, name)
        ],
    }
    libraries = f"/* {_asset('dagre.LICENSE.txt')} */", _asset("dagre.min.js")
    script = "\n".join([*libraries, *map(_asset, ("graph.js", "bytes.js", "page.js"))])
    parts = {
        "style": _asset("page.css"),
        "script": script,
        # The browser runs this one script, and fetches nothing.
        "hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], _asset("page.html")).encode()


def write(page: bytes, path: str) -> str:
    is_named_as_page = path.lower().endswith((".html", ".htm"))
    if os.path.isfile(path) and not is_named_as_page:
        with open(path, "rb") as old:
            if old.read(9).lower() not in (b"", b"<!doctype"):
                raise UsageError("it exists, and is not a page. Choose another name.")
    with open_sink(path) as sink:
        sink.write(page)
    return path


def show(page: bytes) -> str:
    """The file stays: the browser may read it after we have ended."""
    with tempfile.NamedTemporaryFile(prefix="torchcask-", suffix=".html", delete=False) as file:
        file.write(page)
    webbrowser.open(pathlib.Path(file.name).as_uri())
    return file.name
