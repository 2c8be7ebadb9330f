# compare.py compiles this itself, once for each library. Here it gets the warnings and the linters.
add_executable(allreduce_benchmark allreduce.c)
target_link_libraries(allreduce_benchmark PRIVATE hvd hvd_settings)
