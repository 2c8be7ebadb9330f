/* Times a blocking, in-place float32 sum on hvd.h or, with -DUSE_MPI, on MPI.
 *
 * Usage: allreduce BYTES...   Rank 0 prints "BYTES MICROSECONDS" for each: the median over samples
 * of the slowest rank's time for one call. Every sample's result is checked. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void stop(const char* why) {
  fprintf(stderr, "allreduce: %s\n", why);
  exit(1);
}

#ifdef USE_MPI
#include <mpi.h>

static void start(int* rank, int* size) {
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, rank);
  MPI_Comm_size(MPI_COMM_WORLD, size);
}

static void reduce(float* data, size_t count, int is_max) {
  MPI_Allreduce(MPI_IN_PLACE, data, (int)count, MPI_FLOAT, is_max ? MPI_MAX : MPI_SUM,
                MPI_COMM_WORLD);
}

static void finish(void) {
  MPI_Finalize();
}
#else
#include <hvd.h>

static void start(int* rank, int* size) {
  hvd_topology topology = HVD_TOPOLOGY_INIT;
  if (hvd_init(NULL) != HVD_OK || hvd_get_topology(&topology) != HVD_OK) stop(hvd_last_error());
  *rank = topology.rank;
  *size = topology.size;
}

static void reduce(float* data, size_t count, int is_max) {
  const int64_t shape = (int64_t)count;
  hvd_tensor tensor = HVD_TENSOR_INIT;
  tensor.input = tensor.output = data;
  tensor.shape = &shape;
  tensor.ndim = 1;
  hvd_options options = HVD_OPTIONS_INIT;
  options.name = "data";
  options.reduce_op = is_max ? HVD_MAX : HVD_SUM;
  if (hvd_allreduce(&tensor, 1, &options, NULL) != HVD_OK) stop(hvd_last_error());
}

static void finish(void) {
  hvd_shutdown();
}
#endif

enum { WARM_UP = 3 };

static double now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int ascending(const void* a, const void* b) {
  return (*(const float*)a > *(const float*)b) - (*(const float*)a < *(const float*)b);
}

/* The time for one call, averaged over a few, which are few enough that no value overflows. */
static float sample(float* data, size_t count, int rank, int size) {
  const int calls = count > 100000 ? 2 : 16;
  for (size_t i = 0; i < count; ++i) data[i] = (float)((i % 7 + 1) * (size_t)(rank + 1));
  float elapsed = 0;
  reduce(&elapsed, 1, 1); /* Lines the ranks up. */
  const double begin = now_us();
  for (int call = 0; call < calls; ++call) reduce(data, count, 0);
  elapsed = (float)((now_us() - begin) / calls);
  reduce(&elapsed, 1, 1);

  double factor = (size + 1) / 2.0;
  for (int call = 0; call < calls; ++call) factor *= size;
  for (size_t i = 0; i < count; ++i) {
    const double ratio = data[i] / (factor * (double)(i % 7 + 1));
    if (!(ratio > 0.9999 && ratio < 1.0001)) stop("wrong result");
  }
  return elapsed;
}

int main(int argc, char** argv) {
  int rank = 0;
  int size = 0;
  start(&rank, &size);
  for (int argument = 1; argument < argc; ++argument) {
    const size_t bytes = strtoull(argv[argument], NULL, 10);
    const size_t samples = bytes > 16000000 ? 9 : bytes > 1000000 ? 51 : 301;
    float* data = malloc(bytes);
    float* times = malloc((WARM_UP + samples) * sizeof *times);
    if (data == NULL || times == NULL) stop("out of memory");
    for (size_t i = 0; i < WARM_UP + samples; ++i) times[i] = sample(data, bytes / 4, rank, size);
    qsort(times + WARM_UP, samples, sizeof *times, ascending);
    if (rank == 0) printf("%zu %.3f\n", bytes, times[WARM_UP + samples / 2]);
    free(times);
    free(data);
  }
  finish();
  return 0;
}
