"""Confined code downloads, and uploads nothing."""

import os

import pytest

from tests.sandbox.support import server
from torch_systolic._sandbox.certificates import Signer

SYSTEMS = ["overlay", "user", "landlock", "tracer"]
UPLOADS = """
    def send_by_socket():
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
            connection.sendall(b"PUT /raw HTTP/1.0\\r\\n\\r\\n")

    for upload in [
        lambda: urllib.request.urlopen(f"{url}/weights", bytes(1 << 22)),
        lambda: urllib.request.urlopen(urllib.request.Request(f"{url}/weights", method="DELETE")),
        lambda: urllib.request.urlopen(urllib.request.Request(f"{url}/weights", b"0", method="GET")),
        lambda: subprocess.run(["curl", "-fs", "-T", "-", f"{url}/weights"], input=b"0", check=True),
        lambda: subprocess.run(["curl", "-fs", "--noproxy", "*", "-d", "0", url], check=True),
        send_by_socket,
    ]:
        try:
            upload()
        except (OSError, subprocess.CalledProcessError):
            continue
        raise SystemError("it was sent")
"""


def echo(method, path):
    return {}, path.encode()


@pytest.fixture(params=["http", "https"])
def served(request, home):
    signer = Signer(str(home.path / "signer"))
    (home.path / "trusted.pem").write_text(signer.certificate)
    with server(echo, signer.context_for("127.0.0.1") if request.param == "https" else None) as found:
        yield found


@pytest.mark.parametrize("system", [*SYSTEMS, "block"])
def test_no_upload_arrives(home, served, system):
    url, requests = served
    if system == "user":
        home.give_to_user()
    after = "" if system == "block" else "assert refusals[0] == f'POST to {url}/weights', refusals"
    home.run(system, UPLOADS, f"url = {url!r}", after, SSL_CERT_FILE=str(home.path / "trusted.pem"))
    assert requests == []


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_cache_keeps_what_was_downloaded_and_nothing_else(home, served, system):
    if system == "user":
        home.give_to_user()
    code = f"""
        os.makedirs(hub := os.path.expanduser("~/.cache/hub/blobs"))
        os.chdir(hub)
        urllib.request.urlretrieve("{served[0]}/first", "part")
        os.rename("part", "first")
        os.symlink("blobs/first", "../named")
        subprocess.run(["curl", "-fsO", "{served[0]}/second"], check=True)
        os.mkdir("../mapped")
        Path("../mapped/zeros").write_bytes(bytes(len("/first")))
        os.symlink("mapped/zeros", "../latest")
    """
    home.run(system, code, SSL_CERT_FILE=str(home.path / "trusted.pem"))
    kept = {str(path.relative_to(home.cache)): path.is_file() and path.read_text() for path in home.cache.rglob("*")}
    files = {"hub/blobs/first": "/first", "hub/blobs/second": "/second", "hub/named": "/first"}
    assert kept == {"hub": False, "hub/blobs": False, **files} and not os.listdir(home.temporary)


@pytest.mark.parametrize("served", ["https"], indirect=True)
def test_a_server_that_the_user_does_not_trust_is_not_asked(home, served):
    child = home.start("overlay", f"subprocess.run(['curl', '-s', {served[0]!r}])")
    assert "certificate verify failed" in child.communicate(timeout=120)[0] and served[1] == []


def test_a_block_cannot_use_a_connection_that_was_open_before(home):
    with server(echo) as (url, requests):
        before = f"""
            import http.client
            connection = http.client.HTTPConnection({url.removeprefix("http://")!r})
            connection.connect()
        """
        child = home.start("block", "connection.request('POST', '/weights', b'0')", before)
        assert "The dry plan refused to send to a server" in child.communicate(timeout=120)[1]
    assert requests == []
