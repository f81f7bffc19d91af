// What trainers and engines agree on. docs/protocol.md describes the calls.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "sync/error.h"

namespace weightsync {

constexpr int kProtocolVersion = 1;
constexpr std::string_view kWeightsRoute = "/v1/weights";
constexpr size_t kLargestControlMessage = size_t{128} << 20;

struct Version {
  int64_t step = 0;         // a label, which repeats after a resume
  std::string incarnation;  // random, for each publisher
  uint64_t sequence = 0;
  std::string digest;

  std::string id() const { return cat(incarnation, "-", sequence, "-", digest); }
};

}  // namespace weightsync
