// Copies a checkpoint's files from a URL into a folder on this host.
#pragma once

#include <map>
#include <optional>

#include "sync/base/file.h"
#include "sync/store/objects.h"

namespace weightsync {

/// The size that each file should have, if it is known, by the file's name.
using FileSizes = std::map<std::string, std::optional<int64_t>>;

/// Downloads files from `folder`. A file that is missing or has another size arrives as it is, so
/// that the caller's check of the checkpoint finds it. `shows_progress` draws a progress line on a
/// terminal.
void download_files(ObjectStorage& objects, const std::string& folder, const FileSizes& files,
                    const Path& into, bool shows_progress);

/// Likewise, but of each safetensors file it downloads only the header. The rest is a hole.
void download_headers(ObjectStorage& objects, const std::string& folder, const FileSizes& files,
                      const Path& into);

}  // namespace weightsync
