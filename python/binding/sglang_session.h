// Lets the core send tensors to a stock SGLang through weightsync._trainer.sglang_session.
#pragma once

#include "trainer_side/gathered/stock/bucket_sender.h"

namespace weightsync::python {

trainer_side::stock::TorchRoutes torch_routes();

}  // namespace weightsync::python
