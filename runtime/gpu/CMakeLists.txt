add_library(hvd_gpu STATIC
  backend.cpp batch.cpp check_declarations.cpp communicator.cpp cuda_api.cpp gpu.cpp host_path.cpp
  issuer.cpp library.cpp marker.cpp memory_pool.cpp mover.cpp nccl_api.cpp nvtx.cpp pipeline.cpp
  plan.cpp ptx.cpp route.cpp scaling.cpp support.cpp turn_queue.cpp work.cpp)
target_link_libraries(hvd_gpu PUBLIC hvd_engine ${CMAKE_DL_LIBS})

include(CheckDeclarations.cmake)
