# The ops of horovod.tensorflow. Building them needs neither TensorFlow nor its headers.

add_library(hvd_tensorflow MODULE
  api.cpp collective.cpp context.cpp gpu.cpp kernels.cpp ops.cpp waiter.cpp ../step_counts.cpp)
target_link_libraries(hvd_tensorflow PRIVATE hvd hvd_settings ${CMAKE_DL_LIBS})
# TensorFlow exports its C++ library's symbols, and must neither see ours nor replace them.
target_link_options(hvd_tensorflow PRIVATE ${HVDRUN_SELF_CONTAINED} "LINKER:-z,nodelete"
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/runtime/exports.map")
set_target_properties(hvd_tensorflow PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS hvd_tensorflow LIBRARY DESTINATION "${HVDRUN_LIBDIR}")
