#include "rules/muon/updater.hpp"

#include <numeric>
#include <utility>

namespace shardstep {
namespace {

std::vector<Interval> in_order(const MuonRounds& plan) {
  std::vector<Interval> held;
  held.reserve(plan.order.size());
  for (const std::int32_t row : plan.order) held.push_back(plan.held[row]);
  return held;
}

}  // namespace

MuonUpdater::MuonUpdater(std::span<const Job> jobs, const Where& where)
    : device_(where.device),
      backend_(&backend_for(device_)),
      comm_(where.comm),
      plan_(plan_rounds(
          jobs, plan_routes(jobs, comm_ ? comm_->world_size() : 1), comm_ ? comm_->rank() : 0,
          backend_->traits().scratch_budget / backend_->traits().scratch_dtype.bytes())),
      patches_(*backend_, plan_.rows, where.stream),
      norms_(*backend_, plan_.held, plan_.norms, where.stream),
      ordered_(*backend_, in_order(plan_), where.stream, plan_.order),
      arrivals_(*backend_, plan_.arrivals, where.stream),
      outbox_(*backend_, plan_.outbox_elements),
      inbox_(*backend_, plan_.inbox_elements) {
  // The gaps that align pieces travel with them.
  for (const DeviceArray<Float16>* box : {&outbox_, &inbox_})
    backend_->clear(box->data(), bytes_of<Float16>(box->size()), where.stream);
  backend_->synchronize(where.stream);
}

void MuonUpdater::prepare() {
  if (prepared_ || plan_.scratch_elements == 0) return;
  const Backend::Traits traits = backend_->traits();
  if (!workspace_) workspace_ = backend_->allocate(traits.workspace_bytes);
  if (!scratch_)
    scratch_ = backend_->allocate(plan_.scratch_elements * traits.scratch_dtype.bytes());
  iterations_.clear();
  for (const Round& round : plan_.rounds) {
    for (const Wave& wave : round.waves)
      iterations_.emplace_back(*backend_, wave.batch, scratch_.get(), workspace_.get());
  }
  prepared_ = true;
}

void MuonUpdater::run(const Tables& tables, Stream stream) {
  // No result depends on this. initcheck does not see the tensor copies with which Hopper's
  // products store, ours or cuBLASLt's, and would report every read of them.
  if (scratch_ && !std::exchange(cleared_, true) && !backend_->capturing(stream)) {
    const DType dtype = backend_->traits().scratch_dtype;
    backend_->clear(scratch_.get(), plan_.scratch_elements * dtype.bytes(), stream);
  }
  MuonArgs args{norms_.chunks().all(), tables, patches_.data(), norms_.partials(),
                norms_.totals().data()};
  backend_->muon_momentum(args, stream);
  norms_.fold(stream);
  if (comm_ && plan_.shared_norms > 0) {
    // Only the squares are read afterwards, so what lies between them may be summed as doubles too.
    static_assert(sizeof(Magnitude) == 2 * sizeof(double));
    comm_->all_reduce({norms_.totals().data(), 2 * plan_.shared_norms, kFloat64, device_},
                      Reduction::kSum, stream);
  }

  std::size_t index = 0;
  for (const Round& round : plan_.rounds) {
    MuonArgs away = args;
    away.chunks = ordered_.of_items(round.away.start, round.lent_stop);
    away.scratch = {.data = outbox_.data(), .scalar = Scalar::kFloat16};
    backend_->muon_pack(away, stream);
    exchange(round, true, stream);
    for (const Wave& wave : round.waves) run_wave(wave, index++, args, stream);
    exchange(round, false, stream);
    away.chunks = ordered_.of_items(round.away.start, round.away.stop);
    backend_->muon_apply(away, stream);
  }
}

void MuonUpdater::run_wave(const Wave& wave, std::size_t index, MuonArgs args,
                           Stream stream) const {
  const DType dtype = backend_->traits().scratch_dtype;
  if (wave.padded) backend_->clear(scratch_.get(), wave.batch.elements() * dtype.bytes(), stream);
  args.chunks = ordered_.of_items(wave.begin, wave.end);
  args.scratch = {.data = scratch_.get(), .scalar = scalar_of(dtype).value_or(Scalar::kFloat32)};
  const auto move = [&](Move way) {
    arrivals_.run(
        index, {.only = args.scratch, .flat = inbox_.data(), .wire = Wire::kFloat16, .move = way},
        stream);
  };
  backend_->muon_pack(args, stream);
  move(Move::kScatter);
  {
    const Phase phase("shardstep: Newton-Schulz");
    args.scratch.data = iterations_[index].run(stream);
  }
  move(Move::kGather);
  backend_->muon_apply(args, stream);
}

void MuonUpdater::exchange(const Round& round, bool outwards, Stream stream) const {
  if (!comm_ || !plan_.exchanges) return;
  const Phase phase("shardstep: exchange matrices");
  const auto box = [&](const DeviceArray<Float16>& memory, const std::vector<std::int64_t>& sizes) {
    return Flat{memory.data(), std::reduce(sizes.begin(), sizes.end()), kUInt8, device_};
  };
  const Flat out = box(outbox_, round.sent);
  const Flat in = box(inbox_, round.received);
  if (outwards) {
    comm_->all_to_all(out, round.sent, in, round.received, stream);
  } else {
    comm_->all_to_all(in, round.received, out, round.sent, stream);
  }
}

}  // namespace shardstep
