"""Calls reward functions, filling their arguments by name."""

import asyncio
import copy
import inspect
import json
import math
import re
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from stepwell.configs.env import EnvConfig, RewardConfig
from stepwell.configs.secrets import is_masked
from stepwell.environments.built_in import clock
from stepwell.environments.built_in.base import BuiltIn
from stepwell.environments.functions import BUILT_IN_REWARDS, VERL_BATCH, import_reward, with_args
from stepwell.environments.reward_logs import LOGGERS, CallLog, metric_tag
from stepwell.environments.rows import ANSWER_KEYS, Row
from stepwell.errors import BadInput, RewardRaised, RunFailed

_WHOLE_BATCH = ("prompts", "completions")
_ONE_SAMPLE = {"prompt", "completion", "solution_str", "model_output", "finish_reason", "turns", "environment_reward"}
"""TRL passes none of these."""
_NEVER_EMPTY = ("answer", "ground_truth", "ground_truths")
_EXPECTED = {
    "messages": re.compile(r"string indices must be integers|'str' object has no attribute '(get|items|keys)'"),
    "text": re.compile(r"expected string or bytes-like object, got 'list'|'list' object has no attribute"),
}
"""Python's errors for a function that takes its replies for this format, and got the other."""
_OTHER_TASK = "If the row is for other rewards, set `on_none: skip` on this one."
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

    @property
    def ground_truth(self) -> Any:
        """verl's rows have their own, and often keep the source's `answer` beside it."""
        row, reward_model = self.row, self.row.columns.get("reward_model")
        truth = reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
        if truth is None:
            return row.columns.get("ground_truth", row.answer)
        if not isinstance(truth, int | float):
            return truth
        with suppress(TypeError, ValueError):
            if float(row.answer) == truth:  # the answer has kept the number's spelling
                return row.answer
        return json.dumps(truth)

    def arguments(self, completion_format: str = "auto") -> dict[str, Any]:
        row, prompt, as_messages = self.row, self.row.prompt, completion_format == "messages"
        turns = list(self.turns) or [{"role": "assistant", "content": self.text}]
        if as_messages and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        as_given = self.text if isinstance(prompt, str) or completion_format == "text" else turns
        return {
            "data_source": self.source,
            "extra_info": None,
            "reply_prefix": self.reply_prefix,
            **row.columns,
            **dict.fromkeys(("prompt", "prompts"), prompt),
            "completion": turns if as_messages else self.text,
            "solution_str": self.text,
            "ground_truth": self.ground_truth,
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
    metrics: Mapping[str, float] = {}
    """What its call logged."""
    has_no_answer: bool = False


Report = Callable[[Began | Scored], None]


class _NoTrainerState:
    """Lets a TRL function name the argument, so long as it doesn't read it."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"stepwell has no trainer_state.{name}: a reward depends on its sample alone")


class _Call(NamedTuple):
    samples: dict[int, Completion]
    batched: bool
    log: CallLog


class RewardFunction:
    """One sample per call, or, with an argument named `completions` or `solution_strs`, the whole batch as lists."""

    def __init__(
        self,
        reward: RewardConfig,
        found: Callable[..., Any],
        extra: dict[str, Any],
        runner: asyncio.Runner,
        limit_s: float,
    ) -> None:
        self._label = label = reward.function
        self._runner, self._limit_s, self._format = runner, limit_s, reward.completion_format
        self.function, self._fixed = with_args(reward, found)
        parameters = inspect.signature(self.function).parameters.values()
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
        required += self.function.needs if isinstance(self.function, BuiltIn) else []
        self._names = set(named)
        self._required = [name for name in required if name not in (*self._fixed, *LOGGERS)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._batched: bool | None = "completions" in named or "solution_strs" in named
        """None until a call has shown it: `f(completion_ids, **kwargs)` suits both forms."""
        if self._takes_all and not (self._batched or _ONE_SAMPLE & self._names or label in BUILT_IN_REWARDS):
            self._batched = None
        # Through **kwargs only for code that looks for them: other code may take each value there for a column.
        code = _source_around(found) if self._takes_all else ""
        self._loggers = [name for name in LOGGERS if name in named or name in code]
        self._metric_names: set[str] = set()
        self._skips = reward.on_none == "skip"

    @property
    def grades_the_answer(self) -> bool:
        return not {*_NEVER_EMPTY, *ANSWER_KEYS}.isdisjoint(self._required)

    def check(self, sample: Completion) -> None:
        """Refuses a row that can't fill the function's arguments."""
        offered = self._offered(sample)
        for name in () if self._skips else self._required:
            if name in _NEVER_EMPTY and offered[name] in (None, ""):
                raise BadInput(
                    f"{sample.where}: has no answer, which reward {self._label} needs. Fill it in, or name its "
                    f"column with data.answer_key=COLUMN. The row has: {', '.join(sample.row.columns)}. {_OTHER_TASK}"
                )
            if name not in offered:
                on_offer = dict.fromkeys(
                    ["completion", "solution_str", "prompt", *_NEVER_EMPTY[:2], *sample.row.columns]
                )
                raise BadInput(
                    f"{sample.where}: has no column {name!r}, which reward {self._label} takes as an argument. "
                    f"On offer: {', '.join(on_offer)}. {_OTHER_TASK}"
                )

    def run(self, samples: Mapping[int, Completion], report: Report) -> None:
        left = dict(samples)
        if self._skips and self._label in BUILT_IN_REWARDS and "answer" in self._required:
            for i in [i for i, sample in samples.items() if sample.row.answer in (None, "")]:
                report(Scored(i, None, has_no_answer=True))
                del left[i]
        while left and self._batched is None:
            left = self._find_the_form(left, report)
        if left:
            self._run(left, bool(self._batched), report)

    def _find_the_form(self, samples: dict[int, Completion], report: Report) -> dict[int, Completion]:
        """Gives it the first sample alone and, if that fails, the batch. Returns the samples that are left."""

        def note_a_score(event: Began | Scored) -> None:
            if isinstance(event, Scored) and event.score is not None:
                self._batched = False
            report(event)

        first, *others = samples.items()
        try:
            self._run(dict([first]), False, note_a_score)
        except (RewardRaised, RunFailed) as alone:
            try:
                self._run(samples, True, report)
            except (RewardRaised, RunFailed) as together:
                both = f"{alone}\nThat was with one sample. With the whole batch, as in TRL: {together}"
                raise (type(alone) if isinstance(together, RunFailed) else RewardRaised)(both) from None
            self._batched = True
            return {}
        return dict(others)

    def _run(self, samples: dict[int, Completion], batched: bool, report: Report) -> None:
        """Plain functions run one by one outside any event loop; async ones run side by side."""
        waiting = []
        for part in [samples] if batched else [{i: sample} for i, sample in samples.items()]:
            call = _Call(part, batched, CallLog(self._label, self._metric_names))
            arguments = self._arguments(call)
            report(Began([list(part)], self._limit_s))
            try:
                result = self.function(**arguments)
            except (Exception, SystemExit) as error:
                raise self._raised(error, call) from None
            if inspect.isawaitable(result):
                waiting.append((call, result))
            else:
                self._finish(call, result, report)
        if waiting:
            report(Began([list(call.samples) for call, _ in waiting], self._limit_s + _GRACE_S))
            self._runner.run(self._await_all(waiting, report))

    def _offered(self, sample: Completion) -> dict[str, Any]:
        offered = sample.arguments(self._format)
        if "model_output" in self._required:  # as in verl's math grader
            offered.setdefault("model_output", sample.text)
        if self._skips:  # as `datasets` fills in the columns that only other tasks' rows have
            offered = dict.fromkeys(self._required) | offered
        if "solution_strs" in self._names:
            return offered | {plural: offered[name] for plural, name in VERL_BATCH.items()}
        if "completions" in self._names and "ground_truth" in sample.row.columns:  # TRL passes each column by its name
            offered["ground_truth"] = sample.row.columns["ground_truth"]
        return offered

    def _arguments(self, call: _Call) -> dict[str, Any]:
        # Copies, so that a function that edits its arguments can't change what the next call sees.
        offered = [copy.deepcopy(self._select(self._offered(each), call.batched)) for each in call.samples.values()]
        names = dict.fromkeys(name for arguments in offered for name in arguments)
        columns = {name: [arguments.get(name) for arguments in offered] for name in names}
        loggers = {name: getattr(call.log, name) for name in self._loggers}
        return loggers | (columns if call.batched else offered[0]) | self._fixed

    def _select(self, offered: dict[str, Any], batched: bool) -> dict[str, Any]:
        unasked = () if batched else _WHOLE_BATCH
        return {k: v for k, v in offered.items() if k in self._names or (self._takes_all and k not in unasked)}

    async def _await_all(self, waiting: list[tuple[_Call, Awaitable[Any]]], report: Report) -> None:
        async def finish(call: _Call, pending: Awaitable[Any]) -> None:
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

    def _finish(self, call: _Call, result: Any, report: Report) -> None:
        timed_out, count = result is clock.TIMED_OUT, len(call.samples)
        results = [None] * count if timed_out else result if call.batched else [result]
        if callable(result):
            raise RunFailed(
                f"reward {self._label} returned a function. Call it in a file of yours, as `score = make(...)`, and "
                "name that."
            )
        if isinstance(results, str | dict) or _length(results) != count:
            raise RunFailed(
                f"reward {self._label} returned {results!r:.80} for {count} completions. "
                "It must return a list with one number for each."
            )
        scores = {}
        for (i, sample), each in zip(call.samples.items(), results, strict=True):
            scores[i] = self._as_score(each, sample)
            if isinstance(each, dict):
                for name in sorted(each.keys() - {"score"}, key=str):
                    call.log.log_if_a_number(name, each[name])
        metrics = call.log.means()
        for i, score in scores.items():
            report(Scored(i, score, timed_out, metrics))

    def _raised(self, error: BaseException, call: _Call) -> RewardRaised:
        first = next(iter(call.samples.values()))
        where = ("the batch that starts with " if call.batched else "") + first.where
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, clock.__file__):
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        given = first.arguments(self._format)["completions" if call.batched else "completion"]
        got, other = ("text", "messages") if isinstance(given, str) else ("messages", "text")
        if _EXPECTED[other].search(str(error)) and self._label not in BUILT_IN_REWARDS:
            trace += f"\nIt got each reply as {got}. If it reads {other}, set `completion_format: {other}` on it."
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


def _length(results: Any) -> int | None:
    try:
        return len(results)
    except TypeError:  # a tensor of one number has a `__len__` too
        return None


def _source_around(function: Any) -> str:
    """The text of the file that defines a function, a callable object or what a `partial` wraps."""
    function = inspect.unwrap(getattr(function, "func", function))
    try:
        file = inspect.getfile(function if inspect.isroutine(function) else type(function))
        return Path(file).read_text(errors="replace")
    except (TypeError, OSError):
        return ""


class Rewards:
    """A recipe's reward functions."""

    def __init__(self, env: EnvConfig, extra: dict[str, Any]) -> None:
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

    @property
    def built_in(self) -> list[BuiltIn]:
        functions: list[object] = [each.function for each in self.functions.values()]
        return [function for function in functions if isinstance(function, BuiltIn)]

    def score(self, samples: Sequence[Completion]) -> dict[str, list[float | None]]:
        """In this process, where only a coroutine can be stopped at `env.timeout_s`. `Grader` stops any call."""
        results = {}
        for name, function in self.functions.items():
            events: list[Began | Scored] = []
            function.run(dict(enumerate(samples)), events.append)
            results[name] = sorted(event for event in events if isinstance(event, Scored))
        return as_tags(self._env, results)


def as_tags(env: EnvConfig, results: dict[str, list[Scored]]) -> dict[str, list[float | None]]:
    """`reward`, `rewards/NAME` for each function, and what the functions logged."""
    tags = {"reward": [_weighted_sum(env, each) for each in zip(*results.values(), strict=True)]}
    for name, own in results.items():
        tags[f"rewards/{name}"] = [each.score for each in own]
        for metric in sorted({metric for each in own for metric in each.metrics}):
            tags[metric_tag(name, metric)] = [each.metrics.get(metric) for each in own]
    return tags


def _weighted_sum(env: EnvConfig, results: Sequence[Scored]) -> float | None:
    """None, never 0, if a function failed to score the reply or if all of them skipped it."""
    terms = []
    for reward, result in zip(env.rewards, results, strict=True):
        if result.score is not None:
            terms.append(reward.weight * result.score)
        elif result.has_no_answer:
            continue
        elif reward.on_none != "skip" or result.timed_out or reward.function == "math":  # its None is its own timeout
            return None
    return math.fsum(terms) if terms else None
