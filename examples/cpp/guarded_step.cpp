// A clipped step and a skipped one, on the CPU or on the device that the argument names.
#include <array>
#include <cmath>
#include <iostream>
#include <shardstep/shardstep.hpp>

namespace ss = shardstep;

int main(int argc, char** argv) try {
  const ss::Device device = ss::parse_device(argc > 1 ? argv[1] : "cpu");
  const ss::Shape shape{2};
  std::array<float, 2> values{};
  const ss::Tensor on_host({values.data(), ss::kFloat32, ss::Device::cpu(), shape});

  const ss::Tensor weight = ss::Tensor::zeros(shape, ss::kFloat32, device);
  const ss::Tensor gradient = ss::Tensor::zeros(shape, ss::kBFloat16, device);
  const ss::Group group{.parameters = {{"w", weight}}, .rule = ss::AdamW{.lr = 0.1}};
  ss::Optimizer optimizer({group}, {.max_grad_norm = 1.0});

  for (const float second : {-4.0F, NAN}) {
    values = {3, second};
    gradient.copy_from(on_host);
    const ss::Report report = optimizer.step({{"w", gradient.view()}});
    on_host.copy_from(weight);
    std::cout << "skip: " << to_string(report.reason()) << ", clip " << report.clip() << ", weight "
              << values[0] << " " << values[1] << "\n";
  }
} catch (const ss::Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
