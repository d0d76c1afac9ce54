"""What the test files share: real daemons, marks for what a machine may lack, and the rules on sections."""

import ast
import collections
import contextlib
import os
import re
import subprocess
import symtable
from pathlib import Path

import pytest

import conformance

UNSHARE = ["unshare", *(["--map-root-user"] if os.geteuid() else [])]
UNSHARE += ["--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Covers all that identity repair writes. The shell stops at the first failure, before the daemon starts.
THROWAWAY_ROOT = """
mount -t tmpfs tmpfs /run; mkdir -m 755 /run/etc
for name in passwd group ld.so.cache; do [ ! -e /etc/$name ] || cp /etc/$name /run/etc; done
mount --bind /run/etc /etc; mount -t tmpfs tmpfs /var/lib; ulimit -n 1024
"""


def can_make_namespaces():
    try:
        return subprocess.run([*UNSHARE, "sh", "-ec", THROWAWAY_ROOT], capture_output=True).returncode == 0
    except OSError:
        return False


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become other users")
needs_namespaces = pytest.mark.skipif(not can_make_namespaces(), reason="needs unshare, and leave to make namespaces")

TEST_IMAGE = os.environ.get("MICROVM_TEST_IMAGE", "")
# How this user's engine is found, for tests that have a home folder and variables of their own.
ENGINE_SETTINGS = {
    "XDG_CONFIG_HOME": os.path.expanduser("~/.config"),
    "XDG_DATA_HOME": os.path.expanduser("~/.local/share"),
    **{name: value for name, value in os.environ.items() if re.match("DOCKER_|CONTAINER|XDG_|MICROVM_ENGINE", name)},
}
if os.path.exists(os.path.expanduser("~/.docker/config.json")):  # Podman fails on a folder without one
    ENGINE_SETTINGS.setdefault("DOCKER_CONFIG", os.path.expanduser("~/.docker"))
needs_engine = pytest.mark.skipif(
    not TEST_IMAGE, reason="needs docker or podman, and in MICROVM_TEST_IMAGE an image with python3; see dev/engine"
)


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", metavar="K/N", help="run only the Kth of N shares of the tests")


def pytest_collection_modifyitems(config, items):
    """Deal the tests out in turn. The last share is for those that use an engine, which look at all that it holds."""
    share, shares = map(int, config.getoption("share").split("/"))
    other_shares = max(shares - 1, 1) if TEST_IMAGE else shares
    own = []
    for position, item in enumerate(items):
        uses_engine = needs_engine.mark in item.iter_markers()
        if share == (shares if uses_engine else position % other_shares + 1):
            own.append(item)
    items[:] = own


@pytest.fixture(scope="session", autouse=True)
def no_metadata_service():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


def child_of(pid):
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == pid:
                return int(path.parent.name)
    raise LookupError(f"{pid} has no child")


@pytest.fixture
def start_daemon():
    """Start a bootstrapped `conformance.Daemon`, with url, port, token, pid and folder, until the test ends.

    Keywords become AGENTD_* settings, and `env` adds other variables. With `as_init` it is PID 1 of a
    throwaway root, with 1,024 descriptors; mark such a test `needs_namespaces`. `prepare` is shell
    that runs just before the daemon, in its folder and namespaces.
    """

    def start(bootstrap=True, env=None, as_init=False, prepare="", **settings):
        assert as_init or "repair_identity" not in settings, "identity repair would rewrite this machine's /etc"
        script = f'{THROWAWAY_ROOT if as_init else ""}{prepare}\nexec "$@"'
        wrapper = [*(UNSHARE if as_init else []), "sh", "-ec", script, "sh"]
        daemon = conformance.Daemon(conformance.AGENTD, wrapper, env, **settings)
        stack.callback(daemon.stop)
        stack.callback(daemon.cleanup.close)
        if as_init:
            daemon.pid = child_of(daemon.pid)
        if bootstrap:
            daemon.bootstrap()
        return daemon

    with contextlib.ExitStack() as stack:
        yield start


MAP_INDENT = " " * 4
PUBLIC_IN_PYTHON = {"_exit", "_getframe", "_asdict", "_field_defaults", "_fields", "_make", "_replace"}  # documented


def global_names(scope):
    """The module-level names that a scope, or any scope inside it, reads."""
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names.union(*map(global_names, scope.get_children()))


class Sections:
    """A source file, cut at its `# ── Name` banners. A section goes by its banner's line, and 0 is what precedes."""

    def __init__(self, path):
        source = Path(path).read_text(encoding="utf-8")
        self.tree = ast.parse(source)
        self.names = {}
        for number, line in enumerate(source.split("\n"), 1):
            if banner := re.match(r"# ── (.+?)(?: ─+)?$", line):
                self.names[number] = banner[1]
        assert self.names, "there are no banners"

        self.home = {}  # the section that defines each module-level name
        self.uses = []  # a statement, and a module-level name that it reads
        for node in self.tree.body:
            scope = symtable.symtable(ast.unparse(node), str(path), "exec")  # so that a local may share a later name
            for symbol in scope.get_symbols():
                if symbol.is_assigned() or symbol.is_imported():
                    self.home.setdefault(symbol.get_name(), self.around(node))
            self.uses += [(node, name) for name in global_names(scope)]

    def around(self, node):
        return max((line for line in self.names if line < node.lineno), default=0)

    def mapped(self):
        """The sections in the order of the opening map. A part's heading, which may share a name, is not one."""
        lines = [line for line in ast.get_docstring(self.tree).split("\n") if line.strip()]
        names = []
        for line, following in zip(lines, [*lines[1:], ""]):
            is_heading = not line.startswith(MAP_INDENT) and following.startswith(MAP_INDENT)
            name = re.split(r"\s{2,}", line.strip())[0]
            if name in self.names.values() and not is_heading:
                names.append(name)
        return names


def sections_use_only_those_above(path):
    """Assert that no `# ── Name` section uses a name from a later one, and that the opening map lists them in order."""
    sections = Sections(path)
    assert sections.mapped() == list(sections.names.values()), "the opening map is untrue"
    early = [
        f"line {node.lineno} uses {name}"
        for node, name in sections.uses
        if sections.home.get(name, 0) > sections.around(node)
    ]
    assert not early, f"used above the section that defines it: {sorted(early)}"


def is_private(name):
    is_dunder = name.startswith("__") and name.endswith("__")
    return name.startswith("_") and name != "_" and not is_dunder


def members_of(cls):
    """The names that a class's body defines, and those that its methods set on `self` or `cls`."""
    scope = symtable.symtable("\n".join(map(ast.unparse, cls.body)), cls.name, "exec")
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_assigned()}
    for node in ast.walk(cls):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and ast.unparse(node.value) in ("self", "cls"):
            names.add(node.attr)
    return names


def sections_keep_to_their_own_private_names(path):
    """Assert that no section uses another's module-level `_name`, or an `obj._member` that its own classes lack."""
    sections = Sections(path)
    breaches = []
    for node, name in sections.uses:
        if is_private(name) and name in sections.home and sections.home[name] != sections.around(node):
            breaches.append((node.lineno, f"uses {name}"))

    members = collections.defaultdict(set)
    for node in ast.walk(sections.tree):
        if isinstance(node, ast.ClassDef):
            members[sections.around(node)] |= members_of(node)
    for node in ast.walk(sections.tree):
        if not isinstance(node, ast.Attribute) or not is_private(node.attr) or node.attr in PUBLIC_IN_PYTHON:
            continue
        if node.attr not in members[sections.around(node)]:
            breaches.append((node.lineno, f"touches {ast.unparse(node)}"))

    listing = "\n".join(f"line {line} {breach}" for line, breach in sorted(breaches))
    assert not breaches, f"private to another section:\n{listing}"
