#include "tests/gpu/standins/ptx_interpreter.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "tests/gpu/standins/floats.h"

namespace standin {

struct Thread {
  const Context& context;
  const std::string& parameters;
  std::vector<uint64_t> registers;
  size_t next = 0;
  std::array<Extent, 2> recent{};  // For loads and for stores.
  Accesses accesses{};
  bool loses_wide_stores = has_fault("lost_wide_stores");
  bool loses_narrow_stores = has_fault("lost_narrow_stores");
  std::array<char, 16> lost{};

  template <typename T>
  [[nodiscard]] T get(int index) const {
    T value;
    std::memcpy(&value, &registers[index], sizeof value);
    return value;
  }
  template <typename T>
  void set(int index, T value) {
    registers[index] = 0;
    std::memcpy(&registers[index], &value, sizeof value);
  }
  char* global(uint64_t address, size_t size, bool store) {
    require(address % size == 0, kMisalignedAddress);
    const bool wide = size == 16;
    ++(wide ? accesses.wide : accesses.narrow);
    if (store && (wide ? loses_wide_stores : loses_narrow_stores)) return lost.data();
    Extent& extent = recent[store ? 1 : 0];
    if (address < extent.address || address + size > extent.address + extent.size) {
      extent = find_extent(context, address, size);
    }
    return extent.bytes + (address - extent.address);
  }
};

namespace {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

// They take the first registers, in this order.
constexpr std::array<std::string_view, 5> kSpecial{"%tid.x", "%ctaid.x", "%ctaid.y", "%ntid.x",
                                                   "%nctaid.x"};

template <typename T, auto kFunction>
void unary(Thread& thread, const Instruction& in) {
  thread.set(in.operands[0], kFunction(thread.get<T>(in.operands[1])));
}

template <typename T, auto kFunction>
void binary(Thread& thread, const Instruction& in) {
  thread.set(in.operands[0],
             kFunction(thread.get<T>(in.operands[1]), thread.get<T>(in.operands[2])));
}

template <typename T>
void load_parameter(Thread& thread, const Instruction& in) {
  const u64 offset = thread.registers[in.operands[1]] + in.offset;
  require(offset + sizeof(T) <= thread.parameters.size(), kIllegalAddress);
  require(offset % sizeof(T) == 0, kMisalignedAddress);
  T value;
  std::memcpy(&value, thread.parameters.data() + offset, sizeof value);
  thread.set(in.operands[0], value);
}

// A vector is one access, so it must be aligned as a whole.
template <typename T, size_t kCount = 1>
void load(Thread& thread, const Instruction& in) {
  std::array<T, kCount> values;
  const u64 address = thread.registers[in.operands[kCount]] + in.offset;
  std::memcpy(values.data(), thread.global(address, sizeof values, false), sizeof values);
  for (size_t i = 0; i < kCount; ++i) thread.set(in.operands[i], values[i]);
}

template <typename T, size_t kCount = 1>
void store(Thread& thread, const Instruction& in) {
  std::array<T, kCount> values;
  for (size_t i = 0; i < kCount; ++i) values[i] = thread.get<T>(in.operands[1 + i]);
  const u64 address = thread.registers[in.operands[0]] + in.offset;
  std::memcpy(thread.global(address, sizeof values, true), values.data(), sizeof values);
}

// mov.b32 {low, high}, word
void unpack(Thread& thread, const Instruction& in) {
  const u32 word = thread.get<u32>(in.operands[2]);
  thread.set(in.operands[0], static_cast<u16>(word));
  thread.set(in.operands[1], static_cast<u16>(word >> 16));
}

// setp.gt.and.f32 result, a, b, condition
void greater_and(Thread& thread, const Instruction& in) {
  thread.set(in.operands[0],
             thread.get<float>(in.operands[1]) > thread.get<float>(in.operands[2]) &&
                 thread.get<bool>(in.operands[3]));
}

template <typename T>
void select(Thread& thread, const Instruction& in) {
  thread.set(in.operands[0], thread.get<T>(in.operands[thread.get<bool>(in.operands[3]) ? 1 : 2]));
}

void branch(Thread& thread, const Instruction& in) {
  thread.next = thread.registers[in.operands[0]];
}

void finish(Thread& thread, const Instruction& /*in*/) {
  thread.next = SIZE_MAX;
}

// A name ends in "{}" if the first operand is a vector, and in ",{}" if the second is.
const std::map<std::string_view, Step> kSteps{
    {"ld.param.u64", load_parameter<u64>},
    {"ld.param.f64", load_parameter<u64>},
    {"ld.global.u8", load<u8>},
    {"ld.global.b16", load<u16>},
    {"ld.global.f32", load<u32>},
    {"ld.global.f64", load<u64>},
    {"ld.global.v4.b32{}", load<u32, 4>},
    {"ld.global.v2.f64{}", load<u64, 2>},
    {"st.global.u8", store<u8>},
    {"st.global.b16", store<u16>},
    {"st.global.f32", store<u32>},
    {"st.global.f64", store<u64>},
    {"st.global.v4.b32,{}", store<u32, 4>},
    {"st.global.v2.f64,{}", store<u64, 2>},
    {"mov.b32{}", unpack},
    {"mov.b32,{}", binary<u16, [](u16 low, u16 high) { return u32{high} << 16 | low; }>},
    {"mov.u32", unary<u32, [](u32 a) { return a; }>},
    {"mov.b32", unary<u32, [](u32 a) { return a; }>},
    {"mov.b64", unary<u64, [](u64 a) { return a; }>},
    {"cvta.to.global.u64", unary<u64, [](u64 a) { return a; }>},
    {"cvt.u64.u32", unary<u32, [](u32 a) { return u64{a}; }>},
    {"cvt.u32.u16", unary<u16, [](u16 a) { return u32{a}; }>},
    {"cvt.u16.u32", unary<u32, [](u32 a) { return static_cast<u16>(a); }>},
    {"cvt.f32.f16", unary<u16, Half::decode>},
    {"cvt.rn.f16.f32", unary<float, Half::encode>},
    {"cvt.rn.f32.f64", unary<double, [](double a) { return static_cast<float>(a); }>},
    {"add.u32", binary<u32, [](u32 a, u32 b) { return a + b; }>},
    {"add.u64", binary<u64, [](u64 a, u64 b) { return a + b; }>},
    {"sub.u64", binary<u64, [](u64 a, u64 b) { return a - b; }>},
    {"mul.lo.u64", binary<u64, [](u64 a, u64 b) { return a * b; }>},
    {"min.u64", binary<u64, [](u64 a, u64 b) { return u64{std::min(a, b)}; }>},
    {"and.b64", binary<u64, [](u64 a, u64 b) { return a & b; }>},
    {"xor.b64", binary<u64, [](u64 a, u64 b) { return a ^ b; }>},
    {"and.b32", binary<u32, [](u32 a, u32 b) { return a & b; }>},
    {"shl.b32", binary<u32, [](u32 a, u32 b) { return a << b; }>},
    {"shr.u32", binary<u32, [](u32 a, u32 b) { return u32{(a >> b)}; }>},
    {"mul.wide.u32", binary<u32, [](u32 a, u32 b) { return u64{a} * b; }>},
    // A GPU gives this NaN whatever went in, and careless rounding to bfloat16 turns it into -0.
    {"mul.rn.f32", binary<float,
                          [](float a, float b) {
                            return std::isnan(a * b) ? std::bit_cast<float>(0x7fffffff) : a * b;
                          }>},
    {"mul.rn.f64", binary<double, [](double a, double b) { return a * b; }>},
    {"abs.f32", unary<float, [](float a) { return std::fabs(a); }>},
    // PTX takes the sign from the first operand, and C from the second.
    {"copysign.f32", binary<float, [](float a, float b) { return std::copysign(b, a); }>},
    {"testp.finite.f32", unary<float, [](float a) { return std::isfinite(a); }>},
    {"setp.gt.and.f32", greater_and},
    {"setp.eq.u64", binary<u64, [](u64 a, u64 b) { return a == b; }>},
    {"setp.ge.u64", binary<u64, [](u64 a, u64 b) { return a >= b; }>},
    {"setp.lt.u64", binary<u64, [](u64 a, u64 b) { return a < b; }>},
    {"setp.nan.f32", binary<float, [](float a, float b) { return std::isunordered(a, b); }>},
    {"selp.b32", select<u32>},
    {"selp.b64", select<u64>},
    {"bra", branch},
    {"ret", finish},
};

class Parser {
 public:
  explicit Parser(std::string_view text) {
    constexpr std::string_view kMarks = "(){}[];:+@";
    while (!text.empty()) {
      size_t length = 1;
      if (text.starts_with("//")) {
        length = std::min(text.find('\n'), text.size());
      } else if (std::isspace(text[0]) == 0 && text[0] != ',') {
        if (kMarks.find(text[0]) == std::string_view::npos) {
          length = std::min(text.find_first_of("(){}[];:+@, \n"), text.size());
        }
        tokens_.emplace_back(text.substr(0, length));
      }
      text.remove_prefix(length);
    }
  }

  std::map<std::string, Kernel> module() {
    for (const char* directive : {".version", ".target", ".address_size"}) {
      expect(directive);
      take();
    }
    std::map<std::string, Kernel> kernels;
    while (!tokens_.empty()) {
      expect(".visible");
      expect(".entry");
      const std::string name = take();
      kernels[name] = kernel();
    }
    return kernels;
  }

 private:
  [[noreturn]] static void refuse(const std::string& why) {
    std::fprintf(stderr, "stand-in PTX: %s\n", why.c_str());
    throw Failure{kInvalidPtx};
  }
  std::string take() {
    if (tokens_.empty()) refuse("the text ends early");
    std::string token = std::move(tokens_.front());
    tokens_.pop_front();
    return token;
  }
  bool accept(std::string_view token) {
    if (tokens_.empty() || tokens_.front() != token) return false;
    tokens_.pop_front();
    return true;
  }
  void expect(const std::string& token) {
    if (!accept(token)) refuse("expected " + token + " before " + take());
  }

  int slot(const std::string& name) {
    const auto [place, added] = slots_.try_emplace(name, static_cast<int>(slots_.size()));
    if (added) kernel_.initial_registers.push_back(0xcdcdcdcdcdcdcdcd);
    return place->second;
  }
  void define(const std::string& name, u64 value) {
    const int index = slot(name);
    kernel_.initial_registers[index] = value;
  }
  int operand() {
    const std::string token = take();
    if (std::isdigit(token[0]) != 0) define(token, std::stoull(token, nullptr, 0));
    if (token[0] == '%' && !slots_.contains(token)) refuse("undeclared register " + token);
    return slot(token);
  }

  void parameter() {
    expect(".param");
    if (accept(".align")) expect("8");
    const std::string type = take();
    const std::string name = take();
    size_t size = 8;
    if (type == ".b8") {
      expect("[");
      size = std::stoul(take());
      expect("]");
    }
    if ((type != ".b8" && type != ".f64") || size % 8 != 0) refuse("parameter type " + type);
    const auto& before = kernel_.parameters;
    const size_t offset = before.empty() ? 0 : before.back().offset + before.back().size;
    if (offset + size > 4096) refuse("more than 4096 bytes of parameters");
    kernel_.parameters.push_back({offset, size});
    define(name, offset);
  }

  void statement() {
    if (accept(".reg")) {
      take();
      while (!accept(";")) slot(take());
      return;
    }
    Instruction instruction;
    if (accept("@")) instruction.guard = operand();
    std::string word = take();
    if (accept(":")) return define(word, kernel_.code.size());
    for (size_t i = 0; !accept(";"); ++i) {
      if (accept("{")) word += i == 0 ? "{}" : ",{}";
      const bool address = accept("[");
      instruction.operands.at(i) = operand();
      if (address && accept("+")) instruction.offset = std::stoull(take());
      if (address) expect("]");
      accept("}");
    }
    if (!kSteps.contains(word)) refuse("unknown instruction " + word);
    instruction.step = kSteps.at(word);
    kernel_.code.push_back(instruction);
  }

  Kernel kernel() {
    kernel_ = {};
    slots_.clear();
    for (const std::string_view name : kSpecial) slot(std::string(name));
    expect("(");
    while (!accept(")")) parameter();
    expect("{");
    while (!accept("}")) statement();
    return kernel_;
  }

  std::deque<std::string> tokens_;
  Kernel kernel_;
  std::map<std::string, int> slots_;
};

}  // namespace

std::map<std::string, Kernel> parse_ptx(std::string_view text) {
  return Parser(text).module();
}

// Blocks run last to first: their order is not promised.
Accesses run_kernel(const Context& context, const Kernel& kernel, const Launch& launch) {
  Thread thread{context, launch.parameters};
  for (unsigned y = launch.grid_y; y-- > 0;) {
    for (unsigned x = launch.grid_x; x-- > 0;) {
      for (unsigned lane = 0; lane < launch.block_x; ++lane) {
        thread.registers = kernel.initial_registers;
        const std::array<u64, kSpecial.size()> special{lane, x, y, launch.block_x, launch.grid_x};
        std::copy(special.begin(), special.end(), thread.registers.begin());
        for (thread.next = 0; thread.next < kernel.code.size();) {
          const Instruction& in = kernel.code[thread.next++];
          if (in.guard < 0 || thread.get<bool>(in.guard)) in.step(thread, in);
        }
      }
    }
  }
  return thread.accesses;
}

}  // namespace standin
