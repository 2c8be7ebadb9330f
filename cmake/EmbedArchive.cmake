# cmake -DFOLDER=... -DFILES=a,b -DOUTPUT=x.cpp -P EmbedArchive.cmake
# Writes the source of agent/startup_archive.h, with those files of that folder.

string(REPLACE "," ";" FILES "${FILES}")
execute_process(
  COMMAND "${CMAKE_COMMAND}" -E tar cf "${OUTPUT}.zip" --format=zip --mtime=2020-01-01 ${FILES}
  WORKING_DIRECTORY "${FOLDER}" COMMAND_ERROR_IS_FATAL ANY)
file(READ "${OUTPUT}.zip" bytes HEX)
string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
file(WRITE "${OUTPUT}" "#include \"agent/startup_archive.h\"
std::string_view hvd::startup_archive() {
  static const char bytes[] = \"${bytes}\";
  return {bytes, sizeof bytes - 1};
}
")
