import asyncio
import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterable

import procrastinate
from procrastinate.connector import Notify

URL, WORKERS, ROUNDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
HOUR = 3600
NUDGE = json.dumps({"type": "job_inserted", "job_id": 0})


class Connector(procrastinate.PsycopgConnector):
    """Counts notifications. The first of any kind is the only sign that the worker listens."""

    listens = False
    jobs_announced = 0

    async def listen_notify(self, on_notification: Notify, channels: Iterable[str]) -> None:
        async def note(*, channel: str, payload: str) -> None:
            self.listens = True
            self.jobs_announced += payload != NUDGE
            await on_notification(channel=channel, payload=payload)

        await super().listen_notify(note, channels)


def make_app(finished: asyncio.Queue[int]) -> procrastinate.App:
    app = procrastinate.App(connector=Connector(conninfo=URL, min_size=1, max_size=2))

    @app.task(name="finish")
    async def finish(worker: int, turn: int) -> None:
        await app.connector.execute_query_async("CALL finish(%(worker)s, %(turn)s)", worker=worker, turn=turn)
        finished.put_nowait(worker)

    return app


async def nudge_until(client: procrastinate.App, is_done: Callable[[], bool]) -> None:
    """Wakes every worker with a notification, once a second, until a condition holds."""
    while not is_done():
        await client.connector.execute_query_async(
            "SELECT pg_notify('procrastinate_queue_v1#queue' || n, %(payload)s) FROM generate_series(0, %(last)s) n",
            payload=NUDGE,
            last=WORKERS - 1,
        )
        await asyncio.sleep(1)


async def main() -> None:
    finished: asyncio.Queue[int] = asyncio.Queue(WORKERS)
    async with contextlib.AsyncExitStack() as stack:
        client, *apps = [await stack.enter_async_context(make_app(finished).open_async()) for _ in range(WORKERS + 1)]
        await client.schema_manager.apply_schema_async()
        options = {"fetch_job_polling_interval": HOUR, "install_signal_handlers": False}
        workers = [
            asyncio.create_task(app.run_worker_async(queues=[f"queue{number}"], **options))
            for number, app in enumerate(apps)
        ]

        await nudge_until(client, lambda: all(app.connector.listens for app in apps))
        for turn in range(ROUNDS):
            for number in range(WORKERS):
                await client.configure_task("finish", queue=f"queue{number}").defer_async(worker=number, turn=turn)
            # A worker forgets a notification that comes while it fetches in vain, on a direct connection too.
            await nudge_until(client, finished.full)
            assert sorted(finished.get_nowait() for _ in range(WORKERS)) == list(range(WORKERS))
        await nudge_until(client, lambda: all(app.connector.jobs_announced == ROUNDS for app in apps))

        # A worker that is cancelled first finishes its job.
        assert all(worker.cancel() for worker in workers), "a worker has exited"
        await asyncio.wait(workers)
        jobs = await client.job_manager.list_jobs_async()
        assert [(job.status, job.attempts) for job in jobs] == [("succeeded", 1)] * (WORKERS * ROUNDS)


# Workers log an error and carry on, so anything in the log fails the test.
logging.basicConfig(level=logging.ERROR)
asyncio.run(main())
print("done")
