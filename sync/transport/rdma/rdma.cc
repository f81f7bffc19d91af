#include "sync/transport/rdma/rdma.h"

#include "sync/base/host_id.h"
#include "sync/transport/rdma/host.h"

namespace weightsync {
namespace {

std::vector<RdmaEndpointInfo> rdma_endpoints(const std::vector<Json>& descriptions) {
  std::vector<RdmaEndpointInfo> endpoints;
  try {
    for (const Json& end : descriptions) {
      if (!end.is_null()) endpoints.push_back(end);
    }
  } catch (const Json::exception&) {
    throw Error("a description of RDMA devices is malformed");
  }
  if (endpoints.empty()) throw Error("the engine has not described its RDMA devices");
  return endpoints;
}

Json plan_rdma(const std::vector<Json>& ranks, const std::vector<Json>& workers) {
  std::vector<RdmaEndpointInfo> endpoints = rdma_endpoints(ranks);
  const RdmaEndpointInfo first = endpoints.front();
  std::ranges::copy(rdma_endpoints(workers), std::back_inserter(endpoints));
  if (first.is_auto && endpoints.back().has_certificate) throw Error(cannot_encrypt("rdma"));
  RdmaDevices all = first.devices;
  for (const auto& [host, devices, is_auto, has_certificate] : endpoints) {
    if (first.is_auto && devices.kind != RdmaDevices::kCard)
      throw Error(cat(host, " has no RDMA card, but only ", devices.backend()));
    if ((devices.kind == RdmaDevices::kLoopback) != (all.kind == RdmaDevices::kLoopback)) {
      throw Error(cat(host, " has ", devices.backend(), ", but ", first.host, " has ",
                      first.devices.backend(), ". Give both the same UCX_NET_DEVICES"));
    }
    all.kind = std::min(all.kind, devices.kind);
    all.names.insert(devices.names.begin(), devices.names.end());
  }
  return {{"backend", all.backend()}};
}

}  // namespace

Transport rdma_transport() {
  return {.name = "rdma",
          .placement = Placement::kAnywhere,
          .maps_snapshot = false,
          .crosses_hosts = true,
          .sends_by_kernel = false,
          .fans_out = true,
          .listen = listen_rdma,
          .dial = dial_rdma,
          .describe = [](const Endpoint& rank) -> Json {
            return RdmaEndpointInfo{host_name(), nixl::require(), !rank.is_named};
          },
          .plan = plan_rdma,
          .has_rdma_card = [] { return rdma_devices().kind == RdmaDevices::kCard; }};
}

}  // namespace weightsync
