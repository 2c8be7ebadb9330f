/* new_names COUNT
 *
 * Runs that many collectives of all kinds, no two with the same name. Rank 0 prints the ranks'
 * largest footprint after each fifth. */
#include <stdio.h>
#include <stdlib.h>

#include "checked.h"
#include "footprint.h"

int main(int argc, char** argv) {
  if (argc != 2) {
    fputs("usage: new_names COUNT\n", stderr);
    return 2;
  }
  const long count = strtol(argv[1], NULL, 10);
  start_rank();
  for (long done = 1; done <= count; ++done) {
    const uint32_t salt = scramble((uint32_t)done, 0);
    const Kind kind = (Kind)(done % KINDS);
    char name[64];
    snprintf(name, sizeof name, "a name that is too long to lie in a string, %010ld", done);
    /* A smaller tensor would not be reduced in its block. */
    const int64_t elements = kind == IN_SHARED_BLOCK ? 5000 : 1 + salt % 40;
    run_checked((Collective){kind, elements, salt, done % 3 == 0 ? NULL : name});
    if (5 * done / count == 5 * (done - 1) / count) continue;
    snprintf(name, sizeof name, "%ld", done);
    print_footprint(name, measure_footprint());
  }
  require_ok(hvd_shutdown());
  return 0;
}
