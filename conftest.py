"""What the test files share: real daemons, marks for what a machine may lack, and the rule on sections."""

import ast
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


def global_names(scope):
    """The module-level names that a scope, or any scope inside it, reads."""
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names.union(*map(global_names, scope.get_children()))


def sections_use_only_those_above(path):
    """Assert that no `# ── Name` section uses a name from a later one, and that the opening map lists them in order."""
    source = Path(path).read_text(encoding="utf-8")
    tree = ast.parse(source)
    banners = [re.match(r"# ── (.+?)(?: ─+)?$", line) for line in source.split("\n")]
    starts = {number: found[1] for number, found in enumerate(banners, 1) if found}
    listed = [re.split(r"\s{2,}", line.strip())[0] for line in ast.get_docstring(tree).split("\n")]
    assert starts, "there are no banners"
    assert [name for name in listed if name in starts.values()] == list(starts.values()), "the opening map is untrue"
    home, uses = {}, []
    for node in tree.body:
        section = max((line for line in starts if line < node.lineno), default=0)
        scope = symtable.symtable(ast.unparse(node), str(path), "exec")  # so that a local may share a later name
        for symbol in scope.get_symbols():
            if symbol.is_assigned() or symbol.is_imported():
                home.setdefault(symbol.get_name(), section)
        uses += [(node.lineno, section, name) for name in global_names(scope)]
    early = [f"line {line} uses {name}" for line, section, name in uses if home.get(name, 0) > section]
    assert not early, f"used above the section that defines it: {sorted(early)}"
