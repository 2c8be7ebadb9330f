// What a worker can send its agent or write where the agent reads: frames, its ring, its output.
// Also the lists of processors that the agent reads.
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "agent/cores.h"
#include "agent/sampling/worker_sampler.h"
#include "common/io.h"
#include "common/lines.h"
#include "common/strings.h"
#include "common/wire.h"
#include "proto/frames.h"
#include "proto/packing.h"
#include "tests/fuzz/harness.h"

namespace hvd::fuzz {
namespace {

// Each whole frame, encoded again.
std::vector<std::string> frames_in(std::string_view stream, size_t read_size) {
  frames::Decoder decoder;
  std::vector<std::string> all;
  for (size_t at = 0; at < stream.size(); at += read_size) {
    decoder.feed(stream.substr(at, read_size));
    while (const auto frame = decoder.next()) all.push_back(frames::encode(*frame));
  }
  return all;
}

void stream(const std::string& bytes) {
  const std::vector<std::string> all = frames_in(bytes, bytes.size());
  if (all.empty()) fail(ErrorKind::system, "there is no whole frame");
  require(surely("in small reads", [&] { return frames_in(bytes, 3); }) == all,
          "the frames depend on how they arrive");
  require(surely("encoded again", [&] { return frames_in(join(all, ""), 7); }) == all,
          "the frames change when they are written and read");
}

void packed(const std::string& bytes) {
  require(surely("unpacking", [&] { return unpack_frame(pack_frame(bytes)); }) == bytes,
          "a frame changes when it is packed");
  const std::string frame = unpack_frame(bytes);
  require(frame.size() <= kLengthBytes + frames::kMaxFrameBytes, "a frame is over the limit");
}

// A stray write can put anything in a worker's memory. The input is the ring's first fields and
// then its first entries.
void ring(const std::string& bytes) {
  const WorkerSampler sampler;
  const auto put = [&](const char* variable, std::string_view part, size_t offset) {
    require(::pwrite(sampler.files().at(variable), part.data(), part.size(),
                     static_cast<off_t>(offset)) == std::ssize(part),
            "cannot write ", variable);
  };
  const size_t head =
      std::min(bytes.size(), offsetof(flight_recorder::Buffer, sets) + sizeof(uint64_t));
  put(flight_recorder::kBufferVariable, bytes.substr(0, head), 0);
  put(flight_recorder::kBufferVariable,
      bytes.substr(head, sizeof(flight_recorder::Buffer::entries)),
      offsetof(flight_recorder::Buffer, entries));

  const pb::WorkerSample sample = surely("sampling", [&] { return sampler.take_sample({}); });
  require(pb::WorkerSample::Phase_IsValid(sample.phase()), "the phase is ", int{sample.phase()});
  require(std::isfinite(sample.phase_age()) && std::isfinite(sample.waited()),
          "a time is not finite");
  for (const auto& operation : sample.pending()) {
    require(operation.name().size() <= sizeof(flight_recorder::Entry::name),
            "a name overruns its entry");
  }
  require(pb::WorkerSample().ParseFromString(sample.SerializeAsString()), "it cannot be sent");
}

// A script can write anything into the files that hvdrun's code in its Python answers in.
void python(const std::string& text) {
  if (const auto state = surely("the state", [&] { return parse_python_state(text, 100); })) {
    for (const auto& operation : state->sample.pending()) {
      require(std::isfinite(operation.age()) && operation.age() >= 0, "an age is ",
              operation.age());
    }
  }
  for (const auto parse : {parse_stacks, parse_dump}) {
    for (const pb::Stack& stack : surely("the stacks", [&] { return parse(text); })) {
      require(!stack.frames().empty(), "a stack is empty");
    }
  }
  pb::Exited exited;
  surely("the error", [&] { describe_error(text, text, exited); });
}

std::string lines_of(std::string_view bytes, size_t read_size, std::string_view prefix) {
  LineSplitter splitter;
  std::string lines;
  for (size_t at = 0; at < bytes.size(); at += read_size) {
    lines += splitter.feed(bytes.substr(at, read_size), prefix);
  }
  return lines + splitter.finish(prefix);
}

void output(const std::string& bytes) {
  require(lines_of(bytes, bytes.size(), "[0]") == lines_of(bytes, 1, "[0]"),
          "the lines depend on how they arrive");
  const bool whole = bytes.empty() || bytes.ends_with('\n');
  require(lines_of(bytes, 5, "") == (whole ? bytes : bytes + '\n'), "the output has changed");
}

void cpus(const std::string& text) {
  const Cpus all = parse_cpu_list(text);
  require(all.empty() || all.front() >= 0, "a processor is negative");
  require(parse_cpu_list(join(all)) == all, "the processors change when listed one by one");
}

}  // namespace

Forms forms() {
  return {{"frames", stream}, {"packed", packed}, {"ring", ring},
          {"python", python}, {"output", output}, {"cpus", cpus}};
}

}  // namespace hvd::fuzz
