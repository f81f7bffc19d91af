// Fuzzes how a worker reads a store. The input is a record, an anchor.json and the bytes of every
// other object, with a line break after each of the first two. Their checksums are filled in.
#include "kernels/cpu/kernels.h"
#include "server_side/staging/staging.h"
#include "sync/store/blocks.h"
#include "sync/store/slice_reader.h"
#include "tests/fuzz/fuzz.h"

namespace weightsync {
namespace {

std::string take_signed_line(std::string_view& input) {
  const size_t end = std::min(input.find('\n'), input.size());
  const std::string rest = cat("\",", input.substr(0, end));
  input.remove_prefix(std::min(end + 1, input.size()));
  return cat(R"({"checksum":")", cpu::digest_of_bytes(rest).hex(), rest);
}

class GivenObjects final : public ObjectStorage {
 public:
  GivenObjects(std::string index, std::string_view other)
      : ObjectStorage("input"), index_(std::move(index)), other_(other) {}

 protected:
  std::vector<std::string> list_names(const std::string& /*folder*/) override { return {}; }
  void read_object(const std::string& name, int64_t offset, int64_t most,
                   const Place& place) override {
    std::string_view bytes = name.ends_with(kAnchorFile) ? index_ : other_;
    bytes = bytes.substr(std::min<size_t>(offset, bytes.size()), most);
    std::ranges::copy(std::as_bytes(std::span(bytes)), place(std::ssize(bytes)).begin());
  }
  void write_object(const std::string& /*name*/, int64_t /*size*/, const Fill& /*fill*/) override {
    std::abort();
  }
  void remove_tree(const std::string& /*name*/) override { std::abort(); }

 private:
  std::string index_;
  std::string_view other_;
};

}  // namespace

void fuzz(std::string_view input) {
  using namespace server_side;
  const VersionRecord record = VersionRecord::parse(take_signed_line(input));
  std::string index = take_signed_line(input);
  const Store store(std::make_shared<GivenObjects>(std::move(index), input));
  Manifest slots = store.index_of(record.anchor)->tensors.manifest;
  if (total_bytes(slots) > 4 << 20) return;  // no engine's model would fit
  StoreReadRequest read{.anchor = record.anchor, .deltas = record.deltas};
  std::vector<RegionMap> maps;
  std::vector<size_t> leaders;
  for (TensorInfo& slot : slots) {
    Region region = whole_of(slot.shape);
    if (!slot.shape.empty()) region.extents.back() -= region.offsets.back() = slot.shape.back() / 3;
    maps.emplace_back(slot.shape, region);
    slot.shape = region.extents;
    read.sources.push_back(std::ssize(leaders));
    leaders.push_back(leaders.size());
  }
  for (const bool reads_anchor : {true, false}) {
    read.reads_anchor = reads_anchor;
    const auto base = WeightBuffer::allocate(slots);
    const auto buffer = WeightBuffer::allocate(slots);
    const auto staging =
        stage_on_host(slots, maps, leaders, {buffer->views(slots), buffer, base->views(slots)});
    may_refuse([&] {
      read_slices(store, read, maps, *staging);
      staging->verify(Digests(slots.size()));
    });
  }
}

}  // namespace weightsync
