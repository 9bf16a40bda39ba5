# shellcheck shell=bash
# A throwaway Postgres on loopback, for scripts/demo and scripts/check-release. They keep its files and theirs in $work.

# Postgres refuses to run as root.
unprivileged() (
    cd "${work:?}" || exit
    ((EUID != 0)) || exec setpriv --reuid=nobody --regid=nogroup --clear-groups "$@"
    exec "$@"
)

# Starts it on a port, with one user, demo, and sets $password to that user's.
start_postgres() {
    password=$(od -An -N8 -tx1 /dev/urandom | tr -d ' ')
    echo "$password" >"$work/password"
    ((EUID != 0)) || chown nobody:nogroup "$work" "$work/password"
    unprivileged "$PG_BIN/initdb" -D data --no-sync --username=demo --pwfile=password --auth=scram-sha-256 \
        --encoding=UTF8 --locale=C >/dev/null
    unprivileged "$PG_BIN/pg_ctl" -D data -l postgres.log --wait start \
        -o "-p $1 -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off" >/dev/null
}

stop_postgres() {
    [[ ! -e $work/data/postmaster.pid ]] || unprivileged "$PG_BIN/pg_ctl" -D data -m immediate stop >/dev/null || true
}

# Retries a command for up to 30 seconds, and then fails with the end of each log.
await() {
    for _ in {1..600}; do
        "$@" &>/dev/null && return
        sleep 0.05
    done
    die "Gave up waiting for: $*"$'\n'"$(tail -n 20 "$work"/*.log)"
}
