"""Make a download for the child. This runs in the notebook's process, with its proxies and certificates."""

import http.client
import shutil
import urllib.request
from typing import Any

_SECONDS = 120


class _AnyStatus(urllib.request.HTTPErrorProcessor):
    """The cell's own client follows redirects and raises errors."""

    def http_response(self, request: Any, response: Any) -> Any:
        return response

    https_response = http_response


def fetch(
    method: str, url: str, headers: dict[str, str], body: bytes, path: str
) -> tuple[int, list[tuple[str, str]]] | None:
    """The status and the headers, with the content in the file `path`. None if the server cannot be reached."""
    request = urllib.request.Request(url, body or None, headers, method=method)
    try:
        with urllib.request.build_opener(_AnyStatus).open(request, timeout=_SECONDS) as reply, open(path, "wb") as file:
            shutil.copyfileobj(reply, file)
            return reply.status, reply.getheaders()
    except (OSError, http.client.HTTPException):
        return None
