#!/usr/bin/env python3
"""microvm: run commands, projects and coding agents in AWS Lambda MicroVMs, or in a local sandbox.

    python3 microvm.py run --local --exec "echo hello"

    with microvm.Sandbox.local() as vm:
        print(vm.run().run_sync(["echo", "hello"]).stdout)

Building an image, running locally, tunnels, shells and Bedrock tokens need agentd.py beside this file.

Where to start: `Sandbox` is one VM's life, `Session` is what a running VM can do, and `__all__` is the SDK.
Search for "# ── Name" to reach a section. Each uses only those above it, and none of their `_private` names.

Base
    Errors                   one class for each exit code
    Lazy imports             modules that load at first use, and agentd.py
    Records                  `@record`, and records to and from JSON
    Checks                   of numbers, text and variables
    Options                  a row that declares an option once; `@takes`
    Text and files           printable text, atomic writes, small helpers
    Forks                    what a child process leaves to its parent
    Threads                  `Task`, the only way that one is started
    Spooled output           output that waits on disk, and JSON that is written a piece at a time
    Globs                    patterns as regular expressions

HTTP and AWS
    AWS config               the shared config and credentials files
    Platform facts           AWS's limits, and the shapes of its names
    Regions                  regions and their partitions
    Sizes                    a VM's memory and CPU
    HTTP messages            framing over a socket
    HTTP connections         proxy, TLS and the pool
    Retries                  `Backoff`, and who decides to try again
    Signing                  SigV4
    AWS calls                one signed call, and when it is retried
    Credentials              the provider chain

Images
    Dockerfiles              reading, checking, generating and wrapping them
    Build inputs             the daemon, a context folder, a project's lockfile
    Images                   a build's options, their hash and their zip

State
    State files              the state directory, its JSON files and locks
    Ledger                   a run's undo list, written before each thing is made
    Names                    the records by which kept VMs are reached
    History                  what was asked of each VM

Platforms
    Launch options           `LaunchOptions`, and the secrets of one launch
    Platform                 the seam between backends; `Link`, and a VM's one state
    AWS requests             our options as AWS's JSON
    AWS control plane        the MicroVM operations
    AWS images               building and deleting one
    AWS platform             the backend, and the link through its proxy
    Local sandboxes          starting the supervisor in agentd.py
    Local platform           the same lifecycle, on this machine
    Choosing a platform      from a record, an id or the environment

Daemon client
    Daemon replies           health, and a status as an error
    Transport                requests to one daemon, and when each is retried
    Keep-awake               polling while nobody waits
    Exec output              events and results
    Output parsers           raw frames and server-sent events
    Exec options             `ExecOptions`, and how one such as `user` reaches the child
    Upload pieces            a large body as several requests
    Dialect                  the one place that knows a daemon's features
    Following a command      each byte once, across dropped connections
    Commands                 handles, stdin, and the ways to run one
    File commands            what sh and coreutils can say of files, where a daemon has no route for it
    Files                    single files and archives
    Local paths              which names from a VM are safe here
    Archives                 packing a tree, and reading an untrusted tar
    Unpacking                writing a VM's files, never through a link
    Trees                    whole folders, up and down

Workspace
    Line matching            which lines of a file changed, in linear time
    Patches                  one file's change in git's format
    Entries                  what is at a path; `reconcile`, the one conflict rule
    Ignore rules             .gitignore, as git reads it
    Repositories             a repository's tracked files and settings
    Project options          include, exclude and git, as flags and in microvm.toml
    Selection                the table of which paths travel and which stay home
    Host git                 running it, and what a history must not hold
    Sending history          one branch as a repository of its own
    Guest git                that repository in the VM, and fetching its commits
    Taking commits           the command that a pull prints
    Project                  a folder, scanned through a stat cache
    Baselines                what a folder and a VM last agreed on, and what is held home
    Writing files            changing a local folder, all or nothing
    Undo                     what each pull displaced, and putting it back
    Guest workspace          the VM's side: look, list, and write where nothing has changed
    Pairing                  one folder and one VM, for one transfer
    Sync                     a folder's changes, to the VM
    Incoming changes         the VM's changes, judged against the folder
    Artifacts                files that globs bring home
    Workspace                sync, diff, pull and artifacts, for any number of folders

Session
    WebSockets               the upgrade, and a stream to a guest's port
    Relays                   a local listener and its connections
    Tunnels                  any TCP port
    Port forwards            HTTP, over shared streams
    Terminals                an interactive shell
    Session                  the SDK's face on a running VM

Sandbox
    Clearing up              teardown and gc, also after a launch whose reply was lost
    Sandbox                  one VM's life
    Fan-out                  one VM for each item, many at once

On the public SDK
    Bedrock tokens           signed here, so that no secret key enters a VM
    Agent profiles           what each coding agent needs
    Agents in a session      installing their access, and prompting them
    Agent VMs                a sandbox with agents in it
    Cost                     estimates from published rates
    Account setup            the bucket and two roles
    Diagnosis                whether a launch could work
    Ledger audit             the ledger beside what a platform lists
    Logs                     an image's, from CloudWatch
    MCP tools                what a model can do in a sandbox
    MCP server               JSON-RPC on stdin and stdout

CLI
    Console                  output, progress and signals
    Flags                    option rows as flags; how a command is declared
    Project file             microvm.toml
    Finding the VM           from a name, an id or an address
    Showing a command        its output, live
    Exec commands            exec, agent-prompt, ack, kill, stdin, ps
    Copy command             cp
    Connection commands      health, keepalive, attach, tunnel, port-forward, shell
    Project commands         sync, diff, pull
    Launching from the CLI   what build, run, agent-up and mcp share
    Build command            build
    Run arguments            from flags and file to a checked plan
    Run jobs                 the upload, the command and the artifacts, in one VM
    Keeping the work         what `run --pull` does on every way out
    Results folder           where `run --each` puts artifacts, and where an earlier run's go
    Run command              run, quickstart
    Agent-up command         agent-up
    MCP command              mcp
    Lifecycle commands       suspend, resume, wait, terminate
    Record commands          ls, gc, names, history
    Account commands         logs, setup, doctor
    Reference commands       cost, dockerfile, constants
    Command table            the list; the manifest and the reference; `main`
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import stat
import sys
import threading
import time
from _weakrefset import WeakSet  # which `threading` has loaded already, unlike `weakref`

TYPE_CHECKING = False
if TYPE_CHECKING:  # at run time, "Lazy imports" stands in for these
    import argparse
    import base64
    import datetime
    import decimal
    import hashlib
    import hmac
    import io
    import json
    import queue
    import re
    import select
    import shlex
    import shutil
    import signal
    import socket
    import ssl
    import subprocess
    import tarfile
    import tempfile
    import zlib
    from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
    from dataclasses import dataclass as record
    from dataclasses import replace
    from typing import (
        IO,
        Any,
        ClassVar,
        Concatenate,
        Generic,
        Literal,
        ParamSpec,
        Protocol,
        Self,
        TypeVar,
        dataclass_transform,
    )
    from urllib import parse as urls

    import agentd

    T = TypeVar("T")
    R = TypeVar("R")
    S = TypeVar("S")
    P = ParamSpec("P")
    Json = dict[str, Any]
    PathLike = str | os.PathLike[str]

# fmt: off
__all__ = [  # noqa: RUF022
    # Errors. TimeoutError and InterruptedError are left out, since a star import would hide the built-in ones.
    "MicrovmError", "UnexpectedError", "InvalidArgError", "RetryableError", "CredentialsError", "ProtocolError",
    "BuildWedgedError", "LaunchDiedError", "WindowClosedError", "PlatformError", "PreconditionError",
    "ExecFailedError", "NameTakenError", "ConfigError", "SyncError",
    # Sandboxes
    "Sandbox", "LaunchOptions", "TeardownReport", "Detached", "FanOut", "ItemOutcome", "NameRegistry", "NameRecord",
    "TunnelIdentity", "collect_garbage", "egress_posture_for",
    # Platforms
    "Platform", "AwsPlatform", "LocalPlatform", "ControlPlane", "Microvm", "MicrovmSummary", "IdlePolicy",
    "ImageSummary", "Region", "Partition", "SizeClass",
    # Images
    "ImageOptions", "BuildOptions", "EnsureOptions", "BuildOrder", "Recipe", "Image", "EnsuredImage", "BaseImage",
    "RunHookTimeout", "BuildHookTimeout", "default_dockerfile", "wrap_dockerfile", "provision_agentd",
    # Sessions and commands
    "Session", "Health", "HookObservation", "HandlerOutcome", "IdentityStep", "KeepAwake", "KeepAwakeReport",
    "ExecOptions", "ExecHandle", "ExecProcess", "ExecResult", "OutputChunk", "Gap", "OutputGap", "Exit", "StdinAck",
    "ProcGroup",
    # Files and projects
    "FileInfo", "DownloadedFile", "Project", "ProjectOptions", "SyncReport", "PullReport", "Change", "Commits",
    "undo_pull", "UndoReport", "load_config",
    # Connections
    "Tunnel", "PortForward", "Terminal", "RelayReport", "TunnelReport", "PortForwardReport", "ConnectionEnd",
    # Agents
    "AgentVm", "AgentSpec", "BearerToken", "mint_bedrock_token", "mint_bedrock_token_with_credentials",
    "install_agent_access", "installed_agents", "prompt_agent", "McpTools", "McpServer",
    # Cost
    "estimate_run", "run_report", "compare_residency", "check_budget", "CostReport", "ResidencyComparison",
    "BudgetVerdict", "LineItem", "Total", "Amount", "EstimatedUsd", "Unpriced", "Duration", "RateTable",
    # The account
    "AccountSetup", "preflight", "diagnose", "read_log", "PreflightCheck", "PreflightReport",
    # The command line
    "main",
]
# fmt: on

__version__ = "0.1.0"
KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
CHUNK = 256 * KIB
FOREVER = float("inf")


# ── Errors ──────────────────────────────────────────────────────────────────────────────────────


class MicrovmError(Exception):
    """Every failure that this library raises. Branch on `code`; `hint` is the next step, `data` the details."""

    code = "ERR_UNEXPECTED"
    exit_code = 1
    finding = ""  # the heading, in upstream's notes on the platform, that explains this kind
    retryable = False

    def __init__(self, message: str, hint: str = "", *, wire_kind: str | None = None, **data: object) -> None:
        super().__init__(message)
        self.hint = hint
        self.wire_kind = wire_kind  # what the daemon's answer was, where `code` is coarser
        self.data: Json = data
        self.status = 0  # the HTTP status, if the peer answered
        self.slug = ""  # the peer's own name for the error
        self.maybe_done = False  # some attempt got no clear answer, so the request may have been carried out
        self.throttled = False
        self.attempt_count = 1
        self.backoff_seconds = 0.0

    @property
    def kind(self) -> str:
        """The same as `code`."""
        return self.code


class UnexpectedError(MicrovmError):
    """A bug in this client."""


class InvalidArgError(MicrovmError):
    """The request was refused locally, before any AWS call."""

    code = "ERR_INVALID_ARG"
    exit_code = 2


class RetryableError(MicrovmError):
    """A passing fault outlasted the retries; run the same command again."""

    code = "ERR_RETRYABLE"
    exit_code = 3
    finding = "Endpoint authentication"
    retryable = True


class CredentialsError(MicrovmError):
    """An identity is wrong or absent; waiting will not help."""

    code = "ERR_CREDENTIALS"
    exit_code = 4


class ProtocolError(MicrovmError):
    """The daemon refused the request, or its answer made no sense."""

    code = "ERR_PROTOCOL"
    exit_code = 5


class BuildWedgedError(MicrovmError):
    """AWS never scheduled the image build."""

    code = "ERR_BUILD_WEDGED"
    exit_code = 6
    finding = "`clientToken` is a permanent idempotency key"


class LaunchDiedError(MicrovmError):
    """The VM ended before it was ready."""

    code = "ERR_LAUNCH_DIED"
    exit_code = 7
    finding = "`runHookPayload` arrives wrapped, not as the body"


class WindowClosedError(MicrovmError):
    """The VM has ended, so there is nothing to resume."""

    code = "ERR_WINDOW_CLOSED"
    exit_code = 8
    finding = "`idlePolicy`"


class PlatformError(MicrovmError):
    """AWS refused or failed, or the VM's disk is full."""

    code = "ERR_PLATFORM"
    exit_code = 9


class TimeoutError(MicrovmError):
    """A wait on this side ran out; the command itself was not stopped."""

    code = "ERR_TIMEOUT"
    exit_code = 10


class InterruptedError(MicrovmError):
    """Interrupted; teardown ran, and `data.leaked` names anything that it could not delete."""

    code = "ERR_INTERRUPTED"
    exit_code = 11
    finding = "The build log group survives Terraform"


class PreconditionError(MicrovmError):
    """Something that the command needs is missing; `doctor` checks the usual ones."""

    code = "ERR_PRECONDITION"
    exit_code = 12


class ExecFailedError(MicrovmError):
    """The sandbox worked, and the command in it failed."""

    code = "ERR_EXEC_FAILED"
    exit_code = 13


class NameTakenError(MicrovmError):
    """Another VM has this name."""

    code = "ERR_NAME_TAKEN"
    exit_code = 14


class ConfigError(MicrovmError):
    """microvm.toml cannot be used; fix it, or pass --no-config."""

    code = "ERR_CONFIG"
    exit_code = 15


class SyncError(MicrovmError):
    """Local files could not be read or written, or both sides changed the same file."""

    code = "ERR_SYNC"
    exit_code = 16


# ── Lazy imports ────────────────────────────────────────────────────────────────────────────────
# Start-up time is part of every command's time, so nothing heavy loads before its first use.

HERE = os.path.dirname(os.path.realpath(__file__))


def daemon_path() -> str:
    """The path of the agentd.py beside this file, which must exist."""
    path = os.path.join(HERE, "agentd.py")
    if not os.path.isfile(path):
        raise PreconditionError(f"this needs agentd.py, which is not in {HERE}", "copy agentd.py beside microvm.py")
    return path


@functools.cache
def load_daemon() -> Any:
    """The agentd.py beside this file as a module, whatever else `sys.path` may hold under that name."""
    from importlib import util

    spec = util.spec_from_file_location("agentd", daemon_path())
    assert spec and spec.loader
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if not TYPE_CHECKING:

    class _LazyModule:
        """A global name that turns into its module when it is first used."""

        def __init__(self, alias, name):
            self._alias = alias
            self._name = name

        def __getattr__(self, attribute):
            import importlib

            module = load_daemon() if self._name == "agentd" else importlib.import_module(self._name)
            globals()[self._alias] = module
            return getattr(module, attribute)

    _LAZY = (
        "agentd argparse base64 datetime decimal hashlib hmac io json queue re select shlex shutil signal socket ssl"
        " subprocess tarfile tempfile zlib"
    )
    globals().update({name: _LazyModule(name, name) for name in _LAZY.split()})
    urls = _LazyModule("urls", "urllib.parse")

    T = None

    class Generic:
        """Lets `class Task(Generic[T])` run without importing `typing`."""

        def __class_getitem__(cls, _):
            return cls


# ── Records ─────────────────────────────────────────────────────────────────────────────────────
# `@record` is `@dataclass` without its import, which costs more than a whole command. Type checkers
# are told that it is the real one, so whatever they then allow must work: `asdict`, `replace`, `match`.

SECRET_FIELDS = {"agent_token", "proxy_token", "secret", "token", "host_seed", "identity_host_seed", "payload"}


_FIELDS: dict[type, dict[str, str]] = {}


def fields_of(cls: type) -> dict[str, str]:
    """Each field of a record class and its annotation's text, inherited fields first."""
    if cls not in _FIELDS:
        fields: dict[str, str] = {}
        for base in reversed(cls.__mro__[:-1]):
            fields |= getattr(base, "__annotations__", {})
        _FIELDS[cls] = {name: shape for name, shape in fields.items() if not shape.startswith("ClassVar")}
    return _FIELDS[cls]


def given(value: object) -> Json:
    """The fields of a record that its maker set, as opposed to those left at their defaults."""
    fields = fields_of(type(value))
    return {name: field for name, field in vars(value).items() if name in fields}


if not TYPE_CHECKING:

    class _DataclassFact:
        """One of the attributes by which `dataclasses` knows its classes, made when someone first asks."""

        def __init__(self, name):
            self._name = name

        def __get__(self, instance, cls):
            return getattr(_as_dataclass(cls), self._name)

    @functools.cache
    def _as_dataclass(cls):
        import dataclasses

        rows = [
            (name, shape, dataclasses.field(repr=name not in SECRET_FIELDS)) for name, shape in fields_of(cls).items()
        ]
        return dataclasses.make_dataclass(cls.__name__, rows)

    def _values(self):
        return tuple([getattr(self, name) for name in fields_of(type(self))])

    def _equals(self, other):
        if type(other) is not type(self):
            return False
        return self.__dict__ == other.__dict__ or _values(self) == _values(other)  # one may spell out a default

    def _hash(self):
        return hash(_values(self))

    def _show(self):
        names = (name for name in fields_of(type(self)) if name not in SECRET_FIELDS)
        shown = ", ".join(f"{name}={getattr(self, name)!r:.200}" for name in names)
        return f"{type(self).__name__}({shown})"

    def replace(value, /, **changes):
        """A copy of a record, with some fields changed."""
        return type(value)(**given(value) | changes)

    def _misuse(cls, values, named):
        """Why a record cannot be made from these arguments."""
        fields = fields_of(cls)
        for name in named:
            if name not in fields:
                return TypeError(f"{name!r} is not one of {cls.__name__}'s fields: {', '.join(fields)}")
        return TypeError(f"{cls.__name__} needs each of these once, and the rest by name: {cls.__match_args__}")

    def record(cls):
        """Give a class a constructor, equality and a repr from its annotations. A repr never shows a secret."""
        fields = fields_of(cls)
        options = {name for name in fields if hasattr(getattr(cls, name, None), "__set__")}
        positional = tuple(name for name in fields if name not in options)
        required = {name for name in fields if not hasattr(cls, name)}
        check = getattr(cls, "__post_init__", None)

        def initialize(self, /, *values, **named):
            taken = dict(zip(positional, values), **named)
            if len(taken) != len(values) + len(named) or not required <= taken.keys() <= fields.keys():
                raise _misuse(cls, values, named)
            if options:
                for name, value in taken.items():
                    setattr(self, name, value)  # which checks it
            else:
                self.__dict__ = taken
            if check:
                check(self)

        cls.__init__ = initialize
        cls.__repr__ = _show
        cls.__eq__ = _equals
        cls.__hash__ = _hash
        cls.__replace__ = replace
        cls.__match_args__ = positional
        cls.__dataclass_fields__ = _DataclassFact("__dataclass_fields__")
        cls.__dataclass_params__ = _DataclassFact("__dataclass_params__")
        return cls


def camel_case(name: str) -> str:
    """`max_idle_sec` as `maxIdleSec`."""
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))


def to_json(value: Any) -> Any:
    """A record, or a list of them, as JSON data with camelCase keys. Anything else is returned as it is."""
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    if not hasattr(type(value), "__match_args__"):
        return value
    return {camel_case(name): to_json(getattr(value, name)) for name in fields_of(type(value))}


def from_json(cls: type[T], data: object, **known: object) -> T:
    """A record from someone else's JSON, in either key style. `known` overrides it.

    Raises ProtocolError unless every field agrees with its annotation.
    """
    if not isinstance(data, dict):
        raise ProtocolError(f"expected a JSON object for {cls.__name__}")
    fields = {}
    for name, shape in fields_of(cls).items():
        if name in known:
            value = known[name]
        elif name in data:
            value = data[name]
        else:
            value = data.get(camel_case(name))
        has_default = hasattr(cls, name)
        if value is not None or not has_default:
            fields[name] = conform(value, shape, f"{cls.__name__}.{name}")
    return cls(**fields)


_JSON_TYPES = {"str": (str,), "int": (int,), "bool": (bool,), "float": (int, float), "Json": (dict,)}


def conform(value: object, shape: str, where: str) -> Any:
    """Someone else's JSON value, held to an annotation such as `int | None` or `list[FileInfo]`."""
    if value is None and shape.endswith(" | None"):
        return None
    shape = shape.removesuffix(" | None")
    if type(value) in _JSON_TYPES.get(shape, ()):
        return value
    is_list = shape.endswith("]")
    if is_list and isinstance(value, list):
        item_shape = shape[shape.index("[") + 1 : -1]
        return [conform(item, item_shape, where) for item in value]
    if is_list or shape in _JSON_TYPES:
        raise ProtocolError(f"{where} should be {shape}, and is {type(value).__name__}")
    return from_json(globals()[shape], value)


def parse_json(data: bytes | str, source: str = "the daemon") -> Json:
    """A JSON object. Anything else is a ProtocolError that blames `source`."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ProtocolError(f"{source} sent something that is not a JSON object")
    return value


def without_none(**fields: object) -> Json:
    """The keywords whose values are not None."""
    return {name: value for name, value in fields.items() if value is not None}


# ── Checks ──────────────────────────────────────────────────────────────────────────────────────
# Each returns its value, or raises InvalidArgError. `name` is what the user calls the value.

MAX_NUMBER = 1e9


def check_number(name: str, value: Any, allow_zero: bool = True) -> float:
    """A finite quantity that is not negative."""
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not is_number or not 0 <= value <= MAX_NUMBER or (value == 0 and not allow_zero):
        least = "from 0" if allow_zero else "above 0"
        raise InvalidArgError(f"{name} must be a number {least}, up to 1e9, not {value!r}")
    return float(value)


def check_seconds(name: str, value: Any, allow_zero: bool = False) -> float:
    """A finite length of time."""
    return check_number(name, value, allow_zero)


def check_whole(name: str, value: Any, low: int, high: int) -> int:
    """An integer from `low` to `high`, both included."""
    if type(value) is not int or not low <= value <= high:
        raise InvalidArgError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return value


def whole(low: int, high: int = 2**31 - 1) -> Callable[[str, Any], int]:
    """`check_whole` with its bounds, for an option's row."""
    return functools.partial(check_whole, low=low, high=high)


def check_port(name: str, value: Any) -> int:
    """A TCP port that can be dialled."""
    return check_whole(name, value, 1, 65535)


def check_text(name: str, value: Any, pattern: str, shape: str) -> str:
    """A string that all of `pattern` matches. `shape` says the same in words."""
    if not isinstance(value, str) or not re.fullmatch(pattern, value, re.ASCII):
        raise InvalidArgError(f"{name} must be {shape}, not {value!r:.120}")
    return value


def check_env(name: str, env: Mapping[str, str]) -> dict[str, str]:
    """Environment variables. An error names a variable, and never shows its value."""
    for key, value in env.items():
        are_strings = isinstance(key, str) and isinstance(value, str)
        if not are_strings or not key or "=" in key or "\0" in key + value:
            raise InvalidArgError(f"in {name}, {key!r} needs a name without '=' and a string value, free of NUL")
    return dict(env)


# ── Options ─────────────────────────────────────────────────────────────────────────────────────
# An option is declared once, as a row of an `@option_record`. From that row come the SDK's keyword
# (through `@takes`), the flag, and the key in microvm.toml (both in "Flags").

_OPTION_KINDS = {"bool": bool, "int": int, "float": float, "Sequence[str]": list, "Mapping[str, str]": dict}
_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "str": (str,),
    "PathLike": (str, os.PathLike),
    "bool | str": (bool, str),
    "int | str": (int, str),
}


class Option(Generic[T]):
    """One option: its default, its help, and the check of a value that is given.

    `flag` is its name on the command line: by default the field's with dashes, and None if it has none. A switch
    gives the opposite of the default. `value` names a flag's value in the help. `key` is its name in
    microvm.toml: True for the flag's, and False if it has none. Giving None is the same as giving nothing.
    """

    def __init__(
        self,
        default: T,
        help: str,
        check: Callable[[str, Any], object] | None = None,
        *,
        flag: str | None = "",
        value: str = "",
        key: str | bool = False,
        choices: Sequence[object] = (),
    ) -> None:
        self.default = default
        self.help = help
        self.check = check
        self.flag = flag
        self.value = value
        self.key = key
        self.choices = choices

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        if self.flag == "":
            self.flag = name.replace("_", "-")
        if self.key is True:
            self.key = self.flag or name.replace("_", "-")
        shape = owner.__annotations__[name].removeprefix("Option[")[:-1].removesuffix(" | None")
        self.kind: type = _OPTION_KINDS.get(shape, str)  # how a flag's text or a key's value is read
        self._types = _OPTION_TYPES.get(shape, (object,))

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]  # read from the class, a row is itself
        value: T = instance.__dict__.get(self.name, self.default)
        return value

    def __set__(self, instance: object, value: T | None) -> None:
        if value is None:
            instance.__dict__.pop(self.name, None)
        else:
            self.validate(self.name, value)
            instance.__dict__[self.name] = value

    def validate(self, name: str, value: object) -> None:
        """Raise InvalidArgError, calling the option `name`, unless it can take this value."""
        if self.kind is list and (isinstance(value, str) or not hasattr(value, "__len__")):
            raise InvalidArgError(f"{name} must be a list of strings, not {type(value).__name__}")
        if self.kind is dict and not hasattr(value, "items"):
            raise InvalidArgError(f"{name} must map names to strings, and is {type(value).__name__}")
        if self.check:
            self.check(name, value)
        if not isinstance(value, self._types):
            allowed = " or ".join("True or False" if kind is bool else kind.__name__ for kind in self._types)
            raise InvalidArgError(f"{name} must be {allowed}, not {type(value).__name__}")
        if self.choices:
            for item in value if isinstance(value, (list, tuple)) else [value]:
                if item not in self.choices:
                    raise InvalidArgError(f"{name} takes one of {', '.join(map(str, self.choices))}, not {item!r}")


if TYPE_CHECKING:

    @dataclass_transform(kw_only_default=True)
    def option_record(cls: type[T]) -> type[T]:
        """A record of `Option` rows, which are given by name. Fields that it inherits from a `@record` come first."""

else:
    option_record = record


def options_of(cls: type) -> dict[str, Option[Any]]:
    """The rows of an option record, by field name."""
    rows = {name: getattr(cls, name, None) for name in fields_of(cls)}
    return {name: row for name, row in rows.items() if isinstance(row, Option)}


def narrowed(options: object, cls: type[T]) -> T:
    """A record of another class, with those of the given options that it has too."""
    fields = fields_of(cls)
    return cls(**{name: value for name, value in given(options).items() if name in fields})


def takes(cls: Callable[P, R]) -> Callable[[Callable[[S, R], T]], Callable[Concatenate[S, P], T]]:
    """Let callers give a method's one argument, an option record, as that record's own arguments.

    With `@takes(LaunchOptions)` on `def run(self, options)`, they write `run(egress=True)`. Type checkers,
    `help` and `inspect.signature` see the record's fields.
    """

    def decorate(method: Callable[[S, R], T]) -> Callable[Concatenate[S, P], T]:
        def call(self: S, /, *values: P.args, **named: P.kwargs) -> T:
            return method(self, cls(*values, **named))

        for name in ("__name__", "__qualname__", "__doc__"):
            setattr(call, name, getattr(method, name))
        vars(call)["__text_signature__"] = _signature_text(cls)
        return call

    return decorate


def _signature_text(cls: Any) -> str:
    keywords = [f"{name}={row.default!r}" for name, row in options_of(cls).items()]
    return f"({', '.join(['self', *cls.__match_args__, '*', *keywords])})"


# ── Text and files ──────────────────────────────────────────────────────────────────────────────

_STEERS_A_TERMINAL = r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
HIDDEN = "***"  # what a message shows in place of a secret
_SHORTEST_SECRET = 8  # anything shorter may be an ordinary word of the message
# As in `TOKEN=x`, `"Token": "x"` and `token:x`, but not in prose such as "bad token: it has expired".
_LABELLED_SECRET = r"""(?i)((?:secret|token|password|access_?key|seed)(?:\\?["']?\s*=\s*|\\?["']\s*:\s*|:))[^\s,]+"""


def printable(text: object, keep: str = "\n\t") -> str:
    """Text from the VM or from AWS, with whatever could steer a terminal spelled out."""

    def spell(found: re.Match[str]) -> str:
        return found[0] if found[0] in keep else ascii(found[0])[1:-1]

    return re.sub(_STEERS_A_TERMINAL, spell, str(text))


def without_secrets(text: str, *known: str | None) -> str:
    """Another program's words, without the `known` secrets, a URL's password, or a value that is labelled as secret."""
    for secret in known:
        if secret and len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    text = re.sub(r"(?<=://)[^\s/]*@", f"{HIDDEN}@", text)
    return re.sub(_LABELLED_SECRET, rf"\1{HIDDEN}", text)


def some_of(names: Sequence[str], most: int = 8) -> str:
    """The first few names on one printable line, and a count of the rest."""
    shown = printable(", ".join(names[:most]), keep="")
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown


def fresh_id() -> str:
    """Sixteen random hex digits."""
    return os.urandom(8).hex()


def read_text(path: PathLike, failure: type[MicrovmError] = InvalidArgError) -> str:
    """A file that a person wrote, with or without a BOM, and with any line ending. Raises `failure`."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
        if "\0" not in text:
            return text
    except OSError as error:
        raise failure(f"cannot read {os.fspath(path)}: {error.strerror}") from error
    except UnicodeError:
        pass
    raise failure(f"{os.fspath(path)} is not UTF-8 text", "save it as UTF-8")


def read_chunks(file: IO[bytes], size: int = CHUNK) -> Iterator[bytes]:
    """The rest of a file, at most `size` bytes at a time."""
    return iter(lambda: file.read(size), b"")


def sha256_hex(content: bytes | IO[bytes]) -> str:
    """The SHA-256 of some bytes, or of the rest of a file."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    digest = hashlib.sha256()
    for chunk in read_chunks(content):
        digest.update(chunk)
    return digest.hexdigest()


def scratch_beside(path: str) -> str:
    """An unused name in the folder of `path`, from which a rename to it is atomic."""
    return os.path.join(os.path.dirname(path), f".microvm-{fresh_id()}.part")


@contextlib.contextmanager
def replacing(path: str, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only if the block succeeds."""
    scratch = scratch_beside(path)
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        os.replace(scratch, path)
    except BaseException:
        remove_file(scratch)
        raise


def remove_file(path: str) -> bool:
    """Remove a file or a link, and say whether that worked."""
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


def remove_flat_folder(folder: str) -> None:
    """Remove a folder that holds only files, as far as that is possible."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            remove_file(os.path.join(folder, name))
        os.rmdir(folder)


def is_within(path: str, folders: Iterable[str]) -> bool:
    """Whether a path with forward slashes is one of these folders or lies below one, going by its text alone."""
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


@contextlib.contextmanager
def local_files(action: str) -> Iterator[None]:
    """Turn an OSError in the block into a SyncError that reads "cannot ACTION: cause"."""
    try:
        yield
    except OSError as error:
        raise SyncError(f"cannot {action}: {printable(error)}") from error


# ── Forks ───────────────────────────────────────────────────────────────────────────────────────
# A forked child has copies of its parent's objects, but none of its threads. Whatever stands for a connection, a
# thread's work or a duty of the parent's is listed here when it is made, and is dropped before the child runs on.

_LOCKS: WeakSet[threading.Lock] = WeakSet()
_SOCKETS: WeakSet[socket.socket] = WeakSet()
_FORK_AWARE: WeakSet[ForkAware] = WeakSet()


def fork_safe(lock: threading.Lock) -> threading.Lock:
    """The same lock, which no thread of the parent's will hold in a forked child."""
    _LOCKS.add(lock)
    return lock


def unshared(sock: socket.socket) -> socket.socket:
    """The same socket, whose copy a forked child closes. That sends nothing, so the parent's goes on working."""
    _SOCKETS.add(sock)
    return sock


class ForkAware:
    """An object with state that is true of one process only."""

    def watch_for_forks(self) -> None:
        """Have `after_fork` called in each child. Call it once the object is whole."""
        _FORK_AWARE.add(self)

    def after_fork(self) -> None:
        """Forget what is the parent's. It runs while the child has one thread, and must not wait or send."""
        raise NotImplementedError


def _renew_cached_property_locks() -> None:
    """Before Python 3.12, each `cached_property` has one lock for all its instances."""
    classes = [value for value in globals().values() if type(value) is type]
    for member in [member for each in classes for member in vars(each).values()]:
        if type(member) is functools.cached_property and hasattr(member, "lock"):
            member.lock = threading.RLock()


def _leave_the_parent() -> None:
    _renew_cached_property_locks()
    for lock in list(_LOCKS):
        if lock.locked():
            lock.release()
    for sock in list(_SOCKETS):
        with contextlib.suppress(OSError):
            sock.close()
    for owner in list(_FORK_AWARE):
        owner.after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_the_parent)


# ── Threads ─────────────────────────────────────────────────────────────────────────────────────


def do_nothing(*_: object) -> None:
    """The default listener."""


class Task(ForkAware, Generic[T]):
    """A call on a thread of its own. Every thread in this file is one, and its starter owns it.

    The owner either takes `result()`, which raises what the call raised, or says with `abandon` who is to hear of
    a failure. An error that met neither is printed when the task is collected, so none is ever dropped.

    In a forked child it `is_inherited`, and a call that was under way has failed with PreconditionError.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self._error: BaseException | None = None
        self._is_heard = False
        self._on_error: Callable[[BaseException], object] | None = None
        self._lock = threading.Lock()
        self._done = threading.Event()
        self.is_inherited = False
        self.watch_for_forks()
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def after_fork(self) -> None:
        """The thread stayed in the parent, which is also the one to hear of its failure."""
        if not self._done.is_set():
            hint = "start another in this process"
            self._error = PreconditionError("this runs in the process that started it, not in a forked child", hint)
        self.is_inherited = True
        self._is_heard = True
        self._lock = threading.Lock()
        self._done = threading.Event()
        self._done.set()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        try:
            self._pass_on_error()
        finally:
            self._done.set()

    def _pass_on_error(self) -> None:
        with self._lock:
            if not (self._error and self._on_error) or self._is_heard:
                return
            self._is_heard = True
        self._on_error(self._error)

    def wait(self, seconds: float) -> bool:
        """Wait this long at most, and say whether the call has ended."""
        return self._done.wait(seconds)

    def result(self) -> T:
        """Wait for the call, and return or raise what it did."""
        while not self._done.wait(0.5):  # Windows delivers Ctrl-C only between waits
            pass
        if self._error:
            self._is_heard = True
            raise self._error
        return self._value

    def abandon(self, on_error: Callable[[BaseException], object]) -> None:
        """Let the call run on with nobody waiting. If it fails, or has failed unheard, `on_error` gets the error."""
        self._on_error = on_error
        self._pass_on_error()

    def __del__(self) -> None:
        if self._error and not self._is_heard:
            raise self._error  # Python prints it, with its traceback


def report_bug(error: BaseException) -> None:
    """For `Task.abandon`, where a call's failure no longer matters to anyone: print it only if it is a bug."""
    if not isinstance(error, (MicrovmError, OSError)):
        sys.excepthook(type(error), error, error.__traceback__)


# ── Spooled output ──────────────────────────────────────────────────────────────────────────────

_SPOOL_BLOCK_BYTES = 256 * 1024


class SpoolFile:
    """A file with no name in a folder, so that not even a kill -9 leaves it behind. Any thread may use it.

    It is made at the first write, and goes at `close` or with the last reference to this object.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def append(self, data: bytes) -> int:
        """Store some bytes, and return their offset. Raises SyncError."""
        with self._lock, local_files(f"hold output in {self._folder}"):
            if not self._file:
                self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            while data:
                data = data[self._file.write(data) :]
            return offset

    def read(self, offset: int, size: int) -> bytes:
        """What one `append` stored."""
        assert self._file
        with self._lock, local_files(f"read the output held in {self._folder}"):
            self._file.seek(offset)
            return self._file.read(size)

    def close(self) -> None:
        """Give back its disk space. Nothing can be read afterwards."""
        if self._file:
            self._file.close()

    def __del__(self) -> None:
        self.close()


class SpooledOutput:
    """One stream's bytes, in a file that many may share. Any thread may use it."""

    def __init__(self, file: SpoolFile) -> None:
        self._file = file
        self._blocks: list[tuple[int, int]] = []  # each one's offset and size
        self._pending = bytearray()
        self._lock = threading.RLock()

    def write(self, data: bytes) -> None:
        """Add some bytes. Raises SyncError if the disk will not take them, though they can still be read."""
        with self._lock:
            self._pending += data
            if len(self._pending) >= _SPOOL_BLOCK_BYTES:
                self.flush()

    def flush(self) -> None:
        """Move to the disk what is still in memory. Raises SyncError."""
        with self._lock:
            if self._pending:
                self._blocks.append((self._file.append(bytes(self._pending)), len(self._pending)))
                self._pending = bytearray()

    def chunks(self) -> Iterator[bytes]:
        """All that has been written so far, in order."""
        with self._lock:
            blocks = list(self._blocks)
            pending = bytes(self._pending)
        for offset, size in blocks:
            yield self._file.read(offset, size)
        yield pending


def json_line(value: Json, *, compact: bool) -> Iterator[bytes]:
    """An object as JSON and a line break, in pieces. A `SpooledOutput` in it is a string, and is never held whole."""
    import codecs

    outputs: list[SpooledOutput] = []
    mark = fresh_id()

    def stand_in(output: object) -> str:
        if not isinstance(output, SpooledOutput):
            raise TypeError(f"a {type(output).__name__} is not JSON data")
        outputs.append(output)
        return mark

    if compact:
        outline = json.dumps(value, default=stand_in, separators=(",", ":"))
    else:
        outline = json.dumps(value, default=stand_in, indent=2)
    first, *between = f"{outline}\n".encode().split(mark.encode())
    yield first
    for output, following in zip(outputs, between):
        for text in codecs.iterdecode(output.chunks(), "utf-8", "replace"):
            yield json.dumps(text)[1:-1].encode()
        yield following


# ── Globs ───────────────────────────────────────────────────────────────────────────────────────

# Leading `**/`, a run of stars, a bracket expression, an escaped character, or any other one.
_GLOB_TOKEN = r"(?:(?<![^/{,])\*\*/)+|\*+|\[[!^]?\]?[^\]]*\]|\\.|."


def _bracket_pattern(token: str) -> str:
    def escape_range(found: re.Match[str]) -> str:
        return "-".join(re.escape(end) for end in found.groups() if end)

    opening = "["
    members = token[1:-1]
    if members[0] in "!^":
        opening = "[^"
        members = members[1:]
    return opening + re.sub(r"(?s)(.)(?:-(.))?", escape_range, members) + "]"


def glob_pattern(glob: str, star_crosses_folders: bool = True) -> str:
    """A glob as a regular expression: `*`, `?`, `**`, `[a-z]`, `{a,b}` and backslash escapes.

    In .dockerignore's dialect, which `star_crosses_folders=False` chooses, `*` stops at a slash and braces are text.
    """
    any_character = "." if star_crosses_folders else "[^/]"
    invalid = InvalidArgError(f"{glob!r} is not a valid glob: a bracket or brace is open, or a range is reversed")
    open_braces = 0
    parts = []
    for token in re.findall(_GLOB_TOKEN, glob, re.DOTALL):
        if token == "?":
            parts.append(any_character)
        elif token == "*":
            parts.append(any_character + "*")
        elif token.startswith("*"):
            parts.append("(?:.*/)?" if token.endswith("/") else ".*")
        elif token in ("[", "[]"):
            raise invalid
        elif token.startswith("["):
            parts.append(_bracket_pattern(token))
        elif token == "{" and star_crosses_folders:
            open_braces += 1
            parts.append("(?:")
        elif token == "," and open_braces:
            parts.append("|")
        elif token == "}" and open_braces:
            open_braces -= 1
            parts.append(")")
        else:
            parts.append(re.escape(token[-1]))
    try:
        return re.compile("".join(parts)).pattern
    except (re.error, RecursionError):
        raise invalid from None


def any_glob(globs: Iterable[str]) -> re.Pattern[str]:
    """A pattern whose `fullmatch` takes the paths that any of these globs does."""
    if isinstance(globs, str):
        raise InvalidArgError("globs must be a list of patterns, not one string")
    patterns = [f"(?:{glob_pattern(glob.removeprefix('./').rstrip('/'))})" for glob in globs]
    return re.compile("|".join(patterns) or "(?!)", re.DOTALL)


def check_globs(name: str, globs: Sequence[str]) -> None:
    """An option's check that every glob is well formed."""
    any_glob(globs)


def is_env_file(name: str) -> bool:
    """Whether a file's name is that of a dotenv file that may hold secrets, as opposed to its checked-in example."""
    parts = name.lower().split(".")
    return parts[:2] == ["", "env"] and {"example", "sample", "template", "dist", "tpl"}.isdisjoint(parts[2:])


# ── AWS config ──────────────────────────────────────────────────────────────────────────────────
# The files are read as botocore reads them, since any other reading could pick another identity than `aws` does.


def _aws_file(variable: str, default: str) -> str:
    """The path that this environment variable names, or else `default`. An empty variable names no file."""
    return os.path.expanduser(os.path.expandvars(os.environ.get(variable, default)))


def _read_ini(path: str) -> dict[str, dict[str, str]]:
    """A file's sections, by their exact headings. It may be absent."""
    if not os.path.isfile(path):
        return {}
    import configparser

    parser = configparser.RawConfigParser()
    try:
        parser.read_string(read_text(path, CredentialsError))
        return {heading: dict(parser[heading]) for heading in parser.sections()}
    except (configparser.DuplicateSectionError, configparser.DuplicateOptionError) as error:
        fault = f"line {error.lineno} repeats a section or a setting"
    except configparser.MissingSectionHeaderError as error:
        fault = f"line {error.lineno} comes before any [section]"
    except configparser.ParsingError as error:
        fault = f"line {error.errors[0][0]} is neither a [section] nor `name = value`"
    # Raised out here, to have no context: the parser's error quotes the line, which may hold a key.
    raise CredentialsError(f"{path} cannot be parsed: {fault}", "correct that line")


def _sections_of_kind(kind: str, sections: Mapping[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """The config file's `[KIND NAME]` sections by name, which is quoted as in a shell. A later one replaces another."""
    found = {}
    for heading, settings in sections.items():
        if kind == "profile" and heading == "default":
            found[heading] = settings
        elif heading.startswith(kind):
            with contextlib.suppress(ValueError):  # an open quote, or not two words
                _, name = shlex.split(heading)
                found[name] = settings
    return found


class AwsConfig:
    """The shared AWS files as they were last read, with the environment's overrides.

    `profiles`, `sso_sessions` and `services` are from ~/.aws/config, and `keys` is ~/.aws/credentials. `name` is the
    profile in use. Raises CredentialsError for a file that cannot be parsed.
    """

    def __init__(self) -> None:
        self.name = os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE") or "default"
        self._config_path = _aws_file("AWS_CONFIG_FILE", "~/.aws/config")
        self._keys_path = _aws_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
        self.read()

    def read(self) -> None:
        """Take in what the same two files hold now."""
        sections = _read_ini(self._config_path)
        self.keys = _read_ini(self._keys_path)
        self.profiles = _sections_of_kind("profile", sections)
        self.sso_sessions = _sections_of_kind("sso-session", sections)
        self.services = _sections_of_kind("services", sections)

    def has_profile(self, name: str) -> bool:
        """Whether either file has this profile. The default one needs no section."""
        return name == "default" or name in self.keys or name in self.profiles

    def profile(self, name: str) -> dict[str, str]:
        """One profile's settings from both files. The credentials file wins."""
        return self.profiles.get(name, {}) | self.keys.get(name, {})

    def setting(self, name: str) -> str | None:
        """$AWS_<NAME>, or else that key of the profile in use. An empty value counts as none."""
        return os.environ.get("AWS_" + name.upper()) or self.profile(self.name).get(name) or None

    def is_set(self, name: str) -> bool:
        """Whether a setting says "true"."""
        return (self.setting(name) or "").lower() == "true"

    @property
    def ca_bundle(self) -> str | None:
        """The path of the certificates to trust in place of the system's, if there is one."""
        path = self.setting("ca_bundle")
        return os.path.expanduser(path) if path else None

    def endpoint(self, service: str) -> str | None:
        """The URL that is configured in place of AWS's own for a service, named as in AWS_ENDPOINT_URL_<NAME>."""
        if self.is_set("ignore_configured_endpoint_urls"):
            return None
        from_environment = os.environ.get(f"AWS_ENDPOINT_URL_{service}") or os.environ.get("AWS_ENDPOINT_URL")
        if from_environment:
            return from_environment
        profile = self.profile(self.name)
        if "services" in profile:
            services = self.services.get(profile["services"])
            if not services:
                message = f"the profile {self.name!r} names a [services] section that is missing or empty"
                raise CredentialsError(message, "add the section to ~/.aws/config, or remove `services`")
            nested = re.findall(r"\nendpoint_url *= *(\S+)", services.get(service.lower(), "").expandtabs())
            if nested:
                return str(nested[-1])
        return profile.get("endpoint_url")


# ── Platform facts ──────────────────────────────────────────────────────────────────────────────

DEFAULT_PORT = 9000
WORKSPACE = "/workspace"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
BASE_IMAGE = "al2023-1"
BASE_REF = "public.ecr.aws/amazonlinux/amazonlinux:2023-minimal"
LOG_GROUP_PREFIX = "/aws/lambda-microvms/"
ARCHITECTURES = {"arm64": "ARM_64", "x86_64": "X86_64"}  # our name, and the API's

MAX_DURATION_SEC = 28800
MIN_IDLE_SEC = 60
MAX_PAYLOAD_BYTES = 4096
MAX_MEMBERS = 100_000
MAX_TREE_BYTES = 8 * GIB
MAX_CONTEXT_BYTES = 5 * GIB

SHAPES = {  # from the service model: a pattern, and the same in words
    "image name": (r"[\w-]{1,64}", "1 to 64 letters, digits, - or _"),
    "role ARN": (r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]{1,1024}", "like arn:aws:iam::123456789012:role/NAME"),
    "version": (r"\S{1,2048}", "a version with no white space"),
    "log group": (r"[\w/.#-]{1,512}", "a group's name (letters, digits and _-/.#), not its ARN"),
    "log stream": (r"[^:*]{1,495}", "at most 495 characters, without : or *"),
    "bucket": (r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", "an S3 bucket's name, without s3://"),
    "artifact URI": (r"s3://[^/\s]+/\S{1,1024}", "like s3://bucket/key.zip"),
    "connector": (r"arn:aws[a-z-]*:lambda:[a-z0-9-]+:\d{12}:network-connector:\S+", "a VPC network connector's ARN"),
    "MicroVM id": (r"\w[\w.-]{0,255}", "an id such as microvm-…"),
    "client token": (r"[!-~]{1,128}", "1 to 128 printable characters, without spaces"),
}


def check_shape(kind: str, value: Any) -> Any:
    """`value`, if it is None or has the shape that AWS requires of this kind. Raises InvalidArgError otherwise."""
    if value is None:
        return None
    pattern, shape = SHAPES[kind]
    return check_text(f"the {kind}", value, pattern, shape)


def shaped(kind: str) -> Callable[[str, Any], str]:
    """The check, for an option's row, that its value has one of the `SHAPES`."""
    pattern, shape = SHAPES[kind]
    return functools.partial(check_text, pattern=pattern, shape=shape)


def check_logging(group: str | None, stream: str | None) -> tuple[str | None, str | None]:
    """A log group and a stream within it. Both may be None, but a stream needs its group."""
    if stream is not None and group is None:
        raise InvalidArgError("a log stream needs a log group")
    return check_shape("log group", group), check_shape("log stream", stream)


# ── Regions ─────────────────────────────────────────────────────────────────────────────────────

KNOWN_REGIONS = (
    "us-east-1",
    "us-east-2",
    "us-west-2",
    "eu-west-1",
    "ap-northeast-1",
    "ap-south-1",
    "ap-southeast-1",
    "ap-southeast-2",
    "eu-central-1",
    "eu-north-1",
    "ap-east-1",
    "ap-southeast-5",
    "ap-southeast-7",
    "eu-south-2",
)


@record
class Partition:
    """A group of regions with its own ARNs and domain, and one IAM endpoint, which is signed for as `iam_region`."""

    name: str
    domain: str
    iam_host: str
    iam_region: str


_MAIN_PARTITION = Partition("aws", "amazonaws.com", "iam", "us-east-1")
_OTHER_PARTITIONS = {  # by the start of a region's name
    "cn-": Partition("aws-cn", "amazonaws.com.cn", "iam.cn-north-1", "cn-north-1"),
    "us-gov-": Partition("aws-us-gov", "amazonaws.com", "iam.us-gov", "us-gov-west-1"),
    "eusc-": Partition("aws-eusc", "amazonaws.eu", "iam.eusc-de-east-1", "eusc-de-east-1"),
    "us-iso-": Partition("aws-iso", "c2s.ic.gov", "iam.us-iso-east-1", "us-iso-east-1"),
    "us-isob-": Partition("aws-iso-b", "sc2s.sgov.gov", "iam.us-isob-east-1", "us-isob-east-1"),
    "us-isof-": Partition("aws-iso-f", "csp.hci.ic.gov", "iam.us-isof-south-1", "us-isof-south-1"),
    "eu-isoe-": Partition("aws-iso-e", "cloud.adc-e.uk", "iam.eu-isoe-west-1", "eu-isoe-west-1"),
}
_REGION_NAME = r"(?=.{1,63}$)[a-z][a-z0-9]*(-[a-z0-9]+)+(?<=\d)"  # one DNS label, with a dash, that ends in a digit


@record
class Region:
    """An AWS region. Any well-formed name is taken; `is_measured` says whether MicroVMs are known to run there."""

    name: str

    def __post_init__(self) -> None:
        check_text("the region", self.name, _REGION_NAME, "a name like us-east-1")

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def parse(name: str | Region) -> Region:
        """The region of this name. Raises InvalidArgError if the name is malformed."""
        return Region(str(name))

    @staticmethod
    def default() -> Region:
        """$AWS_REGION, $AWS_DEFAULT_REGION, the profile's region, or us-east-1."""
        name = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if not name:
            with contextlib.suppress(CredentialsError):  # a broken file is reported by whatever needs its credentials
                name = AwsConfig().setting("region")
        return Region(name or "us-east-1")

    @staticmethod
    def measured() -> list[Region]:
        """The regions where MicroVMs are known to run."""
        return [Region(name) for name in KNOWN_REGIONS]

    @staticmethod
    def us_east_1() -> Region:
        """US East (N. Virginia)."""
        return Region("us-east-1")

    @staticmethod
    def us_east_2() -> Region:
        """US East (Ohio)."""
        return Region("us-east-2")

    @staticmethod
    def us_west_2() -> Region:
        """US West (Oregon)."""
        return Region("us-west-2")

    @staticmethod
    def eu_west_1() -> Region:
        """Europe (Ireland)."""
        return Region("eu-west-1")

    @staticmethod
    def ap_northeast_1() -> Region:
        """Asia Pacific (Tokyo)."""
        return Region("ap-northeast-1")

    @property
    def is_measured(self) -> bool:
        """Whether MicroVMs are known to run here. They may run elsewhere too."""
        return self.name in KNOWN_REGIONS

    @property
    def partition(self) -> Partition:
        """The partition that its name puts it in."""
        for prefix, partition in _OTHER_PARTITIONS.items():
            if self.name.startswith(prefix):
                return partition
        return _MAIN_PARTITION

    def arn(self, account: str, resource: str) -> str:
        """The ARN of a Lambda resource here. What AWS itself manages is in the account "aws"."""
        return f"arn:{self.partition.name}:lambda:{self.name}:{account}:{resource}"

    # Upstream's SDK has these names too.
    unlisted = parse
    supported = measured
    is_supported = is_measured


# ── Sizes ───────────────────────────────────────────────────────────────────────────────────────

MEMORY_SIZES = (512, 1024, 2048, 4096, 8192)
_MIB_PER_GB = 1024
_MIB_PER_VCPU = 2048
_PEAK_FACTOR = 4


@record
class SizeClass:
    """A VM's size: the baseline that is billed, and a ceiling of four times that."""

    baseline_mib: int = 2048

    def __post_init__(self) -> None:
        if type(self.baseline_mib) is not int or self.baseline_mib not in MEMORY_SIZES:
            raise InvalidArgError(f"memory must be one of {MEMORY_SIZES} MiB, not {self.baseline_mib!r}")

    def __str__(self) -> str:
        return self.describe()

    @staticmethod
    def all() -> list[SizeClass]:
        """Every class, smallest first."""
        return [SizeClass(mib) for mib in MEMORY_SIZES]

    @staticmethod
    def default_class() -> SizeClass:
        """The class of an image that names none: 2048 MiB."""
        return SizeClass()

    @staticmethod
    def from_baseline_mib(mib: int) -> SizeClass:
        """The class with exactly this baseline. Raises InvalidArgError if there is none."""
        return SizeClass(mib)

    @staticmethod
    def from_request(cpus: float | None = None, memory_mib: int | None = None) -> SizeClass:
        """The smallest class whose baseline covers the request, or the default if nothing is asked for."""
        mib_for_cpus = check_number("cpus", cpus or 0) * _MIB_PER_VCPU
        needed_mib = max(mib_for_cpus, check_number("memory_mib", memory_mib or 0))
        if not needed_mib:
            return SizeClass()
        for mib in MEMORY_SIZES:
            if mib >= needed_mib:
                return SizeClass(mib)
        raise InvalidArgError("no size class is that large; the largest baseline is 4 vCPU and 8192 MiB")

    @property
    def baseline_gb(self) -> float:
        """The memory that is billed."""
        return self.baseline_mib / _MIB_PER_GB

    @property
    def baseline_vcpu(self) -> float:
        """The processors that are billed."""
        return self.baseline_mib / _MIB_PER_VCPU

    @property
    def peak_mib(self) -> int:
        """The most memory that the VM can use."""
        return self.baseline_mib * _PEAK_FACTOR

    @property
    def peak_gb(self) -> float:
        """The most memory that the VM can use, in the unit of the rates."""
        return self.baseline_gb * _PEAK_FACTOR

    @property
    def peak_vcpu(self) -> float:
        """The most processors that the VM can use."""
        return self.baseline_vcpu * _PEAK_FACTOR

    def describe(self) -> str:
        """The baseline and the ceiling, on one line for a person."""
        ceiling = f"{self.peak_gb:g} GB / {self.peak_vcpu:g} vCPU"
        return f"{self.baseline_gb:g} GB / {self.baseline_vcpu:g} vCPU billed, up to {ceiling}"

    def to_dict(self) -> Json:
        """The figures as the CLI's JSON has them."""
        return {
            "baselineMib": self.baseline_mib,
            "baselineVcpu": self.baseline_vcpu,
            "peakMib": self.peak_mib,
            "peakVcpu": self.peak_vcpu,
            "headroomMib": self.peak_mib - self.baseline_mib,
            "describe": self.describe(),
        }


# ── HTTP messages ───────────────────────────────────────────────────────────────────────────────
# http.client would cost more to import than a whole command takes, and cannot hand over a socket.

MAX_HEAD_BYTES = 64 * KIB
_MAX_TRAILERS = 64
_MAX_INTERIM_REPLIES = 8
_MAX_LENGTH_DIGITS = 19
_STEADY_BYTES = 16 * KIB  # a steady body brings this much within twice the silence that its wire allows
_GZIP_FORMAT = 31  # zlib's `wbits` for a gzip header and the largest window


def connection_lost(cause: object, maybe_done: bool = True) -> RetryableError:
    """The error for a request that got no whole answer. `maybe_done` is False only if it was never sent."""
    error = RetryableError(str(cause), "check the network, then run the command again", wire_kind="Transport")
    error.maybe_done = maybe_done
    return error


def url_quote(text: object, safe: str = "") -> str:
    """A value, percent-encoded as SigV4 wants it. A boolean is `true` or `false`."""
    if isinstance(text, bool):
        text = str(text).lower()
    return urls.quote(str(text), safe=safe, errors="surrogateescape")


def query_string(query: Mapping[str, object]) -> str:
    """`a=1&b=2`, sorted, and without the names whose values are None."""
    pairs = [(url_quote(name), url_quote(value)) for name, value in query.items() if value is not None]
    return "&".join(f"{name}={value}" for name, value in sorted(pairs))


def request_target(path: str, query: Mapping[str, object] | None) -> str:
    """A path that is quoted already, and its query if that is not empty."""
    text = query_string(query or {})
    return f"{path}?{text}" if text else path


def request_head(method: str, target: str, headers: Mapping[str, object]) -> bytes:
    """A request up to its body. Raises InvalidArgError for a value that could add a line of its own."""
    lines = [f"{method} {target} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    if not "".join(lines).isprintable():
        raise InvalidArgError("a token or other header value holds a line break or control character")
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def _parse_number(text: str, base: int) -> int:
    """A peer's status or length. `int` alone would also take signs, spaces and underscores."""
    digits = "0123456789" if base == 10 else "0123456789abcdefABCDEF"
    if not 0 < len(text) <= _MAX_LENGTH_DIGITS or text.strip(digits):
        raise ConnectionError("the peer sent a malformed length")
    return int(text, base)


class Wire:
    """HTTP/1.1 framing over a socket, for one thread at a time. Every failure is an OSError.

    `silence` bounds each wait, and `deadline`, a monotonic time, bounds all the reads together.
    """

    def __init__(self, sock: Any) -> None:
        self.sock = sock
        self.buffer = b""  # received, and not yet read
        self.silence = 0.0
        self.deadline = FOREVER
        self.idle_since = 0.0  # when it was last put back in a pool, if ever

    def limit(self, silence: float, deadline: float = FOREVER) -> None:
        """Set both bounds. Either may be FOREVER."""
        if silence != self.silence or deadline != self.deadline:
            self.sock.settimeout(None if silence == FOREVER else silence)
        self.silence = silence
        self.deadline = deadline

    def receive(self, size: int) -> bytes:
        """Wait for up to `size` new bytes; none means the end. Every read from the socket is made here."""
        if self.deadline != FOREVER:
            left = self.deadline - time.monotonic()
            if left < self.silence:
                if left <= 0:
                    raise socket.timeout("timed out")
                self.sock.settimeout(left)
        data: bytes = self.sock.recv(size)
        return data

    def read(self, size: int) -> bytes:
        """Up to `size` bytes, from the buffer first; none means the end."""
        if not self.buffer:
            return self.receive(size)
        data = self.buffer[:size]
        self.buffer = self.buffer[size:]
        return data

    def write(self, data: bytes | memoryview) -> None:
        """Send all of it, however long that takes while the peer keeps reading."""
        view = memoryview(data)
        for start in range(0, len(view), MIB):  # sendall's timeout covers the whole call
            self.sock.sendall(view[start : start + MIB])

    def until(self, marker: bytes, limit: int) -> bytes:
        """What comes before the next `marker`, which is dropped. The search ends once it has passed `limit` bytes."""
        end = self.buffer.find(marker)
        while end < 0:
            if len(self.buffer) > limit:
                raise ConnectionError("the peer is not speaking HTTP")
            data = self.receive(16 * KIB)
            if not data:
                raise ConnectionError("the connection closed early")
            self.buffer += data
            end = self.buffer.find(marker)
        text = self.buffer[:end]
        self.buffer = self.buffer[end + len(marker) :]
        return text

    def exactly(self, size: int) -> Iterator[bytes]:
        """The next `size` bytes, as they arrive."""
        while size:
            data = self.read(min(size, CHUNK))
            if not data:
                raise ConnectionError("the body was cut short")
            size -= len(data)
            yield data

    def head(self) -> tuple[list[str], dict[str, str], bytes]:
        """The next message's start line as words, its headers by lower-case name, and the bytes of both."""
        raw = self.until(b"\r\n\r\n", MAX_HEAD_BYTES)
        start_line, *lines = raw.decode("latin-1").split("\r\n")
        headers = {}
        for line in lines:
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        return start_line.split(" ", 2), headers, raw + b"\r\n\r\n"

    def body(self, headers: Mapping[str, str], until_close: bool, framing: bool = False) -> Iterator[bytes]:
        """A body as it arrives; with `framing`, its chunk sizes too, for passing it on unchanged.

        If the headers give no length, it is empty, as a request's is, or with `until_close` all that follows.
        """
        if "chunked" in headers.get("transfer-encoding", "").lower():
            yield from self._chunked_body(framing)
        elif "content-length" in headers:
            yield from self.exactly(_parse_number(headers["content-length"], base=10))
        elif until_close:
            while data := self.read(CHUNK):
                yield data

    def _chunked_body(self, framing: bool) -> Iterator[bytes]:
        while True:
            size_line = self.until(b"\r\n", KIB)
            digits, _, _extensions = size_line.partition(b";")
            size = _parse_number(digits.strip().decode("latin-1"), base=16)
            if framing:
                yield size_line + b"\r\n"
            if size == 0:
                break
            yield from self.exactly(size)
            surplus = self.until(b"\r\n", 8 * KIB)
            if framing:
                yield surplus + b"\r\n"
            if surplus:
                raise ConnectionError("a chunk is longer than it said")

        for _ in range(_MAX_TRAILERS):
            trailer = self.until(b"\r\n", 8 * KIB)
            if framing:
                yield trailer + b"\r\n"
            if not trailer:
                break


def _gunzip(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """One gzip stream's content, at most a CHUNK at a time however far it expands."""
    inflater = zlib.decompressobj(_GZIP_FORMAT)
    try:
        for data in chunks:
            while True:
                plain = inflater.decompress(data, CHUNK)
                yield plain
                if inflater.unused_data:
                    raise ConnectionError("bytes follow the gzip body")
                data = inflater.unconsumed_tail
                is_drained = not data and len(plain) < CHUNK  # after a full piece, zlib may hold more
                if inflater.eof or is_drained:
                    break
    except zlib.error as error:
        raise ConnectionError(f"the gzip body is damaged: {error}") from error
    if not inflater.eof:
        raise ConnectionError("the gzip body was cut short")


class Response:
    """A reply whose body is still on the wire. Making one reads its `status` and `headers`, whose bytes are `raw`.

    Reading the body to its end gives the connection to `release`, if it is `reusable`. Any other end closes it.
    """

    def __init__(self, wire: Wire, method: str, release: Callable[[Wire], None]) -> None:
        self.wire = wire
        self._release = release
        self._owns_wire = True
        for _ in range(_MAX_INTERIM_REPLIES):
            words, self.headers, self.raw = wire.head()
            if len(words) < 2 or not words[0].startswith("HTTP/1."):
                raise ConnectionError("the peer is not speaking HTTP")
            self.status = _parse_number(words[1], base=10)
            if self.status >= 200 or self.status == 101:
                break
        else:
            raise ConnectionError("the peer sent only interim replies")

        self.empty = method == "HEAD" or self.status in (101, 204, 304)
        has_known_end = self.empty or "content-length" in self.headers or "transfer-encoding" in self.headers
        will_close = words[0] == "HTTP/1.0" or "close" in self.headers.get("connection", "").lower()
        self.reusable = has_known_end and not will_close and self.status != 101

    def chunks(self, verbatim: bool = False, steady: bool = False) -> Generator[bytes, None, None]:
        """The body as it arrives, in pieces that may be empty. Raises RetryableError if it breaks off.

        With `verbatim` it keeps its framing and compression. With `steady` it may take any time in all, but may
        not trickle.
        """
        body: Iterator[bytes] = iter(())
        if not self.empty:
            body = self.wire.body(self.headers, until_close=True, framing=verbatim)
            if self.headers.get("content-encoding") == "gzip" and not verbatim:
                body = _gunzip(body)
        if steady:
            body = self._steadily(body)
        try:
            yield from body
            if self.reusable and not self.wire.buffer:
                self._owns_wire = False
                self._release(self.wire)
        except OSError as error:
            raise connection_lost(f"the reply broke off: {error}") from error
        finally:
            self.close()

    def _steadily(self, body: Iterator[bytes]) -> Iterator[bytes]:
        """The same body, under a deadline that moves on each time enough of it has come."""
        owed = 0
        for chunk in itertools.chain([b""], body):  # the empty piece sets the first deadline
            yield chunk
            owed -= len(chunk)
            if owed <= 0:
                self.wire.deadline = time.monotonic() + 2 * self.wire.silence
                owed = _STEADY_BYTES

    def read(self, limit: int = 64 * MIB) -> bytes:
        """The whole body, which may not trickle. Raises ProtocolError if it is over `limit` bytes."""
        body = bytearray()
        with contextlib.closing(self):
            for chunk in self.chunks(steady=True):
                body += chunk
                if len(body) > limit:
                    raise ProtocolError(f"the reply is over {limit} bytes", wire_kind="TooLarge")
        return bytes(body)

    def close(self) -> None:
        """Close the connection, unless it has been released. This may be repeated."""
        if self._owns_wire:
            self._owns_wire = False
            self.wire.sock.close()


# ── HTTP connections ────────────────────────────────────────────────────────────────────────────

_MAX_CONNECT_SEC = 10
_LONG_SOCKET_PATH = 100  # the kernel takes 108 bytes
_UNIX_BACKLOG = 1024

if TYPE_CHECKING:
    Body = bytes | list[bytes] | IO[bytes]


def socket_ready(sock: Any, seconds: float, write: bool = False) -> bool:
    """Whether a socket or descriptor can be read, or with `write` written, within this time."""
    if sys.platform != "linux":
        if write:
            return any(select.select([], [sock], [], seconds))
        return any(select.select([sock], [], [], seconds))
    poller = select.poll()  # select() fails on a descriptor above 1023
    poller.register(sock, select.POLLOUT if write else select.POLLIN)
    return bool(poller.poll(seconds * 1000))


@functools.cache
def _tls_context(bundle: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=bundle)
    except OSError as error:
        raise PreconditionError(f"cannot load the CA bundle {bundle}: {error}", "fix or unset AWS_CA_BUNDLE") from error


@contextlib.contextmanager
def _socket_name(path: str) -> Iterator[str]:
    """A name for a Unix socket that is short enough for the kernel, however deep its folder is."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        if len(os.fsencode(path)) < _LONG_SOCKET_PATH:
            yield path
        else:
            yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def unix_socket(path: str, listen: bool = False) -> socket.socket:
    """A socket that is connected to this path, or with `listen` is listening there. The caller closes it."""
    if sys.platform == "win32":
        raise PreconditionError("Unix sockets are not available on this system")
    with contextlib.ExitStack() as undo, _socket_name(path) as name:
        sock = undo.enter_context(socket.socket(socket.AF_UNIX))
        if listen:
            sock.bind(name)
            sock.listen(_UNIX_BACKLOG)
        else:
            sock.connect(name)
        undo.pop_all()
    return sock


class Origin:
    """Where a URL's server is, and how to reach it. A bare host means https, and `unix:PATH` a Unix socket."""

    def __init__(self, url: str, ca_bundle: str | None = None) -> None:
        self.url = url
        self.ca_bundle = ca_bundle
        self.name = "localhost"  # what is dialled, and what the certificate must name
        self.port = 0
        self.host = "localhost"  # the Host header
        self.path = ""  # what every request's path starts with
        self.secure = False
        self.near = True  # whether it is on this machine
        if not url.startswith("unix:"):
            try:
                self._parse(url)
            except ValueError:
                without_password = url.rpartition("@")[2]
                raise InvalidArgError(f"{without_password!r:.200} is not a host name or an http(s) URL") from None

    def _parse(self, url: str) -> None:
        parts = urls.urlsplit(url if "://" in url else f"https://{url}")
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:\[\]-]+", parts.netloc, re.ASCII):
            raise ValueError
        self.secure = parts.scheme == "https"
        default_port = 443 if self.secure else 80
        self.name = parts.hostname or ""
        self.port = parts.port or default_port
        self.host = parts.netloc.removesuffix(f":{default_port}")
        self.path = parts.path.rstrip("/")
        self.near = self.name in ("localhost", "::1") or bool(re.fullmatch(r"127(\.\d+){3}", self.name))

    def dial(self, seconds: float) -> socket.socket:
        """A new connection, through HTTPS_PROXY and TLS where they apply.

        Raises RetryableError, or PreconditionError where the proxy or the certificate needs a person's attention.
        """
        try:
            if self.url.startswith("unix:"):
                return unshared(unix_socket(self.url.removeprefix("unix:")))
            return unshared(self._dial_tcp(min(seconds, _MAX_CONNECT_SEC)))
        except (OSError, UnicodeError) as error:
            raise connection_lost(f"cannot connect to {self.url}: {error}", maybe_done=False) from error

    def _dial_tcp(self, seconds: float) -> socket.socket:
        proxy = self._proxy()
        address = (self.name, self.port)
        if proxy:
            address = (proxy.hostname or "", proxy.port or 80)
        with contextlib.ExitStack() as undo:
            sock = undo.enter_context(socket.create_connection(address, seconds))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if proxy:
                self._open_tunnel(Wire(sock), proxy)
            if self.secure:
                sock = self._start_tls(sock)
            undo.pop_all()
        return sock

    def _proxy(self) -> urls.SplitResult | None:
        """The proxy to go through, if any. Plain HTTP never uses one."""
        if not self.secure or not any(name.lower() == "https_proxy" for name in os.environ):
            return None
        from urllib import request

        url = request.getproxies().get("https")
        if not url or request.proxy_bypass(f"{self.name}:{self.port}"):
            return None
        with contextlib.suppress(ValueError):
            proxy = urls.urlsplit(url if "://" in url else f"http://{url}")
            if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:  # reading the port checks it
                return proxy
        raise PreconditionError("HTTPS_PROXY must look like http://[user:password@]host:port")

    def _open_tunnel(self, wire: Wire, proxy: urls.SplitResult) -> None:
        name = f"[{self.name}]" if ":" in self.name else self.name
        target = f"{name}:{self.port}"
        headers = {"Host": target}
        if proxy.username:
            secret = urls.unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
            headers["Proxy-Authorization"] = "Basic " + base64.b64encode(secret).decode()
        wire.write(request_head("CONNECT", target, headers))
        status = Response(wire, "HEAD", release=do_nothing).status  # as for a HEAD, only the head is the proxy's
        if status in (403, 407):
            message = f"the proxy {proxy.hostname} refused {target} with HTTP {status}"
            raise PreconditionError(message, "check the credentials in HTTPS_PROXY, or add the host to NO_PROXY")
        if status != 200:
            raise ConnectionError(f"the proxy answered HTTP {status}")

    def _start_tls(self, sock: socket.socket) -> socket.socket:
        try:
            return _tls_context(self.ca_bundle).wrap_socket(sock, server_hostname=self.name)
        except ssl.SSLCertVerificationError as error:
            message = f"the certificate of {self.name} is not trusted: {error.verify_message}"
            hint = "set AWS_CA_BUNDLE to your CA's PEM file; python.org's macOS build needs its Install Certificates"
            raise PreconditionError(message, hint) from error


def _write_request(wire: Wire, head: bytes, body: list[bytes] | IO[bytes]) -> None:
    parts: Iterable[bytes]
    if not isinstance(body, list):
        body.seek(0)
        parts = itertools.chain([head], read_chunks(body))
    elif len(body) == 1 and len(body[0]) < CHUNK:
        parts = [head + body[0]]  # a small request is one write
    else:
        parts = [head, *body]
    for part in parts:
        wire.write(part)


class Pool:
    """Connections to one server, of which `keep` may stay idle, for `max_idle` seconds. Any thread may use it."""

    def __init__(self, dial: Callable[[float], Any], host: str, keep: int, max_idle: float = 45) -> None:
        self.dial = dial
        self.host = host
        self.keep = keep
        self.max_idle = max_idle
        self.idle: list[Wire] = []  # oldest first
        self._lock = fork_safe(threading.Lock())

    def take(self, seconds: float) -> Wire:
        """The newest sound idle connection, or one dialled within `seconds`. The caller releases or closes it."""
        while True:
            with self._lock:
                wire = self.idle.pop() if self.idle else None
            if not wire:
                return Wire(self.dial(seconds))
            is_recent = time.monotonic() - wire.idle_since < self.max_idle
            is_open = wire.sock.fileno() >= 0  # a fork closes the child's copy
            if is_recent and is_open and not socket_ready(wire.sock, 0):  # it is readable once its peer has left
                return wire
            wire.sock.close()

    def release(self, wire: Wire) -> None:
        """Take back a connection that is between requests. If there are then too many, the oldest is closed."""
        wire.idle_since = time.monotonic()
        with self._lock:
            self.idle.append(wire)
            if len(self.idle) <= self.keep:
                return
            oldest = self.idle.pop(0)
        oldest.sock.close()

    def sweep(self, everything: bool = False) -> None:
        """Close the connections that have been idle too long, or with `everything` all the idle ones."""
        cutoff = FOREVER if everything else time.monotonic() - self.max_idle
        with self._lock:
            stale = [wire for wire in self.idle if wire.idle_since < cutoff]
            self.idle = [wire for wire in self.idle if wire.idle_since >= cutoff]
        for wire in stale:
            wire.sock.close()

    def request(
        self,
        method: str,
        target: str,
        headers: Json,
        body: Body,
        silence: float,
        deadline: float = FOREVER,
    ) -> Response:
        """One attempt, under `Wire`'s two bounds. A file is sent from its start.

        Returns a reply of any status, which the caller reads or closes. Raises RetryableError if none came.
        """
        if isinstance(body, bytes):
            body = [body]
        size = sum(map(len, body)) if isinstance(body, list) else body.seek(0, os.SEEK_END)
        headers = {"Host": self.host, **headers}
        if size or method in ("POST", "PUT"):
            headers["Content-Length"] = size
        head = request_head(method, target, headers)

        wire = self.take(silence)
        try:
            wire.limit(silence, deadline)
            with contextlib.suppress(ConnectionError):  # a refusal may have come before the body was read
                _write_request(wire, head, body)
            wire.deadline = min(deadline, time.monotonic() + 2 * silence)  # so that the reply's head cannot trickle
            response = Response(wire, method, self.release)
            wire.limit(silence, deadline)
            return response
        except OSError as error:
            wire.sock.close()
            raise connection_lost(f"no answer from {self.host}: {error}") from error
        except BaseException:
            wire.sock.close()
            raise


# ── Retries ─────────────────────────────────────────────────────────────────────────────────────
# A retry is decided in two steps.
#   1. Is this failure worth another attempt? The loop that made the attempt decides: `AwsClient.call` for
#      AWS, and `Transport` for a daemon. Nothing earlier in this file retries.
#   2. Is there any patience left? `Backoff.pause` decides, and either waits or raises the failure.

_PAUSE_UNIT_SEC = 0.025  # doubled for each failed attempt
_MAX_DOUBLINGS = 12
_LEAST_ATTEMPTS = 3  # that are made before time can run out, however slow each was


class Backoff:
    """The patience of one operation, for one thread: pauses between its attempts, doubling with jitter.

    It runs out after `attempts` failures, or `seconds` after the first. A throttle draws on the time alone.
    No pause is over `longest` seconds.
    """

    def __init__(self, attempts: float, seconds: float, longest: float = 5) -> None:
        self.attempts = attempts
        self.seconds = seconds
        self.longest = longest
        self.maybe_done = False  # whether any attempt may have been carried out; a reset does not forget it
        self.reset()

    def reset(self) -> None:
        """Start again with full patience, as after progress."""
        self.count = 0  # attempts that failed in any way, which sets the length of the pause
        self.failures = 0  # those of them that were not throttles, which `attempts` limits
        self.slept = 0.0
        self.began = 0.0  # the monotonic time of the first failure, or 0 before it

    def restart_clock(self) -> None:
        """Count `elapsed` from now. The counts of attempts stay."""
        self.began = time.monotonic()

    @property
    def elapsed(self) -> float:
        """Seconds since the first failure or `restart_clock`, and 0 before either."""
        if not self.began:
            return 0.0
        return time.monotonic() - self.began

    def pause(self, error: MicrovmError, deadline: float = FOREVER) -> None:
        """Count a failed attempt, then wait for the next one, or raise `error` if there should be none.

        The monotonic `deadline` only cuts the wait short. Stopping there is left to the caller.
        """
        self._note(error)

        # Give up: the count is used up, or the time is.
        if self.failures >= self.attempts:
            raise error
        if self.elapsed > self.seconds and self.count >= _LEAST_ATTEMPTS:
            raise error

        # Retry at once: a first failure may be no more than a pooled connection that had gone stale.
        if self.count == 1 and not error.throttled:
            return

        # Retry after a wait. Jitter keeps clients that failed together from returning together.
        doubled = _PAUSE_UNIT_SEC * 2 ** min(self.count, _MAX_DOUBLINGS)
        jitter = 0.5 + os.urandom(1)[0] / 512  # from a half to one
        wait = min(doubled, self.longest) * jitter
        wait = max(min(wait, deadline - time.monotonic()), 0)
        time.sleep(wait)
        self.slept += wait

    def _note(self, error: MicrovmError) -> None:
        """Count a failure, and write the story so far on its error, in case that is the one raised."""
        if not self.began:
            self.restart_clock()
        self.count += 1
        if not error.throttled:
            self.failures += 1
        if error.maybe_done:
            self.maybe_done = True
        error.maybe_done = self.maybe_done
        error.attempt_count = self.count
        error.backoff_seconds = self.slept


# ── Signing ─────────────────────────────────────────────────────────────────────────────────────


@record
class Credentials:
    """An AWS identity's keys. `expires_at` is a Unix time, and `source` says in words where they were found."""

    key_id: str
    secret: str
    token: str | None = None
    expires_at: float = FOREVER
    source: str = "the caller"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[^\s\"'#;/,]+", self.key_id):
            message = f"the access key id from {self.source} holds quotes, spaces or a comment"
            raise CredentialsError(message, "remove them")
        parts = {"access key id": self.key_id, "secret key": self.secret, "session token": self.token or ""}
        for name, text in parts.items():
            if not re.fullmatch(r"[!-~]*", text) or text.startswith(("'", '"')):
                message = f"the {name} from {self.source} holds quotes, spaces, a second line or text that is not ASCII"
                raise CredentialsError(message, "copy it again; in a file, do not indent the line after it")


def _canonical_request(method: str, target: str, headers: Mapping[str, str], digest: str, service: str) -> str:
    """The text that SigV4 hashes. `headers` are in their signed form and order already."""
    path, _, query = target.partition("?")
    if service != "s3":
        path = url_quote(path, safe="/")  # every other service wants its path quoted a second time
    pairs = []
    for pair in query.split("&"):
        if pair:
            name, _, value = pair.partition("=")
            pairs.append((name, value))
    sorted_query = "&".join(f"{name}={value}" for name, value in sorted(pairs))
    header_lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
    return "\n".join([method, path, sorted_query, header_lines, ";".join(headers), digest])


def sign_v4(
    method: str,
    target: str,
    headers: Mapping[str, str],
    digest: str,
    credentials: Credentials,
    region: str,
    service: str,
) -> str:
    """The Authorization header for a request whose body has the SHA-256 `digest`.

    `target` is as it will be sent. `headers` are all signed, and must hold X-Amz-Date.
    """
    tidied = [(name.lower(), " ".join(value.split())) for name, value in headers.items()]
    signed = dict(sorted(tidied))
    timestamp = signed["x-amz-date"]
    day = timestamp[:8]
    scope = f"{day}/{region}/{service}/aws4_request"
    canonical = _canonical_request(method, target, signed, digest, service)
    text_to_sign = "\n".join(["AWS4-HMAC-SHA256", timestamp, scope, sha256_hex(canonical.encode())])

    key = f"AWS4{credentials.secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    signature = hmac.digest(key, text_to_sign.encode(), "sha256").hex()

    names = ";".join(signed)
    return f"AWS4-HMAC-SHA256 Credential={credentials.key_id}/{scope}, SignedHeaders={names}, Signature={signature}"


# ── AWS calls ───────────────────────────────────────────────────────────────────────────────────


@record
class _Service:
    host_prefix: str
    signing_name: str | None = None  # without one, its calls are not signed
    query_version: str | None = None  # if it speaks the query protocol


_SERVICES = {  # by the name in AWS_ENDPOINT_URL_<NAME>
    "LAMBDA_MICROVMS": _Service("lambda", signing_name="lambda"),
    "S3": _Service("s3", signing_name="s3"),
    "STS": _Service("sts", signing_name="sts", query_version="2011-06-15"),
    "IAM": _Service("iam", signing_name="iam", query_version="2010-05-08"),
    "CLOUDWATCH_LOGS": _Service("logs", signing_name="logs"),
    "SSO": _Service("portal.sso"),
    "SSO_OIDC": _Service("oidc"),
}

# AWS's error codes, by what they mean to us.
_THROTTLES = {"ThrottlingException", "Throttling", "TooManyRequestsException", "SlowDown", "RequestLimitExceeded"}
_PASSING_FAULTS = {"RequestTimeout", "IDPCommunicationError"}
_BAD_BUCKET = {"NoSuchBucket", "AuthorizationHeaderMalformed"}
EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_BAD_IDENTITY = {
    "AccessDeniedException",
    "InvalidClientTokenId",
    "InvalidGrantException",
    "InvalidIdentityToken",
    "InvalidToken",
    "UnrecognizedClientException",
}

_AWS_SILENCE_SEC = 30
_MAX_FAILED_DIALS = 6
_TOLERATED_SKEW_SEC = 120


def xml_values(document: bytes, tag: str) -> list[str]:
    """The text of every element of this name below the root, in any namespace. What is not XML has none."""
    from xml.etree import ElementTree

    try:
        nodes = ElementTree.fromstring(document).iterfind(".//{*}" + tag)
        return [node.text or "" for node in nodes]
    except (ElementTree.ParseError, ValueError, LookupError):
        return []


def xml_value(document: bytes, tag: str) -> str:
    """The first of `xml_values`, or an empty string."""
    values = xml_values(document, tag)
    return values[0] if values else ""


def _code_and_message(response: Response, body: bytes) -> tuple[str, str]:
    """What a refusal says, in JSON or in XML. Either may be empty."""
    try:
        fields = parse_json(body)
    except ProtocolError:
        code = xml_value(body, "Code")
        message = xml_value(body, "Message")
    else:
        code = str(fields.get("__type") or "")
        message = str(fields.get("message") or fields.get("Message") or "")
    code = response.headers.get("x-amzn-errortype") or code
    code = code.partition(":")[0]  # in full it is `namespace#Code:url`
    return code.rpartition("#")[2], message


def _aws_error(action: str, response: Response, body: bytes) -> MicrovmError:
    """AWS's refusal as one of our errors. Those that are given the class RetryableError here are retried."""
    status = response.status
    code, message = _code_and_message(response, body)
    text = f"{action} failed with HTTP {status} {code}".strip()
    if message:
        # AWS quotes a member that it finds invalid, and the whole of a request whose signature is wrong.
        message = re.sub(r"(?is)(?<=Value ')((?!' at ').)*(?=' at '\w*(payload|token)')", HIDDEN, message)
        text += f": {without_secrets(message)}"
    text = printable(text)[:1000]
    is_throttle = status == 429 or code in _THROTTLES

    error: MicrovmError
    if is_throttle or status >= 500 or code in _PASSING_FAULTS:
        error = RetryableError(text, "run the command again")
    elif code in EXPIRED_CODES:
        error = CredentialsError(text, "renew the credentials; `microvm doctor` says where they come from")
    elif status in (401, 403) or code in _BAD_IDENTITY:
        hint = "check the identity with `microvm doctor`; `microvm setup --dry-run` prints the policy that it needs"
        if not message:
            hint = f"the region may not have MicroVMs; otherwise {hint}"
        error = CredentialsError(text, hint)
    elif status == 301 or code in _BAD_BUCKET:
        error = PreconditionError(text, "the bucket must exist, in the same region; `microvm setup` makes one")
    elif status == 402:
        error = PlatformError(text, "terminate some VMs, or ask AWS for a higher quota")
    else:
        error = PlatformError(text)
    error.status = status
    error.slug = code
    error.throttled = is_throttle
    error.maybe_done = status >= 500
    return error


def _may_have_expired(refusal: MicrovmError, method: str) -> bool:
    """Whether AWS calls the credentials expired. A reply to HEAD has no body to say so, only S3's status for it."""
    return refusal.slug in EXPIRED_CODES or (method == "HEAD" and refusal.status == 400)


@record
class _Endpoint:
    pool: Pool
    path: str  # what every request's path starts with


class AwsClient:
    """Signed, retried calls to the services of one region. Any thread may use it.

    A service is named as in AWS_ENDPOINT_URL_<NAME>. `identity` gives the credentials for each attempt; without
    it, nothing is signed. `renew` is told of credentials that AWS calls expired, and says whether `identity` now has
    others. A call gives up after `attempts` failures, or `patience` seconds after its first.
    """

    def __init__(
        self,
        region: Region,
        config: AwsConfig,
        identity: Callable[[], Credentials] | None = None,
        renew: Callable[[Credentials], bool] | None = None,
    ) -> None:
        self.region = region
        self.config = config
        self.identity = identity
        self.renew = renew
        self.attempts = 12
        self.patience = 300.0
        self.skew = 0.0  # how many seconds AWS's clock is ahead of ours
        self._endpoints: dict[str, _Endpoint] = {}  # by URL

    def credentials(self) -> Credentials:
        """What a call made now would be signed with. Raises CredentialsError if there is nothing."""
        if not self.identity:
            raise CredentialsError("this client makes only unsigned calls")
        return self.identity()

    def call(
        self,
        action: str,
        service: str,
        method: str = "POST",
        target: str = "/",
        body: bytes | IO[bytes] = b"",
        headers: Json | None = None,
        bucket: str | None = None,
    ) -> tuple[bytes, dict[str, str]]:
        """The body and headers of a successful reply. `action` names the call in errors.

        Every call to AWS is made here, and may be sent more than once, so it must be safe to repeat.
        """
        endpoint = self._locate(service, bucket)
        if endpoint.path and target.partition("?")[0] == "/":
            target = target.removeprefix("/")  # a bucket's own URL ends with its name
        target = endpoint.path + target
        unsigned = {"Host": endpoint.pool.host, **(headers or {})}
        digest = sha256_hex(body)

        backoff = Backoff(self.attempts, self.patience)
        failed_dials = 0
        renew = self.renew
        error: MicrovmError
        while True:
            # Each attempt is signed afresh, since the time, the skew and the credentials all move.
            skew = self.skew
            credentials = self.identity() if self.identity and _SERVICES[service].signing_name else None
            signed = self._sign(service, method, target, unsigned, digest, credentials)
            sent = {**signed, "User-Agent": f"microvm/{__version__}"}
            try:
                response = endpoint.pool.request(method, target, sent, body, silence=_AWS_SILENCE_SEC)
                content = response.read()
            except RetryableError as lost:
                # No answer: retry. Failing even to connect gets fewer tries, since a wrong host name never heals.
                error = lost
                if not lost.maybe_done:
                    failed_dials += 1
                is_worth_retrying = failed_dials < _MAX_FAILED_DIALS
            else:
                if 200 <= response.status < 300:
                    return content, response.headers
                # A refusal: retry a throttle, a fault of AWS's own, or a signature that our clock spoiled.
                error = _aws_error(action, response, content)
                if renew and credentials and _may_have_expired(error, method):
                    try:
                        has_others = renew(credentials)
                    except MicrovmError as failure:
                        failure.maybe_done = backoff.maybe_done
                        raise
                    renew = None  # once for each call
                    if has_others:
                        continue
                is_worth_retrying = error.retryable or self._correct_skew(response, signed_with=skew)

            if not is_worth_retrying:
                error.maybe_done |= backoff.maybe_done  # an earlier attempt may have got through
                raise error
            backoff.pause(error)  # which raises it, once the attempts or the patience are used up

    def json(
        self, action: str, service: str, method: str, target: str, body: Json | None = None, **headers: str
    ) -> Json:
        """A call that takes and gives JSON. An empty reply is an empty object."""
        data = b"" if body is None else json.dumps(body).encode()
        content, _ = self.call(action, service, method, target, data, {"Content-Type": "application/json", **headers})
        return parse_json(content or b"{}", "AWS")

    def query(self, service: str, action: str, **fields: object) -> bytes:
        """A call in the query protocol of STS and IAM, answered in XML. Fields that are None are left out."""
        form = query_string({"Action": action, "Version": _SERVICES[service].query_version, **fields})
        headers = {"Content-Type": "application/x-www-form-urlencoded; charset=utf-8"}
        content, _ = self.call(action, service, body=form.encode(), headers=headers)
        return content

    def logs(self, action: str, **fields: object) -> Json:
        """A call to CloudWatch Logs. Fields that are None are left out."""
        headers = {"Content-Type": "application/x-amz-json-1.1", "X-Amz-Target": f"Logs_20140328.{action}"}
        return self.json(action, "CLOUDWATCH_LOGS", "POST", "/", without_none(**fields), **headers)

    def s3(
        self, action: str, method: str, bucket: str, target: str = "/", body: bytes | IO[bytes] = b"", **headers: str
    ) -> tuple[bytes, dict[str, str]]:
        """The body and headers of S3's reply. `target` is within the bucket. A file must be at its start."""
        if body and isinstance(body, bytes):  # bucket settings must carry a checksum
            checksum = hashlib.md5(body, usedforsecurity=False).digest()
            headers["Content-MD5"] = base64.b64encode(checksum).decode()
        return self.call(f"{action} on {bucket}", "S3", method, target, body, headers, bucket)

    def _locate(self, service: str, bucket: str | None) -> _Endpoint:
        configured = self.config.endpoint(service)
        if bucket and not configured and "." not in bucket:  # S3's certificate covers no name with more dots
            return self._endpoint_at(f"{bucket}.{self._host(service)}")
        endpoint = self._endpoint_at(configured or self._host(service))
        if bucket:
            return _Endpoint(endpoint.pool, f"{endpoint.path}/{bucket}")
        return endpoint

    def _host(self, service: str) -> str:
        """AWS's own host for a service."""
        partition = self.region.partition
        prefix = _SERVICES[service].host_prefix
        host = partition.iam_host if service == "IAM" else f"{prefix}.{self.region}"
        if self.config.is_set("use_fips_endpoint"):
            host = host.replace(prefix, f"{prefix}-fips", 1)
        return f"{host}.{partition.domain}"

    def _endpoint_at(self, url: str) -> _Endpoint:
        if url not in self._endpoints:
            origin = Origin(url, self.config.ca_bundle)
            self._endpoints[url] = _Endpoint(Pool(origin.dial, origin.host, keep=16), origin.path)
        return self._endpoints[url]

    def _sign(
        self, service: str, method: str, target: str, headers: Json, digest: str, credentials: Credentials | None
    ) -> Json:
        """These headers, with a signature if the call takes one."""
        signing_name = _SERVICES[service].signing_name
        if not credentials or not signing_name:
            return headers
        signed = without_none(**headers)
        signed["X-Amz-Date"] = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + self.skew))
        if credentials.token is not None:
            signed["X-Amz-Security-Token"] = credentials.token
        if service == "S3":
            signed["X-Amz-Content-Sha256"] = digest
        region = self.region.partition.iam_region if service == "IAM" else self.region.name
        signed["Authorization"] = sign_v4(method, target, signed, digest, credentials, region, signing_name)
        return signed

    def _correct_skew(self, refusal: Response, signed_with: float) -> bool:
        """Adopt AWS's clock, and say so, if a refusal shows that we signed with a time far from it.

        `signed_with` is the skew at that time. Another thread may have corrected it since.
        """
        if refusal.status not in (400, 403):
            return False
        from email.utils import parsedate_to_datetime

        try:
            skew = parsedate_to_datetime(refusal.headers["date"]).timestamp() - time.time()
        except (LookupError, OverflowError, TypeError, ValueError):
            return False
        if abs(skew - signed_with) <= _TOLERATED_SKEW_SEC:
            return False
        self.skew = skew
        return True


def aws_pages(fetch: Callable[[str | None], Json], key: str) -> Iterator[Json]:
    """The objects under `key` on every page of a listing. `fetch` takes a page's token, or None for the first."""
    token = None
    seen = set()
    while True:
        page = fetch(token)
        yield from conform(page.get(key) or [], "list[Json]", key)
        token = page.get("nextToken")
        if not token:
            return
        if str(token) in seen:
            raise PlatformError("AWS repeated a page token, so the listing would never end")
        seen.add(str(token))


@contextlib.contextmanager
def unless_absent() -> Iterator[None]:
    """End the block quietly if AWS says that there is no such thing: deleting what is gone has succeeded."""
    try:
        yield
    except MicrovmError as error:
        if error.status != 404 and error.slug != "ResourceNotFoundException":
            raise


# ── Credentials ─────────────────────────────────────────────────────────────────────────────────
# The order, and each provider's rules, follow botocore's. A provider is a function named `_from_…`. It
# returns None if it is not configured, and raises if it is configured and fails.

_ECS_HOST = "169.254.170.2"
_CONTAINER_HOSTS = (_ECS_HOST, "169.254.170.23", "fd00:ec2::23")
_SSO_SETTINGS = ("sso_start_url", "sso_region", "sso_role_name", "sso_account_id")
_METADATA_TOKEN_SEC = 21600
_LEAST_LIFE_SEC = 60  # keys or a token with less than this left are not relied on
_REFRESH_AHEAD_SEC = 900
_LOOK_AGAIN_SEC = 300  # for keys that name no expiry
_FIRST_CLI_WITH_LOGIN = (2, 32)
_PROCESS_TRAIL = "MICROVM_CREDENTIAL_PROCESSES"  # marks each credential_process that this process runs under


def parse_expiry(text: object) -> float:
    """An ISO 8601 time, by default in UTC, as a Unix time. No time at all is FOREVER."""
    if not text:
        return FOREVER
    # Python 3.9 reads neither a zone's name nor every length of fraction.
    plain = re.sub(r"(Z|UTC)$", "+00:00", str(text))
    plain = re.sub(r"\.\d+", "", plain)
    with contextlib.suppress(ValueError):
        moment = datetime.datetime.fromisoformat(plain)
        if not moment.tzinfo:
            moment = moment.replace(tzinfo=datetime.timezone.utc)
        return moment.timestamp()
    raise CredentialsError("the credentials' expiry is not an ISO 8601 time, such as 2030-01-31T12:00:00Z")


def _checked_credentials(
    source: str, *, key_id: object, secret: object, token: object, expiry: object = None
) -> Credentials:
    """Credentials from whatever a provider gave. `expiry` is ISO 8601 text or, from SSO, Unix milliseconds."""
    if not (key_id and secret and isinstance(key_id, str) and isinstance(secret, str)):
        raise CredentialsError(f"{source} gave an access key id without its secret, or no key at all")
    expires_at = expiry / 1000 if isinstance(expiry, int) else parse_expiry(expiry)
    return Credentials(key_id.strip(), secret.strip(), str(token or "").strip() or None, expires_at, source)


def _document_credentials(source: str, document: bytes) -> Credentials:
    """The credentials in the JSON that a process, a container's endpoint or an instance gives."""
    try:
        fields = parse_json(document, source)
    except ProtocolError as error:
        raise CredentialsError(str(error)) from None
    return _checked_credentials(
        source,
        key_id=fields.get("AccessKeyId"),
        secret=fields.get("SecretAccessKey"),
        token=fields.get("Token") or fields.get("SessionToken"),
        expiry=fields.get("Expiration"),
    )


def _fetch(url: str, method: str, headers: Json, seconds: float) -> tuple[int, bytes]:
    """The status and body from one attempt at a request, on a connection of its own."""
    origin = Origin(url)
    parts = urls.urlsplit(url)
    target = parts.path or "/"
    if parts.query:
        target += f"?{parts.query}"
    pool = Pool(origin.dial, origin.host, keep=0)
    response = pool.request(method, target, headers, body=b"", silence=seconds)
    return response.status, response.read(limit=MIB)


def _from_environment() -> Credentials | None:
    key_id = os.environ.get("AWS_ACCESS_KEY_ID")
    if not key_id:
        return None
    return _checked_credentials(
        "the environment",
        key_id=key_id,
        secret=os.environ.get("AWS_SECRET_ACCESS_KEY"),
        token=os.environ.get("AWS_SECURITY_TOKEN") or os.environ.get("AWS_SESSION_TOKEN"),
        expiry=os.environ.get("AWS_CREDENTIAL_EXPIRATION"),
    )


def _from_keys(name: str, profile: Mapping[str, str]) -> Credentials | None:
    if "aws_access_key_id" not in profile:
        return None
    return _checked_credentials(
        f"the profile {name!r}",
        key_id=profile["aws_access_key_id"],
        secret=profile.get("aws_secret_access_key"),
        token=profile.get("aws_security_token") or profile.get("aws_session_token"),
    )


def _complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    """The end of what a program that handles keys wrote to stderr, without whatever looks like one."""
    text = without_secrets(done.stderr.decode(errors="replace"))
    text = re.sub(r"(?<![\w/+.-])(?=[\w/+]*[A-Z])[A-Za-z0-9/+]{40,}=*(?![\w/+.-])", HIDDEN, text)
    return printable(text.strip())[-500:] or f"exit status {done.returncode}"


def _from_process(name: str, profile: Mapping[str, str]) -> Credentials | None:
    command = profile.get("credential_process")
    if command is None:
        return None
    if not command:
        raise CredentialsError(f"the credential_process of the profile {name!r} is empty", "remove that line")
    mark = sha256_hex(ascii((name, command)).encode())
    trail = os.environ.get(_PROCESS_TRAIL, "")
    if mark in trail:
        message = f"the credential_process of the profile {name!r} needs that same profile, which is a loop"
        raise CredentialsError(message, "have it use another profile")
    try:
        arguments = command if os.name == "nt" else shlex.split(command)  # on Windows, a program splits its own
        environ = {**os.environ, _PROCESS_TRAIL: trail + mark}
        done = subprocess.run(arguments, capture_output=True, check=False, env=environ)
    except (OSError, ValueError) as error:
        raise CredentialsError(f"cannot run credential_process: {error}") from error
    if done.returncode:
        raise CredentialsError(f"credential_process failed: {_complaint(done)}")
    found = _document_credentials("credential_process", done.stdout)
    if parse_json(done.stdout).get("Version") != 1:
        raise CredentialsError('credential_process must print "Version": 1')
    return found


def _run_aws_cli(program: str, *words: str) -> subprocess.CompletedProcess[bytes]:
    environ = {**os.environ, "AWS_CLI_AUTO_PROMPT": "off"}
    try:
        return subprocess.run(
            [program, *words], stdin=subprocess.DEVNULL, capture_output=True, check=False, env=environ
        )
    except OSError as error:
        raise CredentialsError(f"cannot run {program}: {error.strerror}", "install the AWS CLI again") from error


def _from_login(name: str, profile: Mapping[str, str]) -> Credentials | None:
    """The AWS CLI keeps the session of `aws login`, and renews it."""
    if "login_session" not in profile:
        return None
    needs = f"the profile {name!r} uses `aws login`, which needs the AWS CLI 2.32 or later"
    program = shutil.which("aws")
    if not program:
        raise CredentialsError(f"{needs}, and there is no `aws` on PATH", "install it, or add its folder to PATH")

    # An older CLI would pass over the login, and export whichever identity it found next.
    said = _run_aws_cli(program, "--version")
    version = re.search(rb"aws-cli/(\d+)\.(\d+)", said.stdout + said.stderr)
    if not version:
        raise CredentialsError(f"{needs}, and {program} gave no version: {_complaint(said)}", "install it again")
    major, minor = map(int, version.groups())
    if (major, minor) < _FIRST_CLI_WITH_LOGIN:
        raise CredentialsError(f"{needs}, and {program} is {major}.{minor}", "upgrade it")

    done = _run_aws_cli(program, "configure", "export-credentials", "--profile", name, "--format", "process")
    if done.returncode:
        message = f"the login of the profile {name!r} has expired or cannot be used: {_complaint(done)}"
        raise CredentialsError(message, f"run `aws login --profile {shlex.quote(name)}`")
    return _document_credentials(f"the login of the profile {name!r}", done.stdout)


def _from_sso(config: AwsConfig, name: str) -> Credentials | None:
    profile = config.profile(name)
    if "sso_role_name" not in profile and "sso_account_id" not in profile:
        return None
    session = profile.get("sso_session")
    shared = {} if session is None else config.sso_sessions.get(session)
    if shared is None:
        message = f"the profile {name!r} names no [sso-session] that exists, so it has no sso_start_url"
        raise CredentialsError(message, "run `aws configure sso`")
    disputed = [key for key, value in shared.items() if profile.get(key, value) != value]
    if disputed:
        message = f"the profile {name!r} and its [sso-session] disagree on {', '.join(disputed)}"
        raise CredentialsError(message, "remove that from the profile")
    settings = profile | shared
    missing = [key for key in _SSO_SETTINGS if key not in settings]
    if missing:
        raise CredentialsError(f"the SSO profile {name!r} lacks {', '.join(missing)}", "run `aws configure sso`")

    aws = AwsClient(Region(settings["sso_region"]), config)
    query = {"role_name": settings["sso_role_name"], "account_id": settings["sso_account_id"]}
    target = request_target("/federation/credentials", query)
    try:
        headers = {"x-amz-sso_bearer_token": _sso_token(aws, cache_key=session or settings["sso_start_url"])}
        reply = aws.json("GetRoleCredentials", "SSO", "GET", target, body=None, **headers)
    except (CredentialsError, ProtocolError, PlatformError) as error:
        message = f"the SSO login for the profile {name!r} is missing or has expired ({error}); run `aws sso login`"
        raise CredentialsError(message, f"run `aws sso login --profile {shlex.quote(name)}`") from error
    role = conform(reply.get("roleCredentials"), "Json", "roleCredentials")
    return _checked_credentials(
        "SSO",
        key_id=role.get("accessKeyId"),
        secret=role.get("secretAccessKey"),
        token=role.get("sessionToken"),
        expiry=role.get("expiration"),
    )


def _sso_token(aws: AwsClient, cache_key: str) -> str:
    """The token that `aws sso login` cached. One that is about to expire is renewed, in the cache too."""
    file_name = hashlib.sha1(cache_key.encode(), usedforsecurity=False).hexdigest()
    path = os.path.expanduser(f"~/.aws/sso/cache/{file_name}.json")
    cached = parse_json(read_text(path, CredentialsError), "the SSO cache")
    if parse_expiry(cached.get("expiresAt")) > time.time() + _LEAST_LIFE_SEC:
        return str(cached.get("accessToken"))

    grant = {name: cached.get(name) for name in ("clientId", "clientSecret", "refreshToken")}
    if not all(grant.values()) or parse_expiry(cached.get("registrationExpiresAt")) < time.time():
        raise CredentialsError("the cached token has expired")
    fresh = aws.json("CreateToken", "SSO_OIDC", "POST", "/token", {**grant, "grantType": "refresh_token"})
    expires_at = time.time() + conform(fresh.get("expiresIn"), "int", "expiresIn")
    cached |= without_none(accessToken=fresh.get("accessToken"), refreshToken=fresh.get("refreshToken"))
    cached["expiresAt"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expires_at))
    with contextlib.suppress(OSError), replacing(path, 0o600) as file:  # the token is good even if it cannot be kept
        file.write(json.dumps(cached).encode())
    return str(cached["accessToken"])


def _from_container() -> Credentials | None:
    relative = os.environ.get("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
    url = os.environ.get("AWS_CONTAINER_CREDENTIALS_FULL_URI")
    if relative:
        url = f"http://{_ECS_HOST}{relative}"
    if not url:
        return None
    origin = Origin(url)
    if not (origin.secure or origin.near or origin.name in _CONTAINER_HOSTS):
        message = f"container credentials come only over https, loopback or ECS's address, not {origin.name}"
        raise CredentialsError(message)

    token = os.environ.get("AWS_CONTAINER_AUTHORIZATION_TOKEN")
    token_path = os.environ.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")
    if token_path:
        token = read_text(token_path, CredentialsError).strip()

    backoff = Backoff(attempts=4, seconds=10)
    while True:
        try:
            status, body = _fetch(url, "GET", without_none(Authorization=token), seconds=2)
        except RetryableError as error:
            cause = str(error)
        else:
            if status == 200:
                return _document_credentials("the container endpoint", body)
            cause = f"HTTP {status}"
        backoff.pause(CredentialsError(f"the container endpoint gave no credentials: {cause}"))


def _from_instance(config: AwsConfig) -> Credentials | None:
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return None
    endpoint = config.setting("ec2_metadata_service_endpoint")
    if not endpoint:
        mode = config.setting("ec2_metadata_service_endpoint_mode") or ""
        endpoint = "http://[fd00:ec2::254]" if mode.lower() == "ipv6" else "http://169.254.169.254"
    try:
        return _instance_role(endpoint.rstrip("/"), needs_token=config.is_set("ec2_metadata_v1_disabled"))
    except RetryableError:  # off EC2, nothing answers
        return None


def _instance_role(endpoint: str, needs_token: bool) -> Credentials | None:
    token = _metadata_token(endpoint)
    headers = {}
    if token is not None:
        headers["X-aws-ec2-metadata-token"] = token
    elif needs_token:
        return None
    folder = f"{endpoint}/latest/meta-data/iam/security-credentials/"
    status, listing = _fetch(folder, "GET", headers, seconds=1)
    if status != 200:
        return None
    role = listing.decode("latin-1").strip()
    _, document = _fetch(folder + url_quote(role), "GET", headers, seconds=1)
    return _document_credentials("the instance role", document)


def _metadata_token(endpoint: str) -> str | None:
    """An IMDSv2 token, or None if the service gives none. Raises RetryableError if it cannot be reached."""
    headers = {"X-aws-ec2-metadata-token-ttl-seconds": _METADATA_TOKEN_SEC}
    try:
        status, token = _fetch(f"{endpoint}/latest/api/token", "PUT", headers, seconds=1)
    except RetryableError as error:
        if error.maybe_done:  # in a container, the token's reply may run out of hops
            return None
        raise
    return token.decode("latin-1") if status == 200 else None


def _role_credentials(sts: AwsClient, action: str, role: str, session: str | None, **fields: object) -> Credentials:
    """The credentials from one of STS's AssumeRole calls."""
    session = session or f"microvm-{int(time.time())}"
    reply = sts.query("STS", action, RoleArn=role, RoleSessionName=session, **fields)
    return _checked_credentials(
        f"the role {role}",
        key_id=xml_value(reply, "AccessKeyId"),
        secret=xml_value(reply, "SecretAccessKey"),
        token=xml_value(reply, "SessionToken"),
        expiry=xml_value(reply, "Expiration"),
    )


class CredentialChain:
    """Call it for credentials, found as AWS's own tools do, and again before they expire. Any thread may."""

    def __init__(self, region: Region, config: AwsConfig) -> None:
        self.region = region
        self.config = config
        self._lock = threading.Lock()
        self._current: Credentials | None = None
        self._refresh_at = 0.0
        self._is_from_profile = False

    def __call__(self) -> Credentials:
        with self._lock:
            if self._current and time.time() < self._refresh_at:
                return self._current
            try:
                return self._keep(self._resolve())
            except MicrovmError:  # a failed refresh can be tried again later, while the old keys last
                if not self._current or self._current.expires_at < time.time() + _LEAST_LIFE_SEC:
                    raise
                return self._keep(self._current)

    def renew(self, expired: Credentials) -> bool:
        """Look for others in place of credentials that AWS calls expired, and say whether there are any."""
        with self._lock:
            if self._current is expired:  # or else another thread has looked
                self.config.read()
                self._keep(self._resolve())
            return self._current != expired

    def _keep(self, found: Credentials) -> Credentials:
        self._current = found
        life = found.expires_at - time.time()
        if life == FOREVER:
            self._refresh_at = time.time() + _LOOK_AGAIN_SEC
        else:
            self._refresh_at = time.time() + max(life - _REFRESH_AHEAD_SEC, life / 2)
        return found

    def _resolve(self) -> Credentials:
        try:
            return self._search()
        except CredentialsError as error:
            if error.slug not in EXPIRED_CODES:
                raise
        self.config.read()  # STS called a role's source expired, and another tool may have replaced it
        return self._search()

    def _search(self) -> Credentials:
        name = self.config.name
        if not self.config.has_profile(name):
            heading = f"[profile {shlex.quote(name)}]"
            hint = f"check AWS_PROFILE: it needs {heading} in ~/.aws/config, or [{name}] in ~/.aws/credentials"
            raise CredentialsError(f"the AWS profile {name!r} does not exist", hint)
        found = _from_environment()
        if not found:
            found = self._from_profile(name)
            if self._is_from_profile and not found:  # its file may be half written, and what follows is someone else
                raise CredentialsError(f"the profile {name!r} no longer has credentials", "renew them")
            self._is_from_profile = bool(found)
        found = found or _from_container() or _from_instance(self.config)
        if not found:
            hint = "set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; --local needs no AWS account"
            raise CredentialsError("no AWS credentials were found", hint)
        if found.expires_at <= time.time():
            raise CredentialsError(f"the credentials from {found.source} have expired", "renew them")
        return found

    def _from_profile(self, name: str, visited: Sequence[str] = ()) -> Credentials | None:
        """`visited` are the profiles whose `source_profile` led to this one."""
        profile = self.config.profile(name)
        if "role_arn" in profile and "web_identity_token_file" not in profile:
            has_keys = "aws_access_key_id" in profile or "aws_secret_access_key" in profile
            if not (visited and has_keys):  # a source profile with keys of its own does not assume its role
                return self._assume_role(name, visited)
            if "login_session" in profile and "aws_access_key_id" not in self.config.keys.get(name, {}):
                # The CLI would export the role, where the login is meant.
                message = f"the source profile {name!r} has a login, a role and keys"
                raise CredentialsError(message, "give the login a profile of its own")

        environ: Mapping[str, str] = {} if visited else os.environ  # the variables speak only for the first profile
        return (
            self._from_web_identity(profile, environ)
            or _from_sso(self.config, name)
            or _from_keys(name, self.config.keys.get(name, {}))
            or _from_login(name, profile)
            or _from_process(name, profile)
            or _from_keys(name, self.config.profiles.get(name, {}))
        )

    def _assume_role(self, name: str, visited: Sequence[str]) -> Credentials:
        profile = self.config.profile(name)
        if "mfa_serial" in profile:
            command = f"aws configure export-credentials --profile {shlex.quote(name)} --format env"
            hint = f"run `{command}`, and export its output"
            raise CredentialsError(f"the profile {name!r} needs an MFA code, which this client does not ask for", hint)
        source = self._role_source(name, visited)
        return _role_credentials(
            AwsClient(self.region, self.config, identity=lambda: source),
            "AssumeRole",
            role=profile["role_arn"],
            session=profile.get("role_session_name"),
            ExternalId=profile.get("external_id"),
            DurationSeconds=profile.get("duration_seconds"),
        )

    def _role_source(self, name: str, visited: Sequence[str]) -> Credentials:
        """The credentials with which a profile's role is assumed."""
        providers: dict[str, Callable[[], Credentials | None]] = {
            "environment": _from_environment,
            "ecscontainer": _from_container,
            "ec2instancemetadata": lambda: _from_instance(self.config),
        }
        profile = self.config.profile(name)
        parent = profile.get("source_profile")
        kind = profile.get("credential_source", "").lower()
        provider = providers.get(kind)
        is_loop = name in visited
        if parent and "credential_source" not in profile and not is_loop:
            source = self._from_profile(parent, [*visited, name])
        elif provider and parent is None and not is_loop:
            source = provider()
        else:
            raise CredentialsError(f"the profile {name!r} needs one source_profile or credential_source, and no loop")
        if not source:
            raise CredentialsError(f"the source of the profile {name!r}, {parent or kind}, has no credentials")
        return source

    def _from_web_identity(self, profile: Mapping[str, str], environ: Mapping[str, str]) -> Credentials | None:
        def setting(name: str) -> str | None:
            return environ.get("AWS_" + name.upper(), profile.get(name))

        token_path = setting("web_identity_token_file")
        if not token_path:
            return None
        role = setting("role_arn")
        if not role:
            raise CredentialsError("a web identity token file is set without a role", "set AWS_ROLE_ARN or role_arn")
        return _role_credentials(
            AwsClient(self.region, self.config),
            "AssumeRoleWithWebIdentity",
            role=role,
            session=setting("role_session_name"),
            WebIdentityToken=read_text(token_path, CredentialsError).strip(),
        )


def connect_aws(region: Region) -> AwsClient:
    """A client with this machine's AWS settings. It looks for credentials at its first call."""
    config = AwsConfig()
    chain = CredentialChain(region, config)
    return AwsClient(region, config, identity=chain, renew=chain.renew)


# ── Dockerfiles ─────────────────────────────────────────────────────────────────────────────────
# An image is named by a hash that covers its Dockerfile, so a change to any text here means new builds.

DNF = "RUN dnf install -y --setopt=install_weak_deps=0 {} && dnf clean all"
# The task's own python3 may be old or missing, so find or install one and pin the daemon to it.
_PYTHON_SCRIPT = r"""
    pick() {
        for p in /usr/bin/python3 /usr/local/bin/python3 python3 python3.12 python3.11 python3.9; do
            "$p" -Ic 'import sys, zlib; sys.exit(sys.version_info < (3, 9))' 2>/dev/null && command -v "$p" && return;
        done; return 1;
    };
    for get in 'dnf install -y' 'microdnf install -y' 'yum install -y' 'apk add --no-cache'
        'apt-get update && apt-get install -y --no-install-recommends'; do
        for name in python3 python3.9; do
            pick >/dev/null || ! command -v "${get%% *}" >/dev/null ||
                DEBIAN_FRONTEND=noninteractive sh -c "$get $name" || true;
        done;
    done;
    python=$(pick) || { echo 'agentd needs Python 3.9 or later; install it in this Dockerfile' >&2; exit 1; };
    [ ! -f /agentd ] || "$python" -Ic 'import sys; f = open("/agentd", "r+b"); f.readline(); rest = f.read(); f.seek(0);
        f.write(b"#!%b -I%c%b" % (sys.argv[1].encode(), 10, rest)); f.truncate(); f.close()' "$python"
"""
ENSURE_PYTHON = "RUN " + " ".join(_PYTHON_SCRIPT.split())
_INSTALL_BASE_TOOLS = DNF.format("python3 tar gzip")


@record
class BaseImage:
    """AWS's managed base (`name`), the FROM that goes with it (`docker_ref`), and that image's own WORKDIR."""

    name: str = BASE_IMAGE
    docker_ref: str = BASE_REF
    working_dir: str = ""

    @staticmethod
    def al2023() -> BaseImage:
        """Amazon Linux 2023, which is the default."""
        return BaseImage()

    @staticmethod
    def from_dockerfile(dockerfile: str) -> BaseImage:
        """The default managed base, with the image that this Dockerfile's last stage starts from."""
        return BaseImage(docker_ref=_final_stage(dockerfile).base)


@record
class _Instruction:
    keyword: str  # in upper case
    arguments: str


@record
class _Stage:
    """A stage of a Dockerfile. It includes the instructions of any earlier stage that it is built on."""

    base: str
    instructions: list[_Instruction]

    def arguments_of(self, *keywords: str) -> list[str]:
        """The arguments of each instruction that has one of these keywords, in order."""
        return [instruction.arguments for instruction in self.instructions if instruction.keyword in keywords]

    def last(self, keyword: str) -> str | None:
        """The arguments of the instruction with this keyword that takes effect, if there is one."""
        found = self.arguments_of(keyword)
        return found[-1] if found else None

    def env(self) -> dict[str, str]:
        """The variables that it sets, with no `$` expanded."""
        env: dict[str, str] = {}
        for arguments in self.arguments_of("ENV"):
            env |= _env_settings(arguments)
        return env

    def installs_daemon(self) -> bool:
        """Whether it copies in a file called agentd."""
        return any(re.search(r'(^|[\s"]|\./)agentd[\s"]', text) for text in self.arguments_of("COPY", "ADD"))


def _env_settings(arguments: str) -> dict[str, str]:
    """What `ENV A=1 B=2` or `ENV A 1` sets. A line that makes no sense is left for the builder to refuse."""
    try:
        words = shlex.split(arguments)
    except ValueError:
        return {}
    if not words:
        return {}
    if "=" not in words[0]:
        return {words[0]: " ".join(words[1:])}
    settings = {}
    for word in words:
        name, _, value = word.partition("=")
        settings[name] = value
    return settings


def _clean_dockerfile(text: str) -> str:
    """The same text whichever editor saved it: no BOM, Unix line ends, and one of them at the end."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip() + "\n"


def _heredoc_markers(instruction: _Instruction) -> list[str]:
    """The words that end the heredocs which an instruction opens, in order."""
    if instruction.keyword not in ("RUN", "COPY", "ADD"):
        return []
    # A `<<` within quotes or $((arithmetic)) opens nothing. Quotes right after one belong to its marker.
    unquoted = re.sub(r"""(?<![<-])("[^"]*"|'[^']*')|\$\(\(.*?\)\)""", "", instruction.arguments)
    return re.findall(r"""(?:^|\s)\d?<<-?["']?(\w+)""", unquoted)


def _skip_heredoc(lines: Iterator[str], marker: str) -> None:
    for line in lines:
        if line.strip() == marker:
            return
    raise InvalidArgError(f"the Dockerfile's heredoc {marker} never ends")


def _instructions(text: str) -> Iterator[_Instruction]:
    """Each instruction, with continued lines joined, and comments and heredocs passed over."""
    text = _clean_dockerfile(text)
    escape = "\\"
    if re.match(r"(#.*=.*\n)*#\s*escape\s*=\s*`", text, re.IGNORECASE):  # one of the directives at the top
        escape = "`"
    lines = iter(text.split("\n"))
    joined = ""
    for line in lines:
        line = line.rstrip()
        if not line or line.lstrip().startswith("#"):
            continue
        joined += line.removesuffix(escape)
        if line.endswith(escape):
            continue
        keyword, *rest = joined.split(maxsplit=1)
        instruction = _Instruction(keyword.upper(), "".join(rest))
        for marker in _heredoc_markers(instruction):
            _skip_heredoc(lines, marker)
        yield instruction
        joined = ""
    if joined:
        raise InvalidArgError("the Dockerfile ends in the middle of a continued line")


def _final_stage(text: str) -> _Stage:
    """The stage that becomes the image. Raises InvalidArgError if the Dockerfile has none, or is cut short."""
    stages: dict[str, _Stage] = {}  # by lower-case name
    stage = None
    for instruction in _instructions(text):
        words = [word for word in instruction.arguments.split() if not word.startswith("--")]
        if instruction.keyword == "FROM" and words:  # FROM [--platform=P] BASE [AS NAME]
            base = words[0]
            earlier = stages.get(base.lower(), _Stage(base, []))
            stage = _Stage(earlier.base, list(earlier.instructions))
            stages[words[-1].lower()] = stage
        elif stage:
            stage.instructions.append(instruction)
    if not stage:
        raise InvalidArgError(f"the Dockerfile, which starts {text[:30]!r}, has no FROM line")
    return stage


def _daemon_lines(port: int, workdir: str | None, layers: Sequence[str]) -> str:
    """The end of a Dockerfile: copy the daemon in, add these layers, and run it."""
    lines = ["COPY agentd /agentd", "RUN chmod 0755 /agentd", *layers]
    if workdir:
        check_text("the workdir", workdir, r"/[\w./@+-]*", "an absolute path of letters, digits and ./@+-_")
        lines += [f"RUN mkdir -p {workdir}", f"WORKDIR {workdir}"]
    check_port("the port", port)
    lines += [
        f"ENV AGENTD_PORT={port}",
        "ENV AGENTD_BIND=0.0.0.0",
        "ENV AGENTD_LOG=info",
        f"EXPOSE {port}",
        "ENTRYPOINT []",
        'CMD ["/agentd"]',
    ]
    return "\n".join(lines) + "\n"


def default_dockerfile(
    *, base: str = BASE_REF, port: int = DEFAULT_PORT, workdir: str | None = WORKSPACE, layers: Sequence[str] = ()
) -> str:
    """The Dockerfile of a plain build, with `layers` as further lines. AWS's base has no Python, so it installs one."""
    check_text("the base image", base, r"\w[\w./:@-]*", "an image reference")
    reference, _, _digest = base.partition("@")
    install_python = _INSTALL_BASE_TOOLS if reference == BASE_REF else ENSURE_PYTHON
    return f"FROM {base}\n" + _daemon_lines(port, workdir, [install_python, *layers])


def check_has_workdir(dockerfile: str) -> None:
    """Raise InvalidArgError unless a Dockerfile sets the WORKDIR that `inherit_workdir` relies on."""
    if _final_stage(dockerfile).last("WORKDIR") is None:
        raise InvalidArgError("inherit_workdir is set, and the Dockerfile has no WORKDIR")


def wrap_dockerfile(
    task_dockerfile: str, *, port: int | None = None, workdir: str | None = None, inherit_workdir: bool = False
) -> str:
    """A task's Dockerfile with the daemon added as its CMD. One that has the daemon is returned as it is.

    Commands start in `workdir`, or else in the task's own WORKDIR, on which `inherit_workdir` insists.
    """
    if inherit_workdir and not workdir:
        check_has_workdir(task_dockerfile)
    text = _clean_dockerfile(task_dockerfile)
    if _final_stage(task_dockerfile).installs_daemon():
        return text
    return text + "USER root\n" + _daemon_lines(port or DEFAULT_PORT, workdir, [ENSURE_PYTHON])


def _daemon_faults(stage: _Stage, port: int) -> list[str]:
    """Why this stage's daemon would not be usable, each as the rest of a sentence that starts "the Dockerfile"."""
    env = stage.env()
    faults = []
    if not stage.installs_daemon():
        faults.append("never copies agentd in")
    if stage.last("CMD") is None:
        faults.append('needs CMD ["/agentd"]')
    entrypoint = stage.last("ENTRYPOINT")
    if entrypoint is not None and entrypoint.replace(" ", "") != "[]":
        faults.append("has an ENTRYPOINT, which would run instead of the daemon")
    if env.get("AGENTD_PORT", str(DEFAULT_PORT)) != str(port):
        faults.append(f"must set ENV AGENTD_PORT={port}, the port that AWS will call")
    sixty_or_more = r"0*([6-9]\d|[1-9]\d{2,})"
    if re.fullmatch(sixty_or_more, env.get("AGENTD_SSE_KEEPALIVE_SECS", "")):
        faults.append("sets AGENTD_SSE_KEEPALIVE_SECS to 60 or more, which makes live streams look dead")
    return faults


def complete_dockerfile(text: str, port: int, needs_python: bool) -> str:
    """Refuse what would cost a failed build, and add what a Dockerfile written for upstream's daemon lacks."""
    stage = _final_stage(text)
    faults = _daemon_faults(stage, port)
    if faults:
        hint = "start from `microvm dockerfile`, or add the daemon to yours with `microvm dockerfile --wrap FILE`"
        raise InvalidArgError(f"the Dockerfile {'; and '.join(faults)}", hint)

    text = _clean_dockerfile(text)
    installs_python = ENSURE_PYTHON in text or _INSTALL_BASE_TOOLS in text
    if needs_python and not installs_python:
        user = stage.last("USER")
        if user is None:
            text += f"{ENSURE_PYTHON}\n"
        else:
            text += f"USER root\n{ENSURE_PYTHON}\nUSER {user}\n"
    if "AGENTD_BIND" not in stage.env():
        text += "ENV AGENTD_BIND=0.0.0.0\n"
    return text


# ── Build inputs ────────────────────────────────────────────────────────────────────────────────
# What goes into an image beside its Dockerfile: the daemon, a project's lockfile, and a build context.

_ELF_MACHINE_FIELD = slice(18, 20)
_ELF_MACHINES = {"arm64": b"\xb7\0", "x86_64": b"\x3e\0"}
_UTF8_BOM = b"\xef\xbb\xbf"


def provision_agentd(
    version: str | None = None, state_dir: PathLike | None = None, binary: PathLike | None = None
) -> bytes:
    """The daemon to bake in: the file `binary`, else $MICROVM_AGENTD, else the agentd.py beside this file.

    `version` can only be this client's own. `state_dir` is where upstream's SDK caches the daemons that it
    downloads. This client downloads none and reads no cache, so the result is the same whatever that folder is.
    """
    if version not in (None, __version__):
        raise InvalidArgError(f"this client carries daemon {__version__} and downloads no other; pass a file")
    path = binary or os.environ.get("MICROVM_AGENTD") or daemon_path()
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        hint = "give a daemon file or nothing; `build` takes a directory by --context or --project"
        raise PreconditionError(f"cannot read {os.fspath(path)}: {error.strerror}", hint) from error


def check_daemon(content: bytes, arch: str) -> bytes:
    """A daemon as Linux on `arch` can run it: a binary as it is, or a script without a BOM or Windows line ends.

    Raises PreconditionError for anything else.
    """
    hint = "omit it to use agentd.py"
    if content.startswith(b"\x7fELF"):
        if content[_ELF_MACHINE_FIELD] != _ELF_MACHINES[arch]:
            raise PreconditionError(f"the daemon binary is not built for {arch}", hint)
        return content
    script = content.removeprefix(_UTF8_BOM).replace(b"\r\n", b"\n")
    if not script.startswith(b"#!"):
        raise PreconditionError("the daemon is neither a script with a #! line nor a Linux binary", hint)
    return script


@record
class ProjectKind:
    """One package manager: the two files that pin a project's dependencies, and how an image installs them."""

    manifest: str
    lockfile: str
    packages: str  # what dnf installs first
    install: str  # a shell command, run in /project
    env: str  # what lets a command in any folder find the result

    @property
    def file_names(self) -> list[str]:
        """The files of the project that the build needs."""
        return [self.manifest, self.lockfile]

    @property
    def layers(self) -> list[str]:
        """The Dockerfile lines that install the dependencies."""
        return [
            DNF.format(self.packages),
            f"COPY {self.manifest} {self.lockfile} /project/",
            f"RUN cd /project && {self.install}",
            f"ENV {self.env}",
            ENSURE_PYTHON,
        ]


PROJECT_KINDS = (
    ProjectKind(
        manifest="pyproject.toml",
        lockfile="uv.lock",
        packages="python3.12 python3.12-pip",
        install="python3.12 -m pip install uv && uv sync --locked --no-install-project",
        env=f"UV_PROJECT_ENVIRONMENT=/project/.venv PATH=/project/.venv/bin:{SYSTEM_PATH}",
    ),
    ProjectKind(
        manifest="package.json",
        lockfile="package-lock.json",
        packages="nodejs22 nodejs22-npm",
        install="npm ci && ln -s /project/node_modules /node_modules",
        env=f"PATH=/project/node_modules/.bin:{SYSTEM_PATH}",
    ),
    ProjectKind(
        manifest="Cargo.toml",
        lockfile="Cargo.lock",
        packages="cargo",
        install="mkdir src && touch src/lib.rs && cargo fetch --locked && rm -r src",
        env="CARGO_HOME=/root/.cargo",
    ),
)


def project_kind_of(folder: PathLike) -> ProjectKind:
    """The kind whose two files are in this folder. Raises PreconditionError unless there is exactly one."""
    present = []
    for kind in PROJECT_KINDS:
        if all(os.path.isfile(os.path.join(folder, name)) for name in kind.file_names):
            present.append(kind)
    if len(present) != 1:
        pairs = ", ".join(f"{kind.manifest} with {kind.lockfile}" for kind in PROJECT_KINDS)
        message = f"{os.fspath(folder)} has {len(present)} dependency pairs and needs exactly one of: {pairs}"
        hint = "make the lockfile (uv lock, npm install, cargo generate-lockfile), or use --dockerfile"
        raise PreconditionError(message, hint)
    return present[0]


_IGNORE_FILES = ("Dockerfile.dockerignore", ".dockerignore")  # only the first that exists applies


@record
class _IgnoreRule:
    pattern: re.Pattern[str]  # takes a path that the line names, and everything below it
    keeps: bool  # whether the line starts with `!`


def _parse_ignore_rules(text: str) -> list[_IgnoreRule]:
    import posixpath

    rules = []
    for line in text.split("\n"):
        glob = line.strip().removeprefix("!").strip()
        if line.startswith("#") or not glob:
            continue
        glob = posixpath.normpath(glob).lstrip("/")
        pattern = glob_pattern(glob, star_crosses_folders=False)
        with_contents = re.compile(f"(?:{pattern})(/.*)?", re.DOTALL)
        rules.append(_IgnoreRule(with_contents, keeps=line.strip().startswith("!")))
    return rules


def _read_ignore_rules(folder: PathLike) -> list[_IgnoreRule]:
    for name in _IGNORE_FILES:
        path = os.path.join(folder, name)
        if os.path.isfile(path):
            return _parse_ignore_rules(read_text(path))
    return []


class BuildContext:
    """What a folder gives a build, once .dockerignore has had its say. Making one walks it, and may raise OSError.

    `files` has each path by its name in the zip, where a folder's ends in a slash.
    """

    def __init__(self, folder: PathLike) -> None:
        self.files: dict[str, str] = {}
        self._rules = _read_ignore_rules(folder)
        self._special_files: list[str] = []
        self._secrets: list[str] = []
        self._total_bytes = 0
        self._walk(folder)

    @property
    def warnings(self) -> list[str]:
        """What was left out although no rule said so, a line for each reason."""
        left_out = {
            "symlinks and special files": self._special_files,
            "secrets (keep one with !NAME in .dockerignore)": self._secrets,
        }
        warnings = []
        for reason, names in left_out.items():
            if names:
                warnings.append(f"left out of the build context, as {reason}: {some_of(sorted(names))}")
        return warnings

    def _walk(self, folder: PathLike) -> None:
        has_exceptions = any(rule.keeps for rule in self._rules)  # which may bring back part of an ignored folder
        prefixes = [""]
        while prefixes:
            prefix = prefixes.pop()
            for entry in list(os.scandir(os.path.join(folder, prefix))):
                name = prefix + entry.name
                rule = self._deciding_rule(name)
                is_ignored = rule is not None and not rule.keeps
                if entry.is_dir(follow_symlinks=False) and (has_exceptions or not is_ignored):
                    prefixes.append(name + "/")
                if not is_ignored and name != "Dockerfile" and name not in _IGNORE_FILES:
                    self._consider(name, entry, is_asked_for=rule is not None)

    def _deciding_rule(self, name: str) -> _IgnoreRule | None:
        for rule in reversed(self._rules):
            if rule.pattern.fullmatch(name):
                return rule
        return None

    def _consider(self, name: str, entry: os.DirEntry[str], is_asked_for: bool) -> None:
        if entry.is_dir(follow_symlinks=False):
            self._add(name, entry, zip_name=name + "/")
        elif is_env_file(entry.name) and not is_asked_for:
            self._secrets.append(name)
        elif entry.is_file(follow_symlinks=False):
            self._add(name, entry, zip_name=name)
        else:
            self._special_files.append(name)

    def _add(self, name: str, entry: os.DirEntry[str], zip_name: str) -> None:
        self.files[zip_name] = entry.path
        self._total_bytes += entry.stat().st_size
        if self._total_bytes > MAX_CONTEXT_BYTES:
            raise InvalidArgError(f"the build context passes 5 GiB at {name}", "list large folders in .dockerignore")


# ── Images ──────────────────────────────────────────────────────────────────────────────────────


@record
class Image:
    """A built image. Launch it by its `identifier`; its build wrote to `build_log_group`."""

    identifier: str
    name: str
    state: str
    version: str
    size: SizeClass
    build_log_group: str
    log_stream: str | None = None


@record
class EnsuredImage:
    """A ready image, and how it was got: `reused` if this call did not start its build.

    `uploaded` says whether this call put the zip at `artifact_uri`. `warnings` name files that were left out of it.
    """

    image: Image
    reused: bool
    uploaded: bool
    artifact_uri: str
    warnings: list[str]


@record
class RunHookTimeout:
    """How long AWS waits for a VM's run, resume, suspend or terminate hook: 1 to 60 seconds."""

    seconds: int
    MAX_SECS: ClassVar[int] = 60

    def __post_init__(self) -> None:
        check_whole("run_hook_timeout", self.seconds, 1, self.MAX_SECS)


@record
class BuildHookTimeout:
    """How long AWS waits for a build's ready or validate hook: 1 to 3600 seconds."""

    seconds: int
    MAX_SECS: ClassVar[int] = 3600

    def __post_init__(self) -> None:
        check_whole("build_hook_timeout", self.seconds, 1, self.MAX_SECS)


def _instance_of(cls: type, shape: str) -> Callable[[str, object], None]:
    """The check, for an option's row, that its value is of this class. `shape` says the same in words."""

    def check(name: str, value: object) -> None:
        if not isinstance(value, cls):
            raise InvalidArgError(f"{name} takes {shape}, not {type(value).__name__}")

    return check


def _check_binary(name: str, content: object) -> None:
    if isinstance(content, (str, os.PathLike)):
        raise InvalidArgError(f"{name} takes the daemon's bytes", "read a file with provision_agentd(binary=PATH)")


def _check_tags(name: str, tags: Mapping[str, str]) -> None:
    for key, value in tags.items():
        is_good_key = re.fullmatch(r"(?!aws:)[\w .:/=+@-]{1,128}", str(key))
        is_good_value = re.fullmatch(r"[\w .:/=+@-]{0,256}", str(value))
        if not is_good_key or not is_good_value:
            message = f"the tag {key!r} takes up to 128, and its value 256, letters, digits, spaces and _.:/=+-@"
            raise InvalidArgError(message)


@option_record
class ImageOptions:
    """What an image is made of. The rows that have a flag are those flags of `microvm build`."""

    binary: Option[bytes | None] = Option(
        None, "The daemon's bytes; by default those of `provision_agentd()`", _check_binary, flag=None
    )
    dockerfile: Option[str | None] = Option(
        None, "The Dockerfile's text; by default a generated one", _instance_of(str, "the file's text"), flag=None
    )
    context_dir: Option[PathLike | None] = Option(
        None,
        "Build DIR's Dockerfile, or --dockerfile, with DIR's files and the daemon added; .dockerignore applies",
        flag="context",
        value="DIR",
    )
    project_dir: Option[PathLike | None] = Option(
        None, "Bake in the dependencies of DIR's uv.lock, package-lock.json or Cargo.lock", flag="project", value="DIR"
    )
    size: Option[SizeClass | None] = Option(
        None, "The size of its VMs; by default 2048 MiB", _instance_of(SizeClass, "a SizeClass"), flag=None
    )
    arch: Option[str] = Option(
        "arm64",
        "The image's architecture; x86_64 is passed to AWS, and unproven there",
        _instance_of(str, "a name"),
        value="ARCH",
        choices=tuple(ARCHITECTURES),
    )
    port: Option[int] = Option(DEFAULT_PORT, "The daemon's port in the guest, if not 9000", check_port, value="PORT")
    base_image: Option[BaseImage | None] = Option(
        None,
        "AWS's managed base, and the FROM of a generated Dockerfile",
        _instance_of(BaseImage, "a BaseImage"),
        flag=None,
    )
    base_image_version: Option[str | None] = Option(
        None, "Pin AWS's base image; `doctor` lists the versions", shaped("version"), value="VERSION"
    )
    repair_guest_identity: Option[bool] = Option(
        False,
        "Build with every capability, so that each VM also gets its own hostname and boot id",
        flag="repair-identity",
    )
    inherit_workdir: Option[bool] = Option(
        False, "Refuse an image that has no WORKDIR for commands to start in", flag=None
    )
    install_git: Option[bool] = Option(False, "Install git too, in a generated Dockerfile", flag=None)
    run_hook_timeout: Option[RunHookTimeout | None] = Option(
        None,
        "How long a VM's hooks may take; by default 30 s",
        _instance_of(RunHookTimeout, "a RunHookTimeout"),
        flag=None,
    )
    build_hook_timeout: Option[BuildHookTimeout | None] = Option(
        None,
        "How long the build's hooks may take; by default 30 s",
        _instance_of(BuildHookTimeout, "a BuildHookTimeout"),
        flag=None,
    )
    tags: Option[Mapping[str, str]] = Option({}, "Tag the image", _check_tags, flag="tag", value="KEY=VALUE")
    log_group: Option[str | None] = Option(
        None,
        "Send the build's log here instead of /aws/lambda-microvms/NAME",
        shaped("log group"),
        value="GROUP",
        key=True,
    )
    log_stream: Option[str | None] = Option(
        None,
        "Name the log stream within --log-group; each build adds a suffix",
        shaped("log stream"),
        value="PREFIX",
        key=True,
    )


_DEFAULT_HOOK_SEC = 30
_DIGEST_DIGITS = 12
_MAX_PREFIX_LENGTH = 51  # with a dash and the digest, the 64 characters of an image's name
_FILE_MODE = stat.S_IFREG | 0o644
_PROGRAM_MODE = stat.S_IFREG | 0o755
_FOLDER_MODE = stat.S_IFDIR | 0o755
_ZIP_EPOCH = (1980, 1, 1, 0, 0, 0)
_ZIP_MADE_ON_UNIX = 3


@record
class _ZipMember:
    name: str
    mode: int
    content: IO[bytes]


def _is_python_script(daemon: bytes) -> bool:
    first_line, _, _ = daemon[:80].partition(b"\n")
    return b"python" in first_line


def _mode_in_image(file: IO[bytes]) -> int:
    """One of two modes, so that a umask changes no hash. Windows has no execute bit, so there everything runs."""
    if os.name == "nt" or os.fstat(file.fileno()).st_mode & stat.S_IXUSR:
        return _PROGRAM_MODE
    return _FILE_MODE


class Recipe:
    """Everything that an image is built from, checked. Making one reads local files, and calls nothing.

    `size`, `base`, `run_timeout` and `build_timeout` (in seconds) are the options with their defaults filled in.
    `dockerfile` is the text that will be built, and `warnings` name the files that were left out.
    """

    def __init__(self, options: ImageOptions) -> None:
        check_logging(options.log_group, options.log_stream)  # only now, since a flag and a file may each give one
        self.options = options
        self.size = options.size or SizeClass()
        self.base = options.base_image or BaseImage()
        self.run_timeout = (options.run_hook_timeout or RunHookTimeout(_DEFAULT_HOOK_SEC)).seconds
        self.build_timeout = (options.build_hook_timeout or BuildHookTimeout(_DEFAULT_HOOK_SEC)).seconds
        self.warnings: list[str] = []

        daemon = provision_agentd() if options.binary is None else bytes(options.binary)
        self._daemon = check_daemon(daemon, options.arch)
        self._files: dict[str, str] = {}  # each path, by its name in the zip
        if options.context_dir:
            self._add_context(options.context_dir)
        project = None
        if options.project_dir:
            project = project_kind_of(options.project_dir)
            for name in project.file_names:
                self._files[name] = os.path.join(options.project_dir, name)

        dockerfile = self._choose_dockerfile(project)
        if project and project.lockfile not in dockerfile:
            message = f"the Dockerfile never mentions {project.lockfile}, so it would bake no dependencies"
            raise InvalidArgError(message)
        if options.inherit_workdir and not self.base.working_dir:
            check_has_workdir(dockerfile)
        self.dockerfile = complete_dockerfile(dockerfile, options.port, needs_python=_is_python_script(self._daemon))

    def _add_context(self, folder: PathLike) -> None:
        with local_files("read the build context"):
            context = BuildContext(folder)
        if "agentd" in context.files or "agentd/" in context.files:
            raise InvalidArgError("the build context has its own `agentd`", "rename it, or list it in .dockerignore")
        self._files |= context.files
        self.warnings += context.warnings

    def _choose_dockerfile(self, project: ProjectKind | None) -> str:
        """A context's Dockerfile with the daemon added, or the caller's as it is, or a generated one."""
        options = self.options
        if options.install_git and (options.context_dir or options.dockerfile is not None):
            raise InvalidArgError("install_git is for a generated Dockerfile", "install git in your own")
        if options.context_dir:
            task = options.dockerfile
            if task is None:
                task = read_text(os.path.join(options.context_dir, "Dockerfile"))
            return wrap_dockerfile(task, port=options.port)
        if options.dockerfile is not None:
            return options.dockerfile
        base = self.base.docker_ref
        layers = [DNF.format("git")] if options.install_git else []
        if project:
            layers += project.layers
            return default_dockerfile(base=base, port=options.port, workdir="/project", layers=layers)
        return default_dockerfile(base=base, port=options.port, layers=layers)

    def _members(self) -> Iterator[_ZipMember]:
        """What the zip holds, in order. Each one's content is open only until the next is asked for."""
        yield _ZipMember("Dockerfile", _FILE_MODE, io.BytesIO(self.dockerfile.encode()))
        yield _ZipMember("agentd", _PROGRAM_MODE, io.BytesIO(self._daemon))
        for name, path in sorted(self._files.items()):
            if name.encode(errors="replace").decode() != name:
                raise InvalidArgError(f"the name {printable(name)} is not UTF-8", "list it in .dockerignore")
            if name.endswith("/"):
                yield _ZipMember(name, _FOLDER_MODE, io.BytesIO())
            else:
                with open(path, "rb") as file:
                    yield _ZipMember(name, _mode_in_image(file), file)

    def digest(self) -> str:
        """Twelve hex digits that change with anything that changes the image, and with no tag or file's date."""
        # Images that exist are found by this hash, so a change to the list or its order rebuilds them all.
        settings = [
            self.size.baseline_mib,
            self.options.arch,
            self.options.port,
            self.base.name,
            self.options.base_image_version,
            self.options.repair_guest_identity,
            self.run_timeout,
            self.build_timeout,
            self.options.log_group,
            self.options.log_stream,
        ]
        with local_files("read the build context"):
            members = [[member.name, member.mode, sha256_hex(member.content)] for member in self._members()]
        return sha256_hex(json.dumps([settings, members]).encode())[:_DIGEST_DIGITS]

    def name(self, prefix: str) -> str:
        """A valid image name: as much of `prefix` as one can hold, and the digest."""
        stem = re.sub(r"[^A-Za-z0-9_-]+", "-", prefix).strip("-")
        stem = stem[:_MAX_PREFIX_LENGTH] or "microvm"
        return f"{stem}-{self.digest()}"

    def write_zip(self, file: IO[bytes]) -> None:
        """Write the build's artifact: the same bytes for the same inputs, with a fixed order, date and creator."""
        import zipfile

        with local_files("pack the build context"), zipfile.ZipFile(file, "w") as archive:
            for member in self._members():
                info = zipfile.ZipInfo(member.name, _ZIP_EPOCH)
                info.create_system = _ZIP_MADE_ON_UNIX
                info.external_attr = member.mode << 16
                info.compress_type = zipfile.ZIP_DEFLATED
                info.file_size = member.content.seek(0, os.SEEK_END)  # by which zipfile knows if it needs Zip64
                member.content.seek(0)
                with archive.open(info, "w") as packed:
                    shutil.copyfileobj(member.content, packed, CHUNK)


# ── State files ─────────────────────────────────────────────────────────────────────────────────
# Files are replaced whole and locks die with their process, so kill -9 leaves a readable directory.


def state_root(state_dir: PathLike | None) -> str:
    """The state directory: the argument, else $MICROVM_STATE_DIR, else ~/.microvm/runs."""
    chosen = state_dir or os.environ.get("MICROVM_STATE_DIR") or os.path.join("~", ".microvm", "runs")
    return os.path.abspath(os.path.expanduser(chosen))


def sync_folder(root: str, microvm_id: str) -> str:
    """Where the baselines of one VM's folders are kept, for as long as the VM lives."""
    return os.path.join(root, "sync", microvm_id)


def setup_path(root: str, region: Region) -> str:
    """Where `setup` remembers a region's bucket and roles."""
    return os.path.join(root, "setup", f"{region}.json")


def _unwritable(path: str, error: OSError) -> PreconditionError:
    return PreconditionError(f"cannot write {path}: {error.strerror}", "pass a writable --state-dir")


def save_json(path: str, value: object, indent: int | None = 2) -> None:
    """Write a file that only its owner can read, whole or not at all. Raises PreconditionError."""
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with replacing(path, 0o600) as file:
            file.write(json.dumps(value, indent=indent).encode() + b"\n")
    except OSError as error:
        raise _unwritable(path, error) from error


def saved_json(path: str) -> Json | None:
    """A saved object: None if the file is absent, and empty if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return parse_json(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ProtocolError):
        return {}


def json_files(folder: str) -> list[str]:
    """The paths of a folder's .json files, in order of name. A missing folder has none."""
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [os.path.join(folder, name) for name in names if name.endswith(".json")]


class FileLock(ForkAware):
    """A named lock between the processes and threads that share a state directory."""

    def __init__(self, root: str, name: str) -> None:
        self.path = os.path.join(root, "locks", name)
        self._file: IO[bytes] | None = None
        self.watch_for_forks()

    def after_fork(self) -> None:
        """The lock stays the parent's alone, and so still dies with it."""
        if self._file:
            self._file.close()
            self._file = None

    @property
    def is_held(self) -> bool:
        """Whether this object holds it."""
        return self._file is not None

    def acquire(self, patience: float = 0) -> bool:
        """Take it, waiting up to `patience` seconds, and say whether that worked. Raises PreconditionError."""
        deadline = time.monotonic() + patience
        try:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            while not self._attempt():
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.005)
        except OSError as error:
            raise _unwritable(self.path, error) from error
        return True

    def _attempt(self) -> bool:
        file = open(self.path, "ab", buffering=0)  # noqa: SIM115
        with contextlib.suppress(BlockingIOError, PermissionError, FileNotFoundError):
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), os.stat(self.path)):  # its last holder may have removed it
                self._file = file
                return True
        file.close()
        return False

    def release(self) -> None:
        """Let go of it, if this object holds it."""
        if self._file:
            remove_file(self.path)
            self._file.close()
            self._file = None


# ── Ledger ──────────────────────────────────────────────────────────────────────────────────────
# A ledger is one run's undo list, in upstream's format with added keys. Each thing in it goes through:
#
#   intend    It is written down before the call that makes it. If that write fails, the call is not made.
#   note      The answer is recorded. A clear refusal strikes the thing out, and a lost reply leaves it in.
#   clear up  It is deleted, and only then struck out (see "Clearing up"). An empty ledger removes its file.
#
# A VM has no id until its launch is answered. Until then the ledger holds "launch:TOKEN" and the platform's
# receipt, from which a teardown can still learn the id.

PENDING_LAUNCH = "launch:"
RESOURCE_KINDS = ("launch", "microvm", "image", "artifact", "log-group")  # in the order of deletion
VM_KINDS = ("launch", "microvm")
_END_OF_TIME = 2**34  # later than any real time, and early enough for `time.gmtime`
_KIND_BY_PREFIX = {PENDING_LAUNCH: "launch", "arn:": "image", "s3://": "artifact", "/": "log-group"}


def resource_kind(identifier: str) -> str:
    """Which of the `RESOURCE_KINDS` a ledger's entry is."""
    for prefix, kind in _KIND_BY_PREFIX.items():
        if identifier.startswith(prefix):
            return kind
    return "microvm"


class Ledger:
    """What one run made and has not seen deleted. With `path` it is read from there, and otherwise it is new."""

    def __init__(self, root: str, place: str, path: str | None = None) -> None:
        saved = saved_json(path) if path else None
        fresh_name = f"{int(time.time())}-{os.getpid()}{int(fresh_id(), 16) % 10**6:06}.json"
        self.root = root
        self.path = path or os.path.join(root, fresh_name)
        self.run_id = os.path.basename(self.path).removesuffix(".json")
        self.lock = FileLock(root, f"run-{self.run_id}")  # held while the run's own process is at work
        self._fields: Json = {
            "runId": self.run_id,
            "region": place,
            "imageIdentifier": None,
            "imageName": None,
            "microvmId": None,
            "leaked": [],
            **(saved or {}),
        }
        if saved == {} or not self._is_well_formed():
            self._fields |= {"unreadable": True, "leaked": [], "region": ""}

    def _is_well_formed(self) -> bool:
        if not isinstance(self._fields["leaked"], list):
            return False
        return all(isinstance(item, str) for item in (*self.leaked, self.place))

    @staticmethod
    def read_all(root: str) -> list[Ledger]:
        """Every run's ledger, oldest first."""
        return [Ledger(root, "", path) for path in json_files(root)]

    @staticmethod
    def shelved(root: str) -> list[Ledger]:
        """The shelf: a ledger for each image that is meant to stay, and for each deleted image's log."""
        return [Ledger(root, "", path) for path in json_files(os.path.join(root, "images"))]

    @staticmethod
    def for_vm(root: str, microvm_id: str) -> Ledger | None:
        """The latest ledger that names this VM."""
        for ledger in reversed(Ledger.read_all(root)):
            if ledger.microvm_id == microvm_id:
                return ledger
        return None

    @property
    def leaked(self) -> list[str]:
        """Everything that has not been seen deleted."""
        return list(self._fields["leaked"])

    @property
    def place(self) -> str:
        """The `place` of the platform that made it all."""
        place: str = self._fields["region"]
        return place

    @property
    def microvm_id(self) -> str | None:
        """The run's VM, even after it has been deleted."""
        return self._fields.get("microvmId")

    @property
    def image_identifier(self) -> str | None:
        """The image that the run built or launched."""
        return self._fields.get("imageIdentifier")

    @property
    def image_name(self) -> str | None:
        """That image's short name."""
        return self._fields.get("imageName")

    @property
    def is_kept(self) -> bool:
        """Whether what it names is meant to stay."""
        return bool(self._fields.get("kept"))

    @property
    def is_detached(self) -> bool:
        """Whether its VM was handed to another process."""
        return bool(self._fields.get("detached"))

    @property
    def is_unreadable(self) -> bool:
        """Whether its file is damaged, in which case it names nothing."""
        return bool(self._fields.get("unreadable"))

    @property
    def receipt(self) -> Json | None:
        """The platform's receipt for a launch that has not been answered."""
        return self._fields.get("launchRequest")

    @property
    def launch_age(self) -> float:
        """Seconds since the launch was asked for."""
        now = time.time()
        return now - float(self._fields.get("launchedAt", now))

    @property
    def knows_deadline(self) -> bool:
        """Whether `ends_at` can be believed. A ledger from an earlier release does not say when its VM ends."""
        return "endsAt" in self._fields

    @property
    def ends_at(self) -> float | None:
        """The Unix time at which its VM reaches its maximum age, or None if it has none."""
        return self._seconds("endsAt")

    @property
    def idle_limit_sec(self) -> float | None:
        """How long its VM outlives its last request, where that can end it before its maximum age does."""
        return self._seconds("idleLimitSec")

    def _seconds(self, key: str) -> float | None:
        value = self._fields.get(key)
        if isinstance(value, (int, float)) and 0 <= value < _END_OF_TIME:
            return value
        return None

    @property
    def unpulled_folder(self) -> str | None:
        """The folder whose work had not come home from its VM, if that is why the VM is kept."""
        folder = self._fields.get("unpulledFolder")
        return folder if isinstance(folder, str) else None

    def of(self, *kinds: str) -> list[str]:
        """What it names of these kinds, in the order of deletion."""
        items = [item for item in self.leaked if resource_kind(item) in kinds]
        return sorted(items, key=lambda item: RESOURCE_KINDS.index(resource_kind(item)))

    def intend(self, made: Sequence[str], **fields: object) -> None:
        """Record what is about to be made, or raise so that it is not. Keywords are keys of the file."""
        before = self._fields
        try:
            self._write(made, (), fields)
        except PreconditionError:
            self._fields = before  # nothing will be made, so a teardown must find nothing to delete
            raise

    def note(self, made: Sequence[str] = (), gone: Sequence[str] = (), **fields: object) -> None:
        """Record what exists now, and what no longer does. A failure to write never stops a teardown."""
        with contextlib.suppress(PreconditionError):
            self._write(made, gone, fields)

    def _write(self, made: Sequence[str], gone: Sequence[str], fields: Json) -> None:
        leaked = [item for item in dict.fromkeys([*self.leaked, *made]) if item not in gone]
        self._fields = {**self._fields, **fields, "leaked": leaked}
        if not self.of("launch"):
            self._fields.pop("launchRequest", None)
        if not leaked:
            remove_file(self.path)
            self.lock.release()
            return
        if made and not self.lock.is_held:
            self.lock.acquire()
        save_json(self.path, self._fields)

    def _shelf(self, image_name: str | None) -> Ledger:
        name = check_shape("image name", image_name or "unnamed")
        return Ledger(self.root, self.place, os.path.join(self.root, "images", f"{self.place}-{name}.json"))

    def shelve(self, items: Sequence[str], kept: bool) -> None:
        """Move parts of its image to the shelf, which `gc` reads and `ls` does not call a leak."""
        with contextlib.suppress(PreconditionError):
            shelf = self._shelf(self.image_name)
            shelf.intend(items, imageIdentifier=self.image_identifier, imageName=self.image_name, kept=kept)
            shelf.lock.release()
            self.note(gone=items)

    def unshelve(self, image_identifier: str, image_name: str) -> None:
        """Take whatever the shelf has of this image, so that this run's teardown deletes it."""
        shelf = self._shelf(image_name)
        self.note(shelf.leaked, imageIdentifier=image_identifier, imageName=image_name)
        shelf.note(gone=shelf.leaked)

    def in_use(self) -> bool:
        """Whether another process, or another object in this one, is still at work on this run."""
        with contextlib.suppress(PreconditionError):
            if os.path.exists(self.lock.path) and not self.lock.acquire():
                return True
        self.lock.release()
        return False

    def shown(self) -> Json:
        """The file's content without the receipt, which holds the agent token."""
        return {key: value for key, value in self._fields.items() if key != "launchRequest"}


# ── Names ───────────────────────────────────────────────────────────────────────────────────────

_ID_PREFIXES = ("microvm-", "mvm-")
UNPULLED_PREFIX = "unpulled-"  # of a name that nobody chose: see `Sandbox.hold_work`

if TYPE_CHECKING:

    class _Nameable(Protocol):
        """What the registry needs of a `Sandbox`."""

        def name_record(self, name: str) -> NameRecord: ...
        def keep(self) -> None: ...

    class _Reachable(Protocol):
        """What the registry needs of a `Session`."""

        def check_token(self) -> None: ...
        def verify_identity(self, identity: TunnelIdentity) -> None: ...


@record
class TunnelIdentity:
    """What a launcher keeps in order to verify its VM: its own secret and the VM's public key, in base64."""

    host_seed: str
    vm_public_key: str

    def __post_init__(self) -> None:
        for key in (self.host_seed, self.vm_public_key):
            if not re.fullmatch(r"[A-Za-z0-9+/]{43}=", str(key)):
                raise InvalidArgError("the host seed and the VM's public key come together, each 32 bytes in base64")


def is_vm_id(text: str) -> bool:
    """Whether a user's word for a VM is its id, and so not a name."""
    return text.startswith(_ID_PREFIXES)


def check_vm_name(name: str) -> str:
    """A name that is safe as a file's, and cannot be taken for an id."""
    pattern = rf"(?!{'|'.join(_ID_PREFIXES)})[\w-]{{1,128}}"
    return check_text("a VM name", name, pattern, "up to 128 letters, digits, - or _, not starting microvm-")


@record
class NameRecord:
    """Everything needed to reach a kept VM. `region` is "local" or "direct" for a VM that is not on AWS."""

    name: str
    microvm_id: str
    endpoint: str
    agent_token: str
    region: str
    at: int = 0
    egress_posture: str | None = None
    identity_host_seed: str | None = None
    identity_vm_public_key: str | None = None
    port: int | None = None
    max_idle_sec: int | None = None
    features: str | None = None
    proxy_token: str | None = None
    proxy_token_minted_at: float | None = None

    def __post_init__(self) -> None:
        check_vm_name(self.name)
        check_shape("MicroVM id", self.microvm_id)
        if not (self.endpoint and self.agent_token):
            raise InvalidArgError("a name record needs an endpoint and an agent token")
        self.region = str(self.region)
        self.at = self.at or int(time.time())

    @property
    def tunnel_identity(self) -> TunnelIdentity | None:
        """The keys that verify the VM, if it was launched with any."""
        if self.identity_host_seed and self.identity_vm_public_key:
            return TunnelIdentity(self.identity_host_seed, self.identity_vm_public_key)
        return None

    @staticmethod
    def from_dict(record: Json) -> NameRecord:
        """The reverse of `to_dict`. Raises InvalidArgError if a field is missing or of the wrong type."""
        try:
            return from_json(NameRecord, record)
        except ProtocolError as error:
            raise InvalidArgError(f"not a name record: {error}") from None

    @staticmethod
    def for_sandbox(name: str, sandbox: _Nameable) -> NameRecord:
        """The record that would give a launched sandbox this name. Nothing is stored."""
        return sandbox.name_record(name)

    def to_dict(self) -> Json:
        """The registry file's JSON, secrets included."""
        return without_none(**to_json(self))


class NameRegistry:
    """The names of kept VMs, which the SDK and the CLI share: one owner-only file each, under <state>/names."""

    def __init__(self, state_dir: PathLike | None = None) -> None:
        self.root = state_root(state_dir)
        self.directory = os.path.join(self.root, "names")

    def path(self, name: str) -> str:
        """The file that holds, or would hold, a name's record."""
        return os.path.join(self.directory, check_vm_name(name) + ".json")

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.root, f"name-{name}")

    def get(self, name: str) -> NameRecord | None:
        """A name's record, or None if the name is free. A damaged record is a PreconditionError."""
        fields = saved_json(self.path(name))
        if fields is None:
            return None
        try:
            return NameRecord.from_dict(fields)
        except InvalidArgError as error:
            message = f"{self.path(name)} is damaged: {error}"
            raise PreconditionError(message, f"remove it with `microvm names --delete {name}`") from None

    def require(self, name: str) -> NameRecord:
        """A name's record, or a PreconditionError."""
        if found := self.get(name):
            return found
        hint = "`microvm names` lists them; `microvm run --keep --vm-name NAME` makes one"
        raise PreconditionError(f"no VM is named {name!r} in {self.directory}", hint)

    def list(self) -> Sequence[NameRecord]:
        """Every record that can be read, by name."""
        records = []
        for path in json_files(self.directory):
            with contextlib.suppress(MicrovmError):
                records.append(self.require(os.path.basename(path).removesuffix(".json")))
        return records

    def find_by_vm(self, microvm_id: str) -> NameRecord | None:
        """A record of this VM, if it has a name."""
        for found in self.list():
            if found.microvm_id == microvm_id:
                return found
        return None

    def chosen_name(self, microvm_id: str) -> str | None:
        """The name that someone gave this VM, if anyone did."""
        for found in self.list():
            if found.microvm_id == microvm_id and not found.name.startswith(UNPULLED_PREFIX):
                return found.name
        return None

    def put(self, record: NameRecord) -> None:
        """Store a record, over any other of its name. `claim` the name first, unless that is meant."""
        save_json(self.path(record.name), record.to_dict())

    def register(self, name: str, sandbox: _Nameable) -> NameRecord:
        """Name a sandbox's VM, which from then on counts as kept on purpose. Raises NameTakenError."""
        record = sandbox.name_record(name)
        with self.claim(name, record.microvm_id):
            self.put(record)
        sandbox.keep()
        return record

    def import_record(self, record: NameRecord, session: _Reachable, *, verify_identity: bool = False) -> bool:
        """Register a record once its VM has accepted the token and, on request, proved the record's identity.

        True if it replaced a record of the same VM.
        """
        identity = record.tunnel_identity
        if verify_identity and not identity:
            raise PreconditionError("the record has no identityHostSeed and identityVmPublicKey to verify with")
        with self.claim(record.name, record.microvm_id):
            session.check_token()
            if verify_identity and identity:
                session.verify_identity(identity)
            replaced = os.path.exists(self.path(record.name))
            self.put(record)
        return replaced

    def refresh(self, record: NameRecord) -> None:
        """Save what a session learned, unless the name has gone or moved meanwhile."""
        with contextlib.suppress(MicrovmError), self.claim(record.name, record.microvm_id):
            if os.path.exists(self.path(record.name)):
                self.put(record)

    def delete(self, name: str) -> bool:
        """Forget a name, and say whether there was one. Its VM runs on."""
        path = self.path(name)
        lock = self._lock(name)
        with contextlib.suppress(PreconditionError):
            lock.acquire(patience=1)
        removed = remove_file(path)
        lock.release()
        return removed

    def release_by_vm(self, microvm_id: str) -> Sequence[str]:
        """Forget every name of a VM, and return them."""
        names = [found.name for found in self.list() if found.microvm_id == microvm_id]
        return [name for name in names if self.delete(name)]

    @contextlib.contextmanager
    def claim(self, name: str, microvm_id: str | None = None) -> Iterator[None]:
        """Hold a name that is free, or is this VM's, so that two launches cannot both take it."""
        path = self.path(name)
        lock = self._lock(name)
        if not lock.acquire():
            raise NameTakenError(f"another process is launching a VM named {name!r}", "pick another name", holder=None)
        try:
            saved = saved_json(path)
            if saved is not None:
                holder = saved.get("microvmId")
                if not microvm_id or holder != microvm_id:
                    message = f"the name {name!r} belongs to {holder or 'a damaged record'} ({path})"
                    hint = f"pick another name, or free it with `microvm terminate {name}`"
                    raise NameTakenError(message, hint, holder=holder)
            yield
        finally:
            lock.release()


# ── History ─────────────────────────────────────────────────────────────────────────────────────


class History:
    """What was asked of one VM and what came back, one JSON line each. It outlives the VM."""

    def __init__(self, root: str, microvm_id: str) -> None:
        check_shape("MicroVM id", microvm_id)
        self.path = os.path.join(root, "history", f"{microvm_id}.jsonl")
        self._lock = FileLock(root, f"history-{microvm_id}")

    def append(self, event: str, **fields: object) -> None:
        """Add an event, numbered and dated. Failing to write fails nothing."""
        with contextlib.suppress(OSError, PreconditionError):
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            self._lock.acquire(patience=2)
            with open(self.path, "a+b") as file:
                file.seek(0)
                earlier = file.read()
                count = earlier.count(b"\n")
                if earlier and not earlier.endswith(b"\n"):  # a writer was killed in mid-line
                    file.write(b"\n")
                    count += 1
                line = {"seq": count, "at": int(time.time()), "event": event, **fields}
                file.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        self._lock.release()

    def read(self) -> list[Json]:
        """Every event. A damaged line is one too, with its `line` and its text as `unreadable`."""
        events = []
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    events.append(parse_json(line))
                except ProtocolError:
                    events.append({"line": number, "unreadable": line.decode(errors="replace").rstrip()})
        return events


# ── Launch options ──────────────────────────────────────────────────────────────────────────────
# To add one: a row here, and the code that acts on it, in `Launch` below or in a platform's `launch`.
# A platform that cannot honour it says so in its `refusals`.

MAX_CONNECTORS = 10


def _check_connectors(name: str, connectors: Sequence[str]) -> None:
    if len(connectors) > MAX_CONNECTORS:
        raise InvalidArgError(f"{name} takes at most {MAX_CONNECTORS} connectors")
    for connector in connectors:
        check_shape("connector", connector)


def _check_agent_token(name: str, token: str) -> None:
    if not isinstance(token, str) or not token or not token.isprintable() or token != token.strip():
        raise InvalidArgError(f"{name} is empty, or holds a line break or outer spaces")


def egress_posture_for(
    egress: bool = False,
    connectors: Sequence[str] | None = None,
    deny_egress: bool = False,
    *,
    region: Region | None = None,
) -> str:
    """How closed the network of a VM on AWS is, where leaving egress out does not close it.

    "open", "best-effort" or "unsealed". With `region`, a connector from another one is refused.
    """
    if egress and (connectors or deny_egress):
        raise InvalidArgError("egress cannot be combined with VPC connectors or with deny-egress")
    for connector in connectors or ():
        if region and f":lambda:{region}:" not in connector:
            raise InvalidArgError(f"the connector {connector} is not in {region}")
    if egress:
        return "open"
    if deny_egress:
        return "best-effort"
    return "unsealed"


@option_record
class LaunchOptions:
    """What `Sandbox.run` takes. The same rows are the flags of `microvm run`, and keys of microvm.toml."""

    image_identifier: Option[str | None] = Option(
        None, "Launch this image, by name or ARN", flag="image", value="IMAGE", key=True
    )
    image_version: Option[str | None] = Option(
        None, "Launch this version of it instead of the latest", shaped("version"), value="VERSION"
    )
    egress: Option[bool] = Option(
        False,
        "Give the VM the internet. Locally, this machine's network; on AWS, leaving it out blocks nothing",
        key=True,
    )
    egress_network_connectors: Option[Sequence[str]] = Option(
        (),
        "Route through this VPC connector instead",
        _check_connectors,
        flag="egress-network-connector",
        value="ARN",
        key="egress-network-connectors",
    )
    deny_egress: Option[bool] = Option(
        False, "Point the proxy variables at a dead port; programs can ignore them", key=True
    )
    launch_env: Option[Mapping[str, str]] = Option(
        {}, "Set a variable for every command; 4 KB in all", check_env, key="env"
    )
    shell: Option[bool] = Option(
        False, "Also enable AWS's own shell endpoint; `shell` needs it only with upstream's daemon", key=True
    )
    identity: Option[bool] = Option(
        False, "Give the VM a key, so that `tunnel --verify-identity` can prove the far end"
    )
    max_idle_sec: Option[int] = Option(
        600, "Suspend the VM after this long without a request; at least 60", whole(MIN_IDLE_SEC), key=True
    )
    suspended_sec: Option[int] = Option(
        600, "Terminate it after this long suspended; a VM that holds a project's work has 28800", whole(0), key=True
    )
    max_duration_sec: Option[int] = Option(
        3600,
        "Terminate it at this age, at most 28800; one kept with a project lives as long as it can",
        whole(1, MAX_DURATION_SEC),
        key=True,
    )
    auto_resume: Option[bool] = Option(False, "Wake a suspended VM when a request comes", key=True)
    long_lived: Option[bool] = Option(
        False,
        "Where the options above are not given: live as long as the backend allows, and wake when a request comes",
        flag=None,
    )
    port: Option[int] = Option(DEFAULT_PORT, "The daemon's port in the guest", check_port, value="PORT")
    execution_role_arn: Option[str | None] = Option(
        None,
        "The VM's role; else $MICROVM_EXECUTION_ROLE_ARN, or the one from `setup`",
        shaped("role ARN"),
        value="ARN",
    )
    log_group: Option[str | None] = Option(None, "Send the VM's log to this group", shaped("log group"), flag=None)
    log_stream: Option[str | None] = Option(None, "Name its stream in that group", shaped("log stream"), flag=None)
    disable_logging: Option[bool] = Option(False, "Keep no log of the VM", flag=None)
    agent_token: Option[str | None] = Option(
        None, "The daemon's token; by default a fresh one", _check_agent_token, flag=None
    )
    client_token: Option[str | None] = Option(
        None, "Makes a repeat of this launch return the same VM", shaped("client token"), flag=None
    )
    token_scope: Option[str] = Option("vm", "A label within the client token that is made by default", flag=None)
    wait: Option[bool] = Option(True, "Return only once the daemon answers", flag=None)
    ready_timeout: Option[float] = Option(300, "How many seconds that may take", check_seconds, flag=None)

    def __post_init__(self) -> None:
        egress_posture_for(self.egress, self.egress_network_connectors, self.deny_egress)
        check_logging(self.log_group, self.log_stream)
        if self.log_group and self.disable_logging:
            raise InvalidArgError("a launch takes either a log group or disable_logging")
        if self.client_token and (self.identity or not self.agent_token):
            message = "your own client_token needs your own agent_token, and no identity, so that a repeat is the same"
            raise InvalidArgError(message)


def fresh_client_token(verb: str, scope: str) -> str:
    """An idempotency key that has never been used, with a label for whoever reads the account's logs."""
    label = re.sub(r"[^!-~]", "-", scope)[-64:]
    return f"{verb}-{label}-{fresh_id()}"


_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")


class Launch:
    """One launch: its options, and the secrets that are made for it alone. Making one calls nothing.

    `payload` is the text for the daemon's run hook. `client_token` names the launch, so that a repeat finds its VM.
    """

    def __init__(self, options: LaunchOptions) -> None:
        self.options = options
        self.client_token = options.client_token or fresh_client_token("run", options.token_scope)
        self.agent_token = options.agent_token or os.urandom(32).hex()
        self.identity: TunnelIdentity | None = None

        env = dict(options.launch_env)
        if options.deny_egress:
            env = dict.fromkeys(_PROXY_VARIABLES, "http://127.0.0.1:1") | env
        fields = without_none(agent_token=self.agent_token, env=env or None)
        if options.identity:
            fields |= self._make_identity()
        self.payload = json.dumps(fields, separators=(",", ":"))
        if len(self.payload) > MAX_PAYLOAD_BYTES:
            sizes = f"{len(self.payload)} bytes, {len(json.dumps(env))} of them variables"
            hint = "pass large values with `exec --env`, or upload them with `cp`"
            raise InvalidArgError(f"the launch payload is {sizes}; AWS takes {MAX_PAYLOAD_BYTES}", hint)

    def _make_identity(self) -> Json:
        """Keep our half of two key pairs, and return the VM's."""

        def encode(key: bytes) -> str:
            return base64.b64encode(key).decode()

        ours = os.urandom(32)
        theirs = os.urandom(32)
        self.identity = TunnelIdentity(encode(ours), encode(agentd.x25519(theirs)))
        return {"identity_seed": encode(theirs), "identity_host_public_key": encode(agentd.x25519(ours))}


# ── Platform ────────────────────────────────────────────────────────────────────────────────────
# The one seam between backends. A platform takes a `Launch` and gives back a VM and a `Link` to it.
# Code below this part never asks which platform it has: it asks the platform, or the link, what to do.

ENDED = ("TERMINATING", "TERMINATED")
IMAGE_READY = ("CREATED", "UPDATED", "ACTIVE", "AVAILABLE")


@record
class IdlePolicy:
    """When a VM that gets no requests is suspended, when it then ends, and whether a request wakes it."""

    max_idle_duration_seconds: int
    suspended_duration_seconds: int
    auto_resume_enabled: bool

    @property
    def max_idle_sec(self) -> int:
        """Seconds without a request until it is suspended."""
        return self.max_idle_duration_seconds

    @property
    def suspended_sec(self) -> int:
        """Seconds suspended until it ends."""
        return self.suspended_duration_seconds

    @property
    def auto_resume(self) -> bool:
        """Whether a request wakes it."""
        return self.auto_resume_enabled


def idle_policy_for(options: LaunchOptions) -> IdlePolicy:
    """The policy of a VM launched with these options."""
    if options.long_lived:
        lasting: Json = {"suspended_sec": MAX_DURATION_SEC, "auto_resume": True}
        options = LaunchOptions(**lasting | given(options))
    return IdlePolicy(options.max_idle_sec, options.suspended_sec, options.auto_resume)


@record
class Microvm:
    """A VM as its platform last described it. A listing leaves out the endpoint and what follows it."""

    microvm_id: str
    state: str
    image_arn: str = ""
    image_version: str = ""
    started_at: float | None = None
    endpoint: str = ""
    state_reason: str | None = None
    terminated_at: float | None = None
    idle_policy: IdlePolicy | None = None
    maximum_duration_in_seconds: int | None = None

    @property
    def id(self) -> str:
        """The same as `microvm_id`."""
        return self.microvm_id

    @property
    def maximum_duration_seconds(self) -> int | None:
        """The age at which it is terminated."""
        return self.maximum_duration_in_seconds


@record
class ImageSummary:
    """An image as its platform lists it."""

    image_arn: str
    name: str
    state: str
    latest_active_image_version: str | None = None
    latest_failed_image_version: str | None = None


@record
class BuildOrder:
    """How a recipe is to be built: under which name, through which bucket and role, and for how long."""

    name: str
    reuse: bool = False  # an image of this name is taken as it is, since the name holds a hash of the inputs
    force: bool = False  # unless this is set
    bucket: str | None = None
    build_role_arn: str | None = None
    artifact_uri: str | None = None  # a zip that is there already, and is never written to
    key_prefix: str | None = None
    timeout: float = 2700
    token_scope: str | None = None

    def __post_init__(self) -> None:
        check_shape("image name", self.name)
        check_shape("role ARN", self.build_role_arn)
        check_shape("artifact URI", self.artifact_uri)
        check_seconds("the build timeout", self.timeout)


class VmState:
    """The one owner of a VM's state, as far as this process knows it. Its sandbox and its session share one."""

    def __init__(self, state: str = "RUNNING") -> None:
        self._lock = threading.Lock()
        self._state = state
        self._since = 0.0

    @property
    def current(self) -> str:
        """PENDING, RUNNING, SUSPENDING, SUSPENDED, TERMINATING or TERMINATED."""
        return self._state

    @property
    def has_ended(self) -> bool:
        """Whether the VM is gone, or on its way."""
        return self._state in ENDED

    @property
    def is_frozen(self) -> bool:
        """Whether the VM is suspended, or on its way. A request might wake it."""
        return self._state in ("SUSPENDING", "SUSPENDED")

    def become(self, state: str) -> None:
        """Take the platform's word, or our own. No late news brings back a VM that has ended."""
        with self._lock:
            if self._state == "TERMINATED" or (self._state == "TERMINATING" and state != "TERMINATED"):
                return
            self._state = state
            self._since = time.monotonic()

    def restore(self, state: str) -> None:
        """Take back our own TERMINATING, once the platform has refused to end the VM."""
        with self._lock:
            if self._state == "TERMINATING":
                self._state = state

    def note_answer(self, asked_at: float) -> None:
        """The daemon answered a request sent at this monotonic time, so since then the VM has started or woken."""
        with self._lock:
            if self._state in ("PENDING", "SUSPENDED") and asked_at > self._since:
                self._state = "RUNNING"


@record
class ProxyToken:
    """A token for a platform's endpoint proxy, and the Unix time at which it was asked for."""

    token: str
    minted_at: float


class Link:
    """How to reach one VM's daemon, and what to expect of the way there. This base dials it directly.

    Any thread may use it.
    """

    idle_connections = 32  # how many are worth keeping open
    is_rationed = False  # whether the VM allows so few connections that idle ones must be closed promptly
    needs_keep_awake = False  # whether a VM that gets no request is suspended
    harmless_failures = 1  # how many failed requests in a row still say nothing about the VM's state
    waking_sec = 0.0  # how long a suspended VM may take to be woken by a request

    def __init__(self, platform: Platform, microvm_id: str, endpoint: str, port: int | None = None) -> None:
        self.platform = platform
        self.microvm_id = microvm_id
        self.endpoint = endpoint
        self.port = DEFAULT_PORT if port is None else check_port("the port", port)
        self.state = VmState()
        self.proxy_token: ProxyToken | None = None  # the latest, which a name record keeps for the next process
        self.mint_count = 0
        is_plain = endpoint.startswith(("unix:", "http:"))
        self.origin = Origin(endpoint, None if is_plain else AwsConfig().ca_bundle)

    @property
    def is_remote(self) -> bool:
        """Whether it crosses a network, where compression pays."""
        return not self.origin.near

    @property
    def attempts(self) -> int:
        """How often a request is worth trying."""
        return 10 if self.is_remote else 6

    def headers(self, port: int) -> dict[str, str]:
        """What a request needs in order to reach this guest port."""
        return {}

    def subprotocols(self, port: int) -> list[str] | None:
        """The same for a WebSocket."""
        return None

    def shell_subprotocols(self) -> list[str]:
        """The same for the platform's own shell, which stands in where a daemon has no terminal."""
        raise PreconditionError("this daemon has no terminal route", "use this project's agentd.py")

    def note_failure(self, error: MicrovmError, min_token_age: float = 0) -> None:
        """Hear of a failed request. If it blames a token that is at least this old, the next one gets a new one."""

    def check_on_silent_vm(self) -> str:
        """The state of the VM, whose daemon does not answer, or UNKNOWN. Wakes it, where that is left to us."""
        return self.platform.state_of(self.microvm_id)


class Platform:
    """Where VMs come from. This base is the direct backend: a daemon that someone else runs.

    A backend overrides what it can do, and whatever it leaves is refused by name.
    """

    place = "direct"  # what records call this backend: a region's name on AWS
    builds_images = False
    default_image: str | None = None  # what is launched when no image is named, if that needs no build
    state_after_terminate = "TERMINATED"  # of a VM for which `terminate` has just returned
    longest_life_sec: int | None = None  # the age at which it ends any VM, if it has one
    unsupported_hint = "stop or start it where it runs"

    def __init__(self, region: Region | None = None, state_dir: PathLike | None = None) -> None:
        self._region = region
        self.root = state_root(state_dir)
        self.private: list[str] = []  # host folders that a sandbox must not see, wherever they are
        self.hurry = threading.Event()  # set to make a teardown stop waiting for what it cannot yet delete

    @property
    def region(self) -> Region:
        """The AWS region that goes with it. Off AWS, only a Bedrock token needs one."""
        return self._region or Region.default()

    @property
    def rate_region(self) -> str | None:
        """The region whose published rates its VMs are billed at, or None if they cost nothing."""
        return None

    def unsupported(self, what: str) -> PreconditionError:
        """The error for something that this backend cannot do."""
        return PreconditionError(f"the {self.place} backend cannot {what}", self.unsupported_hint)

    def refusals(self, options: LaunchOptions) -> dict[str, str]:
        """Why it cannot honour some of these options, by field name. One that changes no result is not listed."""
        return {}

    def egress_posture(self, options: LaunchOptions) -> str:
        """How closed the network of a VM launched with these options is."""
        return egress_posture_for(options.egress, options.egress_network_connectors, options.deny_egress)

    def max_age(self, options: LaunchOptions) -> int | None:
        """The seconds after which a VM launched with these options ends, or None if it has no deadline."""
        if options.long_lived and "max_duration_sec" not in given(options):
            return self.longest_life_sec
        return options.max_duration_sec

    def resolve_image(self, identifier: str) -> str:
        """The full identifier of the image that a user's word names."""
        raise self.unsupported("launch")

    def image_name(self, identifier: str) -> str:
        """The short name within a full identifier."""
        return identifier

    def image_parts(self, identifier: str, name: str) -> Sequence[str]:
        """What a ledger must name for this image to be deleted whole."""
        return []

    def image_size(self, identifier: str, version: str | None) -> SizeClass | None:
        """The size that an image was built with, if that can be learned."""
        return None

    def build(self, recipe: Recipe, order: BuildOrder, ledger: Ledger) -> EnsuredImage:
        """Build an image and wait for it. Whatever that makes is put in the ledger first."""
        raise self.unsupported("build images")

    def list_images(self) -> Sequence[ImageSummary]:
        """Every image that it could launch."""
        return []

    def receipt(self, launch: Launch) -> Json:
        """What `find_launched` will need, should the launch go unanswered. The ledger keeps it until then."""
        raise self.unsupported("launch")

    def launch(self, launch: Launch) -> Microvm:
        """Start a VM of a resolved image. Repeating the client token returns the same VM.

        A backend that can do so ends the VM when this process ends, unless by then it is kept or has a name.
        """
        raise self.unsupported("launch")

    def set_kept(self, microvm_id: str, is_kept: bool) -> None:
        """Say whether a VM is to outlive the process that launched it. Any process may. One that has ended is fine.

        There is nothing to do on a backend whose VMs all do.
        """

    def is_known_gone(self, microvm_id: str) -> bool:
        """Whether this machine can see, without a call, that a VM has ended and left nothing."""
        return False

    def find_launched(self, receipt: Json, age: float) -> str | None:
        """The id of the VM from a launch that went unanswered `age` seconds ago, or None if there is no such VM."""
        return None

    def link(self, microvm_id: str, endpoint: str, port: int | None = None) -> Link:
        """The way to a VM's daemon. Making one calls nothing."""
        return Link(self, microvm_id, endpoint, port)

    def get(self, microvm_id: str) -> Microvm:
        """One VM as it is now."""
        raise self.unsupported("describe a VM")

    def state_of(self, microvm_id: str) -> str:
        """A VM's state, or UNKNOWN if that cannot be learned. It never raises."""
        try:
            return self.get(microvm_id).state
        except MicrovmError as error:
            return "TERMINATED" if error.status == 404 else "UNKNOWN"

    def list(self, *, image_identifier: str | None = None, image_version: str | None = None) -> Sequence[Microvm]:
        """Its VMs, or only those of one image."""
        return []

    def suspend(self, microvm_id: str) -> None:
        """Ask for a VM to be frozen."""
        raise self.unsupported("suspend")

    def resume(self, microvm_id: str) -> None:
        """Ask for a VM to be woken. Raises WindowClosedError if it has ended."""
        raise self.unsupported("resume")

    def terminate(self, microvm_id: str) -> None:
        """Ask for a VM to be ended. One that has ended already is fine."""
        raise self.unsupported("terminate a daemon; `microvm names --delete NAME` forgets it")

    def delete(self, identifier: str, patience: float) -> bool:
        """Remove anything that a ledger names, waiting up to `patience` seconds for it. False if it was not there."""
        self.terminate(identifier)
        return True

    def owns(self, image_identifier: str | None) -> bool:
        """Whether an image is in the account that we can see, so that what we do not find there is really gone."""
        return True

    def wait_for_state(
        self,
        microvm_id: str,
        wanted: Sequence[str],
        *,
        fail_on: Sequence[str] | None = None,
        timeout: float = 300,
        poll_interval: float = 2,
    ) -> Microvm:
        """The VM, once it is in a wanted state. Raises WindowClosedError if it ends, or reaches one of `fail_on`."""
        deadline = time.monotonic() + check_seconds("timeout", timeout)
        pause = 0.05
        while True:
            vm = self.get(microvm_id)
            if vm.state in wanted:
                return vm
            if vm.state == "TERMINATED" or vm.state in (fail_on or ()):
                reason = printable(vm.state_reason or "no reason given")
                raise WindowClosedError(f"{microvm_id} is {vm.state}: {reason}", "launch a new VM")
            left = deadline - time.monotonic()
            if left <= 0:
                message = f"{microvm_id} is still {vm.state} after {timeout:g} s"
                raise TimeoutError(message, "wait longer with --timeout")
            pause = min(pause * 1.5, poll_interval)
            time.sleep(min(pause, left))


# ── AWS requests ────────────────────────────────────────────────────────────────────────────────
# Our options, as the bodies of the two calls that make something.


def _logging(group: str, stream: str | None) -> Json:
    return {"cloudWatch": without_none(logGroup=group, logStream=stream)}


def run_microvm_request(launch: Launch, region: Region, execution_role_arn: str | None, max_age: int | None) -> Json:
    """RunMicrovm's body."""
    options = launch.options
    managed = region.arn("aws", "network-connector:aws-network-connector:")
    ingress = [managed + "ALL_INGRESS"]
    if options.shell:
        ingress = [managed + "HTTP_INGRESS", managed + "SHELL_INGRESS"]
    egress = list(options.egress_network_connectors)
    if options.egress:
        egress = [managed + "INTERNET_EGRESS"]
    logging: Json | None = None
    if options.disable_logging:
        logging = {"disabled": {}}
    elif options.log_group:
        logging = _logging(options.log_group, options.log_stream)
    return without_none(
        imageIdentifier=options.image_identifier,
        imageVersion=options.image_version,
        executionRoleArn=execution_role_arn,
        ingressNetworkConnectors=ingress,
        egressNetworkConnectors=egress or None,
        idlePolicy=to_json(idle_policy_for(options)),
        maximumDurationInSeconds=max_age,
        logging=logging,
        clientToken=launch.client_token,
        runHookPayload=launch.payload,
    )


def _enabled_hooks(seconds: int, *hooks: str) -> Json:
    return dict.fromkeys(hooks, "ENABLED") | {f"{hook}TimeoutInSeconds": seconds for hook in hooks}


def create_image_request(recipe: Recipe, order: BuildOrder, region: Region, artifact_uri: str, role: str) -> Json:
    """CreateMicrovmImage's body."""
    options = recipe.options
    request: Json = {
        "name": order.name,
        "baseImageArn": image_arn(region, "aws", recipe.base.name),
        "baseImageVersion": options.base_image_version,
        "buildRoleArn": role,
        "codeArtifact": {"uri": artifact_uri},
        "cpuConfigurations": [{"architecture": ARCHITECTURES[options.arch]}],
        "resources": [{"minimumMemoryInMiB": recipe.size.baseline_mib}],
        "hooks": {
            "port": options.port,
            "microvmHooks": _enabled_hooks(recipe.run_timeout, "run", "resume", "suspend", "terminate"),
            "microvmImageHooks": _enabled_hooks(recipe.build_timeout, "ready", "validate"),
        },
        "tags": dict(options.tags) or None,
        "clientToken": fresh_client_token("create", order.token_scope or order.name),
    }
    if options.repair_guest_identity:
        request["additionalOsCapabilities"] = ["ALL"]
    if options.log_group:
        stream = None
        if options.log_stream:  # a build is three VMs, so the stream gets a suffix of its own
            stream = f"{options.log_stream}/{fresh_id()}"
        request["logging"] = _logging(options.log_group, stream)
    return without_none(**request)


def image_arn(region: Region, account: str, name: str) -> str:
    """The ARN of an account's image. AWS's own bases are in the account "aws"."""
    return region.arn(account, f"microvm-image:{name}")


# ── AWS control plane ───────────────────────────────────────────────────────────────────────────

API = "/2025-09-09"
MADE_BY = "microvm-sandbox-kit"


def until_accepted(call: Callable[[], T], is_passing: Callable[[PlatformError], bool], patience: float = 60) -> T:
    """Repeat a call for as long as AWS refuses it for a reason that time will remove."""
    backoff = Backoff(FOREVER, patience, longest=2)
    while True:
        try:
            return call()
        except PlatformError as error:
            if not is_passing(error):
                raise
            if error.status == 409:  # the conflict may be with our own earlier attempt
                error.maybe_done = True
            backoff.pause(error)


class MicrovmsApi:
    """The lambda-microvms service's operations. In a path, each `{}` takes one of `names`, quoted."""

    def __init__(self, aws: AwsClient) -> None:
        self.aws = aws

    def call(self, action: str, method: str, path: str, *names: str, body: Json | None = None) -> Json:
        """One operation's answer."""
        return self.aws.json(action, "LAMBDA_MICROVMS", method, self._path(path, names), body)

    def items(self, action: str, path: str, *names: str, **query: object) -> Iterator[Json]:
        """Every item of a listing, page after page."""

        def fetch(token: str | None) -> Json:
            target = request_target(self._path(path, names), {"nextToken": token, "maxResults": 50, **query})
            return self.aws.json(action, "LAMBDA_MICROVMS", "GET", target, None)

        return aws_pages(fetch, "items")

    @staticmethod
    def _path(path: str, names: Sequence[str]) -> str:
        return API + path.format(*map(url_quote, names))

    def vms(self, image_identifier: str | None, image_version: str | None) -> list[Microvm]:
        """Each VM once, though AWS can put one on two pages."""
        items = self.items("ListMicrovms", "/microvms", imageIdentifier=image_identifier, imageVersion=image_version)
        by_id = {vm.id: vm for vm in (from_json(Microvm, item) for item in items)}
        return list(by_id.values())

    def image(self, arn: str) -> ImageSummary | None:
        """An image, or None if it is absent or deleted."""
        with unless_absent():
            image = from_json(ImageSummary, self.call("GetMicrovmImage", "GET", "/microvm-images/{}", arn))
            if image.state != "DELETED":
                return image
        return None

    def image_versions(self, arn: str) -> list[Json]:
        """An image's versions, as AWS describes them."""
        return list(self.items("ListMicrovmImageVersions", "/microvm-images/{}/versions", arn))

    def builds(self, arn: str) -> list[Json]:
        """The builds of all of an image's versions."""
        builds: list[Json] = []
        for version in self.image_versions(arn):
            number = str(version.get("imageVersion"))
            builds += self.items("ListMicrovmImageBuilds", "/microvm-images/{}/versions/{}/builds", arn, number)
        return builds

    def log_events(self, group: str, since: float | None = None) -> Iterator[Json]:
        """A CloudWatch log group's events, from a Unix time on."""
        start = None if since is None else max(int(since * 1000), 0)

        def fetch(token: str | None) -> Json:
            return self.aws.logs("FilterLogEvents", logGroupName=group, startTime=start, nextToken=token)

        return aws_pages(fetch, "events")


# ── AWS images ──────────────────────────────────────────────────────────────────────────────────


def s3_location(uri: str) -> tuple[str, str]:
    """The bucket in an s3:// URI, and the request target of its key."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, "/" + url_quote(key, "/")


def delete_aws_image(api: MicrovmsApi, arn: str, patience: float, hurry: threading.Event) -> None:
    """Delete an image, waiting out AWS's refusals while it is building or a VM of it is still ending."""
    backoff = Backoff(FOREVER, patience, longest=3)
    while True:
        try:
            _request_deletion(api, arn)
            return
        except PlatformError as error:
            if error.status not in (400, 409) or hurry.is_set():
                raise
            image = api.image(arn)
            if not image or image.state == "DELETING":
                return
            if image.state == "CREATING" and backoff.elapsed > 3:
                raise PlatformError(f"{arn} cannot be deleted until its build ends") from error
            if backoff.count == 4 and _has_live_vm(api, arn):
                backoff.seconds = min(backoff.seconds, 15)  # it is in use, unless the listing lags
            backoff.pause(error)


def _request_deletion(api: MicrovmsApi, arn: str) -> None:
    for version in api.image_versions(arn)[1:]:  # the last one goes with the image
        with unless_absent():
            number = str(version.get("imageVersion"))
            api.call("DeleteMicrovmImageVersion", "DELETE", "/microvm-images/{}/versions/{}", arn, number)
    answer = api.call("DeleteMicrovmImage", "DELETE", "/microvm-images/{}", arn)
    if "FAILED" in str(answer.get("state")):
        raise PlatformError(f"AWS failed to delete {arn}")


def _has_live_vm(api: MicrovmsApi, arn: str) -> bool:
    return any(vm.image_arn == arn and vm.state not in ENDED for vm in api.vms(arn, None))


class AwsBuild:
    """One image's build, from the upload of its zip until it can be launched."""

    def __init__(self, api: MicrovmsApi, recipe: Recipe, order: BuildOrder, role: str, artifact_uri: str) -> None:
        self._api = api
        self._recipe = recipe
        self._order = order
        self._artifact_uri = artifact_uri
        self._arn = image_arn(api.aws.region, role.split(":")[4], order.name)
        self._log_group = recipe.options.log_group or LOG_GROUP_PREFIX + order.name
        self._request = create_image_request(recipe, order, api.aws.region, artifact_uri, role)

    def run(self, ledger: Ledger, hurry: threading.Event, wedge_after_sec: float) -> EnsuredImage:
        """Build the image, or with `reuse` take the one that exists, and wait until it is ready."""
        is_new = not self._find_reusable(hurry) and self._create(ledger)
        ready = self._await_ready(wedge_after_sec)
        log_stream = None
        if is_new and "logging" in self._request:
            log_stream = self._request["logging"]["cloudWatch"].get("logStream")
        version = ready.latest_active_image_version or ""
        return EnsuredImage(
            Image(self._arn, self._order.name, ready.state, version, self._recipe.size, self._log_group, log_stream),
            reused=not is_new,
            uploaded=is_new and not self._order.artifact_uri,
            artifact_uri=self._artifact_uri,
            warnings=self._recipe.warnings,
        )

    def _find_reusable(self, hurry: threading.Event) -> bool:
        """Whether an image of this name can be taken. If not, the name is free afterwards."""
        existing = self._api.image(self._arn)
        if not existing:
            return False
        name = self._order.name
        if not self._order.reuse:
            remedy = f"delete it with `microvm gc --image {name} --yes`"
            if existing.state in IMAGE_READY:
                remedy = "launch it with --image"
            message = f"an image named {name} already exists, and is {existing.state}"
            raise PreconditionError(message, f"{remedy}, or build with --reuse or another --name")
        if not (self._order.force or "FAILED" in existing.state or existing.state == "DELETING"):
            return True
        with unless_absent():
            delete_aws_image(self._api, self._arn, 300, hurry)
        backoff = Backoff(FOREVER, 300)
        while self._api.image(self._arn):
            backoff.pause(TimeoutError(f"{self._arn} is still being deleted", "run the command again in a minute"))
        return False

    def _create(self, ledger: Ledger) -> bool:
        """Upload the zip and start the build. False if someone else's build of the same inputs got there first."""
        image_parts = [self._arn]
        if not self._recipe.options.log_group:
            image_parts.append(self._log_group)
        uploads = [] if self._order.artifact_uri else [self._artifact_uri]
        ledger.intend([*image_parts, *uploads], imageIdentifier=self._arn, imageName=self._order.name)

        def strike_out(items: Sequence[str]) -> None:
            ledger.note(gone=items, imageIdentifier=None, imageName=None)

        try:
            if uploads:
                self._upload()
        except MicrovmError as error:
            if not error.maybe_done:
                strike_out([*image_parts, *uploads])
            raise
        try:
            self._request_build()
        except MicrovmError as error:
            if isinstance(error, PlatformError) and self._api.image(self._arn):
                strike_out([*image_parts, *uploads])  # all of it is the other builder's, the zip's key included
                if self._order.reuse:
                    return False
            elif not error.maybe_done:
                strike_out(image_parts)  # the zip is there, and stays in the ledger
            raise
        return True

    def _upload(self) -> None:
        bucket, target = s3_location(self._artifact_uri)
        with tempfile.SpooledTemporaryFile(8 * MIB) as file:
            self._recipe.write_zip(file)
            file.seek(0)
            headers = {"Content-Type": "application/zip", "x-amz-meta-made-by": MADE_BY}
            self._api.aws.s3("PutObject", "PUT", bucket, target, file, **headers)

    def _request_build(self) -> None:
        def create() -> Json:
            return self._api.call("CreateMicrovmImage", "POST", "/microvm-images", body=self._request)

        def is_passing(error: PlatformError) -> bool:
            if "assume" in str(error).lower():  # a new role takes some seconds to become usable
                return True
            is_taken = error.status == 409 or "already exists" in str(error)
            return is_taken and not self._api.image(self._arn)  # a deleted image's name takes a minute to come free

        until_accepted(create, is_passing, patience=90)

    def _await_ready(self, wedge_after_sec: float) -> ImageSummary:
        began = time.monotonic()
        pause = 0.05
        has_checked_wedge = False
        while True:
            image = self._api.image(self._arn)
            waited = time.monotonic() - began
            if image and image.state in IMAGE_READY:
                return image
            if (image and "FAILED" in image.state) or (not image and waited > 30):
                raise self._failure()
            if waited > wedge_after_sec and not has_checked_wedge:
                has_checked_wedge = True
                if all(build.get("buildState") == "PENDING" for build in self._api.builds(self._arn)):
                    message = f"AWS has not started building {self._arn} after {waited:.0f} s"
                    raise BuildWedgedError(message, "build again under another --name")
            if waited > self._order.timeout:
                message = f"{self._arn} is still building after {self._order.timeout:.0f} s"
                raise TimeoutError(message, "`microvm ls --remote` shows its state")
            pause = min(pause * 1.3, 3)
            time.sleep(pause)

    def _failure(self) -> PlatformError:
        """AWS's reasons and the end of the build's log, as far as they can be read."""
        reasons: set[str] = set()
        with contextlib.suppress(MicrovmError):
            reasons = {str(build["stateReason"]) for build in self._api.builds(self._arn) if build.get("stateReason")}
        lines: list[str] = []
        with contextlib.suppress(MicrovmError):
            for event in self._api.log_events(self._log_group):
                lines += str(event.get("message")).splitlines()
                del lines[:-30]
        cause = "; ".join(sorted(reasons)) or "AWS gave no reason"
        log = "".join(f"\n  | {line}" for line in lines)
        if not log:
            log = "\nThe build left no log; the build role may not be allowed to write one."
        return PlatformError(
            printable(f"the build of {self._arn} failed: {cause}{log}"),
            f"`microvm logs {self._log_group}` prints the whole log",
            buildLogGroup=self._log_group,
            logLines=lines,
        )


# ── AWS platform ────────────────────────────────────────────────────────────────────────────────

TOKEN_REFRESH_SEC = 1800  # half of a proxy token's life
_SETTING_SHAPES = {"bucket": "bucket", "build_role_arn": "role ARN", "execution_role_arn": "role ARN"}
_IMAGE_ARN = r"arn:aws[a-z-]*:lambda:[a-z0-9-]+:\d{12}:microvm-image:[\w-]{1,64}"


class _ProxyLink(Link):
    """The way through AWS's endpoint proxy, which wants a token for each port, and drops a request now and then."""

    idle_connections = 4
    is_rationed = True
    needs_keep_awake = True
    harmless_failures = 2
    waking_sec = 3.0

    def __init__(self, platform: AwsPlatform, microvm_id: str, endpoint: str, port: int | None) -> None:
        super().__init__(platform, microvm_id, endpoint, port)
        self._mint = functools.partial(platform.proxy_token, microvm_id)
        self._minting = threading.Lock()
        self._ports = {self.port}  # which the token covers

    @property
    def is_remote(self) -> bool:
        return True

    @property
    def attempts(self) -> int:
        return 30

    def _token_for(self, port: int) -> str:
        with self._minting:
            held = self.proxy_token
            if held and port in self._ports and 0 <= time.time() - held.minted_at < TOKEN_REFRESH_SEC:
                return held.token
            asked_at = time.time()
            ports = self._ports | {check_port("the port", port)}
            token = self._mint(ports)
            self.proxy_token = ProxyToken(token, asked_at)
            self._ports = ports
            self.mint_count += 1
            return token

    def headers(self, port: int) -> dict[str, str]:
        return {"X-aws-proxy-auth": self._token_for(port), "X-aws-proxy-port": str(port)}

    def subprotocols(self, port: int) -> list[str]:
        token = self._token_for(port)
        return ["lambda-microvms", f"lambda-microvms.authentication.{token}", f"lambda-microvms.port.{port}"]

    def shell_subprotocols(self) -> list[str]:
        return ["lambda-microvms", f"lambda-microvms.authentication.{self._mint(None)}"]

    def note_failure(self, error: MicrovmError, min_token_age: float = 0) -> None:
        held = self.proxy_token
        if error.status == 403 and held and abs(time.time() - held.minted_at) >= min_token_age:
            self.proxy_token = None


class AwsPlatform(Platform):
    """The Lambda MicroVMs control plane of one region. `retry` is each call's attempts and seconds."""

    builds_images = True
    longest_life_sec = MAX_DURATION_SEC
    state_after_terminate = "TERMINATING"
    wedge_after_sec = 240.0  # a build that AWS has not started by then never will be

    def __init__(
        self, region: Region | str, *, state_dir: PathLike | None = None, retry: tuple[int, float] | None = None
    ) -> None:
        super().__init__(Region.parse(region), state_dir)
        self.place = self.region.name
        self._retry = retry

    @functools.cached_property
    def aws(self) -> AwsClient:
        """Signed calls to any service of this region. The AWS files are first read here."""
        aws = connect_aws(self.region)
        if self._retry:
            aws.attempts, aws.patience = self._retry
        return aws

    @functools.cached_property
    def _api(self) -> MicrovmsApi:
        return MicrovmsApi(self.aws)

    @functools.cached_property
    def account(self) -> str:
        """The id of the account that the credentials belong to."""
        return xml_value(self.aws.query("STS", "GetCallerIdentity"), "Account")

    @property
    def rate_region(self) -> str:
        """Its own region."""
        return self.place

    def setting(self, name: str, given: str | None = None) -> str | None:
        """The bucket, build_role_arn or execution_role_arn: `given`, else $MICROVM_<NAME>, else `setup`'s."""
        value = given or os.environ.get("MICROVM_" + name.upper())
        if not value:
            remembered = saved_json(setup_path(self.root, self.region)) or {}
            value = remembered.get(camel_case(name))
        if not value:
            return None
        return str(check_shape(_SETTING_SHAPES[name], value))

    def required_setting(self, name: str, given: str | None) -> str:
        """The same, for one that a build cannot do without."""
        if value := self.setting(name, given):
            return value
        message = f"building an image needs --{name.replace('_', '-')} or $MICROVM_{name.upper()}"
        raise PreconditionError(message, "run `microvm setup` once, or use --local")

    def receipt(self, launch: Launch) -> Json:
        """The request itself: AWS has no way to find a VM by its client token, but to send it again."""
        role = self.setting("execution_role_arn", launch.options.execution_role_arn)
        return run_microvm_request(launch, self.region, role, self.max_age(launch.options))

    def launch(self, launch: Launch) -> Microvm:
        """Start a VM, which is PENDING at first. Repeating the client token returns the same VM."""
        return self._run_microvm(self.receipt(launch))

    def _run_microvm(self, request: Json) -> Microvm:
        def run() -> Json:
            return self._api.call("RunMicrovm", "POST", "/microvms", body=request)

        def token_is_in_flight(error: PlatformError) -> bool:
            return error.status == 409

        return from_json(Microvm, until_accepted(run, token_is_in_flight, patience=15))

    def find_launched(self, receipt: Json, age: float) -> str | None:
        """Send the launch again. AWS answers with the VM that it made then, or makes it now."""
        if age > receipt["maximumDurationInSeconds"] + 3600:
            return None  # any such VM has ended by itself
        try:
            return self._run_microvm(receipt).id
        except MicrovmError as error:
            if error.retryable or error.status not in (400, 402, 404):
                raise
            return None  # a launch that had worked would be returned, not refused

    def link(self, microvm_id: str, endpoint: str, port: int | None = None) -> Link:
        """The way through the endpoint proxy, whose tokens your credentials mint."""
        return _ProxyLink(self, microvm_id, endpoint, port)

    def proxy_token(self, microvm_id: str, ports: Iterable[int] | None) -> str:
        """An hour's token for the endpoint proxy: for these ports, or with None for the platform's shell."""
        body: Json = {"expirationInMinutes": 60}
        if ports is None:
            action = "CreateMicrovmShellAuthToken"
            path = "/microvms/{}/shell-auth-token"
        else:
            action = "CreateMicrovmAuthToken"
            path = "/microvms/{}/auth-token"
            body["allowedPorts"] = [{"port": port} for port in sorted(ports)]
        answer = self._api.call(action, "POST", path, microvm_id, body=body)
        headers = conform(answer.get("authToken"), "Json", "authToken")
        return str(conform(headers.get("X-aws-proxy-auth"), "str", "the token"))

    def get(self, microvm_id: str) -> Microvm:
        """One VM as the control plane has it, which can lag its endpoint by seconds."""
        return from_json(Microvm, self._api.call("GetMicrovm", "GET", "/microvms/{}", microvm_id))

    def list(self, *, image_identifier: str | None = None, image_version: str | None = None) -> Sequence[Microvm]:
        """The account's VMs in this region, or only those of one image."""
        return self._api.vms(image_identifier, image_version)

    def suspend(self, microvm_id: str) -> None:
        """Ask for a VM to be frozen, waiting out any change that is under way."""
        self._change_state(microvm_id, "suspend")

    def resume(self, microvm_id: str) -> None:
        """Ask for a VM to be woken. Raises WindowClosedError if it has ended."""
        self._change_state(microvm_id, "resume")

    def _change_state(self, microvm_id: str, verb: str) -> None:
        """The control plane lags the endpoint, and refuses a change while it still shows the last one."""

        def request() -> Json:
            return self._api.call(f"{verb.title()}Microvm", "POST", "/microvms/{}/" + verb, microvm_id, body={})

        def is_passing(error: PlatformError) -> bool:
            state = self.state_of(microvm_id)
            if state in ENDED:
                hint = "its suspended window or maximum duration passed; launch a new VM"
                raise WindowClosedError(f"{microvm_id} is {state}, so it cannot {verb}", hint) from error
            return error.status == 409 or state in ("PENDING", "SUSPENDING")

        until_accepted(request, is_passing)

    def terminate(self, microvm_id: str) -> None:
        """Ask for a VM to be ended. One that is ending already is fine."""

        def request() -> None:
            try:
                self._api.call("TerminateMicrovm", "DELETE", "/microvms/{}", microvm_id)
            except PlatformError as error:
                if error.status not in (400, 409) or self.state_of(microvm_id) not in ENDED:
                    raise

        until_accepted(request, lambda error: error.status == 409)

    def list_images(self, name: str | None = None) -> Sequence[ImageSummary]:
        """The account's images in this region, or those whose names hold `name`."""
        items = self._api.items("ListMicrovmImages", "/microvm-images", nameFilter=name)
        return [from_json(ImageSummary, item) for item in items]

    def find_image(self, name: str) -> ImageSummary | None:
        """The image with exactly this name."""
        for image in self.list_images(check_shape("image name", name)):
            if image.name == name:
                return image
        return None

    def base_image_arn(self, name: str) -> str:
        """The ARN of one of AWS's base images."""
        return image_arn(self.region, "aws", name)

    def managed_bases(self, base: str | None = None) -> Sequence[Json]:
        """AWS's base images, or the versions of the one with this ARN."""
        if base:
            return [*self._api.items("ListManagedMicrovmImageVersions", "/managed-microvm-images/{}/versions", base)]
        return [*self._api.items("ListManagedMicrovmImages", "/managed-microvm-images")]

    def resolve_image(self, identifier: str) -> str:
        """The ARN for a name, which takes a call; or an ARN as it is, if it is of this region."""
        if identifier.startswith("arn:"):
            check_text("an image ARN", identifier, _IMAGE_ARN, "like arn:aws:lambda:REGION:ACCOUNT:microvm-image:NAME")
            region = identifier.split(":")[3]
            if region != self.place:
                raise InvalidArgError(f"the image is in {region}, not {self.place}", f"pass --region {region}")
            return identifier
        if found := self.find_image(identifier):
            return found.image_arn
        hint = "`microvm build` makes one; `microvm ls --remote` lists them"
        if similar := [image.name for image in self.list_images(identifier)]:
            hint = f"did you mean {some_of(similar, 3)}?"
        raise PreconditionError(f"no image is named {identifier!r} in {self.place}", hint)

    def image_name(self, identifier: str) -> str:
        """The name at the end of an ARN. A name is returned as it is."""
        return identifier.rpartition(":")[2]

    def image_parts(self, identifier: str, name: str) -> Sequence[str]:
        """The image and its build's log group."""
        return [identifier, LOG_GROUP_PREFIX + name]

    def image_size(self, identifier: str, version: str | None) -> SizeClass | None:
        """The size of this version of an image, or of its latest, if AWS will say."""
        with contextlib.suppress(MicrovmError, LookupError, TypeError, ValueError):
            chosen = [item for item in self._api.image_versions(identifier) if version in (None, item["imageVersion"])]
            latest = max(chosen, key=lambda item: item["createdAt"])
            return SizeClass(latest["resources"][0]["minimumMemoryInMiB"])
        return None

    def build(self, recipe: Recipe, order: BuildOrder, ledger: Ledger) -> EnsuredImage:
        """Upload a recipe's zip, have AWS build it, and wait. Whatever that makes is put in the ledger first."""
        role = self.required_setting("build_role_arn", order.build_role_arn)
        artifact_uri = order.artifact_uri or self._artifact_uri(order)
        return AwsBuild(self._api, recipe, order, role, artifact_uri).run(ledger, self.hurry, self.wedge_after_sec)

    def _artifact_uri(self, order: BuildOrder) -> str:
        key = f"{order.name}/artifact.zip" if order.reuse else f"{order.name}.zip"
        if prefix := (order.key_prefix or "").strip("/"):
            key = f"{prefix}/{key}"
        return f"s3://{self.required_setting('bucket', order.bucket)}/{key}"

    def log_events(self, group: str, since: float | None = None) -> Iterator[Json]:
        """A log group's events, from a Unix time on."""
        return self._api.log_events(group, since)

    def owns(self, image_identifier: str | None) -> bool:
        """Whether an image's ARN names the account of our credentials."""
        return not image_identifier or f":{self.account}:" in image_identifier

    def delete(self, identifier: str, patience: float) -> bool:
        """Remove a VM, an image, a zip or a log group. False if it was not there."""
        kind = resource_kind(identifier)
        with unless_absent():
            if kind == "image":
                delete_aws_image(self._api, identifier, patience, self.hurry)
            elif kind == "artifact":
                self.aws.s3("DeleteObject", "DELETE", *s3_location(identifier))
            elif kind == "log-group":
                self.aws.logs("DeleteLogGroup", logGroupName=identifier)
            else:
                self.terminate(identifier)
            return True
        return False

    def delete_image(self, identifier: str, *, attempts: int | None = None, backoff: float | None = None) -> bool:
        """Delete an image by name or ARN, waiting up to `attempts` times `backoff` seconds. False if AWS refuses."""
        try:
            self.delete(self.resolve_image(identifier), deletion_patience(attempts, backoff))
        except PlatformError:
            return False
        return True


def deletion_patience(attempts: int | None, backoff: float | None) -> float:
    """How long to wait for an image to become deletable, from upstream's count of attempts and pause between them."""
    if backoff is None:
        backoff = 15
    return (attempts or 20) * backoff


ControlPlane = AwsPlatform  # upstream's names
MicrovmSummary = Microvm


# ── Local sandboxes ─────────────────────────────────────────────────────────────────────────────
# Starting one: what it may see of this machine is decided here, and enforced by the supervisor in agentd.py.

_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt", "/nix/store")
_PROGRAM_FOLDERS = r"/opt|/etc|/nix/store.*|(/usr(/local)?)?(/(s?bin|lib\w*|share|include)(/.*)?)?"  # never hidden
_AWS_FILE_VARIABLES = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE")
_INTERPRETER_PARTS = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
_MAX_INTERPRETER_LINKS = 16
_NO_NAMESPACES = (
    "the local backend needs Linux user namespaces. On Ubuntu 24.04 or later: sudo sysctl"
    " kernel.apparmor_restrict_unprivileged_userns=0. In Docker: --security-opt seccomp=unconfined --security-opt"
    " apparmor=unconfined --security-opt systempaths=unconfined. Or run agentd.py in a container and use --endpoint"
)

# Runs the marked part of agentd.py, without the daemon's slow imports. Blank lines keep a traceback's numbers true.
_SUPERVISOR_PROGRAM = r"""# microvm: a local sandbox's supervisor
import sys
with open(sys.argv[1], "rb") as file:
    before, _, rest = file.read().partition(b"# BEGIN SUPERVISOR")
part, found, _ = rest.partition(b"# END SUPERVISOR")
if not found:
    sys.exit(f"{sys.argv[1]} has no supervisor; use the agentd.py that came with this microvm.py")
source = b"from __future__ import annotations" + b"\n" * before.count(b"\n") + part
module = {"__name__": "agentd"}
exec(compile(source, sys.argv[1], "exec"), module)
module["supervise"]()"""


def _bound_socket_paths() -> list[str]:
    """The path of every Unix socket on this machine that has one."""
    try:
        with open("/proc/net/unix", "rb") as file:
            lines = file.read().splitlines()
    except OSError:
        return []
    return [os.fsdecode(line[line.index(b" /") + 1 :]) for line in lines if b" /" in line]


def _hidden_paths(private_folders: Iterable[str]) -> list[str]:
    """What is the caller's own, yet lies within a system folder: a project in /opt, say, or a server's socket."""
    paths = set()
    for folder in map(os.path.realpath, private_folders):
        if not re.fullmatch(_PROGRAM_FOLDERS, folder):
            paths.add(folder)
    for variable in _AWS_FILE_VARIABLES:
        if os.environ.get(variable):
            paths.add(os.path.realpath(os.environ[variable]))
    paths.update(map(os.path.realpath, _bound_socket_paths()))
    return sorted(path for path in paths if is_within(path, (*_SYSTEM_FOLDERS, "/etc")))


def _interpreter_parts(hidden: Sequence[str]) -> list[str]:
    """The parts of this Python, and of its virtual environment, that the system folders would not show."""
    prefixes = set()
    for prefix in (sys.base_prefix, sys.prefix):
        prefixes.add(os.path.abspath(prefix))
        prefixes.add(os.path.realpath(prefix))
    parts = [f"{prefix}/{part}" for prefix in sorted(prefixes) for part in _INTERPRETER_PARTS]
    return [path for path in parts if not is_within(path, _SYSTEM_FOLDERS) or is_within(path, hidden)]


def _interpreter_links() -> list[str]:
    """The path that this Python was started by, and each one that it leads to."""
    path = sys.executable
    links = [path]
    while os.path.islink(path) and len(links) < _MAX_INTERPRETER_LINKS:
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        links.append(path)
    return links


def _daemon_env(listen_fd: int) -> dict[str, str]:
    path = SYSTEM_PATH
    python_folder = os.path.dirname(sys.executable)
    if python_folder not in path.split(":"):
        path = f"{python_folder}:{path}"
    return {
        "PATH": path,
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "AGENTD_LISTEN_FD": str(listen_fd),
        "AGENTD_REPAIR_IDENTITY": "0",  # the supervisor has made it its own
        "AWS_EC2_METADATA_DISABLED": "true",  # with egress, the metadata service would be the host's
    }


def _spawn_supervisor(inherited_fds: Sequence[int]) -> subprocess.Popen[bytes]:
    """A fresh interpreter, which gets none of this process's memory or environment."""
    argv = [sys.executable, "-I", "-S"]
    if sys.dont_write_bytecode:
        argv.append("-B")
    argv += ["-c", _SUPERVISOR_PROGRAM, daemon_path()]
    return subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={},
        cwd="/",
        pass_fds=inherited_fds,
        start_new_session=True,
    )


def start_local_sandbox(
    folder: str, *, egress: bool, lifetime_sec: float | None, private_folders: Sequence[str], names_folder: str
) -> None:
    """Start a sandbox with its two sockets in `folder`, and return once its daemon listens.

    It sees nothing of `private_folders`, the home or the current folder. With no lifetime it has no deadline.
    It ends with this process, unless its supervisor is told to keep it or a record in `names_folder` names it.
    """
    import marshal

    with contextlib.ExitStack() as stack:
        listen_fd = stack.enter_context(unix_socket(f"{folder}/agentd.sock", listen=True)).fileno()
        control_fd = stack.enter_context(unix_socket(f"{folder}/control.sock", listen=True)).fileno()
        supervisor = stack.enter_context(_spawn_supervisor([listen_fd, control_fd]))  # it loads while we plan
        hidden = _hidden_paths([os.curdir, os.path.expanduser("~"), *private_folders])
        plan: agentd.SandboxPlan = {
            "folder": folder,
            "listen_fd": listen_fd,
            "control_fd": control_fd,
            "lifetime_sec": lifetime_sec,
            "launcher_pid": os.getpid(),
            "names_folder": names_folder,
            "egress": egress,
            "system_folders": list(_SYSTEM_FOLDERS),
            "hidden": hidden,
            "interpreter": _interpreter_parts(hidden),
            "python": os.path.realpath(sys.executable),
            "python_links": _interpreter_links(),
            "daemon": daemon_path(),
            "workspace": WORKSPACE,
            "env": _daemon_env(listen_fd),
        }
        said, _ = supervisor.communicate(marshal.dumps(dict(plan)))
    if said != b"started":
        cause = printable(said.decode(errors="replace").strip()[-500:])
        raise PreconditionError(f"cannot make a local sandbox: {cause}", _NO_NAMESPACES)


# ── Local platform ──────────────────────────────────────────────────────────────────────────────
# A sandbox is a folder, STATE/local/ID. It holds vm.json, the daemon's socket and its supervisor's.

_LOCAL_ID_PREFIX = "microvm-local-"
_LOCAL_IMAGE = "local"
_HOOK_PREFIX = "/aws/lambda-microvms/runtime/v1"
_HOOK_TIMEOUT_SEC = 30


def is_local_id(microvm_id: str) -> bool:
    """Whether an id is that of a local sandbox, going by its text alone."""
    return microvm_id.startswith(_LOCAL_ID_PREFIX)


def _local_id_for(client_token: str) -> str:
    return _LOCAL_ID_PREFIX + sha256_hex(client_token.encode())[:16]


class LocalLink(Link):
    """The Unix socket of a local sandbox's daemon."""

    def check_on_silent_vm(self) -> str:
        """The sandbox's state. No proxy is there to resume it on a request, so this does, if its launch asked."""
        try:
            vm = self.platform.get(self.microvm_id)
            if vm.state != "SUSPENDED" or not (vm.idle_policy and vm.idle_policy.auto_resume):
                return vm.state
            self.platform.resume(self.microvm_id)
        except WindowClosedError:
            return "TERMINATED"
        self.state.become("RUNNING")
        return "RUNNING"


class LocalPlatform(Platform):
    """Sandboxes on this machine, each agentd.py as PID 1 of new Linux namespaces. They share its kernel."""

    place = "local"
    default_image = _LOCAL_IMAGE
    unsupported_hint = "use AWS for that"

    def __init__(self, region: Region | None = None, state_dir: PathLike | None = None) -> None:
        super().__init__(region, state_dir)
        self.sandboxes_folder = os.path.join(self.root, "local")

    def refusals(self, options: LaunchOptions) -> dict[str, str]:
        """What only AWS has. The idle options are accepted, although a sandbox here is never suspended for idling."""
        refused = {}
        if options.image_identifier not in (None, _LOCAL_IMAGE):
            refused["image_identifier"] = "a local sandbox has no image; it runs this machine's programs"
        if options.image_version is not None:
            refused["image_version"] = "a local sandbox has no image; it runs this machine's programs"
        if options.egress_network_connectors:
            refused["egress_network_connectors"] = "a local sandbox has this machine's network, or none"
        if options.execution_role_arn is not None:
            refused["execution_role_arn"] = "a local sandbox has no AWS role"
        if options.shell:
            refused["shell"] = "a local sandbox has no AWS shell endpoint, and `microvm shell` needs none"
        if options.port != DEFAULT_PORT:
            refused["port"] = "a local sandbox's daemon listens on a Unix socket, not on a port"
        if options.log_group is not None:
            refused["log_group"] = "a local sandbox sends no log to CloudWatch"
        if options.log_stream is not None:
            refused["log_stream"] = "a local sandbox sends no log to CloudWatch"
        return refused

    def egress_posture(self, options: LaunchOptions) -> str:
        """Either "open", on this machine's network, or "sealed", with only a loopback."""
        return "open" if options.egress else "sealed"

    def resolve_image(self, identifier: str) -> str:
        """The one image, "local", which stands for this machine's programs. Any other is refused."""
        if identifier != _LOCAL_IMAGE:
            message = f"the local backend has no images, so it cannot use {identifier!r}"
            raise InvalidArgError(message, "leave the image out to run this machine's programs")
        return identifier

    def receipt(self, launch: Launch) -> Json:
        """The client token, from which the sandbox's id follows."""
        return {"clientToken": launch.client_token}

    def find_launched(self, receipt: Json, age: float) -> str | None:
        """The id that the launch had, if it got as far as making a folder. Launches nothing."""
        microvm_id = _local_id_for(receipt["clientToken"])
        if os.path.isdir(self._folder(microvm_id)):
            return microvm_id
        return None

    def launch(self, launch: Launch) -> Microvm:
        """Start a sandbox, and return once its daemon has its token. A failure leaves nothing behind."""
        if sys.platform != "linux":
            hint = "use WSL 2, AWS, or agentd.py in a container with --endpoint"
            raise PreconditionError("the local backend runs only on Linux", hint)
        microvm_id = _local_id_for(launch.client_token)
        earlier = self.get(microvm_id)
        if earlier.state != "TERMINATED":
            return earlier
        try:
            self._start(microvm_id, launch.options)
            self._call_hook(microvm_id, "run", {"microvmId": microvm_id, "runHookPayload": launch.payload})
        except (OSError, MicrovmError) as error:
            self.terminate(microvm_id)
            if isinstance(error, PreconditionError):
                raise
            message = f"cannot start a local sandbox under {self.root}: {error}"
            raise PreconditionError(message, "try another --state-dir") from error
        return self._describe(microvm_id, "RUNNING")

    def _start(self, microvm_id: str, options: LaunchOptions) -> None:
        folder = self._folder(microvm_id)
        remove_flat_folder(folder)
        os.makedirs(folder, 0o700)
        facts = {
            "startedAt": time.time(),
            "idlePolicy": to_json(idle_policy_for(options)),
            "maximumDurationInSeconds": self.max_age(options),
        }
        save_json(f"{folder}/vm.json", facts)
        start_local_sandbox(
            folder,
            egress=options.egress,
            lifetime_sec=self.max_age(options),
            private_folders=[self.root, *self.private],
            names_folder=NameRegistry(self.root).directory,
        )

    def set_kept(self, microvm_id: str, is_kept: bool) -> None:
        """Tell a sandbox's supervisor whether to let it outlive its launcher. One that has ended is fine."""
        self._tell_supervisor(microvm_id, "keep" if is_kept else "unkeep")

    def is_known_gone(self, microvm_id: str) -> bool:
        """Whether its folder is gone, which a sandbox does not outlast."""
        return not os.path.lexists(self._folder(microvm_id))

    def link(self, microvm_id: str, endpoint: str, port: int | None = None) -> Link:
        """The way to a sandbox's daemon. Making one calls nothing."""
        return LocalLink(self, microvm_id, endpoint, port)

    def get(self, microvm_id: str) -> Microvm:
        """One sandbox as it is now. One that is unknown reads as TERMINATED."""
        return self._describe(microvm_id, self._tell_supervisor(microvm_id, "state"))

    def list(self, *, image_identifier: str | None = None, image_version: str | None = None) -> Sequence[Microvm]:
        """The sandboxes of this state directory. None has a version, or an image other than "local"."""
        if image_identifier not in (None, _LOCAL_IMAGE) or image_version is not None:
            return []
        if not os.path.isdir(self.sandboxes_folder):
            return []
        return [self.get(name) for name in sorted(os.listdir(self.sandboxes_folder))]

    def suspend(self, microvm_id: str) -> None:
        """Run the suspend hook, and stop every process. Raises WindowClosedError if the sandbox has ended."""
        if self._state_if_alive(microvm_id) == "RUNNING":
            with contextlib.suppress(MicrovmError):
                self._call_hook(microvm_id, "suspend", {})
            self._tell_supervisor(microvm_id, "suspend")

    def resume(self, microvm_id: str) -> None:
        """Let its processes go on, and run the resume hook. Raises WindowClosedError if the sandbox has ended."""
        if self._state_if_alive(microvm_id) == "SUSPENDED":
            self._tell_supervisor(microvm_id, "resume")
            with contextlib.suppress(MicrovmError):
                self._call_hook(microvm_id, "resume", {})

    def terminate(self, microvm_id: str) -> None:
        """End a sandbox, and return once its processes and its folder are gone. One that has ended already is fine."""
        self._tell_supervisor(microvm_id, "terminate")
        remove_flat_folder(self._folder(microvm_id))

    def _folder(self, microvm_id: str) -> str:
        check_text("a local VM's id", microvm_id, _LOCAL_ID_PREFIX + r"\w+", _LOCAL_ID_PREFIX + "…")
        return os.path.join(self.sandboxes_folder, microvm_id)

    def _endpoint(self, microvm_id: str) -> str:
        return f"unix:{self._folder(microvm_id)}/agentd.sock"

    def _describe(self, microvm_id: str, state: str) -> Microvm:
        saved = saved_json(f"{self._folder(microvm_id)}/vm.json") or {}
        endpoint = self._endpoint(microvm_id)
        return from_json(Microvm, saved, microvm_id=microvm_id, state=state, image_arn=_LOCAL_IMAGE, endpoint=endpoint)

    def _state_if_alive(self, microvm_id: str) -> str:
        state = self._tell_supervisor(microvm_id, "state")
        if state == "TERMINATED":
            raise WindowClosedError(f"{microvm_id} has ended", "launch a new sandbox")
        return state

    def _tell_supervisor(self, microvm_id: str, word: str) -> str:
        """Send one control word, and return the state that follows. A sandbox never outlives its supervisor."""
        try:
            with unix_socket(f"{self._folder(microvm_id)}/control.sock") as control:
                control.sendall(word.encode())
                return control.recv(16).decode() or "TERMINATED"
        except (FileNotFoundError, ConnectionError):
            return "TERMINATED"

    def _call_hook(self, microvm_id: str, name: str, body: Json) -> None:
        """Call one of the daemon's lifecycle hooks, as AWS would."""
        origin = Origin(self._endpoint(microvm_id))
        pool = Pool(origin.dial, origin.host, keep=0)
        response = pool.request("POST", f"{_HOOK_PREFIX}/{name}", {}, json.dumps(body).encode(), _HOOK_TIMEOUT_SEC)
        said = response.read(KIB)
        if said or response.status != 200:
            raise LaunchDiedError(f"the {name} hook answered {response.status}: {said.decode(errors='replace')}")


# ── Choosing a platform ─────────────────────────────────────────────────────────────────────────


def wants_local() -> bool:
    """Whether $MICROVM_BACKEND asks for the local backend. Raises InvalidArgError if it names no backend."""
    backend = (os.environ.get("MICROVM_BACKEND") or "aws").strip().lower()
    return check_text("MICROVM_BACKEND", backend, "aws|local", "aws or local") == "local"


def platform_for(
    place: str | Region, microvm_id: str = "", state_dir: PathLike | None = None, endpoint: str = ""
) -> Platform:
    """The backend that a record or an id belongs to. `place` is "local", "direct" or an AWS region.

    A local sandbox is looked for where its endpoint says it is. Unless `state_dir` is given, the state directory that
    launched it is then used for its records too.
    """
    if place == "local" or is_local_id(microvm_id):
        return _local_platform_at(endpoint, state_dir)
    if place == "direct":
        return Platform(None, state_dir)
    return AwsPlatform(place, state_dir=state_dir)


def _local_platform_at(endpoint: str, state_dir: PathLike | None) -> LocalPlatform:
    found = re.fullmatch(r"unix:(.*/local)/[^/]+/agentd\.sock", endpoint, re.DOTALL)
    if not found:
        return LocalPlatform(None, state_dir)
    sandboxes_folder = found[1]
    platform = LocalPlatform(None, state_dir or os.path.dirname(sandboxes_folder))
    platform.sandboxes_folder = sandboxes_folder
    return platform


# ── Daemon replies ──────────────────────────────────────────────────────────────────────────────
# The daemon is untrusted: every reply is bounded in size and time, and checked for shape.

VERSION_HEADER = "microvms-agentd-version"  # on every reply of a daemon's, and on none of a proxy's


@record
class HandlerOutcome:
    """How the image's own handler for a lifecycle hook ended. `error` says why it could not be run."""

    duration_ms: int
    exit_code: int | None = None
    signal: int | None = None
    timed_out: bool = False
    error: str | None = None

    @property
    def succeeded(self) -> bool:
        """Whether it exited with 0 before its deadline."""
        return self.exit_code == 0 and not self.timed_out


@record
class HookObservation:
    """A lifecycle hook that the daemon received, and when, by the guest's clock."""

    hook: str
    fired_at: int
    handler: HandlerOutcome | None = None


@record
class IdentityStep:
    """One step in making a restored VM differ from its snapshot's other copies, and how it went."""

    name: str
    outcome: str
    error: str | None = None


@record
class Health:
    """What a daemon says of itself. It takes commands once `bootstrapped`, and is `busy` while one runs."""

    version: str
    bootstrapped: bool
    identity_degraded: bool = False
    identity_repaired: bool = False
    busy: bool = False
    execs: int = 0
    hooks: Sequence[HookObservation] = ()
    hooks_dropped: int = 0
    identity_steps: Sequence[IdentityStep] = ()
    image_env_keys: int | None = None
    available_bytes: int | None = None
    reserve_bytes: int | None = None
    under_pressure: bool | None = None


def health_from(fields: Json) -> Health:
    """The health route's answer as a record, with the disk's figures beside the rest."""
    disk = conform(fields.get("disk") or {}, "Json", "disk")
    return from_json(Health, disk | fields)


@record
class _Meaning:
    """What one of the daemon's HTTP statuses stands for."""

    error: type[MicrovmError]
    wire_kind: str
    hint: str = ""


_STATUS_MEANINGS = {
    400: _Meaning(ProtocolError, "ProtocolError"),
    401: _Meaning(CredentialsError, "Unauthorized", "use the agent token that this VM was launched with"),
    404: _Meaning(ProtocolError, "NotFound"),
    408: _Meaning(RetryableError, "RequestTimeout"),
    409: _Meaning(ProtocolError, "Conflict"),
    410: _Meaning(ProtocolError, "StdinClosed"),
    413: _Meaning(ProtocolError, "TooLarge"),
    429: _Meaning(RetryableError, "Busy"),
    500: _Meaning(ProtocolError, "ServerError"),
    503: _Meaning(
        RetryableError, "NotBootstrapped", "the daemon has no token yet: send the run hook, or set AGENTD_TOKEN_FILE"
    ),
    507: _Meaning(PlatformError, "InsufficientStorage", "free some space in the VM, or launch a larger one"),
}
# Where the daemon's own name for an error overrules its status on whether to retry.
_SLUG_ERRORS: dict[str, type[MicrovmError]] = {"body_cut": RetryableError, "too_many_unacked": ProtocolError}


def _refusal_by_daemon(status: int, slug: str, detail: str, action: str) -> MicrovmError:
    meaning = _STATUS_MEANINGS.get(status, _STATUS_MEANINGS[400])
    error_class = _SLUG_ERRORS.get(slug, meaning.error)
    hint = meaning.hint
    if slug == "spawn_failed" and re.match(r"cannot run '[^']* ", detail):
        hint = "a command line in one string needs shell=True"
    message = detail or f"the daemon answered {action} with HTTP {status}"
    return error_class(message, hint, wire_kind=meaning.wire_kind)


def _refusal_on_the_way(status: int, detail: str, action: str) -> MicrovmError:
    if status in (403, 408, 429) or status >= 500:
        message = f"the endpoint answered {action} with HTTP {status}: {detail[:80]}"
        error = RetryableError(message, wire_kind="ServerError")
        error.maybe_done = status >= 500
        return error
    message = f"{action} got HTTP {status} from something that is not agentd"
    return ProtocolError(message, "check the endpoint and --port")


def daemon_error(response: Response, action: str) -> MicrovmError:
    """The error that an unsuccessful reply stands for. Its class says whether `Transport` tries again."""
    status = response.status
    body = response.read(32 * MIB)
    try:
        fields = parse_json(body)
    except ProtocolError:
        fields = {}
    text = str(fields.get("detail") or body[:512].decode(errors="replace"))
    detail = printable(text[:1000].strip())
    slug = response.headers.get("agentd-error") or str(fields.get("error", ""))

    if VERSION_HEADER in response.headers:
        error = _refusal_by_daemon(status, slug, detail, action)
    else:
        error = _refusal_on_the_way(status, detail, action)
    error.status = status
    error.slug = slug
    error.throttled = status == 429
    if fields.get("conflicts") is not None:
        error.data["conflicts"] = fields["conflicts"]
    if type(fields.get("offset")) is int:
        error.data["offset"] = fields["offset"]
    if status == 507:
        error.data["diskUnderPressure"] = True
    return error


# ── Transport ───────────────────────────────────────────────────────────────────────────────────
# Whether a failed request to the daemon is tried again is decided in one place: `Transport.recover`.

PROGRESS_BYTES = 16 * KIB  # a transfer that has moved this much is alive, and earns its retries anew
_ACKS_PER_REQUEST = 64
_TENDING_PAUSE_SEC = 0.2


def keep_awake_interval(idle_window: float) -> float:
    """How often to make a request, so that a VM with this idle window stays awake even if one is lost."""
    return min(idle_window / 3, 20)


class Transport(ForkAware):
    """Requests to one daemon, over its link. Any thread may use it.

    `features` is the daemon's list of them as its last reply gave it, or None before the first; only `Dialect` reads
    it. `on_warning` is told of what went wrong without failing a call, such as a file that a transfer left out.

    It owns one background thread, alive only while there is work. That sends acks that no request has carried, keeps
    the VM awake for whoever waits, and closes idle connections, of which a VM may allow few.
    """

    def __init__(
        self,
        link: Link,
        agent_token: str,
        request_timeout: float | None = None,
        features: str | None = None,
        idle_window: float = MIN_IDLE_SEC,
    ) -> None:
        if not agent_token or not agent_token.isprintable():
            raise InvalidArgError("the agent token is empty, or holds a line break")
        self.link = link
        self.agent_token = agent_token
        self.request_timeout = check_seconds("request_timeout", 60 if request_timeout is None else request_timeout)
        self.features = features
        self.idle_window = float(idle_window)
        self.on_warning: Callable[[str], object] = do_nothing
        self._pool = Pool(link.origin.dial, link.origin.host, keep=link.idle_connections, max_idle=30)
        self._last_request_at = time.monotonic()

        self._start_with_no_work()
        self.watch_for_forks()

    def _start_with_no_work(self) -> None:
        self._lock = threading.Lock()  # over changes to all that follows
        self._acks: list[str] = []  # quoted ids of commands whose output the daemon may now release
        self._acks_are_pressing = False  # whether they are worth a request of their own
        self._waiters: set[object] = set()
        self._awake_until = 0.0
        self._is_tending = False

    def after_fork(self) -> None:
        """The acks, the waits and the background thread are the parent's."""
        self._start_with_no_work()
        _TENDED.discard(self)

    @property
    def vm_is_up(self) -> bool:
        """Whether the VM is neither suspended nor ended, as far as we know. A request is then sure not to wake it."""
        state = self.link.state
        return not (state.is_frozen or state.has_ended)

    # One attempt

    def send(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Json | Body = b"",
        headers: Mapping[str, object] | None = None,
        silence: float = 0,
        deadline: float = FOREVER,
    ) -> Response:
        """One attempt, which returns only a success, and carries any acks that are due.

        `silence` bounds each wait, in place of `request_timeout`; the monotonic `deadline` bounds them all.
        """
        link = self.link
        fields: Json = {"Authorization": f"Bearer {self.agent_token}"}
        if headers:
            fields.update(headers)
        if "Upgrade" not in fields:  # a WebSocket gets past the proxy by its subprotocols
            fields |= link.headers(link.port)
        if link.is_remote:
            fields["Accept-Encoding"] = "gzip"
        if isinstance(body, dict):
            body = json.dumps(body, separators=(",", ":")).encode()
            fields["Content-Type"] = "application/json"
        acks = self._acks[:_ACKS_PER_REQUEST]
        if acks:
            fields["agentd-ack"] = " ".join(acks)
        target = request_target(path, query) if query else path

        asked_at = time.monotonic()
        self._last_request_at = asked_at
        silence = silence or self.request_timeout
        response = self._pool.request(method, link.origin.path + target, fields, body, silence, deadline)
        if VERSION_HEADER in response.headers:
            self.features = response.headers.get("agentd-features", "")
            link.state.note_answer(asked_at)
            if acks:
                self._forget_acks(acks)
        if link.is_rationed and not self._is_tending:
            self._start_tending()
        if response.status >= 300:
            raise daemon_error(response, f"{method} {path}")
        return response

    def health_once(self, seconds: float = 0) -> Health:
        """The daemon's health, from one attempt whose failure is raised. `seconds` replaces `request_timeout`."""
        try:
            return health_from(parse_json(self.send("GET", "/v1/health", silence=seconds).read()))
        except MicrovmError as error:
            # A proxy refuses even a good token while its VM starts, so one that was just made is kept.
            self.link.note_failure(error, min_token_age=1)
            raise

    def probe(self, seconds: float = 5) -> Health | None:
        """The daemon's health from one attempt, or None if that failed in a way that may pass."""
        try:
            return self.health_once(seconds)
        except (RetryableError, PlatformError):
            return None

    # Retries

    def new_backoff(self) -> Backoff:
        """The allowance of attempts and of time for one operation."""
        return Backoff(self.link.attempts, 5 * self.request_timeout, longest=2)

    def recover(
        self, error: MicrovmError, backoff: Backoff, deadline: float = FOREVER, *, through_suspend: bool = False
    ) -> None:
        """After a failed attempt, return when it is time for the next, or raise. The first row that fits decides.

        The failure, and the VM                        What happens
        ---------------------------------------------  -----------------------------------------------------
        would only recur: a refusal, or a bad reply    it is raised
        the VM has ended                               PreconditionError, which says so
        the platform would not give a proxy token      it is raised, having had the platform's own retries
        suspended, and `through_suspend` is set        a pause, for however long the VM stays so
        suspended, and our requests have not woken it  PreconditionError, which says so
        anything else                                  a pause; or it is raised, once `backoff` is used up
        """
        link = self.link
        got_no_token = isinstance(error, PlatformError) and not error.wire_kind
        if not (error.retryable or got_no_token):
            raise error
        link.note_failure(error)

        state = link.state.current
        is_suspect = got_no_token or backoff.failures >= link.harmless_failures
        is_left_asleep = through_suspend and link.state.is_frozen  # checking could wake what this process suspended
        if is_suspect and not (link.state.has_ended or error.throttled or is_left_asleep):
            state = self._check_on_vm()

        if state in ENDED:
            hint = "launch a new VM; `microvm terminate` frees its name"
            raise PreconditionError(f"{link.microvm_id} has ended", hint, state=state) from error
        if got_no_token:
            raise error
        if through_suspend and state in ("SUSPENDING", "SUSPENDED"):
            # Neither the count nor the clock runs down, yet the count stays high enough to check on the VM again.
            backoff.failures = max(link.harmless_failures, 2)
            backoff.restart_clock()
        elif state == "SUSPENDED" and backoff.elapsed > link.waking_sec:
            hint = f"wake it with `microvm resume {link.microvm_id}`"
            raise PreconditionError(f"{link.microvm_id} is suspended", hint, state=state) from error
        backoff.pause(error, deadline)

    def _check_on_vm(self) -> str:
        """The platform's word on a silent VM. Only an end is remembered, since anyone may undo a suspension."""
        state = self.link.check_on_silent_vm()
        is_new = self.link.state.current == "PENDING"  # which a lagging control plane may not know of yet
        if state in ENDED and not is_new:
            self.link.state.become(state)
        return state

    def retrying(self, attempt: Callable[[Backoff], T]) -> T:
        """Call `attempt` until it returns or `recover` gives up. One that makes progress may reset the backoff."""
        backoff = self.new_backoff()
        while True:
            try:
                return attempt(backoff)
            except MicrovmError as error:
                error.maybe_done |= backoff.maybe_done
                self.recover(error, backoff)

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Json | Body = b"",
        headers: Mapping[str, object] | None = None,
    ) -> Json:
        """A request that is safe to repeat, retried, and its JSON answer."""

        def attempt(_: Backoff) -> bytes:
            return self.send(method, path, query, body, headers).read(128 * MIB)

        content = self.retrying(attempt)
        return parse_json(content) if content else {}

    def call_until_done(self, method: str, path: str, query: Json | None = None, *, done_status: int) -> None:
        """`call`, for a request whose repeat is refused with `done_status`. After a lost reply, that is success."""
        try:
            self.call(method, path, query)
        except ProtocolError as error:
            if not (error.maybe_done and error.status == done_status):
                raise

    def health(self) -> Health:
        """The daemon's health, retried like any request."""
        return health_from(self.call("GET", "/v1/health"))

    def wait_until_ready(self, timeout: float = 120) -> Health:
        """The daemon's health, once it has its token. Raises TimeoutError after `timeout` seconds."""
        deadline = time.monotonic() + check_seconds("timeout", timeout)
        while True:
            health = self.probe()
            if health and health.bootstrapped:
                return health
            if time.monotonic() > deadline:
                raise TimeoutError(f"the daemon at {self.link.endpoint} was not ready within {timeout:g} s")
            time.sleep(0.1)

    # The background thread

    def defer_ack(self, exec_id: str) -> None:
        """Ack a command with the next request. If none comes soon, the background thread makes one."""
        with self._lock:
            self._acks.append(url_quote(exec_id))
            self._acks_are_pressing = True
        self._start_tending()

    def _forget_acks(self, sent: Sequence[str]) -> None:
        with self._lock:
            self._acks = [exec_id for exec_id in self._acks if exec_id not in sent]

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Keep the VM from being suspended during the block. An open stream would not: only requests count."""
        waiter = object()
        with self._lock:
            self._waiters.add(waiter)
        try:
            self._start_tending()
            yield
        finally:
            with self._lock:
                self._waiters.discard(waiter)

    def stay_awake(self, seconds: float) -> None:
        """Keep the VM from being suspended for this long from now, in place of any earlier such wish."""
        with self._lock:
            self._awake_until = time.monotonic() + seconds
        self._start_tending()

    def _start_tending(self) -> None:
        with self._lock:
            if self._is_tending:
                return
            self._is_tending = True
            _TENDED.add(self)
        _close_tended_at_exit(os.getpid())
        Task(self._tend).abandon(self._on_tending_bug)

    def _on_tending_bug(self, error: BaseException) -> None:
        with self._lock:
            self._is_tending = False  # so that the next piece of work starts a new thread
        report_bug(error)

    def _tend(self) -> None:
        while True:
            time.sleep(_TENDING_PAUSE_SEC)
            self._pool.sweep()
            with self._lock:
                is_awaited = bool(self._waiters) or time.monotonic() < self._awake_until
                has_acks = self._acks_are_pressing and bool(self._acks)
                if not (is_awaited or has_acks or self._pool.idle):
                    self._is_tending = False
                    _TENDED.discard(self)
                    return
            quiet_sec = time.monotonic() - self._last_request_at
            ack_is_due = has_acks and quiet_sec > _TENDING_PAUSE_SEC
            may_doze = is_awaited and self.link.needs_keep_awake
            poll_is_due = may_doze and quiet_sec > keep_awake_interval(self.idle_window)
            if (ack_is_due or poll_is_due) and self.vm_is_up:
                self._poll_in_background()

    def _poll_in_background(self) -> None:
        """One attempt, which carries the acks. Whoever needs the VM learns of a fault from a request of their own."""
        try:
            self.health_once(5)
        except MicrovmError:
            with self._lock:
                self._acks_are_pressing = False  # they wait for the next request, which costs only space in the VM

    def close(self) -> None:
        """Send any due acks, without waiting for an answer, and drop idle connections. It stays usable."""
        with self._lock:
            acks = self._acks
            self._acks = []
        if acks and self.vm_is_up:
            with contextlib.suppress(MicrovmError, OSError):  # the output then stays in the VM
                self._send_acks_unanswered(acks)
        self._pool.sweep(everything=True)

    def _send_acks_unanswered(self, acks: Sequence[str]) -> None:
        link = self.link
        headers = {
            "Host": link.origin.host,
            "Authorization": f"Bearer {self.agent_token}",
            **link.headers(link.port),
            "agentd-ack": " ".join(acks),
        }
        wire = self._pool.take(2)
        with wire.sock:
            wire.write(request_head("GET", link.origin.path + "/v1/health", headers))


_TENDED: set[Transport] = set()  # those whose background thread has work left, which an exit would cut short


def _close_tended() -> None:
    for transport in _TENDED.copy():
        transport.close()


@functools.cache
def _close_tended_at_exit(_pid: int) -> None:
    """Once in each process."""
    import atexit

    atexit.register(_close_tended)
    if "multiprocessing.util" in sys.modules:  # its workers end without running what `atexit` holds
        sys.modules["multiprocessing.util"].Finalize(None, _close_tended, exitpriority=0)


# ── Keep-awake ──────────────────────────────────────────────────────────────────────────────────


@record
class KeepAwakeReport:
    """Why a keep-awake ended, how many of its polls were answered, and whether the last found a command running."""

    end: str  # stopped, idle, elapsed or not-running
    polls: int
    elapsed_sec: float
    last_busy: bool | None


class KeepAwake:
    """Polls a daemon's health until it is stopped, or its condition ends it. A `with` block stops it on leaving.

    With `tolerated_errors`, each poll is one request, and one failure more than that in a row ends it. Without,
    a poll is retried like any request. It owns the polling thread, whose error `wait` and `stop` raise.
    """

    def __init__(
        self,
        transport: Transport,
        interval: float,
        while_busy: bool,
        max_duration: float,
        tolerated_errors: int | None = None,
    ) -> None:
        if tolerated_errors is not None:
            check_whole("tolerated_errors", tolerated_errors, 0, 2**32 - 1)
        self._transport = transport
        self._interval = interval
        self._while_busy = while_busy
        self._max_duration = max_duration
        self._tolerated_errors = tolerated_errors
        self._errors_in_a_row = 0
        self._polls = 0
        self._last_busy: bool | None = None
        self._stopping = threading.Event()
        self._task = Task(self._run)

    def _run(self) -> KeepAwakeReport:
        began = time.monotonic()
        end = self._poll_until(began + self._max_duration)
        return KeepAwakeReport(end, self._polls, time.monotonic() - began, self._last_busy)

    def _poll_until(self, deadline: float) -> str:
        """Poll, and at last say why no more."""
        while self._transport.vm_is_up:
            health = self._poll()
            if health:
                self._polls += 1
                self._last_busy = health.busy
                if self._while_busy and not health.busy:
                    return "idle"
            left = max(deadline - time.monotonic(), 0)
            if self._stopping.wait(min(self._interval, left)):
                return "stopped"
            if left <= self._interval:
                return "elapsed"
        return "not-running"

    def _poll(self) -> Health | None:
        """The daemon's health, or None after a failure that is tolerated."""
        if self._tolerated_errors is None:
            return self._transport.health()
        try:
            health = self._transport.health_once()
        except MicrovmError:
            self._errors_in_a_row += 1
            if self._errors_in_a_row > self._tolerated_errors:
                raise
            return None
        self._errors_in_a_row = 0
        return health

    @property
    def running(self) -> bool:
        """Whether it is still polling."""
        return not self._task.wait(0)

    def wait(self, timeout: float | None = None) -> KeepAwakeReport | None:
        """Its report once it has ended by itself, or None if `timeout` seconds pass first."""
        if timeout is not None and not self._task.wait(timeout):
            return None
        return self._task.result()

    def stop(self) -> KeepAwakeReport:
        """End it, after any poll that is under way, and return its report."""
        if self.running:
            self._stopping.set()
        return self._task.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: object, *_: object) -> None:
        if self._task.is_inherited:
            return
        try:
            self.stop()
        except MicrovmError:
            if error_class is None:  # otherwise the block's own error says more
                raise


# ── Exec output ─────────────────────────────────────────────────────────────────────────────────

STREAMS = ("stdout", "stderr")


@record
class OutputChunk:
    """Some bytes of "stdout" or "stderr". `offset` counts the command's output on both streams together."""

    stream: str
    offset: int
    data: bytes

    kind = "output"

    @property
    def end(self) -> int:
        """The offset of whatever follows."""
        return self.offset + len(self.data)

    def text(self) -> str:
        """The bytes as UTF-8, with U+FFFD for any that are not. A chunk may end in the middle of a character."""
        return self.data.decode(errors="replace")


@record
class Gap:
    """Output that the VM no longer has, from offset `start` up to `end`."""

    start: int
    end: int

    kind = "gap"

    @property
    def size(self) -> int:
        """How many bytes are lost."""
        return self.end - self.start


OutputGap = Gap  # upstream's name


@record
class Exit:
    """The last event of a command's stream. `offset` is the size of all its output."""

    offset: int
    exit_code: int | None = None
    signal: int | None = None
    timed_out: bool = False
    truncated: bool = False
    writers_may_be_alive: bool = False

    kind = "exit"


if TYPE_CHECKING:
    ExecEvent = OutputChunk | Gap | Exit


@record
class ExecResult:
    """A command's phase (running, exited or acked) and, once it has ended, its outcome and its output."""

    exec_id: str
    phase: str
    exit_code: int | None = None
    signal: int | None = None
    timed_out: bool = False
    truncated: bool = False
    writers_may_be_alive: bool = False
    synthesized: bool = False
    stdout_bytes: bytes = b""
    stderr_bytes: bytes = b""

    @functools.cached_property
    def stdout(self) -> str:
        """`stdout_bytes` as UTF-8, with U+FFFD for any that are not."""
        return self.stdout_bytes.decode(errors="replace")

    @functools.cached_property
    def stderr(self) -> str:
        """`stderr_bytes` as UTF-8, with U+FFFD for any that are not."""
        return self.stderr_bytes.decode(errors="replace")

    @property
    def done(self) -> bool:
        """Whether the command has ended."""
        return self.phase != "running"

    @property
    def ok(self) -> bool:
        """Whether the command exited with 0 before its deadline."""
        return self.exit_code == 0 and not self.timed_out

    @property
    def posix_exit_code(self) -> int | None:
        """The status as a shell gives it: 124 after a timeout, 128 plus a signal's number, or the exit code."""
        if self.timed_out:
            return 124
        if self.signal is not None:
            return 128 + self.signal
        return self.exit_code

    @property
    def notes(self) -> list[str]:
        """A sentence for each thing that a reader of the output should be warned of."""
        notes = []
        if self.timed_out:
            notes.append("the command ran past its deadline and was stopped")
        if self.truncated:
            notes.append("some output was cut, because it passed the VM's output cap or disk reserve")
        if self.writers_may_be_alive:
            notes.append("a background process may be alive; its later output is dropped")
        if self.synthesized:
            notes.append("the daemon never reported the command's end, so this result was made up")
        return notes


def exec_result_from(fields: Json) -> ExecResult:
    """The answer of the poll or the ack route as a record. Those routes give the output as text."""
    stdout = conform(fields.get("stdout") or "", "str", "stdout")
    stderr = conform(fields.get("stderr") or "", "str", "stderr")
    result = from_json(ExecResult, fields, stdout_bytes=None, stderr_bytes=None, synthesized=None)
    result.stdout_bytes = stdout.encode(errors="replace")
    result.stderr_bytes = stderr.encode(errors="replace")
    return result


class Excerpt:
    """Output in bounded memory: the first `head_bytes` of both streams together, and the last `tail_bytes` of each."""

    def __init__(self, head_bytes: int, tail_bytes: int) -> None:
        self._head_room = head_bytes
        self._tail_bytes = tail_bytes
        self._heads = {"stdout": bytearray(), "stderr": bytearray()}
        self._tails = {"stdout": bytearray(), "stderr": bytearray()}
        self._dropped = {"stdout": 0, "stderr": 0}

    def add(self, event: ExecEvent) -> None:
        """Take in a chunk. Any other event is passed over, so this can be given to `ExecHandle.follow`."""
        if not isinstance(event, OutputChunk):
            return
        for_head = event.data[: self._head_room]
        self._heads[event.stream] += for_head
        self._head_room -= len(for_head)
        if len(for_head) == len(event.data):
            return
        tail = self._tails[event.stream]
        tail += event.data[len(for_head) :]
        excess = max(len(tail) - self._tail_bytes, 0)
        del tail[:excess]
        self._dropped[event.stream] += excess

    def head(self, stream: str) -> bytes:
        """The start of "stdout" or "stderr"."""
        return bytes(self._heads[stream])

    def tail(self, stream: str) -> bytes:
        """A stream's end, which does not overlap its head."""
        return bytes(self._tails[stream])

    def dropped(self, stream: str) -> int:
        """How many of a stream's bytes lay between the two."""
        return self._dropped[stream]

    def take(self, stream: str) -> bytes:
        """A stream's head and tail joined. They are given up, so that a large output is not held twice."""
        kept = b"".join((self._heads[stream], self._tails[stream]))
        self._heads[stream].clear()
        self._tails[stream].clear()
        return kept


# ── Output parsers ──────────────────────────────────────────────────────────────────────────────
# Bytes go in and events come out. An unfinished event waits for more, up to a cap.

FRAMES_TYPE = "application/x-agentd-frames"
MAX_EVENT_BYTES = 4 * MIB

_FRAME_HEAD_BYTES = 5
_OUTPUT_FRAMES = {1: "stdout", 2: "stderr"}
_GAP_FRAME = 3
_EXIT_FRAME = 4
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def _gap_from(fields: Json) -> Gap:
    return from_json(Gap, {}, start=fields.get("from"), end=fields.get("to"))


def _chunk_from(fields: Json) -> OutputChunk:
    try:
        data = base64.b64decode(fields["output"], validate=True)
    except (KeyError, TypeError, ValueError):
        raise ProtocolError("the daemon sent output that is not base64") from None
    stream = "stderr" if fields.get("stream") == "stderr" else "stdout"
    return OutputChunk(stream, conform(fields.get("offset"), "int", "offset"), data)


class FrameParser:
    """Parses a raw stream that starts at `offset`. A frame is a kind, a four-byte length and a payload."""

    def __init__(self, offset: int) -> None:
        self._buffer = b""
        self._offset = offset

    def feed(self, data: bytes) -> Iterator[ExecEvent]:
        """The events that these bytes complete. Frames of other kinds, such as heartbeats, are skipped."""
        buffer = self._buffer + data
        position = 0
        while len(buffer) >= position + _FRAME_HEAD_BYTES:
            kind = buffer[position]
            start = position + _FRAME_HEAD_BYTES
            size = int.from_bytes(buffer[position + 1 : start], "big")
            if size > MAX_EVENT_BYTES:
                raise ProtocolError("the daemon sent an oversized frame")
            if len(buffer) < start + size:
                break
            position = start + size
            payload = buffer[start:position]
            if kind in _OUTPUT_FRAMES:
                yield OutputChunk(_OUTPUT_FRAMES[kind], self._offset, payload)
                self._offset += size
            elif kind == _GAP_FRAME:
                gap = _gap_from(parse_json(payload))
                yield gap
                self._offset = gap.end
            elif kind == _EXIT_FRAME:
                yield from_json(Exit, parse_json(payload))
        self._buffer = buffer[position:]


class SseParser:
    """Parses a text/event-stream, as the HTML standard does."""

    def __init__(self) -> None:
        self._partial_line = b""
        self._is_first_line = True
        self._ended_with_cr = False
        self._event_name = b""
        self._event_data = bytearray()

    def feed(self, data: bytes) -> Iterator[ExecEvent]:
        """The events that these bytes complete. Unknown ones are skipped."""
        for line in self._split_lines(data):
            field, _, value = line.partition(b":")
            if field == b"event":
                self._event_name = value.removeprefix(b" ")
            elif field == b"data":
                self._event_data += value.removeprefix(b" ") + b"\n"
            elif not line:
                event = self._finish_event()
                if event:
                    yield event
        if len(self._partial_line) + len(self._event_data) > MAX_EVENT_BYTES:
            raise ProtocolError("the daemon sent an oversized event")

    def _split_lines(self, data: bytes) -> list[bytes]:
        """The lines that these bytes complete. One ends with CR, LF or both, and the pair may come in two parts."""
        if not data:
            return []
        completes_pair = self._ended_with_cr and data.startswith(b"\n")
        self._ended_with_cr = data.endswith(b"\r")
        if completes_pair:
            data = data[1:]
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = (self._partial_line + data).split(b"\n")
        self._partial_line = lines.pop()
        if lines and self._is_first_line:
            lines[0] = lines[0].removeprefix(_BYTE_ORDER_MARK)
            self._is_first_line = False
        return lines

    def _finish_event(self) -> ExecEvent | None:
        name = self._event_name
        content = bytes(self._event_data)
        self._event_name = b""
        self._event_data.clear()
        if not content:
            return None
        if name == b"output":
            return _chunk_from(parse_json(content))
        if name == b"gap":
            return _gap_from(parse_json(content))
        if name == b"exit":
            return from_json(Exit, parse_json(content))
        return None


def parser_for(response: Response, offset: int) -> FrameParser | SseParser:
    """A parser for a stream that was asked for from `offset`, in whichever form the daemon answered."""
    if response.headers.get("content-type") == FRAMES_TYPE:
        return FrameParser(offset)
    return SseParser()


# ── Exec options ────────────────────────────────────────────────────────────────────────────────
# To add one: a row in `ExecOptions`, and in agentd.py a row of START_FIELDS with the code that acts on it.
#
# How an option reaches the child, taking `user`: the flag `--user` and the keyword `user=` both set that row.
# `start_request` copies it, under the same name, into the JSON that `Commands` posts. In agentd.py, the Execs section
# checks that against START_FIELDS, and in Accounts `find_account` and `demotion` make it the child's uid and groups.


def check_exec_id(name: str, exec_id: object) -> None:
    """Raise InvalidArgError unless this can be a command's id."""
    if not isinstance(exec_id, str) or not 0 < len(exec_id) <= 256 or not exec_id.isprintable():
        raise InvalidArgError(f"{name} must be 1 to 256 printable characters")


def _check_stdin(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InvalidArgError(f"{name} is True or False", "pass True to `run`, then give the data to `write_stdin`")


def _refuse_poweroff(name: str, value: object) -> None:
    if value:
        raise InvalidArgError(f"{name} is not supported", "terminate the VM, or set max_duration_sec")


def _check_grace(name: str, value: object) -> None:
    check_seconds(name, value, allow_zero=True)


def check_offset(name: str, value: object) -> int:
    """A position in a command's output."""
    return check_whole(name, value, 0, 2**63 - 1)


@option_record
class ExecOptions:
    """What every way to run a command takes. The same rows are flags of `microvm exec`.

    `shell=True` runs the command as a script of /bin/sh. `stdin=True` gives it a pipe, for `write_stdin`.
    `inherit_image_env=False` gives it an empty environment.
    """

    shell: Option[bool | str] = Option(False, "Run it with this shell instead of /bin/sh", value="SHELL")
    cwd: Option[PathLike | None] = Option(None, "The working directory; by default the image's", value="DIR")
    env: Option[Mapping[str, str]] = Option({}, "Set a variable", check_env, value="KEY=VALUE")
    user: Option[int | str | None] = Option(None, "Run as this user, by name or uid", value="USER")
    group: Option[int | str | None] = Option(None, "Run with this group, by name or gid", value="GROUP")
    timeout_sec: Option[float | None] = Option(
        None, "Stop the command after this much running time; time suspended does not count", check_seconds, value="SEC"
    )
    stdin: Option[bool] = Option(
        False, "Feed it our stdin; with --detach, leave its stdin open for `microvm stdin`", _check_stdin
    )
    exec_id: Option[str | None] = Option(
        None, "Use this id, so that repeating the invocation starts nothing twice", check_exec_id, value="ID"
    )
    reap_group_on_exit: Option[bool] = Option(False, "When it exits, stop whatever it left running", flag="reap")
    inherit_image_env: Option[bool] = Option(
        True, "Start from an empty environment, without the image's variables, PATH or HOME", flag="clean-env"
    )
    poweroff_on_exit: Option[bool] = Option(False, "Not supported: True is refused", _refuse_poweroff, flag=None)


@record
class CommandLine:
    """A program and its arguments; or, with the `shell` option, a script."""

    command: Sequence[str] | str


@option_record
class RunOptions(CommandLine, ExecOptions):
    """What `Session.run` takes: a command, and its options."""


@option_record
class RunSyncOptions(RunOptions):
    """What `Session.run_sync` takes."""

    timeout: Option[float | None] = Option(
        None, "How long to wait; by default 300 s, or a minute past timeout_sec if later", check_seconds, flag=None
    )


@option_record
class CompletionOptions(RunOptions):
    """What `Session.run_to_completion` takes."""

    on_output: Option[Callable[[OutputChunk], object] | None] = Option(
        None, "Is given each chunk of output as it comes", flag=None
    )
    client_grace_sec: Option[float] = Option(
        60, "How long past timeout_sec to wait before stopping the command from this side", _check_grace, flag=None
    )


@option_record
class SpawnOptions(RunOptions):
    """What `Session.spawn` takes."""

    gap_policy: Option[str] = Option(
        "error", "Whether lost output raises, or is only listed in `gaps`", flag=None, choices=("error", "event")
    )
    offset: Option[int] = Option(0, "Start reading at this byte of the output", check_offset, flag=None)
    reconnect: Option[bool] = Option(True, "Read on after a dropped connection", flag=None)
    max_reconnects: Option[int | None] = Option(None, "But at most this often", whole(0, 2**32 - 1), flag=None)
    idle_timeout: Option[float | None] = Option(
        None, "Count a connection that is silent for this many seconds as dropped", check_seconds, flag=None
    )


# Any other option is sent only if it was given, so a daemon that is older than an option meets it only then.
_SENT_EVEN_BY_DEFAULT = ("shell", "stdin", "reap_group_on_exit", "inherit_image_env")
_EXEC_DEFAULTS = {name: row.default for name, row in options_of(ExecOptions).items()}


def _command_words(options: RunOptions) -> list[str]:
    command = options.command
    words = [command] if isinstance(command, str) else list(command)
    are_text = all(isinstance(word, str) and "\0" not in word for word in words)
    if not are_text or not (words or options.shell):
        raise InvalidArgError("a command is a list of strings, or with shell=True a script, free of NUL")
    return words


def _wire_value(name: str, value: Any) -> object:
    """An option's value as JSON data, or None if there is nothing to send."""
    if name == "poweroff_on_exit":
        return None
    if name in ("user", "group") and isinstance(value, str) and value.isascii() and value.isdigit():
        return int(value)  # upstream's older daemons take only numbers
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "items"):
        return dict(value) or None
    return value


def start_request(options: RunOptions) -> Json:
    """The JSON that starts a command: its words, an id, and each row of `ExecOptions` under its own name."""
    request: Json = {"exec_id": f"x-{fresh_id()}", "command": _command_words(options)}
    chosen = given(options)
    for name in fields_of(ExecOptions):
        if name in chosen:
            value = _wire_value(name, chosen[name])
            if value is not None:
                request[name] = value
        elif name in _SENT_EVEN_BY_DEFAULT:
            request[name] = _EXEC_DEFAULTS[name]
    return request


# ── Upload pieces ───────────────────────────────────────────────────────────────────────────────
# A large body goes as several requests, so that a cut repeats one piece and memory stays flat.

_BATCH_BYTES = 512 * KIB
_COMPRESSED_PIECE_BYTES = 4 * MIB
_LARGEST_PLAIN_PIECE_BYTES = 8 * MIB
_LARGEST_INFLATED_PIECE_BYTES = 64 * MIB


class ByteCounter:
    """Adds up, in `total`, the sizes of the chunks that have passed through it."""

    def __init__(self) -> None:
        self.total = 0

    def count(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """The same chunks, each counted as it is taken."""
        for chunk in chunks:
            self.total += len(chunk)
            yield chunk


def batched(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """The same bytes, joined so that each chunk but the last has at least `size`. None is empty."""
    batch = []
    total = 0
    for chunk in chunks:
        batch.append(chunk)
        total += len(chunk)
        if total >= size:
            yield b"".join(batch)
            batch = []
            total = 0
    if total:
        yield b"".join(batch)


def _gzip_member(data: bytes) -> bytes:
    """Level 4 outruns the proxy's link. What a sample shows to be noise is only framed."""
    stride = len(data) // 8 + KIB
    sample = b"".join(data[start : start + KIB] for start in range(0, len(data), stride))
    is_compressible = len(zlib.compress(sample, 1)) < 0.95 * len(sample)
    deflater = zlib.compressobj(4 if is_compressible else 0, wbits=31)
    return deflater.compress(data) + deflater.flush()


@record
class UploadPiece:
    """One request's part of a body. `offset` counts the bytes before it as they were before any compression."""

    offset: int
    parts: list[bytes]
    has_more: bool


def _piece_size(offset: int, compress: bool) -> int:
    """Across a network each piece costs a round trip. Nearby, a small first piece sets the daemon to work sooner."""
    if compress:
        return _COMPRESSED_PIECE_BYTES
    return min(max(offset // 2, 1), _LARGEST_PLAIN_PIECE_BYTES)


def upload_pieces(chunks: Iterable[bytes], compress: bool) -> Iterator[UploadPiece]:
    """A body cut into pieces, of which there is always one at least. With `compress`, each part is a gzip member."""
    parts: list[bytes] = []
    offset = 0
    plain_size = 0
    sent_size = 0
    for batch in batched(chunks, _BATCH_BYTES):
        if sent_size >= _piece_size(offset, compress) or plain_size >= _LARGEST_INFLATED_PIECE_BYTES:
            yield UploadPiece(offset, parts, has_more=True)
            parts = []
            offset += plain_size
            plain_size = 0
            sent_size = 0
        part = _gzip_member(batch) if compress else batch
        parts.append(part)
        plain_size += len(batch)
        sent_size += len(part)
    yield UploadPiece(offset, parts, has_more=False)


# ── Dialect ─────────────────────────────────────────────────────────────────────────────────────
# Our daemon lists its additions to upstream's protocol in a header of every reply. Upstream's lists none, and would
# misread them. No other section knows a feature's name.
#
#   Feature       With it                                    Without it
#   run           one request starts a command and streams   two; the stream is base64, and drops what a reader
#                 its raw bytes, all of which are kept       falls behind on, which the poll route may still have
#   login         a command gets PATH, HOME and its groups   it gets what that daemon gives
#   acks          an ack rides on the next request           it is a request
#   stdin-offset  a write that was cut is resumed            it fails
#   pieces        an upload goes in pieces                   it is staged here, and sent whole
#   gzip          they are compressed across a network       they are not
#   owner         an upload has its folder's owner           it has the daemon's, and `owner` is refused
#   offset        a download that was cut is continued       it starts again
#   pack          the daemon picks a folder's files          it sends them all
#   fs            stat, list, mkdir, move and remove         refused; `Files` tests a path by reading it, or with `test`
#   expect        a sync is one request, whose every write   `guest_workspace` gives one that checks beforehand, with
#                 is checked at its moment                   commands, and then uploads
#   sync          it lists a workspace, for diff and pull    both are refused
#   half-close    a tunnel passes on the end of one side     the first end closes both
#   pty           the daemon serves a terminal               the platform's own shell stands in

LINGER_SEC = 0.4  # how long output is awaited from children that outlive their command
_RAW_BYTES = {"Content-Type": "application/octet-stream"}
_PLAIN_STREAM_WINDOW_BYTES = MIB  # without `run`, a daemon streams only this much of the latest output
_PLAIN_POLL_CAP_BYTES = 8 * MIB  # and keeps this much of each stream's start for the poll route


def exec_route(exec_id: str) -> str:
    """The path of a command's poll route, below which its other routes lie."""
    return f"/v1/exec/{url_quote(exec_id)}"


class StdinWriter:
    """Writes to a command's stdin, for one thread at a time. This base does it as every daemon allows."""

    most_bytes = 64 * KIB  # in one write

    def __init__(self, transport: Transport, exec_id: str) -> None:
        self._transport = transport
        self._route = exec_route(exec_id) + "/stdin"

    def write(self, data: bytes, eof: bool) -> None:
        """Send the bytes, and with `eof` close the pipe. Raises ProtocolError rather than risk sending any twice."""
        body = {"data_b64": base64.b64encode(data).decode(), "signal": "eof" if eof else None}

        def attempt(_: Backoff) -> None:
            try:
                self._transport.send("POST", self._route, body=body).read()
            except RetryableError as error:
                if data and (error.maybe_done or error.status == 408):
                    message = f"a stdin write may have partly arrived, and this daemon cannot resume one: {error}"
                    raise ProtocolError(message) from error
                raise

        self._transport.retrying(attempt)


class _ResumingStdinWriter(StdinWriter):
    """The daemon counts each named writer's bytes and skips those that it has, so a repeat is harmless."""

    most_bytes = MIB

    def __init__(self, transport: Transport, exec_id: str, name: str) -> None:
        super().__init__(transport, exec_id)
        self._name = name
        self._written = 0

    def write(self, data: bytes, eof: bool) -> None:
        """Send the bytes, however slowly the command reads them, and with `eof` close the pipe."""
        taken = 0

        def attempt(backoff: Backoff) -> None:
            nonlocal taken
            query = {"writer": self._name, "eof": eof, "offset": self._written + taken}
            try:
                self._transport.send("POST", self._route, query, data[taken:], _RAW_BYTES).read()
            except RetryableError as error:
                if error.slug == "stdin_write_timeout":  # the command is slow, not the link
                    claimed = error.data.get("offset", 0) - self._written
                    taken = min(max(claimed, taken), len(data))
                    backoff.reset()
                raise

        try:
            self._transport.retrying(attempt)
        except BaseException:
            # How much arrived is unknown, so the next write starts a new count.
            self._name = fresh_id()
            self._written = 0
            raise
        self._written += len(data)


class GapMender:
    """Makes good, once a command has exited, what a daemon without `run` dropped from its stream.

    It is given every chunk. What the poll route cannot supply, past its cap, is stood in for by the stream's end.
    """

    def __init__(self) -> None:
        self._sizes_before_gap = dict.fromkeys(STREAMS, 0)
        self._after_gap = Excerpt(0, _PLAIN_STREAM_WINDOW_BYTES)

    def add(self, chunk: OutputChunk, is_after_gap: bool) -> None:
        """Take note of a chunk that the stream did deliver."""
        if is_after_gap:
            self._after_gap.add(chunk)
        else:
            self._sizes_before_gap[chunk.stream] += len(chunk.data)

    def whole(self, stream: str, polled: bytes) -> bytes:
        """As much of a stream as can be had, given the poll route's copy of it."""
        if len(polled) < _PLAIN_POLL_CAP_BYTES:
            return polled
        return polled + self._after_gap.tail(stream)

    def rest(self, stream: str, polled: bytes | None) -> bytes:
        """The same, from the first gap on. `polled` is None if that copy has gone."""
        if polled is None:
            return self._after_gap.tail(stream)
        missed = polled[self._sizes_before_gap[stream] :]
        if len(polled) < _PLAIN_POLL_CAP_BYTES:
            return missed
        return missed + self._after_gap.tail(stream)


class Dialect:
    """What one daemon can do, and each operation that is done differently without it. Any thread may use it.

    Until the daemon has answered something, the first question costs a health request.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def _has(self, feature: str) -> bool:
        if self._transport.features is None:
            self._transport.health()
        return self._is_known_to_have(feature)

    def _is_known_to_have(self, feature: str) -> bool:
        return f",{feature}," in f",{self._transport.features},"

    def _require(self, feature: str, action: str) -> None:
        if not self._has(feature):
            hint = "build the image with this project's agentd.py"
            raise PreconditionError(f"this VM's daemon cannot {action}", hint)

    # Commands

    @property
    def starts_with_stream(self) -> bool:
        """Whether `open_stream` can carry a start request."""
        return self._has("run")

    @property
    def streams_all_output(self) -> bool:
        """Whether a stream has all that the daemon keeps. If not, the poll route may have more: see `GapMender`."""
        return self._has("run")

    def extend_start_request(self, request: Json) -> Json:
        """A start request, with what only our daemon should be asked for."""
        if not self._has("login"):
            return request
        return request | {"login": request["inherit_image_env"], "linger_sec": LINGER_SEC}

    def open_stream(
        self, exec_id: str, offset: int, *, start: Json | None, silence: float | None, deadline: float
    ) -> Response:
        """One attempt at a command's events from `offset`, for `parser_for`. A `start` request is sent with it."""
        transport = self._transport
        if not self._has("run"):
            path = f"{exec_route(exec_id)}/stream?offset={offset}"
            headers = {"Accept": "text/event-stream"}
            return transport.send("GET", path, headers=headers, silence=silence or 0, deadline=deadline)

        silence = silence or transport.request_timeout / 4
        heartbeat_ms = min(max(int(silence * 333), 50), 15_000)  # three of them within the silence that we allow
        query = f"?offset={offset}&heartbeat_ms={heartbeat_ms}"
        headers = {"Accept": FRAMES_TYPE}
        if start:
            path = f"/v1/run{query}"
            return transport.send("POST", path, body=start, headers=headers, silence=silence, deadline=deadline)
        path = f"{exec_route(exec_id)}/stream{query}"
        return transport.send("GET", path, headers=headers, silence=silence, deadline=deadline)

    def ack_in_passing(self, exec_id: str) -> None:
        """Release an exited command's output at the least cost. It never fails, since the result is in hand."""
        if self._has("acks"):
            self._transport.defer_ack(exec_id)
            return
        with contextlib.suppress(MicrovmError):
            self._transport.call("POST", exec_route(exec_id) + "/ack")

    def ack_now(self, exec_id: str) -> None:
        """Release an exited command's output, and return once the daemon has."""
        if self._has("acks"):  # this way, it does not send the output again
            self._transport.call("GET", exec_route(exec_id), headers={"agentd-ack": url_quote(exec_id)})
        else:
            self._transport.call_until_done("POST", exec_route(exec_id) + "/ack", done_status=409)

    def stdin_writer(self, exec_id: str, name: str | None = None) -> StdinWriter:
        """A writer to a command's stdin. Where the daemon can, it skips what an earlier one of this `name` sent."""
        if self._has("stdin-offset"):
            return _ResumingStdinWriter(self._transport, exec_id, name or fresh_id())
        return StdinWriter(self._transport, exec_id)

    # Files

    def upload(self, method: str, route: str, query: Json, chunks: Iterable[bytes]) -> Json:
        """Send a body of any size, with retries, and return the daemon's last answer."""
        if self._has("pieces"):
            return self._upload_in_pieces(method, route, query, chunks)
        with local_files("stage the upload"), tempfile.SpooledTemporaryFile(8 * MIB) as file:
            for chunk in chunks:
                file.write(chunk)
            return self._transport.call(method, route, query, file, _RAW_BYTES)

    def _upload_in_pieces(self, method: str, route: str, query: Json, chunks: Iterable[bytes]) -> Json:
        """This call owns a thread that prepares the next piece while one travels."""
        compress = self._transport.link.is_remote and self._has("gzip")
        upload_id = fresh_id()

        def send(piece: UploadPiece) -> Json:
            place = {"upload": upload_id, "offset": piece.offset, "more": piece.has_more}
            headers = dict(_RAW_BYTES)
            if compress and piece.parts:
                headers["Content-Encoding"] = "gzip"
            return self._transport.call(method, route, query | place, piece.parts, headers)

        pieces = upload_pieces(chunks, compress)
        piece = next(pieces)
        while piece.has_more:
            preparing = Task(lambda: next(pieces))
            try:
                send(piece)
            except BaseException:
                preparing.abandon(report_bug)
                raise
            piece = preparing.result()
        return send(piece)

    def upload_owner(self, owner: str | None) -> str | None:
        """An upload's `owner` parameter. By default it gets its folder's owner, so that they can edit it."""
        if owner:
            self._require("owner", "set an owner")
            return owner
        return "inherit" if self._has("owner") else None

    def project_parameters(self) -> Json:
        """What to add to an archive's upload so that, if the daemon can, it keeps every link and mode bit."""
        return {"project": True} if self._has("sync") else {}

    def download_tag(self, response: Response) -> str | None:
        """What names this version of a file, if a download of it that is cut can be continued."""
        return response.headers.get("etag") if self._is_known_to_have("offset") else None

    def archive_opener(self, remote: str, selection: Json) -> Callable[[], Response]:
        """A call that makes one attempt at a tar of a folder: of its `selection` if the daemon can, or else of all."""
        query = {"path": remote}
        if self._has("pack"):
            return lambda: self._transport.send("POST", "/v1/fs/pack", query, selection)
        return lambda: self._transport.send("GET", "/v1/fs/tar", query)

    @property
    def has_file_routes(self) -> bool:
        """Whether it can describe, list, make, move and remove paths."""
        return self._has("fs")

    def require_file_routes(self, action: str) -> None:
        """Raise a PreconditionError that reads "cannot ACTION", unless `has_file_routes`."""
        self._require("fs", action)

    @property
    def has_sync_routes(self) -> bool:
        """Whether it can list what a workspace holds."""
        return self._has("sync")

    @property
    def checks_each_write(self) -> bool:
        """Whether a sync can say what it expects at each path, so that the daemon keeps no manifest."""
        return self._has("expect")

    def require_sync_routes(self, action: str) -> None:
        """Raise a PreconditionError that reads "cannot ACTION", unless `has_sync_routes`."""
        self._require("sync", action)

    # Relays

    @property
    def relays_half_close(self) -> bool:
        """Whether a tunnel can carry the end of one direction while the other goes on."""
        return self._has("half-close")

    @property
    def has_terminal(self) -> bool:
        """Whether it serves an interactive shell."""
        return self._has("pty")


# ── Following a command ─────────────────────────────────────────────────────────────────────────

MAX_RESULT_BYTES = GIB


def unseen_part(event: OutputChunk | Gap, offset: int) -> list[OutputChunk | Gap]:
    """The part of an event that lies past `offset`, after a Gap if it starts later."""
    if event.end <= offset:
        return []
    if isinstance(event, Gap):
        return [Gap(offset, event.end)]
    if event.offset == offset:
        return [event]
    if event.offset < offset:
        return [OutputChunk(event.stream, offset, event.data[offset - event.offset :])]
    return [Gap(offset, event.offset), event]


class Transcript:
    """A command's events on their way to a listener and into a result. It makes no request.

    With a `mender`, a gap can be made good at the end, by `mend`. If it `holds_back` too, the listener hears nothing
    from the first gap until then, so that it gets the output in order.
    """

    def __init__(
        self,
        exec_id: str,
        on_event: Callable[[ExecEvent], object],
        *,
        offset: int,
        keep_output: bool,
        mender: GapMender | None,
        holds_back: bool,
    ) -> None:
        self.offset = offset  # where reading goes on
        self._exec_id = exec_id
        self._on_event = on_event
        self._kept = Excerpt(MAX_RESULT_BYTES, MIB) if keep_output else None
        self._mender = mender
        self._holds_back = holds_back and mender is not None
        self._first_gap: Gap | None = None
        self._exit = Exit(-1)
        self._polled: ExecResult | None = None

    @property
    def needs_mending(self) -> bool:
        """Whether output was lost that the poll route may have."""
        return self._first_gap is not None and self._mender is not None

    @property
    def heard_until(self) -> int:
        """The offset up to which the listener has been told."""
        if self._first_gap and self._holds_back:
            return self._first_gap.start
        return self.offset

    def add(self, event: ExecEvent) -> None:
        """Take the next event."""
        if isinstance(event, OutputChunk):
            self.offset = event.end
            if self._kept:
                self._kept.add(event)
            if self._mender:
                self._mender.add(event, is_after_gap=self._first_gap is not None)
        elif isinstance(event, Gap):
            self.offset = event.end
            self._first_gap = self._first_gap or event
        else:
            self._exit = event
        if not (self._first_gap and self._holds_back):
            self._on_event(event)

    def mend(self, polled: ExecResult) -> None:
        """Fill the gaps from the poll route's answer, and give the listener what was held back."""
        assert self._mender and self._first_gap
        outputs = {}
        if polled.phase == "exited":  # otherwise someone has acked it, and the output has gone
            self._polled = polled
            outputs = {"stdout": polled.stdout_bytes, "stderr": polled.stderr_bytes}
        if not self._holds_back:
            return
        offset = self._first_gap.start
        if not outputs:
            self._on_event(self._first_gap)
            offset = self._first_gap.end
        for stream in STREAMS:
            data = self._mender.rest(stream, outputs.get(stream))
            if data:
                self._on_event(OutputChunk(stream, offset, data))
                offset += len(data)
        self._on_event(self._exit)

    def take_result(self, phase: str) -> ExecResult:
        """The result so far, which takes the kept output with it."""
        result = ExecResult(
            self._exec_id,
            phase,
            exit_code=self._exit.exit_code,
            signal=self._exit.signal,
            timed_out=self._exit.timed_out,
            truncated=self._first_gap is not None,
            writers_may_be_alive=self._exit.writers_may_be_alive,
        )
        if self._polled and self._mender:
            result.truncated = self._polled.truncated
            if self._kept:
                result.stdout_bytes = self._mender.whole("stdout", self._polled.stdout_bytes)
                result.stderr_bytes = self._mender.whole("stderr", self._polled.stderr_bytes)
        elif self._kept:
            if self._kept.dropped("stdout") or self._kept.dropped("stderr"):
                result.truncated = True
            result.stdout_bytes = self._kept.take("stdout")
            result.stderr_bytes = self._kept.take("stderr")
        return result


# ── Commands ────────────────────────────────────────────────────────────────────────────────────

DEFAULT_WAIT_SEC = 300
_REPLACEMENT_CHARACTER = "\ufffd".encode()
_READ_AHEAD_CHUNKS = 16


@record
class StdinAck:
    """How many bytes a command's stdin took, and whether it was then closed."""

    exec_id: str
    written: int
    eof: bool


@record
class ProcGroup:
    """A command's process group, and the pids that are alive in it, which may outlast the command."""

    exec_id: str
    pgid: int | None
    started_at: int
    child_exited: bool
    reap: bool
    pids: list[int]


class _ReadAhead:
    """Takes chunks from a source on a thread, which it owns, so that reading and sending overlap."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self.has_ended = False
        self._is_closed = False
        self._queue: queue.Queue[bytes | None] = queue.Queue(_READ_AHEAD_CHUNKS)  # None marks the end
        self._task = Task(lambda: self._read(chunks))

    def _read(self, chunks: Iterable[bytes]) -> None:
        try:
            for chunk in chunks:
                self._queue.put(chunk)
                if self._is_closed:
                    return
        finally:
            self._queue.put(None)

    def take(self) -> bytes:
        """Wait for a chunk, and join to it those that are ready. At the source's end, raise any error of its."""
        batch: list[bytes] = []
        while len(batch) < _READ_AHEAD_CHUNKS:
            chunk = self._queue.get()
            if chunk is None:
                self._task.result()
                self.has_ended = True
                break
            batch.append(chunk)
            if self._queue.empty():
                break
        return b"".join(batch)

    def close(self) -> None:
        """Let the thread end when its source next yields."""
        self._is_closed = True
        while not self._queue.empty():
            self._queue.get()
        self._task.abandon(report_bug)


class ExecHandle:
    """One command, by its id. Its output stays in the VM until it is acked. Any thread may use it.

    A `start` request is sent with its first stream request, so that a whole command is one round trip.
    """

    def __init__(self, transport: Transport, dialect: Dialect, exec_id: str, start: Json | None = None) -> None:
        check_exec_id("an exec id", exec_id)
        self.exec_id = exec_id
        self._transport = transport
        self._dialect = dialect
        self._unsent_start = start
        self._stdin_lock = threading.Lock()
        self._stdin: StdinWriter | None = None

    def __repr__(self) -> str:
        return f"ExecHandle({self.exec_id!r})"

    # Its events

    def stream(
        self,
        *,
        offset: int = 0,
        reconnect: bool = True,
        max_reconnects: int | None = None,
        error_on_gap: bool = False,
        idle_timeout: float | None = None,
    ) -> Iterator[ExecEvent]:
        """Output as it is produced, from a byte offset, ending with an Exit. It does not ack.

        A connection that drops, or is silent for `idle_timeout` seconds, is made again without loss or repeat.
        """
        check_offset("offset", offset)
        if idle_timeout is not None:
            check_seconds("idle_timeout", idle_timeout)
        reconnects = FOREVER if max_reconnects is None else max_reconnects
        if not reconnect:
            reconnects = 0
        for event in self._events(offset, reconnects=reconnects, silence=idle_timeout):
            if error_on_gap and isinstance(event, Gap):
                raise ProtocolError(f"output bytes {event.start} to {event.end} are lost", wire_kind="OutputGap")
            yield event

    def _events(
        self, offset: int, *, deadline: float = FOREVER, reconnects: float = FOREVER, silence: float | None = None
    ) -> Iterator[ExecEvent]:
        """Each byte once and in order, across dropped connections."""
        backoff = self._transport.new_backoff()
        with self._transport.awake():
            while True:
                try:
                    for event in self._events_of_one_connection(offset, backoff, silence, deadline):
                        if isinstance(event, Exit):
                            yield from unseen_part(Gap(offset, event.offset), offset)
                            yield event
                            return
                        yield from unseen_part(event, offset)
                        offset = max(offset, event.end)
                    raise connection_lost("the stream ended before the command did")
                except MicrovmError as error:
                    if error.retryable and time.monotonic() >= deadline:
                        raise self._gave_up() from None
                    if reconnects <= 0:
                        raise
                    reconnects -= 1
                    has_started = self._unsent_start is None
                    self._transport.recover(error, backoff, deadline, through_suspend=has_started)

    def _events_of_one_connection(
        self, offset: int, backoff: Backoff, silence: float | None, deadline: float
    ) -> Iterator[ExecEvent]:
        response = self._dialect.open_stream(
            self.exec_id, offset, start=self._unsent_start, silence=silence, deadline=deadline
        )
        self._unsent_start = None
        parser = parser_for(response, offset)
        with contextlib.closing(response.chunks()) as chunks:
            for chunk in chunks:
                for event in parser.feed(chunk):
                    if isinstance(event, Exit):
                        _read_end_marker(response, chunks)
                    yield event
                if chunk:
                    backoff.reset()

    def _gave_up(self) -> TimeoutError:
        message = f"gave up waiting for the command {self.exec_id}"
        hint = f"it still runs: `microvm exec --poll {self.exec_id}` reads it, and `microvm kill` stops it"
        return TimeoutError(message, hint, wire_kind="ExecTimeout", execId=self.exec_id)

    # Its result

    def follow(
        self,
        on_event: Callable[[ExecEvent], object] = do_nothing,
        *,
        timeout: float = FOREVER,
        offset: int = 0,
        ack: bool = True,
        keep_output: bool = True,
        mend_gaps: bool = True,
    ) -> ExecResult:
        """Give `on_event` each OutputChunk, Gap and the Exit, from a byte offset, and return the result.

        Without `keep_output`, the result's streams are empty and memory stays flat. Upstream's daemon drops output
        that a reader falls behind on: with `mend_gaps`, all from there on comes once the command ends, and no Gap.

        After `timeout` seconds it raises TimeoutError, whose data has `stdout`, `stderr` and the `nextOffset` to follow
        from. The command runs on.
        """
        if timeout != FOREVER:
            timeout = check_seconds("timeout", timeout, allow_zero=True) or 0.001
        check_offset("offset", offset)
        transcript = self._new_transcript(on_event, offset=offset, keep_output=keep_output, mend_gaps=mend_gaps)
        try:
            self._read_into(transcript, timeout)
        except TimeoutError as error:
            partial = transcript.take_result("running")
            error.data |= {"stdout": partial.stdout, "stderr": partial.stderr, "nextOffset": transcript.heard_until}
            raise
        return self._conclude(transcript, ack=ack)

    def _new_transcript(
        self,
        on_event: Callable[[ExecEvent], object] = do_nothing,
        *,
        offset: int = 0,
        keep_output: bool = True,
        mend_gaps: bool = False,
    ) -> Transcript:
        mender = None
        is_from_start = offset == 0  # the poll route's two streams cannot be lined up with any other offset
        if is_from_start and (keep_output or mend_gaps) and not self._dialect.streams_all_output:
            mender = GapMender()
        return Transcript(
            self.exec_id, on_event, offset=offset, keep_output=keep_output, mender=mender, holds_back=mend_gaps
        )

    def _read_into(self, transcript: Transcript, seconds: float) -> None:
        """Read on until the Exit, or raise TimeoutError."""
        for event in self._events(transcript.offset, deadline=time.monotonic() + seconds):
            transcript.add(event)

    def _conclude(self, transcript: Transcript, *, ack: bool) -> ExecResult:
        if transcript.needs_mending:
            transcript.mend(self._ask_poll_route())
        result = transcript.take_result("acked" if ack else "exited")
        if ack:
            self._dialect.ack_in_passing(self.exec_id)
        return result

    def _ask_poll_route(self) -> ExecResult:
        return exec_result_from(self._transport.call("GET", exec_route(self.exec_id)))

    def wait(self, timeout: float = DEFAULT_WAIT_SEC) -> ExecResult:
        """The whole result. Raises TimeoutError, and leaves the command running, if it takes longer."""
        return self.follow(timeout=check_seconds("timeout", timeout, allow_zero=True), ack=False, mend_gaps=False)

    def wait_and_ack(self, timeout: float = DEFAULT_WAIT_SEC) -> ExecResult:
        """`wait`, and then release the output in the VM."""
        return self.follow(timeout=check_seconds("timeout", timeout, allow_zero=True), mend_gaps=False)

    def follow_or_kill(self, on_event: Callable[[ExecEvent], object], *, timeout: float, grace: float) -> ExecResult:
        """Like `follow`, but after `timeout` seconds it kills the command, and returns a result that is `timed_out`.

        If no end is reported within `grace` seconds more, that result is `synthesized`.
        """
        transcript = self._new_transcript(on_event)
        with contextlib.suppress(TimeoutError):
            self._read_into(transcript, timeout)
            return self._conclude(transcript, ack=True)
        try:
            self.kill()
            self._read_into(transcript, grace)
            result = self._conclude(transcript, ack=True)
        except (TimeoutError, RetryableError):
            result = transcript.take_result("running")
            result.synthesized = True
        result.timed_out = True
        return result

    def poll(self) -> ExecResult:
        """The phase now, with the whole output if the command has exited and is not yet acked."""
        result = self._ask_poll_route()
        has_lost_bytes = _REPLACEMENT_CHARACTER in result.stdout_bytes or _REPLACEMENT_CHARACTER in result.stderr_bytes
        if (result.truncated or has_lost_bytes) and self._dialect.streams_all_output:
            return self._read_exited()
        return result

    def _read_exited(self) -> ExecResult:
        """The exact result of a command that has exited, whose stream may therefore be long but may not stall."""
        transcript = self._new_transcript()
        while True:
            reached = transcript.offset
            try:
                self._read_into(transcript, self._transport.request_timeout)
                return self._conclude(transcript, ack=False)
            except TimeoutError:
                if transcript.offset < reached + PROGRESS_BYTES:
                    raise

    def ack(self) -> ExecResult:
        """Take the result and release the output. It is read first, so a lost reply loses nothing.

        Raises ProtocolError if the command still runs, or was acked before.
        """
        result = self.poll()
        if result.phase != "exited":  # the daemon words the refusal, unless the command has just exited
            return exec_result_from(self._transport.call("POST", exec_route(self.exec_id) + "/ack"))
        self._dialect.ack_now(self.exec_id)
        result.phase = "acked"
        return result

    def kill(self) -> bool:
        """SIGTERM the process group, and SIGKILL it after a grace. False if it was already gone."""
        answer = self._transport.call("POST", exec_route(self.exec_id) + "/kill")
        return answer.get("killed") is True

    # Its stdin

    def write_stdin(self, data: bytes, *, eof: bool = False) -> StdinAck:
        """Write any amount, waiting for as long as the command takes to read it. `eof` then closes its stdin."""
        if isinstance(data, str):
            raise InvalidArgError("stdin takes bytes, not str")
        with self._stdin_lock:
            if not self._stdin:
                self._stdin = self._dialect.stdin_writer(self.exec_id)
            step = self._stdin.most_bytes
            for start in range(0, max(len(data), 1), step):  # no data is still one write
                is_last = start + step >= len(data)
                self._stdin.write(bytes(data[start : start + step]), eof=eof and is_last)
        return StdinAck(self.exec_id, len(data), eof)

    def close_stdin(self) -> StdinAck:
        """Give the command the end of its input."""
        return self.write_stdin(b"", eof=True)

    def feed_stdin(self, chunks: Iterable[bytes], writer: str | None = None) -> None:
        """Send everything and then EOF, reading ahead while a write is under way. A command may stop reading early.

        Feeding the same input again under the same `writer` name, from any process, repeats none of it, except with
        upstream's daemon.
        """
        if writer:
            with self._stdin_lock:
                self._stdin = self._dialect.stdin_writer(self.exec_id, writer)
        with contextlib.closing(_ReadAhead(chunks)) as source:
            while not source.has_ended:
                data = source.take()
                try:
                    self.write_stdin(data, eof=source.has_ended)
                except ProtocolError as error:
                    if error.wire_kind == "StdinClosed":
                        return
                    raise


def _read_end_marker(response: Response, chunks: Iterator[bytes]) -> None:
    """After the Exit only the body's end marker is left, and reading it saves the connection."""
    response.wire.deadline = time.monotonic() + 0.25
    with contextlib.suppress(MicrovmError):
        for _ in itertools.islice(chunks, 8):
            pass


class ExecProcess:
    """A command as two iterators of bytes, `stdout` and `stderr`. `gaps` lists the lost output that they have met.

    Each follows the VM's copy by itself, so neither can stall the other.
    """

    def __init__(self, handle: ExecHandle, options: SpawnOptions) -> None:
        self._handle = handle
        self._options = options
        self.exec_id = handle.exec_id
        self.gaps: list[Gap] = []
        self.stdout = self._read("stdout")
        self.stderr = self._read("stderr")

    def __repr__(self) -> str:
        return f"ExecProcess({self.exec_id!r})"

    def _read(self, stream: str) -> Iterator[bytes]:
        options = self._options
        events = self._handle.stream(
            offset=options.offset,
            reconnect=options.reconnect,
            max_reconnects=options.max_reconnects,
            error_on_gap=options.gap_policy == "error",
            idle_timeout=options.idle_timeout,
        )
        for event in events:
            if isinstance(event, OutputChunk) and event.stream == stream:
                yield event.data
            elif isinstance(event, Gap) and event not in self.gaps:
                self.gaps.append(event)

    def wait(self, timeout: float | None = None) -> ExecResult:
        """The whole result, whatever the iterators have read. Raises TimeoutError after `timeout` seconds."""
        return self._handle.wait(MAX_NUMBER if timeout is None else timeout)

    def kill(self) -> bool:
        """SIGTERM the process group, and SIGKILL it after a grace. False if it was already gone."""
        return self._handle.kill()


class Commands:
    """The ways to run a command in one VM. Any thread may use it."""

    def __init__(self, transport: Transport, dialect: Dialect) -> None:
        self._transport = transport
        self._dialect = dialect

    def start(self, options: RunOptions) -> ExecHandle:
        """Start a command, and return at once."""
        return self._start_now(self._request(options))

    def prepare(self, options: RunOptions) -> ExecHandle:
        """A command that starts when its handle is first followed, which saves a round trip; or now, if it must."""
        request = self._request(options)
        if self._dialect.starts_with_stream:
            return ExecHandle(self._transport, self._dialect, request["exec_id"], start=request)
        return self._start_now(request)

    def _request(self, options: RunOptions) -> Json:
        return self._dialect.extend_start_request(start_request(options))

    def _start_now(self, request: Json) -> ExecHandle:
        self._transport.call("POST", "/v1/exec/start", body=request)  # safe to repeat, since it names the command
        return self.handle(request["exec_id"])

    def run_sync(self, options: RunSyncOptions) -> ExecResult:
        """Run a command and return its result. `timeout` ends only our wait; `timeout_sec` stops the command."""
        timeout = options.timeout
        if timeout is None:
            past_deadline = (options.timeout_sec or 0) + 60
            timeout = min(max(past_deadline, DEFAULT_WAIT_SEC), MAX_NUMBER)
        return self.prepare(options).follow(timeout=timeout, mend_gaps=False)

    def run_to_completion(self, options: CompletionOptions) -> ExecResult:
        """Run a command, passing on its output as it comes. Even a daemon that ignores `timeout_sec` gives a result."""
        on_output = options.on_output or do_nothing

        def on_event(event: ExecEvent) -> None:
            if isinstance(event, OutputChunk):
                on_output(event)

        grace = options.client_grace_sec
        timeout = FOREVER if options.timeout_sec is None else options.timeout_sec + grace
        return self.prepare(options).follow_or_kill(on_event, timeout=timeout, grace=max(grace, 1))

    def spawn(self, options: SpawnOptions) -> ExecProcess:
        """Start a command as a process with `stdout` and `stderr` iterators."""
        return ExecProcess(self.start(options), options)

    def handle(self, exec_id: str) -> ExecHandle:
        """A handle for a command that was started earlier, by any process. It makes no request."""
        return ExecHandle(self._transport, self._dialect, exec_id)

    def procs(self) -> list[ProcGroup]:
        """The process group of each command that the daemon knows."""
        answer = self._transport.call("GET", "/v1/procs")
        groups: list[ProcGroup] = conform(answer.get("procs"), "list[ProcGroup]", "procs")
        return groups


# ── File commands ───────────────────────────────────────────────────────────────────────────────
# Minimal images have no `find`, `tar` or Python. Home folders need only sh; the rest needs GNU coreutils too.

_ARGUMENT_BYTES = 100_000  # of the paths in one command, which is well under the kernel's limit
_FILE_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_STAT_FORMAT = r"%f %s %Y %u %g %n\0"
_STAT_ROW = r"(?s)([0-9a-f]{1,8}) (\d{1,20}) (-?\d{1,20}) (\d{1,10}) (\d{1,10}) (.+)"
_PROBE_SCRIPT = "sha256sum -z /dev/null && stat --printf=%f / && readlink -zf / && cp --version"
_CHILDREN_SCRIPT = r"""for d do
    [ -e "$d" ] || continue
    [ -d "$d" ] && [ -r "$d" ] && [ -x "$d" ] || { printf '%s is not a folder that can be read' "$d" >&2; exit 1; }
    for p in "$d"/* "$d"/.[!.]* "$d"/..?*; do
        if [ -L "$p" ]; then k=-; elif [ -d "$p" ]; then k=d; elif [ -e "$p" ]; then k=-; else continue; fi
        printf '%s%s\0' "$k" "$p"
    done
done"""
_HOME_SCRIPT = """case $1:$HOME in :/*) printf %s "$HOME"; exit;; esac
who=${1:-$(id -u)}
{ getent passwd -- "$who"; cat /etc/passwd; } 2>/dev/null | {
    while IFS=: read -r name _ uid _ _ home _ || [ -n "$name" ]; do
        if [ "$name" = "$who" ]; then found=$home; break; fi
        if [ "$uid" = "$who" ]; then found=${found:-$home}; fi
    done
    printf %s "$found"
}"""


@record
class FileInfo:
    """What is at a path in the VM. `mode` is octal text, and `target` a link's."""

    name: str
    type: str  # file, directory, symlink or other
    size: int
    mode: str
    mtime: float
    uid: int
    gid: int
    target: str | None = None


def check_remote_path(path: str) -> str:
    """The path, if it can name something in the VM. Otherwise raises InvalidArgError."""
    if not isinstance(path, str) or not path or "\0" in path:
        raise InvalidArgError(f"a path in the VM must be a string that is not empty and has no NUL, not {path!r:.80}")
    return path


def _only_missed_paths(result: ExecResult) -> bool:
    complaints = result.stderr.splitlines()
    return bool(complaints) and all(line.endswith(": No such file or directory") for line in complaints)


def _senseless_output(program: str) -> ProtocolError:
    return ProtocolError(f"`{program}` in the VM printed what makes no sense")


class FileCommands:
    """Runs commands on any number of paths, of which the relative ones start at `folder`. Any thread may use it.

    A command that fails, or whose output is not whole, raises ProtocolError: no answer is ever a part.
    """

    def __init__(self, commands: Commands, folder: str | None = None, timeout: float | None = None) -> None:
        self._commands = commands
        self._folder = folder
        self._timeout = timeout

    def _run_once(self, argv: Sequence[str]) -> ExecResult:
        env = {"LC_ALL": "C"}
        return self._commands.run_sync(RunSyncOptions(argv, cwd=self._folder, env=env, timeout=self._timeout))

    def run(self, argv: Sequence[str], paths: Sequence[str]) -> Iterator[ExecResult]:
        """Run a command as often as it takes to give it every path. The results are not judged."""
        batch: list[str] = []
        size = 0
        for number, path in enumerate(paths, 1):
            batch.append(path if path.startswith("/") else f"./{path}")
            size += len(os.fsencode(path)) + 3
            if size > _ARGUMENT_BYTES or number == len(paths):
                yield self._run_once([*argv, *batch])
                batch = []
                size = 0

    def output(self, argv: Sequence[str], paths: Sequence[str], may_be_gone: bool = False) -> bytes:
        """All that the command prints for these paths. With `may_be_gone`, one that is missing is no failure."""
        parts = []
        for result in self.run(argv, paths):
            if not (result.ok or (may_be_gone and _only_missed_paths(result))):
                raise ProtocolError(f"`{argv[0]}` failed in the VM: {printable(result.stderr[-500:])}")
            if result.truncated:
                raise ProtocolError(f"`{argv[0]}` printed more than this VM's daemon keeps", wire_kind="TooLarge")
            parts.append(result.stdout_bytes)
        return b"".join(parts)

    def _rows(self, argv: Sequence[str], paths: Sequence[str], may_be_gone: bool = False) -> list[str]:
        return os.fsdecode(self.output(argv, paths, may_be_gone)).split("\0")[:-1]

    def are_available(self) -> bool:
        """Whether the image has the programs that the other methods run."""
        return self._run_once(["/bin/sh", "-c", _PROBE_SCRIPT]).ok

    def passes_test(self, operator: str, path: str) -> bool:
        """Whether `test OPERATOR PATH` holds."""
        return self._run_once(["/bin/sh", "-c", f'test {operator} "$1"', "sh", path]).ok

    def children(self, folders: Sequence[str]) -> dict[str, bool]:
        """Each path directly in these folders, and whether it is a real folder. A missing folder holds nothing."""
        rows = self._rows(["/bin/sh", "-c", _CHILDREN_SCRIPT, "sh"], folders)
        return {row[1:].removeprefix("./"): row.startswith("d") for row in rows}

    def descendants(self, folders: Sequence[str], skip: Callable[[str], object] = do_nothing) -> list[str]:
        """Each path below these relative folders, without following links.

        `skip` is asked of each, a folder's with a final slash. What it takes is left out, with all in it.
        """
        paths: list[str] = []
        while folders:
            level = {path.removeprefix("./"): is_folder for path, is_folder in self.children(folders).items()}
            kept = [path for path in level if not skip(f"{path}/" if level[path] else path)]
            paths += kept
            if len(paths) > MAX_MEMBERS:
                raise ProtocolError(f"the folder has over {MAX_MEMBERS} paths", wire_kind="TooLarge")
            folders = [path for path in kept if level[path]]
        return paths

    def describe(self, paths: Sequence[str], follow_symlinks: bool = False) -> dict[str, FileInfo]:
        """What is at each of these paths that exists, with its time in whole seconds."""
        argv = ["stat", "--printf", _STAT_FORMAT]
        if follow_symlinks:
            argv.append("-L")
        found = {}
        for row in self._rows(argv, paths, may_be_gone=True):
            fields = re.fullmatch(_STAT_ROW, row)
            if not fields:
                raise _senseless_output("stat")
            mode = int(fields[1], 16)
            size, mtime, uid, gid = map(int, fields.group(2, 3, 4, 5))
            path = fields[6].removeprefix("./")
            name = path.rstrip("/").rpartition("/")[2]
            kind = _FILE_TYPES.get(mode & 0o170000, "other")
            found[path] = FileInfo(name, kind, size, f"{mode & 0o7777:04o}", float(mtime), uid, gid)
        links = [path for path, info in found.items() if info.type == "symlink"]
        for path, target in self.link_targets(links).items():
            found[path].target = target
        return found

    def link_targets(self, links: Sequence[str]) -> dict[str, str]:
        """Where each of these links points."""
        targets = self._rows(["readlink", "-z"], links)
        if len(targets) != len(links):
            raise _senseless_output("readlink")
        return dict(zip(links, targets))

    def digests(self, files: Sequence[str]) -> dict[str, str]:
        """The SHA-256 of each of these files that still exists."""
        rows = self._rows(["sha256sum", "-z"], files, may_be_gone=True)
        return {row[66:].removeprefix("./"): row[:64] for row in rows}


def expand_home(commands: Commands, path: str, user: int | str | None) -> str:
    """A path with its leading `~` or `~name` replaced by that home folder, at the cost of one command.

    `~` is that of `user`, which may be "user:group", or with None the $HOME that a command gets. Any other path is
    returned as it is, at no cost.
    """
    if not check_remote_path(path).startswith("~"):
        return path
    name, slash, rest = path[1:].partition("/")
    if not name and user is not None:
        name = str(user).partition(":")[0]
    result = commands.run_sync(RunSyncOptions(["/bin/sh", "-c", _HOME_SCRIPT, "sh", name], cwd="/"))
    home = os.fsdecode(result.stdout_bytes)
    if not (result.ok and home.startswith("/")):
        whom = f"the user {name!r:.80}" if name else "the user that commands run as"
        hint = "give an absolute path, or put ./ before a name that really starts with ~"
        raise InvalidArgError(f"{path!r:.80} needs a home folder, and the VM has none for {whom}", hint)
    return home.rstrip("/") + slash + rest or "/"


# ── Files ───────────────────────────────────────────────────────────────────────────────────────

MAX_DOWNLOAD_BYTES = GIB  # into memory; a download to disk has no limit
FILE_ROUTE = "/v1/fs/file"
TAR_ROUTE = "/v1/fs/tar"
_LAST_LINE = 2**62

if TYPE_CHECKING:
    Content = bytes | IO[bytes] | os.PathLike[str] | Iterable[bytes]


def _content_chunks(data: Content) -> Iterator[bytes]:
    if isinstance(data, str):
        raise InvalidArgError("data must be bytes, a binary file or a pathlib.Path, not str")
    if isinstance(data, (bytes, bytearray, memoryview)):
        for start in range(0, len(data), MIB):
            yield bytes(data[start : start + MIB])
        return
    with local_files("read the upload"):
        if isinstance(data, os.PathLike):
            with open(data, "rb") as file:
                yield from read_chunks(file, MIB)
        elif hasattr(data, "read"):
            yield from iter(lambda: data.read(MIB), b"")
        else:
            yield from data


def _file_query(path: str, start_line: int | None, end_line: int | None) -> Json:
    if start_line is not None:
        check_whole("start_line", start_line, 1, _LAST_LINE)
    if end_line is not None:
        check_whole("end_line", end_line, start_line or 1, _LAST_LINE)
    return {"path": check_remote_path(path), "start_line": start_line, "end_line": end_line}


def _let_readers_execute(path: str) -> None:
    """Set the execute bit for whomever the umask left able to read."""
    mode = os.stat(path).st_mode & 0o777
    read_bits = mode & 0o444
    os.chmod(path, mode | (read_bits >> 2))


class Files:
    """Single files and archives, to and from one VM. Any thread may use it.

    A missing path raises a ProtocolError whose `wire_kind` is NotFound. What upstream's daemon cannot do raises
    PreconditionError.
    """

    def __init__(self, transport: Transport, dialect: Dialect, commands: Commands) -> None:
        self._transport = transport
        self._dialect = dialect
        self._by_commands = FileCommands(commands)

    # Uploads

    def upload(self, method: str, route: str, query: Json, chunks: Iterable[bytes]) -> Json:
        """Send a body of any size to a route that takes uploads, and return the daemon's answer."""
        return self._dialect.upload(method, route, query, chunks)

    def upload_query(self, path: str, owner: str | None = None) -> Json:
        """The parameters that say where an upload lands and who owns it: by default, whoever owns that folder."""
        return {"path": check_remote_path(path), "owner": self._dialect.upload_owner(owner)}

    def upload_file(self, path: str, data: Content, *, mode: str | None = None, owner: str | None = None) -> None:
        """Write a file whole or not at all, creating its parents. `mode` is octal text, `owner` "user[:group]"."""
        if mode is not None:
            check_text("the mode", mode, r"(0o)?0*[0-7]{1,4}", 'octal text such as "644"')
        query = self.upload_query(path, owner) | {"mode": mode}
        self.upload("PUT", FILE_ROUTE, query, _content_chunks(data))

    def upload_tar(self, remote: str, archive: Content, *, owner: str | None = None) -> None:
        """Extract an uncompressed tar under `remote`."""
        self.upload("PUT", TAR_ROUTE, self.upload_query(remote, owner), _content_chunks(archive))

    # Downloads

    def _download(self, route: str, query: Json, file: IO[bytes], limit: float = FOREVER) -> Mapping[str, str]:
        """Fill a seekable file, and return the reply's headers. After a cut, an unchanged file is continued."""
        tag: str | None = None  # names the version that `file` holds a part of, if that can be continued
        furthest = 0

        def attempt(backoff: Backoff) -> Mapping[str, str]:
            nonlocal tag, furthest
            offset = file.tell() if tag else 0
            response = self._transport.send("GET", route, query | {"offset": offset or None})
            with contextlib.closing(response):
                if offset and response.headers.get("etag") != tag:
                    tag = None
                    raise connection_lost("the file changed during its download")
                tag = self._dialect.download_tag(response)
                file.seek(offset)
                file.truncate(offset)
                for chunk in response.chunks(steady=True):
                    offset += file.write(chunk)
                    if offset > limit:
                        message = f"the download is over {limit} bytes"
                        raise ProtocolError(message, "use download_to", wire_kind="TooLarge")
                    if tag and offset >= furthest + PROGRESS_BYTES:
                        furthest = offset
                        backoff.reset()
            return response.headers

        with self._transport.awake():
            return self._transport.retrying(attempt)

    def download_file(
        self,
        path: str,
        *,
        start_line: int | None = None,
        end_line: int | None = None,
        max_bytes: int = MAX_DOWNLOAD_BYTES,
    ) -> bytes:
        """A file's bytes, or those of an inclusive range of its lines, counted from 1.

        Past `max_bytes` it raises a ProtocolError whose `wire_kind` is TooLarge, and never returns a part.
        """
        check_offset("max_bytes", max_bytes)
        buffer = io.BytesIO()
        self._download(FILE_ROUTE, _file_query(path, start_line, end_line), buffer, max_bytes)
        return buffer.getvalue()

    def download_start(
        self, path: str, max_bytes: int, *, start_line: int | None = None, end_line: int | None = None
    ) -> bytes:
        """Like `download_file`, but it stops within a chunk past `max_bytes`. A longer result may not be the whole."""
        check_offset("max_bytes", max_bytes)
        buffer = io.BytesIO()
        try:
            self._download(FILE_ROUTE, _file_query(path, start_line, end_line), buffer, max_bytes)
        except ProtocolError as error:
            if error.wire_kind != "TooLarge":
                raise
        return buffer.getvalue()

    def download_tar(self, remote: str) -> bytes:
        """A folder as an uncompressed tar."""
        buffer = io.BytesIO()
        self._download(TAR_ROUTE, {"path": check_remote_path(remote)}, buffer, MAX_DOWNLOAD_BYTES)
        return buffer.getvalue()

    def download_to(
        self,
        path: str,
        local: PathLike,
        *,
        start_line: int | None = None,
        end_line: int | None = None,
        tar: bool = False,
    ) -> int:
        """Stream a file, or with `tar` a folder's archive, to disk, and return its size.

        An old file stays until the new one is whole, and passes on its mode.
        """
        route = TAR_ROUTE if tar else FILE_ROUTE
        query = _file_query(path, start_line, end_line)
        with local_files(f"write {os.fspath(local)}"):
            if os.path.exists(local) and not os.path.isfile(local):
                return self._download_into_special(route, query, local)
            return self._download_replacing(route, query, os.path.realpath(local))

    def _download_into_special(self, route: str, query: Json, local: PathLike) -> int:
        """A pipe or a device can be neither replaced nor rewound, so it gets the download once that is whole."""
        with open(local, "ab") as target, tempfile.TemporaryFile() as staged:
            self._download(route, query, staged)
            size = staged.tell()
            staged.seek(0)
            shutil.copyfileobj(staged, target)
        return size

    def _download_replacing(self, route: str, query: Json, local: str) -> int:
        is_new = not os.path.exists(local)
        mode = 0o666 if is_new else os.stat(local).st_mode & 0o777
        with replacing(local, mode) as file:
            headers = self._download(route, query, file)
            size = file.tell()
        if not is_new:
            os.chmod(local, mode)  # which the umask may have narrowed
        elif re.search("[1357]..$", headers.get("agentd-mode", "")):  # its owner may run it in the VM
            _let_readers_execute(local)
        return size

    # Paths

    def stat(self, path: str, *, follow_symlinks: bool = False) -> FileInfo:
        """What is at a path."""
        if not self._dialect.has_file_routes:
            for found in self._by_commands.describe([check_remote_path(path)], follow_symlinks).values():
                return found
            raise ProtocolError(f"{path}: No such file or directory", wire_kind="NotFound")
        query = {"path": check_remote_path(path), "follow": follow_symlinks}
        return from_json(FileInfo, self._transport.call("GET", "/v1/fs/stat", query))

    def file_exists(self, path: str) -> bool:
        """Whether a path leads to anything, a folder included. A dangling link does not."""
        try:
            if self._dialect.has_file_routes:
                self.stat(path, follow_symlinks=True)
            else:
                self.download_start(path, 0, end_line=1)
        except ProtocolError as error:
            if error.status == 404:
                return False
            if error.status in (400, 500) and not self._dialect.has_file_routes:  # a folder, or a path under a file
                return self._by_commands.passes_test("-e", path)
            if error.slug == "bad_path":
                return False
            raise
        return True

    def is_dir(self, path: str) -> bool:
        """Whether a path leads to a folder."""
        if not self._dialect.has_file_routes:
            return self._by_commands.passes_test("-d", check_remote_path(path))
        try:
            return self.stat(path, follow_symlinks=True).type == "directory"
        except ProtocolError:
            return False

    def list_dir(self, path: str) -> list[FileInfo]:
        """What a folder holds."""
        if not self._dialect.has_file_routes:
            paths = sorted(self._by_commands.children([check_remote_path(path)]))
            if not paths:
                self.stat(path, follow_symlinks=True)  # which tells a missing folder from an empty one
            return list(self._by_commands.describe(paths).values())
        listing = self._transport.call("GET", "/v1/fs/list", {"path": check_remote_path(path)})
        entries: list[FileInfo] = conform(listing.get("entries"), "list[FileInfo]", "entries")
        return entries

    def make_dir(self, path: str, *, mode: str | None = None, owner: str | None = None) -> None:
        """Make a folder and its parents. One that is there already is fine."""
        self._dialect.require_file_routes("make folders")
        self._transport.call("POST", "/v1/fs/mkdir", self.upload_query(path, owner) | {"mode": mode})

    def move(self, source: str, target: str, *, overwrite: bool = False) -> None:
        """Rename a file or a folder. Without `overwrite`, a target that exists is refused."""
        self._dialect.require_file_routes("move files")
        query = {"path": check_remote_path(source), "to": check_remote_path(target), "overwrite": overwrite}
        self._transport.call_until_done("POST", "/v1/fs/move", query, done_status=404)

    def remove(self, path: str, *, recursive: bool = False) -> None:
        """Remove a file, a link or an empty folder; with `recursive`, a folder and all in it."""
        self._dialect.require_file_routes("remove files")
        query = {"path": check_remote_path(path), "recursive": recursive}
        self._transport.call_until_done("POST", "/v1/fs/remove", query, done_status=404)


# ── Local paths ─────────────────────────────────────────────────────────────────────────────────
# A name is a path below some folder, with forward slashes on every system.

MANIFEST = ".microvm-sync-manifest.json"
AGENT_FILES = (".agent-env", ".agent-vm.json", ".codex/config.toml", ".codex/auth.json", ".claude/.credentials.json")
MAX_PATH = 4096
ANY_GIT = r"(?i:(.*/)?\.git)"

_AGENT_FILE_ENDINGS = tuple(f"/{name}" for name in (*AGENT_FILES, MANIFEST))
_UNUSABLE_ON_WINDOWS = r'(?i)[\\:*?"<>|\x01-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)'
_IGNORED_BY_HFS = "[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]"
_GIT_ON_NTFS = r"(^|\\)(\.git|git~\d+)[. ]*($|[:\\])"
_NAME_SURROGATE_BIT = 0x20000000  # in the reparse tag of a Windows junction


def _could_be_git_folder(part: str) -> bool:
    """Whether some file system takes this one component of a path for .git."""
    if not part.isascii():
        part = re.sub(_IGNORED_BY_HFS, "", part)
    part = part.lower()
    return "git" in part and re.search(_GIT_ON_NTFS, part) is not None


def is_safe_name(name: str) -> bool:
    """Whether a name from the VM stays inside a folder and out of .git, on this system's terms and on others'."""
    for part in name.split("/"):
        if part in ("", ".", "..") or "\0" in part or _could_be_git_folder(part):
            return False
        if os.name == "nt" and re.search(_UNUSABLE_ON_WINDOWS, part):
            return False
    try:
        return len(os.fsencode(name)) < MAX_PATH
    except UnicodeError:
        return False


def is_agent_file(name: str) -> bool:
    """Whether a name, at any depth, is of an agent's credentials or of a sync's manifest, which stay in the VM."""
    return f"/{name}".endswith(_AGENT_FILE_ENDINGS)


def parent_names(name: str) -> list[str]:
    """The folders above a name, outermost first: "a/b/c" has "a" and "a/b"."""
    folders = name.split("/")[:-1]
    return list(itertools.accumulate(folders, "{}/{}".format))


def is_real_folder(found: os.stat_result) -> bool:
    """Whether an `lstat` is of a folder, and not of a link or a Windows junction."""
    is_junction = getattr(found, "st_reparse_tag", 0) & _NAME_SURROGATE_BIT
    return stat.S_ISDIR(found.st_mode) and not is_junction


def is_folder_entry(item: os.DirEntry[str]) -> bool:
    """The same for an item of a listing, which needs no system call."""
    if not item.is_dir(follow_symlinks=False):
        return False
    return os.name != "nt" or is_real_folder(item.stat(follow_symlinks=False))


def upload_mode(mode: int) -> int:
    """The permissions that a local file with this `st_mode` gets in the VM."""
    if os.name == "nt":
        return 0o755  # Windows has no execute bit to send
    return mode & 0o777


def link_text(path: str) -> str:
    """Where a local link points, with forward slashes."""
    return os.readlink(path).replace(os.sep, "/")


def local_names(root: str) -> list[str]:
    """Everything below a folder, sorted, following no link. Raises SyncError past what one archive may hold."""
    names = []
    pending = [""]
    with local_files(f"read {root}"):
        while pending:
            prefix = pending.pop()
            with os.scandir(f"{root}/{prefix}") as listing:
                for item in listing:
                    name = prefix + item.name
                    names.append(name)
                    if is_folder_entry(item):
                        pending.append(name + "/")
            if len(names) > MAX_MEMBERS:
                where = prefix or "."
                raise SyncError(f"{root} has more than {MAX_MEMBERS} files and folders, passing that in {where}")
    return sorted(names)


# ── Archives ────────────────────────────────────────────────────────────────────────────────────
# Tars as streams: made from local files, and read from an untrusted VM. Neither is ever held whole.

_TAR_BLOCK_BYTES = 512
_MAX_HEADER_BYTES = 64 * KIB
_MAX_MEMBER_HEADERS_BYTES = 4 * MIB  # all that precedes one member, such as a map of its holes
_MAX_NAMES_LENGTH = 32 * MIB  # of all the names in one archive

if TYPE_CHECKING:
    Members = Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]


class PackWatcher:
    """Has a say in each member that `pack_tar` makes, and hears what went into it. This base changes nothing."""

    def adjust(self, member: tarfile.TarInfo) -> None:
        """Change a member's mode or time, before its header is made."""

    def note_content(self, data: bytes) -> None:
        """Hear the next bytes of the current file."""

    def note_end(self, member: tarfile.TarInfo) -> None:
        """Hear that a member is complete, before its last bytes are handed on."""


def pack_tar(root: str, names: Iterable[str], watcher: PackWatcher | None = None) -> Iterator[bytes]:
    """A tar of these names as they are now. Links stay links; what has vanished or is special is passed over."""
    watcher = watcher or PackWatcher()
    with local_files("pack the upload"):
        for name in names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                yield from _pack_member(f"{root}/{name}", name, watcher)
    yield bytes(2 * _TAR_BLOCK_BYTES)  # the end marker


def _tar_header(info: tarfile.TarInfo) -> bytes:
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8")


def _pack_member(path: str, name: str, watcher: PackWatcher) -> Iterator[bytes]:
    found = os.lstat(path)
    info = tarfile.TarInfo(name)
    info.mode = upload_mode(found.st_mode)
    info.mtime = max(int(found.st_mtime), 0)
    watcher.adjust(info)
    if stat.S_ISREG(found.st_mode):
        yield from _pack_file(path, info, watcher)
        return
    if stat.S_ISDIR(found.st_mode):
        info.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(found.st_mode):
        info.type = tarfile.SYMTYPE
        info.linkname = link_text(path)
    else:
        return
    watcher.note_end(info)
    yield _tar_header(info)


def _pack_file(path: str, info: tarfile.TarInfo, watcher: PackWatcher) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        data = file.read(CHUNK)
        if len(data) < CHUNK:  # a small file is sent as it was read, whatever happens to it meanwhile
            info.size = len(data)
        else:
            info.size = max(os.fstat(file.fileno()).st_size, CHUNK)
        watcher.note_content(data)
        left = info.size - len(data)
        data = _tar_header(info) + data
        while left:
            yield data
            data = file.read(min(left, MIB))
            if not data:
                raise SyncError(f"{path} shrank while it was being uploaded", "run the command again")
            watcher.note_content(data)
            left -= len(data)
    watcher.note_end(info)
    yield data
    yield bytes(-info.size % _TAR_BLOCK_BYTES)


class _ForwardReader:
    """Chunks as the file that tarfile reads headers from. It moves only forward, and an early end is an error."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = b""
        self._used = 0  # of that chunk
        self._position = 0
        self.header_room = _MAX_MEMBER_HEADERS_BYTES

    def pieces(self, size: int) -> Iterator[bytes]:
        """The next `size` bytes, as they arrive."""
        while size:
            while self._used == len(self._chunk):
                chunk = next(self._chunks, None)
                if chunk is None:
                    raise connection_lost("the archive was cut short")
                self._chunk = chunk
                self._used = 0
            piece = self._chunk[self._used : self._used + size]
            self._used += len(piece)
            self._position += len(piece)
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        """Exactly `size` bytes of a header."""
        self.header_room -= size
        if not 0 <= size <= _MAX_HEADER_BYTES or self.header_room < 0:
            raise ProtocolError("the archive has an oversized header")
        return b"".join(self.pieces(size))

    def tell(self) -> int:
        """How many bytes have been read."""
        return self._position

    def seek(self, position: int) -> None:
        """Skip ahead to a position."""
        if position < self._position:
            raise ProtocolError("the archive has a member of negative size")
        for _ in self.pieces(position - self._position):
            pass


def _tar_headers(reader: _ForwardReader) -> Iterator[tarfile.TarInfo]:
    """Each header up to a proper end marker. Left to itself, tarfile takes a damaged header for the end."""

    class StrictInfo(tarfile.TarInfo):  # defined here, since tarfile is imported at first use
        __slots__ = ()

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
            """The next header, or ProtocolError."""
            try:
                return super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                if type(error).__name__ == "EOFHeaderError":
                    raise
                raise ProtocolError(f"the archive is damaged: {error}") from error

    try:
        archive: Any = tarfile.TarFile(fileobj=reader, tarinfo=StrictInfo, encoding="utf-8")  # type: ignore[arg-type]
        for info in iter(archive.next, None):
            archive.members.clear()  # tarfile would keep both without bound
            archive.pax_headers.clear()
            reader.header_room = _MAX_MEMBER_HEADERS_BYTES
            info.name = info.pax_headers.get("GNU.sparse.name", info.name)  # tarfile may prefer a long placeholder
            yield info
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"the archive is damaged: {error}") from error


def _data_extents(info: tarfile.TarInfo) -> list[tuple[int, int]]:
    """The offset and length of each part of a file that the archive holds. The rest of it is holes."""
    sparse: Any = info.sparse
    if sparse is None:
        return [(0, info.size)]
    extents = [(start, length) for start, length in sparse if length]
    end = 0
    for start, length in extents:
        if not end <= start < start + length <= info.size:
            raise ProtocolError("the archive is damaged: a sparse member's parts overlap, or lie outside it")
        end = start + length
    return extents


def _file_content(reader: _ForwardReader, extents: Sequence[tuple[int, int]], size: int) -> Iterator[bytes]:
    end = 0
    for start, length in [*extents, (size, 0)]:
        for offset in range(end, start, MIB):
            yield bytes(min(start - offset, MIB))
        yield from reader.pieces(length)
        end = start + length


def _linked_content(read_again: Callable[[str], Iterator[bytes]], name: str, size: int) -> Iterator[bytes]:
    for chunk in read_again(name):
        size -= len(chunk)
        if size < 0:
            break
        yield chunk
    if size:
        raise connection_lost(f"{printable(name)} changed during its download")


def tar_members(chunks: Iterator[bytes], read_again: Callable[[str], Iterator[bytes]] | None = None) -> Members:
    """Each member of an untrusted tar, with its content, which can be read only until the next is taken.

    A sparse file comes whole. Given `read_again`, which fetches a file by name, a hard link to an earlier file comes
    as a file too. Both count against the limit at their full size.

    Raises ProtocolError if the archive is damaged or past a limit. The names are not judged: see `is_safe_name`.
    """
    reader = _ForwardReader(chunks)
    total_size = 0
    names_length = 0
    file_sizes: dict[str, int] = {}
    for count, info in enumerate(_tar_headers(reader)):
        content: Iterator[bytes] = iter(())
        if info.isreg():
            content = _file_content(reader, _data_extents(info), info.size)
            file_sizes[info.name] = info.size
        elif info.islnk() and info.linkname in file_sizes and read_again:
            info.type = tarfile.REGTYPE
            info.size = file_sizes[info.linkname]
            content = _linked_content(read_again, info.name, info.size)
        total_size += info.size
        if count > MAX_MEMBERS or total_size > MAX_TREE_BYTES or info.size < 0:
            raise ProtocolError("the archive is past 100,000 members or 8 GiB", wire_kind="TooLarge")
        names_length += len(info.name) + len(info.linkname)
        if len(info.name) >= MAX_PATH or names_length > _MAX_NAMES_LENGTH:
            raise ProtocolError("the archive's names are too long", wire_kind="TooLarge")
        yield info, content
    for _ in itertools.islice(chunks, 64):  # to the body's end, which saves the connection
        pass


# ── Unpacking ───────────────────────────────────────────────────────────────────────────────────

_CREATE_ONLY = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


@record
class DownloadedFile:
    """A file that came home: its path below the local folder, with forward slashes, and its size in bytes."""

    path: str
    size: int


@record
class Unpacked:
    """The files that an archive gave, and the names in it that were not safe to write."""

    files: list[DownloadedFile]
    skipped: list[str]


class Destination:
    """A local folder that the VM's files are written into, never through a link.

    It remembers the folders that it has checked, so it serves for one transfer. `root` has no link in it.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        self._real_folders = {""}

    def path(self, name: str) -> str:
        """Where a name is on this machine."""
        return f"{self.root}/{name}"

    def blocker(self, name: str, create: bool = False) -> str | None:
        """The first parent of `name` that is there and is not a real folder. `create` makes the missing ones."""
        if name.rpartition("/")[0] in self._real_folders:
            return None
        for parent in parent_names(name):
            if parent in self._real_folders:
                continue
            try:
                if not is_real_folder(os.lstat(self.path(parent))):
                    return parent
            except FileNotFoundError:
                if not create:
                    return None
                os.mkdir(self.path(parent))
            self._real_folders.add(parent)
        return None

    def write(self, name: str, content: Iterable[bytes], mode: int) -> None:
        """Write a file that has no `blocker`. A new one is removed if it is cut; an old one is replaced at the end."""
        path = self.path(name)
        mode = (mode & 0o777) | 0o600
        try:
            descriptor = os.open(path, _CREATE_ONLY, mode)
        except FileExistsError:
            with replacing(path, mode) as file:
                file.writelines(content)
            return
        try:
            for piece in content:
                while piece:
                    written = os.write(descriptor, piece)
                    piece = piece[written:]
        except BaseException:
            os.close(descriptor)
            os.unlink(path)
            raise
        os.close(descriptor)

    def allows_link(self, name: str, target: str) -> bool:
        """Only a relative link that climbs first, stays inside and passes through no link of the user's that leaves."""
        if not target or target.startswith("/"):
            return False
        parts = [part for part in target.split("/") if part not in ("", ".")]
        descent = list(itertools.dropwhile(lambda part: part == "..", parts))
        climbs = len(parts) - len(descent)
        if climbs > name.count("/"):
            return False
        if descent and not is_safe_name("/".join(descent)):
            return False

        folder = os.path.dirname(self.path(name))
        reached = os.path.realpath(os.path.join(folder, target)).replace(os.sep, "/")
        root = self.root.replace(os.sep, "/")
        if not is_within(reached, [root]):
            return False
        reached_name = reached[len(root) :].strip("/")
        return not reached_name or is_safe_name(reached_name)

    def unpack(self, members: Members) -> Unpacked:
        """Write the members that are safe, links last."""
        files = []
        skipped = []
        links = {}
        for info, content in members:
            name = info.name
            deepest = f"{name}/" if info.isdir() else name  # with the slash, a folder is made among its own parents
            is_new_folder = info.isdir() and is_safe_name(name) and not os.path.lexists(self.path(name))
            if not is_safe_name(name) or self.blocker(deepest, create=True):
                skipped.append(name)
            elif is_new_folder:  # as for a file, the umask may narrow its mode, and nothing widens it
                os.chmod(self.path(name), os.lstat(self.path(name)).st_mode & (info.mode | 0o700) & 0o777)
            elif info.isreg():
                self.write(name, content, info.mode)
                files.append(DownloadedFile(name, info.size))
            elif info.issym() and len(info.linkname) < KIB:
                links[name] = info.linkname
            elif not info.isdir():
                skipped.append(name)
        skipped += self.make_links(links)
        return Unpacked(files, skipped)

    def make_links(self, links: Mapping[str, str]) -> list[str]:
        """Make the links that are allowed, given by name and target, and return the names of the others."""
        made = {}
        for name, target in links.items():
            if not self.blocker(name) and self.allows_link(name, target):
                made[name] = target
        for name, target in made.items():
            self._link(name, target)
        while True:  # a later link can lead an earlier one astray, and so can the removal of one
            strays = [name for name, target in made.items() if not self.allows_link(name, target)]
            if not strays:
                return [name for name in links if name not in made]
            for name in strays:
                os.unlink(self.path(name))
                del made[name]

    def _link(self, name: str, target: str) -> None:
        path = self.path(name)
        scratch = scratch_beside(path)
        os.symlink(target, scratch)
        try:
            os.replace(scratch, path)
        finally:
            remove_file(scratch)


# ── Trees ───────────────────────────────────────────────────────────────────────────────────────


def wanted_members(members: Members, match: re.Pattern[str] | None) -> Members:
    """The regular files that `match` takes, or with None every member, but for an agent's credentials.

    The daemon was asked for a selection, but upstream's sends everything, and none is trusted to have chosen.
    """
    for info, content in members:
        info.name = info.name.removeprefix("./")
        if info.name in ("", ".") or is_agent_file(info.name):
            continue
        if match and not (info.isreg() and match.fullmatch(info.name)):
            continue
        yield info, content


class Trees:
    """Whole folders, to and from one VM. Any thread may use it."""

    def __init__(self, transport: Transport, dialect: Dialect, files: Files) -> None:
        self._transport = transport
        self._dialect = dialect
        self._files = files

    def upload_dir(self, local_dir: PathLike, remote: str, *, owner: str | None = None) -> int:
        """Copy everything in a folder into `remote`, and return the archive's size."""
        root = os.fspath(local_dir)
        names = local_names(root)
        query = self._files.upload_query(remote, owner) | self._dialect.project_parameters()
        counter = ByteCounter()
        self._files.upload("PUT", TAR_ROUTE, query, counter.count(pack_tar(root, names)))
        return counter.total

    def read_archive(self, remote: str, selection: Json, use: Callable[[Members], T]) -> T:
        """Stream a folder's members to `use`, and return what that does. After a cut, it is called afresh.

        `selection` has `paths`, or patterns to `match` and `skip`. `use` may be given more than was selected.
        """
        open_archive = self._dialect.archive_opener(check_remote_path(remote), selection)

        def read_again(name: str) -> Iterator[bytes]:
            response = self._transport.send("GET", FILE_ROUTE, {"path": f"{remote}/{name}"})
            with contextlib.closing(response):
                yield from response.chunks(steady=True)

        def attempt(_: Backoff) -> T:
            with contextlib.closing(open_archive().chunks(steady=True)) as chunks:
                return use(tar_members(chunks, read_again))

        with self._transport.awake():
            return self._transport.retrying(attempt)

    def download_dir(
        self, remote: str, local_dir: PathLike, globs: Iterable[str] | None = None
    ) -> list[DownloadedFile]:
        """Bring home the regular files that `globs` match, or with None the whole tree.

        Nothing is written under .git or through a link, no link that leaves `local_dir` is made,
        and an agent's credentials stay in the VM.
        """
        match = None if globs is None else any_glob(globs)

        def unpack(members: Members) -> Unpacked:
            os.makedirs(local_dir, exist_ok=True)
            return Destination(os.path.realpath(local_dir)).unpack(wanted_members(members, match))

        selection = {"skip": ANY_GIT + "/.*"}  # .git itself still comes, so that the warning can name it
        if match:
            selection = {"match": match.pattern, "skip": ANY_GIT}
        with local_files(f"write into {os.fspath(local_dir)}"):
            unpacked = self.read_archive(remote, selection, unpack)
        if unpacked.skipped:
            names = some_of(unpacked.skipped)
            self._transport.on_warning(f"not copied, being .git or a link that leaves the folder: {names}")
        return unpacked.files


# ── Line matching ───────────────────────────────────────────────────────────────────────────────
# Which lines of a file changed. The answer is always right, and is the shortest one for ordinary edits.
# Where finding the shortest would take more than linear time, a longer one is given.

_SEARCH_STEPS = 2_000_000  # what any file may spend, a step being about one comparison of two lines
_SEARCH_STEPS_PER_LINE = 24
_MIN_REACH = 16  # how many lines one search may add or remove: the longer the file, the fewer
_MAX_REACH = 512
_FEW_ANCHORS = 1 / 16  # of a block's lines
_ANCHOR_RUN_LINES = 24  # enough to tell places apart in a file of only two distinct lines
_MAX_SLIDE_LINES = 100
_LINE_START_BYTES = 200  # as much of a line as is read to judge its indentation
_CUT_INSIDE_PARAGRAPH = 6  # these two are weighed against columns of indentation
_CUT_ABOVE_BLANK = 10


@record
class LineBlock:
    """Lines `old_start:old_end` of the old file, and the lines of the new one that stand in their place."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int

    @property
    def old_count(self) -> int:
        """How many lines the old file has here."""
        return self.old_end - self.old_start

    @property
    def new_count(self) -> int:
        """How many lines the new file has here."""
        return self.new_end - self.new_start

    def through(self, last: LineBlock) -> LineBlock:
        """The block from the start of this one to the end of `last`."""
        return LineBlock(self.old_start, last.old_end, self.new_start, last.new_end)

    def moved(self, lines: int) -> LineBlock:
        """The block of the same size that is `lines` further down in both files."""
        return LineBlock(self.old_start + lines, self.old_end + lines, self.new_start + lines, self.new_end + lines)


def _trimmed(old: Sequence[object], new: Sequence[object], block: LineBlock) -> LineBlock:
    """The block without the lines that both sides start with, or end with."""
    shorter = min(block.old_count, block.new_count)
    head = 0
    while head < shorter and old[block.old_start + head] == new[block.new_start + head]:
        head += 1
    tail = 0
    while head + tail < shorter and old[block.old_end - tail - 1] == new[block.new_end - tail - 1]:
        tail += 1
    return LineBlock(block.old_start + head, block.old_end - tail, block.new_start + head, block.new_end - tail)


def _gaps(block: LineBlock, pairs: Iterable[tuple[int, int]]) -> Iterator[LineBlock]:
    """What is left of a block around some of its lines, given in order as (old position, new position)."""
    old_start = block.old_start
    new_start = block.new_start
    for old_at, new_at in itertools.chain(pairs, [(block.old_end, block.new_end)]):
        if old_at > old_start or new_at > new_start:
            yield LineBlock(old_start, old_at, new_start, new_at)
        old_start = old_at + 1
        new_start = new_at + 1


def _unique_runs(lines: list[int], start: int, end: int, length: int) -> dict[int, int]:
    """Where each run of `length` lines that occurs only once begins, by its hash, in the file's order."""
    columns = [lines[start + offset : end] for offset in range(length)]
    places: dict[int, int] = {}
    repeated = set()
    for at, run in enumerate(map(hash, zip(*columns)), start):
        if places.setdefault(run, at) != at:
            repeated.add(run)
    for run in repeated:
        del places[run]
    return places


def _longest_rising_chain(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The most pairs that can be picked, in order, so that their second numbers rise: patience sorting."""
    import bisect

    lowest_ends: list[int] = []  # the lowest number that ends a chain of each length
    places = []
    for _, number in pairs:
        place = bisect.bisect_left(lowest_ends, number)
        if place == len(lowest_ends):
            lowest_ends.append(number)
        else:
            lowest_ends[place] = number
        places.append(place)
    chain = []
    wanted = len(lowest_ends) - 1
    for pair, place in zip(reversed(pairs), reversed(places)):
        if place == wanted:
            chain.append(pair)
            wanted -= 1
    return chain[::-1]


def _best_path(block: LineBlock, rows: list[list[int]]) -> tuple[int, LineBlock]:
    """Which path in a search's last row leaves the least to do, and the block that it leaves."""
    shift = block.new_start - block.old_start + len(rows) - 1
    scores = []
    for removed, old_at in enumerate(rows[-1]):
        old_left = max(block.old_end - old_at, 0)
        new_left = max(block.new_end - (old_at + shift - 2 * removed), 0)
        scores.append((old_left + new_left, abs(old_left - new_left)))
    removed = scores.index(min(scores))
    old_at = rows[-1][removed]
    return removed, LineBlock(old_at, block.old_end, old_at + shift - 2 * removed, block.new_end)


class _Matcher:
    """Flags the lines that two files keep in common, within a budget of steps. Equal lines are equal numbers."""

    def __init__(self, old: list[int], new: list[int]) -> None:
        self.old_kept = bytearray(len(old))
        self.new_kept = bytearray(len(new))
        self._old = old
        self._new = new
        line_count = len(old) + len(new)
        self._steps_left = _SEARCH_STEPS + _SEARCH_STEPS_PER_LINE * line_count
        self._reach = min(max(_SEARCH_STEPS // (line_count + 1), _MIN_REACH), _MAX_REACH)

    def match(self) -> None:
        """Fill in `old_kept` and `new_kept`. Blocks that the budget does not cover are left as replaced."""
        blocks = [LineBlock(0, len(self._old), 0, len(self._new))]
        while blocks:
            block = self._keep_ends(blocks.pop())
            if self._is_worth_searching(block):
                blocks += self._match_or_split(block)

    def _keep(self, old_start: int, new_start: int, count: int) -> None:
        flags = b"\1" * count
        self.old_kept[old_start : old_start + count] = flags
        self.new_kept[new_start : new_start + count] = flags

    def _keep_ends(self, block: LineBlock) -> LineBlock:
        """Keep the lines that both sides start or end with, and return the middle."""
        middle = _trimmed(self._old, self._new, block)
        self._keep(block.old_start, block.new_start, middle.old_start - block.old_start)
        self._keep(middle.old_end, middle.new_end, block.old_end - middle.old_end)
        return middle

    def _is_worth_searching(self, block: LineBlock) -> bool:
        if self._steps_left <= 0:
            return False
        old_lines = set(self._old[block.old_start : block.old_end])
        return not old_lines.isdisjoint(self._new[block.new_start : block.new_end])

    def _match_or_split(self, block: LineBlock) -> Iterable[LineBlock]:
        """Match a block, or else only its anchors. Returns the smaller blocks that are still to be matched."""
        # Anchors come second since they can mislead: one moved line would outweigh any number of repeated ones.
        rows = self._search(block)
        if len(rows) > self._reach:
            anchors = self._anchors(block)
            if anchors:
                for old_at, new_at in anchors:
                    self.old_kept[old_at] = 1
                    self.new_kept[new_at] = 1
                return _gaps(block, anchors)
        rest = self._keep_best_path(block, rows)
        while rest.old_count > 0 and rest.new_count > 0 and self._steps_left > 0:
            rest = self._keep_best_path(rest, self._search(rest))
        return []

    def _anchors(self, block: LineBlock) -> list[tuple[int, int]]:
        """Lines that each side has once, in an order that both agree on. Where those are few, runs of lines."""
        few = _FEW_ANCHORS * min(block.old_count, block.new_count)
        lines = self._anchors_of_length(block, 1)
        if len(lines) > few:
            return lines
        runs = self._anchors_of_length(block, _ANCHOR_RUN_LINES)
        return runs if len(runs) > few else lines  # a few runs agree by chance

    def _anchors_of_length(self, block: LineBlock, length: int) -> list[tuple[int, int]]:
        self._steps_left -= 2 * (block.old_count + block.new_count)
        in_old = _unique_runs(self._old, block.old_start, block.old_end, length)
        in_new = _unique_runs(self._new, block.new_start, block.new_end, length)
        pairs = [(old_at, in_new[run]) for run, old_at in in_old.items() if run in in_new]
        chain = _longest_rising_chain(pairs)
        return [pair for pair in chain if self._old[pair[0]] == self._new[pair[1]]]  # hashes can collide

    def _search(self, block: LineBlock) -> list[list[int]]:
        """Myers's search from the block's start, until its end, the reach or the budget.

        `rows[edits][removed]` is the furthest old position that can be reached with that many edits,
        of which `removed` remove a line and the others add one. A path may run past the end of one side.
        """
        old = self._old
        new = self._new
        old_end = block.old_end
        new_end = block.new_end
        rows: list[list[int]] = []
        starts = [block.old_start]
        for edits in range(self._reach + 1):
            row: list[int] = []
            rows.append(row)
            shift = block.new_start - block.old_start + edits
            for start in starts:
                old_at = start
                while old_at < old_end and old_at + shift < new_end and old[old_at] == new[old_at + shift]:
                    old_at += 1
                row.append(old_at)
                self._steps_left -= 1 + old_at - start
                if (old_at >= old_end and old_at + shift >= new_end) or self._steps_left <= 0:
                    return rows
                shift -= 2
            between = [left + 1 if left >= right else right for left, right in zip(row, row[1:])]
            starts = [row[0], *between, row[-1] + 1]
        return rows

    def _keep_best_path(self, block: LineBlock, rows: list[list[int]]) -> LineBlock:
        """Keep the lines on the path of a search that got furthest, and return the block that is left after it."""
        removed, rest = _best_path(block, rows)
        for edits in reversed(range(len(rows))):
            end = rows[edits][removed]
            shift = block.new_start - block.old_start + edits - 2 * removed
            if edits == 0:
                start = block.old_start
            elif removed == edits or (removed > 0 and rows[edits - 1][removed - 1] >= rows[edits - 1][removed]):
                removed -= 1
                start = rows[edits - 1][removed] + 1
            else:
                start = rows[edits - 1][removed]
            self._keep(start, start + shift, end - start)
        return rest


def _kept_pairs(old: list[bytes], new: list[bytes], block: LineBlock) -> Iterator[tuple[int, int]]:
    """The old and new position of each line of a block that did not change."""
    old_lines = old[block.old_start : block.old_end]
    new_lines = new[block.new_start : block.new_end]
    # A line that only one side has cannot be kept. Most edited lines are such, and the search never sees them.
    in_new = set(new_lines)
    numbers = {line: at for at, line in enumerate(old_lines) if line in in_new}
    old_places = [at for at, line in enumerate(old_lines, block.old_start) if line in numbers]
    new_places = [at for at, line in enumerate(new_lines, block.new_start) if line in numbers]
    matcher = _Matcher([numbers[old[at]] for at in old_places], [numbers[new[at]] for at in new_places])
    matcher.match()
    return zip(itertools.compress(old_places, matcher.old_kept), itertools.compress(new_places, matcher.new_kept))


def _awkwardness(lines: list[bytes], cut: int) -> int:
    """How badly a change reads that starts or ends just above line `cut`. Best is after a gap, and unindented."""
    if cut in (0, len(lines)):
        return 0
    line = lines[cut][:_LINE_START_BYTES]
    if line.isspace():
        return _CUT_ABOVE_BLANK
    indentation = len(line) - len(line.lstrip())
    if lines[cut - 1][:_LINE_START_BYTES].isspace():
        return indentation
    return indentation + _CUT_INSIDE_PARAGRAPH


def _slid(old: list[bytes], new: list[bytes], change: LineBlock, floor: int, ceiling: int) -> LineBlock:
    """Of the places between two old positions where a change means the same, the one where it reads best."""
    if change.old_count and change.new_count:
        return change
    if change.old_count:
        lines = old
        start = change.old_start
    else:
        lines = new
        start = change.new_start
    end = start + change.old_count + change.new_count
    room_above = change.old_start - floor
    room_below = ceiling - change.old_end
    up = 0
    while up < min(room_above, _MAX_SLIDE_LINES) and lines[start - up - 1] == lines[end - up - 1]:
        up += 1
    down = 0
    while down < min(room_below, _MAX_SLIDE_LINES) and lines[start + down] == lines[end + down]:
        down += 1
    if up == down == 0:
        return change
    if up == room_above and floor > 0:
        return change.moved(-up)  # it joins the change above
    if down == room_below and ceiling < len(old):
        return change.moved(down)
    lowest_first = range(down, -up - 1, -1)
    return change.moved(
        min(lowest_first, key=lambda by: _awkwardness(lines, start + by) + _awkwardness(lines, end + by))
    )


def changed_blocks(old: list[bytes], new: list[bytes]) -> list[LineBlock]:
    """The replacements that turn the old lines into the new ones, in order, with unchanged lines between them."""
    middle = _trimmed(old, new, LineBlock(0, len(old), 0, len(new)))
    found = list(_gaps(middle, _kept_pairs(old, new, middle)))
    ceilings = [change.old_start for change in found[1:]] + [len(old)]
    changes: list[LineBlock] = []
    for change, ceiling in zip(found, ceilings):
        if changes and changes[-1].old_end == change.old_start:
            change = changes.pop().through(change)
        floor = changes[-1].old_end if changes else 0
        change = _slid(old, new, change, floor, ceiling)
        if changes and floor == change.old_start:
            change = changes.pop().through(change)
        changes.append(change)
    return changes


# ── Patches ─────────────────────────────────────────────────────────────────────────────────────
# One file's change in git's format, with no I/O. A patch is safe to print, whatever the file holds or is called.

MAX_DIFF_BYTES = 64 * MIB

_MAX_TEXT_LINES = 1_000_000  # time and memory go by lines, not bytes
_CONTEXT_LINES = 3
_LINK_MODE = "120000"
# What could steer a terminal or reorder what it shows, and bytes that are not UTF-8.
_NOT_PLAIN_TEXT = r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udcff]|\r(?!\n)"
_ROW_LENGTH_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"  # a binary row of 1 to 52 bytes


@record
class PatchSide:
    """A file before or after a change. `mode` is git's: "100644", "100755", or "120000" with a link's target.

    Of a file larger than MAX_DIFF_BYTES, the first MAX_DIFF_BYTES + 1 bytes are enough.
    """

    mode: str
    content: bytes


def _quoted_path(path: str) -> str:
    """A path as git reads it, in printable ASCII."""
    if re.fullmatch(r"[ !#-\[\]-~]+", path):
        return path
    escaped = re.sub(rb"[^ !#-\[\]-~]", lambda found: b"\\%03o" % ord(found[0]), os.fsencode(path))
    return f'"{escaped.decode()}"'


def _blob_id(side: PatchSide | None, hash_name: str) -> str:
    digest = hashlib.new(hash_name, usedforsecurity=False)
    if side is None:
        return "00" * digest.digest_size
    digest.update(b"blob %d\0" % len(side.content))
    digest.update(side.content)
    return digest.hexdigest()


def _mode_lines(old: PatchSide | None, new: PatchSide | None) -> str:
    if new and not old:
        return f"new file mode {new.mode}\n"
    if old and not new:
        return f"deleted file mode {old.mode}\n"
    if old and new and old.mode != new.mode:
        return f"old mode {old.mode}\nnew mode {new.mode}\n"
    return ""


def _index_line(old: PatchSide | None, new: PatchSide | None, hash_name: str) -> str:
    line = f"index {_blob_id(old, hash_name)}..{_blob_id(new, hash_name)}"
    if old and new and old.mode == new.mode:
        return f"{line} {old.mode}\n"
    return f"{line}\n"


def _name_line(marker: str, name: str) -> str:
    """A `---` or `+++` line. A tab shows where a name with spaces ends."""
    if " " in name:
        return f"{marker} {name}\t\n"
    return f"{marker} {name}\n"


def _hunk_range(start: int, count: int) -> bytes:
    """Lines as a hunk's heading names them: counted from 1, and an empty range by the line above it."""
    if count == 0:
        return b"%d,0" % start
    if count == 1:
        return b"%d" % (start + 1)
    return b"%d,%d" % (start + 1, count)


def _grouped_into_hunks(changes: list[LineBlock]) -> list[list[LineBlock]]:
    """Changes whose context would touch share a hunk."""
    hunks: list[list[LineBlock]] = []
    for change in changes:
        if hunks and change.old_start - hunks[-1][-1].old_end <= 2 * _CONTEXT_LINES:
            hunks[-1].append(change)
        else:
            hunks.append([change])
    return hunks


def _hunk_lines(old: list[bytes], new: list[bytes], changes: list[LineBlock]) -> list[bytes]:
    """One hunk. A file's last line is left without a newline if it has none."""
    span = changes[0].through(changes[-1])
    above = min(_CONTEXT_LINES, span.old_start)
    below = min(_CONTEXT_LINES, len(old) - span.old_end)
    old_range = _hunk_range(span.old_start - above, above + span.old_count + below)
    new_range = _hunk_range(span.new_start - above, above + span.new_count + below)
    lines = [b"@@ -%b +%b @@\n" % (old_range, new_range)]
    shown = span.old_start - above
    for change in changes:
        lines += [b" " + line for line in old[shown : change.old_start]]
        lines += [b"-" + line for line in old[change.old_start : change.old_end]]
        lines += [b"+" + line for line in new[change.new_start : change.new_end]]
        shown = change.old_end
    lines += [b" " + line for line in old[shown : shown + below]]
    return lines


def _text_hunks(before: bytes, after: bytes) -> str | None:
    """Unified hunks, or None if they would hold anything but plain text, or a side has too many lines."""
    for content in (before, after):
        if b"\0" in content or content.count(b"\n") > _MAX_TEXT_LINES:
            return None
    old = io.BytesIO(before).readlines()  # unlike `splitlines`, this does not end a line at a lone \r
    new = io.BytesIO(after).readlines()
    lines = []
    for changes in _grouped_into_hunks(changed_blocks(old, new)):
        lines += _hunk_lines(old, new, changes)
    # Checked before the markers go in, whose newline would make a final \r look like half of a line ending.
    if re.search(_NOT_PLAIN_TEXT, b"".join(lines).decode(errors="surrogateescape")):
        return None
    marker = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + marker for line in lines).decode()


def _binary_hunk(content: bytes) -> str:
    """The whole of the new content, deflated, as rows of base 85."""
    packed = zlib.compress(content)
    row_bytes = len(_ROW_LENGTH_LETTERS)
    lines = [f"GIT binary patch\nliteral {len(content)}\n"]
    for start in range(0, len(packed), row_bytes):
        row = packed[start : start + row_bytes]
        lines.append(f"{_ROW_LENGTH_LETTERS[len(row) - 1]}{base64.b85encode(row, pad=True).decode()}\n")
    lines.append("\n")
    return "".join(lines)


def file_patch(path: str, old: PatchSide | None, new: PatchSide | None, hash_name: str = "sha1") -> str:
    """One file's change as `git apply` takes it, or "" if there is none. None is a side where the file is absent.

    Content that is not plain text goes as a binary patch, which no terminal obeys. A side past MAX_DIFF_BYTES
    gives only "Binary files ... differ", even if the sides look equal, since either may have been cut short.
    Git takes a binary patch only if `hash_name` is the one by which its repository names objects.
    """
    if old and new and (old.mode == _LINK_MODE) != (new.mode == _LINK_MODE):
        return file_patch(path, old, None, hash_name) + file_patch(path, None, new, hash_name)
    before = old.content if old else b""
    after = new.content if new else b""
    is_too_large = max(len(before), len(after)) > MAX_DIFF_BYTES
    if old == new and not is_too_large:
        return ""
    old_name = _quoted_path(f"a/{path}")
    new_name = _quoted_path(f"b/{path}")
    header = f"diff --git {old_name} {new_name}\n" + _mode_lines(old, new)
    if old and new and before == after and not is_too_large:
        return header
    header += _index_line(old, new, hash_name)
    if not old:
        old_name = "/dev/null"
    if not new:
        new_name = "/dev/null"
    if is_too_large:
        return header + f"Binary files {old_name} and {new_name} differ\n"
    hunks = _text_hunks(before, after)
    if hunks is None:
        return header + _binary_hunk(after)
    if not hunks:  # an empty file that is made or deleted
        return header
    return header + _name_line("---", old_name) + _name_line("+++", new_name) + hunks


# ── Entries ─────────────────────────────────────────────────────────────────────────────────────
# What is at a path, and the one rule by which sync, pull, artifacts and undo write a file.

FILE = "file"
FOLDER = "folder"
LINK = "link"
OTHER = "other"  # a socket, a pipe or a device, or something that stands in the way: never written, never replaced


@record
class Entry:
    """What is at a path. `content` is a file's SHA-256 or a link's target. A mode that is not known is None."""

    kind: str
    content: str = ""
    mode: int | None = None

    @property
    def code(self) -> str:
        """Its form on the wire and on disk: "644:SHA256", "d:755", "l:TARGET" or "?"."""
        if self.kind == FILE:
            return f"{self.mode or 0:o}:{self.content}"
        if self.kind == FOLDER:
            return "d" if self.mode is None else f"d:{self.mode:o}"
        if self.kind == LINK:
            return f"l:{self.content}"
        return "?"

    @staticmethod
    def parse(code: str) -> Entry:
        """The reverse of `code`."""
        head, _, rest = code.partition(":")
        if head == "d":
            return Entry(FOLDER, "", int(rest, 8) if rest else None)
        if head == "l":
            return Entry(LINK, rest)
        if head == "?":
            return Entry(OTHER)
        return Entry(FILE, rest, int(head, 8))


ENTRY_CODE = r"[0-7]{1,3}:[0-9a-f]{64}|d(:7[0-7]{2})?|l:[^\0]{1,4095}|\?"


class Listing(dict[str, str]):
    """The entries of a tree, by path. They are held as codes, so that two large trees compare and load quickly."""

    def entry(self, path: str) -> Entry | None:
        """What is at a path, if anything is."""
        code = self.get(path)
        return Entry.parse(code) if code else None

    def put(self, path: str, entry: Entry | None) -> None:
        """Set what is at a path. None removes it."""
        if entry:
            self[path] = entry.code
        else:
            self.pop(path, None)

    def differing(self, other: Listing) -> list[str]:
        """The paths at which the two differ, sorted, so that a folder comes before what is in it."""
        if self == other:
            return []
        changed = [path for path, code in other.items() if self.get(path) != code]
        return sorted([*changed, *(self.keys() - other.keys())])


def folder_entry(mode: int) -> Entry:
    """The entry of a folder with this `st_mode`. Wherever it goes, its owner can still use it."""
    return Entry(FOLDER, "", upload_mode(mode) | 0o700)


def local_entry(path: str, inspect_start: Callable[[bytes], object] = do_nothing) -> Entry | None:
    """What is at a path on this machine now. A link is not followed. `inspect_start` is shown a file's first bytes."""
    try:
        found = os.lstat(path)
        if stat.S_ISREG(found.st_mode):
            with open(path, "rb", buffering=0) as file:
                start = file.read(CHUNK)
                inspect_start(start)
                digest = hashlib.sha256(start)
                for chunk in read_chunks(file):
                    digest.update(chunk)
            return Entry(FILE, digest.hexdigest(), upload_mode(found.st_mode))
        if stat.S_ISLNK(found.st_mode):
            return Entry(LINK, link_text(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    return folder_entry(found.st_mode) if is_real_folder(found) else Entry(OTHER)


def is_a(entry: Entry | None, kind: str) -> bool:
    """Whether there is an entry, and it is of this kind."""
    return entry is not None and entry.kind == kind


def same_content(one: Entry | None, other: Entry | None) -> bool:
    """Whether two entries are alike but for their modes. Nothing is like nothing."""
    if one is None or other is None:
        return one is other
    return one.kind == other.kind and one.content == other.content


@record
class Step:
    """What one transfer does at one path: it is to turn what it `found` on the receiving side into what is `wanted`.

    In a conflict, `wanted` is what forcing it would write. Once the step is done, `source` is the path's baseline.
    """

    path: str
    source: Entry | None
    found: Entry | None
    wanted: Entry | None
    is_conflict: bool = False

    @property
    def writes(self) -> bool:
        """Whether it changes anything, if only a mode."""
        return self.wanted != self.found

    @property
    def needs_content(self) -> bool:
        """Whether something new must be put at the path."""
        return self.wanted is not None and not same_content(self.wanted, self.found)


def reconcile(path: str, base: Entry | None, source: Entry | None, target: Entry | None) -> Step:
    """The conflict rule. `source` is the sending side, `target` the receiving one, and `base` what they last agreed on.

    The source, against the base  The target         What the target gets
    ----------------------------  -----------------  -------------------------------------
    same                          anything           nothing: its own change is left
    changed                       same as the base   the source's
    changed                       changed alike      nothing: they agree
    changed                       changed otherwise  a conflict

    That is for content, of which being absent is one kind. A mode is merged apart from it and never conflicts: the
    source's is taken if the source changed it.
    """
    wanted = source
    is_conflict = False
    if same_content(source, base):
        wanted = target
    elif not same_content(target, base):
        is_conflict = not same_content(target, source)

    if wanted and source and target and source.kind == target.kind:
        source_changed_mode = base is None or base.mode != source.mode
        mode = source.mode if source_changed_mode or target.mode is None else target.mode
        wanted = Entry(wanted.kind, wanted.content, mode)
    return Step(path, source, target, wanted, is_conflict)


@record
class Change:
    """A file or link that a transfer changes. `change` is "added", "modified" or "deleted"."""

    path: str
    change: str


def changes_in(steps: Iterable[Step]) -> list[Change]:
    """What these steps do, as people are told it: without the folders, and without what changes nothing."""
    changes = []
    for step in steps:
        was_there = step.found is not None and step.found.kind != FOLDER
        will_be_there = step.wanted is not None and step.wanted.kind != FOLDER
        if was_there and will_be_there:
            if step.writes:
                changes.append(Change(step.path, "modified"))
        elif will_be_there:
            changes.append(Change(step.path, "added"))
        elif was_there:
            changes.append(Change(step.path, "deleted"))
    return changes


# ── Ignore rules ────────────────────────────────────────────────────────────────────────────────
# .gitignore files, read as gitignore(5) and git's wildmatch.c read them.

IGNORE_FILE = ".gitignore"
_IGNORE_TOKEN = r"\*+|\[[!^]?\]?(?:\[:[a-z]+:\]|\\.|[^\]\\])*\]|\\.|."
_BRACKET_ITEM = r"\[:([a-z]+):\]|\\?(.)(?:-\\?(.))?"
_CHARACTER_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\0-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_NEVER = "(?!)"
_ANY_IN_NAME = "[^/]*"
_GROUP_NUMBERS = itertools.count()


def _bracket_expression(token: str) -> str:
    members = token[1:-1]
    is_negated = members.startswith(("!", "^"))
    if is_negated:
        members = members[1:]
    parts = []
    for name, first, last in re.findall(_BRACKET_ITEM, members, re.DOTALL):
        if name and name not in _CHARACTER_CLASSES:
            return _NEVER
        if name:
            parts.append(_CHARACTER_CLASSES[name])
        elif last > first:
            parts.append(f"{re.escape(first)}-{re.escape(last)}")
        else:  # of a reversed range, git takes the first character alone
            parts.append(re.escape(first))
    if not parts:
        return _NEVER
    return f"(?!/)[{'^' if is_negated else ''}{''.join(parts)}]"


def _name_pattern(tokens: Sequence[str]) -> str:
    """One component of a rule, between its slashes."""
    pieces = [""]  # what stands between the stars
    for token in tokens:
        if token.startswith("*"):
            pieces.append("")
        elif token == "?":
            pieces[-1] += "[^/]"
        elif token in ("[", "\\"):  # a bracket that never closes, or an escape of nothing
            return _NEVER
        elif token.startswith("["):
            pieces[-1] += _bracket_expression(token)
        else:
            pieces[-1] += re.escape(token[-1])
    if len(pieces) <= 3:
        return _ANY_IN_NAME.join(pieces)
    # With more stars, each inner piece is matched once, where it first fits, or `*a*a*a*a*b` could take for ever.
    pattern = pieces[0]
    for piece in pieces[1:-1]:
        group = f"star{next(_GROUP_NUMBERS)}"
        pattern += f"(?=(?P<{group}>[^/]*?{piece}))(?P={group})"
    return pattern + _ANY_IN_NAME + pieces[-1]


def _path_pattern(text: str, is_anchored: bool) -> str:
    components: list[list[str]] = [[]]
    for token in re.findall(_IGNORE_TOKEN, text, re.DOTALL):
        if token in ("/", "\\/"):
            components.append([])
        else:
            components[-1].append(token)
    pattern = ""
    any_folders = "(?:[^/]+/)*"
    for number, tokens in enumerate(components, 1):
        is_last = number == len(components)
        is_double_star = is_anchored and len(tokens) == 1 and tokens[0].startswith("**")
        if not is_double_star:
            pattern += _name_pattern(tokens)
            if not is_last:
                pattern += "/"
            continue
        if not pattern.endswith(any_folders):
            pattern += any_folders
        if is_last:
            pattern += "[^/]+"
    return pattern


@record
class _GitRule:
    pattern: str
    is_negated: bool
    is_anchored: bool  # it matches the path below its file's folder, and not a name at any depth
    is_for_folders: bool


def _parse_rule(line: str) -> _GitRule | None:
    text = line.rstrip(" ")
    backslashes = len(text) - len(text.rstrip("\\"))
    if backslashes % 2 and text != line:  # the first of the trailing spaces is escaped
        text += " "
    if text.startswith("#"):
        return None
    is_negated = text.startswith("!")
    is_for_folders = text.endswith("/")
    text = text.removeprefix("!").removesuffix("/")
    if not text:
        return None
    is_anchored = "/" in text
    return _GitRule(_path_pattern(text.removeprefix("/"), is_anchored), is_negated, is_anchored, is_for_folders)


def _any_of(patterns: Sequence[str]) -> str:
    """Most rules are `*.something`, and with their stars shared a name is scanned once for all of them."""
    endings = [pattern.removeprefix(_ANY_IN_NAME) for pattern in patterns if pattern.startswith(_ANY_IN_NAME)]
    choices = [pattern for pattern in patterns if not pattern.startswith(_ANY_IN_NAME)]
    if endings:
        choices.append(f"{_ANY_IN_NAME}(?:{'|'.join(endings)})")
    return f"(?:{'|'.join(choices) or _NEVER})"


class _RuleRun:
    """Consecutive rules that all ignore, or all take back. Among them the order does not matter."""

    def __init__(self, rules: Sequence[_GitRule], flags: int) -> None:
        self.ignores = not rules[0].is_negated
        self.names = self._pattern([rule for rule in rules if not rule.is_anchored])
        self.paths = self._pattern([rule for rule in rules if rule.is_anchored])
        self.has_paths = any(rule.is_anchored for rule in rules)
        self.takes_name = re.compile(self.names, flags).fullmatch
        self.takes_path = re.compile(self.paths, flags).fullmatch

    @staticmethod
    def _pattern(rules: Sequence[_GitRule]) -> str:
        for_any = _any_of([rule.pattern for rule in rules if not rule.is_for_folders])
        for_folders = _any_of([rule.pattern for rule in rules if rule.is_for_folders])
        return f"(?:{for_any}(?<!/)/?|{for_folders}(?<!/)/)"


def _rule_lines(text: str) -> list[str]:
    """Only a line feed ends a line, as in git."""
    lines = text.removeprefix("\ufeff").split("\n")
    return [line.removesuffix("\r") for line in lines if line]


class IgnoreFile:
    """One file of rules. It is asked about paths below its own folder, with a slash after those that are folders."""

    def __init__(self, text: str, ignore_case: bool = False) -> None:
        rules = filter(None, map(_parse_rule, _rule_lines(text)))
        flags = re.DOTALL | re.ASCII | (re.IGNORECASE if ignore_case else 0)
        runs = [_RuleRun(list(run), flags) for _, run in itertools.groupby(rules, lambda rule: rule.is_negated)]
        self._runs = runs[::-1]  # the last rule that matches decides
        self.ignores_case = ignore_case

    def verdict(self, path: str, name: str) -> bool | None:
        """Whether it ignores a path that ends in `name`, or None if no rule speaks of that path."""
        for run in self._runs:
            if run.takes_name(name) or run.takes_path(path):
                return run.ignores
        return None

    def patterns(self) -> Iterator[tuple[bool, str, str | None]]:
        """For each group of its rules, whether it ignores, and the names and paths that it matches.

        The first group that matches decides. The patterns can be joined with any others.
        """
        for run in self._runs:
            tag = next(_GROUP_NUMBERS)
            names, paths = (re.sub(r"\(\?P[<=]star", rf"\g<0>{tag}_", text) for text in (run.names, run.paths))
            yield run.ignores, names, paths if run.has_paths else None


def read_ignore_text(path: str) -> str | None:
    """An ignore file's text, or None if there is no such file."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def may_unignore(old: str | None, new: str | None) -> bool:
    """Whether such a change to an ignore file could let through something that it kept out."""
    old_lines = _rule_lines(old or "")
    new_lines = _rule_lines(new or "")
    if new_lines[: len(old_lines)] != old_lines:
        return True
    return any(line.startswith("!") for line in new_lines[len(old_lines) :])


# ── Repositories ────────────────────────────────────────────────────────────────────────────────
# What git knows of a folder. The host's `git` is asked only for its settings and its list of tracked files.

# Variables that a hook inherits, and that would point git at another repository than the folder's own.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


def run_git(folder: str, *words: str, feed: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    """Run the host's git in a folder, starting none of the repository's own programs. OSError if there is no git."""
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    argv = ["git", "-C", folder, "-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}", *words]
    return subprocess.run(argv, input=feed, capture_output=True, env=env, check=False)


def file_stamp(path: str) -> tuple[int, ...] | None:
    """Something that changes whenever a file does, or None if the file is absent."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _config_home() -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")


@functools.lru_cache(maxsize=32)
def _ask_settings(folder: str, stamps: object) -> dict[str, str]:
    """`stamps` are those of the files that the settings come from, so that a change to one asks again."""
    try:
        answer = run_git(
            folder, "config", "-z", "--get-regexp", r"^(core\.(excludesfile|ignorecase)|extensions\.objectformat)$"
        )
    except OSError:
        return {}
    pairs = (row.partition("\n") for row in os.fsdecode(answer.stdout).split("\0"))
    return {name: value for name, _, value in pairs}


@functools.lru_cache(maxsize=32)
def _ask_tracked(top: str, index_stamp: object) -> frozenset[str]:
    try:
        answer = run_git(top, "ls-files", "-z")
    except OSError:
        return frozenset()
    files = os.fsdecode(answer.stdout).split("\0")[:-1]
    folders = {path.rpartition("/")[0] for path in files}
    return frozenset([*files, *folders, *(parent for folder in folders for parent in parent_names(folder))])


def _git_folder_of(top: str) -> str | None:
    """`.git` itself, or where it points in a worktree or a submodule. None if `top` is not a repository's."""
    path = os.path.join(top, ".git")
    if os.path.isfile(path):
        pointer = read_ignore_text(path) or ""
        path = os.path.join(top, pointer.removeprefix("gitdir:").strip())
    return path if "\0" not in path and os.path.isfile(os.path.join(path, "HEAD")) else None


class Repository:
    """The repository whose top is this folder. A folder that has none is one in which nothing is tracked."""

    def __init__(self, top: str) -> None:
        self.top = top
        self._git_folder = _git_folder_of(top)

    @staticmethod
    def around(folder: str) -> Repository:
        """The nearest repository at or above a folder, or else the folder itself."""
        top = folder
        while not _git_folder_of(top):
            if top == os.path.dirname(top):
                return Repository(folder)
            top = os.path.dirname(top)
        return Repository(top)

    @property
    def exists(self) -> bool:
        """Whether there really is a repository."""
        return self._git_folder is not None

    def prefix_of(self, folder: str) -> str:
        """The path from its top to a folder in it, ending in a slash; or nothing for the top itself."""
        if folder == self.top:
            return ""
        return os.path.relpath(folder, self.top).replace(os.sep, "/") + "/"

    @functools.cached_property
    def _shared_folder(self) -> str | None:
        """Where its config and its exclude file are, which all of its worktrees share."""
        if not self._git_folder:
            return None
        pointer = read_ignore_text(os.path.join(self._git_folder, "commondir")) or ""
        return os.path.join(self._git_folder, pointer.strip())

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        files = [
            os.environ.get("GIT_CONFIG_SYSTEM") or "/etc/gitconfig",
            os.environ.get("GIT_CONFIG_GLOBAL") or os.path.expanduser("~/.gitconfig"),
            os.path.join(_config_home(), "config"),
        ]
        if self._shared_folder:
            files.append(os.path.join(self._shared_folder, "config"))
        stamps = tuple(map(file_stamp, files))
        return _ask_settings(self.top, stamps) if any(stamps) else {}

    @property
    def ignores_case(self) -> bool:
        """Whether its rules match names in any letter case, as git sets them to on macOS and Windows."""
        return self._settings.get("core.ignorecase", "false").lower() in ("true", "yes", "on", "1", "")

    @property
    def hash_name(self) -> str:
        """The hash by which it names objects."""
        return "sha256" if self._settings.get("extensions.objectformat") == "sha256" else "sha1"

    def exclude_files(self) -> list[str]:
        """The paths of the ignore files that lie outside its tree, the one that counts for more first."""
        users_own = self._settings.get("core.excludesfile", os.path.join(_config_home(), "ignore"))
        paths = [os.path.join(self.top, os.path.expanduser(users_own))]
        if self._shared_folder:
            paths.insert(0, os.path.join(self._shared_folder, "info", "exclude"))
        return list(filter(os.path.isfile, paths))  # git also goes on where it may not look, as in another user's home

    @functools.cached_property
    def tracked(self) -> frozenset[str]:
        """Its tracked paths, and the folders that they are in. Without git on the host, none are known."""
        if not self._git_folder:
            return frozenset()
        return _ask_tracked(self.top, file_stamp(os.path.join(self._git_folder, "index")))


# ── Project options ─────────────────────────────────────────────────────────────────────────────

CONFIG_FILE = "microvm.toml"


@option_record
class ConfigOptions:
    """Which microvm.toml to read."""

    config: Option[PathLike | None] = Option(None, "Read this file instead of ./microvm.toml", value="FILE")
    no_config: Option[bool] = Option(False, "Read no microvm.toml")


@option_record
class FilterOptions(ConfigOptions):
    """The same, and which of a project's files travel."""

    include: Option[Sequence[str]] = Option(
        (), "Send what would stay home: ignored files, credentials, node_modules", check_globs, value="GLOB", key=True
    )
    exclude: Option[Sequence[str]] = Option(
        (),
        "Leave these home too: a name at any depth, a path from the top, or a path on this machine",
        check_globs,
        value="GLOB",
        key=True,
    )
    no_ignore: Option[bool] = Option(False, "Read no .gitignore; credentials still stay home")


@option_record
class ProjectOptions(FilterOptions):
    """The same, and whether its history does."""

    git: Option[bool] = Option(
        False, "Give the VM the current branch's history; `pull` brings its commits home as a branch", key=True
    )


def read_toml(path: PathLike) -> Json:
    """The settings in a microvm.toml, unchecked. Raises ConfigError."""
    text = read_text(path, ConfigError)
    if sys.version_info < (3, 11):
        message = f"reading {os.fspath(path)} needs Python 3.11 or later, for tomllib"
        raise ConfigError(message, "use a newer Python, or flags and --no-config")
    import tomllib

    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise config_error(f"{os.fspath(path)} is not valid TOML: {error}") from None


def config_error(message: str) -> ConfigError:
    """The error for a microvm.toml that cannot be used."""
    return ConfigError(message, "fix the file, or pass --no-config")


_PROJECT_KEY = r"(?i)(in|ex)clud\w*|git"


def _refuse_misplaced_keys(path: PathLike, table: str, settings: Json) -> None:
    """A line added at the end of a file lands in its last table. In `env`, a string may well have such a name."""
    for key, value in settings.items():
        if re.fullmatch(_PROJECT_KEY, key) and not (table == "env" and isinstance(value, str)):
            raise config_error(f"{os.fspath(path)}: {key}: it does nothing in [{table}], so put it above every table")


def project_settings(path: PathLike) -> ProjectOptions:
    """What a microvm.toml says of a project. A misspelling of those keys is refused: it protects nothing."""
    if not re.search(r"(?mi)(in|ex)clud|^\W*git\W*=", read_text(path, ConfigError)):
        return ProjectOptions()  # unparsed, which a Python before 3.11 could not do
    settings = read_toml(path)
    rows = {row.key: row for row in options_of(ProjectOptions).values()}
    fields = {}
    for key, value in settings.items():
        if key in rows:
            try:
                rows[key].validate(key, value)
            except (InvalidArgError, TypeError, AttributeError) as error:
                raise config_error(f"{os.fspath(path)}: {key}: {error}") from None
            fields[rows[key].name] = value
        elif re.fullmatch(_PROJECT_KEY, key):
            raise config_error(f"{os.fspath(path)}: {key}: there is no such key; there are include, exclude and git")
        elif isinstance(value, dict):
            _refuse_misplaced_keys(path, key, value)
    return ProjectOptions(**fields)


def _as_file_name(text: str) -> str:
    """Text from a UTF-8 file, as a listing spells that name even where the locale lacks its letters."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="replace"))
    return text


def _paths_within(root: str, glob: str, follows_links: bool) -> list[str]:
    """Where in the project a glob leads, if it is taken as a path on this machine."""
    names = os.path.abspath(os.path.expanduser(glob)).split(os.sep)
    paths = []
    for count in range(1, len(names) + 1):
        resolved = os.path.realpath(os.sep.join(names[:count]) + os.sep).replace(os.sep, "/")
        if f"{resolved}/".startswith(root + "/"):
            paths.append("/".join([resolved, *names[count:]]).removeprefix(root).lstrip("/"))
            if not follows_links:
                break
    return [path for path in dict.fromkeys(paths) if path]


class PathGlobs:
    """Globs as a user gives them for the project at `root`, each taken in every way that it could be meant.

    `secrets` and `secrets/` are a name at any depth, or a path from the top. `/secrets` is that path alone. A path on
    this machine counts if it leads into the project. A name that has `[` or `{` in it matches itself too.

    Without `follows_links`, a link in the project stands for itself alone: a VM may have chosen where it leads.
    """

    def __init__(self, globs: Sequence[str], root: str, follows_links: bool = True) -> None:
        import posixpath

        self.globs = list(globs)
        self._root = root = root.replace(os.sep, "/").rstrip("/")
        self._from_top: list[str] = []
        anywhere = []
        for glob in map(_as_file_name, globs):
            text = posixpath.normpath(glob.replace(os.sep, "/"))
            if text.strip("/") in ("", "."):  # it names nothing in the project
                continue
            if not text.startswith("/"):
                anywhere.append(text)
            self._from_top.append(text.lstrip("/"))
            if "/" in glob.replace(os.sep, "/").rstrip("/"):
                self._from_top += _paths_within(root, glob, follows_links)
        self._path = self._compile(self._from_top)
        self._name = self._compile(anywhere)

    @staticmethod
    def _compile(globs: Sequence[str]) -> re.Pattern[str]:
        patterns = [re.escape(glob) for glob in globs]
        for glob in globs:
            with contextlib.suppress(InvalidArgError):  # a path of this machine's need not be a glob at all
                patterns.append(f"(?:{glob_pattern(glob)})")
        folds_case = 0 if sys.platform == "linux" else re.IGNORECASE
        return re.compile("|".join(patterns) or "(?!)", re.DOTALL | folds_case)

    def __bool__(self) -> bool:
        return bool(self.globs)

    def matches(self, path: str) -> bool:
        """Whether any of them names this path itself."""
        if not self.globs:
            return False
        return bool(self._path.fullmatch(path) or self._name.fullmatch(path.rpartition("/")[2]))

    def for_any_folder(self) -> list[str]:
        """Globs that name the same paths in a copy of the project, wherever that is and wherever we are run from."""
        return list(dict.fromkeys([*self.globs, *(f"/{glob}" for glob in self._from_top)]))

    def on_this_machine(self) -> list[str]:
        """The absolute paths, or globs of them, that they name from the project's top."""
        return [f"{self._root}/{glob}" for glob in self._from_top]

    def reaches_into(self, folder: str) -> bool:
        """Whether any of them spells out a path below this folder."""
        return any(glob.startswith(folder + "/") for glob in self._from_top)


# ── Selection ───────────────────────────────────────────────────────────────────────────────────
# Which of a project's paths travel, in either direction. The first row that fits a path decides.
#
#   the results of --each, unless an `include` spells their folder REBUILT
#   named by the caller's `include`                                it travels
#   named by the caller's `exclude`, or one used on this VM        EXCLUDED
#   named by microvm.toml's `include`, and not held                it travels
#   named by microvm.toml's `exclude`                              EXCLUDED
#   .git, node_modules, .venv, a build's target                    REBUILT
#   a .env file                                                    CREDENTIAL
#   a credential file, or ignored, and not tracked                 CREDENTIAL, IGNORED
#   it stayed home before a VM changed the rules                   HELD
#
# What is in a folder that stays home stays with it, unless an `include` names it or git tracks it.

EXCLUDED = "excluded"
REBUILT = "never sent"
CREDENTIAL = "credentials"
IGNORED = "ignored"
HELD = "held back since a VM changed the rules"

NEVER_SENT = (".git", "node_modules", ".venv")
RESULTS_FOLDER = "microvm-results"
EARLIER_RESULTS_FOLDER = "microvm-results-earlier"
_RESULTS_FOLDERS = (RESULTS_FOLDER, EARLIER_RESULTS_FOLDER)
BUILD_MARKERS = ("Cargo.toml", "pom.xml")  # beside which `target` is a build folder
_CREDENTIAL_NAMES = {
    *(".ssh", ".gnupg", ".password-store", ".aws", ".azure", ".kube", ".oci", ".terraform", ".terraform.d", ".microvm"),
    *(".netrc", "_netrc", ".npmrc", ".pypirc", ".git-credentials", ".envrc", ".direnv", ".dev.vars", ".dockercfg"),
    *(".pgpass", ".my.cnf", ".s3cfg", ".boto", ".htpasswd", ".vault-token", ".terraformrc", ".databrickscfg"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk", "kubeconfig", "credentials.json"),
    "master.key",
}
_CREDENTIAL_ENDINGS = (
    *(".tfstate", ".tfvars", ".tfvars.json", ".kubeconfig", ".env"),
    *(".p12", ".pfx", ".jks", ".keystore", ".ppk", ".kdbx", ".ovpn"),
)
_CREDENTIAL_PATHS = (
    *("/.docker/config.json", "/.config/gcloud", "/.config/gh", "/.m2/settings.xml", "/.gem/credentials"),
    *("/.cargo/credentials", "/.cargo/credentials.toml", "/.codex/auth.json", "/.claude/.credentials.json"),
)
# A name that neither starts with a dot nor ends in one of these is ordinary, which spares most names every other test.
_SUSPECT_ENDINGS = (
    *_CREDENTIAL_ENDINGS,
    *(name for name in _CREDENTIAL_NAMES if name[0] != "."),
    *NEVER_SENT,
    *_RESULTS_FOLDERS,
    "target",
    ".backup",
)
_SUSPECT_ENDINGS_BACKWARDS = "/(?:" + "|".join(ending[::-1].replace(".", r"\.") for ending in _SUSPECT_ENDINGS) + ")"
_OUR_OWN_FILE = rf"\.microvm-[0-9a-f]{{16}}\.part|{MANIFEST}|\.agent-env|\.agent-vm\.json"


def _is_credential(path: str, name: str, is_folder: bool) -> bool:
    name = name.lower()
    if name in _CREDENTIAL_NAMES or f"/{path}".endswith(_CREDENTIAL_PATHS):
        return True
    if is_folder or name in ("example.env", "sample.env"):
        return False
    return name.endswith(_CREDENTIAL_ENDINGS) or (".tfstate." in name and name.endswith(".backup"))


@record
class _Rules:
    """An ignore file in force. It sees a path without the first `cut` characters, and with `lead` before it."""

    file: IgnoreFile
    cut: int = 0
    lead: str = ""


@record
class Scope:
    """What holds for everything in one folder. `prefix` is the folder's path and a slash, or nothing for the top."""

    prefix: str
    repository: Repository
    repository_rules: tuple[int, str]  # `cut` and `lead`, which turn a path into one from the repository's top
    rules: Sequence[_Rules]  # the one that counts for most first
    reason: str | None = None  # why the folder itself stays home, if it does
    is_closed: bool = False  # it stays home, and is not searched for included paths
    is_held: bool = False  # whatever its `reason`, so microvm.toml can include nothing from it
    is_ignored: bool = False  # it may travel all the same, for the tracked files in it
    is_credential: bool = False
    is_included: bool = False  # which overrules the ignore files for all that is in it
    is_included_credential: bool = False
    is_in_dot_folder: bool = False


class Selection:
    """The table above, for one project as it is now.

    `vm_excludes` and `held` come from earlier transfers. `ignore_texts` stand in for ignore files on disk, and
    `also_tracked` for files that git does not know of yet, so that a pull can judge by what it is about to write.
    """

    def __init__(
        self,
        root: str,
        options: FilterOptions,
        from_files: FilterOptions,
        *,
        vm_excludes: Sequence[str] = (),
        held: Mapping[str, str] | None = None,
        ignore_texts: Mapping[str, str | None] | None = None,
        also_tracked: Iterable[str] = (),
    ) -> None:
        self.root = root
        self.include = PathGlobs(options.include, root, follows_links=False)
        self._exclude = PathGlobs([*options.exclude, *vm_excludes], root)
        self._file_include = PathGlobs(() if options.include else from_files.include, root, follows_links=False)
        self._file_exclude = PathGlobs(from_files.exclude, root)
        self._has_globs = any((self.include, self._exclude, self._file_include, self._file_exclude))
        includes = " ".join([*self.include.globs, *self._file_include.globs])
        self._unwanted_results = {name for name in _RESULTS_FOLDERS if name not in includes}
        self._reads_ignore_files = not options.no_ignore
        self._held = dict(held or {})
        if options.no_ignore:
            self._held = {path: reason for path, reason in self._held.items() if reason != IGNORED}
        self._ignore_texts = ignore_texts or {}
        self._also_tracked = {name for path in also_tracked for name in (*parent_names(path), path)}
        self._scopes: dict[str, Scope] = {}
        self.folders_with_rules: set[str] = set()  # of those met so far, the ones whose rules are not their parent's

    def reason(self, path: str, is_folder: bool) -> str | None:
        """Why a path stays home, or None if it travels. It need not exist here."""
        folder, _, name = path.rpartition("/")
        return self.reason_in(self.scope(folder), name, is_folder)

    def is_included(self, path: str) -> bool:
        """Whether an `include` names this path itself."""
        return self.include.matches(path) or self._file_include.matches(path)

    def reason_in(self, scope: Scope, name: str, is_folder: bool) -> str | None:
        """The same as `reason`, for a name in a folder whose scope is at hand."""
        if name in self._unwanted_results:
            return REBUILT
        path = scope.prefix + name
        if self._has_globs:
            if self.include.matches(path) and not scope.is_closed:
                return None
            if self._exclude.matches(path) or (scope.reason == EXCLUDED and self._is_under(self._exclude, path)):
                return EXCLUDED
            if self._file_include.matches(path) and not (path in self._held or scope.is_held or scope.is_closed):
                return None
            if self._file_exclude.matches(path):
                return EXCLUDED
        if scope.reason in (EXCLUDED, REBUILT, HELD):
            return scope.reason

        reason = None
        is_suspect = name[0] == "." or name.lower().endswith(_SUSPECT_ENDINGS) or scope.is_in_dot_folder
        if is_suspect:
            if self._is_never_sent(scope, name, is_folder):
                return REBUILT
            if is_env_file(name) and not is_folder:
                return CREDENTIAL
        if scope.is_credential or (is_suspect and self._holds_credential(scope, name, is_folder)):
            reason = CREDENTIAL
        elif scope.is_ignored or (scope.rules and self._is_ignored(scope, name, is_folder)):
            reason = IGNORED
        if reason and not self._is_tracked(scope, path):
            return reason
        return HELD if path in self._held else None

    def sends_all(self, scope: Scope, names: Sequence[str]) -> bool:
        """True only if `reason_in` would let each of these names travel. It is far quicker than asking."""
        is_special = scope.reason or scope.is_credential or scope.is_ignored or scope.is_in_dot_folder
        if is_special or scope.rules or self._has_globs or self._held:
            return False
        backwards = f"/{'/'.join(names)}/".lower()[::-1]  # so that the search has a slash to start each try from
        return "./" not in backwards and not re.search(_SUSPECT_ENDINGS_BACKWARDS, backwards)

    def sends_private_key(self, path: str) -> bool:
        """Whether a file that travels by its name still does, now that it has been found to hold a private key."""
        scope = self.scope(path.rpartition("/")[0])
        return self.is_included(path) or scope.is_included_credential or self._is_tracked(scope, path)

    def bars_from_history(self, path: str) -> bool:
        """Whether a history that has ever held this file must not be sent: it is excluded, or is a .env file."""
        is_barred = False
        for name in (*parent_names(path), path):
            if self.include.matches(name):
                is_barred = False
            elif self._exclude.matches(name):
                is_barred = True
            elif self._file_include.matches(name):
                is_barred = self._is_under(self._exclude, name)
            elif self._file_exclude.matches(name):
                is_barred = True
        return is_barred or (is_env_file(path.rpartition("/")[2]) and not self.is_included(path))

    def may_hold_included(self, folder: str, reason: str) -> bool:
        """Whether to look for included paths in a folder that stays home for this reason."""
        if folder.rpartition("/")[2] in self._unwanted_results:
            return False
        if reason == IGNORED and (self.include or self._file_include):
            return True
        return self.include.reaches_into(folder) or self._file_include.reaches_into(folder)

    @staticmethod
    def _is_under(globs: PathGlobs, path: str) -> bool:
        return any(map(globs.matches, parent_names(path)))

    def _is_never_sent(self, scope: Scope, name: str, is_folder: bool) -> bool:
        if name == "target" and is_folder:
            return any(os.path.isfile(f"{self.root}/{scope.prefix}{marker}") for marker in BUILD_MARKERS)
        return name in NEVER_SENT or name in _RESULTS_FOLDERS or re.fullmatch(_OUR_OWN_FILE, name) is not None

    @staticmethod
    def _holds_credential(scope: Scope, name: str, is_folder: bool) -> bool:
        return not scope.is_included_credential and _is_credential(scope.prefix + name, name, is_folder)

    @staticmethod
    def _is_ignored(scope: Scope, name: str, is_folder: bool) -> bool:
        if is_folder:
            name += "/"
        path = scope.prefix + name
        for rules in scope.rules:
            verdict = rules.file.verdict(rules.lead + path[rules.cut :], name)
            if verdict is not None:
                return verdict
        return False

    def _is_tracked(self, scope: Scope, path: str) -> bool:
        cut, lead = scope.repository_rules
        return lead + path[cut:] in scope.repository.tracked or path in self._also_tracked

    def scope(self, folder: str, names: Sequence[str] | None = None) -> Scope:
        """What holds in a folder, "" being the top. Giving the `names` in it spares looking for two of them."""
        if folder in self._scopes:
            return self._scopes[folder]
        if not folder:
            scope = self._top_scope()
        else:
            if folder.rpartition("/")[0] not in self._scopes:
                for parent in parent_names(folder):  # from the top down, so that a deep path needs no deep recursion
                    self.scope(parent)
            may_be_repository = names is None or ".git" in names
            scope = self._inner_scope(folder, may_be_repository)
        may_have_rules = names is None or IGNORE_FILE in names
        if may_have_rules and not (scope.is_ignored or scope.is_included or scope.reason):
            own = self._read_rules(self._ignore_text(scope.prefix + IGNORE_FILE), scope.repository, len(scope.prefix))
            scope.rules = [*own, *scope.rules]
            if own:
                self.folders_with_rules.add(folder)
        self._scopes[folder] = scope
        return scope

    def _inner_scope(self, folder: str, may_be_repository: bool) -> Scope:
        above, _, name = folder.rpartition("/")
        outer = self.scope(above)
        scope = replace(outer, prefix=folder + "/")
        if not may_be_repository and self.sends_all(outer, [name]):
            return scope
        scope.reason = self.reason_in(outer, name, is_folder=True)
        scope.is_in_dot_folder = outer.is_in_dot_folder or name.startswith(".")
        scope.is_credential = outer.is_credential or self._holds_credential(outer, name, is_folder=True)
        scope.is_ignored = outer.is_ignored or self._is_ignored(outer, name, is_folder=True)
        if scope.reason:
            scope.is_closed = outer.is_closed or not self.may_hold_included(folder, scope.reason)
            scope.is_held = outer.is_held or folder in self._held
            return scope
        scope.is_held = False
        if self.is_included(folder):
            scope.is_included = True
            scope.is_included_credential = outer.is_included_credential or scope.is_credential
            scope.is_credential = False
            scope.is_ignored = False
            scope.rules = []
        if may_be_repository and (nested := Repository(f"{self.root}/{folder}")).exists:
            self.folders_with_rules.add(folder)
            scope.repository = nested
            scope.repository_rules = (len(scope.prefix), "")
            scope.is_ignored = False
            if not scope.is_included:
                scope.rules = self._repository_wide_rules(nested, *scope.repository_rules)
        return scope

    def _top_scope(self) -> Scope:
        """The project may be a folder within a repository, whose rules from above it then count too."""
        repository = Repository.around(self.root)
        lead = repository.prefix_of(self.root)
        scope = Scope("", repository, (0, lead), self._repository_wide_rules(repository, 0, lead))
        above: list[tuple[IgnoreFile, str]] = [(rules.file, "") for rules in scope.rules]  # each with its own folder
        folder = ""
        for name in lead.split("/")[:-1]:
            text = read_ignore_text(os.path.join(repository.top, folder, IGNORE_FILE))
            above[:0] = [(rules.file, folder) for rules in self._read_rules(text, repository, 0)]
            scope.rules = [_Rules(file, 0, folder.removeprefix(home)) for file, home in above]
            scope.is_ignored = scope.is_ignored or self._is_ignored(scope, name, is_folder=True)
            folder += name + "/"
        scope.rules = [_Rules(file, 0, lead.removeprefix(home)) for file, home in above]
        return scope

    def _repository_wide_rules(self, repository: Repository, cut: int, lead: str) -> list[_Rules]:
        if not self._reads_ignore_files:
            return []
        texts = [self._read_text(path) for path in repository.exclude_files()]
        return [replace(rules, lead=lead) for text in texts for rules in self._read_rules(text, repository, cut)]

    def _ignore_text(self, path: str) -> str | None:
        if path in self._ignore_texts:
            return self._ignore_texts[path]
        on_disk = f"{self.root}/{path}"
        if not os.path.isfile(on_disk) or os.path.islink(on_disk):  # git follows no link here either
            return None
        return self._read_text(on_disk)

    def _read_text(self, path: str) -> str | None:
        text = read_ignore_text(path) if self._reads_ignore_files else None
        if text and "\0" in text:
            message = f"{printable(path)} is not UTF-8 text, so it would keep nothing home"
            raise SyncError(message, "save it as UTF-8, or pass --no-ignore")
        if text and "\n" not in text and "\r" in text.strip():
            message = f"{printable(path)} ends its lines with CR alone, so it would keep nothing home"
            raise SyncError(message, "save it with LF or CRLF, or pass --no-ignore")
        return text

    def _read_rules(self, text: str | None, repository: Repository, cut: int) -> list[_Rules]:
        if not text or not self._reads_ignore_files:
            return []
        return [_Rules(_parsed_ignore_file(text, repository.ignores_case), cut)]

    def ignored_pattern(self, folders: Iterable[str]) -> str | None:
        """A pattern for paths that are ignored unless they are tracked, with a slash after those that are folders.

        It knows the rules of these folders and those above them. With any `include` there is none, since that could
        name anything.
        """
        if self.include or self._file_include or self.scope("").is_ignored:
            return None
        choices: list[str] = []
        for folder in sorted({"", *folders}, reverse=True):  # so that a folder comes after all that are in it
            scope = self.scope(folder)
            outer = self.scope(folder.rpartition("/")[0])
            is_new_repository = not folder or scope.repository is not outer.repository
            own = scope.rules if is_new_repository else scope.rules[: len(scope.rules) - len(outer.rules)]
            for rules in own:
                choices += _choices_for(rules, scope.prefix)
            if folder and is_new_repository:
                choices.append(f"(?={re.escape(scope.prefix)}.)")
        # A lookahead is never backtracked into, so its first fitting choice is final. One that ignores takes the whole
        # path, and one that does not takes none of it.
        return f"(?=(?P<ignored>{'|'.join(choices)}))(?P=ignored)" if choices else None


def _choices_for(rules: _Rules, prefix: str) -> Iterator[str]:
    """An ignore file's part in `ignored_pattern`, which may pass over what is ignored and never hide what is not."""
    for ignores, names, paths in rules.file.patterns():
        pattern = f"(?:[^/]+/)*{names}"
        if paths and not rules.lead:
            pattern += f"|{paths}"
        elif paths and not ignores:  # it is written for paths that start above the project, and might take back any
            pattern = ".*"
        flags = "i" if rules.file.ignores_case else ""
        whole_path = rf"{re.escape(prefix)}(?{flags}:{pattern})\Z"
        yield whole_path if ignores else f"(?={whole_path})"


@functools.lru_cache(maxsize=512)
def _parsed_ignore_file(text: str, ignore_case: bool) -> IgnoreFile:
    return IgnoreFile(text, ignore_case)


# ── Host git ────────────────────────────────────────────────────────────────────────────────────
# The host's `git`, for reading and writing history. It sees the objects as they are stored, and never uses the network.

PLAIN_GIT_ENV = {
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "none",  # which stops the lazy fetches of a git that is older than the variable above
    "GIT_OPTIONAL_LOCKS": "0",
}
NEUTRAL_NAME = "microvm"
NEUTRAL_EMAIL = "microvm@microvm.invalid"

_PLAIN_SETTINGS = (
    "core.fsmonitor=",
    f"core.hooksPath={os.devnull}",
    "advice.graftFileDeprecated=false",
    "pack.useBitmaps=false",  # they may have been written while a graft was in force
    "log.showSignature=false",
    "core.splitIndex=false",  # so that a scratch index leaves nothing in the repository
)
_USERS_OWN_VARIABLES = ("GIT_CONFIG_", "GIT_EXEC_PATH", "GIT_AUTHOR_", "GIT_COMMITTER_")
_DIFF_OPTIONS = ("-r", "-z", "--no-renames", "--ignore-submodules=none")

# A few bytes of a pack can stand for a huge file, and a few trees for billions of paths.
_WARY_SEC = 300
_WARY_MEMORY_BYTES = 2 * GIB
_WARY_OUTPUT_BYTES = 64 * MIB


@record
class GitEntry:
    """What a tree or an index has at a path. Where it has nothing, both fields are all zeros."""

    mode: str
    object_id: str

    @property
    def exists(self) -> bool:
        """Whether there is anything."""
        return self.mode != "000000"

    @property
    def is_file(self) -> bool:
        """Whether it is a file, as opposed to a link or a submodule."""
        return self.mode.startswith("100")


@record
class GitChange:
    """One path's entries in two trees."""

    old: GitEntry
    new: GitEntry


def nul_joined(fields: Iterable[str]) -> bytes:
    """What git reads with `-z`."""
    return b"".join(os.fsencode(field) + b"\0" for field in fields)


@contextlib.contextmanager
def _limited(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Bound a process's time, and on Linux its memory. The block owns a thread that watches the clock."""
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError, ValueError):  # it has ended, or its limit is lower already
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (_WARY_MEMORY_BYTES, _WARY_MEMORY_BYTES))
    has_ended = threading.Event()

    def watch() -> None:
        if not has_ended.wait(_WARY_SEC):
            process.kill()

    Task(watch).abandon(report_bug)
    try:
        yield
    finally:
        has_ended.set()


class HostGit:
    """Git in one repository, with `env` added. A failure is a SyncError with git's own words.

    One that `is_wary` is for objects from a VM: its time, memory and output are bounded.
    """

    def __init__(self, root: str, env: Mapping[str, str] | None = None, *, is_wary: bool = False) -> None:
        self.root = root
        self._is_wary = is_wary
        self._env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith(_USERS_OWN_VARIABLES)
        }
        self._env |= {**PLAIN_GIT_ENV, "GIT_GRAFT_FILE": os.devnull, **(env or {})}

    def stream(self, *words: str, feed: Iterable[bytes] = (), may_find_nothing: bool = False) -> Iterator[bytes]:
        """A command's output as it comes. With `may_find_nothing`, an exit status of 1 is no failure."""
        settings = [word for setting in _PLAIN_SETTINGS for word in ("-c", setting)]
        argv = ["git", "-C", self.root, *settings, *words]
        with local_files("run git"), tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as errors:
            source.writelines(feed)
            source.seek(0)
            with subprocess.Popen(argv, stdin=source, stdout=subprocess.PIPE, stderr=errors, env=self._env) as process:
                try:
                    yield from self._output_of(process)
                finally:
                    process.kill()
            if process.returncode == 0 or (process.returncode == 1 and may_find_nothing):
                return
            errors.seek(0)
            reason = errors.read(KIB).decode(errors="replace").strip() or f"status {process.returncode}"
            raise SyncError(printable(f"`git {words[0]}` failed in {self.root}: {reason}"))

    def _output_of(self, process: subprocess.Popen[bytes]) -> Iterator[bytes]:
        assert process.stdout
        counter = ByteCounter()
        with _limited(process) if self._is_wary else contextlib.nullcontext():
            for chunk in counter.count(read_chunks(process.stdout)):
                if self._is_wary and counter.total > _WARY_OUTPUT_BYTES:
                    raise SyncError("they hold too many paths")
                yield chunk
            process.wait()

    def text(self, *words: str, feed: Iterable[bytes] = (), may_find_nothing: bool = False) -> str:
        """A command's whole output, without its last line break."""
        output = b"".join(self.stream(*words, feed=feed, may_find_nothing=may_find_nothing))
        return os.fsdecode(output).removesuffix("\n")

    def fields(self, *words: str, feed: Iterable[bytes] = ()) -> Iterator[str]:
        """The output of a command that was given `-z`, a field at a time."""
        unfinished = b""
        for chunk in self.stream(*words, feed=feed):
            *fields, unfinished = (unfinished + chunk).split(b"\0")
            yield from map(os.fsdecode, fields)

    def path(self, name: str) -> str:
        """Where the repository keeps a file or folder of its own, such as "objects", from whichever worktree."""
        return os.path.join(self.root, self.text("rev-parse", "--git-path", name))

    def commit(self, name: str) -> str | None:
        """The id of the commit that a name stands for, or None if there is no such commit here."""
        return self.text("rev-parse", "-q", "--verify", f"{name}^{{commit}}", may_find_nothing=True) or None

    def contains(self, tip: str, commit: str) -> bool:
        """Whether `commit` is `tip` or an ancestor of it."""
        return not self.text("rev-list", "-1", commit, f"^{tip}", "--")

    def settings(self, pattern: str) -> dict[str, str]:
        """The settings whose names match, with each way to spell a boolean as "true" or "false"."""
        rows = self.text("config", "-z", "--get-regexp", pattern, may_find_nothing=True).split("\0")[:-1]
        settings = {}
        for row in rows:
            name, has_value, value = row.partition("\n")
            if not has_value or value.lower() in ("true", "yes", "on", "1"):
                value = "true"
            elif value.lower() in ("false", "no", "off", "0", ""):
                value = "false"
            settings[name] = value
        return settings

    @functools.cached_property
    def empty_tree(self) -> str:
        """The id of the tree that holds nothing, which every repository knows."""
        return self.text("hash-object", "-t", "tree", "--stdin")

    def changes(self, old: str | None, new: str) -> dict[str, GitChange]:
        """How two commits or trees differ, by path. None is the empty tree."""
        return self._raw_changes("diff-tree", *_DIFF_OPTIONS, old or self.empty_tree, new, "--")

    def staged_changes(self, head: str | None) -> dict[str, GitChange]:
        """How the index differs from a commit."""
        return self._raw_changes("diff-index", "--cached", *_DIFF_OPTIONS, head or self.empty_tree, "--")

    def _raw_changes(self, *words: str) -> dict[str, GitChange]:
        changes = {}
        fields = self.fields(*words)
        for summary, path in zip(fields, fields):
            old_mode, new_mode, old_id, new_id, _ = summary.removeprefix(":").split()
            changes[path] = GitChange(GitEntry(old_mode, old_id), GitEntry(new_mode, new_id))
        return changes

    def paths_touched(self, *revisions: str) -> set[str]:
        """Each path at which one of these commits differs from all of its parents.

        Over a whole history, that is every path that it ever held.
        """
        commits = self.stream("rev-list", *revisions, "--")
        options = ("--stdin", "--root", "-c", "--name-only", "--no-commit-id", *_DIFF_OPTIONS)
        return set(self.fields("diff-tree", *options, feed=commits)) - {""}


# ── Sending history ─────────────────────────────────────────────────────────────────────────────
# What may go to a VM with `--git`, and what its repository must be told so that `git status` shows only real edits.

BRANCH_FOLDER = "microvm"
_WITHOUT_GIT = "leave out --git (and `git = true` in microvm.toml)"
# How the files in the folder stand to those in the history. No other setting of the host's goes.
_CHECKOUT_SETTINGS = r"^core\.(autocrlf|eol|filemode|symlinks)$"
_CHECKOUT_VALUES = ("true", "false", "input", "lf", "crlf")


def open_repository(root: str) -> HostGit:
    """Git in the repository or worktree whose top is `root`. Raises InvalidArgError or PreconditionError."""
    root = os.path.abspath(root)
    if not shutil.which("git"):
        raise PreconditionError("--git needs git on this machine, and there is none", f"install git, or {_WITHOUT_GIT}")
    around = Repository.around(root)
    if not around.exists:
        message = f"--git needs a repository, and {printable(root)} is not one"
        raise InvalidArgError(message, f"run `git init` there, or {_WITHOUT_GIT}")
    git = HostGit(root)
    try:
        top = git.text("rev-parse", "--show-toplevel")
    except SyncError as error:
        raise PreconditionError(str(error), f"make `git status` work there, or {_WITHOUT_GIT}") from None
    if not os.path.isdir(top) or not os.path.samefile(top, root):
        message = f"--git needs the top of a repository: the history of {root} holds files from outside it"
        raise InvalidArgError(printable(message), f"name {printable(top)} as the project, or {_WITHOUT_GIT}")
    return git


def check_branch_folder(git: HostGit) -> None:
    """Raise PreconditionError if a branch stands where git would keep the VMs' branches."""
    if git.commit(f"refs/heads/{BRANCH_FOLDER}"):
        message = f"a VM's commits come home as {BRANCH_FOLDER}/NAME, which git forbids beside a branch {BRANCH_FOLDER}"
        rename = f"git -C {shlex.quote(git.root)} branch -m {BRANCH_FOLDER} {BRANCH_FOLDER}-work"
        raise PreconditionError(message, f"rename that branch: `{rename}`")


def check_history(root: str, bars: Callable[[str], bool]) -> None:
    """Raise InvalidArgError or PreconditionError unless the current branch's history can go to a VM.

    It cannot if any of its commits held a path that `bars` is true of.
    """
    git = open_repository(root)
    check_branch_folder(git)
    commit = git.commit("HEAD")
    if commit:
        check_commit(git, commit, bars)


def check_commit(git: HostGit, commit: str, bars: Callable[[str], bool]) -> None:
    """The same for the history of one commit."""
    barred = sorted(filter(bars, _paths_ever_held(git.root, commit, file_stamp(git.path("shallow")))))
    if not barred:
        return
    message = f"--git would send what must stay home, since the branch's history holds {some_of(barred)}"
    flags = " ".join(f"--include={shlex.quote('/' + path)}" for path in barred[:8])
    if len(barred) > 8:
        flags += " and so on"
    raise InvalidArgError(message, f"{_WITHOUT_GIT}; or, if the VM may have it, add {printable(flags)}", paths=barred)


@functools.lru_cache(maxsize=1)
def _paths_ever_held(root: str, commit: str, shallow_stamp: object) -> set[str]:
    """It is asked before a launch and again when the history is sent, and a long history takes seconds."""
    git = HostGit(root)
    _check_clone_is_whole(git, commit)
    try:
        return git.paths_touched(commit)
    except SyncError as error:
        raise PreconditionError(str(error), f"`git fsck` says what is damaged; or {_WITHOUT_GIT}") from None


def _check_clone_is_whole(git: HostGit, commit: str) -> None:
    promisors = git.settings(r"^(remote\..*\.promisor|extensions\.partialclone)$")
    remotes = [name[len("remote.") : -len(".promisor")] for name, value in promisors.items() if value == "true"]
    if "extensions.partialclone" in promisors:
        remotes.append(promisors["extensions.partialclone"])
    if not remotes:
        return
    listing = git.stream("rev-list", "--objects", "--no-object-names", "--missing=print", commit, "--")
    if any(b"?" in chunk for chunk in listing):
        fetch = shlex.join(["git", "-C", git.root, "fetch", "--refetch", "--no-filter", remotes[0]])
        message = "--git needs the branch's whole history, and this partial clone lacks some of its files"
        raise PreconditionError(message, f"get them with `{printable(fetch)}`, or {_WITHOUT_GIT}")


def checkout_settings(git: HostGit) -> list[str]:
    """The few settings without which every file could look edited, as NAME=VALUE."""
    settings = git.settings(_CHECKOUT_SETTINGS)
    return [f"{name}={value.lower()}" for name, value in settings.items() if value.lower() in _CHECKOUT_VALUES]


def shallow_commits(git: HostGit, commit: str) -> list[str]:
    """The commits at which a shallow clone cuts this history off, and none of another branch's."""
    with local_files("read the repository"):
        cuts = (read_ignore_text(git.path("shallow")) or "").split()
    if not cuts:
        return []
    return sorted(set(cuts) & set(git.text("rev-list", "--max-parents=0", commit, "--").split()))


def unwatched_paths(git: HostGit, commit: str, stays_home: Callable[[str], bool]) -> list[str]:
    """The commit's files that the VM's git must not compare with the workspace, or `commit -a` would wreck them.

    They are those that stay home, those that git does not watch here either (as in a sparse checkout), and those that
    a filter such as LFS or git-crypt stores in another form.
    """
    paths = list(git.fields("ls-tree", "-r", "-z", "--name-only", commit))
    unwatched = {row[2:] for row in git.fields("ls-files", "-z", "-t") if row.startswith("S ")}
    filters = {name.split(".", 1)[1].rpartition(".")[0] for name in git.settings(r"^filter\..*\.(clean|process)$")}
    if filters:
        fields = git.fields("check-attr", "-z", "--stdin", "filter", feed=[nul_joined(paths)])
        unwatched |= {path for path, _, name in zip(fields, fields, fields) if name in filters}
    return [path for path in paths if path in unwatched or stays_home(path)]


# ── Guest git ───────────────────────────────────────────────────────────────────────────────────
# The repository in a VM's workspace: one branch goes there as a pack, and the commits made on it come back as one.

MAX_FETCHED_BYTES = GIB
_GUEST_GIT_SEC = 3600
_NO_GIT_STATUS = 127
_MOST_KNOWN_COMMITS = 32
_MOST_REPORT_LINES = 10_000
_EMPTY_PACK_START = b"PACK\0\0\0\2\0\0\0\0"

# Each script gets the workspace as its first argument. Naming the repository spares it git's test of its owner.
_PROLOGUE = f"""
set -euf
command -v git > /dev/null || exit {_NO_GIT_STATUS}
workspace=$1
shift
export GIT_DIR="$workspace/.git"
"""

# Until the repository is whole it holds the file `unfinished`, so that the next attempt knows that it may start again.
_CLAIM_SCRIPT = """
if [ -e "$GIT_DIR/unfinished" ]; then rm -rf "$GIT_DIR"; fi
if [ -e "$GIT_DIR" ] || [ -L "$GIT_DIR" ]; then
    echo "taken $(git config --local microvm.sent 2> /dev/null)"
    exit
fi
mkdir -p "$GIT_DIR"
: > "$GIT_DIR/unfinished"
mkdir -p "$GIT_DIR/objects/pack" "$GIT_DIR/hooks" "$GIT_DIR/info"
"""

_INSTALL_SCRIPT = """
commit=$1 branch=$2
export GIT_DEFAULT_HASH=$3
shift 3
trap '[ ! -e "$GIT_DIR/unfinished" ] || rm -rf "$GIT_DIR"' EXIT
cd "$workspace"
git init -q --template=
for setting; do git config "${setting%%=*}" "${setting#*=}"; done
if [ -n "$branch" ]; then git symbolic-ref HEAD "$branch"; fi
if [ -n "$commit" ]; then
    git index-pack ".git/objects/pack/pack-$commit.pack" > /dev/null
    git update-ref --no-deref "${branch:-HEAD}" "$commit"
    git read-tree "$commit"
fi
if [ -e .git/unwatched ]; then git update-index -z --skip-worktree --stdin < .git/unwatched; fi

# Root and the workspace's owner both commit here, so neither may make a file that the other cannot replace.
git config core.sharedRepository 0666
: > .git/COMMIT_EDITMSG
if [ "$(id -u)" = 0 ]; then
    chown -hR "$(stat -c %u:%g .)" .git || true
    scope=--system
    case "${HOME:-$workspace}/" in "$workspace"/*) ;; *) if [ -d "$HOME" ]; then scope=--global; fi ;; esac
    git config $scope --get-all safe.directory | grep -qxF "$(pwd -P)" ||
        git config $scope --add safe.directory "$(pwd -P)" || true
fi
rm -f .git/unwatched .git/unfinished
"""

# It writes nothing, and runs no program that the repository's config names: its owner may have fewer rights than we do.
# The arguments are commits that the host has. The output is a `_GuestReport`, and then a pack.
_REPORT_SCRIPT = """
[ -e "$GIT_DIR" ] || exit 0
git() { command git -c core.fsmonitor= "$@"; }
tip=$(git rev-parse -q --verify HEAD) || [ $? = 1 ]
known=
for commit; do
    git cat-file -e "$commit" 2> /dev/null || continue
    known="$known ^$commit"
    [ -z "$(git for-each-ref --count=1 --contains "$commit" refs/heads)" ] || echo "kept $commit"
done
refs=$(git for-each-ref --format='%(refname)' refs/heads refs/stash)
for ref in $refs; do
    [ -z "$(git rev-list -1 "$ref" $known ${tip:+^$tip} --)" ] || echo "left $ref"
done
echo "tip $tip"
[ -z "$tip" ] || printf '%s\\n' "$tip" $known | git pack-objects -q --revs --thin --delta-base-offset --stdout
"""


@record
class SentHistory:
    """What a VM was given. `commit` is None for a branch with no commit yet, and `branch` for a detached HEAD.

    `mark` is in the reflog entry of each commit that comes home from that VM, and so tells it from others of its name.
    """

    mark: str
    commit: str | None = None
    branch: str | None = None


@record
class Commits:
    """A VM's commits, which are now on `branch` here. `count` of them, up to `commit`, are not on the current branch.

    `paths` are the files at `commit` that differ from `base`, the commit that was sent. `left_behind` names the VM's
    other branches, and its stash, if they hold commits that did not come. When that is all there is to tell, `count`
    is 0, and `branch` and `commit` are empty. `rewritten` is a commit of the current branch that the VM had, and has
    since amended or rebased into these.
    """

    branch: str
    commit: str
    count: int
    paths: list[str]
    left_behind: list[str]
    base: str | None = None
    rewritten: str | None = None


@record
class _GuestReport:
    tip: str | None
    kept: set[str]  # those of the commits we named that are still on one of its branches
    left_behind: list[str]


def _read_report(file: IO[bytes]) -> _GuestReport:
    """Read as far as the pack. A workspace whose repository has gone says nothing at all."""
    report = _GuestReport(None, set(), [])
    for _number in range(_MOST_REPORT_LINES):
        line = file.readline(MAX_PATH).decode(errors="replace")
        kind, _, value = line.removesuffix("\n").partition(" ")
        if kind == "kept":
            report.kept.add(value)
        elif kind == "left":
            report.left_behind.append(printable(value.removeprefix("refs/heads/"), keep=""))
        elif kind == "tip" and re.fullmatch("|[0-9a-f]{40}|[0-9a-f]{64}", value):
            report.tip = value or None
            return report
        elif file.tell() == 0:
            return report
        else:
            break
    raise ProtocolError("the VM described its repository in a form that makes no sense")


class _Quarantine:
    """A folder of objects that only its own `git` sees, beside the repository's, until they are let in."""

    def __init__(self, home: HostGit) -> None:
        self._objects = home.path("objects")
        self._folder = tempfile.mkdtemp(prefix="tmp_objdir-microvm-", dir=self._objects)  # a name that `git gc` clears
        self.git = HostGit(home.root, {"GIT_OBJECT_DIRECTORY": self._folder}, is_wary=True)

    def receive(self, pack: IO[bytes], tip: str, known: Sequence[str]) -> None:
        """Take in a pack. Raises SyncError unless git finds each object sound, and `tip` a commit that is whole."""
        os.mkdir(os.path.join(self._folder, "pack"))
        os.mkdir(os.path.join(self._folder, "info"))
        with open(os.path.join(self._folder, "info", "alternates"), "wb") as file:
            file.write(b"..\n")
        start = pack.read(len(_EMPTY_PACK_START))
        if start != _EMPTY_PACK_START:
            chunks = itertools.chain([start], read_chunks(pack))
            self.git.text("index-pack", "--stdin", "--strict", "--fix-thin", "--threads=1", feed=chunks)
        if self.git.commit(tip) != tip:
            raise SyncError("its HEAD is not a commit")
        self.git.text("rev-list", "--objects", "--quiet", tip, "--not", *known, "--")

    def let_in(self) -> None:
        """Move the objects into the repository. A pack counts once its index is there, so that goes last."""
        packs = os.path.join(self._folder, "pack")
        os.makedirs(os.path.join(self._objects, "pack"), exist_ok=True)
        for name in sorted(os.listdir(packs), key=lambda name: name.endswith(".idx")):
            target = os.path.join(self._objects, "pack", name)
            if not os.path.exists(target):
                os.rename(os.path.join(packs, name), target)

    def close(self) -> None:
        """Remove whatever was not let in."""
        for folder, _, names in os.walk(self._folder):
            for name in names:
                with contextlib.suppress(OSError):  # Windows removes no file that is read-only, as packs are
                    os.chmod(os.path.join(folder, name), 0o600)
        shutil.rmtree(self._folder, ignore_errors=True)


class _VmBranches:
    """The branches here that are named for one VM: microvm/LABEL, then microvm/LABEL.2 and so on.

    No VM's name has a dot. `brought` lists the commits that came from this very VM, the latest first.
    """

    def __init__(self, git: HostGit, label: str, mark: str) -> None:
        self._git = git
        self._first = f"refs/heads/{BRANCH_FOLDER}/{re.sub(r'[^A-Za-z0-9_-]', '-', label) or 'vm'}"
        self._reflog_text = f"microvm: pulled from a VM ({mark})"
        rows = git.text("for-each-ref", "--format=%(refname) %(objectname)", f"refs/heads/{BRANCH_FOLDER}/")
        self._all = dict(row.split(" ") for row in rows.split("\n") if row)
        own_name = rf"{self._first}(\.\d+)?"
        self._tips = {ref: commit for ref, commit in self._all.items() if re.fullmatch(own_name, ref)}
        self.brought: list[str] = []
        if self._tips:
            search = ("log", "--walk-reflogs", "--format=%H", "--fixed-strings", f"--grep-reflog={mark}")
            self.brought = git.text(*search, *self._tips, "--").split()

    def holding(self, tip: str, kept: set[str]) -> str | None:
        """The branch that has this commit already, unless it is to be taken back to there, as the VM's was."""
        for ref, commit in self._tips.items():
            if commit == tip:
                return ref
        if not self._git.commit(tip):
            return None
        for ref in self._those("--contains", tip):
            if not self._was_dropped(ref, kept):
                return ref
        return None

    def put(self, tip: str, kept: set[str]) -> str:
        """Point the first branch at `tip` that can be with no loss, and return it.

        That is a new one, one that `tip` contains, or one that this VM has since rewritten, whose reflog then keeps
        the old commits. It is never one that is in use.
        """
        check_branch_folder(self._git)
        in_use = self._in_use()
        contained = self._those("--merged", tip)
        ref = self._first
        for number in itertools.count(2):
            if ref in self._tips:
                is_usable = ref in contained or self._was_dropped(ref, kept)
            else:  # as a file, it may be in the way of one that differs only in case
                is_usable = not any(is_within(other.lower(), [ref.lower()]) for other in self._all)
            if is_usable and ref not in in_use:
                break
            ref = f"{self._first}.{number}"
        old = self._tips.get(ref, "")
        self._git.text("update-ref", "--no-deref", "--create-reflog", "-m", self._reflog_text, ref, tip, old)
        return ref

    def _was_dropped(self, ref: str, kept: set[str]) -> bool:
        """Whether its commit came from this VM, which no longer has it on any branch."""
        commit = self._tips[ref]
        return commit in self.brought[:_MOST_KNOWN_COMMITS] and commit not in kept

    def _those(self, relation: str, commit: str) -> list[str]:
        if not self._tips:
            return []
        refs = self._git.text("for-each-ref", "--format=%(refname)", relation, commit, *self._tips)
        return [ref for ref in refs.split("\n") if ref in self._tips]

    def _in_use(self) -> set[str]:
        """The branches that any worktree has checked out, or is rebasing."""
        rows = self._git.text("worktree", "list", "--porcelain").split("\n")
        refs = {row.removeprefix("branch ") for row in rows if row.startswith("branch ")}
        shared = os.path.join(self._git.root, self._git.text("rev-parse", "--git-common-dir"))
        folders = [shared]
        with contextlib.suppress(FileNotFoundError):
            folders += [item.path for item in os.scandir(os.path.join(shared, "worktrees"))]
        for folder, kind in itertools.product(folders, ("rebase-merge", "rebase-apply")):
            refs.add((read_ignore_text(os.path.join(folder, kind, "head-name")) or "").strip())
        return refs


class GuestGit:
    """The repository in one VM's workspace."""

    def __init__(self, commands: Commands, files: Files, workspace: str) -> None:
        self._commands = commands
        self._files = files
        self._workspace = workspace.rstrip("/")

    def send(self, root: str, selection: Selection) -> SentHistory:
        """Make a repository in the workspace from the current branch's history. It writes none of the project's files.

        The very commit that goes is checked as `check_history` does, and the VM's git overlooks exactly the tracked
        files that stay home. One that is there already is refused, unless it was made from this same commit.
        """
        git = open_repository(root)
        check_branch_folder(git)
        branch = git.text("symbolic-ref", "-q", "HEAD", may_find_nothing=True)
        sent = SentHistory(fresh_id(), git.commit("HEAD"), branch.removeprefix("refs/heads/") or None)
        if sent.commit:
            check_commit(git, sent.commit, selection.bars_from_history)
        origin = sent.commit or "nothing"
        if not self._claim(origin):
            return sent
        if sent.commit:
            self._upload_history(git, sent.commit, selection)
        hash_name = "sha256" if len(git.empty_tree) == 64 else "sha1"
        settings = [f"user.name={NEUTRAL_NAME}", f"user.email={NEUTRAL_EMAIL}", f"microvm.sent={origin}"]
        arguments = [sent.commit or "", branch, hash_name, *settings, *checkout_settings(git)]
        self._run("make the repository", _INSTALL_SCRIPT, arguments, io.BytesIO(), MIB)
        return sent

    def _claim(self, origin: str) -> bool:
        """Start the repository's folder, or return False if this commit has been sent before."""
        output = io.BytesIO()
        self._run("make the repository", _CLAIM_SCRIPT, [], output, MIB)
        answer = output.getvalue().decode(errors="replace").split()
        if answer and answer != ["taken", origin]:
            path = f"{self._workspace}/.git"
            hint = (
                f"take it out of the image, or run `mv {shlex.quote(path)} /tmp/old.git` in the VM; or leave out --git"
            )
            raise PreconditionError(f"the VM has a repository at {path} already, which --git will not replace", hint)
        return not answer

    def _upload_history(self, git: HostGit, commit: str, selection: Selection) -> None:
        folder = f"{self._workspace}/.git"
        revisions = [f"{commit}\n".encode()]
        pack = git.stream("pack-objects", "-q", "--revs", "--delta-base-offset", "--stdout", feed=revisions)
        self._files.upload_file(f"{folder}/objects/pack/pack-{commit}.pack", pack)

        cuts = shallow_commits(git, commit)
        if cuts:
            self._files.upload_file(f"{folder}/shallow", "".join(f"{cut}\n" for cut in cuts).encode())

        unwatched = unwatched_paths(git, commit, lambda path: selection.reason(path, is_folder=False) is not None)
        if unwatched:
            self._files.upload_file(f"{folder}/unwatched", nul_joined(unwatched))

    def fetch(
        self, root: str, sent: SentHistory, label: str, before_branch: Callable[[list[str]], None]
    ) -> Commits | None:
        """Bring the commits of the VM's HEAD home, as the branch microvm/LABEL. It changes no file and no other ref.

        None if the VM has no commit that was not sent and is not on the current branch here. Before a branch is made
        or moved, `before_branch` is given every path that the commits touch; if it raises, nothing of them is kept.
        """
        git = open_repository(root)
        branches = _VmBranches(git, label, sent.mark)
        base = git.commit(sent.commit) if sent.commit else None  # it may have been rewritten and pruned since
        known = branches.brought[:_MOST_KNOWN_COMMITS]
        if base:
            known.append(base)
        with local_files("store the VM's commits"), tempfile.TemporaryFile() as output:
            self._run("read the repository", _REPORT_SCRIPT, known, output, MAX_FETCHED_BYTES)
            output.seek(0)
            report = _read_report(output)
            commits = Commits("", "", 0, [], report.left_behind, base)
            if report.tip and report.tip != base:
                with contextlib.closing(_Quarantine(git)) as quarantine:
                    with _refusing_commits():
                        quarantine.receive(output, report.tip, known)
                        commits = _described(quarantine.git, commits, report.tip)
                    if commits.count:
                        ref = self._land(quarantine, branches, commits, report.kept, before_branch)
                        commits.branch = ref.removeprefix("refs/heads/")
                        commits.rewritten = _rewritten(git, commits.commit, known, report.kept)
        return commits if commits.count or commits.left_behind else None

    @staticmethod
    def _land(
        quarantine: _Quarantine,
        branches: _VmBranches,
        commits: Commits,
        kept: set[str],
        before_branch: Callable[[list[str]], None],
    ) -> str:
        """Put the commits on a branch, unless they are on one, and return it."""
        ref = branches.holding(commits.commit, kept)
        if ref:
            return ref
        already_there = [commits.base] if commits.base else []
        with _refusing_commits():
            touched = quarantine.git.paths_touched(commits.commit, "--not", *already_there)
            touched.update(quarantine.git.changes(commits.base, commits.commit))
        before_branch(sorted(touched))
        quarantine.let_in()
        return branches.put(commits.commit, kept)

    def _run(self, action: str, script: str, arguments: Sequence[str], output: IO[bytes], limit: int) -> None:
        """Run a script in the VM, and write at most `limit` bytes of its stdout to `output`."""
        errors = Excerpt(0, KIB)

        def on_event(event: ExecEvent) -> None:
            if not isinstance(event, OutputChunk):
                return
            if event.end > limit:
                raise _too_large(action, limit)
            if event.stream == "stdout":
                output.write(event.data)
            else:
                errors.add(event)

        command = ["/bin/sh", "-c", _PROLOGUE + script, "sh", self._workspace, *arguments]
        options = RunOptions(command, cwd="/", env=PLAIN_GIT_ENV, timeout_sec=_GUEST_GIT_SEC)
        handle = self._commands.prepare(options)
        try:
            result = handle.follow(on_event, timeout=2 * _GUEST_GIT_SEC, keep_output=False, mend_gaps=False)
        except (SyncError, OSError):
            with contextlib.suppress(MicrovmError):  # it has a deadline of its own
                handle.kill()
            raise
        if result.exit_code == _NO_GIT_STATUS and not errors.tail("stderr"):
            hint = (
                "add `RUN dnf install -y git-core` (or the like) to the image's Dockerfile, or leave out --git;"
                " a local sandbox has the git in this machine's /usr"
            )
            raise PreconditionError("--git needs git in the VM, and there is none", hint)
        if result.truncated:
            raise SyncError(f"cannot {action} in the VM: its output was cut", "free some space in the VM")
        if not result.ok:
            reason = errors.tail("stderr").decode(errors="replace").strip() or f"status {result.posix_exit_code}"
            hint = "`df` and `git fsck` in the VM say whether its disk is full or its repository damaged"
            raise SyncError(f"cannot {action} in the VM: {printable(reason)}", hint)


def _too_large(action: str, limit: int) -> SyncError:
    hint = "take large files out of its commits: `git reset --soft COMMIT` in the VM undoes those after COMMIT"
    return SyncError(f"cannot {action} in the VM: it sends over {limit // MIB} MiB", hint)


@contextlib.contextmanager
def _refusing_commits() -> Iterator[None]:
    try:
        yield
    except SyncError as error:
        hint = "in the VM, `git reset --soft COMMIT` undoes those after COMMIT and keeps their files; then pull again"
        raise SyncError(f"the VM's commits were refused: {error}", hint) from None


def _described(git: HostGit, commits: Commits, tip: str) -> Commits:
    """The same with the VM's tip, if that has anything new."""
    already_here = filter(None, (commits.base, git.commit("HEAD")))
    count = int(git.text("rev-list", "--count", tip, "--not", *already_here, "--"))
    if not count:
        return commits
    paths = [path for path, change in git.changes(commits.base, tip).items() if change.new.exists]
    return replace(commits, commit=tip, count=count, paths=paths)


def _rewritten(git: HostGit, tip: str, known: Sequence[str], kept: set[str]) -> str | None:
    """The latest of the `known` commits that the current branch has, if the VM has dropped it."""
    head = git.commit("HEAD")
    shared = next((commit for commit in known if head and git.contains(head, commit)), None)
    if not shared or shared in kept or git.contains(tip, shared):
        return None
    return shared


# ── Taking commits ──────────────────────────────────────────────────────────────────────────────
# After a pull the folder has the VM's files already, so `git merge` would refuse to write them. The command moves the
# branch and the index instead, and leaves the files. Whatever it needs is made here, as objects that no ref names yet.

_SHORT_ID_LENGTH = 12


def take_command(root: str, commits: Commits) -> str:
    """A shell command that puts a VM's commits on the current branch, in the folder as a pull left it.

    It is a fast-forward, or else a merge. Uncommitted edits stay as they are, and so do staged ones, except that the
    staged version of a file that the commits change goes to the stash. If the branch has moved by the time that it is
    run, it fails and changes nothing. It is empty if there are no commits.
    """
    if not commits.count:
        return ""
    root = os.path.abspath(root)
    try:
        with local_files("prepare a merge"), tempfile.TemporaryDirectory() as scratch:
            steps = _Taking(root, commits, scratch).steps()
    except SyncError:  # the pull is done, and git itself will say what is in the way
        steps = [["merge", commits.branch]]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return " && ".join(join(["git", "-C", root, *step]) for step in steps)


class _Taking:
    """Works out that command for the repository as it is now. It changes no ref, no file and not the index."""

    def __init__(self, root: str, commits: Commits, scratch: str) -> None:
        self._git = HostGit(root)
        self._index_path = os.path.join(scratch, "index")
        self._scratch_git = HostGit(root, {"GIT_INDEX_FILE": self._index_path})
        self._scratch = scratch
        self._commits = commits
        self._head = self._git.commit("HEAD")
        self._vms_paths = self._git.changes(commits.base, commits.commit).keys()
        self._conflicts: list[str] = []

    def steps(self) -> list[list[str]]:
        """The git commands, each of which must succeed."""
        head = self._head
        target = self._commits.commit
        if head and self._git.contains(head, target):
            return [["merge", "--ff-only", target]]  # which says that there is nothing to do
        if head and not self._git.contains(target, head):
            target = self._merge(head)
        changes = self._git.changes(head, target)
        outdated = self._outdated_files(changes, target)
        clashing = {
            path: staged.new
            for path, staged in self._git.staged_changes(head).items()
            if path in changes and staged.new != outdated.get(path, changes[path].new)
        }
        before = self._tree_with(head, clashing)
        after = self._tree_with(target, outdated)

        # Given two trees, read-tree carries every other staged change over, and refuses if one is in the way.
        steps = [
            ["read-tree", "-nmi", self._short(before), self._short(after)],
            ["update-ref", "-m", f"merge {self._commits.branch}", "HEAD", self._short(target), self._short(head or "")],
        ]
        if clashing:
            message = f"staged before {self._commits.branch} was merged"
            steps.append(["stash", "store", "-m", message, self._short(self._stash_of(before, message))])
        steps.append(["read-tree", "-mi", self._short(before), self._short(after)])
        if outdated:
            steps.append(["update-index", "-q", "--refresh"])
            steps.append(["read-tree", "-mu", self._short(after), self._short(target)])
        if self._conflicts:
            steps.append(["--no-pager", "log", "-1", "--format=%B"])
        return steps

    def _short(self, object_id: str) -> str:
        if object_id == self._git.empty_tree:  # git knows it only in full, since it need not be stored
            return object_id
        return object_id[:_SHORT_ID_LENGTH]

    def _merge(self, head: str) -> str:
        """A merge commit, made path by path as the pull merged the files."""
        tip = self._commits.commit
        # Measured from the common ancestor, what an amend took out would look like our own work, and come back.
        fork = self._commits.rewritten or self._git.text("merge-base", head, tip, may_find_nothing=True) or None
        ours = self._git.changes(fork, head)
        entries = {}
        for path, theirs in self._git.changes(fork, tip).items():
            if path in ours and ours[path].new != theirs.new:
                entries[path] = self._merge_entry(path, theirs.old, ours[path].new, theirs.new)
            else:
                entries[path] = theirs.new
        message = f"Merge branch '{self._commits.branch}'\n"
        if self._conflicts:
            message += "\nThese had conflicts. The VM's side was taken in files that it changed, and ours in others:\n"
            message += "".join(f"\t{printable(path, keep='')}\n" for path in self._conflicts)
        return self._new_commit(self._tree_with(head, entries), [head, tip], message)

    def _merge_entry(self, path: str, base: GitEntry, ours: GitEntry, theirs: GitEntry) -> GitEntry:
        """A conflict is settled as it is in the folder, where a pull never took the VM's side unasked."""
        takes_theirs = path in self._vms_paths
        if base.is_file and ours.is_file and theirs.is_file:
            files = [self._blob_file(name, entry) for name, entry in (("ours", ours), ("base", base), ("vm", theirs))]
            merged = run_git(self._git.root, "merge-file", "-p", *files)
            if merged.returncode:
                self._conflicts.append(path)
                merged = run_git(self._git.root, "merge-file", "-p", "--theirs" if takes_theirs else "--ours", *files)
            if merged.returncode == 0:  # as it is unless they are binary
                mode = ours.mode if theirs.mode == base.mode else theirs.mode
                return GitEntry(mode, self._git.text("hash-object", "-w", "--stdin", feed=[merged.stdout]))
        else:
            self._conflicts.append(path)
        return theirs if takes_theirs else ours

    def _blob_file(self, name: str, entry: GitEntry) -> str:
        path = os.path.join(self._scratch, name)
        with open(path, "wb") as file:
            file.writelines(self._git.stream("cat-file", "blob", entry.object_id))
        return path

    def _outdated_files(self, changes: Mapping[str, GitChange], target: str) -> dict[str, GitEntry]:
        """The files that the command must write after all, each with the committed version that the folder has.

        They lack only what the user committed: on the branch that was sent, if this is another, or in a file that a
        forced pull replaced. What the VM changed and the pull left out, the command leaves out too.
        """
        versions = {path: change.old for path, change in changes.items() if path not in self._vms_paths}
        for path, change in self._git.changes(self._commits.commit, target).items():
            if path in changes and path in self._vms_paths:
                versions[path] = change.old
        versions = {path: entry for path, entry in versions.items() if path.rpartition("/")[2] != CONFIG_FILE}
        if not versions:
            return {}
        self._fill_scratch_index(None, versions)
        self._scratch_git.text("update-index", "-q", "--refresh")
        edited = set(self._scratch_git.fields("diff-files", "-z", "--name-only"))
        for path, entry in versions.items():
            if not entry.exists and os.path.lexists(os.path.join(self._git.root, path)):
                edited.add(path)
        return {path: entry for path, entry in versions.items() if path not in edited}

    def _fill_scratch_index(self, commit: str | None, entries: Mapping[str, GitEntry]) -> None:
        remove_file(self._index_path)
        self._scratch_git.text("read-tree", "--no-sparse-checkout", commit or self._git.empty_tree)
        rows = sorted(f"{entry.mode} {entry.object_id}\t{path}" for path, entry in entries.items())  # removals first
        self._scratch_git.text("update-index", "-z", "--index-info", feed=[nul_joined(rows)])

    def _tree_with(self, commit: str | None, entries: Mapping[str, GitEntry]) -> str:
        """What stands for a commit's tree with these entries in place of its own."""
        if commit and not entries:
            return commit
        self._fill_scratch_index(commit, entries)
        return self._scratch_git.text("write-tree", "--missing-ok")

    def _stash_of(self, tree: str, message: str) -> str:
        """A stash entry has two parents: the commit that it was made on, and one that holds the index."""
        head = self._head or self._new_commit(self._git.empty_tree, [], message)
        index = self._new_commit(tree, [head], message)
        return self._new_commit(tree, [head, index], message)

    def _new_commit(self, tree: str, parents: Sequence[str], message: str) -> str:
        words = ["commit-tree", "--no-gpg-sign", f"{tree}^{{tree}}"]
        for parent in parents:
            words += ["-p", parent]
        feed = [message.encode()]
        try:
            return self._git.text(*words, feed=feed)
        except SyncError:  # git does not know who the user is
            identity: dict[str, str] = {}
            for role in ("AUTHOR", "COMMITTER"):
                identity |= {f"GIT_{role}_NAME": NEUTRAL_NAME, f"GIT_{role}_EMAIL": NEUTRAL_EMAIL}
            return HostGit(self._git.root, identity).text(*words, feed=feed)


# ── Project ─────────────────────────────────────────────────────────────────────────────────────
# A folder with its options, and what a scan finds in it.

# A key in a file of its own, in PEM's, PuTTY's or age's form, or in a cloud account's JSON. Source code that merely
# mentions one does not start this way.
_KEY_FILE_STARTS = (
    *(b"-----BEGIN", b"---- BEGIN", b"PuTTY-User-Key-File", b"AGE-SECRET-KEY-", b"# created:", b"{"),
    *(b"Bag Attributes", b"Key Attributes", b"Certificate:", b"subject=", b"Private-Key:", b"RSA Private-Key:"),
)
_KEY_TEXT = rb'(?m)(^|"private_key" *: *")----[- ]BEGIN [A-Z0-9 ]*PRIVATE KEY|^PuTTY-User-Key-File|^AGE-SECRET-KEY-'
_SETTLED_NS = 50_000_000  # after which another change to a file is sure to show in its times
_SETTLED_COARSELY_NS = 2_100_000_000  # the same, where times are kept in whole seconds or worse


def _holds_private_key(start: bytes) -> bool:
    text = start[: 32 * KIB].lstrip(b"\xef\xbb\xbf \t\r\n")
    return text.startswith(_KEY_FILE_STARTS) and re.search(_KEY_TEXT, text) is not None


@record
class ScanCache:
    """What was read of each path, so that a file is read again only when its stamp, a hash of its stat, changes."""

    stamps: dict[str, int]
    entries: Listing
    private_keys: frozenset[str]


@record
class Snapshot:
    """A project as one scan found it: what travels, and why each other path does not. Neither is changed later."""

    listing: Listing
    left_out: dict[str, str]


class _Walk:
    """One pass over a project's folders, which reads no file. Raises SyncError as soon as it passes a limit."""

    def __init__(self, selection: Selection) -> None:
        self.stamps: dict[str, int] = {}
        self.left_out: dict[str, str] = {}
        self._selection = selection
        self._began_ns = time.time_ns()
        self._total_bytes = 0
        self._pending = [""]
        while self._pending:
            folder = self._pending.pop()
            self._visit(folder)
            if len(self.stamps) > MAX_MEMBERS or self._total_bytes > MAX_TREE_BYTES:
                where = printable(folder or ".")
                message = f"{selection.root} passes the limit of {MAX_MEMBERS} files or 8 GiB in {where}"
                raise SyncError(message, "leave large folders home with --exclude")
        self.left_out = {path: reason for path, reason in self.left_out.items() if self._is_outermost(path)}

    def _is_outermost(self, path: str) -> bool:
        """Whether a path that stays home stands for all in it, and is not itself in one that does."""
        folder = path.rpartition("/")[0]
        return path not in self.stamps and (not folder or folder in self.stamps)

    def _visit(self, folder: str) -> None:
        try:
            self._list(folder)
        except FileNotFoundError:
            if not folder:
                raise
        except PermissionError:
            if not self._selection.scope(folder).reason:  # in one that stays home, we only hoped to find something
                raise

    def _list(self, folder: str) -> None:
        """By descriptor where possible, so that each stat looks up one name and not a whole path."""
        path = f"{self._selection.root}/{folder}"
        if sys.platform == "win32":
            self._take(folder, list(os.scandir(path)))
        else:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                self._take(folder, list(os.scandir(descriptor)))
            finally:
                os.close(descriptor)

    def _take(self, folder: str, items: Sequence[os.DirEntry[str]]) -> None:
        names = [item.name for item in items]
        scope = self._selection.scope(folder, names)
        sends_all = self._selection.sends_all(scope, names)
        travelling = [
            item for item in items if (sends_all and not item.is_dir(follow_symlinks=False)) or self._admit(scope, item)
        ]
        self._stamp(scope.prefix, travelling)
        if scope.reason and travelling:  # an included path needs its folders
            for parent in parent_names(scope.prefix):
                self.stamps[parent] = os.lstat(f"{self._selection.root}/{parent}").st_mode

    def _admit(self, scope: Scope, item: os.DirEntry[str]) -> bool:
        """Whether an item travels. A folder that may hold something which does is put down for a visit."""
        is_folder = is_folder_entry(item)
        reason = self._selection.reason_in(scope, item.name, is_folder)
        if is_folder and (not reason or self._selection.may_hold_included(scope.prefix + item.name, reason)):
            self._pending.append(scope.prefix + item.name)
        if reason:
            self.left_out[scope.prefix + item.name] = reason
        return not reason

    def _stamp(self, prefix: str, items: Sequence[os.DirEntry[str]]) -> None:
        stamps = self.stamps
        settled_ns = self._began_ns - _SETTLED_NS
        settled_coarsely_ns = self._began_ns - _SETTLED_COARSELY_NS
        total_bytes = 0
        for item in items:
            try:
                found = item.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            mode = found.st_mode
            if stat.S_ISDIR(mode):
                stamps[prefix + item.name] = mode
                continue
            size = found.st_size
            total_bytes += size
            changed_ns = found.st_ctime_ns
            if changed_ns < settled_coarsely_ns or (changed_ns < settled_ns and changed_ns % 1_000_000):
                stamps[prefix + item.name] = hash((found.st_ino, mode, size, found.st_mtime_ns, changed_ns))
            else:  # a further change might not show, so this stamp must never match
                stamps[prefix + item.name] = self._began_ns
        self._total_bytes += total_bytes


def refuse_git_folder(selection: Selection) -> None:
    """Raise InvalidArgError if .git is included, which beside a history would bring the config that it leaves out."""
    if selection.is_included(".git"):
        hint = "--git sends the history without your config, hooks and remotes; drop the include, or --git"
        raise InvalidArgError("--git cannot go with an include that names .git", hint)


class Project:
    """A local folder as it is uploaded. Giving one, and not a path, to several calls spares reading it again.

    Its options come from the arguments, and from the folder's own microvm.toml and the one in `options.config`.
    Those files are trusted less: see "Selection". Any thread may use it, with any number of VMs.
    """

    def __init__(
        self,
        root: PathLike,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        *,
        options: ProjectOptions | None = None,
    ) -> None:
        self.root = os.path.realpath(root)
        if not os.path.isdir(self.root):
            raise SyncError(f"{os.fspath(root)} is not a directory")
        typed = ProjectOptions(include=include, exclude=exclude)
        options = options or ProjectOptions()
        self.options = replace(
            options, include=[*options.include, *typed.include], exclude=[*options.exclude, *typed.exclude]
        )
        self.opened_at_ns = time.time_ns()
        self.config_files = self._config_files()
        self.from_files = self._read_config_files()
        self.cache = ScanCache({}, Listing(), frozenset())
        self.left_out: Mapping[str, str] = {}  # why each path stayed home, in the last scan
        self.path_count = 0  # how many travelled

    def _config_files(self) -> list[str]:
        """The one that was asked for comes last, since its `include` and `git` count for more."""
        if self.options.no_config:
            return []
        paths = []
        if os.path.isfile(own := os.path.join(self.root, CONFIG_FILE)):
            paths.append(own)
        if self.options.config:
            paths.append(os.fspath(self.options.config))
        return list(dict.fromkeys(map(os.path.realpath, paths)))

    def _read_config_files(self) -> ProjectOptions:
        merged = ProjectOptions()
        for path in self.config_files:
            settings = project_settings(path)
            excluded = [*merged.exclude, *settings.exclude]
            merged = replace(merged, **given(settings))
            merged.exclude = excluded
        return merged

    @property
    def wants_git(self) -> bool:
        """Whether its history is to go to the VM too."""
        return bool(given(self.options).get("git", self.from_files.git))

    def check(self) -> None:
        """Raise whatever a sync to a new VM would, as far as that can be known without one. It scans the folder."""
        selection = Selection(self.root, self.options, self.from_files)
        if self.wants_git:
            refuse_git_folder(selection)
            check_history(self.root, selection.bars_from_history)
        self.scan(selection)

    def scan(self, selection: Selection) -> Snapshot:
        """The project as it is now, reading only the files whose stat has changed. Raises SyncError."""
        with local_files("read the project"):
            walk = _Walk(selection)
            cache = self.cache
            if walk.stamps != cache.stamps:
                cache = self.cache = self._read_changes(walk.stamps, cache)
            kept_home = [path for path in cache.private_keys if not selection.sends_private_key(path)]
        listing = cache.entries
        if kept_home:
            listing = Listing(listing)
            for path in kept_home:
                del listing[path]
                walk.left_out[path] = CREDENTIAL
        self.left_out = walk.left_out
        self.path_count = len(listing)
        return Snapshot(listing, walk.left_out)

    def _read_changes(self, stamps: dict[str, int], old: ScanCache) -> ScanCache:
        entries = Listing()
        keys = {path for path in old.private_keys if stamps.get(path) == old.stamps.get(path)}

        def note_if_key(start: bytes) -> None:
            if _holds_private_key(start):
                keys.add(path)

        for path, stamp in stamps.items():
            if old.stamps.get(path) == stamp and path in old.entries:
                entries[path] = old.entries[path]
                continue
            entry = local_entry(f"{self.root}/{path}", note_if_key)
            if entry and entry.kind != OTHER:
                entries[path] = entry.code
        return ScanCache(stamps, entries, frozenset(keys))


# ── Baselines ───────────────────────────────────────────────────────────────────────────────────
# What is remembered between transfers. It is all on this machine, since the VM's word cannot be trusted for it.

_LOCK_PATIENCE_SEC = 3600


def folder_key(text: str) -> str:
    """A short name for a path, fit for a file's."""
    return sha256_hex(os.fsencode(text))[:16]


@contextlib.contextmanager
def exclusively(state: str, name: str) -> Iterator[None]:
    """Hold a lock of the state directory, waiting for any other process or thread that has it."""
    lock = FileLock(state, name)
    if not lock.acquire(_LOCK_PATIENCE_SEC):
        raise RetryableError("another transfer of this folder has not ended", "run the command again")
    try:
        yield
    finally:
        lock.release()


def names_in_patches(state: str, pattern: str) -> list[re.Match[str]]:
    """The matches of a pattern among the names in the state directory's patches/."""
    try:
        names = os.listdir(os.path.join(state, "patches"))
    except OSError:
        return []
    return list(filter(None, (re.fullmatch(pattern, name) for name in names)))


class Baseline:
    """What one folder and one VM last agreed on. It is used only inside `opened`.

    Before a sync sends anything, `pending` says on disk what it is about to write. So after an interruption each of
    those paths holds either its entry in `agreed` or that one, and a look at the VM tells which.
    """

    def __init__(self, state: str, microvm_id: str, workspace: str, root: str) -> None:
        key = folder_key(f"{workspace}\0{root}")
        self.name = f"{microvm_id}-{key}"
        self.staging_folder = os.path.join(state, "patches", f"incoming-{folder_key(self.name)}")
        self._state = state
        self._root = root
        self._path = os.path.join(sync_folder(state, microvm_id), f"{key}.json")
        self._pending_path = os.path.join(sync_folder(state, microvm_id), f"{key}.pending")
        self._read_stamp: object = "never read"
        self.opened_at_ns = 0  # when the last sync's project was opened, which is when its run began
        self.pending: dict[str, str | None] = {}

    @property
    def exists(self) -> bool:
        """Whether the two have ever agreed on anything."""
        return os.path.exists(self._path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Hold its lock, having read whatever another process has saved since."""
        with exclusively(self._state, f"sync-{folder_key(self.name)}"):
            if file_stamp(self._path) != self._read_stamp:
                self._load()
            self.pending = saved_json(self._pending_path) or {}
            try:
                yield
            except BaseException:
                self._read_stamp = "changed in memory, perhaps"
                raise

    def _load(self) -> None:
        self._read_stamp = file_stamp(self._path)
        saved = saved_json(self._path) or {}
        if saved.get("version") == 1:
            saved = self._from_version_1(saved)
        self.instance: str | None = saved.get("instance")  # the daemon's name for its current life
        self.agreed = Listing(saved.get("agreed", {}))
        self.artifacts = Listing(saved.get("artifacts", {}))  # what was last brought home by a glob, by its path here
        self.included: list[str] = saved.get("included", [])  # the globs that have ever sent something
        self.stayed_home: list[str] = saved.get("stayedHome", [])
        self.history: Json | None = saved.get("history")  # the git history that was sent, if any
        self.opened_at_ns = max(self.opened_at_ns, saved.get("openedAtNs", 0))
        entries = Listing(saved.get("scanned", self.agreed))
        self.cache = ScanCache(dict(zip(entries, saved.get("stamps", ()))), entries, frozenset(saved.get("keys", ())))

    def _from_version_1(self, saved: Json) -> Json:
        """Its folders have no modes, and are taken to have had today's. Its stamps are of no use."""
        agreed = dict(saved.get("uploaded", {}))
        for path in [path for path, code in agreed.items() if code == "d"]:
            entry = local_entry(f"{self._root}/{path}") if os.path.isdir(f"{self._root}/{path}") else None
            agreed[path] = entry.code if entry and entry.kind == FOLDER else "d:755"
        return {"instance": saved.get("instance"), "agreed": agreed}

    def save(self, settles: bool = True) -> None:
        """Write it down, which as a rule `settles` whatever was pending. Raises PreconditionError."""
        fields: Json = {
            "version": 2,
            "instance": self.instance,
            "agreed": self.agreed,
            "artifacts": self.artifacts,
            "included": self.included,
            "stayedHome": self.stayed_home,
            "history": self.history,
            "openedAtNs": self.opened_at_ns,
            "keys": sorted(self.cache.private_keys),
        }
        # Equal tables are written once, and stamps in their entries' order, so that no path is parsed twice.
        scanned = self.agreed
        if self.cache.entries != self.agreed:
            fields["scanned"] = scanned = self.cache.entries
        fields["stamps"] = [self.cache.stamps.get(path) for path in scanned]
        save_json(self._path, fields, indent=None)
        self._read_stamp = file_stamp(self._path)
        if settles:
            self.pending = {}
            remove_file(self._pending_path)

    def intend(self, pending: Mapping[str, str | None]) -> None:
        """Write down what a sync is about to do, or raise PreconditionError so that it does not."""
        self.pending = dict(pending)
        save_json(self._pending_path, self.pending, indent=None)

    def meet(self, instance: str | None) -> bool:
        """Take the daemon's name for its life, or None if the workspace is gone. True if that voids the baseline."""
        is_void = self.instance is not None and self.instance != instance
        if is_void or instance is None:
            self.agreed = Listing()
            self.history = None
        self.instance = instance
        return is_void


def discard_abandoned_staging(state: str) -> None:
    """Delete the downloads that killed processes left. Each is in use only while its baseline's lock is held."""
    for name in names_in_patches(state, r"incoming-(?P<key>[0-9a-f]{16})"):
        lock = FileLock(state, f"sync-{name['key']}")
        if lock.acquire():
            try:
                remove_flat_folder(os.path.join(state, "patches", name[0]))
            finally:
                lock.release()


class VmExclusions:
    """What was ever excluded from one VM, by any folder. It stays so until it is included by name."""

    def __init__(self, state: str, microvm_id: str) -> None:
        self._state = state
        self._folder = sync_folder(state, microvm_id)
        self._path = os.path.join(self._folder, "exclusions")
        self._lock_name = f"exclusions-{folder_key(microvm_id)}"

    def _read(self) -> Json:
        saved = saved_json(self._path)
        if saved is not None:
            return {"globs": saved.get("globs", []), "paths": saved.get("paths", [])}
        baselines = (saved_json(path) or {} for path in json_files(self._folder))  # version 1 kept them there
        return {"globs": [glob for baseline in baselines for glob in baseline.get("exclude", ())], "paths": []}

    def remember(self, excluded: PathGlobs) -> None:
        """Add these. Raises PreconditionError if they cannot be written down."""
        with exclusively(self._state, self._lock_name):
            known = self._read()
            updated = {
                "globs": list(dict.fromkeys([*known["globs"], *excluded.for_any_folder()])),
                "paths": list(dict.fromkeys([*known["paths"], *excluded.on_this_machine()])),
            }
            if updated != known or not os.path.exists(self._path):
                save_json(self._path, updated)

    def globs_for(self, root: str) -> list[str]:
        """All of them, as globs for the project at `root`, which may lie above or below the one that gave them."""
        known = self._read()
        globs: list[str] = known["globs"]
        root = root.replace(os.sep, "/").rstrip("/")
        for path in known["paths"]:
            if is_within(root, [path]):
                globs.append("*")
            elif path.startswith(root + "/"):
                globs.append(path.removeprefix(root))
        return globs


class Holds:
    """The paths of one folder that stayed home until a VM changed the rules, and why they did.

    They stay home from every VM until they are included by name, so that no VM can fetch them by editing .gitignore.
    """

    def __init__(self, state: str, root: str) -> None:
        self._root = root
        self._path = os.path.join(state, "holds", f"{folder_key(root)}.json")
        self.reasons: dict[str, str] = (saved_json(self._path) or {}).get("held", {})

    def of_other_folders(self) -> dict[str, str]:
        """The paths of this folder that are held for a folder above it or within it."""
        reasons = {}
        top = self._root.replace(os.sep, "/") + "/"
        for file in json_files(os.path.dirname(self._path)):
            saved = (saved_json(file) or {}) if file != self._path else {}
            other = saved.get("folder", "").replace(os.sep, "/")
            for path, reason in saved.get("held", {}).items():
                if f"{other}/{path}".startswith(top):
                    reasons[f"{other}/{path}".removeprefix(top)] = reason
        return reasons

    def add(self, left_out: Mapping[str, str]) -> None:
        """Hold these too, and let go of any that no longer exist."""
        kept = {path: reason for path, reason in self.reasons.items() if os.path.lexists(f"{self._root}/{path}")}
        self._save({**left_out, **kept})

    def release(self, include: PathGlobs) -> None:
        """Let go of those that the user has included."""
        if include:
            self._save({path: reason for path, reason in self.reasons.items() if not include.matches(path)})

    def _save(self, reasons: dict[str, str]) -> None:
        if reasons != self.reasons:
            save_json(self._path, {"version": 1, "folder": self._root, "held": reasons}, indent=None)
            self.reasons = reasons


# ── Writing files ───────────────────────────────────────────────────────────────────────────────
# The only code by which a pull, an artifact or an undo changes a project. It does all of its steps, or none.
#
#   1. Each new file is put beside its place, under a scratch name. A full disk or a mount point shows here.
#   2. Step by step: what is there is checked against what was found, then kept, then replaced by a rename.
#      Deletions come last, but for those that make room.
#   3. If a step fails, or finds something else there, the ones before it are taken back.
#
# A process that is killed takes nothing back. Each path is then as it was or as it should be, but for one that was
# emptied to turn a file into a folder or the reverse. A journal lets the next writer put a folder in that gap.


def _try_link(source: str, target: str) -> bool:
    """A hard link costs no space, and also catches what a program that has the file open writes to it later."""
    try:
        if os.stat(source).st_nlink == 1:  # or a write under another name would change our copy
            os.link(source, target)
            return True
    except FileExistsError:
        raise
    except OSError:  # it is another file system, or one that has no links
        pass
    return False


def _fingerprint(path: str) -> tuple[int, ...] | None:
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _swaps_folder_and_file(step: Step) -> bool:
    """No rename can do that, so the path is empty for a moment. A link counts as a file."""
    return bool(step.found and step.wanted) and is_a(step.found, FOLDER) != is_a(step.wanted, FOLDER)


def _in_safe_order(steps: Sequence[Step]) -> list[Step]:
    """Steps that each only remove, or only put. Nothing is removed early unless something else needs its place."""
    removals = []
    puts = []
    for step in sorted(steps, key=lambda step: step.path):
        if step.wanted is None:
            removals.append(step)
        elif _swaps_folder_and_file(step):
            removals.append(replace(step, wanted=None))
            puts.append(replace(step, found=None))
        else:
            puts.append(step)
    taken = {step.path.casefold() for step in puts if step.found is None}  # some systems ignore letter case
    early = []
    late = []
    for step in reversed(removals):
        is_in_the_way = any(name.casefold() in taken for name in (*parent_names(step.path), step.path))
        if is_in_the_way:
            early.append(step)
        else:
            late.append(step)
    return [*early, *puts, *late]


class FolderWriter:
    """Changes one local folder, while holding its lock. No link in it is ever followed."""

    def __init__(self, state: str, root: str) -> None:
        self.root = root
        self._state = state
        self._journal = os.path.join(state, "patches", f"{folder_key(root)}.scratch")
        self._scratch: dict[str, str] = {}  # the new content that waits beside each path

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder's lock, having cleared up after any process that was killed in it."""
        with exclusively(self._state, f"folder-{folder_key(self.root)}"):
            self._clear_up()
            try:
                yield
            finally:
                self._clear_up()

    def tidy(self) -> None:
        """Clear up after a killed process, if there was one."""
        if os.path.exists(self._journal):
            with self.opened():
                pass

    def _clear_up(self) -> None:
        journal = saved_json(self._journal) or {}
        for path in journal.get("scratch", ()):
            remove_file(path)
        for name, mode in journal.get("gaps", {}).items():
            with contextlib.suppress(OSError):  # as when there is no gap
                if not Destination(self.root).blocker(name):
                    os.mkdir(f"{self.root}/{name}", mode)
        remove_file(self._journal)

    def apply(self, steps: Sequence[Step], contents: Mapping[str, str], keep_in: str) -> None:
        """Do the steps, with a file of `contents` for each path that needs one. What they displace goes to `keep_in`.

        Raises SyncError, having changed nothing, if it cannot, or if a path is no longer as it was found.
        """
        ordered = _in_safe_order(steps)
        done: list[Step] = []
        with local_files(f"write into {self.root}, so nothing was changed"):
            self._write_journal(steps)
            for step in ordered:
                self._place(step, contents)
            try:
                for step in ordered:
                    done.append(step)
                    self._do(step, keep_in)
            except BaseException:
                self._take_back(done, keep_in)
                raise

    def _write_journal(self, steps: Sequence[Step]) -> None:
        """It names a scratch file for taking each step back too, since by then the disk may be full."""
        real_folders: set[str] = set()
        self._scratch = {step.path: scratch_beside(self._nearest_place(step.path, real_folders)) for step in steps}
        gaps = {}
        for step in filter(_swaps_folder_and_file, steps):
            folder = step.found if is_a(step.found, FOLDER) else step.wanted
            assert folder
            gaps[step.path] = folder.mode or 0o700
        save_json(self._journal, {"scratch": list(self._scratch.values()), "gaps": gaps}, indent=None)

    def _place(self, step: Step, contents: Mapping[str, str]) -> None:
        if not (step.wanted and step.needs_content):
            return
        scratch = self._scratch[step.path]
        if step.wanted.kind == LINK:
            os.symlink(step.wanted.content, scratch)
        elif step.wanted.kind == FILE:
            if not _try_link(contents[step.path], scratch):
                shutil.copy2(contents[step.path], scratch)
            os.chmod(scratch, step.wanted.mode or 0o600)

    def _nearest_place(self, path: str, real_folders: set[str]) -> str:
        """A path, or the first of its parents that is not a real folder yet: what is beside it is on its disk."""
        for parent in parent_names(path):
            if parent not in real_folders:
                if not os.path.isdir(f"{self.root}/{parent}") or os.path.islink(f"{self.root}/{parent}"):
                    return f"{self.root}/{parent}"
                real_folders.add(parent)
        return f"{self.root}/{path}"

    def _do(self, step: Step, keep_in: str | None) -> None:
        path = f"{self.root}/{step.path}"
        is_blocked = Destination(self.root).blocker(step.path, create=step.wanted is not None)
        before = _fingerprint(path)
        current = None if is_blocked else local_entry(path)
        is_as_found = current == step.found or (os.name == "nt" and same_content(current, step.found))
        if is_blocked or not is_as_found:
            raise self._changed_meanwhile(step)
        if keep_in and current and current.kind != FOLDER and not same_content(current, step.wanted):
            self._keep(step.path, current, keep_in)
        if not is_a(current, FOLDER) and _fingerprint(path) != before:  # it changed while it was being read
            raise self._changed_meanwhile(step)

        if step.wanted is None:
            self._remove(step)
        elif step.needs_content and step.wanted.kind != FOLDER:
            os.replace(self._scratch[step.path], path)
        else:
            if step.needs_content:
                os.mkdir(path, step.wanted.mode or 0o700)
            os.chmod(path, step.wanted.mode or 0o700)

    def _keep(self, path: str, entry: Entry, keep_in: str) -> None:
        kept = os.path.join(keep_in, path)
        if not os.path.isdir(os.path.dirname(kept)):
            os.makedirs(os.path.dirname(kept), 0o700)
        if entry.kind == LINK:
            os.symlink(entry.content, kept)
        elif not _try_link(f"{self.root}/{path}", kept):
            scratch = scratch_beside(keep_in)  # or an undo could put back half of a copy
            shutil.copy2(f"{self.root}/{path}", scratch)
            os.replace(scratch, kept)

    def _remove(self, step: Step) -> None:
        path = f"{self.root}/{step.path}"
        if not is_a(step.found, FOLDER):
            os.unlink(path)
            return
        try:
            os.rmdir(path)
        except OSError:  # one that still holds something, or is a mount point, stays
            if os.path.lexists(self._scratch[step.path]):  # but then the file that waits for its place has none
                raise

    @staticmethod
    def _changed_meanwhile(step: Step) -> SyncError:
        message = f"nothing was written, because {printable(step.path)} changed here meanwhile"
        return SyncError(message, "run the command again", conflicts=[step.path])

    def _take_back(self, done: Sequence[Step], kept_in: str) -> None:
        """Each step that did happen, and whose result is still there, is reversed. One failure stops no other."""
        for scratch in self._scratch.values():
            remove_file(scratch)
        for step in reversed(done):
            back = Step(step.path, step.found, found=step.wanted, wanted=step.found)
            with contextlib.suppress(OSError, MicrovmError):
                self._place(back, {step.path: os.path.join(kept_in, step.path)})
                self._do(back, keep_in=None)


# ── Undo ────────────────────────────────────────────────────────────────────────────────────────
# Each pull, and each undo, has a folder under patches/ that holds the files it displaced, at their own paths.
# A pull's also has index.json, written first, with each path's entry before and after.

MAX_KEPT_COUNT = 20  # for each project
MAX_KEPT_BYTES = 2 * GIB  # for each project, though its latest, and its latest pull, are kept whatever their size
MAX_KEPT_DAYS = 30
_KEPT_NAME = r"(?P<key>[0-9a-f]{16})-(?P<time_ns>\d+)-(?P<size>\d+)"


class Kept:
    """The displaced files of one pull or undo, in `files`. They are deleted once they pass the limits above."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.files = os.path.join(path, "files")
        self.index = os.path.join(path, "index.json")

    @staticmethod
    def make(state: str, root: str, size: int) -> Kept:
        """A new one for a project, which will hold about `size` bytes."""
        kept = Kept(os.path.join(state, "patches", f"{folder_key(root)}-{time.time_ns()}-{size}"))
        with local_files("keep the files that are replaced"):
            os.makedirs(os.path.dirname(kept.path), 0o700, exist_ok=True)
            os.mkdir(kept.path, 0o700)
            os.mkdir(kept.files, 0o700)
        return kept

    @staticmethod
    def newest_first(state: str, root: str) -> list[Kept]:
        """All of a project's."""
        key = folder_key(root)
        return [Kept(os.path.join(state, "patches", name[0])) for name in _kept_names(state) if name["key"] == key]

    def discard(self) -> None:
        """Delete it, the index first, so that no undo takes what an interruption leaves of it for a whole pull."""
        remove_file(self.index)
        shutil.rmtree(self.path, ignore_errors=True)


def _kept_names(state: str) -> list[re.Match[str]]:
    return sorted(names_in_patches(state, _KEPT_NAME), key=lambda name: int(name["time_ns"]), reverse=True)


def discard_old_kept(state: str) -> None:
    """Delete whatever is past the limits, for every project."""
    oldest_ns = time.time_ns() - MAX_KEPT_DAYS * 86400 * 10**9
    sizes: dict[str, list[int]] = {}
    with_a_pull = set()
    for name in _kept_names(state):
        kept = Kept(os.path.join(state, "patches", name[0]))
        so_far = sizes.setdefault(name["key"], [])
        so_far.append(int(name["size"]))
        is_too_much = len(so_far) > MAX_KEPT_COUNT or (len(so_far) > 1 and sum(so_far) > MAX_KEPT_BYTES)
        if name["key"] not in with_a_pull and os.path.exists(kept.index):
            with_a_pull.add(name["key"])
            is_too_much = False
        if is_too_much or int(name["time_ns"]) < oldest_ns:
            kept.discard()


def _displaced_bytes(root: str, steps: Iterable[Step]) -> int:
    total = 0
    for step in steps:
        if is_a(step.found, FILE) and not same_content(step.found, step.wanted):
            with contextlib.suppress(OSError):
                total += os.lstat(f"{root}/{step.path}").st_size
    return total


def _code_of(entry: Entry | None) -> str | None:
    return entry.code if entry else None


def _entry_of(code: str | None) -> Entry | None:
    return Entry.parse(code) if code else None


@record
class UndoNote:
    """What an undo needs beside the files: which baseline the pull changed, and the run that it was part of."""

    microvm_id: str
    workspace: str
    group: str


def write_undoably(
    state: str, root: str, steps: Sequence[Step], contents: Mapping[str, str], base: Listing, note: UndoNote
) -> Kept:
    """`FolderWriter.apply`, such that `undo_pull` can take it back. `base` is the baseline before it."""
    writer = FolderWriter(state, root)
    with writer.opened():
        kept = Kept.make(state, root, _displaced_bytes(root, steps))
        rows = {
            step.path: {
                "before": _code_of(step.found),
                "after": _code_of(step.wanted),
                "baseBefore": base.get(step.path),
                "baseAfter": _code_of(step.source),
            }
            for step in steps
        }
        try:
            save_json(kept.index, {"version": 1, "folder": root, **to_json(note), "paths": rows}, indent=None)
            writer.apply(steps, contents, kept.files)
        except BaseException:
            if _is_all_back(root, kept):
                kept.discard()
            raise
        discard_old_kept(state)
    return kept


def _is_all_back(root: str, kept: Kept) -> bool:
    """Whether each file that a failed pull displaced is in its place again."""
    with contextlib.suppress(OSError, SyncError):
        displaced = {path: local_entry(f"{kept.files}/{path}") for path in local_names(kept.files)}
        files = [path for path in displaced if not is_a(displaced[path], FOLDER)]
        return all(same_content(entry_here(root, path), displaced[path]) for path in files)
    return False


@record
class UndoReport:
    """What an undo changed. `kept_in` is the folder that now has the files which it displaced."""

    changes: list[Change]
    kept_in: str


def undo_pull(local_dir: PathLike, *, force: bool = False, state_dir: PathLike | None = None) -> UndoReport:
    """Take back the last pull into a folder; each further call takes back the one before. It needs no VM.

    A file that was edited after the pull is left, and once the rest is done SyncError lists those in
    `data["conflicts"]`. `force` replaces them too. Whatever an undo displaces is kept, as a pull's is.
    """
    state = state_root(state_dir)
    root = os.path.realpath(local_dir)
    pulls = [kept for kept in Kept.newest_first(state, root) if os.path.exists(kept.index)]
    if not pulls:
        message = f"{state} has no pull into {printable(root)} to undo"
        raise PreconditionError(message, f"the last {MAX_KEPT_COUNT} are kept, for {MAX_KEPT_DAYS} days")
    undos = []
    first_group = (saved_json(pulls[0].index) or {}).get("group")
    for pull in pulls:
        index = saved_json(pull.index) or {}
        if index.get("group") != first_group:
            break
        undos.append(_Undo(state, root, pull, index))
    reports = [undo.run(force) for undo in undos]
    if unfinished := [undo for undo in undos if undo.stuck]:
        raise _left_undone(unfinished)
    return UndoReport([change for report in reports for change in report.changes], reports[-1].kept_in)


def _left_undone(undos: Sequence[_Undo]) -> SyncError:
    stuck = sorted({path for undo in undos for path in undo.stuck})
    remedy = "--force puts them back, and keeps yours"
    if in_the_way := sorted({path for undo in undos for path in undo.in_the_way}):
        remedy = f"move {some_of(in_the_way)} aside, and add --force"
    message = f"the pull was undone, but for what changed here after it: {some_of(stuck)}"
    return SyncError(message, f"the earlier versions are in {undos[-1].pull.files}; {remedy}", conflicts=stuck)


class _Undo:
    """The conflict rule once more: what the pull wrote is the base, and what it displaced is the source."""

    def __init__(self, state: str, root: str, pull: Kept, index: Json) -> None:
        if not index:
            raise SyncError(f"{pull.index} is damaged", f"copy what you need from {pull.files}, and delete that file")
        self._state = state
        self._root = root
        self.pull = pull
        self._index = index
        self._rows: Json = index["paths"]
        self.stuck: set[str] = set()  # the paths that it had to leave
        self.in_the_way: set[str] = set()  # what would stop it even by force

    def run(self, force: bool) -> UndoReport:
        """Do as much of it as loses no later edit."""
        note = from_json(UndoNote, self._index)
        baseline = Baseline(self._state, note.microvm_id, note.workspace, self._root)
        writer = FolderWriter(self._state, self._root)
        with baseline.opened(), writer.opened():
            with local_files(f"read {self._root}"):
                os.makedirs(self._root, exist_ok=True)
                steps = [self._step_back(path) for path in sorted(self._rows)]
                stuck = {step.path for step in steps if step.is_conflict and not force}
                stuck.update(obstructed(self._root, [step for step in steps if step.path not in stuck]))
                self.in_the_way = set(obstructed(self._root, steps).values())
            writes = [step for step in steps if step.writes and step.path not in stuck]
            displaced = Kept.make(self._state, self._root, _displaced_bytes(self._root, writes))
            contents = {step.path: os.path.join(self.pull.files, step.path) for step in writes}
            try:
                writer.apply(writes, contents, displaced.files)
            except BaseException:
                if _is_all_back(self._root, displaced):
                    displaced.discard()
                raise
            self._restore_baseline(baseline, self._rows.keys() - stuck)
            self._forget_all_but(stuck)
        self.stuck = stuck
        return UndoReport(changes_in(writes), displaced.files)

    def _step_back(self, path: str) -> Step:
        before = _entry_of(self._rows[path]["before"])
        after = _entry_of(self._rows[path]["after"])
        here = entry_here(self._root, path)
        needs_kept_file = is_a(before, FILE) and not same_content(before, after)
        if needs_kept_file and not os.path.lexists(os.path.join(self.pull.files, path)):
            return Step(path, before, here, here)  # the pull was killed before it got here
        return reconcile(path, after, before, here)

    def _restore_baseline(self, baseline: Baseline, paths: Iterable[str]) -> None:
        """So that the VM's changes are still there to be pulled, and the next sync does not revert them."""
        if baseline.instance is None and not baseline.agreed:
            return  # the VM is gone
        for path in paths:
            if baseline.agreed.get(path) == self._rows[path]["baseAfter"]:
                baseline.agreed.put(path, _entry_of(self._rows[path]["baseBefore"]))
        baseline.save(settles=False)

    def _forget_all_but(self, paths: set[str]) -> None:
        if not paths:
            self.pull.discard()
            return
        parents = {parent for path in paths for parent in parent_names(path)}  # a folder goes only once it is empty
        rows = {path: row for path, row in self._rows.items() if path in paths or path in parents}
        save_json(self.pull.index, self._index | {"paths": rows}, indent=None)


def entry_here(root: str, path: str) -> Entry | None:
    """What is at a path below a folder. Behind a link, or below a file, there is nothing."""
    if Destination(root).blocker(path):
        return None
    return local_entry(f"{root}/{path}")


def obstructed(root: str, steps: Sequence[Step]) -> dict[str, str]:
    """The paths of the steps that cannot be done even by force, each with what is in its way that no step removes."""
    wanted = {step.path: step.wanted for step in steps}
    folder = Destination(root)
    paths = {}
    for step in steps:
        if not step.writes:
            continue
        blocker = folder.blocker(step.path)
        if blocker and not is_a(wanted.get(blocker), FOLDER):
            paths[step.path] = blocker
        elif is_a(step.found, OTHER):
            paths[step.path] = step.path
        elif is_a(step.found, FOLDER) and step.needs_content:
            inside = (f"{step.path}/{name}" for name in local_names(folder.path(step.path)))
            if any(path not in wanted or wanted[path] for path in inside):
                paths[step.path] = step.path
    return paths


# ── Guest workspace ─────────────────────────────────────────────────────────────────────────────
# The VM's side of a transfer. It only reports what is at a path, and writes where what is expected is still there.
# The conflict rule is ours to apply. `sender` names a baseline, so that the daemon can end its unfinished sync.


@record
class Sighting:
    """What a look at the workspace found. `instance` names the daemon's life, and is None if there is no workspace."""

    instance: str | None
    entries: dict[str, Entry | None]


def refused_write(paths: Sequence[str]) -> ProtocolError:
    """The daemon's error for paths at which it did not find what was expected."""
    error = ProtocolError(f"these changed in the VM: {some_of(paths)}", conflicts=list(paths))
    error.slug = "sync_conflict"
    return error


def _checked_codes(codes: object) -> dict[str, str]:
    shape = re.compile(ENTRY_CODE, re.DOTALL)
    is_sound = isinstance(codes, dict) and all(
        len(path) < MAX_PATH and isinstance(code, str) and shape.fullmatch(code) for path, code in codes.items()
    )
    if not is_sound:
        raise ProtocolError("the daemon described the workspace in a form that makes no sense")
    assert isinstance(codes, dict)
    return codes


def _by_folder(listing: Listing) -> dict[str, dict[str, str]]:
    folders: dict[str, dict[str, str]] = {"": {}}
    for path, code in listing.items():
        folder, _, name = path.rpartition("/")
        folders.setdefault(folder, {})[name] = code
        if code.startswith("d"):
            folders.setdefault(path, {})
    return folders


def _folder_digest(codes: Mapping[str, str]) -> str:
    text = "".join(f"{name}\0{codes[name]}\0" for name in sorted(codes))
    return sha256_hex(os.fsencode(text))[:16]


def _joined(folders: Mapping[str, Mapping[str, str]]) -> Listing:
    """The reverse of `_by_folder`, of what can be reached from the top."""
    listing = Listing()
    pending = [""]
    while pending:
        folder = pending.pop()
        for name, code in folders.get(folder, {}).items():
            path = f"{folder}/{name}" if folder else name
            if not name or "/" in name or len(path) >= MAX_PATH or len(listing) > 2 * MAX_MEMBERS:
                raise ProtocolError("the daemon described the workspace in a form that makes no sense")
            listing[path] = code
            if code.startswith("d"):
                pending.append(path)
    return listing


def _with_folder_modes(listing: Listing, base: Listing) -> Listing:
    """A folder whose mode the daemon did not give has the one that it had."""
    for path in [path for path, code in listing.items() if code == "d"]:
        listing[path] = base[path] if is_a(base.entry(path), FOLDER) else "d:755"
    return listing


class GuestWorkspace:
    """The workspace at `path` in a VM whose daemon checks each write. Any thread may use it."""

    dates_edits = True  # whether a file that replaces another is dated on arrival, and so is newer than its builds
    takes_ignore_rules = True  # whether `skip` may tell folders by the slash after them

    def __init__(self, transport: Transport, dialect: Dialect, commands: Commands, files: Files, path: str) -> None:
        self.path = path
        self._transport = transport
        self._dialect = dialect
        self._commands = commands
        self._files = files

    @property
    def can_list(self) -> bool:
        """Whether `listing` works in this VM."""
        return True

    @contextlib.contextmanager
    def holding(self, paths: Sequence[str]) -> Iterator[str]:
        """The folder in the VM whose archive is the cheapest way to these files, for the length of a `with` block."""
        yield self.path

    def _ask(self, question: Json) -> Json | None:
        try:
            return self._transport.call("POST", "/v1/sync/changes", {"path": self.path}, question)
        except ProtocolError as error:
            if error.status != 404:
                raise
            return None

    def look(self, paths: Sequence[str], sender: str) -> Sighting:
        """What is at these paths."""
        answer = self._ask({"paths": list(paths), "sender": sender})
        if answer is None:
            return Sighting(None, dict.fromkeys(paths))
        found = Listing(_checked_codes(without_none(**conform(answer.get("found"), "Json", "found"))))
        return Sighting(conform(answer.get("instance"), "str", "instance"), {path: found.entry(path) for path in paths})

    def listing(self, base: Listing, skip: str, sender: str) -> tuple[str | None, Listing]:
        """The instance, and all that `skip` does not match. Only the folders that differ from `base` are sent."""
        folders = _by_folder(base)
        digests = {folder: _folder_digest(codes) for folder, codes in folders.items()}
        answer = self._ask({"folders": digests, "skip": skip, "sender": sender})
        if answer is None:
            return None, Listing()
        for folder, codes in conform(answer.get("folders"), "Json", "folders").items():
            folders[folder] = _checked_codes(codes)
        return conform(answer.get("instance"), "str", "instance"), _with_folder_modes(_joined(folders), base)

    def write(self, steps: Sequence[Step], archive: Iterable[bytes], instance: str | None, sender: str) -> str | None:
        """Do the steps, forcing those that are conflicts, and return the instance. `archive` has their new content.

        The ProtocolError's slug is "other_instance" if `instance` is not this workspace's, and "sync_conflict" if a
        path is not as its step found it. Some steps may have been done by then.
        """
        plan = {
            "set": {step.path: step.wanted.code if step.wanted else None for step in steps},
            "expect": {step.path: step.found.code if step.found else None for step in steps if not step.is_conflict},
            "instance": instance,
            "sender": sender,
        }
        line = json.dumps(plan, separators=(",", ":")).encode() + b"\n"
        query = self._files.upload_query(self.path)
        answer = self._files.upload("POST", "/v1/sync", query, itertools.chain([line], archive))
        return str(conform(answer.get("instance"), "str", "instance"))


_KIND_SCRIPT = """for p do
    if [ -L "$p" ]; then printf l; elif [ -d "$p" ]; then printf d; elif [ -f "$p" ]; then printf f
    elif [ -e "$p" ]; then printf o; else printf -- -; fi
done"""
# The daemon's start time, in the twenty-second field of its stat, tells one of its lives from another.
_INSTANCE_SCRIPT = '[ -d "$1" ] || exit 0; read -r s </proc/$PPID/stat; set -- ${s##*) }; echo "$PPID-${20}"'


class _PlainWorkspace(GuestWorkspace):
    """The same on upstream's daemon, or an earlier one of ours, by commands and plain uploads.

    A path is checked just before the writes, and not at the moment of its own. A look gives no modes.
    """

    dates_edits = False
    command_timeout = 60.0
    _may_have_manifest = True

    @property
    def _shell(self) -> FileCommands:
        return FileCommands(self._commands, self.path, self.command_timeout)

    @property
    def can_list(self) -> bool:
        """Upstream's daemon cannot, so the image must have the programs for it."""
        return self._dialect.has_sync_routes or FileCommands(self._commands, "/").are_available()

    @contextlib.contextmanager
    def holding(self, paths: Sequence[str]) -> Iterator[str]:
        """Upstream's daemon packs only whole folders, so the files are copied into one of their own."""
        if self._dialect.has_sync_routes:
            yield self.path
            return
        folder = f"/tmp/.microvm-pull-{fresh_id()}"
        shell = FileCommands(self._commands, self.path)
        try:
            shell.output(["mkdir", "-m", "700"], [folder])
            shell.output(["cp", "-RP", "--preserve=mode", "--parents", "-t", folder], paths, may_be_gone=True)
            yield folder
        finally:
            with contextlib.suppress(MicrovmError):
                shell.output(["rm", "-rf"], [folder])

    def _ask_earlier_daemon(self, skip: str) -> Json | None:
        """It lists how the workspace differs from a manifest there. With that removed, it lists everything."""
        if self._may_have_manifest:
            with contextlib.suppress(ProtocolError):
                self._files.remove(f"{self.path}/{MANIFEST}")
            self._may_have_manifest = False
        return self._ask({"skip": skip})

    def _instance(self) -> str | None:
        if self._dialect.has_sync_routes:
            answer = self._ask_earlier_daemon(skip=".*")
            return str(conform(answer.get("instance"), "str", "instance")) if answer else None
        argv = ["/bin/sh", "-c", _INSTANCE_SCRIPT, "sh", self.path]
        return self._commands.run_sync(RunSyncOptions(argv, cwd="/")).stdout.strip()[:64] or None

    def look(self, paths: Sequence[str], sender: str) -> Sighting:
        """What is at these paths."""
        instance = self._instance()
        if instance is None:
            return Sighting(None, dict.fromkeys(paths))
        entries = self._entries(paths)
        return Sighting(instance, {path: entries[path] for path in paths})

    def _entries(self, paths: Sequence[str]) -> dict[str, Entry | None]:
        """Of these paths, and of their parents."""
        names = sorted({name for path in paths for name in (*parent_names(path), path)})
        kinds = dict(
            zip(names, self._shell.output(["/bin/sh", "-c", _KIND_SCRIPT, "sh"], names).decode(errors="replace"))
        )
        for name in names:  # which come after their parents
            if kinds.get(name.rpartition("/")[0], "d") != "d":
                kinds[name] = "-"
        entries: dict[str, Entry | None] = dict.fromkeys(names)
        entries.update({name: Entry(FOLDER) for name in names if kinds.get(name) == "d"})
        entries.update({name: Entry(OTHER) for name in names if kinds.get(name) == "o"})
        files = [name for name in names if kinds.get(name) == "f"]
        entries.update({name: Entry(FILE, digest) for name, digest in self._shell.digests(files).items()})
        links = [name for name in names if kinds.get(name) == "l"]
        entries.update({name: Entry(LINK, target) for name, target in self._shell.link_targets(links).items()})
        return entries

    def listing(self, base: Listing, skip: str, sender: str) -> tuple[str | None, Listing]:
        """The instance, and all that `skip` does not match."""
        if not self._dialect.has_sync_routes:
            return self._list_by_commands(skip)
        self._may_have_manifest = True  # an earlier client may have written it again
        answer = self._ask_earlier_daemon(skip)
        if answer is None:
            return None, Listing()
        if answer.get("manifest"):
            raise RetryableError("another sync changed the workspace meanwhile", "run the command again")
        codes = _checked_codes(without_none(**conform(answer.get("changed"), "Json", "changed")))
        return conform(answer.get("instance"), "str", "instance"), _with_folder_modes(Listing(codes), base)

    def _list_by_commands(self, skip: str) -> tuple[str | None, Listing]:
        if not self.can_list:
            hint = "build the image with this project's agentd.py, or add GNU coreutils to it"
            raise PreconditionError("neither this VM's daemon nor its programs can list the workspace", hint)
        instance = self._instance()
        if instance is None:
            return None, Listing()
        shell = FileCommands(self._commands, self.path)
        is_skipped = re.compile(f"{re.escape(MANIFEST)}|{skip}", re.DOTALL).fullmatch
        found = shell.describe(shell.descendants(["."], is_skipped))
        digests = shell.digests([path for path, info in found.items() if info.type == "file"])
        listing = Listing()
        for path, info in found.items():
            mode = int(info.mode, 8) & 0o777
            if info.type == "directory":
                listing.put(path, Entry(FOLDER, "", mode | 0o700))
            elif info.target:
                listing.put(path, Entry(LINK, info.target))
            elif info.type != "file":
                listing.put(path, Entry(OTHER))
            elif path in digests:
                listing.put(path, Entry(FILE, digests[path], mode))
        return instance, Listing(_checked_codes(listing))

    def write(self, steps: Sequence[Step], archive: Iterable[bytes], instance: str | None, sender: str) -> str | None:
        """Check every step, and then do them all."""
        actual = self._instance()
        if instance not in (None, actual):
            error = ProtocolError("the workspace is not the one that was synced")
            error.slug = "other_instance"
            raise error
        if actual and steps:
            found = self._entries([step.path for step in steps])
            self._check(steps, found)
            self._clear(steps, found)
        if any(step.needs_content for step in steps):
            query = self._files.upload_query(self.path) | self._dialect.project_parameters()
            self._files.upload("PUT", TAR_ROUTE, query, archive)
        by_mode: dict[int | None, list[str]] = {}
        for step in steps:
            is_masked = step.wanted and (step.wanted.mode or 0) & 0o022  # by the daemon, as it unpacks
            if step.wanted and (is_masked or not step.needs_content):
                by_mode.setdefault(step.wanted.mode, []).append(step.path)
        for mode, paths in by_mode.items():
            self._shell.output(["chmod", f"{mode:o}"], paths)
        return actual or self._instance()

    def _check(self, steps: Sequence[Step], found: Mapping[str, Entry | None]) -> None:
        """Name every conflict at once, since forcing a sync overwrites them all."""
        wanted = {step.path: step.wanted for step in steps}
        to_empty = {
            step.path for step in steps if is_a(found[step.path], FOLDER) and step.wanted and step.wanted.kind != FOLDER
        }
        inside = self._shell.descendants(sorted(to_empty))
        in_use = {parent for path in inside if path not in wanted for parent in parent_names(path)}

        def is_blocked(path: str) -> bool:
            if path in to_empty and path in in_use:
                return True
            parents = [name for name in parent_names(path) if not is_a(wanted.get(name), FOLDER)]
            return any(found[name] and not is_a(found[name], FOLDER) for name in parents)

        conflicts = [
            step.path
            for step in steps
            if not step.is_conflict
            and (not same_content(found[step.path], step.found) or (step.wanted and is_blocked(step.path)))
        ]
        if conflicts:
            raise refused_write(conflicts)

    def _clear(self, steps: Sequence[Step], found: Mapping[str, Entry | None]) -> None:
        """Remove what is deleted, and what an archive's member could not replace."""
        files: list[str] = []
        folders: list[str] = []
        for step in sorted(steps, key=lambda step: step.path, reverse=True):
            there = found[step.path]
            if step.wanted:
                files += [name for name in parent_names(step.path) if found[name] and not is_a(found[name], FOLDER)]
            is_replaced_in_place = step.wanted and there and step.wanted.kind == there.kind != LINK
            if there and not is_replaced_in_place:
                removed = folders if there.kind == FOLDER else files
                removed.append(step.path)
        self._shell.output(["rm", "-f"], list(dict.fromkeys(files)))
        list(self._shell.run(["rmdir"], folders))  # one that holds the VM's own files stays

        in_the_way = [step for step in steps if step.wanted and step.path in folders]
        still_there = self._entries([step.path for step in in_the_way])
        if conflicts := [step.path for step in in_the_way if still_there[step.path] and not step.is_conflict]:
            raise refused_write(conflicts)
        self._shell.output(["rm", "-rf"], [step.path for step in in_the_way if still_there[step.path]])


def guest_workspace(
    transport: Transport, dialect: Dialect, commands: Commands, files: Files, path: str, command_timeout: float
) -> GuestWorkspace:
    """The workspace at `path`, driven as this daemon allows."""
    if dialect.checks_each_write:
        return GuestWorkspace(transport, dialect, commands, files, path)
    plain = _PlainWorkspace(transport, dialect, commands, files, path)
    plain.command_timeout = command_timeout
    plain.takes_ignore_rules = not dialect.has_sync_routes  # a listing by commands does, and the earlier daemon's not
    return plain


# ── Pairing ─────────────────────────────────────────────────────────────────────────────────────
# One folder and one VM, for the length of one transfer: what sync, pull and artifacts all start from.


_RULE_FILES = (IGNORE_FILE, CONFIG_FILE, *BUILD_MARKERS)


def has_rule_files_name(path: str) -> bool:
    """Whether a file with this name has a say in what stays home, whichever project it lies in."""
    return os.path.basename(path).casefold() in map(str.casefold, _RULE_FILES)


def _settled(base: Entry | None, sent: Entry | None, found: Entry | None) -> Entry | None:
    """The baseline of a path at which a sync was cut short or refused, given what the VM has there now."""
    is_in_place = base and sent and base.kind == sent.kind != LINK
    if found is None and not is_in_place:  # it was deleted, if only to make room
        return None
    if not (sent and found and same_content(found, sent)):
        return base
    if found.mode == sent.mode:
        return sent
    if base and is_in_place:  # any change of mode is still to be sent
        return replace(sent, mode=base.mode)
    return sent if found.mode is None else found


class Pairing:
    """A project, its opened baseline and the VM's workspace, with all that earlier transfers keep home."""

    def __init__(
        self, state: str, microvm_id: str, project: Project, baseline: Baseline, guest: GuestWorkspace
    ) -> None:
        self.state = state
        self.microvm_id = microvm_id
        self.project = project
        self.root = project.root
        self.baseline = baseline
        self.guest = guest
        self.holds = Holds(state, project.root)
        self._exclusions = VmExclusions(state, microvm_id)
        if not project.cache.stamps:
            project.cache = baseline.cache

    def remember_exclusions(self) -> None:
        """Have this project's exclusions hold for the VM from now on, whichever folder is synced to it."""
        self._exclusions.remember(
            PathGlobs([*self.project.options.exclude, *self.project.from_files.exclude], self.root)
        )

    def selection(
        self,
        *,
        for_pull: bool = False,
        ignore_texts: Mapping[str, str | None] | None = None,
        also_tracked: Iterable[str] = (),
    ) -> Selection:
        """Which paths travel. What was once included by name may come home without being named again."""
        options = self.project.options
        if for_pull and self.baseline.included:
            own = options.include or self.project.from_files.include
            options = replace(options, include=[*own, *self.baseline.included])
        from_own_files = PathGlobs(self.project.from_files.exclude, self.root).for_any_folder()
        excludes = [glob for glob in self._exclusions.globs_for(self.root) if glob not in from_own_files]
        state = os.path.realpath(self.state)
        if state.startswith(self.root + os.sep):  # it holds every VM's token
            excludes.append(state)
        return Selection(
            self.root,
            options,
            self.project.from_files,
            vm_excludes=excludes,
            held=self.holds.of_other_folders() | self.holds.reasons,
            ignore_texts=ignore_texts,
            also_tracked=also_tracked,
        )

    def hold_what_stays_home(self) -> None:
        """Before a VM's change to the rules can reach this folder, fix what stays home under the old ones."""
        self.holds.add(self.project.scan(self.selection()).left_out)

    @functools.cached_property
    def _named_rule_files(self) -> set[str]:
        """The files that `--config` and git's settings name, of those that lie in the project."""
        paths = map(os.path.realpath, [*self.project.config_files, *Repository.around(self.root).exclude_files()])
        top = self.root + os.sep
        return {path.removeprefix(top).replace(os.sep, "/") for path in paths if path.startswith(top)}

    def is_rule_file(self, path: str) -> bool:
        """Whether the file at this path has a say in what stays home."""
        return has_rule_files_name(path) or path in self._named_rule_files

    def hold_what_the_vm_exposed(self, selection: Selection, listing: Listing) -> bool:
        """A VM's rules can come by other ways than a pull, such as `cp`. Then the VM has them, and not the baseline.

        `listing` is what would travel by `selection`. True if some of that has now been held.
        """
        exposed = [path for path in self.baseline.stayed_home if path in listing]
        exposed = [path for path in exposed if not selection.include.matches(path)]
        if not exposed:
            return False
        names = [name for name in _RULE_FILES if name != IGNORE_FILE or not self.project.options.no_ignore]
        prefixes = {"", *(f"{folder}/" for path in exposed for folder in parent_names(path))}
        rule_files = [*self._named_rule_files, *(prefix + name for prefix in prefixes for name in names)]
        for path, found in self.look(rule_files).items():
            is_vms_change = not same_content(found, self.baseline.agreed.entry(path))
            with local_files("read the project"):
                has_come_home = is_vms_change and same_content(found, entry_here(self.root, path))
            if has_come_home:
                self.holds.add(dict.fromkeys(exposed, HELD))
                return True
        return False

    def look(self, paths: Sequence[str]) -> dict[str, Entry | None]:
        """What the VM has at these paths. This also settles any sync that was cut short."""
        baseline = self.baseline
        sighting = self.guest.look(list(dict.fromkeys([*paths, *baseline.pending])), baseline.name)
        is_void = baseline.meet(sighting.instance)
        sent = Listing(without_none(**baseline.pending))
        if not is_void:
            for path in baseline.pending:
                settled = _settled(baseline.agreed.entry(path), sent.entry(path), sighting.entries[path])
                baseline.agreed.put(path, settled)
        if baseline.pending or is_void:
            baseline.save()
        return sighting.entries

    def settle(self) -> None:
        """If a sync was cut short, learn which of its writes landed."""
        if self.baseline.pending:
            self.look(())


# ── Sync ────────────────────────────────────────────────────────────────────────────────────────
# A sync takes the VM to be as the baseline says, and so is one request. Only if the daemon finds otherwise does it
# look at what is there, apply the conflict rule to that, and try again.

_SYNC_ATTEMPTS = 4


@option_record
class SyncFlags:
    """How a sync goes about it. The same rows are flags of `microvm sync`."""

    force: Option[bool] = Option(False, "Take this side of a conflict")
    full: Option[bool] = Option(False, "Upload everything, overwriting what the VM changed")
    dry_run: Option[bool] = Option(False, "List what would go, and send nothing")
    delete_timeout: Option[float] = Option(
        60, "How long upstream's daemon may take to delete", check_seconds, flag="timeout"
    )


@record
class SyncReport:
    """What a sync sent. `full` says that it was the folder's first, or was asked to send everything.

    `left_out` has what stayed home, a folder standing for all in it. Only a dry run lists its `changes`.
    """

    uploaded_bytes: int
    uploaded_members: int
    deleted: int
    full: bool
    unchanged: bool
    refused_deletions: int = 0
    left_out: Sequence[str] = ()
    left_out_reasons: Mapping[str, str] | None = None
    changes: Sequence[Change] = ()


class _SentFiles(PackWatcher):
    """Learns what really goes into a sync's archive, since a file may have changed after its scan.

    If it has, the baseline's `pending` says so before the VM can have the whole of it.
    """

    def __init__(self, steps: Sequence[Step], baseline: Baseline, dates_edits: bool) -> None:
        self.entries: dict[str, Entry] = {}
        self._steps = {step.path: step for step in steps}
        self._baseline = baseline
        self._dates_edits = dates_edits
        self._digest = hashlib.sha256()

    def adjust(self, member: tarfile.TarInfo) -> None:
        """Give it the mode that was merged from both sides."""
        step = self._steps[member.name]
        if step.wanted and step.wanted.mode is not None:
            member.mode = step.wanted.mode
        if self._dates_edits and member.name in self._baseline.agreed:
            member.mtime = int(time.time()) + 1
        self._digest = hashlib.sha256()

    def note_content(self, data: bytes) -> None:
        """Hash it."""
        self._digest.update(data)

    def note_end(self, member: tarfile.TarInfo) -> None:
        """Note its entry, as this side has it."""
        entry = self._steps[member.name].source
        assert entry
        kind, content = FILE, self._digest.hexdigest()
        if not member.isreg():
            kind, content = (FOLDER, "") if member.isdir() else (LINK, member.linkname)
        if (kind, content) != (entry.kind, entry.content):
            entry = Entry(kind, content, None if kind == LINK else entry.mode or 0o755)
            self._baseline.intend(self._baseline.pending | {member.name: entry.code})
        self.entries[member.name] = entry


class Sync:
    """One sync of a folder to a VM."""

    def __init__(self, pairing: Pairing, flags: SyncFlags) -> None:
        self._pairing = pairing
        self._baseline = pairing.baseline
        self._flags = flags
        self._found: dict[str, Entry | None] = {}  # where the VM is known not to be as the baseline says
        self._refused: set[str] = set()  # the paths that the daemon last refused
        self._sent_bytes = ByteCounter()
        self._scan()

    def _scan(self) -> None:
        self.selection = self._pairing.selection()
        self._snapshot = self._pairing.project.scan(self.selection)

    def has_work(self) -> bool:
        """Whether the folder has changed since the last sync. It asks the VM nothing."""
        return bool(self._baseline.pending or self._steps())

    def run(self) -> SyncReport:
        """Send what changed. Raises SyncError, with `data["conflicts"]`, rather than lose a change of the VM's."""
        self._pairing.settle()
        if self._pairing.hold_what_the_vm_exposed(self.selection, self._snapshot.listing):
            self._scan()
        if self._flags.dry_run:
            self._found = self._pairing.look([step.path for step in self._steps()])
            return self._report(self._allowed(self._steps()), is_first=not self._baseline.agreed)
        for _ in range(_SYNC_ATTEMPTS):
            is_first = not self._baseline.agreed
            steps = self._allowed(self._steps())
            try:
                self._send(steps)
                return self._report(steps, is_first)
            except ProtocolError as error:
                self._learn_from(error, steps)
        raise RetryableError("the VM kept changing the files that were being synced", "run the command again")

    def _steps(self) -> list[Step]:
        mine = self._snapshot.listing
        agreed = self._baseline.agreed
        paths = sorted({*agreed, *mine}) if self._flags.full else agreed.differing(mine)
        steps = []
        for path in paths:
            base = agreed.entry(path)
            source = mine.entry(path)
            if os.name == "nt" and base and source and base.kind == source.kind:
                source.mode = base.mode  # Windows has none of its own to send
            if self._flags.full:
                step = Step(path, source, Entry(OTHER), source, is_conflict=True)
            else:
                step = reconcile(path, base, source, self._found.get(path, base))
            if source or not self._merely_stays_home(step, base):
                steps.append(step)
        return steps

    def _merely_stays_home(self, step: Step, base: Entry | None) -> bool:
        """What has stopped travelling is not deleted in the VM, unless it is gone here and untouched there."""
        if step.path not in self._snapshot.left_out and not self.selection.reason(step.path, is_a(base, FOLDER)):
            return False
        return step.is_conflict or os.path.lexists(f"{self._pairing.root}/{step.path}")

    def _allowed(self, steps: list[Step]) -> list[Step]:
        conflicts = [step.path for step in steps if step.is_conflict]
        if conflicts and not (self._flags.force or self._flags.full):
            conflicts = sorted({*conflicts, *self._likely_obstructed(steps)})  # --force would overwrite these too
            message = f"the sync stopped, because the VM has its own changes to: {some_of(conflicts)}"
            take = "take them with `microvm pull --force`"
            if never_sent := [path for path in conflicts if path not in self._baseline.agreed]:
                take = f"move {some_of(never_sent)} aside and {take}"
            hint = f"`microvm diff` shows them; add --force to overwrite them, or {take}"
            raise SyncError(message, hint, conflicts=conflicts)
        for step in steps:
            if step.is_conflict:
                step.found = Entry(OTHER)  # so that it is written whole, over whatever is there
        return steps

    def _likely_obstructed(self, steps: Sequence[Step]) -> Iterator[str]:
        """The paths that only the next attempt would show to be conflicts, since a change of mode hid them."""
        not_folders = {step.path for step in steps if step.wanted and step.wanted.kind != FOLDER and not step.writes}
        for step in steps:
            replaces_refused_folder = step.path in self._refused and is_a(step.found, FOLDER)
            if step.needs_content and (replaces_refused_folder or not_folders.intersection(parent_names(step.path))):
                yield step.path

    def _send(self, steps: Sequence[Step]) -> None:
        baseline = self._baseline
        guest = self._pairing.guest
        writes = [step for step in steps if step.writes]
        if writes:
            baseline.intend({step.path: step.source.code if step.source else None for step in writes})
        with_content = [step.path for step in writes if step.needs_content]
        sent = _SentFiles(writes, baseline, dates_edits=not guest.dates_edits)
        archive = pack_tar(self._pairing.root, with_content, sent) if with_content else ()
        instance = guest.write(writes, self._sent_bytes.count(archive), baseline.instance, baseline.name)

        for step in steps:
            if not (step.writes and step.needs_content):
                baseline.agreed.put(step.path, step.source)
            elif step.path in sent.entries:  # or it vanished after the scan
                baseline.agreed.put(step.path, sent.entries[step.path])
        self._save(instance, has_changed=bool(steps))

    def _save(self, instance: str | None, has_changed: bool) -> None:
        baseline = self._baseline
        project = self._pairing.project
        before = (baseline.instance, baseline.included, baseline.stayed_home, id(baseline.cache))
        baseline.instance = instance
        baseline.included = list(dict.fromkeys([*baseline.included, *project.options.include]))
        baseline.stayed_home = sorted(self._snapshot.left_out)
        baseline.cache = project.cache
        baseline.opened_at_ns = project.opened_at_ns
        if has_changed or before != (baseline.instance, baseline.included, baseline.stayed_home, id(baseline.cache)):
            baseline.save()
        self._pairing.holds.release(self.selection.include)

    def _learn_from(self, error: ProtocolError, steps: Sequence[Step]) -> None:
        """Find out how the VM differs from what these steps took it to be."""
        if error.slug == "other_instance":
            self._baseline.meet(None)
            self._baseline.save()
            self._found = {}
            return
        if error.slug != "sync_conflict":
            raise error
        self._refused = set(conform(error.data.get("conflicts"), "list[str]", "conflicts"))
        pending = self._baseline.pending  # whatever is at a refused path is the VM's doing
        self._baseline.intend({path: code for path, code in pending.items() if path not in self._refused})
        self._found = self._pairing.look([step.path for step in steps])
        for step in steps:
            found = self._found[step.path]
            is_as_expected = found == step.found or (found and found.mode is None and same_content(found, step.found))
            if step.path in self._refused and is_as_expected:  # so something above or inside it is in the way
                self._found[step.path] = Entry(OTHER)

    def _report(self, steps: Sequence[Step], is_first: bool) -> SyncReport:
        writes = [step for step in steps if step.writes]
        deleted = [step for step in writes if step.wanted is None]
        report = SyncReport(
            uploaded_bytes=self._sent_bytes.total,
            uploaded_members=len(writes) - len(deleted),
            deleted=len(deleted),
            full=self._flags.full or is_first,
            unchanged=not writes,
            left_out=sorted(self._snapshot.left_out),
            left_out_reasons=self._snapshot.left_out,
        )
        if self._flags.dry_run:
            agreed = self._baseline.agreed
            as_seen = [replace(step, found=agreed.entry(step.path)) if step.is_conflict else step for step in writes]
            report.changes = changes_in(replace(step, wanted=step.source) for step in as_seen)
        return report


# ── Incoming changes ────────────────────────────────────────────────────────────────────────────
# What the VM has changed, judged against the folder. diff, pull and a saved patch are three uses of it.

_MAX_IGNORE_FILE_BYTES = MIB
_MAX_SKIP_EXCEPTIONS = 1000
_MAX_LINK_HOPS = 40
# In an image from release 0.1.0, an agent's home is the workspace.
_OLD_AGENT_MARKER = ".agent-vm.json"
_OLD_AGENT_HOME = r"\.(claude|claude\.json.*|codex|npm|cache|config|local|bash_history)(/.*)?"


class Staging:
    """Files from the VM, held in the state directory until they are used. Leaving a `with` block deletes them."""

    def __init__(self, pairing: Pairing, trees: Trees) -> None:
        self.paths: dict[str, str] = {}  # where each is held, by its path in the workspace
        self.entries: dict[str, Entry] = {}
        self.sizes: dict[str, int] = {}
        self._guest = pairing.guest
        self._trees = trees
        self._folder = pairing.baseline.staging_folder
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        self._clear()
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def _clear(self) -> None:
        remove_flat_folder(self._folder)

    def fetch(self, paths: Iterable[str]) -> None:
        """Download those of these files that are not here yet. One that is no longer a file is passed over."""
        wanted = set(paths) - self.paths.keys()
        if not wanted:
            return
        names = sorted(wanted)
        with self._guest.holding(names) as folder:
            self._fetch_from(folder, {"paths": names}, lambda members: (m for m in members if m[0].name in wanted))

    def fetch_selection(self, selection: Json, choose: Callable[[Members], Members]) -> None:
        """Download the regular files that the daemon selects, and `choose` then lets through."""
        self._fetch_from(self._guest.path, selection, choose)

    def _fetch_from(self, folder: str, selection: Json, choose: Callable[[Members], Members]) -> None:
        def store(members: Members) -> None:
            for member, content in choose(members):
                if member.isreg():
                    self._store(member, content)

        with local_files("store the VM's files"):
            os.makedirs(self._folder, 0o700, exist_ok=True)
            self._trees.read_archive(folder, selection, store)

    def _store(self, member: tarfile.TarInfo, content: Iterable[bytes]) -> None:
        path = os.path.join(self._folder, str(next(self._numbers)))
        digest = hashlib.sha256()
        with open(path, "wb") as file:
            for piece in content:
                digest.update(piece)
                file.write(piece)
        if member.name in self.paths:  # from an attempt that was cut
            remove_file(self.paths[member.name])
        self.paths[member.name] = path
        self.entries[member.name] = Entry(FILE, digest.hexdigest(), member.mode & 0o777)
        self.sizes[member.name] = member.size


def with_local_mode(step: Step) -> Step:
    """A step as it is done on this machine: what is private here is never widened, and its owner can read it."""
    wanted = step.wanted
    if not (wanted and step.writes) or wanted.mode is None:
        return step
    mode = wanted.mode | 0o400
    found = step.found
    if found and found.kind == wanted.kind and found.mode is not None and not found.mode & 0o077:
        mode &= 0o700
    return replace(step, wanted=replace(wanted, mode=mode))


class Incoming:
    """The VM's changes since the baseline, as `steps`. Making one lists the workspace, and changes no file.

    Ignored paths are passed over. `skipped` has the other paths that stay in the VM. With `takes_all`, only those
    that would be unsafe even in a patch do.
    """

    def __init__(
        self, pairing: Pairing, staging: Staging, committed: Sequence[str] = (), takes_all: bool = False
    ) -> None:
        self._pairing = pairing
        self._staging = staging
        self._committed = committed  # the VM's git tracks them, so no rule ignores them
        self._takes_all = takes_all
        self.skipped: list[str] = []
        self.steps: list[Step] = []

        pairing.settle()
        self._old_rules = self._new_rules = pairing.selection(for_pull=True, also_tracked=committed)
        self._mine = pairing.project.scan(self._old_rules).listing
        pairing.hold_what_the_vm_exposed(pairing.selection(), self._mine)
        self._theirs = self._list()
        self._follow_new_rules()
        with local_files("read the project"):
            self._judge()

    @property
    def _base(self) -> Listing:
        return self._pairing.baseline.agreed

    # What the VM has

    def _list(self) -> Listing:
        baseline = self._pairing.baseline
        instance, theirs = self._pairing.guest.listing(self._base, self._skip_pattern(), baseline.name)
        if baseline.meet(instance):
            baseline.save()
        return theirs

    def _skip_pattern(self) -> str:
        """What the daemon need not look at. It is only a saving: `_why_not` judges whatever is listed."""
        includes = " ".join([*self._new_rules.include.globs, *self._pairing.project.from_files.include])
        names = [name for name in (*NEVER_SENT, "__pycache__") if name not in includes]
        choices = [f"{ANY_GIT}/?", *(rf"(.*/)?{re.escape(name)}/?" for name in names)]
        if "target" not in includes:
            markers = [path for path in self._base if path.endswith(BUILD_MARKERS)]
            prefixes = [path.removesuffix(name) for path in markers for name in BUILD_MARKERS if path.endswith(name)]
            choices += [f"{re.escape(prefix)}target/?" for prefix in prefixes if prefix[-1:] in ("", "/")]
        if self._pairing.guest.takes_ignore_rules:
            folders = {*self._old_rules.folders_with_rules, *self._new_rules.folders_with_rules}
            ignored = self._new_rules.ignored_pattern(folders)
            pattern = self._sparing_what_travels([*choices, ignored]) if ignored else None
            if pattern:
                return pattern
        return self._sparing_what_travels(choices) or f"{ANY_GIT}/?"

    def _sparing_what_travels(self, choices: Sequence[str]) -> str | None:
        """A pattern for any of these, but for the paths that travel all the same. None if those are too many."""
        skip = "|".join(choices)
        is_skipped = re.compile(skip, re.DOTALL).fullmatch
        known = {path: code.startswith("d") for path, code in self._base.items()}
        for path in self._committed:
            known |= {**dict.fromkeys(parent_names(path), True), path: False}
        spared = [
            re.escape(path)
            for path, is_folder in known.items()
            if is_skipped(f"{path}/" if is_folder else path) and self._why_not(path, is_folder) != IGNORED
        ]
        if len(spared) > _MAX_SKIP_EXCEPTIONS:
            return None
        return rf"(?=(?:{skip})\Z)(?!(?:{'|'.join(spared)})/?\Z).*" if spared else skip

    def _follow_new_rules(self) -> None:
        """The VM's new files are judged by its ignore files, as git will judge them once those have come home."""
        pairing = self._pairing
        changed = [
            path for path in self._base.differing(self._theirs) if pairing.is_rule_file(path) and is_safe_name(path)
        ]
        ignore_files = [path for path in changed if path.rpartition("/")[2] == IGNORE_FILE]
        self._staging.fetch(path for path in ignore_files if is_a(self._theirs.entry(path), FILE))
        texts = {path: self._staged_text(path) for path in ignore_files}
        with local_files("read the project"):
            loosened = [path for path in ignore_files if may_unignore(self._text_here(path), texts[path])]
        removed_markers = [path for path in changed if path not in texts and not is_a(self._theirs.entry(path), FILE)]
        other_rules = [path for path in changed if path not in texts and not path.endswith(BUILD_MARKERS)]
        if loosened or removed_markers or other_rules:
            pairing.hold_what_stays_home()
        if texts:
            self._new_rules = pairing.selection(for_pull=True, ignore_texts=texts, also_tracked=self._committed)
            for path in texts:
                self._new_rules.scope(path.rpartition("/")[0])
        if loosened:  # the listing passed over what the old rules ignore
            self._theirs = self._list()

    def _staged_text(self, path: str) -> str | None:
        if self._staging.sizes.get(path, FOREVER) > _MAX_IGNORE_FILE_BYTES:
            return None
        return read_ignore_text(self._staging.paths[path])

    def _text_here(self, path: str) -> str | None:
        if not is_a(entry_here(self._pairing.root, path), FILE):
            return None
        return read_ignore_text(f"{self._pairing.root}/{path}")

    # What may come home

    def _why_not(self, path: str, is_folder: bool) -> str | None:
        """Why a path that the VM changed stays there, if it does."""
        new_reason = self._new_rules.reason(path, is_folder)
        if path in self._base:  # it was sent, so only the user's word since then keeps it there
            reason = self._old_rules.reason(path, is_folder) if new_reason else None
            return reason if reason in (IGNORED, EXCLUDED, HELD) else None
        if not new_reason and os.path.lexists(f"{self._pairing.root}/{path}"):
            return self._old_rules.reason(path, is_folder)  # what stayed home here is not the VM's to replace
        return new_reason

    def _is_settings_file(self, path: str) -> bool:
        """The VM may not edit a file that says what the next VM may have."""
        project = self._pairing.project
        is_config = path.rpartition("/")[2].casefold() == CONFIG_FILE
        if not (is_config or os.path.normpath(f"{project.root}/{path}") in project.config_files):
            return False
        return not PathGlobs(project.options.include, project.root, follows_links=False).matches(path)

    def _is_agents_own(self, path: str) -> bool:
        if is_agent_file(path):
            return True
        is_old_home = _OLD_AGENT_MARKER in self._theirs and path not in self._base
        return is_old_home and re.fullmatch(_OLD_AGENT_HOME, path, re.DOTALL) is not None

    def _judge(self) -> None:
        taken = []
        passed_over = set()  # the folders in which something was
        for path in self._base.differing(self._theirs):
            theirs = self._theirs.entry(path)
            if is_a(theirs, OTHER) or self._is_agents_own(path):
                continue
            if not is_safe_name(path):
                self.skipped.append(path)
                continue
            reason = self._why_not(path, is_a(theirs or self._base.entry(path), FOLDER))
            is_welcome = not (reason or self._is_settings_file(path)) and self._is_safe(path, theirs)
            if is_welcome or (self._takes_all and reason != IGNORED):
                taken.append(path)
                continue
            passed_over.update(parent_names(path))
            if reason != IGNORED and not (self.skipped and path.startswith(self.skipped[-1] + "/")):
                self.skipped.append(path)
        in_use = {
            parent for path in taken if not is_a(self._theirs.entry(path), FOLDER) for parent in parent_names(path)
        }
        needless = passed_over - in_use - self._base.keys()  # such as a new cache folder that ignores all in it
        taken = [path for path in taken if path not in needless]
        self._deleted_spellings = {path.casefold() for path in taken if path not in self._theirs}
        self.steps = [self._step(path) for path in taken]
        self._add_missing_folders()

    @functools.cached_property
    def _spelling_counts(self) -> Mapping[str, int]:
        import collections

        return collections.Counter(path.casefold() for path in self._theirs)

    def _is_safe(self, path: str, theirs: Entry | None) -> bool:
        if theirs is None:
            return True
        if not all(is_a(self._theirs.entry(parent), FOLDER) for parent in parent_names(path)):
            return False
        if sys.platform != "linux" and path not in self._base and self._spelling_counts[path.casefold()] > 1:
            return False  # here the two may be one file
        return theirs.kind != LINK or self._link_stays_inside(path, theirs.content)

    def _link_stays_inside(self, path: str, target: str) -> bool:
        """As the folder is now, and once each of the VM's links that it passes through has come home too."""
        import posixpath

        folder = Destination(self._pairing.root)
        if not folder.allows_link(path, target):
            return False
        reached = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
        for _ in range(_MAX_LINK_HOPS):
            links = [name for name in (*parent_names(reached), reached) if is_a(self._theirs.entry(name), LINK)]
            if not links:
                return reached == "." or folder.allows_link("link", reached)
            hop = Entry.parse(self._theirs[links[0]]).content
            if not folder.allows_link(links[0], hop):
                return False
            rest = reached.removeprefix(links[0])
            reached = posixpath.normpath(posixpath.join(posixpath.dirname(links[0]), hop) + rest)
        return False

    def _here(self, path: str) -> Entry | None:
        if path in self._mine:
            return self._mine.entry(path)
        if sys.platform != "linux" and path.casefold() in self._deleted_spellings:
            return None  # after a rename of case alone, the old file is found under the new name
        return entry_here(self._pairing.root, path)

    def _step(self, path: str) -> Step:
        return with_local_mode(reconcile(path, self._base.entry(path), self._theirs.entry(path), self._here(path)))

    def _add_missing_folders(self) -> None:
        """A folder that was deleted here comes back, as the VM has it, if something must be put in it."""
        planned = {step.path for step in self.steps}
        parents = {parent for step in self.steps if step.needs_content for parent in parent_names(step.path)}
        for path in parents - planned:
            theirs = self._theirs.entry(path)
            if is_a(theirs, FOLDER) and self._here(path) is None:
                self.steps.append(Step(path, theirs, None, theirs))
        self.steps.sort(key=lambda step: step.path)

    # Using it

    def download(self) -> None:
        """Stage the files that must come home. One that has changed since the listing is judged again, as it came."""
        wanted = {step.path for step in self.steps if step.needs_content and is_a(step.wanted, FILE)}
        self._staging.fetch(wanted)
        steps = []
        for step in self.steps:
            came = self._staging.entries.get(step.path)
            if step.path not in wanted or came == step.source:
                steps.append(step)
            elif came:
                self._theirs.put(step.path, came)
                steps.append(self._step(step.path))
        self.steps = steps

    def changes(self) -> list[Change]:
        """The VM's changes, including those that were made alike here."""
        in_vm = []
        for step in self.steps:
            base = self._base.entry(step.path)
            if base or step.writes:
                in_vm.append(Step(step.path, step.source, base or step.found, step.source))
        return changes_in(in_vm)

    def conflicts(self) -> list[str]:
        """The paths that changed on both sides."""
        return [step.path for step in self.steps if step.is_conflict]

    def unforceable(self) -> dict[str, str]:
        """The paths that something is in the way of, and what. The VM never had it, so cannot mean to replace it."""
        with local_files("read the project"):
            paths = obstructed(self._pairing.root, self.steps)
        was_synced = bool(self._base or self._pairing.baseline.opened_at_ns)
        if was_synced:  # a folder that never was has only such files, and --force must be able to fill it
            paths |= {path: path for path in self.conflicts() if path not in self._base}
        return paths

    def refuse_conflicts(self, force: bool) -> None:
        """Raise SyncError if a pull would lose a change that was made here."""
        blocked = self.unforceable()
        paths = sorted({*blocked, *([] if force else self.conflicts())})
        if not paths:
            return
        hint = "see them with `microvm diff`, or take the VM's side with --force, which --undo takes back"
        if blocked:
            hint = f"a pull never replaces what was not uploaded, so move {some_of(sorted({*blocked.values()}))} aside"
            if any(path in self._base or path not in blocked for path in paths):  # moving a path deletes it
                hint += ", and add --force"
        message = f"nothing was pulled, because these changed on both sides: {some_of(paths)}"
        raise SyncError(message, hint, conflicts=paths)

    def patch(self) -> str:
        """The steps, once downloaded, as a patch that `git apply` takes in the project's folder."""
        root = self._pairing.root
        repository = Repository.around(root)
        prefix = repository.prefix_of(root)  # git reads paths from its repository's top
        parts = []
        with local_files("read the project"):
            for step in self.steps:
                if step.writes:
                    here = f"{root}/{step.path}"
                    coming = self._staging.paths[step.path] if step.needs_content and is_a(step.wanted, FILE) else here
                    old = _patch_side(step.found, here)
                    new = _patch_side(step.wanted, coming)
                    parts.append(file_patch(prefix + step.path, old, new, repository.hash_name))
        return "".join(parts)


def _patch_side(entry: Entry | None, path: str) -> PatchSide | None:
    if entry is None or entry.kind in (FOLDER, OTHER):
        return None
    if entry.kind == LINK:
        return PatchSide("120000", os.fsencode(entry.content))
    is_executable = os.name != "nt" and (entry.mode or 0) & 0o100
    with open(path, "rb") as file:
        size = min(os.fstat(file.fileno()).st_size, MAX_DIFF_BYTES)
        return PatchSide("100755" if is_executable else "100644", file.read(size + 1))


# ── Artifacts ───────────────────────────────────────────────────────────────────────────────────
# A glob is the user's consent to replace a file that was there before the run, not one that changed during it.


class Artifacts:
    """One collection of the files that some globs match, into the project or a folder within it."""

    def __init__(self, pairing: Pairing, staging: Staging, globs: Sequence[str], into: str) -> None:
        self._pairing = pairing
        self._baseline = pairing.baseline
        self._staging = staging
        self._globs = globs
        self._into = into
        self._root = os.path.realpath(os.path.join(pairing.root, into))
        self._selection = pairing.selection(for_pull=True)
        self._run_began_ns = self._baseline.opened_at_ns or pairing.project.opened_at_ns
        self.skipped: list[str] = []

    def collect(self, note: UndoNote) -> list[DownloadedFile]:
        """Bring them home. Raises SyncError for any that were edited here meanwhile, having written the others."""
        self._pairing.settle()
        match = any_glob(self._globs)

        def choose(members: Members) -> Members:
            return (member for member in wanted_members(members, match) if self._is_allowed(member[0].name))

        self._staging.fetch_selection({"match": match.pattern, "skip": ANY_GIT}, choose)
        with local_files(f"read {self._root}"):
            steps = [self._step(path) for path in self._staging.entries if not self._is_unchanged_input(path)]
            blocked = obstructed(self._root, steps)
        self.skipped += [step.path for step in steps if step.path in blocked and step.found is None]
        conflicts = [step.path for step in steps if step.is_conflict or (step.path in blocked and step.found)]
        arriving = [step for step in steps if not step.is_conflict and step.path not in blocked]
        self._write(arriving, note)
        if conflicts:
            raise self._save_aside(conflicts)
        return [DownloadedFile(step.path, self._staging.sizes[step.path]) for step in arriving]

    def _is_allowed(self, path: str) -> bool:
        """What stays home for another reason than being ignored or built, and microvm.toml, must be spelled out."""
        if not is_safe_name(path):
            self.skipped.append(path)
            return False
        guarded = []
        above = None
        for name in (*parent_names(path), path):
            last = name.rpartition("/")[2]
            reason = self._selection.reason(name, is_folder=name != path)
            is_build_output = reason in (None, IGNORED) or (reason == REBUILT and last == "target")
            if (reason != above and not is_build_output) or last.casefold() == CONFIG_FILE:
                guarded.append(last)
            above = reason
        return all(any(name in glob for glob in self._globs) for name in guarded)

    def _key(self, path: str) -> str:
        return f"{self._into}/{path}" if self._into else path

    def _is_unchanged_input(self, path: str) -> bool:
        if self._key(path) in self._baseline.artifacts:
            return False
        return same_content(self._baseline.agreed.entry(path), self._staging.entries[path])

    def _step(self, path: str) -> Step:
        mine = entry_here(self._root, path)
        is_project_file = not self._into and path in self._baseline.agreed and path not in self._baseline.artifacts
        if is_project_file and not self._selection.reason(path, is_folder=False):
            base = self._baseline.agreed.entry(path)
        elif mine is None or self._is_consented(path, mine):
            base = mine
        else:
            base = None
        return with_local_mode(reconcile(path, base, self._staging.entries[path], mine))

    def _is_consented(self, path: str, mine: Entry) -> bool:
        if same_content(mine, self._baseline.artifacts.entry(self._key(path))):
            return True
        if not self._into and path in self._baseline.artifacts and path in self._baseline.agreed:
            return same_content(mine, self._baseline.agreed.entry(path))
        return os.lstat(f"{self._root}/{path}").st_ctime_ns < self._run_began_ns

    def _write(self, steps: Sequence[Step], note: UndoNote) -> None:
        pairing = self._pairing
        writes = [step for step in steps if step.writes]
        travelling = [step for step in steps if not self._into and not self._selection.reason(step.path, False)]
        if any(pairing.is_rule_file(step.path) for step in writes):
            pairing.hold_what_stays_home()
        if any(step.found and step.writes for step in travelling):
            write_undoably(pairing.state, self._root, writes, self._staging.paths, self._baseline.agreed, note)
        elif writes:
            self._write_outputs(writes)
        for step in steps:
            self._baseline.artifacts.put(self._key(step.path), step.source)
        for step in travelling:
            self._baseline.agreed.put(step.path, step.source)
        if steps:
            self._baseline.save()

    def _write_outputs(self, writes: Sequence[Step]) -> None:
        """These replace nothing but an earlier run's outputs, which are not worth keeping for an undo."""
        writer = FolderWriter(self._pairing.state, self._root)
        with local_files(f"write into {self._root}"):
            os.makedirs(self._root, exist_ok=True)
        with writer.opened():
            kept = Kept.make(self._pairing.state, self._root, size=0)
            try:
                writer.apply(writes, self._staging.paths, kept.files)
            finally:
                kept.discard()

    def _save_aside(self, paths: Sequence[str]) -> SyncError:
        kept = Kept.make(self._pairing.state, self._pairing.root, sum(self._staging.sizes[path] for path in paths))
        with local_files("save the artifacts"):
            for path in paths:
                os.renames(self._staging.paths[path], os.path.join(kept.files, path))
        discard_old_kept(self._pairing.state)
        message = f"these artifacts were not brought home, having changed here during the run: {some_of(paths)}"
        return SyncError(message, f"the VM's versions are in {kept.files}", conflicts=list(paths), saved=kept.files)


# ── Workspace ───────────────────────────────────────────────────────────────────────────────────
# The face of this part: the copy, in one VM, of any number of local folders.


@record
class _Folder:
    local_dir: PathLike | Project


@option_record
class FolderOptions(_Folder, FilterOptions):
    """What `Session.diff_dir` takes: a folder, and which of its files travel."""


@option_record
class PullOptions(FolderOptions):
    """What `Session.pull_dir` takes."""

    force: Option[bool] = Option(False, "Take the VM's side of a conflict")


@option_record
class SyncOptions(FolderOptions, ProjectOptions, SyncFlags):
    """What `Session.sync_dir` takes."""


@record
class PullReport:
    """What the VM changed. `skipped` stayed there, though nothing ignores it, and `diff` is set only by a diff.

    After a pull, `kept_in` has the files that it displaced. If the VM made `commits`, `take_command` takes them.
    """

    changes: list[Change]
    conflicts: list[str]
    skipped: list[str]
    downloaded_bytes: int = 0
    diff: str = ""
    kept_in: str | None = None
    commits: Commits | None = None
    take_command: str | None = None


def _project_of(options: FolderOptions) -> Project:
    filters = narrowed(options, ProjectOptions)
    if not isinstance(options.local_dir, Project):
        return Project(options.local_dir, options=filters)
    if any(given(filters).values()):
        raise InvalidArgError(f"a Project has its own options, so give it {', '.join(given(filters))} when it is made")
    return options.local_dir


class Workspace:
    """Syncs local folders to one VM, and brings its work home. Any thread may use it.

    No file is written on either side but by `reconcile`'s rule, checked again at the moment of the write.
    """

    def __init__(self, transport: Transport, dialect: Dialect, commands: Commands, files: Files, trees: Trees) -> None:
        self._transport = transport
        self._dialect = dialect
        self._commands = commands
        self._files = files
        self._trees = trees
        self._state = transport.link.platform.root
        self._microvm_id = transport.link.microvm_id
        self._baselines: dict[tuple[str, str], Baseline] = {}
        self._undo_group = fresh_id()  # a pull and the artifacts after it are undone together

    @property
    def path(self) -> str:
        """The workspace's path in the VM."""
        return os.environ.get("MICROVM_WORKSPACE") or WORKSPACE

    @property
    def can_pull(self) -> bool:
        """Whether the VM can list the workspace."""
        return self._guest().can_list

    def _guest(self, command_timeout: float = 60) -> GuestWorkspace:
        return guest_workspace(self._transport, self._dialect, self._commands, self._files, self.path, command_timeout)

    @contextlib.contextmanager
    def _paired(self, project: Project, command_timeout: float = 60) -> Iterator[Pairing]:
        path = self.path
        fresh = Baseline(self._state, self._microvm_id, path, project.root)
        baseline = self._baselines.setdefault((path, project.root), fresh)
        guest = self._guest(command_timeout)
        discard_abandoned_staging(self._state)
        with baseline.opened():
            FolderWriter(self._state, project.root).tidy()
            yield Pairing(self._state, self._microvm_id, project, baseline, guest)
            baseline.cache = project.cache

    def _undo_note(self) -> UndoNote:
        return UndoNote(self._microvm_id, self.path, self._undo_group)

    def sync(self, options: SyncOptions) -> SyncReport:
        """Make the workspace match a folder, as far as the folder has changed."""
        with self._paired(_project_of(options), options.delete_timeout) as pairing:
            self._undo_group = fresh_id()
            if not options.dry_run:
                pairing.remember_exclusions()
            sync = Sync(pairing, options)
            needs_history = pairing.project.wants_git and not options.dry_run
            if needs_history:
                refuse_git_folder(sync.selection)
            if needs_history and not pairing.baseline.history:
                self._send_history(pairing, sync.selection)
            report = sync.run()
            if needs_history and not pairing.baseline.history:  # the sync found another workspace than it knew
                self._send_history(pairing, sync.selection)
            return report

    def needs_sync(self, project: Project) -> bool:
        """Whether a folder has changed since its last sync."""
        with self._paired(project) as pairing:
            return Sync(pairing, SyncFlags()).has_work()

    def _send_history(self, pairing: Pairing, selection: Selection) -> None:
        pairing.settle()
        git = GuestGit(self._commands, self._files, self.path)
        pairing.baseline.history = to_json(git.send(pairing.root, selection))
        pairing.baseline.save()

    def _fetch_commits(self, pairing: Pairing) -> Commits | None:
        if not pairing.baseline.history:
            return None

        def hold_if_touched(paths: list[str]) -> None:
            """Once the user takes the commits, git would track these paths, and they might be the rules."""
            left_out = pairing.project.scan(pairing.selection()).left_out
            names = {name for path in paths for name in (*parent_names(path), path)}
            if any(map(pairing.is_rule_file, paths)) or not names.isdisjoint(left_out):
                pairing.holds.add(left_out)

        label = NameRegistry(self._state).chosen_name(self._microvm_id) or self._microvm_id
        sent = from_json(SentHistory, pairing.baseline.history)
        git = GuestGit(self._commands, self._files, self.path)
        return git.fetch(pairing.root, sent, label, hold_if_touched)

    def diff(self, options: FolderOptions) -> PullReport:
        """What a pull would bring, with a patch of it."""
        with self._paired(_project_of(options)) as pairing, Staging(pairing, self._trees) as staging:
            pairing.remember_exclusions()
            incoming = Incoming(pairing, staging)
            incoming.download()
            conflicts = sorted({*incoming.conflicts(), *incoming.unforceable()})
            size = sum(staging.sizes.values())
            return PullReport(incoming.changes(), conflicts, incoming.skipped, size, incoming.patch())

    def pull(self, options: PullOptions) -> PullReport:
        """Apply the VM's changes to a folder, and fetch its commits."""
        with self._paired(_project_of(options)) as pairing, Staging(pairing, self._trees) as staging:
            self._undo_group = fresh_id()
            pairing.remember_exclusions()
            commits = None
            failure = None
            try:
                commits = self._fetch_commits(pairing)
            except (
                ProtocolError,
                PreconditionError,
                SyncError,
            ) as error:  # a broken repository must not cost the files
                failure = error
            incoming = Incoming(pairing, staging, commits.paths if commits else ())
            incoming.refuse_conflicts(options.force)
            incoming.download()
            incoming.refuse_conflicts(options.force)
            report = PullReport(incoming.changes(), incoming.conflicts(), incoming.skipped, sum(staging.sizes.values()))
            report.kept_in = self._apply(pairing, incoming.steps, staging)
        if failure:
            message = f"the files were pulled, and the VM's commits were not: {failure}"
            raise SyncError(message, failure.hint, changes=to_json(report.changes)) from failure
        if commits:
            report.commits = commits
            report.take_command = take_command(pairing.root, commits)
        return report

    def _apply(self, pairing: Pairing, steps: Sequence[Step], staging: Staging) -> str | None:
        baseline = pairing.baseline
        kept = None
        if writes := [step for step in steps if step.writes]:
            kept = write_undoably(self._state, pairing.root, writes, staging.paths, baseline.agreed, self._undo_note())
        for step in steps:
            baseline.agreed.put(step.path, step.source)
        if steps:
            baseline.cache = pairing.project.cache
            baseline.save()
        return kept.files if kept else None

    def save_patch(self, local_dir: PathLike | Project) -> str | None:
        """Save all of the VM's work that is not home as a patch, and return its path; None if there is none."""
        path = os.path.join(self._state, "patches", f"{self._microvm_id}.patch")
        project = _project_of(FolderOptions(local_dir))
        with self._paired(project) as pairing, Staging(pairing, self._trees) as staging:
            commits = self._fetch_commits(pairing)
            if commits and commits.left_behind:
                raise SyncError(f"a patch cannot hold the commits on {some_of(commits.left_behind)}")
            incoming = Incoming(pairing, staging, commits.paths if commits else (), takes_all=True)
            if incoming.skipped:
                raise SyncError(f"a patch cannot hold {some_of(incoming.skipped)}, whose name is unsafe here")
            incoming.download()
            if too_large := [name for name, size in staging.sizes.items() if size > MAX_DIFF_BYTES]:
                raise SyncError(f"a patch cannot hold {some_of(too_large)}, at over {MAX_DIFF_BYTES // MIB} MiB")
            patch = incoming.patch()
        if "\nBinary files " in patch:
            raise SyncError(f"a patch cannot hold a change to a file of over {MAX_DIFF_BYTES // MIB} MiB")
        if not patch:
            return None
        with local_files("save the patch"):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with replacing(path, 0o600) as file:
                file.write(patch.encode())
        return path

    @contextlib.contextmanager
    def guarding_rules(self, local: PathLike, is_folder: bool) -> Iterator[None]:
        """Around a plain download into a synced folder: hold home whatever the rules that arrive would let go."""
        path = os.path.realpath(local)
        roots = self._synced_folders_around(path) if is_folder or has_rule_files_name(path) else []
        before = {root: self._left_out(root) for root in roots}
        try:
            yield
        finally:
            for root, reasons in before.items():
                after = self._left_out(root)
                Holds(self._state, root).add({name: why for name, why in reasons.items() if after.get(name) != why})

    def _synced_folders_around(self, path: str) -> list[str]:
        folders = [path]
        while os.path.dirname(folders[-1]) != folders[-1]:
            folders.append(os.path.dirname(folders[-1]))
        return [root for root in folders if Baseline(self._state, self._microvm_id, self.path, root).exists]

    def _left_out(self, root: str) -> Mapping[str, str]:
        """Rules that cannot be read keep nothing home. It is for a sync to say what is wrong with them."""
        with contextlib.suppress(SyncError, ConfigError), self._paired(Project(root)) as pairing:
            return pairing.project.scan(pairing.selection()).left_out
        return {}

    def collect_artifacts(self, local_dir: PathLike | Project, globs: Sequence[str], into: str) -> list[DownloadedFile]:
        """Bring home the new and changed files that match."""
        with self._paired(_project_of(FolderOptions(local_dir))) as pairing, Staging(pairing, self._trees) as staging:
            artifacts = Artifacts(pairing, staging, globs, into)
            try:
                return artifacts.collect(self._undo_note())
            finally:
                if artifacts.skipped:
                    names = some_of(artifacts.skipped)
                    self._transport.on_warning(f"not copied, being under .git, or under a link or a file here: {names}")


# ── WebSockets ──────────────────────────────────────────────────────────────────────────────────
# The framing and the Noise handshake are agentd.py's, so that both ends share one codec.

# Close codes: RFC 6455's, and from 4000 up the daemon's own.
CLOSE_NORMAL = 1000
CLOSE_WITHOUT_CODE = 1005
CLOSE_DROPPED = 1006
CLOSE_FIRST_REFUSAL = 4000
CLOSE_NO_IDENTITY = 4401
CLOSE_RELAY_FAILED = 4500
CLOSE_PORT_UNREACHABLE = 4502

SWITCHING_PROTOCOLS = 101
PING_SEC = 20.0  # AWS's proxy cuts a WebSocket that has carried no frame for 60 s
_TCP_KEEPALIVE_SEC = 20


class Duplex(ForkAware):
    """A connection that one thread reads while another writes, which OpenSSL alone does not allow.

    Reads and writes raise ConnectionError once it is closed, or once `deadline`, a monotonic time, has passed.
    """

    def __init__(self, wire: Wire) -> None:
        self.deadline = FOREVER
        self._sock: socket.socket = wire.sock
        self._read_early = wire.buffer  # what came in with the reply's head
        self._lock = fork_safe(threading.Lock())
        self._closed = threading.Event()
        self.watch_for_forks()
        self._sock.setblocking(False)
        self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in ("TCP_KEEPIDLE", "TCP_KEEPINTVL"):  # or a NAT forgets an idle shell
            with contextlib.suppress(AttributeError, OSError):  # not every system has them
                self._sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _TCP_KEEPALIVE_SEC)

    def after_fork(self) -> None:
        """To a child it is closed."""
        self._closed = threading.Event()
        self._closed.set()

    def _when_ready(self, call: Callable[[S], T], argument: S, *, write: bool) -> T:
        """Make a socket call under the lock, and do all waiting outside it."""
        while time.monotonic() < self.deadline:
            with self._lock, contextlib.suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                if self._closed.is_set():
                    break
                return call(argument)
            with contextlib.suppress(ValueError):  # closed meanwhile
                socket_ready(self._sock, 0.5, write=write)
        raise ConnectionError("the connection is closed, or has gone silent")

    def recv(self, size: int) -> bytes:
        """The next bytes, or none at the end."""
        data = self._read_early
        if data:
            self._read_early = b""
            return data
        return self._when_ready(self._sock.recv, size, write=False)

    def sendall(self, data: bytes) -> None:
        """Send all of it, waiting for as long as the peer takes."""
        unsent = memoryview(data)
        while unsent:
            sent = self._when_ready(self._sock.send, unsent, write=True)
            unsent = unsent[sent:]

    def websocket(self) -> agentd.WebSocket:
        """The client's side of a WebSocket over this connection. Make only one.

        A thread keeps it from falling quiet, until `close`.
        """
        websocket = agentd.WebSocket(self.recv, self.sendall, client=True)
        fork_safe(websocket.sending)
        Task(lambda: self._keep_pinging(websocket)).abandon(report_bug)
        return websocket

    def _keep_pinging(self, websocket: agentd.WebSocket) -> None:
        with contextlib.suppress(agentd.Closed, OSError, ValueError):  # whoever reads it learns of its end
            while not self._closed.wait(PING_SEC):
                # A peer whose output we are not taking could not answer a ping, and would stop reading until it had.
                # A pong needs no answer (RFC 6455, 5.5.3).
                is_backed_up = socket_ready(self._sock, 0)
                websocket.send(b"", agentd.PONG if is_backed_up else agentd.PING)

    def close(self) -> None:
        """Close it, which ends any other thread's wait."""
        with self._lock:
            self._closed.set()
            self._sock.close()


def upgrade_to_websocket(
    transport: Transport, path: str, query: Json, subprotocols: Sequence[str] | None = None
) -> Duplex:
    """A connection that is past its WebSocket upgrade, retried like any request. The caller closes it.

    It leads to the daemon, unless `subprotocols` say otherwise.
    """

    def attempt(_: Backoff) -> Duplex:
        key = base64.b64encode(os.urandom(16)).decode()
        headers: Json = {
            "Upgrade": "websocket",
            "Connection": "Upgrade",
            "Sec-WebSocket-Key": key,
            "Sec-WebSocket-Version": 13,
        }
        offered = subprotocols or transport.link.subprotocols(transport.link.port)  # a retry may have a new token
        if offered:
            headers["Sec-WebSocket-Protocol"] = ", ".join(offered)
        response = transport.send("GET", path, query=query, headers=headers)
        is_accepted = response.headers.get("sec-websocket-accept") == agentd.accept_key(key)
        if response.status != SWITCHING_PROTOCOLS or not is_accepted:
            response.close()
            raise ProtocolError(f"{path} did not answer as a WebSocket")
        return Duplex(response.wire)

    return transport.retrying(attempt)


@contextlib.contextmanager
def guest_stream(
    transport: Transport, port: int, *, identity: TunnelIdentity | None = None, half_close: bool = False
) -> Iterator[agentd.Tunnel]:
    """A byte stream to a TCP port in the VM, over a WebSocket of its own that ends with the block.

    With `identity` it is encrypted end to end, and PreconditionError says that the VM did not prove that identity.
    With `half_close`, which the daemon must support, each direction ends by itself.
    """
    query: Json = {"port": port}
    if identity:
        query["identity"] = True
    if half_close:
        query["half_close"] = True
    with contextlib.closing(upgrade_to_websocket(transport, "/v1/tcp", query)) as connection:
        stream = agentd.Tunnel(connection.websocket(), half_close)
        if identity:
            connection.deadline = time.monotonic() + transport.request_timeout
            _shake_hands(stream, identity, port)
            connection.deadline = FOREVER
        yield stream


def _shake_hands(stream: agentd.Tunnel, identity: TunnelIdentity, port: int) -> None:
    try:
        stream.verify(base64.b64decode(identity.host_seed), base64.b64decode(identity.vm_public_key), port)
    except agentd.Closed as end:
        hint = "the keys may be another VM's"
        if end.code == CLOSE_NO_IDENTITY:
            hint = "launch it with --identity"
        error = PreconditionError(f"the VM did not prove its identity: {printable(end)}", hint)
        error.status = end.code
        raise error from None


def prove_identity(transport: Transport, identity: TunnelIdentity) -> None:
    """Raise PreconditionError unless the daemon holds the key that this identity pins."""
    port = transport.link.port
    with guest_stream(transport, port, identity=identity) as stream, contextlib.suppress(agentd.Closed):
        stream.send(b"")  # the handshake was the proof, so this goodbye may fail
        stream.socket.close()


# ── Relays ──────────────────────────────────────────────────────────────────────────────────────
# What a tunnel and a port forward share: a local listener, a thread for each connection, and a report.

_LISTEN_BACKLOG = 256
_MAX_REPORTED_ENDS = 1000
_STOP_GRACE_SEC = 5


@record
class ConnectionFault:
    """How a connection went wrong. The fields are those of a `ConnectionEnd`."""

    kind: Literal["refused", "truncated", "unproven", "failed"]
    code: int | None
    detail: str


@record
class ConnectionEnd:
    """A connection from `peer` that did not end cleanly. `code` is an HTTP status or a WebSocket's close code."""

    kind: str  # refused, truncated, unproven or failed
    peer: str
    code: int | None
    detail: str


@record
class RelayReport:
    """What became of a relay's connections. Each was either served or refused."""

    served: int
    refused: int
    truncated: int  # served, but cut before the VM's end of stream
    unproven: int  # served and verified, by a daemon that cannot show that the stream was whole
    upgrades: int  # WebSockets that a port forward carried
    proxy_token_mints: int
    stopped: str  # why it ended: stopped or limit
    ended: list[ConnectionEnd]  # the last thousand that did not end cleanly


TunnelReport = RelayReport
PortForwardReport = RelayReport


class Carrier:
    """What a relay does with its connections. `carry` runs on many threads at once."""

    upgrades = 0

    def carry(self, local: socket.socket, stopping: threading.Event) -> ConnectionFault | None:
        """Carry one connection to its end, and say how it went wrong, if it did. The relay then closes it."""
        raise NotImplementedError

    def tidy(self) -> None:
        """Called several times a second, for as long as the relay accepts."""

    def close(self) -> None:
        """Called once, after the last connection."""


def _listen(host: str, port: int) -> socket.socket:
    address = host.strip("[]")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=_LISTEN_BACKLOG)
    except (OSError, OverflowError) as error:
        raise PreconditionError(f"cannot listen on {host}:{port}: {error}", "choose another local port") from error


def parse_bind(bind: str | None) -> tuple[str, int]:
    """The host, as it was written, and the port of HOST:PORT. The default is any free port on loopback."""
    host, _, port = check_text("bind", bind or "127.0.0.1:0", r".+:\d{1,5}", "HOST:PORT").rpartition(":")
    return host, int(port)


class Relay:
    """A local port, `local_address`, that leads to `guest_port` in a VM. It listens from the moment it is made.

    It owns one thread that accepts, whose failure `wait` and `stop` raise, and one for each connection, whose
    failure goes into the report and to the session's `on_warning`. Leaving a `with` block stops it.
    """

    def __init__(
        self, transport: Transport, carrier: Carrier, guest_port: int, bind: str | None, max_connections: int | None
    ) -> None:
        self.guest_port = check_port("the guest port", guest_port)
        self._limit = FOREVER
        if max_connections is not None:
            self._limit = check_whole("max_connections", max_connections, 1, 2**31)
        host, port = parse_bind(bind)
        self._listener = unshared(_listen(host, port))
        self.local_port: int = self._listener.getsockname()[1]
        self.local_address = f"{host}:{self.local_port}"

        self._transport = transport
        self._carrier = carrier
        self._report = RelayReport(
            served=0, refused=0, truncated=0, unproven=0, upgrades=0, proxy_token_mints=0, stopped="limit", ended=[]
        )
        self._report_lock = threading.Lock()
        self._open: set[socket.socket] = set()
        self._stopping = threading.Event()
        self._acceptor = Task(self._run)

    def _run(self) -> None:
        with contextlib.closing(self._carrier):
            with self._listener:
                accepted = 0
                while accepted < self._limit and not self._stopping.is_set():
                    self._carrier.tidy()
                    if self._accept_one():
                        accepted += 1
            while self._open:
                time.sleep(0.01)

    def _accept_one(self) -> bool:
        """Wait briefly for a connection, and start its thread. False if none came."""
        try:
            if not socket_ready(self._listener, 0.1):
                return False
            local, address = self._listener.accept()
        except OSError:  # the client has left already, or we are out of descriptors for now
            return False
        peer = f"{address[0]}:{address[1]}"
        self._open.add(unshared(local))
        Task(lambda: self._serve(local, peer)).abandon(report_bug)
        return True

    def _serve(self, local: socket.socket, peer: str) -> None:
        fault: ConnectionFault | None = ConnectionFault("failed", code=None, detail="an unexpected error")
        try:
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            fault = self._carrier.carry(local, self._stopping)
        except MicrovmError as error:
            fault = ConnectionFault("refused", error.status, str(error))
        except OSError as error:
            fault = ConnectionFault("failed", code=None, detail=str(error))
        finally:
            self._finish(local, peer, fault)

    def _finish(self, local: socket.socket, peer: str, fault: ConnectionFault | None) -> None:
        self._count(peer, fault)
        try:
            if fault:
                self._transport.on_warning(f"connection from {peer} {fault.kind}: {printable(fault.detail)}")
        finally:
            local.close()
            self._open.discard(local)

    def _count(self, peer: str, fault: ConnectionFault | None) -> None:
        report = self._report
        with self._report_lock:
            if fault and fault.kind == "refused":
                report.refused += 1
            else:
                report.served += 1
            if not fault:
                return
            if fault.kind == "truncated":
                report.truncated += 1
            elif fault.kind == "unproven":
                report.unproven += 1
            end = ConnectionEnd(fault.kind, peer, fault.code, printable(fault.detail))
            report.ended = [*report.ended, end][-_MAX_REPORTED_ENDS:]

    @property
    def running(self) -> bool:
        """Whether it still accepts connections, or still carries one."""
        return not self._acceptor.wait(0)

    def wait(self) -> RelayReport:
        """Block until `max_connections` have come and gone, or until another thread stops it."""
        self._acceptor.result()
        self._report.upgrades = self._carrier.upgrades
        self._report.proxy_token_mints = self._transport.link.mint_count
        return self._report

    def stop(self, timeout: float | None = None) -> RelayReport:
        """Stop accepting, give open connections `timeout` seconds (5 by default) to end, and then cut them."""
        if self.running:
            self._report.stopped = "stopped"
            self._stopping.set()
        if not self._acceptor.wait(_STOP_GRACE_SEC if timeout is None else timeout):
            self._cut_connections()
        return self.wait()

    def _cut_connections(self) -> None:
        for local in self._open.copy():
            with contextlib.suppress(OSError):
                local.shutdown(socket.SHUT_RDWR)
        self._acceptor.wait(0.5)
        self._open.clear()  # a thread that still waits for the VM is left to end by itself

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._acceptor.is_inherited:
            self.stop()


# ── Tunnels ─────────────────────────────────────────────────────────────────────────────────────


class _TcpCarrier(Carrier):
    def __init__(self, transport: Transport, dialect: Dialect, port: int, identity: TunnelIdentity | None) -> None:
        self._transport = transport
        self._dialect = dialect
        self._port = port
        self._identity = identity

    def carry(self, local: socket.socket, stopping: threading.Event) -> ConnectionFault | None:
        """Pass bytes both ways until they end, holding the VM awake meanwhile."""
        with self._transport.awake():
            half_close = self._dialect.relays_half_close
            with guest_stream(self._transport, self._port, identity=self._identity, half_close=half_close) as stream:
                end = stream.bridge(local)
        return self._fault(stream, end)

    def _fault(self, stream: agentd.Tunnel, end: agentd.Closed) -> ConnectionFault | None:
        if end.code >= CLOSE_FIRST_REFUSAL and end.code != CLOSE_RELAY_FAILED:
            return ConnectionFault("refused", end.code, end.reason)
        if end.code not in (CLOSE_NORMAL, CLOSE_WITHOUT_CODE, CLOSE_DROPPED):
            return ConnectionFault("failed", end.code, end.reason)
        if stream.marks_end:
            we_ended_it = stream.sent_end and end.code != CLOSE_DROPPED
            if not (stream.got_end or we_ended_it):
                return ConnectionFault("truncated", end.code, "the connection ended before the VM's end of stream")
        elif self._identity:
            return ConnectionFault("unproven", end.code, "this daemon does not mark the end of a stream")
        return None


class Tunnel(Relay):
    """A local TCP port that leads to a port in the VM, one WebSocket per connection. `Session.tunnel` makes one."""

    def __init__(
        self,
        transport: Transport,
        dialect: Dialect,
        guest_port: int,
        *,
        bind: str | None = None,
        identity: TunnelIdentity | None = None,
        max_connections: int | None = None,
    ) -> None:
        load_daemon()  # a missing agentd.py is the caller's error, not each connection's
        carrier = _TcpCarrier(transport, dialect, guest_port, identity)
        super().__init__(transport, carrier, guest_port, bind, max_connections)


# ── Port forwards ───────────────────────────────────────────────────────────────────────────────

_IDLE_STREAMS = 4
_IDLE_STREAM_SEC = 4  # just under the five seconds after which many servers close an idle connection
_LOCALHOST_OR_ADDRESS = r"(.+\.)?localhost|\d+(\.\d+){3}|\[[0-9a-f:.]+\]"


@record
class _ForwardedRequest:
    """The head of a local client's request. Its body is still on the wire."""

    method: str
    version: str
    headers: Mapping[str, str]
    raw_head: bytes

    @property
    def is_repeatable(self) -> bool:
        """Whether sending its head again sends all of it again, and does no harm."""
        has_body = "content-length" in self.headers or "transfer-encoding" in self.headers
        return self.method in ("GET", "HEAD") and not has_body

    @property
    def is_last(self) -> bool:
        """Whether the client expects the connection to close after the reply."""
        return self.version != "HTTP/1.1" or "close" in self.headers.get("connection", "").lower()


class _GuestWire(Wire):
    """A connection to the guest's server, whose waits end if the local client leaves."""

    def __init__(self, sock: socket.socket, client: socket.socket) -> None:
        super().__init__(sock)
        self._client = client

    def receive(self, size: int) -> bytes:
        """The server's next bytes. Raises ConnectionError once nobody is left to take them."""
        while not socket_ready(self.sock, 1):
            if socket_ready(self._client, 0) and not self._client.recv(1, socket.MSG_PEEK):
                raise ConnectionError("the client left")
        return super().receive(size)


def _next_request(client: Wire, stopping: threading.Event) -> _ForwardedRequest | None:
    """Wait for a request. None if the client leaves or does not speak HTTP, or if the relay stops first."""
    while not client.buffer and not socket_ready(client.sock, 0.1):
        if stopping.is_set():
            return None
    try:
        words, headers, raw = client.head()
    except OSError:
        return None
    return _ForwardedRequest(method=words[0], version=words[-1], headers=headers, raw_head=raw)


def _refuse_request(client: Wire, status: int, phrase: str, reason: str) -> ConnectionFault:
    body = f"{reason}\n".encode()
    head = f"HTTP/1.1 {status} {phrase}\r\nContent-Type: text/plain\r\nConnection: close\r\n"
    with contextlib.suppress(OSError):
        client.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    return ConnectionFault("refused", status, reason)


def _copy_until_closed(source: Wire, sink: Wire) -> None:
    """Copy one direction, and then shut the sink, which ends the other direction too."""
    with contextlib.suppress(OSError, ValueError):  # either end may be closed under us
        while data := source.read(CHUNK):
            sink.write(data)
    with contextlib.suppress(OSError):
        sink.sock.shutdown(socket.SHUT_RDWR)


class _HttpCarrier(Carrier):
    """Sends each request over a pooled stream to the guest's server.

    A pooled stream is one end of a socket pair, and owns a thread that bridges the other end to the VM until either
    closes. An upgraded connection owns a second thread, for what the client sends.
    """

    def __init__(self, transport: Transport, port: int, bound_host: str) -> None:
        self._transport = transport
        self._port = port
        self._bound_host = bound_host.lower()
        self._pool = Pool(self._dial, host="", keep=_IDLE_STREAMS, max_idle=_IDLE_STREAM_SEC)
        self._why_unreachable = ""  # the daemon's words, if the last stream to end never reached the port
        self._upgrades_lock = threading.Lock()

    def tidy(self) -> None:
        """Close the streams that have been idle for too long."""
        self._pool.sweep()

    def close(self) -> None:
        """Close every idle stream."""
        self._pool.sweep(everything=True)

    def _dial(self, _seconds: float) -> socket.socket:
        """A new stream for the pool. The transport's own timeouts bound the wait."""
        with contextlib.ExitStack() as undo:
            stream = undo.enter_context(guest_stream(self._transport, self._port))
            ours, theirs = map(unshared, socket.socketpair())
            cleanup = undo.pop_all()

        def bridge() -> None:
            with cleanup:
                end = stream.bridge(theirs)
                self._why_unreachable = end.reason if end.code == CLOSE_PORT_UNREACHABLE else ""

        Task(bridge).abandon(report_bug)  # whoever uses our end sees it close
        return ours

    def _is_our_host(self, host_header: str) -> bool:
        """A web page can point its own name at 127.0.0.1, but cannot make its requests name an address."""
        name = re.sub(r":\d*$", "", host_header).lower()
        return name == self._bound_host or bool(re.fullmatch(_LOCALHOST_OR_ADDRESS, name))

    def carry(self, local: socket.socket, stopping: threading.Event) -> ConnectionFault | None:
        """Pass on one request after another, holding the VM awake only while one is under way."""
        client = Wire(local)
        while request := _next_request(client, stopping):
            if not self._is_our_host(request.headers.get("host", "")):
                return _refuse_request(client, 403, "Forbidden", "the Host header must be localhost or an address")
            with self._transport.awake():
                try:
                    response = self._ask(client, request)
                except (OSError, MicrovmError) as error:
                    return _refuse_request(client, 502, "Bad Gateway", self._explain(error))
                is_reusable = self._pass_reply(client, response)
            if request.is_last or not is_reusable:
                break
        return None

    def _explain(self, error: Exception) -> str:
        time.sleep(0.05)  # for the stream's own reason, which says more
        return self._why_unreachable or f"no answer from port {self._port} in the VM: {error}"

    def _ask(self, client: Wire, request: _ForwardedRequest) -> Response:
        """Send a request and its body to the guest's server, and read the head of the reply."""
        while True:
            pooled = self._pool.take(0)
            server = _GuestWire(pooled.sock, client.sock)
            try:
                server.write(request.raw_head)
                if request.headers.get("expect", "").lower() == "100-continue":
                    client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                for chunk in client.body(request.headers, until_close=False, framing=True):
                    server.write(chunk)
                return Response(server, request.method, self._pool.release)
            except OSError:
                server.sock.close()
                was_idle = pooled.idle_since > 0  # so the server may have closed it just as we took it
                if not (was_idle and request.is_repeatable):
                    raise

    def _pass_reply(self, client: Wire, response: Response) -> bool:
        """Pass a reply on. True if the client's connection can take another request."""
        with contextlib.closing(response), contextlib.suppress(OSError):
            client.write(response.raw)
            if response.status == SWITCHING_PROTOCOLS:
                self._carry_upgraded(client, response.wire)
                return False
            for chunk in response.chunks(verbatim=True):
                client.write(chunk)
            return response.reusable
        return False

    def _carry_upgraded(self, client: Wire, upgraded: Wire) -> None:
        with self._upgrades_lock:
            self.upgrades += 1
        server = Wire(upgraded.sock)  # a plain one, which does not peek at a client that another thread reads
        server.buffer = upgraded.buffer
        upward = Task(lambda: _copy_until_closed(client, server))
        upward.abandon(report_bug)
        _copy_until_closed(server, client)
        upward.wait(1)


class PortForward(Relay):
    """A local HTTP port that leads to a server in the VM. `Session.port_forward` makes one.

    Requests pass unchanged, over shared streams: a VM allows few connections, so a browser's idle ones hold none.
    """

    def __init__(
        self, transport: Transport, guest_port: int, *, bind: str | None = None, max_connections: int | None = None
    ) -> None:
        load_daemon()  # a missing agentd.py is the caller's error, not each connection's
        host, _ = parse_bind(bind)
        carrier = _HttpCarrier(transport, guest_port, host)
        super().__init__(transport, carrier, guest_port, bind, max_connections)


# ── Terminals ───────────────────────────────────────────────────────────────────────────────────

_TERMINAL_MESSAGE_BYTES = 32 * KIB


def _connect_to_platform_shell(transport: Transport) -> Duplex:
    try:
        subprotocols = transport.link.shell_subprotocols()
    except PlatformError as error:
        error.hint = "give --name or --agent-token for the daemon's own shell, or launch with `run --shell`"
        raise
    return upgrade_to_websocket(transport, "/", {}, subprotocols)


class Terminal:
    """An interactive shell in the VM, which is held awake until `close`. `Session.shell` makes one.

    One thread of yours reads, while others write or resize. `session_id` is the far end's name for
    the shell, once `read` has met it. `close_code` is 0 until `read` has met the end; then it and `close_reason` are
    the WebSocket's.
    """

    def __init__(
        self,
        transport: Transport,
        dialect: Dialect,
        columns: int,
        rows: int,
        *,
        user: str | None = None,
        cwd: str | None = None,
        term: str | None = None,
    ) -> None:
        self.session_id: str | None = None
        self.close_code = 0
        self.close_reason = ""
        if dialect.has_terminal:
            query = {"cols": columns, "rows": rows, "user": user, "cwd": cwd, "term": term}
            self._connection = upgrade_to_websocket(transport, "/v1/pty", query)
            self._websocket = self._connection.websocket()
        elif user or cwd:
            message = "the platform's shell is always root's, in its own folder"
            raise PreconditionError(message, "build with this project's agentd.py")
        else:
            self._connection = _connect_to_platform_shell(transport)
            self._websocket = self._connection.websocket()
            self.resize(columns, rows)
        self._staying_awake = contextlib.ExitStack()
        self._staying_awake.enter_context(transport.awake())

    def read(self) -> bytes:
        """Wait for the next output. Once the shell has ended there is none."""
        try:
            while not self.close_code:
                opcode, data = self._websocket.receive()
                if opcode == agentd.TEXT:
                    self._take_notice(data)
                elif data:
                    return data
        except agentd.Closed as end:
            self.close_reason = end.reason
            self.close_code = end.code
        return b""

    def _take_notice(self, text: bytes) -> None:
        if not self.session_id:
            with contextlib.suppress(ProtocolError):  # a notice that we cannot read is not for us
                self.session_id = parse_json(text).get("session_id")

    def write(self, data: bytes) -> None:
        """Type these bytes. After the shell's end, which `read` reports, they are dropped."""
        with contextlib.suppress(agentd.Closed):
            for start in range(0, len(data), _TERMINAL_MESSAGE_BYTES):
                self._websocket.send(data[start : start + _TERMINAL_MESSAGE_BYTES])

    def resize(self, columns: int, rows: int) -> None:
        """Tell the shell its window's new size. After its end this does nothing."""
        notice = json.dumps({"type": "resize", "cols": columns, "rows": rows})
        with contextlib.suppress(agentd.Closed):
            self._websocket.send(notice.encode(), agentd.TEXT)

    def close(self) -> None:
        """Hang up, waiting a second at most. Leaving a `with` block does the same."""
        self._connection.deadline = time.monotonic() + 1
        self._websocket.close()
        self._connection.close()
        self._staying_awake.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# ── Session ─────────────────────────────────────────────────────────────────────────────────────
# The SDK's face on the daemon client. Each call is handed to the part that does the work.

_LONGEST_DEFAULT_POLL_SEC = 20

if TYPE_CHECKING:
    _AnyRunOptions = TypeVar("_AnyRunOptions", bound=RunOptions)


class Session:
    """One running VM: commands, files, its workspace, and connections into it. Any thread may use it.

    Calls block, and retry passing faults. One that finds the VM ended or suspended raises PreconditionError.
    A session does not own its VM: closing it, or leaving its `with` block, leaves the VM running.

    Get one from `Sandbox.run`, `direct`, `attach` or `from_record`; making one sends nothing. `egress_posture` says
    how closed the VM's network is, and `tunnel_identity` holds its keys if it was launched with `identity=True`.
    """

    def __init__(
        self,
        link: Link,
        agent_token: str,
        *,
        request_timeout: float | None = None,
        features: str | None = None,
        idle_window: float = MIN_IDLE_SEC,
        egress_posture: str = "unsealed",
        tunnel_identity: TunnelIdentity | None = None,
    ) -> None:
        """Known `features` save a request."""
        self.egress_posture = egress_posture
        self.tunnel_identity = tunnel_identity
        self._transport = Transport(link, agent_token, request_timeout, features, idle_window)
        self._dialect = Dialect(self._transport)
        self._commands = Commands(self._transport, self._dialect)
        self._files = Files(self._transport, self._dialect, self._commands)
        self._trees = Trees(self._transport, self._dialect, self._files)
        self._workspace = Workspace(self._transport, self._dialect, self._commands, self._files, self._trees)

    def __repr__(self) -> str:
        return f"Session({self.microvm_id!r}, {self.endpoint!r})"

    # Reaching a VM

    @staticmethod
    def direct(
        endpoint: str, agent_token: str, *, request_timeout: float | None = None, state_dir: PathLike | None = None
    ) -> Session:
        """A daemon that is reached with no proxy: agentd.py in any container or on any host."""
        checksum = zlib.crc32(endpoint.encode(errors="replace"))
        link = Platform(state_dir=state_dir).link(f"direct-{checksum:08x}", endpoint)
        return Session(link, agent_token, request_timeout=request_timeout)

    @staticmethod
    def attach(
        region: Region | str,
        microvm_id: str,
        endpoint: str,
        agent_token: str,
        *,
        port: int | None = None,
        request_timeout: float | None = None,
        state_dir: PathLike | None = None,
    ) -> Session:
        """A VM that is already running. On AWS, your credentials mint its proxy tokens."""
        check_shape("MicroVM id", microvm_id)
        platform = platform_for(region, microvm_id, state_dir, endpoint)
        return Session(platform.link(microvm_id, endpoint, port), agent_token, request_timeout=request_timeout)

    @staticmethod
    def from_record(record: NameRecord, state_dir: PathLike | None = None, *, port: int | None = None) -> Session:
        """A named VM. The record's proxy token and features spare it every preliminary call."""
        platform = platform_for(record.region, record.microvm_id, state_dir, record.endpoint)
        link = platform.link(record.microvm_id, record.endpoint, port or record.port)
        features = None
        if link.port == (record.port or DEFAULT_PORT):  # what the record learned holds only for its own port
            features = record.features
            if record.proxy_token:
                link.proxy_token = ProxyToken(record.proxy_token, record.proxy_token_minted_at or 0)
        return Session(
            link,
            record.agent_token,
            features=features,
            idle_window=record.max_idle_sec or MIN_IDLE_SEC,
            egress_posture=record.egress_posture or "unsealed",
            tunnel_identity=record.tunnel_identity,
        )

    def name_record(self, name: str) -> NameRecord:
        """All that `from_record` needs to reach this VM, secrets included. Nothing is stored."""
        named = NameRecord(
            name=name,
            microvm_id=self.microvm_id,
            endpoint=self.endpoint,
            agent_token=self.agent_token,
            region=self.platform.place,
            egress_posture=self.egress_posture,
            port=self.port,
            max_idle_sec=int(self.idle_window),
            features=self.features,
        )
        if proxy_token := self.link.proxy_token:
            named.proxy_token = proxy_token.token
            named.proxy_token_minted_at = proxy_token.minted_at
        if identity := self.tunnel_identity:
            named.identity_host_seed = identity.host_seed
            named.identity_vm_public_key = identity.vm_public_key
        return named

    def close(self) -> None:
        """Send any due acks, without waiting for an answer, and drop idle connections. The session stays usable."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Facts and settings. None of these makes a request.

    @property
    def link(self) -> Link:
        """The way to the daemon, as the VM's platform gave it."""
        return self._transport.link

    @property
    def platform(self) -> Platform:
        """The backend that the VM belongs to."""
        return self.link.platform

    @property
    def microvm_id(self) -> str:
        """The platform's id for the VM. That of a direct daemon is made from its endpoint."""
        return self.link.microvm_id

    @property
    def endpoint(self) -> str:
        """Where the daemon is dialled: a host name, a URL, or `unix:PATH`."""
        return self.link.endpoint

    @property
    def host(self) -> str:
        """The Host header for a request to the endpoint."""
        return self.link.origin.host

    @property
    def port(self) -> int:
        """The daemon's port in the guest."""
        return self.link.port

    @property
    def agent_token(self) -> str:
        """The daemon's token. Keep it secret: it runs any command in the VM."""
        return self._transport.agent_token

    @property
    def lifecycle(self) -> str:
        """The VM's state as far as this process knows it, such as RUNNING, SUSPENDED or TERMINATED."""
        return self.link.state.current

    @property
    def features(self) -> str | None:
        """What the daemon adds to upstream's protocol, with commas between; None until that is known."""
        return self._transport.features

    @property
    def proxy_mint_count(self) -> int:
        """How many proxy tokens this session has had minted."""
        return self.link.mint_count

    @property
    def workspace(self) -> str:
        """The folder in the VM that a project is synced to."""
        return self._workspace.path

    @property
    def request_timeout(self) -> float:
        """How many seconds of silence fail one attempt at a request; 60 by default. It can be set."""
        return self._transport.request_timeout

    @request_timeout.setter
    def request_timeout(self, seconds: float) -> None:
        self._transport.request_timeout = check_seconds("request_timeout", seconds)

    @property
    def idle_window(self) -> float:
        """How many seconds without a request are taken to suspend the VM, which paces keep-awake. It can be set."""
        return self._transport.idle_window

    @idle_window.setter
    def idle_window(self, seconds: float) -> None:
        self._transport.idle_window = check_seconds("idle_window", seconds)

    @property
    def on_warning(self) -> Callable[[str], object]:
        """Set this to hear, on any thread, of what fails no call: a file left out, or a relayed connection lost."""
        return self._transport.on_warning

    @on_warning.setter
    def on_warning(self, listener: Callable[[str], object]) -> None:
        self._transport.on_warning = listener

    # Health, and staying awake

    def health(self) -> Health:
        """The daemon's report on itself. It answers whatever the token is: see `check_token`."""
        return self._transport.health()

    def probe(self, seconds: float = 5) -> Health | None:
        """The same from one attempt of this length, or None if that failed in a way that may pass."""
        return self._transport.probe(seconds)

    def wait_until_ready(self, timeout: float = 120) -> Health:
        """The daemon's health, once it takes commands. Raises TimeoutError after `timeout` seconds."""
        return self._transport.wait_until_ready(timeout)

    def check_token(self) -> None:
        """Raise CredentialsError unless the daemon accepts the agent token. Nothing in the VM changes."""
        self._files.download_file("/dev/null")

    def awake(self) -> contextlib.AbstractContextManager[None]:
        """Keep the VM from being suspended during a `with` block. Calls that wait on the VM do so by themselves."""
        return self._transport.awake()

    def stay_awake(self, seconds: float) -> None:
        """Keep the VM from being suspended for this long from now, in place of any earlier such wish."""
        self._transport.stay_awake(seconds)

    def keep_awake(
        self,
        interval: float | None = None,
        *,
        while_busy: bool = False,
        max_duration: float | None = None,
        idle_window: float | None = None,
        tolerated_errors: int | None = None,
    ) -> KeepAwake:
        """Keep the VM from being suspended while nobody waits on it, by polling every `interval` seconds.

        It goes on until it is stopped, until `max_duration` has passed, or with `while_busy` until no command runs.
        The interval may be at most half of `idle_window`, which is by default the session's. A failed poll is retried
        like any request; with `tolerated_errors`, one failure more than that in a row ends it instead.
        """
        if idle_window is None:
            idle_window = self.idle_window
        check_seconds("idle_window", idle_window)
        if interval is None:
            interval = min(idle_window / 3, _LONGEST_DEFAULT_POLL_SEC)
        if check_seconds("the interval", interval) > idle_window / 2:
            raise InvalidArgError(f"the interval must be at most half the idle window of {idle_window:g} s")
        limit = FOREVER if max_duration is None else check_seconds("max_duration", max_duration)
        return KeepAwake(self._transport, interval, while_busy, limit, tolerated_errors)

    # Commands

    def _with_home_expanded(self, options: _AnyRunOptions) -> _AnyRunOptions:
        cwd = os.fspath(options.cwd) if isinstance(options.cwd, os.PathLike) else options.cwd
        if not (isinstance(cwd, str) and cwd.startswith("~")):
            return options
        return replace(options, cwd=self.expand_home(cwd, user=options.user))

    @takes(RunOptions)
    def run(self, options: RunOptions) -> ExecHandle:
        """Start a command and return at once. The VM holds its output until the handle acks it.

        The command is an argv, or with `shell` a script. `ExecOptions` describes the options. Repeating an `exec_id`
        starts nothing, and gives a handle for the first command.
        """
        return self._commands.start(self._with_home_expanded(options))

    @takes(RunOptions)
    def prepare(self, options: RunOptions) -> ExecHandle:
        """Like `run`, for a handle that is followed at once: the command may start only then, to save a round trip."""
        return self._commands.prepare(self._with_home_expanded(options))

    @takes(RunSyncOptions)
    def run_sync(self, options: RunSyncOptions) -> ExecResult:
        """Run a command and return its result. One that fails is a result too: see `ok`. It takes `run`'s options.

        `timeout_sec` stops the command. `timeout` ends only our wait, with TimeoutError, and the command runs on.
        """
        return self._commands.run_sync(self._with_home_expanded(options))

    @takes(CompletionOptions)
    def run_to_completion(self, options: CompletionOptions) -> ExecResult:
        """Run a command for as long as it takes, giving `on_output` each chunk as it comes. It takes `run`'s options.

        If it outlasts `timeout_sec` by `client_grace_sec`, it is killed from this side, so there is always a result.
        """
        return self._commands.run_to_completion(self._with_home_expanded(options))

    @takes(SpawnOptions)
    def spawn(self, options: SpawnOptions) -> ExecProcess:
        """Start a command as a process whose `stdout` and `stderr` are iterators of bytes.

        It takes the options of `run` and of `ExecHandle.stream`. Lost output raises, unless `gap_policy` is "event".
        """
        return self._commands.spawn(self._with_home_expanded(options))

    def exec(self, exec_id: str) -> ExecHandle:
        """A handle for a command that was started earlier, by any process. It makes no request."""
        return self._commands.handle(exec_id)

    def kill(self, exec_id: str) -> bool:
        """SIGTERM a command's process group, and SIGKILL it after a grace. False if it was already gone."""
        return self._commands.handle(exec_id).kill()

    def procs(self) -> list[ProcGroup]:
        """The process group of each command that the daemon knows."""
        return self._commands.procs()

    # Files. Upstream's daemon cannot make, move, remove or set an owner: those raise PreconditionError.

    def expand_home(self, path: str, *, user: int | str | None = None) -> str:
        """A path in the VM with its leading `~` or `~name` replaced by that home folder. Only that costs a request.

        `~` is `user`'s, and by default that of the user that commands run as. A user with no home raises
        InvalidArgError. Every call does this to its paths and its `cwd`, for its `owner` or `user`.
        """
        return expand_home(self._commands, path, user)

    def upload_file(self, path: str, data: Content, *, mode: str | None = None, owner: str | None = None) -> None:
        """Write a file whole or not at all, creating its parents.

        `data` is bytes, a binary file, a `pathlib.Path` or an iterable of bytes. `mode` is octal text such as "644".
        `owner` is "user[:group]", and by default whoever owns the folder that the file lands in.
        """
        self._files.upload_file(self.expand_home(path, user=owner), data, mode=mode, owner=owner)

    def upload_tar(self, remote: str, archive: Content, *, owner: str | None = None) -> None:
        """Extract an uncompressed tar under `remote`. It takes its data and `owner` as `upload_file` does."""
        self._files.upload_tar(self.expand_home(remote, user=owner), archive, owner=owner)

    def upload_dir(self, local_dir: PathLike, remote: str, *, owner: str | None = None) -> int:
        """Copy everything in a folder into `remote`, links as links, and return the archive's size."""
        return self._trees.upload_dir(local_dir, self.expand_home(remote, user=owner), owner=owner)

    def download_file(
        self,
        path: str,
        *,
        start_line: int | None = None,
        end_line: int | None = None,
        max_bytes: int = MAX_DOWNLOAD_BYTES,
    ) -> bytes:
        """A file's bytes, or those of an inclusive range of its lines, counted from 1.

        Past `max_bytes` it raises a ProtocolError whose `wire_kind` is TooLarge, and never returns a part.
        """
        return self._files.download_file(
            self.expand_home(path), start_line=start_line, end_line=end_line, max_bytes=max_bytes
        )

    def download_start(
        self, path: str, max_bytes: int, *, start_line: int | None = None, end_line: int | None = None
    ) -> bytes:
        """Like `download_file`, but it stops soon after `max_bytes`. A result longer than that may not be the whole."""
        return self._files.download_start(self.expand_home(path), max_bytes, start_line=start_line, end_line=end_line)

    def download_tar(self, remote: str) -> bytes:
        """A folder as an uncompressed tar, of up to 1 GiB."""
        return self._files.download_tar(self.expand_home(remote))

    def download_to(
        self,
        path: str,
        local: PathLike,
        *,
        start_line: int | None = None,
        end_line: int | None = None,
        tar: bool = False,
    ) -> int:
        """Stream a file, or with `tar` a folder's archive, to disk, and return its size, which has no limit.

        An old file stays until the new one is whole, and passes on its mode.
        """
        with self._workspace.guarding_rules(local, is_folder=False):
            return self._files.download_to(
                self.expand_home(path), local, start_line=start_line, end_line=end_line, tar=tar
            )

    def download_dir(
        self, remote: str, local_dir: PathLike, globs: Iterable[str] | None = None
    ) -> list[DownloadedFile]:
        """Bring home the regular files that `globs` match, or with None the whole tree.

        Nothing is written under .git or through a link, no link that leaves `local_dir` is made, and an agent's
        credentials stay in the VM.
        """
        with self._workspace.guarding_rules(local_dir, is_folder=True):
            return self._trees.download_dir(self.expand_home(remote), local_dir, globs)

    def stat(self, path: str, *, follow_symlinks: bool = False) -> FileInfo:
        """What is at a path. If nothing is, it raises a ProtocolError whose `wire_kind` is NotFound."""
        return self._files.stat(self.expand_home(path), follow_symlinks=follow_symlinks)

    def file_exists(self, path: str) -> bool:
        """Whether a path leads to anything, a folder included. A dangling link does not."""
        return self._files.file_exists(self.expand_home(path))

    def is_dir(self, path: str) -> bool:
        """Whether a path leads to a folder."""
        return self._files.is_dir(self.expand_home(path))

    def list_dir(self, path: str) -> list[FileInfo]:
        """What a folder holds, without descending."""
        return self._files.list_dir(self.expand_home(path))

    def make_dir(self, path: str, *, mode: str | None = None, owner: str | None = None) -> None:
        """Make a folder and its parents. One that is there already is fine. `mode` and `owner` are as for a file."""
        self._files.make_dir(self.expand_home(path, user=owner), mode=mode, owner=owner)

    def move(self, source: str, target: str, *, overwrite: bool = False) -> None:
        """Rename a file or a folder. Without `overwrite`, a target that exists is refused."""
        self._files.move(self.expand_home(source), self.expand_home(target), overwrite=overwrite)

    def remove(self, path: str, *, recursive: bool = False) -> None:
        """Remove a file, a link or an empty folder; with `recursive`, a folder and all in it."""
        self._files.remove(self.expand_home(path), recursive=recursive)

    # The workspace

    @takes(SyncOptions)
    def sync_dir(self, options: SyncOptions) -> SyncReport:
        """Send what has changed in a folder to the workspace: what git would call the project, less any credentials.

        Raises SyncError, with `data["conflicts"]`, rather than lose a change that the VM made. `force` overwrites
        those, and `full` everything. `git=True` sends the current branch's history too.
        """
        return self._workspace.sync(options)

    def needs_sync(self, project: Project) -> bool:
        """Whether a project has changed since it was last synced to this VM."""
        return self._workspace.needs_sync(project)

    @property
    def can_pull(self) -> bool:
        """Whether `diff_dir` and `pull_dir` work. With upstream's daemon, the image must have GNU coreutils."""
        return self._workspace.can_pull

    @takes(FolderOptions)
    def diff_dir(self, options: FolderOptions) -> PullReport:
        """What a pull would bring home. The report's `diff` is a patch that `git apply` takes in the folder."""
        return self._workspace.diff(options)

    @takes(PullOptions)
    def pull_dir(self, options: PullOptions) -> PullReport:
        """Apply the VM's changes to a folder, all or none, keeping what they replace for `undo_pull`.

        If a file changed on both sides, no file is written and SyncError lists `data["conflicts"]`. `force` takes
        the VM's side, but never over a file that was not uploaded. The VM's commits come home as a branch.
        """
        return self._workspace.pull(options)

    def save_patch(self, local_dir: PathLike | Project) -> str | None:
        """Save all of the VM's work that is not home, as a patch in the state directory, and return its path.

        None if there is no such work. Raises SyncError if a patch cannot hold it. The folder's files are not changed.
        """
        return self._workspace.save_patch(local_dir)

    def collect_artifacts(
        self, local_dir: PathLike | Project, globs: Sequence[str], into: str = ""
    ) -> list[DownloadedFile]:
        """Bring home the workspace's new and changed files that match, into the project or a folder within it.

        What stays home but is neither ignored nor a build's `target`, and microvm.toml, is written only if a glob
        spells out its name. A file that was edited here since the last sync is left: SyncError then names it, and
        where the VM's version was saved, once the others are written.
        """
        return self._workspace.collect_artifacts(local_dir, globs, into)

    # Connections into the VM

    def tunnel(
        self,
        guest_port: int,
        *,
        bind: str | None = None,
        verify_identity: TunnelIdentity | None = None,
        max_connections: int | None = None,
    ) -> Tunnel:
        """Serve a guest TCP port at `bind`, which is HOST:PORT, and by default a free port on loopback.

        It runs until it is stopped, or until `max_connections` have come and gone. With `verify_identity`, each
        connection is encrypted end to end, and is refused unless the VM proves that identity.
        """
        return Tunnel(
            self._transport,
            self._dialect,
            guest_port,
            bind=bind,
            identity=verify_identity,
            max_connections=max_connections,
        )

    def port_forward(
        self, guest_port: int, *, bind: str | None = None, max_connections: int | None = None
    ) -> PortForward:
        """Like `tunnel`, for HTTP and WebSockets. A request's Host must be localhost, an address or `bind`'s host."""
        return PortForward(self._transport, guest_port, bind=bind, max_connections=max_connections)

    def shell(
        self,
        columns: int = 80,
        rows: int = 24,
        *,
        user: str | None = None,
        cwd: str | None = None,
        term: str | None = None,
    ) -> Terminal:
        """Open an interactive shell, with `term` as its $TERM. Close it when done.

        With upstream's daemon this is the platform's own shell, which needs a launch with `shell=True`, refuses `user`
        and `cwd`, and chooses its own $TERM.
        """
        if cwd:
            cwd = self.expand_home(cwd, user=user)
        return Terminal(self._transport, self._dialect, columns, rows, user=user, cwd=cwd, term=term)

    def verify_identity(self, identity: TunnelIdentity) -> None:
        """Raise PreconditionError unless the daemon proves that it holds the key that this identity pins."""
        prove_identity(self._transport, identity)

    def connect_headers(self, port: int) -> dict[str, str]:
        """The proxy's headers for a request of your own to a guest port; none without a proxy. They hold a secret."""
        return self.link.headers(port)

    def connect_subprotocols(self, port: int) -> list[str] | None:
        """The same for a WebSocket, as the subprotocols to offer; None without a proxy."""
        return self.link.subprotocols(port)

    def open_socket(self) -> socket.socket:
        """A new connection to the endpoint, through any HTTPS proxy and with TLS done. The caller closes it."""
        return self.link.origin.dial(self.request_timeout)


# ── Clearing up ─────────────────────────────────────────────────────────────────────────────────
# Every teardown, a sandbox's own or `gc`'s, is `clear_up` over a ledger. After a launch whose reply was lost, the
# ledger names no VM yet. It has a receipt: what the platform wrote down before the launch, to find the VM by. On AWS
# that is the request itself, which is sent again, and whose client token makes AWS answer with the same VM. If even
# so the id cannot be learned, the launch stays in the ledger, is reported as undeleted, and `gc` asks again.


def _require_owner(platform: Platform, ledger: Ledger) -> None:
    """Finding nothing proves that it is gone only in the account that made it."""
    if not platform.owns(ledger.image_identifier):
        raise CredentialsError("this run was made in another AWS account", "use the credentials that made it")


def _settle_launch(platform: Platform, ledger: Ledger) -> None:
    """Put the id of its VM, or nothing if it made none, in the place of a launch that went unanswered."""
    pending = ledger.of("launch")
    if not (pending and ledger.receipt):
        return
    microvm_id = platform.find_launched(ledger.receipt, ledger.launch_age)
    if microvm_id:
        ledger.note(made=[microvm_id], gone=pending, microvmId=microvm_id)
    else:
        _require_owner(platform, ledger)
        ledger.note(gone=pending)


def clear_up(platform: Platform, ledger: Ledger, kinds: Sequence[str], patience: float) -> dict[str, MicrovmError]:
    """Delete what the ledger names of these kinds, and return the failures, which stay in the ledger."""
    failures: dict[str, MicrovmError] = {}
    try:
        _settle_launch(platform, ledger)
    except MicrovmError as error:
        failures = dict.fromkeys(ledger.of("launch"), error)
    for item in ledger.of(*kinds):
        kind = resource_kind(item)
        is_still_in_use = any(resource_kind(failed) in (*VM_KINDS, "image") for failed in failures)
        if kind == "launch" or (is_still_in_use and kind != "microvm"):
            continue
        try:
            if not platform.delete(item, patience):
                _require_owner(platform, ledger)
        except MicrovmError as error:
            failures[item] = error
            continue
        ledger.note(gone=[item])
        if kind == "microvm":
            NameRegistry(platform.root).release_by_vm(item)
            remove_flat_folder(sync_folder(platform.root, item))
    return failures


def collect_garbage(
    state_dir: PathLike | None = None,
    *,
    delete: bool = False,
    everything: bool = False,
    place: str | None = None,
    image: str | None = None,
) -> list[Json]:
    """What the ledger says was left behind, one row each, and with `delete` what became of it.

    A run whose process is still at work is passed over. So are VMs that were kept or named, and the images that
    `build` made, unless `everything` is set; `image` picks one of those. Nothing outside the ledger is touched.
    """
    root = state_root(state_dir)
    named = {record.microvm_id for record in NameRegistry(root).list()}
    platforms: dict[str, Platform] = {}
    rows: list[Json] = []

    def is_chosen(ledger: Ledger) -> bool:
        has_vm = bool(ledger.of(*VM_KINDS))
        if image:
            return image in (ledger.image_name, ledger.image_identifier) and not has_vm
        if everything:
            return True
        if has_vm and (ledger.microvm_id in named or ledger.is_detached):
            return False
        return not ledger.is_kept

    for ledger in [*Ledger.read_all(root), *Ledger.shelved(root)]:
        if not (ledger.leaked and place in (None, ledger.place) and is_chosen(ledger)):
            continue
        if ledger.place not in platforms:
            platforms[ledger.place] = platform_for(ledger.place, state_dir=root)
        if ledger.lock.acquire():
            try:
                read_again = Ledger(root, "", ledger.path)  # now that nobody else is at work on it
                if is_chosen(read_again):  # it may have been kept meanwhile
                    rows += _collect(platforms[ledger.place], read_again, delete)
            finally:
                ledger.lock.release()
    return rows


def _collect(platform: Platform, ledger: Ledger, delete: bool) -> Iterator[Json]:
    items = ledger.of(*RESOURCE_KINDS)
    failures = clear_up(platform, ledger, RESOURCE_KINDS, patience=60) if delete else {}
    first_failure = next(iter(failures.values()), None)  # which is why anything after it was not tried
    for item in items:
        kind = resource_kind(item)
        remains = item in ledger.leaked or (kind == "launch" and bool(ledger.of("microvm")))
        error = failures.get(item, first_failure)
        yield {
            "kind": kind,
            "identifier": item,
            "region": ledger.place,
            "kept": ledger.is_kept,
            "deleted": not remains,
            "error": str(error) if remains and error else None,
        }


# ── Sandbox ─────────────────────────────────────────────────────────────────────────────────────


@record
class TeardownReport:
    """What `Sandbox.terminate` did. `undeleted` names what remains, and `failures` says why."""

    terminate_accepted: bool
    lifecycle: str | None
    image_deleted: bool | None
    undeleted: list[str]
    failures: list[str]

    @property
    def leaked(self) -> bool:
        """Whether anything remains, and so may still bill."""
        return bool(self.undeleted)

    def to_dict(self) -> Json:
        """The report as JSON data."""
        return {**to_json(self), "leaked": self.leaked}


@record
class Detached:
    """What another process needs for `Sandbox.adopt`. `state_dir` is set only if it is not the default one."""

    region: Region | str
    microvm_id: str
    endpoint: str
    agent_token: str
    port: int
    state_dir: str | None = None

    def to_dict(self) -> Json:
        """`Sandbox.adopt`'s keywords, as JSON data."""
        return without_none(**given(self) | {"region": str(self.region)})


@option_record
class _BuildPlaces:
    s3_bucket: Option[str | None] = Option(None, "Where the zip goes; else $MICROVM_BUCKET, or `setup`'s", flag=None)
    s3_key_prefix: Option[str | None] = Option(None, "The folder for it in that bucket", flag=None)
    build_role_arn: Option[str | None] = Option(
        None, "The role that builds it; else $MICROVM_BUILD_ROLE_ARN, or `setup`'s", flag=None
    )
    wait_timeout: Option[float] = Option(BuildOrder.timeout, "Seconds to wait for the build", check_seconds, flag=None)
    token_scope: Option[str | None] = Option(None, "A label within the build's client token", flag=None)

    def order(self, name: str) -> BuildOrder:
        """The order for an image of this name."""
        return BuildOrder(
            name,
            bucket=self.s3_bucket,
            key_prefix=self.s3_key_prefix,
            build_role_arn=self.build_role_arn,
            timeout=self.wait_timeout,
            token_scope=self.token_scope,
        )


@option_record
class BuildOptions(ImageOptions, _BuildPlaces):
    """What `Sandbox.build_image` takes."""

    name: Option[str | None] = Option(None, "The image's name; by default a fresh one", flag=None)
    code_artifact_uri: Option[str | None] = Option(None, "A zip that is in S3 already, so none is sent", flag=None)


@option_record
class EnsureOptions(ImageOptions, _BuildPlaces):
    """What `Sandbox.ensure_image` takes."""

    name_prefix: Option[str] = Option("microvm", "The start of the name, before the hash of the inputs", flag=None)
    force: Option[bool] = Option(False, "Delete any image of that name, and build it again", flag=None)


def fresh_image_name() -> str:
    """A name for an image that nobody named."""
    return f"microvm-cli-{int(time.time())}-{fresh_id()[:6]}"


def check_region(region: Region | str | None, place: str) -> None:
    """Refuse a region that contradicts where a VM is known to be, since it would be looked for in vain."""
    if region and str(region) != place and platform_for(place).rate_region:
        raise InvalidArgError(f"that VM is in {place}, not {region}", "leave --region out")


def _chosen_platform(
    region: Region | str | Platform | None, retry: tuple[int, float] | None, state_dir: PathLike | None
) -> Platform:
    if isinstance(region, Platform):
        if retry or state_dir:
            raise InvalidArgError("a platform has its own retry and state_dir, so give them to it instead")
        return region
    if wants_local():
        return LocalPlatform(Region.parse(region) if region else None, state_dir)
    return AwsPlatform(region or Region.default(), state_dir=state_dir, retry=retry)


class Sandbox:
    """One VM's life, from its image to its teardown. As a context manager it terminates on the way out.

    `region` is an AWS region or a `Platform`; $MICROVM_BACKEND=local makes any region mean this machine. What a
    sandbox makes is in its ledger from before the call that makes it, so `microvm ls` can name it even after a
    kill -9. A VM on this machine ends with the process that launched it, unless it is kept, named or detached.
    Any thread may use it.
    """

    def __init__(
        self,
        region: Region | str | Platform | None = None,
        *,
        retry: tuple[int, float] | None = None,
        state_dir: PathLike | None = None,
    ) -> None:
        self.platform = _chosen_platform(region, retry, state_dir)
        self.ledger = Ledger(self.platform.root, self.platform.place)
        self.image: Image | None = None  # the last that it built
        self.session: Session | None = None
        self.microvm_id: str | None = None
        self.description: Microvm | None = None  # the platform's last word on the VM
        self.errors: dict[str, MicrovmError] = {}  # of the last `terminate`, by what could not be deleted
        self.bootstrap_count = 0
        self.adopted = False
        self.is_detached = False
        self.was_terminated = False
        self._state = VmState("PENDING")  # from the launch on, the session's own
        self._lock = threading.RLock()
        self._may_be_repeat = False  # the caller's own client token may have found an earlier launch's VM
        self._is_image_shelved = False
        self._holding_name: str | None = None
        self._is_kept_only_for_work = False
        self._entered_in_pid: int | None = None

    def __repr__(self) -> str:
        return f"Sandbox({self.platform.place!r}, {self.microvm_id!r}, {self.lifecycle})"

    @staticmethod
    def local(*, state_dir: PathLike | None = None) -> Sandbox:
        """A sandbox on this machine, which needs no AWS account."""
        return Sandbox(LocalPlatform(None, state_dir))

    # What it knows

    @property
    def lifecycle(self) -> str:
        """The VM's state as far as this process has seen, from PENDING to TERMINATED. Reading it makes no call."""
        return self._state.current

    @property
    def endpoint(self) -> str | None:
        """Where the VM's daemon is reached, once it is launched."""
        return self.session.endpoint if self.session else None

    @property
    def tunnel_identity(self) -> TunnelIdentity | None:
        """The keys that verify the VM, if it was launched with `identity`."""
        return self.session.tunnel_identity if self.session else None

    @property
    def token_installed(self) -> bool:
        """Whether the daemon has been seen to hold its token."""
        return self.bootstrap_count > 0

    @property
    def image_exists(self) -> bool:
        """Whether this sandbox has built or found an image."""
        return self.image is not None

    @property
    def launch_image_arn(self) -> str | None:
        """The image that the VM was launched from."""
        return self.description.image_arn if self.description else None

    @property
    def state_reason(self) -> str | None:
        """The platform's reason for the VM's state, if it gave one."""
        return self.description.state_reason if self.description else None

    @property
    def suspended_window_seconds(self) -> float | None:
        """How long the VM may stay suspended before it is terminated."""
        if self.description and self.description.idle_policy:
            return self.description.idle_policy.suspended_sec
        return None

    @property
    def leaked(self) -> list[str]:
        """What it has made and not seen deleted."""
        return self.ledger.leaked

    def require_session(self) -> Session:
        """The session, or a PreconditionError if there is no VM to reach."""
        if not self.session or self.is_detached:
            raise PreconditionError("this sandbox has no VM: it has not been launched, or was detached")
        return self.session

    def require_id(self) -> str:
        """The VM's id, or a PreconditionError if there is no VM to manage."""
        if self.microvm_id and not self.is_detached:
            return self.microvm_id
        return self.require_session().microvm_id

    def name_record(self, name: str) -> NameRecord:
        """The record that would give the VM this name."""
        if not self.session:
            raise PreconditionError("the sandbox has no VM to name")
        return self.session.name_record(name)

    def _observe(self, vm: Microvm) -> Microvm:
        self.description = vm
        self._state.become(vm.state)
        if vm.idle_policy and self.session:
            self.session.idle_window = vm.idle_policy.max_idle_sec
        return vm

    def _hold(self, session: Session) -> None:
        self.session = session
        self.microvm_id = session.microvm_id
        self._state = session.link.state

    # Taking over a VM that is already there

    @staticmethod
    def adopt(
        region: Region | str,
        microvm_id: str,
        endpoint: str,
        agent_token: str,
        *,
        port: int | None = None,
        state_dir: PathLike | None = None,
    ) -> Sandbox:
        """Take over a VM that another process launched and detached."""
        session = Session.attach(region, microvm_id, endpoint, agent_token, port=port, state_dir=state_dir)
        sandbox = Sandbox._around(session.platform, microvm_id, session)
        sandbox.describe()
        return sandbox

    @staticmethod
    def from_name(
        region: Region | str | None, name: str, registry: NameRegistry | None = None, *, port: int | None = None
    ) -> Sandbox:
        """Take over a named VM, in the region or backend that its record gives, whatever `region` says."""
        registry = registry or NameRegistry()
        session = Session.from_record(registry.require(name), registry.root, port=port)
        sandbox = Sandbox._around(session.platform, session.microvm_id, session)
        sandbox.describe()
        return sandbox

    @staticmethod
    def find(name_or_id: str, *, region: Region | str | None = None, state_dir: PathLike | None = None) -> Sandbox:
        """Take over the VM that a name or an id stands for, in the place where it was launched. Makes no call.

        It has a session only if a name record holds its token. `region` is for an id that nothing here knows.
        """
        registry = NameRegistry(state_dir)
        if is_vm_id(name_or_id):
            record = registry.find_by_vm(check_shape("MicroVM id", name_or_id))
        else:
            record = registry.require(name_or_id)
        if record:
            check_region(region, record.region)
            session = Session.from_record(record, registry.root)
            return Sandbox._around(session.platform, record.microvm_id, session)
        ledger = Ledger.for_vm(registry.root, name_or_id)
        if ledger and ledger.place:
            check_region(region, ledger.place)
            place = ledger.place
        elif is_local_id(name_or_id):
            place = LocalPlatform.place
        else:
            place = str(region or Region.default())
        return Sandbox._around(platform_for(place, name_or_id, registry.root), name_or_id, None)

    @staticmethod
    def _around(platform: Platform, microvm_id: str, session: Session | None) -> Sandbox:
        sandbox = Sandbox(platform)
        sandbox.microvm_id = microvm_id
        sandbox.adopted = True
        sandbox.bootstrap_count = 1
        sandbox.ledger = Ledger.for_vm(platform.root, microvm_id) or sandbox.ledger
        if session:
            sandbox._hold(session)
        return sandbox

    def describe(self) -> Microvm:
        """Ask the platform about the VM."""
        return self._observe(self.platform.get(self.require_id()))

    def confirm_exists(self) -> None:
        """Raise if nothing knows a VM that was found by its id alone: it may run in another region or directory."""
        microvm_id = self.require_id()
        if self.session or self.ledger.microvm_id:
            return
        was_never_here = self.platform.get(microvm_id).started_at is None
        if was_never_here and not History(self.platform.root, microvm_id).read():
            message = f"nothing in {self.platform.root} knows {microvm_id}"
            raise PreconditionError(message, "give the --state-dir that it was launched with")

    # Images

    def build(self, recipe: Recipe, order: BuildOrder, *, temporary: bool = False) -> EnsuredImage:
        """Build an image and wait for it. A temporary one is this run's, so `gc` deletes it; any other stays."""
        ensured = self.platform.build(recipe, order, self.ledger)
        self.image = ensured.image
        self._is_image_shelved = not (temporary or ensured.reused)
        if not temporary:
            for ledger in (self.ledger, *self._abandoned_builds()):
                if ensured.image.identifier in ledger.leaked:
                    ledger.shelve(ledger.of("image", "artifact", "log-group"), kept=True)
        return ensured

    def _abandoned_builds(self) -> Iterator[Ledger]:
        """An earlier run may have made the same image, and been cut short or seen it fail."""
        for ledger in Ledger.read_all(self.platform.root):
            if ledger.run_id != self.ledger.run_id and not ledger.of(*VM_KINDS) and not ledger.in_use():
                yield ledger

    @staticmethod
    def _plan_build(options: BuildOptions) -> tuple[Recipe, BuildOrder]:
        order = replace(options.order(options.name or fresh_image_name()), artifact_uri=options.code_artifact_uri)
        return Recipe(narrowed(options, ImageOptions)), order

    @takes(BuildOptions)
    def build_image(self, options: BuildOptions) -> Image:
        """Build an image under a name that is free, and wait for it. `run` then launches it."""
        return self.build(*self._plan_build(options)).image

    @takes(EnsureOptions)
    def ensure_image(self, options: EnsureOptions) -> EnsuredImage:
        """Build the image for these inputs, unless it exists or is being built. A failed one is never reused."""
        recipe = Recipe(narrowed(options, ImageOptions))
        order = options.order(recipe.name(options.name_prefix))
        return self.build(recipe, replace(order, reuse=True, force=options.force))

    @takes(BuildOptions)
    def preflight(self, options: BuildOptions) -> Recipe:
        """Raise whatever `build_image` would refuse, making no call."""
        recipe, _ = self._plan_build(options)
        return recipe

    @takes(BuildOptions)
    def build_artifact(self, options: BuildOptions) -> bytes:
        """The zip that `build_image` would upload, for a caller who puts it at `code_artifact_uri` itself."""
        recipe, _ = self._plan_build(options)
        buffer = io.BytesIO()
        recipe.write_zip(buffer)
        return buffer.getvalue()

    def claim_image(self, identifier: str | None = None, name: str | None = None) -> str | None:
        """Make an image this sandbox's to delete, by default the one in its ledger, and return its identifier.

        None if the platform has no image to delete. `name` is the one in its build log's group, if that differs.
        """
        check_shape("image name", name)
        identifier = identifier or self.ledger.image_identifier or self.platform.default_image
        if not identifier:
            raise InvalidArgError("no record names this VM's image", "pass --image-identifier")
        identifier = self.platform.resolve_image(identifier)
        name = name or self.platform.image_name(identifier)
        parts = self.platform.image_parts(identifier, name)
        if not parts:
            return None
        self.ledger.note(made=parts, imageIdentifier=identifier, imageName=name)
        self.ledger.unshelve(identifier, name)
        return identifier

    # Launching

    @takes(LaunchOptions)
    def run(self, options: LaunchOptions) -> Session:
        """Launch the VM and return its session. A launch that fails or is interrupted terminates its VM.

        The image is `image_identifier`, or else the one just built. An option that the backend cannot honour is
        an InvalidArgError.
        """
        return self.launch(options)

    def check(self, options: LaunchOptions) -> None:
        """Raise whatever a launch with these options would refuse, making no call."""
        self._plan_launch(options)

    def _plan_launch(self, options: LaunchOptions) -> Launch:
        for name, reason in self.platform.refusals(options).items():
            raise InvalidArgError(f"{name} cannot be used here: {reason}", option=name)
        launch = Launch(options)
        self.platform.receipt(launch)  # which checks the platform's own settings
        return launch

    def launch(self, options: LaunchOptions) -> Session:
        """`run`, for a caller who has the options as a record."""
        launch = self._plan_launch(options)
        image = self._image_to_launch(options)
        launch.options = replace(options, image_identifier=image)
        with self._lock:
            if self.microvm_id or self.was_terminated:
                message = "this sandbox has already been launched or terminated"
                raise PreconditionError(message, "make a new Sandbox for each VM")
        try:
            session = self._start_vm(launch, image)
            if options.wait:
                self.wait_until_running(timeout=options.ready_timeout)
            return session
        except BaseException as error:
            if self.ledger.of(*VM_KINDS):
                report = self.terminate()
                if isinstance(error, MicrovmError):
                    error.data |= {"microvmId": self.microvm_id, "leaked": report.undeleted}
            raise

    def _image_to_launch(self, options: LaunchOptions) -> str:
        built = self.image.identifier if self.image else None
        image = options.image_identifier or built or self.platform.default_image
        if not image:
            raise InvalidArgError("there is no image to launch", "pass image_identifier, or call ensure_image first")
        return self.platform.resolve_image(image)

    def _start_vm(self, launch: Launch, image: str) -> Session:
        pending = [PENDING_LAUNCH + launch.client_token]
        asked_at = time.time()
        with self._lock:
            if self.was_terminated:
                raise InterruptedError("the sandbox was terminated before its launch")
            self.ledger.intend(
                pending,
                launchRequest=self.platform.receipt(launch),
                launchedAt=int(asked_at),
                imageIdentifier=image,
                imageName=self.platform.image_name(image),
            )
            try:
                vm = self.platform.launch(launch)
            except MicrovmError as error:
                reply_was_lost = error.maybe_done or isinstance(error, ProtocolError)
                if not reply_was_lost:  # otherwise the launch stays in the ledger, for "Clearing up" to settle
                    self.ledger.note(gone=pending)
                raise
            self.ledger.note(made=[check_shape("MicroVM id", vm.id)], gone=pending, microvmId=vm.id)
            self.microvm_id = vm.id
            self._may_be_repeat = launch.options.client_token is not None
            session = Session(
                self.platform.link(vm.id, vm.endpoint, launch.options.port),
                launch.agent_token,
                egress_posture=self.platform.egress_posture(launch.options),
                tunnel_identity=launch.identity,
            )
            self._hold(session)
            self._observe(vm)
            if self._may_be_repeat and vm.started_at:
                asked_at = min(asked_at, vm.started_at)
            self._note_deadline(launch.options, session.link, asked_at)
        return session

    def _note_deadline(self, options: LaunchOptions, link: Link, born_at: float) -> None:
        max_age = self.platform.max_age(options)
        policy = idle_policy_for(options)
        idle_limit = policy.max_idle_sec + policy.suspended_sec
        can_idle_out = link.needs_keep_awake and idle_limit < (max_age or FOREVER)
        self.ledger.note(
            endsAt=None if max_age is None else round(born_at + max_age, 3),
            idleLimitSec=idle_limit if can_idle_out else None,
        )

    def wait_until_running(self, *, timeout: float | None = None) -> Session:
        """Wait until the daemon has its token. Raises LaunchDiedError if the VM ends first."""
        session = self.require_session()
        began = time.monotonic()
        deadline = began + check_seconds("timeout", LaunchOptions().ready_timeout if timeout is None else timeout)
        next_look = began + 0.5
        # The endpoint knows first, so it is asked as often as its quota allows; the platform now and then, for a death.
        while not self.was_terminated:
            asked_at = time.monotonic()
            health = session.probe(5)
            if health and health.bootstrapped:
                self._state.become("RUNNING")
                self.bootstrap_count = 1
                return session
            if asked_at > next_look:
                next_look = asked_at + 1.2
                self._check_launch_lives()
            if asked_at > deadline:
                message = f"{self.microvm_id} is {self.lifecycle}, and its daemon did not answer in time"
                raise TimeoutError(message, "check that the image's CMD is the daemon, and that --port is its port")
            interval = 0.04 if asked_at - began < 6 else 0.25
            time.sleep(max(asked_at + interval - time.monotonic(), 0))
        raise InterruptedError("the sandbox was terminated during its launch")

    def _check_launch_lives(self) -> None:
        with unless_absent():  # the control plane lags
            self.describe()
        if self.lifecycle == "SUSPENDED" and (self._may_be_repeat or self.adopted):
            self.platform.resume(self.require_id())
        elif self.lifecycle in ("SUSPENDED", *ENDED) and not self.was_terminated:
            reason = printable(self.state_reason or "no reason given")
            message = f"{self.microvm_id} became {self.lifecycle} before it was ready: {reason}"
            raise LaunchDiedError(message, "check that the image runs agentd as its CMD", stateReason=self.state_reason)

    # Suspending and resuming

    def wait_for_state(self, state: str, timeout: float = 300) -> Microvm:
        """Wait until the platform gives this state; for RUNNING, until the daemon answers too, if it can be asked."""
        deadline = time.monotonic() + check_seconds("timeout", timeout)
        try:
            vm = self.platform.wait_for_state(self.require_id(), (state,), timeout=timeout)
        except MicrovmError as error:
            if state != "TERMINATED" or error.status != 404 or not self.was_terminated:
                raise
            vm = Microvm(self.require_id(), state)  # the platform has already forgotten it
        self._observe(vm)
        if state == "RUNNING" and self.session:
            self.session.wait_until_ready(max(deadline - time.monotonic(), 0.1))
        return vm

    def suspend(self, timeout: float = 300) -> str:
        """Freeze the VM, with its memory, processes and files. Returns SUSPENDED, or TERMINATED if it ended instead."""
        with self._lock:
            microvm_id = self.require_id()
            self._close_connections()
            self._state.become("SUSPENDING")  # so that no background request of ours wakes it
            try:
                self.platform.suspend(microvm_id)
            except BaseException:
                self._state.become("RUNNING")
                raise
            try:
                self._observe(self.platform.wait_for_state(microvm_id, ("SUSPENDED", "TERMINATED"), timeout=timeout))
            finally:
                self._state.become("SUSPENDED")  # if the wait was cut short, the daemon's next answer corrects this
            self._close_connections()
            return self.lifecycle

    def wake(self, timeout: float = 300) -> None:
        """Wake a suspended VM, and wait until it runs. Raises WindowClosedError if it has ended."""
        with self._lock:
            microvm_id = self.require_id()
            self.platform.resume(microvm_id)
            self._state.become("RUNNING")
            self._observe(self.platform.wait_for_state(microvm_id, ("RUNNING",), fail_on=ENDED, timeout=timeout))

    def resume(self, timeout: float = 300) -> Session:
        """`wake`, and return the session."""
        session = self.require_session()
        self.wake(timeout)
        return session

    def _close_connections(self) -> None:
        if self.session:
            self.session.close()

    # Letting go

    def keep(self) -> None:
        """Let the VM outlive this process, and note in the ledger that it is meant to, so that `gc` spares it.

        To leave a `with` block without ending it, `detach`.
        """
        with self._lock:
            self._set_kept(True)
            self._is_kept_only_for_work = False
            self.ledger.lock.release()

    def _set_kept(self, is_kept: bool) -> None:
        if self.microvm_id:
            self.platform.set_kept(self.microvm_id, is_kept)
        self.ledger.note(kept=is_kept)

    def hold_work(self, folder: PathLike) -> str:
        """Until `release_work`, let the VM outlive this process, since it may have the only copy of a folder's work.

        It counts as kept, and can be reached by the name that is returned, even after a kill -9.
        """
        with self._lock:
            name = self._holding_name or UNPULLED_PREFIX + fresh_id()[:6]
            self._holding_name = name
            NameRegistry(self.platform.root).put(self.name_record(name))
            self.ledger.note(unpulledFolder=os.path.abspath(folder))
            if not (self.ledger.is_kept or self.adopted):
                self._is_kept_only_for_work = True
            self._set_kept(True)
        return name

    def release_work(self) -> None:
        """Undo `hold_work`, if it was called, now that the work is safe. A VM that is kept anyway stays so."""
        with self._lock:
            if self._is_kept_only_for_work:
                self._set_kept(False)
                self._is_kept_only_for_work = False
            if self._holding_name:
                self.ledger.note(unpulledFolder=None)
                NameRegistry(self.platform.root).delete(self._holding_name)
                self._holding_name = None

    def detach(self) -> Detached:
        """Hand the VM over to another process, for `adopt`. This object will no longer terminate it."""
        with self._lock:
            session = self.require_session()
            self.is_detached = True
            self.ledger.note(detached=True)
            self.keep()
        place: Region | str = self.platform.place
        if self.platform.rate_region:
            place = self.platform.region
        state_dir = None if self.platform.root == state_root(None) else self.platform.root
        return Detached(place, session.microvm_id, session.endpoint, session.agent_token, session.port, state_dir)

    def terminate(
        self,
        *,
        delete_image: bool = False,
        delete_log_group: bool = False,
        delete_attempts: int | None = None,
        delete_backoff: float | None = None,
        wait_for_terminated: bool | float = False,
    ) -> TeardownReport:
        """End the VM, and on request what this sandbox built. Failures are reported, and stay in the ledger.

        `wait_for_terminated` is True, or how many seconds to wait. Calling it again tries what remains.
        """
        if self.is_detached:
            return TeardownReport(False, self.lifecycle, image_deleted=None, undeleted=[], failures=[])
        kinds = list(VM_KINDS)
        if delete_image:
            kinds += ["image", "artifact"]
        if delete_log_group:
            kinds.append("log-group")
        is_first = not self.was_terminated
        self.was_terminated = True  # before the lock, so that a launch on another thread gives up
        with self._lock:
            if is_first and self.adopted and self.microvm_id:
                self.ledger.note(made=[self.microvm_id], microvmId=self.microvm_id)
            if delete_image and self._is_image_shelved and self.image:
                self.ledger.unshelve(self.image.identifier, self.image.name)
            had_image = bool(self.ledger.of("image"))
            is_accepted = self._clear_up(kinds, deletion_patience(delete_attempts, delete_backoff))
            failures = [f"{item}: {error}" for item, error in self.errors.items()]
            if is_accepted and wait_for_terminated:
                failures += self._await_end(300 if wait_for_terminated is True else wait_for_terminated)
        report = TeardownReport(is_accepted, None, None, self.ledger.of(*kinds), failures)
        if self.microvm_id:
            report.lifecycle = self.lifecycle
        if delete_image:
            report.image_deleted = had_image and not self.ledger.of("image")
        return report

    def _clear_up(self, kinds: Sequence[str], patience: float) -> bool:
        """Delete, and let go of the ledger. True if there was a VM, and the platform has agreed to end it."""
        ledger = self.ledger
        state_before = self.lifecycle
        self._state.become("TERMINATING")  # so that other threads' requests stop at once
        self._close_connections()
        self.errors = clear_up(self.platform, ledger, kinds, patience)
        ledger.note(kept=False)
        if ledger.of("log-group") and not ledger.of("image") and "log-group" not in kinds:
            ledger.shelve(ledger.of("log-group"), kept=False)  # a log outlives its image, so that it can be read
        ledger.lock.release()
        self.microvm_id = self.microvm_id or ledger.microvm_id  # which a lost launch has only now
        if not self.microvm_id or self.microvm_id in ledger.leaked:
            self._state.restore(state_before)
            return False
        self._state.become(self.platform.state_after_terminate)
        return True

    def _await_end(self, timeout: float) -> list[str]:
        try:
            self.wait_for_state("TERMINATED", timeout)
        except MicrovmError as error:
            return [str(error)]
        return []

    def __enter__(self) -> Self:
        self._entered_in_pid = os.getpid()
        return self

    def __exit__(self, *_: object) -> None:
        if self._entered_in_pid in (None, os.getpid()):  # a forked worker's `sys.exit` leaves the block too
            self.terminate()


class OnDemandSandbox:
    """A VM that is launched when it is first wanted, and again if it has gone. Any thread may use it."""

    def __init__(self, platform: Platform, options: LaunchOptions) -> None:
        self._options = options
        self._sandbox = Sandbox(platform)
        self._sandbox.check(options)
        self._lock = threading.Lock()
        self._is_closed = False

    def session(self) -> Session:
        """The session of a VM that is alive, as far as is known."""
        with self._lock:
            if self._sandbox.lifecycle in ENDED:
                self._sandbox.terminate()
            if self._sandbox.was_terminated and not self._is_closed:
                self._sandbox = Sandbox(self._sandbox.platform)
            sandbox = self._sandbox
        if sandbox.session and not sandbox.was_terminated:
            return sandbox.session
        return sandbox.launch(self._options)

    def close(self) -> Sandbox:
        """Launch no more, and return the last sandbox for the caller to terminate."""
        with self._lock:
            self._is_closed = True
            return self._sandbox


# ── Fan-out ─────────────────────────────────────────────────────────────────────────────────────

_HAND_OVER_POLL_SEC = 0.2


@record
class ItemOutcome:
    """One item of a fan-out: what `work` returned, or the error that stopped it, and its VM's teardown."""

    item: Any
    value: Any = None
    error: BaseException | None = None
    microvm_id: str | None = None
    running_seconds: float = 0.0
    undeleted: Sequence[str] = ()


@record
class _Items:
    items: Iterable[Any]


@option_record
class FanOutOptions(_Items, LaunchOptions):
    """What `FanOut` takes: its items, every launch option, and these."""

    parallel: Option[int] = Option(4, "How many VMs run at once", whole(1, 256))
    region: Option[Region | str | Platform | None] = Option(None, "Where they run, as for `Sandbox`", flag=None)


class FanOut:
    """Runs `work(session, item)` for each item in a fresh VM. AWS is the scheduler: a full quota is waited out.

    It is used once, by `run` or by `as_completed`. Each owns the workers' threads, and ends every VM before it ends.
    """

    quota_patience_sec = 300.0  # with none of our own VMs running

    @takes(FanOutOptions)
    def __init__(self, options: FanOutOptions) -> None:
        if options.client_token:
            raise InvalidArgError("client_token names one VM, so a fan-out cannot take it")
        rows = [ItemOutcome(item, error=InterruptedError("not run")) for item in options.items]
        self._outcomes = dict(enumerate(rows))
        self._has_started = False
        self.parallel = options.parallel
        self.platform = Sandbox(options.region).platform
        self._launch = narrowed(options, LaunchOptions)
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._live: dict[Sandbox, ItemOutcome] = {}
        self._last_running = time.monotonic()

    @property
    def outcomes(self) -> list[ItemOutcome]:
        """A row for each item, in order, even after an interrupt. `as_completed` takes away those that it yields."""
        return list(self._outcomes.values())

    def run(
        self, work: Callable[[Session, Any], object], on_done: Callable[[ItemOutcome], object] = do_nothing
    ) -> list[ItemOutcome]:
        """Do every item, and return `outcomes`. `on_done` hears of each as it ends, on a worker's thread."""
        with self._working(work, lambda index: on_done(self._outcomes[index])) as workers:
            for worker in workers:
                worker.result()
        return self.outcomes

    def as_completed(self, work: Callable[[Session, Any], object]) -> Generator[ItemOutcome, None, None]:
        """Do every item, and yield each outcome as it ends. None is kept, and a slow caller holds back later items.

        Closing the iterator, as leaving a `for` loop over it does, stops the rest.
        """
        ended: queue.Queue[int] = queue.Queue(1)

        def hand_over(index: int) -> None:
            while not self._stopping.is_set():
                with contextlib.suppress(queue.Full):
                    return ended.put(index, timeout=_HAND_OVER_POLL_SEC)

        with self._working(work, hand_over) as workers:
            while self._outcomes:
                try:
                    index = ended.get(timeout=_HAND_OVER_POLL_SEC)
                except queue.Empty:
                    for worker in workers:
                        if worker.wait(0):
                            worker.result()
                else:
                    yield self._take(index)

    def _take(self, index: int) -> ItemOutcome:
        """A copy, since an error's traceback leads back to the row, and such a cycle is not freed at once."""
        row = self._outcomes.pop(index)
        taken = replace(row)
        row.value = row.error = None
        return taken

    @contextlib.contextmanager
    def _working(
        self, work: Callable[[Session, Any], object], on_done: Callable[[int], object]
    ) -> Iterator[list[Task[None]]]:
        """The workers, which pass on the index of each item that ends. No VM outlasts the block."""
        if self._has_started:
            raise PreconditionError("this fan-out has already run", "make a new FanOut for each run")
        Sandbox(self.platform).check(self._launch)
        if image := self._launch.image_identifier:  # once, and not for each VM
            self._launch = replace(self._launch, image_identifier=self.platform.resolve_image(image))
        self._has_started = True
        count = len(self._outcomes)
        pending = iter(range(count))

        def take_items() -> None:
            for index in pending:
                self._run_item(self._outcomes[index], work)
                if self._stopping.is_set():
                    return
                on_done(index)

        workers: list[Task[None]] = []
        try:
            for _ in range(min(self.parallel, count)):
                workers.append(Task(take_items))
            yield workers
        finally:
            self._end_all()
            for worker in workers:
                worker.abandon(report_bug)

    def _end_all(self) -> None:
        with self._lock:
            self._stopping.set()
            endings = [Task(functools.partial(self._end, sandbox, outcome)) for sandbox, outcome in self._live.items()]
        for ending in endings:
            ending.result()

    @staticmethod
    def _end(sandbox: Sandbox, outcome: ItemOutcome) -> None:
        outcome.undeleted = sandbox.terminate().undeleted
        outcome.microvm_id = sandbox.microvm_id

    def _run_item(self, outcome: ItemOutcome, work: Callable[[Session, Any], object]) -> None:
        backoff = Backoff(FOREVER, FOREVER, longest=3)
        while True:
            self._attempt(outcome, work)
            error = outcome.error
            is_quota_full = isinstance(error, PlatformError) and error.status == 402 and not outcome.microvm_id
            if not is_quota_full or self._stopping.is_set():
                return
            if time.monotonic() - self._last_running > self.quota_patience_sec:
                return
            assert isinstance(error, PlatformError)
            backoff.pause(error)

    def _attempt(self, outcome: ItemOutcome, work: Callable[[Session, Any], object]) -> None:
        with self._lock:
            if self._stopping.is_set():
                return
            sandbox = Sandbox(self.platform)
            self._live[sandbox] = outcome
        began = time.monotonic()
        try:
            outcome.value = work(sandbox.launch(self._launch), outcome.item)
            outcome.error = None
        except Exception as error:
            outcome.error = InterruptedError("interrupted") if self._stopping.is_set() else error
        self._end(sandbox, outcome)
        with self._lock:
            if any(other.microvm_id for other in self._live):
                self._last_running = time.monotonic()
            del self._live[sandbox]
        if sandbox.microvm_id:
            outcome.running_seconds = time.monotonic() - began


# ── Bedrock tokens ──────────────────────────────────────────────────────────────────────────────

MAX_TOKEN_SEC = 12 * 3600


@record
class BearerToken:
    """A Bedrock API key for one region, which works until the Unix time `expires_at`. No repr shows it."""

    token: str
    region: Region
    expires_at: float

    def expose(self) -> str:
        """The key itself."""
        return self.token


def _mint_token(credentials: Credentials, region: Region, ttl_seconds: float | None) -> BearerToken:
    if ttl_seconds is None:
        ttl_seconds = MAX_TOKEN_SEC
    seconds = int(check_seconds("the token's lifetime", ttl_seconds))
    check_whole("the token's lifetime in seconds", seconds, 1, MAX_TOKEN_SEC)
    now = time.time()
    if credentials.expires_at <= now:
        raise CredentialsError("the credentials have expired, so a token made from them would not work")
    token = agentd.presign_bedrock(credentials.key_id, credentials.secret, credentials.token, region.name, seconds, now)
    return BearerToken(token, region, expires_at=min(now + seconds, credentials.expires_at))


def mint_bedrock_token(region: Region | str, *, ttl_seconds: float | None = None) -> BearerToken:
    """A token from your AWS credentials, made on this machine, so that your secret key never enters a VM.

    It lasts for `ttl_seconds`, by default the most that Bedrock allows (12 hours), and never outlives the credentials.
    """
    region = Region.parse(region)
    find_credentials = CredentialChain(region, AwsConfig())
    return _mint_token(find_credentials(), region, ttl_seconds)


def mint_bedrock_token_with_credentials(
    region: Region | str,
    *,
    access_key_id: str,
    secret_access_key: str,
    session_token: str | None = None,
    credentials_expires_at: float = FOREVER,
    ttl_seconds: float | None = None,
) -> BearerToken:
    """`mint_bedrock_token` from these credentials, which expire at the Unix time `credentials_expires_at`."""
    credentials = Credentials(access_key_id, secret_access_key, session_token, credentials_expires_at)
    return _mint_token(credentials, Region.parse(region), ttl_seconds)


# ── Agent profiles ──────────────────────────────────────────────────────────────────────────────
# To support another agent, add its profile to AGENTS.

AGENT_ID = 1000  # the uid and the gid that agents run as
AGENT_HOME_DIR = "/home/agent"
AGENT_ENV_FILE = f"{AGENT_HOME_DIR}/.agent-env"
AGENT_MARKER = f"{AGENT_HOME_DIR}/.agent-vm.json"
OLD_AGENT_ENV_FILE = f"{WORKSPACE}/.agent-env"  # in a VM that an earlier client set up, whose home is the workspace
OLD_AGENT_MARKER = f"{WORKSPACE}/.agent-vm.json"
DEFAULT_AGENT = "claude-code"
PERMISSION_MODES = ("agent-default", "unrestricted")

_MAX_TASK_ARGUMENT_BYTES = 100_000  # Linux takes at most 128 KiB in one argument
_CODEX_CONFIG = """model = "{model}"
model_provider = "bedrock"
model_reasoning_effort = "medium"
web_search = "disabled"

[sandbox_workspace_write]
writable_roots = ["{home}"]  # for the caches of npm, pip and the like

[model_providers.bedrock]
name = "Amazon Bedrock"
base_url = "https://bedrock-runtime.{region}.amazonaws.com/openai/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"""


@record
class AgentProfile:
    """How one coding agent is installed, pointed at Bedrock, and given a task."""

    package: str  # on npm
    model: str  # unless a spec names another
    env: dict[str, str]  # {model}, {token}, {region} and {home} are filled in
    files: dict[str, str]  # the same, by path from the agent's home
    commands: dict[str, str]  # by permission mode; {task} is filled in
    stdin_argument: str  # the {task} that makes it read the task from stdin
    subcommands: Sequence[str]  # words that it would not take for a task


AGENTS = {  # flags as in Claude Code 2.1 and Codex 0.177
    "claude-code": AgentProfile(
        package="@anthropic-ai/claude-code",
        model="global.anthropic.claude-opus-5",
        env={"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_MODEL": "{model}", "AWS_BEARER_TOKEN_BEDROCK": "{token}"},
        files={},
        commands={
            "agent-default": "claude -p {task} --allowedTools Bash,Read,Edit,Write,Grep,Glob",
            "unrestricted": "claude -p {task} --dangerously-skip-permissions",
        },
        stdin_argument="",
        subcommands=(
            "accept-program",
            "agents",
            "attach",
            "auth",
            "auto-mode",
            "doctor",
            "gateway",
            "help",
            "import",
            "install",
            "kill",
            "logs",
            "mcp",
            "plugin",
            "plugins",
            "purge",
            "respawn",
            "rm",
            "setup-token",
            "stop",
            "ultrareview",
            "update",
            "upgrade",
        ),
    ),
    "codex": AgentProfile(
        package="@openai/codex",
        model="global.openai.gpt-5.6-sol",
        env={"AWS_BEARER_TOKEN_BEDROCK": "{token}", "OPENAI_API_KEY": "{token}"},
        files={".codex/config.toml": _CODEX_CONFIG},
        commands={
            "agent-default": "codex exec --skip-git-repo-check -s workspace-write {task}",
            "unrestricted": "codex exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox {task}",
        },
        stdin_argument="-",
        subcommands=("fork", "help", "resume", "review"),
    ),
}


@record
class AgentSpec:
    """One agent to install, with its Bedrock model and, to pin it, its npm version.

    A `model` that is left out becomes the profile's.
    """

    agent: str
    model: str | None = None
    cli_version: str | None = None

    def __post_init__(self) -> None:
        check_text("the agent", self.agent, "|".join(AGENTS), " or ".join(AGENTS))
        if self.model is None:
            self.model = self.profile.model
        check_text("the model", self.model, r"\w[\w.:/@\[\]-]*", "a Bedrock model id or ARN")
        if self.cli_version is not None:
            check_text("the agent's version", self.cli_version, r"\w[\w.+-]*", "an npm version or tag")

    @staticmethod
    def claude_code(*, model: str | None = None, cli_version: str | None = None) -> AgentSpec:
        """Claude Code, by default with its profile's model and at its latest version."""
        return AgentSpec("claude-code", model, cli_version)

    @staticmethod
    def codex(*, model: str | None = None, cli_version: str | None = None) -> AgentSpec:
        """Codex, by default with its profile's model and at its latest version."""
        return AgentSpec("codex", model, cli_version)

    @property
    def profile(self) -> AgentProfile:
        """This agent's row of AGENTS."""
        return AGENTS[self.agent]

    @property
    def package(self) -> str:
        """What `npm install` is given."""
        if self.cli_version:
            return f"{self.profile.package}@{self.cli_version}"
        return self.profile.package

    @property
    def headless_command(self) -> str:
        """The script that a prompt runs, with <TASK> in the place of the task."""
        return self.command("<TASK>")

    def command(self, task: str, permission_mode: str = "agent-default") -> str:
        """The script for one task. A task that an argument cannot carry as plain text goes in by stdin."""
        check_text("permission_mode", permission_mode, "|".join(PERMISSION_MODES), " or ".join(PERMISSION_MODES))
        if not task.strip() or "\0" in task:
            raise InvalidArgError("the task is empty, or holds a NUL")
        template = self.profile.commands[permission_mode]
        is_too_long = len(os.fsencode(task)) >= _MAX_TASK_ARGUMENT_BYTES
        if is_too_long or task.startswith("-") or task in self.profile.subcommands:
            script = f"printf %s {shlex.quote(task)} | " + template.format(task=self.profile.stdin_argument)
        else:
            script = template.format(task=shlex.quote(task))
        return f"if [ -e {AGENT_ENV_FILE} ]; then . {AGENT_ENV_FILE}; else . {OLD_AGENT_ENV_FILE}; fi && {script}"


def agent_set(agents: Iterable[AgentSpec | str] | None) -> list[AgentSpec]:
    """Specs or agents' names as a list of specs, in name order. None means Claude Code alone.

    Raises InvalidArgError if there is no agent, or one is there twice.
    """
    if agents is None:
        agents = [DEFAULT_AGENT]
    specs = [AgentSpec(agent) if isinstance(agent, str) else agent for agent in agents]
    names = {spec.agent for spec in specs}
    if not specs or len(names) < len(specs):
        raise InvalidArgError("an agent VM needs at least one agent, and each agent at most once")
    return sorted(specs, key=lambda spec: spec.agent)


# ── Agents in a session ─────────────────────────────────────────────────────────────────────────


# What agents write in a home, and no project holds. The rest of .claude and .codex may be the project's own.
_AGENT_STATE = (
    ".bash_history .npm/_cacache .npm/_logs .npm/_npx .npm/_update-notifier-last-checked .claude.json*",
    ".cache/claude .cache/claude-cli-nodejs .cache/node-gyp .cache/pip .local/share/claude .local/state/claude",
    ".claude/.credentials.json .claude/backups .claude/debug .claude/file-history .claude/history.jsonl",
    ".claude/projects .claude/session-env .claude/sessions .claude/shell-snapshots .claude/statsig .claude/todos",
    ".codex/.tmp .codex/*.sqlite* .codex/auth.json .codex/history.jsonl .codex/installation_id .codex/log",
    ".codex/sessions .codex/shell_snapshots .codex/skills/.system .codex/tmp",
)
_HAS_OLD_HOME = "old home"
# The marker goes last: while it is there, a pull passes over these files, and the next `agent-up` tries again.
_LEAVE_OLD_HOME = f"""
rm -f {OLD_AGENT_ENV_FILE} || exit
for path in {" ".join(_AGENT_STATE)}; do
    [ -e "$path" ] || continue
    target="{AGENT_HOME_DIR}/$path"
    while [ -e "$target" ]; do target="$target.old"; done
    mkdir -p "$(dirname "$target")" && mv "$path" "$target" || exit
    rmdir -p "$(dirname "$path")" 2>/dev/null
done
if grep -qs '^name = "Amazon Bedrock"' .codex/config.toml && [ "$(stat -c %a .codex/config.toml)" = 600 ]; then
    rm -f .codex/config.toml && rmdir .codex 2>/dev/null
fi
rm -f {OLD_AGENT_MARKER}
"""


def _access_files(specs: Sequence[AgentSpec], token: BearerToken) -> dict[str, str]:
    """The text of each file that the agents need, by its full path in the VM."""
    region = token.region.name
    env = {"HOME": AGENT_HOME_DIR, "PATH": "/usr/local/bin:/usr/bin:/bin", "AWS_REGION": region}
    files = {}
    for spec in specs:
        facts = {"model": spec.model, "token": token.expose(), "region": region, "home": AGENT_HOME_DIR}
        for name, template in spec.profile.env.items():
            env[name] = template.format_map(facts)
        for path, template in spec.profile.files.items():
            files[f"{AGENT_HOME_DIR}/{path}"] = template.format_map(facts)
    files[AGENT_ENV_FILE] = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
    files[AGENT_MARKER] = json.dumps({"version": 1, "region": region, "agents": to_json(specs)})
    return files


def _access_archive(files: Mapping[str, str]) -> bytes:
    """A tar to unpack in the agents' home. Only the marker, which holds no secret, is for anyone to read."""
    archive = b""
    for path, text in files.items():
        content = text.encode()
        member = tarfile.TarInfo(path.removeprefix(f"{AGENT_HOME_DIR}/"))
        member.size = len(content)
        member.mode = 0o644 if path == AGENT_MARKER else 0o600
        member.mtime = int(time.time())
        padding = bytes(-len(content) % tarfile.BLOCKSIZE)
        archive += member.tobuf() + content + padding
    end_of_archive = bytes(2 * tarfile.BLOCKSIZE)
    return archive + end_of_archive


def _hand_over_script(files: Mapping[str, str]) -> str:
    """For root: give the agents' user its files, its home and the workspace, and say if the home was the workspace."""
    names = sorted({path.removeprefix(f"{AGENT_HOME_DIR}/").partition("/")[0] for path in files})
    owner = f"{AGENT_ID}:{AGENT_ID}"
    account = f"agent:x:{owner}:"
    # A namespace with one id, an ordinary user's local sandbox, has no other owner to give anything to.
    return f"""
        cd {AGENT_HOME_DIR} && chown {owner} . && chown -hR {owner} {shlex.join(names)} {WORKSPACE} ||
            grep -q ' 1$' /proc/self/uid_map || exit
        if grep -qs '^{account}:{WORKSPACE}:' /etc/passwd; then
            sed -i 's|^{account}:{WORKSPACE}:|{account}:{AGENT_HOME_DIR}:|' /etc/passwd || exit
        fi
        if [ -e {OLD_AGENT_ENV_FILE} ] || [ -e {OLD_AGENT_MARKER} ]; then echo {_HAS_OLD_HOME}; fi
    """


def install_agent_access(session: Session, agents: Iterable[AgentSpec], token: BearerToken) -> None:
    """Write the agents' credentials and settings in their home, and give the workspace to their user.

    Repeat it to renew a token. Where an earlier client made the workspace their home, it moves them out.
    """
    files = _access_files(agent_set(agents), token)
    # As a tar, so that no link that an agent left is followed.
    session.upload_tar(AGENT_HOME_DIR, _access_archive(files))
    result = session.run_sync(_hand_over_script(files), shell=True, user=0, cwd="/")
    if not result.ok:
        raise ProtocolError(f"cannot hand {WORKSPACE} to the agent's user: {printable(result.stderr[-500:])}")
    if _HAS_OLD_HOME in result.stdout:
        # Not as root, since these paths may lead through an agent's links.
        result = session.run_sync(_LEAVE_OLD_HOME, **given(agent_exec_options(ExecOptions())))
        if not result.ok:
            raise ProtocolError(f"cannot move the agents' files out of {WORKSPACE}: {printable(result.stderr[-500:])}")


def _read_marker(session: Session) -> bytes:
    try:
        return session.download_file(AGENT_MARKER, max_bytes=MIB)
    except ProtocolError:
        if session.file_exists(AGENT_MARKER) or not session.file_exists(OLD_AGENT_MARKER):
            raise
    return session.download_file(OLD_AGENT_MARKER, max_bytes=MIB)


def installed_agents(session: Session) -> list[AgentSpec]:
    """The agents that `install_agent_access` last set up in this VM. Raises PreconditionError if it never did."""
    try:
        marker = parse_json(_read_marker(session))
        return agent_set(conform(marker.get("agents"), "list[AgentSpec]", "agents"))
    except (ProtocolError, InvalidArgError) as error:
        message = f"this VM has no usable {AGENT_MARKER}: {error}"
        raise PreconditionError(message, "set it up with `microvm agent-up`") from error


def agent_exec_options(options: ExecOptions) -> ExecOptions:
    """These options, completed for an agent's script: in a shell, in the workspace, and as the agent's user."""
    as_agent = ExecOptions(shell=True, cwd=WORKSPACE, user=AGENT_ID, group=AGENT_ID)
    return replace(as_agent, **given(options))


def prompt_agent(
    session: Session,
    agent: AgentSpec,
    task: str,
    *,
    timeout_sec: float | None = None,
    exec_id: str | None = None,
    permission_mode: str = "agent-default",
    reap_group_on_exit: bool = False,
) -> ExecHandle:
    """Start one task as the agent's user, in the workspace, and return without waiting.

    `permission_mode="unrestricted"` turns off the agent's own guards. The other options are those of `Session.run`.
    """
    options = ExecOptions(timeout_sec=timeout_sec, exec_id=exec_id, reap_group_on_exit=reap_group_on_exit)
    return session.run(agent.command(task, permission_mode), **given(agent_exec_options(options)))


# ── Agent VMs ───────────────────────────────────────────────────────────────────────────────────

PROMPT_TIMEOUT_SEC = 900
AGENT_MEMORY_MIB = 1024

_AGENT_PACKAGES = "nodejs22 nodejs22-npm git which findutils procps-ng"
_RESULT_GRACE_SEC = 60  # for the daemon to stop an agent that has run out of time, and to say so


class AgentVm:
    """A sandbox with coding agents in it, which reach Bedrock with a token that expires.

    The steps are `ensure_image`, `launch`, `install_access`, and then any number of prompts. `region` is where the VM
    runs, or a `Sandbox` to use; `agents` is by default Claude Code alone. As a context manager it terminates on the
    way out.

    The image's methods take the same three inputs: `binary`, a daemon to bake in instead of agentd.py; `size`, by
    default 1024 MiB; and the daemon's `port`.
    """

    def __init__(self, region: Region | str | Sandbox | None = None, agents: Iterable[AgentSpec] | None = None) -> None:
        self.agents = agent_set(agents)
        self.sandbox = region if isinstance(region, Sandbox) else Sandbox(region)

    @property
    def region(self) -> Region:
        """The region whose Bedrock the agents use."""
        return self.sandbox.platform.region

    @property
    def session(self) -> Session | None:
        """The VM's session, once it has been launched."""
        return self.sandbox.session

    @staticmethod
    def adopt(
        region: Region | str,
        microvm_id: str,
        endpoint: str,
        agent_token: str,
        agents: Iterable[AgentSpec] | None = None,
        *,
        port: int | None = None,
        state_dir: PathLike | None = None,
    ) -> AgentVm:
        """Take over a VM that another process launched. `installed_agents` says which agents it has."""
        sandbox = Sandbox.adopt(region, microvm_id, endpoint, agent_token, port=port, state_dir=state_dir)
        return AgentVm(sandbox, agents)

    @staticmethod
    def from_name(
        region: Region | str | None,
        name: str,
        registry: NameRegistry | None = None,
        agents: Iterable[AgentSpec] | None = None,
        *,
        port: int | None = None,
    ) -> AgentVm:
        """Take over a named VM, as `Sandbox.from_name` does."""
        return AgentVm(Sandbox.from_name(region, name, registry, port=port), agents)

    def dockerfile(self, port: int = DEFAULT_PORT) -> str:
        """The image's Dockerfile: the default one, with Node, the agents and their user."""
        layers = [DNF.format(_AGENT_PACKAGES)]
        for spec in self.agents:
            layers.append(f"RUN npm install -g {spec.package}")
        add_user = f"echo 'agent:x:{AGENT_ID}:{AGENT_ID}::{AGENT_HOME_DIR}:/bin/bash' >> /etc/passwd"
        add_group = f"echo 'agent:x:{AGENT_ID}:' >> /etc/group"
        layers.append(f"RUN {add_user} && {add_group}")
        folders = f"{AGENT_HOME_DIR} {WORKSPACE}"
        layers.append(f"RUN mkdir -p {folders} && chown {AGENT_ID}:{AGENT_ID} {folders}")
        return default_dockerfile(port=port, layers=layers)

    @property
    def _name_prefix(self) -> str:
        return "agent-vm-" + "-".join(spec.agent for spec in self.agents)

    def _image_options(self, binary: bytes | None, size: SizeClass | None, port: int) -> ImageOptions:
        size = size or SizeClass(AGENT_MEMORY_MIB)
        return ImageOptions(binary=binary, size=size, port=port, dockerfile=self.dockerfile(port))

    def image_name(
        self,
        *,
        binary: bytes | None = None,
        size: SizeClass | None = None,
        port: int = DEFAULT_PORT,
        build_role_arn: str | None = None,
    ) -> str:
        """The name of the image for these agents and inputs, which ends in their hash. It calls nothing.

        `build_role_arn` is checked for its shape, and is no part of the name.
        """
        check_shape("role ARN", build_role_arn)
        return Recipe(self._image_options(binary, size, port)).name(self._name_prefix)

    def find_image(
        self,
        *,
        binary: bytes | None = None,
        size: SizeClass | None = None,
        port: int = DEFAULT_PORT,
        build_role_arn: str | None = None,
    ) -> str | None:
        """The identifier of the image that `image_name` names, or None if none is ready to launch.

        `build_role_arn` is checked for its shape, and does not change which image is found.
        """
        name = self.image_name(binary=binary, size=size, port=port, build_role_arn=build_role_arn)
        for image in self.sandbox.platform.list_images():
            if image.name == name and image.state in IMAGE_READY:
                return image.image_arn
        return None

    def build_artifact(
        self,
        *,
        binary: bytes | None = None,
        size: SizeClass | None = None,
        port: int = DEFAULT_PORT,
        build_role_arn: str | None = None,
    ) -> bytes:
        """The image's zip, for a caller who uploads it to `build_image`'s `code_artifact_uri` itself.

        `build_role_arn` is checked for its shape, and is no part of the zip.
        """
        inputs = given(self._image_options(binary, size, port))
        return self.sandbox.build_artifact(name=self._name_prefix, build_role_arn=build_role_arn, **inputs)

    def build_image(
        self,
        *,
        binary: bytes | None = None,
        size: SizeClass | None = None,
        port: int = DEFAULT_PORT,
        build_role_arn: str | None = None,
        code_artifact_uri: str | None = None,
    ) -> Image:
        """Build the image that `image_name` names, which must not exist, and wait for it.

        It uploads the zip, unless that is already at `code_artifact_uri`.
        """
        return self.sandbox.build_image(
            name=self.image_name(binary=binary, size=size, port=port),
            build_role_arn=build_role_arn,
            code_artifact_uri=code_artifact_uri,
            **given(self._image_options(binary, size, port)),
        )

    def ensure_image(
        self,
        *,
        binary: bytes | None = None,
        size: SizeClass | None = None,
        port: int = DEFAULT_PORT,
        build_role_arn: str | None = None,
        s3_bucket: str | None = None,
        s3_key_prefix: str | None = None,
    ) -> EnsuredImage:
        """Build the image that `image_name` names, unless it exists or is being built. `launch` then uses it."""
        return self.sandbox.ensure_image(
            name_prefix=self._name_prefix,
            build_role_arn=build_role_arn,
            s3_bucket=s3_bucket,
            s3_key_prefix=s3_key_prefix,
            **given(self._image_options(binary, size, port)),
        )

    @takes(LaunchOptions)
    def launch(self, options: LaunchOptions) -> Session:
        """`Sandbox.run`, but with egress by default, since the agents must reach Bedrock.

        `egress=False`, `deny_egress` and VPC connectors each take the place of that default.
        """
        chose_network = "egress" in given(options) or options.deny_egress or options.egress_network_connectors
        if not chose_network:
            options = replace(options, egress=True)
        return self.sandbox.launch(options)

    def install_access(self, *, token: BearerToken | None = None, ttl_seconds: float | None = None) -> BearerToken:
        """Install your token, or a fresh one that lasts for `ttl_seconds`, and return it. Call it again to renew."""
        if token is None:
            token = mint_bedrock_token(self.region, ttl_seconds=ttl_seconds)
        elif ttl_seconds is not None:
            raise InvalidArgError("ttl_seconds is the life of a fresh token, so give it or a token, not both")
        install_agent_access(self.sandbox.require_session(), self.agents, token)
        return token

    def _spec_of(self, agent: str) -> AgentSpec:
        for spec in self.agents:
            if spec.agent == agent:
                return spec
        raise InvalidArgError(f"this VM has {', '.join(spec.agent for spec in self.agents)}, not {agent!r}")

    def prompt(
        self,
        agent: str,
        task: str,
        *,
        timeout_sec: float | None = None,
        exec_id: str | None = None,
        permission_mode: str = "agent-default",
        reap_group_on_exit: bool = False,
    ) -> ExecHandle:
        """Start one task for one of this VM's agents, as `prompt_agent` does, and return without waiting."""
        spec = self._spec_of(agent)
        return prompt_agent(
            self.sandbox.require_session(),
            spec,
            task,
            timeout_sec=timeout_sec,
            exec_id=exec_id,
            permission_mode=permission_mode,
            reap_group_on_exit=reap_group_on_exit,
        )

    def prompt_sync(
        self,
        agent: str,
        task: str,
        *,
        timeout: float = PROMPT_TIMEOUT_SEC,
        exec_id: str | None = None,
        permission_mode: str = "agent-default",
        reap_group_on_exit: bool = False,
    ) -> ExecResult:
        """One task's whole result. The agent is stopped at `timeout`, and the result says so."""
        seconds = check_seconds("timeout", timeout)
        handle = self.prompt(
            agent,
            task,
            timeout_sec=seconds,
            exec_id=exec_id,
            permission_mode=permission_mode,
            reap_group_on_exit=reap_group_on_exit,
        )
        return handle.wait_and_ack(min(seconds + _RESULT_GRACE_SEC, MAX_NUMBER))

    def detach(self) -> Detached:
        """Hand the VM over to another process, which gives the result and the same agents to `adopt`."""
        return self.sandbox.detach()

    def terminate(
        self,
        *,
        delete_image: bool = False,
        delete_log_group: bool = False,
        delete_attempts: int | None = None,
        delete_backoff: float | None = None,
        wait_for_terminated: bool | float = False,
    ) -> TeardownReport:
        """End the VM, as `Sandbox.terminate` does. Failures are reported, and not raised."""
        return self.sandbox.terminate(
            delete_image=delete_image,
            delete_log_group=delete_log_group,
            delete_attempts=delete_attempts,
            delete_backoff=delete_backoff,
            wait_for_terminated=wait_for_terminated,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()


# ── Cost ────────────────────────────────────────────────────────────────────────────────────────
# Decimal throughout. Every figure is an estimate, and what has no known rate is unpriced, not zero.

RATES_READ_ON = "2026-08-07"
RATES_URL = "https://aws.amazon.com/lambda/pricing/"
RATES_STALE_AFTER_DAYS = 90
HOURS_PER_MONTH = 730
SECONDS_PER_MONTH = HOURS_PER_MONTH * 3600
MINIMUM_RETENTION_SEC = 7 * 24 * 3600  # a snapshot is billed for at least this long
BREACH_ACTIONS = ("warn", "abort")

BILLING_UNITS = {  # each line of a bill, and what its quantity counts
    "vcpu": "vCPU-seconds",
    "memory": "GB-seconds",
    "snapshot-storage": "GB-months",
    "snapshot-read": "GB",
    "snapshot-write": "GB",
}


@record
class PublishedRates:
    """One region's prices in US dollars, as decimal text. Those for vCPUs and memory hold on ARM only."""

    vcpu_second: str
    gb_second: str
    snapshot_gb_hour: str
    snapshot_read_gb: str
    snapshot_write_gb: str


_US_RATES = PublishedRates(
    vcpu_second="0.0000276944",
    gb_second="0.0000036667",
    snapshot_gb_hour="0.0001111111",
    snapshot_read_gb="0.0015467699",
    snapshot_write_gb="0.0037977138",
)
RATES = {
    "us-east-1": _US_RATES,
    "us-east-2": _US_RATES,
    "us-west-2": _US_RATES,
    "ap-northeast-1": PublishedRates(
        vcpu_second="0.0000322421",
        gb_second="0.0000042688",
        snapshot_gb_hour="0.0001333333",
        snapshot_read_gb="0.0018548941",
        snapshot_write_gb="0.0046556039",
    ),
}


def _exact(number: float | str) -> decimal.Decimal:
    """A number as it is written, without a float's binary error."""
    return decimal.Decimal(str(number))


def _decimal_text(number: decimal.Decimal) -> str:
    """Every digit, with no exponent and no trailing zeros."""
    return f"{number.normalize():f}"


@record
class Duration:
    """Seconds, and whether a clock measured them or a plan projects them."""

    seconds: float
    provenance: str

    def __post_init__(self) -> None:
        self.seconds = check_seconds("a duration", self.seconds, allow_zero=True)

    @staticmethod
    def measured(seconds: float) -> Duration:
        """Time that has passed."""
        return Duration(seconds, "measured")

    @staticmethod
    def projected(seconds: float) -> Duration:
        """Time that is planned or assumed."""
        return Duration(seconds, "projected")

    @property
    def is_measured(self) -> bool:
        """Whether it comes from a clock."""
        return self.provenance == "measured"

    def __str__(self) -> str:
        return f"{_decimal_text(round(_exact(self.seconds), 3))} s ({self.provenance})"


@record
class EstimatedUsd:
    """US dollars worked out from published rates, which is never a bill."""

    value: decimal.Decimal

    @property
    def amount(self) -> str:
        """The exact figure, as decimal text."""
        return _decimal_text(self.value)

    @property
    def display_amount(self) -> str:
        """The figure to six places."""
        return f"{self.value:.6f}"

    def __str__(self) -> str:
        return f"~${self.display_amount} (estimated)"


@record
class Unpriced:
    """Why something that may be billed has no figure."""

    reason: str

    def __str__(self) -> str:
        return f"unpriced: {self.reason}"


@record
class Amount:
    """What one line costs. Exactly one of `usd` and `unpriced` is set."""

    usd: EstimatedUsd | None
    unpriced: Unpriced | None = None

    @property
    def kind(self) -> str:
        """Which it is: "estimated-usd" or "unpriced"."""
        return "estimated-usd" if self.usd else "unpriced"

    def __str__(self) -> str:
        return str(self.usd or self.unpriced)

    def to_dict(self) -> Json:
        """As JSON data. An unpriced amount has no `usd` key, so that nobody adds it up as zero."""
        data = {"kind": self.kind}
        if self.usd:
            data["usd"] = self.usd.amount
        if self.unpriced:
            data["reason"] = self.unpriced.reason
        return data


@record
class RateTable:
    """The published rates of a region and architecture, in US dollars. A rate that is not known is None."""

    region: str = "us-east-1"
    arch: str = "arm64"

    retrieved: ClassVar[str] = RATES_READ_ON
    source_url: ClassVar[str] = RATES_URL
    minimum_retention_seconds: ClassVar[int] = MINIMUM_RETENTION_SEC

    @staticmethod
    def pinned() -> RateTable:
        """The rates that are used by default: us-east-1's, on ARM."""
        return RateTable()

    def rate(self, line: str) -> decimal.Decimal | None:
        """The price of one unit of a line of BILLING_UNITS."""
        published = RATES.get(str(self.region))
        if published is None:
            return None
        rates = {
            "snapshot-storage": _exact(published.snapshot_gb_hour) * HOURS_PER_MONTH,
            "snapshot-read": _exact(published.snapshot_read_gb),
            "snapshot-write": _exact(published.snapshot_write_gb),
        }
        if self.arch == "arm64":
            rates["vcpu"] = _exact(published.vcpu_second)
            rates["memory"] = _exact(published.gb_second)
        return rates.get(line)

    def _rate_text(self, line: str) -> str | None:
        rate = self.rate(line)
        if rate is None:
            return None
        return _decimal_text(rate)

    @property
    def vcpu_second(self) -> str | None:
        """The price of one vCPU for a second."""
        return self._rate_text("vcpu")

    @property
    def gb_second(self) -> str | None:
        """The price of a GB of memory for a second."""
        return self._rate_text("memory")

    @property
    def storage_gb_month(self) -> str | None:
        """The price of keeping a GB of snapshot for a month of 730 hours."""
        return self._rate_text("snapshot-storage")

    @property
    def snapshot_read_gb(self) -> str | None:
        """The price of reading a GB of snapshot, as a launch or a resume does."""
        return self._rate_text("snapshot-read")

    @property
    def snapshot_write_gb(self) -> str | None:
        """The price of writing a GB of snapshot, as a suspension does."""
        return self._rate_text("snapshot-write")

    def age_days(self) -> int:
        """How many days ago the rates were read, going by UTC."""
        now = time.gmtime()
        today = datetime.date(now.tm_year, now.tm_mon, now.tm_mday)
        return (today - datetime.date.fromisoformat(RATES_READ_ON)).days

    def staleness(self) -> str | None:
        """A warning if the rates are more than 90 days old, and otherwise None."""
        age = self.age_days()
        if age > RATES_STALE_AFTER_DAYS:
            return f"these rates were read {age} days ago; check {RATES_URL}"
        return None


@record
class LineItem:
    """What one phase of a VM's life used of one billing line. `line` is None where no line is known to apply."""

    phase: str
    line: str | None
    quantity: str  # exact decimal text
    unit: str
    amount: Amount
    duration: Duration | None
    note: str

    @property
    def display_quantity(self) -> str:
        """The quantity to six places at most."""
        return _decimal_text(round(_exact(self.quantity), 6))

    def __str__(self) -> str:
        used = f"{self.display_quantity} {self.unit}"
        return f"{self.phase:14}{used:26} {self.amount}  [{self.note}]"

    def to_dict(self) -> Json:
        """As JSON data."""
        return {**to_json(self), "amount": self.amount.to_dict()}


@record
class Total:
    """The sum of what is priced, and why the rest is not."""

    floor: EstimatedUsd
    unpriced_reasons: list[str]

    @property
    def is_lower_bound(self) -> bool:
        """Whether something is left out of `floor`."""
        return bool(self.unpriced_reasons)

    def __str__(self) -> str:
        if self.is_lower_bound:
            return f"at least {self.floor}, plus {len(self.unpriced_reasons)} unpriced"
        return str(self.floor)


@record
class CostReport:
    """The estimated cost of one run or plan, line by line."""

    label: str
    size: SizeClass
    rates: RateTable
    items: list[LineItem]

    @property
    def priced(self) -> list[LineItem]:
        """The items that have a figure."""
        return [item for item in self.items if item.amount.usd]

    @property
    def unpriced(self) -> list[LineItem]:
        """The items that have none."""
        return [item for item in self.items if not item.amount.usd]

    @property
    def complete(self) -> bool:
        """Whether every item has a figure."""
        return not self.unpriced

    @property
    def fully_measured(self) -> bool:
        """Whether every duration in it comes from a clock."""
        return all(item.duration.is_measured for item in self.items if item.duration)

    @property
    def staleness(self) -> str | None:
        """A warning if its rates are old, and otherwise None."""
        return self.rates.staleness()

    @property
    def total(self) -> Total:
        """What the items come to."""
        floor = _exact(0)
        reasons = []
        for item in self.items:
            if item.amount.usd:
                floor += item.amount.usd.value
            elif item.amount.unpriced:
                reasons.append(item.amount.unpriced.reason)
        return Total(EstimatedUsd(floor), reasons)

    def by_phase(self, phase: str) -> list[LineItem]:
        """The items of one phase: image-build, image-storage, launch, running, suspended, suspend or resume."""
        return [item for item in self.items if item.phase == phase]

    def render(self) -> str:
        """As lines of text for people."""
        lines = [
            f"{self.label}: {self.size}",
            f"estimates from {self.rates.region} rates read on {RATES_READ_ON}, not a bill",
        ]
        if self.staleness:
            lines.append(self.staleness)
        for item in self.items:
            lines.append(f"  {item}")
        lines.append(f"total: {self.total}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.render()

    def to_dict(self) -> Json:
        """As JSON data, in which dollars are decimal text."""
        total = self.total
        return {
            "label": self.label,
            "estimated": True,
            "complete": self.complete,
            "fullyMeasured": self.fully_measured,
            "size": self.size.to_dict(),
            "rates": {"region": str(self.rates.region), "retrieved": RATES_READ_ON, "sourceUrl": RATES_URL},
            "staleness": self.staleness,
            "items": [item.to_dict() for item in self.items],
            "total": {"priced": total.floor.amount, "isLowerBound": total.is_lower_bound, "render": str(total)},
        }


class _Bill:
    """The line items of one report, priced as they are added."""

    def __init__(self, rates: RateTable) -> None:
        self.rates = rates
        self.items: list[LineItem] = []

    def add(
        self, phase: str, line: str, quantity: decimal.Decimal, note: str, duration: Duration | None = None
    ) -> None:
        """Add so many units of a billing line."""
        rate = self.rates.rate(line)
        if rate is None:
            amount = Amount(usd=None, unpriced=Unpriced(f"no {self.rates.arch} rate is known for {self.rates.region}"))
        else:
            amount = Amount(usd=EstimatedUsd(rate * quantity))
        self.items.append(LineItem(phase, line, _decimal_text(quantity), BILLING_UNITS[line], amount, duration, note))

    def add_build(self, took: Duration | None) -> None:
        """Add an image's build, which has no published price."""
        seconds = took.seconds if took else 0
        item = LineItem(
            phase="image-build",
            line=None,
            quantity=_decimal_text(_exact(seconds)),
            unit="seconds",
            amount=Amount(usd=None, unpriced=Unpriced("AWS does not say whether a build is billed")),
            duration=took,
            note="unknown, not zero",
        )
        self.items.append(item)

    def add_storage(self, phase: str, gb: decimal.Decimal, held: Duration) -> None:
        """Add the keeping of a snapshot."""
        note = f"{_decimal_text(gb)} GB for {held}"
        if held.seconds < MINIMUM_RETENTION_SEC:
            note += "; a week is the least that is billed"
        months = _exact(max(held.seconds, MINIMUM_RETENTION_SEC)) / SECONDS_PER_MONTH
        self.add(phase, "snapshot-storage", gb * months, note, held)

    def add_running(self, size: SizeClass, running: Duration) -> None:
        """Add the vCPUs and memory of a running VM, at its baseline."""
        seconds = _exact(running.seconds)
        note = f"the baseline for {running}"
        self.add("running", "vcpu", _exact(size.baseline_vcpu) * seconds, note, running)
        self.add("running", "memory", _exact(size.baseline_gb) * seconds, note, running)

    def add_cycles(self, cycles: int, snapshot_gb: decimal.Decimal) -> None:
        """Add the snapshot that each suspension writes, and that its resume reads."""
        note = f"{cycles} x {_decimal_text(snapshot_gb)} GB"
        self.add("suspend", "snapshot-write", snapshot_gb * cycles, note)
        self.add("resume", "snapshot-read", snapshot_gb * cycles, note)


def run_report(
    size: SizeClass,
    *,
    running: Duration | None = None,
    suspended: Duration | None = None,
    image_build: Duration | None = None,
    image_gb: float | None = None,
    image_retained: Duration | None = None,
    suspend_resume_cycles: int = 0,
    snapshot_gb: float | None = None,
    launched: bool | None = None,
    label: str | None = None,
    rates: RateTable | None = None,
) -> CostReport:
    """What each phase of one VM's life cost, at its baseline. Use above that is billed too, and is not known here.

    An image of `image_gb` is stored for `image_retained`, by default a week. A suspended VM's snapshot is of
    `snapshot_gb`, by default its baseline memory. A launch reads the image, or else such a snapshot; one is counted
    if the VM ran or has an image, unless `launched` says otherwise.
    """
    cycles = check_whole("cycles", suspend_resume_cycles, 0, int(MAX_NUMBER))
    image = None
    if image_gb is not None:
        image = _exact(check_number("image_gb", image_gb))
    snapshot = _exact(size.baseline_gb)
    if snapshot_gb is not None:
        snapshot = _exact(check_number("snapshot_gb", snapshot_gb))
    if launched is None:
        launched = running is not None or image is not None

    bill = _Bill(rates or RateTable())
    if image_build or image is not None:
        bill.add_build(image_build)
    if image is not None:
        bill.add_storage("image-storage", image, image_retained or Duration.projected(MINIMUM_RETENTION_SEC))
    if launched:
        read = snapshot if image is None else image
        bill.add("launch", "snapshot-read", read, "read at launch")
    if running:
        bill.add_running(size, running)
    if suspended:
        bill.add_storage("suspended", snapshot, suspended)
    if cycles:
        bill.add_cycles(cycles, snapshot)
    return CostReport(label or "run", size, bill.rates, bill.items)


def estimate_run(
    size: SizeClass,
    *,
    running_seconds: float = 0,
    suspended_seconds: float = 0,
    image_gb: float | None = None,
    image_retained_seconds: float | None = None,
    suspend_resume_cycles: int = 0,
    snapshot_gb: float | None = None,
    launched: bool | None = None,
    label: str | None = None,
    rates: RateTable | None = None,
) -> CostReport:
    """`run_report` for a plan: every duration is labelled projected, and a phase of no seconds is left out."""

    def planned(seconds: float | None) -> Duration | None:
        return Duration.projected(seconds) if seconds else None

    return run_report(
        size,
        running=planned(running_seconds),
        suspended=planned(suspended_seconds),
        image_gb=image_gb,
        image_retained=planned(image_retained_seconds),
        suspend_resume_cycles=suspend_resume_cycles,
        snapshot_gb=snapshot_gb,
        launched=launched,
        label=label or "estimate",
        rates=rates,
    )


@record
class ResidencyComparison:
    """One VM left running, beside the same VM suspended, for the same time."""

    size: SizeClass
    hold: Duration
    cycles: int
    running: CostReport
    suspended: CostReport

    @property
    def ratio(self) -> str:
        """The cost of running over the cost of being suspended, as decimal text."""
        return _decimal_text(self.running.total.floor.value / self.suspended.total.floor.value)

    def _price(self, line: str, quantity: float) -> decimal.Decimal:
        rate = self.running.rates.rate(line)
        assert rate is not None  # `compare_residency` refuses a table that lacks one
        return rate * _exact(quantity)

    def per_cycle(self) -> EstimatedUsd:
        """What one suspension and its resume cost, without the storage between them."""
        gb = self.size.baseline_gb
        return EstimatedUsd(self._price("snapshot-write", gb) + self._price("snapshot-read", gb))

    def break_even_seconds(self) -> str:
        """The hold at which one suspension, with its week of storage, costs what running would; as decimal text."""
        gb = self.size.baseline_gb
        week_of_storage = self._price("snapshot-storage", gb) * MINIMUM_RETENTION_SEC / SECONDS_PER_MONTH
        second_of_running = self._price("vcpu", self.size.baseline_vcpu) + self._price("memory", gb)
        return _decimal_text((self.per_cycle().value + week_of_storage) / second_of_running)

    def break_even_seconds_float(self) -> float:
        """`break_even_seconds` as a number."""
        return float(self.break_even_seconds())

    def render(self) -> str:
        """As lines of text for people."""
        lines = [
            f"held for {self.hold}:",
            f"  running:   {self.running.total}",
            f"  suspended: {self.suspended.total}, with {self.cycles} cycle(s)",
            f"  a cycle is {self.per_cycle()}; suspending pays after {self.break_even_seconds_float():.0f} s",
        ]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.render()

    def to_dict(self) -> Json:
        """As JSON data, with both reports whole."""
        return {
            "holdSeconds": self.hold.seconds,
            "cycles": self.cycles,
            "ratio": self.ratio,
            "perCycleUsd": self.per_cycle().amount,
            "breakEvenSeconds": self.break_even_seconds_float(),
            "running": self.running.to_dict(),
            "suspended": self.suspended.to_dict(),
            "render": self.render(),
        }


def compare_residency(
    size: SizeClass, hold_seconds: float, cycles: int = 1, *, rates: RateTable | None = None
) -> ResidencyComparison:
    """The cost of leaving a VM running for `hold_seconds`, and of holding it suspended, with `cycles` suspensions.

    Raises PreconditionError where the rates are not known.
    """
    hold = Duration.projected(hold_seconds)
    running = run_report(size, running=hold, launched=False, label="running", rates=rates)
    if not running.complete:
        reason = running.total.unpriced_reasons[0]
        raise PreconditionError(f"there is nothing to compare: {reason}", "compare in us-east-1 instead")
    suspended = run_report(size, suspended=hold, suspend_resume_cycles=cycles, label="suspended", rates=rates)
    return ResidencyComparison(size, hold, cycles, running, suspended)


@record
class BudgetVerdict:
    """A report's priced total, `floor`, held against a budget."""

    max_usd: EstimatedUsd
    on_breach: str
    floor: EstimatedUsd
    unpriced_phases: list[str]

    @property
    def is_lower_bound(self) -> bool:
        """Whether something is unpriced, so that a total within the budget proves nothing."""
        return bool(self.unpriced_phases)

    @property
    def basis(self) -> str:
        """What `floor` is: "lower-bound" or "exact"."""
        return "lower-bound" if self.is_lower_bound else "exact"

    @property
    def breached(self) -> bool:
        """Whether what is priced is already over the budget."""
        return self.floor.value > self.max_usd.value

    @property
    def overage(self) -> EstimatedUsd | None:
        """By how much, at least; None within the budget."""
        if not self.breached:
            return None
        return EstimatedUsd(self.floor.value - self.max_usd.value)

    @property
    def aborts(self) -> bool:
        """Whether it is breached, and the caller asked to stop in that case."""
        return self.breached and self.on_breach == "abort"

    def render(self) -> str:
        """As one line for people."""
        side = "over" if self.breached else "within"
        text = f"budget: {self.floor} is {side} ${self.max_usd.amount}"
        if self.unpriced_phases:
            text += f", before what is unpriced ({', '.join(self.unpriced_phases)})"
        return text

    def to_dict(self) -> Json:
        """As JSON data, in which dollars are decimal text."""
        return {
            "maxUsd": self.max_usd.amount,
            "onBreach": self.on_breach,
            "basis": self.basis,
            "breached": self.breached,
            "overageAtLeastUsd": self.overage.amount if self.overage else None,
        }


def check_budget(report: CostReport, max_usd: str, on_breach: str) -> BudgetVerdict:
    """Hold a report against a budget such as "1.50". `on_breach` is "warn" or "abort"; a breach raises nothing."""
    dollars = check_text("the budget", str(max_usd), r"\d{1,15}(\.\d*)?|\.\d+", "dollars, such as 1.50")
    check_text("on_breach", on_breach, "|".join(BREACH_ACTIONS), " or ".join(BREACH_ACTIONS))
    unpriced_phases = sorted({item.phase for item in report.unpriced})
    return BudgetVerdict(EstimatedUsd(_exact(dollars)), on_breach, report.total.floor, unpriced_phases)


# ── Account setup ───────────────────────────────────────────────────────────────────────────────

_POLICY_LANGUAGE = "2012-10-17"
_ROLE_POLICY_NAME = "microvm"
_PUBLIC_ACCESS_BLOCKS = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
_MICROVM_ACTIONS = (
    "CreateMicrovmImage",
    "GetMicrovmImage",
    "DeleteMicrovmImage",
    "DeleteMicrovmImageVersion",
    "ListMicrovmImageVersions",
    "ListMicrovmImageBuilds",
    "RunMicrovm",
    "GetMicrovm",
    "SuspendMicrovm",
    "ResumeMicrovm",
    "TerminateMicrovm",
    "CreateMicrovmAuthToken",
    "CreateMicrovmShellAuthToken",
    "ListMicrovms",
    "ListMicrovmImages",
    "ListManagedMicrovmImages",
    "ListManagedMicrovmImageVersions",
    "TagResource",
    "PassNetworkConnector",
)
_BUCKET_ACTIONS = (
    "CreateBucket",
    "DeleteBucket",
    "ListBucket",
    "GetBucketTagging",
    "PutBucketTagging",
    "PutBucketPublicAccessBlock",
)
_ROLE_ACTIONS = ("CreateRole", "GetRole", "TagRole", "PutRolePolicy", "DeleteRolePolicy", "DeleteRole")
_BEDROCK_ACTIONS = ("CallWithBearerToken", "InvokeModel", "InvokeModelWithResponseStream")

if TYPE_CHECKING:
    _Owner = Literal["ours", "foreign", "absent"]  # whose a bucket or a role is


def _allow(service: str, actions: Sequence[str], resource: str | list[str]) -> Json:
    """One statement of a policy."""
    return {"Effect": "Allow", "Action": [f"{service}:{action}" for action in actions], "Resource": resource}


def _policy(*statements: Json) -> Json:
    return {"Version": _POLICY_LANGUAGE, "Statement": list(statements)}


def _trust_policy() -> Json:
    # No condition: projects that tried one found that AWS then fails to assume the role.
    statement = {
        "Effect": "Allow",
        "Principal": {"Service": "lambda.amazonaws.com"},
        "Action": ["sts:AssumeRole", "sts:TagSession"],
    }
    return _policy(statement)


def _s3_document(root: str, content: str) -> bytes:
    return f'<{root} xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{content}</{root}>'.encode()


def _owner_by_tags(document: bytes) -> _Owner:
    return "ours" if MADE_BY in xml_values(document, "Value") else "foreign"


@contextlib.contextmanager
def _unless_made(slug: str) -> Iterator[None]:
    """A create whose reply was lost finds its own work when it is repeated, and is refused with this slug."""
    try:
        yield
    except MicrovmError as error:
        if error.slug != slug or not error.maybe_done:
            raise


@record
class SetupPlan:
    """The roles that setup makes, and the IAM policies that their user needs.

    The policies are apart because whoever can write roles can do anything.
    """

    roles: dict[str, Json]  # by name, each one's "trust" and "policy"
    caller_policy: Json  # for daily use
    setup_policy: Json  # for setup itself
    agent_policy: Json  # for minting Bedrock tokens


@record
class SetupRemoval:
    """The names of the bucket and roles that were removed, and a sentence for each that was left."""

    removed: list[str]
    left: list[str]


class AccountSetup:
    """The private bucket and two roles that builds and launches need, in one region. All are tagged as ours.

    `allow_ecr` lets builds pull from the account's private registry, and `allow_bedrock` lets every VM call Bedrock.
    Making one asks AWS for the account's id, and changes nothing.
    """

    def __init__(self, platform: AwsPlatform, *, allow_ecr: bool = False, allow_bedrock: bool = False) -> None:
        region = platform.region
        self.account = platform.account
        self.bucket = f"microvm-{self.account}-{region}"
        self.build_role = f"microvm-build-{region}"
        self.execution_role = f"microvm-execution-{region}"

        self._aws = platform.aws
        self._region = region
        self._path = setup_path(platform.root, region)
        self._arn = f"arn:{region.partition.name}"
        self._bucket_arn = f"{self._arn}:s3:::{self.bucket}"
        self._logs_arn = f"{self._arn}:logs:{region}:{self.account}:log-group:{LOG_GROUP_PREFIX}*"
        self._role_policies = {
            self.build_role: self._build_policy(allow_ecr),
            self.execution_role: self._execution_policy(allow_bedrock),
        }

    @property
    def build_role_arn(self) -> str:
        """The role that builds images."""
        return f"{self._arn}:iam::{self.account}:role/{self.build_role}"

    @property
    def execution_role_arn(self) -> str:
        """The role that VMs run with."""
        return f"{self._arn}:iam::{self.account}:role/{self.execution_role}"

    # Policies

    def _allow_logging(self) -> Json:
        return _allow("logs", ["CreateLogGroup", "CreateLogStream", "PutLogEvents"], self._logs_arn)

    def _build_policy(self, allow_ecr: bool) -> Json:
        statements = [_allow("s3", ["GetObject"], f"{self._bucket_arn}/*"), self._allow_logging()]
        if allow_ecr:
            repositories = f"{self._arn}:ecr:*:{self.account}:repository/*"
            statements.append(_allow("ecr", ["GetAuthorizationToken"], "*"))
            statements.append(_allow("ecr", ["BatchGetImage", "GetDownloadUrlForLayer"], repositories))
        return _policy(*statements)

    def _execution_policy(self, allow_bedrock: bool) -> Json:
        statements = [self._allow_logging()]
        if allow_bedrock:
            statements.append(_allow("bedrock", _BEDROCK_ACTIONS, "*"))
        return _policy(*statements)

    def plan(self) -> SetupPlan:
        """What `create` would make, and the policies that its caller needs. It makes no call."""
        role_arns = [self.build_role_arn, self.execution_role_arn]
        objects = f"{self._bucket_arn}/*"
        return SetupPlan(
            roles={name: {"trust": _trust_policy(), "policy": policy} for name, policy in self._role_policies.items()},
            caller_policy=_policy(
                _allow("lambda", _MICROVM_ACTIONS, "*"),
                _allow("iam", ["PassRole"], role_arns),
                _allow("s3", ["PutObject", "GetObject", "DeleteObject"], objects),
                _allow("logs", ["FilterLogEvents", "DeleteLogGroup"], self._logs_arn),
            ),
            setup_policy=_policy(
                _allow("s3", _BUCKET_ACTIONS, self._bucket_arn),
                _allow("s3", ["GetObject", "DeleteObject"], objects),
                _allow("iam", _ROLE_ACTIONS, role_arns),
            ),
            agent_policy=_policy(_allow("bedrock", _BEDROCK_ACTIONS, "*")),
        )

    # What is there

    def _remembered(self) -> Json:
        return saved_json(self._path) or {}

    def _call_bucket(self, action: str, method: str, target: str, body: bytes = b"") -> bytes:
        """S3 refuses this call if the bucket is another account's."""
        owner = {"x-amz-expected-bucket-owner": self.account}
        reply, _ = self._aws.s3(action, method, self.bucket, target, body, **owner)
        return reply

    def _bucket_owner(self) -> _Owner:
        try:
            return _owner_by_tags(self._call_bucket("GetBucketTagging", "GET", "/?tagging="))
        except MicrovmError as error:
            if error.slug == "NoSuchBucket":
                return "absent"
            if error.slug != "NoSuchTagSet":
                raise
        # An untagged bucket is ours only if a setup was cut short just after making it.
        return "ours" if self._remembered().get("creating") == self.bucket else "foreign"

    def _role_owner(self, name: str) -> _Owner:
        with unless_absent():
            return _owner_by_tags(self._aws.query("IAM", "GetRole", RoleName=name))
        return "absent"

    def _owners(self) -> dict[str, _Owner]:
        """Whose the bucket and each role are, by name."""
        owners = {self.bucket: self._bucket_owner()}
        for name in self._role_policies:
            owners[name] = self._role_owner(name)
        return owners

    # Making it

    def create(self) -> list[str]:
        """Make what is missing, remember it all, and return the names of what was made.

        Raises PreconditionError, having changed nothing, if something that setup did not make has one of the names.
        """
        owners = self._owners()
        foreign = [name for name, owner in owners.items() if owner == "foreign"]
        if foreign:
            hint = "to use your own, set MICROVM_BUCKET, MICROVM_BUILD_ROLE_ARN and MICROVM_EXECUTION_ROLE_ARN"
            raise PreconditionError(f"{', '.join(foreign)} exists, and `microvm setup` did not make it", hint)
        missing = [name for name, owner in owners.items() if owner == "absent"]

        if self.bucket in missing:
            self._create_bucket()
        if self.bucket in missing or self._remembered().get("creating"):
            self._tag_bucket()
        self._block_public_access()
        for name, policy in self._role_policies.items():
            if name in missing:
                self._create_role(name)
            document = json.dumps(policy)
            self._aws.query(
                "IAM", "PutRolePolicy", RoleName=name, PolicyName=_ROLE_POLICY_NAME, PolicyDocument=document
            )

        settings = {
            "version": 1,
            "account": self.account,
            "bucket": self.bucket,
            "buildRoleArn": self.build_role_arn,
            "executionRoleArn": self.execution_role_arn,
        }
        save_json(self._path, settings)
        return missing

    def _create_bucket(self) -> None:
        save_json(self._path, self._remembered() | {"creating": self.bucket})
        body = b""
        if self._region.name != "us-east-1":  # which S3 refuses as a location, since it is the default
            body = _s3_document("CreateBucketConfiguration", f"<LocationConstraint>{self._region}</LocationConstraint>")
        with _unless_made("BucketAlreadyOwnedByYou"):
            self._aws.s3("CreateBucket", "PUT", self.bucket, "/", body)

    def _tag_bucket(self) -> None:
        tags = f"<TagSet><Tag><Key>made-by</Key><Value>{MADE_BY}</Value></Tag></TagSet>"
        self._call_bucket("PutBucketTagging", "PUT", "/?tagging=", _s3_document("Tagging", tags))

    def _block_public_access(self) -> None:
        blocks = "".join(f"<{name}>true</{name}>" for name in _PUBLIC_ACCESS_BLOCKS)
        body = _s3_document("PublicAccessBlockConfiguration", blocks)
        self._call_bucket("PutPublicAccessBlock", "PUT", "/?publicAccessBlock=", body)

    def _create_role(self, name: str) -> None:
        trust = json.dumps(_trust_policy())
        tag = {"Tags.member.1.Key": "made-by", "Tags.member.1.Value": MADE_BY}
        with _unless_made("EntityAlreadyExists"):
            self._aws.query("IAM", "CreateRole", RoleName=name, AssumeRolePolicyDocument=trust, **tag)

    # Removing it

    def destroy(self, dry_run: bool = False) -> SetupRemoval:
        """Remove only what setup made and this tool uploaded, and forget it. A dry run only says what would go."""
        owners = self._owners()
        ours = [name for name, owner in owners.items() if owner == "ours"]
        left = [f"{name}: setup did not make it" for name, owner in owners.items() if owner == "foreign"]
        if dry_run:
            return SetupRemoval(ours, left)

        removed = []
        for name in ours:
            try:
                if name == self.bucket:
                    self._destroy_bucket()
                else:
                    self._destroy_role(name)
            except PlatformError as error:
                left.append(f"{name}: it holds something that this tool did not put there ({error})")
            else:
                removed.append(name)
        if self._remembered().get("account") in (None, self.account):
            remove_file(self._path)
        return SetupRemoval(removed, left)

    def _destroy_role(self, name: str) -> None:
        with unless_absent():
            self._aws.query("IAM", "DeleteRolePolicy", RoleName=name, PolicyName=_ROLE_POLICY_NAME)
        with unless_absent():
            self._aws.query("IAM", "DeleteRole", RoleName=name)

    def _object_keys(self) -> Iterator[str]:
        token = None
        while True:
            target = request_target("/", {"list-type": 2, "continuation-token": token})
            listing, _ = self._aws.s3("ListObjectsV2", "GET", self.bucket, target)
            yield from xml_values(listing, "Key")
            token = xml_value(listing, "NextContinuationToken")
            if not token:
                return

    def _destroy_bucket(self) -> None:
        """S3 refuses the last step if anyone else's object is still in it."""
        for key in self._object_keys():
            target = "/" + url_quote(key, "/")
            with unless_absent():
                _, headers = self._aws.s3("HeadObject", "HEAD", self.bucket, target)
                if headers.get("x-amz-meta-made-by") == MADE_BY:
                    self._aws.s3("DeleteObject", "DELETE", self.bucket, target)
        with unless_absent():
            self._call_bucket("DeleteBucket", "DELETE", "/")


# ── Diagnosis ───────────────────────────────────────────────────────────────────────────────────


@record
class PreflightCheck:
    """One check. If it is not `ok`, `fatal` says whether that stops the work, and `remedy` what to do."""

    name: str
    ok: bool
    fatal: bool
    detail: str
    remedy: str = ""
    ran: bool = True  # False if an earlier failure ruled it out

    def to_dict(self) -> Json:
        """As JSON data."""
        data: Json = to_json(self)
        return data


@record
class PreflightReport:
    """Checks in the order in which they were made. `region` is None if AWS was not asked."""

    region: str | None
    checks: list[PreflightCheck]

    @property
    def ok(self) -> bool:
        """Whether no fatal check failed."""
        return all(check.ok or not check.fatal for check in self.checks)

    def check(self, name: str) -> PreflightCheck | None:
        """The check of this name, if there is one."""
        for check in self.checks:
            if check.name == name:
                return check
        return None

    def to_dict(self) -> Json:
        """As JSON data."""
        return {**to_json(self), "ok": self.ok}


def run_check(name: str, probe: Callable[[], str], *, fatal: bool = True, possible: bool = True) -> PreflightCheck:
    """A check that passes with the detail that `probe` returns, or fails with the MicrovmError that it raises.

    Unless it is `possible`, the probe is not called.
    """
    if not possible:
        return PreflightCheck(
            name, ok=False, fatal=False, detail="not checked, since an earlier check failed", ran=False
        )
    try:
        return PreflightCheck(name, ok=True, fatal=fatal, detail=probe())
    except MicrovmError as error:
        return PreflightCheck(name, ok=False, fatal=fatal, detail=str(error), remedy=error.hint)


def preflight(region: Region | str | AwsPlatform | None = None) -> PreflightReport:
    """Whether this process could launch in a region: its name, the credentials, and one free call."""
    platform = region if isinstance(region, AwsPlatform) else AwsPlatform(region or Region.default())

    def credentials_source() -> str:
        return f"from {platform.aws.credentials().source}"

    def base_images() -> str:
        return ", ".join(str(base.get("imageArn")) for base in platform.managed_bases())

    known = PreflightCheck("region", ok=platform.region.is_measured, fatal=False, detail=platform.place)
    if not known.ok:
        known.remedy = "MicroVMs are not known to run there"
    credentials = run_check("credentials", credentials_source)
    service = run_check("service", base_images, possible=credentials.ok)
    return PreflightReport(platform.place, [known, credentials, service])


def _probe_bucket(platform: AwsPlatform, given_name: str | None, is_reachable: bool) -> str:
    name = platform.required_setting("bucket", given_name)
    if not is_reachable:
        return name
    try:
        _, headers = platform.aws.s3("HeadBucket", "HEAD", name)
    except CredentialsError:  # a caller may be allowed to upload and not to list
        return f"{name} (this identity may not look at it)"
    except PlatformError as error:
        raise PreconditionError(f"the bucket {name} does not exist", "`microvm setup` makes one") from error
    home = headers.get("x-amz-bucket-region", platform.place)
    if home != platform.place:
        raise PreconditionError(f"the bucket {name} is in {home}", f"use one in {platform.place}")
    return name


def _aws_checks(
    platform: AwsPlatform, bucket: str | None, build_role_arn: str | None, execution_role_arn: str | None
) -> list[PreflightCheck]:
    def execution_role() -> str:
        return platform.setting("execution_role_arn", execution_role_arn) or "none, so VMs write no logs"

    def base_versions() -> str:
        versions = platform.managed_bases(platform.base_image_arn(BASE_IMAGE))
        return ", ".join(str(version.get("imageVersion")) for version in versions)

    access = preflight(platform)
    is_reachable = access.ok
    return [
        *access.checks,
        run_check("bucket", lambda: _probe_bucket(platform, bucket, is_reachable)),
        run_check("build-role", lambda: platform.required_setting("build_role_arn", build_role_arn)),
        run_check("execution-role", execution_role),
        run_check("base-image-versions", base_versions, fatal=False, possible=is_reachable),
    ]


def _probe_daemon(binary: PathLike | None) -> str:
    daemon = check_daemon(provision_agentd(binary=binary), "arm64")
    return f"{len(daemon)} bytes"


def _probe_local_sandbox(state_dir: PathLike | None) -> str:
    with Sandbox.local(state_dir=state_dir) as sandbox:
        sandbox.run().run_sync(["true"])
    return "a local sandbox starts here"


def diagnose(
    region: Region | str | None = None,
    *,
    local: bool = False,
    state_dir: PathLike | None = None,
    binary: PathLike | None = None,
    bucket: str | None = None,
    build_role_arn: str | None = None,
    execution_role_arn: str | None = None,
) -> PreflightReport:
    """Check what builds and launches need: the daemon, `preflight`, the bucket and roles, and a local sandbox.

    With `local`, or $MICROVM_BACKEND=local, AWS is left out, and the local sandbox must start. It creates nothing
    on AWS. A setting that is left out is found as a build would find it.
    """
    local = local or wants_local()
    report = PreflightReport(region=None, checks=[run_check("daemon", lambda: _probe_daemon(binary))])
    if not local:
        platform = AwsPlatform(region or Region.default(), state_dir=state_dir)
        report.region = platform.place
        report.checks += _aws_checks(platform, bucket, build_role_arn, execution_role_arn)
    report.checks.append(run_check("local", lambda: _probe_local_sandbox(state_dir), fatal=local))
    return report


# ── Ledger audit ────────────────────────────────────────────────────────────────────────────────
# What the ledger says was made, held against what a platform lists.

_GONE_STATES = ("TERMINATED", "DELETING", "DELETED")
_LISTED_KINDS = ("microvm", "image")


@record
class ListedVm:
    """A VM that the platform lists."""

    microvm_id: str
    state: str
    image_arn: str


@record
class RunVerdict:
    """One run as its platform sees it. A state is None for what the platform does not list.

    `status` is "live" if anything that the run names is there, "gone" if the listings show that nothing is, and
    "unjudged" where they cannot tell: for another region or account, or for a zip, a log or an unanswered launch.
    """

    run_id: str
    microvm_id: str | None
    image_identifier: str | None
    microvm_state: str | None
    image_state: str | None
    status: Literal["live", "gone", "unjudged"]


@record
class UnknownToLedger:
    """The identifiers of live VMs and images that no ledger here names."""

    microvms: list[str]
    images: list[str]


@record
class LedgerAudit:
    """What the platform at `region` lists, and in `entries` a verdict on each run."""

    region: str
    microvms: list[ListedVm]
    images: list[ImageSummary]
    entries: list[RunVerdict]
    unknown_to_ledger: UnknownToLedger

    def status_of(self, run: Ledger) -> str | None:
        """The status in a run's verdict, or None if the audit did not cover that run."""
        for verdict in self.entries:
            if verdict.run_id == run.run_id:
                return verdict.status
        return None


def _vm_and_image(run: Ledger) -> list[str]:
    return [item for item in (run.microvm_id, run.image_identifier) if item]


def _judge_run(platform: Platform, run: Ledger, alive: set[str]) -> Literal["live", "gone", "unjudged"]:
    items = run.leaked or _vm_and_image(run)
    if alive.intersection(items):
        return "live"
    would_be_listed = all(resource_kind(item) in _LISTED_KINDS for item in items)
    if would_be_listed and run.place == platform.place and platform.owns(run.image_identifier):
        return "gone"
    return "unjudged"


def audit_ledger(platform: Platform, runs: Sequence[Ledger]) -> LedgerAudit:
    """List a platform's VMs and images, and judge these runs, from `Ledger.read_all`, by that. It changes nothing."""
    vms = platform.list()
    images = platform.list_images()
    states = {vm.id: vm.state for vm in vms} | {image.image_arn: image.state for image in images}
    alive = {identifier for identifier, state in states.items() if state not in _GONE_STATES}

    verdicts = [
        RunVerdict(
            run_id=run.run_id,
            microvm_id=run.microvm_id,
            image_identifier=run.image_identifier,
            microvm_state=states.get(run.microvm_id or ""),
            image_state=states.get(run.image_identifier or ""),
            status=_judge_run(platform, run, alive),
        )
        for run in runs
    ]
    unknown = set(alive)
    for run in (*runs, *Ledger.shelved(platform.root)):
        unknown.difference_update(run.leaked, _vm_and_image(run))
    return LedgerAudit(
        region=platform.place,
        microvms=[ListedVm(vm.id, vm.state, vm.image_arn) for vm in vms],
        images=list(images),
        entries=verdicts,
        unknown_to_ledger=UnknownToLedger(
            microvms=[vm.id for vm in vms if vm.id in unknown],
            images=[image.image_arn for image in images if image.image_arn in unknown],
        ),
    )


def prune_ledger(runs: Sequence[Ledger], audit: LedgerAudit) -> list[str]:
    """Forget the runs that an audit found gone, and their VMs' names, and return their ids.

    A run whose process is still at work stays.
    """
    pruned = []
    for run in runs:
        if audit.status_of(run) != "gone" or run.in_use():
            continue
        if remove_file(run.path):
            pruned.append(run.run_id)
            if run.microvm_id:
                NameRegistry(run.root).release_by_vm(run.microvm_id)
    return pruned


def has_ended_by_itself(run: Ledger) -> bool:
    """Whether all that a run names is a VM that is known to be gone. It makes no call."""
    if not run.microvm_id or run.leaked != [run.microvm_id]:
        return False
    try:
        return platform_for(run.place, state_dir=run.root).is_known_gone(run.microvm_id)
    except InvalidArgError:  # a place or an id that this client does not know
        return False


def may_bill(run: Ledger) -> bool:
    """Whether a run names anything on a platform that charges for it. It makes no call."""
    if not run.leaked:
        return False
    try:
        return platform_for(run.place, state_dir=run.root).rate_region is not None
    except InvalidArgError:  # a place that this client does not know may well charge
        return True


# ── Logs ────────────────────────────────────────────────────────────────────────────────────────

_LOG_POLL_SEC = 2
_LOG_LATENESS_SEC = 60  # a stream can deliver an event this long after later ones from other streams


def log_group_of(platform: AwsPlatform, image_or_group: str) -> str:
    """The CloudWatch group of an image, given by name or ARN. A group's own name is returned as it is."""
    name = platform.image_name(image_or_group)
    if "/" in name:
        check_shape("log group", name)
        return name
    check_shape("image name", name)
    return LOG_GROUP_PREFIX + name


def read_log(platform: AwsPlatform, group: str, *, since: float | None = None, follow: bool = False) -> Iterator[str]:
    """The messages of a log group from a Unix time on, each once, and without its last line break.

    With `follow` it never ends, and waits for a group that is not there yet; otherwise that is a PreconditionError.
    """
    seen: dict[object, float] = {}  # each event's time, by its id
    while True:
        for event in _log_events(platform, group, since, may_be_absent=follow):
            event_id = event.get("eventId") or fresh_id()
            if event_id not in seen:
                seen[event_id] = event.get("timestamp", 0) / 1000
                yield str(event.get("message")).rstrip("\r\n")
        if not follow:
            return
        latest = max(seen.values(), default=0)
        since = max(since or 0, latest - _LOG_LATENESS_SEC)
        seen = {event_id: at for event_id, at in seen.items() if at >= since - 1}  # the rest cannot come again
        time.sleep(_LOG_POLL_SEC)


def _log_events(platform: AwsPlatform, group: str, since: float | None, may_be_absent: bool) -> Iterator[Json]:
    with unless_absent():
        yield from platform.log_events(group, since)
        return
    if not may_be_absent:
        hint = "check the image's full name and --region; a build role without log permissions writes none"
        raise PreconditionError(f"there is no log group {group} in {platform.place}", hint)


# ── MCP tools ───────────────────────────────────────────────────────────────────────────────────
# To add one: a function that takes a `_Workbench` and the tool's arguments by name, and a row in `_MCP_TOOLS`.

MCP_AWAKE_SEC = 900  # after a tool call, while the model thinks
_MAX_EDIT_BYTES = 8 * MIB
_MAX_ANSWER_BYTES = 24_000
_MAX_LISTED_ENTRIES = 400
_MAX_LISTED_WIDTH = 300
_MAX_SCRIPT_ARGUMENT = 25_000  # characters that are sure to fit in one argument of a program
_EXEC_GRACE_SEC = 60  # how long past a command's deadline its end is awaited
_PREFER_BASH = '[ -z "$BASH_VERSION" ] && command -v bash >/dev/null && exec bash -c "$1"; eval "set --; $1"'
_SCHEMA_TYPES = {"string": (str,), "number": (int, float), "integer": (int,), "boolean": (bool,)}


class McpCall:
    """One call of a tool. One thread runs it, and any other may cancel it."""

    def __init__(self, request_id: object, name: str, arguments: Json) -> None:
        self.request_id = request_id
        self.name = name
        self.arguments = without_none(**arguments)
        self.is_cancelled = False
        self._command: ExecHandle | None = None

    def own(self, command: ExecHandle) -> None:
        """Have a command that has just started end with this call, even if that was cancelled meanwhile."""
        self._command = command
        if self.is_cancelled:
            command.kill()

    def cancel(self) -> None:
        """Stop the call, whether or not its command has started. The kill is awaited only briefly."""
        self.is_cancelled = True
        if self._command:
            killing = Task(self._command.kill)
            killing.abandon(report_bug)
            killing.wait(0.3)


@record
class _Workbench:
    """What a tool works with."""

    session: Session
    call: McpCall

    def resolve(self, path: str) -> str:
        """A path in the VM, where a relative one starts at the workspace."""
        if path.startswith("/"):
            return path
        return f"{self.session.workspace}/{path}"


@record
class _ToolAnswer:
    text: str
    failed: bool = False


def _exec_tool(bench: _Workbench, command: str, cwd: str | None = None, timeout: float = 120) -> _ToolAnswer:
    session = bench.session
    folder = bench.resolve(cwd) if cwd else session.workspace
    if len(command) < _MAX_SCRIPT_ARGUMENT:
        handle = session.run(["/bin/sh", "-c", _PREFER_BASH, "sh", command], cwd=folder, timeout_sec=timeout)
    else:
        handle = session.run(command, shell=True, cwd=folder, timeout_sec=timeout)
    bench.call.own(handle)

    # A third for the start, which the two streams share, and a third for the end of each.
    excerpt = Excerpt(head_bytes=_MAX_ANSWER_BYTES // 3, tail_bytes=_MAX_ANSWER_BYTES // 3)
    patience = min(timeout + _EXEC_GRACE_SEC, MAX_NUMBER)
    result = handle.follow(excerpt.add, timeout=patience, keep_output=False)

    lines = []
    if stdout := _excerpt_text(excerpt, "stdout"):
        lines.append(stdout.removesuffix("\n"))
    if stderr := _excerpt_text(excerpt, "stderr"):
        lines.append("[stderr]")
        lines.append(stderr.removesuffix("\n"))
    lines.append(f"[exit code {result.posix_exit_code}]")
    lines.extend(f"[{note}]" for note in result.notes)
    return _ToolAnswer("\n".join(lines), failed=not result.ok)


def _excerpt_text(excerpt: Excerpt, stream: str) -> str:
    dropped = excerpt.dropped(stream)
    if not dropped:
        return (excerpt.head(stream) + excerpt.tail(stream)).decode(errors="replace")
    # Each side of the cut may hold part of a character.
    head = excerpt.head(stream).decode(errors="replace").rstrip("\ufffd")
    tail = excerpt.tail(stream).decode(errors="replace").lstrip("\ufffd")
    return f"{head}\n[... {dropped} bytes cut; redirect the output to a file and read parts of it ...]\n{tail}"


def _read_file_tool(
    bench: _Workbench, path: str, start_line: int | None = None, end_line: int | None = None
) -> _ToolAnswer:
    remote = bench.resolve(path)
    data = bench.session.download_start(remote, _MAX_ANSWER_BYTES, start_line=start_line, end_line=end_line)
    if b"\0" in data:
        return _ToolAnswer(f"{path} is not a text file; look at it with exec", failed=True)
    if len(data) <= _MAX_ANSWER_BYTES:
        return _ToolAnswer(data.decode(errors="replace"))

    shown = data[:_MAX_ANSWER_BYTES]
    if b"\n" in shown:
        shown = shown[: shown.rindex(b"\n") + 1]
    next_line = (start_line or 1) + max(shown.count(b"\n"), 1)
    notice = f"[cut after {len(shown)} bytes; continue with start_line={next_line}]"
    return _ToolAnswer(f"{shown.decode(errors='replace')}\n{notice}")


def _write_file_tool(bench: _Workbench, path: str, content: str) -> _ToolAnswer:
    data = content.encode()
    bench.session.upload_file(bench.resolve(path), data)
    return _ToolAnswer(f"wrote {len(data)} bytes to {path}")


def _edit_file_tool(
    bench: _Workbench, path: str, old_text: str, new_text: str, replace_all: bool = False
) -> _ToolAnswer:
    remote = bench.resolve(path)
    data = bench.session.download_file(remote, max_bytes=_MAX_EDIT_BYTES)
    old = old_text.encode()
    count = data.count(old) if old else 0
    if count == 0 or (count > 1 and not replace_all):
        text = f"old_text occurs {count} times in {path}, so nothing changed; it must occur exactly once"
        return _ToolAnswer(text, failed=True)
    bench.session.upload_file(remote, data.replace(old, new_text.encode()))
    return _ToolAnswer(f"replaced {count} occurrence(s) in {path}")


def _list_files_tool(bench: _Workbench, path: str = ".") -> _ToolAnswer:
    entries = bench.session.list_dir(bench.resolve(path))
    lines = [_entry_line(entry)[:_MAX_LISTED_WIDTH] for entry in entries[:_MAX_LISTED_ENTRIES]]
    if len(entries) > _MAX_LISTED_ENTRIES:
        lines.append(f"[cut: {len(entries) - _MAX_LISTED_ENTRIES} more entries]")
    return _ToolAnswer("\n".join(lines) or "[empty]")


def _entry_line(entry: FileInfo) -> str:
    if entry.type == "directory":
        return f"{entry.name}/"
    if entry.type == "symlink":
        return f"{entry.name} -> {entry.target}"
    if entry.type == "file":
        return f"{entry.name}  ({entry.size} bytes)"
    return entry.name


@record
class _ToolArgument:
    type: str  # as JSON Schema names it
    help: str
    required: bool = False


@record
class _Tool:
    name: str
    run: Callable[..., _ToolAnswer]
    summary: str
    arguments: Mapping[str, _ToolArgument]

    @property
    def required(self) -> list[str]:
        """The names of the arguments that must be given."""
        return [name for name, argument in self.arguments.items() if argument.required]

    def describe(self) -> Json:
        """Its entry in the answer to tools/list."""
        properties = {
            name: {"type": argument.type, "description": argument.help} for name, argument in self.arguments.items()
        }
        schema = {"type": "object", "properties": properties, "required": self.required}
        return {"name": self.name, "description": self.summary, "inputSchema": schema}

    def check(self, values: Json) -> None:
        """Raise InvalidArgError unless these arguments fit its schema."""
        for name in [*values, *self.required]:
            argument = self.arguments.get(name)
            if not argument or type(values.get(name)) not in _SCHEMA_TYPES[argument.type]:
                usage = f"{self.name} takes {', '.join(self.arguments)}"
                raise InvalidArgError(f"{name!r} is unknown, missing or of the wrong type; {usage}")


_PATH_ARGUMENT = _ToolArgument(
    "string", "A path in the sandbox; a relative one starts at the workspace.", required=True
)
_MCP_TOOLS = [
    _Tool(
        "exec",
        _exec_tool,
        "Run a shell command in the sandbox and return its exit status and output. Files persist between calls.",
        {
            "command": _ToolArgument("string", "The shell script.", required=True),
            "cwd": _ToolArgument("string", "The working directory; by default the workspace."),
            "timeout": _ToolArgument("number", "Seconds until the command is stopped; 120 by default."),
        },
    ),
    _Tool(
        "read_file",
        _read_file_tool,
        "Read a text file in the sandbox, or a range of its lines.",
        {
            "path": _PATH_ARGUMENT,
            "start_line": _ToolArgument("integer", "The first line, counted from 1."),
            "end_line": _ToolArgument("integer", "The last line, inclusive."),
        },
    ),
    _Tool(
        "write_file",
        _write_file_tool,
        "Create or replace a text file in the sandbox, with its parent folders.",
        {"path": _PATH_ARGUMENT, "content": _ToolArgument("string", "The whole new content.", required=True)},
    ),
    _Tool(
        "edit_file",
        _edit_file_tool,
        "Replace exact text in a file in the sandbox. The text must occur once, unless replace_all is set.",
        {
            "path": _PATH_ARGUMENT,
            "old_text": _ToolArgument("string", "The text to find, white space included.", required=True),
            "new_text": _ToolArgument("string", "What to put in its place.", required=True),
            "replace_all": _ToolArgument("boolean", "Replace every occurrence."),
        },
    ),
    _Tool(
        "list_files",
        _list_files_tool,
        "List a folder in the sandbox.",
        {"path": _ToolArgument("string", "The folder; by default the workspace.")},
    ),
]


class McpTools:
    """The tools, one call at a time. None touches the host.

    `connect` is asked for a session at every call whose arguments are sound. Launching or waking a VM is its job.
    """

    def __init__(self, connect: Callable[[], Session]) -> None:
        self._connect = connect
        self._tools = {tool.name: tool for tool in _MCP_TOOLS}
        self._prepared: Session | None = None  # the session whose workspace is known to exist

    @property
    def names(self) -> list[str]:
        """What a call may name."""
        return list(self._tools)

    def describe(self) -> list[Json]:
        """Each tool with its schema, as tools/list gives them."""
        return [tool.describe() for tool in self._tools.values()]

    def run(self, call: McpCall) -> Json:
        """The result of tools/call. A failure is a result too, for the model to read: only a bug is raised."""
        tool = self._tools[call.name]
        try:
            tool.check(call.arguments)
            answer = self._run_in(self._connect(), tool, call)
        except (MicrovmError, UnicodeError) as error:
            answer = _ToolAnswer(str(error), failed=True)
        text = answer.text.encode(errors="replace").decode()  # without lone surrogates
        return {"content": [{"type": "text", "text": text}], "isError": answer.failed}

    def _run_in(self, session: Session, tool: _Tool, call: McpCall) -> _ToolAnswer:
        try:
            session.stay_awake(MCP_AWAKE_SEC)
            if self._prepared is not session:
                session.run_sync(["mkdir", "-p", "--", session.workspace], cwd="/")
                self._prepared = session
            if call.is_cancelled:
                return _ToolAnswer("cancelled", failed=True)
            return tool.run(_Workbench(session, call), **call.arguments)
        except PreconditionError as error:
            if session.lifecycle not in ENDED:
                raise
            return _ToolAnswer(f"{error}, and its files with it", failed=True)


# ── MCP server ──────────────────────────────────────────────────────────────────────────────────

MCP_VERSIONS = ("2024-11-05", "2025-06-18", "2025-11-25")  # 2025-03-26 would require batches
_MAX_MCP_MESSAGE_BYTES = 32 * MIB
_MAX_QUEUED_CALLS = 256
_LAST_CALL_GRACE_SEC = 1.5  # clients wait two seconds before they signal

# JSON-RPC's error codes
_PARSE_ERROR = -32700
_INVALID_REQUEST = -32600
_METHOD_NOT_FOUND = -32601
_INVALID_PARAMS = -32602
_INTERNAL_ERROR = -32603


def _rpc_error(code: int, message: str) -> Json:
    return {"error": {"code": code, "message": message}}


def _introduction(wanted_version: object) -> Json:
    """The answer to initialize, in our newest version that is no newer than the client's, or else in our newest."""
    usable = [version for version in MCP_VERSIONS if version <= str(wanted_version)]
    return {
        "protocolVersion": max(usable or MCP_VERSIONS),
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "microvm", "version": __version__},
    }


def _skip_rest_of_line(source: IO[bytes], start: bytes) -> None:
    piece = start
    while piece and not piece.endswith(b"\n"):
        piece = source.readline(MIB)


class McpServer:
    """The Model Context Protocol: JSON-RPC, a message a line. `write` gets each line, and never two at once.

    `serve` reads on its caller's thread, and owns one more, which runs the tool calls in order. So pings and
    cancellations are heard while a command runs. A bug in a tool is answered as an error, and printed to stderr.
    """

    def __init__(self, tools: McpTools, write: Callable[[bytes], object]) -> None:
        self._tools = tools
        self._write = write
        self._write_lock = threading.Lock()
        self._queue: queue.Queue[McpCall | None] = queue.Queue(_MAX_QUEUED_CALLS)
        self._unanswered: list[McpCall] = []
        self._unanswered_lock = threading.Lock()

    def serve(self, source: IO[bytes]) -> None:
        """Answer messages until `source` ends, and give the calls that are left a moment to finish."""
        worker = Task(self._run_calls)
        worker.abandon(report_bug)  # it may outlast us; short of a bug, it fails only if the client has gone
        while line := source.readline(_MAX_MCP_MESSAGE_BYTES):
            if len(line) == _MAX_MCP_MESSAGE_BYTES:
                _skip_rest_of_line(source, line)
                self._refuse(_INVALID_REQUEST, "the message is over 32 MiB")
            elif line.strip():
                self._receive(line)
        self._queue.put(None)
        worker.wait(_LAST_CALL_GRACE_SEC)

    def stop(self) -> None:
        """Cancel every call that has no answer yet, which stops its command. None of them will get one."""
        with self._unanswered_lock:
            calls = self._unanswered
            self._unanswered = []
        for call in reversed(calls):  # the running one last, so that the next cannot start in its place
            call.cancel()

    def _send(self, request_id: object, outcome: Json) -> None:
        line = json.dumps({"jsonrpc": "2.0", "id": request_id, **outcome}).encode() + b"\n"
        with self._write_lock:
            self._write(line)

    def _refuse(self, code: int, message: str, request_id: object = None) -> None:
        self._send(request_id, _rpc_error(code, message))

    def _receive(self, line: bytes) -> None:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            self._refuse(_PARSE_ERROR, "not valid JSON")
            return
        fields = message if isinstance(message, dict) else {}
        method = fields.get("method")
        params = fields.get("params") or {}
        if method is None and ("result" in fields or "error" in fields):
            return  # a response, though we ask nothing

        request_id = fields.get("id")
        if "id" in fields and type(request_id) not in (str, int):
            self._refuse(_INVALID_REQUEST, "not a JSON-RPC request")
        elif not isinstance(method, str) or not isinstance(params, dict):
            self._refuse(_INVALID_REQUEST, "not a JSON-RPC request", request_id)
        elif request_id is not None:
            self._take_request(request_id, method, params)
        elif method == "notifications/cancelled":
            self._cancel(params.get("requestId"))

    def _take_request(self, request_id: object, method: str, params: Json) -> None:
        if method == "initialize":
            self._send(request_id, {"result": _introduction(params.get("protocolVersion"))})
        elif method == "ping":
            self._send(request_id, {"result": {}})
        elif method == "tools/list":
            self._send(request_id, {"result": {"tools": self._tools.describe()}})
        elif method == "tools/call":
            self._queue_call(request_id, params)
        else:
            self._refuse(_METHOD_NOT_FOUND, f"no method {method!r:.80}", request_id)

    def _queue_call(self, request_id: object, params: Json) -> None:
        names = self._tools.names
        arguments = params.get("arguments") or {}
        if params.get("name") not in names or not isinstance(arguments, dict):
            self._refuse(_INVALID_PARAMS, f"the tools are {', '.join(names)}, and take an object", request_id)
            return
        call = McpCall(request_id, params["name"], arguments)
        with self._unanswered_lock:
            self._unanswered.append(call)
        self._queue.put(call)

    def _cancel(self, request_id: object) -> None:
        with self._unanswered_lock:
            calls = [call for call in self._unanswered if call.request_id == request_id]
        if calls and self._settle(calls[0]):
            calls[0].cancel()

    def _settle(self, call: McpCall) -> bool:
        """Take a call off the unanswered list. Of an answer and a cancellation that race, only one gets True."""
        with self._unanswered_lock:
            if call not in self._unanswered:
                return False
            self._unanswered.remove(call)
            return True

    def _run_calls(self) -> None:
        while call := self._queue.get():
            if call.is_cancelled:
                continue
            try:
                outcome = {"result": self._tools.run(call)}
            except Exception as error:
                report_bug(error)
                outcome = _rpc_error(_INTERNAL_ERROR, f"internal error: {type(error).__name__}")
            if self._settle(call):
                self._send(call.request_id, outcome)


# ── Console ─────────────────────────────────────────────────────────────────────────────────────

STDOUT = 1
STDERR = 2
ENVELOPE_VERSION = "1"
_ABANDON_AFTER_SEC = 10


class OutputClosed(KeyboardInterrupt):
    """Whoever read our output has gone, which ends a command as an interrupt does."""


def as_failure(error: BaseException) -> MicrovmError:
    """Any exception as the error that a user is shown. One that nobody expected is called a bug."""
    if isinstance(error, MicrovmError):
        return error
    if isinstance(error, OutputClosed):
        return InterruptedError("stdout was closed")
    if isinstance(error, KeyboardInterrupt):
        return InterruptedError("interrupted")
    if os.environ.get("MICROVM_DEBUG"):
        sys.excepthook(type(error), error, error.__traceback__)
    hint = "this is a bug in microvm.py; MICROVM_DEBUG=1 shows where"
    return UnexpectedError(f"{type(error).__name__}: {error}", hint)


class _Absent:
    def __bool__(self) -> bool:
        return False


# The default of a reply's field that is there only sometimes. Until it is set, the envelope has no such key,
# and the manifest never promises it.
SOMETIMES: Any = _Absent()


def reply_json(value: Any) -> Any:
    """Records, and lists and dicts of them, as JSON data with camelCase keys. `SOMETIMES` fields are left out."""
    if isinstance(value, (list, tuple)):
        return [reply_json(item) for item in value]
    if isinstance(value, dict):
        return {key: reply_json(item) for key, item in value.items()}
    if not hasattr(type(value), "__match_args__"):
        return value
    fields = {name: getattr(value, name) for name in fields_of(type(value))}
    return {camel_case(name): reply_json(field) for name, field in fields.items() if field is not SOMETIMES}


def promised_keys(cls: type) -> list[str]:
    """The keys that every reply of this record class has."""
    return [camel_case(name) for name in fields_of(cls) if getattr(cls, name, None) is not SOMETIMES]


@record
class Reply(Generic[T]):
    """What a handler returns. `data` is a record, whose fields are the keys of the envelope's data.

    People get `text`, or if that is None a `key: value` line for each field. --dense prints `rows`, if there are any.
    """

    data: T
    text: str | None = None
    rows: Sequence[Sequence[object]] | None = None
    exit_code: int = 0


@record
class NoData:
    """The data of a command that has none."""


def format_cell(value: object, keep: str = "\n\t") -> str:
    """One value as text that is safe on a terminal. Of the control characters, only those in `keep` stay."""
    if value is None:
        return ""
    if isinstance(value, str):
        return printable(value, keep)
    return json.dumps(value)


def format_table(rows: Sequence[Sequence[object]], header: str) -> str:
    """Rows in aligned columns, under the words of `header`."""
    lines = [header.split()]
    for row in rows:
        lines.append([format_cell(value, keep="") for value in row])
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines)


class Console:
    """The only code that prints. Results go to stdout, and everything else to stderr.

    Any thread may print. `step` owns the one thread that it starts.
    """

    def __init__(self, words: Sequence[str]) -> None:
        # Read from the bare words, so that a command line which does not parse is refused in the form asked for.
        self.json = "--json" in words
        self.dense = "--dense" in words
        self.quiet = "--quiet" in words
        self.compact = self.dense  # JSON takes one line
        self.streamed = False  # the guest's bytes are on stdout, so nothing of ours may follow them there
        self.reader_left = False
        self.shielded = False  # a signal no longer interrupts, since a teardown or the reply is under way
        self.signalled = 0  # the number of the first signal
        self.hurry: threading.Event | None = None  # set by a signal that comes while shielded
        self._first_signal_at = 0.0
        self._lock = threading.RLock()
        self._shows_meter = False

    def write(self, fd: int, data: bytes) -> None:
        """Write these exact bytes. Raises OutputClosed if stdout's reader has gone; a broken stderr is ignored."""
        if os.name == "nt" and os.isatty(fd):  # only Python's own stream tells a console that this is UTF-8
            stream = sys.stdout if fd == STDOUT else sys.stderr
            stream.buffer.write(data)
            stream.buffer.flush()
            return
        rest = memoryview(data)
        while rest:
            try:
                written = os.write(fd, rest)
                rest = rest[written:]
            except BlockingIOError:
                socket_ready(fd, 1, write=True)
            except OSError as error:
                if fd == STDERR:
                    return
                if isinstance(error, BrokenPipeError) or os.name == "nt":
                    self.reader_left = True
                    raise OutputClosed from None
                raise SyncError(f"cannot write to stdout: {error.strerror}") from error

    def print(self, text: str, fd: int = STDOUT) -> None:
        """Write text that ends in a line break, or nothing if it is empty."""
        if text:
            lines = text.removesuffix("\n") + "\n"
            self.write(fd, lines.encode(errors="backslashreplace"))

    def _status(self, text: str, is_meter: bool = False) -> None:
        with self._lock:
            line = "\r\x1b[K" if self._shows_meter else ""
            if text:
                line += f"microvm: {printable(text)}"
                if not is_meter:
                    line += "\n"
            self.write(STDERR, line.encode(errors="backslashreplace"))
            self._shows_meter = is_meter

    def say(self, text: str) -> None:
        """Show progress, unless --quiet was given."""
        if not self.quiet:
            self._status(text)

    def warn(self, text: str) -> None:
        """Show a warning, even under --quiet."""
        self._status(f"warning: {text}")

    def meter(self, text: str) -> None:
        """Show a line that the next one replaces, on a terminal only. Empty text clears it."""
        if self.quiet or not os.isatty(STDERR):
            return
        room = os.get_terminal_size(STDERR).columns - len("microvm: ") - 1
        if room > 0:
            text = text[:room]
        self._status(text, is_meter=bool(text))

    @contextlib.contextmanager
    def step(self, label: str) -> Iterator[None]:
        """Name a wait, and show the time elapsed while it lasts."""
        began = time.monotonic()
        ended = threading.Event()

        def tick() -> None:
            on_terminal = os.isatty(STDERR)
            show = self.meter if on_terminal else self.say
            pause = 1 if on_terminal else 10
            while not ended.wait(pause):
                show(f"{label}: {time.monotonic() - began:.0f} s")

        self.say(label)
        ticker = Task(tick)
        ticker.abandon(report_bug)
        try:
            yield
        finally:
            ended.set()
            ticker.wait(1)
            self.meter("")

    def catch_signals(self) -> None:
        """The first signal interrupts. Later ones hurry the teardown, and one ten seconds on abandons it."""
        if threading.current_thread() is not threading.main_thread():
            return
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.SIGHUP, self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        if not self.signalled:
            self.signalled = number
            self._first_signal_at = time.monotonic()
        elif time.monotonic() - self._first_signal_at > _ABANDON_AFTER_SEC:  # the ledger is already on disk
            self.fail(
                InterruptedError(
                    "the teardown was abandoned", "`microvm ls` shows what remains, and `microvm gc --yes` deletes it"
                )
            )
            os._exit(InterruptedError.exit_code)
        if not self.shielded:
            self.shielded = True
            raise KeyboardInterrupt
        if self.hurry:
            self.hurry.set()

    def emit(self, value: Json) -> None:
        """Print one JSON object."""
        for piece in json_line(value, compact=self.compact):
            self.write(STDOUT, piece)

    def succeed(self, response_type: str, reply: Reply[Any]) -> None:
        """Print a reply, in the form that the global flags ask for."""
        if self.json:
            data = reply_json(reply.data)
            self.emit({"status": "ok", "apiVersion": ENVELOPE_VERSION, "type": response_type, "data": data})
        elif self.dense and reply.rows is not None:
            self._print_dense(reply.rows)
        elif reply.text is not None:
            self.print(reply.text)
        elif self.dense:
            self._print_dense(reply_json(reply.data).items())
        else:
            fields = without_none(**reply_json(reply.data))
            self.print("\n".join(f"{key}: {format_cell(value)}" for key, value in fields.items()))

    def _print_dense(self, rows: Iterable[Sequence[object]]) -> None:
        lines = ["\t".join(format_cell(value, keep="") for value in row) for row in rows]
        self.print("\n".join(lines))

    def fail(self, error: MicrovmError) -> None:
        """Print a failure, in the form that the global flags ask for."""
        if self.json:
            self.emit(_error_envelope(error))
        elif self.dense:
            self.print(f"{error.code}\t{printable(error, keep='')}", STDERR if self.streamed else STDOUT)
        elif error.hint:
            self._status(f"{error} ({error.code})\n  next: {error.hint}")
        else:
            self._status(f"{error} ({error.code})")


def _error_envelope(error: MicrovmError) -> Json:
    data = reply_json(error.data) | without_none(kind=error.wire_kind)
    if error.throttled:
        data["throttled"] = True
        data["attemptCount"] = error.attempt_count
        data["backoffSeconds"] = round(error.backoff_seconds, 3)
    return {
        "status": "error",
        "apiVersion": ENVELOPE_VERSION,
        "error": str(error),
        "code": error.code,
        "exitCode": error.exit_code,
        "finding": error.finding,
        "suggestions": [error.hint] if error.hint else [],
        "data": data,
    }


# ── Flags ───────────────────────────────────────────────────────────────────────────────────────
# A command is a record of arguments, a record of data, a handler, and a row that joins them:
#
#     @option_record
#     class GreetArguments:
#         whom: Option[str] = Positional("Whom to greet", "NAME")
#         loudly: Option[bool] = Option(False, "Shout")
#         options: Group[ExecOptions] = Group(ExecOptions, without=[ExecOptions.stdin])
#         vm: Group[VmFlags] = Group(VmFlags)
#
#     @record
#     class GreetData:
#         microvm_id: str
#         echo: str = SOMETIMES
#
#     def _greet(arguments: GreetArguments, console: Console) -> Reply[GreetData]: ...
#
#     GREET_COMMAND = Command(
#         "greet", _greet, GreetArguments, GreetData, "Greet someone.", "microvm.greeting",
#         rules=[Excludes(GreetArguments.loudly, VmFlags.name)],
#     )
#
# The parser, the help, the manifest and the reference all come from that. A record is handed only the flags
# that were typed, so `given` tells them from defaults. Rows that spell their flag alike share one flag.


class Positional(Option[T]):
    """A row that is given by its place on the command line. The help calls it `value`."""

    def __init__(self, help: str, value: str, *, optional: bool = False) -> None:
        nothing: Any = None
        super().__init__(nothing, help, flag=value.lower(), value=value)
        self.optional = optional


class Required(Option[T]):
    """A row whose flag must be given."""

    def __init__(self, help: str, value: str) -> None:
        nothing: Any = None
        super().__init__(nothing, help, value=value)


class Group(Generic[T]):
    """A field that holds another option record whole, each of whose rows is a flag of the command.

    The rows in `without` get no flag. Those in `defaults` have another default, which the record is handed as if it
    had been typed. Both name a row by its class, as in `LaunchOptions.egress`.
    """

    def __init__(
        self, cls: type[T], *, without: Sequence[object] = (), defaults: Mapping[Any, object] | None = None
    ) -> None:
        self.cls = cls
        self.without = without
        self.defaults = defaults or {}

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]  # read from the class, a group is itself
        if self.name not in instance.__dict__:
            return self.cls()
        value: T = instance.__dict__[self.name]
        return value

    def __set__(self, instance: object, value: T) -> None:
        instance.__dict__[self.name] = value


def members_of(cls: type) -> dict[str, Option[Any] | Group[Any]]:
    """The rows and groups of an option record, by field name."""
    return {name: getattr(cls, name) for name in fields_of(cls)}


def flag_spelling(cls: type, field: str) -> str:
    """What to call a field of an option record in a message: `--flag`, or its own name if it has no flag."""
    row = options_of(cls)[field]
    return Flag(row).spelling if row.flag else field


def key_spelling(cls: type, field: str) -> str | None:
    """A field's key in microvm.toml, if it has one."""
    key = options_of(cls)[field].key
    return str(key) if key else None


_VALUE_NAMES = {int: "N", float: "SEC", dict: "KEY=VALUE"}
_PATH_VALUE_NAMES = ("FILE", "DIR", "BINARY")


class Flag:
    """One parameter of one command: how it is written, described and read. It feeds each of `rows`."""

    def __init__(self, row: Option[Any], defaults: Mapping[Any, object] | None = None) -> None:
        self.rows = [row]
        self.name = str(row.flag)
        self.help = row.help
        self.kind = row.kind
        self.choices = row.choices
        self.value_name = row.value or _VALUE_NAMES.get(row.kind) or self.name.upper()
        self.repeats = row.kind in (list, dict)
        self.is_positional = isinstance(row, Positional)
        self.is_required = isinstance(row, Required) or (isinstance(row, Positional) and not row.optional)
        self.default = (defaults or {}).get(row, row.default)

    @property
    def spelling(self) -> str:
        """`--flag`, or a positional's `NAME`."""
        return self.value_name if self.is_positional else f"--{self.name}"

    @property
    def synopsis(self) -> str:
        """The spelling with its value, as a usage line has it."""
        if self.is_positional and not self.is_required:
            return f"[{self.spelling}]"
        if self.is_positional or self.kind is bool:
            return self.spelling
        if self.kind is list:
            return f"{self.spelling} {self.value_name}..."
        return f"{self.spelling} {self.value_name}"

    @property
    def summary(self) -> str:
        """The help, with the choices and the default."""
        notes = []
        if self.choices:
            notes.append(f"one of {', '.join(map(str, self.choices))}")
        if self.repeats:
            notes.append("repeatable")
        if self._default_text is not None:
            notes.append(f"default {self._default_text}")
        if not notes:
            return self.help
        return f"{self.help} ({'; '.join(notes)})"

    @property
    def _default_text(self) -> str | None:
        if self.default is None or isinstance(self.default, bool) or self.repeats:
            return None
        return str(self.default)

    @property
    def _manifest_type(self) -> str:
        if self.choices:
            return "enum"
        if self.kind is bool:
            return "boolean"
        if self.value_name in _PATH_VALUE_NAMES:
            return "path"
        return "string"

    def describe(self) -> Json:
        """Its row in the manifest."""
        return {
            "name": self.name,
            "type": self._manifest_type,
            "default": self._default_text,
            "choices": [str(choice) for choice in self.choices] or None,
            "required": self.is_required,
            "positional": self.is_positional,
            "repeatable": self.repeats,
            "help": self.help,
        }

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        """Have a parser collect its text under its name, or None if it is not typed."""
        help = self.summary.replace("%", "%%")
        if self.is_positional:
            count: Any = None if self.is_required else "?"
            parser.add_argument(self.name, nargs=count, metavar=self.value_name, help=help)
        elif self.kind is bool:
            parser.add_argument(self.spelling, dest=self.name, action="store_true", default=None, help=help)
        else:
            parser.add_argument(
                self.spelling,
                dest=self.name,
                action="append" if self.repeats else "store",
                required=self.is_required,
                metavar=self.value_name,
                help=help,
            )

    def read(self, collected: Any) -> object:
        """The value that a parser's text stands for. Raises InvalidArgError unless every row can take it."""
        value: object
        if self.kind is bool:
            value = not self.default
        elif self.kind is dict:
            value = dict(self._read_pair(text) for text in collected)
        elif self.kind is list:
            value = [self._read_one(text, str) for text in collected]
        else:
            value = self._read_one(collected, self.kind)
        for row in self.rows:
            row.validate(self.spelling, value)
        return value

    def _read_pair(self, text: str) -> tuple[str, str]:
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise InvalidArgError(f"{self.spelling} takes KEY=VALUE")
        return key, value

    def _read_one(self, text: str, kind: type) -> object:
        try:
            value = kind(text)
        except ValueError:
            wanted = "whole number" if kind is int else "number"
            raise InvalidArgError(f"{self.spelling} takes a {wanted}, not {text!r}") from None
        if self.choices and value not in self.choices:
            raise InvalidArgError(f"{self.spelling} takes one of {', '.join(map(str, self.choices))}, not {text!r}")
        return value


def _each_flag(group: Group[Any]) -> Iterator[Flag]:
    for member in members_of(group.cls).values():
        if member in group.without:
            continue
        if isinstance(member, Group):
            yield from _each_flag(member)
        elif member.flag:
            yield Flag(member, group.defaults)


def flags_of(cls: type) -> list[Flag]:
    """The flags of an option record and of its groups, in the order of their rows."""
    flags: dict[str, Flag] = {}
    for flag in _each_flag(Group(cls)):
        if flag.name not in flags:
            flags[flag.name] = flag
            continue
        assert flags[flag.name].kind is flag.kind, f"{cls.__name__} has two meanings for {flag.spelling}"
        flags[flag.name].rows += flag.rows
    return list(flags.values())


def _filled(group: Group[T], typed: Mapping[Any, object]) -> T:
    """A group's record, from the value of each row whose flag was typed."""
    fields = {}
    for name, member in members_of(group.cls).items():
        if isinstance(member, Group):
            if member not in group.without:
                fields[name] = _filled(member, typed)
        elif member in typed:
            fields[name] = typed[member]
        elif member in group.defaults:
            fields[name] = group.defaults[member]
    return group.cls(**fields)


class Rule:
    """What one row's flag, when it is typed, asks of others. Rows are named by their class, as in `VmFlags.name`."""

    wants_others: ClassVar[bool]
    verb: ClassVar[str]

    def __init__(self, subject: object, *others: object) -> None:
        self.subject = subject
        self.others = others

    def enforce(self, flags: Mapping[Any, Flag], typed: Mapping[Any, object]) -> None:
        """Raise InvalidArgError if the typed rows break it. `flags` has the flag of each row."""
        if self.subject not in typed:
            return
        for other in self.others:
            if (other in typed) != self.wants_others:
                raise InvalidArgError(f"{flags[self.subject].spelling} {self.verb} {flags[other].spelling}")


class Needs(Rule):
    """The first flag may be typed only with each of the others."""

    wants_others = True
    verb = "needs"


class Excludes(Rule):
    """The first flag may be typed with none of the others."""

    wants_others = False
    verb = "cannot be used with"


# The groups that commands share.


def _check_region_name(name: str, region: str) -> None:
    if region:  # a script's unset variable means no region
        Region(region)


def _check_memory(name: str, mib: int) -> None:
    SizeClass(mib)


def _check_rooted(name: str, path: str) -> None:
    """On Windows, `C:x` and `\\x` would not be joined to the folder of microvm.toml as they seem to be."""
    drive, rest = os.path.splitdrive(path)
    if os.name == "nt" and bool(drive) != rest.startswith(("/", "\\")):
        raise InvalidArgError("give both a drive and a root, or neither")


@option_record
class GlobalFlags:
    """What every command takes. `Console` acts on them."""

    json: Option[bool] = Option(False, "Print one JSON envelope")
    dense: Option[bool] = Option(False, "Print tab-separated fields, or with --json one compact line")
    quiet: Option[bool] = Option(False, "Show no progress; warnings still print")


@option_record
class StateFlags:
    """Where this machine's records are."""

    state_dir: Option[str | None] = Option(
        None, "Where the ledger, names and history live; else $MICROVM_STATE_DIR or ~/.microvm/runs", value="DIR"
    )


@option_record
class RegionFlags(StateFlags):
    """The same, and an AWS region. `region` has it, whichever flag gave it."""

    region: Option[str | None] = Option(
        None,
        "The AWS region; else a named VM's own, $AWS_REGION, the profile's, or us-east-1",
        _check_region_name,
        key=True,
    )
    unlisted_region: Option[str | None] = Option(None, "The same as --region", _check_region_name, value="REGION")

    def __post_init__(self) -> None:
        if self.unlisted_region:
            self.region = self.unlisted_region


@option_record
class PlaceFlags(RegionFlags):
    """The same, and which backend to use."""

    local: Option[bool] = Option(
        False, "Use a sandbox on this machine, as MICROVM_BACKEND=local does; a name or id needs no flag"
    )


@option_record
class AddressFlags:
    """How to reach a daemon that no name record describes."""

    endpoint: Option[str | None] = Option(
        None, "The VM's endpoint. With http(s):// and no --microvm-id, any agentd.py, reached directly", value="URL"
    )
    agent_token: Option[str | None] = Option(
        None, "The daemon's token; else $MICROVM_AGENT_TOKEN. Other users can see arguments", value="TOKEN"
    )
    agent_token_file: Option[str | None] = Option(None, "Read the token from a file, or - for stdin", value="FILE")
    microvm_id: Option[str | None] = Option(None, "The VM's id, which AWS needs to mint a proxy token", value="ID")
    port: Option[int | None] = Option(None, "The daemon's port in the guest, if not 9000", check_port, value="PORT")


@option_record
class VmFlags:
    """Which running VM a command talks to: a name, or an address."""

    name: Option[str | None] = Option(None, "The VM, by the name that `run --keep --vm-name` or `attach` gave it")
    address: Group[AddressFlags] = Group(AddressFlags)
    place: Group[PlaceFlags] = Group(PlaceFlags)


@option_record
class AccountFlags:
    """The bucket and roles, where those from `setup` will not do."""

    bucket: Option[str | None] = Option(
        None, "The S3 bucket for build artifacts; else $MICROVM_BUCKET, or the one from `setup`"
    )
    build_role_arn: Option[str | None] = Option(
        None, "The role that builds images; else $MICROVM_BUILD_ROLE_ARN, or the one from `setup`", value="ARN"
    )
    execution_role_arn: Option[str | None] = Option(
        None, options_of(LaunchOptions)["execution_role_arn"].help, value="ARN"
    )


@option_record
class SizeFlags:
    """A VM's size."""

    memory: Option[int] = Option(
        2048,
        "The baseline that is billed; the VM can use four times it",
        _check_memory,
        value="MIB",
        key=True,
        choices=MEMORY_SIZES,
    )


@option_record
class RunSettings:
    """The keys of microvm.toml that only `run` acts on, and that no other record has."""

    command: Option[str | None] = Option(
        None, "A shell command to run; without one, the VM is only launched", flag="exec", value="COMMAND", key=True
    )
    daemon: Option[str | None] = Option(
        None, "A daemon to bake in instead of agentd.py", _check_rooted, flag=None, key="binary"
    )
    artifacts: Option[Sequence[str]] = Option(
        (), "Globs of the files to bring home", check_globs, flag=None, key="artifacts"
    )


_SHARED_RULES = (
    Excludes(RegionFlags.region, RegionFlags.unlisted_region),
    Excludes(ConfigOptions.config, ConfigOptions.no_config),
    Excludes(AddressFlags.agent_token, AddressFlags.agent_token_file),
)


@record
class Alternate:
    """Another reply that a command gives `when` a flag is typed, and what `stdout` then holds."""

    when: str
    response_type: str
    data: type
    stdout: str


class Command:
    """One command. `handler` gets an `arguments` record, and its reply holds a `data` record.

    `usage_tip` leads the hint when a word is left over.
    """

    def __init__(
        self,
        name: str,
        handler: Callable[[T, Console], Reply[R]],
        arguments: type[T],
        data: type[R],
        summary: str,
        response_type: str,
        *,
        rules: Sequence[Rule] = (),
        alternate: Alternate | None = None,
        usage_tip: str = "",
    ) -> None:
        self.name = name
        self.handler: Callable[[Any, Console], Reply[Any]] = handler
        self.arguments: type = arguments
        self.data: type = data
        self.summary = summary
        self.response_type = response_type
        self.rules = rules
        self.alternate = alternate
        self.usage_tip = usage_tip

    @functools.cached_property
    def flags(self) -> list[Flag]:
        """Its parameters, without the global ones."""
        return flags_of(self.arguments)

    @property
    def usage(self) -> str:
        """Its usage line."""
        needed = [flag.synopsis for flag in self.flags if flag.is_positional or flag.is_required]
        return " ".join(["microvm", self.name, *needed, "[options]"])

    def parse(self, words: Sequence[str]) -> object:
        """The arguments record for the words after the command's name. Raises InvalidArgError; --help exits."""
        collected = vars(self._parser().parse_args(words))
        flags: dict[object, Flag] = {}
        typed: dict[object, object] = {}
        for flag in self.flags:
            flags.update(dict.fromkeys(flag.rows, flag))
            if collected[flag.name] is not None:
                typed.update(dict.fromkeys(flag.rows, flag.read(collected[flag.name])))
        for rule in (*self.rules, *_SHARED_RULES):
            rule.enforce(flags, typed)
        return _filled(Group(self.arguments), typed)

    def _parser(self) -> argparse.ArgumentParser:
        # The width is fixed, since asking the terminal would import shutil.
        layout = functools.partial(argparse.HelpFormatter, max_help_position=34, width=110)
        parser = argparse.ArgumentParser(
            f"microvm {self.name}", self.usage, self.summary, formatter_class=layout, allow_abbrev=False
        )
        parser.error = self._refuse  # type: ignore[assignment, method-assign]
        for flag in (*self.flags, *flags_of(GlobalFlags)):
            flag.add_to(parser)
        return parser

    def _refuse(self, message: str) -> None:
        hint = f"usage: {self.usage}; see `microvm {self.name} --help`"
        if self.usage_tip and message.startswith("unrecognized"):
            hint = f"{self.usage_tip}; {hint}"
        raise InvalidArgError(message, hint)

    def type_of(self, reply: Reply[Any]) -> str:
        """The envelope's type for one of its replies."""
        if self.alternate and isinstance(reply.data, self.alternate.data):
            return self.alternate.response_type
        return self.response_type

    def describe(self) -> Json:
        """Its row in the manifest."""
        alternate = None
        if self.alternate:
            alternate = {
                "when": self.alternate.when,
                "responseType": self.alternate.response_type,
                "stdout": self.alternate.stdout,
                "responseKeys": promised_keys(self.alternate.data),
            }
        return {
            "name": self.name,
            "summary": self.summary,
            "parameters": [flag.describe() for flag in self.flags],
            "responseType": self.response_type,
            "responseKeys": promised_keys(self.data),
            "alternateResponse": alternate,
        }


# ── Project file ────────────────────────────────────────────────────────────────────────────────
# microvm.toml. Its keys are the rows with `key=` in these records, which `run` embeds.

_RECORDS_WITH_KEYS = (RunSettings, SizeFlags, RegionFlags, ProjectOptions, LaunchOptions, ImageOptions, ExecOptions)
_KIND_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list of strings",
    dict: "a table",
}
_SECRET_VARIABLE = "(?i)token|secret|key|pass|cred|auth"


def config_rows() -> dict[str, Option[Any]]:
    """The row behind each key of microvm.toml."""
    return {str(row.key): row for cls in _RECORDS_WITH_KEYS for row in options_of(cls).values() if row.key}


def _is_of_kind(value: Any, kind: type) -> bool:
    if kind is float:
        return type(value) in (int, float)
    if kind is list:
        return isinstance(value, list) and all(isinstance(item, str) for item in value)
    return type(value) is kind


def _check_setting(key: str, value: Any, settings: Json) -> None:
    """Raise InvalidArgError if a key is wrong, by itself or beside the others."""
    rows = config_rows()
    if key not in rows:
        import difflib

        close = difflib.get_close_matches(key.lower(), rows, n=1)
        if close:
            raise InvalidArgError(f"there is no such key; did you mean {close[0]}?")
        raise InvalidArgError("there is no such key")
    row = rows[key]
    if not _is_of_kind(value, row.kind):
        raise InvalidArgError(f"it must be {_KIND_NAMES[row.kind]}")
    if key == "egress":
        egress_posture_for(value, settings.get("egress-network-connectors"), settings.get("deny-egress") is True)
    if key == "log-stream" and "log-group" not in settings:
        check_logging(None, value)
    row.validate(key, value)


def load_config(path: PathLike) -> Json:
    """The settings in a microvm.toml, by key. Raises ConfigError, with every fault in the file at once."""
    settings = read_toml(path)
    faults = []
    for key, value in settings.items():
        try:
            _check_setting(key, value, settings)
        except InvalidArgError as error:
            faults.append(f"{key}: {error}")
    if faults:
        raise config_error(f"{os.fspath(path)}: {'; '.join(faults)}")
    if "binary" in settings:
        settings["binary"] = os.path.join(os.path.dirname(path), settings["binary"])
    return settings


def config_path(flags: ConfigOptions) -> str | None:
    """The microvm.toml that these flags choose, if there is one."""
    if flags.no_config:
        return None
    if flags.config:
        return os.fspath(flags.config)
    return CONFIG_FILE if os.path.lexists(CONFIG_FILE) else None


@record
class Merged(Generic[T]):
    """Arguments with a file's settings in them. By key, `values` has each result, and `sources` where it came from."""

    arguments: T
    values: Json
    sources: dict[str, str]  # "flag", "config" or "default"

    @property
    def from_file(self) -> list[str]:
        """The keys whose values came from the file alone."""
        return [key for key, source in self.sources.items() if source == "config"]

    def resolved_config(self, default_region: str | None) -> Json:
        """Each key's value and source, fit for a log. `default_region` is what is in use if no region was set."""
        rows = {key: {"value": value, "source": self.sources[key]} for key, value in self.values.items()}
        env = dict(self.values["env"])
        for name in env:
            if re.search(_SECRET_VARIABLE, name):
                env[name] = "(hidden)"
        rows["env"]["value"] = env
        if default_region and not self.values["region"]:
            rows["region"]["value"] = default_region
            if default_region in (os.environ.get("AWS_REGION"), os.environ.get("AWS_DEFAULT_REGION")):
                rows["region"]["source"] = "env"
        return {camel_case(key.replace("-", "_")): row for key, row in rows.items()}


def merge_config(arguments: T, settings: Json, *, skip: Sequence[str] = ()) -> Merged[T]:
    """Put what `load_config` read, less the keys in `skip`, under a command's arguments and their groups.

    A typed flag beats the file, which beats the default. Tables merge by key, and exclusions add up.
    """
    values: Json = {}
    sources: dict[str, str] = {}

    def merge(options: Any) -> Any:
        typed = given(options)
        changes = {}
        for name, member in members_of(type(options)).items():
            if isinstance(member, Group):
                changes[name] = merge(getattr(options, name))
            elif member.key:
                key = str(member.key)
                sources[key] = "flag" if name in typed else "default"
                if key in settings and key not in skip:
                    changes[name] = _merged_value(member, typed.get(name), settings[key])
                    if name not in typed:
                        sources[key] = "config"
                values[key] = changes.get(name, getattr(options, name))
        return replace(options, **changes)

    return Merged(merge(arguments), values, sources)


def _merged_value(row: Option[Any], from_flag: Any, from_file: Any) -> object:
    if from_flag is None:
        return from_file
    if row.kind is dict:
        return {**from_file, **from_flag}
    if row.key == "exclude":  # one more exclusion never sends what the file keeps home
        return [*from_file, *from_flag]
    return from_flag


def project_from(options: FilterOptions, folder: str) -> Project:
    """A folder, not yet scanned, with the typed options. A file that speaks of it must be sound throughout."""
    project = Project(folder, options=narrowed(options, ProjectOptions))
    if any(given(project.from_files).values()):
        for path in project.config_files:
            load_config(path)
    return project


def mention_left_out(console: Console, reasons: Mapping[str, str] | None) -> None:
    """Sum up which of a project's paths were not uploaded, and why."""
    by_reason: dict[str, list[str]] = {}
    for path in sorted(reasons or (), key=lambda path: (path.count("/"), path)):
        by_reason.setdefault((reasons or {})[path], []).append(path)
    if by_reason:
        groups = [f"{some_of(paths, 6)} ({reason})" for reason, paths in sorted(by_reason.items())]
        console.say(f"left at home: {'; '.join(groups)}. --include sends one")


# ── Finding the VM ──────────────────────────────────────────────────────────────────────────────


def chosen_platform(flags: PlaceFlags, console: Console) -> Platform:
    """The backend that the flags or the environment choose. A second signal hurries its teardowns."""
    platform: Platform
    if flags.local or wants_local():
        region = Region(flags.region) if flags.region else None
        platform = LocalPlatform(region, flags.state_dir)
    else:
        platform = aws_platform(flags, console)
    console.hurry = platform.hurry
    return platform


def aws_platform(flags: RegionFlags, console: Console) -> AwsPlatform:
    """AWS, in the region of the flags or the default one, with a warning if MicroVMs may not run there."""
    platform = AwsPlatform(flags.region or Region.default(), state_dir=flags.state_dir)
    _warn_of_unknown_region(platform, console)
    return platform


def _warn_of_unknown_region(platform: Platform, console: Console) -> None:
    if platform.rate_region and not platform.region.is_measured:
        console.warn(f"MicroVMs are not known to run in {platform.place}; if they do not, AWS answers 'access denied'")


def found_sandbox(name_or_id: str, flags: RegionFlags, console: Console) -> Sandbox:
    """The VM that a name or an id stands for, in the place where it was launched. It makes no call."""
    sandbox = Sandbox.find(name_or_id, region=flags.region or None, state_dir=flags.state_dir)
    if not sandbox.session:
        _warn_of_unknown_region(sandbox.platform, console)
    console.hurry = sandbox.platform.hurry
    return sandbox


def agent_token_from(flags: AddressFlags) -> str | None:
    """The daemon's token, from a flag, a file or the environment. Call it once, since it may take a line of stdin."""
    if flags.agent_token_file == "-":
        with open(0, "rb", buffering=0, closefd=False) as stdin:  # unbuffered, since the rest may be a command's
            token: str | None = os.fsdecode(stdin.readline()).strip()
    elif flags.agent_token_file:
        token = read_text(flags.agent_token_file).strip()
    else:
        token = flags.agent_token
    return token or os.environ.get("MICROVM_AGENT_TOKEN") or None


def addressed_session(address: AddressFlags, place: PlaceFlags) -> Session:
    """A session with the daemon at --endpoint, for the caller to close. Without a MicroVM id there is no proxy."""
    endpoint = address.endpoint
    token = agent_token_from(address)
    if not endpoint or not token:
        hint = "or give --endpoint and --agent-token, and on AWS --microvm-id"
        raise InvalidArgError("say which VM, with --name NAME", hint)
    on_aws = re.search(r"\.lambda-microvm\.([a-z0-9-]+)\.on\.aws", endpoint)
    if not address.microvm_id:
        if on_aws or not endpoint.startswith(("http://", "https://", "unix:")):
            message = "an AWS endpoint needs --microvm-id, and a daemon reached directly needs http:// or https://"
            raise InvalidArgError(message)
        return Session.direct(endpoint, token, state_dir=place.state_dir)
    if place.region:
        region = place.region
    elif on_aws:
        region = on_aws[1]
    elif is_local_id(address.microvm_id):
        region = "local"
    else:
        region = Region.default().name
    return Session.attach(region, address.microvm_id, endpoint, token, port=address.port, state_dir=place.state_dir)


@contextlib.contextmanager
def attached(flags: VmFlags, console: Console) -> Iterator[Session]:
    """A session with the VM that the flags name. What it learns is kept in the name's record, for the next process."""
    address = flags.address
    registry = NameRegistry(flags.place.state_dir)
    named = None
    if flags.name:
        if address.endpoint or address.agent_token or address.agent_token_file or address.microvm_id:
            raise InvalidArgError("--name stands for the endpoint, token and id, so give one or the other")
        named = registry.require(flags.name)
        check_region(flags.place.region or None, named.region)
        session = Session.from_record(named, flags.place.state_dir, port=address.port)
    else:
        session = addressed_session(address, flags.place)
    session.on_warning = console.warn
    try:
        yield session
    finally:
        session.close()
        if named and not address.port and (session.proxy_mint_count or session.features != named.features):
            registry.refresh(replace(session.name_record(named.name), at=named.at))


def history_of(flags: StateFlags, microvm_id: str) -> History:
    """A VM's history, in the state directory of the flags."""
    return History(state_root(flags.state_dir), microvm_id)


_MAX_HOOKS_NOTED = 64  # the daemon is not trusted to keep its list short, nor its names
_MAX_HOOK_NAME = 32


def note_hooks(history: History, health: Health) -> None:
    """Add to a history the platform's hooks that the daemon has seen and the history has not."""
    events = [event for event in history.read() if event.get("event") == "hookObserved"]
    seen = {(event.get("hook"), event.get("firedAt")) for event in events}
    for observed in health.hooks[:_MAX_HOOKS_NOTED]:
        hook = observed.hook[:_MAX_HOOK_NAME]
        if (hook, observed.fired_at) not in seen:
            seen.add((hook, observed.fired_at))
            history.append("hookObserved", hook=hook, firedAt=observed.fired_at)


def note_exec(history: History, result: ExecResult) -> None:
    """Add a command's outcome to a history, without its text or its output."""
    history.append(
        "exec",
        execId=result.exec_id,
        exitCode=result.exit_code,
        truncated=result.truncated,
        writersMayBeAlive=result.writers_may_be_alive if result.done else None,
    )


# ── Showing a command ───────────────────────────────────────────────────────────────────────────


class Echo:
    """Shows a command's output as it arrives: its exact bytes, or under --json one event a line. It keeps counts."""

    def __init__(self, console: Console, offset: int = 0) -> None:
        import codecs

        self.event_count = 0
        self.byte_count = 0
        self.gap_count = 0
        self.next_offset = offset
        self._console = console
        new_decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": new_decoder("surrogateescape"), "stderr": new_decoder("surrogateescape")}
        console.compact = True
        console.streamed = True

    def show(self, event: OutputChunk | Gap | Exit) -> None:
        """Show one event of the stream."""
        if isinstance(event, OutputChunk):
            self._show_output(event)
        elif isinstance(event, Gap):
            self._show_gap(event)
        else:
            self._show_exit(event)

    def _show_output(self, chunk: OutputChunk) -> None:
        self.byte_count += len(chunk.data)
        self.next_offset = chunk.offset + len(chunk.data)
        if self._console.json:
            self._emit_text(chunk.stream, chunk.offset, chunk.data)
        else:
            self._console.write(STDOUT if chunk.stream == "stdout" else STDERR, chunk.data)

    def _show_gap(self, gap: Gap) -> None:
        self.gap_count += 1
        self.next_offset = gap.end
        if self._console.json:
            self._emit({"event": "gap", "from": gap.start, "to": gap.end})
        else:
            self._console.warn(f"output bytes {gap.start} to {gap.end} are lost")

    def _show_exit(self, event: Exit) -> None:
        self.next_offset = event.offset
        if not self._console.json:
            return
        for stream, decoder in self._decoders.items():
            unfinished, _ = decoder.getstate()
            if unfinished:
                self._emit_text(stream, event.offset, b"")
        self._emit({"event": "exit", **to_json(event)})

    def _emit_text(self, stream: str, offset: int, data: bytes) -> None:
        """A character that is split between two chunks is shown whole, with the second."""
        exact = self._decoders[stream].decode(data, final=not data)
        text = exact.encode(errors="surrogateescape").decode(errors="replace")
        self._emit(
            {
                "event": "output",
                "stream": stream,
                "offset": offset,
                "bytes": len(data),
                "text": text,
                "lossy": text != exact,
            }
        )

    def _emit(self, event: Json) -> None:
        self.event_count += 1
        self._console.emit(event)


def show_result(console: Console, result: ExecResult) -> None:
    """Show the output that a result holds, unless that belongs in the envelope, and say how the command ended."""
    if not console.json:
        console.streamed = True
        console.write(STDOUT, result.stdout_bytes)
        console.write(STDERR, result.stderr_bytes)
    for note in result.notes:
        console.warn(note)
    if result.exit_code:
        console.say(f"the command exited with {result.exit_code}")
    elif result.signal:
        console.say(f"signal {result.signal} ended the command")


def follow_command(console: Console, handle: ExecHandle, timeout: float, stream: Echo | None = None) -> ExecResult:
    """Wait for a command, and ack it. Its output is shown as it comes, or under --json kept in the result.

    With `stream`, the daemon's own events go there, from its offset on, gaps included.
    """
    if stream:
        offset = stream.next_offset
        result = handle.follow(stream.show, timeout=timeout, offset=offset, keep_output=False, mend_gaps=False)
    elif console.json:
        result = handle.follow(timeout=timeout)
    else:
        result = handle.follow(Echo(console).show, timeout=timeout, keep_output=False)
    show_result(console, result)
    return result


def own_stdin() -> Iterator[bytes]:
    """This process's stdin, a piece at a time, as soon as each arrives."""
    with local_files("read stdin"):
        while True:
            if os.name != "nt" and not socket_ready(0, 3600):  # it may have been left non-blocking
                continue
            chunk = os.read(0, 64 * KIB)
            if not chunk:
                return
            yield chunk


# ── Exec commands ───────────────────────────────────────────────────────────────────────────────
# exec, agent-prompt, ack, kill, stdin, ps, health and keepalive.

_WAIT_PAST_DEADLINE_SEC = 60
_KILL_PATIENCE_SEC = 2


@record
class ExecOutcome:
    """How a command ended, or that it has not."""

    exec_id: str
    phase: str
    exit_code: int | None
    signal: int | None
    timed_out: bool
    truncated: bool
    writers_may_be_alive: bool


@record
class ExecData(ExecOutcome):
    """The same, with its output."""

    stdout: str
    stderr: str


@record
class ExecStreamData(ExecOutcome):
    """The same, with counts of the output that was streamed."""

    events: int
    bytes: int
    gaps: int
    next_offset: int


def _outcome_as(cls: type[T], result: ExecResult, **more: object) -> T:
    """One of the records above, with the fields that they share taken from a result."""
    shared = {name: getattr(result, name) for name in fields_of(ExecOutcome)}
    return cls(**shared, **more)


def _exec_data(result: ExecResult) -> ExecData:
    return _outcome_as(ExecData, result, stdout=result.stdout, stderr=result.stderr)


def _exec_reply(data: T, result: ExecResult) -> Reply[T]:
    """The reply for a command whose output has been shown. One that still runs has not failed."""
    if result.exit_code or result.signal is not None or result.timed_out:
        return Reply(data, text="", exit_code=ExecFailedError.exit_code)
    return Reply(data, text="")


@option_record
class WaitFlags:
    """How a command that has been started is seen through."""

    timeout: Option[float] = Option(300, "How long to wait; the command runs on", check_seconds)
    kill_on_timeout: Option[bool] = Option(False, "Stop the command when --timeout runs out")
    detach: Option[bool] = Option(False, "Start it, print its id and return; `exec --poll` and `ack` collect it")


def _start(session: Session, command: str, options: ExecOptions, wait: WaitFlags) -> ExecHandle:
    if wait.detach or options.stdin:
        return session.run(command, **given(options))
    return session.prepare(command, **given(options))  # the first read starts it, which saves a round trip


def _detach(console: Console, history: History, handle: ExecHandle) -> ExecResult:
    result = ExecResult(handle.exec_id, "running")
    note_exec(history, result)
    console.say(f"started; read it with `microvm exec --poll {handle.exec_id}`")
    return result


class _StdinFeeder:
    """Sends our stdin to a command, on a thread that nobody waits for, since our stdin may never end.

    If it cannot be delivered, the command is stopped rather than left to succeed on part of it.
    """

    def __init__(self, console: Console, handle: ExecHandle) -> None:
        self._console = console
        self._handle = handle
        self._failure: BaseException | None = None
        # The writer's name is fixed, so that repeating the invocation with its --exec-id repeats no input.
        Task(lambda: handle.feed_stdin(own_stdin(), writer="cli")).abandon(self._stop_command)

    def _stop_command(self, failure: BaseException) -> None:
        self._failure = failure
        try:
            self._handle.kill()
        except MicrovmError as error:
            self._console.warn(f"could not stop the command, which lacks part of its stdin: {error}")

    def check(self) -> None:
        """Raise what cut the input short, if anything did."""
        if self._failure:
            raise self._failure


def _see_through(
    console: Console, handle: ExecHandle, options: ExecOptions, wait: WaitFlags, stream: Echo | None = None
) -> ExecResult:
    """Follow a command to its end, feeding it our stdin if it asked, and deal with a timeout or an interrupt."""
    feeder = _StdinFeeder(console, handle) if options.stdin else None
    try:
        result = follow_command(console, handle, wait.timeout, stream)
    except TimeoutError as error:
        if wait.kill_on_timeout:
            error.data["killed"] = handle.kill()
            error.hint = "it has been stopped; allow longer with --timeout"
        raise
    except KeyboardInterrupt as interrupt:
        raise _leave_command(console, handle, has_own_id=bool(options.exec_id)) from interrupt
    if feeder:
        feeder.check()
    return result


def _leave_command(console: Console, handle: ExecHandle, has_own_id: bool) -> InterruptedError:
    """Ctrl-C, or a reader that has gone, stops the command. A hangup, SIGTERM or --exec-id leaves it to be rejoined."""
    console.shielded = True
    if has_own_id or console.signalled not in (0, signal.SIGINT):
        hint = f"it still runs: rejoin it with `microvm exec --stream --exec-id {handle.exec_id}`"
        return InterruptedError("interrupted", hint, execId=handle.exec_id, leaked=[])
    killing = Task(handle.kill)
    killing.abandon(report_bug)
    killing.wait(_KILL_PATIENCE_SEC)  # the daemon sees the kill through without us
    return InterruptedError("interrupted, and the command was stopped", execId=handle.exec_id, leaked=[])


@option_record
class ExecArguments:
    """What `exec` takes."""

    command: Option[str | None] = Positional("A shell command", "COMMAND", optional=True)
    options: Group[ExecOptions] = Group(ExecOptions)
    wait: Group[WaitFlags] = Group(WaitFlags)
    poll: Option[str | None] = Option(None, "Show an earlier command's state and output instead", value="ID")
    stream: Option[bool] = Option(
        False, "With --json, print events as they come; with --exec-id alone, rejoin that command"
    )
    from_offset: Option[int | None] = Option(None, "Start the stream at this byte", whole(0, 2**63 - 1))
    vm: Group[VmFlags] = Group(VmFlags)


def _exec(arguments: ExecArguments, console: Console) -> Reply[Any]:
    """Its data is an ExecData, or with --stream an ExecStreamData."""
    if arguments.poll:
        return _poll(arguments.poll, arguments.vm, console)
    options = replace(arguments.options, shell=arguments.options.shell or True)
    if arguments.command is None and not (options.exec_id and arguments.stream):
        raise InvalidArgError("give a command, or --poll ID, or --stream --exec-id ID")
    wait = arguments.wait
    if options.timeout_sec and "timeout" not in given(wait):
        wait = replace(wait, timeout=min(options.timeout_sec + _WAIT_PAST_DEADLINE_SEC, MAX_NUMBER))

    with attached(arguments.vm, console) as session:
        history = history_of(arguments.vm.place, session.microvm_id)
        if arguments.command is None:
            handle = session.exec(str(options.exec_id))
        else:
            handle = _start(session, arguments.command, options, wait)
        if wait.detach:
            return Reply(_exec_data(_detach(console, history, handle)), handle.exec_id)
        stream = Echo(console, arguments.from_offset or 0) if arguments.stream else None
        result = _see_through(console, handle, options, wait, stream)
        note_exec(history, result)
    if not stream:
        return _exec_reply(_exec_data(result), result)
    summary = _outcome_as(
        ExecStreamData,
        result,
        events=stream.event_count,
        bytes=stream.byte_count,
        gaps=stream.gap_count,
        next_offset=stream.next_offset,
    )
    return _exec_reply(summary, result)


def _poll(exec_id: str, vm: VmFlags, console: Console) -> Reply[ExecData]:
    with attached(vm, console) as session:
        result = session.exec(exec_id).poll()
    show_result(console, result)
    if result.phase != "exited":
        console.say(f"{exec_id} is {result.phase}")
    return _exec_reply(_exec_data(result), result)


EXEC_COMMAND = Command(
    "exec",
    _exec,
    ExecArguments,
    ExecData,
    "Run a command in a running VM.",
    "microvm.exec",
    rules=[
        Excludes(ExecArguments.poll, ExecArguments.command, ExecArguments.stream),
        Excludes(ExecArguments.poll, *options_of(ExecOptions).values()),
        Excludes(ExecArguments.poll, WaitFlags.detach, WaitFlags.kill_on_timeout),
        Excludes(WaitFlags.detach, ExecArguments.stream, WaitFlags.kill_on_timeout),
        Needs(ExecArguments.from_offset, ExecArguments.stream),
    ],
    alternate=Alternate("--stream", "microvm.exec.stream", ExecStreamData, "one JSON event a line, then the envelope"),
    usage_tip="quote the command as one argument, and name the VM with --name",
)


@option_record
class AgentPromptArguments:
    """What `agent-prompt` takes. The agent's own setup decides who runs it, where, and with which variables."""

    task: Option[str] = Positional("The task, in prose", "TASK")
    agent: Option[str | None] = Option(None, "Which agent, if the VM has two", choices=tuple(AGENTS))
    permission_mode: Option[str] = Option(
        PERMISSION_MODES[0], "Whether the agent keeps its own guards", value="MODE", choices=PERMISSION_MODES
    )
    wait: Group[WaitFlags] = Group(WaitFlags, defaults={WaitFlags.timeout: PROMPT_TIMEOUT_SEC})
    options: Group[ExecOptions] = Group(
        ExecOptions,
        without=[
            ExecOptions.shell,
            ExecOptions.cwd,
            ExecOptions.env,
            ExecOptions.user,
            ExecOptions.group,
            ExecOptions.stdin,
            ExecOptions.inherit_image_env,
        ],
    )
    vm: Group[VmFlags] = Group(VmFlags)


@record
class AgentPromptData(ExecData):
    """An agent's run, and which agent and model it was."""

    agent: str
    model: str | None


def _chosen_agent(session: Session, agent: str | None) -> AgentSpec:
    """The installed agent of this name, or the only one."""
    try:
        specs = [spec for spec in installed_agents(session) if agent in (None, spec.agent)]
    except PreconditionError:  # `agent-up` did not equip this VM, whose image may have the agent all the same
        if not agent:
            raise
        return AgentSpec(agent)
    if not specs:
        hint = f"bring up a VM with `microvm agent-up --agent {agent}`"
        raise PreconditionError(f"this VM does not have {agent}", hint)
    if len(specs) > 1:
        names = " and ".join(spec.agent for spec in specs)
        raise PreconditionError(f"this VM has both {names}", "choose with --agent")
    return specs[0]


def _agent_prompt(arguments: AgentPromptArguments, console: Console) -> Reply[AgentPromptData]:
    AgentSpec("claude-code").command(arguments.task)  # refuses a bad task before any call
    options = agent_exec_options(arguments.options)
    wait = arguments.wait
    with attached(arguments.vm, console) as session:
        history = history_of(arguments.vm.place, session.microvm_id)
        spec = _chosen_agent(session, arguments.agent)
        handle = _start(session, spec.command(arguments.task, arguments.permission_mode), options, wait)
        if wait.detach:
            result = _detach(console, history, handle)
        else:
            result = _see_through(console, handle, options, wait)
            note_exec(history, result)
    data = AgentPromptData(**given(_exec_data(result)), agent=spec.agent, model=spec.model)
    if wait.detach:
        return Reply(data, handle.exec_id)
    return _exec_reply(data, result)


AGENT_PROMPT_COMMAND = Command(
    "agent-prompt",
    _agent_prompt,
    AgentPromptArguments,
    AgentPromptData,
    "Give an agent one task, and show its output as it comes.",
    "microvm.agent.prompt",
)


@option_record
class ExecIdArguments:
    """What a command about an earlier `exec` takes."""

    exec_id: Option[str] = Positional("The command's id, from `exec --detach` or `ps`", "EXEC_ID")
    vm: Group[VmFlags] = Group(VmFlags)


def _ack(arguments: ExecIdArguments, console: Console) -> Reply[ExecData]:
    with attached(arguments.vm, console) as session:
        result = session.exec(arguments.exec_id).ack()
    show_result(console, result)
    return _exec_reply(_exec_data(result), result)


ACK_COMMAND = Command(
    "ack", _ack, ExecIdArguments, ExecData, "Print a finished command's output and release it.", "microvm.exec"
)


@record
class KillData:
    """Whether there was anything left to stop."""

    microvm_id: str
    exec_id: str
    killed: bool


def _kill(arguments: ExecIdArguments, console: Console) -> Reply[KillData]:
    with attached(arguments.vm, console) as session:
        killed = session.kill(arguments.exec_id)
    text = "stopped" if killed else "it had already ended"
    return Reply(KillData(session.microvm_id, arguments.exec_id, killed), text)


KILL_COMMAND = Command(
    "kill",
    _kill,
    ExecIdArguments,
    KillData,
    "Stop a command and its process group: SIGTERM, then SIGKILL after ten seconds.",
    "microvm.kill",
)


@option_record
class StdinArguments(ExecIdArguments):
    """What `stdin` takes."""

    data: Option[str | None] = Option(None, "What to write; - sends our stdin", value="TEXT")
    eof: Option[bool] = Option(False, "Then close it")


def _stdin(arguments: StdinArguments, console: Console) -> Reply[StdinAck]:
    with attached(arguments.vm, console) as session:
        handle = session.exec(arguments.exec_id)
        if arguments.data == "-":
            written = sum(handle.write_stdin(chunk).written for chunk in batched(own_stdin(), MIB))
            if arguments.eof:
                handle.close_stdin()
        else:
            written = handle.write_stdin(os.fsencode(arguments.data or ""), eof=arguments.eof).written
    return Reply(StdinAck(arguments.exec_id, written, arguments.eof))


STDIN_COMMAND = Command(
    "stdin", _stdin, StdinArguments, StdinAck, "Write to the stdin of a command started with --stdin.", "microvm.stdin"
)


@record
class PsData:
    """The process group of each command."""

    microvm_id: str
    procs: Sequence[ProcGroup]


def _ps(vm: VmFlags, console: Console) -> Reply[PsData]:
    with attached(vm, console) as session:
        groups = session.procs()
    rows = [[group.exec_id, group.pgid, group.child_exited, len(group.pids), group.started_at] for group in groups]
    return Reply(PsData(session.microvm_id, groups), format_table(rows, "EXEC PGID EXITED PIDS STARTED"), rows)


PS_COMMAND = Command("ps", _ps, VmFlags, PsData, "List each command's process group and live pids.", "microvm.procs")


@record
class HealthData:
    """A `Health`, with the disk's figures named as such."""

    version: str
    bootstrapped: bool
    identity_degraded: bool
    identity_repaired: bool
    busy: bool
    execs: int
    hooks: Sequence[HookObservation]
    hooks_dropped: int
    identity_steps: Sequence[IdentityStep]
    image_env_keys: int | None
    disk_available_bytes: int | None
    disk_reserve_bytes: int | None
    disk_under_pressure: bool | None


def _health(vm: VmFlags, console: Console) -> Reply[HealthData]:
    with attached(vm, console) as session:
        health = session.health()
    note_hooks(history_of(vm.place, session.microvm_id), health)
    data = HealthData(
        version=health.version,
        bootstrapped=health.bootstrapped,
        identity_degraded=health.identity_degraded,
        identity_repaired=health.identity_repaired,
        busy=health.busy,
        execs=health.execs,
        hooks=health.hooks,
        hooks_dropped=health.hooks_dropped,
        identity_steps=health.identity_steps,
        image_env_keys=health.image_env_keys,
        disk_available_bytes=health.available_bytes,
        disk_reserve_bytes=health.reserve_bytes,
        disk_under_pressure=health.under_pressure,
    )
    return Reply(data)


HEALTH_COMMAND = Command(
    "health",
    _health,
    VmFlags,
    HealthData,
    "Ask the daemon for its state. Any request also resets the VM's idle timer.",
    "microvm.health",
)


@option_record
class KeepaliveArguments:
    """What `keepalive` takes."""

    while_busy: Option[bool] = Option(False, "Stop once no command is running")
    max_duration: Option[float | None] = Option(None, "Stop after this long", check_seconds, flag="for")
    interval: Option[float | None] = Option(
        None, "Time between polls; by default a third of the idle window, at most 20", check_seconds
    )
    idle_window: Option[float | None] = Option(
        None, "The VM's --max-idle-sec, if its name record lacks it", check_seconds
    )
    vm: Group[VmFlags] = Group(VmFlags)


@record
class KeepaliveData:
    """Why the polling ended, and what it last saw."""

    microvm_id: str
    end: str
    polls: int
    elapsed_sec: float
    last_busy: bool | None
    idle_window_sec: float


def _keepalive(arguments: KeepaliveArguments, console: Console) -> Reply[KeepaliveData]:
    with attached(arguments.vm, console) as session:
        keeper = session.keep_awake(
            arguments.interval,
            while_busy=arguments.while_busy,
            max_duration=arguments.max_duration,
            idle_window=arguments.idle_window,
        )
        with contextlib.suppress(KeyboardInterrupt):
            console.say(f"keeping {session.microvm_id} awake; Ctrl-C stops")
            keeper.wait()
        report = keeper.stop()
    data = KeepaliveData(
        microvm_id=session.microvm_id,
        end=report.end,
        polls=report.polls,
        elapsed_sec=report.elapsed_sec,
        last_busy=report.last_busy,
        idle_window_sec=arguments.idle_window or session.idle_window,
    )
    return Reply(data)


KEEPALIVE_COMMAND = Command(
    "keepalive",
    _keepalive,
    KeepaliveArguments,
    KeepaliveData,
    "Keep a VM from being suspended while a detached command works.",
    "microvm.keepalive",
)


# ── Copy command ────────────────────────────────────────────────────────────────────────────────

_IN_VM = "vm:"


@option_record
class CopyArguments:
    """What `cp` takes."""

    source: Option[str] = Positional("vm:/path, a local path, or - for stdin", "SRC")
    destination: Option[str] = Positional("vm:/path, a local path, or - for stdout", "DST")
    tar: Option[bool] = Option(False, "The local side is an uncompressed tar of the VM's directory")
    mode: Option[str | None] = Option(None, "An uploaded file's permissions", value="OCTAL")
    owner: Option[str | None] = Option(
        None, "An upload's owner; by default that of the directory it lands in", value="USER[:GROUP]"
    )
    lines: Option[str | None] = Option(
        None, "Download only these lines, counted from 1; either may be left out", value="FIRST:LAST"
    )
    vm: Group[VmFlags] = Group(VmFlags)


@record
class CopyData:
    """What was copied, and where it ended up."""

    direction: str
    bytes: int
    local: str
    remote: str
    tar: bool


def _copy_in(arguments: CopyArguments, console: Console, session: Session, remote: str) -> CopyData:
    local = arguments.source
    if not arguments.tar:
        name = os.path.basename(local.rstrip("/" + os.sep))
        if name not in (".", "..", "-") and (remote.endswith("/") or session.is_dir(remote)):
            remote = f"{remote.rstrip('/')}/{name}"
    if os.path.isdir(local) and not arguments.tar:
        secrets = [name for name in os.listdir(local) if is_env_file(name)]
        if secrets:
            console.warn(f"cp sends everything, {some_of(secrets)} included; `microvm sync` leaves such files home")
        size = session.upload_dir(local, remote, owner=arguments.owner)
    else:
        size = _upload_one(arguments, session, remote)
    console.say(f"copied {size} bytes to vm:{remote}")
    return CopyData("upload", size, local, remote, arguments.tar)


def _upload_one(arguments: CopyArguments, session: Session, remote: str) -> int:
    """Upload a file, an archive or our stdin, and return its size."""
    local = arguments.source
    is_stdin = local == "-"
    counter = ByteCounter()
    with local_files(f"read {local}"), open(0 if is_stdin else local, "rb", closefd=not is_stdin) as file:
        chunks = counter.count(read_chunks(file, MIB))
        if arguments.tar:
            session.upload_tar(remote, chunks, owner=arguments.owner)
        else:
            mode = arguments.mode or _mode_if_executable(file)
            session.upload_file(remote, chunks, mode=mode, owner=arguments.owner)
    return counter.total


def _mode_if_executable(file: IO[bytes]) -> str | None:
    mode = os.fstat(file.fileno()).st_mode
    if stat.S_ISREG(mode) and mode & stat.S_IXUSR:
        return f"{mode & 0o755:o}"
    return None


def _copy_out(arguments: CopyArguments, console: Console, session: Session, remote: str) -> CopyData:
    local = arguments.destination
    name = remote.rstrip("/").rpartition("/")[2]
    into_folder = os.path.isdir(local) or local.endswith(("/", os.sep))
    if into_folder and not arguments.tar and name not in ("", ".", ".."):
        local = os.path.join(local, name)
    token_files = [AGENT_ENV_FILE, OLD_AGENT_ENV_FILE] if arguments.tar else []
    packed = [path for path in token_files if is_within(path, [remote.rstrip("/.") or "/"])]
    if name == ".agent-env" or any(map(session.file_exists, packed)):
        console.warn(f"{local} holds the agent's Bedrock token; `microvm pull` and `cp` of the folder leave it behind")
        os.umask(0o077)
    if local == "-":
        size = _download_to_stdout(arguments, console, session, remote)
    else:
        size = _download(arguments, session, remote, local)
    console.say(f"copied {size} bytes to {local}")
    return CopyData("download", size, local, remote, arguments.tar)


def _download(arguments: CopyArguments, session: Session, remote: str, local: str) -> int:
    """Download a file or a folder, and return its size. A file is tried first, which spares it a round trip."""
    first, last = _line_range(arguments.lines)
    with local_files(f"write {local}"):
        os.makedirs(os.path.dirname(local) or ".", exist_ok=True)
    try:
        return session.download_to(remote, local, start_line=first, end_line=last, tar=arguments.tar)
    except (ProtocolError, SyncError):
        if arguments.tar or arguments.lines or not session.is_dir(remote):
            raise
    return sum(file.size for file in session.download_dir(remote, local))


def _download_to_stdout(arguments: CopyArguments, console: Console, session: Session, remote: str) -> int:
    """By way of a file, since a download that is cut may have to start again."""
    first, last = _line_range(arguments.lines)
    if console.json:
        raise InvalidArgError("--json needs stdout for its envelope", "give a file to write")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "copy")
        size = session.download_to(remote, path, start_line=first, end_line=last, tar=arguments.tar)
        console.streamed = True
        with open(path, "rb") as file:
            for chunk in read_chunks(file):
                console.write(STDOUT, chunk)
    return size


def _line_range(text: str | None) -> tuple[int | None, int | None]:
    if text is None:
        return None, None
    check_text("--lines", text, r"\d{1,18}|\d{0,18}[:-]\d{0,18}", "like 10:20, 10: or :20")
    bounds = [int(bound) if bound else None for bound in re.split("[:-]", text)]
    return bounds[0], bounds[-1]


def _copy(arguments: CopyArguments, console: Console) -> Reply[CopyData]:
    is_upload = arguments.destination.startswith(_IN_VM)
    if is_upload == arguments.source.startswith(_IN_VM):
        raise InvalidArgError("exactly one side must be in the VM, written vm:/path")
    if is_upload:
        vm_side = arguments.destination
        is_misused = arguments.lines or (arguments.mode and os.path.isdir(arguments.source))
    else:
        vm_side = arguments.source
        is_misused = arguments.mode or arguments.owner
    if is_misused:
        raise InvalidArgError("--lines is for downloading a file, --mode for uploading one, and --owner for any upload")
    remote = check_remote_path(vm_side.removeprefix(_IN_VM))

    with attached(arguments.vm, console) as session:
        remote = session.expand_home(remote, user=arguments.owner)
        if is_upload:
            data = _copy_in(arguments, console, session, remote)
        else:
            data = _copy_out(arguments, console, session, remote)
    if data.local == "-":
        return Reply(data, text="")
    return Reply(data, text="", rows=[[data.direction, data.bytes, data.local, data.remote, data.tar]])


CP_COMMAND = Command(
    "cp",
    _copy,
    CopyArguments,
    CopyData,
    "Copy a file or directory to or from a running VM, as `cp -r` would: SRC/. copies its contents.",
    "microvm.copy",
    rules=[Excludes(CopyArguments.tar, CopyArguments.mode, CopyArguments.lines)],
)


# ── Connection commands ─────────────────────────────────────────────────────────────────────────
# attach, tunnel, port-forward and shell.


@option_record
class IdentityFlags:
    """Whether to make the VM prove who it is, and the keys for that."""

    verify_identity: Option[bool] = Option(False, "First prove that the far end holds the key from `run --identity`")
    identity_host_seed: Option[str | None] = Option(
        None, "The host's secret from that launch, if the name record lacks it", value="BASE64"
    )
    identity_vm_public_key: Option[str | None] = Option(None, "The VM's public key from that launch", value="BASE64")


def _adopt_identity(flags: IdentityFlags, session: Session) -> None:
    """Give the session the keys of the flags, and refuse --verify-identity if it then has none."""
    if flags.identity_host_seed or flags.identity_vm_public_key:
        session.tunnel_identity = TunnelIdentity(flags.identity_host_seed or "", flags.identity_vm_public_key or "")
    if flags.verify_identity and not session.tunnel_identity:
        hint = "launch the VM with `run --identity`, or pass --identity-host-seed and --identity-vm-public-key"
        raise PreconditionError("there is no identityHostSeed and identityVmPublicKey to verify with", hint)


@option_record
class AttachArguments:
    """What `attach` takes."""

    record_file: Option[str | None] = Option(
        None, "A record from another state directory's names folder, or - for stdin", flag="from", value="FILE"
    )
    new_name: Option[str | None] = Option(None, "The name to give it; by default the record's", flag="name")
    address: Group[AddressFlags] = Group(AddressFlags)
    identity: Group[IdentityFlags] = Group(IdentityFlags)
    place: Group[PlaceFlags] = Group(PlaceFlags)


@record
class AttachData:
    """The name that was registered, and for which VM."""

    name: str
    microvm_id: str
    endpoint: str
    region: str
    verified_identity: bool
    replaced: bool
    state_path: str


def _foreign_record(path: str, arguments: AttachArguments) -> NameRecord:
    """A name record from elsewhere, without what its last user had cached in it."""
    text = sys.stdin.buffer.read(MIB) if path == "-" else read_text(path)
    try:
        fields = parse_json(text, "--from")
    except ProtocolError:
        hint = "give a file from another state directory's names folder"
        raise InvalidArgError(f"{path} is not a JSON object", hint) from None
    fields |= without_none(name=arguments.new_name, region=arguments.place.region)
    fields |= {"proxyToken": None, "features": None}
    return NameRecord.from_dict(fields)


def _attach(arguments: AttachArguments, console: Console) -> Reply[AttachData]:
    state_dir = arguments.place.state_dir
    if arguments.record_file:
        foreign = _foreign_record(arguments.record_file, arguments)
        name = foreign.name
        session = Session.from_record(foreign, state_dir, port=arguments.address.port)
    else:
        name = check_vm_name(arguments.new_name or "")
        session = addressed_session(arguments.address, arguments.place)

    registry = NameRegistry(state_dir)
    verify = arguments.identity.verify_identity
    with session:
        _adopt_identity(arguments.identity, session)
        named = session.name_record(name)
        replaced = registry.import_record(named, session, verify_identity=verify)
        session.platform.set_kept(session.microvm_id, True)
        registry.refresh(session.name_record(name))  # with the proxy token and the features that it has now learned
    data = AttachData(
        name=name,
        microvm_id=named.microvm_id,
        endpoint=named.endpoint,
        region=named.region,
        verified_identity=verify,
        replaced=replaced,
        state_path=registry.path(name),
    )
    return Reply(data, f"{name} is {named.microvm_id}")


ATTACH_COMMAND = Command(
    "attach",
    _attach,
    AttachArguments,
    AttachData,
    "Name a running VM that was launched elsewhere, once it accepts the token.",
    "microvm.attach",
    rules=[
        Excludes(
            AttachArguments.record_file,
            AddressFlags.endpoint,
            AddressFlags.agent_token,
            AddressFlags.agent_token_file,
            AddressFlags.microvm_id,
        ),
        Needs(AddressFlags.endpoint, AttachArguments.new_name),
    ],
)


@option_record
class RelayArguments:
    """What `port-forward` takes."""

    ports: Option[str] = Positional("LOCAL[:GUEST]; a local port of 0 picks a free one", "PORTS")
    bind: Option[str] = Option(
        "127.0.0.1", "The local address; anyone who can reach it reaches the guest's port", value="ADDRESS"
    )
    max_connections: Option[int | None] = Option(None, "Stop after this many connections", whole(1))
    vm: Group[VmFlags] = Group(VmFlags)

    def __post_init__(self) -> None:
        check_text("the ports", self.ports, r"\d{1,5}(:\d{1,5})?", "LOCAL or LOCAL:GUEST")
        check_whole("the local port", self._local_port, 0, 65535)

    @property
    def _local_port(self) -> int:
        return int(self.ports.split(":")[0])

    @property
    def local_address(self) -> str:
        """Where to listen, as HOST:PORT."""
        return f"{self.bind}:{self._local_port}"

    @property
    def guest_port(self) -> int:
        """The port in the VM, which unless it is given is the local one."""
        return int(self.ports.split(":")[-1])


@option_record
class TunnelArguments(RelayArguments):
    """What `tunnel` takes."""

    identity: Group[IdentityFlags] = Group(IdentityFlags)


@record
class RelayData:
    """Where a relay listened, and what it carried."""

    microvm_id: str
    local_port: int
    local_address: str
    guest_port: int
    connections_served: int
    connections_refused: int
    connections_truncated: int
    upgrades: int
    proxy_token_mints: int
    interrupted: bool


def _serve(relay: Relay, session: Session, console: Console) -> Reply[RelayData]:
    """Let a relay run until it has had its connections, or until Ctrl-C."""
    interrupted = False
    try:
        console.say(f"{relay.local_address} leads to port {relay.guest_port} in {session.microvm_id}; Ctrl-C stops")
        report = relay.wait()
    except KeyboardInterrupt:
        interrupted = True
        report = relay.stop(timeout=0)
    data = RelayData(
        microvm_id=session.microvm_id,
        local_port=relay.local_port,
        local_address=relay.local_address,
        guest_port=relay.guest_port,
        connections_served=report.served,
        connections_refused=report.refused,
        connections_truncated=report.truncated,
        upgrades=report.upgrades,
        proxy_token_mints=report.proxy_token_mints,
        interrupted=interrupted,
    )
    text = f"served {report.served} connections, refused {report.refused}"
    return Reply(data, text, rows=[list(reply_json(data).values())])


def _tunnel(arguments: TunnelArguments, console: Console) -> Reply[RelayData]:
    with attached(arguments.vm, console) as session:
        _adopt_identity(arguments.identity, session)
        relay = session.tunnel(
            arguments.guest_port,
            bind=arguments.local_address,
            verify_identity=session.tunnel_identity if arguments.identity.verify_identity else None,
            max_connections=arguments.max_connections,
        )
        return _serve(relay, session, console)


TUNNEL_COMMAND = Command(
    "tunnel",
    _tunnel,
    TunnelArguments,
    RelayData,
    "Serve a guest TCP port here, for clients such as psql or ssh.",
    "microvm.tunnel",
)


def _port_forward(arguments: RelayArguments, console: Console) -> Reply[RelayData]:
    with attached(arguments.vm, console) as session:
        relay = session.port_forward(
            arguments.guest_port, bind=arguments.local_address, max_connections=arguments.max_connections
        )
        return _serve(relay, session, console)


PORT_FORWARD_COMMAND = Command(
    "port-forward",
    _port_forward,
    RelayArguments,
    RelayData,
    "Serve a guest's HTTP and WebSocket port here, for a browser.",
    "microvm.port-forward",
)

_CLEAN_CLOSE_CODES = (1000, 1005)  # WebSocket's "normal" and "no status"
_END_OF_INPUT = b"\x04"


@option_record
class ShellArguments:
    """What `shell` takes."""

    user: Option[str | None] = Option(None, "Run as this user, by name or uid")
    cwd: Option[str | None] = Option(None, "Start in this directory", value="DIR")
    vm: Group[VmFlags] = Group(VmFlags)


@record
class ShellData:
    """How a shell ended."""

    microvm_id: str
    session_id: str | None
    end: str
    close_reason: str


@contextlib.contextmanager
def _shell_session(vm: VmFlags, console: Console) -> Iterator[Session]:
    """As `attached`, but an id with no token will do: the platform's own shell takes AWS's token, not the daemon's."""
    if vm.address.microvm_id and not vm.name:
        token = agent_token_from(vm.address)
        address = replace(vm.address, agent_token=token or "unused", agent_token_file=None)
        vm = replace(vm, address=address)
        if not token:
            link = addressed_session(address, vm.place).link
            with Session(link, "unused", features="") as session:  # with no features, the daemon is never asked
                yield session
            return
    with attached(vm, console) as session:
        yield session


def _own_terminal_size() -> os.terminal_size:
    if os.isatty(0) and os.name != "nt":
        return os.get_terminal_size(0)
    return shutil.get_terminal_size()


@contextlib.contextmanager
def _raw_mode(terminal: Terminal) -> Iterator[None]:
    """Pass each key, and each change of size, straight to the VM's terminal, if we have one of our own."""
    if sys.platform == "win32" or not os.isatty(0):
        yield
        return
    import termios
    import tty

    def on_resize(*_: object) -> None:
        # On a thread, since the signal may have come in the middle of a write to the same connection.
        size = os.get_terminal_size(0)
        Task(lambda: terminal.resize(size.columns, size.lines)).abandon(report_bug)

    saved = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, on_resize)
    try:
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


def _type_into(terminal: Terminal) -> None:
    for chunk in own_stdin():
        terminal.write(chunk)
    while not terminal.close_code:  # a shell that is busy, or still starting, may miss an end of input
        terminal.write(_END_OF_INPUT)
        time.sleep(0.5)


def _shell(arguments: ShellArguments, console: Console) -> Reply[ShellData]:
    size = _own_terminal_size()
    output = STDERR if console.json else STDOUT
    with _shell_session(arguments.vm, console) as session:
        terminal = session.shell(
            size.columns or 80, size.lines or 24, user=arguments.user, cwd=arguments.cwd, term=os.environ.get("TERM")
        )
        with terminal, _raw_mode(terminal):
            Task(lambda: _type_into(terminal)).abandon(report_bug)  # the reader below sees a broken connection too
            for chunk in iter(terminal.read, b""):
                console.write(output, chunk)
    if terminal.close_code not in _CLEAN_CLOSE_CODES:
        message = f"the shell's connection ended: {terminal.close_code} {printable(terminal.close_reason)}"
        raise RetryableError(message, "open it again")
    return Reply(ShellData(session.microvm_id, terminal.session_id, "exited", terminal.close_reason), text="")


SHELL_COMMAND = Command(
    "shell",
    _shell,
    ShellArguments,
    ShellData,
    "Open an interactive shell in a running VM.",
    "microvm.shell",
    usage_tip="name the VM with --name",
)


# ── Project commands ────────────────────────────────────────────────────────────────────────────
# sync, diff and pull.

_MIN_WATCH_PAUSE_SEC = 0.15
_MAX_WATCH_PAUSE_SEC = 5


@option_record
class _DiffArguments:
    folder: Option[str] = Positional("The project directory", "DIR")
    filters: Group[FilterOptions] = Group(FilterOptions)
    vm: Group[VmFlags] = Group(VmFlags)


@option_record
class _SyncArguments(_DiffArguments):
    watch: Option[bool] = Option(False, "Keep syncing changes until Ctrl-C")
    how: Group[SyncFlags] = Group(SyncFlags)


@record
class _SyncData:
    """The totals of every pass. `full` and `left_out` are the first one's, and only a dry run has `changes`."""

    microvm_id: str
    workdir: str
    uploaded_bytes: int
    uploaded_members: int
    deleted: int
    full: bool
    unchanged: bool
    passes: int
    watched: bool
    left_out: Sequence[str]
    changes: Sequence[Change] = SOMETIMES


def _change_rows(changes: Iterable[Change]) -> list[list[str]]:
    return [[change.change, change.path] for change in changes]


def _change_text(changes: Iterable[Change]) -> str:
    lines = [f"{change.change:9}{printable(change.path, keep='')}" for change in changes]
    return "\n".join(lines) or "nothing changed"


def _sync(arguments: _SyncArguments, console: Console) -> Reply[_SyncData]:
    project = project_from(arguments.filters, arguments.folder)
    with attached(arguments.vm, console) as session:
        first = session.sync_dir(project, **given(arguments.how))
        mention_left_out(console, first.left_out_reasons)
        reports = [first]
        if arguments.watch:
            with contextlib.suppress(KeyboardInterrupt), session.awake():
                console.say(f"synced {first.uploaded_members} paths; watching {arguments.folder}, Ctrl-C stops")
                for report in _watch(console, session, project, arguments):
                    reports.append(report)
                    console.say(f"synced {report.uploaded_members} paths, deleted {report.deleted}")
    data = _SyncData(
        microvm_id=session.microvm_id,
        workdir=session.workspace,
        uploaded_bytes=sum(report.uploaded_bytes for report in reports),
        uploaded_members=sum(report.uploaded_members for report in reports),
        deleted=sum(report.deleted for report in reports),
        full=first.full,
        unchanged=all(report.unchanged for report in reports),
        passes=len(reports),
        watched=arguments.watch,
        left_out=first.left_out,
    )
    if arguments.how.dry_run:
        data.changes = first.changes
        return Reply(data, _change_text(first.changes), _change_rows(first.changes))
    text = "nothing changed"
    if not data.unchanged:
        text = f"uploaded {data.uploaded_members} paths ({data.uploaded_bytes} bytes), deleted {data.deleted}"
    totals = [data.uploaded_bytes, data.uploaded_members, data.deleted]
    return Reply(data, text, rows=[[data.microvm_id, data.workdir, *totals, data.full, data.unchanged]])


def _watch(console: Console, session: Session, project: Project, arguments: _SyncArguments) -> Iterator[SyncReport]:
    """Sync each change, for ever, and never by force. It polls by stat, spending at most a fifth of the time on that.

    A pass that fails is reported, and tried again.
    """
    last_complaint = ""
    while True:
        began = time.monotonic()
        try:
            cache = project.cache
            project = project_from(arguments.filters, arguments.folder)  # its microvm.toml may exclude more by now
            project.cache = cache
            if session.needs_sync(project):
                yield session.sync_dir(project, delete_timeout=arguments.how.delete_timeout)
            last_complaint = ""
        except (SyncError, RetryableError, ConfigError) as error:
            complaint = f"{error}; {error.hint}"
            if complaint != last_complaint:
                console.warn(complaint)
            last_complaint = complaint
            time.sleep(1)
            continue
        spent = time.monotonic() - began
        time.sleep(max(_MIN_WATCH_PAUSE_SEC, min(4 * spent, _MAX_WATCH_PAUSE_SEC)))


SYNC_COMMAND = Command(
    "sync",
    _sync,
    _SyncArguments,
    _SyncData,
    "Upload what changed in a directory to the VM's /workspace.",
    "microvm.sync",
    rules=[Excludes(SyncFlags.dry_run, _SyncArguments.watch)],
)


@record
class PulledData:
    """What a pull brought home, or would."""

    changes: Sequence[Change]
    conflicts: Sequence[str]
    skipped: Sequence[str]
    downloaded_bytes: int
    kept_in: str = SOMETIMES
    branch: str = SOMETIMES
    commits: int = SOMETIMES
    take_command: str = SOMETIMES
    left_behind: Sequence[str] = SOMETIMES


@record
class _PullData(PulledData):
    microvm_id: str | None = None


@record
class _DiffData(_PullData):
    diff: str = ""


def show_pull(console: Console, report: PullReport, folder: str, state_dir: str | None = None) -> PulledData:
    """Say what stayed in the VM, how to undo the pull and how to take its commits, and return the reply's data."""
    data = PulledData(report.changes, report.conflicts, report.skipped, report.downloaded_bytes)
    if report.skipped:
        remedy = "--include takes one, unless it is .git or a link that leaves"
        console.warn(f"left in the VM: {some_of(report.skipped)} ({remedy})")
    if report.kept_in:
        data.kept_in = report.kept_in
        if any(change.change != "added" for change in report.changes):
            where = ["--state-dir", state_dir] if state_dir else []
            undo = shlex.join(["microvm", "pull", folder, "--undo", *where])
            console.say(f"what this replaced or deleted is kept; `{undo}` puts it back")
    if report.commits and report.take_command:
        data.branch = report.commits.branch
        data.commits = report.commits.count
        data.take_command = report.take_command
        console.say(f"{data.commits} commit(s) are on the branch {data.branch}; take them with `{data.take_command}`")
    if report.commits and report.commits.left_behind:
        data.left_behind = report.commits.left_behind
        remedy = "check one out there, or pop the stash, and pull again"
        console.warn(f"commits on {some_of(data.left_behind)} stayed in the VM; {remedy}")
    return data


def _diff(arguments: _DiffArguments, console: Console) -> Reply[_DiffData]:
    with attached(arguments.vm, console) as session:
        report = session.diff_dir(project_from(arguments.filters, arguments.folder))
    if report.conflicts:
        console.warn(f"changed here too, so this diff would undo those edits: {some_of(report.conflicts)}")
    pulled = show_pull(console, report, arguments.folder)
    data = _DiffData(**given(pulled), microvm_id=session.microvm_id, diff=report.diff)
    return Reply(data, report.diff, _change_rows(report.changes))


DIFF_COMMAND = Command(
    "diff",
    _diff,
    _DiffArguments,
    _DiffData,
    "Show what changed in /workspace since the directory was uploaded, as a patch for git apply.",
    "microvm.diff",
)


@option_record
class _PullArguments(_DiffArguments):
    force: Option[bool] = Option(False, "Take the VM's side of a conflict; with --undo, replace later edits too")
    undo: Option[bool] = Option(False, "Take back the last pull into the directory instead; this needs no VM")


def _pull(arguments: _PullArguments, console: Console) -> Reply[_PullData]:
    state_dir = arguments.vm.place.state_dir
    if arguments.undo:
        undone = undo_pull(arguments.folder, force=arguments.force, state_dir=state_dir)
        console.say(f"the versions that this replaced are in {undone.kept_in}")
        data = _PullData(undone.changes, conflicts=[], skipped=[], downloaded_bytes=0, kept_in=undone.kept_in)
    else:
        with attached(arguments.vm, console) as session:
            report = session.pull_dir(project_from(arguments.filters, arguments.folder), force=arguments.force)
        pulled = show_pull(console, report, arguments.folder, state_dir)
        data = _PullData(**given(pulled), microvm_id=session.microvm_id)
    return Reply(data, _change_text(data.changes), _change_rows(data.changes))


PULL_COMMAND = Command(
    "pull",
    _pull,
    _PullArguments,
    _PullData,
    "Apply what changed in /workspace to the directory. A file changed on both sides stops it.",
    "microvm.pull",
    rules=[Excludes(_PullArguments.undo, FilterOptions.include, FilterOptions.exclude, FilterOptions.no_ignore)],
)


# ── Launching from the CLI ──────────────────────────────────────────────────────────────────────
# What `build`, `run`, `agent-up` and `mcp` share.

DAEMON_HELP = "A daemon to bake in instead of agentd.py; else $MICROVM_AGENTD"


@option_record
class RecipeFlags(SizeFlags):
    """What goes into an image, where the flag is not one of `ImageOptions` as it stands."""

    dockerfile: Option[str | None] = Option(
        None, "Build from this Dockerfile; `microvm dockerfile` prints one to start from", value="FILE"
    )
    artifact_uri: Option[str | None] = Option(
        None, "Build from a zip that is already at this s3:// URI, and upload nothing", value="URI"
    )


def recipe_from(flags: RecipeFlags, options: ImageOptions, daemon: str | None, console: Console) -> Recipe:
    """The recipe that the flags describe, having shown its warnings."""
    recipe = Recipe(
        replace(
            options,
            binary=provision_agentd(binary=daemon),
            dockerfile=read_text(flags.dockerfile) if flags.dockerfile else None,
            size=SizeClass(flags.memory),
        )
    )
    for warning in recipe.warnings:
        console.warn(warning)
    if options.arch != "arm64":
        console.warn("x86_64 is in AWS's API, and is not known to build there")
    return recipe


def build_order(name: str | None, flags: RecipeFlags, account: AccountFlags) -> BuildOrder:
    """The order for an image of this name, or of a fresh one."""
    return BuildOrder(
        name or fresh_image_name(),
        bucket=account.bucket,
        build_role_arn=account.build_role_arn,
        artifact_uri=flags.artifact_uri,
    )


@record
class DaemonSource:
    """Which daemon went into an image. `source` is "bundled" or "supplied"."""

    path: str
    source: str

    @staticmethod
    def of(daemon: str | None) -> DaemonSource:
        """The source that `provision_agentd` uses, given this file or none."""
        if path := daemon or os.environ.get("MICROVM_AGENTD"):
            return DaemonSource(path, "supplied")
        return DaemonSource(os.path.join(HERE, "agentd.py"), "bundled")


def refuse_flags(platform: Platform, options: LaunchOptions) -> None:
    """Refuse, by its flag, a launch option that the backend cannot honour."""
    for field, reason in platform.refusals(options).items():
        raise InvalidArgError(f"{flag_spelling(LaunchOptions, field)} cannot be used here: {reason}")


def slow_step(console: Console, platform: Platform, label: str) -> contextlib.AbstractContextManager[None]:
    """`console.step`, for a wait that is worth naming only where VMs are billed by the second."""
    if platform.rate_region:
        return console.step(label)
    return contextlib.nullcontext()


def note_launch(sandbox: Sandbox) -> History:
    """Open a new VM's history."""
    session = sandbox.require_session()
    history = History(sandbox.platform.root, session.microvm_id)
    image = sandbox.ledger.image_identifier
    if sandbox.image and sandbox.image.identifier in sandbox.leaked:
        history.append("imageBuilt", imageIdentifier=image, imageName=sandbox.image.name)
    history.append("launched", imageIdentifier=image, endpoint=session.endpoint, region=sandbox.platform.place)
    return history


def pasteable(root: str, *words: str) -> str:
    """One of our command lines, in backticks, that finds this state directory when it is pasted into a shell."""
    if root != state_root(None):
        words += ("--state-dir", root)
    return f"`microvm {shlex.join(words)}`"


def utc_text(moment: float) -> str:
    """A Unix time, to the minute."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(moment))


def _span_text(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if not hours:
        return f"{minutes} min"
    if not minutes:
        return f"{hours} h"
    return f"{hours} h {minutes} min"


def deadline_text(ledger: Ledger) -> str:
    """When a ledger's VM ends by itself."""
    if not ledger.knows_deadline:
        return "deadline unknown"
    if ledger.ends_at is None:
        return "no deadline"
    left = ledger.ends_at - time.time()
    if left <= 0:
        return f"ended by {utc_text(ledger.ends_at)}"
    text = f"ends {utc_text(ledger.ends_at)} (in {_span_text(left)})"
    if ledger.idle_limit_sec:
        text += f", or {_span_text(ledger.idle_limit_sec)} after its last request"
    return text


class LeftOutNotice:
    """Names each path that stays home, once. Any thread may use it.

    A scan before the launch finds most. Only a sync knows of those that the state directory keeps home.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._named: set[str] = set()
        self._lock = threading.Lock()

    def mention(self, reasons: Mapping[str, str] | None) -> None:
        """Sum up those of these paths that have not been named yet."""
        with self._lock:
            news = {path: reason for path, reason in (reasons or {}).items() if path not in self._named}
            self._named.update(news)
        mention_left_out(self._console, news)


def checked_project(options: ProjectOptions, folder: str | None, notice: LeftOutNotice) -> Project | None:
    """The project in a folder, if there is one, having refused what cannot go and said what stays home.

    `options` are those that were typed: a project reads its own keys from the files, and trusts them less.
    """
    if not folder:
        if options.git or options.no_ignore:
            flag = "--git" if options.git else "--no-ignore"
            raise InvalidArgError(f"{flag} needs a project directory", "name one, as in `run .` or `--project .`")
        return None
    project = project_from(options, folder)
    project.check()
    notice.mention(project.left_out)
    return project


def warn_of_leaks(console: Console, leaked: Sequence[str]) -> None:
    """Name what a teardown could not delete, if there is any."""
    if leaked:
        console.warn(f"could not delete {some_of(leaked)}; it may still bill. `microvm gc --yes` tries again")


def tear_down(console: Console, sandbox: Sandbox, delete_image: bool) -> list[str]:
    """Terminate a sandbox, note that in its history, and return what could not be deleted."""
    with slow_step(console, sandbox.platform, "tearing down") if sandbox.leaked else contextlib.nullcontext():
        report = sandbox.terminate(delete_image=delete_image)
    if sandbox.microvm_id:
        history = History(sandbox.platform.root, sandbox.microvm_id)
        history.append("terminated", terminateAccepted=report.terminate_accepted, undeleted=report.undeleted)
    for failure in report.failures:
        console.warn(failure)
    warn_of_leaks(console, report.undeleted)
    return report.undeleted


def work_then_tear_down(console: Console, sandbox: Sandbox, work: Callable[[], None], delete_image: bool) -> list[str]:
    """Do the work and then, however it ended, terminate the sandbox unless the work kept it.

    Returns what could not be deleted. If the work failed, its error is raised with that in its data.
    """
    failure = None
    try:
        try:
            work()
        finally:
            console.shielded = True
    except BaseException as error:
        failure = as_failure(error)
    is_kept = sandbox.ledger.is_kept
    leaked = [] if is_kept else tear_down(console, sandbox, delete_image)
    if failure:
        failure.data |= {"microvmId": sandbox.microvm_id, "kept": is_kept, "leaked": leaked}
        raise failure
    return leaked


# ── Build command ───────────────────────────────────────────────────────────────────────────────


@option_record
class _BuildArguments:
    daemon: Option[str | None] = Positional(DAEMON_HELP, "BINARY", optional=True)
    image_name: Option[str | None] = Option(
        None, "The image's name, or with --reuse its prefix; by default a fresh one", flag="name"
    )
    reuse: Option[bool] = Option(False, "Name the image by a hash of its inputs, and build only if it does not exist")
    recipe: Group[RecipeFlags] = Group(RecipeFlags)
    image: Group[ImageOptions] = Group(ImageOptions)
    account: Group[AccountFlags] = Group(AccountFlags)
    place: Group[PlaceFlags] = Group(PlaceFlags)


@record
class _BuildData:
    image_identifier: str
    image_name: str
    build_log_group: str
    log_stream: str | None
    size: Json
    reused: bool
    agentd: DaemonSource


def _build(arguments: _BuildArguments, console: Console) -> Reply[_BuildData]:
    recipe = recipe_from(arguments.recipe, arguments.image, arguments.daemon, console)
    sandbox = Sandbox(chosen_platform(arguments.place, console))
    name = arguments.image_name
    action = "building"
    if arguments.reuse:
        name = recipe.name(name or "microvm-cli")
        action = "finding or building"
    order = replace(build_order(name, arguments.recipe, arguments.account), reuse=arguments.reuse)
    try:
        with console.step(f"{action} the image {order.name}"):
            ensured = sandbox.build(recipe, order)
    except BaseException as error:
        failure = as_failure(error)
        failure.data["leaked"] = sandbox.leaked
        raise failure from error
    finally:
        sandbox.ledger.lock.release()
    image = ensured.image
    console.say(f"{'reused' if ensured.reused else 'built'}; launch it with `microvm run --image {image.name}`")
    data = _BuildData(
        image_identifier=image.identifier,
        image_name=image.name,
        build_log_group=image.build_log_group,
        log_stream=image.log_stream,
        size=image.size.to_dict(),
        reused=ensured.reused,
        agentd=DaemonSource.of(arguments.daemon),
    )
    return Reply(data, image.name, [[image.identifier, image.name]])


BUILD_COMMAND = Command(
    "build", _build, _BuildArguments, _BuildData, "Build an image on AWS and wait until it can launch.", "microvm.image"
)


# ── Run arguments ───────────────────────────────────────────────────────────────────────────────
# From `run`'s flags and microvm.toml to one checked plan, before anything is billed.

_SPARE_AGE_SEC = 300  # what a suggested maximum age leaves for the launch, the upload and the way home


@option_record
class RunArguments:
    """The flags of `run`."""

    folder_or_daemon: Option[str | None] = Positional(
        "A project directory to upload to /workspace and run in; or a daemon file to bake in", "BINARY", optional=True
    )
    settings: Group[RunSettings] = Group(RunSettings)
    timeout: Option[float] = Option(
        300, "How long to wait for the command; at most the VM's maximum age", check_seconds
    )
    keep: Option[bool] = Option(False, "Leave the VM and its image; they bill until terminated")
    vm_name: Option[str | None] = Option(None, "Name the kept VM, for --name in later commands", value="NAME")
    pull: Option[bool] = Option(False, "Afterwards, apply the VM's changes to the directory")
    each: Option[str | None] = Option(
        None,
        "Run the command once per non-empty line, each in a fresh VM, with the line in $MICROVM_ITEM",
        value="FILE",
    )
    parallel: Option[int] = Option(4, "How many VMs --each runs at once", whole(1, 256))
    filters: Group[ProjectOptions] = Group(ProjectOptions)
    exec_options: Group[ExecOptions] = Group(
        ExecOptions,
        without=[
            ExecOptions.shell,
            ExecOptions.cwd,
            ExecOptions.env,
            ExecOptions.timeout_sec,
            ExecOptions.stdin,
            ExecOptions.exec_id,
            ExecOptions.reap_group_on_exit,
        ],
    )
    launch: Group[LaunchOptions] = Group(LaunchOptions)
    image_name: Option[str | None] = Option(None, "The name of the image to build; by default a fresh one", flag="name")
    recipe: Group[RecipeFlags] = Group(RecipeFlags)
    image: Group[ImageOptions] = Group(
        ImageOptions,
        without=[
            ImageOptions.context_dir,
            ImageOptions.project_dir,
            ImageOptions.base_image_version,
            ImageOptions.tags,
        ],
    )
    account: Group[AccountFlags] = Group(AccountFlags)
    place: Group[PlaceFlags] = Group(PlaceFlags)


class RunPlan:
    """What one `run` is to do. Making one checks everything that can be checked, and calls nothing."""

    def __init__(self, typed: RunArguments, console: Console) -> None:
        self._console = console
        self.folder, typed = _split_off_folder(typed)
        self.config_path = config_path(typed.filters)
        merged = self._merge_file(typed)
        self.arguments = arguments = merged.arguments
        self.launch = self._launch_options()
        self.max_age = self.platform.max_age(self.launch)
        self.resolved_config = self._resolved_config(merged)
        self.is_memory_chosen = merged.sources["memory"] != "default"

        self.items = _read_items(arguments.each)
        if (arguments.pull and not self.folder) or (arguments.each and arguments.settings.command is None):
            raise InvalidArgError("--pull needs a directory, and --each needs --exec")
        if "timeout" in given(typed):
            self._check_timeout()
        refuse_flags(self.platform, self.launch)
        Sandbox(self.platform).check(self.launch)
        self.project_options = replace(typed.filters, config=self.config_path)
        self.left_out = LeftOutNotice(console)
        self.project = checked_project(self.project_options, self.folder, self.left_out)
        if self.folder:
            self.platform.private.append(self.folder)
        self.recipe = self._recipe(typed)
        self._mention_surprises()

    @property
    def brings_files_home(self) -> bool:
        """Whether anything is to be fetched from the VM after the command."""
        return bool(self.folder and (self.arguments.pull or self.arguments.settings.artifacts))

    def _merge_file(self, typed: RunArguments) -> Merged[RunArguments]:
        """Put microvm.toml under the flags, and choose the platform, whose region may come from the file."""
        settings = load_config(self.config_path) if self.config_path else {}
        skipped = _keys_overruled_by(typed)
        merged = merge_config(typed, settings, skip=skipped)
        self.platform = chosen_platform(merged.arguments.place, self._console)
        foreign = [key for key in merged.from_file if key in _foreign_keys(self.platform, merged.arguments.launch)]
        if not foreign:
            return merged
        self._console.warn(
            f"{self.config_path} sets {', '.join(foreign)}, which the {self.platform.place} backend does not use"
        )
        return merge_config(typed, settings, skip=[*skipped, *foreign])

    def _launch_options(self) -> LaunchOptions:
        """A VM's life is fixed at its launch, so one that may come to hold the only copy of some work is told now."""
        launch = self.arguments.launch
        if self.folder and self.arguments.keep:
            return replace(launch, long_lived=True)
        if self.arguments.keep and self.platform.longest_life_sec is None:  # it costs nothing, and a sync may follow
            return replace(launch, long_lived=True, auto_resume=launch.auto_resume, suspended_sec=launch.suspended_sec)
        if self.arguments.pull:  # it keeps its usual maximum age, but if it has to be kept, idling does not end it
            return replace(launch, long_lived=True, max_duration_sec=launch.max_duration_sec)
        return launch

    def _resolved_config(self, merged: Merged[RunArguments]) -> Json:
        policy = idle_policy_for(self.launch)
        resolved = merged.resolved_config(self.platform.rate_region)
        resolved["maxDurationSec"]["value"] = self.max_age
        resolved["suspendedSec"]["value"] = policy.suspended_sec
        resolved["autoResume"]["value"] = policy.auto_resume
        return resolved

    def _check_timeout(self) -> None:
        timeout = self.arguments.timeout
        if self.max_age is None or timeout <= self.max_age:
            return
        if timeout > MAX_DURATION_SEC:
            hint = f"the most is --timeout {MAX_DURATION_SEC} --max-duration-sec {MAX_DURATION_SEC}"
        else:
            enough = min(int(timeout) + _SPARE_AGE_SEC, MAX_DURATION_SEC)
            hint = f"pass --max-duration-sec {enough}, or a shorter --timeout"
        raise InvalidArgError(f"--timeout {timeout:g} is past the VM's maximum age of {self.max_age} s", hint)

    def _recipe(self, typed: RunArguments) -> Recipe | None:
        """What is to be built, if anything is."""
        arguments = self.arguments
        build_flags = ", ".join(_build_flags_in(typed))
        if not self.platform.builds_images:
            if build_flags:
                reason = f"the {self.platform.place} backend builds no images"
                raise InvalidArgError(f"{build_flags} cannot be used here: {reason}", self.platform.unsupported_hint)
            if "memory" in given(typed.recipe):
                self._console.warn(f"the {self.platform.place} backend uses this machine's memory, not --memory")
            return None
        if arguments.launch.image_identifier:
            if build_flags:
                self._console.warn(f"the image is built already, so {build_flags} changes nothing in it")
            return None
        image = arguments.image
        is_default_image = not (arguments.recipe.dockerfile or arguments.recipe.artifact_uri)
        if is_default_image and self.project and self.project.wants_git:
            image = replace(image, install_git=True)
        return recipe_from(arguments.recipe, image, arguments.settings.daemon, self._console)

    def _mention_surprises(self) -> None:
        arguments = self.arguments
        own_file = os.path.join(self.folder or ".", CONFIG_FILE)
        if os.path.isfile(own_file) and not arguments.filters.no_config:
            was_read = self.config_path and os.path.samefile(own_file, self.config_path)
            if not was_read:
                self._console.warn(
                    f"only include, exclude and git are read from {own_file}; --config {own_file} reads the rest"
                )
        if self.items == []:
            self._console.warn(f"{arguments.each} has no items")
        if arguments.settings.command is None and not arguments.keep:
            self._console.say("with no --exec and no --keep, this only checks that a VM starts")


def _split_off_folder(typed: RunArguments) -> tuple[str | None, RunArguments]:
    """The positional argument is a project if it is a directory, and otherwise a daemon."""
    path = typed.folder_or_daemon
    if not path:
        return None, typed
    if os.path.isdir(path):
        return path, typed
    if not os.path.exists(path):
        raise PreconditionError(f"there is no directory or file {path}", "a command goes in --exec")
    return None, replace(typed, settings=replace(typed.settings, daemon=os.path.abspath(path)))


def _read_items(path: str | None) -> list[str] | None:
    if not path:
        return None
    text = read_text("/dev/stdin" if path == "-" else path)
    return [line for line in text.split("\n") if line.strip()]


def _build_flags_in(typed: RunArguments) -> list[str]:
    """The typed flags that mean something only to a build."""
    flags = [flag_spelling(RecipeFlags, field) for field in given(typed.recipe) if field != "memory"]
    flags += [flag_spelling(ImageOptions, field) for field in given(typed.image) if field != "port"]
    if typed.image_name:
        flags.append("--name")
    if typed.settings.daemon:
        flags.append("a daemon file")
    return flags


def _keys_overruled_by(typed: RunArguments) -> list[str]:
    """A flag wins over the file, also where the file says the opposite through another key."""
    keys = []
    if typed.settings.daemon or typed.recipe.dockerfile or typed.recipe.artifact_uri:
        keys.append("image")
    if typed.launch.egress:
        keys += ["deny-egress", "egress-network-connectors"]
    if typed.launch.deny_egress or typed.launch.egress_network_connectors:
        keys.append("egress")
    return keys


def _foreign_keys(platform: Platform, launch: LaunchOptions) -> set[str | None]:
    """The keys of microvm.toml that are meant for another backend."""
    keys = {key_spelling(LaunchOptions, field) for field in platform.refusals(launch)}
    if not platform.builds_images:
        keys |= {key_spelling(ImageOptions, field) for field in options_of(ImageOptions)}
        keys |= {"binary", "memory"}
    if not platform.rate_region:
        keys.add("region")
    return keys


# ── Run jobs ────────────────────────────────────────────────────────────────────────────────────
# What `run` does in one VM, step by step, and the data that it reports.

_WAY_HOME_SEC = 120  # of a VM's life, kept for fetching its work; a slow upload adds to it
_STOP_PATIENCE_SEC = 12  # just past the daemon's grace between SIGTERM and SIGKILL


@record
class ArtifactData:
    """A file that an artifact glob brought home."""

    path: str
    bytes: int


@record
class RunSyncData:
    """A project's upload, and then its artifacts, or why there are none."""

    workdir: str
    uploaded_bytes: int
    uploaded_members: int
    artifacts: list[ArtifactData] = SOMETIMES
    note: str = SOMETIMES
    error: str = SOMETIMES


@record
class RunData:
    """What `run` replies. A kept VM has `ends_at`: its deadline as a Unix time, or None if it has none."""

    image_identifier: str | None = None
    image_name: str | None = None
    microvm_id: str | None = None
    endpoint: str | None = None
    agent_token: str | None = None
    exec_exit_code: int | None = None
    stdout: str | SpooledOutput = ""
    stderr: str | SpooledOutput = ""
    truncated: bool = False
    build_seconds: float = 0.0
    running_seconds: float = 0.0
    kept: bool = False
    vm_name: str | None = None
    leaked: Sequence[str] = ()
    cost: Json | None = None
    egress_posture: str | None = None
    resolved_config: Json | None = None
    config_path: str | None = None
    sync: RunSyncData | None = None
    agentd: DaemonSource | None = None
    exec_signal: int | None = SOMETIMES
    identity_host_seed: str = SOMETIMES
    identity_vm_public_key: str = SOMETIMES
    ends_at: float | None = SOMETIMES
    pull: PulledData = SOMETIMES
    patch: str = SOMETIMES
    results: list[ItemData] = SOMETIMES


@record
class ItemData(RunData):
    """The same for one item of --each."""

    item: str = ""
    error: Json | None = None


class Job:
    """`run`'s steps in one VM, which ends by itself at the Unix time `ends_at`, if ever. It fills in `data`.

    It owns the thread that `stop` starts.
    """

    def __init__(self, plan: RunPlan, console: Console, session: Session, data: RunData, ends_at: float | None) -> None:
        self.session = session
        self.data = data
        self.unfinished: ExecHandle | None = None  # the command, while it may still be running
        self.was_cut_short = False  # whether the wait for it was ended by the VM's age
        self._plan = plan
        self._console = console
        self._ends_at = ends_at or FOREVER
        self._upload_seconds = 0.0
        session.on_warning = console.warn
        data.microvm_id = session.microvm_id
        data.endpoint = session.endpoint
        data.egress_posture = session.egress_posture

    @property
    def life_left(self) -> float:
        """Seconds until the VM reaches its maximum age."""
        return self._ends_at - time.time()

    def upload(self) -> None:
        """Send the project, if there is one."""
        if self._plan.project:
            began = time.monotonic()
            report = self.session.sync_dir(self._plan.project, full=True)
            self._upload_seconds = time.monotonic() - began
            self._plan.left_out.mention(report.left_out_reasons)
            self.data.sync = RunSyncData(self.session.workspace, report.uploaded_bytes, report.uploaded_members)

    def execute(self, follow: Callable[[ExecHandle, float], ExecResult], env: Mapping[str, str]) -> ExecResult:
        """Run the command, and have `follow` wait for it, for no longer than leaves time to fetch its work."""
        self.unfinished = self._prepare(env)
        timeout = self._plan.arguments.timeout
        affordable = self._affordable_wait()
        try:
            result = follow(self.unfinished, min(timeout, affordable))
        except TimeoutError as error:
            if timeout <= affordable:
                raise
            self.was_cut_short = True
            raise self._out_of_time(error) from error
        self.unfinished = None
        self.data.exec_exit_code = result.exit_code
        self.data.exec_signal = result.signal
        self.data.stdout = result.stdout
        self.data.stderr = result.stderr
        self.data.truncated = result.truncated
        return result

    def _prepare(self, env: Mapping[str, str]) -> ExecHandle:
        arguments = self._plan.arguments
        options = replace(arguments.exec_options, shell=True, env=env)
        if self._plan.project:
            options = replace(options, cwd=self.session.workspace)
        if self._plan.project and options.user is not None:  # who could otherwise write nothing in the project
            owner = str(options.user) if options.group is None else f"{options.user}:{options.group}"
            self.session.run_sync(["chown", "-hR", "--", owner, self.session.workspace], user=0)
        return self.session.prepare(str(arguments.settings.command), **given(options))

    def _affordable_wait(self) -> float:
        if not (self._plan.brings_files_home and self._plan.max_age):
            return FOREVER
        way_home = min(_WAY_HOME_SEC + 2 * self._upload_seconds, self._plan.max_age / 3)
        return max(self.life_left - way_home, 0)

    def _out_of_time(self, cause: TimeoutError) -> TimeoutError:
        max_age = self._plan.max_age
        message = f"the command was stopped, to fetch its work before the VM reaches its maximum age of {max_age} s"
        hint = "allow longer with --max-duration-sec"
        if max_age == MAX_DURATION_SEC:
            hint = "that is the most that --max-duration-sec allows, so split the work"
        return TimeoutError(message, hint, wire_kind=cause.wire_kind, **cause.data)

    def stop(self, patience: float = _STOP_PATIENCE_SEC) -> bool:
        """Stop the command if it may still run, so that its files hold still. True if it is known to have ended."""
        if not self.unfinished:
            return True
        killing = Task(self.unfinished.kill)
        if not killing.wait(min(patience, max(self.life_left / 3, 0))):
            killing.abandon(report_bug)  # the daemon sees the kill through without us
            return False
        try:
            killing.result()
        except MicrovmError as error:
            if error.status != 404:  # which says that it never started
                return False
        self.unfinished = None
        return True

    def collect_artifacts(self, into: str = "") -> None:
        """Bring home what the artifact globs match, to the project or a folder within it. Raises only SyncError."""
        sync = self.data.sync
        if not (self._plan.project and sync):
            return
        globs = self._plan.arguments.settings.artifacts
        if not globs:
            sync.note = "no artifacts globs are set in microvm.toml"
            return
        try:
            files = self.session.collect_artifacts(self._plan.project, globs, into)
        except SyncError:
            raise
        except MicrovmError as error:
            self._console.warn(f"could not fetch the artifacts: {error}")
            sync.error = str(error)
            return
        self._console.say(f"artifacts: {some_of([file.path for file in files]) or 'none'}")
        sync.artifacts = [ArtifactData(file.path, file.size) for file in files]


# ── Keeping the work ────────────────────────────────────────────────────────────────────────────
# However `run --pull` ends, the VM's work is in the folder, in a patch, or in the VM, which is then kept. The last is
# arranged first, before the command starts, and undone only once another holds. So a kill -9 loses nothing either.
#
#   How the command ends      Without --keep                   With --keep
#   ------------------------  -------------------------------  ----------------------------------------
#   by itself                 pull, artifacts                  the same
#   a timeout, or any error   stop it; pull, artifacts         it runs on; pull, artifacts
#   the VM's age is near      stop it; pull, artifacts         the same
#   Ctrl-C, a closed pipe     stop it; the folder is left      the same
#   SIGTERM, a hangup         stop it; the folder is left      it runs on; the folder is left
#
# What has then not come home is saved as a patch, unless --keep leaves it in a VM that has a good while to live.

_A_GOOD_WHILE_SEC = 900
_KEPT_STOP_PATIENCE_SEC = 2


class Keeper:
    """Lets `run`'s VM outlive it, by request or for the sake of its work, and tells the user how to reach it."""

    def __init__(self, plan: RunPlan, console: Console, sandbox: Sandbox, data: RunData) -> None:
        self.name_claim = contextlib.ExitStack()  # open from before anything bills, until the VM has the name
        self._plan = plan
        self._console = console
        self._sandbox = sandbox
        self._data = data
        self._name: str | None = None
        self._fetching = ""  # the command that fetches what has not come home
        if plan.arguments.vm_name:
            self.name_claim.enter_context(NameRegistry(plan.platform.root).claim(plan.arguments.vm_name))

    def before_command(self) -> None:
        """Keep the VM if that was asked for, and otherwise hold it while it has work to be pulled."""
        arguments = self._plan.arguments
        if arguments.keep:
            self._keep(arguments.vm_name)
        elif arguments.pull:
            self._name = self._sandbox.hold_work(str(self._plan.folder))
        if arguments.pull:
            self.advise_pull()

    def _keep(self, name: str | None) -> None:
        session = self._sandbox.require_session()
        self._name = name
        if name:
            NameRegistry(self._plan.platform.root).put(session.name_record(name))
        self._sandbox.keep()
        self.name_claim.close()
        address = {"microvmId": session.microvm_id, "endpoint": session.endpoint, "agentToken": session.agent_token}
        if identity := session.tunnel_identity:
            address["identityHostSeed"] = identity.host_seed
            address["identityVmPublicKey"] = identity.vm_public_key
        if not (name or self._console.json):  # now, since nothing else will reach it if the command fails
            stream = STDOUT if self._plan.arguments.settings.command is None else STDERR
            self._console.print("\n".join(f"{key}: {value}" for key, value in address.items()), stream)

    def release(self) -> None:
        """No work is left that only the VM has, so it stays only if that was asked for."""
        self._fetching = ""
        self._sandbox.release_work()

    def command(self, *words: str) -> str:
        """A command line for this VM. Without a name, it takes the token from the environment."""
        platform = self._plan.platform
        if self._name:
            return pasteable(platform.root, *words, "--name", self._name)
        session = self._sandbox.require_session()
        address = ["--endpoint", session.endpoint, "--microvm-id", session.microvm_id]
        if platform.rate_region:
            address += ["--region", platform.rate_region]
        if session.port != DEFAULT_PORT:
            address += ["--port", str(session.port)]
        return pasteable(platform.root, *words, *address)

    def advise_pull(self, has_conflicts: bool = False) -> None:
        """Have the advice name the pull that this run would have made."""
        options = self._plan.project_options
        words = ["pull", os.path.abspath(str(self._plan.folder))]
        words += [f"--include={glob}" for glob in options.include]
        words += [f"--exclude={glob}" for glob in options.exclude]
        if options.config:
            words += ["--config", os.path.abspath(options.config)]
        if options.no_config:
            words.append("--no-config")
        if options.no_ignore:
            words.append("--no-ignore")
        if has_conflicts:
            self._fetching = f"{self.command(*words, '--force')} takes the VM's side"
        else:
            self._fetching = f"{self.command(*words)} brings its work home"

    def advise_copy(self) -> None:
        """Have the advice name a copy of the whole workspace, for what a pull would skip again."""
        session = self._sandbox.require_session()
        archive = f"{session.microvm_id}.tar"
        self._fetching = f"{self.command('cp', '--tar', f'vm:{session.workspace}', archive)} saves its workspace"

    def advice(self) -> str:
        """That the VM is kept, until when, and what to do with it."""
        step = self._fetching or f"{self.command('exec', 'COMMAND')} runs a command"
        if not self._name:
            step = f"with its agentToken in $MICROVM_AGENT_TOKEN, {step}"
        ending = pasteable(self._plan.platform.root, "terminate", self._name or str(self._sandbox.microvm_id))
        return f"the VM is kept: {deadline_text(self._sandbox.ledger)}; {step}; {ending} ends it"

    def conclude(self) -> str:
        """Put a VM that stays in the data, and return the advice, which is empty unless it is still alive."""
        ledger = self._sandbox.ledger
        if not ledger.is_kept:
            return ""
        ledger.lock.release()
        session = self._sandbox.require_session()
        data = self._data
        data.kept = True
        data.vm_name = self._name
        data.agent_token = session.agent_token
        data.ends_at = ledger.ends_at
        if identity := session.tunnel_identity:
            data.identity_host_seed = identity.host_seed
            data.identity_vm_public_key = identity.vm_public_key
        return "" if self._sandbox.lifecycle in ENDED else self.advice()


def add_hint(error: MicrovmError, hint: str) -> None:
    """Put one more step, if there is one, after those that an error names already."""
    error.hint = "; ".join(filter(None, [error.hint, hint]))


class Homecoming:
    """Sees one job's command through, and then its work to safety, as the table above says."""

    def __init__(self, plan: RunPlan, console: Console, job: Job, keeper: Keeper) -> None:
        self._plan = plan
        self._arguments = plan.arguments
        self._console = console
        self._job = job
        self._keeper = keeper
        self._failures: list[MicrovmError] = []  # the one to raise comes first
        self._folder = os.path.abspath(plan.folder) if plan.folder else ""
        self._is_all_home = False
        self._before_pulling = ""  # what a failed pull asks of the user, should there be a VM to pull from again

    def see_through(self, run_command: Callable[[], None]) -> None:
        """Run the command, fetch, and save the rest. No step's failure skips a later step or hides another's."""
        try:
            try:
                self._run_and_fetch(run_command)
            finally:
                self._console.shielded = True
        except KeyboardInterrupt as interrupt:
            self._failures.insert(0, as_failure(interrupt))
            self._leave_command(self._failures[0], is_unwanted=self._console.signalled in (0, signal.SIGINT))
        note = self._save_the_rest()
        if not self._failures:
            if note:
                self._console.warn(note)
            return
        failure, *others = self._failures
        for other in others:
            self._console.warn(f"{other}; {other.hint}" if other.hint else str(other))
            failure.data = other.data | failure.data
        add_hint(failure, note)
        raise failure

    def _run_and_fetch(self, run_command: Callable[[], None]) -> None:
        if failure := self._attempt(run_command):
            self._leave_command(failure, is_unwanted=self._job.was_cut_short)
        if self._has_vm_ended:
            return
        if self._arguments.pull and self._plan.project:
            self._pull(self._plan.project)
        self._attempt(self._job.collect_artifacts)  # also after a failure, whose report is the artifact most wanted

    def _attempt(self, step: Callable[[], None]) -> MicrovmError | None:
        """Take a step, and note and return its failure, be that a bug. An interrupt passes."""
        try:
            step()
        except Exception as error:
            self._failures.append(as_failure(error))
            return self._failures[-1]
        return None

    @property
    def _has_vm_ended(self) -> bool:
        return self._job.session.lifecycle in ENDED

    def _leave_command(self, failure: MicrovmError, is_unwanted: bool) -> None:
        """Stop a command that nobody waits for any more, unless it is wanted in a kept VM, and say which it was."""
        handle = self._job.unfinished
        if not handle or self._has_vm_ended:
            return
        is_plain_timeout = isinstance(failure, TimeoutError) and not self._job.was_cut_short
        if is_plain_timeout:
            failure.hint = "allow longer with --timeout"
        if not self._arguments.keep:
            is_interrupt = isinstance(failure, InterruptedError)
            if self._arguments.pull and is_interrupt:  # another signal may follow, and leave no time to say so
                self._console.say(f"stopping the command; should this be cut short, {self._keeper.advice()}")
            if self._arguments.pull or (self._plan.brings_files_home and not is_interrupt):
                self._job.stop()  # with nothing to fetch, the teardown is quicker
            return
        failure.data["execId"] = handle.exec_id
        if not is_unwanted:
            rejoin = self._keeper.command("exec", "--stream", "--exec-id", handle.exec_id)
            add_hint(failure, f"the command was left running: {rejoin} rejoins it")
        elif self._job.stop(_KEPT_STOP_PATIENCE_SEC):
            add_hint(failure, "the command was stopped")
        else:
            add_hint(failure, f"the command may still run: {self._keeper.command('kill', handle.exec_id)} stops it")

    def _pull(self, project: Project) -> None:
        def pull() -> None:
            report = self._job.session.pull_dir(project)
            state_dir = self._plan.platform.root if self._arguments.place.state_dir else None
            self._job.data.pull = show_pull(self._console, report, self._folder, state_dir)
            self._console.say(f"pulled: {some_of([change.path for change in report.changes]) or 'no changes'}")
            has_commits_left = bool(report.commits and report.commits.left_behind)
            self._is_all_home = not (report.skipped or has_commits_left)
            if report.skipped:
                self._keeper.advise_copy()

        failure = self._attempt(pull)
        if not failure:
            return
        if "`microvm " not in failure.hint:  # its commands would name no VM
            self._before_pulling = failure.hint
        failure.hint = ""
        self._keeper.advise_pull(has_conflicts=bool(failure.data.get("conflicts")))
        if isinstance(self._failures[0], TimeoutError):  # which says less of the work than this does
            self._failures.reverse()

    def _save_the_rest(self) -> str:
        """Save what has not come home, and let the VM go if that worked. Returns what the user should know."""
        project = self._plan.project
        if not (self._arguments.pull and project) or self._is_all_home:
            self._keeper.release()
            return ""
        if self._arguments.keep and self._job.life_left > _A_GOOD_WHILE_SEC:
            return self._before_pulling
        try:
            with self._console.step("saving the VM's work as a patch"):
                patch = self._job.session.save_patch(project)
        except Exception as error:
            if self._has_vm_ended:
                self._keeper.release()
                return "the VM ended before its work could be saved"
            self._console.warn(f"the VM's work could not be saved as a patch: {as_failure(error)}")
            return self._before_pulling
        self._keeper.release()
        if not patch:
            return ""
        self._job.data.patch = patch
        History(self._plan.platform.root, self._job.session.microvm_id).append("patchSaved", path=patch)
        applying = shlex.join(["git", "-C", self._folder, "apply", patch])
        note = f"the work that did not come home is saved in {patch}; `{applying}` takes the VM's side"
        if project.wants_git and not self._job.data.pull:
            branch = f"microvm/{self._arguments.vm_name or self._job.session.microvm_id}"
            note += f"; any commits are on the branch {branch}"
        return note


# ── Results folder ──────────────────────────────────────────────────────────────────────────────


def item_folder(index: int) -> str:
    """Where the artifacts of the item with this index go, within the project."""
    return f"{RESULTS_FOLDER}/{index + 1}"


@contextlib.contextmanager
def fresh_results(plan: RunPlan, console: Console) -> Iterator[None]:
    """Leave no item's folder in the project, and let no other run write one until the block ends.

    Raises PreconditionError if another run is doing so, and this one has artifacts too.
    """
    with contextlib.ExitStack() as stack:
        if plan.folder:
            project = os.path.realpath(plan.folder)
            lock = FileLock(plan.platform.root, f"results-{folder_key(project)}")
            stack.callback(lock.release)
            if lock.acquire(patience=0.5):
                _set_results_aside(project, console)
            elif plan.brings_files_home:
                message = f"another `run --each` is writing to {os.path.join(project, RESULTS_FOLDER)}"
                raise PreconditionError(message, "wait for it to end, or run in a copy of the project")
            if not plan.brings_files_home:
                lock.release()
        yield


def _own_folder(project: str, name: str) -> str:
    """The path of a folder that need not exist. A link is refused, since a cloned project could point it anywhere."""
    path = os.path.join(project, name)
    if os.path.islink(path) or os.path.isfile(path):
        raise PreconditionError(f"{path} is a link or a file, and --each keeps its results there", "rename it")
    return path


def _set_results_aside(project: str, console: Console) -> None:
    """Move every numbered entry, whoever made it, to a new folder. Nothing is deleted."""
    results = _own_folder(project, RESULTS_FOLDER)
    if not os.path.isdir(results):
        return
    with local_files(f"move the earlier results out of {results}"):
        numbered = [name for name in os.listdir(results) if re.fullmatch(r"[1-9][0-9]*", name)]
        if not numbered:
            return
        earlier = _own_folder(project, EARLIER_RESULTS_FOLDER)
        with contextlib.suppress(FileExistsError):
            os.mkdir(earlier)
            with open(os.path.join(earlier, IGNORE_FILE), "x") as file:
                file.write("*\n")
        aside = tempfile.mkdtemp(prefix=time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime()), dir=earlier)
        for name in numbered:
            shutil.move(os.path.join(results, name), aside)
    console.say(f"the earlier results are now in {aside}")


# ── Run command ─────────────────────────────────────────────────────────────────────────────────


class _RunBill:
    """What one `run` cost, where VMs cost anything. It owns the thread that `learn_size` starts."""

    def __init__(self, plan: RunPlan, console: Console) -> None:
        self._plan = plan
        self._console = console
        self._sizing: Task[SizeClass | None] | None = None

    def learn_size(self, image: str) -> None:
        """Start asking for an existing image's own size, which is what bills."""
        self._sizing = Task(lambda: self._plan.platform.image_size(image, self._plan.launch.image_version))
        self._sizing.abandon(report_bug)

    def _billed_size(self) -> SizeClass:
        learned = self._sizing.result() if self._sizing and self._sizing.wait(5) else None
        return learned or SizeClass(self._plan.arguments.recipe.memory)

    def cost(self, runs: Sequence[RunData], build_seconds: float) -> Json | None:
        """The estimate for these VMs and a build, as JSON data."""
        region = self._plan.platform.rate_region
        if not region:
            return None
        size = self._billed_size()
        running_seconds = sum(run.running_seconds for run in runs)
        launches = len([run for run in runs if run.microvm_id])
        report = run_report(
            size,
            running=Duration.measured(running_seconds) if running_seconds else None,
            image_build=Duration.measured(build_seconds) if build_seconds else None,
            snapshot_gb=size.baseline_gb * launches,
            rates=RateTable(region, self._plan.arguments.image.arch),
        )
        return report.to_dict()

    def show(self, cost: Json | None) -> None:
        """Say the total, and whether the size was not the one asked for."""
        if not cost:
            return
        built_with = cost["size"]["baselineMib"]
        if self._plan.is_memory_chosen and built_with != self._plan.arguments.recipe.memory:
            self._console.warn(f"the image was built with {built_with} MiB, and a launch cannot change that")
        self._console.say(f"cost: {cost['total']['render']}")


class _ItemRuns:
    """`run --each`: a job for each item, each in a VM of its own. It fills in `data`, even if it is interrupted."""

    def __init__(self, plan: RunPlan, console: Console, data: RunData, bill: _RunBill) -> None:
        self.exit_code = 0
        self._plan = plan
        self._console = console
        self._data = data
        self._bill = bill
        self._items = plan.items or []
        shared: Json = given(data) | {"build_seconds": 0.0}
        self._rows = [ItemData(**shared, item=item) for item in self._items]
        self._passed: list[bool] = []
        self._lock = threading.Lock()

    def execute(self, launch: LaunchOptions) -> None:
        """Run them all."""
        count = len(self._items)
        parallel = self._plan.arguments.parallel
        fan = FanOut(range(count), parallel=parallel, region=self._plan.platform, **given(launch))
        try:
            self._console.say(f"running {count} items, {parallel} at a time")
            fan.run(self._run_item, self._show_progress)
        finally:
            self._console.shielded = True
            self._console.meter("")
            self._sum_up(fan.outcomes)
        self._console.say(f"{self._passed.count(True)} of {count} succeeded")

    def _run_item(self, session: Session, index: int) -> ExecResult:
        job = Job(self._plan, self._console, session, self._rows[index], self._deadline_of(session))
        folder = os.path.join(RESULTS_FOLDER, str(index + 1))
        job.upload()
        try:
            result = job.execute(ExecHandle.wait_and_ack, {"MICROVM_ITEM": self._items[index]})
        except TimeoutError:
            if self._plan.brings_files_home:
                job.stop()
                job.collect_artifacts(folder)
            raise
        job.collect_artifacts(folder)
        return result

    def _deadline_of(self, session: Session) -> float | None:
        if not self._plan.brings_files_home:
            return None  # it would change nothing, so no ledger is read
        ledger = Ledger.for_vm(self._plan.platform.root, session.microvm_id)
        return ledger.ends_at if ledger else None

    def _show_progress(self, outcome: ItemOutcome) -> None:
        passed = self._passed
        with self._lock:
            passed.append(not outcome.error and outcome.value.ok)
            self._show_item(self._items[outcome.item], outcome)
            self._console.meter(f"{len(passed)} of {len(self._items)} done, {passed.count(False)} failed")

    def _show_item(self, item: str, outcome: ItemOutcome) -> None:
        self._console.meter("")
        if outcome.error:
            self._console.warn(f"{item}: {outcome.error}")
        elif not self._console.json:
            self._console.say(f"{item}: exit {outcome.value.posix_exit_code}")
            self._console.write(STDOUT, outcome.value.stdout_bytes)
            self._console.write(STDERR, outcome.value.stderr_bytes)

    def _sum_up(self, outcomes: Sequence[ItemOutcome]) -> None:
        error_codes = []
        for row, outcome in zip(self._rows, outcomes):
            row.microvm_id = outcome.microvm_id
            row.leaked = outcome.undeleted
            row.running_seconds = round(outcome.running_seconds, 3)
            row.cost = self._bill.cost([row], build_seconds=0)
            if outcome.error:
                failure = as_failure(outcome.error)
                error_codes.append(failure.exit_code)
                row.error = {"code": failure.code, "message": str(failure)}
                row.stdout = failure.data.get("stdout", row.stdout)
                row.stderr = failure.data.get("stderr", row.stderr)
        if error_codes:
            self.exit_code = error_codes[0]
        elif not all(outcome.value.ok for outcome in outcomes):
            self.exit_code = ExecFailedError.exit_code
        self._data.results = self._rows
        self._data.running_seconds = round(sum(row.running_seconds for row in self._rows), 3)
        self._data.leaked = [item for row in self._rows for item in row.leaked]
        warn_of_leaks(self._console, self._data.leaked)


class _Run:
    """One `run`, in order: an image, then a job in one VM or in one for each item, then the teardown and the reply."""

    def __init__(self, plan: RunPlan, console: Console) -> None:
        self._plan = plan
        self._arguments = plan.arguments
        self._console = console
        self._sandbox = Sandbox(plan.platform)
        self._data = RunData(resolved_config=plan.resolved_config, config_path=plan.config_path)
        self._bill = _RunBill(plan, console)
        self._keeper = Keeper(plan, console, self._sandbox, self._data)
        self._exit_code = 0

    def execute(self) -> Reply[RunData]:
        """Do it all. An error that is raised has the results so far in its data."""
        data = self._data
        with self._keeper.name_claim:
            try:
                leaked = work_then_tear_down(self._console, self._sandbox, self._work, delete_image=True)
            except MicrovmError as error:
                self._complete(error)
                raise
        advice = self._keeper.conclude()
        data.leaked = [*leaked, *data.leaked]
        runs: Sequence[RunData] = data.results or (data,)
        data.cost = self._bill.cost(runs, data.build_seconds)
        self._bill.show(data.cost)
        if advice and self._arguments.keep:
            self._console.say(advice)
        elif advice:
            self._console.warn(advice)
        return Reply(data, "", exit_code=self._exit_code)

    def _complete(self, error: MicrovmError) -> None:
        """Add to an error the results so far, and how to reach a VM that stays."""
        data = self._data
        add_hint(error, self._keeper.conclude())
        partial = without_none(imageIdentifier=data.image_identifier, endpoint=data.endpoint, vmName=data.vm_name)
        partial |= without_none(results=data.results or None, pull=data.pull or None, patch=data.patch or None)
        if data.exec_exit_code is not None:
            partial |= {"execExitCode": data.exec_exit_code, "stdout": data.stdout, "stderr": data.stderr}
        if data.kept:
            partial |= {"agentToken": data.agent_token, "endsAt": data.ends_at}
        error.data = partial | error.data
        error.data["leaked"] += data.leaked
        is_hint_shown = not self._console.reader_left and (self._console.json or not self._console.dense)
        if (data.kept or data.patch) and not is_hint_shown:
            self._console.warn(f"{error}; {error.hint}")

    def _work(self) -> None:
        if self._plan.items == []:
            self._data.results = []
            return
        launch = replace(self._plan.launch, image_identifier=self._find_or_build_image())
        if self._plan.items:
            items = _ItemRuns(self._plan, self._console, self._data, self._bill)
            items.execute(launch)
            self._exit_code = items.exit_code
        else:
            self._run_once(launch)

    def _find_or_build_image(self) -> str:
        arguments = self._arguments
        platform = self._plan.platform
        if self._plan.recipe:
            began = time.monotonic()
            order = build_order(arguments.image_name, arguments.recipe, arguments.account)
            label = f"building the image {order.name}; `microvm build --reuse` and --image would skip this"
            with self._console.step(label):
                image = self._sandbox.build(self._plan.recipe, order, temporary=True).image.identifier
            self._data.build_seconds = round(time.monotonic() - began, 3)
            self._data.agentd = DaemonSource.of(arguments.settings.daemon)
        else:
            image = platform.resolve_image(arguments.launch.image_identifier or str(platform.default_image))
            self._bill.learn_size(image)
        self._data.image_identifier = image
        self._data.image_name = platform.image_name(image)
        return image

    def _run_once(self, launch: LaunchOptions) -> None:
        began = time.monotonic()
        with slow_step(self._console, self._plan.platform, f"launching {self._data.image_name}"):
            session = self._sandbox.launch(launch)
        history = note_launch(self._sandbox)
        if self._arguments.pull and not session.can_pull:
            hint = "use an image with this project's agentd.py, or name the files as `artifacts` in microvm.toml"
            raise PreconditionError("this VM's daemon cannot pull, so the command was not run", hint)
        job = Job(self._plan, self._console, session, self._data, self._sandbox.ledger.ends_at)
        if self._plan.project:
            with self._console.step(f"uploading {self._plan.project.path_count} paths"):
                job.upload()
        self._keeper.before_command()
        Homecoming(self._plan, self._console, job, self._keeper).see_through(lambda: self._follow(job, history))
        with contextlib.suppress(MicrovmError):
            if health := session.probe(2):
                note_hooks(history, health)
        self._data.running_seconds = round(time.monotonic() - began, 3)

    def _follow(self, job: Job, history: History) -> None:
        if self._arguments.settings.command is None:
            return
        result = job.execute(functools.partial(follow_command, self._console), {})
        note_exec(history, result)
        if not result.ok:
            self._exit_code = ExecFailedError.exit_code


def _run(arguments: RunArguments, console: Console) -> Reply[RunData]:
    return _Run(RunPlan(arguments, console), console).execute()


RUN_COMMAND = Command(
    "run",
    _run,
    RunArguments,
    RunData,
    "Launch a VM, run a command in it, and tear it down. On AWS without --image, build an image first.",
    "microvm.run",
    rules=[
        Needs(RunArguments.vm_name, RunArguments.keep),
        Needs(RunArguments.parallel, RunArguments.each),
        Excludes(RunArguments.each, RunArguments.keep, RunArguments.pull),
        Excludes(LaunchOptions.image_identifier, RecipeFlags.dockerfile),
    ],
    usage_tip='a command goes in --exec "COMMAND"',
)


@option_record
class _QuickstartArguments:
    command: Option[str] = Option("echo hello from a microvm", "The command to run", flag="exec", value="COMMAND")
    account: Group[AccountFlags] = Group(AccountFlags)
    place: Group[PlaceFlags] = Group(PlaceFlags)


def _quickstart(arguments: _QuickstartArguments, console: Console) -> Reply[RunData]:
    as_run = RunArguments(
        settings=RunSettings(command=arguments.command),
        filters=ProjectOptions(no_config=True),
        launch=LaunchOptions(execution_role_arn=arguments.account.execution_role_arn),
        account=arguments.account,
        place=arguments.place,
    )
    return _run(as_run, console)


QUICKSTART_COMMAND = Command(
    "quickstart",
    _quickstart,
    _QuickstartArguments,
    RunData,
    "Build, launch, run one command and tear down, to see that everything works.",
    "microvm.run",
)


# ── Agent-up command ────────────────────────────────────────────────────────────────────────────


@option_record
class _AgentUpArguments:
    daemon: Option[str | None] = Positional(DAEMON_HELP, "BINARY", optional=True)
    vm_name: Option[str] = Required("The VM's name", "NAME")
    agents: Option[Sequence[str]] = Option(
        (), "An agent to install; claude-code if none is given", flag="agent", choices=tuple(AGENTS)
    )
    claude_model: Option[str | None] = Option(
        None, f"Claude Code's Bedrock model, if not {AGENTS['claude-code'].model}", value="MODEL"
    )
    codex_model: Option[str | None] = Option(
        None, f"Codex's Bedrock model, if not {AGENTS['codex'].model}", value="MODEL"
    )
    claude_version: Option[str | None] = Option(None, "Pin Claude Code's npm version", value="VERSION")
    codex_version: Option[str | None] = Option(None, "Pin Codex's npm version", value="VERSION")
    project: Option[str | None] = Option(None, "Upload this directory to /workspace", value="DIR")
    filters: Group[ProjectOptions] = Group(ProjectOptions)
    size: Group[SizeFlags] = Group(SizeFlags, defaults={SizeFlags.memory: 1024})
    token_ttl_hours: Option[float] = Option(
        12, "The Bedrock token's life; at most 12, and never past your credentials'", check_seconds, value="HOURS"
    )
    launch: Group[LaunchOptions] = Group(
        LaunchOptions,
        without=[
            LaunchOptions.image_identifier,
            LaunchOptions.image_version,
            LaunchOptions.egress,
            LaunchOptions.egress_network_connectors,
            LaunchOptions.deny_egress,
            LaunchOptions.launch_env,
            LaunchOptions.shell,
            LaunchOptions.identity,
        ],
    )
    account: Group[AccountFlags] = Group(AccountFlags)
    place: Group[PlaceFlags] = Group(PlaceFlags)


@record
class _AgentData:
    agent: str
    model: str | None
    cli_version: str | None
    headless_command: str


@record
class _AgentProjectData:
    workdir: str
    uploaded_bytes: int
    uploaded_members: int


@record
class _AgentUpData:
    vm_name: str
    agentd: DaemonSource
    vm_reused: bool
    microvm_id: str = ""
    endpoint: str = ""
    agent_token: str = ""
    image_identifier: str | None = None
    image_name: str | None = None
    image_reused: bool | None = None
    agents: Sequence[_AgentData] = ()
    credential_expires_at: int = 0
    workdir: str = WORKSPACE
    project: _AgentProjectData | None = None
    egress_posture: str = ""
    ends_at: float | None = SOMETIMES


_LIFE_KEYS = ("max-idle-sec", "suspended-sec", "max-duration-sec", "auto-resume")


def _life_settings(options: ProjectOptions, folder: str) -> Json:
    """What the --config file, or else the project's own, says of how long a VM lives."""
    path = options.config or os.path.join(folder, CONFIG_FILE)
    if options.no_config or not os.path.isfile(path):
        return {}
    text = read_text(path, ConfigError)
    if not any(key in text for key in _LIFE_KEYS):
        return {}  # unparsed, which a Python before 3.11 could not do
    return {key: value for key, value in load_config(path).items() if key in _LIFE_KEYS}


class _AgentUp:
    """One `agent-up`: a new named VM with agents in it, or fresh access for one that has the name already."""

    def __init__(self, arguments: _AgentUpArguments, console: Console) -> None:
        self._arguments = arguments
        self._console = console
        self._registry = NameRegistry(arguments.place.state_dir)
        self._left_out = LeftOutNotice(console)
        self._project = checked_project(arguments.filters, arguments.project, self._left_out)
        self._token_seconds = arguments.token_ttl_hours * 3600
        holder = saved_json(self._registry.path(arguments.vm_name)) or {}
        self._data = _AgentUpData(arguments.vm_name, DaemonSource.of(arguments.daemon), bool(holder.get("microvmId")))

    def execute(self) -> Reply[_AgentUpData]:
        """Launch or renew, and say until when the access and the VM last."""
        data = self._data
        if data.vm_reused:
            self._renew()
        else:
            self._launch()
        until = utc_text(data.credential_expires_at)
        lines = [f"{data.vm_name} is ready, with Bedrock access until {until}"]
        ledger = Ledger.for_vm(self._registry.root, data.microvm_id)
        if ledger and ledger.knows_deadline:
            data.ends_at = ledger.ends_at
            lines.append(f"the VM: {deadline_text(ledger)}")
        prompt = pasteable(self._registry.root, "agent-prompt", "--name", data.vm_name).strip("`")
        lines.append(f'next: {prompt} "TASK"')
        return Reply(data, "\n".join(lines), [[data.vm_name, data.microvm_id, until]])

    def _specs(self, installed: Sequence[AgentSpec]) -> list[AgentSpec]:
        """Typed flags, over what the VM already has, over the defaults."""
        arguments = self._arguments
        models = {"claude-code": arguments.claude_model, "codex": arguments.codex_model}
        versions = {"claude-code": arguments.claude_version, "codex": arguments.codex_version}
        known = {spec.agent: spec for spec in installed}
        specs = []
        for agent in dict.fromkeys(arguments.agents or known or ["claude-code"]):
            old = known.get(agent) or AgentSpec(agent)
            specs.append(AgentSpec(agent, models[agent] or old.model, versions[agent] or old.cli_version))
        return agent_set(specs)

    def _renew(self) -> None:
        place = self._arguments.place
        address = AddressFlags(port=given(self._arguments.launch).get("port"))
        with attached(VmFlags(name=self._data.vm_name, address=address, place=place), self._console) as session:
            installed: list[AgentSpec] = []
            with contextlib.suppress(PreconditionError):
                installed = installed_agents(session)
            token = mint_bedrock_token(place.region or session.platform.region, ttl_seconds=self._token_seconds)
            self._equip(session, self._specs(installed), token)

    def _launch(self) -> None:
        platform = chosen_platform(self._arguments.place, self._console)
        vm = AgentVm(Sandbox(platform), self._specs(()))
        launch = self._launch_options()
        refuse_flags(platform, launch)
        if self._arguments.daemon and not platform.builds_images:
            raise InvalidArgError(f"a daemon file cannot be used here: the {platform.place} backend builds no images")
        vm.sandbox.check(launch)
        mint_bedrock_token(vm.region, ttl_seconds=self._token_seconds)  # so that a fault shows before anything bills
        with self._registry.claim(self._data.vm_name):
            work_then_tear_down(self._console, vm.sandbox, lambda: self._bring_up(vm, launch), delete_image=False)

    def _launch_options(self) -> LaunchOptions:
        """With a project, the VM lives as long as it can, unless a flag or the project's file says otherwise."""
        arguments = self._arguments
        if not arguments.project:
            return arguments.launch
        settings = _life_settings(arguments.filters, arguments.project)
        return replace(merge_config(arguments.launch, settings).arguments, long_lived=True)

    def _bring_up(self, vm: AgentVm, launch: LaunchOptions) -> None:
        if vm.sandbox.platform.builds_images:
            self._ensure_image(vm)
        with self._console.step("launching"):
            session = vm.launch(**given(launch))
            session.on_warning = self._console.warn
            note_launch(vm.sandbox)
            self._equip(session, vm.agents, mint_bedrock_token(vm.region, ttl_seconds=self._token_seconds))
        self._registry.put(session.name_record(self._data.vm_name))
        vm.sandbox.keep()

    def _ensure_image(self, vm: AgentVm) -> None:
        arguments = self._arguments
        with self._console.step("finding or building the agents' image"):
            ensured = vm.ensure_image(
                binary=provision_agentd(binary=arguments.daemon),
                size=SizeClass(arguments.size.memory),
                port=arguments.launch.port,
                build_role_arn=arguments.account.build_role_arn,
                s3_bucket=arguments.account.bucket,
            )
        self._data.image_identifier = ensured.image.identifier
        self._data.image_name = ensured.image.name
        self._data.image_reused = ensured.reused

    def _equip(self, session: Session, specs: Sequence[AgentSpec], token: BearerToken) -> None:
        data = self._data
        if self._project:
            sent = session.sync_dir(self._project, full=not data.vm_reused)
            self._left_out.mention(sent.left_out_reasons)
            data.project = _AgentProjectData(WORKSPACE, sent.uploaded_bytes, sent.uploaded_members)
        install_agent_access(session, specs, token)
        data.microvm_id = session.microvm_id
        data.endpoint = session.endpoint
        data.agent_token = session.agent_token
        data.agents = [_AgentData(spec.agent, spec.model, spec.cli_version, spec.headless_command) for spec in specs]
        data.credential_expires_at = int(token.expires_at)
        data.egress_posture = session.egress_posture


def _agent_up(arguments: _AgentUpArguments, console: Console) -> Reply[_AgentUpData]:
    return _AgentUp(arguments, console).execute()


AGENT_UP_COMMAND = Command(
    "agent-up",
    _agent_up,
    _AgentUpArguments,
    _AgentUpData,
    "Launch a named VM with coding agents and Bedrock access; for a known name, renew its access.",
    "microvm.agent",
)


# ── MCP command ─────────────────────────────────────────────────────────────────────────────────

# A VM that the server launches is suspended while it is idle, and woken by the next tool call.
_MCP_LAUNCH_DEFAULTS = {
    LaunchOptions.suspended_sec: MAX_DURATION_SEC,
    LaunchOptions.max_duration_sec: MAX_DURATION_SEC,
    LaunchOptions.auto_resume: True,
}


@option_record
class _McpArguments:
    vm: Group[VmFlags] = Group(VmFlags)
    launch: Group[LaunchOptions] = Group(
        LaunchOptions,
        without=[LaunchOptions.image_version, LaunchOptions.shell, LaunchOptions.identity, LaunchOptions.auto_resume],
        defaults=_MCP_LAUNCH_DEFAULTS,
    )


def _mcp(arguments: _McpArguments, console: Console) -> Reply[NoData]:
    console.json = False  # stdout belongs to the protocol
    console.dense = False
    console.streamed = True
    with contextlib.ExitStack() as cleanup:
        if arguments.vm.name or arguments.vm.address.endpoint:
            connect = _waking(cleanup.enter_context(attached(arguments.vm, console)))
        else:
            on_demand = _on_demand_sandbox(arguments, console)
            cleanup.callback(lambda: tear_down(console, on_demand.close(), delete_image=False))
            connect = on_demand.session
        server = McpServer(McpTools(connect), functools.partial(console.write, STDOUT))
        with contextlib.suppress(KeyboardInterrupt):
            server.serve(sys.stdin.buffer)
        console.shielded = True
        server.stop()
    return Reply(NoData(), "")


def _on_demand_sandbox(arguments: _McpArguments, console: Console) -> OnDemandSandbox:
    platform = chosen_platform(arguments.vm.place, console)
    if not (arguments.launch.image_identifier or platform.default_image):
        raise InvalidArgError("say where the sandbox is: --local, --image IMAGE or --name VM")
    refuse_flags(platform, arguments.launch)
    return OnDemandSandbox(platform, arguments.launch)


def _waking(session: Session) -> Callable[[], Session]:
    """Each tool call keeps a VM awake for a while. After a longer pause, it may have been suspended."""
    awake_until = 0.0

    def connect() -> Session:
        nonlocal awake_until
        if time.monotonic() > awake_until and session.platform.state_of(session.microvm_id) == "SUSPENDED":
            session.platform.resume(session.microvm_id)
        awake_until = time.monotonic() + MCP_AWAKE_SEC
        return session

    return connect


_LAUNCH_ONLY_ROWS = [row for row in options_of(LaunchOptions).values() if row.name != "port"]
MCP_COMMAND = Command(
    "mcp",
    _mcp,
    _McpArguments,
    NoData,
    "Serve a sandbox to a coding agent, over the Model Context Protocol on stdin and stdout.",
    "microvm.mcp",
    rules=[Excludes(row, VmFlags.name, AddressFlags.endpoint) for row in _LAUNCH_ONLY_ROWS],
)


# ── Lifecycle commands ──────────────────────────────────────────────────────────────────────────

_VM_HELP = "The VM's name or id"
_STATE_TIMEOUT_HELP = "How long to wait for the state"


@option_record
class TransitionArguments:
    """What `suspend` and `resume` take."""

    vm: Option[str] = Positional(_VM_HELP, "MICROVM_ID")
    timeout: Option[float] = Option(300, _STATE_TIMEOUT_HELP, check_seconds)
    place: Group[PlaceFlags] = Group(PlaceFlags)


@record
class StateData:
    """The state that a VM has reached."""

    microvm_id: str
    state: str
    endpoint: str


@contextlib.contextmanager
def _borrowed(name_or_id: str, place: PlaceFlags, console: Console) -> Iterator[Sandbox]:
    """The VM that the user named. Leaving the block closes our connections to it, and the VM lives on."""
    sandbox = found_sandbox(name_or_id, place, console)
    try:
        yield sandbox
    finally:
        if sandbox.session:
            sandbox.session.close()


def _last_seen(sandbox: Sandbox) -> Microvm:
    return sandbox.description or sandbox.describe()


def _state_reply(vm: Microvm) -> Reply[StateData]:
    return Reply(StateData(vm.id, vm.state, vm.endpoint), f"{vm.id} is {vm.state}", rows=[[vm.id, vm.state]])


def _suspend(arguments: TransitionArguments, console: Console) -> Reply[StateData]:
    with _borrowed(arguments.vm, arguments.place, console) as sandbox, console.step("suspending"):
        sandbox.suspend(arguments.timeout)
    vm = _last_seen(sandbox)
    if vm.state == "SUSPENDED":
        history_of(arguments.place, vm.id).append("suspended")
    return _state_reply(vm)


SUSPEND_COMMAND = Command(
    "suspend",
    _suspend,
    TransitionArguments,
    StateData,
    "Freeze a VM, with its memory, processes and files.",
    "microvm.state",
)


def _resume(arguments: TransitionArguments, console: Console) -> Reply[StateData]:
    with _borrowed(arguments.vm, arguments.place, console) as sandbox:
        with console.step("resuming"):
            sandbox.wake(arguments.timeout)
        vm = _last_seen(sandbox)
        history = history_of(arguments.place, vm.id)
        history.append("resumed")
        if sandbox.session:
            with contextlib.suppress(MicrovmError):  # the VM has resumed, whether or not its hooks can be read
                note_hooks(history, sandbox.session.health())
    return _state_reply(vm)


RESUME_COMMAND = Command("resume", _resume, TransitionArguments, StateData, "Wake a suspended VM.", "microvm.state")


@option_record
class WaitArguments:
    """What `wait` takes."""

    vm: Option[str | None] = Positional(_VM_HELP, "MICROVM_ID", optional=True)
    name: Option[str | None] = Option(None, options_of(VmFlags)["name"].help)
    state: Option[str] = Option("RUNNING", "The state", choices=("RUNNING", "SUSPENDED", "TERMINATED"))
    timeout: Option[float] = Option(300, _STATE_TIMEOUT_HELP, check_seconds)
    place: Group[PlaceFlags] = Group(PlaceFlags)


def _wait(arguments: WaitArguments, console: Console) -> Reply[StateData]:
    name_or_id = arguments.vm or arguments.name
    if not name_or_id:
        raise InvalidArgError("say which VM, by its name or id")
    with _borrowed(name_or_id, arguments.place, console) as sandbox, console.step(f"waiting for {arguments.state}"):
        vm = sandbox.wait_for_state(arguments.state, arguments.timeout)
    return _state_reply(vm)


WAIT_COMMAND = Command(
    "wait",
    _wait,
    WaitArguments,
    StateData,
    "Wait until a VM reaches a state; for RUNNING, until a named VM's daemon answers too.",
    "microvm.state",
    rules=[Excludes(WaitArguments.vm, WaitArguments.name)],
)


@option_record
class TerminateArguments:
    """What `terminate` takes."""

    vm: Option[str] = Positional(_VM_HELP, "MICROVM_ID")
    wait: Option[bool] = Option(False, "Return only once it is TERMINATED")
    delete_image: Option[bool] = Option(False, "Delete its image too; `gc` deletes the build log")
    image_identifier: Option[str | None] = Option(None, "The image, if the ledger does not name it", value="ARN")
    image_name: Option[str | None] = Option(
        None, "The image's name, for its build log", shaped("image name"), value="NAME"
    )
    place: Group[PlaceFlags] = Group(PlaceFlags)


@record
class TerminateData:
    """A teardown. `image_identifier` is set if an image was to go too, and `leaked` is what would not go."""

    microvm_id: str
    image_identifier: str | None
    leaked: Sequence[str]
    undeleted_log_groups: Sequence[str]
    state: str


def _terminate(arguments: TerminateArguments, console: Console) -> Reply[TerminateData]:
    sandbox = found_sandbox(arguments.vm, arguments.place, console)
    microvm_id = str(sandbox.microvm_id)
    knows_image = arguments.image_identifier or sandbox.ledger.image_identifier
    if arguments.delete_image and not knows_image:  # `claim_image` would say so too, but only after a call
        raise InvalidArgError("no record names this VM's image", "pass --image-identifier")
    sandbox.confirm_exists()

    console.shielded = True
    image = None
    if arguments.delete_image:
        image = sandbox.claim_image(arguments.image_identifier, arguments.image_name)
    log_groups = sandbox.ledger.of("log-group")
    with console.step("terminating"):
        report = sandbox.terminate(delete_image=image is not None)
        history = history_of(arguments.place, microvm_id)
        history.append("terminated", terminateAccepted=report.terminate_accepted, undeleted=report.undeleted)
        if refusal := sandbox.errors.get(microvm_id):
            refusal.data["leaked"] = report.undeleted
            raise refusal
        console.shielded = False  # only a wait is left, which the user may cut short
        if arguments.wait:
            with unless_absent():
                sandbox.wait_for_state("TERMINATED")

    for item, error in sandbox.errors.items():
        console.warn(f"could not delete {item}, which may still bill: {error}")
    if sandbox.ledger.of("image") and not image:
        console.say(f"its image {sandbox.ledger.image_name} stays, for --image; `microvm gc --yes` deletes it")
    state = "TERMINATED" if arguments.wait else sandbox.lifecycle
    data = TerminateData(microvm_id, image, leaked=report.undeleted, undeleted_log_groups=log_groups, state=state)
    return Reply(data, f"{microvm_id} is {state}", rows=[[microvm_id, state, *report.undeleted]])


TERMINATE_COMMAND = Command(
    "terminate", _terminate, TerminateArguments, TerminateData, "End a VM and free its name.", "microvm.teardown"
)


# ── Record commands ─────────────────────────────────────────────────────────────────────────────
# The commands that read the state directory: its names, its ledgers and its histories.

_MIN_WATCH_INTERVAL_SEC = 0.1


@option_record
class NamesArguments:
    """What `names` takes."""

    delete: Option[Sequence[str]] = Option((), "Forget a name; its VM runs on", value="NAME")
    state: Group[StateFlags] = Group(StateFlags)


@record
class ShownName:
    """A name record without its secrets."""

    name: str
    microvm_id: str
    endpoint: str
    region: str
    at: int
    egress_posture: str | None


@record
class NamesData:
    """The names that there are, and those that were just forgotten."""

    names: Sequence[ShownName]
    deleted: Sequence[str]


def _names(arguments: NamesArguments, console: Console) -> Reply[NamesData]:
    registry = NameRegistry(arguments.state.state_dir)
    deleted = []
    for name in arguments.delete:
        if registry.delete(name):
            deleted.append(name)
    missing = sorted(set(arguments.delete) - set(deleted))
    if missing:
        raise PreconditionError(f"no VM is named {some_of(missing)} in {registry.directory}", deleted=deleted)

    names = [
        ShownName(named.name, named.microvm_id, named.endpoint, named.region, named.at, named.egress_posture)
        for named in registry.list()
    ]
    rows = [[shown.name, shown.microvm_id, shown.region] for shown in names]
    return Reply(NamesData(names, deleted), format_table(rows, "NAME MICROVM REGION"), rows)


NAMES_COMMAND = Command(
    "names", _names, NamesArguments, NamesData, "List named VMs, without their secrets.", "microvm.names"
)


@option_record
class LsArguments:
    """What `ls` takes."""

    remote: Option[bool] = Option(False, "Ask the account too, and mark each run live, gone or unjudged")
    prune: Option[bool] = Option(False, "Forget the runs that are gone")
    watch: Option[bool] = Option(False, "Read the ledger again and again; this makes no call")
    interval_sec: Option[float] = Option(2, "Time between reads", check_seconds)
    max_refreshes: Option[int | None] = Option(None, "Stop after this many", whole(1, 10**9))
    place: Group[PlaceFlags] = Group(PlaceFlags)


@record
class WatchSummary:
    """How `ls --watch` went. It reads only files, so it keeps no VM awake."""

    refreshes: int
    interval_seconds: float
    interrupted: bool = False
    calls: str = "none"


@record
class LsData:
    """Each run's ledger, as its file has it. `watch` and `remote` are None without their flags.

    A ledger's `endsAt` is its VM's deadline as a Unix time: None if it has none, and absent if that is not known.
    """

    runs: Sequence[Json]
    watch: WatchSummary | None
    source: str
    remote: LedgerAudit | None
    pruned: Sequence[str]


def _run_status(run: Ledger, audit: LedgerAudit | None) -> str:
    verdict = audit.status_of(run) if audit else None
    if verdict:
        return verdict
    if run.is_unreadable:
        return "unreadable"
    if run.in_use():
        return "in use"
    if has_ended_by_itself(run):
        return "ended"
    if run.is_kept:
        return "kept"
    return "LEAKED"


def _ledger_rows(root: str, runs: Sequence[Ledger], audit: LedgerAudit | None) -> list[list[str]]:
    """A row for each thing that the runs, the shelf or the audit names."""
    rows = []
    for run in runs:
        status = _run_status(run, audit)
        for item in run.leaked or ["-"]:
            deadline = deadline_text(run) if item == run.microvm_id else "-"
            rows.append([run.run_id, run.place, status, item, deadline])
    for shelf in Ledger.shelved(root):
        for image in shelf.of("image"):
            rows.append(["-", shelf.place, "built", image, "-"])
    if audit:
        for item in (*audit.unknown_to_ledger.microvms, *audit.unknown_to_ledger.images):
            rows.append(["-", audit.region, "not in ledger", item, "-"])
    return rows


def _ledger_text(root: str, runs: Sequence[Ledger], rows: Sequence[Sequence[str]], audit: LedgerAudit | None) -> str:
    billing = [run for run in runs if may_bill(run)]
    if audit:
        billing = [run for run in billing if audit.status_of(run) != "gone"]
    lines = [f"local ledger of {root}: what was made and not seen deleted"]
    if rows:
        lines.append(format_table(rows, "RUN REGION STATUS WHAT DEADLINE"))
    lines.append(f"{len(runs)} run(s), {len(billing)} with something that may be billing")
    lines += _unpulled_lines(root, runs)
    if runs:
        lines.append("`microvm terminate` ends a VM; `microvm gc` lists what nothing uses")
    return "\n".join(lines)


def _unpulled_lines(root: str, runs: Sequence[Ledger]) -> Iterator[str]:
    """How to reach work that a `run --pull` could not bring home. One that was killed never got to say so."""
    for run in runs:
        if not (run.unpulled_folder and run.microvm_id) or run.in_use() or (run.ends_at or FOREVER) < time.time():
            continue
        if named := NameRegistry(root).find_by_vm(run.microvm_id):
            command = pasteable(root, "pull", run.unpulled_folder, "--name", named.name)
            yield printable(f"{run.microvm_id} was kept for work that had not come home: {command}")


def _watch_ledger(arguments: LsArguments, root: str, console: Console) -> WatchSummary:
    limit = arguments.max_refreshes or FOREVER
    summary = WatchSummary(refreshes=0, interval_seconds=max(arguments.interval_sec, _MIN_WATCH_INTERVAL_SEC))
    try:
        while summary.refreshes < limit:
            if summary.refreshes:
                time.sleep(summary.interval_seconds)
            runs = Ledger.read_all(root)
            rows = _ledger_rows(root, runs, audit=None)
            console.print(_ledger_text(root, runs, rows, audit=None), STDERR)
            summary.refreshes += 1
    except KeyboardInterrupt:
        summary.interrupted = True
    return summary


def _ls(arguments: LsArguments, console: Console) -> Reply[LsData]:
    root = state_root(arguments.place.state_dir)
    watch = None
    if arguments.watch:
        watch = _watch_ledger(arguments, root, console)

    runs = Ledger.read_all(root)
    audit = None
    pruned = []
    if arguments.remote:
        audit = audit_ledger(chosen_platform(arguments.place, console), runs)
        if arguments.prune:
            pruned = prune_ledger(runs, audit)

    data = LsData(runs=[run.shown() for run in runs], watch=watch, source="local-ledger", remote=audit, pruned=pruned)
    if console.json:  # the rows would try each run's lock, for nothing
        return Reply(data)
    rows = _ledger_rows(root, runs, audit)
    return Reply(data, _ledger_text(root, runs, rows, audit), rows)


LS_COMMAND = Command(
    "ls",
    _ls,
    LsArguments,
    LsData,
    "List what was made from here and not seen deleted.",
    "microvm.runs",
    rules=[Needs(LsArguments.prune, LsArguments.remote), Excludes(LsArguments.watch, LsArguments.remote)],
)


@option_record
class GcArguments:
    """What `gc` takes."""

    yes: Option[bool] = Option(False, "Delete them")
    everything: Option[bool] = Option(False, "Include kept VMs, and images from `build` and `agent-up`", flag="all")
    image: Option[str | None] = Option(None, "Only this image, by name or ARN, even one from `build`")
    place: Group[PlaceFlags] = Group(PlaceFlags)


@record
class GcData:
    """The rows of `collect_garbage`, and the identifiers of what was deleted and of what would not go."""

    resources: Sequence[Json]
    dry_run: bool
    deleted: Sequence[str]
    leaked: Sequence[str]


def _garbage_status(resource: Json) -> str:
    if resource["deleted"]:
        return "deleted"
    if resource["error"]:
        return str(resource["error"])
    if resource["kept"]:
        return "kept"
    return "left behind"


def _mention_kept(console: Console, root: str) -> None:
    kept = [microvm_id for run in Ledger.read_all(root) if run.is_kept for microvm_id in run.of("microvm")]
    if kept:
        console.say(f"kept, so left alone without --all: {some_of(kept, 3)}")


def _gc(arguments: GcArguments, console: Console) -> Reply[GcData]:
    def collect(delete: bool) -> list[Json]:
        flags = arguments.place
        place = LocalPlatform.place if flags.local else flags.region
        return collect_garbage(
            flags.state_dir, delete=delete, everything=arguments.everything, place=place, image=arguments.image
        )

    leaked = []
    if arguments.yes:
        with console.step("deleting"):
            resources = collect(delete=True)
        leaked = [resource["identifier"] for resource in resources if not resource["deleted"]]
    else:
        resources = collect(delete=False)
    deleted = [resource["identifier"] for resource in resources if resource["deleted"]]

    rows = [[each["kind"], each["identifier"], each["region"], _garbage_status(each)] for each in resources]
    text = "nothing was left behind"
    if rows:
        text = format_table(rows, "KIND WHAT REGION STATUS")
        if not arguments.yes:
            text += "\n`microvm gc --yes` deletes these"
    if not (arguments.everything or arguments.image):
        _mention_kept(console, state_root(arguments.place.state_dir))
    data = GcData(resources, dry_run=not arguments.yes, deleted=deleted, leaked=leaked)
    return Reply(data, text, rows, exit_code=PlatformError.exit_code if leaked else 0)


GC_COMMAND = Command(
    "gc",
    _gc,
    GcArguments,
    GcData,
    "List the VMs, images and logs that this tool left behind; with --yes, delete them.",
    "microvm.gc",
)


@option_record
class HistoryArguments:
    """What `history` takes."""

    vm: Option[str] = Positional("The VM's name or id", "MICROVM_ID")
    state: Group[StateFlags] = Group(StateFlags)


@record
class HistoryData:
    """A VM's events, oldest first."""

    microvm_id: str
    events: Sequence[Json]


def _event_row(event: Json) -> list[object]:
    details = [f"{key}={format_cell(value)}" for key, value in event.items() if key not in ("seq", "at", "event")]
    return [event.get("seq"), event.get("at"), event.get("event", "unreadable"), " ".join(details)]


def _history(arguments: HistoryArguments, console: Console) -> Reply[HistoryData]:
    microvm_id = arguments.vm
    if not is_vm_id(arguments.vm):
        named = NameRegistry(arguments.state.state_dir).get(arguments.vm)
        if named:
            microvm_id = named.microvm_id
    events = history_of(arguments.state, microvm_id).read()
    if not events:
        console.warn(f"nothing is recorded for {microvm_id}; a name ends with its VM, so give a past VM's id")
    rows = [_event_row(event) for event in events]
    return Reply(HistoryData(microvm_id, events), format_table(rows, "SEQ AT EVENT DETAILS"), rows)


HISTORY_COMMAND = Command(
    "history",
    _history,
    HistoryArguments,
    HistoryData,
    "Show what was asked of a VM and what came back.",
    "microvm.history",
)


# ── Account commands ────────────────────────────────────────────────────────────────────────────


@option_record
class LogsArguments:
    """What `logs` takes."""

    image: Option[str] = Positional("An image's name or ARN, or a log group", "IMAGE_NAME")
    since: Option[str | None] = Option(
        None, "Only from this long ago (30m, 2h, 1d) or this ISO 8601 time", value="WHEN"
    )
    follow: Option[bool] = Option(False, "Keep printing new lines until Ctrl-C")
    place: Group[RegionFlags] = Group(RegionFlags)


@record
class LogStream:
    """One of the streams that a build writes."""

    role: str
    description: str


@record
class LogsData:
    """A log's lines, and the AWS CLI's command for the same log."""

    log_group: str
    lines: Sequence[str]
    streams: Sequence[LogStream]
    tail_command: str
    tail_requires: str


_BUILD_STREAMS = (
    LogStream("docker-build", "the zip's download and the Docker build"),
    LogStream("snapshot-graviton3", "the daemon's start on Graviton 3"),
    LogStream("snapshot-graviton4", "the daemon's start on Graviton 4"),
)
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}


def _parse_since(text: str) -> float:
    """An age such as 30m, or an ISO 8601 time, as a Unix time."""
    if age := re.fullmatch(r"(\d{1,9})([smhdw]?)", text):
        return time.time() - int(age[1]) * _SECONDS_PER_UNIT[age[2]]
    if text:
        with contextlib.suppress(CredentialsError):  # how `parse_expiry` refuses a time
            return parse_expiry(text)
    raise InvalidArgError(f"--since must be like 30m, 2h, 1d or 2027-01-02T09:00Z, not {text!r}")


def _logs(arguments: LogsArguments, console: Console) -> Reply[LogsData]:
    platform = aws_platform(arguments.place, console)
    group = log_group_of(platform, arguments.image)
    since = None if arguments.since is None else _parse_since(arguments.since)
    lines = []
    try:
        for line in read_log(platform, group, since=since, follow=arguments.follow):
            if console.json:
                lines.append(line)
            else:
                console.print(printable(line) + "\n")
    except KeyboardInterrupt:
        if not arguments.follow:  # otherwise it is the one way to finish
            raise
    tail = f"aws logs tail {shlex.quote(group)} --since 1h --format short --region {platform.place}"
    return Reply(LogsData(group, lines, _BUILD_STREAMS, tail_command=tail, tail_requires="AWS CLI v2"), text="")


LOGS_COMMAND = Command(
    "logs", _logs, LogsArguments, LogsData, "Print an image's build and VM logs from CloudWatch.", "microvm.logs"
)


@option_record
class SetupArguments:
    """What `setup` takes."""

    dry_run: Option[bool] = Option(False, "Print what it would do, and the policy that you need")
    destroy: Option[bool] = Option(False, "Remove what it made")
    allow_ecr: Option[bool] = Option(False, "Let builds pull from this account's private ECR")
    allow_bedrock: Option[bool] = Option(False, "Let every VM call Bedrock, as `agentd bedrock-token` needs")
    place: Group[RegionFlags] = Group(RegionFlags)


@record
class SetupData:
    """The names of the bucket and roles, what was done to them, and the fields of their `SetupPlan`."""

    region: str
    account: str
    bucket: str
    build_role_arn: str
    execution_role_arn: str
    dry_run: bool
    created: Sequence[str]
    removed: Sequence[str]
    left: Sequence[str]
    roles: Json
    caller_policy: Json
    setup_policy: Json
    agent_policy: Json


def _removal_text(removal: SetupRemoval, dry_run: bool) -> str:
    verb = "would remove" if dry_run else "removed"
    lines = [f"{verb} {name}" for name in removal.removed]
    lines += [f"left {reason}" for reason in removal.left]
    return "\n".join(lines) or "there was nothing to remove"


def _plan_text(bucket: str, plan: SetupPlan) -> str:
    lines = [f"would create the private bucket {bucket}"]
    for name, role in plan.roles.items():
        lines.append(f"would create the role {name}: {json.dumps(role, indent=2)}")
    policies = {
        "for setup itself": plan.setup_policy,
        "for daily use": plan.caller_policy,
        "for agent-up too": plan.agent_policy,
    }
    for use, policy in policies.items():
        lines.append(f"{use}, the caller needs this policy: {json.dumps(policy, indent=2)}")
    return "\n".join(lines)


def _creation_text(setup: AccountSetup, created: Sequence[str]) -> str:
    lines = []
    for name in (setup.bucket, setup.build_role, setup.execution_role):
        verb = "created" if name in created else "already had"
        lines.append(f"{verb} {name}")
    lines.append("next: microvm quickstart")
    return "\n".join(lines)


def _setup(arguments: SetupArguments, console: Console) -> Reply[SetupData]:
    platform = aws_platform(arguments.place, console)
    setup = AccountSetup(platform, allow_ecr=arguments.allow_ecr, allow_bedrock=arguments.allow_bedrock)
    plan = setup.plan()
    created: list[str] = []
    removal = SetupRemoval(removed=[], left=[])
    if arguments.destroy:
        removal = setup.destroy(arguments.dry_run)
        text = _removal_text(removal, arguments.dry_run)
    elif arguments.dry_run:
        text = _plan_text(setup.bucket, plan)
    else:
        with console.step(f"setting up account {setup.account} in {platform.place}"):
            created = setup.create()
        text = _creation_text(setup, created)
    data = SetupData(
        region=platform.place,
        account=setup.account,
        bucket=setup.bucket,
        build_role_arn=setup.build_role_arn,
        execution_role_arn=setup.execution_role_arn,
        dry_run=arguments.dry_run,
        created=created,
        removed=removal.removed,
        left=removal.left,
        roles=plan.roles,
        caller_policy=plan.caller_policy,
        setup_policy=plan.setup_policy,
        agent_policy=plan.agent_policy,
    )
    return Reply(data, text)


SETUP_COMMAND = Command(
    "setup",
    _setup,
    SetupArguments,
    SetupData,
    "Create the private bucket and two roles that AWS needs, and remember them. Safe to repeat.",
    "microvm.setup",
)


@option_record
class DoctorArguments:
    """What `doctor` takes."""

    binary: Option[str | None] = Option(None, "Check this daemon instead of agentd.py", value="FILE")
    infra_dir: Option[str | None] = Option(None, "Ignored: there is no Terraform stack", value="DIR")
    config: Group[ConfigOptions] = Group(ConfigOptions)
    account: Group[AccountFlags] = Group(AccountFlags)
    place: Group[PlaceFlags] = Group(PlaceFlags)


@record
class DoctorData:
    """Every check, and whether no fatal one failed."""

    checks: Sequence[PreflightCheck]
    ok: bool


def _check_row(check: PreflightCheck) -> list[str]:
    if check.ok:
        result = "ok"
    elif check.fatal:
        result = "FAIL"
    else:
        result = "note"
    detail = check.detail
    if check.remedy:
        detail += f"; {check.remedy}"
    return [result, check.name, detail]


def _doctor(arguments: DoctorArguments, console: Console) -> Reply[DoctorData]:
    settings: Json = {}

    def read_settings() -> str:
        path = config_path(arguments.config)
        if not path:
            return "no microvm.toml; flags and defaults apply"
        settings.update(load_config(path))
        return f"{path} sets {', '.join(settings) or 'nothing'}"

    config_check = run_check("config", read_settings)
    report = diagnose(
        arguments.place.region or settings.get("region"),
        local=arguments.place.local,
        state_dir=arguments.place.state_dir,
        binary=arguments.binary or settings.get("binary"),
        bucket=arguments.account.bucket,
        build_role_arn=arguments.account.build_role_arn,
        execution_role_arn=arguments.account.execution_role_arn,
    )
    report.checks.insert(0, config_check)
    if arguments.infra_dir:
        console.warn("--infra-dir is ignored: `microvm setup` replaces Terraform")
    rows = [_check_row(check) for check in report.checks]
    exit_code = 0 if report.ok else PreconditionError.exit_code
    return Reply(DoctorData(report.checks, report.ok), format_table(rows, "RESULT CHECK DETAIL"), rows, exit_code)


DOCTOR_COMMAND = Command(
    "doctor",
    _doctor,
    DoctorArguments,
    DoctorData,
    "Check what the other commands need, and say what is wrong.",
    "microvm.doctor",
)


# ── Reference commands ──────────────────────────────────────────────────────────────────────────
# The commands that need no VM, no account and no state.


@option_record
class CostArguments:
    """What `cost` takes."""

    estimate: Option[bool] = Option(False, "The durations are a plan, not measurements")
    size: Group[SizeFlags] = Group(SizeFlags)
    running_sec: Option[float] = Option(0, "Seconds running", check_number, value="NUMBER")
    suspended_sec: Option[float] = Option(0, "Seconds suspended", check_number, value="NUMBER")
    build_sec: Option[float] = Option(0, "Seconds building, which is unpriced", check_number, value="NUMBER")
    image_gb: Option[float | None] = Option(
        None, "The image's size, whose storage bills for at least a week", check_number, value="NUMBER"
    )
    cycles: Option[int | None] = Option(None, "Suspensions; one if there is any suspended time", whole(0, 10**9))
    compare: Option[bool] = Option(False, "Also compare running with suspended")
    hold_sec: Option[float] = Option(3600, "The time to compare over", check_number, value="NUMBER")
    max_cost: Option[str | None] = Option(None, "A budget for the total", value="USD")
    on_breach: Option[str | None] = Option(
        None, "abort exits 12 when over budget", value="ACTION", choices=BREACH_ACTIONS
    )
    region: Option[str | None] = Option(None, "Whose rates to use, if not us-east-1's")


@record
class CostData:
    """The `to_dict` of a `CostReport`, and on request those of a `ResidencyComparison` and a `BudgetVerdict`."""

    report: Json
    comparison: Json | None = None
    budget: Json | None = None


def _cost_report(arguments: CostArguments) -> CostReport:
    def phase(seconds: float) -> Duration | None:
        if not seconds:
            return None
        if arguments.estimate:
            return Duration.projected(seconds)
        return Duration.measured(seconds)

    cycles = arguments.cycles
    if cycles is None:
        cycles = 1 if arguments.suspended_sec else 0
    rates = RateTable()
    if arguments.region:
        rates = RateTable(Region(arguments.region).name)
    return run_report(
        SizeClass(arguments.size.memory),
        running=phase(arguments.running_sec),
        suspended=phase(arguments.suspended_sec),
        image_build=phase(arguments.build_sec),
        image_gb=arguments.image_gb,
        suspend_resume_cycles=cycles,
        label="estimate" if arguments.estimate else "run",
        rates=rates,
    )


def _cost_rows(report: CostReport) -> list[list[str]]:
    rows = []
    for item in report.items:
        usd = item.amount.usd.amount if item.amount.usd else "unpriced"
        rows.append([item.phase, item.display_quantity, item.unit, usd])
    basis = "at-least" if report.total.is_lower_bound else "estimate"
    rows.append(["total", "", basis, report.total.floor.amount])
    return rows


def _cost(arguments: CostArguments, console: Console) -> Reply[CostData]:
    report = _cost_report(arguments)
    data = CostData(report.to_dict())
    texts = [report.render()]
    rows = _cost_rows(report)
    exit_code = 0

    if arguments.compare:
        cycles = 1 if arguments.cycles is None else arguments.cycles
        comparison = compare_residency(report.size, arguments.hold_sec, cycles, rates=report.rates)
        data.comparison = comparison.to_dict()
        texts.append(comparison.render())

    if arguments.max_cost is not None and arguments.on_breach:
        budget = check_budget(report, arguments.max_cost, arguments.on_breach)
        data.budget = budget.to_dict()
        texts.append(budget.render())
        rows.append(["budget", budget.basis, "breached" if budget.breached else "within", budget.max_usd.amount])
        if budget.breached:
            console.warn(budget.render())
        if budget.aborts:
            exit_code = PreconditionError.exit_code
    return Reply(data, "\n".join(texts), rows, exit_code)


COST_COMMAND = Command(
    "cost",
    _cost,
    CostArguments,
    CostData,
    "Estimate what a run cost, or what a plan will.",
    "microvm.cost",
    rules=[
        Needs(CostArguments.max_cost, CostArguments.on_breach),
        Needs(CostArguments.on_breach, CostArguments.max_cost),
    ],
)


@option_record
class DockerfileArguments:
    """What `dockerfile` takes."""

    wrap: Option[str | None] = Option(None, "Add the daemon to this Dockerfile", value="FILE")
    base: Option[str | None] = Option(
        None,
        "The base image, which must have or be able to install Python 3.9; by default AWS's",
        flag="from",
        value="IMAGE",
    )
    workdir: Option[str | None] = Option(
        None, "The working directory; by default /workspace, or the wrapped file's own", value="DIR"
    )
    port: Option[int] = Option(DEFAULT_PORT, "The daemon's port", check_port, value="PORT")


@record
class DockerfileData:
    """A Dockerfile's text, as `stanza`, and what it was made from."""

    stanza: str
    base_image_name: str
    base_image_docker_ref: str
    port: int
    workdir: str | None


def _dockerfile(arguments: DockerfileArguments, console: Console) -> Reply[DockerfileData]:
    if arguments.wrap:
        task = read_text(arguments.wrap)
        workdir = arguments.workdir or None
        text = wrap_dockerfile(task, port=arguments.port, workdir=workdir)
        base = BaseImage.from_dockerfile(task).docker_ref
    else:
        workdir = arguments.workdir or WORKSPACE
        base = arguments.base or BASE_REF
        text = "# Add your layers before the ENV lines. The daemon must stay the CMD, with no ENTRYPOINT.\n"
        text += default_dockerfile(base=base, port=arguments.port, workdir=workdir)
    return Reply(DockerfileData(text, BASE_IMAGE, base, arguments.port, workdir), text)


DOCKERFILE_COMMAND = Command(
    "dockerfile",
    _dockerfile,
    DockerfileArguments,
    DockerfileData,
    "Print a Dockerfile that runs the daemon.",
    "microvm.dockerfile",
    rules=[Excludes(DockerfileArguments.wrap, DockerfileArguments.base)],
)


@option_record
class ConstantsArguments:
    """What `constants` takes."""

    emit_json: Option[bool] = Option(False, "Print them without an envelope, even under --json")


@record
class ConstantsData:
    """AWS's limits and this client's defaults, by name."""

    constants: Json


def _constants(arguments: ConstantsArguments, console: Console) -> Reply[ConstantsData]:
    constants = {
        "apiVersion": API.removeprefix("/"),
        "regions": KNOWN_REGIONS,
        "architectures": list(ARCHITECTURES.values()),
        "sizeClasses": [size.to_dict() for size in SizeClass.all()],
        "baseImage": to_json(BaseImage()),
        "defaultAgentPort": DEFAULT_PORT,
        "maxDurationSeconds": MAX_DURATION_SEC,
        "minIdleSeconds": MIN_IDLE_SEC,
        "maxRunHookPayloadBytes": MAX_PAYLOAD_BYTES,
        "maxRunHookTimeoutSeconds": RunHookTimeout.MAX_SECS,
        "maxBuildHookTimeoutSeconds": BuildHookTimeout.MAX_SECS,
        "proxyTokenRefreshSeconds": TOKEN_REFRESH_SEC,
        "patterns": {name: pattern for name, (pattern, _) in SHAPES.items()},
    }
    if arguments.emit_json:
        console.json = False
    return Reply(ConstantsData(constants), json.dumps(constants, indent=2))


CONSTANTS_COMMAND = Command(
    "constants",
    _constants,
    ConstantsArguments,
    ConstantsData,
    "Print the limits of AWS that this client checks.",
    "microvm.constants",
)


# ── Command table ───────────────────────────────────────────────────────────────────────────────
# The list of commands, its three views (the overview, the manifest and the reference), and `main`.

CONVENTIONS = [
    "With `--json`, stdout gets exactly one envelope; progress and warnings go to stderr.",
    "`exec --stream --json` is the exception: one event a line, then the envelope, of type `microvm.exec.stream`.",
    "Branch on `code`, never on `error`. `data.kind` names the daemon's status where the code is coarser.",
    "A command that fails in the VM gives a success envelope and exit 13.",
    "Dollar figures are estimates from published rates, never a bill.",
    "An unpriced line has no `usd`, rather than zero.",
]
_ENVELOPE = {
    "discriminator": "status",
    "ok": {
        "status": "ok",
        "apiVersion": "string",
        "type": "the command's responseType",
        "data": "object, with its responseKeys",
    },
    "error": {
        "status": "error",
        "apiVersion": "string",
        "error": "a sentence, which may be reworded",
        "code": "a code of exitCodes",
        "exitCode": "the exit status",
        "finding": "string",
        "suggestions": "array of next steps",
        "data": "partial results",
    },
}


@record
class ExitCodeRow:
    """What one exit status means."""

    exit: int
    code: str | None
    meaning: str | None
    finding: str


def _exit_codes() -> list[ExitCodeRow]:
    rows = [ExitCodeRow(exit=0, code=None, meaning="The command did what it said.", finding="")]
    for kind in sorted(MicrovmError.__subclasses__(), key=lambda kind: kind.exit_code):
        rows.append(ExitCodeRow(kind.exit_code, kind.code, kind.__doc__, kind.finding))
    return rows


@option_record
class ManifestArguments:
    """What `manifest` takes."""

    markdown: Option[bool] = Option(False, "Print the reference page instead")


@record
class ManifestData:
    """The whole command line, for a program to read."""

    api_version: str
    cli: str
    version: str
    global_flags: Sequence[Json]
    commands: Sequence[Json]
    exit_codes: Sequence[ExitCodeRow]
    envelope: Json
    conventions: Sequence[str]


def _manifest(arguments: ManifestArguments, console: Console) -> Reply[ManifestData]:
    data = ManifestData(
        api_version=ENVELOPE_VERSION,
        cli="microvm",
        version=__version__,
        global_flags=[flag.describe() for flag in flags_of(GlobalFlags)],
        commands=[command.describe() for command in COMMANDS],
        exit_codes=_exit_codes(),
        envelope=_ENVELOPE,
        conventions=CONVENTIONS,
    )
    if arguments.markdown:
        console.json = False
        return Reply(data, reference())
    if not console.dense:
        console.json = True
    rows = [[command.name, " ".join(flag.synopsis for flag in command.flags)] for command in COMMANDS]
    return Reply(data, rows=rows)


MANIFEST_COMMAND = Command(
    "manifest",
    _manifest,
    ManifestArguments,
    ManifestData,
    "Describe every command, flag and exit code, as JSON.",
    "microvm.manifest",
)

COMMANDS = [
    RUN_COMMAND,
    QUICKSTART_COMMAND,
    BUILD_COMMAND,
    EXEC_COMMAND,
    ACK_COMMAND,
    KILL_COMMAND,
    PS_COMMAND,
    STDIN_COMMAND,
    SHELL_COMMAND,
    CP_COMMAND,
    SYNC_COMMAND,
    DIFF_COMMAND,
    PULL_COMMAND,
    TUNNEL_COMMAND,
    PORT_FORWARD_COMMAND,
    AGENT_UP_COMMAND,
    AGENT_PROMPT_COMMAND,
    MCP_COMMAND,
    HEALTH_COMMAND,
    KEEPALIVE_COMMAND,
    SUSPEND_COMMAND,
    RESUME_COMMAND,
    WAIT_COMMAND,
    TERMINATE_COMMAND,
    ATTACH_COMMAND,
    NAMES_COMMAND,
    LS_COMMAND,
    GC_COMMAND,
    HISTORY_COMMAND,
    LOGS_COMMAND,
    SETUP_COMMAND,
    DOCTOR_COMMAND,
    COST_COMMAND,
    DOCKERFILE_COMMAND,
    MANIFEST_COMMAND,
    CONSTANTS_COMMAND,
]


def _shared_flags() -> dict[str, list[Flag]]:
    """The groups that the reference describes once, by their headings there."""
    place = flags_of(PlaceFlags)
    place_names = [flag.name for flag in place]
    return {
        "Global flags": flags_of(GlobalFlags),
        "Place flags": place,
        "VM flags": [flag for flag in flags_of(VmFlags) if flag.name not in place_names],
        "Account flags": flags_of(AccountFlags),
    }


def _flag_table(flags: Sequence[Flag]) -> list[str]:
    if not flags:
        return []
    lines = ["| Parameter | Meaning |", "|---|---|"]
    for flag in flags:
        meaning = flag.summary.replace("|", "\\|")
        lines.append(f"| `{flag.synopsis}` | {meaning} |")
    return [*lines, ""]


def _command_section(command: Command, shared: Mapping[str, Sequence[Flag]]) -> list[str]:
    """One command's part of the reference. A shared group that it has whole is a link, not a table."""
    rows = {row for flag in command.flags for row in flag.rows}
    linked_rows = set()
    links = []
    for title, flags in shared.items():
        group_rows = {row for flag in flags for row in flag.rows}
        if group_rows <= rows:
            linked_rows |= group_rows
            anchor = title.lower().replace(" ", "-")
            links.append(f"[{title.lower()}](#{anchor})")
    own_flags = [flag for flag in command.flags if linked_rows.isdisjoint(flag.rows)]

    closing = []
    if links:
        closing.append(f"Also the {', '.join(links)}.")
    keys = ", ".join(f"`{key}`" for key in promised_keys(command.data))
    if keys:
        closing.append(f"`{command.response_type}`: {keys}.")
    heading = [f"## {command.name}", "", command.summary, "", f"    {command.usage}", ""]
    return [*heading, *_flag_table(own_flags), " ".join(closing), ""]


def reference() -> str:
    """The text of docs/cli.md."""
    shared = _shared_flags()
    lines = ["# Command reference", "", "Generated by `python3 microvm.py manifest --markdown`.", ""]
    lines += [f"- {convention}" for convention in CONVENTIONS]
    lines.append("")
    for title, flags in shared.items():
        lines += [f"## {title}", "", *_flag_table(flags)]
    for command in COMMANDS:
        lines += _command_section(command, shared)
    lines += ["## Exit codes", "", "| Exit | Code | Meaning |", "|---|---|---|"]
    lines += [f"| {row.exit} | {row.code or ''} | {row.meaning} |" for row in _exit_codes()]
    return "\n".join(lines) + "\n"


def _overview() -> str:
    lines = ["usage: microvm COMMAND [options]; `microvm COMMAND --help` explains one", ""]
    lines += [f"  {command.name:13} {command.summary}" for command in COMMANDS]
    lines.append("")
    lines += [f"  {flag.spelling:13} {flag.help}" for flag in flags_of(GlobalFlags)]
    lines += [f"  {'--version':13} Print the version", ""]
    lines.append(
        'Start with `microvm run --local --exec "echo hello"`, or on AWS `microvm setup && microvm quickstart`.'
    )
    return "\n".join(lines)


def _find_command(name: str) -> Command:
    commands = {command.name: command for command in COMMANDS}
    if name in commands:
        return commands[name]
    import difflib

    close = difflib.get_close_matches(name, commands, n=1)
    hint = f"did you mean `microvm {close[0]}`?" if close else "`microvm --help` lists the commands"
    if not name:
        raise InvalidArgError("give a command", hint)
    raise InvalidArgError(f"there is no command {name!r}", hint)


def _dispatch(words: Sequence[str], console: Console) -> int:
    global_flags = [flag.spelling for flag in flags_of(GlobalFlags)]
    rest = list(itertools.dropwhile(lambda word: word in global_flags, words))
    name = rest.pop(0) if rest else ""
    if name == "help" and rest:
        name = rest[0]
        rest = ["--help"]
    if name in ("--version", "-V"):
        console.print(f"microvm {__version__}")
        return 0
    if name in ("--help", "-h", "help"):
        console.print(_overview())
        return 0

    command = _find_command(name)
    arguments = command.parse(rest)
    console.catch_signals()
    reply = command.handler(arguments, console)
    console.shielded = True
    with contextlib.suppress(OutputClosed):
        console.succeed(command.type_of(reply), reply)
    return reply.exit_code


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command line, by default this process's, and return its exit status."""
    import gc

    gc.freeze()  # what is loaded lives to the end, so no collection need look at it
    words = sys.argv[1:] if argv is None else argv
    console = Console(list(itertools.takewhile(lambda word: word != "--", words)))
    try:
        return _dispatch(words, console)
    except (Exception, KeyboardInterrupt) as error:
        console.shielded = True
        failure = as_failure(error)
        if not console.reader_left:
            with contextlib.suppress(OutputClosed, SyncError):
                console.fail(failure)
        return failure.exit_code


if __name__ == "__main__":
    sys.exit(main())
