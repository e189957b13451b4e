"""Gives each episode a process for the user's code: one that all share if the code is async, or else its own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from typing import Any

from stepwell.configs.recipe import Recipe
from stepwell.errors import BadInput, RewardRaised
from stepwell.workers.rollout.episodes.fork_server import ForkServer
from stepwell.workers.rollout.episodes.runner import Runner, RunnerLost
from stepwell.workers.rollout.episodes.runner_calls import Loaded

_MAX_ALONE = 64
"""How many async episodes may run again at once, each in a process of its own."""


class RunnerPool:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.forks, self._keys = recipe, ForkServer(recipe), count()
        self._free: list[Runner] = []
        """The runners that can take an episode. The shared one stays here while it has some."""
        self._sharing, self._alone = asyncio.Lock(), asyncio.Semaphore(_MAX_ALONE)
        self._killed: list[Runner] = []
        self._is_async = self._has_started = False

    async def start(self) -> Loaded:
        self._free.append(runner := await self._new_runner(preload=False))
        self._is_async, self._has_started = runner.loaded.is_async, True
        return runner.loaded

    @asynccontextmanager
    async def lease(self, *, alone: bool) -> AsyncIterator["Lease"]:
        async with AsyncExitStack() as stack:
            if alone and self._is_async:
                await stack.enter_async_context(self._alone)
            lease = Lease(self, next(self._keys), alone, await self.take(alone))
            stack.callback(lease.release)
            yield lease

    async def take(self, alone: bool) -> Runner:
        if self._is_async and not alone:
            async with self._sharing:
                if not self._free or self._free[0].is_spent:
                    self._free = [await self._new_runner(preload=False)]
                runner = self._free[0]
        else:
            while not self._is_async and self._free and self._free[-1].is_spent:
                self._free.pop()
            is_free = self._free and not self._is_async
            runner = self._free.pop() if is_free else await self._new_runner(preload=self._recipe.env.concurrency > 1)
        runner.episodes += 1
        return runner

    def give_back(self, runner: Runner, alone: bool) -> None:
        runner.finish_episode()
        if not runner.episodes and (runner.is_spent or (alone and self._is_async)):
            runner.kill()
            self._killed.append(runner)
        elif not self._is_async:
            self._free.append(runner)

    async def _new_runner(self, *, preload: bool) -> Runner:
        while self._killed:  # which may hold a port or a lock that the import needs
            await self._killed.pop().ended()
        limit_s, runner = self._recipe.recovery.deadlines.startup, Runner(self.forks)
        try:
            await asyncio.wait_for(runner.start(preload=preload), limit_s)
        except BaseException as error:
            runner.kill()
            if isinstance(error, TimeoutError | RunnerLost):
                how = str(error) or f"took longer than recovery.deadlines.startup ({limit_s:g} s)"
                raise RewardRaised(f"the process that imports the episodes' code {how}") from None
            if isinstance(error, BadInput) and self._has_started:
                raise BadInput(
                    f"{error}\nIt was imported once. If it can't be twice, set env.max_concurrency=1."
                ) from None
            raise
        return runner


class Lease:
    """An episode's hold on a runner."""

    def __init__(self, pool: RunnerPool, key: int, alone: bool, runner: Runner) -> None:
        self._pool, self._alone = pool, alone
        self.key, self.runner, self._is_held = key, runner, True

    async def call(self, method: str, *args: Any) -> Any:
        return await self.runner.call(method, *args)

    async def renew(self) -> None:
        """For an episode that keeps no state in its runner: moves it to another, if that one is spent."""
        if self.runner.is_spent:
            self.release()
            self.runner, self._is_held = await self._pool.take(self._alone), True

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            self._pool.give_back(self.runner, self._alone)
