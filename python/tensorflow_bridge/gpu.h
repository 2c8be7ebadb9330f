// TensorFlow's C API does not reveal the stream of a built-in GPU. So a kernel waits on the host,
// for all of the device's work, before the runtime may touch a tensor. These throw Failure.
#pragma once

namespace hvd::tf::gpu {

// The CUDA ordinal of the GPU that has this memory, which may differ from TensorFlow's number.
int ordinal_of(const void* address);

// Returns when all that has been queued on that GPU is done.
void synchronize(int ordinal);

}  // namespace hvd::tf::gpu
