add_library(hvd_config STATIC
  host_list.cpp job_file.cpp job_file_writer.cpp settings.cpp text_file.cpp values.cpp yaml.cpp)
target_link_libraries(hvd_config PUBLIC hvd_system PRIVATE hvd_yaml_library)
