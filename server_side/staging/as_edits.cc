// Staging that holds a version as edits, and writes nothing until the commit.
#include "server_side/staging/staging.h"

namespace weightsync::server_side {
namespace {

class EditStaging final : public Staging {
 public:
  EditStaging(const Manifest& slots, std::vector<size_t> leaders, std::vector<TensorView> base,
              MakeEdits make)
      : Staging(slots, std::move(leaders), {.base = std::move(base)}), make_(std::move(make)) {}

  bool adopt(const Chunk& /*chunk*/, const std::shared_ptr<MappedSnapshot>& /*mapped*/) override {
    return false;
  }
  std::byte* reserve(const Chunk& chunk) override {
    received().record(chunk);
    return edits().add_values(chunk);
  }
  void mark_written(const Chunk& /*chunk*/) override {}

 protected:
  void complete(Staged& staged) override {
    edits().copy_to_followers(received().leaders());
    const std::shared_ptr<Edits> made = make_(edits().take());
    staged = {.sums = made->preview(base()), .edits = made};
  }

 private:
  MakeEdits make_;
};

}  // namespace

std::unique_ptr<Staging> stage_as_edits(const Manifest& slots, std::vector<size_t> leaders,
                                        std::vector<TensorView> base, MakeEdits make) {
  return std::make_unique<EditStaging>(slots, std::move(leaders), std::move(base), std::move(make));
}

}  // namespace weightsync::server_side
