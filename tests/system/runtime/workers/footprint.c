#include "footprint.h"

#include <dirent.h>
#include <malloc.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "checked.h"

static double cpu_milliseconds(void) {
  struct timespec used;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return (double)used.tv_sec * 1e3 + (double)used.tv_nsec / 1e6;
}

static void count_descriptors(double* of) {
  DIR* folder = opendir("/proc/self/fd");
  if (folder == NULL) abort();
  for (const struct dirent* entry; (entry = readdir(folder)) != NULL;) {
    const int fd = (int)strtol(entry->d_name, NULL, 10);
    if (entry->d_name[0] == '.' || fd == dirfd(folder)) continue;
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    ++of[DESCRIPTORS];
    if (getsockname(fd, (struct sockaddr*)&address, &length) != 0) continue;
    ++of[SOCKETS];
    if (address.ss_family == AF_UNIX) continue;
    if (getpeername(fd, (struct sockaddr*)&address, &length) == 0) ++of[TCP_CONNECTIONS];
  }
  closedir(folder);
}

/* The sum of the numbers that follow `key` at the start of a line, or with none, the lines. */
static double read_figure(const char* path, const char* key) {
  FILE* file = fopen(path, "r");
  if (file == NULL) abort();
  double total = 0;
  for (char line[8192]; fgets(line, sizeof line, file) != NULL;) {
    if (key == NULL) {
      ++total;
    } else if (strncmp(line, key, strlen(key)) == 0) {
      total += strtod(line + strlen(key), NULL);
    }
  }
  fclose(file);
  return total;
}

static double heap_bytes(void) {
#if __GLIBC_PREREQ(2, 33)
  const struct mallinfo2 heap = mallinfo2();
#else
  const struct mallinfo heap = mallinfo();
#endif
  return (double)heap.uordblks + (double)heap.hblkhd;
}

Footprint measure_footprint(void) {
  Footprint footprint = {{0}};
  double* of = footprint.of;
  of[CPU_MS] = cpu_milliseconds();
  count_descriptors(of);
  of[THREADS] = read_figure("/proc/self/status", "Threads:");
  of[MAPPINGS] = read_figure("/proc/self/maps", NULL);
  of[PRIVATE_KIB] = read_figure("/proc/self/status", "RssAnon:");
  of[SHARED_KIB] = read_figure("/proc/self/status", "RssShmem:");
  of[PEAK_KIB] = read_figure("/proc/self/status", "VmHWM:");
  of[HEAP_KIB] = heap_bytes() / 1024;
  return footprint;
}

void print_footprint(const char* label, Footprint footprint) {
  static const char* const kNames[FIGURES] = {
      "descriptors", "sockets",     "tcp_connections", "threads",  "mappings",
      "heap_kib",    "private_kib", "shared_kib",      "peak_kib", "cpu_ms"};
  const int64_t count = FIGURES;
  const hvd_tensor tensor = {sizeof tensor, footprint.of, footprint.of, 0, &count, 1, HVD_FLOAT64};
  hvd_options options = HVD_OPTIONS_INIT;
  options.reduce_op = HVD_MAX;
  hvd_topology topology = HVD_TOPOLOGY_INIT;
  require_ok(hvd_allreduce(&tensor, 1, &options, NULL));
  require_ok(hvd_get_topology(&topology));
  if (topology.rank != 0) return;
  printf("{\"after\": \"%s\"", label);
  for (int i = 0; i < FIGURES; ++i) printf(", \"%s\": %.7g", kNames[i], footprint.of[i]);
  puts("}");
}
