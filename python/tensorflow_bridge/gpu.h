// TensorFlow's C API does not reveal the stream of a built-in GPU. So the runtime waits for all the
// work that is queued in that GPU's context, which includes that stream's. These throw Failure.
#pragma once

namespace hvd::tf::gpu {

// The CUDA ordinal of the GPU that has this memory, which may differ from TensorFlow's number.
int ordinal_of(const void* address);

// Returns a CUstream whose later work runs after all that has been queued on that GPU. It is the
// same stream in every call. Only with a driver before CUDA 12.5 does the host wait for that work.
void* stream_behind_queued_work(int ordinal);

}  // namespace hvd::tf::gpu
