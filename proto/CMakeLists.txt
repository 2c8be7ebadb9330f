add_library(hvd_frames STATIC frames.cpp)
target_link_libraries(hvd_frames PUBLIC hvd_common)
