"""An environment for Harbor. It was run against harbor 0.26.0.

    MICROVM_BACKEND=docker PYTHONPATH=examples harbor run -p TASK -a oracle -e harbor_environment:MicrovmEnvironment

MICROVM_BACKEND is aws (the default), docker, or local, which takes only tasks with no Dockerfile and no image.
A task's `cpus` and `memory_mb` choose the smallest size that has as much, whose ceiling is four times its baseline;
only AWS bounds the CPU. Images are kept for the next trial, until `microvm gc --image` deletes them.
"""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.options import EnvironmentOptions

import microvm


class MicrovmEnvironment(BaseEnvironment):
    options_model = EnvironmentOptions  # so that Harbor refuses an unknown --environment-kwarg

    @staticmethod
    def type() -> str:
        return "microvm"

    @cached_property
    def vm(self) -> microvm.Sandbox:
        return microvm.Sandbox()

    @property
    def session(self) -> microvm.Session:
        return self.vm.require_session()

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """Harbor refuses a task that needs more. Nothing closes the network of a VM on AWS."""
        can_filter = self.vm.platform.place in ("docker", "local")
        return EnvironmentCapabilities(
            disable_internet=can_filter,
            network_allowlist=can_filter,
            network_allowlist_hostnames=can_filter,
            network_allowlist_wildcard_hostnames=can_filter,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """Sizes come in steps, so Harbor is to refuse an exact `--cpus` or `--memory` policy."""
        return EnvironmentResourceCapabilities(fractional_cpus=True)

    def _validate_definition(self) -> None:
        if self.task_env_config.storage_mb:
            self.logger.warning("storage_mb is not applied: a sandbox has the disk that its backend gives it")

    async def start(self, force_build: bool) -> None:
        if (self.environment_dir / "docker-compose.yaml").exists() or self._host_mounts:
            raise ValueError("the microvm environment takes neither docker-compose.yaml nor --mounts")
        size = None
        if self._effective_cpus or self._effective_memory_mb:
            size = microvm.SizeClass.from_request(self._effective_cpus, self._effective_memory_mb)
        await self._ensure_image(size, force_build)
        session = await self.vm.run_async(
            egress=self._network_is_public,
            allow_public=self.network_policy.allowed_hosts,
            memory_mib=size.baseline_mib if size and not self.vm.image else None,  # an image has its size
            long_lived=True,  # Harbor keeps the task's deadlines
        )
        session.on_warning = self.logger.warning
        if self.task_env_config.workdir:
            await session.make_dir_async(self.task_env_config.workdir, owner="root")
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def _ensure_image(self, size: microvm.SizeClass | None, force: bool) -> None:
        prebuilt = self.task_env_config.docker_image
        dockerfile = context = None
        if (self.environment_dir / "Dockerfile").exists() and (force or not prebuilt):
            context = self.environment_dir
        elif prebuilt:
            dockerfile = f"FROM {prebuilt}\n"
        if context or dockerfile or self.vm.platform.builds_images:
            await self.vm.ensure_image_async(
                dockerfile=dockerfile, context_dir=context, size=size, preserve_user=True, force=force
            )

    async def stop(self, delete: bool) -> None:
        """Harbor calls this after a start that failed or was cancelled too."""
        report = await self.vm.terminate_async()
        if report.leaked:
            raise RuntimeError(f"`microvm gc` must end this sandbox: {report.failures}")

    async def exec(
        self, command: str, cwd: str | None = None, env: dict[str, str] | None = None,
        timeout_sec: int | None = None, user: str | int | None = None,
    ) -> ExecResult:  # fmt: skip
        result = await self.session.run_to_completion_async(
            command,
            shell="bash",
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env) or {},
            user=self._resolve_user(user),
            timeout_sec=timeout_sec or None,
        )
        if result.truncated:
            self.logger.warning("; ".join(result.notes))
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.posix_exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        source = Path(source_path)
        mode = f"{source.stat().st_mode & 0o777:03o}"
        await self.session.upload_file_async(target_path, source, mode=mode, owner="root")  # as `docker cp` does

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.session.upload_dir_async(source_dir, target_dir, owner="root")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.session.download_to_async(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.session.download_dir_async(source_dir, target_dir)
