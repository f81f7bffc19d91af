#include "sync/integrity.h"

#include "kernels/cpu/kernels.h"
#include "sync/safetensors.h"

namespace weightsync {
namespace {

constexpr int64_t kWindow = 16 << 20;

std::string tensors_digest_of(Mapping& file) {
  Manifest tensors;
  std::vector<std::string> digests;
  int64_t forgotten = 0;
  for (auto& [info, offset] : parse_safetensors({file.data(), static_cast<size_t>(file.size())})) {
    const int64_t size = size_of(info.dtype);
    DigestSum sum;
    for (int64_t first = 0; first < info.count(); first += kWindow / size) {
      const int64_t at = offset + first * size;
      sum += cpu::digest(file.data() + at, info.dtype, first,
                         std::min(kWindow / size, info.count() - first));
      if (at - forgotten < kWindow) continue;
      file.forget_writes();  // and the pages that were read
      forgotten = at;
    }
    digests.push_back(info.digest(sum));
    tensors.push_back(std::move(info));
  }
  return version_digest(tensors, digests);
}

}  // namespace

Stamp stamp_of(std::string_view bytes) {
  const int64_t size = std::ssize(bytes);
  const auto* data = reinterpret_cast<const std::byte*>(bytes.data());
  return {size, tensor_digest(cpu::digest(data, DType::kU8, 0, size), DType::kU8, Shape{size})};
}

Stamp stamp_of(std::string_view header, const Manifest& tensors,
               const std::vector<std::string>& digests) {
  Stamp stamp = stamp_of(header);
  for (const TensorInfo& info : tensors) stamp.bytes += info.bytes();
  stamp.tensors = version_digest(tensors, digests);
  return stamp;
}

std::string change_in(const Path& file, const Stamp& saved, bool with_tensors) {
  try {
    if (!std::filesystem::exists(file)) return "is missing";
    const auto mapping = File(file, File::kRead).map();
    if (mapping->size() != saved.bytes) {
      return cat(mapping->size() < saved.bytes ? "is cut short" : "has grown", ": it has ",
                 mapping->size(), " bytes, and was saved with ", saved.bytes);
    }
    std::string_view bytes(reinterpret_cast<const char*>(mapping->data()), mapping->size());
    const bool has_tensors = !saved.tensors.empty() && bytes.size() >= 8;
    if (has_tensors) bytes = bytes.substr(0, 8 + scalar::read<uint64_t>(mapping->data(), 0));
    const bool is_same =
        stamp_of(bytes).digest == saved.digest &&
        (!has_tensors || !with_tensors || tensors_digest_of(*mapping) == saved.tensors);
    return is_same ? "" : "has changed since it was saved";
  } catch (const std::exception& error) {
    return cat("cannot be read: ", error.what());
  }
}

std::vector<Damage> damage_in(const Path& checkpoint, const Record& record,
                              const Inspection& inspection) {
  std::vector<Damage> found;
  size_t turn = 0;
  for (const auto& [name, stamp] : record.files) {
    const bool has_tensors = !stamp.tensors.empty();
    if ((has_tensors ? turn++ : turn) % inspection.parts != inspection.part) continue;
    const bool is_state = name.starts_with(kResumeFolder);
    const std::string change =
        change_in(checkpoint / name, stamp, is_state || inspection.with_exported_tensors);
    if (!change.empty()) found.push_back({cat(name, " ", change), is_state || has_tensors});
  }
  return found;
}

std::string vital_damage_in(const Path& checkpoint, const Record& record) {
  for (const Damage& damage : damage_in(checkpoint, record)) {
    if (damage.is_vital) return damage.text;
  }
  return "";
}

}  // namespace weightsync
