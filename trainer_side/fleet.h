// The engines of one publisher, and its link to each.
#pragma once

#include "sync/protocol.h"
#include "trainer_side/handshake.h"
#include "trainer_side/snapshots.h"
#include "trainer_side/update.h"

namespace weightsync::trainer_side {

/// One version on its way to the engines.
struct Delivery {
  std::shared_ptr<const Captured> captured;
  uint64_t sequence = 0;
  std::shared_future<Version> version;  // follows the capture's verdict
  Deadline deadline;
};

/// Every rank has one, and makes the same calls on it, one at a time. Errors begin with the
/// engine's name.
class Fleet {
 public:
  Fleet(std::vector<Engine> engines, std::string transport, Credentials credentials);

  bool empty() const { return links_.empty(); }
  /// Whether this rank is without a live connection to some engine.
  bool has_lost_a_link() const;
  /// Collective. Ends each link that any rank has lost, and retires what its engine may be serving.
  void drop_lost_links(Group& group, Snapshots& snapshots);

  /// Collective. Plans `trainer` for every engine, and connects to those that have no link from the
  /// devices of `roll`. Only given `check_interrupt` does it wait for an engine that is starting.
  void connect(Group& group, const Roll& roll, const Manifest& trainer, std::optional<DType> dtype,
               Deadline deadline, const std::function<void()>& check_interrupt = nullptr);
  /// The dtypes that the engines took when last heard from, if they fit `trainer`.
  Manifest encodings(const Manifest& trainer, std::optional<DType> dtype) const;
  Placement placement() const;

  /// Refuses tensors that an engine ties, if their values differ.
  void require_equal_twins(const Captured& captured) const;
  /// On the trainer's thread.
  void start(const Delivery& delivery, const std::vector<uint64_t>& pooled);
  /// Collective, on a background thread. Commits on every engine if all have staged the version.
  /// A failure ends only the links that it was on.
  std::vector<EngineReport> finish(Group& crew, const Delivery& delivery);
  void disconnect();

 private:
  struct Link : Connection {
    Engine engine;
    PlannedEngine planned;
    std::string planned_for;                              // the hash of the trainer's manifest
    std::string connected_from;                           // the hash of the ranks' devices
    std::vector<std::shared_ptr<const Snapshot>> leases;  // what the engine may be serving
  };
  static void require_equal_twins(const Link& link, const Captured& captured);
  std::vector<PlannedEngine> plans() const;
  /// Only the rank that makes the engine's control calls gets an answer.
  Json call(const Link& link, const std::string& name, Json body, const Delivery& delivery) const;
  void stage_on(Link& link, const Delivery& delivery) const;
  void stage(Group& crew, const Delivery& delivery);
  std::vector<EngineReport> commit(Group& crew, const Delivery& delivery);
  /// Runs `call` for all links at once, and returns the first failure.
  std::optional<Error> on_each_link(const std::function<void(Link&, size_t)>& call);

  std::vector<Link> links_;
  std::string transport_;
  Credentials credentials_;
};

}  // namespace weightsync::trainer_side
