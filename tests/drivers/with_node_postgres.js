const assert = require('node:assert/strict');
const { once } = require('node:events');
const { Pool, Query } = require('pg');

const [connectionString, workers, rounds] = process.argv.slice(2);
const pool = new Pool({ connectionString });

/**
 * @param {import('pg').PoolClient} client
 * @param {string} text
 * @param {unknown[]} [values]
 * @param {string} [name]
 */
async function value(client, text, values, name) {
  const { rows } = await client.query({ text, values, name, rowMode: 'array' });
  return rows[0][0];
}

/** @param {number} number */
async function work(number) {
  const client = await pool.connect();
  await client.query(`SET app.tenant = ${number}`);
  for (let round = 0; round < Number(rounds); round++) {
    assert.equal(await value(client, "SELECT current_setting('app.tenant')::int + $1", [round], 'a1'), number + round);
    await client.query('SELECT pg_advisory_lock($1)', [7]);
    const seen = await value(client, 'SELECT n FROM counter');
    await client.query('UPDATE counter SET n = $1', [seen + 1]);
    assert.equal(await value(client, 'SELECT pg_advisory_unlock($1)', [7]), true);
  }
  client.release();
}

async function features() {
  await Promise.all(Array.from({ length: 50 }, (_, id) => pool.query('INSERT INTO items VALUES ($1, $2)', [id, 'naïve'])));
  const client = await pool.connect();
  await client.query('BEGIN');
  await client.query('DELETE FROM items WHERE id = $1', [0]);
  await assert.rejects(client.query('INSERT INTO items VALUES ($1)', [1]), { code: '23505', constraint: 'items_pkey' });
  await client.query('ROLLBACK');

  // With `rows`, a portal is read in pieces, each asked for with a Flush.
  const inPieces = { text: 'SELECT id FROM items ORDER BY id', rows: 7 };
  const [{ rows }] = await once(client.query(new Query(inPieces)), 'end');
  assert.deepEqual(rows.map((/** @type {{ id: number }} */ row) => row.id), [...Array(50).keys()]);
  assert.deepEqual(await value(client, "SELECT timestamptz '2001-02-03Z'"), new Date('2001-02-03Z'));

  await client.query('LISTEN jobs');
  const [[notification]] = await Promise.all([once(client, 'notification'), pool.query("NOTIFY jobs, 'go'")]);
  assert.equal(notification.payload, 'go');
  client.release();
}

async function main() {
  await Promise.all(Array.from({ length: Number(workers) }, (_, number) => work(number)));
  await features();
  await pool.end();
  console.log('done');
}

main();
