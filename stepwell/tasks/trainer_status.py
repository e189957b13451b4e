"""What the driver knows of the trainer from its own calls. Asking again would cost a round trip in every step."""

from dataclasses import dataclass

from stepwell.dataplane.weights import Version


@dataclass
class TrainerStatus:
    may_be_saving: bool = False
    """From the order to save a checkpoint until a poll finds no write under way."""
    committed: Version | None = None
    """The trainer's version, from a commit until the next step takes it."""

    def take_committed(self) -> Version | None:
        """Only once, because an update or a replacement may follow."""
        version, self.committed = self.committed, None
        return version
