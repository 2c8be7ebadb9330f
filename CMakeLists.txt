cmake_minimum_required(VERSION 3.22)
project(hvdrun VERSION 0.1.0 LANGUAGES C CXX)

option(HVDRUN_STATIC "Link libraries statically where their archives exist" ON)
option(HVDRUN_LAUNCHER "Build the hvdrun executable" ON)
option(HVDRUN_TESTS "Build the C++ tests, and treat warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Settings)
include(Require)

add_subdirectory(common)
add_subdirectory(proto)

if(HVDRUN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/gpu)
endif()
