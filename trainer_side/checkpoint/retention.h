// Decides what a save may replace, and which checkpoints are no longer wanted. These are pure
// functions of a folder's entries, as `list_entries` gives them. Each run is judged by itself.
#pragma once

#include <functional>

#include "sync/checkpoint/listing.h"

namespace weightsync::trainer_side {

/// If all three counts are 0, every checkpoint is kept.
struct Retention {
  int64_t last = 0;
  int64_t every = 0;  // steps
  int64_t best = 0;
  std::string metric;
  bool higher_is_better = false;

  bool keeps_all() const { return last == 0 && every == 0 && best == 0; }
};

/// It is given entries that have records, and is asked as seldom as can be.
using IsIntact = std::function<bool(const FolderEntry&)>;

/// The entries to delete. Beside those that `retention` keeps, these stay:
/// - what the user has named, copied, linked to or write-protected, and what awaits an upload;
/// - a run's newest checkpoint, its newest that is intact, and its newest that can be resumed;
/// - checkpoints that are ahead of a run that has gone back, until it reaches their step;
/// - the last that was set aside, or if all are kept, the first and the last of each name.
std::vector<FolderEntry> surplus_of(const std::vector<FolderEntry>& all, const Retention& retention,
                                    const IsIntact& is_intact);

/// The process that saves.
struct WriterSettings {
  Retention retention;
  bool overwrite = false;
  std::optional<int64_t> resumed_step;
};

struct Destination {
  enum Action : uint8_t {
    kWrite,             // in place of what has the name, if anything does
    kSetAsideAndWrite,  // what has the name is damaged, or is worth keeping for a while
    kAddState,          // write it again, as the same checkpoint is there with no resume state
    kAmend,             // the same checkpoint is there, and only its record changes
    kNothing,           // the same checkpoint is there
  };
  std::string name;
  Action action = kWrite;

  bool operator==(const Destination&) const = default;
};

/// Where a new checkpoint goes. If the entry that has its name must stay, the name gets "-v2",
/// "-v3" and so on. Throws if the name is taken by something that this writer has no reason to
/// supersede.
Destination destination_of(const FolderEntry& incoming, const std::vector<FolderEntry>& all,
                           const WriterSettings& writer, const IsIntact& is_intact);

}  // namespace weightsync::trainer_side
