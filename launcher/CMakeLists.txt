# The decisions, which touch no socket or process.
add_library(hvd_decisions STATIC
  job.cpp lines.cpp placement.cpp rendezvous.cpp worker_environment.cpp
  elastic/formation.cpp elastic/membership.cpp elastic/roster.cpp elastic/workforce.cpp)
target_link_libraries(hvd_decisions PUBLIC hvd_config)

add_library(hvd_command_line STATIC command_line.cpp options.cpp spelling.cpp subcommand.cpp)
target_include_directories(hvd_command_line SYSTEM PRIVATE "${CLI11_INCLUDE}")
target_link_libraries(hvd_command_line PUBLIC hvd_config)

add_library(hvd_record STATIC json.cpp record.cpp)
target_link_libraries(hvd_record PUBLIC hvd_config)

add_executable(hvdrun
  agent_commands.cpp agent_connector.cpp subcommands.cpp
  agent_starter.cpp call.cpp check.cpp cluster.cpp connector.cpp console.cpp
  expectations.cpp information.cpp log.cpp main.cpp output.cpp remote_command.cpp
  resolve.cpp routes.cpp run.cpp srun_connector.cpp)
target_sources(hvdrun PRIVATE
  archive.cpp control_socket.cpp detach.cpp examiner.cpp input.cpp job_commands.cpp
  logs.cpp recorder.cpp screen.cpp static_supervisor.cpp status.cpp store.cpp
  supervisor.cpp elastic/discovery.cpp elastic/supervisor.cpp)
target_link_libraries(hvdrun PRIVATE
  hvd_command_line hvd_record hvd_decisions hvd_agent hvd_daemon hvd_spdlog)
target_link_options(hvdrun PRIVATE ${HVDRUN_EXECUTABLE_FLAGS})

add_executable(horovodrun horovodrun.c)
target_link_libraries(horovodrun PRIVATE hvd_settings)

# Keeps the directories of shared libraries that are not the system's, such as conda's.
set_target_properties(hvdrun PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS hvdrun horovodrun RUNTIME DESTINATION "${HVDRUN_BINDIR}")

add_library(hvd_diagnosis STATIC diagnosis.cpp)
target_link_libraries(hvd_diagnosis PUBLIC hvd_decisions hvd_observation)
target_link_libraries(hvdrun PRIVATE hvd_diagnosis)

# The launcher spends its time waiting. This halves the time to compile it.
foreach(part hvdrun hvd_command_line hvd_record)
  target_compile_options(${part} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
