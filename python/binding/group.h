// Adapts a torch process group to the core's Group.
#pragma once

#include "python/binding/convert.h"
#include "sync/collective/group.h"

namespace weightsync::python {

/// `group` is a weightsync._group.TorchGroup, or None for a single process.
std::shared_ptr<Group> to_group(const nb::object& group);

}  // namespace weightsync::python
