# shellcheck shell=bash
# Shared by the scripts that find and fetch dependencies.

say() { echo "$*" >&2; }

die() {
    say "error: $*"
    exit 1
}

# links SOURCE [FLAG...]: whether that C++ program compiles and links. A library counts as present only then.
links() {
    local source=$1 program status=0
    shift
    program=$(mktemp)
    # shellcheck disable=SC2086  # CXX may carry a wrapper, and the flag variables hold several words
    ${CXX:-g++} ${CXXFLAGS:-} -x c++ - -x none ${LDFLAGS:-} "$@" -o "$program" <<<"$source" 2>/dev/null || status=1
    rm -f "$program"
    return $status
}

# install_packages WHY PACKAGE...: through apt, one make job at a time.
install_packages() {
    local why=$1 as_root=()
    shift
    [[ $EUID == 0 ]] || as_root=(sudo)
    if [[ ${NO_INSTALL:-} == 1 ]] || ! hash apt-get "${as_root[@]}" 2>/dev/null; then
        die "$why is missing. On Debian or Ubuntu: sudo apt-get install $*"
    fi
    say "$why is missing; running: ${as_root[*]:+sudo }apt-get install $* (NO_INSTALL=1 turns this off)"
    mkdir -p .deps
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=300)
    (
        flock 9
        "${apt[@]}" update || true
        "${apt[@]}" install --no-install-recommends "$@"
    ) 9>.deps/apt.lock >.deps/apt.log || die "that failed; see .deps/apt.log, or run: sudo apt-get install $*"
}
