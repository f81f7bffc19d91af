#include "cli/source.h"

#include <regex>

#include "sync/base/progress.h"
#include "sync/checkpoint/reader.h"
#include "sync/engines/engine_control.h"
#include "sync/model/load_rules.h"
#include "trainer_side/publisher.h"

namespace weightsync::cli {
namespace {

using namespace trainer_side;

Source fetch(const Address& peer, const CallOptions& access) {
  const Source downloaded =
      download_from_peer(peer, access, [](size_t /*tensor*/) { return true; });
  const Manifest& tensors = downloaded.tensors;
  const std::vector<TensorView>& views = downloaded.views;
  Source source{.step = downloaded.step, .memory = downloaded.memory, .config = downloaded.config};
  const Digests digests = digests_of(tensors, views);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Digest& committed = downloaded.committed_digests.at(i);
    if (committed.empty()) continue;  // an adapter that is idle
    if (committed != digests[i])
      throw Error(
          cat(tensors[i].name(), " has changed since it was committed there, or on the way"));
    source.tensors.push_back(tensors[i]);
    source.views.push_back(views[i]);
  }
  return source;
}

Report publish_once(const Model& model, const Source& source, PublisherOptions options) {
  const ModelSource describe = [&] { return Model(model); };
  options.is_push = true;
  try {
    Publisher publisher(std::make_shared<SingleRankGroup>(), describe, std::move(options));
    const auto update = publisher.publish(describe, source.step, false);
    publisher.close(false);
    return update->wait(Update::kUntilAll, Clock::now()).value_or(Report());
  } catch (const Error& error) {
    // The publisher's errors call the sending side "the trainer", so reword them.
    throw Error(error.kind(),
                std::regex_replace(error.what(), std::regex("(in|what) the trainer"),
                                   source.is_folder ? "$1 the folder" : "$1 the source"));
  }
}

}  // namespace

Source download_from_peer(const Address& peer, const CallOptions& access,
                          const std::function<bool(size_t)>& is_wanted) {
  Progress progress("Fetching from " + peer.url());
  const Control control = inspection_control(peer, access.token);
  const Deadline deadline = after(access.timeout);
  PeerDownload download = ask(control, calls::kOfferDownload, {}, deadline);
  const SlotsAnswer slots = ask(control, calls::kSlots, {}, deadline);
  Source source{.tensors = slots.tensors, .config = slots.config};
  const Manifest& tensors = source.tensors;
  std::vector<int64_t> offsets;
  std::set<size_t>& without = download.without;
  int64_t size = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!is_wanted(i)) without.insert(i);
    offsets.push_back(size);
    if (!without.contains(i)) size = align_up(size + tensors[i].bytes());
  }
  const std::shared_ptr<Memory> memory = Mapping::anonymous(size + 1);
  source.memory = memory;

  Socket socket = Socket::dial_tcp(download.host.empty() ? peer.host : download.host, download.port,
                                   download.key, deadline, peer.host);
  auto receiving = spawn([&] {
    for (size_t i = 0; i < tensors.size(); ++i) {
      std::byte* place = without.contains(i) ? nullptr : memory->data() + offsets[i];
      progress.set(static_cast<double>(offsets[i]) / static_cast<double>(size + 1));
      if (place != nullptr)
        socket.receive({place, static_cast<size_t>(tensors[i].bytes())}, deadline);
      source.views.push_back(TensorView::contiguous(place, tensors[i].dtype, tensors[i].shape));
    }
  });
  DownloadedVersion sent;
  try {
    sent = ask(control, calls::kDownload, download, deadline);
  } catch (const std::exception&) {
    socket.shut_down();
    throw;
  }
  receiving.get();
  source.step = sent.step;
  source.committed_digests = std::move(sent.digests);
  return source;
}

Digests digests_in(const CheckpointFolder& files, const Path& folder) {
  constexpr int64_t kHashBatchBytes = 256 << 20;  // bytes
  Progress progress("Hashing " + folder.string());
  int64_t total = 1;
  for (const TensorInfo& info : files.tensors) total += info.bytes();
  std::vector<DigestSum> sums;
  for (int64_t done = 0; sums.size() < files.views.size();) {
    std::vector<TensorView> batch;
    for (const int64_t end = done + kHashBatchBytes;
         done < end && sums.size() + batch.size() < files.views.size();) {
      done += files.tensors[sums.size() + batch.size()].bytes();
      batch.push_back(files.views[sums.size() + batch.size()]);
    }
    std::ranges::move(sum_tensors(batch), std::back_inserter(sums));
    progress.set(static_cast<double>(done) / static_cast<double>(total));
  }
  return digests_from(files.tensors, sums);
}

Source source_in(const Path& folder) {
  const auto files = std::make_shared<CheckpointFolder>(folder);
  const std::optional<CheckpointMetadata>& metadata = files->metadata;
  if (metadata && metadata->exported != "model") {
    throw Error(Error::kCheckpoint,
                cat(folder.string(),
                    metadata->exported == "adapter"
                        ? " holds an adapter, not a whole model. Push its base, with --adapter"
                        : " was saved with export=\"" + metadata->exported +
                              "\", and holds no whole model"));
  }
  const std::vector<std::string> damage =
      metadata ? files->damage(digests_in(*files, folder)) : std::vector<std::string>();
  if (!damage.empty()) {
    throw Error(Error::kCheckpoint,
                cat(folder.string(), " is damaged, and was not pushed: ", damage.front(),
                    ". `weightsync verify` lists every such tensor"));
  }
  return {
      metadata ? metadata->step : 0, files->tensors, files->views, files, config_in(folder), true};
}

Source source_at(const Address& peer, const CallOptions& access) {
  try {
    return fetch(peer, access);
  } catch (const std::exception& error) {
    throw restated(error, cat("cannot take the weights of ", peer.url(), ": "), Error::kEngine);
  }
}

bool is_same_version(const Json& version, int64_t step, const std::string& id) {
  return version.at("version") == step &&
         Version::from_id(version.at("version_id")).digest == Version::from_id(id).digest;
}

std::string note_on_unexpected(const std::vector<std::string>& names) {
  return cat("The engine's model has no place for ", names.front(),
             names.size() > 1 ? cat(" and ", names.size() - 1, " more") : "",
             " of the folder's tensors, which from_pretrained would skip too");
}

Report push_to(const Source& source, const SlotsAnswer& slots, const IgnoredSettings& ignored,
               PublisherOptions options) {
  // The tensors go under the names by which the engine would load them.
  Manifest tensors = source.tensors;
  Model model;
  // A rollback compares no configs, because the engine has served that version before.
  if (options.rollback.empty()) model.config = ignoring(config_from(source.config), ignored);
  const LoadSelection selection = apply_load_rules(
      tensors, source.is_folder ? source.config : Json(), slots.tensors, slots.rules);
  for (const size_t i : selection.kept) {
    if (tensors[i].role != Role::kAdapter) tensors[i].role = Role::kUnknown;
    model.tensors.push_back({{.info = tensors[i], .view = source.views[i]}});
  }
  Report report = publish_once(model, source, std::move(options));
  if (!selection.unexpected.empty()) log::warning(note_on_unexpected(selection.unexpected));
  return report;
}

}  // namespace weightsync::cli
