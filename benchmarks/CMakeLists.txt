# compare.py compiles this itself, once for each library. Here it gets the warnings and the linters.
add_executable(collectives_benchmark collectives.c)
target_link_libraries(collectives_benchmark PRIVATE m hvd hvd_settings)
