"""Calls reward functions, filling their arguments by name."""

import asyncio
import copy
import inspect
import math
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from stepwell.configs.env import Env, Reward
from stepwell.configs.secrets import is_masked
from stepwell.environments.built_in import clock
from stepwell.environments.built_in.base import BuiltIn
from stepwell.environments.functions import import_reward, with_args
from stepwell.environments.rows import Row
from stepwell.errors import BadInput, RewardRaised, RunFailed

_WHOLE_BATCH = ("prompts", "completions")
_NEVER_EMPTY = ("answer", "ground_truth")
_GRACE_S = 1.0  # for the event loop to cancel a coroutine, before it counts as blocked


@dataclass(frozen=True)
class Completion:
    """A reply, as reward functions see it."""

    row: Row
    source: str
    text: str = ""
    ids: Sequence[int] = ()
    finish_reason: str = "stop"
    turns: Sequence[dict[str, Any]] = ()
    """In a conversation of several turns, the messages after the prompt."""
    environment_reward: float = 0.0
    reply_prefix: str = ""
    """The start of the assistant's turn that the prompt already held, such as a `<think>` of the chat template."""

    @property
    def where(self) -> str:
        return f"{self.source}, line {self.row.line}"

    def arguments(self) -> dict[str, Any]:
        row = self.row
        turns = list(self.turns) or [{"role": "assistant", "content": self.text}]
        as_given = self.text if isinstance(row.prompt, str) else turns
        return {
            "data_source": self.source,
            "extra_info": None,
            "reply_prefix": self.reply_prefix,
            **row.columns,
            **dict.fromkeys(("prompt", "prompts"), row.prompt),
            **dict.fromkeys(("completion", "solution_str"), self.text),
            "ground_truth": row.columns.get("ground_truth", row.answer),
            "answer": row.answer,
            "completions": as_given,
            "completion_ids": list(self.ids),
            "finish_reason": self.finish_reason,
            "turns": turns,
            "environment_reward": self.environment_reward,
        }


class Began(NamedTuple):
    """Calls are under way, each for some samples. While any is, the next report is due within `seconds`."""

    calls: list[list[int]]
    seconds: float


class Scored(NamedTuple):
    position: int
    score: float | None
    timed_out: bool = False


Report = Callable[[Began | Scored], None]


class _NoTrainerState:
    """Lets a TRL function name the argument, so long as it doesn't read it."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"stepwell has no trainer_state.{name}: a reward depends on its sample alone")


class RewardFunction:
    """One sample per call, or, with an argument named `completions`, the whole batch as lists."""

    def __init__(
        self, reward: Reward, found: Callable[..., Any], extra: dict[str, Any], runner: asyncio.Runner, limit_s: float
    ) -> None:
        self._label = label = reward.function
        self._runner, self._limit_s = runner, limit_s
        self._function, self._fixed = with_args(reward, found)
        parameters = inspect.signature(self._function).parameters.values()
        if positional := [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]:
            raise BadInput(f"reward {label}: arguments are filled by name. Remove the / after {positional[-1]}.")
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        required = [name for name, p in named.items() if p.default is p.empty]
        if "extra" in named and is_masked(extra):
            raise BadInput(f"reward {label}: secrets under `extra:` are not stored. Pass them again as overrides.")
        if "extra" in named:
            self._fixed.setdefault("extra", extra)
        if "trainer_state" in required:
            self._fixed.setdefault("trainer_state", _NoTrainerState())
        required += self._function.needs if isinstance(self._function, BuiltIn) else []
        self._names = set(named)
        self._required = [name for name in required if name not in self._fixed]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._batched = "completions" in named

    def check(self, sample: Completion) -> None:
        """Refuses a row that can't fill the function's arguments."""
        offered = sample.arguments()
        for name in self._required:
            if name in _NEVER_EMPTY and offered[name] in (None, ""):
                raise BadInput(
                    f"{sample.where}: has no answer, which reward {self._label} needs. Add it, or name its "
                    f"column with data.answer_key (the row has {', '.join(sample.row.columns)})."
                )
            if name not in offered:
                raise BadInput(
                    f"{sample.where}: has no column {name!r}, which reward {self._label} asks for. Rename the "
                    f"argument, or give it a default or a value in `args`. On offer: completion, prompt, answer, "
                    f"finish_reason, completion_ids, {', '.join(sample.row.columns)}."
                )

    def run(self, samples: Mapping[int, Completion], report: Report) -> None:
        """Plain functions run one by one outside any event loop; async ones run side by side."""
        waiting = []
        for call in [dict(samples)] if self._batched else [{i: sample} for i, sample in samples.items()]:
            arguments = self._arguments(list(call.values()))
            report(Began([list(call)], self._limit_s))
            try:
                result = self._function(**arguments)
            except (Exception, SystemExit) as error:
                raise self._raised(error, call) from None
            if inspect.isawaitable(result):
                waiting.append((call, result))
            else:
                self._finish(call, result, report)
        if waiting:
            report(Began([list(call) for call, _ in waiting], self._limit_s + _GRACE_S))
            self._runner.run(self._await_all(waiting, report))

    def _arguments(self, samples: Sequence[Completion]) -> dict[str, Any]:
        # Copies, so that a function that edits its arguments can't change what the next call sees.
        offered = [copy.deepcopy(self._select(sample.arguments())) for sample in samples]
        names = dict.fromkeys(name for arguments in offered for name in arguments)
        columns = {name: [arguments.get(name) for arguments in offered] for name in names}
        return (columns if self._batched else offered[0]) | self._fixed

    def _select(self, offered: dict[str, Any]) -> dict[str, Any]:
        unasked = () if self._batched else _WHOLE_BATCH
        return {k: v for k, v in offered.items() if k in self._names or (self._takes_all and k not in unasked)}

    async def _await_all(self, waiting: list[tuple[dict[int, Completion], Awaitable[Any]]], report: Report) -> None:
        async def finish(call: dict[int, Completion], pending: Awaitable[Any]) -> None:
            try:
                result = await clock.within(self._limit_s, pending)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                raise self._raised(error, call) from None
            self._finish(call, result, report)

        try:
            async with asyncio.TaskGroup() as group:  # the first error cancels the rest
                for call, pending in waiting:
                    group.create_task(finish(call, pending))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _finish(self, call: dict[int, Completion], result: Any, report: Report) -> None:
        timed_out = result is clock.TIMED_OUT
        results = [None] * len(call) if timed_out else result if self._batched else [result]
        if isinstance(results, str | dict) or not hasattr(results, "__len__") or len(results) != len(call):
            raise RunFailed(
                f"reward {self._label} returned {results!r:.80} for {len(call)} completions. "
                "It must return a list with one number for each."
            )
        for (i, sample), each in zip(call.items(), results, strict=True):
            report(Scored(i, self._as_score(each, sample), timed_out))

    def _raised(self, error: BaseException, call: dict[int, Completion]) -> RewardRaised:
        where = ("the batch that starts with " if self._batched else "") + next(iter(call.values())).where
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, clock.__file__):
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        return RewardRaised(f"reward {self._label} raised {type(error).__name__} on {where}\n{trace}")

    def _as_score(self, result: Any, sample: Completion) -> float | None:
        if isinstance(result, dict) and "score" in result:  # verl's functions may return one
            result = result["score"]
        if result is None:
            return None
        try:
            if not isinstance(result, str | bytes) and math.isfinite(result):
                return float(result)
        except (TypeError, ValueError, OverflowError):
            pass
        raise RunFailed(
            f"reward {self._label} returned {result!r:.80} for {sample.where}. "
            "It must return a finite number, or None for a reply that can't be scored."
        )


class Rewards:
    """A recipe's reward functions."""

    def __init__(self, env: Env, extra: dict[str, Any]) -> None:
        modules: dict[str, ModuleType] = {}
        runner = asyncio.Runner()  # one loop for good: async clients are bound to theirs
        self._env = env
        self.functions = {
            name: RewardFunction(reward, import_reward(reward.function, modules), extra, runner, env.timeout_s)
            for name, reward in zip(env.reward_names, env.rewards, strict=True)
        }

    def check(self, row: Row, source: str) -> None:
        for function in self.functions.values():
            function.check(Completion(row, source))

    def score(self, samples: Sequence[Completion]) -> dict[str, list[float | None]]:
        """In this process, where only a coroutine can be stopped at `env.timeout_s`. `Grader` stops any call."""
        scores = {}
        for name, function in self.functions.items():
            events: list[Began | Scored] = []
            function.run(dict(enumerate(samples)), events.append)
            scores[name] = [event.score for event in sorted(e for e in events if isinstance(e, Scored))]
        return weighted_sum(self._env, scores)


def weighted_sum(env: Env, scores: dict[str, list[float | None]]) -> dict[str, list[float | None]]:
    """`reward`, and `rewards/NAME` for each function. One None makes the sum None, never 0."""
    totals = [
        None if None in each else math.fsum(r.weight * s for r, s in zip(env.rewards, each, strict=True))
        for each in zip(*scores.values(), strict=True)
    ]
    return {"reward": totals, **{f"rewards/{name}": each for name, each in scores.items()}}
