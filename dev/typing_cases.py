"""Users' programs, for mypy and Pyright to judge in their strict modes. Nothing here is run.

Each wrong line names the error that it must draw. Both report an ignore that is not needed, so
the check fails as soon as such a line is accepted.
"""

from __future__ import annotations

import dataclasses

import microvm

MYPY = False  # which mypy takes to be true


def accepted_launches(vm: microvm.Sandbox) -> list[microvm.Session]:
    microvm.FanOut(["a"], parallel=2, region=microvm.LocalPlatform(), ready_timeout=30)
    return [
        vm.run(),
        vm.run(image_identifier="img", egress=True, max_idle_sec=60, launch_env={"CI": "1"}, ready_timeout=0.5),
        vm.run(image_identifier=None, egress_network_connectors=["arn"]),
        microvm.AgentVm(vm).launch(egress=False),
    ]


def accepted_commands(session: microvm.Session) -> list[microvm.ExecResult]:
    session.run(["cat"], stdin=True).write_stdin(b"text", eof=True)
    session.spawn(["ls"], cwd="/tmp", user=1000)
    return [
        session.run_sync(["true"]),
        session.run_sync("make", shell=True, env={"A": "b"}, user="nobody", timeout_sec=30, timeout=60),
        session.run_to_completion("make", shell="bash", on_output=lambda chunk: print(chunk.text())),
    ]


def accepted_results(result: microvm.ExecResult) -> tuple[str, bytes, bool, int | None]:
    print(dataclasses.asdict(result), dataclasses.fields(result))
    changed = dataclasses.replace(result, exit_code=0)
    return changed.stdout, changed.stderr_bytes, changed.ok, changed.exit_code


def accepted_events(handle: microvm.ExecHandle) -> str | int | None:
    for event in handle.stream():
        if event.kind == "output":
            return event.text()
        if event.kind == "exit":
            return event.exit_code
    return None


async def accepted_twins() -> tuple[microvm.ExecResult, list[bytes], bytes]:
    async def show(chunk: microvm.OutputChunk) -> None:
        print(chunk.text())

    async with await microvm.Sandbox.create_async("us-east-1") as vm:
        session = await vm.run_async(egress=True)
        process = await session.spawn_async(["ls"], cwd="/tmp")
        return (
            await session.run_to_completion_async(["cat"], input="text", max_output=100, on_output=show),
            [data async for data in process.stdout],
            await session.download_file_async("/etc/hosts", user="nobody", max_bytes=100),
        )


async def rejected_twins(vm: microvm.Sandbox, session: microvm.Session) -> None:
    await microvm.Sandbox.create_async(regions="us-east-1")  # type: ignore[call-arg]
    await microvm.Session.attach_async("us-east-1")  # type: ignore[call-arg]
    await vm.run_async(max_idle_sec="ten")  # type: ignore[arg-type]
    await session.run_sync_async(["true"], timeout_secs=3)  # type: ignore[call-arg]
    print(session.run_sync_async(["true"]).stdout)  # type: ignore[attr-defined]
    async with vm as entered:
        entered.no_such_method()  # type: ignore[attr-defined]
    async for event in session.exec("id").stream():
        event.text()  # type: ignore[union-attr]


def rejected_launches(vm: microvm.Sandbox) -> None:
    vm.run(max_idle_secs="ten")  # type: ignore[call-arg]
    vm.run(max_idle_sec="ten")  # type: ignore[arg-type]
    vm.run(launch_env=["CI=1"])  # type: ignore[arg-type]
    vm.run().no_such_method()  # type: ignore[attr-defined]
    microvm.FanOut(["a"], max_idle_secs=60)  # type: ignore[call-arg]
    microvm.FanOut(["a"], ready_timeout="soon")  # type: ignore[arg-type]
    microvm.AgentVm(vm).launch(max_idle_secs=60)  # type: ignore[call-arg]
    vm.build_image(docker_file="FROM debian")  # type: ignore[call-arg]
    vm.ensure_image(context=".")  # type: ignore[call-arg]
    microvm.ProjectOptions(exclude=3)  # type: ignore[arg-type]
    with vm as entered:
        entered.no_such_method()  # type: ignore[attr-defined]


def rejected_commands(session: microvm.Session) -> None:
    session.run_sync()  # type: ignore[call-arg]
    session.run_sync(["true"], timeout_secs=3)  # type: ignore[call-arg]
    session.run(["true"], on_output=print)  # type: ignore[call-arg]
    session.run_to_completion(["true"], env=3)  # type: ignore[arg-type]
    session.spawn(["true"], working_dir="/")  # type: ignore[call-arg]


def rejected_results(vm: microvm.Sandbox, result: microvm.ExecResult) -> None:
    result.stdout.no_such_method()  # type: ignore[attr-defined]
    result.ok.upper()  # type: ignore[attr-defined]
    vm.lifecycle.no_such_method()  # type: ignore[attr-defined]
    microvm.SizeClass(1024).peak_mib.upper()  # type: ignore[attr-defined]
    if MYPY:  # Pyright takes any keyword here, for any dataclass
        dataclasses.replace(result, exit_status=0)  # type: ignore[call-arg]
    dataclasses.asdict(vm)  # type: ignore[call-overload]


async def accepted_awaits(plane: microvm.ControlPlane) -> tuple[microvm.ExecResult, bytes, list[microvm.FileInfo]]:
    async def show(chunk: microvm.OutputChunk) -> None:
        print(chunk.text())

    async with await microvm.Sandbox.create_async("us-east-1", retry=(3, 1)) as vm:
        session: microvm.Session = await vm.run_async(egress=True)
        adopted: microvm.Sandbox = await microvm.Sandbox.from_name_async(None, "box")
        print(adopted, (await plane.get_async("mvm-1")).state, (await microvm.preflight_async()).ok)
        async for event in (await session.run_async(["ls"])).stream():
            print(event.kind)
        process = await session.spawn_async(["ls"])
        output = b"".join([chunk async for chunk in process.stdout]) + b"".join(process.stderr)
        result = await session.run_to_completion_async("make", shell=True, on_output=show)
        return result, output, await session.list_dir_async("/")


async def rejected_awaits(vm: microvm.Sandbox, session: microvm.Session) -> None:
    await vm.run_async(egres=True)  # type: ignore[call-arg]
    await session.run_sync_async()  # type: ignore[call-arg]
    await session.upload_file_async(3, b"")  # type: ignore[arg-type]
    await microvm.Sandbox.create_async(regoin="us-east-1")  # type: ignore[call-arg]
    await microvm.Session.attach_async("us-east-1")  # type: ignore[call-arg]
    (await session.download_file_async("/a")).encode()  # type: ignore[attr-defined]
    (await microvm.AgentVm.create_async()).no_such_method()  # type: ignore[attr-defined]
    async with vm as entered:
        entered.no_such_method()  # type: ignore[attr-defined]
    async for chunk in session.spawn(["ls"]).stdout:
        chunk.encode()  # type: ignore[attr-defined]
