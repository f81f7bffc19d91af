// The constants and types that trainers and engines share. docs/protocol.md describes the calls.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include "sync/base/enum_names.h"
#include "sync/protocol/timeouts.h"

namespace weightsync {

constexpr int kProtocolVersion = 2;
constexpr std::string_view kWeightsRoute = "/v1/weights";

/// What an engine with its own scheduler does with its running requests when the weights change.
enum class InFlight : uint8_t { kFinish, kKeep, kAbort };
constexpr std::array<std::string_view, 3> kInFlightNames{"finish", "keep", "abort"};

inline InFlight in_flight_named(std::string_view name) {
  return enum_named<InFlight>(kInFlightNames, name, "in_flight");
}

struct Version {
  int64_t step = 0;         // a label, which repeats after a resume
  std::string incarnation;  // random id of the publisher
  uint64_t sequence = 0;
  std::string digest;

  std::string id() const { return cat(incarnation, "-", sequence, "-", digest); }
  /// The inverse of `id()`. An id does not hold the step, which is therefore 0.
  static Version from_id(const std::string& id) {
    const size_t dash = id.find('-');
    return {.incarnation = id.substr(0, dash),
            .sequence = std::strtoull(&id[dash + 1], nullptr, 10),
            .digest = id.substr(id.rfind('-') + 1)};
  }
};

}  // namespace weightsync
