#!/usr/bin/env python3
"""Check an agentd daemon against the wire protocol, from the outside.

    conformance.py                           start the agentd.py beside this file, and check it
    conformance.py --url URL --token TOKEN   check a daemon that is already running
    conformance.py --local                   check a local sandbox
    conformance.py --docker --image IMAGE    check a container of that image
    conformance.py --live                    check a real MicroVM, which AWS bills for

Sections, each using only those above it:

    Verdicts            failures, skips and the list of checks
    Wire                HTTP, event streams and WebSockets, sharing no code with the daemon
    Guests              a daemon to talk to, and one started for the purpose
    Transport checks    headers, authorization and malformed HTTP
    Lifecycle checks    hooks and the one-shot bootstrap
    Exec checks         commands from start to ack
    Stream checks       SSE, raw frames, /v1/run and stdin
    File checks         single files, pieces and folders
    Tar checks          packing, extraction and sync
    Relay checks        TCP tunnels and the terminal
    Runner              targets, the report and main
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import functools
import gzip
import hashlib
import http.client
import io
import json
import os
import random
import shutil
import signal
import socket
import ssl
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

# ── Verdicts ────────────────────────────────────────────────────────────────────────────────────

PATIENCE = 60  # seconds to wait for anything that should happen


class Skip(Exception):
    """The target cannot give what a check needs."""


class Check(NamedTuple):
    name: str
    features: tuple[str, ...]
    body: Callable[..., None]


CHECKS: list[Check] = []


def check(*features: str) -> Callable[[Callable[..., None]], None]:
    """List a function as a check, for daemons whose agentd-features header has all of `features`."""
    return lambda body: CHECKS.append(Check(body.__name__.replace("_", " "), features, body))


def same(actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"expected {expected!r:.300}, got {actual!r:.300}")


def has(fields: Mapping[str, object], **expected: object) -> None:
    same({name: fields.get(name, "(absent)") for name in expected}, expected)


def holds(condition: object, claim: str) -> None:
    if not condition:
        raise AssertionError(f"expected that {claim}")


def eventually(probe: Callable[[], Any], claim: str) -> Any:
    """The probe's first true answer."""
    deadline, pause = time.monotonic() + PATIENCE, 0.002
    while not (answer := probe()):
        holds(time.monotonic() < deadline, f"{claim} within {PATIENCE} s")
        time.sleep(pause := min(1.5 * pause, 0.2))
    return answer


# ── Wire ────────────────────────────────────────────────────────────────────────────────────────

VERSION_HEADER = "microvms-agentd-version"
FRAMES = {"Accept": "application/x-agentd-frames"}
TEXT, BINARY, CLOSE, PING, PONG = 1, 2, 8, 9, 10
Json = dict[str, Any]


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def ok(self, status: int = 200) -> Reply:
        holds(self.status == status, f"the status is {status}, not {self.status} {self.body[:200]!r}")
        return self

    def json(self) -> Any:
        return json.loads(self.ok().body)

    def refused(self, status: int, slug: str) -> None:
        has(json.loads(self.ok(status).body), error=slug)


def read_reply(connection: socket.socket) -> Reply:
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def sse_events(lines: Iterable[bytes]) -> Iterator[tuple[str, Json]]:
    name = ""
    for line in lines:
        field, _, value = line.decode().partition(":")
        if field == "event":
            name = value.strip()
        elif field == "data":
            yield name, json.loads(value)


def output_of(events: Iterable[tuple[str, Json]], stream: str = "stdout") -> bytes:
    return b"".join(base64.b64decode(event["output"]) for _, event in events if event.get("stream") == stream)


def raw_frames(body: bytes) -> list[tuple[int, bytes]]:
    reader, frames = io.BytesIO(body), []
    while head := reader.read(5):
        kind, size = struct.unpack("!BI", head)
        frames.append((kind, reader.read(size)))
    return frames


def frame_data(frames: Iterable[tuple[int, bytes]], wanted: int = 1) -> bytes:
    return b"".join(data for kind, data in frames if kind == wanted)


class WebSocket:
    """The client's end, frame by frame."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.reader = connection, connection.makefile("rb")
        self.status = int(self.reader.readline().split()[1])
        self.headers = http.client.parse_headers(self.reader)

    def send(self, payload: bytes, opcode: int = BINARY, final: bool = True) -> None:
        mask, size = os.urandom(4), len(payload)
        length = bytes([0x80 | size]) if size < 126 else struct.pack("!BH", 0x80 | 126, size)
        hidden = bytes(byte ^ mask[index % 4] for index, byte in enumerate(payload))
        self.connection.sendall(bytes([0x80 * final | opcode]) + length + mask + hidden)

    def receive(self) -> tuple[int, bytes]:
        first, size = self.reader.read(2)
        if size > 125:
            size = int.from_bytes(self.reader.read(2 if size == 126 else 8), "big")
        return first & 15, self.reader.read(size)

    def until(self, wanted: bytes) -> bytes:
        seen = b""
        while wanted not in seen:
            opcode, payload = self.receive()
            holds(opcode != CLOSE, f"{wanted!r} comes before the close, in {seen[-200:]!r}")
            seen += payload
        return seen

    def rest(self) -> tuple[bytes, int]:
        """Everything up to the close frame, and its code."""
        frames = [self.receive()]
        while frames[-1][0] != CLOSE:
            frames.append(self.receive())
        return frame_data(frames, BINARY), int.from_bytes(frames[-1][1][:2], "big")

    def close(self) -> None:
        self.reader.close()
        self.connection.close()


def member(name: str, data: bytes = b"", **fields: Any) -> tuple[tarfile.TarInfo, bytes]:
    info = tarfile.TarInfo(name)
    for field, value in {"size": len(data), "mtime": 1_700_000_000, **fields}.items():
        setattr(info, field, value)
    return info, data


def link(name: str, target: str, kind: bytes = tarfile.SYMTYPE) -> tuple[tarfile.TarInfo, bytes]:
    return member(name, type=kind, linkname=target)


def tar_of(*members: tuple[tarfile.TarInfo, bytes], layout: Any = tarfile.GNU_FORMAT) -> bytes:
    return b"".join(info.tobuf(layout) + data + bytes(-len(data) % 512) for info, data in members) + bytes(1024)


def untar(data: bytes) -> dict[str, bytes | str | None]:
    """Each name's content, or link target, or None for a folder."""
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {
            info.name: data[info.offset_data :][: info.size] if info.isfile() else info.linkname or None
            for info in archive
        }


# ── Guests ──────────────────────────────────────────────────────────────────────────────────────

HOOKS = "/aws/lambda-microvms/runtime/v1"
AGENTD = Path(__file__).resolve().with_name("agentd.py")
SHORT_WAITS = {"output_linger_secs": 1, "kill_grace_secs": 1, "stdin_write_timeout_secs": 1}


class Guest:
    """A daemon behind some way to connect. What a check opens or starts goes on `cleanup`."""

    def __init__(self, connect: Callable[[], socket.socket], host: str, token: str) -> None:
        self.connect, self.host, self.token = connect, host, token
        self.proxy_headers: Callable[[], Mapping[str, str]] = dict
        self.subprotocols: Callable[[], Sequence[str] | None] = list
        self.cleanup = contextlib.ExitStack()

    def open(self) -> socket.socket:
        connection = self.cleanup.enter_context(self.connect())
        connection.settimeout(PATIENCE)
        return connection

    def head(self, method: str, target: str, headers: Mapping[str, object] | None = None) -> bytes:
        """A request head. A header set to None is left out."""
        fields = {"Host": self.host, "Authorization": f"Bearer {self.token}", **self.proxy_headers(), **(headers or {})}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
        return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode()

    def call(self, route: str, body: object = b"", headers: Json | None = None, **query: object) -> Reply:
        """One request, as in `call("GET /v1/fs/file", path=path)`. A proxy's own 429 is waited out."""
        method, path = route.split()
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        fields = {"Content-Length": len(data), "Content-Type": None if data is body else "application/json"}
        target = f"{path}?{urlencode(query, errors='surrogateescape')}".rstrip("?")

        def attempt() -> Reply | None:
            with self.connect() as connection:
                connection.settimeout(PATIENCE)
                connection.sendall(self.head(method, target, {**fields, **(headers or {})}) + data)
                reply = read_reply(connection)
            return None if reply.status == 429 and VERSION_HEADER not in reply.headers else reply

        answer: Reply = eventually(attempt, "the proxy has a free connection")
        return answer

    def events(self, exec_id: str, offset: int = 0) -> Iterator[tuple[str, Json]]:
        with self.open() as connection, http.client.HTTPResponse(connection) as response:
            connection.sendall(self.head("GET", f"/v1/exec/{exec_id}/stream?offset={offset}"))
            response.begin()
            same((response.status, response.headers.get_content_type()), (200, "text/event-stream"))
            yield from sse_events(response)

    def websocket(self, path: str, offer: str | None = None, **query: object) -> WebSocket:
        fields = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": 13}
        fields |= {"Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ=="}
        fields |= {"Sec-WebSocket-Protocol": ", ".join(self.subprotocols() or ()) or offer}
        connection = self.open()
        connection.sendall(self.head("GET", f"{path}?{urlencode(query)}", fields))
        websocket = self.cleanup.enter_context(contextlib.closing(WebSocket(connection)))
        same((websocket.status, websocket.headers["Sec-WebSocket-Accept"]), (101, "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="))
        return websocket

    def try_start(self, command: str | list[str], **fields: object) -> Reply:
        """Ask for a script or an argv to be started."""
        how = {"command": [command], "shell": True} if isinstance(command, str) else {"command": command}
        return self.call("POST /v1/exec/start", {"exec_id": f"x-{os.urandom(8).hex()}", **how, **fields})

    def start(self, command: str | list[str], **fields: object) -> str:
        exec_id = str(self.try_start(command, **fields).json()["exec_id"])
        self.cleanup.callback(self.call, f"POST /v1/exec/{exec_id}/ack")
        self.cleanup.callback(self.call, f"POST /v1/exec/{exec_id}/kill")
        return exec_id

    def wait(self, exec_id: str) -> None:
        same([name for name, _ in self.events(exec_id, 2**40)][-1:], ["exit"])

    def finish(self, exec_id: str) -> Json:
        self.wait(exec_id)
        return dict(self.call(f"POST /v1/exec/{exec_id}/ack").json())

    def run(self, command: str | list[str], **fields: object) -> Json:
        return self.finish(self.try_start(command, **fields).json()["exec_id"])

    def sh(self, script: str, **fields: object) -> str:
        result = self.run(script, **fields)
        has(result, exit_code=0, stderr="")
        return str(result["stdout"])

    def scratch(self) -> str:
        folder = f"/tmp/conformance-{os.urandom(8).hex()}"
        self.sh(f"mkdir -m 755 {folder}")
        self.cleanup.callback(self.run, ["rm", "-rf", folder])
        return folder

    def read(self, path: str, **query: object) -> bytes:
        return self.call("GET /v1/fs/file", b"", None, path=path, **query).ok().body

    def write(self, path: str, data: bytes, **query: object) -> None:
        self.call("PUT /v1/fs/file", data, None, path=path, **query).ok(204)

    def health(self) -> Json:
        return dict(self.call("GET /v1/health", headers={"Authorization": None}).json())

    def procs(self, exec_id: str) -> Json:
        return dict(next(row for row in self.call("GET /v1/procs").json()["procs"] if row["exec_id"] == exec_id))

    def hook(self, name: str, **payload: object) -> Reply:
        return self.call(f"POST {HOOKS}/{name}", {"runHookPayload": json.dumps(payload)}, {"Authorization": None})

    @functools.cached_property
    def features(self) -> list[str]:
        return self.call("GET /v1/health").ok().headers.get("agentd-features", "").split(",")

    @functools.cached_property
    def limits(self) -> Json:
        return dict(self.call("GET /v1/schema").json()["limits"])

    def need_root(self) -> None:
        if self.sh("id -u") != "0\n":
            raise Skip("the daemon does not run as root")

    def need_direct(self) -> None:
        if self.proxy_headers():
            raise Skip("a proxy stands between this client and the daemon")

    def fresh(self) -> Guest:
        """Another daemon, not yet bootstrapped, that takes hooks from us."""
        raise Skip("needs a daemon that is not yet bootstrapped, and its loopback hooks")


class Daemon(Guest):
    """A daemon in a process and a temporary folder of its own. `settings` become AGENTD_* variables."""

    def __init__(
        self, program: Path = AGENTD, wrapper: Sequence[str] = (), env: Json | None = None, **settings: object
    ) -> None:
        self.program, self.home = program, Path(tempfile.mkdtemp(prefix="agentd-")).resolve()
        self.folder, self.spool, self.log = self.home / "work", self.home / "spool", self.home / "log"
        for folder in (self.home, self.folder, self.spool):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        settings = {"port": 0, "repair_identity": 0, "spool_dir": self.spool, **settings}
        environ = {"PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"}
        environ |= {"AWS_EC2_METADATA_DISABLED": "true", **(env or {})}
        environ |= {f"AGENTD_{name.upper()}": str(value) for name, value in settings.items() if value is not None}
        argv = [*wrapper, *([sys.executable] if program.suffix == ".py" else []), str(program)]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(argv, cwd=self.folder, env=environ, stdin=subprocess.DEVNULL, stderr=log)
        self.pid = self.process.pid
        try:
            eventually(lambda: b"\n" in self.log.read_bytes() or self.process.poll() is not None, "the daemon starts")
            first = self.log.read_text().partition("\n")[0]
            holds(first.startswith("{"), f"the daemon starts, but it said: {first}")
            self.port = int(json.loads(first)["port"])
        except BaseException:
            self.stop()
            raise
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(lambda: socket.create_connection(("127.0.0.1", self.port)), self.url[7:], os.urandom(32).hex())

    def bootstrap(self, **payload: object) -> None:
        self.hook("run", agent_token=self.token, **payload).ok()

    def fresh(self) -> Guest:
        other = Daemon(self.program)
        self.cleanup.callback(other.stop)
        self.cleanup.callback(other.cleanup.close)
        return other

    def stop(self) -> None:
        if self.process.poll() is None:
            os.kill(self.pid, signal.SIGTERM)
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        shutil.rmtree(self.home, ignore_errors=True)


# ── Transport checks ────────────────────────────────────────────────────────────────────────────


@check()
def health_needs_no_token_and_has_the_fields_that_clients_decode(vm: Guest) -> None:
    kinds = {name: type(value) for name, value in vm.health().items()}
    has(kinds, version=str, bootstrapped=bool, identity_degraded=bool, identity_repaired=bool)
    has(kinds, busy=bool, execs=int, hooks=list, hooks_dropped=int, identity_steps=list)
    same(set(vm.health()["disk"]), {"available_bytes", "reserve_bytes", "under_pressure"})


@check()
def the_schema_needs_no_token_and_states_the_limits(vm: Guest) -> None:
    schema = vm.call("GET /v1/schema", headers={"Authorization": None}).json()
    has(schema, protocol_version="2", version_header=VERSION_HEADER, hook_prefix=HOOKS)
    same({"max_body_bytes", "max_output_bytes", "max_tar_members", "kill_grace_secs"} - set(schema["limits"]), set())


@check()
def discovery_agrees_with_the_default_user_header(vm: Guest) -> None:
    header = vm.call("GET /v1/health").headers["microvms-default-user-configured"]
    same(header, None if vm.call("GET /v1/discovery").json()["default_user"] is None else "1")


@check()
def a_command_that_names_no_user_is_the_default_users(vm: Guest) -> None:
    if (name := vm.call("GET /v1/discovery").json()["default_user"]) is None:
        raise Skip("the daemon has no default user")
    same(vm.sh("id -u", cwd="/"), vm.sh("id -u", cwd="/", user=name.partition(":")[0]))


@check()
def power_off_is_refused_unless_health_offers_it(vm: Guest) -> None:
    offered = vm.call("GET /v1/health").headers["microvm-poweroff-on-exit"]
    holds(offered in ("0", "1"), "health says whether it can power off")
    # An unknown user is checked later, and stops the command, so that no guest ends here.
    reply = vm.try_start(["true"], poweroff_on_exit=True, user="no-such-user")
    reply.refused(400, "unknown_user" if offered == "1" else "poweroff_unavailable")


@check()
def every_reply_carries_the_version(vm: Guest) -> None:
    replies = [vm.call("GET /nowhere"), vm.call("GET /v1/procs", headers={"Authorization": None})]
    replies += [vm.call("POST /v1/exec/start", {}), vm.call("DELETE /v1/health"), vm.call("GET /v1/procs")]
    same([reply.status for reply in replies], [404, 401, 400, 405, 200])
    same({reply.headers[VERSION_HEADER] for reply in replies}, {vm.health()["version"]})


@check()
def every_bearer_route_refuses_a_wrong_token_with_an_empty_401(vm: Guest) -> None:
    routes = [route for route in vm.call("GET /v1/schema").json()["routes"] if route["auth"] == "bearer"]
    holds(len(routes) > 10, "the schema lists the bearer routes")
    for route in routes:
        name = f"{route['method']} {route['path'].replace('{id}', 'x')}"
        same(vm.call(name, headers={"Authorization": "Bearer wrong"}).ok(401).body, b"")


@check()
def the_token_is_compared_exactly_and_the_scheme_in_any_case(vm: Guest) -> None:
    for wrong in (vm.token, f"Basic {vm.token}", f"Bearer {vm.token[:-1]}", f"Bearer {vm.token}0", "Bearer é"):
        vm.call("GET /v1/procs", headers={"Authorization": wrong}).ok(401)
    vm.call("GET /v1/procs", headers={"Authorization": f"bEARER {vm.token}"}).ok()


@check()
def a_request_is_refused_before_its_body_is_read(vm: Guest) -> None:
    vm.need_direct()
    for status, fields in ((401, {"Authorization": None}), (413, {})):
        connection, size = vm.open(), vm.limits["max_body_bytes"] + 1
        connection.sendall(vm.head("PUT", "/v1/fs/file?path=/tmp/never-written", {"Content-Length": size, **fields}))
        read_reply(connection).ok(status)


@check()
def a_connection_outlives_a_small_refused_body(vm: Guest) -> None:
    connection = vm.open()
    connection.sendall(vm.head("POST", "/v1/exec/start", {"Authorization": None, "Content-Length": 900}) + bytes(900))
    read_reply(connection).ok(401)
    connection.sendall(vm.head("GET", "/v1/health"))
    read_reply(connection).ok()


@check()
def bytes_that_are_not_http_get_400(vm: Guest) -> None:
    vm.need_direct()
    tls_hello = b"\x16\x03\x01\x00\x05hello"
    for garbage in (tls_hello, b"GET\r\n\r\n", vm.head("POST", "/v1/exec/start", {"Content-Length": -1})):
        (connection := vm.open()).sendall(garbage)
        read_reply(connection).ok(400)


@check()
def a_chunked_body_is_taken_after_100_continue(vm: Guest) -> None:
    vm.need_direct()
    path, connection = vm.scratch() + "/f", vm.open()
    fields = {"Transfer-Encoding": "chunked", "Expect": "100-continue"}
    connection.sendall(vm.head("PUT", f"/v1/fs/file?path={path}", fields))
    same(connection.recv(25, socket.MSG_WAITALL), b"HTTP/1.1 100 Continue\r\n\r\n")
    connection.sendall(b"2\r\nab\r\n1;note\r\nc\r\n0\r\nTrailer: 1\r\n\r\n")
    read_reply(connection).ok(204)
    same(vm.read(path), b"abc")


@check("gzip")
def bodies_are_gzipped_both_ways_on_request(vm: Guest) -> None:
    path, text = vm.scratch() + "/f", b"the same line\n" * 50_000
    vm.call("PUT /v1/fs/file", gzip.compress(text), {"Content-Encoding": "gzip"}, path=path).ok(204)
    vm.call("PUT /v1/fs/file", gzip.compress(b"cut")[:-4], {"Content-Encoding": "gzip"}, path=path).ok(400)
    same(gzip.decompress(vm.call("GET /v1/fs/file", headers={"Accept-Encoding": "gzip"}, path=path).body), text)
    same(vm.call("GET /v1/fs/file", headers={"Accept-Encoding": "gzip;q=0"}, path=path).body, text)


@check("gzip-members", "pieces")
def no_byte_of_an_altered_gzip_member_is_stored_and_the_upload_goes_on(vm: Guest) -> None:
    path, text = vm.scratch() + "/f", b"the same line\n" * 50_000
    member, upload = gzip.compress(text, 0), os.urandom(8).hex()
    for altered in (member.replace(b"same", b"sane", 1), member[:-1], text, gzip.compress(bytes(2 << 20))):
        refusal = vm.call("PUT /v1/fs/file", member + altered, path=path, upload=upload, encoding="gzip-members")
        same(refusal.ok(400).headers["agentd-error"], "body_altered")
    vm.call("PUT /v1/fs/file", text * 2, path=path, upload=upload).ok(204)
    vm.call("PUT /v1/fs/file", member, path=path, encoding="zip").ok(415)
    reply = vm.call("GET /v1/fs/file", headers={"agentd-accept-encoding": "gzip-members"}, path=path)
    same((reply.headers["agentd-encoding"], reply.headers.get("content-encoding")), ("gzip-members", None))
    same(gzip.decompress(reply.body), text * 2)


@check("bulk-up", "pieces")
def a_reference_that_is_not_sound_writes_nothing_and_is_not_quoted(vm: Guest) -> None:
    path = vm.scratch() + "/f"
    piece = {"url": "ftp://127.0.0.1/key?signature", "size": 1, "sha256": "0" * 64}
    wrong_lists = [None, [], [piece] * 65, ["text"], [piece | {"size": "1"}], [piece]]
    for pieces, status in [*((wrong, 400) for wrong in wrong_lists), ([piece | {"size": 1 << 30}], 413)]:
        reply = vm.call("PUT /v1/fs/file", {"pieces": pieces}, path=path, references="true").ok(status)
        same(b"signature" in reply.body, False)
    vm.call("GET /v1/fs/file", path=path).ok(404)


@check("bedrock")
def a_bedrock_token_needs_a_region_and_a_possible_lifetime(vm: Guest) -> None:
    for wrong in ({"ttl_seconds": 0}, {"ttl_seconds": 43201}, {"region": "a/b"}):
        vm.call("POST /v1/bedrock/token", {"region": "us-east-1", **wrong}).refused(400, "malformed_request")


@check("secrets")
def a_secret_that_is_malformed_is_refused_without_showing_its_key(vm: Guest) -> None:
    sound = {"name": "KEY", "url": "http://127.0.0.1:1", "value": "real-key", "placeholder": "stand-in"}
    for wrong in ({"name": ""}, {"url": "ftp://127.0.0.1"}, {"value": "real-key\r\nX: y"}, {"placeholder": None}):
        reply = vm.call("POST /v1/secrets", {"secrets": [sound | wrong]})
        reply.refused(400, "malformed_request")
        same(b"real-key" in reply.body, False)
    same(vm.sh("echo ran"), "ran\n")


@check("secrets")
def a_secret_keeps_its_port_and_placeholder_and_root_must_then_be_named(vm: Guest) -> None:
    new = vm.fresh()
    new.hook("run", agent_token=new.token).ok()
    uid = int(new.sh("id -u"))
    secret = {"name": "KEY", "url": "http://127.0.0.1:1", "value": "real-key", "placeholder": "stand-in"}
    first = new.call("POST /v1/secrets", {"secrets": [secret], "env": {"KEY": "stand-in"}}).ok().json()
    has(first["secrets"]["KEY"], placeholder="stand-in")
    same(new.call("POST /v1/secrets", {"secrets": [secret | {"placeholder": "other"}]}).ok().json(), first)
    same(new.sh("echo $KEY", user=uid), "stand-in\n")
    if uid == 0:
        new.try_start("true").refused(409, "user_required")


# ── Lifecycle checks ────────────────────────────────────────────────────────────────────────────


@check()
def control_routes_answer_503_until_the_run_hook(vm: Guest) -> None:
    new = vm.fresh()
    for name in ("ready", "validate"):
        same(new.hook(name).ok().body, b"")
    has(new.health(), bootstrapped=False, execs=0)
    new.call("GET /v1/procs").ok(503)
    new.hook("run", agent_token=new.token, a_future_key=1).ok()
    has(new.health(), bootstrapped=True)
    new.call("GET /v1/procs").ok()


@check()
def only_the_first_run_hook_sets_the_token_and_environment(vm: Guest) -> None:
    new = vm.fresh()
    new.hook("run", agent_token=new.token, env={"A": "launch", "B": "launch"}).ok()
    new.hook("run", agent_token=new.token, env={"A": "replay"}).ok()
    new.hook("run", agent_token="other", env={"A": "other"}).ok(409)
    new.call("GET /v1/procs", headers={"Authorization": "Bearer other"}).ok(401)
    same(sorted(new.run(["env"], env={"B": "request"})["stdout"].split()), ["A=launch", "B=request"])


@check()
def a_malformed_run_hook_is_400_and_quotes_no_value(vm: Guest) -> None:
    new, zero = vm.fresh(), base64.b64encode(bytes(32)).decode()
    faults: list[Json] = [{"agent_token": ""}, {"agent_token": 7}, {"env": ["s3cret"]}, {"env": {"A": ["s3cret"]}}]
    faults += [{"identity_seed": "s3cret"}, {"identity_seed": zero, "identity_host_public_key": zero}]
    for fault in faults:
        body = new.hook("run", **{"agent_token": "s3cret", **fault}).ok(400).body
        holds(b"s3cret" not in body, f"{body!r} quotes no value")
    new.call(f"POST {HOOKS}/run", bytes(33 * 1024)).ok(413)
    has(new.health(), bootstrapped=False)
    same([seen["hook"] for seen in new.health()["hooks"]], ["run"] * 7)


@check()
def the_hook_log_keeps_the_earliest_calls_and_no_hook_loses_state(vm: Guest) -> None:
    new, names = vm.fresh(), ["suspend", "resume", "terminate"] * 22
    new.hook("run", agent_token=new.token).ok()
    exec_id = new.start(["cat"], stdin=True)
    for name in names:
        new.hook(name).ok()
    same([seen["hook"] for seen in new.health()["hooks"]], ["run", *names[:63]])
    has(new.health(), hooks_dropped=3, busy=True)
    has(new.call(f"GET /v1/exec/{exec_id}").json(), phase="running")


# ── Exec checks ─────────────────────────────────────────────────────────────────────────────────


@check()
def a_poll_changes_nothing_and_the_one_ack_carries_the_output(vm: Guest) -> None:
    vm.wait(exec_id := vm.start("printf out; printf err >&2; exit 42"))
    outcome = {"stdout": "out", "stderr": "err", "exit_code": 42, "truncated": False, "writers_may_be_alive": False}
    for _ in range(2):
        has(vm.call(f"GET /v1/exec/{exec_id}").json(), phase="exited", **outcome)
    has(vm.call(f"POST /v1/exec/{exec_id}/ack").json(), phase="acked", **outcome)
    vm.call(f"POST /v1/exec/{exec_id}/ack").refused(409, "already_acked")
    same(vm.call(f"GET /v1/exec/{exec_id}").json(), {"exec_id": exec_id, "phase": "acked"})


@check()
def a_running_command_is_busy_and_cannot_be_acked(vm: Guest) -> None:
    exec_id = vm.start(["sleep", "600"])
    has(vm.health(), busy=True)
    vm.call(f"POST /v1/exec/{exec_id}/ack").refused(409, "still_running")
    has(vm.call(f"POST /v1/exec/{exec_id}/kill").json(), killed=True)
    has(vm.finish(exec_id), exit_code=None, signal=15)
    has(vm.call(f"POST /v1/exec/{exec_id}/kill").json(), killed=False)


@check()
def racing_starts_under_one_id_run_the_command_once(vm: Guest) -> None:
    path, exec_id = vm.scratch() + "/f", os.urandom(8).hex()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: vm.try_start(f"echo x >>{path}", exec_id=exec_id).json(), range(8)))
    vm.finish(exec_id)
    answers.append(vm.try_start(f"echo x >>{path}", exec_id=exec_id).json())
    same(answers, [{"exec_id": exec_id, "phase": "running"}] * 9)
    same(vm.read(path), b"x\n")


@check()
def an_unknown_id_is_404_on_every_exec_route(vm: Guest) -> None:
    for route in ("GET {}", "GET {}/stream", "POST {}/ack", "POST {}/kill", "POST {}/stdin"):
        vm.call(route.format("/v1/exec/nobody"), {} if "stdin" in route else b"").refused(404, "unknown_exec")


@check()
def a_malformed_start_is_400(vm: Guest) -> None:
    faults: list[Json] = [{"exec_id": ""}, {"command": None}, {"command": []}, {"command": [1]}, {"shell": ""}]
    faults += [{"env": {"A": 1}}, {"user": -1}, {"stdin": "yes"}]
    faults += [{"timeout_sec": seconds} for seconds in (0, -1, 1e300, float("nan"), float("inf"))]
    for body in (b"", b"{", b"[]", *({"exec_id": "bad", "command": ["true"], **fault} for fault in faults)):
        vm.call("POST /v1/exec/start", body).refused(400, "malformed_request")


@check()
def nulls_and_unknown_keys_in_a_start_are_ignored(vm: Guest) -> None:
    has(vm.run(["true"], cwd=None, user=None, group=None, timeout_sec=None, a_future_key=[1]), exit_code=0)


@check()
def an_unknown_user_group_or_shell_is_named(vm: Guest) -> None:
    for field in ("user", "group", "shell"):
        vm.try_start(["true"], **{field: "no-such-thing"}).refused(400, f"unknown_{field}")


@check()
def a_failed_spawn_is_500_and_leaves_its_id_free(vm: Guest) -> None:
    vm.try_start(["no-such-program"], exec_id="failed").refused(500, "spawn_failed")
    vm.try_start(["true"], exec_id="failed", cwd="/no/such/folder").refused(500, "spawn_failed")
    vm.call("GET /v1/exec/failed").refused(404, "unknown_exec")


@check()
def a_shell_is_used_only_on_request_and_takes_the_script_as_it_is(vm: Guest) -> None:
    has(vm.run(["echo", "$HOME;", "*"]), stdout="$HOME; *\n")
    has(vm.run(["cat <<'E'", "$x }", "E", "echo end # comment"], shell=True), stdout="$x }\nend\n")
    has(vm.run([""], shell="sh"), exit_code=0)


@check()
def the_environment_is_empty_unless_asked_and_never_has_the_token(vm: Guest) -> None:
    same({"PATH", "HOME"} & {line.partition("=")[0] for line in vm.run(["env"])["stdout"].split("\n")}, set())
    inherited = vm.run(["env"], inherit_image_env=True, env={"MINE": "é"})["stdout"]
    same(["MINE=é\n" in inherited, vm.token in inherited, "\nAGENTD_" in f"\n{inherited}"], [True, False, False])


@check()
def cwd_is_honoured_and_stdin_is_empty_by_default(vm: Guest) -> None:
    same(vm.sh("cat; pwd", cwd=(folder := vm.scratch())), folder + "\n")


@check()
def a_command_runs_as_the_user_and_group_that_it_names(vm: Guest) -> None:
    vm.need_root()
    same(vm.sh("id -u; id -g >/dev/stdout", user=4242, group=4343), "4242\n4343\n")
    same(vm.sh('echo "$USER $LOGNAME"', user="root"), "root root\n")


@check("login")
def login_gives_a_path_and_a_home(vm: Guest) -> None:
    names = {line.partition("=")[0] for line in vm.run(["env"], login=True)["stdout"].split("\n")}
    same({"PATH", "HOME", "USER", "LOGNAME"} - names, set())


@check()
def a_deadline_kills_the_whole_group_and_keeps_the_output(vm: Guest) -> None:
    exec_id = vm.start("trap '' TERM; printf a; printf b >&2; sleep 600 | cat", timeout_sec=1)
    has(vm.finish(exec_id), timed_out=True, signal=9, stdout="a", stderr="b")
    has(vm.procs(exec_id), pids=[])


@check()
def a_background_child_outlives_its_command_until_it_is_killed(vm: Guest) -> None:
    result = vm.finish(exec_id := vm.start("sleep 600 & echo $!"))
    has(result, exit_code=0, writers_may_be_alive=True)
    has(vm.procs(exec_id), child_exited=True, reap=False, pids=[int(result["stdout"])])
    has(vm.call(f"POST /v1/exec/{exec_id}/kill").json(), killed=True)
    has(vm.procs(exec_id), pids=[])


@check()
def reap_group_on_exit_leaves_no_survivor(vm: Guest) -> None:
    has(vm.finish(exec_id := vm.start("sleep 600 &", reap_group_on_exit=True)), writers_may_be_alive=False)
    has(vm.procs(exec_id), reap=True, pids=[])


@check()
def output_past_the_cap_of_an_answer_is_marked_truncated(vm: Guest) -> None:
    result = vm.run(f"yes | head -c {vm.limits['max_output_bytes'] + 1}")
    same((len(result["stdout"]), result["truncated"]), (vm.limits["max_output_bytes"], True))


# ── Stream checks ───────────────────────────────────────────────────────────────────────────────


@check()
def a_stream_keeps_exact_bytes_and_a_poll_gives_text(vm: Guest) -> None:
    exec_id = vm.start(r"printf '\342\202'; sleep .1; printf '\254\377\0'; printf e >&2; exit 3")
    events = list(vm.events(exec_id))
    same((output_of(events), output_of(events, "stderr"), events[-1][0]), ("€".encode() + b"\377\0", b"e", "exit"))
    has(events[-1][1], exit_code=3, offset=6, truncated=False, writers_may_be_alive=False)
    has(vm.finish(exec_id), stdout="€\ufffd\0")


@check()
def a_stream_resumes_at_any_offset_even_after_the_ack(vm: Guest) -> None:
    text = vm.finish(exec_id := vm.start(["seq", "50000"]))["stdout"].encode()
    for offset in (0, 1, 200_001, len(text)):
        same(output_of(vm.events(exec_id, offset)), text[offset:])
    vm.call(f"GET /v1/exec/{exec_id}/stream", offset="-1").refused(400, "malformed_request")


@check()
def output_that_is_no_longer_held_is_a_gap(vm: Guest) -> None:
    size = 2 * vm.limits["stream_replay_bytes"]
    vm.finish(exec_id := vm.start(f"yes | head -c {size}"))
    (name, gap), *events = vm.events(exec_id)
    same((name, gap["from"], events[0][1]["offset"]), ("gap", 0, gap["to"]))
    same(len(output_of(events)), size - gap["to"])


@check()
def output_arrives_live_and_leaving_a_stream_disturbs_nothing(vm: Guest) -> None:
    exec_id = vm.start(["cat"], stdin=True)
    has(vm.call(f"POST /v1/exec/{exec_id}/stdin", {"data_b64": "YWI=", "signal": None}).json(), written=2, eof=False)
    same(output_of([next(vm.events(exec_id))]), b"ab")
    has(vm.call(f"POST /v1/exec/{exec_id}/stdin", {"data_b64": "Yw==", "signal": "eof"}).json(), written=1, eof=True)
    has(vm.finish(exec_id), stdout="abc", exit_code=0)


@check()
def each_stdin_refusal_has_its_own_status(vm: Guest) -> None:
    vm.call(f"POST /v1/exec/{vm.start(['true'])}/stdin", {}).refused(409, "stdin_not_requested")
    route, most = f"POST /v1/exec/{vm.start(['sleep', '600'], stdin=True)}/stdin", vm.limits["max_stdin_write_bytes"]
    vm.call(route, {"data_b64": "!"}).refused(400, "malformed_request")
    vm.call(route, {"signal": "hup"}).refused(400, "malformed_request")
    vm.call(route, {"data_b64": base64.b64encode(bytes(most + 1)).decode()}).refused(413, "stdin_write_too_large")
    vm.call(route, {"data_b64": base64.b64encode(bytes(most)).decode()}).refused(408, "stdin_write_timeout")
    vm.call(route, {"signal": "eof"}).ok()
    vm.call(route, {"data_b64": "YQ=="}).refused(410, "stdin_closed")


@check("stdin-offset")
def a_repeated_stdin_write_arrives_once(vm: Guest) -> None:
    route = f"POST /v1/exec/{(exec_id := vm.start(['cat'], stdin=True))}/stdin"
    for data, offset, reached in ((b"abc", 0, 3), (b"abc", 0, 3), (b"bcd", 1, 4)):
        has(vm.call(route, data, offset=offset).json(), offset=reached)
    vm.call(route, b"z", offset=9).refused(409, "stdin_offset")
    for _ in range(2):
        has(vm.call(route, b"e", offset=4, eof="true").json(), offset=5)
    has(vm.finish(exec_id), stdout="abcde")


@check("run")
def run_without_an_id_is_one_answer_and_its_own_ack(vm: Guest) -> None:
    result = vm.call("POST /v1/run", b'{"command": "echo $((6 * 7))"}').json()
    has(result, stdout="42\n", exit_code=0, phase="acked")
    eventually(lambda: vm.call(f"GET /v1/exec/{result['exec_id']}").json()["phase"] == "acked", "it is acked")


@check("run", "acks")
def run_in_raw_frames_is_idempotent_and_resumable_until_a_header_acks_it(vm: Guest) -> None:
    body = {"exec_id": os.urandom(8).hex(), "command": "echo $$; exit 5"}
    frames = raw_frames(vm.call("POST /v1/run", body, FRAMES).ok().body)
    has(json.loads(frame_data(frames[-1:], 4)), exit_code=5, offset=len(frame_data(frames)))
    same(frame_data(raw_frames(vm.call("POST /v1/run", body, FRAMES, offset=1).ok().body)), frame_data(frames)[1:])
    poll = f"GET /v1/exec/{body['exec_id']}"
    has(vm.call(poll).json(), phase="exited")
    has(vm.call(poll, headers={"agentd-ack": f"nobody {body['exec_id']}"}).json(), phase="acked")


@check("run")
def a_late_reader_gets_every_byte_past_the_cap_of_an_answer(vm: Guest) -> None:
    size = vm.limits["max_output_bytes"] + 1000
    vm.wait(exec_id := vm.start(f"yes | head -c {size}"))
    same(frame_data(raw_frames(vm.call(f"GET /v1/exec/{exec_id}/stream", headers=FRAMES).body)), b"y\n" * (size // 2))


@check("run")
def a_silent_stream_has_heartbeats(vm: Guest) -> None:
    connection = vm.open()
    connection.sendall(vm.head("GET", f"/v1/exec/{vm.start(['sleep', '600'])}/stream?heartbeat_ms=50", FRAMES))
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        same(raw_frames(response.read(10)), [(0, b"")] * 2)


@check("run")
def a_script_may_be_longer_than_one_argument(vm: Guest) -> None:
    same(vm.sh(f"x={'é' * 150_000}\nprintf %s $x$# | wc -c").strip(), "300001")


# ── File checks ─────────────────────────────────────────────────────────────────────────────────


@check()
def files_round_trip_whatever_their_names_and_sizes(vm: Guest) -> None:
    folder = vm.scratch()
    for name, size in (("empty", 0), ("new/parents/a b#?%+.txt", 1), ("-rf\n", 70_000), ("é", 1_500_000)):
        vm.write(f"{folder}/{name}", data := random.Random(size).randbytes(size))
        same(vm.read(f"{folder}/{name}"), data)


@check()
def only_an_absent_file_is_404(vm: Guest) -> None:
    vm.call("GET /v1/fs/file", path="/no/such/file").ok(404)
    vm.call("GET /v1/fs/tar", path="/no/such/folder").ok(404)
    vm.call("GET /v1/fs/file", path="/").ok(400)
    vm.call("GET /v1/fs/tar", path="/bin/sh").ok(400)
    for route in ("GET /v1/fs/file", "PUT /v1/fs/file", "GET /v1/fs/tar", "PUT /v1/fs/tar"):
        vm.call(route).ok(400)


@check()
def a_mode_is_octal_and_is_checked_before_writing(vm: Guest) -> None:
    vm.write(path := vm.scratch() + "/f", b"old")
    same(vm.sh(f"stat -c %a {path}"), "644\n")
    for mode in ("600", "0751", "0o640"):
        vm.write(path, b"old", mode=mode)
        same(vm.sh(f"stat -c %a {path}"), mode[-3:] + "\n")
    for mode in ("8", "17777", "rw"):
        vm.call("PUT /v1/fs/file", b"new", path=path, mode=mode).ok(400)
    same(vm.read(path), b"old")


@check()
def line_ranges_count_from_one_and_include_both_ends(vm: Guest) -> None:
    vm.write(path := vm.scratch() + "/f", b"1\n2\n3\n4")
    same(vm.read(path, start_line=2, end_line=3), b"2\n3\n")
    same((vm.read(path, end_line=1), vm.read(path, start_line=4, end_line=99)), (b"1\n", b"4"))
    same(vm.read(path, start_line=5), b"")
    for first, last in (("0", "1"), ("3", "2"), ("x", "2")):
        vm.call("GET /v1/fs/file", path=path, start_line=first, end_line=last).ok(400)


@check("offset")
def a_download_resumes_at_an_offset_under_a_tag_that_tells_a_change(vm: Guest) -> None:
    vm.write(path := vm.scratch() + "/f", data := random.Random(0).randbytes(200_000))
    replies = {offset: vm.call("GET /v1/fs/file", path=path, offset=offset) for offset in (0, 7, 199_999)}
    same([reply.body for reply in replies.values()], [data[offset:] for offset in replies])
    same(len(tags := {reply.headers["ETag"] for reply in replies.values()}), 1)
    vm.write(path, data[::-1])
    holds(vm.call("GET /v1/fs/file", path=path).headers["ETag"] not in tags, "the tag changes with the file")


@check("pieces")
def pieces_may_repeat_and_the_file_lands_with_the_last(vm: Guest) -> None:
    path, upload = vm.scratch() + "/f", os.urandom(8).hex()
    vm.write(path, b"old")
    for data, offset in ((b"abc", 0), (b"abc", 0), (b"cde", 2)):
        vm.write(path, data, upload=upload, offset=offset, more="true")
    vm.call("PUT /v1/fs/file", b"z", path=path, upload=upload, offset=9).ok(409)
    vm.call("PUT /v1/fs/file", b"z", path=path, upload="unknown", offset=9).ok(410)
    same(vm.read(path), b"old")
    for _ in range(2):
        vm.write(path, b"f", upload=upload, offset=5)
    same(vm.read(path), b"abcdef")


@check("owner")
def an_owner_gets_the_file_and_its_new_parents(vm: Guest) -> None:
    vm.need_root()
    vm.write((folder := vm.scratch()) + "/a/b/f", b"", owner="4242:4242")
    vm.call("PUT /v1/fs/tar", tar_of(member("d/g")), path=f"{folder}/a/c", owner="inherit").ok(204)
    same(vm.sh("echo x >>b/f && echo x >>c/d/g && rm -r b c && ls", cwd=f"{folder}/a", user=4242, group=4242), "")


@check("fs")
def paths_can_be_made_described_listed_moved_and_removed(vm: Guest) -> None:
    vm.call("POST /v1/fs/mkdir", path=(folder := vm.scratch() + "/a/b"), mode="750").ok(204)
    has(vm.call("GET /v1/fs/stat", path=folder).json(), type="directory", mode="0750")
    vm.sh("printf abc >f; : >g; ln -s f l", cwd=folder)
    has(vm.call("GET /v1/fs/stat", path=f"{folder}/l").json(), type="symlink", target="f")
    has(vm.call("GET /v1/fs/stat", path=f"{folder}/l", follow="true").json(), type="file", size=3)
    vm.call("POST /v1/fs/move", path=f"{folder}/f", to=f"{folder}/g").refused(409, "exists")
    vm.call("POST /v1/fs/move", path=f"{folder}/f", to=f"{folder}/g", overwrite="true").ok(204)
    same([entry["name"] for entry in vm.call("GET /v1/fs/list", path=folder).json()["entries"]], ["g", "l"])
    vm.call("POST /v1/fs/remove", path=folder).refused(409, "exists")
    vm.call("POST /v1/fs/remove", path=folder, recursive="true").ok(204)
    vm.call("GET /v1/fs/stat", path=folder).refused(404, "not_found")


# ── Tar checks ──────────────────────────────────────────────────────────────────────────────────


def entry_for(data: bytes) -> str:
    return f"644:{hashlib.sha256(data).hexdigest()}"


def sync(vm: Guest, folder: str, base: str, files: Mapping[str, bytes | None], mode: str = "safe") -> Reply:
    """Send a plan that writes these files, and deletes those that are None."""
    plan = {"base": base, "mode": mode, "set": {name: data and entry_for(data) for name, data in files.items()}}
    archive = tar_of(*(member(name, data) for name, data in files.items() if data))
    return vm.call("POST /v1/sync", json.dumps(plan).encode() + b"\n" + archive, path=folder)


def swap(
    vm: Guest, folder: str, files: Mapping[str, bytes | None], expect: Mapping[str, object], **plan: object
) -> Reply:
    """As `sync`, with a plan that has `expect`."""
    plan |= {"expect": expect, "set": {name: data and entry_for(data) for name, data in files.items()}}
    archive = tar_of(*(member(name, data) for name, data in files.items() if data))
    return vm.call("POST /v1/sync", json.dumps(plan).encode() + b"\n" + archive, path=folder)


def conflicts_in(reply: Reply) -> object:
    reply.refused(409, "sync_conflict")
    return json.loads(reply.body)["conflicts"]


def folder_digest(entries: Mapping[str, str]) -> str:
    text = "".join(f"{name}\0{entries[name]}\0" for name in sorted(entries))
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


@check()
def a_tree_round_trips_with_its_links_and_odd_names_but_no_fifo(vm: Guest) -> None:
    files = {"d/" + "n" * 200: b"long", "d/caf\udce9\n": b"odd", "d/empty": b""}
    members = [*(member(name, data) for name, data in files.items()), link("d/up", "../gone")]
    for layout in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        vm.call("PUT /v1/fs/tar", tar_of(*members, layout=layout), path=(folder := vm.scratch() + "/new")).ok(204)
        vm.sh("mkfifo pipe", cwd=folder)
        same(untar(vm.call("GET /v1/fs/tar", path=folder).body), {".": None, "d": None, "d/up": "../gone", **files})


@check()
def extraction_masks_modes_and_applies_a_folders_last(vm: Guest) -> None:
    archive = tar_of(member("d", type=tarfile.DIRTYPE, mode=0o555), member("d/f", b"x", mode=0o6777))
    vm.call("PUT /v1/fs/tar", archive, path=(folder := vm.scratch())).ok(204)
    same(vm.sh("stat -c %a d d/f; chmod 755 d", cwd=folder), "555\n755\n")


@check()
def extraction_refuses_escapes_and_special_files(vm: Guest) -> None:
    folder = vm.scratch()
    members = [member("../out"), member(f"{folder}/out"), link("l", folder), link("d/l", "../../out")]
    members += [link("h", "../out", tarfile.LNKTYPE), member("p", type=tarfile.FIFOTYPE)]
    for archive in (*map(tar_of, members), tar_of(link("l", "."), link("l/m", ".."), member("m/out"))):
        vm.call("PUT /v1/fs/tar", archive, path=f"{folder}/root").ok(400)
    vm.call("PUT /v1/fs/tar", tar_of(), path="relative").ok(400)
    same(vm.sh("ls -A", cwd=folder), "root\n")


@check()
def a_cut_or_damaged_archive_is_400(vm: Guest) -> None:
    folder, archive = vm.scratch(), tar_of(member("f", bytes(2000)))
    for broken in (archive[:100], archive[:1000], b"x" + archive[1:]):
        vm.call("PUT /v1/fs/tar", broken, path=folder).ok(400)


@check()
def overwriting_spares_other_hard_links_and_a_link_to_itself_keeps_the_file(vm: Guest) -> None:
    vm.sh("printf old >a; ln a b", cwd=(folder := vm.scratch()))
    archive = tar_of(member("a", b"new"), link("b", "b", tarfile.LNKTYPE), link("c", "a", tarfile.LNKTYPE))
    vm.call("PUT /v1/fs/tar", archive, path=folder).ok(204)
    same(vm.sh("cat a b c; ls -A", cwd=folder), "newoldnewa\nb\nc\n")


@check("sync")
def a_project_upload_keeps_any_link_and_writes_through_none(vm: Guest) -> None:
    outside, folder = vm.scratch(), vm.scratch()
    vm.call("PUT /v1/fs/tar", tar_of(link("l", outside)), path=folder, project="true").ok(204)
    vm.call("PUT /v1/fs/tar", tar_of(member("l/f")), path=folder, project="true").ok(400)
    same(vm.sh("readlink l; ls -A l/", cwd=folder), outside + "\n")


@check("pack")
def pack_takes_listed_paths_or_matching_files(vm: Guest) -> None:
    vm.sh("mkdir d skip; printf 1 >d/a.txt; : >b.bin; : >skip/c.txt; ln -s b.bin l.txt", cwd=(folder := vm.scratch()))
    same(untar(vm.call("POST /v1/fs/pack", {"match": ".*txt", "skip": "skip"}, path=folder).body), {"d/a.txt": b"1"})
    same(untar(vm.call("POST /v1/fs/pack", {"paths": ["l.txt", "gone"]}, path=folder).body), {"l.txt": "b.bin"})
    for wrong in ({"match": "("}, {"paths": ["../x"]}):
        vm.call("POST /v1/fs/pack", wrong, path=folder).ok(400)


@check("sync")
def sync_applies_a_plan_and_keeps_upstreams_manifest(vm: Guest) -> None:
    first = sync(vm, folder := vm.scratch(), "", {"a": b"1", "b": b"2"}).json()
    sync(vm, folder, "", {"a": b"3"}).refused(409, "stale_manifest")
    second = sync(vm, folder, first["manifest"], {"a": b"3", "b": None}).json()
    manifest = vm.read(f"{folder}/.microvm-sync-manifest.json")
    has(second, differs={}, manifest=hashlib.sha256(manifest).hexdigest())
    has(json.loads(manifest), version=1, files={"a": entry_for(b"3")[4:]}, symlinks={}, dirs=[])
    same(vm.sh("cat *", cwd=folder), "3")


@check("sync")
def sync_reports_changes_made_in_the_guest_and_loses_one_only_by_force(vm: Guest) -> None:
    base = sync(vm, folder := vm.scratch(), "", {"a": b"1", "b": b"2", "c": b"3"}).json()["manifest"]
    vm.sh("printf mine >a; rm b; ln -s a l; : >noise", cwd=folder)
    changes = vm.call("POST /v1/sync/changes", {"skip": "noise"}, path=folder).json()
    has(changes, manifest=base, changed={"a": entry_for(b"mine"), "b": None, "l": "l:a"})
    has(json.loads(sync(vm, folder, base, {"a": None, "c": b"4"}).ok(409).body), error="sync_conflict", conflicts=["a"])
    same(vm.sh("cat a c", cwd=folder), "mine3")
    sync(vm, folder, base, {"a": b"yours", "c": b"4"}, "force").ok()
    same(vm.sh("cat a c", cwd=folder), "yours4")


@check("expect")
def a_plan_writes_only_over_what_it_expects_and_leaves_no_manifest(vm: Guest) -> None:
    folder = vm.scratch()
    swap(vm, folder, {"a": b"1", "b": b"2", "c": b"3"}, dict.fromkeys("abc")).ok()
    vm.sh("printf mine >a; chmod 600 b; printf mine >new", cwd=folder)
    files = {"a": b"4", "b": None, "c": b"5", "new": b"6"}
    expect = {"a": entry_for(b"1"), "b": entry_for(b"2"), "c": entry_for(b"3"), "new": None}
    same(conflicts_in(swap(vm, folder, files, expect)), ["a", "b", "new"])
    same(vm.sh("cat *", cwd=folder), "mine23mine")
    swap(vm, folder, files, {"c": entry_for(b"3")}).ok()
    same(vm.sh("cat *; ls -A", cwd=folder), "456a\nc\nnew\n")


@check("expect")
def a_plan_for_another_instance_or_a_lost_folder_writes_nothing(vm: Guest) -> None:
    folder = vm.scratch()
    instance = swap(vm, folder, {}, {}).json()["instance"]
    swap(vm, folder, {"a": b"1"}, {}, instance="another").refused(409, "other_instance")
    swap(vm, f"{folder}/lost", {"a": b"1"}, {}, instance=instance).refused(409, "other_instance")
    vm.call("POST /v1/sync/changes", {"paths": []}, path=f"{folder}/lost").refused(404, "not_found")
    swap(vm, folder, {"b": b"1"}, {}, instance=instance).ok()
    same(vm.sh("ls -A", cwd=folder), "b\n")


@check("expect")
def a_plan_changes_modes_without_members_and_dates_only_edits_on_arrival(vm: Guest) -> None:
    folder = vm.scratch()
    vm.sh("mkdir -m 755 d; printf 1 >a; printf 2 >b; chmod 644 a b", cwd=folder)
    wanted = {"a": "600" + entry_for(b"1")[3:], "b": entry_for(b"3"), "c": entry_for(b"4"), "d": "d:700", "e": "d:750"}
    expect = {"a": entry_for(b"1"), "b": entry_for(b"2"), "c": None, "d": "d:755", "e": None}
    members = [member("b", b"3", mtime=9), member("c", b"4", mtime=9), member("e", type=tarfile.DIRTYPE, mode=0o750)]
    line = json.dumps({"set": wanted, "expect": expect}).encode() + b"\n"
    vm.call("POST /v1/sync", line + tar_of(*members), path=folder).ok()
    has(vm.call("POST /v1/sync/changes", {"paths": list(wanted)}, path=folder).json(), found=wanted)
    same([seconds == "9" for seconds in vm.sh("stat -c %Y b c", cwd=folder).split()], [False, True])


@check("expect")
def a_plan_goes_through_no_link_and_takes_no_folder_that_holds_other_work(vm: Guest) -> None:
    folder = vm.scratch()
    vm.sh("mkdir -m 755 d; printf mine >d/work; ln -s d l", cwd=folder)
    same(conflicts_in(swap(vm, folder, {"d": b"1", "l/f": b"2"}, {"d": "d:755", "l/f": None})), ["d", "l/f"])
    swap(vm, folder, {"d": None, "l/work": None}, {"d": "d:755", "l/work": None}).ok()
    same(vm.sh("cat d/*", cwd=folder), "mine")
    swap(vm, folder, {"d": b"1", "l/f": b"2"}, {}).ok()
    same(vm.sh("cat d l/f", cwd=folder), "12")


@check("expect", "pieces")
def an_edit_during_a_sync_is_kept_and_an_unfinished_file_has_no_name(vm: Guest) -> None:
    folder = vm.scratch()
    upload = os.urandom(8).hex()
    swap(vm, folder, {"b": b"old"}, {}).ok()
    plan = {"set": {"a": entry_for(b"1"), "b": entry_for(bytes(5000))}, "expect": {"a": None, "b": entry_for(b"old")}}
    body = json.dumps(plan).encode() + b"\n" + tar_of(member("a", b"1"), member("b", bytes(5000)))
    vm.call("POST /v1/sync", body[:4000], path=folder, upload=upload, more="true").ok(204)
    same(vm.sh("ls -A; printf own >b", cwd=folder), "a\nb\n")
    same(conflicts_in(vm.call("POST /v1/sync", body[4000:], path=folder, upload=upload, offset=4000)), ["b"])
    same(vm.sh("cat a b; ls -A", cwd=folder), "1owna\nb\n")


@check("expect", "pieces")
def a_senders_next_request_ends_its_unfinished_sync(vm: Guest) -> None:
    folder = vm.scratch()
    plan = {"set": {"a": entry_for(bytes(5000))}, "expect": {}, "sender": folder[-200:]}
    body = json.dumps(plan).encode() + b"\n" + tar_of(member("a", bytes(5000)))
    for sent in (10, 4000):  # within the plan, before its sender is known, and within the file
        upload = os.urandom(8).hex()
        vm.call("POST /v1/sync", body[:sent], path=folder, upload=upload, more="true").ok(204)
        vm.call("POST /v1/sync/changes", {"paths": ["a"], "sender": plan["sender"]}, path=folder).ok()
        vm.call("POST /v1/sync", body[sent:], path=folder, upload=upload, offset=sent).refused(409, "superseded")
    same(vm.sh("ls -A", cwd=folder), "")


@check("expect")
def changes_gives_entries_by_path_and_the_folders_whose_digest_differs(vm: Guest) -> None:
    folder = vm.scratch()
    vm.sh("umask 022; mkdir d d/out; mkdir -m 500 e; printf 1 >d/f; : >d/out/o; printf 2 >out", cwd=folder)
    vm.sh("ln -s d l; mkfifo pipe", cwd=folder)
    found = {"d/f": entry_for(b"1"), "l/f": None, "out/f": None, "gone/f": None, "pipe": "?"}
    has(vm.call("POST /v1/sync/changes", {"paths": list(found)}, path=folder).json(), found=found)
    top = {"d": "d:755", "e": "d:700", "l": "l:d", "out": entry_for(b"2"), "pipe": "?"}
    listing = {"": top, "d": {"f": entry_for(b"1")}, "e": {}}
    has(vm.call("POST /v1/sync/changes", {"folders": {}, "skip": "(.*/)?out/"}, path=folder).json(), folders=listing)
    vm.sh("printf 3 >d/f", cwd=folder)
    body = {"folders": {path: folder_digest(entries) for path, entries in listing.items()}, "skip": "(.*/)?out/"}
    has(vm.call("POST /v1/sync/changes", body, path=folder).json(), folders={"d": {"f": entry_for(b"3")}})


# ── Relay checks ────────────────────────────────────────────────────────────────────────────────

ONE_CONNECTION = """import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
peer = server.accept()[0]
"""


def listen_in(vm: Guest, script: str) -> tuple[int, str]:
    """The port and exec id of a server in the guest that takes one connection, as `peer` in the script."""
    if vm.run("command -v python3", inherit_image_env=True)["exit_code"]:
        raise Skip("the guest has no python3 to listen with")
    exec_id = vm.start(["python3", "-c", ONE_CONNECTION + script], inherit_image_env=True)
    return int(output_of([next(vm.events(exec_id))])), exec_id


@check()
def a_tunnel_carries_bytes_both_ways_and_closes_with_1000_at_the_guests_end(vm: Guest) -> None:
    port, _ = listen_in(vm, "peer.sendall(peer.recv(6, socket.MSG_WAITALL) * 50000)")
    tunnel = vm.websocket("/v1/tcp", "lambda-microvms", port=port)
    same(tunnel.headers["Sec-WebSocket-Protocol"], "lambda-microvms")
    for frame in ((b"ab", BINARY, False), (b"cd", 0, True), (b"", BINARY, True), (b"ef", TEXT, True)):
        tunnel.send(*frame)
    same(tunnel.rest(), (b"abcdef" * 50000, 1000))


@check()
def a_tunnel_answers_a_ping_and_passes_the_callers_close_on(vm: Guest) -> None:
    port, exec_id = listen_in(vm, "print(peer.makefile().read())")
    tunnel = vm.websocket("/v1/tcp", port=port)
    tunnel.send(b"there?", PING)
    same(tunnel.receive(), (PONG, b"there?"))
    tunnel.send(b"bye")
    tunnel.send(b"", CLOSE)
    same(tunnel.rest(), (b"", 1000))
    has(vm.finish(exec_id), stdout=f"{port}\nbye\n")


@check()
def a_tunnel_that_cannot_open_says_why_in_its_close_code(vm: Guest) -> None:
    vm.call("GET /v1/tcp").ok(400)
    vm.call("GET /v1/tcp", port=65536).ok(400)
    same(vm.websocket("/v1/tcp", port=0).rest(), (b"", 4400))
    port, exec_id = listen_in(vm, "")
    vm.call(f"POST /v1/exec/{exec_id}/kill").ok()
    same(vm.websocket("/v1/tcp", port=port).rest(), (b"", 4502))


@check()
def a_verified_tunnel_needs_keys_and_a_true_handshake(vm: Guest) -> None:
    keyless, keyed, key = vm.fresh(), vm.fresh(), base64.b64encode(os.urandom(32)).decode()
    keyless.hook("run", agent_token=keyless.token).ok()
    keyed.hook("run", agent_token=keyed.token, identity_seed=key, identity_host_public_key=key).ok()
    same(keyless.websocket("/v1/tcp", port=1, identity="true").rest(), (b"", 4401))
    (tunnel := keyed.websocket("/v1/tcp", port=1, identity="true")).send(os.urandom(49))
    same(tunnel.rest(), (b"", 4403))


@check("half-close")
def a_half_closed_tunnel_still_carries_the_answer(vm: Guest) -> None:
    port, _ = listen_in(vm, "peer.sendall(peer.makefile('rb').read().upper())")
    tunnel = vm.websocket("/v1/tcp", port=port, half_close="true")
    tunnel.send(b"question")
    tunnel.send(b"")
    same(tunnel.rest(), (b"QUESTION", 1000))


@check("pty")
def a_terminal_resizes_takes_an_interrupt_and_shows_all_its_output(vm: Guest) -> None:
    terminal = vm.websocket("/v1/pty", shell="sh", cols=100, rows=30)
    has(json.loads(terminal.receive()[1]), type="session_init")
    terminal.send(b"stty size\n")
    terminal.until(b"30 100")
    terminal.send(b'{"type": "resize", "cols": 120, "rows": 40}', TEXT)
    terminal.send(b"sh -c 'stty size; exec sleep 600'\n")
    terminal.until(b"40 120")
    terminal.send(b"\3")
    terminal.send(b"exec seq 100000\n")
    output, code = terminal.rest()
    same((output[-15:], code), (b"99999\r\n100000\r\n", 1000))


# ── Runner ──────────────────────────────────────────────────────────────────────────────────────


def perform(one: Check, vm: Guest) -> None:
    """Raises Skip, or whatever made the check fail."""
    if missing := [name for name in one.features if name not in vm.features]:
        raise Skip(f"the daemon does not list the feature {missing[0]}")
    with vm.cleanup:
        one.body(vm)


class Report:
    def __init__(self, as_json: bool) -> None:
        self.as_json, self.rows = as_json, list[Json]()

    def judge(self, name: str, work: Callable[[], object]) -> None:
        try:
            work()
            verdict, detail = "pass", ""
        except Skip as reason:
            verdict, detail = "skip", str(reason)
        except Exception as error:
            verdict, detail = "fail", str(error) if isinstance(error, AssertionError) else repr(error)
        self.rows.append({"name": name, "verdict": verdict, "detail": detail})
        if not self.as_json:
            print(f"{verdict.upper()}  {name}{detail and ': '}{detail}", flush=True)

    def close(self) -> int:
        tally = {kind: sum(row["verdict"] == kind for row in self.rows) for kind in ("pass", "fail", "skip")}
        summary = "{pass} passed, {fail} failed, {skip} skipped".format_map(tally)
        print(json.dumps({"tally": tally, "checks": self.rows}, indent=2) if self.as_json else summary)
        return 1 if tally["fail"] else 0


@contextlib.contextmanager
def started(program: Path = AGENTD) -> Iterator[Guest]:
    daemon = Daemon(program, (), None, **SHORT_WAITS)
    try:
        daemon.bootstrap()
        yield daemon
    finally:
        daemon.stop()


def at_url(url: str, token: str) -> Guest:
    parts = urlsplit(url if "://" in url else f"https://{url}")

    def connect() -> socket.socket:
        secure = parts.scheme == "https"
        plain = socket.create_connection((parts.hostname, parts.port or (443 if secure else 80)), PATIENCE)
        return ssl.create_default_context().wrap_socket(plain, server_hostname=parts.hostname) if secure else plain

    return Guest(connect, parts.netloc, token)


@contextlib.contextmanager
def in_sandbox(backend: str, image: str | None, report: Report) -> Iterator[Guest]:
    microvm: Any = __import__("microvm")
    name = f"conformance-{os.urandom(4).hex()}"
    live = backend == "aws"
    if live:
        print("This launches a real MicroVM, and AWS bills for it and for any image build.", file=sys.stderr)
    sandbox = microvm.Sandbox(microvm.Region.default()) if live else getattr(microvm.Sandbox, backend)()

    def tear_down() -> None:
        outcome = sandbox.terminate(delete_image=not image, delete_log_group=not image, wait_for_terminated=True)
        same([*outcome.undeleted, *outcome.failures], [])
        if live:
            plane = microvm.ControlPlane(microvm.Region.default())
            same(plane.get(sandbox.microvm_id).state if sandbox.microvm_id else "TERMINATED", "TERMINATED")
            ours = [item.state for item in plane.list_images() if item.name.startswith(name)]
            same([state for state in ours if state not in ("DELETING", "DELETED")], [])

    try:
        if sandbox.platform.builds_images and not image:
            sandbox.build_image(name=name)
        role = os.environ.get("MICROVM_EXECUTION_ROLE_ARN") if live else None
        session = sandbox.run(image_identifier=image, execution_role_arn=role)
        vm = Guest(session.open_socket, session.host, session.agent_token)
        vm.proxy_headers = lambda: session.connect_headers(session.port)
        vm.subprotocols = lambda: session.connect_subprotocols(session.port)
        yield vm
    finally:
        report.judge("nothing is left afterwards", tear_down)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Check an agentd daemon against the wire protocol.")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--daemon", type=Path, default=AGENTD, metavar="FILE", help="the daemon to start and check")
    where.add_argument("--url", help="a running daemon; give --token or --token-file too")
    for flag, backend, meaning in (
        ("--local", "local", "a local sandbox, through microvm.py"),
        ("--docker", "docker", "a container, through microvm.py"),
        ("--live", "aws", "a real MicroVM, which AWS bills for"),
    ):
        where.add_argument(flag, dest="backend", action="store_const", const=backend, help=meaning)
    parser.add_argument("--token")
    parser.add_argument("--token-file", type=Path, metavar="FILE")
    parser.add_argument("--image", help="with --live or --docker: launch this image, and keep it, rather than build")
    parser.add_argument("--json", action="store_true", help="print one JSON report")
    parser.add_argument("-k", default="", metavar="TEXT", help="only the checks whose names contain this")
    options = parser.parse_args()
    if bool(options.url) != bool(options.token or options.token_file):
        parser.error("--url goes with --token or --token-file")
    if options.image and options.backend not in ("aws", "docker"):
        parser.error("--image goes with --live or --docker")
    options.checks = [one for one in CHECKS if options.k.replace("_", " ").lower() in one.name]
    if not options.checks:
        parser.error(f"no check has {options.k!r} in its name")
    return options


def choose_target(options: argparse.Namespace, report: Report) -> contextlib.AbstractContextManager[Guest]:
    if options.url:
        token = options.token or options.token_file.read_text("utf-8-sig").strip()
        return contextlib.nullcontext(at_url(options.url, token))
    if options.backend:
        return in_sandbox(options.backend, options.image, report)
    return started(options.daemon.resolve())


def main() -> int:
    options = parse_options()
    report = Report(options.json)

    def check_all() -> None:
        with choose_target(options, report) as vm:
            vm.call("GET /v1/procs").ok()
            for one in options.checks:
                report.judge(one.name, functools.partial(perform, one, vm))
            has(vm.health(), bootstrapped=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a VM is still torn down
    try:
        report.judge("the daemon answers from first to last", check_all)
    except KeyboardInterrupt:
        report.close()
        return 130
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
