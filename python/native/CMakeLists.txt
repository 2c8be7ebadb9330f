# horovod._native.

find_package(Python 3.9 COMPONENTS Interpreter Development.Module)
hvdrun_require(Python_Development.Module_FOUND "Python's headers" APT python3-dev CONDA python)

add_library(hvd_python MODULE
  communicator.cpp dlpack.cpp errors.cpp interceptor.cpp lost_results.cpp module.cpp operation.cpp
  request.cpp shared_memory.cpp shortcut.cpp)
target_compile_definitions(hvd_python PRIVATE Py_LIMITED_API=0x03090000 PY_SSIZE_T_CLEAN)
target_link_libraries(hvd_python PRIVATE hvd hvd_settings Python::Module)
target_link_options(hvd_python PRIVATE ${HVDRUN_SELF_CONTAINED} LINKER:--exclude-libs,ALL)
set_target_properties(hvd_python PROPERTIES
  OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS hvd_python LIBRARY DESTINATION horovod)
install(FILES ../startup/hvdrun.pth DESTINATION .)
