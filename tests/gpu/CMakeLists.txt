# Stand-ins for NVIDIA's libraries. They are never installed: tests put their folders on
# LD_LIBRARY_PATH, and the runtime's own loader finds them there.

# standin(<target> <folder> <library name> <soname's version> <sources...>)
function(standin target folder name soversion)
  add_library(${target} SHARED ${ARGN})
  target_link_libraries(${target} PRIVATE hvd_settings)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${soversion}
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${folder}")
endfunction()

standin(standin_cuda cuda cuda 1
  standins/driver_devices.cpp standins/driver_kernels.cpp standins/driver_memory.cpp
  standins/driver_streams.cpp standins/ptx_interpreter.cpp)
standin(standin_nvml nvml nvidia-ml 1 standins/nvml.cpp)
standin(standin_nvtx nvtx nvToolsExt 1 standins/nvtx.cpp)

add_library(standin_nccl_kernel OBJECT standins/nccl_kernel.cpp)
target_link_libraries(standin_nccl_kernel PRIVATE hvd_settings)
foreach(version 2803 21803 21903 22501 22809)
  standin(standin_nccl_${version} nccl-${version} nccl 2 standins/nccl.cpp)
  target_compile_definitions(standin_nccl_${version} PRIVATE STANDIN_NCCL_VERSION=${version})
  target_link_libraries(standin_nccl_${version} PRIVATE standin_nccl_kernel standin_cuda)
endforeach()

add_subdirectory(mutants)
