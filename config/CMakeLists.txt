add_library(hvd_config STATIC
  agent/agent_file.cpp
  hosts/allocation.cpp hosts/host_list.cpp
  job/job_file.cpp job/job_file_writer.cpp job/settings.cpp
  requirements/markers.cpp requirements/requirements.cpp requirements/versions.cpp
  text/text_file.cpp text/values.cpp text/yaml.cpp text/yaml_values.cpp)
target_link_libraries(hvd_config PUBLIC hvd_system PRIVATE hvd_text_libraries)

if(SKBUILD)
  install(FILES job.schema.json DESTINATION "${SKBUILD_DATA_DIR}/share/hvdrun")
else()
  install(FILES job.schema.json DESTINATION "${CMAKE_INSTALL_DATADIR}/hvdrun")
endif()
