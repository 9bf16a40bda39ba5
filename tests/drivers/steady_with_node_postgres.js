// A default pool at work until it is killed. Each worker prints "ok NAME" or "error NAME REASON" after each piece of work.
// The pool has no error handler, so the loss of an idle connection ends the process.
const assert = require('node:assert/strict');
const { setTimeout } = require('node:timers/promises');
const { Pool } = require('pg');

const pool = new Pool({ connectionString: process.argv[2] });

async function read() {
  const { rows } = await pool.query({ name: 'read', text: 'SELECT n + $1 AS sum FROM one', values: [1] });
  assert.equal(rows[0].sum, 2);
}

async function write() {
  await pool.query('INSERT INTO work VALUES ($1)', ['node-write']);
}

/**
 * @param {string} name
 * @param {() => Promise<void>} work
 */
async function repeat(name, work) {
  for (;;) {
    await work().then(
      () => console.log(`ok ${name}`),
      (error) => console.log(`error ${name} ${error.name}: ${error.message}`),
    );
    await setTimeout(30);
  }
}

repeat('node-read', read);
repeat('node-read', read);
repeat('node-write', write);
