// Hands a publisher's versions to a store, in the background.
#pragma once

#include <deque>

#include "trainer_side/consumer/consumer.h"
#include "trainer_side/store/version_writer.h"

namespace weightsync::trainer_side {

/// Each version has a thread, which first waits for the previous version's. The publisher lets at
/// most two be under way, so a slow store holds at most two snapshots.
class StoreConsumer final : public Consumer {
 public:
  /// What the publisher's options say of each version.
  struct Settings {
    std::string run_id;
    InFlight in_flight = InFlight::kFinish;
    double drain_timeout = kDefaultDrainSeconds;
    bool takes_deltas = true;
    bool keeps_fp8 = false;  // as in Saver
    std::function<Sidecars(const VersionSchema&)> sidecars;
  };

  explicit StoreConsumer(Group& group, StoreOptions options)
      : group_(group), options_(std::move(options)) {}

  bool is_set() const { return options_.is_set(); }
  /// Collective. Checks that every rank can use the store, and takes a place in the order of its
  /// writers. It takes nothing over.
  void open(const std::string& incarnation, Settings settings);
  /// Collective. Call it after `open`, and again if the ranks' sockets have broken.
  void connect();

  Update::Part part() const override { return Update::kStored; }
  CaptureRequest request(const PublishCall& call) override;
  void take(const PublishCall& call, std::shared_ptr<const HeldVersion> captured) override;
  void add_status(RankStatus& status) const override;
  void wait() override { wait_until_left(0); }
  /// Call it after the last collective, as rank 0 may have to wait for the store.
  void close(bool leaves);
  bool is_writing() const { return !writes_.empty(); }
  void wait_until_left(size_t writes);
  /// Makes the current write fail, and all later ones.
  void cancel() { cancelled_.raise(); }

 private:
  /// On rank 0. Returns this writer's name.
  std::string register_writer(const std::string& incarnation);

  Group& group_;
  const StoreOptions options_;
  Settings settings_;
  std::shared_ptr<const Store> store_;
  std::string name_;
  std::shared_ptr<VersionWriter> writer_;
  std::string schema_key_;  // what `schema_` was made for
  SharedSchema schema_;
  Interrupt cancelled_;
  std::deque<std::shared_future<void>> writes_;  // declared last, because they use the others
};

}  // namespace weightsync::trainer_side
