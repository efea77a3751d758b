// A device for torch's PrivateUse1 slot whose memory is the host's, and whose kernels are the CPU's.
// It keeps a GPU's rules: tensors of two devices do not mix, and some calls make the host wait.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>

namespace {
using at::Tensor;
using c10::Device;
using c10::DispatchKey;
using c10::Stream;
const Device kDevice(c10::kPrivateUse1, 0);

std::atomic<int64_t> allocated{0}, peak{0}, capacity{int64_t{1} << 32}, refuses_waits{0};

void host_waits(const std::string& call) {
  TORCH_CHECK(!refuses_waits, "called a synchronizing operation: ", call);
}

// Memory

template <bool pinned>
struct Memory final : c10::Allocator {
  static inline std::mutex& lock = *new std::mutex;
  static inline auto& blocks = *new std::map<const void*, int64_t>;

  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK_WITH(OutOfMemoryError, pinned || allocated + int64_t(size) <= capacity, "The device is out of memory.");
    void* data = c10::alloc_cpu(size);
    if (data) {
      std::lock_guard guard(lock);
      blocks[data] = size;
      if (!pinned) peak = std::max<int64_t>(peak, allocated += size);
    }
    return {data, data, &release, pinned ? Device(c10::kCPU) : kDevice};
  }
  static void release(void* data) {
    std::lock_guard guard(lock);
    if (!pinned) allocated -= blocks[data];
    blocks.erase(data);
    c10::free_cpu(data);
  }
  static bool holds(const void* data) {
    std::lock_guard guard(lock);
    auto after = blocks.upper_bound(data);
    return after != blocks.begin() && (--after, data < static_cast<const char*>(after->first) + after->second);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};
Memory<false> device_memory;
Memory<true> pinned_memory;
REGISTER_ALLOCATOR(c10::kPrivateUse1, &device_memory)

// Streams and events. Every kernel has finished when its call returns.

thread_local c10::StreamId current_stream = 0;
std::atomic<c10::StreamId> streams{0};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Stream stream(c10::StreamId id) { return Stream(Stream::UNSAFE, kDevice, id); }
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device device) const override { TORCH_CHECK(device.index() <= 0, "invalid device ordinal"); }
  Device exchangeDevice(Device device) const override { return setDevice(device), kDevice; }
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream getNewStream(Device, int) const override { return stream(++streams); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return stream(++streams); }
  Stream exchangeStream(Stream next) const override { return stream(std::exchange(current_stream, next.id())); }
  void record(void** event, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return (reinterpret_cast<int64_t>(end) - reinterpret_cast<int64_t>(start)) / 1e6;
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override { host_waits("Stream.synchronize"); }
  void synchronizeDevice(c10::DeviceIndex) const override { host_waits("synchronize"); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

at::Generator generator = at::detail::createCPUGenerator(0);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  Device getDeviceFromPtr(void*) const override { return kDevice; }
  bool isPinnedPtr(const void* data) const override { return Memory<true>::holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), size);
  }
};
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// Kernels

Tensor view_of(const c10::Storage& storage, const Tensor& shape) {
  c10::DispatchKeySet keys(storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1);
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, shape.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(shape.sizes(), shape.strides(), shape.storage_offset());
  view._set_conj(shape.is_conj());
  view._set_neg(shape.is_neg());
  return view;
}

// Shows the device's tensors to one CPU kernel, and brings its results back.
struct Crossing {
  std::vector<std::pair<c10::Storage, c10::Storage>> storages;  // On the device, and as the CPU sees it.
  std::vector<std::pair<Tensor, Tensor>> tensors;

  Tensor to_cpu(const Tensor& tensor) {
    if (!tensor.is_privateuseone()) return tensor;
    const auto& own = tensor.storage();
    auto found = std::find_if(storages.begin(), storages.end(), [&](auto& each) { return each.first.is_alias_of(own); });
    if (found == storages.end()) {
      auto forget = [](void* held) { delete static_cast<c10::Storage*>(held); };
      c10::DataPtr data(own.mutable_data(), new c10::Storage(own), forget, c10::kCPU);
      c10::Storage seen(c10::Storage::use_byte_size_t(), own.nbytes(), std::move(data), c10::GetAllocator(c10::kCPU), true);
      found = storages.emplace(storages.end(), own, seen);
    }
    return tensors.emplace_back(tensor, view_of(found->second, tensor)).second;
  }

  static void copy_bytes(const c10::Storage& to, const c10::Storage& from) {
    to.set_data_ptr_noswap(device_memory.clone(from.data(), from.nbytes()));
    to.set_nbytes(from.nbytes());
  }

  c10::Storage to_device(const c10::Storage& storage) {
    for (auto& [own, seen] : storages)
      if (seen.is_alias_of(storage)) return own;
    c10::Storage made(c10::Storage::use_byte_size_t(), 0, &device_memory, true);
    copy_bytes(made, storage);
    return storages.emplace_back(made, storage).first;
  }

  Tensor to_device(const Tensor& tensor) {
    for (auto& [own, seen] : tensors)
      if (seen.is_same(tensor)) return own;
    return view_of(to_device(tensor.storage()), tensor);
  }

  void follow_resizes() {
    for (auto& [own, seen] : storages)
      if (own.data() != seen.data()) copy_bytes(own, seen);
    for (auto& [own, seen] : tensors) {
      auto* impl = own.unsafeGetTensorImpl();
      if (auto storage = to_device(seen.storage()); !storage.is_alias_of(own.storage())) impl->set_storage_keep_dtype(storage);
      if (own.sizes() != seen.sizes() || own.strides() != seen.strides() || own.storage_offset() != seen.storage_offset())
        impl->set_sizes_and_strides(seen.sizes(), seen.strides(), seen.storage_offset());
    }
  }
};

c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const auto& each : value.toListRef()) changed.push_back(map_tensors(each, change));
  return changed;
}

void swap_generators() {
  auto cpu = at::detail::getDefaultCPUGenerator();
  auto state = cpu.get_state();
  cpu.set_state(generator.get_state());
  generator.set_state(state);
}

void run_on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  auto starts_with = [&](const char* start) { return name.rfind(start, 0) == 0; };
  bool is_indexing = starts_with("aten::_index_put") || name == "aten::index";
  bool takes_cpu_scalars = !starts_with("aten::_fused") && !starts_with("aten::_amp") && name != "aten::cat";
  if (op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !is_indexing)) host_waits(name);

  Crossing crossing;
  const auto& arguments = op.schema().arguments();
  for (size_t index = 0, first = stack->size() - arguments.size(); index < arguments.size(); index++) {
    auto& value = (*stack)[first + index];
    bool is_index = is_indexing && value.isList(), is_written = arguments[index].alias_info();
    if (value.isDevice()) value = Device(c10::kCPU);
    value = map_tensors(value, [&](const Tensor& tensor) {
      if (is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool)) host_waits(name);
      TORCH_CHECK(tensor.is_privateuseone() || is_index || (tensor.dim() == 0 && takes_cpu_scalars && !is_written),
                  "Expected all tensors to be on the same device, but ", name, " got ", arguments[index].name(), " on ",
                  tensor.device());
      return crossing.to_cpu(tensor);
    });
  }
  bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (is_random) swap_generators();
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  if (is_random) swap_generators();
  crossing.follow_resizes();
  for (auto value = stack->end() - op.schema().returns().size(); value != stack->end(); value++)
    *value = map_tensors(*value, [&](const Tensor& tensor) { return crossing.to_device(tensor); });
}

// Hands the device's tensors to the process group's backend for the device, which is gloo under another name.
void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  Crossing crossing;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); value++)
    *value = map_tensors(*value, [&](const Tensor& tensor) {
      TORCH_CHECK(tensor.is_privateuseone(), op.schema().name(), " got tensors of two devices");
      return crossing.to_cpu(tensor);
    });
  // A dispatch mode would call the operator anew, and so reach the CPU's backend.
  op.redispatchBoxed((keys & c10::after_autograd_keyset).remove(DispatchKey::Python), stack);
  for (auto value = stack->end() - op.schema().returns().size(); value != stack->end(); value++)
    *value = map_tensors(*value, [&](const Tensor& tensor) { return crossing.to_device(tensor); });
}

const c10::DispatchKeySet kKeys(DispatchKey::PrivateUse1);
using Dtype = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;

Tensor empty(at::IntArrayRef size, Dtype dtype, Layout, std::optional<Device> device, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  Guard().setDevice(*device);
  return at::detail::empty_generic(size, &device_memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Dtype dtype, Layout, std::optional<Device> device,
                     std::optional<bool>) {
  Guard().setDevice(*device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, kKeys, c10::dtype_or_default(dtype));
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  // A collective's future holds its result as the CPU sees it, though it is in the device's memory.
  auto is_on_the_host = [](const Tensor& each) { return !Memory<false>::holds(each.storage().data()); };
  if (!non_blocking && to.numel() && is_on_the_host(from) != is_on_the_host(to))
    host_waits("a blocking copy between host and device");
  Crossing crossing;
  auto source = crossing.to_cpu(from), target = crossing.to_cpu(to);
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  at::native::copy_(target, source, false);
  return to;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  return at::native::set_storage_cpu_(tensor, std::move(storage), offset, size, stride);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("set_.source_Storage", [](Tensor& tensor, c10::Storage storage) -> Tensor& { return at::native::set_(tensor, storage); });
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("record_stream", [](Tensor&, Stream) {});
}

TORCH_LIBRARY_IMPL(c10d, AutogradPrivateUse1, library) {
  for (auto* name : {"allreduce_", "allreduce_coalesced_", "broadcast_", "allgather_", "_allgather_base_",
                     "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_",
                     "reduce_scatter_tensor_coalesced_", "reduce_", "gather_", "scatter_", "alltoall_", "alltoall_base_",
                     "send", "recv_"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(scaled_dot_product_attention, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
  KERNEL_PRIVATEUSEONE(cross_entropy_loss, fp32)
}
}  // namespace

extern "C" {
int64_t memory_allocated() { return allocated; }
int64_t max_memory_allocated() { return peak; }
int64_t memory_capacity() { return capacity; }
void reset_peak_memory_stats() { peak = allocated.load(); }
void set_memory_capacity(int64_t size) { capacity = size; }
void refuse_waits(int64_t refuses) { refuses_waits = refuses; }
}

TORCH_LIBRARY(simulated_device, library) {
  library.def("generator", [] { return generator; });
}
