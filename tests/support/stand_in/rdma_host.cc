// Lets the real NIXL reach the stand-in's GPU memory, as the host memory that lies behind it. It
// also finds NIXL's wheel, and keeps UCX on loopback unless the environment names other devices.
#include <dlfcn.h>

#include <atomic>

#include "sync/transport/rdma/host.h"
#include "sync/transport/rdma/library.h"
#include "tests/support/stand_in/stand_in.h"

namespace weightsync {
namespace {

bool set_up_nixl() {
  nixl::set_package_folders({PACKAGE_FOLDER});
  return setenv("UCX_NET_DEVICES", "lo", 0) == 0;  // NOLINT(concurrency-mt-unsafe): before `main`
}
const bool kIsSetUp = set_up_nixl();  // NOLINT(bugprone-throwing-static-initialization)

std::atomic<bool> pretends_card = false;
std::atomic<size_t> largest_registration = SIZE_MAX;

// Whether the list that this thread has created last is of GPU memory.
thread_local bool is_gpu_list = false;

template <typename... Arguments>
int call_nixl(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(nixl::library(), name))(arguments...);
}

uintptr_t reachable(uintptr_t address) {
  return address + (is_gpu_list ? stand_in::kHostOffset : 0);
}

int create_regions(int type, void** list) {
  is_gpu_list = type != 0;
  return call_nixl("nixl_capi_create_reg_dlist", 0, list);
}

int create_ranges(int type, void** list) {
  is_gpu_list = type != 0;
  return call_nixl("nixl_capi_create_xfer_dlist", 0, list);
}

int add_region(void* list, uintptr_t address, size_t size, uint64_t /*gpu*/, const void* metadata,
               size_t length) {
  if (size > largest_registration) return -1;
  return call_nixl("nixl_capi_reg_dlist_add_desc", list, reachable(address), size, uint64_t{0},
                   metadata, length);
}

int add_range(void* list, uintptr_t address, size_t size, uint64_t /*gpu*/) {
  return call_nixl("nixl_capi_xfer_dlist_add_desc", list, reachable(address), size, uint64_t{0});
}

}  // namespace

void stand_in::pretend_rdma_card(bool pretends) {
  pretends_card = pretends;
}

void stand_in::limit_rdma_registration(size_t bytes) {
  largest_registration = bytes;
}

RdmaDevices rdma_devices() {
  RdmaDevices devices = RdmaDevices::in_sysfs();
  if (pretends_card) devices.kind = RdmaDevices::kCard;
  return devices;
}

void* nixl_symbol(const char* name) {
  void* real = dlsym(nixl::library(), name);
  const std::string_view wanted = name;
  if (wanted == "nixl_capi_create_reg_dlist") return reinterpret_cast<void*>(create_regions);
  if (wanted == "nixl_capi_create_xfer_dlist") return reinterpret_cast<void*>(create_ranges);
  if (wanted == "nixl_capi_reg_dlist_add_desc") return reinterpret_cast<void*>(add_region);
  if (wanted == "nixl_capi_xfer_dlist_add_desc") return reinterpret_cast<void*>(add_range);
  return real;
}

}  // namespace weightsync
