"""Multi-turn rollouts: tools, an environment, or both respond to each of the model's replies."""

import copy
import inspect
import math
from numbers import Real
from types import ModuleType
from typing import Any

from stepwell.configs.env import EnvConfig
from stepwell.environments.cells import BadRow
from stepwell.environments.functions import call_user, import_named
from stepwell.environments.messages import Messages, as_messages
from stepwell.environments.rows import Row
from stepwell.environments.tools import Toolbox
from stepwell.errors import BadInput, RunFailed


class EnvironmentSpec:
    """A recipe's tools and environment."""

    def __init__(self, env: EnvConfig) -> None:
        modules: dict[str, ModuleType] = {}
        self.toolbox = Toolbox([import_named(spec, "env.tools", modules) for spec in env.tools])
        self.kind = import_named(env.environment, "env.environment", modules, "class") if env.environment else None
        if self.kind and not all(callable(getattr(self.kind, name, None)) for name in ("reset", "step")):
            raise BadInput(f"env.environment: {env.environment} must be a class with the methods reset and step.")
        self.is_multi_turn = bool(env.tools or env.environment)


class Episode:
    """One conversation, with its own instance of the environment."""

    def __init__(self, env_spec: EnvironmentSpec, row: Row, seed: int, where: str) -> None:
        self._toolbox, self._where = env_spec.toolbox, where
        self._environment = call_user(env_spec.kind, where) if env_spec.kind else None
        self.prompt = self._reset(row, seed) or row.prompt if self._environment is not None else row.prompt
        self.reward = 0.0

    def step(self, reply: str) -> Messages:
        """The response to a reply, or [] once the episode is over. A tool call does not reach the environment."""
        if results := self._toolbox.answer(reply):
            return [{"role": "tool", "content": result} for result in results]
        if self._environment is None:
            return []
        match outcome := call_user(self._environment.step, self._where, reply):
            case (observation, reward, done) if _is_finite(reward) and (done or isinstance(observation, str)):
                self.reward += float(reward)
                return [] if done else [{"role": "user", "content": observation}]
        raise RunFailed(
            f"the environment's step returned {outcome!r:.80} on {self._where}. "
            "It must return (text, a finite reward, whether it is over)."
        )

    def _reset(self, row: Row, seed: int) -> str | Messages | None:
        offered = {**row.columns, "prompt": row.prompt, "answer": row.answer, "seed": seed}
        parameters = inspect.signature(reset := self._environment.reset).parameters.values()  # type: ignore[union-attr]
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        if missing := [each.name for each in named if each.default is each.empty and each.name not in offered]:
            raise BadInput(
                f"{self._where}: has no column {missing[0]!r}, which reset asks for. There are {', '.join(offered)}."
            )
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            offered = {each.name: offered[each.name] for each in named if each.name in offered}
        prompt = call_user(reset, self._where, **copy.deepcopy(offered))
        if not isinstance(prompt, str | list | None):
            raise BadInput(f"the environment's reset returned {prompt!r:.80}. It must return text, messages or None.")
        try:
            return as_messages(prompt) or prompt
        except BadRow as error:
            raise BadInput(f"{self._where}: in what the environment's reset returned, {error}") from None


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
