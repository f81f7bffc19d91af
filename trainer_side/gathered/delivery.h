// Delivers versions to the sinks of one publisher, as whole tensors.
#pragma once

#include "trainer_side/capture/bucketed_capture.h"
#include "trainer_side/consumer/consumer.h"
#include "trainer_side/gathered/sink.h"

namespace weightsync::trainer_side {

/// Sinks are served in turns. Each turn gathers the version once, for at most one sink on each
/// rank. Every rank has a GatheredDelivery with the same turns, and makes the same calls on it.
/// Sinks cannot abort an update, so they take a version only once the fleet has committed it.
class GatheredDelivery final : public Consumer {
 public:
  GatheredDelivery(SocketGroup& socket_group, Group& trainer, Capturers& capturers,
                   int64_t bucket_bytes, Timeouts timeouts)
      : timeouts_(timeouts),
        socket_group_(socket_group),
        trainer_(trainer),
        capturers_(capturers),
        buckets_(socket_group, capturers, bucket_bytes) {}

  /// Adds a turn. `own` is this rank's sink for the turn, or null.
  void add(std::shared_ptr<FullTensorSink> own, const Encoding& encoding,
           const FullTensors::BucketLimits& limits);
  /// Whether to give the heap that the last version's small tensors have left back to the system.
  bool trims_heap = false;

  bool empty() const { return turns_.empty(); }
  const Encoding& first_encoding() const { return turns_.front().encoding; }

  /// Both are collective. `require_fit` throws if any sink would not accept the model.
  void require_fit(const GlobalModel& global);
  void connect(const std::string& incarnation, Device device);

  CaptureRequest request(const PublishCall& call) override;
  /// Later turns still run after a turn has failed, and the errors are reported together.
  void take(const PublishCall& call, std::shared_ptr<const HeldVersion> captured) override;
  void preview(const GlobalModel& global, Preview& preview) override;
  void release() override;
  void disconnect(bool leaves) override;

 private:
  struct Turn {
    std::shared_ptr<FullTensorSink> own;
    Encoding encoding;
    FullTensors::BucketLimits limits;
    SharedSchema schema;
  };
  void take_turn(const Turn& turn, const PublishCall& call, const HeldVersion& checked);

  const Timeouts timeouts_;
  SocketGroup& socket_group_;
  Group& trainer_;
  Capturers& capturers_;
  BucketedCapture buckets_;
  std::vector<Turn> turns_;
  std::string checked_for_;
  std::string incarnation_;
};

}  // namespace weightsync::trainer_side
