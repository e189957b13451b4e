"""Rewrites the statements with which Prefect's server records events and task runs. The rows stay the same."""

import re
from typing import Any

import sqlalchemy

_TABLES = ("events", "event_resources", "task_run", "task_run_state")
_IN_ROWS = re.compile(r"\) IN \((VALUES \([:\w, ]+\)(?:, \([:\w, ]+\))*)\)")


def speed_up_recording() -> None:
    """For all of this process's engines, since Prefect makes its own."""
    sqlalchemy.event.listen(sqlalchemy.Engine, "before_execute", _insert_row_by_row, retval=True)
    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", _look_up_by_index, retval=True)


def _insert_row_by_row(connection: Any, statement: Any, many: Any, one: Any, options: Any) -> tuple[Any, Any, Any]:
    """Prefect puts all rows in one statement, and compiling those is a third of its server's work during a run.

    This compiles it for one row, and executes it with each. Only private attributes give a statement's rows.
    """
    is_plain = isinstance(statement, sqlalchemy.Insert) and not (many or one or statement._returning)
    if not (is_plain and statement.table.name in _TABLES and len(statement._multi_values) == 1):
        return statement, many, one
    rows = [{getattr(key, "key", key): value for key, value in row.items()} for row in statement._multi_values[0]]
    has_expressions = any(isinstance(value, sqlalchemy.ClauseElement) for row in rows for value in row.values())
    if len(rows) < 2 or has_expressions or any(row.keys() != rows[0].keys() for row in rows):
        return statement, many, one
    # Prefect ends these writes with a commit, but begins no transaction, so each row would be synced alone.
    if not connection.connection.driver_connection.in_transaction:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    bare = statement._generate()
    bare._multi_values = ()
    return bare, rows, {}


def _look_up_by_index(connection: Any, cursor: Any, sql: str, parameters: Any, *_: Any) -> tuple[str, Any]:
    """For `(a, b) IN (VALUES ...)` SQLite reads the whole table, which holds the task runs of all earlier runs."""
    return _IN_ROWS.sub(r") IN (SELECT * FROM (\1))", sql), parameters
