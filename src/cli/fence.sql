-- Fencing tokens for advisory locks. Run this as the database's owner; running it again keeps the tokens.
--
--   pgpin.fence(key)               issues the next token, to the holder of the lock
--   pgpin.check_fence(key, token)  returns true if the token is the newest, and fails otherwise
--
-- A key is one bigint or two integers, as for pg_advisory_lock.

CREATE SCHEMA IF NOT EXISTS pgpin;

-- One sequence for all keys, so that neither a rollback nor a deleted row makes a number come round again.
-- With a larger cache, backends would draw numbers out of order.
CREATE SEQUENCE IF NOT EXISTS pgpin.tokens AS bigint CACHE 1;

CREATE TABLE IF NOT EXISTS pgpin.fences (
    key bigint NOT NULL,   -- of a two-part key, the first part is the upper half
    parts integer NOT NULL CHECK (parts IN (1, 2)),
    token bigint NOT NULL,
    issued_at timestamptz NOT NULL,
    PRIMARY KEY (key, parts)
);

CREATE OR REPLACE FUNCTION pgpin.pack_key(key1 integer, key2 integer) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT (key1::bigint << 32) | (key2::bigint & 4294967295)
$$;

CREATE OR REPLACE FUNCTION pgpin.show_key(key bigint, parts integer) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE parts WHEN 1 THEN key::text ELSE '(' || (key >> 32)::text || ', ' || (key << 32 >> 32)::text || ')' END
$$;

-- Postgres lets a new share lock on a row pass a waiting update, so checks that overlap would keep a new token waiting for
-- ever. Both therefore first take an advisory lock, which lets nobody pass. Its first key is 1885827177, and this is its second.
CREATE OR REPLACE FUNCTION pgpin.queue_key(lock_key bigint, key_parts integer) RETURNS integer
LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtext(key_parts::text || ' ' || lock_key::text)
$$;

CREATE OR REPLACE FUNCTION pgpin.issue_token(lock_key bigint, key_parts integer) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    issued bigint;
BEGIN
    PERFORM FROM pg_locks
    WHERE locktype = 'advisory' AND pid = pg_backend_pid() AND granted AND mode = 'ExclusiveLock'
        AND (classid::bigint << 32) | objid::bigint = lock_key AND objsubid = key_parts;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'pgpin: this session does not hold advisory lock %', pgpin.show_key(lock_key, key_parts)
            USING ERRCODE = 'PF001', HINT = 'Take the lock in exclusive mode first, on the same connection.';
    END IF;

    -- A commit that a crash can undo would let the same token be issued twice.
    IF current_setting('synchronous_commit') <> 'remote_apply' THEN
        SET LOCAL synchronous_commit = on;
    END IF;

    PERFORM pg_advisory_xact_lock(1885827177, pgpin.queue_key(lock_key, key_parts));
    INSERT INTO pgpin.fences AS fence VALUES (lock_key, key_parts, nextval('pgpin.tokens'), clock_timestamp())
    ON CONFLICT (key, parts) DO UPDATE SET token = greatest(excluded.token, fence.token + 1), issued_at = excluded.issued_at
    RETURNING token INTO issued;
    RETURN issued;
END
$$;

CREATE OR REPLACE FUNCTION pgpin.check_token(lock_key bigint, key_parts integer, offered bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    newest bigint;
    reason text := 'A new token is being issued.';
BEGIN
    -- Checks that waited for a new token could fill a pool, only to fail once it is there.
    IF pg_try_advisory_xact_lock_shared(1885827177, pgpin.queue_key(lock_key, key_parts)) THEN
        -- The row lock also shows a token that is newer than the snapshot.
        SELECT token INTO newest FROM pgpin.fences WHERE key = lock_key AND parts = key_parts FOR SHARE;
        reason := coalesce('The newest token is ' || newest::text || '.', 'No token has been issued for this key.');
    END IF;
    IF (offered = newest) IS NOT TRUE THEN
        RAISE EXCEPTION 'pgpin: stale fencing token % for advisory lock %', offered, pgpin.show_key(lock_key, key_parts)
            USING ERRCODE = 'PF002',
                DETAIL = reason,
                HINT = 'Stop the work that the lock protects. To go on, take the lock again and get a new token.';
    END IF;
    RETURN true;
END
$$;

-- The entry points run with the owner's rights, so that no other role needs to write to the table.

CREATE OR REPLACE FUNCTION pgpin.fence(key bigint) RETURNS bigint
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT pgpin.issue_token(key, 1)
$$;

CREATE OR REPLACE FUNCTION pgpin.fence(key1 integer, key2 integer) RETURNS bigint
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT pgpin.issue_token(pgpin.pack_key(key1, key2), 2)
$$;

CREATE OR REPLACE FUNCTION pgpin.check_fence(key bigint, token bigint) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT pgpin.check_token(key, 1, token)
$$;

CREATE OR REPLACE FUNCTION pgpin.check_fence(key1 integer, key2 integer, token bigint) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT pgpin.check_token(pgpin.pack_key(key1, key2), 2, token)
$$;

-- Any role that can connect can take any advisory lock, so any role may fence it.
GRANT USAGE ON SCHEMA pgpin TO PUBLIC;
GRANT EXECUTE ON FUNCTION
    pgpin.fence(bigint), pgpin.fence(integer, integer),
    pgpin.check_fence(bigint, bigint), pgpin.check_fence(integer, integer, bigint)
TO PUBLIC;
REVOKE ALL ON FUNCTION pgpin.issue_token(bigint, integer), pgpin.check_token(bigint, integer, bigint) FROM PUBLIC;
