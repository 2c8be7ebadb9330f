# hvdrun_require(<variable> <what> APT <packages...> CONDA <packages...>)
# Stops with the command that installs <what> unless <variable> is true.
function(hvdrun_require variable what)
  if(${variable})
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 2 ARG "" "" "APT;CONDA")
  list(JOIN ARG_APT " " apt)
  list(JOIN ARG_CONDA " " conda)
  message(FATAL_ERROR
    "Building hvdrun needs ${what}, which was not found. Install it with one of:\n"
    "  sudo apt-get install ${apt}\n"
    "  conda install -c conda-forge ${conda}\n"
    "In a checkout, scripts/setup installs every build dependency on Debian and Ubuntu.")
endfunction()
