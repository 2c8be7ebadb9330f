#include "runtime/gpu/device/ptx.h"

#include "common/text.h"

namespace hvd::gpu {
namespace {

static_assert(sizeof(CopyEntry) == 24 && kVectorBytes == 16, "the PTX has these numbers");

// A copy has %head bytes before its first vector, %body bytes in vectors, and %ends bytes outside
// them, the head included. The thread is number %thread of its row's %threads.
constexpr std::string_view kPrologue = R"(
  .reg .pred %p;
  .reg .b16 %low, %high;
  .reg .b32 %u, %width, %bits, %odd, %w0, %w1, %w2, %w3;
  .reg .f32 %x, %magnitude, %factor32, %limit32;
  .reg .f64 %d0, %d1, %factor64, %limit64;
  .reg .b64 %entry, %offset, %to, %from, %bytes, %head, %body, %ends;
  .reg .b64 %thread, %threads, %at, %stride, %source, %target;
  mov.u32 %u, %ctaid.y;
  mul.wide.u32 %offset, %u, 24;
  mov.b64 %entry, table;
  add.u64 %entry, %entry, %offset;
  ld.param.u64 %bytes, [%entry+16];
  mov.u32 %width, %ntid.x;
  mov.u32 %u, %ctaid.x;
  mul.wide.u32 %thread, %u, %width;
  mov.u32 %u, %tid.x;
  cvt.u64.u32 %offset, %u;
  add.u64 %thread, %thread, %offset;
  setp.ge.u64 %p, %thread, %bytes;
  @%p bra DONE;
  mov.u32 %u, %nctaid.x;
  mul.wide.u32 %threads, %u, %width;
  ld.param.u64 %to, [%entry];
  ld.param.u64 %from, [%entry+8];
  cvta.to.global.u64 %to, %to;
  cvta.to.global.u64 %from, %from;
  ld.param.f64 %factor64, [factor];
  cvt.rn.f32.f64 %factor32, %factor64;
  ld.param.f64 %limit64, [limit];
  cvt.rn.f32.f64 %limit32, %limit64;
  sub.u64 %head, 0, %to;
  and.b64 %head, %head, 15;
  min.u64 %head, %head, %bytes;
  xor.b64 %offset, %to, %from;
  and.b64 %offset, %offset, 15;
  setp.eq.u64 %p, %offset, 0;
  selp.b64 %head, %head, %bytes, %p;
  sub.u64 %body, %bytes, %head;
  and.b64 %body, %body, 0xfffffffffffffff0;
  sub.u64 %ends, %bytes, %body;
)";

// As on the CPU, 16-bit floats scale in float32. This multiplies %x.
constexpr std::string_view kLimitedProduct = R"(
  testp.finite.f32 %p, %x;
  mul.rn.f32 %x, %x, %factor32;
  abs.f32 %magnitude, %x;
  setp.gt.and.f32 %p, %magnitude, %limit32, %p;
  @%p copysign.f32 %x, %x, %limit32;
)";

// GPUs before sm_80 have no bfloat16, so this rounds %x to nearest even with integers, into %bits.
// A NaN would carry into the sign.
constexpr std::string_view kRoundToBfloat16 = R"(
  mov.b32 %bits, %x;
  shr.u32 %odd, %bits, 16;
  and.b32 %odd, %odd, 1;
  add.u32 %bits, %bits, %odd;
  add.u32 %bits, %bits, 0x7fff;
  shr.u32 %bits, %bits, 16;
  setp.nan.f32 %p, %x, %x;
  selp.b32 %bits, 0x7fff, %bits, %p;
)";

// Scales the element in the register `name`.
std::string scale(DType scalar_type, std::string_view name) {
  switch (scalar_type) {
    case DType::float16:
      return cat("  cvt.f32.f16 %x, ", name, ';', kLimitedProduct, "  cvt.rn.f16.f32 ", name,
                 ", %x;\n");
    case DType::bfloat16:
      return cat("  cvt.u32.u16 %bits, ", name, ";\n  shl.b32 %bits, %bits, 16;\n",
                 "  mov.b32 %x, %bits;", kLimitedProduct, kRoundToBfloat16, "  cvt.u16.u32 ", name,
                 ", %bits;\n");
    case DType::float32:
      return cat("  mul.rn.f32 ", name, ", ", name, ", %factor32;\n");
    case DType::float64:
      return cat("  mul.rn.f64 ", name, ", ", name, ", %factor64;\n");
    default:
      return "";
  }
}

// Moves `registers` from %offset in the source to %offset in the target, and runs `code` between.
std::string transfer(std::string_view type, std::string_view registers, std::string_view code) {
  return cat("  add.u64 %source, %from, %offset;\n  add.u64 %target, %to, %offset;\n",
             "  ld.global.", type, ' ', registers, ", [%source];\n", code, "  st.global.", type,
             " [%target], ", registers, ";\n");
}

std::string copy_element(DType scalar_type) {
  if (scalar_type == DType::float64) return transfer("f64", "%d0", scale(scalar_type, "%d0"));
  if (scalar_type == DType::float32) return transfer("f32", "%w0", scale(scalar_type, "%w0"));
  return transfer(scalar_type == DType::uint8 ? "u8" : "b16", "%low", scale(scalar_type, "%low"));
}

std::string copy_vector(DType scalar_type) {
  if (scalar_type == DType::float64) {
    return transfer("v2.f64", "{%d0, %d1}", scale(scalar_type, "%d0") + scale(scalar_type, "%d1"));
  }
  std::string code;
  for (const std::string_view word : {"%w0", "%w1", "%w2", "%w3"}) {
    code += size_of(scalar_type) != 2
                ? scale(scalar_type, word)
                : cat("  mov.b32 {%low, %high}, ", word, ";\n", scale(scalar_type, "%low"),
                      scale(scalar_type, "%high"), "  mov.b32 ", word, ", {%low, %high};\n");
  }
  return transfer("v4.b32", "{%w0, %w1, %w2, %w3}", code);
}

// The row's threads take turns at the multiples of `step` below `end`, each of which is %at in
// `code`.
std::string loop(std::string_view label, size_t step, std::string_view end, std::string_view code) {
  return cat("  mul.lo.u64 %at, %thread, ", step, ";\n  mul.lo.u64 %stride, %threads, ", step,
             ";\n", label, ":\n  setp.ge.u64 %p, %at, ", end, ";\n  @%p bra AFTER_", label, ";\n",
             code, "  add.u64 %at, %at, %stride;\n  bra ", label, ";\nAFTER_", label, ":\n");
}

constexpr std::string_view kOffsetOfVector = "  add.u64 %offset, %at, %head;\n";
constexpr std::string_view kOffsetOfElement = R"(
  add.u64 %offset, %at, %body;
  setp.lt.u64 %p, %at, %head;
  selp.b64 %offset, %at, %offset, %p;
)";

}  // namespace

std::string kernel_name(DType scalar_type) {
  return cat("hvd_move_", name_of(scalar_type));
}

std::string ptx_module() {
  std::string text = ".version 6.0\n.target sm_50\n.address_size 64\n";
  for (const DType scalar_type : kScalarTypes) {
    text += cat("\n.visible .entry ", kernel_name(scalar_type), "(.param .align 8 .b8 table[",
                sizeof(CopyTable), "], .param .f64 factor, .param .f64 limit)\n{", kPrologue);
    text += loop("VECTORS", kVectorBytes, "%body", cat(kOffsetOfVector, copy_vector(scalar_type)));
    text += loop("ELEMENTS", size_of(scalar_type), "%ends",
                 cat(kOffsetOfElement, copy_element(scalar_type)));
    text += "DONE:\n  ret;\n}\n";
  }
  return text;
}

}  // namespace hvd::gpu
