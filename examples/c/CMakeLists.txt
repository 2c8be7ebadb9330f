# Builds against an installed hvdrun:
#   cmake -B build -DCMAKE_PREFIX_PATH="$(python -c 'import horovod; print(horovod.__path__[0])')"
#   cmake --build build
#   hvdrun -np 4 build/estimate_pi
cmake_minimum_required(VERSION 3.16)
project(hvdrun_examples LANGUAGES C CXX)

if(NOT TARGET hvd::hvd)
  find_package(hvd 0.1 REQUIRED)
endif()

add_executable(estimate_pi estimate_pi.c)
target_link_libraries(estimate_pi PRIVATE hvd::hvd)

add_executable(fit_line fit_line.cpp)
target_compile_features(fit_line PRIVATE cxx_std_17)
target_link_libraries(fit_line PRIVATE hvd::hvd)
