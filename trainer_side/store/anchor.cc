#include "trainer_side/store/anchor.h"

#include "sync/checkpoint/integrity.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kLargestAnchorFile = 5'000'000'000;

int64_t size_of_file(const HfExport::WeightFile& file) {
  int64_t size = std::ssize(file.header);
  for (const StoredTensor& stored : file.tensors) size += stored.info.bytes();
  return size;
}

// Returns the rank that writes each file. Only rank 0 has the tensors that were copied from a
// folder. Any other file goes to the rank that has the fewest bytes so far.
std::vector<int> writers_of(const HfExport& exported, int ranks) {
  std::vector<int64_t> loads(ranks);
  std::vector<int> writers;
  for (const HfExport::WeightFile& file : exported.files()) {
    const bool has_copies =
        std::ranges::any_of(file.indices, [&](size_t i) { return !exported.target_of(i); });
    writers.push_back(
        has_copies ? 0 : static_cast<int>(std::ranges::min_element(loads) - loads.begin()));
    loads[writers.back()] += size_of_file(file);
  }
  return writers;
}

void fill_window(ShardExchange& exchange, const HfExport& exported,
                 const HfExport::WeightFile& file, int64_t offset, std::span<std::byte> into) {
  const int64_t end = offset + std::ssize(into);
  const auto header = std::as_bytes(std::span(file.header));
  if (offset < std::ssize(header))
    std::copy(header.begin() + offset, header.begin() + std::min(end, std::ssize(header)),
              into.begin());
  std::vector<TensorByteRange> wanted;
  std::vector<std::byte*> places;
  for (size_t i = 0; i < file.tensors.size(); ++i) {
    const auto& [info, start] = file.tensors[i];
    const int64_t from = std::max(start, offset);
    const int64_t size = std::min(start + info.bytes(), end) - from;
    if (size <= 0) continue;
    std::byte* place = into.data() + (from - offset);
    if (const std::optional<size_t> target = exported.target_of(file.indices[i])) {
      wanted.push_back({*target, from - start, size});
      places.push_back(place);
    } else {
      std::copy_n(exported.copied_data(file.indices[i]) + (from - start), size, place);
    }
  }
  exchange.fetch_values(wanted, places);
}

AnchorIndex index_for(const HfExport& exported, const HeldVersion& held, const Sidecars& sidecars,
                      const SharedConfig& config) {
  AnchorIndex index{.tensors = {.manifest = held.manifest(),
                                .conversions = held.tensors->conversions,
                                .config = config},
                    .adapter = adapter_for_loader(sidecars)};
  index.places.resize(held.manifest().size());
  for (const HfExport::WeightFile& file : exported.files()) {
    for (size_t i = 0; i < file.tensors.size(); ++i) {
      if (const std::optional<size_t> target = exported.target_of(file.indices[i]))
        index.places[*target] = {index.files.size(), file.tensors[i].offset};
    }
    index.files.push_back(file.name);
  }
  return index;
}

// Returns the files other than the weights. With weightsync.json, the anchor is also a checkpoint.
std::map<std::string, std::string> small_files(const HfExport& exported, const HeldVersion& held,
                                               const VersionRecord& record,
                                               const Sidecars& sidecars,
                                               const SharedConfig& config) {
  CheckpointMetadata metadata{.step = record.version.step,
                              .version_id = record.version.id(),
                              .run = record.version.incarnation,
                              .time = unix_milliseconds(),
                              .name = record.key};
  exported.describe_in(metadata);
  std::map<std::string, std::string> files = exported.index();
  files.insert(sidecars.files.begin(), sidecars.files.end());
  files[kAnchorFile] = index_for(exported, held, sidecars, config).text();
  for (const auto& [name, bytes] : files) metadata.files[name] = checksum_of(bytes);
  files[kMetadataFile] = metadata.text();
  return files;
}

}  // namespace

int64_t write_anchor(SocketGroup& socket_group, ShardExchange& exchange, ObjectStorage& objects,
                     const HeldVersion& held, const VersionRecord& record, const Sidecars& sidecars,
                     const SharedConfig& config) {
  const int64_t share = BlockGrid(held.manifest()).bytes() / socket_group.size() + 1;
  const HfExport exported =
      HfExport::on_all_ranks(socket_group, held, sidecars, std::min(share, kLargestAnchorFile));
  const std::vector<int> writers = writers_of(exported, socket_group.size());
  int64_t bytes = 0;
  socket_group.run_on_all([&] {
    std::vector<std::pair<std::string, std::string>> small;
    if (socket_group.rank() == 0)
      std::ranges::move(small_files(exported, held, record, sidecars, config),
                        std::back_inserter(small));
    in_parallel_requests(small.size(), [&](size_t i) {
      objects.write(path_in_anchor(record.key, small[i].first), small[i].second);
    });
    for (const auto& [name, text] : small) bytes += std::ssize(text);
    for (size_t i = 0; i < writers.size(); ++i) {
      if (writers[i] != socket_group.rank()) continue;
      const HfExport::WeightFile& file = exported.files()[i];
      objects.write(
          path_in_anchor(record.key, file.name), size_of_file(file),
          std::bind_front(fill_window, std::ref(exchange), std::cref(exported), std::cref(file)));
      bytes += size_of_file(file);
    }
  });
  socket_group.sum({&bytes, 1});
  return bytes;
}

}  // namespace weightsync::trainer_side
