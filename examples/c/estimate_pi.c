/* Integrates 4 / (1 + x^2) from 0 to 1, each rank taking its share of the steps. */
#include <hvd.h>
#include <stdio.h>
#include <stdlib.h>

static void check(hvd_status status) {
  if (status == HVD_OK) return;
  fprintf(stderr, "%s\n", hvd_last_error());
  exit(1);
}

int main(void) {
  hvd_topology job = HVD_TOPOLOGY_INIT;
  check(hvd_init(NULL));
  check(hvd_get_topology(&job));

  const int steps = 1000000;
  double area = 0;
  for (int step = job.rank; step < steps; step += job.size) {
    const double x = (step + 0.5) / steps;
    area += 4 / (1 + x * x) / steps;
  }

  hvd_tensor scalar = HVD_TENSOR_INIT;
  scalar.input = scalar.output = &area;
  scalar.dtype = HVD_FLOAT64;
  hvd_options options = HVD_OPTIONS_INIT;
  options.name = "area";
  options.reduce_op = HVD_SUM;
  check(hvd_allreduce(&scalar, 1, &options, NULL));

  if (job.rank == 0) printf("%d ranks estimate pi as %.9f\n", job.size, area);
  check(hvd_shutdown());
  return 0;
}
