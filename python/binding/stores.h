// Conversions of the options for stores.
#pragma once

#include "python/binding/convert.h"
#include "trainer_side/store/version_writer.h"

namespace weightsync::python {

/// Converts a weightsync._remote.locations.StoreAccess, or None.
StoreAccess to_store_access(nb::handle access);
/// Converts a weightsync.Store, or None.
trainer_side::StoreOptions to_store_options(nb::handle store, nb::handle access);

}  // namespace weightsync::python
