// Hashes a snapshot that the engine has mapped. The engines on one host map the same pages, so they
// share that work through the sender's check table (sync/transport/check_table.h). Each engine
// still compares the sums with the trainer's digests itself.
#pragma once

#include "server_side/memory/weight_buffer.h"

namespace weightsync::server_side {

/// Returns the digest sum of each slot in `buffer`, which must be a copy-on-write mapping.
///
/// An engine never waits for another: it hashes whatever has no result yet. It hashes everything
/// itself if there is no `table`, if another engine divides the snapshot differently, or if it may
/// have written to a page, which would then differ from the page that the others see.
std::vector<DigestSum> sum_snapshot(const Manifest& slots, const WeightBuffer& buffer,
                                    const Fd& table);

}  // namespace weightsync::server_side
