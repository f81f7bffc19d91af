#include "sync/transport/transport.h"

#include "sync/base/error.h"

namespace weightsync {

std::vector<Transport> transports_named(std::string_view name) {
  std::vector<Transport> all{rdma_transport(), nccl_transport(), cuda_ipc_transport(),
                             shm_transport(), tcp_transport()};
  if (name == "auto") return all;
  std::string known = "auto";
  for (const Transport& transport : all) {
    if (transport.name == name) return {transport};
    known += cat(", ", transport.name);
  }
  throw Error(cat("there is no transport '", name, "'; the choices are ", known));
}

Transport transport_to_open(std::string_view name) {
  for (const Transport& transport : mixed_transports()) {
    if (transport.name == name) return transport;
  }
  return transports_named(name).front();
}

namespace {

// Replaces the transports that work only within a host with their mixes. Each mix comes before its
// far transport.
std::vector<Transport> with_mixes(const std::vector<Transport>& plain) {
  std::vector<Transport> all;
  for (const Transport& far : plain) {
    if (!far.crosses_hosts) continue;
    for (const Transport& mix : mixed_transports()) {
      if (mix.far == far.name && std::ranges::count(plain, mix.near, &Transport::name) > 0)
        all.push_back(mix);
    }
    all.push_back(far);
  }
  return all;
}

}  // namespace

std::vector<Transport> transports_from(Device device, std::string_view name, bool mixes) {
  std::vector<Transport> transports = transports_named(name);
  if (transports.size() > 1) {
    // A capture from a GPU into host memory would block the trainer's stream for the whole copy
    // over the bus.
    const Placement unfit = device.is_gpu() ? Placement::kSharedHost : Placement::kGpu;
    std::erase_if(transports, [&](const Transport& each) { return each.placement == unfit; });
    if (mixes) return with_mixes(transports);
  } else if (transports.front().placement == Placement::kGpu && !device.is_gpu()) {
    std::string missing;
    try {
      gpu::driver::require();
    } catch (const Error& error) {
      missing = cat("; ", error.what());
    }
    throw Error(cat("the ", name, " transport needs a GPU, and the trainer's model is on the CPU",
                    missing, ". Use shm or tcp"));
  }
  return transports;
}

void require_gpu(const Endpoint& engine) {
  if (!engine.device.is_gpu()) throw Error("the engine's model is on the CPU");
}

}  // namespace weightsync
