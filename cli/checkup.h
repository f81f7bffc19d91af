// What `weightsync doctor` looks at. None of it changes an engine.
#pragma once

#include "cli/commands.h"
#include "sync/net/address.h"

namespace weightsync::cli {

struct Finding {
  enum Verdict : uint8_t {
    kWorks,
    kMissing,  // and weightsync can do without
    kFails
  };
  std::string check;
  Verdict verdict = kWorks;
  std::string text;
  std::string fix;
};

struct Machine {
  std::vector<Finding> findings;
  int nccl = 0;  // its version, if it can be used
};

Machine check_machine();
std::vector<Finding> check_engine(const Address& address, const Access& access,
                                  const Machine& machine);

}  // namespace weightsync::cli
