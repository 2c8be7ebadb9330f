add_library(hvd_agent STATIC
  agent.cpp gpus.cpp inventory.cpp keeper.cpp preparation.cpp probe.cpp rendezvous_server.cpp
  session.cpp software.cpp worker.cpp)
target_sources(hvd_agent PRIVATE cores.cpp lookout.cpp oom_watch.cpp)
target_link_libraries(hvd_agent PUBLIC hvd_control)
target_sources(hvd_agent PRIVATE observer.cpp tunnel.cpp)
