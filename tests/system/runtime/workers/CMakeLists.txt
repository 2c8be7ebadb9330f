# Workers in C, for jobs that are too large or too many to start Python for.
add_library(hvd_checked_worker STATIC checked.c footprint.c)
target_link_libraries(hvd_checked_worker PUBLIC hvd hvd_settings)
foreach(worker every_collective new_names until_killed)
  add_executable(${worker} ${worker}.c)
  target_link_libraries(${worker} PRIVATE hvd_checked_worker)
endforeach()
