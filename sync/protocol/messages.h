// The calls by which a sender opens a session and delivers a version, and their answers.
// docs/protocol.md describes them. Every field below is always sent, and a missing one is an error.
#pragma once

#include "sync/protocol/credentials.h"
#include "sync/protocol/version.h"
#include "sync/tensor/manifest.h"

namespace weightsync {

/// The body of `open`. Indices count the engine's tensors, followed by those in `offered`.
struct OpenRequest {
  Credentials credentials;
  std::string slots_hash;  // from the answer to `slots` for which the sender has planned
  int senders = 1;
  std::vector<size_t> leaders;  // as NameMatch::leaders
  std::vector<size_t> kept;     // the tensors that get no data
  Manifest offered;             // tensors for a loader, beyond those that it has declared
  std::string transport;
};

struct OpenAnswer {
  std::string refusal;  // why the engine cannot use the transport; the sender may try another
  std::string session;
  std::vector<std::string> addresses;  // one for each worker, for the senders to dial
  /// An engine that swaps in place takes a version only once its digests are known.
  bool swaps_in_place = false;
};

/// The body of `receive`, `commit` and `abort`, and the start of that of `stage`.
struct UpdateRequest {
  std::string session;
  std::string incarnation;  // of the session. A relay's catch-up has another than its version.
  Version version;          // in `receive` and `abort`, its step and digest may not be known yet
  InFlight in_flight = InFlight::kFinish;
  /// How many seconds after this call's deadline the commit may still come.
  double commit_delay = 0;
};

struct DeltaSize {
  int64_t bytes = 0;
  bool is_compact = false;  // small enough for the engine to hold beside its weights
};

/// The body of `stage`.
struct StageRequest {
  UpdateRequest update;
  /// For each of the engine's tensors. It is empty for a tensor that the version lacks.
  std::vector<std::string> digests;
  /// For a version that comes in buckets: how many shipments each sender makes.
  std::optional<size_t> rounds;
  std::optional<DeltaSize> delta;  // set if deltas are sent
  Json adapter;  // for a loader that serves the adapter itself: its PEFT config and stored names
};

/// The answer to `commit`.
struct CommitAnswer {
  double pause_seconds = 0;
  bool serves_snapshot = false;  // the engine goes on reading the sender's snapshot
  bool staged_on_host = false;   // because the GPU had too little free memory
  bool wants_full = false;       // the engine could not take a delta as its next version
};

inline void to_json(Json& json, InFlight in_flight) {
  json = kInFlightNames.at(static_cast<size_t>(in_flight));
}
inline void from_json(const Json& json, InFlight& in_flight) {
  in_flight = in_flight_named(json.get<std::string>());
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Version, step, incarnation, sequence, digest)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OpenRequest, credentials, slots_hash, senders, leaders, kept,
                                   offered, transport)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OpenAnswer, refusal, session, addresses, swaps_in_place)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(UpdateRequest, session, incarnation, version, in_flight,
                                   commit_delay)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeltaSize, bytes, is_compact)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StageRequest, update, digests, rounds, delta, adapter)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CommitAnswer, pause_seconds, serves_snapshot, staged_on_host,
                                   wants_full)

}  // namespace weightsync
