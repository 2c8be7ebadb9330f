add_library(hvd_common STATIC address.cpp random.cpp)
target_link_libraries(hvd_common PUBLIC hvd_settings)
