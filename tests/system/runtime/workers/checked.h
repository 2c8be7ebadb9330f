/* Every kind of collective, on inputs from which each rank can work out its result alone. */
#ifndef CHECKED_H_
#define CHECKED_H_

#include <hvd.h>

/* The exit status of a rank that was given a wrong result, and of one whose call failed. */
enum { WRONG_RESULT = 3, CALL_FAILED = 4 };

typedef enum Kind {
  ALLREDUCE,
  AVERAGE, /* Of integers, which travel widened. */
  GROUPED,
  IN_SHARED_BLOCK,
  OUT_OF_ORDER, /* Several in flight, which ranks submit in different orders. */
  ADASUM,
  BROADCAST,
  ALLGATHER,
  REDUCESCATTER,
  ALLTOALL,
  BARRIER,
  JOIN,
  IN_PROCESS_SET, /* Adds a set, reduces in it and removes it. */
  KINDS
} Kind;

extern const char* const kKindNames[KINDS];

typedef struct Collective {
  Kind kind;
  int64_t elements; /* About how many the larger of input and output has. */
  uint32_t salt;    /* Changes the data, so that an earlier collective's cannot pass. */
  const char* name; /* May be NULL. */
} Collective;

/* Unless NULL, it is called with 1 before each call of the runtime and with 0 after it. */
extern void (*around_calls)(int inside);

/* All of these exit, with a line on the standard output, unless all goes well. */
void require_ok(hvd_status status);
hvd_topology start_rank(void);
void run_checked(Collective collective);

uint32_t scramble(uint32_t a, uint32_t b);

#endif /* CHECKED_H_ */
