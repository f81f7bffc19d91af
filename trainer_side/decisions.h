// Decides what one call of the publisher does. These are pure functions of what all ranks have
// agreed on, so every rank decides alike.
#pragma once

#include <cstdint>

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
};

struct CallDecision {
  bool throws_at_once = false;  // otherwise an earlier failure is thrown once the save has begun
  bool delivers = false;
  bool saves_model = false;
  bool reads_model = false;  // whether the published model is captured, or at least checked
};

/// A failed engine or upload never cancels a save. Nor does anything cancel a call that only saves,
/// which may be the run's last chance. A call that neither delivers nor saves still checks the
/// model, and a final save needs the digests of the last call's model.
constexpr CallDecision decide_call(const CallFacts& facts) {
  const bool delivers = facts.is_publish && facts.has_engines && !facts.has_failure;
  const bool saves_model = facts.save_is_due && facts.exports_published_model;
  return {.throws_at_once = facts.has_failure && (!facts.save_is_due ||
                                                  (facts.is_failure_of_a_save && facts.is_publish)),
          .delivers = delivers,
          .saves_model = saves_model,
          .reads_model = delivers || saves_model || !facts.save_is_due || facts.saves_at_close};
}

struct CaptureFacts {
  CallDecision call;
  bool is_connected = false;       // enough engines have connected, if the call delivers
  bool is_stored_as_sent = false;  // the checkpoint has the names and dtypes that engines get
  bool has_only_sinks = false;     // every engine takes whole tensors, gathered from the model
  /// An engine serves a snapshot of the main pool. It keeps the snapshot before that for a
  /// rollback, with no lease on it, so only the next version may overwrite it.
  bool main_pool_is_served = false;
};

enum class Pool : uint8_t { kNone, kMain, kSeparate };

struct CaptureDecision {
  /// Where the model is captured as the engines take it.
  Pool as_sent = Pool::kNone;
  bool needs_snapshot = false;  // otherwise that capture only computes the digests
  bool sends = false;
  /// Whether the checkpoint shares that capture. If not, it gets its own, in the separate pool.
  bool saves_as_sent = false;
};

constexpr CaptureDecision decide_capture(const CaptureFacts& facts) {
  const bool sends = facts.call.delivers && facts.is_connected;
  const bool saves_as_sent = facts.call.saves_model && facts.is_stored_as_sent;
  const bool only_checks = !facts.call.delivers && !facts.call.saves_model;
  const Pool pool = sends || !facts.main_pool_is_served ? Pool::kMain : Pool::kSeparate;
  return {.as_sent = sends || saves_as_sent || only_checks ? pool : Pool::kNone,
          .needs_snapshot = saves_as_sent || (pool == Pool::kMain && !facts.has_only_sinks),
          .sends = sends,
          .saves_as_sent = saves_as_sent};
}

}  // namespace weightsync::trainer_side
