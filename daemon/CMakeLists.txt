add_library(hvd_daemon STATIC
  admission.cpp authority.cpp credentials.cpp daemon.cpp health.cpp host.cpp resource_pool.cpp
  agent_metrics.cpp slot_queue.cpp)
target_link_libraries(hvd_daemon PUBLIC hvd_agent hvd_config hvd_http)

set(shipped agent.yaml hvdrun-agent.service ../deploy/prometheus/alerts.yaml)
if(SKBUILD)
  install(FILES ${shipped} DESTINATION "${SKBUILD_DATA_DIR}/share/hvdrun")
else()
  install(FILES ${shipped} DESTINATION "${CMAKE_INSTALL_DATADIR}/hvdrun")
endif()
