#include "tests/fuzz/fuzz.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  weightsync::may_refuse([&] { weightsync::fuzz({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
