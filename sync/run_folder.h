// The checkpoints in a run's folder, as a reader sees them. It needs no lock.
#pragma once

#include "sync/record.h"

namespace weightsync {

constexpr const char* kLatest = "latest";
/// While a checkpoint is replaced, the old one is ".NAME" and this.
constexpr std::string_view kReplaced = ".weightsync-replaced";
/// One that was in the way is "NAME" and this, and perhaps a number. It counts no more.
constexpr std::string_view kSetAside = ".set-aside";

struct Listed {
  std::string name;
  Path path;
  std::optional<Record> record;  // with no tensors
  std::string fault;             // why there is no record
  bool has_newer_format = false;
  bool is_users = false;                    // a link, a copy, or one that was renamed
  bool is_linked_to = false;                // by such a link
  std::filesystem::file_time_type written;  // of the record
};

/// Whether weightsync has written the folder, as its record or its other files show.
bool is_a_checkpoint(const Path& folder);
Listed look_at(const Path& checkpoint);

/// From the oldest to the newest: by restarts, step and time. Those with no record come last. A
/// folder that does not exist has none. Records that an `earlier` list has are not read again.
std::vector<Listed> list_checkpoints(const Path& folder, const std::vector<Listed>& earlier = {});

/// Refuses what is not one plain name, or is a name that the folder has another use for.
void require_checkpoint_name(const std::string& name);

}  // namespace weightsync
