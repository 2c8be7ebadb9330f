"""The handler declares XLA's interface itself. The installed JAX's header must agree."""

import subprocess

import jax
import pytest
from support import ROOT

# Our struct and theirs, and then our fields and theirs.
STRUCTS = {
    ("Version", "Api_Version"): "major=major_version minor=minor_version",
    ("Metadata", "Metadata"): "version=api_version traits",
    ("MetadataQuery", "Metadata_Extension"): "base.type=extension_base.type metadata",
    ("Buffer", "Buffer"): "type=dtype data rank dims",
    ("Buffers", "Args"): "count=size items=args",
    ("Buffers", "Rets"): "count=size items=rets",
    ("Text", "ByteSpan"): "data=ptr size=len",
    ("Scalar", "Scalar"): "value",
    ("Attributes", "Attrs"): "count=size names values=attrs",
    ("NewError", "Error_Create_Args"): "message code=errc",
    ("Query<void*>", "Stream_Get_Args"): "context=ctx value=stream",
    ("Query<int32_t>", "DeviceOrdinal_Get_Args"): "context=ctx value=device_ordinal",
    ("Api", "Api"): "new_error=XLA_FFI_Error_Create get_stream=XLA_FFI_Stream_Get "
    "get_device=XLA_FFI_DeviceOrdinal_Get",
    ("CallFrame", "CallFrame"): "extensions=extension_start api context=ctx stage arguments=args "
    "results=rets attributes=attrs",
}
ENUMS = {
    ("ElementType", "DataType"): "boolean=PRED int8=S8 int16=S16 int32=S32 int64=S64 uint8=U8 "
    "uint16=U16 uint32=U32 uint64=U64 float16=F16 float32=F32 float64=F64 bfloat16=BF16 "
    "complex64=C64 complex128=C128",
    ("ErrorCode", "Error_Code"): "invalid_argument=INVALID_ARGUMENT aborted=ABORTED "
    "failed_precondition=FAILED_PRECONDITION",
    ("ExtensionType", "Extension"): "metadata=Metadata",
    ("Stage", "ExecutionStage"): "execute=EXECUTE",
}
pytestmark = pytest.mark.skipif(not hasattr(jax, "ffi"), reason="this JAX uses Python callbacks")


def pairs(table):
    for (ours, theirs), members in table.items():
        for member in members.split():
            names = member.split("=")
            yield f"hvd::xla::{ours}", names[0], f"XLA_FFI_{theirs}", names[-1]


def test_layouts_and_constants():
    lines = ['#include "python/xla/ffi.h"', '#include "xla/ffi/api/c_api.h"']
    for a, x, b, y in pairs(STRUCTS):
        lines.append(f"static_assert(offsetof({a}, {x}) == offsetof({b}, {y}));")
        lines.append(f"static_assert(sizeof({a}{{}}.{x}) == sizeof({b}{{}}.{y}));")
    lines += [f"static_assert(int({a}::{x}) == {b}_{y});" for a, x, b, y in pairs(ENUMS)]
    compiler = ["c++", "-std=c++20", "-fsyntax-only", "-fpermissive", "-w", "-xc++", "-"]
    includes = [f"-I{ROOT}", f"-I{jax.ffi.include_dir()}"]
    subprocess.run(
        [*compiler, *includes], input="\n".join(lines), text=True, check=True, timeout=60
    )


def test_this_jax_accepts_the_native_handler():
    import horovod.jax as hvd

    hvd.init()
    assert "horovod_collective" in jax.jit(hvd.allreduce).lower(1.0).as_text()
