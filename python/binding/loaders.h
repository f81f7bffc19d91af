// Adapters for Python engines that load whole tensors with their own code.
#pragma once

#include "python/binding/convert.h"
#include "server_side/coordinator/coordinator.h"
#include "trainer_side/gathered/sink.h"

namespace weightsync::python {

/// A handle to a receiver in this process, for a publisher that passes tensors straight to the
/// receiver's loader.
using CoordinatorHandle = std::weak_ptr<server_side::Coordinator>;

/// Wraps a weightsync._engine.loaders.Loader.
server_side::Loader to_loader(const nb::object& loader);
/// Wraps a sink from weightsync._trainer.sinks.
std::shared_ptr<trainer_side::FullTensorSink> to_sink(nb::handle sink, const std::string& run_id);

}  // namespace weightsync::python
