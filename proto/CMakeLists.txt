add_library(hvd_frames STATIC frames.cpp)
target_link_libraries(hvd_frames PUBLIC hvd_common)

if(HVDRUN_LAUNCHER)
  foreach(name node sample)
    add_custom_command(
      OUTPUT ${name}.pb.cc ${name}.pb.h
      COMMAND "${PROTOC}" -I "${PROJECT_SOURCE_DIR}" --cpp_out "${PROJECT_BINARY_DIR}"
        "${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto"
      DEPENDS ${name}.proto)
  endforeach()
  add_library(hvd_sample STATIC sample.pb.cc)
  target_include_directories(hvd_sample PUBLIC "${PROJECT_BINARY_DIR}")
  target_link_libraries(hvd_sample PUBLIC hvd_settings hvd_rpc_libraries)

  set(generated control.pb.cc control.pb.h control.grpc.pb.cc control.grpc.pb.h)
  add_custom_command(
    OUTPUT ${generated}
    COMMAND "${PROTOC}" -I "${PROJECT_SOURCE_DIR}" --cpp_out "${PROJECT_BINARY_DIR}"
      --grpc_out "${PROJECT_BINARY_DIR}" "--plugin=protoc-gen-grpc=${GRPC_PLUGIN}"
      "${CMAKE_CURRENT_SOURCE_DIR}/control.proto"
    DEPENDS control.proto)
  add_library(hvd_control STATIC packing.cpp node.pb.cc ${generated})
  target_include_directories(hvd_control PUBLIC "${PROJECT_BINARY_DIR}")
  target_compile_definitions(hvd_control PUBLIC HVDRUN_VERSION="${PROJECT_VERSION}")
  target_link_libraries(hvd_control PUBLIC hvd_frames hvd_system hvd_sample)
endif()
