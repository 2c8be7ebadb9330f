add_library(hvd_agent STATIC
  agent.cpp batch_log.cpp cores.cpp gpus.cpp input_pipe.cpp inventory.cpp oom_watch.cpp
  pipe_readers.cpp preparation.cpp probe.cpp rendezvous_server.cpp session.cpp software.cpp
  subreaper.cpp table_relay.cpp tunnel.cpp worker.cpp worker_monitor.cpp worker_sampler.cpp)
target_link_libraries(hvd_agent PUBLIC hvd_rpc)
