#include "cli/source.h"

#include "sync/checkpoint_folder.h"
#include "sync/engine_control.h"
#include "trainer_side/publisher.h"

namespace weightsync::cli {
namespace {

using namespace trainer_side;

Source fetch(const Address& peer, const Access& access) {
  const Control control = engine_control(peer, access.token);
  const Deadline deadline = after(access.timeout);
  const Json offer = control("lend", Json::object(), deadline);
  const Manifest tensors = engine_in(control("slots", nullptr, deadline), "").tensors;
  int64_t size = 0;
  for (const TensorInfo& info : tensors) size = align_up(size + info.bytes());
  const std::shared_ptr<Memory> memory = Mapping::anonymous(size);

  Socket socket = Socket::dial_tcp(peer.host, offer.at("port"), offer.at("key"), deadline);
  std::vector<TensorView> views;
  auto receiving = beside([&] {
    std::byte* at = memory->data();
    for (const TensorInfo& info : tensors) {
      socket.receive({at, static_cast<size_t>(info.bytes())}, deadline);
      views.push_back(TensorView::contiguous(at, info.dtype, info.shape));
      at += align_up(info.bytes());
    }
  });
  Json sent;
  try {
    sent =
        control("send", {{"key", offer["key"]}, {"timeout", callee_timeout(deadline)}}, deadline);
  } catch (const std::exception&) {
    socket.shut_down();
    throw;
  }
  receiving.get();

  Source source{.step = sent.at("version"), .memory = memory};
  const std::vector<std::string> digests = digests_of(tensors, views);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::string committed = sent.at("digests").at(i);
    if (committed.empty()) continue;  // an adapter that is idle
    if (committed != digests[i])
      throw Error(
          cat(tensors[i].name(), " has changed since it was committed there, or on the way"));
    source.tensors.push_back(tensors[i]);
    source.views.push_back(views[i]);
  }
  return source;
}

}  // namespace

Source source_in(const Path& folder) {
  const auto files = std::make_shared<CheckpointFolder>(folder);
  const std::optional<Record>& record = files->record;
  if (record && record->exported != "model") {
    throw Error(
        Error::kCheckpoint,
        cat(folder.string(),
            record->exported == "adapter"
                ? " holds an adapter, not a whole model. Push its base, with --adapter"
                : " was saved with export=\"" + record->exported + "\", and holds no whole model"));
  }
  const std::vector<std::string> damage =
      record ? files->damage(digests_of(files->tensors, files->views)) : std::vector<std::string>();
  if (!damage.empty()) {
    throw Error(Error::kCheckpoint,
                cat(folder.string(), " is damaged, and was not pushed: ", damage.front(),
                    ". `weightsync verify` lists every such tensor"));
  }
  return {record ? record->step : 0, files->tensors, files->views, files};
}

Source source_at(const Address& peer, const Access& access) {
  try {
    return fetch(peer, access);
  } catch (const std::exception& error) {
    throw restated(error, cat("cannot take the weights of ", peer.url(), ": "), Error::kEngine);
  }
}

Report push_to(const Source& source, const Json& slots, PublisherOptions options) {
  // The tensors go under the names by which the engine would load them.
  Manifest tensors = source.tensors;
  Model model;
  for (const size_t i : apply_load_rules(tensors, slots.at("slots"), load_rules_in(slots))) {
    if (tensors[i].role != Role::kAdapter) tensors[i].role = Role::kUnknown;
    model.tensors.push_back({{.info = tensors[i], .view = source.views[i]}});
  }
  const Describe describe = [&] { return Model(model); };
  options.is_push = true;
  Publisher publisher(std::make_shared<Alone>(), describe, std::move(options));
  const auto update = publisher.publish(describe, source.step, false);
  publisher.close(false);
  return update->wait(Update::kUntilAll, Clock::now()).value_or(Report());
}

}  // namespace weightsync::cli
