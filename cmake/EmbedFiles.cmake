# cmake -DFILES=/a/x.js,/b/y.css -DOUTPUT=x.cpp -P EmbedFiles.cmake
# Writes the source of ui/page_files.h, with those files.

string(REPLACE "," ";" FILES "${FILES}")
set(entries "")
foreach(path IN LISTS FILES)
  get_filename_component(name "${path}" NAME)
  file(READ "${path}" bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND entries "  if (name == \"${name}\") return \"${bytes}\"sv;\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"ui/page_files.h\"
using namespace std::string_view_literals;
std::optional<std::string_view> hvd::page_file(std::string_view name) {
${entries}  return std::nullopt;
}
")
