# Has check_declarations.cpp compare our declarations with NVIDIA's headers, where there are any.

option(HVDRUN_CHECK_CUDA "Check our CUDA and NCCL declarations against installed headers" ON)
if(NOT HVDRUN_CHECK_CUDA)
  return()
endif()

include(CheckIncludeFileCXX)
find_path(HVDRUN_CUDA_INCLUDE_DIR cuda.h
  HINTS ENV CUDA_HOME ENV CUDA_PATH ENV CONDA_PREFIX PATHS /usr/local/cuda PATH_SUFFIXES include)
if(NOT HVDRUN_CUDA_INCLUDE_DIR)
  message(STATUS "No cuda.h, so our CUDA declarations go unchecked; GPU support is the same")
  return()
endif()

set(definitions HVD_CHECK_CUDA)
set(options "")
if(NOT HVDRUN_CUDA_INCLUDE_DIR IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  set(options "-isystem${HVDRUN_CUDA_INCLUDE_DIR}")
endif()

# nccl.h needs more of the toolkit than some installations have, so finding it is not enough.
set(CMAKE_REQUIRED_FLAGS "${options}")
check_include_file_cxx(nccl.h HVDRUN_HAS_NCCL_H)
if(HVDRUN_HAS_NCCL_H)
  list(APPEND definitions HVD_CHECK_NCCL)
endif()

set_source_files_properties(libraries/check_declarations.cpp PROPERTIES
  COMPILE_DEFINITIONS "${definitions}" COMPILE_OPTIONS "${options}")
