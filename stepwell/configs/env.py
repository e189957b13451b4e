"""The `env` section: how replies are scored."""

from typing import Any

from pydantic import Field, JsonValue, model_validator

from stepwell.configs.base import Section


class Reward(Section):
    """One reward function."""

    function: str = Field(min_length=1)
    """A built-in name such as `math`, or `file.py:function`, or `package.module:function`."""
    weight: float = 1.0
    """Its weight in the sum."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Fixed arguments for it, such as the `pattern` of `regex`."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class Env(Section):
    """How replies are scored, and what answers them in a conversation of several turns."""

    rewards: tuple[Reward, ...] = Field(min_length=1)
    """A reply's reward is the weighted sum of these. The first also measures validation accuracy."""
    num_workers: int = Field(1, ge=1)
    """Scorer processes. Each takes a share of the groups."""
    timeout_s: float = Field(120, gt=0)
    """A call of a reward function that takes longer is killed, and its replies are unscorable."""
    environment: str | None = Field(None, min_length=1)
    """A class with `reset` and `step` that answers each turn, as `file.py:Class` or `package.module:Class`."""
    tools: tuple[str, ...] = ()
    """Functions that the model may call, as `file.py:function` or `package.module:function`."""

    @property
    def reward_names(self) -> list[str]:
        """The functions' names as metrics show them. A repeated name is numbered."""
        bare = [reward.function.rpartition(":")[2] for reward in self.rewards]
        return [f"{name}-{i + 1}" if bare.count(name) > 1 else name for i, name in enumerate(bare)]
