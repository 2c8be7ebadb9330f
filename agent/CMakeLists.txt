set(startup "${PROJECT_SOURCE_DIR}/python/startup")
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${startup}" "${startup}/*.py")
list(JOIN modules "," module_list)
list(TRANSFORM modules PREPEND "${startup}/")
set(embed "${PROJECT_SOURCE_DIR}/cmake/EmbedArchive.cmake")
add_custom_command(
  OUTPUT startup_archive.cpp
  COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${startup}" "-DFILES=${module_list}"
    "-DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/startup_archive.cpp" -P "${embed}"
  DEPENDS ${modules} "${embed}" VERBATIM)

add_subdirectory(snapshots)

add_library(hvd_agent STATIC
  agent.cpp agent_state_keeper.cpp attempt.cpp batch_log.cpp breakpoint_server.cpp
  burn_in_ranks.cpp command.cpp
  container.cpp cores.cpp fork_server.cpp gpus.cpp input_pipe.cpp inventory.cpp launcher_channel.cpp
  oom_watch.cpp output_buffer.cpp pipe_readers.cpp preparation.cpp probe.cpp process_tree.cpp
  rendezvous_server.cpp resume_server.cpp session.cpp snapshot_link.cpp software.cpp
  startup_archive.cpp subreaper.cpp table_relay.cpp tunnel.cpp worker.cpp worker_process.cpp
  sync/destination.cpp sync/digest.cpp sync/receiver.cpp
  sampling/gpu_usage.cpp sampling/python_state.cpp sampling/stack_reader.cpp sampling/worker_monitor.cpp
  sampling/worker_sampler.cpp sampling/operation_reader.cpp sampling/trace_recorder.cpp)
target_link_libraries(hvd_agent PUBLIC hvd_rpc hvd_snapshots PRIVATE nlohmann_json::nlohmann_json)
