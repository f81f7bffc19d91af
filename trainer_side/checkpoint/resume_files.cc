#include "trainer_side/checkpoint/resume_files.h"

#include "kernels/cpu/kernels.h"
#include "sync/checkpoint/integrity.h"

namespace weightsync::trainer_side {
namespace {

std::vector<StoredTensor> unplaced(const Manifest& tensors) {
  std::vector<StoredTensor> stored;
  stored.reserve(tensors.size());
  for (const TensorInfo& info : tensors) stored.push_back({info});
  return stored;
}

// Only the capture kernel checks values, so this copies the view through a buffer that fits in
// cache.
bool has_nan(const TensorView& view) {
  constexpr int64_t kBlockElements = 1 << 13;
  std::vector<std::byte> scratch(kBlockElements * size_of(view.dtype));
  for (int64_t first = 0; first < view.count(); first += kBlockElements) {
    const Run run{view.data + first * size_of(view.dtype),
                  view.dtype,
                  scratch.data(),
                  view.dtype,
                  first,
                  std::min(kBlockElements, view.count() - first),
                  true};
    if (cpu::capture(run, nullptr).has_nan()) return true;
  }
  return false;
}

FileChecksum checksum_of_file(const ResumeFile& file) {
  if (file.hardlink) return *file.hardlink;
  if (file.tensors.empty()) return checksum_of(file.text);
  for (size_t i = 0; file.refuses_nan && i < file.views.size(); ++i) {
    if (has_nan(file.views[i]))
      throw Error(Error::kNonFinite, cat(file.tensors[i].name(), " holds NaN"));
  }
  return checksum_for(file.tensors, digests_of(file.tensors, file.views));
}

void write_tensors(ShardWriter& shard_writer, const std::string& name, const ResumeFile& file) {
  std::vector<StoredTensor> stored = unplaced(file.tensors);
  const std::string header = lay_out_safetensors(stored);
  shard_writer.write(name, ShardWriter::kOwn, std::as_bytes(std::span(header)), 0);
  for (size_t i = 0; i < stored.size(); ++i) {
    const std::span bytes(file.views[i].data, stored[i].info.bytes());
    shard_writer.write(name, ShardWriter::kOwn, bytes, stored[i].offset);
  }
}

}  // namespace

FileChecksum checksum_for(const Manifest& tensors, const Digests& digests) {
  std::vector<StoredTensor> stored = unplaced(tensors);
  return checksum_of(lay_out_safetensors(stored), tensors, digests);
}

int64_t ResumeFiles::bytes() const {
  int64_t total = 0;
  for (const ResumeFile& file : files) {
    for (const TensorInfo& info : file.tensors) total += info.bytes();
  }
  return total;
}

FileChecksums ResumeFiles::file_checksums() const {
  FileChecksums all;
  for (const ResumeFile& file : files) all[kResumeFolder + file.name] = checksum_of_file(file);
  return all;
}

void ResumeFiles::write(ShardWriter& shard_writer) const {
  for (const ResumeFile& file : files) {
    const std::string name = kResumeFolder + file.name;
    const std::optional<Path> hardlink =
        file.hardlink ? hardlinks->find(*file.hardlink) : std::nullopt;
    if (hardlink && shard_writer.link(*hardlink, name)) continue;
    if (file.tensors.empty()) {
      shard_writer.write(name, ShardWriter::kOwn, std::as_bytes(std::span(file.text)), 0);
    } else if (!file.views.empty()) {
      write_tensors(shard_writer, name, file);
    } else if (hardlink) {
      const auto mapping = File(*hardlink, File::kRead).map();
      shard_writer.write(name, ShardWriter::kOwn,
                         {mapping->data(), static_cast<size_t>(mapping->size())}, 0);
    } else {
      throw Error(cat("the file that ", name, " was to share is damaged or gone. The next save ",
                      "writes it anew"));
    }
  }
}

}  // namespace weightsync::trainer_side
