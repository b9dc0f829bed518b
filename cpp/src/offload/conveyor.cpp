#include "offload/conveyor.hpp"

#include <numeric>

#include "base/host_memory.hpp"

namespace shardstep {
namespace {

// The staging memory holds this many pieces, so that copies run well ahead of the kernels. An item
// that is to be read again may take half of it.
constexpr std::int64_t kPieces = 8;
constexpr std::int64_t kSegmentPadding = kRowArrays * Ring::kPadding;

std::int64_t total(const auto& widths) { return std::reduce(widths.begin(), widths.end()); }

}  // namespace

Conveyor::Conveyor(const ParamTable& params, const StepTables& tables, const Memory& memory)
    : params_(&params), tables_(&tables) {
  if (!memory.offloads()) return;
  std::int64_t everything = 0;
  for (const Param& param : params.trained()) {
    Widths& widths = widths_.emplace_back();
    for (std::size_t array = 0; const StateSlot& slot : param.slots) {
      if (slot.kind == StateSlot::Kind::kMoment) widths.at(array++) = slot.bytes();
      if (slot.kind == StateSlot::Kind::kMaster) widths[kMasterArray] = slot.bytes();
    }
    everything += param.interval.size() * (total(widths) + kFloat32.bytes()) + kSegmentPadding;
  }
  Backend& backend = backend_for(params.device());
  const std::int64_t budget = backend.traits().staging_budget;
  const std::size_t rows = widths_.size();
  // NOLINTNEXTLINE(modernize-make-unique): its members cannot be moved.
  staging_.reset(new Staging{&backend,
                             budget,
                             {backend, rows},
                             {backend, rows},
                             {params.device(), memory, std::min(everything, budget)}});
  segment_of_.resize(rows);
}

void Conveyor::prepare(Stream stream) {
  if (staging_) staging_->ring.prepare(stream);
}

void Conveyor::finish() {
  if (staging_) staging_->ring.finish();
}

void Conveyor::begin(Stream stream) {
  if (!staging_) return;
  staging_->ring.begin(stream);
  segments_.clear();
  std::ranges::fill(segment_of_, std::nullopt);
  piece_bytes_ = 0;
}

void Conveyor::land(Stream stream) const {
  if (staging_) staging_->ring.land(stream);
}

// Without a gradient the kernels leave the row alone.
Conveyor::Widths Conveyor::widths_of(const Reach& reach, Cargo cargo) const {
  const View& gradient = tables_->gradient(reach.row);
  if (reach.stays || gradient.data == nullptr) return {};
  Widths widths{};
  if (cargo != Cargo::kMaster) {
    widths = widths_[reach.row];
    if (gradient.contiguous() && is_offloaded(gradient.data, params_->device()))
      widths[kGradientArray] = scalar_bytes(gradient.scalar);
  }
  widths[kMasterArray] = cargo == Cargo::kMoments ? 0 : widths_[reach.row][kMasterArray];
  return widths;
}

// A row has one address for each array, so its elements in a piece must be one interval.
bool Conveyor::has_room(const Reach& reach, std::int64_t bytes) const {
  if (piece_bytes_ + bytes > staging_->budget / kPieces) return false;
  const std::optional<std::size_t>& known = segment_of_[reach.row];
  return !known || total(segments_[*known].widths) == 0 ||
         segments_[*known].elements.stop == reach.elements.start;
}

void Conveyor::add(const Reach& reach, const Widths& widths) {
  std::optional<std::size_t>& known = segment_of_[reach.row];
  if (!known) {
    known = segments_.size();
    segments_.push_back({{reach.row, {}}, reach.elements, widths});
    piece_bytes_ += kSegmentPadding;
  }
  segments_[*known].elements.stop = reach.elements.stop;
  piece_bytes_ += reach.elements.size() * total(widths);
}

void Conveyor::carry(const Pass& pass, const Tables& tables, Stream stream, const Work& work,
                     const Work& then) {
  const auto load = [&](std::size_t begin, std::size_t end) {
    return Load{tables, pass.chunks.of_items(begin, end), begin, end};
  };
  std::size_t begin = pass.begin;
  for (std::size_t item = begin; staging_ && item < pass.end; ++item) {
    const Reach& reach = pass.reaches[item];
    if (reach.elements.size() == 0) continue;
    const Widths widths = widths_of(reach, pass.cargo);
    const std::int64_t bytes = reach.elements.size() * total(widths) + kSegmentPadding;
    if (item > begin && !has_room(reach, bytes))
      run_piece(load(std::exchange(begin, item), item), stream, work, then);
    if (bytes <= staging_->budget / (then ? 2 : kPieces)) {
      add(reach, widths);
      continue;
    }
    carry_in_slices(pass, item, tables, stream, work);
    begin = item + 1;
    if (!then) continue;
    land(stream);
    then(load(item, item + 1));
  }
  if (begin < pass.end) run_piece(load(begin, pass.end), stream, work, then);
}

void Conveyor::carry_in_slices(const Pass& pass, std::size_t item, const Tables& tables,
                               Stream stream, const Work& work) {
  const Reach& reach = pass.reaches[item];
  const Widths widths = widths_of(reach, pass.cargo);
  const Chunks all = pass.chunks.of_items(item, item + 1);
  const std::int64_t most =
      (staging_->budget / kPieces - kSegmentPadding) / (total(widths) * kChunkSize);
  for (std::int64_t first = 0; first < all.count; first += most) {
    const std::int64_t start = reach.elements.start + first * kChunkSize;
    add({reach.row, overlap(reach.elements, {start, start + most * kChunkSize})}, widths);
    run_piece({tables, {all.list + first, std::min(most, all.count - first)}, item, item + 1},
              stream, work, {});
  }
}

void Conveyor::run_piece(Load load, Stream stream, const Work& work, const Work& then) {
  const bool staged = !segments_.empty();
  if (staged) {
    fetch_piece(stream);
    RetargetArgs args{load.tables.gradients,
                      load.tables.tensors,
                      staging_->gradients.data(),
                      staging_->tensors.data(),
                      0,
                      {}};
    for (const Segment& segment : segments_) {
      segment_of_[segment.staged.row].reset();
      args.rows[args.count++] = segment.staged;
      if (args.count < RetargetArgs::kMostRows && &segment != &segments_.back()) continue;
      staging_->backend->retarget(args, stream);
      args.count = 0;
    }
    segments_.clear();
    piece_bytes_ = 0;
    load.tables.gradients = args.staged_gradients;
    load.tables.tensors = args.staged_tensors;
  }
  work(load);
  if (then) then(load);
  if (staged) staging_->ring.send(stream);
}

void Conveyor::fetch_piece(Stream stream) {
  std::vector<HostRange> ranges;
  for (auto& [staged, elements, widths] : segments_) {
    const TensorRow& row = tables_->tensor(staged.row);
    const std::array<void*, kRowArrays> arrays{row.moments[0], row.moments[1], row.moments[2],
                                               row.extra, tables_->gradient(staged.row).data};
    for (int array = 0; array < kRowArrays; ++array) {
      const std::int64_t width = widths.at(array);
      if (width == 0) continue;
      ranges.push_back({advance(arrays.at(array), elements.start * width), elements.size() * width,
                        array != kGradientArray, elements.start == 0,
                        elements.stop == params_->trained()[staged.row].interval.size(),
                        &staged.shifts[array]});
    }
  }
  staging_->ring.fetch(ranges, stream);
}

}  // namespace shardstep
