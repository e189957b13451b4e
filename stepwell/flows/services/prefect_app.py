"""Prefect's server application, on a SQLite database that busy servers on several hosts can share."""

import asyncio
import shutil
import sqlite3
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any

import sqlalchemy
from prefect.server.api.server import create_app
from prefect.server.database import provide_database_interface
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from sqlalchemy.ext.asyncio import AsyncSession, AsyncSessionTransaction

from stepwell.flows.services.prefect_database import JOURNAL_MODE, remove_side_files, startup_lock
from stepwell.flows.services.prefect_schema import create_schema
from stepwell.flows.services.prefect_sql import speed_up_recording
from stepwell.records import files


class _SharedSqlite(AioSqliteConfiguration):
    """Prefect has no setting for SQLite's journal mode or transaction mode, so this overrides undocumented methods."""

    def __init__(self, file: Path) -> None:
        super().__init__(connection_url=f"sqlite+aiosqlite:///{file}")

    def setup_sqlite(self, conn: Any, record: Any) -> None:
        """Sets up a connection as Prefect does, except for the write-ahead log."""
        self.begin_sqlite_conn(conn)
        with closing(conn.cursor()) as cursor:
            for pragma in (
                "busy_timeout = 60000",
                "foreign_keys = ON",
                "legacy_alter_table = OFF",
                "cache_size = -16000",
            ):
                cursor.execute(f"PRAGMA {pragma}")
            cursor.execute("PRAGMA synchronous = NORMAL")
            with suppress(sqlite3.OperationalError):  # while a server of stepwell 0.1.0, started later, insists on WAL
                cursor.execute(f"PRAGMA journal_mode = {JOURNAL_MODE}")

    @asynccontextmanager
    async def begin_transaction(
        self, session: AsyncSession, with_for_update: bool = False
    ) -> AsyncGenerator[AsyncSessionTransaction, None]:
        """Takes the write lock at the start, which is the only place where SQLite waits for it.

        Most of Prefect's transactions are deferred: they read, and then write. If another has written meanwhile,
        or is writing, SQLite fails them at once with "database is locked", and the request gets status 503.
        """
        async with session.begin() as transaction:
            await session.execute(sqlalchemy.text("BEGIN IMMEDIATE"))
            yield transaction


def prefect_app(file: Path, ui: Path | None) -> Any:
    """`ui` is the folder into which Prefect copies its UI's files. With None the server has no UI and no scheduler."""
    set_database_config(_SharedSqlite(file))
    with startup_lock(file.parent):
        if file.exists():
            asyncio.run(provide_database_interface().create_db())
        else:
            remove_side_files(file)
            files.remove_partials(file.parent)
            with files.new_file(file) as partial:
                create_schema(partial)
    speed_up_recording()
    if not ui:
        return create_app(ephemeral=True)
    # Prefect copies the UI's files once, and would go on serving a damaged copy.
    size = ui.with_suffix(".size")
    if not size.is_file() or size.read_bytes() != _size_of(ui):
        shutil.rmtree(ui, ignore_errors=True)
    app = create_app()
    with suppress(OSError):
        size.write_bytes(_size_of(ui))
    return app


def _size_of(folder: Path) -> bytes:
    return b"%d" % sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
