// Conversions between Python objects and C++ types, and handling of the GIL. Everything here needs
// the GIL, unless its comment says otherwise.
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

// These pointers are Python classes themselves, which hold what is parsed once and passed back at
// each publish.
NB_MAKE_OPAQUE(weightsync::SharedConfig)
NB_MAKE_OPAQUE(weightsync::SharedConversions)

/// Python has a digest as its hexadecimal digits.
template <>
struct nanobind::detail::type_caster<weightsync::Digest> {
  NB_TYPE_CASTER(weightsync::Digest, const_name("str"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    std::string_view text;
    if (!try_cast(source, text)) return false;
    value = weightsync::Digest::from_hex(text);
    return true;
  }
  static handle from_cpp(const weightsync::Digest& digest, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_FromString(digest.hex().c_str());
  }
};

namespace weightsync::python {

namespace nb = nanobind;

/// Blocks the thread forever. During shutdown, the interpreter unwinds any other thread that asks
/// for the GIL, which would abort the process in our frames. Such a thread hangs here instead, as
/// it does in Python 3.14.
[[noreturn]] void hang_until_exit();

class WithoutGil {
 public:
  WithoutGil() = default;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      hang_until_exit();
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
    hang_until_exit();
  }
}

/// Runs `step` without the GIL, and lets Python's signal handlers run during its waits. If a
/// handler raises, as on Ctrl-C, the waits end and this function throws that exception.
void interruptibly(const std::function<void()>& step);

/// Runs `step` through `interruptibly`, and returns its result.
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

/// Python has a dtype as its name.
DType to_dtype(std::string_view name);
/// Python has a device as its CUDA index, or -1 for the CPU.
inline Device to_device(int index) {
  return index < 0 ? Device{} : Device{Device::kCuda, index};
}
inline int from_device(Device device) {
  return device.is_gpu() ? device.index : -1;
}
inline std::byte* to_pointer(uintptr_t address) {
  return std::bit_cast<std::byte*>(address);
}
std::string to_token(nb::handle text);
std::string to_bytes(nb::handle bytes);
inline nb::bytes from_path(const std::string& path) {
  return nb::bytes(path.data(), path.size());
}

inline nb::object interned(const char* text) {
  return nb::steal(PyUnicode_InternFromString(text));
}

/// Returns copies, which Python may keep.
inline nb::object from_manifest(const Manifest& manifest) {
  return nb::cast(manifest, nb::rv_policy::copy);
}

/// Converts None to a null pointer.
template <typename Pointer>
Pointer or_null(nb::handle given) {
  return given.is_none() ? Pointer() : nb::cast<Pointer>(given);
}

/// Moves the values out of a Python collection's objects, which are left empty.
template <typename T>
std::vector<T> moved_from(nb::handle objects) {
  std::vector<T> values;
  values.reserve(nb::len(objects));
  for (const nb::handle each : objects) values.push_back(std::move(nb::cast<T&>(each)));
  return values;
}

/// Keeps memory mapped for as long as a tensor lies in it.
struct Pages {
  std::shared_ptr<Memory> memory;
  std::shared_ptr<const Fd> file;
};

void bind_checkpoints(nb::module_& module);
void bind_fingerprint(nb::module_& module);
void bind_model(nb::module_& module);
void bind_loaders(nb::module_& module);
void bind_stores(nb::module_& module);
void bind_trainer_side(nb::module_& module);
void bind_server_side(nb::module_& module);

/// Pauses Python's cycle collector. The GIL must be held. A walk of a model makes thousands of
/// objects that are all freed when it ends. Collections during the walk double its time, and
/// trigger full collections, which take a tenth of a second or more.
class GcPause {
 public:
  GcPause() = default;
  ~GcPause() {
    if (was_enabled_) PyGC_Enable();
  }
  GcPause(const GcPause&) = delete;
  GcPause& operator=(const GcPause&) = delete;

 private:
  bool was_enabled_ = PyGC_Disable() != 0;
};

/// Wraps a Python function, so that any thread may call it. None becomes an empty function.
template <typename Result, typename... Arguments>
std::function<Result(Arguments...)> to_callback(nb::object function) {
  if (function.is_none()) return nullptr;
  return [held = share(std::move(function))](Arguments... arguments) {
    return in_python([&] { return nb::cast<Result>((*held)(arguments...)); });
  };
}

/// Wraps a Python function that makes a new T at each call. None becomes an empty function.
template <typename T>
std::function<T()> to_factory(nb::handle make) {
  if (make.is_none()) return nullptr;
  return [make = share(nb::borrow(make))] {
    return in_python([&] {
      const GcPause paused;
      return std::move(nb::cast<T&>((*make)()));
    });
  };
}

}  // namespace weightsync::python
