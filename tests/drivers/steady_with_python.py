"""Default pools of SQLAlchemy and asyncpg, a leader and a listener, at work until they are killed.

Each worker prints "ok NAME" or "error NAME REASON" after each piece of work.
"""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable

import asyncpg
import sqlalchemy
from sqlalchemy import text

URL = sys.argv[1]
PAUSE = 0.03
OWNS_LOCK = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND granted AND pid = pg_backend_pid()"


def say(name: str, error: Exception | None = None) -> None:
    line = f"ok {name}" if error is None else f"error {name} {type(error).__name__}: {error}".replace("\n", " ")
    os.write(1, f"{line}\n".encode())


def with_sqlalchemy(engine: sqlalchemy.Engine) -> None:
    while True:
        try:
            with engine.begin() as connection:
                assert connection.scalar(text("SELECT n + :more FROM one"), {"more": 1}) == 2
                connection.execute(text("INSERT INTO work VALUES (:name)"), {"name": "sqlalchemy-transaction"})
            say("sqlalchemy-transaction")
        except Exception as error:
            say("sqlalchemy-transaction", error)
        time.sleep(PAUSE)


async def repeat(name: str, work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
            say(name)
        except Exception as error:
            say(name, error)
        await asyncio.sleep(PAUSE)


async def lead() -> None:
    connection = await asyncpg.connect(URL)
    await connection.execute("SELECT pg_advisory_lock(1)")
    while True:
        assert await connection.fetchval(OWNS_LOCK) == 1
        say("leader")
        await asyncio.sleep(PAUSE)


async def listen(pool: asyncpg.Pool) -> None:
    """Each value of a counter must come once, and in order."""
    heard: asyncio.Queue[str] = asyncio.Queue()
    connection = await asyncpg.connect(URL)
    connection.add_termination_listener(lambda _: heard.put_nowait("the end of the connection"))
    await connection.add_listener("beat", lambda *arguments: heard.put_nowait(arguments[3]))
    try:
        for number in range(sys.maxsize):
            await pool.execute("SELECT pg_notify('beat', $1)", str(number))
            payload = await heard.get()
            if connection.is_closed():
                raise ConnectionError(payload)
            assert payload == str(number), f"heard {payload}, not {number}"
            say("listener")
            await asyncio.sleep(PAUSE)
    finally:
        connection.terminate()


async def with_asyncpg() -> None:
    pool = await asyncpg.create_pool(URL)

    async def read() -> None:
        assert await pool.fetchval("SELECT n + $1 FROM one", 1) == 2

    async def write() -> None:
        await pool.execute("INSERT INTO work VALUES ($1)", "asyncpg-write")

    workers = [("asyncpg-read", read)] * 2 + [("asyncpg-write", write), ("leader", lead), ("listener", lambda: listen(pool))]
    await asyncio.gather(*(repeat(name, work) for name, work in workers))


ENGINE = sqlalchemy.create_engine(URL.replace("postgres://", "postgresql+psycopg://"))
for _ in range(2):
    threading.Thread(target=with_sqlalchemy, args=[ENGINE], daemon=True).start()
asyncio.run(with_asyncpg())
