// Muon's product: the kernel and its launcher.
#include <map>
#include <mutex>
#include <tuple>

#include "base/table.hpp"
#include "hopper/epilogue.cuh"
#include "hopper/launch.hpp"
#include "hopper/main_loop.cuh"
#include "hopper/product.hpp"
#include "hopper/schedule.hpp"
#include "runtime/cuda_backend.hpp"

namespace shardstep::cuda::hopper {
namespace {

template <bool kAcrossA, bool kAcrossB>
class Consumer {
 public:
  __device__ Consumer(const Job& job, Shared shared, int index)
      : job_(job), index_(index), loop_(shared), epilogue_(job, shared, index) {}

  __device__ __forceinline__ void run() {
    each_tile(job_, [&](const Tile& tile) {
      const int strip = strip_of(index_);
      const int needed = job_.symmetric && tile.row == tile.col ? strip + 1 : kTileBoxes;
      const Corner corner{tile.col * kTile, tile.row * kTile + strip * kBox, tile.matrix};
      const int a = job_.reuses_b(tile) ? kConsumers + strip : index_;
      switch (min(needed, job_.cols - tile.col * kTileBoxes)) {
        case 1:
          return compute<1>(corner, a);
        case 2:
          return compute<2>(corner, a);
        case 3:
          return compute<3>(corner, a);
        default:
          return compute<4>(corner, a);
      }
    });
    epilogue_.finish();
  }

 private:
  template <int kBoxes>
  __device__ __forceinline__ void compute(Corner corner, int a) {
    const Strip strip{corner, kBoxes};
#pragma unroll 1
    for (int step = 0; step < job_.steps; ++step) {
      loop_.template step<kBoxes>(step, a);
      epilogue_.advance(step, strip);
    }
    epilogue_.hold<kBoxes>(loop_.sums(), strip);
  }

  const Job& job_;
  int index_;
  MainLoop<Float16, kAcrossA, kAcrossB> loop_;
  Epilogue epilogue_;
};

template <bool kAcrossA, bool kAcrossB>
__global__ __launch_bounds__(kBlockThreads,
                             1) void product_kernel(const __grid_constant__ Job job) {
#if SHARDSTEP_HOPPER
  run_roles<kAcrossA, kAcrossB>(job, [&](Shared shared, int index) {
    Consumer<kAcrossA, kAcrossB>(job, shared, index).run();
  });
#endif
}

using Kernel = void (*)(Job);

// Muon never transposes both operands.
Kernel kernel_for(const Product& product) {
  if (product.b.transposed) return product.a.transposed ? nullptr : product_kernel<false, false>;
  return product.a.transposed ? product_kernel<true, true> : product_kernel<false, true>;
}

CUtensorMap dense_map(Product::Operand operand, std::int64_t rows, std::int64_t cols,
                      std::int64_t batch) {
  if (operand.transposed) std::swap(rows, cols);
  return map_of(operand.data, rows, cols, cols, batch);
}

// Most of an iteration's products have the same tiles.
std::shared_ptr<const DeviceArray<Tile>> shared_schedule(int device, const Product& product,
                                                         int clusters) {
  using Key = std::tuple<int, std::int64_t, std::int64_t, std::int64_t, std::int64_t, bool, bool>;
  static std::mutex mutex;
  static auto* const known = new std::map<Key, std::weak_ptr<const DeviceArray<Tile>>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(*known, [](const auto& entry) { return entry.second.expired(); });
  auto& entry = (*known)[{device, product.m, product.n, product.k, product.batch, product.symmetric,
                          product.backwards}];
  auto tiles = entry.lock();
  if (!tiles) {
    tiles =
        std::make_shared<DeviceArray<Tile>>(backend(device), schedule(product, clusters), Stream{});
    entry = tiles;
  }
  return tiles;
}

class HopperProduct final : public PlannedProduct {
 public:
  HopperProduct(int device, const Product& product)
      : device_(device),
        product_(product),
        launcher_(reinterpret_cast<const void*>(kernel_for(product))),
        tiles_(shared_schedule(device, product, launcher_.clusters())) {
    const auto boxes = [](std::int64_t size) { return static_cast<int>((size + kBox - 1) / kBox); };
    const auto& [a, b, c, d, m, n, k, batch, alpha, beta, symmetric, backwards] = product;
    job_ = {.a = {},
            .b = {},
            .c = {},
            .d = {},
            .tiles = tiles_->data(),
            .steps = std::max(boxes(k), Epilogue::kSteps),  // Steps past k add zeros.
            .cols = boxes(n),
            .alpha = alpha,
            .beta = beta,
            .factors = nullptr,
            .symmetric = symmetric,
            .squares = symmetric && a.data == b.data && a.transposed != b.transposed};
    map_matrices();
  }

  void run(Stream stream) override {
    const DeviceScope scope(device_);
    launcher_.launch(&job_, stream);
  }

  void shift(std::intptr_t bytes) override {
    const DeviceScope scope(device_);
    product_.shift(bytes);
    map_matrices();
  }

  const float** factors() override { return &job_.factors; }

 private:
  void map_matrices() {
    const auto& [a, b, c, d, m, n, k, batch, alpha, beta, symmetric, backwards] = product_;
    job_.a = dense_map(a, m, k, batch);
    job_.b = dense_map(b, k, n, batch);
    job_.c = dense_map({beta != 0 ? c : d}, m, n, batch);
    job_.d = dense_map({d}, m, n, batch);
  }

  Job job_{};
  int device_;
  Product product_;
  Launcher launcher_;
  std::shared_ptr<const DeviceArray<Tile>> tiles_;
};

}  // namespace

std::unique_ptr<PlannedProduct> plan(int device, const Product& product) {
  const DeviceScope scope(device);
  const bool fits = std::max(product.m, product.n) < std::int64_t{INT16_MAX} * kTile &&
                    product.k < INT32_MAX - kBox;
  if (!is_present(device) || !fits || kernel_for(product) == nullptr) return nullptr;
  return std::make_unique<HopperProduct>(device, product);
}

}  // namespace shardstep::cuda::hopper
