// Implements nixl.h. NIXL's wheel has no headers, so the few types that are needed are declared
// here, as in version 1.5.
#include "sync/transport/rdma/nixl.h"

#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "sync/base/host_id.h"
#include "sync/base/random_key.h"
#include "sync/gpu/driver.h"
#include "sync/transport/rdma/host.h"
#include "sync/transport/rdma/library.h"

namespace weightsync::nixl {
namespace {

using Handle = void*;

constexpr int kInProgress = 1;
constexpr int kHostMemory = 0;
constexpr int kGpuMemory = 1;
constexpr int kReadOperation = 0;

// nixl_capi_agent_config_t
struct AgentConfig {
  bool has_progress_thread = false;
  bool has_listen_thread = false;
  int listen_port = 0;
  int thread_sync = 1;  // strict: every call takes the agent's lock
  unsigned workers = 1;
  uint64_t progress_delay_us = 100'000;  // the longest sleep; any event wakes the thread sooner
  uint64_t listen_delay_us = 100'000;
  bool captures_telemetry = false;
};

template <typename... Arguments>
class Function {
 public:
  explicit Function(const char* name)
      : address_(
            reinterpret_cast<int (*)(Arguments...)>(nixl_symbol(cat("nixl_capi_", name).c_str()))) {
    if (address_ == nullptr)
      throw Error(cat("the NIXL on ", host_name(), " lacks ", name, ". Upgrade it to 1.5"));
  }
  int operator()(Arguments... arguments) const { return address_(arguments...); }

 private:
  int (*address_)(Arguments...);
};

struct NixlApi {
  Function<const char*, const AgentConfig*, Handle*> create_agent{"create_configured_agent"};
  Function<Handle> destroy_agent{"destroy_agent"};
  Function<Handle*> create_params{"create_params"};
  Function<Handle, const char*, const char*> add_param{"params_add"};
  Function<Handle> destroy_params{"destroy_params"};
  Function<Handle, const char*, Handle, Handle*> create_backend{"create_backend"};
  Function<Handle> destroy_backend{"destroy_backend"};
  Function<int, Handle*> create_regions{"create_reg_dlist"};
  Function<Handle, uintptr_t, size_t, uint64_t, const void*, size_t> add_region{
      "reg_dlist_add_desc"};
  Function<Handle> destroy_regions{"destroy_reg_dlist"};
  Function<Handle, Handle, Handle> register_memory{"register_mem"};
  Function<Handle, void**, size_t*> local_metadata{"get_local_md"};
  Function<Handle, const void*, size_t, char**> load_metadata{"load_remote_md"};
  Function<Handle, const char*> drop_metadata{"invalidate_remote_md"};
  Function<int, Handle*> create_ranges{"create_xfer_dlist"};
  Function<Handle, uintptr_t, size_t, uint64_t> add_range{"xfer_dlist_add_desc"};
  Function<Handle> destroy_ranges{"destroy_xfer_dlist"};
  Function<Handle, int, Handle, Handle, const char*, Handle*, Handle> create_request{
      "create_xfer_req"};
  Function<Handle, Handle, Handle> post{"post_xfer_req"};
  Function<Handle, Handle> status{"get_xfer_status"};
  Function<Handle, Handle> release_request{"release_xfer_req"};
  Function<Handle> destroy_request{"destroy_xfer_req"};
};

const NixlApi& api() {
  static const NixlApi kApi;
  return kApi;
}

// The C API has no messages. NIXL and UCX print the cause themselves.
int checked(int status, std::string_view operation) {
  if (status >= 0) return status;
  throw Error(cat("NIXL on ", host_name(), " cannot ", operation, ". Its log there has the cause"));
}

using Owned = std::unique_ptr<void, std::function<int(Handle)>>;

template <typename Create>
Owned make_owned(const Function<Handle>& destroy, std::string_view operation,
                 const Create& create) {
  Handle handle = nullptr;
  checked(create(&handle), operation);
  return {handle, destroy};
}

int type_of(const MemoryRegion& region) {
  return region.gpu < 0 ? kHostMemory : kGpuMemory;
}

uint64_t device_of(const MemoryRegion& region) {
  return std::max<int64_t>(region.gpu, 0);
}

Owned list_of(const MemoryRegion& region, std::span<const ReadRange> ranges,
              int64_t ReadRange::* offset) {
  Owned list = make_owned(api().destroy_ranges, "list a read",
                          [&](Handle* made) { return api().create_ranges(type_of(region), made); });
  for (const ReadRange& range : ranges) {
    checked(
        api().add_range(list.get(), region.start + range.*offset, range.size, device_of(region)),
        "list a read");
  }
  return list;
}

// NIXL allocates its strings with malloc.
std::string take_string(void* data, size_t size) {
  const std::unique_ptr<void, void (*)(void*)> owner(data, std::free);
  return {static_cast<const char*>(data), size};
}

}  // namespace

RdmaDevices require() {
  RdmaDevices devices = rdma_devices();
  if (devices.kind == RdmaDevices::kNone) {
    throw Error(
        cat(host_name(),
            " has no active RDMA device in /sys/class/infiniband, or UCX_NET_DEVICES excludes it",
            is_installed() ? "" : ", and " + how_to_install()));
  }
  api();
  return devices;
}

MemoryRegion MemoryRegion::of(const Memory& memory) {
  return {reinterpret_cast<uintptr_t>(memory.data()), memory.size(),
          memory.device().is_gpu() ? memory.device().index : -1};
}

struct Agent::State {
  std::mutex mutex;  // around every call; ThreadSanitizer does not see NIXL's own lock
  std::map<std::string, int> peers;                 // how often each was added
  std::vector<std::shared_ptr<Memory>> registered;  // outlives `handle`
  Owned handle{nullptr, api().destroy_agent};
};

Agent::Agent(Role role) : state_(std::make_unique<State>()) {
  const RdmaDevices devices = require();
  const AgentConfig config{.has_progress_thread = role == kSource};
  state_->handle = make_owned(api().destroy_agent, "start", [&](Handle* made) {
    return api().create_agent(("weightsync-" + random_key()).c_str(), &config, made);
  });
  const Owned params = make_owned(api().destroy_params, "start", api().create_params);
  // For loopback, UCX_NET_DEVICES is set already, and NIXL would append a port to the name.
  if (devices.list() != "lo")
    checked(api().add_param(params.get(), "device_list", devices.list().c_str()), "start");
  make_owned(api().destroy_backend, cat("start ", devices.backend()), [&](Handle* made) {
    return api().create_backend(state_->handle.get(), "UCX", params.get(), made);
  });  // the agent owns the backend itself
}

Agent::~Agent() = default;

void Agent::register_memory(std::shared_ptr<Memory> memory) {
  const MemoryRegion region = MemoryRegion::of(*memory);
  const std::string operation =
      cat("register ", region.size, " bytes on ", memory->device().name(),
          region.gpu < 0 ? " (is `ulimit -l` high enough?)" : " (is GPUDirect RDMA set up?)");
  const Owned regions = make_owned(api().destroy_regions, operation, [&](Handle* made) {
    return api().create_regions(type_of(region), made);
  });
  checked(api().add_region(regions.get(), region.start, region.size, device_of(region), nullptr, 0),
          operation);
  std::optional<gpu::driver::Current> current;
  if (region.gpu >= 0) current.emplace(memory->device().index);
  const std::lock_guard lock(state_->mutex);
  state_->registered.push_back(std::move(memory));
  checked(api().register_memory(state_->handle.get(), regions.get(), nullptr), operation);
}

std::string Agent::metadata() const {
  const std::lock_guard lock(state_->mutex);
  void* data = nullptr;
  size_t size = 0;
  checked(api().local_metadata(state_->handle.get(), &data, &size), "describe its memory");
  return take_string(data, size);
}

std::string Agent::add_peer(const std::string& metadata) {
  const std::lock_guard lock(state_->mutex);
  char* name = nullptr;
  checked(api().load_metadata(state_->handle.get(), metadata.data(), metadata.size(), &name),
          "open a connection to the sender");
  std::string peer = take_string(name, std::strlen(name));
  ++state_->peers[peer];
  return peer;
}

void Agent::remove_peer(const std::string& name) {
  const std::lock_guard lock(state_->mutex);
  if (--state_->peers[name] > 0) return;
  state_->peers.erase(name);
  // This fails only if NIXL has dropped the peer already, after a lost connection.
  api().drop_metadata(state_->handle.get(), name.c_str());
}

Read::Read(Agent& agent, const std::string& peer, const MemoryRegion& from, const MemoryRegion& to,
           std::span<const ReadRange> ranges)
    : agent_(*agent.state_) {
  const std::lock_guard lock(agent_.mutex);
  checked(api().create_request(
              agent_.handle.get(), kReadOperation, list_of(to, ranges, &ReadRange::to).get(),
              list_of(from, ranges, &ReadRange::from).get(), peer.c_str(), &request_, nullptr),
          "prepare a read over its connection");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the library is loaded by now
Read::~Read() {
  const std::lock_guard lock(agent_.mutex);
  api().release_request(agent_.handle.get(), request_);
  api().destroy_request(request_);
}

void Read::post() {
  const std::lock_guard lock(agent_.mutex);
  checked(api().post(agent_.handle.get(), request_, nullptr), "read over its connection");
}

bool Read::is_done() {
  const std::lock_guard lock(agent_.mutex);
  return checked(api().status(agent_.handle.get(), request_), "read over its connection") !=
         kInProgress;
}

}  // namespace weightsync::nixl
