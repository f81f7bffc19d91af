// The requests and answers of the calls in calls.h. docs/protocol.md describes them. Every field
// below is always sent, and a missing one is an error, except in RollbackRequest.
#pragma once

#include "sync/model/load_rules.h"
#include "sync/net/locality.h"
#include "sync/protocol/credentials.h"
#include "sync/protocol/version.h"
#include "sync/tensor/layout.h"
#include "sync/tensor/manifest.h"

namespace weightsync {

/// The request or the answer of a call that has none.
using Empty = std::nullptr_t;

/// What a sender needs to know of an engine to plan for it.
struct SlotsAnswer {
  Manifest tensors;
  Layout layout;
  LoadRules rules;
  Json config;  // null if the model has none
  bool has_loader = false;
  std::string hash;                  // of the tensors, the layout and the config
  std::string instance;              // a random id of the receiver, which changes when it restarts
  double clock = 0;                  // a reading of the engine's clock
  std::string holder;                // the incarnation of the trainer that holds the engine
  std::string serves;                // a sentence that says which version the engine serves
  std::string version_id;            // of that version, or empty
  std::vector<Locality> localities;  // of each worker
};

struct WatchRequest {
  std::string sender;
  std::string acknowledges;  // the key from the last answer, if that had one; see WatchLease
};

/// With no key, it asks a worker to offer a probe. With that probe's key, it asks whether the probe
/// has arrived.
struct ProbeRequest {
  size_t worker = 0;
  std::string key;
};

/// The body of `open`. Indices count the engine's tensors, followed by those in `offered`.
struct OpenRequest {
  Credentials credentials;
  std::string slots_hash;  // from the answer to `slots` for which the sender has planned
  int senders = 1;
  std::vector<size_t> leaders;  // as NameMatch::leaders
  std::vector<size_t> kept;     // the tensors that get no data
  Manifest offered;             // tensors for a loader, beyond those that it has declared
  std::string transport;
  /// For a mixed transport: how many senders share each worker's host.
  std::vector<int> near_senders;
  /// From a caller in the engine's own process: the address at which its ranks reach that host.
  std::string own_host = "127.0.0.1";
};

/// Where the senders dial one worker.
struct DataAddress {
  std::string host;     // empty for the host in the engine's URL
  std::string address;  // as TransportReceiver::address
  Json description;     // as TransportReceiver::description
};

struct OpenAnswer {
  std::string refusal;  // why the engine cannot use the transport; the sender may try another
  std::string session;
  std::vector<DataAddress> addresses;  // one for each worker
  /// An engine that swaps in place takes a version only once its digests are known.
  bool swaps_in_place = false;
};

struct SessionId {
  std::string key;
  std::string incarnation;  // of the session. A relay's catch-up has another than its version.
};

/// The body of `dial_peer`, which has each worker dial the worker of the same rank in another
/// engine.
struct DialPeerRequest {
  /// The session whose versions are to be passed on. Unused if `served` is set.
  SessionId session;
  /// If it is set, the engine must serve this version, and sends it at once.
  std::optional<Version> served;
  std::string slots_hash;  // of the other engine
  std::string transport;
  std::string host;                  // in the other engine's URL
  std::vector<Locality> localities;  // of its workers
  OpenAnswer opened;                 // the other engine's answer to `open_peer`
  double stall_timeout = 0;  // with `served`: the seconds without progress after which it gives up
};

/// An engine's part in the fan-out of one version.
struct PeerRoute {
  /// If this is above 0, the version comes from the upstream peer. After that many seconds with no
  /// data, a worker takes it from the sender instead.
  double stall_timeout = 0;
  bool passes_on = false;  // to the downstream peer

  bool has_upstream() const { return stall_timeout > 0; }
};

/// The body of `receive`, `commit` and `abort`, and the start of that of `stage`.
struct UpdateRequest {
  SessionId session;
  Version version;  // in `receive` and `abort`, its step and digest may not be known yet
  InFlight in_flight = InFlight::kFinish;
  /// How many seconds after this call's deadline the commit may still come.
  double commit_delay = 0;
  /// How many seconds the swap may wait for the engine's requests, if the deadline is renewed.
  double drain_timeout = kDefaultDrainSeconds;
  PeerRoute route;
};

/// The body of `renew`, which renews the deadline of the session's latest call.
struct RenewRequest {
  SessionId session;
  double idle_seconds = 0;  // how long ago the caller last learned of any progress
};

struct StagingForecastRequest {
  SessionId session;
  bool in_buckets = false;
};

/// Where one worker would stage a full version now.
struct WorkerStaging {
  /// "gpu", "pinned" (host memory, as the GPU is too full), "host", "snapshot" (the sender's), or
  /// "in_place".
  std::string place;
  int64_t bytes = 0;  // of the worker's own memory
};

struct DeltaSize {
  int64_t bytes = 0;
  bool is_compact = false;  // small enough for the engine to hold beside its weights
};

/// The body of `stage`.
struct StageRequest {
  UpdateRequest update;
  /// For each of the engine's tensors. It is empty for a tensor that the version lacks. They travel
  /// as one block of 16 bytes each.
  Digests digests;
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
  bool holds_previous = false;   // it can roll back from its own memory
};

/// The body of all calls about a rollback. Operators may leave out any field.
struct RollbackRequest {
  std::string rollback;       // the random name that the calls of one rollback share
  std::string version_id;     // if it is given, the engine refuses to go back to another version
  double seconds = 0;         // for `hold`: how long the engine stays paused
  bool before_stage = false;  // for `hold`: the version is yet to be pushed, in place
};

/// A download of an engine's served weights. The engine fills in where to dial.
struct PeerDownload {
  std::string port;
  std::string key;
  std::set<size_t> without;  // the tensors that the caller does not want
  std::string host;          // as in DataAddress
};

/// The version that a download has carried, and the digests that were committed with it.
struct DownloadedVersion {
  int64_t step = 0;
  Digests digests;
};

void to_json(Json& json, const SlotsAnswer& answer);
void from_json(const Json& json, SlotsAnswer& answer);
void to_json(Json& json, const StageRequest& request);
void from_json(const Json& json, StageRequest& request);
void to_json(Json& json, const RollbackRequest& request);
void from_json(const Json& json, RollbackRequest& request);

inline void to_json(Json& json, InFlight in_flight) {
  json = kInFlightNames.at(static_cast<size_t>(in_flight));
}
inline void from_json(const Json& json, InFlight& in_flight) {
  in_flight = in_flight_named(json.get<std::string>());
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Version, step, incarnation, sequence, digest)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OpenRequest, credentials, slots_hash, senders, leaders, kept,
                                   offered, transport, near_senders, own_host)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DataAddress, host, address, description)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ProbeRequest, worker, key)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OpenAnswer, refusal, session, addresses, swaps_in_place)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WatchRequest, sender, acknowledges)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SessionId, key, incarnation)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DialPeerRequest, session, served, slots_hash, transport, host,
                                   localities, opened, stall_timeout)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PeerRoute, stall_timeout, passes_on)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(UpdateRequest, session, version, in_flight, commit_delay,
                                   drain_timeout, route)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RenewRequest, session, idle_seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StagingForecastRequest, session, in_buckets)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WorkerStaging, place, bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PeerDownload, port, key, without, host)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DownloadedVersion, step, digests)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeltaSize, bytes, is_compact)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CommitAnswer, pause_seconds, serves_snapshot, staged_on_host,
                                   wants_full, holds_previous)

}  // namespace weightsync
