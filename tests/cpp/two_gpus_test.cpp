// Copies between two GPUs, played by the CPU, since tests have one card at most.
#include <algorithm>
#include <array>
#include <functional>
#include <map>

#include "base/copy.hpp"
#include "cpu/cpu_backend.hpp"
#include "support.hpp"

namespace shardstep {
namespace {

// Work that the user has queued runs only when someone waits for its stream.
class LazyGpu final : public cpu::CpuBackend {
 public:
  static Backend& at(Device device) { return all().at(device.index); }
  static std::array<LazyGpu, 2>& all() {
    static std::array<LazyGpu, 2> gpus;
    return gpus;
  }

  Stream side() { return {this}; }
  void queue(Stream stream, std::function<void()> work) {
    queued_[stream.handle] = std::move(work);
  }

  void synchronize(Stream stream) override {
    LazyGpu& owner = stream == Stream{} ? *this : *static_cast<LazyGpu*>(stream.handle);
    if (const auto work = owner.queued_.extract(stream.handle)) work.mapped()();
  }

  void copy(const CopyArgs& args, Stream stream) override {
    EXPECT_TRUE(stream == Stream{} || stream == side()) << "a kernel on the other GPU's stream";
    CpuBackend::copy(args, stream);
  }

 private:
  std::map<void*, std::function<void()>> queued_;
};

TEST(TwoGpus, AStridedSourceIsConvertedBehindTheStreamOfEither) {
  for (LazyGpu& owner : LazyGpu::all()) {
    for (const Stream stream : {owner.side(), Stream{}}) {
      std::vector<float> stored(6);
      std::vector<double> result(6);
      owner.queue(stream, [&] { std::ranges::copy(std::array{1, 2, 3, 4, 5, 6}, stored.begin()); });
      const Tensor from({stored.data(), kFloat32, Device::cuda(0), Shape{3, 2}, Shape{1, 3}});
      const Tensor to({result.data(), kFloat64, Device::cuda(1), Shape{3, 2}});
      copy_elements(to, from, stream, LazyGpu::at);
      EXPECT_EQ(result, (std::vector<double>{1, 4, 2, 5, 3, 6}));
    }
  }
}

}  // namespace
}  // namespace shardstep
