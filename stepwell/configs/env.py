"""The `env` section: how replies are scored."""

from typing import Any, Literal

from pydantic import Field, JsonValue, model_validator

from stepwell.configs.base import Section


class RewardConfig(Section):
    """One reward function."""

    function: str = Field(min_length=1)
    """A built-in name such as `math`, or `file.py:function`, or `package.module:function`."""
    weight: float = 1.0
    """Its weight in the sum."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Fixed arguments for it, such as the `pattern` of `regex`."""
    on_none: Literal["unscorable", "skip"] = "unscorable"
    """When it returns None: the reply is `unscorable`, or `skip` leaves this function out of that reply's sum."""
    completion_format: Literal["auto", "messages", "text"] = "auto"
    """How it gets replies. `messages` also turns a text prompt into messages; `auto` follows the prompt, as in TRL."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class EnvConfig(Section):
    """How replies are scored, and what answers them in a conversation of several turns."""

    rewards: tuple[RewardConfig, ...] = ()
    """A reply's reward is their weighted sum; the first measures accuracy. A mixture's datasets may have their own."""
    try_rewards: bool = True
    """Before a new run, score a few made-up replies, and refuse it if all are unscorable. `check` does so too."""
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
