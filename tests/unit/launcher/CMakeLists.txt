hvdrun_test(launcher_tests
  SOURCES cores_test.cpp record_test.cpp table_relay_test.cpp
  LIBRARIES hvd_policy hvd_agent hvd_history)
hvdrun_test(policy_tests
  SOURCES elastic_policy_test.cpp simulator.cpp static_policy_test.cpp
  LIBRARIES hvd_policy)
