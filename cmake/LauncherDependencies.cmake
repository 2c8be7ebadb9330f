# The libraries of the hvdrun executable. Loading them dynamically takes longer than a whole local
# launch, so HVDRUN_STATIC links their archives. Where there are none, as on conda-forge, it
# links the shared libraries.

find_package(Boost 1.74 CONFIG QUIET)
hvdrun_require(Boost_FOUND "Boost's headers" APT libboost-dev CONDA libboost-devel)
find_package(PkgConfig QUIET)
hvdrun_require(PKG_CONFIG_FOUND "pkg-config" APT pkg-config CONDA pkg-config)
find_program(PROTOC protoc)
hvdrun_require(PROTOC "protoc" APT protobuf-compiler CONDA libprotobuf)
find_program(GRPC_PLUGIN grpc_cpp_plugin)
hvdrun_require(GRPC_PLUGIN "gRPC's plugin for protoc" APT protobuf-compiler-grpc CONDA libgrpc)
find_package(spdlog QUIET)
hvdrun_require(spdlog_FOUND "spdlog" APT libspdlog-dev CONDA spdlog)
find_package(nlohmann_json 3.9 QUIET)
hvdrun_require(nlohmann_json_FOUND "nlohmann's JSON" APT nlohmann-json3-dev CONDA nlohmann_json)
pkg_check_modules(TEXT QUIET IMPORTED_TARGET yaml-cpp icu-uc)
hvdrun_require(TEXT_FOUND "yaml-cpp and ICU" APT libyaml-cpp-dev libicu-dev CONDA yaml-cpp icu)
pkg_check_modules(RPC QUIET IMPORTED_TARGET grpc++ protobuf openssl zlib)
hvdrun_require(RPC_FOUND "gRPC, Protobuf, OpenSSL and zlib"
  APT libgrpc++-dev libprotobuf-dev libssl-dev libc-ares-dev libre2-dev zlib1g-dev
  CONDA libgrpc libprotobuf openssl zlib)

# hvdrun_archives(<out> <prefix>) lists the archives of what pkg_check_modules(<prefix>) found, or
# nothing if one is missing.
function(hvdrun_archives out prefix)
  set(names ${${prefix}_STATIC_LIBRARIES})
  list(REMOVE_DUPLICATES names)
  list(REMOVE_ITEM names atomic dl m pthread rt)
  list(GET ${prefix}_LINK_LIBRARIES 0 shared)
  get_filename_component(folder "${shared}" DIRECTORY)
  set(archives "")
  foreach(name IN LISTS names)
    find_file(ARCHIVE_${name} lib${name}.a PATHS "${folder}" NO_DEFAULT_PATH)
    if(NOT ARCHIVE_${name})
      message(STATUS "There is no lib${name}.a, so hvdrun links its libraries dynamically")
      set(${out} "" PARENT_SCOPE)
      return()
    endif()
    list(APPEND archives "${ARCHIVE_${name}}")
  endforeach()
  set(${out} "${archives}" PARENT_SCOPE)
endfunction()

if(HVDRUN_STATIC)
  hvdrun_archives(rpc_archives RPC)
  hvdrun_archives(text_archives TEXT)
endif()

add_library(hvd_rpc_libraries INTERFACE)
add_library(hvd_text_libraries INTERFACE)
if(rpc_archives AND text_archives)
  # Distributions' Protobuf archives are not position-independent. Abseil's refer to each other.
  set(HVDRUN_EXECUTABLE_FLAGS ${HVDRUN_SELF_CONTAINED} -no-pie -Wl,--gc-sections)
  list(JOIN rpc_archives "," group)
  target_link_libraries(hvd_rpc_libraries INTERFACE
    "-Wl,--start-group,${group},--end-group" ${CMAKE_DL_LIBS} rt)
  target_include_directories(hvd_rpc_libraries SYSTEM INTERFACE ${RPC_INCLUDE_DIRS})
  target_link_libraries(hvd_text_libraries INTERFACE ${text_archives} ${CMAKE_DL_LIBS})
  target_include_directories(hvd_text_libraries SYSTEM INTERFACE ${TEXT_INCLUDE_DIRS})
else()
  set(HVDRUN_EXECUTABLE_FLAGS "")
  target_link_libraries(hvd_rpc_libraries INTERFACE PkgConfig::RPC ${CMAKE_DL_LIBS})
  target_link_libraries(hvd_text_libraries INTERFACE PkgConfig::TEXT)
endif()

# spdlog's own header-only target would still link fmt's shared library.
add_library(hvd_spdlog INTERFACE)
foreach(property INTERFACE_INCLUDE_DIRECTORIES INTERFACE_COMPILE_DEFINITIONS)
  set_property(TARGET hvd_spdlog PROPERTY ${property}
    "$<TARGET_PROPERTY:spdlog::spdlog_header_only,${property}>")
endforeach()
set_property(TARGET hvd_spdlog APPEND PROPERTY INTERFACE_COMPILE_DEFINITIONS FMT_HEADER_ONLY)
