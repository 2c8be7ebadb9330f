add_library(hvd_common STATIC
  address.cpp address_race.cpp io.cpp lines.cpp local_socket.cpp random.cpp rank_lock.cpp
  strings.cpp tcp.cpp)
target_link_libraries(hvd_common PUBLIC hvd_settings)

# What only the executable needs stays out of the runtime library.
if(HVDRUN_LAUNCHER)
  add_library(hvd_system STATIC event_loop.cpp process.cpp resolver.cpp)
  target_link_libraries(hvd_system PUBLIC hvd_common PRIVATE Boost::headers)
endif()
