// What an agent shares with the code that it loads into Python workers (python/startup/). That code
// is built into the agent, so the two are always of one version.
#pragma once

namespace hvd::python_state {

// These variables hold the paths of files in memory.
inline constexpr const char* kStartupVariable = "HVDRUN_STARTUP";     // The code, as a ZIP archive.
inline constexpr const char* kStateVariable = "HVDRUN_PYTHON_STATE";  // JSON, once a second.
inline constexpr const char* kStackVariable = "HVDRUN_STACK";         // The answer to a signal.
// The worker's uncaught exception, in the JSON of PyTorch's @record. The variable that PyTorch
// reads has the same value, unless a torchrun inside the worker has replaced it.
inline constexpr const char* kErrorVariable = "HVDRUN_ERROR_FILE";
inline constexpr const char* kTorchErrorVariable = "TORCHELASTIC_ERROR_FILE";
// A worker that has this one logs its imports there, for the fork server.
inline constexpr const char* kImportLogVariable = "HVDRUN_IMPORT_LOG";
// This makes a process the fork server. It has that path, and then the names of the variables that
// differ between workers.
inline constexpr const char* kForkServerVariable = "HVDRUN_FORK_SERVER";
// The process that is the rank sets this, and its children then leave those files alone.
inline constexpr const char* kRankProcessVariable = "HVDRUN_RANK_PID";

// How often a rank's monitor looks at what the rank does, on average.
inline constexpr double kSamplesPerSecond = 20;

// A process that handles the first two requests has a file with this label open.
inline constexpr const char* kStackLabel = "hvdrun-stack";

// A request is SIGRTMIN plus one of these, and goes to one thread.
enum class Request {
  dump_thread = 9,   // faulthandler writes the stack of the thread that gets it.
  dump_all_threads,  // faulthandler writes all, which is safe only while none of them changes.
  send_stacks,       // The monitor's thread writes the stacks as JSON, and then its state.
  measure,           // That thread writes its state, and samples the rank for a while.
  trace,             // That thread starts another, which connects to the agent: proto/debugging.h.
};

}  // namespace hvd::python_state
