# With HVDRUN_FUZZ, which scripts/fuzz sets, each target is a libFuzzer program. Otherwise it is a
# test that replays the target's seeds.

add_library(hvd_fuzz_harness OBJECT harness.cpp)
target_link_libraries(hvd_fuzz_harness PUBLIC hvd_common)
target_link_options(hvd_fuzz_harness INTERFACE "LINKER:--wrap=open")
if(HVDRUN_FUZZ)
  target_link_options(hvd_fuzz_harness INTERFACE -fsanitize=fuzzer)
else()
  target_sources(hvd_fuzz_harness PRIVATE replay.cpp)
endif()

# hvdrun_fuzzer(<name> LIBRARIES <targets...> [FROM <targets...> ONLY <sources...>])
# A fuzzing build compiles only those sources of the large libraries after FROM.
function(hvdrun_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "LIBRARIES;FROM;ONLY")
  set(program fuzz_${name})
  add_executable(${program} ${name}.cpp)
  target_link_libraries(${program} PRIVATE hvd_fuzz_harness ${ARG_LIBRARIES})
  target_compile_options(${program} PRIVATE -O0)
  target_link_options(${program} PRIVATE ${HVDRUN_EXECUTABLE_FLAGS})
  if(HVDRUN_FUZZ)
    list(TRANSFORM ARG_ONLY PREPEND "${PROJECT_SOURCE_DIR}/")
    target_sources(${program} PRIVATE ${ARG_ONLY})
  else()
    target_link_libraries(${program} PRIVATE ${ARG_FROM})
    add_test(NAME ${program} COMMAND ${program} "${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name}")
    set_tests_properties(${program} PROPERTIES TIMEOUT 600)
    add_dependencies(cpp_tests ${program})
  endif()
endfunction()

hvdrun_fuzzer(host_lists LIBRARIES hvd_config)
hvdrun_fuzzer(node_ranges LIBRARIES hvd_config)
hvdrun_fuzzer(job_files LIBRARIES hvd_history)
hvdrun_fuzzer(job_folder LIBRARIES hvd_monitor)
hvdrun_fuzzer(environment_files LIBRARIES hvd_config)
hvdrun_fuzzer(command_line LIBRARIES hvd_command_line)
hvdrun_fuzzer(control_plane LIBRARIES hvd_node)
hvdrun_fuzzer(worker_framing LIBRARIES hvd_agent)
hvdrun_fuzzer(data_plane LIBRARIES hvd_bootstrap hvd_system
  FROM hvd_engine
  ONLY runtime/engine/negotiation/matcher.cpp runtime/engine/request.cpp)
