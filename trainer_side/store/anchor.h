// Writes a version to a store as a Hugging Face folder, of which each rank writes some files.
#pragma once

#include "sync/store/store.h"
#include "trainer_side/checkpoint/hf_export.h"
#include "trainer_side/store/exchange.h"

namespace weightsync::trainer_side {

/// Collective. Writes the anchor `record.key` from the version that `exchange` offers, and returns
/// its bytes. Only rank 0's `sidecars` and `config` are used.
int64_t write_anchor(SocketGroup& socket_group, ShardExchange& exchange, ObjectStorage& objects,
                     const HeldVersion& held, const VersionRecord& record, const Sidecars& sidecars,
                     const SharedConfig& config);

}  // namespace weightsync::trainer_side
