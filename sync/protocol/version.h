// The constants and types that trainers and engines share. docs/protocol.md describes the calls.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "sync/base/error.h"

namespace weightsync {

constexpr int kProtocolVersion = 2;
constexpr std::string_view kWeightsRoute = "/v1/weights";

/// How much longer a process waits for a peer than the peer itself waits for a third party, so that
/// the peer's report of its timeout still arrives. Ranks wait so for each other when an engine
/// times out, and paused workers for their coordinator.
constexpr double kGraceSeconds = 5;

/// What an engine with its own scheduler does with its running requests when the weights change.
enum class InFlight : uint8_t { kFinish, kKeep, kAbort };
constexpr std::array<std::string_view, 3> kInFlightNames{"finish", "keep", "abort"};

inline InFlight in_flight_named(std::string_view name) {
  const auto* found = std::ranges::find(kInFlightNames, name);
  if (found == kInFlightNames.end())
    throw Error(cat("in_flight must be finish, keep or abort, not '", name, "'"));
  return static_cast<InFlight>(found - kInFlightNames.begin());
}

struct Version {
  int64_t step = 0;         // a label, which repeats after a resume
  std::string incarnation;  // random id of the publisher
  uint64_t sequence = 0;
  std::string digest;

  std::string id() const { return cat(incarnation, "-", sequence, "-", digest); }
};

}  // namespace weightsync
