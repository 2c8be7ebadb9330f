#pragma once

#include <cstddef>
#include <span>

#include "runtime/kernels/combine.h"

namespace hvd {

// What is to be computed: postscale * op(prescale * input).
struct Formula {
  DType dtype = DType::float32;
  ReduceOp op = ReduceOp::sum;
  double prescale = 1;
  double postscale = 1;

  bool operator==(const Formula&) const = default;
};

// A Formula in the three stages that algorithms arrange: each rank `load`s its input into the wire
// type, wire values are `combine`d, and each rank `store`s the total in its output. The wire type
// is the tensor's own, except that integer averages widen so that their sums are exact.
class Reducer {
 public:
  // With `combines_once`, a single combine sees every member's input. It then scales floats as
  // well, before they are rounded, which leaves nothing for `store` to do.
  Reducer(const Formula& formula, size_t members, bool combines_once);

  static size_t wire_bytes_of(const Formula& formula) {
    const size_t bytes = size_of(formula.dtype);
    if (!is_integer(formula.dtype) || formula.op != ReduceOp::average) return bytes;
    return bytes == 8 ? 16 : 8;
  }
  [[nodiscard]] const Formula& formula() const { return formula_; }
  [[nodiscard]] size_t wire_bytes() const { return wire_bytes_; }
  [[nodiscard]] bool keeps_width() const { return wire_bytes_ == size_of(formula_.dtype); }
  // Whether the stage is a plain copy, which an algorithm may then skip.
  [[nodiscard]] bool loads_verbatim() const { return loads_verbatim_; }
  [[nodiscard]] bool stores_verbatim() const { return stores_verbatim_; }

  void load(std::byte* wire, const std::byte* input, size_t count) const;
  // `copy`, unless null, receives the result too.
  void combine(std::byte* result, std::byte* copy, std::span<const std::byte* const> sources,
               size_t count) const {
    kernel_({result, copy, sources.data(), sources.size(), count * kernel_lanes_, combine_scale_});
  }
  void store(std::byte* output, const std::byte* wire, size_t count) const;

 private:
  void scale_floats(std::byte* to, const std::byte* from, size_t count, double factor) const;

  Formula formula_;
  size_t members_;
  size_t wire_bytes_;
  CombineKernel kernel_ = nullptr;
  size_t kernel_lanes_ = 1;  // Complex sums run as twice as many real ones.
  double combine_scale_ = 1;
  double store_scale_ = 1;
  bool loads_verbatim_ = true;
  bool stores_verbatim_ = true;
};

// Fills `count` elements with the value that `op` ignores.
void fill_neutral(std::byte* data, size_t count, DType dtype, ReduceOp op);

// Between a real floating type and double.
void widen_floats(double* to, const std::byte* from, size_t count, DType dtype);
void narrow_floats(std::byte* to, const double* from, size_t count, DType dtype);

}  // namespace hvd
