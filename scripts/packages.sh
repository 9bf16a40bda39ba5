# shellcheck shell=bash
# Finds or installs packages for the other scripts. Source it from the top of the checkout.

# Where Debian's packages go when they cannot be installed, or should not be.
unpacked=$PWD/target/packages
# Where programs from conda-forge and PyPI go, each in a directory of its own.
tools=$PWD/target/tools

# Debian keeps pgbouncer, nft and ip in directories that only root has on its PATH.
PATH=$PATH:/usr/sbin:/sbin

die() {
    printf '%s\n' "$*" >&2
    exit 1
}

# Prints the last of its arguments, in version order, that exists.
newest() {
    local path found=()
    for path; do
        [[ ! -e $path ]] || found+=("$path")
    done
    ((${#found[@]})) && printf '%s\n' "${found[@]}" | sort -V | tail -n 1
}

# Exports PG_BIN, unless it is set already. Fails if there is no server.
find_postgres() {
    if [[ -n ${PG_BIN:-} ]]; then
        [[ -x $PG_BIN/postgres ]] || die "PG_BIN is $PG_BIN, which has no postgres in it"
        return
    fi
    local server
    server=$(newest "$unpacked"/usr/lib/postgresql/*/bin/postgres || newest /usr/lib/postgresql/*/bin/postgres ||
        command -v postgres) || return
    PG_BIN=$(dirname "$(readlink -f "$server")")
    export PG_BIN
}

has() {
    command -v "$1" >/dev/null
}

# Installs the distribution's packages as root or through sudo. Failing that, unpacks them under target/.
install_packages() {
    (($#)) || return 0
    has apt-get || die "Install your system's equivalents of these Debian packages, and run this again: $*"
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    if ((EUID != 0)); then
        if ! has sudo || ! { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
            unpack_packages "$@" || die "Have root run this, then try again: apt-get install --no-install-recommends $*"
            return
        fi
        as_root=(sudo "${as_root[@]}")
    fi
    echo "Installing $*"
    [[ -n ${lists_updated:-} ]] || "${as_root[@]}" apt-get -qq update
    lists_updated=yes
    "${as_root[@]}" apt-get -qq install --no-install-recommends "$@" >/dev/null
}

# Unpacks the packages, and whichever of their dependencies are not installed.
unpack_packages() {
    # These work only where they are installed.
    [[ ! " $* " =~ \ (gcc|libssl-dev|pkg-config|nodejs|mmdebstrap|buildah)\  ]] || return
    echo "Unpacking into $unpacked: $*"
    local state=$unpacked/apt archive link target
    local apt=(apt-get -qq -o Debug::NoLocking=1 -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache")
    apt+=(-o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$state/lists/partial" "$state/cache/archives/partial" || return
    # Hooks that the system runs after an update need root; the lists do not.
    printf '#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n' >"$state/apt.conf"
    "${apt[@]}" -c "$state/apt.conf" update || return
    "${apt[@]}" install --download-only --reinstall --no-install-recommends "$@" || return
    for archive in "$state"/cache/archives/*.deb; do
        dpkg-deb --extract "$archive" "$unpacked" && rm "$archive" || return
    done
    # Links between the packages still point at the places where they would be installed.
    while IFS= read -r -d '' link; do
        target=$unpacked$(readlink "$link")
        [[ ! -e $target && ! -L $target ]] || ln -sfn "$target" "$link"
    done < <(find "$unpacked" -type l -lname '/*' -print0)
    use_unpacked
}

# Makes the unpacked programs and libraries visible.
use_unpacked() {
    [[ -d $unpacked/usr ]] || return 0
    local dir usr=$unpacked/usr
    PATH=$usr/lib/chromium:$PATH:$usr/bin:$usr/sbin:$unpacked/bin:$unpacked/sbin
    for dir in "$usr"/lib/jvm/java-*/bin; do
        [[ ! -d $dir ]] || PATH+=:$dir
    done
    for dir in "$unpacked"/{usr/,}lib/*-linux-gnu{,/pulseaudio}; do
        [[ ! -d $dir ]] || export LD_LIBRARY_PATH=$dir${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    done
    for dir in "$usr"/lib/{,*-linux-gnu/}ruby/{vendor_ruby,vendor_ruby/[0-9]*,[0-9]*}; do
        [[ ! -d $dir ]] || export RUBYLIB=$dir${RUBYLIB:+:$RUBYLIB}
    done
    for dir in "$usr"/{share,lib/*-linux-gnu}/rubygems-integration/* "$usr"/lib/ruby/gems/*; do
        [[ ! -d $dir ]] || export GEM_PATH=$dir:${GEM_PATH:-}
    done
    for dir in "$usr"/{share,lib/*-linux-gnu}/perl/*; do
        [[ ! -d $dir ]] || export PERL5LIB=$dir${PERL5LIB:+:$PERL5LIB}
    done
    export PYTHONPATH=$usr/lib/python3/dist-packages${PYTHONPATH:+:$PYTHONPATH}
}

# Installs packages from conda-forge in $tools/NAME, unless that has been done: install_from_conda NAME PACKAGE...
install_from_conda() {
    local prefix=$tools/$1 client
    shift
    [[ ! -e $prefix/installed || $(<"$prefix/installed") != "$*" ]] || return 0
    client=$(command -v micromamba || command -v mamba || command -v conda) ||
        die "Install micromamba or conda, which this script uses to fetch these from conda-forge: $*"
    echo "Installing into $prefix: $*"
    rm -rf "$prefix"
    "$client" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
    echo "$*" >"$prefix/installed"
}

# Puts a program on the PATH, from conda-forge if it is not there already: use_tool PROGRAM PACKAGE
use_tool() {
    ! has "$1" || return 0
    install_from_conda "$1" "$2"
    PATH+=:$tools/$1/bin
}

provide_helm() {
    use_tool helm kubernetes-helm=4.2
}

# Installs the packages of those programs that are missing. Each argument is PROGRAM:PACKAGE, or one name for both.
install_programs() {
    local entry missing=()
    for entry; do
        has "${entry%:*}" || missing+=("${entry#*:}")
    done
    install_packages "${missing[@]}"
}

install_postgres() {
    find_postgres || install_packages postgresql
    find_postgres || die "Postgres is still missing: set PG_BIN to the directory of its programs"
}

install_compilers() {
    has cargo || die "Rust is missing: install it with rustup, and run this again"
    has cc || install_packages gcc libc6-dev
}

install_system_openssl() {
    [[ -n ${OPENSSL_DIR:-} ]] || pkg-config --exists openssl 2>/dev/null || install_packages libssl-dev pkg-config
}

has cargo || PATH+=:${CARGO_HOME:-$HOME/.cargo}/bin
use_unpacked
