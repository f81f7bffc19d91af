// Lets the commands that read checkpoints take a URL, by downloading into a temporary folder.
#pragma once

#include "cli/commands.h"
#include "sync/checkpoint/listing.h"
#include "sync/store/objects.h"

namespace weightsync::cli {

StoreAccess access_to(const std::string& location, const CallOptions& access);

/// The checkpoints at a URL, which is that of a run's uploads or of one checkpoint. The temporary
/// folder has the metadata of each, and is deleted with this object.
class RemoteCheckpoints {
 public:
  RemoteCheckpoints(const std::string& url, const CallOptions& access);

  const std::string& shown() const { return objects_->shown(); }
  /// From the oldest to the newest. Their paths are in the temporary folder.
  const std::vector<FolderEntry>& entries() const { return entries_; }
  using Filter = std::function<bool(const std::string& file)>;
  /// Downloads a checkpoint's files, which are deleted when the result is destroyed.
  std::shared_ptr<void> download(const FolderEntry& entry, const Filter& is_wanted = nullptr) const;
  /// Downloads a Hugging Face folder that weightsync did not write, and returns its local path.
  Path download_foreign(const Filter& is_wanted) const;
  /// Returns the text with the URL in place of the temporary folder.
  std::string with_url(std::string text) const;

 private:
  std::shared_ptr<ObjectStorage> objects_;
  std::shared_ptr<const Path> temporary_;
  Path root_;  // stands for the URL
  std::vector<FolderEntry> entries_;
};

/// A folder that a command's argument names: the folder itself, or a download of the newest
/// checkpoint at a URL.
class LocalCheckpoint {
 public:
  enum Files : uint8_t { kAll, kExport, kConfig };
  LocalCheckpoint(const std::string& subject, const CallOptions& access, Files files);

  const Path& path() const { return path_; }
  std::string shown() const { return with_url(path_); }
  std::string with_url(const std::string& text) const { return run_ ? run_->with_url(text) : text; }
  template <typename Step>
  auto with_url_in_errors(const Step& step) const {
    try {
      return step();
    } catch (const Error& error) {
      throw Error(error.kind(), with_url(error.what()));
    }
  }

 private:
  std::optional<RemoteCheckpoints> run_;
  std::shared_ptr<void> downloaded_;
  Path path_;
};

}  // namespace weightsync::cli
