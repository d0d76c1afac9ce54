#!/usr/bin/env python3
"""Load the daemon as PID 1 with 1,024 descriptors, and then fill its disk. Needs Linux and unshare.

    dev/load.py                 ten minutes of 64 mixed clients
    dev/load.py --seconds 60    a shorter run

The first quarter is the warm-up. The exit status is 1 after a wrong status, a lost byte, an error in
the daemon's log, a health check without an answer, or growth between the warm-up and the end.

Sections, each using only those above it:

    Clients     the operations, each of which checks its own result
    Watching    the daemon's health and what it holds
    Full disk   507, and recovery
    Run         the phases, the report and main
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import microvm
from conformance import PATIENCE, Daemon, Guest, eventually, has, holds, member, same, tar_of, untar

# ── Clients ─────────────────────────────────────────────────────────────────────────────────────

KIB, MIB = 1 << 10, 1 << 20
PROCESSES, THREADS = 4, 16  # several processes, so that the clients do not all wait for one interpreter


class Target(NamedTuple):
    port: int
    token: str
    folder: str


class Client:
    """One user of the daemon. `wire` retries nothing, so it shows the faults that the SDK would ride out."""

    def __init__(self, target: Target, number: int) -> None:
        address = ("127.0.0.1", target.port)
        self.wire = Guest(lambda: socket.create_connection(address), "localhost", target.token)
        self.session = microvm.Session.direct(f"http://127.0.0.1:{target.port}", target.token)
        self.folder, self.dice = f"{target.folder}/{number}", random.Random(number)

    def noise(self, most: int) -> bytes:
        """As likely to be a few bytes as a few kilobytes or megabytes."""
        return self.dice.randbytes(int(most ** self.dice.random()))

    def status(self) -> None:
        code, word = self.dice.randrange(256), self.dice.randbytes(8).hex()
        result = self.wire.call("POST /v1/run", {"command": f"echo {word}; echo {code} >&2; exit {code}"}).json()
        has(result, exit_code=code, stdout=f"{word}\n", stderr=f"{code}\n")

    def output(self) -> None:
        lines = int(300_000 ** self.dice.random())
        result = self.session.run_sync(f"seq -f %08.0f {lines}; seq 3 >&2", shell=True, timeout=PATIENCE)
        same((result.exit_code, result.truncated, result.stderr), (0, False, "1\n2\n3\n"))
        holds(result.stdout_bytes == b"%08d\n" * lines % tuple(range(1, lines + 1)), f"all {lines} lines arrive")

    def stdin(self) -> None:
        data, handle = self.noise(3 * MIB), self.session.run(["cat"], stdin=True)
        handle.write_stdin(data, eof=True)
        result = handle.wait_and_ack(PATIENCE)
        holds(result.ok and result.stdout_bytes == data, f"cat returns all {len(data)} bytes")

    def orphans(self) -> None:
        """Their exits reach PID 1 among those of real commands, and one of them keeps the pipes open."""
        code = self.dice.randrange(100)
        script = f"(exit 101 &); (setsid sh -c 'sleep 0.1; exit 102' >&- 2>&- &); sleep 0.6 & echo left; exit {code}"
        result = self.session.run_sync(script, shell=True, timeout=PATIENCE)
        same((result.exit_code, result.stdout), (code, "left\n"))

    def kill(self) -> None:
        exec_id = self.wire.try_start(["sleep", "600"]).json()["exec_id"]
        has(self.wire.call(f"POST /v1/exec/{exec_id}/kill").json(), killed=True)
        same(self.session.exec(exec_id).wait_and_ack(PATIENCE).signal, signal.SIGTERM)

    def deadline(self) -> None:
        result = self.wire.call("POST /v1/run", {"command": ["sleep", "600"], "timeout_sec": 0.2}).json()
        has(result, timed_out=True, signal=signal.SIGTERM)

    def walk_away(self) -> None:
        """Hang up in mid-stream, and come back for the whole result."""
        handle = self.session.run("echo first; sleep 0.1; echo second", shell=True)
        with self.wire.connect() as connection:
            connection.settimeout(PATIENCE)
            connection.sendall(self.wire.head("GET", f"/v1/exec/{handle.exec_id}/stream"))
            same(connection.recv(12), b"HTTP/1.1 200")
        same(handle.wait_and_ack(PATIENCE).stdout, "first\nsecond\n")

    def file(self) -> None:
        path, data = f"{self.folder}/file", self.noise(4 * MIB)
        self.dice.choice((self.wire.write, self.session.upload_file))(path, data)
        holds(self.wire.read(path) == data, f"all {len(data)} bytes come back")

    def tar(self) -> None:
        path, files = f"{self.folder}/tree", {f"{n % 5}/{n}": self.noise(64 * KIB) for n in range(20)}
        self.wire.call("PUT /v1/fs/tar", tar_of(*(member(*file) for file in files.items())), path=path).ok(204)
        found = untar(self.wire.call("GET /v1/fs/tar", path=path).ok().body)
        holds({name: data for name, data in found.items() if data is not None} == files, "the tree comes back")
        self.session.remove(path, recursive=True)

    def tunnel(self) -> None:
        """The daemon shares our network, so the guest's server is a socket here."""
        data = self.noise(MIB)
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(ThreadPoolExecutor(1))
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            relay = stack.enter_context(self.session.tunnel(listener.getsockname()[1], max_connections=1))
            near = stack.enter_context(socket.create_connection(("127.0.0.1", relay.local_port), PATIENCE))
            listener.settimeout(PATIENCE)
            far = stack.enter_context(listener.accept()[0])
            far.settimeout(PATIENCE)
            for sender, receiver in ((near, far), (far, near)):
                pool.submit(sender.sendall, data)
                pool.submit(sender.shutdown, socket.SHUT_WR)
                with receiver.makefile("rb") as reader:
                    holds(reader.read() == data, f"all {len(data)} bytes cross the tunnel")
        same(relay.wait().ended, [])


MIX: dict[Callable[[Client], None], int] = {  # each operation's share
    Client.status: 8,
    Client.output: 3,
    Client.stdin: 2,
    Client.orphans: 1,
    Client.kill: 1,
    Client.deadline: 1,
    Client.walk_away: 1,
    Client.file: 3,
    Client.tar: 1,
    Client.tunnel: 1,
}
Outcomes = collections.Counter[tuple[str, str]]  # by operation and fault, which is empty for a right result


def keep_busy(client: Client, until: float) -> Outcomes:
    outcomes = Outcomes()
    with client.session:
        while time.monotonic() < until:
            operation, fault = client.dice.choices(list(MIX), list(MIX.values()))[0], ""
            try:
                operation(client)
            except Exception as error:
                fault = f"{error!r:.200}"
                time.sleep(0.1)
            outcomes[operation.__name__, fault] += 1
    return outcomes


def run_clients(target: Target, first: int, until: float) -> Outcomes:
    with ThreadPoolExecutor(THREADS) as pool:
        numbers = range(first, first + THREADS)
        return sum(pool.map(lambda number: keep_busy(Client(target, number), until), numbers), Outcomes())


# ── Watching ────────────────────────────────────────────────────────────────────────────────────


class Usage(NamedTuple):
    memory_kib: int
    threads: int
    descriptors: int
    zombies: int
    spool_bytes: int


MEMORY_SLACK = 1.1  # the allocator does not return every page; no other count may grow at all


def children(pid: int) -> dict[int, str]:
    """Each child's state."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            state, parent = (path / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if int(parent) == pid:
                found[int(path.name)] = state.decode()
    return found


def usage(daemon: Daemon) -> Usage:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{daemon.pid}/status").read_text().splitlines())
    spool = 0
    for path in daemon.spool.iterdir():
        with contextlib.suppress(FileNotFoundError):
            spool += path.stat().st_size
    descriptors, zombies = len(os.listdir(f"/proc/{daemon.pid}/fd")), list(children(daemon.pid).values()).count("Z")
    return Usage(int(status["VmRSS"].split()[0]), int(status["Threads"]), descriptors, zombies, spool)


def usage_at_rest(daemon: Daemon) -> Usage:
    """The newest acked commands are kept for replay, so silent ones first take their place. What remains leaked."""
    for _ in range(kept := daemon.limits["max_acked_execs"]):
        has(daemon.call("POST /v1/run", {"command": ["true"]}).json(), exit_code=0)
    eventually(lambda: daemon.health()["execs"] == kept, "only acked commands remain")
    time.sleep(2)  # for the last connections and orphans to end
    return usage(daemon)


class Run:
    """What the phases have shown so far."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon, self.outcomes, self.health_ms = daemon, Outcomes(), list[float]()
        self.start = self.peak = usage(daemon)

    def attempt(self, name: str, check: Callable[[], object]) -> None:
        try:
            check()
            self.outcomes[name, ""] += 1
        except (AssertionError, OSError, microvm.MicrovmError) as error:
            self.outcomes[name, f"{error!r:.200}"] += 1

    def load(self, seconds: float, first_client: int) -> None:
        target, until = Target(self.daemon.port, self.daemon.token, str(self.daemon.folder)), time.monotonic() + seconds
        shares = [(target, first_client + THREADS * index, until) for index in range(PROCESSES)]
        with multiprocessing.get_context("spawn").Pool(PROCESSES) as pool:
            work = pool.starmap_async(run_clients, shares, chunksize=1)
            while not work.ready():
                holds(time.monotonic() < until + 2 * PATIENCE, "the clients finish")
                began = time.monotonic()
                self.attempt("health", lambda: has(self.daemon.health(), bootstrapped=True))
                self.health_ms.append(1000 * (time.monotonic() - began))
                self.peak = Usage(*map(max, self.peak, usage(self.daemon)))
                work.wait(0.1)
            self.outcomes += sum(work.get(), Outcomes())


# ── Full disk ───────────────────────────────────────────────────────────────────────────────────


def full_disk(daemon: Daemon) -> None:
    """A tmpfs with 16 MiB above the reserve covers the spool folder, in the daemon's own mount namespace."""
    disk, data = daemon.spool, os.urandom(4 * MIB)
    with microvm.Session.direct(daemon.url, daemon.token) as session:

        def shell(script: str) -> microvm.ExecResult:
            return session.run_sync(script, shell=True, timeout=PATIENCE)

        def uploads() -> list[int]:
            file = daemon.call("PUT /v1/fs/file", data, path=f"{disk}/file")
            return [file.status, daemon.call("PUT /v1/fs/tar", tar_of(member("member", data)), path=disk).status]

        size = daemon.limits["disk_reserve_bytes"] + 16 * MIB
        same(shell(f"mount -t tmpfs -o size={size} tmpfs '{disk}'").exit_code, 0)
        daemon.write(f"{disk}/file", b"old")
        holds("No space left" in shell(f"LC_ALL=C cat /dev/zero > '{disk}/filler'").stderr, "the disk fills")
        same(uploads(), [507, 507])
        same((daemon.read(f"{disk}/file"), shell(f"ls -A '{disk}'").stdout), (b"old", "file\nfiller\n"))
        loud = shell(f"head -c {len(data)} /dev/zero")
        holds(loud.ok and (loud.truncated or len(loud.stdout_bytes) == len(data)), "output is whole, or said to be cut")
        has(daemon.health(), bootstrapped=True)
        session.remove(f"{disk}/filler")
        same(uploads(), [204, 204])
        for name in ("file", "member"):
            holds(shell(f"cat '{disk}/{name}'").stdout_bytes == data, f"the {name} and its output are whole")


# ── Run ─────────────────────────────────────────────────────────────────────────────────────────

AS_INIT = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "--pid", "--fork", "--kill-child", "--mount-proc"]
AS_INIT += ["sh", "-ec", 'ulimit -n 1024; [ $$ = 1 ]; exec "$@"', "sh"]


def report(run: Run, warm: Usage, end: Usage) -> list[str]:
    """Print the figures, and return the faults."""
    counts = collections.Counter(name for name, _ in run.outcomes.elements())
    wrong = {key: count for key, count in run.outcomes.items() if key[1]}
    times = sorted(run.health_ms)
    print(f"operations     {sum(counts[operation.__name__] for operation in MIX):,}")
    print("               " + ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())))
    print(f"wrong results  {sum(wrong.values())}")
    print(f"health         median {times[len(times) // 2]:.0f} ms, slowest {times[-1]:.0f} ms\n")
    print(f"{'':12}" + "".join(f"{title:>14}" for title in ("start", "after warm-up", "end", "peak")))
    for name, *values in zip(Usage._fields, run.start, warm, end, run.peak):
        print(f"{name:12}" + "".join(f"{value:14,}" for value in values))
    allowed = warm._replace(memory_kib=int(warm.memory_kib * MEMORY_SLACK), zombies=0)
    faults = [f"{name}, {count} times: {fault}" for (name, fault), count in wrong.items()]
    faults += [f"{name} grew to {now:,}" for name, now, most in zip(Usage._fields, end, allowed) if now > most]
    return faults + [f"logged {line}" for line in run.daemon.log.read_text().splitlines() if '"info"' not in line]


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=600, help="how long the clients run (default 600)")
    if not 60 <= (seconds := parser.parse_args().seconds) <= 86400:
        parser.error("--seconds must be from 60, or the warm-up would be too short, to 86400")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # which clears up
    daemon = Daemon(wrapper=AS_INIT, env={"HOME": "/nonexistent"}, repair_identity=0)
    try:
        (daemon.pid,) = eventually(lambda: children(daemon.pid), "unshare has a child")
        daemon.bootstrap()
        run = Run(daemon)
        run.load(seconds / 4, first_client=0)
        warm = usage_at_rest(daemon)
        run.load(seconds * 3 / 4, first_client=PROCESSES * THREADS)
        end = usage_at_rest(daemon)
        run.attempt("full disk", lambda: full_disk(daemon))
        faults = report(run, warm, end)
    finally:
        daemon.stop()
    print("", *(f"FAULT {fault}" for fault in faults[:20]), "failed" if faults else "passed", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
