// The lookup and its gradient: checks, then one call of the back end.
#include "shardstep/vocab_rows.hpp"

#include "shardstep/error.hpp"
#include "vocab/id_watch.hpp"
#include "vocab/kept.hpp"
#include "vocab/rows.hpp"

namespace shardstep::detail {

VocabRows::VocabRows(const VocabTable& table, const VocabOptions& options, bool compares)
    : device_(table.device),
      vocab_size_(table.vocab_size),
      start_(std::min(table.vocab_start, vocab_size_)),
      stop_(start_ + table.shape.at(0)),
      width_(table.shape.at(1)),
      padding_(options.padding_idx ? (*options.padding_idx + vocab_size_) % vocab_size_ : -1),
      comm_(options.comm && options.comm->world_size() > 1 ? options.comm : std::nullopt),
      watch_(std::make_unique<IdWatch>(device_, vocab_size_)),
      scratch_(std::make_unique<Kept>()) {
  if (comm_ && compares) fingerprints_ = Tensor::empty({2}, kInt64, device_);
}

VocabRows::~VocabRows() = default;

void VocabRows::compare(Ids& ids, Stream stream) {
  if (!comm_ || !fingerprints_) return;
  auto* ranks = static_cast<Fingerprints*>(fingerprints_->data());
  backend_for(device_).fingerprint({ids, ranks}, stream);
  comm_->all_reduce({ranks, fingerprints_->size(), kInt64, device_}, Reduction::kMax, stream);
  ids.ranks = ranks;
}

void VocabRows::forward(const TensorView& weight, const TensorView& ids, const TensorView& out,
                        Stream stream) {
  LookupArgs args{.table = rows_of({"forward", "the weight"}, weight, device_,
                                   std::array{stop_ - start_}, width_),
                  .ids = ids_of({"forward", "ids"}, ids, device_),
                  .out = out.data,
                  .width = width_,
                  .range = {vocab_size_, start_, stop_},
                  .alarm = {}};
  const ErrorLabel label{"forward", "out"};
  rows_of(label, out, device_, ids.shape, width_);
  check_output(label, out, weight.dtype);
  check_apart(label, out, weight);
  check_apart(label, out, ids);
  if (comm_) comm_->check_reach("forward", device_);

  compare(args.ids, stream);
  watch_->watch({IdWatch::Kind::kForward, &args.ids, std::nullopt, stream}, [&](Alarm alarm) {
    args.alarm = alarm;
    backend_for(device_).lookup(args, stream);
  });
  if (comm_) comm_->all_reduce({out.data, out.size(), out.dtype, device_}, Reduction::kSum, stream);
}

void VocabRows::backward(const TensorView& ids, const TensorView& grad_out, const TensorView& into,
                         const GradientOptions& options, Stream stream) {
  const ErrorLabel label{"backward", "into"};
  VocabGradientArgs args{
      .ids = ids_of({"backward", "ids"}, ids, device_),
      .grad_out = rows_of({"backward", "grad_out"}, grad_out, device_, ids.shape, width_),
      .into = rows_of(label, into, device_, std::array{stop_ - start_}, width_),
      .width = width_,
      .range = {vocab_size_, start_, stop_},
      .padding = padding_,
      .adds = !options.fresh,
      .scratch = nullptr,
      .alarm = {}};
  if (options.fresh) check_output(label, into, into.dtype);
  if (into.read_only || !is_injective(into))
    throw ValueError(cat(label, " is read-only or overlaps itself, expected writable memory"));
  check_apart(label, into, grad_out);
  check_apart(label, into, ids);
  const std::int64_t needed = scratch_bytes(args.ids.count);
  const Flat scratch = options.scratch
                           ? *options.scratch
                           : Flat{scratch_->take(needed, device_, stream), needed, kUInt8, device_};
  if (scratch.bytes() < needed || scratch.device != device_)
    throw ValueError(cat("backward: expected ", needed, " bytes of scratch on the ids' device"));
  args.scratch = scratch.data;

  const auto launch = [&](Alarm alarm) {
    args.alarm = alarm;
    backend_for(device_).vocab_gradient(args, stream);
  };
  if (options.checked) {
    watch_->watch({IdWatch::Kind::kBackward, &args.ids, std::nullopt, stream}, launch);
  } else {
    launch({});
  }
  if (!options.scratch) scratch_->used(device_, stream);
}

std::int64_t VocabRows::scratch_bytes(std::int64_t tokens) const {
  return backend_for(device_).vocab_scratch_bytes(tokens, width_);
}

void VocabRows::check() {
  watch_->check();
  if (comm_) comm_->check();
}

}  // namespace shardstep::detail
