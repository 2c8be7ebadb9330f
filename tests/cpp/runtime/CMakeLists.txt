add_library(hvd_thread_job STATIC thread_job.cpp)
target_link_libraries(hvd_thread_job PUBLIC hvd_runtime)

hvdrun_test(runtime_tests
  SOURCES collectives_test.cpp failures_test.cpp kernels_test.cpp matcher_test.cpp
    shared_blocks_test.cpp transport_test.cpp
  LIBRARIES hvd_thread_job)

hvdrun_test(c_api_tests SOURCES c_api_test.cpp LIBRARIES hvd)
