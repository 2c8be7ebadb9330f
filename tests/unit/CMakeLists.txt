find_package(Catch2 QUIET)
hvdrun_require(Catch2_FOUND "Catch2" APT catch2 CONDA catch2)

if(Catch2_VERSION VERSION_LESS 3)
  add_library(hvd_catch STATIC catch_main.cpp)
  target_link_libraries(hvd_catch PUBLIC Catch2::Catch2 hvd_settings)
  target_compile_options(hvd_catch PRIVATE -O0)
else()
  add_library(hvd_catch INTERFACE)
  target_link_libraries(hvd_catch INTERFACE Catch2::Catch2WithMain hvd_settings)
endif()

# All that CTest runs, and nothing else.
add_custom_target(cpp_tests)

# hvdrun_test(<name> SOURCES <files...> LIBRARIES <targets...> [ARGUMENTS <words...>])
function(hvdrun_test name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;LIBRARIES;ARGUMENTS")
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE hvd_catch ${ARG_LIBRARIES})
  # Tests spend their time in the code under test, and compile in half the time this way.
  target_compile_options(${name} PRIVATE -O0)
  add_dependencies(cpp_tests ${name})
  add_test(NAME ${name} COMMAND ${name} ${ARG_ARGUMENTS})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

hvdrun_test(common_tests SOURCES common_test.cpp LIBRARIES hvd_frames)
add_subdirectory(runtime)
add_subdirectory(gpu)
if(HVDRUN_LAUNCHER)
  add_subdirectory(launcher)
  add_subdirectory(diagnosis)
endif()
