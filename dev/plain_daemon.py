#!/usr/bin/env python3
"""A stand-in for upstream's daemon: agentd.py without its additions, and with that daemon's limits.

It is started as agentd.py is, and takes the same AGENTD_* settings. Where the two differ, it does as upstream's does:

    Routes     only upstream's, which ignore our parameters and keys. No reply has a header of ours
    Streams    replay the last 1 MiB and hold no command up, so a slow reader gets a gap. A poll gives lossy text
    Reading    a path under a file is a 500
    Packing    a file with holes is a GNU sparse member
    Unpacking  a member is refused where a symlink lies, and nothing gives way to a member of another kind
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import agentd
from agentd import KIB, SETTINGS, Daemon, Json, Member, Refusal, Request

# ── Streams ─────────────────────────────────────────────────────────────────────────────────────

LIVE_BACKLOG_BYTES = 256 * 16 * KIB  # how far an attached reader may fall behind


def start_exec(daemon: Daemon, request: Request) -> Json:
    """Start a command, ignoring the keys that only agentd.py knows."""
    only_ours = ("login", "linger_sec", "input_b64", "keep_ends")
    body = {key: value for key, value in request.json().items() if key not in only_ours}
    return {"exec_id": daemon.execs.start(body).id, "phase": "running"}


def recent_events(entry: agentd.Exec, offset: int) -> Iterator[list[agentd.Event]]:
    """Batches of events from an offset, with a gap in place of what has left the window."""
    window = SETTINGS.stream_buffer_bytes
    while True:
        with entry.changed:
            if offset >= entry.spool.end and not entry.outcome:
                entry.changed.wait(SETTINGS.sse_keepalive_secs)
            cursor = agentd.Cursor(max(offset, entry.spool.end - window))
            records = entry.spool.read(cursor)
            end = entry.spool.end
            outcome = entry.outcome
        events: list[agentd.Event] = []
        resumes = records[0][0] if records else cursor.offset
        if resumes > offset:
            events.append((agentd.GAP, offset, agentd.compact({"from": offset, "to": resumes})))
        events += [(stream, start, data) for start, stream, data in records]
        offset = cursor.offset
        if outcome and offset >= end:
            yield [*events, (agentd.EXIT, offset, agentd.compact({**outcome, "offset": end}))]
            return
        yield events or [(agentd.HEARTBEAT, offset, b"")]
        window = LIVE_BACKLOG_BYTES


def stream_exec(daemon: Daemon, request: Request, exec_id: str) -> None:
    """Follow output as SSE."""
    batches = recent_events(daemon.execs.get(exec_id), request.number("offset"))
    request.stream(agentd.SSE_TYPE, map(agentd.as_sse, batches), {"Cache-Control": "no-cache"})


# ── Reading ─────────────────────────────────────────────────────────────────────────────────────


def get_file(daemon: Daemon, request: Request) -> None:
    """Read a file. Only a missing one is a 404, and only a folder a 400."""
    try:
        agentd.get_file(daemon, request)
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise
        raise Refusal(500, "io_error", "cannot read the file") from error


# ── Packing ─────────────────────────────────────────────────────────────────────────────────────

Extent = tuple[int, int]  # an offset and a length


def data_extents(fd: int, size: int) -> list[Extent]:
    """The parts of a file that are not holes, and then an empty one at its end."""
    extents = []
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError:  # only a hole is left
            break
        end = os.lseek(fd, start, os.SEEK_HOLE)
        extents.append((start, end - start))
    return [*extents, (size, 0)]


def sparse_header(member: Member, extents: list[Extent]) -> bytes:
    """A GNU sparse member's header, which holds four extents, and the blocks that hold 21 more each."""
    fields = [b"%011o\0%011o\0" % extent for extent in extents]
    stored = sum(length for _, length in extents)
    headers = agentd.tar_header(member._replace(kind=b"S", size=stored))
    block = bytearray(headers[-512:])
    block[386:495] = b"".join(fields[:4]).ljust(96, b"\0") + bytes([len(fields) > 4]) + b"%011o\0" % member.size
    block[148:156] = b" " * 8
    block[148:155] = b"%06o\0" % sum(block)
    for first in range(4, len(fields), 21):
        block += b"".join(fields[first : first + 21]).ljust(504, b"\0")
        block += bytes([len(fields) > first + 21]).ljust(8, b"\0")
    return headers[:-512] + block


def pack_member(path: str, name: str) -> Iterator[bytes]:
    """One path's header, content and padding."""
    found = os.lstat(path)
    if not stat.S_ISREG(found.st_mode) or found.st_blocks * 512 >= found.st_size:
        yield from agentd.pack_member(path, name)
        return
    with agentd.opened(path, os.O_RDONLY) as fd:
        extents = data_extents(fd, found.st_size)
        member = Member(name, agentd.FILE, stat.S_IMODE(found.st_mode), found.st_size, int(found.st_mtime))
        yield sparse_header(member, extents)
        for start, length in extents:
            yield os.pread(fd, length, start)
        yield bytes(-sum(length for _, length in extents) % 512)


def get_tar(daemon: Daemon, request: Request) -> None:
    """Download a folder as a tar."""
    root = request.text("path")
    agentd.require_directory(root)
    names = agentd.choose_members(root, None, None)

    def pieces() -> Iterator[bytes]:
        for name in names:
            yield from pack_member(f"{root}/{name}", name)
        yield agentd.TAR_BLOCK * 2

    request.send("application/x-tar", pieces())


# ── Unpacking ───────────────────────────────────────────────────────────────────────────────────


class StrictTarSink(agentd.TarSink):
    """Extracts nothing in place of a symlink."""

    def admit(self, member: Member) -> None:
        """Refuse a member whose name a symlink has, unless it is a symlink too."""
        if member.kind != agentd.SYMLINK and self.path and os.path.islink(f"{self.tree.root}/{self.path}"):
            raise Refusal(400, "unsafe_member", f"refused tar member {member.name}: a symlink is in the way")


def put_tar(daemon: Daemon, request: Request) -> None:
    """Extract a tar into a folder."""
    path = request.text("path")
    daemon.uploads.receive(request, lambda: StrictTarSink(agentd.open_tree(path, None), project=False))


# ── Routes ──────────────────────────────────────────────────────────────────────────────────────

UPSTREAM_PATHS = {
    *(f"{agentd.HOOK_PREFIX}/{name}" for name in agentd.HOOKS),
    *(f"/v1/{name}" for name in ("health", "schema", "discovery", "procs", "tcp", "fs/file", "fs/tar", "exec/start")),
    *(f"/v1/exec/{{id}}{action}" for action in ("", "/stream", "/stdin", "/ack", "/kill")),
}
UPSTREAM_PARAMETERS = {"path", "mode", "start_line", "end_line", "port", "identity"}
OUR_REQUEST_HEADERS = ("agentd-", "accept-encoding", "content-encoding")
OUR_REPLY_HEADERS = (b"agentd-", b"etag:")


class PlainRequest(Request):
    """A request of which only what upstream reads is seen, and whose reply has none of our headers."""

    def __init__(self, peer: agentd.Peer, method: str, target: str, version: str, headers: dict[str, str]) -> None:
        headers = {name: value for name, value in headers.items() if not name.startswith(OUR_REQUEST_HEADERS)}
        super().__init__(peer, method, target, version, headers)
        known = {"offset"} if self.path.endswith("/stream") else UPSTREAM_PARAMETERS
        self.query = {name: value for name, value in self.query.items() if name in known}

    def head(self, status: int, headers: Mapping[str, object]) -> bytes:
        """The head of the reply."""
        lines = super().head(status, headers).split(b"\r\n")
        return b"\r\n".join(line for line in lines if not line.lower().startswith(OUR_REPLY_HEADERS))


def main() -> int:
    """Put this file's handlers in place of those of the same names, drop the other routes, and serve."""
    handlers = {handler.__name__: handler for handler in (start_exec, stream_exec, get_file, get_tar, put_tar)}
    agentd.ROUTES[:] = [
        route._replace(handler=handlers.get(route.handler.__name__, route.handler))
        for route in agentd.ROUTES
        if route.path in UPSTREAM_PATHS
    ]
    agentd.EXACT_ROUTES.clear()
    vars(agentd)["Request"] = PlainRequest
    SETTINGS.features = ""
    return agentd.main()


if __name__ == "__main__":
    sys.exit(main())
