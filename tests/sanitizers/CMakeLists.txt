# These show ThreadSanitizer the ordering that it cannot see by itself. Other builds only compile them.
add_library(tsan_timed_locks OBJECT timed_locks.cpp)
target_link_libraries(tsan_timed_locks PRIVATE hvd_settings)
add_library(tsan_grpc_tags OBJECT grpc_tags.cpp)
target_link_libraries(tsan_grpc_tags PRIVATE hvd_control ${CMAKE_DL_LIBS})

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  target_link_libraries(hvd PRIVATE tsan_timed_locks)
  target_link_libraries(hvdrun PRIVATE tsan_grpc_tags)
  target_link_libraries(launcher_tests PRIVATE tsan_grpc_tags tsan_timed_locks)
endif()
