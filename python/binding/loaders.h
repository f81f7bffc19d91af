// Python's engines that take whole tensors through code of their own.
#pragma once

#include "python/binding/convert.h"
#include "server_side/coordinator/coordinator.h"
#include "trainer_side/gathered/sink.h"

namespace weightsync::python {

/// A receiver in this process, for a publisher that feeds its loader itself.
struct Feeder {
  std::weak_ptr<server_side::Coordinator> coordinator;
};

/// From weightsync._engine.loaders.Loader.
server_side::Loader to_loader(const nb::object& loader);
/// From weightsync._trainer.sinks.Taker.
std::shared_ptr<trainer_side::FullTensorSink> to_sink(nb::handle sink, const std::string& run_id);

}  // namespace weightsync::python
