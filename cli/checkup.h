// The checks of `weightsync doctor`. None of them changes an engine.
#pragma once

#include "cli/commands.h"
#include "sync/net/address.h"
#include "sync/transport/rdma/devices.h"

namespace weightsync::cli {

struct Finding {
  enum Verdict : uint8_t {
    kWorks,
    kMissing,  // but weightsync can work without it
    kFails
  };
  std::string check;
  Verdict verdict = kWorks;
  std::string text;
  std::string fix;
};

struct Machine {
  std::vector<Finding> findings;
  bool has_cuda = false;
  int nccl = 0;  // NCCL's version, or 0 if it cannot be used
  RdmaDevices::Kind rdma = RdmaDevices::kNone;
};

Machine check_machine();
std::vector<Finding> check_engine(const Address& address, const CallOptions& access,
                                  const Machine& machine);

}  // namespace weightsync::cli
