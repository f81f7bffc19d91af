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

// It takes the view through a buffer that stays in cache, as only a capture looks at the values.
bool has_nan(const TensorView& view) {
  constexpr int64_t kStretch = 1 << 13;
  std::vector<std::byte> scratch(kStretch * size_of(view.dtype));
  for (int64_t first = 0; first < view.count(); first += kStretch) {
    const Run run{
        view.data + first * size_of(view.dtype),  view.dtype, scratch.data(), view.dtype, first,
        std::min(kStretch, view.count() - first), true};
    if (cpu::capture(run, nullptr).has_nan()) return true;
  }
  return false;
}

Stamp stamp_of_file(const StateFile& file) {
  if (file.twin) return *file.twin;
  if (file.tensors.empty()) return stamp_of(file.text);
  for (size_t i = 0; file.refuses_nan && i < file.views.size(); ++i) {
    if (has_nan(file.views[i]))
      throw Error(Error::kNonFinite, cat(file.tensors[i].name(), " holds NaN"));
  }
  return stamp_for(file.tensors, digests_of(file.tensors, file.views));
}

void write_tensors(Scribe& scribe, const std::string& name, const StateFile& file) {
  std::vector<StoredTensor> stored = unplaced(file.tensors);
  const std::string header = lay_out_safetensors(stored);
  scribe.write(name, Scribe::kOwn, std::as_bytes(std::span(header)), 0);
  for (size_t i = 0; i < stored.size(); ++i) {
    const std::span bytes(file.views[i].data, stored[i].info.bytes());
    scribe.write(name, Scribe::kOwn, bytes, stored[i].offset);
  }
}

}  // namespace

Stamp stamp_for(const Manifest& tensors, const std::vector<std::string>& digests) {
  std::vector<StoredTensor> stored = unplaced(tensors);
  return stamp_of(lay_out_safetensors(stored), tensors, digests);
}

int64_t StateFiles::bytes() const {
  int64_t total = 0;
  for (const StateFile& file : files) {
    for (const TensorInfo& info : file.tensors) total += info.bytes();
  }
  return total;
}

Stamps StateFiles::stamps() const {
  Stamps all;
  for (const StateFile& file : files) all[kResumeFolder + file.name] = stamp_of_file(file);
  return all;
}

void StateFiles::write(Scribe& scribe) const {
  for (const StateFile& file : files) {
    const std::string name = kResumeFolder + file.name;
    const std::optional<Path> twin = file.twin ? twins->find(*file.twin) : std::nullopt;
    if (twin && scribe.link(*twin, name)) continue;
    if (file.tensors.empty()) {
      scribe.write(name, Scribe::kOwn, std::as_bytes(std::span(file.text)), 0);
    } else if (!file.views.empty()) {
      write_tensors(scribe, name, file);
    } else if (twin) {
      const auto mapping = File(*twin, File::kRead).map();
      scribe.write(name, Scribe::kOwn, {mapping->data(), static_cast<size_t>(mapping->size())}, 0);
    } else {
      throw Error(cat("the file that ", name, " was to share is damaged or gone. The next save ",
                      "writes it anew"));
    }
  }
}

}  // namespace weightsync::trainer_side
