"""The `schedule` section."""

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import field_validator

from stepwell.configs.base import Section


class ScheduleConfig(Section):
    """When `stepwell up` starts a new run of the recipe."""

    cron: str | None = None
    """When `stepwell up` starts a run: five cron fields, such as "0 2 * * *" for 02:00 daily; null means never."""
    timezone: str = "UTC"
    """The time zone of `schedule.cron`, such as Europe/Berlin."""

    @field_validator("cron")
    @classmethod
    def _check_cron(cls, value: str | None) -> str | None:
        try:
            if value is not None and len(value.split()) != 5:
                raise CronSimError("wrong number of fields")
            CronSim(value or "* * * * *", datetime.now())
        except CronSimError as error:
            raise ValueError(f'should be five cron fields, such as "0 2 * * *" ({str(error).lower()})') from None
        return value

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, value: str) -> str:
        try:
            return value if value == "UTC" else ZoneInfo(value).key
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("should be a time zone's name, such as Europe/Berlin") from None
