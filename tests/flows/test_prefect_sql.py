"""The rewritten statements leave the rows that Prefect's own do."""

import asyncio
import shutil
import sqlite3
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy
from prefect.server.database import provide_database_interface
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import temporary_database_config
from prefect.server.events.schemas.events import ReceivedEvent
from prefect.server.events.storage.database import write_events
from prefect.server.services.task_run_recorder import record_bulk_task_run_events

from stepwell.flows.services import prefect_sql
from stepwell.flows.services.prefect_schema import create_schema

FLOW, FLOW_RUN, START = uuid.uuid4(), uuid.uuid4(), datetime(2026, 1, 1, tzinfo=UTC)
TABLES = {"events": 9, "event_resources": 18, "task_run": 3, "task_run_state": 9}


def event(task, order, state):
    when = START + timedelta(seconds=10 * task + order)
    run = {"name": f"task {task}", "task_key": "key", "dynamic_key": str(task), "run_count": min(order, 1)}
    return ReceivedEvent(
        id=uuid.UUID(int=100 + 10 * task + order),
        occurred=when,
        received=when,
        event=f"prefect.task-run.{state}",
        resource={"prefect.resource.id": f"prefect.task-run.{uuid.UUID(int=task + 1)}"},
        related=[{"prefect.resource.id": f"prefect.flow-run.{FLOW_RUN}", "prefect.resource.role": "flow-run"}],
        payload={"validated_state": {"type": state.upper(), "name": state}, "task_run": run},
    )


def record(file):
    """Returns each table's rows, and the statements that SQLite was given."""
    statements = []

    async def write():
        db = provide_database_interface()
        engine = await db.engine()
        async with engine.begin() as connection:
            await connection.execute(sqlalchemy.insert(db.Flow).values(id=FLOW, name="flow"))
            await connection.execute(sqlalchemy.insert(db.FlowRun).values(id=FLOW_RUN, flow_id=FLOW))
        sqlalchemy.event.listen(engine.sync_engine, "after_cursor_execute", lambda *args: statements.append(args[2:4]))
        for states in ({0: "Pending", 2: "Completed"}, {1: "Running"}):  # a late event must not undo the last state
            events = [event(task, *state) for task in range(3) for state in states.items()]
            await record_bulk_task_run_events(events)
            async with db.session_context() as session:
                await write_events(session, events)
                await session.commit()
        await engine.dispose()

    with temporary_database_config(AioSqliteConfiguration(connection_url=f"sqlite+aiosqlite:///{file}")):
        asyncio.run(write())
    with closing(sqlite3.connect(file)) as connection:
        connection.row_factory = sqlite3.Row

        def rows_of(table):
            fresh = {"created", "updated", "recorded", *(["id"] if table == "event_resources" else [])}
            rows = connection.execute(f"SELECT * FROM {table}").fetchall()
            return sorted(repr({key: value for key, value in dict(row).items() if key not in fresh}) for row in rows)

        return {table: rows_of(table) for table in TABLES}, statements


@pytest.fixture
def plain_and_rewritten(tmp_path):
    create_schema(tmp_path / "plain.db")
    shutil.copy(tmp_path / "plain.db", tmp_path / "rewritten.db")
    plain = record(tmp_path / "plain.db")
    prefect_sql.speed_up_recording()
    try:
        return plain, record(tmp_path / "rewritten.db")
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_execute", prefect_sql._insert_row_by_row)
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", prefect_sql._look_up_by_index)


def test_the_same_rows_are_written_in_one_transaction_a_batch_and_found_by_index(plain_and_rewritten, tmp_path):
    (expected, _), (rows, statements) = plain_and_rewritten
    assert {table: len(each) for table, each in rows.items()} == TABLES
    assert rows == expected
    inserts = [parameters for sql, parameters in statements if sql.startswith("INSERT")]
    assert [len(rows) for rows in inserts] == [3, 6, 6, 12, 3, 3, 3, 6], "a set of parameters for each row"
    assert sum(sql == "BEGIN IMMEDIATE" for sql, _ in statements) == 4
    with closing(sqlite3.connect(tmp_path / "rewritten.db")) as connection:
        queries = [each for each in statements if each[0].startswith("SELECT task_run")]
        plans = [row[-1] for sql, values in queries for row in connection.execute(f"EXPLAIN QUERY PLAN {sql}", values)]
    assert len(queries) == 4 and not [plan for plan in plans if plan.startswith("SCAN task_run")]
