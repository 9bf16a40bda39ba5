CREATE FUNCTION public.look_up(name text) RETURNS TABLE (rolname name, rolpassword text)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT rolname, CASE WHEN rolvaliduntil < now() THEN NULL ELSE rolpassword END
  FROM pg_authid WHERE rolname = $1 AND rolcanlogin AND NOT rolsuper
$$;
REVOKE ALL ON FUNCTION public.look_up FROM PUBLIC;
GRANT EXECUTE ON FUNCTION public.look_up TO pgpin_auth;
