// The engines of one publisher, and its link to each.
#pragma once

#include "sync/control.h"
#include "sync/protocol.h"
#include "sync/transport/transport.h"
#include "trainer_side/snapshots.h"
#include "trainer_side/update.h"

namespace weightsync {

struct Engine {
  std::string name;
  std::string host;
  Control control;  // only on the rank that makes its control calls
};

struct Credentials {
  std::string incarnation;
  bool is_push = false;
  bool force = false;
};

/// Every rank has one, and makes the same calls on it, one at a time. Errors begin with the
/// engine's name.
class Fleet {
 public:
  Fleet(std::vector<Engine> engines, std::vector<Transport> transports, Credentials credentials);

  bool empty() const { return links_.empty(); }
  /// Whether this rank is without a live connection to some engine.
  bool has_lost_a_link() const;
  /// Collective. Ends each link that any rank has lost, and retires what its engine may be serving.
  void drop_lost_links(Group& group, Snapshots& snapshots);

  /// Collective. Plans `trainer` for every engine, and connects to those that have no link. Only
  /// given `check_interrupt` does it wait for an engine that is starting.
  void connect(Group& group, const Manifest& trainer, std::optional<DType> dtype, Deadline deadline,
               const std::function<void()>& check_interrupt = nullptr);
  /// The dtypes that the engines took when last heard from, if they fit `trainer`.
  Manifest encodings(const Manifest& trainer, std::optional<DType> dtype) const;
  bool shares_snapshots() const;

  /// Refuses tensors that an engine ties, if their values differ.
  void require_equal_twins(const Captured& captured) const;
  /// On the trainer's thread.
  void start(const Captured& captured, const Version& version, const std::vector<uint64_t>& pooled,
             Deadline deadline);
  /// Collective, on a background thread. Commits on every engine if all have staged the version.
  std::vector<EngineReport> finish(Group& crew, const Captured& captured, const Version& version,
                                   Deadline deadline);
  void disconnect();

 private:
  struct Link {
    Engine engine;
    PlannedEngine planned;
    std::string planned_for;  // the hash of the trainer's manifest
    std::string session;
    Transport transport{};
    std::unique_ptr<Sender> sender;
    std::vector<std::shared_ptr<const Snapshot>> leases;  // what the engine may be serving
  };
  void shake_hands(Group& group, Link& link, Deadline deadline) const;
  std::vector<PlannedEngine> plans() const;
  void stage(Group& crew, const Captured& captured, const Version& version, Deadline deadline);
  /// Runs `call` for all links at once, and returns the first failure.
  std::optional<Error> on_each_link(const std::function<void(Link&, size_t)>& call);

  std::vector<Link> links_;
  std::vector<Transport> transports_;
  Credentials credentials_;
};

}  // namespace weightsync
