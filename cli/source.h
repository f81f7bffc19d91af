// A whole version that a command hands to engines: a folder's, or a peer's.
#pragma once

#include "cli/commands.h"
#include "trainer_side/options.h"
#include "weightsync/report.h"

namespace weightsync::cli {

struct Source {
  int64_t step = 0;
  Manifest tensors;
  std::vector<TensorView> views;
  std::shared_ptr<const void> memory;  // of those
};

/// Both check it against its digests, if it has any.
Source source_in(const Path& folder);
Source source_at(const Address& peer, const Access& access);

/// `slots` is an engine's answer to that call. It fences no trainer.
Report push_to(const Source& source, const Json& slots, trainer_side::PublisherOptions options);

}  // namespace weightsync::cli
