// The functions that TensorFlow calls. Each takes the Node that create_node returned.
#pragma once

#include "python/tensorflow_bridge/api.h"
#include "python/tensorflow_bridge/node.h"

namespace hvd::tf {

void* create_node(const OpType& type, bool on_gpu, TF_OpKernelConstruction* construction) noexcept;
void destroy_node(void* node) noexcept;

void run_query(void* node, TF_OpKernelContext* context) noexcept;
void start_collective(void* node, TF_OpKernelContext* context, Done* done) noexcept;
// This blocks, for a TensorFlow without asynchronous kernels.
void run_collective(void* node, TF_OpKernelContext* context) noexcept;

}  // namespace hvd::tf
