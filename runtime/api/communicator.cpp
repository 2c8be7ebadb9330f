#include "runtime/api/communicator.h"

#include "runtime/api/arguments.h"
#include "runtime/api/process.h"
#include "runtime/api/thread_state.h"

using namespace hvd;

hvd_comm::hvd_comm(std::shared_ptr<Runtime> its_runtime, std::shared_ptr<const ProcessSet> its_set,
                   const char* its_name, bool root)
    : runtime(std::move(its_runtime)),
      set(std::move(its_set)),
      name(its_name),
      is_root(root),
      context(shared_context_id(cat(set->context_id, ' ', name))),
      fork_count(process::fork_count()) {}

const ProcessSet& hvd_comm::usable_set() const {
  if (fork_count != process::fork_count()) {
    fail(ErrorKind::aborted, "a forked process cannot take part in the operations of ", name);
  }
  return *set;
}

void hvd_comm::enrol(Operation& op) {
  if (op.request.on_device || op.request.kind == OpKind::join) {
    fail(ErrorKind::invalid_argument, name, " works on the CPU only, and cannot be joined");
  }
  std::string& text = op.request.name;
  if (is_point_to_point(op.request.kind)) {
    op.envelope.context = context;
    (text += " in ") += name;
  } else {
    // The name leaves out the kind, so that different calls meet, and are found to differ.
    append_text(text = "call ", calls.fetch_add(1, std::memory_order_relaxed) + 1);
    (text += " of ") += name;
  }
}

hvd_status hvd_comm_init(const hvd_init_options* given, const char* name, hvd_comm** comm) {
  return guarded([&] {
    required(comm, "comm") = nullptr;
    required(name, "name");
    const auto options =
        read_struct<hvd_init_options>(given, HVD_INIT_OPTIONS_INIT, "hvd_init_options");
    if (options.allgather == nullptr) fail(ErrorKind::invalid_argument, "'allgather' is NULL");
    Settings settings = Settings::from_environment();
    // These would write over the files of hvd_init's runtime.
    settings.timeline.clear();
    settings.autotune = {};
    if (options.caller_watches_for_stalls != 0) {
      settings.stall_warning = settings.stall_shutdown = Duration::zero();
    }
    auto bootstrap =
        allgather_bootstrap(process::callers_allgather(options), settings.start_timeout);
    const auto runtime = std::make_shared<Runtime>(
        settings, std::move(bootstrap), process::cancel_check_of(options), [](const Error&) {},
        nullptr);
    *comm = new hvd_comm(runtime, runtime->member_set(0), name, true);
  });
}

hvd_status hvd_comm_create(hvd_comm* parent, const int32_t* ranks, size_t count, const char* name,
                           hvd_comm** comm) {
  return guarded([&] {
    required(comm, "comm") = nullptr;
    required(name, "name");
    std::ignore = required(parent, "parent").usable_set();
    auto set = parent->runtime->share_set({&required(ranks, "ranks"), ranks + count});
    *comm = new hvd_comm(parent->runtime, std::move(set), name, false);
  });
}

hvd_status hvd_comm_abort(hvd_comm* comm, const char* reason) {
  return guarded([&] {
    std::ignore = required(comm, "comm").usable_set();
    comm->runtime->abort_job(&required(reason, "reason"));
  });
}

// A forked child has none of the runtime's threads, and abandons it.
void hvd_comm_free(hvd_comm* comm) {
  if (comm == nullptr || comm->fork_count != process::fork_count()) return;
  if (comm->is_root) guarded([&] { comm->runtime->close(); });
  delete comm;
}
