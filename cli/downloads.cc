#include "cli/downloads.h"

#include "cli/stores.h"
#include "sync/checkpoint/reader.h"
#include "sync/store/download.h"

namespace weightsync::cli {
namespace {

std::shared_ptr<const Path> new_temporary_folder() {
  std::string name = std::filesystem::temp_directory_path() / "weightsync-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw system_failure("cannot make ", name);
  return {new Path(name), [](const Path* made) {
            std::error_code left;
            std::filesystem::remove_all(*made, left);
            delete made;
          }};
}

// An upload has no link `latest`.
std::string without_latest(std::string url) {
  while (url.ends_with('/') && !url.ends_with("://")) url.pop_back();
  const std::string latest = cat("/", kLatest);
  return url.ends_with(latest) ? url.substr(0, url.size() - latest.size()) : url;
}

}  // namespace

StoreAccess access_to(const std::string& location, const CallOptions& access) {
  return {.location = location, .program = {python_script(), "objects"}, .timeout = access.timeout};
}

RemoteCheckpoints::RemoteCheckpoints(const std::string& url, const CallOptions& access)
    : objects_(objects_at(access_to(without_latest(url), access))),
      temporary_(new_temporary_folder()) {
  const Path last = Path(shown()).filename();
  root_ = *temporary_ / (stays_inside(last) ? last : "run");
  std::filesystem::create_directory(root_);
  objects_->require_bucket();
  std::vector<std::string> folders = objects_->list("");
  if (is_store_listing(folders)) refuse_store(Store(objects_));
  const bool is_one = std::ranges::binary_search(folders, std::string(kMetadataFile));
  if (is_one) folders = {""};
  in_parallel_requests(folders.size(), [&](size_t i) {
    if (!is_one && !stays_inside(folders[i])) return;
    download_files(*objects_, folders[i], {{kMetadataFile, std::nullopt}}, root_ / folders[i],
                   false);
  });
  entries_ = is_one ? std::vector{read_entry(root_)} : list_checkpoints(root_);
}

std::shared_ptr<void> RemoteCheckpoints::download(const FolderEntry& entry,
                                                  const Filter& is_wanted) const {
  FileSizes files;
  for (const auto& [name, checksum] : entry.metadata.value().files) {
    if (!is_wanted || is_wanted(name)) files[name] = checksum.bytes;
  }
  download_files(*objects_, entry.path == root_ ? "" : entry.name, files, entry.path, true);
  return {nullptr, [files, folder = entry.path](void* /*unused*/) {
            std::error_code left;
            for (const auto& [name, size] : files) std::filesystem::remove(folder / name, left);
          }};
}

Path RemoteCheckpoints::download_foreign(const Filter& is_wanted) const {
  FileSizes files;
  for (const std::string& name : objects_->list("")) {
    const bool is_read =
        name == kConfigFile || name.ends_with(kSingleSuffix) || name.ends_with(kIndexSuffix);
    if (is_read && is_wanted(name)) files[name] = std::nullopt;
  }
  if (files.empty()) throw Error(Error::kCheckpoint, cat(shown(), " holds no checkpoint"));
  download_files(*objects_, "", files, root_, true);
  return root_;
}

std::string RemoteCheckpoints::with_url(std::string text) const {
  const std::string& local = root_.native();
  for (size_t at = 0; (at = text.find(local, at)) != std::string::npos; at += shown().size())
    text.replace(at, local.size(), shown());
  return text;
}

LocalCheckpoint::LocalCheckpoint(const std::string& subject, const CallOptions& access, Files files)
    : path_(subject) {
  if (is_store_folder(subject)) refuse_store(Store(folder_objects(subject)));
  if (!is_storage_url(subject)) return;
  const auto is_wanted = [files](const std::string& name) {
    return files == kConfig ? name == kConfigFile
                            : files == kAll || !name.starts_with(kResumeFolder);
  };
  const std::vector<FolderEntry>& entries = run_.emplace(subject, access).entries();
  if (entries.empty()) {
    path_ = run_->download_foreign(is_wanted);
    return;
  }
  const FolderEntry* newest = newest_of(entries);
  if (newest == nullptr) throw Error(Error::kCheckpoint, with_url(entries.back().fault));
  downloaded_ = run_->download(*newest, is_wanted);
  path_ = newest->path;
}

}  // namespace weightsync::cli
