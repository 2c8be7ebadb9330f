#include "runtime/gpu/ptx.h"

#include "common/text.h"

namespace hvd::gpu {
namespace {

static_assert(sizeof(MoveEntry) == 24, "kPrologue has this layout");

// Leaves the thread's first index in %i, and the distance to its next in %stride.
constexpr std::string_view kPrologue = R"(
  .reg .pred %p;
  .reg .b16 %half;
  .reg .b32 %u, %width, %bits, %odd;
  .reg .f32 %x, %factor32;
  .reg .f64 %x64, %factor64;
  .reg .b64 %entry, %offset, %to, %from, %count, %i, %stride, %source, %target;
  mov.u32 %u, %ctaid.y;
  mul.wide.u32 %offset, %u, 24;
  mov.b64 %entry, table;
  add.u64 %entry, %entry, %offset;
  ld.param.u64 %count, [%entry+16];
  mov.u32 %width, %ntid.x;
  mov.u32 %u, %ctaid.x;
  mul.wide.u32 %i, %u, %width;
  mov.u32 %u, %tid.x;
  cvt.u64.u32 %offset, %u;
  add.u64 %i, %i, %offset;
  setp.ge.u64 %p, %i, %count;
  @%p bra DONE;
  mov.u32 %u, %nctaid.x;
  mul.wide.u32 %stride, %u, %width;
  ld.param.u64 %to, [%entry];
  ld.param.u64 %from, [%entry+8];
  cvta.to.global.u64 %to, %to;
  cvta.to.global.u64 %from, %from;
  ld.param.f64 %factor64, [factor];
  cvt.rn.f32.f64 %factor32, %factor64;
LOOP:
)";

constexpr std::string_view kEpilogue = R"(
  add.u64 %i, %i, %stride;
  setp.lt.u64 %p, %i, %count;
  @%p bra LOOP;
DONE:
  ret;
)";

// Moves one element from %source to %target. As on the CPU, 16-bit floats scale in float32.
std::string_view element_code(DType lane) {
  switch (lane) {
    case DType::float16:
      return R"(
  ld.global.b16 %half, [%source];
  cvt.f32.f16 %x, %half;
  mul.rn.f32 %x, %x, %factor32;
  cvt.rn.f16.f32 %half, %x;
  st.global.b16 [%target], %half;)";
    // GPUs before sm_80 have no bfloat16, so this rounds to nearest even with integers. A NaN would
    // carry into the sign.
    case DType::bfloat16:
      return R"(
  ld.global.b16 %half, [%source];
  cvt.u32.u16 %bits, %half;
  shl.b32 %bits, %bits, 16;
  mov.b32 %x, %bits;
  mul.rn.f32 %x, %x, %factor32;
  mov.b32 %bits, %x;
  shr.u32 %odd, %bits, 16;
  and.b32 %odd, %odd, 1;
  add.u32 %bits, %bits, %odd;
  add.u32 %bits, %bits, 0x7fff;
  shr.u32 %bits, %bits, 16;
  setp.nan.f32 %p, %x, %x;
  selp.b32 %bits, 0x7fff, %bits, %p;
  cvt.u16.u32 %half, %bits;
  st.global.b16 [%target], %half;)";
    case DType::float32:
      return R"(
  ld.global.f32 %x, [%source];
  mul.rn.f32 %x, %x, %factor32;
  st.global.f32 [%target], %x;)";
    case DType::float64:
      return R"(
  ld.global.f64 %x64, [%source];
  mul.rn.f64 %x64, %x64, %factor64;
  st.global.f64 [%target], %x64;)";
    default:
      return R"(
  ld.global.u8 %half, [%source];
  st.global.u8 [%target], %half;)";
  }
}

}  // namespace

std::string kernel_name(DType lane) {
  return cat("hvd_move_", name_of(lane));
}

std::string ptx_module() {
  std::string text = ".version 6.0\n.target sm_50\n.address_size 64\n";
  for (const DType lane : kLanes) {
    text += cat("\n.visible .entry ", kernel_name(lane), "(.param .align 8 .b8 table[",
                sizeof(MoveTable), "], .param .f64 factor)\n{", kPrologue);
    text += cat("  mad.lo.u64 %source, %i, ", size_of(lane), ", %from;\n");
    text += cat("  mad.lo.u64 %target, %i, ", size_of(lane), ", %to;");
    text += cat(element_code(lane), kEpilogue, "}\n");
  }
  return text;
}

}  // namespace hvd::gpu
