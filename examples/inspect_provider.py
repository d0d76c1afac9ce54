"""A sandbox provider for Inspect AI. It was run against inspect-ai 0.3.299.

Import this file in your task's, and give the task `sandbox="microvm"`. Each sample gets a sandbox, whose user is
`agent`. It is local unless MICROVM_BACKEND is docker or aws. Those also take the task's Dockerfile, or an image, as in
`sandbox=("microvm", "python:3.12-slim")`, and keep its USER. Off AWS it has no network: see `allow` in docs/sdk.md.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from inspect_ai import util
from inspect_ai.util import SandboxEnvironmentLimits as Limits

import microvm

ADD_AGENT = "RUN echo agent:x:1000:1000::/workspace:/bin/sh >> /etc/passwd && echo agent:x:1000: >> /etc/group"
DEFAULT_DOCKERFILE = microvm.default_dockerfile(layers=[ADD_AGENT, "ENV AGENTD_DEFAULT_USER=agent"])


@contextmanager
def inspect_errors(path: str) -> Iterator[None]:
    """Raise the exceptions that Inspect reports to the model, in place of the SDK's."""
    try:
        yield
    except microvm.MicrovmError as error:
        if error.reason == "too_large":
            raise util.OutputLimitExceededError(Limits.MAX_READ_FILE_SIZE_STR, None) from error
        if error.reason == "unknown_user":
            raise util.SandboxUserUnsupportedError(str(error)) from error
        if error.errno:
            raise OSError(error.errno, str(error), path) from error  # FileNotFoundError and so on, by its errno
        raise


@util.sandboxenv(name="microvm")
class MicrovmSandbox(util.SandboxEnvironment):
    def __init__(self, vm: microvm.Sandbox, default_user: str | None) -> None:
        super().__init__()
        self.vm = vm
        self.session = vm.require_session()
        self.default_user = default_user

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "Dockerfile"]  # the first so that it is refused, and not passed over

    @classmethod
    async def sample_init(cls, task_name: str, config: Any, metadata: dict[str, str]) -> dict[str, Any]:
        if config and (not isinstance(config, str) or config.endswith((".yaml", ".yml"))):
            raise ValueError("the microvm sandbox takes a Dockerfile or an image's name, and no Compose file")
        vm = microvm.Sandbox() if os.environ.get("MICROVM_BACKEND") else microvm.Sandbox.local()
        if config and util.is_dockerfile(config):
            folder = os.path.dirname(os.path.abspath(config))
            await vm.ensure_image_async(dockerfile_path=config, context_dir=folder, preserve_user=True)
        elif config:
            await vm.ensure_image_async(dockerfile=f"FROM {config}\n", preserve_user=True)
        elif vm.platform.builds_images:
            await vm.ensure_image_async(dockerfile=DEFAULT_DOCKERFILE)
        try:
            session = await vm.run_async(default_user=None if vm.image else "agent", long_lived=True)
            found = await session.discovery_async()
            return {"default": cls(vm, found.default_user if found else None)}
        except BaseException:  # Inspect cleans up only what it was given
            await vm.terminate_async()
            raise

    @classmethod
    async def sample_cleanup(cls, task_name: str, config: Any, environments: dict[str, Any], interrupted: bool) -> None:
        report = await environments["default"].vm.terminate_async()
        if report.leaked:
            raise RuntimeError(f"`microvm gc` must end this sandbox: {report.failures}")

    async def exec(
        self, cmd: list[str], input: str | bytes | None = None, cwd: str | None = None,
        env: dict[str, str] | None = None, user: str | None = None, timeout: int | None = None,
        timeout_retry: bool = True, concurrency: bool = True,
    ) -> util.ExecResult[str]:  # fmt: skip
        try:
            with inspect_errors(cwd or cmd[0]):
                result = await self.session.run_to_completion_async(
                    cmd, input=input, cwd=cwd, env=env or {}, user=user, timeout_sec=timeout,
                    max_output=Limits.MAX_EXEC_OUTPUT_SIZE,
                )  # fmt: skip
        except FileNotFoundError as error:  # a missing program or folder is a result to Inspect
            return util.ExecResult(False, 127, "", error.strerror or "")
        if result.timed_out:
            raise util.SandboxTimeoutError(f"timed out after {timeout} s", result.stdout, reason="command")
        if result.truncated:
            raise util.OutputLimitExceededError(Limits.MAX_EXEC_OUTPUT_SIZE_STR, result.stdout + result.stderr)
        return util.ExecResult(result.ok, result.posix_exit_code or 0, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        with inspect_errors(file):
            await self.session.upload_file_async(file, data, user=user or self.default_user)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        limit = Limits.MAX_READ_FILE_SIZE
        with inspect_errors(file):
            data = await self.session.download_file_async(file, user=user or self.default_user, max_bytes=limit)
        return data.decode() if text else data
