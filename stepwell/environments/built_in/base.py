"""What built-in rewards with settings have in common."""

from stepwell.configs.base import Section


class BuiltIn(Section):
    """Its fields are the reward's `args`, and an instance is the reward function."""

    @property
    def needs(self) -> list[str]:
        """What every row must offer with these settings, besides the required arguments of `__call__`."""
        return []
