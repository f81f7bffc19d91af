// Runs trainer ranks as threads of the test process.
#pragma once

#include <barrier>
#include <cstring>
#include <numeric>
#include <thread>

#include "sync/collective/socket_group.h"
#include "tests/support/gpus.h"

namespace weightsync::trainer_side {

/// Runs `body` on a thread for each rank, with a real SocketGroup. Real torch ranks are in
/// tests/python.
inline void on_ranks(int size, const std::function<void(Group& trainer, SocketGroup&)>& body) {
  // A stand-in for the trainer's process group, over which the SocketGroup is set up.
  class Threads final : public Group {
   public:
    Threads(int rank, std::vector<const std::byte*>& shown, std::barrier<>& meeting)
        : Group(rank, static_cast<int>(shown.size())), shown_(shown), meeting_(meeting) {}

    void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
      shown_[rank()] = mine.data();
      meeting_.arrive_and_wait();
      for (int i = 0; i < size(); ++i) std::memcpy(&all[i * mine.size()], shown_[i], mine.size());
      meeting_.arrive_and_wait();
    }
    void sum(std::span<int64_t> values) override {
      for (int64_t& value : values) {
        const std::vector<int64_t> all = gather(value);
        value = std::reduce(all.begin(), all.end());
      }
    }
    std::byte* gpu_buffer(int device, size_t size) override {
      buffers_.push_back(gpu::allocate(device, static_cast<int64_t>(size)));
      return buffers_.back()->data();
    }
    void all_gather_on_gpu(size_t at, size_t size) override {
      const Memory& buffer = *buffers_.back();
      gpu::Event(buffer.device().index, gpu::driver::record_all(buffer.device().index))
          .wait(gpu::soon());
      std::vector<std::byte> all(size * this->size());
      all_gather(gpus::get(buffer.device(), buffer.data() + at, static_cast<int64_t>(size)), all);
      gpus::put(buffer.device(), buffer.data(), all);
    }
    void max_on_gpu(size_t size) override {
      const Memory& buffer = *buffers_.back();
      gpu::Event(buffer.device().index, gpu::driver::record_all(buffer.device().index))
          .wait(gpu::soon());
      std::vector<std::byte> bytes =
          gpus::get(buffer.device(), buffer.data(), static_cast<int64_t>(size));
      max({reinterpret_cast<int32_t*>(bytes.data()), size / sizeof(int32_t)});
      gpus::put(buffer.device(), buffer.data(), bytes);
    }

   private:
    std::vector<std::shared_ptr<Memory>> buffers_;
    std::vector<const std::byte*>& shown_;
    std::barrier<>& meeting_;
  };

  std::vector<const std::byte*> shown(size);
  std::barrier meeting(size);
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      Threads trainer(rank, shown, meeting);
      SocketGroup socket_group(trainer, after(60));
      body(trainer, socket_group);
    });
  }
}

}  // namespace weightsync::trainer_side
