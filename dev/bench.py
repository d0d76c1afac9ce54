#!/usr/bin/env python3
"""Time the client and daemon on loopback, each figure beside its floor in the same run. Linux only.

    dev/bench.py              the goals; SWE-ReX is timed if swerex-remote is on PATH
    dev/bench.py --features   every other feature, at ten times a usual size, beside that size and any floor
    dev/bench.py -k sync      only the rows with this word in their name
    dev/bench.py --link       the SDK across a modelled link to AWS, by bench_link.py; it needs `openssl`

The sides of a figure take turns after one unmeasured round, and the figure is their medians. Every
result is checked, off the clock. The exit status is 1 if a goal is missed.

Sections, each using only those above it:

    Timing      figures, the stopwatch and the race
    Bench       one row's daemon, installed client and inputs
    Goals       the rows that have a floor
    Features    the rows that must scale linearly
    Report      the tables and main
"""

from __future__ import annotations

import argparse
import asyncio
import base64
import compileall
import contextlib
import filecmp
import functools
import http.client
import json
import os
import random
import re
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import bench_link  # noqa: E402

import agentd  # noqa: E402
import microvm  # noqa: E402
from conformance import PATIENCE, Daemon, eventually, holds, same  # noqa: E402

# ── Timing ──────────────────────────────────────────────────────────────────────────────────────

KIB, MIB = 1 << 10, 1 << 20


class Figure(NamedTuple):
    """The goal bounds `ours / floor`. A floor of None could not be measured."""

    name: str
    ours: float
    floor: float | None
    goal: float
    unit: str = "ms"
    at_least: bool = False

    @property
    def ratio(self) -> float | None:
        return None if self.floor is None else self.ours / self.floor

    @property
    def met(self) -> bool | None:
        return None if self.ratio is None else self.ratio >= self.goal if self.at_least else self.ratio <= self.goal


class Watch:
    """Times the one block of a piece of work that is neither preparation nor checking."""

    def __enter__(self) -> None:
        self.began = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.ms = 1000 * (time.perf_counter() - self.began)


Work = Callable[[Watch], object]


def race(rounds: int, *sides: Work) -> list[float]:
    """Each side's median milliseconds. The order reverses every round."""
    times: list[list[float]] = [[] for _ in sides]
    for turn in range(rounds + 1):
        for side, taken in list(zip(sides, times))[:: -1 if turn % 2 else 1]:
            side(watch := Watch())
            taken.append(watch.ms)
    return [statistics.median(taken[1:]) for taken in times]


def giving(expected: object, call: Callable[[], object]) -> Work:
    def work(watch: Watch) -> None:
        with watch:
            result = call()
        same(result, expected)

    return work


def output(*argv: object, stdin: bytes = b"") -> bytes:
    """A program's stdout. There is no timeout, because waiting with one polls and so adds to the time."""
    done = subprocess.run(list(map(str, argv)), input=stdin, capture_output=True)
    holds(done.returncode == 0, f"{argv} succeeds, but it said {done.stderr[-500:]!r}")
    return done.stdout


def status_mib(status: str, field: str) -> float:
    return int(status.partition(f"{field}:")[2].split()[0]) / KIB


# ── Bench ───────────────────────────────────────────────────────────────────────────────────────

ENTRY_SCRIPT = r"""#!{python}
import re
import sys
from microvm import main
if __name__ == '__main__':
    sys.argv[0] = re.sub(r'(-script\.pyw|\.exe)?$', '', sys.argv[0])
    sys.exit(main())
"""


def install(folder: Path) -> Path:
    """A clean venv with what pip would lay in it. Returns its bin folder."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    for name in ("microvm.py", "agentd.py"):
        shutil.copy(ROOT / name, packages)
    compileall.compile_dir(packages, quiet=1)
    (script := folder / "bin/microvm").write_text(ENTRY_SCRIPT.format(python=folder / "bin/python"))
    script.chmod(0o755)
    return script.parent


def contents(root: Path) -> dict[str, bytes]:
    files = (f"{folder}/{name}" for folder, _, names in os.walk(root) for name in names)
    return {path[len(str(root)) :]: Path(path).read_bytes() for path in files}


class Bench(contextlib.ExitStack):  # type: ignore[type-arg, unused-ignore]
    """What one row works with. Leaving it stops what the row started and removes what it wrote."""

    def __init__(self, installed: Path) -> None:
        super().__init__()
        self.python, self.program = installed / "python", installed / "microvm"
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.daemon = Daemon(env={"HOME": str(self.folder)})  # so that a shell reads none of the caller's files
        self.callback(self.daemon.stop)
        host, guest = os.urandom(32), os.urandom(32)
        keys = [base64.b64encode(key).decode() for key in (guest, agentd.x25519(host), host, agentd.x25519(guest))]
        self.daemon.bootstrap(identity_seed=keys[0], identity_host_public_key=keys[1])
        self.identity = microvm.TunnelIdentity(keys[2], keys[3])
        self.session = self.enter_context(microvm.Session.direct(self.daemon.url, self.daemon.token))
        os.environ.update(MICROVM_STATE_DIR=str(self.fresh()), MICROVM_AGENT_TOKEN=self.daemon.token)

    def fresh(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def argv(self, *words: object) -> list[str]:
        return list(map(str, (self.program, *words, "--endpoint", self.daemon.url)))

    def cli(self, *words: object, stdin: bytes = b"") -> bytes:
        return output(*self.argv(*words), stdin=stdin)

    def background(self, argv: list[str], **streams: Any) -> subprocess.Popen[bytes]:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | streams
        process: subprocess.Popen[bytes] = self.enter_context(subprocess.Popen(argv, **streams))
        self.callback(process.kill)
        return process

    def server(self, argv: list[str]) -> int:
        """Start a program whose last argument is the port that it should serve, and wait for it."""
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port: int = spare.getsockname()[1]
        self.background([*argv, str(port)])

        def answers() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        eventually(answers, f"{argv[0]} listens")
        return port

    def noise(self, mib: int) -> Path:
        with (path := self.fresh() / "noise").open("wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(mib))
        return path

    def tree(self, count: int) -> Path:
        """Slices of real source, from 100 bytes to 4 KB, twenty to a folder and three folders deep."""
        source = (ROOT / "agentd.py").read_text("utf-8").encode("ascii", "replace")  # so that any slice is text
        root, dice = self.fresh(), random.Random(count)
        for number in range(count):
            folder, start = root / f"src/package{number // 400}/part{number // 20}", dice.randrange(len(source) - 4000)
            if number % 20 == 0:
                folder.mkdir(parents=True)
            (folder / f"module{number}.py").write_bytes(source[start : start + dice.randrange(100, 4000)])
        return root

    def copying(self, source: Path, copy: Callable[[Path], object]) -> Work:
        """Work that must reproduce a tree in an empty folder."""
        expected = contents(source)

        def work(watch: Watch) -> None:
            target = self.fresh()
            with watch:
                copy(target)
            holds(contents(target) == expected, "the copy equals the tree")

        return work


# ── Goals ───────────────────────────────────────────────────────────────────────────────────────

CLIENTS, COMMANDS_EACH = 16, 50
PEAK_OF_CLI = "import microvm, sys; code = microvm.main(); print(open('/proc/self/status').read()); sys.exit(code)"


def command(bench: Bench) -> Iterator[Figure]:
    ours = giving(0, lambda: bench.session.run_sync(["true"]).exit_code)
    sdk, bare = race(500, ours, giving(0, lambda: subprocess.run(["true"]).returncode))
    yield Figure("`true` through the SDK / subprocess.run", sdk, bare, 2.5)


def crowd(client: Callable[[], list[object]]) -> Work:
    def work(watch: Watch) -> None:
        with watch, ThreadPoolExecutor(CLIENTS) as pool:
            results = [pool.submit(client) for _ in range(CLIENTS)]
        same([result.result() for result in results], [[0] * COMMANDS_EACH] * CLIENTS)

    return work


def post_commands(port: int, path: str, headers: dict[str, str]) -> list[object]:
    """The same client for either server: one kept connection, and one JSON request a command."""
    codes = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        for _ in range(COMMANDS_EACH):
            connection.request("POST", path, b'{"command": ["true"]}', {"Content-Type": "application/json", **headers})
            codes.append(json.load(connection.getresponse())["exit_code"])
    return codes


def throughput(bench: Bench) -> Iterator[Figure]:
    daemon = bench.daemon
    sides = [
        crowd(lambda: post_commands(daemon.port, "/v1/run", {"Authorization": f"Bearer {daemon.token}"})),
        crowd(lambda: [bench.session.run_sync(["true"]).exit_code for _ in range(COMMANDS_EACH)]),
    ]
    if rival := shutil.which("swerex-remote"):
        port = bench.server([rival, "--host", "127.0.0.1", "--auth-token", daemon.token, "--port"])
        sides.append(crowd(lambda: post_commands(port, "/execute", {"X-API-Key": daemon.token})))
    rates = [1000 * CLIENTS * COMMANDS_EACH / ms for ms in race(5, *sides)]
    for name, rate in zip(("the same HTTP client", "ours the SDK"), rates):
        yield Figure(f"16 clients / SWE-ReX, {name}", rate, rates[2] if rival else None, 2, "a second", at_least=True)


def bare_copy(source: Path, target: Path) -> None:
    def send() -> None:
        with socket.create_connection(listener.getsockname()) as sender, source.open("rb") as file:
            sender.sendfile(file)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(send)
        buffer = memoryview(bytearray(256 * KIB))
        with listener.accept()[0] as receiver, target.open("wb", buffering=0) as file:
            while size := receiver.recv_into(buffer):
                file.write(buffer[:size])


def big_file(bench: Bench) -> Iterator[Figure]:
    source, target = bench.noise(256), bench.fresh() / "copy"

    def work(copy: Callable[[], object], watch: Watch) -> None:
        with watch:
            copy()
        output("cmp", source, target)
        target.unlink()

    copies: list[Callable[[], object]] = [
        lambda: bench.session.upload_file(str(target), source),
        lambda: bench.session.download_to(str(source), target),
        lambda: bare_copy(source, target),
    ]
    *ours, bare = (256_000 / ms for ms in race(5, *(functools.partial(work, copy) for copy in copies)))
    for way, speed in zip(("up", "down"), ours):
        yield Figure(f"256 MiB {way} / socket-to-file copy", speed, bare, 0.5, "MiB/s", at_least=True)


def small_files(bench: Bench) -> Iterator[Figure]:
    source = bench.tree(10_000)
    copies: list[Callable[[Path], object]] = [
        lambda target: bench.session.upload_dir(source, str(target)),
        lambda target: bench.session.download_dir(str(source), target),
        lambda target: output("sh", "-c", 'tar -C "$0" -cf - . | tar -C "$1" -xf -', source, target),
    ]
    *ours, tar = race(3, *(bench.copying(source, copy) for copy in copies))
    for way, ms in zip(("up", "down"), ours):
        yield Figure(f"10,000 files {way} / tar piped to tar", ms, tar, 2)


def bare_walk(folder: str) -> int:
    files = 0
    with os.scandir(folder) as listing:
        for item in listing:
            if item.is_dir(follow_symlinks=False):
                files += bare_walk(item.path)
            else:
                item.stat(follow_symlinks=False)
                files += 1
    return files


def idle_sync(bench: Bench) -> Iterator[Figure]:
    source = bench.tree(50_000)
    os.environ["MICROVM_WORKSPACE"] = str(workspace := bench.fresh())
    bench.session.sync_dir(source)
    same(bare_walk(str(workspace / "src")), 50_000)
    sdk = giving(True, lambda: bench.session.sync_dir(source).unchanged)
    cli = giving(True, lambda: json.loads(bench.cli("sync", source, "--json"))["data"]["unchanged"])
    *ours, walk = race(5, sdk, cli, giving(50_000, lambda: bare_walk(str(source))))
    for door, ms in zip(("SDK", "CLI"), ours):
        yield Figure(f"unchanged sync of 50,000, {door} / scandir and stat", ms, walk, 2)


def start_up(bench: Bench) -> Iterator[Figure]:
    run = ("run", "--local", "--exec", "true")
    rows = {  # the goal, part of the output, and the command
        "installed --version": (4, microvm.__version__, (bench.program, "--version")),
        "installed ls": (4, "ledger", (bench.program, "ls")),
        "installed run --local": (25, "", (bench.program, *run)),
        "python microvm.py run --local": (25, "", (bench.python, ROOT / "microvm.py", *run)),
    }

    def printing(text: str, argv: tuple[object, ...]) -> Work:
        return giving(True, lambda: text.encode() in output(*argv))

    sides = [printing(text, argv) for _, text, argv in rows.values()]
    *ours, bare = race(15, *sides, printing("", (bench.python, "-c", "pass")))
    for (name, (goal, _, _)), ms in zip(rows.items(), ours):
        yield Figure(f"{name} / python -c pass", ms, bare, goal)


def daemon_memory(bench: Bench) -> Iterator[Figure]:
    def resident_after(count: int) -> float:
        holds(all(bench.session.run_sync(["true"]).ok for _ in range(count)), "every command succeeds")
        return status_mib(Path(f"/proc/{bench.daemon.pid}/status").read_text(), "VmRSS")

    yield Figure("idle daemon / 30 MiB", resident_after(0), 30, 1, "MiB")
    warm = resident_after(2000)  # which fills the table of acked commands
    yield Figure("daemon after 20,000 more commands / after 2,000", resident_after(20_000), warm, 1.02, "MiB")


def client_memory(bench: Bench) -> Iterator[Figure]:
    source, target = bench.noise(1024), bench.fresh() / "copy"
    for way, ends in {"up": (source, f"vm:{target}"), "down": (f"vm:{source}", target)}.items():
        status = output(bench.python, "-c", PEAK_OF_CLI, *bench.argv("cp", *ends)[1:]).decode()
        holds(filecmp.cmp(source, target, shallow=False), "the copy equals the file")
        target.unlink()
        yield Figure(f"client's peak, 1 GiB {way} / 64 MiB", status_mib(status, "VmHWM"), 64, 1, "MiB")


GOALS = [command, throughput, big_file, small_files, idle_sync, start_up, daemon_memory, client_memory]

# ── Features ────────────────────────────────────────────────────────────────────────────────────
# Each takes a size, and returns its work by the door that it goes through. FLOOR is the plainest way to the same end.

Doors = dict[str, Work]
FLOOR = "floor"
LINEAR = 15  # ten times the input may take this many times as long, which leaves room for noise
ECHO_SERVER = """
import socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    with listener.accept()[0] as peer:
        while data := peer.recv(1 << 18):
            peer.sendall(data)
"""


def relay_port(bench: Bench, *words: object) -> int:
    """Start a CLI relay, and read the local port that it announces."""
    stderr = bench.background(bench.argv(*words), stderr=subprocess.PIPE).stderr
    assert stderr
    return int(re.findall(rb"127\.0\.0\.1:(\d+)", stderr.readline())[0])


def echoed(port: int, data: bytes) -> bytes:
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as peer, ThreadPoolExecutor(1) as pool:
        pool.submit(peer.sendall, data)
        with peer.makefile("rb") as reader:
            return reader.read(len(data))


def tunnel(bench: Bench, kib: int, verified: bool = False) -> Doors:
    port, data, keys = bench.server([sys.executable, "-c", ECHO_SERVER]), os.urandom(kib * KIB), bench.identity
    flags = ["--verify-identity", "--identity-host-seed", keys.host_seed, "--identity-vm-public-key"]
    sdk = bench.enter_context(bench.session.tunnel(port, verify_identity=keys if verified else None)).local_port
    cli = relay_port(bench, "tunnel", f"0:{port}", *[*flags, keys.vm_public_key] * verified)
    return {"SDK": giving(data, lambda: echoed(sdk, data)), "CLI": giving(data, lambda: echoed(cli, data))}


def port_forward(bench: Bench, requests: int, size: int = 10 * KIB) -> Doors:
    (page := bench.fresh() / "page").write_bytes(data := os.urandom(size))
    port = bench.server([sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "--directory", str(page.parent)])

    def fetch(local: int) -> bytes:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", local, timeout=PATIENCE)) as connection:
            connection.request("GET", "/page")
            return connection.getresponse().read()

    def browsing(local: int) -> Work:
        return giving([data] * requests, lambda: [fetch(local) for _ in range(requests)])

    sdk = bench.enter_context(bench.session.port_forward(port)).local_port
    return {"SDK": browsing(sdk), "CLI": browsing(relay_port(bench, "port-forward", f"0:{port}"))}


def stdin(bench: Bench, mib: int) -> Doors:
    expected = output("cksum", stdin=(data := os.urandom(mib * MIB)))

    def sdk() -> bytes:
        (handle := bench.session.run(["cksum"], stdin=True)).write_stdin(data, eof=True)
        return handle.wait_and_ack().stdout_bytes

    cli = giving(expected, lambda: bench.cli("exec", "cksum", "--stdin", stdin=data))
    return {"SDK": giving(expected, sdk), "CLI": cli}


def big_output(bench: Bench, lines: int) -> Doors:
    expected = output("seq", lines)
    sdk = giving(expected, lambda: bench.session.run_sync(["seq", str(lines)]).stdout_bytes)
    return {"SDK": sdk, "CLI": giving(expected, lambda: bench.cli("exec", f"seq {lines}"))}


def shell_echo(bench: Bench, keys: int) -> Doors:
    def typing(write: Callable[[bytes], object], read: Callable[[], bytes]) -> Work:
        def press() -> bytes:
            write(b"x")
            return read()

        write(b"stty raw -echo; printf 'rea%s' dy; exec cat\n")
        seen = b""
        while not seen.endswith(b"ready"):
            holds(more := read(), f"the shell stays open, after {seen!r}")
            seen += more
        return giving([b"x"] * keys, lambda: [press() for _ in range(keys)])

    terminal = bench.enter_context(bench.session.shell())
    cli = bench.background(bench.argv("shell"), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert cli.stdin and cli.stdout
    screen = functools.partial(cli.stdout.read, KIB)
    return {"SDK": typing(terminal.write, terminal.read), "CLI": typing(cli.stdin.write, screen)}


def tree_up(bench: Bench, files: int) -> Doors:
    source = bench.tree(files)
    sdk = bench.copying(source, lambda target: bench.session.upload_dir(source, str(target)))
    return {"SDK": sdk, "CLI": bench.copying(source, lambda target: bench.cli("cp", f"{source}/.", f"vm:{target}"))}


def tree_down(bench: Bench, files: int) -> Doors:
    source = bench.tree(files)
    sdk = bench.copying(source, lambda target: bench.session.download_dir(str(source), target))
    return {"SDK": sdk, "CLI": bench.copying(source, lambda target: bench.cli("cp", f"vm:{source}/.", target))}


def changes(bench: Bench, files: int, pull: bool) -> Doors:
    """Each round, the guest adds a line to a tenth of a synced tree."""

    def door(sync: Callable[[Path], object], fetch: Callable[[Path], object]) -> Work:
        source = bench.tree(files)
        os.environ["MICROVM_WORKSPACE"] = str(workspace := bench.fresh())
        sync(source)
        edited = list(workspace.rglob("*0.py"))

        def work(watch: Watch) -> None:
            os.environ["MICROVM_WORKSPACE"], line = str(workspace), os.urandom(8).hex()
            for path in edited:
                path.write_bytes(path.read_bytes() + f"\n{line}\n".encode())
            with watch:
                result = fetch(source)
            if pull:
                holds(contents(source / "src") == contents(workspace / "src"), "the edits came home")
            else:
                same(str(result).count(f"+{line}"), len(edited))

        return work

    session = bench.session
    sdk = door(session.sync_dir, session.pull_dir if pull else lambda source: session.diff_dir(source).diff)
    cli = door(functools.partial(bench.cli, "sync"), functools.partial(bench.cli, "pull" if pull else "diff"))
    return {"SDK": sdk, "CLI": cli}


def ledger(bench: Bench, records: int) -> Doors:
    state = bench.fresh()
    for number in range(records):
        run = {"runId": f"1700000000-{number}", "region": "us-east-1", "microvmId": f"mvm-{number}"}
        (state / f"{run['runId']}.json").write_text(json.dumps({**run, "leaked": [run["microvmId"]]}))
    return {"CLI": giving(records, lambda: output(bench.program, "ls", "--state-dir", state).count(b" mvm-"))}


def reads_as_user(bench: Bench, reads: int) -> Doors:
    session, user = bench.session, os.getuid()
    (path := bench.fresh() / "file").write_bytes(data := os.urandom(4 * KIB))

    def reading(read: Callable[[], bytes]) -> Work:
        return giving([data] * reads, lambda: [read() for _ in range(reads)])

    floor = reading(lambda: session.run_sync(["cat", str(path)], user=user).stdout_bytes)
    return {"SDK": reading(lambda: session.download_file(str(path), user=user)), FLOOR: floor}


def at_once(bench: Bench, commands: int) -> Doors:
    async def gathered() -> list[bool]:
        results = await asyncio.gather(*(bench.session.run_sync_async(["true"]) for _ in range(commands)))
        return [result.ok for result in results]

    floor = giving([True] * commands, lambda: [bench.session.run_sync(["true"]).ok for _ in range(commands)])
    return {"SDK": giving([True] * commands, lambda: asyncio.run(gathered())), FLOOR: floor}


def whole_input(bench: Bench, mib: int) -> Doors:
    expected = output("cksum", stdin=(data := os.urandom(mib * MIB)))
    sdk = giving(expected, lambda: bench.session.run_sync(["cksum"], input=data).stdout_bytes)
    return {"SDK": sdk, FLOOR: giving(expected, lambda: output("cksum", stdin=data))}


def git(folder: Path, *words: object, stdin: bytes = b"") -> bytes:
    settings = ("-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0")
    return output("git", "-C", folder, *settings, *words, stdin=stdin)


IGNORE_RULES = "__pycache__/ *.py[cod] *.egg-info/ /build/ dist/ *.log *~ .vscode/* !.vscode/settings.json **/tmp/*"


def checkout(bench: Bench, files: int, diff: bool) -> Doors:
    """A repository that is synced and unchanged, with an ignored file beside every tenth."""
    source = bench.tree(files)
    (source / ".gitignore").write_text(IGNORE_RULES.replace(" ", "\n"))
    for path in list(source.rglob("*0.py")):
        path.with_suffix(".pyc").touch()
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        git(source, *words)
    os.environ["MICROVM_WORKSPACE"] = workspace = str(bench.fresh())
    bench.session.sync_dir(source)
    time.sleep(agentd.DigestCache.SETTLING_NS / 1e9)  # until then the daemon trusts no file's times

    def finds_nothing(call: Callable[[], object]) -> Work:
        def work(watch: Watch) -> None:
            os.environ["MICROVM_WORKSPACE"] = workspace
            giving(True, lambda: not call())(watch)

        return work

    if diff:
        sdk = finds_nothing(lambda: bench.session.diff_dir(source).changes)
    else:
        sdk = finds_nothing(lambda: not bench.session.sync_dir(source).unchanged)
    return {"SDK": sdk, FLOOR: finds_nothing(lambda: git(source, "status", "--short"))}


def history(bench: Bench, commits: int) -> Doors:
    source, stream = bench.fresh(), []
    for number in range(commits):
        stream.append(f"commit refs/heads/main\ncommitter B <bench@example.com> {number} +0000\ndata 0\n")
        stream.append(f"M 644 inline part{number % 20}/file{number % 400}\ndata 65\n{os.urandom(32).hex()}\n")
    git(source, "init", "-b", "main")
    git(source, "fast-import", stdin="".join(stream).encode())
    git(source, "reset", "--hard")

    def arriving(send: Callable[[Path], object]) -> Work:
        def work(watch: Watch) -> None:
            os.environ["MICROVM_WORKSPACE"] = str(target := bench.fresh())
            with watch:
                send(target)
            same(int(git(target, "rev-list", "--count", "HEAD")), commits)

        return work

    floor = arriving(lambda target: git(target, "clone", "--no-local", source, "."))
    return {"SDK": arriving(lambda _: bench.session.sync_dir(source, git=True)), FLOOR: floor}


def gateway(bench: Bench, requests: int, size: int = KIB) -> Doors:
    (page := bench.fresh() / "page").write_bytes(os.urandom(size))
    port = bench.server([sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "--directory", str(page.parent)])
    session = bench.enter_context(microvm.Sandbox.local()).run(allow=[f"127.0.0.1:{port}"])
    script = f"curl -sSf --noproxy '' 'http://127.0.0.1:{port}/page?[1-{requests}]' | wc -c"
    sdk = giving(requests * size, lambda: int(session.run_sync(script, shell=True).stdout))
    return {"SDK": sdk, FLOOR: giving(requests * size, lambda: int(output("sh", "-c", script)))}


class Feature(NamedTuple):
    """`floor` names the work that `prepare` gives as FLOOR, and `goal` bounds ours over it, at the larger size."""

    usual_size: int
    prepare: Callable[[Bench, int], Doors]
    floor: str = ""
    goal: float = 0


FEATURES = {
    "tunnel, {} KiB echoed": Feature(4096, tunnel),
    "verified tunnel, {} KiB echoed": Feature(512, functools.partial(tunnel, verified=True)),
    "port-forward, {} requests": Feature(20, port_forward),
    "port-forward, {} MiB": Feature(4, lambda bench, mib: port_forward(bench, 1, mib * MIB)),
    "stdin, {} MiB": Feature(8, stdin),
    "output, {} lines": Feature(1_000_000, big_output),
    "shell echo, {} keys": Feature(100, shell_echo),
    "tree up, {} files": Feature(500, tree_up),
    "tree down, {} files": Feature(500, tree_down),
    "diff, {} files": Feature(500, functools.partial(changes, pull=False)),
    "pull, {} files": Feature(500, functools.partial(changes, pull=True)),
    "ls, {} records": Feature(1000, ledger),
    "as a user, {} reads": Feature(20, reads_as_user, "cat as that user", 3),
    "async, {} commands": Feature(200, at_once, "one at a time", 2),
    "input, {} MiB": Feature(8, whole_input, "a pipe", 3),
    "checkout, sync of {} files": Feature(9000, functools.partial(checkout, diff=False), "git status", 4),
    "checkout, diff of {} files": Feature(9000, functools.partial(checkout, diff=True), "git status", 8),
    "history, {} commits": Feature(2000, history, "git clone", 3),
    "gateway, {} requests": Feature(100, gateway, "no gateway", 3),
    "gateway, {} MiB": Feature(32, lambda bench, mib: gateway(bench, 1, mib * MIB), "no gateway", 3),
}


def scaling(name: str, bench: Bench) -> Iterator[Figure]:
    size, prepare, floor_name, goal = FEATURES[name]
    usual, tenfold = prepare(bench, size), prepare(bench, 10 * size)
    floors = [tenfold.pop(FLOOR)] if floor_name else []
    for door in tenfold:
        large, small, *floor = race(3, tenfold[door], usual[door], *floors)
        yield Figure(f"{name.format(f'{10 * size:,} / {size:,}')}, {door}", large, small, LINEAR)
        if floor:
            yield Figure(f"{name.format(f'{10 * size:,}')}, {door} / {floor_name}", large, floor[0], goal)


# ── Report ──────────────────────────────────────────────────────────────────────────────────────

LAYOUT = "{:56} {:>9} {:>9} {:9} {:>6} {:>8}  {}"
VERDICTS = {True: "met", False: "MISSED", None: "no floor"}


def table_line(figure: Figure) -> str:
    numbers = (figure.ours, figure.floor, figure.ratio)
    ours, floor, ratio = ("-" if value is None else f"{value:.{2 if value < 100 else 0}f}" for value in numbers)
    goal = f"{'>=' if figure.at_least else '<='} {figure.goal}"
    return LAYOUT.format(figure.name, ours, floor, figure.unit, ratio, goal, VERDICTS[figure.met])


@contextlib.contextmanager
def clean_home() -> Iterator[Path]:
    """Everything runs in one temporary folder, which is also home, so no setting of the caller's applies."""
    with tempfile.TemporaryDirectory(prefix="bench-") as home:
        for name in [name for name in os.environ if re.match(r"MICROVM_|AWS_|PYTHON|(?i:.*_proxy$)", name)]:
            del os.environ[name]
        os.environ.update(HOME=home, TMPDIR=home, AWS_EC2_METADATA_DISABLED="true")
        os.chdir(home)
        tempfile.tempdir = home
        yield Path(home)


def measure(rows: list[Callable[[Bench], Iterator[Figure]]]) -> Iterator[Figure]:
    with clean_home() as home:
        installed = install(home / "venv")
        for row in rows:
            with Bench(installed) as bench:
                yield from row(bench)


def report_link(tree: Path | None, as_json: bool) -> None:
    with clean_home():
        times = bench_link.time_link(tree)
    if as_json:
        print(json.dumps([{"name": name, "ours": ms, "unit": "ms"} for name, ms in times.items()], indent=2))
        return
    for name, ms in times.items():
        print(f"{name:42} {ms:8,.0f} ms")


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    goals: dict[str, Callable[[Bench], Iterator[Figure]]] = {row.__name__: row for row in GOALS}
    parser.add_argument("-k", action="append", metavar="WORD", help=f"a feature, or part of: {', '.join(goals)}")
    parser.add_argument("--features", action="store_true", help="time the other features, at two sizes")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON list")
    parser.add_argument("--link", action="store_true", help="time the SDK across a modelled link to AWS")
    parser.add_argument(
        "--tree", type=Path, metavar="DIR", help="what --link syncs, in place of part of Python's library"
    )
    options = parser.parse_args()
    if options.link and (options.features or options.k):
        parser.error("--link times all of its rows, and no others")
    if options.tree and not (options.link and options.tree.is_dir()):
        parser.error("--tree takes a folder, and goes with --link")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # which clears up
    if options.link:
        report_link(options.tree and options.tree.resolve(), options.json)
        return 0
    rows = {name: functools.partial(scaling, name) for name in FEATURES} if options.features else goals
    if not (chosen := [name for name in rows if any(word in name for word in options.k or [""])]):
        parser.error(f"-k matches none of: {'; '.join(rows)}")
    if not options.json:
        print(LAYOUT.format("ours / floor", "ours", "floor", "", "ratio", "goal", "").rstrip())
    figures = []
    for figure in measure([rows[name] for name in chosen]):
        figures.append({**figure._asdict(), "ratio": figure.ratio, "met": figure.met})
        if not options.json:
            print(table_line(figure), flush=True)
    if options.json:
        print(json.dumps(figures, indent=2))
    return int(any(figure["met"] is False for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
