#include "sync/tensor/manifest.h"

#include <unordered_set>

#include "sync/base/base64.h"
#include "sync/base/json.h"

namespace weightsync {
namespace {

bool is_possible(const Shape& shape) {
  int64_t limit = int64_t{1} << 48;  // elements
  for (const int64_t extent : shape) {
    if (extent < 0 || extent > limit) return false;
    limit /= std::max<int64_t>(extent, 1);
  }
  return true;
}

}  // namespace

NLOHMANN_JSON_SERIALIZE_ENUM(Role, {{Role::kUnknown, "unknown"},
                                    {Role::kParameter, "parameter"},
                                    {Role::kBuffer, "buffer"},
                                    {Role::kAdapter, "adapter"}})

void check_names(const Manifest& manifest) {
  constexpr size_t kLongest = 1024;
  if (manifest.size() > kMostTensors)
    throw Error(cat("a model may have ", kMostTensors, " tensors, not ", manifest.size()));
  std::unordered_set<std::string_view> seen;
  for (const TensorInfo& info : manifest) {
    for (const std::string& name : info.names) {
      if (name.empty() || name.size() > kLongest) {
        throw Error(cat("a tensor's name must have 1 to ", kLongest, " bytes, and '",
                        name.substr(0, 60), "' has ", name.size()));
      }
      if (!seen.insert(name).second)
        throw Error(Error::kMismatch, cat("two tensors are named ", name));
    }
  }
}

std::map<std::string, size_t> positions_of(const Manifest& tensors) {
  std::map<std::string, size_t> positions;
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (const std::string& name : tensors[i].names) positions[name] = i;
  }
  return positions;
}

std::string manifest_hash(const Manifest& manifest) {
  Hasher hasher;
  for (const TensorInfo& info : manifest) {
    for (const std::string& name : info.names) hasher.add(name);
    hasher.add(info.digest({})).add(static_cast<uint64_t>(info.role)).add(info.is_kept ? 1 : 0);
  }
  return hasher.hex();
}

SortedNames sorted_names(const Manifest& manifest) {
  SortedNames sorted;
  sorted.reserve(manifest.size());
  for (size_t i = 0; i < manifest.size(); ++i) {
    for (const std::string& name : manifest[i].names) sorted.emplace_back(name, i);
  }
  std::ranges::sort(sorted);
  return sorted;
}

std::string version_digest(const SortedNames& names, const Digests& digests) {
  Hasher hasher;
  for (const auto& [name, tensor] : names) {
    if (!digests[tensor].empty()) hasher.add(name).add(digests[tensor]);
  }
  return hasher.hex();
}

std::string version_digest(const Manifest& manifest, const Digests& digests) {
  return version_digest(sorted_names(manifest), digests);
}

int64_t total_bytes(const Manifest& manifest) {
  int64_t bytes = 0;
  for (const TensorInfo& info : manifest) bytes += info.bytes();
  return bytes;
}

Digests digests_from(const Manifest& manifest, const std::vector<DigestSum>& sums) {
  Digests digests(manifest.size());
  for (size_t i = 0; i < manifest.size(); ++i) digests[i] = manifest[i].digest(sums[i]);
  return digests;
}

Digests digests_of(const Manifest& manifest, const std::vector<TensorView>& views) {
  return digests_from(manifest, sum_tensors(views));
}

std::string digests_in_base64(const Digests& digests) {
  return to_base64(std::as_bytes(std::span(digests)));
}

Digests digests_from_base64(const std::string& text) {
  const std::vector<std::byte> block = from_base64(text, sizeof(Digest));
  Digests digests(block.size() / sizeof(Digest));
  std::ranges::copy(block, std::as_writable_bytes(std::span(digests)).begin());
  return digests;
}

Shape shape_from(const Json& json) {
  if (!json.is_array()) throw Error("a shape must be a list");
  if (!std::ranges::all_of(json, &Json::is_number_integer) || !is_possible(json.get<Shape>()))
    throw Error(cat(dump_json(json).substr(0, 100), " is not a possible shape"));
  return json;
}

void require_possible(const Shape& shape, const std::string& name) {
  if (!is_possible(shape))
    throw Error(cat(name, ": ", to_string(shape), " is not a possible shape"));
}

DType dtype_from(const Json& json) {
  const std::optional<DType> dtype =
      json.is_string() ? dtype_named(json.get<std::string>()) : std::nullopt;
  if (!dtype) throw Error(cat("the dtype ", dump_json(json).substr(0, 40), " is not supported"));
  return *dtype;
}

void to_json(Json& json, const Digest& digest) {
  json = digest.hex();
}

void from_json(const Json& json, Digest& digest) {
  digest = Digest::from_hex(json.get<std::string>());
}

void to_json(Json& json, const TensorInfo& info) {
  json = {{"names", info.names},
          {"shape", info.shape},
          {"dtype", name_of(info.dtype)},
          {"role", info.role}};
  if (info.is_kept) json["kept"] = true;
  if (info.is_optional) json["optional"] = true;
}

void from_json(const Json& json, TensorInfo& info) {
  info = {json.at("names").get<std::vector<std::string>>(),
          shape_from(json.at("shape")),
          dtype_from(json.at("dtype")),
          json.value("role", Role::kUnknown),
          json.value("kept", false),
          json.value("optional", false)};
  if (info.names.empty()) throw Error("a tensor has no name");
}

}  // namespace weightsync
