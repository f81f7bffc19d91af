#pragma once

#include "sync/manifest.h"

namespace weightsync::server_side {

/// The address and size of what lies from its first byte to its last.
std::pair<uintptr_t, size_t> span_of(const TensorView& view);

/// Whether some byte belongs to an element of both. Strides must not be negative. Where they are so
/// irregular that a short search cannot tell, it says yes.
bool share_memory(const TensorView& a, const TensorView& b);

/// Refuses, by name, slots in which writing one element would change another.
void require_apart(const Manifest& slots, const std::vector<TensorView>& views);

}  // namespace weightsync::server_side
