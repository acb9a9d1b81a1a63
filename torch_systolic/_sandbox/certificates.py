"""Certificates with which the proxy stands in for HTTPS servers. Only the dry run's processes trust their signer."""

import ipaddress
import re
import secrets
import ssl
import subprocess
import threading
from pathlib import Path

_SETTINGS = """\
[req]
distinguished_name = subject
[subject]
[signer]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
"""


class Signer:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(mode=0o700)
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._lock = threading.Lock()
        (self._folder / "settings").write_text(_SETTINGS)
        try:
            self._openssl("ecparam -name prime256v1 -genkey -noout -out key")
            self._openssl("req -config settings -key key -x509 -extensions signer -subj /CN=systolic-plan -out signer")
            # In PEM. Empty without the openssl command, and HTTPS is then refused.
            self.certificate = (self._folder / "signer").read_text()
        except (OSError, subprocess.CalledProcessError):
            self.certificate = ""

    def context_for(self, host: str) -> ssl.SSLContext:
        if not re.fullmatch(r"[\w.:-]+", host, re.ASCII):
            raise ValueError(f"{host!r} is no host name")
        with self._lock:
            if host not in self._contexts:
                extensions = f"subjectAltName = {_kind_of(host)}:{host}\nauthorityKeyIdentifier = keyid\n"
                (self._folder / "extensions").write_text(extensions + "extendedKeyUsage = serverAuth\n")
                self._openssl("ecparam -name prime256v1 -genkey -noout -out server-key")
                self._openssl("req -config settings -key server-key -new -subj /CN=server -out request")
                serial = f"-set_serial {secrets.randbits(63)}"
                self._openssl(f"x509 -req -in request -CA signer -CAkey key {serial} -extfile extensions -out server")
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(self._folder / "server", self._folder / "server-key")
                self._contexts[host] = context
            return self._contexts[host]

    def _openssl(self, words: str) -> None:
        subprocess.run(
            ["openssl", *words.split()], cwd=self._folder, stdin=subprocess.DEVNULL, capture_output=True, check=True
        )


def _kind_of(host: str) -> str:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "DNS"
    return "IP"
