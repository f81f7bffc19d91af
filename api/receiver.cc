#include "server_side/receiver.h"

#include "api/placed.h"

namespace weightsync {
namespace {

server_side::EngineModel declare(const std::vector<Slot>& slots) {
  const Placed placed(slots);
  return {.slot_regions = placed.slot_regions,
          .hooks = {.locate = [views = server_side::share_views(placed.views)](
                                  bool /*is_paused*/) { return views; }},
          .is_user_placed = true};
}

std::optional<int64_t> step_of(const std::optional<Version>& version) {
  return version ? std::optional(version->step) : std::nullopt;
}

std::optional<std::string> id_of(const std::optional<Version>& version) {
  return version ? std::optional(version->id()) : std::nullopt;
}

}  // namespace

Receiver::Receiver(const std::vector<Slot>& slots, const ReceiverOptions& options)
    : core_(std::make_shared<server_side::Receiver>([&] { return declare(slots); }, options)) {}

Receiver::~Receiver() = default;

std::string Receiver::url() const {
  return core_->url();
}

std::optional<int64_t> Receiver::version() const {
  return step_of(core_->version());
}

std::optional<std::string> Receiver::version_id() const {
  return id_of(core_->version());
}

Pin Receiver::pin() {
  std::unique_ptr<server_side::Pin> held = core_->pin();
  Pin pin;
  pin.version_ = step_of(held->version());
  pin.version_id_ = id_of(held->version());
  pin.held_ = std::move(held);
  return pin;
}

bool Receiver::staged() const {
  return core_->staged();
}

bool Receiver::commit() {
  return core_->commit();
}

int64_t Receiver::rollback() {
  return core_->rollback();
}

void Receiver::release() {
  core_->release();
}

void Receiver::close() {
  core_->close();
}

}  // namespace weightsync
