#include "sync/checkpoint/safetensors.h"

#include "kernels/scalar.h"
#include "sync/base/json.h"

namespace weightsync {
namespace {

// A file counts each 4-bit float, and a tensor in memory counts the bytes that hold two of them.
Shape shape_in_memory(Shape stored, DType dtype) {
  if (dtype != DType::kF4x2) return stored;
  if (stored.empty() || stored.back() % 2 != 0)
    throw Error("its dtype is F4, which torch can hold only if the last dimension is even");
  stored.back() /= 2;
  return stored;
}

Shape shape_in_a_file(const TensorInfo& info) {
  Shape shape = info.shape;
  if (info.dtype != DType::kF4x2) return shape;
  if (shape.empty())
    throw Error(cat("safetensors cannot hold ", info.name(), ", as it is F4 with no dimensions"));
  shape.back() *= 2;
  return shape;
}

StoredTensor parse_entry(const std::string& name, const Json& entry, int64_t data_start) {
  try {
    const DType dtype = dtype_from(entry.at("dtype"));
    const TensorInfo info{
        {name}, shape_in_memory(shape_from(entry.at("shape")), dtype), dtype, Role::kUnknown};
    const Json& range = entry.at("data_offsets");
    if (range.size() != 2 || !range.at(0).is_number_unsigned() ||
        !range.at(1).is_number_unsigned() || range[0].get<uint64_t>() > (uint64_t{1} << 62) ||
        range[1].get<uint64_t>() != range[0].get<uint64_t>() + info.bytes()) {
      throw Error("its offsets do not fit its shape and dtype");
    }
    return {info, data_start + range[0].get<int64_t>()};
  } catch (const std::exception& error) {
    throw restated(error, name + ": ");
  }
}

// The JSON parser silently keeps the last of two equal keys, so the keys are counted separately.
size_t outer_keys_in(std::string_view text) {
  size_t keys = 0;
  int depth = 0;
  for_each_unquoted(text, [&](char c) {
    if (c == '{' || c == '}') depth += c == '{' ? 1 : -1;
    if (c == ':' && depth == 1) ++keys;
  });
  return keys;
}

std::pair<Json, uint64_t> header_of(std::span<const std::byte> file) {
  const std::string_view whole(reinterpret_cast<const char*>(file.data()), file.size());
  if (whole.starts_with("version https://git-lfs"))
    throw Error("it is a Git LFS pointer. Run `git lfs pull`");
  const uint64_t length = file.size() < 8 ? UINT64_MAX : scalar::read<uint64_t>(file.data(), 0);
  if (length > kLargestHeader || length > file.size() - 8)
    throw Error("it is cut short, or is not a safetensors file");
  const std::string_view text = whole.substr(8, length);
  Json header = parse_json(text, "its header");
  // The parser skips a byte order mark, and stops at a null.
  if (!header.is_object() || text.starts_with('\xef') || text.find('\0') != std::string_view::npos)
    throw Error("its header is not a JSON object");
  if (outer_keys_in(text) != header.size()) throw Error("its header has a name twice");
  const Json notes = header.value("__metadata__", Json());
  if (!notes.is_null() && !(notes.is_object() &&
                            std::all_of(notes.begin(), notes.end(), std::mem_fn(&Json::is_string))))
    throw Error("its __metadata__ holds more than strings");
  return {std::move(header), length};
}

}  // namespace

bool is_marked(std::span<const std::byte> file) {
  return header_of(file).first["__metadata__"].contains("weightsync");
}

std::vector<StoredTensor> parse_safetensors(std::span<const std::byte> file) {
  const auto [header, length] = header_of(file);
  auto end = static_cast<int64_t>(8 + length);
  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") tensors.push_back(parse_entry(name, entry, end));
  }
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.offset, tensor.info.bytes());
  });
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset != end)
      throw Error(cat(tensor.info.name(), " overlaps another tensor, or leaves a gap"));
    end += tensor.info.bytes();
    if (end > std::ssize(file)) throw Error(cat("it is cut short, within ", tensor.info.name()));
  }
  if (end != std::ssize(file)) throw Error("it has bytes after its last tensor");
  return tensors;
}

std::string lay_out_safetensors(std::vector<StoredTensor>& tensors, bool has_metadata_file) {
  Json header{{"__metadata__", {{"format", "pt"}}}};
  if (has_metadata_file) header["__metadata__"]["weightsync"] = "recorded";
  int64_t end = 0;
  for (const int64_t size : {8, 4, 2, 1}) {
    for (StoredTensor& tensor : tensors) {
      const TensorInfo& info = tensor.info;
      if (size_of(info.dtype) != size) continue;
      if (header.contains(info.name()))
        throw Error(cat("safetensors cannot hold a tensor named ", info.name()));
      tensor.offset = std::exchange(end, end + info.bytes());
      header[info.name()] = {{"dtype", name_of(info.dtype)},
                             {"shape", shape_in_a_file(info)},
                             {"data_offsets", {tensor.offset, end}}};
    }
  }
  std::string text = dump_json(header);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > kLargestHeader)
    throw Error("a safetensors header would pass the format's limit of 100 MB");
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  for (StoredTensor& tensor : tensors) tensor.offset += std::ssize(text);
  return text;
}

}  // namespace weightsync
