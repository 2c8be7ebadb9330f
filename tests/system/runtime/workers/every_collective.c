/* every_collective ELEMENTS [KIND...]
 *
 * Runs those kinds of checked.h, or all, each once small and once with that many elements. Rank 0
 * prints the ranks' largest footprint after init and after each kind. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checked.h"
#include "footprint.h"

static Kind kind_named(const char* name) {
  for (int kind = 0; kind < KINDS; ++kind) {
    if (strcmp(name, kKindNames[kind]) == 0) return (Kind)kind;
  }
  fprintf(stderr, "there is no collective named '%s'\n", name);
  exit(2);
}

int main(int argc, char** argv) {
  if (argc < 2) {
    fputs("usage: every_collective ELEMENTS [KIND...]\n", stderr);
    return 2;
  }
  const int64_t elements = strtoll(argv[1], NULL, 10);
  start_rank();
  print_footprint("init", measure_footprint());
  for (int i = 0; i < (argc > 2 ? argc - 2 : KINDS); ++i) {
    const Kind kind = argc > 2 ? kind_named(argv[i + 2]) : (Kind)i;
    run_checked((Collective){kind, 3, 2 * i, NULL});
    run_checked((Collective){kind, elements, 2 * i + 1, NULL});
    print_footprint(kKindNames[kind], measure_footprint());
  }
  require_ok(hvd_shutdown());
  return 0;
}
