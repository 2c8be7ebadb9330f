add_library(hvd_agent STATIC
  agent.cpp cores.cpp gpus.cpp inventory.cpp keeper.cpp lookout.cpp observer.cpp oom_watch.cpp
  preparation.cpp probe.cpp rendezvous_server.cpp session.cpp software.cpp table_relay.cpp
  tunnel.cpp worker.cpp)
target_link_libraries(hvd_agent PUBLIC hvd_control)
