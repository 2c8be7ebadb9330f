#include "checked.h"

#include <stdio.h>
#include <stdlib.h>

const char* const kKindNames[KINDS] = {"allreduce",     "average",  "grouped",   "in_shared_block",
                                       "out_of_order",  "adasum",   "broadcast", "allgather",
                                       "reducescatter", "alltoall", "barrier",   "join",
                                       "in_process_set"};

void (*around_calls)(int inside) = NULL;

static int rank, size;

static void announce(int inside) {
  if (around_calls != NULL) around_calls(inside);
}

static hvd_status after_call(hvd_status status) {
  announce(0);
  return status;
}

#define CALL(call) (announce(1), require_ok(after_call(call)))

void require_ok(hvd_status status) {
  if (status == HVD_OK) return;
  printf("failed with status %d: %s\n", (int)status, hvd_last_error());
  hvd_shutdown();
  exit(CALL_FAILED);
}

hvd_topology start_rank(void) {
  hvd_topology topology = HVD_TOPOLOGY_INIT;
  setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
  require_ok(hvd_init(NULL));
  require_ok(hvd_get_topology(&topology));
  rank = topology.rank;
  size = topology.size;
  return topology;
}

uint32_t scramble(uint32_t a, uint32_t b) {
  uint32_t bits = (a * 0x9e3779b1U) ^ (b + 0x7f4a7c15U);
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
  return bits ^ (bits >> 16);
}

/* ---- Data ---- */

/* Elements of either kind. Reductions take small whole numbers, whose sums are exact as floats. */
typedef union Element {
  float real;
  int32_t whole;
} Element;

static void* allocate(int64_t count, size_t bytes_each) {
  void* memory = calloc((size_t)count, bytes_each);
  if (memory == NULL) abort();
  return memory;
}

static inline int32_t pattern(uint32_t salt, int64_t i) {
  return (int32_t)(((uint32_t)i + salt) * 0x9e3779b1U >> 25) + 1;
}

static int32_t weight(int of_rank) {
  return 1 + of_rank % 3;
}

static int32_t weight_of_ranks(int first, int step) {
  int32_t total = 0;
  for (int other = first; other < size; other += step) total += weight(other);
  return total;
}

static void fill(Element* data, Collective c) {
  const int32_t own = weight(rank);
  for (int64_t i = 0; i < c.elements; ++i) data[i].real = (float)(own * pattern(c.salt, i));
}

static inline void expect(Collective c, int64_t i, double found, double wanted) {
  if (found == wanted) return;
  printf("wrong result: %s of %lld elements gave %.10g instead of %.10g at %lld\n",
         kKindNames[c.kind], (long long)c.elements, found, wanted, (long long)i);
  exit(WRONG_RESULT);
}

static void expect_sums(Collective c, const Element* data, int64_t first, int64_t count,
                        int32_t weights) {
  for (int64_t i = 0; i < count; ++i) {
    expect(c, first + i, data[i].real, weights * pattern(c.salt, first + i));
  }
}

/* What is only moved says where it comes from. These return the end of the block. */
static Element* write_block(Element* data, int64_t count, uint32_t origin) {
  for (int64_t i = 0; i < count; ++i) data[i].whole = (int32_t)(origin + (uint32_t)i);
  return data + count;
}

static const Element* expect_block(Collective c, const Element* data, int64_t count,
                                   uint32_t origin) {
  for (int64_t i = 0; i < count; ++i) expect(c, i, data[i].whole, (int32_t)(origin + (uint32_t)i));
  return data + count;
}

static hvd_tensor tensor_of(const Element* input, Element* output, const int64_t* count,
                            hvd_dtype dtype) {
  return (hvd_tensor){sizeof(hvd_tensor), input, output, 0, count, 1, (int32_t)dtype};
}

static hvd_options options_for(Collective c, hvd_reduce_op op) {
  hvd_options options = HVD_OPTIONS_INIT;
  options.name = c.name;
  options.reduce_op = (int32_t)op;
  return options;
}

/* ---- The collectives. `in` and `out` each have room for c.elements, and 2 for each rank. ---- */

static void sum(Collective c, Element* in, Element* out, int32_t set, int32_t weights) {
  hvd_options options = options_for(c, HVD_SUM);
  options.process_set = set;
  const hvd_tensor tensor = tensor_of(in, out, &c.elements, HVD_FLOAT32);
  fill(in, c);
  CALL(hvd_allreduce(&tensor, 1, &options, NULL));
  expect_sums(c, out, 0, c.elements, weights);
}

static void allreduce(Collective c, Element* in, Element* out) {
  sum(c, in, c.salt % 2 == 0 ? in : out, HVD_GLOBAL_SET, weight_of_ranks(0, 1));
}

static void average(Collective c, Element* in, Element* out) {
  const hvd_options options = options_for(c, HVD_AVERAGE);
  const hvd_tensor tensor = tensor_of(in, out, &c.elements, HVD_INT32);
  for (int64_t i = 0; i < c.elements; ++i) in[i].whole = weight(rank) * pattern(c.salt, i);
  CALL(hvd_allreduce(&tensor, 1, &options, NULL));
  const int32_t weights = weight_of_ranks(0, 1);
  for (int64_t i = 0; i < c.elements; ++i) {
    const int32_t truncated = weights * pattern(c.salt, i) / size;
    expect(c, i, out[i].whole, truncated);
  }
}

enum { PARTS = 3 };

static void cut(Collective c, Element* in, Element* out, int64_t* counts, hvd_tensor* parts) {
  fill(in, c);
  for (int part = 0; part < PARTS; ++part) {
    const int64_t first = c.elements * part / PARTS;
    counts[part] = c.elements * (part + 1) / PARTS - first;
    parts[part] = tensor_of(in + first, out + first, &counts[part], HVD_FLOAT32);
  }
}

static void grouped(Collective c, Element* in, Element* out) {
  int64_t counts[PARTS];
  hvd_tensor parts[PARTS];
  hvd_options options = options_for(c, HVD_SUM);
  options.flags = HVD_FLAG_GROUPED;
  cut(c, in, out, counts, parts);
  CALL(hvd_allreduce(parts, PARTS, &options, NULL));
  expect_sums(c, out, 0, c.elements, weight_of_ranks(0, 1));
}

static void in_shared_block(Collective c, Element* in, Element* out) {
  (void)in, (void)out;
  void* block = NULL;
  require_ok(hvd_alloc_shared((size_t)(c.elements + 1) * sizeof(Element), &block));
  sum(c, block, block, HVD_GLOBAL_SET, weight_of_ranks(0, 1));
  require_ok(hvd_free_shared(block));
}

static void out_of_order(Collective c, Element* in, Element* out) {
  int64_t counts[PARTS];
  hvd_tensor parts[PARTS];
  hvd_op* ops[PARTS];
  cut(c, in, out, counts, parts);
  for (int turn = 0; turn < PARTS; ++turn) {
    const int part = (rank + turn) % PARTS;
    char name[64];
    snprintf(name, sizeof name, "%u.%d", c.salt, part);
    hvd_options options = options_for(c, HVD_SUM);
    options.name = name;
    CALL(hvd_allreduce(&parts[part], 1, &options, &ops[part]));
  }
  for (int part = 0; part < PARTS; ++part) {
    CALL(hvd_wait(ops[part], HVD_FOREVER));
    hvd_release(ops[part]);
    const Element* result = parts[part].output;
    expect_sums(c, result, result - out, counts[part], weight_of_ranks(0, 1));
  }
}

/* The Adasum of orthogonal vectors is their sum. */
static void adasum(Collective c, Element* in, Element* out) {
  const hvd_options options = options_for(c, HVD_ADASUM);
  const hvd_tensor tensor = tensor_of(in, out, &c.elements, HVD_FLOAT32);
  for (int64_t i = rank; i < c.elements; i += size) in[i].real = (float)pattern(c.salt, i);
  CALL(hvd_allreduce(&tensor, 1, &options, NULL));
  expect_sums(c, out, 0, c.elements, 1);
}

static void broadcast(Collective c, Element* in, Element* out) {
  hvd_options options = options_for(c, HVD_SUM);
  options.root_rank = (int32_t)(c.salt % (uint32_t)size);
  const hvd_tensor tensor = tensor_of(in, out, &c.elements, HVD_INT32);
  write_block(in, c.elements, scramble(c.salt, rank));
  CALL(hvd_broadcast(&tensor, 1, &options, NULL));
  expect_block(c, out, c.elements, scramble(c.salt, options.root_rank));
}

/* With an odd salt, blocks differ in size. */
static int64_t rows_in_block(Collective c, uint32_t origin) {
  return c.elements / size + (c.salt % 2 == 0 ? 1 : origin % 3);
}

static size_t room(Collective c) {
  return (size_t)(c.elements + 2 * size) * sizeof(Element);
}

static void allgather(Collective c, Element* in, Element* out) {
  const hvd_options options = options_for(c, HVD_SUM);
  const int64_t rows = rows_in_block(c, scramble(c.salt, rank));
  hvd_tensor tensor = tensor_of(in, out, &rows, HVD_INT32);
  tensor.output_capacity = room(c);
  write_block(in, rows, scramble(c.salt, rank));
  CALL(hvd_allgather(&tensor, 1, &options, NULL));
  const Element* next = out;
  for (int from = 0; from < size; ++from) {
    const uint32_t origin = scramble(c.salt, from);
    next = expect_block(c, next, rows_in_block(c, origin), origin);
  }
}

static void reducescatter(Collective c, Element* in, Element* out) {
  const hvd_options options = options_for(c, HVD_SUM);
  const hvd_tensor tensor = tensor_of(in, out, &c.elements, HVD_FLOAT32);
  fill(in, c);
  CALL(hvd_reducescatter(&tensor, 1, &options, NULL));
  const int64_t each = c.elements / size, surplus = c.elements % size;
  expect_sums(c, out, rank * each + (rank < surplus ? rank : surplus), each + (rank < surplus),
              weight_of_ranks(0, 1));
}

static void alltoall(Collective c, Element* in, Element* out) {
  int64_t* splits = allocate(size, sizeof *splits);
  Element* end = in;
  for (int to = 0; to < size; ++to) {
    const uint32_t origin = scramble(scramble(c.salt, rank), to);
    splits[to] = rows_in_block(c, origin);
    end = write_block(end, splits[to], origin);
  }
  hvd_options options = options_for(c, HVD_SUM);
  options.splits = splits;
  options.split_count = size;
  const int64_t rows = end - in;
  hvd_tensor tensor = tensor_of(in, out, &rows, HVD_INT32);
  tensor.output_capacity = room(c);
  CALL(hvd_alltoall(&tensor, &options, NULL));
  free(splits);
  const Element* next = out;
  for (int from = 0; from < size; ++from) {
    const uint32_t origin = scramble(scramble(c.salt, from), rank);
    next = expect_block(c, next, rows_in_block(c, origin), origin);
  }
}

static void barrier(Collective c, Element* in, Element* out) {
  (void)in, (void)out;
  const hvd_options options = options_for(c, HVD_SUM);
  CALL(hvd_barrier(&options, NULL));
}

/* The first of the ranks, every second one, that reduce while the others do not. */
static int first_of_half(Collective c) {
  return size > 1 ? (int)(c.salt % 2) : 0;
}

static void join(Collective c, Element* in, Element* out) {
  const int first = first_of_half(c);
  if (rank % 2 == first) sum(c, in, out, HVD_GLOBAL_SET, weight_of_ranks(first, 2));
  CALL(hvd_join(NULL, NULL));
}

static void in_process_set(Collective c, Element* in, Element* out) {
  if (size < 2) return; /* It has no set but the global one. */
  const int first = first_of_half(c);
  int32_t* ranks = allocate(size, sizeof *ranks);
  size_t count = 0;
  for (int other = first; other < size; other += 2) ranks[count++] = other;
  int32_t set = 0;
  CALL(hvd_add_process_set(ranks, count, &set));
  free(ranks);
  if (rank % 2 == first) sum(c, in, out, set, weight_of_ranks(first, 2));
  CALL(hvd_remove_process_set(set));
}

void run_checked(Collective collective) {
  static void (*const kRunners[KINDS])(Collective, Element*, Element*) = {
      allreduce, average,       grouped,  in_shared_block, out_of_order, adasum,        broadcast,
      allgather, reducescatter, alltoall, barrier,         join,         in_process_set};
  Element* in = allocate(1, room(collective));
  Element* out = allocate(1, room(collective));
  kRunners[collective.kind](collective, in, out);
  free(in);
  free(out);
}
