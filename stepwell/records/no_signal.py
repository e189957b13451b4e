"""The end of a run that learnt nothing. Its algorithm decides that, and the journal's last record keeps it."""

from stepwell.errors import RunFailed
from stepwell.records.schema import End

NO_SIGNAL = "no step had any signal"
"""How the message of a `NoSignal` begins."""


class NoSignal(RunFailed):
    """Resuming would only repeat it, since the batches are sealed."""


def had_no_signal(end: End) -> bool:
    return end.message.startswith(NO_SIGNAL)
