// The collective that opens every call: it finds a rank that failed, or is out of step.
#pragma once

#include "trainer_side/stages.h"

namespace weightsync::trainer_side {

/// Asks the framework for the model as it is now. Its memory must stay put during the call.
using Describe = std::function<Model()>;

/// What a rank is doing. It must be the same on all.
struct Intent {
  enum Call : int32_t { kConnect, kPublish, kSave, kClose, kFullTensors, kRelease, kExplain };
  Call call = kConnect;
  int32_t save = 0;
  int64_t step = 0;

  std::string text() const;
  bool operator==(const Intent&) const = default;
};

/// Sets of bits, of which each rank learns the union.
using Flags = std::array<uint64_t, 7>;

struct Roll {
  Model model;
  std::vector<Positions> positions;  // of each rank
  /// Of all ranks' devices.
  std::string devices_hash;
  /// Of those, the model's structure and all ranks' positions and stated ranges.
  std::string layout_hash;
  Flags flags{};
};

/// Collective. `describe` may be empty, for a call that needs no model. `stages` lets
/// one call save the next some work.
Roll call_roll(Group& group, const Intent& intent, const Describe& describe, const Flags& flags,
               Stages* stages = nullptr);

}  // namespace weightsync::trainer_side
