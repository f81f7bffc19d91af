#include "server_side/worker/worker.h"

#include "server_side/worker/worker_calls.h"
#include "sync/gpu/nccl.h"
#include "sync/net/socket.h"
#include "sync/transport/rdma/nixl.h"

namespace weightsync::server_side {
namespace {

// If the step fails, disconnects the session's senders. They send to a few workers at a time, and
// would otherwise wait for this one until their timeout.
template <typename Step>
auto or_disconnect(const Session& session, const Step& step) {
  try {
    return step();
  } catch (const std::exception&) {
    session.abort();
    throw;
  }
}

}  // namespace

Worker::Worker(const EngineModel& declared, std::shared_ptr<Gate> gate, Options options)
    : slots_(declared, *gate),
      options_(std::move(options)),
      gate_(std::move(gate)),
      swapper_(slots_, options_.swap, *gate_) {
  using namespace worker_calls;
  const auto answer = [this](auto... call) {
    (handle(call, std::bind_front(call.method, this)), ...);
  };
  answer(kStatus, kOpen, kAccept, kJoin, kActivate, kEnd, kStaging, kReceive, kStage, kRestage,
         kPause, kSwap, kResume, kRenew, kAbort, kHash, kRelease, kLeave, kRetire, kProbe,
         kOpenPeer, kDialPeer, kAttachPeer);
  if (!options_.data_port) return;
  data_listener_ = Listener::tcp(options_.listen_host, *options_.data_port, options_.certificate);
  probes_.emplace(data_listener_);
}

void Worker::cancel_all() {
  sessions_.close();
  peer_export_.cancel();
  gate_->cancel_swaps();
}

Empty Worker::retire(const Empty& /*request*/, Deadline /*deadline*/) {
  cancel_all();
  return {};
}

void Worker::close() {
  cancel_all();
  const std::lock_guard lock(update_mutex_);  // the step in progress has just been cancelled
  catch_up_sender_.reset();
  // Once all workers have paused, the others may swap without this one, so its weights are invalid.
  swapper_.abort_update("the receiver was closed during an update",
                        !options_.is_alone && gate_->state().closed);
}

std::unique_lock<std::timed_mutex> Worker::lock_by(Deadline deadline) {
  std::unique_lock lock(update_mutex_, deadline.time());
  if (!lock) throw Error("another update is still in progress");
  return lock;
}

// Steps: take the lock, and refuse an attempt that was aborted or superseded. At the first call of
// a new attempt, clear away the previous attempt, and then apply the session's settings once.
std::unique_lock<std::timed_mutex> Worker::begin_step(uint64_t attempt, const UpdateRequest& update,
                                                      Deadline& deadline) {
  auto lock = lock_by(deadline);
  if (attempt <= last_aborted_ || attempt < attempt_) throw Error("the update was aborted");
  if (attempt_.exchange(attempt) != attempt) {
    swapper_.abort_update("an update was never committed", gate_->state().closed);
    progress_.reset();
    catch_up_sender_.reset();
  }
  // A rollback has no session, or gets one only after its pause.
  if (!update.session.key.empty() && !progress_) {
    const std::shared_ptr<Session> session = sessions_.find(update.session);
    swapper_.use_session(*session);
    progress_ = session->progress;
  }
  if (progress_) deadline = deadline.renewed_by(progress_);
  has_begun_step_ = true;
  return lock;
}

void Worker::await_coordinator(Deadline deadline) {
  if (!options_.is_alone && gate_->state().closed)
    gate_->invalidate_at(extended(deadline, kGraceSeconds));
}

std::string Worker::status(const Empty& /*request*/, Deadline /*deadline*/) {
  sessions_.sweep();
  return fault();
}

Endpoint Worker::endpoint_for(const std::string& key, int senders) const {
  return {.host = options_.listen_host,
          .key = key,
          .device = slots_.device(),
          .senders = senders,
          .fixed_port = data_listener_,
          .certificate = options_.certificate};
}

OpenAnswer Worker::open(const WorkerOpen& offer, Deadline deadline) {
  const OpenRequest& request = offer.request;
  const auto session = std::make_shared<Session>(Session{
      .key = offer.session,
      .credentials = request.credentials,
      .senders = request.senders,
      .offered_until = deadline,
      .leaders = request.leaders,
      .kept = request.kept,
      .kept_slots = offer.kept_slots,
      .offered = request.offered,
      .transport = offer.from_store ? store_transport() : transport_to_open(request.transport)});
  slots_.require_keepable(session->kept_slots);
  slots_.require_offerable(session->offered);
  if (offer.from_store) {
    if (!options_.store) return {.refusal = "it follows no store"};
    session->data_receiver =
        store_receiver(options_.store, *offer.from_store, slots_.region_maps());
    session->yields_to_pushes = true;
    sessions_.offer(session);
    return {.addresses = {DataAddress()}};
  }
  Endpoint own = endpoint_for(session->key, request.senders);
  if (own.host.empty()) own.host = request.own_host;
  if (!request.near_senders.empty()) own.near_senders = request.near_senders[0];
  try {
    session->data_receiver = session->transport.listen(own);
  } catch (const Error& error) {
    return {.refusal = error.what()};
  }
  sessions_.offer(session);
  const TransportReceiver& receiver = *session->data_receiver;
  return {.addresses = {{options_.data_host, receiver.address(), receiver.description()}}};
}

Empty Worker::accept(const std::string& session, Deadline deadline) {
  // The senders have dialled by now, so this is quick, and `close` need not interrupt it.
  sessions_.attach(session, std::min(deadline, after(kGraceSeconds)));
  return {};
}

Empty Worker::join(const SessionId& session, Deadline deadline) {
  sessions_.find(session)->data_receiver->join(deadline);
  return {};
}

OpenAnswer Worker::open_peer(const OpenPeerRequest& request, Deadline /*deadline*/) {
  const std::shared_ptr<Session> session = sessions_.find(request.session);
  if (!session->transport.fans_out || !data_listener_)
    throw Error("it cannot take versions from a peer");
  const Endpoint own = endpoint_for(request.key, kPeerConnections);
  return {.session = own.key,
          .addresses = {{options_.data_host, session->peers->listen(session->transport, own)}}};
}

Empty Worker::dial_peer(const DialPeerRequest& request, Deadline deadline) {
  if (!request.served) {
    const std::shared_ptr<Session> session = sessions_.find(request.session);
    session->peers->set_downstream(
        std::make_shared<PeerSender>(request, slots_.device(), deadline));
    return {};
  }
  const auto lock = lock_by(deadline);
  require_valid_weights(fault());
  if (catch_up_sender_ && catch_up_sender_->is_sending())
    throw Error("it is busy with another peer");
  const Shipment::More chunks = swapper_.served_chunks();
  catch_up_sender_ = std::make_unique<PeerSender>(request, slots_.device(), deadline);
  catch_up_sender_->send_and_close(request.served->sequence, chunks, request.stall_timeout);
  return {};
}

Empty Worker::attach_peer(const SessionId& session, Deadline deadline) {
  sessions_.find(session)->peers->attach(deadline);
  return {};
}

void Worker::note_pausing_for(const std::string& session) {
  const std::lock_guard lock(pausing_mutex_);
  pausing_for_ = session;
}

Empty Worker::activate(const std::string& session, Deadline /*deadline*/) {
  sessions_.activate(session);
  // The session that this one has replaced may be in a long drain, which would keep it waiting.
  const std::lock_guard lock(pausing_mutex_);
  if (!pausing_for_.empty() && !sessions_.has(pausing_for_)) gate_->interrupt();
  return {};
}

Empty Worker::end(const std::string& session, Deadline /*deadline*/) {
  sessions_.end(session);
  return {};
}

WorkerStaging Worker::staging(const StagingForecastRequest& request, Deadline deadline) {
  const auto lock = lock_by(deadline);
  return swapper_.staging_for(*sessions_.find(request.session), request.in_buckets);
}

Empty Worker::receive(const UpdateStep& step, Deadline deadline) {
  const auto lock = begin_step(step.attempt, step.update, deadline);
  const std::shared_ptr<Session> session = sessions_.find(step.update.session);
  or_disconnect(*session, [&] { swapper_.receive(*session, step.update, std::nullopt, deadline); });
  return {};
}

SlotSums Worker::stage(const StageStep& step, Deadline deadline) {
  const StageRequest& request = step.request;
  const auto lock = begin_step(step.attempt, request.update, deadline);
  const std::shared_ptr<Session> session = sessions_.find(request.update.session);
  const IncomingVersion incoming{*session, request, step.order, deadline};
  if (request.delta) return or_disconnect(*session, [&] { return swapper_.stage_delta(incoming); });
  const Deadline commit_due = extended(deadline, request.update.commit_delay);
  std::vector<DigestSum> sums =
      or_disconnect(*session, [&] { return swapper_.stage(incoming, commit_due); });
  await_coordinator(commit_due);
  return sums;
}

SlotSums Worker::restage(const UpdateStep& step, Deadline deadline) {
  const auto lock = begin_step(step.attempt, step.update, deadline);
  return swapper_.restage_previous(step.update.version);
}

int64_t Worker::pause(const PauseStep& pause, Deadline deadline) {
  const UpdateRequest& update = pause.step.update;
  const auto lock = begin_step(pause.step.attempt, update, deadline);
  note_pausing_for(update.session.key);
  try {
    const std::shared_ptr<Session> session =
        update.session.key.empty() ? nullptr : sessions_.find(update.session);
    const int64_t taken =
        swapper_.pause(session.get(), options_.is_alone ? std::nullopt : std::optional(pause.pins),
                       update.in_flight, after(pause.pin_timeout), deadline);
    await_coordinator(deadline);
    // A newer trainer may have come while the pins drained.
    if (!update.session.key.empty()) sessions_.find(update.session);
    return taken;
  } catch (const std::exception& error) {
    swapper_.abort_update(error.what(), false);  // no worker will swap
    throw;
  }
}

// `swap_in` and `resume` do not check the session. It could end on some workers after others have
// swapped.
SwapResult Worker::swap_in(const UpdateStep& step, Deadline deadline) {
  const auto lock = begin_step(step.attempt, step.update, deadline);
  try {
    SwapResult result =
        swapper_.while_busy([&] { return swapper_.commit(step.update.version, deadline); });
    await_coordinator(deadline);
    return result;
  } catch (const std::exception& error) {
    swapper_.abort_update(cat("a swap failed (", error.what(), ")"), true);
    throw;
  }
}

double Worker::resume(const UpdateStep& step, Deadline deadline) {
  const auto lock = begin_step(step.attempt, step.update, deadline);
  return swapper_.resume();
}

WorkerProgress Worker::renew(const RenewRequest& request, Deadline deadline) {
  const std::shared_ptr<Session> session = sessions_.find(request.session);
  const Clock::time_point last = Clock::now() - Clock::duration_of(request.idle_seconds);
  session->progress->note(last);
  if (!options_.is_alone) session->peers->note_progress(last);
  gate_->note_renewal();
  // A worker with no open pin waits for no request, but for pins that only other workers have
  // taken.
  const Gate::State gate = gate_->state();
  bool has_progressed = swapper_.is_busy() && (gate.has_pins || !gate.swap_waits);
  has_progressed |= has_begun_step_.exchange(false);
  has_progressed |= session->data_receiver->has_received();
  has_progressed |= session->peers->has_received();
  const std::optional<Loader>& loader = slots_.hooks().loader;
  if (loader && loader->renew) has_progressed |= loader->renew(request.idle_seconds, deadline);
  return {has_progressed};
}

// The coordinator does not wait long for this call, but the abort must not be lost behind a slow
// step. So the attempt is marked as aborted first, and the wait for the lock is long.
Empty Worker::abort_update(const AbortStep& step, Deadline /*deadline*/) {
  for (uint64_t known = last_aborted_; known < step.attempt;) {
    if (last_aborted_.compare_exchange_strong(known, step.attempt)) break;
  }
  if (step.attempt >= attempt_) gate_->interrupt();
  const auto lock = lock_by(after(3600));
  if (step.attempt >= attempt_) swapper_.abort_update(step.reason, step.invalidates);
  return {};
}

void Worker::stage_load(const UpdateStep& step, std::function<void()> load, Deadline deadline) {
  const auto lock = begin_step(step.attempt, step.update, deadline);
  swapper_.stage_load(step.update.version, std::move(load));
}

Empty Worker::release(const Empty& /*request*/, Deadline deadline) {
  const auto lock = lock_by(deadline);
  catch_up_sender_.reset();
  sessions_.release();
  swapper_.release();
  return {};
}

Empty Worker::leave(const Credentials& trainer, Deadline /*deadline*/) {
  sessions_.leave(trainer.incarnation, trainer.run_id);
  return {};
}

Json Worker::probe(const std::string& key, Deadline deadline) {
  if (!probes_) throw Error("the receiver does not listen");
  if (!key.empty()) return {{"arrived", probes_->has_arrived(key, std::min(deadline, after(2)))}};
  Json offer = probes_->offer();
  offer["host"] = options_.data_host;
  offer["device"] = slots_.device().name();
  try {
    offer["nccl"] = slots_.device().is_gpu() ? gpu::nccl::version() : 0;
  } catch (const Error&) {
    offer["nccl"] = 0;
  }
  try {
    offer["rdma"] = nixl::require();
  } catch (const Error& error) {
    offer["rdma"] = error.what();
  }
  return offer;
}

PeerDownload Worker::offer_download() {
  if (!data_listener_) throw Error("the receiver does not listen");
  PeerDownload offer = peer_export_.offer(data_listener_);
  offer.host = options_.data_host;
  return offer;
}

void Worker::download(const PeerDownload& download, Deadline deadline) {
  const auto lock = lock_by(deadline);
  require_valid_weights(fault());
  const SharedViews all = slots_.locate_all();
  Manifest tensors;
  std::vector<TensorView> views;
  for (size_t i = 0; i < all->size(); ++i) {
    if (download.without.contains(i)) continue;
    tensors.push_back(slots_.manifest()[i]);
    views.push_back((*all)[i]);
  }
  peer_export_.send(download.key, tensors, views, deadline);
}

ServedSums Worker::hash(const bool& is_for_kept, Deadline deadline) {
  const auto lock = lock_by(deadline);
  const Gate::State gate = gate_->state();
  // No update writes the kept slots, so they can be hashed in any state.
  if (is_for_kept) return swapper_.while_busy([&] { return slots_.sums(); });
  require_valid_weights(gate.fault);
  if (gate.closed) throw Error("an update is in progress; try again");
  return slots_.sums();
}

}  // namespace weightsync::server_side
