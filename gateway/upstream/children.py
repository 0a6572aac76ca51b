"""A conversation with a program that the gateway starts: one message on each line of its input and output."""

import asyncio
import hashlib
import logging
import os
import pwd
import shutil
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gateway.identity.secret import MIN_SECRET_BYTES, Secret
from gateway.policy.rates import Bucket
from gateway.protocol.lines import Lines, LineTooLong
from gateway.refusal import Refusal, over_limit, upstream_fault
from gateway.upstream import confinement
from gateway.upstream.conversation import Conversation, Inbox
from gateway.upstream.pieces import taken_apart
from gateway.upstream.transport import Outgoing
from schemas.config.routes import Program

logger = logging.getLogger(__name__)

GRACE_SECONDS = 2  # to end by itself, and then to obey SIGTERM
LOGGED_LINES, LOGGED_LINES_PER_SECOND = 50, 1
MAX_LOGGED_BYTES = 8 * 1024
READ_BYTES = 64 * 1024


class Nursery:
    """What all of a process's children share: their count, their record, their log and their reaper."""

    def __init__(
        self,
        record: Callable[[dict[str, Any]], Awaitable[Any]] | None = None,
        mask: Callable[[str, Secret], str] | None = None,
        private: Callable[[], Sequence[Path]] = list,
    ) -> None:
        """Without `record` and `mask`, as when a command looks at a server, nothing is kept or logged.

        `private` gives the gateway's own folders and files, which are not for a child.
        """
        self.count, self.record, self.mask, self.private = 0, record, mask, private
        self.tasks: set[asyncio.Task[None]] = set()
        self._reaper: subprocess.Popen[bytes] | None = None

    @cached_property
    def spare_home(self) -> TemporaryDirectory[str]:
        """For when the gateway's own home is its data directory, as in the image."""
        return TemporaryDirectory(prefix="customs-home-", ignore_cleanup_errors=True)

    async def emptied(self) -> None:
        """Waits a little for the children that have been told to stop. The reaper sees to the rest."""
        if self.tasks:
            await asyncio.wait(self.tasks, timeout=3 * GRACE_SECONDS)

    def watch(self, group: int) -> None:
        if not self._reaper or self._reaper.poll() is not None:
            command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]
            self._reaper = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env={},
                bufsize=0,
                start_new_session=True,
            )
        assert self._reaper.stdin
        self._reaper.stdin.write(b"%d\n" % group)


def _refused(cause: str) -> Refusal:
    return upstream_fault(
        "unreachable", f"the upstream's program cannot be started: {cause}", rule="launch.denied"
    )


def _locate(program: Program) -> tuple[str, str]:
    """The program's path, and its file's digest."""
    name = program.command[0]
    if not (path := shutil.which(str(program.cwd / name) if os.sep in name else name)):
        raise _refused(f"there is no program {name}")
    with Path(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if program.sha256 and program.sha256.lower() != digest:
        raise _refused("its digest is not the route's `sha256`")
    return path, digest


def _spawn(
    program: Program, path: str, personal: Mapping[str, str], nursery: Nursery
) -> subprocess.Popen[bytes]:
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    private, home = nursery.private(), os.environ.get("HOME", "/")
    if confinement.is_within(program.cwd, private):
        raise _refused("its `cwd` is in the data directory, or among the keys; give it another")
    if program.user and (user := pwd.getpwnam(program.user)).pw_uid != os.getuid():
        options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        private, home = private if program.confine else [], user.pw_dir
    elif confinement.is_within(home, private):
        home = nursery.spare_home.name
    env = {"PATH": os.environ.get("PATH", os.defpath), "HOME": home, **program.env, **personal}
    options |= {"env": env, "cwd": program.cwd, "start_new_session": True}

    def start() -> subprocess.Popen[bytes]:
        return subprocess.Popen([path, *program.command[1:]], **options)

    if not program.confine:
        workplaces = (program.cwd, env["HOME"], env.get("TMPDIR", "/tmp"))
        private = confinement.harmless_to_hide(private, workplaces) if program.confine is None else []
    if private and confinement.is_available():
        return confinement.without(private, start)
    if private and program.confine:
        raise _refused("`confine` needs Landlock, of Linux 5.19 or later")
    return start()


class Child:
    def __init__(self, route: str, conversation: Conversation, outgoing: Outgoing, nursery: Nursery) -> None:
        self._route, self._conversation, self._nursery = route, conversation, nursery
        self._limits, self._secret = outgoing.hold.limits, outgoing.credential.secret
        self._logging = Bucket(LOGGED_LINES, LOGGED_LINES_PER_SECOND)
        self._stopping = asyncio.Event()
        self._secret_lines: list[str] = []  # of values that span lines, which the log never sees whole

    async def start(self, program: Program, outgoing: Outgoing) -> None:
        """Starts the program, once that is on record."""
        nursery, limit = self._nursery, self._limits.children
        if nursery.count >= limit:
            raise over_limit("children", limit, "the count of running stdio servers", 503)
        given = (*program.command[1:], *program.env.values(), *outgoing.credential.env.values())
        lines = (line.strip() for value in given if "\n" in value for line in value.splitlines())
        self._secret_lines = [line for line in lines if len(line) >= MIN_SECRET_BYTES]
        nursery.count += 1
        try:
            path, digest = await asyncio.to_thread(_locate, program)
            if nursery.record:
                launch = {"route": self._route, "method": "launch", "target": path, "rule": "launch.allowed"}
                await nursery.record(
                    {**outgoing.who, **launch, "decision": "pass", "detail": {"sha256": digest}}
                )
            process = _spawn(program, path, outgoing.credential.env, nursery)
        except BaseException as failure:
            nursery.count -= 1
            if isinstance(failure, OSError | KeyError | ValueError):
                raise _refused(getattr(failure, "strerror", None) or "check its `user` and `env`") from None
            raise
        nursery.watch(process.pid)
        self._input, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, process.stdin)
        task = asyncio.create_task(self._attend(process))
        nursery.tasks.add(task)
        task.add_done_callback(nursery.tasks.discard)

    def write(self, data: bytes, outgoing: Outgoing, inbox: Inbox | None) -> None:
        self._limits, self._secret = outgoing.hold.limits, outgoing.credential.secret
        if self._input.is_closing() or self._input.get_write_buffer_size() > self._limits.body_bytes:
            self._conversation.end(
                upstream_fault("unreachable", "the upstream's program has stopped reading")
            )
        else:
            # In JSON a line break can only stand between values, where a space does as well.
            self._input.write(data.replace(b"\n", b" ").replace(b"\r", b" ") + b"\n")

    def close(self) -> None:
        self._stopping.set()

    async def _attend(self, process: subprocess.Popen[bytes]) -> None:
        """Reads the child until it ends or is to stop, and then stops all that it started."""
        output = asyncio.create_task(self._read(process.stdout, self._on_output, self._limits.body_bytes))
        errors = asyncio.create_task(self._read(process.stderr, self._log, MAX_LOGGED_BYTES))
        stopping = asyncio.create_task(self._stopping.wait())
        try:
            # A program that it started may keep its output open after it has ended.
            while process.poll() is None and not (output.done() or stopping.done()):
                await asyncio.wait([output, stopping], timeout=1, return_when=asyncio.FIRST_COMPLETED)
            self._input.close()
            code = await _exit_code(process, 0 if stopping.done() else GRACE_SECONDS / 4)
            ending = "closed its output" if code is None else f"ended with code {code}"
            self._conversation.end(
                upstream_fault("unreachable", f"the upstream's program {ending}; see the gateway's log")
            )
            for number in (signal.SIGTERM, signal.SIGKILL):
                await _exit_code(process, GRACE_SECONDS)
                with suppress(OSError):
                    os.killpg(process.pid, number)
            await _exit_code(process, GRACE_SECONDS)
            await asyncio.wait([errors], timeout=GRACE_SECONDS)
            self._nursery.watch(-process.pid)
        finally:
            self._nursery.count -= 1
            for task in (output, errors, stopping):
                task.cancel()

    async def _read(self, pipe: Any, on_line: Callable[[bytes], None], limit: int) -> None:
        reader, lines = asyncio.StreamReader(), Lines(limit)
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        try:
            while chunk := await reader.read(READ_BYTES):
                for number, line in enumerate(lines.feed(chunk)):
                    if number % 100 == 99:
                        await asyncio.sleep(0)  # a flood of short lines must not keep the event loop
                    if not isinstance(line, LineTooLong):
                        on_line(line)
                    elif on_line == self._on_output:
                        raise over_limit("body_bytes", limit, "the size of the upstream's message", 502)
        except Refusal as refusal:
            self._conversation.end(refusal.with_traceback(None))
        finally:
            transport.close()

    def _on_output(self, line: bytes) -> None:
        # A line of a structured log may well have a `method` or an `error`.
        messages = [each for each in taken_apart(line, self._limits) if "jsonrpc" in each]
        if not messages and len(line) <= MAX_LOGGED_BYTES:
            self._log(line)
        for message in messages:
            self._conversation.deliver(message)

    def _log(self, line: bytes) -> None:
        if self._nursery.mask and self._logging.take():
            secret = self._secret.including(self._secret_lines)
            logger.info("%s says: %s", self._route, self._nursery.mask(line.decode(errors="replace"), secret))


async def _exit_code(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    for _ in range(int(seconds / 0.02)):
        if process.poll() is None:
            await asyncio.sleep(0.02)
    return process.poll()
