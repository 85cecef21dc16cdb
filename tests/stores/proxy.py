"""A loopback TCP proxy to the test's own PostgreSQL that can fail at a chosen message."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class Proxy(socketserver.ThreadingTCPServer):
    """When a client next sends `trigger`, `fault(proxy, client, server, data)` ends that connection."""

    daemon_threads = True

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream_port, self.port = upstream_port, self.server_address[1]
        self.trigger = self.fault = None
        self.spared = 0  # this many triggers pass first
        self.requests = 0
        self.struck, self.resume, self.ended = threading.Event(), threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.resume.set()
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with socket.create_connection(("127.0.0.1", proxy.upstream_port)) as server, suppress(OSError):
            while True:
                sender = select.select([client, server], [], [])[0][0]
                if not (data := sender.recv(1 << 20)):
                    return
                triggered = sender is client and proxy.trigger and proxy.trigger in data
                if triggered and proxy.spared:
                    proxy.spared -= 1
                elif triggered:
                    proxy.trigger = None
                    proxy.struck.set()
                    with suppress(OSError):
                        proxy.fault(proxy, client, server, data)
                    return proxy.ended.set()
                proxy.requests += sender is client
                (server if sender is client else client).sendall(data)


def lose_request(proxy, client, server, data):
    pass


def lose_reply(proxy, client, server, data):
    server.sendall(data)
    server.recv(1000)


def deliver_late(proxy, client, server, data):
    """The client sees a broken connection, while the server still waits for the request."""
    client.shutdown(socket.SHUT_RDWR)
    proxy.resume.wait()
    lose_reply(proxy, client, server, data)


def stall_halfway(proxy, client, server, data):
    server.sendall(data[:-5])  # all but the Sync message, so the server counts the session as active
    proxy.resume.wait()
