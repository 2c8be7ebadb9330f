# The runtime's one library: OpenSSL's libcrypto. Its archive is linked where there is one, and
# runtime/exports.map hides its symbols, so that it never meets the OpenSSL of a framework.

set(HVDRUN_OPENSSL_ROOT "" CACHE PATH
  "A prefix with the libcrypto.a for the runtime, in place of the system's")

add_library(hvd_libcrypto INTERFACE)
if(HVDRUN_OPENSSL_ROOT)
  set(headers "${HVDRUN_OPENSSL_ROOT}/include")
  file(GLOB library
    "${HVDRUN_OPENSSL_ROOT}/lib*/libcrypto.a" "${HVDRUN_OPENSSL_ROOT}/lib/*/libcrypto.a")
  if(NOT library)
    message(FATAL_ERROR "HVDRUN_OPENSSL_ROOT is ${HVDRUN_OPENSSL_ROOT}, which has no libcrypto.a.")
  endif()
  list(GET library 0 library)
  # Debian keeps the headers that depend on the processor apart.
  if(IS_DIRECTORY "${headers}/${CMAKE_LIBRARY_ARCHITECTURE}")
    list(APPEND headers "${headers}/${CMAKE_LIBRARY_ARCHITECTURE}")
  endif()
else()
  find_path(CRYPTO_HEADERS openssl/kdf.h)
  hvdrun_require(CRYPTO_HEADERS "OpenSSL" APT libssl-dev CONDA libopenssl-static)
  find_library(CRYPTO_LIBRARY NAMES libcrypto.a crypto NAMES_PER_DIR)
  hvdrun_require(CRYPTO_LIBRARY "OpenSSL" APT libssl-dev CONDA libopenssl-static)
  set(headers "${CRYPTO_HEADERS}")
  set(library "${CRYPTO_LIBRARY}")
endif()

target_include_directories(hvd_libcrypto SYSTEM INTERFACE ${headers})
target_link_libraries(hvd_libcrypto INTERFACE "${library}" ${CMAKE_DL_LIBS})
if(library MATCHES "\\.a$")
  target_compile_definitions(hvd_libcrypto INTERFACE HVDRUN_PRIVATE_OPENSSL)
else()
  message(WARNING "There is no libcrypto.a, so the runtime will load ${library}, which a "
    "framework may have another version of. Set HVDRUN_OPENSSL_ROOT to avoid that.")
endif()
