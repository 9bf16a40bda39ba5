# shellcheck shell=bash
# What each test needs beside the compiler, and how to get it. Source it from the top of the checkout.

# shellcheck source=scripts/packages.sh
source scripts/packages.sh

# Each need, in the order of installation, and a pattern for the tests that have it, by BINARY/MODULE::NAME.
NEEDS=(
    postgres '^(admin|config|acceptor|drivers|fidelity|listeners|model|packaging|proof|proxy|replicas|sql|upstream)/'
    languages '^(fidelity|sql)/'
    pgbouncer '^(admin|fidelity|listeners|proof|proxy|upstream)/'
    openssl '^(config|acceptor|upstream)/'
    namespaces '^(admin|upstream)/'
    slapd '^acceptor/.*ldap'
    chromium '^admin/page::'
    python '^drivers/.*(psycopg|asyncpg|procrastinate|continuity)'
    node '^drivers/.*(node|graphile|continuity)'
    java '^drivers/.*jdbc'
    ruby '^drivers/.*active_record'
    helm '^packaging/chart::'
    schemas '^packaging/.*schemas'
    prometheus '^packaging/monitoring::'
)

# Installs what the named tests need, and exports where it is. The name "all" stands for every test.
provide_for() {
    local index test
    for ((index = 0; index < ${#NEEDS[@]}; index += 2)); do
        for test; do
            if [[ $test == all || $test =~ ${NEEDS[index + 1]} ]]; then
                "provide_${NEEDS[index]}"
                break
            fi
        done
    done
}

provide_postgres() {
    install_postgres
    [[ -d /usr/share/zoneinfo/Asia ]] || install_packages tzdata
}

# PL/Perl and PL/Python. Debian's server comes with contrib. A server from elsewhere must bring all three, though
# `--skip plperl` leaves out the tests that need PL/Perl.
provide_languages() {
    [[ $PG_BIN =~ ^(.*)/usr/lib/postgresql/([0-9]+)/bin/?$ ]] || return 0
    local version=${BASH_REMATCH[2]}
    local extensions=${BASH_REMATCH[1]}/usr/share/postgresql/$version/extension
    if [[ ! -e $extensions/plperl.control || ! -e $extensions/plpython3u.control ]]; then
        # Languages that have to be unpacked work only with a server that is unpacked beside them.
        install_packages postgresql-{,client-,plperl-,plpython3-}"$version"
        [[ -e $extensions/plperl.control && -e $extensions/plpython3u.control ]] ||
            PG_BIN=$unpacked/usr/lib/postgresql/$version/bin
    fi
    # On a system with no Python of its own, PL/Python's standard library has been unpacked too.
    ! compgen -G "$unpacked/usr/lib/python3.*/os.py" >/dev/null || export PYTHONHOME=$unpacked/usr
}

provide_pgbouncer() {
    has "${PGBOUNCER_BIN:-pgbouncer}" || install_packages pgbouncer
    PGBOUNCER_BIN=$(command -v "${PGBOUNCER_BIN:-pgbouncer}")
    export PGBOUNCER_BIN
}

provide_openssl() {
    install_programs openssl
}

provide_namespaces() {
    install_programs nft:nftables ip:iproute2
}

# Installing slapd would start a directory server on port 389, so it is unpacked, even by root.
provide_slapd() {
    has "${SLAPD_BIN:-slapd}" || unpack_packages slapd || die "slapd is missing: install it, or set SLAPD_BIN"
    SLAPD_BIN=$(command -v "${SLAPD_BIN:-slapd}")
    export SLAPD_BIN
}

provide_chromium() {
    has "${CHROMIUM_BIN:-chromium}" || install_packages chromium
}

# Installs a list of requirements in a directory. A copy of the list there records what is installed.
install_from_pypi() {
    local requirements=$1 directory=$2
    ! cmp -s "$requirements" "$directory/requirements.txt" || return 0
    python3 -m pip --version &>/dev/null || install_packages python3-pip
    rm -rf "$directory"
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --target "$directory" \
        --requirement "$requirements"
    cp "$requirements" "$directory/requirements.txt"
}

provide_python() {
    install_from_pypi tests/drivers/requirements.txt target/drivers/python
}

# Installs the dependencies of a package.json in a directory. A copy of the file there records what is installed.
install_from_npm() {
    local manifest=$1 directory=$2
    has npm || install_packages nodejs npm
    ! cmp -s "$manifest" "$directory/installed.json" || return 0
    rm -rf "$directory"
    install -D -m 644 "$manifest" "$directory/package.json"
    npm install --prefix "$directory" --loglevel=error --no-audit --no-fund --no-update-notifier --ignore-scripts
    cp "$manifest" "$directory/installed.json"
}

provide_node() {
    install_from_npm tests/drivers/package.json target/drivers/node
}

provide_java() {
    local jars=({,"$unpacked"}/usr/share/java/postgresql.jar)
    has javac || install_packages default-jdk-headless
    [[ -n ${PGJDBC_JAR:-} ]] || newest "${jars[@]}" >/dev/null || install_packages libpostgresql-jdbc-java
    PGJDBC_JAR=${PGJDBC_JAR:-$(newest "${jars[@]}")}
    export PGJDBC_JAR
}

provide_ruby() {
    ruby -r active_record -r pg -e '' &>/dev/null || install_packages ruby-activerecord ruby-pg
}

provide_schemas() {
    install_from_pypi tests/packaging/requirements.txt "$tools/kubernetes-validate"
}

# Unpacked, like slapd, so that no service starts.
provide_prometheus() {
    has prometheus || unpack_packages prometheus || die "Prometheus is missing: put it on the PATH"
}
