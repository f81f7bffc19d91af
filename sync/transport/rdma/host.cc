#include "sync/transport/rdma/host.h"

#include <dlfcn.h>

#include "sync/transport/rdma/library.h"

namespace weightsync {

RdmaDevices rdma_devices() {
  return RdmaDevices::in_sysfs();
}

void* nixl_symbol(const char* name) {
  return dlsym(nixl::library(), name);
}

}  // namespace weightsync
