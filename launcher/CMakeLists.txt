# The decisions, which touch no socket or process.
add_library(hvd_decisions STATIC
  job.cpp placement.cpp rendezvous.cpp worker_environment.cpp
  elastic/formation.cpp elastic/membership.cpp elastic/review.cpp elastic/roster.cpp
  elastic/workforce.cpp)
target_link_libraries(hvd_decisions PUBLIC hvd_config)

add_library(hvd_command_line STATIC command_line.cpp options.cpp spelling.cpp subcommand.cpp)
target_include_directories(hvd_command_line SYSTEM PRIVATE "${CLI11_INCLUDE}")
target_link_libraries(hvd_command_line PUBLIC hvd_config)

add_library(hvd_record STATIC json.cpp record.cpp)
target_link_libraries(hvd_record PUBLIC hvd_config)

add_library(hvd_diagnosis STATIC diagnosis.cpp)
target_link_libraries(hvd_diagnosis PUBLIC hvd_decisions hvd_observation)

add_library(hvd_starter STATIC agent_starter.cpp remote_command.cpp)
target_link_libraries(hvd_starter PUBLIC hvd_config hvd_control)

add_executable(hvdrun
  agent_commands.cpp agent_connector.cpp archive.cpp call.cpp check.cpp copies.cpp
  cluster.cpp connector.cpp console.cpp control_socket.cpp deliverer.cpp detach.cpp examiner.cpp
  expectations.cpp information.cpp input.cpp job_commands.cpp log.cpp log_files.cpp logs.cpp
  main.cpp output.cpp recorder.cpp resolve.cpp routes.cpp run.cpp screen.cpp spool.cpp
  srun_connector.cpp static_supervisor.cpp status.cpp store.cpp subcommands.cpp supervisor.cpp
  elastic/discovery.cpp elastic/route_finder.cpp elastic/supervisor.cpp)
target_link_libraries(hvdrun PRIVATE
  hvd_command_line hvd_record hvd_decisions hvd_diagnosis hvd_starter hvd_agent hvd_daemon
  hvd_spdlog)
target_link_options(hvdrun PRIVATE ${HVDRUN_EXECUTABLE_FLAGS})

add_executable(horovodrun horovodrun.c)
target_link_libraries(horovodrun PRIVATE hvd_settings)

# Keeps the directories of shared libraries that are not the system's, such as conda's.
set_target_properties(hvdrun PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS hvdrun horovodrun RUNTIME DESTINATION "${HVDRUN_BINDIR}")

# The launcher spends its time waiting. This halves the time to compile it.
foreach(part hvdrun hvd_command_line hvd_record hvd_starter)
  target_compile_options(${part} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
