#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "sync/tensor/tensor_view.h"

namespace weightsync {

/// A buffer may hold infinities and differ between ranks. In a dict or a file, the role is unknown.
/// An adapter's tensors are in a manifest only if they are not merged.
enum class Role : uint8_t { kParameter, kBuffer, kUnknown, kAdapter };

/// One whole tensor. Tied tensors are one entry with several names.
struct TensorInfo {
  std::vector<std::string> names;
  Shape shape;
  DType dtype = DType::kF32;
  Role role = Role::kParameter;
  /// Of a version: it does not travel, as the engine must have these values already.
  bool is_kept = false;

  const std::string& name() const { return names.front(); }
  int64_t count() const { return element_count(shape); }
  int64_t bytes() const { return count() * size_of(dtype); }
  std::string digest(const DigestSum& sum) const { return tensor_digest(sum, dtype, shape); }
  bool operator==(const TensorInfo&) const = default;
};

using Manifest = std::vector<TensorInfo>;

/// As many fit into a control message.
constexpr size_t kMostTensors = 500'000;

/// Refuses more tensors than that, and a name that is empty, longer than 1024 bytes, or used twice.
void check_names(const Manifest& manifest);

/// For each name, the index of its tensor.
std::map<std::string, size_t> positions_of(const Manifest& tensors);

/// Of the names, shapes, dtypes and roles, and of what is kept.
std::string manifest_hash(const Manifest& manifest);

/// Of a whole version, from its tensors' digests. Their order and their tying make no difference.
std::string version_digest(const Manifest& manifest, const std::vector<std::string>& digests);

std::vector<std::string> digests_from(const Manifest& manifest, const std::vector<DigestSum>& sums);
/// Hashes `views`, which hold the manifest's tensors, anew.
std::vector<std::string> digests_of(const Manifest& manifest, const std::vector<TensorView>& views);

/// These two refuse what no tensor can have, such as an extent that is negative or overflows.
DType dtype_from(const nlohmann::json& json);
Shape shape_from(const nlohmann::json& json);
/// The same check, of the tensor `name`.
void require_possible(const Shape& shape, const std::string& name);

void to_json(nlohmann::json& json, const TensorInfo& info);
void from_json(const nlohmann::json& json, TensorInfo& info);

}  // namespace weightsync
