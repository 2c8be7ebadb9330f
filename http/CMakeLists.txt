add_library(hvd_http STATIC metrics.cpp server.cpp)
target_link_libraries(hvd_http PUBLIC hvd_system PRIVATE Boost::headers hvd_text_libraries)
# The server spends its time waiting. This halves the time to compile it.
target_compile_options(hvd_http PRIVATE $<$<CONFIG:Release>:-O1>)
