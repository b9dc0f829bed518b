#include "optimizer/engine.hpp"

#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// Collective, and waits.
void connect(const StepPlan& plan, const Handshake& handshake, Stream stream) {
  const Where where{plan.params.device(), plan.ranks.comm, stream};
  const std::int64_t bytes = where.comm ? 2 * where.comm->world_size() : 0;
  const Buffer messages =
      handshake.attempt([&] { return Memory().zeros(where.device, bytes, stream); });
  handshake.agree({});
  each_rule([&]<class Traits>(Traits, std::size_t) {
    Traits::connect({plan.catalog->entries, plan.params.trained()}, where, messages.get());
  });
  backend_for(where.device).synchronize(stream);
}

}  // namespace

std::unique_ptr<Engine> Engine::make(Request request, const Engine* previous) {
  const std::string_view call = request.call;
  const Stream stream = request.stream;
  if (previous != nullptr) {
    if (previous->backend_->capturing(stream)) {
      throw ValueError(cat(call,
                           ": the parameters, their rules or their state have changed, "
                           "expected a step outside the CUDA graph before its capture"));
    }
    previous->last_step()->order_before(stream);
    if (request.memory.offloads()) previous->last_step()->wait();  // The host copies its state.
  }
  const bool window_open =
      previous != nullptr && previous->gradients_.micro_batches() > 0 && !request.drops_window;
  StepPlan plan =
      plan_step(std::move(request), previous != nullptr ? &previous->plan_ : nullptr, window_open);
  const std::optional<Communicator> comm = plan.ranks.comm;
  const auto build = [&] {
    const bool lacks_homes = plan.memory.offload() == Offload::kAll && previous == nullptr;
    allocate_state(call, plan.params,
                   {plan.memory, previous != nullptr || plan.memory.borrowed(),
                    lacks_homes ? GradientHomes::bytes_for(plan.params) : 0, stream});
    return std::make_unique<Engine>(std::move(plan), previous, stream);
  };
  if (!comm || !plan.new_layout) return build();

  const Handshake handshake(*comm, call, stream);
  connect(plan, handshake, stream);
  auto engine = handshake.attempt([&] {
    auto built = build();
    // What would otherwise wait for the first step may fail on one rank alone.
    built->prepare(stream);
    built->finish();
    return built;
  });
  handshake.agree({});
  return engine;
}

Engine::Engine(StepPlan&& plan, const Engine* previous, Stream stream)
    : plan_(std::move(plan)),
      backend_(&backend_for(params().device())),
      tables_(*backend_, params()),
      gradients_(params(), ranks(), memory(), plan_.new_layout ? nullptr : &previous->gradients_,
                 stream),
      guard_(params(), *plan_.catalog, ranks(), previous != nullptr ? &previous->guard_ : nullptr,
             stream),
      tracker_(params(), *plan_.catalog, ranks().comm, stream),
      conveyor_(params(), tables_, memory()),
      watches_{{*plan_.catalog, previous != nullptr ? &previous->watches_.idle : nullptr},
               previous != nullptr ? previous->watches_.drift : std::make_shared<DriftWatch>()},
      queue_(*backend_, plan_.catalog->names(), tables_.staging_bytes() + guard_.staging_bytes(),
             watches_),
      rule_rows_(params().rules().size()) {
  if (previous != nullptr && previous->backend_ == backend_) sink_ = previous->sink_;
  if (!sink_ && memory().offload() == Offload::kAll)
    sink_ = std::make_shared<GradientSink>(params().device(), memory());
  const Workload workload{plan_.catalog->entries, params().trained()};
  each_rule([&]<class Traits>(Traits, std::size_t index) {
    updaters_.emplace_back(
        cat("shardstep: ", Traits::kTitle),
        Traits::updater(index, workload, {params().device(), ranks().comm, stream, memory()}));
  });
}

Engine::~Engine() {
  try {
    last_step()->wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed has also stopped.
  }
}

bool Engine::rebind(const std::vector<Group>& groups) {
  const ParamTable moved("rebind", groups);
  // An old weight's memory may go with its handle, and a step may still be writing it.
  const auto owned = [](const Param& param) { return param.weight.storage_->owner != nullptr; };
  if (std::ranges::any_of(params().trained(), owned) ||
      std::ranges::any_of(params().others(), owned)) {
    last_step()->wait();
  }
  if (!params().take_weights(moved)) return false;
  tables_.set_weights(params());
  claim_tensors();
  return true;
}

void Engine::wait() const {
  last_step()->wait();
  if (const auto& comm = ranks().comm) comm->check();
}

Tensor Engine::claim(Tensor tensor) const {
  tensor.storage_->last_write = last_step();
  return tensor;
}

void Engine::claim_tensors() const {
  for (const Param& param : plan_.params.trained()) {
    claim(param.weight);
    for (const auto& [key, tensor] : param.state) claim(tensor);
  }
}

Tensor Engine::pending(const Param& param, Stream stream) {
  const auto& sums = gradients_.sums(stream);
  const Shape shape{param.interval.size()};
  const Device home = memory().home(params().device());
  return claim(Tensor({sums->view(param.row).data, kFloat32, home, shape}, sums));
}

Tensor Engine::scale_view() const {
  return claim(
      Tensor({&guard_state().on_device()->scale.scale, kFloat32, plan_.params.device(), {}},
             guard_.state()));
}

}  // namespace shardstep
