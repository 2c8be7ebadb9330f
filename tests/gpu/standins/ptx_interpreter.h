// Runs PTX text, so that tests exercise the very kernels that a GPU would compile. It knows only a
// few instructions, and refuses a module that has any other.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tests/gpu/standins/driver.h"

namespace standin {

struct Thread;
struct Instruction;
using Step = void (*)(Thread&, const Instruction&);

struct Instruction {
  Step step = nullptr;
  int guard = -1;                 // The predicate that must hold, if any.
  std::array<int, 5> operands{};  // Registers; constants and labels have been put in registers.
  uint64_t offset = 0;            // Of the operand in brackets.
};

struct Kernel {
  struct Parameter {
    size_t offset = 0;
    size_t size = 0;
  };
  std::vector<Parameter> parameters;
  std::vector<Instruction> code;
  std::vector<uint64_t> initial_registers;
};

// The kernels by name. Throws kInvalidPtx, after saying why on stderr.
std::map<std::string, Kernel> parse_ptx(std::string_view text);

struct Launch {
  unsigned grid_x = 1;
  unsigned grid_y = 1;
  unsigned block_x = 1;
  std::string parameters;
};

// Loads and stores of global memory. Wide ones have 16 bytes.
struct Accesses {
  size_t wide = 0;
  size_t narrow = 0;
};

// Throws kMisalignedAddress for an access whose address is not a multiple of its size. The faults
// "lost_wide_stores" and "lost_narrow_stores" drop those stores.
Accesses run_kernel(const Context& context, const Kernel& kernel, const Launch& launch);

}  // namespace standin
