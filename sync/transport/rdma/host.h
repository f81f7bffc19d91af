// What the rdma transport finds on this host. A program links either host.cc or the tests'
// stand-in, which has other GPU memory and can pretend to have a card.
#pragma once

#include "sync/transport/rdma/devices.h"

namespace weightsync {

RdmaDevices rdma_devices();
/// Returns a function of NIXL's library, or null.
void* nixl_symbol(const char* name);

}  // namespace weightsync
