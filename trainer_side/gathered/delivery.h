// Delivers versions to the sinks of one publisher, as whole tensors.
#pragma once

#include "trainer_side/capture/bucketed_capture.h"
#include "trainer_side/gathered/sink.h"

namespace weightsync::trainer_side {

/// Sinks are served in turns. Each turn gathers the version once, for at most one sink on each
/// rank. Every rank has a GatheredDelivery with the same turns, and makes the same calls on it.
class GatheredDelivery {
 public:
  GatheredDelivery(SocketGroup& socket_group, Group& trainer, Capturers& capturers,
                   int64_t bucket_bytes)
      : socket_group_(socket_group),
        trainer_(trainer),
        capturers_(capturers),
        buckets_(socket_group, capturers, bucket_bytes) {}

  /// Adds a turn. `own` is this rank's sink for the turn, or null.
  void add(std::shared_ptr<FullTensorSink> own, const Encoding& encoding,
           const FullTensors::Cutting& cutting);
  bool empty() const { return turns_.empty(); }
  const Encoding& first_encoding() const { return turns_.front().encoding; }

  /// `check`, `connect`, `routes` and `deliver` are collective. `check` throws if any sink would
  /// not accept the model.
  void check(const Model& model);
  void connect(const std::string& incarnation, Device device, Deadline deadline);
  std::vector<EngineReport> routes();
  /// `captured` must have passed its digest check. Later turns still run after a turn has failed,
  /// and the errors are returned together.
  std::optional<Error> deliver(const GlobalModel& global, const HeldVersion& captured,
                               const Version& version, double timeout,
                               std::vector<EngineReport>& reports);
  void release();
  void clear();

 private:
  struct Turn {
    std::shared_ptr<FullTensorSink> own;
    Encoding encoding;
    FullTensors::Cutting cutting;
    SharedSchema schema;
  };
  std::vector<EngineReport> take(const Turn& turn, const GlobalModel& global,
                                 const HeldVersion& checked, const Version& version,
                                 Deadline deadline);

  SocketGroup& socket_group_;
  Group& trainer_;
  Capturers& capturers_;
  BucketedCapture buckets_;
  std::vector<Turn> turns_;
  std::string checked_for_;
};

}  // namespace weightsync::trainer_side
