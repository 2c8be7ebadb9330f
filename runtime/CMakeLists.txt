# The layers, bottom up. Each may use only those before it.

add_library(hvd_base STATIC
  base/descriptor.cpp base/log.cpp base/machine.cpp base/settings.cpp base/shared_block.cpp)
target_link_libraries(hvd_base PUBLIC hvd_common)
# Fused multiply-adds round differently, and all hosts must compute the same bits.
target_compile_options(hvd_base PUBLIC -ffp-contract=off)

add_library(hvd_kernels STATIC kernels/combine_portable.cpp kernels/reducer.cpp)
target_link_libraries(hvd_kernels PUBLIC hvd_base)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(hvd_kernels PRIVATE kernels/combine_avx2.cpp kernels/combine_avx512.cpp)
  set_source_files_properties(kernels/combine_avx2.cpp
    PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-mprfchw")
  set_source_files_properties(kernels/combine_avx512.cpp
    PROPERTIES COMPILE_OPTIONS "-mavx512f;-mprfchw")
endif()

add_library(hvd_transport STATIC
  transport/conveyor.cpp transport/dialer.cpp transport/fate.cpp transport/handshake.cpp
  transport/hatch.cpp transport/notice_tree.cpp transport/reactor.cpp transport/segment.cpp
  transport/siphash.cpp transport/socket.cpp transport/switchboard.cpp transport/team.cpp
  transport/team_links.cpp)
target_link_libraries(hvd_transport PUBLIC hvd_base)

add_library(hvd_rendezvous STATIC
  rendezvous/agent.cpp rendezvous/courier.cpp rendezvous/formation.cpp rendezvous/pmi1.cpp
  rendezvous/pmix.cpp rendezvous/rendezvous.cpp rendezvous/slurm_directory.cpp)
target_link_libraries(hvd_rendezvous PUBLIC hvd_transport hvd_frames ${CMAKE_DL_LIBS})

add_library(hvd_algorithms STATIC
  algorithms/adasum.cpp algorithms/allreduce.cpp algorithms/alltoall.cpp algorithms/board.cpp
  algorithms/gather.cpp algorithms/in_place.cpp algorithms/lane.cpp algorithms/message_runs.cpp
  algorithms/network_reduction.cpp algorithms/node_tree.cpp algorithms/peer_memory.cpp
  algorithms/window_reduction.cpp)
target_link_libraries(hvd_algorithms PUBLIC hvd_transport hvd_kernels)

add_library(hvd_engine STATIC
  engine/autotuner.cpp engine/desk.cpp engine/driver.cpp engine/engine.cpp engine/host_executor.cpp
  engine/launch_order.cpp engine/matcher.cpp engine/name_table.cpp engine/negotiator.cpp
  engine/operation.cpp
  engine/recorder.cpp engine/request.cpp engine/stall.cpp engine/timeline.cpp
  engine/tuned_executor.cpp)
target_link_libraries(hvd_engine PUBLIC hvd_algorithms)

add_subdirectory(gpu)

add_library(hvd_runtime STATIC api/arguments.cpp api/overlap.cpp api/runtime.cpp)
target_link_libraries(hvd_runtime PUBLIC hvd_gpu hvd_engine hvd_rendezvous)

# The library that users link. It keeps one file name, because a wheel cannot hold links and the C
# API only ever grows. It is never unloaded: its fork handlers and threads would outlive it.
add_library(hvd SHARED api/c_api.cpp api/caller.cpp api/interception.cpp api/process.cpp)
add_library(hvd::hvd ALIAS hvd)
target_include_directories(hvd INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${HVDRUN_INCLUDEDIR}>")
target_compile_definitions(hvd PRIVATE HVDRUN_VERSION="${PROJECT_VERSION}")
target_link_libraries(hvd PRIVATE hvd_runtime)
target_link_options(hvd PRIVATE ${HVDRUN_SELF_CONTAINED} "LINKER:-z,nodelete"
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

include(CMakePackageConfigHelpers)
write_basic_package_version_file(hvdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS hvd EXPORT hvd LIBRARY DESTINATION "${HVDRUN_LIBDIR}")
install(FILES include/hvd.h DESTINATION "${HVDRUN_INCLUDEDIR}")
install(EXPORT hvd NAMESPACE hvd:: FILE hvdConfig.cmake DESTINATION "${HVDRUN_LIBDIR}/cmake/hvd")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/hvdConfigVersion.cmake"
  DESTINATION "${HVDRUN_LIBDIR}/cmake/hvd")
