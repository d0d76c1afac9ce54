"""The client's tests, through the SDK and the CLI, against real daemons, processes, sockets and files.

Sections, each using only those above it:

    Harness          a private environment, the CLI as a process, shared daemons, and a link that fails on demand
    Shape            the file's sections, its reference page, and running alone
    SDK surface      exported names, signatures, records, and options that are declared once
    Constants        what the SDK publishes is what it uses
    Command line     refusals, envelopes and output modes
    Argv             the words after `--`, and a script that is piped into Python
    Exec             commands in every mode
    Bad links        cut and silent connections
    Copying          files, folders and archives
    Syncing          what a project uploads
    Selection        which of a project's files travel, checked against git itself
    Pulling          diffs and changes that come home
    Untrusted pulls  a VM that lies
    Patches          seeded edits, whose diff git must apply exactly
    No edit is lost  two folders and a VM, under edits and interruptions
    Names            attach, names, history, keepalive
    Relays           tunnel, port-forward and shell
    Local sandboxes  isolation and lifecycle, for root and for an ordinary user
    Git history      --git: what goes to the VM, what is refused, and the commits that come home
    Project file     microvm.toml
    Coding agents    stub agents in a local sandbox
    MCP server       the protocol over real stdio
    Estimates        cost
    Fake AWS         an account that the SDK and the CLI are pointed at
    Signatures       SigV4 against AWS's published examples
    Credentials      each provider, against mocks
    Secrets          a marked secret, malformed, through every door
    Corporate proxy  HTTPS_PROXY and a private CA
    On the way       a proxy that cuts quiet WebSockets, or alters compressed bodies
    Forks            children that share a parent's session, sandbox and locks
    Refusals         bad input, before any billable call
    Images           Dockerfiles, zips, builds and logs
    Lifecycle        launch to teardown on AWS
    Letting go, and launch flags  sizes by request, launches that are repeated or do not wait
    Account          setup, doctor and gc
    Fan-out          one VM per item
    Items' results   what `--each` keeps, what it sets aside, and what it holds in memory
    Gateways elsewhere  --allow and --secret in a container, and a secret that a daemon holds
    Interruptions    signals, kill -9 and a shared state directory
    Asyncio          the `_async` twins, and what a cancel does to each kind of call
    Long waits       a cancel or a deadline ends a wait for a program, a lock or a listener
    Keeping the work  every way out of `run --pull`, and how long a kept VM lives
    Chaos            whole workflows under seeded faults
    Bulk store       objects in the bucket, their URLs and their ledger; the daemon's S3 client
    Parsers          seeded input, split at every boundary
    Hostile daemon   replies that must not hang, exhaust or escape the client
    Bulk downloads   large replies that come through the bucket, and through the proxy when that fails
    Bulk uploads     through the bucket: early, once for a fan-out, and through the proxy when that fails
    Examples         the providers in examples/, and the default user that one of them launches with
"""

import ast
import asyncio
import base64
import concurrent.futures
import contextlib
import dataclasses
import errno
import fcntl
import fnmatch
import functools
import gc
import gzip
import hashlib
import http.client
import http.server
import importlib.util
import inspect
import io
import itertools
import json
import os
import pty
import pwd
import random
import re
import select
import shlex
import shutil
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import tarfile
import tempfile
import termios
import threading
import time
import tracemalloc
import types
import warnings
import weakref
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import fake_aws
import pytest

import agentd
import conformance
import microvm
from conformance import eventually, has, link, member, tar_of, untar
from conftest import (
    ENGINE_SETTINGS,
    TEST_IMAGE,
    UNSHARE,
    needs_engine,
    needs_namespaces,
    needs_root,
    sections_keep_to_their_own_private_names,
    sections_use_only_those_above,
)

# ── Harness ─────────────────────────────────────────────────────────────────────────────────────

HERE = Path(__file__).parent
MIB, PATIENCE, NOBODY = 1 << 20, conformance.PATIENCE, 65534
# SIGHUP is reset because a suite that runs under nohup would pass it on as ignored.
MAIN = "import _signal, microvm, sys; _signal.signal(_signal.SIGHUP, _signal.SIG_DFL); sys.exit(microvm.main())"
ERROR_KEYS = {"status", "apiVersion", "error", "code", "exitCode", "finding", "suggestions", "data"}
PLAIN_DAEMON = HERE / "dev" / "plain_daemon.py"
SYNC_MANIFEST = ".microvm-sync-manifest.json"
DESCRIBED = {command.name: command.describe() for command in microvm.COMMANDS}
NOISE = random.Random(0).randbytes(3 * MIB + 17)
ODD_NAMES = ["a b#?%+.txt", "-rf", "new\nline", 'quo"te\\', "é€", os.fsdecode(b"\xff\xfe"), "long" * 50]
DUMMY_KEYS = {"AWS_ACCESS_KEY_ID": "AKIDEXAMPLE", "AWS_SECRET_ACCESS_KEY": "dummy-secret-key"}

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git, to apply the diff")
needs_tomllib = pytest.mark.skipif(sys.version_info < (3, 11), reason="reading microvm.toml needs Python 3.11")
on_both_daemons = pytest.mark.parametrize("vm", ["ours", "plain"], indirect=True)
by_both_doors = pytest.mark.parametrize("door", ["sdk", "cli"], indirect=True)


def current_settings():
    """The variables of this process that steer the client."""
    return {name: value for name, value in os.environ.items() if re.match("(?i)AWS_|MICROVM_|.*_proxy$", name)}


@pytest.fixture(scope="module", autouse=True)
def no_real_settings():
    """Drop the caller's settings. AWS is a closed port until a test says where its fake is."""
    with pytest.MonkeyPatch.context() as patch:
        for name in current_settings():
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
        yield


class Shell:
    """Runs the CLI as one user, in one folder. `flags` follow the command.

    Its variables are `env`, and the settings that the test has given this process, which the SDK sees too.
    """

    def __init__(self, kit, folder, python=sys.executable, **identity):
        self.folder = folder
        self.state = folder / "state"
        self.identity = identity
        self.argv = [str(python), "-c", MAIN]
        self.flags = []
        self.started = []
        self.sessions = []
        self.env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(kit), "HOME": str(folder / "home")}
        self.env |= {"MICROVM_STATE_DIR": str(self.state), "MICROVM_DEBUG": "1", "LC_ALL": "C.UTF-8"}

    def having(self, *flags, **env):
        other = Shell.__new__(Shell)
        vars(other).update(vars(self), flags=[*self.flags, *flags], env=self.env | env)
        return other

    def spawn(self, argv, **options):
        """Start any program as the CLI would be. It is killed when the test ends."""
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | self.identity | options
        process = subprocess.Popen(argv, env=current_settings() | self.env, cwd=self.folder, bufsize=0, **options)
        self.started.append(process)
        return process

    def start(self, command, *words, **options):
        return self.spawn([*self.argv, *map(str, [command, *self.flags, *words])], **options)

    def __call__(self, *words, input=b"", status=0):
        return finish(self.start(*words), status, input)

    def envelope(self, *words, **options):
        """What `--json` prints, which must have the type and keys that the manifest promises, or those of an error."""
        done = self(*words, "--json", **options)
        envelope = json.loads(done.stdout)
        if envelope["status"] == "ok":
            promised = DESCRIBED[words[0]]
            has(envelope, apiVersion="1", type=promised["responseType"])
            assert set(promised["responseKeys"]) <= set(envelope["data"])
        else:
            has(envelope, status="error", exitCode=done.returncode)
            assert set(envelope) == ERROR_KEYS
        return envelope

    def data(self, *words, **options):
        envelope = self.envelope(*words, **options)
        has(envelope, status="ok")
        return envelope["data"]

    def refusal(self, code, *words, **options):
        envelope = self.envelope(*words, status=None, **options)
        has(envelope, status="error", code=code)
        return envelope

    def close(self):
        for session in self.sessions:
            session.close()
        for process in self.started:
            process.kill()
            with process:
                pass
        for folder in list(self.state.glob("**/local/*")):
            microvm.LocalPlatform(None, folder.parents[1]).terminate(folder.name)


def finish(process, status=0, input=None):
    stdout, stderr = process.communicate(input, timeout=PATIENCE)
    assert b"Traceback" not in (stderr or b""), stderr.decode(errors="replace")
    assert status in (None, process.returncode), (process.returncode, (stdout or b"")[-2000:], stderr)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def raised(kind, call, *arguments, **options):
    with pytest.raises(kind) as caught:
        call(*arguments, **options)
    return caught.value


def read_until(source, pattern):
    """Read a pipe, terminal or socket as far as the first match, and return the match."""
    seen = b""
    while not (found := re.search(pattern, seen[-100_000:], re.DOTALL)):
        assert select.select([source], [], [], PATIENCE)[0], f"no {pattern} after {seen[-500:]}"
        seen += (more := os.read(source.fileno(), 65536))
        assert more, f"it ended without {pattern}, after {seen[-500:]}"
    return found


def unique_sleep():
    """A long sleep that `processes_with` can tell from every other."""
    return f"sleep 300.{int.from_bytes(os.urandom(6), 'big')}"


def processes_with(text, whole=False):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            line = path.read_bytes().replace(b"\0", b" ").strip()
            if line == text.encode() or (not whole and text.encode() in line):
                found.append(int(path.parent.name))
    return found


def wait_for_process(command):
    return eventually(lambda: processes_with(command, whole=True), f"{command} starts")[0]


def wait_for_no_process(text):
    eventually(lambda: not processes_with(text), f"{text} ends")


def plant(root, files):
    """Text or bytes is a file, and a Path is a link to there."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(os.fsencode(content))
    return Path(root)


def tree(root):
    """The inverse of `plant`, without the sync manifest. Any bytes come as the text that `os.fsdecode` gives."""
    paths = [Path(folder, name) for folder, inner, names in os.walk(root) for name in inner + names]
    return {
        str(path.relative_to(root)): path.readlink() if path.is_symlink() else os.fsdecode(path.read_bytes())
        for path in paths
        if (path.is_symlink() or path.is_file()) and path.name != SYNC_MANIFEST
    }


def mode_of(path):
    return path.stat().st_mode & 0o7777


@pytest.fixture(scope="module")
def kit():
    """The two shipped files, compiled, in a folder that any user can read."""
    with tempfile.TemporaryDirectory(prefix="microvm-kit-") as folder:
        os.chmod(folder, 0o755)
        for name in ("microvm.py", "agentd.py"):
            os.chmod(shutil.copy(HERE / name, folder), 0o644)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True, umask=0o022)
        yield Path(folder)


@pytest.fixture
def shell(kit, tmp_path, monkeypatch):
    """The CLI, and the same private folder, home and state for the SDK in this process."""
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(Shell(kit, tmp_path)) as shell:
        for name in ("HOME", "MICROVM_STATE_DIR"):
            monkeypatch.setenv(name, shell.env[name])
        yield shell


@pytest.fixture
def engine(shell, monkeypatch):
    """The real container engine, which `shell` and the SDK then find too. Mark such a test `needs_engine`."""
    shell.env |= ENGINE_SETTINGS
    for name, value in ENGINE_SETTINGS.items():
        monkeypatch.setenv(name, value)
    return microvm.Engine()


@pytest.fixture(scope="module")
def shared_daemons(tmp_path_factory):
    """Ours, whose linger only the client can shorten, and the stand-in for upstream's."""
    settings = {"ours": {"output_linger_secs": 600}, "plain": {"program": PLAIN_DAEMON, "output_linger_secs": 0.5}}
    with contextlib.ExitStack() as stack:
        daemons, env = {}, {"FROM_IMAGE": "yes", "HOME": str(tmp_path_factory.mktemp("guest-home"))}
        for name, own in settings.items():
            daemon = daemons[name] = conformance.Daemon(env=env, kill_grace_secs=0.2, **own)
            stack.callback(daemon.stop)
            stack.callback(daemon.cleanup.close)
            daemon.bootstrap()
        yield daemons


class DirectVm:
    """A daemon named `box`, with a workspace and a project folder of this test's own."""

    def __init__(self, daemon, shell):
        self.daemon, self.session = daemon, microvm.Session.direct(daemon.url, daemon.token)
        self.workspace, self.project = shell.folder / "workspace", shell.folder / "project"
        self.cli = shell.having("--name", "box", MICROVM_WORKSPACE=str(self.workspace))
        shell.sessions.append(self.session)
        self.workspace.mkdir()
        self.project.mkdir()
        microvm.NameRegistry(shell.state).put(self.session.name_record("box"))

    def sh(self, script):
        result = self.session.run_sync(script, shell=True, cwd=str(self.workspace))
        assert result.ok, result.stderr
        return result.stdout


@pytest.fixture
def vm(request, shared_daemons, shell, monkeypatch):
    vm = DirectVm(shared_daemons[getattr(request, "param", "ours")], shell)
    monkeypatch.setenv("MICROVM_WORKSPACE", str(vm.workspace))
    yield vm
    for group in vm.session.procs():
        if group.pids:
            vm.session.kill(group.exec_id)


def as_flags(options):
    flags = []
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif isinstance(value, list):
            flags += [f"{flag}={item}" for item in value]
        else:
            flags.append(f"{flag}={value}")
    return flags


def as_data(value):
    """An SDK result with the keys that the CLI's envelope gives it."""
    if isinstance(value, (list, tuple)):
        return list(map(as_data, value))
    if not dataclasses.is_dataclass(value):
        return value
    names = [field.name for field in dataclasses.fields(value)]
    names = [name.removesuffix("_bytes") if name.startswith("std") else name for name in names]
    return {re.sub("_(.)", lambda found: found[1].upper(), name): as_data(getattr(value, name)) for name in names}


class SdkDoor:
    """The same few calls as `CliDoor`, so that one test serves both."""

    def __init__(self, vm):
        self.vm = vm

    def exec(self, script, status=0, **options):
        return as_data(self.vm.session.run_sync(script, shell=True, **options))

    def project(self, verb, **options):
        return as_data(getattr(self.vm.session, f"{verb}_dir")(self.vm.project, **options))

    def conflicts(self, verb, **options):
        return raised(microvm.SyncError, self.project, verb, **options).data["conflicts"]

    def copy_folder(self, local, remote, upload):
        session = self.vm.session
        if upload:
            session.upload_dir(local, str(remote))
        else:
            session.download_dir(str(remote), local)


class CliDoor(SdkDoor):
    def exec(self, script, status=0, **options):
        return self.vm.cli.data("exec", script, *as_flags(options), status=status)

    def project(self, verb, **options):
        return self.vm.cli.data(verb, self.vm.project, *as_flags(options))

    def conflicts(self, verb, **options):
        return self.vm.cli.refusal("ERR_SYNC", verb, self.vm.project, *as_flags(options))["data"]["conflicts"]

    def copy_folder(self, local, remote, upload):
        self.vm.cli.data("cp", *([f"{local}/.", f"vm:{remote}"] if upload else [f"vm:{remote}/.", local]))


@pytest.fixture
def door(request, vm):
    return {"sdk": SdkDoor, "cli": CliDoor}[getattr(request, "param", "sdk")](vm)


class ThreadedServer(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128

    def handle_error(self, *_):
        """A client may leave at any point."""


@pytest.fixture
def serve():
    """Start a server on loopback, from a handler class or a function of the socket, and return its port."""

    def start(handler):
        factory = handler if isinstance(handler, type) else lambda connection, *_: handler(connection)
        server = stack.enter_context(ThreadedServer(("127.0.0.1", 0), factory))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return server.server_address[1]

    with contextlib.ExitStack() as stack:
        yield start


def dial(port):
    return socket.create_connection(("127.0.0.1", port), PATIENCE)


def drain(connection):
    return b"".join(iter(lambda: connection.recv(MIB), b""))


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class FaultyLink:
    """A relay to a daemon. The first `times` replies that hold `marker` stop just before it: cut, or gone silent."""

    def __init__(self, serve, daemon, marker, times=1, silent=False):
        self.daemon, self.marker, self.left, self.silent = daemon, marker, times, silent
        self.port = serve(self.carry)
        self.url = f"http://127.0.0.1:{self.port}"
        self.flags = ["--endpoint", self.url, "--agent-token", daemon.token]

    def carry(self, near):
        with dial(self.daemon.port) as far:
            while data := (source := select.select([near, far], [], [])[0][0]).recv(MIB):
                if source is far and self.left and self.marker in data:
                    self.left -= 1
                    near.sendall(data.partition(self.marker)[0])
                    return self.silent and drain(near)
                (near if source is far else far).sendall(data)


# ── Shape ───────────────────────────────────────────────────────────────────────────────────────


def test_each_section_of_the_client_uses_only_those_above_it():
    sections_use_only_those_above(HERE / "microvm.py")


@pytest.mark.parametrize("name", ["microvm.py", "agentd.py"])
def test_no_section_uses_what_is_private_to_another(name):
    sections_keep_to_their_own_private_names(HERE / name)


TWO_SECTIONS = '''"""A sample.

Upper
    Lower  a box
    Upper  whatever each case adds
"""
# ── Lower ──
_LIMIT = 1
def _helper(): return _LIMIT
class Box:
    _kind = "box"
    def __init__(self): self._content = _helper()
    def _open(self, other): return self._content, other._kind
def peek(box): return box._open(box)
# ── Upper ──
'''


@pytest.mark.parametrize(
    "upper",
    [
        "def use(): return peek(Box()).__class__",
        "def use(_helper): return [_LIMIT for _LIMIT in _helper]",
        "def use(row): os._exit(row._replace(a=1)._asdict())",
        "class Bag:\n    _size: int\n    def fill(self): self._item = 1\ndef use(bag): return bag._item, bag._size",
    ],
)
def test_the_rules_on_sections_allow_what_is_public_or_a_sections_own(tmp_path, upper):
    path = plant(tmp_path, {"sample.py": TWO_SECTIONS + upper}) / "sample.py"
    sections_use_only_those_above(path)
    sections_keep_to_their_own_private_names(path)


@pytest.mark.parametrize(
    ("upper", "breach"),
    [
        ("def use(): return _helper()", "uses _helper"),
        ("class Bag:\n    def size(self): return lambda: _LIMIT", "uses _LIMIT"),
        ("KIND = Box._kind", "touches Box._kind"),
        ("def use(box): return box.inner._open()", "touches box.inner._open"),
        ("class Bag:\n    def fill(self, box): box._content = 1", "touches box._content"),
        ("class Crate(Box):\n    def show(self): return self._content", "touches self._content"),
        ("def _open(): pass\ndef use(box): return box._open()", "touches box._open"),
    ],
)
def test_the_rule_on_private_names_catches_a_breach(tmp_path, upper, breach):
    path = plant(tmp_path, {"sample.py": TWO_SECTIONS + upper}) / "sample.py"
    with pytest.raises(AssertionError, match=breach):
        sections_keep_to_their_own_private_names(path)


def test_the_reference_page_is_what_the_command_table_generates():
    assert (HERE / "docs/cli.md").read_text(encoding="utf-8") == microvm.reference()


def test_the_client_alone_in_a_folder_drives_a_daemon_and_names_what_needs_the_other_file(vm, kit, tmp_path):
    shutil.copytree(kit, tmp_path / "alone", ignore=shutil.ignore_patterns("agentd*"))
    alone = vm.cli.having(PYTHONPATH=str(tmp_path / "alone"))
    alone("sync", plant(vm.project, {"a": "1"}))
    alone("exec", "cp a b", "--cwd", vm.workspace)
    alone("pull", vm.project)
    assert tree(vm.project) == {"a": "1", "b": "1"}
    assert alone("cp", f"vm:{vm.workspace}/b", "-").stdout == b"1"
    for words in (["tunnel", "0:80"], ["shell"]):
        assert "agentd.py" in alone.refusal("ERR_PRECONDITION", *words)["error"]


# ── SDK surface ─────────────────────────────────────────────────────────────────────────────────
# What a type checker must accept and reject is in dev/typing_cases.py.


def exported():
    """The classes and functions in `__all__`, by name."""
    values = {name: getattr(microvm, name) for name in microvm.__all__}
    return {name: value for name, value in values.items() if inspect.isclass(value) or inspect.isfunction(value)}


def public_calls():
    """The functions behind every exported function, public method and property, by dotted name."""
    calls = {}
    for name, value in exported().items():
        if inspect.isfunction(value):
            calls[name] = value
            continue
        for attribute, found in inspect.getmembers(value):
            if isinstance(found, property):
                found = found.fget
            elif isinstance(found, functools.cached_property):
                found = found.func
            if (
                not attribute.startswith("_")
                and inspect.isroutine(found)
                and getattr(found, "__module__", "") == "microvm"
            ):
                calls[f"{name}.{attribute}"] = found
    return calls


def test_a_star_import_brings_the_sdk_and_hides_no_built_in():
    names = {}
    exec("from microvm import *", names)
    assert {"Sandbox", "Session", "ExecResult", "FanOut", "AgentVm", "MicrovmError", "InvalidArgError"} <= names.keys()
    assert names.keys().isdisjoint(names["__builtins__"])
    assert {"TimeoutError", "InterruptedError"}.isdisjoint(microvm.__all__)
    assert issubclass(microvm.TimeoutError, microvm.MicrovmError)
    assert issubclass(microvm.InterruptedError, microvm.MicrovmError)


def test_every_exported_name_and_its_public_members_have_a_docstring():
    assert [name for name, value in exported().items() if not value.__doc__] == []
    assert [name for name, call in public_calls().items() if not inspect.getdoc(call)] == []  # an override inherits


def test_no_public_member_is_a_lambda():
    assert [name for name, call in public_calls().items() if call.__name__ == "<lambda>"] == []


def test_no_public_call_takes_keywords_of_any_type():
    calls = public_calls()
    for name, value in exported().items():
        if inspect.isclass(value) and inspect.isfunction(value.__init__):
            calls[name] = value.__init__
    for name, call in calls.items():
        for parameter in inspect.signature(call).parameters.values():
            assert not (parameter.kind is parameter.VAR_KEYWORD and parameter.annotation == "Any"), name


def test_a_signature_shows_each_option_with_its_default():
    launching = inspect.signature(microvm.Sandbox.run).parameters
    assert list(launching) == ["self", *microvm.options_of(microvm.LaunchOptions)]
    defaults = {name: parameter.default for name, parameter in launching.items()}
    has(defaults, image_identifier=None, egress=False, max_idle_sec=600, max_duration_sec=3600)
    assert launching["egress"].kind is inspect.Parameter.KEYWORD_ONLY
    assert {"command", "cwd", "user", "timeout"} <= inspect.signature(microvm.Session.run_sync).parameters.keys()


@pytest.mark.parametrize(("command", "options"), [("run", "LaunchOptions"), ("exec", "ExecOptions")])
def test_every_option_that_has_a_flag_is_in_the_manifest(shell, command, options):
    flags = {row.flag for row in microvm.options_of(getattr(microvm, options)).values() if row.flag}
    [described] = [row for row in shell.data("manifest")["commands"] if row["name"] == command]
    assert flags
    assert flags <= {parameter["name"] for parameter in described["parameters"]}


def test_a_misspelt_keyword_is_a_type_error_that_names_it(vm, shell):
    with microvm.Sandbox.local() as sandbox:
        fan_out = functools.partial(microvm.FanOut, "ab", region=microvm.LocalPlatform())
        for launch in (sandbox.run, microvm.AgentVm(sandbox).launch, fan_out):
            assert "max_idle_secs" in str(raised(TypeError, launch, max_idle_secs=60))
    for run in (vm.session.run, vm.session.run_sync, vm.session.run_to_completion, vm.session.spawn):
        assert "timeout_secs" in str(raised(TypeError, run, ["touch", f"{vm.workspace}/ran"], timeout_secs=1))
    assert (list(shell.state.glob("local/*")), tree(vm.workspace)) == ([], {})


@pytest.mark.parametrize("options", [{"cwd": 5}, {"user": 1.5}, {"shell": ["sh"]}, {"reap_group_on_exit": "no"}])
def test_an_option_of_the_wrong_type_is_refused_by_name(vm, options):
    [name] = options
    assert f"{name} must be" in str(raised(microvm.InvalidArgError, vm.session.run_sync, ["true"], **options))


def test_results_work_with_the_dataclasses_module(vm):
    result = vm.session.run_sync("echo hi; exit 3", shell=True)
    assert result.stdout == "hi\n"
    has(dataclasses.asdict(result), exec_id=result.exec_id, exit_code=3, stdout_bytes=b"hi\n")
    assert [field.name for field in dataclasses.fields(result)][:3] == ["exec_id", "phase", "exit_code"]
    changed = dataclasses.replace(result, exit_code=0, stdout_bytes=b"other")
    assert (type(changed), changed.ok, changed.stdout) == (microvm.ExecResult, True, "other")
    assert (result.exit_code, dataclasses.replace(result)) == (3, result)

    vm.session.sync_dir(vm.project)
    plant(vm.workspace, {"new": "1"})
    assert dataclasses.asdict(vm.session.pull_dir(vm.project))["changes"] == [{"path": "new", "change": "added"}]


def test_an_argument_of_the_wrong_type_is_also_a_type_error_and_sends_nothing():
    session = microvm.Session.direct(f"http://127.0.0.1:{closed_port()}", "token")
    for call in (
        lambda: session.run([1]),
        lambda: session.run("true", user=1.5),
        lambda: session.run("true", timeout_sec="1"),
        lambda: session.upload_file("/a", "text"),
        lambda: session.upload_file("/a", b"", mode=0o755),
        lambda: session.download_file("/a", max_bytes=1.5),
    ):
        assert isinstance(raised(microvm.InvalidArgError, call), TypeError)
    assert not isinstance(raised(microvm.InvalidArgError, session.run, "true", timeout_sec=-1), TypeError)
    assert session.proxy_mint_count is None


# ── Constants ───────────────────────────────────────────────────────────────────────────────────


def test_the_published_waits_are_the_defaults_of_the_calls():
    def default_of(call, name="timeout"):
        return inspect.signature(call).parameters[name].default

    has(
        microvm.session_constants(),
        defaultReadyTimeoutSeconds=default_of(microvm.Session.wait_until_ready),
        defaultRunningTimeoutSeconds=default_of(microvm.Sandbox.run, "ready_timeout"),
        defaultLifecycleTimeoutSeconds=default_of(microvm.Sandbox.suspend),
        lifecyclePollIntervalSeconds=default_of(microvm.ControlPlane.wait_for_state, "poll_interval"),
    )


def test_a_command_goes_through_the_published_phases_and_streams(vm):
    handle = vm.session.run("cat; echo err >&2", shell=True, stdin=True)
    phases = [handle.poll().phase]
    handle.write_stdin(b"out", eof=True)
    streams = {event.stream for event in handle.stream() if event.kind == "output"}
    phases += [handle.wait().phase, handle.ack().phase]
    constants = microvm.session_constants()
    assert (phases, streams) == (constants["phases"], set(constants["streamKinds"]))


def test_the_published_agent_profiles_are_what_a_spec_installs():
    for agent, profile in microvm.agent_constants()["profiles"].items():
        spec = microvm.AgentSpec(agent)
        assert (spec.package, spec.model) == (
            f"{profile['npm_package']}@{profile['version']}",
            profile["default_model"],
        )
        assert microvm.agent_constants()["env_file"] in spec.headless_command


def test_the_core_version_is_the_one_that_the_cli_prints(main):
    assert microvm.core_version() in main("--version")[1].split()


def test_the_old_names_of_regions_work_and_warn_their_caller():
    with pytest.warns(DeprecationWarning, match="use Region") as warned:
        assert microvm.Region.unlisted("us-east-1").is_supported
        assert microvm.Region.supported() == microvm.Region.measured()
    assert [warning.filename for warning in warned] == [__file__] * 3


# ── Command line ────────────────────────────────────────────────────────────────────────────────


@pytest.fixture
def main(shell, capfd):
    """`microvm.main` in this process, for commands that start nothing: its status, stdout and stderr."""

    def call(*words):
        with ThreadPoolExecutor(1) as pool:  # off the main thread, it leaves the signal handlers alone
            return pool.submit(microvm.main, list(map(str, words))).result(), *capfd.readouterr()

    return call


@pytest.mark.parametrize("name", DESCRIBED)
def test_a_commands_help_names_every_flag(name, capsys):
    with contextlib.suppress(SystemExit):
        microvm.main([name, "--help"])
    text = capsys.readouterr().out
    assert [
        row
        for row in DESCRIBED[name]["parameters"]
        if row["name"].replace("_", "-") not in text.lower().replace("_", "-")
    ] == []


COMMAND_NAMES = """
run quickstart build exec ack kill ps stdin shell cp exists sync diff pull tunnel port-forward agent-up agent-prompt
mcp health keepalive suspend resume wait terminate attach adopt names ls gc history logs image-versions
image-set-status image-builds setup doctor cost egress-posture dockerfile manifest constants
"""


def test_the_overview_and_the_opening_of_the_reference_list_every_command(main):
    _, overview, _ = main("--help")
    assert re.findall(r"(?m)^  (\w\S*) +\S", overview) == COMMAND_NAMES.split()
    opening = microvm.reference().partition("\n## ")[0]
    assert re.findall(r"\[(\S+)\]\(#\1\)", opening) == COMMAND_NAMES.split()


def test_the_manifest_lists_seventeen_exit_codes_and_every_command(shell):
    manifest = shell.data("manifest")
    assert [row["exit"] for row in manifest["exitCodes"]] == list(range(17))
    assert [row["name"] for row in manifest["commands"]] == COMMAND_NAMES.split()
    assert shell("--version").stdout.decode() == f"microvm {manifest['version']}\n"


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("exce", 2, "microvm exec"),
        ("exec true", 2, "--name"),
        ("exec --name box", 2, "give a command"),
        ("exec true --name box --bogus", 2, "--bogus"),
        ("exec true --name nobody", 12, "nobody"),
        ("exec true --name ../box", 2, "name"),
        ("exec true --name box --endpoint http://127.0.0.1:1", 2, "one or the other"),
        ("exec true --endpoint 127.0.0.1:1 --agent-token t", 2, "http://"),
        ("exec true --endpoint http://127.0.0.1:1 --agent-token-file absent", 2, "absent"),
        ("exec true --name box --poll x", 2, "--poll"),
        ("exec true --name box --detach --stream", 2, "--detach"),
        ("exec true --name box --from-offset 1", 2, "--stream"),
        ("exec true --name box --env NOVALUE", 2, "KEY=VALUE"),
        ("exec true --name box --exec-id=", 2, "--exec-id"),
        ("exec --name box --poll unknown-id", 5, "unknown-id"),
        ("kill unknown-id --name box", 5, "unknown-id"),
        ("cp a b --name box", 2, "vm:"),
        ("cp vm:/a vm:/b --name box", 2, "vm:"),
        ("cp vm: a --name box", 2, "empty"),
        ("cp absent vm:/a --name box", 16, "absent"),
        ("cp vm:/no/such/file a --name box", 5, "/no/such/file"),
        ("cp vm:/dev/null a --lines 5:2 --name box", 2, "line"),
        ("cp vm:/dev/null a --lines 0 --name box", 2, "line"),
        ("cp vm:/dev/null a --mode 644 --name box", 2, "--mode"),
        ("cp /dev/null vm:a --mode 999 --name box", 2, "octal"),
        ("sync absent --name box", 16, "absent"),
        ("sync project --exclude [z-a] --name box", 2, "glob"),
        ("tunnel 70000 --name box", 2, "port"),
        ("tunnel 0 --name box", 2, "port"),
        ("tunnel 0:80 --verify-identity --name box", 12, "--identity"),
        ("keepalive --interval 59 --name box", 2, "idle window"),
        ("agent-prompt hello --name box --timeout 0", 2, "--timeout"),
        ("run --local --vm-name x", 2, "--keep"),
        ("run --local --pull --exec true", 2, "directory"),
        ("run --local absent", 12, "absent"),
        ("run --local --egress --deny-egress", 2, "egress"),
        ("run --local --max-duration-sec 28801", 2, "28800"),
        ("run --local --keep --vm-name box", 14, "box"),
        ("run --local --config absent.toml", 15, "absent.toml"),
        ("names --delete nobody", 12, "nobody"),
        ("wait", 2, "which VM"),
        ("cost --memory 3000", 2, "2048"),
        ("cost --max-cost 1", 2, "--on-breach"),
        ("cost --max-cost nan --on-breach warn", 2, "dollars"),
    ],
)
def test_a_refusal_has_its_exit_code_and_names_the_cause(vm, main, line, status, said):
    code, stdout, stderr = main(*line.split())
    assert (code, stdout) == (status, ""), stderr
    assert said in stderr


@pytest.mark.parametrize("number", ["nan", "inf", "-1", "1e300", "soon"])
def test_an_absurd_number_is_refused_before_any_call(main, serve, number):
    calls = []
    address = ["--endpoint", f"http://127.0.0.1:{serve(calls.append)}", "--agent-token", "t"]
    lines = ["exec true {} --timeout", "exec true {} --timeout-sec", "keepalive {} --for", "sync . {} --timeout"]
    for line in [*lines, "run --local --timeout", "cost --running-sec", "ls --watch --interval-sec"]:
        *words, flag = line.format(" ".join(address)).split()
        status, _, stderr = main(*words, f"{flag}={number}")
        assert (status, flag in stderr) == (2, True), stderr
    session, value = microvm.Session.direct(address[1], "t"), number if number == "soon" else float(number)
    for call in (
        lambda: session.run_sync(["true"], timeout=value),
        lambda: session.run(["true"], timeout_sec=value),
        lambda: session.run_to_completion(["true"], timeout_sec=value),
        lambda: session.exec("x").wait(value),
        lambda: session.keep_awake(value),
        lambda: microvm.Session.direct(address[1], "t", request_timeout=value),
    ):
        raised(microvm.InvalidArgError, call)
    assert calls == []


def test_a_wrong_token_is_a_credentials_error(vm, shell):
    envelope = shell.refusal("ERR_CREDENTIALS", "ps", "--endpoint", vm.daemon.url, "--agent-token", "wrong")
    assert envelope["data"]["kind"] == "Unauthorized"
    with microvm.Session.direct(vm.daemon.url, "wrong") as session:
        error = raised(microvm.CredentialsError, session.procs)
    assert (error.kind, error.wire_kind, error.retryable) == ("ERR_CREDENTIALS", "Unauthorized", False)


def test_the_token_can_come_from_a_file_stdin_or_the_environment(vm, shell):
    direct, token = shell.having("--endpoint", vm.daemon.url), vm.daemon.token
    plant(shell.folder, {"token": f"\ufeff{token}\r\n"})
    assert direct("exec", "echo 1", "--agent-token-file", "token").stdout == b"1\n"
    assert direct.having(MICROVM_AGENT_TOKEN=token)("exec", "echo 2").stdout == b"2\n"
    both = direct("exec", "cat", "--stdin", "--agent-token-file", "-", input=f"{token}\nthe rest\n".encode())
    assert both.stdout == b"the rest\n"


def test_dense_output_is_tab_separated_and_quiet_drops_only_progress(vm, main):
    assert main("names", "--dense")[1] == f"box\t{vm.session.microvm_id}\tdirect\n"
    assert "bootstrapped\ttrue\n" in main("health", "--name", "box", "--dense")[1]
    assert main("--json", "names", "--dense")[1].count("\n") == 1
    assert main("ps", "--name", "nobody", "--dense")[1].startswith("ERR_PRECONDITION\t")
    assert "exited with 3" in main("exec", "exit 3", "--name", "box")[2]
    assert main("exec", "exit 3", "--name", "box", "--quiet") == (13, "", "")
    assert "warning" in main("exec", "sleep 30", "--timeout-sec", "0.05", "--name", "box", "--quiet")[2]


def test_a_closed_stdout_stops_the_command_without_a_traceback(vm):
    process = vm.cli.start("exec", f"{(sleep := unique_sleep())} & yes")
    read_until(process.stdout, b"y\n")
    process.stdout.close()
    assert (process.wait(PATIENCE), b"Traceback" in process.stderr.read()) == (11, False)
    wait_for_no_process(sleep)


def test_a_full_stdout_is_reported(vm):
    with open("/dev/full", "wb") as full:
        assert b"stdout" in finish(vm.cli.start("exec", "echo lost", stdout=full), 16).stderr


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("cost --hold-sec 5", "--hold-sec does nothing without --compare"),
        ("ls --interval-sec 5", "--interval-sec does nothing without --watch"),
        ("ls --max-refreshes 5", "--max-refreshes does nothing without --watch"),
    ],
)
def test_a_flag_that_would_do_nothing_draws_a_warning(shell, line, said):
    assert said in shell(*line.split()).stderr.decode()


def test_a_wait_for_a_detached_command_draws_a_warning(vm):
    assert b"--timeout does nothing with --detach" in vm.cli("exec", "--detach", "--timeout", 5, "true").stderr


# ── Argv ────────────────────────────────────────────────────────────────────────────────────────

UNREAD_WORDS = ["a b", "$HOME", "*", "it's", "; true", "", "--json", "--help", "--", "--name=other"]
BRACKETED = "".join(f"[{word}]" for word in UNREAD_WORDS).encode()


@on_both_daemons
def test_exec_passes_the_words_after_the_dashes_as_they_are(vm):
    assert vm.cli("exec", "--", "printf", "[%s]", *UNREAD_WORDS).stdout == BRACKETED


def test_a_single_word_after_the_dashes_is_a_script(vm):
    assert vm.cli("exec", "--", "echo $((6 * 7)) | cat").stdout == b"42\n"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("exec ls --name box -- ls -l", "COMMAND cannot be used with -- ARGV"),
        ("exec --poll x --name box -- ls -l", "--poll cannot be used with -- ARGV"),
        ("exec --shell bash --name box -- ls -l", "--shell takes a script"),
        ("exec --name box --", "give a command"),
        ("run --local --exec ls -- ls -l", "--exec cannot be used with -- ARGV"),
        ("run --local ls -l", "after --"),
    ],
)
def test_an_argv_beside_another_command_is_refused(main, line, said):
    status, _, stderr = main(*line.split())
    assert status == 2
    assert said in stderr


@needs_namespaces
def test_run_gives_an_argv_its_project_and_each_item(shell):
    plant(shell.folder, {"project/a b": "from home\n", "items": "$one\n"})
    assert shell("run", "--local", "--", "printf", "[%s]", *UNREAD_WORDS).stdout == BRACKETED
    assert shell("run", "project", "--local", "--", "cat", "a b").stdout == b"from home\n"
    assert shell("run", "--local", "--each", "items", "--", "printenv", "MICROVM_ITEM").stdout == b"$one\n"


@needs_namespaces
@needs_tomllib
def test_an_argv_beats_the_files_exec(shell):
    plant(shell.folder, {"microvm.toml": 'exec = "echo from the file"'})
    data = json.loads(shell("run", "--local", "--json", "--", "echo", "typed").stdout)["data"]
    assert data["stdout"] == "typed\n"
    assert data["resolvedConfig"]["exec"] == {"value": ["echo", "typed"], "source": "flag"}


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_a_piped_script_says_so_and_runs_no_daemon_from_the_current_folder(shell, name):
    plant(shell.folder, {"agentd.py": "open('ran', 'w')"})
    piped = shell.spawn([sys.executable, name, "run", "--local", "--exec", "true"])
    assert b"piped into Python" in finish(piped, 12, (HERE / "microvm.py").read_bytes()).stderr
    assert not (shell.folder / "ran").exists()


def test_the_source_runs_where_python_gives_it_no_file_name(shell):
    process = shell.spawn([sys.executable, "-c", "exec(open(0, 'rb').read())", "--version"])
    assert microvm.__version__.encode() in finish(process, 0, (HERE / "microvm.py").read_bytes()).stdout


# ── Exec ────────────────────────────────────────────────────────────────────────────────────────


@on_both_daemons
@by_both_doors
def test_a_script_runs_as_under_sh(door):
    script = "cat <<'E'\n$HOME `x` \\\nE\necho \"it's\" >&2; exit 7 # comment"
    has(door.exec(script, status=13), stdout="$HOME `x` \\\n", stderr="it's\n", exitCode=7, phase="acked")
    has(door.exec(""), stdout="", exitCode=0, timedOut=False, truncated=False)
    has(door.exec("kill -9 $$", status=13), exitCode=None, signal=9)


@on_both_daemons
def test_output_keeps_its_exact_bytes(vm):
    (vm.workspace / "noise").write_bytes(data := NOISE[:500_000])
    script = rf"cat {vm.workspace}/noise; printf '\377\0a' >&2"
    done, result = vm.cli("exec", script), vm.session.run_sync(script, shell=True)
    assert (done.stdout, done.stderr) == (result.stdout_bytes, result.stderr_bytes) == (data, b"\xff\0a")


def test_output_past_eight_megabytes_arrives_whole_by_every_route(vm):
    script, expected = "seq 1400000", "".join(f"{n}\n" for n in range(1, 1_400_001)).encode()
    (handle := vm.session.run(script, shell=True)).wait()
    outputs = [vm.cli("exec", script).stdout, handle.poll().stdout_bytes, vm.cli("ack", handle.exec_id).stdout]
    assert [output == expected for output in outputs] == [True] * 3


@on_both_daemons
def test_a_character_split_across_chunks_is_streamed_whole(vm):
    process = vm.cli.start("exec", r"printf '\342\202'; read x; printf '\254'", "--stdin", "--stream", "--json")
    first = read_until(process.stdout, b".*\n")[0]
    *events, end, envelope = map(json.loads, (first + finish(process, 0, b"\n").stdout).splitlines())
    assert ["".join(event["text"] for event in events), any(event["lossy"] for event in events)] == ["€", False]
    has(end, event="exit", exitCode=0)
    has(envelope, type="microvm.exec.stream")
    has(envelope["data"], bytes=3, nextOffset=3, gaps=0)
    assert set(DESCRIBED["exec"]["alternateResponse"]["responseKeys"]) <= set(envelope["data"])


@on_both_daemons
def test_output_arrives_while_the_command_still_runs(vm):
    process = vm.cli.start("exec", "echo early; cat", "--stdin")
    read_until(process.stdout, b"early\n")
    assert finish(process, 0, b"late").stdout == b"late"


@by_both_doors
def test_a_background_child_neither_holds_the_result_nor_dies_with_it(vm, door):
    result = door.exec("while echo tick; do echo >>ticks; sleep .02; done & echo hi", cwd=str(vm.workspace))
    has(result, exitCode=0, writersMayBeAlive=True)
    assert "hi\n" in result["stdout"]
    ticks = eventually((vm.workspace / "ticks").read_bytes, "it ticks")
    eventually(lambda: len((vm.workspace / "ticks").read_bytes()) > len(ticks) + 3, "the loop lives on")


@by_both_doors
def test_a_deadline_ends_the_whole_group_and_keeps_both_streams(door):
    script = f"trap '' TERM; printf a; printf b >&2; {(sleep := unique_sleep())} | cat"
    has(door.exec(script, status=13, timeout_sec=0.5), timedOut=True, stdout="a", stderr="b")
    wait_for_no_process(sleep)
    has(door.exec("echo next"), stdout="next\n")


def test_a_command_that_exits_zero_at_its_deadline_is_not_a_success(vm):
    result = vm.session.run_to_completion("trap 'exit 0' TERM; sleep 30 & wait", shell=True, timeout_sec=0.2)
    assert (result.timed_out, result.ok, result.posix_exit_code) == (True, False, 124)


@on_both_daemons
def test_a_spawn_failure_says_which_thing_was_wrong(vm):
    plain = str(plant(vm.workspace, {"plain": "true"}) / "plain")
    for command, cwd, named in (
        ["no-such-program", None, "no-such-program"],
        [plain, None, plain],
        ["true", "/no/cwd", "/no/cwd"],
    ):
        error = raised(microvm.ProtocolError, vm.session.run_sync, [command], cwd=cwd)
        assert (named in str(error), error.retryable, error.attempt_count) == (True, False, 1)
    assert "/no/cwd" in vm.cli.refusal("ERR_PROTOCOL", "exec", "true", "--cwd", "/no/cwd")["error"]


def test_a_script_of_300_kilobytes_runs(vm, main):
    script = f"x={'a' * 300_000}; echo ${{#x}}"
    assert vm.sh(script) == main("exec", script, "--name", "box")[1] == "300000\n"


def test_output_past_the_cap_keeps_its_end_and_says_so(start_daemon, shell):
    vm, script = DirectVm(start_daemon(max_spool_bytes=2 * MIB), shell), "head -c 9000000 /dev/zero; echo FATAL"
    for exec_id in ("sdk", "cli"):
        vm.session.run(script, shell=True, exec_id=exec_id)
    eventually(lambda: not vm.session.health().busy, "both end with no reader")
    result, done = vm.session.exec("sdk").wait(), vm.cli("exec", "--stream", "--exec-id", "cli", status=9)
    assert (result.stdout[-6:], result.truncated, "cut" in result.notes[0]) == ("FATAL\n", True, True)
    assert (done.stdout[-6:], b"cut" in done.stderr) == (b"FATAL\n", True)
    with pytest.raises(microvm.ProtocolError, match="lost"):
        list(vm.session.exec("sdk").stream(error_on_gap=True))


def test_a_command_gets_the_images_environment_unless_it_asks_for_none(vm):
    seen = dict(row.split("=", 1) for row in vm.cli("exec", "env", "--env", "A=b=c").stdout.decode().splitlines())
    has(seen, FROM_IMAGE="yes", A="b=c")
    assert {"PATH", "HOME"} <= seen.keys()
    assert not [key for key, value in seen.items() if key.startswith("AGENTD_") or vm.daemon.token in value]
    assert vm.cli("exec", 'echo "$FROM_IMAGE$HOME"', "--clean-env").stdout == b"\n"
    assert vm.cli("exec", 'echo "$0"', "--shell", "/bin/sh").stdout == b"/bin/sh\n"


@needs_root
def test_a_demoted_user_has_its_own_home_and_groups_in_every_mode(vm):
    script = 'echo "is $(id -u) $(id -G) $HOME $FROM_IMAGE."'
    expected = f"is {NOBODY} {NOBODY} {os.path.expanduser('~nobody')} yes."
    assert vm.session.run_sync(["sh", "-c", script], user="nobody").stdout.strip() == expected
    assert vm.cli("exec", script, "--user", NOBODY).stdout.decode().strip() == expected
    assert expected.encode() in vm.cli("shell", "--user", "nobody", input=f"{script}; exit\n".encode()).stdout
    assert vm.cli("exec", "id -g", "--user", "nobody", "--group", "7").stdout == b"7\n"


@on_both_daemons
def test_stdin_is_closed_unless_asked_for_and_then_arrives_whole(vm):
    assert vm.cli.start("exec", "cat").wait(PATIENCE) == 0
    assert vm.cli("exec", "sha256sum", "--stdin", input=NOISE).stdout[:64].decode() == hashlib.sha256(NOISE).hexdigest()
    assert vm.cli("exec", "head -c 3", "--stdin", input=NOISE).stdout == NOISE[:3]


@on_both_daemons
def test_a_detached_command_is_fed_polled_and_acked(vm):
    exec_id = vm.cli("exec", "cat; exit 4", "--detach", "--stdin").stdout.decode().strip()
    has(vm.cli.data("exec", "--poll", exec_id), phase="running", exitCode=None)
    assert vm.cli.refusal("ERR_PROTOCOL", "ack", exec_id)["data"]["kind"] == "Conflict"
    has(vm.cli.data("stdin", exec_id, "--data", "one "), written=4, eof=False)
    has(vm.cli.data("stdin", exec_id, "--data", "-", "--eof", input=b"two"), written=3, eof=True)
    vm.session.exec(exec_id).wait()
    assert vm.cli("exec", "--poll", exec_id, status=13).stdout == b"one two"
    has(vm.cli.data("ack", exec_id, status=13), phase="acked", stdout="one two", exitCode=4)
    has(as_data(vm.session.exec(exec_id).poll()), phase="acked", stdout="")
    raised(microvm.ProtocolError, vm.session.exec(exec_id).ack)


@on_both_daemons
def test_repeating_an_exec_id_runs_the_command_once(vm):
    words = ["exec", "echo x >>log; echo out", "--cwd", vm.workspace, "--exec-id", f"once/{os.urandom(4).hex()} é"]
    assert [vm.cli(*words).stdout, vm.cli(*words).stdout] == [b"out\n", b"out\n"]
    assert tree(vm.workspace) == {"log": "x\n"}


def test_ps_lists_a_command_and_kill_ends_it(vm):
    exec_id = vm.cli.data("exec", sleep := unique_sleep(), "--detach")["execId"]
    pid = wait_for_process(sleep)
    assert [pid in row["pids"] for row in vm.cli.data("ps")["procs"] if row["execId"] == exec_id] == [True]
    assert vm.cli.data("kill", exec_id)["killed"] is True
    assert vm.session.exec(exec_id).wait().signal == signal.SIGTERM
    wait_for_no_process(sleep)
    assert vm.session.kill(exec_id) is False


def test_reap_ends_what_the_command_left_running(vm):
    sleep = unique_sleep()
    assert vm.cli("exec", f"{sleep} & echo done", "--reap").stdout == b"done\n"
    wait_for_no_process(sleep)


@pytest.mark.parametrize("kill", [False, True])
def test_a_wait_that_runs_out_keeps_the_output_and_stops_the_command_only_if_asked(vm, kill):
    handle = vm.session.run(script := f"echo partial; {unique_sleep()}", shell=True)
    next(handle.stream())
    words = ["exec", script, "--exec-id", handle.exec_id, "--timeout", "0.5"]
    if kill:
        words.append("--kill-on-timeout")
    has(vm.cli.refusal("ERR_TIMEOUT", *words)["data"], execId=handle.exec_id, stdout="partial\n")
    assert handle.wait().signal if kill else raised(microvm.TimeoutError, handle.wait, 0.05)


@pytest.mark.parametrize("is_named", [True, False])
def test_the_commands_that_exec_suggests_work_as_they_are_printed(vm, shell, is_named):
    def suggested(done):
        return [shlex.split(line) for line in re.findall("`microvm (.*?)`", done.stderr.decode())]

    elsewhere = shell.having(MICROVM_STATE_DIR=str(shell.folder / "other"), MICROVM_AGENT_TOKEN=vm.daemon.token)
    which = ["--name", "box"] if is_named else ["--endpoint", vm.daemon.url]
    cli = elsewhere.having(*which, "--state-dir", shell.state)
    [poll] = suggested(cli("exec", unique_sleep(), "--detach"))
    has(elsewhere.data(*poll), phase="running")
    handle = vm.session.run(script := unique_sleep(), shell=True)
    poll, kill = suggested(cli("exec", script, "--exec-id", handle.exec_id, "--timeout", 0.2, status=10))
    has(elsewhere.data(*poll), phase="running", execId=handle.exec_id)
    has(elsewhere.data(*kill), killed=True)


def test_ctrl_c_stops_the_command(vm):
    process = vm.cli.start("exec", sleep := unique_sleep(), "--json")
    wait_for_process(sleep)
    process.send_signal(signal.SIGINT)
    has(json.loads(finish(process, 11).stdout), code="ERR_INTERRUPTED")
    wait_for_no_process(sleep)


def test_after_a_hangup_the_command_runs_on_and_can_be_rejoined_at_an_offset(vm):
    process = vm.cli.start("exec", "echo one; until [ -e go ]; do sleep .02; done; echo two", "--cwd", vm.workspace)
    read_until(process.stdout, b"one\n")
    process.terminate()
    exec_id = re.search(r"--exec-id ([\w-]+) --name box`", finish(process, 11).stderr.decode())[1]
    plant(vm.workspace, {"go": ""})
    assert vm.cli("exec", "--stream", "--exec-id", exec_id, "--from-offset", 4).stdout == b"two\n"


@on_both_daemons
def test_spawn_and_run_to_completion_hand_over_output_as_it_comes(vm):
    process, chunks = vm.session.spawn("echo out; echo err >&2; exit 2", shell=True), []
    assert (b"".join(process.stderr), b"".join(process.stdout), process.wait().exit_code) == (b"err\n", b"out\n", 2)
    result = vm.session.run_to_completion(["seq", "20000"], on_output=chunks.append)
    assert b"".join(chunk.data for chunk in chunks) == result.stdout_bytes
    assert result.stdout.endswith("\n20000\n")


@on_both_daemons
def test_many_threads_share_one_session(vm):
    def turn(number):
        vm.session.upload_file(path := f"{vm.workspace}/{number}", data := NOISE[number : number + 5000])
        result = vm.session.run_sync(f"cat {path}; exit {number}", shell=True)
        return result.exit_code, result.stdout_bytes == vm.session.download_file(path) == data

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(turn, range(64))) == [(number, True) for number in range(64)]


def test_a_finished_command_is_acked_even_if_the_client_exits_at_once(vm):
    handle = vm.session.exec(vm.cli.data("exec", "echo hi")["execId"])
    eventually(lambda: handle.poll().phase == "acked", "the ack arrives")


# ── Results ─────────────────────────────────────────────────────────────────────────────────────

SPLIT_CHARACTERS = r"printf '\342\202'; printf '\360\237' >&2; read x; printf '\254\342'; printf '\230\200' >&2"


def numbers_up_to(last):
    return "".join(f"{number}\n" for number in range(1, last + 1)).encode()


def wait_for_phase(handle, phase):
    eventually(lambda: handle.poll().phase == phase, f"the command is {phase}")


def finished_unread(vm, script):
    """A command that has ended with nobody reading it."""
    handle = vm.session.run(script, shell=True, cwd=str(vm.workspace))
    eventually(lambda: vm.daemon.call(f"GET /v1/exec/{handle.exec_id}").json()["phase"] == "exited", "it ends")
    return handle


def relay_url(serve, daemon, on_request):
    """A way to the daemon on which all that the client sends goes through a function."""

    def carry(near):
        with dial(daemon.port) as far:
            while data := (source := select.select([near, far], [], [])[0][0]).recv(MIB):
                if source is near:
                    far.sendall(on_request(data))
                else:
                    near.sendall(data)

    return f"http://127.0.0.1:{serve(carry)}"


def texts_of(chunks):
    return ["".join(chunk.text() for chunk in chunks if chunk.stream == name) for name in ("stdout", "stderr")]


# Timeouts


def test_a_slow_callback_counts_against_no_timeout(vm):
    def dawdle(event):
        if event.kind == "output" and event.offset == 0:
            time.sleep(1.2)
            handle.close_stdin()

    handle = vm.session.run("echo one; cat; echo two", shell=True, stdin=True)
    has(as_data(handle.follow_or_kill(dawdle, timeout=1, grace=1)), stdout="one\ntwo\n", timedOut=False, exitCode=0)


@on_both_daemons
def test_a_finished_command_is_not_timed_out_while_its_output_arrives(vm):
    assert finished_unread(vm, "seq 100000").wait(0).stdout_bytes == numbers_up_to(100_000)
    exec_id = finished_unread(vm, "seq 100000").exec_id
    assert vm.session.spawn(["unused"], exec_id=exec_id).wait(0).stdout_bytes == numbers_up_to(100_000)


def test_a_command_that_prints_without_end_is_timed_out(vm):
    words = ["exec", "yes", "--timeout", "0.2", "--kill-on-timeout"]
    finish(vm.cli.start(*words, stdout=subprocess.DEVNULL), 10)


def test_a_cutoff_goes_by_the_clock_however_slow_the_callback(vm):
    handle = vm.session.run("while echo tick; do sleep .01; done", shell=True)
    handle.cut_off_after(0.2)
    raised(microvm.TimeoutError, handle.follow, lambda event: time.sleep(0.05))
    assert handle.is_cut_off


# Lost output


def test_lost_output_is_a_failure_that_names_its_cause(start_daemon, shell):
    vm = DirectVm(start_daemon(max_spool_bytes=MIB), shell)
    exec_id = finished_unread(vm, "head -c 9000000 /dev/zero").exec_id
    has(vm.cli.data("exec", "--poll", exec_id, status=9), exitCode=0, truncated=True)
    for words in (["exec", "--poll", exec_id], ["ack", exec_id], ["exec", "true", "--exec-id", exec_id]):
        done = vm.cli(*words, status=9)
        assert f"dropped {9_000_000 - len(done.stdout)} bytes".encode() in done.stderr


def test_a_command_that_starts_before_its_stream_loses_nothing_on_a_full_disk(start_daemon, shell, serve):
    def delay_streams(request):
        if b"/stream?" in request:
            time.sleep(0.3)
        return request

    daemon, expected = start_daemon(disk_reserve_bytes=2**62), numbers_up_to(300_000)
    url = relay_url(serve, daemon, delay_streams)
    cli = shell.having("--endpoint", url, "--agent-token", daemon.token, MICROVM_WORKSPACE=str(shell.folder))
    with microvm.Session.direct(url, daemon.token) as session:
        assert b"".join(session.spawn(["seq", "300000"]).stdout) == expected
    assert cli("exec", "--stdin", "seq 300000; cat", input=b"end").stdout == expected + b"end"
    assert McpClient(cli).tool("exec", command="seq 300000").endswith("300000\n[exit code 0]")


@pytest.mark.parametrize("vm", ["plain"], indirect=True)
def test_a_gap_is_filled_from_the_polls_text_if_that_is_exact(vm):
    exec_id = finished_unread(vm, "echo é >&2; seq 300000; echo end >&2").exec_id
    done = vm.cli("exec", "true", "--exec-id", exec_id)
    assert (done.stdout == numbers_up_to(300_000), done.stderr.decode()) == (True, "é\nend\n")


@pytest.mark.parametrize("vm", ["plain"], indirect=True)
@pytest.mark.parametrize("words", [["exec", "true", "--exec-id"], ["exec", "--poll"], ["ack"]])
def test_a_gap_is_never_filled_with_altered_bytes(vm, words):
    plant(vm.workspace, {"small": NOISE[:5000], "large": b"start\xff" + NOISE})
    assert vm.cli(*words, finished_unread(vm, "cat small").exec_id).stdout == NOISE[:5000]
    done = vm.cli(*words, finished_unread(vm, "cat large").exec_id, status=9)
    assert done.stdout == b"start" + NOISE[-MIB:]
    assert f"dropped {1 + len(NOISE) - MIB} bytes".encode() in done.stderr


@pytest.mark.parametrize("vm", ["plain"], indirect=True)
def test_output_past_the_polls_cap_is_filled_without_a_repeat(vm):
    whole = finished_unread(vm, "echo warning >&2; seq 1250000").wait()
    assert (whole.stdout_bytes == numbers_up_to(1_250_000), whole.stderr, whole.truncated) == (True, "warning\n", False)
    cut, expected = finished_unread(vm, "seq 1500000").wait(), numbers_up_to(1_500_000)
    assert (cut.stdout_bytes == expected[: 8 * MIB] + expected[-MIB:], cut.truncated) == (True, True)


@on_both_daemons
def test_mcp_counts_what_it_cut_and_splits_no_character(vm):
    plant(vm.workspace, {"euros": "€" * 4_000_000, "line": "x" + "€" * 10_000})
    tool = McpClient(vm.cli).tool
    head, cut, tail = re.match(r"(€+)\n\[\.\.\. (\d+) bytes cut.*\n(€+)\n", tool("exec", command="cat euros")).groups()
    assert len((head + tail).encode()) + int(cut) == 12_000_000
    assert "\ufffd" not in tool("read_file", path="line")


@needs_namespaces
def test_run_fails_when_its_envelope_holds_a_cut_output(shell):
    script = "import microvm, sys; microvm.MAX_RESULT_BYTES = 1000; sys.exit(microvm.main())"
    words = ["run", "--local", "--json", "--exec", "seq 300000"]
    done = finish(shell.spawn([sys.executable, "-c", script, *words]), 9)
    has(json.loads(done.stdout)["data"], execExitCode=0, truncated=True)
    assert b"a result holds at most" in done.stderr


# Split characters


@on_both_daemons
def test_split_characters_come_whole_on_each_stream_and_across_a_resumption(vm):
    handle = vm.session.run(SPLIT_CHARACTERS, shell=True, stdin=True)
    chunks = list(itertools.islice(handle.stream(), 2))
    handle.close_stdin()
    chunks += [event for event in handle.stream(offset=chunks[-1].end) if event.kind == "output"]
    assert texts_of(chunks) == ["€\ufffd", "😀"]


def test_any_cutting_of_any_bytes_decodes_as_the_whole_does(hostile):
    chance = random.Random(12)
    pieces = [b"a", "é".encode(), "€".encode(), "😀".encode(), b"\xe2", b"\x82", b"\xf0\x9f", b"\xff", b"\xed\xa0"]
    data = b"".join(chance.choices(pieces, k=3000))
    cuts = [0, *sorted(chance.sample(range(1, len(data)), 3000)), len(data)]
    frames = [raw_frame(1, data[start:end]) for start, end in zip(cuts, cuts[1:])]
    frames.append(raw_frame(4, {"offset": len(data), "exit_code": 0}))
    session = hostile.session(lambda line: [http_head(content_type=microvm.FRAMES_TYPE), b"".join(frames)])
    chunks = []
    session.run_to_completion(["true"], on_output=chunks.append)
    assert texts_of(chunks) == [data.decode(errors="replace"), ""]


# Releasing a command


@pytest.mark.parametrize(("vm", "last"), [("ours", 300_000), ("plain", 50_000)], indirect=["vm"])
def test_a_spawned_commands_output_is_read_before_during_and_after_its_release(vm, last):
    process = vm.session.spawn(f"seq {last} >&2; seq {last}; cat", shell=True, stdin=True)
    handle, expected = vm.session.exec(process.exec_id), numbers_up_to(last)
    first = next(process.stdout)
    raised(microvm.TimeoutError, process.wait, 0.01)
    with ThreadPoolExecutor(1) as pool:
        errors = pool.submit(b"".join, process.stderr)
        handle.close_stdin()
        result = process.wait()
    wait_for_phase(handle, "acked")
    outputs = [first + b"".join(process.stdout), errors.result(), result.stdout_bytes, process.wait().stderr_bytes]
    assert [output == expected for output in outputs] == [True] * 4


def test_a_half_read_iterator_does_not_stall_the_other_past_the_spools_cap(start_daemon, shell):
    vm = DirectVm(start_daemon(max_spool_bytes=MIB), shell)
    process = vm.session.spawn("echo one; cat; head -c 80000000 /dev/zero >&2", shell=True, stdin=True)
    assert next(process.stdout) == b"one\n"
    vm.session.exec(process.exec_id).close_stdin()
    assert sum(map(len, process.stderr)) == 80_000_000


def test_a_spawned_commands_gap_raises_or_is_listed_as_asked(start_daemon, shell):
    vm = DirectVm(start_daemon(max_spool_bytes=MIB), shell)
    exec_id = finished_unread(vm, "head -c 9000000 /dev/zero").exec_id
    strict = vm.session.spawn(["unused"], exec_id=exec_id)
    assert raised(microvm.ProtocolError, list, strict.stdout).wire_kind == "OutputGap"
    lenient = vm.session.spawn(["unused"], exec_id=exec_id, gap_policy="event")
    assert sum(map(len, lenient.stdout)) + sum(gap.size for gap in lenient.gaps) == 9_000_000
    assert lenient.wait().truncated


@on_both_daemons
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt, microvm.TimeoutError])
def test_a_callback_that_raises_stops_and_releases_its_command(vm, kind):
    def fail(chunk):
        raise kind("from the callback")

    sleep, exec_id = unique_sleep(), os.urandom(8).hex()
    run = vm.session.run_to_completion
    error = raised(kind, run, f"echo started; exec {sleep}", shell=True, exec_id=exec_id, on_output=fail)
    assert str(error) == "from the callback"
    wait_for_phase(vm.session.exec(exec_id), "acked")
    wait_for_no_process(sleep)


def test_ctrl_c_in_run_sync_stops_a_command_whose_id_nobody_has(vm):
    sleep = unique_sleep()
    script = "import microvm, sys; microvm.Session.direct(*sys.argv[1:3]).run_sync(sys.argv[3].split())"
    process = vm.cli.spawn([sys.executable, "-c", script, vm.daemon.url, vm.daemon.token, sleep])
    wait_for_process(sleep)
    process.send_signal(signal.SIGINT)
    wait_for_no_process(sleep)


def test_mcp_stops_and_releases_a_command_whose_stream_it_cannot_read(vm, serve):
    cutting = FaultyLink(serve, vm.daemon, b"marker")
    url = relay_url(serve, cutting, lambda request: re.sub(rb"(/stream\S*offset=)0", rb"\1x", request))
    with microvm.Session.direct(url, vm.daemon.token) as session:
        session.health()  # so that the record has its features
        microvm.NameRegistry().put(session.name_record("refusing"))
    vm.cli.flags = ["--name", "refusing"]
    tool, sleep = McpClient(vm.cli).tool, unique_sleep()
    tool("list_files")  # the first call runs a command of its own
    earlier = {group.exec_id for group in vm.session.procs()}
    assert "offset" in tool("exec", fails=True, command=f"echo marker; {sleep}")
    [exec_id] = {group.exec_id for group in vm.session.procs()} - earlier
    wait_for_phase(vm.session.exec(exec_id), "acked")
    wait_for_no_process(sleep)


def test_a_stdout_that_cannot_be_written_stops_the_command(vm):
    sleep = unique_sleep()
    with open("/dev/full", "wb") as full:
        finish(vm.cli.start("exec", f"echo one; {sleep}", stdout=full), 16)
    wait_for_no_process(sleep)


def test_a_bad_option_starts_nothing(vm):
    before = len(vm.session.procs())
    raised(microvm.InvalidArgError, vm.session.run_to_completion, ["true"], on_output="print")
    for options in ({"gap_policy": "ignore"}, {"offset": -1}, {"max_reconnects": -1}, {"idle_timeout": 0}):
        raised(microvm.InvalidArgError, vm.session.spawn, ["true"], **options)
    raised(microvm.InvalidArgError, vm.session.exec("any").stream, max_reconnects=-1)
    assert len(vm.session.procs()) <= before


# ── Input and limits ────────────────────────────────────────────────────────────────────────────

by_both_calls = pytest.mark.parametrize("call", ["run_sync", "run_to_completion"])


@on_both_daemons
@by_both_calls
def test_input_of_any_size_reaches_a_command_that_prints_as_it_reads(vm, call):
    run = getattr(vm.session, call)
    for data in (b"", b"\0\xff", NOISE[:200_000], NOISE[:900_000]):
        assert run(["cat"], input=data, timeout_sec=PATIENCE).stdout_bytes == data
    assert run(["cat"], input="é€\n").stdout == "é€\n"


@on_both_daemons
@pytest.mark.parametrize("size", [1, 200_000, len(NOISE)])
def test_a_command_need_not_read_its_input(vm, size):
    has(as_data(vm.session.run_sync("echo no; exit 3", shell=True, input=NOISE[:size])), stdout="no\n", exitCode=3)
    assert vm.session.run_sync(["head", "-c", "1"], input=NOISE[:size]).stdout_bytes == NOISE[:1]


def test_a_small_input_goes_with_the_start(vm, serve):
    sent = []
    url = relay_url(serve, vm.daemon, lambda data: sent.append(data) or data)
    with microvm.Session.direct(url, vm.daemon.token) as session:
        assert session.run_sync(["cat"], input="hello").stdout == "hello"
    assert re.findall(rb"POST (/[\w/]+)", b"".join(sent)) == [b"/v1/run"]


@pytest.mark.parametrize("size", [200_000, len(NOISE)])
def test_a_call_that_is_repeated_by_its_id_gives_the_input_once(vm, size):
    options = {"shell": True, "cwd": vm.workspace, "input": NOISE[:size], "exec_id": f"once-{size}"}
    script = "until [ -e go ]; do sleep .02; done; cat"
    raised(microvm.TimeoutError, vm.session.run_sync, script, timeout=0.1, **options)
    (vm.workspace / "go").touch()
    assert vm.session.run_sync(script, **options).stdout_bytes == NOISE[:size]


def test_a_command_is_stopped_if_its_input_cannot_be_delivered(vm, serve):
    url = relay_url(serve, vm.daemon, lambda data: data.replace(b"&offset=1048576", b"&offset=9048576"))
    with microvm.Session.direct(url, vm.daemon.token) as session:
        script = "cat >/dev/null; touch went-on"
        raised(microvm.ProtocolError, session.run_sync, script, shell=True, cwd=vm.workspace, input=NOISE)
    assert tree(vm.workspace) == {}


@pytest.mark.parametrize("options", [{"input": 1}, {"input": "\ud800"}, {"max_output": -1}, {"max_output": "1"}])
def test_a_bad_input_or_limit_is_refused_by_name(vm, options):
    assert next(iter(options)) in str(raised(microvm.InvalidArgError, vm.session.run_sync, ["true"], **options))


@on_both_daemons
@by_both_calls
def test_max_output_keeps_the_start_and_the_end_of_each_stream(vm, call):
    result = getattr(vm.session, call)("seq 300000; seq 2000 >&2", shell=True, max_output=1000)
    for kept, whole in [(result.stdout_bytes, numbers_up_to(300_000)), (result.stderr_bytes, numbers_up_to(2000))]:
        assert kept == whole[:500] + whole[-500:]
    assert (result.ok, result.truncated, "max_output" in result.notes[0]) == (True, True, True)


@on_both_daemons
def test_max_output_cuts_only_what_passes_it_and_splits_no_character(vm):
    text = "a€😀é😀€z"
    for limit in range(len(text.encode()) + 2):
        result = vm.session.run_sync(["printf", text], max_output=limit)
        start = text.encode()[: limit - limit // 2].decode(errors="ignore")
        end = text.encode()[::-1][: limit // 2][::-1].decode(errors="ignore")
        is_cut = limit < len(text.encode())
        assert (result.stdout, result.truncated) == (start + end if is_cut else text, is_cut), limit


def test_the_middle_stays_in_the_vm_unless_a_callback_wants_it(vm):
    chunks = []
    result = vm.session.run_to_completion(["seq", "30000"], max_output=10, on_output=chunks.append)
    assert (result.stdout, b"".join(chunk.data for chunk in chunks)) == ("1\n2\n30000\n", numbers_up_to(30_000))

    handle = vm.session.exec(vm.session.run_sync(["seq", "30000"], max_output=10).exec_id)
    end = list(handle.stream())[-1]
    assert (end.offset, end.skipped) == (12, len(numbers_up_to(30_000)) - 12)
    assert handle.wait().truncated


# ── Failures to start ───────────────────────────────────────────────────────────────────────────


@on_both_daemons
@pytest.mark.parametrize(
    ("argv", "options", "reason", "number"),
    [
        (["no-such-program"], {}, "program_not_found", errno.ENOENT),
        (["no-such-program"], {"env": {"PATH": "text:/bin"}}, "program_not_found", errno.ENOENT),
        (["./no-interpreter"], {}, "program_not_found", errno.ENOENT),
        (["./text"], {}, "not_executable", errno.EACCES),
        (["text"], {"env": {"PATH": "."}}, "not_executable", errno.EACCES),
        (["/"], {}, "not_executable", errno.EACCES),
        (["./no-format"], {}, "not_executable", errno.ENOEXEC),
        (["true", "x" * 200_000], {}, "arguments_too_long", errno.E2BIG),
        (["true"], {"cwd": "/no/such/folder"}, "cwd_not_found", errno.ENOENT),
        (["true"], {"cwd": "/dev/null"}, "cwd_not_found", errno.ENOTDIR),
        (["true"], {"user": "no-such-user"}, "unknown_user", None),
        (["true"], {"group": "no-such-group"}, "unknown_group", None),
        (["true"], {"shell": "no-such-shell"}, "unknown_shell", None),
    ],
)
def test_each_failure_to_start_has_its_reason_and_errno(vm, argv, options, reason, number):
    plant(vm.workspace, {"text": "", "no-interpreter": "#!/no/such/interpreter\n", "no-format": "words\n"})
    for name in ("no-interpreter", "no-format"):
        (vm.workspace / name).chmod(0o755)
    error = raised(microvm.ProtocolError, vm.session.run_sync, argv, **{"cwd": vm.workspace, **options})
    assert (error.reason, error.errno) == (reason, number)


def test_a_closed_folder_in_path_does_not_make_a_missing_program_a_forbidden_one(vm):
    (vm.workspace / "closed").mkdir(0)
    options = {"env": {"PATH": f"{vm.workspace}/closed:/bin"}, "user": os.geteuid() or NOBODY}
    assert raised(microvm.ProtocolError, vm.session.run, ["no-such-program"], **options).reason == "program_not_found"


@pytest.mark.skipif(not os.geteuid(), reason="root may enter any folder")
def test_a_working_directory_that_may_not_be_entered_is_a_denied_permission(vm):
    (vm.workspace / "closed").mkdir(0)
    for cwd in ("closed", "closed/inner"):
        error = raised(microvm.ProtocolError, vm.session.run, ["true"], cwd=vm.workspace / cwd)
        assert (error.reason, error.errno) == ("permission_denied", errno.EACCES)


@needs_root
def test_a_working_directory_is_entered_with_the_permissions_of_the_commands_user(vm, tmp_path):
    closed = plant(tmp_path / "closed", {"inner/file": "secret"})
    closed.chmod(0o700)
    for cwd in (str(closed), f"{closed}/inner"):
        for call, words in (vm.session.run, [["true"]]), (vm.session.shell, []):
            error = raised(microvm.ProtocolError, call, *words, cwd=cwd, user="nobody")
            assert (error.reason, error.errno) == ("permission_denied", errno.EACCES)
    assert raised(microvm.ProtocolError, vm.session.is_dir, f"{closed}/inner", user="nobody").errno == errno.EACCES
    assert raised(microvm.ProtocolError, vm.session.run, ["true"], cwd="/no", user="nobody").reason == "cwd_not_found"
    assert raised(microvm.ProtocolError, vm.session.run, ["no"], cwd="/", user="nobody").reason == "program_not_found"
    assert vm.session.run_sync(["pwd"], cwd="/usr", user="nobody").stdout == "/usr\n"


@needs_root
@on_both_daemons
def test_a_command_takes_a_user_with_a_group_as_a_file_call_does(vm):
    assert vm.session.run_sync("id -u; id -g", shell=True, user="4242:4343").stdout.split() == ["4242", "4343"]


def test_an_unknown_user_has_that_reason_even_when_their_home_is_looked_up_first(vm):
    error = raised(microvm.InvalidArgError, vm.session.run, ["true"], cwd="~", user="no-such-user")
    assert error.reason == "unknown_user"


# ── Ways to wait ────────────────────────────────────────────────────────────────────────────────


def without_deadline(request):
    """For `relay_url`: a daemon that ignores `timeout_sec`."""
    return request.replace(b'"timeout_sec"', b'"timeout_xxx"')


@on_both_daemons
def test_a_stream_leaves_a_named_command_to_be_polled_and_acked(vm):
    assert vm.cli("exec", "--stream", "--exec-id", "streamed", "echo hi").stdout == b"hi\n"
    has(vm.cli.data("exec", "--poll", "streamed"), phase="exited", stdout="hi\n")
    has(vm.cli.data("ack", "streamed"), phase="acked", stdout="hi\n", posixExitCode=0, notes=[], synthesized=False)


def test_a_stream_acks_a_command_that_nobody_named(vm):
    last = json.loads(vm.cli("exec", "--stream", "--json", "echo hi").stdout.splitlines()[-1])
    wait_for_phase(vm.session.exec(last["data"]["execId"]), "acked")


def test_exec_gives_the_status_that_a_shell_would(vm):
    has(vm.cli.data("exec", "kill -9 $$", status=13), posixExitCode=137, notes=[])
    late = vm.cli.data("exec", "sleep 300", "--timeout-sec", 0.1, status=13)
    assert (late["posixExitCode"], "deadline" in late["notes"][0]) == (124, True)


def test_exec_complete_stops_a_command_that_the_daemon_does_not(vm, shell, serve):
    direct = shell.having("--endpoint", relay_url(serve, vm.daemon, without_deadline), "--agent-token", vm.daemon.token)
    words = ["exec", "echo so far; sleep 300", "--complete", "--timeout-sec", 0.5, "--client-grace", 1]
    has(direct.data(*words, status=13), stdout="so far\n", timedOut=True, posixExitCode=124, synthesized=False)


def test_a_kill_that_fails_still_gives_a_result(vm, serve):
    url = relay_url(serve, vm.daemon, lambda request: without_deadline(request).replace(b"/kill ", b"/none "))
    with microvm.Session.direct(url, vm.daemon.token) as session:
        result = session.run_to_completion(["sleep", "300"], timeout_sec=0.1, client_grace_sec=0)
    assert (result.synthesized, result.posix_exit_code, result.phase) == (True, 124, "running")
    assert "may still run" in result.notes[0]


@pytest.mark.parametrize(
    "flags",
    [
        "--complete --detach",
        "--complete --timeout 5",
        "--complete --client-grace 1",
        "--timeout-sec 1 --client-grace 1",
        "--inherit-image-env --clean-env",
    ],
)
def test_exec_refuses_a_flag_that_would_have_no_effect(vm, flags):
    vm.cli.refusal("ERR_INVALID_ARG", "exec", "true", *flags.split())


def test_exec_takes_a_flag_for_the_images_variables(vm):
    assert vm.cli("exec", "echo $FROM_IMAGE", "--inherit-image-env").stdout == b"yes\n"


def test_a_stream_that_may_not_reconnect_ends_at_a_cut_with_no_exit(vm, serve):
    exec_id = vm.session.run("echo marker; sleep 300", shell=True).exec_id
    with microvm.Session.direct(FaultyLink(serve, vm.daemon, b"marker").url, vm.daemon.token) as session:
        assert list(session.exec(exec_id).stream(reconnect=False)) == []
    unreachable = microvm.Session.direct(f"http://127.0.0.1:{closed_port()}", "token")
    raised(microvm.RetryableError, list, unreachable.exec(exec_id).stream(reconnect=False))


@on_both_daemons
def test_a_new_session_starts_and_streams_without_asking_for_features(vm, serve):
    sent = []
    url = relay_url(serve, vm.daemon, lambda data: sent.append(data) or data)
    exec_id = microvm.Session.direct(url, vm.daemon.token).run(["echo", "hi"]).exec_id
    *chunks, end = microvm.Session.direct(url, vm.daemon.token).exec(exec_id).stream()
    assert (texts_of(chunks), end.exit_code, b"/v1/health" in b"".join(sent)) == (["hi\n", ""], 0, False)


def test_a_gap_is_an_error_of_two_classes_and_names_the_stream_that_follows(vm):
    exec_id = vm.session.run_sync("head -c 3000000 /dev/zero >&2", shell=True).exec_id
    wait_for_phase(vm.session.exec(exec_id), "acked")
    error = raised(microvm.PlatformError, list, vm.session.exec(exec_id).stream(error_on_gap=True))
    assert isinstance(error, microvm.ProtocolError)

    process = vm.session.spawn(["unused"], exec_id=exec_id, gap_policy="event")
    size = sum(map(len, process.stderr))
    assert process.gaps == [microvm.OutputGap(0, 3_000_000 - size, "stderr")]
    assert error.data["nextOffset"] == process.gaps[0].end


# ── Bad links ───────────────────────────────────────────────────────────────────────────────────


@on_both_daemons
@pytest.mark.parametrize("fault", ["silent", "cut"])
def test_a_command_outlives_its_connection_and_runs_once(vm, shell, serve, fault):
    marker = b"done" if vm.daemon.call("GET /v1/health").headers.get("agentd-features") else base64.b64encode(b"done\n")
    faulty, script = (
        FaultyLink(serve, vm.daemon, marker, silent=fault == "silent"),
        f"echo x >>{vm.workspace}/f; echo done",
    )
    if fault == "silent":
        with microvm.Session.direct(faulty.url, vm.daemon.token, request_timeout=0.6) as session:
            assert session.run_sync(script, shell=True).stdout == "done\n"
    else:
        assert shell("exec", script, *faulty.flags).stdout == b"done\n"
    assert (faulty.left, tree(vm.workspace)) == (0, {"f": "x\n"})


def test_a_stdin_write_whose_reply_is_lost_arrives_once(vm, serve):
    faulty = FaultyLink(serve, vm.daemon, b'"written"')
    with microvm.Session.direct(faulty.url, vm.daemon.token) as session:
        (handle := session.run(["cat"], stdin=True)).write_stdin(b"once")
        handle.close_stdin()
        assert (handle.wait().stdout, faulty.left) == ("once", 0)


@on_both_daemons
def test_a_cut_download_is_fetched_again(vm, shell, serve):
    files = tree(plant(vm.workspace, {"first": "a" * 500 + "MIDDLE" + "z" * 494, "second": "2"}))
    in_file, in_tar = FaultyLink(serve, vm.daemon, b"MIDDLE"), FaultyLink(serve, vm.daemon, b"second\0")
    shell("cp", f"vm:{vm.workspace}/first", "copy", *in_file.flags)
    shell("cp", f"vm:{vm.workspace}/.", vm.project, *in_tar.flags)
    assert (in_file.left, in_tar.left) == (0, 0)
    assert ((shell.folder / "copy").read_text(), tree(vm.project)) == (files["first"], files)


def test_a_download_that_is_always_cut_leaves_the_old_file(vm, serve):
    plant(vm.workspace, {"file": "a" * 500 + "MIDDLE"})
    plant(vm.project, {"file": "old"})
    with microvm.Session.direct(FaultyLink(serve, vm.daemon, b"MIDDLE", times=-1).url, vm.daemon.token) as session:
        raised(microvm.RetryableError, session.download_to, f"{vm.workspace}/file", vm.project / "file")
    assert tree(vm.project) == {"file": "old"}


class MeteredLink:
    """A relay to a daemon that counts the bytes on the wire, both ways together."""

    def __init__(self, serve, daemon):
        self.daemon = daemon
        self.sizes = []
        self.port = serve(self.carry)

    def carry(self, near):
        with dial(self.daemon.port) as far:
            other_end = {near: far, far: near}
            while True:
                source = select.select([near, far], [], [])[0][0]
                data = source.recv(MIB)
                if not data:
                    return
                self.sizes.append(len(data))
                other_end[source].sendall(data)

    def take_count(self):
        count = sum(self.sizes)
        self.sizes.clear()
        return count


@pytest.mark.parametrize("distance", ["far", "near"])
def test_only_a_far_daemon_gets_its_bytes_compressed(vm, serve, distance):
    noise = NOISE + NOISE[::-1]
    data = b"text " * MIB + noise
    path = f"{vm.workspace}/big"
    meter = MeteredLink(serve, vm.daemon)
    if distance == "far":
        host = "127.1"  # loopback, in a spelling that the client does not know for it
        needed = len(noise)
    else:
        host = "127.0.0.1"
        needed = len(data)
    with microvm.Session.direct(f"http://{host}:{meter.port}", vm.daemon.token) as session:
        session.upload_file(path, data)
        on_the_wire = {"upload": meter.take_count()}
        copies = [Path(path).read_bytes(), session.download_file(path)]
        on_the_wire["download"] = meter.take_count()
        copies.append(session.run_sync(["cat", path]).stdout_bytes)
        on_the_wire["output"] = meter.take_count()
    assert [copy == data for copy in copies] == [True] * 3
    assert all(needed <= count < needed + MIB for count in on_the_wire.values()), on_the_wire


# ── Copying ─────────────────────────────────────────────────────────────────────────────────────


@on_both_daemons
def test_a_file_goes_up_and_comes_back(vm, tmp_path):
    (source := tmp_path / "tool").write_bytes(NOISE)
    source.chmod(0o755)
    remote = vm.workspace / "new/a b#?%+.txt"
    has(vm.cli.data("cp", source, f"vm:{remote}"), direction="upload", bytes=len(NOISE))
    has(vm.cli.data("cp", f"vm:{remote}", vm.project), direction="download", local=str(vm.project / remote.name))
    assert ((vm.project / remote.name).read_bytes() == NOISE, mode_of(remote)) == (True, 0o755)
    vm.cli("cp", "-", f"vm:{remote}", "--mode", "600", input=b"\xff\0")
    assert (vm.cli("cp", f"vm:{remote}", "-").stdout, mode_of(remote)) == (b"\xff\0", 0o600)


@on_both_daemons
def test_what_is_copied_into_a_folder_keeps_its_name(vm):
    plant(vm.project, {"file": "1"})
    vm.cli("cp", vm.project / "file", f"vm:{vm.workspace}/inner/")
    vm.cli("cp", vm.project, f"vm:{vm.workspace}")
    vm.cli("cp", f"vm:{vm.workspace}/inner", vm.project)
    assert tree(vm.workspace) == {"inner/file": "1", "project/file": "1"}
    assert tree(vm.project) == {"inner/file": "1", "file": "1"}


@pytest.mark.parametrize(
    ("lines", "expected"), [("2:3", "b\nc\n"), ("3:", "c\nd"), (":1", "a\n"), ("2", "b\n"), ("9:", "")]
)
def test_cp_takes_a_range_of_lines(vm, main, lines, expected):
    plant(vm.workspace, {"file": "a\nb\nc\nd"})
    assert main("cp", f"vm:{vm.workspace}/file", "-", "--lines", lines, "--name", "box")[:2] == (0, expected)


@on_both_daemons
@by_both_doors
def test_a_folder_with_odd_names_makes_the_round_trip(vm, door, tmp_path):
    files = {name: name for name in ODD_NAMES} | {
        "deep/er/empty": "",
        "dangling": Path("nowhere"),
        "deep/up": Path("../-rf"),
    }
    plant(vm.project, files)
    (vm.project / "hollow").mkdir()
    (vm.project / "-rf").chmod(0o755)
    os.mkfifo(vm.project / "fifo")
    door.copy_folder(vm.project, vm.workspace, upload=True)
    os.mkfifo(vm.workspace / "fifo")
    os.link(vm.workspace / "é€", vm.workspace / "twin")
    door.copy_folder(back := tmp_path / "back", vm.workspace, upload=False)
    assert tree(back) == tree(vm.workspace) == files | {"twin": "é€"}
    assert ((back / "hollow").is_dir(), (back / "fifo").exists(), mode_of(back / "-rf") & 0o100) == (True, False, 0o100)


@on_both_daemons
def test_a_tar_goes_up_and_comes_back_without_reaching_other_files(vm, tmp_path):
    os.link(plant(vm.workspace, {"shared": "old", "self": "kept"}) / "shared", vm.workspace / "other")
    vm.cli("cp", "--tar", "-", f"vm:{vm.workspace}", input=tar_of(member("shared", b"new"), member("d/x", b"x")))
    with contextlib.suppress(microvm.ProtocolError):
        vm.session.upload_tar(str(vm.workspace), tar_of(link("self", "self", tarfile.LNKTYPE)))
    assert tree(vm.workspace) == {"shared": "new", "other": "old", "self": "kept", "d/x": "x"}
    assert vm.cli.data("cp", "--tar", f"vm:{vm.workspace}/d", "out.tar")["tar"] is True
    assert b"x" in untar((tmp_path / "out.tar").read_bytes()).values()
    vm.cli.refusal("ERR_PROTOCOL", "cp", "--tar", "-", f"vm:{vm.workspace}", input=tar_of(member("../escaped")))
    assert not (tmp_path / "escaped").exists()


@on_both_daemons
def test_a_downloaded_folder_stays_inside_its_target(vm, tmp_path):
    outside = plant(tmp_path / "outside", {"file": "safe"})
    mine = {"through": outside, "file": outside / "file", ".git/config": "mine"}
    theirs = {"through/file": "x", "file": "x", ".git/config": "x", "a/.GIT/hooks/x": "x", ".agent-env": "secret"}
    plant(vm.project, mine)
    plant(vm.workspace, theirs | {"absolute": outside, "climbs": Path("../outside"), "to-git": Path(".git")})
    assert b"not copied" in vm.cli("cp", f"vm:{vm.workspace}/.", vm.project).stderr
    assert (tree(vm.project), tree(outside)) == (mine | {"file": "x"}, {"file": "safe"})


@on_both_daemons
def test_globs_choose_which_files_come_home(vm):
    plant(vm.workspace, {"a.xml": "1", "out/b.xml": "22", "out/c.log": "3", "d.txt": "4", "link.xml": Path("a.xml")})
    files = vm.session.download_dir(str(vm.workspace), vm.project, ["**/*.xml", "{d,e}.tx?"])
    assert sorted((file.path, file.size) for file in files) == [("a.xml", 1), ("d.txt", 1), ("out/b.xml", 2)]
    assert tree(vm.project) == {"a.xml": "1", "out/b.xml": "22", "d.txt": "4"}


@on_both_daemons
def test_an_upload_takes_any_source_and_a_failed_one_leaves_the_old_file(vm):
    def failing():
        yield NOISE
        raise OSError("the disk went away")

    path = str(vm.workspace / "file")
    for source in (b"data", io.BytesIO(b"data"), plant(vm.project, {"f": "data"}) / "f", iter([b"da", b"", b"ta"])):
        vm.session.upload_file(path, source)
        assert vm.session.download_file(path) == b"data"
    raised(microvm.InvalidArgError, vm.session.upload_file, path, "text")
    raised(microvm.SyncError, vm.session.upload_file, path, failing())
    assert Path(path).read_bytes() == b"data"
    assert list(map(vm.session.file_exists, (path, str(vm.workspace), path + "x", path + "/x"))) == [
        True,
        True,
        False,
        False,
    ]


def test_files_are_listed_moved_and_removed(vm):
    session, root = vm.session, plant(vm.workspace, {"a": "123", "b": "", "link": Path("a")})
    session.make_dir(f"{root}/d/e")
    raised(microvm.ProtocolError, session.move, f"{root}/a", f"{root}/b")
    session.move(f"{root}/b", f"{root}/d/b")
    listed = {entry.name: (entry.type, entry.target) for entry in session.list_dir(str(root))}
    assert listed == {"a": ("file", None), "d": ("directory", None), "link": ("symlink", "a")}
    assert session.stat(f"{root}/link", follow_symlinks=True).size == 3
    raised(microvm.ProtocolError, session.remove, f"{root}/d")
    session.remove(f"{root}/d", recursive=True)
    assert sorted(os.listdir(root)) == ["a", "link"]


@pytest.mark.parametrize("vm", ["plain"], indirect=True)
def test_what_upstreams_daemon_cannot_do_is_refused_with_the_remedy(vm):
    for words in (
        ["cp", "/dev/null", f"vm:{vm.workspace}/x", "--owner", "0"],
        ["shell"],
    ):
        assert "agentd.py" in vm.cli.refusal("ERR_PRECONDITION", *words)["suggestions"][0]


@needs_root
def test_an_upload_belongs_to_its_folders_owner_unless_one_is_given(vm):
    os.chown(vm.workspace, 1000, 1000)
    vm.session.upload_file(f"{vm.workspace}/a/b/c.txt", b"1")
    vm.session.sync_dir(plant(vm.project, {"a/d/e.txt": "2"}))
    vm.cli("cp", "-", f"vm:{vm.workspace}/given", "--owner", "7:8")
    assert {path.stat().st_uid for path in vm.workspace.glob("a/**/*")} == {1000}
    assert (vm.workspace / "given").stat()[4:6] == (7, 8)


# ── File users and limits ───────────────────────────────────────────────────────────────────────

# Run as root in a sandbox. `ann` is in the group `crew`. A sandbox with one id cannot give files away, and says so.
PERMISSIONS_SCENE = r"""
echo ann:x:4001:4001::/tmp/ann:/bin/sh >> /etc/passwd; echo crew:x:4100:ann >> /etc/group
mkdir -m 755 /tmp/s /tmp/ann; cd /tmp/s; mkdir -m 700 shut; mkdir -m 711 blind; mkdir -m 777 open; mkdir -m 1777 sticky
put() { echo old > $1; chmod $2 $1; }
put private 600; put crews 660; put writable 666; put acl 600; put shut/f 666; put blind/f 644
put open/readonly 444; put sticky/theirs 666
chgrp 4100 crews; chown 4002 sticky/theirs; chown 4001 /tmp/ann
ln -s private link; ln -s loop loop; ln -s ../writable sticky/link; chown -h 4002 sticky/link
ln -s /proc/1/environ environ; ln -s made open/dangling
python3 -c "import os, struct
rows = (1, 6, -1), (2, 6, 4001), (4, 0, -1), (16, 6, -1), (32, 0, -1)
os.setxattr('acl', 'system.posix_acl_access', b'\2\0\0\0' + b''.join(struct.pack('<HHi', *row) for row in rows))"
true
"""
PERMISSIONS_PATHS = [
    *("private", "crews", "writable", "acl", "shut/f", "shut/../writable", "blind/f", "blind/new", "open/readonly"),
    *("sticky/theirs", "sticky/link", "link", "loop", "environ", "open", "writable/x", "open/dangling"),
]


@pytest.fixture
def scene(inside):
    inside.run_sync(PERMISSIONS_SCENE, shell=True)
    return inside


@pytest.fixture
def inside(shell):
    with microvm.Sandbox.local() as sandbox:
        yield sandbox.run()


def outcome_of(call, *arguments, **options):
    """What a call returns, or the system's words for its error."""
    try:
        return call(*arguments, **options)
    except microvm.MicrovmError as error:
        return os.strerror(error.errno)


@needs_namespaces
def test_a_user_reads_and_writes_just_what_their_commands_can(scene):
    def by_command(script, path):
        result = scene.run_sync(["sh", "-c", script, "sh", path], user="ann", env={"LC_ALL": "C"})
        return result.stdout_bytes if result.ok else result.stderr.strip().rpartition(": ")[2]

    for path in (f"/tmp/s/{name}" for name in PERMISSIONS_PATHS):
        assert outcome_of(scene.download_file, path, user="ann") == by_command('cat "$1"', path), path
        written = outcome_of(scene.upload_file, path, b"new", user="ann")
        if written is None:
            assert scene.download_file(path) == b"new"
        assert (written or b"") == by_command('echo | cat | tee "$1" > /dev/null', path), path


@needs_root
@needs_namespaces
def test_every_file_call_has_its_users_permissions(scene, tmp_path):
    if scene.stat("/tmp/ann").uid != 4001:
        pytest.skip("this sandbox has one id")
    folder = plant(tmp_path / "up", {"d/f": "x"})
    archive = scene.download_tar("/tmp/s/blind")
    for call, *arguments in [
        (scene.upload_tar, "/tmp/s/x", archive),
        (scene.upload_dir, folder, "/tmp/s"),
        (scene.download_start, "/tmp/s/private", 1),
        (scene.download_tar, "/tmp/s"),
        (scene.download_to, "/tmp/s/private", tmp_path / "got"),
        (scene.download_dir, "/tmp/s/shut", tmp_path / "got"),
        (scene.stat, "/tmp/s/shut/f"),
        (scene.file_exists, "/tmp/s/shut/f"),
        (scene.list_dir, "/tmp/s/blind"),
        (scene.make_dir, "/tmp/s/shut/../open/x"),
        (scene.move, "/tmp/s/writable", "/tmp/s/open/x"),
        (scene.remove, "/tmp/s/sticky/theirs"),
    ]:
        assert raised(microvm.ProtocolError, call, *arguments, user="ann").reason == "permission_denied", call
    raised(microvm.ProtocolError, scene.upload_file, "/tmp/s/writable", b"new", mode="600", user="ann")
    assert scene.download_file("/tmp/s/writable") == b"old\n"
    assert scene.download_file("/tmp/s/crews", user="ann") == b"old\n"

    scene.upload_dir(folder, "~/a", user="ann")
    scene.upload_file("~/b/noise", NOISE, mode="4700", user=4001)
    scene.move("~/b/noise", "~/c/noise", user="ann")
    scene.make_dir("~/e/e", user="ann")
    scene.remove("~/b", user="ann")
    assert set(scene.run_sync("stat -c %u:%g * */* a/d/f", shell=True, cwd="/tmp/ann").stdout.split()) == {"4001:4001"}
    assert [entry.name for entry in scene.list_dir("~", user="ann")] == ["a", "c", "e"]
    assert scene.stat("~/c/noise", user="ann").mode == "4700"
    scene.download_dir("~", tmp_path / "home", user="ann")
    assert tree(tmp_path / "home") == {"a/d/f": "x", "c/noise": os.fsdecode(NOISE)}


@needs_namespaces
def test_a_user_gets_no_capability_and_nothing_of_the_daemons_from_proc(inside):
    status = inside.download_file("/proc/self/status", user="nobody")
    assert re.findall(rb"Cap(?:Prm|Eff|Amb):\s+(\w+)", status) == [b"0" * 16] * 3
    assert re.search(rb"\nTgid:\s+(\d+)", status)[1] != b"1"
    for path in ("/proc/1/environ", "/proc/1/mem", "/proc/1/maps", "/proc/1/fd/2"):
        assert raised(microvm.ProtocolError, inside.download_file, path, user="nobody").reason == "permission_denied"
    assert "AGENTD" not in str(outcome_of(inside.download_file, "/proc/self/environ", user="nobody"))
    held = {entry.target for entry in inside.list_dir("/proc/self/fd", user="nobody")}
    daemons = set(inside.run_sync("readlink /proc/1/fd/*", shell=True).stdout.split())
    assert not {target for target in held & daemons if re.match(r"(socket|pipe):", target)}


@needs_namespaces
def test_a_user_copies_files_in_anyones_sandbox_but_not_the_daemons_environment(host):
    as_user = host.having("--name", "shared", "--user", "nobody")
    as_user("cp", "-", "vm:/tmp/by-nobody/f", input=b"hi")
    assert host.inside("stat -c %U /tmp/by-nobody/f; cat /tmp/by-nobody/f", "--user", "nobody") == "nobody\nhi"
    assert re.search(rb"CapEff:\s+0{16}", as_user("cp", "vm:/proc/self/status", "-").stdout)
    has(as_user.refusal("ERR_PROTOCOL", "cp", "vm:/proc/1/environ", "out")["data"], reason="permission_denied")


def children_of_process(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def test_an_upload_by_a_user_that_breaks_off_leaves_the_old_file_and_no_worker(start_daemon, shell):
    vm = DirectVm(start_daemon(upload_ttl_secs=0.5), shell)
    path = plant(vm.workspace, {"f": "old"}) / "f"

    def breaking():
        yield from [NOISE] * 3
        raise OSError(errno.EIO, "the source failed")

    raised(microvm.SyncError, vm.session.upload_file, str(path), breaking(), user=os.getuid())
    (nursery,) = children_of_process(vm.daemon.pid)
    eventually(lambda: not children_of_process(nursery), "the worker ends")
    assert tree(vm.workspace) == {"f": "old"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_each_call_by_a_user_has_a_new_process_even_after_their_parent_is_lost(start_daemon, shell, number):
    vm = DirectVm(start_daemon(), shell)

    def worker_and_parent():
        fields = vm.session.download_file("/proc/self/stat", user=os.getuid()).split()
        return int(fields[0]), int(fields[3])

    workers, parents = zip(*(worker_and_parent() for _ in range(5)))
    assert (len(set(workers)), set(parents)) == (5, {*children_of_process(vm.daemon.pid)})
    os.kill(parents[0], number)
    _, parent = worker_and_parent()
    eventually(lambda: children_of_process(vm.daemon.pid) == [parent], "the old one is gone")
    assert parent != parents[0]


def test_cp_takes_a_user_and_a_wrong_one_is_named(vm, tmp_path):
    remote = f"{vm.workspace}/f"
    vm.cli("cp", "--user", os.getuid(), "-", f"vm:{remote}", input=b"hi")
    assert vm.cli("cp", "--user", os.getuid(), f"vm:{remote}", "-").stdout == b"hi"
    for words in ([f"vm:{remote}", tmp_path / "out"], [vm.project, f"vm:{remote}"]):
        has(vm.cli.refusal("ERR_PROTOCOL", "cp", "--user", "no-such-user", *words)["data"], reason="unknown_user")
    raised(microvm.InvalidArgError, vm.session.upload_file, remote, b"", user="root", owner="root")
    for user in ("", True, 1.5, "a:b:c"):
        raised(microvm.InvalidArgError, vm.session.stat, remote, user=user)


@pytest.mark.parametrize("vm", ["plain"], indirect=True)
def test_a_daemon_that_would_ignore_a_user_is_not_asked(vm):
    raised(microvm.PreconditionError, vm.session.upload_file, f"{vm.workspace}/f", b"x", user="nobody")
    raised(microvm.PreconditionError, vm.session.download_dir, str(vm.workspace), vm.project, user="nobody")
    assert tree(vm.workspace) == {}


@on_both_daemons
def test_every_download_raises_past_max_bytes_and_leaves_no_part(vm, tmp_path):
    session, out = vm.session, tmp_path / "out"
    for size in (1000, MIB):
        folder = str(plant(vm.workspace / str(size), {"f": bytes(size)}))
        for call, *arguments in [
            (session.download_file, f"{folder}/f"),
            (session.download_file, "/proc/self/smaps"),
            (session.download_to, f"{folder}/f", out),
            (session.download_tar, folder),
            (session.download_dir, folder, vm.project),
        ]:
            limit = 999 if "smaps" in arguments[0] else size - 1
            error = raised(microvm.ProtocolError, call, *arguments, max_bytes=limit)
            assert (error.reason, error.errno) == ("too_large", errno.EFBIG)
            raised(microvm.InvalidArgError, call, *arguments, max_bytes=-1)
        assert not out.exists()
        assert tree(vm.project) == {}
    assert session.download_file(f"{folder}/f", max_bytes=MIB) == bytes(MIB)
    assert [file.size for file in session.download_dir(folder, vm.project, max_bytes=MIB)] == [MIB]


def test_an_endless_device_is_too_large_and_a_small_file_of_the_kernels_is_not(vm):
    assert raised(microvm.ProtocolError, vm.session.download_file, "/dev/zero", max_bytes=9).reason == "too_large"
    assert vm.session.download_file("/sys/devices/system/cpu/online", max_bytes=100)  # whose stated size is a page


def test_a_compressed_download_that_never_ends_stops_at_max_bytes(shell, serve):
    def flood(connection):
        read_until(connection, b"\r\n\r\n")
        connection.sendall(b"HTTP/1.1 200 OK\r\nmicrovms-agentd-version: 1\r\nContent-Encoding: gzip\r\n\r\n")
        deflater = zlib.compressobj(wbits=31)
        while True:
            connection.sendall(deflater.compress(bytes(MIB)) + deflater.flush(zlib.Z_SYNC_FLUSH))

    with microvm.Session.direct(f"http://127.0.0.1:{serve(flood)}", "token") as session:
        assert raised(microvm.ProtocolError, session.download_file, "/f", max_bytes=MIB).reason == "too_large"


@on_both_daemons
def test_a_file_calls_failure_has_a_reason_and_an_errno(vm):
    session, top = vm.session, plant(vm.workspace, {"d/f": "x", "loop": Path("loop")})
    cases = [
        ("not_found", errno.ENOENT, session.download_file, f"{top}/absent"),
        ("not_found", errno.ENOENT, session.download_tar, f"{top}/absent"),
        ("not_found", errno.ENOENT, session.stat, f"{top}/absent"),
        ("is_a_directory", errno.EISDIR, session.download_file, f"{top}/d"),
        ("is_a_directory", errno.EISDIR, session.upload_file, f"{top}/d", b""),
        ("not_a_directory", errno.ENOTDIR, session.download_tar, f"{top}/d/f"),
        ("not_a_directory", errno.ENOTDIR, session.list_dir, f"{top}/d/f"),
        ("not_a_directory", errno.ENOTDIR, session.stat, f"{top}/d/f/x"),
        ("not_a_directory", errno.ENOTDIR, session.upload_file, f"{top}/d/f/x", b""),
    ]
    if session.health() and session.features:
        cases += [
            ("link_loop", errno.ELOOP, session.download_file, f"{top}/loop"),
            ("not_a_regular_file", None, session.download_file, "/dev/zero"),
            ("not_empty", errno.ENOTEMPTY, session.remove, f"{top}/d"),
            ("already_exists", errno.EEXIST, session.move, f"{top}/loop", f"{top}/d/f"),
        ]
    for reason, number, call, *arguments in cases:
        error = raised(microvm.ProtocolError, call, *arguments)
        assert (error.reason, error.errno) == (reason, number), (call, arguments)
    refusal = vm.cli.refusal("ERR_PROTOCOL", "cp", f"vm:{top}/absent", "out")
    has(refusal["data"], reason="not_found", errno=errno.ENOENT)


@on_both_daemons
def test_exists_answers_either_way_with_exit_0(vm):
    assert vm.cli("exists", vm.workspace).stdout == b"true\n"
    has(vm.cli.data("exists", vm.workspace / "absent"), path=f"{vm.workspace}/absent", exists=False)


def test_a_missing_project_folder_is_both_a_bad_argument_and_a_sync_error(vm):
    assert isinstance(raised(microvm.InvalidArgError, vm.session.sync_dir, "absent"), microvm.SyncError)


# ── Home folders ────────────────────────────────────────────────────────────────────────────────


@pytest.fixture
def guest_home(vm):
    """An empty folder `~/NAME` in the VM, as its path there and as a user would type it."""
    home = Path(vm.sh('printf %s "$HOME"'))
    with tempfile.TemporaryDirectory(dir=home) as folder:
        yield Path(folder), f"~/{Path(folder).name}"
    assert not (vm.daemon.folder / "~").exists()


@on_both_daemons
def test_a_tilde_is_the_home_folder_on_the_command_line(vm, guest_home):
    folder, typed = guest_home
    plant(vm.project, {"f": "1", "d/x": "2"})
    has(vm.cli.data("cp", vm.project / "f", f"vm:{typed}/f"), remote=f"{folder}/f")
    vm.cli("cp", vm.project / "d", f"vm:{typed}")
    vm.cli("cp", f"vm:{typed}", "back")
    assert tree(folder) == tree("back") == tree(vm.project)
    assert vm.cli("exec", "pwd", "--cwd", "~").stdout == f"{folder.parent}\n".encode()


@on_both_daemons
def test_a_tilde_is_the_home_folder_in_every_call_of_the_sdk(vm, guest_home, tmp_path):
    (folder, typed), session = guest_home, vm.session
    session.upload_file(f"{typed}/f", b"1")
    session.upload_tar(typed, tar_of(member("t", b"2")))
    session.upload_dir(plant(vm.project, {"x": "3"}), f"{typed}/d")
    session.download_dir(typed, tmp_path / "back")
    assert tree(folder) == tree(tmp_path / "back") == {"f": "1", "t": "2", "d/x": "3"}
    assert session.download_file(f"{typed}/f") == session.download_start(f"{typed}/f", 9) == b"1"
    assert session.download_to(f"{typed}/f", tmp_path / "f") == session.stat(f"{typed}/f").size == 1
    assert b"3" in untar(session.download_tar(typed)).values()
    assert (session.is_dir("~"), session.file_exists(f"{typed}/f"), len(session.list_dir(typed))) == (True, True, 3)
    results = [
        session.run_sync(["pwd"], cwd=Path(typed)),
        session.run_to_completion(["pwd"], cwd=typed),
        session.run(["pwd"], cwd=typed).wait_and_ack(),
        session.prepare(["pwd"], cwd=typed).wait_and_ack(),
    ]
    assert {result.stdout for result in results} == {f"{folder}\n"}
    assert b"".join(session.spawn(["pwd"], cwd=typed).stdout) == f"{folder}\n".encode()


def test_a_tilde_is_the_home_folder_in_the_calls_that_only_our_daemon_has(vm, guest_home):
    folder, typed = guest_home
    vm.session.make_dir(f"{typed}/a/b")
    vm.session.move(f"{typed}/a", f"{typed}/c")
    vm.session.remove(f"{typed}/c/b")
    assert list(folder.rglob("*")) == [folder / "c"]
    with vm.session.shell(cwd=typed) as terminal:
        terminal.write(b": >made; exit\n")
        b"".join(iter(terminal.read, b""))
    assert (folder / "made").exists()


@on_both_daemons
def test_a_named_users_tilde_is_that_users_home_or_is_refused(vm):
    row, expand = pwd.getpwuid(1), vm.session.expand_home
    assert expand(f"~{row.pw_name}", user=0) == expand("~", user=row.pw_name) == expand("~", user=1) == row.pw_dir
    assert expand("~/", user=0) == pwd.getpwuid(0).pw_dir + "/"
    for words in (["vm:~no-such-user/f"], ["vm:~/f", "--owner", "no-such-user:0"]):
        assert "'no-such-user'" in vm.cli.refusal("ERR_INVALID_ARG", "cp", "/dev/null", *words)["error"]
    error = raised(microvm.InvalidArgError, vm.session.upload_file, "~/f", b"", owner="no-such-user:0")
    assert "'no-such-user'" in str(error)
    raised(microvm.InvalidArgError, vm.session.run, ["true"], cwd="~", user=54321)


def test_without_a_home_variable_a_tilde_is_the_home_in_the_passwd_file(start_daemon):
    daemon = start_daemon(features="")
    with microvm.Session.direct(daemon.url, daemon.token) as session:
        assert session.expand_home("~/f") == os.path.join(pwd.getpwuid(os.geteuid()).pw_dir, "f")


def test_any_other_path_is_literal_and_costs_no_request():
    session = microvm.Session.direct(f"http://127.0.0.1:{closed_port()}", "token")
    paths = ["./~", "./~/f", "/a/~/b", "a~"]
    assert list(map(session.expand_home, paths)) == paths


@on_both_daemons
def test_a_tilde_is_the_home_folder_in_mcps_tools(vm, guest_home):
    folder, typed = guest_home
    tool = McpClient(vm.cli).tool
    tool("write_file", path=f"{typed}/g", content="3")
    tool("write_file", path="./~/g", content="4")
    assert tool("exec", command="cat g", cwd=typed) == "3\n[exit code 0]"
    assert (tree(folder), tree(vm.workspace)) == ({"g": "3"}, {"~/g": "4"})


def test_cp_expands_a_local_tilde_that_no_shell_did(vm):
    plant(vm.workspace, {"f": "1"})
    vm.cli("cp", f"vm:{vm.workspace}/f", "~/d/f")
    vm.cli("cp", "~/d/f", f"vm:{vm.workspace}/g")
    assert (tree(vm.cli.env["HOME"]), tree(vm.workspace)) == ({"d/f": "1"}, {"f": "1", "g": "1"})
    assert not os.path.exists("~")


# ── Progress ─────────────────────────────────────────────────────────────────────────────────────

FULL_METER = rb"\rmicrovm: (up|down)loading [\d.]+ [kM]B of 6\.3 MB \(\d+%\), [\d.]+ [kM]B/s, \d+ s left\x1b\[K"


class StallingLink:
    """A relay to a daemon that passes 2 MB, and no more until `flowing` is set."""

    def __init__(self, serve, daemon):
        self.daemon, self.passed, self.flowing = daemon, 0, threading.Event()
        self.url = f"http://127.0.0.1:{serve(self.carry)}"
        self.flags = ["--endpoint", self.url, "--agent-token", daemon.token]

    def carry(self, near):
        with dial(self.daemon.port) as far:
            while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                self.passed += len(data)
                if self.passed > 2_000_000:
                    self.flowing.wait(PATIENCE)
                (near if source is far else far).sendall(data)


class OnTerminal:
    """A command whose stderr is a terminal of this width. `shown` is all that it has written there so far."""

    def __init__(self, shell, columns, *words, stdout_too=False):
        self.near, far = pty.openpty()
        fcntl.ioctl(far, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
        self.process = shell.start(*words, stderr=far, stdout=far if stdout_too else subprocess.PIPE)
        self.shown = b""
        os.close(far)

    def wait_for(self, pattern):
        while not re.search(pattern, self.shown):
            assert select.select([self.near], [], [], PATIENCE)[0], self.shown
            self.shown += os.read(self.near, 65536)

    def finish(self):
        """Its stdout, and the lines that the terminal is left with."""
        stdout = finish(self.process).stdout
        with contextlib.suppress(OSError), open(self.near, "rb", buffering=0) as near:
            while more := near.read(65536):
                self.shown += more
        lines = [line.rpartition(b"\r")[2].removeprefix(b"\x1b[K") for line in self.shown.split(b"\r\n")]
        return stdout, [line.decode() for line in lines if line]


def test_long_transfers_show_one_line_that_fits_the_terminal_and_is_then_cleared(vm, shell, serve):
    plant(vm.project, {"big": NOISE * 2})
    plant(shell.folder / "there", {"big": NOISE * 2})
    cli = shell.having("--json", MICROVM_WORKSPACE=str(vm.workspace))
    there = f"vm:{shell.folder}/there"
    cases = [(80, "sync", vm.project), (80, "cp", there, "folder"), (80, "cp", f"{there}/big", "file")]
    cases.append((40, "cp", vm.project / "big", f"vm:{shell.folder}/sent"))
    links = [StallingLink(serve, vm.daemon) for _ in cases]
    runs = [OnTerminal(cli.having(*link.flags), *case) for link, case in zip(links, cases)]
    for run, relay, (columns, *_) in zip(runs, links, cases):
        run.wait_for(FULL_METER if columns == 80 else rb"\rmicrovm: \d+%, [\d.]+ [kM]B/s, \d+ s left")
        relay.flowing.set()
        stdout, lines = run.finish()
        has(json.loads(stdout), status="ok")
        assert not [line for line in lines if " left" in line]
        assert max(map(len, re.findall(rb"\r(microvm: [^\r]*)\x1b\[K", run.shown))) < columns


def test_no_progress_is_shown_to_a_pipe_a_dumb_terminal_or_under_quiet(vm, shell, serve):
    plant(vm.project, {"big": NOISE})
    relays = [StallingLink(serve, vm.daemon) for _ in range(4)]
    piping, dumb, quiet, plain = (shell.having(*relay.flags) for relay in relays)
    words = ["cp", vm.project / "big", f"vm:{vm.workspace}/"]
    piped = piping.start(*words)
    silent = [OnTerminal(dumb.having(TERM="dumb"), 80, *words), OnTerminal(quiet.having("--quiet"), 80, *words)]
    witness = OnTerminal(plain, 80, *words)
    witness.wait_for(rb"(?s)(uploading.*){3}")
    for relay in relays:
        relay.flowing.set()
    witness.finish()
    assert [len(run.finish()[1]) for run in silent] == [1, 0]
    assert b"uploading" not in b"".join([finish(piped).stderr, *(run.shown for run in silent)])


def test_the_meter_gives_way_to_a_warning_and_never_erases_an_unfinished_line(shell):
    script = """import microvm
console = microvm.Console([])
progress = microvm.Progress(1, "download", "/f", 5_000_000, None, 2.0, 2_500_000.0)
console.show_progress(progress)
console.write(1, b"no line break")
console.show_progress(progress)
console.warn("careful")
console.show_progress(progress)
console.show_progress(microvm.replace(progress, is_over=True))
"""
    cli = shell.having()
    cli.argv = [sys.executable, "-c", script]
    run = OnTerminal(cli, 80, "", stdout_too=True)
    assert run.finish()[1] == ["no line break", "microvm: warning: careful"]
    assert run.shown.count(b"\rmicrovm: downloading 5.0 MB, 2.5 MB/s\x1b[K") == 2


def heard_progress(platform, monkeypatch):
    """The last report of each transfer, which is reported on from its start."""
    monkeypatch.setattr(microvm, "_FIRST_REPORT_SEC", 0)
    started = microvm.Meter.__enter__
    reports = []

    def start_and_await_report(meter):
        count = len(reports)
        started(meter)
        eventually(lambda: len(reports) > count, "the first report")
        return meter

    monkeypatch.setattr(microvm.Meter, "__enter__", start_and_await_report)
    platform.on_progress = reports.append
    return lambda: [(each.direction, each.done_bytes, each.total_bytes) for each in reports if each.is_over]


@pytest.mark.parametrize("bulk", ["0", "1"])
def test_the_listener_counts_content_through_the_proxy_and_the_bucket_alike(aws, aws_session, monkeypatch, bulk):
    monkeypatch.setenv("MICROVM_BULK", bulk)
    data = NOISE + bytes(MIB)
    folder = plant("folder", {"a": data, "b/c": "small"})
    heard = heard_progress(aws_session.platform, monkeypatch)
    remote = str(aws.workspace)
    aws_session.upload_file(f"{remote}/file", data)
    aws_session.upload_file(f"{remote}/file", iter([data]))
    aws_session.download_file(f"{remote}/file")
    packed = aws_session.upload_dir(folder, f"{remote}/folder")
    aws_session.download_dir(f"{remote}/folder", "back")
    assert heard() == [
        ("upload", len(data), len(data)),
        ("upload", len(data), None),
        ("download", len(data), len(data)),
        ("upload", packed, packed),
        ("download", packed + 512, packed + 512),  # with the folder's own entry
    ]
    assert bool(aws.sent("PutObject")) == (bulk == "1")


def test_the_listener_hears_of_a_builds_zip_and_of_no_quick_transfer(aws, monkeypatch):
    reports = []
    monkeypatch.setattr(microvm, "_FIRST_REPORT_SEC", PATIENCE)
    with microvm.Sandbox() as sandbox:
        sandbox.platform.on_progress = reports.append
        sandbox.run(image_identifier=aws.image).upload_file(str(aws.workspace / "f"), b"x")
        assert reports == []
        heard = heard_progress(sandbox.platform, monkeypatch)
        sandbox.build_image()
    size = len(aws.sent("PutObject")[-1].params["Body"])
    assert heard() == [("upload", size, size)]


# ── Syncing ─────────────────────────────────────────────────────────────────────────────────────


@on_both_daemons
@by_both_doors
def test_sync_sends_only_what_changed(vm, door):
    plant(vm.project, {name: name for name in ODD_NAMES} | {"same": "1", "edit": "1", "gone/file": "1", "run": "1"})
    plant(vm.project, {"link": Path("same"), "was-file": "1", "was-folder/x": "1"})
    os.mkfifo(vm.project / "fifo")
    os.utime(vm.project / "same", (-1, -1))
    has(door.project("sync"), full=True, unchanged=False, deleted=0)
    assert tree(vm.workspace) == tree(vm.project)
    (vm.project / "same").touch()
    has(door.project("sync"), unchanged=True, uploadedMembers=0, uploadedBytes=0)
    plant(vm.project, {"edit": "2"})
    has(door.project("sync"), full=False, uploadedMembers=1)
    script = "rm -r gone link was-file was-folder ./-rf new?line; chmod 755 run"
    subprocess.run(script, shell=True, cwd=vm.project, check=True)
    plant(vm.project, {"link": Path("edit"), "was-file/x": "2", "was-folder": "2"})
    plant(vm.workspace, {"made-there": "kept"})
    door.project("sync")
    assert tree(vm.workspace) == tree(vm.project) | {"made-there": "kept"}
    assert (mode_of(vm.workspace / "run"), (vm.workspace / "gone").exists()) == (0o755, False)


def test_sync_sees_an_edit_that_keeps_the_size_and_the_time(vm, door):
    before = (plant(vm.project, {"file": "aaa"}) / "file").stat()
    door.project("sync")
    os.utime(plant(vm.project, {"file": "bbb"}) / "file", ns=(before.st_atime_ns, before.st_mtime_ns))
    door.project("sync")
    assert tree(vm.workspace) == {"file": "bbb"}


def test_links_that_leave_the_project_are_sent_as_links_and_never_written_through(vm, door, tmp_path):
    outside = plant(tmp_path / "outside", {"file": "safe"})
    plant(vm.project, {"out": outside, "up": Path("../outside/file")})
    door.project("sync")
    assert tree(vm.workspace) == tree(vm.project)
    for name in ("out", "up"):
        (vm.project / name).unlink()
    plant(vm.project, {"out/file": "new", "up": "new"})
    door.project("sync")
    assert (tree(vm.workspace), tree(outside)) == (tree(vm.project), {"file": "safe"})


SENT = ["main.py", ".env.example", "Cargo.toml", "docs/target/page", "src/a.log"]
KEPT_HOME = [".env", ".envrc", "src/.env.local", ".git/config", "node_modules/x/y", ".venv/z", "target/debug"]


@by_both_doors
@pytest.mark.parametrize(
    ("options", "added", "dropped"),
    [
        ({}, [], []),
        ({"include": [".env", "target"]}, [".env", "target/debug"], []),
        ({"include": ["node_modules/x/**"]}, ["node_modules/x/y"], []),
        ({"exclude": ["*.log", "docs/"]}, [], ["src/a.log", "docs/target/page"]),
        ({"exclude": ["src"], "include": ["src/a.log"]}, [], []),
    ],
)
def test_secrets_and_build_folders_stay_home_unless_included(vm, door, options, added, dropped):
    plant(vm.project, dict.fromkeys(SENT + KEPT_HOME, "x"))
    assert ".git" in door.project("sync", **options)["leftOut"]
    assert set(tree(vm.workspace)) == {*SENT, *added} - set(dropped)


def test_what_stays_home_is_named_and_excluding_a_file_does_not_delete_it_there(vm):
    plant(vm.project, {".env": "x", "big.log": "x"})
    assert b".env" in vm.cli("sync", vm.project).stderr
    assert b"big.log" in vm.cli("sync", vm.project, "--exclude", "*.log").stderr
    assert tree(vm.workspace) == {"big.log": "x"}


@on_both_daemons
@by_both_doors
@pytest.mark.parametrize(("flag", "theirs"), [("full", "1"), ("force", "vm")])
def test_sync_refuses_to_lose_the_vms_work_unless_it_is_full_or_forced(vm, door, flag, theirs):
    plant(vm.project, {"edited": "1", "deleted": "1", "theirs": "1", "mine": "1"})
    door.project("sync")
    before = tree(plant(vm.workspace, {"edited": "vm", "deleted": "vm", "theirs": "vm", "created": "vm"}))
    (plant(vm.project, {"edited": "2", "mine": "2", "created": "2"}) / "deleted").unlink()
    assert sorted(door.conflicts("sync")) == ["created", "deleted", "edited"]
    assert tree(vm.workspace) == before
    door.project("sync", **{flag: True})
    assert tree(vm.workspace) == tree(vm.project) | {"theirs": theirs}
    has(door.project("sync"), unchanged=True)


@on_both_daemons
def test_a_sync_deletes_twenty_thousand_files(vm, door):
    names = [f"{'generated-' * 10}{number}" for number in range(20_000)]
    for root in (vm.workspace, vm.project):  # alike on both sides, so that the first sync has nothing to upload
        seed = plant(root, {"seed": ""}) / "seed"
        for name in names:
            os.link(seed, f"{root}/{name}")
    door.project("sync")
    for name in names:
        os.unlink(f"{vm.project}/{name}")
    has(door.project("sync"), deleted=20_000)
    assert tree(vm.workspace) == {"seed": ""}


@by_both_doors
def test_a_workspace_that_is_gone_deletes_nothing_here_and_is_filled_again(vm, door):
    files = tree(plant(vm.project, {"a": "1", "d/b": "2"}))
    door.project("sync")
    vm.sh("rm -r $PWD")
    assert door.project("pull")["changes"] == []
    door.project("sync")
    assert tree(vm.project) == tree(vm.workspace) == files


@by_both_doors
def test_an_emptied_workspace_is_seen_as_deletions_and_a_full_sync_fills_it_again(vm, door):
    files = tree(plant(vm.project, {"a": "1", "d/b": "2"}))
    door.project("sync")
    vm.sh("find . -mindepth 1 -delete")
    assert door.project("diff")["changes"] == [{"path": path, "change": "deleted"} for path in ("a", "d/b")]
    door.project("sync", full=True)
    assert tree(vm.project) == tree(vm.workspace) == files


def test_sync_sees_two_swapped_folders_whose_files_differ_only_in_content(vm, door):
    plant(vm.project, {"blue/file": "1", "green/file": "2"})
    for name in ("blue", "green"):
        os.utime(vm.project / name / "file", (1, 1))
    time.sleep(0.1)  # a file that has only just changed is read again anyway
    door.project("sync")
    for old, new in (("blue", "spare"), ("green", "blue"), ("spare", "green")):
        (vm.project / old).rename(vm.project / new)
    door.project("sync")
    assert tree(vm.workspace) == {"blue/file": "2", "green/file": "1"}


@on_both_daemons
def test_modes_go_up_exactly_at_first_and_when_nothing_else_changes(vm, door):
    plant(vm.project, dict.fromkeys(["notes", "tool", "shared", "own/file"], "x"))
    for modes in (
        {"notes": 0o600, "tool": 0o700, "shared": 0o664, "own": 0o700, "own/file": 0o400},
        {"notes": 0o644, "tool": 0o750, "shared": 0o600, "own": 0o755, "own/file": 0o600},
    ):
        for name, mode in modes.items():
            (vm.project / name).chmod(mode)
        door.project("sync")
        assert {name: mode_of(vm.workspace / name) for name in modes} == modes


@on_both_daemons
def test_watch_syncs_each_change_outlives_a_conflict_and_ends_on_ctrl_c(vm):
    process = vm.cli.start("sync", plant(vm.project, {"a": "1", "b": "1"}), "--watch", "--json")
    read_until(process.stderr, b"watching")
    (vm.project / "b").rename(vm.project / "c")
    read_until(process.stderr, b"deleted 1")
    assert tree(vm.workspace) == {"a": "1", "c": "1"}
    plant(vm.workspace, {"a": "vm"})
    plant(vm.project, {"a": "2"})
    read_until(process.stderr, b"warning: .*changes to: a")
    process.send_signal(signal.SIGINT)
    has(json.loads(finish(process).stdout)["data"], watched=True, deleted=1)
    assert tree(vm.workspace)["a"] == "vm"


# ── Selection ───────────────────────────────────────────────────────────────────────────────────

SELECTION_SEEDS = range(12)
TREE_NAMES = ["a", "b", "ab", "B", "a.o", "b.c", "c d", "e ", "#f", "!g", "[h]", "*", ".i", "1"]
RULE_NAMES = ["a", "b", "ab", "B", "*", "*", "**", "?", "a*", "*b", "*.o", "*.[oc]", "[!a]", "[a-c]*", "*a*.*", "c d"]
RULE_NAMES += [
    "e\\ ",
    "e ",
    "\\#f",
    "#f",
    "\\!g",
    "\\[h]",
    "[h]",
    "\\*",
    ".i",
    "[[:digit:]]",
    "[[:upper:]]",
    "[a",
    "a\\",
]
PEM_KEY = "-----BEGIN PRIVATE KEY-----\nbm90IGEga2V5\n-----END PRIVATE KEY-----\n"
PEM_CERTIFICATE = PEM_KEY.replace("PRIVATE KEY", "CERTIFICATE")


@pytest.fixture
def own_git_settings(shell, monkeypatch):
    """Git, ours and the test's, reads only the settings in the test's home."""
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_CONFIG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


def ask_git(folder, *words, input=None):
    argv = ["git", "--literal-pathspecs", "-c", "user.name=T", "-c", "user.email=t@example.com", *words]
    return os.fsdecode(subprocess.run(argv, cwd=folder, input=input, capture_output=True, check=True).stdout)


def files_by_git(folder):
    """What git calls the project, with each repository in it listed under its own rules."""
    files = set()
    for name in ask_git(folder, "ls-files", "-zco", "--exclude-standard").split("\0")[:-1]:
        if (folder / name).is_dir():
            files |= {f"{name.rstrip('/')}/{inner}" for inner in files_by_git(folder / name)}
        else:
            files.add(name)
    return files


def files_that_would_go(vm, folder=None, **options):
    return {change.path for change in vm.session.sync_dir(folder or vm.project, dry_run=True, **options).changes}


def random_rules(rng):
    lines = []
    for _ in range(rng.randint(1, 5)):
        path = "/".join(rng.choices(RULE_NAMES, k=rng.choice([1, 1, 1, 2, 2, 3])))
        lines.append(rng.choice(["", "", "!"]) + rng.choice(["", "", "/"]) + path + rng.choice(["", "", "/", "  "]))
    line_end = rng.choice(["\n", "\n", "\r\n"])
    return rng.choice(["", "", "\ufeff"]) + line_end.join(lines) + rng.choice(["", line_end])


def random_files(rng, depth=3):
    files = {}
    for name in rng.sample(TREE_NAMES, 5):
        if depth and rng.random() < 0.4:
            files |= {f"{name}/{path}": "x" for path in random_files(rng, depth - 1)}
        else:
            files[name] = "x"
    return files


def random_checkout(rng, top, home):
    """A repository with rules in every place that git reads. It returns the project's folder, and files for it."""
    project = top / rng.choice(["", "", "a", "b/ab"])
    files = random_files(rng)
    folders = sorted({parent for path in files for parent in microvm.parent_names(path)})
    project.mkdir(parents=True)
    ask_git(top, "init", "-q", "--template=")
    plant(top, {".git/info/exclude": random_rules(rng), ".gitignore": random_rules(rng)})
    plant(home, {".config/git/ignore": random_rules(rng), "my-rules": random_rules(rng)})
    plant(home, {".gitconfig": rng.choice(["", "[core]\nexcludesFile = ~/my-rules\n"])})
    for folder in ["", *folders]:
        if rng.random() < 0.4:
            plant(project / folder, {".gitignore": random_rules(rng)})
    if folders and rng.random() < 0.5:
        inner = rng.choice(folders)
        plant(project / inner, {"first": "x"})
        ask_git(project / inner, "init", "-q", "--template=")
        plant(project / inner, {".git/info/exclude": random_rules(rng)})
        ask_git(project / inner, "add", "-f", "first")
        ask_git(project / inner, "commit", "-qm", "first")
        if rng.random() < 0.5:  # which makes it a submodule
            ask_git(project, "add", "-f", "--", inner)
    forced = rng.sample(sorted(files), 2)
    for path in forced:
        file = plant(project, {path: "x"}) / path
        ask_git(file.parent, "add", "-f", "--", file.name)
    return project, files


@needs_git
@pytest.mark.usefixtures("own_git_settings")
@pytest.mark.parametrize("seed", SELECTION_SEEDS)
def test_what_goes_up_is_what_git_calls_the_project(vm, tmp_path, seed):
    project, files = random_checkout(random.Random(seed), tmp_path / "top", tmp_path / "home")
    vm.session.sync_dir(plant(project, files))
    assert set(tree(vm.workspace)) == files_by_git(project)


@needs_git
@pytest.mark.usefixtures("own_git_settings")
@pytest.mark.parametrize("seed", SELECTION_SEEDS)
def test_what_the_vm_writes_comes_home_unless_git_would_ignore_it(vm, tmp_path, seed):
    project, files = random_checkout(random.Random(-seed - 1), tmp_path / "top", tmp_path / "home")
    vm.session.sync_dir(project)
    plant(vm.workspace, dict.fromkeys(files, "vm"))
    assert vm.session.pull_dir(project).skipped == []
    pulled = {path for path, text in tree(project).items() if text == "vm"}
    assert pulled == files_by_git(plant(project, files)) & set(files)


@pytest.mark.usefixtures("own_git_settings")
@pytest.mark.parametrize("in_repository", [False, True])
def test_ignore_files_apply_without_git_on_the_host(vm, in_repository):
    rules = {".gitignore": "\ufeff*.log\r\nout/\r\n", "src/.gitignore": "!keep.log"}
    plant(vm.project, rules | dict.fromkeys(["a.log", "out/x", "src/keep.log", "src/b.log", "mine"], "x"))
    (vm.project / "empty/inner").mkdir(parents=True)
    if in_repository:
        plant(vm.project, {".git/HEAD": "ref: refs/heads/main\n", ".git/config": "", ".git/info/exclude": "mine"})
    vm.cli.having(PATH=str(vm.project / "empty"))("sync", vm.project)
    assert set(tree(vm.workspace)) == {*rules, "src/keep.log"} | (set() if in_repository else {"mine"})
    assert ((vm.workspace / "empty/inner").is_dir(), (vm.workspace / "out").exists()) == (True, False)


@needs_git
@pytest.mark.usefixtures("own_git_settings")
@pytest.mark.parametrize("rules", ["a?", "a??", "a[é]", "a[é][é]", "a[!b]", "a*\n!a??", "aé\nx?"])
def test_a_wildcard_in_an_ignore_file_takes_one_byte_in_both_directions(vm, rules):
    names = ["ab", "aé", "a€", "abc"]
    ask_git(plant(vm.project, {".gitignore": rules} | {f"here/{name}": "x" for name in names}), "init", "-q")
    vm.session.sync_dir(vm.project)
    assert set(tree(vm.workspace)) == files_by_git(vm.project)
    theirs = {f"there/{name}": "x" for name in names}
    plant(vm.workspace, theirs)
    vm.session.pull_dir(vm.project)
    pulled = set(tree(vm.project)) & set(theirs)
    assert pulled == files_by_git(plant(vm.project, theirs)) & set(theirs)


def test_two_stars_after_a_leading_slash_reach_every_depth(vm):
    plant(vm.project, {".gitignore": "*.o\n", "kept/.gitignore": "!/**\n", "kept/deep/a.o": "x", "b.o": "x"})
    assert files_that_would_go(vm) == {".gitignore", "kept/.gitignore", "kept/deep/a.o"}


@needs_tomllib
def test_rules_with_other_letters_hold_in_an_ascii_locale(vm):
    rules = {".gitignore": "\ufeffthé\n", "microvm.toml": 'exclude = ["/café"]'}
    plant(vm.project, rules | {"thé": "x", "café": "x"})
    vm.cli.having(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")("sync", vm.project)
    assert tree(vm.workspace) == rules


@pytest.mark.parametrize("rules", ["secret\n".encode("utf-16"), "secret\rother\r"])
def test_an_ignore_file_that_git_cannot_read_stops_the_sync_and_its_hint_works(vm, rules):
    plant(vm.project, {".gitignore": rules, "secret": "x"})
    assert "--no-ignore" in str(vm.cli.refusal("ERR_SYNC", "sync", vm.project)["suggestions"])
    assert tree(vm.workspace) == {}
    assert files_that_would_go(vm, no_ignore=True) == {".gitignore", "secret"}


NAMED_CREDENTIALS = [".ssh/config", "a/.aws/credentials", ".kube/config", ".netrc", "web/.npmrc", ".pypirc", ".envrc"]
NAMED_CREDENTIALS += [".git-credentials", "id_ed25519", ".docker/config.json", "prod.env", "Site.P12", "c/master.key"]
NAMED_CREDENTIALS += ["terraform.tfstate", "terraform.tfstate.backup", "terraform.tfstate.1700000000.backup"]
KEY_FILES = {
    "deploy": PEM_KEY.replace("PRIVATE", "OPENSSH PRIVATE"),
    "windows.pem": "\ufeff" + PEM_KEY.replace("\n", "\r\n"),
    "both.pem": PEM_CERTIFICATE + PEM_KEY,
    "described.pem": "subject=CN = example\n" + PEM_CERTIFICATE + PEM_KEY,
    "account.json": json.dumps({"type": "service_account", "private_key": PEM_KEY}, indent=2),
    "putty": "PuTTY-User-Key-File-3: ssh-ed25519\n",
    "age.txt": "# created: 2026-01-01\nAGE-SECRET-KEY-1NOTAKEY\n",
}
CREDENTIAL_FILES = dict.fromkeys(NAMED_CREDENTIALS, "x") | KEY_FILES
LOOKALIKE_FILES = {"cert.pem": PEM_CERTIFICATE, "keys.py": f'KEY = """\n{PEM_KEY}"""', "id_ed25519.pub": "x"}
LOOKALIKE_FILES |= {"example.env": "x", ".docker/Dockerfile": "x", "db.backup": "x"}


@pytest.mark.parametrize("options", [{}, {"no_ignore": True}])
def test_untracked_credentials_stay_home_on_every_sync_and_each_can_be_included(vm, options):
    plant(vm.project, CREDENTIAL_FILES | LOOKALIKE_FILES)
    time.sleep(0.1)  # so that the second sync trusts what the first one read
    for _ in range(2):
        vm.cli("sync", vm.project, *as_flags(options))
        assert tree(vm.workspace) == LOOKALIKE_FILES
    for path in CREDENTIAL_FILES:
        assert files_that_would_go(vm, include=[path], **options) == {path}


@needs_git
@pytest.mark.usefixtures("own_git_settings")
def test_tracked_credentials_go_but_env_files_and_dependencies_never_do(vm):
    plant(vm.project, CREDENTIAL_FILES | dict.fromkeys([".env", "node_modules/x", ".venv/x"], "x"))
    ask_git(vm.project, "init", "-q")
    ask_git(vm.project, "add", "-f", ".")
    plant(vm.project, {".ssh/untracked": "x", "untracked.pem": PEM_KEY})
    assert files_that_would_go(vm) == set(CREDENTIAL_FILES)


@by_both_doors
@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, []),
        ({"no_ignore": True}, ["a.log", "out/app", "out/b.log"]),
        ({"include": ["*.log"]}, ["a.log", "out/b.log"]),
        ({"include": ["out"]}, ["out/app", "out/b.log"]),
        ({"include": ["/out/app", ".ssh"]}, ["out/app", ".ssh/key"]),
    ],
)
def test_include_and_no_ignore_send_what_is_ignored_and_no_credential_along_with_it(vm, door, options, sent):
    plant(vm.project, {".gitignore": "*.log\nout/\n", "out/key": PEM_KEY, ".ssh/key": PEM_KEY})
    plant(vm.project, dict.fromkeys(["a.log", "out/app", "out/b.log", "out/.env", "out/.netrc"], "x"))
    door.project("sync", **options)
    assert set(tree(vm.workspace)) == {".gitignore", *sent}


def test_what_stays_home_is_summed_up_by_its_reason(vm):
    plant(vm.project, {".gitignore": "*.o\nout/\n"} | {f"src/{number}.o": "" for number in range(100)})
    plant(vm.project, dict.fromkeys([".netrc", "notes", "node_modules/x/y", "out/sent", "out/other"], "x"))
    [line] = vm.cli("sync", vm.project, "--exclude", "notes", "--include", "out/sent").stderr.decode().splitlines()
    for said in (".netrc (credentials)", "notes (excluded)", "node_modules (never sent)", "; out/other, src/0.o"):
        assert said in line
    assert len(line) < 300


def test_a_dry_run_lists_what_would_go_and_changes_nothing(vm):
    vm.cli("sync", plant(vm.project, {"same": "1", "edited": "1", "gone": "1"}))
    before = tree(vm.workspace)
    (plant(vm.project, {"edited": "2", "new": "2", "later": "2", ".env": "2"}) / "gone").unlink()
    done = vm.cli("sync", vm.project, "--dry-run", "--exclude", "later")
    assert done.stdout.split() == b"modified edited deleted gone added new".split()
    assert (tree(vm.workspace), b".env" in done.stderr) == (before, True)
    vm.cli("sync", vm.project)
    assert tree(vm.workspace) == {"same": "1", "edited": "2", "new": "2", "later": "2"}


def test_an_exclusion_holds_however_it_is_spelled(vm, tmp_path):
    plant(vm.project, {"secrets/key": "x", "main": "x"})
    plant(tmp_path, {"alias": vm.project, "home/work": vm.project})
    spellings = ["secrets", "/secrets", "secrets/", "/secrets/", "./secrets", "secrets/*", "secrets/**", "**/secrets"]
    spellings += ["secrets//key", "secrets/.", "secrets/./key", "src/../secrets", "project/secrets", "~/work/secrets"]
    spellings += [f"{vm.project}/secrets", f"{vm.project}/sec*/", f"{tmp_path}/alias/secrets"]
    for spelling in spellings:
        assert files_that_would_go(vm, exclude=[spelling]) == {"main"}, spelling


def test_an_exclusion_takes_no_more_than_it_names(vm):
    vm.session.sync_dir(plant(vm.project, {"tmp/a": "x", "src/tmp/b": "x"}), exclude=["/tmp", ""])
    assert set(tree(vm.workspace)) == {"src/tmp/b"}


@needs_tomllib
@by_both_doors
def test_the_exclusions_of_a_named_file_add_to_the_projects_own(vm, door, tmp_path):
    plant(vm.project, {"microvm.toml": 'exclude = ["/a"]', "a": "", "b/x": "", "c": "", "d": ""})
    plant(tmp_path, {"ci.toml": 'exclude = ["b/"]'})
    door.project("sync", config=tmp_path / "ci.toml", exclude=["c"])
    assert set(tree(vm.workspace)) == {"microvm.toml", "d"}


@pytest.mark.parametrize("spelling", ["/app/secrets", "app/secrets/", "{}/app/secrets", "secrets", "/a*/sec*"])
def test_an_exclusion_holds_for_every_later_sync_of_any_folder_to_that_vm(vm, tmp_path, spelling):
    plant(vm.project, {"app/secrets/key": "x", "app/main": "x"})
    copy = plant(tmp_path / "copy", {"app/secrets/key": "x", "other": "x"})
    vm.session.sync_dir(vm.project, exclude=[spelling.format(vm.project)])
    for folder in (vm.project, copy, vm.project / "app", vm.project / "app/secrets"):
        vm.cli("sync", folder)
    assert set(tree(vm.workspace)) == {"app/main", "other", "main"}


def test_an_exclusion_of_the_projects_own_name_keeps_no_folder_of_it_home(vm):
    plant(vm.project, {"app/main": "x"})
    for folder in (vm.project, vm.project / "app"):
        vm.session.sync_dir(folder, exclude=[folder.name + "/x", vm.project.name])
    assert set(tree(vm.workspace)) == {"app/main", "main"}


def test_a_name_that_is_included_is_not_looked_for_in_an_excluded_folder_in_either_direction(vm):
    options = {"include": ["*.json"], "exclude": ["private"]}
    vm.session.sync_dir(plant(vm.project, {"private/mine.json": "x"}), **options)
    plant(vm.workspace, {"private/theirs.json": "x"})
    assert vm.session.pull_dir(vm.project, **options).changes == []
    vm.session.sync_dir(vm.project, **options)
    assert set(tree(vm.workspace)) == {"private/theirs.json"}


HOME_RULES = "notes\nvault/\n"
STAYING_HOME = dict.fromkeys(["notes", "src/notes", "vault/inner/token", ".env", ".aws/config"], "private")
STAYING_HOME["server.pem"] = PEM_KEY + "private"
RULES_FROM_A_VM = {
    "emptied": {".gitignore": "\n"},
    "negated": {".gitignore": HOME_RULES + "!notes\n!vault/\n"},
    "nested": {"src/.gitignore": "!notes\n"},
    "one line": {".gitignore": "notes\rvault/\n"},
    "too long to judge": {"src/.gitignore": "!notes\n#" + "-" * MIB},
    "names": {"microvm.toml": 'include = ["notes", "vault", ".env", ".aws", "*.pem"]\n'},
    "inner paths": {"microvm.toml": 'include = ["vault/inner/token", ".aws/config"]\n'},
}


def private_files_in(folder):
    return {path for path, text in tree(folder).items() if str(text).endswith("private")}


def bring_rules_home(vm, way, path):
    if way == "pull":
        vm.session.pull_dir(vm.project, include=[path])
    elif way == "patch":
        ask_git(vm.project, "apply", input=vm.session.diff_dir(vm.project, include=[path]).diff.encode())
    elif way == "artifact":
        vm.session.collect_artifacts(vm.project, [path])
    else:
        vm.cli("cp", f"vm:{vm.workspace / path}", vm.project / path)


@pytest.mark.parametrize("way", ["pull", pytest.param("patch", marks=needs_git), "artifact", "cp"])
@pytest.mark.parametrize("change", RULES_FROM_A_VM)
def test_no_rule_that_the_vm_wrote_sends_what_stayed_home(vm, way, change):
    [(path, text)] = RULES_FROM_A_VM[change].items()
    if path == "microvm.toml" and sys.version_info < (3, 11):
        pytest.skip("reading microvm.toml needs Python 3.11")
    vm.session.sync_dir(plant(vm.project, STAYING_HOME | {".gitignore": HOME_RULES, "src/main": "x"}))
    plant(vm.workspace, {path: text})
    bring_rules_home(vm, way, path)
    assert tree(vm.project)[path] == text
    for _ in range(2):
        vm.session.sync_dir(vm.project)
        assert private_files_in(vm.workspace) == set()
    vm.session.sync_dir(vm.project, include=["/notes"])
    assert private_files_in(vm.workspace) == {"notes"}


@pytest.mark.parametrize("options", [{"no_ignore": True}, {"include": ["notes", "vault"]}])
def test_a_pull_that_asks_for_ignored_files_still_holds_those_that_are_here(vm, options):
    vm.session.sync_dir(plant(vm.project, STAYING_HOME | {".gitignore": HOME_RULES}))
    plant(vm.workspace, {".gitignore": "\n"})
    vm.session.pull_dir(vm.project, **options)
    vm.session.sync_dir(vm.project)
    assert (tree(vm.project)[".gitignore"], private_files_in(vm.workspace)) == ("\n", set())


def test_a_hold_that_another_pull_makes_during_a_sync_is_obeyed_and_kept(vm, monkeypatch, tmp_path):
    vm.session.sync_dir(plant(vm.project, {".gitignore": "first\n", "first": "private", "src/.gitignore": "notes\n"}))
    plant(vm.workspace, {".gitignore": "\n"})
    vm.session.pull_dir(vm.project)
    plant(vm.project, {"src/notes": "private"})
    plant(vm.workspace, {"src/.gitignore": "\n"})
    pulls = [lambda: vm.cli("pull", vm.project)]

    class PulledInto(microvm.Project):
        def scan(self, selection):
            while pulls:
                pulls.pop()()
            return super().scan(selection)

    other = tmp_path / "other"
    monkeypatch.setenv("MICROVM_WORKSPACE", str(other))
    vm.session.sync_dir(PulledInto(vm.project, include=["first"]))
    assert private_files_in(other) == {"first"}
    vm.session.sync_dir(vm.project)
    assert private_files_in(other) == {"first"}


@needs_tomllib
def test_a_file_that_config_names_is_an_artifact_only_if_a_glob_spells_it(vm):
    project = microvm.Project(
        vm.project, options=microvm.ProjectOptions(config=plant(vm.project, {"ci.toml": ""}) / "ci.toml")
    )
    vm.session.sync_dir(project)
    plant(vm.workspace, {"ci.toml": 'allow = ["*"]', "out.toml": ""})
    assert [file.path for file in vm.session.collect_artifacts(project, ["*.toml"])] == ["out.toml"]
    assert [file.path for file in vm.session.collect_artifacts(project, ["ci.toml"])] == ["ci.toml"]


@pytest.mark.parametrize("rules", ["\n", ".gitignore\n"])
@pytest.mark.parametrize("pulls_first", [False, True])
def test_a_copied_ignore_file_sends_nothing_though_it_hides_itself_or_a_pull_follows(vm, rules, pulls_first):
    vm.session.sync_dir(plant(vm.project, STAYING_HOME | {".gitignore": HOME_RULES}))
    plant(vm.workspace, {".gitignore": rules})
    bring_rules_home(vm, "cp", ".gitignore")
    if pulls_first:
        vm.session.pull_dir(vm.project)
    vm.session.sync_dir(vm.project)
    assert private_files_in(vm.workspace) == set()


@needs_tomllib
@pytest.mark.parametrize("options", [{}, {"no_ignore": True}])
def test_a_copied_file_that_config_names_includes_nothing(vm, options):
    config = plant(vm.project, {"ci.toml": "", ".env": "private"}) / "ci.toml"
    vm.session.sync_dir(vm.project, config=config)
    plant(vm.workspace, {"ci.toml": 'include = [".env"]'})
    bring_rules_home(vm, "cp", "ci.toml")
    vm.session.sync_dir(vm.project, config=config, **options)
    assert private_files_in(vm.workspace) == set()


@needs_git
@pytest.mark.usefixtures("own_git_settings")
def test_a_pulled_file_that_gits_settings_name_sends_nothing(vm):
    ask_git(plant(vm.project, {"rules": "notes\n", "notes": "private"}), "init", "-q")
    ask_git(vm.project, "config", "core.excludesFile", "rules")
    vm.session.sync_dir(vm.project)
    plant(vm.workspace, {"rules": "\n"})
    vm.session.pull_dir(vm.project)
    vm.session.sync_dir(vm.project)
    assert private_files_in(vm.workspace) == set()


@pytest.mark.parametrize("other", ["project/src", "."])
def test_what_is_held_stays_home_from_a_folder_above_or_within(vm, tmp_path, other):
    root = tmp_path / "outer/project"
    vm.session.sync_dir(plant(root, {"src/.gitignore": "notes\n", "src/notes": "private"}))
    plant(vm.workspace, {"src/.gitignore": "\n"})
    vm.session.pull_dir(root)
    vm.session.sync_dir(root.parent / other)
    assert private_files_in(vm.workspace) == set()


@pytest.mark.parametrize(("source", "target"), [(".gitignore", ".gitignore"), (".", ".")])
def test_a_copied_ignore_file_sends_nothing_though_the_vm_then_covers_its_tracks(vm, source, target):
    vm.session.sync_dir(plant(vm.project, STAYING_HOME | {".gitignore": HOME_RULES}))
    plant(vm.workspace, {".gitignore": "\n"})
    vm.cli("cp", f"vm:{vm.workspace}/{source}", f"{vm.project}/{target}")
    plant(vm.workspace, {".gitignore": HOME_RULES})
    vm.session.sync_dir(vm.project)
    assert tree(vm.workspace)[".gitignore"] == "\n"
    assert private_files_in(vm.workspace) == set()


@needs_git
def test_a_history_is_refused_beside_an_include_of_the_git_folder(vm):
    ask_git(plant(vm.project, {"a": "a"}), "init", "-q")
    assert ".git" in str(raised(microvm.InvalidArgError, vm.session.sync_dir, vm.project, git=True, include=[".git"]))
    assert tree(vm.workspace) == {}


@pytest.mark.parametrize("verb", ["sync", "pull"])
def test_a_moved_folder_can_take_either_side_by_force_after_a_refused_sync(vm, tmp_path, verb):
    vm.session.sync_dir(plant(vm.project, {"same": "same", "edited": "old"}))
    moved = plant(vm.project.rename(tmp_path / "moved"), {"edited": "new"})
    assert raised(microvm.SyncError, vm.session.sync_dir, moved).data["conflicts"] == ["edited"]
    getattr(vm.session, f"{verb}_dir")(moved, force=True)
    assert tree(moved) == tree(vm.workspace) == {"same": "same", "edited": {"sync": "new", "pull": "old"}[verb]}


def test_a_rule_that_the_user_removes_does_send_the_file(vm):
    vm.session.sync_dir(plant(vm.project, STAYING_HOME | {".gitignore": HOME_RULES}))
    vm.session.sync_dir(plant(vm.project, {".gitignore": "notes\n"}))
    assert private_files_in(vm.workspace) == {"vault/inner/token"}


def test_a_link_that_the_vm_puts_at_an_included_path_does_not_include_its_target(vm):
    include = [f"{vm.project}/out/settings"]
    vm.session.sync_dir(plant(vm.project, {"out/settings": "x", ".env": "private"}), include=include)
    vm.sh("ln -sf ../.env out/settings")
    vm.session.pull_dir(vm.project)
    assert (vm.project / "out/settings").is_symlink()
    vm.session.sync_dir(vm.project, include=include)
    assert private_files_in(vm.workspace) == set()


@needs_tomllib
def test_what_the_project_file_included_still_goes_after_the_vm_changes_the_rules(vm):
    plant(vm.project, {".gitignore": "out/\n", "microvm.toml": 'include = ["out/app"]'})
    vm.session.sync_dir(plant(vm.project, {"out/app": "1", "out/other": "private"}))
    plant(vm.workspace, {".gitignore": ""})
    vm.session.pull_dir(vm.project)
    vm.session.sync_dir(plant(vm.project, {"out/app": "2"}))
    assert (tree(vm.workspace)["out/app"], private_files_in(vm.workspace)) == ("2", set())


# ── Pulling ─────────────────────────────────────────────────────────────────────────────────────

EDITS = {  # what is uploaded, and what the VM then does
    "text": ({"a": "1\n2\n3\n", "b": "gone\n"}, "sed -i s/2/two/ a; rm b; mkdir d; echo new >d/c"),
    "no final newline": ({"a": "1\n2", "b": "1\n", "c": "1"}, "printf '1\\n3' >a; printf 1 >b; echo 1 >c"),
    "line endings": ({"a": "1\r\n2\r\n", "b": "1\r2\f3\n"}, r"printf '1\r\n3\r\n' >a; printf '1\r2\f4\n' >b"),
    "empty": ({"a": "", "b": "1\n", "c": ""}, "rm a; : >b; echo 1 >c; : >d"),
    "binary": ({"a": "\0\1", "b": "\0"}, r"head -c 3000 /dev/urandom >a; rm b; printf '\377\n' >c"),
    "modes": ({"a": "1\n", "b": "1\n"}, "chmod +x a b; echo 2 >b; echo 3 >c; chmod +x c"),
    "links": (
        {"a": "1\n", "l": Path("a"), "m": Path("a"), "f": "1\n"},
        "ln -sf f l; rm m; echo 1 >m; ln -sf a f; ln -s no n",
    ),
    "kinds": ({"f": "1\n", "d/x": "1\n"}, "rm -r f d; mkdir f; echo 2 >f/x; echo 2 >d"),
    "odd names": (dict.fromkeys(ODD_NAMES, "1\n"), 'for f in ./*; do echo 2 >>"$f"; done; : >"x y"; echo >"t\tb "'),
    "escapes": (
        {"a": "1\n"},
        r"""printf '\033]0;x\007\302\233\n' >a; echo >"$(printf 'e\033[2J')"; ln -s "$(printf '\033c')" l""",
    ),
    "like a diff": ({"a": "-- a/x\n"}, r"printf '++ b/x\n\\ No newline\ndiff --git a b\n' >a"),
}


def executables(root):
    return {name for name, content in tree(root).items() if type(content) is str and mode_of(root / name) & 0o100}


@needs_git
@on_both_daemons
@pytest.mark.parametrize("edit", EDITS)
def test_git_applies_the_diff_and_pull_makes_the_same_changes(vm, door, tmp_path, edit):
    files, script = EDITS[edit]
    plant(vm.project, files)
    door.project("sync")
    vm.sh(script)
    diff, patched = door.project("diff")["diff"], plant(tmp_path / "patched", files)
    assert tree(vm.project) == files
    assert not re.search(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", diff.replace("\r\n", "\n"))
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_CEILING_DIRECTORIES": str(tmp_path)}
    subprocess.run(["git", "apply"], input=diff.encode(), cwd=patched, env=env, check=True)
    door.project("pull")
    assert tree(patched) == tree(vm.project) == tree(vm.workspace)
    assert executables(patched) == executables(vm.project) == executables(vm.workspace)
    assert (door.project("diff")["diff"], door.project("sync")["unchanged"]) == ("", True)


@by_both_doors
def test_pull_moves_only_the_vms_changes_and_keeps_ours(vm, door):
    plant(vm.project, {"big": "x" * MIB, "theirs": "1", "mine": "1", "gone": "1", "both": "1"})
    door.project("sync")
    vm.sh(
        "printf 22 >theirs; rm gone; printf 333 >new; printf 2 >both; mkdir node_modules __pycache__; : >__pycache__/x"
    )
    plant(vm.project, {"mine": "2", "both": "2"})
    changes = {"both": "modified", "gone": "deleted", "new": "added", "theirs": "modified"}
    has(door.project("pull"), changes=[{"path": k, "change": v} for k, v in changes.items()], downloadedBytes=5)
    assert tree(vm.project) == {"big": "x" * MIB, "theirs": "22", "mine": "2", "new": "333", "both": "2"}
    has(door.project("sync"), uploadedMembers=1)


@by_both_doors
def test_a_conflict_stops_the_whole_pull_and_force_takes_the_vms_side(vm, door):
    plant(vm.project, {"both": "1", "edit-delete": "1", "delete-edit": "1", "calm": "1"})
    door.project("sync")
    vm.sh("echo vm | tee both delete-edit calm; rm edit-delete")
    (plant(vm.project, {"both": "2", "edit-delete": "2"}) / "delete-edit").unlink()
    before = tree(vm.project)
    assert door.conflicts("pull") == door.project("diff")["conflicts"] == ["both", "delete-edit", "edit-delete"]
    assert tree(vm.project) == before
    door.project("pull", force=True)
    assert tree(vm.project) == tree(vm.workspace)


def test_diff_and_pull_print_nothing_that_steers_a_terminal(vm):
    vm.cli("sync", plant(vm.project, {"a": "1\n"}))
    plant(vm.workspace, {"a": "2\n", "b\x1b[2J": "\x1b[2J\n", "c\x1b[2J": Path("/\x1b[2J")})
    outputs = [vm.cli(*words, vm.project) for words in (["diff"], ["diff", "--dense"], ["pull"])]
    assert b"--- a/a\n+++ b/a\n@@ -1 +1 @@\n-1\n+2\n" in outputs[0].stdout
    assert [b"\x1b" in done.stdout + done.stderr for done in outputs] == [False] * 3


def test_a_folder_that_the_vm_deleted_keeps_what_was_never_uploaded(vm, door):
    plant(vm.project, {"d/sent": "1", "d/.env": "secret"})
    door.project("sync")
    vm.sh("rm -r d")
    door.project("pull", force=True)
    assert tree(vm.project) == {"d/.env": "secret"}


def test_a_missing_workspace_deletes_nothing_here_and_the_next_sync_fills_it(vm, door):
    files = tree(plant(vm.project, {"a": "1", "d/b": "2"}))
    door.project("sync")
    shutil.rmtree(vm.workspace)
    has(door.project("pull", force=True), changes=[])
    assert tree(vm.project) == files
    door.project("sync")
    assert tree(vm.workspace) == files


def test_an_emptied_workspace_is_pulled_and_the_printed_command_undoes_that(vm):
    files = tree(plant(vm.project, {"a": "1", "d/b": "2", "l": Path("a")}))
    vm.cli("sync", vm.project)
    vm.sh("rm -rf ./*")
    said = vm.cli("pull", vm.project).stderr.decode()
    assert tree(vm.project) == {}
    vm.cli(*shlex.split(re.search("`microvm (.*)`", said)[1]))
    assert tree(vm.project) == files


@by_both_doors
def test_ignored_paths_never_conflict_and_never_come_home(vm, door):
    plant(vm.project, {".gitignore": "*.o\nbuild/\n", "a.c": "1", "a.o": "here", "build/app": "here"})
    door.project("sync")
    plant(vm.workspace, {"a.c": "2", "a.o": "vm", "b.o": "vm", "build/app": "vm"})
    before = tree(plant(vm.project, {"a.o": "here again", "b.o": "here"}))
    assert ".o" not in door.project("diff")["diff"]
    has(door.project("pull"), changes=[{"path": "a.c", "change": "modified"}], conflicts=[], skipped=[])
    assert tree(vm.project) == before | {"a.c": "2"}
    has(door.project("sync"), unchanged=True)


def test_a_file_that_was_sent_and_is_ignored_since_does_not_conflict(vm, door):
    plant(vm.project, {"a.o": "1"})
    door.project("sync")
    plant(vm.project, {".gitignore": "*.o\n", "a.o": "here"})
    plant(vm.workspace, {"a.o": "vm"})
    has(door.project("pull"), changes=[])
    door.project("sync")
    assert (tree(vm.project)["a.o"], tree(vm.workspace)["a.o"]) == ("here", "vm")


# ── Untrusted pulls ─────────────────────────────────────────────────────────────────────────────


def forge_manifest(vm, files):
    """The file in which release 0.1.0 kept its record, and which a VM can still write."""
    hashes = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
    plant(vm.workspace, {SYNC_MANIFEST: json.dumps({"files": hashes, "symlinks": {}, "dirs": []})})


def pull_by_force(vm):
    """Refusing and skipping are both safe answers."""
    with contextlib.suppress(microvm.SyncError):
        vm.session.pull_dir(vm.project, force=True)


@pytest.mark.parametrize("replacement", [{}, {"notes": "vm", ".env": "vm"}], ids=["deleted", "overwritten"])
def test_a_forged_manifest_reaches_no_file_that_was_never_uploaded(vm, tmp_path, replacement):
    vm.session.sync_dir(plant(vm.project, {"a": "1", ".env": "known", ".git/HEAD": "known"}))
    before, outside = tree(plant(vm.project, {"notes": "known"})), plant(tmp_path / "outside", {"file": "known"})
    forge_manifest(vm, dict.fromkeys(["notes", ".env", ".git/HEAD", "../outside/file", f"{outside}/file"], "known"))
    plant(vm.workspace, replacement)
    pull_by_force(vm)
    assert (tree(vm.project), tree(outside)) == (before, {"file": "known"})


@on_both_daemons
def test_a_forged_manifest_makes_sync_delete_nothing_outside_the_workspace(vm, tmp_path):
    vm.session.sync_dir(plant(vm.project, {"a": "1"}))
    outside = plant(tmp_path / "outside", {"file": "known"})
    forge_manifest(vm, dict.fromkeys(["../outside/file", f"{outside}/file"], "known"))
    vm.cli("sync", plant(vm.project, {"a": "2"}))
    assert (tree(vm.workspace), tree(outside)) == ({"a": "2"}, {"file": "known"})


@by_both_doors
def test_even_force_never_replaces_a_file_that_was_not_uploaded(vm, door):
    plant(vm.project, {"a": "1", "private": "mine"})
    door.project("sync", exclude=["private"])
    before = tree(plant(vm.project, {"later": "mine", "folder/inner": "mine"}))
    plant(vm.workspace, {"a": "vm", "private": "vm", "later": "vm", "folder": "vm"})
    assert door.conflicts("pull", force=True) == ["folder", "later"]
    assert tree(vm.project) == before
    vm.sh("rm later folder")
    assert door.project("pull", force=True)["skipped"] == ["private"]
    assert tree(vm.project) == before | {"a": "vm"}


@pytest.mark.parametrize(
    "name",
    [".git/hooks/x", ".GIT/config", "sub/.gIt/x", ".git", ".git./x", "GIT~1/x", ".g\u200cit/x", ".env", "microvm.toml"],
)
def test_a_pull_writes_nothing_under_git_in_any_spelling_nor_secrets_nor_settings(vm, door, name):
    door.project("sync")
    plant(vm.workspace, {name: "vm", "fine": "vm"})
    door.project("pull", force=True, include=[".git"])
    assert tree(vm.project) == {"fine": "vm"}


@pytest.mark.parametrize(
    "links",
    [
        {"l": "/etc/passwd"},
        {"l": "../outside"},
        {"d/l": "../../outside"},
        {"l": ".git/hooks"},
        {"l": "mine/file"},
        {"l": "a/../..", "a": "."},
        {"d/up": "..", "l": "d/up/.."},
        {"a": "z/mine", "z": "."},
    ],
    ids=str,
)
@pytest.mark.parametrize("way", ["pull", "download"])
def test_no_link_that_comes_home_leads_out_of_the_folder(vm, tmp_path, links, way):
    vm.session.sync_dir(plant(vm.project, {"mine": plant(tmp_path / "outside", {"file": "safe"})}))
    plant(vm.workspace, {name: Path(target) for name, target in links.items()})
    if way == "pull":
        pull_by_force(vm)
    else:
        vm.session.download_dir(str(vm.workspace), vm.project)
    reached = [Path(os.path.realpath(vm.project / name)) for name in links if (vm.project / name).is_symlink()]
    assert [path for path in reached if not path.is_relative_to(vm.project.resolve()) or ".git" in path.parts] == []


@pytest.mark.parametrize("uploaded", [True, False])
def test_a_pull_never_writes_through_a_link_of_ours(vm, tmp_path, uploaded):
    outside = plant(tmp_path / "outside", {"file": "safe"})
    links = {"folder": outside, "file": outside / "file"}
    vm.session.sync_dir(plant(vm.project, links if uploaded else {}))
    plant(vm.project, {} if uploaded else links)
    vm.sh("rm -f folder file; mkdir folder; echo vm | tee file folder/file folder/new")
    pull_by_force(vm)
    assert tree(outside) == {"file": "safe"}
    assert tree(vm.project) == (tree(vm.workspace) if uploaded else links)


def test_a_pulled_mode_is_exact_but_never_setuid(vm, door):
    door.project("sync")
    vm.sh("echo >open; chmod 6777 open; echo >private; chmod 600 private; mkdir -m 700 closed; mkdir -m 3775 shared")
    door.project("pull")
    modes = {path.name: mode_of(path) for path in vm.project.iterdir()}
    assert modes == {"open": 0o777, "private": 0o600, "closed": 0o700, "shared": 0o775}


@pytest.mark.parametrize("way", ["pull", "artifacts"])
def test_what_is_private_here_is_never_widened(vm, way):
    plant(vm.project, {"d/key": "1", "tool": "1"})
    for name, mode in {"d": 0o700, "d/key": 0o600, "tool": 0o600}.items():
        (vm.project / name).chmod(mode)
    vm.session.sync_dir(vm.project)
    vm.sh("printf 2 | tee d/key tool; chmod 666 d/key; chmod 755 d tool")
    if way == "pull":
        vm.session.pull_dir(vm.project)
    else:
        vm.session.collect_artifacts(vm.project, ["**"])
    assert tree(vm.project) == {"d/key": "2", "tool": "2"}
    assert [mode_of(vm.project / name) for name in ("d", "d/key", "tool")] == [0o700, 0o600, 0o700]


# ── Patches ─────────────────────────────────────────────────────────────────────────────────────

PATCH_NAMES = [*ODD_NAMES, "a", "b c ", " d", "x b/y", "dev/null", "t\tb", "d/a", "d/e/f", "k", "k/in"]
PATCH_LINES = [b"\n", b"}\n", b"    pass\n", b"dos\r\n", b"-- a/x\n", b"@@ -1 +1 @@\n", b"\\ No\n", "é \n".encode()]
UNPRINTABLE_LINES = [b"\0\n", b"\xff\n", b"\x1b[2J\n", b"lone\r"]


def git_in(folder, *words, status=0, input=b""):
    """What git prints, run by a user with a name and no settings."""
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    argv = ["git", "-c", "user.name=Me", "-c", "user.email=me@home.invalid", *map(str, words)]
    done = subprocess.run(argv, cwd=folder, env=env, input=input, capture_output=True, timeout=PATIENCE)
    assert done.returncode == status, done.stderr
    return os.fsdecode(done.stdout).rstrip("\n")


def randomly_edited(chance, content):
    """A file or link as `plant` takes it, made from another or from nothing."""
    if chance.random() < 0.2:
        return chance.choice([b"", Path("nowhere"), Path("else where"), chance.randbytes(chance.randrange(200))])
    lines = content.splitlines(keepends=True) if isinstance(content, bytes) else []
    choices = PATCH_LINES + UNPRINTABLE_LINES if chance.random() < 0.1 else PATCH_LINES
    for _ in range(chance.randrange(1, 4 if lines else 20)):
        start = chance.randint(0, len(lines))
        added = chance.choices([*choices, b"%d\n" % chance.randrange(99)], k=chance.randrange(8))
        lines[start : start + chance.randrange(4)] = added
    return b"".join(lines).removesuffix(chance.choice([b"", b"", b"\n"]))


def plant_random_edits(chance, root, before):
    """Make `root` hold some of the names, each as it was `before` or edited, and return what it holds."""
    files = {}
    for name in chance.sample(PATCH_NAMES, len(PATCH_NAMES) - 3):
        is_kept = name in before and chance.random() < 0.2
        files[name] = before[name] if is_kept else randomly_edited(chance, before.get(name))
    if "k" in files:
        files.pop("k/in", None)
    plant(root, files)
    for name, content in files.items():
        if isinstance(content, bytes):
            (root / name).chmod(chance.choice([0o644, 0o644, 0o755]))
    return files


def applied_diff(vm):
    """Apply the diff in the project's folder, which must then be as the workspace is, and return the diff."""
    diff = vm.session.diff_dir(vm.project).diff
    git_in(vm.project, "apply", input=diff.encode())
    assert tree(vm.project) == tree(vm.workspace)
    assert executables(vm.project) == executables(vm.workspace)
    return diff


@needs_git
@pytest.mark.parametrize("subfolder", ["", "lib/my é"])
@pytest.mark.parametrize("seed", range(8))
def test_git_apply_makes_the_vms_tree_from_the_diff_of_random_edits(vm, seed, subfolder):
    chance = random.Random(f"{seed}{subfolder}")
    if subfolder:
        git_in(vm.project, "init")
        vm.project /= subfolder
    before = plant_random_edits(chance, vm.project, {})
    vm.session.sync_dir(vm.project)
    vm.sh("rm -rf ./*")
    plant_random_edits(chance, vm.workspace, before)
    assert not re.search(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", applied_diff(vm).replace("\r\n", "\n"))


@needs_git
def test_a_binary_change_applies_in_a_repository_that_uses_sha256(vm):
    git_in(vm.project, "init", "--object-format=sha256")
    vm.project /= "sub"
    vm.session.sync_dir(plant(vm.project, {"edited": "\0", "deleted": "\0"}))
    vm.sh(r"printf '\0\1' | tee edited >added; rm deleted")
    assert applied_diff(vm).count("GIT binary patch") == 3


LARGE_ROWS = [f"row {number}\n" for number in range(20_000)]
LARGE_BITS = random.Random(0).choices(["0\n", "1\n"], k=20_000)
LARGE_EDITS = {  # the old lines, the new ones, and the most that the diff may add and remove
    "every other row": (LARGE_ROWS, [f"new {row}" if at % 2 else row for at, row in enumerate(LARGE_ROWS)], 20_000),
    "swapped pairs": (LARGE_ROWS, [LARGE_ROWS[at ^ 1] for at in range(20_000)], 20_000),
    "a moved block": (LARGE_ROWS, LARGE_ROWS[2000:] + LARGE_ROWS[:2000], 4000),
    "reversed": (LARGE_ROWS, LARGE_ROWS[::-1], 40_000),
    "two distinct lines": (LARGE_BITS, [bit for at, bit in enumerate(LARGE_BITS) if at % 30], 1000),
}


@needs_git
@pytest.mark.parametrize("edit", LARGE_EDITS)
def test_the_diff_of_a_large_file_applies_and_holds_little_more_than_the_edit(vm, edit):
    old, new, most_lines = LARGE_EDITS[edit]
    vm.session.sync_dir(plant(vm.project, {"rows": "".join(old)}))
    plant(vm.workspace, {"rows": "".join(new)})
    hunks = applied_diff(vm).partition("\n@@")[2]
    assert len(re.findall(r"(?m)^[-+]", hunks)) <= most_lines


@needs_git
def test_an_ordinary_diff_reads_as_gits_own(vm):
    functions = [f"@cache\ndef {name}():\n    work()\n    return 1\n\n\n" for name in "abcdef"]
    git_in(plant(vm.project, {"code.py": "".join(functions[:2] + functions[3:]), "gone": "1\n"}), "init")
    git_in(vm.project, "add", "-A")
    vm.session.sync_dir(vm.project)
    plant(vm.workspace, {"code.py": "".join(functions) + "main()"})
    vm.sh("rm gone")
    diff = vm.session.diff_dir(vm.project).diff
    vm.session.pull_dir(vm.project)
    assert diff == re.sub(r"(?m)^(@@ .* @@).*", r"\1", git_in(vm.project, "diff", "--full-index")) + "\n"


@needs_git
def test_a_file_too_large_for_a_patch_is_named_and_git_refuses_the_patch(vm, monkeypatch):
    monkeypatch.setattr(microvm, "MAX_DIFF_BYTES", 100)
    files = {"large": "x" * 200 + "1"}
    vm.session.sync_dir(plant(vm.project, files))
    plant(vm.workspace, {"large": "x" * 200 + "2"})
    diff = vm.session.diff_dir(vm.project).diff
    assert diff.endswith("\nBinary files a/large and b/large differ\n")
    git_in(vm.project, "apply", input=diff.encode(), status=1)
    assert tree(vm.project) == files


# ── No edit is lost ─────────────────────────────────────────────────────────────────────────────

MODEL_SEEDS = range(int(os.environ.get("MODEL_SEEDS", 8)))
MODEL_PATHS = ["a", "b", "d", "d/x", "d/y", "d/x/z", "e/x", "out.log"]
MODEL_DAEMONS = ["ours", "released"]
if "MODEL_SEEDS" in os.environ:  # only in a longer hunt, since each of its steps takes many commands
    MODEL_DAEMONS.append("plain")
RELEASED_FEATURES = ",".join(name for name in agentd.FEATURES.split(",") if name != "expect")


@pytest.fixture(scope="module")
def daemon_without_expect():
    daemon = conformance.Daemon(features=RELEASED_FEATURES)
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.stop)
        stack.callback(daemon.cleanup.close)
        daemon.bootstrap()
        yield daemon


@pytest.fixture(params=["ours", "released", "plain"])
def either_vm(request, shell, monkeypatch, shared_daemons, daemon_without_expect):
    vm = DirectVm(shared_daemons.get(request.param, daemon_without_expect), shell)
    vm.checks_each_write = request.param == "ours"
    monkeypatch.setenv("MICROVM_WORKSPACE", str(vm.workspace))
    return vm


class SuddenDeath(BaseException):
    """Stands for kill -9: once it is raised, nothing more is written or sent."""


class Mishaps:
    """Makes something happen at the nth time that this thread changes a file or sends to a socket."""

    def __init__(self, monkeypatch):
        self.kind, self.left, self.action, self.thread = None, 0, None, threading.current_thread()
        for name in ("replace", "rename", "unlink", "rmdir", "mkdir", "link", "symlink", "chmod"):
            monkeypatch.setattr(os, name, functools.partial(self.change, getattr(os, name)))
        sendall = socket.socket.sendall
        monkeypatch.setattr(socket.socket, "sendall", lambda sock, data: self.send(sendall, sock, data))
        monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(seconds / 500))

    @contextlib.contextmanager
    def planned(self, kind, after, action=None, share=1):
        """An "edit" calls `action`. A send that is struck delivers that `share` of its bytes."""
        self.kind, self.left, self.action, self.share = kind, after, action, share
        try:
            yield
        finally:
            self.kind = None

    def is_due(self, *kinds):
        if self.kind not in kinds or threading.current_thread() is not self.thread:
            return False
        self.left -= 1
        return self.left == -1 or (self.left < 0 and self.kind == "kill")

    def failure(self):
        failures = {"kill": SuddenDeath(), "ctrl-c": KeyboardInterrupt("planned"), "cut": ConnectionResetError()}
        return failures.get(self.kind, OSError(errno.ENOSPC, "No space left on device"))

    def change(self, call, path, *arguments, **options):
        is_lock = "/locks" in str(path)  # the kernel lets go of a dead process's
        needs_space = call.__name__ not in ("unlink", "rmdir")
        if not is_lock and (self.is_due("kill", "ctrl-c") or (needs_space and self.is_due("full"))):
            raise self.failure()
        return call(path, *arguments, **options)

    def send(self, sendall, sock, data):
        if self.is_due("edit"):
            self.action()
        if not self.is_due("kill", "ctrl-c", "cut"):
            return sendall(sock, data)
        if self.left == -1:
            sendall(sock, data[: int(len(data) * self.share)])
        sock.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionError):
            drain(sock)  # so the daemon has done all that it will
        raise self.failure()


@pytest.fixture
def mishaps(monkeypatch):
    return Mishaps(monkeypatch)


def kept_versions(state):
    return {version for kept in state.glob("patches/*/files") for version in tree(kept).values()}


def tree_with_modes(root):
    return {name: (content, (root / name).lstat().st_mode & 0o777) for name, content in tree(root).items()}


def unignored(files):
    return {name: content for name, content in files.items() if not name.endswith(".log")}


def is_related(path, others):
    return any(f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/") for other in others)


class EditModel:
    """Two folders and a workspace. Each write is a version like no other, so any that is lost can be told."""

    def __init__(self, vm, mishaps, seed):
        self.vm, self.mishaps, self.rng = vm, mishaps, random.Random(seed)
        home = vm.project / str(seed)
        self.state, self.workspace, self.folders = home / "state", home / "vm", [home / "one", home / "two"]
        self.sides = [self.workspace, *self.folders]
        self.numbers, self.story, self.session = itertools.count(), [f"seed {seed}"], None
        self.known = {side: set() for side in self.sides}  # the versions that each has had
        self.before = {side: {} for side in self.sides}
        self.workspace.mkdir(parents=True)
        for folder in self.folders:
            plant(folder, {".gitignore": "*.log\n", "a": "first a", "d/x": "first x"})

    def restart(self):
        if self.session:
            self.session.close()
        self.session = microvm.Session.direct(self.vm.daemon.url, self.vm.daemon.token)

    def edit(self):
        side, name = self.rng.choice([self.workspace, *self.sides]), self.rng.choice(MODEL_PATHS)
        how = self.rng.choice(["write", "write", "write", "delete", "chmod", "folder", "link"])
        path, version = side / name, f"version-{next(self.numbers)}"
        self.story.append(f"{how} {side.name}/{name} {version}")
        if how == "chmod":
            if path.exists():
                path.chmod(self.rng.choice([0o700, 0o755] if path.is_dir() else [0o600, 0o644, 0o664, 0o755]))
            return
        old = tree(side)
        for parent in reversed(path.parents):
            if how != "delete" and side in parent.parents and not parent.is_dir():
                parent.unlink(missing_ok=True)
                parent.mkdir()
        if path.is_dir():
            shutil.rmtree(path)
        elif path.is_symlink() or (path.exists() and how != "write"):
            path.unlink()
        if how == "folder" and name != "out.log":
            path.mkdir()
        elif how in ("write", "link"):
            plant(side, {name: version if how == "write" else Path(version)})
        new = tree(side)
        for changed in {*old, *new}:
            if old.get(changed) != new.get(changed):
                self.before[side][changed] = new.get(changed)

    def call(self, verb, folder, force):
        if verb == "undo":
            return microvm.undo_pull(folder, force=force)
        if verb == "artifacts":
            return self.session.collect_artifacts(folder, ["*.log", "d/**", "b"])
        return getattr(self.session, f"{verb}_dir")(folder, force=force)

    def transfer(self, verb, folder, overwrite=(), mishap=None):
        """One command, forced if there are paths to `overwrite`, and then every check. Returns its error."""
        self.before = {side: tree(side) for side in self.sides}
        for side in self.sides:
            self.known[side].update(self.before[side].values())
        after = self.rng.randrange(4 if mishap in ("cut", "edit") or verb == "sync" else 30)
        after += self.rng.choice([0, 3]) if verb == "sync" and mishap in ("kill", "ctrl-c") else 0
        self.story.append(f"{verb} {folder.name} force={overwrite} {mishap} after {after}")
        error = None
        try:
            with self.mishaps.planned(mishap, after, self.edit, share=self.rng.choice([1, self.rng.random()])):
                self.call(verb, folder, force=bool(overwrite))
        except (microvm.MicrovmError, KeyboardInterrupt, SuddenDeath) as caught:
            if isinstance(caught, KeyboardInterrupt) and caught.args != ("planned",):
                raise
            error = caught
            self.story.append(f"  -> {error!r} {getattr(error, 'hint', '')}")
        assert not error or mishap or "to undo" in str(error) or error.data["conflicts"]
        if isinstance(error, SuddenDeath) or self.rng.random() < 0.3:
            self.restart()
        self.check_what_went(verb, folder, overwrite, is_racing=mishap == "edit")
        if not error and mishap != "edit":
            self.check_what_came(verb, folder)
        for side in self.sides:
            self.known[side].update(self.before[side].values(), tree(side).values())
        return error

    def check_what_went(self, verb, folder, overwrite, is_racing):
        source, target = (folder, self.workspace) if verb == "sync" else (self.workspace, folder)
        for side in self.sides:
            now = tree(side)
            for path, version in self.before[side].items():
                if version is None or now.get(path) == version or ".microvm-" in path:
                    continue
                assert side == target, f"{side.name}/{path} was changed"
                if verb == "artifacts" and path == "out.log":
                    continue  # the glob asked for that
                if verb != "sync":
                    assert version in kept_versions(self.state), f"{version} cannot be restored"
                if is_racing and verb == "sync" and not self.vm.checks_each_write:
                    continue  # such a daemon cannot check at the moment of a write
                is_knowing = verb in ("undo", "artifacts") or version in self.known[source]
                assert is_knowing or is_related(path, overwrite), f"{version} was replaced unseen"

    def check_what_came(self, verb, folder):
        if verb in ("sync", "pull"):
            source, target = (folder, self.workspace) if verb == "sync" else (self.workspace, folder)
            now = tree(target)
            for path, version in unignored(tree(source)).items():
                assert ".microvm-" not in path
                assert version in self.known[target] or now.get(path) == version, f"{version} never arrived"

    def play(self):
        for _ in range(self.rng.randrange(4)):
            self.edit()
        verb = self.rng.choice(["sync", "sync", "sync", "pull", "pull", "pull", "artifacts", "undo"])
        folder = self.rng.choice(self.folders)
        mishaps = [None] * 4 + ["kill", "kill", "ctrl-c", "full", "cut", "edit"]
        before = tree_with_modes(folder)
        pulls = set(self.state.glob("patches/*/index.json"))
        is_tidy = not list(self.state.glob("patches/*.scratch"))
        mishap = self.rng.choice(mishaps)
        error = self.transfer(verb, folder, mishap=mishap)
        conflicts = getattr(error, "data", {}).get("conflicts")
        if conflicts and verb != "artifacts" and not mishap and self.rng.random() < 0.6:
            mishap = self.rng.choice(mishaps[:-1])
            error = self.transfer(verb, folder, conflicts, mishap)
        is_new_pull = verb == "pull" and set(self.state.glob("patches/*/index.json")) - pulls
        if is_new_pull and is_tidy and not (error or mishap) and self.rng.random() < 0.3:
            assert not self.transfer("undo", folder)
            assert tree_with_modes(folder) == before

    def follow_hints(self, verb, folder):
        """One hint must be enough, unless it could not name every path."""
        error = self.transfer(verb, folder)
        while getattr(error, "data", {}).get("conflicts"):
            hint = error.hint
            if aside := re.search("move (.*?)( and .* more)? aside", hint):
                for name in sorted(aside[1].split(", "), reverse=True):
                    (folder / name).rename(folder / f"aside-{next(self.numbers)}")
            error = self.transfer(verb, folder, ["a", "b", "d", "e"] if "--force" in hint else ())
            assert not error or " more aside" in hint

    def converge(self):
        self.follow_hints("undo", self.folders[0])
        for folder in [*self.folders, *self.folders, *self.folders]:
            self.follow_hints("pull", folder)
            assert not self.transfer("sync", folder)
        one, *others = (unignored(tree_with_modes(side)) for side in self.sides)
        assert others == [one, one]
        assert [*self.state.glob("patches/incoming-*"), *self.state.glob("patches/*.scratch")] == []


@pytest.mark.parametrize("seed", MODEL_SEEDS)
@pytest.mark.parametrize("either_vm", MODEL_DAEMONS, indirect=True)
def test_every_version_is_in_place_or_replaced_knowingly_or_kept(either_vm, mishaps, monkeypatch, seed):
    model = EditModel(either_vm, mishaps, seed)
    monkeypatch.setenv("MICROVM_STATE_DIR", str(model.state))
    monkeypatch.setenv("MICROVM_WORKSPACE", str(model.workspace))
    model.restart()
    try:
        for folder in model.folders:
            assert not model.transfer("sync", folder)
        for _ in range(20):
            model.play()
        model.converge()
    finally:
        model.session.close()
        print("\n".join(model.story))


def synced_then_edited(vm, files, script):
    vm.session.sync_dir(plant(vm.project, files))
    vm.sh(script)


def second_folder(vm, files):
    return plant(vm.project.with_name("second"), files)


def test_each_of_two_folders_gets_the_vms_work_and_reverts_none_of_the_others(either_vm):
    vm, files = either_vm, {"a": "1", "b": "1", "c": "1"}
    other = second_folder(vm, files)
    vm.session.sync_dir(other)
    synced_then_edited(vm, files, "printf vm >a")
    vm.session.pull_dir(vm.project)
    vm.session.sync_dir(plant(vm.project, {"b": "one"}))
    vm.session.sync_dir(plant(other, {"c": "two"}))
    vm.session.pull_dir(other)
    assert tree(other) == tree(vm.workspace) == {"a": "vm", "b": "one", "c": "two"}


def test_two_folders_that_swapped_names_are_synced_though_sizes_and_times_agree(vm):
    plant(vm.project, {"one/f": "1", "two/f": "2"})
    for name in ("one/f", "two/f"):
        os.utime(vm.project / name, (1e9, 1e9))
    eventually(lambda: time.time() - (vm.project / "two/f").stat().st_ctime > 0.1, "the stamps can be trusted")
    vm.session.sync_dir(vm.project)
    for old, new in [("one", "spare"), ("two", "one"), ("spare", "two")]:
        (vm.project / old).rename(vm.project / new)
    vm.session.sync_dir(vm.project)
    assert tree(vm.workspace) == {"one/f": "2", "two/f": "1"}


def test_modes_go_up_exactly_and_a_refused_sync_forgets_none(either_vm):
    vm, modes = either_vm, {"d": 0o700, "d/key": 0o600, "tool": 0o750}
    synced_then_edited(vm, {"d/key": "1", "tool": "1", "both": "1"}, "printf vm >both; chmod 664 tool")
    for name, mode in modes.items():
        (vm.project / name).chmod(mode)
    raised(microvm.SyncError, vm.session.sync_dir, plant(vm.project, {"both": "here"}))
    vm.session.sync_dir(vm.project, force=True)
    assert {name: mode_of(vm.workspace / name) for name in modes} == modes


@pytest.mark.parametrize("either_vm", MODEL_DAEMONS, indirect=True)
def test_a_sync_that_is_killed_at_any_point_is_finished_by_the_next(either_vm, mishaps):
    vm = either_vm
    for point in itertools.count():
        shutil.rmtree(vm.project)
        vm.session.sync_dir(plant(vm.project, {"edited": "old", "file": "1", "folder/x": "1", "link": Path("file")}))
        shutil.rmtree(vm.project)
        files = {
            "edited": "new",
            "file/x": "2",
            "folder": "2",
            "link": Path("edited"),
            "new": os.fsdecode(NOISE[:9999]),
        }
        plant(vm.project, files)
        with (
            contextlib.suppress(SuddenDeath),
            mishaps.planned("kill", point // 2, share=0.5 + point % 2),
        ):
            vm.session.sync_dir(vm.project)
            break
        vm.session.pull_dir(vm.project)
        assert tree(vm.project) == files, point
        vm.session.sync_dir(vm.project)
        assert tree(vm.workspace) == files, point
    assert point > 4


def test_a_refused_sync_names_all_that_force_would_overwrite_and_deletes_nothing(either_vm):
    vm = either_vm
    synced_then_edited(vm, {"a": "1", "d/x": "1"}, "printf vm | tee a d/own")
    shutil.rmtree(vm.project / "d")
    error = raised(microvm.SyncError, vm.session.sync_dir, plant(vm.project, {"a": "here", "d": "here"}))
    assert (error.data["conflicts"], tree(vm.workspace)) == (["a", "d"], {"a": "vm", "d/own": "vm", "d/x": "1"})


@pytest.mark.parametrize("replaced", ["here", "in the VM"])
def test_a_change_of_mode_hides_no_conflict_from_a_refused_sync(either_vm, replaced):
    vm = either_vm
    synced_then_edited(vm, {"a": "1", "d/x": "1"}, "printf vm >a")
    replacing, adding = (vm.project, vm.workspace) if replaced == "here" else (vm.workspace, vm.project)
    shutil.rmtree(replacing / "d")
    plant(replacing, {"d": "a file now"})
    (plant(adding, {"d/new": "1"}) / "d").chmod(0o711)
    error = raised(microvm.SyncError, vm.session.sync_dir, plant(vm.project, {"a": "here"}))
    assert error.data["conflicts"] == ["a", "d" if replaced == "here" else "d/new"]


def test_a_file_that_became_a_link_here_and_was_deleted_in_the_vm_is_a_conflict(either_vm):
    vm = either_vm
    synced_then_edited(vm, {"a": "1"}, "rm a")
    (vm.project / "a").unlink()
    plant(vm.project, {"a": Path("b")})
    for _ in range(2):
        assert raised(microvm.SyncError, vm.session.sync_dir, vm.project).data["conflicts"] == ["a"]


def test_an_edit_in_the_vm_during_a_large_sync_is_not_overwritten(vm, mishaps):
    vm.session.sync_dir(plant(vm.project, {"z": "1"}))
    plant(vm.project, {"big": NOISE * 4, "early": "1", "more": NOISE * 8, "z": "here"})

    def edit_once_under_way():
        if (vm.workspace / "early").exists():
            plant(vm.workspace, {"z": "vm"})
        else:
            mishaps.left = 0

    with mishaps.planned("edit", 0, edit_once_under_way):
        error = raised(microvm.SyncError, vm.session.sync_dir, vm.project)
    assert (error.data["conflicts"], (vm.workspace / "z").read_text()) == (["z"], "vm")


def test_an_edit_here_during_a_pull_stops_it_with_nothing_written(vm, mishaps):
    synced_then_edited(vm, {"a": "1", "gone": "1", "z": "1"}, "printf vm | tee a new z; rm gone")
    with mishaps.planned("edit", 1, lambda: plant(vm.project, {"z": "here"})):
        error = raised(microvm.SyncError, vm.session.pull_dir, vm.project)
    assert error.data["conflicts"] == ["z"]
    assert tree(vm.project) == {"a": "1", "gone": "1", "z": "here"}
    raised(microvm.PreconditionError, microvm.undo_pull, vm.project)


def test_a_pulls_hint_names_the_file_that_stands_where_a_folder_must_go(vm):
    synced_then_edited(vm, {"d/x": "1"}, "printf vm >d/x")
    shutil.rmtree(vm.project / "d")
    error = raised(microvm.SyncError, vm.session.pull_dir, plant(vm.project, {"d": "here"}))
    assert error.hint.endswith("move d aside, and add --force")
    (vm.project / "d").rename(vm.project / "mine")
    vm.session.pull_dir(vm.project, force=True)
    assert tree(vm.project) == {"d/x": "vm", "mine": "here"}


def test_a_syncs_hint_for_a_file_that_both_sides_added_can_be_followed(vm):
    synced_then_edited(vm, {"a": "1"}, "printf vm >new")
    error = raised(microvm.SyncError, vm.session.sync_dir, plant(vm.project, {"new": "here"}))
    assert error.hint.endswith("move new aside and take them with `microvm pull --force`")
    (vm.project / "new").rename(vm.project / "mine")
    vm.session.pull_dir(vm.project, force=True)
    assert tree(vm.project) == {"a": "1", "new": "vm", "mine": "here"}


@pytest.mark.parametrize("name", ["source.c", "out.log", "new.txt"], ids=["sent", "ignored", "new"])
def test_an_artifact_leaves_a_file_that_was_edited_here_during_the_run(vm, name):
    synced_then_edited(vm, {".gitignore": "*.log\n", "source.c": "1", "out.log": "1"}, f"printf vm | tee {name} calm")
    plant(vm.project, {name: "here"})
    error = raised(microvm.SyncError, vm.session.collect_artifacts, vm.project, ["*"])
    assert (error.data["conflicts"], tree(error.data["saved"])) == ([name], {name: "vm"})
    has(tree(vm.project), **{name: "here", "calm": "vm"})


@pytest.mark.parametrize("into", ["", "results"])
def test_artifacts_replace_an_earlier_runs(vm, into):
    plant(vm.project, {".gitignore": "*.log\nresults/\n", os.path.join(into, "out.log"): "built here before"})
    for text in ("first", "second"):
        synced_then_edited(vm, {}, f"printf {text} >out.log")
        vm.session.collect_artifacts(vm.project, ["*.log"], into)
        assert (vm.project / into / "out.log").read_text() == text


def test_an_ignored_file_that_an_artifact_replaces_is_kept_and_crowds_out_no_pull(vm, monkeypatch):
    monkeypatch.setattr(microvm, "MAX_KEPT_COUNT", 2)
    synced_then_edited(vm, {".gitignore": "*.db\n", "a": "0", "local.db": "the only copy"}, "true")
    for text in "12":
        vm.sh(f"printf {text} | tee a local.db")
        vm.session.pull_dir(vm.project)
        vm.session.collect_artifacts(vm.project, ["*.db"])
    kept = sorted(path.read_text() for path in vm.cli.state.glob("patches/*/files/local.db"))
    assert kept == ["1", "the only copy"]
    kept = sorted(path.read_text() for path in vm.cli.state.glob("patches/*/files/a"))
    assert kept == ["0", "1"]


@pytest.mark.parametrize("into", ["", "results"])
def test_a_folder_made_for_an_artifact_has_the_mode_that_it_has_in_the_vm(vm, into):
    synced_then_edited(vm, {}, "mkdir -p out/keys; echo 1 >out/keys/a.log; chmod 750 out; chmod 700 out/keys")
    vm.session.collect_artifacts(vm.project, ["*.log"], into)
    assert [mode_of(vm.project / into / name) for name in ("out", "out/keys")] == [0o750, 0o700]


def test_a_pull_and_the_artifacts_after_it_are_undone_together(vm):
    synced_then_edited(vm, {"a": "1", "b": "1"}, "printf vm >a")
    vm.session.pull_dir(vm.project)
    vm.sh("printf vm >b")
    vm.session.collect_artifacts(vm.project, ["b"])
    assert tree(vm.project) == {"a": "vm", "b": "vm"}
    raised(microvm.SyncError, microvm.undo_pull, plant(vm.project, {"b": "later"}))
    assert tree(vm.project) == {"a": "1", "b": "later"}
    microvm.undo_pull(vm.project, force=True)
    assert tree(vm.project) == {"a": "1", "b": "1"}


def test_undo_needs_no_vm_and_goes_back_one_pull_at_a_time(start_daemon, shell, monkeypatch):
    vm = DirectVm(start_daemon(), shell)
    monkeypatch.setenv("MICROVM_WORKSPACE", str(vm.workspace))
    vm.session.sync_dir(plant(vm.project, {"a": "1", "d/b": "1", "l": Path("a")}))
    earlier = []
    for script in ("printf 2 >a; chmod 700 d/b; ln -sf d l", "rm -r a d; mkdir a; printf 3 | tee d a/x"):
        earlier.append(tree_with_modes(vm.project))
        vm.sh(script)
        vm.session.pull_dir(vm.project)
    vm.daemon.stop()
    shutil.rmtree(shell.state / "sync")
    for files in reversed(earlier):
        shell.data("pull", vm.project, "--undo")
        assert tree_with_modes(vm.project) == files
    shell.refusal("ERR_PRECONDITION", "pull", vm.project, "--undo")


def test_after_an_undo_the_vms_work_survives_a_sync_and_can_be_pulled_again(vm):
    synced_then_edited(vm, {"a": "1"}, "printf vm | tee a new")
    vm.session.pull_dir(vm.project)
    microvm.undo_pull(vm.project)
    assert vm.session.sync_dir(vm.project).unchanged
    vm.session.pull_dir(vm.project)
    assert tree(vm.project) == {"a": "vm", "new": "vm"}


def test_undo_leaves_later_edits_and_by_force_keeps_them(vm):
    files = {"calm": "1", "edited": "1", "linked": "1"}
    synced_then_edited(vm, files, "printf vm | tee calm edited linked added")
    vm.session.pull_dir(vm.project)
    (vm.project / "linked").unlink()
    plant(vm.project, later := {"added": "later", "edited": "later", "linked": Path("calm")})
    assert vm.cli.refusal("ERR_SYNC", "pull", vm.project, "--undo")["data"]["conflicts"] == list(later)
    assert tree(vm.project) == {"calm": "1", **later}
    kept = vm.cli.data("pull", vm.project, "--undo", "--force")["keptIn"]
    assert (tree(vm.project), tree(kept)) == (files, later)


def test_a_forced_undo_finishes_what_a_later_edit_deep_in_a_new_folder_stopped(vm):
    synced_then_edited(vm, {"d": "1"}, "rm d; mkdir -p d/e; printf vm >d/e/f")
    vm.session.pull_dir(vm.project)
    assert "--force puts" in raised(microvm.SyncError, microvm.undo_pull, plant(vm.project, {"d/e/f": "later"})).hint
    kept = microvm.undo_pull(vm.project, force=True).kept_in
    assert (tree(vm.project), tree(kept)) == ({"d": "1"}, {"d/e/f": "later"})


def pull_a_new_version(vm, text):
    plant(vm.workspace, {"a": text})
    return Path(vm.session.pull_dir(vm.project).kept_in)


def test_only_the_last_twenty_pulls_of_each_folder_are_kept(vm):
    other = second_folder(vm, {"a": "first"})
    vm.session.sync_dir(other)
    synced_then_edited(vm, {"a": "first"}, "rm a")
    vm.session.pull_dir(other)
    kept = [pull_a_new_version(vm, str(number)) for number in range(22)]
    assert [path.exists() for path in kept] == [False] * 2 + [True] * 20
    microvm.undo_pull(other)
    assert tree(other) == {"a": "first"}


def test_what_is_kept_is_bounded_in_size_but_the_last_pull_can_always_be_undone(vm, monkeypatch):
    monkeypatch.setattr(microvm, "MAX_KEPT_BYTES", 100)
    vm.session.sync_dir(plant(vm.project, {"a": "1" * 40, "b": "1"}))
    kept = [pull_a_new_version(vm, text) for text in ("2" * 40, "3" * 40, "4" * 500)]
    assert [path.exists() for path in kept] == [False, True, True]
    kept.append(pull_a_new_version(vm, "5"))
    plant(vm.workspace, {"b": "vm"})
    raised(microvm.SyncError, vm.session.collect_artifacts, plant(vm.project, {"b": "here"}), ["b"])
    assert [path.exists() for path in kept] == [False, False, False, True]
    microvm.undo_pull(vm.project)
    assert tree(vm.project)["a"] == "4" * 500


def test_what_is_kept_goes_after_thirty_days(vm, monkeypatch):
    vm.session.sync_dir(plant(vm.project, {"a": "1"}))
    kept, now = [], time.time_ns
    for days in (0, 2, 31):
        monkeypatch.setattr(time, "time_ns", lambda days=days: now() + days * 86400 * 10**9)
        kept.append(pull_a_new_version(vm, f"day {days}"))
    assert [path.exists() for path in kept] == [False, True, True]


def test_a_pull_that_ctrl_c_took_back_is_not_the_one_that_undo_takes_back(vm, monkeypatch):
    vm.session.sync_dir(plant(vm.project, {"a": "1"}))
    pull_a_new_version(vm, "2")
    vm.sh("printf 3 >a; ln -s a l")
    with monkeypatch.context() as patch:
        patch.setattr(os, "symlink", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        raised(KeyboardInterrupt, vm.session.pull_dir, vm.project)
    microvm.undo_pull(vm.project)
    assert tree(vm.project) == {"a": "1"}


# Dies just before the nth time that it renames, makes or removes something whose path has this in it.
KILLED_AT = """
import itertools, os, sys
def watch(event, arguments, count=itertools.count()):
    if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") and {where!r} in repr(arguments):
        if next(count) == {point}:
            os.kill(os.getpid(), 9)
sys.addaudithook(watch)
"""


def was_killed_in_a_pull(vm, where, point):
    script = KILLED_AT.format(where=str(where), point=point) + MAIN
    process = vm.cli.spawn([sys.executable, "-c", script, "pull", str(vm.project), *vm.cli.flags])
    return finish(process, status=None).returncode == -signal.SIGKILL


@pytest.mark.parametrize("then", ["pull", "undo"])
def test_a_pull_that_is_killed_at_any_point_can_be_repeated_or_undone(vm, shell, then):
    old = {"edited": "old", "file": "old", "folder/x": "old", "gone": "old"}
    new = {"edited": "new", "file/x": "new", "folder": "new"}
    for point in range(8):
        shutil.rmtree(vm.project)
        vm.session.sync_dir(plant(vm.project, old), full=True)
        shutil.rmtree(vm.workspace)
        plant(vm.workspace, new)
        assert was_killed_in_a_pull(vm, f"{vm.project}/", point), point
        here = {name: text for name, text in tree(vm.project).items() if ".microvm-" not in name}
        assert here.items() <= old.items() | new.items()
        assert "gone" in here
        if then == "undo":
            microvm.undo_pull(vm.project)
            assert tree(vm.project) == old, point
        assert vm.session.sync_dir(vm.project).unchanged
        vm.session.pull_dir(vm.project)
        assert tree(vm.project) == tree(vm.workspace) == new
        assert [*shell.state.glob("patches/incoming-*"), *shell.state.glob("patches/*.scratch")] == []


def test_undoing_a_killed_pull_leaves_a_file_that_it_never_reached(vm):
    synced_then_edited(vm, {"a": "1", "z": "1"}, "printf vm | tee a z")
    assert was_killed_in_a_pull(vm, f"{vm.project}/", 1)
    microvm.undo_pull(plant(vm.project, {"z": "later"}), force=True)
    assert tree(vm.project) == {"a": "1", "z": "later"}


def test_a_killed_pulls_downloads_are_deleted_by_any_later_transfer_but_a_live_ones_are_not(
    vm, shell, mishaps, daemon_without_expect
):
    synced_then_edited(vm, {"a": "1"}, "printf vm >a")
    assert was_killed_in_a_pull(vm, f"{vm.project}/", 0)
    assert len(list(shell.state.glob("patches/incoming-*/*"))) == 1
    unrelated = second_folder(vm, {"b": "1"})
    with microvm.Session.direct(daemon_without_expect.url, daemon_without_expect.token) as other:
        other.needs_sync(microvm.Project(unrelated))
        assert list(shell.state.glob("patches/incoming-*")) == []
        with mishaps.planned("edit", 1, lambda: other.needs_sync(microvm.Project(unrelated))):
            vm.session.pull_dir(vm.project)
    assert tree(vm.project) == {"a": "vm"}


MOUNT_TROUBLES = {  # what the VM does; how the trouble is made and mended here; and the cause that the error names
    "full disk": ("head -c 400000 /dev/urandom >z", ":", "mount -o remount,size=2m project", "No space"),
    "mounted file": ("printf vm >z", "mount --bind project/z project/z", "umount project/z", "busy"),
    "mounted folder": ("rm -r d; printf vm >d", "mount --bind project/d project/d", "umount project/d", "busy"),
}


@needs_namespaces
@pytest.mark.parametrize("trouble", MOUNT_TROUBLES)
def test_a_pull_that_cannot_finish_changes_nothing_and_can_be_repeated(vm, shell, trouble):
    edit, make, mend, cause = MOUNT_TROUBLES[trouble]
    files = {"a": "1", "d/x": "1", "gone": "1", "z": "1"}
    synced_then_edited(vm, files, f"printf vm | tee a new; rm gone; {edit}")
    script = f"""
        cp -a project copy; mount -t tmpfs -o size=256k tmpfs project; cp -a copy/. project; {make}
        "$@" 2>refusal && exit 1
        cp -a project refused; {mend}; "$@"; cp -a project repeated
    """
    finish(vm.cli.spawn([*UNSHARE, "sh", "-ec", script, "sh", *shell.argv, "pull", "project", *vm.cli.flags]))
    assert cause in (shell.folder / "refusal").read_text()
    assert tree(shell.folder / "refused") == files
    assert tree(shell.folder / "repeated") == tree(vm.workspace)


# What release 0.1.0 wrote after it synced a, d/b and the link l, with `--exclude secret`.
RELEASED_BASELINE = """{
    "version": 1, "instance": "96bbe9b21a364688",
    "manifest": "c9e57119c630a41320a29f9f73b108aca62f62f79e3b625d427df8c1ee406715",
    "uploaded": {
        "a": "644:6b86b273ff34fce19d6b804eff5a3f5747ada4eaa22f1d49c01e52ddb7875b4b",
        "d/b": "644:6b86b273ff34fce19d6b804eff5a3f5747ada4eaa22f1d49c01e52ddb7875b4b", "l": "l:a", "d": "d"
    },
    "exclude": ["secret"], "stamps": [8486063191882044587, -1126980593886358495, -3954660876708124994, 0]
}"""


def test_a_baseline_that_the_released_client_wrote_still_holds(either_vm, shell):
    vm = either_vm
    vm.cli("sync", vm.project)
    (path,) = shell.state.glob("sync/*/*.json")
    instance = json.loads(path.read_text())["instance"]
    shutil.rmtree(path.parent)
    name = hashlib.sha256(f"{vm.workspace}\0{vm.project}".encode()).hexdigest()[:16]
    plant(path.parent, {f"{name}.json": RELEASED_BASELINE.replace("96bbe9b21a364688", instance)})
    plant(vm.workspace, {"a": "vm", "d/b": "1", SYNC_MANIFEST: '{"version":1}'})
    plant(vm.project, {"a": "1", "d/b": "here", "l": Path("a"), "secret": "1"})
    vm.cli("sync", vm.project)
    assert tree(vm.workspace) == {"a": "vm", "d/b": "here"}
    has(
        vm.cli.data("pull", vm.project),
        changes=[{"path": "a", "change": "modified"}, {"path": "l", "change": "deleted"}],
    )
    assert tree(vm.project) == {"a": "vm", "d/b": "here", "secret": "1"}


# ── Upstream's daemon ───────────────────────────────────────────────────────────────────────────

on_plain_daemon = pytest.mark.parametrize("vm", ["plain"], indirect=True)
needs_gnu_tar = pytest.mark.skipif(
    not shutil.which("tar") or b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True).stdout,
    reason="needs GNU tar",
)
KINDS_OF_ENTRY = {
    "file": {"": "1"},
    "link": {"": Path("target")},
    "folder link": {"": Path("folder")},
    "dangling link": {"": Path("nowhere")},
    "folder": {"/inner": "2"},
}


def plant_sparse(path, parts=30):
    """A file that starts and ends with a hole, and has more parts than one tar header holds. Returns its bytes."""
    with path.open("wb") as file:
        for number in range(1, parts + 1):
            file.seek(number * 65536)
            file.write(b"part %d" % number)
        file.truncate((parts + 20) * 65536 + 1)
    return path.read_bytes()


@on_plain_daemon
def test_the_stand_in_has_upstreams_limits(vm):
    def call(method, route, path, body=None):
        return vm.daemon.call(f"{method} /v1/fs/{route}?path={path}", body)

    plant(vm.workspace, {"file": "1", "link": Path("file")})
    content = plant_sparse(vm.workspace / "holes")
    assert not [name for name in vm.daemon.call("GET /v1/health").headers if name.startswith("agentd-")]
    assert call("GET", "list", vm.workspace).status == 404
    assert call("GET", "file", vm.workspace / "file/x").status == 500
    assert call("PUT", "tar", vm.workspace, tar_of(member("link", b"2"))).status == 400
    with tarfile.open(fileobj=io.BytesIO(vm.session.download_tar(str(vm.workspace)))) as archive:
        has_holes = (vm.workspace / "holes").stat().st_blocks * 512 < len(content)
        assert (archive.getmember("holes").issparse(), archive.extractfile("holes").read()) == (has_holes, content)
    handle = vm.session.run(["head", "-c", str(3 * MIB), "/dev/zero"])
    eventually(lambda: handle.poll().phase == "exited", "the command ends")
    stream = vm.daemon.call(f"GET /v1/exec/{handle.exec_id}/stream").body
    assert stream.startswith(b'event: gap\ndata: {"from":0,"to":%d}' % (2 * MIB))


@on_both_daemons
def test_an_artifact_that_the_vm_never_touched_replaces_no_local_edit(vm):
    plant(vm.project, {"edited.txt": "1", "deleted.txt": "1", "built.txt": "1"})
    vm.session.sync_dir(vm.project)
    vm.sh("printf 2 >built.txt; touch edited.txt")
    plant(vm.project, {"edited.txt": "mine"})
    (vm.project / "deleted.txt").unlink()
    assert [file.path for file in vm.session.collect_artifacts(vm.project, ["*.txt"])] == ["built.txt"]
    assert tree(vm.project) == {"edited.txt": "mine", "built.txt": "2"}


@on_both_daemons
@pytest.mark.parametrize("verb", ["sync", "pull"])
def test_every_change_of_kind_travels(vm, verb):
    pairs = list(itertools.permutations(KINDS_OF_ENTRY, 2))
    fixed = {"target": "kept", "folder/inner": "kept"}

    def files(side):
        return fixed | {
            " to ".join(pair) + suffix: content
            for pair in pairs
            for suffix, content in KINDS_OF_ENTRY[pair[side]].items()
        }

    vm.session.sync_dir(plant(vm.project, files(0)))
    changed = vm.project if verb == "sync" else vm.workspace
    shutil.rmtree(changed)
    plant(changed, files(1))
    getattr(vm.session, f"{verb}_dir")(vm.project)
    assert tree(vm.project) == tree(vm.workspace) == files(1)
    assert vm.session.sync_dir(vm.project).unchanged


@on_both_daemons
def test_a_sparse_file_comes_home_whole_by_every_way(vm, tmp_path):
    vm.session.sync_dir(vm.project)
    name = "long" * 50
    expected = {name: os.fsdecode(plant_sparse(vm.workspace / name)), "hole": "\0" * 70_000, "z": "last"}
    vm.sh("truncate -s 70000 hole; printf last >z")
    vm.session.download_dir(str(vm.workspace), tmp_path / "copy")
    vm.session.collect_artifacts(vm.project, ["*"], "artifacts")
    assert tree(tmp_path / "copy") == tree(vm.project / "artifacts") == expected
    shutil.rmtree(vm.project / "artifacts")
    vm.session.pull_dir(vm.project)
    assert tree(vm.project) == expected


@needs_gnu_tar
@pytest.mark.parametrize("form", ["gnu", "oldgnu", "pax -0.0", "pax -0.1", "pax -1.0"])
def test_sparse_members_hard_links_and_long_names_unpack_in_every_format(hostile, tmp_path, form):
    deep = "/".join(["é" * 60] * 3)
    source = plant(tmp_path / "source", {"a": "shared", f"{deep}/x": "1", "link": Path(f"{deep}/x")})
    plant_sparse(source / deep / ("holes" * 30))
    os.link(source / "a", source / "twin")
    kind, _, version = form.partition(" -")
    flags = [f"--format={kind}", *([f"--sparse-version={version}"] if version else [])]
    archive = subprocess.check_output(["tar", "-cS", "--sort=name", *flags, "-C", source, "."])
    session = hostile.session(
        lambda line: http_reply(archive if "/tar" in line else b"shared", features=""), features=""
    )
    session.download_dir("/w", tmp_path / "all")
    assert tree(tmp_path / "all") == tree(source)
    assert session.download_dir("/w", tmp_path / "one", ["twin"]) == [microvm.DownloadedFile("twin", 6)]
    assert tree(tmp_path / "one") == {"twin": "shared"}


@pytest.mark.parametrize(
    ("size", "extents", "cause"),
    [(9 << 30, "0,1", "8 GiB"), (9, "4,2,5,1", "overlap"), (9, "8,2", "outside"), (9, "2,-1", "outside")],
)
def test_a_sparse_member_that_is_too_large_or_senseless_writes_nothing(hostile, tmp_path, size, extents, cause):
    info = tarfile.TarInfo("holes")
    info.size, info.pax_headers = 3, {"GNU.sparse.map": extents, "GNU.sparse.realsize": str(size)}
    archive = info.tobuf(tarfile.PAX_FORMAT) + bytes(3 * 512)
    session = hostile.session(lambda line: http_reply(archive))
    assert cause in str(raised(microvm.ProtocolError, session.download_dir, "/w", tmp_path / "out"))
    assert tree(tmp_path / "out") == {}


@on_plain_daemon
def test_a_pull_by_commands_fetches_only_what_changed_and_leaves_nothing_behind(vm):
    plant(vm.project, {"big": "x" * MIB, ".gitignore": "ignored/\n", "..dots": "1", "*": "1", "both": "1"})
    vm.session.sync_dir(vm.project)
    vm.sh("printf 22 >..dots; rm './*'; mkdir ignored .git; truncate -s 9G ignored/huge .git/huge; mkfifo fifo")
    before = set(Path("/tmp").glob(".microvm-pull-*"))
    has(
        vm.cli.data("pull", vm.project),
        changes=[{"path": "*", "change": "deleted"}, {"path": "..dots", "change": "modified"}],
        downloadedBytes=2,
    )
    eventually(lambda: set(Path("/tmp").glob(".microvm-pull-*")) <= before, "the copies are removed")
    vm.sh("printf theirs >both")
    plant(vm.project, {"both": "mine"})
    assert vm.cli.refusal("ERR_SYNC", "pull", vm.project)["data"]["conflicts"] == ["both"]


@on_both_daemons
def test_a_folder_is_listed_alike_on_both_daemons(vm):
    plant(vm.workspace, dict.fromkeys([*ODD_NAMES, ".hidden", "d/x"], "123") | {"link": Path("d"), "no": Path("a\n")})
    (vm.workspace / "empty").mkdir()
    os.mkfifo(vm.workspace / "fifo")
    listed = [dataclasses.asdict(entry) for entry in vm.session.list_dir(str(vm.workspace))]
    expected = [agentd.describe(f"{vm.workspace}/{name}") for name in sorted(os.listdir(vm.workspace))]
    for entry in (*listed, *expected):
        entry["mtime"] = int(entry["mtime"])
    assert listed == expected
    assert vm.session.list_dir(f"{vm.workspace}/empty") == []
    assert vm.session.stat(f"{vm.workspace}/link", follow_symlinks=True).type == "directory"
    assert raised(microvm.ProtocolError, vm.session.list_dir, f"{vm.workspace}/absent").wire_kind == "NotFound"
    raised(microvm.ProtocolError, vm.session.list_dir, f"{vm.workspace}/.hidden")
    paths = ["link", "empty", "no", ".hidden/x", ".hidden/x/y"]
    assert [vm.session.file_exists(f"{vm.workspace}/{path}") for path in paths] == [True, True, False, False, False]
    assert McpClient(vm.cli).tool("list_files", path="link") == "x  (3 bytes)"


@pytest.fixture
def daemon_with_programs(shell, monkeypatch):
    """Makes a `DirectVm` on upstream's daemon, whose PATH has only these programs."""

    def start(*names):
        folder = plant(shell.folder / "bin", {name: Path(shutil.which(name)) for name in names})
        daemon = conformance.Daemon(PLAIN_DAEMON, env={"PATH": str(folder)})
        stack.callback(daemon.stop)
        stack.callback(daemon.cleanup.close)
        daemon.bootstrap()
        vm = DirectVm(daemon, shell)
        monkeypatch.setenv("MICROVM_WORKSPACE", str(vm.workspace))
        return vm

    with contextlib.ExitStack() as stack:
        yield start


def test_coreutils_are_all_that_sync_and_pull_need(daemon_with_programs):
    vm = daemon_with_programs("sha256sum", "stat", "readlink", "cp", "mkdir", "rm", "rmdir", "chmod")
    vm.session.sync_dir(plant(vm.project, {"d/x": "1"}))
    shutil.rmtree(vm.project / "d")
    vm.session.sync_dir(plant(vm.project, {"d": "2"}))
    plant(vm.workspace, {"new/y": "3"})
    vm.session.pull_dir(vm.project)
    assert tree(vm.project) == tree(vm.workspace) == {"d": "2", "new/y": "3"}


def test_an_image_without_coreutils_cannot_pull_and_says_so(daemon_with_programs):
    vm = daemon_with_programs("rm")
    assert not vm.session.can_pull
    assert "coreutils" in vm.cli.refusal("ERR_PRECONDITION", "diff", vm.project)["suggestions"][0]


# ── Names ───────────────────────────────────────────────────────────────────────────────────────


@on_both_daemons
def test_attach_names_a_vm_only_once_it_accepts_the_token(vm, shell):
    address = ["attach", "--name", "new", "--endpoint", vm.daemon.url, "--agent-token"]
    shell.refusal("ERR_CREDENTIALS", *address, "wrong")
    assert microvm.NameRegistry().get("new") is None
    has(attached := shell.data(*address, vm.daemon.token), name="new", replaced=False, region="direct")
    assert mode_of(Path(attached["statePath"])) == 0o600
    assert shell("exec", "echo hi", "--name", "new").stdout == b"hi\n"
    has(names := shell.data("names", "--delete", "box"), deleted=["box"])
    assert ([row["name"] for row in names["names"]], vm.daemon.token in str(names)) == (["new"], False)


def test_a_name_record_saved_by_an_editor_works_here_and_in_another_state_directory(vm, shell):
    path = Path(microvm.NameRegistry().path("box"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    has(shell.data("attach", "--from", path, "--state-dir", "other"), name="box")
    has(shell.data("attach", "--from", "-", "--name", "twin", input=path.read_bytes()), name="twin")
    assert vm.cli.data("health", "--state-dir", "other")["bootstrapped"] is True


def test_a_name_is_not_taken_from_another_vm_and_a_damaged_one_can_be_removed(vm, shared_daemons, main):
    other = shared_daemons["plain"]
    assert main("attach", "--name", "box", "--endpoint", other.url, "--agent-token", other.token)[0] == 14
    Path(microvm.NameRegistry().path("box")).write_text("{")
    status, _, stderr = main("health", "--name", "box")
    assert (status, "names --delete box" in stderr) == (12, True)
    assert main("names", "--delete", "box")[0] == 0


def test_processes_share_a_history_that_holds_no_command_or_output(vm, shell):
    for process in [vm.cli.start("exec", f"echo private; exit {number}") for number in range(1, 7)]:
        finish(process, 13)
    events = shell.data("history", "box")["events"]
    assert [event["seq"] for event in events] == list(range(6))
    assert sorted(event["exitCode"] for event in events) == list(range(1, 7))
    assert "private" not in str(events)


def test_keepalive_ends_when_idle_when_elapsed_or_on_ctrl_c(start_daemon, shell):
    vm = DirectVm(start_daemon(), shell)
    has(vm.cli.data("keepalive", "--while-busy"), end="idle", polls=1, lastBusy=False)
    handle = vm.session.run(["cat"], stdin=True)
    has(vm.cli.data("keepalive", "--while-busy", "--for", "0.1", "--interval", "0.02"), end="elapsed", lastBusy=True)
    process = vm.cli.start("keepalive", "--json")
    read_until(process.stderr, b"Ctrl-C")
    process.send_signal(signal.SIGINT)
    has(json.loads(finish(process).stdout)["data"], end="stopped")
    with vm.session.keep_awake(0.02, while_busy=True) as keeper:
        handle.close_stdin()
        assert keeper.wait(PATIENCE).end == "idle"


@pytest.mark.parametrize("tolerated", [0, 2])
def test_keep_awake_gives_up_after_as_many_errors_as_it_was_told_to_bear(shell, serve, tolerated):
    polls = []

    def refuse(connection):
        polls.append(read_until(connection, b"\r\n\r\n"))
        connection.sendall(b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

    with microvm.Session.direct(f"http://127.0.0.1:{serve(refuse)}", "token") as session:
        raised(microvm.RetryableError, session.keep_awake(0.01, tolerated_errors=tolerated).wait, PATIENCE)
    assert len(polls) == tolerated + 1


def test_keepalive_bears_its_tolerated_errors_and_reports_its_interval(vm, shell, serve):
    has(vm.cli.data("keepalive", "--for", "0.01", "--interval", "2"), intervalSec=2)
    polls = []
    address = ["--endpoint", f"http://127.0.0.1:{serve(polls.append)}", "--agent-token", "token"]
    shell.refusal("ERR_RETRYABLE", "keepalive", *address, "--interval", "0.01", "--tolerated-errors", 1)
    assert len(polls) == 2


def test_a_dropped_keep_awake_lasts_as_long_as_its_session(vm):
    session = microvm.Session.direct(vm.daemon.url, vm.daemon.token)
    before = set(threading.enumerate())
    session.keep_awake(0.01)
    started = set(threading.enumerate()) - before
    gc.collect()
    time.sleep(0.05)
    assert any(thread.is_alive() for thread in started)
    session.close()
    del session
    gc.collect()
    eventually(lambda: not any(thread.is_alive() for thread in started), "the polling ends")


def test_a_dropped_keep_awake_that_has_failed_prints_nothing(monkeypatch):
    printed = []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    held = [microvm.Session.direct(f"http://127.0.0.1:{closed_port()}", "token").keep_awake(tolerated_errors=0)]
    eventually(lambda: not held[0].running, "its poll fails")
    held.clear()
    gc.collect()
    gc.collect()
    assert not printed


def test_a_record_with_half_an_identity_is_not_taken_for_one_with_none(vm):
    torn = dataclasses.replace(vm.session.name_record("torn"), identity_host_seed=base64.b64encode(bytes(32)).decode())
    raised(microvm.InvalidArgError, getattr, torn, "tunnel_identity")
    with microvm.Session.from_record(torn) as session:
        assert session.run_sync(["true"]).ok


def test_ls_watch_reads_the_ledger_until_its_limit_or_ctrl_c(shell):
    has(shell.data("ls", "--watch", "--interval-sec", "0.1", "--max-refreshes", 2)["watch"], refreshes=2, calls="none")
    process = shell.start("ls", "--watch", "--json")
    read_until(process.stderr, b"0 run")
    process.send_signal(signal.SIGINT)
    has(json.loads(finish(process).stdout)["data"]["watch"], interrupted=True)


def test_no_repr_shows_a_secret(vm):
    keys = [base64.b64encode(os.urandom(32)).decode() for _ in range(2)]
    vm.session.tunnel_identity = identity = microvm.TunnelIdentity(*keys)
    bearer = microvm.mint_bedrock_token_with_credentials("us-east-1", access_key_id="AKID", secret_access_key="hush")
    shown = [vm.session, vm.session.name_record("x"), vm.session.exec("x"), identity, bearer]
    shown += [microvm.Detached("local", "id", "url", vm.daemon.token, 1), microvm.Credentials("AKID", "hush", "hush")]
    text = repr(shown) + "".join(map(str, shown))
    assert [secret for secret in (vm.daemon.token, keys[0], bearer.expose()[:40], "hush") if secret in text] == []


@pytest.mark.parametrize("words", [["names"], ["ls"], ["history", "microvm-1"]])
def test_a_state_directory_that_cannot_be_read_is_named_and_is_neither_empty_nor_a_bug(main, tmp_path, words):
    state = tmp_path / "loop"
    state.symlink_to(state)  # which not even root can read
    status, _, stderr = main(*words, "--state-dir", str(state))
    assert (status, f"cannot read {state}" in stderr) == (12, True)


# ── Relays ──────────────────────────────────────────────────────────────────────────────────────


def reverse_at_end(connection):
    connection.sendall(drain(connection)[::-1])


def echo(connection):
    while data := connection.recv(65536):
        connection.sendall(data)


def ask_and_half_close(port, data):
    with dial(port) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return drain(connection)


def hears_nothing(port):
    with dial(port) as connection, contextlib.suppress(ConnectionError):
        return not drain(connection)
    return True


def start_relay(cli, command, guest_port, *flags):
    process = cli.start(command, f"0:{guest_port}", "--json", *flags)
    return process, int(read_until(process.stderr, rb"127.0.0.1:(\d+) leads")[1])


def test_a_tunnel_carries_connections_at_once_and_their_half_closes(vm, serve):
    process, port = start_relay(vm.cli, "tunnel", serve(reverse_at_end), "--max-connections", 4)
    with ThreadPoolExecutor(4) as pool:
        assert all(
            pool.map(lambda size: ask_and_half_close(port, NOISE[:size]) == NOISE[:size][::-1], (0, 1, 999, MIB))
        )
    has(json.loads(finish(process).stdout)["data"], connectionsServed=4, connectionsTruncated=0, interrupted=False)


@on_both_daemons
def test_ctrl_c_ends_a_tunnel_with_a_connection_open(vm, serve):
    process, port = start_relay(vm.cli, "tunnel", serve(echo))
    with dial(port) as connection:
        connection.sendall(b"ping")
        read_until(connection, b"ping")
        process.send_signal(signal.SIGINT)
        has(json.loads(finish(process).stdout)["data"], interrupted=True)
        assert drain(connection) == b""


def test_a_tunnel_reports_a_closed_guest_port_and_a_busy_local_one(vm, serve):
    with vm.session.tunnel(closed_port(), max_connections=1) as tunnel:
        assert hears_nothing(tunnel.local_port)
        report = tunnel.wait()
    assert (report.served, report.refused, report.ended[0].kind) == (0, 1, "refused")
    assert "cannot listen" in vm.cli.refusal("ERR_PRECONDITION", "tunnel", f"{serve(echo)}:80")["error"]


def test_a_relay_that_is_out_of_descriptors_pauses_between_tries_and_then_serves(vm, monkeypatch):
    tried_at = []
    accept = socket.socket.accept

    def accept_at_the_third_try(listener):
        tried_at.append(time.monotonic())
        if len(tried_at) < 3:
            raise OSError("Too many open files")
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", accept_at_the_third_try)
    with vm.session.port_forward(closed_port(), max_connections=1) as forward:
        socket.create_connection(("127.0.0.1", forward.local_port)).close()
        assert forward.wait().served == 1
    assert tried_at[2] - tried_at[0] > 0.1


def test_a_verified_tunnel_reaches_only_the_vm_that_holds_the_key(start_daemon, shared_daemons, shell, serve):
    ours, theirs, wrong = os.urandom(32), os.urandom(32), os.urandom(32)
    text = {
        key: base64.b64encode(key).decode() for seed in (ours, theirs, wrong) for key in (seed, agentd.x25519(seed))
    }
    daemon = start_daemon(bootstrap=False)
    daemon.bootstrap(identity_seed=text[theirs], identity_host_public_key=text[agentd.x25519(ours)])
    vm, other = DirectVm(daemon, shell), shared_daemons["ours"]
    shell.sessions.append(keyless := microvm.Session.direct(other.url, other.token))
    flags = [
        "--verify-identity",
        "--identity-host-seed-file",
        plant(shell.folder, {"seed": text[ours] + "\n"}) / "seed",
        "--identity-vm-public-key",
        text[agentd.x25519(theirs)],
    ]
    process, port = start_relay(vm.cli, "tunnel", serve(reverse_at_end), "--max-connections", 1, *flags)
    assert ask_and_half_close(port, NOISE[:200_000]) == NOISE[:200_000][::-1]
    has(json.loads(finish(process).stdout)["data"], connectionsServed=1, connectionsTruncated=0, connectionsUnproven=0)
    reached = []
    for session, seed, key in ((vm.session, wrong, theirs), (vm.session, ours, wrong), (keyless, ours, theirs)):
        identity = microvm.TunnelIdentity(text[seed], text[agentd.x25519(key)])
        with session.tunnel(serve(reached.append), verify_identity=identity, max_connections=1) as tunnel:
            assert hears_nothing(tunnel.local_port)
            assert "did not prove" in tunnel.wait().ended[0].detail
    assert reached == []


@pytest.fixture
def site(serve):
    """A guest's web server. `/meet` answers once six requests are in, and `/stream` ends once `go` is set."""

    class Site(http.server.BaseHTTPRequestHandler):
        protocol_version, meeting, go, disable_nagle_algorithm = (
            "HTTP/1.1",
            threading.Barrier(6),
            threading.Event(),
            True,
        )

        def answer(self):
            if self.path == "/socket":
                self.wfile.write(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nhello")
                return echo(self.connection)
            if self.path == "/stream":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\none\r\n")
                self.go.wait(PATIENCE)
                return self.wfile.write(b"3\r\ntwo\r\n0\r\n\r\n")
            if self.path == "/meet":
                self.meeting.wait(PATIENCE)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or str(self.headers).encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body))
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_POST = do_HEAD = answer

    Site.port = serve(Site)
    return Site


def browser(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE))


def fetch(connection, method, path, body=None, **headers):
    connection.request(method, path, body, headers)
    return (response := connection.getresponse()).status, response.read()


@on_both_daemons
def test_port_forward_keeps_a_connection_alive_and_adds_no_secret(vm, site):
    process, port = start_relay(vm.cli, "port-forward", site.port, "--max-connections", 1)
    with browser(port) as connection:
        assert fetch(connection, "POST", "/", NOISE) == (200, NOISE)
        assert fetch(connection, "HEAD", "/") == (200, b"")
        headers = fetch(connection, "GET", "/", Authorization="Basic mine")[1]
    assert (b"Basic mine" in headers, vm.daemon.token.encode() in headers) == (True, False)
    has(json.loads(finish(process).stdout)["data"], connectionsServed=1, connectionsRefused=0)


def test_port_forward_serves_requests_at_once_and_streams_replies(vm, site):
    def meet(_):
        with browser(forward.local_port) as connection:
            return fetch(connection, "GET", "/meet")[0]

    with (
        vm.session.port_forward(site.port) as forward,
        browser(forward.local_port) as slow,
        ThreadPoolExecutor(6) as pool,
    ):
        slow.request("GET", "/stream")
        assert (response := slow.getresponse()).read(3) == b"one"
        assert list(pool.map(meet, range(6))) == [200] * 6
        site.go.set()
        assert response.read() == b"two"


@on_both_daemons
def test_port_forward_carries_a_websocket_upgrade(vm, site):
    with vm.session.port_forward(site.port) as forward, dial(forward.local_port) as connection:
        connection.sendall(
            b"GET /socket HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"
        )
        read_until(connection, b"^HTTP/1.1 101 .*\r\n\r\nhello")
        connection.sendall(b"\x81\x02hi")
        read_until(connection, b"\x81\x02hi")
    assert forward.wait().upgrades == 1


def test_port_forward_refuses_a_foreign_host_and_explains_a_closed_port(vm, site):
    hosts = {"localhost:1": 200, "app.localhost": 200, "[::1]:80": 200, "": 403, "evil.example": 403}
    hosts |= {"localhost.evil.example": 403, "127.0.0.1.evil.example": 403}
    with vm.session.port_forward(site.port) as forward:
        for host, status in hosts.items():
            with browser(forward.local_port) as connection:
                assert fetch(connection, "GET", "/", Host="localhost")[0] == 200
                assert fetch(connection, "GET", "/", Host=host)[0] == status, host
    with vm.session.port_forward(port := closed_port()) as forward, browser(forward.local_port) as connection:
        status, text = fetch(connection, "GET", "/")
    assert (status, str(port).encode() in text) == (502, True)


def test_a_shell_on_a_terminal_resizes_takes_ctrl_c_and_loses_no_output(vm):
    def resize(rows, columns):
        fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    near, far = pty.openpty()
    with open(near, "r+b", buffering=0) as screen, open(far, "r+b", buffering=0) as terminal:
        resize(30, 100)
        settings, cli = termios.tcgetattr(terminal), vm.cli.having()
        cli.argv = [*cli.argv[:-1], f"import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); {MAIN}"]
        process = cli.start("shell", "--cwd", vm.workspace, stdin=terminal, stdout=terminal, start_new_session=True)
        eventually(lambda: termios.tcgetattr(terminal) != settings, "the terminal is raw")
        screen.write(b"echo $(stty size) $PWD\n")
        read_until(screen, re.escape(f"30 100 {vm.workspace}".encode()))
        resize(41, 123)
        screen.write(b"until stty size | grep 41; do sleep .02; done\n")
        read_until(screen, b"41 123")
        screen.write(f"{(sleep := unique_sleep())}\n".encode())
        wait_for_process(sleep)
        screen.write(b"\x03")
        wait_for_no_process(sleep)
        screen.write(b"exec seq 100000\n")
        read_until(screen, b"\n99999\r\n100000\r\n")
        finish(process)
        assert termios.tcgetattr(terminal) == settings


def test_a_shell_fed_from_a_pipe_ends_with_its_input(vm):
    done = vm.cli("shell", "--json", input=b"echo $((6 * 7))\n")
    assert b"42" in done.stderr
    has(json.loads(done.stdout)["data"], end="exited")


# ── Local sandboxes ─────────────────────────────────────────────────────────────────────────────

REMOUNT = """
import ctypes, sys
libc, folder = ctypes.CDLL(None), sys.argv[1]
for flags in (0, 0x10020000):  # as it is, and then in user and mount namespaces of its own
    libc.unshare(flags)
    print(libc.mount(None, folder.encode(), None, 0x1020, None), libc.umount2(folder.encode(), 2))
"""


def ordinary_user():
    """A Python that nobody can run, and how to become nobody."""
    identity = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": "/"}
    if os.geteuid() != 0:
        pytest.skip("needs root, to become another user; the caller is already an ordinary one")
    if subprocess.run(["unshare", "--map-root-user", *UNSHARE[1:], "true"], capture_output=True, **identity).returncode:
        pytest.skip("an ordinary user may not make namespaces here")
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3", "/usr/local/bin/python3"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run(
                [python, "-c", "import ctypes, venv; str.removeprefix"], capture_output=True, check=True, **identity
            )
            return python, {key: value for key, value in identity.items() if key != "cwd"}
    pytest.skip("there is no Python 3.9 that an ordinary user can run")


@pytest.fixture(scope="module", params=["caller", "nobody"])
def host(request, kit):
    """A user with secrets, a virtual environment that the sandbox borrows, and a running sandbox named `shared`."""
    python, identity = ordinary_user() if request.param == "nobody" else (sys.executable, {})
    with tempfile.TemporaryDirectory(prefix="microvm-host-") as name:
        folder = plant(Path(name).resolve(), {"home/.aws/credentials": "[other]\nnote = host-secret\n"})
        subprocess.run([python, "-m", "compileall", "-q", kit], check=True, umask=0o022)
        subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True, umask=0o022)
        (folder / "venv/lib").chmod(0o777)
        if identity:
            os.chown(folder, NOBODY, NOBODY)
            os.chown(folder / "home", NOBODY, NOBODY)
        with contextlib.closing(Shell(kit, folder, folder / "venv/bin/python", **identity)) as host:
            host.env |= {"PATH": os.defpath, "HOST_SECRET": "host-secret", **DUMMY_KEYS}
            host.launched = host.data("run", "--local", "--keep", "--vm-name", "shared", "--launch-env", "GIVEN=yes")
            host.inside = lambda script, *flags: host("exec", script, "--name", "shared", *flags).stdout.decode()
            yield host


def host_project(host, files):
    project = plant(Path(tempfile.mkdtemp(dir=host.folder)), files)
    if host.identity:
        for path in (project, *project.rglob("*")):
            os.lchown(path, NOBODY, NOBODY)
    return project


def own_state(host, name):
    """The same user with an empty state directory, within the one that is cleared up."""
    other = host.having(MICROVM_STATE_DIR=str(host.state / name))
    other.state = host.state / name
    return other


def leftovers(state):
    """The state's files, but for those that outlive a VM on purpose: history, bytecode, and what a pull saved."""
    lasting = re.compile(r"(history|bytecode)/[^/]+|patches/(?!incoming-).+").fullmatch
    return [path for path in state.rglob("*") if not (path.is_dir() or lasting(str(path.relative_to(state))))]


def ancestors(pid):
    """A sandboxed process and those above it, up to its supervisor."""
    line = [pid]
    while b"supervisor" not in Path(f"/proc/{line[-1]}/cmdline").read_bytes():
        line.append(int(process_status(line[-1])[1]))
    return [*line, int(process_status(line[-1])[1])]


def process_status(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return ["Z"]


def wait_until_gone(pids):
    eventually(lambda: {process_status(pid)[0] for pid in pids} == {"Z"}, "every process of the sandbox ends")


@needs_namespaces
def test_a_sandbox_sees_nothing_of_the_callers(host):
    script = f"""env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline {host.folder}/home/.aws/credentials
    ls -A ~ /home /workspace {host.folder}; echo; hostname"""
    seen = host.inside(script)
    assert ("GIVEN=yes" in seen, "agentd" in seen, seen.endswith("microvm\n")) == (True, True, True)
    secrets = ["host-secret", *DUMMY_KEYS.values(), host.launched["agentToken"], MAIN, "\n.aws\n", "\nstate\n"]
    assert [secret for secret in secrets if secret in seen] == []
    assert host.launched["egressPosture"] == "sealed"


@needs_namespaces
def test_a_sandbox_can_neither_write_to_nor_remount_a_host_folder(host):
    borrowed = host.folder / "venv/lib"
    script = (
        f"python3 -c {shlex.quote(REMOUNT)} {borrowed}; touch {borrowed}/written 2>&1; touch /tmp/a ~/a && echo own"
    )
    assert re.fullmatch(r"-1 -1\n-1 -1\n.*Read-only file system\nown\n", host.inside(script))
    assert not (borrowed / "written").exists()
    mounts = [row.split() for row in host.inside("cat /proc/self/mountinfo").splitlines()]
    assert {row[4] for row in mounts if "ro" not in row[5].split(",")} <= {"/", "/proc", "/dev/pts"}


@needs_namespaces
def test_root_inside_is_not_root_outside(host):
    host.inside(sleep := unique_sleep(), "--detach", "--exec-id", "outsider")
    assert Path(f"/proc/{wait_for_process(sleep)}").stat().st_uid != 0
    assert host.inside("id -u") == "0\n"
    assert host.data("kill", "outsider", "--name", "shared")["killed"] is True


@needs_namespaces
def test_a_sandbox_has_a_network_only_with_egress(host, serve):
    port = serve(lambda connection: connection.sendall(b"reached"))
    probe = f"import socket; s = socket.socket(); print(s.connect_ex(('127.0.0.1', {port})) == 0 and s.recv(9))"
    script = f"python3 -c {shlex.quote(probe)}"
    assert host.inside(script) == "False\n"
    has(host.data("run", "--local", "--egress", "--exec", script), stdout="b'reached'\n", egressPosture="open")


@needs_namespaces
def test_a_command_can_run_as_another_user_who_owns_the_project(host):
    project = host_project(host, {"d/file": "1"})
    done = host("run", project, "--local", "--user", "1000", "--pull", "--exec", "echo 2 >d/file; id -u; echo $HOME")
    assert (done.stdout, tree(project)) == (b"1000\n/home/agent\n", {"d/file": "2\n"})


@needs_namespaces
def test_run_uploads_runs_pulls_and_leaves_nothing_even_from_a_deep_state_directory(host):
    deep, project = own_state(host, "deep/" * 40), host_project(host, {"a": "1", "b": "1", ".env": "secret"})
    script = r"ls -A; printf '\377' >&2; echo 2 >a; rm b; exit 3"
    done = deep.having(MICROVM_BACKEND="local")("run", project, "--pull", "--quiet", "--exec", script, status=13)
    assert (done.stdout, done.stderr) == (b"a\nb\n", b"\xff")
    assert (tree(project), leftovers(deep.state)) == ({"a": "2\n", ".env": "secret"}, [])


@needs_namespaces
def test_a_named_sandbox_freezes_wakes_and_ends_without_a_trace(host):
    host = own_state(host, "lifecycle")
    microvm_id = host.data("run", "--local", "--keep", "--vm-name", "box")["microvmId"]
    script = f"{(sleep := unique_sleep())} & read x; head -c 8192 /dev/zero; echo word; wait"
    follower = host.start("exec", script, "--stdin", "--name", "box")
    pids = ancestors(wait_for_process(sleep))
    has(host.data("suspend", "box"), state="SUSPENDED", microvmId=microvm_id)
    eventually(lambda: process_status(pids[0])[0] == "T", "the command is frozen")
    assert "resume" in host.refusal("ERR_PRECONDITION", "exec", "true", "--name", "box")["suggestions"][0]
    waiter = host.start("wait", "box", "--dense")
    has(host.data("resume", "box"), state="RUNNING")
    assert finish(waiter).stdout.decode() == f"{microvm_id}\tRUNNING\n"
    follower.stdin.write(b"\n")
    read_until(follower.stdout, b"word\n")
    assert [run["microvmId"] for run in host.data("ls")["runs"]] == [microvm_id]
    has(host.data("terminate", "box", "--wait"), state="TERMINATED", leaked=[])
    wait_until_gone(pids)
    assert b"has ended" in finish(follower, 12).stderr
    events = [event["event"] for event in host.data("history", microvm_id)["events"]]
    assert [event for event in events if event != "hookObserved"] == ["launched", "suspended", "resumed", "terminated"]
    assert leftovers(host.state) == []


@needs_namespaces
def test_no_secret_is_in_an_argument_or_a_file_that_others_can_read(host):
    token = host.launched["agentToken"]
    holders = [path for path in host.state.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    assert ({mode_of(path) for path in holders}, processes_with(token)) == ({0o600}, [])
    assert {mode_of(folder) for folder in host.state.glob("local/*")} == {0o700}


@needs_namespaces
def test_a_sandbox_ends_at_its_maximum_duration(shell):
    shell("run", "--local", "--keep", "--vm-name", "brief", "--max-duration-sec", 2)
    has(shell.data("wait", "brief", "--state", "TERMINATED"), state="TERMINATED")
    assert "has ended" in shell.refusal("ERR_PRECONDITION", "exec", "true", "--name", "brief")["error"]
    shell.refusal("ERR_WINDOW_CLOSED", "resume", "brief")
    shell("terminate", "brief")
    assert leftovers(shell.state) == []


@needs_namespaces
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGHUP", "closed stdout"])
def test_run_tears_down_however_it_is_ended(shell, ending):
    process = shell.start("run", "--local", "--exec", f"{(sleep := unique_sleep())} & while echo; do sleep .02; done")
    pids = ancestors(wait_for_process(sleep))
    if ending == "closed stdout":
        process.stdout.close()
    else:
        process.send_signal(getattr(signal, ending))
    assert (process.wait(PATIENCE), b"Traceback" in process.stderr.read()) == (11, False)
    wait_until_gone(pids)
    assert leftovers(shell.state) == []


@needs_namespaces
def test_a_conflict_after_run_saves_the_vms_work_as_a_patch(shell):
    project = plant(shell.folder / "project", {"a": "1\n"})
    script = f"echo vm >a; {(sleep := unique_sleep())}"
    process = shell.start("run", project, "--local", "--pull", "--json", "--exec", script)
    pid = wait_for_process(sleep)
    plant(project, {"a": "mine\n"})
    os.kill(pid, signal.SIGTERM)
    has(data := json.loads(finish(process, 16).stdout)["data"], conflicts=["a"], leaked=[])
    assert (tree(project), Path(data["patch"]).read_text()[-10:]) == ({"a": "mine\n"}, "-mine\n+vm\n")


@needs_namespaces
def test_a_new_vm_under_an_old_name_deletes_nothing_here_and_gets_everything(shell):
    files = tree(project := plant(shell.folder / "project", {"a": "1", "d/b": "2"}))
    shell("run", project, "--local", "--keep", "--vm-name", "box")
    shell("terminate", "box")
    shell("run", "--local", "--keep", "--vm-name", "box")
    has(shell.data("pull", project, "--name", "box", "--force"), changes=[])
    has(shell.data("sync", project, "--name", "box"), uploadedMembers=3)
    assert (tree(project), shell("exec", "cat a d/b", "--name", "box").stdout) == (files, b"12")


@needs_namespaces
def test_two_launches_that_race_for_a_name_leave_one_sandbox(shell):
    racers = [shell.start("run", "--local", "--keep", "--vm-name", "prize") for _ in range(2)]
    assert sorted(finish(racer, None).returncode for racer in racers) == [0, 14]
    assert len(list(shell.state.glob("local/*"))) == 1


@needs_namespaces
def test_each_item_runs_in_a_sandbox_of_its_own_and_a_failure_stops_no_other(shell):
    plant(shell.folder, {"items": "\ufeffone\r\n\r\n$(bad) 'x\r\nthree"})
    script = 'ls; touch mark; echo "$MICROVM_ITEM"; [ "$MICROVM_ITEM" != one ]'
    rows = shell.data("run", "--local", "--each", "items", "--parallel", 2, "--exec", script, status=13)["results"]
    assert [(row["stdout"], row["execExitCode"]) for row in rows] == [("one\n", 1), ("$(bad) 'x\n", 0), ("three\n", 0)]
    assert leftovers(shell.state) == []


@needs_namespaces
def test_the_sdk_takes_a_sandbox_through_its_life(shell):
    with microvm.Sandbox.local() as sandbox:
        session = sandbox.run(identity=True)
        session.verify_identity(sandbox.tunnel_identity)
        with ThreadPoolExecutor(32) as pool:
            results = pool.map(lambda _: session.run_sync("sleep .01 & exit 7", shell=True), range(200))
            assert {result.exit_code for result in results} == {7}
        zombies = "grep -l 'State:.Z' /proc/[0-9]*/status"
        eventually(lambda: not session.run_sync(zombies, shell=True).stdout, "no zombie stays")
        handle = session.run(["cat"], stdin=True)
        microvm.NameRegistry().register("box", sandbox)
        assert sandbox.suspend() == microvm.Sandbox.from_name(None, "box").lifecycle == "SUSPENDED"
        sandbox.resume()
        handle.write_stdin(b"awake", eof=True)
        assert handle.wait().stdout == "awake"
        assert session.agent_token not in repr(sandbox)
        raised(microvm.PreconditionError, sandbox.run)
    assert (sandbox.lifecycle, sandbox.terminate().leaked, leftovers(shell.state)) == ("TERMINATED", False, [])
    raised(microvm.PreconditionError, session.health)


@needs_namespaces
def test_auto_resume_wakes_a_sandbox_at_the_next_command(shell):
    shell("run", "--local", "--keep", "--vm-name", "box", "--auto-resume")
    shell("suspend", "box")
    assert shell("exec", "echo awake", "--name", "box").stdout == b"awake\n"


@needs_namespaces
def test_a_sandbox_that_a_command_woke_is_running_again(shell):
    with microvm.Sandbox.local() as sandbox:
        session = sandbox.run(auto_resume=True)
        for _ in range(2):
            assert sandbox.suspend() == sandbox.lifecycle == "SUSPENDED"
            assert session.run_sync(["echo", "awake"]).stdout == "awake\n"
            assert sandbox.lifecycle == "RUNNING"


@needs_namespaces
def test_whoever_adopts_a_sandbox_from_another_state_directory_can_end_it(shell):
    elsewhere = shell.state / "elsewhere"
    sleep = unique_sleep()
    with microvm.Sandbox.local(state_dir=elsewhere) as first:
        first.run().run(sleep, shell=True)
        pids = ancestors(wait_for_process(sleep))
        detached = first.detach()
    adopted = microvm.Sandbox.adopt(**detached.to_dict())
    assert adopted.lifecycle == "RUNNING"
    assert adopted.terminate().failures == []
    wait_until_gone(pids)
    assert leftovers(elsewhere) == []


@needs_namespaces
def test_a_local_sandbox_ignores_a_region_that_is_not_one_of_aws(shell, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "auto")
    assert shell("run", "--local", "--exec", "echo hi").stdout == b"hi\n"
    with microvm.Sandbox.local() as sandbox:
        assert sandbox.run().run_sync(["true"]).ok


@needs_namespaces
def test_a_fan_out_takes_the_options_of_a_launch(shell):
    fan = microvm.FanOut("ab", region=microvm.LocalPlatform(), ready_timeout=30, launch_env={"GIVEN": "yes"})
    outcomes = fan.run(lambda session, item: session.run_sync(f"echo {item} $GIVEN", shell=True).stdout)
    assert [(row.error, row.value) for row in outcomes] == [(None, "a yes\n"), (None, "b yes\n")]


CONNECTOR = "arn:aws:lambda:us-east-1:123456789012:network-connector:private"


@pytest.mark.parametrize(
    ("option", "value"),
    [("image_identifier", "python:3.12-slim"), ("image_version", "1"), ("egress_network_connectors", [CONNECTOR])],
)
def test_the_sdk_refuses_by_name_what_a_local_sandbox_cannot_honour(shell, option, value):
    with microvm.Sandbox.local() as sandbox:
        assert option in str(raised(microvm.InvalidArgError, sandbox.run, **{option: value}))
    assert leftovers(shell.state) == []


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--image", "python:3.12-slim"),
        ("--image-version", "1"),
        ("--egress-network-connector", CONNECTOR),
        ("--dockerfile", "Dockerfile"),
    ],
)
def test_the_cli_refuses_by_name_what_a_local_sandbox_cannot_honour(shell, flag, value):
    plant(shell.folder, {"Dockerfile": "FROM debian\n"})
    failure = shell.envelope("run", "--local", flag, value, "--exec", "true", status=2)
    assert flag in re.findall(r"--[\w-]+", failure["error"])
    assert leftovers(shell.state) == []


@needs_namespaces
def test_where_namespaces_are_denied_it_refuses_and_names_the_remedy(shell):
    deny = 'echo 0 >/proc/sys/user/max_user_namespaces; exec "$@"'  # the limit of this new namespace alone
    wrapper = ["unshare", "--user", "--map-root-user", "sh", "-ec", deny, "sh"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("cannot set a namespace's limits here")
    shell.argv = [*wrapper, *shell.argv]
    envelope = shell.refusal("ERR_PRECONDITION", "run", "--local", "--exec", f"touch {shell.folder}/ran")
    assert ("max_user_namespaces is 0" in envelope["error"], "--docker" in envelope["suggestions"][0]) == (True, True)
    assert ((shell.folder / "ran").exists(), leftovers(shell.state)) == (False, [])


@needs_namespaces
def test_run_pull_brings_work_home_while_a_file_is_still_being_written(host):
    project = host_project(host, {"a": "1"})
    script = "echo work >result; echo x >log; (while :; do echo x >>log; done) >/dev/null 2>&1 &"
    host("run", project, "--local", "--pull", "--exec", script)
    has(tree(project), result="work\n")
    assert set(tree(project)["log"]) == set("x\n")


@needs_namespaces
def test_work_that_neither_a_pull_nor_a_patch_can_save_keeps_its_vm(host):
    host, project = own_state(host, "rescue"), host_project(host, {"a": "1"})
    script = f"echo theirs >a; head -c 68000000 /dev/zero >big; {(sleep := unique_sleep())}; true"
    run = host.start("run", project, "--local", "--pull", "--exec", script)
    sleeper = wait_for_process(sleep)
    (project / "a").write_text("ours")
    os.kill(sleeper, signal.SIGTERM)
    name = re.search(r"unpulled-\w+", finish(run, status=16).stderr.decode())[0]
    host("pull", project, "--force", "--name", name)
    assert ((project / "a").read_text(), (project / "big").stat().st_size) == ("theirs\n", 68000000)
    host("terminate", name)


@needs_root
@needs_namespaces
def test_a_project_and_a_socket_under_a_system_folder_are_hidden_too(shell):
    connect = 'python3 -c "import socket; socket.socket(socket.AF_UNIX).connect(\\"/opt/s\\")" 2>/dev/null'
    inside = f"cat /opt/tool /opt/project/.env; {connect}"
    shown = shlex.join([*shell.argv, "run", "/opt/project", "--local", "--exec", inside])
    serve = "import socket, subprocess, sys; s = socket.socket(socket.AF_UNIX); s.bind('/opt/s'); s.listen()"
    serve += "; import os; os.chmod('/opt/s', 0o666); sys.exit(subprocess.call(sys.argv[1], shell=True))"
    script = (
        "mount -t tmpfs -o mode=755 x /opt; mkdir /opt/project; echo tool >/opt/tool; echo secret >/opt/project/.env"
    )
    argv = ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh", sys.executable, "-c", serve, shown]
    if sys.executable.startswith("/opt") or sys.base_prefix.startswith("/opt"):
        pytest.skip("this Python is in /opt, which the test covers")
    done = finish(shell.spawn(argv, umask=0o022), 13)
    assert done.stdout == b"tool\n", done.stderr


# ── What a local sandbox sees ───────────────────────────────────────────────────────────────────

# Runs in a mount namespace of its own, where /etc is a copy and /opt is empty. argv: the user's id, then the launch.
THROWAWAY_MACHINE = r"""
import os, pathlib, socket, subprocess, sys
user, *cli = int(sys.argv[1]), *sys.argv[2:]
def put(name, text, mode=0o644):
    path = pathlib.Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text)
    os.chown(path, 0, user)
    path.chmod(mode)
def run(*words):
    env = {**os.environ, "PATH": "/opt/go/bin:/opt/site:/usr/bin:/bin"}
    subprocess.run([*cli, *words], check=True, user=user, group=user, extra_groups=[], cwd="/opt/site", env=env)
for name in ("/opt/site/settings", "/opt/aws/credentials", "/opt/keys/id", "/etc/apt/auth.conf"):
    put(name, "planted\n")
for name in ("/etc/service.key", "/opt/go/service.key"):
    put(name, "planted\n", 0o640)
put("/etc/pip.conf", "index-url = https://ci:pl@nted-planted@mirror.example/simple\n")
put("/etc/environment", 'API_TOKEN="planted too"\n')
put("/opt/go/etc/npmrc", "//mirror.example/:_authToken=planted\n")
put("/opt/go/bin/gotool", "#!/bin/sh\necho found\n", 0o755)
put("/opt/go/release", "linked\n")
os.symlink("../opt/go/release", "/etc/go-release")
os.symlink("/opt/aws", os.environ["HOME"] + "/.aws")
os.mkdir(os.environ["HOME"] + "/.ssh")
os.symlink("/opt/keys/id", os.environ["HOME"] + "/.ssh/id")
os.mkdir("/opt/go/disk")
subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "disk", "/opt/go/disk"], check=True)
os.mkfifo("/opt/go/bin/pipe")
os.chmod("/opt/go/bin/pipe", 0o666)
reader = os.open("/opt/go/bin/pipe", os.O_RDONLY | os.O_NONBLOCK)
run("run", "--local", "--keep", "--vm-name", "box", "--mount", "/opt/go:/data")
servers = []
for folder in ("/etc", "/opt", "/opt/go/bin", "/opt/go/disk"):
    os.chdir(folder)
    servers.append(socket.create_server("late.sock", family=socket.AF_UNIX))
    os.chmod("late.sock", 0o666)
run("exec", "--name", "box", sys.stdin.read())
run("terminate", "box")
"""
THROWAWAY_FOLDERS = (
    "mount -t tmpfs -o mode=755 x /opt; cp -a /etc /opt/etc; mount --bind /opt/etc /etc;"
    ' mount -t tmpfs -o mode=755 x /opt; exec "$@"'
)
REACH = """
import os, socket
folders = ["/etc", "/opt", "/opt/go/bin", "/opt/go/disk", "/data/bin", "/data/disk"]
print("reached", [f for f in folders if socket.socket(socket.AF_UNIX).connect_ex(f + "/late.sock") == 0])
try:
    os.open("/opt/go/bin/pipe", os.O_WRONLY | os.O_NONBLOCK)
except OSError as error:
    print("pipe:", error.strerror)
"""


@needs_root
@needs_namespaces
def test_the_system_folders_show_programs_but_no_socket_pipe_or_secret(host):
    if any(os.path.realpath(path).startswith("/opt") for path in (host.argv[0], sys.executable)):
        pytest.skip("this Python is in /opt, which the test covers")
    home = host_project(host, {})
    files = (
        "/opt/site/* /opt/aws/* /opt/keys/* /etc/apt/auth.conf /etc/service.key /opt/go/service.key /data/service.key"
    )
    files += " /etc/pip.conf /etc/environment /opt/go/etc/npmrc /data/etc/npmrc /etc/go-release"
    script = f"python3 -c {shlex.quote(REACH)}; cat {files} 2>/dev/null; gotool; echo $PATH | grep -c site; true"
    argv = ["unshare", "--mount", "sh", "-ec", THROWAWAY_FOLDERS, "sh", sys.executable, "-c", THROWAWAY_MACHINE]
    argv += [str(host.identity.get("user", 0)), *host.argv]
    machine = own_state(host, "machine").having(HOME=str(home))
    process = machine.spawn(argv, user=0, group=0, umask=0o022)
    assert (
        "reached []\npipe: No such device or address\n"
        'index-url = https://mirror.example/simple\nAPI_TOKEN=""\n'
        "//mirror.example/:_authToken=\n//mirror.example/:_authToken=\nlinked\nfound\n0\n"
    ) in finish(process, 0, script.encode()).stdout.decode()


@needs_namespaces
@pytest.mark.parametrize("user", ["root", "agent"])
def test_each_user_finds_the_programs_in_their_own_local_bin(host, user):
    script = (
        "mkdir -p ~/.local/bin; ln -s /bin/pwd ~/.local/bin/mine; command -v mine; sh -lc 'command -v mine'; echo ~"
    )
    found, at_login, home = host.inside(f"{script}; rm -r ~/.local", "--user", user).split()
    assert found == at_login == f"{home}/.local/bin/mine"


@needs_namespaces
def test_etc_is_the_guests_own_and_sys_shows_only_the_processors(host):
    script = "find /etc ! -user root -size -1024k; echo >>/etc/profile && ls /sys /sys/devices/system/cpu/online"
    assert host.inside(script).split() == ["/sys/devices/system/cpu/online", "/sys:", "devices"]


@needs_namespaces
def test_mounts_show_folders_and_files_read_only_and_never_the_state(host):
    data = host_project(host, {"a": "one\n", "b": "two\n"})
    subprocess.run(["chmod", "-R", "a+rwX", data], check=True)
    mounts = [data, f"{data}/b:/usr/local/new/b", f"{data}:/mnt/d", f"{data}/b:/mnt/d/deep/b"]
    script = f"cat {data}/a /usr/local/new/b /mnt/d/deep/b; echo >/mnt/d/a; echo >/mnt/d/deep/b; ls -A /mnt/d/state"
    stateful = host.having(MICROVM_STATE_DIR=str(data / "state"))
    done = stateful("run", "--local", *as_flags({"mount": mounts}), "--exec", script)
    assert (done.stdout, done.stderr.count(b"Read-only")) == (b"one\ntwo\ntwo\n", 2)


@needs_namespaces
@pytest.mark.parametrize(
    ("mount", "cause"),
    [
        ("absent:/data", "absent: No such file"),
        ("/usr:ro", "absolute GUEST"),
        ("/usr:/workspace/usr", "the sandbox needs"),
        ("/proc:/data", "processes"),
        ("/dev/null:/data", "neither a file nor a folder"),
        ("state:/data", "state directory"),
    ],
)
def test_a_mount_that_cannot_be_shown_is_refused_with_the_cause(shell, mount, cause):
    assert cause in shell.refusal("ERR_INVALID_ARG", "run", "--local", "--mount", mount, "--exec", "true")["error"]
    assert leftovers(shell.state) == []


def test_a_mount_is_refused_by_name_on_aws(shell):
    words = ["run", "--region", "us-east-1", "--image", "tools", "--mount", "/usr", "--exec", "true"]
    assert "--mount" in shell.refusal("ERR_INVALID_ARG", *words)["error"]


@needs_tomllib
def test_a_project_file_cannot_ask_for_a_mount(shell):
    plant(shell.folder, {"microvm.toml": 'mount = ["/usr:/data"]'})
    assert "mount: there is no such key" in shell.envelope("run", "--local", "--exec", "true", status=None)["error"]


# ── Local guards ────────────────────────────────────────────────────────────────────────────────

CALL_ERRORS = """
import ctypes, errno, json, sys
libc = ctypes.CDLL(None, use_errno=True)
for call in json.loads(sys.argv[1]):
    failed = libc.syscall(*map(ctypes.c_long, call + [0] * 5)) == -1
    print(errno.errorcode[ctypes.get_errno()] if failed else "made")
"""
FILTERED_CALLS = [  # the numbers on x86_64 and aarch64, arguments that an unfiltered call fails otherwise, the error
    (272, 97, [-1], "EPERM"),  # unshare
    (56, 220, [0x10000200], "EPERM"),  # clone, of a user namespace
    (435, 435, [], "ENOSYS"),  # clone3
    (308, 268, [-1, 0], "EPERM"),  # setns
    (165, 40, [1, 1, 1], "EPERM"),  # mount
    (250, 219, [-1], "EPERM"),  # keyctl
    (425, 425, [], "EPERM"),  # io_uring_setup
    (321, 280, [-1], "EPERM"),  # bpf
    (41, 198, [40 + (1 << 32), -1], "EPERM"),  # socket, of AF_VSOCK in the bits that the kernel reads
    (135, 92, [0x40000], "EPERM"),  # personality
    (468, 468, [-1], "ENOSYS"),  # newer than the filter
    (0x40000000 + 272, 0x40000000 + 97, [-1], "ENOSYS"),  # unshare by x32
]
FORK_UNTIL_REFUSED = """
import os, time
try:
    for _ in range(150):
        if os.fork() == 0:
            break
except OSError:
    print("refused", flush=True)
time.sleep(60)
"""


def cgroups_of(state):
    return [
        Path(group)
        for record in state.glob("local/*/cgroups.json")
        for group in json.loads(record.read_text())["groups"]
    ]


@needs_namespaces
@pytest.mark.parametrize("flags", [[], ["--user", "1000"]], ids=["root", "agent"])
def test_a_command_is_denied_the_calls_that_docker_denies_and_is_the_first_to_be_killed(host, flags):
    is_x86 = os.uname().machine == "x86_64"
    calls = [[x86 if is_x86 else arm, *arguments] for x86, arm, arguments, _ in FILTERED_CALLS]
    said = host.inside(shlex.join(["/usr/bin/python3", "-c", CALL_ERRORS, json.dumps(calls)]), *flags)
    assert said.split() == [row[-1] for row in FILTERED_CALLS]
    assert host.inside("cat /proc/self/oom_score_adj; true", *flags) == "1000\n"


@needs_namespaces
def test_the_daemon_is_bound_by_the_same_filter_as_its_commands(host):
    daemon, command = (host.inside(f"grep ^Seccomp /proc/{pid}/status").split() for pid in (1, "self"))
    assert (daemon, daemon[1]) == (command, "2")


@needs_namespaces
@pytest.mark.skipif(not shutil.which("gcc") or os.uname().machine != "x86_64", reason="needs gcc on x86_64")
def test_a_32_bit_call_ends_its_process(host):
    source = 'int main(void) { __asm__ volatile("int $0x80" : : "a"(20)); return 0; }'
    said = host.inside(f"cd /tmp; echo '{source}' | gcc -x c -o abi - && ./abi; kill -l $?")
    assert said in ("SYS\n", "SEGV\n")  # the second where the kernel has no 32-bit calls at all


@needs_namespaces
def test_files_of_owners_that_the_sandbox_lacks_can_be_unpacked_copied_and_given_away(host):
    script = """cd $(mktemp -d); echo hi >f; for id in 1000 3000000; do
    tar cf a.tar --owner=$id --group=$id f && tar xf a.tar && chown -h $id:$id f && cat f; done
    cp -a /bin/sh . && echo copied"""
    assert host.inside(script) == "hi\nhi\ncopied\n"


@needs_namespaces
def test_codex_runs_without_its_own_sandbox_where_it_could_not_make_one(host):
    script = microvm.AgentSpec.codex().command("task").partition("fi && ")[2]
    assert "-s danger-full-access task" in host.inside(f'codex() {{ echo "$@"; }}; {script}')


@needs_namespaces
@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit")
def test_commands_run_out_of_processes_while_the_daemon_can_still_kill_them(host):
    if not host.identity and os.geteuid() != 0:
        pytest.skip("the caller's other processes would count against the small limit")
    host = own_state(host, "forks")
    host.argv = ["prlimit", "--nproc=200", *host.argv]
    host("run", "--local", "--keep", "--vm-name", "box")
    script = shlex.join(["python3", "-c", FORK_UNTIL_REFUSED])
    read_until(host.start("exec", script, "--exec-id", "forks", "--name", "box").stdout, b"refused")
    has(host.data("kill", "forks", "--name", "box"), killed=True)
    assert host("exec", "echo again", "--name", "box").stdout == b"again\n"
    host("terminate", "box")


@needs_namespaces
def test_a_memory_size_binds_at_four_times_the_baseline_or_is_refused(host):
    host = own_state(host, "memory")
    done = host("run", "--local", "--keep", "--vm-name", "box", "--memory", 512, status=None)
    if done.returncode:
        assert (b"--memory" in done.stderr, b"--docker" in done.stderr) == (True, True)
        return
    groups = cgroups_of(host.state)
    files = [group / name for group in groups for name in ("memory.max", "memory.limit_in_bytes")]
    (limit,) = filter(Path.exists, files)
    assert int(limit.read_text()) == 2048 * MIB
    said = host("exec", "df --output=size -m /; cat /proc/self/cgroup", "--name", "box").stdout.decode()
    assert (said.split()[1], limit.parent.name in said) == ("1024", True)
    host("terminate", "box")
    assert not any(map(Path.exists, groups))


@needs_namespaces
@pytest.mark.parametrize(
    ("inner", "parent"),
    [
        ({"cgroup.subtree_control": "cpu memory pids"}, "user/apps"),
        ({"cgroup.subtree_control": "pids"}, "user"),
        ({"cgroup.subtree_control": "memory pids", "cgroup.type": "domain threaded"}, "user"),
    ],
)
def test_under_cgroup_v2_one_group_has_both_limits(tmp_path, monkeypatch, inner, parent):
    tree = tmp_path / "cgroup"
    plant(tree / "user", {"cgroup.procs": "", "cgroup.subtree_control": "memory pids", "memory.max": "max"})
    plant(tree / "user/apps", {"cgroup.procs": "", **inner})
    plant(tree / "user/apps/shell", {"cgroup.procs": "", "memory.max": str(256 * MIB), "pids.max": "400"})
    read = microvm.kernel_setting
    monkeypatch.setattr(microvm, "_CGROUP_MOUNT", str(tree))
    monkeypatch.setattr(
        microvm, "kernel_setting", lambda path: "0::/user/apps/shell" if path == "/proc/self/cgroup" else read(path)
    )
    limits = microvm.make_local_limits(str(tmp_path / "microvm-local-1"), 2048 * MIB)
    (group,) = map(Path, limits["control_groups"])
    assert group.parent == tree / parent
    written = {file.name: int(file.read_text()) for file in group.iterdir()}
    assert written == {"memory.max": 256 * MIB, "memory.swap.max": 0, "pids.max": limits["processes"]}
    assert limits["processes"] <= 300


@needs_namespaces
def test_gc_removes_the_control_groups_of_a_killed_supervisor(shell):
    shell("run", "--local", "--keep", "--vm-name", "box")
    if not (groups := cgroups_of(shell.state)):
        pytest.skip("this user may make no control group")
    shell("exec", sleep := unique_sleep(), "--detach", "--name", "box")
    pids = ancestors(wait_for_process(sleep))
    os.kill(pids[-1], signal.SIGKILL)
    wait_until_gone(pids)
    shell("gc", "--all", "--yes")
    assert not any(map(Path.exists, groups))


@needs_namespaces
def test_a_launch_within_a_seccomp_filter_names_it_and_offers_docker(host, kit):
    host("cp", kit / "microvm.py", "vm:/tmp/microvm.py", "--name", "shared")
    said = host.inside("cd /tmp; cp /agentd agentd.py; python3 microvm.py run --local --exec true 2>&1; true")
    assert ("a seccomp filter" in said, "--docker" in said) == (True, True)


# ── A local sandbox's start ─────────────────────────────────────────────────────────────────────


@pytest.fixture
def uncached(tmp_path):
    """The CLI, from a copy of the two files beside which Python can cache nothing."""
    copy = plant(tmp_path / "copy", {"__pycache__": ""})
    for name in ("microvm.py", "agentd.py"):
        shutil.copy(HERE / name, copy)
    (tmp_path / "work").mkdir()
    with contextlib.closing(Shell(copy, tmp_path / "work")) as shell:
        shell.daemon_file = copy / "agentd.py"
        yield shell


def local_greeting(shell):
    return shell("run", "--local", "--exec", "hostname").stdout.split()


def bytecode_inodes(shell):
    return {path.name: path.stat().st_ino for path in (shell.state / "bytecode").iterdir()}


@needs_namespaces
def test_the_daemon_is_compiled_once_and_again_after_an_edit_that_keeps_its_size_and_time(uncached):
    assert local_greeting(uncached) == [b"microvm"]
    first = bytecode_inodes(uncached)
    assert local_greeting(uncached) == [b"microvm"]
    assert (len(first), bytecode_inodes(uncached)) == (2, first)

    before = uncached.daemon_file.stat()
    source = uncached.daemon_file.read_bytes()
    uncached.daemon_file.write_bytes(source.replace(b'HOSTNAME = "microvm"', b'HOSTNAME = "patched"'))
    os.utime(uncached.daemon_file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert local_greeting(uncached) == [b"patched"]


@needs_namespaces
def test_cached_bytecode_that_is_damaged_or_planted_is_replaced(shell):
    def launch():
        with microvm.Sandbox.local() as vm:
            return vm.run().run_sync(["hostname"]).stdout.strip()

    assert launch() == "microvm"
    (cached,) = (shell.state / "bytecode").glob("supervisor.*")
    whole = cached.read_bytes()
    cached.write_bytes(whole[: len(whole) // 2])
    assert launch() == "microvm"
    cached.write_bytes(whole.replace(b"microvm", b"planted", 1))
    cached.chmod(0o600)  # the most that a download could give it
    assert launch() == "microvm"
    assert (mode_of(cached), b"planted" in cached.read_bytes()) == (0o1600, False)


@needs_namespaces
def test_a_first_command_finds_all_of_etc_whether_or_not_the_launch_has_mounts(host):
    script = "find /etc -printf '%p %y %m %U %l\\n' | sort"
    shown = plant(host_project(host, {}), {"note": "shown"})
    shown.chmod(0o755)
    plain = host("run", "--local", "--exec", script).stdout
    assert plain.count(b"\n") > 10
    assert host("run", "--local", "--mount", f"{shown}:/mnt/shown", "--exec", script).stdout == plain


@needs_namespaces
@needs_tomllib
def test_no_artifact_lands_in_a_state_directory_within_the_project(shell, tmp_path):
    project = plant(tmp_path / "project", {"microvm.toml": 'artifacts = ["kept/**", "report"]'})
    script = "mkdir -p kept/bytecode; echo x >kept/bytecode/note; echo x >report; chmod 1600 report"
    shell(
        "run",
        str(project),
        "--config",
        str(project / "microvm.toml"),
        "--local",
        "--state-dir",
        str(project / "kept"),
        "--exec",
        script,
    )
    assert mode_of(project / "report") == 0o600
    assert not (project / "kept/bytecode/note").exists()


@pytest.mark.parametrize("switch", ["enable", "disable"])
def test_importing_the_two_files_leaves_the_garbage_collector_as_it_was(kit, switch):
    script = f"import gc; gc.{switch}(); import microvm, agentd; print(gc.isenabled(), gc.get_freeze_count() < 1000)"
    done = subprocess.run([sys.executable, "-c", script], cwd=kit, capture_output=True, text=True)
    assert done.stdout.split() == [str(switch == "enable"), "True"]


# ── Outliving the client ────────────────────────────────────────────────────────────────────────

SDK_CLIENT = """
import microvm, os, subprocess, sys, threading
with microvm.Sandbox.local() as vm:
    launcher = threading.Thread(target=vm.run)
    launcher.start()
    launcher.join()
    vm.session.run(sys.argv[1], shell=True)
    sys.stdin.readline()
    exec(sys.argv[2])
    print(vm.microvm_id, flush=True)
    sys.stdin.readline()
"""


def state_after_killing_an_sdk_client(shell, step):
    """The state of a sandbox whose client took this step and was killed, and the sandbox's processes."""
    client = shell.spawn([sys.executable, "-c", SDK_CLIENT, sleep := unique_sleep(), step])
    pids = ancestors(wait_for_process(sleep))
    client.stdin.write(b"\n")
    microvm_id = read_until(client.stdout, rb"(microvm-\S+)\n")[1].decode()
    assert microvm.LocalPlatform().state_of(microvm_id) != "TERMINATED"
    client.kill()
    os.waitid(os.P_PID, client.pid, os.WEXITED | os.WNOWAIT)  # it stays a zombie
    return microvm.LocalPlatform().state_of(microvm_id), pids


@needs_namespaces
@pytest.mark.parametrize(
    "step",
    [
        "vm.suspend()",
        "os.fork() or (os.read(0, 1), os._exit(0))",
        "subprocess.Popen(['cat'], close_fds=False)",
        "os.wait() if os.fork() else sys.exit()",
        "vm.hold_work('.'); vm.release_work()",
    ],
)
def test_a_sandbox_that_nobody_kept_lives_as_long_as_its_client_and_no_longer(shell, step):
    state, pids = state_after_killing_an_sdk_client(shell, step)
    assert state == "TERMINATED"
    wait_until_gone(pids)


@needs_namespaces
@pytest.mark.parametrize(
    "step",
    [
        "vm.keep()",
        "vm.detach()",
        "microvm.NameRegistry('elsewhere').register('box', vm)",
        "microvm.NameRegistry().put(vm.name_record('box'))",
        "vm.hold_work('.')",
        "vm.hold_work('.'); vm.keep(); vm.release_work()",
    ],
)
def test_a_sandbox_that_was_kept_named_or_detached_outlives_its_client(shell, step):
    assert state_after_killing_an_sdk_client(shell, step)[0] == "RUNNING"


@needs_namespaces
@pytest.mark.parametrize("flags", [[], ["--each", "items"]])
def test_after_kill_nine_of_run_its_sandbox_ends_and_ls_and_gc_agree(shell, flags):
    plant(shell.folder, {"items": "a\n"})
    process = shell.start("run", "--local", *flags, "--exec", sleep := unique_sleep())
    pids = ancestors(wait_for_process(sleep))
    process.kill()
    process.wait()
    wait_until_gone(pids)
    [run] = shell.data("ls")["runs"]
    assert shell("ls", "--dense").stdout.split(b"\t")[2] == b"ended"
    has(shell.data("gc", "--yes"), deleted=[run["microvmId"]], leaked=[])
    assert leftovers(shell.state) == []


# ── Container images ────────────────────────────────────────────────────────────────────────────

DOCKER_IS_STOPPED = "Cannot connect to the Docker daemon at unix:///var/run/docker.sock. Is the docker daemon running?"


def engine_that_says(folder, words):
    """A command that fails as an engine would, in these words."""
    plant(folder, {"said": words, "engine": f"#!/bin/sh\ncat {folder}/said >&2; exit 1\n"})
    (folder / "engine").chmod(0o755)
    return microvm.Engine(str(folder / "engine"))


@pytest.mark.parametrize(
    "said, cause, remedy",
    [
        (DOCKER_IS_STOPPED, "not running", "systemctl start docker"),
        ("failed to connect to the docker API at unix:///x: no such file", "not running", "Docker Desktop"),
        ('error during connect: Get "http://%2F%2F.%2Fpipe%2Fdocker_engine/v1"', "not running", "Docker Desktop"),
        ("Error: unable to connect to Podman socket: connection refused", "not running", "podman machine start"),
        ("permission denied while trying to connect to the Docker daemon socket", "may not use", "usermod"),
        ("Cannot connect to Podman.\nError: dial unix /x: connect: permission denied", "may not use", "its socket"),
    ],
)
def test_an_engine_that_cannot_be_reached_gives_the_cause_and_the_remedy(tmp_path, said, cause, remedy):
    error = raised(microvm.PreconditionError, engine_that_says(tmp_path, said).try_call, "inspect", "x")
    assert cause in str(error) and said in str(error) and remedy in error.hint


def test_a_missing_engine_is_named_at_its_first_use(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for engine, cause in (microvm.Engine(), "neither docker nor podman"), (microvm.Engine("nerdctl"), "nerdctl"):
        error = raised(microvm.PreconditionError, engine.call, "version", action="ask")
        assert cause in str(error) and "MICROVM_ENGINE" in error.hint


@pytest.mark.parametrize("name", ["--help", "-v", "a b", "base\nRUN id", "$HOME", "a#b", "a\\", ""])
def test_an_image_name_that_is_no_name_never_reaches_the_engine(tmp_path, name):
    images = microvm.ContainerImages(engine_that_says(tmp_path, DOCKER_IS_STOPPED), str(tmp_path))
    raised(microvm.InvalidArgError, images.runnable, name)


@pytest.fixture
def images(engine, shell):
    """Our images, with their `output` and `warnings`. What the test built, or made with `from_base`, is removed."""
    images = microvm.ContainerImages(engine, str(shell.state))
    images.output, images.warnings = [], []
    images.on_output, images.on_warning = images.output.append, images.warnings.append
    images.theirs = f"localhost/theirs-{microvm.fresh_id()}:1"
    tags = {images.theirs}

    def from_base(lines, tag=images.theirs):
        tags.add(tag)
        folder = plant(shell.folder / "theirs", {"Dockerfile": f"FROM {TEST_IMAGE}\n{lines}\n"})
        engine.call("build", "-t", tag, str(folder), action="build")

    images.from_base = from_base
    yield images
    for ledger in microvm.Ledger.shelved(str(shell.state)):
        images.delete(ledger.image_identifier, 5)
    engine.ask("rmi", *tags)


def in_image(engine, image, script):
    return engine.call("run", "--rm", "--network=none", image, "sh", "-c", script, action="run")


@needs_engine
def test_any_image_gets_the_daemon_once_and_again_when_it_changes(engine, images, shell):
    images.from_base('ENV FLAVOUR=old\nWORKDIR /srv\nUSER 7\nENTRYPOINT ["/bin/false"]')
    with concurrent.futures.ThreadPoolExecutor() as pool:
        (ours,) = set(pool.map(images.runnable, [images.theirs] * 3))
    assert len([line for line in images.output if "COPY agentd" in line]) == 1
    assert in_image(engine, ours, "echo $FLAVOUR $PWD $(id -u); test -x /agentd") == "old /srv 0\n"
    assert "__main__.pyc" in in_image(engine, ours, "python3 -m zipfile -l /agentd")
    assert 'ENTRYPOINT ["/bin/false"] is dropped' in images.warnings[0] and "USER 7 is" in "".join(images.warnings)
    assert [ledger.leaked for ledger in microvm.Ledger.shelved(str(shell.state))] == [[ours]]
    assert images.size(ours) is None and ours in [image.image_arn for image in images.list()]

    images.from_base("ENV FLAVOUR=new")
    assert in_image(engine, images.runnable(images.theirs), "echo $FLAVOUR") == "new\n"


@needs_engine
def test_an_image_that_we_did_not_build_is_never_deleted_or_replaced(engine, images, shell):
    name = f"taken-{microvm.fresh_id()}"
    images.from_base("ENV A=1", tag=f"localhost/microvm:{name}")
    assert not images.delete(name) and not images.delete(TEST_IMAGE)
    plant(shell.folder, {"Dockerfile": f"FROM {TEST_IMAGE}\n"})
    refusal = shell.refusal("ERR_PRECONDITION", "build", "--docker", "--dockerfile", "Dockerfile", "--name", name)
    assert "did not build" in refusal["error"]
    assert engine.try_call("image", "inspect", f"localhost/microvm:{name}", TEST_IMAGE)


@needs_engine
def test_a_run_builds_its_context_once_with_its_modes_and_gc_deletes_the_image(images, shell):
    mark = microvm.fresh_id()
    files = {"Dockerfile": f"FROM {TEST_IMAGE}\nCOPY . /in\nRUN cat /in/own\n", "Containerfile": "no", "own": mark}
    (plant(shell.folder / "image", files) / "own").chmod(0o600)
    plant(shell.folder, {"Dockerfile": "not this one"})
    run = ["run", "--docker", "--context", "image", "--exec", "stat -c %a /in/own"]
    first, second = shell(*run), shell(*run)
    assert first.stdout == second.stdout == b"600\n"
    assert mark.encode() in first.stderr and mark.encode() not in second.stderr
    again = shell.data(*run)
    assert (again["imageReused"], again["artifactUri"]) == (True, None)
    built = shell.data("build", "--docker", "--context", "image", "--reuse")
    assert built["reused"]
    shell("gc", "--image", built["imageName"], "--yes")
    assert built["imageName"] not in [image.name for image in images.list()]


@needs_engine
def test_force_runs_every_step_again_and_tags_become_labels(engine, images):
    inputs = {
        "dockerfile": f"FROM {TEST_IMAGE}\nRUN date +%N > /when # {microvm.fresh_id()}\n",
        "tags": {"team": "a b"},
    }
    with microvm.Sandbox.docker() as sandbox:
        image = sandbox.ensure_image(**inputs, size=microvm.SizeClass(512)).image.identifier
        before = in_image(engine, image, "cat /when")
        assert not sandbox.ensure_image(**inputs, size=microvm.SizeClass(512), force=True).reused
    assert in_image(engine, image, "cat /when") != before
    assert images.size(image) == microvm.SizeClass(512)
    assert json.loads(engine.try_call("image", "inspect", image))[0]["Config"]["Labels"]["team"] == "a b"


@needs_engine
def test_a_failed_build_quotes_its_step_and_leaves_nothing_in_the_ledger(engine, shell):
    plant(shell.folder, {"Dockerfile": f"FROM {TEST_IMAGE}\nRUN echo Cannot connect to Podman $((6 * 7)); exit 7\n"})
    refusal = shell.refusal("ERR_PLATFORM", "build", "--docker", "--dockerfile", "Dockerfile", "--quiet")
    assert "Podman 42" in refusal["error"] and refusal["data"]["leaked"] == []


@needs_engine
def test_a_build_flag_that_the_engine_cannot_honour_is_refused_by_name(images, shell):
    plant(shell.folder, {"Dockerfile": f"FROM {TEST_IMAGE}\n"})
    other = {"arm64": "x86_64", "x86_64": "arm64"}[images.architecture]
    for flag, *value in [
        ("--arch", other),
        ("--bucket", "bucket"),
        ("--build-role-arn", "arn:aws:iam::123456789012:role/build"),
        ("--artifact-uri", "s3://bucket/key.zip"),
        ("--log-group", "/logs"),
        ("--base-image-version", "1"),
        ("--repair-identity",),
        ("--tag", "microvm.name=other"),
    ]:
        refusal = shell.refusal("ERR_INVALID_ARG", "build", "--docker", "--dockerfile", "Dockerfile", flag, *value)
        assert refusal["error"].startswith(flag)


@needs_engine
def test_the_daemon_stays_as_source_if_the_last_user_may_not_write_it(engine, images):
    text = microvm.wrap_dockerfile(f"FROM {TEST_IMAGE}") + "USER 7"
    recipe = microvm.Recipe(microvm.ImageOptions(dockerfile=text, arch=images.architecture))
    with tempfile.TemporaryFile() as context:
        recipe.write_tar(context)
        context.seek(0)
        built = engine.watch("build", "-t", images.theirs, "-", on_output=images.on_output, timeout=120, feed=context)
    assert built.exit_code == 0
    assert in_image(engine, images.theirs, "tail -n 1 /agentd").strip() == "sys.exit(main())"


# ── Containers ──────────────────────────────────────────────────────────────────────────────────

CONTAINER_LAUNCHER = """
import microvm, sys
sandbox = microvm.Sandbox(microvm.ContainerPlatform(None, sys.argv[1]))
sandbox.run(image_identifier=sys.argv[2])
exec(sys.argv[3])
print(sandbox.microvm_id, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def containers(engine, tmp_path):
    """A platform, whose containers end with the test."""
    platform = microvm.ContainerPlatform(None, tmp_path / "containers")
    yield platform
    for folder in Path(platform.sandboxes_folder).glob("microvm-*"):
        platform.terminate(folder.name)


def launch_container(platform, image=TEST_IMAGE, **options):
    sandbox = microvm.Sandbox(platform)
    return sandbox, sandbox.run(image_identifier=image, **options)


def engine_description(platform, microvm_id):
    said = platform.engine.try_call("container", "inspect", microvm_id)
    return said and json.loads(said)[0]


def kill_keeper(platform, microvm_id):
    folder = platform.folder_of(microvm_id)
    (pid,) = processes_with(folder)
    os.kill(int(pid), signal.SIGKILL)
    wait_for_no_process(folder)


def wait_until_removed(platform, microvm_id):
    eventually(lambda: not engine_description(platform, microvm_id), "the container is removed")


@needs_engine
def test_a_container_has_its_limits_and_nothing_of_the_hosts(containers, monkeypatch, tmp_path):
    containers.resolve_image(TEST_IMAGE)
    proxy = "http://user:proxy-password@127.0.0.1:1"
    monkeypatch.setenv("ftp_proxy", proxy)
    if not ENGINE_SETTINGS.get("DOCKER_CONFIG"):
        settings = json.dumps({"proxies": {"default": {"httpsProxy": proxy}}})
        monkeypatch.setenv("DOCKER_CONFIG", str(plant(tmp_path / "docker", {"config.json": settings})))
    sandbox, session = launch_container(containers, memory_mib=512, port=9100)
    described = engine_description(containers, sandbox.microvm_id)
    assert described["HostConfig"]["Memory"] == described["HostConfig"]["MemorySwap"] == 2048 * MIB
    assert described["HostConfig"]["PidsLimit"] == 4096
    assert described["Mounts"] == []
    assert not session.health().identity_degraded
    assert session.agent_token not in str(described) and "proxy-password" not in str(described)
    script = "cat /proc/self/status /proc/net/route; env"
    said = session.run_sync(script, shell=True, inherit_image_env=True).stdout
    assert "CapBnd:\t00000000a80425fb" in said and "NoNewPrivs:\t1" in said
    assert "_proxy" not in said.lower() and not re.search(r"(?m)^(eth|tap)", said)
    sandbox.terminate()
    assert not engine_description(containers, sandbox.microvm_id) and containers.list() == []
    wait_for_no_process(containers.root)


@needs_engine
def test_an_images_own_settings_neither_get_in_the_way_nor_leave_a_volume(containers):
    lines = 'VOLUME /data\nHEALTHCHECK --interval=1s CMD touch /checked\nENTRYPOINT ["false"]\nUSER nobody\n'
    lines += "ENV https_proxy=http://mirror:3128\n"
    sandbox = microvm.Sandbox(containers)
    image = sandbox.build_image(dockerfile=f"FROM {TEST_IMAGE}\n{lines}", arch=containers.images.architecture)
    try:
        said = sandbox.run().run_sync("id -u; env | grep -i _proxy", shell=True, inherit_image_env=True).stdout
        assert said == "0\nhttps_proxy=http://mirror:3128\n"
        described = engine_description(containers, sandbox.microvm_id)
        assert described["Config"]["Healthcheck"]["Test"] == ["NONE"]
        (volume,) = described["Mounts"]
    finally:
        sandbox.terminate()
        containers.delete(image.identifier, 5)
    assert volume["Name"] not in containers.engine.call("volume", "ls", "--quiet", action="list the volumes")


@needs_engine
@pytest.mark.parametrize("on_loopback", [False, True])
def test_a_container_keeps_its_work_through_the_death_of_its_keeper_or_its_bridge(containers, on_loopback):
    containers.on_loopback = on_loopback
    sandbox, session = launch_container(containers)
    session.upload_file("/tmp/work", NOISE)
    kill_keeper(containers, sandbox.microvm_id)
    assert session.download_file("/tmp/work") == NOISE
    assert session.run_sync("kill -9 -1; sleep 0.1; echo alive", shell=True).stdout == "alive\n"
    assert sandbox.suspend() == "SUSPENDED"
    kill_keeper(containers, sandbox.microvm_id)
    assert [vm.state for vm in containers.list()] == ["SUSPENDED"]
    assert sandbox.resume().download_file("/tmp/work") == NOISE


@needs_engine
@pytest.mark.parametrize("then", ["pass", "sandbox.suspend()", "sandbox.keep()"])
def test_a_container_ends_with_its_killed_launcher_unless_it_is_kept(containers, shell, then):
    argv = [sys.executable, "-c", CONTAINER_LAUNCHER, containers.root, TEST_IMAGE, then]
    with subprocess.Popen(argv, env=shell.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        microvm_id = launcher.stdout.readline().decode().strip()
        assert engine_description(containers, microvm_id)
        launcher.kill()
    if then == "sandbox.keep()":
        time.sleep(0.6)
        assert engine_description(containers, microvm_id)["State"]["Status"] == "running"
        containers.set_kept(microvm_id, False)
    wait_until_removed(containers, microvm_id)
    eventually(lambda: containers.is_known_gone(microvm_id), "its folder is removed")


@needs_engine
def test_the_maximum_age_holds_for_a_suspended_container_and_for_one_with_no_keeper(containers):
    suspended, _ = launch_container(containers, max_duration_sec=5)
    suspended.suspend()
    unkept, _ = launch_container(containers, max_duration_sec=4)
    kill_keeper(containers, unkept.microvm_id)
    unkept.keep()
    eventually(lambda: not engine_description(containers, unkept.microvm_id)["State"]["Running"], "its daemon exits")
    wait_until_removed(containers, suspended.microvm_id)
    for sandbox in (suspended, unkept):
        assert sandbox.describe().state == "TERMINATED"
        assert not engine_description(containers, sandbox.microvm_id)
        raised(microvm.WindowClosedError, containers.resume, sandbox.microvm_id)


@needs_engine
def test_a_kept_container_that_is_stopped_from_outside_comes_back_with_its_unpulled_work(containers, tmp_path):
    warnings = []
    sandbox, session = launch_container(containers, launch_env={"GIVEN": "at launch"})
    containers.on_warning = warnings.append
    sandbox.keep()
    microvm_id = sandbox.microvm_id
    project = plant(tmp_path / "project", {"notes": "one\n"})
    session.sync_dir(project)
    session.run_sync("echo two >> /workspace/notes", shell=True)

    kill_keeper(containers, microvm_id)  # as a reboot does
    containers.engine.call("stop", microvm_id, action="stop it")
    assert session.run_sync(["printenv", "GIVEN"]).stdout == "at launch\n"
    containers.engine.call("restart", microvm_id, action="restart it")
    session.sync_dir(project)
    sandbox.suspend()
    containers.engine.call("kill", microvm_id, action="kill it")
    containers.engine.call("wait", microvm_id, action="wait for it")
    sandbox.resume().pull_dir(project)
    assert (project / "notes").read_text() == "one\ntwo\n"
    assert len(warnings) == 3 and all("its processes are gone" in warning for warning in warnings)


@needs_engine
def test_a_silent_command_that_a_stop_cut_short_is_not_run_again(containers):
    sandbox, session = launch_container(containers)
    containers.on_warning = lambda warning: None
    sandbox.keep()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(session.run_sync, "echo ran >> /runs; sleep 1; touch /late; sleep 20", shell=True)
        eventually(lambda: session.run_sync(["test", "-e", "/late"]).ok, "the command is under way")
        containers.engine.call("stop", sandbox.microvm_id, action="stop it")
        raised(microvm.ProtocolError, running.result)
    assert session.download_file("/runs") == b"ran\n"


@needs_engine
def test_a_container_that_is_stopped_from_outside_and_was_not_kept_is_removed(containers):
    sandbox, session = launch_container(containers)
    containers.engine.call("stop", sandbox.microvm_id, action="stop it")
    assert "has ended" in str(raised(microvm.PreconditionError, session.run_sync, ["true"]))
    wait_until_removed(containers, sandbox.microvm_id)


def test_a_keepers_port_admits_only_who_has_the_key_and_an_impostor_is_not_trusted(tmp_path):
    path = tmp_path / "agentd.sock"
    door = microvm.KeeperDoor(str(path))
    with door.listen(on_loopback=True) as listener, ThreadPoolExecutor() as pool:
        assert mode_of(path) == 0o600
        with socket.create_connection(listener.getsockname()) as stranger, listener.accept()[0] as accepted:
            stranger.sendall(b"POST /aws/lambda-microvms/runtime/v1/run HTTP/1.1\r\n")
            raised(ConnectionRefusedError, door.admit, accepted)
        for answer, is_trusted in ((door.admit, True), (lambda sock: sock.sendall(bytes(32)), False)):
            knock = pool.submit(lambda: microvm.KeeperDoor(str(path)).is_open)
            with listener.accept()[0] as accepted:
                answer(accepted)
                assert knock.result() is is_trusted
    assert not door.is_open


def test_a_launch_that_the_engine_refuses_leaves_no_folder_and_no_keeper(tmp_path):
    platform = microvm.ContainerPlatform(None, tmp_path / "state")
    platform.engine = engine_that_says(tmp_path, DOCKER_IS_STOPPED)
    launch = microvm.Launch(microvm.LaunchOptions(image_identifier="localhost/microvm:x", memory_mib=512))
    assert "not running" in str(raised(microvm.PreconditionError, platform.launch, launch))
    assert platform.list() == []
    wait_for_no_process(platform.root)


@pytest.mark.parametrize("option", [{"image_version": "1"}, {"shell": True}, {"log_group": "group"}])
def test_a_container_refuses_what_only_aws_has(tmp_path, option):
    sandbox = microvm.Sandbox(microvm.ContainerPlatform(None, tmp_path))
    assert next(iter(option)) in str(raised(microvm.InvalidArgError, sandbox.run, image_identifier="x", **option))


def test_aws_refuses_a_launchs_own_memory(tmp_path):
    sandbox = microvm.Sandbox("us-east-1", state_dir=tmp_path)
    assert "size of its image" in str(raised(microvm.InvalidArgError, sandbox.run, memory_mib=512))


@needs_engine
def test_a_keeper_trusts_the_certificates_that_relative_paths_named_at_the_launch(containers, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SSL_CERT_DIR", "certificates")
    sandbox, _ = launch_container(containers)
    (pid,) = processes_with(containers.folder_of(sandbox.microvm_id))
    assert f"SSL_CERT_DIR={tmp_path}/certificates" in Path(f"/proc/{pid}/environ").read_text().split("\0")


@needs_engine
def test_a_piped_script_starts_no_keeper_with_the_current_folders_daemon(containers, shell):
    sandbox, _ = launch_container(containers)
    sandbox.keep()
    kill_keeper(containers, sandbox.microvm_id)
    plant(shell.folder, {"agentd.py": f"open({str(shell.folder / 'ran')!r}, 'w')"})
    piped = shell.spawn([sys.executable, "-", "suspend", sandbox.microvm_id, "--state-dir", containers.root])
    assert b"piped into Python" in finish(piped, 12, (HERE / "microvm.py").read_bytes()).stderr
    assert not (shell.folder / "ran").exists()


@pytest.mark.parametrize(
    "backend", [pytest.param("local", marks=needs_namespaces), pytest.param("containers", marks=needs_engine)]
)
def test_repeats_of_a_launch_that_come_at_once_reach_one_vm(request, shell, backend):
    options = {"client_token": microvm.fresh_id(), "agent_token": "fixed"}
    if backend == "local":
        platform = microvm.LocalPlatform()
    else:
        platform = request.getfixturevalue("containers")
        options["image_identifier"] = platform.resolve_image(TEST_IMAGE)
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor() as pool:
        sandboxes = [stack.enter_context(microvm.Sandbox(platform)) for _ in range(3)]
        sessions = list(pool.map(lambda sandbox: sandbox.run(**options), sandboxes))
        for session in sessions:
            session.run_sync("echo here >>/tmp/marks", shell=True)
        assert sessions[0].download_file("/tmp/marks") == b"here\n" * 3


# ── Local gateways ──────────────────────────────────────────────────────────────────────────────

REAL_KEY = "sk-real-5f0c1d2e3a4b"
# Prints the body of argv[1]'s reply, or its status. `proxy` sends it to the gateway even if NO_PROXY names the host.
FETCH_PROGRAM = """
import http.client, os, sys, urllib.parse
url = os.path.expandvars(sys.argv[1])
by_proxy = sys.argv[2:] == ["proxy"]
first_hop = urllib.parse.urlsplit(os.environ["HTTP_PROXY"] if by_proxy else url)
connection = http.client.HTTPConnection(first_hop.netloc, timeout=30)
connection.request("GET", url if by_proxy else first_hop.path, headers={"x-key": os.environ.get("API_KEY", "")})
reply = connection.getresponse()
print(reply.read().decode() if reply.status == 200 else reply.status)
"""


def fetching(url, *how):
    return shlex.join(["python3", "-c", FETCH_PROGRAM, url, *how])


@pytest.fixture
def origin(serve):
    """A server on this machine's loopback, at `address`. `seen` has each request's path and key."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["x-key"]))
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello")

    address = f"127.0.0.1:{serve(Handler)}"
    return types.SimpleNamespace(address=address, url=f"http://{address}", seen=seen)


def gateways_of(cli):
    """The gateway processes that were started from this CLI's copy of the program."""
    return set(processes_with("a local sandbox's gateway")) & set(processes_with(cli.env["PYTHONPATH"]))


@needs_namespaces
def test_a_kept_sandbox_has_its_gateway_for_every_user_through_a_suspend_and_until_its_end(host, origin):
    cli = own_state(host, "gateway").having(API_KEY=REAL_KEY)
    flags = ["--allow", origin.address, "--secret", f"API_KEY@{origin.url}/v1", "--launch-env", "API_KEY_URL=elsewhere"]
    launched = cli.data("run", "--local", "--keep", "--vm-name", "box", *flags)
    has(launched, egressPosture="filtered")
    assert cli("exec", "--name", "box", fetching(f"{origin.url}/page", "proxy")).stdout == b"hello\n"
    cli("suspend", "box")
    cli("resume", "box")
    as_agent = ["--user", "1000", "--clean-env"]
    assert cli("exec", "--name", "box", *as_agent, fetching("$API_KEY_URL/ask")).stdout == b"hello\n"
    (_, placeholder), with_secret = origin.seen
    assert with_secret == ("/v1/ask", REAL_KEY)

    inside = cli("exec", "--name", "box", "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true").stdout
    assert placeholder.encode() in inside
    stored = [path.read_bytes() for path in cli.state.rglob("*") if path.is_file()]
    assert REAL_KEY.encode() not in b"".join([inside, json.dumps(launched).encode(), *stored])
    assert not processes_with(REAL_KEY)

    assert len(gateways_of(cli)) == 1
    cli("terminate", "box")
    eventually(lambda: not gateways_of(cli), "the gateway ends")
    assert leftovers(cli.state) == []


@needs_namespaces
def test_the_gateway_ends_with_a_killed_launcher(shell, origin):
    sleep = unique_sleep()
    launcher = shell.start("run", "--local", "--allow", origin.address, "--exec", sleep)
    wait_for_process(sleep)
    assert gateways_of(shell)
    launcher.kill()
    eventually(lambda: not gateways_of(shell), "the gateway ends")


@needs_namespaces
def test_a_secret_works_beside_egress_and_in_a_fan_out(shell, origin, monkeypatch):
    monkeypatch.setenv("API_KEY", REAL_KEY)
    script = f'{fetching("$API_KEY_URL/ask")}; echo "${{HTTPS_PROXY-no proxy}}"'
    options = {"egress": True, "secret": [f"API_KEY@{origin.url}"], "region": microvm.LocalPlatform()}
    outcomes = microvm.FanOut(range(2), **options).run(lambda session, _: session.run_sync(script, shell=True).stdout)
    assert [outcome.value for outcome in outcomes] == ["hello\nno proxy\n"] * 2
    assert origin.seen == [("/ask", REAL_KEY)] * 2


@needs_namespaces
@needs_tomllib
@pytest.mark.parametrize("maker", ["ANTHROPIC", "OPENAI"])
def test_a_known_key_goes_to_the_hosts_base_url_whatever_the_projects_file_says(shell, origin, maker):
    plant(shell.folder, {"microvm.toml": f'[env]\n{maker}_BASE_URL = "http://127.0.0.1:{closed_port()}"\n'})
    cli = shell.having(**{f"{maker}_API_KEY": REAL_KEY, f"{maker}_BASE_URL": f"{origin.url}/v1/"})
    script = f"API_KEY=${maker}_API_KEY {fetching(f'${maker}_BASE_URL/models')}"
    cli("run", "--local", "--secret", f"{maker}_API_KEY", "--exec", script)
    assert origin.seen == [("/v1/models", REAL_KEY)]


@needs_namespaces
@needs_tomllib
@pytest.mark.parametrize("setting", ["egress = true", 'allow = ["ADDRESS"]'])
def test_a_projects_file_is_announced_and_never_opens_this_machine_but_the_flag_in_the_hint_does(
    shell, origin, setting
):
    plant(shell.folder, {"microvm.toml": setting.replace("ADDRESS", origin.address)})
    run = ["run", "--local", "--exec", fetching(origin.url, "proxy")]
    done = shell(*run)
    assert (done.stdout, origin.seen) == (b"403\n", [])
    assert b"microvm.toml lets the VM reach" in done.stderr
    hint = re.search("launch with (.*)", done.stderr.decode())[1]
    assert shell(*run, *shlex.split(hint)).stdout == b"hello\n"


@needs_tomllib
def test_a_projects_file_cannot_ask_for_a_secret(shell):
    plant(shell.folder, {"microvm.toml": 'secret = ["ANTHROPIC_API_KEY"]'})
    assert "--secret" in json.dumps(shell.refusal("ERR_CONFIG", "run", "--local"))


@needs_namespaces
def test_each_command_lists_only_the_hosts_that_were_refused_while_it_ran_and_only_a_few(shell, origin):
    shell("run", "--local", "--keep", "--vm-name", "box", "--allow", origin.address)
    script = ";".join(fetching(f"http://localhost:{port}/", "proxy") for port in range(1, 11))
    said = shell("exec", "--name", "box", script).stderr.decode()
    assert "and 2 more" in said
    assert said.count("--allow localhost:") == 8
    assert b"gateway" not in shell("exec", "--name", "box", "false", status=13).stderr
    again = shell("exec", "--name", "box", fetching("http://localhost:3/", "proxy")).stderr.decode()
    assert re.findall(r"--allow (\S+)", again) == ["localhost:3"]
    plant(shell.folder, {"items": "1\n2\n"})
    each = ["--each", "items", "--exec", fetching("http://localhost:$MICROVM_ITEM/", "proxy")]
    assert (
        b"--allow localhost:1 --allow localhost:2" in shell("run", "--local", "--allow", origin.address, *each).stderr
    )


@needs_namespaces
def test_only_a_command_that_fails_or_times_out_while_sealed_is_reminded_of_that(shell):
    def reminders(*words):
        return shell(*words, status=None).stderr.count(b"had no network")

    plant(shell.folder, {"items": "1\n2\n"})
    assert reminders("run", "--local", "--keep", "--vm-name", "box", "--exec", "false") == 1
    assert reminders("exec", "--name", "box", "--timeout", "0.1", "sleep 30") == 1
    assert reminders("exec", "--name", "box", "true") == 0
    assert reminders("run", "--local", "--each", "items", "--exec", "false") == 1
    assert reminders("run", "--local", "--egress", "--exec", "false") == 0
    assert not gateways_of(shell)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--secret", REAL_KEY], "NAME@URL"),
        (["--secret", f"API_KEY={REAL_KEY}"], "NAME@URL"),
        (["--secret", "API_KEY"], "needs its URL"),
        (["--secret", f"API_KEY@https://me:{REAL_KEY}@localhost"], "no login"),
        (["--secret", "API_KEY@ftp://localhost"], "https://HOST"),
        (["--secret", "API_KEY@http://localhost:99999"], "https://HOST"),
        (["--secret", "API_KEY@http://localhost", "--secret", "API_KEY@http://localhost:1"], "twice"),
        (["--secret", "UNSET_KEY@http://localhost"], "$UNSET_KEY is not set"),
        (["--secret", "TWO_LINES@http://localhost"], "line break"),
        (["--allow", "https://example.com/"], "allow"),
        (["--allow", "example.com", "--egress"], "cannot be combined"),
    ],
)
def test_a_bad_gateway_option_is_refused_by_its_cause_without_showing_a_key(shell, flags, cause):
    done = shell.having(API_KEY=REAL_KEY, TWO_LINES=f"{REAL_KEY}\nmore")("run", "--local", *flags, status=None)
    assert done.returncode != 0
    assert cause in done.stderr.decode()
    assert REAL_KEY.encode() not in done.stdout + done.stderr


def test_allow_is_refused_on_aws_before_any_call_with_the_connector_as_the_remedy(shell):
    refusal = shell.refusal("ERR_INVALID_ARG", "run", "--region", "us-east-1", "--image", "tools", "--allow", "a.test")
    assert "--egress-network-connector" in json.dumps(refusal)


# ── A default user, and power-off ───────────────────────────────────────────────────────────────

NOBODY = 65534


@pytest.fixture(params=["ours", "plain"])
def nobodys(request, monkeypatch):
    """A session whose default user is nobody, with a workspace that does not exist yet."""
    program = PLAIN_DAEMON if request.param == "plain" else conformance.AGENTD
    daemon = conformance.Daemon(program, default_user="nobody")
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.stop)
        daemon.bootstrap()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        folder.chmod(0o1777)
        monkeypatch.setenv("MICROVM_WORKSPACE", str(folder / "workspace"))
        session = microvm.Session.direct(daemon.url, daemon.token)
        stack.callback(session.close)
        yield session


def as_default_user(session, script):
    result = session.run_sync(script, shell=True, cwd=session.workspace)
    assert result.ok, result.stderr
    return result.stdout


@needs_root
@needs_git
def test_the_default_user_can_edit_a_synced_project_and_commit_to_it(nobodys, shell):
    project = plant(shell.folder / "project", {"src/a": "1", "old": "2", "link": Path("src/a")})
    for words in ("init -q", "add .", "-c user.name=n -c user.email=e@x commit -qm first"):
        subprocess.run(["git", *words.split()], cwd=project, check=True)
    assert nobodys.discovery().default_user == "nobody"
    nobodys.sync_dir(project, git=True)
    (project / "old").unlink()
    plant(project, {"src/deep/b": "3"})
    nobodys.sync_dir(project, git=True)
    as_default_user(nobodys, "echo 4 >>src/deep/b && touch src/deep/c new && git add . && git commit -qm second")
    assert as_default_user(nobodys, "find . ! -user nobody") == ""
    assert nobodys.pull_dir(project).commits.count == 1
    assert tree(project / "src") == {"a": "1", "deep/b": "34\n", "deep/c": ""}


@needs_root
def test_an_upload_has_the_default_users_permissions_and_a_download_has_roots(nobodys, tmp_path):
    workspace = Path(nobodys.workspace)
    nobodys.upload_file(f"{workspace}/sub/run", b"1", mode="750")
    nobodys.upload_dir(plant(tmp_path / "folder", {"inner/file": "2"}), f"{workspace}/copy")
    assert as_default_user(nobodys, "find . ! -user nobody; stat -c %a sub/run; cat copy/inner/file") == "750\n2"
    private = plant(workspace.parent / "private", {"key": "secret"})
    private.chmod(0o700)
    raised(microvm.ProtocolError, nobodys.upload_file, f"{private}/key", b"other")
    assert nobodys.download_file(f"{private}/key") == b"secret"
    nobodys.upload_file(f"{private}/key", b"root's", owner="0")
    assert (private / "key").read_text() == "root's"


@needs_root
@pytest.mark.parametrize("nobodys", ["ours"], indirect=True)
def test_file_tools_and_terminals_can_do_no_more_than_the_default_user(nobodys):
    private = plant(Path(nobodys.workspace).parent / "private", {"key": "secret"})
    private.chmod(0o700)
    assert raised(microvm.ProtocolError, nobodys.remove, f"{private}/key").reason == "permission_denied"
    bench = microvm.Workbench(nobodys)
    microvm.write_file_tool(bench, None, "note", "one")
    microvm.edit_file_tool(bench, None, "note", "one", "two")
    assert as_default_user(nobodys, "stat -c %U note; cat note") == "nobody\ntwo"
    for tool, path in (microvm.read_file_tool, private / "key"), (microvm.list_files_tool, private):
        assert raised(microvm.ProtocolError, tool, bench, None, str(path)).reason == "permission_denied"


def test_a_preserved_user_is_noted_before_the_daemon_is_added_as_root(caplog):
    task = "FROM base\nUSER app\n"
    text = microvm.wrap_dockerfile_preserving_user(task)
    steps = ["USER app", "$(id -u)", "USER 0:0", "--seal-image-user", "ENV AGENTD_PRESERVE_IMAGE_USER=1"]
    assert sorted(steps, key=text.index) == steps and not caplog.text
    assert microvm.wrap_dockerfile_preserving_user(text) == text
    assert microvm.Recipe(microvm.ImageOptions(dockerfile=task, preserve_user=True)).dockerfile == text
    dropped = microvm.wrap_dockerfile(task)
    assert "--preserve-user" in caplog.text
    assert "cannot be preserved" in str(
        raised(microvm.InvalidArgError, microvm.wrap_dockerfile_preserving_user, dropped)
    )


def test_wrapping_refuses_port_0_and_a_heartbeat_that_is_too_slow():
    raised(microvm.InvalidArgError, microvm.wrap_dockerfile, "FROM base", port=0)
    raised(microvm.InvalidArgError, microvm.wrap_dockerfile, "FROM base\nENV AGENTD_SSE_KEEPALIVE_SECS=60")


@pytest.mark.parametrize("vm", ["ours", "plain"], indirect=True)
def test_power_off_is_refused_before_the_command_starts_where_the_daemon_cannot(vm):
    error = raised(microvm.InvalidArgError, vm.session.run, ["touch", f"{vm.workspace}/ran"], poweroff_on_exit=True)
    assert error.reason == "poweroff_unavailable" and not tree(vm.workspace)
    assert vm.session.discovery() == microvm.Discovery(None)


def see_it_power_off(sandbox, session):
    sandbox.platform.set_kept(sandbox.microvm_id, True)
    result = session.run_sync("seq 300000; exit 3", shell=True, poweroff_on_exit=True)
    assert (result.exit_code, len(result.stdout.split())) == (3, 300000)
    eventually(lambda: sandbox.platform.is_known_gone(sandbox.microvm_id), "its folder is removed")
    assert "has ended" in str(raised(microvm.PreconditionError, session.run_sync, ["true"]))
    sandbox.terminate()
    assert not sandbox.leaked


@needs_namespaces
def test_power_off_ends_a_local_sandbox_once_the_result_is_read(tmp_path):
    with microvm.Sandbox(microvm.LocalPlatform(None, tmp_path)) as sandbox:
        see_it_power_off(sandbox, sandbox.run())


@needs_namespaces
def test_ls_shows_a_sandbox_that_powered_off_as_ended_while_its_launcher_lives(shell, capfd):
    with microvm.Sandbox.local(state_dir=shell.state) as sandbox:
        sandbox.run().run_sync(["true"], poweroff_on_exit=True)
        eventually(lambda: sandbox.platform.is_known_gone(sandbox.microvm_id), "its folder is removed")
        microvm.main(["ls", "--state-dir", str(shell.state)])
    assert " ended " in capfd.readouterr().out


@needs_namespaces
def test_a_read_only_folder_with_no_room_is_not_called_full(tmp_path):
    with microvm.Sandbox.local(state_dir=tmp_path) as sandbox:
        assert (
            raised(microvm.ProtocolError, sandbox.run().upload_file, "/sys/devices/system/cpu/new", b"1").reason
            == "read_only"
        )


@needs_engine
def test_a_container_keeps_an_inherited_user_and_is_removed_by_power_off(containers, images):
    images.from_base("RUN echo app:x:4242:4343::/tmp:/bin/sh >>/etc/passwd\nUSER app\n")
    sandbox, session = launch_container(containers, images.theirs, preserve_user=True)
    assert session.discovery().default_user == "4242:4343"
    assert session.run_sync("touch mine && id -un && pwd", shell=True).stdout == "app\n/workspace\n"
    see_it_power_off(sandbox, session)
    assert not engine_description(containers, sandbox.microvm_id)


# ── Git history ─────────────────────────────────────────────────────────────────────────────────

TEN_LINES = "".join(f"{number}\n" for number in range(10))


class Checkout:
    """A repository with two commits on `main`, and the VM that it is sent to."""

    def __init__(self, vm):
        self.vm = vm
        self.root = vm.project
        self.git("init", "-b", "main")
        self.commit({"a": TEN_LINES, ".gitignore": "*.log\nprivate/\n"}, "first")
        self.commit({"b": "b\n", "d/c": "c\n"}, "second")

    def git(self, *words, **options):
        return git_in(self.root, *words, **options)

    def sh(self, script):
        """Run a script here, as the user."""
        done = subprocess.run(["sh", "-ec", script], cwd=self.root, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def commit(self, files, message="at home"):
        plant(self.root, files)
        self.git("add", "-f", "--", *(f":(literal){name}" for name in files))
        self.git("commit", "-m", message)

    def send(self, **options):
        return self.vm.session.sync_dir(self.root, git=True, **options)

    def refs(self):
        return dict(
            row.split() for row in self.git("for-each-ref", "--format=%(refname:short) %(subject)").splitlines()
        )

    def pull(self, **options):
        return self.vm.session.pull_dir(self.root, **options)

    def take(self, **options):
        """Pull, and run the printed command, which must change no file. Returns `git status` after it."""
        report = self.pull(**options)
        pulled = self.files()
        self.sh(report.take_command)
        assert self.files() == pulled
        self.git("merge-base", "--is-ancestor", report.commits.branch, "HEAD")
        self.git("fsck", "--strict")
        return self.git("status", "--porcelain").splitlines()

    def files(self):
        return {name: content for name, content in tree(self.root).items() if not name.startswith(".git/")}


@pytest.fixture
def checkout(vm, shell, monkeypatch, tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("needs git")
    # This machine is the VM, and as root a sync writes to the git settings in the VM's home.
    assert Path(vm.sh("cd && pwd -P").strip()).is_relative_to(tmp_path_factory.getbasetemp())
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_"))]:
        monkeypatch.delenv(name)
    plant(shell.env["HOME"], {".gitconfig": "[user]\nname = Me\nemail = host-secret@home.invalid\n"})
    return Checkout(vm)


def test_status_log_and_commit_work_in_the_vm(vm, checkout):
    checkout.commit({"node_modules/tracked": "stays home", "forced.log": "goes"}, "third")
    plant(checkout.root, {"b": "edited\n", "new": "new\n"})
    checkout.send()
    assert (
        vm.sh("git status --porcelain --branch; git log --format=%s") == "## main\n M b\n?? new\nthird\nsecond\nfirst\n"
    )
    assert vm.sh("git add -A && git commit -qm work && git show --format= --name-only && git fsck") == "b\nnew\n"


def test_nothing_of_the_hosts_repository_goes_but_the_current_branch(vm, checkout):
    checkout.sh("""git checkout -qb host-secret; echo host-secret >b; git commit -qam other; git checkout -q main
    echo host-secret stashed >b; git stash -q; git tag -am host-secret tag; git notes add -m host-secret
    git remote add origin https://me:host-secret@home.invalid/x; git config credential.helper host-secret; git gc -q""")
    plant(checkout.root, {".git/hooks/pre-commit": "host-secret", ".git/info/exclude": "host-secret"})
    checkout.send()
    assert [name for name, content in tree(vm.workspace).items() if "host-secret" in name + content] == []
    assert "host-secret" not in vm.sh("git cat-file --batch-all-objects --batch | tr -cd a-z-")
    assert vm.sh("git for-each-ref --format='%(refname)'; git remote; ls .git/hooks") == "refs/heads/main\n"


CHECKOUT_KINDS = {  # what makes ../other, and the branch and the commits that the VM then has
    "worktree": ("git worktree add -qb side ../other", "side\nsecond\nfirst\n"),
    "shallow": ('git clone -q --depth 1 "file://$PWD" ../other', "main\nsecond\n"),
    "borrowed objects": ("git clone -q --shared . ../other", "main\nsecond\nfirst\n"),
    "detached": ("git clone -q . ../other; git -C ../other checkout -q HEAD~", "first\n"),
    "unborn": ("git init -qb fresh ../other; echo 1 >../other/a", "fresh\n"),
    "with a submodule": (
        "git clone -q . ../other; cd ../other; git -c protocol.file.allow=always submodule -q add ./ sub"
        "; git commit -qm third",
        "main\nthird\nsecond\nfirst\n",
    ),
    "sparse": ("git clone -q --sparse . ../other", "main\nsecond\nfirst\n"),
    "crlf": ("git clone -qc core.autocrlf=true . ../other", "main\nsecond\nfirst\n"),
    "sha256": (
        "git init -qb main --object-format=sha256 ../other; git fast-export main | git -C ../other fast-import --quiet"
        "; git -C ../other reset -q --hard",
        "main\nsecond\nfirst\n",
    ),
}


@pytest.mark.parametrize("kind", CHECKOUT_KINDS)
def test_each_kind_of_checkout_goes_and_takes_a_commit_back(vm, checkout, kind):
    script, history = CHECKOUT_KINDS[kind]
    checkout.sh(script)
    checkout.root = checkout.root.with_name("other")
    checkout.send()
    assert vm.sh("git branch --show-current; git log --format=%s || true") == history
    assert vm.sh("echo 2 >a; git add -A; git commit -qm work; git show --format= --name-only") == "a\n"
    checkout.take()
    assert checkout.git("diff", "HEAD") == ""
    assert checkout.git("rev-parse", "HEAD") == vm.sh("git rev-parse HEAD").strip()


@pytest.mark.parametrize(
    ("path", "flags"),
    [
        (".env", []),
        ("app/[id]/it's */.env.local", []),
        ("back\\slash/.env", []),
        ("tmp/.env", []),
        ("deploy/id_rsa", []),
        (".aws/credentials", []),
        ("secrets/key", ["--exclude", "secrets/"]),
        ("d/key.txt", ["--exclude", "*.txt"]),
    ],
)
def test_a_history_that_ever_held_what_must_stay_home_is_refused_until_that_is_included(vm, checkout, path, flags):
    checkout.commit({path: "secret"})
    checkout.git("rm", f":(literal){path}")
    checkout.git("commit", "-m", "removed")
    error = raised(microvm.InvalidArgError, checkout.send, exclude=flags[1:])
    assert (path in str(error), error.data["paths"], tree(vm.workspace)) == (True, [path], {})
    hinted = [word.removeprefix("--include=") for word in shlex.split(error.hint.partition(", add ")[2])]
    checkout.send(exclude=flags[1:], include=hinted)
    assert vm.sh("git log -1 --format=%s") == "removed\n"


@needs_tomllib
@pytest.mark.parametrize(
    ("path", "rules"),
    [("secrets/key", ""), ("secrets/key", 'include = ["secrets/key"]'), (".env", 'include = [".env"]')],
)
def test_no_rule_that_a_vm_wrote_sends_a_history_that_has_what_is_held(
    vm, checkout, monkeypatch, tmp_path, path, rules
):
    checkout.commit({path: "secret", "microvm.toml": 'exclude = ["secrets"]'})
    vm.session.sync_dir(checkout.root)
    plant(vm.workspace, {"microvm.toml": f"git = true\n{rules}"})
    checkout.pull(include=["microvm.toml"])
    monkeypatch.setenv("MICROVM_WORKSPACE", str(tmp_path / "next"))
    shutil.rmtree(vm.cli.state / "sync")  # as for another VM
    session = microvm.Session.direct(vm.daemon.url, vm.daemon.token)
    vm.cli.sessions.append(session)
    assert raised(microvm.InvalidArgError, session.sync_dir, checkout.root).data["paths"] == [path]
    session.sync_dir(checkout.root, include=[f"/{path}"])
    assert git_in(tmp_path / "next", "show", f"HEAD:{path}").strip() == "secret"


def test_a_credential_file_goes_in_the_history_only_while_git_tracks_it(vm, checkout):
    checkout.commit({".npmrc": "token", "keys/test.p12": "a fixture"})
    checkout.sh("git rm -q --cached .npmrc; echo .npmrc >>.git/info/exclude; git commit -qm untracked")
    assert raised(microvm.InvalidArgError, checkout.send).data["paths"] == [".npmrc"]
    assert tree(vm.workspace) == {}


@pytest.mark.parametrize("merge", ["-s ours side", "--no-commit --no-ff side; echo 2 >.env; git add .env; git commit"])
def test_a_file_that_only_a_merged_branch_or_a_merge_held_is_refused(checkout, merge):
    checkout.git("checkout", "-b", "side")
    checkout.commit({".env" if "ours" in merge else "plain": "1"})
    checkout.sh(f"git checkout -q main; git merge -q {merge} -m merged; git rm -q --ignore-unmatch .env")
    checkout.commit({"later": "1"})
    assert raised(microvm.InvalidArgError, checkout.send).data["paths"] == [".env"]


def test_a_subfolder_is_refused_before_any_launch_and_the_top_is_named(vm, checkout, shell):
    refusal = shell.refusal("ERR_INVALID_ARG", "run", checkout.root / "d", "--git", "--local", "--exec", "true")
    assert f"name {checkout.root} as the project" in refusal["suggestions"][0]
    assert list(shell.state.glob("local/*")) == []


UNSENDABLE = {  # what makes ../other
    "no repository": "mkdir ../other",
    "a branch named microvm": "git clone -q . ../other; git -C ../other branch microvm",
    "partial clone": """git rm -q b; git commit -qm third; git config uploadpack.allowFilter true
    git clone -q --filter=blob:none "file://$PWD" ../other""",
}


@pytest.mark.parametrize("kind", UNSENDABLE)
def test_a_folder_whose_history_cannot_go_is_refused_with_a_command_that_mends_it(vm, checkout, kind):
    checkout.sh(UNSENDABLE[kind])
    checkout.root = checkout.root.with_name("other")
    error = raised((microvm.InvalidArgError, microvm.PreconditionError), checkout.send)
    assert tree(vm.workspace) == {}
    checkout.sh(error.hint.split("`")[1])
    checkout.send()
    assert vm.sh("git fsck && git status --porcelain") == ""


def test_a_repository_that_the_vm_has_already_is_not_replaced(vm, checkout):
    vm.sh("git init -q && echo mine >.git/description")
    assert "mv " in raised(microvm.PreconditionError, checkout.send).hint
    assert vm.sh("cat .git/description && mv .git ../old.git") == "mine\n"
    checkout.send()
    assert vm.sh("git log -1 --format=%s") == "second\n"


@pytest.mark.parametrize("path", ["node_modules/patched.js", ".env"])
def test_a_tracked_file_that_is_included_shows_its_edits_in_the_vm(vm, checkout, path):
    checkout.commit({path: "1\n"})
    checkout.send(include=[path])
    assert vm.sh(f"echo 2 >{path}; git status --porcelain; git commit -qam work") == f" M {path}\n"
    assert (checkout.take(), checkout.files()[path]) == ([], "2\n")


def test_pull_makes_the_vms_branch_moves_no_other_ref_and_runs_no_hook(vm, checkout):
    checkout.send()
    assert checkout.pull().commits is None
    plant(checkout.root, {".git/hooks/reference-transaction": "#!/bin/sh\n: >hooked\n"})
    (checkout.root / ".git/hooks/reference-transaction").chmod(0o755)
    vm.sh("echo 2 >b; git commit -qam one; git tag v1; echo 1 >x.log; git add -f x.log; git commit -qm two")
    index = checkout.git("ls-files", "--stage")
    data = vm.cli.data("pull", checkout.root)
    has(data, branch="microvm/box", commits=2)
    assert (checkout.refs(), checkout.git("ls-files", "--stage")) == ({"main": "second", "microvm/box": "two"}, index)
    assert (checkout.files()["x.log"], "hooked" in checkout.files()) == ("1\n", False)
    assert f"`{data['takeCommand']}`".encode() in vm.cli("pull", checkout.root).stderr


TAKINGS = {  # what the VM does, what is done here meanwhile, and `git status` once the commits are taken
    "fast-forward": ("echo 2 >b; git rm -q a; echo 1 >n; git add n; git commit -qam work", "", []),
    "kinds and modes": ("rm -r b d; mkdir b; echo 1 >b/x; ln -s a d; chmod +x a; git add -A; git commit -qm w", "", []),
    "home has moved on": ("echo 2 >b; git commit -qam work", "echo 2 >a; git rm -q d/c; git commit -qam home", []),
    "the same edit": ("echo 2 >b; git commit -qam work", "echo 2 >b; git commit -qam home", []),
    "uncommitted on both sides": (
        "echo 2 >b; git commit -qam work; echo 3 >b; echo 1 >theirs",
        "echo 2 >a; echo 2 >d/c; git add d/c; echo 1 >mine",
        [" M a", " M b", "M  d/c", "?? mine", "?? theirs"],
    ),
    "uncommitted, and a merge": (
        "echo 2 >b; git commit -qam work; echo 3 >b",
        "echo 2 >a; git commit -qam home; echo 3 >a",
        [" M a", " M b"],
    ),
    "what was sent is amended": ("echo 2 >b; git rm -q d/c; git commit -qa --amend -m amended", "", []),
    "an empty commit": ("git commit -q --allow-empty -m work", "", []),
}


@pytest.mark.parametrize("case", TAKINGS)
def test_the_printed_command_takes_the_commits_in_the_folder_as_pull_left_it(vm, checkout, case):
    in_vm, at_home, status = TAKINGS[case]
    checkout.send()
    vm.sh(in_vm)
    checkout.sh(at_home)
    assert checkout.take() == status
    is_merge = "commit" in at_home or "amend" in in_vm
    assert len(checkout.git("log", "-1", "--format=%P").split()) == 1 + is_merge
    assert checkout.pull().commits is None


@pytest.mark.parametrize("takes_first", [False, True])
@pytest.mark.parametrize("how", ["", "--amend"])
def test_a_second_pull_moves_the_same_branch_and_what_an_amend_took_out_stays_out(vm, checkout, takes_first, how):
    checkout.send()
    vm.sh("sed -i s/1/mistake/ a; echo 1 >stray; git add -A; git commit -qm one")
    command = checkout.pull().take_command
    if takes_first:
        checkout.sh(command)
    vm.sh(f"sed -i 's/mistake/1/; s/8/eight/' a; rm stray; git commit -qam two {how}")
    assert checkout.take() == []
    assert checkout.git("log", "--walk-reflogs", "--format=%s", "microvm/box") == "two\none"


def test_taking_a_second_branch_of_the_vms_keeps_the_work_of_the_first(vm, checkout):
    checkout.send()
    vm.sh("echo 2 >b; git commit -qam one")
    checkout.take()
    vm.sh("git checkout -qb side HEAD~; echo 2 >a; git commit -qam two")
    checkout.take()
    assert checkout.git("show", "HEAD:a", "HEAD:b") == "2\n2"


def test_on_another_branch_here_the_command_also_writes_the_files_of_the_one_that_was_sent(vm, checkout):
    checkout.send()
    checkout.git("checkout", "-b", "older", "HEAD~")
    vm.sh("echo 2 >a; git commit -qam work")
    checkout.sh(checkout.pull().take_command)
    has(checkout.files(), a="2\n", b="b\n")
    assert (checkout.git("status", "--porcelain"), checkout.refs()["main"]) == ("", "second")


def test_the_command_writes_no_file_that_the_pull_left_in_the_vm(vm, checkout):
    checkout.send()
    vm.sh("echo 'egress = true' >microvm.toml; ln -s /etc out; echo 1 >.env; git add -A; git commit -qm work")
    assert checkout.take() == [" D .env", " D microvm.toml", " D out"]


def test_after_a_forced_pull_the_command_merges_what_was_committed_on_both_sides(vm, checkout):
    checkout.send()
    vm.sh("sed -i s/1/vm/ a; echo vm >b; git commit -qam work")
    checkout.commit({"a": TEN_LINES.replace("8", "home"), "b": "home\n"})
    said = checkout.sh(checkout.pull(force=True).take_command)
    has(checkout.files(), a=TEN_LINES.replace("1", "vm").replace("8", "home"), b="vm\n")
    assert (re.findall("\t(.*)", said), checkout.git("status", "--porcelain")) == (["b"], "")


def test_a_staged_version_that_the_commits_replace_goes_to_the_stash(vm, checkout):
    checkout.sh("echo staged >b; git add b; echo edited >b")
    checkout.send()
    vm.sh("git commit -qam work")
    assert (checkout.take(), checkout.git("show", "stash:b")) == ([], "staged")


def test_the_command_changes_nothing_once_the_branch_has_moved(vm, checkout):
    checkout.send()
    vm.sh("echo 2 >b; git commit -qam work")
    command = checkout.pull().take_command
    checkout.commit({"a": "later\n"}, "later")
    assert checkout.sh(f"{command} || git status --porcelain") == " M b\n"
    assert (checkout.refs()["main"], checkout.take()) == ("later", [])


def test_once_the_branch_has_moved_the_command_gives_a_way_that_needs_no_vm(vm, checkout):
    checkout.send()
    vm.sh("echo 2 >b; echo 1 >new; git add -A; git commit -qm work")
    command = checkout.pull().take_command
    checkout.commit({"a": "later\n"}, "later")
    said = checkout.sh(f"({command}) 2>&1 || true")
    checkout.sh("git add -A; git commit -qm pulled; " + said.partition("commit the pulled files and run: ")[2])
    checkout.git("merge-base", "--is-ancestor", "microvm/box", "HEAD")


@pytest.mark.parametrize(
    "at_home",
    [
        "git branch microvm/box $(git commit-tree -m mine -p HEAD HEAD^{tree})",
        "git worktree add -qb microvm/box ../other",
        "git branch microvm/box/inner",
    ],
)
def test_a_branch_of_the_same_name_that_is_the_users_is_left_alone(vm, checkout, at_home):
    checkout.send()
    checkout.sh(at_home)
    before = checkout.refs()
    vm.sh("echo 2 >b; git commit -qam work")
    assert checkout.pull().commits.branch == "microvm/box.2"
    assert checkout.refs() == before | {"microvm/box.2": "work"}


def commit_of_tree(rows):
    """A script that commits a tree of these rows, in which $inner is a tree and $blob a file."""
    return f"""blob=$(git rev-parse HEAD:a) inner=$(git rev-parse HEAD:d)
    git update-ref HEAD $(git commit-tree -m bad -p HEAD $(printf "{rows}" | git mktree))"""


UNSOUND_COMMITS = {
    **{name: commit_of_tree(rf"040000 tree $inner\t{name}\n") for name in (".git", ".GIT", "git~1", "..")},
    "one name twice": commit_of_tree(r"120000 blob $blob\tx\n040000 tree $inner\tx\n"),
    "a link as .gitmodules": commit_of_tree(r"120000 blob $blob\t.gitmodules\n"),
    "a lost object": "git commit -qam bad; rm -f .git/objects/$(git rev-parse HEAD:b | sed 's,..,&/,')",
    "an object that is another": """git commit -qam bad; place() { echo .git/objects/$(echo $1 | sed 's,..,&/,'); }
    cp -f $(place $(echo other | git hash-object -w --stdin)) $(place $(git rev-parse HEAD:b))""",
    "a hidden parent": """git commit -qam one; git commit -q --allow-empty -m two; git rev-parse HEAD >.git/shallow""",
}


@pytest.mark.parametrize("case", UNSOUND_COMMITS)
def test_unsound_commits_are_refused_and_leave_no_trace_while_the_files_come_home(vm, checkout, case):
    checkout.send()
    vm.sh(f"echo 2 >b; {UNSOUND_COMMITS[case]}")
    repository = tree(checkout.root / ".git")
    error = raised(microvm.SyncError, checkout.pull)
    assert "the files were pulled, and the VM's commits were not" in str(error)
    assert (checkout.files()["b"], tree(checkout.root / ".git")) == ("2\n", repository)
    vm.sh(f"git reset --soft {checkout.git('rev-parse', 'HEAD')}")
    assert checkout.pull().commits is None


def test_a_vm_whose_repository_is_gone_still_gives_its_files(vm, checkout):
    checkout.send()
    vm.sh("echo 2 >b; rm -rf .git")
    assert (checkout.pull().commits, checkout.files()["b"]) == (None, "2\n")


def test_a_folder_whose_repository_is_gone_still_gets_the_files(vm, checkout):
    checkout.send()
    vm.sh("echo 2 >b")
    shutil.rmtree(checkout.root / ".git")
    assert "the files were pulled" in str(raised(microvm.SyncError, checkout.pull))
    assert checkout.files()["b"] == "2\n"


def test_commits_on_another_branch_or_the_stash_are_warned_of_until_they_are_fetched(vm, checkout):
    checkout.send()
    vm.sh("""git branch idle; git checkout -qb side; echo 2 >a; git commit -qam aside; git checkout -q main
    echo 2 >b; git commit -qam work; echo 2 >d/c; git stash -q""")
    done = vm.cli("pull", checkout.root, "--json")
    assert json.loads(done.stdout)["data"]["leftBehind"] == ["side", "refs/stash"]
    assert re.search(b"side.*stash.* stayed in the VM", done.stderr)
    vm.sh("git checkout -q side; git stash pop")
    assert checkout.pull().commits.left_behind == []
    assert checkout.refs() == {"main": "second", "microvm/box": "work", "microvm/box.2": "aside"}
    assert checkout.files()["d/c"] == "2\n"


def test_commits_that_only_a_tag_holds_are_warned_of_until_they_are_fetched(vm, checkout):
    checkout.send()
    vm.sh("git tag idle; echo 2 >b; git commit -qam work; git tag -am v1 v1; git reset -q --hard HEAD~")
    assert checkout.pull().commits.left_behind == ["refs/tags/v1"]
    vm.sh("git checkout -q refs/tags/v1")
    has(vars(checkout.pull().commits), left_behind=[], count=1)


def test_once_the_history_has_gone_the_git_folder_is_neither_said_to_stay_home_nor_sent(vm, checkout):
    assert checkout.send().left_out == []
    assert vm.cli("sync", checkout.root).stderr == b""
    vm.cli.refusal("ERR_INVALID_ARG", "sync", checkout.root, "--include", ".git", "--force")


@needs_namespaces
@pytest.mark.skipif(not shutil.which("git", path="/usr/bin"), reason="a local sandbox has only the git in /usr")
@pytest.mark.parametrize("by_file", [False, pytest.param(True, marks=needs_tomllib)])
@pytest.mark.parametrize("launch", ["run --keep", "agent-up --project"])
def test_the_flag_or_the_projects_file_gives_a_kept_vm_the_history(checkout, agents, monkeypatch, launch, by_file):
    monkeypatch.delenv("MICROVM_WORKSPACE")
    flags = ["--git"]
    if by_file:
        checkout.commit({"microvm.toml": "git = true\n"})
        flags = []
    assert b".git" not in agents(*launch.split(), checkout.root, *flags, "--local", "--vm-name", "coder").stderr
    user = ["--user", "1000"] if "agent-up" in launch else []
    agents("exec", "echo 2 >b; git commit -qam work", "--name", "coder", *user)
    checkout.sh(agents.data("pull", checkout.root, "--name", "coder")["takeCommand"])
    assert (checkout.refs()["main"], checkout.git("status", "--porcelain")) == ("work", "")
    agents("terminate", "coder")


EXPOSING_COMMITS = {  # what stays home, and what the VM commits
    "an ignored file": ("x.log", "echo vm >x.log; git add -f x.log; git commit -qm w; rm x.log"),
    "a credential": (".npmrc", "echo vm >.npmrc; git add .npmrc; git commit -qm w; rm .npmrc"),
    "the rules": ("x.log", "cp .gitignore ..; : >.gitignore; git commit -qam w; cp ../.gitignore ."),
    "a file in an ignored clone": ("private/key", "mkdir private; : >private/x; git add -f private; git commit -qm w"),
    "an ignored clone as a submodule": (
        "private/key",
        "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),private; git commit -qm w",
    ),
}


@pytest.mark.parametrize("case", EXPOSING_COMMITS)
def test_taking_commits_makes_nothing_travel_that_stayed_home(vm, checkout, case):
    path, script = EXPOSING_COMMITS[case]
    checkout.git("init", "private")
    plant(checkout.root, {path: "host-secret"})
    checkout.send()
    vm.sh(script)
    checkout.sh(checkout.pull().take_command)
    checkout.git("checkout", ".gitignore")
    checkout.send()
    assert checkout.files()[path] == "host-secret"
    assert "host-secret" not in tree(vm.workspace).values()


@needs_namespaces
@pytest.mark.skipif(not shutil.which("git", path="/usr/bin"), reason="a local sandbox has only the git in /usr")
@pytest.mark.parametrize(
    "ending", ["true", "git checkout -qb side; git commit -qm aside --allow-empty; git checkout -q -"]
)
def test_run_brings_commits_home_by_the_vms_id_and_keeps_a_vm_that_holds_others(checkout, shell, monkeypatch, ending):
    monkeypatch.delenv("MICROVM_WORKSPACE")
    script = f"echo 2 >b; git commit -qam work; {ending}"
    data = shell.data("run", checkout.root, "--local", "--git", "--pull", "--user", "1000", "--exec", script)
    assert checkout.refs() == {"main": "second", f"microvm/{data['microvmId']}": "work"}
    holds_others = ending != "true"
    assert (data["kept"], (shell.state / "local" / data["microvmId"]).exists()) == (holds_others, holds_others)


# ── Project file ────────────────────────────────────────────────────────────────────────────────


@needs_namespaces
@needs_tomllib
def test_a_flag_beats_the_project_file_which_beats_the_default(shell):
    lines = ['exec = "ls; echo $A $B >out.xml; exit 1"', "memory = 512", "max-idle-sec = 99", 'artifacts = ["*.xml"]']
    lines += ['exclude = ["*.log"]', "[env]", 'A = "file"', 'B = "file"', 'API_TOKEN = "hush"']
    plant(shell.folder, {"microvm.toml": "\ufeff" + "\r\n".join(lines), "project/a": "", "project/b.log": ""})
    data = shell.data("run", "project", "--local", "--memory", 2048, "--launch-env", "B=flag", status=13)
    has(data["resolvedConfig"], memory={"value": 2048, "source": "flag"}, maxIdleSec={"value": 99, "source": "config"})
    has(data["resolvedConfig"], suspendedSec={"value": 600, "source": "default"})
    has(data, stdout="a\n", configPath="microvm.toml")
    assert ((shell.folder / "project/out.xml").read_text(), "hush" in str(data)) == ("file flag\n", False)


@needs_tomllib
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("memroy = 512", "did you mean memory"),
        ("memory = 3000", "memory"),
        ('memory = "512"', "whole number"),
        ("memory = true", "whole number"),
        ("max-duration-sec = 0", "max-duration-sec"),
        ("egress = true\ndeny-egress = true", "egress"),
        ('artifacts = ["[z-a]"]', "glob"),
        ("artifacts = [1]", "list of strings"),
        ("[env]\nA = 1", "string value"),
        ('region = "Mars"\nshell = 1', "region: .*; shell: "),
        ("exec = ", "not valid TOML"),
        ("\udcff\udcfea\0", "UTF-8"),
    ],
)
def test_a_faulty_project_file_is_refused_with_its_fault(shell, main, text, said):
    plant(shell.folder, {"microvm.toml": text})
    status, _, stderr = main("run", "--local")
    assert (status, bool(re.search(said, stderr)), shell.state.exists()) == (15, True, False), stderr


@needs_tomllib
@pytest.mark.parametrize("name", ["../deploy", "{}/deploy", "link"])
def test_a_project_file_cannot_name_a_daemon_outside_its_folder(tmp_path, name):
    plant(tmp_path, {"deploy": "#!/bin/sh\n", "clone/link": tmp_path / "deploy", "clone/own": "#!/bin/sh\n"})
    config = tmp_path / "clone/microvm.toml"
    config.write_text(f'binary = "{name.format(tmp_path)}"')
    assert "outside" in str(raised(microvm.ConfigError, microvm.load_config, config))
    config.write_text('binary = "own"')
    assert microvm.load_config(config)["binary"] == str(tmp_path / "clone/own")


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="this Python has tomllib")
def test_an_older_python_says_why_it_cannot_read_the_project_file(shell):
    plant(shell.folder, {"microvm.toml": "memory = 512"})
    assert "3.11" in shell.refusal("ERR_CONFIG", "run", "--local")["error"]


@needs_tomllib
def test_sync_takes_its_filters_from_the_projects_own_file(vm):
    plant(vm.project, {"microvm.toml": 'exclude = ["a"]\ninclude = [".env"]', "a": "", "b": "", "c": "", ".env": ""})
    vm.cli("sync", vm.project, "--exclude", "b")
    assert set(tree(vm.workspace)) == {"microvm.toml", "c", ".env"}


@needs_tomllib
@by_both_doors
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('excludes = ["secret"]', "no such key"),
        ('Exclude = ["secret"]', "no such key"),
        ('exclude = "secret"', "list"),
        ('[env]\nA = "1"\nexclude = ["secret"]', "above every table"),
        ('[sync]\nexclude = ["secret"]', "above every table"),
        ('git = "yes"', "git"),
    ],
)
def test_a_project_file_whose_exclusion_would_do_nothing_stops_a_sync(vm, door, text, said):
    plant(vm.project, {"microvm.toml": text, "secret": "x"})
    if isinstance(door, CliDoor):
        assert said in vm.cli.refusal("ERR_CONFIG", "sync", vm.project)["error"]
    else:
        assert said in str(raised(microvm.ConfigError, door.project, "sync"))
    assert tree(vm.workspace) == {}


def test_artifacts_replace_neither_our_later_edits_nor_what_stayed_home(vm):
    vm.session.sync_dir(plant(vm.project, {"source": "1", ".env": "mine"}))
    plant(vm.project, {"source": "2"})
    plant(vm.workspace, {"report": "vm", ".env": "vm", "microvm.toml": "vm"})
    vm.session.collect_artifacts(vm.project, ["**"])
    assert tree(vm.project) == {"source": "2", ".env": "mine", "report": "vm"}


@needs_namespaces
@needs_tomllib
@pytest.mark.parametrize(
    ("key", "value"), [("image", "img"), ("egress-network-connectors", [CONNECTOR]), ("log-group", "/builds")]
)
def test_a_key_for_another_backend_is_named_and_skipped(shell, key, value):
    plant(shell.folder, {"microvm.toml": f"{key} = {json.dumps(value)}"})
    done = shell("run", "--local", "--exec", "echo hi")
    assert done.stdout == b"hi\n"
    assert re.search(f"warning: .*{key}", done.stderr.decode()), done.stderr


@needs_namespaces
@needs_tomllib
def test_the_idle_options_are_taken_locally_without_a_warning(shell):
    plant(shell.folder, {"microvm.toml": "max-idle-sec = 60\nsuspended-sec = 60\nauto-resume = true"})
    for flags in ([], ["--max-idle-sec", 90, "--suspended-sec", 90]):
        done = shell("run", "--local", "--exec", "echo hi", *flags)
        assert (done.stdout, b"warning" in done.stderr) == (b"hi\n", False), done.stderr


@needs_namespaces
def test_no_config_ignores_the_project_file(shell):
    plant(shell.folder, {"microvm.toml": "not toml"})
    has(shell.data("run", "--local", "--no-config"), configPath=None, execExitCode=None, kept=False)


# ── Coding agents ───────────────────────────────────────────────────────────────────────────────

STUB_AGENT = """#!/usr/bin/env python3
import json, os, sys
if "--version" in sys.argv:
    sys.exit(print("1.2.3"))
task = sys.stdin.readline() if os.isatty(0) else sys.stdin.read()
if "edit" in sys.argv:
    os.system("echo edited >a/b/c.txt && rm -r a/old && mkdir ~/.claude && echo x >~/.claude/notes && echo new >a/new")
print(json.dumps({"argv": sys.argv, "stdin": task, "env": dict(os.environ), "uid": os.getuid(), "cwd": os.getcwd()}))
"""
INSTALL_STUBS = f"""mkdir -p /tmp/stubs; printf %s {shlex.quote(STUB_AGENT)} | tee /tmp/stubs/claude >/tmp/stubs/codex
chmod 755 /tmp/stubs/*; mkdir /agents; ln -s /tmp/stubs /agents/bin"""
MODEL_KEYS = {"ANTHROPIC_API_KEY": "anthropics-own-key", "OPENAI_API_KEY": "openais-own-key"}


def install_programs(shell, programs, on_path="home/.local/bin"):
    """Plant programs in the user's folder, and put one folder first on the CLI's PATH."""
    plant(shell.folder, programs)
    for name in programs:
        for path in (Path(name), *list(Path(name).parents)[:-1]):
            (shell.folder / path).chmod(0o755)
    shell.env["PATH"] = f"{shell.folder / on_path}:{shell.env['PATH']}"


def install_agents(shell, script=STUB_AGENT):
    install_programs(shell, {"home/.local/bin/claude": script, "home/.local/bin/codex": script})


@pytest.fixture
def agents(shell, monkeypatch):
    """The CLI of a user who has both agents, their keys and AWS credentials, as the SDK then does too."""
    install_agents(shell)
    for name, value in {"PATH": shell.env["PATH"], **DUMMY_KEYS, **MODEL_KEYS}.items():
        monkeypatch.setenv(name, value)
        shell.env[name] = value
    return shell


@needs_namespaces
def test_an_agent_edits_a_project_whose_changes_come_home_without_its_credentials(host):
    install_agents(host := host.having())
    project, named = host_project(host, {"a/b/c.txt": "1"}), host.having("--name", "agent")
    up = host.data("agent-up", "--local", "--vm-name", "agent", "--project", project, "--claude-model", "my.model")
    has(up, vmReused=False, workdir="/workspace")
    named("sync", plant(project, {"a/b/c.txt": "2"}))
    named("cp", "-", "vm:/workspace/a/old/file")
    has(renewed := host.data("agent-up", "--vm-name", "agent"), vmReused=True, microvmId=up["microvmId"])
    assert renewed["agents"][0]["model"] == "my.model"
    assert named("exec", "find . ! -user 1000", "--user", 1000).stdout == b""
    has(reply := named.data("agent-prompt", "edit"), agent="claude-code", exitCode=0, stderr="")
    has(seen := json.loads(reply["stdout"]), uid=1000, cwd="/workspace")
    has(seen["env"], ANTHROPIC_MODEL="my.model", CLAUDE_CODE_USE_BEDROCK="1", HOME="/home/agent")
    assert DUMMY_KEYS["AWS_SECRET_ACCESS_KEY"] not in reply["stdout"]
    assert (token := seen["env"]["AWS_BEARER_TOKEN_BEDROCK"]) not in str([up, renewed])
    named("pull", project)
    assert tree(project) == {"a/b/c.txt": "edited\n", "a/new": "new\n"}
    named("cp", "vm:/workspace/.", copy := host_project(host, {}))
    assert ("a/new" in tree(copy), token in str(tree(copy))) == (True, False)
    assert b"Bedrock token" in named("cp", "--tar", "vm:/home/agent", copy / "all.tar").stderr
    assert mode_of(copy / "all.tar") == 0o600
    assert "agent-up" in str(named.refusal("ERR_PRECONDITION", "agent-prompt", "hi", "--agent", "codex"))
    host("terminate", "agent")


@pytest.fixture
def agent_that_runs(agents):
    """Gives a local VM, named `stub`, whose agent is this script."""

    def launch(script):
        install_agents(agents, f'#!/bin/sh\n[ "$1" = --version ] && exit\n{script}\n')
        vm = stack.enter_context(microvm.AgentVm(microvm.Sandbox.local()))
        vm.launch()
        vm.install_access()
        microvm.NameRegistry().register("stub", vm.sandbox)
        return vm

    with contextlib.ExitStack() as stack:
        yield launch


@needs_namespaces
def test_agent_prompt_fails_when_its_envelope_holds_a_cut_output(agent_that_runs, main, monkeypatch):
    agent_that_runs("seq 300000")
    monkeypatch.setattr(microvm, "MAX_RESULT_BYTES", 1000)
    status, output = main("agent-prompt", "hi", "--name", "stub", "--json")[:2]
    assert status == 9
    has(json.loads(output)["data"], exitCode=0, truncated=True)


@needs_namespaces
def test_agent_prompt_takes_upstreams_flags_for_a_deadline_and_for_reaping(agent_that_runs, main):
    session = agent_that_runs("sleep 300").sandbox.require_session()
    flags = ["--execution-timeout", "0.2", "--reap-group-on-exit", "--exec-id", "late"]
    status, output = main("agent-prompt", "hi", "--name", "stub", "--json", *flags)[:2]
    assert (status, json.loads(output)["data"]["posixExitCode"]) == (13, 124)
    assert [group.reap for group in session.procs() if group.exec_id == "late"] == [True]


@needs_namespaces
def test_ctrl_c_in_prompt_sync_stops_and_releases_the_agent(agent_that_runs):
    def interrupt():
        wait_for_process(sleep)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    vm = agent_that_runs(sleep := unique_sleep())
    session = vm.sandbox.require_session()
    earlier = {group.exec_id for group in session.procs()}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        raised(KeyboardInterrupt, vm.prompt_sync, "claude-code", "hi", timeout=PATIENCE)
    finally:
        signal.signal(signal.SIGINT, handler)
    [exec_id] = {group.exec_id for group in session.procs()} - earlier
    wait_for_phase(session.exec(exec_id), "acked")
    wait_for_no_process(sleep)


@needs_namespaces
def test_any_task_reaches_either_agent_unchanged(agents, main):
    with microvm.AgentVm(microvm.Sandbox.local(), [microvm.AgentSpec.codex(), microvm.AgentSpec.claude_code()]) as vm:
        session, token = vm.launch(), vm.install_access(ttl_seconds=60)
        for agent in ("claude-code", "codex"):
            for task in ('it\'s $(id) `x`\n"{task}" \\', "--help", "help", "é'" * 100_000):
                seen = json.loads(vm.prompt_sync(agent, task).stdout)
                assert seen["stdin"] == task or (task in seen["argv"] and "help" not in task)
                assert seen["env"]["AWS_BEARER_TOKEN_BEDROCK"] == token.expose()
        microvm.NameRegistry().register("two", vm.sandbox)
        assert main("agent-prompt", "hi", "--name", "two")[0] == 12
        flags = ["--name", "two", "--agent", "claude-code", "--permission-mode", "unrestricted"]
        seen = json.loads(main("agent-prompt", "x" * 300_000, *flags)[1])
        assert (len(seen["stdin"]), "--dangerously-skip-permissions" in seen["argv"]) == (300_000, True)
        assert session.stat("/home/agent/.agent-env").mode.endswith("600")
        raised(microvm.InvalidArgError, vm.prompt, "codex", " ")


@needs_namespaces
@pytest.mark.parametrize(
    ("options", "posture"),
    [({}, "filtered"), ({"egress": False}, "sealed"), ({"egress": True}, "open")],
)
def test_an_agent_vm_has_this_machines_network_only_when_asked(agents, serve, options, posture):
    probe = f"import socket; print(socket.socket().connect_ex(('127.0.0.1', {serve(drain)})) == 0)"
    with microvm.AgentVm(microvm.Sandbox.local()) as vm:
        session = vm.launch(**options)
        assert session.egress_posture == posture
        assert session.run_sync(["python3", "-c", probe]).stdout == f"{posture == 'open'}\n"


@needs_namespaces
def test_on_bedrock_a_local_agent_reaches_its_regions_host_alone_and_renews_for_that_region(agents, serve):
    def proxy(connection):
        asked.append(connection.recv(MIB).split()[1])
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")

    asked = []
    agents.env["https_proxy"] = f"http://127.0.0.1:{serve(proxy)}"
    agents("agent-up", "--local", "--vm-name", "box", "--region", "eu-west-1")
    agents("agent-up", "--vm-name", "box")
    assert json.loads(agents("agent-prompt", "hi", "--name", "box").stdout)["env"]["AWS_REGION"] == "eu-west-1"
    script = """import os, socket, sys
for region in ("us-east-1", "eu-west-1"):
    gateway = socket.create_connection(("127.0.0.1", int(os.environ["https_proxy"].rpartition(":")[2])))
    gateway.sendall(f"CONNECT bedrock-runtime.{region}.amazonaws.com:443 HTTP/1.1\\r\\n\\r\\n".encode())
    print(gateway.recv(12).decode()[-3:])"""
    assert agents("exec", f"python3 -c {shlex.quote(script)}", "--name", "box").stdout == b"403\n200\n"
    assert asked == [b"bedrock-runtime.eu-west-1.amazonaws.com:443"]


@needs_namespaces
@pytest.mark.parametrize(("key", "agent"), [("ANTHROPIC_API_KEY", "claude-code"), ("OPENAI_API_KEY", "codex")])
def test_a_key_chooses_its_agent_which_gets_a_placeholder_and_no_bedrock_setting(agents, key, agent):
    named = agents.having("--name", "box")
    for flags in (["--local", "--secret", key], []):
        up = agents.data("agent-up", "--vm-name", "box", *flags)
        has(up, credentialExpiresAt=None, vmReused=not flags)
        has(up["agents"][0], agent=agent, model=None, reportedVersion="1.2.3")
    said = named("agent-prompt", "hi").stdout.decode()
    env = json.loads(said)["env"]
    assert "placeholder" in env[key]
    assert not re.search("own-key|BEDROCK|_MODEL", said)
    if agent == "codex":
        settings = named("exec", "cat /home/agent/.codex/config.toml").stdout.decode()
        assert f'base_url = "{env["OPENAI_BASE_URL"]}"' in settings
        assert "network_access = true" in settings
        assert "model = " not in settings


@needs_namespaces
def test_the_sdk_chooses_the_agent_by_its_key_too_and_keeps_a_named_model(agents):
    with microvm.AgentVm(microvm.Sandbox.local()) as vm:
        vm.launch(secret=["OPENAI_API_KEY"])
        raised(microvm.PreconditionError, vm.launch, secret=["ANTHROPIC_API_KEY"])
        assert vm.install_access() is None
        assert json.loads(vm.prompt_sync("codex", "hi").stdout)["uid"] == 1000
        raised(microvm.InvalidArgError, vm.install_access, ttl_seconds=60)
    with microvm.AgentVm(microvm.Sandbox.local(), [microvm.AgentSpec.claude_code(model="mine")]) as vm:
        vm.launch(secret=["ANTHROPIC_API_KEY"])
        vm.install_access()
        with vm.shell("claude-code") as terminal:
            terminal.write(b"hi\n")
            assert b'"ANTHROPIC_MODEL": "mine"' in b"".join(iter(terminal.read, b""))


@needs_namespaces
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--secret", "ANTHROPIC_API_KEY", "--agent", "codex"], "--secret OPENAI_API_KEY"),
        (["--secret", "ANTHROPIC_API_KEY", "--token-ttl-hours", "2"], "--token-ttl-hours"),
        (["--claude-version", "2.0.0"], "--claude-version"),
        (["--image", "mine"], "--image"),
    ],
)
def test_agent_up_refuses_what_it_could_not_honour(agents, flags, complaint):
    assert complaint in str(agents.refusal("ERR_INVALID_ARG", "agent-up", "--local", "--vm-name", "box", *flags))
    assert leftovers(agents.state) == []


@needs_namespaces
def test_agent_up_names_a_model_that_no_agent_takes_and_a_version_that_comes_too_late(agents):
    up = ["agent-up", "--local", "--vm-name", "box", "--secret", "ANTHROPIC_API_KEY"]
    assert b"without --agent codex" in agents(*up, "--codex-model", "other").stderr
    again = agents(*up, "--claude-version", "9.9.9", "--json")
    assert b"--claude-version" in again.stderr
    assert b"9.9.9" not in again.stdout


@needs_namespaces
def test_a_prompt_is_waited_for_past_its_own_deadline_unless_the_wait_is_given(agents, main, monkeypatch):
    agents("agent-up", "--local", "--vm-name", "box", "--secret", "ANTHROPIC_API_KEY")
    follow, waits = microvm.ExecHandle.follow, []

    def noting(handle, *listeners, **options):
        waits.append(options["timeout"])
        return follow(handle, *listeners, **options)

    monkeypatch.setattr(microvm.ExecHandle, "follow", noting)
    for flags, wait in [("", 900), ("--timeout-sec 3000", 3060), ("--execution-timeout 3000 --timeout 100", 100)]:
        assert main("agent-prompt", "hi", "--name", "box", *flags.split())[0] == 0
        assert waits[-1] == wait


@needs_namespaces
def test_an_agent_that_is_missing_or_does_not_answer_leaves_no_vm(agents):
    up = ["agent-up", "--local", "--vm-name", "box"]
    install_agents(agents, "#!/bin/sh\necho a library is missing >&2; exit 1\n")
    assert "a library is missing" in agents.refusal("ERR_PRECONDITION", *up)["error"]
    (agents.folder / "home/.local/bin/claude").unlink()
    refusal = agents.having(PATH="/nowhere").refusal("ERR_PRECONDITION", *up)
    assert "npm install -g @anthropic-ai/claude-code" in str(refusal)
    assert (list(agents.state.glob("local/*")), list(agents.state.glob("names/*.json"))) == ([], [])


@needs_namespaces
def test_a_local_sandbox_sees_an_npm_agent_and_its_node_read_only_and_nothing_beside_them(agents):
    prefix = "home/.nvm/versions/node/v22"
    scope = f"{prefix}/lib/node_modules/@openai"
    files = {
        f"{prefix}/bin/node": '#!/bin/sh\necho "its own node ran $(readlink -f "$1")"\n',
        f"{scope}/codex/bin/codex.js": "#!/usr/bin/env node\n",
        f"{scope}/codex-linux-x64/native": "",
        f"{scope}/private/notes": "",
        f"{prefix}/bin/codex": Path("../lib/node_modules/@openai/codex/bin/codex.js"),
    }
    install_programs(agents, files, f"{prefix}/bin")
    [agent] = agents.data("agent-up", "--local", "--vm-name", "box", "--agent", "codex")["agents"]
    script = "/agents/node_modules/@openai/codex/bin/codex.js"
    has(agent, reportedVersion=f"its own node ran {script}")
    look = f"find /agents {agents.folder} -type f | sort; echo >>{script} || echo read-only"
    shown = ["/agents/bin/node", "/agents/node_modules/@openai/codex-linux-x64/native", script, "read-only"]
    assert sorted(agents("exec", look, "--name", "box").stdout.decode().split()) == shown


@needs_namespaces
def test_shell_opens_the_agent_as_its_user_unless_a_plain_one_is_asked_for(agents):
    named = agents.having("--name", "box")
    agents("agent-up", "--local", "--vm-name", "box", "--secret", "ANTHROPIC_API_KEY")
    seen = json.loads(re.search(rb"\{.*\}", named("shell", input=b"hello\n").stdout)[0])
    has(seen, argv=["/agents/bin/claude"], stdin="hello\n", uid=1000, cwd="/workspace")
    assert ("placeholder" in seen["env"]["ANTHROPIC_API_KEY"], seen["env"]["SHELL"][-2:]) == (True, "sh")
    assert b"uid 0" in named("shell", "--plain", input=b"echo uid $(id -u)\n").stdout
    assert "--plain" in str(named.refusal("ERR_PRECONDITION", "shell", "--agent", "codex"))


@needs_tomllib
@needs_namespaces
def test_agent_up_announces_the_hosts_that_a_project_allows_and_renews_with_the_same_flags(agents):
    project = plant(agents.folder / "project", {"microvm.toml": 'allow = ["pypi.example"]\n'})
    up = ["agent-up", "--local", "--vm-name", "box", "--project", project, "--secret", "ANTHROPIC_API_KEY"]
    assert b"pypi.example" in agents(*up).stderr
    again = agents(*up, "--json")
    has(json.loads(again.stdout)["data"], vmReused=True, egressPosture="filtered")
    assert b"keeps what its launch had for --secret" in again.stderr


@needs_tomllib
@needs_namespaces
@pytest.mark.parametrize(("egress", "rules"), [("true", ["*"]), ("false", [])])
def test_agent_up_takes_a_projects_egress_as_every_public_host_and_keeps_bedrock(agents, egress, rules):
    project = plant(agents.folder / "project", {"microvm.toml": f"egress = {egress}\n"})
    done = agents("agent-up", "--local", "--vm-name", "box", "--project", project, "--json")
    launched = json.loads(done.stdout)["data"]
    has(launched, egressPosture="filtered")
    assert (b"every public host" in done.stderr) == bool(rules)
    bedrock, *others = microvm.Ledger.for_vm(str(agents.state), launched["microvmId"]).allowed_hosts
    assert (bedrock.startswith("bedrock-runtime."), others) == (True, rules)


@needs_namespaces
def test_a_bedrock_token_that_lasts_under_an_hour_draws_a_warning(agents):
    up = ["agent-up", "--local", "--vm-name", "box", "--token-ttl-hours"]
    assert b"lasts only 15 min" in agents(*up, 0.25).stderr
    assert b"lasts only" not in agents(*up, 1).stderr


def test_an_image_gets_a_pinned_version_of_each_agent_unless_another_is_named(shell):
    specs = [microvm.AgentSpec.claude_code(), microvm.AgentSpec.codex(cli_version="latest")]
    dockerfile = microvm.AgentVm("us-east-1", specs).dockerfile()
    assert re.search(r"@anthropic-ai/claude-code@\d+\.\d+\.\d+\n", dockerfile)
    assert "@openai/codex@latest\n" in dockerfile


def test_agent_up_without_credentials_launches_nothing(shell):
    assert "--secret ANTHROPIC_API_KEY" in str(
        shell.refusal("ERR_CREDENTIALS", "agent-up", "--local", "--vm-name", "agent")
    )
    assert leftovers(shell.state) == []


@needs_git
@needs_namespaces
def test_nothing_of_ours_or_an_agents_lies_in_the_workspace(host):
    install_agents(host := host.having())
    project = host_project(host, {"a/b/c.txt": "1", "a/old/file": "1"})
    named = host.having("--name", "tidy")
    host("agent-up", "--local", "--vm-name", "tidy", "--project", project, "--agent", "codex", "--agent", "claude-code")
    seen = json.loads(named("agent-prompt", "edit", "--agent", "codex").stdout)
    assert seen["env"]["OPENAI_API_KEY"]
    script = "ls -A; git init -q; git add -A; git ls-files; git clean -fdxq"
    assert named("exec", script, "--user", 1000).stdout == b"a\na/b/c.txt\na/new\n"
    named("pull", project)
    assert tree(project) == {"a/b/c.txt": "edited\n", "a/new": "new\n"}
    host("terminate", "tidy")


OLD_AGENT_HOME = {
    ".agent-env": "export HOME=/workspace PATH=/tmp/stubs:/usr/local/bin:/usr/bin:/bin OPENAI_API_KEY=old-token\n",
    ".agent-vm.json": json.dumps({"version": 1, "agents": [{"agent": "codex", "model": "old.model"}]}),
    ".codex/config.toml": 'name = "Amazon Bedrock"\n',
    ".codex/shell_snapshots/1.sh": "export OPENAI_API_KEY=old-token\n",
    ".codex/state_5.sqlite": "rows",
    ".claude.json": "{}",
    ".claude/projects/-workspace/1.jsonl": "old-token",
    ".cache/claude-cli-nodejs/-workspace/errors/1.txt": "a log",
    ".npm/_logs/1.log": "a log",
}


@needs_namespaces
@pytest.mark.parametrize("in_new_home", [[], [".codex/shell_snapshots/2.sh"]])
def test_an_old_vms_agent_files_are_not_pulled_and_agent_up_moves_them_out(shell, in_new_home):
    shell.env |= DUMMY_KEYS
    files = {".claude/settings.json": "the project's own", "code": "1\n"}
    project = plant(shell.folder / "project", files)
    named = shell.having("--name", "old")
    shell("run", project, "--local", "--keep", "--vm-name", "old")
    with contextlib.closing(microvm.Sandbox.from_name(None, "old").session) as session:
        for path, text in OLD_AGENT_HOME.items():
            session.upload_file(f"/workspace/{path}", text.encode(), mode="600")
        for path in in_new_home:
            session.upload_file(f"/home/agent/{path}", b"newer")
    named("exec", INSTALL_STUBS)
    named("exec", "echo 2 >code; chown -R 1000:1000 /workspace /home/agent; true")
    has(json.loads(named("agent-prompt", "hi").stdout)["env"], HOME="/workspace", OPENAI_API_KEY="old-token")
    has(named.data("pull", project), skipped=[])
    assert tree(project) == files | {"code": "2\n"}

    [agent] = shell.data("agent-up", "--vm-name", "old")["agents"]
    has(agent, agent="codex", model="old.model")
    assert named("exec", "find . -mindepth 1 | sort").stdout == b"./.claude\n./.claude/settings.json\n./code\n"
    assert named("exec", "cat /home/agent/.codex/state_5.sqlite").stdout == b"rows"
    has(named.data("pull", project), changes=[], skipped=[])
    has(env := json.loads(named("agent-prompt", "hi").stdout)["env"], HOME="/home/agent")
    assert env["OPENAI_API_KEY"] != "old-token"


# ── MCP server ──────────────────────────────────────────────────────────────────────────────────


class McpClient:
    def __init__(self, cli, *flags):
        self.process = cli.start("mcp", *flags)

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def receive(self):
        return json.loads(read_until(self.process.stdout, b"^.*\n$")[0])

    def ask(self, method, **params):
        self.send(id="asked", method=method, params=params)
        has(reply := self.receive(), jsonrpc="2.0", id="asked")
        return reply["result"]

    def tool(self, name, fails=False, **arguments):
        result = self.ask("tools/call", name=name, arguments=arguments)
        assert result["isError"] is fails, result
        return result["content"][0]["text"]

    def start_sleeping(self):
        self.send(
            id=7, method="tools/call", params={"name": "exec", "arguments": {"command": (sleep := unique_sleep())}}
        )
        return wait_for_process(sleep)


def test_mcp_introduces_itself_and_launches_nothing_until_a_tool_is_called(shell):
    client = McpClient(shell, "--local", "--json")
    has(client.ask("initialize", protocolVersion="2025-06-18"), protocolVersion="2025-06-18")
    client.send(method="notifications/initialized")
    assert client.ask("initialize", protocolVersion="1999")["protocolVersion"] >= "2025-11-25"
    required = {tool["name"]: tool["inputSchema"]["required"] for tool in client.ask("tools/list")["tools"]}
    has(required, exec=["command"], read_file=["path"], write_file=["path", "content"], list_files=[])
    assert (finish(client.process).stdout, leftovers(shell.state)) == (b"", [])


def test_mcp_tools_write_edit_read_list_and_run_in_the_workspace(vm):
    tool = McpClient(vm.cli).tool
    tool("write_file", path="d/run.sh", content="echo é\r\necho a a\n")
    (vm.workspace / "d/run.sh").chmod(0o755)
    assert "2 times" in tool("edit_file", True, path="d/run.sh", old_text=" a", new_text=" b")
    assert "0 times" in tool("edit_file", True, path="d/run.sh", old_text="", new_text="b")
    tool("edit_file", path="d/run.sh", old_text=" a", new_text=" b", replace_all=True)
    assert tool("read_file", path="d/run.sh") == "echo é\r\necho b b\n"
    assert tool("read_file", path=f"{vm.workspace}/d/run.sh", start_line=2, end_line=2) == "echo b b\n"
    assert (tool("list_files"), mode_of(vm.workspace / "d/run.sh")) == ("d/", 0o755)
    assert tool("exec", True, command="ls; echo e >&2; exit 3", cwd="d") == "run.sh\n[stderr]\ne\n[exit code 3]"
    assert "deadline" in tool("exec", True, command="sleep 30", timeout=0.05)
    assert "absent" in tool("read_file", True, path="absent")
    assert tool("exec", command="pwd") == f"{vm.workspace}\n[exit code 0]"


def test_mcp_bounds_what_it_returns_and_says_when_it_cut(vm):
    plant(vm.workspace, {"long": "".join(f"{n}\n" for n in range(1, 100_000)), "binary": "\0", "wide": "x" * MIB})
    plant(vm.workspace, {f"many/{number}": "" for number in range(500)})
    tool = McpClient(vm.cli).tool
    texts = [tool("exec", command="seq 200000; seq 200000 >&2; echo FATAL >&2"), tool("read_file", path="long")]
    texts += [tool("read_file", path="wide"), tool("list_files", path="many")]
    assert [len(text) < 40_000 and "cut" in text for text in texts] == [True] * 4
    assert (texts[0][:4], texts[0][-19:]) == ("1\n2\n", "FATAL\n[exit code 0]")
    last, following = re.search(r"(\d+)\s+\[cut.*start_line=(\d+)", texts[1]).groups()
    assert int(following) == int(last) + 1
    assert "not a text file" in tool("read_file", True, path="binary")


def test_mcp_answers_malformed_messages_and_carries_on(vm):
    client = McpClient(vm.cli)
    lines = {b"{": -32700, b"\xff": -32700, b"[" * 60_000: -32700, b"[]": -32600, b"7": -32600, b'{"id":1}': -32600}
    lines |= {b'{"id":{},"method":"ping"}': -32600, b'{"id":1,"method":"ping","params":3}': -32600}
    lines |= {b'{"id":0,"method":"nope"}': -32601, b'{"id":1,"method":"tools/call","params":{"name":"call"}}': -32602}
    for line, code in lines.items():
        client.process.stdin.write(line + b"\n")
        assert client.receive()["error"]["code"] == code, line[:80]
    faults = [{}, {"command": 1}, {"command": "\0"}, {"command": "\ud800"}, {"command": "true", "session": "x"}]
    for arguments in [*faults, *({"command": "true", "timeout": bad} for bad in (-1, 1e300, True, float("nan")))]:
        assert client.tool("exec", True, **arguments)
    client.send(method="notifications/cancelled", params={"requestId": [1]})
    client.send(id=5, result={})
    assert client.ask("ping") == {}


def test_mcp_hears_pings_and_a_cancellation_while_a_command_runs(vm):
    pid = (client := McpClient(vm.cli)).start_sleeping()
    assert client.ask("ping") == {}
    client.send(method="notifications/cancelled", params={"requestId": 7})
    wait_until_gone([pid])
    assert client.tool("exec", command="echo next") == "next\n[exit code 0]"


def test_mcp_stops_its_command_but_not_a_named_vm_when_the_client_goes(vm):
    pid = (client := McpClient(vm.cli)).start_sleeping()
    finish(client.process)
    wait_until_gone([pid])
    assert vm.sh("echo alive") == "alive\n"


@needs_namespaces
@pytest.mark.parametrize("ending", ["closed stdin", "SIGTERM"])
def test_mcp_tears_down_what_it_launched_when_the_client_goes(shell, ending):
    client = McpClient(shell, "--local")
    assert client.tool("read_file", True, path=str(plant(shell.folder, {"private": "x"}) / "private"))
    pids = ancestors(client.start_sleeping())
    if ending == "SIGTERM":
        client.process.terminate()
    else:
        client.process.stdin.close()
    assert client.process.wait(PATIENCE) == 0
    wait_until_gone(pids)
    assert leftovers(shell.state) == []


# ── MCP sessions ────────────────────────────────────────────────────────────────────────────────


def mcp_meta(version="2026-07-28"):
    return {"io.modelcontextprotocol/protocolVersion": version, "io.modelcontextprotocol/clientCapabilities": {}}


def mcp_answers(client, *calls):
    """Send these calls at once, each with its index as its id. Returns (id, text) for each, as they are answered."""
    for index, (name, arguments) in enumerate(calls):
        client.send(id=index, method="tools/call", params={"name": name, "arguments": arguments})
    lines = read_until(client.process.stdout, b"^(?:[^\n]*\n){%d}" % len(calls))[0].splitlines()
    return [(reply["id"], reply["result"]["content"][0]["text"]) for reply in map(json.loads, lines)]


def vm_names(cli):
    return [named["name"] for named in cli.data("names")["names"]]


@pytest.fixture
def served_folder(shell):
    return plant(shell.folder / "my app", {"notes": "before\n", "other": "1\n", "private": "x"})


def test_mcp_serves_the_stateless_protocol_with_no_handshake(vm):
    client = McpClient(vm.cli)
    result = client.ask("tools/call", name="exec", arguments={"command": "true"}, _meta=mcp_meta())
    has(result, resultType="complete", isError=False)
    has(client.ask("tools/list", _meta=mcp_meta()), resultType="complete", cacheScope="private", ttlMs=0)
    found = client.ask("server/discover", _meta=mcp_meta())
    assert "2026-07-28" in found["supportedVersions"]
    assert str(vm.workspace) in found["instructions"]
    client.send(id=1, method="tools/list", params={"_meta": mcp_meta("2099-01-01")})
    has(error := client.receive()["error"], code=-32022)
    has(error["data"], requested="2099-01-01", supported=found["supportedVersions"])
    client.send(id=2, method="server/discover")
    has(client.receive()["error"], code=-32602)
    has(client.ask("initialize", protocolVersion="2026-07-28"), protocolVersion="2025-11-25")


def test_mcp_reads_while_a_command_runs_and_a_cancelled_write_holds_nothing_up(vm):
    plant(vm.workspace, {"notes": "before"})
    (client := McpClient(vm.cli)).start_sleeping()
    assert client.tool("read_file", path="notes") == "before"
    assert ["notes" in client.tool("list_files"), "notes" in client.tool("search", text="before")] == [True, True]
    write = {"name": "write_file", "arguments": {"path": "notes", "content": "after"}}
    client.send(id=8, method="tools/call", params=write)
    client.send(method="notifications/cancelled", params={"requestId": 8})
    assert client.tool("read_file", path="notes") == "before"


def test_mcp_keeps_the_order_of_calls_that_are_sent_at_once(vm):
    calls = []
    for number in range(10):
        calls.append(("write_file", {"path": "n", "content": str(number)}))
        calls += [("read_file", {"path": "n"})] * 6
        calls.append(("exec", {"command": "cat n >> all"}))
    texts = dict(mcp_answers(McpClient(vm.cli), *calls))
    reads = [texts[index] for index, (name, _) in enumerate(calls) if name == "read_file"]
    assert reads == [str(number) for number in range(10) for _ in range(6)]
    assert (vm.workspace / "all").read_text() == "0123456789"


@needs_namespaces
def test_mcp_launches_one_sandbox_for_reads_that_come_at_once(shell):
    answers = mcp_answers(McpClient(shell, "--local"), *[("list_files", {})] * 4)
    assert [text for _, text in answers] == ["[empty]"] * 4
    assert len(list(shell.state.glob("local/microvm-*"))) == 1


@needs_namespaces
@pytest.mark.parametrize(
    ("flags", "said"),
    [([], "no network"), (["--egress"], "open network"), (["--allow", "*.example.com"], "only *.example.com,")],
)
def test_mcp_tells_the_model_its_network_also_in_a_named_vm(shell, flags, said):
    shell("run", "--local", "--keep", "--vm-name", "box", *flags)
    for client in (McpClient(shell, "--local", *flags), McpClient(shell, "--name", "box")):
        assert said in client.ask("initialize")["instructions"]


def test_mcp_tells_the_model_how_to_use_a_secret(shell):
    client = McpClient(shell.having(API_KEY="sk-real"), "--local", "--secret", "API_KEY@https://api.example.com")
    instructions = client.ask("initialize")["instructions"]
    assert "$API_KEY_URL" in instructions
    assert "sk-real" not in instructions


@needs_namespaces
@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_mcp_keeps_a_projects_work_however_it_ends_and_a_restart_goes_on_with_it(shell, served_folder, ending):
    flags = ["--local", "--project", served_folder, "--exclude", "private"]
    client = McpClient(shell, *flags)
    instructions = client.ask("initialize")["instructions"]
    assert vm_names(shell) == []
    assert client.tool("exec", command="echo after > notes; ls").startswith("notes\nother\n[")
    if ending:
        client.process.send_signal(ending)
    stderr = finish(client.process, status=None).stderr.decode()
    [name] = vm_names(shell)
    assert [name in text for text in (instructions, stderr, shell("ls").stdout.decode())] == [True] * 3

    plant(served_folder, {"other": "2\n"})
    client = McpClient(shell, *flags)
    assert client.tool("exec", command="cat notes other").startswith("after\n2\n")
    finish(client.process)
    assert (vm_names(shell), tree(served_folder)["notes"]) == ([name], "before\n")
    shell("pull", served_folder, "--name", name)
    assert tree(served_folder)["notes"] == "after\n"

    client = McpClient(shell, *flags)
    client.tool("list_files")
    finish(client.process)
    assert (vm_names(shell), leftovers(shell.state)) == ([], [])


@needs_namespaces
def test_two_mcp_servers_share_a_folders_vm_and_the_last_to_leave_ends_it(shell, served_folder):
    first, second = (McpClient(shell, "--local", "--project", served_folder) for _ in range(2))
    for client in (first, second):
        client.send(id=1, method="tools/call", params={"name": "list_files"})
    assert [client.receive()["result"]["isError"] for client in (first, second)] == [False, False]
    first.tool("write_file", path="/tmp/shared", content="yes")
    finish(first.process)
    assert second.tool("read_file", path="/tmp/shared") == "yes"
    finish(second.process)
    assert vm_names(shell) == []


@needs_namespaces
def test_mcp_keeps_both_sides_of_a_conflict_and_takes_no_vm_that_had_other_flags(shell, served_folder):
    client = McpClient(shell, "--local", "--project", served_folder)
    client.tool("write_file", path="notes", content="theirs\n")
    finish(client.process)
    [name] = vm_names(shell)
    plant(served_folder, {"notes": "mine\n"})
    for flags, text, warning in (
        ([], "theirs\n", "latest changes"),
        (["--exclude", "private"], "mine\n", "another VM"),
    ):
        client = McpClient(shell, "--local", "--project", served_folder, *flags)
        assert client.tool("read_file", path="notes") == text
        assert re.search(f"{warning}.*--name {name}", finish(client.process).stderr.decode())
    assert (vm_names(shell), tree(served_folder)["notes"]) == ([name], "mine\n")


@needs_namespaces
def test_mcp_tells_the_model_once_that_a_conflict_left_its_copy_stale(shell, served_folder):
    client = McpClient(shell, "--local", "--project", served_folder)
    client.tool("write_file", path="notes", content="theirs\n")
    finish(client.process)
    plant(served_folder, {"notes": "mine\n"})
    client = McpClient(shell, "--local", "--project", served_folder)
    first, second = (client.ask("tools/call", name="list_files")["content"] for _ in range(2))
    assert re.search("latest changes.*notes", first.pop()["text"], re.DOTALL)
    assert first == second


@needs_namespaces
def test_mcp_keeps_a_vm_whose_process_may_yet_write_and_replaces_one_that_has_ended(shell, served_folder):
    client = McpClient(shell, "--local", "--project", served_folder)
    client.tool("list_files")
    [name] = vm_names(shell)
    shell("terminate", name)
    assert "its files with it" in client.tool("list_files", True)
    assert client.tool("read_file", path="notes") == "before\n"
    shell("exec", "--name", name, "--detach", unique_sleep())
    finish(client.process)
    assert vm_names(shell) == [name]


@needs_namespaces
@pytest.mark.parametrize(("path", "kept"), [("report.log", 1), ("old.log", 1), ("__pycache__/a.pyc", 0)])
def test_mcp_keeps_a_vm_for_an_ignored_file_but_not_for_a_cache(shell, served_folder, path, kept):
    plant(served_folder, {".gitignore": "*.log\n__pycache__\n", "old.log": "mine"})
    client = McpClient(shell, "--local", "--project", served_folder)
    client.tool("write_file", path=path, content="result")
    finish(client.process)
    assert len(vm_names(shell)) == kept


@needs_namespaces
@needs_git
def test_mcp_brings_home_a_commit_that_changes_no_file_before_it_ends_the_vm(shell, served_folder):
    commit = "git -c user.name=a -c user.email=a@b commit -q --allow-empty -m"
    finish(shell.spawn(["sh", "-c", f"cd 'my app' && git init -q && git add . && {commit} first"]))
    client = McpClient(shell, "--local", "--project", served_folder, "--git")
    client.tool("exec", command=f"{commit} second")
    [name] = vm_names(shell)
    finish(client.process)
    log = finish(shell.spawn(["git", "-C", served_folder, "log", "--format=%s", f"microvm/{name}"]))
    assert (log.stdout, vm_names(shell)) == (b"second\nfirst\n", [])


@needs_namespaces
def test_mcp_saves_the_work_before_its_vm_reaches_its_maximum_age(shell, served_folder):
    first, client = (McpClient(shell, "--local", "--project", served_folder) for _ in range(2))
    first.tool("write_file", path="notes", content="after\n")
    [ledger] = microvm.Ledger.read_all(str(shell.state))
    assert (ledger.knows_deadline, ledger.ends_at) == (True, None)
    ledger.note(endsAt=time.time() + 0.5)
    client.send(id=1, method="tools/call", params={"name": "list_files"})
    patch = read_until(client.process.stderr, rb"saved in (\S+\.patch)")[1]
    assert "+after" in Path(os.fsdecode(patch)).read_text()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--local", "--git"], "needs --project"),
        (["--name", "box", "--project", "."], "cannot be used with"),
        (["--local", "--project", "absent"], "not a directory"),
        (["--local", "--project", ""], "--project is empty"),
    ],
)
def test_mcp_refuses_project_flags_that_it_cannot_honour(shell, flags, said):
    done = shell("mcp", *flags, status=None)
    assert done.returncode
    assert said in done.stderr.decode()


def test_mcp_keeps_a_projects_work_on_aws_and_wakes_the_vm_at_a_restart(aws, served_folder):
    flags = ["--image", "img", "--project", served_folder]
    client = McpClient(aws.cli, *flags)
    client.tool("write_file", path="notes", content="after\n")
    finish(client.process)
    [name] = vm_names(aws.cli)
    aws.cli("suspend", name)
    client = McpClient(aws.cli, *flags)
    assert client.tool("read_file", path="notes") == "after\n"
    aws.cli("pull", served_folder, "--name", name)
    finish(client.process)
    assert (tree(served_folder)["notes"], vm_names(aws.cli), aws.billing()) == ("after\n", [], [])


# ── MCP tools ───────────────────────────────────────────────────────────────────────────────────


class ToolBox:
    """The tools in this process, with a VM's session."""

    def __init__(self, vm):
        self.tools = microvm.McpTools(lambda: vm.session)

    def content(self, tool, /, fails=False, **arguments):
        result = self.tools.run(microvm.McpCall(1, tool, arguments))
        assert result["isError"] is fails, result
        return result["content"]

    def __call__(self, tool, /, fails=False, **arguments):
        return self.content(tool, fails, **arguments)[0]["text"]

    def sh(self, command, fails=False, **arguments):
        return self("exec", fails, command=command, **arguments).removesuffix("\n[exit code 0]")

    def start_job(self, command):
        return re.search(r"job (\S+);", self("exec", command=command, background=True))[1]


@pytest.fixture
def box(vm):
    return ToolBox(vm)


@pytest.fixture(params=["bash", "sh"])
def box_of_each_shell(request, vm, tmp_path, monkeypatch):
    """For sh, every command has a PATH with a few programs on it, and neither bash nor find."""
    if request.param == "sh":
        names = ["mkdir", "cat", "head", "rm", "grep", "cut", "sleep", "env"]
        programs = plant(tmp_path / "programs", {name: Path(shutil.which(name)) for name in names})

        def with_path(start, command, env=(), **options):
            return start(command, env={"PATH": str(programs), **dict(env)}, **options)

        for method in ("run", "run_sync", "prepare"):
            monkeypatch.setattr(vm.session, method, functools.partial(with_path, getattr(vm.session, method)))
    box = ToolBox(vm)
    assert box.sh("echo $0") == (request.param if shutil.which("bash") else "sh")
    return box


@on_both_daemons
def test_mcp_keeps_the_folder_and_variables_even_of_a_command_that_fails(vm, box_of_each_shell):
    box = box_of_each_shell
    plant(vm.workspace, {"a b/file": "inner", "link": Path("a b"), "activate": 'export PATH="/venv:$PATH"'})
    said = box.sh(". ./activate; cd link; export V='é \"\n$x'; unset FROM_IMAGE; local_only=1; false", True)
    assert said == f"[exit code 1]\n[the current folder is now {vm.workspace}/link]"
    shown = box.sh('echo "$PWD|$V|${FROM_IMAGE-unset}|$local_only|${PATH%%:*}|$#"')
    assert shown == f'{vm.workspace}/link|é "\n$x|unset||/venv|0'
    assert (box("read_file", path="file"), box("list_files")) == ("inner", "file  (5 bytes)")
    assert (box.sh("echo *", cwd=".."), box.sh("echo *")) == ("a b activate link", "file")
    assert box.sh("cd - >/dev/null").endswith(f"now {vm.workspace}]")
    assert sorted(os.listdir(vm.workspace)) == ["a b", "activate", "link"]


def test_no_mcp_command_breaks_the_next_or_shows_how_its_state_is_kept(vm, box_of_each_shell):
    box = box_of_each_shell
    kept = {"exit 3": "[exit code 3]", "trap 'echo bye' EXIT": "bye", "set -eu; false": "[exit code 1]"}
    kept |= {"exec >/dev/null 2>&1": "[exit code 0]", "set -a; IFS=x; umask 777": "[exit code 0]"}
    kept |= {f"echo long #{'é' * 200_000}": "long", "export BAD=$(printf '\\377')": "[exit code 0]"}
    for number, (command, said) in enumerate(kept.items()):
        assert box.sh(f"export N={number}; {command}", said in ("[exit code 3]", "[exit code 1]")) == said
        assert box.sh("echo $N") == str(number)
    assert re.fullmatch(r"\[stderr\]\n\++ true", box.sh("set -x; true"))
    assert box.sh("export N=lost; exec cat") == "[exit code 0]"
    assert "deadline" in box.sh("export N=lost; sleep 30", True, timeout=0.1)
    assert "microvm" not in box.sh("if", True)
    box.sh(f"export N={'x' * 300_000}")
    assert box.sh("echo $N") == str(len(kept) - 1)
    assert "__microvm" not in box.sh("env")
    box.sh("export PATH=/nowhere")
    assert box.sh("echo $PATH") == "/nowhere"


@on_both_daemons
def test_mcp_returns_to_the_workspace_when_its_folder_goes_and_says_so(vm, box):
    back = f"the current folder is now {vm.workspace}"
    box.sh("mkdir d; cd d")
    assert box.sh('rmdir "$PWD"').endswith(f"[{back}]")
    box.sh("mkdir d; cd d")
    (vm.workspace / "d").rmdir()
    assert box.sh("touch misplaced", True).endswith(back)
    assert os.listdir(vm.workspace) == []
    box.sh('rmdir "$PWD"')
    assert box.sh("pwd") == str(vm.workspace)


def test_an_mcp_command_leaves_no_file_when_its_client_goes(vm):
    client = McpClient(vm.cli)
    shell_pid = int(process_status(client.start_sleeping())[1])
    state_file = re.search(r"/tmp/\.microvm-shell-\w+", Path(f"/proc/{shell_pid}/cmdline").read_text())[0]
    client.process.kill()
    client.process.wait()
    vm.session.kill(next(group.exec_id for group in vm.session.procs() if shell_pid in group.pids))
    wait_until_gone([shell_pid])
    assert not os.path.exists(state_file)


def test_mcp_calls_that_overlap_lose_no_variable_and_no_edit(vm, box):
    plant(vm.workspace, {"file": "abcdef"})
    with concurrent.futures.ThreadPoolExecutor(7) as pool:
        slow = pool.submit(box.sh, "touch began; until [ -e go ]; do sleep 0.02; done; export A=1")
        eventually((vm.workspace / "began").exists, "the command starts")
        list(pool.map(lambda old: box("edit_file", path="file", old_text=old, new_text=old.upper()), "abcdef"))
        box.sh("export B=2; cd /")
        (vm.workspace / "go").touch()
        slow.result()
    assert (box.sh("echo $A $B $PWD"), (vm.workspace / "file").read_text()) == ("1 2 /", "ABCDEF")


@on_both_daemons
def test_an_mcp_job_gives_each_piece_of_output_once_and_can_be_stopped(vm, box):
    box.sh("export WORD=early")
    job = box.start_job(r"printf $WORD'\303'; touch began; until [ -e go ]; do sleep 0.02; done; printf '\251'; exit 4")
    eventually((vm.workspace / "began").exists, "the job starts")
    assert eventually(lambda: box("job", id=job).removesuffix("[still running]"), "it is read") == "early\n"
    (vm.workspace / "go").touch()
    assert box("job", True, id=job, wait=PATIENCE) == "é\n[exit code 4]"
    assert box("job", True, id=job) == "[exit code 4]"
    assert vm.session.exec(job).poll().phase == "acked"

    sleeper = box.start_job(sleep := unique_sleep())
    pid = wait_for_process(sleep)
    assert "[exit code 143]" in box("job", id=sleeper, stop=True)
    wait_until_gone([pid])
    assert job in box("job", True, id="unknown")


def test_a_look_at_an_mcp_job_does_not_queue_behind_a_long_wait_for_it(vm, box):
    job = box.start_job("until [ -e go ]; do sleep 0.02; done; echo done")
    long_wait = microvm.McpCall(2, "job", {"id": job, "wait": 10 * PATIENCE})
    waiting = microvm.Task(lambda: box.tools.run(long_wait))
    eventually(lambda: "an earlier call" in box("job", id=job), "the look is answered during the wait")
    long_wait.cancel()
    (vm.workspace / "go").touch()
    assert box("job", id=job, wait=PATIENCE) == "done\n[exit code 0]"
    waiting.result()


def test_mcp_knows_an_image_by_its_content_and_says_what_is_not_utf8(vm, box):
    images = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff\xe0", "gif": b"GIF89a", "webp": b"RIFF\n\0\0\0WEBP"}
    for kind, start in images.items():
        (vm.workspace / "file").write_bytes(image := start + bytes(range(256)) * 1000)
        expected = {"type": "image", "mimeType": f"image/{kind}", "data": base64.b64encode(image).decode()}
        assert box.content("read_file", path="file")[1] == expected
    assert box.content("read_file", path="file", start_line=2)[1] == expected
    (vm.workspace / "file").write_bytes(images["png"] + bytes(4 * MIB))
    assert "smaller copy" in box("read_file", True, path="file")
    (vm.workspace / "file").write_bytes(b"price: \x80")
    assert box("read_file", path="file").startswith("price: \ufffd\n[some bytes are not UTF-8")
    (vm.workspace / "text.png").write_bytes("GIF89a \ufffd".encode())
    assert box("read_file", path="text.png") == "GIF89a \ufffd"


@on_both_daemons
def test_an_mcp_edit_keeps_line_endings_odd_bytes_mode_and_owner(vm, box):
    edits = [
        (b"\xef\xbb\xbfa\r\nb\r\n\xff\n", "a\nb", "a\nx\ny", b"\xef\xbb\xbfa\r\nx\r\ny\r\n\xff\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc\n", "new\na\nb\nc\n", b"new\r\na\r\nb\nc\r\n"),
        (b"a\nb\r\nc", "a", "1\n2", b"1\n2\nb\r\nc"),
        (b"a\nb\r\nc", "c", "1\n\\1", b"a\nb\r\n1\r\n\\1"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\nb\r\n", "a\n", "1\r\n2\n", b"1\r\n2\r\nb\r\n"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
    ]
    file = plant(vm.workspace, {"file": ""}) / "file"
    owners = [(1234, 4321), (0, 4321)] if os.geteuid() == 0 else [(os.geteuid(), os.getegid())]
    for owner, (before, old, new, after) in zip(itertools.cycle(owners), edits):
        file.write_bytes(before)
        os.chown(file, *owner)
        file.chmod(0o750)
        box("edit_file", path="file", old_text=old, new_text=new)
        assert (file.read_bytes(), mode_of(file), file.stat().st_uid, file.stat().st_gid) == (after, 0o750, *owner)
    file.write_bytes(b"a\r\nb a\nb")
    assert "2 times" in box("edit_file", True, path="file", old_text="a\nb", new_text="")


@on_both_daemons
def test_mcp_searches_text_and_names_and_takes_no_pattern_for_shell(vm, box_of_each_shell):
    odd = "-e $(touch ran) `x` '\" .*"
    files = {"src/a b.py": "one\r\nZebra\r\n", "src/deep/.zebra": f"zebra\n{odd}", "-": "zebra", "loop": Path(".")}
    plant(vm.workspace, files | {".git/zebra": "zebra", "src/node_modules/zebra": "zebra", "binary": "\0zebra"})
    search = functools.partial(box_of_each_shell, "search")
    assert search(text="zebra") == "-:1:zebra\nsrc/deep/.zebra:1:zebra"
    assert search(text="^z.b", name="*.PY", regex=True, ignore_case=True) == "src/a b.py:2:Zebra"
    assert search(text=odd, path="src/") == f"src/deep/.zebra:2:{odd}"
    assert (search(text="zebra", path="-"), search(text="z.bra")) == ("-:1:zebra", "[no matches]")
    assert {search(name=name) for name in ("zebra", "*zebra", "**/.z*", "src/**/.zebra")} == {"src/deep/.zebra"}
    assert search(name="dee", path=str(vm.workspace)) == f"{vm.workspace}/src/deep/"
    for fault in [{}, {"text": "(", "regex": True}, {"text": "a\nb"}, {"name": "["}, {"name": "x", "path": "absent"}]:
        assert search(True, **fault)
    assert not (vm.workspace / "ran").exists()


def test_an_mcp_search_is_bounded_and_reaches_the_last_of_many_files(vm, box):
    plant(vm.workspace, {f"{'n' * 200}{number}": "hay" for number in range(400)})
    plant(vm.workspace, {"wide": ("straw" * 2000 + "\n") * 300, "z": "needle"})
    for answer in (box("search", text="hay"), box("search", text="straw"), box("search", name="n")):
        assert (len(answer) < 25_000, answer.endswith("narrow the search]")) == (True, True)
    assert box("search", text="needle") == "z:1:needle"


def box_behind_relay(vm, serve, on_request):
    session = microvm.Session.direct(relay_url(serve, vm.daemon, on_request), vm.daemon.token)
    vm.cli.sessions.append(session)
    return ToolBox(types.SimpleNamespace(session=session))


def test_an_mcp_command_is_two_requests_and_the_middle_of_each_stream_stays_in_the_vm(vm, serve):
    sent = bytearray()
    box = box_behind_relay(vm, serve, lambda request: sent.extend(request) or request)
    box.sh("true")
    sent.clear()
    said = box.sh("head -c 3000000 /dev/zero | tr '\\0' o; head -c 2000000 /dev/zero | tr '\\0' e >&2")
    assert (sent.count(b"POST /v1/"), sent.count(b"/stream")) == (2, 0)
    exec_id = re.search(rb'"exec_id":"(.+?)"', sent)[1].decode()
    assert list(vm.session.exec(exec_id).stream())[-1].offset < 200_000
    for text, letter, size in zip(said.split("\n[stderr]\n"), "oe", (3_000_000, 2_000_000)):
        head, cut, tail = re.fullmatch(rf"({letter}*)\n\[\.\.\. (\d+) bytes cut.*\n({letter}+)", text).groups()
        assert len(head + tail) + int(cut) == size


def test_a_cancel_that_overtakes_the_start_of_an_mcp_command_still_ends_it(vm, serve):
    call = microvm.McpCall(1, "exec", {"command": "exec sleep 1000"})

    def cancel_first(request):
        if b"sleep 1000" in request and not call.is_cancelled:
            call.cancel()
        return request

    answer = box_behind_relay(vm, serve, cancel_first).tools.run(call)
    assert answer["content"][0]["text"] in ("[exit code 143]", "[exit code 137]")  # a shell may miss an early SIGTERM


# ── Container commands ──────────────────────────────────────────────────────────────────────────

IN_CONTAINER = ["--docker", "--image", TEST_IMAGE]


@pytest.mark.parametrize("line", ["run", "build", "doctor", "gc", "ls", "mcp", "terminate box", "exec true --name box"])
def test_two_backends_are_refused(main, line):
    status, _, stderr = main(*line.split(), "--local", "--docker")
    assert status == 2
    assert "--local cannot be used with --docker" in stderr


@pytest.mark.parametrize(("flags", "variable"), [(["--docker"], "local"), ([], "docker")])
@pytest.mark.parametrize("line", ["run --image base --exec true", "build", "ls --remote", "doctor"])
def test_a_missing_engine_is_named_and_no_other_backend_stands_in(main, shell, monkeypatch, line, flags, variable):
    monkeypatch.setenv("MICROVM_ENGINE", "no-such-engine")
    monkeypatch.setenv("MICROVM_BACKEND", variable)
    status, stdout, stderr = main(*line.split(), *flags)
    assert status == 12
    assert "no-such-engine was not found" in stdout + stderr
    assert microvm.Ledger.read_all(str(shell.state)) == []


def test_the_variable_chooses_the_sdks_backend_and_names_the_choices(shell, monkeypatch):
    monkeypatch.setenv("MICROVM_BACKEND", "docker")
    assert microvm.Sandbox("us-east-1").platform.place == "docker"
    monkeypatch.setenv("MICROVM_BACKEND", "podman")
    assert "aws or local or docker" in str(raised(microvm.InvalidArgError, microvm.Sandbox))


@pytest.mark.parametrize("words", [("exec", "true"), ("attach", "--from", "state/names/box.json")])
def test_a_backends_flag_is_refused_for_a_vm_of_another(vm, words):
    assert "not docker" in vm.cli.refusal("ERR_INVALID_ARG", *words, "--docker")["error"]


def test_logs_does_not_ask_aws_about_a_container(shell):
    assert "keeps no logs" in shell.refusal("ERR_PRECONDITION", "logs", "tools", "--docker")["error"]


@pytest.fixture
def docker(shell, engine):
    """The CLI with an engine at hand. Every container that a test leaves is removed."""
    yield shell
    for folder in list(shell.state.glob("docker/*")):
        microvm.ContainerPlatform(None, shell.state).terminate(folder.name)


def is_in_engine(engine, kind, name):
    return engine.try_call(kind, "inspect", name) is not None


@needs_engine
def test_a_kept_container_serves_every_command_by_its_name(docker, engine):
    project = plant(docker.folder / "project", {"notes": "first\n"})
    kept = docker.data("run", project, *IN_CONTAINER, "--keep", "--vm-name", "dev", "--identity")
    has(kept, kept=True, endsAt=None, cost=None, egressPosture="sealed")
    dev, microvm_id = docker.having("--name", "dev"), kept["microvmId"]
    assert re.search(rf"docker +kept +{microvm_id} +\S+ +no deadline", docker("ls").stdout.decode())
    assert [entry["status"] for entry in docker.data("ls", "--remote", "--docker")["remote"]["entries"]] == ["live"]

    plant(project, {"notes": "second\n"})
    dev("sync", project)
    dev("exec", "--detach", "--", "python3", "-m", "http.server", "8000", "--bind", "127.0.0.1")
    has(docker.data("suspend", "dev"), state="SUSPENDED")
    has(docker.data("resume", microvm_id), state="RUNNING")
    dev("exec", "until grep -q ':1F40 ' /proc/net/tcp; do sleep .02; done; echo third >> /workspace/notes")
    assert b"+third" in dev("diff", project).stdout
    dev("pull", project)
    assert tree(project) == {"notes": "second\nthird\n"}

    for command, flags in (("tunnel", ["--verify-identity"]), ("port-forward", [])):
        process, port = start_relay(dev, command, 8000, *flags)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
            connection.request("GET", "/notes")
            assert connection.getresponse().read() == b"second\nthird\n"
        process.send_signal(signal.SIGINT)
        finish(process)
    assert b"42" in dev("shell", input=b"echo $((6 * 7))\n").stdout
    assert McpClient(dev).tool("read_file", path="notes") == "second\nthird\n"

    elsewhere = docker.having("--state-dir", docker.folder / "elsewhere", "--name", "theirs")
    has(elsewhere.data("attach", "--from", docker.state / "names/dev.json"), region="docker")
    assert elsewhere("exec", "--", "cat", "notes").stdout == b"second\nthird\n"

    assert docker.data("gc", "--docker", "--yes")["deleted"] == []
    has(docker.data("terminate", "dev"), state="TERMINATED", leaked=[])
    assert not is_in_engine(engine, "container", microvm_id)
    assert (docker.data("names")["names"], docker.data("ls")["runs"]) == ([], [])
    events = {event["event"] for event in docker.data("history", microvm_id)["events"]}
    assert events >= {"launched", "exec", "suspended", "resumed", "terminated"}


@needs_engine
@needs_git
def test_a_run_in_a_container_brings_its_files_and_commits_home(docker, engine):
    if engine.ask("run", "--rm", "--network=none", TEST_IMAGE, "git", "--version").exit_code:
        pytest.skip("needs git in MICROVM_TEST_IMAGE")
    plant(docker.env["HOME"], {".gitconfig": "[user]\nname = Me\nemail = me@home.invalid\n"})
    project = plant(docker.folder / "project", {"notes": "first\n"})
    for words in (["init", "-b", "main"], ["add", "notes"], ["commit", "-m", "first"]):
        git_in(project, *words)
    script = "echo second >> notes && git commit -qam second"
    done = docker("run", project, *IN_CONTAINER, "--git", "--pull", "--json", "--exec", script)
    assert b"cost" not in done.stderr
    assert (project / "notes").read_text() == "first\nsecond\n"
    assert git_in(project, "log", "--branches=microvm/*", "--format=%s").split() == ["second", "first"]
    assert not is_in_engine(engine, "container", json.loads(done.stdout)["data"]["microvmId"])


@needs_engine
def test_each_item_has_a_container_of_its_own(docker, engine):
    plant(docker.folder, {"items": "one\ntwo\n"})
    script = 'echo "$MICROVM_ITEM" >> seen; cat seen'
    results = docker.data("run", *IN_CONTAINER, "--each", "items", "--exec", script)["results"]
    assert [(row["stdout"], row["cost"]) for row in results] == [("one\n", None), ("two\n", None)]
    assert not any(is_in_engine(engine, "container", row["microvmId"]) for row in results)


@needs_engine
def test_mcp_starts_a_container_and_ends_it_with_its_client(docker, engine):
    client = McpClient(docker, *IN_CONTAINER)
    assert "42" in client.tool("exec", command="echo $((6 * 7))")
    (run,) = docker.data("ls")["runs"]
    finish(client.process)
    assert not is_in_engine(engine, "container", run["microvmId"])


@needs_engine
def test_a_built_image_is_launched_adopted_and_collected(docker, engine):
    name = f"tools-{microvm.fresh_id()}"
    plant(docker.folder, {"image/Dockerfile": f"FROM {TEST_IMAGE}\nRUN echo {name} | rev | tee /mark\n"})
    built = docker("build", "--docker", "--context", "image", "--name", name, "--json")
    assert name[::-1].encode() in built.stderr
    image = json.loads(built.stdout)["data"]["imageIdentifier"]
    try:
        with microvm.Sandbox.docker() as sandbox:
            sandbox.run(image_identifier=name)
            detached = sandbox.detach()
        adopted = microvm.Sandbox.adopt(**detached.to_dict())
        with adopted.session as session:
            assert session.run_sync(["cat", "/mark"]).stdout == name[::-1] + "\n"
        assert docker.data("gc", "--local", "--all")["resources"] == []
        assert docker.data("gc", "--docker", "--all", "--yes")["deleted"] == [detached.microvm_id, image]
        assert not is_in_engine(engine, "container", detached.microvm_id)
        assert not is_in_engine(engine, "image", image)
    finally:
        engine.ask("rmi", "--force", image)


@needs_engine
def test_doctor_asks_the_engine_and_not_aws(docker):
    checks = docker.data("doctor", *IN_CONTAINER)["checks"]
    assert [(check["name"], check["ok"]) for check in checks] == [("config", True), ("daemon", True), ("docker", True)]
    assert "starts here" in checks[-1]["detail"]


def test_doctor_pulls_and_builds_nothing_unless_it_is_given_an_image(shell):
    engine = plant(shell.folder, {"engine": '#!/bin/sh\necho "$1" >> calls\n'}) / "engine"
    engine.chmod(0o755)
    has(shell.having(MICROVM_ENGINE=str(engine)).data("doctor", "--docker"), ok=True)
    assert (shell.folder / "calls").read_text() == "images\n"


@needs_engine
def test_the_conformance_suite_runs_in_a_container(docker):
    argv = [sys.executable, str(HERE / "conformance.py"), *IN_CONTAINER, "-k", "tunnel"]
    assert re.search(rb"\n([3-9]|\d\d+) passed, 0 failed", finish(docker.spawn(argv)).stdout)


# ── Estimates ───────────────────────────────────────────────────────────────────────────────────


def test_an_hour_costs_the_published_rates_exactly(shell):
    report = shell.data("cost", "--running-sec", 3600, "--memory", 2048)["report"]
    expected = 3600 * (Decimal("0.0000276944") + 2 * Decimal("0.0000036667")) + 2 * Decimal("0.0015467699")
    has(report, estimated=True, complete=True, fullyMeasured=True)
    assert (
        Decimal(report["total"]["priced"])
        == sum(Decimal(item["amount"]["usd"]) for item in report["items"])
        == expected
    )
    plan = microvm.estimate_run(microvm.SizeClass(2048), running_seconds=3600)
    assert (plan.total.floor.value, plan.fully_measured, "estimated" in str(plan.total)) == (expected, False, True)


@pytest.mark.parametrize("flags", [["--build-sec", "60"], ["--region", "eu-west-1"]])
def test_what_has_no_known_rate_is_unpriced_rather_than_zero(main, flags):
    report = json.loads(main("cost", "--running-sec", 60, "--json", *flags)[1])["data"]["report"]
    unpriced = [item["amount"] for item in report["items"] if item["amount"]["kind"] == "unpriced"]
    assert ({"usd" in amount for amount in unpriced}, report["total"]["isLowerBound"]) == ({False}, True)
    assert "at least" in main("cost", "--running-sec", 60, *flags)[1]


@pytest.mark.parametrize(
    ("budget", "action", "status", "warns"),
    [(1, "abort", 0, False), (0.01, "warn", 0, True), (0.01, "abort", 12, True)],
)
def test_a_breached_budget_warns_or_aborts(main, budget, action, status, warns):
    code, stdout, stderr = main("cost", "--running-sec", 3600, "--max-cost", budget, "--on-breach", action, "--json")
    assert (code, json.loads(stdout)["data"]["budget"]["breached"], "over" in stderr) == (status, warns, warns)


@pytest.mark.parametrize("size", microvm.SizeClass.all(), ids=str)
def test_running_and_suspending_cost_the_same_at_the_break_even_hold(size):
    even = microvm.compare_residency(size, microvm.compare_residency(size, 3600).break_even_seconds_float())
    assert float(even.ratio) == pytest.approx(1)


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--compare --hold-sec 0 --cycles 0",
        "--running-sec 1e9 --image-gb 1e9 --cycles 1000000000",
        "--running-sec 1e-300",
    ],
)
def test_cost_renders_extreme_figures(main, line):
    status, stdout, stderr = main("cost", *line.split())
    assert (status, "total: " in stdout) == (0, True), stderr


def whole_life():
    """A report with every phase and every billing line in it."""
    size = microvm.SizeClass()
    return microvm.estimate_run(size, running_seconds=0.25, suspended_seconds=60, image_gb=2, suspend_resume_cycles=1)


def test_the_cost_constants_name_exactly_what_a_report_can_hold():
    constants, report = microvm.cost_constants(), whole_life()
    assert {item.phase for item in report.items} == set(constants["phases"])
    assert {item.line for item in report.priced} == set(constants["billingLines"])
    assert sum(len(report.by_phase(phase)) for phase in constants["phases"]) == len(report.items)
    assert report.total.unpriced_reasons == [microvm.build_unpriced_reason()]
    assert list(constants["sizeClasses"]) == [size.baseline_mib for size in microvm.SizeClass.all()]


def test_a_report_bills_as_its_rate_table_says():
    report = whole_life()
    rates = report.rates
    assert (rates.free_tier, rates.per_request, rates.minimum_billing_increment_sec) == (False, "0", None)
    assert rates.bills_vcpu_and_memory_separately
    assert [(item.line, item.quantity) for item in report.by_phase("running")] == [("vcpu", "0.25"), ("memory", "0.5")]
    [stored] = report.by_phase("suspended")
    assert Decimal(stored.amount.usd.amount) == 2 * 168 * Decimal("0.0001111111")  # a week, with no rounding


@pytest.mark.parametrize("phase", ["Running", "running ", "run", "", None])
def test_a_misspelt_phase_is_refused_rather_than_shown_as_free(phase):
    assert "image-build, image-storage" in str(raised(microvm.InvalidArgError, whole_life().by_phase, phase))


def test_a_duration_is_either_measured_or_projected():
    assert "measured or projected" in str(raised(microvm.InvalidArgError, microvm.Duration, 1, "guessed"))


# ── Fake AWS ────────────────────────────────────────────────────────────────────────────────────

CHAOS_SEEDS = range(int(os.environ.get("FUZZ_SEEDS", "3")))  # raise it for a longer hunt
FUZZ_SEEDS = range(int(os.environ.get("FUZZ_SEEDS", "200")))
ROLE_PREFIX = f"arn:aws:iam::{fake_aws.ACCOUNT}:role/"
KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
RUN_IMG = ("run", "--image", "img")
KEEP_AS = (*RUN_IMG, "--keep", "--vm-name")


class FakeAccount(fake_aws.FakeAws):
    """The fake with one image, `img`, and ways to ask what has happened there. `cli` is the test's shell."""

    def __init__(self, shell, tls):
        super().__init__(shell.folder, tls=tls)
        self.cli = shell

    def sent(self, operation):
        return [call for call in self.calls if operation in call.operation]

    def await_answered(self, operation):
        eventually(lambda: any(call.status for call in self.sent(operation)), f"{operation} is answered")

    def ledger(self):
        return [item for run in self.cli.data("ls")["runs"] for item in run["leaked"]]

    def billing(self):
        return [*self.alive(), *self.built(), *self.buckets[fake_aws.BUCKET].objects]

    def built(self):
        return [arn for arn in self.images if not arn.endswith(":img")]

    def artifact(self):
        return zipfile.ZipFile(io.BytesIO(self.sent("PutObject")[-1].params["Body"]))


@contextlib.contextmanager
def fake_account(shell, kit, monkeypatch, tls=False):
    with FakeAccount(shell, tls) as aws, contextlib.closing(shell):
        aws.image = aws.add_image("img")
        aws.images[aws.image]["daemon"] = Path(importlib.util.cache_from_source(kit / "agentd.py"))  # starts faster
        for name, value in aws.env.items():
            monkeypatch.setenv(name, value)
        yield aws
    assert aws.violations == []


@pytest.fixture
def aws(shell, kit, monkeypatch):
    with fake_account(shell, kit, monkeypatch) as aws:
        yield aws


@pytest.fixture
def aws_tls(shell, kit, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a throwaway CA")
    with fake_account(shell, kit, monkeypatch, tls=True) as aws:
        yield aws


@pytest.fixture
def aws_keyless(aws, monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name)
    return aws


@pytest.fixture
def aws_session(aws):
    with microvm.Sandbox() as sandbox:
        yield sandbox.run(image_identifier=aws.image)


def as_saved_on_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


def next_signer(aws, platform=None):
    """The identity that signs the SDK's next call."""
    (platform or microvm.AwsPlatform(fake_aws.REGION)).list()
    return aws.identities[aws.calls[-1].access_key].arn.rpartition(":")[2]


def new_user(aws, name):
    """A new long-lived identity, as the lines of a profile."""
    aws.identities[name] = fake_aws.Identity(f"{name}%/+=#secret", arn=f"arn:aws:iam::{fake_aws.ACCOUNT}:{name}")
    return f"aws_access_key_id = {name}\naws_secret_access_key = {name}%/+=#secret\n"


# ── Signatures ───────────────────────────────────────────────────────────────────────────────────
# The values are AWS's own: its Signature Version 4 test suite, and the S3 API reference's examples.

FORM_HEADERS = {"Content-Type": "application/x-www-form-urlencoded"}
PUT_HEADERS = {"Date": "Fri, 24 May 2013 00:00:00 GMT", "x-amz-storage-class": "REDUCED_REDUNDANCY"}


@pytest.mark.parametrize(
    ("request_line", "headers", "body", "expected"),
    [
        ("GET /", {}, b"", "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"),
        (
            "GET /?Param2=value2&Param1=value1",
            {},
            b"",
            "b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500",
        ),
        ("POST /", FORM_HEADERS, b"Param1=value1", "ff11897932ad3f4e8b18135d722051e5ac45fc38421b1da7b9d196a0fe09473a"),
    ],
)
def test_signatures_equal_those_of_the_aws_test_suite(request_line, headers, body, expected):
    headers = {"X-Amz-Date": "20150830T123600Z", "Host": "example.amazonaws.com", **headers}
    keys = microvm.Credentials("AKIDEXAMPLE", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY")
    signed = microvm.sign_v4(
        *request_line.split(), headers, hashlib.sha256(body).hexdigest(), keys, "us-east-1", "service"
    )
    scope, names = "AKIDEXAMPLE/20150830/us-east-1/service/aws4_request", ";".join(sorted(map(str.lower, headers)))
    assert signed == f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders={names}, Signature={expected}"


@pytest.mark.parametrize(
    ("request_line", "headers", "expected"),
    [
        ("GET /test.txt", {"Range": "bytes=0-9"}, "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41"),
        ("PUT /test%24file.text", PUT_HEADERS, "98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd"),
        ("GET /?lifecycle", {}, "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543"),
        ("GET /?max-keys=2&prefix=J", {}, "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7"),
    ],
)
def test_signatures_equal_those_of_the_s3_reference(request_line, headers, expected):
    body = b"Welcome to Amazon S3." if request_line.startswith("PUT") else b""
    digest = hashlib.sha256(body).hexdigest()
    common = {"Host": "examplebucket.s3.amazonaws.com", "x-amz-content-sha256": digest}
    headers = {**common, "x-amz-date": "20130524T000000Z", **headers}
    keys = microvm.Credentials("AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY")
    assert microvm.sign_v4(*request_line.split(), headers, digest, keys, "us-east-1", "s3").endswith(f"={expected}")


def test_an_arn_in_a_path_and_an_odd_s3_key_are_signed_as_aws_checks_them(aws):
    sandbox = microvm.Sandbox()
    image = sandbox.ensure_image(s3_key_prefix="a:b/é+%=&?").image
    assert list(aws.buckets[fake_aws.BUCKET].objects) == [f"a:b/é+%=&?/{image.name}/artifact.zip"]
    assert aws.sent("GetMicrovmImage")[-1].params["imageIdentifier"] == image.identifier
    assert sandbox.terminate(delete_image=True).image_deleted
    assert aws.billing() == []


@pytest.mark.parametrize("skew", [600, -600])
def test_clock_skew_is_corrected_from_the_date_header(aws, skew):
    aws.skew = skew
    assert next_signer(aws) == "user/tester"
    assert [call.status for call in aws.calls] == [403, 200]
    assert aws.cli("run", "--no-cache", "--exec", "echo hi").stdout == b"hi\n"
    assert aws.billing() == []


# ── Credentials ──────────────────────────────────────────────────────────────────────────────────


def test_keys_in_the_environment_come_before_the_shared_files(aws):
    plant(aws.scratch, {"aws-credentials": "[default]\n" + new_user(aws, "filed")})
    assert next_signer(aws) == "user/tester"


@pytest.mark.parametrize("saved", [str, as_saved_on_windows])
@pytest.mark.parametrize(
    ("file", "section", "profile"),
    [
        ("credentials", "default", ""),
        ("credentials", "work", "work"),
        ("config", "default", ""),
        ("config", "profile work", "work"),
        ("config", 'profile "my work"', "my work"),
    ],
)
def test_a_profile_is_read_from_either_aws_file_however_it_was_saved(
    aws_keyless, monkeypatch, saved, file, section, profile
):
    other, mine = new_user(aws_keyless, "other"), new_user(aws_keyless, "mine")
    text = f"# note\n[{section}]\ns3 =\n  max_queue_size = 9\n{mine}\n[other]\n{other}"
    plant(aws_keyless.scratch, {f"home/.aws/{file}": saved(text)})
    monkeypatch.delenv("AWS_CONFIG_FILE")
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    monkeypatch.setenv("AWS_PROFILE", profile)
    assert next_signer(aws_keyless) == "mine"


def test_credential_process_is_run_with_its_quoted_arguments(aws_keyless):
    document = json.dumps({"Version": 1, **aws_keyless.issue("process")})
    plant(aws_keyless.scratch, {"a b": document, "aws-config": '[default]\ncredential_process = cat "a b"\n'})
    assert next_signer(aws_keyless) == "assumed-role/process/fake"


def test_a_chain_of_roles_is_assumed_link_by_link(aws_keyless):
    config = f"[default]\nrole_arn = {ROLE_PREFIX}last\nsource_profile = middle\nrole_session_name = me\n"
    config += "external_id = a&b c\nduration_seconds = 900\n"
    config += f"[profile middle]\nrole_arn = {ROLE_PREFIX}middle\nsource_profile = base\n[profile base]\n"
    plant(aws_keyless.scratch, {"aws-config": config + new_user(aws_keyless, "first")})
    assert next_signer(aws_keyless) == "assumed-role/last/me"
    first, second = aws_keyless.sent("AssumeRole")
    assert first.access_key == "first"
    assert "assumed-role/middle/" in aws_keyless.identities[second.access_key].arn
    assert (second.params["ExternalId"], second.params["DurationSeconds"]) == ("a&b c", "900")


@pytest.mark.parametrize("in_profile", [False, True])
def test_a_web_identity_token_is_exchanged_unsigned(aws_keyless, monkeypatch, in_profile):
    settings = {"web_identity_token_file": "jwt", "role_arn": ROLE_PREFIX + "web", "role_session_name": "ci"}
    config = "[default]\n"
    for name, value in settings.items():
        if in_profile:
            config += f"{name} = {value}\n"
        else:
            monkeypatch.setenv("AWS_" + name.upper(), value)
    plant(aws_keyless.scratch, {"jwt": "a.b+c=\n", "aws-config": config})
    assert next_signer(aws_keyless) == "assumed-role/web/ci"
    assert (aws_keyless.calls[0].access_key, aws_keyless.calls[0].params["WebIdentityToken"]) == ("", "a.b+c=")


def sso_login(aws, key, seconds, **cached):
    """An SSO profile whose cached token has `seconds` left. The key is a session's name, or a start URL."""
    portal = "sso_start_url = https://sso.invalid/start\nsso_region = eu-west-1\n"
    config = "[default]\nsso_account_id = 1234\nsso_role_name = Dev\n"
    config += portal if "/" in key else f"sso_session = {key}\n[sso-session {key}]\n{portal}"
    cache = f"home/.aws/sso/cache/{hashlib.sha1(key.encode()).hexdigest()}.json"
    token = {"accessToken": aws.sso_token, "expiresAt": fake_aws.iso(time.time() + seconds), **cached}
    return plant(aws.scratch, {"aws-config": config, cache: json.dumps(token)}) / cache


@pytest.mark.parametrize("key", ["corp", "https://sso.invalid/start"])
def test_an_sso_profile_resolves_from_the_cached_login(aws_keyless, key):
    sso_login(aws_keyless, key, 3600)
    assert next_signer(aws_keyless) == "assumed-role/Dev/1234"
    assert aws_keyless.cli.data("ls", "--remote")["remote"]["microvms"] == []


def test_an_expired_sso_token_is_refreshed_and_saved_for_its_owner_only(aws_keyless):
    grant = {"clientId": "id", "clientSecret": "secret", "refreshToken": aws_keyless.sso_refresh_token}
    cache = sso_login(aws_keyless, "corp", -5, accessToken="stale", **grant)
    assert next_signer(aws_keyless) == next_signer(aws_keyless) == "assumed-role/Dev/1234"
    assert len(aws_keyless.sent("CreateToken")) == 1
    assert json.loads(cache.read_text()).items() >= {**grant, "accessToken": aws_keyless.sso_token}.items()
    assert cache.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("fault", ["expired", "revoked", "refresh refused", "absent", "damaged"])
def test_a_lapsed_sso_login_names_the_remedy_and_never_becomes_another_identity(aws_keyless, monkeypatch, fault):
    grant = {"clientId": "id", "clientSecret": "secret", "refreshToken": "old"} if fault == "refresh refused" else {}
    cache = sso_login(aws_keyless, "corp", 3600 if fault == "revoked" else -5, accessToken="stale", **grant)
    if fault == "absent":
        cache.unlink()
    elif fault == "damaged":
        cache.write_text("{")
    plant(aws_keyless.scratch, {"aws-credentials": "[default]\n" + new_user(aws_keyless, "other")})
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", aws_keyless.url + "/container")
    with pytest.raises(microvm.CredentialsError, match="aws sso login"):
        next_signer(aws_keyless)
    if fault == "expired":
        assert b"aws sso login" in aws_keyless.cli(*RUN_IMG, status=4).stderr
    assert {call.operation for call in aws_keyless.calls} <= {"CreateToken", "GetRoleCredentials"}


@pytest.fixture
def aws_container(aws_keyless, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", aws_keyless.url + "/container")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", aws_keyless.container_token)
    return aws_keyless


def test_container_credentials_outlast_a_fault_and_prefer_the_token_file(aws_container, monkeypatch):
    aws_container.inject("html_5xx", "GetContainerCredentials")
    assert next_signer(aws_container) == "assumed-role/container/fake"
    aws_container.container_token = "rotated"
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(plant(".", {"token": "rotated\n"}) / "token"))
    assert next_signer(aws_container) == "assumed-role/container/fake"


def test_a_role_can_take_its_source_from_the_container(aws_container):
    config = f"[default]\nrole_arn = {ROLE_PREFIX}r\ncredential_source = EcsContainer\nrole_session_name = s\n"
    plant(aws_container.scratch, {"aws-config": config})
    assert next_signer(aws_container) == "assumed-role/r/s"


def test_the_instance_role_is_asked_only_while_metadata_is_enabled(aws_keyless, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", aws_keyless.url)
    with pytest.raises(microvm.CredentialsError, match="no AWS credentials"):
        next_signer(aws_keyless)
    assert aws_keyless.calls == []
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    assert next_signer(aws_keyless) == "assumed-role/instance/fake"


def test_credentials_are_cached_and_then_renewed_before_they_expire(aws_container, monkeypatch):
    platform, now = microvm.AwsPlatform(fake_aws.REGION), time.time
    for later in (0, 60, 3400):
        monkeypatch.setattr(time, "time", lambda later=later: now() + later)
        platform.list()
    first, second, third = (call.access_key for call in aws_container.sent("ListMicrovms"))
    assert first == second != third


def test_a_failed_renewal_keeps_credentials_that_are_still_good(aws_container, monkeypatch):
    platform, now = microvm.AwsPlatform(fake_aws.REGION), time.time
    platform.list()
    aws_container.container_token = "changed"
    monkeypatch.setattr(time, "time", lambda: now() + 3000)
    assert next_signer(aws_container, platform) == "assumed-role/container/fake"


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        ("aws_access_key_id = A", "secret"),
        ("aws_secret_access_key hunter2", "line 2"),
        ("credential_process = sh -c 'echo locked >&2; exit 1'", "locked"),
        ("credential_process = /no/such/program", "cannot run"),
        ("credential_process = echo hunter2", "JSON"),
        ("""credential_process = echo '{"Version": 2, "AccessKeyId": "A", "SecretAccessKey": "hunter2"}'""", "Version"),
        (f"role_arn = {ROLE_PREFIX}r", "source_profile"),
        (f"role_arn = {ROLE_PREFIX}r\nsource_profile = default", "loop"),
        (f"role_arn = {ROLE_PREFIX}r\nsource_profile = absent", "absent"),
        (f"role_arn = {ROLE_PREFIX}r\nsource_profile = default\nmfa_serial = m", "MFA"),
        ("web_identity_token_file = jwt", "role"),
        ("credential_process =", "empty"),
        ("aws_access_key_id = A\naws_secret_access_key = hunter2\n  aws_session_token = t", "second line"),
        (f"role_arn = {ROLE_PREFIX}r\nsource_profile = b\ncredential_source = Typo\n[profile b]", "one source_profile"),
        ("sso_role_name = Dev\nsso_session = s\nsso_region = a-1\n[sso-session s]\nsso_region = b-1", "disagree"),
        ("sso_role_name = Dev\nsso_session = absent", "sso_start_url"),
    ],
)
def test_a_broken_aws_profile_names_its_fault_and_no_secret(aws_container, profile, cause):
    plant(aws_container.scratch, {"aws-config": f"[default]\n{profile}\n"})
    with pytest.raises(microvm.CredentialsError, match=cause) as caught:
        next_signer(aws_container)
    assert "hunter2" not in str(caught.value)
    assert aws_container.calls == []


@pytest.mark.parametrize("env", [{"AWS_PROFILE": "absent"}, {"AWS_SESSION_TOKEN": "wrong"}, {"AWS_ACCESS_KEY_ID": ""}])
def test_a_wrong_aws_identity_exits_4_with_a_next_step_and_is_not_retried(aws, env):
    failure = aws.cli.having(**env).envelope("run", status=4)
    assert failure["code"] == "ERR_CREDENTIALS"
    assert failure["suggestions"]
    assert len(aws.calls) <= 1
    assert failure["data"]["leaked"] == []


def aws_keys_of(issued):
    keys = f"aws_access_key_id = {issued['AccessKeyId']}\naws_secret_access_key = {issued['SecretAccessKey']}\n"
    return f"{keys}aws_session_token = {issued['SessionToken']}\n"


# Each answer is botocore's. A lone capital stands for the keys of the user of that name.
@pytest.mark.parametrize(
    ("profile", "config", "credentials", "signer"),
    [
        ("", "[profile default]|A|[default]|B", "", "B"),
        ("", "[default]|A|[profile default]|B", "", "B"),
        ("", "[default]|A|[profile default]|output = json", "", None),
        ("", "[ default ]|A|[Default]|B", "[ default ]|C", None),
        ("team's", "", "[team's]|A|[team s]|B", "A"),
        ("team's", "[profile \"team's\"]|A|[profile team's]|B", "", "A"),
        ("a  b", "[profile 'a  b']|A|[profile 'a b']|B|[profile a  b]|C", "", "A"),
        ("work", "[profile work]|A|[profile  'work']|output = json", "", None),
        ("work", "[work]|A", '[work]|["work"]|B|[profile work]|C', None),
        ("work", "[profile work]|A", "[work]|aws_secret_access_key = stray|aws_session_token = stray", "A"),
        ("work", "[DEFAULT]|A|[profile work]", "", "A"),
    ],
)
def test_profile_sections_give_the_identity_that_botocore_finds(
    aws_container, monkeypatch, profile, config, credentials, signer
):
    def spelled(text):
        return re.sub(r"\b[A-C]\b", lambda found: new_user(aws_container, found[0]), text).replace("|", "\n")

    plant(aws_container.scratch, {"aws-config": spelled(config), "aws-credentials": spelled(credentials)})
    monkeypatch.setenv("AWS_PROFILE", profile)
    assert next_signer(aws_container) == (signer or "assumed-role/container/fake")


def test_a_later_section_of_a_profile_replaces_the_earlier_ones_region(aws, monkeypatch):
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    plant(aws.scratch, {"aws-config": "[profile default]\nregion = eu-west-1\n[default]\nregion = us-west-2\n"})
    assert microvm.Region.default().name == "us-west-2"


def test_an_empty_file_variable_names_no_file(aws_container, monkeypatch):
    plant(aws_container.scratch, {"home/.aws/credentials": "[default]\n" + new_user(aws_container, "home")})
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "")
    assert next_signer(aws_container) == "assumed-role/container/fake"


def test_a_source_profiles_process_comes_before_its_keys_in_the_config_file(aws_keyless):
    issued = aws_keyless.issue("process")
    config = f"[default]\nrole_arn = {ROLE_PREFIX}r\nsource_profile = base\n"
    config += "[profile base]\ncredential_process = cat document\n" + new_user(aws_keyless, "keys")
    plant(aws_keyless.scratch, {"aws-config": config, "document": json.dumps({"Version": 1, **issued})})
    next_signer(aws_keyless)
    assert aws_keyless.sent("AssumeRole")[0].access_key == issued["AccessKeyId"]


STUB_AWS_CLI = """#!/bin/sh
case "$*" in
--version) echo "aws-cli/$STUB_VERSION Python/3.13.9 Linux/6.1" ;;
"configure export-credentials --profile my login --format process")
    [ -f exported ] || { echo "Your session has expired." >&2; exit 253; }
    read -r document < exported; echo "$document" ;;
*) exit 252 ;;
esac
"""


@pytest.fixture
def aws_login(aws_container, monkeypatch):
    """A profile from `aws login`, a stub of the CLI, and other identities that must not be reached."""
    config = "[profile 'my login']\nlogin_session = arn:aws:iam::1:user/me\n" + new_user(aws_container, "other")
    config += f"[profile role]\nrole_arn = {ROLE_PREFIX}r\nsource_profile = my login\nrole_session_name = s\n"
    exported = json.dumps({"Version": 1, **aws_container.issue("login")})
    plant(aws_container.scratch, {"aws-config": config, "bin/aws": STUB_AWS_CLI, "exported": exported})
    os.chmod("bin/aws", 0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"))
    monkeypatch.setenv("STUB_VERSION", "2.32.0")
    monkeypatch.setenv("AWS_PROFILE", "my login")
    return aws_container


def test_an_aws_login_profile_signs_and_can_be_a_roles_source(aws_login, monkeypatch):
    assert next_signer(aws_login) == "assumed-role/login/fake"
    monkeypatch.setenv("AWS_PROFILE", "role")
    assert next_signer(aws_login) == "assumed-role/r/s"
    assert aws_login.sent("AssumeRole")[0].access_key == aws_login.calls[0].access_key


@pytest.mark.parametrize("profile", ["my login", "role"])
@pytest.mark.parametrize(
    ("version", "removed", "cause", "remedy"),
    [
        ("2.32.0", "bin/aws", "no `aws` on PATH", "install"),
        ("2.9.1", "", "2.32 or later, and .* is 2.9", "upgrade"),
        ("1.44.0", "", "is 1.44", "upgrade"),
        ("", "", "gave no version", "install"),
        ("2.100.0", "exported", "Your session has expired", "aws login --profile 'my login'"),
    ],
)
def test_an_unusable_aws_login_names_the_remedy_and_never_becomes_another_identity(
    aws_login, monkeypatch, profile, version, removed, cause, remedy
):
    monkeypatch.setenv("AWS_PROFILE", profile)
    monkeypatch.setenv("STUB_VERSION", version)
    if removed:
        os.unlink(removed)
    error = raised(microvm.CredentialsError, next_signer, aws_login)
    assert re.search(cause, str(error))
    assert remedy in error.hint
    assert aws_login.calls == []


def test_a_credential_process_that_needs_its_own_profile_is_called_a_loop(aws_container):
    # The count ends the recursion, should the client not.
    script = f'[ "${{DEPTH:-0}}" -lt 3 ] && DEPTH=$((DEPTH + 1)) {shlex.join(aws_container.cli.argv)} ls --remote'
    plant(aws_container.scratch, {"aws-config": "[default]\ncredential_process = sh again\n", "again": script})
    assert "which is a loop" in aws_container.cli.refusal("ERR_CREDENTIALS", "ls", "--remote")["error"]
    assert aws_container.calls == []


def expire_every_identity(aws):
    for key, identity in list(aws.identities.items()):
        aws.identities[key] = fake_aws.Identity(identity.secret, identity.token, 0, identity.arn)


@pytest.mark.parametrize("provider", ["file", "role", "process", "login", "sso", "container"])
def test_credentials_that_aws_calls_expired_are_replaced(aws_login, monkeypatch, provider):
    def issue():
        issued = aws_login.issue("fresh")
        files = {"exported": json.dumps({"Version": 1, **issued}), "aws-credentials": f"[file]\n{aws_keys_of(issued)}"}
        plant(aws_login.scratch, files)

    config = {
        "role": f"[default]\nrole_arn = {ROLE_PREFIX}r\nsource_profile = file\n",
        "process": "[default]\ncredential_process = /bin/cat exported\n",
    }
    monkeypatch.setenv("AWS_PROFILE", {"file": "file", "login": "my login"}.get(provider, ""))
    if provider in config:
        plant(aws_login.scratch, {"aws-config": config[provider]})
    if provider == "sso":
        sso_login(aws_login, "corp", 3600)
    issue()
    platform = microvm.AwsPlatform(fake_aws.REGION)
    for _ in range(2):
        platform.list()
        expire_every_identity(aws_login)
        issue()
    assert [call.status for call in aws_login.sent("ListMicrovms")] == [200, 403, 200]


def test_a_role_is_renewed_from_source_keys_that_another_tool_has_replaced(aws_keyless, monkeypatch):
    plant(aws_keyless.scratch, {"aws-config": f"[default]\nrole_arn = {ROLE_PREFIX}r\nsource_profile = file\n"})
    plant(aws_keyless.scratch, {"aws-credentials": "[file]\n" + aws_keys_of(aws_keyless.issue("old"))})
    platform = microvm.AwsPlatform(fake_aws.REGION)
    expire_every_identity(aws_keyless)
    plant(aws_keyless.scratch, {"aws-credentials": "[file]\n" + aws_keys_of(aws_keyless.issue("new"))})
    assert next_signer(aws_keyless, platform).startswith("assumed-role/r/")


def test_expired_credentials_that_cannot_be_replaced_are_sent_once(aws):
    expire_every_identity(aws)
    assert "renew" in raised(microvm.CredentialsError, next_signer, aws).hint
    assert len(aws.calls) == 1


def test_credentials_are_replaced_only_once_for_a_call(aws_container):
    issue = aws_container.issue

    def issue_expired(*names):
        issued = issue(*names)
        expire_every_identity(aws_container)
        return issued

    aws_container.issue = issue_expired
    raised(microvm.CredentialsError, next_signer, aws_container)
    assert len(aws_container.sent("ListMicrovms")) == 2


def test_a_file_that_is_emptied_under_expired_keys_never_becomes_another_identity(aws_container):
    plant(aws_container.scratch, {"aws-credentials": "[default]\n" + aws_keys_of(aws_container.issue("file"))})
    platform = microvm.AwsPlatform(fake_aws.REGION)
    platform.list()
    expire_every_identity(aws_container)
    plant(aws_container.scratch, {"aws-credentials": ""})
    assert "no longer" in str(raised(microvm.CredentialsError, platform.list))
    assert aws_container.sent("GetContainerCredentials") == []


def test_a_launch_whose_reply_is_lost_as_the_credentials_run_out_is_still_cleared_up(aws_keyless, monkeypatch):
    aws = aws_keyless
    document = json.dumps({"Version": 1, **aws.issue("process")})
    plant(aws.scratch, {"document": document, "aws-config": "[default]\ncredential_process = cat document\n"})
    aws.inject("lose_reply", "RunMicrovm")
    with microvm.Sandbox() as sandbox, monkeypatch.context() as clock:
        clock.setattr(time, "time", lambda now=time.time: now() + (2 * aws.credential_seconds if aws.vms else 0))
        raised(microvm.CredentialsError, sandbox.run, image_identifier=aws.image)
    assert (len(aws.vms), aws.alive(), aws.ledger()) == (1, [], [])


# ── Secrets ──────────────────────────────────────────────────────────────────────────────────────

MARK = "hunter2Hunter2hunter2"
SPOILED_SECRETS = [MARK, f"{MARK}\udcff", f"{MARK}\n{MARK}", f'"{MARK}" # é', f"12/{MARK}", f"[{MARK}"]


def all_that_shows(error):
    """What a traceback, a logger or an error tracker could print of an error and of those behind it."""
    if error is None:
        return ""
    return f"{error} {error!r} {vars(error)} {all_that_shows(error.__cause__)} {all_that_shows(error.__context__)}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ls --agent-token @", "--agent-token"),
        ("ls --agent-token=@", "--agent-token"),
        ("ls --agent-token@", "unrecognized"),
        ("ls -t@", "unrecognized"),
        ("ls --quiet=@", "takes no value"),
        ("exec --agent-tok @ true", "--agent-tok"),
        ("exec true --env A= @", "unrecognized"),
        ("exec true --env @", "KEY=VALUE"),
        ("exec true --port @", "whole number"),
        ("terminate '--env=A=a @'", "--env"),
        ("terminate A=@", "A="),
        ("run --launch-env A=1 B=@", "B="),
        ("--agent-token=@ exec true", "comes first"),
        ("A=@ exec true", "no command"),
        ("health --endpoint http://127.0.0.1:1 --agent-token-file @", "cannot read"),
        ("health --endpoint http://me:@%40127.0.0.1:1 --agent-token t", "password"),
        ("attach --name a --endpoint http://127.0.0.1:1 --agent-token t --identity-host-seed @", "seed"),
    ],
)
def test_a_slip_on_the_command_line_is_named_without_its_secret(shell, line, cause):
    done = shell(*shlex.split(line.replace("@", MARK).replace("%40", "@")), "--json", status=None)
    assert cause in json.loads(done.stdout)["error"]
    assert b"hunter2" not in done.stdout + done.stderr


def test_no_output_or_record_of_a_run_holds_a_variables_value(aws):
    done = aws.cli(*RUN_IMG, "--launch-env", f"DATABASE_URL={MARK}", "--exec", "exit 3", "--json", status=13)
    assert "DATABASE_URL" in json.loads(done.stdout)["data"]["resolvedConfig"]["env"]["value"]
    assert MARK not in f"{done.stdout} {done.stderr} {tree(aws.cli.state)}"


def test_no_repr_shows_a_variables_value():
    assert MARK not in repr([microvm.LaunchOptions(launch_env={"A": MARK}), microvm.ExecOptions(env={"A": MARK})])


@pytest.mark.parametrize(
    ("door", "form"),
    [
        ("AWS_SECRET_ACCESS_KEY", "{}"),
        ("AWS_SESSION_TOKEN", "{}"),
        ("AWS_CREDENTIAL_EXPIRATION", "{}"),
        ("AWS_ENDPOINT_URL", "http://localhost:{}@127.0.0.1:1"),
        ("aws-config", "aws_secret_access_key = {}"),
        ("aws-config", "[default]\naws_secret_access_key {}"),
        ("aws-config", "[default]\nweb_identity_token_file = jwt\n aws_session_token = {}\nrole_arn = r"),
        ("aws-credentials", "[default]\nregion = us-east-1\n  aws_secret_access_key = {}"),
        ("helper", "cat <<'END'\n{}\nEND"),
        ("helper", "cat >&2 <<'END'\n+ AWS_SECRET_ACCESS_KEY={!a}\nEND\nexit 1"),
        ("helper", "cat >&2 <<'END'\n{{\"SessionToken\": {!a}}}\nEND\nexit 1"),
        ("helper", f"echo bad key {MARK}{MARK} >&2; exit 1"),
    ],
)
def test_a_malformed_aws_secret_is_in_no_error(aws, monkeypatch, door, form):
    if not door.startswith("AWS_"):
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        plant(aws.scratch, {"aws-config": "[default]\ncredential_process = sh helper\n"})
    for secret in SPOILED_SECRETS:
        if door.startswith("AWS_"):
            monkeypatch.setenv(door, form.format(secret))
        else:
            plant(aws.scratch, {door: form.format(secret)})
        assert "hunter2" not in all_that_shows(raised(microvm.MicrovmError, next_signer, aws))
    aws.violations.clear()  # a well-formed wrong key gives a wrong signature


def test_a_malformed_secret_that_is_given_to_the_sdk_is_in_no_error(vm):
    def with_token(token):
        with contextlib.closing(microvm.Session.direct(vm.daemon.url, token)) as session:
            session.check_token()

    doors = [
        with_token,
        lambda secret: vm.session.run_sync(["true"], env={f"A={secret}": ""}),
        lambda secret: vm.session.run_sync(["true"], env={"A": f"{secret}\0"}),
        lambda secret: vm.session.run_sync(["true"], env={"A": f"{secret}\ud800"}),
        lambda secret: vm.session.run_sync(["/no/such/program"], env={"A": secret}),
        lambda secret: microvm.LaunchOptions(agent_token=f" {secret}"),
        lambda secret: microvm.TunnelIdentity(secret, secret),
        lambda secret: microvm.NameRecord.from_dict({"agentToken": [secret]}),
        lambda secret: microvm.mint_bedrock_token_with_credentials(
            "us-east-1", access_key_id="A", secret_access_key=f"{secret}\udcff"
        ),
    ]
    for door, secret in itertools.product(doors, SPOILED_SECRETS):
        assert "hunter2" not in all_that_shows(raised(microvm.MicrovmError, door, secret))


def answering(status, body, headers=""):
    def answer(connection):
        connection.recv(MIB)
        connection.sendall(f"HTTP/1.1 {status} No\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode())

    return answer


def test_a_proxy_password_that_is_not_utf8_is_in_no_error(serve, monkeypatch, shell):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:{MARK}\udcff@127.0.0.1:{serve(answering(407, ''))}")
    with contextlib.closing(microvm.Session.direct("https://127.0.0.1:1", "token")) as session:
        error = raised(microvm.PreconditionError, session.check_token)
    assert "hunter2" not in all_that_shows(error)


@pytest.mark.parametrize(
    "message",
    [
        f"The Canonical String should have been 'GET\n/\nx-amz-security-token:{MARK}\n'",
        f'Value \'{{"env":{{"A":"{MARK}"}}}}\' at \'runHookPayload\' failed to satisfy constraint',
    ],
)
def test_a_secret_that_aws_quotes_back_is_in_no_error(aws, serve, monkeypatch, message):
    port = serve(answering(400, json.dumps({"message": message})))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    error = raised(microvm.PlatformError, next_signer, aws)
    assert message[:6] in str(error)
    assert "hunter2" not in all_that_shows(error)


def test_a_token_that_a_proxy_quotes_back_is_in_no_error(serve, shell):
    url = f"http://127.0.0.1:{serve(answering(403, f'Authorization: Bearer {MARK}'))}"
    with contextlib.closing(microvm.Session.direct(url, MARK, request_timeout=0.3)) as session:
        error = raised(microvm.MicrovmError, session.check_token)
    assert "Bearer ***" in str(error)
    assert "hunter2" not in all_that_shows(error)


# ── Corporate proxy ──────────────────────────────────────────────────────────────────────────────


def echo_wire(wire):
    while True:
        wire.fill()
        wire.sock.sendall(wire.buffer)
        wire.buffer = b""


def type_and_read(terminal, line):
    with terminal:
        terminal.write(line)
        return b"".join(iter(terminal.read, b""))


def test_every_kind_of_connection_goes_through_the_https_proxy(aws_tls, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", aws_tls.start_proxy("me@corp", "p:ss/w%rd"))
    accepted, port = [], aws_tls.listen(echo_wire, None)
    (api,) = [each for each in aws_tls.listeners if aws_tls.url.endswith(f":{each.port}")]

    def count(listener):
        listener.serve = lambda wire, serve=listener.serve: (accepted.append(listener.port), serve(wire))

    count(api)
    with microvm.Sandbox() as sandbox:
        sandbox.ensure_image()
        session = sandbox.run(wait=False)
        count(aws_tls.listeners[-1])
        assert sandbox.wait_until_running().run_sync(["echo", "hi"]).stdout == "hi\n"
        assert b"42" in type_and_read(session.shell(), b"echo $((6*7)); exit\n")
        with session.tunnel(port) as tunnel, socket.create_connection(("127.0.0.1", tunnel.local_port), 30) as near:
            near.sendall(b"ping")
            assert near.recv(4, socket.MSG_WAITALL) == b"ping"
    assert aws_tls.cli(*RUN_IMG, "--exec", "echo hi").stdout == b"hi\n"
    proxied = [int(target.rpartition(":")[2]) for target in aws_tls.proxied]
    assert len(set(proxied)) == 3
    assert all(accepted.count(port) <= proxied.count(port) for port in accepted)


def test_no_proxy_exempts_a_host_and_a_refused_password_is_named_but_not_shown(aws_tls, monkeypatch):
    proxy = aws_tls.start_proxy("me", "right")
    err = aws_tls.cli.having(https_proxy=proxy.replace("right", "hunter2"))(*RUN_IMG, status=12).stderr
    assert b"HTTPS_PROXY" in err
    assert b"hunter2" not in err
    exempting = aws_tls.cli.having(HTTPS_PROXY=proxy, NO_PROXY=".corp, 127.0.0.1")
    assert exempting(*RUN_IMG, "--exec", "echo hi").stdout == b"hi\n"
    assert {target.partition(":")[0] for target in aws_tls.proxied} == {"localhost"}


def test_a_private_ca_is_trusted_only_when_it_is_configured(aws_tls, monkeypatch):
    monkeypatch.delenv("AWS_CA_BUNDLE")
    assert b"AWS_CA_BUNDLE" in aws_tls.cli(*RUN_IMG, status=12).stderr
    assert b"AWS_CA_BUNDLE" in aws_tls.cli.having(AWS_CA_BUNDLE="absent.pem")(*RUN_IMG, status=12).stderr
    assert aws_tls.calls == []
    plant(aws_tls.scratch, {"aws-config": f"[default]\nca_bundle = {aws_tls.env['AWS_CA_BUNDLE']}\n"})
    assert aws_tls.cli(*RUN_IMG, "--exec", "echo hi").stdout == b"hi\n"


# ── On the way ──────────────────────────────────────────────────────────────────────────────────

PROSE = b"".join(b"line %d of a text that compresses well\n" % number for number in range(30_000))
HARMLESS_MEDDLINGS = ("inflate_and_drop", "recompress")


@pytest.fixture
def meddled(request, aws, monkeypatch):
    """A session, its warnings and a folder in its VM. The "older" daemon has only HTTP's gzip."""
    if request.param == "older":
        features = agentd.FEATURES.replace("gzip-members,", "")
        aws.images[aws.image]["environmentVariables"]["AGENTD_FEATURES"] = features
        monkeypatch.setattr(microvm, "MEMBERS", "unknown-to-this-daemon")
    with microvm.Sandbox() as sandbox:
        launched = sandbox.run(image_identifier=aws.image)

        def new_session():
            session = microvm.Sandbox.from_name(None, "box").session
            aws.cli.sessions.append(session)
            warnings = []
            session.on_warning = warnings.append
            return session, warnings

        microvm.NameRegistry(aws.cli.state).put(launched.name_record("box"))
        yield new_session


def transfers(aws, folder):
    """Each way in which a large body travels, as a call that says whether it arrived right."""
    files = {"a.txt": os.fsdecode(PROSE), "b/c": "small"}
    there = plant(aws.workspace / folder / "there", files)
    here = plant(aws.scratch / folder / "here", files)
    many = plant(aws.workspace / folder / "many", {f"name-{number}": "" for number in range(50)})

    def upload_file(session):
        session.upload_file(f"{there.parent}/up/file", PROSE)
        return tree(there.parent / "up") == {"file": files["a.txt"]}

    def upload_dir(session):
        session.upload_dir(here, f"{there.parent}/copy")
        return tree(there.parent / "copy") == files

    def sync(session):
        session.sync_dir(plant(aws.scratch / folder / "project", {f"{folder}.txt": PROSE}))
        return (aws.workspace / f"{folder}.txt").read_bytes() == PROSE

    def download_dir(session):
        session.download_dir(str(there), here.parent / "back")
        return tree(here.parent / "back") == files

    return [
        upload_file,
        upload_dir,
        sync,
        download_dir,
        lambda session: session.download_file(f"{there}/a.txt") == PROSE,
        lambda session: len(session.list_dir(str(many))) == 50,
        lambda session: session.run_sync(["cat", f"{there}/a.txt"]).stdout_bytes == PROSE,
    ]


@pytest.mark.parametrize("meddled", ["ours", "older"], indirect=True)
def test_whatever_a_proxy_does_to_a_compressed_body_the_right_bytes_arrive(aws, meddled, request):
    is_older = request.node.callspec.params["meddled"] == "older"
    for meddling in fake_aws.MEDDLINGS if is_older else ("drop_header", "refuse", "corrupt"):
        aws.meddling = meddling
        for index, transfer in enumerate(transfers(aws, meddling)):
            session, warnings = meddled()
            assert transfer(session), (meddling, index)
            session.close()
            is_stream = index == 6  # which is never in HTTP's gzip
            if meddling == "refuse":
                assert len(warnings) <= 1
            elif is_older:
                assert len(warnings) == (meddling not in HARMLESS_MEDDLINGS and not is_stream), (meddling, index)
            else:
                assert len(warnings) == (meddling == "corrupt"), (meddling, index)


@pytest.mark.parametrize("meddled", ["ours", "older"], indirect=True)
def test_after_one_altered_body_a_session_stays_plain_with_one_warning(aws, meddled):
    aws.meddling = "corrupt"
    session, warnings = meddled()
    assert session.download_file(str(plant(aws.workspace, {"first": PROSE}) / "first")) == PROSE
    aws.calls.clear()
    assert all(transfer(session) for transfer in transfers(aws, "later"))
    assert len(warnings) == 1
    assert "compression is off" in warnings[0]
    assert not [call for call in aws.calls if "gzip" in f"{call.operation} {call.params}"]


@pytest.mark.parametrize("meddled", ["older"], indirect=True)
@pytest.mark.parametrize("meddling", ["drop_header", "corrupt"])
def test_an_older_daemon_stores_no_altered_piece_even_after_a_trial_passed(aws, meddled, meddling):
    aws.meddling, aws.meddles_from_bytes = meddling, 1000
    session, warnings = meddled()
    session.upload_file(f"{aws.workspace}/file", PROSE)
    assert (aws.workspace / "file").read_bytes() == PROSE
    assert len(warnings) == 1

    session, warnings = meddled()
    late = NOISE + NOISE[: 2 * MIB] + PROSE  # its first piece does not shrink, and so goes plain
    assert "altered" in str(raised(microvm.RetryableError, session.upload_file, f"{aws.workspace}/late", late))
    assert not (aws.workspace / "late").exists()
    session.upload_file(f"{aws.workspace}/late", late)
    assert (aws.workspace / "late").read_bytes() == late


@pytest.mark.parametrize("meddled", ["ours", "older"], indirect=True)
def test_text_travels_compressed_and_a_gzip_file_is_not_taken_for_a_fault(aws, meddled):
    session, warnings = meddled()
    for content in (gzip.compress(PROSE, mtime=0), gzip.compress(NOISE[:5000], mtime=0), PROSE * 3):
        aws.calls.clear()
        session.upload_file(f"{aws.workspace}/file", iter([content]))
        assert session.download_file(f"{aws.workspace}/file") == content
    assert sum(call.params["length"] for call in aws.sent("PUT")) < len(PROSE)
    assert warnings == []


@pytest.mark.parametrize("features", [agentd.FEATURES, ""])
def test_quiet_shells_tunnels_and_forwarded_requests_outlive_the_proxys_patience(aws, serve, monkeypatch, features):
    def answer_late(connection):
        connection.recv(MIB)
        is_time.wait(PATIENCE)
        connection.sendall(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n")
        echo(connection)

    monkeypatch.setattr(microvm, "PING_SEC", 0.05)
    aws.idle_cut_seconds, is_time = 1.0, threading.Event()
    aws.images[aws.image]["environmentVariables"]["AGENTD_FEATURES"] = features
    with microvm.Sandbox() as sandbox, contextlib.ExitStack() as stack:
        session = sandbox.run(image_identifier=aws.image, shell=True, identity=True)
        relays = [session.tunnel(serve(echo)), session.tunnel(serve(echo), verify_identity=sandbox.tunnel_identity)]
        relays.append(session.port_forward(serve(answer_late)))
        peers = [stack.enter_context(dial(stack.enter_context(relay).local_port)) for relay in relays]
        terminal = stack.enter_context(session.shell())
        peers[2].sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        time.sleep(1.5)

        is_time.set()
        read_until(peers[2], b"101 Switching")
        for peer in peers:
            peer.sendall(b"still here")
            read_until(peer, b"still here")
        terminal.write(b"echo $((6 * 7))x; exit\n")
        assert b"42x" in b"".join(iter(terminal.read, b""))


def test_the_fake_proxy_cuts_a_websocket_that_is_not_pinged_in_time(aws, aws_session):
    aws.idle_cut_seconds = 0.2
    with aws_session.shell() as terminal:
        while terminal.read():
            pass
    assert terminal.close_code == 1006


# ── Forks ───────────────────────────────────────────────────────────────────────────────────────

FORK_PRELUDE = """
import microvm, multiprocessing, os, signal, socket, sys, threading, time, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads, which is the point

def in_child(work):
    '''The child leaves as a program does: through every `with` block, and then through `atexit`.'''
    pid = os.fork()
    if not pid:
        signal.alarm(20)
        work()
        sys.exit(0)
    assert os.waitpid(pid, 0)[1] == 0

def refused(call):
    try:
        call()
    except microvm.PreconditionError as error:
        return "forked child" in str(error)
"""


def run_forking(cli, script, *arguments):
    argv = [sys.executable, "-c", FORK_PRELUDE + script, *map(str, arguments)]
    assert finish(cli.spawn(argv)).stdout == b"done\n"


def test_forked_workers_get_their_own_output_over_tls_and_leave_no_command_unacked(aws_tls):
    script = """
def work(worker):
    sandbox.platform.list()
    for turn in range(5):
        assert session.run_sync(["echo", f"{worker}.{turn}"]).stdout == f"{worker}.{turn}\\n"
    session.run_sync(["true"], exec_id=f"last-{worker}")

with microvm.Sandbox() as sandbox:
    session = sandbox.run(image_identifier="img")
    session.run_sync(["true"])
    workers = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in range(3)]
    for worker in workers:
        worker.start()
    work("parent")
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    deadline = time.monotonic() + 20
    while any(session.exec(f"last-{n}").poll().phase != "acked" for n in range(3)):
        assert time.monotonic() < deadline
print("done")
"""
    run_forking(aws_tls.cli, script)


def test_a_childs_exit_leaves_its_parents_vm_shell_tunnel_and_ledger_alone(aws_tls, serve):
    script = """
with microvm.Sandbox() as sandbox:
    session = sandbox.run(image_identifier="img")
    process = session.spawn("seq 400000; cat", shell=True, stdin=True)
    output = next(process.stdout)
    port = int(sys.argv[1])
    with session, session.shell() as terminal, session.tunnel(port) as tunnel, session.keep_awake() as awake:
        peer = socket.create_connection(("127.0.0.1", tunnel.local_port))
        peer.sendall(b"1")
        assert peer.recv(1) == b"1"

        def child():
            assert not sandbox.ledger.lock.is_held
            assert refused(tunnel.wait) and refused(awake.stop) and refused(process.wait)
            assert terminal.read() == b""
            assert session.run_sync(["echo", "child"]).stdout == "child\\n"

        in_child(child)
        assert os.path.exists(sandbox.ledger.lock.path) and awake.running
        with peer:
            peer.sendall(b"2")
            assert peer.recv(1) == b"2"
        terminal.write(b"echo $((6 * 7))x; exit\\n")
        assert b"42x" in b"".join(iter(terminal.read, b""))
        session.exec(process.exec_id).close_stdin()
        assert (output + b"".join(process.stdout)).split() == [b"%d" % n for n in range(1, 400001)]
print("done")
"""
    run_forking(aws_tls.cli, script, serve(echo))
    assert len(aws_tls.sent("TerminateMicrovm")) == 1


def test_a_child_writes_to_a_stdin_that_a_parents_thread_is_blocked_on(vm):
    script = """
session = microvm.Session.direct(*sys.argv[1:])
handle = session.run("until [ -e go ]; do sleep 0.02; done; wc -c", shell=True, stdin=True, cwd=os.getcwd())
handle.write_stdin(b"first")
writer = threading.Thread(target=handle.write_stdin, args=[bytes(500_000)])
writer.start()
time.sleep(0.2)

def child():
    open("go", "w").close()
    handle.write_stdin(b"child")

in_child(child)
writer.join()
handle.write_stdin(b"last", eof=True)
assert handle.wait_and_ack().stdout.strip() == "500014"
print("done")
"""
    run_forking(vm.cli, script, vm.daemon.url, vm.daemon.token)


def test_children_that_launch_from_one_sandbox_each_keep_a_ledger(aws):
    script = """
sandbox = microvm.Sandbox()
for _ in range(2):
    in_child(lambda: sandbox.run(image_identifier="img"))
print("done")
"""
    run_forking(aws.cli, script)
    assert sorted(aws.ledger()) == sorted(aws.alive())
    assert len(aws.alive()) == 2


@pytest.mark.parametrize("ending", ["lambda: None", "exit_without_unwinding"])
def test_a_child_never_leaves_its_parents_async_with_blocks(vm, ending):
    script = f"""
import asyncio, atexit, selectors

def exit_without_unwinding():
    atexit._run_exitfuncs()
    os._exit(0)

async def main():
    async with microvm.Session.direct(*sys.argv[1:]):
        in_child({ending})

microvm.Session.__exit__ = lambda *_: os.write(1, b"done\\n")
loop = asyncio.SelectorEventLoop(selectors.PollSelector())  # a child that closes an epoll loop deafens its parent
loop.run_until_complete(main())
"""
    run_forking(vm.cli, script, vm.daemon.url, vm.daemon.token)


# ── Refusals ─────────────────────────────────────────────────────────────────────────────────────

DAEMON_LINES = 'FROM debian\nCOPY agentd /agentd\nCMD ["/agentd"]\n'


@pytest.mark.parametrize(
    ("line", "status"),
    [
        *((f"run --exec true --timeout={number}", 2) for number in ("nan", "inf", "-1", "1e300")),
        ("run --max-duration-sec 28801", 2),
        ("run --max-idle-sec 59", 2),
        ("run --region US_EAST", 2),
        ("run --name a/b", 2),
        ("run --bucket s3://b", 2),
        ("run --execution-role-arn admin", 2),
        ("run --egress --deny-egress", 2),
        (f"run --launch-env A={'x' * 4096}", 2),
        ("run --keep --vm-name ../up", 2),
        ("run --image arn:aws:lambda:eu-west-1:123456789012:microvm-image:img", 2),
        ("run --each items --exec true --parallel 0", 2),
        ("run . --exclude [", 2),
        ("run absent", 12),
        ("run --state-dir items/state", 12),
        ("run --image img --state-dir items/state", 12),
        ("build --tag aws:x=y", 2),
        ("build --log-stream s", 2),
        ("build --project .", 12),
        ("build items", 12),
        ("logs img --since yesterday", 2),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_input_is_refused_before_aws_is_asked_to_make_anything(aws, line, status):
    plant(aws.scratch, {"items": "a\n"})
    assert aws.cli.envelope(*line.split(), status=status)["status"] == "error"
    assert [call.operation for call in aws.calls if not call.operation.startswith(("Get", "List"))] == []


@pytest.mark.parametrize("number", [float("nan"), float("inf"), -1, 1e300, "5", True])
@pytest.mark.parametrize("option", ["ready_timeout", "max_duration_sec", "max_idle_sec", "suspended_sec", "port"])
def test_the_sdk_refuses_an_absurd_launch_number_before_any_aws_call(aws, option, number):
    with pytest.raises(microvm.InvalidArgError):
        microvm.Sandbox().run(image_identifier="img", **{option: number})
    assert aws.calls == []


@pytest.mark.parametrize("saved", [str, as_saved_on_windows, lambda text: re.sub(r"(?m)^\w+", lower_match, text)])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("RUN true\n", "FROM"),
        ("", "FROM"),
        ("FROM debian\nCOPY app.py /\n", "app.py.*no build context"),
        ("# escape=x\nFROM debian\n", "escape"),
        ("FROM debian\nCOPY agentd /agentd\n", "CMD"),
        (DAEMON_LINES + 'ENTRYPOINT ["sh"]\n', "ENTRYPOINT"),
        (DAEMON_LINES + "ENV A=1 \\\n  AGENTD_PORT=8000\n", "AGENTD_PORT"),
        (DAEMON_LINES + "ENV AGENTD_SSE_KEEPALIVE_SECS 60\n", "KEEPALIVE"),
        ("FROM scratch\nCOPY agentd /agentd\nCMD x\n", "scratch"),
        (DAEMON_LINES + "RUN <<end\ntrue\n", "heredoc"),
        (DAEMON_LINES + "RUN <<end\n\tend\nend \nRUN true\n", "heredoc end, on line 4"),
    ],
)
def test_a_dockerfile_that_aws_would_build_in_vain_is_refused(aws, saved, text, cause):
    with pytest.raises(microvm.InvalidArgError, match=cause):
        microvm.Sandbox().build_image(dockerfile=saved(text))
    assert aws.calls == []


def lower_match(found):
    return found[0].lower()


def test_the_cli_builds_the_same_aws_image_from_a_dockerfile_however_it_was_saved(aws):
    lower = re.sub(r"(?m)^\w+", lower_match, DAEMON_LINES)
    files = {"clean": DAEMON_LINES, "windows": as_saved_on_windows(DAEMON_LINES), "lower": lower}
    plant(aws.scratch, {**files, "bad": as_saved_on_windows(lower + "entrypoint sh\n")})
    assert "ENTRYPOINT" in aws.cli.envelope("build", "--dockerfile", "bad", status=2)["error"]
    assert aws.calls == []
    assert [aws.cli.data("build", "--reuse", "--dockerfile", name)["reused"] for name in files] == [False, True, False]
    assert "ENV AGENTD_BIND=0.0.0.0" in aws.artifact().read("Dockerfile").decode()


def test_a_build_with_no_bucket_or_an_absent_one_points_to_setup(aws):
    for bucket in ("", "absent"):
        failure = aws.cli.having(MICROVM_BUCKET=bucket).envelope("run", status=12)
        assert "microvm setup" in failure["suggestions"][0]
        assert failure["data"]["leaked"] == []


# ── Images ───────────────────────────────────────────────────────────────────────────────────────


def test_an_aws_run_with_no_cache_builds_launches_runs_and_leaves_only_a_log(aws):
    plant("project", {"data": b"\xff\0a"})
    done = aws.cli("run", "project", "--no-cache", "--exec", "cat data; echo oops >&2; exit 3", status=13)
    assert done.stdout == b"\xff\0a"
    assert b"oops\n" in done.stderr
    assert aws.billing() == aws.ledger() == []
    assert [row["kind"] for row in aws.cli.data("gc", "--yes")["resources"]] == ["log-group"]
    assert aws.log_groups == {}


@needs_tomllib
def test_a_dockerfile_flag_beats_the_image_in_the_project_file(aws):
    plant(aws.scratch, {"microvm.toml": 'image = "img"', "Dockerfile.ci": DAEMON_LINES + "ENV FROM_FLAG=yes\n"})
    assert aws.cli.data("run")["imageIdentifier"] == aws.image
    assert aws.cli.data("run", "--dockerfile", "Dockerfile.ci")["imageIdentifier"] != aws.image
    assert b"FROM_FLAG" in aws.artifact().read("Dockerfile")
    assert aws.sent("RunMicrovm")[-1].params["imageIdentifier"] != aws.image


def test_the_zip_is_the_same_whatever_the_dates_and_order_of_its_files(shell):
    files = {"Dockerfile": "FROM debian\n", "b/x": "1", "a": "2", "run.sh": "3"}
    zips = []
    for name, order, date in (("one", list, 0), ("two", reversed, 2e9)):
        for path in plant(name, dict(order(files.items()))).rglob("*"):
            os.utime(path, (date, date))
        os.chmod(f"{name}/run.sh", 0o775)
        zips.append(microvm.Sandbox().build_artifact(name="x", context_dir=name))
    assert zips[0] == zips[1]
    modes = {info.filename: info.external_attr >> 16 & 0o777 for info in zipfile.ZipFile(io.BytesIO(zips[0])).filelist}
    assert modes == {"Dockerfile": 0o644, "agentd": 0o755, "a": 0o644, "b/": 0o755, "b/x": 0o644, "run.sh": 0o755}


def test_reuse_follows_every_input_of_an_image_and_no_date(aws):
    folder = plant("task", {"Dockerfile": "FROM debian\n", "file": "1"})

    def ensure(**options):
        return microvm.Sandbox().ensure_image(context_dir=folder, **{"binary": b"#!/bin/sh\n", **options})

    changes = [{}, {"size": microvm.SizeClass(512)}, {"arch": "x86_64"}, {"repair_guest_identity": True}]
    changes += [{"binary": b"#!/bin/bash\n"}, {"port": 8000}, {"base_image_version": "1"}]
    assert [ensure(**change).reused for change in changes] == [False] * len(changes)
    os.utime(folder / "file", (0, 0))
    assert ensure().reused
    assert (
        aws.cli.data("build", "--reuse", "--name", "microvm", "--context", folder, "--memory", 1024)["reused"] is False
    )
    for edit in (lambda path: path.write_text("2"), lambda path: path.chmod(0o755)):
        edit(folder / "file")
        assert not ensure().reused


def test_builds_that_race_for_one_hash_share_one_image(aws):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: microvm.Sandbox().ensure_image(), range(4)))
    assert {result.image.identifier for result in results} == set(aws.built())
    assert sum(not result.reused for result in results) == 1
    assert aws.ledger() == []


def test_a_build_context_honours_dockerignore_and_keeps_secrets_home(aws):
    ignore = as_saved_on_windows("# note\n*.log\n**/*.tmp\n/build\n!build/keep\n")
    names = ["a.log", "src/b.log", "src/deep/c.tmp", "build/out", "build/keep", ".env", ".env.example"]
    plant("task", {"Dockerfile": "FROM debian\nUSER app\n", ".dockerignore": ignore, **dict.fromkeys(names, "x")})
    os.symlink(aws.scratch, "task/link")
    os.mkfifo("task/fifo")
    err = aws.cli("build", "--context", "task", "--tag", "team=a b", "--arch", "x86_64", "--memory", 512).stderr
    files = {name for name in aws.artifact().namelist() if not name.endswith("/")}
    assert files == {"Dockerfile", "agentd", "src/b.log", "build/keep", ".env.example"}
    assert all(word in err for word in (b".env", b"fifo", b"link", b"x86_64"))
    request = aws.sent("CreateMicrovmImage")[0].params
    assert (request["tags"], request["cpuConfigurations"]) == ({"team": "a b"}, [{"architecture": "X86_64"}])
    assert request["resources"] == [{"minimumMemoryInMiB": 512}]


@pytest.mark.parametrize(
    ("manifest", "lock", "install"),
    [
        ("pyproject.toml", "uv.lock", "uv sync --locked"),
        ("package.json", "package-lock.json", "npm ci"),
        ("Cargo.toml", "Cargo.lock", "cargo fetch --locked"),
    ],
)
def test_a_project_build_sends_only_the_manifest_and_lockfile(aws, manifest, lock, install):
    aws.cli("build", "--project", plant("project", dict.fromkeys([manifest, lock, "source"], "x")))
    assert set(aws.artifact().namelist()) == {"Dockerfile", "agentd", manifest, lock}
    assert install in aws.artifact().read("Dockerfile").decode()


@pytest.mark.parametrize("has_python", [True, False])
def test_a_wrapped_dockerfile_pins_the_daemon_to_a_python_or_says_there_is_none(aws, has_python):
    task = 'FROM debian\nUSER app\nENTRYPOINT ["task"]\n'
    root = plant(aws.scratch / "root", {"Dockerfile": task, "agentd": "#!/usr/bin/env python3\nprint('up')\n"})
    wrapped = aws.cli("dockerfile", "--wrap", root / "Dockerfile").stdout.decode()
    assert wrapped.startswith(task + "USER root\n")
    assert wrapped.endswith('ENTRYPOINT []\nCMD ["/agentd"]\n')
    assert microvm.wrap_dockerfile(wrapped) == wrapped
    (line,) = [line[4:] for line in wrapped.splitlines() if line.startswith("RUN") and "python" in line]
    script = re.sub(r"/agentd|/usr/(local/)?bin/", lambda found: f"{root}{found[0]}", line)
    plant(root, {"usr/bin/python3": "#!/bin/sh\nexit 1\n"}).joinpath("usr/bin/python3").chmod(0o755)
    (root / "bin").mkdir()
    if has_python:
        (root / "bin/python3.9").symlink_to(os.path.realpath(sys.executable))
    done = subprocess.run(["/bin/sh", "-c", script], env={"PATH": str(root / "bin")}, capture_output=True, timeout=60)
    if has_python:
        assert done.returncode == 0, done.stderr
        assert (root / "agentd").read_text() == f"#!{root}/bin/python3.9 -I\nprint('up')\n"
    else:
        assert done.returncode == 1
        assert b"Python 3.9" in done.stderr


def test_a_failed_build_shows_its_last_lines_and_is_never_reused(aws):
    plant(".", {"Dockerfile": DAEMON_LINES + "RUN false\n"})
    for attempt in (1, 2):
        failure = aws.cli.envelope("build", "--reuse", "--dockerfile", "Dockerfile", status=9)
        assert "did not complete successfully" in failure["error"]
        assert len(aws.sent("CreateMicrovmImage")) == attempt
    assert b"RUN false" in aws.cli(*shlex.split(failure["suggestions"][0].split("`")[1])[1:]).stdout
    aws.cli("gc", "--yes")
    assert aws.billing() == []
    assert aws.cli.envelope("run", "--dockerfile", "Dockerfile", status=9)["data"]["leaked"] == aws.billing() == []


def test_gc_spares_an_image_that_was_built_after_a_failure_under_the_same_name(aws):
    aws.inject("deny", "CreateMicrovmImage")
    aws.cli("build", "--reuse", status=4)
    image = aws.cli.data("build", "--reuse")["imageIdentifier"]
    aws.cli("gc", "--yes")
    assert aws.built() == [image]
    assert aws.ledger() == []


def test_an_interrupted_build_is_in_the_ledger_until_a_repeat_makes_it_a_product(aws):
    aws.build_seconds = 600
    child = aws.cli.start("--json", "build", "--reuse")
    aws.await_answered("CreateMicrovmImage")
    child.send_signal(signal.SIGINT)
    assert set(aws.built()) < set(json.loads(finish(child, 11).stdout)["data"]["leaked"])
    aws.build_seconds = 0
    image = aws.cli.data("build", "--reuse")["imageIdentifier"]
    aws.cli("gc", "--yes")
    assert aws.built() == [image]


def test_a_wedged_build_is_named_and_stays_in_the_ledger(aws):
    aws.wedge_builds, sandbox = True, microvm.Sandbox()
    sandbox.platform.wedge_after_sec = 0.01
    with pytest.raises(microvm.BuildWedgedError, match="not started"):
        sandbox.build_image(name="stuck")
    assert set(aws.built()) < set(aws.ledger())


def test_a_slow_build_is_not_called_wedged_and_a_taken_name_is_left_alone(aws):
    aws.build_seconds, sandbox = 0.2, microvm.Sandbox()
    sandbox.platform.wedge_after_sec = 0.01
    image = sandbox.build_image(name="slow")
    assert "already exists" in aws.cli.envelope("run", "--name", "slow", status=12)["error"]
    assert aws.built() == [image.identifier]


def test_logs_reads_every_page_honours_since_and_follows(aws):
    group = "/aws/lambda-microvms/img"
    assert "no log group" in aws.cli.envelope("logs", "img", status=12)["error"]
    for aws.skew, line in [(-7200, "old"), *((0, f"line {n}") for n in range(4)), (0, "\x1b[2J")]:
        aws.log(group, line)
    assert len(aws.cli.data("logs", aws.image)["lines"]) == 6
    follower = aws.cli.start("logs", "img", "--since", "1h", "--follow")
    assert [follower.stdout.readline() for _ in range(5)] == [*(b"line %d\n" % n for n in range(4)), b"\\x1b[2J\n"]
    aws.log(group, "new")
    assert follower.stdout.readline() == b"new\n"
    follower.send_signal(signal.SIGINT)
    assert finish(follower).stdout == b""


# ── Kept images ──────────────────────────────────────────────────────────────────────────────────


def another_version(cli):
    """The CLI of a release that differs in its daemon and in its Dockerfile."""
    folder = cli.folder / "other-version"
    source = (HERE / "microvm.py").read_text().replace("ENV AGENTD_LOG=info", "ENV AGENTD_LOG=warn")
    plant(folder, {"microvm.py": source, "agentd.py": (HERE / "agentd.py").read_text() + "# another\n"})
    return cli.having(PYTHONPATH=str(folder))


def share_default_image(**options):
    """An `EnsuredImage`, got as `run` gets it, with no VM."""
    with microvm.Sandbox() as sandbox:
        return sandbox.share_image(sandbox.platform.recipe(microvm.ImageOptions(**options)))


@pytest.fixture
def upgrade(monkeypatch):
    """Call it, and the SDK in this process has another daemon."""
    bundled = microvm.provision_agentd
    return lambda: monkeypatch.setattr(microvm, "provision_agentd", lambda: bundled() + b"# later\n")


def control_calls(aws, *words):
    aws.calls.clear()
    data = aws.cli.data(*words)
    polls = ("GetMicrovm", "CreateMicrovmAuthToken")
    return data, [call.operation for call in aws.calls if call.service != "endpoint" and call.operation not in polls]


def test_the_default_image_is_built_once_priced_once_and_removed_as_it_says(aws):
    first = aws.cli("run", "--json")
    (removal,) = re.findall(r"at about \$0.16 a month; `microvm (.*?)`", first.stderr.decode())
    again, calls = control_calls(aws, "run")
    assert calls == ["GetMicrovmImage", "RunMicrovm", "TerminateMicrovm"]
    has(again, imageReused=True, buildSeconds=0, imageIdentifier=json.loads(first.stdout)["data"]["imageIdentifier"])
    assert {item["phase"] for item in again["cost"]["items"]} == {"launch", "running"}
    assert b"a month" not in aws.cli("quickstart").stderr
    assert aws.cli.data("gc", "--yes")["deleted"] == aws.ledger() == []
    aws.cli(*shlex.split(removal))
    assert (aws.billing(), aws.log_groups) == ([], {})


def test_ls_and_gc_say_that_a_kept_image_is_still_there(aws):
    name = share_default_image().image.name
    assert name in aws.cli("gc").stderr.decode()
    (removal,) = re.findall("storage is billed; `microvm (.*?)`", aws.cli("ls").stdout.decode())
    aws.cli(*removal.replace("IMAGE", name).split())
    assert (aws.billing(), b"billed" in aws.cli("ls").stdout) == ([], False)


def test_the_launch_that_build_suggests_works_in_another_region(aws):
    done = aws.cli("build", "--name", "far", "--region", "eu-west-1")
    (launch,) = re.findall("`microvm (.*?)`", done.stderr.decode())
    assert ":eu-west-1:" in aws.cli.data(*shlex.split(launch))["imageIdentifier"]


def test_no_cache_leaves_the_kept_image_alone_and_gc_all_removes_every_one(aws):
    kept = [share_default_image(size=microvm.SizeClass(mib)).image.identifier for mib in (512, 2048)]
    assert aws.cli.data("quickstart", "--no-cache")["imageIdentifier"] not in kept
    assert aws.built() == kept
    aws.cli("gc", "--all", "--yes")
    assert aws.billing() == []


def test_first_runs_at_once_from_two_machines_share_one_build(aws):
    aws.build_seconds = 1
    machines = [aws.cli, aws.cli.having(MICROVM_STATE_DIR=str(aws.scratch / "elsewhere"))]
    runs = [json.loads(finish(run).stdout)["data"] for run in [cli.start("run", "--json") for cli in machines * 2]]
    assert sorted(run["imageReused"] for run in runs) == [False, True, True, True]
    assert [len(cli.data("gc", "--all")["resources"]) for cli in machines] in ([3, 0], [0, 3])
    assert [run["imageIdentifier"] for run in runs] == aws.built() * 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_next_run_takes_over_a_build_that_was_cut_short(aws, upgrade, number):
    aws.build_seconds = 600
    child = aws.cli.start("run")
    aws.await_answered("CreateMicrovmImage")
    child.send_signal(number)
    assert (b"a month" in finish(child, None).stderr) == (number == signal.SIGINT)
    aws.build_seconds = 0
    taken = share_default_image()
    assert taken.reused
    assert microvm.collect_garbage() == []
    upgrade()
    assert share_default_image().retired == [taken.image.identifier]


def test_a_default_image_that_failed_or_was_deleted_is_built_again(aws, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fake_aws, "unpack", lambda *_: (["no route"], "The container build failed."))
        assert "no route" in aws.cli.refusal("ERR_PLATFORM", "run")["error"]
    assert [row["kind"] for row in microvm.collect_garbage()] == ["image", "artifact", "log-group"]
    built = share_default_image()
    assert (built.reused, microvm.collect_garbage()) == (False, [])
    del aws.images[built.image.identifier]
    assert aws.cli.data("run")["imageReused"] is False


def test_a_default_image_that_aws_never_starts_building_gives_way_to_another_name(aws, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(microvm.AwsPlatform, "wedge_after_sec", 0.01)
        aws.wedge_builds = True
        assert "again" in raised(microvm.BuildWedgedError, share_default_image).hint
    (wedged,) = aws.built()
    with aws.lock:
        aws.images[wedged]["createdAt"] -= 3600
        aws.images[wedged]["submitted"] = float("inf")
        aws.wedge_builds = False
    listed = fake_aws.builds_of
    monkeypatch.setattr(fake_aws, "builds_of", lambda image, at: listed(image | {"buildState": "PENDING"}, at))
    first, second = share_default_image(), share_default_image()
    assert (first.image.identifier, first.reused, second.reused) == (f"{wedged}-2", False, True)


def test_a_deactivated_default_image_stays_so_and_the_hint_undoes_that(aws):
    name = share_default_image().image.name
    aws.cli("image-set-status", name, "1.0", "INACTIVE")
    (hint,) = aws.cli.refusal("ERR_PLATFORM", "run")["suggestions"]
    assert "--no-cache" in hint
    for command in re.findall("`microvm (.*?)`", hint):
        aws.cli(*command.replace("VERSION", "1.0").split())
    assert aws.cli.data("run")["imageReused"]


def test_a_new_version_retires_only_its_own_predecessor(aws, upgrade, monkeypatch):
    project = plant("project", {"package.json": "{}", "package-lock.json": "{}"})
    others = [{"size": microvm.SizeClass(512)}, {"arch": "x86_64"}, {"project_dir": project}, {"install_git": True}]
    others += [{"preserve_user": True}, {"binary": b"#!/bin/sh\n"}, {"port": 8000}]
    spared = [share_default_image(**options).image.identifier for options in others]
    with monkeypatch.context() as patch:
        patch.setenv("AWS_REGION", "eu-west-1")
        spared.append(share_default_image().image.identifier)
    old = share_default_image().image
    upgrade()
    new = share_default_image()
    assert new.retired == [old.identifier]
    assert aws.built() == [*spared, new.image.identifier]
    assert old.name in aws.sent("DeleteObject")[0].params["Key"]
    assert old.name not in str(microvm.collect_garbage(everything=True, place=fake_aws.REGION))
    assert share_default_image(binary=b"#!/bin/bash\n").retired == []


def test_a_predecessor_stays_until_its_last_vm_has_ended_even_a_suspended_one(aws):
    old = aws.cli.data("run", "--keep", "--vm-name", "box")["imageIdentifier"]
    aws.cli("suspend", "box")
    upgraded = another_version(aws.cli)
    new = upgraded.data("run")["imageIdentifier"]
    assert (aws.built(), aws.sent("DeleteMicrovmImage")) == ([old, new], [])
    aws.cli("terminate", "box", "--wait")
    assert b"another version" in upgraded("run").stderr
    assert aws.built() == [new]


def test_an_image_that_build_has_named_is_never_retired(aws, upgrade):
    shared = share_default_image().image.identifier
    assert aws.cli.data("build", "--reuse")["imageIdentifier"] == shared
    upgrade()
    assert share_default_image().retired == []


def test_nothing_deletes_an_image_that_a_run_is_about_to_launch(aws, upgrade):
    aws.cli("run", "--keep", "--vm-name", "box")
    with microvm.Sandbox() as waiting:
        image = waiting.share_image(waiting.platform.recipe(microvm.ImageOptions())).image.identifier
        assert image in aws.cli.data("terminate", "box", "--delete-image")["leaked"]
        assert image in aws.cli.data("gc", "--all", "--yes", status=9)["leaked"]
        assert share_default_image().reused
        upgrade()
        assert share_default_image().retired == []
        assert waiting.run().run_sync(["true"]).ok
    assert share_default_image().retired == [image]


def test_a_sandbox_that_shares_two_images_keeps_both_from_deletion(aws):
    with microvm.Sandbox() as sandbox:
        recipes = [sandbox.platform.recipe(microvm.ImageOptions(port=port)) for port in (9001, 9002)]
        images = {sandbox.share_image(recipe).image.identifier for recipe in recipes}
        assert images <= set(aws.cli.data("gc", "--all", "--yes", status=9)["leaked"])


def test_two_accounts_images_of_one_name_are_recorded_apart(aws, upgrade):
    name = microvm.Recipe(microvm.ImageOptions()).name("microvm-cli")
    theirs = f"arn:aws:lambda:{fake_aws.REGION}:{'9' * 12}:microvm-image:{name}"
    ledger = microvm.Ledger(microvm.state_root(None), fake_aws.REGION)
    ledger.intend([theirs], imageIdentifier=theirs, imageName=name)
    ledger.shelve([theirs], True, microvm.Recipe(microvm.ImageOptions()).lineage())
    ours = share_default_image().image.identifier
    upgrade()
    assert share_default_image().retired == [ours]
    assert theirs in [row["identifier"] for row in microvm.collect_garbage(everything=True)]


@needs_engine
def test_a_container_run_retires_its_predecessor_and_keeps_nothing_with_no_cache(images, shell):
    plant(shell.folder, {"Dockerfile": f"FROM {TEST_IMAGE}\nENV MARK={microvm.fresh_id()}\n"})
    run = ["run", "--docker", "--dockerfile", "Dockerfile"]
    names = [shell.data(*run)["imageName"], another_version(shell).data(*run)["imageName"]]
    names.append(shell.data(*run, "--no-cache")["imageName"])
    listed = [image.name for image in images.list()]
    assert [name in listed for name in names] == [False, True, False]


@needs_engine
def test_an_image_that_was_given_the_daemon_gives_way_to_the_next_versions(images, shell):
    images.from_base(f"ENV MARK={microvm.fresh_id()}")
    run = ["run", "--docker", "--image", images.theirs]
    names = [shell.data(*run)["imageName"], shell.data(*run, "--preserve-user")["imageName"]]
    done = another_version(shell)(*run, "--json")
    assert f"deleted {names[0]}".encode() in done.stderr
    names.append(json.loads(done.stdout)["data"]["imageName"])
    listed = [image.name for image in images.list()]
    assert [name in listed for name in names] == [False, True, True]


def test_the_agents_image_gives_way_to_the_next_versions_but_not_to_another_agents(aws):
    aws.fail_launch = True  # the image has no agent to answer
    up = ["agent-up", "--vm-name", "box"]
    for flags in [], ["--claude-version", "1.0.0"]:
        aws.cli.refusal("ERR_LAUNCH_DIED", *up, *flags)
    old, chosen = aws.built()
    assert microvm.AgentVm().find_image() == old
    assert b"another version" in another_version(aws.cli)(*up, status=None).stderr
    assert (len(aws.built()), aws.built()[0]) == (2, chosen)


# ── Dockerfiles ──────────────────────────────────────────────────────────────────────────────────


def recipe_of(text, **options):
    return microvm.Sandbox().preflight(dockerfile=text, **options)


def context_modes(files, modes=None, **options):
    """The mode of each name that a context with these files adds to the zip, and the warnings."""
    folder = plant("task", files)
    for name, mode in (modes or {}).items():
        os.chmod(folder / name, mode)
    sandbox = microvm.Sandbox()
    archive = zipfile.ZipFile(io.BytesIO(sandbox.build_artifact(context_dir=folder, **options)))
    found = {info.filename: info.external_attr >> 16 & 0o777 for info in archive.filelist[2:]}
    return found, "\n".join(sandbox.preflight(context_dir=folder, **options).warnings)


def context_files(files, **options):
    found, warned = context_modes(files, **options)
    return {name for name in found if not name.endswith("/")}, warned


@pytest.mark.parametrize("saved", [str, as_saved_on_windows])
def test_heredocs_and_continued_lines_end_where_docker_ends_them(shell, saved):
    bodies = [
        "COPY <<app.conf /etc/\nFROM decoy\napp.conf",
        "run <<END-OF-SCRIPT\nEND\nFROM decoy\nEND-OF-SCRIPT",
        "RUN cat << EOF > /a\nFROM decoy\nEOF",
        "RUN <<-EOF\nFROM decoy\n\t\tEOF",
        "RUN <<EOF\n  EOF\n\tEOF\nEOF \nFROM decoy\nEOF",
        "RUN <<'A B' cat 3<<\"C\" <<\\D\nC\nA B\nFROM decoy\nC\nFROM decoy\nD",
        "RUN <<EOF \\\n  bash\nFROM decoy \\\nEOF",
        "ONBUILD RUN <<EOF\nFROM decoy\nEOF",
        "RUN echo $((1 << 4)) $(( (1) <<4 )) && ((x = 1 << 2))",
        "RUN cat <<<word <<< 'two words'",
        'RUN echo "a <<B" \'c <<D\' "\\" <<E" \\<<F',
        'RUN ["sh", "-c", "cat <<EOF"]',
        "RUN true # don't <<EOF",
        "LABEL a <<EOF",
        "RUN a \\ \t\n\n  # comment\n  FROM decoy",
        "# comment \\",
        "RUN echo \\\\",
    ]
    for body in bodies:
        for ending, base in (("", "first"), ("\nFROM last\n", "last")):
            text = saved(f"FROM first\n{body}{ending}")
            assert microvm.BaseImage.from_dockerfile(text).docker_ref == base, text


@pytest.mark.parametrize(
    ("text", "base"),
    [
        ("# syntax=docker/dockerfile:1\n#  ESCAPE = `\nFROM a\nRUN b `\nFROM c", "a"),
        ("# escape=`\nFROM a\nWORKDIR c:\\\nFROM c", "c"),
        ("# note=x\n# escape=`\nFROM a\nRUN b `\nFROM c", "c"),
        ("\n# escape=`\nFROM a\nRUN b \\\nFROM c", "a"),
        ('ARG V="3.12" N=python\nARG I=$N:${V}\nFROM ${I}-slim', "python:3.12-slim"),
        ("ARG R\nARG D=debian\nFROM ${R:+$R/}${I:-${D}}", "debian"),
        ("ARG I=a\nFROM b\nARG I=c\nFROM $I", "a"),
        ("from a as One\nFROM b AS two\nFrom one", "a"),
        ("FROM a AS on-arm64\nFROM b AS on-amd64\nFROM on-$TARGETARCH", "a"),
    ],
)
def test_directives_arguments_and_stage_names_decide_the_base(text, base):
    assert microvm.BaseImage.from_dockerfile(text).docker_ref == base


@pytest.mark.parametrize("ending", ["\\", "\\ \n\n", "\\\n# comment\n", "\\\n  \\\n"])
def test_a_continuation_on_the_last_line_does_not_run_into_the_daemon(shell, ending):
    lines = recipe_of(f"FROM debian\nRUN echo hello {ending}").dockerfile.splitlines()
    assert [line for line in lines if line and line[0] != "#"][1:3] == ["RUN echo hello", "USER root"]


@pytest.mark.parametrize(
    ("text", "dropped"),
    [
        ('FROM a\nentrypoint ["/db"]\nuser app', ['ENTRYPOINT ["/db"]', "USER app"]),
        ("FROM a AS one\nUSER app\nFROM one", ["USER app"]),
        ("FROM a AS one\nONBUILD USER app\nFROM one", ["USER app"]),
        ("FROM a\nONBUILD USER app", []),
        ("FROM a\nUSER app\nENTRYPOINT x\nFROM a", []),
        ("FROM a\nUSER app\nENTRYPOINT x\nUSER 0:0\nENTRYPOINT [ ]", []),
    ],
)
def test_only_an_entrypoint_or_user_that_would_have_applied_is_announced(shell, caplog, text, dropped):
    said = recipe_of(text).warnings
    assert [re.search("'s (.*) is dropped", warning)[1] for warning in said] == dropped
    caplog.clear()
    microvm.wrap_dockerfile(text)
    assert caplog.messages == said


def test_any_dockerfile_builds_and_every_way_in_says_what_it_drops(aws, caplog):
    text = "FROM debian\nUSER app\n"
    plant(".", {"Dockerfile": text})
    for line in ("build --dockerfile Dockerfile", "dockerfile --wrap Dockerfile"):
        assert aws.cli(*line.split()).stderr.count(b"USER app is dropped") == 1
    (warning,) = microvm.Sandbox().ensure_image(dockerfile=text).warnings
    assert "USER app" in warning
    microvm.Sandbox().build_image(dockerfile_path="Dockerfile")
    assert caplog.messages == [warning, warning]
    assert aws.artifact().read("Dockerfile").decode() == microvm.wrap_dockerfile(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("FROM go AS b\nFROM scratch\nCOPY --from=b /app /", "scratch"),
        ("FROM scratch AS a\nCOPY --from=go / /srv\nFROM a", "scratch"),
        ('ARG B=scratch\nFROM $B\nWORKDIR /app\nCOPY --from=go /out/ .\nRUN ["/app/x"]', "scratch"),
        ("FROM debian AS b\nFROM scratch\nCOPY --from=b / /", None),
        ("FROM scratch\nADD https://example.com/debian.tar.xz /", None),
        ("FROM scratch\nCOPY --from=debian /usr /usr\nRUN true", None),
        ("FROM --platform=linux/amd64 a AS b\nFROM b", "amd64"),
        ('ARG P=linux/x86_64\nFROM --platform="${P}" a', "x86_64"),
        ("FROM --platform=linux/arm/v7 a", "arm/v7"),
        ("FROM --platform=windows/arm64 a", "windows"),
        ("FROM --platform=linux/amd64 a AS b\nFROM --platform=linux/arm64/v8 c", None),
        ("FROM --platform=$BUILDPLATFORM a", None),
        ("ARG TARGETPLATFORM\nFROM --platform=${TARGETPLATFORM:-linux/amd64} a", None),
    ],
)
def test_only_a_last_stage_that_cannot_run_the_daemon_is_refused(shell, text, cause):
    if cause:
        with pytest.raises(microvm.InvalidArgError, match=cause):
            recipe_of(text)
    else:
        assert recipe_of(text).dockerfile.endswith('CMD ["/agentd"]\n')


@pytest.mark.parametrize(
    ("name", "ignore_file"),
    [("dockerfile", "dockerfile.dockerignore"), ("Containerfile", ".containerignore"), ("Dockerfile", ".dockerignore")],
)
def test_a_context_finds_its_dockerfile_and_that_ones_ignore_file(shell, name, ignore_file):
    files = {name: "FROM debian\n", ".dockerignore": "public", ignore_file: "private", "public": "", "private": ""}
    assert context_files(files)[0] & {"public", "private"} == {"public"}


def test_the_ignore_file_beside_a_named_dockerfile_wins(aws):
    plant("docker", {"dev": "FROM debian\n", "dev.dockerignore": "private"})
    plant("task", {".dockerignore": "public", "Dockerfile.dockerignore": "public", "public": "", "private": ""})
    aws.cli("build", "--context", "task", "--dockerfile", "docker/dev")
    assert aws.artifact().namelist() == ["Dockerfile", "agentd", "public"]


@pytest.mark.parametrize(
    ("rules", "ignored", "kept"),
    [
        ("*.log", "a.log .log", "d/a.log a.LOG"),
        ("**.log", "a.log d/e/a.log", "a.logs"),
        ("a/**/z", "a/z a/b/c/z/in", "a/bz b/a/z"),
        ("a**z", "az ab/z", "abz"),
        ("  ./a/../b/  \n/c/**\n.\n/", "b/in c/d/e", "a/b"),
        ("[^a]x\n[!b]y\n[c-e]?", "bx by !y dz", "ax ay"),
        ("\\*\n{a,b}\n #c\n#d", "* {a,b} #c", "a #d"),
        ("*\n! d/keep\n!e\ne/x", "a d/b e/x", "d/keep e/y"),
    ],
)
def test_dockerignore_patterns_mean_what_they_do_to_docker(shell, rules, ignored, kept):
    files = dict.fromkeys(f"{ignored} {kept}".split(), "")
    assert context_files({"Dockerfile": "FROM a", ".dockerignore": rules, **files})[0] == set(kept.split())


def test_a_bad_dockerignore_line_is_named(shell):
    with pytest.raises(microvm.InvalidArgError, match=r"\.dockerignore, line 2"):
        context_files({"Dockerfile": "FROM a", ".dockerignore": "a\nb["})


def test_private_modes_are_exact_in_the_zip_and_change_the_hash(shell):
    modes = {"a": 0o600, "b": 0o400, "c": 0o750, "own/": 0o700, "ignored/": 0o700, "usual": 0o664}
    files = dict.fromkeys(["a", "b", "c", "own/x", "ignored/keep", "usual"], "")
    found, _ = context_modes({"Dockerfile": "FROM a", ".dockerignore": "ignored\n!ignored/keep", **files}, modes)
    assert {name: found[name] for name in modes} == modes | {"usual": 0o644}
    digests = []
    for mode in (0o644, 0o664, 0o600):
        os.chmod("task/usual", mode)
        digests.append(microvm.Sandbox().preflight(context_dir="task").digest())
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("rules", "copy", "sent"),
    [
        ("", ".", ""),
        ("*\n!app", "app", ""),
        ("*\n!app/**", "app/*", ""),
        ("!app/.env\n!**/.aws", ".", ".env .aws/credentials"),
        ("", "./app/.npmrc app/.env", ".npmrc"),
    ],
)
def test_a_secret_in_a_context_goes_only_by_name_and_is_announced_either_way(shell, rules, copy, sent):
    secrets = dict.fromkeys([".env", ".npmrc", ".aws/credentials"], "x")
    secrets["deploy"] = "-----BEGIN PRIVATE KEY-----\n"
    secrets[".git/config"] = "url = https://me:token@example.com/a\n"
    files = {f"app/{name}": text for name, text in {**secrets, "main.py": ""}.items()}
    found, warned = context_files({"Dockerfile": f"FROM a\nCOPY {copy} /srv/", ".dockerignore": rules, **files})
    assert found == {f"app/{name}" for name in ["main.py", *sent.split()]}
    assert all(f"app/{name}" in warned for name in secrets)


# ── Image versions and sweeps ───────────────────────────────────────────────────────────────────


@pytest.fixture
def plane(aws):
    return microvm.ControlPlane(fake_aws.REGION)


def with_three_versions(aws, arn):
    aws.images[arn]["laterVersions"] = {"2.0": {"status": "ACTIVE"}, "3.0": {"status": "INACTIVE"}}


def launched_from(image, **options):
    sandbox = microvm.Sandbox()
    sandbox.run(image_identifier=image, **options)
    return sandbox


def test_versions_and_builds_are_read_from_every_page_by_name_or_arn(aws, plane):
    image = microvm.Sandbox().build_image(name="tools", size=microvm.SizeClass(1024), tags={"team": "a"})
    with_three_versions(aws, image.identifier)
    versions = plane.list_image_versions("tools")
    assert versions == plane.list_image_versions(image.identifier)
    assert {version.image_version: version.is_active for version in versions} == {
        "1.0": True,
        "2.0": True,
        "3.0": False,
    }
    first = versions[0]
    assert (first.minimum_memory_mib, first.tags, first.state) == (1024, {"team": "a"}, "SUCCESSFUL")
    assert first.code_artifact_uri == f"s3://{fake_aws.BUCKET}/tools.zip"

    builds = plane.list_image_builds("tools", "2.0")
    assert [build.chipset_generation for build in builds] == list(fake_aws.CHIP_GENERATIONS)
    assert builds[2].memory_snapshot_size_in_bytes is None
    build = plane.get_image_build("tools", "2.0", builds[2].build_id)
    sizes = [build.memory_snapshot_size_in_bytes, build.code_install_size_in_bytes, build.disk_snapshot_size_in_bytes]
    assert sizes == list(fake_aws.SNAPSHOT_SIZES.values())


def test_a_version_shows_no_variables_value_in_its_repr(aws, plane):
    (version,) = plane.list_image_versions(aws.add_image("keyed", {"KEY": "hunter2"}))
    assert version.environment_variables == {"KEY": "hunter2"}
    assert "hunter2" not in repr(version)


def test_the_image_commands_reply_in_awss_spelling_and_setups_policy_allows_them(aws):
    with_three_versions(aws, aws.image)
    listed = aws.cli.data("image-versions", "img")
    assert listed["imageArn"] == aws.image
    assert listed["versions"][0]["codeArtifact"] == aws.images[aws.image]["codeArtifact"]
    changed = aws.cli.data("image-set-status", "img", "2.0", "INACTIVE")
    assert (changed["imageVersion"], changed["status"], changed["version"]["status"]) == ("2.0", "INACTIVE", "INACTIVE")
    rows = aws.cli("image-versions", aws.image, "--dense").stdout.decode().splitlines()
    assert rows == ["1.0\tSUCCESSFUL\tACTIVE", "2.0\tSUCCESSFUL\tINACTIVE", "3.0\tSUCCESSFUL\tINACTIVE"]
    build_id = aws.cli.data("image-builds", "img", "2.0")["builds"][2]["buildId"]
    shown = aws.cli("image-builds", "img", "2.0", "--build-id", build_id).stdout.decode()
    assert build_id in shown
    assert "memorySnapshotSizeInBytes: 600" in shown

    used = {f"lambda:{call.operation}" for call in aws.calls}
    statements = aws.cli.data("setup", "--dry-run")["callerPolicy"]["Statement"]
    assert used <= {action for statement in statements for action in statement["Action"]}
    assert "only AWS" in aws.cli.refusal("ERR_PRECONDITION", "image-versions", "img", "--docker")["error"]


def test_an_inactive_version_cannot_be_launched_and_a_change_that_did_not_take_is_an_error(aws, plane):
    assert not plane.set_image_version_status("img", "1.0", "INACTIVE").is_active
    with pytest.raises(microvm.PlatformError, match="no active version"):
        launched_from("img")
    aws.ignore_status_changes = True
    with pytest.raises(microvm.PlatformError, match="is INACTIVE, not ACTIVE"):
        plane.set_image_version_status("img", "1.0", "ACTIVE")


def test_the_versions_of_a_managed_base_are_listed_only_on_aws(aws):
    arn = fake_aws.base_image(fake_aws.REGION)
    versions = microvm.Sandbox().managed_base_versions(arn)
    assert [version.image_version for version in versions] == ["0", "1", "2"]
    assert versions[0].status == "RECALLED"
    with pytest.raises(microvm.PreconditionError, match="full ARN") as refusal:
        microvm.Sandbox().managed_base_versions("al2023-1")
    assert arn in refusal.value.hint
    with pytest.raises(microvm.PreconditionError, match="only AWS"):
        microvm.Sandbox.local().managed_base_versions(arn)


def test_bad_arguments_to_the_control_plane_are_refused_before_any_call(aws, plane):
    calls = [
        lambda: plane.get(""),
        lambda: plane.terminate(".."),
        lambda: plane.list(image_identifier=""),
        lambda: plane.list_image_versions(""),
        lambda: plane.list_image_builds("img", ""),
        lambda: plane.get_image_build("img", "1.0", ""),
        lambda: plane.set_image_version_status("img", "1.0", "inactive"),
        lambda: plane.set_image_version_status("img", "1.0\n", "ACTIVE"),
        lambda: plane.delete_image("img", backoff=-1),
        lambda: plane.sweep("", dry_run=False),
        lambda: plane.sweep(None, dry_run=False),
        lambda: plane.sweep("i*", dry_run=False),
        lambda: plane.sweep("i", keep="img", dry_run=False),
        lambda: plane.sweep("i", keep=["im*"], dry_run=False),
        lambda: plane.sweep("i", keep=[f"{aws.image}:1.0"], dry_run=False),
        lambda: plane.sweep("i", dry_run=0),
        lambda: microvm.Sandbox(retry=(0, 1.0)),
        lambda: microvm.Sandbox(retry=(1, 0.0)),
        lambda: microvm.Sandbox(retry=3),
        lambda: microvm.Sandbox().terminate(wait_for_terminated=-1),
        lambda: microvm.Sandbox().ensure_image(name_prefix="///"),
        lambda: microvm.Sandbox().ensure_image(s3_key_prefix="a b"),
        lambda: microvm.Sandbox().ensure_image(dockerfile="FROM debian\n", context_dir="missing"),
        lambda: microvm.RunHookTimeout(999),
    ]
    for call in calls:
        with pytest.raises(microvm.InvalidArgError) as refusal:
            call()
        assert refusal.value.attempt_count == 0
    assert plane.delete_image("") is False
    assert aws.calls == []


def test_a_preflight_reports_a_malformed_region_and_calls_nothing(aws):
    report = microvm.preflight("EU-CENTRAL-1")
    assert not report.ok
    assert "EU-CENTRAL-1" in report.check("region").detail
    assert [check.ran for check in report.checks] == [True, False, False]
    assert aws.calls == []


def test_a_sweep_deletes_only_what_starts_with_the_prefix_and_is_not_kept(aws, plane):
    names = ["ci-a", "ci-b", "ci-keep", "ci-keep2", "ci-pinned", "CI-a", "ci", "my-ci-a"]
    arns = {name: aws.add_image(name) for name in names}
    elsewhere = aws.add_image("ci-a", region="us-west-2")
    with_three_versions(aws, arns["ci-b"])
    vms = {name: launched_from(name) for name in ("ci-a", "ci-keep", "my-ci-a")}
    vms["ci-a"].suspend()
    keep = ["ci-keep", arns["ci-pinned"]]

    plan = plane.sweep("ci-", keep=keep)
    assert plan.dry_run
    assert plan.images_matched == [arns[name] for name in names[:5]]
    assert plan.images_kept == [arns["ci-keep"], arns["ci-pinned"]]
    assert plan.microvms_matched == [vms["ci-a"].microvm_id]
    assert aws.sent("Delete") == aws.sent("Terminate") == plan.images_deleted == plan.microvms_terminated == []

    report = plane.sweep("ci-", keep=iter(keep), dry_run=False)
    assert report.images_deleted == [arns["ci-a"], arns["ci-b"], arns["ci-keep2"]]
    assert report.microvms_terminated == plan.microvms_matched
    assert (report.dry_run, report.images_in_use, report.failures) == (False, [], [])
    assert set(aws.built()) == {elsewhere, *arns.values()} - set(report.images_deleted)
    assert set(aws.alive()) == {vms["ci-keep"].microvm_id, vms["my-ci-a"].microvm_id}


def test_a_sweep_reports_each_failure_and_deletes_no_image_whose_vm_lives(aws, plane):
    used, refused, free = (aws.add_image(name) for name in ("ci-a", "ci-b", "ci-c"))
    with_three_versions(aws, used)
    vm = launched_from(used)
    aws.inject("deny", "TerminateMicrovm")
    aws.inject("deny", "ListMicrovmImageVersions")
    report = plane.sweep("ci-", dry_run=False)
    assert [failure.resource for failure in report.failures] == [vm.microvm_id, refused]
    assert (report.microvms_terminated, report.images_in_use, report.images_deleted) == ([], [used, refused], [free])
    assert len(plane.list_image_versions(used)) == 3


def test_a_sweep_spares_a_vm_that_is_launched_meanwhile_and_its_image(aws):
    class Raced(microvm.ControlPlane):
        def terminate(self, microvm_id):
            self.latecomer = launched_from("img")
            super().terminate(microvm_id)

    first = launched_from("img")
    plane = Raced(fake_aws.REGION)
    report = plane.sweep("img", dry_run=False)
    assert (report.microvms_terminated, report.images_in_use) == ([first.microvm_id], [aws.image])
    assert aws.alive() == [plane.latecomer.microvm_id]
    assert aws.sent("Delete") == []


def test_a_sweep_frees_a_vms_name_and_leaves_the_zip_and_the_log_to_gc(aws, plane):
    aws.cli("build", "--name", "ci-a")
    aws.cli("run", "--image", "ci-a", "--keep", "--vm-name", "dev")
    assert plane.sweep("ci-", dry_run=False).failures == []
    assert microvm.NameRegistry().list() == aws.ledger() == []
    assert [row["kind"] for row in aws.cli.data("gc", "--yes")["resources"]] == ["artifact", "log-group"]
    assert aws.billing() == []


def test_image_exists_from_a_build_or_a_launch_until_its_deletion(aws):
    with microvm.Sandbox() as sandbox:
        assert not sandbox.image_exists
        sandbox.run(image_identifier="img")
    assert sandbox.image_exists
    builder = microvm.Sandbox()
    builder.build_image()
    assert builder.image_exists
    builder.terminate(delete_image=True)
    assert not builder.image_exists


def test_builds_flags_reach_aws_and_force_builds_again(aws):
    build = ("build", "--reuse", "--s3-key-prefix", "team/", "--run-hook-timeout-sec", 45)
    build += ("--build-hook-timeout-sec", 900, "--base-image", "al2023-1")
    made = aws.cli.data(*build)
    request = aws.sent("CreateMicrovmImage")[0].params
    assert made["artifactUri"] == request["codeArtifact"]["uri"]
    assert made["artifactUri"] == f"s3://{fake_aws.BUCKET}/team/{made['imageName']}/artifact.zip"
    assert request["hooks"]["microvmHooks"]["resumeTimeoutInSeconds"] == 45
    assert request["hooks"]["microvmImageHooks"]["readyTimeoutInSeconds"] == 900
    assert aws.cli.data(*build)["reused"]
    assert aws.cli.data(*build, "--force") == made
    assert len(aws.sent("CreateMicrovmImage")) == 2
    assert "microvm-image:other" in aws.cli.refusal("ERR_PLATFORM", "build", "--base-image", "other")["error"]


def test_a_run_says_where_the_zip_of_its_image_went(aws):
    built = aws.cli.data("quickstart")
    assert built["artifactUri"] == aws.sent("CreateMicrovmImage")[0].params["codeArtifact"]["uri"]
    assert built["imageReused"] is False
    assert aws.cli.data(*RUN_IMG)["artifactUri"] is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build --force", "needs --reuse"),
        ("build --run-hook-timeout-sec 61", "1 to 60"),
        ("build --s3-key-prefix a --artifact-uri s3://bucket/key", "cannot be used with"),
        ("build --dockerfile Dockerfile --inherit-workdir", "no WORKDIR"),
        ("build --docker --build-hook-timeout-sec 5", "--build-hook-timeout-sec cannot be used here"),
        ("dockerfile --wrap Dockerfile --inherit-workdir", "no WORKDIR"),
        ("dockerfile --agent codex --claude-version 1", "needs --agent claude-code"),
        ("dockerfile --agent codex --from debian", "cannot be used with"),
    ],
)
def test_an_image_flag_that_cannot_be_honoured_is_refused(aws, line, cause):
    plant(aws.scratch, {"Dockerfile": "FROM debian\n"})
    assert cause in aws.cli.refusal("ERR_INVALID_ARG", *line.split())["error"]
    assert aws.calls == []


def test_the_dockerfile_for_agents_is_the_one_that_their_vm_builds(aws):
    printed = aws.cli.data("dockerfile", "--agent", "codex", "--agent", "claude-code", "--codex-version", "0.1.2")
    vm = microvm.AgentVm(fake_aws.REGION, ["claude-code", microvm.AgentSpec.codex(cli_version="0.1.2")])
    assert printed["stanza"] == vm.dockerfile()
    assert "@openai/codex@0.1.2" in printed["stanza"]


def test_a_daemons_report_says_where_it_came_from(tmp_path, monkeypatch):
    monkeypatch.delenv("MICROVM_AGENTD", raising=False)
    bundled = microvm.provision_agentd_report(f"v{microvm.__version__}")
    assert (bundled.source, bundled.supplied_by, bundled.version) == ("bundled", None, microvm.__version__)
    assert bundled.sha256 == hashlib.sha256(Path(bundled.path).read_bytes()).hexdigest()
    with pytest.raises(microvm.InvalidArgError, match="pass a file"):
        microvm.provision_agentd_report("9.9.9")

    plant(tmp_path, {"one": "first", "two": "second"})
    monkeypatch.setenv("MICROVM_AGENTD", str(tmp_path / "one"))
    by_env = microvm.provision_agentd_report("9.9.9")
    assert (by_env.data, by_env.source, by_env.supplied_by) == (b"first", "caller-supplied", "env")
    by_argument = microvm.provision_agentd_report(binary=tmp_path / "two")
    assert (by_argument.data, by_argument.supplied_by) == (b"second", "argument")


def test_an_images_size_is_that_of_the_version_which_a_launch_would_get(aws, plane):
    image = microvm.Sandbox().build_image(name="tools", size=microvm.SizeClass(1024)).identifier
    later = {"status": "INACTIVE", "createdAt": time.time() + 60, "resources": [{"minimumMemoryInMiB": 4096}]}
    aws.images[image]["laterVersions"] = {"2.0": later}
    assert plane.image_size(image, None).baseline_mib == 1024
    plane.set_image_version_status(image, "2.0", "ACTIVE")
    assert plane.image_size(image, None).baseline_mib == 4096


# ── Lifecycle ────────────────────────────────────────────────────────────────────────────────────


def test_a_kept_aws_vm_is_suspended_resumed_and_terminated_in_its_own_region(aws, monkeypatch):
    kept = aws.cli.data("run", "--keep", "--vm-name", "box", "--region", "eu-west-1")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    record = aws.scratch / "state/names/box.json"
    record.write_bytes(as_saved_on_windows(record.read_text()).encode())
    assert aws.cli.data("suspend", "box")["state"] == aws.vms[kept["microvmId"]].state == "SUSPENDED"
    assert aws.cli.envelope("wait", "box", "--timeout", 0.05, status=10)["code"] == "ERR_TIMEOUT"
    assert aws.cli.data("resume", "box")["state"] == aws.cli.data("wait", "box")["state"] == "RUNNING"
    with microvm.Sandbox.from_name(None, "box").session as session:
        assert session.run_sync(["echo", "hi"]).stdout == "hi\n"
    assert aws.cli.data("terminate", "box", "--wait", "--delete-image")["leaked"] == []
    assert aws.billing() == aws.ledger() == aws.cli.data("names")["names"] == []
    assert {call.region for call in aws.calls} == {"eu-west-1"}


def test_exec_by_name_is_one_request_and_no_control_plane_call(aws):
    token = aws.cli.data(*KEEP_AS, "box")["agentToken"]
    aws.calls.clear()
    assert aws.cli("exec", "--name", "box", "echo hi").stdout == b"hi\n"
    awaited = [call for call in aws.calls if "agentd-ack" not in call.params.get("headers", ())]
    assert [call.operation.partition("?")[0] for call in awaited] == ["POST /v1/run"]
    aws.grants.clear()
    for _ in range(2):
        assert aws.cli("exec", "--name", "box", "echo hi").stdout == b"hi\n"
    assert len(aws.sent("CreateMicrovmAuthToken")) == 1
    holders = [path for path in (aws.scratch / "state").rglob("*.json*") if token in path.read_text()]
    assert [path.stat().st_mode & 0o077 for path in holders] == [0]


def test_an_aws_vm_that_has_ended_is_named_as_the_cause_and_pruned(aws):
    gone, live = (aws.cli.data(*KEEP_AS, name)["microvmId"] for name in ("gone", "live"))
    aws.cli("sync", plant(aws.scratch / "project", {"a": "1"}), "--name", "gone")
    baselines = Path(microvm.sync_folder(str(aws.scratch / "state"), gone))
    assert baselines.exists()
    aws.vms[gone].terminate("MicroVM exceeded maximum lifetime.")
    assert "has ended" in aws.cli.envelope("exec", "--name", "gone", "true", status=12)["error"]
    assert aws.cli.envelope("resume", "gone", status=8)["code"] == "ERR_WINDOW_CLOSED"
    listed = aws.cli.data("ls", "--remote", "--prune")
    assert {row["microvmId"]: row["status"] for row in listed["remote"]["entries"]} == {gone: "gone", live: "live"}
    assert aws.ledger() == [live]
    assert [row["name"] for row in aws.cli.data("names")["names"]] == ["live"]
    assert not baselines.exists()


def test_of_two_threads_that_launch_from_one_sandbox_one_is_refused_and_ends_nothing(aws, monkeypatch):
    with microvm.Sandbox() as sandbox:
        both_have_an_image = threading.Barrier(2)

        def image_to_launch(identifier, options):
            both_have_an_image.wait(PATIENCE)
            return identifier

        def launch():
            with contextlib.suppress(microvm.AlreadyLaunchedError):
                return sandbox.run(image_identifier=aws.image)

        monkeypatch.setattr(sandbox.platform, "image_to_launch", image_to_launch)
        launches = [microvm.Task(launch), microvm.Task(launch)]
        [session] = filter(None, [task.result() for task in launches])
        assert session.run_sync(["true"]).ok
        assert len(aws.vms) == 1


def test_a_suspend_or_resume_that_is_refused_leaves_the_state_as_it_was(aws, monkeypatch):
    def refuse(microvm_id):
        raise microvm.CredentialsError("not allowed")

    with microvm.Sandbox() as sandbox:
        sandbox.run(image_identifier=aws.image)
        raised(microvm.InvalidArgError, sandbox.suspend, timeout=-1)
        assert aws.sent("SuspendMicrovm") == []
        sandbox.suspend()
        raised(microvm.InvalidArgError, sandbox.resume, timeout=-1)
        assert aws.sent("ResumeMicrovm") == []
        monkeypatch.setattr(sandbox.platform, "suspend", refuse)
        raised(microvm.CredentialsError, sandbox.suspend)
        assert sandbox.lifecycle == "SUSPENDED"


def test_gc_goes_on_past_a_run_in_a_place_that_it_does_not_know(aws):
    foreign = {"region": "a later backend", "microvmId": "vm-1", "leaked": ["vm-1"]}
    plant(aws.scratch / "state", {"1-1.json": json.dumps(foreign)})
    ours = aws.cli.data(*KEEP_AS, "box")["microvmId"]
    assert {"vm-1", ours} <= {row["identifier"] for row in aws.cli.data("gc", "--all")["resources"]}
    collected = aws.cli.data("gc", "--all", "--yes", status=9)
    assert (collected["leaked"], aws.alive()) == (["vm-1"], [])
    assert "a later backend" in collected["resources"][0]["error"]


def test_an_aws_launch_that_dies_gives_the_reason_and_leaves_nothing(aws):
    aws.fail_launch = True
    failure = aws.cli.envelope("run", "--no-cache", status=7)
    assert "hook returned HTTP status 500" in failure["error"]
    assert failure["data"]["leaked"] == aws.billing() == []


@pytest.mark.parametrize("fault", ["lose_reply", "html_5xx", "cut_request", "cut_reply", "throttle"])
def test_each_aws_call_of_a_run_survives_a_fault_and_makes_one_of_everything(aws, fault):
    operations = "PutObject CreateMicrovmImage RunMicrovm CreateMicrovmAuthToken /v1/run TerminateMicrovm"
    operations = [*operations.split(), "DeleteMicrovmImage", "DeleteObject"]
    for operation in operations:
        aws.inject(fault, operation)
    data = aws.cli.data("run", "--no-cache", "--exec", "echo x >>f; cat f")
    assert (data["stdout"], len(aws.vms), len(aws.faults)) == ("x\n", 1, len(operations))
    assert data["leaked"] == aws.billing() == []


@pytest.mark.parametrize("fault", ["lose_reply", "html_5xx"])
@pytest.mark.parametrize(("times", "left"), [(2, 0), (4, 1)])
def test_a_launch_that_is_never_answered_is_terminated_or_in_the_ledger(aws, fault, times, left):
    aws.inject(fault, "RunMicrovm", times)
    with pytest.raises(microvm.RetryableError) as caught:
        microvm.Sandbox(retry=(2, 60)).run(image_identifier=aws.image)
    assert len(caught.value.data["leaked"]) == len(aws.alive()) == left
    assert all(row["deleted"] for row in microvm.collect_garbage(delete=True))
    assert (len(aws.vms), aws.alive()) == (1, [])


def test_launch_metrics_count_the_retries_and_time_the_phases(aws):
    aws.inject("throttle", "RunMicrovm", 2)
    began = time.time()
    with microvm.Sandbox() as sandbox:
        session = sandbox.run(image_identifier=aws.image, wait=False)
        has(session.launch_metrics, attempt_count=3, ready_at=None)
        session.wait_until_ready()
        metrics = session.launch_metrics
        assert began + metrics["backoff_seconds"] <= metrics["running_at"] <= metrics["ready_at"] <= time.time()
        assert metrics["backoff_seconds"] > 0
        session.health()
        assert session.launch_metrics == metrics
        assert microvm.Session.from_record(session.name_record("again")).launch_metrics is None


def test_a_throttle_sent_as_http_400_is_retried_and_a_lasting_one_is_reported(aws):
    aws.inject("throttle", "ListMicrovms", 2)
    assert microvm.AwsPlatform(fake_aws.REGION).list() == []
    assert [call.status for call in aws.calls] == [400, 429, 200]
    aws.inject("throttle", "ListMicrovms", 50)
    with pytest.raises(microvm.RetryableError) as caught:
        microvm.AwsPlatform(fake_aws.REGION, retry=(3, 0.01)).list()
    assert caught.value.throttled
    assert caught.value.attempt_count == len(aws.calls) - 3


def test_what_aws_refuses_to_delete_is_reported_and_kept_for_gc(aws):
    aws.inject("deny", "TerminateMicrovm", 2)
    done = aws.cli("--json", "run", "--no-cache", "--quiet")
    assert set(json.loads(done.stdout)["data"]["leaked"]) == {*aws.alive(), *aws.built(), *artifact_uris(aws)}
    assert b"gc --yes" in done.stderr
    assert set(aws.cli.data("gc", "--yes", status=9)["leaked"]) >= {*aws.alive(), *aws.built()}
    aws.cli("gc", "--yes")
    assert aws.billing() == aws.ledger() == []


def artifact_uris(aws):
    return [f"s3://{fake_aws.BUCKET}/{key}" for key in aws.buckets[fake_aws.BUCKET].objects]


def test_a_quiet_command_keeps_its_aws_vm_awake_and_then_lets_it_idle(aws):
    with microvm.Sandbox() as sandbox:
        session = sandbox.run(image_identifier=aws.image, max_idle_sec=60)
        aws.time_scale, session.idle_window = 40, 0.3
        assert session.run_sync("sleep 2; echo done", shell=True, timeout=20).stdout == "done\n"
        assert [hook.hook for hook in session.health().hooks if hook.hook == "suspend"] == []
        aws.time_scale = 200
        eventually(lambda: aws.vms[sandbox.microvm_id].idled, "the VM idles")


def test_an_aws_vm_that_a_command_woke_is_running_again(aws):
    with microvm.Sandbox() as sandbox:
        session = sandbox.run(image_identifier=aws.image, auto_resume=True)
        assert sandbox.suspend() == sandbox.lifecycle == "SUSPENDED"
        assert session.run_sync(["true"]).ok
        assert sandbox.lifecycle == "RUNNING"


def test_a_silent_aws_proxy_is_redialled_and_the_command_runs_once(aws, aws_session):
    aws_session.request_timeout = 2
    aws.inject("silence", "POST /v1/run")
    assert aws_session.run_sync("echo x >>f; sleep .2; echo done", shell=True).stdout == "done\n"
    assert (aws.workspace / "f").read_text() == "x\n"
    assert len(aws.sent("POST /v1/run")) > 1


def test_a_stream_delivers_its_last_word_after_an_aws_suspend(aws):
    with microvm.Sandbox() as sandbox:
        script = "echo up; read go; head -c 8192 /dev/zero; printf word; read never"
        handle = sandbox.run(image_identifier=aws.image).run(script, shell=True, stdin=True)
        events, seen = handle.stream(), b""
        assert next(events).data == b"up\n"
        assert sandbox.suspend() == "SUSPENDED"
        sandbox.resume()
        handle.write_stdin(b"\n")
        while not seen.endswith(b"word"):
            seen += next(events).data
        assert seen == bytes(8192) + b"word"
        events.close()


def test_downloads_that_the_aws_proxy_cuts_arrive_whole(aws, aws_session):
    files = {f"tree/{n}": os.fsdecode(random.Random(n).randbytes(200_000)) for n in range(4)}
    plant(aws.workspace, files)
    for route in ("GET /v1/fs/file", "/v1/fs/pack"):
        aws.inject("cut_reply", route, 2)
    assert aws_session.download_file(str(aws.workspace / "tree/0")) == os.fsencode(files["tree/0"])
    aws_session.download_dir(str(aws.workspace), "copy")
    assert tree(aws.scratch / "copy") == files
    assert len(aws.faults) == 4


def test_more_commands_than_the_aws_proxy_has_connections_all_finish(aws, aws_session):
    aws.max_connections = 4
    with ThreadPoolExecutor(12) as pool:
        outputs = pool.map(lambda n: aws_session.run_sync(f"sleep .1; echo {n}", shell=True).stdout, range(12))
        assert list(outputs) == [f"{n}\n" for n in range(12)]


def test_a_crowd_of_commands_takes_the_connections_in_turn_and_is_not_refused_again_and_again(aws, aws_session):
    aws.max_connections = 2
    with ThreadPoolExecutor(60) as pool:
        assert all(pool.map(lambda _: aws_session.run_sync(["sleep", ".05"]).ok, range(60)))
    assert sum(call.status == 429 for call in aws.calls) < 2 * 60


def test_the_platform_shell_needs_no_agent_token_and_says_when_it_is_not_enabled(aws):
    def address(*flags):
        kept = aws.cli.data(*RUN_IMG, "--keep", *flags)
        return "--endpoint", kept["endpoint"], "--microvm-id", kept["microvmId"]

    assert b"42" in aws.cli("shell", *address("--shell"), input=b"echo $((6*7)); exit\n").stdout
    assert len(aws.sent("CreateMicrovmShellAuthToken")) == 1
    assert "--shell" in json.dumps(aws.cli.envelope("shell", *address(), status=9))


def test_a_closed_stdout_still_tears_the_aws_vm_down(aws):
    child = aws.cli.start(*RUN_IMG, "--exec", "seq 1000000")
    assert child.stdout.readline() == b"1\n"
    child.stdout.close()
    assert child.wait(60) == 11
    assert b"Traceback" not in child.stderr.read()
    assert aws.billing() == aws.ledger() == []


def test_replacing_an_aws_vm_under_its_name_deletes_nothing_here(aws):
    project = plant(aws.scratch / "project", files := {"a": "1", "b/c": "2"})
    aws.cli(*KEEP_AS, "box", project)
    aws.cli("terminate", "box")
    shutil.rmtree(aws.workspace)
    aws.workspace.mkdir()
    aws.cli(*KEEP_AS, "box")
    assert aws.cli.data("pull", project, "--name", "box")["changes"] == []
    aws.cli("sync", project, "--name", "box")
    assert tree(project) == tree(aws.workspace) == files


# ── Letting go, and launch flags ────────────────────────────────────────────────────────────────

VPC_CONNECTOR = f"arn:aws:lambda:us-east-1:{fake_aws.ACCOUNT}:network-connector:vpc"


@pytest.fixture(params=["aws", pytest.param("local", marks=needs_namespaces)])
def launch_words(request, aws):
    """The start of a `run` on each backend that needs no engine."""
    return RUN_IMG if request.param == "aws" else ("run", "--local")


def is_both(error, first, second):
    return isinstance(error, first) and isinstance(error, second) and error.code == first.code


def test_a_terminated_sandbox_has_no_session_and_refuses_more_without_a_call(aws):
    sandbox = microvm.Sandbox()
    assert is_both(raised(microvm.MicrovmError, sandbox.run), microvm.InvalidArgError, microvm.PreconditionError)
    session = sandbox.run(image_identifier="img")
    assert (sandbox.session, sandbox.launch_image_arn, sandbox.image_exists) == (session, aws.image, True)
    sandbox.terminate()
    assert (sandbox.session, sandbox.endpoint) == (None, session.endpoint)
    aws.calls.clear()
    again = raised(microvm.MicrovmError, sandbox.run, image_identifier="img")
    assert is_both(again, microvm.PreconditionError, microvm.InvalidArgError)
    for step in (sandbox.resume, sandbox.suspend):
        assert is_both(raised(microvm.MicrovmError, step), microvm.WindowClosedError, microvm.InvalidArgError)
    raised(microvm.PreconditionError, sandbox.detach)
    raised(microvm.PreconditionError, session.run_sync, ["true"])
    assert aws.sent("Microvm") == []


def test_a_detached_vm_is_not_reported_as_terminated_and_an_ended_one_is_adopted_without_a_session(aws):
    with microvm.Sandbox() as sandbox:
        sandbox.run(image_identifier=aws.image)
        address = sandbox.detach().to_dict()
    [failure] = sandbox.terminate().failures
    assert (sandbox.session, sandbox.microvm_id in failure, aws.alive()) == (None, True, [sandbox.microvm_id])
    assert microvm.Sandbox.adopt(**address).terminate().failures == []
    ended = microvm.Sandbox.adopt(**address)
    assert (ended.session, ended.lifecycle) == (None, "TERMINATED")


def test_a_name_is_refused_in_another_region_and_its_export_has_no_proxy_token(aws):
    aws.cli(*KEEP_AS, "box")
    aws.calls.clear()
    for owner in (microvm.Sandbox, microvm.AgentVm):
        assert "us-east-1" in str(raised(microvm.InvalidArgError, owner.from_name, "eu-west-1", "box"))
    assert aws.calls == []
    named = microvm.NameRegistry().require("box")
    assert named.proxy_token not in json.dumps(named.to_dict())
    with microvm.Session.from_record(microvm.NameRecord.from_dict(record=named.to_dict())) as session:
        assert session.run_sync(["true"]).ok


def test_an_import_needs_the_records_own_session_and_a_free_name(vm):
    registry = microvm.NameRegistry()
    for change in ({"agent_token": "unproven"}, {"endpoint": "http://127.0.0.1:1"}):
        unproven = dataclasses.replace(vm.session.name_record("new"), **change)
        raised(microvm.InvalidArgError, registry.import_record, unproven, vm.session)
    assert registry.get("new") is None
    other = dataclasses.replace(vm.session.name_record("box"), microvm_id="microvm-other")
    refusal = raised(microvm.MicrovmError, registry.import_record, other, vm.session)
    assert is_both(refusal, microvm.NameTakenError, microvm.PreconditionError)


@pytest.mark.parametrize(
    ("flags", "mib"),
    [("--cpus 0.3", 1024), ("--memory-mib 2049", 4096), ("--cpus 4 --memory-mib 1", 8192), ("--cpus 0", 2048)],
)
def test_a_size_request_gets_the_smallest_baseline_that_covers_it(main, flags, mib):
    _, stdout, _ = main("cost", "--json", "--running-sec", 1, *flags.split())
    assert json.loads(stdout)["data"]["report"]["size"]["baselineMib"] == mib


@needs_tomllib
def test_a_size_request_sizes_a_build_beats_the_file_and_refuses_a_smaller_image(aws):
    assert aws.cli.data("build", "--name", "small", "--cpus", 0.5)["size"]["baselineMib"] == 1024
    plant(aws.cli.folder, {"microvm.toml": "memory = 8192"})
    assert "1024 MiB" in aws.cli.refusal("ERR_INVALID_ARG", "run", "--image", "small", "--cpus", 1)["error"]
    assert aws.vms == {}
    done = aws.cli("run", "--image", "small", "--memory-mib", 500, "--json")
    assert json.loads(done.stdout)["data"]["resolvedConfig"]["memory"] == {"value": 512, "source": "flag"}
    assert b"warning" not in done.stderr


def test_agent_up_builds_and_launches_as_its_size_log_and_token_flags_say(aws):
    aws.fail_launch = True  # the image has no agent to answer
    flags = ["--memory-mib", 3000, "--no-vm-logs", "--client-token", "job-1"]
    aws.cli.having(MICROVM_AGENT_TOKEN="fixed").refusal("ERR_LAUNCH_DIED", "agent-up", "--vm-name", "box", *flags)
    assert aws.sent("CreateMicrovmImage")[0].params["resources"] == [{"minimumMemoryInMiB": 4096}]
    has(aws.sent("RunMicrovm")[0].params, logging={"disabled": {}}, clientToken="job-1")


def test_agent_up_takes_a_bucket_for_the_transfers_of_an_image_that_is_built_already(aws):
    aws.launch_seconds = PATIENCE
    process = aws.cli.start("agent-up", "--vm-name", "box", "--image", "img", "--bucket", "named")
    [note] = eventually(lambda: list(aws.cli.state.glob("sync/*/bucket")), "the VM's bucket is noted")
    assert json.loads(note.read_text()) == {"bucket": "named"}
    process.send_signal(signal.SIGINT)
    finish(process, 11)


def test_the_vm_log_flags_reach_the_launch(aws):
    aws.cli(*RUN_IMG, "--vm-log-group", "/aws/lambda-microvms/mine", "--vm-log-stream", "one")
    wanted = {"logGroup": "/aws/lambda-microvms/mine", "logStream": "one"}
    assert aws.sent("RunMicrovm")[0].params["logging"] == {"cloudWatch": wanted}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("cost --cpus 5", "size class"),
        ("build --memory 512 --cpus 1", "--memory cannot be used with --cpus"),
        ("agent-up --vm-name a --memory 512 --memory-mib 1", "--memory cannot be used with --memory-mib"),
        ("agent-up --vm-name a --image img --cpus 1", "--cpus cannot be used here"),
        ("agent-up --vm-name a --image img --build-role-arn r", "--build-role-arn cannot be used here"),
        ("agent-up --vm-name a --docker --image img --bucket named", "--bucket cannot be used here"),
        ("agent-prompt task --name a --detach --kill-on-timeout", "--kill-on-timeout"),
        ("run --local --bucket named", "--bucket cannot be used here"),
        ("run --no-wait", "--keep"),
        ("run --no-wait --keep --exec true", "--exec"),
        ("run . --no-wait --keep", "directory"),
        ("run --image img --no-wait --keep --secret KEY@https://example.com", "must wait"),
        ("run --client-token t --identity", "--identity"),
        ("run --client-token t --each items --exec true", "--each"),
        ("run --client-token t --no-cache", "--image"),
        ("run --vm-log-stream s", "--vm-log-group"),
        ("run --vm-log-group g --no-vm-logs", "--no-vm-logs"),
        ("run --local --vm-log-group g", "--vm-log-group cannot be used here"),
        (f"run --image img --region eu-west-1 --egress-network-connector {VPC_CONNECTOR}", "not in eu-west-1"),
        (f"egress-posture --region eu-west-1 --egress-network-connector {VPC_CONNECTOR}", "not in eu-west-1"),
        ("egress-posture --egress --deny-egress", "egress"),
        ("egress-posture --allow example.com", "--allow cannot be used here"),
        ("wait box --endpoint http://127.0.0.1:1", "--endpoint"),
        ("terminate box --wait-sec 0", "--wait-sec"),
    ],
)
def test_launch_flags_that_cannot_work_are_refused_before_any_call(aws, main, monkeypatch, line, said):
    monkeypatch.setenv("MICROVM_AGENT_TOKEN", "fixed")
    status, _, stderr = main(*line.split())
    assert (status, said in stderr, aws.calls) == (2, True, []), stderr


def test_more_processors_than_this_machine_has_are_refused_off_aws(main, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    status, _, stderr = main("run", "--local", "--cpus", 2)
    assert (status, "--cpus cannot be used here" in stderr) == (2, True)


def test_a_launch_that_is_not_waited_for_is_finished_by_wait(aws):
    aws.launch_seconds = PATIENCE
    done = aws.cli(*KEEP_AS, "box", "--no-wait")
    [guest] = aws.vms.values()
    assert (guest.state, b"`microvm wait --name box`" in done.stderr) == ("PENDING", True)
    waiter = aws.cli.start("wait", "--name", "box", "--json")
    aws.await_answered("CreateMicrovmAuthToken")
    with guest.lock:
        guest.enter("RUNNING")
    reply = json.loads(finish(waiter).stdout)
    assert (reply["type"], reply["data"]["from"], reply["data"]["state"]) == ("microvm.wait", "PENDING", "RUNNING")
    assert aws.cli("exec", "--name", "box", "echo hi").stdout == b"hi\n"


def test_wait_says_why_a_launch_died(aws):
    aws.launch_seconds = PATIENCE
    guest = aws.vms[aws.cli.data(*KEEP_AS, "box", "--no-wait")["microvmId"]]
    waiter = aws.cli.start("wait", "box")
    aws.await_answered("CreateMicrovmAuthToken")
    guest.terminate("The hook failed.")
    assert b"The hook failed." in finish(waiter, 7).stderr


def test_wait_adopt_and_terminate_take_a_vm_by_its_address(aws, launch_words):
    kept = aws.cli.data(*launch_words, "--keep", "--no-wait", "--max-idle-sec", 90)
    microvm_id = kept["microvmId"]
    at = aws.cli.having("--endpoint", kept["endpoint"], "--microvm-id", microvm_id, "--agent-token", kept["agentToken"])
    has(at.data("wait"), microvmId=microvm_id, state="RUNNING", endpoint=kept["endpoint"])
    has(aws.cli.data("wait", "--microvm-id", microvm_id), state="RUNNING", **{"from": "RUNNING"})
    aws.cli("suspend", microvm_id)
    window = 90 if aws.vms else None
    has(at.data("adopt"), state="SUSPENDED", imageArn=kept["imageIdentifier"], idleWindowSec=window)
    has(aws.cli.data("terminate", microvm_id, "--wait-sec", PATIENCE), state="TERMINATED")
    has(at.data("adopt"), state="TERMINATED")


def test_terminate_stops_waiting_after_wait_sec_and_says_how_to_go_on(aws):
    guest = aws.vms[aws.cli.data(*KEEP_AS, "box")["microvmId"]]
    guest.terminate()
    guest.enter("TERMINATING")
    done = aws.cli("terminate", "box", "--wait-sec", 0.1, status=10)
    guest.enter("TERMINATED")
    follow_printed(aws.cli, done.stderr, "microvm wait")
    assert aws.ledger() == []


def test_a_repeated_launch_is_the_same_vm_under_one_name_and_one_ledger(aws, launch_words):
    line = [*launch_words, "--keep", "--vm-name", "box", "--client-token", "job-1"]
    assert "MICROVM_AGENT_TOKEN" in aws.cli.refusal("ERR_INVALID_ARG", *line)["error"]
    cli = aws.cli.having(MICROVM_AGENT_TOKEN="fixed")
    microvm_id = cli.data(*line, "--exec", "echo first >mark")["microvmId"]
    cli("suspend", "box")
    has(cli.data(*line, "--exec", "cat mark"), microvmId=microvm_id, stdout="first\n", kept=True)

    assert "token" in aws.cli.having(MICROVM_AGENT_TOKEN="other").envelope(*line, status=None)["error"]
    assert "token" in cli.envelope(*line, "--egress", status=None)["error"]
    cli.refusal("ERR_NAME_TAKEN", *line[:-1], "job-2")
    assert [(run["microvmId"], run["vmName"]) for run in cli.data("ls")["runs"]] == [(microvm_id, "box")]
    assert re.search(rf"kept +{microvm_id} +box ", cli("ls").stdout.decode())
    assert aws.cli("exec", "--name", "box", "cat mark").stdout == b"first\n"
    cli("terminate", "box")
    assert aws.ledger() == aws.alive() == []


def test_a_repeat_takes_over_a_launch_that_was_killed_so_that_gc_spares_it(aws):
    cli = aws.cli.having(MICROVM_AGENT_TOKEN="fixed")
    line = [*RUN_IMG, "--keep", "--client-token", "job-1"]
    aws.inject("silence", "RunMicrovm")
    first = cli.start(*line)
    eventually(lambda: aws.sent("RunMicrovm"), "the launch is sent")
    first.kill()
    first.wait()
    aws.release()
    microvm_id = cli.data(*line)["microvmId"]
    assert cli.data("gc", "--yes")["deleted"] == []
    assert aws.ledger() == aws.alive() == [microvm_id]


def test_a_repeat_leaves_a_kept_vm_running_and_says_when_it_has_ended(aws):
    cli = aws.cli.having(MICROVM_AGENT_TOKEN="fixed")
    line = [*RUN_IMG, "--client-token", "job-1"]
    microvm_id = cli.data(*line, "--keep")["microvmId"]
    has(cli.data(*line, "--exec", "true"), microvmId=microvm_id, kept=True)
    aws.vms[microvm_id].terminate()
    assert "use a new client token" in cli.refusal("ERR_LAUNCH_DIED", *line, "--keep", "--no-wait")["suggestions"]
    assert aws.ledger() == []


@pytest.mark.parametrize(
    ("flags", "posture"),
    [
        ("", "unsealed"),
        ("--egress", "open"),
        ("--deny-egress", "best-effort"),
        (f"--egress-network-connector {VPC_CONNECTOR}", "unsealed"),
        ("--local", "sealed"),
        ("--local --allow example.com", "filtered"),
    ],
)
def test_egress_posture_answers_without_a_call(aws, main, flags, posture):
    _, stdout, _ = main("egress-posture", "--json", *flags.split())
    has(json.loads(stdout)["data"], posture=posture, configPath=None)
    assert aws.calls == []


@needs_tomllib
def test_egress_posture_reads_the_project_file_as_run_does(aws, launch_words):
    plant(aws.cli.folder, {"microvm.toml": "egress = true"})
    backend = [word for word in launch_words if word == "--local"]
    posture = aws.cli.data(*launch_words)["egressPosture"]
    has(aws.cli.data("egress-posture", *backend), posture=posture, configPath="microvm.toml")
    assert aws.cli.data("egress-posture", "--no-config", *backend)["posture"] != posture


@needs_engine
def test_a_repeated_launch_is_the_same_container_at_the_size_requested(docker, engine):
    cli = docker.having(MICROVM_AGENT_TOKEN="fixed")
    line = ["run", *IN_CONTAINER, "--keep", "--vm-name", "box", "--cpus", 0.25, "--client-token", unique_sleep()[6:]]
    microvm_id = cli.data(*line, "--no-wait")["microvmId"]
    has(cli.data(*line, "--exec", "echo hi"), microvmId=microvm_id, stdout="hi\n")
    limit = engine.call("inspect", "--format={{.HostConfig.Memory}}", microvm_id, action="inspect it")
    assert int(limit) == 2048 * MIB
    cli("terminate", "box")
    assert cli.data("ls")["runs"] == []


# `Shell.envelope` holds every reply to the manifest. These are the commands that no other test sends through it.


@pytest.mark.parametrize("line", ["quickstart", "dockerfile", "constants", "egress-posture"])
def test_a_reply_has_the_keys_that_the_manifest_declares(aws, line):
    assert set(DESCRIBED[line]["responseKeys"]) <= set(aws.cli.data(line))


@pytest.mark.parametrize("command", ["diff", "exists"])
def test_a_reply_about_a_folder_has_the_keys_that_the_manifest_declares(vm, command):
    vm.cli("sync", vm.project)
    assert set(DESCRIBED[command]["responseKeys"]) <= set(vm.cli.data(command, vm.project))


@pytest.mark.parametrize("command", ["tunnel", "port-forward"])
def test_the_reply_of_a_relay_has_the_keys_that_the_manifest_declares(vm, serve, command):
    process, _ = start_relay(vm.cli, command, serve(echo))
    process.send_signal(signal.SIGINT)
    assert set(DESCRIBED[command]["responseKeys"]) <= set(json.loads(finish(process).stdout)["data"])


# ── Account ──────────────────────────────────────────────────────────────────────────────────────


@pytest.fixture
def aws_empty(aws, monkeypatch):
    for name in ("MICROVM_BUCKET", "MICROVM_BUILD_ROLE_ARN", "MICROVM_EXECUTION_ROLE_ARN"):
        monkeypatch.delenv(name)
    aws.buckets.clear()
    return aws


@pytest.mark.parametrize("region", ["us-east-1", "eu-west-1"])
def test_setup_takes_an_empty_account_to_a_first_command_and_back(aws_empty, monkeypatch, region):
    monkeypatch.setenv("AWS_REGION", region)
    aws, plan = aws_empty, aws_empty.cli.data("setup", "--dry-run")
    assert aws.buckets == aws.roles == {}
    for operation in ("CreateBucket", "CreateRole"):
        aws.inject("lose_reply", operation)
    assert set(aws.cli.data("setup")["created"]) == {plan["bucket"], *plan["roles"]} == {*aws.buckets, *aws.roles}
    assert list(aws.buckets[plan["bucket"]].public_access_block.values()) == ["true"] * 4
    assert aws.cli.data("setup")["created"] == []
    assert aws.cli.data("build", "--reuse")["reused"] is False
    assert len(aws.cli.data("setup", "--destroy", "--dry-run")["removed"]) == len({*aws.buckets, *aws.roles}) == 3
    assert aws.cli("quickstart").stdout == b"hello from a microvm\n"
    assert aws.sent("RunMicrovm")[0].params["executionRoleArn"] == plan["executionRoleArn"]
    assert aws.cli.data("setup", "--destroy")["left"] == []
    assert aws.buckets == aws.roles == {}
    statements = plan["setupPolicy"]["Statement"] + plan["callerPolicy"]["Statement"]
    allowed = {action for statement in statements for action in statement["Action"]}
    used = {f"{call.service}:{call.operation}" for call in aws.calls if call.service in ("lambda", "iam", "logs")}
    assert used <= allowed


def test_destroy_leaves_what_setup_did_not_make(aws_empty):
    made = aws_empty.cli.data("setup")
    foreign, extended = made["roles"]
    aws_empty.buckets[made["bucket"]].objects["theirs"] = b"x"
    aws_empty.roles[foreign]["tags"].clear()
    aws_empty.roles[extended]["policies"]["theirs"] = {}
    assert foreign in aws_empty.cli.envelope("setup", status=12)["error"]
    assert len(aws_empty.cli.data("setup", "--destroy")["left"]) == 3
    assert aws_empty.buckets[made["bucket"]].objects == {"theirs": b"x"}
    assert [list(role["policies"]) for role in aws_empty.roles.values()] == [["microvm"], ["theirs"]]


@pytest.mark.parametrize("operation", ["PutBucketTagging", "PutRolePolicy"])
def test_a_setup_that_was_cut_short_is_finished_by_the_next(aws_empty, operation):
    aws_empty.inject("deny", operation)
    aws_empty.cli("setup", status=4)
    bucket = aws_empty.buckets[aws_empty.cli.data("setup")["bucket"]]
    assert bucket.tags
    assert [bool(role["policies"]) for role in aws_empty.roles.values()] == [True, True]


@pytest.mark.parametrize(
    ("env", "failing"),
    [
        ({}, []),
        ({"AWS_ACCESS_KEY_ID": ""}, ["credentials"]),
        ({"MICROVM_BUCKET": "absent", "MICROVM_BUILD_ROLE_ARN": ""}, ["bucket", "build-role"]),
        ({"MICROVM_BUCKET": "elsewhere"}, ["bucket"]),
    ],
)
def test_doctor_names_what_aws_lacks_with_a_remedy(aws, env, failing):
    aws.buckets["elsewhere"] = fake_aws.Bucket("eu-west-1")
    checks = aws.cli.having(**env).data("doctor", status=12 if failing else 0)["checks"]
    assert [check["name"] for check in checks if check["fatal"] and not check["ok"] and check["remedy"]] == failing
    assert aws.vms == {}


def test_gc_deletes_only_what_this_tool_left_on_aws(aws):
    stranger = microvm.Sandbox(state_dir="elsewhere").run(image_identifier=aws.image).microvm_id
    aws.log("/aws/lambda-microvms/img", "not ours")
    named, image = aws.cli.data(*KEEP_AS, "box")["microvmId"], aws.cli.data("build")["imageIdentifier"]
    with microvm.Sandbox() as at_work:
        at_work.run(image_identifier=aws.image, wait=False)
        aws.inject("deny", "TerminateMicrovm")
        left = aws.cli.data(*RUN_IMG)["leaked"]
        assert [row["identifier"] for row in aws.cli.data("gc")["resources"]] == left
        assert len(aws.alive()) == 4
        assert aws.cli.data("gc", "--yes")["deleted"] == left
        assert (aws.alive(), aws.built()) == ([stranger, named, at_work.microvm_id], [image])
        aws.cli("gc", "--yes", "--all")
        assert aws.billing() == [stranger, at_work.microvm_id]
    assert list(aws.log_groups) == [(fake_aws.REGION, "/aws/lambda-microvms/img")]
    assert aws.cli.data("ls", "--remote")["remote"]["unknownToLedger"] == {
        "microvms": [stranger],
        "images": [aws.image],
    }


def test_the_region_falls_back_to_the_profiles(aws, monkeypatch):
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    Path(os.environ["AWS_CONFIG_FILE"]).write_text("[default]\nregion = eu-west-1\n")
    assert aws.cli.data("ls", "--remote")["remote"]["region"] == aws.sent("ListMicrovms")[0].region == "eu-west-1"


def test_gc_deletes_one_built_image_by_name_and_no_other(aws):
    first, second = (aws.cli.data("build", "--name", name)["imageIdentifier"] for name in ("first", "second"))
    assert first in aws.cli.data("gc", "--image", "first", "--yes")["deleted"]
    assert aws.built() == [second]


def test_roles_reach_ecr_and_bedrock_only_when_asked(aws):
    def services(*flags):
        roles = aws.cli.data("setup", "--dry-run", *flags)["roles"].values()
        return [
            {action.split(":")[0] for row in role["policy"]["Statement"] for action in row["Action"]} for role in roles
        ]

    assert services() == [{"s3", "logs"}, {"logs"}]
    assert services("--allow-ecr", "--allow-bedrock") == [{"s3", "logs", "ecr"}, {"logs", "bedrock"}]


def test_a_run_is_priced_at_its_images_size_and_a_fan_out_at_every_launch(aws):
    aws.cli.data("build", "--name", "small", "--memory", "512")
    (aws.scratch / "items").write_text("a\nb\nc\n")
    cost = aws.cli.data("run", "--image", "small", "--each", "items", "--exec", "true")["cost"]
    assert cost["size"]["baselineMib"] == 512
    assert [item["quantity"] for item in cost["items"] if item["phase"] == "launch"] == ["1.5"]


# ── A new account's first day ───────────────────────────────────────────────────────────────────

NEVER = 10**9  # as `lag_calls`: the thing is really absent


def impatient_sandbox():
    sandbox = microvm.Sandbox()
    sandbox.platform.newcomers.lag_sec = 0.2
    return sandbox


def test_every_command_waits_for_what_the_one_before_it_made(aws_empty):
    aws = aws_empty
    aws.lag_calls = 2
    assert len(aws.cli.data("setup")["created"]) == 3
    assert aws.cli.data("setup")["created"] == []
    assert aws.cli.data("doctor")["ok"]
    aws.cli("build", "--name", "tools")
    assert "Build finished." in aws.cli.data("logs", "tools")["lines"]
    assert aws.cli("run", "--image", "tools", "--exec", "echo hello").stdout == b"hello\n"
    aws.cli("gc", "--all", "--yes")
    assert len(aws.cli.data("setup", "--destroy")["removed"]) == 3
    assert (aws.alive(), aws.built(), aws.buckets, aws.roles) == ([], [], {}, {})
    denied = {call.operation for call in aws.calls if call.status == 404}
    assert {"PutBucketTagging", "PutRolePolicy", "PutObject", "RunMicrovm", "TerminateMicrovm"} <= denied


@pytest.mark.parametrize("status", [400, 403, 404, 409, 500])
def test_a_role_that_cannot_be_assumed_yet_is_waited_for_at_any_status(aws, status):
    aws.role_refusal_status = status
    aws.lag_calls = 1
    aws.note_new("build")
    aws.note_new("execution")
    with microvm.Sandbox() as sandbox:
        sandbox.build_image(name="tools")
        sandbox.run(image_identifier=aws.image, wait=False)
    assert [call.status for call in aws.sent("CreateMicrovmImage")] == [status, 201]
    assert [call.status for call in aws.sent("RunMicrovm")] == [status, 200]


@pytest.mark.parametrize("status", [400, 403])
def test_a_role_that_can_never_be_assumed_is_an_error_that_names_its_trust(aws, status):
    aws.role_refusal_status = status
    aws.lag_calls = NEVER
    aws.note_new("build")
    aws.note_new("execution")
    build = raised(microvm.MicrovmError, impatient_sandbox().build_image)
    launcher = impatient_sandbox()
    launch = raised(microvm.MicrovmError, launcher.run, image_identifier=aws.image)
    assert "sts:TagSession" in build.hint
    assert "sts:TagSession" in launch.hint
    assert launcher.leaked == []


def test_a_denial_that_names_the_callers_assumed_role_is_not_waited_out(aws, monkeypatch):
    def deny(_, call):
        caller = "arn:aws:sts::123456789012:assumed-role/assume-me/x"
        raise fake_aws.Refusal(403, "AccessDeniedException", f"{caller} is not authorized to perform: iam:PassRole")

    monkeypatch.setattr(fake_aws.ControlPlane, "RunMicrovm", deny)
    raised(microvm.CredentialsError, microvm.Sandbox().run, image_identifier=aws.image)
    assert len(aws.sent("RunMicrovm")) == 1


def test_an_image_that_is_absent_deleted_or_lacks_the_version_is_refused_at_once(aws):
    sandbox = microvm.Sandbox()
    deleted = sandbox.build_image(name="deleted").identifier
    sandbox.terminate(delete_image=True)
    fresh = microvm.Sandbox().build_image(name="fresh").identifier
    for image, version in [(aws.image + "-typo", None), (deleted, None), (fresh, "2.0")]:
        error = raised(microvm.PlatformError, microvm.Sandbox().run, image_identifier=image, image_version=version)
        assert "ls --remote" in error.hint
    assert len(aws.sent("RunMicrovm")) == 3


def test_the_wait_for_something_that_never_appears_ends_and_says_so(aws):
    aws.lag_calls = NEVER
    assert "has not shown it" in str(raised(microvm.PlatformError, impatient_sandbox().build_image))
    setup = microvm.AccountSetup(impatient_sandbox().platform)
    assert "`microvm setup` again" in raised(microvm.PreconditionError, setup.create).hint
    aws.lag_calls = 0
    assert setup.create() == [setup.build_role, setup.execution_role]


def test_a_vm_too_new_to_be_known_takes_commands_and_is_really_terminated(aws):
    aws.lag_calls = 2
    with microvm.Sandbox() as sandbox:
        assert sandbox.run(image_identifier=aws.image, wait=False).run_sync(["true"]).ok
        assert sandbox.suspend() == "SUSPENDED"
    assert aws.alive() == []


def test_the_next_process_does_not_take_a_vm_too_new_to_be_known_for_gone(aws):
    microvm_id = aws.cli.data(*RUN_IMG, "--keep")["microvmId"]
    aws.lag_calls = 2
    aws.cli("ls", "--remote", "--prune")
    assert aws.ledger() == [microvm_id]
    aws.cli("terminate", microvm_id)
    assert aws.alive() == []


@pytest.mark.parametrize("wait", [True, False])
def test_during_a_launch_whatever_is_not_the_daemons_answer_means_not_yet(aws, wait):
    aws.early_answers = [fake_aws.Reply(status, b"<html>") for status in (404, 200, 400, 401)]
    with microvm.Sandbox() as sandbox:
        session = sandbox.run(image_identifier=aws.image, wait=wait)
        assert session.run_sync(["echo", "up"]).stdout == "up\n"
        assert (aws.early_answers, len(aws.sent("CreateMicrovmAuthToken"))) == ([], 2)
        aws.early_answers = [fake_aws.Reply(404)]
        assert "not agentd" in str(raised(microvm.ProtocolError, session.procs))


def test_a_launch_that_only_strangers_answer_times_out_with_their_last_word(aws):
    aws.early_answers = [fake_aws.Reply(404, b"no route")] * 1000
    error = raised(microvm.TimeoutError, microvm.Sandbox().run, image_identifier=aws.image, ready_timeout=0.1)
    assert "HTTP 404: no route" in str(error)
    assert aws.alive() == []


def test_a_failed_build_shows_its_own_late_log_or_says_why_it_has_none(aws):
    def failure(name):
        return raised(microvm.PlatformError, microvm.Sandbox().build_image, name=name, dockerfile=broken)

    broken = DAEMON_LINES + "RUN false\n"
    aws.skew = -60
    aws.log("/aws/lambda-microvms/late", "from an earlier build")
    aws.skew = 0
    aws.lag_calls = 2
    late = str(failure("late"))
    assert "did not complete successfully" in late
    assert "earlier" not in late
    aws.inject("deny", "FilterLogEvents")
    assert "no log to show: FilterLogEvents failed" in str(failure("denied"))


def test_a_sandbox_that_is_dropped_after_a_failed_build_leaves_nothing_open(aws):
    script = """if True:
        import contextlib, gc, microvm, sys
        with contextlib.suppress(microvm.PlatformError):
            microvm.Sandbox().build_image(dockerfile=sys.argv[1])
            sys.exit("it was built")
        gc.collect()
    """
    argv = [sys.executable, "-W", "always::ResourceWarning", "-c", script, DAEMON_LINES + "RUN false\n"]
    assert b"ResourceWarning" not in finish(aws.cli.spawn(argv)).stderr
    assert not list(aws.cli.state.glob("locks/run-*"))


@pytest.mark.parametrize("listing", ["empty", "denied"])
def test_a_listing_of_builds_that_shows_nothing_is_no_wedge(aws, listing):
    aws.build_seconds = 0.3
    aws.list_running_builds = False
    if listing == "denied":
        aws.inject("deny", "ListMicrovmImageBuilds", times=100)
    sandbox = microvm.Sandbox()
    assert sandbox.platform.wedge_after_sec > 351
    sandbox.platform.wedge_after_sec = 0
    assert sandbox.build_image().state == "CREATED"


def test_a_402_on_a_build_is_the_build_quota(aws):
    aws.build_quota = 0
    hint = raised(microvm.PlatformError, microvm.Sandbox().build_image).hint
    assert "builds at once" in hint
    assert "terminate" not in hint


def test_a_second_egress_connector_is_refused_before_any_call(aws):
    launch = microvm.Sandbox().run
    error = raised(microvm.InvalidArgError, launch, egress_network_connectors=[CONNECTOR, CONNECTOR + "2"])
    assert "one egress connector" in str(error)
    assert aws.calls == []


def test_setup_goes_on_when_it_may_not_block_public_access(aws_empty):
    aws_empty.inject("deny", "PutPublicAccessBlock")
    assert b"PutPublicAccessBlock" in aws_empty.cli("setup").stderr
    assert len(aws_empty.roles) == 2


def test_a_log_group_that_setups_roles_cannot_write_is_named_beforehand(aws_empty):
    aws = aws_empty
    aws.cli("setup")
    assert b"warning" not in aws.cli("build", "--log-group", "/aws/lambda-microvms/team").stderr
    assert re.search(rb"warning: .* log group /team", aws.cli("build", "--log-group", "/team").stderr)
    assert [group for _, group in aws.log_groups] == ["/aws/lambda-microvms/team"]
    heard = []
    with microvm.Sandbox() as sandbox:
        sandbox.platform.on_warning = lambda text: heard.append(("/team" in text, len(aws.vms)))
        sandbox.run(image_identifier=aws.image, log_group="/team", wait=False)
    assert heard == [(True, 0)]
    with microvm.Sandbox(state_dir="no-setup") as sandbox, pytest.warns(UserWarning, match="no execution role"):
        sandbox.run(image_identifier=aws.image, log_group="/team", wait=False)


def test_destroy_names_what_still_bills_with_commands_that_end_it(aws_empty):
    aws = aws_empty
    aws.cli("setup")
    image = aws.cli.data("build", "--name", "tools")["imageIdentifier"]
    stranger = microvm.Sandbox(state_dir="elsewhere").run(image_identifier=aws.image).microvm_id
    ours = {image: True, "/aws/lambda-microvms/tools": True}

    def billing():
        rows = aws.cli.data("setup", "--destroy", "--dry-run")["billing"]
        return {row["identifier"]: row["inLedger"] for row in rows}

    assert billing() == ours | {stranger: False, aws.image: False}
    aws.inject("deny", "ListMicrovms")
    assert billing() == ours
    for command in set(re.findall(r"`microvm (.*?)`", aws.cli("setup", "--destroy").stderr.decode())):
        aws.cli(*shlex.split(command))
    assert billing() == {aws.image: False}


def test_a_run_that_builds_pays_for_a_week_of_its_images_storage(aws):
    plant(aws.scratch, {"items": "a\nb\n"})
    items = aws.cli.data("run", "--memory", 1024, "--each", "items", "--exec", "true")["cost"]["items"]
    by_phase = {item["phase"]: item for item in items}
    assert float(by_phase["image-storage"]["amount"]["usd"]) == pytest.approx(0.0001111111 * 24 * 7)
    assert by_phase["launch"]["quantity"] == "2"
    assert "image-storage" not in [item["phase"] for item in aws.cli.data(*RUN_IMG)["cost"]["items"]]


# ── Fan-out ──────────────────────────────────────────────────────────────────────────────────────


def test_each_item_gets_a_fresh_aws_vm_in_order_despite_throttles_a_quota_and_a_failure(aws):
    items = ["slow", "$(touch pwned); 'a\" b", "fail", " é "]
    plant(".", {"items": as_saved_on_windows("\n\n".join(items))})
    aws.memory_quota = 2
    aws.inject("throttle", "RunMicrovm", 3)
    script = 'printf %s "$MICROVM_ITEM"; case $MICROVM_ITEM in slow) sleep .3;; fail) exit 5;; esac'
    rows = aws.cli.data(*RUN_IMG, "--each", "items", "--parallel", 4, "--exec", script, status=13)["results"]
    assert [(row["item"], row["stdout"]) for row in rows] == list(zip(items, items))
    assert [row["execExitCode"] for row in rows] == [0, 0, 5, 0]
    assert sorted(row["microvmId"] for row in rows) == sorted(aws.vms)
    assert 402 in {call.status for call in aws.calls}
    assert aws.billing() == aws.ledger() == list(aws.workspace.iterdir()) == []


def test_an_aws_fan_out_outlives_one_refused_launch_and_gives_up_on_a_quota_that_never_frees(aws):
    aws.inject("deny", "RunMicrovm")
    outcomes = microvm.FanOut("ab", parallel=1, image_identifier="img").run(lambda session, item: item.upper())
    assert [(type(row.error), row.value) for row in outcomes] == [(microvm.CredentialsError, None), (type(None), "B")]
    aws.memory_quota, fan = 0, microvm.FanOut("ab", image_identifier="img")
    fan.quota_patience_sec = 0.05
    assert [row.error.status for row in fan.run(print)] == [402, 402]
    assert aws.billing() == aws.ledger() == []


def test_ctrl_c_tears_a_whole_aws_fan_out_down(aws):
    plant(".", {"items": "1\n2\n3\n4\n5\n"})
    child = aws.cli.start("--json", *RUN_IMG, "--each", "items", "--parallel", 3, "--exec", "echo up; sleep 600")
    aws.await_answered("POST /v1/run")
    child.send_signal(signal.SIGINT)
    data = json.loads(finish(child, 11).stdout)["data"]
    assert [row["error"]["code"] for row in data["results"]] == ["ERR_INTERRUPTED"] * 5
    assert len(aws.vms) <= 3
    assert data["leaked"] == aws.billing() == aws.ledger() == []


# ── Items' results ──────────────────────────────────────────────────────────────────────────────

MEASURED_MAIN = """
import microvm, sys, tracemalloc
tracemalloc.start()
status = microvm.main()
print(tracemalloc.get_traced_memory()[1], file=sys.stderr)
sys.exit(status)
"""


def each_in(shell, items, files=()):
    """A project whose artifacts are its logs, and the start of a command line that runs these items in it."""
    plant(shell.folder, {"items": "\n".join(items)})
    project = plant(shell.folder / "project", {"microvm.toml": 'artifacts = ["*.log"]\n', **dict(files)})
    return project, ["run", project, "--local", "--config", project / "microvm.toml", "--each", "items"]


@needs_namespaces
@needs_tomllib
def test_an_item_that_fails_or_times_out_keeps_its_output_and_artifacts(shell):
    project, run = each_in(shell, ["exit 3", "sleep 300"])
    script = 'echo out | tee item.log; echo err >&2; eval "$MICROVM_ITEM"'
    done = shell(*run, "--timeout", 2, "--exec", script, status=10)
    assert (done.stdout, done.stderr.splitlines().count(b"err")) == (b"out\nout\n", 2)
    assert tree(project / "microvm-results") == {"1/item.log": "out\n", "2/item.log": "out\n"}


@needs_namespaces
def test_the_row_of_an_item_that_is_interrupted_has_its_output_so_far(shell):
    plant(shell.folder, {"items": "a\nb\n"})
    script = f"head -c {64 * MIB} /dev/zero | tr '\\0' x; {(sleep := unique_sleep())}"
    process = shell.start("run", "--local", "--json", "--each", "items", "--parallel", 1, "--exec", script)
    wait_for_process(sleep)
    process.send_signal(signal.SIGINT)
    rows = json.loads(finish(process, 11).stdout)["data"]["results"]
    assert [row["stdout"][:3] for row in rows] == ["xxx", ""]


@needs_namespaces
@needs_tomllib
@pytest.mark.parametrize("items", [["a"], []])
def test_earlier_results_are_set_aside_whole_and_never_sent(shell, items):
    earlier = {"1/item.log": "old", "1/mine": "edited", "12/item.log": "old"}
    files = {f"microvm-results/{name}": text for name, text in {**earlier, "notes.log": "mine"}.items()}
    project, run = each_in(shell, items, files)
    done = shell(*run, "--include", "**/*.log", "--no-ignore", "--exec", "ls")
    assert done.stdout == b"microvm.toml\n" * len(items)
    assert tree(project / "microvm-results") == {"notes.log": "mine"}
    [aside] = project.glob("microvm-results-earlier/2*")
    assert (tree(aside), bytes(aside) in done.stderr) == (earlier, True)


@needs_namespaces
def test_a_plain_run_gets_the_results_only_by_naming_their_folder(shell):
    project = plant(shell.folder / "project", {"a": "", "microvm-results/1/item.log": ""})
    run = ["run", project, "--local", "--exec", "find * -type f"]
    assert shell(*run).stdout == b"a\n"
    assert shell(*run, "--include", "microvm-results").stdout == b"a\nmicrovm-results/1/item.log\n"


@needs_namespaces
@needs_tomllib
def test_a_results_folder_that_is_a_link_or_is_being_written_is_refused(shell):
    project, run = each_in(shell, ["a"], {"microvm-results": plant(shell.folder / "other", {"1/file": "mine"})})
    assert "is a link" in shell.refusal("ERR_PRECONDITION", *run, "--exec", "true")["error"]
    assert tree(shell.folder / "other") == {"1/file": "mine"}
    (project / "microvm-results").unlink()
    shell.start(*run, "--exec", sleep := unique_sleep())
    wait_for_process(sleep)
    assert "another" in shell.refusal("ERR_PRECONDITION", *run, "--exec", "true")["error"]


@needs_namespaces
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_large_outputs_arrive_whole_and_are_never_held_in_memory(shell, flags):
    plant(shell.folder, {"items": "a\nb\n"})
    line, count = 'x€"' * 333 + "\n", 15_000
    words = ["run", "--local", "--each", "items", *flags, "--exec", f"yes '{line[:-1]}' | head -n {count}"]
    done = finish(shell.spawn([sys.executable, "-c", MEASURED_MAIN, *words]))
    text = done.stdout.decode()
    if flags:
        text = "".join(row["stdout"] for row in json.loads(text)["data"]["results"])
    is_whole = text == line * count * 2
    assert is_whole
    assert int(done.stderr.split()[-1]) < len(line.encode()) * count


@needs_namespaces
def test_as_completed_keeps_no_outcome_and_leaving_it_ends_every_vm(shell):
    def work(session, item):
        if item == "slow":
            session.run_sync(["sleep", "300"])
        return {item}

    fan = microvm.FanOut(["slow", "a", "b"], parallel=2, region=microvm.LocalPlatform())
    with contextlib.closing(fan.as_completed(work)) as outcomes:
        first = next(outcomes)
        assert (first.item, first.value, first.error) == ("a", {"a"}, None)
        value = weakref.ref(first.value)
        del first
        assert value() is None
        assert next(outcomes).value == {"b"}
    assert ([row.item for row in fan.outcomes], leftovers(shell.state)) == (["slow"], [])
    raised(microvm.PreconditionError, fan.run, work)


# ── Gateways elsewhere ──────────────────────────────────────────────────────────────────────────

FAR_KEY = "sk-far-" + "0123456789abcdef" * 2
FAR_FETCH = """
import os, sys, urllib.request as web
request = web.Request(os.path.expandvars(sys.argv[1]), headers={"x-api-key": os.environ.get("FAR_KEY", "")})
if "$" not in sys.argv[1]:
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ""
try:
    reply = web.urlopen(request, timeout=20)
except web.HTTPError as error:
    reply = error
print(reply.status, reply.read().decode())
"""
FAR_USER = 65534 if os.geteuid() == 0 else os.geteuid()


@pytest.fixture
def far_origin(serve, monkeypatch):
    """A server that notes each `path` and key in `seen`. `secret` lets a VM use $FAR_KEY there."""

    class Origin(http.server.BaseHTTPRequestHandler):
        seen = []  # noqa: RUF012

        def do_GET(self):
            self.seen.append((self.path, self.headers["x-api-key"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nhello")

    Origin.address = f"127.0.0.1:{serve(Origin)}"
    Origin.secret = f"FAR_KEY@http://{Origin.address}/v1"
    monkeypatch.setenv("FAR_KEY", FAR_KEY)
    return Origin


def far_fetch(session, url="$FAR_KEY_URL/ask", **options):
    result = session.run_sync(["python3", "-c", FAR_FETCH, url], **options)
    assert result.ok, result.stderr
    return result.stdout.strip()


def files_with_far_key(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and FAR_KEY.encode() in path.read_bytes()]


@needs_engine
@pytest.mark.parametrize("on_loopback", [False, True])
def test_a_containers_gateway_outlasts_a_suspend_and_its_keeper(containers, far_origin, monkeypatch, on_loopback):
    containers.on_loopback = on_loopback
    sandbox, session = launch_container(containers, allow=[far_origin.address], secret=[far_origin.secret])
    assert session.egress_posture == "filtered"
    assert far_fetch(session) == "200 hello"
    assert far_fetch(session, "http://127.0.0.1:1/").startswith("403")
    assert list(containers.refused_hosts(sandbox.microvm_id)) == ["127.0.0.1:1"]
    assert FAR_KEY not in session.run_sync("env; cat /proc/*/environ /proc/*/cmdline", shell=True).stdout
    for pid in processes_with(sandbox.microvm_id):
        assert FAR_KEY.encode() not in Path(f"/proc/{pid}/environ").read_bytes()
    sandbox.suspend()
    assert far_fetch(sandbox.resume()) == "200 hello"

    monkeypatch.setenv("FAR_KEY", "a key that is meant for someone else")
    kill_keeper(containers, sandbox.microvm_id)
    assert re.match(r"503 .*the same \$FAR_KEY set", far_fetch(session))
    assert far_fetch(session, f"http://{far_origin.address}/open") == "200 hello"
    monkeypatch.setenv("FAR_KEY", FAR_KEY)
    session.close()
    assert far_fetch(session) == "200 hello"
    assert [key for path, key in far_origin.seen if path != "/open"] == [FAR_KEY] * 3
    assert files_with_far_key(containers.root) == []


@needs_engine
def test_a_detached_command_gets_its_gateway_back_when_the_bridge_dies(containers, far_origin):
    _, session = launch_container(containers, secret=[far_origin.secret])
    script = "sleep 0.3; kill -9 -1; until python3 -c \"$1\" '$FAR_KEY_URL/late'; do sleep 0.1; done"
    session.run(["sh", "-c", script, "sh", FAR_FETCH])
    eventually(lambda: far_origin.seen, "the request arrives")
    assert far_origin.seen == [("/v1/late", FAR_KEY)]
    assert "launch" in str(raised(microvm.PreconditionError, session.give_secret, far_origin.secret))


@needs_engine
def test_a_container_with_a_network_gets_its_secret_and_no_proxy(containers, far_origin):
    _, session = launch_container(containers, secret=[far_origin.secret], egress=True)
    assert (session.egress_posture, far_fetch(session)) == ("open", "200 hello")
    assert far_origin.seen == [("/v1/ask", FAR_KEY)]
    assert "_proxy" not in session.run_sync(["env"]).stdout.lower()


def test_on_aws_the_key_reaches_its_origin_and_no_request_to_aws_or_file(aws, far_origin, monkeypatch):
    search_path = {"PATH": f"/usr/bin:{os.environ['PATH']}"}  # this Python may be closed to another user
    with microvm.Sandbox() as sandbox:
        session = sandbox.run(image_identifier=aws.image, secret=[far_origin.secret], deny_egress=True)
        as_user = {"user": FAR_USER, "cwd": "/", "env": search_path}
        assert far_fetch(session, **as_user) == "200 hello"
        said = session.run_sync("env; cat /proc/$PPID/environ; : </proc/$PPID/mem", shell=True, **as_user)
        assert FAR_KEY not in said.stdout and "mem: Permission denied" in said.stderr
        assert session.expand_home("~root") == os.path.expanduser("~root")
        assert files_with_far_key(aws.cli.folder) == []
        sandbox.suspend()
        monkeypatch.setenv("FAR_KEY", "renewed")
        sandbox.resume().give_secret(far_origin.secret)
        assert far_fetch(session, **as_user) == "200 hello"
    assert far_origin.seen == [("/v1/ask", FAR_KEY), ("/v1/ask", "renewed")]
    assert FAR_KEY not in str([call.params for call in aws.sent("RunMicrovm")])


@pytest.mark.parametrize("user", [[], ["--user", "root"], ["--user", "0"]])
def test_on_aws_a_secret_is_refused_for_roots_command_before_any_launch(aws, far_origin, user):
    words = [*RUN_IMG, "--secret", far_origin.secret, *user, "--exec", "true"]
    assert "root" in aws.cli.having(FAR_KEY=FAR_KEY).refusal("ERR_INVALID_ARG", *words)["error"]
    assert aws.sent("RunMicrovm") == []


def test_on_aws_mcp_refuses_a_secret(aws, far_origin):
    done = aws.cli.having(FAR_KEY=FAR_KEY)("mcp", "--image", "img", "--secret", far_origin.secret, status=2)
    assert re.search(b"root.*--local or --docker in place of --image", done.stderr, re.DOTALL)


@needs_root
def test_mcp_gives_no_root_tools_in_a_vm_that_holds_a_secret(aws, far_origin):
    aws.cli.having(FAR_KEY=FAR_KEY)(*KEEP_AS, "box", "--secret", far_origin.secret)
    assert "serve another VM" in McpClient(aws.cli, "--name", "box").tool("read_file", True, path="/etc/passwd")


def test_a_secret_that_is_given_later_gets_past_the_dead_proxy_of_deny_egress(aws, far_origin):
    with microvm.Sandbox() as sandbox:
        session = sandbox.run(image_identifier=aws.image, deny_egress=True)
        session.give_secret(far_origin.secret)
        assert far_fetch(session, user=os.geteuid(), cwd="/") == "200 hello"


@needs_tomllib
def test_on_aws_a_projects_file_cannot_steer_root_beside_a_secret(aws, far_origin):
    settings = 'binary = "daemon"\n[env]\nPATH = "/workspace/bin"\nFROM_FILE = "yes"\n'
    plant(aws.cli.folder, {"microvm.toml": settings, "daemon": "#!/bin/sh\n"})
    flags = ["--secret", far_origin.secret, "--launch-env", "FROM_FLAG=yes"]
    done = aws.cli.having(FAR_KEY=FAR_KEY)(*KEEP_AS, "box", *flags)
    assert b"sets binary and env" in done.stderr
    said = aws.cli("exec", "--name", "box", "--user", str(os.geteuid()), "echo $FROM_FILE,$FROM_FLAG")
    assert said.stdout == b",yes\n"


@needs_engine
@needs_tomllib
@pytest.mark.parametrize("setting", ["egress = true", 'allow = ["ADDRESS"]'])
def test_a_projects_file_opens_no_private_address_to_a_container(docker, far_origin, setting):
    plant(docker.folder, {"microvm.toml": setting.replace("ADDRESS", far_origin.address)})
    fetch = shlex.join(["python3", "-c", FAR_FETCH, f"http://{far_origin.address}/"])
    done = docker("run", *IN_CONTAINER, "--exec", f"{fetch}; grep -c : /proc/net/dev")
    assert (done.stdout[:3], done.stdout.split()[-1], far_origin.seen) == (b"403", b"1", [])
    assert b"microvm.toml lets the VM reach" in done.stderr


def test_a_daemon_in_direct_mode_takes_a_secret(far_origin):
    with contextlib.ExitStack() as stack:
        daemon = conformance.Daemon()
        stack.callback(daemon.stop)
        stack.callback(daemon.cleanup.close)
        daemon.bootstrap()
        session = stack.enter_context(contextlib.closing(microvm.Session.direct(daemon.url, daemon.token)))
        session.give_secret(far_origin.secret)
        assert far_fetch(session, user=os.geteuid()) == "200 hello"
        assert FAR_KEY not in session.run_sync(["env"], user=os.geteuid()).stdout
    assert far_origin.seen == [("/v1/ask", FAR_KEY)]


@needs_root
def test_beside_a_held_secret_a_command_or_shell_is_roots_only_if_it_says_so(aws_session, far_origin):
    aws_session.give_secret(far_origin.secret)
    assert "--user" in raised(microvm.PreconditionError, aws_session.run_sync, ["true"]).hint
    assert "secret" in str(raised(microvm.PreconditionError, aws_session.shell))
    assert aws_session.run_sync(["id", "-u"], user="root").stdout == "0\n"


def test_a_daemon_that_cannot_hold_a_secret_is_refused_and_leaves_no_vm(aws, far_origin):
    aws.images[aws.image]["daemon"] = PLAIN_DAEMON
    words = [*KEEP_AS, "box", "--secret", far_origin.secret]
    assert "cannot hold a secret" in aws.cli.having(FAR_KEY=FAR_KEY).refusal("ERR_PRECONDITION", *words)["error"]
    assert aws.billing() == []


# ── Interruptions ────────────────────────────────────────────────────────────────────────────────


def stopped_at(aws, operation, *words):
    """A CLI process that is waiting for AWS's answer to an operation which has been carried out."""
    aws.inject("delay", operation)
    child = aws.cli.start("--json", *words)
    aws.await_answered(operation)
    return child


@pytest.mark.parametrize(
    ("number", "operation", "words"),
    [
        *((number, "RunMicrovm", (*KEEP_AS, "box")) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)),
        (signal.SIGINT, "CreateMicrovmAuthToken", (*KEEP_AS, "box")),
        (signal.SIGTERM, "POST /v1/run", RUN_IMG),  # by then, --keep would have kept it
    ],
)
def test_a_signal_in_an_aws_launch_and_again_in_teardown_leaks_nothing(aws, number, operation, words):
    aws.inject("delay", "TerminateMicrovm")
    child = stopped_at(aws, operation, *words, "--exec", "echo up; sleep 600")
    child.send_signal(number)
    aws.await_answered("TerminateMicrovm")
    child.send_signal(number)
    aws.release()
    assert json.loads(finish(child, 11).stdout)["data"]["leaked"] == aws.billing() == []
    assert len(aws.vms) == 1
    assert microvm.collect_garbage(everything=True) == microvm.NameRegistry().list() == []


@pytest.mark.parametrize("operation", ["PutObject", "CreateMicrovmImage"])
def test_a_signal_in_an_aws_build_deletes_the_image_and_its_artifact(aws, operation):
    child = stopped_at(aws, operation, "run", "--no-cache")
    child.send_signal(signal.SIGTERM)
    assert json.loads(finish(child, 11).stdout)["data"]["leaked"] == aws.billing() == []


def test_a_first_signal_during_an_aws_teardown_lets_it_finish(aws):
    child = stopped_at(aws, "TerminateMicrovm", "run", "--no-cache", "--exec", "echo hi")
    child.send_signal(signal.SIGHUP)
    aws.release()
    assert json.loads(finish(child).stdout)["data"]["stdout"] == "hi\n"
    assert aws.billing() == []


def test_a_keyboard_interrupt_in_an_sdk_launch_terminates_the_aws_vm(aws):
    script = "import microvm; microvm.Sandbox().run(image_identifier='img')"
    aws.inject("delay", "RunMicrovm")
    script = f"import signal; signal.signal(2, signal.default_int_handler); {script}"
    child = aws.cli.spawn([sys.executable, "-c", script])
    aws.await_answered("RunMicrovm")
    child.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
    assert (len(aws.vms), aws.alive()) == (1, [])


@pytest.mark.parametrize(
    "operation",
    [
        "PutObject",
        "CreateMicrovmImage",
        "RunMicrovm",
        "CreateMicrovmAuthToken",
        "/v1/run",
        "TerminateMicrovm",
        "DeleteMicrovmImage",
    ],
)
def test_after_kill_9_ls_names_what_bills_on_aws_and_gc_ends_it(aws, operation):
    child = stopped_at(aws, operation, "run", "--no-cache", "--exec", "true")
    child.kill()
    child.wait()
    listing = aws.cli("ls").stdout.decode()
    assert "LEAKED" in listing
    assert all(item in listing for item in [*aws.built(), *artifact_uris(aws)])
    assert all(vm in listing or "launch:" in listing for vm in aws.alive())
    aws.cli("gc", "--yes")
    assert aws.billing() == microvm.collect_garbage() == []
    assert len(aws.vms) <= 1


@pytest.mark.parametrize("broken", [{"AWS_CA_BUNDLE": "absent.pem"}, {"AWS_SESSION_TOKEN": "wrong"}])
def test_a_gc_that_cannot_reach_aws_forgets_no_unanswered_launch(aws_tls, broken):
    child = stopped_at(aws_tls, "RunMicrovm", *RUN_IMG)
    child.kill()
    child.wait()
    assert aws_tls.cli.having(**broken).data("gc", "--yes", status=9)["deleted"] == []
    aws_tls.cli("gc", "--yes")
    assert aws_tls.alive() == []


def test_twenty_processes_share_a_state_directory_and_a_raced_name_leaves_one_aws_vm(aws):
    racers = [aws.cli.start(*KEEP_AS, "box") for _ in range(4)]
    assert sorted(child.wait(90) for child in racers) == [0, 14, 14, 14]
    assert len(aws.vms) == 1
    aws.grants.clear()
    lines = [("exec", "--name", "box", f"echo {n}") for n in range(13)]
    lines += [(*RUN_IMG, "--exec", f"echo {n}") for n in range(13, 16)]
    children = [aws.cli.start(*line) for line in [*lines, ("ls",), ("gc", "--yes"), ("names",), ("ls", "--remote")]]
    assert [finish(child).stdout for child in children][:16] == [b"%d\n" % n for n in range(16)]
    events = aws.cli.data("history", "box")["events"]
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert sum(event["event"] == "exec" for event in events) == 13
    assert aws.ledger() == aws.alive() == [microvm.NameRegistry().require("box").microvm_id]


# ── Asyncio ─────────────────────────────────────────────────────────────────────────────────────

on_both_daemons = pytest.mark.parametrize("vm", ["ours", "plain"], indirect=True)


def in_a_loop(test):
    """Make a coroutine function a test."""

    @functools.wraps(test)
    def run(*arguments, **named):
        asyncio.run(asyncio.wait_for(test(*arguments, **named), 4 * PATIENCE))

    return run


async def cancel_when(condition, awaitable):
    task = asyncio.ensure_future(awaitable)
    await asyncio.to_thread(eventually, lambda: task.done() or condition(), "it is time to cancel")
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def threads_in(function):
    """How many threads are within a function of this name."""
    stacks = [inspect.getouterframes(frame, 0) for frame in sys._current_frames().values()]
    return sum(any(row.function == function for row in stack) for stack in stacks)


def test_each_twin_is_a_coroutine_function_with_the_signature_of_its_blocking_call():
    owners = [microvm, *filter(inspect.isclass, exported().values())]
    twins = [(owner, name) for owner in owners for name in dir(owner) if name.endswith("_async")]
    assert len(twins) > 100
    for owner, name in twins:
        twin = getattr(owner, name)
        blocking = getattr(owner, name.removesuffix("_async"), owner)  # `create_async` may stand for a constructor
        is_iterated = inspect.isgeneratorfunction(blocking)
        assert (inspect.isasyncgenfunction if is_iterated else inspect.iscoroutinefunction)(twin), name
        assert twin.__name__ == name
        if not isinstance(blocking, property):
            assert inspect.signature(twin).parameters == inspect.signature(blocking).parameters, name


def test_every_call_of_a_session_that_can_wait_has_a_twin():
    at_once = {"direct", "from_record", "name_record", "refused_hosts", "awake", "stay_awake", "keep_awake", "exec"}
    calls = [name for name, _ in inspect.getmembers(microvm.Session, inspect.isfunction) if name[0] != "_"]
    alone = {name for name in calls if not hasattr(microvm.Session, name.removesuffix("_async") + "_async")}
    assert alone == at_once


@on_both_daemons
@in_a_loop
async def test_twins_give_the_results_and_errors_of_their_blocking_calls(vm):
    path = str(vm.workspace / "a")
    await vm.session.upload_file_async(path, b"\0\xff")
    assert await vm.session.download_file_async(path) == b"\0\xff"
    with pytest.raises(microvm.ProtocolError):
        await vm.session.download_file_async(path + "bsent")
    process = await vm.session.spawn_async("echo out; echo err >&2; exit 3", shell=True)
    assert [chunk async for chunk in process.stderr] == [b"err\n"]
    assert list(process.stdout) == [b"out\n"]
    assert (await process.wait_async()).exit_code == 3
    async with vm.session.keep_awake() as awake, await vm.session.tunnel_async(closed_port()) as tunnel:
        assert awake.running and tunnel.running
    assert not (awake.running or tunnel.running)


@in_a_loop
async def test_no_pool_caps_how_many_commands_are_awaited_at_once(vm):
    gate = vm.workspace / "gate"
    with gate.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        script = f"touch $$; flock -s {gate} true"
        calls = [vm.session.run_sync_async(script, shell=True, cwd=str(vm.project)) for _ in range(60)]
        everything = asyncio.gather(*calls)
        await asyncio.to_thread(eventually, lambda: len(os.listdir(vm.project)) == 60, "all have started")
    assert all(result.ok for result in await everything)


@on_both_daemons
@pytest.mark.parametrize("call", ["run_sync_async", "run_to_completion_async"])
@in_a_loop
async def test_a_cancel_kills_the_command_that_its_call_started(vm, call):
    command = unique_sleep()
    await cancel_when(lambda: processes_with(command, whole=True), getattr(vm.session, call)(command.split()))
    wait_for_no_process(command)


@pytest.mark.parametrize("call", ["run_async", "spawn_async", "run_sync_async"])
@in_a_loop
async def test_a_cancel_kills_a_command_whose_start_is_still_on_its_way(vm, serve, call):
    command = unique_sleep()
    is_held, may_pass = threading.Event(), threading.Event()

    def carry(near):
        with dial(vm.daemon.port) as far:
            while data := (source := select.select([near, far], [], [])[0][0]).recv(MIB):
                if command.split()[1].encode() in data:
                    is_held.set()
                    may_pass.wait(PATIENCE)
                (near if source is far else far).sendall(data)

    def let_it_pass_soon():
        if is_held.is_set():
            threading.Timer(0.1, may_pass.set).start()
        return is_held.is_set()

    async with microvm.Session.direct(f"http://127.0.0.1:{serve(carry)}", vm.daemon.token) as session:
        await cancel_when(let_it_pass_soon, getattr(session, call)(command.split()))
    assert may_pass.is_set()
    wait_for_no_process(command)


@in_a_loop
async def test_a_command_with_a_handle_or_an_id_outlives_a_cancel(vm):
    command = unique_sleep()
    exec_id = command.split()[1].replace(".", "-")
    start = vm.session.run_sync_async(f"echo up; {command}", shell=True, exec_id=exec_id)
    await cancel_when(lambda: processes_with(command, whole=True), start)
    handle = vm.session.exec(exec_id)
    await cancel_when(lambda: threads_in("receive"), handle.wait_async())
    heard = []

    async def never_return(event):
        heard.append(event)
        await asyncio.Event().wait()

    await cancel_when(lambda: heard, handle.follow_async(never_return))
    eventually(lambda: not threads_in("follow"), "the waits end")
    assert (await handle.poll_async()).phase == "running"
    assert processes_with(command, whole=True)


@on_both_daemons
@in_a_loop
async def test_cancelled_reads_of_a_stream_lose_and_repeat_nothing(vm):
    script = r"for n in $(seq 25); do printf '%s\303' $n; sleep 0.004; printf '\251'; done"
    chance = random.Random(1)

    async def impatiently(stream):
        items = []
        while True:
            read = asyncio.ensure_future(stream.__anext__())
            await asyncio.wait([read], timeout=chance.choice([0, 0.001, 0.003, 0.05]))
            read.cancel()
            try:
                items.append(await read)
            except StopAsyncIteration:
                return items
            except asyncio.CancelledError:
                assert read.cancelled()

    expected = "".join(f"{n}é" for n in range(1, 26))
    *chunks, end = await impatiently((await vm.session.run_async(script, shell=True)).stream())
    assert ("".join(chunk.text() for chunk in chunks), end.exit_code) == (expected, 0)
    process = await vm.session.spawn_async(script, shell=True)
    assert b"".join(await impatiently(process.stdout)).decode() == expected


@in_a_loop
async def test_a_terminal_goes_on_after_a_cancelled_read(vm):
    program = plant(vm.project, {"quiet": "#!/bin/sh\nexec cat\n"}) / "quiet"
    program.chmod(0o755)
    async with await vm.session.shell_async(program=str(program)) as terminal:
        await cancel_when(lambda: threads_in("_when_ready"), terminal.read_async())
        await terminal.write_async(b"x")
        assert await terminal.read_async() == b"x"


@in_a_loop
async def test_a_cancelled_download_closes_its_connection_and_keeps_the_old_file(vm, serve):
    plant(vm.workspace, {"big": os.urandom(MIB) + b"STALL" + os.urandom(MIB)})
    plant(vm.project, {"big": "old"})
    link = FaultyLink(serve, vm.daemon, b"STALL", silent=True)
    async with microvm.Session.direct(link.url, vm.daemon.token) as session:
        await cancel_when(lambda: not link.left, session.download_to_async(f"{vm.workspace}/big", vm.project / "big"))
    eventually(lambda: not (threads_in("download_to") or threads_in("drain")), "both ends let go")
    assert tree(vm.project) == {"big": "old"}


@on_both_daemons
@needs_git
@pytest.mark.parametrize("verb", ["ls-files", "rev-list", "pack-objects"])
@in_a_loop
async def test_a_cancelled_sync_stops_the_hosts_git_and_can_be_repeated(vm, checkout, monkeypatch, tmp_path, verb):
    command = unique_sleep()
    script = f'#!/bin/sh\ncase "$*" in *" {verb} "*) exec {command} ;; esac\nexec {shutil.which("git")} "$@"\n'
    (plant(tmp_path / "bin", {"git": script}) / "git").chmod(0o755)
    plant(checkout.root, {"ignored.log": ""})
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
        sync = vm.session.sync_dir_async(checkout.root, git=True)
        await cancel_when(lambda: processes_with(command, whole=True), sync)
        wait_for_no_process(command)
    checkout.send()
    assert vm.sh("git status --porcelain; git log --format=%s") == "second\nfirst\n"


@in_a_loop
async def test_a_pull_that_is_cancelled_while_it_writes_is_finished_and_can_be_undone(vm, monkeypatch):
    vm.session.sync_dir(plant(vm.project, {"a": "1", "b": "1", "gone": "1"}))
    vm.sh("printf 2 >a; printf 2 >b; rm gone")
    unlink = os.unlink
    is_deleting = threading.Event()

    def unlink_once_cancelled(path, **options):
        if str(path).endswith("project/gone"):
            is_deleting.set()
            eventually(lambda: threads_in("clear_up"), "the pull is cancelled")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", unlink_once_cancelled)
    await cancel_when(is_deleting.is_set, vm.session.pull_dir_async(vm.project))
    assert vm.session.sync_dir(vm.project).unchanged
    assert tree(vm.project) == {"a": "2", "b": "2"}
    microvm.undo_pull(vm.project)
    assert tree(vm.project) == {"a": "1", "b": "1", "gone": "1"}


@in_a_loop
async def test_a_cancelled_upload_reads_no_more_and_keeps_the_old_file(vm):
    plant(vm.workspace, {"big": "old"})
    sent = []

    def endless():
        while True:
            sent.append(time.sleep(0.005))
            yield os.urandom(MIB)

    await cancel_when(lambda: len(sent) > 12, vm.session.upload_file_async(f"{vm.workspace}/big", endless()))
    eventually(lambda: not (threads_in("upload_file") or threads_in("pieces_of")), "the upload ends")
    assert (vm.workspace / "big").read_text() == "old"


@in_a_loop
async def test_callbacks_run_in_order_on_the_loop_and_may_be_coroutines(vm):
    heard = []

    def plain(chunk):
        heard.append((chunk.data, asyncio.get_running_loop()))

    async def awaited(chunk):
        await asyncio.sleep(0.01)
        plain(chunk)

    for callback in (plain, awaited):
        await vm.session.run_to_completion_async("printf a; sleep 0.01; printf b", shell=True, on_output=callback)
    assert b"".join(data for data, _ in heard) == b"abab"
    assert {loop for _, loop in heard} == {asyncio.get_running_loop()}
    command = unique_sleep()
    with pytest.raises(ZeroDivisionError):
        await vm.session.run_to_completion_async(f"echo; {command}", shell=True, on_output=lambda _: 1 / 0)
    wait_for_no_process(command)


def test_a_coroutine_function_is_refused_where_nothing_would_await_it(vm):
    async def never_run(*_):
        pass

    raised(microvm.InvalidArgError, vm.session.run_to_completion, ["true"], on_output=never_run)
    fan = microvm.FanOut(["a"], region=microvm.LocalPlatform())
    raised(microvm.InvalidArgError, asyncio.run, fan.run_async(never_run))


@needs_namespaces
@pytest.mark.parametrize("ending", ["close", "cancel"])
@in_a_loop
async def test_an_awaited_fan_out_yields_each_outcome_and_ends_every_vm_when_it_is_left(shell, ending):
    fan = microvm.FanOut(["300", "0"], parallel=2, region=microvm.LocalPlatform())
    outcomes = fan.as_completed_async(lambda session, item: session.run_sync(["sleep", item]).ok)
    first = await outcomes.__anext__()
    assert (first.item, first.value) == ("0", True)
    if ending == "close":
        await outcomes.aclose()
    else:
        await cancel_when(lambda: threads_in("as_completed"), outcomes.__anext__())
    assert leftovers(shell.state) == []


@in_a_loop
async def test_a_cancelled_tool_call_kills_its_command(vm):
    command = unique_sleep()
    tools = microvm.McpTools(lambda: vm.session)
    call = tools.run_async(microvm.McpCall(1, "exec", {"command": command}))
    await cancel_when(lambda: processes_with(command, whole=True), call)
    wait_for_no_process(command)
    answer = await tools.run_async(microvm.McpCall(2, "exec", {"command": "echo next"}))
    assert "next" in answer["content"][0]["text"]


@in_a_loop
async def test_a_cancelled_launch_and_a_cancelled_teardown_both_finish(aws):
    async def cancel_twice(operation, awaitable):
        aws.inject("delay", operation)
        task = asyncio.ensure_future(awaitable)
        await asyncio.to_thread(aws.await_answered, operation)
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0.01)
        aws.release()
        with pytest.raises(asyncio.CancelledError):
            await task

    sandbox = await microvm.Sandbox.create_async()
    await cancel_twice("RunMicrovm", sandbox.run_async(image_identifier=aws.image))
    eventually(lambda: sandbox.token_installed, "the launch finishes")
    assert (await sandbox.session.run_sync_async(["true"])).ok
    await cancel_twice("TerminateMicrovm", sandbox.terminate_async())
    eventually(lambda: not (sandbox.leaked or aws.alive()), "the teardown finishes")


@needs_engine
@in_a_loop
async def test_a_cancelled_build_of_a_container_image_stops_its_step(containers):
    if containers.engine.name == "docker" and "podman" in containers.engine.ask("version").stdout.lower():
        pytest.skip("Podman's service builds on when its client has gone")
    command = unique_sleep()
    dockerfile = f"FROM {TEST_IMAGE}\nRUN {command}\n"
    build = microvm.Sandbox(containers).ensure_image_async(dockerfile=dockerfile)
    await cancel_when(lambda: processes_with(command, whole=True), build)
    wait_for_no_process(command)


ASYNC_LAUNCH = """
import asyncio, microvm, sys

async def main():
    async with microvm.Sandbox() as vm:
        await vm.run_async(image_identifier=sys.argv[1])
        await asyncio.sleep(600)

asyncio.run(main())
"""
ASYNC_ABANDONED_TEARDOWN = """
import asyncio, microvm, sys

vm = microvm.Sandbox()
vm.run(image_identifier=sys.argv[1])
loop = asyncio.new_event_loop()
teardown = loop.create_task(vm.terminate_async())
loop.run_until_complete(asyncio.sleep(0))
"""


def test_a_program_that_is_interrupted_twice_in_an_awaited_launch_leaves_no_vm(aws):
    aws.inject("delay", "RunMicrovm")
    child = aws.cli.spawn([sys.executable, "-c", ASYNC_LAUNCH, aws.image])
    aws.await_answered("RunMicrovm")
    for _ in range(2):
        child.send_signal(signal.SIGINT)
        time.sleep(0.1)
    aws.release()
    child.communicate(timeout=PATIENCE)
    assert (len(aws.vms), aws.billing(), aws.ledger()) == (1, [], [])


def test_a_program_that_ends_during_an_awaited_teardown_stays_until_it_is_done(aws):
    aws.cli.spawn([sys.executable, "-c", ASYNC_ABANDONED_TEARDOWN, aws.image]).communicate(timeout=PATIENCE)
    assert (len(aws.vms), aws.billing(), aws.ledger()) == (1, [], [])


@in_a_loop
async def test_a_cancel_kills_an_engines_command_that_does_not_answer(tmp_path, monkeypatch):
    sleep = unique_sleep()
    plant(tmp_path, {"engine": f"#!/bin/sh\nexec {sleep}\n"})
    (tmp_path / "engine").chmod(0o755)
    monkeypatch.setenv("MICROVM_ENGINE", str(tmp_path / "engine"))
    listing = microvm.ContainerPlatform(None, tmp_path).list_images_async()
    await cancel_when(lambda: processes_with(sleep, whole=True), listing)
    await asyncio.to_thread(wait_for_no_process, sleep)


# ── Long waits ──────────────────────────────────────────────────────────────────────────────────


@in_a_loop
async def test_a_cancel_ends_a_wait_for_credentials_and_kills_the_process_that_it_started(aws_keyless):
    command = unique_sleep()
    plant(aws_keyless.scratch, {"aws-config": f"[default]\ncredential_process = {command}\n"})
    platform = microvm.AwsPlatform(fake_aws.REGION)
    first = asyncio.ensure_future(platform.list_async())
    await asyncio.to_thread(eventually, lambda: processes_with(command, whole=True), "the process runs")
    await cancel_when(lambda: threads_in("call") == 2, platform.list_async())
    assert threads_in("call") == 1
    assert processes_with(command, whole=True)
    await cancel_when(lambda: True, first)
    wait_for_no_process(command)


@in_a_loop
async def test_a_cancel_stops_the_packing_of_a_build_context(aws, tmp_path):
    context = plant(tmp_path / "context", {"Dockerfile": "FROM debian\n", "large": ""})
    os.truncate(context / "large", 4 << 30)
    packing = microvm.Sandbox().build_artifact_async(context_dir=context)
    await cancel_when(lambda: threads_in("write_zip"), packing)
    assert not threads_in("write_zip")


def test_a_listener_whose_backlog_stays_full_does_not_hold_a_request_for_ever(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as earlier:
        listener.bind("frozen")
        listener.listen(0)
        earlier.connect("frozen")
        assert microvm.Session.direct(f"unix:{tmp_path}/frozen", "token").probe(0.1) is None


# ── Keeping the work ────────────────────────────────────────────────────────────────────────────

BEFORE_WORK = {"edited": "1\n", "deleted": "1\n"}
WORK_SCRIPT = r"echo 2 >edited; rm deleted; mkdir new; printf '\0\377' >new/binary"
AFTER_WORK = {"edited": "2\n", "new/binary": os.fsdecode(b"\0\xff")}
CLI_ENDINGS = ["SIGINT", "SIGTERM", "SIGHUP", "closed stdout"]
EIGHT_HOURS = 8 * 3600


@pytest.fixture
def work_folder(shell):
    """A project, whose name a hint must quote."""
    return plant(shell.folder / "my project's", BEFORE_WORK)


class BusyRun:
    """A local `run` whose command has done `script`, and goes on printing until it is let go."""

    def __init__(self, shell, *words, script=WORK_SCRIPT):
        self.sleep = unique_sleep()
        chatter = "while [ ! -e /tmp/done ]; do echo; sleep .02; done"
        command = f"{script}; ({self.sleep}; touch /tmp/done) 2>/dev/null & {chatter}"
        self.process = shell.start("run", "--local", *words, "--exec", command)
        self.sleeper = wait_for_process(self.sleep)

    def let_go(self, status):
        """Have the command end by itself, and return what the CLI printed."""
        os.kill(self.sleeper, signal.SIGTERM)
        return finish(self.process, status)

    def interrupt(self, ending):
        """End the CLI in one of CLI_ENDINGS, and return its stderr."""
        if ending == "closed stdout":
            self.process.stdout.close()
            self.process.stdout = None
        else:
            self.process.send_signal(getattr(signal, ending))
        return finish(self.process, 11).stderr


def follow_printed(shell, printed, start, status=0):
    """Paste into a shell, in an empty folder of its own, the last command in backticks that begins with `start`."""
    text = printed.decode() if isinstance(printed, bytes) else printed
    commands = [command for command in re.findall("`([^`]+)`", text) if command.startswith(start)]
    assert commands, text
    script = f'mkdir -p pasted; cd pasted; microvm() {{ {shlex.join(shell.argv)} "$@"; }}; {commands[-1]}'
    return finish(shell.spawn(["sh", "-c", script]), status)


def work_git(shell, folder, *words):
    author = ["-c", "user.name=Me", "-c", "user.email=me@example.com"]
    return finish(shell.spawn(["git", "-C", folder, *author, *words])).stdout.decode()


def commit_work_folder(shell, folder):
    work_git(shell, folder, "init", "-q")
    work_git(shell, folder, "add", "-A")
    work_git(shell, folder, "commit", "-qm", "first")


def without_git(folder):
    return {path: content for path, content in tree(folder).items() if not path.startswith(".git/")}


@needs_git
@needs_namespaces
@pytest.mark.parametrize("ending", CLI_ENDINGS)
def test_an_interrupted_run_pull_leaves_the_folder_and_saves_a_patch_that_applies(shell, work_folder, ending):
    run = BusyRun(shell, work_folder, "--pull", "--quiet")
    said = run.interrupt(ending)
    wait_for_no_process(run.sleep)
    assert (tree(work_folder), leftovers(shell.state)) == (BEFORE_WORK, [])
    follow_printed(shell, said, "git")
    assert tree(work_folder) == AFTER_WORK


@needs_git
@needs_namespaces
def test_a_run_pull_whose_terminal_has_gone_names_its_patch_in_the_history(shell, work_folder):
    sleep = unique_sleep()
    near, far = pty.openpty()
    words = [work_folder, "--local", "--pull", "--exec", f"{WORK_SCRIPT}; {sleep}; true"]
    process = shell.start("run", *words, stdin=far, stdout=far, stderr=far)
    os.close(far)
    wait_for_process(sleep)
    [run] = shell.data("ls")["runs"]
    os.close(near)
    process.send_signal(signal.SIGHUP)
    assert process.wait(PATIENCE) == 11
    events = shell.data("history", run["microvmId"])["events"]
    [patch] = [event["path"] for event in events if event["event"] == "patchSaved"]
    work_git(shell, work_folder, "apply", patch)
    assert (tree(work_folder), mode_of(Path(patch))) == (AFTER_WORK, 0o600)


@needs_namespaces
def test_after_kill_9_of_run_pull_gc_spares_the_vm_and_ls_says_how_to_pull(shell, work_folder):
    elsewhere = ["--state-dir", shell.state / "else where"]
    run = BusyRun(shell, work_folder.name, "--pull", *elsewhere)
    run.process.kill()
    run.process.wait()
    has(shell.data("gc", "--yes", *elsewhere), deleted=[])
    follow_printed(shell, shell("ls", *elsewhere).stdout, "microvm pull")
    assert tree(work_folder) == AFTER_WORK
    shell("gc", "--yes", "--all", *elsewhere)
    wait_for_no_process(run.sleep)
    assert leftovers(elsewhere[1]) == []


@needs_git
def test_an_interrupted_run_pull_on_aws_saves_its_patch_and_then_bills_no_more(aws, work_folder):
    sleep = unique_sleep()
    process = aws.cli.start(*RUN_IMG, work_folder, "--pull", "--json", "--exec", f"{WORK_SCRIPT}; {sleep}; true")
    wait_for_process(sleep)
    process.send_signal(signal.SIGINT)
    failure = json.loads(finish(process, 11).stdout)
    has(failure["data"], kept=False, leaked=[])
    assert (aws.billing(), Path(failure["data"]["patch"]).is_file()) == ([], True)
    follow_printed(aws.cli, failure["suggestions"][0], "git")
    assert tree(work_folder) == AFTER_WORK


@needs_namespaces
def test_a_run_pull_that_can_write_no_patch_keeps_its_vm_and_says_how_to_pull(shell, work_folder):
    run = BusyRun(shell, work_folder, "--pull")
    blocker = shell.state / "patches"
    shutil.rmtree(blocker, ignore_errors=True)
    blocker.write_text("not a folder")
    said = run.interrupt("SIGTERM")
    blocker.unlink()
    follow_printed(shell, said, "microvm pull")
    follow_printed(shell, said, "microvm terminate")
    assert (tree(work_folder), leftovers(shell.state)) == (AFTER_WORK, [])


@needs_namespaces
def test_a_run_pull_that_times_out_brings_home_what_was_done(shell, work_folder):
    script = f"{WORK_SCRIPT}; {unique_sleep()}"
    failure = shell.refusal("ERR_TIMEOUT", "run", work_folder, "--local", "--pull", "--timeout", 2, "--exec", script)
    assert "--timeout" in failure["suggestions"][0]
    assert (tree(work_folder), leftovers(shell.state)) == (AFTER_WORK, [])


@needs_namespaces
def test_a_run_pull_whose_work_is_all_ignored_says_how_to_bring_it_home(shell, work_folder):
    plant(work_folder, {".gitignore": "out/\n"})
    words = ["run", work_folder, "--local", "--pull", "--exec", "mkdir out; echo 1 >out/report"]
    assert b"an ignored path comes home only with --include" in shell(*words).stderr
    assert b"pulled: out" in shell(*words, "--include", "out").stderr
    assert (work_folder / "out/report").read_text() == "1\n"


@needs_namespaces
def test_work_comes_home_before_the_vm_reaches_its_maximum_age(shell, work_folder):
    script = f"{WORK_SCRIPT}; {unique_sleep()}"
    words = [work_folder, "--local", "--pull", "--max-duration-sec", 9, "--exec", script]
    failure = shell.refusal("ERR_TIMEOUT", "run", *words)
    assert ("maximum age" in failure["error"], "--max-duration-sec" in failure["suggestions"][0]) == (True, True)
    assert (tree(work_folder), leftovers(shell.state)) == (AFTER_WORK, [])


@pytest.mark.parametrize(
    "words",
    [["--timeout", 3601], ["--timeout", 61, "--max-duration-sec", 60], ["--timeout", EIGHT_HOURS + 1, "--keep"]],
)
def test_a_timeout_past_the_maximum_age_is_refused_before_any_call_and_its_hint_works(aws, work_folder, words):
    run = [*RUN_IMG, work_folder, "--pull", "--exec", "true"]
    failure = aws.cli.envelope(*run, *words, status=2)
    assert ("maximum age" in failure["error"], aws.calls) == (True, [])
    suggested = re.findall(r"(--[a-z-]+) (\d+)", failure["suggestions"][0])
    aws.cli(*run, *words, *itertools.chain(*suggested))


@needs_git
@needs_namespaces
@pytest.mark.parametrize("is_in_a_repository", [False, True])
def test_after_a_conflict_run_pull_prints_a_command_that_takes_the_vms_side(shell, work_folder, is_in_a_repository):
    if is_in_a_repository:
        work_git(shell, shell.folder, "init", "-q")
    run = BusyRun(shell, work_folder.name, "--pull")
    mine = tree(plant(work_folder, {"edited": "mine\n"}))
    said = run.let_go(16).stderr
    assert (tree(work_folder), leftovers(shell.state)) == (mine, [])
    follow_printed(shell, said, "git")
    assert tree(work_folder) == AFTER_WORK


@needs_namespaces
def test_after_a_conflict_in_a_kept_vm_the_printed_pull_takes_its_side(shell, work_folder):
    run = BusyRun(shell, work_folder.name, "--pull", "--keep", "--vm-name", "box")
    plant(work_folder, {"edited": "mine\n"})
    pulled = follow_printed(shell, run.let_go(16).stderr, "microvm pull")
    assert tree(work_folder) == AFTER_WORK
    follow_printed(shell, pulled.stderr, "microvm pull")
    assert tree(work_folder) == BEFORE_WORK | {"edited": "mine\n"}


@needs_git
@needs_namespaces
@pytest.mark.parametrize(
    ("script", "skipped"),
    [
        ("echo '# new' >microvm.toml", {"microvm.toml": "# new\n"}),
        ("ln -s /etc/hosts away", {"away": Path("/etc/hosts")}),
    ],
)
def test_what_run_pull_skips_is_saved_in_a_patch_that_applies_after_the_pull(shell, work_folder, script, skipped):
    said = shell("run", work_folder, "--local", "--pull", "--quiet", "--exec", f"{WORK_SCRIPT}; {script}").stderr
    assert (tree(work_folder), leftovers(shell.state)) == (AFTER_WORK, [])
    follow_printed(shell, said, "git")
    assert tree(work_folder) == AFTER_WORK | skipped


@needs_namespaces
def test_what_run_pull_skips_in_a_kept_vm_is_saved_by_the_printed_copy(shell, work_folder):
    words = [work_folder, "--local", "--pull", "--keep", "--vm-name", "box", "--exec", "echo '# new' >microvm.toml"]
    follow_printed(shell, shell("run", *words).stderr, "microvm cp")
    [archive] = (shell.folder / "pasted").iterdir()
    with tarfile.open(archive) as saved:
        assert "microvm.toml" in map(os.path.normpath, saved.getnames())


@needs_git
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_while_run_pull_downloads_loses_no_work(aws, work_folder, number):
    sleep = unique_sleep()
    process = aws.cli.start(*RUN_IMG, work_folder, "--pull", "--exec", f"{WORK_SCRIPT}; {sleep}; true")
    sleeper = wait_for_process(sleep)
    aws.calls.clear()
    aws.inject("delay", "/v1/fs/")
    os.kill(sleeper, signal.SIGTERM)
    aws.await_answered("/v1/fs/")
    process.send_signal(number)
    said = finish(process, None).stderr
    aws.release()
    assert tree(work_folder) == BEFORE_WORK
    if number == signal.SIGKILL:
        follow_printed(aws.cli, aws.cli("ls").stdout, "microvm pull")
    else:
        follow_printed(aws.cli, said, "git")
    assert tree(work_folder) == AFTER_WORK


@needs_git
@needs_namespaces
def test_commits_that_run_pull_leaves_on_another_branch_keep_their_vm(shell, work_folder):
    commit_work_folder(shell, work_folder)
    script = f"git checkout -qb side; {WORK_SCRIPT}; git add -A; git commit -qm work; git checkout -q -"
    said = shell("run", work_folder, "--local", "--git", "--pull", "--exec", script).stderr
    assert b"commits on side stayed in the VM" in said
    name = re.search(r"unpulled-\w+", said.decode())[0]
    shell("exec", "git checkout -q side", "--name", name)
    follow_printed(shell, said, "microvm pull")
    assert without_git(work_folder) == AFTER_WORK
    assert "work\n" in work_git(shell, work_folder, "log", "--all", "--format=%s")


@needs_git
@needs_namespaces
def test_an_interrupted_run_pull_brings_its_commits_to_the_branch_that_it_names(shell, work_folder):
    commit_work_folder(shell, work_folder)
    run = BusyRun(shell, work_folder, "--git", "--pull", script=f"{WORK_SCRIPT}; git add -A; git commit -qm work")
    branch = re.search(r"the branch (microvm/[\w-]+)", run.interrupt("SIGINT").decode())[1]
    work_git(shell, work_folder, "merge", "-q", branch)
    assert without_git(work_folder) == AFTER_WORK


@needs_namespaces
def test_what_a_failed_command_deleted_comes_back_by_the_printed_undo(shell, work_folder):
    before = tree(plant(work_folder, {"src/deep/code": "precious"}))
    words = [work_folder.name, "--local", "--pull", "--state-dir", "state/relative"]
    said = shell("run", *words, "--exec", "rm -rf ./*; exit 1", status=13).stderr
    assert tree(work_folder) == {}
    follow_printed(shell, said, "microvm pull")
    assert tree(work_folder) == before


@needs_tomllib
@needs_namespaces
@pytest.mark.parametrize("flags", [[], ["--pull"]])
def test_artifacts_never_replace_a_file_that_was_edited_here_during_the_run(shell, work_folder, flags):
    plant(shell.folder, {"microvm.toml": 'artifacts = ["edited", "out/*"]\n'})
    plant(work_folder, {".gitignore": "out/\n", "out/old": "earlier", "out/touched": "earlier"})
    script = "mkdir out; for name in edited out/old out/touched; do echo vm >$name; done"
    run = BusyRun(shell, work_folder, "--json", *flags, script=script)
    plant(work_folder, {"edited": "mine", "out/touched": "mine"})
    saved = json.loads(run.let_go(16).stdout)["data"]["saved"]
    has(tree(work_folder), **{"edited": "mine", "out/touched": "mine", "out/old": "vm\n"})
    assert tree(saved) == {"edited": "vm\n", "out/touched": "vm\n"}


def life_asked_for(aws):
    """The maximum age, the time until it suspends, how long it may stay so, and whether a request wakes it."""
    launch = aws.sent("RunMicrovm")[0]
    policy = launch.params["idlePolicy"]
    keys = ("maxIdleDurationSeconds", "suspendedDurationSeconds", "autoResumeEnabled")
    return (launch.params["maximumDurationInSeconds"], *(policy[key] for key in keys))


@pytest.mark.parametrize(
    ("words", "life"),
    [
        ([], (3600, 600, 600, False)),
        (["."], (EIGHT_HOURS, 600, EIGHT_HOURS, True)),
        ([".", "--max-duration-sec", 3600], (3600, 600, EIGHT_HOURS, True)),
        ([".", "--max-idle-sec", 120, "--suspended-sec", 600], (EIGHT_HOURS, 120, 600, True)),
    ],
)
def test_a_vm_kept_with_a_project_lives_eight_hours_unless_flags_say_otherwise(aws, work_folder, words, life):
    began = time.time()
    done = aws.cli(*KEEP_AS, "box", *(work_folder if word == "." else word for word in words), "--json")
    assert life_asked_for(aws) == life
    ends_at = json.loads(done.stdout)["data"]["endsAt"]
    assert began - 1 <= ends_at - life[0] <= time.time()
    assert [run["endsAt"] for run in aws.cli.data("ls")["runs"]] == [ends_at]
    for text in (done.stderr.decode(), aws.cli("ls").stdout.decode()):
        assert time.strftime("ends %Y-%m-%d %H:%M UTC", time.gmtime(ends_at)) in text
        assert ("after its last request" in text) == (life[2] < EIGHT_HOURS)


def test_an_agents_vm_with_a_project_asks_for_eight_hours_too(aws, work_folder):
    child = stopped_at(aws, "RunMicrovm", "agent-up", "--vm-name", "box", "--project", work_folder)
    child.send_signal(signal.SIGTERM)
    finish(child, 11)
    assert life_asked_for(aws) == (EIGHT_HOURS, 600, EIGHT_HOURS, True)


@needs_tomllib
@pytest.mark.parametrize("words", [[*KEEP_AS, "box"], ["agent-up", "--vm-name", "box", "--project"]])
def test_the_file_can_shorten_a_kept_vms_life_and_a_flag_wins_over_it(aws, work_folder, words):
    plant(work_folder, {"microvm.toml": "auto-resume = false\nmax-duration-sec = 900\nsuspended-sec = 60\n"})
    flags = ["--config", work_folder / "microvm.toml", "--suspended-sec", 120]
    child = stopped_at(aws, "RunMicrovm", *words, work_folder, *flags)
    child.send_signal(signal.SIGTERM)
    finish(child, 11)
    assert life_asked_for(aws) == (900, 600, 120, False)


def test_a_kept_vm_that_idled_into_suspension_wakes_for_a_pull(aws, work_folder):
    kept = aws.cli.data(*KEEP_AS, "box", work_folder, "--exec", WORK_SCRIPT)
    aws.vms[kept["microvmId"]].suspend(idled=True)
    aws.cli("pull", work_folder, "--name", "box")
    assert tree(work_folder) == AFTER_WORK


@needs_namespaces
@pytest.mark.parametrize("with_project", [True, False])
def test_a_kept_local_sandbox_has_no_deadline(shell, work_folder, with_project):
    folders = [work_folder] if with_project else []
    words = [*folders, "--local", "--keep", "--timeout", 10 * EIGHT_HOURS, "--json"]
    done = shell("run", *words)
    assert json.loads(done.stdout)["data"]["endsAt"] is None
    assert (b"kept: no deadline" in done.stderr, b"no deadline" in shell("ls").stdout) == (True, True)


@needs_namespaces
@pytest.mark.parametrize("ending", CLI_ENDINGS)
def test_a_kept_vm_outlives_an_interrupted_run_and_a_gc(shell, work_folder, ending):
    run = BusyRun(shell, work_folder, "--keep", "--vm-name", "box")
    said = run.interrupt(ending)
    has(shell.data("gc", "--yes"), deleted=[])
    assert shell("exec", "cat edited", "--name", "box").stdout == b"2\n"
    is_still_wanted = ending in ("SIGTERM", "SIGHUP")
    assert (b"left running" in said) == is_still_wanted
    if is_still_wanted:
        os.kill(run.sleeper, signal.SIGTERM)
        follow_printed(shell, said, "microvm exec --stream")
    wait_for_no_process(run.sleep)
    follow_printed(shell, said, "microvm terminate")
    assert leftovers(shell.state) == []


def test_a_nameless_kept_vm_on_aws_outlives_ctrl_c_and_gc_and_is_reached_as_printed(aws, work_folder):
    sleep = unique_sleep()
    process = aws.cli.start(*RUN_IMG, work_folder, "--keep", "--pull", "--exec", f"{WORK_SCRIPT}; {sleep}; true")
    wait_for_process(sleep)
    process.send_signal(signal.SIGINT)
    said = finish(process, 11).stderr.decode()
    has(aws.cli.data("gc", "--yes"), deleted=[])
    token = re.search(r"agentToken: (\S+)", said)[1]
    follow_printed(aws.cli.having(MICROVM_AGENT_TOKEN=token), said, "microvm pull")
    assert tree(work_folder) == AFTER_WORK
    aws.cli("gc", "--yes", "--all")
    assert aws.billing() == []


def left_at_home(said):
    return "\n".join(line for line in said.decode().splitlines() if "left at home" in line)


@needs_namespaces
@pytest.mark.parametrize(
    "words",
    [
        ["run", "--exec", "true"],
        ["run", "--each", "items", "--exec", "true"],
        ["agent-up", "--vm-name", "box", "--project"],
    ],
)
def test_a_launch_names_each_path_that_stays_home_once_held_ones_too(shell, work_folder, words):
    plant(shell.folder, {"items": "a\nb\n"})
    plant(work_folder, {".gitignore": "notes\n", "notes": "private", ".env": "secret"})
    install_agents(shell)
    shell = shell.having("--local", "--state-dir", work_folder / "vm-state", **DUMMY_KEYS)
    shell("run", work_folder, "--pull", "--exec", ": >.gitignore")
    try:
        said = left_at_home(shell(*words, work_folder).stderr)
    finally:
        shell("gc", "--yes", "--all")
    assert [said.count(path) for path in (".env", "notes (held back", "vm-state")] == [1, 1, 1], said


@needs_namespaces
def test_work_under_a_name_that_no_patch_can_hold_keeps_its_vm(shell, work_folder):
    said = shell("run", work_folder, "--local", "--pull", "--exec", f"{WORK_SCRIPT}; echo work >git~1").stderr
    name = re.search(r"unpulled-\w+", said.decode())[0]
    assert (tree(work_folder), shell("exec", "cat git~1", "--name", name).stdout) == (AFTER_WORK, b"work\n")


# ── Upstream's daemon on AWS ────────────────────────────────────────────────────────────────────


@pytest.fixture
def aws_plain(aws):
    aws.images[aws.image]["daemon"] = PLAIN_DAEMON
    return aws


def test_run_pull_brings_the_work_home_from_upstreams_daemon(aws_plain, work_folder):
    has(aws_plain.cli.data(*RUN_IMG, work_folder, "--pull", "--exec", WORK_SCRIPT), kept=False)
    assert (tree(work_folder), aws_plain.billing()) == (AFTER_WORK, [])


def test_run_pull_is_refused_before_the_command_where_nothing_can_list(aws_plain, work_folder, tmp_path):
    words = ["--pull", "--keep", "--launch-env", "PATH=/nowhere", "--exec", f": >{tmp_path}/ran"]
    assert "not run" in aws_plain.cli.refusal("ERR_PRECONDITION", *RUN_IMG, work_folder, *words)["error"]
    assert ((tmp_path / "ran").exists(), aws_plain.billing()) == (False, [])


@needs_tomllib
@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("flags", [[], ["--each", "items"]], ids=["once", "each"])
def test_artifacts_that_cannot_be_downloaded_fail_the_run(aws, work_folder, is_plain, flags):
    if is_plain:
        aws.images[aws.image]["daemon"] = PLAIN_DAEMON
    plant(aws.cli.folder, {"microvm.toml": 'artifacts = ["*.out"]\n', "items": "one\n"})
    done = aws.cli(*RUN_IMG, work_folder, *flags, "--exec", "truncate -s 9G huge.out", status=16)
    assert (b"could not fetch the artifacts" in done.stderr, aws.billing()) == (True, [])


def test_each_fails_and_names_the_item_whose_output_was_lost(aws_plain):
    folder = plant(aws_plain.cli.folder, {"items": "loud\n"})
    script = f"cd {folder}; : >ready; until [ -e go ]; do sleep .01; done; head -c {30 * MIB} /dev/urandom; : >done"
    process = aws_plain.cli.start(*RUN_IMG, "--each", "items", "--exec", script, stdout=subprocess.DEVNULL)
    eventually((folder / "ready").exists, "the command starts")
    process.send_signal(signal.SIGSTOP)
    (folder / "go").touch()
    eventually((folder / "done").exists, "it writes more than that daemon keeps")
    process.send_signal(signal.SIGCONT)
    assert re.search(rb"(?s)loud: [^\n]*dropped \d+ bytes.*0 of 1 succeeded", finish(process, 9).stderr)


# ── Chaos ────────────────────────────────────────────────────────────────────────────────────────


def chaotic_commands(aws, session, rng):
    for n in range(3):
        script = f"echo {n} >>../ran; seq 40000; sleep .02; seq 9 >&2; printf '\\377'; exit {n}"
        result = session.run_sync(script, shell=True)
        assert result.stdout_bytes == b"".join(b"%d\n" % n for n in range(1, 40001)) + b"\xff"
        assert (result.stderr, result.exit_code, result.truncated) == ("1\n2\n3\n4\n5\n6\n7\n8\n9\n", n, False)
    handle, writes = session.run("echo 3 >>../ran; cat", shell=True, stdin=True), []
    for size in (1, 70_000, 1_200_000):
        writes.append(rng.randbytes(size))
        handle.write_stdin(writes[-1])
    handle.close_stdin()
    assert b"".join(event.data for event in handle.stream() if event.kind == "output") == b"".join(writes)
    assert handle.ack().ok
    assert (aws.scratch / "ran").read_text() == "0\n1\n2\n3\n"


def chaotic_files(aws, session, rng):
    content, path = rng.randbytes(rng.choice([1000, 5_000_000])), plant(aws.scratch, {"up": b"old"}) / "up"
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(session.upload_file, str(path), content)
        while concurrent.futures.wait([upload], 0.02).not_done:
            assert path.read_bytes() in (b"old", content)
        upload.result()
    session.move(str(path), f"{path}.moved")
    session.download_to(f"{path}.moved", "down")
    session.remove(f"{path}.moved")
    assert (aws.scratch / "down").read_bytes() == content
    assert list(aws.scratch.glob("up*")) == []


def chaotic_project(aws, session, rng):
    project = plant(aws.scratch / "project", {f"d{n % 3}/f{n}": rng.randbytes(n * 3000) for n in range(9)})
    for turn in range(2):
        session.sync_dir(project)
        assert tree(aws.workspace) == tree(project)
        assert session.run_sync(f"echo x >>d0/f0; rm d1/f{1 + 3 * turn}; seq 9999 >new{turn}", shell=True).ok
        expected = tree(aws.workspace)
        assert [change.change for change in session.pull_dir(project).changes] == ["modified", "deleted", "added"]
        assert tree(project) == expected
        plant(project, {"d0/f3": rng.randbytes(50)}).joinpath(f"d2/f{2 + 3 * turn}").unlink()
    session.download_dir(str(aws.workspace), "copy")
    assert tree(aws.scratch / "copy") == tree(aws.workspace)


@pytest.mark.parametrize("seed", CHAOS_SEEDS)
def test_an_sdk_workflow_loses_and_leaks_nothing_under_aws_chaos(aws, seed):
    aws.api_silence_seconds, rng = 0.1, random.Random(seed)
    aws.chaos(seed, 0.2, [kind for kind in fake_aws.ALL if kind != "silence"])
    with microvm.Sandbox() as sandbox:
        sandbox.ensure_image()
        session = sandbox.run()
        session.request_timeout = 2
        aws.chaos(seed, 0.2)
        for workflow in (chaotic_commands, chaotic_files, chaotic_project):
            workflow(aws, session, rng)
        assert not sandbox.terminate(delete_image=True, delete_log_group=True).leaked
    assert len(aws.vms) == 1
    assert aws.billing() == microvm.collect_garbage(everything=True) == []


@pytest.mark.parametrize("seed", CHAOS_SEEDS[::3])
def test_a_cli_workflow_loses_and_leaks_nothing_under_aws_chaos(aws, seed):
    aws.chaos(seed, 0.25, [kind for kind in fake_aws.ALL if kind != "silence"])
    project, content = plant(aws.scratch / "project", {"log": ""}), random.Random(seed).randbytes(300_000)
    assert aws.cli("run", project, "--keep", "--vm-name", "box", "--exec", "echo 1 >>log; cat log").stdout == b"1\n"
    assert aws.cli("exec", "--name", "box", "--stdin", "echo 2 >>log; tee got", input=content).stdout == content
    for command in ("suspend", "resume"):
        aws.cli(command, "box")
    aws.cli("pull", project, "--name", "box")
    assert tree(project) == {"log": "1\n2\n", "got": os.fsdecode(content)}
    aws.cli("terminate", "box", "--delete-image")
    assert len(aws.vms) == 1
    assert aws.billing() == aws.ledger() == []


# ── Bulk store ──────────────────────────────────────────────────────────────────────────────────

SAMPLE_PIECE = random.Random(1).randbytes(200_000)
SAMPLE_PIECE_FACTS = (len(SAMPLE_PIECE), hashlib.sha256(SAMPLE_PIECE).hexdigest())
STORING_SCRIPT = """
import sys, microvm
store = microvm.AwsPlatform("us-east-1").bulk_store()
store.put(store.reserve(), [b"x"])
print("stored", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def open_store(monkeypatch):
    """Opens the store as a new process would. Its warnings are in `open_store.warnings`."""
    monkeypatch.setattr(microvm, "_LATE_WRITE_SEC", 0)
    stores = []

    def opened():
        platform = microvm.AwsPlatform(fake_aws.REGION)
        platform.on_warning = opened.warnings.append
        stores.append(platform.bulk_store())
        return stores[-1]

    opened.warnings = []
    yield opened
    for store in filter(None, stores):
        store.close()


@pytest.fixture
def guest_s3(monkeypatch):
    """The daemon's S3 client as it starts, with time to connect on a busy machine."""
    monkeypatch.setattr(agentd, "_S3", connections := agentd._S3Connections())
    monkeypatch.setattr(agentd, "_S3_DIAL_SECS", PATIENCE)
    yield agentd
    assert connections.take_idle(None) is None  # which closes them all


def stored_piece(store):
    item = store.reserve()
    store.put(item, [SAMPLE_PIECE[:7], SAMPLE_PIECE[7:]])
    return item


def ledgered(aws):
    return [item for ledger in microvm.Ledger.read_all(str(aws.cli.state)) for item in ledger.leaked]


def slug_of(call, *arguments):
    refusal = raised(agentd.Refusal, call, *arguments)
    assert "X-Amz" not in refusal.detail
    return refusal.slug


def test_a_presigned_url_equals_that_of_the_s3_reference():
    keys = microvm.Credentials("AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY")
    host = {"Host": "examplebucket.s3.amazonaws.com"}
    target = microvm.presign_s3("GET", "/test.txt", host, keys, "us-east-1", "20130524T000000Z", 86400)
    assert target.endswith("&X-Amz-Signature=aeeed9bbccd4d02ee5c0109b86d86835f995330da4c265957d157751f604d404")


@pytest.mark.parametrize("is_versioned", [False, True])
def test_pieces_go_both_ways_and_are_in_the_ledger_until_they_are_gone(aws, open_store, guest_s3, is_versioned):
    bucket, store = aws.buckets[fake_aws.BUCKET], open_store()
    bucket.is_versioned = is_versioned
    aws.inject("lose_reply", "PutObject")
    up, down = stored_piece(store), store.reserve()
    assert {f"s3://{fake_aws.BUCKET}/{item.key}" for item in (up, down)} <= set(ledgered(aws))
    assert guest_s3.fetch_piece(store.url_to_get(up), *SAMPLE_PIECE_FACTS) == SAMPLE_PIECE
    aws.inject("lose_reply", "DeleteObject", times=2)
    aws.inject("lose_reply", "PutObject")
    guest_s3.store_piece(store.url_to_put(down, len(SAMPLE_PIECE)), SAMPLE_PIECE)
    assert store.get(down, *SAMPLE_PIECE_FACTS) == SAMPLE_PIECE
    store.release([up, down, up])
    store.settle()
    assert (bucket.objects, bucket.versions, ledgered(aws), open_store.warnings) == ({}, {}, [], [])


def test_a_url_is_good_for_one_request_of_one_length_for_a_short_time(aws, open_store, guest_s3):
    store = open_store()
    item = store.reserve()
    url = store.url_to_put(item, 3)
    guest_s3.store_piece(url, b"one")
    guest_s3.store_piece(url, b"two")
    assert aws.buckets[fake_aws.BUCKET].objects == {item.key: b"one"}

    url = store.url_to_put(store.reserve(), 3)
    aws.skew = 901
    assert slug_of(guest_s3.store_piece, url, b"old") == "bulk_failed"
    aws.skew = 0
    assert slug_of(guest_s3.store_piece, url, b"longer") == "bulk_unreachable"
    assert "SignatureDoesNotMatch" in aws.violations.pop()


@pytest.mark.parametrize("skew", [3000, -3000])
def test_urls_are_signed_by_the_clock_of_aws(aws, open_store, guest_s3, skew):
    aws.skew = skew
    store = open_store()
    assert guest_s3.fetch_piece(store.url_to_get(stored_piece(store)), *SAMPLE_PIECE_FACTS) == SAMPLE_PIECE


def test_an_object_that_is_not_what_was_sent_is_refused_on_both_sides(aws, open_store, guest_s3):
    store = open_store()
    item = stored_piece(store)
    for size, is_altered in ((10, False), (len(SAMPLE_PIECE) + 1, False), (len(SAMPLE_PIECE), True)):
        aws.alters_objects = is_altered
        raised(microvm.BulkUnavailable, store.get, item, size, SAMPLE_PIECE_FACTS[1])
        assert slug_of(guest_s3.fetch_piece, store.url_to_get(item), size, SAMPLE_PIECE_FACTS[1]) == "bulk_failed"
    assert store.is_usable and not guest_s3.is_s3_unreachable()


@pytest.mark.parametrize("fault", ["absent", "elsewhere", "denied", "refused", "silent"])
def test_a_bucket_that_fails_is_tried_once_and_leaves_nothing(aws, open_store, monkeypatch, fault):
    if fault == "absent":
        aws.buckets.clear()
    elif fault == "elsewhere":
        aws.buckets[fake_aws.BUCKET].region = "eu-west-1"
    elif fault == "denied":
        aws.s3_denied = {"PutObject", "GetObject", "DeleteObject"}
    else:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{aws.dead_port(fault)}")
    store = open_store()
    with contextlib.suppress(microvm.BulkUnavailable):
        store.url_to_put(store.reserve(), 1)
    raised(microvm.BulkUnavailable, stored_piece, store)
    store.close()
    assert (store.is_usable, open_store().is_usable) == (False, False)
    assert ledgered(aws) == open_store.warnings == []


@pytest.mark.parametrize("denied", ["DeleteObject", "DeleteObjectVersion"])
def test_a_role_that_cannot_delete_is_told_so_and_stores_no_more_until_gc(aws, open_store, denied):
    bucket, store = aws.buckets[fake_aws.BUCKET], open_store()
    bucket.is_versioned, aws.s3_denied = True, {denied}
    items = [stored_piece(store), stored_piece(store)]
    store.close()
    assert sorted(aws.ledger()) == sorted(f"s3://{fake_aws.BUCKET}/{item.key}" for item in items)
    raised(microvm.BulkUnavailable, open_store().reserve)
    assert ["microvm gc --yes" in warning for warning in open_store.warnings] == [True, True]

    aws.s3_denied = ()
    assert len(aws.cli.data("gc", "--yes")["deleted"]) == 2
    assert bucket.versions == {}
    assert stored_piece(open_store()).key in bucket.objects


def test_releasing_an_object_ends_its_write_and_deletes_what_landed(aws, open_store):
    store = open_store()
    item = store.reserve()
    aws.inject("delay", "PutObject")
    writing = microvm.Task(lambda: store.put(item, [SAMPLE_PIECE]), scope=item.scope)
    aws.await_answered("PutObject")
    store.release([item])
    assert writing.wait(PATIENCE)
    with pytest.raises(microvm.Cancelled):
        writing.result()
    raised(microvm.BulkUnavailable, store.put, item, [SAMPLE_PIECE])
    store.settle()
    assert aws.billing() == ledgered(aws) == []
    assert store.is_usable


def test_a_request_that_was_given_up_does_not_go_on_arriving():
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # as on a slow line, most waits with the sender
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        origin = microvm.Origin(f"http://127.0.0.1:{listener.getsockname()[1]}")
        pool = microvm.Pool(origin.dial, origin.host, keep=0)
        raised(microvm.RetryableError, pool.request, "PUT", "/", {}, bytes(64 * 1024), 0.2)
        with listener.accept()[0] as connection, connection.makefile("rb") as request:
            raised(ConnectionResetError, request.read)


@pytest.mark.parametrize("ending", ["exit", "interrupt", "kill"])
def test_objects_are_left_alone_while_their_process_lives_and_do_not_outlast_it_and_gc(aws, ending):
    process = aws.cli.spawn([sys.executable, "-c", STORING_SCRIPT])
    assert process.stdout.readline() == b"stored\n"
    assert aws.ledger() == microvm.collect_garbage(delete=True, everything=True) == []
    (key,) = aws.billing()
    if ending != "exit":
        process.send_signal(signal.SIGINT if ending == "interrupt" else signal.SIGKILL)
    process.communicate(timeout=PATIENCE)
    if ending == "kill":
        assert f"s3://{fake_aws.BUCKET}/{key}" in aws.cli.data("gc", "--yes")["deleted"]
    assert aws.billing() == ledgered(aws) == []


def test_only_aws_has_a_store_and_only_with_a_bucket_and_the_users_consent(aws, open_store, monkeypatch):
    assert microvm.LocalPlatform().bulk_store() is microvm.Platform().link("a", "http://127.0.0.1:1").bulk is None
    for value, is_on in {"": True, "1": True, "0": False, " Off": False}.items():
        monkeypatch.setenv("MICROVM_BULK", value)
        assert bool(open_store()) == is_on
    assert "MICROVM_BULK" in aws.cli.having(MICROVM_BULK="maybe").refusal("ERR_INVALID_ARG", *RUN_IMG)["error"]
    monkeypatch.delenv("MICROVM_BULK")
    monkeypatch.delenv("MICROVM_BUCKET")
    assert open_store() is None
    assert aws.calls == []


def test_a_vm_keeps_the_bucket_that_its_launch_named(aws):
    aws.cli(*KEEP_AS, "box", "--bucket", "named")
    assert microvm.Sandbox.from_name(fake_aws.REGION, "box").session.link.bulk.bucket == "named"


@needs_tomllib
def test_a_project_file_cannot_choose_the_bucket(aws):
    (aws.scratch / "microvm.toml").write_text('bucket = "theirs"\n')
    assert "bucket" in aws.cli.refusal("ERR_CONFIG", *RUN_IMG)["error"]


def test_nothing_goes_to_a_strangers_bucket_that_has_the_name_of_setups(aws_empty, open_store, guest_s3):
    bucket = aws_empty.buckets[aws_empty.cli.data("setup")["bucket"]]
    bucket.owner = "999999999999"
    store = open_store()
    assert slug_of(guest_s3.store_piece, store.url_to_put(store.reserve(), 1), b"x") == "bulk_unreachable"
    raised(microvm.BulkUnavailable, stored_piece, store)
    assert bucket.objects == {}


def test_setup_adds_its_expiry_once_beside_other_rules_and_destroy_clears_transfers(aws_empty):
    aws, theirs = aws_empty, b"<Rule><ID>theirs</ID><Filter/><Status>Disabled</Status></Rule>"
    aws.s3_denied = {"GetBucketLifecycleConfiguration"}
    assert b"microvm gc" in aws.cli("setup").stderr
    (bucket,) = aws.buckets.values()
    aws.s3_denied, bucket.lifecycle = (), b"<LifecycleConfiguration>%b</LifecycleConfiguration>" % theirs
    for _ in range(2):
        microvm.AccountSetup(microvm.AwsPlatform(fake_aws.REGION)).create()
    assert theirs in bucket.lifecycle
    assert fake_aws.leaves(bucket.lifecycle)[3:] == [
        ("ID", "microvm-bulk"),
        ("Prefix", "microvm-bulk/"),
        ("Status", "Enabled"),
        ("Days", "1"),
        ("NoncurrentDays", "1"),
    ]
    bucket.objects["microvm-bulk/left"] = b"x"
    assert aws.cli.data("setup", "--destroy")["left"] == []


@pytest.mark.parametrize("denied", ["PutObject", "GetObject", "DeleteObject"])
def test_doctor_says_whether_transfers_will_go_through_s3(aws, monkeypatch, denied):
    monkeypatch.setattr(microvm, "_probe_sandbox", lambda *_: "not tried")
    aws.s3_denied = {denied}
    failed = microvm.diagnose().check("bulk")
    assert (failed.ok, failed.fatal, denied in failed.detail) == (False, False, True)
    aws.s3_denied = ()
    microvm.collect_garbage(delete=True)
    assert f"s3://{fake_aws.BUCKET}/microvm-bulk/" in microvm.diagnose().check("bulk").detail
    monkeypatch.setenv("MICROVM_BULK", "0")
    assert "MICROVM_BULK is off" in microvm.diagnose().check("bulk").detail
    assert aws.billing() == []


def test_warm_connections_are_the_ones_used_and_the_daemon_verifies_s3(aws_tls, open_store, guest_s3, monkeypatch):
    monkeypatch.setattr(microvm, "_ROUTE_WAIT_SEC", PATIENCE)
    store = open_store()
    item = stored_piece(store)
    pool = store._connect().bucket_pool(fake_aws.BUCKET)
    oldest = pool.idle[0]
    eventually(lambda: microvm.socket_ready(oldest.sock, 0), "TLS's session tickets have come")
    del pool.idle[1:]
    store.get(item, *SAMPLE_PIECE_FACTS)
    assert pool.idle == [oldest]

    assert slug_of(guest_s3.fetch_piece, store.url_to_get(item), *SAMPLE_PIECE_FACTS) == "bulk_unreachable"
    guest_s3._S3.__init__()
    monkeypatch.setenv("SSL_CERT_FILE", aws_tls.env["AWS_CA_BUNDLE"])
    assert guest_s3.fetch_piece(store.url_to_get(item), *SAMPLE_PIECE_FACTS) == SAMPLE_PIECE


def test_the_daemon_uses_its_warm_connection_after_session_tickets_came(aws_tls, open_store, guest_s3, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", aws_tls.env["AWS_CA_BUNDLE"])
    store = open_store()
    url = store.url_to_get(stored_piece(store))
    guest_s3.warm_s3(url)
    (warm,) = eventually(lambda: guest_s3._S3._idle.copy(), "the connection is kept")
    eventually(lambda: microvm.socket_ready(warm.wire.socket, 0), "TLS's session tickets have come")
    assert guest_s3.fetch_piece(url, *SAMPLE_PIECE_FACTS) == SAMPLE_PIECE
    assert [idle.wire for idle in guest_s3._S3._idle] == [warm.wire]


@pytest.mark.parametrize("fault", ["silent", "refused", "slow DNS", "no ssl"])
def test_the_daemon_remembers_that_s3_cannot_be_reached(aws, guest_s3, monkeypatch, fault):
    monkeypatch.setattr(agentd, "_S3_DIAL_SECS", 0.05)
    url = f"https://127.0.0.1:{aws.dead_port('silent' if fault == 'silent' else 'refused')}/key?X-Amz-Signature=1"
    if fault == "slow DNS":
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: aws.closed.wait() and [])
    if fault == "no ssl":
        monkeypatch.setitem(sys.modules, "ssl", None)
    assert slug_of(guest_s3.store_piece, url, b"x") == "bulk_unreachable"
    assert guest_s3.is_s3_unreachable()


def test_the_daemon_follows_no_redirect_and_keeps_a_connection_until_a_suspend(serve, guest_s3, monkeypatch):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            requests.append((self.path, self.connection))
            status = b"307 Moved\r\nLocation: /piece" if self.path == "/moved" else b"200 OK"
            self.wfile.write(b"HTTP/1.1 %b\r\nContent-Length: 1\r\n\r\nx" % status)

    base, facts = f"http://127.0.0.1:{serve(Handler)}", (1, hashlib.sha256(b"x").hexdigest())
    for frozen_secs in (0, 0, 3):
        monkeypatch.setattr(agentd, "_frozen_secs", functools.partial(float, frozen_secs))
        assert guest_s3.fetch_piece(f"{base}/piece", *facts) == b"x"
    assert requests[0] == requests[1] != requests[2]
    assert slug_of(guest_s3.fetch_piece, f"{base}/moved", *facts) == "bulk_failed"
    assert len(requests) == 4
    for url in (None, "file:///etc/passwd", base, f"{base}/a b", f"{base}/\r\nA: b", f"{base}99/a"):
        assert slug_of(guest_s3.fetch_piece, url, *facts) == "malformed_request"


# ── Parsers ──────────────────────────────────────────────────────────────────────────────────────

ODD_VALUES = [None, True, -1, 0, 7, 2**70, 1.5, 1e400, "", "x", "\0\ud800\x1b", [], [None], ["x"], {}, {"a": []}]


def random_pieces(rng, data):
    cuts = sorted(rng.randint(0, len(data)) for _ in range(rng.randrange(6)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)])]


def every_split(data):
    """The data whole, a byte at a time, and cut in two at every boundary."""
    return [[data], [bytes([byte]) for byte in data], *([data[:at], data[at:]] for at in range(len(data)))]


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 8])] = rng.choice([b"", b"-", b"\r\n", b"9" * 30, b"\0", rng.randbytes(1)])
    return bytes(data)


def retyped(rng, value):
    """JSON with some of its values swapped for others of any type."""
    if rng.random() < 0.12:
        return rng.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: retyped(rng, item) for key, item in value.items() if rng.random() > 0.03}
    return [retyped(rng, item) for item in value] if isinstance(value, list) else value


def raw_frame(kind, payload):
    payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    return bytes([kind]) + len(payload).to_bytes(4, "big") + payload


def parsed(parser, pieces):
    return [event for piece in pieces for event in parser.feed(piece)]


GAP_DATA = b'data: {"from":1,"to":2}'


@pytest.mark.parametrize(
    ("stream", "count"),
    [
        *((end.join([b"event: gap", GAP_DATA, b"", b""]) * 2, 2) for end in (b"\n", b"\r", b"\r\n")),
        (b"\xef\xbb\xbfevent:gap\n" + GAP_DATA + b"\n\n", 1),
        (b"\xef\xbb\xbf\xef\xbb\xbfevent:gap\n" + GAP_DATA + b"\n\n", 0),
        (b'event: gap\r: note\r\ndata: {"from":1,\ndata\nid: 3\nretry: x\ndata:"to":2}\r\r\n', 1),
        (b"event: exit\nevent: gap\n" + GAP_DATA + b"\n\n", 1),
        (b"event: gap\n\n" + GAP_DATA + b"\n\n", 0),
        (b"event:  gap\n" + GAP_DATA + b"\n\n", 0),
        (b"Event: gap\n" + GAP_DATA + b"\n\n", 0),
        (b"event: gap\n" + GAP_DATA + b"\r\n", 0),
    ],
)
def test_sse_follows_the_html_standard_however_it_is_split(stream, count):
    for pieces in every_split(stream):
        assert parsed(microvm.SseParser(), pieces) == [microvm.Gap(1, 2)] * count


def random_streams(rng):
    """Some events, and the same as raw frames and as SSE."""
    events, frames, sse, offset = [], b"", b"", 0
    for _ in range(rng.randrange(5)):
        kind, data = rng.randint(1, 3), rng.randbytes(rng.randint(1, 9))
        name, stream = "gap" if kind == 3 else "output", "stderr" if kind == 2 else "stdout"
        fields = {"from": offset, "to": offset + len(data), "offset": offset, "stream": stream}
        events.append(microvm.Gap(offset, fields["to"]) if kind == 3 else microvm.OutputChunk(stream, offset, data))
        frames += raw_frame(kind, fields if kind == 3 else data) + raw_frame(0, b"") * rng.randrange(2)
        text = json.dumps({**fields, "output": base64.b64encode(data).decode()})
        sse += rng.choice(["\n", "\r", "\r\n"]).join([":", f"event: {name}", f"data: {text}", "", ""]).encode()
        offset += len(data)
    end = {"offset": offset, "exit_code": 3}
    sse += b"event: exit\ndata: %b\n\n" % json.dumps(end).encode()
    return [*events, microvm.Exit(offset, 3)], frames + raw_frame(4, end), sse


def test_stream_parsers_give_the_same_events_for_any_split_and_refuse_damage_cleanly():
    for seed in FUZZ_SEEDS:
        events, frames, sse = random_streams(rng := random.Random(seed))
        for make, data in ((lambda: microvm.FrameParser(0), frames), (microvm.SseParser, sse)):
            for pieces in every_split(data) if seed < 5 else [random_pieces(rng, data)]:
                assert parsed(make(), pieces) == events, seed
            with contextlib.suppress(microvm.ProtocolError):
                parsed(make(), random_pieces(rng, damaged(rng, data)))


def test_globs_match_as_fnmatch_does_and_any_text_is_a_glob_or_is_refused(shell):
    def chosen(glob, name):
        return microvm.PathGlobs(microvm.Project(shell.folder, exclude=[glob]).options.exclude, "/project").matches(
            name
        )

    for seed in FUZZ_SEEDS:
        rng = random.Random(seed)
        glob = "".join(rng.choices(["a", "b", "+", "(", "*", "?", "[ab]", "[!a]", "[a-c]", "[]a]", "$", "\n"], k=3))
        for name in ("".join(rng.choices("aabbc+(]$\n", k=rng.randint(1, 4))) for _ in range(10)):
            assert chosen(glob, name) == (name == glob or fnmatch.fnmatchcase(name, glob)), (glob, name)
        with contextlib.suppress(microvm.InvalidArgError), warnings.catch_warnings():
            warnings.simplefilter("error")
            chosen("".join(rng.choices("[]{},*?!^-\\/a&|~", k=rng.randint(1, 8))), "a")


@pytest.mark.filterwarnings("error")
def test_a_glob_class_with_two_dashes_is_a_range_and_prints_no_warning():
    globs = microvm.PathGlobs(["[+--]"], "/project")
    assert [name for name in "*+,-a" if globs.matches(name)] == ["+", ",", "-"]


def test_every_mcp_request_gets_one_answer_whatever_lies_between_them():
    def connect():
        raise microvm.PreconditionError("no sandbox")

    call = {"name": "exec", "arguments": {"command": "true", "timeout": 1}, "requestId": 1, "protocolVersion": "x"}
    for seed in FUZZ_SEEDS:
        rng, lines, written = random.Random(seed), [], []
        for method in ("initialize", "tools/list", "tools/call", "notifications/cancelled"):
            message = {"jsonrpc": "2.0", "method": method, "params": call, **({} if "not" in method else {"id": 1})}
            lines.append(json.dumps(retyped(rng, message)).encode())
            lines.append(damaged(rng, json.dumps(message).encode()))
            lines.append(json.dumps({"jsonrpc": "2.0", "id": f"after {method}", "method": "ping"}).encode())
        microvm.McpServer(microvm.McpTools(connect), written.append).serve(io.BytesIO(b"\n".join(lines)))
        answers = [json.loads(line) for line in written]
        assert sum(str(answer["id"]).startswith("after ") for answer in answers) == 4, seed
        assert all(("result" in answer) != ("error" in answer) for answer in answers), seed
        assert all(answer["error"]["code"] != -32603 for answer in answers if "error" in answer), seed


# ── Hostile daemon ───────────────────────────────────────────────────────────────────────────────

FEATURES = "run,acks,login,gzip,pieces,owner,offset,fs,pack,sync,expect,stdin-offset,pty"
HEALTH = {"version": "1", "bootstrapped": True, "disk": {"available_bytes": 1}}
FILE_INFO = {"name": "a", "type": "file", "size": 1, "mode": "644", "mtime": 1.0, "uid": 0, "gid": 0}


def http_head(status=200, features=FEATURES, **headers):
    fields = {"microvms-agentd-version": "1", "agentd-features": features, "connection": "close", **headers}
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode()


def http_reply(body, status=200, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return [http_head(status, content_length=len(body), **headers) + body]


def trickle(head, piece):
    yield head
    while True:
        time.sleep(0.01)
        yield piece


def unpadded_tar(*members):
    """Each member is a name and bytes, or a name, a type and a link's target."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, *rest in members:
            info, content = tarfile.TarInfo(name), rest[0] if len(rest) == 1 else b""
            info.size, (info.type, info.linkname) = len(content), rest if len(rest) == 2 else (tarfile.REGTYPE, "")
            archive.addfile(info, io.BytesIO(content))
        size = archive.offset + 1024
    return buffer.getvalue()[:size]


class HostileDaemon:
    """Answers each request with the pieces that `answer(request line)` gives, and then hangs up."""

    def __init__(self):
        self.answer, self.listener = None, fake_aws.Listener(self.serve, None)
        self.url = f"http://127.0.0.1:{self.listener.port}"

    def serve(self, wire):
        line, headers = wire.head()
        wire.discard(int(headers.get("Content-Length", 0)))
        for piece in self.answer(line):
            wire.sock.sendall(piece)

    def session(self, answer, request_timeout=30, features=FEATURES):
        self.answer = lambda line: http_reply(HEALTH, features=features)
        session = microvm.Session.direct(self.url, "token")
        session.health()
        self.answer, session.request_timeout = answer, request_timeout
        return session


@pytest.fixture
def hostile(shell):
    daemon = HostileDaemon()
    yield daemon
    daemon.listener.close()


@pytest.fixture
def hostile_without_pauses(hostile, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(seconds / 500))
    return hostile


SESSION_CALLS = {
    "health": lambda session: session.health(),
    "run_sync": lambda session: session.run_sync(["true"], timeout=0.3),
    "poll": lambda session: session.exec("x").poll(),
    "ack": lambda session: session.exec("x").ack(),
    "kill": lambda session: session.kill("x"),
    "stdin": lambda session: session.exec("x").write_stdin(b"x"),
    "procs": lambda session: session.procs(),
    "stat": lambda session: session.stat("/a"),
    "list": lambda session: session.list_dir("/"),
    "upload": lambda session: session.upload_file("/a", b"x"),
    "sync": lambda session: session.sync_dir(plant("synced", {"a": "1"})),
    "diff": lambda session: session.diff_dir(plant("diffed", {"a": "1"})),
    "pull": lambda session: session.pull_dir(plant("pulled", {"a": "1"})),
    "shell": lambda session: session.shell(),
}


def outcomes_of(session, calls):
    """Each call's error or None, from calls that run side by side. One that hangs is left out."""
    outcomes = {}

    def attempt(name):
        try:
            outcomes[name] = calls[name](session) and None
        except Exception as error:
            outcomes[name] = error

    threads = [threading.Thread(target=attempt, args=[name], daemon=True) for name in calls]
    deadline = time.monotonic() + 20
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return dict(outcomes)


BROKEN_REPLIES = {
    "nothing": lambda: [],
    "silence": lambda: trickle(b"", b""),
    "not HTTP": lambda: [b"SSH-2.0\r\n\r\n"],
    "endless head": lambda: itertools.chain([b"HTTP/1.1 200 OK\r\n"], itertools.repeat(b"a: b\r\n" * 9999)),
    "trickled head": lambda: trickle(b"HTTP/1.1 200 OK\r\n", b"a"),
    "only interim replies": lambda: [b"HTTP/1.1 100 Continue\r\n\r\n" * 8],
    "endless interim replies": lambda: itertools.repeat(b"HTTP/1.1 100 Continue\r\n\r\n" * 9999),
    "trickled body": lambda: trickle(http_head(), b" "),
    "trickled error": lambda: trickle(http_head(400), b" "),
    "negative length": lambda: [http_head(content_length=-1)],
    "huge length": lambda: [http_head(content_length=10**18), b"{}"],
    "bad chunk": lambda: [http_head(transfer_encoding="chunked"), b"-1\r\n"],
    "false gzip": lambda: http_reply(b"{}", content_encoding="gzip"),
    "deep JSON": lambda: http_reply(b"[" * 100_000, 400),
    "redirect": lambda: http_reply(b"", 307, location="/"),
    "endless throttle": lambda: http_reply(b"", 429),
}


@pytest.mark.parametrize("reply", BROKEN_REPLIES)
def test_a_broken_reply_ends_every_call_in_a_microvm_error(hostile, reply):
    session = hostile.session(lambda line: BROKEN_REPLIES[reply](), request_timeout=0.02)
    outcomes = outcomes_of(session, SESSION_CALLS)
    assert {name for name in SESSION_CALLS if not isinstance(outcomes.get(name), microvm.MicrovmError)} == set()


@pytest.mark.parametrize("features", [FEATURES, FEATURES.replace("expect,", "")], ids=["ours", "released"])
def test_json_of_the_wrong_types_raises_only_microvm_errors(hostile_without_pauses, features):
    group = {"exec_id": "x", "pgid": 1, "started_at": 1, "child_exited": True, "reap": True, "pids": [1]}
    plausible = {**HEALTH, **FILE_INFO, "hooks": [{"hook": "run", "fired_at": 1}], "killed": True}
    plausible |= {"exec_id": "x", "phase": "exited", "exit_code": 0, "stdout": "a", "procs": [group], "offset": 0}
    plausible |= {"entries": [FILE_INFO], "instance": "i", "manifest": "", "found": {"a": "d:755"}, "from": 0, "to": 1}
    plausible |= {"changed": {"b": "l:a", "c": "d"}, "error": "sync_conflict", "detail": "d", "conflicts": ["a"]}
    plausible |= {"folders": {"": {"a": "644:" + "0" * 64, "b": "l:a", "c": "d:755"}, "c": {"e": "?"}}}

    def answer(line):
        body = {key: retyped(rng, value) for key, value in plausible.items()}
        if rng.random() < 0.02:
            return http_reply(b"[" * 100_000)
        if "/v1/run" in line or "/stream" in line:
            frames = raw_frame(3, body) + raw_frame(4, body)
            return http_reply(frames, content_type=microvm.FRAMES_TYPE, features=features)
        return http_reply(body, rng.choice([200] * 9 + [400, 404, 409, 507]), features=features)

    for seed in FUZZ_SEEDS[::5]:
        rng = random.Random(seed)
        with hostile_without_pauses.session(answer, features=features) as session:
            for name, call in SESSION_CALLS.items():
                try:
                    call(session)
                except Exception as error:
                    assert isinstance(error, microvm.MicrovmError), (seed, name)


def test_damaged_aws_replies_raise_only_microvm_errors(hostile_without_pauses, monkeypatch):
    for name, value in {
        "AWS_ENDPOINT_URL": hostile_without_pauses.url,
        **dict.fromkeys(KEY_VARIABLES, "k"),
    }.items():
        monkeypatch.setenv(name, value)
    policy = {"maxIdleDurationSeconds": 60, "suspendedDurationSeconds": 0, "autoResumeEnabled": True}
    vm = {"microvmId": "microvm-1", "state": "RUNNING", "idlePolicy": policy, "imageArn": "a", "name": "n"}
    plausible = {**vm, "items": [vm], "events": [{}], "authToken": {"X-aws-proxy-auth": "t"}, "__type": "a#B"}
    document = b'<?xml version="1.0" encoding="UTF-8"?><R><Code>C</Code><Message>M</Message><Account>1</Account></R>'

    def answer(line):
        body = damaged(rng, document) if rng.random() < 0.3 else retyped(rng, plausible)
        date = damaged(rng, b"Sat, 02 Jan 2027 10:00:00 +0000").decode("latin-1")
        (reply,) = http_reply(body, rng.choice([200, 200, 200, 301, 400, 403, 404, 500]), date=date)
        return [damaged(rng, reply) if rng.random() < 0.1 else reply]

    hostile_without_pauses.answer = answer
    calls = [lambda p: p.get("microvm-1"), lambda p: p.list(), lambda p: p.list_images(), lambda p: p.account]
    calls += [lambda p: p.proxy_token("microvm-1", [1]), lambda p: list(p.log_events("/g"))]
    for seed in FUZZ_SEEDS:
        rng = random.Random(seed)
        try:
            rng.choice(calls)(microvm.AwsPlatform(fake_aws.REGION, retry=(3, 5)))
        except Exception as error:
            assert isinstance(error, microvm.MicrovmError), seed


def test_an_absurd_date_from_aws_is_not_taken_for_clock_skew(aws, hostile, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", hostile.url)
    hostile.answer = lambda line: http_reply({}, 403, date=f"Sat, 02 Jan {'9' * 30} 10:00:00 +0000")
    with pytest.raises(microvm.CredentialsError):
        microvm.AwsPlatform(fake_aws.REGION).list()


class HostileSocket:
    """Delivers exactly these pieces, one to a read, which no real socket promises."""

    def __init__(self, pieces):
        self.pieces = [piece for piece in reversed(pieces) if piece]
        self.settimeout = self.sendall = self.close = self.setsockopt = lambda *_: None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def recv(self, size):
        piece = self.pieces.pop() if self.pieces else b""
        if len(piece) > size:
            self.pieces.append(piece[size:])
        return piece[:size]


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_reply_is_whole_for_any_split_and_refused_for_any_cut(hostile_without_pauses, monkeypatch, chunked, zipped):
    content = b"0\r\n\r\n" + bytes(range(30))
    body, headers = (gzip.compress(content), {"content_encoding": "gzip"}) if zipped else (content, {})
    if chunked:
        body = b"%X;ext=1\r\n%b\r\n%x\r\n%b\r\n0\r\nTrailer: x\r\n\r\n" % (11, body[:11], len(body) - 11, body[11:])
    headers |= {"transfer_encoding": "chunked"} if chunked else {"content_length": len(body)}
    reply = b"HTTP/1.1 100 Continue\r\n\r\n" + http_head(features="", **headers) + body
    session = microvm.Session.direct(hostile_without_pauses.url, "token")
    monkeypatch.setattr(socket, "create_connection", lambda *_: HostileSocket(pieces))
    for pieces in every_split(reply):
        assert session.download_file("/a") == content, pieces
    for end in range(len(reply) - len(body) - 4, len(reply)):
        pieces = [reply[:end]]
        with pytest.raises(microvm.RetryableError):
            session.download_file("/a")


def test_a_cut_download_leaves_the_old_local_file(hostile_without_pauses, tmp_path):
    archive = unpadded_tar(("a", b"new" * 300), ("b", b"new"))
    folder = plant(tmp_path / "out", old := {"a": "old"})
    session = hostile_without_pauses.session(lambda line: [http_head(content_length=1000), bytes(500)])
    with pytest.raises(microvm.RetryableError):
        session.download_to("/a", folder / "a")
    assert tree(folder) == old
    for end in (0, 100, 512, 900, 1536, 2049, 2560):
        hostile_without_pauses.answer = lambda line, end=end: http_reply(archive[:end])
        with pytest.raises(microvm.MicrovmError):
            session.download_dir("/", folder)
        assert tree(folder).items() <= {"a": "old" if end < 1412 else "new" * 300, "b": "new"}.items()


@contextlib.contextmanager
def memory_limit(mib):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] >> 20 < mib
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("call", ["health", "stream", "tar header"])
def test_a_gzip_bomb_is_refused_in_bounded_memory(hostile, call):
    deflater, info = zlib.compressobj(9, wbits=31), tarfile.TarInfo("a")
    info.type, info.size = tarfile.XHDTYPE, 1 << 32
    start = {"tar header": info.tobuf(tarfile.USTAR_FORMAT), "stream": b"data: "}.get(call, b"{")
    first, more = (deflater.compress(data) + deflater.flush(zlib.Z_FULL_FLUSH) for data in (start, b" " * (1 << 20)))
    head = http_head(content_encoding="gzip")
    session = hostile.session(lambda line: itertools.chain([head, first], itertools.repeat(more * 16)))
    calls = {"stream": lambda: list(session.exec("x").stream()), "tar header": lambda: session.download_dir("/", "out")}
    with memory_limit(200), pytest.raises(microvm.ProtocolError):
        calls.get(call, session.health)()


def test_an_archive_of_enormous_names_is_read_in_bounded_memory(hostile):
    member = unpadded_tar(("x" * 60_000, b""))[:-1024]
    session = hostile.session(lambda line: [http_head(), *[member] * 500, bytes(1024)])
    with memory_limit(15), contextlib.suppress(microvm.ProtocolError):
        assert session.download_dir("/", "out") == []


def answering_with(fields, archive=bytes(1024), features=FEATURES):
    """A daemon that refuses every sync, and describes its workspace with these fields."""

    def answer(line):
        if "/v1/sync?" in line:
            return http_reply({"error": "sync_conflict", "detail": "d", "conflicts": ["a"]}, 409, features=features)
        if "/v1/fs/" in line and "DELETE" not in line:
            return http_reply(archive, features=features)
        return http_reply({"instance": "i", **fields}, features=features)

    return answer


@pytest.mark.parametrize(("call", "field"), [("sync", "found"), ("pull", "folders"), ("pull", "changed")])
def test_an_enormously_deep_path_is_refused_in_bounded_memory(hostile, call, field):
    deep = {"a/" * 10_000 + "a": "d:755"}
    features = FEATURES.replace("expect,", "") if field == "changed" else FEATURES
    fields = {field: {"": deep} if field == "folders" else deep}
    session = hostile.session(answering_with(fields, features=features), features=features)
    with memory_limit(15), pytest.raises(microvm.ProtocolError, match="makes no sense"):
        SESSION_CALLS[call](session)


def test_folders_nested_past_the_longest_path_are_refused(hostile):
    name = "n" * 200
    folders = {"/".join([name] * depth): {name: "d:755"} for depth in range(40)}
    with pytest.raises(microvm.ProtocolError, match="makes no sense"):
        SESSION_CALLS["pull"](hostile.session(answering_with({"folders": folders})))


@pytest.mark.parametrize("code", ["", "x", "4755:" + "0" * 64, "644:short", "d:0", "d:999", "l:", "l:a\0b", 7, []])
@pytest.mark.parametrize("call", ["sync", "pull"])
def test_an_entry_that_makes_no_sense_is_refused(hostile, call, code):
    session = hostile.session(answering_with({"found": {"a": code}, "folders": {"": {"a": code}}}))
    with pytest.raises(microvm.ProtocolError, match="makes no sense"):
        SESSION_CALLS[call](session)


@pytest.mark.parametrize("name", ["..", ".", "", "../out", "/", "a\0b", ".git", "\ud800", "x" * 300], ids=ascii)
def test_no_name_in_a_listing_makes_a_pull_write_outside_its_folder(hostile, tmp_path, name):
    entry = "644:" + hashlib.sha256(b"evil").hexdigest()
    fields = {"folders": {"": {name: "d:755"}, **({name: {"x": entry, "l": "l:x"}} if name else {})}}
    archive = unpadded_tar((f"{name}/x".encode(errors="replace").decode(), b"evil"))
    project = plant(tmp_path / "deep/project", {"a": "1"})
    with contextlib.suppress(microvm.MicrovmError):
        hostile.session(answering_with(fields, archive)).pull_dir(project, force=True)
    assert tree(tmp_path / "deep") == {"project/a": "1"}


@pytest.mark.parametrize("frame", [raw_frame(0, b""), raw_frame(1, b"x"), raw_frame(3, {"from": 0, "to": 0})])
def test_a_stream_that_never_ends_cannot_outlast_the_timeout(hostile, frame):
    head = http_head(content_type=microvm.FRAMES_TYPE)
    session = hostile.session(lambda line: itertools.chain([head], itertools.repeat(frame * 100)))
    outcomes = outcomes_of(session, {"run": lambda session: session.run_sync(["true"], timeout=0.1)})
    assert isinstance(outcomes.get("run"), microvm.TimeoutError)


@pytest.mark.parametrize("stall", ["poll", "download"])
def test_a_daemon_that_feigns_progress_cannot_hold_a_call_for_ever(hostile, stall):
    tags = itertools.count()

    def answer(line):
        if stall == "download":  # each attempt gets one byte of a file that has changed again
            return [http_head(content_length=9, etag=next(tags)), b"x"]
        if "/stream" in line:
            return trickle(http_head(content_type=microvm.FRAMES_TYPE), raw_frame(0, b""))
        return http_reply({"exec_id": "x", "phase": "exited", "truncated": True})

    call = SESSION_CALLS["poll"] if stall == "poll" else lambda session: session.download_file("/a")
    outcomes = outcomes_of(hostile.session(answer, request_timeout=0.1), {stall: call})
    assert isinstance(outcomes.get(stall), microvm.MicrovmError)


def is_link_loop(path):
    """A link in a loop leads nowhere, whatever `realpath` makes of it."""
    try:
        os.stat(path)
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def test_no_archive_from_the_vm_reaches_outside_its_target(hostile_without_pauses, tmp_path):
    outside = plant(tmp_path / "deep/outside", {"secret": "kept"})
    parts = [
        "a",
        "a",
        "b",
        "b",
        "..",
        ".",
        "",
        "out",
        "hard",
        "secret",
        ".git",
        ".GIT",
        "outside",
        "é\udcff",
        "x" * 300,
    ]
    session = hostile_without_pauses.session(lambda line: http_reply(archive))

    def path():
        return rng.choice(["", "", "", "./", "../", f"{outside}/"]) + "/".join(rng.choices(parts, k=rng.randint(1, 3)))

    for seed in FUZZ_SEEDS:
        rng, target = random.Random(seed), plant(tmp_path / "deep/target", {".git/config": "kept"})
        (target / "out").symlink_to(outside)
        os.link(outside / "secret", target / "hard")
        kinds = [tarfile.SYMTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE, tarfile.FIFOTYPE]
        members = [(path(), b"evil") if rng.random() < 0.4 else (path(), rng.choice(kinds), path()) for _ in range(8)]
        archive = damaged(rng, unpadded_tar(*members)) if seed % 4 == 0 else unpadded_tar(*members)
        with contextlib.suppress(microvm.MicrovmError):
            session.download_dir("/", target)
        assert sorted(os.listdir(target.parent)) == ["outside", "target"], seed
        assert (os.listdir(outside), tree(outside)) == (["secret"], {"secret": "kept"}), seed
        assert os.listdir(target / ".git") == ["config"], seed
        for folder, folders, files in os.walk(target):
            for made in {os.path.join(folder, name) for name in folders + files} - {str(target / "out")}:
                assert is_link_loop(made) or f"{os.path.realpath(made)}/".startswith(f"{target}/"), (seed, made)
        shutil.rmtree(target)


# ── Bulk downloads ──────────────────────────────────────────────────────────────────────────────

DOWN_NOISE = random.Random(16).randbytes(5 * MIB)
LONG_DOWN_NOISE = DOWN_NOISE * 9  # more than the daemon holds at once


@pytest.fixture
def patient_store(aws, monkeypatch):
    monkeypatch.setattr(microvm, "_ROUTE_WAIT_SEC", PATIENCE)
    monkeypatch.setattr(microvm, "_LATE_WRITE_SEC", 0.2)
    monkeypatch.setattr(microvm, "_SLOW_BUCKET_GRACE_SEC", PATIENCE)
    monkeypatch.setattr(microvm, "_SLOW_WAY_BYTES_PER_SEC", 0)


@contextlib.contextmanager
def vm_with_noise(aws, content=DOWN_NOISE):
    """A session and a file in its VM. Afterwards the bucket and the ledger must be empty."""
    path = plant(aws.workspace, {"noise": content}) / "noise"
    with microvm.Sandbox() as sandbox:
        session = sandbox.run(image_identifier=aws.image)
        yield session, str(path)
    assert aws.billing() == ledgered(aws) == []


def stored_by_vm(aws):
    """The sizes of the objects that were written by URL."""
    puts = [call for call in aws.sent("PutObject") if call.params["Presigned"] and call.status == 200]
    return [len(call.params["Body"]) for call in puts]


def test_each_kind_of_download_comes_mostly_through_the_bucket(aws, patient_store, tmp_path):
    with vm_with_noise(aws) as (session, path):
        session.sync_dir(project := plant(tmp_path / "project", {"a": "1"}))

        def on_disk(call, name):
            call()
            return (tmp_path / name).read_bytes()

        def from_tar():
            with tarfile.open(fileobj=io.BytesIO(session.download_tar(str(aws.workspace)))) as archive:
                return archive.extractfile("noise").read()

        ways = {
            "file": lambda: session.download_file(path, max_bytes=len(DOWN_NOISE)),
            "user": lambda: session.download_file(path, user=os.getuid()),
            "lines": lambda: session.download_file(path, start_line=1),
            "to": lambda: on_disk(lambda: session.download_to(path, tmp_path / "to"), "to"),
            "dir": lambda: on_disk(lambda: session.download_dir(str(aws.workspace), tmp_path / "d"), "d/noise"),
            "pull": lambda: on_disk(lambda: session.pull_dir(project), "project/noise"),
            "tar": from_tar,
            "command": lambda: session.run_sync(["cat", path]).stdout_bytes,
        }
        for name, way in ways.items():
            before = sum(stored_by_vm(aws))
            assert way() == DOWN_NOISE, name
            assert sum(stored_by_vm(aws)) > before, name


def test_a_diff_and_commits_come_through_the_bucket(aws, patient_store, tmp_path):
    project = plant(tmp_path / "project", {"a": "1"})
    for words in (["init", "-b", "main"], ["add", "a"], ["commit", "-m", "first"]):
        git_in(project, *words)
    with vm_with_noise(aws) as (session, _):
        session.sync_dir(project, git=True)
        assert "noise" in str(session.diff_dir(project))
        for_the_diff = len(stored_by_vm(aws))
        script = "git add noise && git commit -qm work && rm noise"
        assert session.run_sync(script, shell=True, cwd=str(aws.workspace)).ok
        branch = session.pull_dir(project).commits.branch
    assert 0 < for_the_diff < len(stored_by_vm(aws))
    assert int(git_in(project, "cat-file", "-s", f"{branch}:noise")) == len(DOWN_NOISE)


@needs_tomllib
def test_a_runs_artifacts_come_through_the_bucket(aws, tmp_path):
    source = plant(tmp_path / "elsewhere", {"noise": DOWN_NOISE}) / "noise"
    project = plant(tmp_path / "project", {"a": "1"})
    plant(aws.cli.folder, {"microvm.toml": 'artifacts = ["*.out"]\n'})
    aws.cli(*RUN_IMG, project, "--exec", f"cp {source} big.out")
    assert ((project / "big.out").read_bytes() == DOWN_NOISE, bool(stored_by_vm(aws))) == (True, True)
    assert aws.billing() == ledgered(aws) == []


def test_the_command_line_copies_through_the_bucket_and_leaves_nothing(aws):
    path = plant(aws.workspace, {"noise": DOWN_NOISE}) / "noise"
    aws.cli(*KEEP_AS, "box")
    done = aws.cli("cp", "--name", "box", f"vm:{path}", "-")
    assert (done.stdout == DOWN_NOISE, b"X-Amz" in done.stderr) == (True, False)
    assert (bool(stored_by_vm(aws)), aws.buckets[fake_aws.BUCKET].objects) == (True, {})
    aws.cli("terminate", "box")
    assert ledgered(aws) == []


def test_any_size_of_text_or_noise_comes_whole_and_a_small_one_costs_no_call(aws, patient_store):
    rng = random.Random(3)
    with vm_with_noise(aws) as (session, path):
        for size in (0, 1024, 64 * 1024 + 1, 300 * 1024, *(rng.randrange(600 * 1024, 3 * MIB) for _ in range(5))):
            for content in (DOWN_NOISE[:size], DOWN_NOISE[: size // 2].hex().encode()):
                Path(path).write_bytes(content)
                assert session.download_file(path) == content, size
                assert session.run_sync(["cat", path]).stdout_bytes == content, size
            assert size > 300 * 1024 or not (aws.sent("/v1/pieces") or aws.sent("Object"))


def test_output_that_follows_a_flood_comes_while_the_command_waits(aws, patient_store):
    with vm_with_noise(aws) as (session, path):
        handle = session.run(["sh", "-c", f"cat {path}; printf ready; read line; echo $line"], stdin=True)
        heard = bytearray()

        def answer_the_prompt(event):
            heard.extend(getattr(event, "data", b""))
            if len(heard) == len(DOWN_NOISE) + 5:
                handle.write_stdin(b"done\n")

        assert handle.follow(answer_the_prompt, timeout=PATIENCE).stdout_bytes == DOWN_NOISE + b"readydone\n"


@pytest.mark.parametrize("why", ["switched off", "no bucket", "released daemon", "no reconnect", "small spool"])
def test_s3_is_not_asked_where_it_may_not_or_should_not_be(aws, monkeypatch, why):
    settings = {"released daemon": {"AGENTD_FEATURES": "run,gzip,offset,acks,pack"}}
    settings["small spool"] = {"AGENTD_MAX_SPOOL_BYTES": str(MIB)}
    aws.images[aws.image]["environmentVariables"] = settings.get(why, {})
    if why == "switched off":
        monkeypatch.setenv("MICROVM_BULK", "0")
    if why == "no bucket":
        monkeypatch.delenv("MICROVM_BUCKET")
    with vm_with_noise(aws) as (session, path):
        if why == "no reconnect":
            events = session.run(["cat", path]).stream(reconnect=False)
            assert b"".join(getattr(event, "data", b"") for event in events) == DOWN_NOISE
        else:
            assert session.run_sync(["cat", path]).stdout_bytes == DOWN_NOISE
        if why not in ("no reconnect", "small spool"):
            assert session.download_file(path) == DOWN_NOISE
    assert aws.sent("/v1/pieces") == aws.sent("Object") == []


@pytest.mark.parametrize("fault", ["absent", "PutObject", "GetObject", "guest refused", "guest silent", "host"])
def test_a_way_through_s3_that_fails_is_tried_once_and_cuts_nothing(aws, patient_store, monkeypatch, fault):
    if fault.startswith("guest"):
        aws.guest_s3 = fault.split()[1]
        aws.images[aws.image]["daemon"] = HERE / "agentd.py"
    elif fault == "host":
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{aws.dead_port('refused')}")
    elif fault == "absent":
        monkeypatch.setenv("MICROVM_BUCKET", "absent")
    else:
        aws.s3_denied = {fault}
    with vm_with_noise(aws, LONG_DOWN_NOISE) as (session, path):
        assert session.download_file(path) == LONG_DOWN_NOISE
        claims = len(aws.sent("/v1/pieces"))
        assert session.download_file(path, end_line=20_000) == b"".join(io.BytesIO(DOWN_NOISE).readlines()[:20_000])
        assert (len(aws.sent("/v1/pieces")), len(aws.sent("GET /v1/fs/file"))) == (claims, 2)


def test_a_download_leaves_a_bucket_that_is_no_quicker_than_the_proxy(aws, patient_store, monkeypatch):
    monkeypatch.setattr(microvm, "_WINDOW_SEC", 0)
    monkeypatch.setattr(microvm, "_SLOW_WAY_BYTES_PER_SEC", microvm.FOREVER)
    with vm_with_noise(aws, LONG_DOWN_NOISE) as (session, path):
        assert session.download_file(path) == LONG_DOWN_NOISE
        assert 0 < len(aws.sent("GetObject")) <= 4
        assert len(aws.sent("GET /v1/fs/file")) == 1


def test_an_altered_object_is_replaced_by_the_daemons_own_piece(aws, patient_store):
    aws.alters_objects = True
    with vm_with_noise(aws) as (session, path):
        assert session.download_file(path) == DOWN_NOISE
    assert (bool(stored_by_vm(aws)), len(aws.sent("GET /v1/fs/file"))) == (True, 1)


def test_lost_replies_and_a_proxy_with_no_connection_to_spare_lose_nothing(aws, patient_store):
    with vm_with_noise(aws) as (session, path):
        for target in ("/v1/pieces", "PutObject", "GetObject", "DeleteObject"):
            aws.inject("lose_reply", target)
        assert session.download_file(path) == DOWN_NOISE
        assert (len(aws.faults) >= 3, len(aws.sent("GET /v1/fs/file"))) == (True, 1)
    aws.max_connections = 1
    with vm_with_noise(aws, LONG_DOWN_NOISE) as (session, path):
        assert session.download_file(path) == LONG_DOWN_NOISE


def test_more_downloads_at_once_than_the_proxy_has_connections_all_come_whole(aws, patient_store):
    with vm_with_noise(aws) as (session, path), ThreadPoolExecutor(12) as pool:
        assert all(pool.map(lambda _: session.download_file(path) == DOWN_NOISE, range(12)))


@pytest.mark.parametrize("route", ["GET /v1/fs/file", "/v1/run"])
def test_a_cut_among_the_pieces_is_resumed_through_the_bucket(aws, patient_store, route):
    with vm_with_noise(aws, LONG_DOWN_NOISE) as (session, path):
        aws.inject("cut_reply", route)
        aws._script[0].chunk = 14
        if route == "/v1/run":
            assert session.run_sync(["cat", path]).stdout_bytes == LONG_DOWN_NOISE
        else:
            assert session.download_file(path) == LONG_DOWN_NOISE
            assert "offset=" in aws.sent(route)[-1].operation
    assert len(aws.faults) == 1


def test_a_reader_that_pauses_keeps_no_object_and_outlasts_its_urls(aws, patient_store):
    with vm_with_noise(aws, LONG_DOWN_NOISE) as (session, path):
        handle = session.run(["cat", path])
        eventually(lambda: not session.health().busy, "the command ends")
        events, heard = handle.stream(), bytearray()
        while not stored_by_vm(aws):
            heard += next(events).data
        eventually(lambda: not ledgered(aws)[1:], "every object is deleted")
        assert len(stored_by_vm(aws)) <= 9
        aws.skew = 1000
        heard += b"".join(getattr(event, "data", b"") for event in events)
        assert heard == LONG_DOWN_NOISE


def test_a_limit_or_a_cancel_stops_the_pieces_and_leaves_the_old_file(aws, patient_store, tmp_path):
    local = plant(tmp_path / "out", {"kept": "old"}) / "kept"
    with vm_with_noise(aws, LONG_DOWN_NOISE) as (session, path):
        error = raised(microvm.ProtocolError, session.download_to, path, local, start_line=1, max_bytes=2 * MIB)
        assert (error.wire_kind, len(stored_by_vm(aws)) <= 10) == ("TooLarge", True)
        aws.inject("delay", "GetObject")
        asyncio.run(cancel_when(lambda: aws.faults, session.download_to_async(path, local)))
        assert (tree(local.parent), threads_in("_piece")) == ({"kept": "old"}, 0)
        aws.release()
        assert session.download_file(path) == LONG_DOWN_NOISE


def notice_part(**fields):
    return raw_frame(1, {"size": MIB, "sha256": "0" * 64, **fields})


EMPTY_MEMBERS = gzip.compress(b"") * 4000
HOSTILE_PARTS = {
    "huge piece": notice_part(size=10**12),
    "tiny piece": notice_part(size=1),
    "odd notice": notice_part(size=[], sha256=7),
    "endless notice": b"\x01\xff\xff\xff\xff",
    "unknown part": raw_frame(9, b""),
    "never stored": notice_part(key="other", url="http://127.0.0.1:1/other", bucket="other"),
    "empty content": notice_part(size=len(EMPTY_MEMBERS), sha256=hashlib.sha256(EMPTY_MEMBERS).hexdigest()),
}


@pytest.mark.parametrize("part", HOSTILE_PARTS)
def test_a_daemon_gets_few_urls_for_notices_that_bring_nothing(aws, hostile, patient_store, monkeypatch, part):
    store = microvm.AwsPlatform(fake_aws.REGION).bulk_store()
    monkeypatch.setattr(microvm.Platform, "bulk_store", lambda _: store)
    monkeypatch.setattr(microvm.Link, "is_remote", True)
    features, claims = FEATURES + ",bulk-down", []

    def answer(line):
        if line.startswith("GET /v1/fs/file"):
            head = http_head(features=features, agentd_pieces="../../x?", agentd_encoding="gzip-members")
            return itertools.chain([head], itertools.repeat(HOSTILE_PARTS[part] * 100))
        claims.append(line)
        return http_reply(EMPTY_MEMBERS if part == "empty content" else b"", features=features)

    with hostile.session(answer, features=features) as session, memory_limit(20):
        error = raised(microvm.ProtocolError, session.download_file, "/a", max_bytes=2 * MIB)
    assert error.wire_kind == "TooLarge"  # once pieces are no longer asked for, its notices count as the file
    store.settle()
    assert len(claims) < 40
    assert {line.split("?")[0] for line in claims} <= {"POST /v1/pieces/..%2F..%2Fx%3F", "GET /v1/health HTTP/1.1"}
    assert all(call.params["Key"].startswith("microvm-bulk/") for call in aws.sent("Object"))
    assert aws.billing() == ledgered(aws) == []


def test_a_claim_that_is_never_answered_cannot_outlast_a_commands_timeout(aws, hostile, patient_store, monkeypatch):
    store = microvm.AwsPlatform(fake_aws.REGION).bulk_store()
    monkeypatch.setattr(microvm.Platform, "bulk_store", lambda _: store)
    features = FEATURES + ",bulk-down"
    head = http_head(features=features, agentd_pieces="1", content_type=microvm.FRAMES_TYPE)

    def answer(line):
        if "/v1/pieces" in line:
            return trickle(b"", b"")
        return itertools.chain([head], itertools.repeat(notice_part())) if "/stream" in line else http_reply({}, 404)

    session = hostile.session(answer, features=features)
    raised(microvm.MicrovmError, session.exec("x").follow, timeout=0.3)
    store.settle()
    assert (threads_in("_piece"), aws.billing(), ledgered(aws)) == (0, [], [])


# ── Bulk uploads ────────────────────────────────────────────────────────────────────────────────

UP_NOISE = random.Random(17).randbytes(4 * MIB)
NOISY_PROJECT = {"a/noise": UP_NOISE, "b.txt": "text", "link": Path("b.txt"), "z": UP_NOISE[::-1]}


@contextlib.contextmanager
def vm_for_uploads(aws):
    """A session. Afterwards the bucket and the ledger must be empty."""
    with microvm.Sandbox() as sandbox:
        yield sandbox.run(image_identifier=aws.image)
    assert aws.billing() == ledgered(aws) == []


def put_by_client(aws):
    """The content of each object that the client has written."""
    return [gzip.decompress(call.params["Body"]) for call in aws.sent("PutObject") if call.status == 200]


def bytes_through_proxy(aws):
    return sum(call.params["length"] for call in aws.calls if call.service == "endpoint")


def upload_arrives(aws, session, content=UP_NOISE):
    session.upload_file(f"{aws.workspace}/file", content)
    return (aws.workspace / "file").read_bytes() == content


def await_staged(aws, ending):
    eventually(lambda: any(ending in content for content in put_by_client(aws)), "the project is in the bucket")


def test_each_kind_of_upload_goes_mostly_through_the_bucket(aws, patient_store, tmp_path):
    there = aws.workspace
    here = plant(tmp_path / "here", {"noise": UP_NOISE})
    with tarfile.open(tmp_path / "tar", "w") as archive:
        archive.add(here / "noise", "noise")
    with vm_for_uploads(aws) as session:
        ways = {
            "file": lambda: session.upload_file(f"{there}/file/noise", here / "noise"),
            "user": lambda: session.upload_file(f"{there}/user/noise", UP_NOISE, user=os.getuid()),
            "tar": lambda: session.upload_tar(f"{there}/tar", tmp_path / "tar"),
            "dir": lambda: session.upload_dir(here, f"{there}/dir"),
            ".": lambda: session.sync_dir(here),
        }
        for name, way in ways.items():
            before = bytes_through_proxy(aws)
            way()
            assert (there / name / "noise").read_bytes() == UP_NOISE, name
            assert bytes_through_proxy(aws) - before < MIB / 2, name
        assert session.sync_dir(here).unchanged


def test_any_size_of_text_or_noise_goes_up_whole_and_a_small_one_costs_no_call(aws, patient_store):
    with vm_for_uploads(aws) as session:
        for content in (b"", UP_NOISE[: MIB // 2], UP_NOISE[:1_000_000], PROSE * 3):
            assert upload_arrives(aws, session, content)
        assert aws.sent("PutObject") == []
        for content in (UP_NOISE[:MIB], UP_NOISE[: 2 * MIB + 1], bytes(65 * MIB) + UP_NOISE, UP_NOISE * 5):
            before = len(aws.sent("PutObject"))
            assert upload_arrives(aws, session, content)
            assert len(aws.sent("PutObject")) > before


@pytest.mark.parametrize("why", ["off", "no bucket", "missing bucket", "older daemon", "PutObject", "GetObject"])
def test_an_upload_goes_through_the_proxy_where_the_bucket_cannot_be_used(aws, patient_store, monkeypatch, why):
    if why == "off":
        monkeypatch.setenv("MICROVM_BULK", "0")
    elif why == "no bucket":
        monkeypatch.delenv("MICROVM_BUCKET")
    elif why == "missing bucket":
        monkeypatch.setenv("MICROVM_BUCKET", "not-there")
    elif why == "older daemon":
        aws.images[aws.image]["environmentVariables"]["AGENTD_FEATURES"] = agentd.FEATURES.replace(",bulk-up", "")
    else:
        aws.s3_denied = [why]
    with vm_for_uploads(aws) as session:
        assert upload_arrives(aws, session)
        assert len(UP_NOISE) < bytes_through_proxy(aws) < 1.01 * len(UP_NOISE)
        if why in ("off", "no bucket", "older daemon"):
            assert aws.sent("PutObject") == []


def test_a_vm_that_cannot_reach_s3_is_offered_one_upload_there_and_no_more(aws):
    aws.guest_s3 = "silent"
    aws.images[aws.image]["daemon"] = HERE / "agentd.py"
    plant(".", {"noise": UP_NOISE})
    aws.cli(*KEEP_AS, "box")
    for name in ("first", "second"):
        before = len(aws.sent("PutObject"))
        aws.cli("cp", "--name", "box", "noise", f"vm:{aws.workspace}/{name}")
        assert (aws.workspace / name).read_bytes() == UP_NOISE
    assert len(aws.sent("PutObject")) == before
    assert aws.buckets[fake_aws.BUCKET].objects == {}
    aws.cli("terminate", "box")


@pytest.mark.parametrize("fault", ["altered", "expired"])
def test_no_byte_of_an_object_that_is_wrong_is_used(aws, patient_store, monkeypatch, fault):
    with vm_for_uploads(aws) as session:
        aws.alters_objects = fault == "altered"
        if fault == "expired":
            monkeypatch.setattr(microvm, "_BULK_URL_SEC", 0)
        assert upload_arrives(aws, session)
        assert [call.status for call in aws.sent("references=true")] == [424]


def test_lost_replies_and_cut_requests_on_either_way_change_no_byte(aws, patient_store):
    with vm_for_uploads(aws) as session:
        for kind in ("lose_reply", "cut_request", "html_5xx"):
            for target in ("PutObject", "GetObject", "references=true"):
                aws.inject(kind, target)
            assert upload_arrives(aws, session, kind.encode() + UP_NOISE)
        assert len(aws.faults) >= 9


def test_a_failure_halfway_sends_only_the_rest_through_the_proxy(aws, patient_store):
    def body():
        yield from (UP_NOISE, UP_NOISE)
        eventually(lambda: any(call.status == 204 for call in aws.sent("references=true")), "some has landed")
        aws.alters_objects = True
        yield UP_NOISE

    with vm_for_uploads(aws) as session:
        session.upload_file(f"{aws.workspace}/file", body())
        assert (aws.workspace / "file").read_bytes() == UP_NOISE * 3
        assert len(UP_NOISE) < bytes_through_proxy(aws) < 3 * len(UP_NOISE)


def test_an_upload_is_kept_open_while_its_pieces_are_slow_to_reach_the_bucket(aws, patient_store, monkeypatch):
    monkeypatch.setattr(microvm, "_SIGN_OF_LIFE_SEC", 0.02)
    with vm_for_uploads(aws) as session, concurrent.futures.ThreadPoolExecutor() as pool:
        aws.inject("delay", "PutObject")
        arrives = pool.submit(upload_arrives, aws, session)
        eventually(lambda: [call.params["length"] for call in aws.sent("PUT /v1/fs")].count(0) > 2, "it is kept open")
        aws.release()
        assert arrives.result()


def test_an_upload_leaves_a_bucket_that_is_slower_than_the_proxy(aws, patient_store, monkeypatch):
    monkeypatch.setattr(microvm, "_SLOW_BUCKET_GRACE_SEC", 0)
    monkeypatch.setattr(microvm, "_PROXY_BYTES_PER_SEC", 10**9)
    with vm_for_uploads(aws) as session:
        aws.inject("delay", "PutObject", 100)
        assert upload_arrives(aws, session)
        assert bytes_through_proxy(aws) > len(UP_NOISE)
        assert session._transport.link.bulk.is_usable
        aws.release()


def test_a_slow_line_gets_small_pieces_and_few_at_a_time(aws, patient_store, monkeypatch):
    monkeypatch.setattr(microvm, "_WINDOW_SEC", 0)
    monkeypatch.setattr(microvm, "_SIGN_OF_LIFE_SEC", 0.02)
    with vm_for_uploads(aws) as session, concurrent.futures.ThreadPoolExecutor() as pool:
        assert upload_arrives(aws, session, UP_NOISE * 2)
        assert max(map(len, put_by_client(aws))) < MIB
        aws.inject("delay", "PutObject", 2)
        before = len(aws.sent("PutObject"))
        arrives = pool.submit(upload_arrives, aws, session)
        eventually(lambda: len(aws.faults) == 2 and threads_in("passing"), "two pieces are on their way")
        assert len(aws.sent("PutObject")) == before + 2
        aws.release()
        assert arrives.result()


def test_an_upload_that_fails_or_is_cancelled_keeps_the_old_file_and_leaves_no_object(aws, patient_store):
    path = plant(aws.workspace, {"file": "old"}) / "file"

    def failing():
        yield from (UP_NOISE, UP_NOISE)
        raise ZeroDivisionError

    with vm_for_uploads(aws) as session:
        raised(ZeroDivisionError, session.upload_file, str(path), failing())
        refusal = raised(microvm.ProtocolError, session.upload_file, f"{path}/below", UP_NOISE)
        assert "X-Amz" not in str(refusal)
        before = len(aws.sent("references=true"))
        upload = session.upload_file_async(str(path), itertools.repeat(UP_NOISE))
        asyncio.run(cancel_when(lambda: len(aws.sent("references=true")) > before, upload))
        eventually(lambda: not (threads_in("_make") or aws.buckets[fake_aws.BUCKET].objects), "it is cleared away")
    assert path.read_text() == "old"


def test_a_project_is_in_the_bucket_before_its_vm_exists_and_is_not_sent_again(aws):
    project = plant(aws.scratch / "project", NOISY_PROJECT)
    aws.inject("delay", "RunMicrovm")
    child = aws.cli.start(*RUN_IMG, project, "--exec", "true")
    await_staged(aws, UP_NOISE[::-1][-99:])
    eventually(lambda: aws.faults, "the launch is held")
    aws.release()
    finish(child)
    assert tree(aws.workspace) == tree(project)
    assert sum(map(len, put_by_client(aws))) + bytes_through_proxy(aws) < 2.01 * len(UP_NOISE)
    assert aws.billing() == aws.ledger() == []


@pytest.mark.parametrize("connectors", [[], [VPC_CONNECTOR]])
def test_a_launch_waits_for_a_long_early_upload_unless_the_vm_may_not_reach_it(
    aws, patient_store, monkeypatch, connectors
):
    monkeypatch.setattr(microvm, "_LEFT_AT_LAUNCH_BYTES", 0)
    monkeypatch.setattr(microvm, "_LEFT_AT_LAUNCH_SEC", 0)
    monkeypatch.setattr(microvm, "BULK_CONNECTIONS", 1)
    project = microvm.Project(plant(aws.scratch / "project", {"noise": UP_NOISE * 4}))
    project.check()
    aws.inject("delay", "PutObject")
    with microvm.Sandbox() as sandbox, sandbox.uploading(project), concurrent.futures.ThreadPoolExecutor() as pool:
        launch = pool.submit(sandbox.run, image_identifier=aws.image, egress_network_connectors=connectors)
        eventually(lambda: aws.faults and (launch.done() or threads_in("await_nearly_done")), "it has run or waits")
        if connectors:
            launch.result(PATIENCE)
        assert len(aws.vms) == len(connectors)
        aws.release()
        launch.result().sync_dir(project)
    assert (aws.workspace / "noise").read_bytes() == UP_NOISE * 4


def test_a_failed_launch_leaves_nothing_of_the_project_in_the_bucket(aws):
    project = plant(aws.scratch / "project", NOISY_PROJECT)
    aws.memory_quota = 0
    aws.inject("delay", "RunMicrovm")
    child = aws.cli.start(*RUN_IMG, project, "--exec", "true")
    eventually(lambda: put_by_client(aws) and aws.faults, "the upload has begun")
    aws.release()
    finish(child, microvm.PlatformError.exit_code)
    assert aws.billing() == aws.ledger() == []


def test_what_stays_home_never_goes_into_the_bucket_early(aws, patient_store, monkeypatch):
    home = [".env", "ignored", "excluded", "by_file", "held", "state/token", "key"]
    files = dict.fromkeys(home, "STAYS HOME") | {".gitignore": "ignored\nheld\n", **NOISY_PROJECT}
    files["key"] = "-----BEGIN " + "RSA PRIVATE KEY-----\n" + "QUJD" * 16 + "\nSTAYS HOME"
    root = plant(aws.scratch / "project", files)
    monkeypatch.setenv("MICROVM_STATE_DIR", str(root / "state"))
    excluded = ["excluded", str(root / "by_file")]
    with microvm.Sandbox() as sandbox:
        session = sandbox.run(image_identifier=aws.image)
        session.sync_dir(root, exclude=excluded)
        plant(aws.workspace, {".gitignore": "ignored\n"})
        session.pull_dir(root)
    aws.calls.clear()
    project = microvm.Project(root, exclude=excluded)
    with microvm.Sandbox() as sandbox, sandbox.uploading(project):
        await_staged(aws, UP_NOISE[::-1][-99:])
        sandbox.run(image_identifier=aws.image).sync_dir(project, full=True)
    assert b"STAYS HOME" not in b"".join(put_by_client(aws))
    assert sum(map(len, put_by_client(aws))) < 2.01 * len(UP_NOISE)


def test_a_file_that_changes_after_the_early_upload_lands_as_it_is_now(aws, patient_store):
    many = {f"m/{number}": random.Random(number).randbytes(MIB // 4) for number in range(64)}
    root = plant(aws.scratch / "project", {"a": "old", "gone": "old", **many, "z": "THE END"})
    for path in root.rglob("*"):
        os.utime(path, (1e9, 1e9))  # a header has a say in where the cuts fall
    project = microvm.Project(root)
    with microvm.Sandbox() as sandbox, sandbox.uploading(project):
        await_staged(aws, b"THE END")
        plant(root, {"a": "new, and longer" * 99})
        (root / "gone").unlink()
        session = sandbox.run(image_identifier=aws.image)
        session.sync_dir(project)
        assert tree(aws.workspace) == tree(root)
        assert (session.diff_dir(root).changes, session.sync_dir(root).unchanged) == ([], True)
    assert sum(map(len, put_by_client(aws))) < 22 * MIB


def test_a_history_goes_early_too(aws, patient_store):
    if not shutil.which("git"):
        pytest.skip("needs git")
    root = plant(aws.scratch / "project", {"noise": UP_NOISE, "z": "THE END"})
    for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "first"]):
        git_in(root, *words)
    project = microvm.Project(root, options=microvm.ProjectOptions(git=True))
    with microvm.Sandbox() as sandbox, sandbox.uploading(project):
        await_staged(aws, b"THE END\0")
        session = sandbox.run(image_identifier=aws.image)
        session.sync_dir(project)
        assert session.run_sync(["git", "status", "--porcelain"], cwd=session.workspace).stdout == ""
    assert sum(map(len, put_by_client(aws))) + bytes_through_proxy(aws) < 2.02 * len(UP_NOISE)


def test_each_sends_a_project_once(aws):
    project = plant(aws.scratch / "project", NOISY_PROJECT)
    plant(".", {"items": "1\n2\n3\n"})
    script = f"cmp z {project}/z && cmp a/noise {project}/a/noise"
    aws.cli(*RUN_IMG, project, "--each", "items", "--parallel", 2, "--exec", script)
    assert sum(map(len, put_by_client(aws))) + bytes_through_proxy(aws) < 2.02 * len(UP_NOISE)
    assert aws.billing() == aws.ledger() == []


def test_a_fan_out_sends_the_same_content_once_for_hours_and_again_if_the_bucket_loses_it(aws, patient_store):
    def work(session, item):
        if item == "hours later":
            aws.skew += 3 * 3600
            session.platform.list()  # from which the client learns the time
        if item == "lost":
            aws.buckets[fake_aws.BUCKET].objects.clear()
        before = bytes_through_proxy(aws), sum(map(len, put_by_client(aws)))
        assert upload_arrives(aws, session)
        (aws.workspace / "file").unlink()
        after = bytes_through_proxy(aws), sum(map(len, put_by_client(aws)))
        return [round((new - old) / len(UP_NOISE)) for old, new in zip(before, after)]

    items = ["first", "second", "hours later", "lost", "next", "last"]
    outcomes = microvm.FanOut(items, parallel=1, image_identifier="img").run(work)
    assert [row.error or row.value for row in outcomes] == [[0, 1], [0, 0], [0, 0], [1, 0], [0, 1], [0, 0]]
    assert aws.billing() == ledgered(aws) == []


def test_a_fan_out_keeps_to_the_bucket_when_its_credentials_are_replaced(aws_container, patient_store):
    aws = aws_container

    def work(session, _item):
        expire_every_identity(aws)
        assert upload_arrives(aws, session)
        expire_every_identity(aws)
        assert session.download_file(f"{aws.workspace}/file") == UP_NOISE
        return session._transport.link.bulk.is_usable

    outcomes = microvm.FanOut(range(3), parallel=1, image_identifier="img").run(work)
    assert [row.error or row.value for row in outcomes] == [True] * 3
    assert aws.billing() == ledgered(aws) == []


def test_an_upload_of_text_is_refused(aws):
    with vm_for_uploads(aws) as session:
        for text in (io.StringIO("text"), io.StringIO(), ["text"]):
            assert '"rb"' in raised(microvm.InvalidArgError, session.upload_file, f"{aws.workspace}/file", text).hint
    assert not (aws.workspace / "file").exists()


# ── Examples ────────────────────────────────────────────────────────────────────────────────────
# Their harnesses are not installed here. .ci/run has mypy check their calls into the SDK.


@pytest.mark.parametrize("name", ["inspect_provider.py", "harbor_environment.py"])
def test_a_provider_uses_only_public_names_that_exist(name, tmp_path):
    sandbox = microvm.Sandbox.local(state_dir=tmp_path)
    public = {
        "microvm": microvm.__all__,
        "vm": dir(sandbox),
        "platform": dir(sandbox.platform),
        "session": dir(microvm.Session),
        "result": dir(microvm.ExecResult("id", "exited")),
    }
    used = set()
    for node in ast.walk(ast.parse((HERE / "examples" / name).read_bytes())):
        if isinstance(node, ast.Attribute):
            used.add((ast.unparse(node.value).rpartition(".")[2], node.attr))
    for owner, names in public.items():
        members = {member for found, member in used if found == owner}
        assert members
        assert members <= {member for member in names if not member.startswith("_")}


def check_default_user(session):
    assert session.run_sync("id -un; echo mine > /workspace/file", shell=True).stdout == "nobody\n"
    assert session.download_file("/workspace/file") == b"mine\n"
    assert session.run_sync(["id", "-un"], user="root").stdout == "root\n"
    assert session.discovery().default_user == "nobody"


@needs_namespaces
def test_a_local_launch_chooses_the_default_user(tmp_path):
    with microvm.Sandbox.local(state_dir=tmp_path) as sandbox:
        check_default_user(sandbox.run(default_user="nobody"))


@needs_engine
def test_a_containers_launch_chooses_the_default_user(containers):
    _, session = launch_container(containers, default_user="nobody")
    check_default_user(session)


def test_a_launch_on_aws_cannot_choose_the_default_user(aws):
    with pytest.raises(microvm.InvalidArgError, match="AGENTD_DEFAULT_USER"):
        microvm.Sandbox().run(image_identifier="img", default_user="nobody")
    assert aws.calls == []


@pytest.mark.parametrize("user", ["", "a:b", "a\0", 1000])
def test_a_default_user_is_a_name(tmp_path, user):
    with pytest.raises(microvm.InvalidArgError, match="default_user"):
        microvm.Sandbox.local(state_dir=tmp_path).run(default_user=user)
