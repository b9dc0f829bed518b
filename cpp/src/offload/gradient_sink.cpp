#include "offload/gradient_sink.hpp"

namespace shardstep {
namespace {

// The staging budget holds this many of the slices in which gradients are added.
constexpr std::int64_t kSlices = 15;

std::int64_t bytes_in(const Tensor& tensor) { return tensor.size() * tensor.dtype().bytes(); }

}  // namespace

GradientSink::GradientSink(Device device, Memory memory)
    : device_(device),
      backend_(&backend_for(device)),
      memory_(std::move(memory)),
      work_(*backend_),
      out_(*backend_) {}

void GradientSink::send(Departure departure, Event& after, const Measure& measure) {
  const std::shared_ptr<Event> left = backend_->make_event();
  const std::int64_t budget = backend_->traits().staging_budget;
  if (departure.adds && !earlier_)
    earlier_ = memory_.allocate(device_, budget / kSlices, departure.stream);
  work_.follow(departure.stream);
  after.order_before(work_.get());
  if (departure.adds) add_and_copy(departure);
  measure(work_.get());
  out_.follow(work_.get());
  if (!departure.adds) copy_out(departure, {0, departure.gradient.size()});
  left->record(out_.get());

  leaving_bytes_ += bytes_in(departure.gradient);
  leaving_.emplace_back(std::move(departure), left);
  while (leaving_.size() > 2 && leaving_bytes_ > budget) release_oldest();
}

// A kernel that read the home itself would hold the device's cores while it waits for the link.
void GradientSink::add_and_copy(const Departure& departure) {
  for (const auto& [other, left] : leaving_) {
    if (other.home == departure.home) left->order_before(work_.get());
  }
  const Tensor& gradient = departure.gradient;
  const std::int64_t width = gradient.dtype().bytes();
  const std::int64_t most = backend_->traits().staging_budget / kSlices / width / kChunkSize;
  for (std::int64_t first = 0; first < departure.chunks.count; first += most) {
    const Interval slice =
        overlap({0, gradient.size()}, {first * kChunkSize, (first + most) * kChunkSize});
    backend_->transfer(earlier_.get(), advance(departure.home, slice.start * width),
                       slice.size() * width, work_.get());
    backend_->move(
        {.chunks = {departure.chunks.list + first, std::min(most, departure.chunks.count - first)},
         .only = {.data = shifted(earlier_.get(), -slice.start * width),
                  .scalar = scalar_of(gradient.dtype()).value_or(Scalar{})},
         .flat = gradient.data(),
         .wire = Wire::kOwn,
         .move = Move::kAdd},
        work_.get());
    out_.follow(work_.get());
    copy_out(departure, slice);
  }
}

void GradientSink::copy_out(const Departure& departure, Interval elements) const {
  const std::int64_t width = departure.gradient.dtype().bytes();
  backend_->transfer(advance(departure.home, elements.start * width),
                     advance(departure.gradient.data(), elements.start * width),
                     elements.size() * width, out_.get());
}

// Its memory goes back to its own stream, and a later sum may read its home.
void GradientSink::release_oldest() {
  const auto& [departure, left] = leaving_.front();
  left->order_before(departure.stream);
  left->order_before(work_.get());
  leaving_bytes_ -= bytes_in(departure.gradient);
  leaving_.pop_front();
}

void GradientSink::land(Stream stream) {
  while (!leaving_.empty()) release_oldest();
  out_.precede(stream);
}

}  // namespace shardstep
