// Gradients that leave for the host during the backward pass.
#include "base/host_memory.hpp"
#include "optimizer/engine.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// Whether each element has the same place in both.
bool laid_out_alike(const TensorView& a, TensorView b) {
  b.data = a.data;
  return same_tensor(a, b);
}

}  // namespace

std::optional<Tensor> Engine::send_gradient(const detail::Outgoing& outgoing,
                                            const GuardOptions& guard, Stream stream) {
  const auto& [name, gradient, onto] = outgoing;
  if (backend_->capturing(stream))
    throw ValueError("backward: a CUDA graph cannot capture a backward pass with offload");
  const Param& param = params().find("backward", name);
  if (!sink_ || param.row == Param::kNoRow) return std::nullopt;
  guard_.forget_measure(param.row);
  TensorView view = gradient.view();
  const Scalar scalar = scalar_of(view.dtype).value_or(Scalar::kFloat64);
  const bool fits = view.device == params().device() && scalar != Scalar::kFloat64 &&
                    std::ranges::equal(view.shape, param.shape()) && view.size() > 0 &&
                    is_dense(view) && !is_offloaded(view.data, view.device);
  if (!fits || (onto && !(is_offloaded(onto->data, view.device) && laid_out_alike(view, *onto))))
    return std::nullopt;

  const Buffer taken =
      onto ? nullptr : sink_->homes().take(params(), param, view.size() * view.dtype.bytes());
  void* home = onto ? onto->data : taken.get();
  sink_->send({gradient, home, onto.has_value(), guard_.chunks_of(param.row), stream}, *last_step(),
              [&](Stream on) {
                if (!is_row_major(view)) return;
                guard_.measure_ahead(param.row, {.data = view.data, .scalar = scalar}, home, guard,
                                     on);
              });
  view.data = home;
  return Tensor(view, taken);
}

void Engine::land_gradients(Stream stream) {
  if (sink_) sink_->land(stream);
}

}  // namespace shardstep
