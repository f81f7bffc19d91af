// Decides what one call of the publisher does. These are pure functions of what all ranks have
// agreed on, so every rank decides alike.
#pragma once

#include "trainer_side/consumer/consumer.h"

namespace weightsync::trainer_side {

struct CallFacts {
  bool is_publish = false;  // as opposed to `save`
  bool has_engines = false;
  bool save_is_due = false;
  /// Whether a checkpoint would hold the model that is published, and not another export or none.
  bool exports_published_model = false;
  bool saves_at_close = false;
  /// Whether an earlier delivery, save or upload has a failure that no call has reported.
  bool has_failure = false;
  bool is_failure_of_a_save = false;
  bool has_store = false;
};

struct CallDecision {
  bool throws_at_once = false;  // otherwise an earlier failure is thrown once the save has begun
  bool delivers = false;
  bool saves_model = false;
  /// Whether the published model is captured only to be checked, as no consumer takes it.
  bool only_checks = false;
  bool stores = false;
};

/// A failed engine or upload never cancels a save. Nor does anything cancel a call that only saves,
/// which may be the run's last chance. A call that neither delivers nor saves still checks the
/// model, and a final save needs the digests of the last call's model.
constexpr CallDecision decide_call(const CallFacts& facts) {
  const bool delivers = facts.is_publish && facts.has_engines && !facts.has_failure;
  const bool stores = facts.is_publish && facts.has_store && !facts.has_failure;
  const bool saves_model = facts.save_is_due && facts.exports_published_model;
  return {.throws_at_once = facts.has_failure && (!facts.save_is_due ||
                                                  (facts.is_failure_of_a_save && facts.is_publish)),
          .delivers = delivers,
          .saves_model = saves_model,
          .only_checks =
              !delivers && !stores && !saves_model && (!facts.save_is_due || facts.saves_at_close),
          .stores = stores};
}

/// Whether the engines start to receive a version while the CPU captures it. A GPU's capture needs
/// no such decision, as it returns at once. These cases wait for the capture:
/// - A snapshot that all ranks share. Its engines compete with the capture for the same cores, and
///   one rank may send what another has written.
/// - A call with other consumers. A save goes first, so that no engine can cancel it.
/// - Engines that would lose something by receiving a version that is then refused.
inline bool sends_during_capture(const PublishCall& call, Device device, bool has_other_consumers,
                                 bool is_refusal_harmless) {
  return call.sends && !call.is_queued && !device.is_gpu() &&
         call.placement != Placement::kSharedHost && !has_other_consumers && is_refusal_harmless;
}

/// How one consumer's request is met.
struct CaptureDecision {
  /// The first request that is alike. Only that request is captured, with the fields below.
  size_t shares_with = 0;
  bool needs_snapshot = false;
  bool uses_main_pool = false;
  DeltaRequest delta;
};

/// Returns a decision for each request. The main pool is for the tensors as the engines take them.
inline std::vector<CaptureDecision> decide_captures(const PublishCall& call,
                                                    std::span<const CaptureRequest> requests) {
  const auto are_alike = [](const CaptureRequest& a, const CaptureRequest& b) {
    return a.global == b.global && (a.global == nullptr || a.schema->hash == b.schema->hash);
  };
  std::vector<CaptureDecision> decisions(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    size_t& first = decisions[i].shares_with;
    while (!are_alike(requests[first], requests[i])) ++first;
    decisions[first].needs_snapshot |= requests[i].needs_snapshot;
    // A store's deltas come first, because it would otherwise have to write an anchor.
    if (first == i || (requests[i].is_for_store && requests[i].delta.densest > 0))
      decisions[first].delta = requests[i].delta;
    decisions[i].uses_main_pool = (call.sends || !call.main_pool_is_served) && call.schema &&
                                  are_alike(requests[i], {call.global, call.schema});
  }
  return decisions;
}

}  // namespace weightsync::trainer_side
