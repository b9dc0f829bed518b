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
      neurons_(device_, jobs, plan_, where.stream),
      factors_(*backend_, plan_.local ? 2 * plan_.rows.size() : 0),
      memory_(where.memory) {
  const Backend::Traits traits = backend_->traits();
  const std::array sizes{plan_.scratch_elements > 0 ? traits.workspace_bytes : 0,
                         plan_.scratch_elements * traits.scratch_dtype.bytes(),
                         bytes_of<Float16>(plan_.outbox_elements),
                         bytes_of<Float16>(plan_.inbox_elements)};
  for (std::size_t i = 0; i < sizes.size(); ++i)
    offsets_.at(i + 1) = offsets_.at(i) + round_up(sizes.at(i), 256);
}

void MuonUpdater::prepare(Stream stream) {
  if (offsets_[kEnd] == 0) return;
  if (!scratch_) scratch_ = memory_.allocate(device_, offsets_[kEnd], stream);
  const auto at = reinterpret_cast<std::intptr_t>(scratch_.get());
  // Empty meanwhile, so that a failure halfway has them planned again.
  const std::optional<std::intptr_t> before = std::exchange(planned_at_, std::nullopt);
  if (!before) {
    plan_products();
  } else if (at != *before) {
    for (NewtonSchulz& iteration : iterations_) iteration.shift(at - *before);
  }
  planned_at_ = at;
}

void* MuonUpdater::scratch_of(const Wave& wave) const {
  return advance(area(kMatrices), wave.origin * backend_->traits().scratch_dtype.bytes());
}

void MuonUpdater::plan_products() {
  iterations_.clear();
  for (const Round& round : plan_.rounds) {
    for (const Wave& wave : round.waves) {
      iterations_.emplace_back(*backend_, wave.batch, scratch_of(wave), area(kWorkspace));
      if (!plan_.local) continue;
      const float* factors = factors_.data() + wave.begin;
      iterations_.back().take_factors(factors, factors + plan_.rows.size());
    }
  }
}

void MuonUpdater::finish() {
  if (memory_.borrowed() && !in_graph_) scratch_.reset();
}

void MuonUpdater::run(const Tables& tables, Stream stream) {
  const bool capturing = scratch_ && backend_->capturing(stream);
  in_graph_ |= capturing;
  // No result depends on this. initcheck would report the gaps between pieces that travel, and
  // every read of the tensor copies with which Hopper's products store, ours or cuBLASLt's.
  if (scratch_ && !std::exchange(cleared_, true) && !capturing)
    backend_->clear(scratch_.get(), offsets_[kEnd], stream);
  const MuonArgs args{norms_.chunks().all(), tables, patches_.data(), norms_.partials(),
                      norms_.totals().data()};
  if (!plan_.local) advance_all(args, stream);

  neurons_.begin(stream);
  std::size_t index = 0;
  for (const Round& round : plan_.rounds) {
    MuonArgs away = args;
    away.chunks = ordered_.of_items(round.away.start, round.lent_stop);
    away.scratch = {.data = area(kOutbox), .scalar = Scalar::kFloat16};
    backend_->muon_pack(away, stream);
    exchange(round, true, stream);
    for (std::span left(round.waves); !left.empty();) {
      const std::size_t count = left.size() > 1 && left[1].origin > 0 ? 2 : 1;
      run_together(left.first(count), index, args, stream);
      left = left.subspan(count);
      index += count;
    }
    exchange(round, false, stream);
    away.chunks = ordered_.of_items(round.away.start, round.away.stop);
    backend_->muon_apply(away, stream);
  }
  neurons_.end(comm_, tables, stream);
}

void MuonUpdater::advance_all(const MuonArgs& args, Stream stream) const {
  backend_->muon_momentum(args, stream);
  norms_.fold(stream);
  if (comm_ && plan_.shared_norms > 0) {
    // Only the squares are read afterwards, so what lies between them may be summed as doubles too.
    static_assert(sizeof(Magnitude) == 2 * sizeof(double));
    comm_->all_reduce({norms_.totals().data(), 2 * plan_.shared_norms, kFloat64, device_},
                      Reduction::kSum, stream);
  }
}

void MuonUpdater::pack_wave(const Wave& wave, std::size_t index, MuonArgs args,
                            Stream stream) const {
  const bool guesses = iterations_[index].has_factors();
  if (plan_.local) {
    MuonArgs own = args;
    own.partials += ordered_.bounds()[wave.begin];
    if (!guesses) own.scratch = {};
    backend_->muon_momentum(own, stream);
    if (!guesses) norms_.fold(wave.begin, wave.end, stream);
  }
  if (!guesses) return backend_->muon_pack(args, stream);
  args.chunks = ordered_.all();
  float* factors = factors_.data() + wave.begin;
  backend_->muon_repack({args, norms_.bounds() + wave.begin, wave.batch.count(), factors,
                         factors + plan_.rows.size()},
                        stream);
}

void MuonUpdater::move(std::size_t index, const View& scratch, Move way, Stream stream) const {
  arrivals_.run(index, {.only = scratch, .flat = area(kInbox), .wire = Wire::kFloat16, .move = way},
                stream);
}

void MuonUpdater::run_together(std::span<const Wave> waves, std::size_t first, MuonArgs args,
                               Stream stream) const {
  const DType dtype = backend_->traits().scratch_dtype;
  const auto select = [&](const Wave& wave, void* scratch) {
    args.chunks = ordered_.of_items(wave.begin, wave.end);
    args.scratch = {.data = scratch, .scalar = scalar_of(dtype).value_or(Scalar::kFloat32)};
  };
  for (std::size_t index = first; const Wave& wave : waves) {
    select(wave, scratch_of(wave));
    if (wave.padded)
      backend_->clear(args.scratch.data, wave.batch.elements() * dtype.bytes(), stream);
    pack_wave(wave, index, args, stream);
    move(index++, args.scratch, Move::kScatter, stream);
  }
  {
    const Phase phase("shardstep: Newton-Schulz");
    NewtonSchulz::run(std::span(iterations_).subspan(first, waves.size()), stream);
  }
  for (std::size_t index = first; const Wave& wave : waves) {
    select(wave, iterations_[index].result());
    neurons_.normalise(index, args.tables, args.scratch.data, stream);
    move(index++, args.scratch, Move::kGather, stream);
    backend_->muon_apply(args, stream);
  }
}

void MuonUpdater::exchange(const Round& round, bool outwards, Stream stream) const {
  if (!comm_ || !plan_.exchanges) return;
  const Phase phase("shardstep: exchange matrices");
  const auto box = [&](Area which, const std::vector<std::int64_t>& sizes) {
    return Flat{area(which), std::reduce(sizes.begin(), sizes.end()), kUInt8, device_};
  };
  const Flat out = box(kOutbox, round.sent);
  const Flat in = box(kInbox, round.received);
  if (outwards) {
    comm_->all_to_all(out, round.sent, in, round.received, stream);
  } else {
    comm_->all_to_all(in, round.received, out, round.sent, stream);
  }
}

}  // namespace shardstep
