#include "sync/checkpoint/integrity.h"

#include "kernels/cpu/kernels.h"
#include "sync/checkpoint/safetensors.h"

namespace weightsync {
namespace {

constexpr int64_t kHashedAtOnce = 1 << 19;

Digest digest_at(const File& file, const TensorInfo& info, int64_t offset) {
  const int64_t size = size_of(info.dtype);
  std::vector<std::byte> window(std::min(kHashedAtOnce, info.bytes()));
  DigestSum sum;
  for (int64_t first = 0; first < info.count(); first += kHashedAtOnce / size) {
    const int64_t count = std::min(kHashedAtOnce / size, info.count() - first);
    file.read(std::span(window).first(count * size), offset + first * size);
    sum += cpu::digest(window.data(), info.dtype, first, count);
  }
  return info.digest(sum);
}

std::string tensors_digest_of(const File& file) {
  // Only the header is read through the mapping, and the caller has already read it once.
  const auto mapping = file.map();
  Manifest tensors;
  Digests digests;
  for (auto& [info, offset] :
       parse_safetensors({mapping->data(), static_cast<size_t>(mapping->size())})) {
    digests.push_back(digest_at(file, info, offset));
    tensors.push_back(std::move(info));
  }
  return version_digest(tensors, digests);
}

}  // namespace

FileChecksum checksum_of(std::string_view bytes) {
  return {std::ssize(bytes), cpu::digest_of_bytes(bytes).hex()};
}

FileChecksum checksum_of(const File& file) {
  return {file.size(), digest_at(file, {{}, {file.size()}, DType::kU8}, 0).hex()};
}

FileChecksum checksum_of(std::string_view header, const Manifest& tensors, const Digests& digests) {
  FileChecksum checksum = checksum_of(header);
  for (const TensorInfo& info : tensors) checksum.bytes += info.bytes();
  checksum.tensors = version_digest(tensors, digests);
  return checksum;
}

std::string change_in(const Path& file, const FileChecksum& saved, bool with_tensors) {
  try {
    if (!std::filesystem::exists(file)) return "is missing";
    const File open(file, File::kRead);
    if (open.size() != saved.bytes) {
      return cat(open.size() < saved.bytes ? "is cut short" : "has grown", ": it has ", open.size(),
                 " bytes, and was saved with ", saved.bytes);
    }
    const bool has_tensors = !saved.tensors.empty();
    int64_t hashed = saved.bytes;
    if (has_tensors) {
      uint64_t length = 0;
      open.read(std::as_writable_bytes(std::span(&length, 1)), 0);
      hashed = 8 + static_cast<int64_t>(std::min<uint64_t>(length, saved.bytes - 8));
    }
    const bool is_same =
        digest_at(open, {{}, {hashed}, DType::kU8}, 0).hex() == saved.digest &&
        (!has_tensors || !with_tensors || tensors_digest_of(open) == saved.tensors);
    return is_same ? "" : "has changed since it was saved";
  } catch (const std::exception& error) {
    return cat("cannot be read: ", error.what());
  }
}

std::vector<Damage> damage_in(const Path& checkpoint, const CheckpointMetadata& metadata,
                              const Inspection& inspection) {
  std::vector<Damage> found;
  size_t tensor_files = 0;
  for (const auto& [name, checksum] : metadata.files) {
    const bool has_tensors = !checksum.tensors.empty();
    const size_t part = tensor_files % inspection.parts;
    if (has_tensors) ++tensor_files;
    if (part != inspection.part) continue;
    const bool is_state = name.starts_with(kResumeFolder);
    const std::string change =
        change_in(checkpoint / name, checksum,
                  is_state ? inspection.with_state_tensors : inspection.with_exported_tensors);
    if (!change.empty()) found.push_back({cat(name, " ", change), is_state || has_tensors});
  }
  return found;
}

std::string vital_damage_in(const Path& checkpoint, const CheckpointMetadata& metadata) {
  for (const Damage& damage : damage_in(checkpoint, metadata)) {
    if (damage.is_vital) return damage.text;
  }
  return "";
}

}  // namespace weightsync
