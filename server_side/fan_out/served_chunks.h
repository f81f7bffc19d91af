// Cuts a worker's served weights into chunks, for a peer that has joined late.
#pragma once

#include "sync/tensor/tensor_view.h"
#include "sync/transport/transport.h"

namespace weightsync::server_side {

/// Returns a source of the values of each slot that is its own leader. The values are copied as
/// they are sent, so no peer can reach the served memory itself. `keep` keeps that memory alive.
Shipment::More served_chunks_of(std::vector<TensorView> views, const std::vector<size_t>& leaders,
                                std::shared_ptr<const void> keep);

}  // namespace weightsync::server_side
