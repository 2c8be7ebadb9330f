hvdrun_test(diagnosis_tests
  SOURCES diagnosis_test.cpp monitoring_test.cpp trace_test.cpp wait_graph_test.cpp
  LIBRARIES hvd_monitor hvd_agent hvd_engine)
target_link_options(diagnosis_tests PRIVATE ${HVDRUN_EXECUTABLE_FLAGS})
