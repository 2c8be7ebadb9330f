// Reaches the hosts of a job that has one hvdrun on each node. Each starts its agent itself, from
// its own command line, and may have proved nothing. So it is told nothing of this node's.
#include "launcher/hosts/connector.h"
#include "launcher/hosts/node_server.h"
#include "proto/control.pb.h"

namespace hvd {

extern const ConnectorType kSshConnector;

namespace {

class NodeConnector : public Connector {
 public:
  explicit NodeConnector(Request request) : Connector(std::move(request)) {
    const int host = request_.host;
    attempt(host).error.fix = "see what its hvdrun says";
    start_timeout(host);
    request_.nodes->call(host, scope_.guard([this, host](Fd socket, bool is_local) {
      if (attempt(host).done) return;
      socket ? succeed(host, {std::move(socket), is_local})
             : fail(host, {"its hvdrun has left the job"});
    }));
  }

  void amend(pb::Prepare& command) const override {
    pb::Prepare bare;
    bare.set_listen(command.listen());
    bare.set_failure_timeout(command.failure_timeout());
    command = std::move(bare);
  }
};

// The first host is the launcher's own.
std::unique_ptr<Connector> create(Connector::Request request) {
  if (request.host == 0) return kSshConnector.create(std::move(request));
  return create_connector<NodeConnector>(std::move(request));
}

}  // namespace

// Each of a node's two connections has a TLS relay, and its link has a duplicate.
extern const ConnectorType kNodeConnector{
    .via = Via::node,
    .one_per_host = true,
    .files_per_host = 7,
    .detect = [](JobSpec&, const Environment&) { return false; },
    .create = create};

}  // namespace hvd
