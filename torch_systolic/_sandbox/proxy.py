"""A dry run's only way to the network: an HTTP proxy that passes on what reads, and refuses all else.

It ends TLS itself, since a request's method is otherwise hidden. It checks the real server's certificate.
"""

import contextlib
import functools
import hashlib
import http.client
import http.server
import importlib
import os
import re
import socket
import ssl
import tempfile
import threading
import urllib.parse
import urllib.request
from typing import Any

from torch_systolic._sandbox.certificates import Signer
from torch_systolic._sandbox.downloads import Downloads
from torch_systolic._sandbox.journal import Journal

_READING = ("GET", "HEAD", "OPTIONS")
# Requests of other methods that downloads need: a fetch by git, a listing on the Hub, and tokens for object stores.
_ALSO_READING = re.compile(
    r"POST \S+/git-upload-pack|POST \S+/api/\w+/\S+/paths-info/[^/]+"
    r"|POST https://oauth2\.googleapis\.com/token|PUT \S+/latest/api/token"
)
_OF_ONE_HOP = ("connection", "keep-alive", "proxy-connection", "proxy-authorization", "transfer-encoding", "upgrade")
_TRUST_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "GIT_SSL_CAINFO")
_PIECE_BYTES = 1 << 20


def send_clients_to(port: int, certificate: str) -> None:
    """Sets the variables that HTTP clients read. Call it in the confined process."""
    for name in [name for name in os.environ if name.lower() in ("no_proxy", "all_proxy")]:
        del os.environ[name]
    proxies = "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"
    os.environ.update(dict.fromkeys(proxies, f"http://127.0.0.1:{port}"))
    if certificate:
        with tempfile.NamedTemporaryFile("w", prefix=".systolic-", suffix=".pem", delete=False) as file:
            file.write(certificate)
        os.environ.update(dict.fromkeys(_TRUST_VARIABLES, file.name))
    # Xet would assemble a file from parts, which is then not known as a download. Trackers would retry for minutes.
    os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline")


class Proxy:
    def __init__(self, listener: socket.socket, signer: Signer, journal: Journal, downloads: Downloads) -> None:
        self.signer, self.journal, self.downloads = signer, journal, downloads
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    @functools.cached_property
    def opener(self) -> urllib.request.OpenerDirector:
        """It goes through the user's own proxy, and leaves redirects and errors to the client."""
        context = ssl.create_default_context()
        bundles = [os.environ.get(name) for name in _TRUST_VARIABLES]
        with contextlib.suppress(ImportError):
            bundles.append(importlib.import_module("certifi").where())
        for bundle in filter(None, bundles):
            with contextlib.suppress(OSError):
                context.load_verify_locations(bundle)
        opener, handlers = urllib.request.OpenerDirector(), urllib.request
        opener.addheaders = []
        for handler in handlers.ProxyHandler(), handlers.HTTPHandler(), handlers.HTTPSHandler(context=context):
            opener.add_handler(handler)
        return opener

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self.serve, args=[listener.accept()[0]], daemon=True).start()

    def serve(self, connection: socket.socket, origin: str = "") -> None:
        with connection, contextlib.suppress(OSError, ValueError, http.client.HTTPException):
            _Exchange(connection, self, origin)


class _Exchange(http.server.BaseHTTPRequestHandler):
    """One request. `origin` is the server of the tunnel that it came through, if any."""

    protocol_version = "HTTP/1.1"

    def __init__(self, connection: socket.socket, proxy: Proxy, origin: str) -> None:
        self._proxy, self._origin = proxy, origin
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._tunnel if name == "do_CONNECT" else self._request

    def log_message(self, format: str, *args: Any) -> None:
        """The script's output is no place for it."""

    def _tunnel(self) -> None:
        self.close_connection = True
        if not self._proxy.signer.certificate:
            self._refuse(
                f"connect to {self.path}, since it needs the openssl command to tell a download from an upload"
            )
            return
        context = self._proxy.signer.context_for(urllib.parse.urlsplit(f"//{self.path}").hostname or "")
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        secured = context.wrap_socket(self.connection, server_side=True)
        self._proxy.serve(secured, f"https://{self.path.removesuffix(':443')}")

    def _request(self) -> None:
        self.close_connection = True
        url = urllib.parse.urlsplit(self._origin + self.path)
        # A query or a user name may hold a secret.
        place = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        size, is_chunked = int(self.headers.get("Content-Length", 0)), "Transfer-Encoding" in self.headers
        reads = (self.command in _READING and not size) or _ALSO_READING.fullmatch(f"{self.command} {place}")
        if is_chunked or not reads or url.scheme not in ("http", "https"):
            self._refuse(f"{self.command} to {place}")
            return
        # A cache holds a file as it is without compression.
        dropped = (*_OF_ONE_HOP, "accept-encoding")
        headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        request = urllib.request.Request(url.geturl(), self.rfile.read(size) or None, headers, method=self.command)
        try:
            response = self._proxy.opener.open(request)
        except OSError as error:
            self._answer(502, f"{place} cannot be reached: {error}")
            return
        with response:
            self._pass_back(response)

    def _pass_back(self, response: http.client.HTTPResponse) -> None:
        self.send_response_only(response.status, response.reason)
        for name, value in response.getheaders():
            if name.lower() not in _OF_ONE_HOP:
                self.send_header(name, value)
                # The Hub's cache keeps a revision, which came as a header, in a file.
                self._proxy.downloads.add(len(value.encode()), hashlib.sha256(value.encode()).digest())
        is_chunked = response.chunked and self.command != "HEAD"
        if is_chunked:
            self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        size, digest = 0, hashlib.sha256()
        while piece := response.read1(_PIECE_BYTES):
            size += len(piece)
            digest.update(piece)
            # Before the last piece goes out, after which the script may end at once.
            if response.length == 0:
                self._proxy.downloads.add(size, digest.digest())
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if is_chunked else piece)
        if not response.length:
            self._proxy.downloads.add(size, digest.digest())
        if is_chunked:
            self.wfile.write(b"0\r\n\r\n")

    def _refuse(self, refusal: str) -> None:
        self._proxy.journal.note(refusal)
        self._answer(403, f"A dry run uploads nothing, so it refused to {refusal}")
        # A client reads the answer only once it has sent its body.
        self.connection.settimeout(1)
        while self.rfile.read1(_PIECE_BYTES):
            pass

    def _answer(self, status: int, text: str) -> None:
        body = text.encode(errors="replace")
        self.send_response_only(status)
        for header in ("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close"):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
