#pragma once

#include <ostream>

#include "sync/transport/transport.h"

namespace weightsync {

/// A transport, and whether its sender and its receiver use a GPU.
struct Route {
  Transport transport;
  bool from_gpu = false;
  bool to_gpu = false;

  std::string name() const {
    const std::string way =
        transport.is_mixed() ? cat(transport.near, "_and_", transport.far) : cat(transport.name);
    return cat(way, from_gpu ? "_gpu" : "_cpu", to_gpu ? "_to_gpu" : "_to_cpu");
  }
  friend std::ostream& operator<<(std::ostream& out, const Route& route) {
    return out << route.name();
  }
};

/// Returns every supported route.
inline std::vector<Route> routes() {
  std::vector<Route> all;
  for (const Transport& transport : transports_named("auto")) {
    all.push_back({transport, true, true});
    if (transport.placement == Placement::kGpu) continue;
    all.push_back({transport, true, false});
    all.push_back({transport, false, true});
    all.push_back({transport, false, false});
  }
  return all;
}

/// Returns the routes that "auto" takes if only some pairs of rank and worker share a host.
inline std::vector<Route> mixed_routes() {
  std::vector<Route> all;
  for (const Transport& transport : mixed_transports()) {
    if (transport.uses_rdma()) continue;  // see rdma_choice_test.cc
    const bool from_gpu = transport.placement == Placement::kGpu;
    all.push_back({transport, from_gpu, true});
    if (!from_gpu) all.push_back({transport, false, false});
  }
  return all;
}

}  // namespace weightsync
