hvdrun_test(launcher_tests
  SOURCES batch_log_test.cpp command_filter_test.cpp cores_test.cpp link_test.cpp
    login_queue_test.cpp record_test.cpp resumption_test.cpp slot_queue_test.cpp
    snapshot_memory_test.cpp table_relay_test.cpp version_check_test.cpp
  LIBRARIES hvd_node)
hvdrun_test(policy_tests
  SOURCES burn_in_stage_test.cpp elastic_policy_test.cpp partition_test.cpp restart_policy_test.cpp
    restarts_test.cpp simulator.cpp simulator_links.cpp simulator_network.cpp static_policy_test.cpp
  LIBRARIES hvd_job)
