// Converts a folder that was saved with save_original_format=False to the checkpoint layout, in
// which an engine hashes its tensors.
#pragma once

#include "cli/weights.h"

namespace weightsync::cli {

/// Renames the folder's tensors, and splits or joins them, as the conversions say. The tensors that
/// are split or joined are hashed one at a time, and their views have no data.
void to_stored_form(Weights& folder, const Conversions& conversions);

}  // namespace weightsync::cli
