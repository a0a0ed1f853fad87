# shellcheck shell=bash
# Sourced by the scripts beside it. Relative paths are from the repository's root.

# shellcheck disable=SC2034
target=${CARGO_TARGET_DIR:-target}

die() {
  echo "error: $*" >&2
  exit 2
}

step() {
  printf '\n== [%d s] %s\n' "$SECONDS" "$*" >&2
}

# help_if_asked SCRIPT ARGUMENT: for -h or --help, prints the script's opening comment and exits.
help_if_asked() {
  [[ $2 == -h || $2 == --help ]] || return 0
  sed -n '2,/^set /s/^# \?//p' "$1"
  exit
}

need_rust() {
  command -v cargo >/dev/null || die "cargo was not found; install Rust 1.95 or later from https://rustup.rs"
}

# pip_install VENV ARGUMENT...: makes the environment if need be, and installs into it.
pip_install() {
  local venv=$1 python=${PYTHON:-python3}
  shift
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
      die "Python 3.10 or later was not found; set PYTHON to one"
    "$python" -m venv "$venv"
  fi
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"
}

# The folder in which pip put NVRTC.
nvrtc_in() {
  "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib") + "/nvidia/cu13/lib")'
}
