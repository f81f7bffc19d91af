#include "sync/store/download.h"

#include <cstring>

#include "sync/base/progress.h"
#include "sync/checkpoint/metadata.h"
#include "sync/checkpoint/safetensors.h"

namespace weightsync {
namespace {

constexpr int64_t kDownloadRequest = 16 << 20;
constexpr int64_t kUsualHeader = 64 << 10;

std::string within(const std::string& folder, const std::string& name) {
  return folder.empty() || name.empty() ? folder + name : cat(folder, "/", name);
}

// Creates an empty local file for each file that exists, and returns those with their sizes. It
// lists, because credentials that are limited to a prefix may not ask for a missing object.
std::vector<FileSizes::value_type> create_present(ObjectStorage& objects, const std::string& folder,
                                                  const FileSizes& files, const Path& into) {
  std::map<Path, std::vector<std::string>> listed;
  std::vector<FileSizes::value_type> present;
  for (const auto& [name, size] : files) {
    if (!stays_inside(name)) throw Error(cat(name, " lies outside the folder"));
    const Path path = name;
    const auto [names, is_new] = listed.try_emplace(path.parent_path());
    if (is_new) names->second = objects.list(within(folder, path.parent_path()));
    const bool is_hidden = path.filename().native().starts_with('.');  // and so not listed
    if (!is_hidden && !std::ranges::binary_search(names->second, path.filename().native()))
      continue;
    std::filesystem::create_directories((into / path).parent_path());
    std::filesystem::remove(into / path);
    const File created(into / path, File::kCreate);
    present.emplace_back(name, size);
  }
  return present;
}

}  // namespace

void download_files(ObjectStorage& objects, const std::string& folder, const FileSizes& files,
                    const Path& into, bool shows_progress) {
  std::optional<Progress> progress;
  if (shows_progress) progress.emplace("Downloading " + within(objects.shown(), folder));
  std::vector<std::pair<std::string, int64_t>> requests;  // a name and an offset
  for (const auto& [name, size] : create_present(objects, folder, files, into)) {
    for (int64_t offset = 0; offset <= size.value_or(0); offset += kDownloadRequest)
      requests.emplace_back(name, offset);
  }
  std::atomic<size_t> done = 0;
  in_parallel_requests(requests.size(), [&](size_t i) {
    const auto& [name, offset] = requests[i];
    File file(into / name, File::kWrite);
    for (int64_t at = offset;; at += kDownloadRequest) {
      const std::string bytes = objects.read_some(within(folder, name), at, kDownloadRequest);
      file.write(std::as_bytes(std::span(bytes)), at);
      if (files.at(name) || std::ssize(bytes) < kDownloadRequest) break;
    }
    if (progress) progress->set(static_cast<double>(++done) / static_cast<double>(requests.size()));
  });
}

void download_headers(ObjectStorage& objects, const std::string& folder, const FileSizes& files,
                      const Path& into) {
  const auto present = create_present(objects, folder, files, into);
  in_parallel_requests(present.size(), [&](size_t i) {
    const auto& [name, size] = present[i];
    std::string header = objects.read_some(within(folder, name), 0, kUsualHeader);
    uint64_t length = 0;
    std::memcpy(&length, header.data(), std::min(sizeof length, header.size()));
    const auto end = static_cast<int64_t>(std::min(length, kLargestHeader) + sizeof length);
    if (end > std::ssize(header)) header = objects.read_some(within(folder, name), 0, end);
    File(into / name, File::kWrite).write(std::as_bytes(std::span(header)), 0);
    std::filesystem::resize_file(into / name, size.value());
  });
}

}  // namespace weightsync
