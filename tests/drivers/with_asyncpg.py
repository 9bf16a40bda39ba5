import asyncio
import sys

import asyncpg

URL, WORKERS, ROUNDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


async def work(pool: asyncpg.Pool, number: int) -> None:
    for turn in range(ROUNDS):
        async with pool.acquire() as connection:
            # The pool resets a connection when it is released, which also frees the lock.
            assert not await connection.fetchval("SELECT current_setting('app.tenant', true)")
            await connection.execute("SELECT set_config('app.tenant', $1, false)", str(number))
            assert await connection.fetchval("SELECT current_setting('app.tenant')::int + $1", turn) == number + turn
            await connection.execute("SELECT pg_advisory_lock($1)", 7)
            seen = await connection.fetchval("SELECT n FROM counter")
            await connection.execute("UPDATE counter SET n = $1", seen + 1)


async def features(pool: asyncpg.Pool, connection: asyncpg.Connection) -> None:
    await connection.copy_records_to_table("items", records=[(key, "naïve") for key in range(1000)])
    await connection.executemany("INSERT INTO items VALUES ($1)", [[key] for key in range(1000, 1100)])
    async with connection.transaction():
        assert [row["id"] async for row in connection.cursor("SELECT id FROM items ORDER BY id")] == list(range(1100))

    # A type that is new to asyncpg makes it read the catalog between Describe and Bind.
    await connection.execute("CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (a int, b mood)")
    assert tuple((await connection.fetchval("SELECT $1::pair[]", [(1, "ok")]))[0]) == (1, "ok")

    # It prepares a cached statement again when it recognises the error for a changed result type.
    first = "SELECT * FROM items WHERE id = $1"
    assert len(await connection.fetchrow(first, 1)) == 2
    await pool.execute("ALTER TABLE items ADD extra int")
    assert len(await connection.fetchrow(first, 1)) == 3

    payloads = asyncio.Queue()
    await connection.add_listener("jobs", lambda _connection, _pid, _channel, payload: payloads.put_nowait(payload))
    await pool.execute("NOTIFY jobs, 'go'")
    assert await payloads.get() == "go"

    try:
        await connection.execute("SELECT pg_sleep(600)", timeout=0.5)
    except asyncio.TimeoutError:
        assert await connection.fetchval("SELECT 1") == 1
    else:
        raise AssertionError("the sleep was not cancelled")


async def main() -> None:
    async with asyncpg.create_pool(URL) as pool:
        await asyncio.gather(*(work(pool, number) for number in range(WORKERS)))
        connection = await asyncpg.connect(URL)
        await features(pool, connection)
        await connection.close()


asyncio.run(main())
print("done")
