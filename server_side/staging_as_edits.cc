#include "server_side/staging.h"

namespace weightsync::server_side {
namespace {

class EditStaging final : public Staging {
 public:
  EditStaging(const Manifest& slots, std::span<const Cut> cuts, std::vector<size_t> leaders,
              std::vector<TensorView> base)
      : Staging(slots, std::move(leaders), {}),
        cuts_(cuts),
        base_(std::move(base)),
        edits_(std::make_shared<Edits>(slots)) {}

  bool adopt(const Chunk& /*chunk*/, const std::shared_ptr<Loan>& /*loan*/) override {
    return false;
  }
  std::byte* claim(const Chunk& chunk) override {
    arrivals().record(chunk);
    return edits_->add_values(chunk);
  }
  void landed(const Chunk& /*chunk*/) override {}
  std::byte* claim_delta(const Chunk& chunk, int64_t coded_size) override {
    arrivals().record(chunk);
    return edits_->add_delta(chunk, coded_size);
  }

 protected:
  void complete(Staged& staged) override {
    edits_->follow(arrivals().leaders());
    staged = {.sums = edits_->preview(slots(), cuts_, base_), .edits = edits_};
  }

 private:
  std::span<const Cut> cuts_;
  std::vector<TensorView> base_;
  std::shared_ptr<Edits> edits_;
};

}  // namespace

std::unique_ptr<Staging> stage_as_edits(const Manifest& slots, std::span<const Cut> cuts,
                                        std::vector<size_t> leaders, std::vector<TensorView> base) {
  return std::make_unique<EditStaging>(slots, cuts, std::move(leaders), std::move(base));
}

}  // namespace weightsync::server_side
