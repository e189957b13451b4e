import pytest
import sqlalchemy

from stepwell.records.tracking.server import TrackingServer


def test_an_interrupt_while_the_database_is_created_leaves_it_usable(tmp_path):
    def interrupt(connection, cursor, statement, *rest):
        if statement.lstrip().startswith("CREATE TABLE latest_metrics"):
            raise KeyboardInterrupt

    server, hook = TrackingServer.embedded(tmp_path), (sqlalchemy.Engine, "after_cursor_execute", interrupt)
    sqlalchemy.event.listen(*hook)
    try:
        with pytest.raises(KeyboardInterrupt):
            server.connect()
    finally:
        sqlalchemy.event.remove(*hook)
    client = server.connect()
    assert client.get_experiment(server.experiment_id(client, "again")).name == "again"
    assert sorted(file.name for file in tmp_path.glob("*") if file.suffix != ".lock") == ["mlflow.db"]
