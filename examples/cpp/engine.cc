// One worker of an engine with no framework: raw memory, and a batching loop of its own. It holds
// its rows of `gate_proj` and `up_proj`, fused into one matrix.
//
//   engine ADDRESS RANK COUNT
//
// Each line of input is a batch of four numbers. The answer is the version, and this worker's part
// of the product. All workers must get the same batches.
#include <weightsync/receiver.h>

#include <array>
#include <iostream>
#include <numeric>

namespace {

constexpr int64_t kRows = 12;
constexpr int64_t kColumns = 4;

void serve(const std::string& address, int rank, int count) {
  const int64_t rows = kRows / std::max(count, 1);
  std::vector<float> gate_up(2 * rows * kColumns);
  const auto half = [&](const std::string& name, int64_t first_row) {
    return weightsync::Slot{.name = name,
                            .shape = {kRows, kColumns},
                            .region = weightsync::Region{{rank * rows, 0}, {rows, kColumns}},
                            .dtype = weightsync::DType::kF32,
                            .address = gate_up.data() + first_row * kColumns};
  };
  weightsync::Receiver receiver(
      {half("gate_proj.weight", 0), half("up_proj.weight", rows)},
      {.listen = address, .manual_commit = true, .workers = {.rank = rank, .count = count}});
  std::cout << receiver.url() << '\n' << std::flush;

  for (std::array<float, kColumns> x{}; std::cin >> x[0] >> x[1] >> x[2] >> x[3];) {
    receiver.commit();  // the weights change here, or not at all
    std::cout << receiver.version().value_or(-1);
    for (auto row = gate_up.begin(); row != gate_up.end(); row += kColumns)
      std::cout << ' ' << std::inner_product(x.begin(), x.end(), row, 0.0F);
    std::cout << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: engine ADDRESS RANK COUNT");
  serve(argv[1], std::stoi(argv[2]), std::stoi(argv[3]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
