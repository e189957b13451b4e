"""One process that runs the user's code, as the episode worker sees it."""

import asyncio
import os
import signal
import socket
from contextlib import suppress
from itertools import count
from typing import Any

import psutil

from stepwell.environments.output import Output, OutputLimit
from stepwell.environments.process_tree import OUTPUT_LIMIT, describe_exit, kill_process_tree, kill_session
from stepwell.workers.rollout.episodes.fork_server import Child, ForkServer
from stepwell.workers.rollout.episodes.runner_calls import INTERRUPT, Answer, Loaded
from stepwell.workers.rollout.frames import read_frame, send_frame

_FLOOD = OutputLimit(lines=1_000_000, mebibytes=256)
_GRACE_S = 1
"""How long a cancelled call has to end, before its process is killed."""


class RunnerLost(Exception):
    """A call ended with its process, which may be the fault of any episode in there."""

    def __init__(self, how: str, *, is_repeatable: bool = True) -> None:
        super().__init__(how)
        self.is_repeatable = is_repeatable
        """False if something outside may have killed it."""


class Runner:
    loaded = Loaded([], is_async=False)

    def __init__(self, forks: ForkServer) -> None:
        self._forks, self._numbers = forks, count(1)
        self._output = Output(OUTPUT_LIMIT, forwards=True, flood=_FLOOD)
        self._answers: dict[int, asyncio.Future[Answer | RunnerLost]] = {}
        self._child: Child | None = None
        self.lost: RunnerLost | None = None
        self.is_spent = False
        """A call of it was cut short, and may have left threads or processes behind. It gets no new episodes."""
        self.episodes = 0
        self._was_shared = False

    async def start(self, *, preload: bool) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = await self._forks.fork(theirs.fileno(), self._output.writer, preload=preload)
        self._output.start(on_flood=self.kill)
        reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        self._answers[0] = first = asyncio.Future[Answer | RunnerLost]()
        self._listening = asyncio.create_task(self._listen(reader))
        self.loaded = self._unwrap(await first)

    async def call(self, method: str, *args: Any) -> Any:
        """Calls a method of `EpisodeCode`. If this is cancelled, so is that, by force if need be."""
        if self.lost:
            raise self.lost
        self._answers[number := next(self._numbers)] = answer = asyncio.Future[Answer | RunnerLost]()
        send_frame(self._writer, (number, method, args))
        try:
            return self._unwrap(await asyncio.shield(answer))
        except asyncio.CancelledError:
            self.is_spent = True
            was_frozen = self._is_frozen()
            self._cancel(number)
            if not (await asyncio.wait([answer], timeout=_GRACE_S))[0]:
                self.kill()
                await answer
            # Then the episode is not to blame: another may have blocked the loop, or someone stopped the process.
            if self.lost and (self._was_shared or was_frozen):
                raise self.lost from None
            raise

    def finish_episode(self) -> None:
        self.episodes -= 1
        self._output.reset()

    def kill(self) -> None:
        self.is_spent = True
        if self._child:
            kill_process_tree(self._child.pid)
            with suppress(ProcessLookupError):  # so young that it has no group of its own yet
                os.kill(self._child.pid, signal.SIGKILL)

    async def ended(self) -> None:
        """For a runner that has started, and has been killed."""
        await asyncio.wait([self._listening])

    def _is_frozen(self) -> bool:
        with suppress(psutil.Error):
            return bool(self._child and psutil.Process(self._child.pid).status() == psutil.STATUS_STOPPED)
        return False

    def _cancel(self, number: int) -> None:
        if self.loaded.is_async:
            send_frame(self._writer, (number, None, None))
        elif self._child:
            os.kill(self._child.pid, INTERRUPT)

    def _unwrap(self, answer: Answer | RunnerLost) -> Any:
        if isinstance(answer, RunnerLost):
            raise answer
        if answer.ended_by:
            raise RunnerLost(f"was ended by {answer.ended_by}", is_repeatable=False)
        if answer.error:
            raise answer.error
        return answer.result

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(Exception):  # its end, or an answer that can't be read
            while True:
                answer: Answer = await read_frame(reader)
                if not (waiting := self._answers.pop(answer.number)).done():
                    waiting.set_result(answer)
        self._writer.close()
        self._was_shared = self.episodes > 1
        self.kill()
        child, self._child = self._child, None  # once it is reaped, its pid may be another's
        assert child
        kill_session(child.pid)
        code = await self._forks.reap(child)
        if self._output.has_flooded:  # where episodes share a process, their timing decides when its count starts again
            self.lost = RunnerLost(f"printed more than {_FLOOD}", is_repeatable=not self.loaded.is_async)
        else:
            how = "died" if code is None else f"died ({describe_exit(code)})"
            self.lost = RunnerLost(how, is_repeatable=code not in (None, -signal.SIGKILL, -signal.SIGTERM))
        for waiting in self._answers.values():
            if not waiting.done():
                waiting.set_result(self.lost)
