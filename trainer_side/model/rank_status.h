// What each rank tells the others at the start of a call. Every rank receives the bitwise OR of all
// ranks' statuses.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace weightsync::trainer_side {

struct RankStatus {
  /// One bit for each delivery or save whose end the ranks have not all seen yet.
  struct Jobs {
    uint64_t running = 0;
    uint64_t failed = 0;
    uint64_t reported = 0;
  };
  /// What must be repaired or replanned between two deliveries.
  struct FleetChanges {
    bool lost_link = false;
    bool lost_ranks = false;  // a background job's socket group has failed
    bool lost_catch_up = false;
    bool relisted = false;
    bool recovered_engine = false;

    bool operator==(const FleetChanges&) const = default;
  };
  struct Saving {
    bool is_due = false;
    bool state_is_due = false;
    bool has_state = false;
    bool lacks_state = false;
    bool upload_failed = false;
  };

  Jobs jobs;
  /// One bit for each snapshot that is leased, in each of VersionCapturer's pools.
  uint64_t leased = 0;
  uint64_t leased_separately = 0;
  uint64_t leased_for_store = 0;
  FleetChanges fleet;
  Saving saving;
  bool is_delivering = false;
  bool has_uploads = false;
  bool model_has_changed = false;
  std::array<bool, 3> padding{};
};

/// Returns the bitwise OR of two statuses, or of two of their parts.
template <typename T>
T combined(const T& first, const T& second) {
  static_assert(std::has_unique_object_representations_v<T>);
  auto bytes = std::bit_cast<std::array<uint8_t, sizeof(T)>>(first);
  const auto others = std::bit_cast<std::array<uint8_t, sizeof(T)>>(second);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] |= others[i];
  return std::bit_cast<T>(bytes);
}

}  // namespace weightsync::trainer_side
