file(GLOB files CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/page/*")
foreach(name dygraph.min.js dygraph.min.css LICENSE.txt)
  list(APPEND files "${PROJECT_SOURCE_DIR}/third_party/dygraphs/${name}")
endforeach()
list(JOIN files "," file_list)
set(embed "${PROJECT_SOURCE_DIR}/cmake/EmbedFiles.cmake")
add_custom_command(
  OUTPUT page_files.cpp
  COMMAND "${CMAKE_COMMAND}" "-DFILES=${file_list}"
    "-DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/page_files.cpp" -P "${embed}"
  DEPENDS ${files} "${embed}" VERBATIM)

add_library(hvd_ui STATIC job_api.cpp page_files.cpp series_summary.cpp site.cpp)
target_link_libraries(hvd_ui PUBLIC hvd_monitor hvd_http)
target_compile_options(hvd_ui PRIVATE $<$<CONFIG:Release>:-O1>)
