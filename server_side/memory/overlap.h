#pragma once

#include <functional>

#include "sync/tensor/manifest.h"

namespace weightsync::server_side {

/// The address and size of what lies from its first byte to its last.
std::pair<uintptr_t, size_t> span_of(const TensorView& view);

/// Whether some byte belongs to an element of both. Strides must not be negative. Where they are so
/// irregular that a short search cannot tell, it says yes.
bool share_memory(const TensorView& a, const TensorView& b);

/// The pairs in which writing one element would change another, the lower address first. A view
/// whose own elements meet is paired with itself.
std::vector<std::pair<size_t, size_t>> overlaps_among(const std::vector<TensorView>& views);

/// Refuses any such pair, by name.
void require_apart(const Manifest& slots, const std::vector<TensorView>& views,
                   std::string_view advice = "");

/// Refuses one whose slots cannot both hold their packed bytes. The views' memory is not touched.
void require_agreement(const Manifest& slots, const std::vector<TensorView>& views,
                       const std::function<const std::byte*(size_t)>& bytes_of);

}  // namespace weightsync::server_side
