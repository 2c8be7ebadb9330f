add_library(hvd_config STATIC
  agent_file.cpp allocation.cpp host_list.cpp job_file.cpp job_file_writer.cpp markers.cpp
  requirements.cpp settings.cpp text_file.cpp values.cpp versions.cpp yaml.cpp yaml_values.cpp)
target_link_libraries(hvd_config PUBLIC hvd_system PRIVATE hvd_yaml_library)

if(SKBUILD)
  install(FILES job.schema.json DESTINATION "${SKBUILD_DATA_DIR}/share/hvdrun")
else()
  install(FILES job.schema.json DESTINATION "${CMAKE_INSTALL_DATADIR}/hvdrun")
endif()
