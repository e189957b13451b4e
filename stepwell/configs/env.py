"""The `env` section: how replies are scored."""

from typing import Any, Literal

from pydantic import Field, JsonValue, model_validator

from stepwell.configs.base import Section


class RewardConfig(Section):
    """One reward function."""

    function: str = Field(min_length=1)
    """The reward function: a built-in name such as `math`, `file.py:function` or `package.module:function`."""
    weight: float = 1.0
    """The function's weight in the sum that makes a reply's reward."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Fixed keyword arguments for the reward function, such as the `pattern` of `regex`."""
    on_none: Literal["unscorable", "skip"] = "unscorable"
    """If the function returns None: the reply is `unscorable`, or `skip` leaves the function out of the reward."""
    completion_format: Literal["auto", "messages", "text"] = "auto"
    """How the function gets replies: `text`, `messages` (the prompt too), or `auto`: like the prompt, as in TRL."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class EnvConfig(Section):
    """How replies are scored, and the tools and environment of multi-turn rollouts."""

    rewards: tuple[RewardConfig, ...] = ()
    """Reward functions, summed by weight; the first measures accuracy. A mixture's datasets may have their own."""
    try_rewards: bool = True
    """Score a few synthetic replies in `check` and before a new run, and refuse the run if all are unscorable."""
    num_workers: int = Field(1, ge=1)
    """Number of scorer workers, which run the reward functions. Each takes a share of the groups."""
    timeout_s: float = Field(120, gt=0)
    """Seconds after which a call of a reward function is killed. That call's replies are unscorable."""
    environment: str | None = Field(None, min_length=1)
    """A multi-turn environment: a class with `reset` and `step`, as `file.py:Class` or `package.module:Class`."""
    tools: tuple[str, ...] = ()
    """Functions that the model may call, as `file.py:function` or `package.module:function`."""

    @property
    def reward_names(self) -> list[str]:
        """The functions' names as metrics show them. A repeated name is numbered."""
        bare = [reward.function.rpartition(":")[2] for reward in self.rewards]
        return [f"{name}-{i + 1}" if bare.count(name) > 1 else name for i, name in enumerate(bare)]
