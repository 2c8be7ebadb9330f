# Compiler settings, which every target takes from hvd_settings, and where things install.

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "hvdrun runs on Linux only.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

find_package(Threads REQUIRED)
add_library(hvd_settings INTERFACE)
target_include_directories(hvd_settings INTERFACE "${PROJECT_SOURCE_DIR}")
target_compile_options(hvd_settings INTERFACE
  -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${HVDRUN_TESTS}>:-Werror>)
# GCC 12 reports overlapping copies inside std::string that cannot happen (GCC bug 105329).
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  target_compile_options(hvd_settings INTERFACE -Wno-restrict)
endif()
target_link_libraries(hvd_settings INTERFACE Threads::Threads)

# Link flags for what we ship, so that it does not depend on the C++ library of the host.
set(HVDRUN_SELF_CONTAINED "")
if(HVDRUN_STATIC)
  set(HVDRUN_SELF_CONTAINED -static-libstdc++ -static-libgcc)
endif()

# In a wheel the library and its header live inside the Python package.
if(SKBUILD)
  set(HVDRUN_BINDIR "${SKBUILD_SCRIPTS_DIR}")
  set(HVDRUN_LIBDIR horovod/lib)
  set(HVDRUN_INCLUDEDIR horovod/include)
else()
  include(GNUInstallDirs)
  set(HVDRUN_BINDIR "${CMAKE_INSTALL_BINDIR}")
  set(HVDRUN_LIBDIR "${CMAKE_INSTALL_LIBDIR}")
  set(HVDRUN_INCLUDEDIR "${CMAKE_INSTALL_INCLUDEDIR}")
endif()
