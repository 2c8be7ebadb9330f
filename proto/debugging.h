// What an agent shares with its workers for breakpoints and traces. The other ends are debugger.py
// and trace.py in python/startup/_hvdrun/.
#pragma once

#include <cstdint>

namespace hvd::debugging {

// This has the path of the hold file, which is one int64: when time-outs were last held, in
// nanoseconds on the monotonic clock. A time-out counts from then at the earliest.
inline constexpr const char* kHoldVariable = "HVDRUN_HOLD";
inline constexpr int64_t kHeld = INT64_MAX;

// This has the start of the names of two abstract sockets, a blank, and the worker's id.
inline constexpr const char* kSocketsVariable = "HVDRUN_DEBUG";

// A connection to this one lasts for one stop. The agent answers the first message with an empty
// line, and each request for input with a line. It closes the connection to end the stop.
inline constexpr const char* kDebuggerSuffix = "-debugger";
// A worker's message is one of these, a text, and a NUL.
enum class Message : char {
  stopped = 'B',   // The worker's id, a blank, and the place.
  wrote = 'W',     // Whole lines.
  reads = 'R',     // The prompt.
  stepping = 'S',  // Nothing. It is the last message.
};
inline constexpr const char* kEndOfInput = "\x04\n";

// The worker connects to this one when its monitor is asked for a trace, and sends a line with its
// id. The agent answers with a line that has the sampling period, and shuts its side down to stop
// the trace. The worker sends records.
inline constexpr const char* kTraceSuffix = "-trace";
// A record is a line of fields with tabs between them, of which this is the first. Times are in
// nanoseconds on the host's monotonic clock.
enum class Record : char {
  collective = 'c',  // Its start, its end, its name, and any details.
  // The time, the thread, how many outer frames are as in its last sample, and the other frames.
  sample = 's',
  warning = 'w',  // What is missing from the trace.
};

}  // namespace hvd::debugging
