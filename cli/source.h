// A whole version that a command hands to engines: a folder's, or a peer's.
#pragma once

#include "cli/commands.h"
#include "sync/checkpoint/reader.h"
#include "trainer_side/options.h"
#include "weightsync/report.h"

namespace weightsync::cli {

struct Source {
  int64_t step = 0;
  Manifest tensors;
  std::vector<TensorView> views;
  std::shared_ptr<const void> memory;  // of those
  Json config;                         // null if it has none
  bool is_folder = false;
};

/// What a peer has now, and the digests that were committed there.
struct Lent {
  Source all;  // whose views have no data unless they were wanted
  std::vector<std::string> digests;
};
Lent borrow(const Address& peer, const Access& access,
            const std::function<bool(size_t)>& is_wanted);

/// Hashes them anew, and shows how far it is.
std::vector<std::string> digests_in(const CheckpointFolder& files, const Path& folder);

/// Both check it against its digests, if it has any.
Source source_in(const Path& folder);
Source source_at(const Address& peer, const Access& access);

/// Whether an engine's `version` and `version_id` name the same step and weights. The rest of an id
/// differs between a publish and the save that follows it, and between two pushes.
bool is_same_version(const Json& version, int64_t step, const std::string& id);

/// A sentence on the tensors of a folder that an engine does not load.
std::string note_on_unexpected(const std::vector<std::string>& names);

/// As the command. `arguments.source` is not used.
Json push(const Source& source, const PushArguments& arguments, const Access& access);

/// `slots` is an engine's answer to that call. It fences no trainer.
Report push_to(const Source& source, const Json& slots, const IgnoredSettings& ignored,
               trainer_side::PublisherOptions options);

}  // namespace weightsync::cli
