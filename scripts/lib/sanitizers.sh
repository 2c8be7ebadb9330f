# Sourced after environment.sh: the Python tests on a sanitizer's build of hvdrun, the runtime, the
# extension and the bridges. In tests/sanitizers/, common.txt and NAME.txt choose the tests.

# install_sanitized NAME makes $state/NAME, an environment with the wheel of install_project whose
# native files are those of build/NAME.
install_sanitized() {
  local target=$state/$1 built=$root/build/$1 package file
  say "installing the build of the preset $1 in $target"
  "$packages/bin/python" -m venv --clear --copies --without-pip "$target"
  cp "$venv"/lib/python3.*/site-packages/packages.pth "$target"/lib/python3.*/site-packages/
  "$target/bin/python" -m pip install --quiet --no-deps "$wheels"/*.whl >&2
  package=$(echo "$target"/lib/python3.*/site-packages/horovod)
  cp "$built/cli/hvdrun" "$target/bin/"
  ln -sf "$built/python/native/_native.abi3.so" "$package/"
  for file in "$package"/lib/*.so; do
    ln -sf "$(find "$built" -name "${file##*/}")" "$file"
  done
  # A sanitizer must be loaded first, and with the C++ library. LD_PRELOAD would also put it into
  # ssh and the shell, and not into what they start.
  for file in "$target"/bin/python*; do
    patchelf --force-rpath --set-rpath "$("$packages/bin/python" -c \
      'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')" "$file"
    patchelf --add-needed libstdc++.so.6 "$file"
    patchelf --add-needed "$(realpath "$(cc -print-file-name="lib$1.so")")" "$file"
  done
}

# run_sanitized NAME [PYTEST_ARGUMENT...] runs the preset's tests, or those that are given. Reports
# go to files, because a test may expect a failure, and sees little of what an agent says.
run_sanitized() {
  local name=$1 reports=$state/$1/reports tests status=0
  shift
  need_system_packages patchelf
  build_preset "$name"
  install_sanitized "$name"
  mkdir -m 1777 "$reports"
  mapfile -t tests < <(grep -hv '^#' "$root"/tests/sanitizers/{common,"$name"}.txt | grep .)
  [ $# = 0 ] || tests=("$@")
  # %b is the program's name.
  local options=log_path=$reports/report:log_exe_name=1
  options+=:include_if_exists=$root/tests/sanitizers/%b.$name.options
  PATH=$state/$name/bin:$PATH HVDRUN_BUILD_DIR=$root/build/$name ASAN_OPTIONS=$options \
    TSAN_OPTIONS=$options:suppressions=$root/tests/sanitizers/tsan.suppressions \
    UBSAN_OPTIONS=$options:print_stacktrace=1:abort_on_error=1 \
    python -m pytest -o cache_dir="$state/$name/pytest" -m 'not slow' "${tests[@]}" || status=1
  if [ -n "$(ls -A "$reports")" ]; then
    tail -n 100 "$reports"/* >&2
    say "the sanitizer's reports are in $reports"
    status=1
  fi
  return "$status"
}
