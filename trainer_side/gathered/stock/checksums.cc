#include "trainer_side/gathered/stock/checksums.h"

#include "kernels/cpu/kernels.h"
#include "sync/base/sha256.h"

namespace weightsync::trainer_side::stock {
namespace {

// Returns the name of a sample that the engine holds with other values, or null. vLLM's keys look
// like "dp0:pp0:pcp0:tp0:model.norm.weight".
const std::string* first_stale(const Checksums& found, const Samples& samples) {
  for (const auto& [key, checksum] : found) {
    const auto sample = samples.find(key.substr(key.rfind(':') + 1));
    if (sample != samples.end() && std::ranges::count(sample->second, checksum) == 0)
      return &sample->first;
  }
  return nullptr;
}

// On a CPU, vLLM moves its linear weights to where its checksums do not cover them.
bool hides_weights(const Checksums& found) {
  const std::string of_nothing = sha256({});
  return std::ranges::any_of(found, [&](const auto& pair) { return pair.second == of_nothing; });
}

}  // namespace

bool is_worth_sampling(const TensorInfo& info) {
  return info.shape.size() == 1 && is_castable(info.dtype) &&
         (info.name().ends_with("layernorm.weight") || info.name().ends_with("model.norm.weight"));
}

void add_sample(Samples& samples, const TensorInfo& info, std::span<std::byte> bytes) {
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    std::vector<std::byte> cast(info.count() * size_of(dtype));
    cpu::capture({bytes.data(), info.dtype, cast.data(), dtype, 0, info.count()}, nullptr);
    samples[info.name()].push_back(sha256(cast));
  }
}

void ChecksumCheck::before(const Server& server, Deadline deadline) {
  if (is_due_ && found_.empty()) found_ = server.checksums(deadline);
  is_due_ = is_due_ && !found_.empty();
}

void ChecksumCheck::after(const Server& server, const std::string& digest, const Samples& samples,
                          Deadline deadline) {
  if (!is_due_ || digest == digest_) return;
  const Checksums found = server.checksums(deadline);
  const bool is_second = !digest_.empty();
  if (found == found_) {
    const char* fault =
        "it answered that it had loaded the version, but its checksums are as before";
    if (const std::string* name = first_stale(found, samples))
      throw Error(cat(fault, ", and ", *name, " is not the trainer's"));
    // Quantising may round a small step away.
    if (is_second && !hides_weights(found) && server.served().is_quantised != true)
      throw Error(fault);
  }
  is_due_ = found == found_ && !is_second;
  found_ = found;
  digest_ = digest;
}

}  // namespace weightsync::trainer_side::stock
