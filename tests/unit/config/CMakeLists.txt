hvdrun_test(config_tests SOURCES hosts_test.cpp requirements_test.cpp LIBRARIES hvd_config)
