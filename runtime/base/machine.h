// What a rank can find out about the machine under it.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace hvd {

// The id is equal for processes under one running kernel.
std::string kernel_id();
// Under one kernel, the id is equal for processes in one network namespace.
std::string network_stack_id();

// Returns this process's affinity mask, as bytes.
std::string usable_cpus();
// Counts the cores that processes with these masks share, within this one's cgroup quota.
size_t cores_for(std::span<const std::string_view> masks);

// Returns the path of a library whose file name starts with `name`, in the nearest ancestor process
// that has loaded one and may be looked into; or "".
std::string library_of_an_ancestor(std::string_view name);

}  // namespace hvd
