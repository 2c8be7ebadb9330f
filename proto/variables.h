// Converts environments to and from control messages.
#pragma once

#include "common/process.h"
#include "proto/control.pb.h"

namespace hvd {

using Variables = google::protobuf::RepeatedPtrField<pb::Variable>;

inline void add_variables(const Environment& environment, Variables& out) {
  for (const auto& [name, value] : environment) {
    pb::Variable& variable = *out.Add();
    variable.set_name(name);
    variable.set_value(value);
  }
}

// Returns `base` with the variables set on top.
inline Environment with_variables(const Variables& variables, Environment base = {}) {
  for (const pb::Variable& variable : variables) base[variable.name()] = variable.value();
  return base;
}

}  // namespace hvd
