CREATE TABLE widgets (id serial PRIMARY KEY);
-- Long enough for the other migrators to arrive.
SELECT pg_sleep(0.2);
