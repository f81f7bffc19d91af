#include "trainer_side/version_capturer.h"

#include "trainer_side/decisions.h"

namespace weightsync::trainer_side {

VersionCapturer::VersionCapturer(SocketGroup& socket_group, Group& trainer,
                                 const PublisherOptions& options)
    : takes_snapshots_(options.snapshot),
      capturers_(socket_group, trainer),
      main_(socket_group, capturers_, options.bucket_bytes),
      separate_(socket_group, capturers_, options.bucket_bytes),
      for_store_(socket_group, capturers_, options.bucket_bytes) {
  main_.buckets.on_bucket = separate_.buckets.on_bucket = options.on_bucket;
}

void VersionCapturer::add_status(RankStatus& status) {
  status.leased = main_pool().leased();
  status.leased_separately = separate_.snapshots.pool().leased();
  status.leased_for_store = for_store_.snapshots.pool().leased();
}

void VersionCapturer::note_leases(const RankStatus& all) {
  main_pool().note_leases(all.leased);
  separate_.snapshots.pool().note_leases(all.leased_separately);
  for_store_.snapshots.pool().note_leases(all.leased_for_store);
}

void VersionCapturer::note_devices(const GlobalModel& global) {
  if (std::exchange(devices_hash_, global.devices_hash) != global.devices_hash)
    capturers_.on_gpu.release();
}

std::vector<CaptureResult> VersionCapturer::capture(const PublishCall& call,
                                                    std::span<const CaptureRequest> requests,
                                                    bool is_saving,
                                                    const std::function<void()>& end_leases) {
  const std::vector<CaptureDecision> decisions = decide_captures(call, requests);
  std::vector<CaptureResult> results(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    const CaptureRequest& request = requests[i];
    const CaptureDecision& decision = decisions[i];
    if (request.global == nullptr) continue;
    if (decision.shares_with != i) {
      results[i].captured = results[decision.shares_with].captured;
      results[i].failure = results[decision.shares_with].failure;
      continue;
    }
    CaptureTarget& target = decision.uses_main_pool ? main_
                            : request.is_for_store  ? for_store_
                                                    : separate_;
    const Placement placement = decision.uses_main_pool ? call.placement : Placement::kAnywhere;
    const Colocation colocation = decision.uses_main_pool ? call.colocation : Colocation();
    const bool takes_snapshot = takes_snapshots_ && decision.needs_snapshot;
    const auto capture = [&] {
      results[i] = takes_snapshot
                       ? target.snapshots.capture(*request.global, request.schema, placement,
                                                  decision.delta, colocation, request.take_early)
                       : CaptureResult{target.buckets.check(*request.global, request.schema,
                                                            placement, colocation)};
    };
    std::optional<Error> failure = failure_of(capture);
    if (failure && takes_snapshot && request.global->model.device.is_gpu() &&
        (is_saving || target.snapshots.pool().has_leases())) {
      // The GPU may have too little free memory beside the snapshots that are being saved or sent.
      end_leases();
      target.snapshots.pool().count_leases();
      failure = failure_of(capture);
    }
    if (!failure) continue;
    results[i].failure = request.global == call.global ? refused(call.header.step, *failure)
                                                       : cannot_save(call.header.step, *failure);
  }
  return results;
}

Digests VersionCapturer::digests_of(const GlobalModel& global, const SharedSchema& schema) {
  return separate_.buckets.check(global, schema, Placement::kAnywhere)->digests();
}

void VersionCapturer::release(bool everything) {
  for (CaptureTarget* target : {&main_, &separate_, &for_store_}) {
    if (everything) target->snapshots.pool().clear();
    target->snapshots.release();
    target->buckets.clear();
  }
  capturers_.on_host.release();
  capturers_.on_gpu.release();
}

}  // namespace weightsync::trainer_side
