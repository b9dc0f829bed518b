#include "rules/muon/updater.hpp"

#include <numeric>
#include <set>
#include <utility>

namespace shardstep {
namespace {

template <class Item>
std::vector<Item> in_order(const MuonRounds& plan, const std::vector<Item>& by_row) {
  std::vector<Item> ordered;
  ordered.reserve(plan.order.size());
  for (const std::int32_t row : plan.order) ordered.push_back(by_row[row]);
  return ordered;
}

std::vector<Reach> reaches_of(const MuonRounds& plan) {
  std::set<std::int32_t> with_gaps;
  for (const MuonPatch& patch : plan.rows) {
    if (patch.pitch != patch.cols) with_gaps.insert(patch.tensor);
  }
  std::vector<Reach> reaches;
  for (const MuonPatch& patch : plan.rows) {
    const Interval held = plan.held[reaches.size()];
    reaches.push_back({patch.tensor,
                       {patch.origin + held.start, patch.origin + held.stop},
                       with_gaps.contains(patch.tensor)});
  }
  return reaches;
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
      ordered_(*backend_, in_order(plan_, plan_.held), where.stream, plan_.order),
      reaches_(reaches_of(plan_)),
      ordered_reaches_(in_order(plan_, reaches_)),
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

MuonArgs MuonUpdater::args_for(const Tables& tables, Chunks chunks, const View& scratch) const {
  return {chunks, tables, patches_.data(), norms_.partials(), norms_.totals().data(), scratch};
}

void MuonUpdater::run(const Tables& tables, Conveyor& conveyor, Stream stream) {
  const bool capturing = scratch_ && backend_->capturing(stream);
  in_graph_ |= capturing;
  // No result depends on this. initcheck would report the gaps between pieces that travel, and
  // every read of the tensor copies with which Hopper's products store, ours or cuBLASLt's.
  if (scratch_ && !std::exchange(cleared_, true) && !capturing)
    backend_->clear(scratch_.get(), offsets_[kEnd], stream);
  const Step step{tables, conveyor, stream};
  if (!plan_.local) advance_all(step);

  neurons_.begin(stream);
  const View outbox{.data = area(kOutbox), .scalar = Scalar::kFloat16};
  std::size_t index = 0;
  for (const Round& round : plan_.rounds) {
    backend_->muon_pack(
        args_for(tables, ordered_.of_items(round.away.start, round.lent_stop), outbox), stream);
    exchange(round, true, stream);
    for (std::span left(round.waves); !left.empty();) {
      const std::size_t count = left.size() > 1 && left[1].origin > 0 ? 2 : 1;
      run_together(left.first(count), index, step);
      left = left.subspan(count);
      index += count;
    }
    exchange(round, false, stream);
    apply(round.away.start, round.away.stop, outbox, step);
  }
  neurons_.end(comm_, tables, stream);
}

// Packing needs every rank's norms first, so it reads offloaded momenta again, where they lie.
void MuonUpdater::advance_all(const Step& step) const {
  const Stream stream = step.stream;
  const ChunkList& chunks = norms_.chunks();
  const Pass pass{chunks, reaches_, 0, plan_.norms.back(), Cargo::kMoments};
  step.conveyor.carry(pass, step.tables, stream, [&](const Load& load) {
    MuonArgs args = args_for(load.tables, load.chunks);
    args.partials += load.chunks.list - chunks.all().list;
    backend_->muon_momentum(args, stream);
  });
  step.conveyor.land(stream);
  norms_.fold(stream);
  if (comm_ && plan_.shared_norms > 0) {
    // Only the squares are read afterwards, so what lies between them may be summed as doubles too.
    static_assert(sizeof(Magnitude) == 2 * sizeof(double));
    comm_->all_reduce({norms_.totals().data(), 2 * plan_.shared_norms, kFloat64, device_},
                      Reduction::kSum, stream);
  }
}

void MuonUpdater::pack_wave(const Wave& wave, std::size_t index, const View& scratch,
                            const Step& step) const {
  const Stream stream = step.stream;
  if (!plan_.local) {
    const Chunks chunks = ordered_.of_items(wave.begin, wave.end);
    return backend_->muon_pack(args_for(step.tables, chunks, scratch), stream);
  }
  const bool guesses = iterations_[index].has_factors();
  const auto advance = [&](const Load& load) {
    MuonArgs args = args_for(load.tables, load.chunks, guesses ? scratch : View{});
    args.partials += load.chunks.list - ordered_.all().list;
    backend_->muon_momentum(args, stream);
  };
  const auto pack = [&](const Load& load) {
    norms_.fold(load.begin, load.end, stream);
    backend_->muon_pack(args_for(load.tables, load.chunks, scratch), stream);
  };
  const auto repack = [&](const Load& load) {
    float* factors = factors_.data() + load.begin;
    backend_->muon_repack(
        {args_for(load.tables, ordered_.all(), scratch), norms_.bounds() + load.begin,
         static_cast<std::int64_t>(load.end - load.begin), factors, factors + plan_.rows.size()},
        stream);
  };
  step.conveyor.carry({ordered_, ordered_reaches_, wave.begin, wave.end, Cargo::kMoments},
                      step.tables, stream, advance,
                      guesses ? Conveyor::Work(repack) : Conveyor::Work(pack));
}

void MuonUpdater::apply(std::size_t begin, std::size_t end, const View& scratch,
                        const Step& step) const {
  step.conveyor.carry({ordered_, ordered_reaches_, begin, end, Cargo::kMaster}, step.tables,
                      step.stream, [&](const Load& load) {
                        backend_->muon_apply(args_for(load.tables, load.chunks, scratch),
                                             step.stream);
                      });
}

void MuonUpdater::move(std::size_t index, const View& scratch, Move way, Stream stream) const {
  arrivals_.run(index, {.only = scratch, .flat = area(kInbox), .wire = Wire::kFloat16, .move = way},
                stream);
}

void MuonUpdater::run_together(std::span<const Wave> waves, std::size_t first,
                               const Step& step) const {
  const Stream stream = step.stream;
  const DType dtype = backend_->traits().scratch_dtype;
  View scratch{.scalar = scalar_of(dtype).value_or(Scalar::kFloat32)};
  for (std::size_t index = first; const Wave& wave : waves) {
    scratch.data = scratch_of(wave);
    if (wave.padded) backend_->clear(scratch.data, wave.batch.elements() * dtype.bytes(), stream);
    pack_wave(wave, index, scratch, step);
    move(index++, scratch, Move::kScatter, stream);
  }
  {
    const Phase phase("shardstep: Newton-Schulz");
    NewtonSchulz::run(std::span(iterations_).subspan(first, waves.size()), stream);
  }
  for (std::size_t index = first; const Wave& wave : waves) {
    scratch.data = iterations_[index].result();
    neurons_.normalise(index, step.tables, scratch.data, stream);
    move(index++, scratch, Move::kGather, stream);
    apply(wave.begin, wave.end, scratch, step);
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
