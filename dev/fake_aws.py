#!/usr/bin/env python3
"""A fake of AWS on loopback, for this project's tests. It is a model, not AWS.

    with FakeAws(scratch) as aws:
        subprocess.run(command, env={**os.environ, **aws.env})

    python dev/fake_aws.py [options] -- COMMAND

A VM is the real daemon in a plain subprocess. Nothing isolates it from the host.

Sections, each using only those above it:

    Records          requests, replies, refusals, identities
    Sockets          HTTP framing, splicing, listeners, TLS
    Faults           scripted and seeded failures
    Meddling         what a proxy might do to a compressed body
    World            the settings, records and clocks that every service shares
    Signatures       SigV4 verification
    Guests           a daemon process, and a VM's life around it
    Endpoint proxy   the listener in front of each VM
    Services         S3, STS and IAM, Logs, credential sources
    Control plane    images and VMs
    API listener     from a request to its service, and errors in each protocol's shape
    FakeAws          the public object, the CONNECT proxy, main
"""

from __future__ import annotations

import argparse
import base64
import calendar
import email.utils
import hashlib
import hmac
import http.client
import io
import json
import os
import random
import re
import secrets
import select
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from email.message import Message
from html import escape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote
from xml.etree import ElementTree

# ---- Records ---------------------------------------------------------------------------------------------------------

REGION, ACCOUNT, BUCKET = "us-east-1", "123456789012", "fake-artifacts"
ACCESS_KEY = "ASIAFAKE000000000000"
BUILD_ROLE, EXECUTION_ROLE = (f"arn:aws:iam::{ACCOUNT}:role/{name}" for name in ("build", "execution"))
AGENTD = Path(__file__).resolve().parent.parent / "agentd.py"
Json = dict[str, Any]


@dataclass
class Identity:
    secret: str
    token: str | None = None
    expires: float = float("inf")
    arn: str = f"arn:aws:iam::{ACCOUNT}:user/tester"


@dataclass
class Call:
    """One request. At a VM the service is "endpoint" and the operation "METHOD /path". Status 0 is no answer."""

    service: str
    operation: str
    region: str = ""
    access_key: str = ""
    params: Json = field(default_factory=dict)
    status: int = 0


class Request:
    def __init__(self, line: str, headers: Message) -> None:
        self.method, self.target, _ = line.split(" ")
        self.path, _, query = self.target.partition("?")
        self.query = parse_qsl(query, keep_blank_values=True)
        self.headers, self.body = headers, b""
        self.length = int(headers.get("Content-Length", "0"))


class Reply(NamedTuple):
    status: int = 200
    body: bytes = b""
    headers: Mapping[str, str] = {}


class Refusal(Exception):
    """An error that AWS answers with."""

    def __init__(self, status: int, code: str, message: str | None = None, headers: Json | None = None) -> None:
        super().__init__(f"{code}: {message}")
        self.status, self.code, self.message, self.headers = status, code, message, headers or {}


class Violation(Refusal):
    """A refusal of a request that a correct client never sends."""


def invalid(message: str) -> Violation:
    return Violation(400, "ValidationException", message)


def iso(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def pick(record: Json, names: str) -> Json:
    return {name: record[name] for name in names.split() if name in record}


def xml(tag: str, value: Any) -> str:
    """Render dicts as nested elements and lists as repeated ones."""
    if isinstance(value, list):
        return "".join(xml(tag, item) for item in value)
    inner = "".join(xml(*pair) for pair in value.items()) if isinstance(value, dict) else escape(str(value), False)
    return f"<{tag}>{inner}</{tag.split()[0]}>"


def xml_reply(tag: str, value: Json, status: int = 200) -> Reply:
    return Reply(status, xml(tag, value).encode(), {"Content-Type": "text/xml"})


def json_reply(value: Any, status: int = 200, content_type: str = "application/json") -> Reply:
    return Reply(status, json.dumps(value).encode(), {"Content-Type": content_type})


def page(items: Mapping[str, Json], cursor: str | None, name: str = "items", more: str = "nextToken") -> Json:
    """Two items in key order. The cursor is the last key, so deleting between pages skips nothing."""
    after = base64.b64decode(cursor or "", validate=True).decode()
    keys = sorted(key for key in items if key > after)
    rest = {more: base64.b64encode(keys[1].encode()).decode()} if len(keys) > 2 else {}
    return {name: [items[key] for key in keys[:2]], **rest}


# ---- Sockets ---------------------------------------------------------------------------------------------------------

PIECE = 1 << 18
LAST_CHUNK = b"0\r\n\r\n"
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def background(work: Callable[..., object], *args: object) -> None:
    threading.Thread(target=work, args=args, daemon=True).start()


def ready(wanted: Mapping[socket.socket, int], seconds: float | None = None) -> set[int]:
    poller = select.poll()
    for sock, events in wanted.items():
        if events:
            poller.register(sock, events)
    return {fd for fd, _ in poller.poll(None if seconds is None else seconds * 1000)}


class Wire:
    """A socket and what was read from it but not yet used. A read gives up when the `watched` peer leaves."""

    def __init__(self, sock: socket.socket, watched: Wire | None = None) -> None:
        self.sock, self.watched, self.buffer = sock, watched, b""

    def gone(self) -> bool:
        try:
            return bool(ready({self.sock: select.POLLIN}, 0)) and not self.sock.recv(
                1, socket.MSG_PEEK | socket.MSG_DONTWAIT
            )
        except (OSError, ValueError) as error:
            return not isinstance(error, BlockingIOError)

    def fill(self) -> None:
        if self.watched:
            ready({self.sock: select.POLLIN, self.watched.sock: select.POLLIN})
            if self.watched.gone():
                raise ConnectionAbortedError
        data = self.sock.recv(PIECE)
        if not data:
            raise EOFError
        self.buffer += data

    def until(self, mark: bytes) -> bytes:
        while mark not in self.buffer:
            self.fill()
        text, _, self.buffer = self.buffer.partition(mark)
        return text + mark

    def head(self) -> tuple[str, Message]:
        line, _, fields = self.until(b"\r\n\r\n").partition(b"\r\n")
        return line.decode("latin-1"), http.client.parse_headers(io.BytesIO(fields))

    def pieces(self, count: int) -> Iterator[bytes]:
        while count > 0:
            if not self.buffer:
                self.fill()
            piece, self.buffer = self.buffer[:count], self.buffer[count:]
            count -= len(piece)
            yield piece

    def chunks(self) -> Iterator[bytes]:
        """A chunked body, a chunk at a time, with its framing."""
        while size := int((line := self.until(b"\r\n")).split(b";")[0], 16):
            yield line + b"".join(self.pieces(size + 2))
        self.until(b"\r\n")
        yield LAST_CHUNK

    def body(self, headers: Message) -> bytes:
        """A whole body, without its framing."""
        if "Content-Length" in headers:
            return b"".join(self.pieces(int(headers["Content-Length"])))
        return b"".join(chunk.partition(b"\r\n")[2][:-2] for chunk in self.chunks())

    def discard(self, count: int = sys.maxsize) -> None:
        for _ in self.pieces(count):
            pass

    def send_head(self, line: str, fields: Iterable[tuple[str, object]], body: bytes = b"") -> None:
        text = line + "\r\n" + "".join(f"{name}: {value}\r\n" for name, value in fields) + "\r\n"
        self.sock.sendall(text.encode("latin-1") + body)


def dial(port: int, watched: Wire | None = None) -> Wire:
    sock = socket.socket()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sock.connect_ex(("127.0.0.1", port)):
        sock.close()
        raise ConnectionRefusedError(f"nothing listens on port {port}")
    return Wire(sock, watched)


def carry(source: Wire, sink: Wire) -> bool:
    """Pass on what is buffered, else read more, without blocking. Returns whether anything happened."""
    try:
        if not source.buffer:
            source.fill()
            return True
        try:
            source.buffer = source.buffer[sink.sock.send(source.buffer) :]
        except ConnectionError:  # The sink's last words may still be unread.
            source.buffer = b""
    except WOULD_BLOCK:
        return False
    return True


def splice(near: Wire, far: Wire, until_far_speaks: bool = False, patience: float | None = None) -> None:
    """Relay both ways until one side ends or nothing has moved for `patience` seconds, which raises.

    One thread does it: a TLS socket cannot be shared.
    """
    near.watched = far.watched = None
    near.sock.setblocking(False)
    far.sock.setblocking(False)
    while not (until_far_speaks and far.buffer):
        if not (carry(near, far) | carry(far, near)):
            pairs = ((near, far), (far, near))
            wanted = {a.sock: select.POLLIN * (not a.buffer) | select.POLLOUT * bool(b.buffer) for a, b in pairs}
            if not ready(wanted, patience):
                raise ConnectionAbortedError


class Listener:
    """A loopback port with a thread for each connection. `serve` always sees plain text.

    It hangs up by raising: ConnectionAbortedError for an orderly close, ConnectionResetError for an abrupt one.
    """

    def __init__(self, serve: Callable[[Wire], None], tls: ssl.SSLContext | None) -> None:
        self.serve, self.tls = serve, tls
        self.sock = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port: int = self.sock.getsockname()[1]
        self.open = {self.sock}
        background(self.accept)

    def accept(self) -> None:
        with self.sock, suppress(OSError):
            while True:
                sock = self.sock.accept()[0]
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.open.add(sock)
                background(self.converse, sock, self.decrypt if self.tls else self.serve)

    def converse(self, sock: socket.socket, serve: Callable[[Wire], None]) -> None:
        with sock, suppress(OSError, EOFError):
            with suppress(ConnectionAbortedError, EOFError):
                serve(Wire(sock))
            sock.shutdown(socket.SHUT_WR)  # Closing over unread input would reset the reply in flight.
            sock.settimeout(1)
            Wire(sock).discard()
        self.open.discard(sock)

    def decrypt(self, client: Wire) -> None:
        assert self.tls
        with self.tls.wrap_socket(client.sock.dup(), server_side=True) as secured:
            outer, inner = socket.socketpair()
            background(self.converse, inner, self.serve)
            with outer:
                splice(Wire(secured), Wire(outer))

    def close(self) -> None:
        for sock in [self.sock, *self.open]:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


CERTIFICATE_CONFIG = """\
[req]
distinguished_name = req
[ca]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[leaf]
basicConstraints = CA:FALSE
keyUsage = critical, digitalSignature
extendedKeyUsage = serverAuth
authorityKeyIdentifier = keyid
subjectAltName = DNS:localhost, IP:127.0.0.1
"""
NEW_KEY = "-config tls.cnf -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
CERTIFICATE_STEPS = (
    f"req -x509 {NEW_KEY} -subj /CN=fake-aws -days 2 -extensions ca -keyout ca.key -out ca.pem",
    f"req {NEW_KEY} -subj /CN=localhost -keyout leaf.key -out leaf.csr",
    "x509 -req -in leaf.csr -CA ca.pem -CAkey ca.key -set_serial 2 -days 2 -extfile tls.cnf -extensions leaf"
    " -out leaf.pem",
)


def make_tls(folder: Path) -> ssl.SSLContext:
    """Write a throwaway CA to ca.pem, and return a server context that it vouches for."""
    (folder / "tls.cnf").write_text(CERTIFICATE_CONFIG)
    for step in CERTIFICATE_STEPS:
        subprocess.run(["openssl", *step.split()], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "leaf.pem", folder / "leaf.key")
    return context


# ---- Faults ----------------------------------------------------------------------------------------------------------

ALL = ("throttle", "html_5xx", "lose_reply", "cut_request", "cut_reply", "silence", "expire_token", "suspend")
SCRIPTED_ONLY = ("deny", "delay")
ENDPOINT_ONLY = ("expire_token", "suspend")
HTML_ERROR = Reply(502, b"<html><body><h1>502 Bad Gateway</h1></body></html>", {"Content-Type": "text/html"})


@dataclass
class Fault:
    """A failure that fired. `variant` makes html_5xx come after the work, and a throttle HTTP 400."""

    kind: str = ""
    target: str = ""
    variant: bool = True
    chunk: int = 1  # The chunk of a streamed reply, counted from 0, in which cut_reply and suspend strike.
    released: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)


class Faults:
    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self._script: list[Fault] = []
        self._random, self._rate, self._kinds = random.Random(0), 0.0, list(ALL)
        self._fault_lock = threading.Lock()

    def inject(self, kind: str, match: str, times: int = 1) -> None:
        """Fail the next calls of the operation `match`, or endpoint requests with it in their "METHOD /path"."""
        if kind not in ALL + SCRIPTED_ONLY:
            raise ValueError(f"unknown fault {kind!r}: choose from {ALL + SCRIPTED_ONLY}")
        with self._fault_lock:
            self._script += [Fault(kind, match, variant=n % 2 == 0) for n in range(times)]

    def chaos(self, seed: int, rate: float, kinds: Iterable[str] = ALL) -> None:
        """Fail the share `rate` of all requests. The same seed and order of requests give the same faults."""
        self._random, self._rate, self._kinds = random.Random(seed), rate, list(kinds)
        if not set(self._kinds) <= set(ALL):
            raise ValueError(f"chaos takes only {ALL}")

    def release(self) -> None:
        """Let go of every reply that a `delay` has caught so far."""
        for fault in self.faults:
            fault.released.set()

    def draw(self, call: Call) -> Fault:
        """The fault that this call suffers. Its kind is empty if there is none."""
        with self._fault_lock:
            fault = self._scripted(call) or self._seeded(call)
            if fault:
                fault.target = call.operation
                self.faults.append(fault)
            return fault or Fault()

    def _scripted(self, call: Call) -> Fault | None:
        for index, fault in enumerate(self._script):
            if fault.target in call.operation if call.service == "endpoint" else fault.target == call.operation:
                return self._script.pop(index)
        return None

    def _seeded(self, call: Call) -> Fault | None:
        kinds = [kind for kind in self._kinds if call.service == "endpoint" or kind not in ENDPOINT_ONLY]
        if not kinds or self._random.random() >= self._rate:
            return None
        return Fault(self._random.choice(kinds), "", self._random.random() < 0.5, self._random.randrange(4))


def withhold(fault: Fault, client: Wire, silence_seconds: float | None = None) -> None:
    """Apply the faults that come between carrying a request out and answering it."""
    if fault.kind == "lose_reply":
        raise ConnectionAbortedError
    if fault.kind == "silence":
        client.sock.settimeout(silence_seconds)
        client.discard()
    if fault.kind == "delay":
        fault.released.wait()


# ---- Meddling --------------------------------------------------------------------------------------------------------

# Nobody has seen what AWS's proxy does with one. It is any of these, or nothing.
MEDDLINGS = ("drop_header", "inflate", "inflate_and_drop", "recompress", "compress_twice", "refuse", "corrupt")


def inflated(body: bytes) -> bytes:
    plain = b""
    while body:
        inflater = zlib.decompressobj(31)
        plain += inflater.decompress(body)
        body = inflater.unused_data
    return plain


def deflated(body: bytes, level: int = 6) -> bytes:
    deflater = zlib.compressobj(level, wbits=31)
    return deflater.compress(body) + deflater.flush()


def corrupted(body: bytes) -> bytes:
    """Valid deflate data with one byte of its content wrong, which only the checksum shows."""
    inflater = zlib.decompressobj(31)
    plain = bytearray(inflater.decompress(body))
    checksum = deflated(bytes(plain), 0)[-8:]
    if plain:
        plain[len(plain) // 2] ^= 1
    return deflated(bytes(plain))[:-8] + checksum + inflater.unused_data


def is_meddled_with(meddling: str, headers: Message, target: str = "") -> bool:
    """A proxy acts on what HTTP's headers declare. Only corruption strikes a body that they call plain."""
    if meddling == "corrupt" and ("agentd-encoding" in headers or "encoding=gzip-members" in target):
        return True
    return bool(meddling) and headers["Content-Encoding"] == "gzip"


def meddle(meddling: str, headers: Message, body: bytes) -> bytes:
    """The body as it is passed on. The headers are changed to go with it."""
    if meddling in ("inflate", "inflate_and_drop", "recompress"):
        body = inflated(body)
    if meddling in ("recompress", "compress_twice"):
        body = deflated(body)
    if meddling == "corrupt" and "agentd-pieces" in headers:  # The first part, which keeps its framing.
        end = 5 + int.from_bytes(body[1:5], "big")
        part = corrupted(body[5:end])
        body = body[:1] + len(part).to_bytes(4, "big") + part + body[end:]
    elif meddling == "corrupt":
        body = corrupted(body)
    if meddling in ("drop_header", "inflate_and_drop"):
        del headers["Content-Encoding"]
    del headers["Transfer-Encoding"], headers["Content-Length"]
    headers["Content-Length"] = str(len(body))
    return body


# ---- World -----------------------------------------------------------------------------------------------------------


class World(Faults):
    """A test may change any setting at any time."""

    build_seconds = 0.0
    wedge_builds = False
    list_running_builds = True
    ignore_status_changes = False  # An image version's update is answered 200, and changes nothing.
    build_quota: int | None = None  # The most builds under way at once.
    lag_calls = 0  # How many times each operation denies a new bucket, role, image, log group or VM.
    role_refusal_status = 400  # Of a build or a launch whose role is too new. AWS's own is unrecorded.
    launch_seconds = 0.0
    fail_launch = False
    memory_quota: int | None = None  # The most VMs alive at once.
    max_connections = 8
    idle_cut_seconds = 60.0  # The proxy cuts a WebSocket that has been quiet for this long.
    meddling = ""  # One of MEDDLINGS.
    meddled_sides: tuple[str, ...] = ("request", "reply")
    meddles_from_bytes = 0  # A smaller request is left alone.
    guest_s3 = "open"  # Or "silent" or "refused": what a VM launched from now on meets when it connects to S3.
    s3_denied: Collection[str] = ()  # Operations that no identity may do, whether by a signed header or a URL.
    alters_objects = False  # Whether GetObject changes an object's first byte.
    skew = 0.0  # How many seconds AWS's clock is ahead of this host's.
    time_scale = 1.0  # How many seconds of idle policy and maximum duration pass in a real one.
    api_silence_seconds: float | None = None  # When the API drops a silenced connection; None leaves it to the client.
    credential_seconds = 3600.0
    sso_token = "fake-sso-token"
    sso_refresh_token = "fake-sso-refresh-token"
    container_token = "fake-container-token"

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self.scratch = scratch.resolve()
        self.workspace, self.private = self.scratch / "workspace", self.scratch / "fake-aws"
        self.identities = {ACCESS_KEY: Identity("fake/secret+key", "fake//session+token==")}
        self.calls: list[Call] = []
        self.violations: list[str] = []
        self.guest_ports: dict[int, int] = {}  # Guest ports besides the daemon's, and the host ports behind them.
        self.log_groups: dict[tuple[str, str], list[Json]] = {}
        self.grants: dict[str, Json] = {}
        self.denials: dict[str, dict[str, int]] = {}  # Of each thing that a call made, by operation.
        self.early_answers: list[Reply] = []  # What the next requests to a VM get from the proxy, in place of its own.
        self.scaled_clock = 0.0
        self.tls: ssl.SSLContext | None = None
        self.listeners: list[Listener] = []
        self.api_port = 0
        self.held_sockets: list[socket.socket] = []
        self.lock = threading.RLock()
        self.closed = threading.Event()

    def now(self) -> float:
        return time.time() + self.skew

    def note_new(self, name: str) -> None:
        self.denials[name] = {}

    def lags(self, name: str, call: Call) -> bool:
        """Whether this call is one of those that do not see a new thing yet."""
        with self.lock:
            counts = self.denials.get(name)
            if counts is None or counts.get(call.operation, 0) >= self.lag_calls:
                return False
            counts[call.operation] = counts.get(call.operation, 0) + 1
            return True

    def listen(self, serve: Callable[[Wire], None], tls: ssl.SSLContext | None) -> int:
        self.listeners.append(listener := Listener(serve, tls))
        return listener.port

    def dead_port(self, manner: str) -> int:
        """A loopback port at which a connection is "refused", or is met with no answer at all if "silent"."""
        self.held_sockets.append(sock := socket.socket())
        sock.bind(("127.0.0.1", 0))
        if {"silent": True, "refused": False}[manner]:
            sock.listen(0)
            self.held_sockets.append(socket.create_connection(sock.getsockname()))  # Linux ignores any beyond this one.
        return int(sock.getsockname()[1])

    def guest_s3_port(self) -> int:
        """Where a new VM's connections to the API's port really lead."""
        return self.api_port if self.guest_s3 == "open" else self.dead_port(self.guest_s3)

    def issue(self, role: str, session: str = "fake") -> Json:
        """A new temporary identity, under the names that STS gives its parts."""
        key, expires = "ASIA" + secrets.token_hex(8).upper(), self.now() + self.credential_seconds
        secret, token = (base64.b64encode(os.urandom(size)).decode() for size in (30, 61))
        arn = f"arn:aws:sts::{ACCOUNT}:assumed-role/{role.rpartition('/')[2]}/{session}"
        self.identities[key] = Identity(secret, token, expires, arn)
        return {"AccessKeyId": key, "SecretAccessKey": secret, "SessionToken": token, "Expiration": iso(expires)}

    def log(self, group: str, message: str, region: str = REGION) -> None:
        """Add an event to a log group, creating the group if need be."""
        with self.lock:
            events, stamp = self.log_groups.setdefault((region, group), []), int(self.now() * 1000)
            event = {"eventId": f"{stamp}{len(events):08}", "logStreamName": "fake", "message": message}
            events.append({**event, "timestamp": stamp, "ingestionTime": stamp})

    def send(self, client: Wire, request: Request, reply: Reply, cut: bool = False) -> None:
        body = b"" if request.method == "HEAD" else reply.body
        date = email.utils.formatdate(self.now(), usegmt=True)
        fields = {"Content-Length": len(reply.body), "Date": date, "x-amzn-RequestId": uuid.uuid4(), **reply.headers}
        line = f"HTTP/1.1 {reply.status} {http.client.responses[reply.status]}"
        if body or not cut:
            client.send_head(line, fields.items(), body[: len(body) // 2] if cut else body)
        if cut or "close" in (request.headers["Connection"], reply.headers.get("Connection")):
            raise ConnectionAbortedError

    def requests(self, client: Wire) -> Iterator[Request]:
        """Each request on a connection, with its body still unread."""
        while True:
            line, headers = client.head()
            try:
                request = Request(line, headers)
            except ValueError:
                self.violations.append(f"malformed HTTP request: {line!r}")
                return
            if "Transfer-Encoding" in headers:
                self.violations.append(f"{request.method} {request.path}: the request body is chunked")
                self.send(client, request, Reply(411, b"Length Required", {"Connection": "close"}))
            if headers.get("Expect", "").lower() == "100-continue":
                client.send_head("HTTP/1.1 100 Continue", [])
            yield request


# ---- Signatures ------------------------------------------------------------------------------------------------------

AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<key>[^/]+)/(?P<scope>(?P<day>\d{8})/(?P<region>[^/]+)/(?P<service>[^/]+)"
    r"/aws4_request), ?SignedHeaders=(?P<signed>[^,]+), ?Signature=(?P<signature>[0-9a-f]{64})"
)
PROTOCOLS = {"s3": "s3", "sts": "query", "iam": "query", "logs": "json"}  # Any other service speaks "rest".
COMMON_ERRORS = {  # The status and code in the rest, json, query and s3 protocols.
    "unknown": ("403 UnrecognizedClientException", "400 UnrecognizedClientException", "403 InvalidClientTokenId",
                "403 InvalidAccessKeyId"),
    "expired": ("403 ExpiredTokenException", "400 ExpiredTokenException", "403 ExpiredToken", "400 ExpiredToken"),
    "skewed": ("403 InvalidSignatureException", "400 InvalidSignatureException", "403 SignatureDoesNotMatch",
               "403 RequestTimeTooSkewed"),
    "mismatch": ("403 InvalidSignatureException", "400 InvalidSignatureException", "403 SignatureDoesNotMatch",
                 "403 SignatureDoesNotMatch"),
    "deny": ("403 AccessDeniedException", "400 AccessDeniedException", "403 AccessDenied", "403 AccessDenied"),
    "throttle": ("400 ThrottlingException", "400 ThrottlingException", "400 Throttling", "503 SlowDown"),
}  # fmt: skip


def common_error(service: str, cause: str, message: str | None) -> Refusal:
    column = ("rest", "json", "query", "s3").index(PROTOCOLS.get(service, "rest"))
    status, code = COMMON_ERRORS[cause][column].split()
    return (Violation if cause == "mismatch" else Refusal)(int(status), code, message)


def authorization(request: Request) -> re.Match[str] | None:
    """The parts of a request's signature, from its header or, for a presigned URL, from its query."""
    query = dict(request.query)
    if "X-Amz-Signature" not in query:
        return AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
    parts = [f"{name}={query.get('X-Amz-' + name)}" for name in ("Credential", "SignedHeaders", "Signature")]
    return AUTHORIZATION.fullmatch(f"{query.get('X-Amz-Algorithm')} {', '.join(parts)}")


def signature(request: Request, auth: re.Match[str], secret: str, payload: str, stamp: str) -> str:
    path = quote(unquote(request.path) if auth["service"] == "s3" else request.path)
    pairs = sorted((quote(k, ""), quote(v, "")) for k, v in request.query if k != "X-Amz-Signature")
    query = "&".join(f"{k}={v}" for k, v in pairs)
    values = {name: request.headers.get_all(name, []) for name in sorted(auth["signed"].split(";"))}
    fields = "".join(f"{name}:{','.join(' '.join(v.split()) for v in found)}\n" for name, found in values.items())
    canonical = "\n".join([request.method, path, query, fields, auth["signed"], payload])
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", stamp, auth["scope"], digest])
    key = f"AWS4{secret}".encode()
    for part in [*auth["scope"].split("/"), text]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def verify(world: World, request: Request, auth: re.Match[str]) -> None:
    service, headers, identity = auth["service"], request.headers, world.identities.get(auth["key"])
    query = dict(request.query)
    is_presigned = "X-Amz-Signature" in query
    fields = query if is_presigned else headers
    if not identity or identity.token != fields.get("X-Amz-Security-Token"):
        raise common_error(service, "unknown", "The security token included in the request is invalid.")
    if identity.expires < world.now():
        raise common_error(service, "expired", "The security token included in the request is expired")
    stamp, payload = fields.get("X-Amz-Date", ""), hashlib.sha256(request.body).hexdigest()
    declared = headers.get("X-Amz-Content-Sha256", "" if service == "s3" else payload)
    if is_presigned:
        declared = "UNSIGNED-PAYLOAD"
    needed = {"host", *(name.lower() for name in headers if service == "s3" and name.lower().startswith("x-amz-"))}
    if declared != payload and (service, declared) != ("s3", "UNSIGNED-PAYLOAD"):
        raise common_error(service, "mismatch", "x-amz-content-sha256 is not the hash of the body.")
    if not stamp.startswith(auth["day"]) or not needed <= set(auth["signed"].split(";")):
        raise common_error(service, "mismatch", "The scope's date is wrong, or a header is left unsigned.")
    if signature(request, auth, identity.secret, declared, stamp) != auth["signature"]:
        raise common_error(service, "mismatch", "The request signature we calculated does not match yours.")
    age = world.now() - calendar.timegm(time.strptime(stamp, "%Y%m%dT%H%M%SZ"))
    if is_presigned and not -900 < age < int(query["X-Amz-Expires"]):
        raise Refusal(403, "AccessDenied", "Request has expired" if age > 0 else "Request is not valid yet")
    if abs(age) > 300 and not is_presigned:
        problem = "expired: {} is now earlier" if age > 0 else "not yet current: {} is still later"
        raise common_error(service, "skewed", f"Signature {problem.format(stamp)} than {iso(world.now())} (5 min.)")


# ---- Guests ----------------------------------------------------------------------------------------------------------

GUEST_ENV = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AGENTD_PORT": "0",
    "AGENTD_REPAIR_IDENTITY": "0",
    "AGENTD_KILL_GRACE_SECS": "1",
    "AGENTD_DISK_RESERVE_BYTES": "0",
}
# Runs the daemon with its connections to one loopback port sent to another. Given a `__file__`, it would restart.
DIVERTED_DAEMON = """
import socket, sys
find, (usual, other) = socket.getaddrinfo, map(int, sys.argv[1:3])
socket.getaddrinfo = lambda host, port, *more, **named: find(host, other if port == usual else port, *more, **named)
del sys.argv[:3]
exec(compile(open(sys.argv[0], "rb").read(), sys.argv[0], "exec"), {"__name__": "__main__"})
"""


def process_facts(pid: int) -> tuple[int, int, int]:
    """The parent, session and start time of a process; zeros if it is gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return int(fields[1]), int(fields[3]), int(fields[19])
    except (OSError, IndexError):
        return 0, 0, 0


class Guest:
    """The daemon and the processes that descend from it. `output` is its stderr."""

    def __init__(self, world: World, daemon: Path, env: Mapping[str, str]) -> None:
        paths = {"PATH": os.environ.get("PATH", os.defpath), "HOME": str(world.scratch), "TMPDIR": str(world.scratch)}
        paths["AGENTD_SPOOL_DIR"] = str(world.scratch)
        if world.tls:
            paths["SSL_CERT_FILE"] = str(world.private / "ca.pem")
        diversion = []
        if (s3_port := world.guest_s3_port()) != world.api_port:
            diversion = ["-c", DIVERTED_DAEMON, str(world.api_port), str(s3_port)]
        self.process = subprocess.Popen(
            [sys.executable, *diversion, str(daemon)],
            cwd=world.workspace,
            env={**paths, **GUEST_ENV, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.port, self.announced = 0, threading.Event()
        self.output: list[str] = []
        self.family = {self.process.pid: process_facts(self.process.pid)[2]}
        background(self.drain)

    def drain(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self.output.append(line.decode(errors="replace").rstrip())
                with suppress(ValueError, KeyError, TypeError):
                    self.port = self.port or int(json.loads(line)["port"])
                    self.announced.set()
        self.announced.set()

    def hook(self, name: str, body: Json | None = None) -> int:
        """Call a lifecycle hook and return its status, or 0 if there is no answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            path, data = f"/aws/lambda-microvms/runtime/v1/{name}", json.dumps(body or {}).encode()
            connection.request("POST", path, data, {"Content-Type": "application/json"})
            return connection.getresponse().status
        except (OSError, http.client.HTTPException):
            return 0
        finally:
            connection.close()

    def census(self) -> list[int]:
        """The family's ids, parents first. Start times keep a reused id out; earlier counts keep orphans in."""
        table = {int(name): process_facts(int(name)) for name in os.listdir("/proc") if name.isdigit()}
        family = {pid: born for pid, born in self.family.items() if pid in table and table[pid][2] == born}
        while new := {p: t[2] for p, t in table.items() if p not in family and (t[0] in family or t[1] in family)}:
            family.update(new)
        self.family = family
        return list(family)

    def signal_all(self, number: int) -> None:
        done: set[int] = set()
        while pids := [pid for pid in self.census() if pid not in done]:  # A process may fork before it is reached.
            for pid in pids:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
            done.update(pids)
            if number == signal.SIGCONT:
                return

    def stop(self) -> None:
        self.signal_all(signal.SIGCONT)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(3)
        self.signal_all(signal.SIGKILL)
        self.process.wait()


class Vm:
    """One VM. `info` is its RunMicrovm request and its state; `lock` is held through each change of state."""

    def __init__(self, world: World, image: Json, params: Json) -> None:
        self.world, self.image, self.region = world, image, str(image["region"])
        self.id = f"microvm-{uuid.uuid4()}"
        self.info: Json = {"maximumDurationInSeconds": 28800, **params, **pick(image, "imageArn imageVersion")}
        self.info.update(microvmId=self.id, state="PENDING", startedAt=world.now())
        self.policy: Json = params.get("idlePolicy", {})
        self.guest: Guest | None = None
        self.born = self.touched = world.scaled_clock
        self.idled = False
        self.lock = threading.RLock()
        self.connections: set[Wire] = set()

    @property
    def state(self) -> str:
        return str(self.info["state"])

    @property
    def alive(self) -> bool:
        return not self.state.startswith("TERMINAT")

    def enter(self, state: str) -> None:
        self.touched, self.info["state"] = self.world.scaled_clock, state

    def hook(self, name: str, body: Json | None = None) -> int:
        enabled = self.image.get("hooks", {}).get("microvmHooks", {}).get(name) == "ENABLED"
        return self.guest.hook(name, body) if self.guest and enabled else 200

    def launch(self) -> None:
        due = time.monotonic() + self.world.launch_seconds
        with self.lock:
            failure = self.boot() if self.alive and not self.world.closed.is_set() else "The launch was abandoned."
        self.world.closed.wait(due - time.monotonic())
        with self.lock:
            if failure:
                self.terminate(failure)
            elif self.alive:
                self.enter("RUNNING")

    def boot(self) -> str | None:
        """Start the daemon and call its first hooks. Returns the reason if that fails."""
        if self.world.fail_launch:
            return "Run lifecycle hook returned HTTP status 500"
        guest = self.guest = Guest(self.world, self.image["daemon"], self.image.get("environmentVariables", {}))
        guest.announced.wait(30)
        if not guest.port or guest.hook("ready") != 200:
            return "The daemon did not become ready: " + "\n".join(guest.output)[-1500:]
        status = self.hook("run", {"microvmId": self.id, **pick(self.info, "runHookPayload")})
        return None if status == 200 else f"Run lifecycle hook returned HTTP status {status}"

    def suspend(self, idled: bool = False) -> None:
        with self.lock:
            if self.state != "RUNNING" or not self.guest:
                return
            self.enter("SUSPENDING")
            if (status := self.hook("suspend")) != 200:
                return self.terminate(f"Suspend lifecycle hook returned HTTP status {status}")
            self.guest.signal_all(signal.SIGSTOP)
            self.idled = idled
            self.enter("SUSPENDED")

    def resume(self) -> None:
        with self.lock:
            if self.state == "SUSPENDED" and self.guest:
                self.guest.signal_all(signal.SIGCONT)
                self.hook("resume")
                self.enter("RUNNING")

    def terminate(self, reason: str | None = None) -> None:
        with self.lock:
            if not self.alive:
                return
            running = self.state == "RUNNING"
            self.info.update({"stateReason": reason} if reason else {}, state="TERMINATING")
            if running and self.guest and self.guest.process.poll() is None:
                self.hook("terminate")
            if self.guest:
                self.guest.stop()
            self.info.update(state="TERMINATED", terminatedAt=self.world.now())

    def tick(self) -> None:
        """Apply the limits. The suspended window ends only a VM that the idle policy suspended, as on AWS."""
        state, clock, never = self.state, self.world.scaled_clock, float("inf")
        window = self.policy["suspendedDurationSeconds"] if state == "SUSPENDED" and self.idled else never
        if clock - self.born > self.info["maximumDurationInSeconds"] or clock - self.touched > window:
            self.terminate("MicroVM exceeded maximum lifetime.")
        elif state == "RUNNING" and self.guest and (code := self.guest.process.poll()) is not None:
            self.terminate(f"The application exited with code {code}.")
        elif state == "RUNNING" and clock - self.touched > self.policy.get("maxIdleDurationSeconds", never):
            self.suspend(idled=True)


# ---- Endpoint proxy --------------------------------------------------------------------------------------------------

MARKER = "lambda-microvms"
ENDPOINT_REFUSALS = {
    "throttle": Reply(429, b"Too Many Requests"),
    "deny": Reply(403, b"Forbidden"),
    "expire_token": Reply(403, b"Forbidden"),
}


def covers(rule: Json, port: int) -> bool:
    span = rule.get("range", {"startPort": rule.get("port", 1), "endPort": rule.get("port", 65535)})
    return bool(span["startPort"] <= port <= span["endPort"])


class Relay:
    """One client connection to a VM's endpoint, and its connection to the guest."""

    def __init__(self, vm: Vm, client: Wire) -> None:
        self.vm, self.world, self.client = vm, vm.world, client
        self.guest: Wire | None = None
        self.reusable = (0, 0.0)  # The port that `guest` leads to, and until when it is sure to stay open.

    def run(self) -> None:
        try:
            for request in self.world.requests(self.client):
                self.answer(request)
        finally:
            self.vm.connections.discard(self.client)
            if self.guest:
                self.guest.sock.close()

    def answer(self, request: Request) -> None:
        params = {"microvmId": self.vm.id, "length": request.length, "headers": dict(request.headers.items())}
        call = Call("endpoint", f"{request.method} {request.target}", self.vm.region, params=params)
        self.world.calls.append(call)
        offered = re.findall(r"[^,\s]+", ",".join(request.headers.get_all("Sec-WebSocket-Protocol", [])))
        outcome = self.admit(request, offered)
        if isinstance(outcome, int):
            fault = self.world.draw(call)
            if fault.kind == "expire_token":
                self.world.grants.clear()
            if fault.kind not in ENDPOINT_REFUSALS and (fault.kind != "html_5xx" or fault.variant):
                return self.forward(request, call, fault, outcome, offered)
            outcome = ENDPOINT_REFUSALS.get(fault.kind, HTML_ERROR)
        call.status = outcome.status
        self.client.discard(request.length)
        self.world.send(self.client, request, outcome)

    def admit(self, request: Request, offered: list[str]) -> int | Reply:
        """The host port that the request goes to, or the proxy's refusal."""
        vm, headers = self.vm, request.headers
        named = dict(item.split(".", 2)[1:] for item in offered if MARKER in offered and item.count(".") > 1)
        grant = self.world.grants.get(named.get("authentication", headers.get("X-aws-proxy-auth", "")))
        port = named.get("port", headers.get("X-aws-proxy-port", "8080"))
        if not port.isdecimal():
            self.world.violations.append(f"{request.method} {request.path}: the proxy port is {port!r}")
            return Reply(400, b"Bad Request")
        if grant and grant.get("refused"):
            return Reply(401, b"Unauthorized")
        if not grant or grant["vm"] != vm.id or grant["expires"] < self.world.now():
            return Reply(403, b"Forbidden")
        shell = "allowedPorts" not in grant and request.path == "/" and "Upgrade" in headers
        if not shell and not any(covers(rule, int(port)) for rule in grant.get("allowedPorts", [])):
            return Reply(403, b"Forbidden")
        if self.world.early_answers:
            early = self.world.early_answers.pop(0)
            if early.status == 401:
                grant["refused"] = True  # Only a new token helps.
            return early
        if self.world.meddling == "refuse" and "gzip" in (headers["Content-Encoding"], headers["Accept-Encoding"]):
            return Reply(415, b"Unsupported Media Type")
        if not self.take_slot():
            return Reply(429, b"Too Many Requests", {"Connection": "close"})
        if vm.policy.get("autoResumeEnabled") and vm.state.startswith("SUSPEND"):
            vm.resume()
        if vm.state != "RUNNING" or not vm.guest:
            return Reply(502, b"Bad Gateway")
        vm.touched = self.world.scaled_clock
        if shell:
            del headers["Authorization"]
            headers["Authorization"] = "Bearer " + json.loads(vm.info["runHookPayload"])["agent_token"]
            request.target = "/v1/pty" + request.target[1:]
        if shell or int(port) == vm.image.get("hooks", {}).get("port", 8080):
            return vm.guest.port
        return self.world.guest_ports.get(int(port)) or Reply(502, b"Bad Gateway")

    def take_slot(self) -> bool:
        with self.world.lock:
            others = [wire for wire in list(self.vm.connections) if wire is not self.client and not wire.gone()]
            if len(others) < self.world.max_connections:
                self.vm.connections.add(self.client)
            return self.client in self.vm.connections

    def connect(self, port: int) -> Wire:
        if self.guest and (self.reusable[0] != port or self.reusable[1] < time.monotonic() or self.guest.gone()):
            self.guest.sock.close()
            self.guest = None
        self.guest, self.reusable = self.guest or dial(port, self.client), (0, 0.0)
        return self.guest

    def meddles(self, side: str, headers: Message, target: str = "", length: int = sys.maxsize) -> bool:
        world = self.world
        is_exposed = side in world.meddled_sides and length >= world.meddles_from_bytes
        return is_exposed and is_meddled_with(world.meddling, headers, target)

    def upload(self, request: Request, guest: Wire, offered: list[str], cut: bool) -> None:
        length = request.length // 2 if cut else request.length
        body: Iterable[bytes] = self.client.pieces(length)
        if not cut and self.meddles("request", request.headers, request.target, length):
            body = [meddle(self.world.meddling, request.headers, b"".join(body))]
        fields = [
            (k, v) for k, v in request.headers.items() if not re.match("(?i)x-aws-proxy-|expect$|.*-protocol$", k)
        ]
        fields += [("Sec-WebSocket-Protocol", item) for item in offered if not item.startswith(MARKER)]
        if request.length or not cut:
            guest.send_head(f"{request.method} {request.target} HTTP/1.1", fields)
        for piece in body:
            with suppress(ConnectionError):  # A guest that refuses early still has an answer to read.
                guest.sock.sendall(piece)

    def forward(self, request: Request, call: Call, fault: Fault, port: int, offered: list[str]) -> None:
        if fault.kind == "cut_request":
            self.upload(request, self.connect(port), offered, cut=True)
            raise ConnectionResetError
        try:
            guest = self.connect(port)
            self.upload(request, guest, offered, cut=False)
            line, headers = guest.head()
        except (EOFError, ConnectionRefusedError, ConnectionResetError, BrokenPipeError):
            call.status = 502
            return self.world.send(self.client, request, Reply(502, b"Bad Gateway", {"Connection": "close"}))
        call.status = HTML_ERROR.status if fault.kind == "html_5xx" else int(line.split()[1])
        withhold(fault, self.client)
        if fault.kind == "html_5xx":
            return self.world.send(self.client, request, HTML_ERROR)
        if call.status == 101 and MARKER in offered and "Sec-WebSocket-Protocol" not in headers:
            headers["Sec-WebSocket-Protocol"] = MARKER
        del headers["Date"]
        headers["Date"] = email.utils.formatdate(self.world.now(), usegmt=True)
        if request.method == "HEAD" or call.status in (204, 304) or headers["Content-Length"] == "0":
            self.strike(fault)
            self.client.send_head(line, headers.items())
        elif self.meddles("reply", headers):  # Like many a proxy that recodes, it waits for the whole body.
            body = meddle(self.world.meddling, headers, guest.body(headers))
            self.client.send_head(line, headers.items(), body)
        else:
            self.client.send_head(line, headers.items())
            self.download(guest, headers, fault)
        if "close" in (headers.get("Connection", "").lower(), request.headers["Connection"]):
            raise ConnectionAbortedError
        self.reusable = (port, time.monotonic() + 1)

    def download(self, guest: Wire, headers: Message, fault: Fault) -> None:
        """Pass a reply's body on as it arrives, with the fault part-way through."""
        send = self.client.sock.sendall
        if "Content-Length" in headers:
            length = int(headers["Content-Length"])
            for piece in guest.pieces(length // 2):
                send(piece)
            self.strike(fault)
            for piece in guest.pieces(length - length // 2):
                send(piece)
        elif "Transfer-Encoding" in headers:
            for index, chunk in enumerate(guest.chunks()):
                due = index == fault.chunk or (index < fault.chunk and chunk == LAST_CHUNK)
                send(self.split(chunk, fault) if due else chunk)
        else:  # A WebSocket, or a body that ends with its connection.
            patience = self.world.idle_cut_seconds if "Upgrade" in headers else None
            splice(self.client, guest, until_far_speaks=True, patience=patience)
            guest.buffer = self.split(guest.buffer, fault)
            splice(self.client, guest, patience=patience)

    def split(self, data: bytes, fault: Fault) -> bytes:
        """Let a mid-reply fault strike in the middle of `data`, and return what is left to send."""
        if fault.kind not in ("cut_reply", "suspend"):
            return data
        self.client.sock.setblocking(True)
        self.client.sock.sendall(data[: len(data) // 2])
        self.strike(fault)
        return data[len(data) // 2 :]

    def strike(self, fault: Fault) -> None:
        if fault.kind == "cut_reply":
            raise ConnectionAbortedError
        if fault.kind == "suspend":
            self.vm.suspend()
            threading.Timer(0.3, self.vm.resume).start()


# ---- Services --------------------------------------------------------------------------------------------------------


class Service:
    """Each operation is a method under AWS's name for it, from a call to a reply or the reply's members."""

    def __init__(self, world: World) -> None:
        self.world = world

    def parse(self, request: Request) -> tuple[str, Json]:
        """The request's operation and parameters."""
        raise NotImplementedError

    def perform(self, call: Call, request: Request) -> Reply:
        with self.world.lock:
            result = getattr(self, call.operation)(call)
        return result if isinstance(result, Reply) else self.render(call, result or {})

    def render(self, call: Call, members: Json) -> Reply:
        return json_reply(members)


S3_OPERATIONS = {  # By method, and by the subresource or whether there is a key.
    ("PUT", ""): "CreateBucket",
    ("HEAD", ""): "HeadBucket",
    ("DELETE", ""): "DeleteBucket",
    ("GET", "list-type"): "ListObjectsV2",
    ("GET", "versions"): "ListObjectVersions",
    ("GET", "lifecycle"): "GetBucketLifecycleConfiguration",
    ("PUT", "lifecycle"): "PutBucketLifecycleConfiguration",
    ("PUT", "tagging"): "PutBucketTagging",
    ("GET", "tagging"): "GetBucketTagging",
    ("PUT", "publicAccessBlock"): "PutPublicAccessBlock",
    ("PUT", "key"): "PutObject",
    ("GET", "key"): "GetObject",
    ("HEAD", "key"): "HeadObject",
    ("DELETE", "key"): "DeleteObject",
}
S3_CONDITIONS = ("If-None-Match", "x-amz-expected-bucket-owner")


@dataclass
class Bucket:
    region: str | None  # None answers in every region.
    objects: dict[str, bytes] = field(default_factory=dict)
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)  # Each object's x-amz-meta-* headers.
    tags: dict[str, str] = field(default_factory=dict)
    public_access_block: dict[str, str] = field(default_factory=dict)
    lifecycle: bytes = b""
    owner: str = ACCOUNT
    is_versioned: bool = False
    versions: dict[str, dict[str, bytes | None]] = field(default_factory=dict)  # By key and id. None is a marker.

    def add_version(self, key: str, content: bytes | None) -> dict[str, str]:
        """Keep a version, if the bucket does that, and return the headers that say so."""
        if not self.is_versioned:
            return {}
        version = secrets.token_urlsafe(12) + "+/"
        self.versions.setdefault(key, {})[version] = content
        return {"x-amz-version-id": version, **({"x-amz-delete-marker": "true"} if content is None else {})}


def leaves(document: bytes) -> list[tuple[str, str]]:
    """The name and text of each childless element of an XML document."""
    nodes = ElementTree.fromstring(document).iter() if document else ()
    return [(node.tag.rpartition("}")[2], node.text or "") for node in nodes if len(node) == 0]


def etag(data: bytes) -> str:
    return f'"{hashlib.md5(data).hexdigest()}"'


class S3(Service):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.buckets = {BUCKET: Bucket(None)}

    def parse(self, request: Request) -> tuple[str, Json]:
        (bucket, _, key), query = unquote(request.path[1:]).partition("/"), dict(request.query)
        part = "key" if key else next((name for name in ("list-type", "versions") if name in query), "&".join(query))
        operation = S3_OPERATIONS.get((request.method, part), "")
        if operation == "DeleteObject" and "versionId" in query:
            operation = "DeleteObjectVersion"
        conditions = {name: request.headers[name] for name in S3_CONDITIONS if name in request.headers}
        return operation, {**query, **conditions, "Bucket": bucket, "Key": key, "Presigned": "X-Amz-Signature" in query}

    def perform(self, call: Call, request: Request) -> Reply:
        call.params["Body"] = request.body
        call.params["Metadata"] = {k.lower(): v for k, v in request.headers.items() if re.match("(?i)x-amz-meta-", k)}
        digest = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        if request.headers.get("Content-MD5", digest) != digest:
            raise Violation(400, "BadDigest", "The Content-MD5 you specified did not match what we received.")
        summed = any(re.match("(?i)content-md5|x-amz-checksum-", name) for name in request.headers)
        if call.operation.startswith(("PutBucket", "PutPublic")) and not summed:
            raise Violation(400, "InvalidRequest", "Missing required header for this request: Content-MD5")
        if call.operation in self.world.s3_denied:
            raise Refusal(403, "AccessDenied", "Access Denied")
        return super().perform(call, request)

    def render(self, call: Call, members: Json) -> Reply:
        return Reply(204 if call.operation.startswith("Delete") else 200)

    def bucket(self, call: Call) -> Bucket:
        bucket = self.buckets.get(call.params["Bucket"])
        if not bucket or self.world.lags(call.params["Bucket"], call):
            raise Refusal(404, "NoSuchBucket", "The specified bucket does not exist")
        if bucket.region not in (None, call.region):
            where = {"x-amz-bucket-region": bucket.region}
            raise Refusal(301, "PermanentRedirect", "The bucket must be addressed in its own region.", where)
        if call.params.get("x-amz-expected-bucket-owner", bucket.owner) != bucket.owner:
            raise Refusal(403, "AccessDenied", "Access Denied")
        return bucket

    def CreateBucket(self, call: Call) -> None:
        name, constraint = call.params["Bucket"], dict(leaves(call.params["Body"])).get("LocationConstraint")
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", name):
            raise Violation(400, "InvalidBucketName", "The specified bucket is not valid.")
        if constraint != (None if call.region == "us-east-1" else call.region):
            code = "InvalidLocationConstraint" if constraint == "us-east-1" else "IllegalLocationConstraintException"
            raise Violation(400, code, f"The location constraint {constraint} does not suit {call.region}.")
        if name in self.buckets and {call.region, self.buckets[name].region or call.region} != {"us-east-1"}:
            raise Refusal(409, "BucketAlreadyOwnedByYou", "You already own this bucket.")
        self.buckets.setdefault(name, Bucket(call.region))
        self.world.note_new(name)

    def HeadBucket(self, call: Call) -> Reply:
        return Reply(headers={"x-amz-bucket-region": self.bucket(call).region or call.region})

    def DeleteBucket(self, call: Call) -> None:
        bucket = self.bucket(call)
        if bucket.objects or bucket.versions:
            raise Refusal(409, "BucketNotEmpty", "The bucket you tried to delete is not empty")
        del self.buckets[call.params["Bucket"]]

    def PutBucketTagging(self, call: Call) -> Reply:
        keys, values = ([text for tag, text in leaves(call.params["Body"]) if tag == name] for name in ("Key", "Value"))
        self.bucket(call).tags = {key: values[index] for index, key in enumerate(keys)}
        return Reply(204)

    def GetBucketTagging(self, call: Call) -> Reply:
        if not (tags := self.bucket(call).tags):
            raise Refusal(404, "NoSuchTagSet", "The TagSet does not exist")
        return self.document("Tagging", {"TagSet": {"Tag": [{"Key": k, "Value": v} for k, v in tags.items()]}})

    def PutPublicAccessBlock(self, call: Call) -> None:
        self.bucket(call).public_access_block = dict(leaves(call.params["Body"]))

    def GetBucketLifecycleConfiguration(self, call: Call) -> Reply:
        if not (document := self.bucket(call).lifecycle):
            raise Refusal(404, "NoSuchLifecycleConfiguration", "The lifecycle configuration does not exist")
        return Reply(200, document)

    def PutBucketLifecycleConfiguration(self, call: Call) -> None:
        ids = [text for tag, text in leaves(call.params["Body"]) if tag == "ID"]
        if len(set(ids)) < len(ids):
            raise Violation(400, "InvalidArgument", "Rule ID must be unique. Found same ID for more than one rule")
        self.bucket(call).lifecycle = call.params["Body"]

    def PutObject(self, call: Call) -> Reply:
        bucket, key, content = self.bucket(call), call.params["Key"], call.params["Body"]
        if "If-None-Match" in call.params and key in bucket.objects:
            raise Refusal(412, "PreconditionFailed", "At least one of the pre-conditions you specified did not hold")
        bucket.objects[key], bucket.metadata[key] = content, call.params["Metadata"]
        return Reply(headers={"ETag": etag(content), **bucket.add_version(key, content)})

    def GetObject(self, call: Call) -> Reply:
        if (data := self.bucket(call).objects.get(call.params["Key"])) is None:
            raise Refusal(404, "NoSuchKey", "The specified key does not exist.")
        if self.world.alters_objects and data:
            data = bytes([data[0] ^ 1]) + data[1:]
        return Reply(200, data, {"ETag": etag(data), **self.bucket(call).metadata.get(call.params["Key"], {})})

    HeadObject = GetObject

    def DeleteObject(self, call: Call) -> Reply:
        bucket, key = self.bucket(call), call.params["Key"]
        bucket.objects.pop(key, None)
        bucket.metadata.pop(key, None)
        return Reply(204, b"", bucket.add_version(key, None))

    def DeleteObjectVersion(self, call: Call) -> None:
        bucket, key = self.bucket(call), call.params["Key"]
        versions = bucket.versions.pop(key, {})
        versions.pop(call.params["versionId"], None)
        bucket.objects.pop(key, None)
        if versions:
            bucket.versions[key] = versions
            if (latest := list(versions.values())[-1]) is not None:
                bucket.objects[key] = latest

    def ListObjectVersions(self, call: Call) -> Reply:
        """The first two, as a short page."""
        bucket, prefix = self.bucket(call), call.params.get("prefix", "")
        kept: dict[str, Json] = {key: {"null": content} for key, content in bucket.objects.items()}
        rows = [
            ("DeleteMarker" if content is None else "Version", {"Key": key, "VersionId": version})
            for key, versions in sorted({**kept, **bucket.versions}.items())
            for version, content in versions.items()
            if key.startswith(prefix)
        ]
        found = {kind: [row for tag, row in rows[:2] if tag == kind] for kind in ("Version", "DeleteMarker")}
        return self.document("ListVersionsResult", {"IsTruncated": json.dumps(len(rows) > 2), **found})

    def ListObjectsV2(self, call: Call) -> Reply:
        objects, prefix = self.bucket(call).objects, call.params.get("prefix", "")
        rows = {k: {"Key": k, "Size": len(v), "ETag": etag(v)} for k, v in objects.items() if k.startswith(prefix)}
        found = page(rows, call.params.get("continuation-token"), "Contents", "NextContinuationToken")
        counts = {"KeyCount": len(found["Contents"]), "IsTruncated": json.dumps("NextContinuationToken" in found)}
        return self.document("ListBucketResult", {"Name": call.params["Bucket"], **counts, **found})

    def document(self, root: str, members: Json) -> Reply:
        return xml_reply(f'{root} xmlns="http://s3.amazonaws.com/doc/2006-03-01/"', members)


class Query(Service):
    """A service that takes a form and answers XML."""

    version = namespace = ""

    def parse(self, request: Request) -> tuple[str, Json]:
        params = dict(request.query + parse_qsl(request.body.decode(), keep_blank_values=True))
        action, version = params.pop("Action", ""), params.pop("Version", "")
        return action if version == self.version else "", params

    def render(self, call: Call, members: Json) -> Reply:
        body: Json = {f"{call.operation}Result": members or [], "ResponseMetadata": {"RequestId": uuid.uuid4()}}
        return xml_reply(f'{call.operation}Response xmlns="{self.namespace}"', body)


class Sts(Query):
    version, namespace = "2011-06-15", "https://sts.amazonaws.com/doc/2011-06-15/"

    def GetCallerIdentity(self, call: Call) -> Json:
        return {"Arn": self.world.identities[call.access_key].arn, "UserId": call.access_key, "Account": ACCOUNT}

    def AssumeRole(self, call: Call) -> Json:
        credentials = self.world.issue(call.params["RoleArn"], call.params["RoleSessionName"])
        arn = self.world.identities[credentials["AccessKeyId"]].arn
        return {"Credentials": credentials, "AssumedRoleUser": {"Arn": arn, "AssumedRoleId": "AROAFAKE:fake"}}

    def AssumeRoleWithWebIdentity(self, call: Call) -> Json:
        if not call.params["WebIdentityToken"]:
            raise Refusal(400, "InvalidIdentityToken", "The web identity token is empty.")
        return self.AssumeRole(call)


class Iam(Query):
    version, namespace = "2010-05-08", "https://iam.amazonaws.com/doc/2010-05-08/"

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.roles: dict[str, Json] = {}

    def role(self, call: Call) -> Json:
        if (name := call.params["RoleName"]) not in self.roles or self.world.lags(name, call):
            raise Refusal(404, "NoSuchEntity", f"The role with name {name} cannot be found.")
        return self.roles[name]

    def CreateRole(self, call: Call) -> Json:
        params, name, path = call.params, call.params["RoleName"], call.params.get("Path", "/")
        if name in self.roles:
            raise Refusal(409, "EntityAlreadyExists", f"Role with name {name} already exists.")
        self.world.denials.pop(name, None)
        keys = [key for key in params if re.fullmatch(r"Tags\.member\.\d+\.Key", key)]
        self.roles[name] = {
            "RoleName": name,
            "Path": path,
            "RoleId": "AROA" + secrets.token_hex(8).upper(),
            "Arn": f"arn:aws:iam::{ACCOUNT}:role{path}{name}",
            "CreateDate": iso(self.world.now()),
            "trust": json.loads(params["AssumeRolePolicyDocument"]),
            "tags": {params[key]: params[key[:-3] + "Value"] for key in keys},
            "policies": {},
        }
        described = self.GetRole(call)
        self.world.note_new(name)
        return described

    def GetRole(self, call: Call) -> Json:
        role = self.role(call)
        tags = [{"Key": key, "Value": value} for key, value in role["tags"].items()]
        extras = {
            "AssumeRolePolicyDocument": quote(json.dumps(role["trust"])),
            "Tags": {"member": tags} if tags else [],
        }
        return {"Role": {**pick(role, "RoleName Path RoleId Arn CreateDate"), **extras}}

    def DeleteRole(self, call: Call) -> None:
        if self.role(call)["policies"]:
            raise Refusal(409, "DeleteConflict", "Cannot delete entity, must delete policies first.")
        del self.roles[call.params["RoleName"]]

    def PutRolePolicy(self, call: Call) -> None:
        self.role(call)["policies"][call.params["PolicyName"]] = json.loads(call.params["PolicyDocument"])

    def DeleteRolePolicy(self, call: Call) -> None:
        if self.role(call)["policies"].pop(call.params["PolicyName"], None) is None:
            raise Refusal(404, "NoSuchEntity", "The role policy cannot be found.")


class Logs(Service):
    def parse(self, request: Request) -> tuple[str, Json]:
        prefix, _, operation = request.headers.get("X-Amz-Target", "").partition(".")
        proper = (prefix, request.headers["Content-Type"]) == ("Logs_20140328", "application/x-amz-json-1.1")
        return operation if proper else "", json.loads(request.body)

    def render(self, call: Call, members: Json) -> Reply:
        return json_reply(members, 200, "application/x-amz-json-1.1")

    def events(self, call: Call) -> list[Json]:
        key = (call.region, call.params["logGroupName"])
        if key not in self.world.log_groups or self.world.lags(key[1], call):
            raise Refusal(400, "ResourceNotFoundException", "The specified log group does not exist.")
        return self.world.log_groups[key]

    def FilterLogEvents(self, call: Call) -> Json:
        start, end = call.params.get("startTime", 0), call.params.get("endTime", float("inf"))
        events = {event["eventId"]: event for event in self.events(call) if start <= event["timestamp"] <= end}
        return page(events, call.params.get("nextToken"), "events")

    def DescribeLogGroups(self, call: Call) -> Json:
        groups = {
            name: {"logGroupName": name, "creationTime": events[0]["timestamp"]}
            for (region, name), events in self.world.log_groups.items()
            if region == call.region and name.startswith(call.params.get("logGroupNamePrefix", ""))
        }
        return page(groups, call.params.get("nextToken"), "logGroups")

    def DeleteLogGroup(self, call: Call) -> None:
        self.events(call)
        del self.world.log_groups[call.region, call.params["logGroupName"]]


IMDS_TOKEN, IMDS_ROLES = "fake-imds-token", "/latest/meta-data/iam/security-credentials/"
CREDENTIAL_ROUTES = {  # The operation, and the header that carries its secret.
    "GET /federation/credentials": ("GetRoleCredentials", "x-amz-sso_bearer_token"),
    "POST /token": ("CreateToken", ""),
    "GET /container": ("GetContainerCredentials", "Authorization"),
    "PUT /latest/api/token": ("GetImdsToken", "X-aws-ec2-metadata-token-ttl-seconds"),
    f"GET {IMDS_ROLES}": ("GetImdsRole", "X-aws-ec2-metadata-token"),
    f"GET {IMDS_ROLES}instance": ("GetImdsCredentials", "X-aws-ec2-metadata-token"),
}


class CredentialSources(Service):
    """SSO, its token service, the container endpoint and IMDSv2. None of them takes a signature."""

    def parse(self, request: Request) -> tuple[str, Json]:
        operation, header = CREDENTIAL_ROUTES.get(f"{request.method} {request.path}", ("", ""))
        return operation, {**dict(request.query), **json.loads(request.body or "{}"), "header": request.headers[header]}

    def require(self, call: Call, secret: str) -> None:
        if call.params["header"] != secret:
            raise Refusal(401, "UnauthorizedException", "Session token not found or invalid")

    def served(self, call: Call, secret: str, role: str) -> Json:
        self.require(call, secret)
        credentials = self.world.issue(role)
        return {"Code": "Success", "Token": credentials.pop("SessionToken"), **credentials}

    def GetRoleCredentials(self, call: Call) -> Json:
        self.require(call, self.world.sso_token)
        issued = self.world.issue(call.params["role_name"], call.params["account_id"])
        expiration = int(self.world.identities[issued["AccessKeyId"]].expires * 1000)
        return {"roleCredentials": {**{k[0].lower() + k[1:]: v for k, v in issued.items()}, "expiration": expiration}}

    def CreateToken(self, call: Call) -> Json:
        params, world = call.params, self.world
        if not (params["clientId"] and params["clientSecret"] and params["grantType"] == "refresh_token"):
            raise Violation(400, "InvalidRequestException", "A refresh needs a client and the refresh_token grant.")
        if params["refreshToken"] != world.sso_refresh_token:
            raise Refusal(400, "InvalidGrantException", "Invalid refresh token provided")
        tokens = {"accessToken": world.sso_token, "refreshToken": world.sso_refresh_token}
        return {**tokens, "tokenType": "Bearer", "expiresIn": 3600}

    def GetContainerCredentials(self, call: Call) -> Json:
        return self.served(call, self.world.container_token, "container")

    def GetImdsToken(self, call: Call) -> Reply:
        if not 1 <= int(call.params["header"] or 0) <= 21600:
            raise invalid("The token's lifetime is missing or out of range.")
        return Reply(200, IMDS_TOKEN.encode(), {"X-aws-ec2-metadata-token-ttl-seconds": call.params["header"]})

    def GetImdsRole(self, call: Call) -> Reply:
        self.require(call, IMDS_TOKEN)
        return Reply(200, b"instance")

    def GetImdsCredentials(self, call: Call) -> Json:
        return self.served(call, IMDS_TOKEN, "instance")


# ---- Control plane ---------------------------------------------------------------------------------------------------

IMAGE, VM = "/microvm-images/{imageIdentifier}", "/microvms/{microvmIdentifier}"
VERSION, PAGED = IMAGE + "/versions/{imageVersion}", "maxResults nextToken "
RECIPE = (
    "baseImageArn baseImageVersion buildRoleArn description codeArtifact logging egressNetworkConnectors resources"
    " cpuConfigurations additionalOsCapabilities hooks environmentVariables kmsKeyIdentifier tags "
)
LAUNCH = (
    "imageVersion executionRoleArn idlePolicy maximumDurationInSeconds kmsKeyIdentifier ingressNetworkConnectors"
    " egressNetworkConnectors "
)
OPERATIONS = {  # Method, path, required members, optional members.
    "CreateMicrovmImage": ("POST", "/microvm-images", "name baseImageArn buildRoleArn codeArtifact",
                           RECIPE + "clientToken"),
    "GetMicrovmImage": ("GET", IMAGE, "", ""),
    "ListMicrovmImages": ("GET", "/microvm-images", "", PAGED + "nameFilter"),
    "DeleteMicrovmImage": ("DELETE", IMAGE, "", ""),
    "ListMicrovmImageVersions": ("GET", IMAGE + "/versions", "", PAGED),
    "GetMicrovmImageVersion": ("GET", VERSION, "", ""),
    "UpdateMicrovmImageVersion": ("PATCH", VERSION, "status", ""),
    "DeleteMicrovmImageVersion": ("DELETE", VERSION, "", ""),
    "ListMicrovmImageBuilds": ("GET", VERSION + "/builds", "", PAGED + "architecture chipset chipsetGeneration"),
    "GetMicrovmImageBuild": ("GET", VERSION + "/builds/{buildId}", "", ""),
    "ListManagedMicrovmImages": ("GET", "/managed-microvm-images", "", PAGED),
    "ListManagedMicrovmImageVersions": ("GET", "/managed-microvm-images/{imageIdentifier}/versions", "", PAGED),
    "RunMicrovm": ("POST", "/microvms", "imageIdentifier", LAUNCH + "logging runHookPayload clientToken"),
    "GetMicrovm": ("GET", VM, "", ""),
    "ListMicrovms": ("GET", "/microvms", "", PAGED + "imageIdentifier imageVersion"),
    "SuspendMicrovm": ("POST", VM + "/suspend", "", ""),
    "ResumeMicrovm": ("POST", VM + "/resume", "", ""),
    "TerminateMicrovm": ("DELETE", VM, "", ""),
    "CreateMicrovmAuthToken": ("POST", VM + "/auth-token", "expirationInMinutes allowedPorts", ""),
    "CreateMicrovmShellAuthToken": ("POST", VM + "/shell-auth-token", "expirationInMinutes", ""),
}  # fmt: skip
RULES: dict[str, Callable[[Any], object]] = {  # What a member must satisfy, wherever it appears.
    "name": lambda v: re.fullmatch(r"[A-Za-z0-9_-]{1,64}", v),
    "imageIdentifier": lambda v: re.fullmatch(r"arn:aws[\w-]*:lambda:[\w-]+:\w+:microvm-image:[\w-]+", v),
    "buildRoleArn": lambda v: re.fullmatch(r"arn:aws[\w-]*:iam::\d{12}:role/.+", v),
    "executionRoleArn": lambda v: RULES["buildRoleArn"](v),
    "clientToken": lambda v: 1 <= len(v) <= 128,
    "codeArtifact": lambda v: re.fullmatch(r"s3://[^/]+/.+", v["uri"]),
    "resources": lambda v: all(item["minimumMemoryInMiB"] in (512, 1024, 2048, 4096, 8192) for item in v),
    "cpuConfigurations": lambda v: all(item["architecture"] in ("ARM_64", "X86_64") for item in v),
    "status": lambda v: v in ("ACTIVE", "INACTIVE"),
    "maxResults": lambda v: 1 <= int(v) <= 50,
    "runHookPayload": lambda v: len(v.encode()) <= 4096,
    "maximumDurationInSeconds": lambda v: type(v) is int and 1 <= v <= 28800,
    "idlePolicy": lambda v: (
        [type(v[key]) for key in sorted(v)] == [bool, int, int]
        and v["maxIdleDurationSeconds"] >= 60
        and v["suspendedDurationSeconds"] >= 0
    ),
    "ingressNetworkConnectors": lambda v: all(":network-connector:" in arn for arn in v),
    "egressNetworkConnectors": lambda v: len(v) <= 1 and RULES["ingressNetworkConnectors"](v),
    "expirationInMinutes": lambda v: type(v) is int and 1 <= v <= 60,
    "allowedPorts": lambda v: v and all(list(rule) in (["port"], ["range"], ["allPorts"]) for rule in v),
}
IMAGE_SUMMARY = "imageArn name state latestActiveImageVersion latestFailedImageVersion createdAt "
VM_SUMMARY = "microvmId state imageArn imageVersion startedAt "
VM_DETAIL = VM_SUMMARY + LAUNCH + "endpoint terminatedAt stateReason"
CHIP_GENERATIONS = ("2", "3", "4")  # More than a page.
SNAPSHOT_SIZES = {"memorySnapshotSizeInBytes": 600, "codeInstallSizeInBytes": 200, "diskSnapshotSizeInBytes": 30}
WAIT_ON_GUEST = ("SuspendMicrovm", "ResumeMicrovm", "TerminateMicrovm")  # These hold the VM's lock, not the world's.


def check_members(operation: str, params: Json) -> None:
    _, path, required, optional = OPERATIONS[operation]
    allowed = {*required.split(), *optional.split(), *re.findall(r"{(\w+)}", path)}
    if odd := (set(params) - allowed) | (set(required.split()) - set(params)):
        raise invalid(f"Unknown or missing members: {', '.join(sorted(odd))}")
    for name, value in params.items():
        if value is None or (name in RULES and not RULES[name](value)):
            raise invalid(f"Value at '{name}' failed to satisfy its constraint")


def base_image(region: str) -> str:
    return f"arn:aws:lambda:{region}:aws:microvm-image:al2023-1"


def unpack(artifact: bytes, daemon: Path) -> tuple[list[str], str | None]:
    """Stand in for a build: write out the artifact's daemon, and return the log and the reason for any failure."""
    try:
        with zipfile.ZipFile(io.BytesIO(artifact)) as archive:
            steps = [line for line in archive.read("Dockerfile").decode().splitlines() if line.strip()]
            if "agentd" in archive.namelist():
                daemon.write_bytes(archive.read("agentd"))
    except (zipfile.BadZipFile, KeyError):
        return ["ERROR: no Dockerfile"], "The code artifact is not a zip with a Dockerfile at its root."
    log = []
    for number, step in enumerate(steps, 1):
        log.append(f"#{number} {step}")
        if "RUN false" in step:
            log.append('ERROR: process "/bin/sh -c false" did not complete successfully: exit code: 1')
            return log, "The container build failed. See the build logs."
    return [*log, "Build finished."], None


def version_of(image: Json, version: str) -> Json:
    members = {**pick(image, RECIPE + "imageArn status createdAt"), "state": image["buildState"]}
    return {**members, "imageVersion": version, **image["laterVersions"].get(version, {})}


def builds_of(image: Json, version: str) -> dict[str, Json]:
    architecture = (image.get("cpuConfigurations") or [{}])[0].get("architecture", "ARM_64")
    shared = pick(image, "imageArn buildState stateReason createdAt")
    shared.update(imageVersion=version, architecture=architecture)
    shared["chipset"] = "GRAVITON" if architecture == "ARM_64" else "INTEL"
    builds = {}
    for generation in CHIP_GENERATIONS:
        build_id = f"{image['buildId']}-{version}-{generation}"
        builds[build_id] = {**shared, "buildId": build_id, "chipsetGeneration": generation}
    return builds


class ControlPlane(Service):
    """An image is built as version "1.0", once for each of CHIP_GENERATIONS. `laterVersions` may name more."""

    def __init__(self, world: World, s3: S3, iam: Iam) -> None:
        super().__init__(world)
        self.s3, self.iam = s3, iam
        self.images: dict[str, Json] = {}
        self.vms: dict[str, Vm] = {}
        self.replays: dict[tuple[str, str, str], tuple[Json, Callable[[], Json]]] = {}

    def parse(self, request: Request) -> tuple[str, Json]:
        for operation, (method, path, _, _) in OPERATIONS.items():
            found = re.fullmatch("/2025-09-09" + re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", path), request.path)
            if found and method == request.method:
                named = {name: unquote(text) for name, text in found.groupdict().items()}
                return operation, {**json.loads(request.body or "{}"), **dict(request.query), **named}
        return "", {}

    def perform(self, call: Call, request: Request) -> Reply:
        check_members(call.operation, call.params)
        self.finish_builds()
        with nullcontext() if call.operation in WAIT_ON_GUEST else self.world.lock:
            members = self.replay(call) or getattr(self, call.operation)(call) or {}
            return json_reply(members, 201 if call.operation == "CreateMicrovmImage" else 200)

    def replay(self, call: Call) -> Json | None:
        """The present state of what an earlier call with this client token made."""
        if not (earlier := self.replays.get((call.operation, call.region, call.params.get("clientToken", "")))):
            return None
        if earlier[0] != call.params:
            raise invalid("The client token was already used with other parameters.")
        return earlier[1]()

    def remember(self, call: Call, record: Json, members: str) -> Json:
        if token := call.params.get("clientToken"):
            self.replays[call.operation, call.region, token] = (call.params, lambda: pick(record, members))
        return pick(record, members)

    def register(self, region: str, params: Json) -> Json:
        arn = f"arn:aws:lambda:{region}:{ACCOUNT}:microvm-image:{params['name']}"
        image = {**params, "imageArn": arn, "imageVersion": "1.0", "region": region, "createdAt": self.world.now()}
        image.update(state="CREATING", status="ACTIVE", buildState="PENDING", buildId=str(uuid.uuid4()), daemon=AGENTD)
        image["laterVersions"] = {}  # Each one's members, where they differ from those of "1.0".
        self.images[arn] = image
        return image

    def finish_builds(self) -> None:
        with self.world.lock:
            for image in self.images.values():
                if image["state"] == "CREATING" and not self.world.wedge_builds:
                    image["buildState"] = "IN_PROGRESS"
                    if time.monotonic() - image["submitted"] >= self.world.build_seconds:
                        self.build(image)

    def build(self, image: Json) -> None:
        daemon = self.world.private / f"agentd-{image['buildId']}"
        log, failure = unpack(image.pop("artifact"), daemon)
        group = image.get("logging", {}).get("cloudWatch", {}).get("logGroup", f"/aws/lambda-microvms/{image['name']}")
        self.world.note_new(group)
        self.world.note_new(image["imageArn"])
        for line in log if self.may_log(image, group) else []:
            self.world.log(group, line, image["region"])
        if failure:
            image.update(
                state="CREATE_FAILED", buildState="FAILED", latestFailedImageVersion="1.0", stateReason=failure
            )
        else:
            image.update(state="CREATED", buildState="SUCCESSFUL", latestActiveImageVersion="1.0")
            image["daemon"] = daemon if daemon.exists() else AGENTD

    def may_log(self, image: Json, group: str) -> bool:
        """A role that IAM here does not know may write anywhere."""
        if "disabled" in image.get("logging", {}):
            return False
        role = self.iam.roles.get(image["buildRoleArn"].rpartition("/")[2])
        if not role:
            return True
        prefixes = re.findall(r':log-group:([^"*]*)', json.dumps(role["policies"]))
        return group.startswith(tuple(prefixes))

    def assume(self, call: Call, member: str) -> None:
        if self.world.lags(call.params.get(member, "").rpartition("/")[2], call):
            status = self.world.role_refusal_status
            code = "AccessDeniedException" if status == 403 else "ValidationException"
            raise Refusal(status, code, "We were unable to assume the role provided")

    def image(self, call: Call) -> Json:
        image = self.images.get(arn := call.params["imageIdentifier"])
        if self.world.lags(arn, call):
            image = None
        version = call.params.get("imageVersion", "1.0")
        if not image or image["region"] != call.region or version not in ("1.0", *image["laterVersions"]):
            raise Refusal(404, "ResourceNotFoundException", f"No such MicroVM image or version: {arn}")
        return image

    def vm(self, call: Call) -> Vm:
        vm = self.vms.get(call.params["microvmIdentifier"])
        if not vm or vm.region != call.region or self.world.lags(vm.id, call):
            raise Refusal(404, "ResourceNotFoundException", f"No such MicroVM: {call.params['microvmIdentifier']}")
        return vm

    def CreateMicrovmImage(self, call: Call) -> Json:
        params, quota = call.params, self.world.build_quota
        self.assume(call, "buildRoleArn")
        if quota is not None and sum(image["state"] == "CREATING" for image in self.images.values()) >= quota:
            raise Refusal(402, "ServiceQuotaExceededException", "The quota is used up.")
        if any((image["name"], image["region"]) == (params["name"], call.region) for image in self.images.values()):
            raise Refusal(400, "ValidationException", f"An image with the name '{params['name']}' already exists")
        if params["baseImageArn"] != base_image(call.region):
            raise Refusal(400, "ValidationException", f"Unknown base image {params['baseImageArn']}")
        name, _, key = params["codeArtifact"]["uri"][len("s3://") :].partition("/")
        bucket = self.s3.buckets.get(name)
        if not bucket or key not in bucket.objects or bucket.region not in (None, call.region):
            raise Refusal(400, "ValidationException", "The code artifact cannot be read in this region.")
        image = self.register(call.region, {**params, "artifact": bucket.objects[key], "submitted": time.monotonic()})
        self.world.note_new(image["imageArn"])
        return self.remember(call, image, IMAGE_SUMMARY + RECIPE + "imageVersion")

    def GetMicrovmImage(self, call: Call) -> Json:
        return pick(self.image(call), IMAGE_SUMMARY + "tags")

    def ListMicrovmImages(self, call: Call) -> Json:
        """The filter applies after paging, so a page can be empty and still have a successor."""
        rows = {arn: pick(i, IMAGE_SUMMARY) for arn, i in self.images.items() if i["region"] == call.region}
        rows = {arn: row for arn, row in rows.items() if not self.world.lags(arn, call)}
        found = page(rows, call.params.get("nextToken"))
        return {**found, "items": [row for row in found["items"] if call.params.get("nameFilter", "") in row["name"]]}

    def DeleteMicrovmImage(self, call: Call) -> Json:
        image = self.image(call)
        if image["state"] == "CREATING" or any(vm.image is image and vm.alive for vm in self.vms.values()):
            raise Refusal(409, "ConflictException", "The image is being built or has MicroVMs.")
        del self.images[image["imageArn"]]
        return {"imageIdentifier": image["imageArn"], "state": "DELETING"}

    def GetMicrovmImageVersion(self, call: Call) -> Json:
        return version_of(self.image(call), call.params["imageVersion"])

    def ListMicrovmImageVersions(self, call: Call) -> Json:
        image = self.image(call)
        rows = {version: version_of(image, version) for version in ("1.0", *image["laterVersions"])}
        return page(rows, call.params.get("nextToken"))

    def UpdateMicrovmImageVersion(self, call: Call) -> Json:
        image, version = self.image(call), call.params["imageVersion"]
        if not self.world.ignore_status_changes:
            image["laterVersions"].get(version, image)["status"] = call.params["status"]
        return version_of(image, version)

    def DeleteMicrovmImageVersion(self, call: Call) -> Json:
        image, version = self.image(call), call.params["imageVersion"]
        if image["laterVersions"].pop(version, None) is None:
            raise Refusal(400, "ValidationException", f"Cannot delete the first version of {image['name']}.")
        return {"imageIdentifier": image["imageArn"], "imageVersion": version, "state": "DELETING"}

    def GetMicrovmImageBuild(self, call: Call) -> Json:
        build = builds_of(self.image(call), call.params["imageVersion"]).get(call.params["buildId"])
        if not build:
            raise Refusal(404, "ResourceNotFoundException", "No such build.")
        return {**build, "snapshotBuild": SNAPSHOT_SIZES} if build["buildState"] == "SUCCESSFUL" else build

    def ListMicrovmImageBuilds(self, call: Call) -> Json:
        image = self.image(call)
        if image["buildState"] in ("PENDING", "IN_PROGRESS") and not self.world.list_running_builds:
            return {"items": []}
        return page(builds_of(image, call.params["imageVersion"]), call.params.get("nextToken"))

    def ListManagedMicrovmImages(self, call: Call) -> Json:
        return {"items": [{"imageArn": base_image(call.region), "createdAt": 1_780_000_000}]}

    def ListManagedMicrovmImageVersions(self, call: Call) -> Json:
        (base,) = self.ListManagedMicrovmImages(call)["items"]
        if call.params["imageIdentifier"] != base["imageArn"]:
            raise Refusal(404, "ResourceNotFoundException", "No such managed image.")
        statuses = {"0": "RECALLED", "1": "AVAILABLE", "2": "AVAILABLE"}
        rows = {version: {**base, "imageVersion": version, "status": status} for version, status in statuses.items()}
        return page(rows, call.params.get("nextToken"))

    def RunMicrovm(self, call: Call) -> Json:
        self.assume(call, "executionRoleArn")
        world, image = self.world, self.image(call)
        status = version_of(image, call.params.get("imageVersion", "1.0"))["status"]
        if (image["state"], status) != ("CREATED", "ACTIVE") or world.closed.is_set():
            raise Refusal(404, "ResourceNotFoundException", f"{image['imageArn']} has no active version.")
        if world.memory_quota is not None and sum(vm.alive for vm in self.vms.values()) >= world.memory_quota:
            raise Refusal(402, "ServiceQuotaExceededException", "The memory quota for MicroVMs is used up.")
        vm = Vm(world, image, call.params)
        port = world.listen(lambda client: Relay(vm, client).run(), world.tls)
        vm.info["endpoint"] = f"https://localhost:{port}" if world.tls else f"http://127.0.0.1:{port}"
        self.vms[vm.id] = vm
        world.note_new(vm.id)
        reply = self.remember(call, vm.info, VM_DETAIL)
        background(vm.launch)
        return reply

    def GetMicrovm(self, call: Call) -> Json:
        return pick(self.vm(call).info, VM_DETAIL)

    def ListMicrovms(self, call: Call) -> Json:
        wanted = pick(call.params, "imageIdentifier imageVersion").items()
        vms = [vm for vm in self.vms.values() if vm.region == call.region and wanted <= vm.info.items()]
        vms = [vm for vm in vms if not self.world.lags(vm.id, call)]
        return page({vm.id: pick(vm.info, VM_SUMMARY) for vm in vms}, call.params.get("nextToken"))

    def started(self, call: Call) -> Vm:
        vm = self.vm(call)
        if vm.state == "PENDING" or not vm.alive:
            status, code = (409, "ConflictException") if vm.alive else (400, "ValidationException")
            raise Refusal(status, code, f"The MicroVM is in state {vm.state}.")
        return vm

    def SuspendMicrovm(self, call: Call) -> None:
        self.started(call).suspend()

    def ResumeMicrovm(self, call: Call) -> None:
        self.started(call).resume()

    def TerminateMicrovm(self, call: Call) -> None:
        self.vm(call).terminate()

    def CreateMicrovmAuthToken(self, call: Call) -> Json:
        token, expires = "eyJ" + secrets.token_urlsafe(600), self.world.now() + 60 * call.params["expirationInMinutes"]
        self.world.grants[token] = {"vm": self.vm(call).id, "expires": expires, **pick(call.params, "allowedPorts")}
        return {"authToken": {"X-aws-proxy-auth": token}}

    def CreateMicrovmShellAuthToken(self, call: Call) -> Json:
        if not any(arn.endswith(":SHELL_INGRESS") for arn in self.vm(call).info.get("ingressNetworkConnectors", [])):
            raise Refusal(400, "ValidationException", "The MicroVM was launched without SHELL_INGRESS.")
        return self.CreateMicrovmAuthToken(call)


# ---- API listener ----------------------------------------------------------------------------------------------------

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ElementTree.ParseError)


def error_reply(service: str, refusal: Refusal) -> Reply:
    protocol, error = PROTOCOLS.get(service, "rest"), {"Code": refusal.code, "Message": refusal.message}
    if protocol == "s3":
        reply = xml_reply("Error", error)
    elif protocol == "query":
        reply = xml_reply("ErrorResponse", {"Error": {"Type": "Sender", **error}, "RequestId": uuid.uuid4()})
    elif protocol == "json":
        reply = json_reply({"__type": refusal.code, "message": refusal.message}, 400, "application/x-amz-json-1.1")
    else:
        reply = json_reply({"message": refusal.message})
        refusal.headers["x-amzn-ErrorType"] = f"{refusal.code}:http://internal.amazon.com/coral/"
    return Reply(refusal.status, reply.body, {**reply.headers, **refusal.headers})


class Api:
    """Every service on one listener. A signed request names its service; an unsigned one goes by its path."""

    def __init__(self, world: World, services: Mapping[str, Service]) -> None:
        self.world, self.services = world, services

    def serve(self, client: Wire) -> None:
        for request in self.world.requests(client):
            auth = authorization(request)
            unread = request.length if auth and auth["service"] == "s3" else 0  # Elsewhere the body names the call.
            request.body = b"".join(client.pieces(request.length - unread))
            call = self.identify(request, auth)
            self.world.calls.append(call)
            fault = self.world.draw(call)
            if fault.kind == "cut_request":
                client.discard(unread // 2)
                raise ConnectionResetError
            request.body += b"".join(client.pieces(unread))
            early = fault.kind == "html_5xx" and not fault.variant
            reply = HTML_ERROR if early else self.answer(request, auth, call, fault)
            reply = HTML_ERROR if fault.kind == "html_5xx" else reply
            call.status = reply.status
            withhold(fault, client, self.world.api_silence_seconds)
            self.world.send(client, request, reply, cut=fault.kind == "cut_reply")

    def identify(self, request: Request, auth: re.Match[str] | None) -> Call:
        call = Call("sts" if request.path == "/" else "credentials", "")
        if auth:
            call = Call(auth["service"], "", auth["region"], auth["key"])
        with suppress(*MALFORMED):
            call.operation, call.params = self.services[call.service].parse(request)
        return call

    def answer(self, request: Request, auth: re.Match[str] | None, call: Call, fault: Fault) -> Reply:
        try:
            try:
                self.admit(request, auth, call, fault)
                return self.services[call.service].perform(call, request)
            except MALFORMED as error:
                raise invalid(f"A member is missing or malformed: {error!r}") from error
        except Refusal as refusal:
            if isinstance(refusal, Violation):
                self.world.violations.append(f"{call.operation or f'{request.method} {request.path}'}: {refusal}")
            return error_reply(call.service, refusal)

    def admit(self, request: Request, auth: re.Match[str] | None, call: Call, fault: Fault) -> None:
        if auth:
            verify(self.world, request, auth)
        elif not call.operation or (call.service == "sts" and call.operation != "AssumeRoleWithWebIdentity"):
            raise Violation(403, "MissingAuthenticationTokenException", "Missing Authentication Token")
        if not (call.operation[:1].isupper() and hasattr(self.services[call.service], call.operation)):
            raise Violation(400, "UnknownOperationException", f"Not a request that {call.service} understands.")
        if fault.kind == "expire_token":
            self.world.grants.clear()
        if fault.kind == "deny":
            raise common_error(call.service, "deny", f"Not authorized to perform: {call.service}:{call.operation}")
        if fault.kind == "throttle" and call.service == "lambda" and not fault.variant:
            raise Refusal(429, "ThrottlingException", "Rate exceeded")
        if fault.kind == "throttle":
            raise common_error(call.service, "throttle", None if call.service == "lambda" else "Rate exceeded")


# ---- FakeAws ---------------------------------------------------------------------------------------------------------


class FakeAws(World):
    """Serves from entering its `with` block to leaving it, and then ends every process that it started."""

    def __init__(self, scratch: Path, *, tls: bool = False) -> None:
        super().__init__(scratch)
        for folder in (self.workspace, self.private):
            folder.mkdir(parents=True, exist_ok=True)
        self.tls = make_tls(self.private) if tls else None
        s3, iam = S3(self), Iam(self)
        self._control = ControlPlane(self, s3, iam)
        others = {"sts": Sts(self), "logs": Logs(self), "credentials": CredentialSources(self)}
        self._api = Api(self, {"lambda": self._control, "s3": s3, "iam": iam, **others})
        self.vms, self.images = self._control.vms, self._control.images
        self.buckets, self.roles = s3.buckets, iam.roles
        self.proxied: list[str] = []
        self.url = ""
        self.env: dict[str, str] = {}

    def __enter__(self) -> FakeAws:
        self.api_port = self.listen(self._api.serve, self.tls)
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.api_port}"
        identity = self.identities[ACCESS_KEY]
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": identity.secret,
            "AWS_SESSION_TOKEN": identity.token or "",
            "AWS_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(self.scratch / "aws-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(self.scratch / "aws-credentials"),
            "MICROVM_BUCKET": BUCKET,
            "MICROVM_BUILD_ROLE_ARN": BUILD_ROLE,
            "MICROVM_EXECUTION_ROLE_ARN": EXECUTION_ROLE,
            "MICROVM_STATE_DIR": str(self.scratch / "state"),
            "MICROVM_WORKSPACE": str(self.workspace),
            **({"AWS_CA_BUNDLE": str(self.private / "ca.pem")} if self.tls else {}),
        }
        background(self._keep_time)
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.closed.set()
        self.release()
        for listener in self.listeners:
            listener.close()
        for vm in self.vms.values():
            vm.terminate()
        for sock in self.held_sockets:
            sock.close()

    def alive(self) -> list[str]:
        """The ids of the VMs that would still be billed."""
        return [vm.id for vm in list(self.vms.values()) if vm.alive]

    def add_image(self, name: str, env: Mapping[str, str] | None = None, region: str = REGION) -> str:
        """Seed a ready image that runs the repository's daemon with `env` added, and return its ARN."""
        hooks = {"port": 9000, "microvmHooks": dict.fromkeys(("run", "suspend", "resume", "terminate"), "ENABLED")}
        recipe = {"baseImageArn": base_image(region), "buildRoleArn": BUILD_ROLE, "hooks": hooks, "name": name}
        with self.lock:
            image = self._control.register(region, {**recipe, "codeArtifact": {"uri": f"s3://{BUCKET}/{name}.zip"}})
            image.update(state="CREATED", buildState="SUCCESSFUL", latestActiveImageVersion="1.0")
            image["environmentVariables"] = dict(env or {})
        return str(image["imageArn"])

    def start_proxy(self, user: str, password: str) -> str:
        """Start a CONNECT proxy that reaches only this fake. Returns its URL, credentials included."""
        expected = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
        port = self.listen(lambda client: self._tunnel(client, expected), None)
        return f"http://{quote(user, '')}:{quote(password, '')}@127.0.0.1:{port}"

    def _tunnel(self, client: Wire, expected: str) -> None:
        for request in self.requests(client):
            ours = {f"{host}:{each.port}": each.port for each in self.listeners for host in ("localhost", "127.0.0.1")}
            if request.headers["Proxy-Authorization"] != expected:
                self.send(client, request, Reply(407, b"", {"Proxy-Authenticate": "Basic", "Connection": "close"}))
            if request.method != "CONNECT" or request.target not in ours:
                self.send(client, request, Reply(403, b"", {"Connection": "close"}))
            self.proxied.append(request.target)
            far = dial(ours[request.target])
            with far.sock:
                client.send_head("HTTP/1.1 200 Connection established", [])
                splice(client, far)

    def _keep_time(self) -> None:
        last = time.monotonic()
        while not self.closed.wait(0.02):
            now = time.monotonic()
            self.scaled_clock += (now - last) * self.time_scale
            last = now
            self._control.finish_builds()
            for vm in list(self.vms.values()):
                if vm.alive and vm.lock.acquire(blocking=False):
                    try:
                        vm.tick()
                    finally:
                        vm.lock.release()


SETTINGS = {
    **dict.fromkeys(("build_seconds", "launch_seconds", "skew", "time_scale", "idle_cut_seconds"), float),
    **dict.fromkeys(("memory_quota", "build_quota", "max_connections", "lag_calls"), int),
}


def main() -> int:
    summary = "Run a command against a fake AWS. Exits 99 after a violation or with a VM left alive."
    parser = argparse.ArgumentParser(description=summary)
    parser.add_argument("--tls", action="store_true", help="serve HTTPS under a throwaway CA")
    parser.add_argument("--image", action="append", default=[], metavar="NAME", help="seed a ready image")
    parser.add_argument("--chaos", type=float, default=0, metavar="RATE", help="share of requests that fail")
    parser.add_argument("--meddling", choices=MEDDLINGS, default="", help="what the proxy does to compressed bodies")
    parser.add_argument("--seed", type=int, default=0, help="seed for --chaos")
    for name, kind in SETTINGS.items():
        default = getattr(World, name)
        parser.add_argument("--" + name.replace("_", "-"), type=kind, default=default, help=f"default: {default}")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command, which needs AWS to tear down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    inherited = {k: v for k, v in os.environ.items() if not re.match(r"AWS_|MICROVM_|(?i:.*_proxy$)", k)}
    with tempfile.TemporaryDirectory() as scratch, FakeAws(Path(scratch), tls=options.tls) as aws:
        vars(aws).update({name: getattr(options, name) for name in SETTINGS})
        aws.meddling = options.meddling
        aws.chaos(options.seed, options.chaos)
        for name in options.image:
            aws.add_image(name)
        try:
            status = subprocess.call(options.command, env={**inherited, **aws.env})
        except OSError as error:
            parser.error(f"cannot run {options.command[0]}: {error.strerror}")
        problems = [f"violation: {text}" for text in aws.violations] + [f"left alive: {vm}" for vm in aws.alive()]
        tally = f"{len(aws.calls)} calls, {len(aws.vms)} VMs, {len(aws.faults)} faults, {len(problems)} problems"
    for line in [*problems, tally]:
        print("fake_aws:", line, file=sys.stderr)
    return 99 if problems else status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
