"""What `runtime/http.py` must do without aiohttp's session, against raw sockets on loopback."""

import asyncio
import gzip
import os
import shutil
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import pytest

from repertory import errors
from repertory.runtime.http import Endpoint, Http

CHUNKED = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n"

# aiohttp reads the trusted certificates when it is imported, so the client needs a process of its own.
CLIENT = """
import asyncio, sys
from repertory.errors import ModelError
from repertory.runtime.http import Endpoint, Http

async def main():
    http = Http()
    for url in sys.argv[1:]:
        try:
            print((await http.post(Endpoint(url, {"Authorization": "Bearer key"}, 20), b"{}")).body.decode())
        except ModelError as error:
            print(type(error).__name__)
    await http.close()

asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def no_ambient_proxy(monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)


def ok(body, headers=b""):
    return b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n%b" % (headers, len(body), body)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@asynccontextmanager
async def listening(connected, tls=None):
    async def serve(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await connected(reader, writer)
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


class Server:
    """Writes these replies in turn. A None after one closes its connection."""

    def __init__(self, *replies):
        self.replies, self.heads, self.connections = list(replies), [], 0

    async def __call__(self, reader, writer):
        self.connections += 1
        while not self.replies or self.replies[0] is not None:
            self.heads.append(await reader.readuntil(b"\r\n\r\n"))
            assert await reader.readexactly(2) == b"{}"
            writer.write(self.replies.pop(0))
        del self.replies[0]


def against(server, client):
    async def main():
        http = Http()
        async with listening(server) as port, asyncio.timeout(20):
            endpoint = Endpoint(f"http://127.0.0.1:{port}/v1", {}, 20)
            try:
                return await client(lambda on_chunk=None: http.post(endpoint, b"{}", on_chunk))
            finally:
                await http.close()

    return asyncio.run(main())


async def twice(post):
    return [(await post()).body, (await post()).body]


@pytest.mark.parametrize(
    "reply",
    [
        ok(gzip.compress(b"one"), b"Content-Encoding: gzip\r\n"),
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + ok(b"one"),
        CHUNKED + b"\r\n" + chunk(b"o") + chunk(b"ne") + b"0\r\nTrailer: 1\r\n\r\n",
    ],
    ids=["gzip", "informational", "chunked"],
)
def test_a_reply_is_read_whole_and_its_connection_is_used_again(reply):
    server = Server(reply, ok(b"two"))
    assert against(server, twice) == [b"one", b"two"] and server.connections == 1


def test_a_compressed_stream_is_given_as_text_however_far_it_expands():
    text, got = b"data: word\n\n" * 200_000, []
    server = Server(CHUNKED + b"Content-Encoding: gzip\r\n\r\n" + chunk(gzip.compress(text)) + chunk(b""))
    assert against(server, lambda post: post(got.append)).body is None and b"".join(got) == text


@pytest.mark.parametrize(
    "first",
    [[ok(b"one", b"Connection: close\r\n")], [b"HTTP/1.0 200 OK\r\n\r\none", None]],
    ids=["announced", "ends the body"],
)
def test_a_connection_that_the_server_is_done_with_is_not_used_again(first):
    server = Server(*first, ok(b"two"))
    assert against(server, twice) == [b"one", b"two"] and server.connections == 2


@pytest.mark.parametrize(
    "broken",
    [b"", ok(b"whole")[:-2], ok(b"not gzip", b"Content-Encoding: gzip\r\n")],
    ids=["no reply", "cut short", "bad gzip"],
)
def test_a_kept_connection_that_breaks_costs_one_passing_error(broken):
    async def client(post):
        await post()
        with pytest.raises(errors.TransportError):
            await post()
        return (await post()).body

    server = Server(ok(b"one"), broken, None, ok(b"three"))
    assert against(server, client) == b"three" and server.connections == 2


@pytest.mark.parametrize("sent", [b"", CHUNKED + b"\r\n" + chunk(b"mine")], ids=["head", "body"])
def test_the_rest_of_a_cancelled_reply_reaches_nobody(sent):
    server, got = Server(sent, ok(b"yours")), []

    async def client(post):
        first = asyncio.create_task(post(got.append))
        while not (got if sent else server.heads):
            await asyncio.sleep(0.001)
        first.cancel()
        await asyncio.wait([first])
        return (await post()).body

    assert against(server, client) == b"yours" and server.connections == 2


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl") and os.environ.get("REPERTORY_REQUIRE_SERVICES") != "1":
        pytest.skip("openssl is not installed")
    path = tmp_path_factory.mktemp("tls") / "loopback.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", f"{path}.key"]
    name = ["-subj", "/CN=loopback", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *name, "-out", path], check=True, capture_output=True)
    return path


class Tunnel:
    def __init__(self):
        self.heads = []

    async def __call__(self, reader, writer):
        self.heads.append(head := await reader.readuntil(b"\r\n\r\n"))
        port = int(head.split()[1].rpartition(b":")[2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await asyncio.gather(self.pipe(reader, far_writer), self.pipe(far_reader, writer))

    async def pipe(self, reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()


def over_tls(certificate, server, hosts, trusted=True, tunnel=None):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, f"{certificate}.key")

    async def main():
        async with listening(server, tls) as port, listening(tunnel) as proxy_port:
            env = {"SSL_CERT_FILE": str(certificate)} if trusted else {}
            if tunnel:
                env["https_proxy"] = f"http://user:password@127.0.0.1:{proxy_port}"
            command = [sys.executable, "-c", CLIENT, *(f"https://{host}:{port}/v1" for host in hosts)]
            done = await asyncio.to_thread(subprocess.check_output, command, env=os.environ | env, text=True)
            return done.split()

    return asyncio.run(main())


@pytest.mark.parametrize("tunnel", [None, Tunnel()], ids=["direct", "through a proxy"])
def test_https_keeps_its_connection_and_checks_the_name(certificate, tunnel):
    server = Server(ok(b"one"), ok(b"two"))
    hosts = ["127.0.0.1", "127.0.0.1", "localhost"]
    assert over_tls(certificate, server, hosts, tunnel=tunnel) == ["one", "two", "ModelError"]
    assert server.connections == 1
    for head in server.heads:
        assert head.startswith(b"POST /v1 ") and b"Bearer key" in head and b"Proxy-" not in head
    if tunnel:
        assert [head.split()[0] for head in tunnel.heads] == [b"CONNECT"] * 2
        assert all(b"Proxy-Authorization" in head and b"Bearer" not in head for head in tunnel.heads)


def test_an_unknown_certificate_is_sent_nothing_and_is_no_passing_error(certificate):
    server = Server()
    assert over_tls(certificate, server, ["127.0.0.1"], trusted=False) == ["ModelError"] and not server.heads
