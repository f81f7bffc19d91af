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
  Json notes;  // for the engines, in every call
  /// With no snapshot: ready once `stream` has ended.
  std::shared_future<void> streamed;
};

/// Every rank has one, and makes the same calls on it, one at a time. Errors begin with the
/// engine's name.
class Fleet {
 public:
  /// `on_one_host` is of the ranks.
  Fleet(std::vector<Engine> engines, std::string transport, Credentials credentials,
        bool on_one_host);

  bool empty() const { return links_.empty(); }
  bool has_a_loader() const;
  /// Whether this rank is without a live connection to some engine.
  bool has_lost_a_link() const;
  /// Collective. Ends each link that any rank has lost, and retires what its engine may be serving.
  void drop_lost_links(Group& group, Snapshots& snapshots);

  /// Collective. Plans the model for every engine, and connects to those that have no link from the
  /// devices of `roll`. Only given `check_interrupt` does it wait for an engine that is starting.
  void connect(Group& group, const Roll& roll, const Encoding& encoding, Deadline deadline,
               const std::function<void()>& check_interrupt = nullptr);
  /// The form that the engines took when last heard from, if they fit the model, and else its own.
  SharedForm form(const Model& model, const Encoding& encoding) const;
  Placement placement() const;

  /// Refuses tensors that an engine ties, if their values differ.
  void require_equal_twins(const Captured& captured) const;
  /// On the trainer's thread.
  void start(const Delivery& delivery, const std::vector<uint64_t>& pooled);
  /// Collective. In place of `start`, for a version with no snapshot, while `finish` runs.
  void stream(const Delivery& delivery);
  /// Collective, on a background thread. Commits on every engine if all have staged the version.
  /// A failure ends only the links that it was on.
  std::vector<EngineReport> finish(Group& crew, const Delivery& delivery);
  /// Has the engines free what they keep for the next version.
  void release(Deadline deadline);
  void disconnect();

 private:
  struct Link : Connection {
    Engine engine;
    PlannedEngine planned;
    std::string heard_for;       // the key of the model for which its slots were asked
    std::string serves;          // as a sentence
    std::string connected_from;  // the hash of the ranks' devices
    std::vector<std::shared_ptr<const Snapshot>> leases;  // what the engine may be serving
  };
  static void require_equal_twins(const Link& link, const Captured& captured);
  /// Collective.
  static void hear_from(Group& group, Link& link, Deadline deadline,
                        const std::function<void()>& check_interrupt);
  void plan(const Model& model, const Encoding& encoding);
  /// Only the rank that makes the engine's control calls gets an answer.
  Json call(const Link& link, const std::string& name, Json body, const Delivery& delivery) const;
  void stage_on(Link& link, const Delivery& delivery) const;
  void stage(Group& crew, const Delivery& delivery);
  std::vector<EngineReport> commit(Group& crew, const Delivery& delivery);
  /// Runs `call` for all links at once, and returns the first failure.
  std::optional<Error> on_each_link(const std::function<void(Link&, size_t)>& call);

  std::vector<Link> links_;
  SharedForm form_;
  std::string planned_for_;  // the key of the model that has that form
  std::string transport_;
  Credentials credentials_;
  bool on_one_host_;
};

}  // namespace weightsync::trainer_side
