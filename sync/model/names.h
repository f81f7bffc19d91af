// Recovers a model's own tensor names from the keys of a wrapped model's state dict.
#pragma once

#include <string>
#include <vector>

namespace weightsync {

/// Removes wrappers' segments from the keys of a state dict, for when the wrapper modules
/// themselves are not available. Only whole segments are removed, and `module` only if every key
/// begins with it. The name is empty for a tensor that `modules_to_save` has replaced. Throws for
/// LoRA factors, because keys do not give their scale, and ends that error with `remedy`.
std::vector<std::string> clean_names(const std::vector<std::string>& keys,
                                     std::string_view remedy = "Pass the PEFT model itself.");

}  // namespace weightsync
