#include "sync/transport/transport.h"

#include "sync/base/error.h"

namespace weightsync {

std::vector<Transport> transports_named(std::string_view name) {
  std::vector<Transport> all{nccl_transport(), cuda_ipc_transport(), shm_transport(),
                             tcp_transport()};
  if (name == "auto") return all;
  std::string known = "auto";
  for (const Transport& transport : all) {
    if (transport.name == name) return {transport};
    known += cat(", ", transport.name);
  }
  throw Error(cat("there is no transport '", name, "'; the choices are ", known));
}

std::vector<Transport> transports_from(Device device, std::string_view name) {
  std::vector<Transport> transports = transports_named(name);
  if (transports.size() > 1) {
    // A capture from a GPU into host memory would block the trainer's stream for the whole copy
    // over the bus.
    const Placement unfit = device.is_gpu() ? Placement::kSharedHost : Placement::kGpu;
    std::erase_if(transports, [&](const Transport& each) { return each.placement == unfit; });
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
