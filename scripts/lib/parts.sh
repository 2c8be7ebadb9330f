# Sourced after environment.sh: runs the parts of scripts/test, some of them side by side. The part
# `NAME ARGUMENT...` is the function run_NAME. A part that fails does not keep the others from running.

results=$build/parts

begin_parts() {
  rm -rf "$results"
  mkdir "$results"
}

# run_in_turn LIST runs the parts of a list, which has commas between them.
run_in_turn() {
  local - parts part words began result
  set +e
  IFS=, read -ra parts <<<"$1"
  for part in "${parts[@]}"; do
    read -ra words <<<"$part"
    began=$SECONDS
    # Not followed by ||, which would turn off -e inside.
    (set -e; "run_${words[0]}" "${words[@]:1}")
    [ $? = 0 ] && result=passed || result=FAILED
    printf '%s %6d s  %s\n' $result $((SECONDS - began)) "$part" >>"$results/summary" || exit
  done
}

# A parent ends before its children, or it would go on with its next part.
end_process_trees() {
  local process children
  for process in "$@"; do
    mapfile -t children < <(pgrep -P "$process")
    kill "$process" 2>/dev/null || true
    end_process_trees "${children[@]}"
  done
}

# run_parts LIST... runs the lists side by side. The first shows its output as it comes, and the
# others when all have ended.
run_parts() {
  local first=$1 list logs=() processes=() process
  shift
  # What runs in the background does not see an interrupt.
  trap 'end_process_trees $(jobs -pr)' EXIT
  for list in "$@"; do
    logs+=("$results/${#logs[@]}.log")
    run_in_turn "$list" >"${logs[-1]}" 2>&1 &
    processes+=($!)
  done
  run_in_turn "$first"
  for process in "${processes[@]}"; do
    wait "$process" || echo "FAILED: a list of parts ended early, with status $?" >>"$results/summary"
  done
  trap - EXIT
  cat /dev/null "${logs[@]}"
}

end_parts() {
  cat "$results/summary" >&2
  ! grep -q ^FAILED "$results/summary"
}
