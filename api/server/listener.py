"""The listening socket, and waitress running the application on it."""

import copy
import errno
import os
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import Any, Self

from flask import Flask
from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.parser import HTTPRequestParser
from waitress.server import create_server
from werkzeug.datastructures import EnvironHeaders
from werkzeug.exceptions import HTTPException

from pillion.api.server.guards import Guards
from pillion.api.wire.bodies import MAX_BODY_BYTES
from pillion.engine import SettingError, Settings, parse_size

SPARE_THREADS = 16  # so that /health and a 429 still get through when every slot and the queue are full
IDLE_CONNECTIONS = 256
FLUSH_SECONDS = 5.0


def listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
    except socket.gaierror, UnicodeError:
        raise SettingError(f"--host {host} is neither an address nor a known name") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SettingError(f"port {port} on {host} is already in use; choose another with --port") from None
        raise SettingError(f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}") from None


def is_exposed(listening: socket.socket) -> bool:
    return not ip_address(listening.getsockname()[0]).is_loopback


def url_of(listening: socket.socket) -> str:
    host, port, *_ = listening.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Listener:
    """Serves `app` on a thread of its own, from entering the context to leaving it."""

    def __init__(self, app: Flask, listening: socket.socket, guards: Guards, settings: Settings) -> None:
        threads = settings.parallel + settings.queue + SPARE_THREADS  # a request holds its thread until it ends
        self._connections: dict[int, Any] = {}
        self._server: Any  # its type stubs lack what a clean stop needs
        self._server = create_server(
            app,
            map=self._connections,
            sockets=[listening],
            ident="pillion",
            threads=threads,
            connection_limit=threads + IDLE_CONNECTIONS,
            asyncore_use_poll=True,  # select() fails on a file descriptor above 1023
            channel_request_lookahead=1,  # keeps reading, which is how a silent disconnect shows
            # Up to here the application refuses a body in its dialect's words; beyond, waitress hangs up.
            max_request_body_size=4 * MAX_BODY_BYTES,
            log_socket_errors=False,
        )
        self._server.channel_class = _channel_class(guards, parse_size(settings.snapshot_quota))
        self._thread = threading.Thread(target=self._server.run, name="pillion-http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        while self._is_sending() and time.monotonic() < deadline:
            time.sleep(0.01)
        # The loop ends once it has no connections. They are closed only then, since the trigger is among them.
        connections: dict[int, Any] = {}
        self._server.trigger.pull_trigger(partial(_move, self._connections, connections))
        self._thread.join()
        wasyncore.close_all(connections)
        self._server.task_dispatcher.set_thread_count(0)

    def _is_sending(self) -> bool:
        channels = list(self._server.active_channels.values())
        return any(channel.requests or channel.total_outbufs_len for channel in channels)


def _move(source: dict[int, Any], target: dict[int, Any]) -> None:
    target.update(source)
    source.clear()


def _channel_class(guards: Guards, upload_bytes: int) -> type[HTTPChannel]:
    """waitress spools a whole body to disk before the application sees it, under one limit for all requests.

    A snapshot needs a far higher limit than anything else, and only a client that passes the guards may have it.
    """

    class Parser(HTTPRequestParser):
        def parse_header(self, header_plus: bytes) -> None:
            super().parse_header(header_plus)
            if not header_plus.startswith(b"PUT "):
                return
            headers = EnvironHeaders({f"HTTP_{name}": value for name, value in self.headers.items()})
            with suppress(HTTPException):
                guards.check_site(headers)
                guards.check_key(headers)
                self.adj = copy.copy(self.adj)
                self.adj.max_request_body_size += upload_bytes

    class Channel(HTTPChannel):
        parser_class = Parser

    return Channel
