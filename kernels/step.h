#pragma once

#include <variant>

#include "kernels/fp8.h"
#include "kernels/norms.h"
#include "kernels/unpacking.h"

namespace weightsync {

/// Work beside the fused pass. On a GPU, each step is a launch of its own.
using Step = std::variant<NormWork, Unpacking, Fp8Work>;

}  // namespace weightsync
