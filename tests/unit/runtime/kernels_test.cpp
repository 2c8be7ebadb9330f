#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "runtime/kernels/half.h"
#include "runtime/kernels/reducer.h"
#include "tests/unit/catch.h"

using namespace hvd;

namespace {

using Bytes = std::vector<std::byte>;

template <typename T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto view = std::as_bytes(std::span(values));
  return {view.begin(), view.end()};
}

// The three stages, as one node runs them.
Bytes reduce(const ReduceSpec& reduce_spec, const std::vector<Bytes>& inputs) {
  const Reducer reducer(reduce_spec, {inputs.size()});
  const size_t count = inputs[0].size() / size_of(reduce_spec.dtype);
  std::vector<Bytes> wires(inputs.size(), Bytes(count * reducer.wire_bytes()));
  std::vector<const std::byte*> sources;
  for (size_t i = 0; i < inputs.size(); ++i) {
    reducer.load(wires[i].data(), inputs[i].data(), count);
    sources.push_back(wires[i].data());
  }
  reducer.combine(wires[0].data(), nullptr, sources, count);
  Bytes output(inputs[0].size());
  reducer.store(output.data(), wires[0].data(), count);
  return output;
}

template <typename T>
bool gives(const ReduceSpec& reduce_spec, const std::vector<std::vector<T>>& inputs,
           const std::vector<T>& expected) {
  std::vector<Bytes> raw;
  raw.reserve(inputs.size());
  for (const auto& input : inputs) raw.push_back(bytes_of(input));
  return reduce(reduce_spec, raw) == bytes_of(expected);
}

Bytes run_kernel(CombineKernel kernel, const std::vector<Bytes>& inputs, size_t count,
                 double scale) {
  // One byte in, so that nothing is aligned; the last byte must stay untouched.
  Bytes result(inputs[0].size() + 1, std::byte{0x5a});
  std::vector<const std::byte*> sources;
  sources.reserve(inputs.size());
  for (const Bytes& input : inputs) sources.push_back(input.data() + 1);
  kernel({result.data() + 1, nullptr, sources.data(), sources.size(), count, scale});
  return result;
}

}  // namespace

TEST_CASE("this processor's kernels and the portable ones give the same bits") {
  std::minstd_rand random(Catch::rngSeed() + 1);
  for (auto dtype = DType::int8; dtype <= DType::float64; dtype = DType(int(dtype) + 1)) {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::min, ReduceOp::max, ReduceOp::product}) {
      for (const size_t count : {1, 7, 33, 517, 1573}) {
        std::vector<Bytes> inputs(3, Bytes(count * size_of(dtype) + 1));
        for (Bytes& input : inputs) {
          // No NaNs: which of two survives is the compiler's choice.
          for (std::byte& byte : input) byte = std::byte((random() >> 8) & 0xbf);
        }
        INFO(name_of(dtype) << " " << name_of(op) << " " << count);
        const Bytes portable = run_kernel(portable_kernel(dtype, op), inputs, count, 0.3);
        CHECK(portable.back() == std::byte{0x5a});
        // Sums of two sources have a loop of their own.
        const std::vector<Bytes> pair(inputs.begin(), inputs.begin() + 2);
        const Bytes portable_pair = run_kernel(portable_kernel(dtype, op), pair, count, 0.3);
        for (const KernelSet set : kernel_sets().subspan(1)) {
          CHECK((portable == run_kernel(set(dtype, op), inputs, count, 0.3)));
          CHECK((portable_pair == run_kernel(set(dtype, op), pair, count, 0.3)));
        }
      }
    }
  }
}

TEST_CASE("every 16-bit value scales alike in scalar, portable and this processor's code") {
  Bytes all{std::byte{}};
  for (uint32_t bits = 0; bits < 65536; ++bits) {
    all.push_back(std::byte(bits & 0xff));
    all.push_back(std::byte(bits >> 8));
  }
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for (const float scale : {1.0F, 0.5F, 1.0F / 3, 1.001F}) {
      std::vector<double> values(65536);
      widen_floats(values.data(), &all[1], values.size(), dtype);
      for (double& value : values) value = static_cast<float>(value) * scale;
      Bytes scalar(all.size() + 1, std::byte{0x5a});
      narrow_floats(&scalar[1], values.data(), values.size(), dtype);
      for (const KernelSet set : kernel_sets()) {
        CHECK((scalar == run_kernel(set(dtype, ReduceOp::sum), {all}, 65536, scale)));
      }
    }
  }
}

TEST_CASE("16-bit floats accumulate and scale in float32") {
  const auto half = float_to_float16;
  CHECK(half(1) == 0x3c00);
  CHECK(half(65520) == 0x7c00);
  CHECK(gives<uint16_t>({DType::float16, ReduceOp::average}, {{half(60000)}, {half(60000)}},
                        {half(60000)}));
  const auto brain = float_to_bfloat16;
  CHECK(gives<uint16_t>({DType::bfloat16}, {{brain(256)}, {brain(1)}, {brain(1)}}, {brain(258)}));
}

TEST_CASE("integers wrap in sums, and average exactly toward zero") {
  CHECK(gives<int8_t>({DType::int8}, {{127}, {1}}, {-128}));
  CHECK(gives<uint8_t>({DType::uint8, ReduceOp::average}, {{255}, {254}}, {254}));
  CHECK(gives<int32_t>({DType::int32, ReduceOp::average}, {{-1, 1}, {-2, 2}}, {-1, 1}));
  CHECK(gives<uint64_t>({DType::uint64, ReduceOp::average}, {{UINT64_MAX}, {UINT64_MAX - 2}},
                        {UINT64_MAX - 1}));
  CHECK(gives<int8_t>({DType::int8, ReduceOp::min}, {{-1}, {1}}, {-1}));
  CHECK(gives<uint8_t>({DType::uint8, ReduceOp::min}, {{255}, {1}}, {1}));
}

TEST_CASE("NaN wins Min and Max, bool is logic, and complex numbers multiply as such") {
  for (const ReduceOp op : {ReduceOp::min, ReduceOp::max}) {
    CHECK(gives<float>({DType::float32, op}, {{NAN, 1}, {1, NAN}}, {NAN, NAN}));
  }
  CHECK(gives<uint8_t>({DType::boolean}, {{0, 1, 1}, {0, 0, 1}}, {0, 1, 1}));
  CHECK(gives<uint8_t>({DType::boolean, ReduceOp::product}, {{0, 1, 1}, {0, 0, 1}}, {0, 0, 1}));
  CHECK(gives<float>({DType::complex64, ReduceOp::product}, {{1, 2}, {3, 4}}, {-5, 10}));
  CHECK(gives<double>({DType::complex128, ReduceOp::average}, {{1, 2}, {3, 4}}, {2, 3}));
}

TEST_CASE("a product is rounded before it is added, also where the processor could fuse the two") {
  // x * x is inexact, so a fused x * x - x * x leaves the rounding error.
  const auto squares_cancel = []<typename Real>(DType dtype, Real x) {
    const std::vector<Real> input(64, x);
    std::vector<Real> square(64);
    for (size_t i = 1; i < square.size(); i += 2) square[i] = 2 * (x * x);
    return gives<Real>({dtype, ReduceOp::product}, {input, input}, square);
  };
  CHECK(squares_cancel(DType::complex64, 0.1F));
  CHECK(squares_cancel(DType::complex128, 0.1));
}

TEST_CASE("the neutral element changes nothing") {
  for (auto dtype = DType::boolean; dtype <= DType::complex128; dtype = DType(int(dtype) + 1)) {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::min, ReduceOp::max, ReduceOp::product}) {
      if (is_complex(dtype) && (op == ReduceOp::min || op == ReduceOp::max)) continue;
      const Bytes input(5 * size_of(dtype), std::byte(dtype == DType::boolean ? 1 : 0xb1));
      Bytes neutral(input.size());
      fill_neutral(neutral.data(), 5, dtype, op);
      INFO(name_of(dtype) << " " << name_of(op));
      CHECK((reduce({dtype, op}, {input, neutral}) == input));
    }
  }
}
