#include "trainer_side/engine_list.h"

#include "sync/engine_control.h"
#include "trainer_side/stock/stock.h"

namespace weightsync::trainer_side {
namespace {

// Each costs a stock engine a call.
constexpr FullTensors::Cutting kForStock{128 << 20, true};

// Null for a stock engine, which is added to the others.
Control meet(const Address& address, const PublisherOptions& options, stock::Engines& stock,
             Deadline deadline) {
  Control control = engine_control(address, options.token);
  try {
    try {
      await_slots(control, deadline, options.check_interrupt);
      return control;
    } catch (const IsStock& found) {
      stock.add({address, options.token}, found.identity());
      return nullptr;
    }
  } catch (const std::exception& cause) {
    throw restated(cause, address.url() + ": ", Error::kEngine);
  }
}

std::vector<Address> distinct(const Json& urls) {
  std::vector<Address> addresses;
  for (const std::string url : urls) {
    const Address address = Address::parse(url);
    if (std::ranges::count(addresses, address.url(), &Address::url) == 0)
      addresses.push_back(address);
  }
  return addresses;
}

}  // namespace

std::vector<Engine> list_engines(Group& group, const PublisherOptions& options, Turns& turns,
                                 Deadline deadline) {
  const bool leads = group.rank() == 0;
  const auto stock = std::make_shared<stock::Engines>(
      options.transport, in_flight_named(options.in_flight), options.checkpoints.folder);
  std::vector<Engine> engines;
  bool has_stock = false;
  const auto with_engines = [&](const std::function<Json()>& step) {
    return group.ask([&]() -> Json {
      try {
        return leads ? step() : Json();
      } catch (const Error& error) {
        throw restated(error, "cannot publish to ");
      }
    });
  };
  for (const Address& address :
       distinct(group.ask([&] { return leads ? Json(options.urls) : Json(); }))) {
    Control control;
    const Json is_ours = with_engines([&] {
      control = meet(address, options, *stock, deadline);
      return Json(control != nullptr);
    });
    if (is_ours) engines.push_back({address.url(), address.host, control});
    has_stock |= is_ours == false;
  }
  if (has_stock) {
    Encoding encoding = options.encoding;
    const Json theirs = with_engines([&] {
      const std::optional<DType> dtype = encoding.dtype ? std::nullopt : stock->dtype();
      return dtype ? Json(name_of(*dtype)) : Json();
    });
    if (!theirs.is_null()) encoding.dtype = dtype_from(theirs);
    turns.add(leads ? stock : nullptr, encoding, kForStock);
  }

  const size_t most = std::ranges::max(group.gather(options.takers.size()));
  for (size_t i = 0; i < most; ++i) {
    turns.add(i < options.takers.size() ? options.takers[i] : nullptr, options.encoding,
              {options.bucket_bytes});
  }
  const std::vector<size_t> counts = group.gather(options.receivers.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    for (size_t i = 0; i < counts[rank]; ++i) {
      engines.push_back({cat("receiver ", i, " of rank ", rank), "127.0.0.1",
                         rank == group.rank() ? options.receivers[i] : nullptr});
    }
  }
  return engines;
}

}  // namespace weightsync::trainer_side
