"""Creates the tables of a new Prefect database.

Prefect's own way passes each of its migrations' thousands of statements through an event loop and a thread, which
takes most of the time. This runs the same migrations on a plain connection. Prefect's ORM can't create the tables
directly, because it defines indexes twice.
"""

import warnings
from pathlib import Path

import sqlalchemy
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from prefect.server.database.orm_models import AioSqliteORMConfiguration, Base


def create_schema(file: Path) -> None:
    """Neither atomic nor durable: the caller renames and syncs the finished file."""
    versions = AioSqliteORMConfiguration().versions_dir
    scripts = ScriptDirectory(versions.parents[1], version_locations=[versions])
    engine = sqlalchemy.create_engine(f"sqlite:///{file}", poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped unsupported reflection")  # as in Prefect's own way
        for pragma in ("journal_mode = MEMORY", "synchronous = OFF"):
            connection.exec_driver_sql(f"PRAGMA {pragma}")
        connection.commit()
        # The metadata supplies the convention by which constraints are named.
        options = {"target_metadata": Base.metadata, "transactional_ddl": True}
        context = MigrationContext.configure(connection, opts=options)
        with Operations.context(context), context.begin_transaction():
            for script in reversed(list(scripts.walk_revisions())):
                script.module.upgrade()
            context.stamp(scripts, "head")
