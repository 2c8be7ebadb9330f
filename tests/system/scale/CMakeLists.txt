# Hosts that exist only as the launcher sees them: simulation.py.
add_executable(simulated_agents simulated_agents.cpp simulated_host.cpp)
target_link_libraries(simulated_agents PRIVATE hvd_agent)
target_link_options(simulated_agents PRIVATE ${HVDRUN_EXECUTABLE_FLAGS})
target_compile_options(simulated_agents PRIVATE $<$<CONFIG:Release>:-O1>)

add_executable(simulated_ssh simulated_ssh.c)
target_link_libraries(simulated_ssh PRIVATE hvd_settings)
