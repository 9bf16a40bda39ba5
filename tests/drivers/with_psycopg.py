import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg

URL, WORKERS, ROUNDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


def value(connection: psycopg.Connection, sql: str, *params: object) -> object:
    return connection.execute(sql, params or None).fetchone()[0]


def work(number: int) -> None:
    # By default the first statement opens a transaction, and the sixth run of a statement prepares it.
    with psycopg.connect(URL) as connection:
        connection.execute("SELECT set_config('app.tenant', %s, false)", [str(number)])
        connection.commit()
        for turn in range(ROUNDS):
            assert value(connection, "SELECT current_setting('app.tenant')::int + %s", turn) == number + turn
            connection.commit()
            connection.execute("SELECT pg_advisory_lock(%s)", [7])
            seen = value(connection, "SELECT n FROM counter")
            connection.commit()
            connection.execute("UPDATE counter SET n = %s", [seen + 1])
            connection.commit()
            assert value(connection, "SELECT pg_advisory_unlock(%s)", 7)
            connection.commit()
        # A rollback makes psycopg send DEALLOCATE ALL.
        connection.execute("SET app.tenant = 'rolled back'")
        connection.rollback()
        assert value(connection, "SELECT current_setting('app.tenant')::int + %s", 0) == number


def features(connection: psycopg.Connection) -> None:
    with connection.cursor().copy("COPY items FROM STDIN") as copy:
        for key in range(1000):
            copy.write_row((key, "naïve"))
    connection.cursor().executemany("INSERT INTO items VALUES (%s)", [[key] for key in range(1000, 1100)])
    connection.commit()

    try:
        with connection.pipeline():
            connection.execute("DELETE FROM items WHERE id = %s", [0])
            connection.execute("INSERT INTO items VALUES (%s)", [1])
        raise AssertionError("the duplicate was accepted")
    except psycopg.errors.UniqueViolation:
        connection.rollback()

    with connection.cursor("held", withhold=True) as cursor:
        cursor.execute("SELECT id FROM items ORDER BY id")
        for first in (0, 500, 1000):
            connection.commit()
            assert cursor.fetchmany(500)[0] == (first,)
    connection.commit()

    # psycopg parses dates by the DateStyle and TimeZone that ParameterStatus gave it.
    connection.execute("SET TIME ZONE 'Europe/Rome'")
    connection.execute("LISTEN jobs")
    connection.commit()
    assert value(connection, "SELECT to_timestamp(0)").isoformat() == "1970-01-01T01:00:00+01:00"
    connection.commit()
    with psycopg.connect(URL) as other:
        other.execute("NOTIFY jobs, 'go'")
    assert [notification.payload for notification in connection.notifies(stop_after=1)] == ["go"]

    finished = threading.Event()

    def cancel() -> None:
        while not finished.wait(0.2):
            connection.cancel_safe()

    threading.Thread(target=cancel, daemon=True).start()
    try:
        connection.execute("SELECT pg_sleep(600)")
    except psycopg.errors.QueryCanceled:
        finished.set()
    assert finished.is_set()
    connection.close()


with ThreadPoolExecutor(WORKERS) as threads:
    list(threads.map(work, range(WORKERS)))
features(psycopg.connect(URL))
print("done")
