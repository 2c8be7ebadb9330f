add_library(hvd_command_line STATIC argument_parser.cpp command_line.cpp subcommand.cpp)
target_link_libraries(hvd_command_line PUBLIC hvd_config)

add_executable(hvdrun
  agent_commands.cpp check.cpp check_build.cpp completion.cpp dry_run.cpp help.cpp init_process.cpp
  job_commands.cpp liveness.cpp main.cpp outer_launcher.cpp pause.cpp preemption.cpp rerun.cpp
  attached_prompt.cpp termination_message.cpp trace.cpp ui_command.cpp watch.cpp)
target_link_libraries(hvdrun PRIVATE hvd_command_line hvd_node hvd_ui)
target_link_options(hvdrun PRIVATE ${HVDRUN_EXECUTABLE_FLAGS})

add_executable(horovodrun horovodrun.c)
target_link_libraries(horovodrun PRIVATE hvd_settings)

# Keeps the directories of shared libraries that are not the system's, such as conda's.
set_target_properties(hvdrun PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS hvdrun horovodrun RUNTIME DESTINATION "${HVDRUN_BINDIR}")

# These run once. This halves the time to compile them.
foreach(part hvdrun hvd_command_line)
  target_compile_options(${part} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
