"""The stand-in for every server. It lets downloads through, and tells all other requests that they succeeded."""

import http.server
import json
import os
import re
import select
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from gpumagic.dryrun.outside import fetching
from gpumagic.dryrun.outside.notebook_process import notebook_process
from gpumagic.dryrun.world import world
from gpumagic.internals import call_stack

answers: dict[str, Callable[[], dict[str, Any]]] = {}
"""By the start of a path: what a service's client needs to hear in order to go on."""
program_text: list[bytes] = []
"""The code and the variables that the simulation began with. No guess can be in those."""

_DOWNLOADERS = ("huggingface_hub.", "torch.hub.", "torchvision.datasets.", "datasets.", "fsspec.")
_REQUEST_LINE = re.compile(rb"[A-Z]+ \S")
_FILE_NAME = re.compile(r"\.(?!php$|cgi$|aspx?$)[A-Za-z]\w{0,11}$")
_PLAIN_HEADERS = ("accept", "accept-encoding", "authorization", "range")
_SECONDS_FOR_FIRST_WORD = 10
_redirects: set[str] = set()


@dataclass
class Connection:
    address: Any = ""
    is_encrypted: bool = False
    is_of_downloader: bool = False

    def open(self, address: Any) -> None:
        """Call it in the thread that connects. fsspec works in a thread of its own, while the cell's waits."""
        is_helper = threading.current_thread().name == "fsspecIO"
        frame = sys._current_frames()[threading.main_thread().ident or 0] if is_helper else sys._getframe()
        modules = (f"{caller.f_globals.get('__name__')}." for caller in call_stack.stack(frame))
        self.address = address
        self.is_of_downloader = any(name.startswith(_DOWNLOADERS) for name in modules)


def name_of(address: Any) -> str:
    if isinstance(address, str | bytes):
        return os.fsdecode(address)
    return f"{address[0]}" if address[1] in (80, 443) else f"{address[0]}:{address[1]}"


def serve(far_end: socket.socket, connection: Connection) -> None:
    with far_end, suppress(OSError):
        has_spoken = select.select([far_end], [], [], _SECONDS_FOR_FIRST_WORD)[0]
        first_words = far_end.recv(16, socket.MSG_PEEK) if has_spoken else b"?"
        if _REQUEST_LINE.match(first_words) and isinstance(connection.address, tuple):
            _Handler(far_end, connection.address, connection)  # type: ignore[arg-type]
        elif first_words:
            world.hold_back(f"data for `{name_of(connection.address)}`")
        far_end.shutdown(socket.SHUT_WR)  # A client that waits for an answer in another protocol must not hang.
        while far_end.recv(1 << 16):
            pass


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Any
    """The `Connection`."""

    def __getattr__(self, name: str) -> Callable[[], None]:
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._answer

    def log_message(self, *_: Any) -> None:
        pass

    def _answer(self) -> None:
        host = self.headers.get("Host") or name_of(self.server.address)
        url = f"{'https' if self.server.is_encrypted else 'http'}://{host}{self.path}"
        body = self._body()
        if self._is_download(url, body):
            self._pass_on(url, body)
            return
        world.hold_back(f"a {self.command} to `{host}`")
        answer = next((make() for start, make in answers.items() if start in self.path), {})
        content = json.dumps(answer).encode()
        self._begin(200, [("Content-Type", "application/json"), ("Content-Length", str(len(content)))])
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def _body(self) -> bytes:
        if self.headers.get("Expect"):
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length") or 0))
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            self.rfile.read(size + 2)
        return b"chunks"

    def _is_download(self, url: str, body: bytes) -> bool:
        """Once a value has been guessed, the address must be one that the program had before."""
        parts, is_of_downloader = urlsplit(url), self.server.is_of_downloader
        if self.command not in ("GET", "HEAD") or body:
            return is_of_downloader and "/paths-info/" in parts.path  # The hub lists its files this way.
        if url in _redirects:
            return True
        if is_of_downloader:
            return not world.has_guessed or _are_known(re.findall(r"\d+\.\d+", unquote(self.path)))
        is_file = bool(_FILE_NAME.search(parts.path))
        if not world.has_guessed:
            return is_file or not parts.query
        return is_file and _are_known([parts.hostname or "", *parts.path.split("/"), parts.query])

    def _pass_on(self, url: str, body: bytes) -> None:
        has_any_headers = self.server.is_of_downloader or not world.has_guessed
        headers = {
            name: value for name, value in self.headers.items() if has_any_headers or name.lower() in _PLAIN_HEADERS
        }
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "download")
            reply = notebook_process.run(fetching.fetch, self.command, url, headers, body, path)
            world.deadline += time.monotonic() - began
            if reply is None:  # To the client, the server hangs up.
                return
            status, reply_headers = reply
            _redirects.update(urljoin(url, value) for name, value in reply_headers if name.lower() == "location")
            self._begin(status, reply_headers)
            with open(path, "rb") as file:
                shutil.copyfileobj(file, self.wfile)

    def _begin(self, status: int, headers: list[tuple[str, str]]) -> None:
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding", "keep-alive"):
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()


def _are_known(words: list[str]) -> bool:
    return all(any(word.encode() in text for text in program_text) for word in words)
