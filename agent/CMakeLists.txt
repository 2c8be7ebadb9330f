add_library(hvd_agent STATIC
  agent.cpp gpus.cpp keeper.cpp preparation.cpp rendezvous_server.cpp session.cpp worker.cpp)
target_link_libraries(hvd_agent PUBLIC hvd_control)
