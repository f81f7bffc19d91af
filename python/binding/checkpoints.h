// Converts the objects about saving that weightsync/_checkpoints/ passes to the core.
#pragma once

#include "python/binding/convert.h"
#include "trainer_side/checkpoint/saver.h"

namespace weightsync::python {

trainer_side::SaveOptions to_save_options(nb::handle saving);
std::function<trainer_side::Sidecars(const trainer_side::VersionSchema&)> to_sidecars(
    nb::handle make);

}  // namespace weightsync::python
