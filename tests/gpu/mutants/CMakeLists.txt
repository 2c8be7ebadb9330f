# Copies of the runtime with one deliberate mistake each, to show that the tests would notice it.

# mutant(<name> <file in runtime/gpu> <text> <replacement>)
function(mutant name file text replacement)
  set(original "${PROJECT_SOURCE_DIR}/runtime/gpu/${file}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${original}")
  file(READ "${original}" source)
  string(REPLACE "${text}" "${replacement}" mutated "${source}")
  if(mutated STREQUAL source)
    message(FATAL_ERROR "${file} no longer has `${text}`; update ${CMAKE_CURRENT_LIST_FILE}")
  endif()
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "@mutated@" @ONLY)

  # The changed file comes before the archives, so the linker leaves the original there.
  add_library(${name} MODULE "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp" $<TARGET_OBJECTS:hvd>)
  target_link_libraries(${name} PRIVATE hvd_runtime)
  target_compile_options(${name} PRIVATE -w)
endfunction()

mutant(no_input_wait batch_launcher.cpp "work->inputs_ready().block_stream(stream)" "{}")
mutant(no_output_wait work.cpp "done_->block_stream(static_cast<Stream>(stream))" "")
mutant(early_release work.cpp "if (result.storage)" "if (false)")
# On GPU 1, the second grant of the first process set comes after the next grant.
mutant(swapped_order pipeline.cpp "  queue_.grant(context_id);" [[
  static bool held = false;
  static int grants = 0;
  if (context_id == 1 && gpu_->ordinal() == 1 && ++grants == 2) return void(held = true);
  queue_.grant(context_id);
  if (std::exchange(held, false)) queue_.grant(1);]])
