"""Runner that connects with the user's `ssh`. The host needs sh and tar, but no Python."""

import functools
import os
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath

from cudagate.builder.programs.versions import capture_stdout
from cudagate.testing.backends.base import JobCommand, Runner
from cudagate.testing.backends.staging import stage_bundle_copy
from cudagate.util.subprocesses import ProcessOutput

# Disable prompts and detect a dead host. ssh uses the first value, so `options` override these.
_DEFAULT_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=30",
    "ServerAliveInterval=15",
    "ClearAllForwardings=yes",
)
# Override interactive settings such as `RemoteCommand tmux`, which would replace the job command.
_LOGIN_OVERRIDES = {
    "RemoteCommand": "none",
    "SessionType": "default",
    "StdinNull": "no",
    "ForkAfterAuthentication": "no",
    "PermitLocalCommand": "no",
}


class SshRunner(Runner):
    is_remote = True

    def _build_ssh_command(self, argv: Sequence[str]) -> list[str]:
        defaults = [
            arg for option in (*_DEFAULT_OPTIONS, *_get_login_overrides()) for arg in ("-o", option)
        ]
        host = self.settings.host or self.name
        return ["ssh", *self.settings.options, *defaults, "-T", "--", host, shlex.join(argv)]

    def stage_bundle(self, bundle: Path) -> AbstractContextManager[PurePosixPath]:
        return stage_bundle_copy(
            bundle,
            self.settings.workdir or "~/.cache/cudagate/jobs",
            self.launcher,
            self._build_ssh_command,
        )

    def submit_job(self, job: JobCommand) -> ProcessOutput:
        return self.launcher.run_process(self._build_ssh_command(job.argv), job.timeout)


@functools.cache
def _get_login_overrides() -> list[str]:
    """Return the `_LOGIN_OVERRIDES` that the installed ssh supports. `-G` does not connect."""
    config = capture_stdout(
        "ssh", "-G", "-F", os.devnull, "-o", "RemoteCommand=true", "host"
    ).lower()
    names = {line.partition(" ")[0] for line in config.splitlines()}
    return [f"{name}={value}" for name, value in _LOGIN_OVERRIDES.items() if name.lower() in names]


RUNNER = SshRunner
