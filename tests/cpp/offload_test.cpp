// Offloaded state through the public API, and the host's free memory.
#include <filesystem>
#include <fstream>

#include "base/host_memory.hpp"
#include "support.hpp"

namespace shardstep {
namespace {

SHARDSTEP_ON_EACH_DEVICE(Offloading);

TEST_P(Offloading, GivesTheBitsOfResidentState) {
  // More than one piece, on either device.
  const Shape shape{GetParam().is_cuda() ? 130000 : 3000, 64};
  std::vector<float> values(shape[0] * shape[1]);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i * i % 97) - 48;
  const Tensor gradient = make(values, shape);
  const std::array gradients{std::optional(gradient.view()), std::optional(gradient.view())};
  const auto trained = [&](Offload offload) {
    const Tensor vector = make(values, shape).to(GetParam(), kBFloat16);
    const Tensor matrix = make(values, shape).to(GetParam(), kBFloat16);
    Optimizer optimizer({{{{"v", vector}}, AdamW{}}, {{{"m", matrix}}, Muon{}}},
                        {.max_grad_norm = 1.0}, {}, {}, offload);
    optimizer.step(gradients);
    optimizer.accumulate(gradients, 2);
    optimizer.step(NamedGradients{});
    const Tensor& momentum = optimizer.state("m").at("momentum_buffer");
    EXPECT_EQ(momentum.device(), offload == Offload::kNone ? GetParam() : Device::cpu());
    return std::array{read(momentum), read(optimizer.state("v").at("exp_avg_sq")), read(vector),
                      read(matrix)};
  };
  EXPECT_TRUE(trained(Offload::kState) == trained(Offload::kNone));
}

TEST(HostMemory, ACgroupsLimitCountsLessWhatIsOnlyCached) {
  const std::filesystem::path top = testing::TempDir() + "shardstep-cgroups";
  std::filesystem::remove_all(top);
  std::filesystem::create_directories(top / "memory");
  EXPECT_GT(free_host_bytes(top), 1 << 20);
  const auto write = [&](const char* name, const char* text) { std::ofstream(top / name) << text; };
  write("memory.max", "1000");
  write("memory.high", "max");
  write("memory.current", "900");
  write("memory.stat", "anon 500\ninactive_file 300\nactive_file 100\n");
  write("memory/memory.limit_in_bytes", "1000");
  write("memory/memory.usage_in_bytes", "900");
  write("memory/memory.stat", "total_active_file 100\ntotal_inactive_file 300\n");
  EXPECT_EQ(free_host_bytes(top), 500);

  std::ifstream own("/proc/self/cgroup");
  const std::string lines(std::istreambuf_iterator<char>(own), {});
  write("memory.high", "800");
  // Only version 2 has it.
  EXPECT_EQ(free_host_bytes(top), lines.find("0::") != std::string::npos ? 300 : 500);
  std::filesystem::remove_all(top);
}

}  // namespace
}  // namespace shardstep
