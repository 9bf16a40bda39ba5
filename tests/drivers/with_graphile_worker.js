const assert = require('node:assert/strict');
const { EventEmitter, once } = require('node:events');
const { setTimeout: sleep } = require('node:timers/promises');
const { Logger, makeWorkerUtils, run } = require('graphile-worker');

const [connectionString, workers, rounds] = process.argv.slice(2);
const numbers = Array.from({ length: Number(workers) }, (_, number) => number);
const HOUR = 3_600_000;

// Workers log an error and carry on, so anything in the log fails the test.
const logger = new Logger(() => (level, message) => level === 'error' && console.error(message));

/** @param {number} worker */
async function start(worker) {
  const events = new EventEmitter();
  const state = { listens: false };
  events.once('pool:listen:notification', () => (state.listens = true));
  /** @type {import('graphile-worker').TaskList} */
  const taskList = {
    [`task${worker}`]: async (payload, { query }) => {
      const { round } = /** @type {{ round: number }} */ (payload);
      await query('CALL finish($1, $2)', [worker, round]);
    },
  };
  const options = { connectionString, logger, events, taskList, pollInterval: HOUR, noHandleSignals: true };
  return { events, state, runner: await run({ ...options, parsedCronItems: [] }) };
}

async function main() {
  const client = await makeWorkerUtils({ connectionString, logger });
  /** @param {string} text */
  const sql = (text) => client.withPgClient((connection) => connection.query(text));
  await client.migrate();
  const fleet = await Promise.all(numbers.map(start));

  // A notification is the only sign that a worker listens.
  while (!fleet.every(({ state }) => state.listens)) {
    await sql(`NOTIFY "jobs:insert", '{"count": 0}'`);
    await sleep(100);
  }

  for (let round = 0; round < Number(rounds); round++) {
    const completed = fleet.map(({ events }) => once(events, 'job:complete'));
    await Promise.all(numbers.map((worker) => client.addJob(`task${worker}`, { round })));
    for (const [{ job, error }] of await Promise.all(completed)) {
      assert.deepEqual([job.attempts, error ?? null], [1, null]);
    }
  }

  // A worker deletes its job after it has reported it.
  while ((await sql('SELECT FROM graphile_worker.jobs')).rowCount !== 0) await sleep(100);
  await Promise.all(fleet.map(({ runner }) => runner.stop()));
  await client.release();
  console.log('done');
}

main();
