// Decides what a save may replace, and which checkpoints to delete. These are pure functions of a
// folder's entries, as `list_entries` returns them. Each run is considered separately.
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

/// Verifies an entry that has metadata. That is slow, so it is called as seldom as possible.
using IsIntact = std::function<bool(const FolderEntry&)>;

/// Returns the entries to delete. Besides those that `retention` keeps, these stay:
/// - what the user has named, copied, linked to or write-protected, and what awaits an upload;
/// - a run's newest checkpoint, its newest intact one, and its newest resumable one;
/// - after a run has resumed from an earlier step, its later checkpoints, until it reaches them;
/// - the last checkpoint that was set aside, or if all are kept, the first and last of each name.
std::vector<FolderEntry> surplus_of(const std::vector<FolderEntry>& all, const Retention& retention,
                                    const IsIntact& is_intact);

/// The settings of the process that saves.
struct WriterSettings {
  Retention retention;
  bool overwrite = false;
  std::optional<int64_t> resumed_step;
};

/// The name that a new checkpoint gets, and what to do about an entry that has that name.
struct NameDecision {
  enum Action : uint8_t {
    kWrite,             // replaces any entry with that name
    kSetAsideAndWrite,  // the existing entry is damaged, or is worth keeping for a while
    kAddState,          // the same checkpoint exists without resume state, so write it again
    kAmend,             // the same checkpoint exists, and only its metadata changes
    kNothing,           // the same checkpoint exists
  };
  std::string name;
  Action action = kWrite;

  bool operator==(const NameDecision&) const = default;
};

/// Decides where a new checkpoint goes. If an entry with its name must stay, the name gets "-v2",
/// "-v3" and so on. Throws if the name is taken by something that this writer has no reason to
/// replace.
NameDecision destination_of(const FolderEntry& incoming, const std::vector<FolderEntry>& all,
                            const WriterSettings& writer, const IsIntact& is_intact);

}  // namespace weightsync::trainer_side
