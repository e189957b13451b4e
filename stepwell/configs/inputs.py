"""The `data` and `env` sections: the prompts, and how replies to them are scored."""

from typing import Any, Self

from pydantic import Field, JsonValue, model_validator

from stepwell.configs.base import Section

_NAME = r"^\w[\w.-]*$"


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


class Rows(Section):
    """Where rows come from, and how they become prompts."""

    train: str | None = Field(None, min_length=1)
    """A file, glob or folder, a hub dataset as `owner/name[:subset[:split]]`, `reasoning-gym:TASK`, or `ages`."""
    validation: str | None = Field(None, min_length=1)
    """As `train`; `auto` takes that source's own held-out split, if it has one; null is none."""
    split_validation_size: float | None = Field(None, gt=0)
    """Hold out this share of the training rows for validation, or from 1 up, this many."""
    prompt_key: str | None = None
    """The column with the prompt, as text or chat messages; null finds it by its usual names."""
    answer_key: str | None = None
    """The column with the answer; null finds it by its usual names."""
    prompt_template: str | None = None
    """Text in which `{prompt}` and each `{column}` are filled in, to make the prompt."""
    system_prompt: str | None = None
    """A system message for every prompt that has none of its own."""

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.split_validation_size and self.validation not in (None, "auto"):
            raise ValueError("should have `validation` or `split_validation_size`, not both")
        if (size := self.split_validation_size or 1) > 1 and size % 1:
            raise ValueError("should have a share below 1 or a whole number as `split_validation_size`")
        return self


class Dataset(Rows):
    """One dataset of a mixture. The settings that it leaves null are those of `data`."""

    name: str = Field(pattern=_NAME)
    """Names its metrics."""
    weight: float = Field(1.0, gt=0)
    """Its share of the prompts, relative to the others' and whatever its size."""
    rewards: tuple[Reward, ...] = ()
    """Its own reward functions; empty means `env.rewards`."""


class Data(Rows):
    """Where prompts and answers come from."""

    mixture: tuple[Dataset, ...] = ()
    """Several datasets, in place of `train`."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if not self.train and not self.mixture:
            raise ValueError("data.train is not set. Add it to the recipe, or pass data.train=..")
        if self.mixture and (self.train or self.validation not in (None, "auto")):
            raise ValueError("data.mixture takes the place of data.train and data.validation: set those to null")
        if not all(each.train for each in self.mixture) or len({each.name for each in self.mixture}) < len(
            self.mixture
        ):
            raise ValueError("data.mixture needs a `train` and a `name` of its own for each dataset")
        return self

    @property
    def datasets(self) -> list[Dataset]:
        """Complete in themselves. Without a mixture there is one, whose name is empty."""
        shared = {key: getattr(self, key) for key in Rows.model_fields}
        found = []
        for each in self.mixture or [Dataset.model_construct(name="")]:
            own = each.model_dump(include=set(shared), exclude_none=True)
            own |= {"split_validation_size": None} if each.validation not in (None, "auto") else {}
            found.append(each.model_copy(update=shared | own))
        return found

    @property
    def has_validation(self) -> bool:
        return any(each.validation or each.split_validation_size for each in self.datasets)
