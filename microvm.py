#!/usr/bin/env python3
"""microvm: run commands, projects and coding agents in AWS Lambda MicroVMs, or in a local sandbox.

    python3 microvm.py run --local --exec "echo hello"

    with microvm.Sandbox.local() as vm:
        print(vm.run().run_sync(["echo", "hello"]).stdout)

Building an image, running locally, tunnels, shells and Bedrock tokens need agentd.py beside this file.

Sections, each using only those above it:

    Foundations       lazy imports, records, errors, argument checks, small file helpers
    AWS config        the shared config and credentials files
    Platform facts    regions, sizes and limits
    HTTP              connections, proxy, TLS, the pool, backoff
    AWS calls         SigV4, and one retried call
    Credentials       the provider chain
    Globs             patterns as regular expressions
    Dockerfiles       reading, checking, generating and wrapping them
    Images            a build's inputs, their hash and their zip
    State             locks, the ledger, names, history, the remembered setup
    Platform          the one seam between backends
    AWS platform      the control plane, builds and logs
    Local supervisor  the process that builds a sandbox from namespaces and watches it
    Local platform    the same lifecycle, on this machine
    Transport         retried requests to one daemon, acks and keep-awake
    Exec              commands, their streams and their results
    Files             uploads in pieces; downloads
    Archives          packing local trees, and unpacking untrusted ones
    Sync              what a project uploads, and keeping the VM's copy current
    Pull              bringing the VM's changes home, as files or as a diff
    Relays            tunnels, port forwards and terminals
    Session           one running VM: each of the seven sections above adds a layer, and this is the top
    Launch plans      a launch's request and secrets, checked
    Clearing up       deleting what a ledger names; gc
    Sandbox           one VM's life
    Fan-out           one VM per item, many at once
    Agents            coding agents on Bedrock
    Cost              estimates from published rates
    Account setup     the bucket and roles, and checks of them
    MCP               a sandbox as a Model Context Protocol server
    Console           output, progress and signals
    Options           flags, microvm.toml, and the VM that they name
    Guest commands    exec, cp, sync and the others that talk to a daemon
    Launch commands   run, build, agent-up, mcp
    Admin commands    lifecycle, the ledger, the account, reference data
    Command table     parser, manifest and reference from one list; main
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

# ── Foundations ─────────────────────────────────────────────────────────────────────────────────

__version__ = "0.1.0"
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CHUNK = 256 * KIB
FOREVER = float("inf")
HERE = os.path.dirname(os.path.realpath(__file__))
SECRET_FIELDS = {"agent_token", "proxy_token", "secret", "token", "host_seed", "identity_host_seed"}

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse
    import base64
    import datetime
    import decimal
    import hashlib
    import hmac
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
    from typing import IO, Any, Self, TypeVar
    from urllib import parse as urls

    import agentd

    T = TypeVar("T")
    Json = dict[str, Any]
    PathLike = str | os.PathLike[str]
else:
    # Start-up time is part of every command's time, so nothing heavy loads before its first use.

    class _Lazy:
        def __init__(self, alias, name):
            self._alias, self._name = alias, name

        def __getattr__(self, attribute):
            import importlib

            module = load_daemon() if self._name == "agentd" else importlib.import_module(self._name)
            globals()[self._alias] = module
            return getattr(module, attribute)

    _LAZY = "agentd argparse base64 datetime decimal hashlib hmac json queue re select shlex shutil signal socket ssl"
    globals().update({name: _Lazy(name, name) for name in f"{_LAZY} subprocess tarfile tempfile zlib".split()})
    urls = _Lazy("urls", "urllib.parse")

    def record(cls):
        """The part of `dataclass` that this file needs, without its import. A repr never shows a secret."""
        names = tuple(cls.__annotations__)
        known, required = set(names), {name for name in names if not hasattr(cls, name)}
        check = getattr(cls, "__post_init__", None)

        def initialize(self, *values, **named):
            fields = self.__dict__
            fields.update(zip(names, values), **named)
            if len(fields) != len(values) + len(named) or not required <= fields.keys() <= known:
                raise TypeError(f"{cls.__name__} takes {', '.join(names)}")
            if check:
                check(self)

        def show(self):
            shown = (f"{name}={getattr(self, name)!r:.200}" for name in names if name not in SECRET_FIELDS)
            return f"{cls.__name__}({', '.join(shown)})"

        def values(self):
            return tuple(getattr(self, name) for name in names)

        cls.__init__, cls.__repr__, cls.__hash__ = initialize, show, lambda self: hash(values(self))
        cls.__eq__ = lambda self, other: type(other) is cls and values(self) == values(other)
        return cls


class MicrovmError(Exception):
    """Every failure that this library raises. Branch on `code`; `hint` is the next step, `data` the details."""

    code, exit_code, finding, retryable = "ERR_UNEXPECTED", 1, "", False

    def __init__(self, message: str, hint: str = "", *, wire_kind: str | None = None, **data: Any) -> None:
        super().__init__(message)
        self.hint, self.wire_kind, self.data = hint, wire_kind, data
        self.status, self.slug = 0, ""  # the HTTP status and the peer's name for the error, if it answered
        self.maybe_done = False  # some attempt got no clear answer, so the request may have been carried out
        self.throttled, self.attempt_count, self.backoff_seconds = False, 1, 0.0

    @property
    def kind(self) -> str:
        return self.code


class UnexpectedError(MicrovmError):
    """A bug in this client."""


class InvalidArgError(MicrovmError):
    """The request was refused locally, before any AWS call."""

    code, exit_code = "ERR_INVALID_ARG", 2


class RetryableError(MicrovmError):
    """A passing fault outlasted the retries; run the same command again."""

    code, exit_code, finding, retryable = "ERR_RETRYABLE", 3, "Endpoint authentication", True


class CredentialsError(MicrovmError):
    """An identity is wrong or absent; waiting will not help."""

    code, exit_code = "ERR_CREDENTIALS", 4


class ProtocolError(MicrovmError):
    """The daemon refused the request, or its answer made no sense."""

    code, exit_code = "ERR_PROTOCOL", 5


class BuildWedgedError(MicrovmError):
    """AWS never scheduled the image build."""

    code, exit_code, finding = "ERR_BUILD_WEDGED", 6, "`clientToken` is a permanent idempotency key"


class LaunchDiedError(MicrovmError):
    """The VM ended before it was ready."""

    code, exit_code, finding = "ERR_LAUNCH_DIED", 7, "`runHookPayload` arrives wrapped, not as the body"


class WindowClosedError(MicrovmError):
    """The VM has ended, so there is nothing to resume."""

    code, exit_code, finding = "ERR_WINDOW_CLOSED", 8, "`idlePolicy`"


class PlatformError(MicrovmError):
    """AWS refused or failed, or the VM's disk is full."""

    code, exit_code = "ERR_PLATFORM", 9


class TimeoutError(MicrovmError):
    """A wait on this side ran out; the command itself was not stopped."""

    code, exit_code = "ERR_TIMEOUT", 10


class InterruptedError(MicrovmError):
    """Interrupted; teardown ran, and `data.leaked` names anything that it could not delete."""

    code, exit_code, finding = "ERR_INTERRUPTED", 11, "The build log group survives Terraform"


class PreconditionError(MicrovmError):
    """Something that the command needs is missing; `doctor` checks the usual ones."""

    code, exit_code = "ERR_PRECONDITION", 12


class ExecFailedError(MicrovmError):
    """The sandbox worked, and the command in it failed."""

    code, exit_code = "ERR_EXEC_FAILED", 13


class NameTakenError(MicrovmError):
    """Another VM has this name."""

    code, exit_code = "ERR_NAME_TAKEN", 14


class ConfigError(MicrovmError):
    """microvm.toml cannot be used; fix it, or pass --no-config."""

    code, exit_code = "ERR_CONFIG", 15


class SyncError(MicrovmError):
    """Local files could not be read or written, or both sides changed the same file."""

    code, exit_code = "ERR_SYNC", 16


def daemon_path() -> str:
    if not os.path.isfile(path := os.path.join(HERE, "agentd.py")):
        raise PreconditionError(f"this needs agentd.py, which is not in {HERE}", "copy agentd.py beside microvm.py")
    return path


@functools.cache
def load_daemon() -> Any:
    from importlib import util

    spec = util.spec_from_file_location("agentd", daemon_path())
    assert spec and spec.loader
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module


def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))


def to_json(value: Any) -> Any:
    """A record as JSON data, with camelCase keys."""
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    names = getattr(type(value), "__annotations__", None)
    return {camel_case(name): to_json(getattr(value, name)) for name in names} if names else value


def from_json(cls: type[T], data: object, **given: object) -> T:
    """A record from someone else's JSON, in either key style, holding each field to its annotation."""
    if not isinstance(data, dict):
        raise ProtocolError(f"expected a JSON object for {cls.__name__}")
    fields = {}
    for name, shape in cls.__annotations__.items():
        value = given[name] if name in given else data.get(name, data.get(camel_case(name)))
        if value is not None or not hasattr(cls, name):
            fields[name] = conform(value, shape, f"{cls.__name__}.{name}")
    return cls(**fields)


def conform(value: object, shape: str, where: str) -> Any:
    if value is None and shape.endswith(" | None"):
        return None
    shape = shape.removesuffix(" | None")
    plain = {"str": (str,), "int": (int,), "bool": (bool,), "float": (int, float), "Json": (dict,)}
    if type(value) in plain.get(shape, ()):
        return value
    if shape.endswith("]") and isinstance(value, list):
        return [conform(item, shape[shape.index("[") + 1 : -1], where) for item in value]
    if shape in plain or shape.endswith("]"):
        raise ProtocolError(f"{where} should be {shape}, and is {type(value).__name__}")
    return from_json(globals()[shape], value)


def parse_json(data: bytes | str, source: str = "the daemon") -> Json:
    try:
        if isinstance(value := json.loads(data), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise ProtocolError(f"{source} sent something that is not a JSON object")


def without_none(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def check_seconds(name: str, value: Any, allow_zero: bool = False) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, (int, float))
        or not 0 <= value <= 1e9
        or not (value or allow_zero)
    ):
        raise InvalidArgError(
            f"{name} must be a number {'from' if allow_zero else 'above'} 0, up to 1e9, not {value!r}"
        )
    return float(value)


def check_whole(name: str, value: Any, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise InvalidArgError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return value


def check_text(name: str, value: Any, pattern: str, shape: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(pattern, value, re.ASCII):
        raise InvalidArgError(f"{name} must be {shape}, not {value!r:.120}")
    return value


def check_env(env: Mapping[str, str] | None) -> dict[str, str]:
    for key, value in (env or {}).items():
        if not (isinstance(key, str) and isinstance(value, str) and key) or "=" in key or "\0" in key + value:
            raise InvalidArgError(f"the variable {key!r} needs a name without '=' and a string value, free of NUL")
    return dict(env or {})


def printable(text: object, keep: str = "\n\t") -> str:
    """Text from the VM or from AWS, with whatever could steer a terminal spelled out."""
    steering = r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(steering, lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], str(text))


def some_of(names: Sequence[str], most: int = 8) -> str:
    shown = printable(", ".join(names[:most]), keep="")
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def fresh_id() -> str:
    return os.urandom(8).hex()


def do_nothing(*_: object) -> None:
    """The default listener."""


def read_text(path: PathLike, failure: type[MicrovmError] = InvalidArgError) -> str:
    """A file that a person wrote, with or without a BOM, and with any line ending."""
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
    return iter(lambda: file.read(size), b"")


@contextlib.contextmanager
def replacing(path: str, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only if the block succeeds."""
    scratch = os.path.join(os.path.dirname(path), f".microvm-{fresh_id()}.part")
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        os.replace(scratch, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(scratch)
        raise


@contextlib.contextmanager
def local_files(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SyncError(f"cannot {action}: {printable(error)}") from error


class Task:
    """A call on its own thread."""

    def __init__(self, work: Callable[..., Any], *arguments: object) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self.done = threading.Event()
        threading.Thread(target=self._run, args=(work, arguments), daemon=True).start()

    def _run(self, work: Callable[..., Any], arguments: Sequence[object]) -> None:
        try:
            self.value = work(*arguments)
        except BaseException as error:
            self.error = error
        self.done.set()

    def result(self) -> Any:
        while not self.done.wait(0.5):  # Windows delivers Ctrl-C only between waits
            pass
        if self.error:
            raise self.error
        return self.value


# ── AWS config ───────────────────────────────────────────────────────────────────────────────────


def _read_ini(variable: str, default: str) -> dict[str, dict[str, str]]:
    path = os.path.expanduser(os.path.expandvars(os.environ.get(variable) or default))
    if not os.path.isfile(path):
        return {}
    import configparser

    parser = configparser.RawConfigParser()
    try:
        parser.read_string(read_text(path, CredentialsError))
    except configparser.Error as error:  # its message would quote the line, which may hold a key
        line = getattr(error, "lineno", None) or getattr(error, "errors", [["?"]])[0][0]
        raise CredentialsError(f"{path} cannot be parsed at line {line}: {type(error).__name__}") from None
    return {
        " ".join(name.replace('"', " ").replace("'", " ").split()): dict(parser[name]) for name in parser.sections()
    }


class AwsConfig:
    """~/.aws/config and ~/.aws/credentials."""

    def __init__(self) -> None:
        self.sections = _read_ini("AWS_CONFIG_FILE", "~/.aws/config")
        self.keys = _read_ini("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
        self.chosen = os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE")
        self.name = self.chosen or "default"

    def profile(self, name: str) -> dict[str, str]:
        bare = self.sections.get("default", {}) if name == "default" else {}
        return {**bare, **self.sections.get(f"profile {name}", {}), **self.keys.get(name, {})}

    def setting(self, name: str) -> str | None:
        return os.environ.get("AWS_" + name.upper()) or self.profile(self.name).get(name) or None

    @property
    def ca_bundle(self) -> str | None:
        return (path := self.setting("ca_bundle")) and os.path.expanduser(path)

    def is_set(self, name: str) -> bool:
        return (self.setting(name) or "").lower() == "true"

    def endpoint(self, service: str) -> str | None:
        if self.is_set("ignore_configured_endpoint_urls"):
            return None
        profile = self.profile(self.name)
        nested = self.sections.get(f"services {profile.get('services')}", {}).get(service.lower(), "")
        listed = nested and re.search(r"endpoint_url\s*=\s*(\S+)", nested)
        variable = os.environ.get(f"AWS_ENDPOINT_URL_{service}") or os.environ.get("AWS_ENDPOINT_URL")
        return variable or (listed[1] if listed else profile.get("endpoint_url"))


# ── Platform facts ──────────────────────────────────────────────────────────────────────────────

DEFAULT_PORT = 9000
WORKSPACE = "/workspace"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
BASE_IMAGE, BASE_REF = "al2023-1", "public.ecr.aws/amazonlinux/amazonlinux:2023-minimal"
LOG_GROUP_PREFIX = "/aws/lambda-microvms/"
ARCHITECTURES = {"arm64": "ARM_64", "x86_64": "X86_64"}
MEMORY_SIZES = (512, 1024, 2048, 4096, 8192)
MAX_DURATION_SEC, MIN_IDLE_SEC, MAX_PAYLOAD_BYTES = 28800, 60, 4096
MAX_MEMBERS, MAX_TREE_BYTES, MAX_CONTEXT_BYTES = 100_000, 8 * GIB, 5 * GIB
KNOWN_REGIONS = (
    *("us-east-1", "us-east-2", "us-west-2", "eu-west-1", "ap-northeast-1", "ap-south-1", "ap-southeast-1"),
    *("ap-southeast-2", "eu-central-1", "eu-north-1", "ap-east-1", "ap-southeast-5", "ap-southeast-7", "eu-south-2"),
)
SHAPES = {  # from the service model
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
    """`value`, if it is None or has the shape that AWS requires."""
    return value if value is None else check_text(f"the {kind}", value, *SHAPES[kind])


PARTITIONS = {  # by the start of a region's name
    "cn-": ("aws-cn", "amazonaws.com.cn", "iam.cn-north-1", "cn-north-1"),
    "us-gov-": ("aws-us-gov", "amazonaws.com", "iam.us-gov", "us-gov-west-1"),
    "eusc-": ("aws-eusc", "amazonaws.eu", "iam.eusc-de-east-1", "eusc-de-east-1"),
    "us-iso-": ("aws-iso", "c2s.ic.gov", "iam.us-iso-east-1", "us-iso-east-1"),
    "us-isob-": ("aws-iso-b", "sc2s.sgov.gov", "iam.us-isob-east-1", "us-isob-east-1"),
    "us-isof-": ("aws-iso-f", "csp.hci.ic.gov", "iam.us-isof-south-1", "us-isof-south-1"),
    "eu-isoe-": ("aws-iso-e", "cloud.adc-e.uk", "iam.eu-isoe-west-1", "eu-isoe-west-1"),
    "": ("aws", "amazonaws.com", "iam", "us-east-1"),
}


@record
class Partition:
    name: str
    domain: str
    iam_host: str
    iam_region: str


@record
class Region:
    """An AWS region. Any well-formed name is taken; `is_measured` says whether MicroVMs are known to run there."""

    name: str

    def __post_init__(self) -> None:
        check_text("the region", self.name, r"(?=.{1,63}$)[a-z][a-z0-9]*(-[a-z0-9]+)+(?<=\d)", "a name like us-east-1")

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def parse(name: str | Region) -> Region:
        return Region(str(name))

    unlisted = parse
    us_east_1 = staticmethod(lambda: Region("us-east-1"))
    us_east_2 = staticmethod(lambda: Region("us-east-2"))
    us_west_2 = staticmethod(lambda: Region("us-west-2"))
    eu_west_1 = staticmethod(lambda: Region("eu-west-1"))
    ap_northeast_1 = staticmethod(lambda: Region("ap-northeast-1"))

    @staticmethod
    def default() -> Region:
        """$AWS_REGION, $AWS_DEFAULT_REGION, the profile's region, or us-east-1."""
        name = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        with contextlib.suppress(CredentialsError):  # a broken file is reported by whatever needs its credentials
            name = name or AwsConfig().setting("region")
        return Region(name or "us-east-1")

    @staticmethod
    def measured() -> list[Region]:
        return [Region(name) for name in KNOWN_REGIONS]

    supported = measured

    @property
    def is_measured(self) -> bool:
        return self.name in KNOWN_REGIONS

    is_supported = is_measured

    def arn(self, account: str, resource: str) -> str:
        return f"arn:{self.partition.name}:lambda:{self.name}:{account}:{resource}"

    @property
    def partition(self) -> Partition:
        return Partition(*next(row for prefix, row in PARTITIONS.items() if self.name.startswith(prefix)))


@record
class SizeClass:
    """A VM's size: the baseline that is billed, and a ceiling of four times that."""

    baseline_mib: int = 2048

    def __post_init__(self) -> None:
        if type(self.baseline_mib) is not int or self.baseline_mib not in MEMORY_SIZES:
            raise InvalidArgError(f"memory must be one of {MEMORY_SIZES} MiB, not {self.baseline_mib!r}")

    baseline_gb = property(lambda self: self.baseline_mib / 1024)
    baseline_vcpu = property(lambda self: self.baseline_mib / 2048)
    peak_mib = property(lambda self: self.baseline_mib * 4)
    peak_gb = property(lambda self: self.baseline_gb * 4)
    peak_vcpu = property(lambda self: self.baseline_vcpu * 4)
    all = staticmethod(lambda: [SizeClass(mib) for mib in MEMORY_SIZES])
    default_class = staticmethod(lambda: SizeClass())
    from_baseline_mib = staticmethod(lambda mib: SizeClass(mib))

    @staticmethod
    def from_request(cpus: float | None = None, memory_mib: int | None = None) -> SizeClass:
        """The smallest class whose baseline covers the request."""
        needed = (
            max(check_seconds("cpus", cpus or 0, True) * 2048, check_seconds("memory_mib", memory_mib or 0, True))
            or 2048
        )
        if needed > MEMORY_SIZES[-1]:
            raise InvalidArgError("no size class is that large; the largest baseline is 4 vCPU and 8192 MiB")
        return SizeClass(min(mib for mib in MEMORY_SIZES if mib >= needed))

    def describe(self) -> str:
        ceiling = f"{self.peak_gb:g} GB / {self.peak_vcpu:g} vCPU"
        return f"{self.baseline_gb:g} GB / {self.baseline_vcpu:g} vCPU billed, up to {ceiling}"

    __str__ = describe

    def to_dict(self) -> Json:
        names = ("baseline_mib", "baseline_vcpu", "peak_mib", "peak_vcpu")
        sizes = {camel_case(name): getattr(self, name) for name in names}
        return {**sizes, "headroomMib": self.peak_mib - self.baseline_mib, "describe": self.describe()}


# ── HTTP ────────────────────────────────────────────────────────────────────────────────────────
# http.client would cost more to import than a whole command takes, and cannot hand over a socket.

MAX_HEAD_BYTES = 64 * KIB
if TYPE_CHECKING:
    Body = bytes | list[bytes] | IO[bytes]


def connection_lost(cause: object, maybe_done: bool = True) -> RetryableError:
    error = RetryableError(str(cause), "check the network, then run the command again", wire_kind="Transport")
    error.maybe_done = maybe_done
    return error


def socket_ready(sock: Any, seconds: float, write: bool = False) -> bool:
    if sys.platform != "linux":
        return any(select.select([] if write else [sock], [sock] if write else [], [], seconds))
    poller = select.poll()  # select() fails on a descriptor above 1023
    poller.register(sock, select.POLLOUT if write else select.POLLIN)
    return bool(poller.poll(seconds * 1000))


class Wire:
    """HTTP/1.1 framing over a socket. `silence` bounds each wait and `deadline` all of them."""

    def __init__(self, sock: Any) -> None:
        self.sock, self.buffer, self.silence, self.deadline = sock, b"", 0.0, FOREVER
        self.idle_since = 0.0

    def limit(self, silence: float, deadline: float = FOREVER) -> None:
        if (silence, deadline) != (self.silence, self.deadline):
            self.sock.settimeout(None if silence == FOREVER else silence)
        self.silence, self.deadline = silence, deadline

    def _receive(self, size: int) -> bytes:
        if self.deadline != FOREVER and (left := self.deadline - time.monotonic()) < self.silence:
            if left <= 0:
                raise socket.timeout("timed out")
            self.sock.settimeout(left)
        data: bytes = self.sock.recv(size)
        return data

    def read(self, size: int) -> bytes:
        if not self.buffer:
            return self._receive(size)
        data, self.buffer = self.buffer[:size], self.buffer[size:]
        return data

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), MIB):  # sendall's timeout covers the whole call
            self.sock.sendall(view[start : start + MIB])

    def until(self, marker: bytes, limit: int) -> bytes:
        while (end := self.buffer.find(marker)) < 0:
            if len(self.buffer) > limit:
                raise ConnectionError("the peer is not speaking HTTP")
            if not (data := self._receive(16 * KIB)):
                raise ConnectionError("the connection closed early")
            self.buffer += data
        text, self.buffer = self.buffer[:end], self.buffer[end + len(marker) :]
        return text

    def head(self) -> tuple[list[str], dict[str, str], bytes]:
        """The start line's words, the headers by lower-case name, and the bytes of both."""
        raw = self.until(b"\r\n\r\n", MAX_HEAD_BYTES)
        start, *lines = raw.decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        return start.split(" ", 2), headers, raw + b"\r\n\r\n"

    def exactly(self, size: int) -> Iterator[bytes]:
        while size:
            if not (data := self.read(min(size, CHUNK))):
                raise ConnectionError("the body was cut short")
            size -= len(data)
            yield data

    def body(self, headers: Mapping[str, str], until_close: bool, framing: bool = False) -> Iterator[bytes]:
        """A body as it arrives; with `framing`, its chunk sizes too, for passing it on unchanged."""
        if "chunked" in headers.get("transfer-encoding", "").lower():
            size = -1
            while size:
                line = self.until(b"\r\n", KIB)
                size = self._number(line.partition(b";")[0].strip().decode("latin-1"), 16)
                yield from [line + b"\r\n"] * framing
                yield from self.exactly(size)
                for _ in range(64):  # the line end, or after the last chunk the trailers
                    line = self.until(b"\r\n", 8 * KIB)
                    yield from [line + b"\r\n"] * framing
                    if not line:
                        break
                    if size:
                        raise ConnectionError("a chunk is longer than it said")
        elif "content-length" in headers:
            yield from self.exactly(self._number(headers["content-length"], 10))
        elif until_close:
            yield from iter(lambda: self.read(CHUNK), b"")

    @staticmethod
    def _number(text: str, base: int) -> int:
        if not 0 < len(text) < 20 or text.strip("0123456789abcdefABCDEF"[: 10 if base == 10 else 22]):
            raise ConnectionError("the peer sent a malformed length")
        return int(text, base)


def _gunzip(chunks: Iterable[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(31)
    try:
        for data in chunks:
            more = True
            while more:
                yield (plain := inflater.decompress(data, CHUNK))
                if inflater.unused_data:
                    raise ConnectionError("bytes follow the gzip body")
                data = inflater.unconsumed_tail
                more = not inflater.eof and bool(data or len(plain) == CHUNK)
    except zlib.error as error:
        raise ConnectionError(f"the gzip body is damaged: {error}") from error
    if not inflater.eof:
        raise ConnectionError("the gzip body was cut short")


class Response:
    """A reply whose body is still on the wire. Reading it to its end returns the connection to the pool."""

    def __init__(self, wire: Wire, method: str, release: Callable[[Wire], None]) -> None:
        self.wire, self.release, self.settled = wire, release, False
        for _ in range(8):  # past interim replies
            words, self.headers, self.raw = wire.head()
            if len(words) < 2 or not words[0].startswith("HTTP/1."):
                raise ConnectionError("the peer is not speaking HTTP")
            self.status = wire._number(words[1], 10)
            if self.status >= 200 or self.status == 101:
                break
        else:
            raise ConnectionError("the peer sent only interim replies")
        self.empty = method == "HEAD" or self.status in (101, 204, 304)
        framed = self.empty or "content-length" in self.headers or "transfer-encoding" in self.headers
        closing = words[0] == "HTTP/1.0" or "close" in self.headers.get("connection", "").lower()
        self.reusable = framed and not closing and self.status != 101

    def chunks(self, verbatim: bool = False, steady: bool = False) -> Generator[bytes, None, None]:
        """With `steady`, a body may take any time in all, but may not trickle."""
        body = iter(()) if self.empty else self.wire.body(self.headers, until_close=True, framing=verbatim)
        if self.headers.get("content-encoding") == "gzip" and not (verbatim or self.empty):
            body = _gunzip(body)
        try:
            yield from self._steadily(body) if steady else body
            if self.reusable and not self.wire.buffer:
                self.settled = True
                self.release(self.wire)
        except OSError as error:
            raise connection_lost(f"the reply broke off: {error}") from error
        finally:
            self.close()

    def _steadily(self, body: Iterator[bytes]) -> Iterator[bytes]:
        credit = 0
        for chunk in itertools.chain([b""], body):
            yield chunk
            if (credit := credit - len(chunk)) <= 0:
                self.wire.deadline, credit = time.monotonic() + 2 * self.wire.silence, 16 * KIB

    def read(self, limit: int = 64 * MIB) -> bytes:
        body = bytearray()
        with contextlib.closing(self):
            for chunk in self.chunks(steady=True):
                body += chunk
                if len(body) > limit:
                    raise ProtocolError(f"the reply is over {limit} bytes", wire_kind="TooLarge")
        return bytes(body)

    def close(self) -> None:
        if not self.settled:
            self.settled = True
            self.wire.sock.close()


@functools.cache
def _tls_context(bundle: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=bundle)
    except OSError as error:
        raise PreconditionError(f"cannot load the CA bundle {bundle}: {error}", "fix or unset AWS_CA_BUNDLE") from error


@contextlib.contextmanager
def _socket_name(path: str) -> Iterator[str]:
    """A name for a Unix socket that fits the kernel's 108 bytes, however deep its folder is."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        yield path if len(os.fsencode(path)) < 100 else f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def unix_socket(path: str, listen: bool = False) -> socket.socket:
    if sys.platform == "win32":
        raise PreconditionError("Unix sockets are not available on this system")
    with contextlib.ExitStack() as undo, _socket_name(path) as name:
        sock = undo.enter_context(socket.socket(socket.AF_UNIX))
        if listen:
            sock.bind(name)
            sock.listen(1024)
        else:
            sock.connect(name)
        undo.pop_all()
    return sock


class Origin:
    """Where a URL's server is, and how to reach it. A bare host means https."""

    def __init__(self, url: str, ca_bundle: str | None = None) -> None:
        self.url, self.ca_bundle, self.path = url, ca_bundle, ""
        self.name, self.host, self.port, self.secure, self.near = "localhost", "localhost", 0, False, True
        if url.startswith("unix:"):
            return
        try:
            parts = urls.urlsplit(url if "://" in url else f"https://{url}")
            self.secure = parts.scheme == "https"
            self.name, self.port = parts.hostname or "", parts.port or (443 if self.secure else 80)
            if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:\[\]-]+", parts.netloc, re.ASCII):
                raise ValueError
        except ValueError:
            raise InvalidArgError(f"{url.rpartition('@')[2]!r:.200} is not a host name or an http(s) URL") from None
        self.host, self.path = parts.netloc.removesuffix(":443" if self.secure else ":80"), parts.path.rstrip("/")
        self.near = self.name in ("localhost", "::1") or bool(re.fullmatch(r"127(\.\d+){3}", self.name))

    def dial(self, seconds: float) -> socket.socket:
        try:
            if self.url.startswith("unix:"):
                return unix_socket(self.url[5:])
            proxy = self._proxy()
            address = (proxy.hostname or "", proxy.port or 80) if proxy else (self.name, self.port)
            with contextlib.ExitStack() as undo:
                sock = undo.enter_context(socket.create_connection(address, min(seconds, 10)))
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if proxy:
                    self._tunnel(Wire(sock), proxy)
                sock = self._secured(sock) if self.secure else sock
                undo.pop_all()
            return sock
        except (OSError, UnicodeError) as error:
            raise connection_lost(f"cannot connect to {self.url}: {error}", maybe_done=False) from error

    def _proxy(self) -> urls.SplitResult | None:
        if not self.secure or not any(name.lower() == "https_proxy" for name in os.environ):
            return None
        from urllib import request

        if not (url := request.getproxies().get("https")) or request.proxy_bypass(f"{self.name}:{self.port}"):
            return None
        with contextlib.suppress(ValueError):
            proxy = urls.urlsplit(url if "://" in url else f"http://{url}")
            if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
                return proxy
        raise PreconditionError("HTTPS_PROXY must look like http://[user:password@]host:port")

    def _tunnel(self, wire: Wire, proxy: urls.SplitResult) -> None:
        target = f"[{self.name}]:{self.port}" if ":" in self.name else f"{self.name}:{self.port}"
        headers = {"Host": target}
        if proxy.username:
            secret = urls.unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
            headers["Proxy-Authorization"] = "Basic " + base64.b64encode(secret).decode()
        wire.write(request_head("CONNECT", target, headers))
        status = Response(wire, "HEAD", do_nothing).status
        if status in (403, 407):
            message = f"the proxy {proxy.hostname} refused {target} with HTTP {status}"
            raise PreconditionError(message, "check the credentials in HTTPS_PROXY, or add the host to NO_PROXY")
        if status != 200:
            raise ConnectionError(f"the proxy answered HTTP {status}")

    def _secured(self, sock: socket.socket) -> socket.socket:
        try:
            return _tls_context(self.ca_bundle).wrap_socket(sock, server_hostname=self.name)
        except ssl.SSLCertVerificationError as error:
            message = f"the certificate of {self.name} is not trusted: {error.verify_message}"
            hint = "set AWS_CA_BUNDLE to your CA's PEM file; python.org's macOS build needs its Install Certificates"
            raise PreconditionError(message, hint) from error


def request_head(method: str, target: str, headers: Mapping[str, object]) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", *[f"{name}: {value}" for name, value in headers.items()]]
    if not "".join(lines).isprintable():
        raise InvalidArgError("a token or other header value holds a line break or control character")
    return "\r\n".join([*lines, "", ""]).encode()


def url_quote(text: object, safe: str = "") -> str:
    return urls.quote(str(text).lower() if isinstance(text, bool) else str(text), safe=safe, errors="surrogateescape")


def request_target(path: str, query: Mapping[str, object] | None) -> str:
    pairs = sorted((url_quote(name), url_quote(value)) for name, value in (query or {}).items() if value is not None)
    return path + ("?" if pairs else "") + "&".join(map("=".join, pairs))


class Pool:
    """Connections to one server. Any thread may use it."""

    def __init__(self, dial: Callable[[float], Any], host: str, keep: int, max_idle: float = 45) -> None:
        self.dial, self.host, self.keep, self.max_idle = dial, host, keep, max_idle
        self.idle: list[Wire] = []
        self.lock = threading.Lock()

    def take(self, seconds: float) -> Wire:
        while True:
            with self.lock:
                wire = self.idle.pop() if self.idle else None
            if not wire:
                return Wire(self.dial(seconds))
            if time.monotonic() - wire.idle_since < self.max_idle and not socket_ready(wire.sock, 0):
                return wire
            wire.sock.close()

    def release(self, wire: Wire) -> None:
        wire.idle_since = time.monotonic()
        with self.lock:
            self.idle.append(wire)
            extra = self.idle.pop(0) if len(self.idle) > self.keep else None
        if extra:
            extra.sock.close()

    def sweep(self, everything: bool = False) -> None:
        oldest = FOREVER if everything else time.monotonic() - self.max_idle
        with self.lock:
            stale = [wire for wire in self.idle if wire.idle_since < oldest]
            self.idle = self.idle[len(stale) :]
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
        """One attempt. A file is sent from its start."""
        body = [body] if isinstance(body, bytes) else body
        size = sum(map(len, body)) if isinstance(body, list) else body.seek(0, os.SEEK_END)
        length = {"Content-Length": size} if size or method in ("POST", "PUT") else {}
        head = request_head(method, target, {"Host": self.host, **headers, **length})
        wire = self.take(silence)
        try:
            wire.limit(silence, deadline)
            with contextlib.suppress(ConnectionError):  # a refusal may have come before the body was read
                self._send(wire, head, body)
            wire.deadline = min(deadline, time.monotonic() + 2 * silence)
            response = Response(wire, method, self.release)
            wire.limit(silence, deadline)
            return response
        except BaseException as error:
            wire.sock.close()
            if isinstance(error, OSError):
                raise connection_lost(f"no answer from {self.host}: {error}") from error
            raise

    @staticmethod
    def _send(wire: Wire, head: bytes, body: list[bytes] | IO[bytes]) -> None:
        if not isinstance(body, list):
            body.seek(0)
            parts: Iterable[bytes] = itertools.chain([head], read_chunks(body))
        else:
            parts = [head + body[0]] if len(body) == 1 and len(body[0]) < CHUNK else [head, *body]
        for part in parts:
            wire.write(part)


class Backoff:
    """Pauses between attempts, doubling with jitter. Throttles draw on time alone, other failures on a count."""

    def __init__(self, attempts: float, seconds: float, longest: float = 5) -> None:
        self.attempts, self.seconds, self.longest = attempts, seconds, longest
        self.maybe_done = False
        self.reset()

    def reset(self) -> None:
        self.count = self.failures = 0
        self.slept = self.began = 0.0

    @property
    def elapsed(self) -> float:
        return self.began and time.monotonic() - self.began

    def pause(self, error: MicrovmError, deadline: float = FOREVER) -> None:
        """Wait for the next attempt, or raise the error if there should be none."""
        self.began = self.began or time.monotonic()
        self.count, self.failures = self.count + 1, self.failures + (not error.throttled)
        self.maybe_done = error.maybe_done = self.maybe_done or error.maybe_done
        error.attempt_count, error.backoff_seconds = self.count, self.slept
        if self.failures >= self.attempts or (self.elapsed > self.seconds and self.count > 2):
            raise error
        if self.count > 1 or error.throttled:
            pause = min(0.025 * 2 ** min(self.count, 12), self.longest) * (0.5 + os.urandom(1)[0] / 512)
            time.sleep(pause := max(min(pause, deadline - time.monotonic()), 0))
            self.slept += pause


# ── AWS calls ───────────────────────────────────────────────────────────────────────────────────

SERVICES = {  # the name in AWS_ENDPOINT_URL_<NAME>: host prefix and signing name
    "LAMBDA_MICROVMS": ("lambda", "lambda"),
    "S3": ("s3", "s3"),
    "STS": ("sts", "sts"),
    "IAM": ("iam", "iam"),
    "CLOUDWATCH_LOGS": ("logs", "logs"),
    "SSO": ("portal.sso", ""),
    "SSO_OIDC": ("oidc", ""),
}
THROTTLES = {"ThrottlingException", "Throttling", "TooManyRequestsException", "SlowDown", "RequestLimitExceeded"}
BAD_IDENTITY = {"ExpiredToken", "ExpiredTokenException", "UnrecognizedClientException", "InvalidClientTokenId"}
BAD_IDENTITY |= {"AccessDeniedException", "InvalidIdentityToken", "InvalidToken", "InvalidGrantException"}


@record
class Credentials:
    key_id: str
    secret: str
    token: str | None = None
    expires_at: float = FOREVER
    source: str = ""


def sign_v4(
    method: str,
    target: str,
    headers: Mapping[str, str],
    digest: str,
    credentials: Credentials,
    region: str,
    service: str,
) -> str:
    """The Authorization header. `target` is as sent; `headers` are all signed, and hold X-Amz-Date."""
    path, _, query = target.partition("?")
    signed = dict(sorted((name.lower(), " ".join(value.split())) for name, value in headers.items()))
    pairs = sorted(pair.partition("=")[::2] for pair in query.split("&") if pair)
    canonical = [method, path if service == "s3" else url_quote(path, "/"), "&".join(map("=".join, pairs))]
    canonical += [*(f"{name}:{value}" for name, value in signed.items()), "", ";".join(signed), digest]
    scope = f"{signed['x-amz-date'][:8]}/{region}/{service}/aws4_request"
    summary = f"AWS4-HMAC-SHA256\n{signed['x-amz-date']}\n{scope}\n" + sha256_hex("\n".join(canonical).encode())
    key = f"AWS4{credentials.secret}".encode()
    for part in (*scope.split("/"), summary):
        key = hmac.digest(key, part.encode(), "sha256")
    fields = f"Credential={credentials.key_id}/{scope}, SignedHeaders={';'.join(signed)}, Signature={key.hex()}"
    return f"AWS4-HMAC-SHA256 {fields}"


def sha256_hex(content: bytes | IO[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in [content] if isinstance(content, bytes) else read_chunks(content):
        digest.update(chunk)
    return digest.hexdigest()


def xml_values(document: bytes, tag: str) -> list[str]:
    from xml.etree import ElementTree

    try:
        return [node.text or "" for node in ElementTree.fromstring(document).iterfind(f".//{{*}}{tag}")]
    except (ElementTree.ParseError, ValueError, LookupError):
        return []


def xml_value(document: bytes, tag: str) -> str:
    return (xml_values(document, tag) or [""])[0]


def _aws_error(action: str, response: Response, body: bytes) -> MicrovmError:
    code, message, status = response.headers.get("x-amzn-errortype", ""), "", response.status
    try:
        fields = parse_json(body)
        code, message = code or str(fields.get("__type") or ""), fields.get("message") or fields.get("Message") or ""
    except ProtocolError:
        code, message = code or xml_value(body, "Code"), xml_value(body, "Message")
    code = code.partition(":")[0].rpartition("#")[2]
    text = printable(f"{action} failed with HTTP {status} {code}".strip() + (f": {message}" if message else ""))[:1000]
    error: MicrovmError
    if (
        (throttled := code in THROTTLES or status == 429)
        or status >= 500
        or code in ("RequestTimeout", "IDPCommunicationError")
    ):
        error = RetryableError(text, "run the command again")
    elif status in (401, 403) or code in BAD_IDENTITY:
        hint = "check the identity with `microvm doctor`; `microvm setup --dry-run` prints the policy that it needs"
        error = CredentialsError(text, hint if message else f"the region may not have MicroVMs; otherwise {hint}")
    elif status == 301 or code in ("NoSuchBucket", "AuthorizationHeaderMalformed"):
        error = PreconditionError(text, "the bucket must exist, in the same region; `microvm setup` makes one")
    else:
        error = PlatformError(text, "terminate some VMs, or ask AWS for a higher quota" if status == 402 else "")
    error.status, error.slug, error.throttled, error.maybe_done = status, code, throttled, status >= 500
    return error


class AwsClient:
    """Signed, retried calls to the services of one region. Any thread may use it."""

    def __init__(self, region: Region, config: AwsConfig, identity: Callable[[], Credentials] | None = None) -> None:
        self.region, self.config, self.identity = region, config, identity
        self.pools: dict[str, tuple[Origin, Pool]] = {}
        self.skew, self.attempts, self.patience = 0.0, 12, 300.0

    def _locate(self, service: str, bucket: str | None) -> tuple[Pool, str]:
        """The pool for a service, and the prefix of its paths."""
        partition, custom = self.region.partition, self.config.endpoint(service)
        host = partition.iam_host if service == "IAM" else f"{SERVICES[service][0]}.{self.region}"
        if self.config.is_set("use_fips_endpoint"):
            host = host.replace(SERVICES[service][0], SERVICES[service][0] + "-fips", 1)
        if bucket and not custom and "." not in bucket:
            host, bucket = f"{bucket}.{host}", None
        if (url := custom or f"{host}.{partition.domain}") not in self.pools:
            origin = Origin(url, self.config.ca_bundle)
            self.pools[url] = origin, Pool(origin.dial, origin.host, keep=16)
        origin, pool = self.pools[url]
        return pool, origin.path + (f"/{bucket}" if bucket else "")

    def _sign(self, service: str, method: str, target: str, headers: Json, digest: str) -> Json:
        if not (self.identity and SERVICES[service][1]):
            return headers
        credentials, stamp = self.identity(), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + self.skew))
        extra = {"X-Amz-Date": stamp, "X-Amz-Security-Token": credentials.token}
        headers = without_none(**headers, **extra, **{"X-Amz-Content-Sha256": digest if service == "S3" else None})
        region = self.region.partition.iam_region if service == "IAM" else self.region.name
        return {
            **headers,
            "Authorization": sign_v4(method, target, headers, digest, credentials, region, SERVICES[service][1]),
        }

    def _learn_skew(self, response: Response, signed_with: float) -> bool:
        """Adopt AWS's clock if ours is far from it, which makes a signature expire."""
        from email.utils import parsedate_to_datetime

        with contextlib.suppress(LookupError, OverflowError, TypeError, ValueError):
            skew = parsedate_to_datetime(response.headers["date"]).timestamp() - time.time()
            if abs(skew - signed_with) > 120:
                self.skew = skew
                return True
        return False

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
        """The reply's body and headers. Every call made through here is safe to repeat."""
        (pool, prefix), digest = self._locate(service, bucket), sha256_hex(body)
        target = prefix + (target[1:] if prefix and target.partition("?")[0] == "/" else target)
        backoff, unreachable = Backoff(self.attempts, self.patience), 0
        while True:
            skew = self.skew
            signed = self._sign(service, method, target, {"Host": pool.host, **(headers or {})}, digest)
            try:
                response = pool.request(method, target, {**signed, "User-Agent": f"microvm/{__version__}"}, body, 30)
                content = response.read()
                if 200 <= response.status < 300:
                    return content, response.headers
                error = _aws_error(action, response, content)
                again = error.retryable or (response.status in (400, 403) and self._learn_skew(response, skew))
            except RetryableError as failure:
                unreachable += not failure.maybe_done
                error, again = failure, unreachable < 6
            if not again:
                error.maybe_done |= backoff.maybe_done
                raise error
            backoff.pause(error)

    def json(
        self, action: str, service: str, method: str, target: str, body: Json | None = None, **headers: str
    ) -> Json:
        data = b"" if body is None else json.dumps(body).encode()
        content, _ = self.call(action, service, method, target, data, {"Content-Type": "application/json", **headers})
        return parse_json(content or b"{}", "AWS")

    def query(self, service: str, action: str, **fields: object) -> bytes:
        """A call in the query protocol of STS and IAM, answered in XML."""
        form = request_target(
            "", {"Action": action, "Version": "2011-06-15" if service == "STS" else "2010-05-08", **fields}
        )
        headers = {"Content-Type": "application/x-www-form-urlencoded; charset=utf-8"}
        return self.call(action, service, body=form[1:].encode(), headers=headers)[0]

    def logs(self, action: str, **fields: object) -> Json:
        headers = {"Content-Type": "application/x-amz-json-1.1", "X-Amz-Target": f"Logs_20140328.{action}"}
        return self.json(action, "CLOUDWATCH_LOGS", "POST", "/", without_none(**fields), **headers)

    def s3(
        self, action: str, method: str, bucket: str, target: str = "/", body: bytes | IO[bytes] = b"", **headers: str
    ) -> tuple[bytes, dict[str, str]]:
        if body and isinstance(body, bytes):  # bucket settings must carry a checksum
            headers["Content-MD5"] = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        return self.call(f"{action} on {bucket}", "S3", method, target, body, headers, bucket)


def aws_pages(fetch: Callable[[str | None], Json], key: str) -> Iterator[Any]:
    token, seen = None, set()
    while True:
        page = fetch(token)
        yield from conform(page.get(key) or [], "list[Json]", key)
        if not (token := page.get("nextToken")):
            return
        if str(token) in seen:
            raise PlatformError("AWS repeated a page token, so the listing would never end")
        seen.add(str(token))


@contextlib.contextmanager
def unless_absent() -> Iterator[None]:
    """Deleting what is already gone has succeeded."""
    try:
        yield
    except MicrovmError as error:
        if error.status != 404 and error.slug != "ResourceNotFoundException":
            raise


# ── Credentials ─────────────────────────────────────────────────────────────────────────────────
# The order, and each provider's rules, follow botocore's.

CONTAINER_HOSTS = ("169.254.170.2", "169.254.170.23", "fd00:ec2::23")


def parse_expiry(text: object) -> float:
    if not text:
        return FOREVER
    plain = re.sub(r"\.\d+", "", re.sub(r"(Z|UTC)$", "+00:00", str(text)))
    try:
        moment = datetime.datetime.fromisoformat(plain)
    except ValueError:
        raise CredentialsError(f"{text!r:.60} is not an ISO 8601 expiry time") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.timezone.utc)).timestamp()


def _credentials_from(source: str, key_id: Any, secret: Any, token: Any, expiry: Any = None) -> Credentials:
    if not (key_id and secret and isinstance(key_id, str) and isinstance(secret, str)):
        raise CredentialsError(f"{source} gave an access key id without its secret, or no key at all")
    if not re.fullmatch(r"[^\s\"'#;/,]+", key_id.strip()):
        raise CredentialsError(f"the access key id from {source} holds quotes, spaces or a comment", "remove them")
    expires_at = expiry / 1000 if isinstance(expiry, int) else parse_expiry(expiry)
    return Credentials(key_id.strip(), secret.strip(), str(token or "").strip() or None, expires_at, source)


def _document_credentials(source: str, text: bytes) -> Credentials:
    try:
        fields = parse_json(text, source)
    except ProtocolError as error:
        raise CredentialsError(str(error)) from None
    token = fields.get("Token") or fields.get("SessionToken")
    return _credentials_from(
        source, fields.get("AccessKeyId"), fields.get("SecretAccessKey"), token, fields.get("Expiration")
    )


def _fetch(url: str, method: str, headers: Json, seconds: float) -> tuple[int, bytes]:
    origin, parts = Origin(url), urls.urlsplit(url)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    response = Pool(origin.dial, origin.host, keep=0).request(method, target, headers, b"", seconds)
    return response.status, response.read(MIB)


class CredentialChain:
    """Finds credentials as AWS's own tools do, and finds them again before they expire."""

    def __init__(self, region: Region, config: AwsConfig) -> None:
        self.region, self.config, self.lock = region, config, threading.Lock()
        self.current: Credentials | None = None
        self.refresh_at = 0.0

    def __call__(self) -> Credentials:
        with self.lock:
            if not self.current or time.time() >= self.refresh_at:
                try:
                    self.current = self._resolve()
                except MicrovmError:
                    if not self.current or self.current.expires_at < time.time() + 60:
                        raise
                left = self.current.expires_at - time.time()
                self.refresh_at = time.time() + (max(left - 900, left / 2) if left < FOREVER else 300)
            return self.current

    def _resolve(self) -> Credentials:
        name = self.config.name
        if (
            self.config.chosen
            and name not in self.config.keys
            and f"profile {name}" not in self.config.sections
            and name != "default"
        ):
            raise CredentialsError(
                f"the AWS profile {name!r} does not exist", "check AWS_PROFILE against ~/.aws/config"
            )
        found = self._environment() or self._profile(name, ()) or self._container() or self._instance()
        if not found:
            hint = "set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; --local needs no AWS account"
            raise CredentialsError("no AWS credentials were found", hint)
        if found.expires_at <= time.time():
            raise CredentialsError(f"the credentials from {found.source} have expired", "renew them")
        return found

    def _environment(self) -> Credentials | None:
        get = os.environ.get
        if not get("AWS_ACCESS_KEY_ID"):
            return None
        token = get("AWS_SECURITY_TOKEN") or get("AWS_SESSION_TOKEN")
        keys = get("AWS_ACCESS_KEY_ID"), get("AWS_SECRET_ACCESS_KEY"), token, get("AWS_CREDENTIAL_EXPIRATION")
        return _credentials_from("the environment", *keys)

    def _profile(self, name: str, visited: tuple[str, ...]) -> Credentials | None:
        profile = self.config.profile(name)
        if visited and "aws_access_key_id" in profile:  # a source profile's own keys come before its role
            return self._keys(name, profile)
        if "role_arn" in profile and "web_identity_token_file" not in profile:
            return self._assume_role(name, profile, visited)
        found = self._web_identity(profile, {} if visited else os.environ) or self._sso(name, profile)
        found = found or self._keys(name, self.config.keys.get(name, {}))
        if not found and "login_session" in profile:
            hint = "add a profile whose credential_process is `aws configure export-credentials --profile NAME`"
            raise CredentialsError(f"the profile {name!r} uses `aws login`, which this client cannot renew", hint)
        return found or self._process(profile) or self._keys(name, profile)

    @staticmethod
    def _keys(name: str, profile: Mapping[str, str]) -> Credentials | None:
        if "aws_access_key_id" not in profile:
            return None
        token = profile.get("aws_security_token") or profile.get("aws_session_token")
        return _credentials_from(
            f"the profile {name!r}", profile["aws_access_key_id"], profile.get("aws_secret_access_key"), token
        )

    def _sts(
        self, action: str, source: Credentials | None, role: str, session: str | None, **fields: object
    ) -> Credentials:
        aws = AwsClient(self.region, self.config, (lambda: source) if source else None)
        reply = aws.query(
            "STS", action, RoleArn=role, RoleSessionName=session or f"microvm-{int(time.time())}", **fields
        )
        values = (xml_value(reply, tag) for tag in ("AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration"))
        return _credentials_from(f"the role {role}", *values)

    def _assume_role(self, name: str, profile: Mapping[str, str], visited: tuple[str, ...]) -> Credentials:
        sources = {
            "environment": self._environment,
            "ecscontainer": self._container,
            "ec2instancemetadata": self._instance,
        }
        parent, kind = profile.get("source_profile"), profile.get("credential_source", "").lower()
        if "mfa_serial" in profile:
            hint = f"run `aws configure export-credentials --profile {name} --format env`, and export its output"
            raise CredentialsError(f"the profile {name!r} needs an MFA code, which this client does not ask for", hint)
        if name in visited or bool(parent) == (kind in sources):
            raise CredentialsError(f"the profile {name!r} needs one source_profile or credential_source, and no loop")
        if not (source := self._profile(parent, (*visited, name)) if parent else sources[kind]()):
            raise CredentialsError(f"the source of the profile {name!r}, {parent or kind}, has no credentials")
        extra = {"ExternalId": profile.get("external_id"), "DurationSeconds": profile.get("duration_seconds")}
        return self._sts("AssumeRole", source, profile["role_arn"], profile.get("role_session_name"), **extra)

    def _web_identity(self, profile: Mapping[str, str], environ: Mapping[str, str]) -> Credentials | None:
        names = ("web_identity_token_file", "role_arn", "role_session_name")
        path, role, session = (environ.get("AWS_" + name.upper()) or profile.get(name) for name in names)
        if not path:
            return None
        if not role:
            raise CredentialsError("a web identity token file is set without a role", "set AWS_ROLE_ARN or role_arn")
        token = read_text(path, CredentialsError).strip()
        return self._sts("AssumeRoleWithWebIdentity", None, role, session, WebIdentityToken=token)

    def _sso(self, name: str, profile: Mapping[str, str]) -> Credentials | None:
        if "sso_role_name" not in profile and "sso_account_id" not in profile:
            return None
        session = profile.get("sso_session")
        settings = {**profile, **self.config.sections.get(f"sso-session {session}", {})}
        if missing := [
            key for key in ("sso_start_url", "sso_region", "sso_role_name", "sso_account_id") if key not in settings
        ]:
            raise CredentialsError(f"the SSO profile {name!r} lacks {', '.join(missing)}", "run `aws configure sso`")
        aws = AwsClient(Region(settings["sso_region"]), self.config)
        query = {"role_name": settings["sso_role_name"], "account_id": settings["sso_account_id"]}
        try:
            header = {"x-amz-sso_bearer_token": self._sso_token(aws, session or settings["sso_start_url"])}
            reply = aws.json(
                "GetRoleCredentials", "SSO", "GET", request_target("/federation/credentials", query), None, **header
            )
        except (CredentialsError, ProtocolError, PlatformError) as error:
            message = f"the SSO login for the profile {name!r} is missing or has expired ({error}); run `aws sso login`"
            raise CredentialsError(message, f"run `aws sso login --profile {name}`") from error
        role = conform(reply.get("roleCredentials"), "Json", "roleCredentials")
        return _credentials_from(
            "SSO", *map(role.get, ("accessKeyId", "secretAccessKey", "sessionToken", "expiration"))
        )

    @staticmethod
    def _sso_token(aws: AwsClient, key: str) -> str:
        name = hashlib.sha1(key.encode(), usedforsecurity=False).hexdigest()
        path = os.path.expanduser(f"~/.aws/sso/cache/{name}.json")
        cached = parse_json(read_text(path, CredentialsError), "the SSO cache")
        grant = {name: cached.get(name) for name in ("clientId", "clientSecret", "refreshToken")}
        if parse_expiry(cached.get("expiresAt")) > time.time() + 60:
            return str(cached.get("accessToken"))
        if not all(grant.values()) or parse_expiry(cached.get("registrationExpiresAt")) < time.time():
            raise CredentialsError("the cached token has expired")
        fresh = aws.json("CreateToken", "SSO_OIDC", "POST", "/token", {**grant, "grantType": "refresh_token"})
        until = time.gmtime(time.time() + conform(fresh.get("expiresIn"), "int", "expiresIn"))
        cached |= without_none(accessToken=fresh.get("accessToken"), refreshToken=fresh.get("refreshToken"))
        with contextlib.suppress(OSError), replacing(path, 0o600) as file:
            file.write(json.dumps({**cached, "expiresAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", until)}).encode())
        return str(cached["accessToken"])

    @staticmethod
    def _process(profile: Mapping[str, str]) -> Credentials | None:
        if not (command := profile.get("credential_process")):
            return None
        try:
            done = subprocess.run(
                command if os.name == "nt" else shlex.split(command), capture_output=True, check=False
            )
        except (OSError, ValueError) as error:
            raise CredentialsError(f"cannot run credential_process: {error}") from error
        if done.returncode:
            raise CredentialsError(
                f"credential_process failed: {printable(done.stderr.decode(errors='replace'))[-500:]}"
            )
        found = _document_credentials("credential_process", done.stdout)
        if parse_json(done.stdout).get("Version") != 1:
            raise CredentialsError('credential_process must print "Version": 1')
        return found

    @staticmethod
    def _container() -> Credentials | None:
        get = os.environ.get
        relative = get("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
        if not (
            url := f"http://{CONTAINER_HOSTS[0]}{relative}" if relative else get("AWS_CONTAINER_CREDENTIALS_FULL_URI")
        ):
            return None
        if not ((origin := Origin(url)).secure or origin.near or origin.name in CONTAINER_HOSTS):
            raise CredentialsError(
                f"container credentials come only over https, loopback or ECS's address, not {origin.name}"
            )
        path = get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")
        token = read_text(path, CredentialsError).strip() if path else get("AWS_CONTAINER_AUTHORIZATION_TOKEN")
        backoff = Backoff(4, 10)
        while True:
            try:
                status, body = _fetch(url, "GET", without_none(Authorization=token), 2)
                if status == 200:
                    return _document_credentials("the container endpoint", body)
                raise connection_lost(f"HTTP {status}")
            except RetryableError as error:
                backoff.pause(CredentialsError(f"the container endpoint gave no credentials: {error}"))

    def _instance(self) -> Credentials | None:
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            return None
        over_ipv6 = (self.config.setting("ec2_metadata_service_endpoint_mode") or "").lower() == "ipv6"
        default = "http://[fd00:ec2::254]" if over_ipv6 else "http://169.254.169.254"
        base = (self.config.setting("ec2_metadata_service_endpoint") or default).rstrip("/") + "/latest/"
        folder = base + "meta-data/iam/security-credentials/"
        with contextlib.suppress(RetryableError):
            try:
                status, token = _fetch(base + "api/token", "PUT", {"X-aws-ec2-metadata-token-ttl-seconds": 21600}, 1)
            except RetryableError as error:
                if not error.maybe_done:
                    raise
                status, token = 0, b""  # in a container, the token's reply may run out of hops
            if status != 200 and self.config.is_set("ec2_metadata_v1_disabled"):
                return None
            headers = {"X-aws-ec2-metadata-token": token.decode("latin-1")} if status == 200 else {}
            status, role = _fetch(folder, "GET", headers, 1)
            if status == 200:
                document = _fetch(folder + url_quote(role.decode("latin-1").strip()), "GET", headers, 1)[1]
                return _document_credentials("the instance role", document)
        return None


def connect_aws(region: Region) -> AwsClient:
    config = AwsConfig()
    return AwsClient(region, config, CredentialChain(region, config))


# ── Globs ───────────────────────────────────────────────────────────────────────────────────────


def _escape_range(found: re.Match[str]) -> str:
    return "-".join(re.escape(end) for end in found.groups() if end)


def glob_pattern(glob: str, star_crosses_folders: bool = True) -> str:
    """`*`, `?`, `**`, `[a-z]`, `{a,b}` and backslash escapes. Only .dockerignore's stars stop at a slash."""
    one, depth, parts = "." if star_crosses_folders else "[^/]", 0, []
    for token in re.findall(r"(?:(?<![^/{,])\*\*/)+|\*+|\[[!^]?\]?[^\]]*\]|\\.|.", glob, re.DOTALL):
        braces = star_crosses_folders and (token == "{" or (depth and token in "},"))
        if token[0] == "*":
            parts.append("(?:.*/)?" if token[-1] == "/" else one + "*" if token == "*" else ".*")
        elif token[0] == "[" and len(token) > 2:
            negated = token[1] in "!^"
            parts.append(
                "[" + "^" * negated + re.sub(r"(?s)(.)(?:-(.))?", _escape_range, token[1 + negated : -1]) + "]"
            )
        elif braces:
            depth += {"{": 1, "}": -1, ",": 0}[token]
            parts.append({"{": "(?:", "}": ")", ",": "|"}[token])
        else:
            depth += token[0] == "["  # a bracket that never closes
            parts.append(one if token == "?" else re.escape(token[-1]))
    with contextlib.suppress(re.error, RecursionError):
        if not depth:
            return re.compile("".join(parts)).pattern
    raise InvalidArgError(f"{glob!r} is not a valid glob: a bracket or brace is open, or a range is reversed")


def any_glob(globs: Iterable[str]) -> re.Pattern[str]:
    if isinstance(globs, str):
        raise InvalidArgError("globs must be a list of patterns, not one string")
    patterns = [f"(?:{glob_pattern(glob.removeprefix('./').rstrip('/'))})" for glob in globs]
    return re.compile("|".join(patterns) or "(?!)", re.DOTALL)


def is_env_file(name: str) -> bool:
    """A dotenv file that may hold secrets, as opposed to its checked-in example."""
    first, *suffixes = name.lower().split(".")[1:] or [""]
    return name[:1] == "." and first == "env" and not {"example", "sample", "template", "dist", "tpl"} & set(suffixes)


# ── Dockerfiles ─────────────────────────────────────────────────────────────────────────────────

DNF = "RUN dnf install -y --setopt=install_weak_deps=0 {} && dnf clean all"
# The task's own python3 may be old or missing, so find or install one and pin the daemon to it.
PYTHON_SCRIPT = r"""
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
ENSURE_PYTHON = "RUN " + " ".join(PYTHON_SCRIPT.split())
PROJECT_KINDS = {  # lockfile: its manifest, the packages, the install, and how a command in any folder finds the result
    "uv.lock": (
        "pyproject.toml",
        "python3.12 python3.12-pip",
        "python3.12 -m pip install uv && uv sync --locked --no-install-project",
        f"ENV UV_PROJECT_ENVIRONMENT=/project/.venv PATH=/project/.venv/bin:{SYSTEM_PATH}",
    ),
    "package-lock.json": (
        "package.json",
        "nodejs22 nodejs22-npm",
        "npm ci && ln -s /project/node_modules /node_modules",
        f"ENV PATH=/project/node_modules/.bin:{SYSTEM_PATH}",
    ),
    "Cargo.lock": (
        "Cargo.toml",
        "cargo",
        "mkdir src && touch src/lib.rs && cargo fetch --locked && rm -r src",
        "ENV CARGO_HOME=/root/.cargo",
    ),
}


@record
class BaseImage:
    """AWS's managed base, and the FROM that goes with it."""

    name: str = BASE_IMAGE
    docker_ref: str = BASE_REF
    working_dir: str = ""

    al2023 = staticmethod(lambda: BaseImage())
    from_dockerfile = staticmethod(lambda text: BaseImage(BASE_IMAGE, _final_stage(text)[0][1].split()[0]))


def _clean_dockerfile(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip() + "\n"


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    """Each instruction's upper-case keyword and its arguments, with continuations joined and heredocs passed over."""
    text, pending = _clean_dockerfile(text), ""
    escape = "`" if re.match(r"(#.*=.*\n)*#\s*escape\s*=\s*`", text, re.IGNORECASE) else "\\"
    lines = iter(text.split("\n"))
    for line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        pending += line.rstrip().removesuffix(escape)
        if line.rstrip().endswith(escape):
            continue
        word, rest = [*pending.split(None, 1), "", ""][:2]
        unquoted = re.sub(r"""(?<![<-])("[^"]*"|'[^']*')|\$\(\(.*?\)\)""", "", rest)
        for marker in (
            re.findall(r"""(?:^|\s)\d?<<-?["']?(\w+)""", unquoted) if word.upper() in ("RUN", "COPY", "ADD") else ()
        ):
            if marker not in map(str.strip, lines):
                raise InvalidArgError(f"the Dockerfile's heredoc {marker} never ends")
        yield word.upper(), rest.strip()
        pending = ""
    if pending:
        raise InvalidArgError("the Dockerfile ends in the middle of a continued line")


def _final_stage(text: str) -> list[tuple[str, str]]:
    """The last stage's instructions, after those of any earlier stage that it is built on."""
    stages: dict[str, list[tuple[str, str]]] = {}
    stage = None
    for word, rest in _instructions(text):
        if word == "FROM" and (names := [name for name in rest.split() if not name.startswith("--")]):
            stage = list(stages.get(names[0].lower(), [("FROM", " ".join(names))]))
            stages[names[-1].lower()] = stage
        elif stage is not None:
            stage.append((word, rest))
    if stage is None:
        raise InvalidArgError(f"the Dockerfile, which starts {text[:30]!r}, has no FROM line")
    return stage


def _stage_env(stage: Sequence[tuple[str, str]]) -> dict[str, str]:
    env: dict[str, str] = {}
    for rest in (rest for word, rest in stage if word == "ENV"):
        with contextlib.suppress(ValueError, IndexError):
            words = shlex.split(rest)
            env |= (
                dict(word.partition("=")[::2] for word in words) if "=" in words[0] else {words[0]: " ".join(words[1:])}
            )
    return env


def _installs_daemon(stage: Sequence[tuple[str, str]]) -> bool:
    return any(word in ("COPY", "ADD") and re.search(r'(^|[\s"]|\./)agentd[\s"]', rest) for word, rest in stage)


def _daemon_lines(port: int, workdir: str | None, layers: Sequence[str] = ()) -> str:
    lines = ["COPY agentd /agentd", "RUN chmod 0755 /agentd", *layers]
    if workdir:
        check_text("the workdir", workdir, r"/[\w./@+-]*", "an absolute path of letters, digits and ./@+-_")
        lines += [f"RUN mkdir -p {workdir}", f"WORKDIR {workdir}"]
    lines += [
        f"ENV AGENTD_PORT={check_whole('the port', port, 1, 65535)}",
        "ENV AGENTD_BIND=0.0.0.0",
        "ENV AGENTD_LOG=info",
    ]
    return "\n".join([*lines, f"EXPOSE {port}", "ENTRYPOINT []", 'CMD ["/agentd"]', ""])


def default_dockerfile(
    *, base: str = BASE_REF, port: int = DEFAULT_PORT, workdir: str | None = WORKSPACE, layers: Sequence[str] = ()
) -> str:
    """The Dockerfile of a plain build. AWS's base has no Python, so it installs one."""
    check_text("the base image", base, r"\w[\w./:@-]*", "an image reference")
    python = DNF.format("python3 tar gzip") if base.partition("@")[0] == BASE_REF else ENSURE_PYTHON
    return f"FROM {base}\n" + _daemon_lines(port, workdir, [python, *layers])


def wrap_dockerfile(
    task_dockerfile: str, *, port: int | None = None, workdir: str | None = None, inherit_workdir: bool = False
) -> str:
    """A task's Dockerfile with the daemon added as its CMD. One that has the daemon is returned as it is."""
    text, stage = _clean_dockerfile(task_dockerfile), _final_stage(task_dockerfile)
    if inherit_workdir and not workdir and "WORKDIR" not in dict(stage):
        raise InvalidArgError("inherit_workdir is set, and the Dockerfile has no WORKDIR")
    if _installs_daemon(stage):
        return text
    return text + "USER root\n" + _daemon_lines(port or DEFAULT_PORT, workdir, [ENSURE_PYTHON])


def complete_dockerfile(text: str, port: int, needs_python: bool) -> str:
    """Refuse what would cost a failed build, and add what a Dockerfile written for upstream's daemon lacks."""
    text, stage = _clean_dockerfile(text), _final_stage(text)
    last, env = dict(stage), _stage_env(stage)
    faults = {
        "never copies agentd in": not _installs_daemon(stage),
        'needs CMD ["/agentd"]': "CMD" not in last,
        "has an ENTRYPOINT, which would run instead of the daemon": last.get("ENTRYPOINT", "[]").replace(" ", "")
        != "[]",
        f"must set ENV AGENTD_PORT={port}, the port that AWS will call": env.get("AGENTD_PORT", "9000") != str(port),
        "sets AGENTD_SSE_KEEPALIVE_SECS to 60 or more, which makes live streams look dead": bool(
            re.fullmatch(r"0*([6-9]\d|[1-9]\d{2,})", env.get("AGENTD_SSE_KEEPALIVE_SECS", ""))
        ),
    }
    if found := [fault for fault, holds in faults.items() if holds]:
        hint = "start from `microvm dockerfile`, or add the daemon to yours with `microvm dockerfile --wrap FILE`"
        raise InvalidArgError(f"the Dockerfile {'; and '.join(found)}", hint)
    if needs_python and ENSURE_PYTHON not in text and DNF.format("python3 tar gzip") not in text:
        text += f"USER root\n{ENSURE_PYTHON}\nUSER {last['USER']}\n" if "USER" in last else ENSURE_PYTHON + "\n"
    return text if "AGENTD_BIND" in env else text + "ENV AGENTD_BIND=0.0.0.0\n"


# ── Images ──────────────────────────────────────────────────────────────────────────────────────


@record
class Image:
    identifier: str
    name: str
    state: str
    version: str
    size: SizeClass
    build_log_group: str
    log_stream: str | None = None


@record
class EnsuredImage:
    image: Image
    reused: bool
    uploaded: bool
    artifact_uri: str
    warnings: list[str]


@record
class RunHookTimeout:
    seconds: int
    MAX_SECS = 60


@record
class BuildHookTimeout:
    seconds: int
    MAX_SECS = 3600


def provision_agentd(
    version: str | None = None, state_dir: PathLike | None = None, binary: PathLike | None = None
) -> bytes:
    """The daemon to bake in: `binary`, else $MICROVM_AGENTD, else the agentd.py beside this file."""
    if version not in (None, __version__):
        raise InvalidArgError(f"this client carries daemon {__version__} and downloads no other; pass a file")
    path = binary or os.environ.get("MICROVM_AGENTD") or daemon_path()
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        message = f"cannot read {os.fspath(path)}: {error.strerror}"
        raise PreconditionError(
            message, "give a daemon file or nothing; `build` takes a directory by --context or --project"
        ) from error


def check_daemon(content: bytes, arch: str) -> bytes:
    if content.startswith(b"\x7fELF"):
        if content[18:20] != {"arm64": b"\xb7\0", "x86_64": b"\x3e\0"}[arch]:
            raise PreconditionError(f"the daemon binary is not built for {arch}", "omit it to use agentd.py")
        return content
    if not (script := content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")).startswith(b"#!"):
        raise PreconditionError(
            "the daemon is neither a script with a #! line nor a Linux binary", "omit it to use agentd.py"
        )
    return script


def _project_files(folder: PathLike) -> tuple[dict[str, str], list[str]]:
    """A project's manifest and lockfile, and the Dockerfile lines that install from them."""
    present = [
        lock
        for lock, (manifest, *_) in PROJECT_KINDS.items()
        if all(os.path.isfile(os.path.join(folder, name)) for name in (lock, manifest))
    ]
    if len(present) != 1:
        pairs = ", ".join(f"{kind[0]} with {lock}" for lock, kind in PROJECT_KINDS.items())
        message = f"{os.fspath(folder)} has {len(present)} dependency pairs and needs exactly one of: {pairs}"
        raise PreconditionError(
            message, "make the lockfile (uv lock, npm install, cargo generate-lockfile), or use --dockerfile"
        )
    lock = present[0]
    manifest, packages, install, env = PROJECT_KINDS[lock]
    layers = [
        DNF.format(packages),
        f"COPY {manifest} {lock} /project/",
        f"RUN cd /project && {install}",
        env,
        ENSURE_PYTHON,
    ]
    return {name: os.path.join(folder, name) for name in (manifest, lock)}, layers


def _ignore_rules(folder: PathLike) -> list[tuple[bool, re.Pattern[str]]]:
    """Each .dockerignore line as (whether it keeps, what it matches). The last match decides."""
    import posixpath

    paths = (os.path.join(folder, name) for name in ("Dockerfile.dockerignore", ".dockerignore"))
    path, rules = next(filter(os.path.isfile, paths), None), []
    for line in read_text(path).split("\n") if path else ():
        if not line.startswith("#") and (glob := line.strip().removeprefix("!").strip()):
            pattern = glob_pattern(posixpath.normpath(glob).lstrip("/"), star_crosses_folders=False)
            rules.append((line.strip()[0] == "!", re.compile(f"(?:{pattern})(/.*)?", re.DOTALL)))
    return rules


def _context_files(folder: PathLike, warnings: list[str]) -> dict[str, str]:
    """A build context by zip name; a folder's ends in a slash."""
    rules, files, pending, total = _ignore_rules(folder), {}, [""], 0
    left_out: dict[str, list[str]] = {
        "symlinks and special files": [],
        "secrets (keep one with !NAME in .dockerignore)": [],
    }
    while pending:
        for item in list(os.scandir(os.path.join(folder, prefix := pending.pop()))):
            name, is_folder = prefix + item.name, item.is_dir(follow_symlinks=False)
            kept = next((keeps for keeps, pattern in reversed(rules) if pattern.fullmatch(name)), None)
            if is_folder and (kept is not False or any(keeps for keeps, _ in rules)):
                pending.append(name + "/")
            if kept is False or name in ("Dockerfile", ".dockerignore", "Dockerfile.dockerignore"):
                continue
            secret = not is_folder and not kept and is_env_file(item.name)
            if secret or not (is_folder or item.is_file(follow_symlinks=False)):
                list(left_out.values())[secret].append(name)
                continue
            files[name + "/" * is_folder] = item.path
            if (total := total + item.stat().st_size) > MAX_CONTEXT_BYTES:
                raise InvalidArgError(
                    f"the build context passes 5 GiB at {name}", "list large folders in .dockerignore"
                )
    warnings += [
        f"left out of the build context, as {why}: {some_of(sorted(names))}" for why, names in left_out.items() if names
    ]
    return files


class Recipe:
    """Everything that an image is built from, checked. Making one calls nothing and costs nothing."""

    def __init__(
        self,
        *,
        binary: bytes | None = None,
        dockerfile: str | None = None,
        context_dir: PathLike | None = None,
        project_dir: PathLike | None = None,
        size: SizeClass | None = None,
        arch: str = "arm64",
        port: int = DEFAULT_PORT,
        base_image: BaseImage | None = None,
        base_image_version: str | None = None,
        repair_guest_identity: bool = False,
        inherit_workdir: bool = False,
        run_hook_timeout: RunHookTimeout | None = None,
        build_hook_timeout: BuildHookTimeout | None = None,
        tags: Mapping[str, str] | None = None,
        log_group: str | None = None,
        log_stream: str | None = None,
    ) -> None:
        if not isinstance(dockerfile, (str, type(None))) or not isinstance(size, (SizeClass, type(None))):
            raise InvalidArgError("dockerfile takes the file's text, and size a SizeClass")
        self.arch = check_text("the architecture", arch, "arm64|x86_64", "arm64 or x86_64")
        self.size = size or SizeClass()
        self.base = base_image or BaseImage()
        self.port = check_whole("the port", port, 1, 65535)
        self.base_version, self.repair = check_shape("version", base_image_version), repair_guest_identity
        self.run_timeout = check_whole("run_hook_timeout", run_hook_timeout.seconds if run_hook_timeout else 30, 1, 60)
        self.build_timeout = check_whole(
            "build_hook_timeout", build_hook_timeout.seconds if build_hook_timeout else 30, 1, 3600
        )
        self.log_group, self.log_stream = check_logging(log_group, log_stream)
        self.tags, self.warnings = _check_tags(tags or {}), list[str]()
        self.daemon = check_daemon(provision_agentd() if binary is None else bytes(binary), arch)
        with local_files("read the build context"):
            self.files = _context_files(context_dir, self.warnings) if context_dir else {}
        if {"agentd", "agentd/"} & self.files.keys():
            raise InvalidArgError("the build context has its own `agentd`", "rename it, or list it in .dockerignore")
        pair, layers = _project_files(project_dir) if project_dir else ({}, [])
        self.files |= pair
        if context_dir:
            task = read_text(os.path.join(context_dir, "Dockerfile")) if dockerfile is None else dockerfile
            dockerfile = wrap_dockerfile(task, port=port, inherit_workdir=inherit_workdir)
        elif dockerfile is None:
            dockerfile = default_dockerfile(
                base=self.base.docker_ref, port=port, workdir="/project" if pair else WORKSPACE, layers=layers
            )
        if pair and (lockfile := list(pair)[1]) not in dockerfile:
            raise InvalidArgError(f"the Dockerfile never mentions {lockfile}, so it would bake no dependencies")
        self.dockerfile = complete_dockerfile(
            dockerfile, port, needs_python=b"python" in self.daemon.partition(b"\n")[0][:80]
        )

    def _members(self) -> Iterator[tuple[str, int, IO[bytes]]]:
        import io

        yield "Dockerfile", 0o100644, io.BytesIO(self.dockerfile.encode())
        yield "agentd", 0o100755, io.BytesIO(self.daemon)
        for name, path in sorted(self.files.items()):
            if name.encode(errors="replace").decode() != name:
                raise InvalidArgError(f"the name {printable(name)} is not UTF-8", "list it in .dockerignore")
            if name.endswith("/"):
                yield name, 0o40755, io.BytesIO()
                continue
            with open(path, "rb") as file:
                runs = os.name == "nt" or os.fstat(file.fileno()).st_mode & 0o100
                yield name, 0o100755 if runs else 0o100644, file

    def digest(self) -> str:
        """Twelve hex digits that change with anything that changes the image, and with no file's date."""
        settings = [self.size.baseline_mib, self.arch, self.port, self.base.name, self.base_version, self.repair]
        settings += [self.run_timeout, self.build_timeout, self.log_group, self.log_stream]
        with local_files("read the build context"):
            members = [[name, mode, sha256_hex(file)] for name, mode, file in self._members()]
        return sha256_hex(json.dumps([settings, members]).encode())[:12]

    def name(self, prefix: str) -> str:
        return f"{re.sub(r'[^A-Za-z0-9_-]+', '-', prefix).strip('-')[:51] or 'microvm'}-{self.digest()}"

    def write_zip(self, target: IO[bytes]) -> None:
        """The same bytes for the same inputs: fixed order, dates and creator."""
        import zipfile

        with local_files("pack the build context"), zipfile.ZipFile(target, "w") as archive:
            for name, mode, file in self._members():
                info = zipfile.ZipInfo(name, (1980, 1, 1, 0, 0, 0))
                info.create_system, info.external_attr, info.compress_type = 3, mode << 16, zipfile.ZIP_DEFLATED
                info.file_size = file.seek(0, os.SEEK_END)
                file.seek(0)
                with archive.open(info, "w") as member:
                    shutil.copyfileobj(file, member, CHUNK)

    def request(self, region: Region, name: str, uri: str, role: str) -> Json:
        """CreateMicrovmImage's body. A build is three VMs, so a log stream gets a suffix of its own."""

        def enabled(seconds: int, *hooks: str) -> Json:
            return dict.fromkeys(hooks, "ENABLED") | {f"{hook}TimeoutInSeconds": seconds for hook in hooks}

        hooks = {"port": self.port, "microvmHooks": enabled(self.run_timeout, "run", "resume", "suspend", "terminate")}
        stream = self.log_stream and f"{self.log_stream}/{fresh_id()}"
        return without_none(
            name=name,
            baseImageArn=region.arn("aws", f"microvm-image:{self.base.name}"),
            baseImageVersion=self.base_version,
            buildRoleArn=role,
            codeArtifact={"uri": uri},
            cpuConfigurations=[{"architecture": ARCHITECTURES[self.arch]}],
            resources=[{"minimumMemoryInMiB": self.size.baseline_mib}],
            hooks={**hooks, "microvmImageHooks": enabled(self.build_timeout, "ready", "validate")},
            additionalOsCapabilities=["ALL"] if self.repair else None,
            tags=self.tags or None,
            logging=self.log_group and {"cloudWatch": without_none(logGroup=self.log_group, logStream=stream)},
            clientToken=f"create-{name}-{fresh_id()}",
        )


def check_logging(group: str | None, stream: str | None) -> tuple[str | None, str | None]:
    if stream is not None and group is None:
        raise InvalidArgError("a log stream needs a log group")
    return check_shape("log group", group), check_shape("log stream", stream)


def _check_tags(tags: Mapping[str, str]) -> dict[str, str]:
    for key, value in tags.items():
        if not re.fullmatch(r"(?!aws:)[\w .:/=+@-]{1,128}\0[\w .:/=+@-]{0,256}", f"{key}\0{value}"):
            raise InvalidArgError(
                f"the tag {key!r} takes up to 128, and its value 256, letters, digits, spaces and _.:/=+-@"
            )
    return dict(tags)


# ── State ───────────────────────────────────────────────────────────────────────────────────────
# The ledger, names and history are in upstream's formats, with added keys that upstream ignores.
# Files are replaced whole and locks die with their process, so kill -9 leaves a readable directory.

PENDING_LAUNCH = "launch:"
# What a ledger can name, by how its identifier starts, in the order of deletion.
KINDS = {"launch": PENDING_LAUNCH, "microvm": "", "image": "arn:", "artifact": "s3://", "log-group": "/"}
BILLING_VM = ("launch", "microvm")


def resource_kind(identifier: str) -> str:
    return next((kind for kind, prefix in KINDS.items() if prefix and identifier.startswith(prefix)), "microvm")


def state_root(state_dir: PathLike | None) -> str:
    chosen = state_dir or os.environ.get("MICROVM_STATE_DIR") or os.path.join("~", ".microvm", "runs")
    return os.path.abspath(os.path.expanduser(chosen))


def save_json(path: str, value: object, indent: int | None = 2) -> None:
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with replacing(path, 0o600) as file:
            file.write(json.dumps(value, indent=indent).encode() + b"\n")
    except OSError as error:
        raise PreconditionError(f"cannot write {path}: {error.strerror}", "pass a writable --state-dir") from error


def saved_json(path: str) -> Json | None:
    """None if the file is absent, and an empty object if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return parse_json(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ProtocolError):
        return {}


def _json_files(folder: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(".json")]
    return []


def remove_file(path: str) -> bool:
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


class _Lock:
    """A lock between processes and threads."""

    def __init__(self, root: str, name: str) -> None:
        self.path = os.path.join(root, "locks", name)
        self.file: IO[bytes] | None = None

    def acquire(self, patience: float = 0) -> bool:
        deadline = time.monotonic() + patience
        try:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            while not self._attempt():
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.005)
        except OSError as error:
            raise PreconditionError(
                f"cannot write {self.path}: {error.strerror}", "pass a writable --state-dir"
            ) from error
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
                self.file = file
                return True
        file.close()
        return False

    def release(self) -> None:
        if self.file:
            remove_file(self.path)
            self.file.close()
            self.file = None


class Ledger:
    """What one run made and has not seen deleted. A thing is written down before the call that makes it."""

    def __init__(self, root: str, place: str, path: str | None = None) -> None:
        run_id = f"{int(time.time())}-{os.getpid()}{int(fresh_id(), 16) % 10**6:06}"
        self.root, self.path = root, path or os.path.join(root, f"{run_id}.json")
        self.run_id = os.path.basename(self.path).removesuffix(".json")
        blank = dict.fromkeys(("imageIdentifier", "imageName", "microvmId"))
        saved = saved_json(path) if path else None
        self.fields: Json = {"runId": self.run_id, "region": place, **blank, "leaked": [], **(saved or {})}
        well_formed = isinstance(self.leaked, list) and all(
            isinstance(item, str) for item in (*self.leaked, self.place)
        )
        if saved == {} or not well_formed:
            self.fields |= {"unreadable": True, "leaked": [], "region": ""}
        self.lock = _Lock(root, f"run-{self.run_id}")  # held while the run's own process is at work

    leaked = property(lambda self: self.fields["leaked"])
    place = property(lambda self: self.fields["region"])

    @staticmethod
    def read_all(root: str, folder: str = "") -> list[Ledger]:
        return [Ledger(root, "", path) for path in _json_files(os.path.join(root, folder))]

    @staticmethod
    def for_vm(root: str, microvm_id: str) -> Ledger | None:
        return next((run for run in reversed(Ledger.read_all(root)) if run.fields["microvmId"] == microvm_id), None)

    def note(self, made: Iterable[str] = (), gone: Iterable[str] = (), **fields: object) -> None:
        """Record what exists. A failure to write is ignored, so that it never stops a teardown."""
        with contextlib.suppress(PreconditionError):
            self._write(list(made), set(gone), fields)

    def intend(self, made: Sequence[str], **fields: object) -> None:
        """Record what is about to be made, or raise so that it is not."""
        before = self.fields
        try:
            self._write(made, set(), fields)
        except PreconditionError:
            self.fields = before
            raise

    def _write(self, made: Sequence[str], gone: set[str], fields: Json) -> None:
        leaked = [item for item in dict.fromkeys([*self.leaked, *made]) if item not in gone]
        self.fields = {**self.fields, **fields, "leaked": leaked}
        if not self.of("launch"):
            self.fields.pop("launchRequest", None)
        if not leaked:
            remove_file(self.path)
            self.lock.release()
            return
        if made and not self.lock.file:
            self.lock.acquire()
        save_json(self.path, self.fields)

    def of(self, *kinds: str) -> list[str]:
        return [item for kind in KINDS if kind in kinds for item in self.leaked if resource_kind(item) == kind]

    def in_use(self) -> bool:
        with contextlib.suppress(PreconditionError):
            if os.path.exists(self.lock.path) and not self.lock.acquire():
                return True
        self.lock.release()
        return False

    def shown(self) -> Json:
        return {key: value for key, value in self.fields.items() if key != "launchRequest"}  # it holds the token


@record
class TunnelIdentity:
    """What a launcher keeps in order to verify its VM: its own secret and the VM's public key, in base64."""

    host_seed: str
    vm_public_key: str

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"[A-Za-z0-9+/]{43}=", str(key)) for key in (self.host_seed, self.vm_public_key)):
            raise InvalidArgError("the host seed and the VM's public key come together, each 32 bytes in base64")


def check_vm_name(name: str) -> str:
    return check_text(
        "a VM name", name, r"(?!microvm-|mvm-)[\w-]{1,128}", "up to 128 letters, digits, - or _, not starting microvm-"
    )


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
        self.region, self.at = str(self.region), self.at or int(time.time())

    @property
    def tunnel_identity(self) -> TunnelIdentity | None:
        seed, key = self.identity_host_seed, self.identity_vm_public_key
        return TunnelIdentity(seed, key) if seed and key else None

    @staticmethod
    def from_dict(fields: Json) -> NameRecord:
        try:
            return from_json(NameRecord, fields)
        except ProtocolError as error:
            raise InvalidArgError(f"not a name record: {error}") from None

    @staticmethod
    def for_sandbox(name: str, sandbox: Any) -> NameRecord:
        if not sandbox.session:
            raise PreconditionError("the sandbox has no VM to name")
        found: NameRecord = sandbox.session.name_record(name)
        return found

    def to_dict(self) -> Json:
        """The registry file's JSON, secrets included."""
        return without_none(**to_json(self))


class NameRegistry:
    """One owner-only file per name, under <state>/names."""

    def __init__(self, state_dir: PathLike | None = None) -> None:
        self.root = state_root(state_dir)
        self.directory = os.path.join(self.root, "names")

    def path(self, name: str) -> str:
        return os.path.join(self.directory, check_vm_name(name) + ".json")

    def get(self, name: str) -> NameRecord | None:
        if (fields := saved_json(self.path(name))) is None:
            return None
        try:
            return NameRecord.from_dict(fields)
        except InvalidArgError as error:
            message = f"{self.path(name)} is damaged: {error}"
            raise PreconditionError(message, f"remove it with `microvm names --delete {name}`") from None

    def require(self, name: str) -> NameRecord:
        if found := self.get(name):
            return found
        hint = "`microvm names` lists them; `microvm run --keep --vm-name NAME` makes one"
        raise PreconditionError(f"no VM is named {name!r} in {self.directory}", hint)

    def list(self) -> Sequence[NameRecord]:
        records = []
        for path in _json_files(self.directory):
            with contextlib.suppress(MicrovmError):
                records.append(self.require(os.path.basename(path)[:-5]))
        return records

    def put(self, record: NameRecord) -> None:
        save_json(self.path(record.name), record.to_dict())

    def register(self, name: str, sandbox: Any) -> NameRecord:
        """Name a sandbox's VM, which from then on counts as kept on purpose."""
        record = NameRecord.for_sandbox(name, sandbox)
        with self.claim(name, record.microvm_id):
            self.put(record)
        sandbox.keep()
        return record

    def import_record(self, record: NameRecord, session: Any) -> bool:
        """Register a record once its VM has accepted its token. True if it replaced one for the same VM."""
        with self.claim(record.name, record.microvm_id):
            session.download_file("/dev/null")
            replaced = os.path.exists(self.path(record.name))
            self.put(record)
        return replaced

    def refresh(self, record: NameRecord) -> None:
        """Save what a session learned, unless the name has gone or moved meanwhile."""
        with contextlib.suppress(MicrovmError), self.claim(record.name, record.microvm_id):
            if os.path.exists(self.path(record.name)):
                self.put(record)

    def delete(self, name: str) -> bool:
        path, lock = self.path(name), _Lock(self.root, f"name-{name}")
        with contextlib.suppress(PreconditionError):
            lock.acquire(patience=1)
        removed = remove_file(path)
        lock.release()
        return removed

    def release_by_vm(self, microvm_id: str) -> Sequence[str]:
        return [record.name for record in self.list() if record.microvm_id == microvm_id and self.delete(record.name)]

    @contextlib.contextmanager
    def claim(self, name: str, microvm_id: str | None = None) -> Iterator[None]:
        """Hold a name that is free, or is this VM's, so that two launches cannot both take it."""
        path, lock = self.path(name), _Lock(self.root, f"name-{name}")
        if not lock.acquire():
            raise NameTakenError(f"another process is launching a VM named {name!r}", "pick another name", holder=None)
        try:
            holder = saved_json(path)
            if holder is not None and (not microvm_id or holder.get("microvmId") != microvm_id):
                message = f"the name {name!r} belongs to {holder.get('microvmId') or 'a damaged record'} ({path})"
                hint = f"pick another name, or free it with `microvm terminate {name}`"
                raise NameTakenError(message, hint, holder=holder.get("microvmId"))
            yield
        finally:
            lock.release()


class History:
    """What was asked of one VM and what came back, one JSON line each. Failing to write fails nothing."""

    def __init__(self, root: str, microvm_id: str) -> None:
        self.path = os.path.join(root, "history", check_shape("MicroVM id", microvm_id) + ".jsonl")
        self.lock = _Lock(root, f"history-{microvm_id}")

    def append(self, event: str, **fields: object) -> None:
        with contextlib.suppress(OSError, PreconditionError):
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            self.lock.acquire(patience=2)
            with open(self.path, "a+b") as file:
                file.seek(0)
                earlier = file.read()
                torn = earlier[-1:] not in (b"", b"\n")
                line = {"seq": earlier.count(b"\n") + torn, "at": int(time.time()), "event": event, **fields}
                file.write(b"\n" * torn + json.dumps(line, separators=(",", ":")).encode() + b"\n")
        self.lock.release()

    def read(self) -> list[Json]:
        events = []
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    events.append(parse_json(line))
                except ProtocolError:
                    events.append({"line": number, "unreadable": line.decode(errors="replace").rstrip()})
        return events


def sync_folder(root: str, microvm_id: str) -> str:
    return os.path.join(root, "sync", microvm_id)


def setup_path(root: str, region: Region) -> str:
    return os.path.join(root, "setup", f"{region}.json")


# ── Platform ────────────────────────────────────────────────────────────────────────────────────

ENDED = ("TERMINATING", "TERMINATED")


@record
class IdlePolicy:
    max_idle_duration_seconds: int
    suspended_duration_seconds: int
    auto_resume_enabled: bool

    max_idle_sec = property(lambda self: self.max_idle_duration_seconds)
    suspended_sec = property(lambda self: self.suspended_duration_seconds)
    auto_resume = property(lambda self: self.auto_resume_enabled)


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

    id = property(lambda self: self.microvm_id)
    maximum_duration_seconds = property(lambda self: self.maximum_duration_in_seconds)


@record
class ImageSummary:
    image_arn: str
    name: str
    state: str
    latest_active_image_version: str | None = None
    latest_failed_image_version: str | None = None


class Platform:
    """Where VMs come from. This base is the direct backend: a daemon that someone else runs."""

    place = "direct"  # what records call this backend: a region's name on AWS
    billed = proxied = False
    default_image: str | None = None

    def __init__(self, region: Region | None = None, state_dir: PathLike | None = None) -> None:
        self._region, self.root = region, state_root(state_dir)
        self.private: list[str] = []  # host folders that a sandbox must not see, wherever they are
        self.hurry = threading.Event()  # set to make a teardown stop waiting for what it cannot yet delete

    @property
    def region(self) -> Region:
        return self._region or Region.default()

    def _unsupported(self, what: str) -> PreconditionError:
        hint = (
            "a local sandbox uses this machine's programs" if self.default_image else "stop or start it where it runs"
        )
        return PreconditionError(f"the {self.place} backend cannot {what}", hint)

    def setting(self, name: str, given: str | None = None) -> str | None:
        """The bucket or a role."""
        return None

    def resolve_image(self, identifier: str) -> str:
        raise self._unsupported("launch")

    def image_size(self, arn: str, version: str | None) -> SizeClass | None:
        """The size that an image was built with, if that can be learned."""
        return None

    def build(self, recipe: Recipe, name: str, ledger: Ledger, **options: Any) -> EnsuredImage:
        raise self._unsupported("build images")

    def launch(self, request: Json) -> Microvm:
        """Start a VM from a RunMicrovm body. Repeating its client token returns the same VM."""
        raise self._unsupported("launch")

    def get(self, microvm_id: str) -> Microvm:
        raise self._unsupported("describe a VM")

    def list(self, *, image_identifier: str | None = None, image_version: str | None = None) -> Sequence[Microvm]:
        return []

    def list_images(self) -> Sequence[ImageSummary]:
        return []

    def suspend(self, microvm_id: str) -> None:
        raise self._unsupported("suspend")

    def resume(self, microvm_id: str) -> None:
        raise self._unsupported("resume")

    def terminate(self, microvm_id: str) -> None:
        raise self._unsupported("terminate a daemon; `microvm names --delete NAME` forgets it")

    def delete(self, identifier: str, patience: float) -> bool:
        """Remove anything that a ledger names. False if it was not there."""
        self.terminate(identifier)
        return True

    def owns(self, image_arn: str | None) -> bool:
        """Whether an image is in the account that we can see, so that what we do not find there is really gone."""
        return True

    def proxy_token(self, microvm_id: str, ports: Iterable[int] | None) -> str:
        """A token for the endpoint proxy: for these ports, or with None for the platform's shell."""
        raise PreconditionError("this daemon has no terminal route", "use this project's agentd.py")

    def explain_silence(self, microvm_id: str) -> str:
        """The state of a VM whose endpoint does not answer, if that can be known."""
        return "UNKNOWN"

    def wait_for_state(
        self,
        microvm_id: str,
        wanted: Sequence[str],
        *,
        fail_on: Sequence[str] | None = None,
        timeout: float = 300,
        poll_interval: float = 2,
    ) -> Microvm:
        deadline, pause = time.monotonic() + check_seconds("timeout", timeout), 0.05
        while (vm := self.get(microvm_id)).state not in wanted:
            if vm.state in (fail_on or ()) or vm.state == "TERMINATED":
                raise WindowClosedError(
                    f"{microvm_id} is {vm.state}: {printable(vm.state_reason or 'no reason given')}", "launch a new VM"
                )
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(
                    f"{microvm_id} is still {vm.state} after {timeout:g} s", "wait longer with --timeout"
                )
            time.sleep(min(pause := min(pause * 1.5, poll_interval), left))
        return vm


# ── AWS platform ────────────────────────────────────────────────────────────────────────────────

API = "/2025-09-09"
MADE_BY = "microvm-sandbox-kit"
IMAGE_READY = ("CREATED", "UPDATED", "ACTIVE", "AVAILABLE")
SETTING_SHAPES = {"bucket": "bucket", "build_role_arn": "role ARN", "execution_role_arn": "role ARN"}


def _until_accepted(call: Callable[[], T], is_passing: Callable[[PlatformError], bool], patience: float = 60) -> T:
    """Repeat a call for as long as AWS refuses it for a reason that time will remove."""
    backoff = Backoff(FOREVER, patience, longest=2)
    while True:
        try:
            return call()
        except PlatformError as error:
            if not is_passing(error):
                raise
            error.maybe_done |= error.status == 409
            backoff.pause(error)


class AwsPlatform(Platform):
    """The Lambda MicroVMs control plane of one region."""

    billed = proxied = True
    wedge_after_sec = 240.0

    def __init__(
        self, region: Region | str, *, state_dir: PathLike | None = None, retry: tuple[int, float] | None = None
    ) -> None:
        super().__init__(Region.parse(region), state_dir)
        self.place, self.retry = self.region.name, retry

    @functools.cached_property
    def aws(self) -> AwsClient:
        aws = connect_aws(self.region)
        aws.attempts, aws.patience = self.retry or (aws.attempts, aws.patience)
        return aws

    def _call(
        self, action: str, method: str, path: str, *names: str, body: Json | None = None, **query: object
    ) -> Json:
        return self.aws.json(
            action, "LAMBDA_MICROVMS", method, request_target(API + path.format(*map(url_quote, names)), query), body
        )

    def _list(self, action: str, path: str, *names: str, **query: object) -> Iterator[Json]:
        return aws_pages(
            lambda token: self._call(action, "GET", path, *names, body=None, nextToken=token, maxResults=50, **query),
            "items",
        )

    def setting(self, name: str, given: str | None = None) -> str | None:
        """The argument, else MICROVM_<NAME>, else what `setup` remembered."""
        value = given or os.environ.get("MICROVM_" + name.upper())
        value = value or (saved_json(setup_path(self.root, self.region)) or {}).get(camel_case(name))
        return str(check_shape(SETTING_SHAPES[name], value)) if value else None

    def _required(self, name: str, given: str | None) -> str:
        if value := self.setting(name, given):
            return value
        flag, variable = "--" + name.replace("_", "-"), "MICROVM_" + name.upper()
        raise PreconditionError(
            f"building an image needs {flag} or ${variable}", "run `microvm setup` once, or use --local"
        )

    def launch(self, request: Json) -> Microvm:
        call = functools.partial(self._call, "RunMicrovm", "POST", "/microvms", body=request)
        return from_json(
            Microvm, _until_accepted(call, lambda error: error.status == 409, 15)
        )  # the token is in flight

    def get(self, microvm_id: str) -> Microvm:
        return from_json(Microvm, self._call("GetMicrovm", "GET", "/microvms/{}", microvm_id))

    def list(self, *, image_identifier: str | None = None, image_version: str | None = None) -> Sequence[Microvm]:
        items = self._list("ListMicrovms", "/microvms", imageIdentifier=image_identifier, imageVersion=image_version)
        return [
            *{vm.id: vm for vm in (from_json(Microvm, item) for item in items)}.values()
        ]  # a VM can be on two pages

    def _transition(self, microvm_id: str, verb: str) -> None:
        """The control plane lags the endpoint, and refuses a change while it still shows the last one."""

        def is_passing(error: PlatformError) -> bool:
            if (state := self.explain_silence(microvm_id)) in ENDED:
                hint = "its suspended window or maximum duration passed; launch a new VM"
                raise WindowClosedError(f"{microvm_id} is {state}, so it cannot {verb}", hint) from error
            return error.status == 409 or state in ("PENDING", "SUSPENDING")

        path = "/microvms/{}/" + verb
        _until_accepted(lambda: self._call(f"{verb.title()}Microvm", "POST", path, microvm_id, body={}), is_passing)

    def suspend(self, microvm_id: str) -> None:
        self._transition(microvm_id, "suspend")

    def resume(self, microvm_id: str) -> None:
        self._transition(microvm_id, "resume")

    def terminate(self, microvm_id: str) -> None:
        def has_ended(error: PlatformError) -> bool:
            return error.status in (400, 409) and self.explain_silence(microvm_id) in ENDED

        call = functools.partial(self._call, "TerminateMicrovm", "DELETE", "/microvms/{}", microvm_id)
        try:
            _until_accepted(call, lambda error: error.status == 409 and not has_ended(error))
        except PlatformError as error:
            if not has_ended(error):
                raise

    def proxy_token(self, microvm_id: str, ports: Iterable[int] | None) -> str:
        action, path = (
            ("CreateMicrovmShellAuthToken", "shell-auth-token")
            if ports is None
            else ("CreateMicrovmAuthToken", "auth-token")
        )
        body = without_none(expirationInMinutes=60, allowedPorts=ports and [{"port": port} for port in sorted(ports)])
        reply = self._call(action, "POST", "/microvms/{}/" + path, microvm_id, body=body)
        return str(
            conform(conform(reply.get("authToken"), "Json", "authToken").get("X-aws-proxy-auth"), "str", "the token")
        )

    def explain_silence(self, microvm_id: str) -> str:
        try:
            return self.get(microvm_id).state
        except MicrovmError as error:
            return "TERMINATED" if error.status == 404 else "UNKNOWN"

    def list_images(self, name: str | None = None) -> Sequence[ImageSummary]:
        return [
            from_json(ImageSummary, item)
            for item in self._list("ListMicrovmImages", "/microvm-images", nameFilter=name)
        ]

    def managed_bases(self, base: str | None = None) -> Sequence[Json]:
        """AWS's base images, or the versions of the one with this ARN."""
        if base:
            return [*self._list("ListManagedMicrovmImageVersions", "/managed-microvm-images/{}/versions", base)]
        return [*self._list("ListManagedMicrovmImages", "/managed-microvm-images")]

    def find_image(self, name: str) -> ImageSummary | None:
        return next((image for image in self.list_images(check_shape("image name", name)) if image.name == name), None)

    def resolve_image(self, identifier: str) -> str:
        if identifier.startswith("arn:"):
            shape = r"arn:aws[a-z-]*:lambda:[a-z0-9-]+:\d{12}:microvm-image:[\w-]{1,64}"
            if (
                home := check_text(
                    "an image ARN", identifier, shape, "like arn:aws:lambda:REGION:ACCOUNT:microvm-image:NAME"
                ).split(":")[3]
            ) != self.place:
                raise InvalidArgError(f"the image is in {home}, not {self.place}", f"pass --region {home}")
            return identifier
        if found := self.find_image(identifier):
            return found.image_arn
        near = [image.name for image in self.list_images(identifier)]
        hint = (
            f"did you mean {some_of(near, 3)}?"
            if near
            else "`microvm build` makes one; `microvm ls --remote` lists them"
        )
        raise PreconditionError(f"no image is named {identifier!r} in {self.place}", hint)

    def _image(self, arn: str) -> ImageSummary | None:
        with unless_absent():
            image = from_json(ImageSummary, self._call("GetMicrovmImage", "GET", "/microvm-images/{}", arn))
            return None if image.state == "DELETED" else image
        return None

    def _versions(self, arn: str) -> Sequence[str]:
        return [
            str(item.get("imageVersion"))
            for item in self._list("ListMicrovmImageVersions", "/microvm-images/{}/versions", arn)
        ]

    def image_size(self, arn: str, version: str | None) -> SizeClass | None:
        with contextlib.suppress(MicrovmError, LookupError, TypeError):
            versions = self._list("ListMicrovmImageVersions", "/microvm-images/{}/versions", arn)
            chosen = [item for item in versions if version in (None, item.get("imageVersion"))]
            return SizeClass(
                max(chosen or [{}], key=lambda item: item["createdAt"])["resources"][0]["minimumMemoryInMiB"]
            )
        return None

    def _builds(self, arn: str) -> Sequence[Json]:
        path = "/microvm-images/{}/versions/{}/builds"
        return [
            build
            for version in self._versions(arn)
            for build in self._list("ListMicrovmImageBuilds", path, arn, version)
        ]

    def build(self, recipe: Recipe, name: str, ledger: Ledger, **options: Any) -> EnsuredImage:
        """Options: bucket, build_role_arn, artifact_uri (never written to), key_prefix, reuse, force, timeout."""
        role = self._required("build_role_arn", options.get("build_role_arn"))
        own_uri = check_shape("artifact URI", options.get("artifact_uri"))
        reuse, timeout = options.get("reuse"), check_seconds("the build timeout", options.get("timeout") or 2700)
        key = "/".join(
            filter(None, [(options.get("key_prefix") or "").strip("/"), name + ("/artifact.zip" if reuse else ".zip")])
        )
        uri = own_uri or f"s3://{self._required('bucket', options.get('bucket'))}/{key}"
        arn = self.region.arn(role.split(":")[4], f"microvm-image:{check_shape('image name', name)}")
        request, group = recipe.request(self.region, name, uri, role), recipe.log_group or LOG_GROUP_PREFIX + name
        if (existing := self._image(arn)) and not reuse:
            hint = (
                "launch it with --image"
                if existing.state in IMAGE_READY
                else f"delete it with `microvm gc --image {name} --yes`"
            )
            message = f"an image named {name} already exists, and is {existing.state}"
            raise PreconditionError(message, f"{hint}, or build with --reuse or another --name")
        if existing and (options.get("force") or "FAILED" in existing.state or existing.state == "DELETING"):
            self._make_way(arn)
            existing = None
        made = [arn, *[group] * (not recipe.log_group), *[uri] * (not own_uri)]
        created = not existing and self._create(recipe, request, ledger, made, upload=not own_uri, shared=bool(reuse))
        ready = self._await_image(arn, group, timeout)
        stream = request.get("logging", {}).get("cloudWatch", {}).get("logStream") if created else None
        image = Image(arn, name, ready.state, ready.latest_active_image_version or "", recipe.size, group, stream)
        return EnsuredImage(image, not created, created and not own_uri, uri, recipe.warnings)

    def _make_way(self, arn: str) -> None:
        self.delete(arn, 300)
        backoff = Backoff(FOREVER, 300)
        while self._image(arn):
            backoff.pause(TimeoutError(f"{arn} is still being deleted", "run the command again in a minute"))

    def _create(
        self, recipe: Recipe, request: Json, ledger: Ledger, made: Sequence[str], upload: bool, shared: bool
    ) -> bool:
        """False if someone else's build of the same inputs got there first."""
        ledger.intend(made, imageIdentifier=made[0], imageName=request["name"])
        uploaded = False
        try:
            if upload:
                self._upload(recipe, request["codeArtifact"]["uri"])
                uploaded = True
            self._request_build(request, made[0])
        except MicrovmError as error:
            theirs = uploaded == upload and isinstance(error, PlatformError) and self._image(made[0])
            if theirs or not error.maybe_done:
                ledger.note(gone=made if theirs or not uploaded else made[:-1], imageIdentifier=None, imageName=None)
            if not (theirs and shared):
                raise
            return False
        return True

    def _upload(self, recipe: Recipe, uri: str) -> None:
        bucket, _, key = uri[5:].partition("/")
        with tempfile.SpooledTemporaryFile(8 * MIB) as file:
            recipe.write_zip(file)
            file.seek(0)
            headers = {"Content-Type": "application/zip", "x-amz-meta-made-by": MADE_BY}
            self.aws.s3("PutObject", "PUT", bucket, "/" + url_quote(key, "/"), file, **headers)

    def _request_build(self, request: Json, arn: str) -> None:
        """A new role takes some seconds to become usable, and a deleted image's name up to a minute to come free."""

        def is_passing(error: PlatformError) -> bool:
            taken = error.status == 409 or "already exists" in str(error)
            return "assume" in str(error).lower() or (taken and not self._image(arn))

        _until_accepted(
            lambda: self._call("CreateMicrovmImage", "POST", "/microvm-images", body=request), is_passing, 90
        )

    def _await_image(self, arn: str, group: str, timeout: float) -> ImageSummary:
        began, pause, checked = time.monotonic(), 0.05, False
        while not (image := self._image(arn)) or image.state not in IMAGE_READY:
            waited = time.monotonic() - began
            if (image and "FAILED" in image.state) or (not image and waited > 30):
                raise self._build_failure(arn, group)
            if waited > self.wedge_after_sec and not checked:
                checked = True
                if all(build.get("buildState") == "PENDING" for build in self._builds(arn)):
                    raise BuildWedgedError(
                        f"AWS has not started building {arn} after {waited:.0f} s", "build again under another --name"
                    )
            if waited > timeout:
                raise TimeoutError(
                    f"{arn} is still building after {timeout:.0f} s", "`microvm ls --remote` shows its state"
                )
            time.sleep(pause := min(pause * 1.3, 3))
        return image

    def _build_failure(self, arn: str, group: str) -> PlatformError:
        from collections import deque

        reasons, lines = "", deque[str](maxlen=30)
        with contextlib.suppress(MicrovmError):
            reasons = "; ".join(
                sorted({str(build["stateReason"]) for build in self._builds(arn) if build.get("stateReason")})
            )
        with contextlib.suppress(MicrovmError):
            lines.extend(line for event in self.log_events(group) for line in str(event.get("message")).splitlines())
        tail = (
            "".join(f"\n  | {line}" for line in lines)
            or "\nThe build left no log; the build role may not be allowed to write one."
        )
        message = printable(f"the build of {arn} failed: {reasons or 'AWS gave no reason'}{tail}")
        return PlatformError(
            message, f"`microvm logs {group}` prints the whole log", buildLogGroup=group, logLines=[*lines]
        )

    def log_events(self, group: str, since: float | None = None) -> Iterator[Json]:
        start = None if since is None else max(int(since * 1000), 0)
        return aws_pages(
            lambda token: self.aws.logs("FilterLogEvents", logGroupName=group, startTime=start, nextToken=token),
            "events",
        )

    @functools.cached_property
    def account(self) -> str:
        return xml_value(self.aws.query("STS", "GetCallerIdentity"), "Account")

    def owns(self, image_arn: str | None) -> bool:
        return not image_arn or f":{self.account}:" in image_arn

    def delete(self, identifier: str, patience: float) -> bool:
        bucket, _, key = identifier.removeprefix("s3://").partition("/")
        ways: dict[str, Callable[[], object]] = {
            "microvm": lambda: self.terminate(identifier),
            "image": lambda: self._delete_image(identifier, patience),
            "artifact": lambda: self.aws.s3("DeleteObject", "DELETE", bucket, "/" + url_quote(key, "/")),
            "log-group": lambda: self.aws.logs("DeleteLogGroup", logGroupName=identifier),
        }
        with unless_absent():
            ways[resource_kind(identifier)]()
            return True
        return False

    def delete_image(self, identifier: str, *, attempts: int | None = None, backoff: float | None = None) -> bool:
        try:
            self.delete(self.resolve_image(identifier), (attempts or 20) * (15 if backoff is None else backoff))
        except PlatformError:
            return False
        return True

    def _delete_image(self, arn: str, patience: float) -> None:
        """AWS refuses while the image is building or a VM of it is still ending."""
        backoff = Backoff(FOREVER, patience, longest=3)
        while True:
            try:
                for version in self._versions(arn)[1:]:
                    with unless_absent():
                        self._call(
                            "DeleteMicrovmImageVersion", "DELETE", "/microvm-images/{}/versions/{}", arn, version
                        )
                if "FAILED" in str(self._call("DeleteMicrovmImage", "DELETE", "/microvm-images/{}", arn).get("state")):
                    raise PlatformError(f"AWS failed to delete {arn}")
                return
            except PlatformError as error:
                if error.status not in (400, 409) or self.hurry.is_set():
                    raise
                if not (image := self._image(arn)) or image.state == "DELETING":
                    return
                if image.state == "CREATING" and backoff.elapsed > 3:
                    raise PlatformError(f"{arn} cannot be deleted until its build ends") from error
                if backoff.count == 4 and any(
                    vm.state not in ENDED and vm.image_arn == arn for vm in self.list(image_identifier=arn)
                ):
                    backoff.seconds = min(backoff.seconds, 15)  # in use, unless the listing lags
                backoff.pause(error)


ControlPlane, MicrovmSummary = AwsPlatform, Microvm  # upstream's names


# ── Local supervisor ────────────────────────────────────────────────────────────────────────────
# A fresh interpreter, outside the sandbox, forks a child that makes the namespaces, whose own child
# builds a root in memory, drops its power over it and becomes agentd.py as PID 1. Each dies with its parent.

SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt", "/nix/store")
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
NAMESPACES = 0x10000000 | 0x20000 | 0x20000000 | 0x4000000 | 0x8000000 | 0x2000000  # user, mount, pid, uts, ipc, cgroup
NEW_NETWORK = 0x40000000
MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_PRIVATE = 1 << 18
AF_INET, SOCK_DGRAM, SIOCSIFFLAGS, IFF_UP = 2, 2, 0x8914, 1
SYS_KEYCTL = {"x86_64": 250, "aarch64": 219, "riscv64": 219}
SYS_LANDLOCK_CREATE, SYS_LANDLOCK_RESTRICT = 444, 446
GUEST_CAPABILITIES = 0xA80425FB  # the bounding set of a MicroVM, which has no CAP_SYS_ADMIN
SPARE_IDS = 0x70000000  # above the ranges that systemd and useradd hand out
NEW_ROOT = "/dev"  # any folder that exists will do: it is covered only inside the new namespace


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def _system(name: str, *arguments: str | bytes | int | None) -> int:
    import ctypes

    words = [
        os.fsencode(word) if isinstance(word, str) else ctypes.c_long(word) if isinstance(word, int) else word
        for word in arguments
    ]
    if (result := int(getattr(_libc(), name)(*words))) < 0:
        where = arguments[1] if name == "mount" else ""
        raise OSError(ctypes.get_errno(), f"{name} {where!s}: {os.strerror(ctypes.get_errno())}".replace(" :", ":"))
    return result


def _slurp(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


def _spill(path: str, content: bytes) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(content)


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


class _Root:
    """The sandbox's file system. Sources are opened first, while we still have the caller's right to reach them."""

    plan: Json
    sources: dict[str, int]

    def __init__(self, plan: Json) -> None:
        if sys.platform != "linux":
            raise NotImplementedError
        self.plan, self.links = plan, {path: os.readlink(path) for path in SYSTEM_FOLDERS if os.path.islink(path)}
        wanted = [*(path for path in SYSTEM_FOLDERS if path not in self.links), "/etc", *plan["interpreter"]]
        wanted += [f"/dev/{name}" for name in DEVICES]
        self.sources = {path: os.open(path, os.O_PATH) for path in wanted if os.path.exists(path)}
        self.files = self._own_files()
        for item in os.scandir("/etc"):
            if item.path not in self.files:
                self.links[item.path] = os.readlink(item) if item.is_symlink() else f"/.host{item.path}"

    def _own_files(self) -> dict[str, bytes]:
        def accounts(path: str, added: bytes) -> bytes:
            rows = (line.split(b":") for line in _slurp(path).splitlines())
            system = [
                b":".join(row) + b"\n" for row in rows if len(row) > 3 and row[2].isdigit() and 0 < int(row[2]) < 1000
            ]
            return added + b"".join(system)

        hosts, resolver = (_slurp(f"/etc/{name}") if self.plan["egress"] else b"" for name in ("hosts", "resolv.conf"))
        users = (
            b"root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/workspace:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
        )
        return {
            "/etc/passwd": accounts("/etc/passwd", users),
            "/etc/group": accounts("/etc/group", b"root:x:0:\nagent:x:1000:\nnogroup:x:65534:\n"),
            "/etc/hostname": b"microvm\n",
            "/etc/hosts": b"127.0.0.1 localhost microvm\n::1 localhost\n" + hosts,
            "/etc/resolv.conf": resolver,
            "/etc/machine-id": os.urandom(16).hex().encode() + b"\n",
            "/agentd": _slurp(self.plan["daemon"]),
            "/.host/agentd.pyc": self.plan["compiled"],
        }

    def _bind(self, source: str, target: str) -> None:
        fd, path = self.sources[source], NEW_ROOT + target
        is_folder = stat.S_ISDIR(os.fstat(fd).st_mode)
        os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
        if not is_folder:
            _spill(path, b"")
        _system("mount", f"/proc/self/fd/{fd}", path, None, MS_BIND | MS_REC, None)

    def build(self) -> None:
        if sys.platform != "linux":
            raise NotImplementedError
        _system("mount", None, "/", None, MS_REC | MS_PRIVATE, None)
        size = min(8 * GIB, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
        _system("mount", "tmpfs", NEW_ROOT, "tmpfs", MS_NOSUID | MS_NODEV, f"mode=755,size={size}")
        for folder in (
            "workspace",
            "root",
            "home",
            "run",
            "etc",
            ".host",
            "proc",
            "dev/pts",
            "dev/shm",
            "tmp",
            "var/tmp",
            "var/log",
        ):
            os.makedirs(f"{NEW_ROOT}/{folder}")
            os.chmod(f"{NEW_ROOT}/{folder}", 0o1777 if folder.endswith(("tmp", "shm")) else 0o755)
        for source in (path for path in self.sources if path not in self.plan["interpreter"]):
            self._bind(source, "/.host/etc" if source == "/etc" else source)
        for secret in self.plan["hidden"]:
            self._cover(NEW_ROOT + ("/.host" if is_within(secret, ["/etc"]) else "") + secret)
        for source in (path for path in self.plan["interpreter"] if path in self.sources):
            self._bind(source, source)
        self._make_read_only()
        streams = {f"/dev/{name}": f"/proc/self/fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))}
        for path, target in {**self.links, **streams, "/dev/fd": "/proc/self/fd", "/dev/ptmx": "pts/ptmx"}.items():
            os.symlink(target, NEW_ROOT + path)
        for path, content in self.files.items():
            _spill(NEW_ROOT + path, content)
        os.chmod(f"{NEW_ROOT}/agentd", 0o755)
        _system(
            "mount",
            "devpts",
            f"{NEW_ROOT}/dev/pts",
            "devpts",
            MS_NOSUID | MS_NOEXEC,
            "newinstance,ptmxmode=666,mode=620",
        )
        _system("mount", "proc", f"{NEW_ROOT}/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, None)

    @staticmethod
    def _cover(path: str) -> None:
        if os.path.isdir(path):
            _system("mount", "tmpfs", path, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755,size=64k")
        elif os.path.exists(path):
            _system("mount", f"{NEW_ROOT}/dev/null", path, None, MS_BIND, None)

    def _make_read_only(self) -> None:
        """Every mount that came from the host, with those beneath it."""
        if sys.platform != "linux":
            raise NotImplementedError
        rows = [line.split(b" ") for line in _slurp("/proc/self/mountinfo").splitlines()]
        inside = {[row[0] for row in rows if row[4] == NEW_ROOT.encode()][-1]}
        while beneath := [row for row in rows if row[1] in inside and row[0] not in inside]:
            for row in beneath:
                inside.add(row[0])
                first, *escaped = row[4].split(b"\\")  # the kernel writes a space as \040
                path = first + b"".join(bytes([int(part[:3], 8)]) + part[3:] for part in escaped)
                with contextlib.suppress(
                    FileNotFoundError, PermissionError
                ):  # covered, or out of the guest's reach too
                    locked = os.statvfs(path).f_flag & (MS_NODEV | MS_NOEXEC)
                    self._remount(path, locked)

    @staticmethod
    def _remount(path: bytes, locked: int) -> None:
        try:
            _system("mount", None, path, None, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | locked, None)
        except OSError as error:
            raise RuntimeError(f"cannot make a host folder read-only: {error}") from error

    def enter(self) -> None:
        os.chdir(NEW_ROOT)
        _system("pivot_root", ".", ".")
        _system("umount2", ".", 2)  # MNT_DETACH: the host's root is gone from this namespace
        os.chdir(WORKSPACE)
        for link in (path for path in self.plan["python_links"] if not os.path.lexists(path)):
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(self.plan["python"], link)


def _give_up_power(shares_network: bool) -> None:
    if sys.platform != "linux":
        raise NotImplementedError
    for capability in range(int(_slurp("/proc/sys/kernel/cap_last_cap")) + 1):
        if not GUEST_CAPABILITIES >> capability & 1:
            _system("prctl", 24, capability, 0, 0, 0)  # PR_CAPBSET_DROP
    _system("prctl", 38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS
    with contextlib.suppress(OSError, KeyError):  # leave the caller's session keyring
        _system("syscall", SYS_KEYCTL[os.uname().machine], 1, None)
    if shares_network:
        with contextlib.suppress(OSError):  # Landlock, from Linux 6.12: no abstract socket of the host's (X11, D-Bus)
            rules = _system("syscall", SYS_LANDLOCK_CREATE, bytes(16) + (1).to_bytes(8, sys.byteorder), 24, 0)
            _system("syscall", SYS_LANDLOCK_RESTRICT, rules, 0)


def _become_daemon(plan: Json) -> None:
    if sys.platform != "linux":
        raise NotImplementedError
    root = _Root(plan)
    with contextlib.suppress(PermissionError):  # an ordinary user may not drop groups
        os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    _system("prctl", 1, 9, 0, 0, 0)  # PR_SET_PDEATHSIG, SIGKILL; a change of user clears it
    os.umask(0o022)
    root.build()
    _system("sethostname", "microvm", 7)
    if not plan["egress"]:
        any_socket = _system("socket", AF_INET, SOCK_DGRAM | os.O_CLOEXEC, 0)
        _system("ioctl", any_socket, SIOCSIFFLAGS, b"lo".ljust(16, b"\0") + IFF_UP.to_bytes(24, "little"))
    root.enter()
    _give_up_power(plan["egress"])
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.execve(plan["python"], [plan["python"], "-I", "-S", "-B", "/.host/agentd.pyc"], plan["env"])


def _in_child(work: Callable[[], object]) -> int:
    if sys.platform != "linux":
        raise NotImplementedError
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException as error:
        os.write(
            2,
            f"{getattr(error, 'strerror', None) or error} {getattr(error, 'filename', None) or ''}\n".encode(
                errors="replace"
            ),
        )
    os._exit(1)


def _map_ids(pid: int) -> None:
    """Root inside is nobody in particular outside: a spare range if we may map one, and else the caller."""
    if sys.platform != "linux":
        raise NotImplementedError
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        for mapping in (f"0 {SPARE_IDS} 65536", "0 65534 1") if os.geteuid() == 0 else ():
            with contextlib.suppress(OSError):
                _spill(f"/proc/{pid}/{name}", mapping.encode())
                break
        else:
            if own == 0 and b"4294967295" in _slurp("/proc/self/uid_map"):
                raise OSError("root may not map any other user here")
            _spill(f"/proc/{pid}/setgroups", b"deny")
            _spill(f"/proc/{pid}/{name}", f"0 {own} 1".encode())


def _descendants(ancestor: int) -> dict[int, bytes]:
    """Each process below this one and its state letter, parents first."""
    children: dict[int, list[tuple[int, bytes]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := _slurp(f"/proc/{name}/stat").rpartition(b")")[2].split():
            children.setdefault(int(fields[1]), []).append((int(name), fields[0]))
    found = children.pop(ancestor, [])
    for pid, _ in found:  # which grows as it is walked
        found += children.pop(pid, [])
    return dict(found)


class _Supervisor:
    """Owns one sandbox: starts it, answers its control socket, and ends it on request or at its deadline."""

    SIGKILL, SIGCONT, SIGSTOP = 9, 18, 19

    def __init__(self, plan: Json) -> None:
        self.plan, self.folder, self.frozen, self.state = plan, plan["folder"], list[int](), "RUNNING"
        self.log, self.child = -1, 0

    def start(self) -> bytes:
        """Empty once the daemon is listening; otherwise what went wrong."""
        (self.log, log_end), (unshared, tell), (mapped, allow) = os.pipe(), os.pipe(), os.pipe()

        def make_namespaces() -> None:
            for fd in (1, 2):
                os.dup2(log_end, fd)
            for fd in (allow, self.plan["control_fd"]):
                os.close(fd)
            _system("unshare", NAMESPACES if self.plan["egress"] else NAMESPACES | NEW_NETWORK)
            _system("prctl", 1, self.SIGKILL, 0, 0, 0)
            os.write(tell, b".")
            if os.read(mapped, 1):
                os.waitpid(_in_child(lambda: _become_daemon(self.plan)), 0)

        self.child, said = _in_child(make_namespaces), b""
        for fd in (log_end, tell, self.plan["listen_fd"]):
            os.close(fd)
        if os.read(unshared, 1):
            _map_ids(self.child)
            os.write(allow, b".")
        while b"agentd listening" not in said:
            if not (more := os.read(self.log, 4096)):
                return said or b"the daemon exited"
            said += more
        return b""

    def _signal(self, pids: Iterable[int], number: int) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def suspend(self) -> None:
        """Parents stop first and continue last, so no shell sees a job stop."""
        if self.state == "RUNNING":
            os.rename(f"{self.folder}/agentd.sock", f"{self.folder}/frozen.sock")
            self.state, seen = "SUSPENDED", set[int]()
            while fresh := {pid: state for pid, state in _descendants(self.child).items() if pid not in seen}:
                seen.update(fresh)
                self.frozen += (running := [pid for pid, state in fresh.items() if state != b"T"])
                self._signal(running, self.SIGSTOP)

    def resume(self) -> None:
        if self.state == "SUSPENDED":
            self._signal(reversed(self.frozen), self.SIGCONT)
            self.state, self.frozen = "RUNNING", []
            os.rename(f"{self.folder}/frozen.sock", f"{self.folder}/agentd.sock")

    def terminate(self) -> None:
        if self.state != "TERMINATED":
            self.state = "TERMINATED"
            if self.child:  # the kernel ends the rest with PID 1, and only then reports its exit
                self._signal([*_descendants(self.child)][:1] or [self.child], self.SIGKILL)
                os.waitpid(self.child, 0)
            remove_flat_folder(self.folder)

    def serve(self) -> None:
        import selectors

        control, deadline = socket.socket(fileno=self.plan["control_fd"]), time.time() + self.plan["seconds"]
        actions = {b"suspend": self.suspend, b"resume": self.resume, b"terminate": self.terminate}
        with selectors.DefaultSelector() as selector:
            for source in (control, self.log):
                selector.register(source, selectors.EVENT_READ)
            while self.state != "TERMINATED" and time.time() < deadline and os.path.isdir(self.folder):
                for key, _ in selector.select(min(deadline - time.time(), 2)):
                    if key.fd == self.log:
                        if not os.read(self.log, CHUNK):
                            return
                        continue
                    with contextlib.suppress(OSError), control.accept()[0] as caller:
                        caller.settimeout(2)
                        actions.get(caller.recv(16), do_nothing)()
                        caller.sendall(self.state.encode())


def remove_flat_folder(folder: str) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            remove_file(os.path.join(folder, name))
        os.rmdir(folder)


def _supervise() -> None:
    """The supervisor's entry point. The plan comes on stdin; stdout gets the reason if it cannot start."""
    if sys.platform != "linux":
        raise NotImplementedError
    import marshal
    from importlib import _bootstrap_external, machinery

    plan = marshal.load(sys.stdin.buffer)
    if os.fork():  # so that the launcher has no child to reap
        os._exit(0)
    code = machinery.SourceFileLoader("agentd", plan["daemon"]).get_code("agentd")
    supervisor = _Supervisor({**plan, "compiled": _bootstrap_external.MAGIC_NUMBER + bytes(12) + marshal.dumps(code)})
    try:
        failure = supervisor.start()
    except OSError as error:
        failure = f"cannot map user ids: {error}".encode()
    try:
        os.write(1, failure or b"started")
        for fd in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
        if not failure:
            supervisor.serve()
    finally:
        supervisor.terminate()


# ── Local platform ──────────────────────────────────────────────────────────────────────────────

LOCAL_ID = "microvm-local-"
SUPERVISOR = """# microvm: a local sandbox's supervisor
import sys
from importlib.machinery import SourceFileLoader
module = {"__file__": sys.argv[1], "__name__": "microvm"}
exec(SourceFileLoader("microvm", sys.argv[1]).get_code("microvm"), module)
module["_supervise"]()"""
NO_NAMESPACES = (
    "the local backend needs Linux user namespaces. On Ubuntu 24.04 or later: sudo sysctl"
    " kernel.apparmor_restrict_unprivileged_userns=0. In Docker: --security-opt seccomp=unconfined --security-opt"
    " apparmor=unconfined --security-opt systempaths=unconfined. Or run agentd.py in a container and use --endpoint"
)


def _hidden_paths(private: Iterable[str]) -> list[str]:
    """What is the caller's own, yet lies within a system folder: a project in /opt, say, or a server's socket."""
    variables = (os.environ.get(f"AWS_{name}_FILE") for name in ("CONFIG", "SHARED_CREDENTIALS", "WEB_IDENTITY_TOKEN"))
    programs = r"/opt|/etc|/nix/store.*|(/usr(/local)?)?(/(s?bin|lib\w*|share|include)(/.*)?)?"
    folders = {path for path in map(os.path.realpath, private) if not re.fullmatch(programs, path)}
    sockets = (
        os.fsdecode(line[line.index(b" /") + 1 :]) for line in _slurp("/proc/net/unix").splitlines() if b" /" in line
    )
    files = {os.path.realpath(path) for path in (*variables, *sockets) if path}
    return sorted(path for path in folders | files if is_within(path, (*SYSTEM_FOLDERS, "/etc")))


def _interpreter_plan(hidden: list[str]) -> Json:
    """The parts of this Python that the system folders would not show."""
    prefixes = {form(path) for path in (sys.base_prefix, sys.prefix) for form in (os.path.abspath, os.path.realpath)}
    parts = [
        f"{prefix}/{part}" for prefix in sorted(prefixes) for part in ("bin", "lib", "lib64", "include", "pyvenv.cfg")
    ]
    links = [sys.executable]
    while os.path.islink(links[-1]) and len(links) < 16:
        links.append(os.path.normpath(os.path.join(os.path.dirname(links[-1]), os.readlink(links[-1]))))
    exposed = [path for path in parts if not is_within(path, SYSTEM_FOLDERS) or is_within(path, hidden)]
    return {"hidden": hidden, "interpreter": exposed, "python": os.path.realpath(sys.executable), "python_links": links}


def _daemon_env(listen_fd: int) -> dict[str, str]:
    programs = os.path.dirname(sys.executable)
    return {
        "PATH": SYSTEM_PATH if programs in SYSTEM_PATH.split(":") else f"{programs}:{SYSTEM_PATH}",
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "AGENTD_LISTEN_FD": str(listen_fd),
        "AGENTD_REPAIR_IDENTITY": "0",  # the supervisor has made it its own
        "AWS_EC2_METADATA_DISABLED": "true",  # with egress, the metadata service would be the host's
    }


class LocalPlatform(Platform):
    """Sandboxes on this machine, each agentd.py as PID 1 of new Linux namespaces. They share its kernel."""

    place = default_image = "local"

    def _folder(self, microvm_id: str) -> str:
        return os.path.join(
            self.root, "local", check_text("a local VM's id", microvm_id, LOCAL_ID + r"\w+", LOCAL_ID + "…")
        )

    def resolve_image(self, identifier: str) -> str:
        return "local"

    def launch(self, request: Json) -> Microvm:
        if sys.platform != "linux":
            raise PreconditionError(
                "the local backend runs only on Linux", "use WSL 2, AWS, or agentd.py in a container with --endpoint"
            )
        connectors = request.get("egressNetworkConnectors", [])
        if any(not arn.endswith(":INTERNET_EGRESS") for arn in connectors):
            raise self._unsupported("use a VPC connector")
        microvm_id = LOCAL_ID + sha256_hex(request["clientToken"].encode())[:16]
        if (vm := self.get(microvm_id)).state != "TERMINATED":
            return vm
        try:
            self._start(self._folder(microvm_id), request, bool(connectors))
            self._hook(microvm_id, "run", {"microvmId": microvm_id, "runHookPayload": request["runHookPayload"]})
        except (OSError, MicrovmError) as error:
            self.terminate(microvm_id)
            if isinstance(error, PreconditionError):
                raise
            raise PreconditionError(
                f"cannot start a local sandbox under {self.root}: {error}", "try another --state-dir"
            ) from error
        return self._describe(microvm_id, "RUNNING")

    def _start(self, folder: str, request: Json, egress: bool) -> None:
        """The supervisor's interpreter starts first, so that it loads while we make its plan."""
        import marshal

        remove_flat_folder(folder)
        os.makedirs(folder, 0o700)
        flags = ["-I", "-S", "-B"] if sys.dont_write_bytecode else ["-I", "-S"]
        argv = [sys.executable, *flags, "-c", SUPERVISOR, os.path.realpath(__file__)]
        pipe, same = subprocess.PIPE, subprocess.STDOUT

        with contextlib.ExitStack() as stack:
            fds = [
                stack.enter_context(unix_socket(f"{folder}/{name}.sock", True)).fileno()
                for name in ("agentd", "control")
            ]
            child = stack.enter_context(
                subprocess.Popen(
                    argv, stdin=pipe, stdout=pipe, stderr=same, env={}, cwd="/", pass_fds=fds, start_new_session=True
                )
            )
            save_json(f"{folder}/vm.json", {"startedAt": time.time(), "idlePolicy": request["idlePolicy"]})
            plan = _interpreter_plan(_hidden_paths(["", os.path.expanduser("~"), self.root, *self.private]))
            plan |= {"folder": folder, "egress": egress, "seconds": request["maximumDurationInSeconds"]}
            plan |= {"daemon": daemon_path(), "listen_fd": fds[0], "control_fd": fds[1], "env": _daemon_env(fds[0])}
            said = child.communicate(marshal.dumps(plan))[0]
        if said != b"started":
            cause = printable(said.decode(errors="replace").strip()[-500:])
            raise PreconditionError(f"cannot make a local sandbox: {cause}", NO_NAMESPACES)

    def _hook(self, microvm_id: str, name: str, body: Json) -> None:
        origin = Origin(self._describe(microvm_id, "").endpoint)
        target, content = f"/aws/lambda-microvms/runtime/v1/{name}", json.dumps(body).encode()
        response = Pool(origin.dial, origin.host, keep=0).request("POST", target, {}, content, 30)
        if (said := response.read(KIB)) or response.status != 200:
            raise LaunchDiedError(f"the {name} hook answered {response.status}: {said.decode(errors='replace')}")

    def _control(self, microvm_id: str, word: str) -> str:
        with (
            contextlib.suppress(FileNotFoundError, ConnectionError),
            unix_socket(f"{self._folder(microvm_id)}/control.sock") as sock,
        ):
            sock.sendall(word.encode())
            return sock.recv(16).decode() or "TERMINATED"
        return "TERMINATED"

    def _describe(self, microvm_id: str, state: str) -> Microvm:
        folder = self._folder(microvm_id)
        facts = {
            **(saved_json(f"{folder}/vm.json") or {}),
            "imageArn": "local",
            "endpoint": f"unix:{folder}/agentd.sock",
        }
        return from_json(Microvm, facts, microvm_id=microvm_id, state=state)

    def get(self, microvm_id: str) -> Microvm:
        return self._describe(microvm_id, self._control(microvm_id, "state"))

    def list(self, *, image_identifier: str | None = None, image_version: str | None = None) -> Sequence[Microvm]:
        folder = os.path.join(self.root, "local")
        return [self.get(name) for name in sorted(os.listdir(folder))] if os.path.isdir(folder) else []

    def _require_alive(self, microvm_id: str) -> str:
        if (state := self._control(microvm_id, "state")) == "TERMINATED":
            raise WindowClosedError(f"{microvm_id} has ended", "launch a new sandbox")
        return state

    def suspend(self, microvm_id: str) -> None:
        if self._require_alive(microvm_id) == "RUNNING":
            with contextlib.suppress(MicrovmError):
                self._hook(microvm_id, "suspend", {})
            self._control(microvm_id, "suspend")

    def resume(self, microvm_id: str) -> None:
        if self._require_alive(microvm_id) == "SUSPENDED":
            self._control(microvm_id, "resume")
            with contextlib.suppress(MicrovmError):
                self._hook(microvm_id, "resume", {})

    def terminate(self, microvm_id: str) -> None:
        self._control(microvm_id, "terminate")
        remove_flat_folder(self._folder(microvm_id))

    def explain_silence(self, microvm_id: str) -> str:
        vm = self.get(microvm_id)
        if vm.state == "SUSPENDED" and vm.idle_policy and vm.idle_policy.auto_resume:
            self.resume(microvm_id)
            return "RUNNING"
        return vm.state


def platform_for(place: str | Region, microvm_id: str = "", state_dir: PathLike | None = None) -> Platform:
    """The backend that a record or an id belongs to."""
    if place == "local" or microvm_id.startswith(LOCAL_ID):
        return LocalPlatform(None, state_dir)
    return Platform(None, state_dir) if place == "direct" else AwsPlatform(place, state_dir=state_dir)


# ── Transport ───────────────────────────────────────────────────────────────────────────────────
# The daemon is untrusted: every reply is bounded in size and time, and checked for shape.

TOKEN_REFRESH_SEC = 1800
DAEMON_ERRORS: dict[int, tuple[type[MicrovmError], str, str]] = {  # status: class, wire kind, hint
    400: (ProtocolError, "ProtocolError", ""),
    401: (CredentialsError, "Unauthorized", "use the agent token that this VM was launched with"),
    404: (ProtocolError, "NotFound", ""),
    408: (RetryableError, "RequestTimeout", ""),
    409: (ProtocolError, "Conflict", ""),
    410: (ProtocolError, "StdinClosed", ""),
    413: (ProtocolError, "TooLarge", ""),
    429: (RetryableError, "Busy", ""),
    500: (ProtocolError, "ServerError", ""),
    503: (
        RetryableError,
        "NotBootstrapped",
        "the daemon has no token yet: send the run hook, or set AGENTD_TOKEN_FILE",
    ),
    507: (PlatformError, "InsufficientStorage", "free some space in the VM, or launch a larger one"),
}


@record
class HandlerOutcome:
    duration_ms: int
    exit_code: int | None = None
    signal: int | None = None
    timed_out: bool = False
    error: str | None = None

    succeeded = property(lambda self: self.exit_code == 0 and not self.timed_out)


@record
class HookObservation:
    hook: str
    fired_at: int
    handler: HandlerOutcome | None = None


@record
class IdentityStep:
    name: str
    outcome: str
    error: str | None = None


@record
class Health:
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


def _daemon_error(response: Response, action: str) -> MicrovmError:
    status, body, fields = response.status, response.read(32 * MIB), {}
    with contextlib.suppress(ProtocolError):
        fields = parse_json(body)
    detail = printable(str(fields.get("detail") or body[:512].decode(errors="replace"))[:1000].strip())
    slug = response.headers.get("agentd-error") or str(fields.get("error", ""))
    from_daemon = "microvms-agentd-version" in response.headers
    if from_daemon:
        kind, wire_kind, hint = DAEMON_ERRORS.get(status, (ProtocolError, "ProtocolError", ""))
        kind = {"body_cut": RetryableError, "too_many_unacked": ProtocolError}.get(slug, kind)
        error = kind(detail or f"the daemon answered {action} with HTTP {status}", hint, wire_kind=wire_kind)
    elif status in (403, 408, 429) or status >= 500:
        error = RetryableError(
            f"the endpoint answered {action} with HTTP {status}: {detail[:80]}", wire_kind="ServerError"
        )
    else:
        error = ProtocolError(
            f"{action} got HTTP {status} from something that is not agentd", "check the endpoint and --port"
        )
    if slug == "spawn_failed" and re.match(r"cannot run '[^']* ", detail):
        error.hint = "a command line in one string needs shell=True"
    error.status, error.slug, error.throttled = status, slug, status == 429
    error.maybe_done = status >= 500 and not from_daemon
    offset = fields["offset"] if type(fields.get("offset")) is int else None
    error.data |= without_none(
        conflicts=fields.get("conflicts"), offset=offset, diskUnderPressure=status == 507 or None
    )
    return error


class Transport:
    """Requests to one daemon, retried until they are answered. Any thread may use it.

    One background thread, alive only while there is work, sends acks that no request has carried,
    keeps the VM awake for whoever waits, and closes idle connections, of which a VM allows few.
    """

    def __init__(
        self,
        platform: Platform,
        microvm_id: str,
        endpoint: str,
        agent_token: str,
        port: int | None = None,
        request_timeout: float | None = None,
    ) -> None:
        if not agent_token or not agent_token.isprintable():
            raise InvalidArgError("the agent token is empty, or holds a line break")
        self.platform, self.microvm_id, self.endpoint, self.agent_token = platform, microvm_id, endpoint, agent_token
        self.port = check_whole("the port", DEFAULT_PORT if port is None else port, 1, 65535)
        self.request_timeout = check_seconds("request_timeout", 60 if request_timeout is None else request_timeout)
        self.idle_window, self.egress_posture, self.proxy_mint_count = float(MIN_IDLE_SEC), "unsealed", 0
        self.tunnel_identity: TunnelIdentity | None = None
        self._origin = Origin(endpoint, None if endpoint.startswith(("unix:", "http:")) else AwsConfig().ca_bundle)
        self.host, self._remote = self._origin.host, platform.proxied or not self._origin.near
        self._pool = Pool(self._origin.dial, self.host, keep=4 if platform.proxied else 32, max_idle=30)
        self._lock, self._minting = threading.Lock(), threading.Lock()
        self._features: str | None = None
        self._token, self._minted_at, self._ports = "", 0.0, {self.port}
        self._acks: list[str] = []
        self._waiters = 0
        self._awake_until, self._suspended_at, self._last_request = 0.0, 0.0, time.monotonic()
        self._tending, self._state = False, "RUNNING"  # as far as this process made it so

    def __repr__(self) -> str:
        return f"Session({self.microvm_id!r}, {self.endpoint!r})"

    def _proxy_token(self, port: int) -> str:
        with self._minting:
            if port not in self._ports or not self._token or not 0 <= time.time() - self._minted_at < TOKEN_REFRESH_SEC:
                began, ports = time.time(), self._ports | {check_whole("the port", port, 1, 65535)}
                self._token = self.platform.proxy_token(self.microvm_id, ports)
                self._minted_at, self._ports, self.proxy_mint_count = began, ports, self.proxy_mint_count + 1
            return self._token

    def connect_headers(self, port: int) -> dict[str, str]:
        """The proxy's headers for a request of your own to a guest port; none without a proxy."""
        return (
            {"X-aws-proxy-auth": self._proxy_token(port), "X-aws-proxy-port": str(port)}
            if self.platform.proxied
            else {}
        )

    def connect_subprotocols(self, port: int) -> list[str] | None:
        """The same for a WebSocket."""
        if not self.platform.proxied:
            return None
        return [
            "lambda-microvms",
            f"lambda-microvms.authentication.{self._proxy_token(port)}",
            f"lambda-microvms.port.{port}",
        ]

    def open_socket(self) -> socket.socket:
        """A new connection to the endpoint, through any HTTPS proxy and with TLS done."""
        return self._origin.dial(self.request_timeout)

    def _once(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Json | Body = b"",
        headers: Json | None = None,
        silence: float = 0,
        deadline: float = FOREVER,
    ) -> Response:
        """One attempt, which returns only a success. It carries any acks that are due."""
        fields: Json = {"Authorization": f"Bearer {self.agent_token}", **(headers or {})}
        if "Upgrade" not in fields:
            fields |= self.connect_headers(self.port)
        if self._remote:
            fields["Accept-Encoding"] = "gzip"
        if isinstance(body, dict):
            body, fields["Content-Type"] = json.dumps(body, separators=(",", ":")).encode(), "application/json"
        if acks := self._acks[:64]:
            fields["agentd-ack"] = " ".join(acks)
        self._last_request = time.monotonic()
        target = self._origin.path + (request_target(path, query) if query else path)
        response = self._pool.request(method, target, fields, body, silence or self.request_timeout, deadline)
        if "microvms-agentd-version" in response.headers:
            self._features = response.headers.get("agentd-features", "")
            if self._state == "SUSPENDED" and self._last_request > self._suspended_at:  # this request woke it
                self._state = "RUNNING"
            if acks:
                with self._lock:
                    self._acks = [exec_id for exec_id in self._acks if exec_id not in acks]
        if not self._tending and self.platform.proxied:
            self._tend()
        if response.status >= 300:
            raise _daemon_error(response, f"{method} {path}")
        return response

    def _backoff(self) -> Backoff:
        return Backoff(30 if self.platform.proxied else 10 if self._remote else 6, 5 * self.request_timeout, longest=2)

    def _recover(
        self, error: MicrovmError, backoff: Backoff, deadline: float = FOREVER, through_suspend: bool = False
    ) -> None:
        """Get ready to try again, or raise. A VM that has ended or is suspended is named as the cause."""
        minting = isinstance(error, PlatformError) and not error.wire_kind
        if not (error.retryable or minting):
            raise error
        if error.status == 403 and self.platform.proxied:
            self._token = ""
        blips, waking_sec = (2, 3) if self.platform.proxied else (1, 0)  # what a proxy may do to a healthy VM
        state = self._state
        waits_for_us = state == "SUSPENDED" and through_suspend  # asking could wake what this process suspended
        if state not in ENDED and not (error.throttled or waits_for_us) and (minting or backoff.failures >= blips):
            state = self.platform.explain_silence(self.microvm_id)
        if state in ENDED:
            hint = "launch a new VM; `microvm terminate` frees its name"
            raise PreconditionError(f"{self.microvm_id} has ended", hint, state=state) from error
        if minting:
            raise error
        if state in ("SUSPENDING", "SUSPENDED") and through_suspend:
            backoff.failures, backoff.began = max(blips, 2), time.monotonic()
        elif state == "SUSPENDED" and backoff.elapsed > waking_sec:
            hint = f"wake it with `microvm resume {self.microvm_id}`"
            raise PreconditionError(f"{self.microvm_id} is suspended", hint, state=state) from error
        backoff.pause(error, deadline)

    def _retrying(self, attempt: Callable[[Backoff], T]) -> T:
        backoff = self._backoff()
        while True:
            try:
                return attempt(backoff)
            except MicrovmError as error:
                error.maybe_done |= backoff.maybe_done
                self._recover(error, backoff)

    def _call(
        self,
        method: str,
        path: str,
        query: Json | None = None,
        body: Json | Body = b"",
        headers: Json | None = None,
    ) -> Json:
        """A request that is safe to repeat, and its JSON answer."""
        content = self._retrying(lambda _: self._once(method, path, query, body, headers).read(128 * MIB))
        return parse_json(content) if content else {}

    def _call_once(self, method: str, path: str, query: Json | None, repeat_status: int) -> None:
        """A request whose repeat is refused with `repeat_status`, which after a lost reply means success."""
        try:
            self._call(method, path, query)
        except ProtocolError as error:
            if not (error.maybe_done and error.status == repeat_status):
                raise

    def _has(self, feature: str) -> bool:
        """Whether the daemon lists an addition. Upstream's lists none, and would misread them."""
        if self._features is None:
            self.health()
        return f",{feature}," in f",{self._features},"

    def _need(self, feature: str, what: str) -> None:
        if not self._has(feature):
            raise PreconditionError(f"this VM's daemon cannot {what}", "build the image with this project's agentd.py")

    @staticmethod
    def _health_from(fields: Json) -> Health:
        return from_json(Health, {**conform(fields.get("disk") or {}, "Json", "disk"), **fields})

    def health(self) -> Health:
        return self._health_from(self._call("GET", "/v1/health"))

    def _is_ready(self) -> bool:
        try:
            return self._health_from(parse_json(self._once("GET", "/v1/health", silence=5).read())).bootstrapped
        except (RetryableError, PlatformError) as error:
            if error.status == 403 and time.time() - self._minted_at > 1:
                self._token = ""
            return False

    def wait_until_ready(self, timeout: float = 120) -> Health:
        deadline = time.monotonic() + check_seconds("timeout", timeout)
        while not self._is_ready():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the daemon at {self.endpoint} was not ready within {timeout:g} s")
            time.sleep(0.1)
        return self.health()

    def _defer_ack(self, exec_id: str) -> None:
        with self._lock:
            self._acks.append(url_quote(exec_id))
        self._tend()

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        """Only requests count as activity, so whoever waits in silence must make some."""
        with self._lock:
            self._waiters += 1
        try:
            self._tend()
            yield
        finally:
            with self._lock:
                self._waiters -= 1

    def _tend(self) -> None:
        with self._lock:
            started, self._tending = self._tending, True
        if not started:
            _UNFINISHED.add(self)
            _flush_at_exit()
            threading.Thread(target=self._tender, daemon=True).start()

    def _tender(self) -> None:
        while True:
            time.sleep(0.2)
            self._pool.sweep()
            with self._lock:
                waiting = self._waiters or time.monotonic() < self._awake_until
                if not (waiting or self._acks or self._pool.idle):
                    self._tending = False
                    _UNFINISHED.discard(self)
                    return
            quiet = time.monotonic() - self._last_request
            due = (self._acks and quiet > 0.2) or (
                waiting and self.platform.proxied and quiet > min(self.idle_window / 3, 20)
            )
            if due and self._state == "RUNNING":
                try:
                    if self._acks:
                        self._call("GET", "/v1/health")
                    else:
                        self._is_ready()
                except MicrovmError:
                    self._acks = []  # the output stays in the VM, which costs only space

    def close(self) -> None:
        """Send any due acks, without waiting for an answer, and drop idle connections. The session stays usable."""
        if self._acks and self._state == "RUNNING":
            with contextlib.suppress(MicrovmError, OSError):
                headers = {
                    "Host": self.host,
                    "Authorization": f"Bearer {self.agent_token}",
                    **self.connect_headers(self.port),
                }
                wire = self._pool.take(2)
                with wire.sock:
                    wire.write(
                        request_head(
                            "GET", self._origin.path + "/v1/health", {**headers, "agentd-ack": " ".join(self._acks)}
                        )
                    )
        self._acks = []
        self._pool.sweep(everything=True)


_UNFINISHED: set[Transport] = set()


@functools.cache
def _flush_at_exit() -> None:
    import atexit

    atexit.register(lambda: [transport.close() for transport in _UNFINISHED.copy()])  # type: ignore[func-returns-value]


@record
class KeepAwakeReport:
    end: str  # stopped, idle, elapsed or not-running
    polls: int
    elapsed_sec: float
    last_busy: bool | None


class KeepAwake:
    """Polls health on a thread of its own until it is stopped, or its condition ends it."""

    def __init__(self, transport: Transport, interval: float, while_busy: bool, max_duration: float) -> None:
        self._stopping = threading.Event()
        self._task = Task(self._poll, transport, interval, while_busy, max_duration)

    def _poll(self, transport: Transport, interval: float, while_busy: bool, max_duration: float) -> KeepAwakeReport:
        began, polls, busy, end = time.monotonic(), 0, None, "not-running"
        while transport._state == "RUNNING":
            busy, polls = transport.health().busy, polls + 1
            left = began + max_duration - time.monotonic()
            if while_busy and not busy:
                end = "idle"
            elif self._stopping.wait(max(min(interval, left), 0)):
                end = "stopped"
            elif left <= interval:
                end = "elapsed"
            else:
                continue
            break
        return KeepAwakeReport(end, polls, time.monotonic() - began, busy)

    @property
    def running(self) -> bool:
        return not self._task.done.is_set()

    def wait(self, timeout: float | None = None) -> KeepAwakeReport | None:
        return self._task.result() if timeout is None or self._task.done.wait(timeout) else None

    def stop(self) -> KeepAwakeReport:
        self._stopping.set()
        report: KeepAwakeReport = self._task.result()
        return report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with contextlib.suppress(MicrovmError) if kind else contextlib.nullcontext():
            self.stop()


# ── Exec ────────────────────────────────────────────────────────────────────────────────────────

FRAMES_TYPE = "application/x-agentd-frames"
MAX_EVENT_BYTES, MAX_RESULT_BYTES = 4 * MIB, GIB
LINGER_SEC = 0.4  # how long output is awaited from children that outlive their command


@record
class OutputChunk:
    stream: str
    offset: int
    data: bytes

    kind = "output"
    end = property(lambda self: self.offset + len(self.data))

    def text(self) -> str:
        return self.data.decode(errors="replace")


@record
class Gap:
    """Output that the VM no longer has."""

    start: int
    end: int

    kind = "gap"
    size = property(lambda self: self.end - self.start)


@record
class Exit:
    offset: int
    exit_code: int | None = None
    signal: int | None = None
    timed_out: bool = False
    truncated: bool = False
    writers_may_be_alive: bool = False

    kind = "exit"


@record
class ExecResult:
    """A command's phase and, once it has ended, its outcome. `stdout` and `stderr` are the bytes as text."""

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

    stdout = functools.cached_property(lambda self: self.stdout_bytes.decode(errors="replace"))
    stderr = functools.cached_property(lambda self: self.stderr_bytes.decode(errors="replace"))
    done = property(lambda self: self.phase != "running")
    ok = property(lambda self: self.exit_code == 0 and not self.timed_out)

    @property
    def posix_exit_code(self) -> int | None:
        return 124 if self.timed_out else self.exit_code if self.signal is None else 128 + self.signal

    @property
    def notes(self) -> list[str]:
        conditions = {
            "the command ran past its deadline and was stopped": self.timed_out,
            "some output was cut, because it passed the VM's output cap or disk reserve": self.truncated,
            "a background process may be alive; its later output is dropped": self.writers_may_be_alive,
            "the daemon never reported the command's end, so this result was made up": self.synthesized,
        }
        return [note for note, holds in conditions.items() if holds]


@record
class StdinAck:
    exec_id: str
    written: int
    eof: bool


@record
class ProcGroup:
    exec_id: str
    pgid: int | None
    started_at: int
    child_exited: bool
    reap: bool
    pids: list[int]


def _gap(fields: Json) -> Gap:
    return from_json(Gap, {}, start=fields.get("from"), end=fields.get("to"))


class FrameParser:
    """Bytes of the raw stream in, events out. A frame is a kind, a four-byte length and a payload."""

    def __init__(self, offset: int) -> None:
        self.buffer, self.offset = b"", offset

    def feed(self, data: bytes) -> Iterator[OutputChunk | Gap | Exit]:
        buffer, at = self.buffer + data, 0
        while len(buffer) >= at + 5:
            kind, size = buffer[at], int.from_bytes(buffer[at + 1 : at + 5], "big")
            if size > MAX_EVENT_BYTES:
                raise ProtocolError("the daemon sent an oversized frame")
            if len(buffer) < at + 5 + size:
                break
            payload, at = buffer[at + 5 : at + 5 + size], at + 5 + size
            if kind in (1, 2):
                yield OutputChunk("stdout" if kind == 1 else "stderr", self.offset, payload)
                self.offset += size
            elif kind == 3:
                yield (gap := _gap(parse_json(payload)))
                self.offset = gap.end
            elif kind == 4:
                yield from_json(Exit, parse_json(payload))
        self.buffer = buffer[at:]


class SseParser:
    """Bytes of a text/event-stream in, events out, as the HTML standard parses it. Unknown events are skipped."""

    def __init__(self) -> None:
        self.buffer, self.name, self.data, self.after_cr, self.first = b"", b"", bytearray(), False, True

    def feed(self, data: bytes) -> Iterator[OutputChunk | Gap | Exit]:
        if data:
            data, self.after_cr = data.removeprefix(b"\n") if self.after_cr else data, data.endswith(b"\r")
        *lines, self.buffer = (self.buffer + data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")).split(b"\n")
        for line in lines:
            line, self.first = line.removeprefix(b"\xef\xbb\xbf") if self.first else line, False
            field, _, value = line.partition(b":")
            if field == b"event":
                self.name = value.removeprefix(b" ")
            elif field == b"data":
                self.data += value.removeprefix(b" ") + b"\n"
            elif not line:
                name, content, self.name, self.data = self.name, bytes(self.data), b"", bytearray()
                if content and name in (b"output", b"gap", b"exit"):
                    yield self._event(name, parse_json(content))
        if len(self.buffer) + len(self.data) > MAX_EVENT_BYTES:
            raise ProtocolError("the daemon sent an oversized event")

    @staticmethod
    def _event(name: bytes, fields: Json) -> OutputChunk | Gap | Exit:
        if name != b"output":
            return _gap(fields) if name == b"gap" else from_json(Exit, fields)
        try:
            data = base64.b64decode(fields["output"], validate=True)
        except (KeyError, TypeError, ValueError):
            raise ProtocolError("the daemon sent output that is not base64") from None
        return OutputChunk(
            "stderr" if fields.get("stream") == "stderr" else "stdout",
            conform(fields.get("offset"), "int", "offset"),
            data,
        )


class _Collector:
    """A command's events as a result. Past its cap it keeps the start and the end of each stream."""

    def __init__(self, exec_id: str, cap: int = MAX_RESULT_BYTES, tail: int = MIB) -> None:
        self.exec_id, self.room, self.tail = exec_id, cap, tail
        self.heads = {"stdout": bytearray(), "stderr": bytearray()}
        self.tails = {"stdout": bytearray(), "stderr": bytearray()}
        self.offset, self.gaps, self.dropped, self.exit = 0, 0, {"stdout": 0, "stderr": 0}, Exit(-1)

    def add(self, event: OutputChunk | Gap | Exit) -> None:
        if isinstance(event, Exit):
            self.exit = event
            return
        self.offset = event.end
        if isinstance(event, Gap):
            self.gaps += 1
        elif len(event.data) <= self.room:
            self.heads[event.stream] += event.data
            self.room -= len(event.data)
        elif self.tail:
            self.heads[event.stream] += event.data[: self.room]
            (tail := self.tails[event.stream]).extend(event.data[self.room :])
            self.room = 0
            self.dropped[event.stream] += max(len(tail) - self.tail, 0)
            del tail[: -self.tail]

    def result(self, phase: str) -> ExecResult:
        end, streams = self.exit, []
        for name in self.heads:
            self.heads[name] += self.tails[name]
            streams.append(bytes(self.heads[name]))
            self.heads[name], self.tails[name] = bytearray(), bytearray()
        facts = (
            end.exit_code,
            end.signal,
            end.timed_out,
            any(self.dropped.values()) or self.gaps > 0,
            end.writers_may_be_alive,
        )
        return ExecResult(self.exec_id, phase, *facts, False, *streams)


def _result_from(fields: Json) -> ExecResult:
    out, err = (conform(fields.get(name) or "", "str", name).encode(errors="replace") for name in ("stdout", "stderr"))
    result = from_json(ExecResult, fields, stdout_bytes=None, stderr_bytes=None, synthesized=None)
    result.stdout_bytes, result.stderr_bytes = out, err
    return result


class ExecHandle:
    """One command, by its id. Its output stays in the VM until it is acked."""

    def __init__(self, transport: Transport, exec_id: str, start: Json | None = None) -> None:
        if not isinstance(exec_id, str) or not 0 < len(exec_id) <= 256 or not exec_id.isprintable():
            raise InvalidArgError("an exec id must be 1 to 256 printable characters")
        self._transport, self.exec_id, self._path = transport, exec_id, f"/v1/exec/{url_quote(exec_id)}"
        self._start = start  # sent with the first stream request, so that a whole command is one request
        self._writing, self._writer, self._written = threading.Lock(), "", 0

    def __repr__(self) -> str:
        return f"ExecHandle({self.exec_id!r})"

    def _open_stream(self, offset: int, silence: float | None, deadline: float) -> Response:
        transport = self._transport
        if not transport._has("run"):
            headers = {"Accept": "text/event-stream"}
            return transport._once(
                "GET", f"{self._path}/stream?offset={offset}", None, b"", headers, silence or 0, deadline
            )
        silence = silence or transport.request_timeout / 4
        query = f"?offset={offset}&heartbeat_ms={min(max(int(silence * 333), 50), 15000)}"
        method, path = ("POST", "/v1/run") if self._start else ("GET", f"{self._path}/stream")
        response = transport._once(
            method, path + query, None, self._start or b"", {"Accept": FRAMES_TYPE}, silence, deadline
        )
        self._start = None
        return response

    def _events(
        self, offset: int, deadline: float = FOREVER, reconnects: float = FOREVER, silence: float | None = None
    ) -> Iterator[OutputChunk | Gap | Exit]:
        """Each byte once and in order, across any number of dropped connections."""
        backoff = self._transport._backoff()
        with self._transport._awake():
            while True:
                try:
                    response = self._open_stream(offset, silence, deadline)
                    parser = FrameParser(offset) if response.headers.get("content-type") == FRAMES_TYPE else SseParser()
                    with contextlib.closing(response.chunks()) as chunks:
                        for chunk in chunks:
                            for event in parser.feed(chunk):
                                if isinstance(event, Exit):
                                    self._finish_reading(response, chunks)
                                    yield from _unseen(Gap(offset, event.offset), offset)
                                    yield event
                                    return
                                yield from _unseen(event, offset)
                                offset = max(offset, event.end)
                            if chunk:
                                backoff.reset()
                    raise connection_lost("the stream ended before the command did")
                except MicrovmError as error:
                    if error.retryable and time.monotonic() >= deadline:
                        raise self._timeout() from None
                    if (reconnects := reconnects - 1) < 0:
                        raise
                    self._transport._recover(error, backoff, deadline, through_suspend=not self._start)

    @staticmethod
    def _finish_reading(response: Response, chunks: Iterator[bytes]) -> None:
        """Only the body's end marker is left, and reading it saves the connection."""
        response.wire.deadline = time.monotonic() + 0.25
        with contextlib.suppress(MicrovmError):
            for _ in itertools.islice(chunks, 8):
                pass

    def _timeout(self) -> TimeoutError:
        hint = f"it still runs: `microvm exec --poll {self.exec_id}` reads it, and `microvm kill` stops it"
        return TimeoutError(
            f"gave up waiting for the command {self.exec_id}", hint, wire_kind="ExecTimeout", execId=self.exec_id
        )

    def stream(
        self,
        *,
        offset: int = 0,
        reconnect: bool = True,
        max_reconnects: int | None = None,
        error_on_gap: bool = False,
        idle_timeout: float | None = None,
    ) -> Iterator[OutputChunk | Gap | Exit]:
        """Output as it is produced, from a byte offset, ending with an Exit."""
        reconnects = 0 if not reconnect else FOREVER if max_reconnects is None else max_reconnects
        silence = None if idle_timeout is None else check_seconds("idle_timeout", idle_timeout)
        for event in self._events(check_whole("offset", offset, 0, 2**63 - 1), FOREVER, reconnects, silence):
            if error_on_gap and isinstance(event, Gap):
                raise ProtocolError(f"output bytes {event.start} to {event.end} are lost", wire_kind="OutputGap")
            yield event

    def _collect(self, collector: _Collector, seconds: float, on_event: Callable[[Any], object] = do_nothing) -> None:
        for event in self._events(collector.offset, time.monotonic() + seconds):
            collector.add(event)
            on_event(event)

    def _conclude(self, collector: _Collector, ack: bool) -> ExecResult:
        """Upstream's daemon streams only its last megabyte, and keeps the first eight for the poll route."""
        result = collector.result("acked" if ack else "exited")
        if collector.gaps and collector.tail and not self._transport._has("run"):
            polled = _result_from(self._transport._call("GET", self._path))
            if polled.phase == "exited":
                cut = polled.truncated
                result.stdout_bytes = polled.stdout_bytes + (
                    result.stdout_bytes[-MIB:] if len(polled.stdout_bytes) >= 8 * MIB else b""
                )
                result.stderr_bytes = polled.stderr_bytes + (
                    result.stderr_bytes[-MIB:] if len(polled.stderr_bytes) >= 8 * MIB else b""
                )
                result.truncated = cut
        if ack and self._transport._has("acks"):
            self._transport._defer_ack(self.exec_id)
        elif ack:
            with contextlib.suppress(MicrovmError):  # the result is in hand
                self._transport._call("POST", f"{self._path}/ack")
        return result

    def _await(self, timeout: float, ack: bool) -> ExecResult:
        collector = _Collector(self.exec_id)
        try:
            self._collect(collector, check_seconds("timeout", timeout, allow_zero=True) or 0.001)
        except TimeoutError as error:
            partial = collector.result("running")
            error.data |= {"stdout": partial.stdout, "stderr": partial.stderr}
            raise
        return self._conclude(collector, ack)

    def wait(self, timeout: float = 300) -> ExecResult:
        """The whole result. Raises TimeoutError, and leaves the command running, if it takes longer."""
        return self._await(timeout, ack=False)

    def wait_and_ack(self, timeout: float = 300) -> ExecResult:
        return self._await(timeout, ack=True)

    def poll(self) -> ExecResult:
        """The phase now, with the whole output if the command has exited and is not yet acked."""
        result = _result_from(self._transport._call("GET", self._path))
        lossy = result.truncated or b"\xef\xbf\xbd" in result.stdout_bytes + result.stderr_bytes
        if not (lossy and self._transport._has("run")):
            return result
        collector = _Collector(self.exec_id)
        while True:  # it has exited, so its stream may be long but may not stall
            reached = collector.offset
            try:
                self._collect(collector, self._transport.request_timeout)
                return self._conclude(collector, ack=False)
            except TimeoutError:
                if collector.offset < reached + 16 * KIB:
                    raise

    def ack(self) -> ExecResult:
        """Take the result and release the output. It is read first, so a lost reply loses nothing."""
        if (result := self.poll()).phase != "exited":
            return _result_from(self._transport._call("POST", f"{self._path}/ack"))  # a refusal, unless it just exited
        if self._transport._has("acks"):
            self._transport._call("GET", self._path, headers={"agentd-ack": url_quote(self.exec_id)})
        else:
            self._transport._call_once("POST", f"{self._path}/ack", None, repeat_status=409)
        result.phase = "acked"
        return result

    def kill(self) -> bool:
        """SIGTERM the process group, and SIGKILL it after a grace. False if it was already gone."""
        return self._transport._call("POST", f"{self._path}/kill").get("killed") is True

    def write_stdin(self, data: bytes, *, eof: bool = False) -> StdinAck:
        """Write any amount, waiting for as long as the command takes to read it."""
        if isinstance(data, str):
            raise InvalidArgError("stdin takes bytes, not str")
        write, step = (
            (self._write_at_offset, MIB) if self._transport._has("stdin-offset") else (self._write_plainly, 64 * KIB)
        )
        with self._writing:
            for start in range(0, len(data) or 1, step):
                write(bytes(data[start : start + step]), eof and start + step >= len(data))
        return StdinAck(self.exec_id, len(data), eof)

    def close_stdin(self) -> StdinAck:
        return self.write_stdin(b"", eof=True)

    def _write_at_offset(self, data: bytes, eof: bool) -> None:
        """The daemon counts each writer's bytes and skips those it has, so a repeat is harmless."""
        self._writer = self._writer or fresh_id()
        query, taken = {"writer": self._writer, "eof": eof}, 0
        headers = {"Content-Type": "application/octet-stream"}

        def attempt(backoff: Backoff) -> None:
            nonlocal taken
            try:
                where = {**query, "offset": self._written + taken}
                self._transport._once("POST", f"{self._path}/stdin", where, data[taken:], headers).read()
            except RetryableError as error:
                if error.slug == "stdin_write_timeout":  # the command is slow, not the link
                    taken = min(max(error.data.get("offset", 0) - self._written, taken), len(data))
                    backoff.reset()
                raise

        try:
            self._transport._retrying(attempt)
        except BaseException:
            self._writer, self._written = "", 0  # how much arrived is unknown, so the next write starts a new count
            raise
        self._written += len(data)

    def _write_plainly(self, data: bytes, eof: bool) -> None:
        body = {"data_b64": base64.b64encode(data).decode(), "signal": "eof" if eof else None}

        def attempt(_: Backoff) -> None:
            try:
                self._transport._once("POST", f"{self._path}/stdin", None, body).read()
            except RetryableError as error:
                if data and (error.maybe_done or error.status == 408):
                    raise ProtocolError(
                        f"a stdin write may have partly arrived, and this daemon cannot resume one: {error}"
                    ) from error
                raise

        self._transport._retrying(attempt)

    def feed_stdin(self, chunks: Iterable[bytes]) -> None:
        """Send everything and then EOF, reading ahead while a write is under way. A command may stop reading early."""
        line: queue.Queue[bytes | None] = queue.Queue(16)

        def read_ahead() -> None:
            try:
                for chunk in chunks:
                    line.put(chunk)
            finally:
                line.put(None)

        reader, ended = Task(read_ahead), False
        while not ended:
            batch = [line.get()]
            while batch[-1] is not None and not line.empty() and len(batch) < 16:
                batch.append(line.get())
            if ended := batch[-1] is None:
                reader.result()
            try:
                self.write_stdin(b"".join(filter(None, batch)), eof=ended)
            except ProtocolError as error:
                if error.status != 410:
                    raise
                return


def _unseen(event: OutputChunk | Gap, offset: int) -> list[OutputChunk | Gap]:
    """The part of an event that lies past `offset`, after a Gap if it starts later."""
    if event.end <= offset:
        return []
    if isinstance(event, Gap):
        return [Gap(offset, event.end)]
    if event.offset < offset:
        return [OutputChunk(event.stream, offset, event.data[offset - event.offset :])]
    return [event] if event.offset == offset else [Gap(offset, event.offset), event]


OutputGap = Gap  # upstream's name


class ExecProcess:
    """A command as two iterators of bytes. Each follows the VM's copy by itself, so neither can stall the other."""

    def __init__(self, handle: ExecHandle, gap_policy: str | None, **options: Any) -> None:
        if gap_policy not in (None, "error", "event"):
            raise InvalidArgError('gap_policy must be "error" or "event"')
        self._handle, self.exec_id, self.kill, self.gaps = handle, handle.exec_id, handle.kill, list[Gap]()
        self.stdout, self.stderr = (
            self._side(name, error_on_gap=gap_policy != "event", **options) for name in ("stdout", "stderr")
        )

    def _side(self, name: str, **options: Any) -> Iterator[bytes]:
        for event in self._handle.stream(**options):
            if isinstance(event, OutputChunk) and event.stream == name:
                yield event.data
            elif isinstance(event, Gap) and event not in self.gaps:
                self.gaps.append(event)

    def wait(self, timeout: float | None = None) -> ExecResult:
        return self._handle.wait(1e9 if timeout is None else timeout)


def _start_request(
    command: Sequence[str] | str,
    *,
    shell: bool | str = False,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    user: int | str | None = None,
    group: int | str | None = None,
    timeout_sec: float | None = None,
    stdin: bool = False,
    exec_id: str | None = None,
    reap_group_on_exit: bool = False,
    poweroff_on_exit: bool = False,
    inherit_image_env: bool = True,
) -> Json:
    """The options of every way to run a command. `inherit_image_env=False` gives it an empty environment."""
    words = [command] if isinstance(command, str) else list(command)
    if not (words or shell) or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise InvalidArgError("a command is a list of strings, or with shell=True a script, free of NUL")
    if not isinstance(stdin, bool):
        raise InvalidArgError("stdin is True or False", "pass True to `run`, then give the data to `write_stdin`")
    if poweroff_on_exit:
        raise InvalidArgError("poweroff_on_exit is not supported", "terminate the VM, or set max_duration_sec")
    request: Json = {"exec_id": f"x-{fresh_id()}" if exec_id is None else exec_id, "command": words, "shell": shell}
    request |= without_none(cwd=cwd and os.fspath(cwd), user=user, group=group, env=check_env(env) or None)
    request |= {} if timeout_sec is None else {"timeout_sec": check_seconds("timeout_sec", timeout_sec)}
    return request | {"stdin": stdin, "reap_group_on_exit": reap_group_on_exit, "inherit_image_env": inherit_image_env}


class _Commands(Transport):
    def _prepare(self, command: Sequence[str] | str, at_once: bool, **options: Any) -> ExecHandle:
        """A handle for a command that starts now, or else with the handle's first stream."""
        request = _start_request(command, **options)
        handle = ExecHandle(self, request["exec_id"])
        if self._has("login"):
            request |= {"login": request["inherit_image_env"], "linger_sec": LINGER_SEC}
        if at_once or not self._has("run"):
            self._call("POST", "/v1/exec/start", None, request)
        else:
            handle._start = request
        return handle

    def run(self, command: Sequence[str] | str, **options: Any) -> ExecHandle:
        """Start a command and return at once.

        Options: shell, cwd, env, user, group, timeout_sec, stdin, exec_id, reap_group_on_exit, inherit_image_env.
        """
        return self._prepare(command, True, **options)

    def run_sync(self, command: Sequence[str] | str, *, timeout: float | None = None, **options: Any) -> ExecResult:
        """Run a command and return its result. `timeout` ends only our wait; `timeout_sec` stops the command."""
        limit = options.get("timeout_sec")
        default = 300 if limit is None else min(max(check_seconds("timeout_sec", limit) + 60, 300), 1e9)
        seconds = default if timeout is None else check_seconds("timeout", timeout)
        return self._prepare(command, False, **options).wait_and_ack(seconds)

    def run_to_completion(
        self,
        command: Sequence[str] | str,
        *,
        on_output: Callable[[OutputChunk], object] | None = None,
        client_grace_sec: float = 60,
        **options: Any,
    ) -> ExecResult:
        """Run a command, passing on its output as it comes. Even a daemon that ignores `timeout_sec` gives a result."""
        grace, limit = check_seconds("client_grace_sec", client_grace_sec, allow_zero=True), options.get("timeout_sec")
        handle = self._prepare(command, False, **options)
        collector = _Collector(handle.exec_id)

        def report(event: object) -> None:
            if on_output and isinstance(event, OutputChunk):
                on_output(event)

        with contextlib.suppress(TimeoutError):
            handle._collect(collector, FOREVER if limit is None else limit + grace, report)
            return handle._conclude(collector, ack=True)
        try:
            handle.kill()
            handle._collect(collector, max(grace, 1), report)
            result = handle._conclude(collector, ack=True)
        except (TimeoutError, RetryableError):
            result = collector.result("running")
            result.synthesized = True
        result.timed_out = True
        return result

    def spawn(self, command: Sequence[str] | str, *, gap_policy: str | None = None, **options: Any) -> ExecProcess:
        """Start a command as a process with `stdout` and `stderr` iterators. Takes `run`'s and `stream`'s options."""
        following = {
            name: options.pop(name)
            for name in ("offset", "reconnect", "max_reconnects", "idle_timeout")
            if name in options
        }
        return ExecProcess(self.run(command, **options), gap_policy, **following)

    def exec(self, exec_id: str) -> ExecHandle:
        """A handle for a command started earlier, by any process."""
        return ExecHandle(self, exec_id)

    def kill(self, exec_id: str) -> bool:
        return self.exec(exec_id).kill()

    def procs(self) -> list[ProcGroup]:
        groups: list[ProcGroup] = conform(self._call("GET", "/v1/procs").get("procs"), "list[ProcGroup]", "procs")
        return groups


# ── Files ───────────────────────────────────────────────────────────────────────────────────────

MAX_DOWNLOAD_BYTES = GIB  # into memory; a download to disk has no limit


@record
class FileInfo:
    name: str
    type: str  # file, directory, symlink or other
    size: int
    mode: str
    mtime: float
    uid: int
    gid: int
    target: str | None = None


if TYPE_CHECKING:
    Content = bytes | IO[bytes] | os.PathLike[str] | Iterable[bytes]


def _content_chunks(data: Content) -> Iterator[bytes]:
    if isinstance(data, (bytes, bytearray, memoryview)):
        yield from (bytes(data[start : start + MIB]) for start in range(0, len(data), MIB))
    elif isinstance(data, str):
        raise InvalidArgError("data must be bytes, a binary file or a pathlib.Path, not str")
    elif isinstance(data, os.PathLike):
        with local_files("read the upload"), open(data, "rb") as file:
            yield from read_chunks(file, MIB)
    else:
        with local_files("read the upload"):
            yield from iter(lambda: data.read(MIB), b"") if hasattr(data, "read") else data


def _counted(chunks: Iterable[bytes], total: list[int]) -> Iterator[bytes]:
    """Pass chunks on, adding their sizes to `total[0]`."""
    for chunk in chunks:
        total[0] += len(chunk)
        yield chunk


def _batched(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    batch, total = list[bytes](), 0
    for chunk in chunks:
        batch.append(chunk)
        if (total := total + len(chunk)) >= size:
            yield b"".join(batch)
            batch, total = [], 0
    if total:
        yield b"".join(batch)


def _gzip_member(data: bytes) -> bytes:
    """Level 4 outruns the proxy's link. What a sample shows to be noise is only framed."""
    sample = b"".join(data[start : start + KIB] for start in range(0, len(data), len(data) // 8 + KIB))
    deflater = zlib.compressobj(4 if len(zlib.compress(sample, 1)) < 0.95 * len(sample) else 0, wbits=31)
    return deflater.compress(data) + deflater.flush()


def _pieces(chunks: Iterable[bytes], compress: bool) -> Iterator[tuple[int, list[bytes], bool]]:
    """(offset, body, whether more follow). Across a link each piece costs a round trip; nearby, a small first
    piece sets the daemon to work sooner."""
    parts, offset, plain, packed = list[bytes](), 0, 0, 0
    for batch in _batched(chunks, 512 * KIB):
        if packed >= (4 * MIB if compress else min(max(offset // 2, 1), 8 * MIB)) or plain >= 64 * MIB:
            yield offset, parts, True
            parts, offset, plain, packed = [], offset + plain, 0, 0
        parts.append(_gzip_member(batch) if compress else batch)
        plain, packed = plain + len(batch), packed + len(parts[-1])
    yield offset, parts, False


def _remote_path(path: str) -> str:
    if not isinstance(path, str) or not path or "\0" in path:
        raise InvalidArgError(f"a path in the VM must be a string that is not empty and has no NUL, not {path!r:.80}")
    return path


class _Files(_Commands):
    def _upload(self, method: str, route: str, query: Json, chunks: Iterable[bytes]) -> Json:
        """Send a body of any size. The next piece is prepared while this one travels."""
        headers = {"Content-Type": "application/octet-stream"}
        if not self._has("pieces"):
            with local_files("stage the upload"), tempfile.SpooledTemporaryFile(8 * MIB) as file:
                for chunk in chunks:
                    file.write(chunk)
                return self._call(method, route, query, file, headers)
        compress, name = self._remote and self._has("gzip"), fresh_id()
        pieces = _pieces(chunks, compress)
        offset, body, more = next(pieces)
        while True:
            following = Task(next, pieces) if more else None
            encoding = {"Content-Encoding": "gzip"} if compress and body else {}
            answer = self._call(
                method, route, {**query, "upload": name, "offset": offset, "more": more}, body, headers | encoding
            )
            if not following:
                return answer
            offset, body, more = following.result()

    def _owned(self, path: str, owner: str | None) -> Json:
        """By default an upload belongs to whoever owns the folder that it lands in, so that they can edit it."""
        if owner:
            self._need("owner", "set an owner")
        return {"path": _remote_path(path), "owner": (owner or "inherit") if self._has("owner") else None}

    def upload_file(self, path: str, data: Content, *, mode: str | None = None, owner: str | None = None) -> None:
        """Write a file whole or not at all, creating its parents. `mode` is octal text, `owner` "user[:group]"."""
        if mode is not None:
            check_text("the mode", mode, r"(0o)?0*[0-7]{1,4}", 'octal text such as "644"')
        self._upload("PUT", "/v1/fs/file", {**self._owned(path, owner), "mode": mode}, _content_chunks(data))

    def upload_tar(self, remote: str, archive: Content, *, owner: str | None = None) -> None:
        """Extract an uncompressed tar under `remote`."""
        self._upload("PUT", "/v1/fs/tar", self._owned(remote, owner), _content_chunks(archive))

    def _download(self, route: str, query: Json, file: IO[bytes], limit: float = FOREVER) -> Mapping[str, str]:
        """Fill a seekable file, and return the reply's headers. After a cut, an unchanged file is continued."""
        tag, furthest = None, 0

        def attempt(backoff: Backoff) -> Mapping[str, str]:
            nonlocal tag, furthest
            offset = file.tell() if tag else 0
            response = self._once("GET", route, {**query, "offset": offset or None})
            with contextlib.closing(response):
                if offset and response.headers.get("etag") != tag:
                    tag = None
                    raise connection_lost("the file changed during its download")
                tag = response.headers.get("etag") if "offset" in (self._features or "").split(",") else None
                file.truncate(file.seek(offset))
                for chunk in response.chunks(steady=True):
                    if (offset := offset + file.write(chunk)) > limit:
                        message = f"the download is over {limit} bytes"
                        raise ProtocolError(message, "use download_to", wire_kind="TooLarge")
                    if tag and offset >= furthest + 16 * KIB:
                        furthest = offset
                        backoff.reset()
            return response.headers

        with self._awake():
            return self._retrying(attempt)

    def _download_bytes(self, route: str, query: Json, limit: int = MAX_DOWNLOAD_BYTES) -> bytes:
        import io

        self._download(route, query, buffer := io.BytesIO(), limit)
        return buffer.getvalue()

    @staticmethod
    def _file_query(path: str, start_line: int | None, end_line: int | None) -> Json:
        first = 1 if start_line is None else check_whole("start_line", start_line, 1, 2**62)
        last = end_line if end_line is None else check_whole("end_line", end_line, first, 2**62)
        return {"path": _remote_path(path), "start_line": start_line, "end_line": last}

    def download_file(self, path: str, *, start_line: int | None = None, end_line: int | None = None) -> bytes:
        """A file's bytes, or those of an inclusive range of its lines, counted from 1."""
        return self._download_bytes("/v1/fs/file", self._file_query(path, start_line, end_line))

    def download_tar(self, remote: str) -> bytes:
        return self._download_bytes("/v1/fs/tar", {"path": _remote_path(remote)})

    def download_to(
        self,
        path: str,
        local: PathLike,
        *,
        start_line: int | None = None,
        end_line: int | None = None,
        tar: bool = False,
    ) -> int:
        """Stream a file, or with `tar` a folder's archive, to disk. The old file stays until the new one is whole."""
        route, query = "/v1/fs/tar" if tar else "/v1/fs/file", self._file_query(path, start_line, end_line)
        with local_files(f"write {os.fspath(local)}"):
            old = os.stat(local).st_mode if os.path.exists(local) else None
            if old is not None and not stat.S_ISREG(old):  # a pipe or a device cannot be replaced
                with open(local, "ab") as target, tempfile.TemporaryFile() as file:
                    self._download(route, query, file)
                    size = file.tell()
                    file.seek(0)
                    shutil.copyfileobj(file, target)
                return size
            with replacing(real := os.path.realpath(local), 0o666 if old is None else old & 0o777) as replacement:
                runs = re.search("[1357]..$", self._download(route, query, replacement).get("agentd-mode", ""))
                size = replacement.tell()
            if old is not None:
                os.chmod(real, old & 0o777)
            elif runs:  # as the umask left it readable
                mode = os.stat(real).st_mode & 0o777
                os.chmod(real, mode | (mode & 0o444) >> 2)
        return size

    def stat(self, path: str, *, follow_symlinks: bool = False) -> FileInfo:
        self._need("fs", "describe files")
        return from_json(
            FileInfo, self._call("GET", "/v1/fs/stat", {"path": _remote_path(path), "follow": follow_symlinks})
        )

    def file_exists(self, path: str) -> bool:
        try:
            if self._has("fs"):
                self.stat(path, follow_symlinks=True)
            else:
                self.download_file(path, end_line=1)
        except ProtocolError as error:
            if error.status == 400 and "is a directory" in str(error).lower():
                return True
            if error.status == 404 or error.slug == "bad_path":
                return False
            raise
        return True

    def list_dir(self, path: str) -> list[FileInfo]:
        self._need("fs", "list folders")
        listing = self._call("GET", "/v1/fs/list", {"path": _remote_path(path)})
        entries: list[FileInfo] = conform(listing.get("entries"), "list[FileInfo]", "entries")
        return entries

    def make_dir(self, path: str, *, mode: str | None = None, owner: str | None = None) -> None:
        self._need("fs", "make folders")
        self._call("POST", "/v1/fs/mkdir", {**self._owned(path, owner), "mode": mode})

    def move(self, source: str, target: str, *, overwrite: bool = False) -> None:
        self._need("fs", "move files")
        query = {"path": _remote_path(source), "to": _remote_path(target), "overwrite": overwrite}
        self._call_once("POST", "/v1/fs/move", query, repeat_status=404)

    def remove(self, path: str, *, recursive: bool = False) -> None:
        self._need("fs", "remove files")
        self._call_once(
            "POST", "/v1/fs/remove", {"path": _remote_path(path), "recursive": recursive}, repeat_status=404
        )


# ── Archives ────────────────────────────────────────────────────────────────────────────────────

MANIFEST = ".microvm-sync-manifest.json"
AGENT_FILES = (".agent-env", ".agent-vm.json", ".codex/config.toml", ".codex/auth.json", ".claude/.credentials.json")
MAX_PATH = 4096
ANY_GIT = r"(?i:(.*/)?\.git)"
if TYPE_CHECKING:
    Members = Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]


@record
class DownloadedFile:
    path: str
    size: int


def _file_mode(mode: int) -> int:
    return 0o755 if os.name == "nt" else mode & 0o777  # Windows has no execute bit to send


def _pack(root: str, names: Iterable[str]) -> Iterator[bytes]:
    """A tar of these paths as they are now. Links stay links; what has vanished or is special is passed over."""
    for name in names:
        with local_files("pack the upload"), contextlib.suppress(FileNotFoundError):
            found, info = os.lstat(path := f"{root}/{name}"), tarfile.TarInfo(name)
            info.mode, info.mtime = _file_mode(found.st_mode), max(int(found.st_mtime), 0)
            if stat.S_ISREG(found.st_mode):
                yield from _pack_file(path, info)
            elif stat.S_ISDIR(found.st_mode) or stat.S_ISLNK(found.st_mode):
                info.type, info.linkname = (
                    (tarfile.DIRTYPE, "") if stat.S_ISDIR(found.st_mode) else (tarfile.SYMTYPE, _link_text(path))
                )
                yield info.tobuf(tarfile.GNU_FORMAT, "utf-8")
    yield bytes(1024)


def _link_text(path: str) -> str:
    return os.readlink(path).replace(os.sep, "/")


def _pack_file(path: str, info: tarfile.TarInfo) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        data = file.read(CHUNK)  # a small file is sent as it was read, whatever happens to it meanwhile
        info.size = len(data) if len(data) < CHUNK else max(os.fstat(file.fileno()).st_size, CHUNK)
        yield info.tobuf(tarfile.GNU_FORMAT, "utf-8") + data
        left = info.size - len(data)
        while left:
            if not (data := file.read(min(left, MIB))):
                raise SyncError(f"{path} shrank while it was being uploaded", "run the command again")
            left -= len(data)
            yield data
        yield bytes(-info.size % 512)


class _ForwardReader:
    """Chunks as the file that tarfile reads headers from. It moves only forward, and an early end is an error."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.chunks, self.chunk, self.at, self.position = chunks, b"", 0, 0

    def pieces(self, size: int) -> Iterator[bytes]:
        while size:
            while self.at == len(self.chunk):
                if (chunk := next(self.chunks, None)) is None:
                    raise connection_lost("the archive was cut short")
                self.chunk, self.at = chunk, 0
            piece = self.chunk[self.at : self.at + size]
            self.at, self.position, size = self.at + len(piece), self.position + len(piece), size - len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 64 * KIB:
            raise ProtocolError("the archive has an oversized header")
        return b"".join(self.pieces(size))

    def tell(self) -> int:
        return self.position

    def seek(self, position: int) -> None:
        if position < self.position:
            raise ProtocolError("the archive has a member of negative size")
        for _ in self.pieces(position - self.position):
            pass


def _members(chunks: Iterator[bytes]) -> Members:
    """Each member of an untrusted tar, with its content. Only a proper end marker ends it."""
    reader, total, names = _ForwardReader(chunks), 0, 0

    class Strict(tarfile.TarInfo):
        __slots__ = ()

        @classmethod
        def fromtarfile(cls, archive: Any) -> Any:
            try:
                return super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                if type(error).__name__ == "EOFHeaderError":
                    raise
                raise ProtocolError(f"the archive is damaged: {error}") from error

    try:
        archive: Any = tarfile.TarFile(fileobj=reader, tarinfo=Strict, encoding="utf-8")  # type: ignore[arg-type]
        for count, info in enumerate(iter(archive.next, None)):
            archive.members.clear()
            archive.pax_headers.clear()
            if count > MAX_MEMBERS or info.size < 0 or info.issparse() or (total := total + info.size) > MAX_TREE_BYTES:
                raise ProtocolError(
                    "the archive is past 100,000 members or 8 GiB, or has a sparse member", wire_kind="TooLarge"
                )
            if len(info.name) >= MAX_PATH or (names := names + len(info.name) + len(info.linkname)) > 32 * MIB:
                raise ProtocolError("the archive's names are too long", wire_kind="TooLarge")
            yield info, reader.pieces(info.size if info.isreg() else 0)
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"the archive is damaged: {error}") from error
    for _ in itertools.islice(chunks, 64):  # to the body's end, which saves the connection
        pass


def _is_safe_name(name: str) -> bool:
    """Whether a path from the VM stays inside a folder and out of .git, on this system's terms and on others'."""
    for part in name.split("/"):
        if part in ("", ".", "..") or "\0" in part:
            return False
        if os.name == "nt" and re.search(r'(?i)[\\:*?"<>|\x01-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', part):
            return False
        folded = (
            part.lower()
            if part.isascii()
            else re.sub("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]", "", part).lower()
        )
        if "git" in folded and re.search(r"(^|\\)(\.git|git~\d+)[. ]*($|[:\\])", folded):
            return False
    try:
        return len(os.fsencode(name)) < MAX_PATH
    except UnicodeError:
        return False


def _is_agent_file(name: str) -> bool:
    return (
        name in AGENT_FILES
        or name.endswith(tuple(f"/{file}" for file in AGENT_FILES))
        or name.rpartition("/")[2] == MANIFEST
    )


def _is_real_folder(found: os.stat_result) -> bool:
    return stat.S_ISDIR(found.st_mode) and not getattr(found, "st_reparse_tag", 0) & 0x20000000  # a Windows junction


def _parents(name: str) -> list[str]:
    return list(itertools.accumulate(name.split("/")[:-1], "{}/{}".format))


def _is_folder(item: os.DirEntry[str]) -> bool:
    return item.is_dir(follow_symlinks=False) and (os.name != "nt" or _is_real_folder(item.stat(follow_symlinks=False)))


class _Destination:
    """A local folder that the VM's files are written into, never through a link."""

    def __init__(self, root: PathLike) -> None:
        self.root, self.checked = os.path.realpath(root), {""}

    def blocker(self, name: str, create: bool = False) -> str | None:
        """The first parent of `name` that is not a real folder."""
        if name.rpartition("/")[0] in self.checked:
            return None
        for parent in itertools.filterfalse(self.checked.__contains__, _parents(name)):
            try:
                if not _is_real_folder(os.lstat(self.path(parent))):
                    return parent
            except FileNotFoundError:
                if not create:
                    return None
                os.mkdir(self.path(parent))
            self.checked.add(parent)
        return None

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def write(self, name: str, content: Iterable[bytes], mode: int) -> None:
        """A new file goes straight to its name, and is removed if it is cut; an old one is replaced at the end."""
        path = self.path(name)
        try:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), mode & 0o777 | 0o600)
        except FileExistsError:
            with replacing(path, mode & 0o777 | 0o600) as file:
                file.writelines(content)
            return
        try:
            for piece in content:
                while piece:
                    piece = piece[os.write(fd, piece) :]
        except BaseException:
            os.close(fd)
            os.unlink(path)
            raise
        os.close(fd)

    def allows_link(self, name: str, target: str) -> bool:
        """Only a relative link that climbs first, stays inside and passes through no link of the user's that leaves."""
        parts = [part for part in target.split("/") if part not in ("", ".")]
        climbs = len(list(itertools.takewhile("..".__eq__, parts)))
        if (
            not target
            or target[0] == "/"
            or climbs > name.count("/")
            or not _is_safe_name("/".join(parts[climbs:]) or "-")
        ):
            return False
        reached = os.path.realpath(os.path.join(os.path.dirname(self.path(name)), target))
        inside = reached[len(self.root) :].replace(os.sep, "/").strip("/")
        return is_within(reached.replace(os.sep, "/"), [self.root.replace(os.sep, "/")]) and _is_safe_name(
            inside or "-"
        )

    def unpack(self, members: Members) -> tuple[list[DownloadedFile], list[str]]:
        """Write what is safe, links last, and return the files and the names that were not."""
        files, links, skipped = [], {}, []
        for info, content in members:
            if not _is_safe_name(info.name) or self.blocker(
                f"{info.name}/" if info.isdir() else info.name, create=True
            ):
                skipped.append(info.name)
            elif info.isreg():
                self.write(info.name, content, info.mode)
                files.append(DownloadedFile(info.name, info.size))
            elif info.issym() and len(info.linkname) < KIB:
                links[info.name] = info.linkname
            elif not info.isdir():
                skipped.append(info.name)
        return files, skipped + self.make_links(links)

    def make_links(self, links: Mapping[str, str]) -> list[str]:
        """Make the links that are allowed, and return the others. A later link can lead an earlier one astray."""
        made = {
            name: target for name, target in links.items() if not self.blocker(name) and self.allows_link(name, target)
        }
        for name, target in made.items():
            self._link(name, target)
        while strays := [name for name, target in made.items() if not self.allows_link(name, target)]:
            for name in strays:
                os.unlink(self.path(name))
                del made[name]
        return [name for name in links if name not in made]

    def _link(self, name: str, target: str) -> None:
        os.symlink(target, scratch := os.path.join(os.path.dirname(self.path(name)), f".microvm-{fresh_id()}.part"))
        try:
            os.replace(scratch, self.path(name))
        finally:
            remove_file(scratch)


def _local_names(root: str) -> list[str]:
    names, pending = list[str](), [""]
    with local_files(f"read {root}"):
        while pending:
            with os.scandir(f"{root}/{(prefix := pending.pop())}") as listing:
                for item in listing:
                    names.append(prefix + item.name)
                    if _is_folder(item):
                        pending.append(names[-1] + "/")
            if len(names) > MAX_MEMBERS:
                raise SyncError(
                    f"{root} has more than {MAX_MEMBERS} files and folders, passing that in {prefix or '.'}"
                )
    return sorted(names)


class _Trees(_Files):
    on_warning: Callable[[str], object] = staticmethod(do_nothing)  # told what a transfer left out

    def upload_dir(self, local_dir: PathLike, remote: str, *, owner: str | None = None) -> int:
        """Copy everything in a folder into `remote`, and return the archive's size."""
        names, size = _local_names(root := os.fspath(local_dir)), [0]
        query = {**self._owned(remote, owner), "project": self._has("sync") or None}
        self._upload("PUT", "/v1/fs/tar", query, _counted(_pack(root, names), size))
        return size[0]

    def _read_archive(self, remote: str, selection: Json, use: Callable[[Members], T]) -> T:
        """Stream part of a folder to `use`, again from the start after a cut. Upstream's daemon sends it all."""
        method, route, body = ("POST", "/v1/fs/pack", selection) if self._has("pack") else ("GET", "/v1/fs/tar", b"")

        def attempt(_: Backoff) -> T:
            with contextlib.closing(
                self._once(method, route, {"path": _remote_path(remote)}, body).chunks(steady=True)
            ) as chunks:
                return use(_members(chunks))

        with self._awake():
            return self._retrying(attempt)

    def download_dir(
        self, remote: str, local_dir: PathLike, globs: Iterable[str] | None = None
    ) -> list[DownloadedFile]:
        """Bring home the regular files that `globs` match, or with None the whole tree.

        Nothing is written under .git or through a link, no link that leaves `local_dir` is made,
        and an agent's credentials stay in the VM.
        """
        return self._download_dir(remote, local_dir, None if globs is None else any_glob(globs), lambda name: True)

    def _download_dir(
        self, remote: str, local_dir: PathLike, match: re.Pattern[str] | None, accepts: Callable[[str], bool]
    ) -> list[DownloadedFile]:
        def unpack(members: Members) -> tuple[list[DownloadedFile], list[str]]:
            os.makedirs(local_dir, exist_ok=True)
            return _Destination(local_dir).unpack(filter(is_wanted, members))

        def is_wanted(member: tuple[tarfile.TarInfo, object]) -> bool:
            name = member[0].name = member[0].name.removeprefix("./")
            matches = not match or (member[0].isreg() and match.fullmatch(name))
            return bool(matches) and name not in (".", "") and not _is_agent_file(name) and accepts(name)

        selection = {"match": match.pattern, "skip": ANY_GIT} if match else {"skip": ANY_GIT + "/.*"}
        with local_files(f"write into {os.fspath(local_dir)}"):
            files, skipped = self._read_archive(remote, selection, unpack)
        if skipped:
            self.on_warning(f"not copied, being .git or a link that leaves the folder: {some_of(skipped)}")
        return files


# ── Sync ────────────────────────────────────────────────────────────────────────────────────────
# An entry says what is at a path: "d", "l:<target>", or "<octal mode>:<sha256>".

STAYS_HOME = {".git", "node_modules", ".venv", MANIFEST}
CONFIG_FILE = "microvm.toml"
BUILD_MARKERS = ("Cargo.toml", "pom.xml")  # beside which `target` is a build folder


@record
class SyncReport:
    uploaded_bytes: int
    uploaded_members: int
    deleted: int
    full: bool
    unchanged: bool
    refused_deletions: int = 0
    left_out: Sequence[str] = ()


def _local_entry(path: str) -> str | None:
    """What is there now: an entry, "?" for what cannot be synced, or None for nothing."""
    try:
        found = os.lstat(path)
        if stat.S_ISLNK(found.st_mode):
            return "l:" + _link_text(path)
        if not stat.S_ISREG(found.st_mode):
            return "d" if _is_real_folder(found) else "?"
        with open(path, "rb", buffering=0) as file:
            return f"{_file_mode(found.st_mode):o}:{sha256_hex(file)}"
    except (FileNotFoundError, NotADirectoryError):
        return None


def _content(entry: str | None) -> str | None:
    """An entry without its mode."""
    return entry.partition(":")[2] if entry and entry[0].isdigit() else entry


@contextlib.contextmanager
def _listing(folder: str) -> Iterator[Iterator[os.DirEntry[str]]]:
    """`os.scandir`, by descriptor where possible, so that each stat looks up one name and not a whole path."""
    with contextlib.ExitStack() as stack:
        where: str | int = folder
        if sys.platform != "win32":
            stack.callback(os.close, where := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        yield stack.enter_context(os.scandir(where))


class Project:
    """A local folder as it is uploaded: what stays home, and what each other path holds.

    Globs match a path from the folder's top, or a bare name at any depth; `include` wins.
    """

    def __init__(self, root: PathLike, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self.root = os.path.realpath(root)
        if not os.path.isdir(self.root):
            raise SyncError(f"{os.fspath(root)} is not a directory")
        self.set_globs(include, exclude)
        self.stamps: dict[str, int] = {}  # a hash of each path's stat when its entry was taken
        self.entries: dict[str, str] = {}
        self.left_out: list[str] = []

    def set_globs(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self.include, self.exclude = (any_glob(globs) if globs else None for globs in (include, exclude))
        self.globs = list(include), list(exclude)

    def includes(self, path: str) -> bool:
        return bool(self.include and (self.include.fullmatch(path) or self.include.fullmatch(path.rpartition("/")[2])))

    def leaves_out(self, path: str, is_folder: bool, inherited: bool = False) -> bool:
        name = path.rpartition("/")[2]
        if self.includes(path):
            return name == MANIFEST
        if inherited or (self.exclude and (self.exclude.fullmatch(path) or self.exclude.fullmatch(name))):
            return True
        if name == "target" and is_folder:
            return any(os.path.isfile(f"{self.root}/{path[:-6]}{marker}") for marker in BUILD_MARKERS)
        return name in STAYS_HOME or path in AGENT_FILES[:2] or (not is_folder and is_env_file(name))

    def hides(self, path: str, is_folder: bool) -> bool:
        """Whether a path, or a folder above it, stays home."""
        hidden = False
        for parent in _parents(path):
            hidden = self.leaves_out(parent, True, hidden)
        return self.leaves_out(path, is_folder, hidden)

    def _walk(self) -> dict[str, int]:
        """Every path's stamp. One changed too recently for a later change to show gets a stamp that never matches."""
        stamps, self.left_out, pending, total = {}, [], [("", False)], 0
        now, plain = time.time_ns(), not (self.include or self.exclude)
        while pending:
            prefix, hidden = pending.pop()
            with contextlib.suppress(FileNotFoundError), _listing(f"{self.root}/{prefix}") as listing:
                for item in listing:
                    name, is_folder = item.name, _is_folder(item)
                    path, ordinary = prefix + name, plain and name[0] != "." and name not in ("node_modules", "target")
                    out = not ordinary and self.leaves_out(path, is_folder, hidden)
                    if out and not (
                        is_folder and any(glob.removeprefix("./").startswith(path + "/") for glob in self.globs[0])
                    ):
                        self.left_out.append(path)
                    elif is_folder:
                        stamps[path] = 0
                        pending.append((path + "/", out))
                    else:
                        try:
                            found = item.stat(follow_symlinks=False)
                        except FileNotFoundError:
                            continue
                        changed, total = found.st_ctime_ns, total + found.st_size
                        settled = now - changed > (50_000_000 if changed % 1_000_000 else 2_100_000_000)
                        stamps[path] = (
                            hash((found.st_mode, found.st_size, found.st_mtime_ns, changed)) if settled else now
                        )
            if len(stamps) > MAX_MEMBERS or total > MAX_TREE_BYTES:
                message = f"{self.root} passes the limit of {MAX_MEMBERS} files or 8 GiB in {printable(prefix or '.')}"
                raise SyncError(message, "leave large folders home with --exclude")
        return stamps

    def scan(self) -> bool:
        """Bring the entries up to date, reading only files whose stat changed. True if any stat did."""
        with local_files("read the project"):
            if (stamps := self._walk()) == self.stamps:
                return False
            old, known, entries = self.stamps, self.entries, {}
            for path, stamp in stamps.items():
                entry = known.get(path) if old.get(path) == stamp else _local_entry(f"{self.root}/{path}")
                if entry and entry != "?":
                    entries[path] = entry
        self.stamps, self.entries = stamps, entries
        return True


class _Baseline:
    """What we know of one folder's copy in one VM, kept in the state directory for as long as the VM lives."""

    def __init__(self, path: str, root: str) -> None:
        saved: Any = saved_json(path) or {}
        if saved.get("version") != 1:
            saved = {}
        self.path, self.lock = path, threading.RLock()
        self.instance: str | None = saved.get("instance")  # the daemon's name for its current life
        self.digest: str | None = saved.get("manifest")  # of the VM's manifest; None until we have seen it
        self.uploaded: dict[str, str] = saved.get("uploaded", {})  # our own word for what we sent
        self.recorded: dict[str, str] = saved.get("recorded", self.uploaded)  # the manifest's entries
        self.project = Project(root, (), saved.get("exclude", ()))
        self.project.entries = saved.get("entries", self.uploaded)
        self.project.stamps = dict(zip(self.project.entries, saved.get("stamps", ())))

    def use(self, project: Project) -> None:
        """What was once kept from this VM stays excluded, until it is included by name."""
        with self.lock:
            project.set_globs(project.globs[0], list(dict.fromkeys([*self.project.globs[1], *project.globs[1]])))
            if not project.stamps:
                project.stamps, project.entries = self.project.stamps, self.project.entries
            self.project = project

    def save(self) -> None:
        """Equal tables are written once, and stamps in their entries' order, so that no path is parsed twice."""
        fields = {"version": 1, "instance": self.instance, "manifest": self.digest, "uploaded": self.uploaded}
        others = {"recorded": self.recorded, "entries": self.project.entries}
        fields |= {name: entries for name, entries in others.items() if entries != self.uploaded}
        stamps = list(map(self.project.stamps.get, self.project.entries if "entries" in fields else self.uploaded))
        with contextlib.suppress(PreconditionError):
            save_json(self.path, {**fields, "exclude": self.project.globs[1], "stamps": stamps}, indent=None)


def _apply(entries: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {path: entry for path, entry in {**entries, **changes}.items() if entry}


def _checked_entries(entries: object) -> dict[str, str | None]:
    shape = re.compile(r"[d?]|l:[^\0]{1,4095}|[0-7]{1,3}:[0-9a-f]{64}")
    if isinstance(entries, dict) and all(
        len(path) < MAX_PATH and (entry is None or (isinstance(entry, str) and shape.fullmatch(entry)))
        for path, entry in entries.items()
    ):
        return entries
    raise ProtocolError("the daemon described the workspace in a form that makes no sense")


def _is_clean_path(path: str) -> bool:
    return path != MANIFEST and "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def _conflict_error(paths: Sequence[str], what: str, hint: str) -> SyncError:
    return SyncError(f"{what}: {some_of(paths)}", hint, conflicts=list(paths))


def _vm_conflict(paths: Sequence[str]) -> SyncError:
    hint = "bring the VM's changes home with `microvm pull`, or overwrite them with --full"
    return _conflict_error(paths, "nothing was synced, because the VM has its own changes to", hint)


class _Syncing(_Trees):
    workspace = property(lambda self: os.environ.get("MICROVM_WORKSPACE") or WORKSPACE)

    _pristine = False  # nothing has been synced to this VM, so its manifest need not be asked for

    @functools.cached_property
    def _baselines(self) -> dict[str, _Baseline]:
        return {}

    def _baseline(self, local_dir: PathLike | Project, include: Sequence[str], exclude: Sequence[str]) -> _Baseline:
        project = local_dir if isinstance(local_dir, Project) else Project(local_dir, include, exclude)
        with self._lock:
            if not (baseline := self._baselines.get(project.root)):
                name = sha256_hex(os.fsencode(f"{self.workspace}\0{project.root}"))[:16]
                path = os.path.join(sync_folder(self.platform.root, self.microvm_id), f"{name}.json")
                baseline = self._baselines[project.root] = _Baseline(path, project.root)
        baseline.use(project)
        return baseline

    def _fetch_manifest(self) -> tuple[str, dict[str, str]]:
        """The digest and entries of the VM's manifest. It is the VM's word, so odd paths are dropped."""
        try:
            data = self._download_bytes("/v1/fs/file", {"path": f"{self.workspace}/{MANIFEST}"}, 64 * MIB)
        except ProtocolError as error:
            if error.status != 404:
                raise
            return "", {}
        try:
            manifest = parse_json(data)
            entries = {
                path: f"{manifest.get('modes', {}).get(path, '644')}:{digest}"
                for path, digest in manifest["files"].items()
            }
            entries |= {path: f"l:{target}" for path, target in manifest["symlinks"].items()} | dict.fromkeys(
                manifest["dirs"], "d"
            )
            _checked_entries(entries)
            entries = {path: entry for path, entry in entries.items() if _is_clean_path(path)}
        except (ProtocolError, KeyError, AttributeError, TypeError):
            entries = {}
        return sha256_hex(data) if data else "", entries

    def sync_dir(
        self,
        local_dir: PathLike | Project,
        *,
        full: bool = False,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        delete_timeout: float | None = None,
    ) -> SyncReport:
        """Make the VM's workspace match a folder, sending only what changed.

        Raises SyncError, with `data["conflicts"]`, rather than lose a change that the VM made; `full` overwrites.
        """
        timeout = check_seconds("delete_timeout", delete_timeout or 60)
        baseline = self._baseline(local_dir, include, exclude)
        with baseline.lock:
            if baseline.digest is None and self._pristine:
                baseline.digest = ""
            self._pristine = False
            fetching = Task(self._fetch_manifest) if baseline.digest is None or not self._has("sync") else None
            rescanned, attempts = baseline.project.scan(), 3
            while True:
                if fetching:
                    baseline.digest, baseline.recorded = fetching.result()
                try:
                    report = self._push(baseline, full, timeout)
                    break
                except ProtocolError as error:
                    if error.slug == "sync_conflict":
                        raise _vm_conflict(conform(error.data.get("conflicts"), "list[str]", "conflicts")) from None
                    if error.slug != "stale_manifest" or not (attempts := attempts - 1):
                        raise
                    fetching = Task(self._fetch_manifest)
            if rescanned or fetching or not report.unchanged:
                baseline.save()
        return report

    def _push(self, baseline: _Baseline, full: bool, timeout: float) -> SyncReport:
        project, recorded = baseline.project, baseline.recorded
        plan: dict[str, str | None] = {}
        if full or (project.entries is not recorded and project.entries != recorded):
            plan = {path: entry for path, entry in project.entries.items() if full or recorded.get(path) != entry}
            gone = recorded.keys() - project.entries.keys()  # what merely stays home now is not deleted there
            plan |= dict.fromkeys(path for path in gone if not project.hides(path, recorded[path] == "d"))
        names, size = sorted(path for path, entry in plan.items() if entry), [0]
        archive = _counted(_pack(project.root, names) if names else (), size)
        if self._has("sync"):
            plan |= self._send_plan(baseline, plan, "force" if full else "safe", archive)
        elif plan:
            self._push_plainly(recorded, plan, archive, full, timeout)
            baseline.recorded = _apply(recorded, plan)
        if plan or (baseline.uploaded is not project.entries and baseline.uploaded != project.entries):
            baseline.uploaded = {
                path: baseline.recorded[path]
                for path in {*baseline.uploaded, *project.entries}
                if path in baseline.recorded
            }
        deleted = sum(entry is None for entry in plan.values())
        return SyncReport(size[0], len(names), deleted, full or not recorded, not plan, 0, sorted(project.left_out))

    def _send_plan(
        self, baseline: _Baseline, plan: Mapping[str, str | None], mode: str, archive: Iterable[bytes]
    ) -> dict[str, str | None]:
        """One request for the plan and its files. Returns what landed differently, having changed on its way."""
        line = json.dumps({"base": baseline.digest, "mode": mode, "set": plan}, separators=(",", ":")).encode() + b"\n"
        answer = self._upload("POST", "/v1/sync", self._owned(self.workspace, None), itertools.chain([line], archive))
        differs = {path: entry for path, entry in _checked_entries(answer.get("differs")).items() if path in plan}
        if baseline.instance != (instance := conform(answer.get("instance"), "str", "instance")):
            baseline.instance, baseline.uploaded = instance, {}
        baseline.digest = conform(answer.get("manifest"), "str", "manifest")
        baseline.recorded = _apply(baseline.recorded, {**plan, **differs}) if plan else baseline.recorded
        return differs

    def _in_batches(self, argv: Sequence[str], paths: Sequence[str], timeout: float) -> Iterator[ExecResult]:
        for start in range(0, len(paths), 400):  # 400 paths of 4 KiB stay under the kernel's argument limit
            yield self.run_sync([*argv, *paths[start : start + 400]], cwd=self.workspace, timeout=timeout)

    def _push_plainly(
        self,
        recorded: Mapping[str, str],
        plan: Mapping[str, str | None],
        archive: Iterable[bytes],
        full: bool,
        timeout: float,
    ) -> None:
        """Upstream's daemon has no sync route, so its steps are commands and plain uploads."""
        is_file = {path for path in plan if (recorded.get(path) or plan[path] or "d")[0].isdigit()}
        at_risk = sorted(is_file) if recorded and not full else []
        sums = [
            row
            for result in self._in_batches(["sha256sum", "-z", "--"], at_risk, timeout)
            for row in result.stdout.split("\0")
        ]
        current = {row[66:]: row[:64] for row in sums if row[66:] in is_file}
        if conflicts := [
            path
            for path, digest in current.items()
            if digest not in (_content(recorded.get(path)), _content(plan[path]))
        ]:
            raise _vm_conflict(conflicts)
        stale = [
            path
            for path in sorted(plan, reverse=True)
            if path in recorded and (not plan[path] or "d" in (plan[path], recorded[path]))
        ]
        stale = [path for path in stale if plan[path] != recorded[path]]
        for result in self._in_batches(["rm", "-f", "--"], [path for path in stale if recorded[path] != "d"], timeout):
            if not result.ok:
                raise ProtocolError(f"cannot delete in the VM: {printable(result.stderr[-500:])}")
        folders = [path for path in stale if recorded[path] == "d"]
        list(self._in_batches(["rmdir", "--"], folders, timeout))  # one that holds the VM's own files stays
        if any(plan.values()):
            self._upload("PUT", "/v1/fs/tar", {"path": self.workspace}, archive)
        entries = sorted(_apply(recorded, plan).items())
        files = {path: entry.split(":") for path, entry in entries if entry[0].isdigit()}
        manifest = {
            "version": 1,
            "files": {path: parts[1] for path, parts in files.items()},
            "dirs": [path for path, entry in entries if entry == "d"],
        }
        manifest |= {"symlinks": {path: entry[2:] for path, entry in entries if entry[0] == "l"}}
        manifest |= {"modes": {path: parts[0] for path, parts in files.items() if parts[0] != "644"}}
        self.upload_file(f"{self.workspace}/{MANIFEST}", json.dumps(manifest).encode())


# ── Pull ────────────────────────────────────────────────────────────────────────────────────────

AGENT_HOME = r"\.(claude|claude\.json.*|codex|npm|cache|config|local|bash_history)"  # an agent's home is the workspace
MAX_TEXT_DIFF_BYTES, MAX_DIFF_BYTES = 2 * MIB, 64 * MIB
CONTROL_CHARACTERS = r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udcff]|\r(?!\n)"


@record
class Change:
    path: str
    change: str  # added, modified or deleted


@record
class PullReport:
    changes: list[Change]
    conflicts: list[str]
    skipped: list[str]  # unsafe to bring home
    downloaded_bytes: int = 0
    diff: str = ""


class _PullPlan:
    """The VM's changes since the upload, each judged against what is in the local folder now."""

    def __init__(self, baseline: _Baseline, base: Mapping[str, str], guest: Mapping[str, str], deletes: bool) -> None:
        self.baseline, self.base, self.guest, self.target = baseline, base, guest, _Destination(baseline.project.root)
        self.theirs: dict[str, str | None] = {}
        self.mine: dict[str, str | None] = {}
        self.skipped, self.conflicts, self.unforceable = list[str](), list[str](), list[str]()
        self.spellings: dict[str, str] = {}
        for path in sorted(path for path in {*base, *guest} if base.get(path) != guest.get(path)):
            if (entry := guest.get(path)) == "?" or _is_agent_file(path) or not (entry or deletes):
                continue
            if self._is_welcome(path, entry) and self._is_safe(path, entry):
                self.theirs[path] = entry
            else:
                self.skipped.append(path)
        self.deleted = {path.casefold(): path for path, entry in self.theirs.items() if not entry}
        for path in self.theirs:
            self._judge(path)

    def _is_welcome(self, path: str, entry: str | None) -> bool:
        """The VM may not add what would stay home, nor edit the file that says what the next VM may have."""
        project = self.baseline.project
        if path.rpartition("/")[2].casefold() == CONFIG_FILE:
            return project.includes(path)
        return path in self.baseline.uploaded or not project.hides(path, "d" in (entry, self.base.get(path)))

    def _is_safe(self, path: str, entry: str | None) -> bool:
        if not _is_safe_name(path) or (entry and any(self.guest.get(parent) != "d" for parent in _parents(path))):
            return False
        if entry and sys.platform != "linux" and self.spellings.setdefault(path.casefold(), path) != path:
            return False  # here the two may be one file
        return not entry or entry[0] != "l" or self.target.allows_link(path, entry[2:])

    def current(self, path: str) -> str | None:
        """What is at a path here. After a rename of case alone, some systems find the old file under the new name."""
        if self.target.blocker(path) or not (entry := _local_entry(here := self.target.path(path))):
            return None
        other = self.target.path(self.deleted.get(path.casefold(), path))
        renamed = other != here and os.path.lexists(other) and os.path.samestat(os.lstat(other), os.lstat(here))
        return None if renamed and sys.platform != "linux" else entry

    def _judge(self, path: str) -> None:
        blocker, theirs, uploaded = self.target.blocker(path), self.theirs[path], self.baseline.uploaded
        mine = self.mine[path] = self.current(path)
        unchanged = _content(mine) == _content(self.base.get(path))
        if blocker and theirs and self.theirs.get(blocker) != "d":
            self.unforceable.append(path)
        elif mine == "d" and theirs not in ("d", None):
            if any(self.theirs.get(f"{path}/{inner}", "kept") for inner in _local_names(self.target.path(path))):
                self.unforceable.append(path)
        elif _content(mine) == _content(theirs) or (unchanged and (mine in (None, "d") or path in uploaded)):
            return
        elif mine is None or (path in uploaded and mine not in ("?", "d")) or (unchanged and not uploaded):
            self.conflicts.append(path)  # in the last case another machine uploaded it, if the VM's word is true
        else:
            self.unforceable.append(path)

    @property
    def wanted(self) -> list[str]:
        """The files whose content must come home."""
        return [
            path
            for path, entry in self.theirs.items()
            if entry and entry[0].isdigit() and _content(entry) != _content(self.mine[path])
        ]

    def report(self) -> PullReport:
        changes = []
        for path, theirs in self.theirs.items():
            before, after = (None if entry == "d" else entry for entry in (self.base.get(path), theirs))
            if before or after:
                changes.append(Change(path, "modified" if before and after else "added" if after else "deleted"))
        return PullReport(changes, sorted(self.conflicts + self.unforceable), self.skipped)

    def mode(self, path: str) -> int:
        """The VM's mode if it changed it, and otherwise ours. Nothing becomes writable by everyone."""
        theirs, base, mine = (
            entry.partition(":")[0] if entry else ""
            for entry in (self.theirs[path], self.base.get(path), self.mine[path])
        )
        return int(mine, 8) if theirs == base and mine.isdigit() else int(theirs, 8) & 0o775 | 0o400

    def apply(self, staged: Mapping[str, str]) -> None:
        target = _Destination(self.target.root)
        for path, theirs in reversed(self.theirs.items()):
            mine = self.mine[path]
            if mine == "d" and theirs != "d":
                with contextlib.suppress(OSError) if theirs is None else contextlib.nullcontext():
                    os.rmdir(target.path(path))
            elif mine not in (None, "d") and theirs in (None, "d"):
                os.unlink(target.path(path))
        links = {path: theirs[2:] for path, theirs in self.theirs.items() if theirs and theirs[0] == "l"}
        for path, theirs in self.theirs.items():
            if theirs and target.blocker(f"{path}/" if theirs == "d" else path, create=True):
                self.skipped.append(path)
            elif theirs and theirs[0].isdigit():
                os.chmod(staged.get(path) or target.path(path), self.mode(path))
                if path in staged:
                    os.replace(staged[path], target.path(path))
        self.skipped += target.make_links(links)


def _diff_name(name: str) -> str:
    """A path as git quotes it."""
    if re.fullmatch(r"[ !#-\[\]-~]+", name):
        return name
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in os.fsencode(name)) + '"'


def _text_hunks(old: bytes, new: bytes) -> str | None:
    """Unified hunks, or None if they would hold anything but plain text."""
    import difflib

    if max(len(old), len(new)) > MAX_TEXT_DIFF_BYTES or b"\0" in old or b"\0" in new:
        return None
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="surrogateescape")) for data in (old, new))
    lines = list(difflib.unified_diff(before, after))[2:]
    if any(re.search(CONTROL_CHARACTERS, line) for line in lines):
        return None
    return "".join(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines)


def _binary_hunk(data: bytes) -> str:
    packed, letters = zlib.compress(data), "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
    rows = (packed[start : start + 52] for start in range(0, len(packed), 52))
    return (
        f"literal {len(data)}\n"
        + "".join(f"{letters[len(row) - 1]}{base64.b85encode(row, pad=True).decode()}\n" for row in rows)
        + "\n"
    )


def _diff_side(entry: str | None, path: str) -> tuple[str, bytes] | None:
    """Git's mode for an entry, and its content."""
    if not entry or entry in "d?":
        return None
    if entry[0] == "l":
        return "120000", os.fsencode(entry[2:])
    with open(path, "rb") as file:
        return "100755" if int(entry.partition(":")[0], 8) & 0o100 and os.name != "nt" else "100644", file.read(
            MAX_DIFF_BYTES + 1
        )


def _file_diff(path: str, old: tuple[str, bytes] | None, new: tuple[str, bytes] | None) -> str:
    """One file in git's format. Content that is not plain text goes as a binary patch, which no terminal obeys."""
    if old == new:
        return ""
    if old and new and old[0][:2] != new[0][:2]:
        return _file_diff(path, old, None) + _file_diff(path, None, new)
    left, right = _diff_name(f"a/{path}"), _diff_name(f"b/{path}")
    text, (before, after) = f"diff --git {left} {right}\n", (side[1] if side else b"" for side in (old, new))
    if old and new:
        text += f"old mode {old[0]}\nnew mode {new[0]}\n" * (old[0] != new[0])
        if before == after:
            return text
    else:
        text += f"new file mode {new[0]}\n" if new else f"deleted file mode {old and old[0]}\n"
    ids = [
        hashlib.sha1(b"blob %d\0%b" % (len(side[1]), side[1]), usedforsecurity=False).hexdigest() if side else "0" * 40
        for side in (old, new)
    ]
    text += f"index {ids[0]}..{ids[1]}{f' {old[0]}' if old and new and old[0] == new[0] else ''}\n"
    left, right = (name + "\t" * (" " in name) if side else "/dev/null" for name, side in ((left, old), (right, new)))
    if max(len(before), len(after)) > MAX_DIFF_BYTES:
        return text + f"Binary files {left.strip()} and {right.strip()} differ\n"
    if (hunks := _text_hunks(before, after)) is None:
        return text + "GIT binary patch\n" + _binary_hunk(after)
    return text + (hunks and f"--- {left}\n+++ {right}\n{hunks}")


class _Pulling(_Syncing):
    def _plan_pull(self, baseline: _Baseline) -> _PullPlan:
        self._need("sync", "list what changed in its workspace")
        project = baseline.project
        if not self.file_exists(self.workspace):
            return _PullPlan(baseline, {}, {}, deletes=False)
        builds = [path.rpartition("/")[0] for path in baseline.uploaded if path.rpartition("/")[2] in BUILD_MARKERS]
        skip = [ANY_GIT, r"(.*/)?__pycache__", *(re.escape(f"{folder}/target".lstrip("/")) for folder in builds)]
        skip += [
            rf"(.*/)?{re.escape(name)}" for name in STAYS_HOME if not any(name in glob for glob in project.globs[0])
        ]
        answer = self._call("POST", "/v1/sync/changes", {"path": self.workspace}, {"skip": "|".join(skip)})
        changed, same_vm = _checked_entries(answer.get("changed")), answer.get("instance") == baseline.instance
        if not same_vm:
            baseline.instance, baseline.uploaded = conform(answer.get("instance"), "str", "instance"), {}
        if not same_vm or answer.get("manifest") != baseline.digest:
            baseline.digest, baseline.recorded = self._fetch_manifest()
            if baseline.digest != answer.get("manifest"):
                raise RetryableError("another sync changed the workspace meanwhile", "run the command again")
        guest = _apply(baseline.recorded, changed)
        if ".agent-vm.json" in guest:
            home = re.compile(AGENT_HOME + "(/.*)?", re.DOTALL)
            guest = {
                path: entry for path, entry in guest.items() if path in baseline.recorded or not home.fullmatch(path)
            }
        # Without its manifest a workspace may have been wiped, which must not wipe the folder too.
        with local_files("read the project"):
            return _PullPlan(baseline, baseline.recorded or baseline.uploaded, guest, deletes=bool(baseline.recorded))

    @contextlib.contextmanager
    def _staged(self, plan: _PullPlan, near: str | None) -> Iterator[dict[str, str]]:
        """The changed files, all downloaded before anything is touched. One that is still changing comes as it is."""
        wanted = set(plan.wanted)

        def store(members: Members) -> dict[str, str]:
            paths = {}
            for number, (info, content) in enumerate(members):
                if info.name in wanted and info.isreg():
                    paths[info.name] = os.path.join(folder, str(number))
                    with open(paths[info.name], "wb") as file:
                        file.writelines(content)
            return paths

        with (
            local_files("store the VM's changes"),
            tempfile.TemporaryDirectory(prefix=".microvm-", dir=near) as folder,
        ):
            staged = self._read_archive(self.workspace, {"paths": sorted(wanted)}, store) if wanted else {}
            for path in wanted:
                mode = str(plan.theirs[path]).partition(":")[0]
                if path in staged:
                    plan.theirs[path] = f"{mode}:{_content(_local_entry(staged[path]))}"
                else:  # it has gone meanwhile
                    del plan.theirs[path], plan.mine[path]
            yield staged

    def collect_artifacts(
        self, local_dir: PathLike | Project, globs: Sequence[str], into: str = ""
    ) -> list[DownloadedFile]:
        """Bring home the workspace's new and changed files that match, into the project or a folder within it.

        What stays home, and microvm.toml, is written only if a glob spells out its name; `target` always may be.
        """
        baseline = self._baseline(local_dir, (), ())
        project, match = baseline.project, any_glob(globs)
        inputs = [path for path in baseline.uploaded if match.fullmatch(path)]
        query, everything_new = {"path": self.workspace}, {"skip": ".*"}
        changed = (
            self._call("POST", "/v1/sync/changes", query, everything_new) if inputs and self._has("sync") else None
        )
        stale = set(inputs) - _checked_entries(changed.get("changed")).keys() if changed else set()

        def accepts(name: str) -> bool:
            guarded = [path for path in (*_parents(name), name) if project.leaves_out(path, path != name)]
            names = {path.rpartition("/")[2] for path in guarded} - {"target"}
            names |= {CONFIG_FILE} & {name.rpartition("/")[2].casefold()}
            return name not in stale and all(any(part in glob for glob in globs) for part in names)

        return self._download_dir(self.workspace, os.path.join(project.root, into), match, accepts)

    def diff_dir(
        self, local_dir: PathLike | Project, *, include: Sequence[str] = (), exclude: Sequence[str] = ()
    ) -> PullReport:
        """What changed in the VM's workspace since the folder was uploaded. `diff` applies to the folder with git."""
        baseline = self._baseline(local_dir, include, exclude)
        with baseline.lock, self._staged(plan := self._plan_pull(baseline), None) as staged:
            report, parts = plan.report(), []
            for path in (change.path for change in report.changes):
                here, theirs = plan.target.path(path), plan.theirs[path]
                entry = f"{plan.mode(path):o}:" if theirs and theirs[0].isdigit() else theirs
                parts.append(
                    _file_diff(path, _diff_side(plan.mine[path], here), _diff_side(entry, staged.get(path, here)))
                )
            report.diff, report.downloaded_bytes = "".join(parts), sum(map(os.path.getsize, staged.values()))
        return report

    def pull_dir(
        self,
        local_dir: PathLike | Project,
        *,
        force: bool = False,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
    ) -> PullReport:
        """Apply the VM's changes to the folder.

        If a file changed on both sides, nothing is written and SyncError lists `data["conflicts"]`.
        `force` takes the VM's side, but never over a file that was not uploaded.
        """
        baseline = self._baseline(local_dir, include, exclude)
        with baseline.lock:
            self._refuse_conflicts(plan := self._plan_pull(baseline), force)
            with self._staged(plan, baseline.project.root) as staged:
                if edited := [path for path, mine in plan.mine.items() if plan.current(path) != mine]:
                    raise _conflict_error(
                        edited, "nothing was pulled, because these changed here meanwhile", "run the command again"
                    )
                size = sum(map(os.path.getsize, staged.values()))
                plan.apply(staged)
            if landed := {path: entry for path, entry in plan.theirs.items() if path not in plan.skipped}:
                restored = (
                    {}
                    if baseline.recorded
                    else {path: entry for path, entry in plan.base.items() if path in plan.guest}
                )
                self._send_plan(baseline, {**restored, **landed}, "record", ())
                baseline.uploaded = _apply(baseline.uploaded, landed)
                baseline.save()
        report = plan.report()
        report.downloaded_bytes = size
        return report

    @staticmethod
    def _refuse_conflicts(plan: _PullPlan, force: bool) -> None:
        if plan.unforceable or (plan.conflicts and not force):
            paths = sorted(plan.unforceable + ([] if force else plan.conflicts))
            hint = f"a pull never replaces what was not uploaded, so move {some_of(plan.unforceable)} aside"
            hint = hint if plan.unforceable else "see them with `microvm diff`, or take the VM's side with --force"
            raise _conflict_error(paths, "nothing was pulled, because these changed on both sides", hint)


# ── Relays ──────────────────────────────────────────────────────────────────────────────────────


class _Duplex:
    """A connection that one thread reads while another writes, which OpenSSL alone does not allow."""

    def __init__(self, wire: Wire) -> None:
        self.sock, self.early, self.lock, self.closed = wire.sock, wire.buffer, threading.Lock(), False
        self.deadline = FOREVER
        self.sock.setblocking(False)
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in ("TCP_KEEPIDLE", "TCP_KEEPINTVL"):  # or a NAT forgets an idle shell
            with contextlib.suppress(AttributeError, OSError):
                self.sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), 20)

    def _when_ready(self, call: Callable[[Any], T], argument: object, write: bool) -> T:
        while time.monotonic() < self.deadline:
            with self.lock, contextlib.suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                if self.closed:
                    break
                return call(argument)
            with contextlib.suppress(ValueError):  # closed meanwhile
                socket_ready(self.sock, 0.5, write)
        raise ConnectionError("the connection is closed, or has gone silent")

    def recv(self, size: int) -> bytes:
        data, self.early = self.early, b""
        return data or self._when_ready(self.sock.recv, size, write=False)

    def sendall(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[self._when_ready(self.sock.send, view, write=True) :]

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.sock.close()


@record
class ConnectionEnd:
    """A connection that did not end cleanly."""

    kind: str  # refused, truncated, unproven or failed
    peer: str
    code: int | None
    detail: str


@record
class RelayReport:
    served: int
    refused: int
    truncated: int
    unproven: int
    upgrades: int
    proxy_token_mints: int
    stopped: str  # stopped or limit
    ended: list[ConnectionEnd]


TunnelReport = PortForwardReport = RelayReport


class _Sockets(_Pulling):
    def _websocket(
        self, path: str, query: Json, subprotocols: Callable[[], list[str] | None]
    ) -> tuple[agentd.WebSocket, _Duplex]:
        def attempt(_: Backoff) -> _Duplex:
            key, offered = base64.b64encode(os.urandom(16)).decode(), subprotocols()
            headers = {
                "Upgrade": "websocket",
                "Connection": "Upgrade",
                "Sec-WebSocket-Key": key,
                "Sec-WebSocket-Version": 13,
            }
            response = self._once(
                "GET", path, query, b"", headers | ({"Sec-WebSocket-Protocol": ", ".join(offered)} if offered else {})
            )
            if response.status != 101 or response.headers.get("sec-websocket-accept") != agentd.accept_key(key):
                response.close()
                raise ProtocolError(f"{path} did not answer as a WebSocket")
            return _Duplex(response.wire)

        duplex = self._retrying(attempt)
        return agentd.WebSocket(duplex.recv, duplex.sendall, client=True), duplex

    @contextlib.contextmanager
    def _tunnel(self, port: int, identity: TunnelIdentity | None, half_close: bool) -> Iterator[agentd.Tunnel]:
        half_close = half_close and self._has("half-close")
        query = {"port": port, "identity": bool(identity) or None, "half_close": half_close or None}
        websocket, duplex = self._websocket("/v1/tcp", query, lambda: self.connect_subprotocols(self.port))
        with contextlib.closing(duplex):
            tunnel = agentd.Tunnel(websocket, half_close)
            if identity:
                duplex.deadline = time.monotonic() + self.request_timeout
                try:
                    tunnel.verify(base64.b64decode(identity.host_seed), base64.b64decode(identity.vm_public_key), port)
                except agentd.Closed as end:
                    hint = "launch it with --identity" if end.code == 4401 else "the keys may be another VM's"
                    error = PreconditionError(f"the VM did not prove its identity: {printable(end)}", hint)
                    error.status = end.code
                    raise error from None
                duplex.deadline = FOREVER
            yield tunnel

    def verify_identity(self, identity: TunnelIdentity) -> None:
        """Prove that the daemon holds the key that this identity pins."""
        with self._tunnel(self.port, identity, half_close=False) as tunnel, contextlib.suppress(agentd.Closed):
            tunnel.send(b"")
            tunnel.socket.close()


class _Relay:
    """A local listener whose connections each get a thread."""

    def __init__(self, session: _Sockets, guest_port: int, bind: str | None, max_connections: int | None) -> None:
        self._session, self.guest_port = session, check_whole("the guest port", guest_port, 1, 65535)
        self._limit = FOREVER if max_connections is None else check_whole("max_connections", max_connections, 1, 2**31)
        self._host, _, port = check_text("bind", bind or "127.0.0.1:0", r".+:\d{1,5}", "HOST:PORT").rpartition(":")
        try:
            address = self._host.strip("[]"), int(port)
            self._listener = socket.create_server(
                address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET, backlog=256
            )
        except (OSError, OverflowError) as error:
            raise PreconditionError(f"cannot listen on {bind}: {error}", "choose another local port") from error
        self.local_port: int = self._listener.getsockname()[1]
        self.local_address = f"{self._host}:{self.local_port}"
        self._report, self._lock = RelayReport(0, 0, 0, 0, 0, 0, "limit", []), threading.Lock()
        self._open: set[socket.socket] = set()
        self._stopping = threading.Event()
        self._task = Task(self._accept)

    def _accept(self) -> None:
        with self._listener:
            accepted = 0
            while accepted < self._limit and not self._stopping.is_set():
                self._tick()
                with contextlib.suppress(OSError):
                    if socket_ready(self._listener, 0.1):
                        local, peer = self._listener.accept()
                        accepted += 1
                        self._open.add(local)
                        Task(self._handle, local, f"{peer[0]}:{peer[1]}")
        while self._open:
            time.sleep(0.01)
        self._tick()

    def _tick(self) -> None:
        """Housekeeping between accepts."""

    def _serve(self, local: socket.socket) -> tuple[str, int | None, str] | None:
        """Carry one connection; if it ends badly, say how."""
        raise NotImplementedError

    def _handle(self, local: socket.socket, peer: str) -> None:
        fault: tuple[str, int | None, str] | None = "failed", None, "an unexpected error"
        try:
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            fault = self._serve(local)
        except (MicrovmError, OSError) as error:
            fault = (
                "refused" if isinstance(error, MicrovmError) else "failed",
                getattr(error, "status", None),
                str(error),
            )
        finally:
            with self._lock:
                self._report.served += not fault or fault[0] != "refused"
                if fault and fault[0] != "failed":
                    setattr(self._report, fault[0], getattr(self._report, fault[0]) + 1)
                if fault:
                    self._report.ended = [
                        *self._report.ended[-999:],
                        ConnectionEnd(fault[0], peer, fault[1], printable(fault[2])),
                    ]
            if fault:
                self._session.on_warning(f"connection from {peer} {fault[0]}: {printable(fault[2])}")
            local.close()
            self._open.discard(local)

    @property
    def running(self) -> bool:
        return not self._task.done.is_set()

    def wait(self) -> RelayReport:
        """Block until `max_connections` have come and gone."""
        self._task.result()
        self._report.proxy_token_mints = self._session.proxy_mint_count
        return self._report

    def stop(self, timeout: float | None = None) -> RelayReport:
        """Stop accepting, give open connections `timeout` seconds (5 by default) to end, and then cut them."""
        if self.running:
            self._report.stopped = "stopped"
        self._stopping.set()
        if not self._task.done.wait(5 if timeout is None else timeout):
            for local in self._open.copy():
                with contextlib.suppress(OSError):
                    local.shutdown(socket.SHUT_RDWR)
            self._task.done.wait(0.5)
            self._open.clear()
        return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Tunnel(_Relay):
    """A local TCP port that leads to a port in the VM, one WebSocket per connection."""

    def __init__(self, session: _Sockets, identity: TunnelIdentity | None, *where: Any) -> None:
        self._identity = identity
        super().__init__(session, *where)

    def _serve(self, local: socket.socket) -> tuple[str, int | None, str] | None:
        with self._session._awake(), self._session._tunnel(self.guest_port, self._identity, half_close=True) as tunnel:
            end = tunnel.bridge(local)
        if end.code not in (1000, 1005, 1006):
            return "refused" if end.code >= 4000 and end.code != 4500 else "failed", end.code, end.reason
        if tunnel.marks_end and not (tunnel.got_end or (tunnel.sent_end and end.code != 1006)):
            return "truncated", end.code, "the connection ended before the VM's end of stream"
        if self._identity and not tunnel.marks_end:
            return "unproven", end.code, "this daemon does not mark the end of a stream"
        return None


class _GuestConnection(Wire):
    """A connection to the guest's server, whose waits end if the local client leaves."""

    client: socket.socket | None = None

    def _receive(self, size: int) -> bytes:
        while self.client and not socket_ready(self.sock, 1):
            if socket_ready(self.client, 0) and not self.client.recv(1, socket.MSG_PEEK):
                raise ConnectionError("the client left")
        return super()._receive(size)


class PortForward(_Relay):
    """A local HTTP port that leads to a server in the VM. Requests pass unchanged, over shared tunnels.

    A VM allows few connections, so a browser's idle ones hold none.
    """

    def __init__(self, session: _Sockets, *where: Any) -> None:
        self._pool, self._refusal = Pool(self._dial, "", keep=4, max_idle=4), ""
        super().__init__(session, *where)

    def _tick(self) -> None:
        self._pool.sweep(everything=self._listener.fileno() < 0)

    def _dial(self, seconds: float) -> socket.socket:
        with contextlib.ExitStack() as stack:
            tunnel = stack.enter_context(self._session._tunnel(self.guest_port, None, half_close=False))
            ours, theirs = socket.socketpair()
            owner = stack.pop_all()

        def carry() -> None:
            with owner:
                self._refusal = end.reason if (end := tunnel.bridge(theirs)).code == 4502 else ""

        Task(carry)
        return ours

    def _is_ours(self, host: str) -> bool:
        """A web page can point its own name at 127.0.0.1, but cannot make its requests name an address."""
        name = re.sub(r":\d*$", "", host).lower()
        return name == self._host.lower() or bool(re.fullmatch(r"(.+\.)?localhost|\d+(\.\d+){3}|\[[0-9a-f:.]+\]", name))

    def _serve(self, local: socket.socket) -> tuple[str, int | None, str] | None:
        near = Wire(local)
        while True:
            while not near.buffer and not socket_ready(local, 0.1):
                if self._stopping.is_set():
                    return None
            try:
                words, headers, raw = near.head()
            except OSError:
                return None
            if not self._is_ours(headers.get("host", "")):
                return self._refuse(near, 403, "the Host header must be localhost or an address")
            with self._session._awake():
                try:
                    response = self._ask(near, words[0], headers, raw)
                except (OSError, MicrovmError) as error:
                    time.sleep(0.05)  # for the tunnel's own reason, which says more
                    cause = self._refusal or f"no answer from port {self.guest_port} in the VM: {error}"
                    return self._refuse(near, 502, cause)
                if (
                    not self._answer(near, response)
                    or words[-1] != "HTTP/1.1"
                    or "close" in headers.get("connection", "").lower()
                ):
                    return None

    def _ask(self, near: Wire, method: str, headers: Mapping[str, str], raw: bytes) -> Response:
        taken = self._pool.take(0)
        far, bodiless = _GuestConnection(taken.sock), not {"content-length", "transfer-encoding"} & headers.keys()
        far.client = near.sock
        try:
            far.write(raw)
            if headers.get("expect", "").lower() == "100-continue":
                near.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            for chunk in near.body(headers, until_close=False, framing=True):
                far.write(chunk)
            return Response(far, method, self._pool.release)
        except OSError:
            far.sock.close()
            if taken.idle_since and bodiless and method in ("GET", "HEAD"):  # the server closed it as we took it
                return self._ask(near, method, headers, raw)
            raise

    def _answer(self, near: Wire, response: Response) -> bool:
        """Pass the reply on. True if the client's connection can take another request."""
        with contextlib.closing(response), contextlib.suppress(OSError):
            near.write(response.raw)
            if response.status != 101:
                for chunk in response.chunks(verbatim=True):
                    near.write(chunk)
                return response.reusable
            with self._lock:
                self._report.upgrades += 1
            far = Wire(response.wire.sock)
            far.buffer = response.wire.buffer
            upward = Task(self._copy, near, far)
            self._copy(far, near)
            upward.done.wait(1)
        return False

    @staticmethod
    def _copy(source: Wire, sink: Wire) -> None:
        with contextlib.suppress(OSError, ValueError):
            while data := source.read(CHUNK):
                sink.write(data)
        with contextlib.suppress(OSError):
            sink.sock.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _refuse(near: Wire, status: int, text: str) -> tuple[str, int, str]:
        phrase = "Forbidden" if status == 403 else "Bad Gateway"
        head = f"HTTP/1.1 {status} {phrase}\r\nContent-Type: text/plain\r\nConnection: close"
        with contextlib.suppress(OSError):
            near.write(f"{head}\r\nContent-Length: {len(text.encode()) + 1}\r\n\r\n{text}\n".encode())
        return "refused", status, text


class Terminal:
    """An interactive shell in the VM. One thread reads while others write or resize."""

    def __init__(self, session: _Sockets, columns: int, rows: int, **options: object) -> None:
        if session._has("pty"):
            query = {"cols": columns, "rows": rows, **options}
            self._socket, self._duplex = session._websocket(
                "/v1/pty", query, lambda: session.connect_subprotocols(session.port)
            )
        elif options.get("user") or options.get("cwd"):
            raise PreconditionError(
                "the platform's shell is always root's, in its own folder", "build with this project's agentd.py"
            )
        else:
            try:
                token = session.platform.proxy_token(session.microvm_id, None)
            except PlatformError as error:
                error.hint = "give --name or --agent-token for the daemon's own shell, or launch with `run --shell`"
                raise
            self._socket, self._duplex = session._websocket(
                "/", {}, lambda: ["lambda-microvms", f"lambda-microvms.authentication.{token}"]
            )
            self.resize(columns, rows)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(session._awake())
        self.session_id: str | None = None
        self.close_code, self.close_reason = 0, ""

    def read(self) -> bytes:
        """The next output, or none once the shell has ended."""
        try:
            while not self.close_code:
                opcode, data = self._socket.receive()
                if opcode != agentd.TEXT and data:
                    return data
                with contextlib.suppress(ProtocolError):
                    self.session_id = self.session_id or parse_json(data).get("session_id")
        except agentd.Closed as end:
            self.close_code, self.close_reason = end.code, end.reason
        return b""

    def write(self, data: bytes) -> None:
        with contextlib.suppress(agentd.Closed):
            for start in range(0, len(data), 32 * KIB):
                self._socket.send(data[start : start + 32 * KIB])

    def resize(self, columns: int, rows: int) -> None:
        with contextlib.suppress(agentd.Closed):
            self._socket.send(json.dumps({"type": "resize", "cols": columns, "rows": rows}).encode(), agentd.TEXT)

    def close(self) -> None:
        self._duplex.deadline = time.monotonic() + 1
        self._socket.close()
        self._duplex.close()
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# ── Session ─────────────────────────────────────────────────────────────────────────────────────


class Session(_Sockets):
    """One running VM: commands, files, its workspace, and connections into it. Any thread may use it."""

    @staticmethod
    def direct(endpoint: str, agent_token: str, *, request_timeout: float | None = None) -> Session:
        """A daemon that is reached with no proxy: agentd.py in any container or on any host."""
        name = f"direct-{zlib.crc32(endpoint.encode(errors='replace')):08x}"
        return Session(Platform(), name, endpoint, agent_token, None, request_timeout)

    @staticmethod
    def attach(
        region: Region | str,
        microvm_id: str,
        endpoint: str,
        agent_token: str,
        *,
        port: int | None = None,
        request_timeout: float | None = None,
    ) -> Session:
        """A VM that is already running. On AWS, your credentials mint its proxy tokens."""
        platform = platform_for(region, check_shape("MicroVM id", microvm_id))
        return Session(platform, microvm_id, endpoint, agent_token, port, request_timeout)

    @staticmethod
    def from_record(record: NameRecord, state_dir: PathLike | None = None, *, port: int | None = None) -> Session:
        """A named VM. The record's proxy token and features spare it every preliminary call."""
        platform = platform_for(record.region, record.microvm_id, state_dir)
        session = Session(platform, record.microvm_id, record.endpoint, record.agent_token, port or record.port)
        session.tunnel_identity, session.egress_posture = record.tunnel_identity, record.egress_posture or "unsealed"
        session.idle_window = record.max_idle_sec or MIN_IDLE_SEC
        if port in (None, record.port or DEFAULT_PORT):
            session._features = record.features
            session._token = record.proxy_token or ""
            session._minted_at = record.proxy_token_minted_at or 0
        return session

    def name_record(self, name: str) -> NameRecord:
        record = NameRecord(name, self.microvm_id, self.endpoint, self.agent_token, self.platform.place)
        record.port, record.max_idle_sec, record.egress_posture = self.port, int(self.idle_window), self.egress_posture
        record.features = self._features
        if self._token:
            record.proxy_token, record.proxy_token_minted_at = self._token, self._minted_at
        if identity := self.tunnel_identity:
            record.identity_host_seed, record.identity_vm_public_key = identity.host_seed, identity.vm_public_key
        return record

    def keep_awake(
        self,
        interval: float | None = None,
        *,
        while_busy: bool = False,
        max_duration: float | None = None,
        idle_window: float | None = None,
        tolerated_errors: int | None = None,
    ) -> KeepAwake:
        """Keep the VM from being suspended while nobody waits on it. Failed polls are retried like any request."""
        window = self.idle_window if idle_window is None else check_seconds("idle_window", idle_window)
        every = min(window / 3, 20) if interval is None else check_seconds("the interval", interval)
        if every > window / 2:
            raise InvalidArgError(f"the interval must be at most half the idle window of {window:g} s")
        return KeepAwake(
            self, every, while_busy, FOREVER if max_duration is None else check_seconds("max_duration", max_duration)
        )

    def tunnel(
        self,
        guest_port: int,
        *,
        bind: str | None = None,
        verify_identity: TunnelIdentity | None = None,
        max_connections: int | None = None,
    ) -> Tunnel:
        """Serve a guest TCP port at `bind` (HOST:PORT; by default a free port on loopback)."""
        load_daemon()
        return Tunnel(self, verify_identity, guest_port, bind, max_connections)

    def port_forward(
        self, guest_port: int, *, bind: str | None = None, max_connections: int | None = None
    ) -> PortForward:
        """The same for HTTP and WebSockets, with the Host header checked."""
        load_daemon()
        return PortForward(self, guest_port, bind, max_connections)

    def shell(
        self,
        columns: int = 80,
        rows: int = 24,
        *,
        user: str | None = None,
        cwd: str | None = None,
        term: str | None = None,
    ) -> Terminal:
        return Terminal(self, columns, rows, user=user, cwd=cwd, term=term)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# ── Launch plans ─────────────────────────────────────────────────────────────────────────────────

DEAD_PROXY = {
    name: "http://127.0.0.1:1"
    for kind in ("http", "https", "all")
    for name in (f"{kind}_proxy", f"{kind.upper()}_PROXY")
}


def egress_posture_for(
    egress: bool = False,
    connectors: Sequence[str] | None = None,
    deny_egress: bool = False,
    *,
    region: Region | None = None,
) -> str:
    """How closed a VM's network is. On AWS, leaving egress out does not close it."""
    if egress and (connectors or deny_egress):
        raise InvalidArgError("egress cannot be combined with VPC connectors or with deny-egress")
    return "open" if egress else "best-effort" if deny_egress else "unsealed"


def _launch_request(
    region: Region,
    *,
    image_version: str | None = None,
    execution_role_arn: str | None = None,
    client_token: str | None = None,
    egress: bool = False,
    egress_network_connectors: Sequence[str] | None = None,
    shell: bool = False,
    max_idle_sec: int | None = None,
    suspended_sec: int | None = None,
    auto_resume: bool = False,
    max_duration_sec: int | None = None,
    token_scope: str | None = None,
    log_group: str | None = None,
    log_stream: str | None = None,
    disable_logging: bool = False,
) -> Json:
    """RunMicrovm's body, without its image and payload."""
    managed = region.arn("aws", "network-connector:aws-network-connector:")
    connectors = [check_shape("connector", arn) for arn in egress_network_connectors or ()]
    group, stream = check_logging(log_group, log_stream)
    if len(connectors) > 10 or (group and disable_logging):
        raise InvalidArgError("a launch takes at most 10 connectors, and either a log group or disable_logging")
    scope = re.sub(r"[^!-~]", "-", token_scope or "vm")[-64:]
    return without_none(
        imageVersion=check_shape("version", image_version),
        executionRoleArn=execution_role_arn,
        ingressNetworkConnectors=[
            managed + name for name in (("HTTP_INGRESS", "SHELL_INGRESS") if shell else ("ALL_INGRESS",))
        ],
        egressNetworkConnectors=[managed + "INTERNET_EGRESS"] if egress else connectors or None,
        idlePolicy={
            "maxIdleDurationSeconds": check_whole(
                "max-idle-sec", 600 if max_idle_sec is None else max_idle_sec, MIN_IDLE_SEC, 2**31 - 1
            ),
            "suspendedDurationSeconds": check_whole(
                "suspended-sec", 600 if suspended_sec is None else suspended_sec, 0, 2**31 - 1
            ),
            "autoResumeEnabled": bool(auto_resume),
        },
        maximumDurationInSeconds=check_whole(
            "max-duration-sec", 3600 if max_duration_sec is None else max_duration_sec, 1, MAX_DURATION_SEC
        ),
        logging={"disabled": {}}
        if disable_logging
        else group and {"cloudWatch": without_none(logGroup=group, logStream=stream)},
        clientToken=check_shape("client token", client_token) or f"run-{scope}-{fresh_id()}",
    )


class _LaunchPlan:
    """One launch's request and secrets, checked. Making one calls nothing."""

    def __init__(
        self,
        platform: Platform,
        *,
        agent_token: str | None = None,
        launch_env: Mapping[str, str] | None = None,
        identity: bool = False,
        deny_egress: bool = False,
        **options: Any,
    ) -> None:
        self.posture = egress_posture_for(
            options.get("egress", False), options.get("egress_network_connectors"), deny_egress
        )
        self.posture = self.posture if platform.proxied or options.get("egress") else "sealed"
        self.replayable = options.get("client_token") is not None
        if self.replayable and (identity or not agent_token):
            raise InvalidArgError(
                "your own client_token needs your own agent_token, and no identity, so that a repeat is the same"
            )
        self.token = os.urandom(32).hex() if agent_token is None else agent_token
        if not self.token or not self.token.isprintable() or self.token != self.token.strip():
            raise InvalidArgError("the agent token is empty, or holds a line break or outer spaces")
        env = {**(DEAD_PROXY if deny_egress else {}), **check_env(launch_env)}
        payload, self.identity = without_none(agent_token=self.token, env=env or None), None
        if identity:
            ours, theirs = os.urandom(32), os.urandom(32)
            keys = [
                base64.b64encode(key).decode() for key in (ours, agentd.x25519(theirs), theirs, agentd.x25519(ours))
            ]
            self.identity = TunnelIdentity(keys[0], keys[1])
            payload |= {"identity_seed": keys[2], "identity_host_public_key": keys[3]}
        text = json.dumps(payload, separators=(",", ":"))
        if len(text) > MAX_PAYLOAD_BYTES:
            message = (
                f"the launch payload is {len(text)} bytes, {len(json.dumps(env))} of them variables; AWS takes 4096"
            )
            raise InvalidArgError(message, "pass large values with `exec --env`, or upload them with `cp`")
        options["execution_role_arn"] = platform.setting("execution_role_arn", options.get("execution_role_arn"))
        self.request = {**_launch_request(platform.region, **options), "runHookPayload": text}


# ── Clearing up ──────────────────────────────────────────────────────────────────────────────────


def _require_owner(platform: Platform, ledger: Ledger) -> None:
    if not platform.owns(ledger.fields["imageIdentifier"]):
        raise CredentialsError("this run was made in another AWS account", "use the credentials that made it")


def _settle_launch(platform: Platform, ledger: Ledger) -> None:
    """Learn the id of a VM whose launch went unanswered. The same client token names the same VM."""
    pending, request = ledger.of("launch"), ledger.fields.get("launchRequest")
    if not (pending and request):
        return
    if time.time() > ledger.fields.get("launchedAt", FOREVER) + request["maximumDurationInSeconds"] + 3600:
        ledger.note(gone=pending)  # any such VM has ended by itself
        return
    try:
        vm = platform.launch(request)
    except MicrovmError as error:
        if platform.billed and (error.retryable or error.status not in (400, 402, 404)):
            raise
        _require_owner(platform, ledger)
        ledger.note(gone=pending)  # a launch that had worked would be returned, not refused
    else:
        ledger.note([vm.id], pending, microvmId=vm.id)


def _clear_up(
    platform: Platform, ledger: Ledger, kinds: Sequence[str], patience: float = 300
) -> dict[str, MicrovmError]:
    """Delete what the ledger names of these kinds, and return the failures. What is still in use is not tried."""
    failures: dict[str, MicrovmError] = {}
    try:
        _settle_launch(platform, ledger)
    except MicrovmError as error:
        failures = dict.fromkeys(ledger.of("launch"), error)
    for item in ledger.of(*set(kinds) - {"launch"}):
        if resource_kind(item) != "microvm" and {*BILLING_VM, "image"} & set(map(resource_kind, failures)):
            continue
        try:
            if not platform.delete(item, patience):
                _require_owner(platform, ledger)
        except MicrovmError as error:
            failures[item] = error
            continue
        ledger.note(gone=[item])
        if resource_kind(item) == "microvm":
            NameRegistry(platform.root).release_by_vm(item)
            remove_flat_folder(sync_folder(platform.root, item))
    return failures


def _shelf(ledger: Ledger) -> Ledger:
    """The record of an image that is meant to stay, or of a deleted image's log. `gc` reads these; `ls` does not."""
    name = check_shape("image name", ledger.fields["imageName"] or "unnamed")
    return Ledger(ledger.root, ledger.place, os.path.join(ledger.root, "images", f"{ledger.place}-{name}.json"))


def _shelve(ledger: Ledger, items: Sequence[str], kept: bool) -> None:
    with contextlib.suppress(PreconditionError):
        shelf = _shelf(ledger)
        shelf.intend(
            items, imageIdentifier=ledger.fields["imageIdentifier"], imageName=ledger.fields["imageName"], kept=kept
        )
        shelf.lock.release()
        ledger.note(gone=items)


def _end_run(
    platform: Platform, ledger: Ledger, kinds: Sequence[str], patience: float = 300
) -> dict[str, MicrovmError]:
    """Clear up after a run and let go of its ledger. A log outlives its image, on the shelf, so that it can be read."""
    failures = _clear_up(platform, ledger, kinds, patience)
    ledger.note(kept=False)
    if ledger.of("log-group") and not ledger.of("image") and "log-group" not in kinds:
        _shelve(ledger, ledger.of("log-group"), kept=False)
    ledger.lock.release()
    return failures


def _unshelve(ledger: Ledger) -> None:
    shelf = _shelf(ledger)
    ledger.note(shelf.leaked)
    shelf.note(gone=shelf.leaked)


def collect_garbage(
    state_dir: PathLike | None = None,
    *,
    delete: bool = False,
    everything: bool = False,
    place: str | None = None,
    image: str | None = None,
) -> list[Json]:
    """What the ledger says was left behind, one row each, and with `delete` what became of it.

    A run whose process is still at work is passed over. So are named and detached VMs and the images that
    `build` made, unless `everything` is set; `image` picks one of those. Nothing outside the ledger is touched.
    """
    root = state_root(state_dir)
    rows: list[Json] = []
    named = {record.microvm_id for record in NameRegistry(root).list()}
    platforms = functools.cache(lambda place: platform_for(place, "", root))
    for listed in [*Ledger.read_all(root), *Ledger.read_all(root, "images")]:
        fields, has_vm = listed.fields, listed.of(*BILLING_VM)
        wanted = fields["microvmId"] in named or fields.get("detached") if has_vm else fields.get("kept")
        chosen = (
            image in (fields["imageName"], fields["imageIdentifier"]) and not has_vm
            if image
            else everything or not wanted
        )
        if chosen and place in (None, listed.place) and listed.leaked and listed.lock.acquire():
            try:  # read again, now that nobody else is at work on it
                rows += _collect(platforms(listed.place), Ledger(root, "", listed.path), delete)
            finally:
                listed.lock.release()
    return rows


def _collect(platform: Platform, ledger: Ledger, delete: bool) -> Iterator[Json]:
    items, kept = ledger.of(*KINDS), bool(ledger.fields.get("kept"))
    failures = _clear_up(platform, ledger, list(KINDS), 60) if delete else {}
    for item in items:
        left = item in ledger.leaked or (resource_kind(item) == "launch" and bool(ledger.of("microvm")))
        error = failures.get(item) or next(iter(failures.values()), None)
        row = {"kind": resource_kind(item), "identifier": item, "region": ledger.place, "kept": kept}
        yield {**row, "deleted": not left, "error": str(error) if left and error else None}


# ── Sandbox ──────────────────────────────────────────────────────────────────────────────────────


@record
class TeardownReport:
    terminate_accepted: bool
    lifecycle: str | None
    image_deleted: bool | None
    undeleted: list[str]
    failures: list[str]

    leaked = property(lambda self: bool(self.undeleted))

    def to_dict(self) -> Json:
        return {**to_json(self), "leaked": self.leaked}


@record
class Detached:
    """What another process needs for `Sandbox.adopt`."""

    region: Region | str
    microvm_id: str
    endpoint: str
    agent_token: str
    port: int

    def to_dict(self) -> Json:
        return {**vars(self), "region": str(self.region)}


class Sandbox:
    """One VM's life, from its image to its teardown. As a context manager it terminates on the way out.

    What it makes is in the ledger from before the call that makes it, so `microvm ls` can name it
    even after a kill -9. Any thread may use it.
    """

    def __init__(
        self,
        region: Region | str | Platform | None = None,
        *,
        retry: tuple[int, float] | None = None,
        state_dir: PathLike | None = None,
    ) -> None:
        if isinstance(region, Platform):
            self.platform = region
        elif _wants_local():
            self.platform = LocalPlatform(Region.parse(region) if region else None, state_dir)
        else:
            self.platform = AwsPlatform(region or Region.default(), state_dir=state_dir, retry=retry)
        self.session: Session | None = None
        self.image: Image | None = None
        self.microvm_id: str | None = None
        self.launch_image_arn: str | None = None
        self.state_reason: str | None = None
        self.suspended_window_seconds: float | None = None
        self.lifecycle, self.bootstrap_count = "PENDING", 0
        self.adopted = self.is_detached = self.was_terminated = self._replayable = False
        self._ledger, self._lock = Ledger(self.platform.root, self.platform.place), threading.RLock()
        self._shelved = False  # its image is recorded apart from its ledger

    endpoint = property(lambda self: self.session and self.session.endpoint)
    tunnel_identity = property(lambda self: self.session and self.session.tunnel_identity)
    token_installed = property(lambda self: self.bootstrap_count > 0)
    image_exists = property(lambda self: self.image is not None)

    def __repr__(self) -> str:
        return f"Sandbox({self.platform.place!r}, {self.microvm_id!r}, {self.lifecycle})"

    @staticmethod
    def local(*, state_dir: PathLike | None = None) -> Sandbox:
        """A sandbox on this machine, which needs no AWS account."""
        return Sandbox(LocalPlatform(None, state_dir))

    @staticmethod
    def adopt(
        region: Region | str, microvm_id: str, endpoint: str, agent_token: str, *, port: int | None = None
    ) -> Sandbox:
        """Take over a VM that another process launched."""
        return Sandbox._around(Session.attach(region, microvm_id, endpoint, agent_token, port=port))

    @staticmethod
    def from_name(
        region: Region | str | None, name: str, registry: NameRegistry | None = None, *, port: int | None = None
    ) -> Sandbox:
        """Take over a named VM, in the region or backend that its record gives."""
        registry = registry or NameRegistry()
        return Sandbox._around(Session.from_record(registry.require(name), registry.root, port=port))

    @staticmethod
    def _around(session: Session) -> Sandbox:
        sandbox = Sandbox(session.platform)
        sandbox.session = session
        sandbox.microvm_id = session.microvm_id
        sandbox.adopted = True
        sandbox.bootstrap_count = 1
        sandbox._observe(session.platform.get(session.microvm_id))
        sandbox._ledger = Ledger.for_vm(session.platform.root, session.microvm_id) or sandbox._ledger
        return sandbox

    def _observe(self, vm: Microvm) -> None:
        self.lifecycle, self.state_reason, self.launch_image_arn = vm.state, vm.state_reason, vm.image_arn
        if vm.idle_policy and self.session:
            self.session.idle_window = vm.idle_policy.max_idle_sec
            self.suspended_window_seconds = vm.idle_policy.suspended_sec

    def _build(self, recipe: Recipe, name: str, temporary: bool = False, **options: Any) -> EnsuredImage:
        """A temporary image stays in this run's ledger. Any other is a product, and goes on the shelf."""
        ensured = self.platform.build(recipe, name, self._ledger, **options)
        self.image, self._shelved = ensured.image, not (temporary or ensured.reused)
        if not temporary:  # an earlier run may have made it, and been cut short or seen it fail
            earlier = [run for run in Ledger.read_all(self.platform.root) if run.run_id != self._ledger.run_id]
            for run in (self._ledger, *(run for run in earlier if not run.of(*BILLING_VM) and not run.in_use())):
                if ensured.image.identifier in run.leaked:
                    _shelve(run, run.of("image", "artifact", "log-group"), kept=True)
        return ensured

    def build_image(
        self,
        *,
        name: str | None = None,
        code_artifact_uri: str | None = None,
        build_role_arn: str | None = None,
        s3_bucket: str | None = None,
        token_scope: str | None = None,
        **recipe: Any,
    ) -> Image:
        """Build an image and wait for it. Takes `Recipe`'s options, and uploads unless given `code_artifact_uri`."""
        places = {"artifact_uri": code_artifact_uri, "build_role_arn": build_role_arn, "bucket": s3_bucket}
        return self._build(Recipe(**recipe), name or _fresh_image_name(), False, **places).image

    def ensure_image(
        self,
        *,
        name_prefix: str = "microvm",
        s3_bucket: str | None = None,
        build_role_arn: str | None = None,
        s3_key_prefix: str | None = None,
        force: bool = False,
        wait_timeout: float | None = None,
        **recipe: Any,
    ) -> EnsuredImage:
        """Build the image for these inputs, unless it exists or is being built. A failed one is never reused."""
        places = {"bucket": s3_bucket, "build_role_arn": build_role_arn, "key_prefix": s3_key_prefix}
        inputs = Recipe(**recipe)
        return self._build(
            inputs, inputs.name(name_prefix), False, reuse=True, force=force, timeout=wait_timeout, **places
        )

    def preflight(
        self, *, name: str, code_artifact_uri: str | None = None, build_role_arn: str | None = None, **recipe: Any
    ) -> Recipe:
        """Raise whatever `build_image` would refuse, making no call."""
        for kind, value in (("image name", name), ("artifact URI", code_artifact_uri), ("role ARN", build_role_arn)):
            check_shape(kind, value)
        recipe.pop("token_scope", None)
        return Recipe(**recipe)

    def build_artifact(self, **options: Any) -> bytes:
        """The zip, for a caller who uploads it to `code_artifact_uri` itself."""
        import io

        self.preflight(**options).write_zip(buffer := io.BytesIO())
        return buffer.getvalue()

    def run(
        self,
        *,
        image_identifier: str | None = None,
        port: int | None = None,
        wait: bool = True,
        ready_timeout: float | None = None,
        **options: Any,
    ) -> Session:
        """Launch the VM and return its session. A launch that fails or is interrupted terminates its VM.

        Options: image_version, execution_role_arn, launch_env, identity, egress, egress_network_connectors,
        deny_egress, shell, max_idle_sec, suspended_sec, auto_resume, max_duration_sec, agent_token,
        client_token, log_group, log_stream, disable_logging.
        """
        plan = _LaunchPlan(self.platform, **options)
        timeout = check_seconds("ready_timeout", 300 if ready_timeout is None else ready_timeout)
        port = check_whole("the port", DEFAULT_PORT if port is None else port, 1, 65535)
        if not (image := image_identifier or (self.image and self.image.identifier) or self.platform.default_image):
            raise InvalidArgError("there is no image to launch", "pass image_identifier, or call ensure_image first")
        request = {"imageIdentifier": self.platform.resolve_image(image), **plan.request}
        with self._lock:
            if self.microvm_id or self.was_terminated:
                raise PreconditionError(
                    "this sandbox has already been launched or terminated", "make a new Sandbox for each VM"
                )
        try:
            session = self._launch(request, plan, port)
            return self.wait_until_running(timeout=timeout) if wait else session
        except BaseException as error:
            self._abandon(error)
            raise

    def _launch(self, request: Json, plan: _LaunchPlan, port: int) -> Session:
        pending = [PENDING_LAUNCH + request["clientToken"]]
        with self._lock:
            if self.was_terminated:
                raise InterruptedError("the sandbox was terminated before its launch")
            image = request["imageIdentifier"]
            self._ledger.intend(
                pending,
                launchRequest=request,
                launchedAt=int(time.time()),
                imageIdentifier=image,
                imageName=image.rpartition(":")[2],
            )
            try:
                vm = self.platform.launch(request)
            except MicrovmError as error:
                if not (error.maybe_done or isinstance(error, ProtocolError)):
                    self._ledger.note(gone=pending)
                raise
            self._ledger.note([check_shape("MicroVM id", vm.id)], pending, microvmId=vm.id)
            self.microvm_id, self._replayable = vm.id, plan.replayable
            self.session = session = Session(self.platform, vm.id, vm.endpoint, plan.token, port)
            session.tunnel_identity = plan.identity
            session.egress_posture = plan.posture
            session._pristine = not plan.replayable
            self._observe(vm)
        return session

    def _abandon(self, error: BaseException) -> None:
        if self._ledger.of(*BILLING_VM):
            report = self.terminate()
            if isinstance(error, MicrovmError):
                error.data |= {"microvmId": self.microvm_id, "leaked": report.undeleted}

    def _require_session(self) -> Session:
        if not self.session or self.is_detached:
            raise PreconditionError("this sandbox has no VM: it has not been launched, or was detached")
        return self.session

    def wait_until_running(self, *, timeout: float | None = None) -> Session:
        """Ask the endpoint, which knows first, within its request quota; and the platform now and then, for a death."""
        session, began = self._require_session(), time.monotonic()
        deadline, next_look = began + check_seconds("timeout", 300 if timeout is None else timeout), began + 0.5
        while not self.was_terminated:
            asked = time.monotonic()
            if session._is_ready():
                self.lifecycle, self.bootstrap_count = "RUNNING", 1
                return session
            if asked > next_look:
                next_look = asked + 1.2
                self._check_launch(session.microvm_id)
            if asked > deadline:
                hint = "check that the image's CMD is the daemon, and that --port is its port"
                raise TimeoutError(
                    f"{session.microvm_id} is {self.lifecycle}, and its daemon did not answer in time", hint
                )
            time.sleep(max(asked + (0.04 if asked - began < 6 else 0.25) - time.monotonic(), 0))
        raise InterruptedError("the sandbox was terminated during its launch")

    def _check_launch(self, microvm_id: str) -> None:
        with unless_absent():  # the control plane lags
            self._observe(self.platform.get(microvm_id))
        if self.lifecycle == "SUSPENDED" and (self._replayable or self.adopted):
            self.platform.resume(microvm_id)
        elif self.lifecycle in ("SUSPENDED", *ENDED):
            reason = printable(self.state_reason or "no reason given")
            message = f"{microvm_id} became {self.lifecycle} before it was ready: {reason}"
            raise LaunchDiedError(message, "check that the image runs agentd as its CMD", stateReason=self.state_reason)

    def suspend(self, timeout: float = 300) -> str:
        """Freeze the VM, with its memory, processes and files."""
        with self._lock:
            session = self._require_session()
            session.close()
            session._state, session._suspended_at = "SUSPENDED", FOREVER
            try:
                self.platform.suspend(session.microvm_id)
            except MicrovmError:
                session._state = "TERMINATED" if self.was_terminated else "RUNNING"
                raise
            self._observe(
                self.platform.wait_for_state(session.microvm_id, ("SUSPENDED", "TERMINATED"), timeout=timeout)
            )
            session._suspended_at = time.monotonic()
            session.close()
            return self.lifecycle

    def resume(self, timeout: float = 300) -> Session:
        with self._lock:
            session = self._require_session()
            self.platform.resume(session.microvm_id)
            session._state = "RUNNING"
            self._observe(
                self.platform.wait_for_state(session.microvm_id, ("RUNNING",), fail_on=ENDED, timeout=timeout)
            )
            return session

    def keep(self) -> None:
        """Note in the ledger that the VM is meant to stay. To leave a `with` block without ending it, `detach`."""
        with self._lock:
            self._ledger.note(kept=True)
            self._ledger.lock.release()

    def detach(self) -> Detached:
        """Hand the VM over to another process; this object will no longer terminate it."""
        with self._lock:
            session, self.is_detached = self._require_session(), True
            self._ledger.fields["detached"] = True
            self.keep()
        place = self.platform.region if self.platform.billed else self.platform.place
        return Detached(place, session.microvm_id, session.endpoint, session.agent_token, session.port)

    def terminate(
        self,
        *,
        delete_image: bool = False,
        delete_log_group: bool = False,
        delete_attempts: int | None = None,
        delete_backoff: float | None = None,
        wait_for_terminated: bool | float = False,
    ) -> TeardownReport:
        """End the VM, and on request what this sandbox built. Failures are reported, and stay in the ledger."""
        if self.is_detached:
            return TeardownReport(False, self.lifecycle, None, [], [])

        kinds = [
            *BILLING_VM,
            *(("image", "artifact") if delete_image else ()),
            *(["log-group"] if delete_log_group else ()),
        ]
        patience = (delete_attempts or 20) * (15 if delete_backoff is None else delete_backoff)
        first, self.was_terminated, ledger = not self.was_terminated, True, self._ledger
        with self._lock:
            if self.session:
                self.session._state = "TERMINATED"
                self.session.close()
            if first and self.adopted and self.microvm_id:
                ledger.note([self.microvm_id], microvmId=self.microvm_id)
            if delete_image and self._shelved and self.image:
                ledger.fields |= {"imageIdentifier": self.image.identifier, "imageName": self.image.name}
                _unshelve(ledger)
            had_image = bool(ledger.of("image"))
            failures = [f"{item}: {error}" for item, error in _end_run(self.platform, ledger, kinds, patience).items()]
            self.microvm_id = self.microvm_id or ledger.fields["microvmId"]
            if accepted := bool(self.microvm_id and self.microvm_id not in ledger.leaked):
                self.lifecycle = (
                    "TERMINATING" if self.platform.proxied and self.lifecycle != "TERMINATED" else "TERMINATED"
                )
                failures += self._await_end(wait_for_terminated)
        image_deleted = (had_image and not ledger.of("image")) if delete_image else None
        lifecycle = self.lifecycle if self.microvm_id else None
        return TeardownReport(accepted, lifecycle, image_deleted, ledger.of(*kinds), failures)

    def _await_end(self, wait: bool | float) -> list[str]:
        try:
            if wait and self.microvm_id:
                with unless_absent():
                    self.platform.wait_for_state(
                        self.microvm_id, ("TERMINATED",), timeout=300 if wait is True else wait
                    )
                self.lifecycle = "TERMINATED"
        except MicrovmError as error:
            return [str(error)]
        return []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()


def _wants_local() -> bool:
    backend = (os.environ.get("MICROVM_BACKEND") or "aws").strip().lower()
    return check_text("MICROVM_BACKEND", backend, "aws|local", "aws or local") == "local"


def _fresh_image_name() -> str:
    return f"microvm-cli-{int(time.time())}-{fresh_id()[:6]}"


# ── Fan-out ──────────────────────────────────────────────────────────────────────────────────────


@record
class ItemOutcome:
    """One item of a fan-out: what `work` returned, or the error that stopped it, and its VM's teardown."""

    item: Any
    value: Any = None
    error: BaseException | None = None
    microvm_id: str | None = None
    running_seconds: float = 0.0
    undeleted: Sequence[str] = ()


class FanOut:
    """Runs `work(session, item)` for each item in a fresh VM. AWS is the scheduler: a full quota is waited out.

    `outcomes` has one row per item, in order, and is complete even after `run` is interrupted.
    """

    quota_patience_sec = 300.0  # with none of our own VMs running

    def __init__(
        self, items: Iterable[Any], *, parallel: int = 4, region: Region | str | Platform | None = None, **launch: Any
    ) -> None:
        self.outcomes = [ItemOutcome(item, error=InterruptedError("not run")) for item in items]
        self.parallel = check_whole("parallel", parallel, 1, 256)
        self.platform = Sandbox(region).platform
        self.launch = launch
        self._lock, self._stopping, self._live = threading.Lock(), threading.Event(), dict[Sandbox, ItemOutcome]()
        self._last_running = time.monotonic()

    def run(
        self, work: Callable[[Session, Any], Any], on_done: Callable[[ItemOutcome], object] = do_nothing
    ) -> list[ItemOutcome]:
        _LaunchPlan(
            self.platform,
            **{key: value for key, value in self.launch.items() if key not in ("image_identifier", "port")},
        )
        if image := self.launch.get("image_identifier"):
            self.launch["image_identifier"] = self.platform.resolve_image(image)
        pending = iter(self.outcomes)

        def worker() -> None:
            while not self._stopping.is_set() and (outcome := next(pending, None)):
                self._run_one(outcome, work)
                if not self._stopping.is_set():
                    on_done(outcome)

        try:
            for task in [Task(worker) for _ in range(min(self.parallel, len(self.outcomes)))]:
                task.result()
        finally:
            with self._lock:
                self._stopping.set()
                ending = [Task(self._end, *pair) for pair in self._live.items()]
            for task in ending:
                task.result()
        return self.outcomes

    def _end(self, sandbox: Sandbox, outcome: ItemOutcome) -> None:
        outcome.undeleted, outcome.microvm_id = sandbox.terminate().undeleted, sandbox.microvm_id

    def _run_one(self, outcome: ItemOutcome, work: Callable[[Session, Any], Any]) -> None:
        backoff = Backoff(FOREVER, FOREVER, longest=3)
        while True:
            with self._lock:
                if self._stopping.is_set():
                    return
                sandbox = Sandbox(self.platform)
                self._live[sandbox] = outcome
            began = time.monotonic()
            try:
                outcome.value, outcome.error = work(sandbox.run(**self.launch), outcome.item), None
            except Exception as error:
                outcome.error = InterruptedError("interrupted") if self._stopping.is_set() else error
            self._end(sandbox, outcome)
            with self._lock:
                del self._live[sandbox]
                if sandbox.microvm_id or any(other.microvm_id for other in self._live):
                    self._last_running = time.monotonic()
            outcome.running_seconds = time.monotonic() - began if sandbox.microvm_id else 0
            if not isinstance(outcome.error, PlatformError) or outcome.error.status != 402 or sandbox.microvm_id:
                return
            if time.monotonic() - self._last_running > self.quota_patience_sec:
                return
            backoff.pause(outcome.error)


# ── Agents ──────────────────────────────────────────────────────────────────────────────────────

AGENT_ID, MAX_TOKEN_SEC, PROMPT_TIMEOUT_SEC = 1000, 43200, 900
PERMISSION_MODES = ("agent-default", "unrestricted")
AGENT_PACKAGES = "nodejs22 nodejs22-npm git which findutils procps-ng"
AGENT_ENV_FILE, AGENT_MARKER = f"{WORKSPACE}/.agent-env", f"{WORKSPACE}/.agent-vm.json"
CODEX_CONFIG = """model = "{model}"
model_provider = "bedrock"
model_reasoning_effort = "medium"
web_search = "disabled"

[model_providers.bedrock]
name = "Amazon Bedrock"
base_url = "https://bedrock-runtime.{region}.amazonaws.com/openai/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"""
AGENTS: dict[
    str, Json
] = {  # flags as in Claude Code 2.1 and Codex 0.177; `words` are what each would take for a subcommand
    "claude-code": {
        "package": "@anthropic-ai/claude-code",
        "model": "global.anthropic.claude-opus-5",
        "env": {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_MODEL": "{model}", "AWS_BEARER_TOKEN_BEDROCK": "{token}"},
        "files": {},
        "agent-default": "claude -p {task} --allowedTools Bash,Read,Edit,Write,Grep,Glob",
        "unrestricted": "claude -p {task} --dangerously-skip-permissions",
        "from_stdin": "",
        "words": "accept-program agents attach auth auto-mode doctor gateway help import install kill logs mcp plugin"
        " plugins purge respawn rm setup-token stop ultrareview update upgrade",
    },
    "codex": {
        "package": "@openai/codex",
        "model": "global.openai.gpt-5.6-sol",
        "env": {"AWS_BEARER_TOKEN_BEDROCK": "{token}", "OPENAI_API_KEY": "{token}"},
        "files": {".codex/config.toml": CODEX_CONFIG},
        "agent-default": "codex exec --skip-git-repo-check -s workspace-write {task}",
        "unrestricted": "codex exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox {task}",
        "from_stdin": "-",
        "words": "fork help resume review",
    },
}


@record
class BearerToken:
    """A Bedrock API key. Only `expose` shows it."""

    token: str
    region: Region
    expires_at: float

    def expose(self) -> str:
        return self.token


def _mint(credentials: Credentials, region: Region, ttl_seconds: float | None, now: float) -> BearerToken:
    seconds = int(check_seconds("the token's lifetime", MAX_TOKEN_SEC if ttl_seconds is None else ttl_seconds))
    check_whole("the token's lifetime in seconds", seconds, 1, MAX_TOKEN_SEC)
    if credentials.expires_at <= now:
        raise CredentialsError("the credentials have expired, so a token made from them would not work")
    token = agentd.presign_bedrock(credentials.key_id, credentials.secret, credentials.token, region.name, seconds, now)
    return BearerToken(token, region, min(now + seconds, credentials.expires_at))


def mint_bedrock_token(region: Region | str, *, ttl_seconds: float | None = None) -> BearerToken:
    """A token from your AWS credentials, made on this machine, so that your secret key never enters a VM."""
    return _mint(CredentialChain(region := Region.parse(region), AwsConfig())(), region, ttl_seconds, time.time())


def mint_bedrock_token_with_credentials(
    region: Region | str,
    *,
    access_key_id: str,
    secret_access_key: str,
    session_token: str | None = None,
    credentials_expires_at: float = FOREVER,
    ttl_seconds: float | None = None,
) -> BearerToken:
    credentials = Credentials(access_key_id, secret_access_key, session_token, credentials_expires_at)
    return _mint(credentials, Region.parse(region), ttl_seconds, time.time())


@record
class AgentSpec:
    """One agent to install, with its Bedrock model and, to pin it, its npm version."""

    agent: str
    model: str | None = None
    cli_version: str | None = None

    def __post_init__(self) -> None:
        check_text("the agent", self.agent, "|".join(AGENTS), " or ".join(AGENTS))
        model = AGENTS[self.agent]["model"] if self.model is None else self.model
        self.model = check_text("the model", model, r"\w[\w.:/@\[\]-]*", "a Bedrock model id or ARN")
        if self.cli_version is not None:
            check_text("the agent's version", self.cli_version, r"\w[\w.+-]*", "an npm version or tag")

    claude_code = staticmethod(lambda **overrides: AgentSpec("claude-code", **overrides))
    codex = staticmethod(lambda **overrides: AgentSpec("codex", **overrides))
    headless_command = property(lambda self: self.command("<TASK>"))

    def command(self, task: str, permission_mode: str = "agent-default") -> str:
        """The script for one task. A task that an argument cannot carry as plain text goes in by stdin."""
        profile = AGENTS[self.agent]
        template = profile[
            check_text("permission_mode", permission_mode, "|".join(PERMISSION_MODES), " or ".join(PERMISSION_MODES))
        ]
        if not task.strip() or "\0" in task:
            raise InvalidArgError("the task is empty, or holds a NUL")
        if len(os.fsencode(task)) < 100_000 and not task.startswith("-") and task not in profile["words"].split():
            return f". {AGENT_ENV_FILE} && " + str(template.format(task=shlex.quote(task)))
        return f". {AGENT_ENV_FILE} && printf %s {shlex.quote(task)} | " + str(
            template.format(task=profile["from_stdin"])
        )


def _agent_set(agents: Iterable[AgentSpec] | None) -> list[AgentSpec]:
    given = ["claude-code"] if agents is None else agents
    specs = sorted((AgentSpec(spec) if isinstance(spec, str) else spec for spec in given), key=lambda spec: spec.agent)
    if not specs or len({spec.agent for spec in specs}) < len(specs):
        raise InvalidArgError("an agent VM needs at least one agent, and each agent at most once")
    return specs


def install_agent_access(session: Session, agents: Iterable[AgentSpec], token: BearerToken) -> None:
    """Write the agents' credentials and settings, as a tar so that no link an agent left is followed."""
    specs = _agent_set(agents)
    env = {"HOME": WORKSPACE, "PATH": "/usr/local/bin:/usr/bin:/bin", "AWS_REGION": token.region.name}
    files: dict[str, str] = {}
    for spec in specs:
        facts = {"model": spec.model, "token": token.expose(), "region": token.region}
        env |= {key: value.format(**facts) for key, value in AGENTS[spec.agent]["env"].items()}
        files |= {name: text.format(**facts) for name, text in AGENTS[spec.agent]["files"].items()}
    files[".agent-env"] = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in env.items())
    files[".agent-vm.json"] = json.dumps({"version": 1, "region": token.region.name, "agents": to_json(specs)})
    archive = b""
    for name, text in files.items():
        info, data = tarfile.TarInfo(name), text.encode()
        info.size, info.mode, info.mtime = len(data), 0o644 if name.endswith(".json") else 0o600, int(time.time())
        archive += info.tobuf() + data + bytes(-len(data) % 512)
    session.upload_tar(WORKSPACE, archive + bytes(1024))
    # A namespace with one id, an ordinary user's local sandbox, has no other owner to give it to.
    script = f"chown -hR {AGENT_ID}:{AGENT_ID} {WORKSPACE} || grep -q ' 1$' /proc/self/uid_map"
    if not (result := session.run_sync(script, shell=True, user=0, cwd="/")).ok:
        raise ProtocolError(f"cannot hand {WORKSPACE} to the agent's user: {printable(result.stderr[-500:])}")


def installed_agents(session: Session) -> list[AgentSpec]:
    try:
        marker = parse_json(session._download_bytes("/v1/fs/file", {"path": AGENT_MARKER}, MIB))
        return _agent_set(conform(marker.get("agents"), "list[AgentSpec]", "agents"))
    except (ProtocolError, InvalidArgError) as error:
        raise PreconditionError(
            f"this VM has no usable {AGENT_MARKER}: {error}", "set it up with `microvm agent-up`"
        ) from error


def _prompt_options(**options: Any) -> Json:
    return {"shell": True, "cwd": WORKSPACE, "user": AGENT_ID, "group": AGENT_ID, **options}


def prompt_agent(
    session: Session, agent: AgentSpec, task: str, *, permission_mode: str = "agent-default", **options: Any
) -> ExecHandle:
    """Start one task as the agent's user. Options: timeout_sec, exec_id, reap_group_on_exit."""
    return session.run(agent.command(task, permission_mode), **_prompt_options(**options))


class AgentVm:
    """A sandbox with coding agents in it, which reach Bedrock with a token that expires."""

    def __init__(self, region: Region | str | Sandbox | None = None, agents: Iterable[AgentSpec] | None = None) -> None:
        self.agents, self.sandbox = _agent_set(agents), region if isinstance(region, Sandbox) else Sandbox(region)
        self.terminate, self.detach = self.sandbox.terminate, self.sandbox.detach

    region = property(lambda self: self.sandbox.platform.region)
    session = property(lambda self: self.sandbox.session)

    @staticmethod
    def adopt(
        region: Region | str,
        microvm_id: str,
        endpoint: str,
        agent_token: str,
        agents: Iterable[AgentSpec] | None = None,
        *,
        port: int | None = None,
    ) -> AgentVm:
        return AgentVm(Sandbox.adopt(region, microvm_id, endpoint, agent_token, port=port), agents)

    @staticmethod
    def from_name(
        region: Region | str | None,
        name: str,
        registry: NameRegistry | None = None,
        agents: Iterable[AgentSpec] | None = None,
        *,
        port: int | None = None,
    ) -> AgentVm:
        return AgentVm(Sandbox.from_name(region, name, registry, port=port), agents)

    def dockerfile(self, port: int = DEFAULT_PORT) -> str:
        packages = [
            AGENTS[spec.agent]["package"] + (f"@{spec.cli_version}" if spec.cli_version else "") for spec in self.agents
        ]
        layers = [DNF.format(AGENT_PACKAGES), *(f"RUN npm install -g {package}" for package in packages)]
        layers.append(
            f"RUN echo 'agent:x:1000:1000::{WORKSPACE}:/bin/bash' >> /etc/passwd && echo 'agent:x:1000:' >> /etc/group"
        )
        return default_dockerfile(
            port=port, layers=[*layers, f"RUN mkdir -p {WORKSPACE} && chown 1000:1000 {WORKSPACE}"]
        )

    def _inputs(self, binary: bytes | None = None, size: SizeClass | None = None, port: int = DEFAULT_PORT) -> Json:
        return {"binary": binary, "size": size or SizeClass(1024), "port": port, "dockerfile": self.dockerfile(port)}

    _prefix = property(lambda self: "agent-vm-" + "-".join(spec.agent for spec in self.agents))

    def image_name(self, *, build_role_arn: str | None = None, **inputs: Any) -> str:
        """`inputs`, here and below, are binary, size and port."""
        return Recipe(**self._inputs(**inputs)).name(self._prefix)

    def find_image(self, **inputs: Any) -> str | None:
        name = self.image_name(**inputs)
        return next(
            (
                image.image_arn
                for image in self.sandbox.platform.list_images()
                if image.name == name and image.state in IMAGE_READY
            ),
            None,
        )

    def build_artifact(self, *, build_role_arn: str | None = None, **inputs: Any) -> bytes:
        return self.sandbox.build_artifact(name=self._prefix, **self._inputs(**inputs))

    def build_image(
        self, *, code_artifact_uri: str | None = None, build_role_arn: str | None = None, **inputs: Any
    ) -> Image:
        places = {"code_artifact_uri": code_artifact_uri, "build_role_arn": build_role_arn}
        return self.sandbox.build_image(name=self.image_name(**inputs), **places, **self._inputs(**inputs))

    def ensure_image(
        self,
        *,
        build_role_arn: str | None = None,
        s3_bucket: str | None = None,
        s3_key_prefix: str | None = None,
        **inputs: Any,
    ) -> EnsuredImage:
        places: Json = {"build_role_arn": build_role_arn, "s3_bucket": s3_bucket, "s3_key_prefix": s3_key_prefix}
        return self.sandbox.ensure_image(name_prefix=self._prefix, **places, **self._inputs(**inputs))

    def launch(self, **options: Any) -> Session:
        """`Sandbox.run`, with egress unless VPC connectors are given, since the agents must reach Bedrock."""
        options["egress"] = not options.get("egress_network_connectors")
        return self.sandbox.run(**options)

    def install_access(self, *, token: BearerToken | None = None, ttl_seconds: float | None = None) -> BearerToken:
        """Install a fresh token, or yours. Call it again to renew."""
        token = token or mint_bedrock_token(self.region, ttl_seconds=ttl_seconds)
        install_agent_access(self.sandbox._require_session(), self.agents, token)
        return token

    def prompt(self, agent: str, task: str, **options: Any) -> ExecHandle:
        if not (spec := next((spec for spec in self.agents if spec.agent == agent), None)):
            raise InvalidArgError(f"this VM has {', '.join(spec.agent for spec in self.agents)}, not {agent!r}")
        return prompt_agent(self.sandbox._require_session(), spec, task, **options)

    def prompt_sync(self, agent: str, task: str, *, timeout: float = PROMPT_TIMEOUT_SEC, **options: Any) -> ExecResult:
        """One task's whole result. The agent is stopped at `timeout`, and the result says so."""
        seconds = check_seconds("timeout", timeout)
        return self.prompt(agent, task, timeout_sec=seconds, **options).wait_and_ack(min(seconds + 60, 1e9))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()


# ── Cost ────────────────────────────────────────────────────────────────────────────────────────
# Decimal throughout. Every figure is an estimate, and what has no known rate is unpriced, not zero.

RATES_READ_ON, RATES_URL = "2026-08-07", "https://aws.amazon.com/lambda/pricing/"
RATES = {  # USD on ARM: vCPU-second, GB-second, snapshot GB-hour, snapshot GB read, snapshot GB written
    **dict.fromkeys(
        ("us-east-1", "us-east-2", "us-west-2"), "0.0000276944 0.0000036667 0.0001111111 0.0015467699 0.0037977138"
    ),
    "ap-northeast-1": "0.0000322421 0.0000042688 0.0001333333 0.0018548941 0.0046556039",
}
BILLING_LINES = ("vcpu", "memory", "snapshot-storage", "snapshot-read", "snapshot-write")
HOURS_PER_MONTH, MINIMUM_RETENTION_SEC = 730, 604800
BUILD_UNPRICED = "AWS does not say whether a build is billed"


def _exact(number: object) -> decimal.Decimal:
    return decimal.Decimal(str(number))


def _plain(number: decimal.Decimal) -> str:
    return f"{number.normalize():f}"


@record
class Duration:
    """Seconds, and whether a clock measured them or a plan projects them."""

    seconds: float
    provenance: str

    def __post_init__(self) -> None:
        self.seconds = check_seconds("a duration", self.seconds, allow_zero=True)

    measured = staticmethod(lambda seconds: Duration(seconds, "measured"))
    projected = staticmethod(lambda seconds: Duration(seconds, "projected"))
    is_measured = property(lambda self: self.provenance == "measured")

    def __str__(self) -> str:
        return f"{_plain(round(_exact(self.seconds), 3))} s ({self.provenance})"


@record
class EstimatedUsd:
    value: decimal.Decimal

    amount = property(lambda self: _plain(self.value))
    display_amount = property(lambda self: f"{self.value:.6f}")

    def __str__(self) -> str:
        return f"~${self.display_amount} (estimated)"


@record
class Unpriced:
    reason: str

    def __str__(self) -> str:
        return f"unpriced: {self.reason}"


@record
class Amount:
    usd: EstimatedUsd | None
    unpriced: Unpriced | None = None

    kind = property(lambda self: "estimated-usd" if self.usd else "unpriced")

    def __str__(self) -> str:
        return str(self.usd or self.unpriced)


@record
class RateTable:
    """The published rates of a region and architecture, if any are known."""

    region: str = "us-east-1"
    arch: str = "arm64"

    retrieved, source_url, minimum_retention_seconds = RATES_READ_ON, RATES_URL, MINIMUM_RETENTION_SEC
    pinned = staticmethod(lambda: RateTable())
    vcpu_second = property(lambda self: self._text("vcpu"))
    gb_second = property(lambda self: self._text("memory"))
    storage_gb_month = property(lambda self: self._text("snapshot-storage"))
    snapshot_read_gb = property(lambda self: self._text("snapshot-read"))
    snapshot_write_gb = property(lambda self: self._text("snapshot-write"))

    def rate(self, line: str) -> decimal.Decimal | None:
        if str(self.region) not in RATES or (self.arch != "arm64" and line in ("vcpu", "memory")):
            return None
        return _exact(RATES[str(self.region)].split()[BILLING_LINES.index(line)]) * (
            HOURS_PER_MONTH if "storage" in line else 1
        )

    def _text(self, line: str) -> str | None:
        return None if (rate := self.rate(line)) is None else _plain(rate)

    def age_days(self) -> int:
        return (datetime.date(*time.gmtime()[:3]) - datetime.date.fromisoformat(RATES_READ_ON)).days

    def staleness(self) -> str | None:
        return f"these rates were read {self.age_days()} days ago; check {RATES_URL}" if self.age_days() > 90 else None


@record
class LineItem:
    phase: str
    line: str | None
    quantity: str
    unit: str
    amount: Amount
    duration: Duration | None
    note: str

    display_quantity = property(lambda self: _plain(round(_exact(self.quantity), 6)))

    def __str__(self) -> str:
        return f"{self.phase:14}{f'{self.display_quantity} {self.unit}':26} {self.amount}  [{self.note}]"

    def to_dict(self) -> Json:
        usd, unpriced = self.amount.usd, self.amount.unpriced
        amount = without_none(kind=self.amount.kind, usd=usd and usd.amount, reason=unpriced and unpriced.reason)
        return {**vars(self), "amount": amount, "duration": to_json(self.duration)}


@record
class Total:
    floor: EstimatedUsd
    unpriced_reasons: list[str]

    is_lower_bound = property(lambda self: bool(self.unpriced_reasons))

    def __str__(self) -> str:
        return (
            f"at least {self.floor}, plus {len(self.unpriced_reasons)} unpriced"
            if self.is_lower_bound
            else str(self.floor)
        )


@record
class CostReport:
    label: str
    size: SizeClass
    rates: RateTable
    items: list[LineItem]

    priced = property(lambda self: [item for item in self.items if item.amount.usd])
    unpriced = property(lambda self: [item for item in self.items if not item.amount.usd])
    complete = property(lambda self: not self.unpriced)
    fully_measured = property(lambda self: all(item.duration.is_measured for item in self.items if item.duration))
    staleness = property(lambda self: self.rates.staleness())

    @property
    def total(self) -> Total:
        floor = sum((item.amount.usd.value for item in self.priced), _exact(0))
        return Total(EstimatedUsd(floor), [item.amount.unpriced.reason for item in self.unpriced])

    def by_phase(self, phase: str) -> list[LineItem]:
        return [item for item in self.items if item.phase == phase]

    def render(self) -> str:
        head = [
            f"{self.label}: {self.size}",
            f"estimates from {self.rates.region} rates read on {RATES_READ_ON}, not a bill",
        ]
        return "\n".join(
            [*head, *filter(None, [self.staleness]), *(f"  {item}" for item in self.items), f"total: {self.total}"]
        )

    __str__ = render

    def to_dict(self) -> Json:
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


def _line_item(
    rates: RateTable, phase: str, line: str, quantity: decimal.Decimal, duration: Duration | None, note: str
) -> LineItem:
    rate, unit = rates.rate(line), ("vCPU-seconds", "GB-seconds", "GB-months", "GB", "GB")[BILLING_LINES.index(line)]
    amount = (
        Amount(None, Unpriced(f"no {rates.arch} rate is known for {rates.region}"))
        if rate is None
        else Amount(EstimatedUsd(rate * quantity))
    )
    return LineItem(phase, line, _plain(quantity), unit, amount, duration, note)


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
    """What each phase of one VM's life cost, at its baseline. Use above that is billed too, and is not known here."""
    table, cycles, items = rates or RateTable(), check_whole("cycles", suspend_resume_cycles, 0, 10**9), []
    image = None if image_gb is None else _exact(check_seconds("image_gb", image_gb, allow_zero=True))
    snapshot = _exact(
        size.baseline_gb if snapshot_gb is None else check_seconds("snapshot_gb", snapshot_gb, allow_zero=True)
    )

    def stored(phase: str, gb: decimal.Decimal, held: Duration) -> LineItem:
        months = _exact(max(held.seconds, MINIMUM_RETENTION_SEC)) / (HOURS_PER_MONTH * 3600)
        note = f"{_plain(gb)} GB for {held}" + "; a week is the least that is billed" * (
            held.seconds < MINIMUM_RETENTION_SEC
        )
        return _line_item(table, phase, "snapshot-storage", gb * months, held, note)

    if image_build or image is not None:
        seconds = _plain(_exact(image_build.seconds if image_build else 0))
        items.append(
            LineItem(
                "image-build",
                None,
                seconds,
                "seconds",
                Amount(None, Unpriced(BUILD_UNPRICED)),
                image_build,
                "unknown, not zero",
            )
        )
    if image is not None:
        items.append(stored("image-storage", image, image_retained or Duration.projected(MINIMUM_RETENTION_SEC)))
    if bool(running or image is not None) if launched is None else launched:
        items.append(
            _line_item(table, "launch", "snapshot-read", snapshot if image is None else image, None, "read at launch")
        )
    if running:
        for line, each in (("vcpu", size.baseline_vcpu), ("memory", size.baseline_gb)):
            used = _exact(each) * _exact(running.seconds)
            items.append(_line_item(table, "running", line, used, running, f"the baseline for {running}"))
    if suspended:
        items.append(stored("suspended", snapshot, suspended))
    if cycles:
        for phase, line in (("suspend", "snapshot-write"), ("resume", "snapshot-read")):
            items.append(_line_item(table, phase, line, snapshot * cycles, None, f"{cycles} x {_plain(snapshot)} GB"))
    return CostReport(label or "run", size, table, items)


def estimate_run(
    size: SizeClass,
    *,
    running_seconds: float = 0,
    suspended_seconds: float = 0,
    image_retained_seconds: float | None = None,
    **options: Any,
) -> CostReport:
    """The same for a plan: every duration is labelled projected."""
    given = {"running": running_seconds, "suspended": suspended_seconds, "image_retained": image_retained_seconds}
    durations: Json = {name: Duration.projected(seconds) for name, seconds in given.items() if seconds}
    return run_report(size, **durations, **{**options, "label": options.get("label") or "estimate"})


@record
class ResidencyComparison:
    """One VM left running, beside the same VM suspended, for the same time."""

    size: SizeClass
    hold: Duration
    cycles: int
    running: CostReport
    suspended: CostReport

    ratio = property(lambda self: _plain(self.running.total.floor.value / self.suspended.total.floor.value))

    def _rate(self, *lines: str) -> decimal.Decimal:
        return sum((self.running.rates.rate(line) or 0 for line in lines), _exact(0)) * _exact(self.size.baseline_gb)

    def per_cycle(self) -> EstimatedUsd:
        return EstimatedUsd(self._rate("snapshot-write", "snapshot-read"))

    def break_even_seconds(self) -> str:
        """The hold at which one suspension, with its week of storage, costs what running would."""
        week = self._rate("snapshot-storage") * MINIMUM_RETENTION_SEC / (HOURS_PER_MONTH * 3600)
        return _plain((self.per_cycle().value + week) / (self._rate("vcpu") / 2 + self._rate("memory")))

    def break_even_seconds_float(self) -> float:
        return float(self.break_even_seconds())

    def render(self) -> str:
        return (
            f"held for {self.hold}:\n  running:   {self.running.total}"
            f"\n  suspended: {self.suspended.total}, with {self.cycles} cycle(s)"
            f"\n  a cycle is {self.per_cycle()}; suspending pays after {self.break_even_seconds_float():.0f} s"
        )

    __str__ = render

    def to_dict(self) -> Json:
        reports = {"running": self.running.to_dict(), "suspended": self.suspended.to_dict(), "render": self.render()}
        figures = {
            "ratio": self.ratio,
            "perCycleUsd": self.per_cycle().amount,
            "breakEvenSeconds": self.break_even_seconds_float(),
        }
        return {"holdSeconds": self.hold.seconds, "cycles": self.cycles, **figures, **reports}


def compare_residency(
    size: SizeClass, hold_seconds: float, cycles: int = 1, *, rates: RateTable | None = None
) -> ResidencyComparison:
    hold = Duration.projected(hold_seconds)
    running = run_report(size, running=hold, launched=False, label="running", rates=rates)
    if not running.complete:
        raise PreconditionError(
            f"there is nothing to compare: {running.total.unpriced_reasons[0]}", "compare in us-east-1 instead"
        )
    suspended = run_report(size, suspended=hold, suspend_resume_cycles=cycles, label="suspended", rates=rates)
    return ResidencyComparison(size, hold, cycles, running, suspended)


@record
class BudgetVerdict:
    max_usd: EstimatedUsd
    on_breach: str
    floor: EstimatedUsd
    unpriced_phases: list[str]

    is_lower_bound = property(lambda self: bool(self.unpriced_phases))
    basis = property(lambda self: "lower-bound" if self.is_lower_bound else "exact")
    breached = property(lambda self: self.floor.value > self.max_usd.value)
    overage = property(lambda self: EstimatedUsd(self.floor.value - self.max_usd.value) if self.breached else None)
    aborts = property(lambda self: self.breached and self.on_breach == "abort")

    def render(self) -> str:
        verdict = f"budget: {self.floor} is {'over' if self.breached else 'within'} ${self.max_usd.amount}"
        return verdict + f", before what is unpriced ({', '.join(self.unpriced_phases)})" * bool(self.unpriced_phases)

    def to_dict(self) -> Json:
        overage = self.overage and self.overage.amount
        return {
            "maxUsd": self.max_usd.amount,
            "onBreach": self.on_breach,
            "basis": self.basis,
            "breached": self.breached,
            "overageAtLeastUsd": overage,
        }


def check_budget(report: CostReport, max_usd: str, on_breach: str) -> BudgetVerdict:
    ceiling = _exact(check_text("the budget", str(max_usd), r"\d{1,15}(\.\d*)?|\.\d+", "dollars, such as 1.50"))
    action = check_text("on_breach", on_breach, "warn|abort", "warn or abort")
    return BudgetVerdict(
        EstimatedUsd(ceiling), action, report.total.floor, sorted({item.phase for item in report.unpriced})
    )


# ── Account setup ───────────────────────────────────────────────────────────────────────────────

S3_XMLNS = 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'
PUBLIC_ACCESS = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
MICROVM_ACTIONS = (
    "CreateMicrovmImage GetMicrovmImage DeleteMicrovmImage DeleteMicrovmImageVersion ListMicrovmImageVersions"
    " ListMicrovmImageBuilds RunMicrovm GetMicrovm SuspendMicrovm ResumeMicrovm TerminateMicrovm CreateMicrovmAuthToken"
    " CreateMicrovmShellAuthToken ListMicrovms ListMicrovmImages ListManagedMicrovmImages"
    " ListManagedMicrovmImageVersions TagResource PassNetworkConnector"
)


BUCKET_ACTIONS = "CreateBucket DeleteBucket ListBucket GetBucketTagging PutBucketTagging PutBucketPublicAccessBlock"
BEDROCK_GRANT = "bedrock", "CallWithBearerToken InvokeModel InvokeModelWithResponseStream", "*"


def _policy(*grants: tuple[str, str, str | list[str]]) -> Json:
    """Each grant is a service, its actions, and their resources."""
    statements = [
        {"Effect": "Allow", "Action": [f"{service}:{action}" for action in actions.split()], "Resource": resource}
        for service, actions, resource in grants
    ]
    return {"Version": "2012-10-17", "Statement": statements}


class AccountSetup:
    """The private bucket and two roles that builds and launches need, in one region. All are tagged as ours."""

    def __init__(self, platform: AwsPlatform, *, allow_ecr: bool = False, allow_bedrock: bool = False) -> None:
        self.aws, self.account, region = platform.aws, platform.account, platform.region
        self.path, self.bucket = setup_path(platform.root, region), f"microvm-{self.account}-{region}"
        arn, self.owner = f"arn:{region.partition.name}", {"x-amz-expected-bucket-owner": self.account}
        self.bucket_arn = f"{arn}:s3:::{self.bucket}"
        self.logs_arn = f"{arn}:logs:{region}:{self.account}:log-group:{LOG_GROUP_PREFIX}*"
        execution = [("logs", "CreateLogGroup CreateLogStream PutLogEvents", self.logs_arn)]
        build = [("s3", "GetObject", f"{self.bucket_arn}/*"), *execution]
        if allow_ecr:
            build.append(("ecr", "GetAuthorizationToken", "*"))
            build.append(("ecr", "BatchGetImage GetDownloadUrlForLayer", f"{arn}:ecr:*:{self.account}:repository/*"))
        if allow_bedrock:
            execution.append(BEDROCK_GRANT)
        self.roles = {f"microvm-build-{region}": _policy(*build), f"microvm-execution-{region}": _policy(*execution)}
        self.role_arns = [f"{arn}:iam::{self.account}:role/{name}" for name in self.roles]
        # No condition: projects that tried one found that AWS then fails to assume the role.
        trust = {"Principal": {"Service": "lambda.amazonaws.com"}, "Action": ["sts:AssumeRole", "sts:TagSession"]}
        self.trust = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **trust}]}
        self.settings = {
            "bucket": self.bucket,
            "buildRoleArn": self.role_arns[0],
            "executionRoleArn": self.role_arns[1],
        }

    def plan(self) -> Json:
        """What would be made, and the caller's policies: apart, because whoever can write roles can do anything."""
        daily = _policy(
            ("lambda", MICROVM_ACTIONS, "*"),
            ("iam", "PassRole", self.role_arns),
            ("s3", "PutObject GetObject DeleteObject", f"{self.bucket_arn}/*"),
            ("logs", "FilterLogEvents DeleteLogGroup", self.logs_arn),
        )
        once = _policy(
            ("s3", BUCKET_ACTIONS, self.bucket_arn),
            ("s3", "GetObject DeleteObject", f"{self.bucket_arn}/*"),
            ("iam", "CreateRole GetRole TagRole PutRolePolicy DeleteRolePolicy DeleteRole", self.role_arns),
        )
        roles = {name: {"trust": self.trust, "policy": policy} for name, policy in self.roles.items()}
        return {"roles": roles, "callerPolicy": daily, "setupPolicy": once, "agentPolicy": _policy(BEDROCK_GRANT)}

    def _bucket_is_ours(self) -> bool | None:
        """None if there is no bucket. An untagged one is ours only if a setup was cut short just after making it."""
        try:
            return MADE_BY in xml_values(
                self.aws.s3("GetBucketTagging", "GET", self.bucket, "/?tagging=", b"", **self.owner)[0], "Value"
            )
        except MicrovmError as error:
            if error.slug not in ("NoSuchBucket", "NoSuchTagSet"):
                raise
            return (
                None if error.slug == "NoSuchBucket" else (saved_json(self.path) or {}).get("creating") == self.bucket
            )

    def _role_is_ours(self, name: str) -> bool | None:
        with unless_absent():
            return MADE_BY in xml_values(self.aws.query("IAM", "GetRole", RoleName=name), "Value")
        return None

    def _survey(self) -> dict[str, bool | None]:
        return {self.bucket: self._bucket_is_ours(), **{name: self._role_is_ours(name) for name in self.roles}}

    def create(self) -> list[str]:
        """Make what is missing, remember it all, and return the names of what was made."""
        found = self._survey()
        if foreign := [name for name, ours in found.items() if ours is False]:
            hint = "to use your own, set MICROVM_BUCKET, MICROVM_BUILD_ROLE_ARN and MICROVM_EXECUTION_ROLE_ARN"
            raise PreconditionError(f"{', '.join(foreign)} exists, and `microvm setup` did not make it", hint)
        self._create_bucket(missing=not found[self.bucket])
        for name, policy in self.roles.items():
            tag = {"Tags.member.1.Key": "made-by", "Tags.member.1.Value": MADE_BY}
            with self._unless_made("EntityAlreadyExists"):
                if not found[name]:
                    self.aws.query(
                        "IAM", "CreateRole", RoleName=name, AssumeRolePolicyDocument=json.dumps(self.trust), **tag
                    )
            self.aws.query(
                "IAM", "PutRolePolicy", RoleName=name, PolicyName="microvm", PolicyDocument=json.dumps(policy)
            )
        save_json(self.path, {"version": 1, "account": self.account, **self.settings})
        return [name for name, ours in found.items() if not ours]

    @contextlib.contextmanager
    def _unless_made(self, slug: str) -> Iterator[None]:
        """A create whose reply was lost finds its own work when it is repeated."""
        try:
            yield
        except MicrovmError as error:
            if error.slug != slug or not error.maybe_done:
                raise

    def _create_bucket(self, missing: bool) -> None:
        def put(action: str, target: str, tag: str, inner: str) -> None:
            self.aws.s3(action, "PUT", self.bucket, target, f"<{tag} {S3_XMLNS}>{inner}</{tag}>".encode(), **self.owner)

        if missing:
            save_json(self.path, {**(saved_json(self.path) or {}), "creating": self.bucket})
            where = f"<LocationConstraint>{self.aws.region}</LocationConstraint>"
            body = f"<CreateBucketConfiguration {S3_XMLNS}>{where}</CreateBucketConfiguration>" * (
                self.aws.region.name != "us-east-1"
            )
            with self._unless_made("BucketAlreadyOwnedByYou"):
                self.aws.s3("CreateBucket", "PUT", self.bucket, "/", body.encode())
        if missing or (saved_json(self.path) or {}).get("creating"):
            put(
                "PutBucketTagging",
                "/?tagging=",
                "Tagging",
                f"<TagSet><Tag><Key>made-by</Key><Value>{MADE_BY}</Value></Tag></TagSet>",
            )
        blocks = "".join(f"<{name}>true</{name}>" for name in PUBLIC_ACCESS)
        put("PutPublicAccessBlock", "/?publicAccessBlock=", "PublicAccessBlockConfiguration", blocks)

    def destroy(self, dry_run: bool = False) -> tuple[list[str], list[str]]:
        """Remove only what setup made and this tool uploaded. Returns what was removed, and what was left and why."""
        found = self._survey()
        removed = [name for name, ours in found.items() if ours]
        left = [f"{name}: setup did not make it" for name, ours in found.items() if ours is False]
        for name in () if dry_run else list(removed):
            try:
                if name == self.bucket:
                    self._destroy_bucket()
                else:
                    self._destroy_role(name)
            except PlatformError as error:
                removed.remove(name)
                left.append(f"{name}: it holds something that this tool did not put there ({error})")
        if not dry_run and (saved_json(self.path) or {}).get("account") in (None, self.account):
            remove_file(self.path)
        return removed, left

    def _destroy_role(self, name: str) -> None:
        for action, fields in (("DeleteRolePolicy", {"PolicyName": "microvm"}), ("DeleteRole", {})):
            with unless_absent():
                self.aws.query("IAM", action, RoleName=name, **fields)

    def _destroy_bucket(self) -> None:
        token = ""
        while True:
            listing = self.aws.s3(
                "ListObjectsV2",
                "GET",
                self.bucket,
                request_target("/", {"list-type": 2, "continuation-token": token or None}),
            )[0]
            for target in ("/" + url_quote(key, "/") for key in xml_values(listing, "Key")):
                with unless_absent():
                    if self.aws.s3("HeadObject", "HEAD", self.bucket, target)[1].get("x-amz-meta-made-by") == MADE_BY:
                        self.aws.s3("DeleteObject", "DELETE", self.bucket, target)
            if not (token := xml_value(listing, "NextContinuationToken")):
                break
        with unless_absent():
            self.aws.s3("DeleteBucket", "DELETE", self.bucket, "/", b"", **self.owner)


@record
class PreflightCheck:
    name: str
    ok: bool
    fatal: bool
    detail: str
    remedy: str = ""
    ran: bool = True

    to_dict = to_json


@record
class PreflightReport:
    region: str | None
    checks: list[PreflightCheck]

    ok = property(lambda self: all(check.ok or not check.fatal for check in self.checks))

    def check(self, name: str) -> PreflightCheck | None:
        return next((check for check in self.checks if check.name == name), None)

    def to_dict(self) -> Json:
        return {**to_json(self), "ok": self.ok}


def _checked(name: str, probe: Callable[[], object], fatal: bool = True, possible: bool = True) -> PreflightCheck:
    if not possible:
        return PreflightCheck(name, False, False, "not checked, since an earlier check failed", "", False)
    try:
        return PreflightCheck(name, True, fatal, str(probe()))
    except MicrovmError as error:
        return PreflightCheck(name, False, fatal, str(error), error.hint)


def preflight(region: Region | str | AwsPlatform | None = None) -> PreflightReport:
    """Whether this process could launch in a region: its name, the credentials, and one free call."""
    platform = region if isinstance(region, AwsPlatform) else AwsPlatform(region or Region.default())
    known = PreflightCheck("region", platform.region.is_measured, False, platform.place)
    known.remedy = "" if known.ok else "MicroVMs are not known to run there"
    identity = _checked("credentials", lambda: f"from {platform.aws.identity and platform.aws.identity().source}")
    service = _checked(
        "service", lambda: ", ".join(str(base.get("imageArn")) for base in platform.managed_bases()), True, identity.ok
    )
    return PreflightReport(platform.place, [known, identity, service])


# ── MCP ─────────────────────────────────────────────────────────────────────────────────────────

MCP_VERSIONS = ("2024-11-05", "2025-06-18", "2025-11-25")  # 2025-03-26 would require batches
MAX_MCP_MESSAGE_BYTES, MAX_MCP_EDIT_BYTES, MAX_MCP_TEXT_BYTES, MAX_MCP_ENTRIES = 32 * MIB, 8 * MIB, 24_000, 400
MCP_AWAKE_SEC = 900  # after a tool call, while the model thinks
MCP_PATH = ("string", True, "A path in the sandbox; a relative one starts at the workspace.")
MCP_TOOLS: dict[str, tuple[str, dict[str, tuple[str, bool, str]]]] = {  # summary; each argument's type, need and help
    "exec": (
        "Run a shell command in the sandbox and return its exit status and output. Files persist between calls.",
        {
            "command": ("string", True, "The shell script."),
            "cwd": ("string", False, "The working directory; by default the workspace."),
            "timeout": ("number", False, "Seconds until the command is stopped; 120 by default."),
        },
    ),
    "read_file": (
        "Read a text file in the sandbox, or a range of its lines.",
        {
            "path": MCP_PATH,
            "start_line": ("integer", False, "The first line, counted from 1."),
            "end_line": ("integer", False, "The last line, inclusive."),
        },
    ),
    "write_file": (
        "Create or replace a text file in the sandbox, with its parent folders.",
        {"path": MCP_PATH, "content": ("string", True, "The whole new content.")},
    ),
    "edit_file": (
        "Replace exact text in a file in the sandbox. The text must occur once, unless replace_all is set.",
        {
            "path": MCP_PATH,
            "old_text": ("string", True, "The text to find, white space included."),
            "new_text": ("string", True, "What to put in its place."),
            "replace_all": ("boolean", False, "Replace every occurrence."),
        },
    ),
    "list_files": (
        "List a folder in the sandbox.",
        {"path": ("string", False, "The folder; by default the workspace.")},
    ),
}


class McpTools:
    """The tools. Each returns its text and whether that reports a failure; none touches the host."""

    def __init__(self, connect: Callable[[], Session]) -> None:
        self.connect = connect
        self.running: ExecHandle | None = None
        self.cancelled = False
        self._prepared: Session | None = None

    def cancel(self) -> None:
        """Stop the call in progress, whether or not its command has started."""
        self.cancelled = True
        if running := self.running:
            Task(running.kill).done.wait(0.3)

    def call(self, name: str, arguments: Json) -> Json:
        kinds = {"string": (str,), "number": (int, float), "integer": (int,), "boolean": (bool,)}
        given, fields = without_none(**arguments), MCP_TOOLS[name][1]
        try:
            for key in {*given, *(key for key, field in fields.items() if field[1])}:
                if key not in fields or type(given.get(key)) not in kinds[fields[key][0]]:
                    raise InvalidArgError(
                        f"{key!r} is unknown, missing or of the wrong type; {name} takes {', '.join(fields)}"
                    )
            session = self.connect()
            session._awake_until = time.monotonic() + MCP_AWAKE_SEC
            session._tend()
            if self._prepared is not session:
                session.run_sync(["mkdir", "-p", "--", session.workspace], cwd="/")
                self._prepared = session
            text, failed = ("cancelled", True) if self.cancelled else getattr(self, name)(session, **given)
        except (MicrovmError, UnicodeError) as error:
            text, failed = str(error), True
            if self._prepared and getattr(error, "data", {}).get("state") in ENDED:
                self._prepared._state, text = "TERMINATED", f"{text}, and its files with it"
        return {"content": [{"type": "text", "text": text.encode(errors="replace").decode()}], "isError": failed}

    @staticmethod
    def _resolve(session: Session, path: str) -> str:
        return path if path.startswith("/") else f"{session.workspace}/{path}"

    def exec(self, session: Session, command: str, cwd: str | None = None, timeout: float = 120) -> tuple[str, bool]:
        script = '[ -z "$BASH_VERSION" ] && command -v bash >/dev/null && exec bash -c "$1"; eval "set --; $1"'
        argv = ["/bin/sh", "-c", script, "sh", command] if len(command) < 25_000 else command
        options: Json = {
            "cwd": self._resolve(session, cwd) if cwd else session.workspace,
            "timeout_sec": timeout,
            "shell": argv is command,
        }
        self.running = handle = session._prepare(argv, True, **options)
        if self.cancelled:
            handle.kill()
        collector = _Collector(handle.exec_id, MAX_MCP_TEXT_BYTES // 3, MAX_MCP_TEXT_BYTES // 3)
        handle._collect(collector, timeout + 60)
        sections = []
        for name, dropped in collector.dropped.items():
            text = (collector.heads[name] + collector.tails[name]).decode(errors="replace")
            if dropped:  # each side of the cut may hold part of a character
                head, tail = (part[name].decode(errors="replace") for part in (collector.heads, collector.tails))
                notice = f"[... {dropped} bytes cut; redirect the output to a file and read parts of it ...]"
                text = "\n".join((head.rstrip("\ufffd"), notice, tail.lstrip("\ufffd")))
            if text:
                sections.append(text if name == "stdout" else f"[stderr]\n{text}")
        result, self.running = handle._conclude(collector, ack=True), None
        result.truncated = collector.gaps > 0
        status = f"[exit code {result.posix_exit_code}]" + "".join(f"\n[{note}]" for note in result.notes)
        return "".join(text.removesuffix("\n") + "\n" for text in sections) + status, not result.ok

    def read_file(
        self, session: Session, path: str, start_line: int | None = None, end_line: int | None = None
    ) -> tuple[str, bool]:
        import io

        query, buffer = session._file_query(self._resolve(session, path), start_line, end_line), io.BytesIO()
        try:
            session._download("/v1/fs/file", query, buffer, MAX_MCP_TEXT_BYTES)
        except ProtocolError as error:
            if error.wire_kind != "TooLarge":
                raise
        data = buffer.getvalue()
        if b"\0" in data:
            return f"{path} is not a text file; look at it with exec", True
        if len(data) <= MAX_MCP_TEXT_BYTES:
            return data.decode(errors="replace"), False
        shown = data[: data.rfind(b"\n", 0, MAX_MCP_TEXT_BYTES) + 1 or MAX_MCP_TEXT_BYTES]
        following = (start_line or 1) + max(shown.count(b"\n"), 1)
        return shown.decode(
            errors="replace"
        ) + f"\n[cut after {len(shown)} bytes; continue with start_line={following}]", False

    def write_file(self, session: Session, path: str, content: str) -> tuple[str, bool]:
        session.upload_file(self._resolve(session, path), data := content.encode())
        return f"wrote {len(data)} bytes to {path}", False

    def edit_file(
        self, session: Session, path: str, old_text: str, new_text: str, replace_all: bool = False
    ) -> tuple[str, bool]:
        data = session._download_bytes("/v1/fs/file", {"path": self._resolve(session, path)}, MAX_MCP_EDIT_BYTES)
        count = data.count(old_text.encode()) if old_text else 0
        if not count or (count > 1 and not replace_all):
            return f"old_text occurs {count} times in {path}, so nothing changed; it must occur exactly once", True
        session.upload_file(self._resolve(session, path), data.replace(old_text.encode(), new_text.encode()))
        return f"replaced {count} occurrence(s) in {path}", False

    def list_files(self, session: Session, path: str = ".") -> tuple[str, bool]:
        entries = session.list_dir(self._resolve(session, path))
        marks = {"directory": "/", "symlink": " -> {0.target}", "file": "  ({0.size} bytes)"}
        lines = [(entry.name + marks.get(entry.type, "").format(entry))[:300] for entry in entries[:MAX_MCP_ENTRIES]]
        lines += [f"[cut: {len(entries) - len(lines)} more entries]"] * (len(entries) > len(lines))
        return "\n".join(lines) or "[empty]", False


class McpServer:
    """JSON-RPC, a message a line. Tool calls run in order on one thread, so pings and cancellations are heard."""

    def __init__(self, tools: McpTools, write: Callable[[bytes], object]) -> None:
        self.tools, self.write, self.lock = tools, write, threading.Lock()
        self.calls: queue.Queue[Json | None] = queue.Queue(256)
        self.open: list[object] = []  # ids of unanswered calls, in order
        self.current: object = None

    def serve(self, source: IO[bytes]) -> None:
        worker = Task(self._work)
        while line := source.readline(MAX_MCP_MESSAGE_BYTES):
            if len(line) == MAX_MCP_MESSAGE_BYTES:
                while not line.endswith(b"\n") and line:
                    line = source.readline(MIB)
                self._send(None, error={"code": -32600, "message": "the message is over 32 MiB"})
            elif line.strip():
                self._receive(line)
        self.calls.put(None)
        worker.done.wait(1.5)  # clients wait two seconds before they signal

    def _send(self, identifier: object, **outcome: object) -> None:
        with self.lock:
            self.write(json.dumps({"jsonrpc": "2.0", "id": identifier, **outcome}).encode() + b"\n")

    def _receive(self, line: bytes) -> None:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            self._send(None, error={"code": -32700, "message": "not valid JSON"})
            return
        fields = message if isinstance(message, dict) else {}
        identifier, method, params = fields.get("id"), fields.get("method"), fields.get("params") or {}
        if method is None and ("result" in fields or "error" in fields):
            return
        if (
            not isinstance(method, str)
            or not isinstance(params, dict)
            or ("id" in fields and type(identifier) not in (str, int))
        ):
            known = identifier if type(identifier) in (str, int) else None
            self._send(known, error={"code": -32600, "message": "not a JSON-RPC request"})
        elif identifier is not None:
            self._request(identifier, method, params)
        elif method == "notifications/cancelled" and params.get("requestId") in self.open:
            with contextlib.suppress(ValueError):
                self.open.remove(params["requestId"])
            if self.current == params["requestId"]:
                self.tools.cancel()

    def _request(self, identifier: object, method: str, params: Json) -> None:
        if method == "initialize":
            known = [version for version in MCP_VERSIONS if version <= str(params.get("protocolVersion"))]
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "microvm", "version": __version__}}
            self._send(identifier, result={"protocolVersion": (known or MCP_VERSIONS)[-1], **about})
        elif method in ("ping", "tools/list"):
            self._send(identifier, result={} if method == "ping" else {"tools": list(map(self._describe, MCP_TOOLS))})
        elif method != "tools/call":
            self._send(identifier, error={"code": -32601, "message": f"no method {method!r:.80}"})
        elif str(params.get("name")) not in MCP_TOOLS or not isinstance(params.get("arguments") or {}, dict):
            self._send(
                identifier,
                error={"code": -32602, "message": f"the tools are {', '.join(MCP_TOOLS)}, and take an object"},
            )
        else:
            self.open.append(identifier)
            self.calls.put({**params, "id": identifier})

    @staticmethod
    def _describe(name: str) -> Json:
        summary, fields = MCP_TOOLS[name]
        properties = {key: {"type": kind, "description": text} for key, (kind, _, text) in fields.items()}
        schema = {
            "type": "object",
            "properties": properties,
            "required": [key for key, field in fields.items() if field[1]],
        }
        return {"name": name, "description": summary, "inputSchema": schema}

    def _work(self) -> None:
        for call in iter(self.calls.get, None):
            self.tools.cancelled = False
            self.current = call["id"]
            try:
                outcome = (
                    {"result": self.tools.call(call["name"], call.get("arguments") or {})}
                    if call["id"] in self.open
                    else {}
                )
            except Exception as error:
                outcome = {"error": {"code": -32603, "message": f"internal error: {type(error).__name__}"}}
            with contextlib.suppress(ValueError):  # a cancelled call gets no answer
                self.open.remove(call["id"])
                self._send(call["id"], **outcome)


# ── Console ─────────────────────────────────────────────────────────────────────────────────────


class _OutputClosed(KeyboardInterrupt):
    """Whoever read our output has gone, which ends a command as an interrupt does."""


@record
class Reply:
    """What a command hands back to be rendered: its data, and text for people if `key: value` lines will not do."""

    data: Json
    text: str | None = None
    rows: Sequence[Sequence[object]] | None = None  # for --dense
    exit_code: int = 0
    type: str | None = None


class Console:
    """The only code that prints. Results go to stdout, and everything else to stderr."""

    def __init__(self, words: Sequence[str]) -> None:
        self.json, self.dense, self.quiet = ("--json" in words), ("--dense" in words), ("--quiet" in words)
        self.compact, self.shielded, self.signalled = self.dense, False, 0
        self.reader_left = False
        self.streamed = False  # the guest's bytes are on stdout, so nothing of ours may follow them there
        self.hurry: threading.Event | None = None
        self._lock, self._transient = threading.RLock(), False

    def write(self, fd: int, data: bytes) -> None:
        if os.name == "nt" and os.isatty(fd):  # only Python's own stream tells a console that this is UTF-8
            stream = (sys.stdout if fd == 1 else sys.stderr).buffer
            stream.write(data)
            stream.flush()
            return
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(fd, view) :]
            except BlockingIOError:
                socket_ready(fd, 1, write=True)
            except OSError as error:
                if fd == 2:
                    return
                if isinstance(error, BrokenPipeError) or os.name == "nt":
                    self.reader_left = True
                    raise _OutputClosed from None
                raise SyncError(f"cannot write to stdout: {error.strerror}") from error

    def print(self, text: str, fd: int = 1) -> None:
        if text:
            self.write(fd, (text.removesuffix("\n") + "\n").encode(errors="backslashreplace"))

    def _status(self, text: str, transient: bool = False) -> None:
        with self._lock:
            line = f"microvm: {printable(text)}" + "\n" * (not transient) if text else ""
            self.write(2, ("\r\x1b[K" * self._transient + line).encode(errors="backslashreplace"))
            self._transient = transient

    def say(self, text: str) -> None:
        if not self.quiet:
            self._status(text)

    def warn(self, text: str) -> None:
        self._status(f"warning: {text}")

    def meter(self, text: str) -> None:
        """A line that the next one replaces, on a terminal only."""
        if not self.quiet and os.isatty(2):
            self._status(text[: os.get_terminal_size(2).columns - 10 or None], transient=bool(text))

    @contextlib.contextmanager
    def step(self, label: str) -> Iterator[None]:
        """Name a wait, and show the time elapsed while it lasts."""
        began, ended = time.monotonic(), threading.Event()

        def tick() -> None:
            while not ended.wait(1 if os.isatty(2) else 10):
                (self.meter if os.isatty(2) else self.say)(f"{label}: {time.monotonic() - began:.0f} s")

        self.say(label)
        ticker = Task(tick)
        try:
            yield
        finally:
            ended.set()
            ticker.done.wait(1)
            self.meter("")

    def catch_signals(self) -> None:
        """The first signal interrupts. Later ones hurry the teardown, and one ten seconds on abandons it."""

        times: list[float] = []

        def handle(number: int, _: object) -> None:
            times.append(time.monotonic())
            if times[-1] - times[0] > 10:  # the ledger is already on disk
                self.fail(InterruptedError("the teardown was abandoned", "`microvm gc --yes` finishes it"))
                os._exit(InterruptedError.exit_code)
            already, self.signalled, self.shielded = self.shielded, self.signalled or number, True
            if not already:
                raise KeyboardInterrupt
            if self.hurry:
                self.hurry.set()

        if threading.current_thread() is threading.main_thread():
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                if (number := getattr(signal, name, None)) and (
                    name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
                ):
                    signal.signal(number, handle)

    def emit(self, envelope: Json) -> None:
        layout: Json = {"separators": (",", ":")} if self.compact else {"indent": 2}
        self.print(json.dumps(envelope, **layout))

    def succeed(self, kind: str, reply: Reply) -> int:
        if self.json:
            self.emit({"status": "ok", "apiVersion": "1", "type": reply.type or kind, "data": reply.data})
        elif self.dense and (reply.rows is not None or reply.text is None):
            rows = reply.data.items() if reply.rows is None else reply.rows
            self.print("\n".join("\t".join(_cell(value, keep="") for value in row) for row in rows))
        elif reply.text is None:
            self.print("\n".join(f"{key}: {_cell(value)}" for key, value in reply.data.items() if value is not None))
        else:
            self.print(reply.text)
        return reply.exit_code

    def fail(self, error: MicrovmError) -> int:
        data = {**error.data, **without_none(kind=error.wire_kind)}
        if error.throttled:
            data |= {
                "throttled": True,
                "attemptCount": error.attempt_count,
                "backoffSeconds": round(error.backoff_seconds, 3),
            }
        if self.json:
            facts = {"error": str(error), "code": error.code, "exitCode": error.exit_code, "finding": error.finding}
            self.emit(
                {
                    "status": "error",
                    "apiVersion": "1",
                    **facts,
                    "suggestions": [error.hint] * bool(error.hint),
                    "data": data,
                }
            )
        elif self.dense:
            self.print(f"{error.code}\t{printable(error, keep='')}", 2 if self.streamed else 1)
        else:
            self._status(f"{error} ({error.code})" + f"\n  next: {error.hint}" * bool(error.hint))
        return error.exit_code


def _cell(value: object, keep: str = "\n\t") -> str:
    return printable(value, keep) if isinstance(value, str) else "" if value is None else json.dumps(value)


def _table(rows: Sequence[Sequence[object]], header: str) -> str:
    cells = [header.split(), *([_cell(value, keep="") for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


# ── Options ─────────────────────────────────────────────────────────────────────────────────────

if TYPE_CHECKING:
    Options = argparse.Namespace

CONFIG_KEYS: dict[str, tuple[str, type]] = {  # microvm.toml's key: the option that it sets, and its type
    **{key: (key.replace("-", "_"), str) for key in ("image", "binary", "exec", "region", "log-group", "log-stream")},
    **{key: (key.replace("-", "_"), int) for key in ("memory", "max-idle-sec", "suspended-sec", "max-duration-sec")},
    **{key: (key.replace("-", "_"), bool) for key in ("egress", "deny-egress", "shell", "auto-resume")},
    **{key: (key, list) for key in ("artifacts", "include", "exclude")},
    "egress-network-connectors": ("egress_network_connector", list),
    "env": ("launch_env", dict),
}


def _check_setting(key: str, value: Any, config: Json) -> None:
    if key not in CONFIG_KEYS:
        import difflib

        close = difflib.get_close_matches(key.lower(), CONFIG_KEYS, 1)
        raise InvalidArgError("there is no such key" + (f"; did you mean {close[0]}?" if close else ""))
    kind, items = CONFIG_KEYS[key][1], value if isinstance(value, list) else []
    if (type(value), {*map(type, items)} - {str}) != (kind, set()):
        names = {
            str: "a string",
            int: "a whole number",
            bool: "true or false",
            list: "a list of strings",
            dict: "a table",
        }
        raise InvalidArgError(f"it must be {names[kind]}")
    checks: dict[str, Callable[[], object]] = {
        "memory": lambda: SizeClass(value),
        "region": lambda: Region(value),
        "env": lambda: check_env(value),
        "egress": lambda: egress_posture_for(
            value, config.get("egress-network-connectors"), config.get("deny-egress") is True
        ),
        "egress-network-connectors": lambda: [check_shape("connector", arn) for arn in value],
        "log-group": lambda: check_shape("log group", value),
        "log-stream": lambda: check_logging("-" if "log-group" in config else None, value),
        **dict.fromkeys(("artifacts", "include", "exclude"), lambda: any_glob(value)),
    }
    if key.endswith("-sec"):
        _launch_request(Region("us-east-1"), **{CONFIG_KEYS[key][0]: value})
    elif (
        key == "binary"
        and os.name == "nt"
        and bool((parts := os.path.splitdrive(value))[0]) != parts[1].startswith(("/", "\\"))
    ):
        raise InvalidArgError("give both a drive and a root, or neither")
    checks.get(key, do_nothing)()


def load_config(path: PathLike) -> Json:
    """microvm.toml, with every fault in it reported at once."""
    text, faults, hint = read_text(path, ConfigError), [], "fix the file, or pass --no-config"
    if sys.version_info < (3, 11):
        raise ConfigError(
            f"reading {os.fspath(path)} needs Python 3.11 or later, for tomllib",
            "use a newer Python, or flags and --no-config",
        )
    import tomllib

    try:
        config = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{os.fspath(path)} is not valid TOML: {error}", hint) from None
    for key, value in config.items():
        try:
            _check_setting(key, value, config)
        except InvalidArgError as error:
            faults.append(f"{key}: {error}")
    if faults:
        raise ConfigError(f"{os.fspath(path)}: {'; '.join(faults)}", hint)
    if "binary" in config:
        config["binary"] = os.path.join(os.path.dirname(path), config["binary"])
    return config


def _config_path(o: Options) -> str | None:
    return None if o.no_config else o.config or (CONFIG_FILE if os.path.lexists(CONFIG_FILE) else None)


def _merge_config(o: Options) -> Json:
    """A typed flag beats the file, which beats the default. Returns each value and where it came from."""
    path, resolved = _config_path(o), {}
    config = load_config(path) if path else {}
    if "binary" in o.typed:
        config.pop("image", None)  # a daemon on the command line asks for a build
    for key, (name, _) in CONFIG_KEYS.items():
        source = "flag" if name in o.typed else "config" if key in config else "default"
        if key == "env":
            o.launch_env = {**config.get("env", {}), **o.launch_env}
        elif key == "exclude":  # one more exclusion never sends what the file keeps home
            o.exclude = [*config.get("exclude", ()), *o.exclude]
        elif source == "config":
            setattr(o, name, config[key])
        value = getattr(o, name, None)
        if key == "env":  # this ends up in logs
            value = {
                k: "(hidden)" if re.search("(?i)token|secret|key|pass|cred|auth", k) else v
                for k, v in o.launch_env.items()
            }
        elif key == "region" and not value:
            value = Region.default().name
            source = "env" if os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") else source
        resolved[camel_case(key.replace("-", "_"))] = {"value": value, "source": source}
    return {"resolvedConfig": resolved, "configPath": path}


def _chosen_platform(o: Options, console: Console) -> Platform:
    if o.local or _wants_local():
        platform: Platform = LocalPlatform(Region(o.region) if o.region else None, o.state_dir)
    else:
        platform = _aws_platform(o, console)
    console.hurry = platform.hurry
    return platform


def _aws_platform(o: Options, console: Console) -> AwsPlatform:
    platform = AwsPlatform(o.region or Region.default(), state_dir=o.state_dir)
    if not platform.region.is_measured:
        console.warn(f"MicroVMs are not known to run in {platform.place}; if they do not, AWS answers 'access denied'")
    return platform


def _known_place(o: Options, place: str) -> str:
    """A record's region. A flag that contradicts it would look for the VM where it is not."""
    if o.region and o.region != place and place not in ("local", "direct"):
        raise InvalidArgError(f"that VM is in {place}, not {o.region}", "leave --region out")
    return place


def _named_vm(o: Options, console: Console, text: str) -> tuple[Platform, str, NameRecord | None]:
    """The VM that a name or an id stands for, in the place where it was launched."""
    registry = NameRegistry(o.state_dir)
    if text.startswith(("microvm-", "mvm-")):
        record = next((record for record in registry.list() if record.microvm_id == text), None)
        microvm_id = check_shape("MicroVM id", text)
    else:
        microvm_id = (record := registry.require(text)).microvm_id
    place = record.region if record else (ledger := Ledger.for_vm(registry.root, microvm_id)) and ledger.place
    known = place or microvm_id.startswith(LOCAL_ID)
    platform = (
        platform_for(_known_place(o, place or "local"), microvm_id, o.state_dir) if known else _aws_platform(o, console)
    )
    console.hurry = platform.hurry
    return platform, microvm_id, record


def _agent_token(o: Options) -> str | None:
    if o.agent_token_file == "-":
        with open(0, "rb", buffering=0, closefd=False) as stdin:  # unbuffered, since the rest may be a command's
            o.agent_token, o.agent_token_file = os.fsdecode(stdin.readline()).strip(), None
    token = read_text(o.agent_token_file).strip() if o.agent_token_file else o.agent_token
    return token or os.environ.get("MICROVM_AGENT_TOKEN") or None


def _addressed_session(o: Options, token: str | None) -> Session:
    """The VM at --endpoint. Without a MicroVM id there is no proxy, and the daemon is reached directly."""
    if not (o.endpoint and token):
        hint = "or give --endpoint and --agent-token, and on AWS --microvm-id"
        raise InvalidArgError("say which VM, with --name NAME", hint)
    on_aws = re.search(r"\.lambda-microvm\.([a-z0-9-]+)\.on\.aws", o.endpoint)
    if not o.microvm_id:
        if on_aws or not o.endpoint.startswith(("http://", "https://", "unix:")):
            raise InvalidArgError(
                "an AWS endpoint needs --microvm-id, and a daemon reached directly needs http:// or https://"
            )
        session = Session.direct(o.endpoint, token)
        session.platform.root = state_root(o.state_dir)
    else:
        platform = platform_for(
            o.region or (on_aws and on_aws[1]) or Region.default(), check_shape("MicroVM id", o.microvm_id), o.state_dir
        )
        session = Session(platform, o.microvm_id, o.endpoint, token, o.port)
    return session


@contextlib.contextmanager
def _attached(o: Options, console: Console, name: str | None = None) -> Iterator[Session]:
    registry, name = NameRegistry(o.state_dir), name or o.name
    if o.name and (o.endpoint or o.agent_token or o.agent_token_file or o.microvm_id):
        raise InvalidArgError("--name stands for the endpoint, token and id, so give one or the other")
    record = registry.require(name) if name else None
    if record:
        _known_place(o, record.region)
    session = (
        Session.from_record(record, o.state_dir, port=o.port) if record else _addressed_session(o, _agent_token(o))
    )
    session.on_warning = console.warn
    try:
        yield session
    finally:
        session.close()
        if record and not o.port and (session.proxy_mint_count or session._features != record.features):
            registry.refresh(NameRecord.from_dict({**session.name_record(record.name).to_dict(), "at": record.at}))


def _history(o: Options, microvm_id: str) -> History:
    return History(state_root(o.state_dir), microvm_id)


def _note_hooks(history: History, health: Health) -> None:
    seen = {
        (event.get("hook"), event.get("firedAt")) for event in history.read() if event.get("event") == "hookObserved"
    }
    for hook, fired_at in dict.fromkeys((observed.hook[:32], observed.fired_at) for observed in health.hooks[:64]):
        if (hook, fired_at) not in seen:
            history.append("hookObserved", hook=hook, firedAt=fired_at)


def _note_exec(history: History, result: ExecResult) -> None:
    alive = result.writers_may_be_alive if result.done else None
    history.append(
        "exec", execId=result.exec_id, exitCode=result.exit_code, truncated=result.truncated, writersMayBeAlive=alive
    )


def _account_name(text: str | None) -> int | str | None:
    """Upstream's older daemons take only numbers."""
    return int(text) if text and text.isascii() and text.isdigit() else text


# ── Guest commands ──────────────────────────────────────────────────────────────────────────────


class _Echo:
    """A command's output as it arrives: its exact bytes, or under --json one event a line."""

    def __init__(self, console: Console) -> None:
        import codecs

        self.console, self.events, self.shown = console, 0, {"stdout": 0, "stderr": 0}
        self.decoders = {
            name: codecs.getincrementaldecoder("utf-8")("surrogateescape") for name in ("stdout", "stderr")
        }
        console.compact = console.streamed = True

    def __call__(self, event: OutputChunk | Gap | Exit) -> None:
        if isinstance(event, OutputChunk):
            self.shown[event.stream] += len(event.data)
            if self.console.json:
                self._text(event.stream, event.offset, event.data)
            else:
                self.console.write(1 if event.stream == "stdout" else 2, event.data)
        elif not self.console.json:
            if isinstance(event, Gap):
                self.console.warn(f"output bytes {event.start} to {event.end} are lost")
        elif isinstance(event, Gap):
            self._emit({"event": "gap", "from": event.start, "to": event.end})
        else:
            for name in (name for name, decoder in self.decoders.items() if decoder.getstate()[0]):
                self._text(name, event.offset, b"")
            self._emit({"event": "exit", **to_json(event)})

    def _text(self, stream: str, offset: int, data: bytes) -> None:
        """A character that is split between two chunks is shown whole, with the second."""
        exact = self.decoders[stream].decode(data, final=not data)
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
        self.events += 1
        self.console.emit(event)


def _show_result(console: Console, result: ExecResult, stdout_shown: int = 0, stderr_shown: int = 0) -> None:
    if not console.json:
        console.streamed = True
        console.write(1, result.stdout_bytes[stdout_shown:])
        console.write(2, result.stderr_bytes[stderr_shown:])
    for note in result.notes:
        console.warn(note)
    if result.done and not result.ok and (result.exit_code or result.signal):
        console.say(
            f"the command exited with {result.exit_code}"
            if result.exit_code
            else f"signal {result.signal} ended the command"
        )


def _follow(
    console: Console, handle: ExecHandle, timeout: float, stream: bool = False, offset: int = 0
) -> tuple[ExecResult, Json]:
    """Wait for a command, showing its output unless that belongs in the envelope. Also returns a stream's summary."""
    echo = _Echo(console) if stream or not console.json else None
    # Upstream's daemon drops what a stream falls behind on, and still has it at the end: so at a gap, show no more.
    patches = bool(echo) and not stream and not handle._transport._has("run")
    collector = _Collector(handle.exec_id, 0, 0) if echo and not patches else _Collector(handle.exec_id)
    collector.offset = offset

    def show(event: OutputChunk | Gap | Exit) -> None:
        if echo and not (patches and collector.gaps):
            echo(event)

    try:
        handle._collect(collector, timeout, show)
    except TimeoutError as error:
        partial = collector.result("running")
        error.data |= {"stdout": partial.stdout, "stderr": partial.stderr, "nextOffset": collector.offset}
        raise
    result, shown = handle._conclude(collector, ack=True), echo.shown if echo else {"stdout": 0, "stderr": 0}
    _show_result(console, result, shown["stdout"], shown["stderr"])
    summary = {"events": echo.events if echo else 0, "bytes": sum(shown.values()), "gaps": collector.gaps}
    return result, {**summary, "nextOffset": collector.offset}


def _exec_reply(result: ExecResult, **extra: object) -> Reply:
    names = (
        "exec_id",
        "phase",
        "exit_code",
        "signal",
        "timed_out",
        "stdout",
        "stderr",
        "truncated",
        "writers_may_be_alive",
    )
    failed = result.exit_code not in (0, None) or result.signal is not None or result.timed_out
    return Reply(
        {**{camel_case(name): getattr(result, name) for name in names}, **extra},
        "",
        None,
        ExecFailedError.exit_code * failed,
    )


def _own_stdin() -> Iterator[bytes]:
    with local_files("read stdin"):
        while socket_ready(0, 1e6) if os.name != "nt" else True:
            if not (chunk := os.read(0, 64 * KIB)):
                return
            yield chunk


def _feed_own_stdin(handle: ExecHandle, failures: list[MicrovmError]) -> None:
    """If stdin cannot be delivered, the command is stopped rather than left to succeed on part of it."""
    handle._writer = "cli"  # so that repeating the invocation with its --exec-id repeats no input
    try:
        handle.feed_stdin(_own_stdin())
    except MicrovmError as error:
        failures.append(error)
        handle.kill()


def _run_attached(
    o: Options, console: Console, session: Session, command: str | None, options: Json, **extra: object
) -> Reply:
    """Start a command, or rejoin one, and see it through as the flags say."""
    history, feeding = _history(o, session.microvm_id), options.get("stdin") and not o.detach
    at_once = bool(o.detach or feeding)
    handle = (
        session.exec(o.exec_id) if command is None else session._prepare(command, at_once, exec_id=o.exec_id, **options)
    )
    if o.detach:
        _note_exec(history, result := ExecResult(handle.exec_id, "running"))
        console.say(f"started; read it with `microvm exec --poll {handle.exec_id}`")
        return Reply(_exec_reply(result, **extra).data, handle.exec_id)
    stdin_failures: list[MicrovmError] = []
    if feeding:
        Task(_feed_own_stdin, handle, stdin_failures)
    try:
        result, summary = _follow(console, handle, o.timeout, o.stream, o.from_offset or 0)
    except TimeoutError as error:
        if o.kill_on_timeout:
            error.data["killed"], error.hint = handle.kill(), "it has been stopped; allow longer with --timeout"
        raise
    except KeyboardInterrupt as interrupt:
        raise _leave_command(console, handle, stop=not o.exec_id and console.signalled in (0, 2)) from interrupt
    if stdin_failures:
        raise stdin_failures[0]
    _note_exec(history, result)
    reply = _exec_reply(result, **extra)
    if o.stream:
        reply.data = {key: value for key, value in reply.data.items() if "std" not in key} | summary
        reply.type = "microvm.exec.stream"
    return reply


def _leave_command(console: Console, handle: ExecHandle, stop: bool) -> InterruptedError:
    """Ctrl-C, or a reader that has gone, stops the command. A hangup or SIGTERM leaves it to be rejoined."""
    console.shielded = True
    if stop:
        Task(handle.kill).done.wait(2)  # the daemon sees the kill through without us
    hint = "" if stop else f"it still runs: rejoin it with `microvm exec --stream --exec-id {handle.exec_id}`"
    return InterruptedError(
        "interrupted" + ", and the command was stopped" * stop, hint, execId=handle.exec_id, leaked=[]
    )


def _exec(o: Options, console: Console) -> Reply:
    if o.command is None and not (o.poll or (o.exec_id and o.stream)):
        raise InvalidArgError("give a command, or --poll ID, or --stream --exec-id ID")
    with _attached(o, console) as session:
        if o.poll:
            _show_result(console, result := session.exec(o.poll).poll())
            if result.phase != "exited":
                console.say(f"{o.poll} is {result.phase}")
            return _exec_reply(result)
        options = {
            "shell": o.shell or True,
            "cwd": o.cwd,
            "env": o.env,
            "user": _account_name(o.user),
            "group": _account_name(o.group),
        }
        options |= {
            "timeout_sec": o.timeout_sec,
            "stdin": o.stdin,
            "reap_group_on_exit": o.reap,
            "inherit_image_env": not o.clean_env,
        }
        if o.timeout_sec and "timeout" not in o.typed:
            o.timeout = o.timeout_sec + 60
        return _run_attached(o, console, session, o.command, options)


def _agent_prompt(o: Options, console: Console) -> Reply:
    AgentSpec("claude-code").command(o.task)
    with _attached(o, console) as session:
        try:
            specs = [spec for spec in installed_agents(session) if o.agent in (None, spec.agent)]
        except PreconditionError:
            if not o.agent:
                raise
            specs = [AgentSpec(o.agent)]
        if len(specs) != 1:
            message = (
                f"this VM has both {' and '.join(spec.agent for spec in specs)}"
                if specs
                else f"this VM does not have {o.agent}"
            )
            raise PreconditionError(
                message, "choose with --agent" if specs else f"bring up a VM with `microvm agent-up --agent {o.agent}`"
            )
        o.stream = o.from_offset = None
        command = specs[0].command(o.task, o.permission_mode)
        options = _prompt_options(timeout_sec=o.timeout_sec, reap_group_on_exit=o.reap)
        return _run_attached(o, console, session, command, options, agent=specs[0].agent, model=specs[0].model)


def _ack(o: Options, console: Console) -> Reply:
    with _attached(o, console) as session:
        _show_result(console, result := session.exec(o.exec_id).ack())
    return _exec_reply(result)


def _kill(o: Options, console: Console) -> Reply:
    with _attached(o, console) as session:
        killed = session.kill(o.exec_id)
    return Reply(
        {"microvmId": session.microvm_id, "execId": o.exec_id, "killed": killed},
        "stopped" if killed else "it had already ended",
    )


def _stdin(o: Options, console: Console) -> Reply:
    chunks, written = _batched(_own_stdin(), MIB) if o.data == "-" else [os.fsencode(o.data or "")], 0
    with _attached(o, console) as session:
        handle = session.exec(o.exec_id)
        for chunk in chunks:
            written += handle.write_stdin(chunk, eof=o.eof and o.data != "-").written
        if o.eof and o.data == "-":
            handle.close_stdin()
    return Reply(to_json(StdinAck(o.exec_id, written, o.eof)))


def _ps(o: Options, console: Console) -> Reply:
    with _attached(o, console) as session:
        groups = session.procs()
    rows = [(group.exec_id, group.pgid, group.child_exited, len(group.pids), group.started_at) for group in groups]
    return Reply(
        {"microvmId": session.microvm_id, "procs": to_json(groups)}, _table(rows, "EXEC PGID EXITED PIDS STARTED"), rows
    )


def _health(o: Options, console: Console) -> Reply:
    with _attached(o, console) as session:
        data = to_json(health := session.health())
    _note_hooks(_history(o, session.microvm_id), health)
    for name in ("available_bytes", "reserve_bytes", "under_pressure"):
        data[camel_case(f"disk_{name}")] = data.pop(camel_case(name))
    return Reply(data)


def _keepalive(o: Options, console: Console) -> Reply:
    with _attached(o, console) as session:
        keeper = session.keep_awake(
            o.interval, while_busy=o.while_busy, max_duration=getattr(o, "for"), idle_window=o.idle_window
        )
        with contextlib.suppress(KeyboardInterrupt):
            console.say(f"keeping {session.microvm_id} awake; Ctrl-C stops")
            keeper.wait()
        return Reply(
            {
                "microvmId": session.microvm_id,
                **to_json(keeper.stop()),
                "idleWindowSec": o.idle_window or session.idle_window,
            }
        )


def _copy_in(o: Options, console: Console, session: Session, remote: str) -> tuple[str, int]:
    name = os.path.basename(o.src.rstrip("/" + os.sep))
    into = remote.endswith("/") or (not o.tar and _is_remote_folder(session, remote))
    if into and not o.tar and name not in (".", "..", "-"):
        remote = f"{remote.rstrip('/')}/{name}"
    if os.path.isdir(o.src) and not o.tar:
        if secrets := [name for name in os.listdir(o.src) if is_env_file(name)]:
            console.warn(f"cp sends everything, {some_of(secrets)} included; `microvm sync` leaves such files home")
        return remote, session.upload_dir(o.src, remote, owner=o.owner)
    with local_files(f"read {o.src}"), open(0 if o.src == "-" else o.src, "rb", closefd=o.src != "-") as file:
        found, size = os.fstat(file.fileno()).st_mode, [0]
        chunks = _counted(read_chunks(file, MIB), size)
        if o.tar:
            session.upload_tar(remote, chunks, owner=o.owner)
        else:
            executable = f"{found & 0o755:o}" if stat.S_ISREG(found) and found & 0o100 else None
            session.upload_file(remote, chunks, mode=o.mode or executable, owner=o.owner)
    return remote, size[0]


def _is_remote_folder(session: Session, remote: str) -> bool:
    if not session._has("fs"):
        return session.run_sync(["test", "-d", remote]).exit_code == 0
    with contextlib.suppress(ProtocolError):
        return session.stat(remote, follow_symlinks=True).type == "directory"
    return False


def _copy_out(o: Options, console: Console, session: Session, remote: str) -> tuple[str, int]:
    name, local = remote.rstrip("/").rpartition("/")[2], o.dst
    if (os.path.isdir(local) or local.endswith(("/", os.sep))) and not o.tar and name not in ("", ".", ".."):
        local = os.path.join(local, name)
    holds_workspace = o.tar and is_within(WORKSPACE, [remote.rstrip("/.") or "/"])
    if name == ".agent-env" or (holds_workspace and session.file_exists(AGENT_ENV_FILE)):
        console.warn(f"{local} holds the agent's Bedrock token; `microvm pull` and `cp` of the folder leave it behind")
        os.umask(0o077)
    first, last = _line_range(o.lines)
    download = functools.partial(session.download_to, remote, start_line=first, end_line=last, tar=o.tar)
    if local == "-":
        return local, _download_to_stdout(console, download)
    with local_files(f"write {local}"):
        os.makedirs(os.path.dirname(local) or ".", exist_ok=True)
    try:
        return local, download(local)
    except (ProtocolError, SyncError):
        if o.tar or o.lines or not _is_remote_folder(session, remote):
            raise
    return local, sum(file.size for file in session.download_dir(remote, local))


def _download_to_stdout(console: Console, download: Callable[[str], int]) -> int:
    """By way of a file, since a download that is cut may have to start again."""
    if console.json:
        raise InvalidArgError("--json needs stdout for its envelope", "give a file to write")
    with tempfile.TemporaryDirectory() as folder:
        size, console.streamed = download(path := os.path.join(folder, "copy")), True
        with open(path, "rb") as file:
            for chunk in read_chunks(file):
                console.write(1, chunk)
    return size


def _line_range(text: str | None) -> tuple[int | None, int | None]:
    if text is None:
        return None, None
    first, *rest = re.split(
        "[:-]", check_text("--lines", text, r"\d{1,18}|\d{0,18}[:-]\d{0,18}", "like 10:20, 10: or :20")
    )
    start, end = (int(bound) if bound else None for bound in (first, *(rest or [first])))
    return start, end


def _cp(o: Options, console: Console) -> Reply:
    uploads = o.dst.startswith("vm:")
    if uploads == o.src.startswith("vm:"):
        raise InvalidArgError("exactly one side must be in the VM, written vm:/path")
    if (o.lines if uploads else o.mode or o.owner) or (o.mode and os.path.isdir(o.src)):
        raise InvalidArgError("--lines is for downloading a file, --mode for uploading one, and --owner for any upload")
    remote, local = _remote_path((o.dst if uploads else o.src)[3:]), o.src if uploads else o.dst
    with _attached(o, console) as session:
        if uploads:
            remote, size = _copy_in(o, console, session, remote)
        else:
            local, size = _copy_out(o, console, session, remote)
    console.say(f"copied {size} bytes {'to vm:' + remote if uploads else 'to ' + local}")
    data = {
        "direction": "upload" if uploads else "download",
        "bytes": size,
        "local": local,
        "remote": remote,
        "tar": o.tar,
    }
    return Reply(data, "", None if local == "-" else [list(data.values())])


def _project(o: Options, console: Console, folder: str, scan: bool = True) -> Project:
    """The folder, with the globs of the flags and of its own microvm.toml, wherever the command is run from."""
    path = o.config or os.path.join(folder, CONFIG_FILE)
    has_globs = (
        not o.no_config
        and (o.config or os.path.isfile(path))
        and re.search("(in|ex)clude", read_text(path, ConfigError))
    )
    config = load_config(path) if has_globs else {}
    project = Project(folder, o.include or config.get("include", ()), [*config.get("exclude", ()), *o.exclude])
    if scan:
        project.scan()
        _name_left_out(console, project.left_out)
    return project


def _name_left_out(console: Console, paths: Sequence[str]) -> None:
    if paths:
        console.say(f"left at home: {some_of(sorted(paths))} (--include sends one)")


def _sync(o: Options, console: Console) -> Reply:
    project, reports = _project(o, console, o.dir, scan=False), list[SyncReport]()
    with _attached(o, console) as session:
        reports.append(session.sync_dir(project, full=o.full, delete_timeout=o.timeout))
        _name_left_out(console, reports[0].left_out)
        if o.watch:
            with contextlib.suppress(KeyboardInterrupt), session._awake():
                console.say(f"synced {reports[0].uploaded_members} paths; watching {o.dir}, Ctrl-C stops")
                _watch(o, console, session, project, reports)
    totals = {
        camel_case(name): sum(getattr(report, name) for report in reports)
        for name in ("uploaded_bytes", "uploaded_members", "deleted")
    }
    unchanged = all(report.unchanged for report in reports)
    data = {
        "microvmId": session.microvm_id,
        "workdir": session.workspace,
        **totals,
        "full": reports[0].full,
        "unchanged": unchanged,
    }
    text = (
        "nothing changed"
        if unchanged
        else "uploaded {uploadedMembers} paths ({uploadedBytes} bytes), deleted {deleted}".format(**totals)
    )
    return Reply(
        {**data, "passes": len(reports), "watched": o.watch, "leftOut": reports[0].left_out},
        text,
        [list(data.values())],
    )


def _watch(o: Options, console: Console, session: Session, project: Project, reports: list[SyncReport]) -> None:
    """Poll by stat, spending at most a fifth of the time on it. A pass that fails is reported, and tried again."""
    synced, complaint = project.entries, ""
    while True:
        began = time.monotonic()
        try:
            if (project.scan() or complaint) and project.entries != synced:
                reports.append(report := session.sync_dir(project, delete_timeout=o.timeout))
                synced, complaint = project.entries, ""
                console.say(f"synced {report.uploaded_members} paths, deleted {report.deleted}")
                continue
        except (SyncError, RetryableError) as error:
            if complaint != (complaint := f"{error}; {error.hint}"):
                console.warn(complaint)
            time.sleep(1)
        time.sleep(max(0.15, min(4 * (time.monotonic() - began), 5)))


def _pull_data(console: Console, report: PullReport) -> Json:
    if report.skipped:
        console.warn(
            f"left in the VM: {some_of(report.skipped)} (--include takes one, unless it is .git or a link that leaves)"
        )
    return {key: value for key, value in to_json(report).items() if key != "diff"}


def _diff(o: Options, console: Console) -> Reply:
    with _attached(o, console) as session:
        report = session.diff_dir(_project(o, console, o.dir, scan=False))
    if report.conflicts:
        console.warn(f"changed here too, so this diff would undo those edits: {some_of(report.conflicts)}")
    rows = [(change.change, change.path) for change in report.changes]
    return Reply(
        {"microvmId": session.microvm_id, **_pull_data(console, report), "diff": report.diff}, report.diff, rows
    )


def _pull(o: Options, console: Console) -> Reply:
    with _attached(o, console) as session:
        report = session.pull_dir(_project(o, console, o.dir, scan=False), force=o.force)
    rows = [(change.change, change.path) for change in report.changes]
    text = "\n".join(f"{change:9}{printable(path, keep='')}" for change, path in rows) or "nothing changed"
    return Reply({"microvmId": session.microvm_id, **_pull_data(console, report)}, text, rows)


def _identity(o: Options, session: Session) -> TunnelIdentity | None:
    if o.identity_host_seed or o.identity_vm_public_key:
        session.tunnel_identity = TunnelIdentity(o.identity_host_seed, o.identity_vm_public_key)
    if o.verify_identity and not session.tunnel_identity:
        hint = "launch the VM with `run --identity`, or pass --identity-host-seed and --identity-vm-public-key"
        raise PreconditionError("there is no identityHostSeed and identityVmPublicKey to verify with", hint)
    return session.tunnel_identity if o.verify_identity else None


def _attach(o: Options, console: Console) -> Reply:
    registry, source = NameRegistry(o.state_dir), getattr(o, "from")
    if source:
        try:
            fields = parse_json(sys.stdin.buffer.read(MIB) if source == "-" else read_text(source), "--from")
        except ProtocolError:
            raise InvalidArgError(
                f"{source} is not a JSON object", "give a file from another state directory's names folder"
            ) from None
        fields |= without_none(name=o.name, region=o.region) | {"proxyToken": None, "features": None}
        name, session = fields.get("name"), Session.from_record(NameRecord.from_dict(fields), o.state_dir, port=o.port)
    else:
        name, session = check_vm_name(o.name), _addressed_session(o, _agent_token(o))
    with session:
        identity = _identity(o, session)
        with registry.claim(str(name), session.microvm_id):
            session.download_file("/dev/null")  # health would answer a wrong token too
            if identity:
                session.verify_identity(identity)
            replaced = os.path.exists(path := registry.path(str(name)))
            registry.put(record := session.name_record(str(name)))
    data = {"name": name, "microvmId": record.microvm_id, "endpoint": record.endpoint, "region": record.region}
    return Reply(
        {**data, "verifiedIdentity": bool(identity), "replaced": replaced, "statePath": path},
        f"{name} is {record.microvm_id}",
    )


def _relay(o: Options, console: Console, start: Callable[[Session, int, Json], _Relay]) -> Reply:
    local, _, guest = check_text("the ports", o.ports, r"\d{1,5}(:\d{1,5})?", "LOCAL or LOCAL:GUEST").partition(":")
    where = {
        "bind": f"{o.bind}:{check_whole('the local port', int(local), 0, 65535)}",
        "max_connections": o.max_connections,
    }
    with _attached(o, console) as session:
        relay, interrupted = start(session, int(guest or local), where), False
        try:
            console.say(f"{relay.local_address} leads to port {relay.guest_port} in {session.microvm_id}; Ctrl-C stops")
            report = relay.wait()
        except KeyboardInterrupt:
            report, interrupted = relay.stop(0), True
    data = {
        "microvmId": session.microvm_id,
        "localPort": relay.local_port,
        "localAddress": relay.local_address,
        "guestPort": relay.guest_port,
    }
    counts = {
        "connectionsServed": report.served,
        "connectionsRefused": report.refused,
        "connectionsTruncated": report.truncated,
    }
    data |= {
        **counts,
        "upgrades": report.upgrades,
        "proxyTokenMints": report.proxy_token_mints,
        "interrupted": interrupted,
    }
    return Reply(data, f"served {report.served} connections, refused {report.refused}", [list(data.values())])


def _tunnel(o: Options, console: Console) -> Reply:
    return _relay(
        o, console, lambda session, port, where: session.tunnel(port, verify_identity=_identity(o, session), **where)
    )


def _port_forward(o: Options, console: Console) -> Reply:
    return _relay(o, console, lambda session, port, where: session.port_forward(port, **where))


@contextlib.contextmanager
def _raw_terminal(on_resize: Callable[[int, int], object]) -> Iterator[None]:
    if sys.platform == "win32" or not os.isatty(0):
        yield
        return
    import termios
    import tty

    saved = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, lambda *_: Task(on_resize, *os.get_terminal_size(0)))
    try:
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


def _shell(o: Options, console: Console) -> Reply:
    platform_shell = o.microvm_id and not _agent_token(o)  # which takes AWS's token, not the daemon's
    o.agent_token = "unused" if platform_shell else o.agent_token
    columns, rows = os.get_terminal_size(0) if os.isatty(0) and os.name != "nt" else shutil.get_terminal_size()

    def type_ahead() -> None:
        for chunk in _own_stdin():
            terminal.write(chunk)
        while not terminal.close_code:  # a shell that is busy, or still starting, may miss an end of input
            terminal.write(b"\x04")
            time.sleep(0.5)

    with _attached(o, console) as session:
        session._features = "" if platform_shell else session._features
        terminal = session.shell(columns or 80, rows or 24, user=o.user, cwd=o.cwd, term=os.environ.get("TERM"))
        with terminal, _raw_terminal(terminal.resize):
            Task(type_ahead)
            for chunk in iter(terminal.read, b""):
                console.write(2 if console.json else 1, chunk)
    if terminal.close_code not in (1000, 1005):
        raise RetryableError(
            f"the shell's connection ended: {terminal.close_code} {printable(terminal.close_reason)}", "open it again"
        )
    return Reply(
        {
            "microvmId": session.microvm_id,
            "sessionId": terminal.session_id,
            "end": "exited",
            "closeReason": terminal.close_reason,
        },
        "",
    )


# ── Launch commands ─────────────────────────────────────────────────────────────────────────────

RESULTS_FOLDER = "microvm-results"
RUN_KEYS = (
    "imageIdentifier imageName microvmId endpoint agentToken execExitCode stdout stderr truncated buildSeconds"
    " runningSeconds kept vmName leaked cost egressPosture resolvedConfig configPath sync agentd"
)


def _recipe(o: Options, console: Console) -> Recipe:
    recipe = Recipe(
        binary=provision_agentd(binary=o.binary),
        dockerfile=read_text(o.dockerfile) if o.dockerfile else None,
        context_dir=o.context,
        project_dir=o.project,
        size=SizeClass(o.memory),
        arch=o.arch,
        port=o.port or DEFAULT_PORT,
        base_image_version=o.base_image_version,
        repair_guest_identity=o.repair_identity,
        tags=o.tag,
        log_group=o.log_group,
        log_stream=o.log_stream,
    )
    for warning in (
        *recipe.warnings,
        *["x86_64 is in AWS's API, and is not known to build there"] * (o.arch != "arm64"),
    ):
        console.warn(warning)
    return recipe


def _daemon_facts(o: Options) -> Json:
    path = o.binary or os.environ.get("MICROVM_AGENTD")
    return {"path": path or os.path.join(HERE, "agentd.py"), "source": "supplied" if path else "bundled"}


def _places(o: Options) -> Json:
    return {"bucket": o.bucket, "build_role_arn": o.build_role_arn, "artifact_uri": o.artifact_uri}


def _launch_options(o: Options) -> Json:
    names = "image_version execution_role_arn launch_env identity egress deny_egress shell auto_resume"
    names += " max_idle_sec suspended_sec max_duration_sec"
    return without_none(
        **{name: getattr(o, name) for name in names.split()},
        egress_network_connectors=o.egress_network_connector or None,
    )


@contextlib.contextmanager
def _torn_down(console: Console, sandbox: Sandbox, data: Json, delete_image: bool = True) -> Iterator[None]:
    """Terminate on any way out, unless `data["kept"]` has been set. `data` is added to an error's."""
    failure: BaseException | None = None
    try:
        try:
            yield
        finally:
            console.shielded = True
    except BaseException as error:
        failure = _as_failure(error)
    data["kept"] = bool(data.get("kept")) and not isinstance(failure, InterruptedError)
    data["leaked"] = [] if data["kept"] else _tear_down(console, sandbox, delete_image)
    if isinstance(failure, MicrovmError):
        partial = {key: data.get(key) for key in ("imageIdentifier", "endpoint", "kept", "vmName", "leaked", "results")}
        partial |= {
            key: data.get(key) for key in ("execExitCode", "stdout", "stderr") if data.get("execExitCode") is not None
        }
        failure.data = {
            **without_none(**partial, agentToken=data.get("agentToken") if data["kept"] else None),
            **failure.data,
        }
        failure.data |= {"microvmId": sandbox.microvm_id, "leaked": [*data["leaked"], *data.get("itemLeaks", ())]}
    if failure:
        raise failure


def _tear_down(console: Console, sandbox: Sandbox, delete_image: bool) -> list[str]:
    with (
        console.step("tearing down") if sandbox.platform.billed and sandbox._ledger.leaked else contextlib.nullcontext()
    ):
        report = sandbox.terminate(delete_image=delete_image)
    if sandbox.microvm_id:
        History(sandbox.platform.root, sandbox.microvm_id).append(
            "terminated", terminateAccepted=report.terminate_accepted, undeleted=report.undeleted
        )
    for failure in report.failures:
        console.warn(failure)
    if report.undeleted:
        console.warn(
            f"could not delete {', '.join(report.undeleted)}; it may still bill. `microvm gc --yes` tries again"
        )
    return report.undeleted


def _as_failure(error: BaseException) -> MicrovmError:
    if isinstance(error, MicrovmError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return InterruptedError("stdout was closed" if isinstance(error, _OutputClosed) else "interrupted")
    if os.environ.get("MICROVM_DEBUG"):
        sys.excepthook(type(error), error, error.__traceback__)
    return UnexpectedError(
        f"{type(error).__name__}: {error}", "this is a bug in microvm.py; MICROVM_DEBUG=1 shows where"
    )


def _build(o: Options, console: Console) -> Reply:
    recipe, sandbox = _recipe(o, console), Sandbox(_chosen_platform(o, console))
    name = recipe.name(o.name or "microvm-cli") if o.reuse else check_shape("image name", o.name) or _fresh_image_name()
    try:
        with console.step(f"{'finding or building' if o.reuse else 'building'} the image {name}"):
            ensured = sandbox._build(recipe, name, reuse=o.reuse, **_places(o))
    except BaseException as error:
        (failure := _as_failure(error)).data["leaked"] = list(sandbox._ledger.leaked)
        raise failure from error
    finally:
        sandbox._ledger.lock.release()
    image = ensured.image
    data = {
        "imageIdentifier": image.identifier,
        "imageName": image.name,
        "buildLogGroup": image.build_log_group,
        "logStream": image.log_stream,
    }
    console.say(f"{'reused' if ensured.reused else 'built'}; launch it with `microvm run --image {image.name}`")
    return Reply(
        {**data, "size": image.size.to_dict(), "reused": ensured.reused, "agentd": _daemon_facts(o)},
        image.name,
        [[image.identifier, image.name]],
    )


class _Run:
    """One `run`: everything is checked first, and then an image, a VM, the upload, the command and what comes home."""

    def __init__(self, o: Options, console: Console) -> None:
        self.o, self.console, folder = o, console, None
        if o.binary and os.path.isdir(o.binary):
            folder, o.binary = o.binary, None
            o.typed.discard("binary")
        elif o.binary and not os.path.exists(o.binary):
            raise PreconditionError(f"there is no directory or file {o.binary}", "a command goes in --exec")
        self.data: Json = {
            **dict.fromkeys(RUN_KEYS.split()),
            **_merge_config(o),
            "stdout": "",
            "stderr": "",
            "truncated": False,
        }
        self.platform, self.launch = _chosen_platform(o, console), _launch_options(o)
        self.items = (
            [line for line in read_text("/dev/stdin" if o.each == "-" else o.each).split("\n") if line.strip()]
            if o.each
            else None
        )
        if (o.pull and not folder) or (o.each and o.exec is None):
            raise InvalidArgError("--pull needs a directory, and --each needs --exec")
        _LaunchPlan(self.platform, **self.launch)
        check_whole("--parallel", o.parallel, 1, 256)
        self._mention_surprises(folder)
        self.platform.private += [folder] if folder else []
        builds = not o.image and (o.binary or o.dockerfile or not self.platform.default_image)
        self.recipe = _recipe(o, console) if builds else None
        o.exclude = [*o.exclude, *[RESULTS_FOLDER] * bool(o.each and o.artifacts)]
        self.project = _project(o, console, folder) if folder else None
        self.sandbox, self.exit_code = Sandbox(self.platform), 0
        self.sizing: Task | None = None  # an existing image has its own size, which is what bills

    def _mention_surprises(self, folder: str | None) -> None:
        o, read = self.o, self.data["configPath"]
        own = os.path.join(folder or ".", CONFIG_FILE)
        unread = not o.no_config and os.path.isfile(own) and not (read and os.path.samefile(own, read))
        surprises = {
            "a local sandbox uses this machine's programs and memory, not --image or --memory": not self.platform.billed
            and (o.image or "memory" in o.typed),
            f"only include and exclude are read from {own}; --config {own} reads the rest": unread,
            f"{o.each} has no items": self.items == [],
        }
        for text in (text for text, holds in surprises.items() if holds):
            self.console.warn(text)
        if o.exec is None and not o.keep:
            self.console.say("with no --exec and no --keep, this only checks that a VM starts")

    def execute(self) -> Reply:
        o, data = self.o, self.data
        with contextlib.ExitStack() as claim:
            if o.vm_name:
                claim.enter_context(NameRegistry(o.state_dir).claim(o.vm_name))
            with _torn_down(self.console, self.sandbox, data):
                image = self._image() if self.items != [] else ""
                if self.items is None:
                    self._one(image, claim)
                else:
                    self._each(image, self.items)
        data["leaked"] += data.pop("itemLeaks", [])
        data["cost"] = self._cost(data.get("results", [data]), data["buildSeconds"])
        if data["cost"]:
            built, asked = data["cost"]["size"]["baselineMib"], data["resolvedConfig"]["memory"]
            if built != o.memory and asked["source"] != "default":
                self.console.warn(f"the image was built with {built} MiB, and a launch cannot change that")
            self.console.say(f"cost: {data['cost']['total']['render']}")
        if data["kept"]:
            handle = f"--name {o.vm_name}" if o.vm_name else "--endpoint ... --agent-token ... --microvm-id ..."
            end = f"microvm terminate {o.vm_name or data['microvmId']}"
            self.console.say(f"kept; next: `microvm exec {handle} COMMAND`, `{end}`")
        return Reply(data, "", None, self.exit_code)

    def _cost(self, runs: Sequence[Json], build: float = 0) -> Json | None:
        if not self.platform.billed:
            return None
        running, launches = sum(run["runningSeconds"] for run in runs), sum(bool(run["microvmId"]) for run in runs)
        phases: Json = {
            name: Duration.measured(seconds)
            for name, seconds in (("running", running), ("image_build", build))
            if seconds
        }
        size = (self.sizing and self.sizing.done.wait(5) and self.sizing.value) or SizeClass(self.o.memory)
        rates = RateTable(self.platform.place, self.o.arch)
        return run_report(size, snapshot_gb=size.baseline_gb * launches, rates=rates, **phases).to_dict()

    def _image(self) -> str:
        began, self.data["buildSeconds"] = time.monotonic(), 0.0
        if self.recipe:
            name = check_shape("image name", self.o.name) or _fresh_image_name()
            with self.console.step(f"building the image {name}; `microvm build --reuse` and --image would skip this"):
                image = self.sandbox._build(self.recipe, name, temporary=True, **_places(self.o)).image.identifier
            self.data |= {"buildSeconds": round(time.monotonic() - began, 3), "agentd": _daemon_facts(self.o)}
        else:
            image = self.platform.resolve_image(self.o.image or "")
            self.sizing = Task(self.platform.image_size, image, self.o.image_version)
        self.data |= {"imageIdentifier": image, "imageName": image.rpartition(":")[2]}
        return image

    def _one(self, image: str, claim: contextlib.ExitStack) -> None:
        o, data, began = self.o, self.data, time.monotonic()
        with self.console.step(f"launching {data['imageName']}") if self.platform.billed else contextlib.nullcontext():
            session = self.sandbox.run(image_identifier=image, port=o.port, **self.launch)
        history, session.on_warning = _history(o, session.microvm_id), self.console.warn
        if self.recipe:
            history.append("imageBuilt", imageIdentifier=image, imageName=data["imageName"])
        history.append("launched", imageIdentifier=image, endpoint=session.endpoint, region=self.platform.place)
        self._upload(session, data, self.project)
        if o.keep:
            self._keep(session)
            claim.close()
        try:
            if o.exec is not None:
                result = _follow(self.console, self._start(session, {}), o.timeout)[0]
                _note_exec(history, result)
                self._record(result, data)
        except TimeoutError as error:
            error.hint = (
                error.hint if o.keep else "the VM is gone, and the command with it; allow longer with --timeout"
            )
            self._bring_home(session, data, self.project)
            raise
        self._bring_home(session, data, self.project)
        with contextlib.suppress(MicrovmError):
            _note_hooks(history, session._health_from(parse_json(session._once("GET", "/v1/health", silence=2).read())))
        data["runningSeconds"] = round(time.monotonic() - began, 3)

    def _keep(self, session: Session) -> None:
        if self.o.vm_name:
            NameRegistry(self.o.state_dir).put(session.name_record(self.o.vm_name))
        self.sandbox.keep()
        self.data |= {"kept": True, "vmName": self.o.vm_name, "agentToken": session.agent_token}
        if identity := session.tunnel_identity:
            self.data |= {"identityHostSeed": identity.host_seed, "identityVmPublicKey": identity.vm_public_key}
        if not (self.o.vm_name or self.console.json):  # now, since nothing else will reach it if the command fails
            keys = (
                "microvmId",
                "endpoint",
                "agentToken",
                *(("identityHostSeed", "identityVmPublicKey") if identity else ()),
            )
            self.console.print("\n".join(f"{key}: {self.data[key]}" for key in keys), 1 if self.o.exec is None else 2)

    def _upload(self, session: Session, data: Json, project: Project | None) -> None:
        data |= {"microvmId": session.microvm_id, "endpoint": session.endpoint, "egressPosture": session.egress_posture}
        if project:
            with (
                self.console.step(f"uploading {len(project.entries)} paths")
                if self.items is None
                else contextlib.nullcontext()
            ):
                report = session.sync_dir(project, full=True)
            data["sync"] = {
                "workdir": session.workspace,
                "uploadedBytes": report.uploaded_bytes,
                "uploadedMembers": report.uploaded_members,
            }

    def _start(self, session: Session, env: Mapping[str, str]) -> ExecHandle:
        who = {
            "user": _account_name(self.o.user),
            "group": _account_name(self.o.group),
            "inherit_image_env": not self.o.clean_env,
        }
        if self.project and self.o.user:  # who could otherwise write nothing in the project
            owner = self.o.user + (f":{self.o.group}" if self.o.group else "")
            session.run_sync(["chown", "-hR", "--", owner, session.workspace], user=0)
        return session._prepare(
            self.o.exec, False, shell=True, cwd=session.workspace if self.project else None, env=env, **who
        )

    def _record(self, result: ExecResult, data: Json) -> None:
        data |= {
            "execExitCode": result.exit_code,
            "execSignal": result.signal,
            "stdout": result.stdout,
            "stderr": result.stderr,
        }
        data["truncated"] = result.truncated
        self.exit_code = self.exit_code or ExecFailedError.exit_code * (not result.ok)

    def _bring_home(self, session: Session, data: Json, project: Project | None, into: str = "") -> None:
        """Also after a failure, whose report is the artifact most wanted."""
        if not project:
            return
        try:
            if self.o.pull:
                self._pull(session, project)
        finally:
            data["sync"] |= self._artifacts(session, project, into)

    def _artifacts(self, session: Session, project: Project, into: str) -> Json:
        if not self.o.artifacts:
            return {"note": "no artifacts globs are set in microvm.toml"}
        try:
            files = session.collect_artifacts(project, self.o.artifacts, into)
        except SyncError:
            raise
        except MicrovmError as error:
            self.console.warn(f"could not fetch the artifacts: {error}")
            return {"error": str(error)}
        self.console.say(f"artifacts: {some_of([file.path for file in files]) or 'none'}")
        return {"artifacts": [{"path": file.path, "bytes": file.size} for file in files]}

    def _pull(self, session: Session, project: Project) -> None:
        try:
            report = session.pull_dir(project)
        except MicrovmError as error:
            if not self.o.keep:
                self._rescue(session, project, error)
            raise
        self.data["pull"] = _pull_data(self.console, report)
        self.console.say(f"pulled: {some_of([change.path for change in report.changes]) or 'no changes'}")

    def _rescue(self, session: Session, project: Project, error: MicrovmError) -> None:
        """The VM's work must not go with it: save it as a patch, or failing that keep the VM."""
        path = os.path.join(self.platform.root, "patches", f"{session.microvm_id}.patch")
        with contextlib.suppress(MicrovmError, OSError):
            if "\nBinary files " not in (patch := session.diff_dir(project).diff):
                os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                with replacing(path, 0o600) as file:
                    file.write(patch.encode())
                error.hint = f"the VM's changes are in {path}; `git apply` takes the VM's side"
                error.data["patch"] = path
                return
        if error.data.get("state") not in ENDED:
            self.o.vm_name = name = f"unpulled-{fresh_id()[:6]}"
            self._keep(session)
            error.hint = f"the VM is kept, and bills: `microvm pull DIR --name {name}`, then `microvm terminate {name}`"

    def _each(self, image: str, items: Sequence[str]) -> None:
        rows = [{**self.data, "item": item, "buildSeconds": 0.0, "kept": False, "error": None} for item in items]
        fan = FanOut(
            range(len(items)),
            parallel=self.o.parallel,
            region=self.platform,
            image_identifier=image,
            port=self.o.port,
            **self.launch,
        )
        finished, lock = list[bool](), threading.Lock()

        def done(outcome: ItemOutcome) -> None:
            with lock:
                finished.append(not outcome.error and outcome.value.ok)
                self._show_item(rows[outcome.item]["item"], outcome)
                self.console.meter(f"{len(finished)} of {len(items)} done, {finished.count(False)} failed")

        try:
            self.console.say(f"running {len(items)} items, {self.o.parallel} at a time")
            fan.run(lambda session, index: self._item(session, index, rows[index]), done)
        finally:
            self.console.shielded = True
            self.console.meter("")
            self._summarize(rows, fan.outcomes)
        self.console.say(f"{finished.count(True)} of {len(items)} succeeded")

    def _item(self, session: Session, index: int, row: Json) -> ExecResult:
        project = self.project and Project(self.project.root, *self.project.globs)
        if project and self.project:
            project.stamps, project.entries = self.project.stamps, self.project.entries
        self._upload(session, row, project)
        result = self._start(session, {"MICROVM_ITEM": row["item"]}).wait_and_ack(self.o.timeout)
        self._record(result, row)
        self._bring_home(session, row, project, os.path.join(RESULTS_FOLDER, str(index + 1)))
        return result

    def _show_item(self, item: str, outcome: ItemOutcome) -> None:
        self.console.meter("")
        if outcome.error:
            self.console.warn(f"{item}: {outcome.error}")
        elif not self.console.json:
            self.console.say(f"{item}: exit {outcome.value.posix_exit_code}")
            self.console.write(1, outcome.value.stdout_bytes)
            self.console.write(2, outcome.value.stderr_bytes)

    def _summarize(self, rows: Sequence[Json], outcomes: Sequence[ItemOutcome]) -> None:
        for row, outcome in zip(rows, outcomes):
            row |= {
                "microvmId": outcome.microvm_id,
                "leaked": list(outcome.undeleted),
                "runningSeconds": round(outcome.running_seconds, 3),
            }
            row["cost"] = self._cost([row])
            if outcome.error:
                failure = _as_failure(outcome.error)
                row |= {
                    "error": {"code": failure.code, "message": str(failure)},
                    **{key: failure.data.get(key, row[key]) for key in ("stdout", "stderr")},
                }
                self.exit_code = (
                    failure.exit_code if self.exit_code in (0, ExecFailedError.exit_code) else self.exit_code
                )
        leaks = [item for outcome in outcomes for item in outcome.undeleted]
        self.data |= {
            "results": rows,
            "itemLeaks": leaks,
            "runningSeconds": round(sum(row["runningSeconds"] for row in rows), 3),
        }
        if leaks:
            self.console.warn(f"could not delete {some_of(leaks)}; it may still bill. `microvm gc --yes` tries again")


def _run(o: Options, console: Console) -> Reply:
    return _Run(o, console).execute()


def _agent_specs(o: Options, installed: Sequence[AgentSpec]) -> list[AgentSpec]:
    """Typed flags, over what the VM already has, over the defaults."""
    known, specs = {spec.agent: spec for spec in installed}, []
    for agent in dict.fromkeys(o.agent or known or ["claude-code"]):
        old, short = known.get(agent) or AgentSpec(agent), agent.partition("-")[0]
        specs.append(
            AgentSpec(
                agent, getattr(o, f"{short}_model") or old.model, getattr(o, f"{short}_version") or old.cli_version
            )
        )
    return _agent_set(specs)


def _equip(
    session: Session, specs: Sequence[AgentSpec], token: BearerToken, project: Project | None, full: bool
) -> Json:
    sent = project and session.sync_dir(project, full=full)
    install_agent_access(session, specs, token)
    return {
        "microvmId": session.microvm_id,
        "endpoint": session.endpoint,
        "agentToken": session.agent_token,
        "agents": [{**to_json(spec), "headlessCommand": spec.headless_command} for spec in specs],
        "credentialExpiresAt": int(token.expires_at),
        "workdir": WORKSPACE,
        "project": sent
        and {"workdir": WORKSPACE, "uploadedBytes": sent.uploaded_bytes, "uploadedMembers": sent.uploaded_members},
        "egressPosture": session.egress_posture,
    }


def _launch_agent_vm(o: Options, console: Console, project: Project | None, data: Json) -> None:
    vm, lifetime = AgentVm(Sandbox(_chosen_platform(o, console)), _agent_specs(o, ())), o.token_ttl_hours * 3600
    platform, launch = vm.sandbox.platform, _launch_options(o)
    _LaunchPlan(platform, **launch)
    mint_bedrock_token(vm.region, ttl_seconds=lifetime)  # so that a fault shows before anything bills
    with NameRegistry(o.state_dir).claim(o.vm_name), _torn_down(console, vm.sandbox, data, delete_image=False):
        if not platform.default_image:
            with console.step("finding or building the agents' image"):
                inputs: Json = {
                    "binary": provision_agentd(binary=o.binary),
                    "size": SizeClass(o.memory),
                    "port": o.port or DEFAULT_PORT,
                }
                ensured = vm.ensure_image(build_role_arn=o.build_role_arn, s3_bucket=o.bucket, **inputs)
            data |= {
                "imageIdentifier": ensured.image.identifier,
                "imageName": ensured.image.name,
                "imageReused": ensured.reused,
            }
        with console.step("launching"):
            session = vm.launch(port=o.port, **launch)
            _history(o, session.microvm_id).append(
                "launched", imageIdentifier=data["imageIdentifier"], endpoint=session.endpoint, region=platform.place
            )
            data |= _equip(session, vm.agents, mint_bedrock_token(vm.region, ttl_seconds=lifetime), project, full=True)
        NameRegistry(o.state_dir).put(session.name_record(o.vm_name))
        vm.sandbox.keep()
        data["kept"] = True


def _agent_up(o: Options, console: Console) -> Reply:
    project, registry = _project(o, console, o.project) if o.project else None, NameRegistry(o.state_dir)
    reused = bool((saved_json(registry.path(o.vm_name)) or {}).get("microvmId"))
    data: Json = {
        "vmName": o.vm_name,
        "imageIdentifier": None,
        "imageName": None,
        "imageReused": None,
        "vmReused": reused,
        "agentd": _daemon_facts(o),
    }
    if reused:
        with _attached(o, console, o.vm_name) as session:
            installed: list[AgentSpec] = []
            with contextlib.suppress(PreconditionError):
                installed = installed_agents(session)
            token = mint_bedrock_token(o.region or session.platform.region, ttl_seconds=o.token_ttl_hours * 3600)
            data |= _equip(session, _agent_specs(o, installed), token, project, full=False)
    else:
        _launch_agent_vm(o, console, project, data)
    until = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(data["credentialExpiresAt"]))
    text = (
        f'{o.vm_name} is ready, with Bedrock access until {until}\nnext: microvm agent-prompt --name {o.vm_name} "TASK"'
    )
    return Reply(
        {key: value for key, value in data.items() if key not in ("kept", "leaked")},
        text,
        [[o.vm_name, data["microvmId"], until]],
    )


def _mcp(o: Options, console: Console) -> Reply:
    console.json, console.dense, console.streamed = False, False, True  # stdout belongs to the protocol
    with contextlib.ExitStack() as cleanup:
        connect = (
            _mcp_named(cleanup.enter_context(_attached(o, console)))
            if o.name or o.endpoint
            else _mcp_launcher(o, console, cleanup)
        )
        server = McpServer(McpTools(connect), lambda line: console.write(1, line))
        with contextlib.suppress(KeyboardInterrupt):
            server.serve(sys.stdin.buffer)
        console.shielded = True
        server.open.clear()
        server.tools.cancel()
    return Reply({}, "")


def _mcp_named(session: Session) -> Callable[[], Session]:
    def connect() -> Session:
        if (
            time.monotonic() > session._awake_until
            and session.platform.explain_silence(session.microvm_id) == "SUSPENDED"
        ):
            session.platform.resume(session.microvm_id)
        return session

    return connect


def _mcp_launcher(o: Options, console: Console, cleanup: contextlib.ExitStack) -> Callable[[], Session]:
    """Launches at the first call, and again if the VM has gone. An idle VM is suspended, and wakes at the next call."""
    platform, launch = _chosen_platform(o, console), {**_launch_options(o), "auto_resume": True}
    if not (o.image or platform.default_image):
        raise InvalidArgError("say where the sandbox is: --local, --image IMAGE or --name VM")
    _LaunchPlan(platform, **launch)
    sandboxes, lock = [Sandbox(platform)], threading.Lock()

    def connect() -> Session:
        with lock:
            if (session := sandboxes[-1].session) and session._state in ENDED:
                sandboxes[-1].terminate()
            if sandboxes[-1].was_terminated and not console.shielded:
                sandboxes.append(Sandbox(platform))
        return (not sandboxes[-1].was_terminated and sandboxes[-1].session) or sandboxes[-1].run(
            image_identifier=o.image, port=o.port, **launch
        )

    def finish() -> None:
        with lock:
            _tear_down(console, sandboxes[-1], delete_image=False)

    cleanup.callback(finish)
    return connect


# ── Admin commands ──────────────────────────────────────────────────────────────────────────────

LOG_STREAMS = {
    "docker-build": "the zip's download and the Docker build",
    "snapshot-graviton3": "the daemon's start on Graviton 3",
    "snapshot-graviton4": "the daemon's start on Graviton 4",
}


def _state_reply(vm: Microvm) -> Reply:
    return Reply(
        {"microvmId": vm.id, "state": vm.state, "endpoint": vm.endpoint}, f"{vm.id} is {vm.state}", [[vm.id, vm.state]]
    )


def _suspend(o: Options, console: Console) -> Reply:
    platform, microvm_id, _ = _named_vm(o, console, o.microvm_id)
    with console.step("suspending"):
        platform.suspend(microvm_id)
        vm = platform.wait_for_state(microvm_id, ("SUSPENDED", "TERMINATED"), timeout=o.timeout)
    if vm.state == "SUSPENDED":
        _history(o, microvm_id).append("suspended")
    return _state_reply(vm)


def _resume(o: Options, console: Console) -> Reply:
    platform, microvm_id, record = _named_vm(o, console, o.microvm_id)
    with console.step("resuming"):
        platform.resume(microvm_id)
        vm = platform.wait_for_state(microvm_id, ("RUNNING",), fail_on=ENDED, timeout=o.timeout)
    (history := _history(o, microvm_id)).append("resumed")
    if record:
        with contextlib.suppress(MicrovmError), Session.from_record(record, o.state_dir) as session:
            _note_hooks(history, session.health())
    return _state_reply(vm)


def _wait(o: Options, console: Console) -> Reply:
    if not (o.microvm_id or o.name):
        raise InvalidArgError("say which VM, by its name or id")
    platform, microvm_id, record = _named_vm(o, console, o.microvm_id or o.name)
    deadline = time.monotonic() + o.timeout
    with console.step(f"waiting for {o.state}"):
        vm = platform.wait_for_state(microvm_id, (o.state,), timeout=o.timeout)
        if record and o.state == "RUNNING":
            with Session.from_record(record, o.state_dir) as session:
                session.wait_until_ready(max(deadline - time.monotonic(), 0.1))
    return _state_reply(vm)


def _terminate(o: Options, console: Console) -> Reply:
    platform, microvm_id, record = _named_vm(o, console, o.microvm_id)
    known = Ledger.for_vm(platform.root, microvm_id)
    check_shape("image name", o.image_name)
    image = o.image_identifier or (known.fields["imageIdentifier"] if known else None)
    if o.delete_image and not image:
        raise InvalidArgError("no record names this VM's image", "pass --image-identifier")
    image = platform.resolve_image(image) if image and o.delete_image and platform.billed else None
    if not known:
        with unless_absent() if record else contextlib.nullcontext():  # a bare id may be another region's
            platform.get(microvm_id)
    ledger = known or Ledger(platform.root, platform.place)
    kinds = ("microvm", "image", "artifact") if image else ("microvm",)
    console.shielded = True
    ledger.note([microvm_id], microvmId=microvm_id)
    if image:
        name = o.image_name or image.rpartition(":")[2]
        ledger.note([image, LOG_GROUP_PREFIX + name], imageIdentifier=image, imageName=name)
        _unshelve(ledger)
    with console.step("terminating"):
        groups = ledger.of("log-group")
        failures, leaked = _end_run(platform, ledger, kinds), ledger.of(*kinds)
        _history(o, microvm_id).append("terminated", terminateAccepted=microvm_id not in leaked, undeleted=leaked)
        if microvm_id in failures:
            failures[microvm_id].data["leaked"] = leaked
            raise failures[microvm_id]
        console.shielded = False
        if o.wait:
            with unless_absent():
                platform.wait_for_state(microvm_id, ("TERMINATED",))
    for item, error in failures.items():
        console.warn(f"could not delete {item}, which may still bill: {error}")
    if ledger.of("image") and not image:
        console.say(f"its image {ledger.fields['imageName']} stays, for --image; `microvm gc --yes` deletes it")
    state = "TERMINATING" if platform.proxied and not o.wait else "TERMINATED"
    data = {"microvmId": microvm_id, "imageIdentifier": image, "leaked": leaked, "undeletedLogGroups": groups}
    return Reply({**data, "state": state}, f"{microvm_id} is {state}", [[microvm_id, state, *leaked]])


def _judge_runs(platform: Platform, runs: Sequence[Ledger]) -> Json:
    """Each run as the account sees it: live, gone, or unjudged where its listings cannot tell."""
    vms, images = platform.list(), platform.list_images()
    states = {**{vm.id: vm.state for vm in vms}, **{image.image_arn: image.state for image in images}}
    alive, entries = {name for name, state in states.items() if state not in ("TERMINATED", "DELETING", "DELETED")}, []
    for run in runs:
        vm, image = run.fields["microvmId"], run.fields["imageIdentifier"]
        items = run.leaked or [item for item in (vm, image) if item]
        listable = all(resource_kind(item) in ("microvm", "image") for item in items)
        status = (
            "live"
            if alive & set(items)
            else "gone"
            if run.place == platform.place and listable and platform.owns(image)
            else "unjudged"
        )
        row = {
            "runId": run.run_id,
            "microvmId": vm,
            "imageIdentifier": image,
            "microvmState": states.get(vm),
            "imageState": states.get(image),
        }
        entries.append({**row, "status": status})
    known = {
        item
        for run in (*runs, *Ledger.read_all(platform.root, "images"))
        for item in (*run.leaked, run.fields["microvmId"], run.fields["imageIdentifier"])
    }
    unknown = {
        "microvms": [vm.id for vm in vms if vm.id in alive - known],
        "images": [i.image_arn for i in images if i.image_arn in alive - known],
    }
    listed = [{"microvmId": vm.id, "state": vm.state, "imageArn": vm.image_arn} for vm in vms]
    return {
        "region": platform.place,
        "microvms": listed,
        "images": to_json(images),
        "entries": entries,
        "unknownToLedger": unknown,
    }


def _ledger_text(root: str, runs: Sequence[Ledger], remote: Json | None) -> tuple[str, list[Sequence[object]]]:
    judged = {entry["runId"]: entry["status"] for entry in remote["entries"]} if remote else {}
    rows: list[Sequence[object]] = []
    for run in runs:
        status = judged.get(run.run_id) or next((word for word in ("unreadable", "kept") if run.fields.get(word)), None)
        status = status or ("in use" if run.in_use() else "LEAKED")
        rows += [(run.run_id, run.place, status, item) for item in run.leaked or ["-"]]
    rows += [
        ("-", shelf.place, "built", item) for shelf in Ledger.read_all(root, "images") for item in shelf.of("image")
    ]
    if remote:
        rows += [
            ("-", remote["region"], "not in ledger", item)
            for items in remote["unknownToLedger"].values()
            for item in items
        ]
    billing = sum(bool(run.leaked) and run.place != "local" and judged.get(run.run_id) != "gone" for run in runs)
    lines = [f"local ledger of {root}: what was made and not seen deleted"]
    lines += [_table(rows, "RUN REGION STATUS WHAT")] if rows else []
    lines.append(f"{len(runs)} run(s), {billing} with something that may be billing")
    lines += ["`microvm terminate` ends a VM; `microvm gc` lists what nothing uses"] if runs else []
    return "\n".join(lines), rows


def _ls(o: Options, console: Console) -> Reply:
    root, watch, pruned = state_root(o.state_dir), None, []
    if o.watch:
        watch = _watch_ledger(o, console, root)
    runs = Ledger.read_all(root)
    remote = _judge_runs(_chosen_platform(o, console), runs) if o.remote else None
    for run, entry in zip(runs, remote["entries"] if remote and o.prune else ()):
        if entry["status"] == "gone" and not run.in_use() and remove_file(run.path):
            pruned.append(run.run_id)
            NameRegistry(root).release_by_vm(run.fields["microvmId"])
    data = {
        "runs": [run.shown() for run in runs],
        "watch": watch,
        "source": "local-ledger",
        "remote": remote,
        "pruned": pruned,
    }
    return Reply(data) if console.json else Reply(data, *_ledger_text(root, runs, remote))


def _watch_ledger(o: Options, console: Console, root: str) -> Json:
    """Reads only files, so it keeps no VM awake."""
    limit = FOREVER if o.max_refreshes is None else check_whole("--max-refreshes", o.max_refreshes, 1, 10**9)
    watch: Json = {"refreshes": 0, "intervalSeconds": max(o.interval_sec, 0.1), "interrupted": False, "calls": "none"}
    try:
        while watch["refreshes"] < limit:
            time.sleep(watch["intervalSeconds"] * bool(watch["refreshes"]))
            console.print(_ledger_text(root, Ledger.read_all(root), None)[0], 2)
            watch["refreshes"] += 1
    except KeyboardInterrupt:
        watch["interrupted"] = True
    return watch


def _names(o: Options, console: Console) -> Reply:
    registry = NameRegistry(o.state_dir)
    deleted = [name for name in o.delete if registry.delete(name)]
    if missing := sorted(set(o.delete) - set(deleted)):
        raise PreconditionError(f"no VM is named {some_of(missing)} in {registry.directory}", deleted=deleted)
    shown = ("name", "microvmId", "endpoint", "region", "at", "egressPosture")
    names = [{key: record.to_dict().get(key) for key in shown} for record in registry.list()]
    rows = [(record["name"], record["microvmId"], record["region"]) for record in names]
    return Reply({"names": names, "deleted": deleted}, _table(rows, "NAME MICROVM REGION"), rows)


def _show_history(o: Options, console: Console) -> Reply:
    is_id = o.microvm_id.startswith(("microvm-", "mvm-"))
    record = None if is_id else NameRegistry(o.state_dir).get(o.microvm_id)
    events = _history(o, microvm_id := record.microvm_id if record else o.microvm_id).read()
    if not events:
        console.warn(f"nothing is recorded for {microvm_id}; a name ends with its VM, so give a past VM's id")
    rows = [
        (
            event.get("seq"),
            event.get("at"),
            event.get("event", "unreadable"),
            " ".join(f"{key}={_cell(value)}" for key, value in event.items() if key not in ("seq", "at", "event")),
        )
        for event in events
    ]
    return Reply({"microvmId": microvm_id, "events": events}, _table(rows, "SEQ AT EVENT DETAILS"), rows)


def _since(text: str | None) -> float | None:
    if text is None:
        return None
    if found := re.fullmatch(r"(\d{1,9})([smhdw]?)", text):
        return time.time() - int(found[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[found[2]]
    try:
        return parse_expiry(text or "-")
    except CredentialsError:
        raise InvalidArgError(f"--since must be like 30m, 2h, 1d or 2027-01-02T09:00Z, not {text!r}") from None


def _logs(o: Options, console: Console) -> Reply:
    named = o.image_name.rpartition(":")[2]
    group = check_shape("log group", named) if "/" in named else LOG_GROUP_PREFIX + check_shape("image name", named)
    platform, since, lines, seen = _aws_platform(o, console), _since(o.since), list[str](), dict[object, float]()
    with contextlib.suppress(KeyboardInterrupt) if o.follow else contextlib.nullcontext():
        while True:
            for event in _log_events(platform, group, since, o.follow):
                if event.get("eventId") not in seen:
                    seen[event.get("eventId") or fresh_id()] = event.get("timestamp", 0) / 1000
                    line = str(event.get("message")).rstrip("\r\n")
                    if console.json:
                        lines.append(line)
                    else:
                        console.print(printable(line) + "\n")
            if not o.follow:
                break
            since = max([since or 0, *(at - 60 for at in seen.values())])  # streams deliver late, so look back a minute
            seen = {key: at for key, at in seen.items() if at >= since - 1}
            time.sleep(2)
    tail = f"aws logs tail {shlex.quote(group)} --since 1h --format short --region {platform.place}"
    streams = [{"role": role, "description": text} for role, text in LOG_STREAMS.items()]
    return Reply(
        {"logGroup": group, "lines": lines, "streams": streams, "tailCommand": tail, "tailRequires": "AWS CLI v2"}, ""
    )


def _log_events(platform: AwsPlatform, group: str, since: float | None, may_be_absent: bool) -> Iterator[Json]:
    with unless_absent():
        yield from platform.log_events(group, since)
        return
    if not may_be_absent:
        hint = "check the image's full name and --region; a build role without log permissions writes none"
        raise PreconditionError(f"there is no log group {group} in {platform.place}", hint)


def _gc(o: Options, console: Console) -> Reply:
    with console.step("deleting") if o.yes else contextlib.nullcontext():
        found = collect_garbage(
            o.state_dir, delete=o.yes, everything=o.all, place="local" if o.local else o.region, image=o.image
        )
    leaked = [row["identifier"] for row in found if o.yes and not row["deleted"]]
    rows = [
        (
            row["kind"],
            row["identifier"],
            row["region"],
            "deleted" if row["deleted"] else row["error"] or ("kept" if row["kept"] else "left behind"),
        )
        for row in found
    ]
    text = (
        _table(rows, "KIND WHAT REGION STATUS") + "\n`microvm gc --yes` deletes these" * (not o.yes)
        if rows
        else "nothing was left behind"
    )
    data = {
        "resources": found,
        "dryRun": not o.yes,
        "deleted": [row["identifier"] for row in found if row["deleted"]],
        "leaked": leaked,
    }
    return Reply(data, text, rows, PlatformError.exit_code * bool(leaked))


def _setup(o: Options, console: Console) -> Reply:
    platform = _aws_platform(o, console)
    setup = AccountSetup(platform, allow_ecr=o.allow_ecr, allow_bedrock=o.allow_bedrock)
    data = {"region": platform.place, "dryRun": o.dry_run, "created": [], "removed": [], "left": []}
    data |= {"account": setup.account, **setup.settings, **setup.plan()}
    if o.destroy:
        data["removed"], data["left"] = removed, left = setup.destroy(o.dry_run)
        lines = [f"{'would remove' if o.dry_run else 'removed'} {name}" for name in removed] + [
            f"left {reason}" for reason in left
        ]
        return Reply(data, "\n".join(lines) or "there was nothing to remove")
    if o.dry_run:
        lines = [f"would create the private bucket {setup.bucket}"]
        lines += [
            f"would create the role {name}: {json.dumps(role, indent=2)}"
            for name, role in setup.plan()["roles"].items()
        ]
        uses = {"setupPolicy": "for setup itself", "callerPolicy": "for daily use", "agentPolicy": "for agent-up too"}
        lines += [
            f"{use}, the caller needs this policy: {json.dumps(data[key], indent=2)}" for key, use in uses.items()
        ]
        return Reply(data, "\n".join(lines))
    with console.step(f"setting up account {setup.account} in {platform.place}"):
        data["created"] = created = setup.create()
    lines = [f"{'created' if name in created else 'already had'} {name}" for name in (setup.bucket, *setup.roles)]
    return Reply(data, "\n".join([*lines, "next: microvm quickstart"]))


def _probe_local(o: Options) -> str:
    with Sandbox.local(state_dir=o.state_dir) as sandbox:
        sandbox.run().run_sync(["true"])
    return "a local sandbox starts here"


def _aws_checks(o: Options, platform: AwsPlatform) -> list[PreflightCheck]:
    checks = preflight(platform).checks
    reachable = checks[-1].ok
    base = platform.region.arn("aws", f"microvm-image:{BASE_IMAGE}")

    def bucket() -> str:
        name = platform._required("bucket", o.bucket)
        try:
            home = (
                platform.aws.s3("HeadBucket", "HEAD", name)[1].get("x-amz-bucket-region", platform.place)
                if reachable
                else platform.place
            )
        except CredentialsError:  # a caller may be allowed to upload and not to list
            return f"{name} (this identity may not look at it)"
        except PlatformError as error:
            raise PreconditionError(f"the bucket {name} does not exist", "`microvm setup` makes one") from error
        if home != platform.place:
            raise PreconditionError(f"the bucket {name} is in {home}", f"use one in {platform.place}")
        return name

    return [
        *checks,
        _checked("bucket", bucket),
        _checked("build-role", lambda: platform._required("build_role_arn", o.build_role_arn)),
        _checked(
            "execution-role",
            lambda: platform.setting("execution_role_arn", o.execution_role_arn) or "none, so VMs write no logs",
        ),
        _checked(
            "base-image-versions",
            lambda: ", ".join(str(row.get("imageVersion")) for row in platform.managed_bases(base)),
            False,
            reachable,
        ),
    ]


def _doctor(o: Options, console: Console) -> Reply:
    def config() -> str:
        settings = load_config(path) if (path := _config_path(o)) else {}
        o.region, o.binary = o.region or settings.get("region"), o.binary or settings.get("binary")
        return (
            f"{path} sets {', '.join(settings) or 'nothing'}" if path else "no microvm.toml; flags and defaults apply"
        )

    local = o.local or _wants_local()
    checks = [
        _checked("config", config),
        _checked("daemon", lambda: f"{len(check_daemon(provision_agentd(binary=o.binary), 'arm64'))} bytes"),
    ]
    checks += [] if local else _aws_checks(o, AwsPlatform(o.region or Region.default(), state_dir=o.state_dir))
    checks.append(_checked("local", lambda: _probe_local(o), fatal=local))
    if o.infra_dir:
        console.warn("--infra-dir is ignored: `microvm setup` replaces Terraform")
    rows = [
        (
            "ok" if check.ok else "FAIL" if check.fatal else "note",
            check.name,
            check.detail + f"; {check.remedy}" * bool(check.remedy),
        )
        for check in checks
    ]
    ok = PreflightReport(None, checks).ok
    return Reply(
        {"checks": to_json(checks), "ok": ok},
        _table(rows, "RESULT CHECK DETAIL"),
        rows,
        PreconditionError.exit_code * (not ok),
    )


def _cost(o: Options, console: Console) -> Reply:
    size, rates = SizeClass(o.memory), RateTable(Region(o.region).name if o.region else "us-east-1")
    timed = Duration.projected if o.estimate else Duration.measured
    given = {"running": o.running_sec, "suspended": o.suspended_sec, "image_build": o.build_sec}
    phases: Json = {name: timed(seconds) for name, seconds in given.items() if seconds}
    cycles = o.cycles if o.cycles is not None else int(bool(o.suspended_sec))
    report = run_report(
        size,
        image_gb=o.image_gb,
        suspend_resume_cycles=cycles,
        label="estimate" if o.estimate else "run",
        rates=rates,
        **phases,
    )
    comparison = (
        compare_residency(size, o.hold_sec, 1 if o.cycles is None else o.cycles, rates=rates) if o.compare else None
    )
    budget = check_budget(report, o.max_cost, o.on_breach) if o.max_cost is not None else None
    if budget and budget.breached:
        console.warn(budget.render())
    parts: Json = {"report": report, "comparison": comparison, "budget": budget}
    rows = [
        (item.phase, item.display_quantity, item.unit, item.amount.usd.amount if item.amount.usd else "unpriced")
        for item in report.items
    ]
    rows += [("total", "", "at-least" if report.total.is_lower_bound else "estimate", report.total.floor.amount)]
    rows += (
        [("budget", budget.basis, "breached" if budget.breached else "within", budget.max_usd.amount)] if budget else []
    )
    text = "\n".join(part.render() for part in parts.values() if part)
    return Reply(
        {name: part and part.to_dict() for name, part in parts.items()},
        text,
        rows,
        PreconditionError.exit_code * bool(budget and budget.aborts),
    )


def _constants(o: Options, console: Console) -> Reply:
    constants = {
        "apiVersion": API[1:],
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
    console.json &= not o.emit_json
    return Reply({"constants": constants}, json.dumps(constants, indent=2))


def _dockerfile(o: Options, console: Console) -> Reply:
    base, workdir = getattr(o, "from") or BASE_REF, o.workdir or (None if o.wrap else WORKSPACE)
    if o.wrap:
        stanza = wrap_dockerfile(task := read_text(o.wrap), port=o.port, workdir=workdir)
        base = BaseImage.from_dockerfile(task).docker_ref
    else:
        stanza = "# Add your layers before the ENV lines. The daemon must stay the CMD, with no ENTRYPOINT.\n"
        stanza += default_dockerfile(base=base, port=o.port, workdir=workdir)
    return Reply(
        {"stanza": stanza, "baseImageName": BASE_IMAGE, "baseImageDockerRef": base, "port": o.port, "workdir": workdir},
        stanza,
    )


# ── Command table ───────────────────────────────────────────────────────────────────────────────


VALUE_TYPES = {"SEC": "seconds", "HOURS": "seconds", "NUMBER": "number", "KEY=VALUE": "pair", "": "boolean"}
VALUE_TYPES |= dict.fromkeys(("N", "MIB", "PORT"), "integer") | dict.fromkeys(("FILE", "DIR", "BINARY"), "path")


class Flag:
    """One parameter. `spec` is how it is written: `--flag`, `--flag VALUE`, `NAME` or `[NAME]`.

    The value's name gives its type; `KEY=VALUE` and a trailing `...` repeat.
    """

    def __init__(
        self, spec: str, help: str, default: object = None, choices: Sequence[object] = (), required: bool = False
    ) -> None:
        self.spec, self.help, self.choices, self.positional = spec, help, choices, not spec.startswith("--")
        name, _, self.value = spec.strip("[]").removesuffix("...").partition(" ")
        self.name, self.value = name.lstrip("-").lower(), name if self.positional else self.value
        self.dest, self.type = self.name.replace("-", "_"), VALUE_TYPES.get(self.value, "string")
        self.repeats = spec.endswith("...") or self.type == "pair"
        self.required = required or (self.positional and spec[0] != "[")
        self.default = False if self.type == "boolean" else default

    def convert(self, text: str) -> object:
        label = self.name if self.positional else f"--{self.name}"
        try:
            value = {"integer": int, "seconds": float, "number": float}.get(self.type, str)(text)
        except ValueError:
            raise InvalidArgError(
                f"{label} takes a {'whole ' * (self.type == 'integer')}number, not {text!r}"
            ) from None
        if self.choices and value not in self.choices:
            raise InvalidArgError(f"{label} takes one of {', '.join(map(str, self.choices))}, not {text!r}")
        if self.type in ("seconds", "number"):
            check_seconds(label, value, allow_zero=self.type == "number")
        elif self.type == "integer":
            check_whole(label, value, *((1, 65535) if self.value == "PORT" else (0, 2**63 - 1)))
        elif self.type == "pair":
            if not text.partition("=")[0] or "=" not in text:
                raise InvalidArgError(f"{label} takes KEY=VALUE")
            return text.partition("=")[::2]
        return value

    def settle(self, value: Any) -> object:
        if self.repeats:
            return dict(value or ()) if self.type == "pair" else value or []
        return self.default if value is None else value

    @property
    def summary(self) -> str:
        notes = [f"one of {', '.join(map(str, self.choices))}"] * bool(self.choices) + ["repeatable"] * self.repeats
        notes += [f"default {self.default}"] * (self.default is not None and self.default is not False)
        return self.help + (f" ({'; '.join(notes)})" if notes else "")

    def describe(self) -> Json:
        kind = "enum" if self.choices else self.type if self.type in ("boolean", "path") else "string"
        default = None if self.default is None or self.default is False else str(self.default)
        facts = {
            "required": self.required,
            "positional": self.positional,
            "repeatable": self.repeats,
            "help": self.help,
        }
        return {
            "name": self.name,
            "type": kind,
            "default": default,
            "choices": list(map(str, self.choices)) or None,
            **facts,
        }


USAGE_TIPS = {
    "run": 'a command goes in --exec "COMMAND"; ',
    "exec": "quote the command as one argument, and name the VM with --name; ",
    "shell": "name the VM with --name; ",
}


class Command:
    """One command. Each of `rules` is `a needs b` or `a excludes b c`, by flag name."""

    def __init__(
        self,
        name: str,
        run: Callable[[Options, Console], Reply],
        summary: str,
        kind: str,
        keys: str,
        *flags: Flag,
        rules: Sequence[str] = (),
    ) -> None:
        self.name, self.run, self.summary, self.type, self.keys = name, run, summary, f"microvm.{kind}", keys.split()
        self.flags, self.rules = flags, (*rules, *SHARED_RULES)

    def parse(self, words: Sequence[str]) -> Options:
        def refuse(message: str) -> None:
            tip = USAGE_TIPS.get(self.name, "") if message.startswith("unrecognized") else ""
            raise InvalidArgError(message, f"{tip}usage: {self.usage}; see `microvm {self.name} --help`")

        def layout(prog: str) -> argparse.HelpFormatter:
            return argparse.HelpFormatter(
                prog, max_help_position=34, width=110
            )  # asking the terminal would import shutil

        parser = argparse.ArgumentParser(
            f"microvm {self.name}", self.usage, self.summary, formatter_class=layout, allow_abbrev=False
        )
        parser.error = refuse  # type: ignore[assignment, method-assign]
        for flag in (*self.flags, *GLOBAL_FLAGS):
            options: Json = (
                {"action": "store_true", "default": None}
                if flag.type == "boolean"
                else {"type": flag.convert, "metavar": flag.value}
            )
            options |= {"action": "append"} if flag.repeats else {}
            options |= ({} if flag.required else {"nargs": "?"}) if flag.positional else {"required": flag.required}
            parser.add_argument(
                flag.dest if flag.positional else f"--{flag.name}", help=flag.summary.replace("%", "%%"), **options
            )
        given = vars(parser.parse_args(words))
        typed = {name for name, value in given.items() if value is not None}
        self._apply_rules(typed)
        # A handler may read any command's option, and finds the default where its own command lacks the flag.
        values = {flag.dest: flag.settle(None) for flag in (*RUN_FLAGS, *BUILD_FLAGS, *ATTACH_FLAGS)} | {
            "artifacts": [],
            "no_config": True,
        }
        values |= {flag.dest: flag.settle(given[flag.dest]) for flag in self.flags}
        if region := values.pop("unlisted_region", None):
            values["region"], typed = region, typed | {"region"}
        return argparse.Namespace(**values, typed=typed)

    def _apply_rules(self, typed: set[str]) -> None:
        names = {flag.name: flag for flag in self.flags}
        for subject, verb, *others in map(str.split, self.rules):
            for other in others if subject in names and names[subject].dest in typed else ():
                if other in names and (names[other].dest in typed) != (verb == "needs"):
                    first, second = (
                        name.upper() if names[name].positional else f"--{name}" for name in (subject, other)
                    )
                    raise InvalidArgError(f"{first} {'needs' if verb == 'needs' else 'cannot be used with'} {second}")

    @property
    def usage(self) -> str:
        return " ".join(
            ["microvm", self.name, *(flag.spec for flag in self.flags if flag.positional or flag.required), "[options]"]
        )

    def describe(self) -> Json:
        streams: Json = {
            "when": "--stream",
            "responseType": "microvm.exec.stream",
            "stdout": "one JSON event a line, then the envelope",
        }
        streams["responseKeys"] = ["execId", "events", "bytes", "nextOffset", "exitCode", "truncated", "gaps"]
        alternate = streams if any(flag.name == "stream" for flag in self.flags) else None
        response = {"responseType": self.type, "responseKeys": self.keys, "alternateResponse": alternate}
        return {
            "name": self.name,
            "summary": self.summary,
            "parameters": [flag.describe() for flag in self.flags],
            **response,
        }


def _exit_codes() -> list[Json]:
    kinds = sorted(MicrovmError.__subclasses__(), key=lambda kind: kind.exit_code)
    rows = [
        {"exit": kind.exit_code, "code": kind.code, "meaning": kind.__doc__, "finding": kind.finding} for kind in kinds
    ]
    return [{"exit": 0, "code": None, "meaning": "The command did what it said.", "finding": ""}, *rows]


def _manifest(o: Options, console: Console) -> Reply:
    if o.markdown:
        console.json = False
        return Reply({}, reference())
    console.json |= not console.dense
    success = {
        "status": "ok",
        "apiVersion": "string",
        "type": "the command's responseType",
        "data": "object, with its responseKeys",
    }
    failure = {
        "status": "error",
        "apiVersion": "string",
        "error": "a sentence, which may be reworded",
        "code": "a code of exitCodes",
    }
    failure |= {
        "exitCode": "the exit status",
        "finding": "string",
        "suggestions": "array of next steps",
        "data": "partial results",
    }
    data = {
        "apiVersion": "1",
        "cli": "microvm",
        "version": __version__,
        "globalFlags": [flag.describe() for flag in GLOBAL_FLAGS],
    }
    data |= {
        "commands": [command.describe() for command in COMMANDS],
        "exitCodes": _exit_codes(),
        "conventions": CONVENTIONS,
    }
    rows = [(command.name, " ".join(flag.spec for flag in command.flags)) for command in COMMANDS]
    return Reply({**data, "envelope": {"discriminator": "status", "ok": success, "error": failure}}, None, rows)


def reference() -> str:
    """docs/cli.md."""

    def table(flags: Iterable[Flag]) -> list[str]:
        rows = [f"| `{flag.spec}` | {flag.summary.replace('|', chr(92) + '|')} |" for flag in flags]
        return ["| Parameter | Meaning |", "|---|---|", *rows, ""] if rows else []

    groups = {
        "Global flags": GLOBAL_FLAGS,
        "Place flags": PLACE_FLAGS,
        "VM flags": VM_FLAGS,
        "Account flags": ACCOUNT_FLAGS,
    }
    lines = [
        "# Command reference",
        "",
        "Generated by `python3 microvm.py manifest --markdown`.",
        "",
        *(f"- {rule}" for rule in CONVENTIONS),
        "",
    ]
    for title, flags in groups.items():
        lines += [f"## {title}", "", *table(flags)]
    for command in COMMANDS:
        shared = [title for title, flags in groups.items() if set(flags) <= set(command.flags)]
        links = ", ".join(f"[{title.lower()}](#{title.lower().replace(' ', '-')})" for title in shared)
        lines += [f"## {command.name}", "", command.summary, "", f"    {command.usage}", ""]
        lines += table(flag for flag in command.flags if not any(flag in groups[title] for title in shared))
        keys = f"`{command.type}`: {', '.join(f'`{key}`' for key in command.keys)}." * bool(command.keys)
        lines += [f"Also the {links}. {keys}".strip() if links else keys, ""]
    lines += ["## Exit codes", "", "| Exit | Code | Meaning |", "|---|---|---|"]
    return (
        "\n".join(lines + [f"| {row['exit']} | {row['code'] or ''} | {row['meaning']} |" for row in _exit_codes()])
        + "\n"
    )


CONVENTIONS = [
    "With `--json`, stdout gets exactly one envelope; progress and warnings go to stderr.",
    "`exec --stream --json` is the exception: one event a line, then the envelope, of type `microvm.exec.stream`.",
    "Branch on `code`, never on `error`. `data.kind` names the daemon's status where the code is coarser.",
    "A command that fails in the VM gives a success envelope and exit 13.",
    "Dollar figures are estimates from published rates, never a bill.",
    "An unpriced line has no `usd`, rather than zero.",
]
SHARED_RULES = ("region excludes unlisted-region", "config excludes no-config", "agent-token excludes agent-token-file")
GLOBAL_FLAGS = (
    Flag("--json", "Print one JSON envelope"),
    Flag("--dense", "Print tab-separated fields, or with --json one compact line"),
    Flag("--quiet", "Show no progress; warnings still print"),
)
STATE_DIR = Flag(
    "--state-dir DIR", "Where the ledger, names and history live; else $MICROVM_STATE_DIR or ~/.microvm/runs"
)
REGION_FLAGS = (
    Flag("--region REGION", "The AWS region; else a named VM's own, $AWS_REGION, the profile's, or us-east-1"),
    Flag("--unlisted-region REGION", "The same as --region"),
)
PLACE_FLAGS = (
    Flag("--local", "Use a sandbox on this machine, as MICROVM_BACKEND=local does; a name or id needs no flag"),
    *REGION_FLAGS,
    STATE_DIR,
)
PORT = Flag("--port PORT", "The daemon's port in the guest, if not 9000")
VM_FLAGS = (
    Flag("--name NAME", "The VM, by the name that `run --keep --vm-name` or `attach` gave it"),
    Flag("--endpoint URL", "The VM's endpoint. With http(s):// and no --microvm-id, any agentd.py, reached directly"),
    Flag("--agent-token TOKEN", "The daemon's token; else $MICROVM_AGENT_TOKEN. Other users can see arguments"),
    Flag("--agent-token-file FILE", "Read the token from a file, or - for stdin"),
    Flag("--microvm-id ID", "The VM's id, which AWS needs to mint a proxy token"),
    PORT,
)
ATTACH_FLAGS = (*VM_FLAGS, *PLACE_FLAGS)
ACCOUNT_FLAGS = (
    Flag("--bucket BUCKET", "The S3 bucket for build artifacts; else $MICROVM_BUCKET, or the one from `setup`"),
    Flag("--build-role-arn ARN", "The role that builds images; else $MICROVM_BUILD_ROLE_ARN, or the one from `setup`"),
    Flag("--execution-role-arn ARN", "The VM's role; else $MICROVM_EXECUTION_ROLE_ARN, or the one from `setup`"),
)
CONFIG_FLAGS = (
    Flag("--config FILE", "Read this file instead of ./microvm.toml"),
    Flag("--no-config", "Read no microvm.toml"),
)
FILTER_FLAGS = (
    Flag("--include GLOB...", "Send what would stay home: .git, .env files, node_modules, .venv, a build's target"),
    Flag("--exclude GLOB...", "Leave these home too; a glob matches a path from the top, or a name at any depth"),
    *CONFIG_FLAGS,
)
MEMORY = Flag("--memory MIB", "The baseline that is billed; the VM can use four times it", 2048, MEMORY_SIZES)
DAEMON_FILE = Flag("[BINARY]", "A daemon to bake in instead of agentd.py; else $MICROVM_AGENTD")
IMAGE_FLAGS = (
    MEMORY,
    Flag("--dockerfile FILE", "Build from this Dockerfile; `microvm dockerfile` prints one to start from"),
    Flag(
        "--arch ARCH",
        "The image's architecture; x86_64 is passed to AWS, and unproven there",
        "arm64",
        tuple(ARCHITECTURES),
    ),
    Flag("--artifact-uri URI", "Build from a zip that is already at this s3:// URI, and upload nothing"),
    Flag("--log-group GROUP", "Send the build's log here instead of /aws/lambda-microvms/NAME"),
    Flag("--log-stream PREFIX", "Name the log stream within --log-group; each build adds a suffix"),
    Flag("--repair-identity", "Build with every capability, so that each VM also gets its own hostname and boot id"),
)
BUILD_FLAGS = (
    DAEMON_FILE,
    Flag("--name NAME", "The image's name, or with --reuse its prefix; by default a fresh one"),
    Flag("--reuse", "Name the image by a hash of its inputs, and build only if it does not exist"),
    Flag(
        "--context DIR",
        "Build DIR's Dockerfile, or --dockerfile, with DIR's files and the daemon added; .dockerignore applies",
    ),
    Flag("--project DIR", "Bake in the dependencies of DIR's uv.lock, package-lock.json or Cargo.lock"),
    Flag("--base-image-version VERSION", "Pin AWS's base image; `doctor` lists the versions"),
    Flag("--tag KEY=VALUE", "Tag the image"),
    *IMAGE_FLAGS,
    PORT,
    *ACCOUNT_FLAGS,
    *PLACE_FLAGS,
)


def _life_flags(suspended: int = 600, duration: int = 3600) -> tuple[Flag, ...]:
    return (
        Flag("--max-idle-sec N", "Suspend the VM after this long without a request; at least 60", 600),
        Flag("--suspended-sec N", "Terminate it after this long suspended", suspended),
        Flag("--max-duration-sec N", "Terminate it at this age; at most 28800", duration),
    )


AUTO_RESUME = Flag("--auto-resume", "Wake a suspended VM when a request comes")
NETWORK_FLAGS = (
    Flag(
        "--egress", "Give the VM the internet. Locally, this machine's network; on AWS, leaving it out blocks nothing"
    ),
    Flag("--egress-network-connector ARN...", "Route through this VPC connector instead"),
    Flag("--deny-egress", "Point the proxy variables at a dead port; programs can ignore them"),
    Flag("--launch-env KEY=VALUE", "Set a variable for every command; 4 KB in all"),
)
IMAGE = Flag("--image IMAGE", "Launch this image, by name or ARN")
WHO_FLAGS = (
    Flag("--user USER", "Run as this user, by name or uid"),
    Flag("--group GROUP", "Run with this group, by name or gid"),
)
CLEAN_ENV = Flag("--clean-env", "Start from an empty environment, without the image's variables, PATH or HOME")
RUN_FLAGS = (
    Flag("[BINARY]", "A project directory to upload to /workspace and run in; or a daemon file to bake in"),
    Flag("--exec COMMAND", "A shell command to run; without one, the VM is only launched"),
    Flag("--timeout SEC", "How long to wait for the command", 300),
    Flag("--keep", "Leave the VM and its image; they bill until terminated"),
    Flag("--vm-name NAME", "Name the kept VM, for --name in later commands"),
    Flag("--pull", "Afterwards, apply the VM's changes to the directory"),
    Flag("--each FILE", "Run the command once per non-empty line, each in a fresh VM, with the line in $MICROVM_ITEM"),
    Flag("--parallel N", "How many VMs --each runs at once", 4),
    *FILTER_FLAGS,
    *WHO_FLAGS,
    CLEAN_ENV,
    IMAGE,
    Flag("--image-version VERSION", "Launch this version of it instead of the latest"),
    Flag("--name NAME", "The name of the image to build; by default a fresh one"),
    *IMAGE_FLAGS,
    *NETWORK_FLAGS,
    Flag("--shell", "Also enable AWS's own shell endpoint; `shell` needs it only with upstream's daemon"),
    Flag("--identity", "Give the VM a key, so that `tunnel --verify-identity` can prove the far end"),
    *_life_flags(),
    AUTO_RESUME,
    PORT,
    *ACCOUNT_FLAGS,
    *PLACE_FLAGS,
)
WAIT_FLAGS = (
    Flag("--timeout-sec SEC", "Stop the command after this much running time; time suspended does not count"),
    Flag("--kill-on-timeout", "Stop the command when --timeout runs out"),
    Flag("--detach", "Start it, print its id and return; `exec --poll` and `ack` collect it"),
    Flag("--exec-id ID", "Use this id, so that repeating the invocation starts nothing twice"),
    Flag("--reap", "When it exits, stop whatever it left running"),
)
IDENTITY_FLAGS = (
    Flag("--verify-identity", "First prove that the far end holds the key from `run --identity`"),
    Flag("--identity-host-seed BASE64", "The host's secret from that launch, if the name record lacks it"),
    Flag("--identity-vm-public-key BASE64", "The VM's public key from that launch"),
)
RELAY_FLAGS = (
    Flag("PORTS", "LOCAL[:GUEST]; a local port of 0 picks a free one"),
    Flag("--bind ADDRESS", "The local address; anyone who can reach it reaches the guest's port", "127.0.0.1"),
    Flag("--max-connections N", "Stop after this many connections"),
)
VM = Flag("MICROVM_ID", "The VM's name or id")
EXEC_ID = Flag("EXEC_ID", "The command's id, from `exec --detach` or `ps`")
PROJECT_DIR = Flag("DIR", "The project directory")
STATE_WAIT = Flag("--timeout SEC", "How long to wait for the state", 300)
EXEC_KEYS = "execId phase exitCode signal timedOut stdout stderr truncated writersMayBeAlive"
RELAY_KEYS = (
    "microvmId localPort localAddress guestPort connectionsServed connectionsRefused connectionsTruncated upgrades"
    " proxyTokenMints interrupted"
)
PULL_KEYS = "microvmId changes conflicts skipped downloadedBytes"
# fmt: off
COMMANDS = [
    Command(
        "run", _run,
        "Launch a VM, run a command in it, and tear it down. On AWS without --image, build an image first.", "run",
        RUN_KEYS, *RUN_FLAGS,
        rules=("vm-name needs keep", "parallel needs each", "each excludes keep pull", "image excludes dockerfile"),
    ),
    Command(
        "quickstart", _run, "Build, launch, run one command and tear down, to see that everything works.", "run",
        RUN_KEYS,
        Flag("--exec COMMAND", "The command to run", "echo hello from a microvm"),
        *ACCOUNT_FLAGS, *PLACE_FLAGS,
    ),
    Command(
        "build", _build, "Build an image on AWS and wait until it can launch.", "image",
        "imageIdentifier imageName buildLogGroup logStream size reused agentd", *BUILD_FLAGS,
    ),
    Command(
        "exec", _exec, "Run a command in a running VM.", "exec", EXEC_KEYS,
        Flag("[COMMAND]", "A shell command"),
        Flag("--cwd DIR", "The working directory; by default the image's"),
        Flag("--env KEY=VALUE", "Set a variable"),
        Flag("--shell SHELL", "Run it with this shell instead of /bin/sh"),
        *WHO_FLAGS, CLEAN_ENV,
        Flag("--stdin", "Feed it our stdin; with --detach, leave its stdin open for `microvm stdin`"),
        Flag("--timeout SEC", "How long to wait; the command runs on", 300),
        *WAIT_FLAGS,
        Flag("--poll ID", "Show an earlier command's state and output instead"),
        Flag("--stream", "With --json, print events as they come; with --exec-id alone, rejoin that command"),
        Flag("--from-offset N", "Start the stream at this byte"),
        *ATTACH_FLAGS,
        rules=(
            "poll excludes command exec-id stream stdin cwd detach env user group reap kill-on-timeout timeout-sec",
            "detach excludes stream kill-on-timeout", "from-offset needs stream",
        ),
    ),
    Command(
        "ack", _ack, "Print a finished command's output and release it.", "exec", EXEC_KEYS, EXEC_ID, *ATTACH_FLAGS,
    ),
    Command(
        "kill", _kill, "Stop a command and its process group: SIGTERM, then SIGKILL after ten seconds.", "kill",
        "microvmId execId killed", EXEC_ID, *ATTACH_FLAGS,
    ),
    Command("ps", _ps, "List each command's process group and live pids.", "procs", "microvmId procs", *ATTACH_FLAGS),
    Command(
        "stdin", _stdin, "Write to the stdin of a command started with --stdin.", "stdin", "execId written eof",
        EXEC_ID,
        Flag("--data TEXT", "What to write; - sends our stdin"),
        Flag("--eof", "Then close it"),
        *ATTACH_FLAGS,
    ),
    Command(
        "shell", _shell, "Open an interactive shell in a running VM.", "shell", "microvmId sessionId end closeReason",
        WHO_FLAGS[0],
        Flag("--cwd DIR", "Start in this directory"),
        *ATTACH_FLAGS,
    ),
    Command(
        "cp", _cp, "Copy a file or directory to or from a running VM, as `cp -r` would: SRC/. copies its contents.",
        "copy", "direction bytes local remote tar",
        Flag("SRC", "vm:/path, a local path, or - for stdin"),
        Flag("DST", "vm:/path, a local path, or - for stdout"),
        Flag("--tar", "The local side is an uncompressed tar of the VM's directory"),
        Flag("--mode OCTAL", "An uploaded file's permissions"),
        Flag("--owner USER[:GROUP]", "An upload's owner; by default that of the directory it lands in"),
        Flag("--lines FIRST:LAST", "Download only these lines, counted from 1; either may be left out"),
        *ATTACH_FLAGS,
        rules=("tar excludes mode lines",),
    ),
    Command(
        "sync", _sync, "Upload what changed in a directory to the VM's /workspace.", "sync",
        "microvmId workdir uploadedBytes uploadedMembers deleted full unchanged passes watched leftOut", PROJECT_DIR,
        Flag("--watch", "Keep syncing changes until Ctrl-C"),
        Flag("--full", "Upload everything, overwriting what the VM changed"),
        Flag("--timeout SEC", "How long upstream's daemon may take to delete", 60),
        *FILTER_FLAGS, *ATTACH_FLAGS,
    ),
    Command(
        "diff", _diff, "Show what changed in /workspace since the directory was uploaded, as a patch for git apply.",
        "diff", f"{PULL_KEYS} diff", PROJECT_DIR, *FILTER_FLAGS, *ATTACH_FLAGS,
    ),
    Command(
        "pull", _pull, "Apply what changed in /workspace to the directory. A file changed on both sides stops it.",
        "pull", PULL_KEYS, PROJECT_DIR,
        Flag("--force", "Take the VM's side of a conflict"),
        *FILTER_FLAGS, *ATTACH_FLAGS,
    ),
    Command(
        "tunnel", _tunnel, "Serve a guest TCP port here, for clients such as psql or ssh.", "tunnel", RELAY_KEYS,
        *RELAY_FLAGS, *IDENTITY_FLAGS, *ATTACH_FLAGS,
    ),
    Command(
        "port-forward", _port_forward, "Serve a guest's HTTP and WebSocket port here, for a browser.", "port-forward",
        RELAY_KEYS, *RELAY_FLAGS, *ATTACH_FLAGS,
    ),
    Command(
        "agent-up", _agent_up,
        "Launch a named VM with coding agents and Bedrock access; for a known name, renew its access.", "agent",
        "vmName microvmId endpoint agentToken imageIdentifier imageName imageReused vmReused agents credentialExpiresAt"
        " workdir project egressPosture agentd",
        DAEMON_FILE,
        Flag("--vm-name NAME", "The VM's name", required=True),
        Flag("--agent AGENT...", "An agent to install; claude-code if none is given", None, tuple(AGENTS)),
        Flag("--claude-model MODEL", f"Claude Code's Bedrock model, if not {AGENTS['claude-code']['model']}"),
        Flag("--codex-model MODEL", f"Codex's Bedrock model, if not {AGENTS['codex']['model']}"),
        Flag("--claude-version VERSION", "Pin Claude Code's npm version"),
        Flag("--codex-version VERSION", "Pin Codex's npm version"),
        Flag("--project DIR", "Upload this directory to /workspace"),
        *FILTER_FLAGS,
        Flag("--memory MIB", MEMORY.help, 1024, MEMORY_SIZES),
        Flag("--token-ttl-hours HOURS", "The Bedrock token's life; at most 12, and never past your credentials'", 12),
        *_life_flags(), AUTO_RESUME, PORT, *ACCOUNT_FLAGS, *PLACE_FLAGS,
    ),
    Command(
        "agent-prompt", _agent_prompt, "Give an agent one task, and show its output as it comes.", "agent.prompt",
        f"{EXEC_KEYS} agent model",
        Flag("TASK", "The task, in prose"),
        Flag("--agent AGENT", "Which agent, if the VM has two", None, tuple(AGENTS)),
        Flag("--permission-mode MODE", "Whether the agent keeps its own guards", PERMISSION_MODES[0], PERMISSION_MODES),
        Flag("--timeout SEC", "How long to wait; the agent runs on", PROMPT_TIMEOUT_SEC),
        *WAIT_FLAGS, *ATTACH_FLAGS,
    ),
    Command(
        "mcp", _mcp, "Serve a sandbox to a coding agent, over the Model Context Protocol on stdin and stdout.", "mcp",
        "", IMAGE, *NETWORK_FLAGS, *_life_flags(MAX_DURATION_SEC, MAX_DURATION_SEC), ACCOUNT_FLAGS[2], *ATTACH_FLAGS,
        rules=("image excludes name endpoint",),
    ),
    Command(
        "health", _health, "Ask the daemon for its state. Any request also resets the VM's idle timer.", "health",
        "version bootstrapped identityDegraded identityRepaired diskAvailableBytes diskUnderPressure busy execs hooks"
        " hooksDropped",
        *ATTACH_FLAGS,
    ),
    Command(
        "keepalive", _keepalive, "Keep a VM from being suspended while a detached command works.", "keepalive",
        "microvmId end polls elapsedSec lastBusy idleWindowSec",
        Flag("--while-busy", "Stop once no command is running"),
        Flag("--for SEC", "Stop after this long"),
        Flag("--interval SEC", "Time between polls; by default a third of the idle window, at most 20"),
        Flag("--idle-window SEC", "The VM's --max-idle-sec, if its name record lacks it"),
        *ATTACH_FLAGS,
    ),
    Command(
        "suspend", _suspend, "Freeze a VM, with its memory, processes and files.", "state", "microvmId state endpoint",
        VM, STATE_WAIT, *PLACE_FLAGS,
    ),
    Command(
        "resume", _resume, "Wake a suspended VM.", "state", "microvmId state endpoint", VM, STATE_WAIT, *PLACE_FLAGS,
    ),
    Command(
        "wait", _wait, "Wait until a VM reaches a state; for RUNNING, until a named VM's daemon answers too.", "state",
        "microvmId state endpoint",
        Flag("[MICROVM_ID]", VM.help),
        VM_FLAGS[0],
        Flag("--state STATE", "The state", "RUNNING", ("RUNNING", "SUSPENDED", "TERMINATED")),
        STATE_WAIT, *PLACE_FLAGS,
    ),
    Command(
        "terminate", _terminate, "End a VM and free its name.", "teardown",
        "microvmId imageIdentifier leaked undeletedLogGroups state", VM,
        Flag("--wait", "Return only once it is TERMINATED"),
        Flag("--delete-image", "Delete its image too; `gc` deletes the build log"),
        Flag("--image-identifier ARN", "The image, if the ledger does not name it"),
        Flag("--image-name NAME", "The image's name, for its build log"),
        *PLACE_FLAGS,
    ),
    Command(
        "attach", _attach, "Name a running VM that was launched elsewhere, once it accepts the token.", "attach",
        "name microvmId endpoint region verifiedIdentity replaced statePath",
        Flag("--from FILE", "A record from another state directory's names folder, or - for stdin"),
        Flag("--name NAME", "The name to give it; by default the record's"),
        *VM_FLAGS[1:], *IDENTITY_FLAGS, *PLACE_FLAGS,
        rules=("from excludes endpoint agent-token agent-token-file microvm-id", "endpoint needs name"),
    ),
    Command(
        "names", _names, "List named VMs, without their secrets.", "names", "names deleted",
        Flag("--delete NAME...", "Forget a name; its VM runs on"),
        STATE_DIR,
    ),
    Command(
        "ls", _ls, "List what was made from here and not seen deleted.", "runs", "runs watch source remote pruned",
        Flag("--remote", "Ask the account too, and mark each run live, gone or unjudged"),
        Flag("--prune", "Forget the runs that are gone"),
        Flag("--watch", "Read the ledger again and again; this makes no call"),
        Flag("--interval-sec SEC", "Time between reads", 2),
        Flag("--max-refreshes N", "Stop after this many"),
        *PLACE_FLAGS,
        rules=("prune needs remote", "watch excludes remote"),
    ),
    Command(
        "gc", _gc, "List the VMs, images and logs that this tool left behind; with --yes, delete them.", "gc",
        "resources dryRun deleted leaked",
        Flag("--yes", "Delete them"),
        Flag("--all", "Include named VMs, and images from `build` and `agent-up`"),
        Flag("--image IMAGE", "Only this image, by name or ARN, even one from `build`"),
        *PLACE_FLAGS,
    ),
    Command(
        "history", _show_history, "Show what was asked of a VM and what came back.", "history", "microvmId events", VM,
        STATE_DIR,
    ),
    Command(
        "logs", _logs, "Print an image's build and VM logs from CloudWatch.", "logs",
        "logGroup lines streams tailCommand tailRequires",
        Flag("IMAGE_NAME", "An image's name or ARN, or a log group"),
        Flag("--since WHEN", "Only from this long ago (30m, 2h, 1d) or this ISO 8601 time"),
        Flag("--follow", "Keep printing new lines until Ctrl-C"),
        *REGION_FLAGS, STATE_DIR,
    ),
    Command(
        "setup", _setup, "Create the private bucket and two roles that AWS needs, and remember them. Safe to repeat.",
        "setup", "region account bucket buildRoleArn executionRoleArn dryRun created removed left roles callerPolicy"
        " setupPolicy agentPolicy",
        Flag("--dry-run", "Print what it would do, and the policy that you need"),
        Flag("--destroy", "Remove what it made"),
        Flag("--allow-ecr", "Let builds pull from this account's private ECR"),
        Flag("--allow-bedrock", "Let every VM call Bedrock, as `agentd bedrock-token` needs"),
        *REGION_FLAGS, STATE_DIR,
    ),
    Command(
        "doctor", _doctor, "Check what the other commands need, and say what is wrong.", "doctor", "checks ok",
        Flag("--binary FILE", "Check this daemon instead of agentd.py"),
        Flag("--infra-dir DIR", "Ignored: there is no Terraform stack"),
        *CONFIG_FLAGS, *ACCOUNT_FLAGS, *PLACE_FLAGS,
    ),
    Command(
        "cost", _cost, "Estimate what a run cost, or what a plan will.", "cost", "report comparison budget",
        Flag("--estimate", "The durations are a plan, not measurements"),
        MEMORY,
        Flag("--running-sec NUMBER", "Seconds running", 0),
        Flag("--suspended-sec NUMBER", "Seconds suspended", 0),
        Flag("--build-sec NUMBER", "Seconds building, which is unpriced", 0),
        Flag("--image-gb NUMBER", "The image's size, whose storage bills for at least a week"),
        Flag("--cycles N", "Suspensions; one if there is any suspended time"),
        Flag("--compare", "Also compare running with suspended"),
        Flag("--hold-sec NUMBER", "The time to compare over", 3600),
        Flag("--max-cost USD", "A budget for the total"),
        Flag("--on-breach ACTION", "abort exits 12 when over budget", None, ("warn", "abort")),
        Flag("--region REGION", "Whose rates to use, if not us-east-1's"),
        rules=("max-cost needs on-breach", "on-breach needs max-cost"),
    ),
    Command(
        "dockerfile", _dockerfile, "Print a Dockerfile that runs the daemon.", "dockerfile",
        "stanza baseImageName baseImageDockerRef port workdir",
        Flag("--wrap FILE", "Add the daemon to this Dockerfile"),
        Flag("--from IMAGE", "The base image, which must have or be able to install Python 3.9; by default AWS's"),
        Flag("--workdir DIR", "The working directory; by default /workspace, or the wrapped file's own"),
        Flag("--port PORT", "The daemon's port", DEFAULT_PORT),
        rules=("wrap excludes from",),
    ),
    Command(
        "manifest", _manifest, "Describe every command, flag and exit code, as JSON.", "manifest",
        "apiVersion cli version globalFlags commands exitCodes envelope conventions",
        Flag("--markdown", "Print the reference page instead"),
    ),
    Command(
        "constants", _constants, "Print the limits of AWS that this client checks.", "constants", "constants",
        Flag("--emit-json", "Print them without an envelope, even under --json"),
    ),
]
# fmt: on


def _overview() -> str:
    lines = [f"  {command.name:13} {command.summary}" for command in COMMANDS]
    flags = [f"  {flag.spec:13} {flag.help}" for flag in (*GLOBAL_FLAGS, Flag("--version", "Print the version"))]
    first = 'Start with `microvm run --local --exec "echo hello"`, or on AWS `microvm setup && microvm quickstart`.'
    return "\n".join(
        ["usage: microvm COMMAND [options]; `microvm COMMAND --help` explains one", "", *lines, "", *flags, "", first]
    )


def _dispatch(words: list[str], console: Console) -> int:
    leading = list(itertools.takewhile({flag.spec for flag in GLOBAL_FLAGS}.__contains__, words))
    name, *rest = words[len(leading) :] or [""]
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name in ("--version", "-V", "--help", "-h", "help"):
        console.print(f"microvm {__version__}" if name in ("--version", "-V") else _overview())
        return 0
    if not (command := next((command for command in COMMANDS if command.name == name), None)):
        import difflib

        close = difflib.get_close_matches(name, [command.name for command in COMMANDS], 1)
        hint = f"did you mean `microvm {close[0]}`?" if close else "`microvm --help` lists the commands"
        raise InvalidArgError(f"there is no command {name!r}" if name else "give a command", hint)
    options = command.parse(rest)
    console.catch_signals()
    reply = command.run(options, console)
    console.shielded = True
    with contextlib.suppress(_OutputClosed):
        console.succeed(command.type, reply)
    return reply.exit_code


def main(argv: Sequence[str] | None = None) -> int:
    import gc

    gc.freeze()  # what is loaded lives to the end, so no collection need look at it
    words = list(sys.argv[1:] if argv is None else argv)
    console = Console(list(itertools.takewhile("--".__ne__, words)))
    try:
        return _dispatch(words, console)
    except (Exception, KeyboardInterrupt) as error:
        console.shielded, failure = True, _as_failure(error)
        if not console.reader_left:
            with contextlib.suppress(_OutputClosed, SyncError):
                console.fail(failure)
        return failure.exit_code


if __name__ == "__main__":
    sys.exit(main())
