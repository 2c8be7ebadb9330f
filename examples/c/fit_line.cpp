// Fits y = 3x - 1 by gradient descent on points that are spread over the ranks. Each gradient is
// reduced while the next thing is computed.
#include <hvd.h>

#include <cstdio>
#include <memory>
#include <stdexcept>
#include <vector>

namespace {

void check(hvd_status status) {
  if (status != HVD_OK) throw std::runtime_error(hvd_last_error());
}

using Pending = std::unique_ptr<hvd_op, decltype(&hvd_release)>;

// `value` must stay in place until the operation has ended.
Pending start_average(const char* name, double& value) {
  hvd_tensor scalar = HVD_TENSOR_INIT;
  scalar.input = scalar.output = &value;
  scalar.dtype = HVD_FLOAT64;
  hvd_options options = HVD_OPTIONS_INIT;
  options.name = name;
  hvd_op* op = nullptr;
  check(hvd_allreduce(&scalar, 1, &options, &op));
  return {op, &hvd_release};
}

void fit() {
  hvd_topology job = HVD_TOPOLOGY_INIT;
  check(hvd_get_topology(&job));
  std::vector<double> points(100);
  for (size_t i = 0; i < points.size(); ++i) points[i] = (job.rank + i / 100.0) / job.size;

  double slope = 0;
  double offset = 0;
  const auto error = [&](double x) { return slope * x + offset - (3 * x - 1); };
  for (int step = 0; step < 500; ++step) {
    double by_slope = 0;
    for (const double x : points) by_slope += error(x) * x / points.size();
    const Pending first = start_average("slope", by_slope);
    double by_offset = 0;
    for (const double x : points) by_offset += error(x) / points.size();
    const Pending second = start_average("offset", by_offset);

    check(hvd_wait(first.get(), HVD_FOREVER));
    check(hvd_wait(second.get(), HVD_FOREVER));
    slope -= by_slope;
    offset -= by_offset;
  }
  if (job.rank == 0) std::printf("slope %.3f, offset %.3f\n", slope, offset);
}

}  // namespace

int main() {
  try {
    check(hvd_init(nullptr));
    fit();
    check(hvd_shutdown());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
