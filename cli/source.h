// A whole version that a command sends to engines. It comes from a folder or from a peer engine.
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
  std::shared_ptr<const void> memory;  // keeps the views' memory alive
  Json config;                         // null if it has none
  bool is_folder = false;
  Digests committed_digests;  // set for a download from a peer
};

/// Downloads the tensors for which `is_wanted` returns true. The other views have no data.
Source download_from_peer(const Address& peer, const CallOptions& access,
                          const std::function<bool(size_t)>& is_wanted);

/// Hashes the folder's tensors, and shows the progress.
Digests digests_in(const CheckpointFolder& files, const Path& folder);

/// `source_in` and `source_at` both check the weights against their digests, if there are any.
Source source_in(const Path& folder);
Source source_at(const Address& peer, const CallOptions& access);

/// Returns whether an engine's `version` and `version_id` name the same step and weights. Only the
/// digest in an id is compared, because the rest differs between a publish and the save that
/// follows it, and between two pushes.
bool is_same_version(const Json& version, int64_t step, const std::string& id);

/// Returns a sentence about the tensors of a folder that an engine does not load.
std::string note_on_unexpected(const std::vector<std::string>& names);

/// Runs the `push` command with `source` in place of `arguments.source`.
Json push(const Source& source, const PushArguments& arguments, const CallOptions& access);

/// Pushes `source` to the engines in `options`, without fencing a trainer. `slots` describes one of
/// those engines.
Report push_to(const Source& source, const SlotsAnswer& slots, const IgnoredSettings& ignored,
               trainer_side::PublisherOptions options);

}  // namespace weightsync::cli
