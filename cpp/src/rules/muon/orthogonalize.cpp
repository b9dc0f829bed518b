// Muon's iteration alone: an update without momentum, which adds X to a weight of zeros.
#include "rules/muon/updater.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

Tensor orthogonalize(const TensorView& x, const Schedule& schedule, double eps, Stream stream) {
  const ErrorLabel label{"orthogonalize", "x"};
  check_operand(label, x);
  if (x.shape.size() < 2) {
    throw ValueError(cat(label, " has shape ", shape_text(x.shape), ", expected two axes or more"));
  }
  check_schedule({label.call}, schedule);
  check_amount({label.call}, "eps", eps);

  const Shape shape(x.shape.begin(), x.shape.end());
  Backend& backend = backend_for(x.device);
  const Muon rule{.schedule = schedule, .matrices = Muon::Matrices::kBatch};
  matrices_of(label, shape, rule);
  const std::array entries{Catalog::Entry{"x", shape, rule, Tiling::of_one_rank(shape), 0}};
  Jobs jobs(entries);
  for (Job& job : jobs.all()) job.matrix.lr_scale = 1;
  MuonUpdater muon(jobs.all(), {x.device, {}, stream});
  muon.prepare(stream);

  const Tensor result = Tensor::zeros(shape, kFloat32, x.device, stream);
  const OwnedView input(x, stream);
  const DeviceArray<View> gradients(backend, {input.get()}, stream);
  const DeviceArray<TensorRow> tensors(backend, {{.weight = {.data = result.data()}}}, stream);
  const Update update{.rate = -1, .eps = static_cast<float>(eps), .active = true};
  const DeviceArray<Update> updates(backend, {update}, stream);
  Conveyor resident;
  muon.run({gradients.data(), tensors.data(), updates.data()}, resident, stream);
  backend.synchronize(stream);
  return result.to(x.device, x.dtype, stream);
}

}  // namespace shardstep
