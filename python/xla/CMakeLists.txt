# libhvd_xla.so, which compiled JAX programs call. It needs neither XLA nor Python.

add_library(hvd_xla MODULE buckets.cpp handler.cpp replica_check.cpp ../step_counts.cpp)
target_link_libraries(hvd_xla PRIVATE hvd hvd_settings ${CMAKE_DL_LIBS})
target_link_options(hvd_xla PRIVATE ${HVDRUN_SELF_CONTAINED} LINKER:--exclude-libs,ALL)
set_target_properties(hvd_xla PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS hvd_xla LIBRARY DESTINATION "${HVDRUN_LIBDIR}")
