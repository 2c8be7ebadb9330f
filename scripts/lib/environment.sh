# Sourced by the scripts: where things are kept, and the steps that put them there.
# Each step does nothing when its work is already done.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
cache=${HVDRUN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hvdrun}
peers=$cache/peers
conda=$(command -v micromamba mamba conda | head -n 1) || true
# The newest Python that all the frameworks support. It comes from conda-forge; without a tool to
# fetch it, the system's Python serves.
python_version=${conda:+3.14}
# Third-party Python packages are large, so all checkouts share them. Each checkout has its own
# build, and a thin environment that holds only its hvdrun.
# HVDRUN_LATEST asks for the newest releases instead of the locked ones, and keeps them apart.
flavour=$python_version${HVDRUN_LATEST:+-latest}
packages=$cache/venv$flavour
state=$cache/checkouts/$(printf %s "$root" | sha256sum | cut -c1-12)
build=$state/build
wheels=$state/wheels
venv=$state/venv$flavour
requirements=$root/scripts/requirements

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

need_system_packages() {
  if ! command -v apt-get >/dev/null; then
    say "not Debian or Ubuntu; assuming that the equivalents of these are installed: $*"
    return
  fi
  local missing=() name sudo=()
  for name in "$@"; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null)" = installed ] ||
      missing+=("$name")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if [ "$(id -u)" != 0 ]; then
    command -v sudo >/dev/null || die "run this as root first: apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  say "installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

need_build_packages() {
  # Boost's versioned packages conflict with each other, so any that is installed will do.
  local boost=()
  [ -e /usr/include/boost/asio.hpp ] || boost=(libboost-dev)
  need_system_packages build-essential cmake ninja-build ccache pkg-config git ca-certificates \
    python3-dev python3-venv openssh-client "${boost[@]}" libgrpc++-dev libprotobuf-dev \
    protobuf-compiler protobuf-compiler-grpc libssl-dev libc-ares-dev libre2-dev zlib1g-dev \
    libyaml-cpp-dev libicu-dev nlohmann-json3-dev libspdlog-dev "$@"
}

# need_conda_packages PREFIX SPEC... makes a conda-forge environment there.
need_conda_packages() {
  local prefix=$1
  shift
  [ "$(cat "$prefix/.installed" 2>/dev/null)" != "$*" ] || return 0
  [ -n "$conda" ] || die "installing $* needs micromamba, mamba or conda on PATH"
  say "installing $* from conda-forge"
  rm -rf "$prefix"
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@" >&2
  echo "$*" >"$prefix/.installed"
}

need_peer() { need_conda_packages "$peers/$1" "$1"; }

# need_locked_packages PREFIX LIST LOCK installs Python packages in a conda-forge environment.
need_locked_packages() {
  cmp -s "$3" "$1/pins.installed" && return
  say "installing the Python packages of ${2#"$root"/}"
  "$1/bin/python" -m pip install --quiet --root-user-action=ignore -r "$2" -c "$3" >&2 &&
    cp "$3" "$1/pins.installed"
}

# need_foreign_openssl ARCHITECTURE unpacks that libssl-dev where CMakePresets.json looks for it.
# apt keeps these lists apart, so the system does not gain an architecture.
need_foreign_openssl() {
  local folder=$root/build/openssl-$1
  [ ! -d "$folder/usr" ] || return 0
  say "fetching OpenSSL for $1"
  mkdir -p "$folder/lists/partial"
  local apt=(apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "Dir::Cache=$folder"
    -o "Dir::State::Lists=$folder/lists" -o Dir::State::status=/dev/null -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  (cd "$folder" && "${apt[@]}" download libssl-dev && dpkg-deb --extract libssl-dev_*.deb .)
  rm -rf "$folder/lists" "$folder"/*.bin "$folder"/*.deb
}

# need_unpacked_packages FOLDER NAME... is for Debian's packages that would start services.
need_unpacked_packages() {
  local folder=$1
  shift
  [ ! -d "$folder" ] || return 0
  say "fetching $*"
  rm -rf "$folder.partial"
  mkdir -p "$folder.partial"
  (cd "$folder.partial" &&
    apt-get -qq -o "APT::Sandbox::User=$(id -un)" download "$@" &&
    for package in *.deb; do dpkg-deb --extract "$package" .; done && rm ./*.deb)
  mv "$folder.partial" "$folder"
}

need_grid_engine() {
  command -v apt-get >/dev/null || return 0
  need_system_packages libjemalloc2
  need_unpacked_packages "$cache/gridengine" gridengine-{common,client,exec,master}
  export HVDRUN_GRID_ENGINE=$cache/gridengine
}

need_prometheus() {
  command -v apt-get >/dev/null || return 0
  # Later releases of Debian have promtool in a package of its own.
  local names
  mapfile -t names < <(apt-cache search --names-only '^(prometheus|promtool)$' | cut -d' ' -f1)
  need_unpacked_packages "$cache/prometheus" "${names[@]}"
  export PATH=$PATH:$cache/prometheus/usr/bin
}

need_python() {
  # Prefer the system's Python to others: its headers are the ones need_build_packages installs.
  local python=/usr/bin/python3
  [ -x $python ] || python=python3
  if [ -n "$python_version" ]; then
    need_conda_packages "$cache/python$python_version" "python=$python_version"
    python=$cache/python$python_version/bin/python
  fi
  [ -x "$packages/bin/pip" ] || "$python" -m venv "$packages"
}

# need_python_packages NAME... installs scripts/requirements/NAME.txt, at the locked versions.
need_python_packages() {
  local name list lock versions
  need_python
  lock=$requirements/locks/$(basename "$packages"/lib/python3.*).txt
  if [ -n "${HVDRUN_LATEST:-}" ]; then
    lock=/dev/null
    versions=(--upgrade --upgrade-strategy eager)
  else
    [ -e "$lock" ] || die "there is no ${lock#"$root"/}; put micromamba on PATH, or set HVDRUN_LATEST=1"
    versions=(--constraint "$lock")
  fi
  for name in "$@"; do
    list=$requirements/$name.txt
    [ -z "${HVDRUN_LATEST:-}" ] && cmp -s <(cat "$list" "$lock") "$packages/$name.installed" &&
      continue
    say "installing the Python packages of scripts/requirements/$name.txt"
    "$packages/bin/pip" install --quiet "${versions[@]}" -r "$list" >&2
    cat "$list" "$lock" >"$packages/$name.installed"
  done
}

# Makes $state, with a link to its checkout, and removes those whose checkouts are gone.
claim_state() {
  local link
  for link in "$cache"/checkouts/*/source; do
    if [ -L "$link" ] && [ ! -e "$link" ]; then rm -rf "$(dirname "$link")"; fi
  done
  mkdir -p "$state"
  ln -sfn "$root" "$state/source"
}

build_preset() {
  cmake --preset "$1" --log-level=WARNING
  cmake --build --preset "$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
}

# Makes $venv, and puts it on PATH.
need_venv() {
  claim_state
  if [ ! -x "$venv/bin/python" ]; then
    local site='import sysconfig; print(sysconfig.get_path("purelib"))'
    "$packages/bin/python" -m venv --without-pip "$venv"
    "$packages/bin/python" -c "$site" >"$("$venv/bin/python" -c "$site")/packages.pth"
  fi
  export PATH=$venv/bin:$packages/bin:$PATH
}

# install_project [PIP_OPTION...] builds the wheel, and installs it in $venv.
install_project() {
  need_venv
  # Building through the link gives every checkout the same relative paths, so ccache serves all.
  export CCACHE_BASEDIR=$state
  # The runtime gets the release wheel's OpenSSL, whose AES-GCM can be four times as fast as an
  # older system's.
  local openssl=${conda:+$cache/openssl}
  [ -z "$openssl" ] || need_conda_packages "$openssl" libopenssl-static
  say "building and installing hvdrun in $venv"
  rm -rf "$wheels"
  (cd "$state/source" &&
    CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
      python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$wheels" \
      --config-settings=build-dir="$build" \
      --config-settings=cmake.define.HVDRUN_OPENSSL_ROOT="$openssl" "$@" . >&2)
  python -m pip install --quiet --no-deps --force-reinstall "$wheels"/*.whl >&2
}

# Builds the release's wheel, and installs it in $venv.
install_release() {
  need_venv
  rm -rf "$wheels"
  "$root/scripts/release" "$wheels" >&2
  python -m pip install --quiet --no-deps --force-reinstall "$wheels"/*.whl >&2
}
