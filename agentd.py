#!/usr/bin/env python3
"""agentd: run commands and move files inside a sandbox, over HTTP.

Copy this file into any image that has Python 3.9 or later and make it the CMD. It serves on Linux
and imports anywhere, because the client borrows its codecs and its gateway.

Six parts. Each section uses only those above it.

Codecs, which the client shares
    Lazy imports    modules that a first command does not wait for, and stand-ins for `typing`
    Settings        the limits, and the AGENTD_* variables
    Refusals        the error that becomes a reply, and the log
    Basics          threads, a clock that skips suspends, the C library, room on disk, descriptors
    WebSocket       frames and messages
    Noise           X25519, ChaCha20-Poly1305 and the KK handshake
    Tunnel          one TCP connection carried over a WebSocket, at either end
    Multiplexer     many connections carried over one pipe, at either end
    Bedrock token   the presign, and the guest's own credentials
    Tar format      headers, and a parser that is fed bytes

The gateway, which runs outside a local sandbox or a container, and inside a VM
    Gateway rules   how hosts are spelled, which a rule allows, and which addresses are public
    Gateway wire    HTTP/1 messages, parsed strictly and written afresh; TLS; splicing two sockets
    Gateway         a proxy to the allowed hosts, and a relay that puts each secret into requests to its origin

The way through S3, for bodies that would wait on the platform's proxy
    Bulk pieces     pieces of a large body, fetched from S3 or stored there by the client's presigned URLs
    Held pieces     a reply that outruns the proxy, whose pieces wait here for the client to claim them

The daemon
    Bodies          JSON, queries and gzip, each within bounds
    Requests        one HTTP exchange: query, body, reply
    Spool           a command's output, in memory and then on disk
    Processes       finding and stopping all that a command started
    Reactor         the thread that reads pipes, reaps children and keeps time
    Accounts        users, groups and a child's environment
    Default user    whom a request that names no user is for, and the record of an image's USER
    Privileges      powering the guest off, and the capabilities that commands go without
    Launches        a start request, checked and resolved into a child that can be spawned
    Execs           a command from start to ack, and the table of them
    Exec output     JSON, SSE and raw-frame views of a spool
    Lifecycle       bootstrap, the hook log, hook handlers, identity repair
    Held secrets    the gateway inside a VM, for keys that only root can read
    Files           reading, describing and atomically writing single files
    Trees           walking and packing; extraction confined by a dir_fd walk
    Entries         what is at a path of a workspace, and which of its folders have changed
    Plans           writing a workspace, each path only if it is as the client expects
    Manifests       the same against a record in the workspace, for clients without `expect`
    Sync            a sync's body, and one sync at a time for each sender
    Uploads         bodies that arrive in retryable pieces
    Terminal        a shell on a PTY
    User workers    a process of its own for each file request that names a user
    VM handlers     the daemon's state, and the routes for hooks, health, tunnels, terminals and keys
    Exec handlers   the routes for commands
    File handlers   the routes for files, trees, pieces and syncs
    Routes          the one table behind dispatch, auth and the schema
    Server          socketserver glue, and the daemon's start and stop
    Bridge          in a container, the way from an engine's `exec -i` to the daemon, and back to the gateway
    Local gateway   the process that runs a local sandbox's gateway, outside it

The local supervisor, which runs on the host and puts the daemon in a sandbox
    Sandbox plan    what microvm.py asks for
    System calls    Linux's numbers, and calls that Python lacks
    Borrowed files  showing a host folder read-only, without its sockets and pipes
    Sandbox root    a file system in memory, with the host's programs read-only
    Call filter     the system calls that nothing in a sandbox may make
    Confinement     namespaces, ids and capabilities; becoming PID 1
    Supervisor      start, suspend, resume and terminate, and the control socket

The program
    Main            the command line

The daemon's threads: the main one waits for a stop signal, one accepts, one is the reactor, and each
connection has its own. An exception that none of them expects is logged with its traceback. The
process is snapshotted once and restored many times, so every random value comes from os.urandom at
the moment of use.
"""

from __future__ import annotations

import gc

if __name__ == "__main__":
    gc.disable()  # until "Main": loading makes many objects and no garbage

import bisect
import codecs
import collections
import contextlib
import errno
import functools
import io
import itertools
import json
import marshal
import math
import os
import re
import selectors
import signal
import socket
import stat
import struct
import subprocess
import sys
import threading
import time
import types
import zlib
from _operator import _compare_digest as compare_digest  # which hmac has too, at the cost of loading OpenSSL
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus
from socketserver import StreamRequestHandler, ThreadingTCPServer

TYPE_CHECKING = False
if TYPE_CHECKING:  # at run time, "Lazy imports" stands in for these
    import base64
    import hashlib
    import hmac
    import shutil
    from typing import Any, ClassVar, NamedTuple, Optional, Protocol, TypedDict
    from urllib import parse as urls


# ── Lazy imports ────────────────────────────────────────────────────────────────────────────────
# A local sandbox starts this file anew, so its imports are part of every launch.

_LAZY_MODULES = {"base64": "base64", "hashlib": "hashlib", "hmac": "hmac", "shutil": "shutil", "urls": "urllib.parse"}


def _load_lazy_module(alias: str) -> Any:
    import importlib

    globals()[alias] = module = importlib.import_module(_LAZY_MODULES[alias])
    return module


def load_lazy_modules() -> None:
    """Import them all, while that can be done: descriptors may run out, and a command may remove the library."""
    for alias in _LAZY_MODULES:
        _load_lazy_module(alias)


class _LazyModule:
    """A global name that turns into its module when it is first used."""

    def __init__(self, alias: str) -> None:
        self._alias = alias

    def __getattr__(self, attribute: str) -> Any:
        return getattr(_load_lazy_module(self._alias), attribute)


globals().update({alias: _LazyModule(alias) for alias in _LAZY_MODULES})

if not TYPE_CHECKING:

    class _AnyType:
        """What a name of `typing` is where only a type checker has a use for it."""

        def __class_getitem__(cls, _):
            return cls

    class _NamedTupleMaker(type):
        """Makes a named tuple of a class's annotations, defaults and methods."""

        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = body["__annotations__"]
            defaults = [body.pop(field) for field in fields if field in body]
            return type(name, (collections.namedtuple(name, fields, defaults=defaults),), {**body, "__slots__": ()})

    Any = Optional = Protocol = _AnyType
    NamedTuple = _NamedTupleMaker("NamedTuple", (), {})
    TypedDict = dict


def unquote(text: str, encoding: str = "utf-8", errors: str = "replace") -> str:
    """Text with its percent escapes decoded. Most has none, and needs no import."""
    return urls.unquote(text, encoding, errors) if "%" in text else text


# ── Settings ────────────────────────────────────────────────────────────────────────────────────

VERSION = "0.1.0"
PROTOCOL_VERSION = "2"
FEATURES = (
    "run,gzip,gzip-members,acks,login,stdin-offset,pieces,offset,owner,fs,pack,sync,expect,pty,half-close,bedrock"
    ",input,ends,secrets,file-user,max-bytes,bulk-down,bulk-up"
)
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CHUNK = 256 * KIB
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
LOG_LEVELS = {"trace": 0, "debug": 0, "info": 1, "warn": 2, "error": 3, "off": 4}
BOOLEANS: dict[str, bool] = dict.fromkeys(("1", "true", "yes", "on"), True)
BOOLEANS |= dict.fromkeys(("0", "false", "no", "off"), False)

Json = dict[str, Any]


class Limits:
    """Every bound that /v1/schema states. AGENTD_<NAME> replaces one; an unparseable value does not."""

    max_body_bytes = 512 * MIB  # one request, on the wire and after gunzip
    max_json_bytes = 4 * MIB
    max_json_depth = 32
    max_json_values = 250_000
    max_header_bytes = 32 * KIB
    max_hook_bytes = 32 * KIB
    max_drain_bytes = 64 * KIB  # of a refused body, to keep its connection
    max_connections = 256
    max_running_execs = 256
    max_unacked_execs = 2048
    max_unacked_memory_bytes = 20 * MIB
    max_acked_execs = 1024
    max_acked_bytes = 64 * MIB
    max_output_bytes = 8 * MIB  # per stream, in a JSON answer
    max_spool_bytes = GIB  # per command
    max_stdin_write_bytes = MIB
    max_tar_members = 100_000
    max_tar_bytes = 8 * GIB
    max_manifest_bytes = 32 * MIB
    max_open_uploads = 64
    stream_buffer_bytes = MIB  # replay kept after an ack
    reconnect_window_bytes = 32 * MIB  # sent already, and kept in memory; shared by the commands that need it
    disk_reserve_bytes = 256 * MIB
    header_timeout_secs = 10.0
    hook_body_timeout_secs = 5.0
    idle_timeout_secs = 75.0  # between requests, or between two bytes of a body
    send_timeout_secs = 600.0
    stream_send_timeout_secs = 3600.0  # a person may be paging through it; TCP itself finds a dead peer sooner
    reader_grace_secs = 10.0
    reader_blocking_stdin_secs = 300.0
    upload_ttl_secs = 120.0
    sse_keepalive_secs = 15.0
    stdin_write_timeout_secs = 5.0
    exec_ttl_secs = 900.0
    output_linger_secs = 5.0
    kill_grace_secs = 10.0
    hook_handler_timeout_secs = 20.0
    poweroff_grace_secs = 5.0  # for the result of the last command to be fetched


class Settings(Limits):
    """The limits, and how this process is set up."""

    port = 9000
    bind = "127.0.0.1"
    listen_fd = 0  # an inherited listening socket to serve instead of the port
    lifetime_secs = 0.0  # exit at this age; 0 for never
    instance = ""  # what sync calls this daemon's files, if they outlive it
    users_fd = 0  # an inherited socket on which a local sandbox's supervisor gives out user namespaces
    command_processes = 0  # a child's soft limit on processes, if it is to be lower than the daemon's
    command_oom_score = 0  # a child's oom_score_adj, if it is to be higher
    log = "info"
    token_file = ""
    features = FEATURES  # the additions that responses list; a client uses no others
    spool_dir = ""
    repair_identity = False
    poweroff_by_exit = False  # whether its exit as PID 1 is what ends the sandbox, as in a container

    def load(self, environ: Mapping[str, str]) -> None:
        """Take the AGENTD_* variables. One that is unparseable or out of range keeps its default."""
        self.repair_identity = os.getpid() == 1
        for name in (*vars(Limits), *vars(Settings)):
            text = environ.get("AGENTD_" + name.upper())
            if text is None or name.startswith("_") or name == "load":
                continue
            kind = type(getattr(self, name))
            with contextlib.suppress(ValueError, KeyError):
                value = BOOLEANS[text.strip().lower()] if kind is bool else kind(text)
                highest = 65535 if name == "port" else 2**63
                if isinstance(value, str) or 0 <= value <= highest:
                    setattr(self, name, value)
        self.hook_handler_timeout_secs = min(max(self.hook_handler_timeout_secs, 1), 55)
        self.sse_keepalive_secs = max(self.sse_keepalive_secs, 0.05)


SETTINGS = Settings()


def current_limits() -> Json:
    """Each of the `Limits` by name, as it is set."""
    return {name: getattr(SETTINGS, name) for name in vars(Limits) if not name.startswith("_")}


# ── Refusals ────────────────────────────────────────────────────────────────────────────────────


class Refusal(Exception):
    """An error reply: the HTTP status, a stable slug, and a sentence for people.

    `extra` goes into its body, but for two that become headers: `errno`, the number of the system's error, and
    `reason`, a name for a cause that neither the slug nor that number tells.
    """

    def __init__(self, status: int, slug: str, detail: str = "", **extra: Any) -> None:
        super().__init__(detail)
        self.status = status
        self.slug = slug
        self.detail = detail
        self.extra = extra

    def copy(self) -> Refusal:
        """The same refusal without its traceback, which would keep a request's frames and bytes alive."""
        return Refusal(self.status, self.slug, self.detail, **self.extra)


def malformed(detail: str) -> Refusal:
    """The 400 for a request that is wrong in itself."""
    return Refusal(400, "malformed_request", detail)


OS_REFUSALS = {
    errno.ENOENT: (404, "not_found"),
    **dict.fromkeys((errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL), (400, "bad_path")),
    **dict.fromkeys((errno.EEXIST, errno.ENOTEMPTY), (409, "exists")),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE, errno.EAGAIN), (429, "busy")),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), (507, "disk_full")),
}


def refusal_for(error: Exception) -> Refusal:
    """The reply for any exception. One that is neither a Refusal nor an OSError is a bug, and is logged."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, OSError):
        status, slug = OS_REFUSALS.get(error.errno or 0, (500, "io_error"))
        detail = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return Refusal(status, slug, detail, errno=error.errno)
    log_bug("unexpected failure", error)
    return Refusal(500, "internal", f"the daemon failed with {type(error).__name__}")


def log(level: str, message: str, **fields: Any) -> None:
    """Write one line of JSON to stderr, unless AGENTD_LOG is above this level."""
    if LOG_LEVELS[level] >= LOG_LEVELS.get(SETTINGS.log.lower(), 1):
        with contextlib.suppress(OSError):
            os.write(2, json.dumps({"level": level, "message": message, **fields}).encode() + b"\n")


def log_bug(message: str, error: BaseException, **fields: object) -> None:
    """Log an exception that nothing expected, with its traceback."""
    try:
        import traceback  # only now, because it is slow to import

        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    except (ImportError, OSError):  # no descriptor is free, or a command removed the library
        text = str(error)
    log("error", message, **fields, error=type(error).__name__, traceback=text)


# ── Basics ──────────────────────────────────────────────────────────────────────────────────────

FRAME = struct.Struct("!BI")  # a kind and a length, before each record of a spool, a raw stream, a reply or a worker
LightSelector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # which takes no descriptor of its own


def whole_number(text: str) -> int | None:
    """The number that up to 19 ASCII digits spell, or None for any other text."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None


def in_thread(work: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start a thread that does not keep the process alive. Whatever it raises is logged."""

    def run() -> None:
        try:
            work(*arguments)
        except BaseException as error:
            log_bug("a thread failed", error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


class Clock:
    """Seconds spent awake. Every system clock jumps across a suspend, and hooks can be forged.

    The reactor reads this at least once a TICK, so a much longer step was time spent frozen.
    """

    TICK = 0.2

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.last = time.monotonic()
        self.awake = 0.0

    def now(self) -> float:
        """The seconds spent awake so far. `awake` is the same as of the last call, without the lock."""
        with self.lock:
            previous = self.last
            self.last = time.monotonic()
            step = self.last - previous
            self.awake += step if step < 3 * self.TICK else self.TICK
            return self.awake


CLOCK = Clock()


@functools.cache
def c_library() -> Any:
    """The C library, through ctypes, with errno kept. Raises ImportError on a Python without ctypes."""
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def check_libc(result: int) -> None:
    """Raise the OSError of a call to `c_library` that did not return 0."""
    import ctypes

    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def free_bytes(where: str | int) -> int:
    """The room that an ordinary user has on the disk of this path or descriptor."""
    usage = os.statvfs(where)
    return usage.f_bavail * usage.f_frsize


def require_room(where: str | int, size: int = 0) -> None:
    """Refuse with 507 if writing `size` more bytes there would reach into the disk reserve."""
    if SETTINGS.disk_reserve_bytes and (free := free_bytes(where)) - size < SETTINGS.disk_reserve_bytes:
        if os.statvfs(where).f_flag & os.ST_RDONLY:
            raise Refusal(500, "io_error", os.strerror(errno.EROFS), errno=errno.EROFS)
        detail = f"the disk has {free} bytes free and keeps {SETTINGS.disk_reserve_bytes} in reserve"
        raise Refusal(507, "disk_full", detail + (f"; {size} more do not fit" if size else ""))


def write_all(fd: int, data: bytes | bytearray | memoryview) -> None:
    """Write every byte to a blocking descriptor, however many calls that takes."""
    while (written := os.write(fd, data)) < len(data):
        data = memoryview(data)[written:]


def wait_for(fd: int | socket.socket, event: int, timeout: float) -> bool:
    """Whether a descriptor becomes ready for a `selectors` event within `timeout` seconds."""
    with LightSelector() as selector:
        selector.register(fd, event)
        return bool(selector.select(timeout))


@contextlib.contextmanager
def opened(path: str, flags: int, folder: int | None = None) -> Iterator[int]:
    """A descriptor that is closed when the block ends. A relative path starts from `folder`."""
    fd = os.open(path, flags, dir_fd=folder)
    try:
        yield fd
    finally:
        os.close(fd)


def let_the_reply_arrive(connection: socket.socket) -> None:
    """Stop writing, and read on for a moment: a close with bytes unread sends a reset, which can overtake the reply."""
    connection.shutdown(socket.SHUT_WR)
    deadline = time.monotonic() + 2
    while (left := deadline - time.monotonic()) > 0 and wait_for(connection, selectors.EVENT_READ, left):
        if not connection.recv(64 * KIB):
            break


# ── WebSocket ───────────────────────────────────────────────────────────────────────────────────

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
MAX_MESSAGE = MIB


class Closed(Exception):
    """A WebSocket's end. 1005 is a close with no code and 1006 a dropped connection (RFC 6455, 7.4.1)."""

    def __init__(self, code: int, reason: str = "") -> None:
        super().__init__(f"{code} {reason}".strip())
        self.code = code
        self.reason = reason


def accept_key(key: str) -> str:
    """The Sec-WebSocket-Accept that answers a Sec-WebSocket-Key."""
    digest = hashlib.sha1((key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode(), usedforsecurity=False)
    return base64.b64encode(digest.digest()).decode()


def xor(data: bytes, pad: bytes) -> bytes:
    """`data` XORed with the start of `pad`, which must be at least as long."""
    size = len(data)
    return (int.from_bytes(data, "little") ^ int.from_bytes(pad[:size], "little")).to_bytes(size, "little")


def make_frame(opcode: int, payload: bytes, masked: bool) -> bytes:
    """One final frame. A client's must be masked, and a server's must not."""
    size = len(payload)
    mask_bit = 0x80 if masked else 0
    if size < 126:
        head = struct.pack("!BB", 0x80 | opcode, mask_bit | size)
    elif size < 1 << 16:
        head = struct.pack("!BBH", 0x80 | opcode, mask_bit | 126, size)
    else:
        head = struct.pack("!BBQ", 0x80 | opcode, mask_bit | 127, size)
    if not masked:
        return head + payload
    mask = os.urandom(4)
    return head + mask + xor(payload, mask * (size // 4 + 1))


def take_frame(buffer: bytearray, masked: bool) -> tuple[bool, int, bytes] | None:
    """Pop one frame as (final, opcode, payload). None means that more bytes are needed."""
    if len(buffer) < 2:
        return None
    final = bool(buffer[0] & 0x80)
    opcode = buffer[0] & 0x7F
    size = buffer[1] & 0x7F
    known = opcode in (CONTINUATION, TEXT, BINARY) or (opcode in (CLOSE, PING, PONG) and final and size < 126)
    if not known or bool(buffer[1] & 0x80) != masked:
        raise Closed(1002, "malformed frame")
    after_size = {126: 4, 127: 10}.get(size, 2)
    start = after_size
    if masked:
        start += 4
    if len(buffer) < start:
        return None
    if after_size > 2:
        size = int.from_bytes(buffer[2:after_size], "big")
    if size > MAX_MESSAGE:
        raise Closed(1009, "message too large")
    if len(buffer) < start + size:
        return None
    mask = bytes(buffer[after_size:start])
    payload = bytes(buffer[start : start + size])
    del buffer[: start + size]
    if masked:
        payload = xor(payload, mask * (size // 4 + 1))
    return final, opcode, payload


class WebSocket:
    """Messages over a byte stream that is past its upgrade. One thread receives; any may send."""

    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object], client: bool) -> None:
        self.read = read
        self.write = write
        self.client = client
        self.buffer = bytearray()
        self.partial = (CONTINUATION, bytearray())  # the message so far, which outlasts a read that is interrupted
        self.sending = threading.Lock()
        self.closed = False

    def send(self, payload: bytes, opcode: int = BINARY) -> None:
        """Send one message. Raises Closed if the stream fails, or a close was sent before."""
        with self.sending:
            if self.closed:
                raise Closed(1006, "already closed")
            self.closed = opcode == CLOSE
            try:
                self.write(make_frame(opcode, payload, self.client))
            except OSError as error:
                raise Closed(1006, str(error)) from error

    def close(self, code: int = 1000, reason: str = "") -> None:
        """Send a close frame, if that is still possible. The stream itself stays open."""
        brief = reason.encode(errors="replace")[:123].decode(errors="ignore").encode()
        with contextlib.suppress(Closed):
            self.send(b"" if code in (1005, 1006) else code.to_bytes(2, "big") + brief, CLOSE)

    def receive(self) -> tuple[int, bytes]:
        """The next (opcode, payload). Raises Closed at the end; the caller then answers with close()."""
        while True:
            kind, message = self.partial
            final, opcode, payload = self._frame()
            if opcode == CLOSE:
                code = int.from_bytes(payload[:2], "big") if payload else 1005
                raise Closed(code if 1000 <= code < 5000 else 1002, payload[2:].decode(errors="replace"))
            if opcode == PING:
                with contextlib.suppress(Closed):
                    self.send(payload, PONG)
            elif opcode != PONG:
                if (opcode == CONTINUATION) == (kind == CONTINUATION):
                    raise Closed(1002, "fragment out of order")
                kind = kind or opcode
                message += payload
                if len(message) > MAX_MESSAGE:
                    raise Closed(1009, "message too large")
                self.partial = (CONTINUATION, bytearray()) if final else (kind, message)
                if final:
                    return kind, bytes(message)

    def _frame(self) -> tuple[bool, int, bytes]:
        while (frame := take_frame(self.buffer, not self.client)) is None:
            try:
                data = self.read(64 * KIB)
            except OSError as error:
                raise Closed(1006, str(error)) from error
            if not data:
                raise Closed(1006, "the connection dropped")
            self.buffer += data
        return frame


# ── Noise ───────────────────────────────────────────────────────────────────────────────────────
# Python's integers take time that depends on their value, so none of this is constant-time.

NOISE_PROTOCOL = b"Noise_KK_25519_ChaChaPoly_BLAKE2s"
BASE_POINT = (9).to_bytes(32, "little")
QUARTER_ROUNDS = [(0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)]
QUARTER_ROUNDS += [(0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)]


def x25519(secret: bytes, point: bytes = BASE_POINT) -> bytes:
    """RFC 7748, section 5."""
    prime = 2**255 - 19
    scalar = int.from_bytes(secret, "little") & (2**254 - 8) | 2**254
    u = int.from_bytes(point, "little") & (2**255 - 1)
    x2, z2, x3, z3 = 1, 0, u, 1
    for position in range(254, -1, -1):
        if swap := scalar >> position & 1:
            x2, z2, x3, z3 = x3, z3, x2, z2
        aa, bb = (x2 + z2) ** 2 % prime, (x2 - z2) ** 2 % prime
        da, cb = (x3 - z3) * (x2 + z2) % prime, (x3 + z3) * (x2 - z2) % prime
        x2, z2 = aa * bb % prime, (aa - bb) * (aa + 121665 * (aa - bb)) % prime
        x3, z3 = (da + cb) ** 2 % prime, u * (da - cb) ** 2 % prime
        if swap:
            x2, z2, x3, z3 = x3, z3, x2, z2
    return (x2 * pow(z2, prime - 2, prime) % prime).to_bytes(32, "little")


def chacha20(key: bytes, nonce: bytes, blocks: int) -> bytes:
    """The RFC 8439 key stream from block 0.

    Each of the 16 state words is one integer with a 64-bit lane per block, so a single Python
    operation advances every block. The lane's spare upper half takes carries and shifted-out bits.
    """
    ones = int.from_bytes(b"\1\0\0\0\0\0\0\0" * blocks, "little")
    low = ones * 0xFFFFFFFF
    start = [word * ones for word in struct.unpack("<16I", b"expand 32-byte k" + key + bytes(4) + nonce)]
    start[12] = int.from_bytes(struct.pack(f"<{blocks}Q", *range(blocks)), "little")
    state = list(start)
    for i, j, k, m in QUARTER_ROUNDS * 10:
        a, b, c, d = state[i], state[j], state[k], state[m]
        for first, second in ((16, 12), (8, 7)):
            a = (a + b) & low
            d ^= a
            d = (d << first | d >> 32 - first) & low
            c = (c + d) & low
            b ^= c
            b = (b << second | b >> 32 - second) & low
        state[i], state[j], state[k], state[m] = a, b, c, d
    stream = array("Q", bytes(64 * blocks))
    for n in range(0, 16, 2):
        pair = (state[n] + start[n]) & low | ((state[n + 1] + start[n + 1]) & low) << 32
        stream[n // 2 :: 8] = array("Q", pair.to_bytes(8 * blocks, "little"))
    return stream.tobytes()


def poly1305(key: bytes, associated: bytes, ciphertext: bytes) -> bytes:
    """The AEAD's tag (RFC 8439, section 2.8)."""
    prime, top, total = 2**130 - 5, 2**128, 0
    r = int.from_bytes(key[:16], "little") & 0x0FFFFFFC0FFFFFFC0FFFFFFC0FFFFFFF
    padded = b"".join(part + bytes(-len(part) % 16) for part in (associated, ciphertext))
    number = int.from_bytes
    for (block,) in struct.iter_unpack("16s", padded + struct.pack("<QQ", len(associated), len(ciphertext))):
        total = (total + number(block, "little") + top) * r % prime
    return ((total + number(key[16:32], "little")) % top).to_bytes(16, "little")


def seal(key: bytes, nonce: bytes, associated: bytes, plaintext: bytes) -> bytes:
    """ChaCha20-Poly1305: the ciphertext, and then its 16-byte tag."""
    stream = chacha20(key, nonce, 1 + -(-len(plaintext) // 64))
    ciphertext = xor(plaintext, stream[64:])
    return ciphertext + poly1305(stream[:32], associated, ciphertext)


def unseal(key: bytes, nonce: bytes, associated: bytes, sealed: bytes) -> bytes:
    """The plaintext of what `seal` made. Raises Closed with 4403 if the tag is wrong."""
    ciphertext, tag = sealed[:-16], sealed[-16:]
    stream = chacha20(key, nonce, 1 + -(-len(ciphertext) // 64))
    if not compare_digest(tag, poly1305(stream[:32], associated, ciphertext)):
        raise Closed(4403, "a message did not verify against the pinned keys")
    return xor(ciphertext, stream[64:])


class Cipher:
    """One direction's key and message counter."""

    def __init__(self, key: bytes) -> None:
        self.key = key
        self.nonces = (struct.pack("<4xQ", count) for count in itertools.count())

    def seal(self, plaintext: bytes, associated: bytes = b"") -> bytes:
        """Encrypt the next message."""
        return seal(self.key, next(self.nonces), associated, plaintext)

    def unseal(self, sealed: bytes, associated: bytes = b"") -> bytes:
        """Decrypt the next message. Raises Closed if it was altered, or is out of order."""
        return unseal(self.key, next(self.nonces), associated, sealed)


class Handshake:
    """Noise KK, `-> e, es, ss` then `<- e, ee, se`: each side knows the other's static key beforehand."""

    def __init__(self, initiator: bool, secret: bytes, peer: bytes, prologue: bytes) -> None:
        self.initiator = initiator
        self.secrets = {"s": secret}
        self.publics = {"s": peer}
        self.hash = self.chain = hashlib.blake2s(NOISE_PROTOCOL).digest()
        self.steps = iter((("es", "ss"), ("ee", "se")))
        own = x25519(secret)
        for known in (prologue, *((own, peer) if initiator else (peer, own))):
            self._absorb(known)

    def write(self, payload: bytes) -> bytes:
        """This side's one message, with `payload` sealed in it."""
        self.secrets["e"] = os.urandom(32)
        public = x25519(self.secrets["e"])
        sealed = self._agree(public).seal(payload, self.hash)
        self._absorb(sealed)
        return public + sealed

    def read(self, message: bytes) -> bytes:
        """The payload of the other side's message. Raises Closed unless both sides have the expected keys."""
        self.publics["e"], sealed = message[:32], message[32:]
        payload = self._agree(message[:32]).unseal(sealed, self.hash)
        self._absorb(sealed)
        return payload

    def split(self) -> tuple[Cipher, Cipher]:
        """The (sending, receiving) ciphers."""
        first, second = map(Cipher, self._derive(b""))
        return (first, second) if self.initiator else (second, first)

    def _absorb(self, data: bytes) -> None:
        self.hash = hashlib.blake2s(self.hash + data).digest()

    def _derive(self, material: bytes) -> tuple[bytes, bytes]:
        key = hmac.digest(self.chain, material, "blake2s")
        first = hmac.digest(key, b"\1", "blake2s")
        return first, hmac.digest(key, first + b"\2", "blake2s")

    def _agree(self, ephemeral: bytes) -> Cipher:
        self._absorb(ephemeral)
        for token in next(self.steps):
            ours, theirs = (token[0], token[1]) if self.initiator else (token[1], token[0])
            self.chain, key = self._derive(x25519(self.secrets[ours], self.publics[theirs]))
        return Cipher(key)  # pyright: ignore[reportPossiblyUnboundVariable]  # no step is empty


# ── Tunnel ──────────────────────────────────────────────────────────────────────────────────────

TUNNEL_READY = b"microvms-tunnel-ready"


class Tunnel:
    """A byte stream over a WebSocket, plain until `verify` succeeds.

    An empty message marks the end of one direction. A verified tunnel sends it so that a cut can be
    told from an end; with `half_close` the other direction then stays open.
    """

    def __init__(self, socket: WebSocket, half_close: bool) -> None:
        self.socket = socket
        self.half_close = half_close
        self.marks_end = half_close
        self.ciphers: tuple[Cipher, Cipher] | None = None
        self.sent_end = False
        self.got_end = False

    def verify(self, secret: bytes, peer: bytes, port: int) -> None:
        """Prove both ends' keys for this port, and encrypt all that follows. Raises Closed if that fails."""
        parts = (b"microvms-tunnel", NOISE_PROTOCOL, PROTOCOL_VERSION.encode(), b"/v1/tcp", port.to_bytes(2, "big"))
        handshake = Handshake(self.socket.client, secret, peer, b"\0".join(parts))
        if self.socket.client:
            self.socket.send(handshake.write(b"\1"))
        offer = handshake.read(self.socket.receive()[1])
        if not self.socket.client:
            self.socket.send(handshake.write(b"\1"))
        self.ciphers = handshake.split()
        self.marks_end |= bool(offer and offer[0] & 1)
        if self.socket.client:
            self.send(TUNNEL_READY)
        elif self.receive() != TUNNEL_READY:
            raise Closed(4403, "the confirmation is wrong")

    def send(self, data: bytes) -> None:
        """Send bytes, in as many messages as they need. Sending none marks the end."""
        step = 32 * KIB if self.ciphers else 64 * KIB
        for start in range(0, len(data) or 1, step):
            piece = data[start : start + step]
            self.socket.send(self.ciphers[0].seal(piece) if self.ciphers else piece)

    def receive(self) -> bytes:
        """The next bytes, or none at the marked end."""
        while True:
            opcode, data = self.socket.receive()
            if self.ciphers:
                if opcode != BINARY or len(data) > 65535:
                    raise Closed(4403, "not a Noise message")
                data = self.ciphers[1].unseal(data)
            if data or self.marks_end:
                self.got_end |= not data
                return data

    def bridge(self, local: socket.socket) -> Closed:
        """Relay both ways until the tunnel ends, close `local`, and say how it ended."""
        ends: list[Closed] = []
        with local:
            inward = in_thread(lambda: ends.append(self._inward(local)))
            self._outward(local)
            while inward.is_alive() and not self.socket.closed:
                inward.join(1)
            inward.join(60)  # for the peer's own close frame
        return ends[0] if ends else Closed(1006, "the peer did not answer the close")

    def _outward(self, local: socket.socket) -> None:
        try:
            while not self.socket.closed:
                if wait_for(local, selectors.EVENT_READ, 1):
                    if not (data := local.recv(64 * KIB)):
                        break
                    self.send(data)
            if self.marks_end:
                self.send(b"")
            self.sent_end = True
            if self.got_end or not self.half_close:
                self.socket.close()
        except Closed:
            pass
        except OSError as error:
            self.socket.close(4500, f"reading the connection failed: {error.strerror}")

    def _inward(self, local: socket.socket) -> Closed:
        try:
            while True:
                if data := self.receive():
                    local.sendall(data)
                    continue
                local.shutdown(socket.SHUT_WR)
                if self.sent_end or not self.half_close:
                    self.socket.close()
        except Closed as closed:
            end = closed
        except OSError:
            end = Closed(1000, "the connection stopped accepting writes")
        cut = self.marks_end and not self.got_end and (self.half_close or not self.sent_end)
        self.socket.close(1000 if end.code == 1005 else end.code, end.reason)
        with contextlib.suppress(OSError):
            if cut:  # a reset tells the local program that it did not get everything
                no_linger = struct.pack("HH" if os.name == "nt" else "ii", 1, 0)
                local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            local.shutdown(socket.SHUT_RD)
        return end


# ── Multiplexer ─────────────────────────────────────────────────────────────────────────────────
# Each end sends MUX_GREETING, and then frames: a kind (1 byte), a stream (8), a length (4) and that many bytes.
# Either end may open a stream, the host with odd numbers and the guest with even ones. A stream's two directions
# end separately, as TCP's do. A sender may be only MUX_WINDOW bytes ahead of what the far socket has taken, so the
# pipe is always read, and one stalled connection holds up no other.

MUX_GREETING = b"agentd streams 1\n"
MUX_WINDOW = MIB
MAX_MUX_STREAMS = 400  # each has a descriptor and two threads
MUX_HEAD = struct.Struct(">BQI")
MUX_OPEN = 1  # the payload names a service
MUX_DATA = 2
MUX_CREDIT = 3  # the payload counts bytes that the socket has taken
MUX_END = 4  # no more data will follow
MUX_STOP = 5  # no more data is wanted
_MUX_PAYLOAD_SIZES = {
    MUX_OPEN: range(1, 256),
    MUX_DATA: range(1, CHUNK + 1),
    MUX_CREDIT: range(4, 5),
    MUX_END: range(1),
    MUX_STOP: range(1),
}


def mux_frame(kind: int, number: int, payload: bytes = b"") -> bytes:
    """One frame of a stream."""
    return MUX_HEAD.pack(kind, number, len(payload)) + payload


def take_mux_frame(buffer: bytearray) -> tuple[int, int, bytearray] | None:
    """Pop one frame as (kind, stream, payload); None means feed more bytes. A bad head raises ValueError at once."""
    if len(buffer) < MUX_HEAD.size:
        return None
    kind, number, size = MUX_HEAD.unpack_from(buffer)
    if size not in _MUX_PAYLOAD_SIZES.get(kind, ()):
        raise ValueError(f"no frame is of kind {kind} with {size} bytes")
    end = MUX_HEAD.size + size
    if len(buffer) < end:
        return None
    payload = buffer[MUX_HEAD.size : end]
    del buffer[:end]
    return kind, number, payload


class _MuxStream:
    """One connection's share of the pipe."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._has_arrivals = threading.Condition(self._lock)
        self._has_credit = threading.Condition(self._lock)
        self._arrived = bytearray()
        self._our_credit = MUX_WINDOW
        self._their_credit = MUX_WINDOW
        self._is_ended = False
        self._is_stopped = False
        self._sock: socket.socket | None = None

    def receive(self, kind: int, payload: bytes | bytearray = b"") -> None:
        """Take a frame from the far end, without waiting. Raises ValueError if that end has broken the rules."""
        with self._lock:
            if kind == MUX_DATA:
                self._their_credit -= len(payload)
                if self._their_credit < 0 or self._is_ended:
                    raise ValueError("a stream sent more than it may")
                self._arrived += payload
                self._has_arrivals.notify()
            elif kind == MUX_END:
                self._is_ended = True
                self._has_arrivals.notify()
            elif kind == MUX_CREDIT:
                self._our_credit += int.from_bytes(payload, "big")
                if self._our_credit > MUX_WINDOW:
                    raise ValueError("a stream was given credit for more than it sent")
                self._has_credit.notify()
            elif kind == MUX_STOP:
                self._is_stopped = True
                self._has_credit.notify()
                if self._sock:
                    with contextlib.suppress(OSError):
                        self._sock.shutdown(socket.SHUT_RD)  # which wakes its reader

    def relay(self, sock: socket.socket) -> None:
        """Carry a blocking socket's bytes both ways, until both have ended."""
        self._sock = sock
        try:
            incoming = in_thread(self._pass_in, sock)
            self._pass_out(sock)
            incoming.join()
        finally:
            with self._lock:
                self._sock = None

    def _pass_out(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while (room := self._wait_for_credit()) and (data := sock.recv(min(room, CHUNK))):
                with self._lock:
                    self._our_credit -= len(data)
                self._send(MUX_DATA, data)
        self._send(MUX_END)

    def _wait_for_credit(self) -> int:
        with self._lock:
            self._has_credit.wait_for(lambda: self._our_credit or self._is_stopped)
            return 0 if self._is_stopped else self._our_credit

    def _pass_in(self, sock: socket.socket) -> None:
        taken = 0
        try:
            while data := self._wait_for_arrivals():
                sock.sendall(data)
                taken += len(data)
                if taken >= MUX_WINDOW // 4:
                    with self._lock:
                        self._their_credit += taken
                    self._send(MUX_CREDIT, taken.to_bytes(4, "big"))
                    taken = 0
            sock.shutdown(socket.SHUT_WR)
        except OSError:
            self._send(MUX_STOP)

    def _wait_for_arrivals(self) -> bytearray:
        with self._lock:
            self._has_arrivals.wait_for(lambda: self._arrived or self._is_ended)
            data = self._arrived
            self._arrived = bytearray()
        return data


class Multiplexer:
    """One end of the pipe, given as two blocking descriptors that stay the caller's. It does not trust the other.

    `services` dials whatever the other end may ask for, by name. A stream to anything else is closed at once.
    """

    def __init__(
        self, reader: int, writer: int, services: Mapping[bytes, Callable[[], socket.socket]], *, is_host: bool
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._services = services
        self._parity = 1 if is_host else 0
        self._numbers = itertools.count(self._parity, 2)
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._streams: dict[int, _MuxStream] = {}
        self._is_over = False
        self._write(MUX_GREETING)

    def carry(self, sock: socket.socket, service: bytes) -> None:
        """Join a blocking socket to one of the other end's services, and close it when that is over."""
        with sock:
            with self._lock:
                number = next(self._numbers)
            if stream := self._add(number):
                self._send(number, MUX_OPEN, service)
                self._relay(number, stream, lambda: sock)

    def serve(self) -> None:
        """Read the pipe to its end, and then end every stream. Raises ValueError if the other end breaks the rules."""
        try:
            self._check_greeting()
            buffer = bytearray()
            while data := os.read(self._reader, CHUNK):
                buffer += data
                while frame := take_mux_frame(buffer):
                    self._dispatch(*frame)
        finally:
            with self._lock:
                self._is_over = True
                streams = list(self._streams.values())
            for stream in streams:
                stream.receive(MUX_END)
                stream.receive(MUX_STOP)

    def stop_writing(self) -> None:
        """Leave the descriptors alone from now on, so that they can be closed. It waits for a write under way."""
        with self._writing:
            self._is_over = True

    def _check_greeting(self) -> None:
        said = b""
        while said != MUX_GREETING and (more := os.read(self._reader, len(MUX_GREETING) - len(said))):
            said += more
            if not MUX_GREETING.startswith(said):
                raise ValueError(f"the other end began with {said!r}")

    def _dispatch(self, kind: int, number: int, payload: bytearray) -> None:
        stream = self._streams.get(number)
        if kind == MUX_OPEN:
            if stream or number % 2 == self._parity:
                raise ValueError(f"the other end may not open stream {number}")
            self._accept(number, bytes(payload))
        elif stream:  # otherwise the frame crossed with its stream's end
            stream.receive(kind, payload)

    def _accept(self, number: int, service: bytes) -> None:
        dial = self._services.get(service)
        if dial and (stream := self._add(number)):
            with contextlib.suppress(RuntimeError):  # there is no thread to be had
                in_thread(self._relay, number, stream, dial)
                return
        self._refuse(number)

    def _add(self, number: int) -> _MuxStream | None:
        with self._lock:
            if self._is_over or len(self._streams) >= MAX_MUX_STREAMS:
                return None
            stream = _MuxStream(functools.partial(self._send, number))
            self._streams[number] = stream
        return stream

    def _relay(self, number: int, stream: _MuxStream, dial: Callable[[], socket.socket]) -> None:
        try:
            with dial() as sock:
                stream.relay(sock)
        except (OSError, RuntimeError):
            self._refuse(number)
        finally:
            self._forget(number)

    def _refuse(self, number: int) -> None:
        self._forget(number)
        self._send(number, MUX_END)
        self._send(number, MUX_STOP)

    def _forget(self, number: int) -> None:
        with self._lock:
            self._streams.pop(number, None)

    def _send(self, number: int, kind: int, payload: bytes = b"") -> None:
        self._write(mux_frame(kind, number, payload))

    def _write(self, data: bytes) -> None:
        with self._writing, contextlib.suppress(OSError):  # `serve` is the one to find that the pipe has ended
            if not self._is_over:
                write_all(self._writer, data)


# ── Bedrock token ───────────────────────────────────────────────────────────────────────────────

MAX_TOKEN_SECONDS = 43200


def presign_bedrock(key_id: str, secret: str, session_token: str | None, region: str, seconds: int, now: float) -> str:
    """A Bedrock API key: a presigned CallWithBearerToken URL in base64. Makes no call."""
    host = "bedrock.amazonaws.com"
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    scope = f"{stamp[:8]}/{region}/bedrock/aws4_request"
    fields = {"Algorithm": "AWS4-HMAC-SHA256", "Credential": f"{key_id}/{scope}", "Date": stamp}
    fields |= {"Expires": str(seconds), "SignedHeaders": "host", "Security-Token": session_token or ""}
    query = ["Action=CallWithBearerToken", *(f"X-Amz-{k}={urls.quote(v, safe='')}" for k, v in fields.items() if v)]
    canonical = f"POST\n/\n{'&'.join(sorted(query))}\nhost:{host}\n\nhost\n{hashlib.sha256().hexdigest()}"
    summary = f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), summary):
        key = hmac.digest(key, part.encode(), "sha256")
    url = f"{host}/?{'&'.join(query)}&X-Amz-Signature={key.hex()}&Version=1"
    return "bedrock-api-key-" + base64.b64encode(url.encode()).decode()


def role_credentials() -> Json:
    """The execution role's credentials, from the environment or else the metadata service (IMDSv2)."""
    from http.client import HTTPException
    from urllib import request

    names = {"AccessKeyId": "AWS_ACCESS_KEY_ID", "SecretAccessKey": "AWS_SECRET_ACCESS_KEY"}
    if all(map(os.environ.get, names.values())):
        return {key: os.environ.get(name) for key, name in (names | {"Token": "AWS_SESSION_TOKEN"}).items()}
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise Refusal(409, "no_credentials", "no AWS keys are set, and AWS_EC2_METADATA_DISABLED is true")
    base = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254").rstrip("/")
    opener = request.build_opener(request.ProxyHandler({}))

    def ask(method: str, path: str, headers: dict[str, str]) -> str:
        with opener.open(request.Request(f"{base}/latest/{path}", headers=headers, method=method), timeout=2) as reply:
            return str(reply.read(64 * KIB).decode().strip())

    try:
        session = {"X-aws-ec2-metadata-token": ask("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})}
        folder = "meta-data/iam/security-credentials/"
        role = ask("GET", folder, session)
        found = dict(json.loads(ask("GET", folder + urls.quote(role), session)))
        if not all(isinstance(found.get(key), str) for key in names):
            raise ValueError("its answer holds no keys")
        return found
    except (OSError, HTTPException, TypeError, ValueError) as error:
        detail = f"the metadata service gave no credentials ({error}); launch the VM with an execution role"
        raise Refusal(409, "no_credentials", detail) from error


def guest_bedrock_token(region: object, seconds: object) -> Json:
    """A Bedrock API key from this VM's role, with its region and expiry. Both arguments are checked here."""
    from datetime import datetime

    region = region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not isinstance(region, str) or not re.fullmatch(r"[a-z][a-z0-9-]{1,61}[0-9]", region):
        raise malformed("give a region such as us-east-1, or set AWS_REGION")
    if type(seconds) is not int or not 0 < seconds <= MAX_TOKEN_SECONDS:
        raise malformed(f"ttl_seconds must be a whole number from 1 to {MAX_TOKEN_SECONDS}")
    found = role_credentials()
    now = time.time()
    expires = now + seconds
    if found.get("Expiration"):
        expires = min(expires, datetime.fromisoformat(found["Expiration"].replace("Z", "+00:00")).timestamp())
    token = presign_bedrock(found["AccessKeyId"], found["SecretAccessKey"], found.get("Token"), region, seconds, now)
    return {"token": token, "region": region, "expires_at": int(expires)}


# ── Tar format ──────────────────────────────────────────────────────────────────────────────────
# tarfile pulls from a file and buffers names of any length; uploads are pushed in bounded pieces.

FILE, HARD_LINK, SYMLINK, DIRECTORY = b"0", b"1", b"2", b"5"
TAR_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s80x155s12x")
TAR_BLOCK = bytes(512)


class Member(NamedTuple):
    """One entry of an archive. `kind` is its tar type byte, and `target` is a link's."""

    name: str
    kind: bytes
    mode: int
    size: int
    mtime: int
    target: str = ""


def tar_header(member: Member) -> bytes:
    """GNU format: a name or link target past 100 bytes goes first, as a member of its own."""
    name = os.fsencode(member.name)
    target = os.fsencode(member.target)
    before = b""
    for kind, text in ((b"K", target), (b"L", name)):
        if len(text) > 100:
            before += tar_header(Member("././@LongLink", kind, 0, len(text) + 1, 0))
            before += text + bytes(512 - len(text) % 512)
    mode = b"%07o" % member.mode
    root = b"0000000"  # as the uid and the gid
    size = b"%011o" % member.size if member.size < 8**11 else b"\x80" + member.size.to_bytes(11, "big")
    mtime = b"%011o" % min(max(member.mtime, 0), 8**11 - 1)
    block = TAR_HEADER.pack(name, mode, root, root, size, mtime, b" " * 8, member.kind, target, b"ustar  ", b"")
    return b"%b%b%06o\0%b" % (before, block[:148], sum(block), block[155:])


def tar_number(field: bytes) -> int:
    """A header's numeric field, in octal or in GNU's base 256. A negative one in base 256 reads as 0."""
    if field[0] & 0x80:
        return int.from_bytes(field[1:], "big") if field[0] == 0x80 else 0
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def pax_records(data: bytes) -> Iterator[tuple[str, bytes]]:
    """Each key and value of a pax extended header. Raises ValueError if it is damaged."""
    start = 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        if not space < end <= len(data):
            raise ValueError("a pax record has the wrong length")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        yield key.decode(), value
        start = end


class TarParser:
    """Bytes in; (member, some of its content, whether that was the last) out. Reads ustar, GNU and pax."""

    def __init__(self) -> None:
        self.pending = b""
        self.overrides = dict[str, bytes]()
        self.member = Member("", FILE, 0, 0, 0)
        self.left = 0
        self.padding = 0
        self.headers = 0
        self.total = 0
        self.ended = False

    def feed(self, data: bytes) -> Iterator[tuple[Member, bytes, bool]]:
        """Take the next bytes, split anywhere, and yield what they complete. Refuses a damaged or oversize archive."""
        data = self.pending + data
        at = 0
        while not self.ended:
            if not self.left:
                start = at + self.padding
                if (after := self._header(data, start)) is None:
                    break
                at = after
                if self.ended or self.member.kind in b"xgLK":
                    continue
            elif at == len(data):
                break
            piece = data[at : at + self.left]
            at += len(piece)
            self.left -= len(piece)
            yield self.member, piece, not self.left
        self.pending = b"" if self.ended else data[at:]

    def finish(self) -> None:
        """Refuse an archive that stopped before its end marker. No bytes at all count as an empty one."""
        if not self.ended and (self.headers or self.pending):
            raise malformed("the archive is cut short: it has no end marker")

    def _header(self, data: bytes, start: int) -> int | None:
        """Take the header at `start` and return where it ends, or None if it is not all here."""
        block = data[start : start + 512]
        if len(block) < 512:
            return None
        if block == TAR_BLOCK:
            self.ended = True
            return start
        try:
            member = self._decode(block)
            end = start + 512
            if member.kind in b"xgLK":
                if member.size > 64 * KIB:
                    raise ValueError("an extended header is over 64 KiB")
                if len(data) < end + member.size:
                    return None
                self._extend(member.kind, data[end : end + member.size])
                end += member.size
            else:
                member = self._apply_overrides(member)
                self.left = member.size
        except (ValueError, OverflowError) as error:
            raise malformed(f"not a tar archive, or a damaged one: {error}") from error
        self.member = member
        self.padding = -member.size % 512
        self.headers += 1
        self.total += member.size
        if self.total > SETTINGS.max_tar_bytes or self.headers > 4 * SETTINGS.max_tar_members:
            raise Refusal(413, "too_large", f"the archive is over {SETTINGS.max_tar_bytes} bytes, or all headers")
        return end

    @staticmethod
    def _decode(block: bytes) -> Member:
        name, mode, _, _, size, mtime, checksum, kind, target, magic, prefix = TAR_HEADER.unpack(block)
        if tar_number(checksum) != sum(block) - sum(checksum) + 256 or tar_number(size) < 0:
            raise ValueError("a header fails its checksum")
        name = name.partition(b"\0")[0]
        if magic.startswith(b"ustar\0") and prefix[0]:
            name = prefix.partition(b"\0")[0] + b"/" + name
        if kind == b"\0" and name.endswith(b"/"):  # from before ustar
            kind = DIRECTORY
        elif kind in (b"\0", b"7"):  # the second is a "contiguous" file
            kind = FILE
        link = os.fsdecode(target.partition(b"\0")[0])
        return Member(os.fsdecode(name), kind, tar_number(mode), tar_number(size), tar_number(mtime), link)

    def _extend(self, kind: bytes, data: bytes) -> None:
        if kind in b"LK":
            self.overrides["path" if kind == b"L" else "linkpath"] = data.partition(b"\0")[0]
        elif kind == b"x":
            for key, value in pax_records(data):
                if key.startswith("GNU.sparse."):
                    raise ValueError("sparse members are not supported; pack without --sparse")
                if key in ("path", "linkpath", "size", "mtime"):
                    self.overrides[key] = value

    def _apply_overrides(self, member: Member) -> Member:
        if given := self.overrides:
            self.overrides = {}
            name = os.fsdecode(given.get("path", member.name))
            target = os.fsdecode(given.get("linkpath", member.target))
            size = int(given.get("size", member.size))
            mtime = int(float(given.get("mtime", member.mtime)))
            if size < 0:
                raise ValueError("a size is negative")
            member = Member(name, member.kind, member.mode, size, mtime, target)
        return member if member.kind == FILE or not member.size else member._replace(size=0)


# ── Gateway rules ───────────────────────────────────────────────────────────────────────────────

WEB_PORTS = (80, 443)
NOT_PUBLIC_IPV4 = (
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",  # Azure's host agent
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/3",
)
NOT_PUBLIC_IPV6 = ("2001::/23", "2001:db8::/32", "3fff::/20")  # within 2000::/3; the first holds Teredo
IPV4_CARRIERS = {"::ffff:0:0/96": 12, "64:ff9b::/96": 12, "2002::/16": 2}  # mapped, NAT64 and 6to4, with the offset


def packed_address(host: str) -> bytes:
    """The 4 or 16 bytes of an address in its usual spelling. Empty for anything else."""
    try:
        return socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host)
    except (OSError, ValueError):
        return b""


def _address_text(packed: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)


def in_network(packed: bytes, network: str) -> bool:
    """Whether an address lies in a network written as ADDRESS/BITS."""
    text, _, bits = network.partition("/")
    first = packed_address(text)
    if not first or len(first) != len(packed) or not 0 <= int(bits) <= 8 * len(first):
        return False
    spare_bits = 8 * len(first) - int(bits)
    return int.from_bytes(packed, "big") >> spare_bits == int.from_bytes(first, "big") >> spare_bits


def _without_carrier(packed: bytes) -> bytes:
    """The IPv4 address that an IPv6 address leads to, or else the address itself."""
    for network, offset in IPV4_CARRIERS.items():
        if in_network(packed, network):
            return packed[offset : offset + 4]
    return packed


@functools.lru_cache(maxsize=256)
def is_public_address(address: str) -> bool:
    """Whether an address is one of the internet's: not loopback, link-local, private, reserved or multicast."""
    packed = _without_carrier(packed_address(address))
    if len(packed) == 4:
        return not any(in_network(packed, network) for network in NOT_PUBLIC_IPV4)
    return in_network(packed, "2000::/3") and not any(in_network(packed, network) for network in NOT_PUBLIC_IPV6)


def is_loopback_host(host: str) -> bool:
    """Whether a canonical host spells this machine's loopback."""
    return host in ("localhost", "::1") or in_network(packed_address(host), "127.0.0.0/8")


def _loopback_aliases() -> set[bytes]:
    """The addresses on Linux's loopback interface. Empty where they cannot be listed."""
    try:
        import ctypes
    except ImportError:
        return set()

    class Entry(ctypes.Structure):
        _fields_ = (
            ("next", ctypes.c_void_p),
            ("name", ctypes.c_char_p),
            ("flags", ctypes.c_uint),
            ("address", ctypes.c_void_p),
        )

    loopback_flag = 8
    spans: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}
    found = set()
    first = ctypes.c_void_p()
    if not sys.platform.startswith("linux") or c_library().getifaddrs(ctypes.byref(first)):
        return set()
    position = first.value
    while position:
        entry = Entry.from_address(position)
        if entry.address and entry.flags & loopback_flag:
            offset, size = spans.get(ctypes.c_ushort.from_address(entry.address).value, (0, 0))
            found.add(ctypes.string_at(entry.address + offset, size))
        position = entry.next
    c_library().freeifaddrs(first)
    return found


def is_own_address(address: str) -> bool:
    """Whether an address belongs to one of this machine's network interfaces. Sends no packet.

    An alias on the loopback interface does not count: that is how an administrator serves a public site from here.
    """
    packed = _without_carrier(packed_address(address))
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((_address_text(packed), 0))
            probe.connect((_address_text(packed), 9))  # where any address may be bound, a foreign one fails here
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)  # unknown, so not dialled
    return packed not in _loopback_aliases()


def _ascii_name(text: str) -> str:
    if text.isascii():
        return text
    if set(text) & set("\u00df\u1e9e\u03c2\u200c\u200d"):  # the two IDNA standards give these different names
        raise ValueError("write this name in its xn-- form")
    try:
        return text.encode("idna").decode()
    except UnicodeError:
        raise ValueError("the host is not a valid international name") from None


def canonical_host(text: str) -> str:
    """The one spelling of a host: lower-case ASCII with no final dot, or an address in its usual form, unbracketed.

    Raises ValueError for anything that is neither a name nor an address.
    """
    if text.startswith("[") and text.endswith("]"):
        packed = packed_address(text[1:-1])
        if len(packed) != 16 or "%" in text:
            raise ValueError("the brackets do not hold an IPv6 address")
        return _address_text(packed[12:] if in_network(packed, "::ffff:0:0/96") else packed)
    name = _ascii_name(text).lower().removesuffix(".")
    if len(name) > 253 or not re.fullmatch(r"[a-z0-9_][a-z0-9_-]{0,62}(\.[a-z0-9_-]{1,63})*", name):
        raise ValueError("the host is neither a name nor an address")
    if not re.fullmatch(r"[0-9]+|0x[0-9a-f]*", name.rpartition(".")[2]):
        return name
    try:
        return socket.inet_ntoa(socket.inet_aton(name))  # resolvers read 127.1, 0x7f000001 and 0177.0.0.1 as addresses
    except OSError:
        raise ValueError("the host ends in a number but is not an IPv4 address") from None


def split_port(text: str) -> tuple[str, int | None]:
    """HOST[:PORT] as the host, still as it was spelled, and the port. Raises ValueError."""
    if text.endswith("]") or ":" not in text:
        return text, None
    host, _, port = text.rpartition(":")
    if ":" in host and not host.startswith("["):
        raise ValueError("an IPv6 address goes in brackets, as in [::1]:8080")
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError("the port is not a number from 1 to 65535")
    return host, int(port)


class HostPort(NamedTuple):
    """A canonical host and a port."""

    host: str
    port: int

    def spelled(self, *implied_ports: int) -> str:
        """As a URL or a rule writes it, without the port if that is implied."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port in implied_ports else f"{host}:{self.port}"


def parse_host_port(text: str, default_port: int | None) -> HostPort:
    """Read HOST[:PORT]. Raises ValueError, also when there is no port and no default."""
    host, port = split_port(text)
    if not (port := port or default_port):
        raise ValueError("the port is missing")
    return HostPort(canonical_host(host), port)


class AllowRule(NamedTuple):
    """A canonical host, `*.name` for the names under one, or `*`; and the ports allowed there."""

    host: str
    ports: tuple[int, ...]

    def matches(self, target: HostPort) -> bool:
        """Whether the rule covers this host and port, wherever the host may lead."""
        if target.port not in self.ports:
            return False
        return target.host.endswith(self.host[1:]) if self.host.startswith("*") else target.host == self.host

    def spells_address(self) -> bool:
        """Whether the rule names an address or `localhost`, so that no resolver has a say in where it leads."""
        return self.host == "localhost" or bool(packed_address(self.host))


def _rule_host(text: str) -> str:
    if text == "*":
        return text
    name = text.removeprefix("*.")
    if "*" in name:
        raise ValueError("a star stands alone or as the first label, as in *.example.com")
    host = canonical_host(name)
    if name != text and packed_address(host):
        raise ValueError("a star goes before a name, not an address")
    if packed_address(host) and name != host and not name.startswith("["):
        raise ValueError(f"write the address as {host}, if that is the one meant")
    return host if name == text else f"*.{host}"


def parse_allow_rule(text: str) -> AllowRule:
    """Read HOST[:PORT], `*.NAME[:PORT]` or `*[:PORT]`. Raises a ValueError that names the fault."""
    try:
        if "/" in text or "@" in text:
            raise ValueError("give a host alone, with no scheme, user, path or network size")
        host, port = split_port(text)
        return AllowRule(_rule_host(host), (port,) if port else WEB_PORTS)
    except ValueError as error:
        raise ValueError(f"{text!r} is not HOST[:PORT]: {error}") from None


class WebUrl(NamedTuple):
    """An http or https URL. `rest` is the path and query as written, and may be empty."""

    tls: bool
    target: HostPort
    rest: str

    def authority(self) -> str:
        """The value of a Host header."""
        return self.target.spelled(443 if self.tls else 80)


def parse_web_url(text: str) -> WebUrl:
    """Read a URL that has no user and no fragment. Raises a ValueError that does not quote it."""
    match = re.fullmatch(r"(?i:http(s?))://([^/?#@]+)([/?][^#\x00-\x20\x7f]*)?", text)
    if not match:
        raise ValueError("the URL is not http://HOST[:PORT][/PATH] or the same with https")
    tls = bool(match[1])
    return WebUrl(tls, parse_host_port(match[2], 443 if tls else 80), match[3] or "")


def skips_proxy(no_proxy: str, target: HostPort) -> bool:
    """Whether a NO_PROXY list holds the target: by `*`, its name or one above it, its address, or a network."""
    for entry in no_proxy.replace(",", " ").split():
        with contextlib.suppress(ValueError):
            if entry == "*" or ("/" in entry and in_network(packed_address(target.host), entry)):
                return True
            bracketed = f"[{entry}]" if len(packed_address(entry)) == 16 else entry
            listed = parse_host_port(bracketed.lstrip("*."), target.port)
            if listed.port == target.port and f".{target.host}".endswith(f".{listed.host}"):
                return True
    return False


# ── Gateway wire ────────────────────────────────────────────────────────────────────────────────

HTTP_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
HOP_BY_HOP = ("connection", "keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization", "te")
FRAMING_HEADERS = ("content-length", "transfer-encoding", "trailer", "upgrade")
CHUNKED, UNTIL_CLOSE = -1, -2  # in place of a body's length
_CA_BUNDLES = ("/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/certs/ca-certificates.crt", "/etc/ssl/cert.pem")

HeaderList = list[tuple[str, str]]


class GatewayLimits:
    """The bounds of one gateway."""

    max_connections = 256
    max_head_bytes = 64 * KIB
    max_headers = 256
    head_secs = 10.0  # from a request's first byte to the end of its head
    idle_secs = 300.0  # between requests, between two bytes of a request's body, and in a half-closed tunnel
    dial_secs = 20.0
    silence_secs = 3600.0  # a model may think for long, and a WebSocket may have nothing to say
    hangup_check_secs = 30.0  # how often a silent reply looks for a client that has left


class GatewayFault(Exception):
    """Why a request goes no further: a status, and a sentence that the sandbox may read."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status

    def reply(self) -> bytes:
        """The whole HTTP reply, after which the connection closes."""
        body = f"microvm gateway: {self}\n".encode()
        headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
        return head_bytes(f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}", headers) + body


def head_bytes(first_line: str, headers: HeaderList) -> bytes:
    """A message's head, ready to send."""
    return "\r\n".join([first_line, *(f"{name}: {value}" for name, value in headers), "", ""]).encode("latin-1")


def framing_headers(length: int | None) -> HeaderList:
    """The headers that announce a body of this length."""
    if length == CHUNKED:
        return [("Transfer-Encoding", "chunked")]
    return [] if length in (None, UNTIL_CLOSE) else [("Content-Length", str(length))]


class MessageHead:
    """The first line and the headers of a request or a reply."""

    def __init__(self, first_line: str, headers: HeaderList) -> None:
        self.first_line = first_line
        self.headers = headers

    def values(self, name: str) -> list[str]:
        """The value of each header with this lower-case name."""
        return [value for key, value in self.headers if key.lower() == name]

    def words(self, name: str) -> list[str]:
        """The lower-case items of a header that is a list."""
        return [word.strip(" \t").lower() for value in self.values(name) for word in value.split(",")]

    def end_to_end(self, *also_dropped: str) -> HeaderList:
        """The headers that are about neither this connection nor the body's framing."""
        dropped = {*HOP_BY_HOP, *FRAMING_HEADERS, *self.words("connection"), *also_dropped}
        return [(name, value) for name, value in self.headers if name.lower() not in dropped]

    def body_length(self) -> int | None:
        """A size, CHUNKED, or None if no header says. Refuses whatever two readers could take differently."""
        codings = self.words("transfer-encoding")
        lengths = set(self.words("content-length"))
        if codings:
            if codings != ["chunked"] or lengths or "HTTP/1.0" in (self.first_line[:8], self.first_line[-8:]):
                raise GatewayFault(400, "Transfer-Encoding must be chunked alone, in HTTP/1.1, with no Content-Length")
            return CHUNKED
        if len(lengths) > 1 or not all(re.fullmatch(r"[0-9]{1,18}", length) for length in lengths):
            raise GatewayFault(400, "Content-Length is not one number")
        return int(lengths.pop()) if lengths else None


def _awaited_event(error: OSError, attempted: int) -> int | None:
    """The event that a call on a socket that does not block must wait for, or None if the error is a failure."""
    if isinstance(error, BlockingIOError):
        return attempted
    wanted = {"SSLWantReadError": selectors.EVENT_READ, "SSLWantWriteError": selectors.EVENT_WRITE}
    return wanted.get(type(error).__name__)  # by name, as a Python may lack the ssl module


def verifying_tls(file: str | None = None, folder: str | None = None) -> Any:
    """A client's TLS context. As in OpenSSL, a `file` or `folder` of certificates replaces only its own default."""
    import ssl

    if file or folder:
        usual = ssl.get_default_verify_paths()
        context = ssl.create_default_context(cafile=file or usual.cafile, capath=folder or usual.capath)
    else:
        context = ssl.create_default_context()
        bundle = next(filter(os.path.isfile, _CA_BUNDLES), None)
        if bundle and not context.cert_store_stats()["x509"]:  # a Python that was built on another system
            context.load_verify_locations(bundle)
    context.set_alpn_protocols(["http/1.1"])
    return context


def reply_status(head: MessageHead) -> int:
    """The status in a reply's first line. Raises GatewayFault if that is not HTTP/1."""
    if not re.fullmatch(r"HTTP/1\.[01] [1-9][0-9][0-9]( .*)?", head.first_line):
        raise GatewayFault(502, "the reply is not HTTP/1")
    return int(head.first_line[9:12])


class HttpWire:
    """A socket, plain or TLS, and what was read from it too early. Reading raises EOFError if it ends mid-message."""

    def __init__(self, connection: socket.socket, limits: GatewayLimits) -> None:
        self.socket = connection
        self.limits = limits
        self.unread = bytearray()
        self.reader: HttpWire | None = None  # who waits for these bytes, if a silence should end when they leave
        with contextlib.suppress(OSError):  # a Unix socket has no such option
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, data: bytes) -> None:
        """Send all of the data."""
        self.socket.settimeout(self.limits.silence_secs)
        self.socket.sendall(data)

    def receive(self, seconds: float, size: int = CHUNK) -> bytes:
        """The next bytes from the socket, or none at its end. Raises socket.timeout after that long a silence."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.socket.settimeout(min(left, self.limits.hangup_check_secs))
            with contextlib.suppress(socket.timeout):
                return self.socket.recv(size)
            if self.reader and self.reader.has_ended():
                break
        raise socket.timeout("timed out")

    def has_news(self) -> bool:
        """Whether bytes, or the end, wait to be read."""
        if self.unread:
            return True
        self.socket.setblocking(False)
        try:
            self.unread += self.socket.recv(CHUNK)  # a readable socket may hold only TLS's own session tickets
        except OSError as error:
            return _awaited_event(error, selectors.EVENT_READ) is None
        return True

    def has_ended(self) -> bool:
        """Whether the peer of a plain socket has sent all that it will."""
        return wait_for(self.socket, selectors.EVENT_READ, 0) and not self.socket.recv(1, socket.MSG_PEEK)

    def expect_more(self, seconds: float) -> bool:
        """Wait for a message's first byte. False if the connection ends instead."""
        if not self.unread:
            self.unread += self.receive(seconds)
        return bool(self.unread)

    def _line(self, room: int, deadline: float) -> str:
        searched = 0
        while (end := self.unread.find(b"\n", searched, max(room, 0))) < 0:
            if (searched := len(self.unread)) >= room:
                raise GatewayFault(431, f"a head or a chunk's line is over {self.limits.max_head_bytes} bytes")
            if not (data := self.receive(deadline - time.monotonic())):
                raise EOFError
            self.unread += data
        line = self.unread[:end].decode("latin-1").removesuffix("\r")
        del self.unread[: end + 1]
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", line):
            raise GatewayFault(400, "a line holds a control character")
        return line

    def _headers(self, room: int, deadline: float) -> HeaderList:
        headers: HeaderList = []
        while line := self._line(room, deadline):
            room -= len(line) + 2
            name, colon, value = line.partition(":")
            if not colon or not re.fullmatch(HTTP_TOKEN, name):
                raise GatewayFault(400, "a header is not NAME: VALUE")
            if len(headers) == self.limits.max_headers:
                raise GatewayFault(431, f"there are more than {self.limits.max_headers} headers")
            headers.append((name, value.strip(" \t")))
        return headers

    def read_head(self, seconds: float) -> MessageHead:
        """The next head, all of which must come within that time."""
        room = self.limits.max_head_bytes
        deadline = time.monotonic() + seconds
        first_line = self._line(room, deadline)
        if not first_line:  # old clients end a body with a blank line
            first_line = self._line(room, deadline)
        return MessageHead(first_line, self._headers(room - len(first_line) - 2, deadline))

    def _counted(self, size: int, seconds: float) -> Iterator[bytes]:
        while size:
            piece = bytes(self.unread[:size]) or self.receive(seconds, min(size, CHUNK))
            if not piece:
                raise EOFError
            del self.unread[:size]
            size -= len(piece)
            yield piece

    def _chunks(self, seconds: float) -> Iterator[bytes]:
        room = self.limits.max_head_bytes
        while match := re.fullmatch(r"([0-9A-Fa-f]{1,15})[ \t]*(;.*)?", self._line(room, time.monotonic() + seconds)):
            if not (size := int(match[1], 16)):
                self._headers(room, time.monotonic() + seconds)
                return
            yield from self._counted(size, seconds)
            if self._line(room, time.monotonic() + seconds):
                break
        raise GatewayFault(400, "a chunk is malformed")

    def read_body(self, length: int, seconds: float) -> Iterator[bytes]:
        """A body's content, in pieces as they come, none empty. Chunk extensions and trailers are dropped."""
        if length == CHUNKED:
            yield from self._chunks(seconds)
        elif length == UNTIL_CLOSE:
            yield from self._counted(len(self.unread), seconds)
            yield from iter(lambda: self.receive(seconds), b"")
        else:
            yield from self._counted(length, seconds)


def framed(pieces: Iterable[bytes], length: int | None) -> Iterator[bytes]:
    """A body's pieces as they are sent: each as a chunk if the length is CHUNKED, and otherwise as they are."""
    if length != CHUNKED:
        yield from pieces
        return
    for piece in pieces:
        yield b"%x\r\n%b\r\n" % (len(piece), piece)
    yield b"0\r\n\r\n"


class _Flow:
    """One direction of a splice, between sockets that do not block."""

    def __init__(self, source: HttpWire, sink: HttpWire) -> None:
        self.source = source.socket
        self.sink = sink.socket
        self.held = memoryview(bytes(source.unread))
        self.ended = False

    def advance(self) -> tuple[socket.socket, int] | None:
        """Move one piece. Returns the socket and the event to wait for, if it cannot."""
        end = self.sink if self.held else self.source
        event = selectors.EVENT_WRITE if self.held else selectors.EVENT_READ
        try:
            if self.held:
                self.held = self.held[self.sink.send(self.held) :]
            elif data := self.source.recv(CHUNK):
                self.held = memoryview(data)
            else:
                self._end()
        except OSError as error:
            if awaited := _awaited_event(error, event):
                return end, awaited
            if not self.held:
                raise
            self.ended = True  # the sink takes no more, but what it has already said is still owed to the source
        return None

    def _end(self) -> None:
        self.ended = True
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.sink, socket.SHUT_WR)  # SSLSocket's own would stop decrypting what comes back


def splice_wires(one: HttpWire, other: HttpWire) -> None:
    """Carry bytes both ways, half-closes too, until both ends are done. One thread does it, as TLS requires."""
    one.socket.setblocking(False)
    other.socket.setblocking(False)
    flows = [_Flow(one, other), _Flow(other, one)]
    while flows := [flow for flow in flows if not flow.ended]:
        waits = [flow.advance() for flow in flows]
        if None in waits:
            continue
        events: dict[socket.socket, int] = {}
        for end, event in filter(None, waits):
            events[end] = events.get(end, 0) | event
        with LightSelector() as selector:
            for end, event in events.items():
                selector.register(end, event)
            if not selector.select(one.limits.silence_secs if len(flows) == 2 else one.limits.idle_secs):
                return


# ── Gateway ─────────────────────────────────────────────────────────────────────────────────────

# An API may quote a bad header in its error, key and all. Where the key's own headers are known, no other gets it.
KEY_HEADERS = {"api.anthropic.com": ("authorization", "x-api-key"), "api.openai.com": ("authorization",)}
_MIN_MASKED_BYTES = 16  # a shorter key, such as "test", could be an ordinary word of a reply


class SecretPlan(TypedDict):
    """A key, the URL under which it may be used, and what the sandbox holds in its place."""

    name: str
    url: str
    value: str
    placeholder: str


class GatewayPlan(TypedDict):
    """What a gateway permits. It holds real keys, so it is never stored or logged."""

    allow: list[str]  # rules from flags or the SDK, which may spell a private address or localhost
    allow_public: list[str]  # rules from a project's file, which never reach a private address
    secrets: list[SecretPlan]
    proxy_env: dict[str, str]  # the host's https_proxy, http_proxy, no_proxy, SSL_CERT_FILE and SSL_CERT_DIR


def _masked(data: bytes, keys: Iterable[bytes]) -> bytes:
    """The data at the same length, with stars for each of the keys."""
    for key in keys:
        data = data.replace(key, b"*" * len(key))
    return data


def _start_of_cut_key(data: bytes, key: bytes) -> int:
    """Where the end of the data could be the start of the key, or else the data's length."""
    start = max(len(data) - len(key), -1)
    while (start := data.find(key[:1], start + 1)) >= 0:
        if key.startswith(data[start:]):
            return start
    return len(data)


def _masked_pieces(pieces: Iterable[bytes], keys: list[bytes]) -> Iterator[bytes]:
    """The same for a body, in pieces that are not empty. Only what could start a key waits for the next piece."""
    held = b""
    for piece in pieces:
        data = _masked(held + piece, keys)
        end = min((_start_of_cut_key(data, key) for key in keys), default=len(data))
        held = data[end:]
        if end:
            yield data[:end]
    if held:
        yield held


class _GatewayRequest:
    """A request from the sandbox, with its first line and its framing checked."""

    def __init__(self, head: MessageHead) -> None:
        match = re.fullmatch(rf"({HTTP_TOKEN}) ([^ \t#]+) HTTP/1\.([01])", head.first_line)
        if not match:
            raise GatewayFault(400, "the request line is not METHOD TARGET HTTP/1.1")
        self.head = head
        self.method = match[1]
        self.target = match[2]
        if self.method.upper() in ("TRACE", "TRACK"):
            raise GatewayFault(405, f"{self.method} is refused, because its reply repeats the request's credentials")
        self.is_old = match[3] == "0"
        self.length = head.body_length()
        options = head.words("connection") + head.words("proxy-connection")
        self.is_last = self.is_old or "close" in options
        self.upgrade = ", ".join(head.values("upgrade")) if "upgrade" in options and not self.is_old else ""
        self.headers = head.end_to_end("host", "expect")
        self.masked_keys: list[bytes] = []  # which its reply may not show

    def outgoing_head(self, target: str, url: WebUrl, extra: HeaderList) -> bytes:
        """The head that goes upstream, whose Host is the one that was judged."""
        headers = [("Host", url.authority()), *self.headers, *framing_headers(self.length), *extra]
        return head_bytes(f"{self.method} {target} HTTP/1.1", headers + _upgrade_headers(self.upgrade))


def _upgrade_headers(protocol: str) -> HeaderList:
    return [("Connection", "Upgrade"), ("Upgrade", protocol)] if protocol else []


class _Secret:
    """One secret. It is a plain class so that no repr shows the key."""

    def __init__(self, plan: SecretPlan) -> None:
        if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", plan["value"]) or not plan["value"] or not plan["placeholder"]:
            raise ValueError(f"the secret {plan['name']} is empty, or holds a character that no header can carry")
        self.url = parse_web_url(plan["url"])
        if "?" in self.url.rest or not self.url.rest.isascii():
            raise ValueError(f"the URL of the secret {plan['name']} has a query, or a path that is not ASCII")
        self._placeholder = plan["placeholder"].encode()
        self._value = plan["value"].encode()

    def put_into(self, request: _GatewayRequest) -> None:
        """Give a request the key in its headers, and have it masked wherever the reply quotes it."""
        spellings = [self._value]
        for index, (name, header) in enumerate(request.headers):
            filled = self._fill(name, header)
            if name.lower() == "accept-encoding":
                filled = "identity"  # a compressed reply could not be searched
            elif filled != header and filled.lower().startswith("basic "):
                spellings.append(filled.partition(" ")[2].encode("latin-1"))
            request.headers[index] = (name, filled)
        request.masked_keys = [key for key in spellings if len(key) >= _MIN_MASKED_BYTES]

    def _fill(self, name: str, header: str) -> str:
        """A header's value with the key for the placeholder, also inside Basic credentials."""
        if name.lower() not in KEY_HEADERS.get(self.url.target.host, (name.lower(),)):
            return header
        scheme, _, encoded = header.partition(" ")
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                if self._placeholder in (pair := base64.b64decode(encoded.strip(), validate=True)):
                    return f"{scheme} {base64.b64encode(pair.replace(self._placeholder, self._value)).decode()}"
        return header.encode("latin-1").replace(self._placeholder, self._value).decode("latin-1")

    def locate(self, target: str) -> WebUrl:
        """The target at the origin. The sandbox's URL holds the base path, so a target must start with it."""
        if not target.startswith("/"):
            raise GatewayFault(400, "this address is not a proxy: ask it for a path")
        base = self.url.rest.rstrip("/")
        path = target.partition("?")[0]
        if not f"{path}/".startswith(f"{base}/"):
            raise GatewayFault(403, f"this secret is only for paths under {base}")
        if base and re.search(r"[/\\]\.\.($|[/\\;?#\x00-\x20])", unquote(unquote(path))):
            raise GatewayFault(403, "a path with .. could leave the secret's base path")
        return self.url._replace(rest=target)


class _HostProxy:
    """The proxy that the host's own variables name. It is a plain class so that no repr shows the password."""

    def __init__(self, variable: str, url: str) -> None:
        scheme, _, rest = url.strip().rpartition("://")
        user, _, address = rest.rpartition("@")
        try:
            self.target = parse_host_port(address.partition("/")[0], 80)
        except ValueError as error:
            raise GatewayFault(502, f"the host's {variable} cannot be used: {error}") from None
        if scheme.lower() not in ("", "http"):
            raise GatewayFault(502, f"the host's {variable} cannot be used: only an http:// proxy is supported")
        pair = unquote(user if ":" in user else f"{user}:", "latin-1").encode("latin-1", "replace")
        self.headers = [("Proxy-Authorization", f"Basic {base64.b64encode(pair).decode()}")] if user else []


def _resolve_host(target: HostPort) -> list[str]:
    """The addresses of a host, or none if it has none here."""
    if target.host == "localhost":
        return ["127.0.0.1", "::1"]
    if packed_address(target.host):
        return [target.host]
    try:
        found = socket.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def _dial_addresses(addresses: list[str], target: HostPort, limits: GatewayLimits) -> HttpWire:
    """Connect to the first of these very addresses that answers."""
    reason = "the name does not resolve"
    for address in addresses:
        seconds = limits.dial_secs if address == addresses[-1] else limits.dial_secs / 5
        try:
            return HttpWire(socket.create_connection((address, target.port), seconds), limits)
        except OSError as error:
            reason = error.strerror or "timed out"
    raise GatewayFault(502, f"cannot reach {target.spelled()}: {reason}")


@contextlib.contextmanager
def _blaming(target: HostPort) -> Iterator[None]:
    """Turn a failure to hear from upstream into a 502 or 504. None quotes what was sent or received."""
    try:
        yield
    except socket.timeout:
        raise GatewayFault(504, f"{target.spelled()} did not answer in time") from None
    except (OSError, EOFError, GatewayFault) as error:
        reason = getattr(error, "strerror", None) or str(error) or "it closed the connection"
        raise GatewayFault(502, f"no usable reply from {target.spelled()}: {reason}") from None


class _Conversation:
    """One connection from the sandbox, and the upstream connection of its latest request. It closes both."""

    def __init__(self, client: HttpWire) -> None:
        self.client = client
        self.limits = client.limits
        self.upstream: HttpWire | None = None
        self.origin: WebUrl | None = None
        self.is_reused = False
        self.is_replying = False  # once true, a failure can only be shown by closing

    def serve(self, answer: Callable[[_Conversation, _GatewayRequest], bool]) -> None:
        """Answer requests until `answer` returns False or either side fails."""
        try:
            while self.client.expect_more(self.limits.idle_secs) and answer(self, self._next_request()):
                self.is_replying = False
        except GatewayFault as fault:
            if not self.is_replying:
                self.client.send(fault.reply())
        finally:
            self._drop_upstream()

    def _next_request(self) -> _GatewayRequest:
        try:
            return _GatewayRequest(self.client.read_head(self.limits.head_secs))
        except socket.timeout:
            raise GatewayFault(408, f"the request's head took over {self.limits.head_secs:g} seconds") from None

    def _drop_upstream(self) -> None:
        if self.upstream:
            self.upstream.socket.close()
        self.upstream = self.origin = None

    def connect(self, url: WebUrl, dial: Callable[[], HttpWire], *, reuse: bool = True) -> HttpWire:
        """The last request's connection if it leads to the same origin and is still open, or else a new one."""
        origin = url._replace(rest="")
        if reuse and self.upstream and self.origin == origin and not self.upstream.has_news():
            self.is_reused = True
            return self.upstream
        self._drop_upstream()
        self.upstream = dial()
        self.upstream.reader = self.client
        self.origin = origin
        self.is_reused = False
        return self.upstream

    def forward(self, request: _GatewayRequest, url: WebUrl, upstream: HttpWire, proxy: _HostProxy | None) -> bool:
        """Carry one request and its reply. Returns whether the client may send another."""
        path = url.rest if url.rest.startswith("/") else f"/{url.rest}"
        target = f"http://{url.authority()}{path}" if proxy else path
        head = request.outgoing_head(target, url, proxy.headers if proxy else [])
        is_whole = self._send_request(request, head, upstream)
        with _blaming(url.target):
            if self._went_stale(upstream):
                return False
            status, reply = self._final_reply(request, upstream)
            length = reply.body_length()
        if proxy and (status == 407 or reply.values("x-squid-error")):  # its page may quote the proxy's password
            raise GatewayFault(502, f"the host's proxy answered {status} for {url.target.spelled()}")
        self.is_replying = True
        if status == 101:
            headers = reply.end_to_end() + _upgrade_headers(", ".join(reply.values("upgrade")))
            self.client.send(_masked(head_bytes(reply.first_line, headers), request.masked_keys))
            splice_wires(self.client, upstream)
            return False
        request.is_last |= not is_whole
        self._send_reply(request, status, reply, length, upstream)
        return not request.is_last

    def _send_request(self, request: _GatewayRequest, head: bytes, upstream: HttpWire) -> bool:
        """Returns False if upstream stopped listening, in which case it may have said why."""
        if "100-continue" in request.head.words("expect") and not request.is_old:
            self.client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = framed(self.client.read_body(request.length or 0, self.limits.idle_secs), request.length)
        for piece in itertools.chain([head], body):
            try:
                upstream.send(piece)
            except OSError:
                return False
        return True

    def _went_stale(self, upstream: HttpWire) -> bool:
        """Whether a reused connection closed unanswered. Closing ours too lets the client decide on a retry."""
        try:
            return self.is_reused and not upstream.expect_more(self.limits.silence_secs)
        except ConnectionError:
            return True

    def _final_reply(self, request: _GatewayRequest, upstream: HttpWire) -> tuple[int, MessageHead]:
        while True:
            reply = upstream.read_head(self.limits.silence_secs)
            status = reply_status(reply)
            if status == 101 and not request.upgrade:
                raise GatewayFault(502, "it switched protocols unasked")
            if status == 101 or status >= 200:
                return status, reply

    def _send_reply(
        self, request: _GatewayRequest, status: int, reply: MessageHead, length: int | None, upstream: HttpWire
    ) -> None:
        has_body = request.method != "HEAD" and status not in (204, 304)
        if has_body and length is None:
            length = UNTIL_CLOSE
        announced = UNTIL_CLOSE if length == CHUNKED and request.is_old else length
        request.is_last |= announced == UNTIL_CLOSE
        headers = reply.end_to_end() + framing_headers(announced)
        headers += [("Connection", "close" if request.is_last else "keep-alive")]
        self.client.send(_masked(head_bytes("HTTP/1.1" + reply.first_line[8:], headers), request.masked_keys))
        if has_body and length:
            body = _masked_pieces(upstream.read_body(length, self.limits.silence_secs), request.masked_keys)
            for piece in framed(body, announced):
                self.client.send(piece)
        if "close" in reply.words("connection") or reply.first_line.startswith("HTTP/1.0"):
            self._drop_upstream()


class Gateway:
    """Serves a sandbox's connections, each on its caller's thread. Nothing that they send is trusted.

    `on_refusal` is told each target that one more rule would allow, as `--allow` takes it. A plan with a bad rule,
    URL or key raises a ValueError, which never quotes a key.
    """

    def __init__(
        self, plan: GatewayPlan, on_refusal: Callable[[str], object], limits: GatewayLimits | None = None
    ) -> None:
        trusted = [parse_allow_rule(text) for text in plan["allow"]]
        self._rules = trusted + [parse_allow_rule(text) for text in plan["allow_public"]]
        self._private_rules = [rule for rule in trusted if rule.spells_address()]
        self._secrets = {secret["name"]: _Secret(secret) for secret in plan["secrets"]}
        self._env = {name.lower(): value for name, value in sorted(plan["proxy_env"].items()) if value}
        self._on_refusal = on_refusal
        self._limits = limits or GatewayLimits()
        self._slots = threading.Semaphore(self._limits.max_connections)

    def serve_proxy(self, connection: socket.socket) -> None:
        """Be an HTTP proxy to the allowed hosts until the connection ends. Closes it, and never raises."""
        self._serve(connection, self._answer_as_proxy)

    def serve_secret(self, connection: socket.socket, name: str) -> None:
        """Relay requests to the origin of this secret until the connection ends. Closes it, and never raises."""
        self._serve(connection, functools.partial(self._answer_with_secret, name))

    def _serve(self, connection: socket.socket, answer: Callable[[_Conversation, _GatewayRequest], bool]) -> None:
        client = HttpWire(connection, self._limits)
        if not self._slots.acquire(blocking=False):
            with connection, contextlib.suppress(OSError):
                client.send(GatewayFault(503, f"{self._limits.max_connections} connections are open already").reply())
                client.receive(0.05)  # the request, which a close would otherwise answer with a reset
            return
        try:
            _Conversation(client).serve(answer)
        except (OSError, EOFError):
            pass
        except Exception as error:
            log("error", "the gateway failed", error=type(error).__name__)  # its text could quote a key
        finally:
            with connection, contextlib.suppress(OSError):
                let_the_reply_arrive(connection)
            self._slots.release()

    def _answer_as_proxy(self, conversation: _Conversation, request: _GatewayRequest) -> bool:
        is_tunnel = request.method == "CONNECT"
        try:
            if is_tunnel:
                url = WebUrl(tls=True, target=parse_host_port(request.target, None), rest="")
            else:
                url = parse_web_url(request.target)
        except ValueError as error:
            raise GatewayFault(400, f"a proxy cannot serve this target: {error}") from None
        if not any(rule.matches(url.target) for rule in self._rules):
            raise self._refuse(url.target, "is not an allowed host")
        proxy = self._proxy_for(url)

        def dial() -> HttpWire:
            return self._dial(url.target, self._permitted_addresses(url.target, proxy), proxy, tunnel=url.tls)

        if not is_tunnel:
            return self._forward(conversation, request, url, dial, proxy)
        upstream = conversation.connect(url, dial, reuse=False)
        conversation.client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        splice_wires(conversation.client, upstream)
        return False

    def _answer_with_secret(self, name: str, conversation: _Conversation, request: _GatewayRequest) -> bool:
        if not (secret := self._secrets.get(name)):
            raise GatewayFault(404, "there is no such secret")
        if request.method.upper() == "CONNECT":
            raise GatewayFault(405, "this address is not a proxy: ask it for a path")
        url = secret.locate(request.target)
        secret.put_into(request)
        if request.upgrade.lower() != "websocket":  # in h2c, later requests would pass unread
            request.upgrade = ""
        proxy = self._proxy_for(url)

        def dial() -> HttpWire:
            return self._dial(url.target, [] if proxy else _resolve_host(url.target), proxy, tunnel=url.tls)

        return self._forward(conversation, request, url, dial, proxy)

    def _forward(
        self,
        conversation: _Conversation,
        request: _GatewayRequest,
        url: WebUrl,
        dial: Callable[[], HttpWire],
        proxy: _HostProxy | None,
    ) -> bool:
        upstream = conversation.connect(url, lambda: self._secure(dial(), url.target) if url.tls else dial())
        return conversation.forward(request, url, upstream, None if url.tls else proxy)

    def _refuse(self, target: HostPort, reason: str) -> GatewayFault:
        rule = target.spelled(*WEB_PORTS)
        with contextlib.suppress(OSError):
            self._on_refusal(rule)
        return GatewayFault(403, f"{rule} {reason}. A sandbox launched with --allow '{rule}' may ask for it.")

    def _permitted_addresses(self, target: HostPort, proxy: _HostProxy | None) -> list[str]:
        """Those addresses of an allowed host that may be dialled. The host's proxy could pick any, so all must be."""
        addresses = _resolve_host(target)
        if any(rule.matches(target) for rule in self._private_rules):
            return addresses
        public = [address for address in addresses if is_public_address(address) and not is_own_address(address)]
        if public == addresses or (public and not proxy):
            return public
        if target.host == "localhost" or packed_address(target.host):
            raise self._refuse(target, "is a private address or the host's own, which only a flag can allow")
        detail = "leads to a private address or the host's own, which no name or wildcard may reach"
        raise GatewayFault(403, f"{target.spelled(*WEB_PORTS)} {detail}")

    def _proxy_for(self, url: WebUrl) -> _HostProxy | None:
        variable = "https_proxy" if url.tls else "http_proxy"
        if variable not in self._env or is_loopback_host(url.target.host):
            return None
        if skips_proxy(self._env.get("no_proxy", ""), url.target):
            return None
        return _HostProxy(variable.upper(), self._env[variable])

    def _dial(self, target: HostPort, addresses: list[str], proxy: _HostProxy | None, *, tunnel: bool) -> HttpWire:
        """A connection to one of the addresses; or to the host's proxy; or, with `tunnel`, through it."""
        if not proxy:
            return _dial_addresses(addresses, target, self._limits)
        wire = _dial_addresses(_resolve_host(proxy.target), proxy.target, self._limits)
        if not tunnel:
            return wire
        with contextlib.ExitStack() as on_failure, _blaming(target):
            on_failure.enter_context(wire.socket)
            wire.send(head_bytes(f"CONNECT {target.spelled()} HTTP/1.1", [("Host", target.spelled()), *proxy.headers]))
            if (status := reply_status(wire.read_head(self._limits.dial_secs))) // 100 != 2:
                raise GatewayFault(502, f"the host's proxy answered {status}")
            on_failure.pop_all()
        return wire

    @functools.cached_property
    def _tls(self) -> Any:
        return verifying_tls(self._env.get("ssl_cert_file"), self._env.get("ssl_cert_dir"))

    def _secure(self, wire: HttpWire, target: HostPort) -> HttpWire:
        """The same connection under TLS, with the target's certificate verified."""
        with wire.socket:  # a no-op once TLS has taken the descriptor
            try:
                wire.socket.settimeout(self._limits.dial_secs)
                return HttpWire(self._tls.wrap_socket(wire.socket, server_hostname=target.host), self._limits)
            except (OSError, ImportError) as error:
                raise GatewayFault(502, f"TLS to {target.spelled()} failed: {error}") from None


# ── Bulk pieces ─────────────────────────────────────────────────────────────────────────────────
# Any failure is a 424, on which the client sends the piece through the proxy. A URL is a credential, so none is quoted.

MAX_BULK_PIECE = 32 * MIB
_S3_DIAL_SECS = 0.8
_S3_SILENCE_SECS = 10.0
_S3_IDLE_SECS = 15.0  # S3 closes an idle connection after about 20
_S3_IDLE_CONNECTIONS = 8
_S3_REST_SECS = 600.0


class _S3Limits(GatewayLimits):
    silence_secs = _S3_SILENCE_SECS


class _IdleS3Wire(NamedTuple):
    origin: WebUrl
    wire: HttpWire
    since: float
    frozen_secs: float


def _frozen_secs() -> float:
    """A count that grows only while the VM is suspended, which no connection survives."""
    return time.monotonic() - CLOCK.now()


class _S3Connections:
    """Kept-alive connections to S3, and the memory that it cannot be reached. Any thread may use it."""

    def __init__(self) -> None:
        self.rests_until = 0.0  # by CLOCK
        self._lock = threading.Lock()
        self._idle: list[_IdleS3Wire] = []
        self._tls: Any = None

    def unreachable(self, why: str) -> Refusal:
        """Remember that S3 is of no use from here, and return the refusal that says so."""
        self.rests_until = CLOCK.now() + _S3_REST_SECS
        return Refusal(424, "bulk_unreachable", f"this VM cannot use S3: {why}")

    def take_idle(self, origin: WebUrl) -> HttpWire | None:
        """The newest sound connection that is kept. Stale ones are closed on the way."""
        while True:
            with self._lock:
                if not self._idle:
                    return None
                idle = self._idle.pop()
            is_fresh = time.monotonic() - idle.since < _S3_IDLE_SECS and _frozen_secs() - idle.frozen_secs < CLOCK.TICK
            if is_fresh and idle.origin == origin and not idle.wire.has_news():
                return idle.wire
            idle.wire.socket.close()

    def keep(self, origin: WebUrl, wire: HttpWire) -> None:
        """Take back a connection that is between requests."""
        with self._lock:
            self._idle.append(_IdleS3Wire(origin, wire, time.monotonic(), _frozen_secs()))
            if len(self._idle) > _S3_IDLE_CONNECTIONS:
                self._idle.pop(0).wire.socket.close()

    def tls_context(self) -> Any:
        """The one context for every connection."""
        with self._lock:
            self._tls = self._tls or verifying_tls()
            return self._tls

    def dial(self, origin: WebUrl) -> HttpWire:
        """A new connection. Nothing can interrupt the look-up of a name, so a thread of its own makes it."""
        try:
            tls = self.tls_context() if origin.tls else None
        except (ImportError, OSError) as error:
            raise self.unreachable(f"its Python has no TLS ({error})") from None
        outcome: list[HttpWire | str] = []  # the first entry counts: the thread's, or that of the wait that ran out

        def connect() -> None:
            try:
                sock = socket.create_connection(origin.target, _S3_SILENCE_SECS)
                if tls:
                    sock = tls.wrap_socket(sock, server_hostname=origin.target.host)
            except (OSError, UnicodeError) as error:
                outcome.append(str(error))
                return
            wire = HttpWire(sock, _S3Limits())
            outcome.append(wire)
            if outcome[0] is not wire:  # S3 was only slow
                sock.close()
                self.rests_until = 0.0

        in_thread(connect).join(_S3_DIAL_SECS)
        outcome.append("no answer")
        if isinstance(outcome[0], str):
            raise self.unreachable(outcome[0])
        return outcome[0]


_S3 = _S3Connections()


def prepare_for_s3() -> None:
    """Load TLS and its certificates, which takes as long as a round trip. The first piece reports a failure."""
    with contextlib.suppress(ImportError, OSError):
        _S3.tls_context()


def is_s3_unreachable() -> bool:
    """Whether S3 failed to answer or denied access in the last minutes, so that no client should offer a URL."""
    return CLOCK.awake < _S3.rests_until


def _s3_exchange(origin: WebUrl, wire: HttpWire, head: bytes, body: bytes, limit: int) -> tuple[int, bytes]:
    """One request's status and reply, which is cut off once it is over `limit`. The wire is then kept or closed."""
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(wire.socket)
        wire.send(head)
        with contextlib.suppress(ConnectionError):  # a refusal may come before the body is read
            wire.send(body)
        reply = wire.read_head(_S3_SILENCE_SECS)
        status = reply_status(reply)
        length = reply.body_length()
        pieces = []
        size = 0
        for piece in wire.read_body(UNTIL_CLOSE if length is None else length, _S3_SILENCE_SECS):
            pieces.append(piece)
            size += len(piece)
            if size > limit:
                break
        if status == 200 and size <= limit and length is not None and "close" not in reply.words("connection"):
            on_failure.pop_all()
            _S3.keep(origin, wire)
    return status, b"".join(pieces)


def _parse_s3_url(url: str) -> tuple[WebUrl, str]:
    """A URL's origin, and its path and query."""
    with contextlib.suppress(ValueError, TypeError):
        parsed = parse_web_url(url)
        if url.isascii() and parsed.rest.startswith("/"):
            return parsed._replace(rest=""), parsed.rest
    raise malformed("a piece's URL must be http or https, with a path and no user")


def warm_s3(url: str) -> None:
    """Have a connection to this URL's server ready soon, or else learn that there can be none. It does not wait."""
    origin, _ = _parse_s3_url(url)

    def connect() -> None:
        with contextlib.suppress(Refusal):
            _S3.keep(origin, _S3.take_idle(origin) or _S3.dial(origin))

    if not is_s3_unreachable():
        in_thread(connect)


def _s3_request(method: str, url: str, headers: HeaderList, body: bytes, limit: int) -> tuple[int, bytes]:
    """A status and a reply, after a second attempt if the first broke off or met a fault of S3's. No redirects."""
    origin, target = _parse_s3_url(url)
    if is_s3_unreachable():
        raise Refusal(424, "bulk_unreachable", "this VM could not use S3 a moment ago")
    authority = url.split("/")[2]  # as it was spelled when it was signed
    head = head_bytes(f"{method} {target} HTTP/1.1", [("Host", authority), *headers])

    for wire in (_S3.take_idle(origin), None):
        try:
            status, content = _s3_exchange(origin, wire or _S3.dial(origin), head, body, max(limit, 64 * KIB))
        except socket.timeout:
            raise _S3.unreachable("it stopped answering") from None
        except (OSError, EOFError, GatewayFault):
            continue
        if status == 403 and b"expired" not in content:
            raise _S3.unreachable("access is denied")
        if status < 500:
            return status, content
    raise Refusal(424, "bulk_failed", "S3 failed twice, or its reply broke off")


def fetch_piece(url: str, size: int, sha256: str) -> bytes:
    """The object at a presigned URL, which must have this size and this hash in hex."""
    if not 0 <= size <= MAX_BULK_PIECE:
        raise Refusal(413, "too_large", f"a piece in S3 may have at most {MAX_BULK_PIECE} bytes")
    status, content = _s3_request("GET", url, [], b"", size)
    if status != 200:
        raise Refusal(424, "bulk_failed", f"S3 answered HTTP {status}")
    if len(content) != size or hashlib.sha256(content).hexdigest() != sha256:
        raise Refusal(424, "bulk_failed", "the object in S3 is not what was sent")
    return content


def store_piece(url: str, data: bytes) -> None:
    """Write an object at a URL that was presigned for exactly this length, and for a key that is still free."""
    status, _ = _s3_request("PUT", url, [("Content-Length", str(len(data))), ("If-None-Match", "*")], data, 0)
    if status not in (200, 412):  # the second says that an attempt whose reply was lost has written it
        raise Refusal(424, "bulk_failed", f"S3 answered HTTP {status}")


# ── Held pieces ─────────────────────────────────────────────────────────────────────────────────
# Such a reply is a row of parts: bytes of its body, and notices that each stand for a piece of it. The sender keeps
# an estimate of when the proxy will have passed what it was given. Until then, more of the body gathers in a backlog,
# which goes round the proxy if it has grown large enough, and through it if not.

_BYTES_PART, _NOTICE_PART = range(2)
_PROXY_BYTES_PER_SEC = 4_000_000  # for a VM of the default size
_PROXY_LEAD_SECS = 0.005  # it is given more this long before it would run dry
_PAUSE_SECS = 0.06  # a body that has given nothing for this long may give no more for a while
_DETOUR_SECS = 0.2  # about how long a piece takes by way of S3, which what follows it must wait in any case
_PROMPT_BYTES = 64 * KIB  # what an idle proxy gets at once; a notice would have to queue behind more
_LEAST_DETOUR_BYTES = 256 * KIB
_LARGEST_HELD_PIECE = 4 * MIB
_PIECES_AHEAD = 8  # a client has claimed no more pieces than this beyond those that it is done with
_MOST_PIECES_HELD = _PIECES_AHEAD + 2  # for one reply
MOST_BYTES_IN_PIECES = (_MOST_PIECES_HELD + 2) * _LARGEST_HELD_PIECE  # of one reply, with its backlog
_MOST_BYTES_HELD = 80 * MIB  # for all
_FIRST_CLAIM_SECS = 5.0  # after which the notices are taken to be stuck in a proxy that waits for the whole reply
_UNCLAIMED_SECS = 60.0  # for which the pieces of a reply that has ended wait for the next claim


class HeldPieces:
    """The pieces that one reply has given notice of, numbered from 0. Any thread may use it."""

    by_id: ClassVar[dict[str, HeldPieces]] = {}

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        self.count = 0
        self.is_refused = False  # the way through S3 has failed, so the rest of the reply keeps to the proxy
        self.has_ended = False
        self.was_claimed = False
        self._pieces: dict[int, bytes] = {}
        self._changed = threading.Condition()
        self._used_at = CLOCK.awake

    @classmethod
    def have_room(cls) -> bool:
        """Whether the daemon can spare the memory for another piece."""
        held = (piece for reply in cls.by_id.copy().values() for piece in reply._pieces.copy().values())
        return sum(map(len, held)) < _MOST_BYTES_HELD

    @classmethod
    def drop(cls, reply_id: str) -> None:
        """Free the pieces of this reply, if there is one."""
        cls.by_id.pop(reply_id, None)

    @classmethod
    def expire(cls) -> None:
        """Free the pieces that nobody came for."""
        for reply in cls.by_id.copy().values():
            if reply.has_ended and CLOCK.awake - reply._used_at > _UNCLAIMED_SECS:
                cls.drop(reply.id)

    def wait_for_turn(self, seconds: float) -> bool:
        """Wait this long at most until the client's claims call for another piece, or for none."""
        with self._changed:
            return self._changed.wait_for(lambda: self.is_refused or len(self._pieces) < _MOST_PIECES_HELD, seconds)

    def add(self, piece: bytes) -> None:
        """Hold the next piece."""
        with self._changed:
            self._pieces[self.count] = piece
            self.count += 1
            self._used_at = CLOCK.awake
        if self.count == 1:
            self.by_id[self.id] = self
            in_thread(prepare_for_s3)

    def claim(self, number: int, done: int, url: object) -> bytes | None:
        """Store a piece at a URL, or else return it. The client needs the first `done` pieces no more."""
        with self._changed:
            self._pieces = {held: piece for held, piece in self._pieces.items() if held >= done}
            piece = self._pieces.get(number)
            self.was_claimed = True
            self._used_at = CLOCK.awake
            self._changed.notify_all()
        if piece is None:
            raise Refusal(404, "not_found", f"the reply has no piece {number}")
        if isinstance(url, str):
            try:
                store_piece(url, piece)
                return None
            except Refusal as refusal:
                log("info", "a piece goes through the proxy", cause=refusal.detail)
        with self._changed:
            self.is_refused = True
            self._changed.notify_all()
        return piece


class PieceSender:
    """Sends one reply's body as parts. `least` bytes are the fewest that come sooner by way of S3.

    `send` writes to the client, `check_wait` raises if a wait of so many seconds for the client should end, and
    `may_hold` can keep the body to the proxy. It owns a thread that goes on sending while the body pauses.
    """

    def __init__(
        self,
        least: int,
        send: Callable[[bytes], None],
        check_wait: Callable[[float], None],
        may_hold: Callable[[], bool],
    ) -> None:
        self.held = HeldPieces()
        self._least = min(max(least, _LEAST_DETOUR_BYTES), _LARGEST_HELD_PIECE // 2)
        self._send = send
        self._check_wait = check_wait
        self._may_hold = may_hold
        self._turn = threading.Condition()  # over sending, and all that follows
        self._backlog = bytearray()
        self._bytes_held = 0
        self._proxy_share = self._least * 2 // 3  # follows the first notices, to use the line while S3 is prepared
        self._busy_until = 0.0
        self._added_at = 0.0
        self._has_timer = False
        self._is_over = False
        self._failure: Exception | None = None

    def send_all(self, chunks: Iterable[bytes]) -> None:
        """Send the whole body. If that fails, no piece stays held."""
        try:
            for chunk in chunks:
                with self._turn:
                    self._add(chunk)
            with self._turn:
                self._raise_any_failure()
                self._finish()
        except BaseException:
            HeldPieces.drop(self.held.id)
            raise
        finally:
            with self._turn:
                self._is_over = self.held.has_ended = True
                self._turn.notify()

    def _raise_any_failure(self) -> None:
        if self._failure:
            raise self._failure

    @property
    def _idle_in(self) -> float:
        return self._busy_until - _PROXY_LEAD_SECS - time.monotonic()

    def _add(self, chunk: bytes) -> None:
        self._raise_any_failure()
        was_empty = not self._backlog
        self._backlog += chunk
        self._added_at = time.monotonic()
        if self.held.is_refused:
            self._send_bytes(len(self._backlog))
        elif self._idle_in <= 0 and was_empty:
            self._send_bytes(_PROMPT_BYTES)
        elif self._idle_in <= 0:
            self._feed_proxy()
        while len(self._backlog) >= self._piece_size + self._proxy_share:
            self._send_round_proxy(self._piece_size)
            if self.held.count == _PIECES_AHEAD:
                self._send_bytes(self._proxy_share)
                self._proxy_share = 0
        if self._backlog and not self._has_timer:
            self._has_timer = True
            in_thread(self._feed_proxy_when_idle)
        elif self._backlog and was_empty:
            self._turn.notify()

    @property
    def _piece_size(self) -> int:
        """Small pieces come sooner, and large ones cost fewer requests."""
        return min(max(self._bytes_held, self._least), _LARGEST_HELD_PIECE)

    def _feed_proxy_when_idle(self) -> None:
        with self._turn:
            try:
                while not self._is_over:
                    if self._backlog and self._idle_in <= 0:
                        self._feed_proxy()
                    self._turn.wait(self._idle_in if self._backlog else None)
            except Exception as error:
                self._failure = error

    def _feed_proxy(self) -> None:
        """While a first piece may yet gather, the idle proxy gets a little. Otherwise the whole backlog goes."""
        if not self.held.count and time.monotonic() - self._added_at < _PAUSE_SECS:
            self._send_bytes(_PROMPT_BYTES)
            return
        if len(self._backlog) >= self._least:
            self._send_round_proxy(min(len(self._backlog), _LARGEST_HELD_PIECE))
        self._send_bytes(len(self._backlog))

    def _finish(self) -> None:
        """Send the last of the backlog. Beside other pieces, even a small one is worth its way."""
        worth = self._proxy_share + _LEAST_DETOUR_BYTES if self.held.count else self._least
        if len(self._backlog) >= worth:
            self._send_round_proxy(len(self._backlog) - self._proxy_share)
        self._send_bytes(len(self._backlog))

    def _take(self, size: int) -> bytes:
        with memoryview(self._backlog) as view:
            data = bytes(view[:size])
        del self._backlog[:size]
        return data

    def _send_part(self, kind: int, payload: bytes) -> None:
        self._send(FRAME.pack(kind, len(payload)) + payload)

    def _send_bytes(self, size: int) -> None:
        if data := self._take(size):
            self._busy_until = max(self._busy_until, time.monotonic()) + len(data) / _PROXY_BYTES_PER_SEC
            self._send_part(_BYTES_PART, data)

    def _send_round_proxy(self, size: int) -> None:
        """Hold the start of the backlog as a piece, and give notice of it. If that cannot be, send it as it is."""
        began = CLOCK.awake
        while not self.held.wait_for_turn(0.5):
            waited = CLOCK.awake - began
            self._check_wait(waited)
            if waited > _FIRST_CLAIM_SECS and not self.held.was_claimed:
                self.held.is_refused = True
        if self.held.is_refused or not (HeldPieces.have_room() and self._may_hold()):
            self._send_bytes(size)
            return
        piece = self._take(size)
        self.held.add(piece)
        self._bytes_held += size
        self._send_part(_NOTICE_PART, json.dumps({"size": size, "sha256": hashlib.sha256(piece).hexdigest()}).encode())
        self._busy_until = max(self._busy_until, time.monotonic() + _DETOUR_SECS)


# ── Bodies ──────────────────────────────────────────────────────────────────────────────────────

GZIP_MEMBERS = "gzip-members"
MAX_GZIP_MEMBER = MIB
MAX_STREAM_RATIO = 4


def parse_json(data: bytes | bytearray) -> Json:
    """A JSON object, or a refusal. Values are counted first, because a few bytes can become a hundred of memory."""
    if len(data) > SETTINGS.max_json_values:
        bare = bytes(data).replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = re.finditer(rb'"[^"]*"?|([,\[{])', bare)
        values = (mark for mark in itertools.islice(marks, 4 * SETTINGS.max_json_values) if mark[1])
        if next(itertools.islice(values, SETTINGS.max_json_values, None), None):
            raise Refusal(413, "too_large", f"the JSON has more than {SETTINGS.max_json_values} values")
    too_deep = malformed(f"the JSON is nested more than {SETTINGS.max_json_depth} deep")
    try:
        value = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise malformed(f"not valid JSON: {getattr(error, 'msg', 'undecodable text')}") from None
    if not isinstance(value, dict):
        raise malformed("expected a JSON object")
    level: list[Any] = [value]
    for _ in range(SETTINGS.max_json_depth):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, (dict, list))]
        if not level:
            return value
    raise too_deep


def parse_query(query: str) -> dict[str, str]:
    """A query's fields. Of two with one name the last counts, and bytes that are not UTF-8 survive, as in a path."""
    fields = {}
    for field in filter(None, query.replace("+", " ").split("&")):
        name, _, value = field.partition("=")
        fields[unquote(name, errors="surrogateescape")] = unquote(value, errors="surrogateescape")
    return fields


def body_too_large(limit: int) -> Refusal:
    """The 413 for a body past its limit."""
    return Refusal(413, "too_large", f"the body is over the limit of {limit} bytes")


def compact(value: object) -> bytes:
    """JSON with no spaces."""
    return json.dumps(value, separators=(",", ":")).encode()


def gunzip(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Inflate one or more gzip members, at most a CHUNK at a time. Refuses a damaged or cut stream."""
    inflater = zlib.decompressobj(31)
    try:
        for data in chunks:
            while True:
                if inflater.eof:
                    inflater = zlib.decompressobj(31)
                plain = inflater.decompress(data, CHUNK)
                yield plain
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                if not data and (inflater.eof or len(plain) < CHUNK):
                    break
    except zlib.error as error:
        raise malformed(f"the gzip body is damaged: {error}") from error
    if not inflater.eof:
        raise malformed("the gzip body is cut short")


def gzip(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Flushed after each chunk, so nothing waits on later output. Level 4 outruns the proxy's link."""
    deflater = zlib.compressobj(4, wbits=31)
    for chunk in chunks:
        yield deflater.compress(chunk) + deflater.flush(zlib.Z_SYNC_FLUSH)
    yield deflater.flush()


def _is_noise(content: bytes) -> bool:
    """Whether samples show that compressing a large chunk would only take time."""
    if len(content) < CHUNK // 4:
        return False
    sample = b"".join(content[start : start + KIB] for start in range(0, len(content), len(content) // 8 + 1))
    return len(zlib.compress(sample, 1)) >= len(sample)


def gzip_members(chunks: Iterable[bytes], slack: float = math.inf) -> Iterator[bytes]:
    """Each chunk as gzip members of its own, so that a reader can check it before using it.

    No run of members holds much over `slack` bytes more than MAX_STREAM_RATIO times its size: some are left stored.
    """
    excess = 0
    for chunk in chunks:
        for start in range(0, len(chunk), CHUNK):
            content = chunk[start : start + CHUNK]
            deflater = zlib.compressobj(0 if excess > slack or _is_noise(content) else 4, wbits=31)
            member = deflater.compress(content) + deflater.flush()
            excess = max(excess + len(content) - MAX_STREAM_RATIO * len(member), 0)
            yield member


def checked_members(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The content of each gzip member, once its checksum has held. Refuses anything else with `body_altered`."""
    inflater = None
    content = b""
    try:
        for data in chunks:
            while data:
                inflater = inflater or zlib.decompressobj(31)
                content += inflater.decompress(data, MAX_GZIP_MEMBER + 1 - len(content))
                if len(content) > MAX_GZIP_MEMBER:
                    raise Refusal(400, "body_altered", f"a gzip member holds over {MAX_GZIP_MEMBER} bytes")
                data = inflater.unused_data
                if inflater.eof:
                    yield content
                    inflater = None
                    content = b""
    except zlib.error as error:
        raise Refusal(400, "body_altered", f"a gzip member is damaged: {error}") from error
    if inflater:
        raise Refusal(400, "body_altered", "a gzip member is cut short")


def capped(chunks: Iterable[bytes], limit: int) -> Iterator[bytes]:
    """The same chunks of a body, refused once they come to more than `limit` bytes."""
    total = 0
    for chunk in chunks:
        total += len(chunk)
        if total > limit:
            raise body_too_large(limit)
        yield chunk


def batched(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, joined into pieces that are worth a write. The last may be small or empty."""
    batch = list[bytes]()
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= CHUNK // 4:
            yield b"".join(batch)
            batch = []
            size = 0
    yield b"".join(batch)


# ── Requests ────────────────────────────────────────────────────────────────────────────────────

VERSION_HEADER = "microvms-agentd-version"
JSON_TYPE, BYTES_TYPE, TEXT_TYPE = "application/json", "application/octet-stream", "text/plain; charset=utf-8"


class Hangup(Exception):
    """The peer is gone, so there is nobody to answer."""


class Peer:
    """One connection. Its socket blocks; the reactor cuts it once `deadline` passes."""

    def __init__(self, sock: socket.socket, reader: Any, address: str) -> None:
        self.sock = sock
        self.reader = reader
        self.address = address
        self.is_local = address.startswith(("127.", "::ffff:127.")) or address == "::1"
        self.send_timeout = SETTINGS.send_timeout_secs
        self.deadline = math.inf
        self.idle_since = math.inf
        self.expired = False
        self.writing = False
        self.spare = False  # past the limit on connections: good for one request that needs no token

    def has_left(self) -> bool:
        """Whether the peer has closed its side. It neither blocks nor consumes a byte."""
        return wait_for(self.sock, selectors.EVENT_READ, 0) and not self.transmit(self.sock.recv, 1, socket.MSG_PEEK)

    def allow(self, seconds: float) -> None:
        """Have the connection cut after this many more seconds awake."""
        self.deadline = CLOCK.awake + seconds

    def cut(self) -> None:
        """End a blocked read, which can still be answered with 408, or a blocked write."""
        self.expired = True
        self.deadline = math.inf
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR if self.writing else socket.SHUT_RD)

    def send(self, data: bytes) -> None:
        """Send all of `data`, or raise Hangup."""
        self.transmit(self.sock.sendall, data)

    def transmit(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call on the socket under the send timeout. Any OSError becomes Hangup."""
        self.writing = True
        self.allow(self.send_timeout)
        try:
            return call(*arguments)
        except OSError as error:
            raise Hangup from error
        finally:
            self.writing = False
            self.deadline = math.inf


class Request:
    """A parsed request head, its unread body, and the means to answer it once."""

    acts_as_user = False  # whether this process acts as a user that the request names

    def __init__(self, peer: Peer, method: str, target: str, version: str, headers: dict[str, str]) -> None:
        self.peer = peer
        self.method = method
        self.headers = headers
        self.modern = version == "HTTP/1.1"
        self.path, _, query = target.partition("?")
        self.query = parse_query(query)
        self.keep_alive = self.modern and "close" not in headers.get("connection", "").lower()
        self.chunked = "transfer-encoding" in headers
        length = whole_number(headers.get("content-length", "0"))
        if length is None:
            raise malformed("Content-Length is not a number")
        if self.chunked and (headers["transfer-encoding"].lower() != "chunked" or "content-length" in headers):
            raise malformed("the only transfer encoding is chunked, without a Content-Length")
        self.length = length
        self.unread = self.chunked or self.length > 0
        self.expects_continue = headers.get("expect", "").lower() == "100-continue"
        self.authorized = False
        self.replied = False
        self.finish_by = math.inf  # when the whole body must have arrived
        self.wire = self._wire()

    def text(self, name: str) -> str:
        """A query parameter that must be there, and not be empty."""
        if not (value := self.query.get(name)) or "\0" in value:
            raise malformed(f"the {name} parameter is required, without NUL bytes")
        return value

    def number(self, name: str, default: int = 0, low: int = 0, high: int = 2**63 - 1) -> int:
        """A query parameter that is a whole number from `low` to `high`, or `default` if it is absent."""
        text = self.query.get(name)
        if text is None:
            return default
        number = whole_number(text)
        if number is None or not low <= number <= high:
            raise malformed(f"{name} must be a whole number from {low} to {high}")
        return number

    def flag(self, name: str) -> bool:
        """A query parameter that is true or false, and false if it is absent."""
        if (value := BOOLEANS.get(self.query.get(name, "false"))) is None:
            raise malformed(f"{name} must be true or false")
        return value

    def body(self, limit: int) -> Iterator[bytes]:
        """The decoded body. The declared length is judged at once, the rest as it is read."""
        encoding = self.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip"):
            raise Refusal(415, "malformed_request", "the only content encoding is gzip")
        if self.query.get("encoding", GZIP_MEMBERS) != GZIP_MEMBERS:
            raise Refusal(415, "malformed_request", f"the encoding parameter can only be {GZIP_MEMBERS}")
        if self.length > limit:
            raise body_too_large(limit)
        body = capped(self.wire, limit)
        if encoding == "gzip":
            body = capped(gunzip(body), limit)
        if "encoding" in self.query:
            body = capped(checked_members(body), limit)
        return body

    def json(self, limit: int = 0) -> Json:
        """The whole body as a JSON object, of at most `limit` bytes, or by default `max_json_bytes`."""
        return parse_json(b"".join(self.body(min(limit or SETTINGS.max_json_bytes, SETTINGS.max_body_bytes))))

    def _read(self, call: Callable[[int], bytes], size: int) -> bytes:
        self.peer.deadline = min(CLOCK.awake + SETTINGS.idle_timeout_secs, self.finish_by)
        try:
            data = call(size)
        except OSError:
            data = b""
        self.peer.deadline = math.inf
        if not data:
            raise Refusal(408 if self.peer.expired else 400, "body_cut", "the body stopped before its end")
        return data

    def _wire(self) -> Iterator[bytes]:
        reader = self.peer.reader
        if self.expects_continue and self.unread:
            self.expects_continue = False
            self.peer.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        sizes = self._chunk_sizes() if self.chunked else [self.length]
        for left in sizes:
            while left:
                data = self._read(reader.read1, min(left, CHUNK))
                yield data
                left -= len(data)
        self.unread = False

    def _chunk_sizes(self) -> Iterator[int]:
        def line(shape: bytes) -> re.Match[bytes]:
            text = self._read(self.peer.reader.readline, KIB)
            if not (found := re.fullmatch(shape + rb"\r\n", text)):
                raise Refusal(400, "body_cut", "the chunked body is malformed or cut short")
            return found

        while size := int(line(rb"([0-9a-fA-F]{1,15})[ \t]*(;[^\r\n]*)?")[1], 16):
            yield size
            line(b"")
        if all(line(rb"(.*)")[1] for _ in range(32)):
            raise malformed("too many trailer lines")

    def _drain(self) -> None:
        """Read a body that nobody wanted, so that the connection lives and a proxy passes the answer on."""
        budget = 16 * MIB if self.authorized else SETTINGS.max_drain_bytes
        if not self.expects_continue and self.length <= budget:
            self.finish_by = min(self.finish_by, CLOCK.awake + (20 if self.authorized else 2))
            with contextlib.suppress(Refusal):
                for chunk in self.wire:
                    if (budget := budget - len(chunk)) < 0:
                        break
        self.keep_alive &= not self.unread

    def head(self, status: int, headers: Mapping[str, object]) -> bytes:
        """The head of the one reply, for the caller to send. Headers that are None are left out."""
        if self.unread:
            self._drain()
        self.replied = True
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items() if value is not None])
        if not self.keep_alive and status != 101:
            lines += "Connection: close\r\n"
        if is_s3_unreachable():
            lines += "agentd-bulk: unreachable\r\n"
        start = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{VERSION_HEADER}: {VERSION}\r\n"
        return f"{start}agentd-features: {SETTINGS.features}\r\n{lines}\r\n".encode("latin-1")

    @property
    def _takes_members(self) -> bool:
        return self.headers.get("agentd-accept-encoding") == GZIP_MEMBERS

    @property
    def takes_gzip(self) -> bool:
        """Whether the reply may be compressed, in either way."""
        if self._takes_members:
            return True
        offer = self.headers.get("accept-encoding", "")
        return "gzip" in offer and not re.search(r"gzip\s*;\s*q=0(\.0*)?\s*(,|$)", offer)

    @property
    def least_detour(self) -> float:
        """From how many bytes on the client would have a reply go through S3. Infinite if it cannot."""
        least = whole_number(self.headers.get("agentd-accept-pieces", ""))
        is_http_gzip = self.takes_gzip and not self._takes_members
        if least is None or is_http_gzip or not self.modern or is_s3_unreachable():
            return math.inf
        return least

    def _compressed(self, chunks: Iterable[bytes], slack: float = math.inf) -> tuple[Iterator[bytes], dict[str, str]]:
        """A reply's body, compressed as was asked, and the header that says how."""
        if self._takes_members:
            return gzip_members(chunks, slack), {"agentd-encoding": GZIP_MEMBERS}
        return gzip(chunks), {"Content-Encoding": "gzip"}

    def reply(self, status: int, body: bytes = b"", kind: str | None = None, headers: Json | None = None) -> None:
        """Send the whole answer in one write, compressed if that is allowed and worth it."""
        fields = {"Content-Type": kind, **(headers or {})}
        if len(body) > KIB and self.takes_gzip:
            chunks, encoding = self._compressed([body])
            body = b"".join(chunks)
            fields |= encoding
        head = self.head(status, {**fields, "Content-Length": None if status == 204 else len(body)})
        self.peer.send(head if self.method == "HEAD" else head + body)

    def stream(
        self,
        kind: str,
        chunks: Iterable[bytes],
        headers: Json | None = None,
        slack: float = math.inf,
        may_hold: Callable[[], bool] = lambda: True,
    ) -> None:
        """Send each chunk as it comes. A failure midway drops the connection, so the cut is visible.

        `slack` is that of `gzip_members`, and `may_hold` that of `PieceSender`.
        """
        self.keep_alive &= self.modern
        fields = {"Content-Type": kind, "Transfer-Encoding": "chunked" if self.modern else None, **(headers or {})}
        if self.takes_gzip:
            chunks, encoding = self._compressed(chunks, slack)
            fields |= encoding
        if (least := self.least_detour) < math.inf:
            sender = PieceSender(int(least), self._send_chunk, self._check_wait, may_hold)
            self.peer.send(self.head(200, fields | {"agentd-pieces": sender.held.id}))
            sender.send_all(chunks)
        else:
            self.peer.send(self.head(200, fields))
            for chunk in filter(None, chunks):
                self._send_chunk(chunk)
        if self.modern:
            self.peer.send(b"0\r\n\r\n")

    def _send_chunk(self, chunk: bytes) -> None:
        self.peer.send(b"%x\r\n%b\r\n" % (len(chunk), chunk) if self.modern else chunk)

    def _check_wait(self, seconds: float) -> None:
        if seconds > self.peer.send_timeout or self.peer.has_left():
            raise Hangup

    def send(self, kind: str, pieces: Iterable[bytes], headers: Json | None = None) -> None:
        """Answer in one write if the pieces are few, and as a stream otherwise."""
        batches = batched(pieces)
        opening = list(itertools.islice(batches, 2))
        if len(opening) == 1:
            self.reply(200, opening[0], kind, headers)
        else:
            self.stream(kind, itertools.chain(opening, batches), headers)

    def upgrade(self) -> WebSocket:
        """Answer with 101 and return the WebSocket, or refuse a request that does not ask for one."""
        key = self.headers.get("sec-websocket-key")
        if self.headers.get("upgrade", "").lower() != "websocket" or not key:
            raise malformed("this route is a WebSocket; send an upgrade request")
        if self.headers.get("sec-websocket-version") != "13":
            raise Refusal(426, "malformed_request", "the only WebSocket version is 13")
        offered = [name.strip() for name in self.headers.get("sec-websocket-protocol", "").split(",")]
        fields = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept_key(key)}
        if "lambda-microvms" in offered:
            fields["Sec-WebSocket-Protocol"] = "lambda-microvms"
        self.keep_alive = False
        self.peer.send(self.head(101, fields))
        return WebSocket(self.peer.reader.read1, self.peer.sock.sendall, client=False)


# ── Spool ───────────────────────────────────────────────────────────────────────────────────────

HEARTBEAT, STDOUT, STDERR, GAP, EXIT = range(5)


class Block(NamedTuple):
    """Records that cover offsets [start, end): `size` bytes at `position` in the file, or `data`."""

    end: int
    start: int
    position: int = 0
    size: int = 0
    data: bytes | bytearray = b""


class Cursor:
    """A reader's offset, and where that is within its block, so that following costs no rescan."""

    def __init__(self, offset: int, has_left: bool = False) -> None:
        self.offset = offset
        self.block_start = -1
        self.position = 0
        self.active_at = CLOCK.awake  # when it last asked for more, or left
        self.is_waiting = False  # for output that has yet to come
        self.has_left = has_left


OWN_SPOOL_FOLDER = "/var/spool/agentd"


def spool_folder() -> str:
    """The folder that the settings name, or else the first writable one of those that are cleaned least."""
    preferred = SETTINGS.spool_dir or OWN_SPOOL_FOLDER
    with contextlib.suppress(OSError):
        os.makedirs(preferred, 0o700, exist_ok=True)
    if SETTINGS.spool_dir:
        return preferred
    folders = (preferred, "/var/tmp", os.environ.get("TMPDIR", ""))
    return next((folder for folder in folders if os.access(folder, os.W_OK)), "/tmp")


class SpoolFile:
    """A spool's file. While descriptors can be spared it is kept open, so that deleting it loses nothing."""

    kept_open: ClassVar[set[SpoolFile]] = set()

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, f".agentd-{os.urandom(8).hex()}.spool")
        self.fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self.kept_open.add(self)
        if len(self.kept_open) > os.sysconf("SC_OPEN_MAX") // 8:
            self.close()

    @property
    def is_gone(self) -> bool:
        """Whether something deleted it while it was not kept open."""
        return self.fd < 0 and not os.path.exists(self.path)

    def opened(self) -> contextlib.AbstractContextManager[int]:
        """A descriptor for one use."""
        if self.fd >= 0:
            return contextlib.nullcontext(self.fd)
        return opened(self.path, os.O_RDWR | os.O_NOFOLLOW)

    def close(self) -> None:
        """Give up the descriptor, and from now on open the file for each use."""
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
            self.kept_open.discard(self)

    def remove(self) -> None:
        """Close and delete it."""
        self.close()
        with contextlib.suppress(OSError):
            os.unlink(self.path)


class Spool:
    """Both streams of one command, in order, under one byte counter. The caller holds the lock.

    The first `stored` blocks are in slots of a file, and the rest in memory. Once the file may grow no more:

    - With no reader, only the newest few blocks stay in memory, and the middle is lost.
    - With readers, a block goes only when all are well past it, since what was sent may not have arrived. Its slot is
      used again. If the readers are not that far, the spool `is_full`, and the caller must stop adding to it.
    """

    BLOCK, RESIDENT_BLOCKS, SMALL = 128 * KIB, 3, 8 * KIB
    sharing_window: ClassVar[set[Spool]] = set()  # those that keep blocks in memory for their readers

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.stored = 0
        self.open = bytearray()
        self.open_start = 0
        self.end = 0
        self.totals = {STDOUT: 0, STDERR: 0}
        self.file: SpoolFile | None = None
        self.on_disk = 0
        self.lost = False
        self.readers: set[Cursor] = set()

    @property
    def resident(self) -> int:
        """How many full blocks are in memory."""
        return len(self.blocks) - self.stored

    @property
    def in_memory(self) -> int:
        """How many of its bytes stay in memory when it has no reader."""
        return len(self.open) + sum(len(block.data) for block in self.blocks[-self.RESIDENT_BLOCKS :])

    @property
    def is_full(self) -> bool:
        """Whether more output would have to push out some that a reader has yet to get."""
        if self.resident < self.RESIDENT_BLOCKS:
            return False
        slowest = self._slowest_offset()
        return slowest is not None and slowest < self.blocks[-self.RESIDENT_BLOCKS].end

    def can_keep(self, size: int) -> bool:
        """Whether, as the disk is now, a reader that is cut could go back by this many bytes."""
        try:
            require_room(spool_folder(), 2 * size)
        except (OSError, Refusal):
            return False
        return 2 * size <= SETTINGS.max_spool_bytes and self.resident < self.RESIDENT_BLOCKS

    def _slowest_offset(self) -> int | None:
        """A reader that asked for an offset past the end wants none of what is here."""
        return min((reader.offset for reader in self.readers if reader.offset <= self.end), default=None)

    def _index_at(self, offset: int) -> int:
        return bisect.bisect_left(self.blocks, (offset + 1,))

    def append(self, stream: int, data: bytes) -> None:
        """Add what the command wrote to STDOUT or STDERR."""
        self.totals[stream] += len(data)
        rest = memoryview(data)
        while rest:
            part = rest[: self.BLOCK - FRAME.size - len(self.open)]
            rest = rest[len(part) :]
            self.open += FRAME.pack(stream, len(part))
            self.open += part
            self.end += len(part)
            if len(self.open) + FRAME.size >= self.BLOCK:
                self._seal()

    def finish(self) -> None:
        """Hear that no more output comes, and move what is left to disk unless it is small."""
        if len(self.open) > self.SMALL:
            self._seal()

    def _seal(self) -> None:
        self.blocks.append(Block(self.end, self.open_start, data=bytes(self.open)))
        self.open = bytearray()
        self.open_start = self.end
        self.make_room()

    def make_room(self) -> None:
        """Move blocks from memory to the file, or else drop those that may go."""
        while self.resident:
            if self._grow_file() or self._reuse_slot():
                continue
            if self.resident <= self.RESIDENT_BLOCKS or not self._may_drop(self.stored):
                break
            del self.blocks[self.stored]
            self.lost = True
        if self.resident > self.RESIDENT_BLOCKS:
            self.sharing_window.add(self)
        else:
            self.sharing_window.discard(self)

    def _may_drop(self, index: int, margin: int = 0) -> bool:
        """Whether every reader is past this block by the window, and by `margin` blocks."""
        slowest = self._slowest_offset()
        if slowest is None:
            return True
        window = SETTINGS.reconnect_window_bytes // max(len(self.sharing_window), 1) // self.BLOCK
        return self._index_at(slowest) - index > max(window, margin)

    def _grow_file(self) -> bool:
        block = self.blocks[self.stored]
        cap = SETTINGS.max_spool_bytes
        is_within_cap = block.end <= cap and self.on_disk < 2 * cap  # the cap counts output, without its framing
        if not is_within_cap and self.on_disk + self.BLOCK > cap:
            return False
        if self.file and self.file.is_gone:  # what follows is kept
            del self.blocks[: self.stored]
            self.file = None
            self.stored = 0
            self.on_disk = 0
            self.lost = True
        position = self.stored * self.BLOCK
        try:
            if not self.file:
                folder = spool_folder()
                require_room(folder, len(block.data))
                self.file = SpoolFile(folder)
            with self.file.opened() as fd:
                require_room(fd, len(block.data))
                self.blocks[self.stored] = self._write(fd, block, position)
        except (OSError, Refusal):
            return False
        self.stored += 1
        self.on_disk = position + len(block.data)
        return True

    def _reuse_slot(self) -> bool:
        """The start is spared, for a JSON result. Half of the file stays behind the readers, as a wider window."""
        oldest = min(self.stored // 4, 2 * SETTINGS.max_output_bytes // self.BLOCK)
        if not (self.file and self.stored) or self._slowest_offset() is None:
            return False
        if not self._may_drop(oldest, margin=self.stored // 2):
            return False
        self.lost = True
        given_up = self.blocks[oldest]
        self.blocks[oldest] = given_up._replace(size=0)  # a failed write may leave the slot half new
        try:
            with self.file.opened() as fd:
                self.blocks[self.stored] = self._write(fd, self.blocks[self.stored], given_up.position)
        except OSError:
            return False
        del self.blocks[oldest]
        return True

    @staticmethod
    def _write(fd: int, block: Block, position: int) -> Block:
        os.lseek(fd, position, os.SEEK_SET)
        write_all(fd, block.data)
        return Block(block.end, block.start, position, len(block.data))

    def _load(self, block: Block, skip: int = 0) -> bytes:
        if not (block.size and self.file):
            return bytes(block.data[skip:])
        with contextlib.suppress(FileNotFoundError), self.file.opened() as fd:
            data = os.pread(fd, block.size - skip, block.position + skip)
            if len(data) == block.size - skip:
                return data
        self.lost = True  # a command deleted or cut the file; readers see a gap
        return b""

    def read(self, cursor: Cursor) -> list[tuple[int, int, bytes]]:
        """The next block's worth of (offset, stream, data). A jump in offsets is lost output."""
        records: list[tuple[int, int, bytes]] = []
        while not records and cursor.offset < self.end:
            index = self._index_at(cursor.offset)
            block = self.blocks[index] if index < len(self.blocks) else Block(self.end, self.open_start, data=self.open)
            offset = block.start
            skip = 0
            if cursor.block_start == block.start:
                offset = cursor.offset
                skip = cursor.position
            data = self._load(block, skip)
            at = 0
            while at + FRAME.size <= len(data):
                stream, size = FRAME.unpack_from(data, at)
                at += FRAME.size + size
                if (seen := max(cursor.offset - offset, 0)) < size:
                    records.append((offset + seen, stream, data[at - size + seen : at]))
                offset += size
            cursor.offset = block.end
            cursor.block_start = block.start
            cursor.position = skip + at
        return records

    def keep_last(self, size: int) -> None:
        """Drop the blocks that lie wholly before the last `size` bytes, and hold no descriptor. With 0, drop all."""
        self.readers.clear()
        try:
            if self.end > size:
                self._start_again_with([block for block in self.blocks if block.end > self.end - size])
                if not size:
                    self.open = bytearray()
                    self.open_start = self.end
                    self.lost = True
            self.make_room()
        finally:
            if self.file:
                self.file.close()

    def _start_again_with(self, kept: list[Block]) -> None:
        loaded = [Block(block.end, block.start, data=self._load(block)) for block in kept]
        if self.file:
            self.file.remove()
        self.lost |= len(kept) < len(self.blocks)
        self.blocks = loaded
        self.stored = 0
        self.file = None
        self.on_disk = 0


# ── Processes ───────────────────────────────────────────────────────────────────────────────────

# A child is marked with a number of its own as its soft limit on file locks, which Linux does not enforce. The mark
# outlasts fork, exec, setsid, `env -i` and a change of user, anyone may read it, and the environment stays as asked.
RLIMIT_LOCKS = 10
MARK_IN_LIMITS = re.compile(rb"Max file locks +(\d+)")


class Process(NamedTuple):
    """A live process. Its pid and start time together are never reused."""

    pid: int
    parent: int
    group: int
    session: int
    started: int

    def send(self, number: int) -> bool:
        """Send it a signal. False if it is gone, or is not ours to signal."""
        now = find_process(self.pid)
        if not now or now.started != self.started:
            return False
        try:
            os.kill(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True


def read_about(pid: int, name: str) -> bytes:
    """One of a process's small files in /proc, or nothing if it is gone or hidden."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(4 * KIB)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def find_process(pid: int) -> Process | None:
    """The process with this pid. A zombie counts only while it still has threads."""
    fields = read_about(pid, "stat").rpartition(b")")[2].split()
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return Process(pid, parent=int(fields[1]), group=int(fields[2]), session=int(fields[3]), started=int(fields[19]))


def signal_group(group: int, number: int) -> bool:
    """Signal a process group, and say whether it had a member that we may signal."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class Census:
    """One look at every process that could descend from this one."""

    MAX_ROUNDS = 4

    def __init__(self) -> None:
        self.by_pid: dict[int, Process] = {}
        self.by_mark: dict[int, list[Process]] = {}
        self.by_session: dict[int, list[Process]] = {}
        self.by_parent: dict[int, list[Process]] = {}
        daemon = find_process(os.getpid())
        earliest = daemon.started if daemon else 0
        seen = {os.getpid()}
        for _ in range(self.MAX_ROUNDS):  # one that forks and exits meanwhile leaves a child that was not listed
            unseen = {int(name) for name in os.listdir("/proc") if name.isdigit()} - seen
            if not unseen:
                break
            seen |= unseen
            for process in map(find_process, unseen):
                if process and process.session and process.started >= earliest:
                    self._add(process)

    def _add(self, process: Process) -> None:
        self.by_pid[process.pid] = process
        self.by_session.setdefault(process.session, []).append(process)
        self.by_parent.setdefault(process.parent, []).append(process)
        if mark := MARK_IN_LIMITS.search(read_about(process.pid, "limits")):
            self.by_mark.setdefault(int(mark[1]), []).append(process)

    def with_descendants(self, roots: Iterable[Process]) -> set[Process]:
        """These processes, their children, and so on down."""
        found = set(roots)
        queue = list(found)
        while queue:
            children = set(self.by_parent.get(queue.pop().pid, ())) - found
            found |= children
            queue += children
        return found


def kill_all(find: Callable[[Census], Iterable[Process]]) -> None:
    """SIGKILL what `find` picks, again and again in case it forks, until none is left or two seconds pass."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        reached = [process.send(signal.SIGKILL) for process in find(Census())]
        if not any(reached):
            return
        time.sleep(0.005)


class Family:
    """A session leader and its descendants: those with its mark, those in its session, and the children of either."""

    def __init__(self, leader: int, mark: int) -> None:
        self.leader = leader
        self.mark = mark
        self.leader_exited = False
        self.group_gone = False
        self.known: set[Process] = set()  # as last seen, so that one without the mark is still found as an orphan

    def has_group(self) -> bool:
        """Whether the leader's group lives. Once it is seen empty its id may be reused, and is never trusted again."""
        if not self.group_gone and not signal_group(self.leader, 0):
            self.group_gone = True
        return not self.group_gone

    def signal_group(self, number: int) -> None:
        """Signal the leader's group, which no fork can slip out of, if it is still ours."""
        if self.has_group():
            signal_group(self.leader, number)

    def members(self, census: Census) -> set[Process]:
        """Those that were alive at the census."""
        roots = list(census.by_mark.get(self.mark, ()))
        if self.leader_exited and self.leader in census.by_pid and find_process(self.leader):
            self.group_gone = True  # its pid is another's already
        if self.has_group():
            roots += census.by_session.get(self.leader, ())
        for earlier in self.known:
            process = census.by_pid.get(earlier.pid)
            if process and process.started == earlier.started:
                roots.append(process)
        self.known = members = census.with_descendants(roots)
        return members

    def _within_reach(self) -> list[Process]:
        return [process for process in self.members(Census()) if process.send(0)]

    def stop(self, grace: float) -> bool:
        """SIGTERM, then SIGKILL for what outlives the grace. False if nothing was alive."""
        members = self._within_reach()
        if not members:
            return False
        outside_group = [process for process in members if self.group_gone or process.group != self.leader]
        for number in (signal.SIGTERM, signal.SIGCONT):
            self.signal_group(number)
            for process in outside_group:
                process.send(number)
        deadline = CLOCK.now() + grace
        pause = 0.001
        while self._within_reach():
            if CLOCK.now() >= deadline:
                self.kill()
                break
            pause = min(2 * pause, 0.1)
            time.sleep(pause)
        return True

    def kill(self) -> None:
        """SIGKILL them all, and wait for that."""
        self.members(Census())  # while their parents still link them
        self.signal_group(signal.SIGKILL)
        kill_all(self.members)


class Handicap:
    """What makes children run short of processes and memory before the daemon does. They inherit it, like a mark."""

    def __init__(self) -> None:
        import resource

        self.own_processes = resource.getrlimit(resource.RLIMIT_NPROC)
        self.own_score = int(read_about(os.getpid(), "oom_score_adj") or 0)
        self.score_files: dict[int, int] = {}  # kept open, which is quicker; by pid, since a forked child needs its own

    def put_on(self) -> None:
        """Give it to this process."""
        self._set(SETTINGS.command_processes, max(SETTINGS.command_oom_score, self.own_score))

    def take_off(self) -> None:
        """Give this process the daemon's own limit and score."""
        self._set(self.own_processes[0], self.own_score)

    def _set(self, processes: int, score: int) -> None:
        import resource

        if SETTINGS.command_processes:
            with contextlib.suppress(ValueError, OSError):  # the hard limit is lower still
                resource.setrlimit(resource.RLIMIT_NPROC, (processes, self.own_processes[1]))
        if SETTINGS.command_oom_score:
            pid = os.getpid()
            with contextlib.suppress(OSError):
                if pid not in self.score_files:
                    self.score_files[pid] = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
                os.write(self.score_files[pid], b"%d" % score)


class Marks:
    """Hands out marks, from a range that another daemon on this machine is most unlikely to share."""

    PATIENCE_SECS = 0.25
    HUNG_SECS = 2  # on a busy machine a sound start can take long, and slow forks would make it busier still

    def __init__(self) -> None:
        import resource

        first = (1 << 62) + (int.from_bytes(os.urandom(3), "big") << 36)
        self.range = range(first, first + (1 << 36))
        self.unused = iter(self.range)
        self.lock = threading.Lock()
        self.locked_at = math.inf
        self.own_limits = resource.getrlimit(RLIMIT_LOCKS)
        self.handicap = Handicap()

    def start_marked(self, argv: list[str], **options: Any) -> tuple[subprocess.Popen[bytes], int]:
        """Start a child, with Popen's options, a new mark and the handicap.

        It inherits the mark from this process, which wears one at a time. If another start hangs meanwhile, as on a
        dead mount, the child marks itself, which costs a slow fork.
        """
        mark = next(self.unused)
        if self._take_turn():
            try:
                self._wear(mark)
                self.handicap.put_on()
                return subprocess.Popen(argv, **options), mark  # pyright: ignore[reportReturnType]
            finally:
                self._wear(self.own_limits[0])
                self.handicap.take_off()
                self.locked_at = math.inf
                self.lock.release()
        prepare = options.pop("preexec_fn", None)

        def mark_and_prepare() -> None:
            self._wear(mark)
            self.handicap.put_on()
            if prepare:
                prepare()

        return subprocess.Popen(argv, preexec_fn=mark_and_prepare, **options), mark  # pyright: ignore[reportReturnType]

    def _take_turn(self) -> bool:
        """Take the lock, however many starts are ahead. False once a single one has held it for too long."""
        while not self.lock.acquire(timeout=self.PATIENCE_SECS):
            if time.monotonic() - self.locked_at > self.HUNG_SECS:
                return False
        self.locked_at = time.monotonic()
        return True

    def _wear(self, mark: int) -> None:
        import resource

        with contextlib.suppress(ValueError, OSError):  # under a hard limit, sessions and parents have to do
            resource.setrlimit(RLIMIT_LOCKS, (mark, self.own_limits[1]))

    def bearers(self, census: Census) -> set[Process]:
        """Every process with one of these marks, and their descendants."""
        marked = [process for mark, found in census.by_mark.items() if mark in self.range for process in found]
        return census.with_descendants(marked)


# ── Reactor ─────────────────────────────────────────────────────────────────────────────────────


class Reactor:
    """Runs every pipe, exit and alarm callback on one thread. Any thread may register one.

    It is the only caller of waitpid, so orphans are reaped and no child's status is lost to them.
    """

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.lock = threading.Lock()
        self.children: dict[int, Callable[[int], object]] = {}
        self.unclaimed: dict[int, int] = {}  # exits seen while some spawn had yet to learn its pid
        self.spawns = 0
        self.marks = Marks()
        self.alarms: dict[Callable[[], object], float] = {}
        self.woken, self.waker = os.pipe()
        os.set_blocking(self.waker, False)
        self.watch(self.woken, self._reap)

    def watch(self, fd: int, callback: Callable[[int], object]) -> None:
        """Call back with the descriptor whenever it is readable."""
        with self.lock:
            self.selector.register(fd, selectors.EVENT_READ, callback)

    def unwatch(self, fd: int) -> None:
        """Stop watching a descriptor. A callback that is due in this turn still comes."""
        with self.lock:
            self.selector.unregister(fd)

    def after(self, seconds: float, callback: Callable[[], object]) -> None:
        """Call back once, after this many seconds awake. Setting the same callback again moves its time."""
        self.alarms[callback] = CLOCK.now() + seconds
        if seconds < CLOCK.TICK:
            with contextlib.suppress(BlockingIOError):
                os.write(self.waker, b"\0")

    def spawn(self, argv: list[str], on_exit: Callable[[int], object], **options: Any) -> Family:
        """Start a session leader. `on_exit` gets its exit code, negative for a signal."""
        with self.lock:
            self.spawns += 1
        blocked = signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a child inherits its thread's mask
        try:
            child, mark = self.marks.start_marked(argv, start_new_session=True, **options)
            child.returncode = 0  # or subprocess would wait for it too
            with self.lock:
                if (code := self.unclaimed.pop(child.pid, None)) is None:
                    self.children[child.pid] = on_exit
                else:
                    self.after(0, lambda: on_exit(code))
            return Family(child.pid, mark)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            with self.lock:
                self.spawns -= 1
                if not self.spawns:
                    self.unclaimed.clear()

    def _reap(self, woken: int) -> None:
        os.read(woken, 4096)
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                code = os.waitstatus_to_exitcode(status)
                with self.lock:
                    callback = self.children.pop(pid, None)
                    if callback is None and self.spawns:
                        self.unclaimed[pid] = code
                if callback:
                    self._call(callback, code)

    def run(self) -> None:
        """Make the callbacks on this thread, for ever. No failure ends it."""
        while True:
            try:
                self._turn()
            except Exception as error:
                log_bug("the reactor failed", error)
                time.sleep(CLOCK.TICK)  # in case it fails every time

    def _turn(self) -> None:
        now = CLOCK.now()
        pause = CLOCK.TICK
        for callback, due in self.alarms.copy().items():
            if due > now:
                pause = min(pause, due - now)
            elif self.alarms.pop(callback, None) is not None:
                self._call(callback)
        for key, _ in self.selector.select(pause):
            self._call(key.data, key.fd)

    @staticmethod
    def _call(callback: Callable[..., object], *arguments: int) -> None:
        try:
            callback(*arguments)
        except Exception as error:  # PID 1 outlives any one failure
            log_bug("a reactor callback failed", error)


# ── Accounts ────────────────────────────────────────────────────────────────────────────────────


class Account(NamedTuple):
    """Whom a child runs as, and what the passwd file says of them."""

    uid: int
    gid: int
    groups: list[int]
    env: dict[str, str]


def find_row(by_name: Callable[[str], Any], by_id: Callable[[int], Any], who: int | str, slug: str) -> tuple[int, Any]:
    """The id and its passwd or group row, if any. Digits that match no name are an id."""
    if isinstance(who, str):
        with contextlib.suppress(KeyError, ValueError):
            row = by_name(who)
            return row[2], row
        if not (who.isascii() and who.isdigit() and len(who) <= 10 and int(who) < 2**32 - 1):
            raise Refusal(400, slug, f"this image has no {slug.partition('_')[2]} named {who!r}")
    try:
        return int(who), by_id(int(who))
    except KeyError:
        return int(who), None


def find_account(user: int | str | None, group: int | str | None, login: bool) -> Account:
    """With `login`, a user also gets the primary and supplementary groups that a login would give."""
    import grp
    import pwd

    uid = os.geteuid()
    gid = os.getegid()
    groups = []
    env = {}
    if user is not None:
        uid, row = find_row(pwd.getpwnam, pwd.getpwuid, user, "unknown_user")
        if row:
            env = {"HOME": row.pw_dir, "USER": row.pw_name, "LOGNAME": row.pw_name}
            if login or user == row.pw_name:
                gid = row.pw_gid
            if login:
                groups = os.getgrouplist(row.pw_name, row.pw_gid)
        elif login:
            env = {"HOME": "/", "USER": str(uid), "LOGNAME": str(uid)}
            gid = uid
    if group is not None:
        gid = find_row(grp.getgrnam, grp.getgrgid, group, "unknown_group")[0]
    return Account(uid, gid, groups, env)


def has_one_id() -> bool:
    """Whether this is a user namespace with a single uid, as an ordinary user's local sandbox is."""
    with contextlib.suppress(OSError), open("/proc/self/uid_map", "rb") as file:
        return file.read().split()[2:] == [b"1"]
    return False


CLONE_NEWUSER = 0x10000000
_ASKING_FOR_A_USER = threading.Lock()


@functools.lru_cache(maxsize=16)
def _borrow_user_namespace(uid: int, gid: int) -> io.FileIO:
    """A namespace in which the one id is this user, from the supervisor. Nothing in a local sandbox may make one."""
    with _ASKING_FOR_A_USER, socket.socket(fileno=os.dup(SETTINGS.users_fd)) as supervisor:
        supervisor.send(b"%d %d" % (uid, gid))
        _, fds, _, _ = socket.recv_fds(supervisor, 1, 1)
    if not fds:
        raise OSError(errno.EPERM, "the supervisor made no user namespace")
    return io.FileIO(fds[0])  # which closes once neither the cache nor a starting child needs it


def _joining(namespace: io.FileIO) -> Callable[[], None]:
    setns = c_library().setns

    def join() -> None:
        if setns(namespace.fileno(), CLONE_NEWUSER):
            raise OSError("cannot join a user namespace")

    return join


def demotion(account: Account) -> Json:
    """Popen's options for running as this account."""
    uid = os.geteuid()
    gid = os.getegid()
    if (account.uid, account.gid) == (uid, gid):
        return {}
    if not has_one_id():
        return {"user": account.uid, "group": account.gid, "extra_groups": account.groups}
    if SETTINGS.users_fd:
        return {"preexec_fn": _joining(_borrow_user_namespace(account.uid, account.gid))}
    unshare = c_library().unshare
    maps = {"setgroups": "deny", "uid_map": f"{account.uid} {uid} 1", "gid_map": f"{account.gid} {gid} 1"}

    def rename_the_one_id() -> None:
        unshare(CLONE_NEWUSER)
        for name, text in maps.items():
            os.write(os.open(f"/proc/self/{name}", os.O_WRONLY), text.encode())

    return {"preexec_fn": rename_the_one_id}


def give(path: int | str, owner: tuple[int, int] | None, folder: int | None = None) -> None:
    """Change the owner, never through a link. A namespace with one id has nobody else to give it to."""
    try:
        if owner and isinstance(path, int):
            os.fchown(path, *owner)
        elif owner:
            os.chown(path, *owner, dir_fd=folder, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise


def _is_inherited(key: str, value: str) -> bool:
    is_blanked_proxy = not value and key.upper().endswith("_PROXY")  # a container engine can blank one, not unset it
    return not (key.startswith("AGENTD_") or is_blanked_proxy)


class Environment:
    """What children inherit: the image's variables without AGENTD_*, and the launch's."""

    def __init__(self) -> None:
        self.image = {key: value for key, value in os.environ.items() if _is_inherited(key, value)}
        self.login = {"PATH": DEFAULT_PATH, **find_account(os.geteuid(), None, login=True).env}
        self.launch: dict[str, str] = {}
        self.has_secrets = False  # whether the daemon holds a key, which a child of root's could read

    def compose(self, account: Account, extra: Mapping[str, str], image: bool, login: bool) -> dict[str, str]:
        """A child's variables. Later ones win: a login's, the image's, the account's, the launch's, `extra`."""
        inherited = dict(self.login) if login else {}
        if image:
            inherited |= self.image
        inherited |= account.env
        if inherited.get("PATH", "").startswith("~/"):  # a local sandbox's begins in the home of whoever runs
            home = account.env.get("HOME") or inherited.get("HOME", "")
            inherited["PATH"] = home.rstrip("/") + inherited["PATH"][1:]
        return {**inherited, **self.launch, **extra}

    def find(self, program: str, env: Mapping[str, str]) -> str | None:
        """Like shutil.which, whose exception for each miss costs a tenth of a short command."""
        folders = ":".join((env.get("PATH", ""), self.image.get("PATH", ""), DEFAULT_PATH)).split(":")
        paths = [program] if "/" in program else (f"{folder}/{program}" for folder in folders if folder[:1] == "/")
        return next((path for path in paths if os.access(path, os.X_OK) and not os.path.isdir(path)), None)


def is_text(value: object) -> bool:
    """Whether a JSON value can be handed to the kernel as a string."""
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeError:
        return False


def check_env(env: object) -> dict[str, str]:
    """The value, if it is an object of variables that the kernel takes. A refusal never shows a value."""
    if not isinstance(env, dict):
        raise malformed("env must be an object of strings")
    for key, value in env.items():
        if not (key and is_text(key) and "=" not in key and is_text(value)):
            name = key.partition("=")[0]  # the rest would be a value
            raise malformed(f"env key {name!r:.80} needs a name without '=' and a string value, both free of NUL")
    return env


# ── Default user ────────────────────────────────────────────────────────────────────────────────

IMAGE_USER_FILE = "/agentd-image-user.json"
SHARED_WORKSPACE = "/workspace"
_MAX_IMAGE_USER_BYTES = 128


def capture_image_user() -> None:
    """In a build, as the image's USER: write this process's ids over the record, which must be there."""
    with open(_open_image_user(os.O_WRONLY), "w", encoding="ascii") as file:
        file.truncate()
        json.dump({"uid": os.geteuid(), "gid": os.getegid()}, file, separators=(",", ":"))


def seal_image_user() -> None:
    """Later in that build, as root: check the record, and let nobody write it."""
    if os.geteuid():
        raise ValueError("only root can seal the image's user")
    with open(_open_image_user(os.O_RDONLY), "rb") as file:
        _parse_image_user(file.read(_MAX_IMAGE_USER_BYTES + 1))
        os.fchmod(file.fileno(), 0o444)


def _open_image_user(flags: int) -> int:
    found = os.lstat(IMAGE_USER_FILE)
    if not stat.S_ISREG(found.st_mode) or found.st_uid:
        raise ValueError(f"{IMAGE_USER_FILE} must be a regular file of root's")
    return os.open(IMAGE_USER_FILE, flags | os.O_NOFOLLOW)


def _parse_image_user(content: bytes) -> tuple[int, int]:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        record = json.loads(content)
        ids = record["uid"], record["gid"]
        are_ids = all(type(number) is int and 0 <= number < 2**32 - 1 for number in ids)
        if are_ids and len(content) <= _MAX_IMAGE_USER_BYTES:
            return ids
    raise ValueError(f"{IMAGE_USER_FILE} does not hold a uid and a gid")


def _sealed_image_user() -> tuple[int, int]:
    with open(_open_image_user(os.O_RDONLY), "rb") as file:
        if os.fstat(file.fileno()).st_mode & 0o022:
            raise ValueError(f"others than root may write {IMAGE_USER_FILE}; run `/agentd --seal-image-user`")
        return _parse_image_user(file.read(_MAX_IMAGE_USER_BYTES + 1))


class DefaultUser:
    """What AGENTD_DEFAULT_USER or AGENTD_PRESERVE_IMAGE_USER asks for. A bad setting never falls back to root.

    `text` is None with neither, and otherwise the name as it was set, or "UID:GID", or empty if it is unusable.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.text = environ.get("AGENTD_DEFAULT_USER")
        self._captured: tuple[int, int] | None = None
        self._fault = ""
        preserve = environ.get("AGENTD_PRESERVE_IMAGE_USER")
        if self.text is not None or preserve is None:
            return
        self.text = ""
        try:
            if preserve != "1":
                raise ValueError("AGENTD_PRESERVE_IMAGE_USER can only be 1")
            self._captured = _sealed_image_user()
            self.text = "{}:{}".format(*self._captured)
        except (OSError, ValueError) as error:
            self._fault = str(error)

    def account(self, group: int | str | None = None, login: bool = True) -> Account:
        """Its account, by the passwd file as it is now, or a 400. With no default user, the daemon's."""
        import pwd

        if self.text is None:
            return find_account(None, group, login)
        if self._captured:
            uid, gid = self._captured
            return find_account(uid, gid if group is None else group, login)
        row = None
        with contextlib.suppress(Refusal):
            _, row = find_row(pwd.getpwnam, pwd.getpwuid, self.text, "unknown_user")
        if not row:
            cause = self._fault or f"AGENTD_DEFAULT_USER is {self.text!r:.80}, who is not in /etc/passwd"
            raise Refusal(400, "unknown_user", f"the image's default user is unusable, so name a user: {cause}")
        return find_account(row.pw_name, group, login)

    def hand_over(self, folder: str) -> None:
        """Give it a folder that is root's or is missing, though nothing within. With no default user, do nothing."""
        if self.text is None or os.geteuid() or os.path.realpath(folder) == "/":
            return
        owner = self.account()[:2]
        os.makedirs(folder, 0o755, exist_ok=True)
        if os.lstat(folder).st_uid == 0:
            give(folder, owner)

    def take_empty_workspace(self) -> None:
        """As PID 1, whose file system is the sandbox's own, give it somewhere to work."""
        if self.text is None or os.getpid() != 1:
            return
        with contextlib.suppress(Refusal, OSError):
            if not os.path.lexists(SHARED_WORKSPACE) or not os.listdir(SHARED_WORKSPACE):
                self.hand_over(SHARED_WORKSPACE)


@functools.cache
def default_user() -> DefaultUser:
    """This daemon's, as it was set when the daemon started."""
    return DefaultUser(os.environ)


# ── Privileges ──────────────────────────────────────────────────────────────────────────────────

POWERED_OFF_STATUS = 86  # the daemon's exit status, by which a client tells this from a container that was stopped
_REBOOT_POWER_OFF = 0x4321FEDC
_CAP_SYS_BOOT = 22
# SYS_MODULE, SYS_RAWIO, SYS_PTRACE, SYS_ADMIN, SYS_BOOT, PERFMON and BPF
_WITHHELD_CAPABILITIES = (16, 17, 19, 21, _CAP_SYS_BOOT, 38, 39)
_DROP_FROM_BOUNDING_SET = 24
_CAPABILITY_VERSION_3 = 0x20080522


def _own_capabilities(which: bytes) -> int:
    """One of this process's sets, by its name in /proc, as bits. Raises OSError if /proc does not say."""
    with open("/proc/self/status", "rb") as file:
        return next(int(line.split()[1], 16) for line in file if line.startswith(which))


def can_power_off() -> bool:
    """Only PID 1 may: any other daemon shares a machine that is not its own to stop."""
    if os.getpid() != 1:
        return False
    with contextlib.suppress(OSError):
        return SETTINGS.poweroff_by_exit or bool(_own_capabilities(b"CapEff") >> _CAP_SYS_BOOT & 1)
    return False


def power_off() -> None:
    """End the guest and all that runs in it. It returns, having done nothing, unless `can_power_off`."""
    if not can_power_off():
        return
    log("info", "powering off")
    if not SETTINGS.poweroff_by_exit:
        os.sync()
        with contextlib.suppress(ImportError):
            c_library().reboot(_REBOOT_POWER_OFF)
    os._exit(POWERED_OFF_STATUS)


def withhold_capabilities(environ: Mapping[str, str]) -> None:
    """Act on AGENTD_DROP_EXEC_CAPABILITIES, or raise ValueError. It binds only threads that start afterwards."""
    name = "AGENTD_DROP_EXEC_CAPABILITIES"
    setting = environ.get(name, "0")
    if setting not in ("true", "1", "false", "0"):
        raise ValueError(f"{name} must be true, 1, false or 0")
    if BOOLEANS[setting]:
        try:
            _empty_inheritable_set()
            _narrow_bounding_set()
        except (OSError, ImportError) as error:
            raise ValueError(f"{name} needs CAP_SETPCAP, /proc and Python's ctypes: {error}") from error


def _empty_inheritable_set() -> None:
    """The kernel empties the ambient set with it."""
    import ctypes

    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable: their low words, and then their high ones
    check_libc(c_library().capget(header, sets))
    sets[2] = sets[5] = 0
    check_libc(c_library().capset(header, sets))


def _narrow_bounding_set() -> None:
    import ctypes

    present = _own_capabilities(b"CapBnd")
    for capability in _WITHHELD_CAPABILITIES:
        if present >> capability & 1:
            check_libc(c_library().prctl(_DROP_FROM_BOUNDING_SET, ctypes.c_ulong(capability), 0, 0, 0))


# ── Launches ────────────────────────────────────────────────────────────────────────────────────


class Field(NamedTuple):
    """One key of a start request: the JSON types that it takes, its default, and its line in the schema."""

    types: tuple[type, ...]
    default: object
    summary: str


START_FIELDS = {
    "exec_id": Field((str,), None, "The caller's name for this command. A repeat starts nothing."),
    "command": Field((list, str), None, "An argv, or lines of a script with shell. One string is a script."),
    "shell": Field((bool, str), False, "true for /bin/sh, or a shell's name or path."),
    "cwd": Field((str,), None, "Defaults to the daemon's own."),
    "env": Field((dict,), {}, "Set over the launch environment."),
    "user": Field((int, str), None, "A name or uid."),
    "group": Field((int, str), None, "A name or gid."),
    "timeout_sec": Field((int, float), None, "Stop it and its descendants after this much time awake."),
    "linger_sec": Field((int, float), None, "How long to keep reading pipes that outlive the command."),
    "stdin": Field((bool,), False, "Give the command a pipe rather than /dev/null."),
    "input_b64": Field((str,), None, "The command's whole stdin, in base64."),
    "keep_ends": Field((int,), None, "Only this many bytes at each end of each stream are wanted."),
    "reap_group_on_exit": Field((bool,), False, "Stop its descendants when the command exits."),
    "inherit_image_env": Field((bool,), False, "Start from the image's environment."),
    "login": Field((bool,), False, "Give PATH, HOME, USER and the user's groups, as a login would."),
    "poweroff_on_exit": Field((bool,), False, "Power the guest off once the command's group is gone."),
}
MAX_ARGUMENT = 100_000  # bytes; Linux takes 128 KiB in one argument
MAX_START_INPUT = 256 * KIB


def check_start(body: Json) -> Json:
    """The start request with its defaults filled in."""
    spec: Json = {}
    for name, field in START_FIELDS.items():
        value = body.get(name)
        spec[name] = field.default if value is None else value
        if value is None:
            continue
        if type(value) not in field.types or (isinstance(value, str) and not is_text(value)):
            raise malformed(f"{name} must be {' or '.join(kind.__name__ for kind in field.types)}, free of NUL")
    if isinstance(spec["command"], str):
        spec.update(command=[spec["command"]], shell=spec["shell"] or True)
    if not spec["exec_id"] or len(spec["exec_id"]) > 256:
        raise malformed("exec_id is required, and at most 256 characters")
    if spec["command"] is None or not all(map(is_text, spec["command"])) or spec["shell"] == "":
        raise malformed("command must be a list of strings free of NUL, and shell cannot be empty")
    if not all(0 <= spec[name] < 2**32 - 1 for name in ("user", "group") if isinstance(spec[name], int)):
        raise malformed("a uid or gid must fit in 32 bits")
    check_env(spec["env"])
    if spec["poweroff_on_exit"] and not can_power_off():
        raise Refusal(400, "poweroff_unavailable", "only a daemon that is PID 1, with CAP_SYS_BOOT, can power off")
    for name in ("timeout_sec", "linger_sec"):
        if spec[name] is not None and not 0 < spec[name] < 2**64:
            raise malformed(f"{name} must be a finite number of seconds above 0")
    if spec["keep_ends"] is not None and spec["keep_ends"] < 1:
        raise malformed("keep_ends must be at least 1")
    spec["input"] = _input_of(spec)
    return spec


def own_start(**fields: object) -> Json:
    """A checked start request for a child that the daemon runs outside its table of commands."""
    return check_start({"exec_id": "-", "command": [], **fields})


def _input_of(spec: Json) -> bytes | None:
    if spec["input_b64"] is None:
        return None
    if spec["stdin"]:
        raise malformed("input_b64 is the whole input, so it cannot go with stdin")
    try:
        data = base64.b64decode(spec["input_b64"], validate=True)
    except ValueError as error:
        raise malformed("input_b64 is not base64") from error
    if len(data) > MAX_START_INPUT:
        raise Refusal(413, "stdin_write_too_large", f"a start takes at most {MAX_START_INPUT} bytes of input")
    return data


def script_argv(shell: str, script: str) -> list[str]:
    """`shell -c script`. One too long for an argument is passed as several, and joined by eval."""
    data = os.fsencode(script)
    if len(data) <= MAX_ARGUMENT:
        looks_like_option = script.startswith(("-", "+"))
        return [shell, "-c", "--", script] if looks_like_option else [shell, "-c", script]
    parts = [os.fsdecode(data[start : start + MAX_ARGUMENT]) for start in range(0, len(data), MAX_ARGUMENT)]
    joined = "".join(f"${{{n + 1}}}" for n in range(len(parts)))
    return [shell, "-c", f'eval "set --; {joined}"', shell, *parts]


# The reason and the words for each error of starting a program, and of entering its working directory.
SPAWN_CAUSES: dict[int, tuple[str | None, str]] = {
    errno.ENOENT: ("program_not_found", "there is no such program, or no such interpreter on its first line"),
    errno.ENOTDIR: ("program_not_found", "a part of its path is not a directory"),
    errno.EACCES: ("not_executable", "it is not an executable file for this user"),
    errno.ENOEXEC: ("not_executable", "it is not a program, and has no #! line"),
    errno.ETXTBSY: ("not_executable", "it is still open for writing"),
    errno.E2BIG: ("arguments_too_long", "its arguments and environment are too large; upload the script as a file"),
}
CWD_CAUSES: dict[int, tuple[str | None, str]] = {
    errno.ENOENT: ("cwd_not_found", "does not exist"),
    errno.ENOTDIR: ("cwd_not_found", "is not a directory"),
}


class Launch(NamedTuple):
    """Everything needed to start one child. `executable` is where `argv[0]` was found, if we looked it up."""

    argv: list[str]
    env: dict[str, str]
    cwd: str | None
    account: Account
    executable: str | None = None

    def spawn(self, reactor: Reactor, on_exit: Callable[[int], object], **streams: int) -> Family:
        """Start the child, or refuse with the cause. `streams` are Popen's three."""
        try:
            options = {"cwd": self.cwd, **demotion(self.account), **streams, "executable": self.executable}
            if self.cwd is not None and "user" in options:  # Popen would enter the folder while it is still root
                options.update(cwd=None, preexec_fn=functools.partial(os.chdir, self.cwd))
            return reactor.spawn(self.argv, on_exit, env=self.env, **options)
        except (OSError, subprocess.SubprocessError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> Refusal:
        code = getattr(error, "errno", None) or 0
        if code in (errno.EMFILE, errno.ENFILE, errno.EAGAIN):
            return refusal_for(error)
        if refusal := self._explain_cwd(is_denied=not code and not has_one_id()):
            return refusal
        if code in (errno.EACCES, errno.ENOTDIR) and self._is_absent_from_path():
            code = errno.ENOENT  # the error came from a folder of PATH, and not from the program
        reason, cause = SPAWN_CAUSES.get(code, (None, os.strerror(code) if code else str(error)))
        if code in (errno.EPERM, errno.EINVAL):  # the second for an id that this user namespace lacks
            cause = f"the daemon may not become uid {self.account.uid}, gid {self.account.gid}"
            code = errno.EPERM
        return Refusal(500, "spawn_failed", f"cannot run {self.argv[0]!r:.200}: {cause}", errno=code, reason=reason)

    def _explain_cwd(self, *, is_denied: bool) -> Refusal | None:
        """`is_denied` says that the child failed to enter it as its user, though the daemon may be able to."""
        if self.cwd is None:
            return None
        try:
            os.stat(self.cwd and f"{self.cwd}/.")  # which fails just as entering it does
            if is_denied:
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            other = (None, f"cannot be entered: {error.strerror}")
            reason, cause = CWD_CAUSES.get(error.errno or 0, other)
            detail = f"the working directory {self.cwd!r:.500} {cause}"
            return Refusal(500, "spawn_failed", detail, errno=error.errno, reason=reason)
        return None

    def _is_absent_from_path(self) -> bool:
        program = self.executable or self.argv[0]
        paths = (os.path.join(self.cwd or "", folder, program) for folder in os.get_exec_path(self.env))
        return "/" not in program and not any(map(os.path.isfile, paths))


def plan_launch(spec: Json, environment: Environment) -> Launch:
    """Resolve a checked start request's user, environment and program. Starts nothing."""
    if spec["user"] is None:
        account = default_user().account(spec["group"], spec["login"])
    else:
        account = find_account(spec["user"], spec["group"], spec["login"])
    if environment.has_secrets and spec["user"] is None and account.uid == 0:
        detail = "this VM holds a secret that root can read, so a command must name its user"
        raise Refusal(409, "user_required", detail)
    env = environment.compose(account, spec["env"], spec["inherit_image_env"], spec["login"])
    if shell := spec["shell"]:
        program = "/bin/sh" if shell is True else environment.find(shell, env)
        if not program or not os.path.isabs(program):
            raise Refusal(400, "unknown_shell", f"this image has no shell named {shell!r}")
        return Launch(script_argv(program, "\n".join(spec["command"])), env, spec["cwd"], account)
    if not (argv := spec["command"]):
        raise malformed("command is empty")
    found = None if "PATH" in env or "/" in argv[0] else environment.find(argv[0], env)
    return Launch(argv, env, spec["cwd"], account, found)


# ── Execs ───────────────────────────────────────────────────────────────────────────────────────


class Stdin:
    """The write end of a command's stdin. With an offset, bytes already taken from that writer are skipped."""

    MAX_WRITERS = 256  # the counts of the least recent are forgotten

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.taken = dict[str, int]()
        self.lock = threading.Lock()
        self.ended = False
        self.stalled_at = -math.inf  # when a write last found the pipe full

    def write(self, data: bytes, offset: int | None, eof: bool, writer: str) -> None:
        """Write, and with `eof` then close. Refuses if it is closed, `offset` leaves a hole, or the command stalls."""
        deadline = CLOCK.now() + SETTINGS.stdin_write_timeout_secs
        try:
            with self.lock:
                self.taken[writer] = self.taken.pop(writer, 0)
                if len(self.taken) > self.MAX_WRITERS:
                    del self.taken[next(iter(self.taken))]
                self._feed(self._unseen(data, offset, self.taken[writer]), writer, deadline)
                self.ended |= eof
        finally:
            if self.ended:  # read after the lock is free, or an end() that found it taken could be missed
                self.end()

    def write_whole(self, data: bytes) -> None:
        """Write all the input and close, however slowly the command reads, unless it closes its end or exits."""
        while not self.ended:
            with contextlib.suppress(Refusal):
                self.write(data, 0, True, "start")

    def _unseen(self, data: bytes, offset: int | None, taken: int) -> memoryview:
        if offset is not None and offset > taken:
            raise Refusal(409, "stdin_offset", f"stdin is at byte {taken}, not {offset}", offset=taken)
        rest = memoryview(data)[0 if offset is None else taken - offset :]
        if self.ended and (rest or offset is None):
            raise Refusal(410, "stdin_closed", "stdin is closed")
        return rest

    def _feed(self, rest: memoryview, writer: str, deadline: float) -> None:
        while rest:
            try:
                written = os.write(self.fd, rest)
                self.taken[writer] += written
                rest = rest[written:]
            except BrokenPipeError:
                self.ended = True
                raise Refusal(410, "stdin_closed", "the command closed its stdin") from None
            except BlockingIOError:
                self.stalled_at = CLOCK.now()
                if self.stalled_at > deadline:
                    reached = self.taken[writer]
                    raise Refusal(408, "stdin_write_timeout", "the command is not reading", offset=reached) from None
                wait_for(self.fd, selectors.EVENT_WRITE, CLOCK.TICK)

    def end(self) -> None:
        """Close without waiting: a write in progress closes the pipe as it leaves."""
        self.ended = True
        if self.lock.acquire(blocking=False):
            fd = self.fd
            self.fd = -1
            self.lock.release()
            if fd >= 0:
                os.close(fd)


class Ends:
    """Lets the first `size` bytes of each stream pass, and holds back its last `size` for when the command ends."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.room = {STDOUT: size, STDERR: size}
        self.tails = {STDOUT: bytearray(), STDERR: bytearray()}
        self.skipped = {STDOUT: 0, STDERR: 0}

    def add(self, stream: int, data: bytes) -> bytes:
        """Take what the command wrote, and return the part that may pass now."""
        head = data[: self.room[stream]]
        self.room[stream] -= len(head)
        tail = self.tails[stream]
        tail += data[len(head) :]
        excess = max(len(tail) - self.size, 0)
        del tail[:excess]
        self.skipped[stream] += excess
        return head


def have_no_writers(pipes: Iterable[int]) -> bool:
    """Whether nothing more can come from these pipes than what they hold."""
    import select

    poller = select.poll()
    waiting = set(pipes)
    for fd in waiting:
        poller.register(fd, select.POLLHUP)
    return len(poller.poll(0)) == len(waiting)


class Exec:
    """One command. `changed` guards every field, and is notified on output and on the outcome.

    While its spool is full it is held: its pipes are not read, so that it blocks, and its alarms stand still.
    """

    def __init__(self, reactor: Reactor, spec: Json, on_finish: Callable[[Exec], object]) -> None:
        self.reactor = reactor
        self.on_finish = on_finish
        self.changed = threading.Condition()
        self.id: str = spec["exec_id"]
        self.reap = spec["reap_group_on_exit"]
        self.started_at = int(time.time())
        self.linger = max(spec["linger_sec"] or SETTINGS.output_linger_secs, 0.05)
        self.spool = Spool()
        self.ends: Ends | None = None
        if spec["keep_ends"] and spec["keep_ends"] <= SETTINGS.max_output_bytes:  # larger ones would fill the memory
            self.ends = Ends(spec["keep_ends"])
        self.pipes = dict[int, int]()
        self.family: Family | None = None
        self.stoppers = 0
        self.interruptions = 0
        self.timed_out = False
        self.lingered = False
        self.abandoned = False
        self.left_nothing = False  # it has ended, and a census since then found no descendant
        self.is_held = False
        self.held_alarms: dict[Callable[[], object], float] = {}  # and the seconds that each has left
        self.stdin: Stdin | None = None
        self.code: int | None = None
        self.outcome: Json | None = None
        self.failure: Exception | None = None
        self.acked_at: float | None = None
        self.last_read_at = 0.0

    @property
    def phase(self) -> str:
        """One of running, exited and acked."""
        if self.acked_at is not None:
            return "acked"
        return "exited" if self.outcome else "running"

    def start(self, launch: Launch, wants_stdin: bool, timeout: float | None) -> None:
        """Spawn the child and begin to read its output. The caller holds `changed`. A failure leaves no pipe open."""
        ours = dict[str, int]()
        theirs = dict[str, int]()
        names = ("stdout", "stderr", "stdin") if wants_stdin else ("stdout", "stderr")
        try:
            for name in names:
                if name == "stdin":
                    theirs[name], ours[name] = os.pipe()
                else:
                    ours[name], theirs[name] = os.pipe()
                if ours[name] >= os.sysconf("SC_OPEN_MAX") * 7 // 8:  # the rest are for connections and files
                    raise Refusal(429, "busy", "too many pipes are open; kill some commands, as /v1/procs lists")
                if launch.account.uid and not os.geteuid():  # or the child could not open /dev/stdout
                    give(theirs[name], launch.account[:2])
            self.family = launch.spawn(self.reactor, self._exited, **{"stdin": subprocess.DEVNULL, **theirs})
        except BaseException:
            for fd in ours.values():
                os.close(fd)
            raise
        finally:
            for fd in theirs.values():
                os.close(fd)
        self.stdin = Stdin(ours["stdin"]) if wants_stdin else None
        self.pipes = {ours["stdout"]: STDOUT, ours["stderr"]: STDERR}
        for fd in list(self.pipes):
            self.reactor.watch(fd, self._readable)
        if timeout:
            self.reactor.after(timeout, self._expired)

    def give_input(self, data: bytes | None) -> None:
        """Write the input that came with the start, if any did, on a thread that ends with the command."""
        if self.stdin and data is not None:
            in_thread(self.stdin.write_whole, data)

    def survivors(self, census: Census) -> list[int]:
        """The pids of the command and its descendants."""
        if not self.family:
            return []
        return sorted(process.pid for process in self.family.members(census))

    def has_live_group(self) -> bool:
        """Whether any process but a zombie is still in the command's own group."""
        family = self.family
        if not family or not family.has_group():
            return False
        with contextlib.suppress(OSError):  # no descriptor is free
            return any(process.group == family.leader for process in Census().by_pid.values())
        return True

    def stop(self) -> bool:
        """End the command and its descendants, and wait for that. False if none of them was alive."""
        with self.changed:
            self.stoppers += 1
        return self._stop()

    def time_out_now(self) -> None:
        """Kill it with no grace, and wait for no pipe that outlives it. The outcome follows shortly.

        If it has exited and only its pipes are open, a server that it put in a group of its own is spared.
        """
        with self.changed:
            self.timed_out = True
            self.lingered = True
        if self.family and self.code is None:
            self.family.kill()
        elif self.family:
            self.family.signal_group(signal.SIGKILL)
        self.reactor.after(0, self._linger_over)

    def _stop(self) -> bool:
        try:
            return self.family is not None and self.family.stop(SETTINGS.kill_grace_secs)
        finally:
            with self.changed:
                self.stoppers -= 1
                self._settle()

    def _stop_in_background(self) -> None:
        try:
            in_thread(self._stop)
        except RuntimeError:  # there is no thread to be had, perhaps because this very command has taken them all
            if self.family:
                self.family.kill()
        else:
            self.stoppers += 1

    def attach(self, reader: Cursor) -> None:
        """Keep the output for this reader. It takes the place of any that left from its offset or beyond."""
        with self.changed:
            self.spool.readers -= {old for old in self.spool.readers if old.has_left and old.offset >= reader.offset}
            self.spool.readers.add(reader)

    def read(self, reader: Cursor, patience: float) -> list[tuple[int, int, bytes]]:
        """An attached reader's next records, or none after `patience` seconds. The caller holds `changed`."""
        self.spool.readers.add(reader)  # again, if it was passed over
        if reader.offset >= self.spool.end and not self.outcome:
            reader.is_waiting = True
            self.changed.wait(patience)
            reader.is_waiting = False
        reader.active_at = self.last_read_at = CLOCK.awake
        records = self.spool.read(reader)
        if self.is_held:
            self._go_on_if_possible()
        return records

    def detach(self, reader: Cursor) -> None:
        """Hear that a reader's stream is over. Its place is kept for a while, since it may have been cut."""
        with self.changed:
            reader.has_left = True
            reader.active_at = self.last_read_at = CLOCK.awake
            if self.outcome and self.spool.resident <= Spool.RESIDENT_BLOCKS:  # nothing more will be dropped
                self.spool.readers.discard(reader)

    def review_readers(self) -> None:
        """Stop keeping output for readers that did not come back, or whose idleness blocks someone else."""
        with self.changed:
            self.spool.readers -= {reader for reader in self.spool.readers if self._has_lost_its_place(reader)}
            self._go_on_if_possible()

    def _has_lost_its_place(self, reader: Cursor) -> bool:
        idle = CLOCK.awake - reader.active_at
        if reader.has_left:
            return idle > SETTINGS.reader_grace_secs
        if reader.is_waiting or not self.is_held:
            return False
        if any(other.is_waiting for other in self.spool.readers):
            return idle > SETTINGS.reader_grace_secs
        blocks_stdin = self.stdin is not None and CLOCK.awake - self.stdin.stalled_at < 1
        return blocks_stdin and idle > SETTINGS.reader_blocking_stdin_secs

    def _must_hold(self) -> bool:
        return not self.outcome and self.spool.is_full and not have_no_writers(self.pipes)

    def _hold(self) -> None:
        self.is_held = True
        for fd in self.pipes:
            self.reactor.unwatch(fd)
        for alarm in (self._expired, self._linger_over):
            if (due := self.reactor.alarms.pop(alarm, None)) is not None:
                self.held_alarms[alarm] = due - CLOCK.now()

    def _go_on_if_possible(self) -> None:
        self.spool.make_room()
        if not self.is_held or self._must_hold():
            return
        self.is_held = False
        for fd in self.pipes:
            self.reactor.watch(fd, self._readable)
        while self.held_alarms:
            alarm, seconds = self.held_alarms.popitem()
            self.reactor.after(seconds, alarm)
        self._settle()

    def _readable(self, fd: int) -> None:
        if self.is_held or self.spool.resident:  # only this thread makes either so, and most output need not lock
            with self.changed:
                if not self.is_held and self._must_hold():
                    self._hold()
                if self.is_held:
                    return
        self._take(fd, 64 * KIB)

    def _take(self, fd: int, size: int) -> None:
        data = os.read(fd, size)
        with self.changed:
            if not data:
                del self.pipes[fd]
                self.reactor.unwatch(fd)
                os.close(fd)
                self._settle()
            elif not self.outcome:  # later output is dropped, but read, so that its writer lives on
                self._keep(self.pipes[fd], data)

    def _keep(self, stream: int, data: bytes) -> None:
        if self.ends:
            data = self.ends.add(stream, data)
        if data:
            self.spool.append(stream, data)
            self.changed.notify_all()

    def _keep_tails(self) -> Json:
        """Add to the spool what `ends` held back, and return what the outcome is to say of any skipped bytes."""
        ends = self.ends
        self.ends = None
        if not ends:
            return {}
        for stream, tail in ends.tails.items():
            self.spool.append(stream, bytes(tail))
        skipped = sum(ends.skipped.values())
        return {"skipped": skipped, "skipped_stderr": ends.skipped[STDERR], "truncated": True} if skipped else {}

    def _expired(self) -> None:
        with self.changed:
            if self.code is None:
                self.timed_out = True
                self._stop_in_background()

    def _exited(self, code: int) -> None:
        with self.changed:
            self.code = code
            self.reactor.alarms.pop(self._expired, None)
            self.held_alarms.pop(self._expired, None)
            if self.family:
                self.family.leader_exited = True
                self.family.has_group()
            if self.reap and not self.stoppers:
                self._stop_in_background()
            if self.is_held:
                self._go_on_if_possible()
            self._settle()

    def _linger_over(self) -> None:
        """What the command wrote before it exited is read first, however late the reactor comes to it."""
        with self.changed:
            for fd in list(self.pipes):
                if wait_for(fd, selectors.EVENT_READ, 0):
                    self._take(fd, MIB)  # the most that a pipe holds
                if fd in self.pipes and wait_for(fd, selectors.EVENT_READ, 0):
                    self._take(fd, 64 * KIB)  # its end, if nobody else holds it
            self.lingered = True
            self._settle()

    def _settle(self) -> None:
        """Publish the outcome once the child has exited, any stop is done, and the pipes end or outstay."""
        if self.outcome or self.code is None or self.stoppers or self.is_held:
            return
        if self.pipes and not self.lingered:
            if self._linger_over not in self.reactor.alarms:
                self.reactor.after(self.linger, self._linger_over)
            return
        self.reactor.alarms.pop(self._linger_over, None)
        skipped_fields = self._keep_tails()
        self.spool.finish()
        if self.stdin:
            self.stdin.end()
        self.outcome = {
            "exit_code": self.code if self.code >= 0 else None,
            "signal": -self.code if self.code < 0 else None,
            "timed_out": self.timed_out,
            "truncated": self.spool.lost or max(self.spool.totals.values()) > SETTINGS.max_output_bytes,
            "writers_may_be_alive": bool(self.pipes),
        }
        self.outcome.update(skipped_fields)
        self.on_finish(self)
        self.changed.notify_all()


class Execs:
    """Every command by id. Unacked output is never dropped: past a limit, new commands are refused.

    The table's lock is taken inside an exec's, never around it.
    """

    def __init__(self, reactor: Reactor, environment: Environment) -> None:
        self.reactor = reactor
        self.environment = environment
        self.lock = threading.Lock()
        self.all: dict[str, Exec] = {}
        self.running: set[Exec] = set()
        self.unacked: dict[Exec, int] = {}  # and the bytes that each holds in memory
        self.acked: dict[Exec, int] = {}  # oldest first, and the bytes that each holds anywhere
        self.unacked_bytes = 0
        self.acked_bytes = 0
        self.still_read: set[Exec] = set()  # acked, and to be released once their readers are through

    def get(self, exec_id: str) -> Exec:
        """The command with this id, or a 404."""
        if entry := self.all.get(exec_id):
            with entry.changed:  # held by its starter until the spawn has an answer
                if not entry.failure:
                    return entry
        raise Refusal(404, "unknown_exec", f"no command has the id {exec_id!r:.80}")

    def start(self, body: Json, reader: Cursor | None = None) -> Exec:
        """Check a start request and start its command. A known id gives the command that has it.

        A `reader` is attached to a new command before its first byte.
        """
        spec = check_start(body)
        launch = plan_launch(spec, self.environment)
        fresh = Exec(self.reactor, spec, self._finished)
        if reader:
            fresh.attach(reader)
        with fresh.changed:
            entry = self._admit(fresh)
            if entry is fresh:
                self._begin(fresh, launch, spec)
        with entry.changed:
            if entry.failure:
                raise entry.failure
        return entry

    def _begin(self, entry: Exec, launch: Launch, spec: Json) -> None:
        """Start a command that was just admitted. A failure is noted in it, and leaves nothing listed or running."""
        try:
            entry.start(launch, spec["stdin"] or spec["input"] is not None, spec["timeout_sec"])
            entry.give_input(spec["input"])
            if spec["poweroff_on_exit"]:
                in_thread(self._power_off_after, entry)
        except Exception as error:
            entry.failure = error
            with self.lock:
                self.running.discard(self.all.pop(entry.id))
            if entry.family:  # it has started, but there was no thread for its input or its power-off
                entry.time_out_now()

    def _power_off_after(self, entry: Exec) -> None:
        with entry.changed:
            entry.changed.wait_for(lambda: entry.outcome)
        while entry.has_live_group():
            time.sleep(CLOCK.TICK)
        ended_at = CLOCK.awake
        while self._is_awaited(entry, ended_at):
            time.sleep(0.05)
        time.sleep(CLOCK.TICK)  # for the answer to an ack to leave the guest
        power_off()

    def _is_awaited(self, entry: Exec, ended_at: float) -> bool:
        """Whether a finished command's result is being read, or may yet be asked for."""
        with entry.changed:
            has_reader = any(not reader.has_left for reader in entry.spool.readers)
        if entry in self.acked:
            return False
        quiet_sec = CLOCK.awake - max(ended_at, entry.last_read_at)
        return quiet_sec < (SETTINGS.idle_timeout_secs if has_reader else SETTINGS.poweroff_grace_secs)

    def _admit(self, fresh: Exec) -> Exec:
        with self.lock:
            if known := self.all.get(fresh.id):
                return known
            if len(self.running) >= SETTINGS.max_running_execs:
                raise Refusal(429, "busy", f"{len(self.running)} commands are running, which is the limit")
            held = len(self.unacked) + len(self.running)
            if held >= SETTINGS.max_unacked_execs or self.unacked_bytes >= SETTINGS.max_unacked_memory_bytes:
                raise Refusal(429, "too_many_unacked", f"{held} commands await their ack; ack some, as /v1/procs lists")
            self.all[fresh.id] = fresh
            self.running.add(fresh)
            return fresh

    def _finished(self, entry: Exec) -> None:
        if entry.failure:  # so nobody can ack it
            entry.spool.keep_last(0)
            return
        with self.lock:
            self.running.discard(entry)
            self.unacked[entry] = entry.spool.in_memory
            self.unacked_bytes += self.unacked[entry]

    def claim(self, entry: Exec) -> None:
        """Take the one ack. `release` follows once the output has been sent."""
        with entry.changed:
            if entry.phase != "exited":
                slug = "still_running" if entry.phase == "running" else "already_acked"
                raise Refusal(409, slug, f"the command is {slug.replace('_', ' ')}")
            entry.acked_at = CLOCK.awake

    def release(self, entry: Exec) -> None:
        """Cut a claimed command's output down to what a replay needs, and count it as acked."""
        with entry.changed:
            if any(reader.offset < entry.spool.end and not reader.has_left for reader in entry.spool.readers):
                self.still_read.add(entry)
                return
            self.still_read.discard(entry)
            with contextlib.suppress(OSError):
                entry.spool.keep_last(SETTINGS.stream_buffer_bytes)
            with self.lock:
                self.unacked_bytes -= self.unacked.pop(entry)
                self.acked[entry] = entry.spool.in_memory + entry.spool.on_disk
                self.acked_bytes += self.acked[entry]
        self.expire()

    def ack_quietly(self, exec_id: str) -> None:
        """Ack a command without sending its output. One that is unknown, running or acked is left as it is."""
        with contextlib.suppress(Refusal):
            entry = self.get(exec_id)
            self.claim(entry)
            self.release(entry)

    def _is_due(self, entry: Exec) -> bool:
        crowded = len(self.acked) > SETTINGS.max_acked_execs or self.acked_bytes > SETTINGS.max_acked_bytes
        return crowded or (entry.acked_at or 0) <= CLOCK.awake - SETTINGS.exec_ttl_secs

    def expire(self) -> None:
        """Forget the oldest acked commands. One with a live descendant stays listed, so that it can be killed."""
        due = []
        with self.lock:
            while self.acked and self._is_due(entry := next(iter(self.acked))):
                due.append(entry)
                self.acked_bytes -= self.acked.pop(entry)
        try:
            if not all(entry.left_nothing for entry in due):
                self._note_which_left_nothing(due)
        finally:
            for entry in due:
                self._forget(entry)

    def _note_which_left_nothing(self, due: list[Exec]) -> None:
        """One census serves every acked command, so that few commands pay for one."""
        with self.lock:
            ended = [entry for entry in (*due, *self.acked) if not entry.left_nothing]
        with contextlib.suppress(OSError):  # with no descriptor free, they all stay listed
            census = Census()
            for entry in ended:
                entry.left_nothing = not entry.survivors(census)

    def _forget(self, entry: Exec) -> None:
        with self.lock:
            if entry.left_nothing:
                del self.all[entry.id]
            else:
                self.acked[entry] = 0
                entry.acked_at = CLOCK.awake
        with entry.changed:
            entry.spool.keep_last(0)

    def tend(self) -> None:
        """The periodic work: review readers, note groups that have ended, ack what was abandoned, forget the old."""
        for entry in self.all.copy().values():
            if entry.family and (entry.spool.readers or entry.is_held):
                entry.review_readers()
            if entry.family and entry.outcome:
                entry.family.has_group()
            if entry.abandoned and entry.phase == "exited":
                self.ack_quietly(entry.id)
        for entry in self.still_read.copy():
            self.release(entry)
        self.expire()

    def interrupt_streams(self) -> None:
        """End every stream, so that its reader reconnects now rather than waiting on a frozen socket."""
        for entry in self.running.copy():
            if not entry.family:  # it has no stream yet, and a start that hangs holds its lock
                continue
            with entry.changed:
                entry.interruptions += 1
                entry.changed.notify_all()

    def shut_down(self) -> None:
        """Remove the spools and kill all that the daemon started, terminals too, because it is about to exit."""
        entries = self.all.copy().values()
        for entry in entries:
            with entry.changed:
                entry.outcome = entry.outcome or {"signal": signal.SIGKILL}
                entry.spool.keep_last(0)
        families = [entry.family for entry in entries if entry.family]

        def everyone(census: Census) -> set[Process]:
            return self.reactor.marks.bearers(census).union(*(family.members(census) for family in families))

        kill_all(everyone)


# ── Exec output ─────────────────────────────────────────────────────────────────────────────────

STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
FRAMES_TYPE, SSE_TYPE = "application/x-agentd-frames", "text/event-stream"
FIRST_HEARTBEAT_SEC = 0.25
Event = tuple[int, int, bytes]  # kind, offset, and the output or a JSON object


def stream_text(entry: Exec, stream: int) -> Iterator[str]:
    """The start of one stream as text, up to the size of a JSON answer."""
    cursor = Cursor(0)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    left = min(entry.spool.totals[stream], SETTINGS.max_output_bytes)
    while left and cursor.offset < entry.spool.end:
        with entry.changed:
            data = b"".join(data for _, kind, data in entry.spool.read(cursor) if kind == stream)[:left]
        left -= len(data)
        yield decoder.decode(data)
    yield decoder.decode(b"", final=True)


def result_json(entry: Exec, phase: str) -> Iterator[bytes]:
    """A finished command's result as one JSON object, in pieces, so that its output is never all in memory."""
    with entry.changed:
        fields = {"exec_id": entry.id, "phase": phase, **(entry.outcome or {})}
        if entry.spool.lost or (entry.spool.file and entry.spool.file.is_gone):
            fields["truncated"] = True  # since the exit, by an ack or by a command that cleaned the folder
    yield compact(fields)[:-1]
    for stream, name in STREAM_NAMES.items():
        yield f',"{name}":"'.encode()
        for text in stream_text(entry, stream):
            yield json.dumps(text, ensure_ascii=False)[1:-1].encode()
        yield b'"'
    if entry.spool.lost and not fields.get("truncated"):
        raise Refusal(409, "changed", "the output was released while it was being read")
    yield b"}"


def follow(entry: Exec, cursor: Cursor, heartbeat: float) -> Iterator[list[Event]]:
    """Batches of events for an attached reader. The last ends with EXIT, unless a suspend interrupts.

    The first comes soon: until then a client would send its start again, also to a daemon that has since restarted.
    """
    patience = min(heartbeat, FIRST_HEARTBEAT_SEC)
    offset = cursor.offset
    spool = entry.spool
    interruptions = entry.interruptions
    while entry.interruptions == interruptions:
        with entry.changed:
            records = entry.read(cursor, patience)
            outcome = entry.outcome if cursor.offset >= spool.end else None
        patience = heartbeat
        events: list[Event] = []
        resumes = records[0][0] if records else cursor.offset
        if resumes > offset:
            events.append((GAP, offset, compact({"from": offset, "to": resumes})))
        events += [(stream, start, data) for start, stream, data in records]
        offset = cursor.offset
        if outcome:
            yield [*events, (EXIT, offset, compact({**outcome, "offset": spool.end}))]
            return
        yield events or [(HEARTBEAT, offset, b"")]


def as_frames(events: list[Event]) -> bytes:
    """Events in the raw stream's format."""
    return b"".join([part for kind, _, data in events for part in (FRAME.pack(kind, len(data)), data)])


def as_sse(events: list[Event]) -> bytes:
    """Events as server-sent events, with output in base64."""
    lines = []
    for kind, offset, data in events:
        if kind == HEARTBEAT:
            lines.append(b":\n\n")
        elif kind in (GAP, EXIT):
            lines.append(b"event: %b\ndata: %b\n\n" % (b"gap" if kind == GAP else b"exit", data))
        else:
            shape = b'event: output\ndata: {"offset":%d,"stream":"%b","output":"%b"}\n\n'
            for start in range(0, len(data), 16 * KIB):
                text = base64.b64encode(data[start : start + 16 * KIB])
                lines.append(shape % (offset + start, STREAM_NAMES[kind].encode(), text))
    return b"".join(lines)


def send_events(request: Request, entry: Exec, reader: Cursor, heartbeat: float) -> None:
    """Answer with a command's events from the reader's offset: raw frames if Accept names them, and else SSE."""
    entry.attach(reader)
    request.peer.send_timeout = SETTINGS.stream_send_timeout_secs
    try:
        _send_batches(request, follow(entry, reader, heartbeat), reader.offset, entry.spool)
    finally:
        request.peer.send_timeout = SETTINGS.send_timeout_secs
        entry.detach(reader)


def _send_batches(request: Request, batches: Iterator[list[Event]], offset: int, spool: Spool) -> None:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    # A cut loses what is in flight. Compressed without limit, that could be more than the spool keeps behind a reader.
    slack = SETTINGS.reconnect_window_bytes / 4
    may_hold = functools.partial(spool.can_keep, (MAX_STREAM_RATIO + 1) * MOST_BYTES_IN_PIECES)
    if FRAMES_TYPE not in request.headers.get("accept", ""):
        request.stream(SSE_TYPE, map(as_sse, batches), headers, slack, may_hold)
        return
    first = next(batches, [(HEARTBEAT, offset, b"")])
    if first[-1][0] == EXIT:
        request.reply(200, as_frames(first), FRAMES_TYPE)
    else:
        request.stream(FRAMES_TYPE, map(as_frames, itertools.chain([first], batches)), headers, slack, may_hold)


# ── Lifecycle ───────────────────────────────────────────────────────────────────────────────────

HOOK_PREFIX = "/aws/lambda-microvms/runtime/v1"
HANDLER_FOLDER = "/etc/agentd/hooks.d"
MAX_LOGGED_HOOKS = 64


def parse_key(payload: Json, name: str) -> bytes:
    """One of a run hook's two X25519 keys, or a refusal that does not show it."""
    try:
        key = base64.b64decode(payload[name], validate=True)
    except (KeyError, TypeError, ValueError):
        key = b""
    if len(key) != 32 or not any(key):
        raise malformed(f"{name} must be 32 bytes, not all zero, in base64; the two identity keys come together")
    return key


def parse_payload(body: bytes) -> tuple[bytes, dict[str, str], tuple[bytes, bytes] | None]:
    """The token, launch environment and tunnel keys in a run hook. Errors name keys, never values."""
    text = parse_json(body).get("runHookPayload")
    if not isinstance(text, str):
        raise malformed("runHookPayload must be a string that holds a JSON object")
    payload = parse_json(text.encode(errors="surrogatepass"))
    token = payload.get("agent_token", "")
    if not (is_text(token) and token):
        raise malformed("agent_token must be a string that is not empty")
    env = payload.get("env")
    keys = None
    if payload.get("identity_seed") is not None or payload.get("identity_host_public_key") is not None:
        keys = parse_key(payload, "identity_seed"), parse_key(payload, "identity_host_public_key")
    return os.fsencode(token), {} if env is None else check_env(env), keys


def replace_text(path: str, text: str) -> None:
    """Put a new file with this one line at `path`."""
    with contextlib.suppress(OSError):
        os.unlink(path)  # it may be read-only, or a link
    with open(path, "w", encoding="ascii") as file:
        file.write(text + "\n")


def replace_boot_id() -> None:
    """Mount a fresh id over the kernel's, which cannot be written. It needs CAP_SYS_ADMIN."""
    import ctypes
    import uuid

    source = "/run/agentd-boot-id"
    bind = ctypes.c_ulong(4096)  # MS_BIND
    replace_text(source, str(uuid.uuid4()))
    check_libc(c_library().mount(source.encode(), b"/proc/sys/kernel/random/boot_id", None, bind, None))


def repair_identity() -> list[Json]:
    """Replace what every VM restored from one snapshot would otherwise share."""
    machine = os.urandom(16).hex()
    steps: dict[str, Callable[[], None]] = {
        "machine-id": lambda: replace_text("/etc/machine-id", machine),
        "hostname": lambda: socket.sethostname(f"microvm-{machine[:12]}"),
        "boot-id": replace_boot_id,
        "random-seed": lambda: os.unlink("/var/lib/systemd/random-seed"),
        "cached-credential": lambda: os.unlink("/var/lib/dbus/machine-id"),
    }
    report = []
    for name, step in steps.items():
        try:
            step()
            report.append({"name": name, "outcome": "repaired"})
        except FileNotFoundError:
            report.append({"name": name, "outcome": "not_applicable"})
        except (OSError, ImportError) as error:
            report.append({"name": name, "outcome": "failed", "error": str(error)})
    return report


def run_privately(reactor: Reactor, launch: Launch, seconds: float) -> tuple[Json, Json]:
    """Run a command outside the table of execs, to its end or its budget: the outcome and the output's start."""
    entry = Exec(reactor, own_start(linger_sec=seconds), lambda _: None)
    with entry.changed:
        entry.start(launch, wants_stdin=False, timeout=None)
        if not entry.changed.wait_for(lambda: entry.outcome, seconds):
            entry.time_out_now()
            entry.changed.wait_for(lambda: entry.outcome, 2)
        output = {name: "".join(stream_text(entry, stream))[: 4 * KIB] for stream, name in STREAM_NAMES.items()}
        entry.spool.keep_last(0)
    return entry.outcome or {"timed_out": True}, output


class Lifecycle:
    """The one-shot bootstrap, and what the platform's hooks did."""

    def __init__(self, reactor: Reactor, environment: Environment) -> None:
        self.reactor = reactor
        self.environment = environment
        self.lock = threading.Lock()
        self.handling = threading.RLock()
        self.token = b""
        self.instance = ""
        self.ready = False
        self.keys: tuple[bytes, bytes] | None = None
        self.hooks: list[Json] = []
        self.hooks_dropped = 0
        self.identity_steps: list[Json] = []

    def observe(self, hook: str) -> Json | None:
        """Log a call. The earliest are kept, because those are the platform's and later ones may be forged."""
        with self.lock:
            if len(self.hooks) >= MAX_LOGGED_HOOKS:
                self.hooks_dropped += 1
                return None
            seen = {"hook": hook, "fired_at": int(time.time())}
            self.hooks.append(seen)
        log("info", "hook", hook=hook)
        return seen

    def bootstrap(self, token: bytes, env: dict[str, str], keys: tuple[bytes, bytes] | None, seen: Json | None) -> None:
        """The first token wins. The VM reads as ready only once repair and the run handler are done."""
        with self.lock:
            if won := not self.token:
                self.token = token
                self.keys = keys
                self.environment.launch = env
                self.instance = SETTINGS.instance or os.urandom(8).hex()
        if not compare_digest(token, self.token):
            raise Refusal(409, "already_bootstrapped", "another token is already installed")
        if won:
            try:
                self.identity_steps = repair_identity() if SETTINGS.repair_identity else []
                self.handle(seen)
            finally:
                self.ready = True
        while not self.ready:
            time.sleep(0.01)

    def handle(self, seen: Json | None) -> None:
        """Run the image's handler for a logged hook, if it has one, and note how that went."""
        if not seen or not os.path.lexists(path := os.path.join(HANDLER_FOLDER, seen["hook"])):
            return
        with self.handling:
            began = time.monotonic()
            outcome = self._run_handler(path, seen["hook"])
            report = {"exit_code": None, "signal": None, "timed_out": False, **outcome}
            seen["handler"] = {**report, "duration_ms": int((time.monotonic() - began) * 1000)}

    def _run_handler(self, path: str, hook: str) -> Json:
        """How it ended, or else an `error`."""
        if not os.path.isfile(path):
            return {"error": "not a regular file"}
        if not os.access(path, os.X_OK):
            return {"error": "not executable"}
        account = find_account(None, None, login=False)
        env = self.environment.compose(account, {"AGENTD_HOOK": hook}, image=True, login=False)
        launch = Launch([path], env, "/", account)
        try:
            outcome, output = run_privately(self.reactor, launch, SETTINGS.hook_handler_timeout_secs)
        except (Refusal, OSError) as error:
            return {"error": f"spawn failed: {error}"}
        ending = {key: outcome.get(key) for key in ("exit_code", "signal", "timed_out")}
        log("info", "hook handler", hook=hook, **ending, **output)
        return ending

    def warm(self) -> None:
        """Take the first command's path once: pages that validate touches are prefetched at launch."""
        spec = own_start(command="echo warm", user=os.geteuid(), login=True)
        with contextlib.suppress(Refusal, OSError):
            output = run_privately(self.reactor, plan_launch(spec, self.environment), 5)
            hashlib.sha256(b"".join(gunzip(gzip([compact(output)]))))


# ── Held secrets ────────────────────────────────────────────────────────────────────────────────

MAX_HELD_SECRETS = 64
MAX_GUEST_GATEWAY_CONNECTIONS = 200  # which leaves the daemon's own callers their descriptors, and their streams
_SECRET_KEYS = ("name", "url", "value", "placeholder")
_OWN_PROXY_VARIABLES = ("https_proxy", "http_proxy", "no_proxy", "ssl_cert_file", "ssl_cert_dir")
_PR_SET_DUMPABLE_OPTION = 4


def serve_each(listener: socket.socket, serve: Callable[[socket.socket], object], room: threading.Semaphore) -> None:
    """For ever, give each connection to `serve` on a thread of its own. Past the `room`, they wait their turn."""

    def serve_one(connection: socket.socket) -> None:
        try:
            with connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                serve(connection)
        finally:
            room.release()

    while True:
        try:
            connection, _ = listener.accept()
        except OSError:  # out of descriptors
            time.sleep(0.05)
            continue
        room.acquire()
        try:
            in_thread(serve_one, connection)
        except RuntimeError:  # there is no thread to be had
            connection.close()
            room.release()


def _parse_secret(fields: object) -> SecretPlan:
    if not isinstance(fields, dict) or not all(is_text(fields.get(key)) and fields[key] for key in _SECRET_KEYS):
        raise malformed(f"a secret is an object of strings that are not empty: {', '.join(_SECRET_KEYS)}")
    name, url, value, placeholder = (fields[key] for key in _SECRET_KEYS)
    return {"name": name, "url": url, "value": value, "placeholder": placeholder}


def _gateway_for(secret: SecretPlan) -> Gateway:
    proxy_env = {name: value for name, value in os.environ.items() if name.lower() in _OWN_PROXY_VARIABLES}
    try:
        return Gateway({"allow": [], "allow_public": [], "secrets": [secret], "proxy_env": proxy_env}, lambda _: None)
    except ValueError as error:
        raise malformed(str(error)) from None


def _close_own_memory() -> None:
    """Dump no core, and let nobody but root read this process. Another user cannot read root's in any case."""
    is_closed = False
    with contextlib.suppress(ImportError, OSError):
        is_closed = c_library().prctl(_PR_SET_DUMPABLE_OPTION, 0, 0, 0, 0) == 0
    if not is_closed and os.geteuid():
        raise Refusal(500, "internal", "the daemon cannot hide its memory from its commands; it needs ctypes, or root")


class _HeldSecret(NamedTuple):
    gateway: Gateway
    placeholder: str
    port: int


class HeldSecrets:
    """Keys that are in this process's memory and nowhere else. Each has a loopback port, and a thread that accepts."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._lock = threading.Lock()
        self._held: dict[str, _HeldSecret] = {}
        self._room = threading.Semaphore(MAX_GUEST_GATEWAY_CONNECTIONS)

    def update(self, body: Json) -> Json:
        """Take a request's `secrets` and `env`, and return the port and placeholder of every secret that is held."""
        listed = body.get("secrets")
        if not isinstance(listed, (list, type(None))):
            raise malformed("secrets must be a list")
        secrets = {secret["name"]: secret for secret in map(_parse_secret, listed or [])}
        env = {} if body.get("env") is None else check_env(body["env"])
        with self._lock:
            if len(self._held.keys() | secrets.keys()) > MAX_HELD_SECRETS:
                raise Refusal(413, "too_large", f"the daemon holds at most {MAX_HELD_SECRETS} secrets")
            self._hold(secrets)
            self._environment.launch = self._environment.launch | env
            return {name: {"port": held.port, "placeholder": held.placeholder} for name, held in self._held.items()}

    def _hold(self, secrets: Mapping[str, SecretPlan]) -> None:
        for name in secrets.keys() & self._held.keys():  # so that commands that are running can use the new key
            secrets[name]["placeholder"] = self._held[name].placeholder
        gateways = {name: _gateway_for(secret) for name, secret in secrets.items()}
        for name, gateway in gateways.items():
            _close_own_memory()
            self._environment.has_secrets = True
            if name in self._held:
                self._held[name] = self._held[name]._replace(gateway=gateway)
                continue
            listener = socket.create_server(("127.0.0.1", 0))
            self._held[name] = _HeldSecret(gateway, secrets[name]["placeholder"], listener.getsockname()[1])
            in_thread(serve_each, listener, functools.partial(self._serve, name), self._room)

    def _serve(self, name: str, connection: socket.socket) -> None:
        self._held[name].gateway.serve_secret(connection, name)


# ── Files ───────────────────────────────────────────────────────────────────────────────────────

Owner = Optional[tuple[int, int]]  # None leaves what is created to the daemon's own user
KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
SMALL_FILE_BYTES = 64 * KIB  # which takes in /proc and /sys, where sizes mean nothing
ENDLESS_DEVICES = ("/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
SCRATCH_NAME = re.compile(r"\.agentd-[0-9a-f]{16}\.(part|spool)")


class Sink(Protocol):
    """Where an upload's bytes go. Exactly one of `finish` and `abort` succeeds, last."""

    def feed(self, data: bytes) -> None:
        """Take the next bytes. After an exception, only `abort` is called."""

    def finish(self) -> Json | None:
        """Put everything in place, and return the reply's body, if it has one."""

    def abort(self) -> None:
        """Remove what is half written, and free every descriptor."""


def not_a_directory(path: str) -> Refusal:
    """The 400 for a path that should have been a folder."""
    return Refusal(400, "bad_path", f"{path} is not a directory", errno=errno.ENOTDIR)


def not_a_file(path: str) -> Refusal:
    """The 400 for a path that should have been a regular file."""
    if path.endswith("/") or os.path.isdir(path):
        return Refusal(400, "bad_path", f"{path} is a directory", errno=errno.EISDIR)
    return Refusal(400, "bad_path", f"{path} is not a regular file", reason="not_a_regular_file")


def scratch_name() -> str:
    """An unused name for a file that is being written. Listings and walks leave such names out."""
    return f".agentd-{os.urandom(8).hex()}.part"


def parse_mode(text: str | None) -> int | None:
    """Permission bits from octal text, or None for None."""
    if text is not None and not re.fullmatch(r"(0o)?0*[0-7]{1,4}", text):
        raise malformed("mode must be octal, at most 7777")
    return None if text is None else int(text, 8)


def parse_owner(text: str | None, path: str) -> Owner:
    """`user[:group]`, or `inherit` for the owner of the path or else of its nearest existing parent."""
    if text == "inherit":
        while not os.path.exists(path):
            path = os.path.dirname(path)
        found = os.stat(path)
        return (found.st_uid, found.st_gid) if found.st_uid and not os.geteuid() else None
    if text is None:
        return None
    user, _, group = text.partition(":")
    account = find_account(user, group or None, login=True)
    return account.uid, account.gid


def make_folders(path: str, owner: Owner) -> None:
    """Make a path a folder, with its parents. Only those that were missing are given to `owner`."""
    missing = []
    while path and not os.path.isdir(path):
        if os.path.lexists(path):
            raise not_a_directory(path)
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o755)
            give(folder, owner)


def describe(path: str, follow: bool = False) -> Json:
    """The JSON of /v1/fs/stat for a path. A link is described itself, unless `follow` is set."""
    found = os.stat(path, follow_symlinks=follow)
    return {
        "name": os.path.basename(path.rstrip("/")),
        "type": KINDS.get(stat.S_IFMT(found.st_mode), "other"),
        "size": found.st_size,
        "mode": f"{stat.S_IMODE(found.st_mode):04o}",
        "mtime": found.st_mtime,
        "uid": found.st_uid,
        "gid": found.st_gid,
        "target": os.readlink(path) if stat.S_ISLNK(found.st_mode) else None,
    }


def read_chunks(fd: int) -> Iterator[bytes]:
    """The rest of a file, at most a CHUNK at a time."""
    return iter(lambda: os.read(fd, CHUNK), b"")


def copy_content(source: int, target: int) -> None:
    """Write all of one open file, from its start, to another."""
    os.lseek(source, 0, os.SEEK_SET)
    for chunk in read_chunks(source):
        write_all(target, chunk)


def between_lines(chunks: Iterable[bytes], first: int, last: int) -> Iterator[bytes]:
    """Lines `first` to `last`, counted from 1, each with its newline."""
    line = 1

    def start_of(wanted: int, chunk: bytes) -> int:
        ahead = min(max(wanted - line, 0), len(chunk))
        parts = chunk.split(b"\n", ahead)
        return len(chunk) - len(parts[-1]) if len(parts) > ahead else len(chunk)

    for chunk in chunks:
        breaks = chunk.count(b"\n")
        if line + breaks >= first:
            end = start_of(last + 1, chunk) if line + breaks > last else None
            yield chunk[start_of(first, chunk) : end]
        line += breaks
        if line > last:
            return


def refuse_if_over(path: str, found: os.stat_result, max_bytes: int) -> None:
    """Refuse with 413 a file that is sure to be too large. Any other is left to the reader, who counts."""
    is_endless = stat.S_ISCHR(found.st_mode) and os.path.realpath(path) in ENDLESS_DEVICES
    if is_endless or (stat.S_ISREG(found.st_mode) and found.st_size > max(max_bytes, SMALL_FILE_BYTES)):
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # a denied permission comes first
        raise Refusal(413, "too_large", f"{path} is over {max_bytes} bytes")


def send_file(request: Request, fd: int, offset: int) -> None:
    """Answer with an open file from `offset`: compressed if that pays, and else straight from the kernel."""
    found = os.fstat(fd)
    headers = {
        "ETag": f'"{found.st_ino:x}-{found.st_size:x}-{found.st_ctime_ns:x}"',
        "agentd-mode": f"{stat.S_IMODE(found.st_mode):04o}",
        "agentd-size": str(found.st_size),
    }
    if offset:
        os.lseek(fd, offset, os.SEEK_SET)
    left = found.st_size - offset
    if left <= SMALL_FILE_BYTES or request.acts_as_user:
        request.send(BYTES_TYPE, read_chunks(fd), headers)
    elif left > request.least_detour or (request.takes_gzip and compresses(fd, offset, found.st_size)):
        request.stream(BYTES_TYPE, read_chunks(fd), headers)
    else:
        request.peer.send(request.head(200, {"Content-Type": BYTES_TYPE, "Content-Length": left, **headers}))
        _send_from_kernel(request.peer, fd, offset, found.st_size)


def _send_from_kernel(peer: Peer, fd: int, offset: int, end: int) -> None:
    while offset < end:
        sent = peer.transmit(os.sendfile, peer.sock.fileno(), fd, offset, min(end - offset, 8 * MIB))
        if not sent:
            raise Hangup  # the file shrank
        offset += sent


def compresses(fd: int, start: int, end: int) -> bool:
    """Whether samples from this range of a file shrink by a tenth."""
    sample = b"".join(os.pread(fd, 4 * KIB, at) for at in range(start, end, (end - start) // 8))
    return len(zlib.compress(sample, 1)) < 0.9 * len(sample)


class RoomWatch:
    """Holds a writer to the disk reserve, looking once every few megabytes."""

    def __init__(self) -> None:
        self.credit = 0

    def spend(self, fd: int, size: int) -> None:
        """Count `size` bytes about to be written to this descriptor's disk. Refuses with 507 at the reserve."""
        self.credit -= size
        if self.credit < 0:
            require_room(fd, size)
            self.credit = 4 * MIB


class Draft:
    """A file that is being written in a folder. It has no name there, or where that cannot be, a scratch name."""

    def __init__(self, folder: int) -> None:
        self._scratch = ""
        self._folder = os.dup(folder)
        try:
            self.fd = self._open()
        except OSError:
            os.close(self._folder)
            raise

    def _open(self) -> int:
        if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):  # the only way to give it a name later
            with contextlib.suppress(OSError):
                return os.open(".", os.O_RDWR | os.O_TMPFILE, 0o600, dir_fd=self._folder)
        self._scratch = scratch_name()
        return os.open(self._scratch, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._folder)

    def put(self, folder: int, name: str) -> None:
        """Give it this name, in one step, in place of any file or link that has it."""
        if not self._scratch:
            source = f"/proc/self/fd/{self.fd}"
            with contextlib.suppress(FileExistsError):
                os.link(source, name, dst_dir_fd=folder)
                return
            self._scratch = scratch_name()  # a link cannot replace, and a rename needs a name to start from
            os.link(source, self._scratch, dst_dir_fd=self._folder)
        os.rename(self._scratch, name, src_dir_fd=self._folder, dst_dir_fd=folder)
        self._scratch = ""

    def close(self) -> None:
        """Free its descriptors. Unless it was put in place, nothing of it is left. A repeat does nothing."""
        if self.fd < 0:
            return
        if self._scratch:
            with contextlib.suppress(OSError):
                os.unlink(self._scratch, dir_fd=self._folder)
        os.close(self._folder)
        os.close(self.fd)
        self.fd = -1


class FileSink:
    """Writes a draft and puts it in place at the end, so a failed upload leaves the old file."""

    def __init__(self, path: str, mode: int | None, owner_text: str | None, size: int) -> None:
        self.path = os.path.realpath(path)
        self.room = RoomWatch()
        self.owner = parse_owner(owner_text, self.path)
        self.mode = 0o644 if mode is None else mode
        old = os.stat(self.path) if os.path.exists(self.path) else None
        if path.endswith("/") or (old and not stat.S_ISREG(old.st_mode)):
            raise not_a_file(path)
        if old and mode is None:
            self.mode = stat.S_IMODE(old.st_mode)
        if old and not self.owner and not os.geteuid():
            self.owner = old.st_uid, old.st_gid
        self.folder, self.name = os.path.split(self.path)
        make_folders(self.folder, self.owner)
        require_room(self.folder, size)
        with self._in_folder() as folder:
            self.draft = Draft(folder)

    @contextlib.contextmanager
    def _in_folder(self) -> Iterator[int]:
        """The target's folder. An error within the block names the target."""
        try:
            with opened(self.folder, os.O_PATH | os.O_DIRECTORY) as folder:
                yield folder
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from error

    def feed(self, data: bytes) -> None:
        """Append to the draft."""
        self.room.spend(self.draft.fd, len(data))
        write_all(self.draft.fd, data)

    def finish(self) -> None:
        """Set the owner and mode, and put the file in the target's place."""
        give(self.draft.fd, self.owner)
        os.fchmod(self.draft.fd, self.mode)
        try:
            with self._in_folder() as folder:
                self.draft.put(folder, self.name)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            with opened(self.path, os.O_WRONLY | os.O_TRUNC) as target:  # a mount point, as a container's /etc/hosts is
                copy_content(self.draft.fd, target)
        self.draft.close()

    def abort(self) -> None:
        """Drop the draft."""
        self.draft.close()


def stat_if_there(path: str) -> os.stat_result | None:
    """What a path leads to, or None. Unlike `realpath`, it fails wherever the kernel would not let this user pass."""
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _open_staging(folder: str) -> int:
    for place in (folder, "/tmp"):
        with contextlib.suppress(OSError):
            return os.open(place, os.O_RDWR | os.O_TMPFILE, 0o600)
    return os.memfd_create("upload")


class InPlaceSink:
    """Writes as a shell's `>` does, so an old file's own permissions decide. It begins once every byte has come."""

    def __init__(self, path: str, mode: int | None) -> None:
        self._path = path
        self._mode = mode
        self._room = RoomWatch()
        old = stat_if_there(path)
        if path.endswith("/") or (old and not stat.S_ISREG(old.st_mode)):
            raise not_a_file(path)
        folder = os.path.dirname(path) or "."
        if old:
            os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # for its error
        else:
            make_folders(folder, None)
        self._staged = _open_staging(folder)

    def feed(self, data: bytes) -> None:
        """Put the bytes by."""
        self._room.spend(self._staged, len(data))
        write_all(self._staged, data)

    def finish(self) -> None:
        """Make or empty the file, and fill it."""
        require_room(os.path.dirname(self._path) or ".", os.fstat(self._staged).st_size)
        flags = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK
        with open(os.open(self._path, flags, 0o666 if self._mode is None else self._mode), "wb", 0) as file:
            self._set_mode(file.fileno())  # which, if it is not allowed, leaves the old content
            file.truncate()
            copy_content(self._staged, file.fileno())
            self._set_mode(file.fileno())  # a write clears the set-id bits
        self.abort()

    def _set_mode(self, fd: int) -> None:
        if self._mode is not None and self._mode != stat.S_IMODE(os.fstat(fd).st_mode):
            os.fchmod(fd, self._mode)

    def abort(self) -> None:
        """Drop what was put by."""
        os.close(self._staged)


def remove_path(path: str, recursive: bool) -> None:
    """Remove a file, a link or a folder, which must be empty unless `recursive`. The root is refused."""
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif os.path.realpath(path) == "/":
        raise Refusal(400, "bad_path", "the root directory cannot be removed")
    elif recursive:
        shutil.rmtree(path)
    else:
        os.rmdir(path)


def move_between_disks(source: str, target: str) -> None:
    """Do as a rename would: the target is replaced in one step or not at all, and owners stay as they are."""
    folder = os.path.realpath(os.path.dirname(target))
    is_tree = stat.S_ISDIR(os.lstat(source).st_mode)
    if is_tree and f"{folder}/".startswith(os.path.join(os.path.realpath(source), "")):
        raise Refusal(400, "bad_path", f"{source} cannot be moved into itself", errno=errno.EINVAL)
    staging = os.path.join(folder, scratch_name())
    copy = os.path.join(staging, "copy")
    os.mkdir(staging, 0o700)  # so that nobody can run a set-id program while it has the wrong owner
    try:
        if is_tree:
            shutil.copytree(source, copy, symlinks=True)
        else:
            shutil.copy2(source, copy, follow_symlinks=False)
        if not os.geteuid():
            _copy_owners(source, copy)
        os.rename(copy, target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    remove_path(source, recursive=True)


def _copy_owners(source: str, copy: str) -> None:
    wanted = os.lstat(source)
    found = os.lstat(copy)
    if (found.st_uid, found.st_gid) != (wanted.st_uid, wanted.st_gid):
        give(copy, (wanted.st_uid, wanted.st_gid))
    if stat.S_ISDIR(found.st_mode):
        for name in os.listdir(copy):
            _copy_owners(os.path.join(source, name), os.path.join(copy, name))


# ── Trees ───────────────────────────────────────────────────────────────────────────────────────


def too_many_members() -> Refusal:
    """The 413 for a tree past `max_tar_members`."""
    return Refusal(413, "too_large", f"the tree has more than {SETTINGS.max_tar_members} members")


def require_directory(path: str) -> None:
    """Raise unless the path is a folder, or a link to one."""
    if not stat.S_ISDIR(os.stat(path).st_mode):
        raise not_a_directory(path)


def walk(root: str, skip: Callable[[str], object] | None = None) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Everything under a folder by relative name, parents first. Links are not followed."""
    pending = [""]
    while pending:
        prefix = pending.pop()
        with contextlib.suppress(FileNotFoundError), os.scandir(f"{root}/{prefix}") as listing:
            for item in sorted(listing, key=lambda item: item.name):
                name = prefix + item.name
                if not (skip and skip(name)) and not SCRATCH_NAME.fullmatch(item.name):
                    yield name, item
                    if item.is_dir(follow_symlinks=False):
                        pending.append(name + "/")


def choose_members(
    root: str, match: re.Pattern[str] | None, skip: re.Pattern[str] | None, max_bytes: float = math.inf
) -> list[str]:
    """Names to pack, held to the caps before any byte is sent. With `match`, only regular files."""
    names = [] if match else ["."]
    total = 0
    max_bytes = min(max_bytes, SETTINGS.max_tar_bytes)
    for name, item in walk(root, skip.fullmatch if skip else None):
        regular = item.is_file(follow_symlinks=False)
        if match and not (regular and match.fullmatch(name)):
            continue
        names.append(name)
        with contextlib.suppress(FileNotFoundError):
            total += item.stat().st_size if regular else 0
            if regular and os.geteuid() and not os.access(item.path, os.R_OK):
                os.close(os.open(item.path, os.O_RDONLY))  # for its error
        if len(names) > SETTINGS.max_tar_members + 1:
            raise too_many_members()
        if total > max_bytes:
            raise Refusal(413, "too_large", f"the tree is over {max_bytes} bytes")
    return names


def pack(root: str, names: Iterable[str]) -> Iterator[bytes]:
    """A whole tar of these names under `root`. One that has vanished is left out."""
    for name in names:
        with contextlib.suppress(FileNotFoundError):  # removed since it was listed
            yield from pack_member(f"{root}/{name}", name)
    yield TAR_BLOCK * 2


def packed_size(root: str, names: Iterable[str]) -> int:
    """About how many bytes `pack` gives for these names."""
    size = 2 * len(TAR_BLOCK)
    for name in names:
        size += len(TAR_BLOCK) * (1 if len(name) < 100 else 3)
        with contextlib.suppress(OSError):
            found = os.lstat(f"{root}/{name}")
            if stat.S_ISREG(found.st_mode):
                size += found.st_size + -found.st_size % len(TAR_BLOCK)
    return size


def pack_member(path: str, name: str) -> Iterator[bytes]:
    """One path's header, content and padding. What is not a file, folder or link gives nothing."""
    found = os.lstat(path)
    mode = stat.S_IMODE(found.st_mode)
    mtime = int(found.st_mtime)
    if stat.S_ISDIR(found.st_mode):
        yield tar_header(Member(name + "/", DIRECTORY, mode, 0, mtime))
    elif stat.S_ISLNK(found.st_mode):
        yield tar_header(Member(name, SYMLINK, mode, 0, mtime, os.readlink(path)))
    elif stat.S_ISREG(found.st_mode):
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            size = left = os.fstat(fd).st_size
            yield tar_header(Member(name, FILE, mode, size, mtime))
            while left:
                if not (data := os.read(fd, min(left, CHUNK))):
                    raise Refusal(409, "changed", f"{path} shrank while it was being read")
                yield data
                left -= len(data)
            yield TAR_BLOCK[: -size % 512]
        finally:
            os.close(fd)


def member_path(name: str) -> str:
    """A name without `.` or empty parts. The root itself is the empty string."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or "\0" in name or len(name) > 4096:
        raise Refusal(400, "unsafe_member", f"{name!r:.200} is not a path inside the target")
    return "/".join(parts)


class Tree:
    """A folder reached only through descriptors, one component at a time, so no link is ever followed."""

    def __init__(self, root: str, owner: Owner = None) -> None:
        self.root = root
        self.owner = owner
        self.displace = False  # whether a file or link is removed to make a folder
        self.flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        self.top = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        self.current = ""
        self.fd = self.top

    def folder(self, path: str, create: bool = False) -> int:
        """A descriptor for a folder, valid until the next call."""
        if path != self.current:
            if self.current and not path.startswith(self.current + "/"):
                self.rewind()
            for part in filter(None, path[len(self.current) :].split("/")):
                inner = self._enter(part, create, path)
                if self.fd != self.top:
                    os.close(self.fd)
                self.current = f"{self.current}/{part}".lstrip("/")
                self.fd = inner
        return self.fd

    def parent(self, path: str, create: bool = False) -> tuple[int, str]:
        """A descriptor for the folder that holds `path`, as `folder` gives, and the name within it."""
        folder, _, name = path.rpartition("/")
        return self.folder(folder, create), name

    def _enter(self, name: str, create: bool, path: str) -> int:
        try:
            return os.open(name, self.flags, dir_fd=self.fd)
        except FileNotFoundError:
            if not create:
                raise
        except OSError as error:
            if error.errno not in (errno.ELOOP, errno.ENOTDIR):
                raise
            if not (create and self.displace):
                raise Refusal(400, "unsafe_member", f"{path!r:.200} passes through a symlink or a file") from error
            os.unlink(name, dir_fd=self.fd)
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o755, dir_fd=self.fd)
            give(name, self.owner, self.fd)
        return os.open(name, self.flags, dir_fd=self.fd)

    def rewind(self) -> None:
        """Go back to the root, closing the descriptor of the last folder."""
        if self.fd != self.top:
            os.close(self.fd)
        self.current = ""
        self.fd = self.top

    def close(self) -> None:
        """Free its descriptors. A repeat does nothing."""
        self.rewind()
        if self.top >= 0:
            os.close(self.top)
        self.top = self.fd = -1


def open_tree(path: str, owner_text: str | None) -> Tree:
    """The Tree at an absolute path, made if it is missing."""
    if not os.path.isabs(path):
        raise malformed("path must be absolute")
    path = os.path.realpath(path)
    owner = parse_owner(owner_text, path)
    make_folders(path, owner)
    return Tree(path, owner)


class TarSink:
    """Extracts into a Tree. Each file appears whole, as a new inode; folder modes are applied last.

    A `project` upload keeps any link, since none is ever written through, and all nine mode bits.
    The public methods that are not a Sink's are steps that a subclass may change. They act on `path`.
    """

    def __init__(self, tree: Tree, project: bool) -> None:
        self.tree = tree
        self.path = ""  # of the member that is being extracted
        self._project = project
        self._mask = 0o777 if project else 0o755
        self.parser = TarParser()
        self._room = RoomWatch()
        self._folder_modes = dict[str, int]()
        self._count = 0
        self._draft: Draft | None = None

    def feed(self, data: bytes) -> None:
        """Extract what these bytes complete. Refuses a member that would reach outside the tree."""
        self.tree.rewind()  # a folder may have been moved since the last bytes came
        for member, content, last in self.parser.feed(data):
            try:
                self.take(member, content, last)
            except OSError as error:
                refusal = refusal_for(OSError(error.errno, error.strerror, member.name))
                if refusal.status in (404, 409):  # which would be taken to be about the target
                    refusal.status = 400
                raise refusal from error

    def take(self, member: Member, content: bytes, last: bool) -> None:
        """Take some of a member's content. With the last of it, the member is in place."""
        if self._draft is None:
            self._begin(member)
            if member.kind == DIRECTORY:
                self.make_folder(member.mode & self._mask)
                return
            if member.kind != FILE:
                self._link(member)
                return
            if last and self.may_be_new() and self._write_new(member, content):
                return
            folder, _ = self.parent()
            self._draft = Draft(folder)
        self._write(self._draft.fd, content)
        if last:
            self._set_attributes(self._draft.fd, member, self.keeps_mtime())
            self._draft.put(*self.make_way())
            self._draft.close()
            self._draft = None

    def admit(self, member: Member) -> None:
        """Refuse a member that is not wanted, before anything is done for it."""

    def parent(self) -> tuple[int, str]:
        """The member's folder, made if it is missing, and its name there."""
        return self.tree.parent(self.path, create=True)

    def may_be_new(self) -> bool:
        """Whether the member may be written without `make_way`, provided that nothing has its name."""
        return True

    def make_way(self) -> tuple[int, str]:
        """As `parent`, at the last moment before a file or link is put in place."""
        return self.parent()

    def keeps_mtime(self, is_new: bool = False) -> bool:
        """Whether a file gets the archive's date rather than the present. `is_new` says that nothing had its name."""
        return True

    def make_folder(self, mode: int) -> None:
        """Extract a member that is a folder."""
        self.tree.folder(self.path, create=True)
        if self.path:
            self._folder_modes[self.path] = mode

    def _begin(self, member: Member) -> None:
        self.path = member_path(member.name)
        if self.path:
            self._count += 1
        if self._count > SETTINGS.max_tar_members:
            raise too_many_members()
        self.admit(member)
        if member.kind != DIRECTORY and (not self.path or member.kind not in (FILE, SYMLINK, HARD_LINK)):
            raise Refusal(400, "unsafe_member", f"{member.name!r:.200} is not a file, folder or link")
        self._room.spend(self.tree.top, 4 * KIB)

    def _write_new(self, member: Member, content: bytes) -> bool:
        """A new file that is all here needs no draft, which halves its cost. False if its name is taken."""
        folder, name = self.parent()
        try:
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        except FileExistsError:
            return False
        try:
            self._write(fd, content)
            self._set_attributes(fd, member, self.keeps_mtime(is_new=True))
        except BaseException:
            os.unlink(name, dir_fd=folder)
            raise
        finally:
            os.close(fd)
        return True

    def _write(self, fd: int, content: bytes) -> None:
        self._room.spend(fd, len(content))
        write_all(fd, content)

    def _set_attributes(self, fd: int, member: Member, keep_mtime: bool) -> None:
        give(fd, self.tree.owner)
        os.fchmod(fd, member.mode & self._mask)
        if keep_mtime and 0 < member.mtime < 2**33:
            os.utime(fd, (member.mtime, member.mtime))

    def _link(self, member: Member) -> None:
        target = member.target
        reach = os.path.normpath(os.path.join(os.path.dirname(self.path), target))
        escapes = reach.split("/")[0] in ("", "..") and member.kind == SYMLINK and not self._project
        if escapes or not target or "\0" in target:
            raise Refusal(400, "unsafe_member", f"{member.name!r:.200} links outside the target")
        scratch = scratch_name()
        folder, name = self.make_way()  # before a hard link's source is found, because this may displace it
        if member.kind == SYMLINK:
            os.symlink(target, scratch, dir_fd=folder)
        else:
            folder = self._hard_link(member_path(os.path.normpath(target)), scratch)
        try:
            if member.kind == SYMLINK:
                give(scratch, self.tree.owner, folder)
            os.rename(scratch, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with contextlib.suppress(FileNotFoundError):  # a rename onto the same inode leaves both names
                os.unlink(scratch, dir_fd=folder)

    def _hard_link(self, source: str, scratch: str) -> int:
        origin, source_name = self.tree.parent(source)
        if not stat.S_ISREG(os.lstat(source_name, dir_fd=origin).st_mode):
            raise Refusal(400, "unsafe_member", f"{self.path!r:.200} is a hard link to what is not a regular file")
        origin = os.dup(origin)
        try:
            folder, _ = self.tree.parent(self.path)
            os.link(source_name, scratch, src_dir_fd=origin, dst_dir_fd=folder, follow_symlinks=False)
        finally:
            os.close(origin)
        return folder

    def finish(self) -> Json | None:
        """Check that the archive ended, and give the folders their modes."""
        self.parser.finish()
        for path in sorted(self._folder_modes, reverse=True):
            os.fchmod(self.tree.folder(path), self._folder_modes[path] | (0o700 if self._project else 0))
        self.tree.close()
        return None

    def drop_draft(self) -> None:
        """Drop the file that was being written, if there is one."""
        if self._draft:
            self._draft.close()

    def abort(self) -> None:
        """Stop. Members that are in place stay."""
        self.drop_draft()
        self.tree.close()


# ── Entries ──────────────────────────────────────────────────────────────────────────────────────
# An entry says what is at a path: "<octal mode>:<sha256>", "d:<octal mode>", "l:<target>", or "?" for what cannot be
# synced. None stands for nothing.

Entries = dict[str, Optional[str]]  # by path
UNSYNCABLE = "?"


def is_folder(entry: str | None) -> bool:
    """Whether an entry is a folder's, with or without its mode."""
    return entry is not None and entry.startswith("d")


def folder_entry(mode: int) -> str:
    """The entry of a folder. Its owner's rights do not count, because a sync always grants them."""
    return f"d:{mode & 0o777 | 0o700:o}"


def file_stamp(found: os.stat_result) -> bytes:
    """What differs once a file has been written to or replaced."""
    facts = (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return b"%x %x %x %x %x " % facts


class DigestCache:
    """The SHA-256 of files that were read before. It holds the largest tree that can be synced, in about 20 MiB."""

    SETTLING_NS = 2_000_000_000  # file times are coarse, so a second edit this soon may leave the same stamp

    def __init__(self) -> None:
        self._slots = dict[int, bytes]()  # by inode: a stamp and then a digest

    def get(self, found: os.stat_result) -> bytes:
        """The digest of this very version of a file, or nothing."""
        stamp = file_stamp(found)
        slot = self._slots.get(found.st_ino, b"")
        return slot[len(stamp) :] if slot.startswith(stamp) else b""

    def put(self, found: os.stat_result, digest: bytes, read_at_ns: int) -> None:
        """Keep a digest, unless the file had changed just before its reading began."""
        if found.st_ctime_ns >= read_at_ns - self.SETTLING_NS:
            return
        if len(self._slots) > 1.25 * SETTINGS.max_tar_members:  # so many must be of files that are gone
            self._slots = {}
        self._slots[found.st_ino] = file_stamp(found) + digest


DIGESTS = DigestCache()


def hash_file(folder: int, name: str, found: os.stat_result) -> bytes:
    """Read the SHA-256 of the file that `found` describes, up to the size that it had then."""
    started = time.time_ns()
    digest = hashlib.sha256()
    left = found.st_size
    fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        while left:
            chunk = os.read(fd, min(left, CHUNK))
            if not chunk:
                break
            digest.update(chunk)
            left -= len(chunk)
        if file_stamp(os.fstat(fd)) == file_stamp(found):
            DIGESTS.put(found, digest.digest(), started)
    finally:
        os.close(fd)
    return digest.digest()


def entry_at(folder: int, name: str, strict: bool = False) -> str | None:
    """What has this name in a folder. With `strict` a file is always read, and is "?" if it changes meanwhile."""
    try:
        found = os.lstat(name, dir_fd=folder)
        if stat.S_ISDIR(found.st_mode):
            return folder_entry(found.st_mode)
        if stat.S_ISLNK(found.st_mode):
            return "l:" + os.readlink(name, dir_fd=folder)
        if not stat.S_ISREG(found.st_mode):
            return UNSYNCABLE
        if strict:
            digest = hash_file(folder, name, found)
            if file_stamp(os.lstat(name, dir_fd=folder)) != file_stamp(found):
                return UNSYNCABLE
        else:
            digest = DIGESTS.get(found) or hash_file(folder, name, found)
        return f"{found.st_mode & 0o777:o}:{digest.hex()}"
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # which say nothing about the file
            raise
        return UNSYNCABLE


def entry_in(tree: Tree, path: str, strict: bool = False) -> str | None:
    """As `entry_at`, for a path of a tree. Nothing is at a path whose parent is not a real folder."""
    try:
        folder, name = tree.parent(path)
    except (FileNotFoundError, Refusal):
        return None
    except PermissionError:
        return UNSYNCABLE
    return entry_at(folder, name, strict)


def obstacle_above(tree: Tree, path: str) -> str | None:
    """The file or link that stands where one of a path's parents should be, if there is one."""
    try:
        tree.parent(path)
    except FileNotFoundError:
        return None
    except Refusal:
        depth = len(tree.current.split("/")) if tree.current else 0  # the walk stopped just above it
        return "/".join(path.split("/")[: depth + 1])
    return None


def check_paths(paths: Iterable[object]) -> None:
    """Refuse all but relative paths in their shortest spelling."""
    for path in paths:
        if not (isinstance(path, str) and is_text(path) and path and member_path(path) == path):
            raise malformed(f"{path!r:.200} is not a clean relative path")


def check_entries(value: object, field: str) -> Entries:
    """The value of a request's field, if it is an object of paths, each with a string or null."""
    if not isinstance(value, dict) or not all(entry is None or is_text(entry) for entry in value.values()):
        raise malformed(f"{field} must be an object of paths, each with an entry or null")
    check_paths(value)
    return value


def list_entries(tree: Tree, path: str, skip: re.Pattern[str] | None) -> dict[str, str]:
    """The entry of each thing in one folder, by name. `skip` is tried on paths, a folder's with a final slash."""
    folder = tree.folder(path)
    prefix = f"{path}/" if path else ""
    entries = {}
    with os.scandir(folder) as listing:
        for item in listing:
            slash = "/" if item.is_dir(follow_symlinks=False) else ""
            if SCRATCH_NAME.fullmatch(item.name) or (skip and skip.fullmatch(prefix + item.name + slash)):
                continue
            entry = entry_at(folder, item.name)
            if entry is not None:
                entries[item.name] = entry
            if len(entries) > SETTINGS.max_tar_members:
                raise too_many_members()
    return entries


def listing_digest(entries: Mapping[str, str]) -> str:
    """A short digest of one folder's entries, which a client can work out from what it believes is there."""
    text = "".join(f"{name}\0{entries[name]}\0" for name in sorted(entries))
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def changed_folders(
    tree: Tree, known: Mapping[str, object], skip: re.Pattern[str] | None
) -> Iterator[tuple[str, dict[str, str]]]:
    """The path and entries of each folder whose digest is not the `known` one. The top is the empty path."""
    count = 0
    pending = [""]
    while pending:
        path = pending.pop()
        try:
            entries = list_entries(tree, path, skip)
        except (FileNotFoundError, PermissionError):  # left out, so that nothing in it is taken for deleted
            continue
        except Refusal as refusal:
            if refusal.slug != "unsafe_member":  # which means that it is no longer a folder
                raise
            continue
        count += len(entries)
        if count > SETTINGS.max_tar_members:
            raise too_many_members()
        if listing_digest(entries) != known.get(path):
            yield path, entries
        pending += [os.path.join(path, name) for name, entry in entries.items() if is_folder(entry)]


# ── Plans ────────────────────────────────────────────────────────────────────────────────────────

PLANNED_ENTRY = re.compile(r"[0-7]{1,3}:.*|d:[0-7]{1,3}|l:.+", re.DOTALL)


def sync_conflict(paths: list[str]) -> Refusal:
    """The 409 for paths that a sync would not write."""
    return Refusal(409, "sync_conflict", "these paths changed here since the last sync", conflicts=paths)


def planned_mode(entry: str) -> int:
    """The mode that a file's or a folder's entry asks for."""
    kind, _, rest = entry.partition(":")
    return int(rest, 8) | 0o700 if kind == "d" else int(kind, 8)


def differs_only_in_mode(old: str | None, new: str | None) -> bool:
    """Whether two entries are both folders, or are files with the same content."""
    if not old or not new:
        return False
    if is_folder(old) or is_folder(new):
        return is_folder(old) and is_folder(new)
    return old[0].isdigit() and new[0].isdigit() and old.partition(":")[2] == new.partition(":")[2]


class PlanSink(TarSink):
    """Makes the paths of a tree what is `wanted`, from a tar of their content.

    A path in `expected` is changed only while it has that entry. Any other is forced.
    """

    def __init__(self, tree: Tree, wanted: Entries, expected: Entries) -> None:
        super().__init__(tree, project=True)
        self.wanted = wanted
        self._expected = expected  # kept true as this sync changes things

    def start(self) -> None:
        """Refuse with every conflict there is, or else do all that needs no member: removals, and changes of mode."""
        conflicts = [path for path in sorted(self._expected) if self._conflicts(path)]
        if conflicts:
            raise sync_conflict(conflicts)
        for path in sorted(self.wanted, reverse=True):  # what is in a folder comes before the folder
            entry = self.wanted[path]
            if entry is None:
                self.delete(path)
            elif differs_only_in_mode(self._expected.get(path), entry):
                self._change_mode(path, planned_mode(entry))
            elif not self._expects_nothing(path):
                self._clear(path, for_folder=is_folder(entry))

    def _expects_nothing(self, path: str) -> bool:
        return path in self._expected and self._expected[path] is None

    def _conflicts(self, path: str) -> bool:
        found = entry_in(self.tree, path)
        if found != self._expected[path]:
            return True
        entry = self.wanted.get(path)
        if entry is None:
            return False
        if is_folder(found) and not is_folder(entry):
            return not all(self._deletes(f"{path}/{name}") for name, _ in walk(f"{self.tree.root}/{path}"))
        obstacle = obstacle_above(self.tree, path)
        return obstacle is not None and not is_folder(self.wanted.get(obstacle))

    def _deletes(self, path: str) -> bool:
        return path in self.wanted and self.wanted[path] is None

    def _verify(self, path: str) -> None:
        """Refuse unless the path is as expected right now."""
        if path in self._expected and entry_in(self.tree, path, strict=True) != self._expected[path]:
            raise sync_conflict([path])

    def _now_holds(self, path: str, entry: str | None) -> None:
        if path in self._expected:
            self._expected[path] = entry

    def _holds_folder(self, path: str) -> bool | None:
        """Whether a folder is at the path, or None if nothing is."""
        try:
            folder, name = self.tree.parent(path)
            return stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)
        except (FileNotFoundError, Refusal):
            return None

    def _remove(self, path: str) -> bool:
        """Remove whatever is expected at the path. False if that is a folder which still holds something."""
        self._verify(path)
        holds_folder = self._holds_folder(path)
        if holds_folder is None:
            return True
        folder, name = self.tree.parent(path)
        try:
            if holds_folder:
                os.rmdir(name, dir_fd=folder)
            else:
                os.unlink(name, dir_fd=folder)
        except FileNotFoundError:
            pass
        except OSError as error:
            if holds_folder and error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY):
                return False
            raise
        self._now_holds(path, None)
        return True

    def delete(self, path: str) -> None:
        """Delete a path. A folder that still holds something stays."""
        self._remove(path)

    def _clear(self, path: str, for_folder: bool) -> None:
        """Remove a folder where a file or link is to come, or the reverse. A rename can do neither."""
        if self._holds_folder(path) in (None, for_folder) or self._remove(path):
            return
        if path in self._expected:
            raise sync_conflict([path])
        shutil.rmtree(f"{self.tree.root}/{path}")

    def _change_mode(self, path: str, mode: int) -> None:
        self._verify(path)
        folder, name = self.tree.parent(path)
        with opened(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, folder) as fd:
            os.fchmod(fd, mode)
        self._now_holds(path, self.wanted[path])

    def admit(self, member: Member) -> None:
        """Refuse a member that the plan does not ask for. The top folder's is passed over."""
        if self.path and self.wanted.get(self.path) is None:
            raise malformed(f"{member.name!r:.200} is not in the plan, so it was not checked for a conflict")
        self.tree.displace = self.path not in self._expected

    def parent(self) -> tuple[int, str]:
        """As for any tar, but a file or link above a path that is not forced is a conflict."""
        with contextlib.suppress(FileNotFoundError, Refusal):
            return self.tree.parent(self.path)
        try:
            self._make_planned_parents()
            return super().parent()
        except Refusal:
            if self.path in self._expected:
                raise sync_conflict([self.path]) from None
            raise

    def _make_planned_parents(self) -> None:
        """A folder's own member may come after what is in it, and must not then find the folder unexpected."""
        names = self.path.split("/")
        for depth in range(1, len(names)):
            path = "/".join(names[:depth])
            entry = self.wanted.get(path)
            if entry and is_folder(entry) and self._expects_nothing(path) and self._holds_folder(path) is None:
                self._give_folder(path, planned_mode(entry))

    def may_be_new(self) -> bool:
        """Not if something is expected there, since its absence is then a conflict."""
        return self._expected.get(self.path) is None

    def prepare(self, for_folder: bool) -> None:
        """Refuse unless the member's path is still as expected. Clear it, if the member is not of the planned kind."""
        self._clear(self.path, for_folder)
        self._verify(self.path)

    def make_way(self) -> tuple[int, str]:
        """As for any tar, after the last check."""
        self.prepare(for_folder=False)
        return self.parent()

    def keeps_mtime(self, is_new: bool = False) -> bool:
        """An edit is dated on arrival, so that it is newer than anything built from the old content."""
        return is_new or self._holds_folder(self.path) is None

    def make_folder(self, mode: int) -> None:
        """Make the folder with its mode at once, so that a private one is never open and a cut leaves it right."""
        if not self.path:
            return
        self.prepare(for_folder=True)
        self.parent()
        self._give_folder(self.path, mode)

    def _give_folder(self, path: str, mode: int) -> None:
        os.fchmod(self.tree.folder(path, create=True), mode | 0o700)
        self._now_holds(path, folder_entry(mode))


# ── Manifests ────────────────────────────────────────────────────────────────────────────────────
# A plan without `expect` is judged against a file in the workspace. Its entries give a folder as "d", with no mode.

MANIFEST = ".microvm-sync-manifest.json"


def read_manifest(root: str) -> tuple[bytes, str]:
    """The manifest's bytes and their digest, both empty if there is none."""
    try:
        with opened(f"{root}/{MANIFEST}", os.O_RDONLY | os.O_NONBLOCK) as fd:
            data = os.read(fd, min(os.fstat(fd).st_size, SETTINGS.max_manifest_bytes))
    except (FileNotFoundError, NotADirectoryError):
        return b"", ""
    return data, hashlib.sha256(data).hexdigest() if data else ""


def manifest_entries(data: bytes) -> dict[str, str]:
    """What a manifest records. A damaged one records nothing."""
    try:
        manifest = parse_json(data)
        modes = manifest.get("modes", {})
        entries = {path: f"{modes.get(path, '644')}:{digest}" for path, digest in manifest["files"].items()}
        entries |= {path: f"l:{target}" for path, target in manifest["symlinks"].items()}
        return entries | dict.fromkeys(map(str, manifest["dirs"]), "d")
    except (Refusal, KeyError, AttributeError, TypeError):
        return {}


def manifest_bytes(entries: Mapping[str, str]) -> bytes:
    """Upstream's format, plus the modes that are not 644."""
    manifest: Json = {"version": 1, "files": {}, "symlinks": {}, "dirs": [], "modes": {}}
    for path in sorted(entries):
        kind, _, rest = entries[path].partition(":")
        if kind == "d":
            manifest["dirs"].append(path)
        elif kind == "l":
            manifest["symlinks"][path] = rest
        else:
            manifest["files"][path] = rest
            if kind != "644":
                manifest["modes"][path] = kind
    return compact(manifest)


def manifest_entry_in(tree: Tree, path: str) -> str | None:
    """What is at a path, as a manifest would record it."""
    entry = entry_in(tree, path)
    return "d" if is_folder(entry) else entry


def changes_since_manifest(tree: Tree, skip: re.Pattern[str] | None) -> Json:
    """How the tree differs from its manifest; None marks a deletion. `skip` hides only unrecorded paths."""
    data, digest = read_manifest(tree.root)
    unseen = manifest_entries(data)

    def is_hidden(path: str) -> bool:
        if path == MANIFEST:
            return True
        return skip is not None and path not in unseen and skip.fullmatch(path) is not None

    changed: Entries = {}
    for path, _ in walk(tree.root, is_hidden):
        entry = manifest_entry_in(tree, path)
        if entry != unseen.pop(path, None):
            changed[path] = entry
        if len(changed) > SETTINGS.max_tar_members:
            raise too_many_members()
    return {"manifest": digest, "changed": changed | dict.fromkeys(unseen)}


class ManifestSink(PlanSink):
    """A plan that is checked once, against the manifest, and then forced. The manifest records what really landed.

    `base` is the digest of the manifest that the plan was made against. The mode "safe" refuses to lose a change
    made here, "force" overwrites, and "record" only updates the manifest.
    """

    def __init__(self, tree: Tree, wanted: Entries, base: object, mode: str) -> None:
        super().__init__(tree, wanted, expected={})
        self._base = base
        self._mode = mode
        self._recorded = dict[str, str]()
        self._landed: Entries = {}
        self._content = hashlib.sha256()  # of the file that is arriving

    def start(self) -> None:
        """Refuse a stale or unsafe plan, or else do its removals."""
        data, digest = read_manifest(self.tree.root)
        if digest != self._base:
            raise Refusal(409, "stale_manifest", "the manifest is not the one that the plan was made against")
        if self.wanted:
            self._recorded = manifest_entries(data)
        if self._mode == "record":
            self._landed = dict(self.wanted)
            return
        if self._mode == "safe":
            conflicts = [path for path in sorted(self.wanted) if self._would_lose(path)]
            if conflicts:
                raise sync_conflict(conflicts)
        self.tree.displace = self._mode == "force"
        super().start()

    def _would_lose(self, path: str) -> bool:
        wanted = self.wanted[path]
        recorded = self._recorded.get(path)
        obstacle = obstacle_above(self.tree, path) if self._recorded else None
        if obstacle:
            return wanted is not None and self._recorded.get(obstacle) == "d"
        found = manifest_entry_in(self.tree, path)
        if found == "d" and wanted not in ("d", None):
            return any(f"{path}/{name}" not in self._recorded for name, _ in walk(f"{self.tree.root}/{path}"))
        if recorded is None and differs_only_in_mode(found, wanted):
            return False
        return found not in (None, recorded, wanted)

    def delete(self, path: str) -> None:
        """Delete the path, and note that."""
        super().delete(path)
        self._landed[path] = None

    def admit(self, member: Member) -> None:
        """Refuse a file or link that the plan does not name."""
        if member.kind != DIRECTORY and self.path not in self.wanted:
            super().admit(member)

    def prepare(self, for_folder: bool) -> None:
        """Do nothing. Only what the plan named was checked, so a member of another kind must clear nothing."""

    def keeps_mtime(self, is_new: bool = False) -> bool:
        """Only a file that the manifest does not list keeps its date."""
        return self.path not in self._recorded

    def take(self, member: Member, content: bytes, last: bool) -> None:
        """Extract, and note the entry of each member that lands."""
        super().take(member, content, last)
        self._content.update(content)
        if not last or not self.path:
            return
        if member.kind == FILE:
            self._landed[self.path] = f"{member.mode & 0o777:o}:{self._content.hexdigest()}"
            self._content = hashlib.sha256()
        elif member.kind == DIRECTORY:
            self._landed[self.path] = "d"
        elif member.kind == SYMLINK:
            self._landed[self.path] = f"l:{member.target}"

    def _record(self) -> object:
        """Write what has landed into the manifest, and return its digest."""
        if not (self.wanted and self._landed):
            return self._base
        if read_manifest(self.tree.root)[1] != self._base:
            raise Refusal(409, "stale_manifest", "another sync ran at the same time")
        entries = {**self._recorded, **self._landed}
        data = manifest_bytes({path: entry for path, entry in entries.items() if entry})
        with contextlib.closing(Draft(self.tree.top)) as draft:
            write_all(draft.fd, data)
            give(draft.fd, self.tree.owner)
            os.fchmod(draft.fd, 0o644)
            draft.put(self.tree.top, MANIFEST)
        return hashlib.sha256(data).hexdigest()

    def finish(self) -> Json:
        """Record the sync. The answer has the next `base`, and the paths that landed otherwise than planned."""
        self.parser.finish()
        digest = self._record()
        super().finish()
        differs = {}
        for path, wanted in self.wanted.items():
            actual = self._landed.get(path, self._recorded.get(path))
            if actual != wanted:
                differs[path] = actual
        return {"manifest": digest, "differs": differs}

    def abort(self) -> None:
        """What did land is recorded, or the next sync would take it for a change made here."""
        self.drop_draft()  # first, since it may be what filled the disk
        with contextlib.suppress(OSError, Refusal):
            self._record()
        super().abort()


# ── Sync ─────────────────────────────────────────────────────────────────────────────────────────


def superseded() -> Refusal:
    """The 409 for a sync whose sender has made another request since."""
    return Refusal(409, "superseded", "a later request from the same sender ended this sync")


class SyncSink:
    """One line of JSON, the plan, and then a tar of what it names. A later request may `abort` it."""

    def __init__(self, root: str, owner_text: str | None, instance: str, senders: Senders) -> None:
        if not os.path.isabs(root):
            raise malformed("path must be absolute")
        self._ticket = senders.next_ticket()
        self._root = root
        self._owner_text = owner_text
        self._instance = instance
        self._senders = senders
        self._line = bytearray()
        self._lock = threading.Lock()  # held while the tree is written, and never while waiting for bytes
        self._sink: PlanSink | None = None
        self._ended = False

    def feed(self, data: bytes) -> None:
        """Take more of the plan, which starts once its line is whole, or of the tar."""
        if self._sink is None and not self._ended:
            line, newline, data = data.partition(b"\n")
            self._line += line
            if len(self._line) > SETTINGS.max_manifest_bytes:
                raise Refusal(413, "too_large", f"the plan is over {SETTINGS.max_manifest_bytes} bytes")
            if not newline:
                return
            self._start()
        with self._lock:
            self._open_sink().feed(data)

    def _start(self) -> None:
        plan = parse_json(self._line)
        self._line.clear()
        self._senders.take_turn(plan.get("sender"), self._ticket, self)
        with self._lock:
            if self._ended:
                raise superseded()
            self._sink = self._sink_for_expect(plan) if "expect" in plan else self._sink_for_manifest(plan)
            self._sink.start()

    def _sink_for_expect(self, plan: Json) -> PlanSink:
        wanted = check_entries(plan.get("set"), "set")
        expected = check_entries(plan["expect"], "expect")
        for path, entry in wanted.items():
            if entry is not None and not PLANNED_ENTRY.fullmatch(entry):
                raise malformed(f"{path!r:.200} is set to what is not a file, folder or link")
        instance = plan.get("instance")
        if instance is not None and (instance != self._instance or not os.path.isdir(self._root)):
            raise Refusal(409, "other_instance", "this is not the workspace that the plan was made against")
        return PlanSink(self._open_tree(), wanted, expected)

    def _sink_for_manifest(self, plan: Json) -> PlanSink:
        wanted = check_entries(plan.get("set"), "set")
        mode = plan.get("mode", "safe")
        if mode not in ("safe", "force", "record"):
            raise malformed("mode must be safe, force or record")
        return ManifestSink(self._open_tree(), wanted, plan.get("base"), mode)

    def _open_tree(self) -> Tree:
        if self._owner_text == "inherit":
            default_user().hand_over(self._root)
        return open_tree(self._root, self._owner_text)

    def _open_sink(self) -> PlanSink:
        if self._ended:
            raise superseded()
        if self._sink is None:
            raise malformed("the body must start with one line of JSON")
        return self._sink

    def finish(self) -> Json:
        """Check that the tar ended, and answer."""
        with self._lock:
            answer = self._open_sink().finish() or {}
            self._sink = None
            self._ended = True
        return {"instance": self._instance, **answer}

    def abort(self) -> None:
        """Stop for good, once the bytes in hand are written. Any thread may call this, at any time."""
        with self._lock:
            if self._sink:
                self._sink.abort()
            self._sink = None
            self._ended = True


class Senders:
    """Each sender's latest request. A client that gave up on a sync must know that no more of it will land."""

    KEPT = 1024

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tickets = itertools.count()
        self._latest = dict[str, int]()  # tickets, with the sender that was heard from last at the end
        self._syncs = dict[str, SyncSink]()

    def next_ticket(self) -> int:
        """A request's place in the order of arrival. Its sender is known only later, from its body."""
        return next(self._tickets)

    def take_turn(self, sender: object, ticket: int, sync: SyncSink | None = None) -> None:
        """End the sender's earlier sync, if there is one. A `sync` that a later request has overtaken is refused."""
        if sender is None:
            return
        if not isinstance(sender, str) or len(sender) > 256:
            raise malformed("sender must be a string of at most 256 characters")
        with self._lock:
            if self._latest.get(sender, ticket) > ticket:
                if sync:
                    raise superseded()
                return
            self._latest.pop(sender, None)
            self._latest[sender] = ticket
            if len(self._latest) > self.KEPT:
                oldest = next(iter(self._latest))
                del self._latest[oldest]
                self._syncs.pop(oldest, None)
            earlier = self._syncs.get(sender)
        if earlier:
            earlier.abort()  # this may wait, and stays listed meanwhile so that a third request waits too
        if sync:
            with self._lock:
                if self._latest.get(sender) != ticket:
                    raise superseded()
                self._syncs[sender] = sync


# ── Uploads ─────────────────────────────────────────────────────────────────────────────────────

_PASSING_FAILURES = ("body_cut", "body_altered", "bulk_failed", "bulk_unreachable")
_MOST_REFERENCES = 64
_FETCHED_AHEAD = 3


class Reference(NamedTuple):
    """An object in S3 that holds some of a body, as gzip members."""

    url: str
    size: int
    sha256: str


def check_references(body: Json) -> list[Reference]:
    """The references in a request's body, which must be few, and each of a size that may be fetched."""
    rows = body.get("pieces")
    if not isinstance(rows, list) or not 0 < len(rows) <= _MOST_REFERENCES:
        raise malformed(f"pieces must be a list of 1 to {_MOST_REFERENCES} objects")
    for row in rows:
        if not isinstance(row, dict) or [type(row.get(name)) for name in Reference._fields] != [str, int, str]:
            raise malformed("each piece needs a url, a size and a sha256")
    return [Reference(row["url"], row["size"], row["sha256"]) for row in rows]


class _Fetch:
    """One reference's object, which a thread of its own fetches."""

    def __init__(self, reference: Reference) -> None:
        self._outcome: bytes | Exception = b""
        self._thread = in_thread(self._run, reference)

    def _run(self, reference: Reference) -> None:
        try:
            self._outcome = fetch_piece(*reference)
        except Exception as error:
            self._outcome = error

    def chunks(self) -> Iterator[bytes]:
        """Wait for it, and give its bytes, or raise what the fetch did."""
        self._thread.join()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        for start in range(0, len(self._outcome), CHUNK):
            yield self._outcome[start : start + CHUNK]


def referenced_body(references: list[Reference]) -> Iterator[bytes]:
    """The content of these objects, in order. The next few are fetched while one is used."""
    starting = map(_Fetch, references)
    fetches = list(itertools.islice(starting, _FETCHED_AHEAD))
    while fetches:
        yield from checked_members(fetches.pop(0).chunks())
        fetches += itertools.islice(starting, 1)


class Upload:
    """A sink that is fed by successive requests. Bytes it already took are skipped, so any piece can repeat."""

    def __init__(self, sink: Sink) -> None:
        self.sink: Sink | None = sink
        self.taken = 0
        self.touched = CLOCK.awake
        self.lock = threading.Lock()
        self.feeder: Peer | None = None
        self.result: Json | Refusal | None = None

    def take(self, chunks: Iterable[bytes], offset: int, more: bool, resumable: bool) -> Json | None:
        """Feed the bytes that start at `offset`, and finish unless `more` follow. The result is the sink's.

        A failure ends the upload, and is every repeat's answer too. A `resumable` one outlives a body that was
        cut, altered or not fetched.
        """
        if self.sink:
            if offset > self.taken:
                raise Refusal(409, "upload_offset", f"the upload is at byte {self.taken}, not {offset}")
            try:
                self._feed(self.sink, chunks, offset)
                if more:
                    return None
                self.result = self.sink.finish()
                self.sink = None
            except Exception as error:
                if resumable and getattr(error, "slug", "") in _PASSING_FAILURES:
                    raise
                self.fail(refusal_for(error))
        if isinstance(self.result, Refusal):
            raise self.result.copy()
        return self.result

    def _feed(self, sink: Sink, chunks: Iterable[bytes], offset: int) -> None:
        for chunk in chunks:
            fresh = chunk[self.taken - offset :]
            offset += len(chunk)
            sink.feed(fresh)
            self.taken += len(fresh)
            self.touched = CLOCK.awake

    def fail(self, refusal: Refusal) -> None:
        """Abort an upload that is still open, with this as its answer from now on."""
        sink = self.sink
        self.sink = None
        if sink:
            self.result = refusal.copy()
            sink.abort()


class Uploads:
    """Uploads by the id in `?upload=`. A finished one keeps its answer for a caller that lost the reply."""

    KEPT_ANSWERS = 512

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.all = dict[str, Upload]()
        self.active: set[Upload] = set()

    def receive(self, request: Request, open_sink: Callable[[], Sink]) -> None:
        """Take a request's body as a whole upload or as a piece, and answer. `open_sink` is called for the first."""
        name = request.query.get("upload", "")
        offset = request.number("offset")
        more = request.flag("more")
        if (more or offset) and not name:
            raise malformed("offset and more need an upload id")
        if "warm" in request.query:
            warm_s3(request.text("warm"))
        if request.flag("references"):
            chunks = capped(referenced_body(check_references(request.json())), SETTINGS.max_body_bytes)
        else:
            chunks = request.body(SETTINGS.max_body_bytes)
        upload = self._find(name, offset, open_sink) if name else Upload(open_sink())
        if stuck := upload.feeder:  # a retry means that the earlier connection is dead
            stuck.cut()
        with upload.lock:
            upload.feeder = request.peer
            self.active.add(upload)
            try:
                result = upload.take(chunks, offset, more, resumable=bool(name))
            finally:
                upload.feeder = None
                upload.touched = CLOCK.awake
                self.active.discard(upload)
        if result is None:
            request.reply(204)
        else:
            request.reply(200, compact(result), JSON_TYPE)

    def _find(self, name: str, offset: int, open_sink: Callable[[], Sink]) -> Upload:
        with self.lock:
            if known := self.all.get(name):
                return known
            if offset:
                raise Refusal(410, "upload_expired", "the upload is unknown or sat idle too long; send it again")
            uploads = self.all.copy()
            finished = [key for key, upload in uploads.items() if not upload.sink]
            if len(uploads) - len(finished) >= SETTINGS.max_open_uploads:
                raise Refusal(429, "busy", f"{SETTINGS.max_open_uploads} uploads are open, which is the limit")
            for key in finished[: -self.KEPT_ANSWERS]:
                self.all.pop(key, None)
            upload = Upload(open_sink())
            self.all[name] = upload
            return upload

    def expire(self) -> None:
        """Abort and forget the uploads that have sat idle for `upload_ttl_secs`.

        The reactor calls this, so it does without the table's lock, whose holder may be stuck on a dead mount.
        """
        for name, upload in self.all.copy().items():
            if upload.touched < CLOCK.awake - SETTINGS.upload_ttl_secs and upload.lock.acquire(blocking=False):
                try:
                    self.all.pop(name, None)
                    upload.fail(Refusal(410, "upload_expired", "the upload sat idle too long; send it again"))
                finally:
                    upload.lock.release()

    def shut_down(self) -> None:
        """Abort every open upload, because the daemon is about to exit."""
        for upload in (*self.all.copy().values(), *self.active.copy()):
            if feeder := upload.feeder:
                feeder.cut()
            if upload.lock.acquire(timeout=1):
                upload.fail(Refusal(503, "stopping", "the daemon is stopping"))


# ── Terminal ────────────────────────────────────────────────────────────────────────────────────


class Terminal:
    """A shell on a PTY, speaking the platform shell's messages: binary is terminal data, text is control."""

    def __init__(self, reactor: Reactor, launch: Launch, columns: int, rows: int) -> None:
        self.master, slave = os.openpty()
        self.exited = False
        try:
            self.resize(columns, rows)
            give(slave, None if os.geteuid() else launch.account[:2])
            # A session leader that opens a terminal by name makes it its controlling terminal.
            argv = ["/bin/sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(slave), *launch.argv]
            self.family = launch._replace(argv=argv).spawn(reactor, self._exit, stdin=slave, stdout=slave, stderr=slave)
        except BaseException:
            os.close(self.master)
            raise
        finally:
            os.close(slave)
        os.set_blocking(self.master, False)

    def _exit(self, code: int) -> None:
        self.exited = True

    def resize(self, columns: int, rows: int) -> None:
        """Set the window's size, which signals the foreground job."""
        import fcntl
        import termios

        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def serve(self, websocket: WebSocket) -> None:
        """Relay both ways until the shell exits or the peer closes."""
        import uuid

        websocket.send(compact({"type": "session_init", "session_id": str(uuid.uuid4())}), TEXT)
        screen = in_thread(self._show, websocket)
        try:
            while True:
                self._type(*websocket.receive())
        except Closed as end:
            websocket.close(end.code)
        screen.join()

    def _show(self, websocket: WebSocket) -> None:
        """Send output until the terminal closes. After the shell exits, stop at the first pause or megabyte."""
        allowance = MIB
        with contextlib.suppress(OSError, Closed):
            while not websocket.closed and allowance > 0:
                exited = self.exited
                if wait_for(self.master, selectors.EVENT_READ, 0.1):
                    with contextlib.suppress(BlockingIOError):
                        data = os.read(self.master, 64 * KIB)
                        websocket.send(data)
                        if exited:
                            allowance -= len(data)
                elif exited:
                    break
        websocket.close(1000, "shell exited")

    def _type(self, opcode: int, data: bytes) -> None:
        if opcode == TEXT:
            with contextlib.suppress(Refusal, KeyError, struct.error):
                if (message := parse_json(data))["type"] == "resize":
                    self.resize(message["cols"], message["rows"])
                    return
        with contextlib.suppress(OSError):
            while data and not self.exited:
                if wait_for(self.master, selectors.EVENT_WRITE, 0.1):
                    with contextlib.suppress(BlockingIOError):
                        data = data[os.write(self.master, data) :]

    def close(self) -> None:
        """Hang up on the shell."""
        os.close(self.master)  # the kernel hangs the session up
        if not self.exited:
            self.family.signal_group(signal.SIGHUP)


# ── User workers ────────────────────────────────────────────────────────────────────────────────
# A file request that names a user is answered by a process with their ids, so the kernel decides what they may do.
# A thread with other ids would not do: its /proc/self is the daemon's.
# A worker is forked from a nursery: a new interpreter that has only this file's code. It then gets the limits and one
# request, and never the connection.

_OWN_CODE = sys._getframe().f_code
_NURSERY_LOADER = (
    "import marshal, sys; scope = {'__name__': 'agentd'}; "
    "exec(marshal.loads(sys.stdin.buffer.read(%d)), scope); scope['fork_workers']()"
)
_HEAD_FRAME, _DATA_FRAME, _END_FRAME, _REFUSAL_FRAME = b"HDER"
_PID_DIGITS = 10  # a worker's first bytes, before any frame
_WORKER_ROOM = threading.Semaphore(16)
_WORKER_WAIT_SECS = 20
_WORKER_GRACE_SECS = 2
_OUR_PARAMETERS = ("upload", "more", "references", "warm")  # of a body's way to the daemon, and not to the worker
_NURSERY_STALL_SECS = 2
_NURSERY_IDLE_SECS = 120  # it holds about 15 MiB
_MAX_NURSERIES = 4


def _send_worker_frame(sock: socket.socket, kind: int, payload: bytes = b"") -> None:
    sock.sendall(FRAME.pack(kind, len(payload)) + payload)


def _send_worker_data(sock: socket.socket, data: bytes) -> None:
    for start in range(0, len(data), CHUNK):
        _send_worker_frame(sock, _DATA_FRAME, data[start : start + CHUNK])


def _read_worker_frame(reader: Any) -> tuple[int, bytes]:
    """A frame's kind and payload. A refusal is raised."""
    with contextlib.suppress(OSError, struct.error):
        kind, size = FRAME.unpack(reader.read(FRAME.size))
        payload = reader.read(min(size, CHUNK))
        if len(payload) == size and kind == _REFUSAL_FRAME:
            fields = parse_json(payload)
            _check_header_values(fields["slug"], fields["reason"])
            raise Refusal(**fields)
        if len(payload) == size:
            return kind, payload
    raise Refusal(500, "io_error", "the process that acts as the user ended or stalled")


def _data_frames(reader: Any) -> Iterator[bytes]:
    while (frame := _read_worker_frame(reader))[0] == _DATA_FRAME:
        yield frame[1]


def _check_header_values(*values: str | None) -> None:
    """The user may be able to take a worker over, and must not then write the daemon's reply."""
    if not all(value is None or (value.isascii() and value.isprintable()) for value in values):
        raise Refusal(500, "io_error", "the process that acts as the user sent what makes no sense")


class _Nursery:
    """The daemon's side of a process that forks a worker for each socket that it is sent. Any thread may use it."""

    def __init__(self, reactor: Reactor, launch: Launch) -> None:
        code = marshal.dumps(_OWN_CODE)
        argv = [sys.executable, "-I", "-S", "-B", "-X", "utf8", "-c", _NURSERY_LOADER % len(code)]
        env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        self.account = launch.account
        self._has_answered = False
        with contextlib.ExitStack() as only_to_start:
            feed, stdin = map(only_to_start.enter_context, socket.socketpair())
            self._door, stdout = socket.socketpair()
            only_to_start.enter_context(stdout)
            streams = {"stdin": stdin.fileno(), "stdout": stdout.fileno(), "stderr": subprocess.DEVNULL}
            self._pid = launch._replace(argv=argv, env=env).spawn(reactor, lambda _: None, **streams).leader
            self._process = find_process(self._pid)
            stdin.close()
            feed.settimeout(SETTINGS.send_timeout_secs)
            with contextlib.suppress(OSError):  # the first fork says what became of it
                feed.sendall(code)
        self._door.setblocking(False)

    def fork(self) -> tuple[socket.socket, Process] | None:
        """A new worker, and the socket to it. None if the nursery has ended or stalled."""
        near, far = socket.socketpair()
        near.settimeout(_NURSERY_STALL_SECS if self._has_answered else SETTINGS.send_timeout_secs)
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError, ValueError):
            on_failure.enter_context(near)
            with far:
                socket.send_fds(self._door, [b"."], [far.fileno()])
            worker = find_process(int(near.recv(_PID_DIGITS)))
            if worker and worker.parent == self._pid:  # a nursery that is the user's could name any process
                self._has_answered = True
                on_failure.pop_all()
                return near, worker
        return None

    def end(self) -> None:
        """Kill it. Its workers finish their requests."""
        if self._process:
            self._process.send(signal.SIGKILL)


class Nurseries:
    """The nurseries that were used lately: one if the daemon is root, and otherwise one for each account."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._lock = threading.Lock()
        self._kept: list[_Nursery] = []

    def fork(self, launch: Launch) -> tuple[socket.socket, Process]:
        """A new worker with the launch's account, and the socket to it."""
        self._reactor.after(_NURSERY_IDLE_SECS, self._end_all)
        for _ in range(2):  # a command may have killed or stopped the one that was kept
            nursery = self._find_or_start(launch)
            if forked := nursery.fork():
                return forked
            self._end(nursery)
        raise Refusal(500, "io_error", "no process could be started to act as the user")

    def _find_or_start(self, launch: Launch) -> _Nursery:
        with self._lock:
            for nursery in self._kept:
                if nursery.account == launch.account:
                    return nursery
            self._kept.append(_Nursery(self._reactor, launch))
            if len(self._kept) > _MAX_NURSERIES:
                del self._kept[0]  # which closes its socket once no request is using it, and so it exits
            return self._kept[-1]

    def _end(self, nursery: _Nursery) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._kept.remove(nursery)
        nursery.end()

    def _end_all(self) -> None:
        self._kept = []


def fork_on_demand(work: Callable[[], object]) -> None:
    """Be a nursery until the daemon hangs up. For each socket sent to stdout, a child works with it as its stdin."""
    door = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps them
    while fds := socket.recv_fds(door, 1, 1)[1]:
        with contextlib.suppress(OSError):  # the daemon reads the end of the socket
            if not os.fork():
                try:
                    door.close()
                    os.dup2(fds[0], 0)
                    os.write(0, b"%*d" % (_PID_DIGITS, os.getpid()))
                    work()
                finally:
                    os._exit(0)
        os.close(fds[0])


class UserWorker:
    """The daemon's side of one worker, which starts when it is first needed. For an upload, it is the Sink."""

    def __init__(self, reactor: Reactor, nurseries: Nurseries, environment: Environment, request: Request) -> None:
        user, _, group = request.text("user").partition(":")
        if "owner" in request.query:
            raise malformed("what a user makes is their own, so user and owner cannot both be given")
        spec = own_start(command=[sys.executable], user=user, group=group or None, login=True)
        self._launch = plan_launch(spec, environment)
        self._reactor = reactor
        self._nurseries = nurseries
        query = {name: value for name, value in request.query.items() if name not in _OUR_PARAMETERS}
        if request.method == "PUT":
            query.pop("offset", None)  # the pieces are joined on this side
        self._order: Json = {"method": request.method, "path": request.path, "query": query, "limits": current_limits()}
        self._open = contextlib.ExitStack()
        self._has_started = False

    def _start(self) -> None:
        if self._has_started:
            return
        if not _WORKER_ROOM.acquire(timeout=_WORKER_WAIT_SECS):
            raise Refusal(429, "busy", "too many file requests that name a user are under way")
        self._open.callback(_WORKER_ROOM.release)
        self._sock, worker = self._fork()
        self._has_started = True
        self._open.enter_context(self._sock).settimeout(SETTINGS.send_timeout_secs)
        self._reader = self._open.enter_context(self._sock.makefile("rb"))
        self._open.callback(self._reactor.after, _WORKER_GRACE_SECS, lambda: worker.send(signal.SIGKILL))
        with contextlib.suppress(OSError):  # the next read says what became of it
            _send_worker_frame(self._sock, _HEAD_FRAME, compact(self._order))

    def _fork(self) -> tuple[socket.socket, Process]:
        launch = self._launch
        account = launch.account
        if account.uid and not os.geteuid() and not has_one_id():
            # Python may lie where only root can read it, so the nursery stays root's, and the worker gives that up.
            self._order["become"] = [account.uid, account.gid, account.groups]
            launch = launch._replace(account=find_account(None, None, login=False))
        return self._nurseries.fork(launch)

    def feed(self, data: bytes) -> None:
        """Pass on some of the request's body. If the worker has refused meanwhile, that is raised."""
        self._start()
        try:
            _send_worker_data(self._sock, data)
        except OSError:
            _read_worker_frame(self._reader)
            raise

    def _end_body(self) -> Json:
        """The head of the worker's reply."""
        self._start()
        with contextlib.suppress(OSError):  # it has answered already
            _send_worker_frame(self._sock, _END_FRAME)
        return parse_json(_read_worker_frame(self._reader)[1])

    def finish(self) -> None:
        """Wait until the upload is in place."""
        self._end_body()
        self.abort()

    def abort(self) -> None:
        """Hang up, at which the worker clears up and exits. One that does not is killed."""
        self._open.close()

    def answer(self, request: Request) -> None:
        """Answer a request that is not an upload."""
        try:
            for chunk in request.body(SETTINGS.max_manifest_bytes):
                self.feed(chunk)
            head = self._end_body()
            if head["kind"] is None:
                request.reply(204)
                return
            headers = {name: head["headers"].get(name) for name in ("ETag", "agentd-mode", "agentd-size")}
            _check_header_values(head["kind"], *headers.values())
            request.send(head["kind"], _data_frames(self._reader), headers)
        finally:
            self.abort()


def _give_up_root(uid: int, gid: int, groups: list[int]) -> None:
    refusal = Refusal(500, "spawn_failed", f"the daemon may not become uid {uid}, gid {gid}")
    try:
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
    except OSError:
        raise refusal from None
    with contextlib.suppress(PermissionError):
        os.setuid(0)
        raise refusal  # the securebits have left it root's capabilities


class WorkerRequest(Request):
    """In a worker, the one request, whose body and reply are frames on stdin."""

    acts_as_user = True

    def __init__(self) -> None:
        peer = Peer(socket.socket(fileno=os.dup(0)), sys.stdin.buffer, "")
        self._order = parse_json(_read_worker_frame(peer.reader)[1])
        super().__init__(peer, self._order["method"], self._order["path"], "HTTP/1.1", {})
        self.query = self._order["query"]

    def become_user(self) -> None:
        """Take on the daemon's limits, and the user's ids if this process was not started with them."""
        vars(SETTINGS).update(self._order["limits"])
        if "become" in self._order:
            _give_up_root(*self._order["become"])

    def body(self, limit: int) -> Iterator[bytes]:
        """The body, which the daemon has decoded and held to its limit."""
        return _data_frames(self.peer.reader)

    def reply(self, status: int, body: bytes = b"", kind: str | None = None, headers: Json | None = None) -> None:
        """Send a success. One with no `kind` is a 204."""
        self.stream(kind, [body], headers)

    def stream(
        self,
        kind: str | None,
        chunks: Iterable[bytes],
        headers: Json | None = None,
        slack: float = math.inf,
        may_hold: Callable[[], bool] = lambda: True,
    ) -> None:
        """Send each chunk as it comes."""
        _send_worker_frame(self.peer.sock, _HEAD_FRAME, compact({"kind": kind, "headers": headers or {}}))
        for chunk in chunks:
            _send_worker_data(self.peer.sock, chunk)
        _send_worker_frame(self.peer.sock, _END_FRAME)

    def refuse(self, refusal: Refusal) -> None:
        """Send a refusal, at any point of the reply."""
        cause = {name: refusal.extra.get(name) for name in ("errno", "reason")}
        fields = {"status": refusal.status, "slug": refusal.slug, "detail": refusal.detail, **cause}
        _send_worker_frame(self.peer.sock, _REFUSAL_FRAME, compact(fields))


# ── VM handlers ─────────────────────────────────────────────────────────────────────────────────


class Daemon:
    """Everything that outlives a request."""

    def __init__(self) -> None:
        self.reactor = Reactor()
        self.environment = Environment()
        self.uploads = Uploads()
        self.senders = Senders()
        self.nurseries = Nurseries(self.reactor)
        self.execs = Execs(self.reactor, self.environment)
        self.lifecycle = Lifecycle(self.reactor, self.environment)
        self.secrets = HeldSecrets(self.environment)


def hook(daemon: Daemon, request: Request) -> None:
    """A lifecycle hook from the platform. `run` installs the token, once."""
    name = request.path.rpartition("/")[2]
    lifecycle = daemon.lifecycle
    if not request.peer.is_local or "origin" in request.headers:
        rule = "hooks are taken only from loopback, and never from a browser"
        log("warn", "hook refused", hook=name, peer=request.peer.address, cause=rule)
        raise Refusal(403, "forbidden", rule)
    seen = lifecycle.observe(name)
    request.finish_by = CLOCK.awake + SETTINGS.hook_body_timeout_secs
    body = b"".join(request.body(SETTINGS.max_hook_bytes))
    if name == "run":
        lifecycle.bootstrap(*parse_payload(body), seen)
    elif name == "validate" and not lifecycle.token:
        lifecycle.warm()
    elif name in ("suspend", "resume", "terminate"):
        try:
            lifecycle.handle(seen)
            if name == "suspend":
                daemon.execs.interrupt_streams()
        except Exception as error:  # any answer but 200 would end the VM
            log_bug("a hook failed", error, hook=name)
    request.reply(200)


def health(daemon: Daemon, request: Request) -> None:
    """Liveness, bootstrap state, disk, activity and the hook log."""
    lifecycle = daemon.lifecycle
    disk = None
    with contextlib.suppress(OSError):
        free = free_bytes(".")
        reserve = SETTINGS.disk_reserve_bytes
        disk = {"available_bytes": free, "reserve_bytes": reserve, "under_pressure": free < reserve}
    report = {
        "version": VERSION,
        "bootstrapped": lifecycle.ready,
        "disk": disk,
        "identity_degraded": any(step["outcome"] == "failed" for step in lifecycle.identity_steps),
        "identity_repaired": bool(lifecycle.identity_steps),
        "identity_steps": lifecycle.identity_steps,
        "busy": bool(daemon.execs.running),
        "execs": len(daemon.execs.all),
        "hooks": [seen.copy() for seen in lifecycle.hooks.copy()],
        "hooks_dropped": lifecycle.hooks_dropped,
        "image_env_keys": len(daemon.environment.image),
    }
    headers = {"microvm-poweroff-on-exit": int(can_power_off())}
    if default_user().text is not None:
        headers["microvms-default-user-configured"] = 1
    request.reply(200, compact(report), JSON_TYPE, headers)


def discovery(daemon: Daemon, request: Request) -> Json:
    """The image's default user, as it was set, or null."""
    return {"default_user": default_user().text}


def relay_tcp(daemon: Daemon, request: Request) -> None:
    """A WebSocket that carries one TCP connection to a port on the guest's loopback."""
    request.text("port")  # which is required
    port = request.number("port", high=65535)
    verified = request.flag("identity")
    half_close = request.flag("half_close")
    tunnel = Tunnel(request.upgrade(), half_close)
    try:
        if not port:
            raise Closed(4400, "port 0 cannot be dialled")
        if verified:
            if not daemon.lifecycle.keys:
                raise Closed(4401, "this VM was launched without identity keys")
            request.peer.allow(10)
            try:
                tunnel.verify(*daemon.lifecycle.keys, port)
            except Closed as failure:
                raise Closed(4403, f"the handshake failed: {failure.reason}") from failure
            request.peer.allow(math.inf)
        if tunnel.bridge(_dial_loopback(port)).code == 1006:
            request.peer.cut()  # a silent peer would keep the reading thread, and so the connection
    except Closed as refusal:
        tunnel.socket.close(refusal.code, refusal.reason)


def _dial_loopback(port: int) -> socket.socket:
    """IPv4 first; a server told to listen on localhost may have taken ::1 alone."""
    failures = []
    for host in ("127.0.0.1", "::1"):
        try:
            connection = socket.create_connection((host, port), timeout=2)
        except OSError as error:
            failures.append(error)
            continue
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection
    raise Closed(4502, f"nothing answers on port {port} in the guest: {failures[0].strerror or 'timed out'}")


def open_terminal(daemon: Daemon, request: Request) -> None:
    """A WebSocket that carries an interactive shell on a PTY."""
    query = request.query
    columns = request.number("cols", 80, high=65535)
    rows = request.number("rows", 24, high=65535)
    spec = own_start(
        shell=query.get("shell") or daemon.environment.find("bash", {}) or True,
        env={"TERM": query.get("term", "xterm-256color")},
        login=True,
        inherit_image_env=True,
        **{name: query.get(name) for name in ("user", "group", "cwd")},
    )
    launch = plan_launch(spec, daemon.environment)
    shell = launch.argv[0]
    launch.env.setdefault("SHELL", shell)
    with contextlib.closing(Terminal(daemon.reactor, launch._replace(argv=[shell, "-i"]), columns, rows)) as terminal:
        terminal.serve(request.upgrade())


def bedrock_token(daemon: Daemon, request: Request) -> Json:
    """Mint a Bedrock API key from the execution role's credentials."""
    body = request.json() if request.unread else {}
    seconds = body.get("ttl_seconds")
    return guest_bedrock_token(body.get("region"), MAX_TOKEN_SECONDS if seconds is None else seconds)


def hold_secrets(daemon: Daemon, request: Request) -> Json:
    """Keep keys in memory, each behind a loopback port that leads to its origin, and set variables for commands."""
    return {"secrets": daemon.secrets.update(request.json())}


# ── Exec handlers ───────────────────────────────────────────────────────────────────────────────


def start_exec(daemon: Daemon, request: Request) -> Json:
    """Start a command under the caller's id. A repeated id starts nothing."""
    awaited = Cursor(0, has_left=True) if request.flag("await_reader") else None  # as if it had just been cut
    return {"exec_id": daemon.execs.start(request.json(), awaited).id, "phase": "running"}


def stream_position(request: Request) -> tuple[Cursor, float]:
    """A reader at the byte offset that a stream is asked to start at, and the seconds between its heartbeats."""
    reader = Cursor(request.number("offset"))
    heartbeat_ms = request.number("heartbeat_ms", low=50, high=3_600_000)
    if heartbeat_ms:
        return reader, heartbeat_ms / 1000
    return reader, SETTINGS.sse_keepalive_secs


def run_exec(daemon: Daemon, request: Request) -> None:
    """Start a command and answer with its result: one JSON object, or a stream if Accept asks for one."""
    reader, heartbeat = stream_position(request)
    body = request.json()
    accept = request.headers.get("accept", "")
    wants_stream = FRAMES_TYPE in accept or SSE_TYPE in accept
    anonymous = body.get("exec_id") is None  # nobody can come back for it, so delivery is its ack
    if anonymous:
        body["exec_id"] = f"x-{os.urandom(8).hex()}"
    entry = daemon.execs.start(body, reader if wants_stream else None)
    try:
        if wants_stream:
            send_events(request, entry, reader, heartbeat)
            return
        with entry.changed:
            while not entry.changed.wait_for(lambda: entry.outcome, 1):
                if request.peer.has_left():
                    raise Hangup
        anonymous &= not (entry.outcome or {}).get("truncated")
        request.send(JSON_TYPE, result_json(entry, "acked" if anonymous else entry.phase))
    finally:
        if anonymous:
            entry.abandoned = True  # if it is still running, it is acked once it ends
            daemon.execs.ack_quietly(entry.id)


def poll_exec(daemon: Daemon, request: Request, exec_id: str) -> Json | None:
    """A command's phase, with its outcome and output once it has exited. Changes nothing."""
    entry = daemon.execs.get(exec_id)
    if (phase := entry.phase) != "exited":
        return {"exec_id": entry.id, "phase": phase}
    request.send(JSON_TYPE, result_json(entry, phase))
    return None


def stream_exec(daemon: Daemon, request: Request, exec_id: str) -> None:
    """Follow output from a byte offset, as SSE or raw frames, to the exit event."""
    position = stream_position(request)
    send_events(request, daemon.execs.get(exec_id), *position)


def ack_exec(daemon: Daemon, request: Request, exec_id: str) -> None:
    """Take a finished command's result and release its output."""
    entry = daemon.execs.get(exec_id)
    daemon.execs.claim(entry)
    try:
        request.send(JSON_TYPE, result_json(entry, "acked"))
    finally:
        daemon.execs.release(entry)


def kill_exec(daemon: Daemon, request: Request, exec_id: str) -> Json:
    """SIGTERM the command and its descendants, then SIGKILL what outlives the grace."""
    return {"exec_id": exec_id, "killed": daemon.execs.get(exec_id).stop()}


def stdin_message(body: Json) -> tuple[bytes, int | None, bool]:
    """From a JSON write to stdin: its bytes, its offset if it has one, and whether it closes stdin."""
    text = body.get("data_b64")
    signal_name = body.get("signal")
    offset = body.get("offset")
    if signal_name not in (None, "eof") or not (offset is None or (type(offset) is int and offset >= 0)):
        raise malformed('signal can only be "eof", and offset a whole number')
    try:
        return base64.b64decode("" if text is None else text, validate=True), offset, signal_name == "eof"
    except (TypeError, ValueError) as error:
        raise malformed("data_b64 is not base64") from error


def write_stdin(daemon: Daemon, request: Request, exec_id: str) -> Json:
    """Write to a command's stdin, or close it: JSON, or a raw body with ?offset=."""
    raw = "offset" in request.query
    limit = SETTINGS.max_stdin_write_bytes
    body = b"".join(request.body(max(SETTINGS.max_json_bytes, 2 * limit)))
    fields = {} if raw else parse_json(body)
    if not (stdin := daemon.execs.get(exec_id).stdin):
        raise Refusal(409, "stdin_not_requested", "the command was started without stdin")
    offset: int | None
    if raw:
        data = body
        offset = request.number("offset")
        eof = request.flag("eof")
    else:
        data, offset, eof = stdin_message(fields)
    if len(data) > limit:
        raise Refusal(413, "stdin_write_too_large", f"one write takes at most {limit} bytes")
    writer = request.query.get("writer", "")[:64]
    if data or eof or offset is None:
        stdin.write(data, offset, eof, writer)
    return {"exec_id": exec_id, "written": len(data), "eof": eof, "offset": stdin.taken.get(writer, 0)}


def list_procs(daemon: Daemon, request: Request) -> Json:
    """Every command's process group, and the live pids of it and its descendants."""
    entries = daemon.execs.all.copy().values()
    census = Census()
    rows = [
        {
            "exec_id": entry.id,
            "pgid": entry.family.leader,
            "started_at": entry.started_at,
            "child_exited": entry.code is not None,
            "reap": entry.reap,
            "pids": entry.survivors(census),
        }
        for entry in entries
        if entry.family
    ]
    return {"procs": rows}


# ── File handlers ───────────────────────────────────────────────────────────────────────────────


def get_file(daemon: Daemon, request: Request) -> None:
    """Read a file, from a byte offset or between two lines."""
    path = request.text("path")
    offset = request.number("offset")
    first = request.number("start_line", 1, low=1)
    last = request.number("end_line", 2**63, low=first)
    by_lines = "start_line" in request.query or "end_line" in request.query
    found = os.stat(path)
    if "max_bytes" in request.query and not by_lines:
        refuse_if_over(path, found, request.number("max_bytes"))
    if not stat.S_ISREG(found.st_mode) and path != os.devnull:
        raise not_a_file(path)
    with opened(path, os.O_RDONLY | os.O_NONBLOCK) as fd:
        if by_lines:
            request.send(BYTES_TYPE, between_lines(read_chunks(fd), first, last))
        else:
            send_file(request, fd, offset)


def put_file(daemon: Daemon, request: Request) -> None:
    """Write a file, creating its parents: atomically, or for a user in place."""
    path = request.text("path")
    mode = parse_mode(request.query.get("mode"))
    size = request.number("size", request.length)
    if request.acts_as_user:
        daemon.uploads.receive(request, lambda: InPlaceSink(path, mode))
    else:
        daemon.uploads.receive(request, lambda: FileSink(path, mode, request.query.get("owner"), size))


def folder_to_make(request: Request) -> str:
    """The request's path, once it is known to hold no link or folder that its user may not pass."""
    path = request.text("path")
    if request.acts_as_user:
        stat_if_there(path)
    return path


def send_tar(request: Request, root: str, names: list[str]) -> None:
    """Answer with a tar. Its size costs a look at each file first, so it is given only with sized=true."""
    headers = {"agentd-size": str(packed_size(root, names))} if request.flag("sized") else None
    request.send("application/x-tar", pack(root, names), headers)


def get_tar(daemon: Daemon, request: Request) -> None:
    """Download a folder as a tar."""
    root = request.text("path")
    require_directory(root)
    names = choose_members(root, None, None, request.number("max_bytes", SETTINGS.max_tar_bytes))
    send_tar(request, root, names)


def put_tar(daemon: Daemon, request: Request) -> None:
    """Extract a tar into a folder, writing nothing outside it."""
    path = folder_to_make(request)
    project = request.flag("project")
    daemon.uploads.receive(request, lambda: TarSink(open_tree(path, request.query.get("owner")), project))


def pattern(body: Json, name: str) -> re.Pattern[str] | None:
    """The regular expression under this key of a body, or None if there is none."""
    try:
        return None if body.get(name) is None else re.compile(body[name], re.DOTALL)
    except (re.error, TypeError, RecursionError, OverflowError) as error:
        raise malformed(f"{name} is not a regular expression: {error}") from error


def pack_some(daemon: Daemon, request: Request) -> None:
    """Download part of a folder as a tar: listed paths, or files whose names match a regular expression."""
    root = request.text("path")
    require_directory(root)
    body = request.json(SETTINGS.max_manifest_bytes)
    if (names := body.get("paths")) is None:
        max_bytes = request.number("max_bytes", SETTINGS.max_tar_bytes)
        names = choose_members(root, pattern(body, "match"), pattern(body, "skip"), max_bytes)
    elif not isinstance(names, list) or not all(is_text(name) and member_path(name) for name in names):
        raise malformed("paths must be a list of relative paths")
    send_tar(request, root, names)


def claim_piece(daemon: Daemon, request: Request, reply_id: str) -> None:
    """Store a piece of a reply at a presigned URL. With no URL, or if that fails, answer with the piece."""
    number = request.number("number")
    done = request.number("done")
    url = request.json().get("url")
    held = HeldPieces.by_id.get(reply_id)
    if not held:
        raise Refusal(404, "not_found", "no pieces are held for that reply")
    piece = held.claim(number, done, url)
    if piece is None:
        request.reply(204)
    else:
        request.reply(200, piece, BYTES_TYPE)


def stat_path(daemon: Daemon, request: Request) -> Json:
    """Describe a path. A link is followed only with follow=true."""
    return describe(request.text("path"), request.flag("follow"))


def list_folder(daemon: Daemon, request: Request) -> None:
    """Describe everything in a folder, by name."""
    path = request.text("path")
    names = sorted(os.listdir(path))
    if len(names) > SETTINGS.max_tar_members:
        raise too_many_members()

    def rows() -> Iterator[bytes]:
        comma = b""
        for name in itertools.filterfalse(SCRATCH_NAME.fullmatch, names):
            with contextlib.suppress(FileNotFoundError):
                yield comma + compact(describe(os.path.join(path, name)))
                comma = b","

    request.send(JSON_TYPE, itertools.chain([b'{"entries":['], rows(), [b"]}"]))


def make_directory(daemon: Daemon, request: Request) -> None:
    """Make a folder and its parents. One that exists is fine."""
    path = os.path.realpath(folder_to_make(request))
    mode = parse_mode(request.query.get("mode"))
    make_folders(path, parse_owner(request.query.get("owner"), path))
    if mode is not None:
        os.chmod(path, mode)
    request.reply(204)


def move_path(daemon: Daemon, request: Request) -> None:
    """Rename a path. What is at the destination is replaced only with overwrite=true."""
    source = request.text("path")
    target = os.path.abspath(request.text("to"))
    overwrite = request.flag("overwrite")
    os.lstat(source)
    if os.path.lexists(target) and not overwrite:
        raise Refusal(409, "exists", f"{target} exists; pass overwrite=true to replace it")
    make_folders(os.path.dirname(target), None if request.acts_as_user else parse_owner("inherit", target))
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV or os.path.isdir(target):
            raise
        move_between_disks(source, target)
    request.reply(204)


def remove(daemon: Daemon, request: Request) -> None:
    """Remove a file, a link or an empty folder; with recursive=true, a whole folder."""
    remove_path(request.text("path").rstrip("/") or "/", request.flag("recursive"))
    request.reply(204)


def sync(daemon: Daemon, request: Request) -> None:
    """Apply a plan and its tar to a workspace, refusing to lose changes made here."""
    path = request.text("path")
    owner = request.query.get("owner")
    daemon.uploads.receive(request, lambda: SyncSink(path, owner, daemon.lifecycle.instance, daemon.senders))


def json_object(fields: Iterable[tuple[str, bytes]]) -> bytes:
    """A JSON object from values that are encoded already. A large answer takes far less memory this way."""
    return b"{%b}" % b",".join(b"%b:%b" % (compact(name), value) for name, value in fields)


def changes(daemon: Daemon, request: Request) -> None:
    """What is at some paths of a workspace, which of its folders differ, or how it differs from its manifest."""
    ticket = daemon.senders.next_ticket()
    root = request.text("path")
    body = request.json(SETTINGS.max_manifest_bytes)
    skip = pattern(body, "skip")
    daemon.senders.take_turn(body.get("sender"), ticket)
    require_directory(root)
    answer = {"instance": compact(daemon.lifecycle.instance)}
    with contextlib.closing(Tree(root)) as tree:
        if "paths" in body:
            if not isinstance(body["paths"], list):
                raise malformed("paths must be a list of relative paths")
            check_paths(body["paths"])
            answer["found"] = compact({path: entry_in(tree, path) for path in body["paths"]})
        if "folders" in body:
            if not isinstance(body["folders"], dict):
                raise malformed("folders must be an object of paths, each with a digest")
            folders = changed_folders(tree, body["folders"], skip)
            answer["folders"] = json_object((path, compact(entries)) for path, entries in folders)
        if "paths" not in body and "folders" not in body:
            answer |= {name: compact(value) for name, value in changes_since_manifest(tree, skip).items()}
    request.reply(200, json_object(answer.items()), JSON_TYPE)


# ── Routes ──────────────────────────────────────────────────────────────────────────────────────


def schema(daemon: Daemon, request: Request) -> Json:
    """This contract: routes, limits and the start request."""
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    properties = {
        name: {"type": [*map(names.get, field.types), "null"], "default": field.default, "description": field.summary}
        for name, field in START_FIELDS.items()
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "agentd wire protocol",
        "daemon_version": VERSION,
        "protocol_version": PROTOCOL_VERSION,
        "version_header": VERSION_HEADER,
        "hook_prefix": HOOK_PREFIX,
        "features": [name for name in SETTINGS.features.split(",") if name],
        "auth": {"scheme": "Bearer", "before_bootstrap": 503, "wrong_token": 401},
        "unmatched_path": {"status": 404},
        "limits": {
            **current_limits(),
            "stream_replay_bytes": SETTINGS.stream_buffer_bytes,
            "max_websocket_message_bytes": MAX_MESSAGE,
        },
        "routes": [
            {"method": route.method, "path": route.path, "auth": route.auth, "summary": route.handler.__doc__}
            | {"query": route.query.split()}
            for route in ROUTES
        ],
        "$defs": {"StartRequest": {"type": "object", "required": ["exec_id", "command"], "properties": properties}},
    }


class Route(NamedTuple):
    """One row of the table. Each `{name}` in its path stands for one segment, which the handler gets as an argument.

    A handler returns a JSON object, or None once it has answered by itself.
    """

    method: str
    path: str
    handler: Callable[..., Optional[Json]]
    query: str = ""
    auth: str = "bearer"
    text_errors: bool = False

    def match(self, path: str) -> list[str] | None:
        """What a request's path has in place of each `{name}`, unquoted, or None if it is not this route's."""
        if "{" not in self.path:
            return [] if path == self.path else None
        if path.count("/") != self.path.count("/"):
            return None
        arguments = []
        for wanted, segment in zip(self.path.split("/"), path.split("/")):
            if wanted.startswith("{") and segment:
                arguments.append(unquote(segment))
            elif segment != wanted:
                return None
        return arguments


PIECES = "owner upload offset more references warm"
HOOKS = ("ready", "validate", "run", "suspend", "resume", "terminate")
ROUTES = [
    *(Route("POST", f"{HOOK_PREFIX}/{name}", hook, auth="platform_hook", text_errors=True) for name in HOOKS),
    Route("GET", "/v1/health", health, auth="none"),
    Route("GET", "/v1/schema", schema, auth="none"),
    Route("GET", "/v1/discovery", discovery),
    Route("POST", "/v1/run", run_exec, "offset heartbeat_ms"),
    Route("POST", "/v1/exec/start", start_exec, "await_reader"),
    Route("GET", "/v1/exec/{id}", poll_exec),
    Route("GET", "/v1/exec/{id}/stream", stream_exec, "offset heartbeat_ms"),
    Route("POST", "/v1/exec/{id}/stdin", write_stdin, "offset eof writer"),
    Route("POST", "/v1/exec/{id}/ack", ack_exec),
    Route("POST", "/v1/exec/{id}/kill", kill_exec),
    Route("GET", "/v1/procs", list_procs),
    Route("GET", "/v1/fs/file", get_file, "path user start_line end_line offset max_bytes", text_errors=True),
    Route("PUT", "/v1/fs/file", put_file, f"path user mode size {PIECES}", text_errors=True),
    Route("GET", "/v1/fs/tar", get_tar, "path user max_bytes sized", text_errors=True),
    Route("PUT", "/v1/fs/tar", put_tar, f"path user project {PIECES}", text_errors=True),
    Route("POST", "/v1/fs/pack", pack_some, "path user max_bytes sized"),
    Route("POST", "/v1/pieces/{id}", claim_piece, "number done"),
    Route("GET", "/v1/fs/stat", stat_path, "path user follow"),
    Route("GET", "/v1/fs/list", list_folder, "path user"),
    Route("POST", "/v1/fs/mkdir", make_directory, "path user mode owner"),
    Route("POST", "/v1/fs/move", move_path, "path user to overwrite"),
    Route("POST", "/v1/fs/remove", remove, "path user recursive"),
    Route("POST", "/v1/sync", sync, f"path {PIECES}"),
    Route("POST", "/v1/sync/changes", changes, "path"),
    Route("GET", "/v1/tcp", relay_tcp, "port identity half_close"),
    Route("GET", "/v1/pty", open_terminal, "cols rows term shell user group cwd"),
    Route("POST", "/v1/bedrock/token", bedrock_token),
    Route("POST", "/v1/secrets", hold_secrets),
]
EXACT_ROUTES = {(route.method, route.path): route for route in ROUTES if "{" not in route.path}


def resolve(method: str, path: str) -> tuple[Route, list[str]]:
    """The route for a request, and its handler's arguments from the path. Refuses with 404 or 405."""
    exact = EXACT_ROUTES.get((method, path))
    if exact:
        return exact, []
    allowed = []
    for route in ROUTES:
        arguments = route.match(path)
        if arguments is None:
            continue
        if route.method == method:
            return route, arguments
        allowed.append(route.method)
    if allowed:
        raise Refusal(405, "method_not_allowed", Allow=", ".join(allowed))
    raise Refusal(404, "no_route")


def too_many_connections() -> Refusal:
    """The 429 for a connection past `max_connections`."""
    return Refusal(429, "busy", f"{SETTINGS.max_connections} connections are in use, which is the limit")


def authorize(daemon: Daemon, request: Request, route: Route) -> None:
    """Decided before any of the body is read. An authorized request may also carry acks."""
    if request.peer.spare and route.auth == "bearer":
        raise too_many_connections()
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if daemon.lifecycle.ready and scheme.lower() == "bearer":
        request.authorized = compare_digest(token.encode("latin-1"), daemon.lifecycle.token)
    if request.authorized:
        for exec_id in request.headers.get("agentd-ack", "").split():
            daemon.execs.ack_quietly(unquote(exec_id))
            HeldPieces.drop(exec_id)
    elif route.auth == "bearer":
        raise Refusal(401, "unauthorized") if daemon.lifecycle.ready else Refusal(503, "not_bootstrapped")


def refuse(request: Request, refusal: Refusal, as_text: bool = False) -> None:
    """Send a refusal: its detail as JSON or as text, or with no detail, only headers."""
    extra = dict(refusal.extra)
    headers = {
        "agentd-error": refusal.slug,
        "agentd-errno": errno.errorcode.get(extra.pop("errno", 0)),
        "agentd-reason": extra.pop("reason", None),
    }
    if not refusal.detail:
        request.reply(refusal.status, headers=headers | extra)
    elif as_text:
        request.reply(refusal.status, refusal.detail.encode(errors="backslashreplace"), TEXT_TYPE, headers)
    else:
        body = compact({"error": refusal.slug, "detail": refusal.detail, **extra})
        request.reply(refusal.status, body, JSON_TYPE, headers)


def name_default_user(request: Request) -> None:
    """Make a change to files the default user's, unless it names a user or an owner.

    An upload must ask, with owner=inherit. Upstream's client sends no owner, and stages its uploads as root.
    """
    query = request.query
    is_change = query.get("owner") == "inherit" or request.path in ("/v1/fs/move", "/v1/fs/remove")
    if default_user().text is None or "user" in query or not is_change:
        return
    account = default_user().account()
    if account.uid == os.geteuid():
        return
    changed = os.path.abspath(query.get("to") or request.text("path"))
    if f"{changed}/".startswith(f"{SHARED_WORKSPACE}/"):
        default_user().hand_over(SHARED_WORKSPACE)
    query.pop("owner", None)
    query["user"] = f"{account.uid}:{account.gid}"


def run_handler(daemon: Daemon, request: Request, route: Route, arguments: list[str]) -> None:
    """Answer a request that is authorized. A file request that names a user is passed to a worker."""
    is_for_files = route.path.startswith("/v1/fs/") and not request.acts_as_user
    if is_for_files:
        name_default_user(request)
    if is_for_files and "user" in request.query:
        worker = UserWorker(daemon.reactor, daemon.nurseries, daemon.environment, request)
        if request.method == "PUT":
            daemon.uploads.receive(request, lambda: worker)
        else:
            worker.answer(request)
    elif (answer := route.handler(daemon, request, *arguments)) is not None:
        request.reply(200, compact(answer), JSON_TYPE)


def fork_workers() -> None:
    """Be a nursery, whose workers act as users."""
    load_lazy_modules()  # Python may lie where a user cannot read it
    fork_on_demand(functools.partial(_work_as_user, Daemon()))


def _work_as_user(daemon: Daemon) -> None:
    """Be a worker: answer the one request on stdin."""
    request = WorkerRequest()
    try:
        request.become_user()
        run_handler(daemon, request, *resolve(request.method, request.path))
    except Exception as error:
        request.refuse(refusal_for(error))


def dispatch(daemon: Daemon, request: Request) -> None:
    """Route, authorize and answer one request. Raises Hangup if the connection cannot go on."""
    text_errors = False
    try:
        route, arguments = resolve(request.method, request.path)
        text_errors = route.text_errors
        authorize(daemon, request, route)
        run_handler(daemon, request, route, arguments)
    except (Hangup, Closed):
        raise Hangup from None
    except Exception as error:
        refusal = refusal_for(error)
        if request.replied:
            log("warn", "a reply was cut", path=request.path, cause=refusal.detail)
            raise Hangup from error
        refuse(request, refusal, text_errors)


# ── Server ──────────────────────────────────────────────────────────────────────────────────────

REQUEST_LINE = re.compile(r"([A-Z]{1,16}) (/[^ ]*) (HTTP/1\.[01])")
_LAZY_LOADING_DELAY_SEC = 0.1


def read_head(peer: Peer) -> Request:
    """A leaner parse than http.server's, which spends half of a small request's time in the email package."""
    lines = list[str]()
    room = SETTINGS.max_header_bytes
    while (line := peer.reader.readline(room + 1)) not in (b"\r\n", b"\n") or not lines:
        room -= len(line)
        if room < 0:
            raise Refusal(431, "too_large", f"the request head is over {SETTINGS.max_header_bytes} bytes")
        if not line.endswith(b"\n"):
            raise Refusal(408 if peer.expired else 400, "malformed_request", "the request head stopped before its end")
        if text := line.rstrip(b"\r\n").decode("latin-1"):
            lines.append(text)
    if not (start := REQUEST_LINE.fullmatch(lines[0])):
        raise malformed("not an HTTP/1.x request")
    headers: dict[str, str] = {}
    for text in lines[1:]:
        name, colon, value = text.partition(":")
        if not colon or not name or name != name.strip():
            raise malformed("a header line is malformed")
        name = name.lower()
        value = value.strip(" \t")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return Request(peer, start[1], os.fsdecode(start[2].encode("latin-1")), start[3], headers)


class Handler(StreamRequestHandler):
    """One connection, on its own thread."""

    server: Server  # pyright: ignore[reportIncompatibleVariableOverride]
    rbufsize = 16 * KIB

    def handle(self) -> None:
        """Answer requests until the peer leaves, stalls, or sends one that cannot be read."""
        host = self.client_address[0] if self.client_address else "127.0.0.1"  # a Unix socket has no address
        peer = Peer(self.connection, self.rfile, host)
        try:
            if self.connection.family != socket.AF_UNIX:
                self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            try:
                self.server.admit(peer)
                wait = SETTINGS.header_timeout_secs
                while self._serve_one(peer, wait):
                    wait = SETTINGS.idle_timeout_secs
            except Refusal as refusal:
                log("debug", "request refused", cause=refusal.detail)
                refuse(Request(peer, "GET", "/", "HTTP/1.0", {}), refusal)
            let_the_reply_arrive(self.connection)
        except (Hangup, OSError):
            pass
        finally:
            self.server.peers.discard(peer)

    def _serve_one(self, peer: Peer, wait: float) -> bool:
        peer.allow(wait)
        peer.idle_since = time.monotonic()
        first = peer.reader.peek(1)[:1]
        peer.idle_since = math.inf
        if not first or peer.expired:
            raise Hangup
        if not (first.isupper() or first.isspace()):  # the platform probes the port with TLS
            raise malformed("not an HTTP request")
        peer.allow(SETTINGS.header_timeout_secs)
        request = read_head(peer)
        request.keep_alive &= not peer.spare
        peer.allow(math.inf)
        dispatch(self.server.daemon, request)
        self.server.served |= request.authorized
        return request.keep_alive


def give_back_memory() -> None:
    """glibc keeps what each thread freed, so a burst of requests would cost the VM its peak for ever."""
    with contextlib.suppress(ImportError, OSError, AttributeError):
        c_library().malloc_trim(0)


class Server(ThreadingTCPServer):
    """Accepts connections on a socket that is listening already, and holds them to their limits."""

    SPARE_CONNECTIONS = 32
    daemon_threads = True

    def __init__(self, listener: socket.socket, daemon: Daemon) -> None:
        super().__init__(("", 0), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.daemon = daemon
        self.lock = threading.Lock()
        self.peers: set[Peer] = set()
        self.served = False  # since memory was last given back

    def get_request(self) -> tuple[socket.socket, Any]:
        """The next connection and its address."""
        try:
            return self.socket.accept()
        except OSError:  # out of descriptors: the listener stays readable, so do not spin
            time.sleep(0.05)
            raise

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Log the exception that is ending a connection."""
        error = sys.exc_info()[1]
        if error:
            log_bug("a connection failed", error)

    def admit(self, peer: Peer) -> None:
        """At the limit, the connection that has been idle longest makes room.

        Failing that, a few spare ones keep health and the hooks answering: a refused hook ends the VM.
        """
        with self.lock:
            regular = [other for other in self.peers.copy() if not other.spare]
            if len(regular) >= SETTINGS.max_connections:
                idlest = min(regular, key=lambda other: other.idle_since, default=peer)
                if idlest.idle_since <= time.monotonic() - 0.5:
                    self.peers.discard(idlest)
                    idlest.cut()
                elif len(self.peers) < SETTINGS.max_connections + self.SPARE_CONNECTIONS:
                    peer.spare = True
                else:
                    raise too_many_connections()
            self.peers.add(peer)

    def tend(self) -> None:
        """Twice a second, on the reactor: cut stalled peers, expire what is old, and give back memory when idle."""
        self.daemon.reactor.after(0.5, self.tend)
        for peer in self.peers.copy():
            if peer.deadline < CLOCK.awake:
                peer.cut()
        self.daemon.execs.tend()
        self.daemon.uploads.expire()
        HeldPieces.expire()
        if self.served and all(peer.idle_since < math.inf for peer in self.peers.copy()):
            self.served = False
            give_back_memory()


def listen() -> socket.socket:
    """The listening socket: the inherited one if there is one, and else a new one on the port."""
    if SETTINGS.listen_fd:
        os.set_inheritable(SETTINGS.listen_fd, False)
        return socket.socket(fileno=SETTINGS.listen_fd)
    family = socket.AF_INET6 if ":" in SETTINGS.bind else socket.AF_INET
    address = (SETTINGS.bind, SETTINGS.port)
    return socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=SETTINGS.bind == "::")


def read_token(path: str) -> bytes:
    """The token in a file. Raises ValueError unless it is one printable line."""
    with open(path, encoding="utf-8-sig") as file:
        token = file.read().strip()
    if not token or not token.isprintable():
        raise ValueError(f"{path} must hold the token, on one line")
    return token.encode()


def wait_for_stop(stops: set[signal.Signals]) -> None:
    """As PID 1, a signal from inside (a sender with a pid here) must not end the VM and its work."""
    if os.getpid() == 1:
        while signal.sigwaitinfo(stops).si_pid:  # not sigtimedwait, which invents a signal after a freeze
            log("warn", "ignored a stop signal from inside the VM")
        return
    with contextlib.suppress(KeyboardInterrupt):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
        while True:
            time.sleep(1)  # a handler that another thread tripped runs only when this one wakes


def _ignore_signal(number: int, frame: object) -> None:
    """Unlike SIG_IGN, a handler is not inherited by commands, and its signal wakes the reactor."""


def take_daemon_name() -> None:
    """Call this process agentd, so that `pkill python` spares it."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w", encoding="ascii") as name:
        name.write("agentd")


def exit_at(moment: float) -> None:
    """End the process at this Unix time. That clock, unlike a sleep's, counts the time spent frozen."""
    while (left := moment - time.time()) > 0:
        time.sleep(min(left, 1))
    log("info", "the lifetime is over")
    if os.getpid() == 1:  # which takes no signal from inside, and whose exit ends every command
        os._exit(0)
    os.kill(os.getpid(), signal.SIGTERM)


def serve() -> None:
    """Be the daemon until a stop signal comes, and then end its commands and uploads."""
    daemon = Daemon()
    default_user().take_empty_workspace()
    if SETTINGS.token_file:
        daemon.lifecycle.bootstrap(read_token(SETTINGS.token_file), {}, None, None)
    if SETTINGS.listen_fd:  # a launcher is waiting, and the library is read-only
        daemon.reactor.after(_LAZY_LOADING_DELAY_SEC, load_lazy_modules)
    else:
        load_lazy_modules()
    server = Server(listen(), daemon)
    take_daemon_name()
    stops = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # in every thread, or one could take a stop from this one
    for number in stops:  # one that a spawning thread takes has no known sender, so PID 1 must not obey it
        signal.signal(number, _ignore_signal if os.getpid() == 1 else signal.default_int_handler)
    signal.signal(signal.SIGCHLD, _ignore_signal)
    signal.set_wakeup_fd(daemon.reactor.waker, warn_on_full_buffer=False)
    server.tend()
    in_thread(daemon.reactor.run)
    in_thread(server.serve_forever, 3600)
    if SETTINGS.lifetime_secs:
        in_thread(exit_at, time.time() + SETTINGS.lifetime_secs)
    where = server.socket.getsockname()
    address, port = where[:2] if isinstance(where, tuple) else ("unix", None)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})  # only here: another thread wakes the reactor
    log("info", "agentd listening", address=address, port=port, version=VERSION)
    wait_for_stop(stops)
    daemon.uploads.shut_down()
    daemon.execs.shut_down()


# ── Bridge ──────────────────────────────────────────────────────────────────────────────────────

DAEMON_SERVICE = b"daemon"
_DAEMON_START_SEC = 30
_PORT_HANDOVER_SEC = 2


def _dial_own_daemon(deadline: float) -> socket.socket:
    """A connection to the daemon, which until the monotonic `deadline` may still be starting."""
    while True:
        with contextlib.ExitStack() as undo:
            sock = undo.enter_context(socket.socket())
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                sock.connect(("127.0.0.1", SETTINGS.port))
            except ConnectionRefusedError:
                if time.monotonic() > deadline:
                    raise
            else:
                undo.pop_all()
                return sock
        time.sleep(0.005)


def guest_port_service(port: int) -> bytes:
    """What the bridge asks the host for, on behalf of a connection to one of its ports."""
    return b"port %d" % port


def _listen_once_free(port: int) -> socket.socket:
    """An earlier bridge may still be on its way out."""
    while True:
        with contextlib.suppress(OSError):
            return socket.create_server(("127.0.0.1", port))
        time.sleep(0.02)


def serve_bridge(ports: Iterable[int]) -> None:
    """Join each stream on stdin and stdout to the daemon's port, until stdin ends.

    It also listens at these loopback ports, and joins each connection there to the host's gateway.
    """
    take_daemon_name()
    dial = functools.partial(_dial_own_daemon, time.monotonic() + _DAEMON_START_SEC)
    streams = Multiplexer(0, 1, {DAEMON_SERVICE: dial}, is_host=False)
    room = threading.Semaphore(MAX_GUEST_GATEWAY_CONNECTIONS)

    def open_port(port: int) -> None:
        carry = functools.partial(streams.carry, service=guest_port_service(port))
        in_thread(serve_each, _listen_once_free(port), carry, room)

    deadline = time.monotonic() + _PORT_HANDOVER_SEC
    for opening in [in_thread(open_port, port) for port in ports]:
        opening.join(max(deadline - time.monotonic(), 0))  # so that no command finds its gateway closed
    streams.serve()


# ── Local gateway ───────────────────────────────────────────────────────────────────────────────
# The launcher starts it beside the supervisor, so nothing that is forked into the sandbox ever held a key. The two
# share a socket pair, the lifeline. Over it come sockets of the sandbox's own network, and its end is this one's end.

_MAX_REFUSALS_NOTED = 256
_MAX_LOCAL_CONNECTIONS = 300  # above the gateway's own bound, so that it can answer those that it turns away


class RefusalNotes:
    """A file with a line for each host that a gateway has refused, up to a bound: HOST COUNT. Any thread may add.

    A line keeps its place and its length, so the file can be read while it is rewritten.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._counts: dict[str, int] = {}
        with contextlib.suppress(OSError), open(path, encoding="ascii", errors="replace") as earlier:
            rows = re.findall(r"(?m)^(\S+) (\d+)$", earlier.read())  # by a gateway that this one replaces
            self._counts = {host: int(count) for host, count in rows}
        self._lock = threading.Lock()

    def add(self, host: str) -> None:
        """Note a refusal. A full disk loses the note, and fails nothing."""
        with self._lock, contextlib.suppress(OSError):
            if host not in self._counts and len(self._counts) >= _MAX_REFUSALS_NOTED:
                return
            self._counts[host] = self._counts.get(host, 0) + 1
            text = "".join(f"{name} {count:012}\n" for name, count in self._counts.items())
            mode = "r+b" if os.path.exists(self._path) else "wb"
            with open(self._path, mode) as file:  # not kept open, or Windows could not remove its folder
                file.write(text.encode("ascii", errors="replace"))


def serve_local_gateway() -> None:
    """The gateway process's whole life. Stdin holds its orders, as JSON.

    Stdout gets a list of ports: each secret's, and then the proxy's if the orders ask for one.
    """
    assert sys.platform == "linux"
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the keys
    orders = json.load(sys.stdin)
    if os.fork():  # so that the launcher has no child to reap
        os._exit(0)
    plan: GatewayPlan = orders["plan"]
    gateway = Gateway(plan, RefusalNotes(orders["refusals_path"]).add)
    services: list[Callable[[socket.socket], None]] = [
        functools.partial(gateway.serve_secret, name=secret["name"]) for secret in plan["secrets"]
    ]
    if orders["has_proxy"]:
        services.append(gateway.serve_proxy)

    lifeline = socket.socket(fileno=orders["lifeline_fd"])
    _, fds, _, _ = socket.recv_fds(lifeline, 1, len(services))
    ports = []
    for fd, service in zip(fds, services):
        listener = socket.socket(fileno=fd)
        listener.bind(("127.0.0.1", 0))
        listener.listen(socket.SOMAXCONN)
        ports.append(listener.getsockname()[1])
        in_thread(serve_each, listener, service, threading.Semaphore(_MAX_LOCAL_CONNECTIONS))
    os.write(1, json.dumps(ports).encode())
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):  # the launcher reads until these close
        os.dup2(null, fd)
    with contextlib.suppress(OSError):
        lifeline.recv(1)
    os._exit(0)


# ── Sandbox plan ────────────────────────────────────────────────────────────────────────────────
# From here to "Main" is the supervisor of a local sandbox. It is a fresh interpreter outside the sandbox, with an
# empty environment. It forks a child that makes the namespaces, whose own child builds a root in memory, drops its
# power over that root, and becomes this file's daemon as PID 1. Each dies with its parent.
#
# The daemon is a new program, and not a mere fork: its /proc/1/exe would otherwise lead to the host's own Python.
#
# microvm.py runs only the lines between the two marks, because the daemon's imports would add a third to every
# launch. So these lines import what they need, and use no name from above.

# BEGIN SUPERVISOR
import _socket as sockets  # noqa: E402  # `socket` is slow to import
import marshal  # noqa: E402, F811
import os  # noqa: E402, F811
import select  # noqa: E402
import stat  # noqa: E402
import sys  # noqa: E402
import time  # noqa: E402, F811

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO

    class SandboxLimits(TypedDict):
        """What a sandbox may use of the host. A thread counts as a process."""

        user_processes: int  # it starts no process once its user has this many, in and out of sandboxes
        processes: int  # its own, with the daemon's threads
        command_processes: int  # the same, for a command that would start another
        file_bytes: int  # the size of its root, which is in memory
        control_groups: list[str]  # made already; the supervisor puts the sandbox in them, and removes them

    class Borrowed(TypedDict):
        """A file or folder of the host that the sandbox may read."""

        host: str  # its real path
        guest: str
        covers: dict[str, bytes]  # paths in the sandbox that show this content instead; a folder shows as empty

    class SandboxView(TypedDict):
        """What the sandbox is shown of the host."""

        copied: list[tuple[str, int, bytes]]  # made in the sandbox: a path, its mode, and its content or link's target
        borrowed: list[Borrowed]  # mounted in this order
        env: dict[str, str]  # the daemon's environment, but for the settings that confine it

    class SandboxPlan(TypedDict):
        """What the launcher asks for. Every path is the host's, unless its comment says otherwise."""

        folder: str  # holds the two sockets; the sandbox ends if it is removed
        listen_fd: int  # agentd.sock, for the daemon
        control_fd: int  # control.sock, for the supervisor
        lifetime_sec: float | None  # None for no deadline
        launcher_pid: int  # the sandbox ends with this process, unless it is kept or named
        names_folder: str  # a record here that mentions the last part of `folder` gives the sandbox a name
        egress: bool  # share the host's network; without it there is only a loopback
        lifeline_fd: int | None  # a socket to the process of "Local gateway", if there is one
        gateway_sockets: int  # how many sockets of the sandbox's network that process needs
        view_fd: int  # a pipe that brings the `SandboxView`, which takes the launcher a while to work out
        python: str  # the real path of the interpreter
        python_links: list[str]  # other paths at which the sandbox finds it
        daemon: str  # this file
        bytecode: bytes  # the same as a .pyc, since the sandbox could not cache one of its own
        workspace: str  # in the sandbox: the daemon's working directory
        limits: SandboxLimits


# ── System calls ────────────────────────────────────────────────────────────────────────────────
# Linux's numbers. Those of signals are here too, because their module is slow to import.

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_PRIVATE = 1 << 18
MNT_DETACH = 2

PR_SET_PDEATHSIG = 1
PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38

SIGKILL = 9
SIGCONT = 18
SIGSTOP = 19

SIOCSIFFLAGS = 0x8914
IFF_UP = 1

SYS_KEYCTL = {"x86_64": 250, "aarch64": 219, "riscv64": 219}
KEYCTL_JOIN_SESSION_KEYRING = 1
SYS_LANDLOCK_CREATE_RULESET = 444
SYS_LANDLOCK_RESTRICT_SELF = 446
LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET = 1


_LIBC: list[Any] = []  # once it is loaded


class Ignoring:
    """`contextlib.suppress`, whose import would be a quarter of the supervisor's start."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        return isinstance(error, self._kinds)


def call_libc(function: str, *arguments: str | bytes | int | None, about: str = "") -> int:
    """The result of a C library function. A failure is an OSError that names it, and what it was `about`."""
    import ctypes

    if not _LIBC:
        _LIBC.append(ctypes.CDLL(None, use_errno=True))
    words: list[object] = []
    for argument in arguments:
        if isinstance(argument, str):
            words.append(os.fsencode(argument))
        elif isinstance(argument, int):
            words.append(ctypes.c_long(argument))
        else:
            words.append(argument)
    result = int(getattr(_LIBC[0], function)(*words))
    if result < 0:
        code = ctypes.get_errno()
        attempt = f"{function} {about}".strip()
        raise OSError(code, f"{attempt}: {os.strerror(code)}")
    return result


def mount(target: str, flags: int, source: str | None = None, options: str | None = None) -> None:
    """Call mount(2). `source` is a path for a bind mount, and otherwise a type of file system, such as tmpfs."""
    kind = None if flags & MS_BIND else source
    call_libc("mount", source, target, kind, flags, options, about=target)


def prctl(option: int, value: int) -> None:
    """Set one attribute of this process."""
    call_libc("prctl", option, value, 0, 0, 0)


def read_or_empty(path: str) -> bytes:
    """A file's content, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def read_message(pipe: BinaryIO) -> Any:
    """The launcher's next value. It is marshalled twice, so that it can be read in one piece."""
    return marshal.loads(marshal.load(pipe))


def write_at_once(path: str, content: bytes) -> None:
    """Write a file in one call, as those in /proc need."""
    with open(path, "wb", buffering=0) as file:
        file.write(content)


def point_at_null(fd: int) -> None:
    """Make a descriptor read from and write to /dev/null."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, fd)
    os.close(null)


# ── Borrowed files ──────────────────────────────────────────────────────────────────────────────
# A read-only bind mount would still let the guest connect to a socket and write to a FIFO. An overlay gives each file
# an inode of its own, so that those lead nowhere, whenever and by whatever name the host made them.


def _unescape_mount_point(field: bytes) -> str:
    """In mountinfo, the kernel writes a space as a backslash and three octal digits."""
    path, *escaped = field.split(b"\\")
    for part in escaped:
        path += bytes([int(part[:3], 8)]) + part[3:]
    return os.fsdecode(path)


def _folders_with_submounts() -> set[str]:
    folders = set()
    for line in read_or_empty("/proc/self/mountinfo").splitlines():
        path = _unescape_mount_point(line.split(b" ")[4])
        while path != "/" and (path := os.path.dirname(path)) not in folders:
            folders.add(path)
    return folders


def fd_path(fd: int) -> str:
    """A path to what a descriptor holds, which works whatever the root is."""
    return f"/proc/self/fd/{fd}"


def make_mount_point(path: str, fd: int) -> None:
    """Make an empty folder or file to mount this descriptor on, unless there is one."""
    if stat.S_ISDIR(os.fstat(fd).st_mode):
        os.makedirs(path, exist_ok=True)
    elif not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_at_once(path, b"")


def make_read_only(path: str) -> None:
    """Make the mount at this path read-only."""
    locked = os.statvfs(path).f_flag & (MS_NODEV | MS_NOEXEC)  # a user namespace may not clear these
    mount(path, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | locked)


def bind_read_only(source: str, target: str) -> None:
    """Show a file, or a folder that can hold no socket, at another's path."""
    mount(target, MS_BIND | MS_REC, source)
    make_read_only(target)


class Borrower:
    """Shows the host's files and folders in the sandbox. Make it while the host's mounts are still in sight."""

    def __init__(self) -> None:
        self._with_submounts = _folders_with_submounts()

    def show(self, fd: int, host_path: str, target: str) -> None:
        """Mount what `fd` holds, whose real path is `host_path`, read-only on `target`."""
        make_mount_point(target, fd)
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            bind_read_only(fd_path(fd), target)
        elif host_path in self._with_submounts:
            self._show_piecemeal(fd, host_path, target)
        else:
            self._overlay(fd, host_path, target)

    @staticmethod
    def _overlay(fd: int, host_path: str, target: str) -> None:
        """What `target` holds already is the second layer, so mount points can be added to a host folder."""
        beneath = os.open(target, os.O_PATH)
        flags = MS_RDONLY | MS_NOSUID | MS_NODEV | (os.fstatvfs(fd).f_flag & MS_NOEXEC)
        try:
            mount(target, flags, "overlay", f"lowerdir={fd_path(fd)}:{fd_path(beneath)}")
        except OSError as error:
            cause = f"no overlay can be mounted on {host_path} ({os.strerror(error.errno or 0)})"
            need = "that takes Linux 5.11, and a file system that overlayfs accepts"
            raise RuntimeError(f"{cause}, so the host's sockets there would be in reach; {need}") from error
        finally:
            os.close(beneath)

    def _show_piecemeal(self, fd: int, host_path: str, target: str) -> None:
        """A user namespace may not overlay a folder that has a mount within it, so this shows each entry by itself.

        An entry that cannot be shown safely is left out, or empty.
        """
        mount(target, MS_BIND | MS_REC, target)  # a mount of its own, to be made read-only
        with Ignoring(PermissionError):
            for name in os.listdir(fd_path(fd)):
                with Ignoring(OSError, RuntimeError):
                    self._show_entry(fd, name, os.path.join(host_path, name), os.path.join(target, name))
        make_read_only(target)

    def _show_entry(self, folder: int, name: str, host_path: str, target: str) -> None:
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        try:
            mode = os.fstat(fd).st_mode
            if stat.S_ISLNK(mode):
                os.symlink(os.readlink(name, dir_fd=folder), target)
            elif stat.S_ISDIR(mode) or stat.S_ISREG(mode):
                self.show(fd, host_path, target)
        finally:
            os.close(fd)


# ── Sandbox root ────────────────────────────────────────────────────────────────────────────────

GUEST_HOSTNAME = "microvm"
GUEST_BYTECODE = "/.host/agentd.pyc"

_NEW_ROOT = "/dev"  # any folder that exists will do: it is covered only inside the new namespace
_COVERS = "/.host/covers"  # the files that are mounted over the host's
_MAX_ROOT_BYTES = 8 << 30
_PLAIN_FOLDERS = (
    *("/root", "/home", "/run", "/etc", "/mnt", "/srv", "/proc", "/dev/pts", _COVERS),
    *("/var/cache", "/var/lib", "/var/log", "/var/mail"),
)
_STICKY_FOLDERS = ("/dev/shm", "/tmp", "/var/tmp", "/run/lock")
_HARDWARE_FOLDERS = ("/sys/devices/system/cpu", "/sys/devices/system/node")  # all that it sees of /sys
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
_LINKS = {
    "/var/run": "../run",
    "/var/lock": "../run/lock",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/fd": "/proc/self/fd",
    "/dev/ptmx": "pts/ptmx",
}
_AGENT_ID = 1000
_AGENT_HOME = "/home/agent"
_GUEST_USERS = b"""\
root:x:0:0::/root:/bin/sh
agent:x:1000:1000::/home/agent:/bin/sh
nobody:x:65534:65534::/:/bin/false
"""
_GUEST_GROUPS = b"root:x:0:\nagent:x:1000:\nnogroup:x:65534:\n"
_FIRST_PERSONAL_ID = 1000


def _system_accounts(path: str) -> bytes:
    """The rows of the host's passwd or group file that are neither root's nor a person's."""
    rows = []
    for line in read_or_empty(path).splitlines():
        fields = line.split(b":")
        if len(fields) > 3 and fields[2].isdigit() and 0 < int(fields[2]) < _FIRST_PERSONAL_ID:
            rows.append(line + b"\n")
    return b"".join(rows)


def _path_script(search_path: str) -> bytes:
    """For a login shell, whose /etc/profile has just replaced PATH."""
    quoted = search_path.replace("'", "'\\''").replace("~/", "'\"$HOME\"'/", 1)
    return os.fsencode(f"export PATH='{quoted}'\n")


def _own_files(plan: SandboxPlan) -> dict[str, bytes]:
    """The content of each file that is made for the sandbox, by its path there."""
    hosts = f"127.0.0.1 localhost {GUEST_HOSTNAME}\n::1 localhost\n".encode()
    resolver = b""
    if plan["egress"]:
        hosts += read_or_empty("/etc/hosts")
        resolver = read_or_empty("/etc/resolv.conf")
    users = _GUEST_USERS + _system_accounts("/etc/passwd")
    return {
        "/etc/passwd": users,
        "/etc/shadow": b"".join(row.partition(b":")[0] + b":*:::::::\n" for row in users.splitlines()),
        "/etc/subuid": b"",
        "/etc/subgid": b"",
        "/etc/group": _GUEST_GROUPS + _system_accounts("/etc/group"),
        "/etc/hostname": f"{GUEST_HOSTNAME}\n".encode(),
        "/etc/hosts": hosts,
        "/etc/resolv.conf": resolver,
        "/etc/machine-id": f"{os.urandom(16).hex()}\n".encode(),
        "/agentd": read_or_empty(plan["daemon"]),
        GUEST_BYTECODE: plan["bytecode"],
    }


def _create(path: str, mode: int, content: bytes) -> None:
    """Make a folder, a file, or a link to `content`."""
    if stat.S_ISLNK(mode):
        os.symlink(content, os.fsencode(path))
    elif stat.S_ISDIR(mode):
        os.mkdir(path)
    else:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777)
        os.write(fd, content)
        os.close(fd)


def add_to_root(copied: list[tuple[str, int, bytes]]) -> None:
    """Make more such entries as a view's `copied`, from within a root that is built. What is there already stays."""
    for path, mode, content in copied:
        try:  # noqa: SIM105  # there are a thousand of them, and `suppress` is slow
            _create(path, mode, content)
        except FileExistsError:
            pass


class SandboxRoot:
    """The sandbox's file system: a tmpfs, with the host's programs mounted into it read-only.

    Making one opens and reads all that it needs of the host, so do that while the process is still the caller's user.
    """

    def __init__(self, plan: SandboxPlan) -> None:
        self._plan = plan
        self._files = _own_files(plan)
        self._borrower = Borrower()
        self._hardware = {
            path: os.open(path, os.O_PATH) for path in (*_DEVICES, *_HARDWARE_FOLDERS) if os.path.exists(path)
        }
        with open(plan["view_fd"], "rb") as pipe:  # last, since it may have to be waited for
            self.view: SandboxView = read_message(pipe)
        self._files["/etc/profile.d/00-microvm-path.sh"] = _path_script(self.view["env"]["PATH"])
        self._borrowed = [(item, os.open(item["host"], os.O_PATH)) for item in self.view["borrowed"]]
        self._covered_folders: list[str] = []
        self._covered_files = 0

    def build(self) -> None:
        """Mount and fill it. The process must be root of its own user, mount and PID namespaces."""
        mount("/", MS_REC | MS_PRIVATE)
        size = min(_MAX_ROOT_BYTES, self._plan["limits"]["file_bytes"])
        mount(_NEW_ROOT, MS_NOSUID | MS_NODEV, "tmpfs", f"mode=755,size={size}")
        host_root = os.open("/", os.O_PATH)
        os.chroot(_NEW_ROOT)  # so that no link which is met on the way leads to the host's files
        self._make_folders()
        mount("/dev/pts", MS_NOSUID | MS_NOEXEC, "devpts", "newinstance,ptmxmode=666,mode=620")
        mount("/proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, "proc")
        self._make_files()
        self._show_hardware()
        self._borrow_from_host()
        os.fchdir(host_root)
        os.chroot(".")
        os.close(host_root)

    def _make_folders(self) -> None:
        for folder in (self._plan["workspace"], *_PLAIN_FOLDERS, _AGENT_HOME):
            os.makedirs(folder, 0o755)
        with Ignoring(OSError):  # a namespace with one id, where every user owns everything
            os.chown(_AGENT_HOME, _AGENT_ID, _AGENT_ID)
        for folder in _STICKY_FOLDERS:
            os.makedirs(folder)
            os.chmod(folder, 0o1777)

    def _make_files(self) -> None:
        for path, target in _LINKS.items():
            os.symlink(target, path)
        for path, mode, content in self.view["copied"]:
            if path not in self._files:
                _create(path, mode, content)
        for path, content in self._files.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_at_once(path, content)
        os.chmod("/agentd", 0o755)
        os.chmod("/etc/shadow", 0o600)

    def _show_hardware(self) -> None:
        for path, fd in self._hardware.items():
            make_mount_point(path, fd)
            bind_read_only(fd_path(fd), path)

    def _borrow_from_host(self) -> None:
        for item, fd in self._borrowed:  # now, because one may lie within another, which will be read-only
            with Ignoring(OSError):
                make_mount_point(item["guest"], fd)
        for item, fd in self._borrowed:
            try:
                self._borrower.show(fd, item["host"], item["guest"])
            except OSError as error:
                raise RuntimeError(f"cannot show {item['host']} at {item['guest']}: {error.strerror}") from error
            for path, content in item["covers"].items():
                self._cover(path, content)
        for folder in self._covered_folders:
            if os.path.ismount(folder):  # unless a later mount has buried it
                make_read_only(folder)

    def _cover(self, path: str, content: bytes) -> None:
        if os.path.isdir(path):
            mount(path, MS_NOSUID | MS_NODEV, "tmpfs", "mode=755,size=64k")
            self._covered_folders.append(path)
        elif os.path.exists(path):
            self._covered_files += 1
            cover = f"{_COVERS}/{self._covered_files}"
            write_at_once(cover, content)
            bind_read_only(cover, path)

    def enter(self) -> None:
        """Make it the root, and go to its workspace. The host's root is then gone from this namespace."""
        os.chdir(_NEW_ROOT)
        call_libc("pivot_root", ".", ".")
        call_libc("umount2", ".", MNT_DETACH)
        os.chdir(self._plan["workspace"])
        for link in self._plan["python_links"]:
            if not os.path.lexists(link):
                with Ignoring(OSError):
                    os.makedirs(os.path.dirname(link), exist_ok=True)
                    os.symlink(self._plan["python"], link)


# ── Call filter ─────────────────────────────────────────────────────────────────────────────────
# It denies what Docker's default seccomp profile denies to a container with the same capabilities. The daemon is bound
# by it too, since commands can change the daemon's files and memory.

EVERY_NAMESPACE = (
    CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWCGROUP | CLONE_NEWNET
)

# The architecture's name for seccomp, its column in the tables below, and the numbers that Linux had given out by 6.13.
_SHARED_NUMBERS = range(424, 467)
_ARCHITECTURES = {
    "x86_64": (0xC000003E, 0, (range(336), _SHARED_NUMBERS)),
    "aarch64": (0xC00000B7, 1, (range(244), range(260, 295), _SHARED_NUMBERS)),
    "riscv64": (0xC00000F3, 1, (range(244), range(258, 295), _SHARED_NUMBERS)),
}

# Each call's number on x86_64, and then on the others, if they have it.
_DENIED_CALLS = """
    unshare:272:97 mount:165:40 umount2:166:39 pivot_root:155:41 open_tree:428:428 move_mount:429:429 fsopen:430:430
    fsconfig:431:431 fsmount:432:432 fspick:433:433 mount_setattr:442:442 open_by_handle_at:304:265
    swapon:167:224 swapoff:168:225 quotactl:179:60 quotactl_fd:443:443 fanotify_init:300:262
    add_key:248:217 request_key:249:218 keyctl:250:219 bpf:321:280 perf_event_open:298:241 userfaultfd:323:282
    io_uring_setup:425:425 io_uring_enter:426:426 io_uring_register:427:427
    kcmp:312:272 pidfd_getfd:438:438 process_madvise:440:440
    mbind:237:235 set_mempolicy:238:237 get_mempolicy:239:236 set_mempolicy_home_node:450:450
    migrate_pages:256:238 move_pages:279:239
    lsm_get_self_attr:459:459 lsm_set_self_attr:460:460 lsm_list_modules:461:461
    init_module:175:105 finit_module:313:273 delete_module:176:106 kexec_load:246:104 kexec_file_load:320:294
    reboot:169:142 syslog:103:116 acct:163:89 vhangup:153:58 iopl:172: ioperm:173:
    settimeofday:164:170 clock_settime:227:112 sethostname:170:161 setdomainname:171:162
    lookup_dcookie:212:18 nfsservctl:180:42 uselib:134: ustat:136: sysfs:139: _sysctl:156: create_module:174:
    get_kernel_syms:177: query_module:178: getpmsg:181: putpmsg:182: afs_syscall:183: tuxcall:184: security:185:
    vserver:236:
"""
_EXAMINED_CALLS = """
    clone:56:220 clone3:435:435 setns:308:268 socket:41:198 personality:135:92
    chown:92: lchown:94: fchown:93:55 fchownat:260:54
"""
_OWNER_ARGUMENTS = {"chown": (1, 2), "lchown": (1, 2), "fchown": (1, 2), "fchownat": (2, 3)}
_UNCHANGED = 0xFFFFFFFF  # -1, as an owner or a personality
_PERSONALITIES = (0, 0x8, 0x20000, 0x20008, _UNCHANGED)  # Linux's own, and what `linux32` and `--uname-2.6` ask for
_DENIED_FAMILIES = (38, 40)  # AF_ALG, and AF_VSOCK, which no network namespace confines

# Classic BPF. A jump names how many instructions to skip if its test holds, and how many if not.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2


def _instruction(code: int, value: int, if_so: int = 0, if_not: int = 0) -> bytes:
    return code.to_bytes(2, "little") + bytes([if_so, if_not]) + value.to_bytes(4, "little")


_ALLOW = _instruction(_RETURN, 0x7FFF0000)
_KILL = _instruction(_RETURN, 0x80000000)
_PRETEND = _instruction(_RETURN, 0x00050000)  # errno 0: the call is not made, and succeeds
_DENY = _instruction(_RETURN, 0x00050001)  # EPERM
_NO_SUCH_CALL = _instruction(_RETURN, 0x00050026)  # ENOSYS, on which a C library tries an older call


def _when(test: int, value: int, then: bytes) -> bytes:
    return _instruction(test, value, if_not=len(then) // 8) + then


def _unless(test: int, value: int, then: bytes) -> bytes:
    return _instruction(test, value, if_so=len(then) // 8) + then


def _when_among(values: Iterable[int], then: bytes) -> bytes:
    return b"".join(_when(_IF_EQUAL, value, then) for value in values)


def _load_argument(index: int) -> bytes:
    """Its low 32 bits, which is all that the kernel reads of the arguments examined here."""
    return _instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * index)


def _call_numbers(table: str, column: int) -> dict[str, int]:
    rows = (word.split(":") for word in table.split())
    return {name: int(numbers[column]) for name, *numbers in rows if numbers[column]}


def _verdicts(id_count: int) -> dict[str, bytes]:
    """The instructions that judge each of the examined calls."""
    verdicts = {
        "clone": _load_argument(0) + _when(_IF_ANY_BIT, EVERY_NAMESPACE, _DENY) + _ALLOW,
        "clone3": _NO_SUCH_CALL,  # its flags are in memory, where a filter cannot look
        "setns": _DENY,
        "socket": _load_argument(0) + _when_among(_DENIED_FAMILIES, _DENY) + _ALLOW,
        "personality": _load_argument(0) + _when_among(_PERSONALITIES, _ALLOW) + _DENY,
    }
    if id_count == 1:  # another user is then a user namespace, which only the supervisor can make
        verdicts["setns"] = _load_argument(1) + _when(_IF_EQUAL, CLONE_NEWUSER, _ALLOW) + _DENY
    pretend_if_unmapped = _unless(_IF_EQUAL, _UNCHANGED, _when(_IF_AT_LEAST, id_count, _PRETEND))
    for name, indexes in _OWNER_ARGUMENTS.items():
        verdicts[name] = b"".join(_load_argument(index) + pretend_if_unmapped for index in indexes) + _ALLOW
    return verdicts


def call_filter(machine: str, id_count: int) -> bytes:
    """The seccomp program for a sandbox that has the ids below `id_count`.

    Giving a file to any other id succeeds and changes nothing, since tar and its like expect that root may do it.
    """
    architecture, column, known_numbers = _ARCHITECTURES[machine]
    verdicts = _verdicts(id_count)
    program = _instruction(_LOAD, _ARCHITECTURE_OFFSET)
    program += _unless(_IF_EQUAL, architecture, _KILL)  # a 32-bit call, whose number means something else
    program += _instruction(_LOAD, _NUMBER_OFFSET)
    for name, number in _call_numbers(_EXAMINED_CALLS, column).items():
        program += _when(_IF_EQUAL, number, verdicts[name])
    program += _when_among(_call_numbers(_DENIED_CALLS, column).values(), _DENY)
    for numbers in known_numbers:
        program += _when(_IF_AT_LEAST, numbers.start, _unless(_IF_AT_LEAST, numbers.stop, _ALLOW))
    return program + _NO_SUCH_CALL  # a future call, or one of x32


def filter_calls(id_count: int) -> None:
    """Bind this process and all that it starts by `call_filter`, for good."""
    import ctypes

    program = call_filter(os.uname().machine, id_count)
    instructions = ctypes.create_string_buffer(program)
    header = (len(program) // 8).to_bytes(8, "little") + ctypes.addressof(instructions).to_bytes(8, "little")
    call_libc("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, about="seccomp")


# ── Confinement ─────────────────────────────────────────────────────────────────────────────────

_GUEST_CAPABILITIES = 0xA80425FB  # the bounding set of a MicroVM, which has no CAP_SYS_ADMIN
_SPARE_IDS = 0x70000000  # above the ranges that systemd and useradd hand out
_MAPS_FOR_ROOT = (f"0 {_SPARE_IDS} 65536", "0 65534 1")  # a whole range, or else just the user nobody
_EVERY_ID = b"4294967295"  # how many ids the host's own user namespace maps
_MAX_NESTED_USERS = 512
_DAEMON_OOM_SCORE = 500  # after its commands, and before the host's programs: its death frees the sandbox's files
_COMMAND_OOM_SCORE = 1000
_RLIMIT_NPROC = 6
_PR_SET_DUMPABLE = 4


def _limit_processes(count: int) -> None:
    """A user namespace that this process then makes can take the one above it no further than `count`."""
    call_libc("setrlimit", _RLIMIT_NPROC, count.to_bytes(8, "little") * 2)


def enter_namespaces(plan: SandboxPlan) -> None:
    """Move this process to new namespaces. Its next child is PID 1 there. With egress it keeps the network."""
    if int(read_or_empty("/proc/self/oom_score_adj")) < _DAEMON_OOM_SCORE:
        write_at_once("/proc/self/oom_score_adj", b"%d" % _DAEMON_OOM_SCORE)
    _limit_processes(plan["limits"]["user_processes"])
    call_libc("unshare", EVERY_NAMESPACE & ~CLONE_NEWNET if plan["egress"] else EVERY_NAMESPACE)


def become_root_of(pid: int) -> None:
    """Move to that process's user namespace, as its root."""
    call_libc("setns", os.open(f"/proc/{pid}/ns/user", os.O_RDONLY), CLONE_NEWUSER)
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def open_nested_user(pid: int, uid: int, gid: int, max_processes: int) -> int:
    """Move to a new user namespace below that process's, in which its one id is `uid` and `gid`, and open it."""
    become_root_of(pid)
    prctl(_PR_SET_DUMPABLE, 1)  # or a change of user would leave the maps below to the host's root
    _limit_processes(max_processes)
    call_libc("unshare", CLONE_NEWUSER)
    write_at_once("/proc/self/setgroups", b"deny")
    write_at_once("/proc/self/uid_map", b"%d 0 1" % uid)
    write_at_once("/proc/self/gid_map", b"%d 0 1" % gid)
    return os.open("/proc/self/ns/user", os.O_RDONLY)


def map_ids(pid: int) -> None:
    """Say who root in that process's namespace is outside: a spare id if we may map one, and else the caller."""
    for name, own_id in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        path = f"/proc/{pid}/{name}"
        if os.geteuid() == 0 and _map_spare_ids(path):
            continue
        if own_id == 0 and _EVERY_ID in read_or_empty("/proc/self/uid_map"):
            raise OSError("root may not map any other user here")  # and the guest must never be the host's root
        write_at_once(f"/proc/{pid}/setgroups", b"deny")
        write_at_once(path, f"0 {own_id} 1".encode())


def _map_spare_ids(path: str) -> bool:
    for mapping in _MAPS_FOR_ROOT:
        with Ignoring(OSError):
            write_at_once(path, mapping.encode())
            return True
    return False


def become_daemon(plan: SandboxPlan, users_fd: int, entered_fd: int) -> None:
    """As PID 1 of the new namespaces, shut this process in and replace it with the daemon. Never returns.

    `entered_fd` gets a byte once the host's root is gone from the mount namespace.
    """
    root = SandboxRoot(plan)
    with Ignoring(PermissionError):  # an ordinary user may not drop groups
        os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    prctl(PR_SET_PDEATHSIG, SIGKILL)  # only now, because a change of user clears it
    os.umask(0o022)
    id_count = min(int(read_or_empty(f"/proc/self/{name}").split()[2]) for name in ("uid_map", "gid_map"))
    with Ignoring(OSError):  # a container's /proc/sys is read-only
        write_at_once("/proc/sys/user/max_user_namespaces", b"%d" % _MAX_NESTED_USERS)

    root.build()
    call_libc("sethostname", GUEST_HOSTNAME, len(GUEST_HOSTNAME))
    if not plan["egress"]:
        _bring_up_loopback()
    root.enter()
    os.write(entered_fd, b".")

    _drop_capabilities()
    _leave_session_keyring()
    if plan["egress"]:
        _shut_out_abstract_sockets()
    os.setsid()
    point_at_null(0)
    _limit_processes(plan["limits"]["processes"])
    filter_calls(id_count)
    os.set_inheritable(users_fd, True)
    env = {
        **root.view["env"],
        "AGENTD_USERS_FD": str(users_fd),
        "AGENTD_COMMAND_PROCESSES": str(plan["limits"]["command_processes"]),
        "AGENTD_COMMAND_OOM_SCORE": str(_COMMAND_OOM_SCORE),
    }
    os.execve(plan["python"], [plan["python"], "-I", "-S", "-B", GUEST_BYTECODE], env)


def _bring_up_loopback() -> None:
    any_socket = sockets.socket(sockets.AF_INET, sockets.SOCK_DGRAM).detach()
    interface_request = b"lo".ljust(16, b"\0") + IFF_UP.to_bytes(24, "little")
    call_libc("ioctl", any_socket, SIOCSIFFLAGS, interface_request)


def _drop_capabilities() -> None:
    """This takes effect at the next exec."""
    last = int(read_or_empty("/proc/sys/kernel/cap_last_cap"))
    for capability in range(last + 1):
        if not _GUEST_CAPABILITIES & (1 << capability):
            prctl(PR_CAPBSET_DROP, capability)
    prctl(PR_SET_NO_NEW_PRIVS, 1)


def _leave_session_keyring() -> None:
    with Ignoring(OSError, KeyError):
        call_libc("syscall", SYS_KEYCTL[os.uname().machine], KEYCTL_JOIN_SESSION_KEYRING, None)


def _shut_out_abstract_sockets() -> None:
    """A shared network brings the host's abstract sockets (X11, D-Bus). Landlock can bar them from Linux 6.12."""
    no_file_or_port_rules = bytes(16)
    ruleset = no_file_or_port_rules + LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET.to_bytes(8, sys.byteorder)
    with Ignoring(OSError):
        fd = call_libc("syscall", SYS_LANDLOCK_CREATE_RULESET, ruleset, len(ruleset), 0)
        call_libc("syscall", SYS_LANDLOCK_RESTRICT_SELF, fd, 0)


# ── Supervisor ──────────────────────────────────────────────────────────────────────────────────
# A caller connects to control.sock and sends one word: suspend, resume, terminate, keep, unkeep or state. The answer is
# the state that follows, also to an unknown word. Sandboxes outlive upgrades of the client, so the words and the
# sockets' names must not change.
#
# The launcher is watched in /proc. A pipe would stay open in its forked workers, and a parent-death signal would come
# when the launching thread ends.

_STOPPED = b"T"  # a process's state in /proc
_DEAD = (b"Z", b"X")
_START_TIME_FIELD = 19  # of those that follow a process's name in /proc/PID/stat
_FOLDER_CHECK_SEC = 2
_LAUNCHER_CHECK_SEC = 0.2
_CALLER_TIMEOUT_SEC = 2
_GATEWAY_EXIT_SEC = 2
_LOG_READ_BYTES = 1 << 16


def _fork(work: Callable[[], object]) -> int:
    """The pid of a child that does `work` and exits. It writes any failure to stderr, as one line."""
    pid = os.fork()
    if pid:
        return pid
    try:
        work()
    except BaseException as error:
        reason = str(error)
        if isinstance(error, OSError) and error.strerror:
            reason = f"{error.strerror} {error.filename or ''}"
        os.write(2, f"{reason}\n".encode(errors="replace"))
    finally:
        os._exit(1)


def _stat_fields(pid: int) -> list[bytes]:
    """What /proc says of a process, from its state and its parent on. Empty if there is no such process."""
    return read_or_empty(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _start_time(pid: int) -> bytes | None:
    """When a living process began, which tells it from a later one with its pid. None if it is dead."""
    fields = _stat_fields(pid)
    if not fields or fields[0] in _DEAD:
        return None
    return fields[_START_TIME_FIELD]


def _descendants(ancestor: int) -> dict[int, bytes]:
    """Each process below this one and its state letter, parents first."""
    children: dict[int, list[tuple[int, bytes]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        fields = _stat_fields(int(name))
        if fields:
            state, parent = fields[:2]
            children.setdefault(int(parent), []).append((int(name), state))
    found = children.pop(ancestor, [])
    for pid, _ in found:  # which grows as it is walked
        found += children.pop(pid, [])
    return dict(found)


def _send_signal(pid: int, number: int) -> None:
    with Ignoring(ProcessLookupError):
        os.kill(pid, number)


def _send_fds(socket_fd: int, fds: list[int]) -> None:
    numbers = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
    sock = sockets.socket(fileno=socket_fd)
    try:
        sock.sendmsg([b"."], [(sockets.SOL_SOCKET, sockets.SCM_RIGHTS, numbers)])
    finally:
        sock.detach()


def _send_gateway_sockets(lifeline_fd: int, count: int) -> None:
    """Hand the gateway unbound sockets of this process's network, and close the lifeline, which the guest must lack."""
    fds = [sockets.socket().detach() for _ in range(count)]
    _send_fds(lifeline_fd, fds)
    for fd in (*fds, lifeline_fd):
        os.close(fd)


def _end_gateway(lifeline_fd: int) -> None:
    """Tell the gateway to exit, and wait a while for that."""
    lifeline = sockets.socket(fileno=lifeline_fd)
    with Ignoring(OSError):
        lifeline.settimeout(_GATEWAY_EXIT_SEC)
        lifeline.shutdown(sockets.SHUT_WR)
        lifeline.recv(1)
    lifeline.close()


def _finish_copying(pid: int, entered_fd: int) -> None:
    """Add the launcher's last message to the root of that process's mount namespace, and exit with 0."""
    if not os.read(entered_fd, 1):  # until then, that root is the host's
        return
    mounts = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    become_root_of(pid)
    call_libc("setns", mounts, CLONE_NEWNS)
    os.umask(0o022)
    add_to_root(read_message(sys.stdin.buffer))
    os._exit(0)


class Supervisor:
    """Owns one sandbox: starts it, answers its control socket, and ends it when `serve` returns."""

    def __init__(self, plan: SandboxPlan) -> None:
        self._plan = plan
        self._state = "RUNNING"
        self._is_kept = False
        self._launcher_start_time = _start_time(plan["launcher_pid"])
        self._child = 0  # the parent of the sandbox's PID 1
        self._init = 0  # that PID 1, as the host numbers it
        self._news = -1  # a pipe from the child, which it closes once PID 1 is gone
        self._log = -1  # the read end of the daemon's stdout and stderr
        self._users = -1  # a socket on which the daemon asks for user namespaces
        self._frozen: list[int] = []  # the processes that a suspend stopped, parents first
        self._live_socket = f"{plan['folder']}/agentd.sock"
        self._frozen_socket = f"{plan['folder']}/frozen.sock"  # its name while suspended, so that a dial fails at once

    def start(self) -> bytes:
        """Start the sandbox. The result is empty once it is whole and its daemon listens, or says what went wrong."""
        plan = self._plan
        self._log, log_writer = os.pipe()
        # Unlike a datagram socket, this kind can never be pointed at another address on the host.
        self._users, daemons_end = (end.detach() for end in sockets.socketpair(sockets.AF_UNIX, sockets.SOCK_SEQPACKET))
        # Only a process outside a user namespace can map its ids, and only once it exists. So the two take turns.
        self._news, news_writer = os.pipe()
        mapped_reader, mapped_writer = os.pipe()
        entered_reader, entered_writer = os.pipe()

        def make_sandbox() -> None:
            os.dup2(log_writer, 1)
            os.dup2(log_writer, 2)
            os.close(mapped_writer)
            os.close(plan["control_fd"])
            enter_namespaces(plan)
            prctl(PR_SET_PDEATHSIG, SIGKILL)
            if plan["lifeline_fd"] is not None:
                _send_gateway_sockets(plan["lifeline_fd"], plan["gateway_sockets"])
            os.write(news_writer, b".")
            if os.read(mapped_reader, 1):
                init = _fork(lambda: become_daemon(plan, daemons_end, entered_writer))
                os.close(plan["view_fd"])
                os.write(news_writer, b"%d" % init)
                os.waitpid(init, 0)
                os.close(news_writer)

        self._child = _fork(make_sandbox)
        for fd in (log_writer, news_writer, entered_writer, daemons_end, plan["listen_fd"], plan["view_fd"]):
            os.close(fd)
        if os.read(self._news, 1):
            try:
                map_ids(self._child)
            except OSError as error:
                return f"cannot map user ids: {error}".encode()
            os.write(mapped_writer, b".")
        self._init = int(os.read(self._news, 16) or 0)
        if not self._init:
            return self._wait_for_daemon()
        copier = _fork(lambda: _finish_copying(self._child, entered_reader))  # while the daemon loads
        failure = self._join_control_groups()
        if os.waitpid(copier, 0)[1] != 0:
            failure = failure or b"cannot copy /etc"
        return self._wait_for_daemon() or failure

    def _join_control_groups(self) -> bytes:
        """Move PID 1 while it starts, since the kernel takes many milliseconds over it. Returns what went wrong."""
        try:
            for group in self._plan["limits"]["control_groups"]:
                write_at_once(f"{group}/cgroup.procs", b"%d" % self._init)
        except OSError as error:
            return f"cannot join a control group: {error}".encode()
        return b""

    def _wait_for_daemon(self) -> bytes:
        said = b""
        while b"agentd listening" not in said:
            more = os.read(self._log, _LOG_READ_BYTES)
            if not more:
                return said or b"the daemon exited"
            said += more
        return b""

    def serve(self) -> None:
        """Answer callers until the sandbox is terminated or abandoned, its time is up or its daemon exits."""
        deadline = float("inf")
        if self._plan["lifetime_sec"] is not None:
            deadline = time.time() + self._plan["lifetime_sec"]
        os.set_blocking(self._users, False)
        watched = select.poll()
        for fd in (self._users, self._plan["control_fd"], self._log):
            watched.register(fd, select.POLLIN)
        while self._state != "TERMINATED" and (left := deadline - time.time()) > 0:
            pause = _FOLDER_CHECK_SEC if self._is_kept else _LAUNCHER_CHECK_SEC
            ready = watched.poll(min(left, pause) * 1000)
            if self._is_abandoned():  # first, so that no caller is told that such a sandbox runs
                return
            for fd, _ in ready:
                if fd == self._plan["control_fd"]:
                    self._answer()
                elif fd == self._users:
                    if not self._lend_user():
                        watched.unregister(fd)
                elif not os.read(self._log, _LOG_READ_BYTES):  # read and dropped, so the daemon never blocks on it
                    return

    def _lend_user(self) -> bool:
        """Answer the daemon's "UID GID" with a user namespace, or without one. False once it can ask no more."""

        def make_and_send() -> None:
            uid, gid = map(int, request.split())
            namespace = open_nested_user(self._child, uid, gid, self._plan["limits"]["command_processes"])
            _send_fds(self._users, [namespace])
            os._exit(0)

        try:
            request = os.read(self._users, 32)
        except OSError:
            return False
        if not request:
            return False
        with Ignoring(OSError):
            if os.waitpid(_fork(make_and_send), 0)[1] == 0:
                return True
        with Ignoring(OSError):
            os.write(self._users, b".")
        return True

    def _is_abandoned(self) -> bool:
        """Whether its folder is gone, or its launcher has died and left it neither kept nor named."""
        if not os.path.isdir(self._plan["folder"]):
            return True
        if self._is_kept or _start_time(self._plan["launcher_pid"]) == self._launcher_start_time:
            return False
        self._is_kept = self._has_name()  # for good, since a VM whose name is deleted runs on
        return not self._is_kept

    def _has_name(self) -> bool:
        folder = self._plan["names_folder"]
        own_id = os.path.basename(self._plan["folder"]).encode()
        try:
            return any(own_id in read_or_empty(f"{folder}/{name}") for name in os.listdir(folder))
        except OSError:
            return False

    def _answer(self) -> None:
        with Ignoring(OSError):
            caller = sockets.socket(fileno=call_libc("accept", self._plan["control_fd"], None, None))
            try:
                caller.settimeout(_CALLER_TIMEOUT_SEC)
                word = caller.recv(16)
                if word == b"suspend":
                    self.suspend()
                elif word == b"resume":
                    self.resume()
                elif word == b"terminate":
                    self.terminate()
                elif word in (b"keep", b"unkeep"):
                    self._is_kept = word == b"keep"
                caller.sendall(self._state.encode())
            finally:
                caller.close()

    def suspend(self) -> None:
        """Stop every process of a running sandbox. Parents stop first and go on last, so no shell sees a job stop."""
        if self._state != "RUNNING":
            return
        os.rename(self._live_socket, self._frozen_socket)
        self._state = "SUSPENDED"
        seen: set[int] = set()
        while True:  # until none was forked during the last round
            fresh = {pid: state for pid, state in _descendants(self._child).items() if pid not in seen}
            if not fresh:
                return
            seen.update(fresh)
            for pid, state in fresh.items():
                if state != _STOPPED:
                    self._frozen.append(pid)
                    _send_signal(pid, SIGSTOP)

    def resume(self) -> None:
        """Let what `suspend` stopped go on. A process that was stopped before that stays stopped."""
        if self._state != "SUSPENDED":
            return
        for pid in reversed(self._frozen):
            _send_signal(pid, SIGCONT)
        self._frozen = []
        self._state = "RUNNING"
        os.rename(self._frozen_socket, self._live_socket)

    def terminate(self) -> None:
        """End every process of the sandbox, wait until they are gone, and remove its folder. A repeat does nothing."""
        if self._state == "TERMINATED":
            return
        self._state = "TERMINATED"
        if self._child:
            self._end_processes()
        if self._plan["lifeline_fd"] is not None:
            _end_gateway(self._plan["lifeline_fd"])
        for group in self._plan["limits"]["control_groups"]:
            with Ignoring(OSError):
                os.rmdir(group)
        folder = self._plan["folder"]
        with Ignoring(OSError):
            for name in os.listdir(folder):
                with Ignoring(OSError):
                    os.unlink(os.path.join(folder, name))
            os.rmdir(folder)

    def _end_processes(self) -> None:
        """The kernel ends the rest with PID 1, and only then reports its exit. Without one, there is only the child.

        The child's own exit is not waited for here, since it takes the namespaces apart, which is slow.
        """
        has_init = _stat_fields(self._init)[1:2] == [b"%d" % self._child]
        _send_signal(self._init if has_init else self._child, SIGKILL)
        while os.read(self._news, 16):
            pass


def supervise() -> None:
    """The supervisor's whole life. Stdout gets "started", or why not.

    Stdin holds a `SandboxPlan`, and later more entries like a view's `copied`, which the daemon does not need to start.
    """
    if os.fork():  # so that the launcher has no child to reap
        os._exit(0)
    call_libc("getpid")  # which loads ctypes while the launcher is still planning
    plan: SandboxPlan = read_message(sys.stdin.buffer)
    supervisor = Supervisor(plan)
    try:
        failure = supervisor.start()
        os.write(1, failure or b"started")
        for fd in (0, 1, 2):  # the launcher reads until these close
            point_at_null(fd)
        if not failure:
            supervisor.serve()
    finally:
        supervisor.terminate()
        with Ignoring(ChildProcessError):
            os.wait()
    os._exit(0)


# END SUPERVISOR


# ── Main ────────────────────────────────────────────────────────────────────────────────────────


def restart_from_bytecode(code: types.CodeType) -> None:
    """Compiling this file leaves 10 MiB that the interpreter never gives back. The pid stays the same."""
    with contextlib.suppress(OSError, AttributeError):
        fd = os.memfd_create("agentd", 0)
        write_all(fd, marshal.dumps(code))
        os.lseek(fd, 0, os.SEEK_SET)
        load = f"import marshal, sys; sys.path = [*filter(None, sys.path)]; code = open({fd}, 'rb').read()"
        flags = ["-S", "-I"] if sys.flags.isolated else ["-S"]
        os.execv(sys.executable, [sys.executable, *flags, "-c", f"{load}; exec(marshal.loads(code))  # agentd.py"])


def write_compiled(target: str) -> None:
    """Write this program as a zip that starts without compiling. Another version of Python uses the source in it."""
    import py_compile
    import tempfile
    import zipapp

    with open(__file__, encoding="utf-8") as file:
        interpreter = file.readline().removeprefix("#!").strip()
    fresh = f"{target}.new"
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copyfile(__file__, f"{folder}/__main__.py")
        undated = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(source, f"{source}c", f"{target}/__main__.py", doraise=True, invalidation_mode=undated)
        zipapp.create_archive(folder, fresh, interpreter)
    os.chmod(fresh, 0o755)
    os.replace(fresh, target)


def _parse_command_line() -> Any:
    import argparse

    parser = argparse.ArgumentParser(prog="agentd", description="With no arguments, serve. AGENTD_* sets it up.")
    parser.add_argument("--version", action="version", version=f"agentd {VERSION}")
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument("--capture-image-user", action="store_true", help="in a build, record the current USER")
    steps.add_argument("--seal-image-user", action="store_true", help="then, as root, check and lock that record")
    commands = parser.add_subparsers(dest="command")
    mint = commands.add_parser("bedrock-token", help="print a Bedrock API key made from this VM's role")
    mint.add_argument("--region", help="defaults to $AWS_REGION")
    mint.add_argument("--ttl-seconds", type=int, default=MAX_TOKEN_SECONDS, help="at most 43200, the default")
    bridge = commands.add_parser("bridge", help="carry connections from stdin and stdout; for `--docker`")
    bridge.add_argument("ports", nargs="*", type=int, help="loopback ports that lead to the host's gateway")
    compiler = commands.add_parser("compile", help="write a copy that starts sooner with this Python; for `--docker`")
    compiler.add_argument("target", help="the file to write, which may be this one")
    options = parser.parse_args()
    if bool(options.command) == (options.capture_image_user or options.seal_image_user):
        parser.error("give one command or option")
    return options


def _run_subcommand(options: Any) -> None:
    if options.capture_image_user:
        capture_image_user()
    elif options.seal_image_user:
        seal_image_user()
    elif options.command == "bridge":
        SETTINGS.load(os.environ)
        serve_bridge(options.ports)
    elif options.command == "compile":
        write_compiled(options.target)
    else:
        print(guest_bedrock_token(options.region, options.ttl_seconds)["token"])


def _run_daemon() -> None:
    if sys.platform != "linux":
        raise ValueError("the daemon serves on Linux only")
    SETTINGS.load(os.environ)
    withhold_capabilities(os.environ)
    serve()


def main() -> int:
    """Serve, or run the subcommand in `sys.argv`. Returns the exit status."""
    try:
        if sys.argv[1:]:
            _run_subcommand(_parse_command_line())
        else:
            _run_daemon()
    except (Refusal, OSError, ValueError) as error:
        print(f"agentd: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    if not sys.argv[1:] and globals().get("__file__", "").endswith((".py", "/agentd")):
        restart_from_bytecode(sys._getframe().f_code)
    sys.exit(main())
