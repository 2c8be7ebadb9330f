add_library(hvd_gpu STATIC backend.cpp)
target_link_libraries(hvd_gpu PUBLIC hvd_engine)
