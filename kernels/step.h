// The kernel steps that are not part of the fused capture pass.
#pragma once

#include <variant>

#include "kernels/fp8.h"
#include "kernels/norms.h"
#include "kernels/unpacking.h"

namespace weightsync {

/// On a GPU, each step is a separate launch.
using Step = std::variant<NormWork, Unpacking, Fp8Work>;

}  // namespace weightsync
