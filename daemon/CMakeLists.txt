add_library(hvd_daemon STATIC
  admission.cpp authority.cpp credentials.cpp daemon.cpp health.cpp host.cpp resource_pool.cpp)
target_link_libraries(hvd_daemon PUBLIC hvd_agent hvd_config)

if(SKBUILD)
  install(FILES agent.yaml hvdrun-agent.service DESTINATION "${SKBUILD_DATA_DIR}/share/hvdrun")
else()
  install(FILES agent.yaml hvdrun-agent.service DESTINATION "${CMAKE_INSTALL_DATADIR}/hvdrun")
endif()
