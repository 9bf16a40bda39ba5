-- What the random programs work on. No table has a unique index, so no write ever waits for another.

CREATE SCHEMA other;
GRANT ALL ON SCHEMA public, other TO PUBLIC;
ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC;
ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO PUBLIC;

CREATE UNLOGGED TABLE t (v int);
CREATE TABLE twin AS SELECT 'public' AS side;
CREATE TABLE other.twin AS SELECT 'other' AS side;
CREATE TABLE odd AS SELECT 1 AS a;
CREATE TABLE other.odd AS SELECT 'x' AS a, 'y' AS b;
CREATE TABLE private AS SELECT 1 AS secret;
REVOKE ALL ON private FROM PUBLIC;
CREATE TABLE shape AS SELECT 1 AS a;
CREATE SEQUENCE s;

CREATE FUNCTION tenant() RETURNS text LANGUAGE sql STABLE AS $$SELECT coalesce(current_setting('app.a', true), '')$$;
CREATE TABLE tenants AS SELECT unnest(ARRAY['', 'x', 'y']) AS name;
ALTER TABLE tenants ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON tenants USING (name = tenant());

CREATE FUNCTION fail() RETURNS int LANGUAGE plpgsql AS $$BEGIN RAISE 'failed' USING DETAIL = 'as asked'; END$$;
CREATE FUNCTION chat() RETURNS int LANGUAGE plpgsql STABLE AS $$BEGIN RAISE NOTICE 'hello'; RETURN 1; END$$;

-- Locks that the statement does not name.

CREATE FUNCTION take(k bigint) RETURNS boolean LANGUAGE plpgsql AS $$BEGIN RETURN pg_try_advisory_lock(k); END$$;
CREATE FUNCTION give(k bigint) RETURNS boolean LANGUAGE sql AS 'SELECT pg_advisory_unlock(k)';
CREATE FUNCTION await(k bigint) RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(k)';
CREATE FUNCTION deep(k bigint) RETURNS boolean BEGIN ATOMIC SELECT take(k); END;
CREATE FUNCTION feigned(k bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$BEGIN RETURN public.take(k); END$$;
CREATE FUNCTION dynamic(k bigint) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN EXECUTE format('SELECT pg_try_advisory_lock(%s)', k); END$$;
CREATE FUNCTION caught(k bigint) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN PERFORM public.take(k), public.fail(); EXCEPTION WHEN raise_exception THEN NULL; END$$;
CREATE FUNCTION defaulted(got boolean DEFAULT take(3)) RETURNS boolean LANGUAGE sql AS 'SELECT got';
CREATE FUNCTION namesake() RETURNS boolean LANGUAGE sql AS 'SELECT NULL::boolean';
CREATE FUNCTION other.namesake() RETURNS boolean LANGUAGE sql AS 'SELECT public.take(2)';
CREATE PROCEDURE committing(k bigint) LANGUAGE plpgsql AS $$BEGIN PERFORM public.take(k); COMMIT; ROLLBACK; END$$;
CREATE OPERATOR @@@@ (RIGHTARG = bigint, FUNCTION = take);
CREATE DOMAIN grasping AS bigint CHECK (take(VALUE) IS NOT NULL);
CREATE VIEW locking AS SELECT take(1);
CREATE VIEW nested AS SELECT * FROM locking;
CREATE FUNCTION turncoat() RETURNS boolean LANGUAGE sql AS 'SELECT false';

CREATE FUNCTION on_write() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM public.take(abs(NEW.v));
        IF NEW.v < 0 THEN PERFORM public.fail(); END IF;
        RETURN NULL;
    END$$;
CREATE UNLOGGED TABLE triggered (v int);
CREATE TRIGGER w BEFORE INSERT ON triggered FOR EACH ROW EXECUTE FUNCTION on_write();
CREATE UNLOGGED TABLE deferred (v int);
CREATE CONSTRAINT TRIGGER w AFTER INSERT ON deferred INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION on_write();
CREATE UNLOGGED TABLE with_default (got boolean DEFAULT take(2));
CREATE TABLE parent (v int) PARTITION BY LIST (v);
CREATE UNLOGGED TABLE child PARTITION OF parent DEFAULT;
CREATE TRIGGER w BEFORE INSERT ON child FOR EACH ROW EXECUTE FUNCTION on_write();
CREATE TABLE ruled (v int);
CREATE RULE r AS ON INSERT TO ruled DO INSTEAD SELECT take(NEW.v);
CREATE TABLE policed AS SELECT 3 AS v;
ALTER TABLE policed ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY p ON policed USING (take(v));

-- Other state that the statement does not name.

CREATE FUNCTION enter(v text) RETURNS text LANGUAGE sql AS $$SELECT set_config('app.a', v, false)$$;
CREATE FUNCTION roam() RETURNS void LANGUAGE plpgsql AS $$BEGIN SET TimeZone = 'Asia/Kabul'; SET work_mem = '3MB'; END$$;
CREATE FUNCTION go_home() RETURNS void LANGUAGE plpgsql AS $$BEGIN RESET TimeZone; END$$;
CREATE FUNCTION briefly() RETURNS text LANGUAGE sql SET work_mem = '2MB' AS $$SELECT current_setting('work_mem')$$;
CREATE FUNCTION set_any(name text, v text) RETURNS text LANGUAGE sql AS 'SELECT set_config(name, v, false)';
CREATE FUNCTION scratch() RETURNS void LANGUAGE plpgsql AS $$BEGIN CREATE TEMP TABLE tmp AS SELECT 9 AS v; END$$;
CREATE FUNCTION overhear() RETURNS void LANGUAGE plpgsql AS $$BEGIN LISTEN a; END$$;
CREATE FUNCTION on_stamp() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN SET app.b = 'stamped'; RETURN NULL; END$$;
CREATE UNLOGGED TABLE stamped (v int);
CREATE CONSTRAINT TRIGGER w AFTER INSERT ON stamped INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION on_stamp();
CREATE UNLOGGED TABLE serials (id bigint DEFAULT nextval('s'));

-- What a backend remembers of earlier clients.

CREATE TABLE folders AS SELECT unnest(ARRAY['one/a', 'two/b']) AS path;
ALTER TABLE folders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY own ON folders USING (path LIKE current_setting('mark.a') || '%');
CREATE FUNCTION marked() RETURNS text LANGUAGE plpgsql STABLE AS $$BEGIN RETURN current_setting('mark.a', true); END$$;
CREATE FUNCTION mark(wanted boolean) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN IF wanted THEN SET LOCAL mark.a = one; END IF; END$$;
CREATE FUNCTION under_mark() RETURNS text LANGUAGE plpgsql AS $$
    BEGIN PERFORM set_config('mark.a', 'two', true); RETURN public.marked(); END$$;

CREATE TABLE prices AS SELECT 20::numeric(9, 0) AS p;
CREATE TABLE other.prices AS SELECT 19.99::numeric(9, 2) AS p;
CREATE FUNCTION price() RETURNS numeric LANGUAGE plpgsql STABLE AS $$DECLARE v prices.p%TYPE := 19.99; BEGIN RETURN v; END$$;
CREATE FUNCTION price_row() RETURNS text LANGUAGE plpgsql AS $$DECLARE v prices := ROW(19.99); BEGIN RETURN v; END$$;

CREATE SCHEMA vault;
CREATE TABLE vault.pay AS SELECT 1 AS amount;
CREATE FUNCTION pay() RETURNS int LANGUAGE plpgsql STABLE AS $$BEGIN RETURN (TABLE vault.pay); END$$;
CREATE FUNCTION mislabelled() RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$BEGIN RETURN current_user; END$$;
CREATE FUNCTION who() RETURNS text LANGUAGE plpgsql STABLE AS $$BEGIN RETURN (SELECT public.mislabelled()); END$$;

CREATE FUNCTION idle_limit() RETURNS text LANGUAGE plpgsql STABLE AS $$
    BEGIN RETURN current_setting('idle_in_transaction_session_timeout'); END$$;
CREATE FUNCTION come_home() RETURNS text LANGUAGE plpgsql AS $$
    BEGIN RESET TimeZone; RESET search_path; RETURN current_setting('TimeZone') || current_schema(); END$$;

-- What the test itself looks at. Key 900 is for clients that are cut off, who may or may not get as far as taking it.

CREATE VIEW held AS
    SELECT classid, objid, mode, pid FROM pg_locks
    WHERE locktype = 'advisory' AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
CREATE VIEW advisory AS SELECT classid, objid, mode, pid = pg_backend_pid() AS mine FROM held;

CREATE VIEW commons AS SELECT
    ARRAY(SELECT (classid, objid, mode)::text FROM held WHERE objid <> 900 ORDER BY 1) AS locks,
    ARRAY(SELECT v FROM t ORDER BY 1) AS rows;

CREATE FUNCTION holds_anything() RETURNS boolean LANGUAGE plpgsql AS $$
    BEGIN
        RETURN EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
            OR EXISTS (SELECT FROM pg_cursor() WHERE is_holdable)
            OR EXISTS (SELECT FROM pg_prepared_statement() WHERE from_sql)
            OR EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = pg_my_temp_schema());
    END$$;
