// A manifest lists a model's tensors: their names, shapes, dtypes and roles, without their values.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "sync/tensor/tensor_view.h"

namespace weightsync {

/// A kBuffer tensor may hold infinities and may differ between ranks. A tensor from a dict or a
/// file is kUnknown. A manifest has kAdapter tensors only if the adapter is not merged.
enum class Role : uint8_t { kParameter, kBuffer, kUnknown, kAdapter };

/// One whole tensor. Tied tensors are one entry with several names.
struct TensorInfo {
  std::vector<std::string> names;
  Shape shape;
  DType dtype = DType::kF32;
  Role role = Role::kParameter;
  /// In a version's manifest, marks a tensor that is not sent, because the engine must already have
  /// these values.
  bool is_kept = false;
  /// In an engine's manifest, marks a tensor that a version may lack. It then stays as it is.
  bool is_optional = false;

  const std::string& name() const { return names.front(); }
  int64_t count() const { return element_count(shape); }
  int64_t bytes() const { return count() * size_of(dtype); }
  Digest digest(const DigestSum& sum) const { return tensor_digest(sum, dtype, shape); }
  bool operator==(const TensorInfo&) const = default;
};

using Manifest = std::vector<TensorInfo>;
int64_t total_bytes(const Manifest& manifest);
/// A digest for each tensor of a manifest.
using Digests = std::vector<Digest>;

/// A manifest of this many tensors fits into one control message.
constexpr size_t kMostTensors = 500'000;

/// Throws if there are more than kMostTensors tensors, or if a name is empty, longer than 1024
/// bytes, or used twice.
void check_names(const Manifest& manifest);

/// Maps each name to the index of its tensor.
std::map<std::string, size_t> positions_of(const Manifest& tensors);

/// Hashes the names, shapes, dtypes, roles and `is_kept` flags.
std::string manifest_hash(const Manifest& manifest);

/// Each name of a manifest with the index of its tensor, sorted by name. The manifest owns the
/// names.
using SortedNames = std::vector<std::pair<std::string_view, size_t>>;
SortedNames sorted_names(const Manifest& manifest);

/// Combines the tensors' digests into the digest of a whole version. The result depends neither on
/// the order of the tensors nor on which of them are tied. Empty digests are left out.
std::string version_digest(const SortedNames& names, const Digests& digests);
std::string version_digest(const Manifest& manifest, const Digests& digests);

Digests digests_from(const Manifest& manifest, const std::vector<DigestSum>& sums);
/// Computes the digests of the manifest's tensors from their values in `views`.
Digests digests_of(const Manifest& manifest, const std::vector<TensorView>& views);

/// Write and read digests as one block of 16 bytes each, in Base64.
std::string digests_in_base64(const Digests& digests);
Digests digests_from_base64(const std::string& text);

/// Parses a dtype. Throws if it is not supported.
DType dtype_from(const nlohmann::json& json);
/// Parses a shape. Throws if an extent is negative or the element count overflows.
Shape shape_from(const nlohmann::json& json);
/// Checks the shape of the tensor `name` as `shape_from` does.
void require_possible(const Shape& shape, const std::string& name);

void to_json(nlohmann::json& json, const Digest& digest);
void from_json(const nlohmann::json& json, Digest& digest);
void to_json(nlohmann::json& json, const TensorInfo& info);
void from_json(const nlohmann::json& json, TensorInfo& info);

}  // namespace weightsync
