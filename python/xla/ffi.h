// The part of XLA's foreign function interface that the handler uses, so that the wheel builds
// without JAX. These layouts are version 0.1 of its C ABI, to which later versions only append.
// tests/frameworks/jax/test_jax_abi.py compares them with the header of the installed JAX.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hvd::xla {

constexpr int kMajorVersion = 0;
constexpr int kMinorVersion = 1;

enum class ElementType : int {
  boolean = 1,
  int8 = 2,
  int16 = 3,
  int32 = 4,
  int64 = 5,
  uint8 = 6,
  uint16 = 7,
  uint32 = 8,
  uint64 = 9,
  float16 = 10,
  float32 = 11,
  float64 = 12,
  complex64 = 15,
  bfloat16 = 16,
  complex128 = 18,
};

enum class ErrorCode : int { invalid_argument = 3, failed_precondition = 9, aborted = 10 };
enum class ExtensionType : int { metadata = 1 };
enum class Stage : int { execute = 3 };

struct Context;
struct Error;

struct Extension {
  size_t struct_size;
  ExtensionType type;
  Extension* next;
};

struct Version {
  size_t struct_size;
  Extension* extensions;
  int major;
  int minor;
};

struct Metadata {
  size_t struct_size;
  Version version;
  uint32_t traits;
};

struct MetadataQuery {
  Extension base;
  Metadata* metadata;
};

struct Buffer {
  size_t struct_size;
  Extension* extensions;
  ElementType type;
  void* data;
  int64_t rank;
  int64_t* dims;
};

struct Buffers {
  size_t struct_size;
  Extension* extensions;
  int64_t count;
  int* kinds;
  Buffer** items;
};

struct Text {
  const char* data;
  size_t size;
};

struct Scalar {
  ElementType type;
  void* value;
};

struct Attributes {
  size_t struct_size;
  Extension* extensions;
  int64_t count;
  int* kinds;
  Text** names;
  void** values;
};

struct NewError {
  size_t struct_size;
  Extension* extensions;
  const char* message;
  ErrorCode code;
};

// The argument of each function that reads one value from the context.
template <typename Value>
struct Query {
  size_t struct_size;
  Extension* extensions;
  Context* context;
  Value value;
};

struct Api {
  size_t struct_size;
  Extension* extensions;
  Version version;
  const void* internal;
  Error* (*new_error)(NewError*);
  void* unused_before_stream[3];
  Error* (*get_stream)(Query<void*>*);
  void* unused_before_device[12];
  Error* (*get_device)(Query<int32_t>*);  // A later addition: see struct_size.
};

struct CallFrame {
  size_t struct_size;
  Extension* extensions;
  const Api* api;
  Context* context;
  Stage stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

}  // namespace hvd::xla
