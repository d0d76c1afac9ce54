"""The daemon's tests: every conformance check, then what a black box on one daemon cannot show."""

import ast
import base64
import builtins
import contextlib
import fcntl
import gzip
import http.server
import io
import itertools
import json
import os
import random
import re
import shutil
import signal
import socket
import ssl
import subprocess
import symtable
import sys
import tarfile
import threading
import time
import types
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import agentd
import conformance
from conformance import FRAMES, HOOKS, eventually, frame_data, has, link, member, raw_frames, read_reply, sync, tar_of
from conftest import global_names, needs_namespaces, needs_root, sections_use_only_those_above

HERE = Path(__file__).parent
MANUAL = (HERE / "docs/protocol.md").read_text(encoding="utf-8")
KIB, MIB = 1 << 10, 1 << 20
SEEDS = range(int(os.environ.get("FUZZ_SEEDS", "200")))  # raise it for a longer hunt


def run_script(name, *arguments, **env):
    argv, env = [sys.executable, str(HERE / name), *arguments], {"AWS_EC2_METADATA_DISABLED": "true", **env}
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=60)


def peak_memory(daemon):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[1]) * KIB


def descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.pid}/fd"))


def drafts(daemon):
    """The size of each file that the daemon has open in its folder. An unfinished upload has no name there."""
    sizes = []
    for fd in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if fd.readlink().parent == daemon.folder.resolve() and fd.is_file():
                sizes.append(fd.stat().st_size)
    return sizes


def run_quickly(daemon, script, **fields):
    return daemon.call("POST /v1/run", {"command": script, **fields}).json()


def all_frames(daemon, exec_id):
    return raw_frames(daemon.call(f"GET /v1/exec/{exec_id}/stream", headers=FRAMES).ok().body)


def begin(daemon, method, target, declared, sent):
    """A connection that has sent only part of its body."""
    connection = daemon.open()
    connection.sendall(daemon.head(method, target, {"Content-Length": declared}) + sent)
    return connection


def cut(connection):
    connection.shutdown(socket.SHUT_WR)
    return read_reply(connection)


def splits(data):
    """The data byte by byte, and in two at every boundary."""
    yield [data[at : at + 1] for at in range(len(data))]
    yield from ([data[:at], data[at:]] for at in range(1, len(data)))


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice((0, 1, 1, 1, 9))] = rng.choice((b"", b"\0", b"\xff", b"-", b"9", rng.randbytes(1)))
    return bytes(data)


# ── Conformance ─────────────────────────────────────────────────────────────────────────────────


@pytest.fixture(scope="module")
def shared():
    with conformance.started() as daemon:
        yield daemon


@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.body.__name__)
def test_conformance(check, shared):
    assert set(check.features) <= set(shared.features)
    try:
        conformance.perform(check, shared)
    except conformance.Skip as reason:
        pytest.skip(str(reason))


def test_conformance_skips_what_a_daemon_at_a_url_cannot_give(start_daemon, tmp_path):
    daemon = start_daemon(features="")
    (tmp_path / "token").write_text(daemon.token + "\n")
    target = ["--url", daemon.url, "--token-file", str(tmp_path / "token")]
    done = run_script("conformance.py", *target, "--json", "-k", "token")
    skips = {row["detail"] for row in json.loads(done.stdout)["checks"] if row["verdict"] == "skip"}
    assert done.returncode == 0 and len(skips) == 2 and "the daemon does not list the feature bedrock" in skips


def test_conformance_fails_a_daemon_that_breaks_a_rule(tmp_path):
    source = (HERE / "agentd.py").read_text(encoding="utf-8")
    (tmp_path / "broken.py").write_text(source.replace('404, "unknown_exec"', '400, "unknown_exec"'), encoding="utf-8")
    done = run_script("conformance.py", "--daemon", str(tmp_path / "broken.py"), "-k", "unknown_id")
    assert done.returncode == 1 and done.stdout.startswith("FAIL  an unknown id is 404")
    assert done.stdout.endswith("1 passed, 1 failed, 0 skipped\n")


# ── The source and the manual ───────────────────────────────────────────────────────────────────


@pytest.mark.parametrize("name", ["agentd.py", "conformance.py"])
def test_each_section_uses_only_those_above_it(name):
    sections_use_only_those_above(HERE / name)


@pytest.mark.parametrize(("listed", "body", "fault"), [("A\nB", "late", "uses late"), ("B\nA", "1", "opening map")])
def test_the_rule_on_sections_catches_a_breach(tmp_path, listed, body, fault):
    source = f'"""{listed}"""\n# ── A ──\ndef early():\n    return {body}\n# ── B ──\nlate = 1\n'
    (tmp_path / "a.py").write_text(source, encoding="utf-8")
    with pytest.raises(AssertionError, match=fault):
        sections_use_only_those_above(tmp_path / "a.py")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_manuals_curl_lines_succeed_and_reach_every_route(start_daemon, tmp_path):
    daemon = start_daemon(env={"AWS_ACCESS_KEY_ID": "AKIDEXAMPLE", "AWS_SECRET_ACCESS_KEY": "example"})
    script = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL))
    logged = 'curl() { command curl -qs -w "%{stderr}%{http_code} %{method} %{url}\\n" "$@"; }\n'
    logged += script.replace("-m 1", "-m 2")
    env = {"PATH": os.environ["PATH"], "URL": daemon.url, "TOKEN": daemon.token, "DIR": str(tmp_path)}
    calls = [
        line.split() for line in subprocess.run(logged, shell=True, env=env, capture_output=True).stderr.split(b"\n")
    ]
    assert [call for call in calls[:-1] if call[0] not in (b"101", b"200", b"204")] == []
    reached = {agentd.resolve(method.decode(), urlsplit(url.decode()).path)[0] for _, method, url in calls[:-1]}
    assert reached == set(agentd.ROUTES)
    assert (tmp_path / "big").read_text() == "abcdef"


def test_the_manual_states_every_route_field_feature_setting_and_limit(start_daemon):
    schema = start_daemon().call("GET /v1/schema").json()
    names = [*schema["features"], *schema["$defs"]["StartRequest"]["properties"]]
    names += [f"AGENTD_{name.upper()}" for name in vars(agentd.Settings) if name[0] != "_" and name != "load"]
    names += re.findall(r'Refusal\(\d+, "(\w+)"', (HERE / "agentd.py").read_text(encoding="utf-8"))
    for route in schema["routes"]:
        hook = route["path"].partition(HOOKS + "/")[2]
        names += [hook or f"{route['method']} {route['path']}", *route["query"]]
    assert [name for name in names if not re.search(f"`{re.escape(name)}[`=]", MANUAL)] == []
    rows = re.findall(r"^\| `(\w+)` \| (\d+) ?(\w*) \|", MANUAL.partition("\n## Limits")[2], re.MULTILINE)
    units = {"": 1, "KiB": KIB, "MiB": MIB, "GiB": KIB * MIB}
    assert {name: int(number) * units[unit] for name, number, unit in rows} == schema["limits"]


def without_types(source):
    """Before Python 3.10, `symtable` counts the names in annotations that are never evaluated."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            if getattr(node, field, None):
                setattr(node, field, ast.Constant(None))
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = [ast.Pass()]
    return ast.unparse(tree)


def test_the_supervisor_runs_without_the_rest_of_the_file_or_its_slow_imports():
    source = (HERE / "agentd.py").read_text(encoding="utf-8")
    part = "from __future__ import annotations\n" + source.split("# BEGIN SUPERVISOR")[1].split("# END SUPERVISOR")[0]
    script = "import sys; names = {}; exec(sys.stdin.buffer.read(), names); print(*names); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-I", "-S", "-c", script], input=part.encode(), capture_output=True)
    defined, modules = (set(line.split()) for line in done.stdout.decode().splitlines())
    needed = global_names(symtable.symtable(without_types(part), "supervisor", "exec"))
    borrowed = needed - defined - set(dir(builtins))
    assert not borrowed, "only annotations may borrow a name"
    assert modules.isdisjoint({"re", "typing", "enum", "json", "socket", "subprocess"})


# ── Routes, and the daemon's own bugs ───────────────────────────────────────────────────────────


@pytest.fixture
def start_patched(start_daemon, tmp_path, monkeypatch):
    """Start a daemon whose source has this text added just before the given line."""

    def start(line, added):
        source = (HERE / "agentd.py").read_text(encoding="utf-8")
        assert source.count(line) == 1
        (tmp_path / "patched.py").write_text(source.replace(line, added + line), encoding="utf-8")
        monkeypatch.setattr(conformance, "AGENTD", tmp_path / "patched.py")
        return start_daemon()

    return start


def logged_bug(daemon, message):
    def find():
        lines = daemon.log.read_text().split("\n")[:-1]
        return next((entry for entry in map(json.loads, lines) if entry["message"] == message), None)

    return eventually(find, f"the log says {message!r}")


def test_a_new_row_with_ids_in_its_path_is_all_that_a_route_needs(start_patched):
    rows = """
    Route("GET", "/v1/shell/{id}", lambda daemon, request, *ids: {"ids": ids}),
    Route("PUT", "/v1/shell/{id}", lambda daemon, request, *ids: {"put": ids}),
    Route("GET", "/v1/shell/{id}/job-2/{job}", lambda daemon, request, *ids: {"ids": ids}),
"""
    daemon = start_patched('    Route("GET", "/v1/procs"', rows)
    assert daemon.call("GET /v1/shell/a%2Fb").json() == {"ids": ["a/b"]}
    assert daemon.call("PUT /v1/shell/a").json() == {"put": ["a"]}
    assert daemon.call("GET /v1/shell/a/job-2/7").json() == {"ids": ["a", "7"]}
    assert daemon.call("POST /v1/shell/a").ok(405).headers["Allow"] == "GET, PUT"
    daemon.call("GET /v1/shell/a", headers={"Authorization": None}).ok(401)
    for path in ("/v1/shell", "/v1/shell/", "/v1/shell/a/", "/v1/shell/a/b", "/v1/shell//job-2/7"):
        assert daemon.call(f"GET {path}").ok(404).headers["agentd-error"] == "no_route"


def test_an_exact_path_wins_over_a_pattern_only_for_its_own_method():
    assert agentd.resolve("POST", "/v1/exec/start")[0].handler is agentd.start_exec
    assert agentd.resolve("GET", "/v1/exec/start")[1] == ["start"]
    assert agentd.resolve("GET", "/v1/exec/{id}")[1] == ["{id}"]


@pytest.mark.parametrize(
    ("line", "function", "message"),
    [
        ('    return {"default_user": default_user().text}', "discovery", "unexpected failure"),
        ("    text_errors = False\n    try:", "dispatch", "a connection failed"),
    ],
)
def test_a_bug_in_serving_a_request_is_logged_with_its_traceback(start_patched, line, function, message):
    daemon = start_patched(line, '    assert request.path != "/v1/discovery", "planted"\n')
    connection = daemon.open()
    connection.sendall(daemon.head("GET", "/v1/discovery"))
    if function == "discovery":
        assert b"planted" not in read_reply(connection).ok(500).body
    trace = logged_bug(daemon, message)["traceback"]
    assert f"in {function}\n" in trace and "AssertionError: planted" in trace
    has(run_quickly(daemon, "echo alive"), stdout="alive\n")


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        ("in_thread(lambda: 1 / 0)", "a thread failed"),
        ("daemon.reactor.after(0, lambda: 1 / 0)", "a reactor callback failed"),
        (
            "daemon.reactor.selector.select = lambda _: delattr(daemon.reactor.selector, 'select') or 1 / 0",
            "the reactor failed",
        ),
    ],
)
def test_a_bug_outside_a_request_is_logged_with_its_traceback_and_commands_still_run(start_patched, planted, message):
    daemon = start_patched("    wait_for_stop(stops)\n", f"    {planted}\n")
    entry = logged_bug(daemon, message)
    assert entry["error"] == "ZeroDivisionError" and "in <lambda>\n" in entry["traceback"]
    has(run_quickly(daemon, "echo alive"), stdout="alive\n")


@pytest.fixture
def short_of_threads(start_patched):
    """A daemon that can serve connections, but start no other thread once a file named `full` is in its folder."""
    failure = """    if os.path.exists("full"):\n        raise RuntimeError("can't start new thread")\n"""
    daemon = start_patched("    thread = threading.Thread(target=run, daemon=True)\n", failure)
    has(run_quickly(daemon, "touch full"), exit_code=0)
    return daemon


def test_a_deadline_and_a_reap_stop_a_command_that_has_taken_every_thread(short_of_threads):
    has(run_quickly(short_of_threads, "sleep 600", timeout_sec=0.05), timed_out=True, signal=signal.SIGKILL)
    result = run_quickly(short_of_threads, "sleep 600 & echo $!", reap_group_on_exit=True)
    assert result["exit_code"] == 0 and not agentd.find_process(int(result["stdout"]))


def test_a_start_that_fails_after_its_spawn_leaves_nothing_running(short_of_threads):
    daemon = short_of_threads
    daemon.call("POST /v1/run", {"command": ["sleep", "600"], "input_b64": "eA=="}).ok(500)
    assert not agentd.Census().by_parent.get(daemon.pid)
    has(daemon.call("GET /v1/health").json(), busy=False)


def test_a_bug_is_logged_even_if_traceback_cannot_be_imported(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "traceback", None)
    agentd.log_bug("planted", KeyError("key"))
    has(json.loads(capfd.readouterr().err), message="planted", error="KeyError", traceback="'key'")


# ── Settings ────────────────────────────────────────────────────────────────────────────────────


def test_a_setting_replaces_its_default_unless_it_is_unparseable(start_daemon):
    daemon = start_daemon(max_body_bytes=99, kill_grace_secs="nan", max_tar_members=-1, hook_handler_timeout_secs=99)
    has(daemon.limits, max_body_bytes=99, kill_grace_secs=10, max_tar_members=100_000, hook_handler_timeout_secs=55)
    assert json.loads(daemon.log.read_text().split("\n")[0])["address"] == "127.0.0.1"


@pytest.mark.parametrize("name", ["DROP_EXEC_CAPABILITIES", "TOKEN_FILE"])
def test_a_setting_that_cannot_be_honoured_stops_startup_with_one_line(name):
    done = run_script("agentd.py", AGENTD_PORT="0", **{f"AGENTD_{name}": "no-such-thing"})
    assert done.returncode == 1 and re.fullmatch(rf"agentd: .*({name}|no-such-thing).*\n", done.stderr)


def test_a_daemon_that_is_not_pid_1_refuses_to_power_off_and_health_says_so(shared):
    shared.try_start(["true"], poweroff_on_exit=True).refused(400, "poweroff_unavailable")
    assert shared.call("GET /v1/health").headers["microvm-poweroff-on-exit"] == "0"


def test_a_token_file_bootstraps_even_with_a_bom_and_crlf(start_daemon, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    daemon = start_daemon(bootstrap=False, token_file=tmp_path / "token")
    daemon.hook("run", agent_token=daemon.token).ok(409)
    daemon.token = "from-file"
    assert daemon.sh("pwd") == f"{daemon.folder}\n"
    has(daemon.health(), identity_repaired=False)


def test_a_hook_from_a_browser_is_refused(start_daemon):
    daemon = start_daemon(bootstrap=False)
    daemon.call(f"POST {HOOKS}/run", {"runHookPayload": '{"agent_token": "x"}'}, {"Origin": "null"}).ok(403)
    has(daemon.health(), bootstrapped=False, hooks=[])
    has(json.loads(daemon.log.read_text().splitlines()[-1]), message="hook refused", hook="run", peer="127.0.0.1")


def test_a_hook_from_outside_loopback_is_refused_and_logged_with_its_address(capfd):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        request = agentd.Request(agentd.Peer(theirs, None, "192.0.2.7"), "POST", f"{HOOKS}/ready", "HTTP/1.1", {})
        agentd.dispatch(agentd.Daemon(), request)
        read_reply(ours).ok(403)
    has(json.loads(capfd.readouterr().err), level="warn", message="hook refused", hook="ready", peer="192.0.2.7")


def test_a_stop_signal_ends_the_commands_and_leaves_no_scratch_file(start_daemon):
    daemon = start_daemon()
    daemon.write("f", b"part", upload="u", more="true")
    group = daemon.procs(daemon.try_start("seq 200000; sleep 600").json()["exec_id"])["pgid"]
    eventually(lambda: os.listdir(daemon.spool), "output spools")
    os.kill(daemon.pid, signal.SIGTERM)
    assert daemon.process.wait(60) == 0
    assert os.listdir(daemon.spool) == os.listdir(daemon.folder) == []
    eventually(lambda: not agentd.find_process(group), "the command is gone")


@pytest.mark.parametrize("is_for_this_python", [True, False])
def test_a_daemon_that_compiled_itself_in_place_serves_with_any_python(tmp_path, is_for_this_python):
    program = tmp_path / "agentd"
    shutil.copy(agentd.__file__, program)
    subprocess.run([sys.executable, program, "compile", program], check=True)
    with zipfile.ZipFile(program) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert members["__main__.py"] == Path(agentd.__file__).read_bytes()
    if is_for_this_python:
        members["__main__.py"] = b"raise SystemExit('the source was compiled')"
    else:
        members["__main__.pyc"] = b"\0\0" + members["__main__.pyc"][2:]
    with zipfile.ZipFile(program, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    daemon = conformance.Daemon(program, wrapper=[sys.executable])
    try:
        daemon.bootstrap()
        assert daemon.run(["echo", "served"])["stdout"] == "served\n"
    finally:
        daemon.stop()


# ── Limits ──────────────────────────────────────────────────────────────────────────────────────


def test_each_limit_on_size_is_refused_and_the_daemon_keeps_serving(start_daemon):
    sizes = {"max_body_bytes": 9000, "max_json_bytes": 3000, "max_header_bytes": 2000, "max_manifest_bytes": 100}
    daemon = start_daemon(max_tar_members=2, max_tar_bytes=1000, **sizes)
    daemon.sh("mkdir many big; touch many/a many/b many/c; seq 1000 >big/f")
    root = str(daemon.folder / "root")
    daemon.call("PUT /v1/fs/file", bytes(9001), path="f").ok(413)
    daemon.call("PUT /v1/fs/file", gzip.compress(bytes(9001)), {"Content-Encoding": "gzip"}, path="f").ok(413)
    daemon.call("PUT /v1/fs/file", b"x", {"Content-Encoding": "br"}, path="f").ok(415)
    daemon.try_start("#" * 3000).refused(413, "too_large")
    daemon.try_start(["true"], deep=json.loads("[" * 32 + "]" * 32)).refused(400, "malformed_request")
    daemon.call("POST /v1/exec/start", b"[" * 2999).refused(400, "malformed_request")
    daemon.call("GET /v1/health", headers={"Padding": "x" * 2000}).refused(431, "too_large")
    daemon.call("PUT /v1/fs/tar", tar_of(*map(member, "abc")), path=root).ok(413)
    daemon.call("PUT /v1/fs/tar", tar_of(member("a", bytes(1001))), path=root).ok(413)
    daemon.call("POST /v1/sync", b" " * 101, path=root).refused(413, "too_large")
    for route, path in (("GET /v1/fs/tar", "many"), ("GET /v1/fs/tar", "big"), ("GET /v1/fs/list", "many")):
        daemon.call(route, path=path).ok(413)
    daemon.write("f", bytes(9000))
    assert daemon.sh("ls -A") == "big\nf\nmany\nroot\n"


def test_an_unauthorized_body_past_the_drain_limit_closes_its_connection(start_daemon):
    reply = start_daemon(max_drain_bytes=10).call("POST /v1/run", bytes(11), {"Authorization": None})
    assert (reply.status, reply.headers["Connection"]) == (401, "close")


def test_a_stalled_peer_is_cut_off(start_daemon):
    waits = dict.fromkeys(("header_timeout_secs", "hook_body_timeout_secs", "idle_timeout_secs"), 1)
    daemon = start_daemon(send_timeout_secs=1, **waits)
    run_quickly(daemon, "truncate -s 1G big")
    silent, headless, deaf = daemon.open(), daemon.open(), begin(daemon, "GET", "/v1/fs/file?path=big", 0, b"")
    headless.sendall(b"GET /v1/health HTTP/1.1\r\n")
    stalled = [begin(daemon, "POST", f"{HOOKS}/resume", 9, b"x"), begin(daemon, "PUT", "/v1/fs/file?path=f", 9, b"x")]
    assert [read_reply(connection).status for connection in (headless, *stalled)] == [408] * 3
    assert silent.recv(1) == b"" and deaf.recv(12) == b"HTTP/1.1 200"
    table = Path(f"/proc/{daemon.pid}/fd")
    eventually(lambda: not any(os.path.isfile(fd) and int(fd.name) > 2 for fd in table.iterdir()), "it gives up")
    assert os.listdir(daemon.folder) == ["big"]


def test_past_the_connection_limit_hooks_answer_and_only_an_idle_one_makes_room(start_daemon, tmp_path):
    (tmp_path / "token").write_text("t")
    daemon = start_daemon(bootstrap=False, token_file=tmp_path / "token", max_connections=2)
    daemon.token = "t"
    busy = [begin(daemon, "PUT", f"/v1/fs/file?path={name}", 2, b"x") for name in "ab"]
    eventually(lambda: len(drafts(daemon)) == 2, "both uploads begin")
    daemon.call("GET /v1/procs").refused(429, "busy")
    daemon.hook("suspend").ok()
    has(daemon.health(), bootstrapped=True)
    busy[0].sendall(b"y")
    read_reply(busy[0]).ok(204)
    eventually(lambda: daemon.call("GET /v1/procs").status == 200, "the idle connection makes room")
    assert busy[0].recv(1) == b""
    busy[1].sendall(b"y")
    read_reply(busy[1]).ok(204)


def test_past_the_limit_on_running_commands_only_a_repeat_is_taken(start_daemon):
    daemon = start_daemon(max_running_execs=1)
    exec_id = daemon.start(["sleep", "600"])
    daemon.try_start(["true"]).refused(429, "busy")
    daemon.try_start(["true"], exec_id=exec_id).ok()


@pytest.mark.parametrize("limit", [{"max_unacked_execs": 1}, {"max_unacked_memory_bytes": 4}])
def test_unacked_output_is_never_dropped_to_make_room(start_daemon, limit):
    daemon = start_daemon(**limit)
    daemon.wait(exec_id := daemon.start("echo kept"))
    daemon.try_start(["true"]).refused(429, "too_many_unacked")
    assert daemon.finish(exec_id)["stdout"] == "kept\n"
    eventually(lambda: daemon.try_start(["true"]).status == 200, "there is room again")


@pytest.mark.parametrize("limit", [{"exec_ttl_secs": 0.1}, {"max_acked_execs": 0}, {"max_acked_bytes": 1}])
def test_an_acked_command_is_forgotten_with_its_spool_unless_its_group_lives(start_daemon, limit):
    daemon = start_daemon(**limit)
    daemon.finish(survivor := daemon.start("sleep 600 >/dev/null 2>&1 &"))
    exec_id = daemon.run("seq 100000")["exec_id"]
    eventually(lambda: daemon.call(f"GET /v1/exec/{exec_id}").status == 404, "it is forgotten")
    eventually(lambda: not os.listdir(daemon.spool), "its spool is removed")
    assert len(daemon.procs(survivor)["pids"]) == 1


def test_an_idle_upload_is_discarded_and_frees_its_place(start_daemon):
    daemon = start_daemon(max_open_uploads=1, upload_ttl_secs=0.1)
    held = begin(daemon, "PUT", "/v1/fs/file?path=f&upload=u&more=true", 9, b"x")
    eventually(lambda: any(drafts(daemon)), "the upload begins")
    daemon.call("PUT /v1/fs/file", b"x", path="g", upload="v").ok(429)
    cut(held).ok(400)
    eventually(lambda: not drafts(daemon), "it is discarded")
    daemon.call("PUT /v1/fs/file", b"x", path="f", upload="u", offset=1).ok(410)
    daemon.write("g", b"x", upload="v")


def test_pipes_held_by_background_children_leave_descriptors_for_everything_else(start_daemon):
    daemon = start_daemon(prepare="ulimit -n 128")
    assert {daemon.try_start("sleep 600 &").status for _ in range(70)} == {200, 429}
    uploads = [begin(daemon, "PUT", f"/v1/fs/file?path={name}", 2, b"x") for name in "abcde"]
    eventually(lambda: len(drafts(daemon)) == 5, "five uploads begin")
    has(daemon.health(), bootstrapped=True)
    assert [cut(connection).status for connection in uploads] == [400] * 5


def test_memory_stays_under_64_mib_with_1000_unacked_commands_and_a_gzip_bomb(start_daemon):
    daemon = start_daemon(max_body_bytes=100 * MIB, disk_reserve_bytes=0)
    before, command = descriptors(daemon), ["head", "-c", "8000", "/dev/zero"]  # the most that stays in memory
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: daemon.try_start(command).ok(), range(1000)))
    eventually(lambda: not daemon.health()["busy"], "they finish")
    deflater = zlib.compressobj(1, wbits=31)
    bomb = b"".join(deflater.compress(bytes(MIB)) for _ in range(101)) + deflater.flush()
    for route in ("PUT /v1/fs/tar", "POST /v1/run"):
        daemon.call(route, bomb, {"Content-Encoding": "gzip"}, path=daemon.folder).ok(413)
    assert daemon.health()["execs"] == 1000 and peak_memory(daemon) < 64 * MIB
    eventually(lambda: descriptors(daemon) <= before, "no descriptor is held")


# ── Output ──────────────────────────────────────────────────────────────────────────────────────


@pytest.mark.parametrize("limit", [{"max_spool_bytes": 300_000}, {"disk_reserve_bytes": 2**62}])
def test_output_past_the_spool_keeps_its_end_and_marks_the_gap(start_daemon, limit):
    daemon, whole = start_daemon(**limit), "".join(f"{n + 1}\n" for n in range(400_000)).encode() + b"FATAL\n"
    daemon.wait(exec_id := daemon.start("seq 400000; echo FATAL"))
    frames = all_frames(daemon, exec_id)
    gap = json.loads(frame_data(frames, agentd.GAP))
    assert frame_data(frames) == whole[: gap["from"]] + whole[gap["to"] :]
    assert len(whole) - gap["to"] >= 250 * KIB and bool(gap["from"]) == ("max_spool_bytes" in limit)
    assert json.loads(frames[-1][1])["truncated"]


def test_with_no_descriptor_to_spare_deleting_a_spool_loses_only_what_was_in_it_and_is_told(start_daemon):
    daemon = start_daemon(prepare="ulimit -n 64")
    for _ in range(64 // 8):
        daemon.wait(daemon.start("seq 10000"))
    daemon.wait(exec_id := daemon.start(f"yes a | head -c 500000; rm {daemon.spool}/.a*; yes b | head -c 2000000"))
    frames = all_frames(daemon, exec_id)
    assert frames[0][0] == agentd.GAP and frame_data(frames).endswith(b"b\n" * 1_000_000)
    daemon.wait(later := daemon.start("seq 100000"))
    daemon.sh(f"rm {daemon.spool}/.a*")
    assert daemon.finish(later)["truncated"]


def test_a_run_repeated_after_its_ack_says_that_its_output_is_no_longer_whole(shared):
    exec_id = shared.run("seq 300000")["exec_id"]
    eventually(lambda: next(shared.events(exec_id))[0] == "gap", "the output is released")
    has(run_quickly(shared, "true", exec_id=exec_id), phase="acked", truncated=True)


def test_what_a_command_wrote_is_read_even_if_its_linger_ends_first():
    reactor = agentd.Reactor()  # never run, as if it were starved
    entry = agentd.Exec(reactor, agentd.check_start({"exec_id": "x", "command": []}), lambda _: None)
    entry.start(agentd.Launch(["/bin/echo", "hi"], {}, None, agentd.find_account(None, None, False)), False, None)
    os.waitpid(entry.family.leader, 0)
    entry._exited(0)
    entry._linger_over()
    has(json.loads(b"".join(agentd.result_json(entry, "exited"))), stdout="hi\n", writers_may_be_alive=False)


def test_a_background_writer_lives_on_after_the_result(start_daemon):
    daemon = start_daemon()
    script = "(until [ -e go ]; do sleep .01; done; seq 100000 && touch survived) & echo hi"
    has(run_quickly(daemon, script, linger_sec=0.05), stdout="hi\n", writers_may_be_alive=True)
    (daemon.folder / "go").touch()
    eventually((daemon.folder / "survived").exists, "the writer finishes")


def test_a_run_without_an_id_is_acked_even_if_its_caller_leaves(start_daemon):
    daemon, body = start_daemon(), b'{"command": "until [ -e go ]; do sleep .01; done"}'
    connection = begin(daemon, "POST", "/v1/run", len(body), body)
    connection.shutdown(socket.SHUT_WR)
    assert connection.recv(1) == b""
    (daemon.folder / "go").touch()
    exec_id = daemon.call("GET /v1/procs").json()["procs"][0]["exec_id"]
    eventually(lambda: daemon.call(f"GET /v1/exec/{exec_id}").json()["phase"] == "acked", "it is acked")


def test_time_spent_frozen_does_not_count_against_a_deadline(start_daemon):
    daemon = start_daemon()
    exec_id = daemon.start(["cat"], stdin=True, timeout_sec=2)
    os.kill(daemon.pid, signal.SIGSTOP)
    time.sleep(2.2)
    os.kill(daemon.pid, signal.SIGCONT)
    daemon.call(f"POST /v1/exec/{exec_id}/stdin", {"signal": "eof"}).ok()
    has(daemon.finish(exec_id), timed_out=False, exit_code=0)


def test_the_suspend_hook_ends_a_stream_without_an_exit(start_daemon):
    daemon = start_daemon()
    events = daemon.events(daemon.start("echo a; sleep 600"))
    assert next(events)[0] == "output"
    daemon.hook("suspend").ok()
    assert list(events) == []


def test_a_command_starts_with_no_signal_blocked(shared):
    assert shared.run(["grep", "SigBlk", "/proc/self/status"])["stdout"].split() == ["SigBlk:", "0" * 16]


def test_a_failed_spawn_names_its_cause(start_daemon):
    daemon = start_daemon()
    daemon.write("plain", b"")
    for argv, cwd, cause in (
        (["nope"], None, "no such"),
        (["./plain"], None, "executable"),
        (["true"], "x", "directory"),
    ):
        assert cause in daemon.try_start(argv, cwd=cwd).ok(500).body.decode()


# ── Slow readers ────────────────────────────────────────────────────────────────────────────────

LOUD = "seq 3000000"  # 23 MB, which is more than sockets hold
NO_ROOM = [{"max_spool_bytes": MIB}, {"disk_reserve_bytes": 2**62}]


@pytest.fixture(scope="module")
def loud_output():
    return subprocess.check_output(LOUD.split())


def open_frames(daemon, exec_id, offset=0, **start):
    """A stream that nobody reads yet. With a start request, it is the command's first."""
    connection = daemon.open()
    body = json.dumps({"exec_id": exec_id, **start}).encode() if start else b""
    method, path = ("POST", "/v1/run") if start else ("GET", f"/v1/exec/{exec_id}/stream")
    connection.sendall(
        daemon.head(method, f"{path}?offset={offset}&heartbeat_ms=50", {"Content-Length": len(body), **FRAMES}) + body
    )
    assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
    return connection


def read_to_exit(connection):
    """The stdout, the gaps and the exit."""
    frames = raw_frames(read_reply(connection).body)
    gaps = [json.loads(data) for kind, data in frames if kind == agentd.GAP]
    return frame_data(frames), gaps, json.loads(frames[-1][1])


def phase_of(daemon, exec_id):
    return daemon.call(f"GET /v1/exec/{exec_id}").json()["phase"]


@pytest.mark.parametrize("limit", NO_ROOM)
def test_a_paused_reader_holds_the_command_and_its_deadline_and_gets_every_byte(start_daemon, limit, loud_output):
    daemon = start_daemon(reconnect_window_bytes=MIB, send_timeout_secs=0.1, reader_grace_secs=0.1, **limit)
    before = peak_memory(daemon)
    reader = open_frames(daemon, "x", command=LOUD, timeout_sec=2)
    time.sleep(2.2)
    assert phase_of(daemon, "x") == "running"
    output, gaps, end = read_to_exit(reader)
    assert (output == loud_output, gaps, end["exit_code"], end["timed_out"]) == (True, [], 0, False)
    assert sum(path.stat().st_size for path in daemon.spool.iterdir()) <= MIB
    assert peak_memory(daemon) - before < 12 * MIB


@needs_namespaces
@pytest.mark.parametrize("filler", ["cat /dev/zero >filler 2>&- || :", ":"], ids=["full", "filling"])
def test_a_reader_gets_every_byte_when_the_disk_has_no_room_at_all(start_daemon, filler, loud_output):
    prepare = f'mount -t tmpfs -o size=2m tmpfs "$PWD"; cd "$PWD"; {filler}'
    daemon = start_daemon(as_init=True, prepare=prepare, disk_reserve_bytes=0, spool_dir=".", reconnect_window_bytes=0)
    output, gaps, _ = read_to_exit(open_frames(daemon, "x", command=LOUD))
    assert (output == loud_output, gaps) == (True, [])


def test_the_linger_stands_still_while_a_reader_holds_a_background_writer(start_daemon):
    daemon = start_daemon(max_spool_bytes=MIB)
    reader = open_frames(daemon, "x", command="head -c 9000000 /dev/zero &", linger_sec=1)
    time.sleep(1.2)
    output, gaps, end = read_to_exit(reader)
    assert (len(output), gaps, end["writers_may_be_alive"]) == (9_000_000, [], False)


def test_a_deadline_still_comes_after_the_command_was_held(start_daemon):
    reader = open_frames(start_daemon(max_spool_bytes=MIB), "x", command=f"{LOUD}; sleep 600", timeout_sec=0.5)
    time.sleep(0.3)
    assert read_to_exit(reader)[2]["timed_out"]


@pytest.mark.parametrize("limit", NO_ROOM)
def test_a_reader_that_is_cut_gets_what_was_sent_but_never_arrived(start_daemon, limit, loud_output):
    daemon = start_daemon(reconnect_window_bytes=12 * MIB, **limit)
    reader = open_frames(daemon, "x", command=LOUD)
    time.sleep(0.2)
    reader.close()
    time.sleep(0.3)
    output, gaps, _ = read_to_exit(open_frames(daemon, "x", offset=5))
    assert (output == loud_output[5:], gaps) == (True, [])


def test_a_cut_loses_nothing_however_well_the_output_compresses(start_daemon):
    daemon = start_daemon(disk_reserve_bytes=2**62)
    daemon.call(
        "POST /v1/exec/start", {"exec_id": "x", "command": f"head -c {48 * MIB} /dev/zero"}, await_reader="true"
    ).ok()
    with daemon.open() as reader:
        reader.sendall(daemon.head("GET", "/v1/exec/x/stream", {"agentd-accept-encoding": "gzip-members", **FRAMES}))
        time.sleep(1)
        assert b"gzip-members\r\n" in reader.recv(KIB)
    output, gaps, _ = read_to_exit(open_frames(daemon, "x"))
    assert (len(output), gaps) == (48 * MIB, [])


def test_an_awaited_reader_that_never_comes_does_not_hold_the_command_for_ever(start_daemon):
    daemon = start_daemon(max_spool_bytes=MIB, reader_grace_secs=0.1)
    daemon.call("POST /v1/exec/start", {"exec_id": "x", "command": LOUD}, await_reader="true").ok()
    eventually(lambda: phase_of(daemon, "x") == "exited", "it runs to its end")


@pytest.mark.parametrize("leaves", [True, False])
def test_a_reader_that_leaves_or_never_reads_again_does_not_hold_the_command_for_ever(start_daemon, leaves):
    patience = 3600 if leaves else 0.1
    daemon = start_daemon(max_spool_bytes=MIB, reader_grace_secs=0.1, stream_send_timeout_secs=patience)
    reader = open_frames(daemon, "x", command=LOUD)
    if leaves:
        reader.close()
    eventually(lambda: phase_of(daemon, "x") == "exited", "it runs to its end")


def test_an_idle_reader_is_passed_over_when_another_waits_and_is_told(start_daemon, loud_output):
    daemon = start_daemon(max_spool_bytes=MIB, reconnect_window_bytes=MIB, reader_grace_secs=0.3)
    idle = open_frames(daemon, "x", command=f"cat; {LOUD}", stdin=True)
    eager = open_frames(daemon, "x")
    daemon.call("POST /v1/exec/x/stdin", {"signal": "eof"}).ok()
    output, gaps, _ = read_to_exit(eager)
    assert (output == loud_output, gaps) == (True, [])
    output, gaps, _ = read_to_exit(idle)
    assert gaps and len(output) + sum(gap["to"] - gap["from"] for gap in gaps) == len(loud_output)


def test_a_client_that_writes_all_of_stdin_before_it_reads_is_not_deadlocked(start_daemon):
    daemon = start_daemon(max_spool_bytes=MIB, reader_blocking_stdin_secs=0.1, stdin_write_timeout_secs=30)
    reader = open_frames(daemon, "x", command=["cat"], stdin=True)
    for index in range(16):
        daemon.call("POST /v1/exec/x/stdin", bytes(MIB), offset=index * MIB, eof=str(index == 15).lower()).ok()
    has(read_to_exit(reader)[2], exit_code=0, offset=16 * MIB)


def test_a_held_command_that_is_killed_ends_without_waiting_for_its_reader(start_daemon):
    daemon = start_daemon(max_spool_bytes=MIB)
    reader = open_frames(daemon, "x", command=["yes"])
    time.sleep(0.2)
    has(daemon.call("POST /v1/exec/x/kill").json(), killed=True)
    eventually(lambda: phase_of(daemon, "x") == "exited", "it ends")
    output, gaps, end = read_to_exit(reader)
    assert (len(output), gaps) == (end["offset"], [])


def test_an_ack_takes_nothing_from_a_reader_that_is_still_attached(start_daemon, loud_output):
    daemon = start_daemon()
    reader = open_frames(daemon, "x", command=LOUD)
    daemon.finish("x")
    output, gaps, _ = read_to_exit(reader)
    assert (output == loud_output, gaps) == (True, [])
    eventually(lambda: all_frames(daemon, "x")[0][0] == agentd.GAP, "the output is then released")


def test_deleting_the_spools_folder_loses_nothing(start_daemon):
    daemon = start_daemon()
    daemon.wait(first := daemon.start(f"yes | head -c 500000; rm -r {daemon.spool}; yes | head -c 500000"))
    for exec_id in (first, daemon.start("yes | head -c 1000000")):
        result = daemon.finish(exec_id)
        assert (len(result["stdout"]), result["truncated"]) == (1_000_000, False)


@needs_namespaces
@pytest.mark.parametrize("folder", ["/var/spool/agentd", "/var/tmp"])
def test_the_spool_is_outside_tmp_even_where_its_own_folder_cannot_be_made(start_daemon, folder):
    prepare = "mount -t tmpfs tmpfs /var; mkdir /var/tmp /var/spool"
    if folder == "/var/tmp":
        prepare += "; mount -t tmpfs -o ro tmpfs /var/spool"
    daemon = start_daemon(as_init=True, prepare=prepare, spool_dir=None, disk_reserve_bytes=0)
    daemon.wait(daemon.start("seq 100000"))
    assert os.path.dirname(daemon.sh("find /var -name '*.spool'")) == folder


def test_whatever_readers_do_a_spool_stays_bounded_and_gives_each_every_byte(monkeypatch, tmp_path):
    monkeypatch.setattr(agentd.Spool, "BLOCK", 64)
    monkeypatch.setattr(agentd.SETTINGS, "spool_dir", str(tmp_path))
    monkeypatch.setattr(agentd.SETTINGS, "reconnect_window_bytes", 4 * 64)
    for seed in SEEDS:
        rng = random.Random(seed)
        monkeypatch.setattr(agentd.SETTINGS, "max_spool_bytes", cap := rng.choice((0, 100, 1000)))
        spool, written = agentd.Spool(), b""
        received = {agentd.Cursor(0): b"" for _ in range(rng.randint(1, 3))}
        spool.readers.update(received)
        for _ in range(200):
            monkeypatch.setattr(agentd.SETTINGS, "disk_reserve_bytes", rng.choice((0, 2**62)))
            if rng.random() < 0.4 and not spool.is_full:
                spool.append(agentd.STDOUT, data := rng.randbytes(rng.randint(1, 100)))
                written += data
            reader = rng.choice(list(received))
            if rng.random() < 0.7:
                received[reader] += b"".join(data for _, _, data in spool.read(reader))
                spool.make_room()
            assert received[reader] == written[: reader.offset], seed
            assert spool.resident <= 10 and spool.on_disk <= 2 * cap + 64, seed
            assert not spool.is_full or min(reader.offset for reader in received) < spool.end, seed
        spool.keep_last(0)
    assert not os.listdir(tmp_path)


# ── Descendants ─────────────────────────────────────────────────────────────────────────────────

SLEEPER = """sh -c 'echo $$ >>pids; exec sleep 600' >/dev/null 2>&1"""
ESCAPES = [
    f"timeout 600 {SLEEPER} &",  # another group
    f"setsid {SLEEPER} &",
    f"(setsid env -i {SLEEPER} &)",  # an orphan, with nothing of ours in its environment
]
UNTIL_ALL_SLEEP = f'until [ "$(wc -l <pids)" = {len(ESCAPES)} ]; do sleep .01; done'
SCATTER = "\n".join([": >pids", *ESCAPES, UNTIL_ALL_SLEEP])


def scattered(daemon, count=None):
    """The pids of the sleepers, once all have started."""
    path = daemon.folder / "pids"
    eventually(lambda: path.exists() and path.read_text().count("\n") == (count or len(ESCAPES)), "they start")
    return set(map(int, path.read_text().split()))


def alive(pids):
    return set(filter(agentd.find_process, pids))


def test_procs_and_kill_cover_a_commands_descendants_and_no_others(start_daemon):
    daemon = start_daemon(max_acked_execs=0)
    daemon.finish(bystander := daemon.start(SCATTER))
    spared = scattered(daemon)
    daemon.finish(exec_id := daemon.start(SCATTER))
    pids = scattered(daemon)
    listed = set(daemon.procs(exec_id)["pids"])
    assert pids <= listed and not listed & spared
    has(daemon.call(f"POST /v1/exec/{exec_id}/kill").json(), killed=True)
    assert (alive(listed), alive(spared)) == (set(), spared)
    assert spared <= set(daemon.procs(bystander)["pids"])


def test_reap_stops_every_descendant_before_the_result(start_daemon):
    daemon = start_daemon()
    has(daemon.run(SCATTER, reap_group_on_exit=True), exit_code=0)
    assert not alive(scattered(daemon))


def test_a_deadline_stops_every_descendant_even_those_that_ignore_sigterm(start_daemon):
    daemon = start_daemon(kill_grace_secs=0.1)
    has(daemon.run(f"trap '' TERM; {SCATTER}; sleep 600", timeout_sec=1), timed_out=True)
    assert not alive(map(int, (daemon.folder / "pids").read_text().split()))


@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit")
def test_a_descendant_that_sheds_its_mark_is_found_by_its_session_or_its_parent(start_daemon):
    daemon, unmarked = start_daemon(kill_grace_secs=0.1), "prlimit --locks=unlimited"
    stubborn = SLEEPER.replace("echo", 'trap "" TERM; echo')
    exec_id = daemon.start(f"({unmarked} timeout 600 {SLEEPER} &); {unmarked} setsid {stubborn} & wait")
    pids = scattered(daemon, 2)
    daemon.call(f"POST /v1/exec/{exec_id}/kill").ok()
    assert not alive(pids)


def test_a_pid_that_another_process_has_taken_is_not_signalled():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        family = agentd.Family(stranger.pid, mark=1)
        family.leader_exited = True
        family.known = {agentd.find_process(stranger.pid)._replace(started=0)}
        assert not any(process.send(signal.SIGKILL) for process in family.known)
        assert not family.stop(0)
    assert stranger.returncode == 0


def test_a_daemon_that_stops_kills_what_its_commands_and_terminals_left(start_daemon):
    daemon = start_daemon()
    daemon.sh(SCATTER)
    scattered(daemon)
    daemon.websocket("/v1/pty", shell="sh").send(f"(setsid {SLEEPER} &)\n".encode())
    pids = scattered(daemon, len(ESCAPES) + 1)
    os.kill(daemon.pid, signal.SIGTERM)
    assert (daemon.process.wait(60), alive(pids)) == (0, set())


@needs_namespaces
def test_a_hook_handler_that_runs_out_of_time_is_killed_with_its_descendants(start_daemon):
    prepare = """mkdir -p /etc/agentd/hooks.d; (cd /etc/agentd/hooks.d
        printf '#!/bin/sh\\n(setsid sleep 600 &); sleep 600' >suspend; chmod +x suspend)"""
    daemon = start_daemon(as_init=True, prepare=prepare, hook_handler_timeout_secs=1)
    daemon.hook("suspend").ok()
    eventually(lambda: [*filter(str.isdigit, os.listdir(f"/proc/{daemon.pid}/root/proc"))] == ["1"], "none is left")


@pytest.mark.skipif((3, 10) <= sys.version_info < (3, 11, 5), reason="its vfork stops every thread until the exec")
def test_a_start_that_hangs_holds_up_no_other_and_shares_no_mark(start_daemon, tmp_path):
    daemon = start_daemon(kill_grace_secs=0.1)
    program = shutil.copy(shutil.which("sh"), tmp_path / "sh")
    request = {"exec_id": "hung", "command": [str(program), "-c", "sleep 600"]}
    with ThreadPoolExecutor() as pool, open(program) as leased:
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)  # whoever opens it now waits until it is closed
        hung = pool.submit(daemon.call, "POST /v1/exec/start", request)
        eventually(lambda: fcntl.fcntl(leased, fcntl.F_GETLEASE) != fcntl.F_WRLCK, "its exec waits")
        other = daemon.start(SCATTER)
        pids = scattered(daemon)
        assert not hung.done()
    hung.result().ok()
    has(daemon.call("POST /v1/exec/hung/kill").json(), killed=True)
    assert alive(pids) == pids
    daemon.call(f"POST /v1/exec/{other}/kill").ok()
    assert not alive(pids)


# ── PID 1 ───────────────────────────────────────────────────────────────────────────────────────


@needs_namespaces
def test_as_pid_1_every_status_is_kept_and_no_zombie_stays(start_daemon):
    daemon = start_daemon(as_init=True)
    assert daemon.sh("echo $PPID; ulimit -n") == "1\n1024\n"
    with ThreadPoolExecutor(200) as pool:
        codes = list(pool.map(lambda _: run_quickly(daemon, "sleep .01 & exit 7")["exit_code"], range(200)))
    assert codes == [7] * 200
    eventually(lambda: [*filter(str.isdigit, os.listdir(f"/proc/{daemon.pid}/root/proc"))] == ["1"], "all are reaped")


@needs_namespaces
def test_as_pid_1_only_a_signal_from_outside_stops_it(start_daemon):
    daemon = start_daemon(as_init=True)
    # It waits on stdin because a signal that lands during a spawn is ignored without a line in the log.
    exec_id = daemon.start("cat; for name in TERM INT HUP QUIT USR1 KILL; do kill -s $name 1; done", stdin=True)
    daemon.call(f"POST /v1/exec/{exec_id}/stdin", {"signal": "eof"}).ok()
    has(daemon.finish(exec_id), exit_code=0)
    eventually(lambda: "ignored a stop signal" in daemon.log.read_text(), "the signal is noticed")
    assert daemon.sh("echo alive") == "alive\n"
    daemon.cleanup.close()
    os.kill(daemon.pid, signal.SIGTERM)
    assert daemon.process.wait(60) == 0


@needs_namespaces
def test_as_pid_1_the_winning_run_hook_repairs_identity_once(start_daemon):
    prepare = "echo old >/etc/machine-id; mkdir /var/lib/systemd; : >/var/lib/systemd/random-seed"
    daemon = start_daemon(bootstrap=False, as_init=True, prepare=prepare, repair_identity=None)
    has(daemon.health(), identity_repaired=False, identity_steps=[])
    daemon.bootstrap()
    assert [step["outcome"] for step in daemon.health()["identity_steps"]] == ["repaired"] * 4 + ["not_applicable"]
    show = "cat /etc/machine-id /proc/sys/kernel/hostname /proc/sys/kernel/random/boot_id; ls /var/lib/systemd"
    machine, host, boot = identity = daemon.sh(show).split()
    assert re.fullmatch("[0-9a-f]{32}", machine) and host == f"microvm-{machine[:12]}"
    assert boot not in Path("/proc/sys/kernel/random/boot_id").read_text()
    daemon.bootstrap()
    assert daemon.sh(show).split() == identity


@needs_namespaces
def test_hook_handlers_are_reported_and_never_change_the_answer(start_daemon):
    prepare = """mkdir -p /etc/agentd/hooks.d/terminate; (cd /etc/agentd/hooks.d; : >resume
        printf '#!/bin/sh\\nenv >/run/seen; exit 3' >run; printf '#!/bin/sh\\nsleep 600' >suspend
        chmod +x run suspend)"""
    daemon = start_daemon(bootstrap=False, as_init=True, prepare=prepare, hook_handler_timeout_secs=1)
    daemon.bootstrap(env={"LAUNCH": "yes"})
    for name in ("suspend", "resume", "terminate", "run"):
        daemon.hook(name, agent_token=daemon.token).ok()
    run, suspend, resume, terminate, replay = (seen.get("handler") for seen in daemon.health()["hooks"])
    has(run, exit_code=3, timed_out=False)
    has(suspend, signal=9, timed_out=True)
    assert (resume["error"], terminate["error"], replay) == ("not executable", "not a regular file", None)
    seen = daemon.read("/run/seen").decode()
    assert {"AGENTD_HOOK=run", "LAUNCH=yes", "PWD=/"} <= set(seen.split("\n")) and daemon.token not in seen


@needs_root
@needs_namespaces
def test_a_login_has_the_users_home_and_groups_in_a_command_and_a_terminal(start_daemon):
    prepare = "echo ann:x:4242:4343::/home/ann:/bin/sh >>/etc/passwd; echo crew:x:4444:ann >>/etc/group"
    daemon, show = start_daemon(as_init=True, prepare=prepare), "echo $HOME $(id -G)"
    assert daemon.sh(show, user="ann") == "/home/ann 4343\n"
    assert daemon.sh(show, user="ann", login=True) == "/home/ann 4343 4444\n"
    (terminal := daemon.websocket("/v1/pty", user="ann", shell="sh")).send(f"{show}; exit\n".encode())
    assert b"/home/ann 4343 4444" in terminal.rest()[0]


def test_in_every_order_of_racing_run_hooks_one_token_wins_and_stays(monkeypatch):
    monkeypatch.setattr(agentd.SETTINGS, "repair_identity", False)

    def attempt(lifecycle, token):
        with contextlib.suppress(agentd.Refusal):
            lifecycle.bootstrap(token, {"OWNER": token}, (token, token), None)
            return token

    with ThreadPoolExecutor(4) as pool:
        for order, apply in itertools.product(itertools.permutations([b"a", b"a", b"b", b"c"]), (map, pool.map)):
            lifecycle = agentd.Lifecycle(None, agentd.Environment())
            answers, winner = list(apply(attempt, [lifecycle] * 4, order)), lifecycle.token
            assert answers == [token if token == winner else None for token in order] and winner in answers
            assert (lifecycle.environment.launch, lifecycle.keys) == ({"OWNER": winner}, (winner, winner))
            assert apply is not map or winner == order[0]


# ── Privileges ──────────────────────────────────────────────────────────────────────────────────


@needs_root
@pytest.mark.parametrize("name", ["nobody", "65534"])
def test_the_default_user_runs_each_command_and_terminal_that_names_none(start_daemon, name):
    daemon = start_daemon(default_user=name)
    assert daemon.sh("echo $USER $(id -u) $(id -G)", cwd="/") == "nobody 65534 65534\n"
    assert daemon.sh("id -u; id -g", cwd="/", group=7) == "65534\n7\n"
    assert daemon.sh("id -u", user=0) == "0\n"
    assert daemon.call("GET /v1/discovery").json() == {"default_user": name}
    assert daemon.call("GET /v1/health").headers["microvms-default-user-configured"] == "1"
    (terminal := daemon.websocket("/v1/pty", shell="sh", cwd="/")).send(b"echo is-$(id -un); exit\n")
    assert b"is-nobody" in terminal.rest()[0]


@pytest.mark.parametrize(
    "setting", [{"default_user": ""}, {"default_user": "no-one"}, {"default_user": 424242}, {"preserve_image_user": 0}]
)
def test_an_unusable_default_user_never_falls_back_to_the_daemons(start_daemon, setting):
    daemon = start_daemon(**setting)
    daemon.try_start(["true"]).refused(400, "unknown_user")
    daemon.call("PUT /v1/fs/file", b"1", path="file", owner="inherit").ok(400)
    assert daemon.sh("ls", user=os.geteuid(), group=os.getegid()) == ""


@needs_root
def test_an_image_user_counts_only_from_a_sealed_record_of_roots(tmp_path, monkeypatch):
    record = tmp_path / "user.json"
    monkeypatch.setattr(agentd, "IMAGE_USER_FILE", str(record))

    def preserved(**more):
        return agentd.DefaultUser({"AGENTD_PRESERVE_IMAGE_USER": "1", **more})

    with pytest.raises(FileNotFoundError):
        agentd.capture_image_user()
    record.write_text("x" * 500)
    record.chmod(0o666)
    with pytest.raises(ValueError, match="does not hold"):
        agentd.seal_image_user()
    agentd.capture_image_user()
    assert json.loads(record.read_text()) == {"uid": 0, "gid": os.getegid()}
    record.write_text('{"uid":4242,"gid":4343}')
    with pytest.raises(agentd.Refusal, match="seal-image-user"):
        preserved().account()
    agentd.seal_image_user()
    assert (preserved().text, *preserved().account()[:2]) == ("4242:4343", 4242, 4343)
    assert preserved(AGENTD_DEFAULT_USER="nobody").text == "nobody"
    os.chown(record, 4242, 4343)
    with pytest.raises(agentd.Refusal, match="root's"):
        preserved().account()


@needs_namespaces
def test_dropped_capabilities_leave_commands_and_stay_with_the_daemon(start_daemon):
    daemon = start_daemon(as_init=True, drop_exec_capabilities="true")
    withheld = sum(1 << bit for bit in (16, 17, 19, 21, 22, 38, 39))

    def capabilities(pid):
        rows = daemon.sh(f"grep ^Cap /proc/{pid}/status").splitlines()
        return {name: int(bits, 16) for name, bits in map(str.split, rows)}

    command = capabilities("self")
    assert command["CapEff:"] and not any(bits & withheld for bits in command.values())
    assert capabilities(1)["CapEff:"] & 1 << 21


@needs_namespaces
@pytest.mark.parametrize("by_exit", [False, True])
def test_pid_1_powers_off_once_the_group_is_gone_even_if_nobody_reads_the_result(start_daemon, by_exit):
    daemon = start_daemon(as_init=True, poweroff_by_exit=int(by_exit), poweroff_grace_secs=0)
    assert daemon.call("GET /v1/health").headers["microvm-poweroff-on-exit"] == "1"
    script = "(until [ -e go ]; do sleep .02; done; : >finished) >/dev/null 2>&1 & setsid sleep 600 >/dev/null 2>&1 &"
    daemon.wait(daemon.try_start(script, poweroff_on_exit=True).ok().json()["exec_id"])
    time.sleep(0.4)
    Path(daemon.folder, "go").touch()
    status = daemon.process.wait(60)
    assert Path(daemon.folder, "finished").exists()
    assert (status == agentd.POWERED_OFF_STATUS) == by_exit


def test_a_daemon_that_is_not_pid_1_cannot_be_set_to_power_off(start_daemon):
    start_daemon(poweroff_by_exit=1).try_start(["true"], poweroff_on_exit=True).refused(400, "poweroff_unavailable")


# ── Files and sync ──────────────────────────────────────────────────────────────────────────────


@needs_namespaces
@pytest.mark.parametrize("reserve", [0, MIB])
def test_a_full_disk_gives_507_keeps_the_old_file_and_recovers(start_daemon, reserve):
    prepare = 'mount -t tmpfs -o size=2m tmpfs "$PWD"; cd "$PWD"'
    daemon = start_daemon(as_init=True, prepare=prepare, disk_reserve_bytes=reserve, spool_dir=".")
    daemon.write("f", b"old")
    daemon.call("PUT /v1/fs/file", bytes(3 * MIB), path="f").ok(507)
    daemon.call("PUT /v1/fs/tar", tar_of(member("f", bytes(3 * MIB))), path=daemon.folder).ok(507)
    assert daemon.sh("ls -A; cat f; cat /dev/zero >filler 2>&- || :") == "f\nold"
    daemon.call("PUT /v1/fs/file", b"new", path="f").ok(507)
    assert daemon.health()["disk"]["under_pressure"] == bool(reserve)
    result = daemon.run("seq 300000; echo END")
    assert result["truncated"] and result["stdout"].endswith("300000\nEND\n")
    daemon.sh("rm filler")
    daemon.write("f", b"new")
    assert daemon.read("f") == b"new"


@pytest.fixture
def other_disk(tmp_path):
    folder = Path("/dev/shm", f"agentd-test-{os.urandom(8).hex()}")
    if not os.access(folder.parent, os.W_OK) or folder.parent.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system at /dev/shm")
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)


def test_a_move_between_disks_replaces_a_link_and_not_what_it_leads_to(shared, tmp_path, other_disk):
    (other_disk / "new").write_text("new")
    (tmp_path / "precious").write_text("old")
    (tmp_path / "link").symlink_to("precious")
    shared.call(f"POST /v1/fs/move?path={other_disk}/new&to={tmp_path}/link&overwrite=true").ok(204)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"link": "new", "precious": "old"}
    assert not any(other_disk.iterdir())


def test_a_folder_is_not_moved_to_a_disk_that_is_mounted_within_it(tmp_path):
    (tmp_path / "mount").mkdir()
    with pytest.raises(agentd.Refusal, match="into itself"):
        agentd.move_between_disks(str(tmp_path), str(tmp_path / "mount/copy"))


@needs_root
def test_a_move_between_disks_gives_nothing_to_root(shared, tmp_path, other_disk):
    (other_disk / "tree").mkdir()
    (other_disk / "tree/program").write_text("x")
    (other_disk / "tree/link").symlink_to("program")
    for name in ("tree", "tree/program", "tree/link"):
        os.lchown(other_disk / name, 1234, 5678)
    shared.call(f"POST /v1/fs/move?path={other_disk}/tree&to={tmp_path}/tree").ok(204)
    assert [(path.lstat().st_uid, path.lstat().st_gid) for path in tmp_path.rglob("*")] == [(1234, 5678)] * 3


def test_an_upload_that_is_stuck_opening_its_file_does_not_stall_the_reactor(start_patched):
    stall = '        if path == "dead":\n            open("stuck", "w").close()\n            time.sleep(600)\n'
    stall += "        SETTINGS.upload_ttl_secs = 1\n"
    daemon = start_patched("        self.path = os.path.realpath(path)\n", stall)
    daemon.call("PUT /v1/fs/file?path=idle&upload=a&more=true", b"x").ok(204)
    with begin(daemon, "PUT", "/v1/fs/file?path=dead&upload=b", 1, b"x"):
        eventually((daemon.folder / "stuck").exists, "the second upload is stuck")
        eventually(lambda: not drafts(daemon), "the first has expired")
        has(run_quickly(daemon, "echo alive"), stdout="alive\n")


def test_a_cut_upload_leaves_the_old_file_and_nothing_else(start_daemon):
    daemon, archive = start_daemon(), tar_of(member("f", bytes(1000)))
    daemon.write("f", b"old")
    cut(begin(daemon, "PUT", "/v1/fs/file?path=f", 1000, bytes(500))).ok(400)
    cut(begin(daemon, "PUT", f"/v1/fs/tar?path={daemon.folder}", len(archive), archive[:1000])).ok(400)
    daemon.call("PUT /v1/fs/tar", archive[:1000], path=daemon.folder).ok(400)
    assert {path.name: path.read_bytes() for path in daemon.folder.iterdir()} == {"f": b"old"}


def test_a_retried_piece_takes_over_from_a_connection_that_went_silent(start_daemon):
    daemon = start_daemon()
    begin(daemon, "PUT", "/v1/fs/file?path=f&upload=u", 6, b"abc")
    eventually(lambda: any(drafts(daemon)), "the upload begins")
    daemon.write("f", b"abcdef", upload="u")
    assert daemon.read("f") == b"abcdef"


def test_a_cut_sync_records_what_landed_so_the_next_has_no_conflict(start_daemon):
    daemon, files = start_daemon(), {"a": b"new", "b": b"new"}
    base = sync(daemon, daemon.folder, "", {"a": b"old", "b": b"old"}).json()["manifest"]
    plan = {"base": base, "set": {name: conformance.entry_for(data) for name, data in files.items()}}
    body = json.dumps(plan).encode() + b"\n" + tar_of(member("a", b"new"))[:1024]
    daemon.call("POST /v1/sync", body, path=daemon.folder).refused(400, "malformed_request")
    changes = daemon.call("POST /v1/sync/changes", {}, path=daemon.folder).json()
    assert changes["changed"] == {} and daemon.sh("cat a b") == "newold"
    assert sync(daemon, daemon.folder, changes["manifest"], files).json()["differs"] == {}


@pytest.mark.parametrize(
    ("change", "path"),
    [("chmod +x a", "a"), ("echo mine >new", "new"), ("rm a; mkdir a; : >a/mine", "a"), ("ln -sf d/f a", "a")],
)
def test_sync_refuses_to_lose_any_kind_of_change_made_in_the_guest(shared, tmp_path, change, path):
    base = sync(shared, tmp_path, "", {"a": b"1", "d/f": b"2"}).json()["manifest"]
    shared.sh(change, cwd=str(tmp_path))
    assert json.loads(sync(shared, tmp_path, base, {path: b"3"}).ok(409).body)["conflicts"] == [path]
    sync(shared, tmp_path, base, {path: b"3"}, "force").ok()
    assert ((tmp_path / path).read_bytes(), (tmp_path / "d/f").read_bytes()) == (b"3", b"2")


def test_a_member_outside_the_plan_cannot_overwrite_work_or_the_manifest(shared, tmp_path):
    base = sync(shared, tmp_path, "", {"a": b"1"}).json()["manifest"]
    plan = json.dumps({"base": base, "set": {}}).encode() + b"\n"
    shared.call("POST /v1/sync", plan + tar_of(member("a", b"2")), path=tmp_path).refused(400, "malformed_request")
    reply = shared.call("POST /v1/sync", plan + tar_of(member("d", type=tarfile.DIRTYPE, mode=0o755)), path=tmp_path)
    shared.call("POST /v1/sync", plan + tar_of(member("a", type=tarfile.DIRTYPE)), path=tmp_path).ok(400)
    assert reply.json()["manifest"] == base and (tmp_path / "a").read_bytes() == b"1"


def test_a_hard_link_whose_own_folder_displaces_its_source_is_400(shared, tmp_path):
    plan = json.dumps({"base": "", "mode": "force", "set": {"c": "644:0", "c/c": "644:0"}}).encode() + b"\n"
    archive = tar_of(member("c"), link("c/c", "c", tarfile.LNKTYPE))
    shared.call("POST /v1/sync", plan + archive, path=tmp_path).refused(400, "unsafe_member")


def test_a_sync_can_delete_20000_paths(shared, tmp_path):
    names = [f"file-with-a-long-name-{n}" for n in range(20_000)]
    base = sync(shared, tmp_path, "", dict.fromkeys(names[::100], b"x")).json()["manifest"]
    sync(shared, tmp_path, base, dict.fromkeys(names)).ok()
    assert os.listdir(tmp_path) == [agentd.MANIFEST]


def plan_line(plan):
    return json.dumps(plan).encode() + b"\n"


def entries_under(root):
    """What the protocol says of each path, worked out without the daemon's code."""
    entries = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            mode = f"{path.lstat().st_mode & 0o777:o}"
            if path.is_symlink():
                entry = f"l:{os.readlink(path)}"
            else:
                entry = f"d:{mode}" if path.is_dir() else mode + conformance.entry_for(path.read_bytes())[3:]
            entries[str(path.relative_to(root))] = entry
    return entries


def grow(folder, rng, depth=3):
    folder.mkdir(mode=rng.choice([0o700, 0o755]))
    for name in rng.sample(["a", "a.b", "b\n", "caf\udce9"], rng.randint(0, 4)):
        kind = rng.randrange(4 if depth else 2)
        if kind == 0:
            (folder / name).symlink_to(rng.choice(["a", "..", "gone"]))
        elif kind == 1:
            (folder / name).write_bytes(rng.choice([b"", b"1", bytes(3000)]))
            (folder / name).chmod(rng.choice([0o600, 0o644, 0o755]))
        else:
            grow(folder / name, rng, depth - 1)


def test_a_plan_turns_any_tree_into_any_other_with_its_members_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(agentd.SETTINGS, "disk_reserve_bytes", 0)
    for seed in SEEDS:
        rng, source, root = random.Random(seed), tmp_path / f"source{seed}", tmp_path / f"root{seed}"
        grow(source, rng)
        grow(root, rng)
        old, new = entries_under(root), entries_under(source)
        wanted = {path: new.get(path) for path in sorted({*old, *new}) if old.get(path) != new.get(path)}
        expect = {path: old.get(path) for path in wanted} if seed % 4 else {}
        names = [
            path for path in wanted if path in new and not agentd.differs_only_in_mode(expect.get(path), new[path])
        ]
        rng.shuffle(names)
        body = plan_line({"set": wanted, "expect": expect}) + b"".join(agentd.pack(str(source), names))
        step = rng.choice([700, len(body)])
        sink = agentd.SyncSink(str(root), None, "", agentd.Senders())
        agentd.Upload(sink).take([body[at : at + step] for at in range(0, len(body), step)], 0, False, False)
        assert entries_under(root) == new, seed


@pytest.mark.parametrize("path", ["d/old", "d/new", "d/link"])
@pytest.mark.parametrize("change", ["rm -f {0}; echo mine >{0}", "rm -f {0}; mkdir {0}", "mv d e; ln -s e d"])
def test_any_change_between_a_plan_and_its_member_is_a_conflict(shared, tmp_path, change, path):
    shared.sh("mkdir d; echo 1 >d/old; ln -s old d/link", cwd=str(tmp_path))
    line = plan_line({"set": {path: "644:0"}, "expect": {path: entries_under(tmp_path).get(path)}})
    query = {"path": tmp_path, "upload": os.urandom(8).hex()}
    shared.call("POST /v1/sync", line, more="true", **query).ok(204)
    shared.sh(change.format(path), cwd=str(tmp_path))
    before = entries_under(tmp_path)
    reply = shared.call("POST /v1/sync", tar_of(member(path, b"2")), offset=len(line), **query)
    assert (conformance.conflicts_in(reply), entries_under(tmp_path)) == ([path], before)


@pytest.mark.parametrize("wanted", [None, "644:0", "600" + conformance.entry_for(b"old")[3:]])
def test_an_edit_while_the_old_file_is_hashed_is_a_conflict(tmp_path, monkeypatch, wanted):
    (tmp_path / "f").write_bytes(b"old")
    (tmp_path / "f").chmod(0o644)
    hash_file, readings = agentd.hash_file, itertools.count(1)

    def hash_and_then_edit(*arguments):
        digest = hash_file(*arguments)
        if next(readings) == 2:  # the last check
            (tmp_path / "f").write_bytes(b"mine")
        return digest

    monkeypatch.setattr(agentd, "hash_file", hash_and_then_edit)
    body = plan_line({"set": {"f": wanted}, "expect": entries_under(tmp_path)}) + tar_of(member("f", b"new"))
    with pytest.raises(agentd.Refusal, match="changed here"):
        agentd.Upload(agentd.SyncSink(str(tmp_path), None, "", agentd.Senders())).take([body], 0, False, False)
    assert entries_under(tmp_path) == {"f": conformance.entry_for(b"mine")}


def test_a_listing_reads_only_files_that_changed_or_had_not_settled(tmp_path, monkeypatch):
    hash_file, read = agentd.hash_file, []
    monkeypatch.setattr(agentd, "hash_file", lambda *arguments: read.append(arguments[1]) or hash_file(*arguments))

    def reads(settling_ns):
        monkeypatch.setattr(agentd.DigestCache, "SETTLING_NS", settling_ns)
        read.clear()
        with contextlib.closing(agentd.Tree(str(tmp_path))) as tree:
            assert dict(agentd.changed_folders(tree, {}, None)) == {"": entries_under(tmp_path)}
        return sorted(read)

    for name in "ab":
        (tmp_path / name).write_text(name)
    time.sleep(0.05)
    assert [reads(10**12), reads(0), reads(0)] == [["a", "b"], ["a", "b"], []]
    before = (tmp_path / "a").stat()
    (tmp_path / "a").write_text("c")
    os.utime(tmp_path / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reads(0) == ["a"]


def test_the_digests_of_the_largest_tree_are_all_kept_and_those_of_files_long_gone_are_not():
    def file_number(number):
        return types.SimpleNamespace(st_dev=1, st_ino=7 * number, st_size=1, st_mtime_ns=0, st_ctime_ns=0)

    cache, most = agentd.DigestCache(), agentd.SETTINGS.max_tar_members
    for number in range(2 * most):
        cache.put(file_number(number), b"%d" % number, time.time_ns())
        if number == most:
            assert all(cache.get(file_number(kept)) == b"%d" % kept for kept in range(most))
    assert not cache.get(file_number(0))


def test_without_unnamed_files_a_draft_has_a_scratch_name_and_leaves_none(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # what a kernel without it sees
    kept, dropped = (agentd.FileSink(str(tmp_path / name), None, None, 0) for name in "ab")
    kept.feed(b"1")
    assert [bool(agentd.SCRATCH_NAME.fullmatch(name)) for name in os.listdir(tmp_path)] == [True, True]
    kept.finish()
    dropped.abort()
    assert entries_under(tmp_path) == {"a": conformance.entry_for(b"1")}


def test_malformed_plans_and_questions_are_400(shared, tmp_path):
    plans = [{"expect": None}, {"expect": {"../a": None}}, {"expect": {"a": 1}}, {"set": []}, {"sender": 1}]
    for wrong in plans + [{"set": {"a": entry}} for entry in ("", "?", "d", "9:0", "l:")]:
        shared.call("POST /v1/sync", plan_line({"set": {}, "expect": {}, **wrong}), path=tmp_path).ok(400)
    for wrong in ({"paths": "a"}, {"paths": ["/a"]}, {"paths": [1]}, {"folders": []}, {"folders": {}, "skip": "("}):
        shared.call("POST /v1/sync/changes", wrong, path=tmp_path).ok(400)


def test_a_listing_counts_only_what_it_does_not_skip(start_daemon):
    daemon = start_daemon(max_tar_members=3)
    daemon.sh("mkdir d; touch a d/b d/c")
    daemon.call("POST /v1/sync/changes", {"folders": {}}, path=daemon.folder).refused(413, "too_large")
    daemon.call("POST /v1/sync/changes", {"folders": {}, "skip": "d/c"}, path=daemon.folder).ok()


def test_refused_requests_leak_no_descriptor(start_daemon):
    daemon = start_daemon()
    before, root = descriptors(daemon), daemon.folder
    (root / agentd.MANIFEST).mkdir()
    for _ in range(3):
        daemon.call("POST /v1/sync/changes", {}, path=root).ok(400)
        sync(daemon, root, "", {"a": b"1"}).ok(400)
        conformance.swap(daemon, root, {"a": b"1"}, {"a": "l:b"}).ok(409)
        daemon.call("PUT /v1/fs/tar", tar_of(member("d/f"), member("d")), path=root).ok(400)
        daemon.try_start(["no-such-program"], stdin=True).ok(500)
        daemon.call("GET /v1/pty", shell="sh").ok(400)
    eventually(lambda: descriptors(daemon) <= before, "every descriptor is closed")


def snapshot(folder, but):
    paths = [folder, *(path for path in folder.rglob("*") if but not in (path, *path.parents))]
    stats = {path: path.lstat() for path in paths}
    return {path: (found.st_mode, found.st_mtime_ns, found.st_size, found.st_nlink) for path, found in stats.items()}


def hostile_archive(rng, root, outside):
    """Plant links in the root, and return members that try to use them, and their own."""
    targets = [".", "..", "a", "b/..", "a/../..", "../outside", "../outside/a", str(outside), str(outside / "a")]
    root.mkdir()
    for name in rng.sample("abc", rng.randrange(3)):
        (root / name).symlink_to(rng.choice(targets))
    names = ["/".join(rng.choices("abc.", k=rng.randint(1, 3))) for _ in range(rng.randint(1, 6))]
    names[-1] = rng.choice([names[-1], names[-1], rng.choice(targets)])
    kinds = [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE]
    return [member(name, type=rng.choice(kinds), linkname=rng.choice(targets + names), mode=0o700) for name in names]


def test_no_archive_or_plan_changes_anything_outside_its_target(tmp_path, monkeypatch):
    monkeypatch.setattr(agentd.SETTINGS, "disk_reserve_bytes", 0)
    root, outside, landed = tmp_path / "1/2/3/root", tmp_path / "1/2/3/outside", 0
    (outside / "b").mkdir(parents=True)
    (outside / "a").write_text("untouched")
    for seed, style in itertools.product(SEEDS, ("plain", "project", "safe", "force", "expect")):
        members = hostile_archive(rng := random.Random(seed), root, outside)
        before, body = snapshot(tmp_path, root), tar_of(*members)
        if style in ("plain", "project"):
            sink = agentd.TarSink(agentd.open_tree(str(root), None), style == "project")
        else:
            names = sorted({os.path.normpath(info.name) for info, _ in members} - {"."})
            plan = {"set": {name: rng.choice([None, "d:700", "644:0", "644:0"]) for name in names}}
            if style == "expect":
                plan["expect"] = dict.fromkeys(rng.sample(names, len(names) // 2))
            else:
                plan |= {"base": "", "mode": style}
                plan["set"] = {name: "d" if entry == "d:700" else entry for name, entry in plan["set"].items()}
            sink, body = agentd.SyncSink(str(root), None, "", agentd.Senders()), plan_line(plan) + body
        try:
            agentd.Upload(sink).take([body], 0, more=False, resumable=False)
            landed += 1
        except agentd.Refusal as refusal:
            assert refusal.status < 500, (seed, style)
        assert snapshot(tmp_path, root) == before, (seed, style)
        shutil.rmtree(root)
    assert landed > len(SEEDS) // 10


# ── Parsers ─────────────────────────────────────────────────────────────────────────────────────


def websocket_reading(chunks, client=False):
    chunks = filter(None, chunks)
    return agentd.WebSocket(lambda _: next(chunks, b""), lambda _: None, client)


def messages_in(chunks):
    websocket, messages = websocket_reading(chunks), []
    try:
        while True:
            messages.append(websocket.receive())
    except agentd.Closed as end:
        return messages, end.code


def members_in(chunks):
    parser, found = agentd.TarParser(), {}
    for entry, content, _ in itertools.chain.from_iterable(map(parser.feed, chunks)):
        found[entry.name] = found.get(entry.name, entry.target.encode(errors="replace")) + content
    parser.finish()
    return found


class Trickle(io.RawIOBase):
    def __init__(self, chunks):
        self.chunks = [io.BytesIO(chunk) for chunk in chunks]

    def readable(self):
        return True

    def readinto(self, buffer):
        return next(filter(None, (chunk.readinto(buffer) for chunk in self.chunks)), 0)


def body_in(chunks):
    return b"".join(agentd.read_head(agentd.Peer(None, io.BufferedReader(Trickle(chunks)), "::1")).body(MIB))


def gunzipped(chunks):
    return b"".join(agentd.gunzip(chunks))


RFC_6455_HELLO = bytes.fromhex("818537fa213d7f9f4d5158")
FRAGMENTS = b"\x02\x81\0\0\0\0a" + b"\x89\x80\0\0\0\0" + b"\x80\xfe\0\x7e\0\0\0\0" + b"b" * 126
GOODBYE = b"\x88\x82\0\0\0\0\x03\xe8"
LONG = "é" * 60
ARCHIVE = [member(LONG, b"x" * 513), link("l", LONG), member("empty")]
CHUNKED = (
    b"PUT /f?a=%41 HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\nA;x=y\r\n0123456789\r\n0\r\nT: 1\r\n\r\n"
)
SAMPLES = {
    "websocket": (messages_in, RFC_6455_HELLO + FRAGMENTS + GOODBYE, ([(1, b"Hello"), (2, b"a" + b"b" * 126)], 1000)),
    "gnu": (members_in, tar_of(*ARCHIVE), {LONG: b"x" * 513, "l": LONG.encode(), "empty": b""}),
    "pax": (members_in, tar_of(ARCHIVE[0], layout=tarfile.PAX_FORMAT), {LONG: b"x" * 513}),
    "chunked": (body_in, CHUNKED, b"ab0123456789"),
    "gzip": (gunzipped, gzip.compress(bytes(600_000), mtime=0) + gzip.compress(b"x", mtime=0), bytes(600_000) + b"x"),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_parser_reads_the_same_wherever_its_input_is_split(name):
    parse, data, expected = SAMPLES[name]
    assert all(parse(chunks) == expected for chunks in splits(data))


@pytest.mark.parametrize("name", ["chunked", "pax"])
def test_input_that_is_cut_anywhere_is_refused(name):
    parse, data, _ = SAMPLES[name]
    for at in range(1, len(data) - 512 * (name == "pax")):  # one of a tar's two end blocks is enough
        with pytest.raises(agentd.Refusal):
            parse([data[:at]])


def with_true_checksums(data):
    """So that damage reaches past the checksum."""
    blocks = [data[at : at + 512] for at in range(0, len(data), 512)]
    summed = (b"%b%06o\0 %b" % (b[:148], sum(b[:148] + b[156:]) + 256, b[156:]) if b"ustar" in b else b for b in blocks)
    return b"".join(summed)


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_input_is_read_or_refused_alike_however_it_is_split(name):
    parse, data, _ = SAMPLES[name]

    def verdict(chunks):
        try:
            return parse(chunks)
        except agentd.Refusal as refusal:
            assert 400 <= refusal.status < 500
            return "refused"

    for seed in SEEDS:
        broken = with_true_checksums(damaged(data, rng := random.Random(seed)))
        at = rng.randrange(1, len(broken))
        assert verdict([broken]) == verdict([broken[:at], broken[at:]]), seed


def test_any_json_in_any_field_is_taken_or_refused_with_400():
    values = [None, True, 0, -1, 2**70, 10**400, 0.5, float("nan"), "", "\0", "\ud800", "é", "=", [], {}]
    values += [[value] for value in values] + [{"\ud800": "a"}, {"": ""}, {"a": None}]
    start, payload = {"exec_id": "x", "command": ["true"]}, {"agent_token": "t", "identity_seed": None, "env": {}}
    readers = [
        (
            lambda body: agentd.plan_launch(agentd.check_start({**start, **body}), agentd.Environment()),
            agentd.START_FIELDS,
        ),
        (lambda body: agentd.parse_payload(json.dumps({"runHookPayload": json.dumps({**payload, **body})})), payload),
        (agentd.stdin_message, ["data_b64", "signal", "offset"]),
    ]
    for read, fields in readers:
        for field, value in itertools.product(fields, values):
            try:
                read({field: value})
            except agentd.Refusal as refusal:
                assert refusal.status == 400, (field, value)


@pytest.mark.parametrize(
    ("frame", "code"),
    [("8200", 1002), ("c280", 1002), ("808000000000", 1002), ("88810000000003", 1002), ("82ff" + "7f" * 12, 1009)],
)
def test_a_bad_websocket_frame_has_its_close_code(frame, code):
    assert messages_in([bytes.fromhex(frame)]) == ([], code)


def test_line_ranges_match_slicing_however_the_file_is_split():
    for rng in map(random.Random, SEEDS):
        data, first = bytes(rng.choices(b"a\n", k=rng.randint(1, 12))), rng.randint(1, 8)
        last = rng.choice([first, first + 2, 2**63])
        for chunks in splits(data):
            assert b"".join(agentd.between_lines(chunks, first, last)) == b"".join(
                data.splitlines(True)[first - 1 : last]
            )


# ── Multiplexer ─────────────────────────────────────────────────────────────────────────────────


@pytest.fixture
def joined():
    """`joined(services, from_guest)` joins two multiplexers, and returns a way to dial the other end's services."""
    with contextlib.ExitStack() as stack:

        def join(services, from_guest=False):
            ends = [stack.enter_context(end) for end in socket.socketpair()]
            near = agentd.Multiplexer(ends[0].fileno(), ends[0].fileno(), {}, is_host=not from_guest)
            far = agentd.Multiplexer(ends[1].fileno(), ends[1].fileno(), services, is_host=from_guest)
            for multiplexer in (near, far):
                stack.callback(multiplexer.stop_writing)
                stack.callback(agentd.in_thread(multiplexer.serve).join)
            stack.callback(ends[0].shutdown, socket.SHUT_RDWR)

            def dial(service):
                ours, theirs = socket.socketpair()
                ours.settimeout(30)
                agentd.in_thread(near.carry, theirs, service)
                return stack.enter_context(ours)

            return dial

        yield join


def served_by(work):
    """A service that gives each connection to `work`, and then closes it."""

    def serve(sock):
        with sock, contextlib.suppress(OSError):
            work(sock)

    def dial():
        ours, theirs = socket.socketpair()
        agentd.in_thread(serve, theirs)
        return ours

    return dial


def all_received(sock):
    return b"".join(iter(lambda: sock.recv(MIB), b""))


def echo_at_the_end(sock):
    sock.sendall(all_received(sock))


@pytest.mark.parametrize("from_guest", [False, True])
def test_streams_from_either_end_keep_their_bytes_apart_and_answer_after_a_half_close(joined, from_guest):
    dial = joined({b"echo": served_by(echo_at_the_end)}, from_guest)

    def round_trip(seed):
        data = random.Random(seed).randbytes(seed * 400_000)
        sock = dial(b"echo")
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        return all_received(sock) == data

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(8)))
    assert all_received(dial(b"unknown")) == b""


def test_a_stream_that_nobody_reads_holds_back_only_its_own_sender_which_hears_of_its_close(joined):
    sent = []
    stopped = threading.Event()

    def flood(sock):
        try:
            while True:
                sent.append(sock.send(bytes(64 * KIB)))
        finally:
            stopped.set()

    dial = joined({b"flood": served_by(flood), b"hello": served_by(lambda sock: sock.sendall(b"hello"))})
    stalled = dial(b"flood")
    eventually(lambda: sum(sent) >= agentd.MUX_WINDOW, "a window is sent")
    assert [all_received(dial(b"hello")) for _ in range(agentd.MAX_MUX_STREAMS // 8)] == [b"hello"] * 50
    assert sum(sent) < 3 * agentd.MUX_WINDOW
    stalled.close()
    assert stopped.wait(30)


def serve_bytes(folder, data, services):
    """Have the host's end read these bytes as the guest's."""
    (folder / "pipe").write_bytes(data)
    with open(folder / "pipe", "rb") as reader, open(os.devnull, "wb") as writer:
        multiplexer = agentd.Multiplexer(reader.fileno(), writer.fileno(), services, is_host=True)
        try:
            multiplexer.serve()
        finally:
            multiplexer.stop_writing()


MUX_OPENED = agentd.MUX_GREETING + agentd.mux_frame(agentd.MUX_OPEN, 2, b"slow")
MUX_BREACHES = {
    "began with": b"OCI runtime exec failed",
    "may not open stream 1": agentd.MUX_GREETING + agentd.mux_frame(agentd.MUX_OPEN, 1, b"slow"),
    "may not open stream 2": MUX_OPENED + agentd.mux_frame(agentd.MUX_OPEN, 2, b"slow"),
    "no frame is": MUX_OPENED + agentd.MUX_HEAD.pack(agentd.MUX_DATA, 2, 2**32 - 1),
    "more than it may": MUX_OPENED + agentd.mux_frame(agentd.MUX_DATA, 2, bytes(256 * KIB)) * 5,
    "more than it sent": MUX_OPENED + agentd.mux_frame(agentd.MUX_CREDIT, 2, b"\0\0\0\1"),
}


@pytest.fixture
def slow_service():
    """A service that is still dialling until the test ends, and a list that has an entry for each call of it."""
    calls = []
    is_over = threading.Event()

    def dial():
        calls.append(None)
        is_over.wait()
        raise ConnectionRefusedError

    yield {b"slow": dial}, calls
    is_over.set()


@pytest.mark.parametrize("breach", MUX_BREACHES)
def test_a_guest_that_breaks_the_rules_of_the_pipe_ends_it(tmp_path, slow_service, breach):
    with pytest.raises(ValueError, match=breach):
        serve_bytes(tmp_path, MUX_BREACHES[breach], slow_service[0])


def test_a_guest_can_open_only_so_many_streams(tmp_path, slow_service):
    services, calls = slow_service
    opens = [agentd.mux_frame(agentd.MUX_OPEN, 2 * number, b"slow") for number in range(2000)]
    serve_bytes(tmp_path, agentd.MUX_GREETING + b"".join(opens), services)
    eventually(lambda: len(calls) >= agentd.MAX_MUX_STREAMS, "the service is dialled")
    assert len(calls) == agentd.MAX_MUX_STREAMS


def test_frames_of_the_pipe_parse_alike_however_split_and_damaged_ones_fail_cleanly(tmp_path, capfd):
    frames = [(1, 2, b"echo"), (2, 2, b"some data"), (3, 2, bytes(4)), (4, 2, b""), (5, 2, b"")]
    data = b"".join(agentd.mux_frame(*frame) for frame in frames)
    for pieces in splits(data):
        buffer = bytearray()
        parsed = []
        for piece in pieces:
            buffer += piece
            parsed += iter(lambda: agentd.take_mux_frame(buffer), None)  # noqa: B023
        assert parsed == frames and not buffer
    for seed in SEEDS:
        hostile = agentd.MUX_GREETING + damaged(data, random.Random(seed))
        with contextlib.suppress(ValueError):
            serve_bytes(tmp_path, hostile, {b"echo": served_by(echo_at_the_end)})
    assert "a thread failed" not in capfd.readouterr().err


def test_the_daemon_exits_when_its_lifetime_is_over():
    done = run_script("agentd.py", AGENTD_PORT="0", AGENTD_LIFETIME_SECS="0.1")
    assert done.returncode == 0 and "the lifetime is over" in done.stderr


# ── Cryptography and tunnels ────────────────────────────────────────────────────────────────────


def test_x25519_matches_rfc_7748():
    alice = bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    bob = bytes.fromhex("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f")
    assert agentd.x25519(alice).hex() == "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
    assert agentd.x25519(alice, bob).hex() == "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"


def test_chacha20_poly1305_matches_rfc_8439():
    given = (
        bytes(range(0x80, 0xA0)),
        bytes.fromhex("070000004041424344454647"),
        bytes.fromhex("50515253c0c1c2c3c4c5c6c7"),
    )
    text = b"Ladies and Gentlemen of the class of '99: If I could offer you only one tip for the future, "
    sealed = agentd.seal(*given, text := text + b"sunscreen would be it.")
    assert sealed[:16].hex() == "d31a8d34648e60db7b86afbc53ef7ec2"
    assert sealed[-16:].hex() == "1ae10b594f09e26a7e902ecbd0600691"
    assert agentd.unseal(*given, sealed) == text


def test_a_noise_message_survives_any_split_and_no_damage_or_replay():
    message = agentd.Cipher(key := bytes(range(32))).seal(b"secret")

    def tunnel_reading(*chunks):
        tunnel = agentd.Tunnel(websocket_reading(chunks, client=True), half_close=False)
        tunnel.ciphers = None, agentd.Cipher(key)
        return tunnel

    frame = agentd.make_frame(agentd.BINARY, message, masked=False)
    assert {tunnel_reading(*chunks).receive() for chunks in splits(frame)} == {b"secret"}
    (replayed := tunnel_reading(frame, frame)).receive()
    forgeries = {damaged(message, random.Random(seed)) for seed in SEEDS} - {message}
    for tunnel in (replayed, *(tunnel_reading(agentd.make_frame(agentd.BINARY, one, False)) for one in forgeries)):
        with pytest.raises(agentd.Closed, match="4403"):
            tunnel.receive()


@pytest.fixture
def verified(start_daemon):
    """Opens a verified tunnel to a socket of the test's own, and gives both ends."""
    daemon, vm_key, host_key = start_daemon(bootstrap=False), os.urandom(32), os.urandom(32)
    seed, public = (base64.b64encode(key).decode() for key in (vm_key, agentd.x25519(host_key)))
    daemon.bootstrap(identity_seed=seed, identity_host_public_key=public)
    server = daemon.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    port = server.getsockname()[1]

    def open_tunnel(secret=host_key, signed_port=port):
        wire = daemon.websocket("/v1/tcp", port=port, identity="true")
        tunnel = agentd.Tunnel(agentd.WebSocket(wire.reader.read1, wire.connection.sendall, client=True), False)
        tunnel.verify(secret, agentd.x25519(vm_key), signed_port)
        return tunnel, daemon.cleanup.enter_context(server.accept()[0])

    return open_tunnel


def test_a_verified_tunnel_carries_bytes_and_marks_their_end(verified):
    tunnel, guest = verified()
    tunnel.send(data := os.urandom(50_000))
    guest.sendall(guest.recv(len(data), socket.MSG_WAITALL))
    guest.close()
    assert b"".join(iter(tunnel.receive, b"")) == data


def test_a_verified_tunnel_that_closes_without_its_end_mark_resets_the_guests_connection(verified):
    tunnel, guest = verified()
    tunnel.socket.close()
    with pytest.raises(ConnectionResetError):
        guest.recv(1)


@pytest.mark.parametrize("wrong", [{"secret": bytes(range(32))}, {"signed_port": 1}])
def test_a_verified_tunnel_is_bound_to_the_hosts_key_and_the_port(verified, wrong):
    with pytest.raises(agentd.Closed, match="4403"):
        verified(**wrong)


# ── Bedrock token ───────────────────────────────────────────────────────────────────────────────


def url_in(token):
    assert token.startswith("bedrock-api-key-")
    return base64.b64decode(token[16:]).decode()


@pytest.mark.parametrize(
    ("session", "ending"),
    [
        (None, "Signature=c0eb97d770dfb1ad7337f0b678ad5603ca6770ee0bc56a7f2423420612426016"),
        (
            "a/b+c=",
            "Security-Token=a%2Fb%2Bc%3D&X-Amz-Signature=d37511aafcb6c62fb31a0976ee12c599ee42f002b34198fbd3dcfa72c48f7335",
        ),
    ],
)
def test_the_token_is_what_aws_bedrock_token_generator_makes(session, ending):
    token = agentd.presign_bedrock("AKIDEXAMPLE", "example/secret+key", session, "us-west-2", 43200, 1767323045)
    assert url_in(token) == (
        "bedrock.amazonaws.com/?Action=CallWithBearerToken&X-Amz-Algorithm=AWS4-HMAC-SHA256"
        "&X-Amz-Credential=AKIDEXAMPLE%2F20260102%2Fus-west-2%2Fbedrock%2Faws4_request"
        f"&X-Amz-Date=20260102T030405Z&X-Amz-Expires=43200&X-Amz-SignedHeaders=host&X-Amz-{ending}&Version=1"
    )


@pytest.fixture
def metadata():
    """An IMDSv2 mock on loopback: the role's credentials, to edit, and the variables that point at it."""
    role = {"AccessKeyId": "ASIAROLE", "SecretAccessKey": "secret", "Token": "session"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            folder = "/latest/meta-data/iam/security-credentials/"
            pages = {("GET", folder, "pass"): "role", ("GET", folder + "role", "pass"): json.dumps(role)}
            pages["PUT", "/latest/api/token", None] = "pass"
            page = pages.get((self.command, self.path, self.headers["X-aws-ec2-metadata-token"]))
            self.wfile.write(f"HTTP/1.0 {200 if page else 401} -\r\n\r\n{page}".encode())

        do_GET = do_PUT = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield role, {"AWS_EC2_METADATA_DISABLED": "false", "AWS_EC2_METADATA_SERVICE_ENDPOINT": endpoint}
        server.shutdown()


def test_the_token_route_signs_with_the_role_and_expires_with_it(start_daemon, metadata):
    role, env = metadata
    role["Expiration"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expiry := int(time.time()) + 600))
    daemon = start_daemon(env={**env, "AWS_REGION": "eu-west-1"})
    answer = daemon.call("POST /v1/bedrock/token", {"region": None, "ttl_seconds": None}).json()
    has(answer, region="eu-west-1", expires_at=expiry)
    assert re.search("Credential=ASIAROLE%2F.*eu-west-1.*Security-Token=session&", url_in(answer["token"]))
    role.clear()
    daemon.call("POST /v1/bedrock/token").refused(409, "no_credentials")


def test_the_token_subcommand_prints_a_token_or_says_what_is_missing(metadata):
    command = ["agentd.py", "bedrock-token", "--region", "us-east-1", "--ttl-seconds", "60"]
    assert re.search("ASIAROLE.*Expires=60&", url_in(run_script(*command, **metadata[1]).stdout.strip()))
    done = run_script(*command, **{**metadata[1], "AWS_EC2_METADATA_DISABLED": "true"})
    assert (done.returncode, done.stdout) == (1, "") and done.stderr.startswith("agentd: no AWS keys")


# ── Gateway ─────────────────────────────────────────────────────────────────────────────────────

SITE_ADDRESS = "192.88.99.44"
REAL_KEY, STAND_IN = "sk-real-0123456789", "placeholder-abc"
FINE = b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nfine"


def head_from(stream):
    """The next head, or what there is of it when the connection ends."""
    head = b""
    while not head.endswith(b"\r\n\r\n") and (line := stream.readline()):
        head += line
    return head


def proxied(url, *headers, method="GET", body=b""):
    return "\r\n".join([f"{method} {url} HTTP/1.1", *headers, "", ""]).encode() + body


def statuses(replies):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d{3}) ", replies)]


class Internet:
    """Stands in for the resolver and the network: whatever is dialled is a socket pair, served by `serve`."""

    def __init__(self):
        self.names = {"example.com": [SITE_ADDRESS], "a.example.com": [SITE_ADDRESS], "proxy.test": ["192.88.99.1"]}
        self.lookups, self.dialled, self.heads, self.bodies, self.refused = [], [], [], [], []
        self.reply = FINE
        self.limits = agentd.GatewayLimits()
        self.gateway = None

    def getaddrinfo(self, host, port, **_):
        self.lookups.append(host)
        if host not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(0, 0, 0, "", (address, port)) for address in self.names[host]]

    def create_connection(self, address, _):
        self.dialled.append(address)
        near, far = socket.socketpair()
        agentd.in_thread(self.run_server, far)
        return near

    def run_server(self, connection):
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as stream:
            self.serve(connection, stream)

    def serve(self, connection, stream):
        while head := head_from(stream):
            self.heads.append(head)
            if b"Transfer-Encoding: chunked" in head:
                self.bodies.append(head_from(stream))
            elif length := re.search(rb"Content-Length: (\d+)", head):
                self.bodies.append(stream.read(int(length[1])))
            connection.sendall(self.reply)

    def start(self, *allow, public=(), secret=None, **proxy_env):
        secrets = [{"name": "KEY", "url": secret, "value": REAL_KEY, "placeholder": STAND_IN}] if secret else []
        plan = {"allow": list(allow), "allow_public": list(public), "secrets": secrets, "proxy_env": proxy_env}
        self.gateway = agentd.Gateway(plan, self.refused.append, self.limits)
        self.door = (lambda end: self.gateway.serve_secret(end, "KEY")) if secret else self.gateway.serve_proxy

    @contextlib.contextmanager
    def open(self, data=b""):
        """A connection to the gateway that has sent this, and a file that reads from it."""
        near, far = socket.socketpair()
        near.settimeout(30)
        thread = agentd.in_thread(self.door, far)
        with near, near.makefile("rb") as stream:
            near.sendall(data)
            yield near, stream
        thread.join(30)
        assert not thread.is_alive()
        assert far.fileno() == -1

    def ask(self, data):
        """All that the gateway says to a client that sends this and then half-closes."""
        with self.open(data) as (connection, stream):
            connection.shutdown(socket.SHUT_WR)
            return stream.read()


@pytest.fixture
def internet(monkeypatch, capfd):
    fake = Internet()
    monkeypatch.setattr(socket, "getaddrinfo", fake.getaddrinfo)
    monkeypatch.setattr(socket, "create_connection", fake.create_connection)
    yield fake
    assert capfd.readouterr().err == "", "the gateway logged a bug"


@pytest.mark.parametrize(
    ("text", "host", "ports"),
    [
        ("Example.COM.", "example.com", (80, 443)),
        ("*.example.com:8443", "*.example.com", (8443,)),
        ("*", "*", (80, 443)),
        ("*:22", "*", (22,)),
        ("bücher.example", "xn--bcher-kva.example", (80, 443)),
        ("[2001:DB8:0::1]:81", "2001:db8::1", (81,)),
        ("[::ffff:127.0.0.1]", "127.0.0.1", (80, 443)),
    ],
)
def test_a_rule_is_read_into_one_spelling(text, host, ports):
    assert agentd.parse_allow_rule(text) == (host, ports)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        *[(text, "neither a name") for text in ("", "a..b", "a b", "a,b", ".a", "-a", "a\n", "a" * 64, "*.", "a..")],
        *[(text, "a host alone") for text in ("https://a.com", "a.com/x", "me@a.com", "10.0.0.0/8")],
        *[(text, "port") for text in ("a:", "a:0", "a:65536", "a:*", "a:+1", "a:\u0661")],
        *[(text, "star") for text in ("*a.com", "a.*.com", "*.*", "*.1.2.3.4")],
        *[(text, "brackets") for text in ("::1", "[a.com]", "[1.2.3.4]", "[fe80::1%lo]")],
        ("010.0.0.1", "as 8.0.0.1"),
        ("1.2.3.256", "not an IPv4"),
        ("faß.de", "xn--"),
    ],
)
def test_a_bad_rule_is_refused_with_its_fault(text, fault):
    with pytest.raises(ValueError, match=fault):
        agentd.parse_allow_rule(text)


def test_an_ipv4_address_is_judged_alike_inside_every_ipv6_carrier():
    private = "0.0.0.0 10.1.2.3 100.64.0.1 100.127.255.255 127.9.9.9 169.254.0.1 172.16.0.0 172.31.255.255 192.168.0.1"
    private += " 224.0.0.1 255.255.255.255"
    public = "1.2.3.4 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255"
    for address in f"{private} {public}".split():
        digits = socket.inet_aton(address).hex()
        spellings = [address, f"::ffff:{address}", f"64:ff9b::{address}", f"2002:{digits[:4]}:{digits[4:]}::1"]
        assert {agentd.is_public_address(each) for each in spellings} == {address in public.split()}, address


def test_only_global_ipv6_addresses_are_public():
    others = [
        ":: ::1 ::1.2.3.4 fe80::1 fe80::1%lo fec0::1 fd00::1 ff02::1",
        "64:ff9b:1::1 2001::1 2001:db8::1 nonsense",
    ]
    assert [address for address in " ".join(others).split() if agentd.is_public_address(address)] == []
    assert agentd.is_public_address("2606:4700::1")


@needs_namespaces
@pytest.mark.skipif(not shutil.which("ip"), reason="needs ip")
def test_a_public_address_of_the_hosts_own_interface_is_refused():
    script = f"""
import agentd, socket
for host in ("{SITE_ADDRESS}", "192.88.99.45", "192.88.99.46"):
    near, far = socket.socketpair()
    near.sendall(f"CONNECT {{host}}:80 HTTP/1.1\\r\\n\\r\\n".encode())
    near.shutdown(socket.SHUT_WR)
    agentd.Gateway(dict(allow=["*"], allow_public=[], secrets=[], proxy_env={{}}), len).serve_proxy(far)
    print(near.recv(99).split()[1].decode())
"""
    setup = f"""ip link set lo up; ip link add one type veth peer name two || exit 77; ip link set one up
    ip address add {SITE_ADDRESS}/31 dev one; ip address add 192.88.99.45/31 dev one; exec "$@" """
    argv = ["unshare", "-rn", "sh", "-c", setup, "sh", sys.executable, "-c", script]
    done = subprocess.run(argv, cwd=HERE, capture_output=True, text=True, timeout=60)
    if done.returncode == 77:
        pytest.skip("needs veth")
    assert done.stdout.split() == ["403", "403", "502"], done.stderr


@pytest.mark.parametrize(
    ("authority", "refused"),
    [
        ("example.com:80", None),
        ("A.Example.Com.:443", None),
        ("example.com:443", "example.com"),
        ("a.example.com:22", "a.example.com:22"),
        ("notexample.com:80", "notexample.com"),
        ("a.example.com.evil.test:80", "a.example.com.evil.test"),
        ("[2606:4700::1]:81", "[2606:4700::1]:81"),
        (f"{SITE_ADDRESS}:80", SITE_ADDRESS),
    ],
)
def test_only_an_allowed_host_is_looked_up_or_dialled(internet, authority, refused):
    internet.start("example.com:80", public=["*.example.com"])
    replies = internet.ask(proxied(f"http://{authority}/")) + internet.ask(proxied(authority, method="CONNECT"))
    assert statuses(replies) == [403 if refused else 200] * 2
    if refused:
        assert f"--allow '{refused}'".encode() in replies
        assert (internet.refused, internet.lookups, internet.dialled) == ([refused] * 2, [], [])
        internet.start(refused)
        assert statuses(internet.ask(proxied(authority, method="CONNECT"))) != [403]


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "127.1", "2130706433", "0x7f.1", "0177.0.0.1", "0", "[::1]", "[::ffff:7f00:1]", "LOCALHOST."]
)
def test_neither_a_wildcard_nor_a_projects_rule_reaches_loopback(internet, host):
    internet.start("*", public=["127.0.0.1", "localhost", "[::1]", "0.0.0.0"])
    assert statuses(internet.ask(proxied(f"http://{host}/"))) == [403]
    assert internet.dialled == []


def test_a_flag_that_spells_loopback_reaches_it_without_the_resolver_or_the_hosts_proxy(internet):
    internet.start("localhost:81", "127.0.0.2:82", http_proxy="proxy.test:3128")
    requests = proxied("http://localhost:81/") + proxied("http://127.0.0.2:82/") + proxied("http://localhost:82/")
    assert statuses(internet.ask(requests)) == [200, 200, 403]
    assert (internet.lookups, internet.dialled) == ([], [("127.0.0.1", 81), ("127.0.0.2", 82)])


def test_a_name_is_resolved_once_and_only_its_public_address_is_dialled(internet):
    internet.names = {"mixed.test": ["127.0.0.1", SITE_ADDRESS], "inner.test": ["127.0.0.1"]}
    internet.start("*.test", "127.0.0.1")
    assert statuses(internet.ask(proxied("http://mixed.test/") + proxied("http://inner.test/"))) == [200, 403]
    assert (internet.lookups, internet.dialled) == (["mixed.test", "inner.test"], [(SITE_ADDRESS, 80)])
    assert internet.refused == [], "no rule for that name would help"


def test_each_request_on_a_connection_is_judged_and_sent_under_its_targets_name(internet):
    internet.start("example.com", "a.example.com")
    hosts = ["example.com", "example.com", "a.example.com", "evil.test", "example.com"]
    replies = internet.ask(b"".join(proxied(f"http://{host}?q", "Host: evil.test") for host in hosts))
    assert statuses(replies) == [200, 200, 200, 403]
    assert internet.heads == [proxied("/?q", f"Host: {host}") for host in hosts[:3]]
    assert len(internet.dialled) == 2


def test_headers_about_one_hop_are_dropped_both_ways_and_cannot_unframe_a_body(internet):
    internet.start("example.com")
    internet.reply = b"HTTP/1.1 200 OK\r\nConnection: x\r\nX: 1\r\nKeep-Alive: 5\r\nY: 2\r\nContent-Length: 0\r\n\r\n"
    hop = ["Connection: X, Content-Length, Host", "X: 1", "Proxy-Authorization: a", "TE: trailers", "Upgrade: h2c"]
    reply = internet.ask(proxied("http://example.com/", *hop, "Y: 2", "Content-Length: 2", body=b"hi"))
    assert (internet.heads, internet.bodies) == (
        [proxied("/", "Host: example.com", "Y: 2", "Content-Length: 2")],
        [b"hi"],
    )
    assert reply == b"HTTP/1.1 200 OK\r\nY: 2\r\nContent-Length: 0\r\nConnection: keep-alive\r\n\r\n"


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        *[
            (proxied("http://example.com/", *headers), 400)
            for headers in (
                ["Content-Length: 1", "Transfer-Encoding: chunked"],
                ["Content-Length: 1", "Content-Length: 2"],
                ["Content-Length: +1"],
                ["Content-Length:"],
                ["Content-Length : 1"],
                ["Transfer-Encoding: gzip, chunked"],
                ["Transfer-Encoding: chunked", "Transfer-Encoding: chunked"],
                ["A: b", " folded: c"],
                ["A: b\rHost: evil.test"],
                ["A: \0"],
            )
        ],
        (b"GET http://example.com/ HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        *[(proxied(url), 400) for url in ("/", "ftp://example.com/", "http://example.com@a/", "http://example.com#@a")],
        (proxied("example.com", method="CONNECT"), 400),
        (proxied("http://example.com/", method="TRACE"), 405),
        pytest.param(proxied("http://example.com/" + "x" * 64 * KIB), 431, id="long line"),
        pytest.param(proxied("http://example.com/", *["A: " + "x" * KIB] * 64), 431, id="long head"),
        pytest.param(proxied("http://example.com/", *["A: b"] * 257), 431, id="many headers"),
    ],
)
def test_an_ambiguous_or_oversized_request_goes_nowhere(internet, request_bytes, status):
    internet.start("*")
    assert statuses(internet.ask(request_bytes + proxied("http://example.com/"))) == [status]
    assert internet.dialled == []


def test_a_chunked_body_is_asked_for_and_sent_on_without_extensions_or_trailers(internet):
    internet.start("example.com")
    head = proxied("http://example.com/", "Transfer-Encoding: Chunked", "Expect: 100-continue", method="PUT")
    with internet.open(head) as (connection, stream):
        assert statuses(head_from(stream)) == [100]
        connection.sendall(b"02;x=y\r\nab\r\n0\r\nHost: evil.test\r\n\r\n")
        assert statuses(head_from(stream)) == [200]
    assert internet.heads == [proxied("/", "Host: example.com", "Transfer-Encoding: chunked", method="PUT")]
    assert internet.bodies == [b"2\r\nab\r\n0\r\n\r\n"]


IN_CHUNKS = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("line", "reply", "ending"),
    [
        ("HEAD / HTTP/1.1", FINE[:-4], b"Content-Length: 4\r\nConnection: keep-alive\r\n\r\n"),
        ("GET / HTTP/1.1", b"HTTP/1.1 304 Same\r\n\r\n", b"304 Same\r\nConnection: keep-alive\r\n\r\n"),
        ("GET / HTTP/1.1", b"HTTP/1.1 103 Hints\r\n\r\n" + FINE, b"keep-alive\r\n\r\nfine"),
        ("GET / HTTP/1.1", b"HTTP/1.0 200 OK\n\nto the end", b"Connection: close\r\n\r\nto the end"),
        ("GET / HTTP/1.0", IN_CHUNKS + b"2\r\nab\r\n0\r\n\r\n", b"200 OK\r\nConnection: close\r\n\r\nab"),
        ("GET / HTTP/1.1", IN_CHUNKS + b"2\r\nab\r\n", b"\r\n\r\n2\r\nab\r\n"),
        ("GET / HTTP/1.1", IN_CHUNKS + b"2\r\nab\r\nnonsense\r\n", b"\r\n\r\n2\r\nab\r\n"),
        ("GET / HTTP/1.1", b"", b"it closed the connection\n"),
        ("GET / HTTP/1.1", b"SSH-2.0\r\n\r\n", b"not HTTP/1\n"),
        ("GET / HTTP/1.1", b"HTTP/1.1 101 Go\r\n\r\n", b"unasked\n"),
    ],
)
def test_a_reply_keeps_its_framing_and_a_broken_one_never_looks_whole(internet, line, reply, ending):
    internet.start("example.com")
    internet.serve = lambda connection, stream: head_from(stream) and connection.sendall(reply)
    assert internet.ask(line.replace(" /", " http://example.com/").encode() + b"\r\n\r\n").endswith(ending)


def test_a_refusal_that_comes_before_the_whole_body_is_passed_on(internet):
    internet.start("example.com")
    internet.serve = lambda connection, stream: head_from(stream) and connection.sendall(b"HTTP/1.1 413 No\r\n\r\n")
    request = proxied("http://example.com/", f"Content-Length: {2 * MIB}", method="PUT", body=bytes(2 * MIB))
    assert statuses(internet.ask(request)) == [413]


def test_a_request_is_never_sent_twice_when_a_reused_connection_closes(internet):
    def answer_once(connection, stream):
        head_from(stream)
        connection.sendall(FINE)
        head_from(stream)

    internet.start("example.com")
    internet.serve = answer_once
    assert statuses(internet.ask(proxied("http://example.com/", method="POST") * 2)) == [200]
    assert len(internet.dialled) == 1


def test_a_tunnel_carries_early_bytes_and_outlives_a_half_close(internet):
    data = random.Random(1).randbytes(3 * MIB)
    internet.start("example.com")
    internet.serve = lambda connection, stream: connection.sendall(stream.read()[::-1])
    reply = internet.ask(proxied("example.com:443", method="CONNECT", body=data))
    assert reply == b"HTTP/1.1 200 Connection established\r\n\r\n" + data[::-1]


def test_a_connection_over_the_limit_gets_a_503_until_another_ends(internet):
    internet.limits.max_connections = 1
    internet.start("example.com")
    with internet.open(proxied("http://example.com/")) as (_, stream):
        assert statuses(head_from(stream)) == [200]
        with internet.open() as (_, second):
            assert statuses(second.read()) == [503]
    assert statuses(internet.ask(proxied("http://example.com/"))) == [200]


def test_a_head_that_trickles_in_runs_out_of_time(internet):
    internet.limits.head_secs = 0.1
    internet.start("example.com")
    with internet.open(b"GET http://example.com/") as (connection, stream):
        while not agentd.wait_for(connection, 1, 0.02):
            connection.sendall(b"x")
        assert statuses(stream.read()) == [408]


def test_a_silent_origin_is_dropped_once_the_client_has_left(internet):
    dropped = threading.Event()
    internet.limits.hangup_check_secs = 0.02
    internet.start("example.com")
    internet.serve = lambda connection, stream: stream.read() and dropped.set()
    assert statuses(internet.ask(proxied("http://example.com/"))) == [504]
    assert dropped.wait(30)


HOST_PROXY = "http://me:p%40ss@proxy.test:3128/"
PROXY_LOGIN = "Proxy-Authorization: Basic " + base64.b64encode(b"me:p@ss").decode()


def test_the_hosts_proxy_gets_its_login_and_names_that_do_not_resolve_here(internet):
    internet.start("*", http_proxy=HOST_PROXY, HTTPS_PROXY=HOST_PROXY)
    assert statuses(internet.ask(proxied("http://far.test/x", "Proxy-Authorization: mine"))) == [200]
    assert statuses(internet.ask(proxied("example.com:443", method="CONNECT"))) == [200]
    assert internet.dialled == [("192.88.99.1", 3128)] * 2
    assert internet.heads == [
        proxied("http://far.test/x", "Host: far.test", PROXY_LOGIN),
        proxied("example.com:443", "Host: example.com:443", PROXY_LOGIN, method="CONNECT"),
    ]


def test_behind_the_hosts_proxy_a_name_with_any_private_address_is_refused(internet):
    internet.names["mixed.test"] = [SITE_ADDRESS, "127.0.0.1"]
    internet.start("*", https_proxy=HOST_PROXY)
    assert statuses(internet.ask(proxied("mixed.test:443", method="CONNECT"))) == [403]
    assert internet.dialled == []


@pytest.mark.parametrize("proxy", [HOST_PROXY, "socks5://me:p%40ss@proxy.test", "http://me:p%40ss"])
def test_no_failure_of_the_hosts_proxy_shows_its_login(internet, proxy):
    internet.reply = f"HTTP/1.1 407 p@ss\r\nContent-Length: {len(PROXY_LOGIN)}\r\n\r\n{PROXY_LOGIN}".encode()
    internet.start("*", http_proxy=proxy, https_proxy=proxy)
    replies = internet.ask(proxied("http://example.com/")) + internet.ask(proxied("example.com:443", method="CONNECT"))
    assert statuses(replies) == [502, 502]
    assert not re.search(rb"p@ss|p%40ss|Basic", replies)


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        *[(text, "a.example.com", True) for text in ("*", "x, Example.com", ".example.com", "*.example.com:80")],
        *[(text, "a.example.com", False) for text in ("ample.com", "example.com:81", "::1,/,1.2.3.4/x,")],
        ("192.88.99.0/24", SITE_ADDRESS, True),
        ("192.88.98.0/24", SITE_ADDRESS, False),
    ],
)
def test_no_proxy_is_honoured(internet, no_proxy, host, is_direct):
    internet.start("*", http_proxy=HOST_PROXY, no_proxy=no_proxy)
    internet.ask(proxied(f"http://{host}/"))
    assert internet.dialled == [(SITE_ADDRESS, 80) if is_direct else ("192.88.99.1", 3128)]


def test_the_key_replaces_the_placeholder_in_headers_alone_and_a_redirect_comes_back(internet):
    def request(host, key):
        basic = base64.b64encode(f"me:{key}".encode()).decode()
        headers = [
            f"Host: {host}",
            f"X-Key: {key}",
            f"Authorization: Basic {basic}",
            f"Content-Length: {len(STAND_IN)}",
        ]
        return proxied(f"/v1/{STAND_IN}", *headers)

    internet.reply = b"HTTP/1.1 307 Go\r\nLocation: http://a.example.com/\r\nContent-Length: 0\r\n\r\n"
    internet.start(secret="http://example.com:81/v1/")
    assert statuses(internet.ask((request("evil.test", STAND_IN) + STAND_IN.encode()) * 2)) == [307, 307]
    assert internet.heads == [request("example.com:81", REAL_KEY)] * 2
    assert (internet.bodies, internet.dialled) == ([STAND_IN.encode()] * 2, [(SITE_ADDRESS, 81)])
    assert REAL_KEY not in repr(vars(internet.gateway))


@pytest.mark.parametrize("scheme", ["Bearer", "Basic"])
def test_a_key_that_the_origin_quotes_is_masked_wherever_its_reply_is_cut(internet, scheme):
    def login(key):
        return key.encode() if scheme == "Bearer" else base64.b64encode(f"me:{key}".encode())

    def quoting(key, cut=0):
        body = b"sk-" + key + key + b" is not sk-real"
        chunks = b"".join(agentd.framed(filter(None, [body[:cut], body[cut:]]), agentd.CHUNKED))
        return b"HTTP/1.1 401 No\r\nX-Got: %b\r\nTransfer-Encoding: chunked\r\n\r\n" % key, body, chunks

    internet.start(secret="http://example.com")
    request = proxied("/", f"Authorization: {scheme} {login(STAND_IN).decode()}", "Accept-Encoding: gzip, br")
    stars = b"*" * len(login(REAL_KEY))
    for cut in range(len(quoting(stars)[1])):
        head, _, chunks = quoting(login(REAL_KEY), cut)
        internet.reply = head + chunks
        head, _, chunks = internet.ask(request).partition(b"\r\n\r\n")
        *lines, last, _, _ = chunks.split(b"\r\n")
        assert b"X-Got: %b\r\n" % stars in head
        assert (b"".join(lines[1::2]), last) == (quoting(stars)[1], b"0")
    assert internet.heads[0].endswith(b"%b\r\nAccept-Encoding: identity\r\n\r\n" % login(REAL_KEY))


def test_a_key_that_is_short_enough_to_be_a_word_leaves_replies_as_they_are(internet, monkeypatch):
    monkeypatch.setitem(globals(), "REAL_KEY", "fine")
    internet.start(secret="http://example.com")
    assert internet.ask(proxied("/", f"X-Key: {STAND_IN}")).endswith(b"\r\n\r\nfine")
    assert b"X-Key: fine" in internet.heads[0]


def test_a_known_api_gets_the_key_only_in_the_header_that_it_reads_it_from(internet):
    internet.names["api.anthropic.com"] = [SITE_ADDRESS]
    internet.start(secret="http://api.anthropic.com")
    internet.ask(proxied("/", f"X-Api-Key: {STAND_IN}", f"Anthropic-Version: {STAND_IN}"))
    assert internet.heads[0].endswith(f"X-Api-Key: {REAL_KEY}\r\nAnthropic-Version: {STAND_IN}\r\n\r\n".encode())


@pytest.mark.parametrize(
    ("method", "target", "status"),
    [
        *[("GET", path, 403) for path in ("/", "/v10", "//v1", "/v1/..", "/v1/%2E%2e/x", "/v1/..;/x", "/v1/a\\..\\..")],
        ("GET", "http://example.com/v1/", 400),
        ("CONNECT", "example.com:80", 405),
        ("TRACE", "/v1/", 405),
        ("trace", "/v1/", 405),
    ],
)
def test_a_secret_goes_nowhere_but_under_its_base_path(internet, method, target, status):
    internet.start("*", secret="http://example.com/v1")
    assert statuses(internet.ask(proxied(target, f"X-Key: {STAND_IN}", method=method))) == [status]
    assert internet.dialled == []


def test_a_key_that_would_break_a_header_is_refused_without_being_shown():
    secret = {"name": "KEY", "url": "http://example.com", "value": f"{REAL_KEY}\r\nA: b", "placeholder": STAND_IN}
    with pytest.raises(ValueError, match="KEY") as caught:
        agentd.Gateway({"allow": [], "allow_public": [], "secrets": [secret], "proxy_env": {}}, print)
    assert REAL_KEY not in str(caught.value)


def test_a_reply_streams_through_a_silence_longer_than_every_other_limit(internet):
    heard = threading.Event()

    def stream_events(connection, stream):
        head_from(stream)
        connection.sendall(IN_CHUNKS + b"5\r\nfirst\r\n")
        heard.wait(30)
        time.sleep(0.3)
        connection.sendall(b"4\r\nlast\r\n0\r\n\r\n")

    internet.limits.hangup_check_secs = internet.limits.dial_secs = 0.02
    internet.start(secret="http://example.com")
    internet.serve = stream_events
    with internet.open(proxied("/", "Connection: close")) as (_, stream):
        assert statuses(head_from(stream)) == [200]
        assert stream.read(10) == b"5\r\nfirst\r\n"
        internet.limits.head_secs = internet.limits.idle_secs = 0.02
        heard.set()
        assert stream.read() == b"4\r\nlast\r\n0\r\n\r\n"


@pytest.fixture(scope="module")
def site_certificate(tmp_path_factory):
    """The file of a certificate for example.com, and a server's context that presents it."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=example.com -addext subjectAltName=DNS:example.com"
    subprocess.run([*command.split(), "-keyout", "key", "-out", "crt"], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "crt", folder / "key")
    return str(folder / "crt"), context


def behind_tls(context, serve, *, after_connect=False):
    def serve_securely(connection, stream):
        if after_connect:
            head_from(stream)
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with context.wrap_socket(connection.dup(), server_side=True) as secure, secure.makefile("rb") as decrypted:
            serve(secure, decrypted)

    return serve_securely


@pytest.mark.parametrize(
    ("host", "is_trusted", "proxy", "status"),
    [
        ("example.com", True, "", 200),
        ("example.com", True, HOST_PROXY, 200),
        ("example.com", False, "", 502),
        ("a.example.com", True, "", 502),
    ],
)
def test_the_key_is_sent_only_to_a_verified_origin(internet, site_certificate, host, is_trusted, proxy, status):
    file, context = site_certificate
    internet.serve = behind_tls(context, internet.serve, after_connect=bool(proxy))
    internet.start(secret=f"https://{host}", SSL_CERT_FILE=file if is_trusted else "", https_proxy=proxy)
    reply = internet.ask(proxied("/", f"X-Key: {STAND_IN}"))
    assert statuses(reply) == [status]
    assert internet.heads == ([proxied("/", f"Host: {host}", f"X-Key: {REAL_KEY}")] if status == 200 else [])
    assert (b"certificate verify failed" in reply) == (status == 502)


def test_a_python_that_finds_no_certificates_uses_the_systems_bundle(internet, site_certificate, monkeypatch):
    file, context = site_certificate
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda *_: None)
    monkeypatch.setattr(agentd, "_CA_BUNDLES", ("/no/such/bundle", file))
    internet.serve = behind_tls(context, internet.serve)
    internet.start(secret="https://example.com")
    assert statuses(internet.ask(proxied("/", f"X-Key: {STAND_IN}"))) == [200]


def test_a_websocket_is_carried_both_ways_at_once_under_tls(internet, site_certificate):
    upgrade = ["Connection: Upgrade", "Upgrade: websocket"]
    switch = "\r\n".join(["HTTP/1.1 101 Go", *upgrade, "", "early"]).encode()
    data = random.Random(2).randbytes(2 * MIB)

    def echo(connection, stream):
        internet.heads.append(head_from(stream))
        connection.sendall(switch)
        for piece in iter(stream.read1, b""):
            connection.sendall(piece)

    file, context = site_certificate
    internet.serve = behind_tls(context, echo)
    internet.start(secret="https://example.com", SSL_CERT_FILE=file)
    with internet.open(proxied("/", f"X-Key: {STAND_IN}", *upgrade)) as (connection, stream):
        agentd.in_thread(connection.sendall, data)
        assert stream.read(len(switch + data)) == switch + data
    assert internet.heads == [proxied("/", "Host: example.com", f"X-Key: {REAL_KEY}", *upgrade)]


def requests_in(data):
    """The Host of each request that the gateway sent, by a grammar that allows one reading. The last may be cut."""
    header = rb"(?!(?i:host|content-length|transfer-encoding):)[!-9;-~]+: [^\0\r\n]*\r\n"
    framing = rb"(?:Content-Length: (\d+)\r\n|(Transfer-Encoding: chunked\r\n))?"
    hosts = []
    while data:
        head = re.match(rb"[!-~]+ /[^\0- ]* HTTP/1\.1\r\nHost: (\S+)\r\n(?:%b)*%b\r\n" % (header, framing), data)
        assert head, data
        hosts.append(head[1])
        data = data[head.end() + int(head[2] or 0) :]
        while head[3] and data:
            digits, _, data = data.partition(b"\r\n")
            size = int(digits, 16)
            assert data[size : size + 2] == b"\r\n"
            data = data[size + 2 :]
            if not size:
                break
    return hosts


@pytest.mark.parametrize("secret", [None, "http://example.com/v1"])
def test_damaged_traffic_reaches_no_other_host_and_shows_no_key(internet, secret):
    url = "/v1/x" if secret else "http://example.com:80/x"
    inner = proxied("http://evil.test/", "Host: evil.test")
    sample = proxied(url, f"X-Key: {STAND_IN}", f"Content-Length: {len(inner)}", method="PUT", body=inner)
    sample += proxied(url, "Transfer-Encoding: chunked", body=b"%x;a\r\n%b\r\n0\r\nT: 1\r\n\r\n" % (len(inner), inner))
    sample += proxied(url, "Host: evil.test", "Connection: close")
    received = []

    def record(connection, stream):
        seen = b""
        try:
            for piece in iter(stream.read1, b""):
                seen += piece
                connection.sendall(internet.reply)
                connection.shutdown(socket.SHUT_WR)
                seen += stream.read()
        finally:
            received.append(seen)

    internet.serve = record
    internet.start("example.com", secret=secret)
    for seed in SEEDS:
        rng = random.Random(seed)
        reply = IN_CHUNKS + b"2\r\nab\r\n0\r\n\r\n"
        internet.reply = reply + b"x" if seed % 3 else damaged(reply, rng) + b"x"  # the extra byte forbids reuse
        assert REAL_KEY.encode() not in internet.ask(damaged(sample, rng)), seed
    eventually(lambda: len(received) == len(internet.dialled), "every connection to the origin ends")
    assert {host for data in received for host in requests_in(data)} <= {b"example.com", b"example.com:443"}
    assert {address for address, _ in internet.dialled} == {SITE_ADDRESS}
    assert set(internet.lookups) == {"example.com"}


def test_a_damaged_rule_is_refused_or_reads_back_as_itself():
    for seed, sample in itertools.product(SEEDS, ["*.Bücher.example.:8443", "[::ffff:1.2.3.4]:80", "10.0.0.1:1"]):
        try:
            rule = agentd.parse_allow_rule(damaged(sample.encode(), random.Random(seed)).decode(errors="replace"))
        except ValueError as error:
            assert "is not HOST[:PORT]" in str(error)
        else:
            assert agentd.parse_allow_rule(agentd.HostPort(rule.host, rule.ports[0]).spelled()).host == rule.host
