#include "python/binding/group.h"

namespace weightsync::python {
namespace {

template <typename T>
nb::object memory_of(std::span<T> values) {
  constexpr int kWritable = 0x200;  // PyBUF_WRITE, which the stable ABI names only from 3.11
  // Writable even where it is only read, because torch warns of read-only buffers.
  auto* data = const_cast<char*>(reinterpret_cast<const char*>(values.data()));
  return nb::steal(
      PyMemoryView_FromMemory(data, static_cast<Py_ssize_t>(values.size_bytes()), kWritable));
}

// A Group that runs its collectives on a torch process group, through Python.
class TorchGroup final : public Group {
 public:
  explicit TorchGroup(const nb::object& group)
      : Group(nb::cast<int>(group.attr("rank")), nb::cast<int>(group.attr("size"))),
        group_(share(group)) {}

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    if (!mine.empty()) run([&] { group_->attr("all_gather")(memory_of(mine), memory_of(all)); });
  }
  void sum(std::span<int64_t> values) override {
    if (!values.empty()) run([&] { group_->attr("sum")(memory_of(values)); });
  }

  std::byte* gpu_buffer(int device, size_t size) override {
    return in_python(
        [&] { return to_pointer(nb::cast<uintptr_t>(group_->attr("gpu_buffer")(device, size))); });
  }
  void all_gather_on_gpu(size_t at, size_t size) override {
    run([&] { group_->attr("all_gather_on_gpu")(at, size); });
  }
  void max_on_gpu(size_t size) override {
    run([&] { group_->attr("max_on_gpu")(size); });
  }

 private:
  template <typename Step>
  static void run(const Step& step) {
    try {
      in_python(step);
    } catch (const Error& error) {
      throw GroupError(error.what());
    }
  }

  Shared group_;
};

}  // namespace

std::shared_ptr<Group> to_group(const nb::object& group) {
  if (group.is_none()) return std::make_shared<SingleRankGroup>();
  return std::make_shared<TorchGroup>(group);
}

}  // namespace weightsync::python
