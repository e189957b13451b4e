"""What built-in rewards with settings have in common."""

from stepwell.configs.base import Section
from stepwell.environments.rows import Row


class BuiltIn(Section):
    """Its fields are the reward's `args`, and an instance is the reward function."""

    @property
    def needs(self) -> list[str]:
        """The columns that every row must have with these settings, besides the required arguments of `__call__`."""
        return []

    def check_row(self, row: Row, source: str, system_prompt: str | None = None) -> None:
        """Raises `BadInput` for a row that can't be graded right. It is cheap, and meant for every row."""

    def check_rows_together(self) -> None:
        """Raises `BadInput` for what shows only once `check_row` has seen all rows."""
