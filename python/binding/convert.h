// Between Python's objects and ours. All of it needs the GIL, unless it says otherwise.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "sync/base/mapping.h"
#include "sync/model/conversions.h"
#include "sync/protocol/control.h"

namespace weightsync::python {

namespace nb = nanobind;

/// Once the interpreter is ending, it unwinds any other thread that asks for the GIL, which would
/// abort the process from our frames. Such a thread rests here instead, as in Python 3.14.
[[noreturn]] void rest_until_exit();

class WithoutGil {
 public:
  WithoutGil() = default;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      rest_until_exit();
    }
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() = default;
  ~WithGil() { PyGILState_Release(state_); }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

using ReleasesGil = nb::call_guard<WithoutGil>;

/// A Python object that any thread may copy and drop, without the GIL.
using Shared = std::shared_ptr<nb::object>;
Shared share(nb::object object);

Error error_from(const nb::python_error& error);
void raise(const Error& error);

/// Takes the GIL for `step`, and turns its Python exceptions into ours.
template <typename Step>
auto in_python(const Step& step) {
  std::optional<WithGil> gil;
  try {
    gil.emplace();
    return step();
  } catch (const nb::python_error& error) {
    throw error_from(error);
  } catch (const std::exception&) {
    throw;
  } catch (...) {
    rest_until_exit();
  }
}

/// Runs `step` without the GIL, and lets Python's signal handlers run within its waits. If one
/// raises, as that of Ctrl-C does, the waits end, and so does this with that exception.
void interruptibly(const std::function<void()>& step);

template <typename Step>
auto result_of(const Step& step) {
  decltype(step()) result{};
  interruptibly([&] { result = step(); });
  return result;
}

template <typename T, typename... Arguments>
void construct_interruptibly(T* place, Arguments&&... arguments) {
  bool is_made = false;
  try {
    interruptibly(
        [&] { is_made = new (place) T(std::forward<Arguments>(arguments)...) != nullptr; });
  } catch (const std::exception&) {
    const WithoutGil released;
    if (is_made) place->~T();
    throw;
  }
}

DType to_dtype(nb::handle name);
std::optional<DType> to_optional_dtype(nb::handle name);
std::string to_token(nb::handle text);
/// From a CUDA device, or -1.
Device to_device(nb::handle index);
/// From (address, dtype, shape, strides, device).
TensorView to_view(nb::handle view);
/// From (names, shape, dtype, role), which more items may follow.
TensorInfo to_info(nb::handle info);
nb::list from_manifest(const Manifest& manifest);

inline std::byte* to_pointer(uintptr_t address) {
  return std::bit_cast<std::byte*>(address);
}

/// A receiver in this process, as a publisher sees it.
struct LocalControl {
  Control control;
};

/// Parsed once, and handed over at each publish.
struct HeldConversions {
  SharedConversions conversions;
};
inline SharedConversions to_conversions(nb::handle held) {
  return held.is_none() ? nullptr : nb::cast<HeldConversions&>(held).conversions;
}

/// Likewise.
struct HeldConfig {
  SharedConfig config;
};
inline SharedConfig to_config(nb::handle held) {
  return held.is_none() ? nullptr : nb::cast<HeldConfig&>(held).config;
}

/// Keeps memory mapped for as long as a tensor lies in it.
struct Pages {
  std::shared_ptr<Memory> memory;
  std::shared_ptr<const Fd> file;
};

void bind_checkpoints(nb::module_& module);
void bind_loaders(nb::module_& module);
void bind_trainer_side(nb::module_& module);
void bind_server_side(nb::module_& module);

/// Pauses Python's cycle collector, with the GIL held. A walk of a model makes thousands of objects
/// that all end with it. Collections in its midst double its time, and bring on full ones, which
/// take a tenth of a second or more.
class NoCollections {
 public:
  NoCollections() = default;
  ~NoCollections() {
    if (was_enabled_) PyGC_Enable();
  }
  NoCollections(const NoCollections&) = delete;
  NoCollections& operator=(const NoCollections&) = delete;

 private:
  bool was_enabled_ = PyGC_Disable() != 0;
};

}  // namespace weightsync::python
