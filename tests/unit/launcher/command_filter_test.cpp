#include "launcher/node/command_filter.h"

#include "launcher/policy/worker_environment.h"
#include "proto/variables.h"
#include "tests/unit/catch.h"

namespace hvd {
namespace {

TEST_CASE("a node takes ranks and addresses from its launcher, and nothing else") {
  const JobSpec spec{.hosts = {{.name = "b", .slots = 1}}};
  pb::Command command;
  pb::Start& start = *command.mutable_start();
  const Placement placement = make_placement({"a", "b"}, {{.host = 0}, {.host = 1}});
  add_variables(rank_variables(placement, 1, true), *start.add_workers()->mutable_variables());
  add_variables({{"MASTER_ADDR", "fd00::1"}, {"NCCL_SOCKET_IFNAME", "=ib0,eth0.5"}},
                *start.mutable_defaults());
  start.set_bind(true);
  CHECK_FALSE(filter_command(command, spec).start().bind());

  SECTION("another variable") {
    add_variables({{"LD_PRELOAD", "x.so"}}, *start.mutable_defaults());
  }
  SECTION("another variable for one worker") {
    add_variables({{"PYTHONPATH", "x"}}, *start.mutable_workers(0)->mutable_variables());
  }
  SECTION("a path for a name") {
    add_variables({{"TORCHELASTIC_RUN_ID", "../x"}}, *start.mutable_defaults());
  }
  SECTION("text for a number") {
    add_variables({{"RANK", "1; reboot"}}, *start.mutable_defaults());
  }
  SECTION("more workers") {
    start.add_workers()->set_local_rank(1);
  }
  SECTION("a function to call") {
    start.set_call(true);
  }
  SECTION("input for a worker") {
    start.mutable_workers(0)->set_takes_input(true);
  }
  SECTION("input") {
    command.set_input("import os\n");
  }
  SECTION("a command") {
    command.mutable_prepare()->add_command("sh");
  }
  CHECK_THROWS_WITH(filter_command(command, spec), mentions("which a node does not take"));
}

}  // namespace
}  // namespace hvd
