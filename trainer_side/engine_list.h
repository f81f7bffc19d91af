#pragma once

#include "trainer_side/handshake.h"
#include "trainer_side/options.h"
#include "trainer_side/turns.h"

namespace weightsync::trainer_side {

/// Collective. Finds what is behind each URL, waiting for an engine that is starting. Returns the
/// engines that have a receiver to connect to, and gives all others their turns.
std::vector<Engine> list_engines(Group& group, const PublisherOptions& options, Turns& turns,
                                 Deadline deadline);

}  // namespace weightsync::trainer_side
