hvdrun_test(launcher_tests
  SOURCES decisions_test.cpp hosts_test.cpp requirements_test.cpp
  LIBRARIES hvd_decisions)
