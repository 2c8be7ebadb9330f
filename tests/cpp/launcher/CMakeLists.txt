hvdrun_test(launcher_tests
  SOURCES cores_test.cpp decisions_test.cpp hosts_test.cpp requirements_test.cpp
  LIBRARIES hvd_decisions hvd_agent)
hvdrun_test(elastic_tests SOURCES elastic_test.cpp elastic_world.cpp LIBRARIES hvd_decisions)
