"""Time the SDK across a modelled link to dev/fake_aws.py, for `dev/bench.py --link`.

The link delays and paces real TLS connections. It loses no packet, and has no TCP slow start.

Sections, each using only those above it:

    Link         lanes, a connection that crosses them, and the fake behind them
    Workloads    the calls that are timed, in one VM
    Laps         a new fake and a new client process for each
"""

from __future__ import annotations

import multiprocessing
import os
import queue
import random
import shutil
import socket
import statistics
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from ssl import SSLContext
from typing import NamedTuple

import fake_aws

import microvm
from conformance import holds, same

# ── Link ────────────────────────────────────────────────────────────────────────────────────────

MB = 1_000_000
ROUND_TRIP_SECS = 0.040
LAUNCH_SECS = 2.0
VM_RATE = 4 * MB  # AWS's cap on the endpoint of a VM of the default size
HOST_RATE = 50 * MB  # an assumed line, which every connection of the host's shares
GUEST_S3_RATE = 80 * MB  # others have measured 55 to 106
GUEST_S3_ROUND_TRIP_SECS = 0.002
BURST_SECS = 0.008  # how much of a lane's time one read may take, and how far ahead of the lane a sender may be


class Lane:
    """One direction of a line, which carries one piece at a time. Any thread may use it."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._busy_until = 0.0
        self._lock = threading.Lock()

    def book(self, size: int) -> float:
        """Queue this many bytes, and return the moment at which the last has left."""
        with self._lock:
            self._busy_until = max(self._busy_until, time.monotonic()) + size / self.rate
            return self._busy_until


class Line(NamedTuple):
    outward: Lane
    homeward: Lane


def new_line(rate: int) -> Line:
    return Line(Lane(rate), Lane(rate))


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def deliver(in_flight: queue.SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
    """Hand each piece over when it is due. An empty one is the end."""
    with suppress(OSError):
        while True:
            due, piece = in_flight.get()
            sleep_until(due)
            if not piece:
                sink.shutdown(socket.SHUT_WR)
                return
            sink.sendall(piece)


def convey(source: socket.socket, sink: socket.socket, lanes: Sequence[Lane], delay: float) -> None:
    """Carry one direction of a connection, and return once its end has arrived."""
    in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
    courier = threading.Thread(target=deliver, args=(in_flight, sink), daemon=True)
    courier.start()
    burst = int(BURST_SECS * min(lane.rate for lane in lanes))
    with suppress(OSError):
        while piece := source.recv(burst):
            has_left = max(lane.book(len(piece)) for lane in lanes)
            in_flight.put((has_left + delay, piece))
            sleep_until(has_left - BURST_SECS)
    in_flight.put((time.monotonic() + delay, b""))
    courier.join()


class DistantAws(fake_aws.FakeAws):
    """The fake over TLS, with each of its listeners at the far end of the link."""

    launch_seconds = LAUNCH_SECS

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch, tls=True)
        self._host_line = new_line(HOST_RATE)
        self._near_api_port = 0

    def listen(self, serve: Callable[[fake_aws.Wire], None], tls: SSLContext | None) -> int:
        """The first listener is the API's, and each later one is a VM's."""
        port = super().listen(serve, tls)
        if self._near_api_port:
            return self._put_behind(port, [self._host_line, new_line(VM_RATE)], ROUND_TRIP_SECS)
        self._near_api_port = port
        return self._put_behind(port, [self._host_line], ROUND_TRIP_SECS)

    def guest_s3_port(self) -> int:
        return self._put_behind(self._near_api_port, [new_line(GUEST_S3_RATE)], GUEST_S3_ROUND_TRIP_SECS)

    def _put_behind(self, port: int, lines: Sequence[Line], round_trip: float) -> int:
        """A new port, which leads to this one across these lines."""
        outward, homeward = zip(*lines)

        def cross(near: fake_aws.Wire) -> None:
            time.sleep(round_trip)  # TCP's handshake
            with fake_aws.dial(port).sock as far:
                fake_aws.background(convey, near.sock, far, outward, round_trip / 2)
                convey(far, near.sock, homeward, round_trip / 2)

        return super().listen(cross, None)


# ── Workloads ───────────────────────────────────────────────────────────────────────────────────

Times = dict[str, float]  # milliseconds, by the name of the work
LIBRARY_PACKAGES = "asyncio concurrent email http idlelib importlib json logging multiprocessing unittest urllib xml"


def copy_sources(tree: Path | None, project: Path) -> list[Path]:
    """Copy a tree, by default part of Python's standard library, and return the copy's Python and JavaScript files."""
    library = Path(sysconfig.get_path("stdlib"))
    folders = [tree] if tree else [library / name for name in LIBRARY_PACKAGES.split()]
    for folder in filter(Path.is_dir, folders):
        left_out = shutil.ignore_patterns("__pycache__", "node_modules")
        shutil.copytree(folder, project / folder.name, symlinks=True, ignore=left_out)
    found = sorted(path for path in project.rglob("*") if path.suffix in (".py", ".js"))
    return [path for path in found if not path.is_symlink() and path.is_file() and path.stat().st_size]


def text_of(sources: Sequence[Path], size: int) -> bytes:
    """This much of the files in ASCII, from the first again if they run out."""
    text = b"".join(path.read_text("utf-8", "replace").encode("ascii", "replace") for path in sources)
    return (text * (size // len(text) + 1))[:size]


def median_ms(call: Callable[[], object], check: Callable[[object], object], runs: int = 1) -> float:
    """How long a call takes. Each result is checked off the clock."""
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        result = call()
        times.append(1000 * (time.perf_counter() - began))
        check(result)
    return statistics.median(times)


def is_equal_to(expected: object) -> Callable[[object], None]:
    return lambda result: holds(result == expected, "the call gives what was sent")


class Workloads:
    """The work in one VM. The fake's VM shares this machine's files, so what arrives is read where it lies."""

    def __init__(self, session: microvm.Session, scratch: Path) -> None:
        self.session = session
        self.scratch = scratch
        self.workspace = Path(os.environ["MICROVM_WORKSPACE"])

    def streamed(self, script: str) -> str:
        return self.session.run_to_completion(script, shell=True, on_output=lambda _: None).stdout

    def command(self, script: str, stdout: str, runs: int) -> float:
        """The slower of the two ways to run it."""
        blocking = median_ms(lambda: self.session.run_sync(script, shell=True).stdout, is_equal_to(stdout), runs)
        return max(blocking, median_ms(lambda: self.streamed(script), is_equal_to(stdout), runs))

    def upload(self, name: str, data: bytes) -> float:
        path = self.scratch / name
        return median_ms(
            lambda: self.session.upload_file(str(path), data), lambda _: is_equal_to(data)(path.read_bytes())
        )

    def download(self, name: str, data: bytes) -> float:
        return median_ms(lambda: self.session.download_file(str(self.scratch / name)), is_equal_to(data))

    def sync(self, project: Path, sources: Sequence[Path]) -> float:
        def check(_: object) -> None:
            for path in sources:
                copy = self.workspace / path.relative_to(project)
                holds(not copy.exists() or copy.read_bytes() == path.read_bytes(), f"{path.name} arrived whole")
            holds(any((self.workspace / path.relative_to(project)).exists() for path in sources), "the files arrived")

        return median_ms(lambda: self.session.sync_dir(project), check)

    def sync_after_edit(self, project: Path, sources: Sequence[Path]) -> float:
        edited = next(path for path in sources if (self.workspace / path.relative_to(project)).exists())
        times = []
        for number in range(5):
            edited.write_text(f"edits = {number}\n")
            times.append(self.sync(project, [edited]))
        return statistics.median(times)

    def fetch_report(self) -> float:
        (self.workspace / "report.log").write_text("all passed\n")
        home = self.scratch / "reports"
        return median_ms(
            lambda: self.session.download_dir(str(self.workspace), home, ["report.log"]),
            lambda _: same((home / "report.log").read_text(), "all passed\n"),
        )

    def agent_turn(self) -> bytes:
        self.session.upload_file(f"{self.workspace}/turn.sh", b"echo done > turn.out\n")
        self.streamed("sh turn.sh")
        return self.session.download_file(f"{self.workspace}/turn.out")


def time_workloads(env: Mapping[str, str], image: str, project: Path, sources: Sequence[Path]) -> Times:
    """Launch a VM and do all the work in it, as a client that has just started."""
    os.environ.update(env)
    text = text_of(sources, 6 * MB)
    dice = random.Random(0)
    noise, more_noise = dice.randbytes(4 * MB), dice.randbytes(64 * MB)
    times = {}
    with microvm.Sandbox(fake_aws.REGION) as vm:
        began = time.perf_counter()
        work = Workloads(vm.run(image_identifier=image, execution_role_arn=fake_aws.EXECUTION_ROLE), project.parent)
        same(work.streamed("echo up"), "up\n")
        times["Launch to first result"] = 1000 * (time.perf_counter() - began)
        times["Short command"] = work.command("echo hi", "hi\n", 7)
        times["200 ms command, time beyond the 200 ms"] = work.command("sleep 0.2", "", 3) - 200
        times["Upload 6 MB of text"] = work.upload("text", text)
        times["Download 6 MB of text"] = work.download("text", text)
        times["Upload 64 MB of noise"] = work.upload("more-noise", more_noise)
        work.streamed(f"printf x >> {work.scratch}/more-noise")  # so that no copy of the upload could serve
        times["Download 64 MB of noise"] = work.download("more-noise", more_noise + b"x")
        times["Upload 4 MB of noise"] = work.upload("noise", noise)
        times["Command printing 6 MB of text"] = work.command(f"cat {work.scratch}/text", text.decode(), 1)
        times["First sync of a source tree"] = work.sync(project, sources)
        times["Sync after one edit"] = work.sync_after_edit(project, sources)
        times["Fetch one report from the workspace"] = work.fetch_report()
        times["Agent turn: write, run, read"] = median_ms(work.agent_turn, is_equal_to(b"done\n"), 5)
    return times


# ── Laps ────────────────────────────────────────────────────────────────────────────────────────

LAPS = 3


def lap(tree: Path | None) -> Times:
    """The client has a process of its own, so that it never waits for the fake's threads."""
    with tempfile.TemporaryDirectory() as scratch, DistantAws(Path(scratch)) as aws:
        project = aws.scratch / "project"
        sources = copy_sources(tree, project)
        if not sources:
            raise SystemExit(f"{tree} has no .py or .js file to make the 6 MB of text from")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
            times = client.submit(time_workloads, aws.env, aws.add_image("bench"), project, sources).result()
        same(aws.violations, [])
    return times


def time_link(tree: Path | None) -> Times:
    """Each workload's median over the laps."""
    laps = [lap(tree) for _ in range(LAPS)]
    return {name: statistics.median(times[name] for times in laps) for name in laps[0]}
