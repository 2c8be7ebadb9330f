hvdrun_test(gpu_tests SOURCES plan_test.cpp scaling_test.cpp LIBRARIES hvd_gpu)
